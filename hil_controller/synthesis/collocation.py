"""The equations of policy iteration from a model (Algorithm 1 of Fotiadis et al. 2024).

Each equation is the limit of a window of zero length at one collocation point (x, w), so that the change of V
becomes grad V . x'.
"""

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.identification.model import BatchDynamics
from hil_controller.synthesis.basis import Basis, MonomialBasis, count_weights, pack_quadratic_form
from hil_controller.synthesis.operating_points import Equilibrium, NonlinearModel
from hil_controller.synthesis.policy_iteration import (
    PolicyIterationResult,
    WindowIntegrals,
    run_policy_iteration,
)
from hil_controller.synthesis.riccati import LinearModel, QuadraticCost, RiccatiSolution

MAX_COLLOCATION_WEIGHTS = 400  # bounds the solution time; callers skip a degree that needs more weights
POINTS_PER_WEIGHT = 2  # keeps the least-squares problem overdetermined
MIN_POINTS = 300  # covers the region when the basis is small
DIFFERENCE_STEP = 1e-4  # fraction of each state's RMS, for the central difference of the critic terms
REGION_SCALES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.15)  # continuation steps, as fractions of the full region
# Of the points; an initial policy under which V increases at more is not stabilizing.
MAX_INCREASING_FRACTION = 0.01
CORE_RADIUS = 0.3  # fraction of the state RMS; residuals are absolute inside it and relative to |x|^2 outside


def build_collocation_equations(
    dynamics: BatchDynamics, states: Floats, inputs: Floats, basis: Basis
) -> WindowIntegrals:
    """Build one weighted equation for each row of `states` and `inputs`, which are deviations from the equilibrium."""
    derivatives, state_rms = dynamics(states, inputs), np.sqrt(np.mean(states**2, axis=0))
    time_step = DIFFERENCE_STEP / np.abs(derivatives / state_rms).max()
    forward = basis.evaluate_critic_terms((states + time_step * derivatives).T)
    backward = basis.evaluate_critic_terms((states - time_step * derivatives).T)
    weights = 1 / (np.mean((states / state_rms) ** 2, axis=1) + CORE_RADIUS**2)
    actor_terms, products = basis.evaluate_actor_terms(states.T)
    input_products = (actor_terms * weights).T[:, :, None] * inputs[:, None, :]
    critic_derivatives = ((forward - backward) * weights).T / (2 * time_step)
    return WindowIntegrals(basis, critic_derivatives, (products * weights).T, input_products)


def solve_linear_game(
    model: LinearModel, cost: QuadraticCost, disturbance_count: int, initial_gain: Floats, state_scale: Floats
) -> PolicyIterationResult:
    """Run policy iteration on a linear model and its integrators, starting from u = -initial_gain s.

    `state_scale` is the standard deviation of the collocation points along each augmented state.
    """
    (A, B, D), players = cost.augment_model(model), cost.compute_player_gains(disturbance_count)
    G, basis = np.hstack([B, D[:, :disturbance_count]]), MonomialBasis(len(A), 2)
    point_count = count_collocation_points(count_weights(basis, G.shape[1]))
    normal_samples = np.random.default_rng(0).standard_normal((point_count, sum(G.shape)))
    states = normal_samples[:, : len(A)] * state_scale

    # Scale each input so that it contributes as much to x' as the closed-loop dynamics do.
    input_effects = np.linalg.norm(G / state_scale[:, None], axis=0)
    closed_loop_norm = np.linalg.norm((A - B @ initial_gain) * state_scale / state_scale[:, None])
    inputs = normal_samples[:, len(A) :] * closed_loop_norm / np.where(input_effects > 0, input_effects, 1.0)

    equations = build_collocation_equations(lambda x, w: x @ A.T + w @ G.T, states, inputs, basis)
    return run_policy_iteration(
        equations, cost.state_weight, players, players.compute_actor_weights(initial_gain)
    )


def solve_nonlinear_game(
    model: NonlinearModel,
    equilibrium: Equilibrium,
    cost: QuadraticCost,
    riccati: RiccatiSolution,
    basis: Basis,
    errors: Floats,
) -> PolicyIterationResult:
    """Solve for the higher-order terms of V and of the policies, at the collocation points `errors`.

    The Riccati solution is exact at the equilibrium, so the quadratic and linear weights stay fixed. Policy iteration
    needs a stabilizing initial policy: it starts on the largest of REGION_SCALES on which x'Px decreases under the
    linear policy, and each solution initializes the next larger region.
    """
    m, input_count = model.control_count, len(model.input_scale)
    input_bias = equilibrium.u @ np.eye(m, input_count)
    drift = model.compute_derivative(equilibrium.x[None], equilibrium.u[None])
    players, (_, B, D) = cost.compute_player_gains(input_count - m), model.linearize(equilibrium)
    actor_weights = -riccati.P @ np.hstack([B, D])[:, :input_count]
    perturbations = np.random.default_rng(0).standard_normal((len(errors), input_count)) * model.input_scale

    def compute_error_derivative(e: Floats, w: Floats) -> Floats:
        return model.dynamics(equilibrium.x + e, input_bias + w) - drift

    def is_value_decreasing(e: Floats) -> bool:
        derivatives = compute_error_derivative(e, e @ actor_weights @ players.response)
        return bool(np.mean(np.sum(e @ riccati.P * derivatives, axis=1) > 0) <= MAX_INCREASING_FRACTION)

    first_index = next(
        (index for index, scale in enumerate(REGION_SCALES) if is_value_decreasing(scale * errors)),
        len(REGION_SCALES) - 1,
    )
    for scale in REGION_SCALES[first_index::-1]:
        e = scale * errors
        policy_inputs = (
            basis.evaluate_actor_terms(e.T)[0][: len(actor_weights)].T @ actor_weights @ players.response
        )
        inputs = np.vstack([policy_inputs + scale * perturbations, policy_inputs - scale * perturbations])
        equations = build_collocation_equations(compute_error_derivative, np.vstack([e, e]), inputs, basis)
        result = run_policy_iteration(
            equations, cost.Q, players, actor_weights, pack_quadratic_form(riccati.P)
        )
        if not result.converged:
            break
        actor_weights = result.actor_weights
    return result


def count_collocation_points(weight_count: int) -> int:
    return max(MIN_POINTS, POINTS_PER_WEIGHT * weight_count)


def sample_collocation_points(trajectory: Floats, count: int) -> Floats:
    """Take half of the points from the trajectory and half from its bounding box, where nonlinear terms apply."""
    return np.vstack(
        [sample_trajectory(trajectory, count // 2), sample_latin_hypercube(trajectory, count - count // 2)]
    )


def sample_trajectory(trajectory: Floats, count: int) -> Floats:
    """Select the rows with each state's minimum and maximum, and evenly spaced rows up to `count` in total."""
    extreme_indices = np.append(trajectory.argmin(axis=0), trajectory.argmax(axis=0))
    spaced_indices = np.linspace(0, len(trajectory) - 1, max(count - len(extreme_indices), 0)).astype(int)
    return np.asarray(trajectory[np.append(extreme_indices, spaced_indices)])


def sample_latin_hypercube(points: Floats, count: int) -> Floats:
    """Sample the bounding box of `points`, with a fixed seed."""
    strata = np.linspace(points.min(axis=0), points.max(axis=0), count)
    return np.asarray(np.random.default_rng(0).permuted(strata, axis=0))
