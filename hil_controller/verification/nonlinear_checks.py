"""Checks on simulated trajectories of the nonlinear model, in continuous time and without saturation."""

from collections.abc import Callable
from dataclasses import replace
from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import Policy
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.identification.model import BatchDynamics
from hil_controller.synthesis.closed_loop import LinearController, SampledClosedLoop
from hil_controller.synthesis.collocation import sample_collocation_points, sample_trajectory
from hil_controller.synthesis.operating_points import OperatingPointSet
from hil_controller.synthesis.policy_builder import compute_boundary_gain, compute_bounding_box

ROLLOUT_COUNT = 48  # initial states for each model; they include the extremes of each state
STEP_COUNT = 48  # geometrically growing steps, which resolve both the fastest and the slowest pole
# Of the slowest closed-loop pole; a linear transient decays to 0.7% in that time.
HORIZON_TIME_CONSTANTS = 5.0
LYAPUNOV_DECAY_RATIO = 0.25  # maximum of final over initial V; a linear loop reaches about 5e-5
VALUE_TOLERANCE = 1e-3  # fraction of the mean initial |V|; allows for initial states next to the equilibrium
ROSENBROCK_GAMMA = 1 + 1 / sqrt(2)  # makes the two-stage Rosenbrock method (ROS2) L-stable


class Rollouts(NamedTuple):
    """Trajectories on the nominal model and then the split-half models. Errors are deviations from the equilibrium."""

    initial_errors: Floats  # rollouts x states
    final_errors: Floats  # models x rollouts x states
    costs: Floats  # models x rollouts


def check_region(point_set: OperatingPointSet, policy: Policy) -> None:
    """Check that the policy's V is a Lyapunov function on the explored region, and that its boundary gain is stable."""
    if is_boundary_gain_unstable(point_set, policy):
        raise PolicyRejectedError(
            "at the boundary of the explored region the policy's gain is too high for the loop's rate and delay; raise "
            "`rate` or R, or lower `learning.degree`"
        )
    rollouts = simulate_rollouts(point_set, policy, sample_initial_errors(point_set, policy))
    if (violations := find_lyapunov_violations(point_set, policy, rollouts)).any():
        x = point_set.design_equilibrium.x + rollouts.initial_errors[violations.any(axis=0).argmax()]
        initial_state = ", ".join(f"{state.name} = {value:.3g}" for state, value in zip(policy.states, x))
        hint = "raise Q or lower R" if policy.is_linear else "lower `learning.degree`"
        if point_set.model.input_nonlinearities.by_control:
            hint = f"a control has a dead zone or another input nonlinearity, so {hint}"
        raise PolicyRejectedError(
            f"on the identified model the value function is not positive and decreasing from {initial_state}; {hint}, "
            "or explore a smaller region"
        )


def compute_cost_saving(
    point_set: OperatingPointSet, linear_policy: Policy, nonlinear_policy: Policy
) -> float | None:
    """Return the minimum over the models of the relative cost that `nonlinear_policy` saves against its adversary.

    The result is None if `nonlinear_policy` fails the conditions of `check_region` against that adversary, and 1 if
    only `linear_policy` does.
    """
    initial_errors = sample_initial_errors(point_set, nonlinear_policy)
    nonlinear = simulate_rollouts(point_set, nonlinear_policy, initial_errors, nonlinear_policy)
    if (
        is_boundary_gain_unstable(point_set, nonlinear_policy)
        or find_lyapunov_violations(point_set, nonlinear_policy, nonlinear).any()
    ):
        return None
    linear = simulate_rollouts(point_set, linear_policy, initial_errors, nonlinear_policy)
    if find_lyapunov_violations(point_set, linear_policy, linear).any():
        return 1.0
    return float(np.min(1 - nonlinear.costs.sum(axis=1) / np.abs(linear.costs.sum(axis=1))))


def is_boundary_gain_unstable(point_set: OperatingPointSet, policy: Policy) -> bool:
    """Return whether sampling or delay destabilizes the loop at the policy's gain on its region's boundary."""
    K = compute_boundary_gain(policy, point_set.design_model)
    if K is None:
        return False
    controller = replace(LinearController.from_policy(policy), K=K)
    return not SampledClosedLoop(point_set.design_model, controller, point_set.delays).is_stable


def find_lyapunov_violations(
    point_set: OperatingPointSet, policy: Policy, rollouts: Rollouts
) -> NDArray[np.bool_]:
    """Return a mask (models x rollouts) of the trajectories on which V starts negative or does not decay."""
    x_eq = point_set.setpoint_equilibria[0].x
    initial_values = policy.value(x_eq + rollouts.initial_errors)
    tolerance = VALUE_TOLERANCE * np.abs(initial_values).mean()
    if point_set.model.input_nonlinearities.by_control:
        # A dead zone leaves a steady-state error, so only boundedness is required.
        max_final_values = initial_values.max()
    else:
        max_final_values = LYAPUNOV_DECAY_RATIO * initial_values + tolerance
    with np.errstate(over="ignore", invalid="ignore"):
        final_values = policy.value(x_eq + rollouts.final_errors)
    return np.asarray(~((initial_values > -tolerance) & (np.abs(final_values) <= max_final_values)))


def sample_initial_errors(point_set: OperatingPointSet, policy: Policy) -> Floats:
    """Sample explored states; for a nonlinear policy, also the rest of the box in which its terms apply."""
    sample = sample_trajectory if policy.is_linear else sample_collocation_points
    return sample(point_set.explored_errors, ROLLOUT_COUNT)


def simulate_rollouts(
    point_set: OperatingPointSet,
    policy: Policy,
    initial_errors: Floats,
    adversary_policy: Policy | None = None,
) -> Rollouts:
    """Simulate `policy` from each row of `initial_errors`, with the worst-case disturbance of `adversary_policy`.

    The integrator is ROS2, with the linear closed loop as its Jacobian.
    """
    controller, n = LinearController.from_policy(policy), len(policy.states)
    models = [point_set.identification.dynamics, *point_set.identification.split_half_models]
    evaluate = _build_closed_loop_dynamics(point_set, policy, controller, adversary_policy, models)
    A, B, _ = controller.cost.augment_model(point_set.design_model)
    A_closed = A - B @ controller.K
    poles = np.linalg.eigvals(A_closed)
    times = np.geomspace(
        0.05 / np.abs(poles).max(), HORIZON_TIME_CONSTANTS / np.abs(poles.real).min(), STEP_COUNT
    )
    steps = np.diff(times, prepend=0.0)
    stage_inverses = np.linalg.inv(np.eye(len(A)) - ROSENBROCK_GAMMA * steps[:, None, None] * A_closed.T)
    s, running_costs = np.tile(initial_errors @ np.eye(n, len(A)), (len(models), 1)), []
    with np.errstate(over="ignore", invalid="ignore"):
        for step, stage_inverse in zip(steps, stage_inverses):
            derivatives, running_cost = evaluate(s)
            k1 = derivatives @ stage_inverse
            k2 = (evaluate(s + step * k1)[0] - 2 * k1) @ stage_inverse
            s = s + step * (1.5 * k1 + 0.5 * k2)
            running_costs.append(running_cost)
        costs = np.trapezoid(running_costs, times - steps, axis=0)
    return Rollouts(
        initial_errors, s[:, :n].reshape(len(models), -1, n), np.reshape(costs, (len(models), -1))
    )


def _build_closed_loop_dynamics(
    point_set: OperatingPointSet,
    policy: Policy,
    controller: LinearController,
    adversary_policy: Policy | None,
    models: list[BatchDynamics],
) -> Callable[[Floats], tuple[Floats, Floats]]:
    """Return the function from rows of augmented states s to s' and the running cost.

    The rows are divided equally among `models`. Outside the explored states and controls, each model is extended with
    the nominal linearization.
    """
    cost, (x_eq, u_eq), (A, B, _) = controller.cost, point_set.design_equilibrium, point_set.design_model
    n, m, input_count = len(A), len(cost.R), len(point_set.model.input_scale)
    nonlinearities = point_set.model.input_nonlinearities
    explored_controls = nonlinearities.compute_commands(point_set.identification.inputs[:, :m]) - u_eq
    min_errors, max_errors = np.array(compute_bounding_box(point_set.explored_errors))
    min_controls, max_controls = np.array(compute_bounding_box(explored_controls))
    drifts = np.vstack(
        [
            replace(point_set.model, dynamics=model).compute_derivative(x_eq[None], u_eq[None])
            for model in models
        ]
    )
    selector, state_weight, integral_gain = cost.integrator_selector, cost.state_weight, controller.K[:, n:]
    control_bias = policy.control(x_eq)

    def evaluate(s: Floats) -> tuple[Floats, Floats]:
        e = s[:, :n]
        u = policy.control(x_eq + e) - control_bias - s[:, n:] @ integral_gain.T
        running_cost = np.sum(s @ state_weight * s, axis=1) + np.sum(u @ cost.R * u, axis=1)
        clipped_u = np.clip(u, min_controls, max_controls)
        inputs = nonlinearities.compute_effects(u_eq + clipped_u) @ np.eye(m, input_count)
        if adversary_policy is not None and adversary_policy.game.gamma is not None:
            d = adversary_policy.adversary(x_eq + e)
            inputs[:, -d.shape[1] :] += d
            running_cost -= cost.gamma**2 * np.sum(d * d, axis=1)
        clipped_e = np.minimum(np.maximum(e, min_errors), max_errors)
        state_blocks = (x_eq + clipped_e).reshape(len(models), -1, n)
        input_blocks = inputs.reshape(len(models), -1, input_count)
        derivatives = np.vstack(
            [model(x, w) - drift for model, x, w, drift in zip(models, state_blocks, input_blocks, drifts)]
        )
        derivatives += (e - clipped_e) @ A.T
        derivatives += (u - clipped_u) @ B.T
        return np.hstack([derivatives, e @ selector.T]), running_cost

    return evaluate
