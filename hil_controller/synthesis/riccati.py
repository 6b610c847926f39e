"""The linear-quadratic zero-sum game (H-infinity state feedback) at an equilibrium, with integral action."""

from dataclasses import dataclass, replace
from math import inf, sqrt
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg.lapack import dgebal, dgees

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import GameWeights
from hil_controller.synthesis.policy_iteration import PlayerGains, PolicyIterationResult
from hil_drivers.control_law import to_rows

# Riccati residual, relative to the equation's terms. Below the minimum gamma, rounding can give the Hamiltonian a
# stable subspace that is not a solution.
RESIDUAL_TOLERANCE = 1e-5
MIN_DAMPING_RATIO = 1e-9  # an eigenvalue with less lies on the imaginary axis, up to rounding
GAMMA_SEARCH_FACTOR = 1e4  # the bisection brackets its initial estimate by this factor on each side
GAMMA_PRECISION = 1.002  # ratio of the final bracket; messages report gamma to 3 or 4 digits


class LinearModel(NamedTuple):
    """x' = A x + B u + D d. With no measured disturbance, D equals B."""

    A: Floats
    B: Floats
    D: Floats


class RiccatiSolution(NamedTuple):
    """V = s'Ps, u = -K s and the worst-case d = L s, where s holds the state errors and then their integrals."""

    P: Floats
    K: Floats
    L: Floats

    @classmethod
    def from_iteration(cls, result: PolicyIterationResult) -> Self:
        return cls(result.value_matrix, result.gain, result.adversary_gain)


@dataclass(frozen=True)
class QuadraticCost:
    """The integral of e'Qe + sum_i integral_weights[i] (integral of e[i])^2 + u'Ru - gamma^2 d'd."""

    Q: Floats
    R: Floats
    gamma: float  # inf for no adversary
    integral_weights: Floats  # one for each state; 0 for a state with no integrator

    @classmethod
    def from_game(cls, game: GameWeights) -> Self:
        integral_weights = np.array(game.integral or (0.0,) * len(game.Q))
        return cls(np.array(game.Q), np.array(game.R), game.gamma or inf, integral_weights)

    def to_game(self) -> GameWeights:
        gamma = None if self.gamma == inf else float(self.gamma)
        return GameWeights(to_rows(self.Q), to_rows(self.R), gamma, tuple(self.integral_weights.tolist()))

    @property
    def integrator_selector(self) -> Floats:
        """The rows of the identity matrix for the states that have an integrator."""
        return np.eye(len(self.Q))[self.integral_weights > 0]

    @property
    def state_weight(self) -> Floats:
        """The weight matrix on the augmented state s."""
        n, weights = len(self.Q), self.integral_weights
        matrix = np.diag(np.concatenate([np.zeros(n), weights[weights > 0]]))
        matrix[:n, :n] = self.Q
        return matrix

    def compute_player_gains(self, disturbance_count: int) -> PlayerGains:
        """Return the players' gains for policy iteration, with `disturbance_count` measured disturbances."""
        weight = None if self.gamma == inf else self.gamma**2 * np.eye(disturbance_count or len(self.R))
        return PlayerGains.from_weights(self.R, weight, disturbance_count)

    def augment_model(self, model: LinearModel) -> LinearModel:
        """Append the integrator states to `model`."""
        if not self.integral_weights.any():
            return model
        n, size = len(self.Q), len(self.Q) + len(self.integrator_selector)
        A = np.zeros((size, size))
        A[:n, :n], A[n:, :n] = model.A, self.integrator_selector
        return LinearModel(A, np.eye(size, n) @ model.B, np.eye(size, n) @ model.D)


def solve_hinf_riccati(model: LinearModel, cost: QuadraticCost) -> RiccatiSolution | None:
    """Solve A'P + PA + Q - P (B R^-1 B' - D D' / gamma^2) P = 0.

    Parameters
    ----------
    model : x' = A x + B u + D d, before augmentation with integrator states.
    cost : Weights Q and R, integrator weights, and the attenuation level gamma.

    Returns
    -------
    P, K and L, with u = -K s and worst-case d = L s; None unless A - BK and A - BK + DL are both stable.
    """
    A, B, D = cost.augment_model(model)
    Q, D_scaled = cost.state_weight, D / cost.gamma
    gain_factor = np.linalg.solve(cost.R, B.T)
    if (P := _solve_by_schur(A, B @ gain_factor - D_scaled @ D_scaled.T, Q)) is None:
        return None
    K, W = gain_factor @ P, D_scaled.T @ P
    positive_terms, negative_terms = Q + W.T @ W, K.T @ cost.R @ K
    scales = np.sqrt(np.diag(positive_terms + negative_terms))
    scales += RESIDUAL_TOLERANCE * scales.max()
    residual = A.T @ P + P @ A + positive_terms - negative_terms
    is_solution = (np.abs(residual) <= RESIDUAL_TOLERANCE * np.outer(scales, scales)).all()
    if not (is_solution and is_stable(A - B @ K)):
        return None
    return RiccatiSolution(P, K, W / cost.gamma)


def _solve_by_schur(A: Floats, G: Floats, Q: Floats) -> Floats | None:
    """Return the solution of A'P + PA + Q - PGP = 0 for which A - GP is stable, or None.

    [I; P] spans the stable invariant subspace of the balanced Hamiltonian (Laub's method). On small matrices this
    takes a tenth of the time of SciPy's generalized solver, and a design solves hundreds of them.
    """
    n = len(A)
    hamiltonian = np.empty((2 * n, 2 * n))
    hamiltonian[:n, :n], hamiltonian[:n, n:], hamiltonian[n:, :n], hamiltonian[n:, n:] = A, -G, -Q, -A.T
    if not np.isfinite(hamiltonian).all():
        return None
    balanced, _, _, scale, _ = dgebal(hamiltonian, scale=1, permute=0)
    _, stable_count, real, imaginary, vectors, _, info = dgees(lambda real, _: real < 0, balanced, sort_t=1)
    if info or stable_count != n or (np.abs(real) <= MIN_DAMPING_RATIO * np.abs(imaginary)).any():
        return None
    try:
        P = np.linalg.solve(vectors[:n, :n].T, vectors[n:, :n].T) * scale[n:] / scale[:n, None]
    except np.linalg.LinAlgError:
        return None
    return np.asarray((P + P.T) / 2)


def is_stable(A: Floats) -> bool:
    """Return whether every eigenvalue of A has a negative real part."""
    return bool(np.linalg.eigvals(A).real.max() < 0)


def find_min_gamma(model: LinearModel, cost: QuadraticCost) -> float:
    """Find the minimum gamma with a stabilizing Riccati solution by bisection, to within GAMMA_PRECISION.

    The result is inf if no gamma has a solution, and 0 if the disturbance does not affect the cost.
    """
    lqr = solve_hinf_riccati(model, replace(cost, gamma=inf))
    if lqr is None:
        return inf
    A, B, D = cost.augment_model(model)
    min_decay_rate = -np.linalg.eigvals(A - B @ lqr.K).real.max()
    estimate = sqrt(max(np.trace(D.T @ lqr.P @ D), 0.0) / min_decay_rate)
    if not estimate:
        return 0.0
    low, high = estimate / GAMMA_SEARCH_FACTOR, estimate * GAMMA_SEARCH_FACTOR
    while high > GAMMA_PRECISION * low:
        middle = sqrt(low * high)
        low, high = (
            (low, middle) if solve_hinf_riccati(model, replace(cost, gamma=middle)) else (middle, high)
        )
    return high


def compute_gain_distance(
    K: Floats, K_reference: Floats, R: Floats, state_scale: Floats, min_control_rms: float = 0.0
) -> float:
    """Return the relative distance of K from `K_reference`, in the norm |R^(1/2) K|.

    It is the maximum of three ratios: for the state gain scaled by `state_scale`, for the unscaled and unweighted
    state gain, and for the integral gain. If the scaled reference gain is below `min_control_rms`, the weighted RMS of
    a policy's nonlinear terms, the scaled difference is divided by that instead.
    """
    n, R_root = len(state_scale), np.linalg.cholesky(R).T

    def compute_norms(gain: Floats) -> Floats:
        blocks = R_root @ gain[:, :n] * state_scale, gain[:, :n], R_root @ gain[:, n:]
        return np.array([np.linalg.norm(block) for block in blocks])

    difference_norms, reference_norms = compute_norms(K - K_reference), compute_norms(K_reference)
    if reference_norms[0] < min_control_rms:
        return float(difference_norms[0] / min_control_rms)
    return float(np.max(difference_norms / (reference_norms + np.finfo(float).tiny)))
