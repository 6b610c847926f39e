"""Measure the accuracy of the multi-agent methods over many seeds of their presets, in virtual time.

The exit code is 1 if a target is missed.
"""

import argparse
import sys
from tempfile import TemporaryDirectory

import numpy as np

from hil_controller import load_bench, run

MAX_MEDIAN_NASH_GAPS = {"complete": 1e-4, "ring": 0.002, "line": 0.01, "directed_ring": 0.04}
COMPLETE_GRAPH_GAIN = 0.916157 * (5 * np.eye(5) - 1)  # closed form
MAX_COMPLETE_GRAPH_ERROR, MAX_BATCH_ERROR = 0.005, 0.01
BATCH_CASES = {
    "as preset": {},
    "offsets, no clock sync": {"learning.sync": False, "plant.latency": 0, "plant.clock.drift_ppm": 0},
    "as preset, no clock sync": {"learning.sync": False},
    "actuator gains 0.6 to 1.6": {"plant.actuator_gain": [0.6, 1.6]},
}
MAX_FORMATION_ERROR = 0.02  # of the formation's size
IDEAL_SENSORS = {"plant.clock": {}, "plant.latency": 0, "plant.quantizer.rho": 1}


def run_seeds(seed_count, overrides, preset="agents"):
    """Return the summary of each seed's run."""
    summaries = []
    for seed in range(seed_count):
        with TemporaryDirectory() as run_directory:
            bench = load_bench(preset, {"seed": seed, **overrides})
            summaries.append(run(bench, virtual=True, out=run_directory, report=False).summary)
    return summaries


def format_median_and_max(fractions):
    percentages = [np.inf if fraction is None else 100 * fraction for fraction in fractions]
    return f"{np.median(percentages):.2g}% / {max(percentages):.2g}%"


def format_count(summaries, key):
    return f"{sum(summary[key] for summary in summaries)}/{len(summaries)}"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def check_online_method(seed_count):
    """Yield whether each target is met."""
    print_header("online", "consensus", "gain error, median / worst", "Nash gap, median / worst")
    for graph, max_gap in MAX_MEDIAN_NASH_GAPS.items():
        summaries = run_seeds(seed_count, {"plant.graph": graph})
        errors, gaps = ([summary[key] for summary in summaries] for key in ("gain_error", "nash_gap"))
        print_row(graph, format_count(summaries, "consensus"), *map(format_median_and_max, (errors, gaps)))
        yield all(summary["accepted"] and summary["consensus"] for summary in summaries)
        yield np.median(gaps) < max_gap
        if graph == "complete":
            max_distance = MAX_COMPLETE_GRAPH_ERROR * np.linalg.norm(COMPLETE_GRAPH_GAIN)
            yield all(
                np.linalg.norm(summary["gain"] - COMPLETE_GRAPH_GAIN) < max_distance for summary in summaries
            )


def check_batch_methods(seed_count):
    """Yield whether each target is met."""
    print_header("ring", "method", "accepted", "consensus", "gain error, median / worst")
    for case, overrides in BATCH_CASES.items():
        for method in "reconciled", "paper":
            summaries = run_seeds(seed_count, {"learning.method": method, **overrides})
            errors = [summary["gain_error"] for summary in summaries]
            counts = (format_count(summaries, key) for key in ("accepted", "consensus"))
            print_row(case, method, *counts, format_median_and_max(errors))
            if method == "reconciled":
                yield max(errors) < MAX_BATCH_ERROR and all(summary["consensus"] for summary in summaries)


def check_formation(seed_count):
    """Yield whether each target is met. Agents 0 and 2 are the leaders, and 1 and 3 are under attack."""
    print_header("formation: agent killed", "shape error, median / worst", "tracking error, median / worst")
    for agent in None, *range(5):
        faults = [] if agent is None else [{"at": 70, "channel": f"u{agent}_x", "death": True}]
        summaries = run_seeds(seed_count, {"faults": faults}, "formation")
        errors = [
            [summary["formation"][key] / summary["formation"]["size"] for summary in summaries]
            for key in ("shape_error", "tracking_error")
        ]
        print_row(str(agent), *map(format_median_and_max, errors))
        yield np.max(errors) < MAX_FORMATION_ERROR and all(summary["passed"] for summary in summaries)


def measure_published_laws(seed_count):
    """This table has no target."""
    print_header("online-paper, ideal sensors, no attack", "diverged", "consensus")
    for graph in MAX_MEDIAN_NASH_GAPS:
        overrides = {"learning.method": "online-paper", "plant.graph": graph, "plant.attacks": []}
        summaries = run_seeds(seed_count, overrides | IDEAL_SENSORS)
        print_row(graph, format_count(summaries, "diverged"), format_count(summaries, "consensus"))
    return ()


def main():
    tables = {
        "online": check_online_method,
        "batch": check_batch_methods,
        "formation": check_formation,
        "printed": measure_published_laws,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--table", choices=tables, action="append")
    options = parser.parse_args()
    results = []
    for name in options.table or tables:
        results += tables[name](options.seeds)
        print()
    sys.exit(0 if all(results) else "a target was missed")


if __name__ == "__main__":
    main()
