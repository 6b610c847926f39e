"""Evaluates the [expect] table, and classifies the outcome of a run."""

from collections.abc import Iterator
from math import inf, isfinite
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict

from hil_controller.common.formatting import format_number
from hil_controller.config.bench import Bench
from hil_controller.evaluation.clock_error import compute_clock_error
from hil_controller.evaluation.metrics import TrajectoryMetrics
from hil_controller.storage.run_reader import Run

if TYPE_CHECKING:
    from hil_controller.evaluation.summary import MeasuredSummary

type RunOutcome = Literal["passed", "failed", "refused", "diverged", "fault", "interrupted"]


class ExpectationResult(TypedDict):
    name: str
    passed: bool
    measured: float | None
    limit: float | None
    text: str


class VerdictSummary(TypedDict):
    passed: bool
    outcome: RunOutcome
    expectations: list[ExpectationResult]  # the first, "run", is the outcome of the run itself


class _Measurement(NamedTuple):
    name: str
    value: float | None
    limit: float
    unit: str = ""


def evaluate_expectations(
    run: Run, bench: Bench, summary: MeasuredSummary, metrics: TrajectoryMetrics, *, is_truncated: bool
) -> VerdictSummary:
    """Check the run itself and each key of [expect].

    A bound on the trajectory cannot pass unless the operate phase was recorded completely.
    """
    outcome, text = _classify_outcome(summary, is_unbounded=bench.phases.operate == inf)
    is_complete = not (is_truncated or metrics.has_recording_gap)
    results = [
        ExpectationResult(name="run", passed=outcome == "passed", measured=None, limit=None, text=text),
        *(_check_measurement(m, is_complete) for m in _measure_trajectory(bench, metrics, summary["cost"])),
        *(_check_measurement(m, True) for m in _measure_timing(run, bench, summary)),
    ]
    passed = all(result["passed"] for result in results)
    if outcome == "passed" and not passed:
        outcome = "failed"
    return {"passed": passed, "outcome": outcome, "expectations": results}


def _classify_outcome(summary: MeasuredSummary, *, is_unbounded: bool) -> tuple[RunOutcome, str]:
    """An interrupt is the normal end of a run whose operate phase is unbounded."""
    has_usable_policy = summary["accepted"] or summary["unverified"]
    if summary["fault"]:
        return "diverged" if summary["diverged"] else "fault", summary["fault"]
    if summary["interrupted"] and not (is_unbounded and has_usable_policy):
        return "interrupted", "the run was interrupted"
    if not has_usable_policy:
        return "refused", f"no policy was accepted: {summary['reason']}"
    if summary["diverged"]:
        return "diverged", "the rig diverged"
    return "passed", "the run ended with no fault"


def _check_measurement(measurement: _Measurement, is_complete: bool) -> ExpectationResult:
    name, value, limit, unit = measurement
    passed = value is not None and value <= limit
    if value is None:
        text = f"{name} could not be measured, as the run has no samples for it"
    elif value == inf:
        text = f"{name} never came within its limit of {format_number(limit, unit)}"
    elif passed and not is_complete:
        passed, value = False, None
        text = f"{name} could not be measured, as the recording of the operate phase is incomplete"
    else:
        relation = "within" if passed else "over"
        text = f"{name} is {format_number(value, unit)}, {relation} its limit of {format_number(limit, unit)}"
    measured = value if value is not None and isfinite(value) else None
    return {"name": name, "passed": passed, "measured": measured, "limit": limit, "text": text}


def _measure_trajectory(
    bench: Bench, metrics: TrajectoryMetrics, cost: float | None
) -> Iterator[_Measurement]:
    expect, errors = bench.expect, metrics.errors
    for name, limit in expect.peak_error.items():
        peak = errors[name]["peak"] if name in errors else None
        yield _Measurement(f"peak_error.{name}", peak, limit, bench.states[name].unit)
    for name, limit in expect.rms_error.items():
        rms = errors[name]["rms"] if name in errors else None
        yield _Measurement(f"rms_error.{name}", rms, limit, bench.states[name].unit)
    for name, table in expect.settling.items():
        yield _Measurement(f"settling.{name}", metrics.settling_s.get(name), table.within, "s")
    for name, limit in expect.overshoot.items():
        yield _Measurement(f"overshoot.{name}", metrics.overshoots.get(name), limit)
    for name, limit in expect.saturation.items():
        yield _Measurement(f"saturation.{name}", metrics.saturation_s.get(name), limit, "s")
    if expect.cost is not None:
        yield _Measurement("cost", cost, expect.cost)


def _measure_timing(run: Run, bench: Bench, summary: MeasuredSummary) -> Iterator[_Measurement]:
    expect = bench.expect
    if expect.missed_ticks is not None:
        yield _Measurement("missed_ticks", summary["timing"]["missed"], expect.missed_ticks)
    if expect.lost_samples is not None:
        yield _Measurement("lost_samples", summary["samples"]["lost"], expect.lost_samples)
    if expect.clock_error is not None:
        yield _Measurement("clock_error", compute_clock_error(run), expect.clock_error, "s")
