"""A sweep's HTML report and heat maps."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from hil_controller.common.formatting import format_number
from hil_controller.reporting.page import Report, ReportTable, Section, StatusCell, render_report
from hil_controller.reporting.plots import HeatMap, HeatMapAxis, HeatMapCell, Rgb, render_svg
from hil_controller.storage.run_directory import REPORT_FILE, save_text
from hil_controller.sweeps.plan import CaseResult, Point, SearchState, SweepAxis
from hil_controller.sweeps.results import SweepResults, format_axis_value, read_sweep

HEAT_MAP_FILE = "heatmap.svg"
MAX_DISTINCT_VALUES, BIN_COUNT = 24, 8  # a heat-map axis with more distinct values is binned
MAX_METRIC_MAPS = 3
MAX_TABLE_ROWS = 1000

# Evenly spaced RGB stops. The verdict colours remain distinct with red-green colour blindness.
VERDICT_COLORS = (200, 70, 45), (240, 200, 100), (30, 130, 110)
PASSED_COLORS = (232, 240, 248), (40, 95, 165)
FAILED_COLORS = (250, 226, 218), (200, 70, 45)


def write_sweep_report(directory: Path, path: Path | None = None) -> Path:
    """Write the report of the sweep in `directory` to `path`, by default its report.html. Return the path."""
    path = path or directory / REPORT_FILE
    save_text(path, render_sweep_report(SweepResults(*read_sweep(directory))))
    return path


def write_heat_map(directory: Path, results: SweepResults) -> None:
    """Write the principal heat map to heatmap.svg, unless no case has finished."""
    if heat_maps := _build_heat_maps(results):
        save_text(directory / HEAT_MAP_FILE, render_svg(heat_maps[0]))


def render_sweep_report(results: SweepResults) -> str:
    """Return the HTML report of a finished or unfinished sweep."""
    plan, command = results.plan, results.repeat_command
    heat_map_rows = [[heat_map] for heat_map in _build_heat_maps(results)]
    heat_map_note = "A cell aggregates all runs with these values, over any other keys."
    command_note = "This command repeats the run above, and writes its report."
    kind = "search" if plan.search else "random draws" if plan.draws else "grid"
    counts = {"runs": len(results.rows), **dict(results.outcomes.most_common())}
    report = Report(
        name=plan.name,
        status="incomplete" if not results.is_complete else "passed" if results.passed else "failed",
        headline=results.headline,
        reasons=[results.reason] if results.reason else [],
        metadata=[kind, "virtual time", ", ".join(axis.key for axis in plan.axes)],
        metrics={name: f"{count:,}" for name, count in counts.items()},
        sections=[
            Section("Heat maps", heat_map_note, plot_rows=heat_map_rows) if heat_map_rows else None,
            Section("Reproduce the failure", command_note, code=command) if command else None,
            _build_limits_section(results),
            _build_runs_section(results),
        ],
    )
    return render_report(report)


def _build_limits_section(results: SweepResults) -> Section | None:
    search_axis, axes = results.plan.search_axis, results.plan.cell_axes
    if search_axis is None or not axes or not results.limits:
        return None
    rows = [
        [
            *map(format_axis_value, axes, cell, strict=True),
            *(
                "none" if value is None else format_axis_value(search_axis, value)
                for value in (state.last_pass, state.first_failure)
            ),
            results.get_failure_reason(cell, state),
        ]
        for cell, state in results.limits[:MAX_TABLE_ROWS]
    ]
    headings = [*(axis.key for axis in axes), "passes up to", "fails at", "reason"]
    return Section("Limits", "limits.csv lists all cells.", table=ReportTable(headings, rows))


def _build_runs_section(results: SweepResults) -> Section:
    axes, cases, note = results.plan.axes, results.rows, "table.csv has the values at full precision."
    if len(cases) > MAX_TABLE_ROWS:
        cases = sorted(cases, key=lambda case: case[1].passed)[:MAX_TABLE_ROWS]
        note = f"The first {MAX_TABLE_ROWS:,}, failures first. table.csv lists all runs."
    rows: list[list[str | StatusCell]] = [
        [
            *map(format_axis_value, axes, point, strict=True),
            StatusCell(result.outcome, result.passed),
            *(format_number(result.measures.get(name)) for name in results.metric_names),
            result.reason,
        ]
        for point, result in cases
    ]
    headings = [*(axis.key for axis in axes), "outcome", *results.metric_names, "reason"]
    return Section("Runs", note, table=ReportTable(headings, rows))


def _build_heat_maps(results: SweepResults) -> list[HeatMap]:
    """Return the heat maps, the principal one first."""
    plan = results.plan
    if plan.search_axis and plan.cell_axes and results.limits:
        title = f"Furthest {plan.search_axis.key} that passes"
        return [
            _build_heat_map(
                title, plan.cell_axes, results.limits, partial(_build_limit_cell, plan.search_axis)
            )
        ]
    if not results.rows:
        return []
    heat_maps = [_build_heat_map("Runs that passed", plan.axes, results.rows, _build_verdict_cell)]
    for name in results.metric_names[:MAX_METRIC_MAPS]:
        values = sorted(
            value for _, result in results.rows if (value := result.measures.get(name)) is not None
        )
        title = f"Largest {name} (red where a run did not pass)"
        heat_maps.append(
            _build_heat_map(title, plan.axes, results.rows, partial(_build_metric_cell, name, values))
        )
    return heat_maps


def _build_heat_map[T](
    title: str,
    axes: list[SweepAxis],
    items: Sequence[tuple[Point, T]],
    build_cell: Callable[[list[T]], HeatMapCell],
) -> HeatMap:
    """Group `items` by the first two keys that vary. The seed is used only if fewer other keys vary."""
    values_by_axis = [(axis, [point[i] for point, _ in items]) for i, axis in enumerate(axes)]
    values_by_axis.sort(key=lambda pair: (len(set(map(repr, pair[1]))) < 2, pair[0].key == "seed"))
    binned_axes = [_bin_values(axis, values) for axis, values in values_by_axis[:2]]
    (x_axis, columns), (y_axis, rows) = [*binned_axes, (HeatMapAxis("", [""]), [0] * len(items))][:2]
    groups: defaultdict[tuple[int, int], list[T]] = defaultdict(list)
    for column, row, (_, item) in zip(columns, rows, items):
        groups[column, row].append(item)
    return HeatMap(title, x_axis, y_axis, {index: build_cell(group) for index, group in groups.items()})


def _bin_values(axis: SweepAxis, values: list[Any]) -> tuple[HeatMapAxis, list[int]]:
    """Return the heat-map axis, and the bin index of each value."""
    distinct = list({repr(value): value for value in values}.values())
    if all(type(value) in (int, float) for value in distinct):
        distinct.sort()
    count = BIN_COUNT if len(distinct) > MAX_DISTINCT_VALUES else len(distinct)
    bins = [distinct[i * len(distinct) // count : (i + 1) * len(distinct) // count] for i in range(count)]
    labels = [
        " to ".join(format_axis_value(axis, value) for value in [members[0], *members[1:][-1:]])
        for members in bins
    ]
    indices = {repr(value): index for index, members in enumerate(bins) for value in members}
    return HeatMapAxis(axis.key, labels), [indices[repr(value)] for value in values]


def _build_verdict_cell(cases: list[CaseResult]) -> HeatMapCell:
    pass_count = sum(case.passed for case in cases)
    label = cases[0].outcome if len(cases) == 1 else f"{pass_count}/{len(cases)}"
    tooltip = next((case.reason for case in cases if case.reason), "passed")
    return HeatMapCell(_interpolate_color(VERDICT_COLORS, pass_count / len(cases)), label, tooltip)


def _build_metric_cell(name: str, sorted_values: list[float], cases: list[CaseResult]) -> HeatMapCell:
    """Shade by rank, so that one outlier does not compress the colour scale."""
    maximum = max(inf if (value := case.measures.get(name)) is None else value for case in cases)
    colors = PASSED_COLORS if all(case.passed for case in cases) else FAILED_COLORS
    color = _interpolate_color(colors, bisect_right(sorted_values, maximum) / len(sorted_values))
    return HeatMapCell(
        color, "none" if maximum == inf else f"{maximum:.3g}", f"{name} = {format_number(maximum)}"
    )


def _build_limit_cell(axis: SweepAxis, states: list[SearchState]) -> HeatMapCell:
    start, end = axis.values
    limits = [state.last_pass for state in states if state.last_pass is not None]
    if len(limits) < len(states):
        return HeatMapCell(_interpolate_color(FAILED_COLORS, 1.0), "none", "fails at the start of the range")
    limit = min(limits, key=lambda value: abs(value - start))
    label = format_axis_value(axis, limit)
    return HeatMapCell(_interpolate_color(PASSED_COLORS, (limit - start) / (end - start)), label, label)


def _interpolate_color(stops: Sequence[tuple[int, int, int]], fraction: float) -> Rgb:
    positions = np.linspace(0, 1, len(stops))
    red, green, blue = (float(np.interp(fraction, positions, component)) / 255 for component in zip(*stops))
    return red, green, blue
