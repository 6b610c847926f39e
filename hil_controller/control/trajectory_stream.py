"""Plans the reference on the host, and computes the trajectory rows of the control step from it."""

from collections.abc import Mapping, Sequence
from math import ceil, inf, isfinite, prod, sqrt
from typing import Any

import msgspec
import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.signal_layout import SignalLayout, State
from hil_controller.signals.trajectory import Trajectory, WaypointTrajectory, plan_move
from hil_drivers.control_law import ControlLaw

DEFAULT_CROSSOVER = 0.02  # rad/tick, for a law without a model: 1/300 of the loop rate
# Durations times the crossover frequency of the loop:
MIN_MOVE_RADIANS = 20.0  # of a move without an acceleration limit; feedback alone could follow it
BRAKING_RADIANS = 5.0  # from any velocity to rest, when such a move interrupts a trajectory
DWELL_RADIANS = 20.0  # at the start of a trajectory, for the load estimate to settle
MAX_RUN_UP_RADIANS = 50.0  # a slower trajectory gets a shorter run-up with more acceleration
# The peak velocity and acceleration of the approach s^4 (35 - 84 s + 70 s^2 - 20 s^3), whose jerk is continuous.
APPROACH_VELOCITY, APPROACH_ACCELERATION = 2.1875, 7.52
EARLIEST_TIME_S = -1e30  # the start of the first piece; unlike infinity, JSON can store it
CHUNK_TICKS = 256  # rows computed at once; it amortizes the fixed cost, and fits in one tick at 1 kHz

type Piece = tuple[float, Trajectory]  # a start time in seconds, and the trajectory from then on
type SetpointChange = tuple[float, str, float]  # a time in seconds, a state and its new setpoint


def evaluate_pieces(pieces: Sequence[Piece], times_s: Floats) -> Floats:
    """Return the value of the last piece that has started, or else of the first piece, at increasing times."""
    values, end = np.empty_like(times_s), len(times_s)
    for index in reversed(range(len(pieces))):
        start_s, trajectory = pieces[index]
        if (first := int(np.searchsorted(times_s[:end], start_s)) if index else 0) < end:
            values[first:end], end = trajectory.evaluate(times_s[first:end]), first
        if not end:
            break
    return values


def compute_steady_row_gain(law: ControlLaw, layout: SignalLayout) -> Floats:
    """Return the change of a trajectory row at rest, per unit change of each state's setpoint."""
    n, m, indices = len(law.setpoint), len(law.bias), layout.feedback_indices
    gain = np.eye(n + m, n)
    if law.output_feedback:
        model = law.output_feedback.reference_model
        gain[np.ix_([*indices, *range(n, n + m)], indices)] = model.steady_output + model.steady_control
    return gain


class RecordedPlan:
    """The reference that a run planned, from the bench's trajectories and the run's "trajectory" events."""

    def __init__(self, trajectories: Mapping[str, Trajectory]) -> None:
        self._pieces = {name: [(EARLIEST_TIME_S, trajectory)] for name, trajectory in trajectories.items()}

    def add_event(self, data: Mapping[str, Any]) -> None:
        for name, pieces in msgspec.convert(data["pieces"], dict[str, list[Piece]]).items():
            start_s = pieces[0][0] if pieces else inf
            self._pieces[name] = [
                piece for piece in self._pieces.get(name, ()) if piece[0] < start_s
            ] + pieces

    def evaluate(self, name: str, times_s: Floats) -> Floats:
        """Return the reference of a state at increasing times, which count from the start of operate."""
        return evaluate_pieces(self._pieces[name], times_s)


class TrajectoryStream:
    """Generates one row per tick: an approach from the rig's position, and from tick 0 on the trajectories.

    Parameters
    ----------
    law : The law that will run the rows.
    states : Give each `trajectory`, `slew` and `acceleration`.
    rate_hz : Of the loop.
    crossover : Of the loop, in rad/tick. It sets the durations that no limit does.
    position : The present value of each state. Only the regulated ones are read.
    schedule : The setpoint changes. Those at time 0 are part of the approach.
    rest_ticks : The number of rows at rest that precede the approach.
    """

    def __init__(
        self,
        law: ControlLaw,
        states: Sequence[State],
        *,
        rate_hz: float,
        crossover: float,
        position: Sequence[float],
        schedule: Sequence[SetpointChange] = (),
        rest_ticks: int = 0,
    ) -> None:
        self._states, self._layout, self._rate_hz = states, SignalLayout(tuple(states)), rate_hz
        self._response_s, self._schedule = 1 / (crossover * rate_hz), sorted(schedule)
        self.load_law(law)
        initial = dict(zip(self._layout.state_names, law.setpoint))
        initial |= {name: value for time_s, name, value in self._schedule if time_s <= 0}
        self.pieces: list[list[Piece]] = [
            [(EARLIEST_TIME_S, state.trajectory or WaypointTrajectory.from_position(initial[state.name]))]
            for state in states
        ]
        self._start = np.array([pieces[0][1].evaluate(np.zeros(1))[0] for pieces in self.pieces])
        self._plan_approach(position)
        self.next_tick = -ceil(-self._approach_start_s * rate_hz) - self._preview_ticks - rest_ticks - 1
        for i, state in enumerate(states):
            if not state.trajectory:
                self._plan_scheduled_moves(i, 0.0)

    def load_law(self, law: ControlLaw) -> None:
        """Compute the following rows for `law`."""
        self._law, self._rows = law, np.empty((0, len(law.setpoint) + len(law.bias)))
        self._preview_ticks = law.inverse_model.preview_ticks if law.inverse_model else 1
        self._margin_ticks = law.inverse_model.margin_ticks if law.inverse_model else 1

    def take_rows(self, tick_count: int) -> Floats:
        """Return the rows from `next_tick` on, and advance it."""
        if len(self._rows) < tick_count:
            further_rows = self._compute_rows(self.next_tick + len(self._rows), max(tick_count, CHUNK_TICKS))
            self._rows = np.vstack([self._rows, further_rows])
        rows, self._rows = self._rows[:tick_count], self._rows[tick_count:]
        self.next_tick += tick_count
        return rows

    @property
    def run_up_ticks(self) -> int:
        """The number of ticks before time 0 in which the rows leave the rest at the start."""
        return ceil(self._run_up_s * self._rate_hz) + self._preview_ticks

    def skip_rows(self, tick_count: int) -> None:
        self._rows, self.next_tick = self._rows[tick_count:], self.next_tick + tick_count

    def set_targets(self, targets: Mapping[str, float]) -> None:
        """Move the named states to these setpoints, as early as the feedforward's preview allows.

        That ends their sines and tables. Their scheduled changes still apply.
        """
        time_s = (self.next_tick + self._preview_ticks) / self._rate_hz
        expired_s = (self.next_tick - self._margin_ticks) / self._rate_hz
        for name, target in targets.items():
            index = self._layout.get_state_index(name)
            pieces = self.pieces[index]
            start_s, last = pieces[-1]
            is_move = last is not self._states[index].trajectory and start_s <= time_s
            if is_move and isinstance(last, WaypointTrajectory) and last.segments[-1][1] == target:
                continue
            while len(pieces) > 2 and pieces[2][0] <= expired_s:
                del pieces[1]
            self._plan_move(index, time_s, target)
            self._plan_scheduled_moves(index, time_s)
            self._rows = self._rows[:0]

    def _plan_approach(self, position: Sequence[float]) -> None:
        """All regulated states arrive together, dwell, and then take their run-up."""
        is_regulated = [state.is_regulated for state in self._states]
        self._approach_offsets = np.where(is_regulated, np.subtract(position, self._start), 0.0)
        self._approach_s = MIN_MOVE_RADIANS * self._response_s
        for i, distance in enumerate(np.abs(self._approach_offsets).tolist()):
            max_velocity, max_acceleration = self._get_move_limits(i)
            self._approach_s = max(
                self._approach_s,
                APPROACH_VELOCITY * distance / max_velocity,
                sqrt(APPROACH_ACCELERATION * distance / max_acceleration),
            )
        run_ups_s = np.array([pieces[0][1].run_up_duration for pieces in self.pieces])
        self._run_up_scales = np.maximum(1.0, run_ups_s / (MAX_RUN_UP_RADIANS * self._response_s))
        dwell_s = DWELL_RADIANS * self._response_s * any(state.trajectory for state in self._states)
        self._run_up_s = float((run_ups_s / self._run_up_scales).max())
        self._approach_start_s = -self._run_up_s - dwell_s - self._approach_s

    def _get_move_limits(self, index: int) -> tuple[float, float]:
        """Return the user's limits on velocity and acceleration, or else those that the law's design implies."""
        state, law = self._states[index], self._law
        max_velocity, ramp_s = state.slew or law.slew[index], MIN_MOVE_RADIANS * self._response_s / 2
        if law.output_feedback and index in (indices := self._layout.feedback_indices):
            ramp_s = max(
                ramp_s, law.output_feedback.reference_model.max_step[indices.index(index)] / max_velocity
            )
        return max_velocity, state.acceleration or max_velocity / ramp_s

    def _plan_scheduled_moves(self, index: int, start_s: float) -> None:
        for time_s, name, target in self._schedule:
            if name == self._states[index].name and time_s > start_s:
                self._plan_move(index, time_s, target)

    def _plan_move(self, index: int, time_s: float, target: float) -> None:
        step_s = 1e-3 / self._rate_hz  # of a backward difference
        previous, position = self._evaluate_path(index, np.array([time_s - step_s, time_s])).tolist()
        velocity, (max_velocity, max_acceleration) = (
            (position - previous) / step_s,
            self._get_move_limits(index),
        )
        if not self._states[index].acceleration:
            if not isfinite(max_acceleration):
                max_acceleration = 4 * abs(target - position) / (MIN_MOVE_RADIANS * self._response_s) ** 2
            max_acceleration = max(max_acceleration, abs(velocity) / (BRAKING_RADIANS * self._response_s))
        move = plan_move(time_s, position, velocity, target, max_velocity, max_acceleration or 1.0)
        trajectory = WaypointTrajectory(((time_s, position, 0.0, 0.0), *move))
        self.pieces[index] = [
            *(piece for piece in self.pieces[index] if piece[0] < time_s),
            (time_s, trajectory),
        ]

    def _evaluate_path(self, index: int, times_s: Floats) -> Floats:
        pieces = self.pieces[index]
        values = evaluate_pieces(pieces, times_s)
        if count := int(np.searchsorted(times_s, min(0.0, pieces[1][0]) if len(pieces) > 1 else 0.0)):
            start, scale = self._start[index], self._run_up_scales[index]
            s = np.clip((times_s[:count] - self._approach_start_s) / self._approach_s, 0.0, 1.0)
            remainder = 1 - s**4 * (35 + s * (-84 + s * (70 - 20 * s)))
            run_up = (pieces[0][1].evaluate(scale * times_s[:count]) - start) / scale
            values[:count] = start + run_up + self._approach_offsets[index] * remainder
        return values

    def _compute_rows(self, first_tick: int, tick_count: int) -> Floats:
        law, n, margin = self._law, len(self._states), self._margin_ticks
        times_s = np.arange(first_tick - margin, first_tick + tick_count + margin) / self._rate_hz
        paths = np.column_stack([self._evaluate_path(i, times_s) for i in range(n)])
        if not law.inverse_model:
            return self._compute_steady_rows(paths)
        rows = law.inverse_model.compute_rows(paths)
        if not law.output_feedback:  # the control step adds the polynomial's value at zero error
            v = np.clip(np.hstack([0 * rows[:, :n], rows[:, :n] - law.setpoint]), law.low, law.high).T
            for powers, weights in zip(law.powers, law.weights):
                if all(v[j].any() for j, power in enumerate(powers) if power):
                    factors = (v[j] for j, power in enumerate(powers) for _ in range(power))
                    rows[:, n:] -= np.outer(prod(factors, start=np.ones(len(rows))), weights)
        return rows

    def _compute_steady_rows(self, paths: Floats) -> Floats:
        """Return the paths without their first and last row, their rates, and the control that would hold them."""
        law = self._law
        rows = (paths - law.setpoint) @ compute_steady_row_gain(law, self._layout).T + (
            *law.setpoint,
            *law.bias,
        )
        for position, rate in self._layout.rate_indices.items():
            if not self._states[rate].is_regulated:
                rows[:, rate] = np.gradient(rows[:, position]) * self._rate_hz
        return np.asarray(rows[1:-1])
