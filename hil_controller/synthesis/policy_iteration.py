"""Off-policy iteration for a zero-sum game (Fotiadis et al. 2024, equations 10 to 17).

The plant is x' = f(x) + G(x) w, where w holds the measured inputs: the controls, then the disturbances. Both players'
policies are fixed multiples of one actor z = -G' grad V / 2, and together they apply w = M z. Over each window,
equation 10 is then

    V(x(t + T)) - V(x(t)) + integral of [x'Qx + z_old' M z_old + 2 z' (w - M z_old)] dt = 0,

which is linear in the weights of V and z. Unlike the published form, this one also holds with no adversary.
The integrals come from `sampled_data` (trajectories) or from `collocation` (a model).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import block_diag, inv, lapack, qr, solve_triangular

from hil_controller.common.arrays import Floats
from hil_controller.synthesis.basis import Basis, unpack_quadratic_form

MAX_ITERATIONS = 30  # Newton's method converges quadratically, so more indicates divergence
CONVERGENCE_TOLERANCE = 1e-6  # relative change of the scaled weights; far below any identification error
RIDGE = 1e-10  # Tikhonov factor on unit-norm columns; it affects only the numerical null space


@dataclass(frozen=True)
class PlayerGains:
    """Maps from the actor z: u = control z, d = adversary z, and the measured inputs w = response z (M above)."""

    control: Floats
    adversary: Floats
    response: Floats

    @classmethod
    def from_weights(cls, R: Floats, disturbance_weight: Floats | None, disturbance_count: int) -> Self:
        """Compute the gains for the input cost u'Ru - d' disturbance_weight d.

        Parameters
        ----------
        disturbance_weight : gamma^2 I in the paper; None for no adversary.
        disturbance_count : Number of measured disturbances. If 0, the adversary acts through the controls.
        """
        size = disturbance_count or len(R)
        control = inv(R)
        adversary: Floats = np.zeros((size, size)) if disturbance_weight is None else -inv(disturbance_weight)
        if not disturbance_count:
            return cls(control, adversary, control + adversary)
        response = block_diag(control, adversary)
        return cls(response[: len(R)], response[len(R) :], response)

    def compute_actor_weights(self, K: Floats) -> Floats:
        """Return the actor's weights on the states for which the inputs are u = -K x and d = 0."""
        return np.asarray(-np.linalg.pinv(self.response)[:, : len(K)] @ K).T


@dataclass(frozen=True)
class WindowIntegrals:
    """The data-dependent terms of equation 10, with one row for each window."""

    basis: Basis
    critic_changes: Floats  # change of each critic term
    actor_products: Floats  # integral of each distinct product of two actor terms
    input_products: Floats  # integral of each actor term times each input: windows x terms x inputs

    def compute_rank_diagnostics(self) -> dict[str, float]:
        """Return the minimum eigenvalues of the Gram matrices of the distinct, normalized columns.

        `richness` is the rank condition of Proposition 1. It is zero on exact data from a polynomial plant, where the
        critic changes are linear combinations of the integrals. `excitation` covers the integrals alone.
        """
        window_count = len(self.critic_changes)
        integrals = np.hstack([self.input_products.reshape(window_count, -1), self.actor_products])
        return {
            "richness": _compute_min_gram_eigenvalue(np.hstack([self.critic_changes, integrals])),
            "excitation": _compute_min_gram_eigenvalue(integrals),
        }


@dataclass(frozen=True)
class PolicyIterationResult:
    basis: Basis
    players: PlayerGains
    critic_weights: Floats  # of V
    actor_weights: Floats  # of z: terms x inputs
    history: tuple[Floats, ...]  # weights after each iteration: critic, each control, each disturbance
    converged: bool
    condition_number: float  # maximum over the iterations, of the scaled least-squares problem

    @property
    def value_matrix(self) -> Floats:
        """P in V = x'Px near the origin."""
        return unpack_quadratic_form(self.critic_weights, self.basis.n)

    @property
    def gain(self) -> Floats:
        """K in u = -K x near the origin."""
        return -self.players.control @ self.actor_weights[: self.basis.n].T

    @property
    def adversary_gain(self) -> Floats:
        """L in d = L x near the origin."""
        return self.players.adversary @ self.actor_weights[: self.basis.n].T


def run_policy_iteration(
    integrals: WindowIntegrals,
    Q: Floats,
    players: PlayerGains,
    initial_actor_weights: Floats,
    fixed_quadratic_weights: Floats | None = None,
) -> PolicyIterationResult:
    """Solve equation 17 by least squares repeatedly, until the weights converge.

    This is Newton's method on the Hamilton-Jacobi-Isaacs equation, so convergence does not imply that the solution
    is stabilizing.

    Parameters
    ----------
    initial_actor_weights : Weights on the first actor terms (terms x inputs); the others start at zero.
    fixed_quadratic_weights : If given, the critic's quadratic weights keep these values and the actor's linear
        weights keep their initial values, so that only the higher-order terms are solved for.
    """
    n, critic_count = len(Q), integrals.critic_changes.shape[1]
    actor_weights = np.zeros(integrals.input_products.shape[1:])
    actor_weights[: len(initial_actor_weights)] = initial_actor_weights
    weights = np.concatenate([np.zeros(critic_count), actor_weights.ravel()])
    is_free = np.ones(len(weights), dtype=bool)
    if fixed_quadratic_weights is not None:
        weights[: len(fixed_quadratic_weights)] = fixed_quadratic_weights
        is_free[: len(fixed_quadratic_weights)] = False
        is_free[critic_count : critic_count + actor_weights[:n].size] = False
    state_cost = integrals.actor_products[:, integrals.basis.product_indices[:n, :n].ravel()] @ Q.ravel()
    player_gains = np.vstack([players.control, players.adversary])
    history: list[Floats] = []
    converged, max_condition_number = False, 1.0
    while not converged and len(history) < MAX_ITERATIONS:
        with np.errstate(over="ignore", invalid="ignore"):
            matrix, input_cost = _build_equations(integrals, actor_weights, players.response)
            norms, residual = _compute_column_norms(matrix), matrix @ weights + state_cost + input_cost
        if not np.isfinite(norms.sum() + residual.sum()):
            break
        step, condition_number = _solve_least_squares(matrix[:, is_free] / norms[is_free], -residual)
        weights = weights.copy()
        weights[is_free] += step / norms[is_free]
        actor_weights = weights[critic_count:].reshape(actor_weights.shape)
        history.append(np.concatenate([weights[:critic_count], (player_gains @ actor_weights.T).ravel()]))
        converged = bool(np.linalg.norm(step) <= CONVERGENCE_TOLERANCE * np.linalg.norm(weights * norms))
        max_condition_number = max(max_condition_number, condition_number)
    return PolicyIterationResult(
        integrals.basis,
        players,
        weights[:critic_count],
        actor_weights,
        tuple(history),
        converged,
        max_condition_number,
    )


def _build_equations(integrals: WindowIntegrals, actor_weights: Floats, M: Floats) -> tuple[Floats, Floats]:
    """Return the matrix of equation 16, and the integral of z_old' M z_old over each window."""
    window_count, term_count, input_count = integrals.input_products.shape
    coefficients = np.zeros((integrals.actor_products.shape[1], term_count, input_count))
    coefficients[integrals.basis.product_indices, np.arange(term_count)[:, None]] = actor_weights @ M
    # Integral of each actor term times each component of M z_old.
    policy_products = integrals.actor_products @ coefficients.reshape(len(coefficients), -1)
    off_policy_products = integrals.input_products.reshape(window_count, -1) - policy_products
    return np.hstack(
        [integrals.critic_changes, 2 * off_policy_products]
    ), policy_products @ actor_weights.ravel()


def _solve_least_squares(matrix: Floats, target: Floats) -> tuple[Floats, float]:
    """Return the ridge solution by QR factorization, and an estimate of the condition number."""
    size = matrix.shape[1]
    stacked = np.vstack([np.column_stack([matrix, target]), RIDGE * np.eye(size, size + 1)])
    triangle = qr(stacked, mode="raw", overwrite_a=True, check_finite=False)[1]
    square = triangle[:size, :size]
    return solve_triangular(square, triangle[:size, size]), float(1 / lapack.dtrcon(square)[0])


def _compute_column_norms(matrix: Floats) -> Floats:
    norms = np.linalg.norm(matrix, axis=0)
    return np.where(norms == 0, 1.0, norms)


def _compute_min_gram_eigenvalue(matrix: Floats) -> float:
    if len(matrix) < matrix.shape[1]:
        return 0.0
    return float(np.linalg.svd(matrix / _compute_column_norms(matrix), compute_uv=False)[-1] ** 2)
