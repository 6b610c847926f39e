"""Conversion of a game's solution into a `Policy` that has not been verified yet."""

from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from hil_controller.common.arrays import Floats
from hil_controller.control.law import CustomBasis
from hil_controller.control.policy import CustomBasisWeights, Policy, Polynomial, VerificationResult
from hil_controller.control.problem import LearningProblem
from hil_controller.synthesis.basis import UserDefinedBasis, list_exponents
from hil_controller.synthesis.feedforward import design_feedforward
from hil_controller.synthesis.operating_points import Equilibrium, OperatingPointSet
from hil_controller.synthesis.policy_iteration import PolicyIterationResult
from hil_controller.synthesis.riccati import LinearModel, QuadraticCost, RiccatiSolution, is_stable
from hil_controller.synthesis.weight_selection import design_linear_controller
from hil_drivers.control_law import to_rows

UNVERIFIED = VerificationResult(
    accepted=False, reason="it was learned with `learning.gate` = false; learn it again with the gate enabled"
)
# Fraction of each state's standard deviation. Nonlinear terms are expanded about the setpoint, so the equilibrium must
# be this close to it.
MAX_EQUILIBRIUM_OFFSET = 0.05
BOUNDARY_STEP_FRACTION = 0.01  # of the region: the one-sided difference step for the gain at its boundary


@dataclass(frozen=True)
class CandidatePolicy:
    """A policy before verification, and a record of the iteration that produced it."""

    policy: Policy
    history: tuple[Floats, ...] = ()  # the weights after each iteration
    diagnostics: dict[str, float] = field(default_factory=dict)
    converged: bool = True


def build_linear_policy(
    problem: LearningProblem,
    cost: QuadraticCost,
    riccati: RiccatiSolution,
    equilibrium: Equilibrium,
    errors: Floats,
) -> Policy:
    """Build u = u_eq - K (x - x_eq) for one equilibrium. `errors` are the explored deviations from it."""
    n = len(problem.states)
    P, K, L = riccati
    offset = equilibrium.x - [state.setpoint for state in problem.states]
    low, high = compute_bounding_box(errors + offset)
    return Policy(
        method=problem.method,
        rate=problem.rate,
        states=problem.states,
        controls=problem.controls,
        disturbances=problem.disturbances,
        game=cost.to_game(),
        verdict=UNVERIFIED,
        bias=tuple((equilibrium.u + K[:, :n] @ offset).tolist()),
        gain=to_rows(K[:, :n]),
        integral_gain=to_rows(K[:, n:] @ cost.integrator_selector),
        start_gain=problem.initial_gain or to_rows(np.zeros((len(K), n))),
        filters=(0.0,) * n,
        slew=tuple(state.slew for state in problem.states),
        region=((*low, *(0.0,) * n), (*high, *(0.0,) * n)),
        polynomial=Polynomial(),
        adversary_gain=to_rows(L[:, :n]),
        adversary_polynomial=_build_affine_polynomial(-L[:, :n] @ offset, np.zeros((n, len(L)))),
        value_matrix=to_rows(P[:n, :n]),
        value_polynomial=_build_affine_polynomial(
            offset[None] @ P[:n, :n] @ offset, -2 * P[:n, :n] @ offset[:, None]
        ),
    )


def build_tracking_policy(
    point_set: OperatingPointSet, cost: QuadraticCost, riccati: RiccatiSolution
) -> Policy:
    """Build a linear policy with the parts that need a model: bias, rate filters, feedforward and slew limits."""
    equilibrium, n = point_set.setpoint_equilibria[0], len(cost.Q)
    errors = point_set.identification.states - equilibrium.x
    policy = build_linear_policy(point_set.problem, cost, riccati, equilibrium, errors)
    feedforward = design_feedforward(point_set, cost, riccati)
    min_offsets, max_offsets = compute_bounding_box(feedforward.reference_offsets)
    return structs.replace(
        policy,
        filters=tuple(design_linear_controller(point_set, cost, riccati.K).filter_time_constants.tolist()),
        slew=feedforward.slew_limits,
        region=((*policy.region[0][:n], *min_offsets), (*policy.region[1][:n], *max_offsets)),
        polynomial=feedforward.polynomial,
        integral_rest=feedforward.integral_rest,
        equilibria=to_rows(np.hstack(point_set.stacked_equilibria)),
    )


def supports_nonlinear_terms(point_set: OperatingPointSet) -> bool:
    """Return whether the policy can have terms that are nonlinear in the error.

    They depend on the error alone, so they require a single equilibrium at the setpoint and no integrator. Policy
    iteration also requires dynamics that are affine in the controls.
    """
    offset = np.abs(point_set.design_equilibrium.x - point_set.setpoints[0])
    return (
        bool((offset <= MAX_EQUILIBRIUM_OFFSET * point_set.model.state_scale).all())
        and not any(state.integral or state.setpoint_range for state in point_set.problem.states)
        and not point_set.model.input_nonlinearities.by_control
    )


def add_nonlinear_terms(policy: Policy, result: PolicyIterationResult) -> Policy:
    """Add the terms of `result` beyond the quadratic value function and the linear policies."""
    n, players = result.basis.n, result.players
    quadratic_count = n * (n + 1) // 2
    control, adversary = (result.actor_weights[n:] @ gain.T for gain in (players.control, players.adversary))
    value = result.critic_weights[quadratic_count:, None]
    if isinstance(result.basis, UserDefinedBasis):
        weights = CustomBasisWeights(
            result.basis.functions.reference, to_rows(control), to_rows(adversary), to_rows(value)
        )
        return structs.replace(policy, own_terms=weights)
    return structs.replace(
        policy,
        polynomial=policy.polynomial + build_error_polynomial(control, n, n),
        adversary_polynomial=policy.adversary_polynomial + build_error_polynomial(adversary, n, n),
        value_polynomial=policy.value_polynomial + build_error_polynomial(value, n, n + quadratic_count),
    )


def add_outer_gain(policy: Policy, model: LinearModel) -> Policy:
    """Extend a nonlinear policy beyond its region with the gain at the boundary, if that gain stabilizes `model`."""
    K = compute_boundary_gain(policy, model)
    return policy if K is None else structs.replace(policy, outer_gain=to_rows(K - policy.gain))


def compute_boundary_gain(policy: Policy, model: LinearModel) -> Floats | None:
    """Return -du/dx along each state axis, averaged over both boundaries of the policy's region.

    The result is None for a linear policy, and if that gain does not stabilize `model`.
    """
    if policy.is_linear:
        return None
    lower, upper = (np.diag(bound[: len(policy.states)]) for bound in policy.region)
    lower_change, upper_change = (
        policy.control(policy.setpoint + e)
        - policy.control(policy.setpoint + (1 - BOUNDARY_STEP_FRACTION) * e)
        for e in (lower, upper)
    )
    K: Floats = (lower_change - upper_change).T / (BOUNDARY_STEP_FRACTION * np.diag(upper - lower))
    return K if is_stable(model.A - model.B @ K) else None


def create_user_basis(reference: str, errors: Floats) -> UserDefinedBasis:
    """Load the basis function `reference` ("file.py:function") for the region of `errors`."""
    return UserDefinedBasis(CustomBasis(reference, *compute_bounding_box(errors)), errors)


def compute_bounding_box(errors: Floats) -> tuple[list[float], list[float]]:
    """Return the lower and upper corners of the smallest box that contains the rows of `errors` and the origin."""
    return np.minimum(errors.min(axis=0), 0.0).tolist(), np.maximum(errors.max(axis=0), 0.0).tolist()


def build_error_polynomial(weights: Floats, n: int, first_index: int) -> Polynomial:
    """Assign the rows of `weights` to the monomials of the n errors from `first_index` on, omitting zero rows."""
    degree = 1
    while len(exponents := list_exponents(n, degree)) < first_index + len(weights):
        degree += 1
    nonzero_rows = np.flatnonzero(weights.any(axis=1))
    return Polynomial(
        tuple(exponents[first_index + k] + (0,) * n for k in nonzero_rows), to_rows(weights[nonzero_rows])
    )


def _build_affine_polynomial(constant: Floats, linear_weights: Floats) -> Polynomial:
    n = len(linear_weights)
    constant_term = Polynomial(((0,) * 2 * n,), to_rows(constant[None])) if constant.any() else Polynomial()
    return constant_term + build_error_polynomial(linear_weights, n, 0)
