"""Run each benchmark rig from its limits alone, with bad clocks, and score the policy against the best PID.

python scripts/acceptance/check_rig_runs.py RIGS_DIRECTORY [--seeds 5] [--first 100] [--only fan]

The directory holds the rigs, their scorer and the PIDs that were optimized on the true plants.
"""

import argparse
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from check_rigs import create_step
from threadpoolctl import threadpool_limits

from hil_controller import load_bench, run

MAX_MEAN_RATIO = 0.70  # geometric mean of the IAE ratio
MAX_START_PHASES = 15.0  # the start of operate, in a rig's `phase_s`
MAX_START_S = {"hot_end": 900.0}


def score_run(rig, seed):
    """Return the IAE ratio, the start of operate in seconds, the peak limit utilization, and the violations."""
    record, score = import_module("record"), import_module("score")
    with TemporaryDirectory() as name:
        directory = Path(name)
        bench = load_bench(record.write_simulated_bench(rig, "catalog", directory), {"seed": seed})
        result = run(bench, virtual=True, out=directory / "run", report=False)
        start_s = result.run.get_phase_start("operate")
        utilization = max(map(float, (directory / "utilization.txt").read_text().split()))
        policy = result.policy
    violations = ["crossed a limit"] if utilization > 1 else []
    if not result.passed:
        return np.inf, np.inf, utilization, [*violations, result.summary["fault"] or result.reason]
    if start_s > MAX_START_S.get(rig.name, MAX_START_PHASES * rig.phase_s):
        violations.append("late start")
    scores = score.score_controller(rig, partial(create_step, rig, policy))
    return scores.compute_iae_ratio(rig), start_s, utilization, violations + scores.list_violations(rig)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first", type=int, default=100, help="the first seed")
    parser.add_argument("--only", nargs="+", help="names of rigs")
    options = parser.parse_args()
    sys.path.insert(0, str(options.directory))
    rigs, ratios, failure_count = import_module("catalog").RIGS, [], 0
    for seed in range(options.first, options.first + options.seeds):
        for name in options.only or rigs:
            ratio, start_s, utilization, violations = score_run(rigs[name], seed)
            print(
                f"{name}, seed {seed}: IAE ratio {ratio:.3f}, operate at {start_s:.4g} s "
                f"({start_s / rigs[name].phase_s:.1f} phases), peak {utilization:.0%}",
                *violations,
                sep="; ",
                flush=True,
            )
            ratios.append(ratio)
            failure_count += bool(violations)
    mean = np.exp(np.mean(np.log(ratios)))
    print(f"{failure_count} of {len(ratios)} runs failed; geometric mean of the IAE ratio: {mean:.3f}")
    return int(failure_count > 0 or mean > MAX_MEAN_RATIO)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
