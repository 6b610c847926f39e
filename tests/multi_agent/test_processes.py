"""The agents in real time: a process for each, `hil inject`, live plots, and the serial link."""

import os
import signal
import socket
import subprocess
import sys

import msgpack
import numpy as np
import pytest
import zmq

from hil_controller import load_run
from support.agents import get_positions
from support.benches import TIMEOUT_S, run_hil, start_background_run, wait_until
from support.boards import start_board_process
from support.emulators import describe_missing_tools

FAST_RING = "plant.graph=[[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 4, 4], [4, 0, 4]]"  # it converges in seconds
UNBOUNDED_RUN = "rate=100", "phases.explore=2", "phases.operate=inf"
SURVIVING_AGENTS = [0, 1, 3, 4]


def has_reached_consensus(run_directory):
    """Return whether the surviving agents agree throughout the last 50 recorded ticks of operate."""
    trajectory = load_run(run_directory).operating_trajectory
    if trajectory is None or len(trajectory.times) < 50:
        return False
    return np.ptp(get_positions(trajectory)[-50:, SURVIVING_AGENTS], axis=1).max() < 0.02


@pytest.mark.realtime
def test_others_reach_consensus_when_agent_process_is_killed(tmp_path):
    attack = 'plant.attacks=[{agents = [2], kind = "constant", amplitude = 1.0}]'
    with start_background_run("agents", tmp_path / "run", FAST_RING, attack, *UNBOUNDED_RUN) as bench:
        bench.wait_for_samples()
        pids = bench.get_node_pids()
        os.kill(pids["agent2"], signal.SIGKILL)
        bench.wait_for_event("silent", "agent2")
        bench.wait_for_event("phase", "operate")
        wait_until(lambda: bench.wait_for_samples() or has_reached_consensus(bench.run_directory))
        bench.process.send_signal(signal.SIGINT)
        _, summary, errors = bench.wait_for_exit()
    assert {f"agent{i}" for i in range(5)} < pids.keys()
    assert (summary["accepted"], summary["fault"], summary["diverged"]) == (True, None, False), errors
    assert (summary["lost_agents"], summary["consensus"]) == ([2], True)

    assert run_hil("export", tmp_path / "run", "--out", tmp_path / "run.csv").returncode == 0
    table = np.genfromtxt(tmp_path / "run.csv", delimiter=",", names=True)
    assert np.isnan(table["p2_x"][-10])
    final_x = [table[f"p{i}_x"][-10] for i in SURVIVING_AGENTS]
    assert final_x == pytest.approx([summary["rendezvous"][0]] * 4, abs=0.05)


@pytest.mark.realtime
def test_running_agents_accept_inject_and_reject_set(tmp_path):
    run_directory = tmp_path / "run"
    with start_background_run("agents", run_directory, "plant.agents=3", *UNBOUNDED_RUN) as bench:
        bench.wait_for_event("phase", "operate")
        unknown_channel = run_hil("inject", run_directory, "p7_x", "--stuck")
        setpoint = run_hil("set", run_directory, "p0_x=1")
        assert run_hil("inject", run_directory, "p1_y", "--step", "30s").returncode == 0
        bench.wait_for_samples()
        assert run_hil("inject", run_directory, "u2_x", "--death").returncode == 0
        bench.wait_for_event("fault-injected", "u2_x")
        bench.wait_for_samples(80_000)
        bench.process.send_signal(signal.SIGINT)
        _, summary, errors = bench.wait_for_exit()
    assert (unknown_channel.returncode, setpoint.returncode) == (2, 2)
    assert "p7_x" in unknown_channel.stderr
    assert "no setpoint" in setpoint.stderr
    assert (summary["fault"], summary["lost_agents"]) == (None, [2]), errors
    samples = load_run(run_directory).raw
    assert np.diff(samples["u0_x"].stamps_ns).max() < 5e9 < 29e9 < np.diff(samples["u1_x"].stamps_ns).max()


@pytest.mark.realtime
@pytest.mark.parametrize("agent_count", [3, 17], ids=["separate_processes", "shared_process"])
def test_live_plot_publishes_all_agents(tmp_path, agent_count):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    overrides = f"plant.agents={agent_count}", f"plot.port={port}", "learning.method=reconciled", "rate=50"
    with (
        start_background_run("agents", tmp_path / "run", *overrides) as bench,
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
    ):
        subscriber.rcvtimeo = 1000 * TIMEOUT_S
        subscriber.subscribe("")
        subscriber.connect(f"tcp://127.0.0.1:{port}")
        frames = [msgpack.unpackb(subscriber.recv()) for _ in range(60)]
        bench.process.send_signal(signal.SIGINT)
        bench.wait_for_exit()
    trajectory = load_run(tmp_path / "run").trajectory
    rows = np.searchsorted(trajectory.times, [frame["timestamp"] - 1e-6 for frame in frames])
    suffixes = [f"{i}_{axis}" for i in range(agent_count) for axis in "xy"]
    for role, prefix, expected in ("states", "p", trajectory.states), ("controls", "u", trajectory.controls):
        assert [[frame[role][prefix + suffix] for suffix in suffixes] for frame in frames] == expected[
            rows
        ].tolist()
    assert frames[0]["disturbances"].keys() == {f"v{suffix}" for suffix in suffixes}


@pytest.mark.realtime
@pytest.mark.skipif(bool(describe_missing_tools("cc")), reason="it needs a C compiler")
def test_learned_policy_runs_on_board(run_agents, tmp_path):
    policy_file = run_agents({"plant.graph": "complete", "phases.operate": 0.0}).run.path / "policy.json"
    rate_option = "--set", "rate=50"
    with start_board_process(tmp_path, "agents", *rate_option, "--watchdog", "30s"):
        paths = "--port", tmp_path / "board", "--out", tmp_path / "board-run"
        process = run_hil("deploy", policy_file, "--config", "agents", *rate_option, "--duration", 2, *paths)
    assert process.returncode == 0, process.stderr
    position_ranges = np.ptp(get_positions(load_run(tmp_path / "board-run").trajectory), axis=1).max(axis=1)
    assert np.nanmin(position_ranges) < 0.01 * np.nanmax(position_ranges)


def test_realtime_nodes_import_no_slow_library():
    code = "import hil_controller.multi_agent.agent_node, hil_controller.multi_agent.rig, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "polars", "pydantic", "matplotlib"} & set(modules)
