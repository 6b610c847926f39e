"""Coarse estimates of the channels' time shifts, from which the prediction error method starts."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.signal import correlate, lfilter

from hil_controller.common.arrays import Floats
from hil_controller.identification.linear_algebra import eliminate_leading, solve_normal_equations
from hil_controller.identification.prediction_error import Mask
from hil_controller.identification.sampled_data import MAX_DRIFT, Dataset, Segment

DENSE_SCAN_RANGE = 32  # ticks; every shift up to this is tried, and beyond it a geometric series
SCAN_RATIO = 1.08
# Of the scan's ARX model; enough for lags and a resonance, too few to imitate a long delay.
SCAN_POLE_COUNT = 5
SCAN_ROW_COUNT = 1500  # the scan's regressions use about this many evenly spaced samples
SCAN_TOLERANCE = 6.0  # loss; the 95% interval of two parameters
WHITENING_ORDER = 64  # of the autoregression that precedes the cross-correlation; removes some 30 sines
MIN_PEAK_CORRELATION = 0.1  # weaker feedback of noise can change the loss by at most 1%
PEAK_STANDARD_ERRORS = 5.0  # not reached by chance among some thousand lags


@dataclass(frozen=True)
class CorrelationPeak:
    """The innovations of an output at tick k correlate with those of an input at tick k - lag."""

    output: int
    input: int  # channel index
    lag: float
    correlation: float


def compute_nominal_drifts(dataset: Dataset) -> Floats:
    """Return the shift parameters at which channels of one nominal rate are sampled at the same instants."""
    shifts = np.zeros(dataset.shift_count)
    for record_index, parameter in np.argwhere(dataset.drift_maps.any(axis=1)):
        record = dataset.records[record_index]
        members = np.flatnonzero(dataset.drift_maps[record_index, :, parameter])
        channel = max((record.channels[index] for index in members), key=lambda each: len(each.times))
        if len(channel.times) > 1 and abs(channel.spacing - 1) < MAX_DRIFT:
            shifts[parameter] = (1 - channel.spacing) * (record.end - record.start) / 2
    return shifts


def sample_channels(segment: Segment, shifts: Floats) -> tuple[Floats, Floats]:
    """Return the sample of each channel that is nearest to each tick, and each channel's mean distance in ticks."""
    rows, distances = [], []
    for index, channel in enumerate(segment.record.channels):
        times = segment.compute_channel_times(index, shifts, segment.ticks)
        is_regular = len(channel.times) > 1 and abs(channel.spacing - 1) < MAX_DRIFT
        preceding = channel.times[np.maximum(np.searchsorted(channel.times, times) - 1, 0)]
        phase = np.angle(np.exp(2j * np.pi * (preceding - times)).mean()) / (2 * np.pi) if is_regular else 0.0
        if index < segment.dataset.output_count:
            rows.append(np.interp(times + phase, channel.times, channel.values))
        else:
            rows.append(
                channel.values[np.maximum(np.searchsorted(channel.times, times + phase + 0.5) - 1, 0)]
            )
        distances.append(phase)
    return np.array(rows), np.array(distances)


def find_correlation_peaks(segment: Segment, shifts: Floats) -> list[CorrelationPeak]:
    """Return the significant peak of each output and control, the strongest first.

    A controller passes sensor noise to its output at once, which leaves a sharp peak at the lag of the clock
    offset. A fast plant with little noise leaves one too, just after its delay.
    """
    signals, phases = sample_channels(segment, shifts)
    dataset, order = segment.dataset, min(WHITENING_ORDER, signals.shape[1] // 8)
    innovations = []
    for signal in signals[: dataset.output_count + dataset.control_count]:
        windows = np.lib.stride_tricks.sliding_window_view(signal - signal.mean(), order + 1).copy()
        gram = windows.T @ windows
        residual = windows @ np.append(-solve_normal_equations(gram[:-1, :-1], gram[:-1, -1]), 1.0)
        # Clipping keeps a few setpoint steps from dominating.
        residual = np.clip(residual, *np.quantile(residual, [0.01, 0.99]))
        residual -= residual.mean()
        innovations.append(residual / max(np.linalg.norm(residual), 1e-300))
    length, peaks = len(innovations[0]), []
    for output in range(dataset.output_count):
        for channel in range(dataset.output_count, len(innovations)):
            lags = np.arange(-(length // 4), length // 4 + 1)
            correlations = correlate(innovations[output], innovations[channel], method="fft")[
                length - 1 + lags
            ]
            best = int(np.argmax(np.abs(correlations)))
            scatter = max(1 / np.sqrt(length), correlations.std())
            if abs(correlations[best]) > max(MIN_PEAK_CORRELATION, PEAK_STANDARD_ERRORS * scatter):
                lag = round(lags[best] + phases[output] - phases[channel], 6)
                peaks.append(CorrelationPeak(output, channel, float(lag), float(correlations[best])))
    return sorted(peaks, key=lambda peak: -abs(peak.correlation))


def connect_channels(
    channel_count: int, reference: int, paths: list[tuple[int, int, float]]
) -> tuple[Floats, Mask]:
    """Return shifts with shift[input] - shift[output] = lag on a spanning forest of (output, input, lag) `paths`.

    Earlier paths take precedence. The mask marks the channels that are on a path.
    """
    shifts, trees, is_connected = (
        np.zeros(channel_count),
        np.arange(channel_count),
        np.zeros(channel_count, bool),
    )
    for output, channel, lag in paths:
        if trees[output] != trees[channel]:
            members = trees == trees[channel]
            shifts[members] += lag - (shifts[channel] - shifts[output])
            trees[members], is_connected[[output, channel]] = trees[output], True
    shifts[trees == trees[reference]] -= shifts[reference]
    return shifts, is_connected


class DelayScan:
    """Scores the delay of each path from an input to an output by an ARX model in low-pass filtered signals.

    The filters span the band in which the output is above its noise, so the feedback of noise has little effect.
    """

    def __init__(self, segment: Segment, shifts: Floats) -> None:
        self._segment = segment
        self._signals, self._phases = sample_channels(segment, shifts)
        limit = self._signals.shape[1] // 6
        growth = SCAN_RATIO ** np.arange(np.log(max(limit / DENSE_SCAN_RANGE, 1)) / np.log(SCAN_RATIO))
        positive = np.union1d(
            np.arange(min(limit, DENSE_SCAN_RANGE) + 1), (DENSE_SCAN_RANGE * growth).astype(int)
        )
        self._lags = np.union1d(-positive, positive)

    def find_path_delays(self, min_lags: Floats) -> tuple[Floats, Floats]:
        """Return the best lag of each path that is at least `min_lags`, and how sharply the data determine it.

        All three arrays are indexed by output and input.
        """
        lags, strengths = np.zeros(min_lags.shape), np.zeros(min_lags.shape)
        output_count, input_count = min_lags.shape
        phases = self._phases[:output_count, None] - self._phases[output_count:]
        for output in range(output_count):
            own, inputs, transients = self._filter_signals(output)
            chosen = np.maximum(np.ceil(min_lags[output] - phases[output] - 1e-3), 0).astype(int)
            for index in list(range(input_count)) * min(input_count, 2):
                others = [
                    _shift_rows(inputs[other], chosen[other])
                    for other in range(input_count)
                    if other != index
                ]
                fixed = np.hstack([*others, own])
                lowest = np.ceil(min_lags[output, index] - phases[output, index] - 1e-3)
                candidates = self._lags + int(lowest) if lowest > 0 else self._lags[self._lags >= lowest]
                gains = _score_lags(fixed, inputs[index], transients, candidates)
                best = int(np.argmax(gains))
                neighbors = np.arange(
                    candidates[max(best - 1, 0)], candidates[min(best + 1, len(gains) - 1)] + 1
                )
                if 3 < len(neighbors) < 100:
                    candidates = np.append(candidates, neighbors)
                    gains = np.append(gains, _score_lags(fixed, inputs[index], transients, neighbors))
                plausible = candidates[gains >= gains.max() - SCAN_TOLERANCE]
                chosen[index] = plausible[np.argmin(np.abs(plausible))]
                strengths[output, index] = gains.max() - np.median(gains)
            lags[output] = chosen + phases[output]
        return np.maximum(lags, min_lags), strengths

    def _filter_signals(self, output: int) -> tuple[Floats, list[Floats], Floats]:
        """Return [1, filtered past output, output], each filtered past input, and the filters' free responses."""
        length = self._signals.shape[1]
        fastest = min(self._segment.record.channels[output].bandwidth, 0.7)
        poles = np.exp(
            -np.geomspace(fastest, max(fastest / 30, min(8 / length, fastest / 3)), SCAN_POLE_COUNT)
        )
        inputs = self._signals[self._segment.dataset.output_count :]
        signals = np.vstack([self._signals[output], inputs])
        stage = np.vstack([signals - signals[:, :1], np.eye(1, length)])
        target, banks = stage[0], []
        for pole in poles:
            banks.append(lfilter([0.0, np.sqrt(1 - pole**2)], [1.0, -pole], stage))
            stage = lfilter([-pole, 1.0], [1.0, -pole], stage)
        filtered = np.stack(banks, axis=2)
        return np.column_stack([np.ones(length), filtered[0], target]), list(filtered[1:-1]), filtered[-1, 1:]


def _shift_rows(rows: Floats, lag: int) -> Floats:
    return np.asarray(rows[np.clip(np.arange(len(rows)) - lag, 0, len(rows) - 1)])


def _score_lags(fixed: Floats, delayed: Floats, transients: Floats, lags: Floats) -> Floats:
    """Return the decrease of the loss of the last column of `fixed` when `delayed`, shifted by a lag, is added."""
    length, stride = len(fixed), max(len(fixed) // SCAN_ROW_COUNT, 1)
    gains, fixed_count = np.zeros(len(lags)), fixed.shape[1] - 1
    leading_count = transients.shape[1] + fixed_count
    transient_rows, fixed_rows, delayed_rows = (
        transients[::stride].T,
        fixed[::stride].T.copy(),
        delayed.T.copy(),
    )
    buffer = np.empty((leading_count + len(delayed_rows) + 1, fixed_rows.shape[1]))
    buffer[: len(transient_rows), : transient_rows.shape[1]] = transient_rows
    for index, lag in enumerate(map(int, lags)):
        # Every lag is scored on the same noise samples.
        first, last = -(-(max(lag, 0) + 1) // stride), -(-(length + min(lag, 0)) // stride)
        if last - first <= 1.5 * len(buffer):
            continue
        rows = buffer[:, : last - first]
        rows[len(transient_rows) : leading_count], rows[-1] = (
            fixed_rows[:-1, first:last],
            fixed_rows[-1, first:last],
        )
        rows[leading_count:-1] = delayed_rows[:, first * stride - lag :: stride][:, : last - first]
        without = eliminate_leading(rows @ rows.T, leading_count)[0]
        remaining = eliminate_leading(without, len(delayed_rows))[0][0, 0]
        if remaining > 0 and without[-1, -1] > 0:
            gains[index] = (length / stride) * np.log(without[-1, -1] / remaining)
    return gains
