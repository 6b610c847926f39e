"""The steps between an accepted policy and the operate phase: the rig check, the trial, and the holding law."""

from typing import Protocol, runtime_checkable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from hil_controller.common.arrays import Floats
from hil_controller.control.law import BUMPLESS_DECAY
from hil_controller.control.signal_layout import Control, SignalLayout, State
from hil_controller.experiment.context import RigContext, RigCoroutine
from hil_controller.experiment.loop_model import SampleWindow, load_law_and_wait, remove_reference_bounds
from hil_controller.experiment.rig_check import RigCheck
from hil_controller.experiment.trial import MAX_PERIOD_TICKS, PolicyTrial, TrialResult
from hil_controller.messages import DeploymentPlan
from hil_drivers.control_law import ControlLaw

SETTLING_RADIANS = 10.0  # of the policy's crossover, between the exploration and the swap
MIN_OFFSET_FRACTION = 0.02  # of a bumpless offset; the remainder's impulse is that of half a tick
OFFSET_UPDATE_TICKS = 3  # in which the offset decays by 12%


class DeploymentConfig(Struct, frozen=True, kw_only=True):
    states: tuple[State, ...]
    controls: tuple[Control, ...]
    runs_trial: bool
    has_start_controller: bool  # a PID or an initial gain, which then stays the fallback law
    must_beat_start: bool  # false if the bench prescribes the policy's weights or bandwidth
    is_simulation: bool
    plan: DeploymentPlan | None = None  # of a saved policy


@runtime_checkable
class SupportsRestart(Protocol):
    def restart(self, fallback_law: ControlLaw) -> None:
        """Return the plant, its channels and the controller to their state at arming."""


class PolicyDeployer:
    """Tests a law on the rig, and leaves the rig ready to operate under it, or under the start controller.

    `window` holds the latest samples; the caller keeps it up to date.
    """

    def __init__(
        self, config: DeploymentConfig, context: RigContext, window: SampleWindow, disturbance_count: int
    ) -> None:
        self._config, self._context, self._window = config, context, window
        self._layout = SignalLayout(config.states, config.controls)
        self._input_count = len(config.controls) + disturbance_count
        self._trial: PolicyTrial | None = None

    @property
    def progress(self) -> float:
        return self._trial.progress if self._trial else 0.0

    def test_saved_law(
        self, law: ControlLaw, plan: DeploymentPlan, start_law: ControlLaw
    ) -> RigCoroutine[TrialResult]:
        """Check the rig under `start_law`, and then run the trial. Raises RigError if the rig does not match.

        A simulation then restarts, so that its operate phase begins at the bench's initial state.
        """
        context, start_tick = self._context, self._context.tick
        yield from self._set_initial_reference(start_law)
        check = RigCheck(context, plan, self._layout, self._input_count)
        failure = yield from check.check_rig(self._window.rows[-1])
        result = TrialResult(failure) if failure else (yield from self._run_trial(law, plan, start_law))
        self._emit_result(law, result, start_tick, check.gain_ratios)
        if result.failure:
            return result
        if self._config.is_simulation and isinstance(context.rig, SupportsRestart):
            context.rig.restart(start_law)
            context.emit_event(
                "reset", "the simulation returned to its initial state", first=context.sample_count
            )
            self.load_hold_law(plan)
        else:
            yield from self._install_hold_law(plan)
        return result

    def test_learned_law(
        self, law: ControlLaw, plan: DeploymentPlan, start_law: ControlLaw
    ) -> RigCoroutine[TrialResult]:
        """Let the rig settle, and run the trial. The exploration has already shown the rig's sign and gain."""
        context, start_tick = self._context, self._context.tick
        yield from context.wait_ticks(min(round(SETTLING_RADIANS / plan.test_frequency), MAX_PERIOD_TICKS))
        if np.any(start_law.integral_gain):  # a revert clears the integrators, which hold the load
            controls = self._window.rows[:, self._layout.measurement_count :][:, : self._layout.control_count]
            start_law = replace(start_law, bias=tuple(controls.mean(axis=0).tolist()))
        result = yield from self._run_trial(law, plan, start_law)
        self._emit_result(law, result, start_tick, {})
        if not result.failure:
            yield from self._install_hold_law(plan)
        return result

    def load_hold_law(self, plan: DeploymentPlan) -> None:
        """Make the holding law the fallback law, unless the bench has a start controller."""
        if plan.hold_law and not self._config.has_start_controller:
            self._context.rig.load_law(plan.hold_law)

    def _install_hold_law(self, plan: DeploymentPlan) -> RigCoroutine[None]:
        if plan.hold_law and not self._config.has_start_controller:
            yield from load_law_and_wait(self._context, plan.hold_law)

    def _set_initial_reference(self, start_law: ControlLaw) -> RigCoroutine[None]:
        """Keep a start controller from driving to the setpoints before the rig's sign is known."""
        context, states = self._context, self._config.states
        context.rig.load_law(replace(remove_reference_bounds(start_law, states), slew=(0.0,) * len(states)))
        while not len(self._window.rows):
            yield context.tick + 1
        context.rig.set_reference(self._get_present_reference(start_law).tolist())
        context.rig.load_law(start_law)

    def _get_present_reference(self, law: ControlLaw) -> Floats:
        """Return the setpoints of `law`, with the latest reading for each regulated state."""
        reference, layout = np.array(law.setpoint), self._layout
        for i, reading in zip(layout.feedback_indices, self._window.rows[-1]):
            reference[i] = reading if layout.states[i].is_regulated else reference[i]
        return reference

    def _run_trial(
        self, law: ControlLaw, plan: DeploymentPlan, start_law: ControlLaw
    ) -> RigCoroutine[TrialResult]:
        """Run the trial, and revert to `start_law` if it fails."""
        self._trial = PolicyTrial(self._context, plan, self._layout, self._input_count)
        result = yield from self._trial.run_trial(
            law, start_law, self._get_present_reference(law), must_beat_start=self._config.must_beat_start
        )
        if result.failure:
            yield from load_law_and_wait(self._context, start_law)
            if not np.any(start_law.gain):
                yield from self._cancel_bumpless_offset(start_law)
        return result

    def _cancel_bumpless_offset(self, open_loop_law: ControlLaw) -> RigCoroutine[None]:
        """Subtract the decaying remainder of a failed policy's output, which would accelerate a rig in open loop."""
        context, sample_count = self._context, self._context.sample_count
        while context.sample_count == sample_count:
            yield context.tick + 1
        controls = self._window.rows[-1, self._layout.measurement_count :][: self._layout.control_count]
        offsets, start_tick = controls - open_loop_law.bias, context.tick
        while (fraction := BUMPLESS_DECAY ** (context.tick - start_tick + 1)) > MIN_OFFSET_FRACTION:
            context.rig.set_external_command((-fraction * offsets).tolist())
            yield context.tick + OFFSET_UPDATE_TICKS
        context.rig.set_external_command([0.0] * len(offsets))

    def _emit_result(
        self, law: ControlLaw, result: TrialResult, start_tick: int, gain_ratios: dict[str, dict[str, float]]
    ) -> None:
        context = self._context
        reason = result.failure and f"policy {law.version} failed its trial on the rig: {result.failure}"
        context.emit_event(
            "trial",
            reason or f"policy {law.version} passed its trial on the rig",
            version=law.version,
            passed=not reason,
            reason=reason,
            duration=(context.tick - start_tick) / context.limits.rate_hz,
            gain_ratio=gain_ratios,
            predicted=result.predicted,
            measured=result.measured,
            start=result.start,
        )
