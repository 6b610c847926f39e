"""A sweep's stored results, their aggregation, and their output as CSV, JUnit XML and summary.json."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import isfinite
from pathlib import Path
from typing import Any

import msgspec

from hil_controller.common.formatting import escape_csv_cell, format_number
from hil_controller.reporting.junit import JUNIT_FILE, write_junit
from hil_controller.storage.run_directory import (
    REPORT_FILE,
    SUMMARY_FILE,
    check_format_version,
    save_text,
    write_json,
)
from hil_controller.sweeps.plan import (
    SWEEP_FORMAT_VERSION,
    CaseResult,
    CaseResults,
    Point,
    SearchState,
    SweepAxis,
    SweepPlan,
    format_toml_value,
)
from hil_drivers.errors import InputError

type JsonObject = dict[str, Any]

PLAN_FILE, ROWS_FILE = "sweep.json", "rows.jsonl"
TABLE_FILE, LIMITS_FILE = "table.csv", "limits.csv"


def read_sweep(directory: Path) -> tuple[SweepPlan, dict[str, CaseResult]]:
    """Read a sweep directory's plan and results. A truncated last line is ignored."""
    path = directory / PLAN_FILE
    try:
        plan = msgspec.json.decode(path.read_bytes(), type=SweepPlan)
        check_format_version(directory, plan.format, SWEEP_FORMAT_VERSION)
        path = directory / ROWS_FILE
        lines = path.read_bytes().split(b"\n")[:-1]
        return plan, dict(msgspec.json.decode(line, type=tuple[str, CaseResult]) for line in lines)
    except (OSError, msgspec.MsgspecError) as error:
        raise InputError(f"{path}: damaged ({error}); restore it, or use another directory") from error


def format_axis_value(axis: SweepAxis, value: Any) -> str:
    """Format `value` for display, rounded and with its unit."""
    if isinstance(value, float) or (axis.unit and isinstance(value, int)):
        return format_number(float(value), axis.unit)
    return value if isinstance(value, str) else format_toml_value(value)


def format_set_options(overrides: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """Yield the command-line arguments that apply `overrides`."""
    for key, value in overrides:
        yield from ("--set", f"{key}={format_toml_value(value)}")


class SweepResults:
    """The verdict of a finished or unfinished sweep.

    `rows` has the completed cases in plan order, and `limits` the cells whose search has finished.
    """

    def __init__(self, plan: SweepPlan, results: CaseResults) -> None:
        self.plan, self._results = plan, results
        states = [(cell, plan.compute_search_state(cell, results)) for cell in plan.cells]
        self.is_complete = not any(state.pending_points for _, state in states)
        self.rows = [
            (point, results[repr(point)]) for _, state in states for point in self._sort_points(state)
        ]
        self.limits = [
            (cell, state) for cell, state in states if plan.search_axis and not state.pending_points
        ]
        self.outcomes = Counter(result.outcome for _, result in self.rows)
        self._is_valid = self.is_complete and not self.outcomes["invalid"]

    @cached_property
    def metric_names(self) -> list[str]:
        """The metrics for which at least one case has a value."""
        names = (
            name for _, result in self.rows for name, value in result.measures.items() if value is not None
        )
        return list(dict.fromkeys(names))

    @property
    def limit(self) -> float | None:
        """The searched value up to which every cell passes."""
        return self._worst_cell[1].last_pass if self._is_valid and self.limits else None

    @property
    def passed(self) -> bool:
        """Whether every case passed or, in a search, every cell passed at the start of the range."""
        if self.plan.search_axis:
            return self.limit is not None
        return self._is_valid and self.outcomes["passed"] == len(self.rows)

    @property
    def representative_failure(self) -> tuple[Point, CaseResult] | None:
        """The first invalid case; else the failure that bounds a search; else the first failure."""
        if self.limits and not self.outcomes["invalid"]:
            cell, state = self._worst_cell
            point = (*cell, state.first_failure)
            return None if state.first_failure is None else (point, self._results[repr(point)])
        failures = (row for row in self.rows if not row[1].passed)
        return min(failures, key=lambda row: row[1].outcome != "invalid", default=None)

    @property
    def headline(self) -> str:
        """The verdict in one line."""
        axis, run_count = self.plan.search_axis, len(self.rows)
        if not self.is_complete:
            return f"Unfinished, after {run_count:,} run" + "s" * (run_count != 1)
        if self.outcomes["invalid"]:
            return f"{self.outcomes['invalid']:,} of {run_count:,} runs had bad input"
        if axis is None:
            return f"{self.outcomes['passed']:,} of {run_count:,} runs passed"
        if self.limit is None:
            return f"Fails already at {axis.key} = {format_axis_value(axis, axis.values[0])}"
        extent = "all the way" if self._worst_cell[1].first_failure is None else "up"
        return f"Passes {extent} to {axis.key} = {format_axis_value(axis, self.limit)}"

    @property
    def reason(self) -> str | None:
        """The point and the reason of the representative failure."""
        failure = self.representative_failure
        return f"At {self.format_point(failure[0])}: {failure[1].reason}" if failure else None

    @property
    def repeat_command(self) -> str | None:
        """The shell command that reproduces the representative failure."""
        if (failure := self.representative_failure) is None:
            return None
        options = format_set_options(self.plan.get_overrides(failure[0]).items())
        return shlex.join(["hil", "run", *self.plan.command, "--virtual", *options])

    def get_failure_reason(self, cell: Point, state: SearchState) -> str:
        """Return the reason of the failure that bounds the search of `cell`, or "" if none failed."""
        return "" if state.first_failure is None else self._results[repr((*cell, state.first_failure))].reason

    def format_point(self, point: Point) -> str:
        """Format a point or a cell as "key = value, ..."."""
        return ", ".join(
            f"{axis.key} = {format_axis_value(axis, value)}" for axis, value in zip(self.plan.axes, point)
        )

    @cached_property
    def _worst_cell(self) -> tuple[Point, SearchState]:
        def compute_passing_distance(state: SearchState) -> float:
            return -1.0 if state.last_pass is None else abs(state.last_pass - state.completed_points[0][-1])

        return min(self.limits, key=lambda limit: compute_passing_distance(limit[1]))

    def _sort_points(self, state: SearchState) -> list[Point]:
        if axis := self.plan.search_axis:
            return sorted(state.completed_points, key=lambda point: abs(point[-1] - axis.values[0]))
        return state.completed_points


def write_results(directory: Path, results: SweepResults) -> JsonObject:
    """Write table.csv, limits.csv, junit.xml and summary.json, and return the summary."""
    rows, limits = _build_row_records(results), _build_limit_records(results)
    summary = {
        "passed": results.passed,
        "complete": results.is_complete,
        "headline": results.headline,
        "reason": results.reason,
        "repeat": results.repeat_command,
        "runs": len(rows),
        "outcomes": dict(results.outcomes),
        "limit": results.limit,
        "limits": limits,
        "rows": rows,
        "folder": str(directory),
        "report": str(directory / REPORT_FILE),
    }
    for name, records in (TABLE_FILE, rows), (LIMITS_FILE, limits):
        if records:
            lines = [list(records[0]), *(list(record.values()) for record in records)]
            save_text(
                directory / name, "".join(",".join(map(_format_csv_cell, line)) + "\n" for line in lines)
            )
    write_junit(directory / JUNIT_FILE, results.plan.name, _build_junit_checks(results))
    write_json(directory / SUMMARY_FILE, summary)
    return summary


def _build_point_record(plan: SweepPlan, point: Point) -> JsonObject:
    """A value that is not a JSON scalar, such as inf or a list, becomes its TOML text."""
    return {
        key: value
        if isinstance(value, str | int) or (isinstance(value, float) and isfinite(value))
        else format_toml_value(value)
        for key, value in plan.get_overrides(point).items()
    }


def _build_row_records(results: SweepResults) -> list[JsonObject]:
    return [
        _build_point_record(results.plan, point)
        | {"passed": result.passed, "outcome": result.outcome}
        | {name: result.measures.get(name) for name in results.metric_names}
        | {"reason": result.reason}
        for point, result in results.rows
    ]


def _build_limit_records(results: SweepResults) -> list[JsonObject]:
    return [
        _build_point_record(results.plan, cell)
        | {"limit": state.last_pass, "fails_at": state.first_failure}
        | {"reason": results.get_failure_reason(cell, state)}
        for cell, state in results.limits
    ]


def _build_junit_checks(results: SweepResults) -> list[JsonObject]:
    """Return one check per case; or per cell in a search, where failing cases are expected."""
    axis = results.plan.search_axis
    checks = [{"name": "sweep", "passed": results.passed, "text": results.headline}]
    if axis is None:
        return checks + [
            {"name": results.format_point(point), "passed": result.passed, "text": result.reason}
            for point, result in results.rows
        ]
    for cell, state in results.limits:
        if passed := state.last_pass is not None:
            text = f"passes up to {format_axis_value(axis, state.last_pass)}"
        else:
            text = results.get_failure_reason(cell, state)
        checks.append({"name": results.format_point(cell) or axis.key, "passed": passed, "text": text})
    return checks


def _format_csv_cell(value: Any) -> str:
    if value is None or value == "":
        return ""
    return escape_csv_cell(value) if isinstance(value, str) else format_toml_value(value)
