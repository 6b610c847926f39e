"""Attacks, sensors, limits, message loss and agent failures."""

import numpy as np
import pytest

from hil_controller.multi_agent.network import GainUpdate, NeighborMessage
from hil_controller.simulation.channel_model import LogarithmicQuantizer, UniformQuantizer
from support.agents import compute_attacks, get_positions

CONSTANT_ATTACK = {"plant.attacks": [{"agents": [1], "kind": "constant", "amplitude": 1.0}]}


def test_each_attack_kind_acts_only_on_target_agent(run_agents):
    attacks = [
        {"agents": [0], "kind": "constant", "amplitude": 0.5, "at": 1.0, "until": 3.0},
        {"agents": [1], "kind": "sine", "amplitude": 2.0, "frequency": 0.25},
        {"agents": [2], "kind": "random", "rms": 0.7, "band": [0.5, 3.0]},
        {"agents": [3], "kind": "worst"},
    ]
    run = run_agents({"plant.attacks": attacks}).run
    v, t = compute_attacks(run.trajectory), run.trajectory.times[:-1]
    assert v[:, 0, 0] == pytest.approx(0.5 * ((t > 0.999) & (t < 2.999)), abs=1e-9)
    assert v[:, 1, 1] == pytest.approx(2 * np.sin(np.pi * t / 2), abs=1e-9)
    assert v[:, 2].std(axis=0) == pytest.approx(0.7, rel=0.15)
    assert v[:, 4] == pytest.approx(0, abs=1e-9)
    operation = run.operating_trajectory
    assert compute_attacks(operation)[:, 3] == pytest.approx(-operation.controls[:-1, 6:8] / 16, abs=1e-9)


def test_constant_attack_leaves_predicted_disagreement(run_agents):
    result = run_agents(CONSTANT_ATTACK | {"plant.latency": 0, "plant.quantizer.rho": 1})
    *offsets, _ = np.linalg.solve(np.block([[result.gain, np.ones((5, 1))], [np.ones(5), 0]]), np.eye(6)[1])
    assert result.summary["disagreement"]["final"] == pytest.approx(np.sqrt(2) * np.std(offsets), rel=0.01)
    assert (result.summary["consensus"], result.summary["diverged"]) == (False, False)


def test_per_agent_latency_quantizer_and_clock_apply(run_agents):
    agent = {"latency": 0.04, "clock": {"offset": 7.0}, "quantizer": {"kind": "uniform", "step": 0.25}}
    run = run_agents({"plant.agent.2": agent, "phases.explore": 1.0, "phases.operate": 0.0}).run
    x, samples = get_positions(run.trajectory)[:-2, :, 0], run.raw["s2_x"]
    expected = sum(0.25 * np.round((x[:, 2] - x[:, j]) / 0.25) for j in (1, 3))
    assert samples.values[2:] == pytest.approx(expected)
    assert samples.stamps_ns * 1e-9 == pytest.approx(run.trajectory.times + 7.0)


@pytest.mark.parametrize(
    "quantizer", [LogarithmicQuantizer(0.98), LogarithmicQuantizer(0.5, 3.0), UniformQuantizer(0.1)]
)
def test_array_quantizer_matches_scalar_quantizer(quantizer):
    values = np.append(np.random.default_rng(0).normal(size=200) ** 3, 0.0)
    assert quantizer.quantize_array(values) == pytest.approx(list(map(quantizer.create_filter(), values)))


def test_supervisor_saturates_falls_back_and_stops(run_agents):
    common_attack = [{"agents": [0, 1, 2, 3, 4], "kind": "constant", "amplitude": 10.0, "at": 11.0}]
    result = run_agents(
        {"plant.attacks": common_attack, "plant.position_limit": 50.0, "plant.control_limit": 2.0}
    )
    assert np.abs(result.run.trajectory.controls).max() == 2.0
    assert (result.exit_code, result.summary["fallbacks"]) == (3, 1)
    assert "passed its limit" in result.summary["fault"]
    assert 49.0 < result.run.trajectory.states.max() < 50.5
    assert not result.run.trajectory.controls[-1].any()


def test_learning_tolerates_half_of_neighbor_messages_lost(run_agents, filter_agent_messages):
    rng = np.random.default_rng(0)
    filter_agent_messages(
        lambda node, time_s, message: not isinstance(message, NeighborMessage) or rng.random() < 0.5
    )
    summary = run_agents({"plant.graph": "star", "phases.explore": 30.0}).summary
    assert summary["consensus"]
    assert summary["nash_gap"] < 0.002


def test_lost_gain_update_is_resent_before_acknowledgement(run_agents, filter_agent_messages):
    filter_agent_messages(
        lambda node, time_s, message: node != "agent4" or not isinstance(message, GainUpdate) or time_s > 11
    )
    result = run_agents({"phases.operate": 4.0})
    (swap,) = (event for event in result.run.events if event.kind == "swap")
    assert result.exit_code == 0
    assert 11.0 < swap.time_ns * 1e-9 < 11.2


@pytest.mark.parametrize(
    ("graph", "method", "failure_time_s"),
    [
        ("ring", "online", 3),
        ("directed_ring", "online", 11),
        ("complete", "online", 0),
        ("ring", "reconciled", 5),
    ],
)
def test_others_reach_consensus_when_attacked_agent_fails(
    run_agents, filter_agent_messages, graph, method, failure_time_s
):
    filter_agent_messages(lambda node, time_s, message: node != "agent1" or time_s < failure_time_s)
    result = run_agents(CONSTANT_ATTACK | {"plant.graph": graph, "learning.method": method})
    final = get_positions(result.run.trajectory)[-1]
    assert (result.exit_code, result.summary["lost_agents"], result.summary["consensus"]) == (0, [1], True)
    assert np.ptp(final[[0, 2, 3, 4]], axis=0).max() < 0.05 < 10 < np.linalg.norm(final[1] - final[0])


def test_each_component_of_partitioned_graph_converges(run_agents, filter_agent_messages):
    filter_agent_messages(lambda node, time_s, message: node != "agent2" or time_s < 0.1)
    result = run_agents({"plant.graph": "line"})
    final = get_positions(result.run.trajectory)[-1]
    assert (result.summary["consensus"], result.summary["diverged"]) == (False, False)
    assert final[[0, 3]] == pytest.approx(final[[1, 4]], abs=1e-3)


def test_stalled_agent_reconnects(run_agents, filter_agent_messages):
    filter_agent_messages(lambda node, time_s, message: node != "agent3" or not 2 < time_s < 5)
    result = run_agents()
    assert [event.kind for event in result.run.events if "agent3" in event.text] == ["silent", "back"]
    assert (result.summary["lost_agents"], result.summary["consensus"]) == ([], True)


def test_failure_of_all_agents_ends_run_with_fault(run_agents, filter_agent_messages):
    filter_agent_messages(lambda node, time_s, message: time_s < 1)
    result = run_agents()
    assert (result.exit_code, result.accepted) == (3, False)
    assert not result.run.trajectory.controls[-50:].any()
