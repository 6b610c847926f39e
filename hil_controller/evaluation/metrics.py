"""Metrics of a recorded trajectory. Each meter reads it in chunks, so memory does not grow with the run."""

from dataclasses import dataclass, field, replace
from math import inf, log, sqrt
from typing import Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats
from hil_controller.config.bench import Bench
from hil_controller.control.policy import Policy
from hil_controller.control.signal_layout import build_limits, intersect_limits
from hil_controller.evaluation.step_response import list_setpoint_changes
from hil_controller.storage.run_reader import Run
from hil_controller.storage.trajectory import MAX_FILLED_GAP_TICKS, Trajectory
from hil_drivers.control_law import Limits

# Divergence is judged from the peak error in each quarter of the operate phase.
DIVERGENCE_RATIO = 10.0  # the last peak over the baseline; noise and transients stay well below this
MIN_GROWTH_RATIO = 1.1  # from each peak to the next; the peaks of a stationary error differ by less
# The logarithmic growth in a quarter, over that in the previous quarter: 1 for exp(a t), at most 0.71 for t^k.
MIN_EXPONENTIAL_RATIO = 0.75
MAX_EXPONENTIAL_RATIO = 2.0  # faster acceleration indicates a new load
MIN_SATURATED_FRACTION = 0.5  # of the last quarter; with more saturation the feedback loop is in effect open
SATURATION_TOLERANCE = 1e-6  # of a limit's magnitude: a few float32 roundings
MAX_SAMPLE_INTERVAL_TICKS = 1.5  # a longer interval between rows is a gap


@dataclass(frozen=True)
class LimitViolation:
    """The first sample in which a true state is outside its limit."""

    state: str
    time_s: float
    limit: float  # the bound that was crossed


class TrackingError(TypedDict):
    """Of x - r, in the state's unit."""

    peak: float
    rms: float


@dataclass(frozen=True)
class TrajectoryMetrics:
    """The tables are by channel name, and cover the operate phase. They omit what has no sample."""

    cost: float | None = None  # None if the run did not operate
    is_diverging: bool = False
    limit_violation: LimitViolation | None = None  # only a simulation has true states
    has_recording_gap: bool = False  # whether the recorder lost ticks of the operate phase
    errors: dict[str, TrackingError] = field(default_factory=dict)  # from `expect.after`
    saturation_s: dict[str, float] = field(default_factory=dict)
    overshoots: dict[str, float | None] = field(default_factory=dict)  # of the states in `expect.overshoot`
    settling_s: dict[str, float | None] = field(default_factory=dict)  # of the states in `expect.settling`


class Meter(Protocol):
    def add(self, chunk: Trajectory) -> None:
        """Read the next rows, of which there is at least one."""


def compute_trajectory_metrics(run: Run, bench: Bench, sample_count: int) -> TrajectoryMetrics:
    """Read the trajectory once. `sample_count` is the number of ticks that the plant published."""
    operate_start_s, has_ground_truth = run.get_phase_start("operate"), bench.capabilities.has_ground_truth
    if operate_start_s is None and not has_ground_truth:
        return TrajectoryMetrics()
    start_s = inf if operate_start_s is None else operate_start_s
    end_s = min(run.duration, run.operate_end_s)
    has_baseline = run.get_phase_start("explore") is not None  # a trial or an approach is none
    problem, policy = bench.build_problem(), run.policy
    limits = build_limits(bench.rate, problem.states, problem.controls, supervised=True)
    if policy and bench.supervisor:
        limits = intersect_limits(limits, policy.build_limits())
    cost, gaps = CostMeter(bench, policy), GapMeter(start_s, bench.rate)
    growth = None if operate_start_s is None else GrowthMeter(operate_start_s, end_s, limits)
    errors, saturation = ErrorMeter(len(bench.states), start_s + bench.expect.after), SaturationMeter(limits)
    overshoots = {name: OvershootMeter(run, name) for name in bench.expect.overshoot}
    settling = {name: SettlingMeter(run, name, table.band) for name, table in bench.expect.settling.items()}
    meters: list[Meter] = [cost, errors, saturation, *overshoots.values(), *settling.values()]
    endless_indices = problem.layout.continuous_indices  # of shafts whose speed is regulated
    violation = None
    for chunk in run.pieces():
        if endless_indices:
            chunk = replace(chunk, references=chunk.references.copy())
            chunk.references[:, endless_indices] = chunk.states[:, endless_indices]
        until_shutdown = chunk.split_at(run.operate_end_s)[0]
        operating = until_shutdown.split_at(start_s)[1]
        if len(operating.times):
            for meter in meters:
                meter.add(operating)
        gaps.add(chunk)
        if growth:
            growth.add(until_shutdown if has_baseline else operating)
        if has_ground_truth and not violation:
            violation = find_limit_violation(chunk, limits, run.header.states)
    # In real time a missed tick also lengthens an interval, but it is not published.
    has_gap = bool(run.deleted) or gaps.has_empty_row
    has_gap |= has_ground_truth and gaps.has_jump and gaps.row_count < sample_count
    return TrajectoryMetrics(
        cost=cost.total,
        is_diverging=bool(growth and growth.is_diverging),
        limit_violation=violation,
        has_recording_gap=has_gap,
        errors={
            name: error
            for index, (name, error) in enumerate(zip(run.header.states, errors.get_errors()))
            if error and index not in endless_indices
        },
        saturation_s=dict(zip(run.header.controls, saturation.durations_s.tolist()))
        if cost.total is not None
        else {},
        overshoots={name: meter.overshoot for name, meter in overshoots.items()},
        settling_s={name: meter.max_settling_time_s for name, meter in settling.items()},
    )


def find_limit_violation(chunk: Trajectory, limits: Limits, names: tuple[str, ...]) -> LimitViolation | None:
    """Return the first state sample of `chunk` that is outside `limits`."""
    is_below = chunk.states < limits.state_low
    rows, columns = np.nonzero(is_below | (chunk.states > limits.state_high))
    if not len(rows):
        return None
    row, column = rows[0], columns[0]
    bounds = limits.state_low if is_below[row, column] else limits.state_high
    return LimitViolation(names[column], float(chunk.times[row]), bounds[column])


class CostMeter:
    """The integral of e'Qe + u'Ru, with a zero-order hold. No policy affects the disturbance term, so it is omitted.

    Each weight is the bench's, or else the policy's, or else the identity.
    """

    def __init__(self, bench: Bench, policy: Policy | None) -> None:
        n, m = len(bench.states), len(bench.controls)
        defaults = (policy.game.Q, policy.game.R) if policy else (np.eye(n), np.eye(m))
        self._Q, self._R = (
            np.array(weight or default) for weight, default in zip(bench.game.get_weights(n, m), defaults)
        )
        self._last_time = self._last_integrand = np.empty(0)
        self.total: float | None = None

    def add(self, chunk: Trajectory) -> None:
        e, u = chunk.errors.T, chunk.controls.T
        integrand = np.sum(self._Q @ e * e, axis=0) + np.sum(self._R @ u * u, axis=0)
        integrand, times = np.append(self._last_integrand, integrand), np.append(self._last_time, chunk.times)
        if len(times) > 1:
            self.total = (self.total or 0.0) + float(np.nansum(integrand[:-1] * np.diff(times)))
        self._last_time, self._last_integrand = times[-1:], integrand[-1:]


class GrowthMeter:
    """Detects an unstable loop from the peak error p_1 to p_4 of each state in the quarters of operate.

    The error must grow in every quarter, and p_4 must exceed DIVERGENCE_RATIO times a baseline: the peak during
    exploration, or else p_1, and at least the range of the reference. A stable loop also does that while it starts
    to respond to a load, but then its error grows as t^k, with k <= n + 1 for n states and a step or ramp input.
    So one of these must also hold, where g_i = ln(p_(i+1) / p_i):

    - the growth is exponential: the g_i are about equal;
    - every g_i exceeds (n + 1) ln 1.5, which bounds g_3 of such a response that starts in the first quarter;
    - a control is saturated for most of the last quarter.
    """

    def __init__(self, start_s: float, end_s: float, limits: Limits) -> None:
        state_count = len(limits.state_low)
        self._limits = limits
        self._quarter_starts_s = np.linspace(start_s, end_s, 4, endpoint=False)
        self._peaks = np.full((5, state_count), np.nan)  # row 0 is the exploration
        self._min_reference = self._max_reference = np.full(state_count, np.nan)
        self._last_quarter_row_count = self._saturated_row_count = 0

    def add(self, chunk: Trajectory) -> None:
        boundaries = np.searchsorted(chunk.times, self._quarter_starts_s)
        for peaks, errors in zip(self._peaks, np.split(np.abs(chunk.errors), boundaries)):
            if len(errors):
                np.fmax(peaks, np.fmax.reduce(errors), out=peaks)
        if len(references := chunk.references[boundaries[0] :]):
            self._min_reference = np.fmin(self._min_reference, references.min(axis=0))
            self._max_reference = np.fmax(self._max_reference, references.max(axis=0))
        u = chunk.controls[boundaries[-1] :]
        self._last_quarter_row_count += len(u)
        self._saturated_row_count += int(find_saturation(u, self._limits).any(axis=1).sum())

    @property
    def is_diverging(self) -> bool:
        exploration_peak, peaks = self._peaks[0], self._peaks[1:]
        baseline = np.maximum(
            np.where(np.isnan(exploration_peak), peaks[0], exploration_peak),
            self._max_reference - self._min_reference,
        )
        is_growing = (peaks[1:] > MIN_GROWTH_RATIO * peaks[:-1]).all(axis=0) & (baseline > 0)
        is_candidate = is_growing & (peaks[-1] > DIVERGENCE_RATIO * baseline)
        with np.errstate(divide="ignore", invalid="ignore"):
            g = np.diff(np.log(peaks), axis=0)
        is_exponential = (g[1:] >= MIN_EXPONENTIAL_RATIO * g[:-1]).all(axis=0)
        is_exponential &= g[2] <= MAX_EXPONENTIAL_RATIO * g[1]
        exceeds_polynomial = (g > (len(baseline) + 1) * log(1.5)).all(axis=0)
        is_saturated = self._saturated_row_count > MIN_SATURATED_FRACTION * self._last_quarter_row_count
        return bool(np.any(is_candidate & (is_exponential | exceeds_polynomial | is_saturated)))


class GapMeter:
    """Finds unrecorded ticks after `start_s`: a time jump in a simulation, an all-NaN row on other rigs."""

    def __init__(self, start_s: float, rate_hz: float) -> None:
        self._start_s, self._max_interval_s = start_s, MAX_SAMPLE_INTERVAL_TICKS / rate_hz
        self._max_filled_interval_s = MAX_FILLED_GAP_TICKS / rate_hz
        self._last_time_s = start_s
        self.row_count = 0
        self.has_jump = self.has_empty_row = False

    def add(self, chunk: Trajectory) -> None:
        self.row_count += len(chunk.times)
        chunk = chunk.split_at(self._start_s)[1]
        if len(chunk.times):
            intervals_s = np.diff(chunk.times, prepend=self._last_time_s)
            self._last_time_s = chunk.times[-1]
            self.has_jump |= bool(intervals_s.max() > self._max_interval_s)
            is_empty = np.isnan(chunk.controls).all(axis=1) & np.isnan(chunk.states).all(axis=1)
            self.has_empty_row |= bool(is_empty.any() or intervals_s.max() > self._max_filled_interval_s)


class ErrorMeter:
    """The peak and RMS of each state's tracking error x - r, from `start_s`. NaN samples are skipped."""

    def __init__(self, state_count: int, start_s: float) -> None:
        self._start_s = start_s
        self._peaks, self._sums_of_squares, self._sample_counts = np.zeros((3, state_count))

    def add(self, chunk: Trajectory) -> None:
        errors = chunk.split_at(self._start_s)[1].errors
        self._sample_counts += np.count_nonzero(~np.isnan(errors), axis=0)
        self._peaks = np.fmax(self._peaks, np.fmax.reduce(np.abs(errors), initial=0.0))
        with np.errstate(over="ignore"):
            self._sums_of_squares += np.nansum(errors**2, axis=0)

    def get_errors(self) -> list[TrackingError | None]:
        """Return the errors by state; None for a state with no sample."""
        return [
            TrackingError(peak=float(peak), rms=sqrt(total / count)) if count else None
            for peak, total, count in zip(self._peaks, self._sums_of_squares, self._sample_counts)
        ]


class SaturationMeter:
    """The time that each control spends at one of its limits."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._last_time, self._was_saturated = np.empty(0), np.empty((0, len(limits.safe)), dtype=bool)
        self.durations_s = np.zeros(len(limits.safe))

    def add(self, chunk: Trajectory) -> None:
        times = np.append(self._last_time, chunk.times)
        is_saturated = np.vstack([self._was_saturated, find_saturation(chunk.controls, self._limits)])
        self.durations_s += np.diff(times) @ is_saturated[:-1]
        self._last_time, self._was_saturated = times[-1:], is_saturated[-1:]


def find_saturation(controls: Floats, limits: Limits) -> NDArray[np.bool_]:
    """Return where `controls` (ticks x controls) are at a limit, to within a board's float32 rounding."""
    low, high = np.array(limits.control_low), np.array(limits.control_high)
    tolerance = SATURATION_TOLERANCE * np.nan_to_num(np.fmax(np.abs(low), np.abs(high)), posinf=0.0)
    return (controls <= low + tolerance) | (controls >= high - tolerance)


class OvershootMeter:
    """The largest excursion of a state beyond a new setpoint, as a fraction of the step to that setpoint.

    If the setpoint never changes, the step is from the state's first sample.
    """

    def __init__(self, run: Run, state: str) -> None:
        self._state_index = run.header.states.index(state)
        self._change_times_s, self._setpoints = np.transpose(list_setpoint_changes(run, state))
        self._steps = np.diff(self._setpoints, prepend=np.nan)
        self.overshoot: float | None = None

    def add(self, chunk: Trajectory) -> None:
        values = chunk.states[:, self._state_index]
        if len(self._steps) == 1 and np.isnan(self._steps[0]):
            self._steps[0] = self._setpoints[0] - values[0]
        indices = np.searchsorted(self._change_times_s, chunk.times, side="right") - 1
        with np.errstate(divide="ignore", invalid="ignore"):
            fractions = (values - self._setpoints[indices]) / self._steps[indices]
        if len(fractions := fractions[np.isfinite(fractions)]):
            self.overshoot = max(self.overshoot or 0.0, float(fractions.max()))


class SettlingMeter:
    """The time from each setpoint change until the state stays within `band` of that setpoint."""

    def __init__(self, run: Run, state: str, band: float) -> None:
        self._state_index, self._band = run.header.states.index(state), band
        self._change_times_s, self._setpoints = zip(*list_setpoint_changes(run, state))
        self._start_s = inf
        # By setpoint index; inf while the latest sample for that setpoint is outside the band.
        self._settling_times_s: dict[int, float] = {}

    def add(self, chunk: Trajectory) -> None:
        self._start_s = min(self._start_s, chunk.times[0])
        valid_mask = ~np.isnan(chunk.states[:, self._state_index])
        times, values = chunk.times[valid_mask], chunk.states[valid_mask, self._state_index]
        boundaries = np.append(np.searchsorted(times, self._change_times_s), len(times))
        for index in np.flatnonzero(np.diff(boundaries)).tolist():
            first, end = boundaries[index : index + 2]
            outside_rows = np.flatnonzero(np.abs(values[first:end] - self._setpoints[index]) > self._band)
            if len(outside_rows) or self._settling_times_s.setdefault(index, 0.0) == inf:
                entry_row = first + outside_rows.max(initial=-1) + 1
                entry_time_s = float(times[entry_row]) if entry_row < end else inf
                self._settling_times_s[index] = entry_time_s - max(self._change_times_s[index], self._start_s)

    @property
    def max_settling_time_s(self) -> float | None:
        return round(float(max(self._settling_times_s.values())), 9) if self._settling_times_s else None
