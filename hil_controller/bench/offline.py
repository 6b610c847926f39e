"""`learn` and `identify`: a policy or a model from logs and run directories."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hil_controller.bench.loading import load_bench
from hil_controller.bench.preflight import check_learnable
from hil_controller.bench.result import Result
from hil_controller.common.files import check_output_suffix, open_output_file
from hil_controller.config.bench import Bench
from hil_controller.config.loader import BenchSource
from hil_controller.control.problem import LOG_HINTS, LearningProblem
from hil_controller.evaluation.summary import summarize_learning
from hil_controller.learning.pipeline import identify_model, learn_policy
from hil_controller.learning.result import LearningResult
from hil_controller.nodes.learner import add_sync_corrections
from hil_controller.signals.sample_buffer import TimestampCorrections
from hil_controller.signals.time_series import Recording
from hil_controller.storage.log_conditioning import summarize_recordings
from hil_controller.storage.run_reader import Run
from hil_drivers.errors import InputError
lazy from hil_controller.reporting.learning_report import write_identification_report, write_learning_report
lazy from hil_controller.storage.csv_log import read_log

type LogPath = str | os.PathLike[str]


def learn(
    logs: LogPath | Iterable[LogPath],
    bench: BenchSource,
    *,
    out: LogPath | None = None,
    report: LogPath | None = None,
) -> Result:
    """Learn one policy from the pooled data of logs or run directories.

    The policy is written to `out` unless it is rejected. `report` is an HTML file for the model and loop analysis,
    which is also written after a rejection. Raises InputError for invalid input.
    """
    bench = load_bench(bench)
    check_learnable(bench)
    problem, recordings, corrections = _read_logs(logs, bench, out, report)
    result = _adapt_hints(learn_policy(problem, recordings))
    if corrections:
        result = add_sync_corrections(result, corrections, synced=bench.learning.sync)
    policy_file = None
    if out is not None and result.is_usable and result.policy:
        result.policy.save(out)
        policy_file = str(out)
    log = summarize_recordings(recordings)
    summary = {**summarize_learning(result, bench), "log": log, "policy_file": policy_file}
    if report is not None:
        write_learning_report(Path(report), bench.name, problem, result, log)
        summary["report"] = str(report)
    return Result(summary, result.policy)


def identify(
    logs: LogPath | Iterable[LogPath],
    bench: BenchSource,
    *,
    out: LogPath | None = None,
    report: LogPath | None = None,
) -> Result:
    """Identify and validate a state-space model from the pooled data, and design no controller.

    A valid model is written to `out` as JSON. The other arguments are those of `learn`.
    """
    bench = load_bench(bench)
    check_learnable(bench)
    problem, recordings, corrections = _read_logs(logs, bench, out, report)
    result, model = identify_model(problem, recordings)
    result = _adapt_hints(result)
    if corrections:
        result = add_sync_corrections(result, corrections, synced=bench.learning.sync)
    model_file = None
    if out is not None and result.accepted:
        layout, model_file = problem.layout, str(out)
        content = {
            "outputs": layout.measurement_names,
            "controls": layout.control_names,
            "state_space": model,
            "summary": result.model,
        }
        with open_output_file(Path(out)) as file:
            file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
    log = summarize_recordings(recordings)
    summary = {
        "accepted": result.accepted,
        "reason": result.reason,
        "gain": None,
        "model": msgspec.json.decode(
            msgspec.json.encode(result.model)
        ),  # lists, and None for a non-finite number
        "clocks": msgspec.json.decode(msgspec.json.encode(result.clock_corrections)),
        "log": log,
        "model_file": model_file,
    }
    if report is not None:
        write_identification_report(Path(report), bench.name, problem, result, log)
        summary["report"] = str(report)
    return Result(summary, None)


def _adapt_hints(result: LearningResult) -> LearningResult:
    """Replace a rejection's advice about the explore phase by advice about the log."""
    if not (reason := result.reason):
        return result
    for run_hint, log_hint in LOG_HINTS.items():
        reason = reason.replace(run_hint, log_hint)
    policy = result.policy and replace(result.policy, verdict=replace(result.policy.verdict, reason=reason))
    return replace(result, reason=reason, policy=policy)


def _read_logs(
    logs: LogPath | Iterable[LogPath], bench: Bench, out: LogPath | None, report: LogPath | None
) -> tuple[LearningProblem, list[Recording], TimestampCorrections]:
    """Check the output paths and read the logs. The corrections are those of the last log, if it is a run directory."""
    paths = [Path(log) for log in ([logs] if isinstance(logs, str | os.PathLike) else logs)]
    if not paths:
        raise InputError("no log was given; specify at least one log file or run directory")
    for destination, suffix in (out, ".json"), (report, ".html"):
        if destination is not None:
            _check_destination(Path(destination), suffix, paths)
    recordings: list[Recording] = []
    for path in paths:
        corrections: TimestampCorrections = {}
        if path.is_dir():
            recording, corrections = Run(path).read_exploration(
                list(bench.channels), sync=bench.learning.sync
            )
            recordings.append(recording)
        else:
            recordings += read_log(path, bench.columns, bench.build_log_format())
    return replace(bench.build_problem(), rate=_infer_rate(bench, recordings[0])), recordings, corrections


def _infer_rate(bench: Bench, recording: Recording) -> float:
    """Return the loop rate in Hz: the bench's, or else the first control's sample rate to two digits."""
    series = recording.series[next(iter(bench.controls))]
    if "rate" in bench.model_fields_set or bench.capabilities.has_ground_truth or len(series.times) < 2:
        return bench.rate
    return float(f"{1 / series.period:.2g}")


def _check_destination(out: Path, suffix: str, logs: list[Path]) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"{out}: the file cannot be written there; specify a file in an existing directory")
    if any(out.resolve().is_relative_to(log.resolve()) and out.exists() for log in logs):
        raise InputError(f"{out}: this would overwrite the input data; specify another file")
    check_output_suffix(out, suffix)
