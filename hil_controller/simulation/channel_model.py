"""Sensor and actuator models: latency, noise, quantization and injected faults."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, count
from math import floor, isfinite, log, nan

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats, create_rng
from hil_controller.messages import Message

# Called once per tick. The builtin `float` serves as the identity, which callers detect and omit.
type SampleFilter = Callable[[float], float]

RANDOM_BLOCK_SIZE = 256  # samples per call of the generator, which amortizes its overhead


class LogarithmicQuantizer(Struct, frozen=True, tag="log"):
    """Equation 21 of Fotiadis et al.: the relative error is at most (1 - rho) / (1 + rho).

    q(v) = sign(v) 2 rho / (1 + rho) alpha rho^k, with k = floor(log(|v| / alpha) / log(rho)).
    """

    rho: float
    alpha: float = 1.0

    def create_filter(self) -> SampleFilter:
        rho, alpha = self.rho, self.alpha
        if rho == 1.0:
            return float
        log_rho, level = log(rho), 2 * rho / (rho + 1) * alpha

        def quantize(value: float) -> float:
            if value == 0.0 or not isfinite(value):
                return value
            magnitude = level * rho ** floor(log(abs(value) / alpha) / log_rho)
            return magnitude if value > 0.0 else -magnitude

        return quantize

    def quantize_array(self, values: Floats) -> Floats:
        """The vectorized form, for finite `values`."""
        if self.rho == 1.0:
            return values
        log_rho, level = log(self.rho), 2 * self.rho / (self.rho + 1) * self.alpha
        exponents = np.floor(np.log(np.abs(values) / self.alpha + (values == 0)) / log_rho)
        return np.asarray(np.sign(values) * level * np.exp(log_rho * exponents))


class UniformQuantizer(Struct, frozen=True, tag="uniform"):
    """Rounds to the nearest multiple of `step`, like an encoder or an ADC."""

    step: float

    def create_filter(self) -> SampleFilter:
        step = self.step
        return lambda value: step * ((value / step + 0.5) // 1.0)

    def quantize_array(self, values: Floats) -> Floats:
        return self.step * np.floor(values / self.step + 0.5)


type Quantizer = LogarithmicQuantizer | UniformQuantizer


class ChannelModel(Struct, frozen=True, kw_only=True):
    """The errors of one channel, applied in the order latency, noise, quantizer, stuck value, loss."""

    name: str
    latency: float = 0.0  # seconds
    noise: float = 0.0  # RMS of white Gaussian noise
    quantizer: Quantizer | None = None
    loss: float = 0.0  # probability that a sample becomes NaN
    stuck: bool = False  # repeats its first value

    def create_delay_filter(self, period_s: float, initial_value: float) -> SampleFilter:
        """Return a delay line with linear interpolation between ticks, filled with `initial_value`."""
        if not self.latency:
            return float
        whole_ticks, fraction = divmod(round(self.latency / period_s, 9), 1.0)
        length = int(whole_ticks) + 2
        line = deque([initial_value] * length, maxlen=length)

        def apply_delay(value: float) -> float:
            line.append(value)
            return line[1] + fraction * (line[0] - line[1])

        return apply_delay

    def create_distortion_filter(self, seed: int) -> SampleFilter:
        """Return a filter for everything except the latency."""
        distort = self.quantizer.create_filter() if self.quantizer else float
        if self.noise:
            noise_rng = create_rng(seed, self.name, "noise")
            noise = _iter_samples(lambda: noise_rng.normal(0.0, self.noise, RANDOM_BLOCK_SIZE))
            distort = compose_filters(lambda value: value + next(noise), distort)
        if self.stuck:
            first_value: dict[None, float] = {}
            distort = compose_filters(distort, lambda value: first_value.setdefault(None, value))
        if self.loss:
            loss_rng = create_rng(seed, self.name, "loss")
            uniform = _iter_samples(lambda: loss_rng.random(RANDOM_BLOCK_SIZE))
            distort = compose_filters(distort, lambda value: nan if next(uniform) < self.loss else value)
        return distort


class ChannelFilter:
    """The filters of one channel, whose model a fault can replace during a run."""

    def __init__(self, model: ChannelModel, seed: int, period_s: float, initial_value: float) -> None:
        self._model, self._seed, self._period_s = model, seed, period_s
        self.delay = model.create_delay_filter(period_s, initial_value)
        self.distort = model.create_distortion_filter(seed)

    @property
    def combined_filter(self) -> SampleFilter:
        return compose_filters(self.delay, self.distort)

    def set_model(self, model: ChannelModel, true_value: float) -> None:
        """Replace the model. If the latency changes, the new delay line is filled with `true_value`."""
        if model.latency != self._model.latency:
            self.delay = model.create_delay_filter(self._period_s, true_value)
        self._model, self._seed = model, self._seed + 1  # the same seed would repeat the noise
        self.distort = model.create_distortion_filter(self._seed)


class Fault(Message, frozen=True, kw_only=True, tag="fault"):
    """A fault to inject into a channel. Each field adds to the channel's existing errors."""

    channel: str
    duration: float | None = None  # seconds; None: until the end of the run
    step: float = 0.0  # of the clock, seconds
    drift_ppm: float = 0.0
    jitter: float = 0.0  # of the timestamps, seconds
    death: bool = False  # terminates the channel's node
    latency: float = 0.0  # seconds
    loss: float = 0.0
    stuck: bool = False
    quantizer: Quantizer | None = None

    @property
    def alters_values(self) -> bool:
        """Whether the rig must apply it to the samples. The channel's node applies the clock faults."""
        return bool(self.latency or self.loss or self.stuck or self.quantizer)


class NodeFault(Message, frozen=True, kw_only=True, tag="nodefault"):
    """Notifies a channel's node of a fault. It is sent after the last samples that precede `at_ns`."""

    fault: Fault
    at_ns: int
    sign: int  # 1 when the fault starts, -1 when it ends


def compose_filters(first: SampleFilter, second: SampleFilter) -> SampleFilter:
    """Return value -> second(first(value)), without a call for an identity."""
    return second if first is float else first if second is float else lambda value: second(first(value))


def _iter_samples(draw_block: Callable[[], Floats]) -> Iterator[float]:
    return chain.from_iterable(draw_block().tolist() for _ in count())
