"""The initial pulse-response test: single pulses on one input at a time, until the states respond clearly.

A pulse is amplitude * (1 - s^2) (1 - 5 s^2) for |s| < 1. Its integral and its first moment are zero, so even a
double integrator ends where it began. Pulses first grow in amplitude, at a width too short to move any state far,
and only then in width. So each response is at most a few times the previous one, whatever the gain and the friction.

The *utilization* of a state is the fraction of the distance to its soft limit that it has moved.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.safety import compute_soft_limits
from hil_controller.control.signal_layout import Range, SignalLayout, State
from hil_controller.experiment.context import RigContext, RigCoroutine
from hil_drivers.errors import RigError
from hil_drivers.rig import Mode

INITIAL_GAIN_HINT = (
    "an unstable rig needs a stabilizing controller in learning.initial_gain or controls.NAME.pid"
)

CLEARANCE_FRACTION = 0.05  # of the envelope's width, kept beyond a state that rests near or outside a bound
MIN_MARGIN = 1e-100  # avoids a division by zero at a bound
# Span of the finite difference for a derived rate, which attenuates quantization noise.
RATE_DIFFERENCE_TICKS = 8
DEFAULT_HALF_RANGE = 1.0  # in each state's unit; scales the motion when no state has a limit

# Of the largest amplitude, which is safe for a rig with a very high gain.
INITIAL_AMPLITUDE_FRACTION = 1 / 256
INITIAL_WIDTH_TICKS = 8  # so short that even a full pulse just beyond a dead zone moves a fast rig little
MAX_UNRESPONSIVE_WIDTH_TICKS = 4096  # no response to a full-amplitude pulse this wide indicates a fault
CAUTIOUS_GROWTH = 1.45  # ratio of widths until the response grows regularly
MAX_CAUTIOUS_WIDTH_TICKS = 512  # bounds the time that this takes on a rig that does not respond
MAX_WIDTH_TICKS = 32768  # bounds the duration of the test
# A state that has not responded by then is taken as not driven by this input.
MAX_SLOW_STATE_WIDTH_TICKS = 1024
BREAKAWAY_WIDTH_TICKS = 256  # long enough for a state to accelerate once static friction is exceeded
BREAKAWAY_GROWTH = 1.3  # ratio of amplitudes; small, since the response jumps at breakaway
PAUSE_TICKS = 64  # after a pulse, plus half its width, to observe a delayed response

# Well above typical noise, and safe even if the next response is several times larger.
TARGET_UTILIZATION = 0.05
SLOW_STATE_UTILIZATION = 0.0125  # a quarter of the target; a state with less needs wider pulses
BREAKAWAY_UTILIZATION = TARGET_UTILIZATION / 2  # a state that moves this far is not held by friction
MAX_BREAKAWAY_UTILIZATION = 0.4  # of any state, while the amplitude grows to free another
DIVERGENCE_UTILIZATION = 0.8  # no pulse of this test moves a stable rig this far
MIN_DIVERGENCE_SPEED_RATIO = 1.5  # to the drift at the start; a tank that drains does not accelerate
UNLIMITED_DIVERGENCE_UTILIZATION = 20.0  # the same with no limits, where the envelope is only a scale
REST_RANGE_FRACTION = 0.0025  # of the envelope's width; less motion in one pause does not mask a response

MIN_RESPONSE_TO_NOISE = 4.0  # multiples of the noise bound plus the sensor's resolution
# A response that grows less over two doublings of the width is at its static gain.
SATURATED_RESPONSE_RATIO = 1.2
MAX_SPEED_RATIO = 1.05  # between consecutive pauses; a rig that accelerates more may be unstable
INITIAL_PAUSE_COUNT = 16  # to wait for a rig that coasts, before the first pulse
LATER_PAUSE_COUNT = 2  # the same between inputs, where the pauses are longer
MAX_PAUSE_COUNT = 64  # to wait for a rig that accelerates


@dataclass(frozen=True)
class OperatingEnvelope:
    """The range in which the experiment keeps each state, and the hard limits beyond it."""

    low: Floats
    high: Floats
    hard_low: Floats
    hard_high: Floats
    has_limits: bool  # False if no state has a limit or a range, so that the bounds only scale the motion

    def extend_to(self, state: Floats) -> OperatingEnvelope:
        """Return the envelope with some clearance around `state`, up to half of the way to a hard limit."""
        width = self.high - self.low
        clearance = CLEARANCE_FRACTION * np.where(np.isfinite(width), width, 0.0)
        low = np.minimum(self.low, np.maximum(state - clearance, (state + self.hard_low) / 2))
        high = np.maximum(self.high, np.minimum(state + clearance, (state + self.hard_high) / 2))
        return replace(self, low=low, high=high)

    def shrink_toward(self, low: Floats, high: Floats, utilization: float) -> OperatingEnvelope:
        """Return the envelope at this `utilization` around [`low`, `high`]."""
        return replace(
            self, low=low + utilization * (self.low - low), high=high + utilization * (self.high - high)
        )

    def compute_utilization(self, states: Floats, low: Floats, high: Floats) -> Floats:
        """Return how far the rows of `states` leave [low, high]: 0 for not at all, 1 for up to a bound."""
        above = (states.max(axis=0) - high) / np.maximum(self.high - high, MIN_MARGIN)
        below = (low - states.min(axis=0)) / np.maximum(low - self.low, MIN_MARGIN)
        return np.asarray(np.maximum(np.maximum(above, below), 0.0))

    def compute_margin(self, low: Floats, high: Floats) -> Floats:
        """Return the distance from [low, high] to the nearer bound."""
        return np.asarray(np.maximum(np.minimum(self.high - high, low - self.low), MIN_MARGIN))


def get_setpoint_bounds(states: Sequence[State]) -> tuple[Floats, Floats]:
    """Return the lowest and the highest setpoint of each state."""
    low, high = np.array([state.setpoint_range or (state.setpoint,) * 2 for state in states]).T
    return low, high


def build_envelope(
    states: Sequence[State], explore_ranges: Sequence[Range | None], initial_state: Floats
) -> OperatingEnvelope:
    """Return the soft limits, narrowed to `explore_ranges`. With neither, return a box around setpoints and start."""
    unlimited = -np.inf, np.inf
    limits = np.array([state.limit or unlimited for state in states])
    hard_low, hard_high = limits.T
    if any(state.limit for state in states) or any(explore_ranges):
        low, high = np.array([compute_soft_limits(*limit) for limit in limits.tolist()]).T
        range_low, range_high = np.array([bounds or unlimited for bounds in explore_ranges or [None]]).T
        return OperatingEnvelope(
            np.maximum(low, range_low), np.minimum(high, range_high), hard_low, hard_high, has_limits=True
        )
    low, high = get_setpoint_bounds(states)
    half_range = np.array([np.inf if state.rate_of else DEFAULT_HALF_RANGE for state in states])
    low, high = np.minimum(low, initial_state) - half_range, np.maximum(high, initial_state) + half_range
    return OperatingEnvelope(low, high, hard_low, hard_high, has_limits=False)


def compute_states(rows: Floats, layout: SignalLayout, rate_hz: float) -> Floats:
    """Return all the states from consecutive `rows` of a rig's channels. Derived rates are finite differences."""
    states, span = np.zeros((len(rows), layout.state_count)), RATE_DIFFERENCE_TICKS
    states[:, layout.measured_indices] = rows[:, : layout.measurement_count]
    if len(rows) > span:
        rates = np.pad((states[span:] - states[:-span]) * rate_hz / span, ((span, 0), (0, 0)), mode="edge")
        states[:, layout.derived_indices] = rates[:, [layout.derived_from[i] for i in layout.derived_indices]]
    return states


def _create_pulse(width_ticks: int) -> Floats:
    """Return a pulse of unit amplitude, followed by its pause."""
    s = np.linspace(-1, 1, width_ticks + 2)[1:-1]
    shape = (1 - s**2) * (1 - 5 * s**2)
    return np.pad(shape - shape.mean(), (0, width_ticks // 2 + PAUSE_TICKS))


class PulsedInput(NamedTuple):
    column: int  # in the rows of the excitation
    name: str
    max_amplitude: float


@dataclass(frozen=True)
class PulseResponse:
    """The first pulse on an input that reached TARGET_UTILIZATION, or the largest response that any pulse can give."""

    amplitude: float
    width_ticks: int
    utilization: float  # the largest of any state
    max_width_ticks: int  # of the later pulses for slower states
    has_stiction: bool = False  # a state did not move until the amplitude was raised


@dataclass(frozen=True)
class PulseTestResult:
    responses: list[PulseResponse]  # for each input
    envelope: OperatingEnvelope
    noise_bounds: Floats  # of each state: about five standard deviations, plus the sensor's resolution


class PulseTest:
    """Runs the test on a rig whose excitation has `input_count` columns.

    `arm_guard` loads the rig's initial law with the given envelope as its soft limits, which also ends a fallback.
    """

    def __init__(
        self,
        context: RigContext,
        layout: SignalLayout,
        explore_ranges: Sequence[Range | None],
        input_count: int,
        arm_guard: Callable[[OperatingEnvelope], None],
    ) -> None:
        self._context, self._layout, self._input_count = context, layout, input_count
        self._explore_ranges, self._arm_guard = explore_ranges, arm_guard
        self._recent_states = np.zeros((1, layout.state_count))  # during the last pulse or pause
        self._envelope = build_envelope(layout.states, explore_ranges, self._recent_states[0])
        self._baseline: Floats | None = None  # the state before the present input's first pulse
        self._initial_speeds: Floats | None = None  # per tick, before any pulse
        self._noise_bound = self._resolution = self._peak_utilization = np.zeros(layout.state_count)
        self._is_unresponsive = np.array(
            [bool(state.limit or state.is_regulated) and not state.rate_of for state in layout.states]
        )

    def run(self, inputs: Sequence[PulsedInput]) -> RigCoroutine[PulseTestResult]:
        """Test each of `inputs`. Raises RigError if the rig does not respond, or diverges."""
        yield from self._apply_excitation(np.zeros((PAUSE_TICKS, self._input_count)))
        self._envelope = build_envelope(self._layout.states, self._explore_ranges, self._recent_states[-1])
        self._initial_speeds = np.ptp(self._recent_states, axis=0) / len(self._recent_states)
        self._extend_envelope(self._recent_states[-1])
        self._estimate_noise()
        yield from self._wait_until_at_rest(PAUSE_TICKS, INITIAL_PAUSE_COUNT)
        self._estimate_noise()
        sizes = []
        for pulsed in inputs:
            self._baseline = self._recent_states[-1]
            sizes.append((yield from self._find_pulse_size(pulsed)))
            yield from self._wait_until_at_rest(PAUSE_TICKS, LATER_PAUSE_COUNT)
        responses = []
        for pulsed, (amplitude, width, utilization) in zip(inputs, sizes):
            self._baseline = self._recent_states[-1]
            last_amplitude, max_width = yield from self._excite_slow_states(
                pulsed, amplitude, width, utilization
            )
            response = PulseResponse(amplitude, width, float(utilization.max()), max_width)
            responses.append((yield from self._find_breakaway_amplitude(pulsed, last_amplitude, response)))
        return PulseTestResult(responses, self._envelope, self._noise_bound + self._resolution)

    def _find_pulse_size(self, pulsed: PulsedInput) -> RigCoroutine[tuple[float, int, Floats]]:
        """Return the amplitude, width and utilization of the first pulse that reaches the target or saturates."""
        amplitude, width = pulsed.max_amplitude * INITIAL_AMPLITUDE_FRACTION, INITIAL_WIDTH_TICKS
        history: list[tuple[int, Floats]] = []  # widths and responses at the largest amplitude
        while True:
            response, utilization = yield from self._apply_pulse(pulsed, amplitude, width)
            if utilization.max() > TARGET_UTILIZATION:
                return amplitude, width, utilization
            if amplitude < pulsed.max_amplitude:
                growth = 4.0 if utilization.max() < TARGET_UTILIZATION / 8 else 2.0
                amplitude = min(pulsed.max_amplitude, amplitude * growth)
                continue
            earlier = [past for past_width, past in history if 4 * past_width <= width]
            is_saturated = bool(earlier) and all(response <= SATURATED_RESPONSE_RATIO * earlier[-1])
            if response.any() and (is_saturated or width >= MAX_WIDTH_TICKS):
                return amplitude, width, utilization
            if not response.any() and width >= MAX_UNRESPONSIVE_WIDTH_TICKS:
                raise RigError(
                    f"a pulse of {amplitude:.3g} on {pulsed.name} for {width / self._context.limits.rate_hz:.3g} s "
                    "moved no state; check its power and wiring, the sensors, and that its limit exceeds the static "
                    "friction"
                )
            # A dead zone behind a lag shows no response, and then one that rises faster than an inertia's.
            is_regular = response.any() and any(
                past.any() and all(response * (past > 0) <= (width / past_width) ** 3 * past)
                for past_width, past in history[-1:]
            )
            history.append((width, response))
            growth = 2.0 if is_regular or width >= MAX_CAUTIOUS_WIDTH_TICKS else CAUTIOUS_GROWTH
            width = round(
                width
                * (CAUTIOUS_GROWTH if utilization.max() * CAUTIOUS_GROWTH > TARGET_UTILIZATION else growth)
            )

    def _excite_slow_states(
        self, pulsed: PulsedInput, amplitude: float, width: int, utilization: Floats
    ) -> RigCoroutine[tuple[float, int]]:
        """Apply lower and wider pulses while a state has not responded. Returns the last amplitude and width."""
        is_bounded = np.isfinite(self._envelope.high - self._envelope.low)
        while (
            utilization.max() > SLOW_STATE_UTILIZATION
            and self._peak_utilization[is_bounded].min() < SLOW_STATE_UTILIZATION
            and width < MAX_SLOW_STATE_WIDTH_TICKS
        ):
            amplitude, width = amplitude * min(1.0, TARGET_UTILIZATION / utilization.max()), 2 * width
            _, utilization = yield from self._apply_pulse(pulsed, amplitude, width)
        return amplitude, width

    def _find_breakaway_amplitude(
        self, pulsed: PulsedInput, amplitude: float, response: PulseResponse
    ) -> RigCoroutine[PulseResponse]:
        """Increase the amplitude while static friction may hold one state as another, such as a current, moves."""
        is_unresponsive = self._is_unresponsive.copy()
        width = min(max(response.width_ticks, BREAKAWAY_WIDTH_TICKS), response.max_width_ticks)
        self._baseline, utilization = self._recent_states[-1], np.zeros(len(is_unresponsive))
        while (
            (amplitude < pulsed.max_amplitude or width < response.max_width_ticks)
            and utilization.max() < MAX_BREAKAWAY_UTILIZATION
            and (utilization[is_unresponsive] < BREAKAWAY_UTILIZATION).any()
        ):
            if amplitude == pulsed.max_amplitude:  # a lag before the dead zone passes more of a wider pulse
                width = round(BREAKAWAY_GROWTH * width)
            amplitude = min(pulsed.max_amplitude, BREAKAWAY_GROWTH * amplitude)
            _, utilization = yield from self._apply_pulse(pulsed, amplitude, width)
            response = replace(
                response,
                amplitude=max(amplitude, response.amplitude),
                utilization=float(utilization.max()),
                has_stiction=True,
            )
        return response

    def _apply_pulse(
        self, pulsed: PulsedInput, amplitude: float, width: int
    ) -> RigCoroutine[tuple[Floats, Floats]]:
        """Return each state's peak response, or 0 if that is within its noise, and its utilization."""
        rows = np.outer(amplitude * _create_pulse(width), np.arange(self._input_count) == pulsed.column)
        before = self._recent_states[-PAUSE_TICKS:]
        yield from self._apply_excitation(rows)
        increments = np.abs(np.diff(self._recent_states, axis=0))
        min_increments = np.min(increments, axis=0, where=increments > 0, initial=np.inf)
        self._resolution = np.where(min_increments < np.inf, min_increments, self._resolution)
        displacement, uncertainty = self._recent_states - before[-1], self._noise_bound + self._resolution
        # A displacement counts only as far as it also exceeds the drift that the rig had before any pulse.
        assert self._initial_speeds is not None
        drift = np.clip((before[-1] - before[0]) / len(before), -self._initial_speeds, self._initial_speeds)
        detrended = displacement - np.arange(len(displacement))[:, None] * drift
        upward, downward = (
            np.maximum(
                np.minimum((sign * displacement).max(axis=0), (sign * detrended).max(axis=0)) - uncertainty,
                0.0,
            )
            for sign in (1, -1)
        )
        response, start = np.maximum(upward, downward), self._recent_states[0]
        response *= response > MIN_RESPONSE_TO_NOISE * uncertainty
        utilization = self._envelope.compute_utilization(start + np.array([upward, -downward]), start, start)
        self._is_unresponsive &= (response == 0) & (utilization < BREAKAWAY_UTILIZATION)
        self._peak_utilization = np.maximum(self._peak_utilization, utilization)
        return response, utilization

    def _wait_until_at_rest(self, pause_ticks: int, min_pause_count: int) -> RigCoroutine[None]:
        """Pause until the rig is at rest or, after `min_pause_count` pauses, is not accelerating."""
        previous_motion = np.inf
        for pause_count in range(1, MAX_PAUSE_COUNT):
            yield from self._apply_excitation(np.zeros((pause_ticks, self._input_count)))
            ranges = np.ptp(self._recent_states, axis=0) - 2 * self._noise_bound
            motion = np.max(ranges / (self._envelope.high - self._envelope.low))
            if motion < REST_RANGE_FRACTION:
                return
            if pause_count >= min_pause_count and motion <= MAX_SPEED_RATIO * previous_motion:
                return
            previous_motion = motion

    def _apply_excitation(self, rows: Floats) -> RigCoroutine[None]:
        """Queue `rows`, and record and check the response until they have been applied."""
        context, blocks = self._context, list[Floats]()
        end = context.tick + len(rows)
        context.rig.queue_excitation(rows)
        while context.tick < end or sum(map(len, blocks)) < PAUSE_TICKS / 2:
            yield min(end, context.tick + context.block_ticks)
            if len(block := context.complete_rows):
                blocks.append(block)
                self._check_divergence(compute_states(block, self._layout, context.limits.rate_hz))
        self._recent_states = compute_states(np.vstack(blocks), self._layout, context.limits.rate_hz)

    def _estimate_noise(self) -> None:
        """For white noise, the bound is 2 sqrt(6), about 5, standard deviations."""
        self._noise_bound = 2 * np.std(np.diff(self._recent_states, 2, axis=0), axis=0)

    def _extend_envelope(self, state: Floats) -> None:
        self._envelope = self._envelope.extend_to(state)
        self._arm_guard(self._envelope)

    def _check_divergence(self, states: Floats) -> None:
        """Raise RigError if a state accelerates out of the envelope. Follow one that only drifts toward its rest."""
        status = self._context.state
        index = status.fault_channel_index if status.mode is Mode.FALLBACK else None
        if self._baseline is not None:
            utilization = self._envelope.compute_utilization(states, self._baseline, self._baseline)
            threshold = (
                DIVERGENCE_UTILIZATION if self._envelope.has_limits else UNLIMITED_DIVERGENCE_UTILIZATION
            )
            if utilization.max() > threshold:
                index = int(utilization.argmax())
        if index is None or self._initial_speeds is None:
            return
        motion = np.ptp(states[:, index]) - 2 * self._noise_bound[index]
        if motion > MIN_DIVERGENCE_SPEED_RATIO * self._initial_speeds[index] * len(states):
            name = self._layout.state_names[index]
            raise RigError(
                f"{name} diverged during the pulse test, so the rig was stopped; {INITIAL_GAIN_HINT}"
            )
        self._baseline = None if self._baseline is None else states[-1]
        self._extend_envelope(states[-1])
