"""Learn random plants with unmeasured states from good and poor logs, and judge each policy on the true plant.

python scripts/acceptance/check_random_plants.py [--count 300] [--first 10000] [--verbose]
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from threadpoolctl import threadpool_limits

from hil_controller.learning.pipeline import learn_policy

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.random_plants import LOG_KINDS, generate_case
from support.true_loops import measure_true_loop

HIGH_SENSITIVITY = 2.5
MAX_HIGH_SENSITIVITY_FRACTION = 0.01  # of the accepted policies
MIN_GOOD_ACCEPTANCE = 0.90


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, default=10_000, help="the first seed")
    parser.add_argument("--verbose", action="store_true", help="print every log's result")
    options = parser.parse_args()
    totals, accepted, unstable_count, high_count = Counter(), Counter(), 0, 0
    for seed in range(options.first, options.first + options.count):
        case, start = generate_case(seed), time.process_time()
        result = learn_policy(case.problem, [case.recording])
        totals[case.log_kind] += 1
        outcome, is_notable = f"rejected: {result.reason}", case.log_kind == "good"
        if result.accepted:
            is_stable, peak = measure_true_loop(case.plant, result.policy)
            accepted[case.log_kind] += 1
            unstable_count += not is_stable
            high_count += is_stable and peak > HIGH_SENSITIVITY
            outcome = f"true peak sensitivity {peak:.2f}" if is_stable else "UNSTABLE"
            is_notable = not is_stable or peak > HIGH_SENSITIVITY
        if is_notable or options.verbose:
            sizes = f"order {case.plant.order}, {len(case.problem.states)} x {len(case.problem.controls)}"
            duration = time.process_time() - start
            print(f"seed {seed}, {case.log_kind}, {sizes}, {duration:.1f} s: {outcome}", flush=True)
    for kind in LOG_KINDS:
        print(f"{kind} logs accepted: {accepted[kind]} of {totals[kind]}")
    print(f"of {accepted.total()} accepted: {unstable_count} unstable, {high_count} over {HIGH_SENSITIVITY}")
    return int(
        unstable_count > 0
        or high_count > MAX_HIGH_SENSITIVITY_FRACTION * accepted.total()
        or accepted["good"] < MIN_GOOD_ACCEPTANCE * totals["good"]
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
