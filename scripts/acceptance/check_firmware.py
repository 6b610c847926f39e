"""Runs the presets on `hil board` in real time, with 2,000 ppm of clock drift and 16 ms of USB batching.

It takes two minutes, and needs an idle machine.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.linalg import solve_continuous_are

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from hil_controller import load_bench, load_run
from hil_drivers.plants.models import ManipulatorModel
from hil_drivers.plants.ode import linearize_dynamics
from support.benches import HIL_COMMAND
from support.boards import read_trace, start_board_process

LINK_FAULT_OPTIONS = "--drift-ppm", "2000", "--batch", "16ms"


def run_on_board(directory, preset):
    with start_board_process(directory, preset, *LINK_FAULT_OPTIONS):
        command = [
            *HIL_COMMAND,
            "run",
            preset,
            "--port",
            directory / "board",
            "--out",
            directory / preset,
            "--json",
        ]
        summary = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(
        f"{preset}: {summary['timing']['missed']} ticks missed and {summary['samples']['lost']} samples lost"
    )
    return summary


def check_manipulator(directory):
    summary = run_on_board(directory, "manipulator")
    A, B, D = linearize_dynamics(ManipulatorModel().create_dynamics(), [0] * 4, [0] * 2, [0] * 2)
    Q, R, gamma = (np.array(summary["game"][key]) for key in ("Q", "R", "gamma"))
    weights = np.block([[R, np.zeros((2, 2))], [np.zeros((2, 2)), -(gamma**2) * np.eye(2)]])
    expected_gain = np.linalg.solve(R, B.T @ solve_continuous_are(A, np.hstack([B, D]), Q, weights))
    error = np.linalg.norm(summary["gain"] - expected_gain) / np.linalg.norm(expected_gain)
    print(f"  the gain is {error:.2%} from the Riccati solution")
    return error < 0.03


def check_motor(directory):
    run_on_board(directory, "motor")
    run, bench = load_run(directory / "motor"), load_bench("motor")
    state, times_s, angle = bench.states["angle"], run.aligned["time"], run.aligned["angle"]
    times_s = times_s - run.get_phase_start("operate")
    end_times_s, max_error_steps = (
        [start_s for start_s, _ in state.schedule[1:]] + [bench.phases.operate],
        0.0,
    )
    for (_, setpoint), end in zip(state.schedule, end_times_s):
        error_steps = (
            np.nanmax(np.abs(angle[(end - 0.6 < times_s) & (times_s < end - 0.1)] - setpoint))
            / state.quantizer.step
        )
        print(f"  the setpoint {setpoint:g} rad is held within {error_steps:.1f} encoder steps")
        max_error_steps = max(max_error_steps, error_steps)
    return max_error_steps <= 2


def check_watchdog(directory, stop_signal):
    deploy_command = [
        *HIL_COMMAND,
        "deploy",
        directory / "motor/policy.json",
        "--config",
        "motor",
        "--port",
        directory / "board",
    ]
    with (
        start_board_process(directory, "motor"),
        subprocess.Popen(
            [*deploy_command, "--set", "phases.trial=false", "--out", directory / stop_signal.name],
            start_new_session=True,
        ) as host,
    ):
        while host.poll() is None and not (len(trace := read_trace(directory)) and trace[-1, 2] > 1):
            time.sleep(0.1)
        os.killpg(host.pid, stop_signal)
        signal_time_s = time.monotonic()
        time.sleep(1)
        os.killpg(host.pid, signal.SIGKILL)
    trace = read_trace(directory)
    delay_s = trace[np.flatnonzero(trace[:, 2])[-1] + 1, 0] - signal_time_s
    print(f"{stop_signal.name} under load: safe after {1e3 * delay_s:.1f} ms")
    return delay_s <= 0.101


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        passed = [check(Path(temporary_directory)) for check in (check_manipulator, check_motor)]
        passed += [
            check_watchdog(Path(temporary_directory), stop_signal)
            for stop_signal in (signal.SIGKILL, signal.SIGSTOP)
        ]
    sys.exit(not all(passed))
