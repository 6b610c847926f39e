"""The HTML report of a run. It needs only the run directory, and the run may be unfinished."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hil_controller.common.formatting import format_number
from hil_controller.evaluation.step_response import find_measured_step
from hil_controller.evaluation.summary import select_batches
from hil_controller.reporting.analysis_sections import build_analysis_sections
from hil_controller.reporting.learning_sections import (
    build_convergence_section,
    build_gain_section,
    build_pid_section,
)
from hil_controller.reporting.page import (
    Report,
    ReportStatus,
    ReportTable,
    Section,
    StatusCell,
    render_report,
)
from hil_controller.reporting.timing_sections import build_clock_section, build_lateness_section
from hil_controller.reporting.trajectory_sections import (
    build_agent_paths_section,
    build_time_frame,
    build_tracking_section,
    build_trajectory_section,
    decimate_trajectory,
)
from hil_controller.storage.run_directory import BENCH_FILE, EVENTS_FILE, REPORT_FILE, save_text
from hil_controller.storage.run_reader import Run

MAX_LISTED_ITEMS = 500  # events, or damaged ranges
HEADLINES = {
    "passed": "Passed",
    "failed": "Failed: an expectation was not met",
    "refused": "Failed: the policy was refused",
    "diverged": "Failed: the state diverged",
    "fault": "Failed: a fault ended the run",
    "interrupted": "Interrupted",
}


def write_run_report(run: Run, path: Path | None = None) -> Path:
    """Write the report to `path`, by default report.html in the run directory. Return the path."""
    path = path or run.path / REPORT_FILE
    save_text(path, render_run_report(run))
    return path


def render_run_report(run: Run) -> str:
    """Return the report as self-contained HTML."""
    summary, header = run.summary, run.header
    trajectory, errors = decimate_trajectory(run)
    frame = build_time_frame(run, trajectory)
    status, headline, reasons = _describe_verdict(run, summary)
    units, batches = run.units, select_batches(run)
    result = batches[-1].result if batches else None
    sections = [
        _build_expectations_section(summary) if summary else None,
        _build_controller_section(run, summary, units) if summary else None,
        build_agent_paths_section(run, trajectory, errors, frame),
        build_trajectory_section(run, trajectory, frame),
        build_tracking_section(run, trajectory, errors, frame),
        *(build_analysis_sections(result, units, partial(find_measured_step, run)) if result else ()),
        build_clock_section(run, frame),
        build_convergence_section(run),
        build_lateness_section(run, frame),
        _build_events_section(run),
        _build_bench_section(run),
    ]
    report = Report(
        name=run.bench["name"],
        status=status,
        headline=headline,
        reasons=reasons,
        metadata=[
            header.started.replace("T", " "),
            "virtual time" if header.virtual else "real time",
            f"{header.rate:g} Hz",
            f"seed {run.bench['seed']}",
        ],
        metrics=_format_metrics(summary) if summary else {},
        sections=[
            _build_damage_section(run),
            *sections,
        ],  # damage is detected while the others read the files
    )
    return render_report(report)


def _build_controller_section(
    run: Run, summary: Mapping[str, Any], units: Mapping[str, str]
) -> Section | None:
    if run.capabilities.is_decentralized:
        return None
    gain_section = build_gain_section(run.header.states, run.header.controls, units, summary, run.policy)
    return build_pid_section(summary.get("pid") or {}, units) or gain_section


def _describe_verdict(run: Run, summary: Mapping[str, Any] | None) -> tuple[ReportStatus, str, list[str]]:
    """Return the status, the headline and the reasons."""
    if summary is None:
        status = run.last_status
        end = f"{status.time_ns * 1e-9:.1f} s, in the {status.phase} phase" if status else "the start"
        reason = f"The run has no summary: it was killed, or is still running. The recording ends at {end}."
        return "incomplete", "Unfinished", [reason, *([status.fault] if status and status.fault else [])]
    completion, *checks = summary["expectations"]
    if not summary["passed"]:
        outcome = summary["outcome"]
        failures = [check["text"] for check in checks if not check["passed"]]
        reasons = {"failed": failures, "refused": [summary["reason"]]}.get(outcome, [completion["text"]])
        return "incomplete" if outcome == "interrupted" else "failed", HEADLINES[outcome], reasons
    action = "A policy was learned and ran" if run.batch_results else "The controller ran"
    expectations = "it met every expectation" if checks else "the bench sets no expectations"
    reasons = [f"{action} with no fault, and {expectations}."]
    if summary.get("unverified"):
        reasons.append("The policy was not verified (learning.gate = false).")
    return "passed", HEADLINES["passed"], reasons


def _format_metrics(summary: Mapping[str, Any]) -> dict[str, str]:
    gain_error, nash_gap = summary.get("gain_error"), summary.get("nash_gap")
    metrics = {
        "cost": format_number(summary["cost"]),
        "gain error": "none" if gain_error is None else f"{gain_error:.2%}",
        "Nash gap": "none" if nash_gap is None else f"{nash_gap:.2%}",
        "consensus": {True: "reached", False: "not reached", None: "none"}[summary.get("consensus")],
        "delay margin": format_number(summary.get("delay_margin"), "s"),
        "ticks": format_number(summary["timing"]["ticks"]),
        "missed ticks": format_number(summary["timing"]["missed"]),
        "lost samples": format_number(summary["samples"]["lost"]),
    }
    return {name: text for name, text in metrics.items() if text != "none"}


def _build_damage_section(run: Run) -> Section | None:
    note = (
        f"The first {MAX_LISTED_ITEMS} of {len(run.damage):,}." if len(run.damage) > MAX_LISTED_ITEMS else ""
    )
    return Section("Damage", note, paragraphs=run.damage[:MAX_LISTED_ITEMS]) if run.damage else None


def _build_expectations_section(summary: Mapping[str, Any]) -> Section | None:
    rows = [
        [StatusCell("passed" if check["passed"] else "failed", check["passed"]), check["text"]]
        for check in summary["expectations"][1:]
    ]
    return Section("Expectations", table=ReportTable(["verdict", "expectation"], rows)) if rows else None


def _build_events_section(run: Run) -> Section | None:
    events, note = run.events, ""
    if len(events) > MAX_LISTED_ITEMS:
        half_count = MAX_LISTED_ITEMS // 2
        note = f"The first and last {half_count} of {len(events):,}. {EVENTS_FILE} lists all events."
        events = events[:half_count] + events[-half_count:]
    rows = [[f"{event.time_ns * 1e-9:.3f} s", event.kind, event.text] for event in events]
    return Section("Events", note, table=ReportTable(["time", "kind", "event"], rows)) if rows else None


def _build_bench_section(run: Run) -> Section:
    bench_toml = (run.path / BENCH_FILE).read_text(encoding="utf-8")
    return Section("Bench", code=bench_toml, code_summary="The configuration as run, including all defaults")
