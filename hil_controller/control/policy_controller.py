"""A policy as an object that a user's own loop steps."""

from collections.abc import Mapping, Sequence
from math import isfinite, nan, pi
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from hil_controller.common.arrays import Floats
from hil_controller.control.controller import PythonController
from hil_controller.control.signal_layout import State
from hil_controller.control.trajectory_stream import DEFAULT_CROSSOVER, TrajectoryStream
from hil_controller.signals.trajectory import TableTrajectory
from hil_drivers.errors import InputError
from hil_drivers.rig import Mode

if TYPE_CHECKING:
    from hil_controller.control.policy import Policy


class PolicyController:
    """Runs a policy with its filters, integrators and limits. Call `step` at the policy's rate."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._measurement_names = policy.layout.measurement_names
        self._zero_excitation = (0.0,) * len(policy.controls)
        self.reset()

    @property
    def mode(self) -> Mode:
        return self._controller.mode

    @property
    def fault(self) -> tuple[str, str] | None:
        """The kind of the fault that caused a fallback or stop, and the name of its channel."""
        if not (cause := self._controller.get_status().cause):
            return None
        layout, (kind, index) = self._policy.layout, cause
        return kind, (layout.control_names if kind == "output" else layout.state_names)[index]

    @property
    def is_pulsing(self) -> bool:
        """Whether the fault detector overrides a control, to test a sensor whose reading is constant."""
        return self._controller.is_pulsing

    @property
    def reference(self) -> dict[str, float]:
        """The reference of each state in the last step."""
        return dict(zip(self._policy.layout.state_names, self._controller.reference))

    @property
    def trajectory_time(self) -> float:
        """The trajectory's time at the next step, in seconds: negative during the approach, NaN before that."""
        return self._stream.next_tick / self._policy.rate if self._stream else nan

    def reset(self) -> None:
        """Clear the filters, the integrators, a trajectory, and a fallback or stop."""
        policy = self._policy
        self._target, self._law = policy.setpoint, policy.build_law()
        self._controller = PythonController(policy.build_limits(), policy.build_hold_law(), self._law)
        self._stream: TrajectoryStream | None = None
        self._pending_states: list[State] | None = None  # their stream starts at the next valid measurement
        if any(state.acceleration for state in policy.states):
            self._pending_states = [replace(state, trajectory=None) for state in policy.states]

    def follow_trajectory(self, tables: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None) -> None:
        """Lead the rig to the start of a trajectory, and follow it with feedforward. See `trajectory_time`.

        `tables` maps a state's name to its (times in seconds, setpoints); the other states keep their targets. By
        default the trajectory is that of the bench from which the policy was learned.
        """
        states = list(self._policy.states)
        if tables:
            self._check_names(tables)
            for i, state in enumerate(states):
                table = tables.get(state.name)
                states[i] = replace(state, trajectory=table and build_table_trajectory(state, *table))
        elif not any(state.trajectory for state in states):
            raise InputError("the policy's bench had no trajectory; give {state: (times, setpoints)}")
        self._pending_states, self._stream = states, None

    def set_reference(self, setpoint: Sequence[float] | Mapping[str, float]) -> None:
        """Move the reference to `setpoint`, within the policy's `slew` and `acceleration`.

        Give one value per state, or a mapping from state names; the states that it omits keep their targets
        or trajectories.
        """
        names = self._policy.layout.state_names
        if isinstance(setpoint, Mapping):
            self._check_names(setpoint)
            commanded = list(setpoint)
            setpoint = [setpoint.get(name, value) for name, value in zip(names, self._target)]
        else:
            commanded = list(names)
        if len(setpoint) != len(names) or not all(map(isfinite, setpoint)):
            raise InputError(
                f"the setpoint is {list(setpoint)}; give a number for each of {', '.join(names)}"
            )
        self._target = tuple(map(float, setpoint))
        if self._stream:
            self._stream.set_targets({name: self._target[names.index(name)] for name in commanded})
        elif self._pending_states:
            self._pending_states = [
                replace(state, trajectory=None) if state.name in commanded else state
                for state in self._pending_states
            ]
        else:
            self._controller.set_reference(self._target)

    def step(self, measured: Sequence[float] | Floats | Mapping[str, float]) -> Floats:
        """Return the controls for the measured states, given in the policy's order or by name."""
        names = self._measurement_names
        if isinstance(measured, Mapping):
            measured = [measured[name] for name in names if name in measured]
        if len(measured) != len(names):
            raise InputError(f"got {len(measured)} values; give one for each of {', '.join(names)}")
        values = list(map(float, measured))
        if self._pending_states:
            self._start_stream(self._pending_states, values)
        row = self._stream.take_rows(1)[0].tolist() if self._stream else None
        return np.array(self._controller.step(values, self._zero_excitation, 1, row))

    def _start_stream(self, states: Sequence[State], measurements: Sequence[float]) -> None:
        policy, position = self._policy, self._controller.predict_state(measurements)
        if not all(map(isfinite, position)):
            return
        self._pending_states = None
        self._stream = TrajectoryStream(
            self._law,
            states,
            rate_hz=policy.rate,
            crossover=get_crossover(policy),
            position=position,
            schedule=[(0.0, state.name, target) for state, target in zip(states, self._target)],
        )

    def _check_names(self, values: Mapping[str, object]) -> None:
        names = self._policy.layout.state_names
        if unknown := values.keys() - names:
            raise InputError(f"{min(unknown)!r} is not a state; the states are {', '.join(names)}")


def get_crossover(policy: Policy) -> float:
    """Return the crossover frequency of the policy's loop, in rad/tick."""
    bandwidth_hz = policy.margins and policy.margins.bandwidth
    return 2 * pi * bandwidth_hz / policy.rate if bandwidth_hz else DEFAULT_CROSSOVER


def build_table_trajectory(state: State, times: ArrayLike, values: ArrayLike) -> TableTrajectory:
    """Raise InputError unless the table is valid, and within the setpoints that the policy was verified for."""
    times, values = np.asarray(times, float), np.asarray(values, float)
    is_table = times.ndim == 1 and times.shape == values.shape and len(times) > 1
    if not (is_table and np.isfinite([times, values]).all() and (np.diff(times) > 0).all()):
        raise InputError(f"{state.name}: give at least two increasing times, and a finite value for each")
    state.check_setpoints(values.min(), values.max())
    return TableTrajectory(tuple(times.tolist()), tuple(values.tolist()))
