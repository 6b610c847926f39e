"""Compares the injected error of each clock in a run with its estimate.

A clock error is the timestamp minus the true time, in seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.config.bench import ROLES
from hil_controller.learning.result import BatchResult
from hil_controller.storage.run_reader import Run
from hil_controller.storage.sample_file import GROUND_TRUTH_KEY
from hil_controller.timing.clock import Clock, ClockModel
from hil_controller.timing.clock_sync import convert_to_seconds, interpolate_with_extrapolation

COMPARISON_POINT_COUNT = 201  # times at which the clocks are compared; odd, so that one is the midpoint
MEDIAN_WINDOW_SAMPLES = 15  # of the median filter that removes timestamp jitter
FAULT_ONSET_DELAY_S = 1e-9  # a sample taken at the time of a fault precedes it
FAULT_SIGNS = {"fault-injected": 1, "fault-ended": -1}


@dataclass(frozen=True)
class ClockErrorHistory:
    """The injected and the measured error of one clock, as functions of true time."""

    compute_injected_error: Callable[[Floats], Floats]
    latencies: list[tuple[float, float]]  # (start time, change of the timestamp error), in seconds
    sync_segments: list[tuple[Floats, Floats]]  # (times, measured errors), between clock steps and reboots

    def compute_latency(self, times: Floats) -> Floats:
        """Return the timestamp error that injected latencies cause at `times`."""
        return np.zeros_like(times) + sum(change * (times >= start) for start, change in self.latencies)

    def compute_sync_residual(self, times: Floats, *, sync: bool) -> Floats:
        """Return the correction from clock synchronization minus the injected error, at `times`."""
        if not sync or not self.sync_segments:
            return -self.compute_injected_error(times)
        knots, errors = map(np.concatenate, zip(*self.sync_segments))
        return np.asarray(np.interp(times, knots, errors - self.compute_injected_error(knots)))


@dataclass(frozen=True)
class AlignmentAccuracy:
    """The residual skew between the channels after correction. An error common to all does not count."""

    time: float  # the midpoint of the data, in seconds
    injected: dict[str, float]  # each clock's error at `time`
    estimated: dict[str, float]
    error: float  # the maximum residual skew between two channels
    batch_result: BatchResult | None  # None: only clock synchronization is evaluated, over the entire run


def build_clock_histories(run: Run, max_count: int | None = None) -> dict[str, ClockErrorHistory]:
    """Return the first `max_count` clocks by name: the channel's, or the agent's in a multi-agent run."""
    if channel_by_clock := {clock: channel for channel, clock in run.header.clocks.items()}:
        return {
            clock: ClockErrorHistory(_fit_timestamp_error(run, channel), [], _get_sync_segments(run, clock))
            for clock, channel in islice(channel_by_clock.items(), max_count)
        }
    channels = (
        (name, table, -1 if role == "controls" else 1)  # a control is timestamped before it takes effect
        for role in ROLES
        for name, table in run.bench.get(role, {}).items()
        if name in run.header.channels
    )
    return {
        name: _build_channel_history(run, name, table, latency_sign)
        for name, table, latency_sign in islice(channels, max_count)
    }


def evaluate_alignment(run: Run, histories: dict[str, ClockErrorHistory]) -> AlignmentAccuracy | None:
    """Return the accuracy of the time alignment; None if the run has no samples.

    The learner's corrections are included only for a single simulated plant, where every latency is known.
    """
    if not histories or not run.last_status or not run.last_status.sample_count:
        return None
    batches = [batch for batch in run.batch_results if batch.result.clock_corrections]
    if batches and run.capabilities.has_ground_truth and not run.capabilities.is_decentralized:
        deployed_batches = [batch for batch in batches if batch.is_deployed]
        return _evaluate_learner_alignment(run, histories, (deployed_batches or batches)[-1])
    times = np.linspace(0.0, run.last_status.time_ns * 1e-9, COMPARISON_POINT_COUNT)
    residuals = np.array(
        [history.compute_sync_residual(times, sync=run.header.sync) for history in histories.values()]
    )
    midpoint = COMPARISON_POINT_COUNT // 2
    injected = {
        name: float(history.compute_injected_error(times)[midpoint]) for name, history in histories.items()
    }
    estimated = {name: injected[name] + float(row[midpoint]) for name, row in zip(histories, residuals)}
    return AlignmentAccuracy(float(times[midpoint]), injected, estimated, _compute_max_skew(residuals), None)


def compute_clock_error(run: Run) -> float | None:
    """Return the value that `expect.clock_error` bounds, in seconds."""
    accuracy = evaluate_alignment(run, build_clock_histories(run))
    return accuracy.error if accuracy else None


def get_sample_times(run: Run, sequence_numbers: Floats) -> Floats:
    """Return the true times of samples in seconds, or their estimates if the run has no ground truth."""
    store = run.decimated.store
    if GROUND_TRUTH_KEY in store.buffers:
        samples = store.buffers[GROUND_TRUTH_KEY].get_samples()
        times = convert_to_seconds(samples.stamps_ns)
    else:
        channel = max(run.header.channels, key=run.decimated.sample_counts.__getitem__)
        samples = store.buffers[channel].get_samples()
        times = store.compute_host_times(channel, samples)
    valid_mask = ~np.isnan(times)
    if not valid_mask.any():
        return sequence_numbers / run.header.rate
    return np.interp(sequence_numbers, samples.seq[valid_mask], times[valid_mask])


def _build_channel_history(
    run: Run, name: str, table: dict[str, Any], latency_sign: int
) -> ClockErrorHistory:
    clock = Clock(msgspec.convert(table["clock"], ClockModel), run.bench["seed"], name)
    latencies = [(-np.inf, latency_sign * table["latency"])]
    for event in run.events:
        sign, fault, time_s = FAULT_SIGNS.get(event.kind), event.data, event.time_ns * 1e-9
        if sign and fault["channel"] == name:
            step, drift_ppm, latency = (
                sign * fault.get(key, 0.0) for key in ("step", "drift_ppm", "latency")
            )
            clock.add_fault(time_s + FAULT_ONSET_DELAY_S, step=step, drift_ppm=drift_ppm)
            latencies.append((time_s, latency_sign * latency))
    return ClockErrorHistory(clock.compute_error, latencies, _get_sync_segments(run, name))


def _fit_timestamp_error(run: Run, channel: str) -> Callable[[Floats], Floats]:
    """Recover a randomly drawn clock's error from its timestamps and the true sample times."""
    samples = run.decimated.store.buffers[channel].get_samples()
    if not len(samples.seq):
        return np.zeros_like
    times = get_sample_times(run, samples.seq.astype(float))
    window = min(len(times), MEDIAN_WINDOW_SAMPLES)
    pairs = np.array([times, samples.stamps_ns * 1e-9 - times])[:, : len(times) // window * window]
    knots, errors = np.median(pairs.reshape(2, -1, window), axis=2)
    if len(knots) == 1:
        return lambda query_times: np.full_like(query_times, errors[0])
    return lambda query_times: interpolate_with_extrapolation(query_times, knots, errors)


def _get_sync_segments(run: Run, clock: str) -> list[tuple[Floats, Floats]]:
    return [
        (segment.knot_timestamps_s - segment.knot_errors_s, segment.knot_errors_s + segment.origin_ns * 1e-9)
        for segment in run.decimated.store.sync_logs[clock].segments
    ]


def _evaluate_learner_alignment(
    run: Run, histories: dict[str, ClockErrorHistory], batch: BatchResult
) -> AlignmentAccuracy:
    """Evaluate the synchronized and the identified offset separately, as a clock step may lie between them."""
    midpoint = get_sample_times(run, np.array([(batch.first_seq + batch.end_seq) / 2]))
    estimated = {name: batch.result.clock_corrections[name].offset for name in histories}
    residuals = {
        name: estimated[name]
        - batch.sync_offsets[name]
        + history.compute_sync_residual(midpoint, sync=run.header.sync).item()
        - history.compute_latency(midpoint).item()
        for name, history in histories.items()
    }
    injected = {name: estimated[name] - residuals[name] for name in histories}
    max_skew = _compute_max_skew(np.array(list(residuals.values())))
    return AlignmentAccuracy(midpoint.item(), injected, estimated, max_skew, batch)


def _compute_max_skew(residuals: Floats) -> float:
    """`residuals` has a row for each channel. The result is rounded to the timestamp resolution of 1 ns."""
    return round(float(np.ptp(residuals, axis=0).max()), 9)
