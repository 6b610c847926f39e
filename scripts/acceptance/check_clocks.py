"""Learn from logs with clock errors and quantized sensors, and compare the gains with the true Riccati solutions.

python scripts/acceptance/check_clocks.py [--seeds 100] [--first 3000] [--only arm]
"""

import argparse
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from hil_controller.learning.pipeline import learn_policy

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.synthetic import CASES, record_log


@dataclass(frozen=True)
class ClockScenario:
    plant: str
    offset: float  # seconds on the arm; scaled for faster and slower plants
    rho: float
    seed_fraction: float = 1.0
    max_median_error: float = np.inf  # of the accepted gains, relative
    max_error: float = np.inf
    max_offset_error: float = np.inf  # seconds, on the arm
    allows_rejection: bool = False  # if the reason names the undetermined channels

    @property
    def drift_ppm(self):
        return 1000.0 if self.offset else 0.0


OTHER_PLANTS = [name for name in CASES if name != "arm"]
SCENARIOS = [
    ClockScenario("arm", 0.1, 0.98, max_median_error=0.01, max_error=0.035, max_offset_error=0.003),
    ClockScenario("arm", 0.008, 0.9, max_error=0.04),
    ClockScenario("arm", 0.0, 0.98, 0.2, max_error=0.02),
    *(ClockScenario(name, 0.1, 0.98, 0.2, max_error=0.25, allows_rejection=True) for name in OTHER_PLANTS),
    *(ClockScenario(name, 0.0, 0.98, 0.2, max_error=0.02) for name in OTHER_PLANTS),
]


def check_scenario(scenario, seeds):
    """Print one row of the table, and return whether it is within the scenario's limits."""
    case = CASES[scenario.plant]
    errors, offset_errors, seconds, unexpected_rejection_count = [], [], [], 0
    observer_count = 0  # where every state is measured
    for seed in seeds:
        log = record_log(
            case,
            seed,
            offset=scenario.offset / case.time_scale,
            drift_ppm=scenario.drift_ppm,
            rho=scenario.rho,
        )
        start = time.process_time()
        result = learn_policy(case.problem, [log.recording])
        seconds.append(time.process_time() - start)
        if result.accepted:
            observer_count += bool(result.policy.output_feedback and not case.problem.layout.derived_indices)
            errors.append(case.compute_gain_error(result.policy.gain))
            offset_errors.append(log.compute_offset_error(result.clock_corrections) * case.time_scale)
            continue
        undetermined_channels = [
            name for name, correction in result.clock_corrections.items() if not correction.determined
        ]
        if not (
            scenario.allows_rejection
            and undetermined_channels
            and all(name in result.reason for name in undetermined_channels)
        ):
            unexpected_rejection_count += 1
            print(f"{scenario.plant}, seed {seed}: {result.reason}", file=sys.stderr)
    median, max_error, offset = (
        np.median(errors or [0]),
        max(errors, default=0),
        max(offset_errors, default=0),
    )
    passed = (
        not (unexpected_rejection_count or observer_count)
        and median < scenario.max_median_error
        and max_error < scenario.max_error
        and offset < scenario.max_offset_error
    )
    scores = f"{median:.2%} | {max_error:.2%} | {1e3 * offset:.2f}" if errors else " | | "
    print(
        f"| {scenario.plant} | {1e3 * scenario.offset:g} | {scenario.rho} | {len(errors)} of {len(seeds)} | {scores} "
        f"| {np.median(seconds):.2f} | {'pass' if passed else 'FAIL'} |",
        flush=True,
    )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=100, help="for the arm; other plants get a fifth")
    parser.add_argument("--first", type=int, default=3000, help="the first seed")
    parser.add_argument("--only", choices=list(CASES), nargs="+", default=list(CASES))
    options = parser.parse_args()
    print("| Plant | Offsets, ms | rho | Accepted | Median error | Worst | Worst offset, ms | CPU, s | |")
    print("|---" * 9 + "|")
    with threadpool_limits(1):
        passed = [
            check_scenario(
                scenario,
                range(options.first, options.first + max(1, round(options.seeds * scenario.seed_fraction))),
            )
            for scenario in SCENARIOS
            if scenario.plant in options.only
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
