"""The stable inverse of a linear plant, as a two-sided FIR kernel. Time is in ticks and frequency in rad/tick.

On the unit circle, 1 / G(z) is the transform of the one inverse that is bounded. Dead time and right-half-plane zeros
give it taps before time 0, so the feedforward starts before the path does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, pi

import numpy as np
from scipy.special import gammaincc, gammainccinv

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import Complexes, DiscreteModel, StateSpaceModel
from hil_controller.control.signal_layout import SignalLayout
from hil_drivers.control_law import compute_filter_coefficient

# The path is smoothed above the frequency at which the full control moves a tracked state by this fraction of its
# explored range. No controller could follow finer detail, and the inverse would amplify it.
MIN_PLANT_GAIN = 1e-3
TIKHONOV_GAIN = 1e-4  # in the same unit; bounds the inverse at a zero on the unit circle
MIN_CUTOFF, MAX_CUTOFF = (
    0.005,
    1.0,
)  # rad/tick; the smoothing fits in the kernel, and ends below the Nyquist frequency
SMOOTHING_ORDER = 4  # the smoothing differs from 1 by (frequency / cutoff)^8: 0.1% at a third of the cutoff
STOPBAND_RATIO = 2.6  # of the cutoff; the smoothing is below 1e-7 from there on
ZERO_FREQUENCY = 1e-5  # rad/tick; replaces 0, where an integrator's response is infinite
MIN_HALF_LENGTH, MAX_HALF_LENGTH = (
    16,
    4096,
)  # taps on each side; the maximum bounds the time of `compute_rows`
# Of each output's half range, for the largest sine that the controls can follow.
STATE_TOLERANCE, CONTROL_TOLERANCE = 1e-4, 1e-3


@dataclass(frozen=True)
class LinearInverse:
    """The regularized inverse of `model`, from the tracked measurements to the controls and all measurements."""

    model: StateSpaceModel  # its inputs are the controls, then any measured disturbances
    rate_hz: float
    tracked: list[int]  # indices of measurements
    output_scale: Floats  # half of the explored range of each measurement
    control_scale: Floats  # half range of each control

    @cached_property
    def cutoff(self) -> float:
        """The frequency at which the smoothing is 1/2."""
        grid = np.geomspace(MIN_CUTOFF, MAX_CUTOFF, 60)
        return float(grid[self.compute_min_gain(grid) >= MIN_PLANT_GAIN].max(initial=MIN_CUTOFF))

    def compute_smoothing(self, frequencies: Floats) -> Floats:
        """Return the zero-phase low-pass filter Q = exp(-x) (1 + x + x^2 / 2 + x^3 / 6), with x ~ frequency^2."""
        x = gammainccinv(SMOOTHING_ORDER, 0.5) * (frequencies / self.cutoff) ** 2
        return np.asarray(gammaincc(SMOOTHING_ORDER, x))

    def compute_min_gain(self, frequencies: Floats) -> Floats:
        """Return the least singular value from the controls to the tracked measurements, both normalized."""
        gain = self._normalize_response(self._compute_plant_response(frequencies))
        return np.asarray(np.linalg.svd(gain, compute_uv=False)[:, -1])

    def compute_responses(self, frequencies: Floats) -> tuple[Complexes, Complexes]:
        """Return the responses of z = (y, u) to the tracked measurements and to the inputs, without the smoothing.

        With the inverse K = G' (G G' + TIKHONOV_GAIN^2)^-1 of the tracked rows G, and z = T (u, d), these are
        T K and T - T K G. The second is the part of z that the tracked measurements do not determine.
        """
        plant, m = self._compute_plant_response(frequencies), len(self.control_scale)
        U, values, Vh = np.linalg.svd(self._normalize_response(plant), full_matrices=False)
        inverse = Vh.conj().mT * (values / (values**2 + TIKHONOV_GAIN**2))[:, None] @ U.conj().mT
        inverse *= self.control_scale[:, None] / self.output_scale[self.tracked]
        identity = np.broadcast_to(np.eye(m, plant.shape[2]), (len(plant), m, plant.shape[2]))
        from_inputs = np.concatenate([plant, identity], axis=1)
        from_path = from_inputs[:, :, :m] @ inverse
        return from_path, from_inputs - from_path @ plant[:, self.tracked]

    def select_passband(self, fft_length: int) -> Floats:
        """Return the first frequencies of a real FFT, up to the smoothing's stopband."""
        frequencies = 2 * pi * np.fft.rfftfreq(fft_length)
        return frequencies[frequencies <= STOPBAND_RATIO * self.cutoff]

    @cached_property
    def _discrete_model(self) -> DiscreteModel:
        return replace(self.model.discretize(1 / self.rate_hz), period=1.0)

    def _compute_plant_response(self, frequencies: Floats) -> Complexes:
        return self._discrete_model.compute_frequency_response(np.maximum(frequencies, ZERO_FREQUENCY))

    def _normalize_response(self, plant: Complexes) -> Complexes:
        scale = self.control_scale / self.output_scale[self.tracked, None]
        return np.asarray(plant[:, self.tracked, : len(self.control_scale)] * scale)


def design_kernel(
    inverse: LinearInverse, layout: SignalLayout, filters_s: Sequence[float]
) -> tuple[Floats, int]:
    """Return the shortest kernel within the tolerances, by output (x, u), tracked state and tap, and its lookahead.

    `filters_s` has the time constant of each derived rate's filter.
    """
    delay_s = inverse.model.input_delays.max() + inverse.model.output_delays.max()
    history = min(max(MIN_HALF_LENGTH, ceil(2 * delay_s * inverse.rate_hz)), MAX_HALF_LENGTH)
    while True:
        target = _KernelTarget(inverse, layout, filters_s, 4 * history)
        if history >= MAX_HALF_LENGTH or target.is_within_tolerance(history, history):
            break
        history = min(2 * history, MAX_HALF_LENGTH)
    lookahead = history
    while lookahead > MIN_HALF_LENGTH and target.is_within_tolerance(lookahead * 3 // 4, history):
        lookahead = lookahead * 3 // 4
    kernel = np.roll(target.truncate_kernel(lookahead, history), lookahead, axis=0)[: lookahead + history]
    return kernel.transpose(1, 2, 0), lookahead


class _KernelTarget:
    """The exact response from the path to (x, u) on one FFT grid, and its approximations of finite length."""

    def __init__(
        self, inverse: LinearInverse, layout: SignalLayout, filters_s: Sequence[float], fft_length: int
    ) -> None:
        frequencies, n, rate_hz = inverse.select_passband(fft_length), layout.state_count, inverse.rate_hz
        smoothing, delay = inverse.compute_smoothing(frequencies), np.exp(-1j * frequencies)[:, None]
        # The state follows the path, so its sensor reads the path one declared latency later.
        latencies = np.array([layout.measurements[k].latency for k in inverse.tracked]) * rate_hz
        sensed = inverse.compute_responses(frequencies)[0] * (smoothing[:, None] * delay**latencies)[:, None]
        sensed[0] = sensed[0].real
        outputs = [*layout.measured_indices, *range(n, n + layout.control_count)]
        response = np.zeros((len(frequencies), n + layout.control_count, len(inverse.tracked)), complex)
        response[:, outputs] = sensed
        tolerances = np.full(response.shape[1], np.inf)
        tolerances[layout.measured_indices] = STATE_TOLERANCE * inverse.output_scale
        tolerances[n:] = CONTROL_TOLERANCE * inverse.control_scale
        for source in layout.differentiated_indices:
            i = layout.rate_indices[source]
            c = compute_filter_coefficient(1 / rate_hz, filters_s[i])
            response[:, i] = response[:, source] * c * rate_hz * (1 - delay) / (1 - (1 - c) * delay)
            tolerances[i] = tolerances[source] * inverse.cutoff * rate_hz
        # A sine's amplitude is bounded by the plant's gain, and so is the effect of an error in a control.
        amplitudes = np.minimum(inverse.compute_min_gain(frequencies), 1.0)[:, None, None]
        self._weights = amplitudes * inverse.output_scale[inverse.tracked] / tolerances[:, None]
        self._weights[:, n:] *= amplitudes
        self._response, self._kernel = response, np.fft.irfft(response, fft_length, axis=0)
        self._smoothing_kernel = np.fft.irfft(smoothing, fft_length)[:, None, None]
        self._times = np.fft.fftfreq(fft_length, 1 / fft_length)[:, None, None]

    def truncate_kernel(self, lookahead: int, history: int) -> Floats:
        """Taper the outer half of each side to zero, and restore the gain at zero frequency."""
        fractions = np.clip(np.maximum(-self._times / lookahead, self._times / history), 0.5, 1.0)
        window = np.sin(pi * fractions) ** 2
        kernel, correction = self._kernel * window, self._smoothing_kernel * window
        return np.asarray(kernel + correction / correction.sum() * (self._kernel - kernel).sum(axis=0))

    def is_within_tolerance(self, lookahead: int, history: int) -> bool:
        response = np.fft.rfft(self.truncate_kernel(lookahead, history), axis=0)[: len(self._response)]
        return bool((np.abs(response - self._response) * self._weights).max() <= 1)
