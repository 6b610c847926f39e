"""The summary that --json prints and summary.json stores. Its keys are a public format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict, cast

import msgspec
import numpy as np
from msgspec.structs import replace

from hil_controller.common.arrays import Floats
from hil_controller.config.bench import Bench
from hil_controller.control.policy import Policy, VerificationResult
from hil_controller.control.problem import ClockCorrection
from hil_controller.evaluation.expectations import VerdictSummary, evaluate_expectations
from hil_controller.evaluation.metrics import LimitViolation, TrackingError, compute_trajectory_metrics
from hil_controller.evaluation.step_response import StepComparison, compare_step_metrics
from hil_controller.experiment.trial import LoopFigures
from hil_controller.learning.result import BatchResult, LearningResult
from hil_controller.messages import PlantStatus
from hil_controller.storage.run_reader import Run
from hil_drivers.rig import Mode, RigStatus
lazy from hil_controller.evaluation.ground_truth import compare_with_ground_truth

type GainRows = list[list[float]]

DIVERGENCE_CAUSES = "limit", "runaway"


class GainSummary(TypedDict):
    gain: GainRows | None  # K of u = -K x
    gain_error: float | None  # ||K - K_true|| / ||K_true||, in the Frobenius norm


class ComparisonSummary(GainSummary):
    method: str


class LogSummary(TypedDict):
    """The data that were learned from."""

    duration: float  # seconds, summed over the recordings
    rate: float  # Hz


class LearningSummary(GainSummary):
    accepted: bool
    unverified: bool  # the policy is used without having passed verification
    reason: str | None
    true_gain: GainRows | None
    nonlinear_error: float | None
    method: str
    clocks: dict[str, dict[str, Any]]  # a ClockCorrection for each channel
    figures: dict[str, Any]  # the learner's diagnostics
    model: dict[str, Any] | None  # a ModelSummary
    margins: dict[str, float | None] | None  # a PolicyMargins
    pid: NotRequired[dict[str, dict[str, str | float]]]  # by control, with `design.structure = "pid"`
    log: NotRequired[LogSummary]  # if a policy was learned
    comparison: NotRequired[ComparisonSummary]  # with `learning.compare`
    # With a policy:
    game: NotRequired[dict[str, Any] | None]
    bias: NotRequired[list[float]]
    nonlinear_terms: NotRequired[int]
    integral_gain: NotRequired[GainRows]
    delay_margin: NotRequired[float | None]  # seconds


class TimingSummary(TypedDict):
    ticks: int
    missed: int
    lateness_p50: float  # seconds
    lateness_p99: float


class SampleSummary(TypedDict):
    received: int
    lost: int  # produced by the rig, and absent from the recording
    clipped: int


class UtcSummary(TypedDict):
    start: float | None  # the run's time 0, in Unix seconds
    uncertainty: NotRequired[float]  # seconds
    reason: NotRequired[str]  # why `start` is None


class TrialSummary(TypedDict):
    """The last trial of a policy on the rig."""

    version: int
    passed: bool
    reason: str | None
    duration: float  # seconds, including the rig check
    gain_ratio: dict[
        str, dict[str, float]
    ]  # of the rig to the model, by control and state; from `deploy` only
    predicted: LoopFigures | None  # None if the rig check ruled out a trial
    measured: LoopFigures | None  # None if the trial ended early or lost too many samples
    start: LoopFigures | None  # of the start controller on the measured plant
    reverted: int  # the number of policies that failed their trial in this run


class MeasuredSummary(LearningSummary):
    """The keys from which the verdict is computed."""

    cost: float | None
    diverged: bool
    tracking: dict[str, TrackingError]  # by state, during operate after `expect.after`
    saturation: dict[str, float]  # by control: seconds at a limit during operate
    steps: dict[str, StepComparison]  # by state
    timing: TimingSummary
    samples: SampleSummary
    inputs: dict[str, dict[str, Any]]  # the pulse test's result for each control
    trial: TrialSummary | None
    batches: int
    policy_version: int | None
    restarts: int
    fallbacks: int
    fault: str | None
    interrupted: bool
    folder: str
    utc: NotRequired[UtcSummary]  # with `network.ntp`


class RunSummary(MeasuredSummary, VerdictSummary):
    """The summary of `run` and `deploy`. A back end may add keys."""


@dataclass(frozen=True, kw_only=True)
class RunTermination:
    """The end of a run as the launcher observed it, independently of the recording."""

    fault: str | None = None  # the error that the runtime raised
    interrupted: bool = False
    last_status: PlantStatus | None = None


def summarize_learning(
    result: LearningResult, bench: Bench, comparison: LearningResult | None = None
) -> LearningSummary:
    """Summarize `result`, and `comparison` from the method `learning.compare` on the same data."""
    policy = result.policy
    true_gain, nonlinear_error = compare_with_ground_truth(bench, policy) if policy else (None, None)
    summary: LearningSummary = {
        "accepted": result.accepted,
        "unverified": result.is_unverified,
        "reason": result.reason,
        "gain": _get_gain(policy),
        "gain_error": _compute_gain_error(policy, true_gain),
        "true_gain": None if true_gain is None else true_gain.tolist(),
        "nonlinear_error": nonlinear_error,
        "method": policy.method if policy else bench.learning.method,
        "clocks": msgspec.to_builtins(result.clock_corrections),
        "figures": result.diagnostics,
        "model": msgspec.to_builtins(result.model),
        "margins": msgspec.to_builtins(result.margins or (policy and policy.margins)),
    }
    if result.pid:
        summary["pid"] = result.pid
    if policy:
        summary["game"] = msgspec.to_builtins(policy.game)
        summary["bias"] = list(policy.bias)
        summary["nonlinear_terms"] = 0 if policy.is_linear else len(policy.polynomial.powers)
        summary["integral_gain"] = msgspec.to_builtins(policy.integral_gain)
        summary["delay_margin"] = policy.verdict.delay_margin
    if comparison and bench.learning.compare:
        summary["comparison"] = {
            "method": bench.learning.compare,
            "gain": _get_gain(comparison.policy),
            "gain_error": _compute_gain_error(comparison.policy, true_gain),
        }
    return _to_json_types(summary)


def summarize_run(
    run: Run, bench: Bench, termination: RunTermination, extra_entries: Mapping[str, Any]
) -> RunSummary:
    """Summarize a finished run and compute its verdict.

    `extra_entries` add or replace keys before the verdict. A recording that ends before the plant's last status
    is a fault, and so is a true state outside its limit.
    """
    status, is_truncated = _select_last_status(run.last_status, termination.last_status)
    timing, samples = _count_samples(run, status)
    metrics = compute_trajectory_metrics(run, bench, status.sample_count if status else 0)
    fault = _find_fault(run, termination, status, metrics.limit_violation)
    if is_truncated and not fault:
        fault = f"the recording ends at {run.duration:.3g} s, before the run did; check the disk and CPU load"
    policy, batches = run.policy, select_batches(run)
    plots = batches[-1].result.plots if batches else None
    summary: MeasuredSummary = {
        **_summarize_batches(run, bench, policy, fault),  # type: ignore[typeddict-item]  # `utc` is optional
        "cost": metrics.cost,
        "diverged": metrics.is_diverging,
        "tracking": metrics.errors,
        "saturation": metrics.saturation_s,
        "steps": compare_step_metrics(run, plots.steps if plots else ()),
        "timing": timing,
        "samples": samples,
        "inputs": {
            event.data["input"]: event.data | {"text": event.text}
            for event in run.events
            if event.kind == "input"
        },
        "trial": _summarize_trial(run),
        "batches": len(run.batch_results),
        "policy_version": policy.version if policy and not find_trial_verdict(run, policy) else None,
        "restarts": sum(event.kind == "restart" for event in run.events),
        "fallbacks": sum(event.kind == "fallback" for event in run.events),
        "fault": fault,
        "interrupted": termination.interrupted,
        "folder": str(run.path),
    }
    summary = cast(MeasuredSummary, {**_to_json_types(summary), **extra_entries})
    if metrics.limit_violation or (status and status.rig.cause in DIVERGENCE_CAUSES):
        summary["diverged"] = True
    return {**summary, **evaluate_expectations(run, bench, summary, metrics, is_truncated=is_truncated)}


def select_batches(run: Run) -> list[BatchResult]:
    """Return the batches whose policies ran, or else the last batch, if any."""
    return [
        batch
        for batch in run.batch_results
        if batch.is_deployed and not find_trial_verdict(run, batch.result.policy)
    ] or run.batch_results[-1:]


def find_trial_verdict(run: Run, policy: Policy | None) -> VerificationResult | None:
    """Return the rejecting verdict if `policy` failed its trial in `run`."""
    for event in run.events:
        if (
            policy
            and event.kind == "trial"
            and event.data["version"] == policy.version
            and event.data["reason"]
        ):
            return replace(policy.verdict, accepted=False, reason=event.data["reason"])
    return None


def _summarize_trial(run: Run) -> TrialSummary | None:
    trials = [event.data for event in run.events if event.kind == "trial"]
    if not trials:
        return None
    return cast(TrialSummary, trials[-1] | {"reverted": sum(not trial["passed"] for trial in trials)})


def _apply_trial_verdict(run: Run, result: LearningResult) -> LearningResult:
    verdict = find_trial_verdict(run, result.policy)
    return replace(result, accepted=False, reason=verdict.reason) if verdict else result


def _select_last_status(
    recorded: PlantStatus | None, observed: PlantStatus | None
) -> tuple[PlantStatus | None, bool]:
    """Return the later of the two statuses, and whether the recording lacks it."""

    def get_sort_key(status: PlantStatus) -> tuple[int, bool]:
        return status.time_ns, status.phase == "done"

    if observed and (not recorded or get_sort_key(observed) > get_sort_key(recorded)):
        return observed, True
    return recorded, False


def _find_fault(
    run: Run, termination: RunTermination, status: PlantStatus | None, violation: LimitViolation | None
) -> str | None:
    if fault := termination.fault or (status and status.fault):
        return fault
    if violation:
        return (
            f"the true value of {violation.state} passed its limit of {violation.limit:g} at "
            f"{violation.time_s:.3g} s, and the safety monitor did not stop the rig"
        )
    if not termination.interrupted and any(event.kind == "interrupt" for event in run.events):
        return "the plant process received a stop signal, so the run ended early"
    return None


def _get_gain(policy: Policy | None) -> GainRows | None:
    return [list(row) for row in policy.gain] if policy else None


def _compute_gain_error(policy: Policy | None, true_gain: Floats | None) -> float | None:
    if policy is None or true_gain is None or not true_gain.any():
        return None
    return float(np.linalg.norm(policy.gain - true_gain) / np.linalg.norm(true_gain))


def _summarize_batches(run: Run, bench: Bench, policy: Policy | None, fault: str | None) -> LearningSummary:
    """Summarize the last deployed batch, or else the last batch. The comparison is of the first deployed one."""
    if not run.batch_results:
        return summarize_learning(
            _apply_trial_verdict(run, _build_result_without_learning(run, policy, fault)), bench
        )
    batches = select_batches(run)
    summary = summarize_learning(_apply_trial_verdict(run, batches[-1].result), bench, batches[0].comparison)
    summary["log"] = {"duration": batches[-1].duration_s, "rate": bench.rate}
    return summary


def _build_result_without_learning(run: Run, policy: Policy | None, fault: str | None) -> LearningResult:
    """For a run that was given its policy or controller, or that ended before it learned one."""
    store, sync = run.decimated.store, run.header.sync
    corrections = {
        name: ClockCorrection(
            *store.compute_correction(name, sync=sync), determined=bool(store.sync_logs[name])
        )
        for name in run.header.channels
    }
    if run.get_phase_start("operate") is None and not policy:
        reason = fault or "the run ended before a policy was learned"
        return LearningResult(accepted=False, reason=reason, clock_corrections=corrections)
    if policy and not policy.verdict.accepted:
        return LearningResult(
            accepted=False,
            is_unverified=True,
            reason=policy.verdict.reason,
            policy=policy,
            clock_corrections=corrections,
        )
    return LearningResult(accepted=True, policy=policy, clock_corrections=corrections)


def _count_samples(run: Run, status: PlantStatus | None) -> tuple[TimingSummary, SampleSummary]:
    """The ticks of the trial and shutdown phases are excluded, with the values that the rig lost in them."""
    excluded_count, excluded_missed_count, excluded_lost_count = (
        (status.excluded_tick_count, status.excluded_missed_count, status.excluded_lost_count)
        if status
        else (0, 0, 0)
    )
    rig = status.rig if status else RigStatus(Mode.IDLE, 0, "", 0, 0)
    median_lateness_s, tail_lateness_s = status.lateness if status else (0.0, 0.0)
    # A killed plant may have published samples after its last status.
    published_count = max(status.sample_count if status else 0, run.decimated.end_sequence)
    received_count = run.decimated.sample_counts.total()
    lost_count = (published_count + rig.lost_sample_count) * len(run.header.channels) - received_count
    lost_count -= excluded_lost_count
    received_count += excluded_lost_count - excluded_count * len(run.header.channels)
    if received_count < 0:  # the recording lacks the excluded phases too
        received_count, lost_count = 0, lost_count + received_count
    timing = TimingSummary(
        ticks=max(rig.tick_count, published_count) - excluded_count,
        missed=rig.missed_tick_count - excluded_missed_count,
        lateness_p50=median_lateness_s,
        lateness_p99=tail_lateness_s,
    )
    return timing, SampleSummary(received=received_count, lost=lost_count, clipped=rig.clipped_sample_count)


def _to_json_types[T](value: T) -> T:
    """Round-trip `value` through JSON: tuples become lists, and non-finite numbers None."""
    return cast(T, msgspec.json.decode(msgspec.json.encode(value)))
