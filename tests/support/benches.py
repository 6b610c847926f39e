"""A small linear bench that learns quickly, and helpers that run the `hil` command."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from scipy.linalg import solve_continuous_are

ROOT = Path(__file__).parents[2]
HIL_COMMAND = [sys.executable, "-m", "hil_controller"]
TIMEOUT_S = 60  # for conditions that normally hold immediately; long enough for a loaded machine

A, B = np.array([[0.0, 10.0], [-20.0, -10.0]]), np.array([[0.0], [20.0]])
SPRING_BENCH = f"""
rate = 500
[plant]
kind = "linear"
A = {A.tolist()}
B = {B.tolist()}
[phases]
explore = 3.0
operate = 1.0
[states.p]
limit = 10.0
clock = {{ offset = "40 ms", drift_ppm = 5000 }}
[states.v]
clock = {{ offset = "-10 ms", drift_ppm = -500 }}
[controls.u]
limit = 20.0
safe = 0.0
probe = {{ rms = 2.0, band = [0.5, 10.0] }}
[game]
Q = 1.0
R = 1.0
gamma = 3.0
[learning]
degree = 2
"""


def compute_spring_gain():
    """With D = B, the H-infinity Riccati equation is that of an LQR with R / (1 - 1 / gamma^2)."""
    return B.T @ solve_continuous_are(A, B, np.eye(2), np.eye(1) / (1 - 1 / 9))


def compute_gain_error(gain, expected_gain):
    return np.linalg.norm(np.array(gain) - expected_gain) / np.linalg.norm(expected_gain)


def write_spring_bench(directory, extra_toml=""):
    file = Path(directory, "spring.toml")
    file.write_text(SPRING_BENCH + extra_toml)
    return file


def run_hil(*arguments, **options):
    command = [*HIL_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=3 * TIMEOUT_S, **options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {TIMEOUT_S} s"
        time.sleep(0.01)
    return result


def get_process_state(pid):
    """Return the state letter that `ps` shows; Z also for a process that no longer exists."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "Z"


def is_alive(pid):
    return get_process_state(pid) != "Z"


class BackgroundRun:
    """`hil run` in real time, in the background."""

    def __init__(self, process, run_directory):
        self.process, self.run_directory = process, run_directory

    def get_node_pids(self):
        """Return the process id of each node, by node name."""
        pid, pids = self.process.pid, {}
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with suppress(OSError, IndexError):
                arguments = Path(f"/proc/{child}/cmdline").read_text().split("\0")
                if "hil_controller.runtime.node_process" in arguments:
                    pids[arguments[-2]] = int(child)
        return pids

    def read_events(self):
        file = self.run_directory / "events.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def wait_for_event(self, kind, text=""):
        return wait_until(lambda: [e for e in self.read_events() if e["kind"] == kind and text in e["text"]])[
            0
        ]

    def wait_for_samples(self, size=20_000):
        """Wait until the recording has grown by `size` bytes."""

        def get_recorded_size():
            return sum(file.stat().st_size for file in self.run_directory.glob("samples/*"))

        expected_size = get_recorded_size() + size
        wait_until(lambda: get_recorded_size() > expected_size)

    def wait_for_exit(self):
        """Return the exit code, the summary and standard error."""
        stdout, stderr = self.process.communicate(timeout=TIMEOUT_S)
        return self.process.returncode, json.loads(stdout) if stdout else None, stderr


@contextmanager
def start_background_run(bench, run_directory, *overrides, prefix=(), **options):
    command = [
        *prefix,
        *HIL_COMMAND,
        "run",
        str(bench),
        "--json",
        "--out",
        str(run_directory),
        *(f"--set={override}" for override in overrides),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            yield BackgroundRun(process, Path(run_directory))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
