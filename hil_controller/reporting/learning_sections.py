"""Report sections on learning: the feedback gains, and the convergence of policy iteration."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.common.formatting import format_number
from hil_controller.control.policy import Policy
from hil_controller.reporting.model_description import format_unit_ratio
from hil_controller.reporting.page import ReportTable, Section
from hil_controller.reporting.plots import COLOR_CYCLE, HALF_WIDTH, LinePlot, PlotAxis, PlotFrame, PlotLine
from hil_controller.storage.run_reader import Run

MAX_WEIGHT_LINES = 12
MAX_GAIN_COLUMNS = 16  # a wider table does not fit the page
GAIN_LABELS = {"gain": "", "true_gain": ", Riccati solution", "integral_gain": ", integral gain"}
PLOT_HEIGHT = 180


def build_gain_section(
    states: Sequence[str],
    controls: Sequence[str],
    units: Mapping[str, str],
    gains: Mapping[str, Any],
    policy: Policy | None,
) -> Section | None:
    """Tabulate the matrices that `gains` has under the keys of GAIN_LABELS, with the unit of each entry."""
    if not gains["gain"] or len(states) > MAX_GAIN_COLUMNS:
        return None
    rows = []
    for key, label in GAIN_LABELS.items():
        for control, row in zip(controls, gains[key]) if np.any(gains.get(key)) else ():
            ratios = (format_unit_ratio(units.get(control, ""), units.get(state, "")) for state in states)
            suffix = "/s" if key == "integral_gain" else ""
            cells = (format_number(value, ratio and ratio + suffix) for value, ratio in zip(row, ratios))
            rows.append([control + label, *cells])
    note = "K in u = -K x, at the setpoint."
    if policy and policy.output_feedback:
        note = (
            "The policy feeds back an observer's state. These gains only summarize it, on the listed states."
        )
    if gains.get("unverified"):
        note += " The policy was not verified (learning.gate = false)."
    elif not gains.get("accepted", True):
        note += " The policy was refused."
    return Section("Gain", note, table=ReportTable(["", *states], rows)) if rows else None


def build_pid_section(pid: Mapping[str, Mapping[str, Any]], units: Mapping[str, str]) -> Section | None:
    """Tabulate each PID loop in parallel and in standard form. `pid` is the summary's entry."""
    rows = []
    for control, gains in pid.items():
        kp, ki, kd = gains["kp"], gains["ki"], gains["kd"]
        unit = format_unit_ratio(units.get(control, ""), units.get(gains["state"], ""))
        times_s = kp / ki if ki else None, kd / kp if kp else None, gains["filter"]
        rows.append(
            [
                f"{gains['state']} to {control}",
                *(
                    format_number(value, unit and unit + suffix)
                    for value, suffix in ((kp, ""), (ki, "/s"), (kd, " s"))
                ),
                *(format_number(seconds, "s") for seconds in times_s),
                format_number(gains["setpoint_weight"]),
            ]
        )
    note = "u = kp (b r - y) + ki integral(r - y) - kd s y / (Tf s + 1), with Ti = kp / ki and Td = kd / kp."
    table = ReportTable(["", "kp", "ki", "kd", "Ti", "Td", "Tf", "b"], rows)
    return Section("PID gains", note, table=table) if rows else None


def build_convergence_section(run: Run) -> Section | None:
    """Plot the weights of the last batch by iteration, and the gain by batch. Agents record no iterations."""
    batches = [(each.batch, weights) for each, weights in zip(run.batch_results, run.weights) if weights.size]
    if not batches or run.capabilities.is_decentralized:
        return None
    (batch, weights), plot_rows = batches[-1], []
    x_axis = PlotAxis(is_integer=True)
    note = f"The policy of batch {batch} was computed directly, with no iterations."
    if len(weights) > 1:
        note, iterations = f"Policy iteration on batch {batch}.", np.arange(1.0, len(weights) + 1)
        with np.errstate(all="ignore"):
            changes = np.linalg.norm(np.diff(weights, axis=0), axis=1) / np.linalg.norm(weights[-1])
        weights_plot = LinePlot(
            "Largest weights, by iteration",
            _build_largest_lines(iterations, weights),
            PlotFrame(x_axis, width=HALF_WIDTH, height=PLOT_HEIGHT),
        )
        changes_plot = LinePlot(
            "Relative change of the weights",
            [PlotLine(iterations[1:], changes), PlotLine(iterations[1:], changes, style="points")],
            PlotFrame(x_axis, PlotAxis(is_logarithmic=True), width=HALF_WIDTH, height=PLOT_HEIGHT),
        )
        plot_rows.append([weights_plot, changes_plot])
    gains = {
        each.batch: np.ravel(policy.gain) for each in run.batch_results if (policy := each.result.policy)
    }
    if len(gains) > 1:
        lines = _build_largest_lines(np.array(list(gains), dtype=float), np.array(list(gains.values())))
        plot_rows.append(
            [LinePlot("Largest entries of the gain, by batch", lines, PlotFrame(x_axis, height=PLOT_HEIGHT))]
        )
    return Section("Convergence", note, plot_rows=plot_rows)


def _build_largest_lines(x: Floats, rows: Floats) -> list[PlotLine]:
    """Return a line for each of the columns that are largest in the last row."""
    columns = np.argsort(-np.abs(rows[-1]))[:MAX_WEIGHT_LINES]
    return [PlotLine(x, rows[:, column], color) for column, color in zip(columns, cycle(COLOR_CYCLE))]
