"""Measures tick lateness against cyclictest, CPU load, clock accuracy, startup time and virtual-time speed."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import numpy as np

from hil_controller import load_bench, load_run
from hil_controller.common.processes import FIFO_PRIORITY
from hil_controller.timing.clock import Clock, ClockModel
from support.benches import HIL_COMMAND, start_background_run
from support.sync_exchanges import compute_rms_error, simulate_sync_exchanges

DURATION_S, RUN_TIMEOUT_S = 20, 300
DRIFTS = (
    "states.q1.clock.drift_ppm=5000",
    "states.q2.clock.drift_ppm=-5000",
    "controls.u1.clock.drift_ppm=2000",
)
CASES = {  # a preset and its overrides
    "observer": ("motor", f"phases.operate={DURATION_S}"),
    # The learner gets a new batch as soon as it has finished the previous one.
    "solving": (
        "manipulator",
        *DRIFTS,
        "phases.explore=10",
        f"phases.operate={DURATION_S}",
        "learning.update_every=3",
    ),
}


def run_cyclictest(rate: int) -> str:
    if not shutil.which("cyclictest"):
        return "not installed"
    options = f"-q -t1 -d0 -p{FIFO_PRIORITY} -i{10**6 // rate} -D{DURATION_S} -h5000 --default-system"
    process = subprocess.run(["cyclictest", *options.split()], capture_output=True, text=True)
    counts = np.cumsum([int(count) for count in re.findall(r"^\d+\s+(\d+)", process.stdout, re.MULTILINE)])
    if not len(counts):
        return "not permitted"
    return " / ".join(str(np.searchsorted(counts, fraction * counts[-1])) for fraction in (0.5, 0.99))


def get_cpu_seconds(pids: list[int]) -> float:
    threads = (task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in threads) * 1e-9


def compute_max_clock_error(run) -> float:
    """Return the maximum over channels of the RMS error of the synchronized timestamps, in seconds."""
    true_times, bench = run.trajectory.times, load_bench(run.path / "bench.toml")
    times = {name: run.decimated.store.compute_host_times(name, samples) for name, samples in run.raw.items()}
    jitter_free_channels = [name for name, table in bench.channels.items() if not table.clock.jitter]
    return max(np.sqrt(np.mean((times[name] - true_times) ** 2)) for name in jitter_free_channels)


def compute_missed_fraction(run, phase: str) -> float:
    first, *_, last = (status.rig for status in run.statuses if status.phase == phase)
    missed_count = last.missed_tick_count - first.missed_tick_count
    return missed_count / (missed_count + last.tick_count - first.tick_count)


def measure_realtime_run(rate: int, case: str) -> None:
    preset, *overrides = CASES[case]
    overrides.append(f"rate={rate}")
    with TemporaryDirectory() as temporary_directory:
        launch_time_s = time.monotonic()
        with start_background_run(preset, Path(temporary_directory, "run"), *overrides) as bench:
            first_tick = bench.wait_for_event("start")["data"]["monotonic_ns"] * 1e-9 - launch_time_s
            time.sleep(2)
            pids = [bench.process.pid, *bench.get_node_pids().values()]
            initial_cpu_s = get_cpu_seconds(pids)
            time.sleep(DURATION_S - 5)
            load = (get_cpu_seconds(pids) - initial_cpu_s) / (DURATION_S - 5)
            bench.process.wait(RUN_TIMEOUT_S)
            summary = bench.wait_for_exit()[1]
        timing = summary["timing"]
        run = load_run(bench.run_directory)
        assert case != "observer" or run.policy.output_feedback
        cells = [
            f"{rate} Hz, {case}",
            f"{timing['lateness_p50'] * 1e6:.0f} / {timing['lateness_p99'] * 1e6:.0f}",
            run_cyclictest(rate) if case == "observer" else "",
            *(f"{compute_missed_fraction(run, phase):.3%}" for phase in ("explore", "operate")),
            str(summary["samples"]["lost"]),
            f"{load:.0%}",
            f"{compute_max_clock_error(run) * 1e6:.1f}",
            f"{first_tick:.2f}",
        ]
    print("|", " | ".join(cells), "|", flush=True)


def measure_min_duration(count: int, *arguments: str) -> float:
    times = []
    for _ in range(count):
        with TemporaryDirectory() as temporary_directory:
            start = time.perf_counter()
            subprocess.run(
                [*HIL_COMMAND, *arguments], cwd=temporary_directory, check=True, stdout=subprocess.DEVNULL
            )
            times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    print(
        "| Case | Late, us | cyclictest | Missed, exploring | Operating | Lost | Of a core | Clocks, us | Start, s |"
    )
    print("|---" * 9 + "|")
    for rate in 1000, 2000, 5000:
        for case in CASES:
            measure_realtime_run(rate, case)
    clock = Clock(ClockModel(offset=0.1, drift_ppm=100))
    errors = [
        1e6 * compute_rms_error(clock, simulate_sync_exchanges(clock, 10, seed=seed), 10)
        for seed in range(200)
    ]
    print(f"\nchrony's case at 10 s: median {np.median(errors):.1f} us RMS, worst of 200 {max(errors):.1f}")
    duration_s = measure_min_duration(3, "run", "manipulator", "--virtual", "--set", "phases.operate=280")
    print(f"300 s of the arm in virtual time: {duration_s:.2f} s, {300 / duration_s:.0f} times real time")
    print(f"hil --help: {measure_min_duration(5, '--help'):.2f} s")


if __name__ == "__main__":
    main()
