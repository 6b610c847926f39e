"""A clock with the errors of real oscillators: offset, drift, wander, thermal variation, jitter and steps."""

from math import pi, sqrt
from typing import Any

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats, Integers, create_rng

WANDER_STEP_S = 0.25  # shorter than the clock estimator's bins of 1 s
WANDER_BLOCK_STEPS = 4096  # fixed, so that the random walk does not depend on when the clock is read


class ClockModel(Struct, frozen=True, kw_only=True):
    """The error of a clock in seconds, at true time t and with w = 2 pi / thermal_period:

    offset + 1e-6 (drift_ppm t + thermal_ppm (1 - cos(w t)) / w) + wander(t) + steps(t) + jitter.
    """

    offset: float = 0.0  # s
    drift_ppm: float = 0.0
    wander: float = 0.0  # random walk of the frequency, in ppm per square root of a second
    thermal_ppm: float = 0.0  # amplitude of a sinusoidal variation of the frequency
    thermal_period: float = 600.0  # s
    jitter: float = 0.0  # RMS error of each reading, in s
    steps: tuple[tuple[float, float], ...] = ()  # (true time, size), in s


class Clock:
    """Maps true time, in ns from the start of the run, to the readings of a `ClockModel`."""

    def __init__(self, model: ClockModel, seed: int = 0, name: str = "") -> None:
        self._model, self.jitter = model, model.jitter
        self._faults = [(start_s, size, 0.0) for start_s, size in model.steps]
        # Separate generators make the timestamps independent of the block size and of other readings.
        self._reading_rng = create_rng(seed, name, "jitter")
        self._timestamp_rng = create_rng(seed, name, "timestamp jitter")
        self._wander_rng = create_rng(seed, name, "wander")
        self._is_ideal = model == ClockModel()
        self._wander_times_s: Floats = np.zeros(1)
        self._wander_errors_s, self._wander_rate = np.zeros(1), 0.0

    def add_fault(self, true_s: float, *, step: float = 0.0, drift_ppm: float = 0.0) -> None:
        """From `true_s` on, add `step` seconds to the offset and `drift_ppm` to the drift."""
        self._faults.append((true_s, step, drift_ppm))
        self._is_ideal = False

    def compute_error(self, true_s: Any) -> Any:
        """Return the reading minus true time, in seconds and without jitter. `true_s` is a float or an array."""
        model = self._model
        error = model.offset + 1e-6 * model.drift_ppm * true_s
        if model.thermal_ppm:
            angular_frequency = 2 * pi / model.thermal_period
            error += 1e-6 * model.thermal_ppm * (1 - np.cos(angular_frequency * true_s)) / angular_frequency
        if model.wander:
            self._extend_wander(np.max(true_s, initial=0.0))
            error += np.interp(true_s, self._wander_times_s, self._wander_errors_s)
        for start_s, step, drift_ppm in self._faults:
            error += (true_s >= start_s) * (step + 1e-6 * drift_ppm * (true_s - start_s))
        return error

    def read_time(self, true_ns: int) -> int:
        """Return the reading at `true_ns`, in ns."""
        if self._is_ideal and not self.jitter:
            return true_ns
        error = self.compute_error(true_ns * 1e-9)
        if self.jitter:
            error += self._reading_rng.normal(0.0, self.jitter)
        return true_ns + round(float(error) * 1e9)

    def read_timestamps(self, true_ns: Integers) -> Integers:
        """Return the reading at each of `true_ns`, in ns."""
        if self._is_ideal and not self.jitter:
            return true_ns
        error = self.compute_error(true_ns * 1e-9)
        if self.jitter:
            error += self._timestamp_rng.normal(0.0, self.jitter, len(true_ns))
        timestamps_ns: Integers = true_ns + np.rint(error * 1e9).astype(np.int64)
        return timestamps_ns

    def _extend_wander(self, true_s: float) -> None:
        """Integrate the random walk of the frequency up to at least `true_s`."""
        while self._wander_times_s[-1] < true_s:
            step_std = 1e-6 * self._model.wander * sqrt(WANDER_STEP_S)
            rates = self._wander_rate + np.cumsum(self._wander_rng.normal(0.0, step_std, WANDER_BLOCK_STEPS))
            errors = self._wander_errors_s[-1] + WANDER_STEP_S * np.cumsum(rates)
            self._wander_rate = rates[-1]
            self._wander_errors_s = np.concatenate([self._wander_errors_s, errors])
            self._wander_times_s = np.arange(len(self._wander_errors_s), dtype=float) * WANDER_STEP_S
