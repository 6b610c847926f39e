"""The shutdown phase: lowers a held load to its rest position before the outputs go safe."""

from collections.abc import Sequence
from math import cos, pi

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.signal_layout import SignalLayout, State
from hil_controller.experiment.context import ExcitationSource, RigContext, RigCoroutine
from hil_controller.experiment.loop_model import SampleWindow
from hil_controller.messages import DeploymentPlan

AVERAGED_TICKS = 32  # of the control and the position, which reduces their noise about fivefold
MIN_EFFORT_FRACTION = 0.02  # of a control's range; less is no load
COASTING_FRACTION = 1e-4  # of that range; an active feedback loop varies its control by more
MIN_DISTANCE_FRACTION = 0.04  # of a state's range; a release from nearer to its rest position is harmless
REST_TOLERANCE_FRACTION = 0.01  # of that range, within which the lowering ends
RAMP_RADIANS = 40.0  # the ramp's duration times the crossover; also a holding law 5 times slower follows it
DEFAULT_RAMP_TICKS = 2000  # without a model: 40 radians at a crossover of 1/300 of the loop rate
RAMP_STEP_COUNT = 100  # the minimum number of reference updates in the ramp
MIN_SETTLING_FRACTION, MAX_SETTLING_FRACTION = 0.1, 2.0  # of the ramp's duration, after its end


class LoadLowering:
    """Returns the regulated states to their first readings of the run, at which the outputs were safe."""

    def __init__(self, context: RigContext, states: Sequence[State], window: SampleWindow) -> None:
        """The caller appends every sample of the run to `window`, whose capacity is AVERAGED_TICKS."""
        self.progress = 0.0
        self._context, self._states, self._layout = context, states, SignalLayout(tuple(states))
        self._columns = [k for k, i in enumerate(self._layout.feedback_indices) if states[i].is_regulated]
        self._indices = [self._layout.feedback_indices[k] for k in self._columns]
        self._window = window

    def is_required(self, plan: DeploymentPlan | None) -> bool:
        """Return whether a control holds a load that would fall from its present position."""
        limits = self._context.limits
        can_fall = bool(self._layout.rate_indices) or bool(plan and plan.can_fall)
        if not can_fall or self._window.first_row is None:
            return False
        controls = self._window.rows[:, self._layout.measurement_count :][:, : len(limits.safe)]
        ranges = np.subtract(limits.control_high, limits.control_low)
        has_effort = np.abs(controls.mean(axis=0) - limits.safe) > MIN_EFFORT_FRACTION * ranges
        return bool(has_effort.any()) and not self._is_near_rest(MIN_DISTANCE_FRACTION)

    def run_shutdown(
        self, reference: Sequence[float], plan: DeploymentPlan | None, source: ExcitationSource
    ) -> RigCoroutine[None]:
        """Move the reference along a raised cosine, and wait for the rig. `source` continues the disturbances."""
        context, target = self._context, np.array(reference, float)
        start, rest = self._window.rows[-1, self._columns], self._get_rest_position()
        ramp_ticks = round(RAMP_RADIANS / plan.crossover) if plan else DEFAULT_RAMP_TICKS
        names = ", ".join(f"{self._states[i].name} = {value:.3g}" for i, value in zip(self._indices, rest))
        context.emit_event("shutdown", f"lowering the load to {names} before the outputs go safe")
        elapsed_fraction = 0.0

        def handle_poll(elapsed_ticks: int) -> int:
            nonlocal elapsed_fraction
            elapsed_fraction = elapsed_ticks / ramp_ticks
            self.progress = min(1.0, elapsed_fraction)
            target[self._indices] = start + (rest - start) * (1 - cos(pi * self.progress)) / 2
            context.rig.set_reference(target.tolist())
            return elapsed_ticks + max(1, ramp_ticks // RAMP_STEP_COUNT)

        tick_count = round((1 + MAX_SETTLING_FRACTION) * ramp_ticks)
        for resume_tick in context.stream_excitation(source, tick_count, handle_poll):
            yield resume_tick
            has_settled = elapsed_fraction > 1 + MIN_SETTLING_FRACTION
            if self._is_coasting() or (has_settled and self._is_near_rest(REST_TOLERANCE_FRACTION)):
                return

    def _get_rest_position(self) -> Floats:
        assert self._window.first_row is not None
        return self._window.first_row[self._columns]

    def _is_near_rest(self, range_fraction: float) -> bool:
        limits = self._context.limits
        ranges = np.subtract(limits.state_high, limits.state_low)[self._indices]
        distances = np.abs(self._window.rows[:, self._columns].mean(axis=0) - self._get_rest_position())
        return bool((distances <= range_fraction * ranges).all())

    def _is_coasting(self) -> bool:
        """Return whether every control has stayed at its safe value, as a saturated heater does."""
        limits = self._context.limits
        controls = self._window.rows[:, self._layout.measurement_count :][:, : len(limits.safe)]
        ranges = np.nan_to_num(np.subtract(limits.control_high, limits.control_low), posinf=0.0)
        return bool((np.abs(controls - limits.safe) <= COASTING_FRACTION * ranges).all())
