"""Compare the gain error and CPU time of the published method, the reconciled method and weak-form PySINDy.

python scripts/benchmarks/benchmark_methods.py [--seeds 5] [--out results]

It writes methods.md and methods.png. PySINDy gets, for each row, whichever of its settings has the least median
error against the true gain, which a user could not know. Its time is that of the one fit.
"""

import argparse
import sys
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pysindy
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from hil_controller.learning.pipeline import learn_policy
from hil_controller.signals.time_series import resample_to_common_times

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.synthetic import CASES, record_log, simulate_case

METHODS = ("paper", "reconciled", "PySINDy")
OFFSETS = (0.0, 0.001, 0.002, 0.004, 0.008, 0.02, 0.05, 0.1)
RHOS = (1.0, 0.999, 0.996, 0.99, 0.98, 0.95, 0.9)
PLANTS = ("fast_arm", "slow_arm", "f16", "pendulum", "masses", "chain", "nonlinear")
DEFAULT_RHO, DEFAULT_OFFSET = 0.98, 0.1
DEGREES = (1, 3)
MAX_STATE_COUNT = 4  # for degree 3, and for the published method's full basis
HALF_WIDTHS = (0.1, 0.3, 1.0)  # seconds, on the arm
THRESHOLDS = (0.0, 0.01, 0.1)  # on standardized channels
WINDOW_COUNT = 400
FAILURE_ERROR = 10.0  # assigned when a method returns no gain


def run_learner(log, method):
    """Return the gain error (also of a rejected policy), the CPU time, and whether the policy was accepted."""
    is_small = len(log.case.problem.states) <= MAX_STATE_COUNT
    problem = log.case.replace_problem(
        method=method, degree=4 if is_small or method != "paper" else 2
    ).problem
    start = time.process_time()
    result = learn_policy(problem, [log.recording])
    seconds = time.process_time() - start
    return (
        log.case.compute_gain_error(result.policy.gain) if result.policy else FAILURE_ERROR,
        seconds,
        result.accepted,
    )


def run_pysindy(log, degree, half_width):
    """Return the same three values for each threshold. The weak library dominates the time, and is built once."""
    case, n = log.case, len(log.case.problem.states)
    start = time.process_time()
    series = log.recording.series
    times, table = resample_to_common_times(series, list(series)[n:])
    table[1:, n:] = (table[1:, n:] + table[:-1, n:]) / 2  # a zero-order hold, at its switching instant
    is_complete = np.isfinite(table).all(axis=1)
    times, scale = times[is_complete] * case.time_scale, table[is_complete].std(axis=0)
    z = table[is_complete] / scale
    polynomials = pysindy.PolynomialLibrary(degree, include_bias=False)
    np.random.seed(0)  # PySINDy draws its window locations from the global generator
    library = pysindy.WeakPDELibrary(polynomials, spatiotemporal_grid=times, K=WINDOW_COUNT, H_xt=half_width)
    terms, derivatives = np.asarray(library.fit_transform([z])[0]), library.convert_u_dot_integral(z[:, :n])
    library_seconds, results = time.process_time() - start, []
    for threshold in THRESHOLDS:
        start = time.process_time()
        weights = pysindy.STLSQ(threshold=threshold, alpha=1e-9).fit(terms, derivatives).coef_

        def compute_derivative(x, u, weights=weights):
            return (
                np.asarray(polynomials.transform(np.hstack([x, u]) / scale))
                @ weights.T
                * scale[:n]
                * case.time_scale
            )

        try:
            error = case.compute_model_gain_error(compute_derivative)
        except np.linalg.LinAlgError, ValueError:
            error = FAILURE_ERROR
        results.append((error, library_seconds + time.process_time() - start, True))
    return results


def compare_methods(plant, offset, rho, trajectories):
    """Return the median error, the median time and the accepted fraction of each method."""
    case, drift = CASES[plant], 1000 * offset / DEFAULT_OFFSET
    logs = [
        record_log(
            case, seed, offset=offset / case.time_scale, drift_ppm=drift, rho=rho, trajectory=trajectory
        )
        for seed, trajectory in trajectories.items()
    ]
    degrees = DEGREES if len(case.problem.states) <= MAX_STATE_COUNT else DEGREES[:1]
    settings = [
        results
        for d, h in product(degrees, HALF_WIDTHS)
        for results in zip(*(run_pysindy(log, d, h) for log in logs))
    ]
    runs = [[run_learner(log, method) for log in logs] for method in METHODS[:2]]
    runs.append(min(settings, key=lambda results: np.median(results, axis=0)[0]))
    return np.array([[*np.median(results, axis=0)[:2], np.mean(results, axis=0)[2]] for results in runs])


def format_table(title, rows):
    lines = [
        f"| {title} | " + " | ".join(f"{m} | s" for m in METHODS) + " | reconciled accepted |",
        "|---" * 8 + "|",
    ]
    for label, result in rows.items():
        cells = [
            f"{'no gain' if error == FAILURE_ERROR else f'{error:.2%}'} | {seconds:.2f}"
            for error, seconds, _ in result
        ]
        lines.append(f"| {label} | {' | '.join(cells)} | {result[1, 2]:.0%} |")
    return "\n".join(lines)


def plot_errors(path, panels):
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(panels), sharey=True), panels.items()):
        axes.semilogy(list(rows), 100 * np.array(list(rows.values()))[:, :, 0], "o-", label=METHODS)
        axes.set(xlabel=title, ylabel="median gain error, %")
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="pysindy")

    def simulate_trajectories(plant):
        return {seed: simulate_case(CASES[plant], seed) for seed in range(3000, 3000 + options.seeds)}

    with threadpool_limits(1):
        arm = simulate_trajectories("arm")
        panels = {
            f"Arm at rho = {DEFAULT_RHO}: offsets up to, ms": {
                f"{1e3 * offset:g}": compare_methods("arm", offset, DEFAULT_RHO, arm) for offset in OFFSETS
            },
            "Arm with good clocks: rho": {f"{rho:g}": compare_methods("arm", 0.0, rho, arm) for rho in RHOS},
        }
        plants = {
            plant: compare_methods(plant, DEFAULT_OFFSET, DEFAULT_RHO, simulate_trajectories(plant))
            for plant in PLANTS
        }
    tables = {**panels, f"Offsets as {1e3 * DEFAULT_OFFSET:g} ms on the arm, rho = {DEFAULT_RHO}": plants}
    text = f"Median gain error and CPU seconds over {options.seeds} logs.\n\n"
    text += "\n\n".join(format_table(title, rows) for title, rows in tables.items()) + "\n"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "methods.md").write_text(text)
    plot_errors(options.out / "methods.png", panels)
    print(text)


if __name__ == "__main__":
    main()
