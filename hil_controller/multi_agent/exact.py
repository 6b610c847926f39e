"""The exact Nash equilibrium of the consensus game, from the plant equations p_i' = b_i u_i + v_i.

Gains are N x N and act on one axis: u = -K p and v = attack_gain p. The mean position is uncontrolled, so the
equations are solved for T'p, where the columns of T are an orthonormal basis of the disagreement subspace.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import null_space, solve_continuous_are, solve_continuous_lyapunov

from hil_controller.common.arrays import Floats
from hil_controller.multi_agent.game import ConsensusGame

MAX_NASH_AGENTS = 32  # the computation time grows as N^4
MAX_ITERATIONS = 500
CONVERGENCE_TOLERANCE = 1e-10  # relative change of the value gradients
STEP_SIZE = 0.7  # all agents update simultaneously, and full steps can cycle
MAX_GAIN_GROWTH = 1e4  # relative to the initial gains; beyond it the iteration has diverged


class NashEquilibrium(NamedTuple):
    gain: Floats
    attack_gain: Floats
    value_matrices: Floats  # J_i = p' value_matrices[i] p / 2


class NashGap(NamedTuple):
    """The largest fraction of its J_i that one player can gain by a unilateral change of policy."""

    control: float
    adversary: float


def solve_nash_equilibrium(game: ConsensusGame, b: Floats) -> NashEquilibrium | None:
    """Solve the coupled Riccati equations for the actuator gains `b`, by damped policy iteration.

    Each iteration solves A'P_i + P_i A + Q_i = 0 for the closed loop A, and moves the policies toward
    u_i = -b_i dV_i/dp_i and v_i = dV_i/dp_i / gamma^2. Returns None if it does not converge.
    """
    L, T = game.graph.compute_laplacian(), _compute_disagreement_basis(game)
    gradients = L  # row i gives dV_i/dp_i
    for _ in range(MAX_ITERATIONS):
        gain, attack_gain = b[:, None] * gradients, gradients / game.gamma**2
        A = T.T @ (attack_gain - b[:, None] * gain) @ T
        if not _is_hurwitz(A) or np.abs(gradients).max() > MAX_GAIN_GROWTH * L.max():
            return None
        costs = _build_cost_matrices(game, gain @ T, attack_gain @ T, include_own_inputs=True)
        value_matrices = T @ np.array([solve_continuous_lyapunov(A.T, -Q) for Q in costs]) @ T.T
        step = np.einsum("iij->ij", value_matrices) - gradients
        if np.linalg.norm(step) <= CONVERGENCE_TOLERANCE * np.linalg.norm(gradients):
            return NashEquilibrium(gain, attack_gain, value_matrices)
        gradients = gradients + STEP_SIZE * step
    return None


def compute_nash_gap(game: ConsensusGame, b: Floats, gain: Floats, attack_gain: Floats) -> NashGap:
    """Compare each player's policy with its best response, with all other agents' policies fixed.

    Costs are traces of value matrices, relative to that of the agent's saddle point. A gap is infinite if
    the closed loop is unstable or a best response is unbounded.
    """
    T, gamma = _compute_disagreement_basis(game), game.gamma
    K, V = gain @ T, attack_gain @ T
    velocities = V - b[:, None] * K
    if not _is_hurwitz(T.T @ velocities):
        return NashGap(np.inf, np.inf)
    gaps = []
    for i, Q in enumerate(_build_cost_matrices(game, K, V, include_own_inputs=False)):
        B, k, v = T[i, :, None], K[i, None], V[i, None]
        A = T.T @ velocities - B @ velocities[i, None]
        saddle_cost = _compute_riccati_trace(A, B, Q, b[i] ** 2 - gamma**-2)
        worst_case_cost = _compute_riccati_trace(A - b[i] * B @ k, B, Q + k.T @ k, -(gamma**-2))
        actual_cost = np.trace(solve_continuous_lyapunov(velocities.T @ T, gamma**2 * v.T @ v - k.T @ k - Q))
        gaps.append((worst_case_cost - np.array([saddle_cost, actual_cost])) / abs(saddle_cost))
    return NashGap(*np.nan_to_num(gaps, nan=np.inf).max(axis=0).tolist())


def _compute_disagreement_basis(game: ConsensusGame) -> Floats:
    return np.asarray(null_space(np.ones((1, game.graph.agent_count))))


def _is_hurwitz(A: Floats) -> bool:
    return bool(np.isfinite(A).all() and np.linalg.eigvals(A).real.max() < 0)


def _build_cost_matrices(
    game: ConsensusGame, K: Floats, V: Floats, *, include_own_inputs: bool
) -> list[Floats]:
    """Return each agent's running-cost matrix under u = -K T'p and v = V T'p."""
    S, costs = game.graph.compute_laplacian() @ _compute_disagreement_basis(game), []
    for i, neighbors in enumerate(map(list, game.graph.neighbors)):
        K_j, V_j = K[neighbors], V[neighbors]
        Q = np.outer(S[i], S[i]) + K_j.T @ K_j - game.neighbor_gamma**2 * V_j.T @ V_j
        costs.append(Q + include_own_inputs * (np.outer(K[i], K[i]) - game.gamma**2 * np.outer(V[i], V[i])))
    return costs


def _compute_riccati_trace(A: Floats, B: Floats, Q: Floats, weight: float) -> float:
    """Return the trace of the stabilizing X in A'X + XA + Q - weight X B B' X = 0, or NaN if none exists."""
    try:
        X = solve_continuous_are(A, B, (Q + Q.T) / 2, np.array([[1 / weight]]))
    except np.linalg.LinAlgError, ValueError:
        return np.nan
    return float(np.trace(X)) if _is_hurwitz(A - weight * B @ B.T @ X) else np.nan
