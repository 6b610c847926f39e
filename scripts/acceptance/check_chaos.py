"""Kills and suspends the processes of a real-time run at random times.

Arguments: the trial count, the seed, and the index of the first trial. The shutdown times need an idle machine.
"""

import os
import random
import signal
import sys
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import numpy as np

from hil_controller import load_run
from hil_controller.runtime.launcher import HEARTBEAT_TIMEOUT_S
from hil_drivers.errors import EXIT_FAULT, EXIT_REJECTED
from support.benches import (
    compute_gain_error,
    compute_spring_gain,
    is_alive,
    start_background_run,
    wait_until,
    write_spring_bench,
)

TARGET_PROCESSES = "(launcher)", "(plant)", "(learner)", "(recorder)", "p", "u"
# "pause" is SIGSTOP and then SIGCONT within 2 s. After "hang", only a launcher is resumed, once its nodes have ended.
SIGNAL_BY_FAULT = {
    "kill": signal.SIGKILL,
    "pause": signal.SIGSTOP,
    "terminate": signal.SIGTERM,
    "hang": signal.SIGSTOP,
}
MAX_SHUTDOWN_S, MAX_UNRECORDED_S = 2.0, 1.0


def run_trial(directory: Path, target: str, fault: str, rng: random.Random) -> tuple[float, list[str]]:
    """Return the shutdown time in seconds (0 if the signal is not fatal), and the failed checks."""
    hangs_node, shutdown_s = fault == "hang" and target != "(launcher)", 0.0
    is_fatal = (target == "(plant)" and fault != "pause") or (
        target == "(launcher)" and fault in ("kill", "terminate")
    )
    overrides = "phases.operate=2", "controls.u.safe=0.25"
    with start_background_run(write_spring_bench(directory), directory / "run", *overrides) as bench:
        epoch_s = bench.wait_for_event("start")["data"]["monotonic_ns"] * 1e-9
        pids = bench.get_node_pids() | {"(launcher)": bench.process.pid}
        time.sleep(rng.uniform(0.2, 4.0))
        os.kill(pids[target], SIGNAL_BY_FAULT[fault])
        signal_time_s = time.monotonic()
        if fault == "pause":
            time.sleep(rng.uniform(0.02, 2.0))
            os.kill(pids[target], signal.SIGCONT)
        elif fault == "hang" and not hangs_node:
            wait_until(lambda: sum(map(is_alive, pids.values())) == 1)
            os.kill(pids[target], signal.SIGCONT)
        if is_fatal:
            wait_until(lambda: not any(is_alive(pid) for pid in pids.values() if pid != bench.process.pid))
            node_shutdown_s = time.monotonic() - signal_time_s
            wait_until(lambda: not is_alive(bench.process.pid))
            shutdown_s = time.monotonic() - signal_time_s
            print(
                f"the nodes exited after {node_shutdown_s:.2f} s, and the launcher after {shutdown_s:.2f} s"
            )
        exit_code, summary, stderr = bench.wait_for_exit()
        remaining_processes = [
            pid
            for pid in Path("/proc").glob("[0-9]*")
            if is_alive(pid.name) and _get_process_group(pid) == bench.process.pid
        ]
    run = load_run(directory / "run")
    u, times = run.raw["u"].values, run.trajectory.times
    plant_killed = target == "(plant)" and fault in ("kill", "hang")  # the simulated rig was in that process
    # A hung node may cost the run its data. The run must then fail, or count the lost samples.
    has_reported_loss = hangs_node and exit_code in (EXIT_REJECTED, EXIT_FAULT)
    is_truncated = has_reported_loss and target == "(recorder)"
    checks = {
        "a process is still running": bool(remaining_processes),
        "a traceback": "Traceback" in stderr,
        "a slow shutdown": shutdown_s > MAX_SHUTDOWN_S + hangs_node * HEARTBEAT_TIMEOUT_S,
        "an output beyond its limit": np.abs(u).max() > 20,
        "an unsafe final output": not (plant_killed or is_truncated)
        and run.trajectory.controls[-1, 0] != 0.25,
        "over a second unrecorded": is_fatal and times[-1] < signal_time_s - epoch_s - MAX_UNRECORDED_S,
        "the run failed": not (is_fatal or has_reported_loss) and exit_code != 0,
        "no fault after the plant died": plant_killed and exit_code != EXIT_FAULT,
        "an inaccurate gain": bool(run.policy)
        and compute_gain_error(run.policy.gain, compute_spring_gain()) > 0.03,
        "samples unaccounted for": bool(summary)
        and summary["samples"]["received"] + summary["samples"]["lost"] != 3 * summary["timing"]["ticks"],
    }
    return shutdown_s, [f"{name} ({stderr.strip()[-200:]})" for name, failed in checks.items() if failed]


def _get_process_group(process: Path) -> int | None:
    try:
        return os.getpgid(int(process.name))
    except ProcessLookupError:
        return None


def main(trial_count: int = 96, seed: int = 0, first_trial_index: int = 0) -> int:
    rng, failure_count, max_shutdown_s = random.Random(seed), 0, defaultdict(float)
    cases = list(product(SIGNAL_BY_FAULT, TARGET_PROCESSES))
    for trial_index in range(first_trial_index, first_trial_index + trial_count):
        fault, target = cases[trial_index % len(cases)]
        with TemporaryDirectory() as directory:
            shutdown_s, failed_checks = run_trial(Path(directory), target, fault, rng)
        case = f"{fault} {target}"
        max_shutdown_s[case] = max(max_shutdown_s[case], shutdown_s)
        failure_count += bool(failed_checks)
        print(f"trial {trial_index}, {case}: {'; '.join(failed_checks) or 'ok'}", flush=True)
    for case, shutdown_s in max_shutdown_s.items():
        if shutdown_s:
            print(f"{case}: all processes exited within {shutdown_s:.2f} s")
    print(f"{trial_count - failure_count} of {trial_count} trials passed")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
