"""Processing of one channel: outlier removal, time scale, stiction detection and spline smoothing."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import solveh_banded
from scipy.ndimage import binary_opening, median_filter

from hil_controller.common.arrays import Booleans, Floats, Indices
from hil_controller.identification.options import PreprocessingOptions
from hil_controller.signals.time_series import GAP_PERIODS, TimeSeries

SLICES_PER_STEP = 4  # resolution at which a zero-order-hold signal is integrated
DECORRELATION_LEVELS = np.array([0.05, 0.2])  # 1 - autocorrelation, at the two lags that give a time scale
LAGS_PER_OCTAVE = 2  # resolution of the autocorrelation
MAX_PAIRS_PER_LAG = 20_000  # longer signals are decimated, which bounds the time

_THIRD_DIFFERENCE = (1.0, -3.0, 3.0, -1.0)
_B_SPLINE_POLYNOMIALS = np.array([[-1, 3, -3, 1], [3, -6, 3, 0], [-3, 0, 3, 0], [1, 4, 1, 0]]) / 6


def remove_outliers(series: TimeSeries, options: PreprocessingOptions) -> TimeSeries:
    """Replace each sample that is far from the running median with that median.

    A NaN is kept, as a discontinuity, only if the signal jumps across it. Otherwise it is a lost sample.
    """
    is_finite = np.isfinite(series.values)
    times, values = (c if is_finite.all() else c[is_finite] for c in (series.times, series.values))
    median = median_filter(values, options.median_filter_length, mode="nearest")
    increments, deviations = np.abs(np.diff(median)), np.abs(values - median)
    if not increments.any():
        return TimeSeries(times, median)
    threshold = options.outlier_increment_factor * np.quantile(increments[increments > 0], 0.9)
    threshold += options.outlier_noise_factor * np.quantile(deviations, 0.75)
    if (is_outlier := deviations > threshold).any():
        values = np.where(is_outlier, median, values)
    if is_finite.all():  # avoids copying a long log
        return TimeSeries(times, values)
    spans_nan = np.diff(np.flatnonzero(is_finite)) > 1
    breaks = 1 + np.flatnonzero(spans_nan & (np.abs(np.diff(values)) > threshold))
    midpoints = (times[breaks - 1] + times[breaks]) / 2
    return TimeSeries(np.insert(times, breaks, midpoints), np.insert(values, breaks, np.nan))


def estimate_time_scale(series: TimeSeries) -> float:
    """Return 1 / omega in seconds, for the sine whose autocorrelation decays as fast as that of `series`.

    For a sine, 1 - rho(lag) = (omega lag)^2 / 2 at small lags. The loss at the first lag is subtracted as white
    noise, so pure noise returns infinity. For a signal with discontinuities, such as a square wave, 1 - rho grows
    linearly; the ratio of the lags at two levels detects that, and lengthens the result by up to 8 times.
    """
    values = series.values[np.isfinite(series.values)]
    lags = np.unique(np.exp2(np.arange(0, np.log2(len(values) / 2), 1 / LAGS_PER_OCTAVE)).astype(int))
    stride = 1 + len(values) // MAX_PAIRS_PER_LAG
    variogram = np.array([np.mean((values[lag::stride] - values[:-lag:stride]) ** 2) for lag in lags])
    if variogram[0] >= values.var():
        return np.inf
    decorrelation = (np.maximum.accumulate(variogram) - variogram[0]) / (2 * values.var() - variogram[0])
    low, high = DECORRELATION_LEVELS
    short_lag, long_lag = np.interp(np.sqrt(DECORRELATION_LEVELS), np.sqrt(decorrelation), lags)
    roughness = np.clip(long_lag / short_lag / np.sqrt(high / low), 1.0, 2.0)
    return float(short_lag * series.period / np.sqrt(2 * low) * roughness**3)


def slice_series(series: TimeSeries, interval: tuple[float, float]) -> TimeSeries:
    """Return the samples in a half-open `interval`, in seconds."""
    rows = slice(*np.searchsorted(series.times, interval))
    return TimeSeries(series.times[rows], series.values[rows])


def compute_standard_deviation(series: TimeSeries) -> float:
    """Return the standard deviation of the finite values, or 0 if there are none."""
    values = series.values[np.isfinite(series.values)]
    return float(values.std()) if len(values) else 0.0


def find_resolution(values: Floats) -> float:
    """Return the spacing of the grid on which the values lie, or 0. Printed values may be rounded off the grid."""
    spacings = np.diff(np.unique(values))
    if len(spacings) == 0:
        return 0.0
    multiples = spacings / np.quantile(spacings, 0.25, method="lower")
    is_single = np.abs(multiples - 1) < 0.25
    step = spacings[is_single].mean()
    is_on_grid = np.abs(spacings / step - np.maximum(np.round(spacings / step), 1)) < 0.2
    return float(step) if is_on_grid.mean() > 0.9 and len(spacings) < 0.95 * len(values) else 0.0


class Plateaus:
    """The runs of equal values in a channel, caused by quantization, stiction or a stuck sensor."""

    def __init__(self, values: Floats, options: PreprocessingOptions) -> None:
        self.transitions = np.flatnonzero(np.diff(values))  # the samples after which the value changes
        self.first_indices = np.append(0, self.transitions + 1)
        self.last_indices = np.append(self.transitions, len(values) - 1)
        self.lengths = self.last_indices - self.first_indices + 1
        self._increments = np.diff(values)[self.transitions]
        self._standard_deviation = float(values.std()) + 1e-300
        self._options = options

    @property
    def chatter_fraction(self) -> float:
        """The fraction of transitions that reverse within two samples, as noise before a quantizer causes."""
        is_reversed = (self._increments[1:] * self._increments[:-1] < 0) & (self.lengths[1:-1] <= 2)
        return float(np.count_nonzero(is_reversed) / max(len(self.transitions), 1))

    @property
    def quantization_rms(self) -> float:
        """The RMS error q / sqrt(12) on the plateaus, where q is the smaller adjacent increment."""
        sizes = np.pad(np.abs(self._increments), 1, mode="edge") if len(self._increments) else np.zeros(2)
        variances = np.minimum(sizes[:-1], sizes[1:]) ** 2 / 12 * (self.lengths > 1)
        return float(np.sqrt(np.average(variances, weights=self.lengths)))

    @property
    def stiction_mask(self) -> Booleans:
        """The plateaus that are too long, relative to their neighbors, to be a smooth extremum."""
        options, padded = self._options, np.pad(self.lengths, 1, mode="reflect")
        min_length = options.min_stiction_samples * (1 + options.chatter_penalty * self.chatter_fraction)
        coarseness = self.quantization_rms / self._standard_deviation / options.coarse_quantization_ratio
        min_ratio = options.stiction_length_ratio * (1 + coarseness)
        neighbor_lengths = np.minimum(padded[:-2], padded[2:])
        return np.asarray(self.lengths > np.maximum(min_ratio * neighbor_lengths, min_length))

    @property
    def median_slip_length(self) -> float:
        """The time-weighted median number of samples between two intervals of stiction."""
        mask = self.stiction_mask
        slip_ends = np.append(self.first_indices[mask], self.last_indices[-1])
        lengths = np.sort(slip_ends - np.append(0, self.last_indices[mask]))
        return float(lengths[np.searchsorted(np.cumsum(lengths), lengths.sum() / 2)])


@dataclass(frozen=True)
class ChannelSpline:
    """One channel as a cubic B-spline with a knot at each step, to evaluate under any offset. Times are in steps."""

    start_time: float
    coefficients: Floats  # one for each knot
    valid_mask: Booleans  # the knots that have data
    stiction_mask: Booleans  # the knots at which the plant is held by friction
    noise_rms: float  # of the samples, in the channel's unit

    def evaluate(self, times: Floats) -> Floats:
        return _evaluate_spline(self._polynomials, times - self.start_time)

    @cached_property
    def _polynomials(self) -> Floats:
        return _convert_to_polynomials(self.coefficients)

    def find_nearest_knots(self, times: Floats) -> Indices:
        """Return knot indices. A time outside the data gives an end knot, which is never valid."""
        indices = np.rint(times - self.start_time).astype(np.intp) + 1
        return np.asarray(np.clip(indices, 0, len(self.coefficients) - 1))


def fit_channel_spline(
    times: Floats, values: Floats, options: PreprocessingOptions, *, zero_order_hold: bool
) -> ChannelSpline:
    """Fit a smoothing spline to samples at `times`, in steps. Inputs use `zero_order_hold`."""
    is_finite = np.isfinite(values)
    spans_nan = np.diff(np.flatnonzero(is_finite)) > 1
    start_time = float(times[is_finite][0])
    times, values = times[is_finite] - start_time, values[is_finite]
    spacing = np.diff(times)
    is_gap = spacing > GAP_PERIODS * np.median(spacing)
    plateaus = Plateaus(values, options)
    starts, ends = times[plateaus.first_indices], times[plateaus.last_indices]
    is_stuck = (
        plateaus.stiction_mask & (ends - starts > options.min_stiction_duration) & (not zero_order_hold)
    )
    if zero_order_hold:
        samples = _average_over_slices(times, values, is_gap)
    else:
        samples = _add_level_crossings(times, values, is_gap, plateaus, is_stuck, options)
    knot_count = int(times[-1]) + 4
    coefficients = _solve_smoothing_spline(*samples, knot_count, options.spline_smoothing)
    gaps = np.flatnonzero(spans_nan | (is_gap & (spacing > options.max_interpolated_gap)))
    invalid_mask = _mark_knots(
        np.append(times[gaps], [-1, times[-1]]), np.append(times[gaps + 1], [0, np.inf]), knot_count
    )
    # Both noise estimates are too high: the spline's residual at sharp corners, and the third difference at a
    # low sample rate. Use the smaller.
    squared_differences = np.sum(np.convolve(values, _THIRD_DIFFERENCE, "valid") ** 2)
    difference_rms = np.sqrt(squared_differences / np.dot(_THIRD_DIFFERENCE, _THIRD_DIFFERENCE) / len(values))
    residual_rms = np.std(values - _evaluate_spline(_convert_to_polynomials(coefficients), times))
    noise_rms = float(min(residual_rms, max(difference_rms, plateaus.quantization_rms)))
    stiction_mask = _mark_knots(starts[is_stuck], ends[is_stuck], knot_count)
    return ChannelSpline(start_time, coefficients, ~invalid_mask, stiction_mask, noise_rms)


def mark_creep(spline: ChannelSpline, speeds: Floats, options: PreprocessingOptions) -> ChannelSpline:
    """Extend `stiction_mask` to where `speeds`, one for each knot, stay near zero, if that is frequent."""
    rms_speed = np.linalg.norm(speeds[spline.valid_mask]) / np.sqrt(max(spline.valid_mask.sum(), 1))
    is_slow = spline.valid_mask & (np.abs(speeds) < options.creep_speed_fraction * rms_speed)
    is_creeping = binary_opening(is_slow, np.ones(int(options.min_stiction_duration)))
    if is_creeping.mean() > options.min_creep_time_fraction:
        return replace(spline, stiction_mask=spline.stiction_mask | is_creeping)
    return spline


def _average_over_slices(times: Floats, values: Floats, is_gap: Booleans) -> tuple[Floats, Floats, Floats]:
    """Return times, values and weights of the exact means of a zero-order-hold signal over short slices."""
    spacing = np.diff(times)
    edges = np.arange(0.0, times[-1], 1 / SLICES_PER_STEP)

    def integrate_slices(signal: Floats) -> Floats:
        integral: Floats = np.interp(edges, times, np.append(0.0, np.cumsum(signal * spacing * ~is_gap)))
        return np.diff(integral)

    mean = values.mean()
    coverage = integrate_slices(np.ones(len(spacing)))
    slice_means = mean + integrate_slices(values[:-1] - mean) / np.maximum(coverage, 1e-9)
    return edges[1:] - 0.5 / SLICES_PER_STEP, slice_means, coverage


def _add_level_crossings(
    times: Floats,
    values: Floats,
    is_gap: Booleans,
    plateaus: Plateaus,
    is_stuck: Booleans,
    options: PreprocessingOptions,
) -> tuple[Floats, Floats, Floats]:
    """Return times, values and weights of the samples, followed by those of the level crossings.

    A quantized signal is exact at a crossing, and uninformative along a plateau unless the plant is at rest.
    Under chatter the noise acts as dither, so the samples regain their weight.
    """
    transitions, lengths = plateaus.transitions, plateaus.lengths
    min_weights = np.maximum(plateaus.chatter_fraction**2, is_stuck)
    weights = np.repeat(np.maximum(lengths**-options.plateau_weight_exponent, min_weights), lengths)
    crossings = transitions[((lengths[:-1] > 1) | (lengths[1:] > 1)) & ~is_gap[transitions]]
    return (
        np.append(times, (times[crossings] + times[crossings + 1]) / 2),
        np.append(values, (values[crossings] + values[crossings + 1]) / 2),
        np.append(weights, np.ones(len(crossings))),
    )


def _mark_knots(starts: Floats, ends: Floats, knot_count: int) -> Booleans:
    """Return the mask of the knots that are adjacent to any of the intervals."""
    edges = np.zeros(knot_count + 1)
    np.add.at(edges, np.floor(starts + 1).astype(np.intp), 1)
    np.add.at(edges, np.minimum(np.ceil(ends + 2), knot_count).astype(np.intp), -1)
    return np.cumsum(edges[:-1]) > 0


def _solve_smoothing_spline(
    times: Floats, values: Floats, weights: Floats, knot_count: int, smoothing: float
) -> Floats:
    """Return the coefficients c of the spline s that minimizes

        sum_k weights_k (values_k - s(times_k))^2 + smoothing * density * |third difference of c|^2,

    where density is the total weight per knot. The normal equations are banded.
    """
    first_knots = times.astype(np.intp)
    t, s = times - first_knots, first_knots + 1 - times
    basis = [s * s * s / 6, t * t * (t / 2 - 1) + 2 / 3, s * s * (s / 2 - 1) + 2 / 3, t * t * t / 6]
    density, mean = weights.sum() / knot_count, values.mean()
    bands, moments = np.zeros((4, knot_count)), np.zeros(knot_count)
    bands[0] = 1e-10 * density  # a ridge that bounds the spline over a long gap
    for i in range(4):
        knots, weighted = first_knots + i, weights * basis[i]
        moments += np.bincount(knots, weighted * (values - mean), knot_count)
        for j in range(i, 4):
            bands[j - i] += np.bincount(knots, weighted * basis[j], knot_count)
            penalty = smoothing * density * _THIRD_DIFFERENCE[i] * _THIRD_DIFFERENCE[j]
            bands[j - i, i : knot_count - 3 + i] += penalty
    return np.asarray(mean + solveh_banded(bands, moments, lower=True))


def _convert_to_polynomials(coefficients: Floats) -> Floats:
    """Return each cubic, shape (power, interval), the highest power first. Interval 2 starts at time 0."""
    padded = np.concatenate([coefficients[:1].repeat(2), coefficients, coefficients[-1:].repeat(3)])
    return np.asarray(_B_SPLINE_POLYNOMIALS @ np.lib.stride_tricks.sliding_window_view(padded, 4).T)


def _evaluate_spline(polynomials: Floats, times: Floats) -> Floats:
    """Evaluate by Horner's rule. The spline is constant beyond its end knots."""
    fractions = np.clip(times + 2, 0, polynomials.shape[1] - 1)
    intervals = fractions.astype(np.intp)
    fractions -= intervals
    values: Floats = polynomials[0].take(intervals, mode="clip")
    for row in polynomials[1:]:
        values *= fractions
        values += row.take(intervals, mode="clip")
    return values
