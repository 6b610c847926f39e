"""Waveforms that drive a rig: excitation in the explore phase, and disturbances in the operate phase."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import pi, sqrt

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats, create_rng

type Waveform = Callable[[Floats], Floats]  # from times in seconds to values

SINE_COUNT = 20  # in a multisine: 10 per decade for a band of two decades
PHASOR_ROW_COUNTS = range(128, 1025)  # for fewer times, sines are as fast; more are not a block of ticks


@dataclass(frozen=True)
class MultisineWaveform:
    """The sum over k of amplitudes[k] sin(angular_frequencies[k] t + phases[k])."""

    angular_frequencies: Floats  # rad/s, increasing
    phases: Floats  # rad
    amplitudes: Floats

    def __call__(self, times: Floats) -> Floats:
        if len(times) in PHASOR_ROW_COUNTS and times[-1] > times[0]:
            rate_hz = float(f"{(len(times) - 1) / (times[-1] - times[0]):.10g}")
            if (
                np.abs((times[1:] - times[:-1]) * rate_hz - 1).max() < 1e-6
            ):  # uniform: use the addition theorem
                weights = self.amplitudes * np.exp(1j * (times[0] * self.angular_frequencies + self.phases))
                phasors = _tabulate_phasors(self.angular_frequencies.tobytes(), rate_hz)
                return np.asarray((phasors[: len(times)] @ weights).imag)
        return np.asarray(np.sin(times[:, None] * self.angular_frequencies + self.phases) @ self.amplitudes)

    @property
    def rms(self) -> float:
        return float(np.linalg.norm(self.amplitudes)) / sqrt(2)

    @property
    def band(self) -> tuple[float, float]:
        """The lowest and highest frequency, in Hz."""
        return float(self.angular_frequencies[0]) / (2 * pi), float(self.angular_frequencies[-1]) / (2 * pi)


@lru_cache(maxsize=64)
def _tabulate_phasors(angular_frequencies: bytes, rate_hz: float) -> NDArray[np.complex128]:
    """Return exp(j w k / rate_hz), with a row for each tick k and a column for each frequency w."""
    return np.exp(
        1j / rate_hz * np.outer(np.arange(PHASOR_ROW_COUNTS[-1]), np.frombuffer(angular_frequencies))
    )


def design_multisine(band: tuple[float, float], rms: float, rng: np.random.Generator) -> MultisineWaveform:
    """Draw sines of equal amplitude and random phase, one in each of SINE_COUNT logarithmic bins of `band` (Hz)."""
    low, high = band
    exponents = (np.arange(SINE_COUNT) + rng.random(SINE_COUNT)) / SINE_COUNT
    angular_frequencies = 2 * pi * low * (high / low) ** exponents
    phases = rng.uniform(0, 2 * pi, SINE_COUNT)
    return MultisineWaveform(angular_frequencies, phases, np.full(SINE_COUNT, rms * sqrt(2 / SINE_COUNT)))


class Multisine(Struct, frozen=True, tag="random"):
    """A random multisine, determined by the run's seed and the channel's name."""

    rms: float
    band: tuple[float, float]  # Hz

    def create_waveform(self, seed: int, name: str) -> Waveform:
        return design_multisine(self.band, self.rms, create_rng(seed, name, "probe"))


class Sine(Struct, frozen=True, tag="sine"):
    """amplitude sin(2 pi frequency t + phase)."""

    amplitude: float
    frequency: float  # Hz
    phase: float = 0.0  # rad

    def create_waveform(self, seed: int, name: str) -> Waveform:
        return lambda times: self.amplitude * np.sin(2 * pi * self.frequency * times + self.phase)


class Step(Struct, frozen=True, tag="step"):
    """`amplitude` for at <= t < until (seconds), and zero otherwise."""

    amplitude: float
    at: float = 0.0
    until: float = np.inf

    def create_waveform(self, seed: int, name: str) -> Waveform:
        return lambda times: self.amplitude * ((times >= self.at) & (times < self.until)).astype(float)


type Signal = Multisine | Sine | Step
