"""Setpoints that vary with time. Times are in seconds from the start of operate.

A trajectory that moves at time 0 has a run-up: before time 0 it leaves its initial value from rest, and returns to
it with the initial velocity. The run-up stays within `bounds`.
"""

from functools import cached_property
from math import copysign, cos, inf, pi, sqrt

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats

RUN_UP_PEAK = 27 / 256  # the maximum of s (1 - s)^3
RUN_UP_CURVATURE = 6.0  # the maximum of the magnitude of its second derivative

type Segment = tuple[float, float, float, float]  # the start time, position, velocity and acceleration


def _compute_run_out(times_s: Floats, velocity: float, duration_s: float) -> Floats:
    """Return v t (1 - t / duration)^3 for 0 <= t <= duration, and zero otherwise."""
    if not duration_s:
        return np.zeros_like(times_s)
    fraction = np.clip(times_s / duration_s, 0.0, 1.0)
    return np.asarray(velocity * duration_s * fraction * (1 - fraction) ** 3)


def _compute_run_out_duration(
    position: float, velocity: float, bounds: tuple[float, float], peak_speed: float
) -> float:
    """Return the duration that needs the acceleration of a sine with these bounds and this peak speed.

    It is shortened if the run-out would leave the bounds.
    """
    if not velocity:
        return 0.0
    low, high = bounds
    margin = max(0.0, high - position if velocity > 0 else position - low)
    return min(
        RUN_UP_CURVATURE * abs(velocity) * (high - low) / (2 * peak_speed**2),
        margin / (RUN_UP_PEAK * abs(velocity)),
    )


class SineTrajectory(Struct, frozen=True, dict=True, tag="sine", forbid_unknown_fields=True):
    """offset + amplitude sin(2 pi frequency t + phase)."""

    offset: float
    amplitude: float
    frequency: float  # Hz
    phase: float = 0.0  # rad

    @property
    def bounds(self) -> tuple[float, float]:
        return self.offset - abs(self.amplitude), self.offset + abs(self.amplitude)

    @property
    def duration(self) -> float:
        """One period, in seconds."""
        return 1 / self.frequency

    @cached_property
    def run_up_duration(self) -> float:
        start = self.offset + self.amplitude * float(np.sin(self.phase))
        peak_speed = 2 * pi * self.frequency * abs(self.amplitude)
        return _compute_run_out_duration(start, -self._initial_velocity, self.bounds, peak_speed)

    def evaluate(self, times_s: Floats) -> Floats:
        angles = 2 * pi * self.frequency * np.maximum(times_s, 0.0) + self.phase
        run_up = _compute_run_out(-times_s, -self._initial_velocity, self.run_up_duration)
        return np.asarray(self.offset + self.amplitude * np.sin(angles) + run_up)

    @property
    def _initial_velocity(self) -> float:
        return 2 * pi * self.frequency * self.amplitude * cos(self.phase)


class TableTrajectory(Struct, frozen=True, dict=True, tag="table", forbid_unknown_fields=True):
    """Interpolates at least two points, and holds the first and last value outside them.

    Each interval is a parabola, whose curvature is limited to twice the least of the four nearest second
    differences, and is zero if their signs differ (the monotonized central limiter). Samples of a smooth path
    therefore give a smooth reference, and the corners of a ramp-and-hold profile are joined by straight lines.
    """

    times: tuple[float, ...]  # increasing
    values: tuple[float, ...]
    repeat: bool = False  # with the period times[-1] - times[0]
    has_run_out: bool = False  # whether the final velocity is braked as in the run-up, and not at once

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return min(self.values), max(self.values)

    @property
    def duration(self) -> float:
        """The time of the last point, in seconds."""
        return self.times[-1]

    @cached_property
    def run_up_duration(self) -> float:
        start = float(self._interpolate(np.zeros(1))[0])
        return _compute_run_out_duration(start, -self._initial_velocity, self.bounds, self._peak_speed)

    def evaluate(self, times_s: Floats) -> Floats:
        values = self._interpolate(np.maximum(times_s, 0.0))
        values += _compute_run_out(-times_s, -self._initial_velocity, self.run_up_duration)
        if self.has_run_out and not self.repeat:
            velocity = float(self._intervals[2][-1])
            duration_s = _compute_run_out_duration(self.values[-1], velocity, self.bounds, self._peak_speed)
            values += _compute_run_out(times_s - self.times[-1], velocity, duration_s)
        return values

    @cached_property
    def _intervals(self) -> tuple[Floats, Floats, Floats, Floats]:
        """The times and values, and each interval's mean velocity and half its acceleration."""
        times, values = np.array(self.times), np.array(self.values)
        widths = np.diff(times)
        velocities = np.diff(values) / widths
        mode = "wrap" if self.repeat else "edge"
        padded_widths = np.pad(widths, 2, mode)
        differences = np.diff(np.pad(velocities, 2, mode)) / (padded_widths[1:] + padded_widths[:-1])
        nearest = np.lib.stride_tricks.sliding_window_view(differences, 4)
        low, high = np.minimum(2 * nearest.max(axis=1), 0.0), np.maximum(2 * nearest.min(axis=1), 0.0)
        return times, values, velocities, np.clip(nearest[:, 1:3].mean(axis=1), low, high)

    @cached_property
    def _peak_speed(self) -> float:
        return float(np.abs(self._intervals[2]).max())

    @cached_property
    def _initial_velocity(self) -> float:
        times, _, velocities, _ = self._intervals
        if not times[0] <= 0 < times[-1]:
            return 0.0
        return float(velocities[np.searchsorted(times, 0.0, side="right") - 1])

    def _interpolate(self, times_s: Floats) -> Floats:
        times, values, velocities, curvatures = self._intervals
        if self.repeat:
            times_s = times[0] + np.maximum(times_s - times[0], 0.0) % (times[-1] - times[0])
        times_s = np.clip(times_s, times[0], times[-1])
        k = np.minimum(np.searchsorted(times, times_s, side="right"), len(times) - 1) - 1
        result = values[k] + (times_s - times[k]) * (velocities[k] + curvatures[k] * (times_s - times[k + 1]))
        return np.asarray(np.clip(result, *self.bounds))


class WaypointTrajectory(Struct, frozen=True, dict=True, tag="waypoints", forbid_unknown_fields=True):
    """Segments of constant acceleration, in time order. The first and the last are at rest."""

    segments: tuple[Segment, ...]

    @classmethod
    def from_position(cls, position: float) -> WaypointTrajectory:
        return cls(((0.0, position, 0.0, 0.0),))

    @property
    def bounds(self) -> tuple[float, float]:
        """A move from one waypoint to the next has no overshoot, so these are the extreme waypoints or less."""
        positions = [position for _, position, _, _ in self.segments]
        return min(positions), max(positions)

    @property
    def duration(self) -> float:
        """The time at which the last move ends, in seconds."""
        return self.segments[-1][0]

    @property
    def run_up_duration(self) -> float:
        return 0.0

    def evaluate(self, times_s: Floats) -> Floats:
        start_s, position, velocity, acceleration = self._find_segments(times_s)
        elapsed_s = times_s - start_s
        return np.asarray(position + elapsed_s * (velocity + acceleration * elapsed_s / 2))

    def add_move(
        self, time_s: float, target: float, max_velocity: float, max_acceleration: float
    ) -> WaypointTrajectory:
        """Return the trajectory with everything from `time_s` on replaced by the fastest move to `target`."""
        start_s, _, velocity, acceleration = self._find_segments(np.array(time_s)).tolist()
        position, velocity = (
            float(self.evaluate(np.array(time_s))),
            velocity + acceleration * (time_s - start_s),
        )
        earlier = [self.segments[0], *(segment for segment in self.segments[1:] if segment[0] < time_s)]
        move = plan_move(time_s, position, velocity, target, max_velocity, max_acceleration)
        return WaypointTrajectory((*earlier, *move))

    @cached_property
    def _columns(self) -> Floats:
        return np.array(self.segments).T

    def _find_segments(self, times_s: Floats) -> Floats:
        return self._columns[:, np.searchsorted(self._columns[0, 1:], times_s, side="right")]


def plan_move(
    time_s: float,
    position: float,
    velocity: float,
    target: float,
    max_velocity: float,
    max_acceleration: float,
) -> list[Segment]:
    """Return the minimum-time move from `position` and `velocity` to rest at `target`: a trapezoidal profile.

    `max_velocity` may be infinite. The last segment is the rest at `target`.
    """
    braking_distance = velocity * abs(velocity) / (2 * max_acceleration)
    direction = copysign(1.0, target - position - braking_distance)
    peak_squared = max_acceleration * direction * (target - position) + velocity**2 / 2
    peak = direction * min(max_velocity, sqrt(max(peak_squared, 0.0)))
    segments = []

    def change_velocity(final_velocity: float) -> None:
        nonlocal time_s, position, velocity
        segments.append((time_s, position, velocity, copysign(max_acceleration, final_velocity - velocity)))
        duration_s = abs(final_velocity - velocity) / max_acceleration
        time_s, position = time_s + duration_s, position + duration_s * (velocity + final_velocity) / 2
        velocity = final_velocity

    if velocity * peak < 0:  # the turning point is a segment's start, so that `bounds` includes it
        change_velocity(0.0)
    change_velocity(peak)
    if abs(peak) == max_velocity < inf:
        segments.append((time_s, position, peak, 0.0))
        cruise_s = max(0.0, (target - position) / peak - max_velocity / (2 * max_acceleration))
        time_s, position = time_s + cruise_s, position + cruise_s * peak
    change_velocity(0.0)
    return [*segments, (time_s, target, 0.0, 0.0)]


type Trajectory = SineTrajectory | TableTrajectory | WaypointTrajectory
