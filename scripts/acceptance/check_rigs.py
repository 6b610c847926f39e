"""Learn each benchmark rig from a closed-loop log, and score the policy on the true plant against the best PID.

python scripts/acceptance/check_rigs.py RIGS_DIRECTORY [--seeds 5] [--first 100] [--structure pid] [--only fan]

The directory holds the rigs, their scorer and the PIDs that were optimized on the true plants.
"""

import argparse
import json
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import control
import numpy as np
from threadpoolctl import threadpool_limits

from hil_controller import Policy, learn, load_bench

MAX_MEAN_RATIOS = {"auto": 0.70, "pid": 1.15}  # geometric mean of the IAE ratio
MAX_MEDIAN_RATIO = 1.1  # of any one rig, with structure "auto"
MAX_MARGIN_ERROR = 0.03  # relative; the reported margins come from a coarser frequency grid
MAX_SENSITIVITY_ERROR = 0.10  # of the reported peak sensitivity, relative to the measured one


def create_step(rig, policy):
    """Return a new controller as the function that the scorer calls."""
    controller, previous = policy.controller(), None

    def step(measured, reference):
        nonlocal previous
        if previous != (values := reference.tolist()):
            controller.set_reference({output.name: value for output, value in zip(rig.outputs, values)})
            previous = values
        return controller.step(measured)

    return step


def compare_margins(policy, margins):
    """Return the reported margins of a single loop that differ from python-control's."""
    plant, law = policy.to_statespace()
    if plant.ninputs > 1:
        return []
    frequencies = np.geomspace(1e-4, 0.999 * np.pi, 1500) / plant.dt
    response = control.frequency_response(law, frequencies) * control.frequency_response(plant, frequencies)
    gains, phases, distances, _, crossovers, _ = control.stability_margins(response, returnall=True)
    expected = {
        "gain_margin": np.maximum(gains, 1 / gains).min(initial=np.inf),
        "phase_margin": np.abs(phases).min(),
        "peak_sensitivity": 1 / distances.min(),
        "bandwidth": crossovers.max() / (2 * np.pi),
    }
    return [
        f"reported {key} {margins[key]}, python-control {value:.3g}"
        for key, value in expected.items()
        if not np.isclose(margins[key] or np.inf, value, rtol=MAX_MARGIN_ERROR)
    ]


def score_seed(rig, pid_gains, seed, structure):
    """Return the IAE ratio, the violated bounds, and the CPU seconds of learning."""
    record, score = import_module("record"), import_module("score")
    with TemporaryDirectory() as directory:
        log, bench, policy_file = (Path(directory, name) for name in ("log.csv", "bench.toml", "policy.json"))
        record.record_log(rig, pid_gains, log, seed)
        bench.write_text(record.format_bench(rig))
        start = time.process_time()
        result = learn(log, load_bench(bench, {"design.structure": structure}), out=policy_file)
        duration = time.process_time() - start
        if not result.accepted:
            return np.inf, [f"rejected: {result.reason}"], duration
        policy = Policy.load(policy_file)

    scores = score.score_controller(rig, partial(create_step, rig, policy))
    violations, reported = scores.list_violations(rig), result.summary["margins"]["peak_sensitivity"]
    if not abs(reported / scores.peak_sensitivity - 1) <= MAX_SENSITIVITY_ERROR:
        violations.append(f"reported peak sensitivity {reported:.2f}, measured {scores.peak_sensitivity:.2f}")
    violations += compare_margins(policy, result.summary["margins"])
    return scores.compute_iae_ratio(rig), violations, duration


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first", type=int, default=100, help="the first seed")
    parser.add_argument("--structure", choices=MAX_MEAN_RATIOS, default="auto")
    parser.add_argument("--only", nargs="+", help="names of rigs")
    options = parser.parse_args()
    sys.path.insert(0, str(options.directory))
    rigs, references = (
        import_module("catalog").RIGS,
        json.loads((options.directory / "reference.json").read_text()),
    )
    names = options.only or [
        name for name in rigs if options.structure == "auto" or len(rigs[name].inputs) == 1
    ]
    print("| Rig | Median IAE ratio | Worst | Within the bounds | Learning, CPU s |\n|---|---|---|---|---|")
    all_ratios, has_failed = [], False
    for name in names:
        gains, seeds = (
            references[name]["optimized_pid"]["gains"],
            range(options.first, options.first + options.seeds),
        )
        ratios, violations, durations = zip(
            *(score_seed(rigs[name], gains, seed, options.structure) for seed in seeds)
        )
        cells = f"{np.median(ratios):.2f} | {max(ratios):.2f} | {violations.count([])} of {len(seeds)}"
        print(f"| {name} | {cells} | {np.median(durations):.1f} |", *filter(None, violations), flush=True)
        all_ratios += ratios
        has_failed |= any(violations) or (
            options.structure == "auto" and np.median(ratios) > MAX_MEDIAN_RATIO
        )
    mean = np.exp(np.mean(np.log(all_ratios)))
    print(f"geometric mean of the IAE ratio: {mean:.3f}")
    return int(has_failed or mean > MAX_MEAN_RATIOS[options.structure])


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
