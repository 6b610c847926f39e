"""The reference generator stage of the control step: a setpoint with a slew limit."""

from collections.abc import Iterable, Sequence
from math import inf, isfinite, sumprod

import numpy as np

from hil_controller.common.arrays import Floats
from hil_drivers.control_law import ControlLaw

BRAKING_TICKS = 16  # the time constant with which a trajectory comes to rest; a few times that of a fast loop


def compute_initial_reference(state: float, setpoint: float, shift_bounds: tuple[float, float]) -> float:
    """Return the reference nearest to `state` for which r - setpoint is within the law's `shift_bounds`."""
    return min(max(state, setpoint + shift_bounds[0]), setpoint + shift_bounds[1])


class ReferenceGenerator:
    """r[k] = clip(target, r[k-1] - slew T, r[k-1] + slew T). The target is initially the law's setpoint.

    While it follows a trajectory, r and the target are the row's reference. Without a row, the target moves ahead by
    (BRAKING_TICKS - 1) times the last change of r, and r[k] = r[k-1] + (target - r[k-1]) / BRAKING_TICKS.
    """

    def __init__(self, law: ControlLaw, period_s: float, feedback_indices: Sequence[int] = ()) -> None:
        self.reference = list(law.setpoint)  # updated in place
        self.is_ramping = False  # while False, `advance` has no effect
        self.target = list(law.setpoint)  # updated in place
        self.feedforward: Sequence[float] | None = (
            None  # of the last row; None unless it follows a trajectory
        )
        self._last_row: Sequence[float] | None = None  # None unless the last tick had one
        self._previous_row: Sequence[float] = ()  # the one before it
        self._period_s, self._feedback_indices = period_s, feedback_indices
        self.load_law(law)

    def load_law(self, law: ControlLaw) -> None:
        self._law, self._max_steps = law, [slew * self._period_s for slew in law.slew]

    def set_target(self, target: Sequence[float]) -> None:
        self.target[:], self.is_ramping = target, True

    def initialize_reference(self, state: Sequence[float]) -> None:
        """Restart the ramp from `state`, so that the initial error is as small as the law's region allows."""
        law, n = self._law, len(state)
        shift_bounds = zip(law.low[n:], law.high[n:])
        self.reference[:] = map(compute_initial_reference, state, law.setpoint, shift_bounds)
        self.is_ramping = True

    def advance(self) -> None:
        """Advance the ramp by one period."""
        reference, target = self.reference, self.target
        for i, max_step in enumerate(self._max_steps):
            low, high, value = reference[i] - max_step, reference[i] + max_step, target[i]
            reference[i] = low if value < low else high if value > high else value
        self.is_ramping = reference != target

    def follow_row(self, row: Sequence[float], is_consecutive: bool) -> None:
        """Take the reference and the feedforward from `row`."""
        n = len(self.reference)
        self._previous_row, self._last_row = (is_consecutive and self._last_row) or row, row
        self.reference[:] = self.target[:] = row[:n]
        self.feedforward = row[n:]

    def brake_reference(self) -> None:
        """Advance by one period without a row."""
        if self._last_row is not None:
            self._set_braking_target(self._previous_row)
            self._last_row = None
        self.reference[:] = [
            r + (target - r) / BRAKING_TICKS for r, target in zip(self.reference, self.target)
        ]

    def end_trajectory(self) -> None:
        """Return to the ramp, with the present reference at rest as its target."""
        self._set_braking_target(self.reference)
        self.feedforward = self._last_row = None
        self.is_ramping = True

    def _set_braking_target(self, previous_row: Sequence[float]) -> None:
        """Extrapolate within the law's range. An observer's measurements come to rest in a steady state."""
        law, n = self._law, len(self.reference)
        ahead = [
            r + (BRAKING_TICKS - 1) * (r - previous) for r, previous in zip(self.reference, previous_row)
        ]
        self.target[:] = map(compute_initial_reference, ahead, law.setpoint, zip(law.low[n:], law.high[n:]))
        if law.output_feedback:
            shifts = [self.target[i] - law.setpoint[i] for i in self._feedback_indices]
            for i, row in zip(self._feedback_indices, law.output_feedback.reference_model.steady_output):
                self.target[i] = law.setpoint[i] + sumprod(row, shifts)


class ReferenceProfile:
    """The output of ReferenceGenerator for one state as a function of time, for a rig that does not record it.

    Parameters
    ----------
    setpoint : The initial target.
    slew : The slew limit, per second; inf for none.
    shift_bounds : The law's bounds on r - setpoint.
    commands : (time in seconds, target) of each setpoint change. Earlier ones take effect at `start_s`.
    start_s : When the learned law started; inf if it never did.
    """

    def __init__(
        self,
        setpoint: float,
        slew: float,
        shift_bounds: tuple[float, float],
        commands: Iterable[tuple[float, float]],
        start_s: float,
    ) -> None:
        self._setpoint, self._slew, self._shift_bounds = setpoint, slew, shift_bounds
        self._commands = [(max(time_s, start_s), target) for time_s, target in commands if isfinite(start_s)]
        self._pending_start_s = start_s if isfinite(slew) else inf
        self._plan_ramps(-inf, setpoint)

    def evaluate(self, times_s: Floats, state: Floats) -> Floats:
        """Return r at `times_s`. Call it for consecutive chunks: the first ramp starts from the recorded state."""
        start_s = self._pending_start_s
        if times_s[-1] >= start_s and len(samples := state[(times_s >= start_s) & ~np.isnan(state)]):
            initial = compute_initial_reference(float(samples[0]), self._setpoint, self._shift_bounds)
            self._plan_ramps(start_s, initial)
            self._pending_start_s = inf
        ramp_indices = np.searchsorted(self._ramps[0], times_s, side="right") - 1
        return self._evaluate_ramp(times_s, *self._ramps[:, ramp_indices])

    def _plan_ramps(self, start_s: float, initial_reference: float) -> None:
        """Tabulate the start time, initial value and target of each ramp."""
        ramps = [(-inf, self._setpoint, self._setpoint), (start_s, initial_reference, self._setpoint)]
        for time_s, target in self._commands:
            ramps.append((time_s, float(self._evaluate_ramp(time_s, *ramps[-1])), target))
        self._ramps = np.array(ramps).T

    def _evaluate_ramp(self, time_s: Floats | float, *ramp: Floats | float) -> Floats:
        """Return the value nearest to the target that the slew limit allows at `time_s`."""
        start_s, initial, target = ramp
        max_change = self._slew * (time_s - start_s) if isfinite(self._slew) else inf
        return np.asarray(np.clip(target, initial - max_change, initial + max_change))
