"""Learn from faulty and ordinary logs, and evaluate each accepted policy on the true plant."""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.trials import (
    FAULTY_LOG_GENERATORS,
    MAX_GAIN_ERROR,
    record_input_nonlinearity,
    record_ordinary_log,
    run_trial,
)

MIN_ACCEPTED_FRACTION = 0.95  # of the ordinary logs


def run_trials(seeds, log_generators, is_verbose):
    trials = []
    for seed in seeds:
        trials.append(run_trial(seed, log_generators))
        if is_verbose or trials[-1].is_false_acceptance:
            print(trials[-1], flush=True)
    for kind, count in Counter(trial.kind for trial in trials).items():
        errors = [trial.error for trial in trials if trial.kind == kind and trial.reason is None]
        print(
            f"{kind:20} {len(errors):3} of {count:3} accepted, maximum gain error {max(errors, default=0):.1%}"
        )
    return trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faulty", type=int, default=500, help="number of logs with faults")
    parser.add_argument("--ordinary", type=int, default=110, help="number of ordinary logs")
    parser.add_argument(
        "--nonlinear", type=int, default=110, help="number of logs with dead zones or saturation"
    )
    parser.add_argument("--first-seed", type=int, default=30_000)
    parser.add_argument("--verbose", action="store_true", help="print every log's result")
    options = parser.parse_args()
    groups = (
        (options.faulty, FAULTY_LOG_GENERATORS),
        (options.ordinary, (record_ordinary_log,)),
        (options.nonlinear, (record_input_nonlinearity,)),
    )
    faulty, ordinary, nonlinear = (
        run_trials(range(options.first_seed, options.first_seed + count), log_generators, options.verbose)
        for count, log_generators in groups
    )
    trials = faulty + ordinary + nonlinear
    false_count = sum(trial.is_false_acceptance for trial in trials)
    accepted_count = sum(trial.reason is None for trial in ordinary)
    print(
        f"accepted, but unstable or with a gain error over {MAX_GAIN_ERROR:.0%}: {false_count} of {len(trials)}"
    )
    print(f"ordinary logs accepted: {accepted_count} of {len(ordinary)}")
    return int(false_count > 0 or accepted_count < MIN_ACCEPTED_FRACTION * len(ordinary))


if __name__ == "__main__":
    sys.exit(main())
