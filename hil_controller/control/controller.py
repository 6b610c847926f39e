"""The control step in Python, and its linear model. The firmware's hil_control.c implements the same step."""

from collections.abc import Sequence
from math import isfinite, nan

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.estimator import EstimatorStateSpace, RateEstimator
from hil_controller.control.law import LawEvaluator, LawFunction, NonFiniteOutputError, compile_law
from hil_controller.control.output_feedback import OutputFeedbackStages, compile_output_feedback
from hil_controller.control.reference import ReferenceGenerator
from hil_controller.control.safety import SafetyMonitor
from hil_controller.control.signal_layout import list_feedback_indices
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.controller import ControllerStatus, FaultCause
from hil_drivers.rig import Mode
from hil_drivers.unwrapping import ReadingUnwrapper

_RUNNING, _STOPPED = Mode.RUNNING, Mode.STOPPED  # globals are faster to read than enum members


class PythonController:
    """A Controller in four stages: estimator, reference generator, control law and safety monitor.

    The safety monitor checks the estimate before the other two stages run, so a fallback acts in the same tick.
    If `law` is given, it runs from the first step, and its setpoint is the initial target. A law with output feedback
    extends the reference generator by its reference model, and the estimator by its observer.
    """

    def __init__(self, limits: Limits, fallback_law: ControlLaw, law: ControlLaw | None = None) -> None:
        period_s = 1 / limits.rate_hz
        self._safe_controls = limits.safe
        self._fallback = fallback_law, compile_law(fallback_law)
        self._estimator = RateEstimator(
            limits.derived_from, period_s, fallback_law.filter_s, limits.speed_indices
        )
        self._feedback_indices = list_feedback_indices(limits)
        self._unwrapper = ReadingUnwrapper(limits) if any(limits.wrap) else None
        self._reference_generator = ReferenceGenerator(law or fallback_law, period_s, self._feedback_indices)
        self._law_evaluator = LawEvaluator(limits, *self._fallback)
        self._safety_monitor = SafetyMonitor(limits, on_fallback=lambda: self._activate_law(*self._fallback))
        self._output_feedback: OutputFeedbackStages | None = None
        self._unknown_speeds = list(limits.speed_indices)  # until their positions have two samples
        self._is_new_law, self._has_left_trajectory = True, False
        self.mode = Mode.RUNNING  # a copy of the monitor's, which is faster to read than a property
        self.reference = self._reference_generator.reference
        self._safety_monitor.set_soft_limits(fallback_law.soft_low, fallback_law.soft_high)
        self._safety_monitor.set_fault_thresholds(fallback_law.fault_thresholds)
        self._safety_monitor.bias = fallback_law.bias
        if law:
            self.load_law(law)

    @property
    def is_pulsing(self) -> bool:
        detector = self._safety_monitor.fault_detector
        return detector is not None and detector.is_pulsing

    def get_status(self) -> ControllerStatus:
        monitor = self._safety_monitor
        return ControllerStatus(monitor.mode, self._law_evaluator.law.version, monitor.cause)

    def load_law(self, law: ControlLaw) -> None:
        if self.mode is _STOPPED:
            return
        self._safety_monitor.resume()
        self._safety_monitor.set_soft_limits(law.soft_low, law.soft_high)
        self._safety_monitor.set_fault_thresholds(law.fault_thresholds)
        if law.output_feedback:
            stages = compile_output_feedback(law, self._feedback_indices, self._reference_generator.target)
            self._activate_law(law, stages.evaluate, stages)
            return
        function = compile_law(law)
        if law.version == 0:
            self._fallback = law, function
        self._activate_law(law, function)

    def set_reference(self, target: Sequence[float]) -> None:
        detector = self._safety_monitor.fault_detector
        if detector and list(target) != self._reference_generator.target:
            detector.handle_target_change()
        if self._reference_generator.feedforward is not None:  # the law restarts, with a bumpless transfer
            self._reference_generator.end_trajectory()
            self._is_new_law = self._has_left_trajectory = True
        self._reference_generator.set_target(target)

    def predict_state(self, measurements: Sequence[float]) -> list[float]:
        """Return the state estimate of a step on `measurements`, without taking that step."""
        if self._unwrapper is not None:
            measurements = self._unwrapper.unwrap_readings(measurements)
        return self._estimator.predict_state(measurements)

    def stop(self, cause: FaultCause | None = None) -> list[float]:
        self._safety_monitor.stop(cause)
        self.mode = _STOPPED
        return list(self._safe_controls)

    def step(
        self,
        measurements: Sequence[float],
        excitation: Sequence[float],
        elapsed_ticks: int = 1,
        trajectory_row: Sequence[float] | None = None,
    ) -> list[float]:
        monitor, generator, evaluator = self._safety_monitor, self._reference_generator, self._law_evaluator
        if self.mode is _STOPPED:
            if trajectory_row is not None:  # the last tick of a run records its reference
                self.reference[:] = trajectory_row[: len(self.reference)]
            return list(self._safe_controls)
        if monitor.stop_ramp_ticks:
            return self._apply_override(monitor.advance_stop_ramp())
        if self._unwrapper is not None:
            measurements = self._unwrapper.unwrap_readings(measurements)
        state = self._estimator.estimate_state(measurements, elapsed_ticks)
        if self._unknown_speeds:
            self._unknown_speeds = [i for i in self._unknown_speeds if not isfinite(state[i])]
            if self._unknown_speeds:
                if not isfinite(sum(measurements)):  # only their staleness is checked
                    monitor.check_inputs(measurements, [nan] * len(state))
                return self._apply_override(self._safe_controls)
        detector = monitor.fault_detector
        if detector is not None:
            if elapsed_ticks != 1 or not isfinite(sum(measurements)):
                detector.handle_gap()
            elif not self._is_new_law and (  # that tick is a board's longest
                cause := detector.detect_fault(
                    state,
                    generator.target,
                    evaluator.output,
                    excitation if monitor.mode is _RUNNING else None,
                )
            ):
                return self._apply_override(monitor.start_stop_ramp(cause, evaluator.output))
        if not monitor.check_inputs(measurements, state, evaluator.output):
            return self._apply_override(monitor.stop_controls)
        if self._is_new_law:
            self._start_law(state)
        if generator.feedforward is not None or (trajectory_row is not None and evaluator.law.version):
            controls = self._follow_trajectory(state, trajectory_row, elapsed_ticks)
        else:
            if generator.is_ramping:
                generator.advance()
            controls = evaluator.function(state, self.reference)
        try:
            evaluator.compute_output(
                controls, state, self.reference, excitation if monitor.mode is _RUNNING else None
            )
        except NonFiniteOutputError as error:
            return self.stop(("output", error.control_index))
        if self._output_feedback is not None:
            self._output_feedback.update_observer(controls)
        if detector is not None and detector.is_pulsing:
            detector.apply_pulses(controls)
        return controls

    def _apply_override(self, controls: Sequence[float]) -> list[float]:
        """Return the safety monitor's controls, and take its mode."""
        self.mode = self._safety_monitor.mode
        return list(controls)

    def _follow_trajectory(
        self, state: Sequence[float], row: Sequence[float] | None, elapsed_ticks: int
    ) -> list[float]:
        """Run the reference generator and the law on a trajectory, and return the unsaturated controls."""
        generator, evaluator = self._reference_generator, self._law_evaluator
        is_first_row = generator.feedforward is None
        if row is None:
            generator.brake_reference()
        else:
            generator.follow_row(row, elapsed_ticks == 1)
        feedforward = generator.feedforward
        assert feedforward is not None
        if self._output_feedback is not None:
            last_controls = evaluator.output if is_first_row else None
            return self._output_feedback.track(state, self.reference, feedforward, last_controls)
        if is_first_row and not evaluator.is_starting:
            evaluator.absorb_feedforward(feedforward)
        controls = evaluator.function(state, self.reference)
        return [u + (f - bias) for u, f, bias in zip(controls, feedforward, evaluator.law.bias)]

    def _start_law(self, state: Sequence[float]) -> None:
        """Initialize the stages in the first step after a law change."""
        evaluator, self._is_new_law = self._law_evaluator, False
        if not evaluator.was_learned:
            self._reference_generator.initialize_reference(state)
        if self._output_feedback:
            self._output_feedback.start(
                state,
                evaluator.was_learned and not self._has_left_trajectory,
                evaluator.list_unexcited_output() if evaluator.has_output else None,
            )
        self._has_left_trajectory = False
        evaluator.start_law(self.reference)

    def _activate_law(
        self, law: ControlLaw, function: LawFunction, output_feedback: OutputFeedbackStages | None = None
    ) -> None:
        self._output_feedback, self.mode = output_feedback, self._safety_monitor.mode
        if not law.version and self._reference_generator.feedforward is not None:
            self._reference_generator.end_trajectory()
        self._safety_monitor.bias = law.bias
        self._estimator.load_law(law)
        self._reference_generator.load_law(law)
        self._law_evaluator.load_law(law, function)
        self._is_new_law = True


def build_controller_state_space(
    estimator: EstimatorStateSpace, K: Floats, integrated: Floats, period_s: float
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return A, B, C and D of the control step from y to u, for a linear law at r = 0 without saturation.

        u[k] = -K (x_hat[k], q[k]);  q[k+1] = q[k] + T S x_hat[k]

    The states are those of the estimator, followed by the integrals q.

    Parameters
    ----------
    estimator : Gives x_hat.
    K : The gain on the errors and then on their integrals.
    integrated : S, with one row per integrator that selects its error.
    period_s : T.
    """
    estimator_order, integrator_count = len(estimator.A), len(integrated)
    order = estimator_order + integrator_count

    def join_columns(on_z: Floats, on_y: Floats) -> Floats:
        return np.hstack([on_z, np.zeros((len(on_z), integrator_count)), on_y])

    estimate = join_columns(estimator.C, estimator.D)  # every row is a function of (z, q, y)
    integrals = np.eye(integrator_count, estimate.shape[1], estimator_order)
    output = -K @ np.vstack([estimate, integrals])
    estimator_update = join_columns(estimator.A, estimator.B_y)
    if estimator.B_u is not None:
        estimator_update += estimator.B_u @ output
    update = np.vstack([estimator_update, integrals + period_s * integrated @ estimate])
    return update[:, :order], update[:, order:], output[:, :order], output[:, order:]
