"""The learning pipeline: identify a model, synthesize a policy, verify it.

There are two controller structures, and each runs through the three stages once:

    state feedback      weak-form model of the listed states -> game's gain and nonlinear terms -> model and loop checks
    output feedback     state-space model of any order       -> observer and game's gain        -> robustness check

This is the only module that combines the stages, so every search over structures and candidates is here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import inf

import numpy as np
from msgspec import structs

from hil_controller.control.policy import Policy, PolicyModel, VerificationResult
from hil_controller.control.problem import (
    MORE_EXCITATION_HINT,
    LearningProblem,
    PolicyRejectedError,
    UninformativeDataError,
)
from hil_controller.identification import IdentificationResult, identify
from hil_controller.identification.state_space import identify_state_space
from hil_controller.learning.analysis import (
    analyze_policy,
    build_model_plots,
    convert_operating_point,
    convert_to_policy_model,
    linearize_policy,
    select_controls,
    summarize_operating_point,
    summarize_state_space,
)
from hil_controller.learning.methods import LearningMethod, create_learning_method
from hil_controller.learning.result import LearningResult
from hil_controller.learning.speed_loops import SpeedLoopReduction
from hil_controller.learning.structure import (
    MAX_STATE_SPACE_SENSORS,
    Attempt,
    align_sensors,
    confirms_given_weights,
    has_certain_hidden_dynamics,
    has_hidden_dynamics,
    has_known_clocks,
    has_weights_on_whole_state,
    is_plant_nonlinear,
    is_weak_form_conclusive,
)
from hil_controller.learning.tracking import add_tracking, identify_along_trajectory
from hil_controller.learning.update import (
    check_batch_motion,
    should_replace_observer_policy,
    should_replace_policy,
)
from hil_controller.signals.time_series import Recording
from hil_controller.synthesis.closed_loop import LinearController
from hil_controller.synthesis.deployment import add_hold_gains
from hil_controller.synthesis.fault_thresholds import add_fault_thresholds
from hil_controller.synthesis.hidden_modes import find_min_mode_frequency
from hil_controller.synthesis.operating_points import OperatingPointSet
from hil_controller.synthesis.output_feedback import design_output_feedback
from hil_controller.synthesis.pid import design_pid
from hil_controller.synthesis.policy_builder import UNVERIFIED, CandidatePolicy
from hil_controller.synthesis.riccati import (
    QuadraticCost,
    RiccatiSolution,
    find_min_gamma,
    solve_hinf_riccati,
)
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_controller.synthesis.weight_selection import GAMMA_MARGIN, design_linear_controller, select_cost
from hil_controller.synthesis.weight_tuning import tune_cost
from hil_controller.verification.loop_checks import (
    AttenuationError,
    check_hidden_modes,
    check_loop,
)
from hil_controller.verification.model_checks import (
    check_board_capacity,
    check_gain_uncertainty,
    check_model,
    check_riccati_agreement,
    check_state_space_fit,
    check_term_count,
    compute_nonlinear_control_rms,
)
from hil_controller.verification.nonlinear_checks import check_region, compute_cost_saving
from hil_controller.verification.robustness import analyze_loop, check_robustness
from hil_drivers.errors import InputError
from hil_drivers.user_code import load_function

GOAL_TOLERANCE = 1.02  # factor by which a design goal may be exceeded before that is reported
# Fraction of the linear policy's cost; a smaller saving does not justify nonlinear terms.
MIN_COST_SAVING = 0.01
# Multiples of the minimum gamma that are tried for a rejection's hint; dense near 1, where the gain changes fastest.
GAMMA_FACTORS = (1.02, 1.05, 1.1, 1.2, 1.35, 1.5, 2.0, 3.0, 5.0, 10.0)


def learn_policy(
    problem: LearningProblem, recordings: Sequence[Recording], running_policy: Policy | None = None
) -> LearningResult:
    """Learn a policy with `problem.method` and verify it. The result is a deterministic function of the arguments.

    Parameters
    ----------
    problem : The channels, the cost and the learning options.
    recordings : Logs or run segments, each with its own clock errors.
    running_policy : The policy that controls the rig, during batch updates.

    Returns
    -------
    The verdict and the policy, also a rejected one. A problem that no data could solve raises InputError.
    """
    method = create_learning_method(problem.method)
    reduction = SpeedLoopReduction(problem)
    _validate_problem(problem, method, is_speed_loop=bool(reduction.position_indices))
    method.validate_problem(problem)
    problem, recordings = reduction.reduce_problem(), reduction.reduce_recordings(recordings)
    running_policy = reduction.reduce_running_policy(running_policy)
    if (
        problem.design.structure == "pid"
        or reduction.position_indices
        or (running_policy and running_policy.output_feedback)
    ):
        attempt = Attempt().run_stages(
            partial(_identify_plant, problem, recordings, is_update=running_policy is not None)
        )
        attempt.run_stages(partial(_run_output_feedback_stages, running_policy))
    else:
        attempt = _select_structure(problem, recordings, running_policy, method)
    result = _build_result(problem, recordings, running_policy, method, attempt)
    return reduction.expand_result(add_tracking(result, problem, recordings, attempt))


def identify_model(
    problem: LearningProblem, recordings: Sequence[Recording]
) -> tuple[LearningResult, PolicyModel | None]:
    """Identify and validate a state-space model, and design nothing. `accepted` says whether the model is valid."""
    problem.check_size()
    try:
        identification = identify_state_space(problem, recordings)
    except PolicyRejectedError as error:
        return LearningResult(accepted=False, reason=str(error), needs_more_data=error.needs_more_data), None
    rejection = Attempt().run_stages(lambda _: check_state_space_fit(identification)).rejection
    model = select_controls(identification.model, len(problem.controls))
    result = LearningResult(
        accepted=rejection is None,
        reason=str(rejection) if rejection else None,
        clock_corrections=identification.clock_corrections[-1],
        model=summarize_state_space(problem, identification),
        plots=build_model_plots(problem, model, _compute_duration(recordings), identification),
    )
    return result, convert_to_policy_model(model)


def _validate_problem(problem: LearningProblem, method: LearningMethod, *, is_speed_loop: bool) -> None:
    problem.check_size()
    if is_speed_loop and (problem.basis or not method.supports_output_feedback):
        raise InputError(
            "learning: a setpoint on the rate of a position that turns without end needs the default "
            "`learning.method` and no `learning.basis`"
        )
    if problem.design.structure == "pid" and (problem.basis or not method.supports_output_feedback):
        raise InputError(
            'design.structure: "pid" needs the default `learning.method` and no `learning.basis`'
        )
    integrated_names = [state.name for state in problem.states if state.integral]
    if len(integrated_names) > len(problem.controls):
        raise InputError(
            f"states: {', '.join(integrated_names)} have `integral = true`, but {len(problem.controls)} control(s) can "
            "remove the steady-state error of only that many states; use fewer integrators"
        )
    if problem.basis:
        if any(state.integral or state.setpoint_range for state in problem.states):
            raise InputError(
                "learning.basis: a policy with integrators or a setpoint range is linear in the error; remove "
                "`learning.basis`, or remove the integrators and the range"
            )
        load_function(problem.basis)


def _select_structure(
    problem: LearningProblem,
    recordings: Sequence[Recording],
    running_policy: Policy | None,
    method: LearningMethod,
) -> Attempt:
    """Return state feedback if the data show that the listed states are complete, else the first robust structure."""
    identify_weak_form = cache(lambda: identify(problem, recordings))
    stages = partial(
        _run_state_feedback_stages, problem, recordings, running_policy, method, identify_weak_form
    )
    try_state_feedback = cache(lambda: Attempt().run_stages(stages))
    if (
        running_policy  # a batch update keeps the structure
        or problem.basis
        or not method.supports_output_feedback
        or problem.layout.measurement_count > MAX_STATE_SPACE_SENSORS
        or is_weak_form_conclusive(problem, recordings, try_state_feedback)
    ):
        return try_state_feedback()
    if has_weights_on_whole_state(problem) and not (
        has_known_clocks(recordings) or try_state_feedback().rejection
    ):
        # The order search can miss the offsets between slow sensors, and then imitates them with extra states.
        aligned_recordings = align_sensors(problem, recordings, try_state_feedback())
        aligned = Attempt().run_stages(partial(_identify_plant, problem, aligned_recordings))
        if (
            aligned.plant
            and not aligned.rejection
            and confirms_given_weights(aligned.plant, try_state_feedback)
        ):
            return try_state_feedback()
    identified = Attempt().run_stages(partial(_identify_plant, problem, recordings))
    if isinstance(identified.rejection, UninformativeDataError):
        # The weak form would fit one of the other plants too, unless the bench declares its states complete.
        return try_state_feedback() if has_weights_on_whole_state(problem) else identified
    plant = None if identified.rejection else identified.plant
    if plant is None or is_plant_nonlinear(plant, try_state_feedback):
        # Nothing bounds the error by frequency, so automatic weights tolerate any mode that the weak form allows.
        attempt = (
            try_state_feedback()
            if problem.Q
            else Attempt().run_stages(partial(stages, avoids_hidden_modes=True))
        )
        # The weak-form messages can advise clock synchronization, which cannot help channels on one time base.
        if not attempt.rejection or (plant is None and not has_known_clocks(recordings)):
            return attempt
        return identified.run_stages(partial(_run_output_feedback_stages, None))
    if confirms_given_weights(plant, try_state_feedback):
        return try_state_feedback()

    # Weights on derived rates ask for state feedback on them.
    prefers_observer = not problem.Q if problem.layout.derived_indices else has_hidden_dynamics(plant)
    try_observer = cache(lambda: identified.run_stages(partial(_run_output_feedback_stages, None)))
    if prefers_observer and not try_observer().rejection:
        return try_observer()
    with suppress(InputError):  # the weak form needs more samples than the state-space model
        if problem.Q or problem.R:
            state_feedback = replace(try_state_feedback(), plant=plant)
        else:
            state_feedback = Attempt(plant=plant).run_stages(stages)
        if not (state_feedback.run_stages(_verify_robustness) if problem.gate else state_feedback).rejection:
            return state_feedback
        # The bench weights the listed states and no other is found, so a linear model cannot overrule their own model.
        if problem.Q and not has_certain_hidden_dynamics(plant, recordings):
            if try_state_feedback().rejection:
                return try_state_feedback()
            loop = state_feedback.loop
            is_complete = has_weights_on_whole_state(problem) and not has_hidden_dynamics(plant)
            if loop and (is_complete or not loop.loops.is_stable[0]) and not has_known_clocks(recordings):
                return state_feedback  # the two models contradict each other, and clock offsets can mislead either
    return try_observer()


def _identify_plant(
    problem: LearningProblem, recordings: Sequence[Recording], attempt: Attempt, *, is_update: bool = False
) -> None:
    if any(state.trajectory for state in problem.states):
        identification = identify_along_trajectory(problem, recordings)
    else:
        identification = identify_state_space(problem, recordings)
    attempt.plant = UncertainPlant.from_identification(problem, identification)
    check_state_space_fit(attempt.plant.identification, is_update=is_update)


def _run_output_feedback_stages(running_policy: Policy | None, attempt: Attempt) -> None:
    """Design an observer-based policy or a PID for the state-space model, and verify it."""
    plant = attempt.plant
    assert plant
    problem = plant.problem
    if problem.design.structure == "pid":
        attempt.candidate, attempt.pid = design_pid(plant)
    else:
        attempt.candidate = design_output_feedback(plant)
    check_board_capacity(problem, attempt.candidate.policy)
    if not problem.gate:
        return
    if running_policy:
        check_batch_motion(
            plant.identification.validation.measured, problem.layout.measured_indices, running_policy
        )
    _verify_robustness(attempt)


def _verify_robustness(attempt: Attempt) -> None:
    """Check the candidate on the state-space model, and record by how much it exceeds a design goal."""
    plant, candidate = attempt.plant, attempt.candidate
    assert plant and candidate
    loop = attempt.loop = analyze_loop(plant, linearize_policy(candidate.policy))
    attempt.diagnostics = attempt.diagnostics | {
        "control_noise": loop.control_noise,
        "worst_peak_sensitivity": loop.worst_peak_sensitivity,
    }
    check_robustness(plant, loop)
    goals = plant.problem.design
    ratios = {
        "sensitivity_goal_ratio": loop.peak_sensitivity / goals.max_sensitivity,
        "noise_goal_ratio": loop.control_noise / goals.max_control_noise,
    }
    if not plant.problem.Q:
        attempt.diagnostics |= {name: ratio for name, ratio in ratios.items() if ratio > GOAL_TOLERANCE}


def _run_state_feedback_stages(
    problem: LearningProblem,
    recordings: Sequence[Recording],
    running_policy: Policy | None,
    method: LearningMethod,
    identify_weak_form: Callable[[], IdentificationResult],
    attempt: Attempt,
    *,
    avoids_hidden_modes: bool = False,
) -> None:
    """Identify the listed states' dynamics in weak form, and design state feedback for them.

    If `attempt` has a state-space model, the weights are tuned within its error bound.
    """
    attempt.candidate = method.synthesize_without_model(problem, recordings)
    if attempt.candidate and not problem.gate:
        return

    # Identification.
    identification = identify_weak_form()
    point_set = OperatingPointSet.from_identification(problem, recordings, identification, running_policy)
    attempt.point_set = point_set

    # Synthesis.
    min_mode_frequency = find_min_mode_frequency(point_set, recordings) if avoids_hidden_modes else inf
    tuned_cost = tune_cost(point_set, attempt.plant) if attempt.plant else None
    cost = select_cost(point_set, running_policy, tuned_cost, min_mode_frequency)
    riccati = solve_hinf_riccati(point_set.design_model, cost)
    if attempt.candidate is None:
        attempt.candidate = _select_candidate(
            point_set, method.synthesize_candidates(point_set, recordings, cost, riccati)
        )
    if attempt.candidate and not problem.gate:
        return

    # Verification. The model is checked first, because a bad model also explains a missing solution.
    if running_policy:
        check_batch_motion(identification.states, range(len(problem.states)), running_policy)
    attempt.diagnostics |= check_model(point_set)
    if riccati is None or attempt.candidate is None:
        raise _create_no_solution_error(point_set, cost)
    _verify_candidate(point_set, cost, riccati, method, attempt.candidate, attempt.diagnostics)
    check_hidden_modes(point_set, LinearController.from_policy(attempt.candidate.policy), min_mode_frequency)


def _select_candidate(
    point_set: OperatingPointSet, candidates: Iterator[CandidatePolicy]
) -> CandidatePolicy | None:
    """Return the first stable alternative that fits the board if it saves MIN_COST_SAVING, else the default."""
    default = next(candidates, None)
    if default is None:
        return None
    for alternative in candidates:
        if not point_set.problem.supports_term_count(len(alternative.policy.build_law().powers)):
            continue
        saving = compute_cost_saving(point_set, default.policy, alternative.policy)
        if saving is None:
            continue
        if saving < MIN_COST_SAVING:
            break
        return replace(alternative, diagnostics=alternative.diagnostics | {"nonlinear_saving": saving})
    return default


def _verify_candidate(
    point_set: OperatingPointSet,
    cost: QuadraticCost,
    riccati: RiccatiSolution,
    method: LearningMethod,
    candidate: CandidatePolicy,
    diagnostics: dict[str, float],
) -> None:
    """Run the gate's checks of a policy in order, and add the diagnostics of each one that passes to `diagnostics`."""
    policy = candidate.policy
    check_term_count(point_set, policy)
    try:
        diagnostics |= check_gain_uncertainty(
            point_set, cost, riccati, compute_nonlinear_control_rms(point_set, policy)
        )
        if method.estimates_riccati_gain:
            diagnostics |= check_riccati_agreement(point_set, candidate, riccati)
        diagnostics |= check_loop(point_set, LinearController.from_policy(policy))
    except PolicyRejectedError as error:
        # Beyond GAMMA_MARGIN the gain hardly depends on gamma, so only the attenuation check can change.
        max_factor = inf if isinstance(error, AttenuationError) else GAMMA_MARGIN
        if method.has_riccati_gain and (gamma := _find_passing_gamma(point_set, cost, max_factor)):
            reason = f"{error}. The smallest gamma found to pass on these data is {gamma:.3g}"
            raise PolicyRejectedError(reason, needs_more_data=error.needs_more_data) from error
        raise
    check_region(point_set, policy)


def _find_passing_gamma(point_set: OperatingPointSet, cost: QuadraticCost, max_factor: float) -> float | None:
    """Return the first gamma above `cost.gamma` whose Riccati gain passes, up to `max_factor` times the minimum."""
    min_gamma = find_min_gamma(point_set.design_model, cost) if cost.gamma < inf else inf
    for factor in GAMMA_FACTORS:
        gamma = float(f"{factor * min_gamma:.3g}")  # as the message prints it
        if factor <= max_factor and cost.gamma < gamma < inf:
            relaxed_cost = replace(cost, gamma=gamma)
            if riccati := solve_hinf_riccati(point_set.design_model, relaxed_cost):
                with suppress(PolicyRejectedError):
                    check_loop(point_set, design_linear_controller(point_set, relaxed_cost, riccati.K))
                    check_gain_uncertainty(point_set, relaxed_cost, riccati)
                    return gamma
    return None


def _create_no_solution_error(point_set: OperatingPointSet, cost: QuadraticCost) -> PolicyRejectedError:
    """Attribute a missing Riccati solution to the model or to gamma."""
    min_gamma = find_min_gamma(point_set.design_model, cost)
    if not cost.gamma <= min_gamma * GAMMA_FACTORS[0] < inf:
        control_names = ", ".join(control.name for control in point_set.problem.controls)
        return PolicyRejectedError(
            f"no gain on {control_names} stabilizes the identified model; check the wiring, that Q weights every state "
            f"that drifts, and that each state with an integrator is controllable, or {MORE_EXCITATION_HINT}",
            needs_more_data=True,
        )
    passing_gamma = _find_passing_gamma(point_set, cost, inf)
    hint = f"to {passing_gamma:.3g}, the smallest found to pass" if passing_gamma else "well above that"
    return PolicyRejectedError(
        f"gamma = {cost.gamma:.4g} is too small: the game has no solution below {min_gamma:.4g}; raise `game.gamma` "
        f"{hint}, or omit it"
    )


def _build_result(
    problem: LearningProblem,
    recordings: Sequence[Recording],
    running_policy: Policy | None,
    method: LearningMethod,
    attempt: Attempt,
) -> LearningResult:
    """Give the result and its policy the same verdict: accepted, rejected, or unverified if the gate is disabled."""
    rejection, candidate = attempt.rejection, attempt.candidate
    if rejection:
        verdict = VerificationResult(accepted=False, reason=str(rejection))
    else:
        verdict = VerificationResult(accepted=True) if problem.gate else UNVERIFIED
    result = LearningResult(
        accepted=verdict.accepted,
        reason=verdict.reason,
        is_unverified=verdict is UNVERIFIED,
        needs_more_data=bool(rejection and rejection.needs_more_data),
    )
    if candidate:
        version = running_policy.version + 1 if running_policy else 1
        policy = structs.replace(
            candidate.policy, version=version, verdict=_add_delay_margin(verdict, attempt, candidate.policy)
        )
        diagnostics = {**candidate.diagnostics, "converged": candidate.converged, **attempt.diagnostics}
        result = structs.replace(
            result,
            policy=policy,
            pid=attempt.pid,
            improves=bool(rejection)
            or not running_policy
            or _should_replace(attempt, policy, running_policy),
            weights=tuple(tuple(weights.tolist()) for weights in candidate.history),
            diagnostics={name: float(value) for name, value in diagnostics.items() if value < inf},
        )
    if method.uses_clock_corrections and (source := attempt.point_set or attempt.plant):
        result = structs.replace(result, clock_corrections=source.identification.clock_corrections[-1])
    return _add_analysis(result, problem, _compute_duration(recordings), attempt)


def _add_delay_margin(verdict: VerificationResult, attempt: Attempt, policy: Policy) -> VerificationResult:
    margin_s, unexplained_s = attempt.loop.delay_margin if attempt.loop else inf, 0.0
    if point_set := attempt.point_set:
        loops = point_set.build_nominal_loops(LinearController.from_policy(policy))
        margin_s, unexplained_s = (
            min(loop.compute_delay_margin() for loop in loops),
            point_set.delays.unexplained,
        )
    return structs.replace(
        verdict, delay_margin=margin_s if margin_s < inf else None, unexplained_shift=unexplained_s
    )


def _should_replace(attempt: Attempt, policy: Policy, running_policy: Policy) -> bool:
    if attempt.point_set:
        gain_standard_error = attempt.diagnostics.get("gain_spread", 0.0)
        return should_replace_policy(attempt.point_set, policy, running_policy, gain_standard_error)
    return not attempt.plant or should_replace_observer_policy(attempt.plant, policy, running_policy)


def _add_analysis(
    result: LearningResult, problem: LearningProblem, duration_s: float, attempt: Attempt
) -> LearningResult:
    """Add the model, margins, fault thresholds and plot data, from the state-space model if there is one."""
    if attempt.plant:
        identification, control_scale = attempt.plant.identification, attempt.plant.control_scale
        model = select_controls(identification.model, len(problem.controls))
        summary, plots = (
            summarize_state_space(problem, identification),
            build_model_plots(problem, model, duration_s, identification),
        )
    elif attempt.point_set:
        model, control_scale = (
            convert_operating_point(attempt.point_set),
            attempt.point_set.compute_control_half_ranges(),
        )
        summary, plots = (
            summarize_operating_point(attempt.point_set),
            build_model_plots(problem, model, duration_s, None),
        )
    else:
        return result
    margins, policy = None, result.policy
    if policy:
        margins, plots = analyze_policy(policy, model, control_scale, plots)
        policy = structs.replace(policy, model=convert_to_policy_model(model), margins=margins)
        if not attempt.rejection and (source := attempt.plant or attempt.point_set):
            policy = add_hold_gains(add_fault_thresholds(policy, model, source))
    return structs.replace(result, policy=policy, model=summary, margins=margins, plots=plots)


def _compute_duration(recordings: Sequence[Recording]) -> float:
    """Return the total duration of the data, in seconds."""
    return sum(
        max(
            (float(np.ptp(series.times)) for series in recording.series.values() if len(series.times)),
            default=0.0,
        )
        for recording in recordings
    )
