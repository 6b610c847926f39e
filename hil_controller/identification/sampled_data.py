"""Recordings as contiguous segments on a uniform grid, with a time shift for each channel.

Time is in ticks of the grid and signals are standardized, so nothing downstream depends on units. A channel's
aligned time is its timestamp plus its shift: an input delay is a positive shift, an output delay a negative one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.fft import prev_fast_len, rfft
from scipy.linalg import solve_triangular
from scipy.ndimage import median_filter, uniform_filter1d
lazy from scipy.interpolate import CubicSpline
lazy from scipy.signal import butter, sosfiltfilt, welch

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import Complexes
from hil_controller.control.problem import MORE_EXCITATION_HINT, LearningProblem, PolicyRejectedError
from hil_controller.identification.preprocessing import find_resolution
from hil_controller.signals.time_series import GAP_PERIODS, Recording, TimeSeries

MIN_SEGMENT_LENGTH = 24  # samples; a shorter segment is used up by its own initial conditions
MAX_SEGMENT_LENGTH = 1 << 14  # samples; keeps the Jacobian of one segment in the cache
TIME_TOLERANCE = 1e-6  # ticks; absorbs rounding of timestamps
MAX_DRIFT = 0.005  # sample periods that differ by less are one nominal rate on two clocks
DITHER_FRACTION = 1e-3  # of the RMS sample-to-sample change; gives noise-free data a finite likelihood
SPIKE_WINDOW = 5  # samples; the median removes up to two consecutive outliers
# Times the 99th percentile of the distance to the median; Gaussian noise never reaches it.
SPIKE_THRESHOLD = 6.0
NOISE_LAG_COUNT = 4  # noise model terms that are plain lags
NOISE_POLE_RATIO = 2.7  # between the time constants of the other terms; about two poles for each decade
SAMPLES_PER_NOISE_TERM = 10
# Lowest bins, which a search always uses; above them, it uses this many for each factor of e.
DENSE_BIN_COUNT = 150
MIN_BIN_PROBABILITY = 1 / 6  # a useless parameter then lowers the loss by 6 at most, well under its penalty
LINE_POWER_RATIO = 6.0  # to the neighboring bins; noise exceeds it in 1 bin of 400


@dataclass(frozen=True)
class SampledChannel:
    """One channel of one recording: standardized values at times in ticks."""

    times: Floats
    values: Floats
    gaps: Floats  # rows of start and end times between which the channel has no data
    clock: int  # channels of one recording with the same number share their timestamps
    resolution: float = 0.0  # an output's quantization step; 0 if it has none

    @cached_property
    def spacing(self) -> float:
        """The mean interval between samples, in ticks, without the gaps."""
        return compute_mean_period(self.times)

    @cached_property
    def is_on_ticks(self) -> bool:
        """Whether there is exactly one sample for each tick."""
        return bool(np.ptp(self.times - np.arange(len(self.times))) < TIME_TOLERANCE)

    @cached_property
    def bandwidth(self) -> float:
        """The frequency in rad/tick above which the signal is under its noise floor."""
        length = min(max(len(self.values) // 4, MIN_SEGMENT_LENGTH), 1024, len(self.values))
        angles, density = welch(self.values, 2 * np.pi, "blackmanharris", length, detrend="linear")
        density = median_filter(density, 5, mode="nearest")
        above_floor = np.flatnonzero(
            density > (4 + 12 * length / len(self.values)) * np.median(density[len(density) * 2 // 3 :])
        )
        return float(angles[max(above_floor.max(initial=0), 4)] / self.spacing)

    @cached_property
    def smoothed(self) -> CubicSpline:
        """The signal without the noise above its bandwidth."""
        cutoff = 1.5 * self.bandwidth * self.spacing / np.pi
        if cutoff > 0.8:
            return CubicSpline(self.times, self.values)
        times = np.arange(self.times[0], self.times[-1] + self.spacing / 2, self.spacing)
        if len(times) > 2 * len(self.times) or np.abs(np.diff(self.times) / self.spacing - 1).max() < 0.01:
            times = self.times
        values = np.interp(times, self.times, self.values)
        padding = min(len(values) - 1, round(10 / cutoff))
        return CubicSpline(times, sosfiltfilt(butter(4, cutoff, output="sos"), values, padlen=padding))


@dataclass(frozen=True)
class Record:
    """One recording. `channels` holds the outputs, then the inputs."""

    index: int  # in the caller's list
    channels: tuple[SampledChannel, ...]
    is_synchronized: bool
    tick_times: tuple[
        Floats, Floats
    ]  # ticks, and the reference output's timestamps in seconds at those ticks
    start: float
    end: float

    def compute_position(self, ticks: Floats) -> Floats:
        """Map the recording's span to [-1, 1]. A drift parameter is the shift at position 1."""
        return (2 * ticks - self.start - self.end) / (self.end - self.start)


@dataclass(frozen=True)
class Dataset:
    """All recordings, and the map from the vector of shift parameters to each channel's offset and drift.

    The first parameters, one for each channel, are common to all recordings. The rest are clock offsets of later
    recordings and clock drifts.
    """

    names: tuple[str, ...]
    output_count: int
    control_count: int
    reference: int  # the output whose samples define the grid; its shift is 0
    period: float  # seconds per tick
    means: Floats
    scales: Floats
    records: tuple[Record, ...]
    offset_maps: Floats  # indexed by record, channel and parameter
    drift_maps: Floats

    @property
    def input_count(self) -> int:
        return len(self.names) - self.output_count

    @property
    def shift_count(self) -> int:
        return int(self.offset_maps.shape[2])


@dataclass(eq=False)
class Segment:
    """Consecutive ticks of one recording at which every channel has data."""

    dataset: Dataset
    record_index: int
    ticks: Floats
    anchors: list[NDArray[np.intp]]  # for each output, the sample that stands for each tick
    noise_poles: Floats
    bins: NDArray[np.intp]  # of the DFT; bin 0 is left out everywhere, which makes all constant offsets free
    bin_weights: Floats  # the square root of the number of bins for which each one stands
    _cache: dict[int, tuple[tuple[float, ...], Complexes]] = field(default_factory=dict)

    @property
    def record(self) -> Record:
        return self.dataset.records[self.record_index]

    @property
    def key(self) -> tuple[int, float]:
        """Identifies the ticks, whichever bins are used."""
        return self.record_index, float(self.ticks[0])

    @cached_property
    def z(self) -> Complexes:
        """exp(j w) at the bins."""
        return np.exp(2j * np.pi * self.bins / len(self.ticks))

    @cached_property
    def impulse(self) -> Complexes:
        """The spectrum by which an initial state drives a system."""
        return self.z * self.bin_weights

    @cached_property
    def complete(self) -> Segment:
        """The same ticks with all bins."""
        count = len(self.ticks) // 2
        if len(self.bins) == count:
            return self
        return replace(self, bins=np.arange(1, count + 1), bin_weights=np.ones(count), _cache={})

    def subsample_bins(self, shifts: Floats) -> Segment:
        """Return the segment with a weighted sample of the higher bins, for a faster search.

        Sums over bins keep their expected values. Spectral lines of the inputs are always kept.
        """
        count = self.dataset.output_count
        probabilities = np.clip(DENSE_BIN_COUNT / self.bins, MIN_BIN_PROBABILITY, 1.0)
        for index in range(count, len(self.dataset.names)):
            powers = np.abs(self.compute_spectrum(index, shifts)[0]) ** 2
            probabilities[powers > LINE_POWER_RATIO * uniform_filter1d(powers, 65)] = 1.0
        is_kept = np.diff(np.floor(np.cumsum(probabilities) + 0.5), prepend=0.0) > 0
        weights = 1 / probabilities[is_kept]
        return replace(
            self,
            bins=self.bins[is_kept],
            bin_weights=np.sqrt(weights * len(self.bins) / weights.sum()),
            _cache={},
        )

    @cached_property
    def noise_basis(self) -> Complexes:
        """The strictly causal orthonormal (Takenaka-Malmquist) filters with `noise_poles`, a row for each."""
        basis, allpass = np.empty((len(self.noise_poles), len(self.z)), complex), np.ones_like(self.z)
        for row, pole in zip(basis, self.noise_poles):
            row[:] = allpass * np.sqrt(1 - pole**2) / (self.z - pole)
            allpass = allpass * (1 - pole * self.z) / (self.z - pole)
        return basis

    @cached_property
    def noise_transients(self) -> Floats:
        """Orthonormal rows that span the free responses of the first 1, 2, ... noise filters."""
        responses = (self.noise_basis * self.impulse).view(float)
        gram = responses @ responses.T
        factor = np.linalg.cholesky(gram + 1e-12 * np.diag(np.diag(gram)))
        return np.asarray(solve_triangular(factor, responses, lower=True, check_finite=False), order="C")

    def transform(self, signals: Floats) -> Complexes:
        """Return the DFT along the last axis, scaled so that white noise keeps its variance in each real part."""
        return np.asarray(
            rfft(signals).take(self.bins, axis=-1) * (self.bin_weights * np.sqrt(2 / len(self.ticks)))
        )

    def compute_channel_times(self, index: int, shifts: Floats, ticks: Floats) -> Floats:
        """Return the timestamps of channel `index` that are aligned with `ticks`."""
        offset = self.dataset.offset_maps[self.record_index, index] @ shifts
        drift = self.dataset.drift_maps[self.record_index, index] @ shifts
        return np.asarray(ticks - offset - (drift * self.record.compute_position(ticks) if drift else 0.0))

    def sample_output(self, index: int, shifts: Floats) -> Floats:
        """Return the output at the ticks.

        Interpolation would average the noise, and so favor shifts of half a sample. Instead each tick takes one
        sample, plus the change of the smoothed signal from that sample's time to the tick.
        """
        channel, anchors = self.record.channels[index], self.anchors[index]
        times = np.clip(self.compute_channel_times(index, shifts, self.ticks), *channel.times[[0, -1]])
        if np.abs(times - channel.times[anchors]).max() < 100 * TIME_TOLERANCE:
            return channel.values[anchors]
        return np.asarray(
            channel.values[anchors] + channel.smoothed(times) - channel.smoothed(channel.times[anchors])
        )

    def sample_input(self, index: int, shifts: Floats, values: Floats | None = None) -> Floats:
        """Return the mean and the slope of the held input's linear fit in each interval [k, k + 1].

        Rows 2 and 3 are their derivatives by the shift. `values` replaces the channel's values.
        """
        channel = self.record.channels[index]
        edges = self.compute_channel_times(index, shifts, np.append(self.ticks, self.ticks[-1] + 1))
        first, last = np.searchsorted(channel.times, edges[[0, -1]])
        window = slice(max(first - 2, 0), last + 1)
        times, levels = channel.times[window], (channel.values if values is None else values)[window]
        intervals = np.diff(times)
        integral = np.concatenate([[0.0], np.cumsum(levels[:-1] * intervals)])
        double_integral = np.concatenate([[0.0], np.cumsum((integral[:-1] + integral[1:]) / 2 * intervals)])
        preceding = np.maximum(np.searchsorted(times, edges - TIME_TOLERANCE) - 1, 0)
        elapsed, level, base = edges - times[preceding], levels[preceding], integral[preceding]
        once = base + level * elapsed
        twice = double_integral[preceding] + (base + once) / 2 * elapsed
        width = (edges[-1] - edges[0]) / len(self.ticks)
        mean = np.diff(once) / width
        slope = 12 * ((once[1:] + once[:-1]) / 2 - np.diff(twice) / width) / width
        return np.array([mean, slope, -np.diff(level), 12 * mean - 6 * (level[1:] + level[:-1])])

    def compute_spectrum(self, index: int, shifts: Floats, curve: CurveExpansion | None = None) -> Complexes:
        """Return the DFT of `sample_output`, or of the rows of `sample_input`. The last result is cached."""
        offset, drift = (
            rows[self.record_index, index] @ shifts
            for rows in (self.dataset.offset_maps, self.dataset.drift_maps)
        )
        channel, fraction = self.record.channels[index], None
        if index >= self.dataset.output_count and channel.is_on_ticks and not drift:
            # The moments mix two neighboring samples, so only the whole ticks of the shift need a transform.
            offset, fraction = divmod(offset + channel.times[0] + TIME_TOLERANCE, 1.0)
        key = (offset, drift, *(curve.coefficients if curve else ()))
        if index not in self._cache or self._cache[index][0] != key:
            values = curve.compute_effect(channel.values) if curve else channel.values
            if index < self.dataset.output_count:
                samples = self.sample_output(index, shifts)
            elif fraction is None:
                samples = self.sample_input(index, shifts, values)
            else:
                samples = values.take((self.ticks - offset - np.array([[0], [1]])).astype(int), mode="clip")
            self._cache[index] = key, self.transform(samples)
        if fraction is None:
            return self._cache[index][1]
        f = fraction - TIME_TOLERANCE
        weights = np.array(
            [[1 - f, f], [6 * f * (1 - f), -6 * f * (1 - f)], [-1, 1], [6 - 12 * f, 12 * f - 6]]
        )
        return np.asarray((weights @ self._cache[index][1].view(float)).view(complex))


@dataclass(frozen=True)
class CurveExpansion:
    """effect(u) = u + coefficients . basis(u), for a standardized input u. The basis is tabulated at `commands`."""

    commands: Floats
    basis: Floats
    coefficients: Floats
    is_smooth: bool

    def compute_effect(self, values: Floats) -> Floats:
        return np.asarray(values + np.interp(values, self.commands, self.coefficients @ self.basis))


def compute_mean_period(times: Floats) -> float:
    """Return the mean interval between samples. Dropped samples and gaps do not count."""
    intervals = np.diff(times)
    median = np.quantile(intervals, 0.5, method="higher")
    return float(intervals[intervals < 1.75 * median].mean())


def build_dataset(problem: LearningProblem, recordings: Sequence[Recording]) -> Dataset:
    """Standardize the recordings. Raise `PolicyRejectedError` if a channel is missing or constant."""
    outputs = [state.name for state in problem.states if not state.derived]
    names = (*outputs, *(channel.name for channel in (*problem.controls, *problem.disturbances)))
    output_count, control_count = len(outputs), len(problem.controls)
    usable = _select_recordings(names, output_count, recordings)
    means, scales = np.zeros(len(names)), np.ones(len(names))
    for index, name in enumerate(names):
        columns = [recording.series[name].values for recording in usable.values()]
        columns = [column[np.isfinite(column)] for column in columns]
        if any(np.ptp(column) > 0 for column in columns):
            means[index], scales[index] = np.concatenate(columns).mean(), np.concatenate(columns).std()
        elif index < output_count + control_count:
            raise _build_constant_channel_error(names, output_count, control_count, list(usable.values()))
        else:
            means[index] = columns[0][0]
    order = sorted(usable, key=lambda index: -len(usable[index].series[names[0]].times))
    periods = np.array([compute_mean_period(usable[order[0]].series[name].times) for name in outputs])
    reference = int(np.argmax(periods < (1 + MAX_DRIFT) * periods.min()))
    period = float(periods[reference])
    rng, records = np.random.default_rng(0), []
    for record_index in order:
        series = [usable[record_index].series[name] for name in names]
        ticks, seconds = _choose_time_base(series[reference], period)
        channels = []
        for index, (each, clock) in enumerate(zip(series, _group_clocks(series))):
            times = (
                np.interp(each.times, seconds, ticks)
                + (each.times - np.clip(each.times, *seconds[[0, -1]])) / period
            )
            values = (each.values - means[index]) / scales[index]
            if index < output_count:
                channels.append(_build_output(times, values, clock, rng))
            else:
                channels.append(
                    _build_input(times, values, clock, is_held=index < output_count + control_count)
                )
        is_synchronized = usable[record_index].is_synchronized
        records.append(
            Record(record_index, tuple(channels), is_synchronized, (ticks, seconds), 0.0, ticks[-1])
        )
    if (
        abs(period * problem.rate - 1) < MAX_DRIFT
    ):  # the samples are ticks of the loop, timed by an imperfect clock
        period = 1 / problem.rate
    offset_maps, drift_maps = _build_shift_maps(records, reference)
    return Dataset(
        names,
        output_count,
        control_count,
        reference,
        period,
        means,
        scales,
        tuple(records),
        offset_maps,
        drift_maps,
    )


def _select_recordings(
    names: Sequence[str], output_count: int, recordings: Sequence[Recording]
) -> dict[int, Recording]:
    """Return, by index, the recordings in which every channel has enough samples."""
    required = np.where(np.arange(len(names)) < output_count, MIN_SEGMENT_LENGTH, 1)
    counts = np.zeros((max(len(recordings), 1), len(names)), int)
    for row, recording in zip(counts, recordings):
        row[:] = [
            np.isfinite(recording.series[name].values).sum() if name in recording.series else 0
            for name in names
        ]
    is_usable = (counts >= required).all(axis=1)
    if not is_usable.any():
        best = counts[np.argmax(counts.sum(axis=1))]
        index = int(np.argmax(best < required))
        raise PolicyRejectedError(
            f"{names[index]} has {best[index]} valid samples, and identification needs at least {required[index]}; "
            "record for longer",
            needs_more_data=True,
        )
    return {int(index): recordings[index] for index in np.flatnonzero(is_usable)}


def _build_constant_channel_error(
    names: Sequence[str], output_count: int, control_count: int, recordings: Sequence[Recording]
) -> PolicyRejectedError:
    """Name a constant control if there is one, since that also explains a constant output."""

    def is_constant(name: str) -> bool:
        columns = (recording.series[name].values for recording in recordings)
        return all(np.nanmin(column) == np.nanmax(column) for column in columns)

    for name in filter(is_constant, names[output_count : output_count + control_count]):
        return PolicyRejectedError(
            f"control {name} is constant, so its effect cannot be identified; record a step or another excitation "
            "of it, with some samples before the first change",
            needs_more_data=True,
        )
    name = next(filter(is_constant, names))
    return PolicyRejectedError(
        f"sensor {name} is constant while the controls change: it is stuck or disconnected, or the excitation is "
        f"below its resolution; check it, or {MORE_EXCITATION_HINT}",
        needs_more_data=True,
    )


def _choose_time_base(series: TimeSeries, period: float) -> tuple[Floats, Floats]:
    """Return ticks and the timestamps at them.

    Jitter is either in the sampling or only in the timestamps. The samples count as evenly spaced unless the signal
    is smoother against its timestamps.
    """
    times, values = series.times, series.values
    proportional = (times[[0, -1]] - times[0]) / period, times[[0, -1]]
    own_period = compute_mean_period(times)
    if abs(own_period / period - 1) > MAX_DRIFT:
        return proportional
    steps = np.round(np.diff(times) / own_period)
    if abs((times[-1] - times[0]) / own_period - (len(times) - 1)) < 1 or steps.min() < 1:
        steps = np.where(steps > GAP_PERIODS, steps, 1.0)
    ticks = np.concatenate([[0.0], np.cumsum(steps)])

    def compute_roughness(abscissae: Floats) -> float:
        weight = (abscissae[1:-1] - abscissae[:-2]) / (abscissae[2:] - abscissae[:-2])
        errors = values[1:-1] - (1 - weight) * values[:-2] - weight * values[2:]
        return float(np.nansum(errors**2 / (1 + weight**2 + (1 - weight) ** 2)))

    # 5% is beyond the scatter of the two sums when the jitter has no effect on either.
    return proportional if compute_roughness(times) < 0.95 * compute_roughness(ticks) else (ticks, times)


def _group_clocks(series: Sequence[TimeSeries]) -> list[int]:
    """Give one number to channels whose timestamps are all among those of one channel."""
    clocks = list(range(len(series)))
    by_length = sorted(clocks, key=lambda index: -len(series[index].times))
    for rank, index in enumerate(by_length):
        for other in by_length[:rank]:
            times, other_times = series[index].times, series[other].times
            if (
                other_times[np.minimum(np.searchsorted(other_times, times), len(other_times) - 1)] == times
            ).all():
                clocks[index] = clocks[other]
                break
    return clocks


def _build_output(times: Floats, values: Floats, clock: int, rng: np.random.Generator) -> SampledChannel:
    """Drop NaN samples, replace isolated outliers by the local median, and find the gaps."""
    valid_indices = np.flatnonzero(np.isfinite(values))
    times, values = times[valid_indices], values[valid_indices]
    median = median_filter(values, SPIKE_WINDOW, mode="mirror")
    distances, steps = np.abs(values - median), np.abs(np.diff(median))
    typical_step = np.quantile(steps[steps > 0], 0.9) if steps.any() else np.inf
    threshold = SPIKE_THRESHOLD * max(np.quantile(distances, 0.99), typical_step / 2)
    values = np.where(distances > threshold, median, values)
    # A NaN marks a restart of the rig if the signal jumps there, and a lost sample otherwise.
    is_gap = (np.diff(valid_indices) > 1) & (np.abs(np.diff(values)) > threshold)
    is_gap |= np.diff(times) > GAP_PERIODS * compute_mean_period(times)
    changes, resolution = np.diff(values)[~is_gap], find_resolution(values)
    dither = max(DITHER_FRACTION * float(np.sqrt(np.mean(changes**2))), 1e-9) * rng.standard_normal(
        len(values)
    )
    return SampledChannel(
        times, values + dither, np.column_stack([times[:-1], times[1:]])[is_gap], clock, resolution
    )


def _build_input(times: Floats, values: Floats, clock: int, *, is_held: bool) -> SampledChannel:
    """An input holds until its next sample. A long silence is a gap only if the input is logged periodically."""
    is_valid = np.isfinite(values)
    times, values = times[is_valid], values[is_valid]
    gaps, intervals = np.zeros((0, 2)), np.diff(times)
    if len(times) >= MIN_SEGMENT_LENGTH:
        spacing = compute_mean_period(times)
        is_gap = intervals > GAP_PERIODS * spacing
        is_logged_on_change = np.diff(values).all() and intervals[is_gap].sum() > intervals[~is_gap].sum()
        if np.mean(np.abs(intervals / spacing - 1) < 0.5) > 0.9 and not is_logged_on_change:
            edges = np.array(
                [[-np.inf, times[0] - GAP_PERIODS * spacing], [times[-1] + GAP_PERIODS * spacing, np.inf]]
            )
            gaps = np.vstack([np.column_stack([times[:-1], times[1:]])[is_gap], edges])
        if not is_held:  # a sensed disturbance is continuous, so each sample stands for the time around it
            times = times - spacing / 2
    return SampledChannel(times, values, gaps, clock)


def _build_shift_maps(records: Sequence[Record], reference: int) -> tuple[Floats, Floats]:
    channel_count = len(records[0].channels)
    shape = len(records), channel_count
    offsets = [np.broadcast_to(row, shape) for row in np.eye(channel_count)]
    drifts = [np.zeros(shape)] * channel_count
    # The common parameters hold the latencies of synchronized recordings, or else the first recording's offsets.
    has_common_clock = [
        record.is_synchronized or len({channel.clock for channel in record.channels}) == 1
        for record in records
    ]
    for index, record in enumerate(records):
        clocks = np.array([channel.clock for channel in record.channels])
        for clock in () if has_common_clock[index] else sorted(set(clocks) - {clocks[reference]}):
            members = np.zeros(shape)
            members[index] = clocks == clock
            offsets.append(np.zeros(shape))
            drifts.append(members)
            if index > 0 or any(has_common_clock):
                offsets.append(members)
                drifts.append(np.zeros(shape))
    return np.stack(offsets, axis=2), np.stack(drifts, axis=2)


def build_segments(dataset: Dataset, shifts: Floats, margin: float = 0.0) -> list[Segment]:
    """Split the recordings at their gaps, for shifts within `margin` ticks of `shifts`."""
    spans = [
        (record_index, start, stop)
        for record_index in range(len(dataset.records))
        for start, stop in _find_valid_spans(dataset, record_index, shifts, margin)
    ]
    if not spans:
        raise PolicyRejectedError(
            f"the channels have no {MIN_SEGMENT_LENGTH} consecutive samples in common; check that their timestamps "
            "overlap, and record for longer without gaps",
            needs_more_data=True,
        )
    max_length = min(max(stop - start for _, start, stop in spans), MAX_SEGMENT_LENGTH)
    slow_count = max(int(np.log(max_length / SAMPLES_PER_NOISE_TERM) / np.log(NOISE_POLE_RATIO)), 0)
    slow_poles = np.exp(-(NOISE_POLE_RATIO ** -np.arange(1.0, slow_count + 1)))
    noise_poles = np.concatenate([np.zeros(2), slow_poles[:1], np.zeros(NOISE_LAG_COUNT - 2), slow_poles[1:]])
    noise_poles = noise_poles[: max(max_length // (SAMPLES_PER_NOISE_TERM * (dataset.output_count + 1)), 1)]
    segments = []
    for record_index, start, stop in spans:
        part_count = -(-(stop - start) // MAX_SEGMENT_LENGTH)
        length = (stop - start) // part_count
        if length > 1000:  # shorter transforms are fast at any length, and their samples are precious
            length = prev_fast_len(length)
        for first in range(start, start + part_count * length, length):
            ticks, bins = np.arange(first, first + length, dtype=float), np.arange(1, length // 2 + 1)
            segment = Segment(dataset, record_index, ticks, [], noise_poles, bins, np.ones(len(bins)))
            for index, channel in enumerate(segment.record.channels[: dataset.output_count]):
                times = segment.compute_channel_times(index, shifts, segment.ticks)
                segment.anchors.append(np.searchsorted((channel.times[1:] + channel.times[:-1]) / 2, times))
            segments.append(segment)
    return segments


def _find_valid_spans(
    dataset: Dataset, record_index: int, shifts: Floats, margin: float
) -> list[tuple[int, int]]:
    record = dataset.records[record_index]
    tick_count = int(record.end + TIME_TOLERANCE) + 1
    offsets, drifts = dataset.offset_maps[record_index] @ shifts, dataset.drift_maps[record_index] @ shifts
    excluded = [np.array([[-np.inf, 0.0], [tick_count - 1, np.inf]])]
    for index, channel in enumerate(record.channels):
        gaps, first, last = channel.gaps, channel.times[0], channel.times[-1]
        padding = 0.0 if index == dataset.reference else margin
        if index < dataset.output_count:
            gaps = np.vstack([gaps, [[-np.inf, first], [last, np.inf]]])
        else:
            # An input that is constant at an end of its data is assumed to continue so for as long again.
            changes = channel.times[1:][np.diff(channel.values) != 0]
            if len(changes) and len(gaps):
                ends = [[-np.inf, 2 * first - changes[0] + 1], [2 * last - changes[-1], np.inf]]
                gaps = np.vstack([gaps[:-2], ends])
        aligned = gaps + offsets[index] + drifts[index] * record.compute_position(np.clip(gaps, first, last))
        excluded.append(aligned + np.array([-padding, padding]))
    intervals = np.vstack(excluded)
    intervals = intervals[np.argsort(intervals[:, 0])]
    starts = np.ceil(np.maximum.accumulate(intervals[:-1, 1]) - TIME_TOLERANCE)
    stops = np.floor(intervals[1:, 0] + TIME_TOLERANCE) + 1
    return [
        (int(start), int(stop)) for start, stop in zip(starts, stops) if stop >= start + MIN_SEGMENT_LENGTH
    ]
