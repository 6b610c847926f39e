"""Detection of a control that has no excitation of its own, because a feedback law explains all of it.

Such data satisfy u = K y + F d, and so y = K^-1 (u - F d). The likelihood often prefers this inverse of the
controller to the plant, and gives it a small error bound. Two tests look for the law:

1. The controller read the logged samples. A causal filter then reproduces the control more accurately than the sensor
   noise would allow any inverse of the plant to.
2. It read other samples. A PID or a state feedback then reproduces the control to within the sensor noise, and later
   measurements add nothing. They would if the measurements were a response to the control.

Signals have a row for each channel and a column for each tick, at the alignment at which the controller saw them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.fft import rfft
lazy from scipy.signal import lfilter

from hil_controller.common.arrays import Floats, Indices
from hil_controller.control.plant_model import Complexes
from hil_controller.identification.linear_algebra import solve_normal_equations

# The numerator and the denominator in powers of 1/z. The numerator starts `LEAD` ticks in the future.
type Filter = tuple[Sequence[float], Sequence[float]]

LEAD = 2  # ticks
MIN_BAND_BIN_COUNT = 40
# Rad/tick. An output that exceeds its high-frequency level beyond this has no floor of white noise, and may be the
# noise-free response to a rough input. The response of a fast plant to steps reaches 0.8.
MAX_BANDWIDTH, MAX_BANDWIDTH_WITH_STEPS = 1.2, 0.6
MIN_EXCITED_POWER = 10.0  # times the noise; noise alone exceeds it in 1 bin of 20,000
# Ratio of variances; a white signal may be a fast plant's response to a white input.
MIN_SIGNAL_TO_NOISE = 4.0
MAX_EXACT_FRACTION = 0.15  # of the noise power in the control; independent noise leaves at least all of it
MAX_NOISE_MULTIPLE = 3.0  # of the predicted noise power in a residual; allows for noise that is not white
MAX_LEAD_STATISTIC = 25.0  # chi-square of the later measurements, which is 5 standard errors
# Of the squared increments of a control, in its largest 2%. Gaussian increments give 0.15, and steps give nearly 1.
MIN_JUMP_FRACTION = 0.4
MAX_JUMP_CORRELATION = 0.2  # of consecutive increments
DERIVATIVE_POLES = (0.0, 0.4, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97)  # of a PID's filter, up to 30 ticks


def _create_tap(lag: int) -> Filter:
    return np.eye(LEAD + lag + 1)[-1].tolist(), [1.0]


def _create_lag(pole: float) -> Filter:
    return _create_tap(0)[0], [1.0, -pole]


@dataclass(frozen=True)
class FeedbackTest:
    """The regressions of one control on the sensors and the sensed disturbances."""

    control: Floats
    sources: Floats  # the outputs, then the disturbances
    output_count: int
    bandwidth: float  # rad/tick; above it, the outputs are under their noise

    def is_exact_feedback(self) -> bool:
        """Test 1. The filters span any PID, and the alignment may be a tick early."""
        if self.bandwidth > (MAX_BANDWIDTH_WITH_STEPS if self._has_steps else MAX_BANDWIDTH):
            return False
        if (self.sources.var(axis=1) < MIN_SIGNAL_TO_NOISE * self._noise_variances)[
            : self.output_count
        ].all():
            return False
        time_constants = 2.0 ** np.arange(np.log2(len(self.control) / 20))
        filters = [*map(_create_tap, range(-1, 4)), *map(_create_lag, [1.0, *np.exp(-1 / time_constants)])]
        residual, noise = self._regress([filters] * len(self.sources), slice(None))
        rounding = residual[self._top_bins].mean()
        return bool(
            rounding < MAX_EXACT_FRACTION * np.mean(np.abs(self._spectrum[self._top_bins]) ** 2)
            and residual[self._band].mean() < MAX_EXACT_FRACTION * noise[self._band].mean() + 2 * rounding
        )

    def is_feedback_within_noise(self) -> bool:
        """Test 2. Steps are excitation, even where the noise hides the plant's lag."""
        if self._has_steps:
            return False
        static, integral, count = _create_tap(0), _create_lag(1.0), self.output_count
        feedforward = [[static]] * (len(self.sources) - count)
        laws = [[[static, integral]] * count + feedforward]
        for output in range(count):
            for pole in DERIVATIVE_POLES:
                pid = [static, integral, _create_lag(pole) if pole else _create_tap(1)]
                laws.append([pid if index == output else [] for index in range(count)] + feedforward)
        powers = [[each[self._band].mean() for each in self._regress(law, self._band)] for law in laws]
        best = int(np.argmin([residual for residual, _ in powers]))
        residual, noise = powers[best]
        if residual > MAX_NOISE_MULTIPLE * (noise + np.mean(np.abs(self._spectrum[self._top_bins]) ** 2)):
            return False
        leads = [_create_tap(-lead) for lead in range(1, LEAD + 1)]
        extended = [[*filters, *leads] if filters else [] for filters in laws[best][:count]] + feedforward
        remaining, remaining_noise = (each[self._band].mean() for each in self._regress(extended, self._band))
        # More filters also average the noise, which is at most all of the residual.
        gain = residual - remaining - (noise - remaining_noise) * min(residual / noise, 1.0)
        return bool(2 * len(self._band) * gain < MAX_LEAD_STATISTIC * remaining)

    @cached_property
    def _has_steps(self) -> bool:
        """Whether a few jumps make up the control's changes. The response to a load step is rare too, but gradual."""
        increments = np.diff(self.control)
        squares = np.sort(increments**2)
        is_sparse = squares[-len(squares) // 50 :].sum() >= MIN_JUMP_FRACTION * squares.sum()
        return bool(is_sparse and increments[1:] @ increments[:-1] <= MAX_JUMP_CORRELATION * squares.sum())

    @cached_property
    def _spectrum(self) -> Complexes:
        return _transform(self.control[:-LEAD])

    @cached_property
    def _band(self) -> Indices:
        """The bins in which an output is well above its noise, and at least the `MIN_BAND_BIN_COUNT` strongest."""
        ratios = (self._powers / self._noise_variances[:, None])[: self.output_count].max(axis=0)
        return np.argsort(-ratios)[: max(np.count_nonzero(ratios > MIN_EXCITED_POWER), MIN_BAND_BIN_COUNT)]

    @cached_property
    def _powers(self) -> Floats:
        return np.abs(_transform(self.sources[:, :-LEAD])) ** 2

    @cached_property
    def _top_bins(self) -> slice:
        return slice(len(self._spectrum) * 2 // 3, None)

    @cached_property
    def _noise_variances(self) -> Floats:
        return np.asarray(self._powers[:, self._top_bins].mean(axis=1) + 1e-300)

    def _regress(self, law: Sequence[Sequence[Filter]], bins: slice | Indices) -> tuple[Floats, Floats]:
        """Fit the control at `bins` with these filters of each source.

        Returns the power of the residual at every bin, and that of the sources' noise after the fitted filters.
        """
        terms = [(source, *each) for source, filters in enumerate(law) for each in filters]
        rows = [lfilter(b, a, self.sources[source])[LEAD:] for source, b, a in terms]
        # A filter's initial state adds its free response. The transform removes the ramp of an integrator's setpoint.
        ticks = np.arange(len(self.control) - LEAD)
        rows += [pole**ticks for pole in sorted({-a[1] for _, _, a in terms if len(a) > 1} - {1.0})]
        columns = _transform(np.vstack([rows, np.eye(4, len(ticks))]))
        fitted = np.ascontiguousarray(columns[:, bins]).view(float)
        coefficients = solve_normal_equations(fitted @ fitted.T, fitted @ self._spectrum[bins].view(float))
        delays = np.exp(-2j * np.pi * np.arange(1, columns.shape[1] + 1) / len(ticks))
        responses = np.zeros((len(self.sources), len(delays)), complex)
        for coefficient, (source, b, a) in zip(coefficients, terms):
            responses[source] += coefficient * np.polyval(b[::-1], delays) / np.polyval(a[::-1], delays)
        return np.abs(self._spectrum - coefficients @ columns) ** 2, self._noise_variances @ np.abs(
            responses
        ) ** 2


def _transform(signals: Floats) -> Complexes:
    """Return the DFT without bin 0, in which white noise has the power of its variance.

    The line through the end points is removed first, so that a trend does not leak into the high bins.
    """
    length = signals.shape[-1]
    trend = (signals[..., -1:] - signals[..., :1]) * np.linspace(0, 1, length)
    return np.asarray(rfft(signals - trend)[..., 1:] / np.sqrt(length))
