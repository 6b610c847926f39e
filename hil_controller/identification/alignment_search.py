"""The choice among coarse alignments of the channels, with a guard against identifying the inverse controller.

In closed loop, a control that is aligned too early predicts the sensor's noise, since it was computed from it, and
the likelihood prefers -1 / controller to the plant. So the shifts need a lower bound: the *simultaneous*
alignment, at which the controller saw the channels. It comes from the timestamps, or from a peak of the
correlation between the channels' innovations. A peak may also be the plant's own response. Such alternative
hypotheses are judged by the output error at low frequencies, where the external excitation dominates.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import MORE_EXCITATION_HINT, PolicyRejectedError, UninformativeDataError
from hil_controller.identification.delay_search import (
    CorrelationPeak,
    DelayScan,
    compute_nominal_drifts,
    connect_channels,
    find_correlation_peaks,
    sample_channels,
)
from hil_controller.identification.prediction_error import Candidate, Fit, count_samples, restore_all_bins
from hil_controller.identification.pure_feedback import FeedbackTest
from hil_controller.identification.sampled_data import (
    MAX_DRIFT,
    MAX_SEGMENT_LENGTH,
    Dataset,
    Segment,
    build_segments,
)
from hil_controller.identification.structure_search import (
    compute_penalty,
    fit_initial_model,
    refine_fit,
    search_orders,
)

SHIFT_MARGIN = 8.0  # ticks that are left out at gaps and ends, so that the shifts can move during the fit
# Ticks; feedback that peaks this late is the controller's computation time and filter.
MAX_CONTROLLER_DELAY = 3.5
MIN_DISTINCT_SHIFT = 1.5  # ticks; smaller differences arise from cutting a log by its timestamps
# Ticks; a dead time equals a smaller difference of start times too often by chance.
MIN_CONFIRMING_SHIFT = 20.0
LOW_FREQUENCY_LIMIT = np.pi / 8  # rad/tick; loops cross over below it
LOW_FREQUENCY_MARGIN = 0.3  # log of the power ratio; twice the scatter of the mean over the octaves
# Log of the power ratio; an alternative's first model that is worse by more is not pursued.
ALTERNATIVE_START_MARGIN = 0.5
# Loss per sample; an input that is really late makes a causal model far worse than this.
MIN_ALTERNATIVE_GAIN = 0.05
# Loss per sample; below it, sensor delays in a first model only stand for missing lags.
SENSOR_DELAY_MARGIN = 0.3
INVERSE_GAIN_FACTOR = 4.0  # a controller's filter spreads the correlation over lags beside the peak
MIN_FEEDBACK_TEST_LENGTH = 300  # samples; with fewer, the filters of the test can fit any control
MAX_SEARCH_SEGMENTS = 8
INITIAL_ITERATIONS = 5
# Of the first model with several outputs. From a low order, the search takes long detours through local minima. In a
# short log, though, the modes of a large model fit disturbances by more than their penalty, and stay.
INITIAL_ORDER, SHORT_LOG_INITIAL_ORDER = 6, 4
SHORT_LOG_LENGTH = 2000  # samples


@dataclass(frozen=True)
class CoarseAlignment:
    """The fits under the chosen hypothesis, and what that hypothesis says of the clocks."""

    fits: list[Fit]  # the best of each order, the best first
    clock_shifts: Floats  # ticks; the part of each channel's shift that is known to be a clock offset
    is_delay_verified: bool
    is_delay_ambiguous: bool


def select_search_segments(segments: list[Segment]) -> list[Segment]:
    """Return the segments with the most motion, up to about `MAX_SEGMENT_LENGTH` samples."""

    def compute_activity(segment: Segment) -> float:
        channels = zip(segment.record.channels, segment.anchors)
        return float(len(segment.ticks) * sum(channel.values[rows].var() for channel, rows in channels))

    ranked = sorted(segments, key=compute_activity, reverse=True)[:MAX_SEARCH_SEGMENTS]
    totals = np.cumsum([len(segment.ticks) for segment in ranked])
    return ranked[: 1 + np.searchsorted(totals, MAX_SEGMENT_LENGTH / 2)]


class _RecordAligner:
    """The hypotheses of one recording's alignment. Each is a shift for each channel, with NaN where it is unknown."""

    def __init__(self, segment: Segment, drifts: Floats) -> None:
        self.segment, self._dataset = segment, segment.dataset
        self.has_common_clock = not self._dataset.drift_maps[segment.record_index].any()
        self.peaks = find_correlation_peaks(segment, drifts)
        self.unknown = np.full(len(self._dataset.names), np.nan)
        self._drifts, self._scan = drifts, DelayScan(segment, drifts)

    @cached_property
    def by_timestamps(self) -> Floats | None:
        """No shift on a common clock. Channels of one rate and length are taken as sampled by one loop."""
        if self.has_common_clock:
            return np.zeros(len(self.unknown))
        record, shifts = self.segment.record, self.unknown.copy()
        reference = record.channels[self._dataset.reference].times
        for index, channel in enumerate(record.channels):
            duration = np.ptp(channel.times)
            is_same_rate = duration > 0 and abs(channel.spacing - 1) < MAX_DRIFT
            if is_same_rate and abs(duration / channel.spacing - np.ptp(reference)) < 0.5:
                shifts[index] = reference[[0, -1]].mean() - channel.times[[0, -1]].mean()
        loop_channels = slice(self._dataset.output_count + self._dataset.control_count)
        return shifts if np.isfinite(shifts[loop_channels]).all() else None

    @cached_property
    def by_feedback(self) -> Floats:
        paths = [(peak.output, peak.input, peak.lag) for peak in self.peaks]
        shifts, is_connected = connect_channels(len(self.unknown), self._dataset.reference, paths)
        return np.where(is_connected, shifts, np.nan)

    def list_hypotheses(self) -> tuple[Floats, Floats | None]:
        """Return the default hypothesis, and an alternative if the evidence leaves room for one."""
        stamped = self.by_timestamps
        if stamped is None:
            return self.by_feedback, self.unknown if self.peaks else None
        if not self.peaks:
            return stamped, self.unknown
        lag = _compute_peak_lag(stamped, self.peaks[0])
        if lag > 0.5:
            return stamped, self.by_feedback
        return stamped if lag > -MAX_CONTROLLER_DELAY else self.by_feedback, self.unknown

    def is_pure_feedback(self, channel: int) -> bool:
        """Return whether a feedback law explains all of this control, at the alignment of a peak or the timestamps."""
        if len(self.segment.ticks) < MIN_FEEDBACK_TEST_LENGTH:
            return False
        if self.peaks:
            default = 0.0 if self.by_timestamps is None else np.nan_to_num(self.by_timestamps)
            shifts = np.where(np.isnan(self.by_feedback), default, self.by_feedback)
            if self._create_feedback_test(channel, shifts).is_exact_feedback():
                return True
        if self.by_timestamps is None:
            return False
        return self._create_feedback_test(
            channel, np.nan_to_num(self.by_timestamps)
        ).is_feedback_within_noise()

    def _create_feedback_test(self, channel: int, shifts: Floats) -> FeedbackTest:
        count = self._dataset.output_count
        margin = min(int(np.abs(shifts).max()) + 1, len(self.segment.ticks) // 4)
        signals = sample_channels(self.segment, np.append(shifts, self._drifts[len(shifts) :]))[0][
            :, margin:-margin
        ]
        sources = np.delete(signals, slice(count, count + self._dataset.control_count), axis=0)
        bandwidth = max(each.bandwidth for each in self.segment.record.channels[:count])
        return FeedbackTest(signals[channel], sources, count, bandwidth)

    def scan_shifts(self, hypothesis: Floats) -> list[Floats]:
        """Return the shifts that the delay scan finds: with the outputs as read, then with each output free."""
        count = self._dataset.output_count
        output_shifts, min_shifts = (
            np.nan_to_num(hypothesis[:count]),
            _compute_min_shifts(self._dataset, hypothesis),
        )
        lags, strengths = self._scan.find_path_delays(min_shifts[count:] - output_shifts[:, None])
        clearest = np.argmax(strengths, axis=0)
        fixed = np.append(output_shifts, lags[clearest, np.arange(len(clearest))] + output_shifts[clearest])
        ranked = zip(*np.unravel_index(np.argsort(-strengths, axis=None), strengths.shape))
        paths = [(int(output), int(count + index), float(lags[output, index])) for output, index in ranked]
        free = np.maximum(connect_channels(len(hypothesis), self._dataset.reference, paths)[0], min_shifts)
        return [fixed, free] if np.abs(free - fixed).max() > MIN_DISTINCT_SHIFT else [fixed]


def _compute_min_shifts(dataset: Dataset, hypothesis: Floats) -> Floats:
    """An input acts no earlier than it is applied."""
    return np.where(
        np.isnan(hypothesis) | (np.arange(len(hypothesis)) < dataset.output_count), -np.inf, hypothesis
    )


def search_alignments(dataset: Dataset) -> CoarseAlignment:
    """Search the model structures under the default alignment hypothesis, and under a plausible alternative."""
    drifts, groups = compute_nominal_drifts(dataset), dict[int, list[Segment]]()
    for segment in build_segments(dataset, drifts):  # recordings with a common clock are one group, the first
        key = segment.record_index if dataset.drift_maps[segment.record_index].any() else -1
        groups.setdefault(key, []).append(segment)
    aligners = [_RecordAligner(select_search_segments(groups[key])[0], drifts) for key in sorted(groups)]
    _check_independent_excitation(aligners)
    main = aligners[0]
    hypothesis, alternative_hypothesis = main.list_hypotheses()
    if (start := _fit_hypothesis(aligners, drifts, hypothesis)) is None:
        raise PolicyRejectedError(
            f"no linear model fits the data; {MORE_EXCITATION_HINT}", needs_more_data=True
        )
    fits = search_orders(start)
    if hypothesis is main.by_timestamps and (stamped_fits := _refute_one_loop(aligners, drifts, fits[0])):
        fits, hypothesis = stamped_fits, np.zeros(len(dataset.names))
        main.by_timestamps = hypothesis
    has_feedback = bool(main.peaks) and _is_consistent_with_peak(hypothesis, main.peaks[0])
    if hypothesis is not main.by_timestamps:
        has_feedback = has_feedback and _is_negative_feedback(fits[0], main.peaks[0])
    elif has_feedback and abs(_compute_peak_lag(hypothesis, main.peaks[0])) < 0.5 and _is_at_bound(fits[0]):
        has_feedback = _is_negative_feedback(
            fits[0], main.peaks[0]
        )  # or else a row holds an input and its response
    is_settled = has_feedback and hypothesis is main.by_timestamps
    if alternative_hypothesis is not None and not is_settled:
        # Without feedback, nothing biases the likelihood toward early inputs, and a tie goes to it.
        is_response = not has_feedback and alternative_hypothesis is main.unknown
        start = _fit_hypothesis(aligners, drifts, alternative_hypothesis)
        error = _compute_low_frequency_error(fits[0])
        is_promising = (
            start is not None and _compute_low_frequency_error(start) < error + ALTERNATIVE_START_MARGIN
        )
        if start and not main.peaks:  # nothing but the likelihood speaks against the timestamps
            is_promising &= _compute_mean_loss(start) < _compute_mean_loss(fits[0]) - MIN_ALTERNATIVE_GAIN
        if start and is_promising:
            alternatives = search_orders(start)
            gain = (_compute_mean_loss(fits[0]) - _compute_mean_loss(alternatives[0])) * alternatives[
                0
            ].sample_count
            is_feedback_alternative = (
                alternative_hypothesis is main.by_feedback
                and _is_negative_feedback(alternatives[0], main.peaks[0])
                and -gain / alternatives[0].sample_count < _bound_inverse_gain(main.peaks)
            )
            is_plausible = is_feedback_alternative or (
                alternative_hypothesis is main.unknown and gain > 3 * compute_penalty(alternatives[0])
            )
            is_within_default_bounds = (
                alternatives[0].candidate.shifts >= fits[0].candidate.min_shifts
            ).all()
            margin = -LOW_FREQUENCY_MARGIN if is_response else LOW_FREQUENCY_MARGIN
            if is_plausible and _compute_low_frequency_error(alternatives[0]) < error - margin:
                fits, hypothesis, has_feedback = alternatives, alternative_hypothesis, is_feedback_alternative
            elif gain > 3 * compute_penalty(fits[0]) and is_within_default_bounds:
                fits = alternatives  # the first search ended in a local minimum

    earliness = (
        np.nan_to_num(main.by_timestamps if main.has_common_clock else hypothesis)
        - fits[0].candidate.shifts[: len(hypothesis)]
    )
    is_early = (
        earliness[dataset.output_count :][: dataset.control_count].max()
        > MIN_DISTINCT_SHIFT + earliness[: dataset.output_count].max()
    )
    if main.has_common_clock and not (has_feedback and hypothesis is main.by_feedback):
        is_synchronized = main.segment.record.is_synchronized
        return CoarseAlignment(
            fits,
            np.zeros(len(hypothesis)),
            (has_feedback or is_synchronized) and not is_early,
            bool(is_early),
        )
    clock_shifts = np.nan_to_num(hypothesis)
    is_one_loop = hypothesis is main.by_timestamps and np.abs(clock_shifts).max() > MIN_DISTINCT_SHIFT
    # If the channels were not of one loop, the dead time would equal the difference of their start times by chance.
    is_confirmed = (
        is_one_loop
        and np.abs(clock_shifts).max() > MIN_CONFIRMING_SHIFT
        and np.ptp(fits[0].candidate.shifts[: len(hypothesis)] - clock_shifts) < MIN_DISTINCT_SHIFT
    )
    return CoarseAlignment(
        fits, clock_shifts, bool(has_feedback or is_confirmed), not (has_feedback or is_one_loop)
    )


def _refute_one_loop(aligners: list[_RecordAligner], drifts: Floats, fit: Fit) -> list[Fit] | None:
    """Return the fits at the raw timestamps, if they are better or simpler than `fit`, which aligns sample indices.

    Loggers that start at different times and stop after the same number of samples also give equal counts. Aligning
    their indices makes a response precede its input, or needs a sensor delay or extra states that imitate one.
    """
    main, count = aligners[0], len(fit.candidate.C)
    assert main.by_timestamps is not None
    by_index = np.nan_to_num(main.by_timestamps)
    sensors_differ = np.ptp(by_index[:count]) > MIN_DISTINCT_SHIFT
    if not (sensors_differ or (_is_at_bound(fit) and by_index[count:].max() > MIN_DISTINCT_SHIFT)):
        return None
    if any(
        _is_consistent_with_peak(by_index, peak) and _is_negative_feedback(fit, peak) for peak in main.peaks
    ):
        return None
    start = _fit_hypothesis(aligners, drifts, np.zeros(len(by_index)))
    if start is None or np.ptp(start.candidate.shifts[:count]) > MIN_DISTINCT_SHIFT:
        return None
    is_early = (start.candidate.shifts < fit.candidate.min_shifts - 0.25).any()
    if (
        not (sensors_differ or is_early)
        or _compute_mean_loss(start) > _compute_mean_loss(fit) + SENSOR_DELAY_MARGIN
    ):
        return None
    fits = search_orders(start)
    margin = MIN_ALTERNATIVE_GAIN if fits[0].parameter_count < fit.parameter_count else -MIN_ALTERNATIVE_GAIN
    return fits if _compute_mean_loss(fits[0]) < _compute_mean_loss(fit) + margin else None


def _check_independent_excitation(aligners: list[_RecordAligner]) -> None:
    dataset = aligners[0].segment.dataset
    sources = "the sensors" + (
        " and the measured disturbances" if dataset.input_count > dataset.control_count else ""
    )
    for channel in range(dataset.output_count, dataset.output_count + dataset.control_count):
        if all(aligner.is_pure_feedback(channel) for aligner in aligners):
            raise UninformativeDataError(
                f"{dataset.names[channel]} has no independent excitation: it is a function of {sources}, as under "
                "pure feedback, so the data describe the controller and not the plant; step the setpoint, add "
                "excitation to that control, or increase that excitation's amplitude or bandwidth",
                needs_more_data=True,
            )


def _bound_inverse_gain(peaks: list[CorrelationPeak]) -> float:
    """Return the most loss per sample that a model can gain by predicting sensor noise from the controls.

    That is the mutual information of the innovations, -log(1 - sum of squared correlations), with a safety factor.
    """
    return -INVERSE_GAIN_FACTOR * float(np.log(max(1 - sum(peak.correlation**2 for peak in peaks), 1e-9)))


def _compute_peak_lag(hypothesis: Floats, peak: CorrelationPeak) -> float:
    return float(peak.lag - (hypothesis[peak.input] - hypothesis[peak.output]))


def _is_consistent_with_peak(hypothesis: Floats, peak: CorrelationPeak) -> bool:
    """Whether, under this hypothesis, the input follows the output as promptly as a controller's output does."""
    return -MAX_CONTROLLER_DELAY < _compute_peak_lag(hypothesis, peak) < 0.5


def _is_at_bound(fit: Fit) -> bool:
    return bool((fit.candidate.shifts - fit.candidate.min_shifts < 0.1).any())


def _fit_hypothesis(aligners: list[_RecordAligner], drifts: Floats, hypothesis: Floats) -> Fit | None:
    """Fit a first model under `hypothesis` of the first recording, and the same kind of hypothesis of the others."""
    main, *others = aligners
    dataset, count, options = main.segment.dataset, len(hypothesis), main.scan_shifts(hypothesis)
    nominal = np.append(np.nan_to_num(hypothesis), drifts[count:])
    for aligner in others:
        other = aligner.unknown if hypothesis is main.unknown else aligner.list_hypotheses()[0]
        differences = other - hypothesis
        if np.isnan(differences).any():
            differences = aligner.scan_shifts(other)[-1] - options[-1]
        nominal[count:] += np.linalg.lstsq(
            dataset.offset_maps[aligner.segment.record_index, :, count:], differences
        )[0]
    bounds = _compute_min_shifts(dataset, hypothesis)
    if hypothesis is main.unknown and main.by_timestamps is not None and not main.peaks:
        default_bounds = _compute_min_shifts(dataset, main.by_timestamps)
        options = [option for option in options if (option < default_bounds - MIN_DISTINCT_SHIFT).any()]
    elif (
        np.abs((prompt := np.where(np.isfinite(bounds), bounds, options[0])) - options[0]).max()
        > SHIFT_MARGIN
    ):
        options.append(prompt)  # zeros can make up for too short a delay, but nothing can for too long a one

    is_varying = np.any(
        [[np.ptp(channel.values) > 0 for channel in record.channels] for record in dataset.records], axis=0
    )
    spans = np.array([record.end - record.start for record in dataset.records])
    max_drifts = MAX_DRIFT / 2 * (dataset.drift_maps * spans[:, None, None]).max(axis=(0, 1))[count:]
    is_drift_free = (max_drifts > MIN_DISTINCT_SHIFT) & (
        hypothesis is not main.by_timestamps or np.abs(nominal).max() < 1
    )
    fits, margins = [], []
    for option in options:
        is_free = is_varying & ((np.arange(count) >= dataset.output_count) | (option != hypothesis))
        is_free[dataset.reference] = False
        template = Candidate(
            indices=(),
            A=np.zeros((0, 0)),
            C=np.zeros((dataset.output_count, 0)),
            free_A=np.zeros((0, 0), bool),
            free_B=is_varying[None, dataset.output_count :],
            shifts=np.append(option, nominal[count:]),
            free_shifts=np.append(is_free, is_drift_free | (max_drifts == 0)),
            min_shifts=np.append(bounds, np.full(len(max_drifts), -np.inf)),
            nominal_shifts=nominal,
        )
        if fit := _fit_template(dataset, template):
            fits.append(fit)
            margins.append(
                SENSOR_DELAY_MARGIN * (np.abs(option - hypothesis)[: dataset.output_count] > 0).any()
            )
    return fits[np.argmin(np.add(margins, list(map(_compute_mean_loss, fits))))] if fits else None


def _fit_template(dataset: Dataset, template: Candidate) -> Fit | None:
    try:
        segments = select_search_segments(build_segments(dataset, template.shifts, SHIFT_MARGIN))
    except PolicyRejectedError:  # these shifts leave no samples in common
        return None
    segments = [segment.subsample_bins(template.shifts) for segment in segments]
    order = INITIAL_ORDER if count_samples(segments) >= SHORT_LOG_LENGTH else SHORT_LOG_INITIAL_ORDER
    states_per_output = 2 if dataset.output_count == 1 else max(order // dataset.output_count, 1)
    fit = fit_initial_model(segments, template, states_per_output)
    return refine_fit(fit, iteration_count=INITIAL_ITERATIONS) if fit else None


def _compute_mean_loss(fit: Fit) -> float:
    return fit.loss / fit.sample_count


def _compute_low_frequency_error(fit: Fit) -> float:
    """Return the mean, over outputs and over octaves below `LOW_FREQUENCY_LIMIT`, of the log power of the error."""
    powers = np.abs(restore_all_bins(fit).output_errors[0]) ** 2
    last = max(int(powers.shape[1] * LOW_FREQUENCY_LIMIT / np.pi), 8)
    edges = last >> np.arange(max(int(np.log2(last / 4)), 1) + 1)
    return float(np.mean([np.log(powers[:, low:high].mean(axis=1)) for high, low in pairwise(edges)]))


def _is_negative_feedback(fit: Fit, peak: CorrelationPeak) -> bool:
    """Whether the peak has the sign of negative feedback: opposite to the plant's gain at a small positive s."""
    A, C = fit.candidate.A, fit.candidate.C
    s = max(2 * fit.candidate.poles.real.max(), 30 / fit.sample_count)
    gain = C[peak.output] @ np.linalg.solve(s * np.eye(len(A)) - A, fit.B[:, peak.input - len(C)])
    return bool(gain * peak.correlation < 0)
