"""The exact solvers and the delay margin, against closed forms and independently computed values."""

import numpy as np
import pytest
from scipy.linalg import solve_continuous_are

from hil_controller.multi_agent.exact import compute_nash_gap, solve_nash_equilibrium
from hil_controller.multi_agent.game import CommunicationGraph, ConsensusGame
from hil_controller.multi_agent.learning import verify_gains
from support.agents import create_game

UNIT_GAINS = np.ones(5)
WEIGHTED_EDGES = [(0, 1, 2.0), (1, 2, 0.5), (2, 3, 1.0), (3, 0, 3.0), (0, 2, 1.0)]
WEIGHTED_GAME = ConsensusGame(CommunicationGraph.from_edges(4, WEIGHTED_EDGES, directed=True), 3.0, 4.0)
UNEQUAL_GAINS = np.array([0.7, 1.0, 1.5, 1.1])


@pytest.mark.parametrize("agent_count", [2, 3, 5, 9])
@pytest.mark.parametrize(("gamma", "neighbor_gamma"), [(4, 6), (1.5, 2)])
def test_complete_graph_matches_closed_form(agent_count, gamma, neighbor_gamma):
    c, beta = 1 - 1 / gamma**2, 1 - neighbor_gamma**2 / gamma**4
    k = np.sqrt((agent_count - 1) / ((agent_count + 1) * c - beta))
    game = create_game("complete", agent_count, gamma, neighbor_gamma)
    equilibrium = solve_nash_equilibrium(game, np.ones(agent_count))
    assert equilibrium.gain == pytest.approx(k * (agent_count * np.eye(agent_count) - 1))


@pytest.mark.parametrize(
    ("graph_name", "expected_row", "expected_trace", "expected_gap"),
    [
        ("ring", [1.703430, -0.789159, -0.062556, -0.062556, -0.789159], 3.671893, 0.006846),
        ("directed_ring", [0.929574, -0.059324, -0.090437, -0.166642, -0.613172], 1.913842, 0.064076),
        ("line", [0.755117, -0.676691, -0.021636, -0.027115, -0.029675], 1.802521, 0.017813),
    ],
)
def test_equilibrium_and_gap_match_reference_values(graph_name, expected_row, expected_trace, expected_gap):
    game = create_game(graph_name)
    equilibrium, L = solve_nash_equilibrium(game, UNIT_GAINS), game.graph.compute_laplacian()
    assert equilibrium.gain[0] == pytest.approx(expected_row, abs=1e-6)
    assert np.trace(equilibrium.value_matrices[0]) == pytest.approx(expected_trace, abs=1e-6)
    assert compute_nash_gap(game, UNIT_GAINS, L, L / 16).control == pytest.approx(expected_gap, abs=1e-6)


def test_nash_gap_is_zero_only_at_equilibrium():
    game, b = WEIGHTED_GAME, UNEQUAL_GAINS
    gain, attack_gain, _ = solve_nash_equilibrium(game, b)
    assert compute_nash_gap(game, b, gain, attack_gain) == pytest.approx((0, 0), abs=1e-9)
    assert compute_nash_gap(game, b, gain, 2 * attack_gain).adversary > 1e-3
    assert compute_nash_gap(game, b, -gain, attack_gain) == (np.inf, np.inf)


def test_local_gain_solves_riccati_equation():
    ds_dp = np.array([3.0, -2.0, -1.0])  # agent 0 receives from agents 1 and 2
    B, R = np.concatenate([ds_dp * UNEQUAL_GAINS[:3], ds_dp])[None], np.diag([1, 1, 1, -9, -16, -16])
    P = solve_continuous_are(np.zeros((1, 1)), B, np.eye(1), R)
    assert WEIGHTED_GAME.compute_local_gains(UNEQUAL_GAINS)[0] == pytest.approx((B.T @ P)[0, 0])


@pytest.mark.parametrize("graph_name", ["ring", "directed_ring"])
def test_delay_margin_matches_simulated_stability_boundary(graph_name):
    game, period_s = create_game(graph_name), 0.01
    gains, L = np.eye(game.graph.neighborhoods.member_count)[[0] * 5], game.graph.compute_laplacian()
    margin_s = verify_gains(game, gains, UNIT_GAINS, period_s, 0.0).delay_margin

    def simulate_final_range(delay_s):
        history = [np.arange(5.0)] * (round(delay_s / period_s) + 1)
        for _ in range(10_000):
            history = [*history[1:], history[-1] - period_s * L @ history[0]]
        return np.ptp(history[-1])

    assert simulate_final_range(0.9 * margin_s) < 0.5 < 10 < simulate_final_range(1.1 * margin_s)
    assert verify_gains(game, gains, UNIT_GAINS, period_s, 0.85 * margin_s).accepted
    assert not verify_gains(game, gains, UNIT_GAINS, period_s, 0.95 * margin_s).accepted
    assert not verify_gains(game, gains, UNIT_GAINS, period_s, 1.1 * margin_s).accepted
    assert not verify_gains(game, -gains, UNIT_GAINS, period_s, 0.0).accepted
