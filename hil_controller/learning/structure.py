"""The evidence for the choice between state feedback and an observer.

The rule: state feedback needs the listed states to be complete. The weak-form model assumes that, and the state-space
model tests it. The test is skipped where the weak-form model settles the question, because it takes most of the time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

import numpy as np

from hil_controller.control.problem import ClockCorrection, LearningProblem, PolicyRejectedError
from hil_controller.identification.cross_validation import BLOCK_COUNT
from hil_controller.learning.analysis import linearize_policy
from hil_controller.signals.time_series import Recording
from hil_controller.synthesis.closed_loop import LinearController
from hil_controller.synthesis.hidden_modes import (
    compute_hidden_mode_gain,
    compute_unmodelled_power,
    find_min_mode_frequency,
)
from hil_controller.synthesis.operating_points import OperatingPointSet
from hil_controller.synthesis.policy_builder import CandidatePolicy
from hil_controller.synthesis.sampled_data import apply_clock_correction
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_controller.verification.loop_checks import has_resonance_risk
from hil_controller.verification.robustness import LoopAnalysis, analyze_loop

FEW_SENSORS = 3  # up to this count, unmeasured states are likely and a state-space model is quick to identify
MAX_STATE_SPACE_SENSORS = 6  # the order search would take minutes with more
# Validation NRMSE up to which the weak-form model shows that the listed states are complete. Fully measured plants give
# about 0.01, and unmeasured lags or modes 0.05 to 0.15. With many sensors, noise and clock errors alone reach 0.07.
MAX_COMPLETE_NRMSE_FEW_SENSORS, MAX_COMPLETE_NRMSE = 0.03, 0.10
MAX_UNMODELLED_POWER = 0.01  # of a control's variance; steps have about 0.1, and a slow multisine has none
MIN_ERROR_RATIO = 4.0  # of the linear model's validation error to the weak form's, on a nonlinear plant
# The peak under a Riccati gain is 1, apart from sampling and hidden dynamics.
MAX_UNAFFECTED_SENSITIVITY = 1.2
MIN_DEAD_TIME_TICKS = 1.5  # beyond the declared latencies; less is within a logger's sampling phase


@dataclass
class Attempt:
    """The outputs of the stages of one controller structure, as far as they got before any rejection."""

    point_set: OperatingPointSet | None = None  # the weak-form model
    plant: UncertainPlant | None = None  # the state-space model
    candidate: CandidatePolicy | None = None
    pid: dict[str, dict[str, str | float]] = field(default_factory=dict)
    loop: LoopAnalysis | None = None  # of the candidate on `plant`
    diagnostics: dict[str, float] = field(default_factory=dict)
    rejection: PolicyRejectedError | None = None

    def run_stages(self, stages: Callable[[Attempt], None]) -> Attempt:
        """Let `stages` fill in this attempt unless it is already rejected, and record a rejection."""
        try:
            if not self.rejection:
                stages(self)
        except PolicyRejectedError as error:
            self.rejection = error
        return self

    @property
    def validation_nrmse(self) -> float:
        """The weak-form model's largest validation error; inf without that model."""
        return float(self.point_set.identification.validation_nrmse.max()) if self.point_set else inf


def is_weak_form_conclusive(
    problem: LearningProblem, recordings: Sequence[Recording], try_state_feedback: Callable[[], Attempt]
) -> bool:
    """Return whether the verdict on state feedback stands, so that no state-space model is needed."""
    has_few_sensors = problem.layout.measurement_count <= FEW_SENSORS
    if has_few_sensors and not has_weights_on_whole_state(problem):
        return False  # the tuning, or the check of the derived rates, needs that model's error bound
    attempt = try_state_feedback()
    # Weights declare the listed states complete, and a search over orders and offsets can fit a defect of the log.
    if attempt.rejection and (
        not attempt.rejection.needs_more_data
        or (problem.Q and not (has_few_sensors and has_known_clocks(recordings)))
    ):
        return True
    if problem.Q and attempt.point_set and attempt.point_set.model.input_nonlinearities.by_control:
        return True  # the validation error comes from the actuator curve, which extra states would imitate
    if attempt.validation_nrmse > (MAX_COMPLETE_NRMSE_FEW_SENSORS if has_few_sensors else MAX_COMPLETE_NRMSE):
        return False
    if attempt.rejection or not (attempt.point_set and attempt.candidate):
        return True
    if compute_unmodelled_power(attempt.point_set, recordings) > MAX_UNMODELLED_POWER:
        return False
    if not has_few_sensors:
        return True
    controller = LinearController.from_policy(attempt.candidate.policy)
    return (
        compute_hidden_mode_gain(
            attempt.point_set, controller, find_min_mode_frequency(attempt.point_set, recordings)
        )
        <= 1
    )


def is_plant_nonlinear(plant: UncertainPlant, try_state_feedback: Callable[[], Attempt]) -> bool:
    """Return whether the linear model has a large error beyond the noise, and state feedback an accurate model."""
    identification, validation = plant.identification, plant.identification.validation
    output_rms = validation.measured.std(axis=0)
    noise_fractions = identification.noise_rms / output_rms
    linear_error = np.sqrt(np.max((1 - identification.fit) ** 2 - noise_fractions**2, initial=0.0))
    if linear_error <= MAX_COMPLETE_NRMSE:
        return False
    blocks = np.array_split((validation.measured - validation.simulated) / output_rms, BLOCK_COUNT)
    block_errors = [np.sqrt(np.mean(block**2, axis=0)).max() for block in blocks]
    if np.median(block_errors) < linear_error / MIN_ERROR_RATIO:
        return False  # a mode that rings from the initial state, which the weak form discards as outliers
    attempt = try_state_feedback()
    return not attempt.rejection and attempt.validation_nrmse <= min(
        MAX_COMPLETE_NRMSE, float(linear_error) / MIN_ERROR_RATIO
    )


def align_sensors(
    problem: LearningProblem, recordings: Sequence[Recording], attempt: Attempt
) -> list[Recording]:
    """Remove the clock errors between the sensors that the weak form has found. The first sensor keeps its times."""
    assert attempt.point_set
    names, aligned = problem.layout.measurement_names, []
    for recording, corrections in zip(recordings, attempt.point_set.identification.clock_corrections):
        first, series = corrections[names[0]], dict(recording.series)
        for name in names[1:]:
            own = corrections[name]
            relative = ClockCorrection(own.offset - first.offset, own.drift_ppm - first.drift_ppm)
            series[name] = apply_clock_correction(series[name], relative)
        aligned.append(Recording(series, recording.is_synchronized))
    return aligned


def confirms_given_weights(plant: UncertainPlant, try_state_feedback: Callable[[], Attempt]) -> bool:
    """Return whether the bench weights the whole state, and the state-space model gives no reason to doubt that."""
    if not has_weights_on_whole_state(plant.problem):
        return False
    attempt = try_state_feedback()
    if attempt.rejection or not attempt.candidate:
        return not has_hidden_dynamics(plant)
    loop = analyze_loop(plant, linearize_policy(attempt.candidate.policy))
    is_degraded = not loop.loops.is_stable[0] or loop.peak_sensitivity > MAX_UNAFFECTED_SENSITIVITY
    return not ((is_degraded and has_hidden_dynamics(plant)) or has_resonance_risk(plant, loop))


def has_weights_on_whole_state(problem: LearningProblem) -> bool:
    """Return whether the bench gives Q and measures every listed state, which asks for the Riccati gain itself."""
    return bool(problem.Q) and not problem.layout.derived_indices


def has_hidden_dynamics(plant: UncertainPlant) -> bool:
    """Return whether the model has unlisted states, or an undeclared dead time that is not a clock offset."""
    model, layout = plant.model, plant.problem.layout
    declared_s = sum(max(each.latency for each in group) for group in (layout.measurements, layout.controls))
    dead_time = model.input_delays.max() + model.output_delays.max() - declared_s * plant.problem.rate
    return model.order > layout.state_count or bool(
        dead_time > MIN_DEAD_TIME_TICKS and not plant.identification.is_delay_ambiguous
    )


def has_certain_hidden_dynamics(plant: UncertainPlant, recordings: Sequence[Recording]) -> bool:
    """Return whether the hidden dynamics are no artifact of clock offsets, or of a model that lacks a listed state."""
    is_complete = plant.model.order >= plant.problem.layout.state_count
    return is_complete and has_known_clocks(recordings) and has_hidden_dynamics(plant)


def has_known_clocks(recordings: Sequence[Recording]) -> bool:
    """Return whether the channels of each recording are on one time base."""
    return all(each.is_synchronized or has_shared_timestamps([each]) for each in recordings)


def has_shared_timestamps(recordings: Sequence[Recording]) -> bool:
    """Return whether each recording is a log with one time column."""
    return all(
        not recording.is_synchronized and np.array_equal(first.times, second.times)
        for recording in recordings
        for first, second in pairwise(recording.series.values())
    )
