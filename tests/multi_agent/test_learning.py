"""Complete runs in virtual time, with the preset's clock errors, quantizers and attacks."""

import re

import numpy as np
import pytest

from hil_controller import Policy, deploy, load_bench
from support.agents import IDEAL_SENSORS
from support.benches import compute_gain_error

ONLINE_RUN = {"rate": 100, "phases.explore": 40.0, "phases.operate": 20.0}
BATCH_RUN = {"rate": 100, "phases.explore": 22.0, "phases.operate": 10.0}
RING_LAPLACIAN = 2 * np.eye(5) - np.roll(np.eye(5), 1, 0) - np.roll(np.eye(5), -1, 0)
LOCAL_RING_GAIN = 0.838116 * RING_LAPLACIAN


def test_online_law_finds_complete_graph_gain(run_agents):
    result = run_agents(ONLINE_RUN | {"plant.graph": "complete"})
    assert result.exit_code == 0
    assert result.summary["consensus"]
    assert compute_gain_error(result.gain, 0.916157 * (5 * np.eye(5) - 1)) < 0.005


@pytest.mark.parametrize(("graph", "max_gap"), [("ring", 0.002), ("line", 0.01), ("directed_ring", 0.04)])
def test_online_law_approaches_equilibrium(run_agents, graph, max_gap):
    summaries = [
        run_agents(ONLINE_RUN | {"plant.graph": graph, "seed": seed, "rate": 25}).summary for seed in range(5)
    ]
    assert all(summary["consensus"] for summary in summaries)
    assert np.median([summary["nash_gap"] for summary in summaries]) < max_gap


def test_online_law_supports_edge_weights_and_other_gammas(run_agents):
    """The graph is complete, so the critic can be exact."""
    plant = {"agents": 3, "graph": [[0, 1, 2.0], [1, 2, 0.5], [0, 2]], "gamma": 1.5, "neighbour_gamma": 2.0}
    result = run_agents({f"plant.{key}": value for key, value in plant.items()} | {"phases.explore": 40.0})
    assert result.accepted
    assert result.summary["gain_error"] < 0.01


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"plant.latency": 0.7}, "a sensor's latency is (69|70). ms"),
        ({"plant.latency": 0.35, "plant.graph": "complete", "learning.sync": False}, "latency is 3[45]. ms"),
        ({"plant.latency": 0.35, "plant.actuator_gain": 2.0}, "the delay margin is"),
        ({"plant.latency": 0.7, "phases.explore": 8.0}, "the delay margin is"),
        ({"plant.actuator_gain": 0.35}, "assumes an actuator gain of 1, but agent.'s is about 0.3"),
        ({"plant.agent.3.actuator_gain": 0.4, "plant.graph": "line"}, "agent3's is about 0.4"),
    ],
)
def test_online_gains_are_rejected_if_model_assumptions_fail(run_agents, overrides, reason):
    result = run_agents({"phases.explore": 30.0, "seed": 3} | overrides)
    assert (result.exit_code, result.accepted, result.run.get_phase_start("operate")) == (1, False, None)
    assert re.search(reason, result.reason), result.reason


@pytest.mark.parametrize(
    "overrides",
    [
        {"plant.latency": 0.25},
        {"plant.actuator_gain": [0.9, 1.1]},
        {"plant.noise": 0.1},
        {"plant.attacks.1.amplitude": 6.0, "plant.attacks.1.until": 40.0},
    ],
)
def test_online_gains_are_accepted_despite_harmless_imperfections(run_agents, overrides):
    result = run_agents({"phases.explore": 40.0, "phases.operate": 0.0, "seed": 3} | overrides)
    assert result.accepted, result.reason
    assert result.summary["gain_error"] < 0.1


def test_unverified_gains_run_with_gate_off(run_agents):
    result = run_agents({"learning.gate": False, "plant.actuator_gain": 0.35, "phases.operate": 2.0})
    assert (result.accepted, result.passed, result.exit_code) == (False, True, 0)
    assert result.run.get_phase_start("operate") is not None
    assert not result.run.policy.verdict.accepted


@pytest.mark.parametrize("sync", [True, False])
def test_clock_errors_bias_paper_method_but_not_reconciled(run_agents, sync):
    reconciled, paper = (
        run_agents(BATCH_RUN | {"learning.method": method, "learning.sync": sync})
        for method in ("reconciled", "paper")
    )
    assert reconciled.summary["consensus"]
    assert compute_gain_error(reconciled.gain, LOCAL_RING_GAIN) < 0.003
    assert 0.01 < compute_gain_error(paper.gain, LOCAL_RING_GAIN) < 0.1


def test_paper_method_is_exact_with_ideal_sensors(run_agents):
    result = run_agents(BATCH_RUN | IDEAL_SENSORS | {"learning.method": "paper"})
    assert compute_gain_error(result.gain, LOCAL_RING_GAIN) < 1e-4


def test_batch_method_identifies_actuator_gains_and_clock_offsets(run_agents):
    b = np.array([0.5, 2.0, 1.0, 0.8, 1.3])
    overrides = {f"plant.agent.{i}.actuator_gain": gain for i, gain in enumerate(b.tolist())}
    overrides |= {"plant.agent.2.clock": {"offset": 30.0}, "plant.agent.2.latency": 0.05}
    result = run_agents(BATCH_RUN | overrides | {"learning.method": "reconciled"})
    k = 2 * b / np.sqrt(4 * (b**2 - 1 / 16) + np.roll(b, 1) ** 2 + np.roll(b, -1) ** 2 - 2 / 36)
    assert compute_gain_error(result.gain, k[:, None] * RING_LAPLACIAN) < 0.005
    assert result.summary["clocks"]["agent2"]["offset"] == pytest.approx(30.05, abs=0.002)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [({"plant.noise": 1.0}, "do not explain its sensor"), ({"phases.explore": 3.0}, "raise phases.explore")],
)
def test_batch_with_insufficient_data_is_not_deployed(run_agents, overrides, reason):
    result = run_agents(BATCH_RUN | {"learning.method": "reconciled"} | overrides)
    assert (result.exit_code, result.run.policy, result.run.get_phase_start("operate")) == (1, None, None)
    assert reason in result.reason


def test_published_update_laws_diverge_with_ideal_sensors(run_agents):
    overrides = {"plant.attacks": [], "rate": 200, "learning.method": "online-paper"}
    summary = run_agents(IDEAL_SENSORS | overrides).summary
    assert (summary["diverged"], summary["accepted"]) == (True, False)


def test_policy_file_controls_agents_as_one_plant(run_agents, tmp_path):
    result = run_agents({"plant.graph": "complete", "phases.explore": 30.0})
    policy, p = Policy.load(result.run.path / "policy.json"), np.arange(10.0) ** 2
    assert policy.control(p) == pytest.approx((-result.gain @ p.reshape(5, 2)).ravel())
    assert policy.adversary(p) == pytest.approx(-policy.control(p) / 16)
    s = (5 * np.eye(5) - 1) @ p.reshape(5, 2)
    assert policy.value(p) == pytest.approx((0.124063 + 5 * 0.083981) * np.sum(s**2), rel=0.02)
    bench = load_bench("agents", {"rate": 50, "phases.operate": 3.0})
    deployment = deploy(policy, bench, virtual=True, out=tmp_path / "deployment", report=False)
    assert np.ptp(deployment.run.trajectory.states[-1].reshape(5, 2), axis=0).max() < 1e-3


def test_large_network_learns_from_decimated_log(run_agents):
    result = run_agents(
        BATCH_RUN | {"plant.agents": 70, "phases.operate": 0.0, "learning.method": "reconciled"}
    )
    assert result.accepted
    assert np.diag(result.gain) == pytest.approx(2 * 0.838116, rel=0.01)
    assert np.diff(result.run.trajectory.times)[0] == pytest.approx(0.03)
