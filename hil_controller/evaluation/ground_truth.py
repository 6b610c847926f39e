"""Scores a learned policy against the solution of its game for the true plant."""

import numpy as np

from hil_controller.backends.registry import get_backend
from hil_controller.common.arrays import Floats
from hil_controller.config.bench import Bench
from hil_controller.control.policy import Policy
from hil_controller.control.problem import LearningProblem
from hil_drivers.plant import Vector
from hil_drivers.plants.ode import Dynamics
lazy from hil_controller.synthesis.basis import MonomialBasis, count_monomial_weights
lazy from hil_controller.synthesis.collocation import (
    MAX_COLLOCATION_WEIGHTS,
    count_collocation_points,
    sample_latin_hypercube,
    solve_nonlinear_game,
)
lazy from hil_controller.synthesis.operating_points import Equilibrium, NonlinearModel, compute_half_ranges
lazy from hil_controller.synthesis.policy_builder import add_nonlinear_terms, build_linear_policy
lazy from hil_controller.synthesis.riccati import LinearModel, QuadraticCost, solve_hinf_riccati

EVALUATION_POINT_COUNT = 500  # estimates an RMS value to a few percent
LINEARIZATION_OFFSET = 1e-4  # of each state's half range; larger than the finite-difference step


def compare_with_ground_truth(bench: Bench, policy: Policy) -> tuple[Floats | None, float | None]:
    """Return the true gain and the nonlinear error of `policy`, for the plant after its last change.

    Both are None if the back end has no equations in the listed states, or if the policy has an observer.
    """
    if policy.output_feedback:
        return None, None
    dynamics = bench.plant and get_backend(bench.plant.kind).create_true_dynamics(bench)
    if not dynamics:
        return None, None
    measured_first = sorted(bench.disturbances, key=lambda name: not bench.disturbances[name].sensed)
    indices = [measured_first.index(name) for name in bench.disturbances] or range(len(bench.controls))

    def compute_derivative(x: Vector, u: Vector, d: Vector) -> Vector:
        return dynamics(x, u, [d[index] for index in indices])

    with np.errstate(all="ignore"):
        gain = compute_true_gain(policy, compute_derivative, len(indices))
        if gain is None or not policy.verdict.accepted or policy.is_linear:
            return gain, None
        return gain, compute_nonlinear_error(policy, compute_derivative, len(indices), bench.learning.degree)


def compute_true_gain(policy: Policy, dynamics: Dynamics, disturbance_count: int) -> Floats | None:
    """Return K of the H-infinity Riccati solution for `policy.game` on the linearized true plant.

    `dynamics(x, u, d)` takes `disturbance_count` disturbances, the measured ones first. Returns None if there is
    no stabilizing solution.
    """
    model, equilibrium = _build_true_model(policy, dynamics, disturbance_count)
    cost = QuadraticCost.from_game(policy.game)
    solution = solve_hinf_riccati(_linearize_two_sided(model, equilibrium), cost)
    return solution.K[:, : len(equilibrium.x)] if solution else None


def compute_true_policy(
    policy: Policy, dynamics: Dynamics, disturbance_count: int, degree: int = 4
) -> Policy | None:
    """Solve `policy.game` over `policy.region` by model-based policy iteration (Algorithm 1).

    The value function is a polynomial of at most `degree`. Returns None if the policy has integrators or the
    iteration does not converge.
    """
    model, equilibrium = _build_true_model(policy, dynamics, disturbance_count)
    cost, n, input_count = QuadraticCost.from_game(policy.game), len(equilibrium.x), len(model.input_scale)
    riccati = solve_hinf_riccati(model.linearize(equilibrium), cost)
    weight_counts = {d: count_monomial_weights(n, d, input_count) for d in range(2, degree + 1)}
    degrees = [d for d, count in weight_counts.items() if count <= MAX_COLLOCATION_WEIGHTS]
    if riccati is None or len(cost.integrator_selector) or not degrees:
        return None
    point_count = count_collocation_points(weight_counts[degrees[-1]])
    points = sample_latin_hypercube(_get_state_region(policy), point_count)
    solution = solve_nonlinear_game(model, equilibrium, cost, riccati, MonomialBasis(n, degrees[-1]), points)
    if not solution.converged:
        return None
    problem = LearningProblem(
        rate=policy.rate,
        states=policy.states,
        controls=policy.controls,
        disturbances=policy.disturbances,
        method="true",
    )
    return add_nonlinear_terms(build_linear_policy(problem, cost, riccati, equilibrium, points), solution)


def compute_nonlinear_error(
    policy: Policy, dynamics: Dynamics, disturbance_count: int, degree: int = 4
) -> float | None:
    """Return RMS(v - v_true) / RMS(u_true - bias) over the policy's region.

    v = u - bias + K e is the nonlinear part of a control law, and the true law is `compute_true_policy`.
    """
    true_policy = compute_true_policy(policy, dynamics, disturbance_count, degree)
    if true_policy is None:
        return None
    e = sample_latin_hypercube(_get_state_region(policy), EVALUATION_POINT_COUNT)
    v, v_true = (
        law.control(policy.setpoint + e) - law.bias + e @ np.array(law.gain).T
        for law in (policy, true_policy)
    )
    return float(np.linalg.norm(v - v_true) / np.linalg.norm(v_true - e @ np.array(true_policy.gain).T))


def _linearize_two_sided(model: NonlinearModel, equilibrium: Equilibrium) -> LinearModel:
    """Average the Jacobians on either side, which excludes a discontinuity such as Coulomb friction."""
    offset = LINEARIZATION_OFFSET * model.state_scale
    below, above = (
        model.linearize(Equilibrium(equilibrium.x + sign * offset, equilibrium.u)) for sign in (-1, 1)
    )
    return LinearModel(*((M_below + M_above) / 2 for M_below, M_above in zip(below, above)))


def _get_state_region(policy: Policy) -> Floats:
    return np.array(policy.region)[:, : len(policy.states)]


def _build_true_model(
    policy: Policy, dynamics: Dynamics, disturbance_count: int
) -> tuple[NonlinearModel, Equilibrium]:
    """Return the true plant with unmeasured disturbances at zero, and its equilibrium at the setpoint."""
    m, p = len(policy.controls), len(policy.disturbances)
    unmeasured = [0.0] * (disturbance_count - p)

    def compute_derivatives(states: Floats, inputs: Floats) -> Floats:
        pairs = zip(states.tolist(), inputs.tolist())
        return np.array([dynamics(x, w[:m], w[m:] + unmeasured) for x, w in pairs])

    state_scale = compute_half_ranges(_get_state_region(policy))
    control_scale = np.sqrt(state_scale @ np.abs(policy.game.Q) @ state_scale / np.diag(policy.game.R))
    input_scale = np.append(control_scale, [control_scale.mean()] * p)
    model = NonlinearModel(compute_derivatives, state_scale, input_scale, m)
    safe_controls = np.array([control.safe for control in policy.controls])
    requested = initial_guess = Equilibrium(np.array(policy.setpoint), safe_controls)
    if policy.equilibria:
        initial_guess = Equilibrium(*np.split(np.array(policy.equilibria[0]), [len(state_scale)]))
    return model, model.find_equilibrium(requested, policy.states, initial_guess)
