"""Descriptions of a rig's channels, and the maps between the indices of y, x, u and d."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isclose

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from hil_controller.common.arrays import Floats
from hil_controller.signals.trajectory import Trajectory
from hil_drivers.control_law import Limits, Row
from hil_drivers.errors import InputError

type Range = tuple[float, float]


class Channel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    unit: str = ""
    latency: float = 0.0  # seconds; the delay that the user declared for a physical rig


class State(Channel, frozen=True, kw_only=True):
    limit: Range | None = None
    rate_of: str | None = None  # name of the state whose time derivative this is
    derived: bool = False  # has no sensor: it is estimated from `rate_of`
    integral: bool = False
    setpoint: float = 0.0
    setpoint_range: Range | None = None  # covers all setpoints, if there are several
    slew: float | None = None  # the user's limit on the reference's rate of change, per second
    acceleration: float | None = None  # the user's limit on the reference during a move, per second squared
    trajectory: Trajectory | None = None  # it starts at `setpoint`, and stays within `setpoint_range`
    wrap: float | None = None  # the period of a reading that wraps

    @property
    def is_regulated(self) -> bool:
        """Whether the user chose its setpoint. The other states take their equilibrium values."""
        return bool(self.integral or self.setpoint_range or self.setpoint)

    def check_setpoints(self, *values: float) -> None:
        """Raise InputError unless a policy for this state is verified for all `values`, to within rounding."""
        low, high = self.setpoint_range or (self.setpoint, self.setpoint)
        for value in values:
            if not (low <= value <= high or isclose(value, low) or isclose(value, high)):
                raise InputError(
                    f"{self.name}: the policy is verified for setpoints from {low:g} to {high:g}, not {value:g}; "
                    f"learn it with a wider states.{self.name}.setpoint_range"
                )


class Control(Channel, frozen=True, kw_only=True):
    limit: Range | None = None
    safe: float = 0.0


@dataclass(frozen=True)
class SignalLayout:
    """The order of the measurements y, states x, controls u and measured disturbances d.

    The *variables* of a model are (x, u, d). The *channels* of a recording are (y, u, d), where y is x without
    the derived states. The cached lists and arrays are shared, and must not be modified.
    """

    states: Sequence[State]
    controls: Sequence[Control] = ()
    disturbances: Sequence[Channel] = ()

    @cached_property
    def measurements(self) -> tuple[State, ...]:
        return tuple(self.states[i] for i in self.measured_indices)

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        return *self.measurements, *self.controls, *self.disturbances

    @cached_property
    def state_names(self) -> tuple[str, ...]:
        return _list_names(self.states)

    @cached_property
    def measurement_names(self) -> tuple[str, ...]:
        return _list_names(self.measurements)

    @cached_property
    def control_names(self) -> tuple[str, ...]:
        return _list_names(self.controls)

    @cached_property
    def disturbance_names(self) -> tuple[str, ...]:
        return _list_names(self.disturbances)

    @cached_property
    def variable_names(self) -> tuple[str, ...]:
        return self.state_names + self.control_names + self.disturbance_names

    @cached_property
    def channel_names(self) -> tuple[str, ...]:
        return _list_names(self.channels)

    @property
    def state_count(self) -> int:
        return len(self.states)

    @property
    def measurement_count(self) -> int:
        return len(self.measured_indices)

    @property
    def control_count(self) -> int:
        return len(self.controls)

    @property
    def disturbance_count(self) -> int:
        return len(self.disturbances)

    @cached_property
    def measured_indices(self) -> list[int]:
        """y = x[measured_indices]."""
        return [i for i, state in enumerate(self.states) if not state.derived]

    @cached_property
    def speed_indices(self) -> dict[int, int]:
        """Maps each continuous position to its derived rate.

        A position is continuous if it has no limit and no setpoint, and its rate is regulated: a shaft in a speed
        loop, which turns without end.
        """
        return {
            source: i
            for i, source in enumerate(self.derived_from)
            if source in self.measured_indices
            and self.states[i].is_regulated
            and not (self.states[source].is_regulated or self.states[source].limit)
        }

    @cached_property
    def continuous_indices(self) -> list[int]:
        return sorted(self.speed_indices)

    @cached_property
    def feedback_indices(self) -> list[int]:
        """For each measurement, the state that an observer reads: itself, or a continuous position's rate."""
        return [self.speed_indices.get(i, i) for i in self.measured_indices]

    @cached_property
    def derived_indices(self) -> list[int]:
        """The indices of the states that have no sensor."""
        return [i for i, state in enumerate(self.states) if state.derived]

    @cached_property
    def derived_from(self) -> tuple[int, ...]:
        """For each state, the index of the state that is differentiated to get it; -1 if it is measured."""
        return tuple(self.get_state_index(s.rate_of) if s.derived and s.rate_of else -1 for s in self.states)

    @cached_property
    def rate_indices(self) -> dict[int, int]:
        """Maps the index of a position to that of its declared rate, in the order of the rates."""
        return {self.get_state_index(s.rate_of): i for i, s in enumerate(self.states) if s.rate_of}

    @cached_property
    def measured_rate_indices(self) -> dict[int, int]:
        """The entries of `rate_indices` whose rate has a sensor."""
        return {
            position: rate for position, rate in self.rate_indices.items() if not self.states[rate].derived
        }

    @cached_property
    def differentiated_indices(self) -> tuple[int, ...]:
        """The indices of the states whose rate is derived. Those that are derived themselves come last."""
        positions = (source for source in self.derived_from if source >= 0)
        return tuple(sorted(positions, key=lambda position: self.states[position].derived))

    @cached_property
    def source_indices(self) -> list[int]:
        """For each variable, the index of the channel that it is read or derived from."""

        def find_channel_index(i: int) -> int:
            source = self.derived_from[i]
            return self.measured_indices.index(i) if source < 0 else find_channel_index(source)

        state_sources = map(find_channel_index, range(self.state_count))
        return [*state_sources, *range(self.measurement_count, len(self.channels))]

    @cached_property
    def measurement_matrix(self) -> Floats:
        """C of y = C x."""
        return np.eye(self.state_count)[self.measured_indices]

    def get_state_index(self, name: str) -> int:
        return self.state_names.index(name)


def list_measured_indices(derived_from: Sequence[int]) -> list[int]:
    """Return `SignalLayout.measured_indices` for code that has only `Limits.derived_from`."""
    return [i for i, source in enumerate(derived_from) if source < 0]


def list_feedback_indices(limits: Limits) -> list[int]:
    """Return `SignalLayout.feedback_indices`."""
    return [limits.get_feedback_index(i) for i in list_measured_indices(limits.derived_from)]


def build_limits(
    rate_hz: float, states: Sequence[State], controls: Sequence[Control], *, supervised: bool = True
) -> Limits:
    """Collect the limits of the channels. If not `supervised`, every limit is infinite."""
    state_low, state_high = _collect_bounds(states, supervised)
    control_low, control_high = _collect_bounds(controls, supervised)
    layout = SignalLayout(states)
    return Limits(
        rate_hz=rate_hz,
        derived_from=layout.derived_from,
        state_low=state_low,
        state_high=state_high,
        control_low=control_low,
        control_high=control_high,
        safe=tuple(control.safe for control in controls),
        wrap=tuple(state.wrap or 0.0 for state in states) if any(state.wrap for state in states) else (),
        speed_indices=tuple(layout.speed_indices.values()),
    )


def intersect_limits(limits: Limits, other: Limits) -> Limits:
    """Return `limits` with each range intersected with that of `other`, whose speed loops it takes."""
    return replace(
        limits,
        state_low=tuple(map(max, limits.state_low, other.state_low)),
        state_high=tuple(map(min, limits.state_high, other.state_high)),
        control_low=tuple(map(max, limits.control_low, other.control_low)),
        control_high=tuple(map(min, limits.control_high, other.control_high)),
        wrap=limits.wrap or other.wrap,
        speed_indices=other.speed_indices,
    )


def _list_names(channels: Sequence[Channel]) -> tuple[str, ...]:
    return tuple(channel.name for channel in channels)


def _collect_bounds(channels: Sequence[State | Control], use_limits: bool) -> tuple[Row, Row]:
    low, high = zip(*((use_limits and channel.limit) or (-inf, inf) for channel in channels))
    return low, high
