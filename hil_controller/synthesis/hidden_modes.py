"""The hidden resonances that a weak-form model leaves open, where no state-space model bounds them by frequency.

Far below its frequency w_n, a mode in series with the plant changes the control's effect by (w / w_n)^2. With the RMS
of w^2 over the control's spectrum, the validation error therefore allows any mode with w_n^2 >= rms(w^2) / NRMSE.
"""

from collections.abc import Sequence
from math import pi, sqrt

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_controller.synthesis.closed_loop import LinearController
from hil_controller.synthesis.operating_points import OperatingPointSet
from hil_controller.synthesis.uncertain_plant import MAX_RESONANCE_FACTOR

EXCITED_POWER_FRACTION = 0.95  # of a control's variance; the rest may be sensor noise that feedback passes on
WINDOW_CUTOFF_RADIANS = 2.0  # per standard deviation of a test function, which passes 2% of the power there
GRID_POINT_COUNT = 30  # up to the Nyquist frequency; the complementary sensitivity is smooth there


def find_min_mode_frequency(point_set: OperatingPointSet, recordings: Sequence[Recording]) -> float:
    """Return the lowest w_n that the validation error allows, in rad/s."""
    squared_frequency = min(
        max(_compute_rms_squared_frequency(each.series[name]) for each in recordings)
        for name in point_set.problem.layout.control_names
    )
    return sqrt(squared_frequency / max(point_set.identification.validation_nrmse.max(), 1e-12))


def compute_hidden_mode_gain(
    point_set: OperatingPointSet, controller: LinearController, min_frequency: float
) -> float:
    """Return MAX_RESONANCE_FACTOR times the peak of |T| above `min_frequency` (rad/s). Under 1, the loop is safe."""
    nyquist = pi / controller.period_s
    if not 0 < min_frequency < nyquist:
        return 0.0 if min_frequency else MAX_RESONANCE_FACTOR
    A, B, _ = controller.cost.augment_model(point_set.design_model)
    s = 1j * np.geomspace(min_frequency, nyquist, GRID_POINT_COUNT)[:, None, None]
    complementary = controller.K @ np.linalg.solve(s * np.eye(len(A)) - A + B @ controller.K, B)
    return float(MAX_RESONANCE_FACTOR * np.abs(np.linalg.eigvals(complementary)).max())


def compute_unmodelled_power(point_set: OperatingPointSet, recordings: Sequence[Recording]) -> float:
    """Return the largest fraction of a control's variance at frequencies that the test functions remove.

    A mode there leaves no validation error, however plainly the samples show it.
    """
    cutoff = WINDOW_CUTOFF_RADIANS / point_set.identification.window_rms_s
    names = point_set.problem.layout.control_names
    spectra = (_compute_spectrum(recording.series[name]) for recording in recordings for name in names)
    return max(float(fractions[frequencies > cutoff].sum()) for frequencies, fractions in spectra)


def _compute_rms_squared_frequency(series: TimeSeries) -> float:
    """Return the RMS of w^2, in (rad/s)^2, over the lowest EXCITED_POWER_FRACTION of the signal's power."""
    frequencies, fractions = _compute_spectrum(series)
    count = np.searchsorted(fractions.cumsum(), EXCITED_POWER_FRACTION) + 1
    return sqrt(fractions[:count] @ frequencies[:count] ** 4 / max(fractions[:count].sum(), 1e-300))


def _compute_spectrum(series: TimeSeries) -> tuple[Floats, Floats]:
    """Return frequencies in rad/s, and the fraction of the signal's variance at each."""
    is_finite = np.isfinite(series.values)
    times, values = series.times[is_finite], series.values[is_finite]
    if len(times) < 2 or not np.ptp(values):
        return np.zeros(1), np.zeros(1)
    samples = np.interp(np.linspace(times[0], times[-1], len(times)), times, values)
    power = np.abs(np.fft.rfft((samples - samples.mean()) * np.hanning(len(samples)))) ** 2
    return 2 * pi * np.arange(len(power)) / np.ptp(times), power / max(power.sum(), 1e-300)
