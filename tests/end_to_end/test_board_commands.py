"""The board commands, as processes that connect to `hil board` through a pty."""

import json
import os
import resource
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from scipy.linalg import solve_continuous_are

from hil_controller import load_bench, load_run
from support.benches import (
    HIL_COMMAND,
    TIMEOUT_S,
    BackgroundRun,
    get_process_state,
    run_hil,
    start_background_run,
    wait_until,
)
from support.boards import (
    VirtualPort,
    create_motor_policy,
    read_trace,
    requires_compiler,
    start_board_process,
)

pytestmark = [pytest.mark.realtime, requires_compiler]

LONG_WATCHDOG_OPTIONS = "--watchdog", "30s"  # so that CPU load does not trip it
SPRING_BENCH = """
plant = { kind = "linear", A = [[0, 1], [-25, -4]], B = [[0], [20]] }
phases = { explore = 5.0, operate = inf }
states.x1 = { limit = 10.0, noise = 1e-4 }
states.x2 = { limit = 50.0, noise = 1e-3, rate_of = "x1" }
controls.u1 = { limit = 10.0, probe = { rms = 1.0, band = [0.3, 10.0] } }
game = { Q = [1.0, 0.01], R = 1.0, gamma = inf }
"""


def build_deploy_arguments(directory, out="run"):
    create_motor_policy().save(directory / "policy.json")
    path_options = "--port", directory / "board", "--out", directory / out
    return ["deploy", directory / "policy.json", "--config", "motor", *path_options]


def read_last_row(directory):
    """Return (armed, output) of the latest tick."""
    trace = read_trace(directory)
    return tuple(trace[-1, 1:]) if len(trace) else ()


def wait_for_input_drain(directory):
    """Return a tick by which the board has received all bytes that were sent before this call."""
    for _ in range(3):  # a tick is traced after it has run, possibly before the next read
        ticks = len(read_trace(directory))
        wait_until(lambda ticks=ticks: len(read_trace(directory)) > ticks)
    return len(read_trace(directory))


def is_group_halted(group):
    return all(get_process_state(pid) in "TZ" for pid in group)


@contextmanager
def start_loaded_run(directory):
    command = [*HIL_COMMAND, *map(str, build_deploy_arguments(directory)), "--duration", "inf", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as host:
        try:
            wait_until(lambda: read_last_row(directory) > (1, 1.0))  # armed, and lifting the arm
            yield host
        finally:
            if host.poll() is None:
                os.killpg(host.pid, signal.SIGKILL)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_watchdog_sets_safe_outputs_when_host_dies(tmp_path, signal_number):
    with (
        start_board_process(tmp_path, "motor", "--watchdog", "1s"),
        start_loaded_run(tmp_path) as host,
    ):
        group = host.pid, *BackgroundRun(host, tmp_path / "run").get_node_pids().values()
        os.killpg(host.pid, signal_number)
        wait_until(lambda: is_group_halted(group))
        last_heartbeat_tick = wait_for_input_drain(tmp_path)
        wait_until(lambda: read_last_row(tmp_path) == (0, 0))
        os.killpg(host.pid, signal.SIGCONT)
        stdout, _ = host.communicate(timeout=TIMEOUT_S)
    trace = read_trace(tmp_path)
    last_armed_tick = np.flatnonzero(trace[:, 1])[-1]
    assert last_armed_tick - last_heartbeat_tick <= 1000
    assert trace[last_armed_tick - 100 : last_armed_tick, 2].any()
    assert not trace[last_armed_tick + 1 :, 2].any()
    assert np.count_nonzero(np.diff(trace[:, 1])) == 2
    if signal_number == signal.SIGSTOP:
        assert host.returncode == 3
        assert "no heartbeat" in json.loads(stdout)["fault"]


def test_disconnection_is_reported_once_and_reconnection_does_not_arm(tmp_path):
    with (
        start_board_process(tmp_path, "motor", *LONG_WATCHDOG_OPTIONS) as board,
        start_loaded_run(tmp_path) as host,
    ):
        BackgroundRun(host, tmp_path / "run").wait_for_samples(2000)
        board.kill()
        _, stderr = host.communicate(timeout=TIMEOUT_S)
    assert host.returncode == 3
    *log_lines, message = stderr.splitlines()  # an endless run logs its events, each with a timestamp
    assert all(line[:4].isdigit() for line in log_lines) and "was disconnected" in message
    assert sum("was disconnected" in line for line in log_lines) <= 1
    assert len(load_run(tmp_path / "run").aligned["angle"]) > 0
    with start_board_process(tmp_path, "pendulum", *LONG_WATCHDOG_OPTIONS):
        mismatch_result = run_hil(*build_deploy_arguments(tmp_path, "again"))
        assert (mismatch_result.returncode, mismatch_result.stderr.count("\n")) == (2, 1)
        assert "the board has no such channel" in mismatch_result.stderr
    assert not read_trace(tmp_path)[:, 1].any()


def test_init_monitor_and_deploy_on_board_that_reboots_on_open(tmp_path):
    options = (
        "--incremental",
        "--reset",
        "0.2",
        "--batch",
        "16ms",
        "--drift-ppm",
        "2000",
        *LONG_WATCHDOG_OPTIONS,
    )
    with start_board_process(tmp_path, "motor", *options, "--start-us", 2**32 - 1_500_000):
        assert run_hil("init", "--port", tmp_path / "board", cwd=tmp_path).returncode == 0
        bench = load_bench(tmp_path / "bench.toml")
        assert [(s.limit, s.derived) for s in bench.states.values()] == [((-2.5, 2.5), False), (None, True)]
        lines = run_hil("monitor", "--port", tmp_path / "board", "--duration", "0.1").stdout.splitlines()
        assert "not zeroed" in lines[0]
        assert lines[-1] == "angle +0 rad"
        unzeroed_result = run_hil(*build_deploy_arguments(tmp_path))
        assert unzeroed_result.returncode == 2
        assert "--zero" in unzeroed_result.stderr
        assert not read_trace(tmp_path)[:, 1].any()
        result = run_hil(*build_deploy_arguments(tmp_path), "--zero", "--duration", "2.5", "--json")
        assert result.returncode == 0, result.stderr
        wait_until(lambda: read_last_row(tmp_path) == (0, 0))
    summary, run = json.loads(result.stdout), load_run(tmp_path / "run")
    assert summary["samples"]["lost"] == 0
    assert summary["timing"]["ticks"] >= 2500
    assert np.nanmax(run.aligned["volts"][:10]) < 6  # the reference ramps from the initial angle
    assert run.operating_trajectory.states[-50, 0] == pytest.approx(1.0, abs=0.03)
    assert run.aligned["angle"][-50] == pytest.approx(0.0, abs=0.1)  # the shutdown phase lowers the arm


def test_policy_is_learned_with_clock_drift_and_usb_batching(tmp_path):
    (tmp_path / "spring.toml").write_text(SPRING_BENCH)
    on_board = f'plant={{kind = "serial", port = "{tmp_path / "board"}"}}'
    with (
        start_board_process(
            tmp_path,
            tmp_path / "spring.toml",
            "--drift-ppm",
            "2000",
            "--batch",
            "16ms",
            *LONG_WATCHDOG_OPTIONS,
        ),
        start_background_run(tmp_path / "spring.toml", tmp_path / "run", on_board) as bench,
    ):
        bench.wait_for_event("swap", "policy 1")
        bench.process.send_signal(signal.SIGINT)
        _, summary, errors = bench.wait_for_exit()
    assert (summary["accepted"], summary["fault"]) == (True, None), errors
    A, B = np.array([[0, 1], [-25, -4]]), np.array([[0], [20]])
    expected_gain = B.T @ solve_continuous_are(A, B, np.diag([1, 0.01]), np.eye(1))
    assert np.linalg.norm(summary["gain"] - expected_gain) < 0.03 * np.linalg.norm(expected_gain)
    assert summary["policy_version"] == 1


def test_lockstep_matches_python_and_leaves_outputs_safe(tmp_path):
    options = "--set", "states.angle.quantizer.step=1e-6", "--duration", "1", "--json"
    arguments = build_deploy_arguments(tmp_path)
    with start_board_process(tmp_path, "pendulum"):
        on_board = run_hil(*arguments, "--lockstep", *options)
    on_host = run_hil(*arguments[:4], "--virtual", "--out", tmp_path / "host", *options)
    costs = [json.loads(result.stdout)["cost"] for result in (on_board, on_host)]
    assert costs[0] == pytest.approx(costs[1], rel=1e-4)
    assert costs[0] != costs[1]
    assert not read_trace(tmp_path)[:, 1:].any()


def test_init_writes_bench_for_log_without_overwriting(tmp_path):
    (tmp_path / "log.csv").write_text('t,"angle (rad)",2nd,PWM\n0,1,2,3\n1,2,3,4\n')
    assert run_hil("init", "log.csv", cwd=tmp_path).returncode == 0
    bench = load_bench(tmp_path / "bench.toml")
    assert bench.log.time == "t"
    assert bench.columns == {"angle": "angle (rad)", "x2nd": "2nd", "PWM": "PWM"}
    assert list(bench.controls) == ["PWM"]
    assert run_hil("init", "log.csv", "--control", "2nd", cwd=tmp_path).returncode == 2
    assert load_bench(tmp_path / "bench.toml") == bench


def test_board_overwrites_neither_user_file_nor_other_board(tmp_path):
    (tmp_path / "notes").write_text("user data")
    result = run_hil("board", "motor", "--link", tmp_path / "notes")
    assert (result.returncode, (tmp_path / "notes").read_text()) == (2, "user data")
    with start_board_process(tmp_path, "motor"):
        device = (tmp_path / "board").readlink()
        second = run_hil("board", "motor", "--link", tmp_path / "board", "--trace", tmp_path / "notes")
        assert (second.returncode, (tmp_path / "board").readlink()) == (2, device)
    assert (tmp_path / "notes").read_text() == "user data"


def test_trace_write_error_is_reported_without_traceback(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    VirtualPort()  # compiles the firmware core, which the limit would prevent
    paths = "--link", tmp_path / "board", "--trace", tmp_path / "trace.csv"
    result = run_hil("board", "motor", *paths, preexec_fn=limit_file_size)
    assert (result.returncode, result.stderr.count("\n")) == (3, 1)
    assert "cannot write the trace" in result.stderr
    assert not (tmp_path / "board").is_symlink()
