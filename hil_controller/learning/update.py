"""Batch updates: whether a new policy differs significantly from the running one, and so replaces it."""

from collections.abc import Sequence

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.law import compile_law
from hil_controller.control.policy import Policy
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.learning.analysis import linearize_policy
from hil_controller.synthesis.closed_loop import LinearController
from hil_controller.synthesis.collocation import sample_trajectory
from hil_controller.synthesis.operating_points import OperatingPointSet
from hil_controller.synthesis.riccati import compute_gain_distance
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_controller.verification.loop_checks import check_loop
from hil_controller.verification.model_checks import compute_nonlinear_control_rms
from hil_controller.verification.nonlinear_checks import ROLLOUT_COUNT, simulate_rollouts
from hil_controller.verification.robustness import LoopAnalysis, analyze_loop

# Of one estimate, which is 2.8 standard errors of the difference between two.
SIGNIFICANT_STANDARD_ERRORS = 4.0
# Smaller changes do not justify a swap, even if they are statistically significant.
MIN_GAIN_CHANGE = 0.03  # relative
MIN_BIAS_CHANGE = 0.02  # fraction of the control's standard deviation in the data
MIN_COST_CHANGE = 0.03  # relative
# Factors by which a running observer policy may be worse than the new one. The tuning's optimum is flat, so two designs
# for the same plant differ by about this much.
MAX_SENSITIVITY_RATIO, MAX_LOAD_ERROR_RATIO = 1.1, 1.2
# Fraction of the running policy's region that a batch must span. Less motion shows only friction and quantization.
MIN_MOTION_FRACTION = 0.05


def check_batch_motion(states: Floats, state_indices: Sequence[int], running_policy: Policy) -> None:
    """Reject a batch in which no state moved enough to identify the dynamics. `states` has a column for each index."""
    region_widths = np.ptp(running_policy.region, axis=0)[state_indices]
    if (np.nanmax(states, axis=0) - np.nanmin(states, axis=0) < MIN_MOTION_FRACTION * region_widths).all():
        raise PolicyRejectedError(
            f"every state in this batch spans less than {MIN_MOTION_FRACTION:.0%} of the running policy's region; "
            "raise `learning.update_probe`",
            needs_more_data=True,
        )


def should_replace_policy(
    point_set: OperatingPointSet, new_policy: Policy, running_policy: Policy, gain_standard_error: float
) -> bool:
    """Return False if, on the new model, `running_policy` is as good as `new_policy` within the estimation error.

    `gain_standard_error` is relative, as `compute_gain_distance` measures it.
    """
    if new_policy.game != running_policy.game or new_policy.states != running_policy.states:
        return True
    new, running = LinearController.from_policy(new_policy), LinearController.from_policy(running_policy)
    try:
        check_loop(point_set, running)
    except PolicyRejectedError:
        return True
    nonlinear_rms = compute_nonlinear_control_rms(point_set, new_policy)
    gain_change = compute_gain_distance(
        running.K, new.K, new.cost.R, point_set.model.state_scale, nonlinear_rms
    )
    if gain_change > max(MIN_GAIN_CHANGE, SIGNIFICANT_STANDARD_ERRORS * gain_standard_error):
        return True
    if _has_bias_changed(point_set, new_policy, running_policy):
        return True
    if new_policy.is_linear and running_policy.is_linear:
        return False
    initial_errors = sample_trajectory(point_set.explored_errors, ROLLOUT_COUNT)
    running_costs, new_costs = (
        simulate_rollouts(point_set, policy, initial_errors, new_policy).costs.sum(axis=1)
        for policy in (running_policy, new_policy)
    )
    return not (running_costs <= new_costs + MIN_COST_CHANGE * np.abs(new_costs)).any()


def should_replace_observer_policy(plant: UncertainPlant, new_policy: Policy, running_policy: Policy) -> bool:
    """Return False if, on the new nominal model, `running_policy` is about as robust and accurate as `new_policy`.

    The new model's uncertainty is not held against the running policy: a weakly excited batch adds no evidence
    against a policy that better data have verified.
    """
    if new_policy.states != running_policy.states:
        return True
    new, running = (analyze_loop(plant, linearize_policy(policy)) for policy in (new_policy, running_policy))
    max_sensitivity = MAX_SENSITIVITY_RATIO * max(new.peak_sensitivity, plant.problem.design.max_sensitivity)
    if running.peak_sensitivity > max_sensitivity:
        return True
    return _compute_load_error(plant, running) > MAX_LOAD_ERROR_RATIO * _compute_load_error(plant, new)


def _compute_load_error(plant: UncertainPlant, analysis: LoopAnalysis) -> float:
    """Return the L2 norm of the regulated errors after load steps, by Parseval's theorem on G S / (j w)."""
    loops = analysis.loops
    response = loops.plants.responses[0][:, plant.regulated] @ loops.sensitivity[0]
    power = (np.abs(response) ** 2).sum(axis=(1, 2)) / loops.frequencies**2
    return float(np.sqrt(np.trapezoid(power, loops.frequencies) / np.pi))


def _has_bias_changed(point_set: OperatingPointSet, new_policy: Policy, running_policy: Policy) -> bool:
    """Compare the controls at every equilibrium. An integrator removes a bias error, so it makes this False."""
    if any(state.integral for state in new_policy.states):
        return False
    identification, model = point_set.identification, point_set.model
    x, u = point_set.stacked_equilibria
    inputs = model.input_nonlinearities.compute_effects(u) @ np.eye(
        model.control_count, len(model.input_scale)
    )
    B_inverse = np.linalg.pinv(point_set.design_model.B / model.state_scale[:, None]) / model.state_scale
    standard_errors = np.std(
        [dynamics(x, inputs) @ B_inverse.T for dynamics in identification.jackknife_models], axis=0
    )
    thresholds = np.maximum(
        SIGNIFICANT_STANDARD_ERRORS * standard_errors,
        MIN_BIAS_CHANGE * model.input_scale[: model.control_count],
    )
    new, running = (
        _compute_equilibrium_controls(point_set, policy) for policy in (new_policy, running_policy)
    )
    return bool((np.abs(new - running) > thresholds).any())


def _compute_equilibrium_controls(point_set: OperatingPointSet, policy: Policy) -> Floats:
    evaluate_law = compile_law(policy.build_law())
    pairs = zip(point_set.setpoint_equilibria, point_set.setpoints)
    return np.array(
        [evaluate_law(equilibrium.x.tolist(), setpoint.tolist()) for equilibrium, setpoint in pairs]
    )
