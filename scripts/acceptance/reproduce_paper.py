"""Rerun the two experiments of Fotiadis et al., and write their Figure 1 and Table 1 to results/."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from hil_controller import load_bench, run

PAPER_COSTS = {0: 16.17, 1: 16.18, 2: 16.19, 3: 16.19, 4: 16.2, 6: 21.71, 8: 1882}  # by offset in ms
RHOS = 1.0, 0.996, 0.992, 0.988, 0.984, 0.98
OUTPUT_DIRECTORY = Path("results")


class PaperCase(NamedTuple):
    weights: np.ndarray  # a row per iteration
    times: np.ndarray
    state_norms: np.ndarray
    summary: dict


def run_case(overrides: dict[str, float]) -> PaperCase:
    with TemporaryDirectory() as run_directory:
        result = run(load_bench("paper", overrides), virtual=True, out=run_directory, report=False)
        trajectory = result.run.trajectory
        return PaperCase(
            result.run.weights[0], trajectory.times, np.linalg.norm(trajectory.states, axis=1), result.summary
        )


def plot_cases(axes: list[Axes], cases: dict[float, PaperCase], label: str) -> None:
    nominal = next(iter(cases.values())).weights[-1]
    for value, case in cases.items():
        changes = np.linalg.norm(np.diff(case.weights, axis=0), axis=1)
        axes[0].semilogy(np.arange(1, len(changes) + 1), changes, marker=".")
        axes[2].semilogy(case.times[1:], case.state_norms[1:], linewidth=0.8, label=f"{value:g}")
    axes[1].plot(
        list(cases), [np.linalg.norm(case.weights[-1] - nominal) for case in cases.values()], marker="o"
    )
    axes[0].set(xlabel="iteration", ylabel="change of the weights")
    axes[1].set(xlabel=label, ylabel="distance from the nominal weights")
    axes[2].set(xlabel="time (s)", ylabel="norm of the state", ylim=(1e-2, 1e3))
    axes[2].legend(title=label, ncols=2, fontsize="small")


def format_table(cases: dict[float, PaperCase], label: str, published_costs: dict[int, float]) -> str:
    summaries = [case.summary for case in cases.values()]
    rows = {
        label: [f"{value:g}" for value in cases],
        "---": ["---"] * len(cases),
        "Gain error": ["none" if s["gain_error"] is None else f"{s['gain_error']:.1%}" for s in summaries],
        "Cost": ["none" if s["cost"] is None else f"{s['cost']:.4g}" for s in summaries],
        "Diverged": ["yes" if s["diverged"] else "no" for s in summaries],
        "Cost in the paper": [f"{cost:g}" for cost in published_costs.values()],
    }
    return "".join(f"| {' | '.join([name, *cells])} |\n" for name, cells in rows.items() if cells)


def main() -> None:
    inputs = "controls", "disturbances"
    offset_cases = {
        ms: run_case({f"{role}.*.clock.offset": -ms / 1000 for role in inputs}) for ms in PAPER_COSTS
    }
    quantizer_cases = {rho: run_case({"states.*.quantizer.rho": rho}) for rho in RHOS}
    figure, axes = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
    plot_cases(axes[0], offset_cases, "input offset (ms)")
    plot_cases(axes[1], quantizer_cases, "rho")
    tables = (
        format_table(offset_cases, "Input offset (ms)", PAPER_COSTS)
        + "\n"
        + format_table(quantizer_cases, "rho", {})
    )
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    figure.savefig(OUTPUT_DIRECTORY / "paper_figure_1.png", dpi=100)
    (OUTPUT_DIRECTORY / "paper_table_1.md").write_text(tables)
    print(tables)


if __name__ == "__main__":
    main()
