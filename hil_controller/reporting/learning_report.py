"""The HTML reports of `hil learn` and `hil identify`."""

from collections.abc import Mapping
from pathlib import Path

from hil_controller.common.formatting import format_number
from hil_controller.control.problem import LearningProblem
from hil_controller.learning.result import LearningResult
from hil_controller.reporting.analysis_sections import build_analysis_sections, format_margins
from hil_controller.reporting.learning_sections import build_gain_section, build_pid_section
from hil_controller.reporting.page import Report, ReportStatus, Section, render_report
from hil_controller.storage.run_directory import save_text


def write_learning_report(
    path: Path,
    name: str,
    problem: LearningProblem,
    result: LearningResult,
    log: Mapping[str, float] | None = None,
) -> None:
    """Write the verdict and its evidence for the bench `name`. `log` has the data's `duration` and `rate`."""
    units, policy = _get_units(problem), result.policy
    status: ReportStatus = "passed" if result.accepted else "incomplete" if result.is_unverified else "failed"
    headline = {"passed": "Policy accepted", "incomplete": "Policy not verified", "failed": "Policy refused"}[
        status
    ]
    sections = [build_pid_section(result.pid, units)]
    if policy and not result.pid:
        gains = {"gain": policy.gain, "integral_gain": policy.integral_gain}
        layout = policy.layout
        sections.append(build_gain_section(layout.state_names, layout.control_names, units, gains, policy))
    metadata = [f"loop at {problem.rate:g} Hz", *_describe_log(log)]
    _write_report(
        path, name, status, headline, metadata, result, [*build_analysis_sections(result, units), *sections]
    )


def write_identification_report(
    path: Path,
    name: str,
    problem: LearningProblem,
    result: LearningResult,
    log: Mapping[str, float] | None = None,
) -> None:
    """Write the identified model and its evidence. The parameters are those of `write_learning_report`."""
    model, sections = result.model, build_analysis_sections(result, _get_units(problem))
    headline = f"Model of order {model.order}" if model else "No model was identified"
    _write_report(path, name, "passed" if model else "failed", headline, _describe_log(log), result, sections)


def _get_units(problem: LearningProblem) -> dict[str, str]:
    return {
        channel.name: channel.unit for channel in (*problem.states, *problem.controls, *problem.disturbances)
    }


def _describe_log(log: Mapping[str, float] | None) -> list[str]:
    return [f"log of {format_number(log['duration'], 's')} at {log['rate']:.4g} Hz"] if log else []


def _write_report(
    path: Path,
    name: str,
    status: ReportStatus,
    headline: str,
    metadata: list[str],
    result: LearningResult,
    sections: list[Section | None],
) -> None:
    fits = list(result.model.fit.values()) if result.model else []
    metrics = {"lowest fit" if len(fits) > 1 else "fit": f"{min(fits):.1%}"} if fits else {}
    report = Report(
        name=name,
        status=status,
        headline=headline,
        reasons=[result.reason] if result.reason else [],
        metadata=metadata,
        metrics=metrics | format_margins(result),
        sections=sections,
    )
    save_text(path, render_report(report))
