"""Real-time runs with real processes and sockets. scripts/acceptance/check_chaos.py checks the shutdown times."""

import os
import random
import re
import resource
import signal
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq

from hil_controller import load_bench, load_run, run
from hil_controller.bench.runner import prepare_run
from hil_controller.messages import decode_message
from hil_controller.runtime import launcher
from hil_controller.runtime.commands import COMMAND_ADDRESS_FILE
from hil_controller.runtime.transport import IPC_SCHEME, get_socket_directory
from support.benches import (
    compute_gain_error,
    compute_spring_gain,
    is_alive,
    run_hil,
    start_background_run,
    wait_until,
)
from support.launcher_environment import create_environment
from support.open_files import hold_open_files

pytestmark = pytest.mark.realtime

INFINITE_OPERATE = "phases.operate=inf"
INFINITE_EXPLORE = "phases.explore=600", "controls.u.safe=0.25"
SHORT_RUN = "phases.explore=1", "phases.operate=0.2", "learning.method=paper", "learning.gate=false"
SHORT_HEARTBEAT_TIMEOUT_S = 3.0
SHORT_HEARTBEAT_SCRIPT = f"""
if "run" in sys.orig_argv:
    from hil_controller.runtime import launcher
    launcher.HEARTBEAT_TIMEOUT_S = {SHORT_HEARTBEAT_TIMEOUT_S}
"""


def read_command_address(bench):
    return (bench.run_directory / COMMAND_ADDRESS_FILE).read_text()


def get_plant_address(bench):
    return f"{IPC_SCHEME}{get_socket_directory(read_command_address(bench))}/0"


def test_run_is_unaffected_by_wall_clock_steps(spring, tmp_path):
    env = create_environment(
        tmp_path,
        "import itertools, time\n"
        "real, jumps = time.time, itertools.cycle([3600, -3600])\n"
        "time.time = lambda: real() + next(jumps)\n"
        "time.time_ns = lambda: int(time.time() * 1e9)\n",
    )
    with start_background_run(spring, tmp_path / "run", env=env) as bench:
        bench.wait_for_event("phase", "explore")
        assert set(bench.get_node_pids()) == {"(plant)", "(learner)", "(recorder)", "p", "v", "u"}
        exit_code, summary, stderr = bench.wait_for_exit()
    assert (exit_code, stderr, summary["samples"]["lost"]) == (0, "", 0)
    assert summary["samples"]["received"] == 3 * summary["timing"]["ticks"]
    assert compute_gain_error(summary["gain"], compute_spring_gain()) < 0.02
    assert summary["clocks"]["p"]["drift_ppm"] == pytest.approx(5000, abs=100)
    assert np.median(np.diff(load_run(bench.run_directory).trajectory.times)) == pytest.approx(0.002)


def check_shutdown_on_signal(bench, signal_number):
    """Send the signal as a terminal or `kill` does, check the outputs and the cleanup, and return the summary."""
    pids, socket_directory = bench.get_node_pids(), get_socket_directory(read_command_address(bench))
    (os.killpg if signal_number == signal.SIGINT else os.kill)(bench.process.pid, signal_number)
    exit_code, summary, stderr = bench.wait_for_exit()
    if signal_number == signal.SIGKILL:
        wait_until(lambda: not any(map(is_alive, pids.values())))
    assert not any(map(is_alive, pids.values()))
    assert exit_code == (-9 if signal_number == signal.SIGKILL else 128 + signal_number)
    assert "Traceback" not in stderr
    assert load_run(bench.run_directory).raw["u"].values[-1] == 0.25
    assert not socket_directory.exists()
    return summary


def test_killed_launcher_leaves_safe_outputs_and_no_process(spring, tmp_path):
    with start_background_run(spring, tmp_path / "run", *INFINITE_EXPLORE) as bench:
        bench.wait_for_samples()
        check_shutdown_on_signal(bench, signal.SIGKILL)


def test_sigint_ends_run_with_suspended_node(spring, tmp_path):
    with start_background_run(spring, tmp_path / "run", *INFINITE_EXPLORE) as bench:
        bench.wait_for_samples()
        os.kill(bench.get_node_pids()["(learner)"], signal.SIGSTOP)
        bench.wait_for_samples()
        assert check_shutdown_on_signal(bench, signal.SIGINT)["interrupted"]


def test_plant_exit_ends_run(spring, tmp_path):
    with start_background_run(spring, tmp_path / "run", "phases.explore=600") as bench:
        bench.wait_for_samples()
        pids = bench.get_node_pids()
        os.kill(pids["(plant)"], signal.SIGKILL)
        exit_code, summary, _ = bench.wait_for_exit()
        assert not any(map(is_alive, pids.values()))
    assert (exit_code, "(plant) process was killed" in summary["fault"]) == (3, True)
    assert summary["samples"]["received"] > 0


def test_killed_nodes_restart_with_latest_policy(spring, tmp_path):
    with start_background_run(
        spring, tmp_path / "run", INFINITE_OPERATE, "phases.explore=5", env=create_environment(tmp_path)
    ) as bench:
        bench.wait_for_samples()
        os.kill(bench.get_node_pids()["p"], signal.SIGKILL)
        bench.wait_for_event("swap")
        for name in "u", "(learner)", "(recorder)":
            pid = bench.get_node_pids()[name]
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda name=name, pid=pid: bench.get_node_pids().get(name, pid) != pid)
        wait_until(
            lambda: (
                load_run(bench.run_directory).raw["u"].boot[-1] == 1
                and len(list(bench.run_directory.glob("samples/*"))) == 2
            )
        )
        bench.wait_for_samples()
        bench.process.terminate()
        exit_code, summary, _ = bench.wait_for_exit()
    recorded_run = load_run(bench.run_directory)
    assert (exit_code, compute_gain_error(summary["gain"], compute_spring_gain()) < 0.02) == (0, True)
    assert (recorded_run.raw["u"].version[-1], recorded_run.raw["p"].boot[-1]) == (1, 1)
    assert 0 < summary["samples"]["lost"] == 3 * summary["timing"]["ticks"] - summary["samples"]["received"]
    assert np.isnan(recorded_run.aligned["p"]).any()


def test_restarted_recorder_receives_missed_policy_and_events(spring, tmp_path):
    with start_background_run(
        spring, tmp_path / "run", INFINITE_OPERATE, env=create_environment(tmp_path)
    ) as bench:
        bench.wait_for_event("phase", "explore")
        pids = bench.get_node_pids()
        os.kill(pids["(recorder)"], signal.SIGSTOP)
        with zmq.Context() as context, context.socket(zmq.SUB) as plant:
            plant.subscribe(b"status")
            plant.connect(get_plant_address(bench))
            wait_until(lambda: plant.poll(10) and decode_message(plant.recv()).rig.version)
        os.kill(pids["(recorder)"], signal.SIGKILL)
        bench.wait_for_event("swap")
        bench.process.terminate()
        assert bench.wait_for_exit()[1]["policy_version"] == 1
    phases = [event.text for event in load_run(bench.run_directory).events if event.kind == "phase"]
    assert phases == ["explore", "learn", "trial", "operate", "done"]


def test_suspended_run_with_long_tmpdir_counts_missed_ticks_and_ends_on_sigterm(spring, tmp_path):
    """All processes are suspended for longer than the heartbeat timeout, as by Ctrl-Z."""
    (long_directory := tmp_path / ("x" * 200)).mkdir()
    env = create_environment(tmp_path, SHORT_HEARTBEAT_SCRIPT) | {"TMPDIR": str(long_directory)}
    with start_background_run(spring, tmp_path / "run", *INFINITE_EXPLORE, env=env) as bench:
        bench.wait_for_samples()
        assert get_socket_directory(read_command_address(bench)).stat().st_mode & 0o077 == 0
        os.killpg(bench.process.pid, signal.SIGSTOP)
        time.sleep(SHORT_HEARTBEAT_TIMEOUT_S + 0.2)
        os.killpg(bench.process.pid, signal.SIGCONT)
        bench.wait_for_samples()
        summary = check_shutdown_on_signal(bench, signal.SIGTERM)
    assert (summary["fault"], summary["samples"]["lost"], list(long_directory.iterdir())) == (None, 0, [])
    recorded_run = load_run(bench.run_directory)
    arming_tick = int(recorded_run.get_phase_start("explore") * 500)  # the first ticks may be missed too
    spacings = np.diff(np.rint(recorded_run.trajectory.times * 500), prepend=arming_tick - 1)
    assert (spacings.min(), spacings.max() > 1000) == (1, True)
    assert summary["timing"]["missed"] == np.sum(spacings - 1)


def test_plant_slower_than_real_time_is_stopped(spring, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef flow(x, u, a):\n    time.sleep(0.001)\n    return -x + u\n"
    )
    with start_background_run(
        spring,
        tmp_path / "run",
        "plant={kind = 'python', dynamics = 'slow.py:flow'}",
        "phases.explore=600",
        env=create_environment(tmp_path),
    ) as bench:
        exit_code, summary, _ = bench.wait_for_exit()
    assert (exit_code, "--virtual" in summary["fault"]) == (3, True)


@pytest.mark.parametrize("seed", [0, 1])
def test_no_sample_is_lost_for_any_start_order(spring, tmp_path, monkeypatch, seed):
    """It also covers a caller that has already used ZeroMQ, and one with descriptors beyond select's limit."""
    zmq.Context.instance().socket(zmq.PUB).close()
    start, run_realtime = launcher.NodeProcess.start, launcher.run_realtime

    def start_and_wait(process):
        start(process)
        wait_until(Path(process.endpoints.address.removeprefix("ipc://")).exists)

    def run_shuffled(node_specs, host):
        run_realtime(
            node_specs if seed == 0 else random.Random(seed).sample(node_specs, len(node_specs)), host
        )

    monkeypatch.setattr(launcher.NodeProcess, "start", start_and_wait)
    monkeypatch.setattr("hil_controller.bench.runner.run_realtime", run_shuffled)
    with hold_open_files(1100 * seed):
        result = run(load_bench(spring, SHORT_RUN), out=tmp_path / "run", report=False)
    assert (result.passed, result.summary["samples"]["lost"], result.run.raw["p"].seq[0]) == (True, 0, 0)


def test_full_disk_stops_run_with_message(spring, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    with start_background_run(
        spring, tmp_path / "run", "phases.explore=600", preexec_fn=limit_file_size
    ) as bench:
        exit_code, _, stderr = bench.wait_for_exit()
    assert (exit_code, "cannot record" in stderr, "Traceback" in stderr) == (3, True, False)
    assert len(load_run(bench.run_directory).raw["p"].values) > 100


def test_concurrent_runs_accept_commands_with_stalled_subscriber(spring, tmp_path):
    overrides = INFINITE_OPERATE, "states.p.setpoint_range=[-1, 1]"
    env = create_environment(tmp_path)
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(start_background_run(spring, tmp_path / name, *overrides, env=env))
            for name in "ab"
        )
        first.wait_for_samples()
        context = stack.enter_context(zmq.Context())
        command_socket, stalled_subscriber = (
            stack.enter_context(context.socket(kind)) for kind in (zmq.REQ, zmq.SUB)
        )
        command_socket.linger, stalled_subscriber.rcvhwm = 0, 1
        stalled_subscriber.subscribe(b"")
        stalled_subscriber.connect(get_plant_address(first))
        command_socket.connect(read_command_address(first))
        command_socket.send(b"\xff not a message")
        assert command_socket.recv()
        first.wait_for_event("swap")
        assert run_hil("set", first.run_directory, "p=0.5").returncode == 0
        assert run_hil("inject", first.run_directory, "v", "--step", "20ms").returncode == 0
        assert "setpoint_range" in run_hil("set", first.run_directory, "p=5").stderr
        assert run_hil("inject", first.run_directory, "w", "--stuck").returncode == 2
        wait_until(lambda: abs(load_run(first.run_directory).raw["p"].values[-1] - 0.5) < 0.01)
        second.wait_for_event("swap")
        for bench in first, second:
            bench.process.terminate()
            assert bench.wait_for_exit()[1]["samples"]["lost"] == 0
    assert [event["data"] for event in first.read_events() if event["kind"] == "fault-injected"] == [
        {"channel": "v", "step": 0.02}
    ]
    assert abs(load_run(second.run_directory).raw["p"].values[-1]) < 0.1
    assert "no bench is running" in run_hil("set", first.run_directory, "p=0").stderr


def test_tcp_fallback_uses_loopback_and_requires_key(spring, tmp_path):
    env = create_environment(tmp_path, "import zmq\nzmq.has = lambda feature: feature != 'ipc'\n")
    with (
        start_background_run(spring, tmp_path / "run", "phases.explore=600", env=env) as bench,
        zmq.Context() as context,
    ):
        bench.wait_for_samples()
        sockets = psutil.Process(bench.get_node_pids()["p"]).net_connections()
        (host, port), *others = (s.laddr for s in sockets if s.status == psutil.CONN_LISTEN)
        assert (host.startswith("127."), others) == (True, [])
        with context.socket(zmq.SUB) as peer_without_key:
            peer_without_key.subscribe(b"")
            peer_without_key.connect(f"tcp://{host}:{port}")
            assert run_hil("inject", bench.run_directory, "v", "--step", "20ms", env=env).returncode == 0
            bench.wait_for_event("fault-injected")
            bench.wait_for_samples()
            assert not peer_without_key.poll(0)
        bench.process.terminate()
        assert bench.wait_for_exit()[1]["samples"]["lost"] == 0


def test_learner_receives_no_ground_truth(spring):
    node_specs = {
        p.name: p
        for p in prepare_run(load_bench(spring, ["states.p.latency=0.004"]), None, {}).topology.node_specs
    }
    learner = node_specs["(learner)"]
    assert {topic.split()[0] for topic in learner.subscriptions.topics} == {
        "block",
        "pong",
        "probes",
        "status",
        "bye",
    }
    assert learner.config.problem.states[0].latency == 0


def test_soft_open_file_limit_is_increased_to_the_limit_that_the_error_states(spring, tmp_path):
    def run_with_hard_limit(limit):
        limit_open_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (24, limit))
        options = {"preexec_fn": limit_open_files, "env": create_environment(tmp_path)}
        with start_background_run(spring, tmp_path / str(limit), *SHORT_RUN, **options) as bench:
            return bench.wait_for_exit()

    exit_code, _, stderr = run_with_hard_limit(24)
    assert (exit_code, "ulimit" in stderr, stderr.count("\n")) == (2, True, 1)
    exit_code, summary, stderr = run_with_hard_limit(int(re.search(r"needs (\d+) open files", stderr)[1]))
    assert (exit_code, summary["samples"]["lost"]) == (0, 0), stderr


def test_suspended_nodes_are_restarted_and_suspended_plant_ends_run(spring, tmp_path):
    env = create_environment(tmp_path, SHORT_HEARTBEAT_SCRIPT)
    with start_background_run(spring, tmp_path / "run", *INFINITE_EXPLORE, env=env) as bench:
        bench.wait_for_samples()
        pids, names = bench.get_node_pids(), ("(learner)", "p")
        for name in names:
            os.kill(pids[name], signal.SIGSTOP)
        for name in names:
            bench.wait_for_event("restart", f"the {name} process did not respond for 3 s and was restarted")
        os.kill(pids["(plant)"], signal.SIGSTOP)
        exit_code, summary, _ = bench.wait_for_exit()
        assert not any(map(is_alive, pids.values()))
    assert (exit_code, "(plant) process did not respond for 3 s" in summary["fault"]) == (3, True)


def test_node_suspended_before_reading_its_config_does_not_block_the_launcher(spring, tmp_path, monkeypatch):
    def start_suspended(*arguments):
        process = subprocess.Popen(["sleep", "600"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.send_signal(signal.SIGSTOP)
        return process

    monkeypatch.setattr(launcher, "start_module", start_suspended)
    monkeypatch.setattr(launcher, "b64encode", lambda _: bytes(1 << 20))  # more than a pipe holds
    monkeypatch.setattr(launcher, "STARTUP_TIMEOUT_S", 0.1)
    monkeypatch.setattr(launcher, "SHUTDOWN_TIMEOUT_S", 0.1)
    assert "not all ready" in run(spring, out=tmp_path / "run", report=False).summary["fault"]


IMPORT_AUDIT_SCRIPT = """
import sys

def report_import(event, arguments):
    if event == "import" and is_event_loop_running():
        print("late import:", arguments[0], file=sys.stderr)

def is_event_loop_running():
    frame = sys._current_frames()[main_thread_id]
    while frame and frame.f_code.co_qualname != "NodeEventLoop.run":
        frame = frame.f_back
    return frame is not None

if sys.orig_argv[-1] == "(plant)":
    from threading import get_ident
    main_thread_id = get_ident()
    sys.addaudithook(report_import)
    print("auditing", file=sys.stderr)
"""


def test_plant_process_imports_nothing_after_arming(tmp_path):
    env = create_environment(tmp_path, IMPORT_AUDIT_SCRIPT)
    overrides = "phases.explore=4", "phases.operate=0.5", "faults=[{at=0.1, channel='angle', loss=0.01}]"
    with start_background_run("pendulum", tmp_path / "run", *overrides, env=env) as bench:
        _, summary, stderr = bench.wait_for_exit()
    assert summary["batches"] > 0
    assert [line for line in stderr.splitlines() if line.startswith(("auditing", "late import"))] == [
        "auditing"
    ]
