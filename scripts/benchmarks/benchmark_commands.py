"""Measures the latency of a handle's `set_reference`, and of `hil stop`, on the motor preset in real time.

Each latency ends at the tick in which the recording shows the effect: a moving reference, or the safe output.

python scripts/benchmarks/benchmark_commands.py [--runs 10] [--commands 20]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import hil_controller
from hil_drivers.clock import monotonic_ns

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.benches import HIL_COMMAND
from support.boards import create_motor_policy

MAX_REFERENCE_LATENCY_S, MAX_STOP_LATENCY_S = 0.02, 0.3
SETPOINTS = 0.5, 0.52  # the reference ramps between them in 5 ticks
COMMAND_PERIOD_S = 0.1


def measure_latencies(run_directory: Path, command_count: int) -> tuple[list[float], float]:
    """Return the latency of each setpoint change, and that of the stop, in seconds."""
    bench = hil_controller.load_bench(
        "motor", {"phases.operate": "inf", "states.angle.setpoint": SETPOINTS[0]}
    )
    command_times_ns = []
    with hil_controller.start(bench, create_motor_policy(), out=run_directory, report=False) as handle:
        handle.wait(1.0)
        for index in range(1, command_count + 1):
            command_times_ns.append(monotonic_ns())
            handle.set_reference({"angle": SETPOINTS[index % 2]})
            handle.wait(COMMAND_PERIOD_S)
        stop_time_ns = monotonic_ns()
        subprocess.run([*HIL_COMMAND, "stop", run_directory], check=True)
    run = handle.result.run
    epoch_ns = next(event.data["monotonic_ns"] for event in run.events if event.kind == "start")
    times_s, references = run.trajectory.times, run.trajectory.references[:, 0]
    is_moving = np.diff(references, prepend=references[0]) != 0
    move_times_s = times_s[1:][is_moving[1:] & ~is_moving[:-1]][-command_count:]
    assert run.trajectory.controls[-1, 0] == 0 != run.trajectory.controls[-2, 0]
    reference_latencies_s = move_times_s - (np.array(command_times_ns) - epoch_ns) * 1e-9
    stop_s = max(times_s[-1], run.last_status.time_ns * 1e-9)
    return reference_latencies_s.tolist(), stop_s - (stop_time_ns - epoch_ns) * 1e-9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--commands", type=int, default=20)
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    with TemporaryDirectory() as directory:
        runs = [measure_latencies(Path(directory, str(i)), arguments.commands) for i in range(arguments.runs)]
    reference_latencies_s, stop_latencies_s = np.ravel([run[0] for run in runs]), [run[1] for run in runs]
    print("| Until the rig responds, ms | Count | Median | Maximum |\n|---|---|---|---|")
    for name, values_s in ("`set_reference`", reference_latencies_s), ("`hil stop`", stop_latencies_s):
        print(f"| {name} | {len(values_s)} | {1e3 * np.median(values_s):.1f} | {1e3 * max(values_s):.1f} |")
    return int(
        max(reference_latencies_s) > MAX_REFERENCE_LATENCY_S or max(stop_latencies_s) > MAX_STOP_LATENCY_S
    )


if __name__ == "__main__":
    sys.exit(main())
