"""CPU time and peak memory of one learning call on the arm, for 20 s and for 200 s of data."""

import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path
from statistics import median

from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from hil_controller.identification import identify
from hil_controller.learning.pipeline import learn_policy
from support.synthetic import CASES, record_log

REPEAT_COUNT = 5
CHANNEL_ERRORS = {"offset": 0.1, "drift_ppm": 1000, "rho": 0.98}
TARGET_SECONDS = {"paper": 0.15, "reconciled": 1.0}  # for 20 s of data


def measure_call(function, problem, log):
    """Return the median CPU time in seconds, the peak memory in MB, and the function's result."""
    cpu_times_s = []
    for _ in range(REPEAT_COUNT):
        start_s = time.process_time()
        function(problem, [log.recording])
        cpu_times_s.append(time.process_time() - start_s)
    tracemalloc.start()
    result = function(problem, [log.recording])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return median(cpu_times_s), peak_bytes / 1e6, result


def main():
    meets_targets = True
    for method, target_s in TARGET_SECONDS.items():
        is_model_based, measurements = method != "paper", []
        for duration in (20.0, 200.0):
            case = replace(CASES["arm"], duration=duration).replace_problem(
                method=method, gate=is_model_based
            )
            log = record_log(case, 0, **(CHANNEL_ERRORS if is_model_based else {}))
            seconds, megabytes, result = measure_call(learn_policy, case.problem, log)
            timing = f"{seconds:.3f} s"
            if is_model_based:
                timing += f" (identification {measure_call(identify, case.problem, log)[0]:.3f} s)"
            error = case.compute_gain_error(result.policy.gain)
            print(f"{method}, {duration:.0f} s of data: {timing}; {megabytes:.0f} MB; gain error {error:.2%}")
            measurements.append((seconds, megabytes))
            meets_targets &= result.is_usable
        time_ratio, memory_ratio = (long / short for short, long in zip(*measurements))
        print(f"{method}: 10x the data takes {time_ratio:.1f}x the time and {memory_ratio:.1f}x the memory")
        meets_targets &= measurements[0][0] <= target_s and max(time_ratio, memory_ratio) <= 10
    print("targets met" if meets_targets else "TARGETS MISSED")
    return int(not meets_targets)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
