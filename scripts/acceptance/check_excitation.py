"""Run random stable or integrating rigs from their limits alone.

python scripts/acceptance/check_excitation.py [--first 5000] [--count 100] [--hidden-states] [--no-learning]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from hil_controller import load_bench, run
from support.exploration import explore_bench
from support.random_rigs import (
    SENSOR_COUNTS,
    compute_final_error,
    create_random_bench,
    evaluate_run,
    write_hidden_state_bench,
)

MIN_SUCCESS_FRACTION = 0.95
MAX_MEAN_ERROR = 0.05  # of the range, for a batch to count as recorded at the setpoint


def check_rig(bench, directory, learns):
    """Return the peak |state| / limit, whether the rig reached its setpoint, and the reason if it did not."""
    state = bench.states["y"]
    if learns:
        result = run(bench, virtual=True, out=directory / "run", report=False)
        resolution = 2 * state.limit[1] / SENSOR_COUNTS
        error_text = f"the final error is {compute_final_error(bench, result) / abs(state.setpoint):.1%}"
        return *evaluate_run(bench, resolution, result), result.summary[
            "fault"
        ] or result.reason or error_text
    record = explore_bench(bench)
    limits = [table.limit[1] if table.limit else np.inf for table in bench.states.values()]
    error = abs(record.states[min(record.batch_start, len(record.states) - 1) :, 0].mean() - state.setpoint)
    return (
        np.max(np.abs(record.states) / limits),
        error < MAX_MEAN_ERROR * np.ptp(state.limit),
        "the batch is far from it",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=5000, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--hidden-states", action="store_true", help="rigs that list only their sensors")
    parser.add_argument(
        "--no-learning", action="store_true", help="only excite; this is several times faster"
    )
    options = parser.parse_args()
    totals, max_utilization = Counter(succeeded=0, crossed=0), 0.0
    for seed in range(options.first, options.first + options.count):
        with TemporaryDirectory() as name:
            directory = Path(name)
            if options.hidden_states:
                bench = load_bench(write_hidden_state_bench(seed, directory))
            else:
                bench, _ = create_random_bench(seed)
            utilization, has_succeeded, reason = check_rig(bench, directory, not options.no_learning)
        max_utilization = max(max_utilization, utilization)
        totals.update(succeeded=int(has_succeeded), crossed=int(utilization > 1))
        outcome = "reached" if has_succeeded else f"NOT reached ({reason})"
        print(
            f"seed {seed}, {bench.name}: peak at {utilization:.0%} of a limit; setpoint {outcome}", flush=True
        )
    print(
        f"{options.count} rigs: {totals['crossed']} crossed a limit (the largest peak was {max_utilization:.0%}), "
        f"{totals['succeeded']} reached their setpoint"
    )
    return int(totals["crossed"] > 0 or totals["succeeded"] < MIN_SUCCESS_FRACTION * options.count)


if __name__ == "__main__":
    sys.exit(main())
