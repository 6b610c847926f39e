"""Estimates a clock's error from sync exchanges, and converts its timestamps to host time. It does no I/O.

In an exchange, the host sends at t1 and receives at t4; the other clock reads t2 and t3 in between. So

    t3 - t4 <= error <= t2 - t1,

where each bound exceeds the error by the delay in one direction. Delays have a fixed minimum and a long tail.
The estimator therefore takes the tightest bounds in each bin of about 1 s, and fits a local linear regression
to their midpoints. Steps and reboots divide the data into segments, which are fitted separately.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, takewhile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hil_controller.common.arrays import Floats, Integers
from hil_controller.messages import SyncExchange

EXCHANGES_PER_BIN = 16  # 1 s, which nearly always includes an exchange with close to the minimum delay
MIN_SMOOTHING_BINS = 4  # fewer bins support only a straight line
KERNEL_WIDTHS = (1.5, 2.5, 4, 8, 16, 32)  # the candidates for cross-validation, in bins
TREND_ITERATIONS = 3  # selecting the tightest bounds needs the trend, which needs those bounds
MIN_EXCESS_DELAY_S = 1e-7  # bounds the weights if the delays are constant, as in virtual time
STEP_WINDOW_EXCHANGES = 4  # this many on each side must confirm a step, so that one outlier does not
# A step is detected if it exceeds MIN_STEP_S plus STEP_SIGMAS times the median change between exchanges. This
# gives no false detection with the jitter of a healthy clock.
MIN_STEP_S, STEP_SIGMAS = 100e-6, 8.0
RETAINED_EXCHANGE_COUNT = 64  # before the oldest sample, so that its error is interpolated, not extrapolated
CONVERSION_BLOCK_SIZE = 1 << 14  # timestamps; the temporary arrays then fit in the CPU cache
TIMESTAMP_RESOLUTION_S = 1e-9  # a clock that is linear to within it needs no smoothing
EXCHANGE_FIELD_COUNT = 6  # boot_id, seq, t1, t2, t3, t4


@dataclass(frozen=True)
class ClockSegment:
    """The error of a clock for samples first_sequence <= seq < end_sequence, which span no step or reboot."""

    boot: int
    first_sequence: float
    end_sequence: float
    origin_ns: int  # a coarse error, subtracted as an integer to preserve floating-point precision
    knot_timestamps_s: Floats  # relative to `origin_ns`
    knot_errors_s: Floats  # relative to `origin_ns`

    def convert_to_host_time(self, timestamps_ns: Integers) -> Floats:
        """Return host time in seconds. The error is linear between the knots, and extrapolated beyond them."""
        times = np.empty(len(timestamps_ns))
        for first in range(0, len(times), CONVERSION_BLOCK_SIZE):
            timestamps_s = convert_to_seconds(
                timestamps_ns[first : first + CONVERSION_BLOCK_SIZE] - self.origin_ns
            )
            times[first : first + len(timestamps_s)] = timestamps_s - interpolate_with_extrapolation(
                timestamps_s, self.knot_timestamps_s, self.knot_errors_s
            )
        return times


def convert_to_seconds(nanoseconds: Integers) -> Floats:
    return np.asarray(nanoseconds * 1e-9)


class SyncExchangeLog:
    """The exchanges of one clock in chronological order, in a packed array. `segments` is cached."""

    def __init__(self, fields: Iterable[int] = ()) -> None:
        self._fields = array("q", fields)
        self._segments: list[ClockSegment] | None = None

    def __len__(self) -> int:
        return len(self._fields) // EXCHANGE_FIELD_COUNT

    @property
    def segments(self) -> list[ClockSegment]:
        if self._segments is None:
            self._segments = _fit_segments(np.array(self._fields).reshape(-1, EXCHANGE_FIELD_COUNT))
        return self._segments

    def append(self, exchange: SyncExchange) -> None:
        self._fields.fromlist(
            [exchange.boot_id, exchange.seq, exchange.t1, exchange.t2, exchange.t3, exchange.t4]
        )
        self._segments = None

    def copy(self) -> SyncExchangeLog:
        return SyncExchangeLog(self._fields)

    def discard_before(self, sequence: int) -> None:
        """Discard the exchanges that only samples with seq < `sequence` need."""
        seq_indices = range(
            RETAINED_EXCHANGE_COUNT * EXCHANGE_FIELD_COUNT + 1, len(self._fields), EXCHANGE_FIELD_COUNT
        )
        discard_count = sum(1 for _ in takewhile(lambda index: self._fields[index] <= sequence, seq_indices))
        del self._fields[: discard_count * EXCHANGE_FIELD_COUNT]
        self._segments = None


def estimate_clock_segments(exchanges: Iterable[SyncExchange]) -> list[ClockSegment]:
    """Return the segments of one clock, from its exchanges in chronological order."""
    log = SyncExchangeLog()
    for exchange in exchanges:
        log.append(exchange)
    return log.segments


def _fit_segments(table: Integers) -> list[ClockSegment]:
    segments = []
    for group in np.split(table, np.flatnonzero(np.diff(table[:, 0])) + 1) if len(table) else ():
        boot, (seq, t1, t2, t3, t4) = int(group[0, 0]), group.T[1:]
        origin = int(t2[0] - t1[0])
        times, upper, lower = (t1 + t4) * 0.5e-9, (t2 - t1 - origin) * 1e-9, (t3 - t4 - origin) * 1e-9
        for start, stop in _split_at_steps(times, upper, lower):
            # A sample is timestamped up to one sync period after its acquisition, so skip one more exchange.
            if start and stop - start < 2:
                continue
            first, end = seq[start + 1] if start else 0, seq[stop - 1] if stop < len(seq) else np.inf
            knots, errors = _fit_error_curve(times[start:stop], upper[start:stop], lower[start:stop])
            segments.append(ClockSegment(boot, first, end, origin, knots + errors, errors))
    return segments


def _estimate_drift(times: Floats, upper: Floats, lower: Floats) -> float:
    """Return the median slope of the midpoints, which is robust to delayed exchanges and to a few steps."""
    if len(times) < 2:
        return 0.0
    lag, midpoints = max(1, min(len(times) // 8, EXCHANGES_PER_BIN)), (upper + lower) / 2
    return float(np.median((midpoints[lag:] - midpoints[:-lag]) / (times[lag:] - times[:-lag])))


def _split_at_steps(times: Floats, upper: Floats, lower: Floats) -> list[tuple[int, int]]:
    """Return the index ranges between steps. At a step, the detrended bounds on its two sides are disjoint.

    Exchanges that cannot be assigned to one side belong to no range.
    """
    k, count = STEP_WINDOW_EXCHANGES, len(times)
    if count < 2 * k:
        return [(0, count)]
    trend = _estimate_drift(times, upper, lower) * times
    upper, lower = upper - trend, lower - trend
    tolerance = MIN_STEP_S + STEP_SIGMAS * float(np.median(np.abs(np.diff(upper + lower)))) / 2
    min_upper = sliding_window_view(np.pad(upper, k - 1, mode="edge"), k).min(axis=1)
    max_lower = sliding_window_view(np.pad(lower, k - 1, mode="edge"), k).max(axis=1)
    # Entry i compares the k exchanges up to index i with the k after it.
    is_disjoint = np.maximum(max_lower[k:] - min_upper[:-k], max_lower[:-k] - min_upper[k:]) > tolerance
    edges = np.flatnonzero(np.diff(is_disjoint, prepend=False, append=False)).reshape(-1, 2)
    boundaries = [0]
    for first, last in edges:
        candidates = np.arange(first, last + 1)
        matches_before = (lower[candidates] <= min_upper[first] + tolerance) & (
            upper[candidates] >= max_lower[first] - tolerance
        )
        after_index = last - 1 + k
        matches_after = (lower[candidates] <= min_upper[after_index] + tolerance) & (
            upper[candidates] >= max_lower[after_index] - tolerance
        )
        boundaries += [int(candidates[matches_before & ~matches_after].max(initial=first)) + 1]
        boundaries += [int(candidates[matches_after & ~matches_before].min(initial=last))]
    return [(start, stop) for start, stop in list(pairwise([*boundaries, count]))[::2] if stop > start]


def _fit_error_curve(times: Floats, upper: Floats, lower: Floats) -> tuple[Floats, Floats]:
    """Return at least two knots of host time, and the error at each, in seconds.

    A bin's weight is 1 / (e + median(e))^2, where e is its round trip in excess of the minimum.
    """
    bins = max(len(times) // EXCHANGES_PER_BIN, min(2, len(times)))
    edges = np.arange(bins + 1) * len(times) // bins
    starts = edges[:-1]
    knots = np.add.reduceat(times, starts) / np.diff(edges)
    if len(knots) < 2:
        return times[0] + np.arange(2.0), np.repeat((upper + lower) / 2, 2)
    trend = _estimate_drift(times, upper, lower) * times
    for _ in range(TREND_ITERATIONS):
        min_upper = np.minimum.reduceat(upper - trend, starts)
        max_lower = np.maximum.reduceat(lower - trend, starts)
        excess = min_upper - max_lower - np.min(min_upper - max_lower)
        weights = 1 / (excess + np.median(excess) + MIN_EXCESS_DELAY_S) ** 2
        errors = _smooth_local_linear(
            knots, (min_upper + max_lower) / 2 + interpolate_with_extrapolation(knots, times, trend), weights
        )
        trend = interpolate_with_extrapolation(times, knots, errors)
    return knots, errors


def interpolate_with_extrapolation(points: Floats, x: Floats, y: Floats) -> Floats:
    """Interpolate y(x) linearly at `points`, and extrapolate with the slope of the first or last interval."""
    values = np.interp(points, x, y)
    for beyond, end, inner in (points < x[0], 0, 1), (points > x[-1], -1, -2):
        values[beyond] += (points[beyond] - x[end]) * (y[end] - y[inner]) / (x[end] - x[inner])
    return values


def _smooth_local_linear(x: Floats, y: Floats, weights: Floats) -> Floats:
    """Return the weighted local linear regression of y at each x, with a Gaussian kernel.

    The kernel width minimizes the weighted leave-one-out residual.
    """
    line = np.asarray(np.polyval(np.polyfit(x, y, 1, w=np.sqrt(weights)), x))
    if len(x) < MIN_SMOOTHING_BINS or np.abs(y - line).max() < TIMESTAMP_RESOLUTION_S:
        return line
    fits: list[tuple[float, Floats]] = []
    for width in KERNEL_WIDTHS:
        radius = int(2 * width)
        kernel = np.exp(-2 * (np.arange(-radius, radius + 1) / width) ** 2)
        # Kernel sums. Taking x and y relative to the center point preserves their precision.
        w, window_x, window_y = (sliding_window_view(np.pad(v, radius), len(kernel)) for v in (weights, x, y))
        dx, dy = window_x - x[:, None], window_y - y[:, None]
        wdx = w * dx
        s0, s1, s2 = np.convolve(np.pad(weights, radius), kernel, "valid"), wdx @ kernel, (wdx * dx) @ kernel
        determinant = s0 * s2 - s1 * s1
        correction = (s2 * ((w * dy) @ kernel) - s1 * ((wdx * dy) @ kernel)) / determinant
        leave_one_out_residual = correction / np.maximum(1 - weights * s2 / determinant, 1e-9)
        fits.append((float(weights @ leave_one_out_residual**2), y + correction))
    return min(fits, key=lambda fit: fit[0])[1]
