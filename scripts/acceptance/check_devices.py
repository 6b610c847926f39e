"""Learns and runs examples/devices/modbus.toml in real time, and times the safe outputs after the loop is signaled.

Argument: the number of trials of each signal. The times need an idle machine.
"""

import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.benches import start_background_run
from support.devices import DEVICE_EXAMPLES, run_modbus_server

BENCH = DEVICE_EXAMPLES / "modbus.toml"
MAX_TIME_TO_SAFE_S = 0.5
RUN_TIMEOUT_S = 600


def check_main_job() -> bool:
    with (
        TemporaryDirectory() as directory,
        run_modbus_server() as server,
        start_background_run(BENCH, Path(directory, "run"), env=server.environment) as bench,
    ):
        bench.process.wait(RUN_TIMEOUT_S)
        exit_code, summary, _ = bench.wait_for_exit()
        final_speed = server.read_speed()
    print(f"exit code {exit_code}, accepted: {summary['accepted']}, final command {final_speed}")
    print(
        summary["timing"], summary["samples"], *(entry["text"] for entry in summary["expectations"]), sep="\n"
    )
    return exit_code == 0 and summary["accepted"] and final_speed == 0


def measure_time_to_safe(signal_number: int, signals_group: bool) -> float:
    overrides = "phases.explore=600", "controls.speed.pid={ state = 'pressure', kp = 5, bias = 30 }"
    with (
        TemporaryDirectory() as directory,
        run_modbus_server() as server,
        start_background_run(BENCH, Path(directory, "run"), *overrides, env=server.environment) as bench,
    ):
        bench.wait_for_event("phase", "explore")
        time.sleep(random.uniform(0.5, 1.5))
        pid = -bench.process.pid if signals_group else bench.get_node_pids()["(plant)"]
        return server.measure_time_to_safe(partial(os.kill, pid, signal_number))


def main(trial_count: int = 10) -> int:
    has_passed = check_main_job()
    for signal_number in signal.SIGKILL, signal.SIGSTOP:
        for signals_group, target in (False, "the loop"), (True, "all processes"):
            times_s = [measure_time_to_safe(signal_number, signals_group) for _ in range(trial_count)]
            text = f"safe after {median(times_s):.3f} s (median), {max(times_s):.3f} s (maximum)"
            print(f"{signal_number.name} to {target}: {text}", flush=True)
            has_passed &= max(times_s) <= MAX_TIME_TO_SAFE_S
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
