"""Terminal output: the summaries of runs and sweeps, the live view of a run, and a sweep's progress bar."""

import json
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import typer
lazy from rich.console import Console, Group, RenderableType
lazy from rich.live import Live
lazy from rich.progress import Progress
lazy from rich.progress_bar import ProgressBar
lazy from rich.table import Table

from hil_controller.cli.options import SIGNAL_EXIT_BASE, escape_control_characters
from hil_controller.common.formatting import format_number
from hil_controller.messages import Event, Message, PlantStatus, SyncExchange, SyncExchangeBlock
from hil_controller.timing.clock_sync import estimate_clock_segments
lazy from hil_controller.bench.result import Result, RunInterrupted
lazy from hil_controller.learning.result import ModelSummary
lazy from hil_controller.reporting.junit import write_junit
lazy from hil_controller.reporting.model_description import describe_model

type SummaryMapping = Mapping[str, Any]  # a summary as --json prints it

LABEL_WIDTH = 15  # characters
MAX_ROWS = 16  # of a matrix or a list, and columns of a matrix, so that the output fits a terminal
MAX_LIVE_EVENTS = 5
FRAMES_PER_SECOND = 3
# Sync exchanges per channel for the live clock estimate: enough for a drift, and few enough for a single linear fit.
MIN_LIVE_EXCHANGES, MAX_LIVE_EXCHANGES = 16, 63
DISAGREEMENT_STRIDE = 20  # points of the summary's disagreement curve per printed line


def run_and_exit(
    command: Callable[[], Result], *, as_json: bool, is_unbounded: bool = False, junit: Path | None = None
) -> NoReturn:
    """Run `command`, print its summary, and exit. For a run of unbounded duration, Ctrl-C is the normal end."""
    try:
        with redirect_stdout(sys.stderr):  # user code may print, and stdout must carry only the summary
            result = command()
        exit_code = result.exit_code
    except RunInterrupted as interrupted:
        result = interrupted.result
        is_normal_end = is_unbounded and _is_usable(result.summary)
        exit_code = result.exit_code if is_normal_end else SIGNAL_EXIT_BASE + interrupted.signal_number
    summary = result.summary
    print(json.dumps(summary) if as_json else format_summary(summary))
    error_message = summary.get("fault") or (None if _is_usable(summary) else result.reason)
    if as_json and error_message:
        print(f"hil: {escape_control_characters(error_message)}", file=sys.stderr)
    if junit and result.run:
        write_junit(junit, result.run.bench["name"], summary["expectations"])
    raise typer.Exit(exit_code)


def format_summary(summary: SummaryMapping) -> str:
    """Format the summary of a run, or of learning from logs, as plain text."""
    lines = [
        *_format_verdict(summary),
        "",
        *_format_log(summary.get("log")),
        *_format_model(summary.get("model"), is_detailed="model_file" in summary),
        *_format_policy(summary),
        *_format_margins(summary),
        *_format_trial(summary.get("trial")),
        *_format_performance(summary),
        *_format_consensus(summary),
        *_format_clocks(summary["clocks"]),
        *(_format_run(summary) if "timing" in summary else _format_output_files(summary)),
    ]
    return escape_control_characters("\n".join(lines).strip())


def format_sweep_summary(summary: SummaryMapping) -> str:
    lines = [f"{summary['headline']}." + ("" if summary["complete"] else " The same command resumes it.")]
    lines += [summary["reason"], ""] if summary["reason"] else [""]
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in summary["outcomes"].items())
    resumed = f" ({summary['resumed']:,} resumed from the directory)" if summary["resumed"] else ""
    fields = {
        "runs": counts + resumed,
        "reproduce": summary["repeat"],
        "directory": summary["folder"],
        "report": summary["report"],
    }
    lines += [line for label, text in fields.items() if text for line in _format_field(label, text)]
    return escape_control_characters("\n".join(lines))


@contextmanager
def open_progress_bar() -> Iterator[Callable[[int, int, int], None]]:
    """Yield a sweep's progress callback, which draws on stderr if that is a terminal."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("starting", total=None)

        def update_progress(finished_count: int, cell_count: int, run_count: int) -> None:
            total = cell_count if cell_count > 1 else None
            progress.update(task, completed=finished_count, total=total, description=f"{run_count:,} runs")

        yield update_progress


@contextmanager
def open_live_view(title: str) -> Iterator[Callable[[Message], None] | None]:
    """Yield the message callback of a live view on stderr, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    view = LiveView(title)
    console = Console(stderr=True, markup=False, highlight=False)
    with Live(
        console=console, get_renderable=view.render, refresh_per_second=FRAMES_PER_SECOND, transient=True
    ):
        yield view.handle_message


class LiveView:
    """The phase, loop timing, clock estimates and recent events of a run. `render` runs in another thread."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._status: PlantStatus | None = None
        self._events: deque[str] = deque(maxlen=MAX_LIVE_EVENTS)
        self._exchanges: dict[str, deque[SyncExchange]] = {}

    def handle_message(self, message: Message) -> None:
        match message:
            case PlantStatus():
                self._status = message
            case Event() if message.kind not in ("phase", "start"):
                self._events.append(
                    f"{message.time_ns * 1e-9:7.1f} s  {escape_control_characters(message.text)}"
                )
            case SyncExchangeBlock():
                for exchange in message.exchanges:
                    self._exchanges.setdefault(exchange.channel, deque(maxlen=MAX_LIVE_EXCHANGES)).append(
                        exchange
                    )

    def render(self) -> RenderableType:
        status = self._status
        if status is None:
            return f"{self._title}: starting"
        header = Table.grid(padding=(0, 2))
        progress_bar = ProgressBar(1.0, status.progress, width=30)
        header.add_row(self._title, f"{status.phase:7}", progress_bar, f"{status.time_ns * 1e-9:.1f} s")
        rig = status.rig
        timing = (
            f"policy {rig.version}, {rig.tick_count:,} ticks, {rig.missed_tick_count:,} missed, "
            f"median lateness {status.lateness[0] * 1e6:.0f} us"
        )
        clocks = Table("node", box=None, pad_edge=False)
        for heading in "clock offset (ms)", "drift (ppm)":
            clocks.add_column(heading, justify="right")
        for name, exchanges in list(self._exchanges.items())[:MAX_ROWS]:
            clocks.add_row(name, *_format_clock_estimate(list(exchanges)))
        return Group(header, timing, "", clocks, "", *self._events.copy())


def _format_clock_estimate(exchanges: list[SyncExchange]) -> tuple[str, str]:
    """Return the latest offset in ms and the drift in ppm, or empty strings if there are too few exchanges."""
    segments = estimate_clock_segments(exchanges)
    if not segments or len(exchanges) < MIN_LIVE_EXCHANGES:
        return "", ""
    segment = segments[-1]
    errors_s = segment.knot_errors_s
    host_times_s = segment.knot_timestamps_s - errors_s
    drift = (errors_s[-1] - errors_s[0]) / (host_times_s[-1] - host_times_s[0])
    return f"{segment.origin_ns * 1e-6 + errors_s[-1] * 1e3:+.3f}", f"{1e6 * drift:+.0f}"


def _is_usable(summary: SummaryMapping) -> bool:
    return bool(summary["accepted"] or summary.get("unverified"))


def _format_field(label: str, *lines: str) -> Iterator[str]:
    shown = [*lines[:MAX_ROWS], f"and {len(lines) - MAX_ROWS} more"] if len(lines) > MAX_ROWS else lines
    for index, line in enumerate(shown):
        yield f"{'' if index else label:{LABEL_WIDTH}}{line}"


def _format_matrix(label: str, matrix: list[list[float | None]]) -> Iterator[str]:
    return _format_field(
        label, *(" ".join(f"{value or 0.0:10.4g}" for value in row[:MAX_ROWS]) for row in matrix)
    )


def _format_weight_matrix(matrix: list[list[float]]) -> str:
    diagonal = ", ".join(f"{row[i]:.3g}" for i, row in enumerate(matrix[:MAX_ROWS]))
    has_cross_terms = any(value for i, row in enumerate(matrix) for j, value in enumerate(row) if i != j)
    return f"diag({diagonal})" + (" and cross terms" if has_cross_terms else "")


def _format_verdict(summary: SummaryMapping) -> Iterator[str]:
    if summary.get("interrupted"):
        yield "Interrupted." if summary.get("fault") else "Interrupted. The outputs are safe."
    if summary.get("fault"):
        yield f"Fault: {summary['fault']}"
    if "model_file" in summary:
        yield "Model identified." if summary["accepted"] else f"No valid model: {summary['reason']}"
    elif summary.get("unverified"):
        yield f"Policy not verified: {summary['reason']}"
    elif summary["accepted"] and summary["gain"]:
        yield "Policy accepted."
    elif summary["accepted"] and not summary.get("fault"):
        yield "The controller ran."
    elif summary["reason"] not in (None, summary.get("fault")):
        yield f"No policy accepted: {summary['reason']}"
    if summary.get("diverged"):
        yield "The state diverged."
    if checks := summary.get("expectations", [])[1:]:  # the first is the run itself
        yield f"Expectations: {sum(check['passed'] for check in checks)} of {len(checks)} met."
        yield from (f"  {'ok  ' if check['passed'] else 'FAIL'} {check['text']}" for check in checks)


def _format_policy(summary: SummaryMapping) -> Iterator[str]:
    if not summary["gain"] or summary.get("pid"):
        return
    yield from _format_matrix("gain K", summary["gain"])
    if any(map(any, summary.get("integral_gain", ()))):
        yield from _format_matrix("integral gain", summary["integral_gain"])
    comparison = summary.get("comparison")
    if summary.get("gain_error") is not None:
        yield from _format_matrix(
            "exact gain" if "agents" in summary else "Riccati gain", summary["true_gain"]
        )
        yield from _format_field("gain error", *map(_format_gain_error, filter(None, (summary, comparison))))
    elif comparison and comparison["gain"]:
        yield from _format_matrix(f"with {comparison['method']}", comparison["gain"])
    if term_count := summary.get("nonlinear_terms"):
        error = summary["nonlinear_error"]
        accuracy = f", within {error:.1%} of the exact control" if error else ""
        yield from _format_field("polynomial", f"{term_count} terms{accuracy}")
    if game := summary.get("game"):
        Q, R = _format_weight_matrix(game["Q"]), _format_weight_matrix(game["R"])
        gamma = "inf" if game["gamma"] is None else f"{game['gamma']:.4g}"
        yield from _format_field("game", f"Q = {Q}, R = {R}, gamma = {gamma}")


def _format_log(log: SummaryMapping | None) -> Iterator[str]:
    if log:
        yield from _format_field("log", f"{log['duration']:.4g} s at {log['rate']:.4g} Hz")


def _format_model(fields: SummaryMapping | None, *, is_detailed: bool) -> Iterator[str]:
    if not fields:
        return
    model = msgspec.convert(fields, ModelSummary)
    if is_detailed:
        rows = describe_model(model, model.units)
        for label, text in rows:
            # A transfer function's label names two channels, and takes a line of its own if it is long.
            yield from (
                [label, *_format_field("", text)] if len(label) >= LABEL_WIDTH else _format_field(label, text)
            )
        return
    delays = ", ".join(f"{delay_s:.3g} s from {name}" for name, delay_s in model.delay.items() if delay_s)
    yield from _format_field("model", f"order {model.order}" + (f", dead time {delays}" if delays else ""))
    yield from _format_field("fit", *(f"{fit:.1%} for {name}" for name, fit in model.fit.items()))


def _format_margins(summary: SummaryMapping) -> Iterator[str]:
    for control, gains in summary.get("pid", {}).items():
        kp, ki, kd = gains["kp"], gains["ki"], gains["kd"]
        lines = [
            f"{control} from {gains['state']}: kp = {kp:.4g}, ki = {ki:.4g}, kd = {kd:.4g}",
            *(
                [f"standard form: K = {kp:.4g}, Ti = {kp / ki:.4g} s, Td = {kd / kp:.4g} s"]
                if kp and ki
                else []
            ),
            f"derivative filter {gains['filter']:.3g} s, setpoint weight {gains['setpoint_weight']:.3g}",
        ]
        yield from _format_field("PID", *lines)
    if margins := summary.get("margins"):
        templates = {
            "peak_sensitivity": "peak sensitivity {:.2f}",
            "gain_margin": "gain {:.3g}",
            "phase_margin": "phase {:.0f} deg",
            "bandwidth": "crossover {:.3g} Hz",
        }
        yield from _format_field("margins", _format_figures(margins, templates))
    if summary.get("delay_margin") is not None:
        yield from _format_field("delay margin", format_number(summary["delay_margin"], "s"))
    for key, goal in ("sensitivity_goal_ratio", "max_sensitivity"), ("noise_goal_ratio", "max_control_noise"):
        if ratio := summary.get("figures", {}).get(key):
            yield from _format_field(
                "note", f"design.{goal} is exceeded by {ratio - 1:.0%}; no useful loop on this plant meets it"
            )


def _format_trial(trial: SummaryMapping | None) -> Iterator[str]:
    if not trial:
        return
    templates = {
        "peak_sensitivity": "peak sensitivity {:.2f}",
        "phase_margin": "phase {:.0f} deg",
        "bandwidth": "crossover {:.3g} Hz",
        "load_error": "load error {:.3g}",
    }
    lines = [
        f"policy {trial['version']} {'passed' if trial['passed'] else 'failed'}, in {trial['duration']:.3g} s"
    ]
    for name in "predicted", "measured", "start":
        if figures := trial[name]:
            lines.append(f"{name + ':':11}{_format_figures(figures, templates)}")
    if trial["passed"] and not trial["measured"]:
        lines.append(
            "measured:  no oscillation; the recorded response is too small or incomplete for margins"
        )
    yield from _format_field("trial", *lines)


def _format_performance(summary: SummaryMapping) -> Iterator[str]:
    templates = {
        "rise_time": "rise {:.3g} s",
        "overshoot": "overshoot {:.1%}",
        "settling_time": "settling {:.3g} s",
    }
    steps = (
        f"{state}, {source + ':':11}{_format_figures(comparison[source], templates)}"
        for state, comparison in summary.get("steps", {}).items()
        if "measured" in comparison
        for source in ("predicted", "measured")
        if source in comparison
    )
    yield from _format_field("step", *steps)
    templates = {"peak": "peak {:.3g}", "rms": "RMS {:.3g}"}
    errors = summary.get("tracking", {})
    yield from _format_field(
        "tracking error",
        *(
            f"{name}: {_format_figures(errors[name], templates)}"
            for name in summary.get("trajectories", ())
            if name in errors
        ),
    )
    saturation = summary.get("saturation", {})
    yield from _format_field(
        "saturation", *(f"{name}: {time_s:.3g} s" for name, time_s in saturation.items() if time_s)
    )
    if formation := summary.get("formation"):
        templates = {
            "size": "size {:.3g}",
            "shape_error": "shape error {:.3g}",
            "tracking_error": "tracking error {:.3g}",
        }
        yield from _format_field("formation", _format_figures(formation, templates))


def _format_figures(figures: SummaryMapping, templates: Mapping[str, str]) -> str:
    """Format each figure that has a template and is not None."""
    return ", ".join(
        template.format(figures[key]) for key, template in templates.items() if figures[key] is not None
    )


def _format_gain_error(scores: SummaryMapping) -> str:
    error = "no solution" if scores["gain_error"] is None else f"{scores['gain_error']:.2%}"
    return f"{error} with {scores['method']}"


def _format_consensus(summary: SummaryMapping) -> Iterator[str]:
    if summary.get("nash_gap") is not None:
        yield from _format_field("Nash gap", f"{100 * summary['nash_gap']:.3g}%")
    if summary.get("lost_agents"):
        yield from _format_field("lost agents", ", ".join(map(str, summary["lost_agents"])))
    if curve := summary.get("disagreement"):
        indices = [*range(0, len(curve["times"]) - 1, DISAGREEMENT_STRIDE), -1]
        lines = [f"{curve['values'][i]:<10.3g} at {curve['times'][i]:.0f} s" for i in indices]
        position = ", ".join(f"{x:.3g}" for x in summary["rendezvous"])
        yield from _format_field(
            "disagreement", *lines, f"consensus at ({position})" if summary["consensus"] else "no consensus"
        )


def _format_clocks(clocks: SummaryMapping) -> Iterator[str]:
    width = max(map(len, clocks), default=0)
    lines = (
        f"{name:{width}} {clock['offset'] * 1e3:+10.3f} ms {clock['drift_ppm']:+7.0f} ppm"
        + ("" if clock["determined"] else "  not determined")
        for name, clock in clocks.items()
    )
    yield from _format_field("clocks", *lines)


def _format_output_files(summary: SummaryMapping) -> Iterator[str]:
    for key in "policy_file", "model_file":
        if key in summary and _is_usable(summary):
            yield from _format_field(key.replace("_", " "), summary[key] or "none; specify one with --out")
    if "report" in summary:
        yield from _format_field("report", summary["report"])


def _format_run(summary: SummaryMapping) -> Iterator[str]:
    timing, samples = summary["timing"], summary["samples"]
    yield from _format_field("inputs", *(excitation["text"] for excitation in summary["inputs"].values()))
    if summary["batches"] > 1:
        yield from _format_field(
            "batches", f"{summary['batches']}, ending on policy {summary['policy_version'] or 'none'}"
        )
    if summary["cost"] is not None:
        yield from _format_field("cost", f"{summary['cost']:.4g}")
    ticks = f"{timing['ticks']:,}, {timing['missed']:,} missed"
    if timing["lateness_p99"]:
        ticks += (
            f", lateness {timing['lateness_p50'] * 1e6:.0f} us (p99 {timing['lateness_p99'] * 1e6:.0f} us)"
        )
    yield from _format_field("ticks", ticks)
    clipped = f", {samples['clipped']:,} at a sensor's full scale" if samples["clipped"] else ""
    restarts = f", {summary['restarts']} restarts" if summary["restarts"] else ""
    yield from _format_field(
        "samples", f"{samples['received']:,} received, {samples['lost']:,} lost{clipped}{restarts}"
    )
    if (until_s := summary.get("deleted_until")) is not None:
        text = f"recording.max_size deleted operate up to {until_s:.0f} s; the figures cover the remainder"
        yield from _format_field("recording", text)
    if utc := summary.get("utc"):
        if utc["start"]:
            start = f"{datetime.fromtimestamp(utc['start'], UTC)}, within {utc['uncertainty'] * 1e3:.2g} ms"
        else:
            start = f"not tied to UTC: {utc['reason']}"
        yield from _format_field("time zero", start)
    yield from _format_field("run directory", summary["folder"])
    yield from _format_field("report", f"{summary['folder']}/report.html")
