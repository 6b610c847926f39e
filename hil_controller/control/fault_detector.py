"""The safety monitor's tests for sensor and actuator faults. The firmware's hil_faults.c implements the same tests.

A load can explain any residual of a model, so the tests check only what no load that the controller can hold causes:

    jump         the reading changes faster than the plant can
    frozen       the reading is constant, apart from noise, although the control changes or saturates
    no_response  the control saturates and the reading does not approach its target
    wrong_way    the control saturates and the reading moves away from its target without braking
    oscillation  the control swings into saturation repeatedly, with no setpoint change or excitation

See docs/theory/safety_monitor.md.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import cycle
from math import ceil, copysign, inf, isfinite, nan

from msgspec.structs import replace

from hil_controller.control.signal_layout import list_feedback_indices
from hil_drivers.control_law import Limits, Rows
from hil_drivers.controller import FaultCause
from hil_drivers.fault_detection import (
    MAX_CHECK_COUNT,
    UNLIMITED,
    FaultThresholds,
    LoopThresholds,
    SensorThresholds,
    truncate_to_bfloat16,
)

FAULT_MESSAGES = {
    "jump": "{state} jumped faster than the plant can move, so the rig was stopped; its sensor is probably "
    "unplugged, loose or reversed",
    "frozen": "{state} stayed constant while its control acted on it, so the rig was stopped; its sensor "
    "is probably frozen, unplugged or detached, or the actuator is stalled or has no power",
    "no_response": "{state} did not approach its setpoint with its control saturated, so the rig was stopped; the "
    "actuator is probably stalled, stuck or overloaded, or the sensor is detached",
    "wrong_way": "{state} moved away from its setpoint with its control saturated, so the rig was stopped; probably "
    "the actuator runs away or has no power, its leads or the sensor are reversed, or the load is too large",
    "oscillation": "{state} oscillated and saturated its control repeatedly, so the rig was stopped; the plant's "
    "gain or delay has probably increased, so learn the policy again",
}

ACTUATOR_FAULTS = "no_response", "wrong_way"  # the actuator may not follow a stop ramp, so they get none

JUMP_RATIO = 4.0  # to the previous change; a fast but continuous motion stays below it
PULSE_FRACTION = 0.25  # of the control's range; overcomes any stiction that leaves the loop controllable
FIRST_PULSE_RATIO = 0.25  # to that size, where a saturated control may just be too weak for the setpoint
OSCILLATION_SWING = 0.375  # of the control's range, from the limit; far above the control's noise
SATURATION_HYSTERESIS = 0.25  # of that swing; still above the control's noise
MAX_SATURATION_COUNT = 8  # a step response saturates two or three times
# A motion the wrong way is a swing of an oscillation after this many saturations, if the last two are at most this
# fraction of `max_period` apart, which is 0.75 periods at crossover.
MIN_OSCILLATION_COUNT, MAX_SWING_FRACTION = 3, 0.25
MAX_QUIET_CHECKS = 128  # noise of 0.4 quantizer steps repeats a value so often with a probability of 1e-13
MIN_QUIET_CHANGE = (
    2.0**-8
)  # of the resolution; a reading whose last change was smaller has converged, not frozen
MAX_SCORE = 10  # windows without progress
WRONG_WAY_SCORE = 5  # so two windows are needed, and a load step within one is tolerated

# Without a model, the durations assume at most 2,000 ticks per time constant, and a dead time of a quarter of it.
DEFAULT_RESPONSE_TICKS, MIN_DEFAULT_RESPONSE_S = 500, 1.0
MIN_RESPONSE_TICKS = 100  # where a law's integral time gives the time scale
DEFAULT_DEAD_BAND = 0.05  # of the control's range; typical of stiction
DEFAULT_EFFORT = 0.1  # of the control's range, beyond the dead band, for one response time
PULSED_EFFORT = 0.025  # the same before a test pulse, which unlike a stop is harmless to a healthy rig
DEFAULT_RESOLUTION = 0.01  # of the state's range; above the noise of a usable sensor
DEFAULT_BRAKING_WINDOWS = 16


class _Phase(Enum):
    """The state of the test of a constant reading."""

    SETTLING = auto()  # for one timeout, after which the control is an equilibrium input
    SUMMING = auto()  # the effort relative to that input
    WAITING = auto()  # for the response to that effort
    PULSING = auto()


_SETTLING, _SUMMING, _WAITING, _PULSING = _Phase  # globals are faster to read than enum members


class _LoopTest:
    """The progress and oscillation tests of one control and its sensor."""

    def __init__(self, thresholds: LoopThresholds, low: float, high: float) -> None:
        self.is_demanding = False  # `is_short_of_target`, at a reading that a weak actuator would pass
        self.was_pulsed = False  # in saturation, since the reading was last at its target
        self.is_quiet = (
            False  # an exactly constant reading was tested by a pulse, since the target last changed
        )
        self.side = 0  # of the last saturation: -1 or 1
        self.saturation_count = 0
        self._thresholds, self.resolution = thresholds, truncate_to_bfloat16(thresholds.resolution)
        self._max_coupling = self.resolution * ((1 << thresholds.coupling_exponent) >> 1)
        self._low, self._high = low, high
        self.min_swing = truncate_to_bfloat16(OSCILLATION_SWING * (high - low))
        self.hysteresis = SATURATION_HYSTERESIS * self.min_swing
        self._is_saturated = self._has_error = self._has_swung = self._has_touched_limit = False
        self._was_swing_fast = False
        self._period_count = self._window_count = self._score = 0
        self._window_start, self._previous_progress = 0.0, nan

    @property
    def is_short_of_target(self) -> bool:
        """Whether the control is saturated toward a target that the reading has not reached."""
        return self._is_saturated and self._has_error

    @property
    def is_in_transient(self) -> bool:
        """Whether the control has saturated recently, and does not rest at its limit."""
        return bool(self.saturation_count) and (self.is_demanding or not self._is_saturated)

    @property
    def is_moving_away(self) -> bool:
        """Whether the reading moved away from its target in the last window, against the saturated control."""
        return self.is_demanding and self._previous_progress < 0

    def classify_motion(self) -> str:
        """Return the kind of the fault for a reading that moves away from its target."""
        is_oscillating = self._was_swing_fast and self.saturation_count >= MIN_OSCILLATION_COUNT
        return "oscillation" if is_oscillating else "wrong_way"

    def check_response(self, y: float, target: float, u: float, is_excited: bool) -> str | None:
        if self.was_pulsed and abs(target - y) < self.resolution:
            self.was_pulsed = False
        side = 1 if u >= self._high else -1 if u <= self._low else 0
        if not (side or self._is_saturated or self.saturation_count):
            return None
        if self.side and side != self.side:
            distance = self._high - u if self.side > 0 else u - self._low
            if distance >= self.hysteresis:
                self._is_saturated = self.is_demanding = False
                self._has_swung |= distance >= self.min_swing
        self._count_saturations(side, is_excited)
        if self.saturation_count >= MAX_SATURATION_COUNT:
            return "oscillation"
        if side:
            self.side, self._is_saturated, self._has_touched_limit = side, True, True
        return self._check_progress(y, target) if self._is_saturated else None

    def _count_saturations(self, side: int, is_excited: bool) -> None:
        if is_excited or self._period_count >= self._thresholds.max_period:
            self.saturation_count = self._period_count = 0
        elif side and not self._is_saturated and (self._has_swung or not self.saturation_count):
            self.saturation_count += 1
            self._was_swing_fast = self._period_count <= MAX_SWING_FRACTION * self._thresholds.max_period
            self._period_count, self._has_swung = 0, False
        elif self.saturation_count and not side:
            self._period_count += 1

    def _check_progress(self, y: float, target: float) -> str | None:
        thresholds, resolution, was_demanding = self._thresholds, self.resolution, self.is_demanding
        if (self.side > 0) != thresholds.is_reverse_acting:
            position, error, is_reachable = y, target - y, y < thresholds.reachable_high
        else:
            position, error, is_reachable = -y, y - target, y > thresholds.reachable_low
        self._has_error = error >= resolution
        self.is_demanding = self._has_error and is_reachable
        if not (self.is_demanding and was_demanding and thresholds.window):
            self._window_start, self._previous_progress = position, nan
            self._window_count = self._score = 0
            return None
        self._window_count += 1
        if self._window_count < thresholds.window:
            return None
        progress, previous = position - self._window_start, self._previous_progress
        if not self._has_touched_limit:
            self._is_saturated = self.is_demanding = False
            return None
        self._window_count, self._has_touched_limit = 0, False
        if abs(progress) < resolution:
            self._previous_progress = 0.0
            self._score += 1
            return "no_response" if self._score >= MAX_SCORE else None
        self._window_start, self._previous_progress = position, progress
        is_failing = progress < 0 and progress + thresholds.braking_windows * (progress - previous) <= 0
        is_explained = (
            abs(progress - previous) < self._max_coupling
        )  # the other controls may cause it, but not for long
        self._score = self._score + (1 if is_explained else WRONG_WAY_SCORE) if is_failing else 0
        return self.classify_motion() if self._score >= MAX_SCORE else None


class _SensorTest:
    """The jump and frozen-reading tests of one sensor."""

    def __init__(self, thresholds: SensorThresholds, state_index: int, limits: Limits) -> None:
        j = self.control_index = thresholds.control
        self.state_index, self.phase = state_index, _SETTLING
        self.pulse = 0.0  # the control's value while PULSING
        self._low, self._high, self._safe = limits.control_low[j], limits.control_high[j], limits.safe[j]
        self.loop = thresholds.loop and _LoopTest(thresholds.loop, self._low, self._high)
        self.stop_ramp_ticks = 1 << thresholds.stop_ramp_exponent
        self._timeout, self._can_pulse = thresholds.timeout, thresholds.can_pulse
        self._max_jump, self._dead_band, self._max_effort = map(
            truncate_to_bfloat16, (thresholds.max_jump, thresholds.dead_band, thresholds.max_effort)
        )
        self._max_step = PULSE_FRACTION * (self._high - self._low)
        self.last_change = inf  # inf skips the next jump test
        self._reading, self._baseline, self._effort = nan, 0.0, 0.0
        self._check_count = self._demand_count = 0
        self._tolerance, self._noisy_dead_band, self._anchor = 0.0, self._dead_band, nan
        self._expects_change = thresholds.is_noisy or thresholds.can_drift
        if thresholds.is_noisy and self.loop:
            self._tolerance = self.loop.resolution
            # One of several controls also moves at a constant reading, to cancel the effect of the others.
            band = self.loop.min_swing if len(limits.safe) > 1 else self.loop.hysteresis
            self._noisy_dead_band = max(self._dead_band, band)

    def check_reading(self, y: float, u: float) -> str | None:
        if y == self._reading:
            return self._check_constant_reading(u, self._dead_band)
        change = abs(y - self._reading)
        if change >= self._max_jump and change / JUMP_RATIO >= truncate_to_bfloat16(self.last_change):
            return "jump"
        self._reading, self.last_change = y, change if change < inf else 0.0
        if abs(y - self._anchor) < self._tolerance:
            if self.phase is _SUMMING:
                self._check_count = 0
            return self._check_constant_reading(u, self._noisy_dead_band)
        self._anchor, self.phase, self._check_count, self._demand_count = y, _SETTLING, 0, 0
        return None

    def _check_constant_reading(self, u: float, dead_band: float) -> str | None:
        if self.last_change == inf:
            self.last_change = 0.0
        loop = self.loop
        self._demand_count = self._demand_count + 1 if loop and loop.is_short_of_target else 0
        if loop and self._demand_count >= self._timeout:
            if loop.is_demanding and not self._tolerance:
                return "frozen"
            self._demand_count = 0
            if self._start_saturation_pulse(loop, u):
                return None
        if self.phase is _SUMMING:
            self._sum_effort(u, dead_band)
            if self._expects_change and loop and not loop.is_quiet:
                self._check_quiet_reading(loop, u)
            return None
        self._check_count += 1
        if self._check_count < self._timeout:
            return None
        self._check_count = 0
        if self.phase is _SETTLING:
            self.phase, self._baseline, self._effort = _SUMMING, u, 0.0
            self._anchor = self._reading  # an off-center one would hide the response to a load
            return None
        if not self._can_pulse or (self.phase is _PULSING and abs(self._effort) >= self._max_step):
            return "frozen"
        self._increase_pulse(u)
        return None

    def _sum_effort(self, u: float, dead_band: float) -> None:
        """With a model the sum is signed, so an oscillating control cancels. Excitation must not cancel."""
        if not self._effort and abs(u - self._baseline) < dead_band:
            return
        deviation = min(abs(u - self._baseline), abs(u - self._safe))
        effort = self._effort + (-deviation if self._can_pulse and u < self._baseline else deviation)
        self._effort = copysign(max(abs(effort) - dead_band, 0.0), effort)
        if abs(self._effort) >= self._max_effort:
            self.phase = _WAITING

    def _check_quiet_reading(self, loop: _LoopTest, u: float) -> None:
        """Request a pulse toward the safe control if the reading stays exactly constant under a constant effort."""
        self._check_count += 1
        if self._check_count >= MAX_QUIET_CHECKS:
            self._check_count = 0
            if u != self._safe and self.last_change >= MIN_QUIET_CHANGE * loop.resolution:
                self.phase, self._effort, loop.is_quiet = _WAITING, u - self._safe, True
        if self.phase is _WAITING:
            self._check_count = 0

    def _start_saturation_pulse(self, loop: _LoopTest, u: float) -> bool:
        """Start a pulse away from the saturation, and return True, unless there was one or the control is safe."""
        if (
            not self._can_pulse
            or loop.was_pulsed
            or (self._high if loop.side > 0 else self._low) == self._safe
        ):
            return False
        loop.was_pulsed, self.phase, self._baseline = True, _PULSING, u
        self._set_pulse(-loop.side * self._max_step * (1.0 if loop.is_demanding else FIRST_PULSE_RATIO))
        return True

    def _increase_pulse(self, u: float) -> None:
        """Start or double the pulse, which is `_baseline` + `_effort`. A small one moves a healthy rig least.

        It opposes the effort if the limits allow, so that it brakes a plant that moves unobserved.
        """
        if self.phase is _PULSING:
            step = copysign(min(2 * abs(self._effort), self._max_step), self._effort)
        else:
            must_fall = self._effort > 0
            is_downward = u - self._max_step >= self._low if must_fall else u + self._max_step > self._high
            step = max(abs(u - self._baseline) if is_downward == must_fall else 0.0, self._dead_band)
            self.phase, self._baseline, step = _PULSING, u, -step if is_downward else step
        self._set_pulse(step)

    def _set_pulse(self, step: float) -> None:
        self._effort, self.pulse = step, min(max(self._baseline + step, self._low), self._high)
        self._check_count = self._timeout // 2 if abs(step) < self._max_step else 0


class FaultDetector:
    """Checks one sensor in each tick, in turn. `thresholds` must not be empty."""

    def __init__(self, limits: Limits, thresholds: FaultThresholds) -> None:
        indices = list_feedback_indices(limits)
        self._sensors = [_SensorTest(*pair, limits) for pair in zip(thresholds, indices, strict=True)]
        self._limits, self._turns = limits, cycle(self._sensors)
        self.is_pulsing = False

    def handle_gap(self) -> None:
        """Accept any next change of each reading, because samples or ticks were lost."""
        for sensor in self._sensors:
            sensor.last_change = inf

    def handle_target_change(self) -> None:
        """Restart the oscillation test, and that of a quiet reading."""
        for sensor in self._sensors:
            if sensor.loop:
                sensor.loop.saturation_count, sensor.loop.is_quiet = 0, False

    def detect_fault(
        self,
        state: Sequence[float],
        target: Sequence[float],
        controls: Sequence[float],
        excitation: Sequence[float] | None,
    ) -> FaultCause | None:
        """Check the next sensor against the `controls` of the previous tick."""
        sensor = next(self._turns)
        i, j = sensor.state_index, sensor.control_index
        y, u = state[i], controls[j]
        kind = sensor.check_reading(y, u)
        if sensor.loop and not kind:
            kind = sensor.loop.check_response(
                y, target[i], u, excitation is not None and excitation[j] != 0.0
            )
        if self.is_pulsing or sensor.phase is _PULSING:
            self.is_pulsing = any(each.phase is _PULSING for each in self._sensors)
        return (kind, i) if kind else None

    def plan_stop_ramp(
        self, cause: FaultCause, controls: Sequence[float], bias: Sequence[float]
    ) -> tuple[int, list[float]]:
        """Return the ticks in which the controls become safe after a fault (1 is at once), and their start values.

        The ramp must not prolong a transient. So it starts between the safe controls and the law's `bias`, and at that
        bias for a control that swings between saturations.
        """
        (kind, state_index), limits, values = cause, self._limits, list(controls)
        sensor = next(each for each in self._sensors if each.state_index == state_index)
        if sensor.loop and (kind == "oscillation" or sensor.loop.is_in_transient):
            j = sensor.control_index
            values[j] = limits.control_high[j] if bias[j] > limits.safe[j] else limits.control_low[j]
        bounds = map(sorted, zip(limits.safe, bias))
        start_values = [min(max(u, low), high) for u, (low, high) in zip(values, bounds)]
        return 1 if kind in ACTUATOR_FAULTS else sensor.stop_ramp_ticks, start_values

    def check_soft_limit(self, state_index: int) -> FaultCause | None:
        """Return a fault if a state that crosses its soft limit moves against a saturated control."""
        for sensor in self._sensors:
            if sensor.state_index == state_index and sensor.loop and sensor.loop.is_moving_away:
                return sensor.loop.classify_motion(), state_index
        return None

    def apply_pulses(self, controls: list[float]) -> None:
        """Overwrite the control of each sensor that is under a test pulse."""
        for sensor in self._sensors:
            if sensor.phase is _PULSING:
                controls[sensor.control_index] = sensor.pulse


def convert_to_checks(tick_count: float, sensor_count: int) -> int:
    return ceil(min(tick_count / sensor_count, MAX_CHECK_COUNT))


def build_model_free_thresholds(
    limits: Limits, gain: Rows, integral_gain: Rows = (), response_s: float | None = None
) -> FaultThresholds:
    """Return thresholds that stop effort without a response, for a law that has no plant model.

    Parameters
    ----------
    gain, integral_gain : Of the law. They pair each sensor with a control, and give the sign of the plant's gain.
    response_s : A time within which every sensor responds to a step. By default it is the law's integral time, or
        DEFAULT_RESPONSE_TICKS without an integrator.
    """
    indices, m = list_feedback_indices(limits), len(limits.safe)
    widths = [high - low for low, high in zip(limits.control_low, limits.control_high)]
    sensors = []
    for position, i in enumerate(indices):
        weights = [abs(row[i]) / width if width else 0.0 for row, width in zip(gain, widths)]
        j = weights.index(max(weights)) if any(weights) else position % m
        ticks = max(DEFAULT_RESPONSE_TICKS, MIN_DEFAULT_RESPONSE_S * limits.rate_hz)
        if response_s:
            ticks = response_s * limits.rate_hz
        elif integral_gain and integral_gain[j][i]:
            ticks = max(MIN_RESPONSE_TICKS, abs(gain[j][i] / integral_gain[j][i]) * limits.rate_hz)
        timeout, width = convert_to_checks(ticks, len(indices)), widths[j]
        # With several sensors, the sign of a gain need not be that of the plant: a pendulum's arm is an example.
        is_only_input = bool(gain[j][i]) and not any(gain[j][other] for other in indices if other != i)
        state_width, loop = limits.state_high[i] - limits.state_low[i], None
        if is_only_input and isfinite(width):
            rising_limit, falling_limit = (limits.control_high[j], limits.control_low[j])[
                :: 1 if gain[j][i] > 0 else -1
            ]
            loop = LoopThresholds(
                is_reverse_acting=gain[j][i] < 0,
                resolution=DEFAULT_RESOLUTION * min(state_width, width / abs(gain[j][i])),
                reachable_low=UNLIMITED if falling_limit == limits.safe[j] else -UNLIMITED,
                reachable_high=-UNLIMITED if rising_limit == limits.safe[j] else UNLIMITED,
                window=timeout,
                braking_windows=DEFAULT_BRAKING_WINDOWS,
                max_period=0,
            )
        sensors.append(
            SensorThresholds(
                control=j,
                max_jump=UNLIMITED,
                dead_band=min(DEFAULT_DEAD_BAND * width, UNLIMITED),
                max_effort=min(DEFAULT_EFFORT * width * timeout, UNLIMITED) or UNLIMITED,
                timeout=timeout,
                can_pulse=False,
                loop=loop,
            )
        )
    return tuple(sensors)


def add_test_pulses(
    thresholds: FaultThresholds, limits: Limits, controls: Mapping[int, int], response_ticks: int
) -> FaultThresholds:
    """Return model-free `thresholds` that find some frozen sensors sooner, and confirm them with a test pulse.

    `controls` maps the index of each such sensor to a control whose pulse surely changes its reading within
    `response_ticks`.
    """
    sensors, timeout = list(thresholds), convert_to_checks(response_ticks, len(thresholds))
    for k, j in controls.items():
        width = limits.control_high[j] - limits.control_low[j]
        if 0 < width < inf and (sensors[k].control == j or not sensors[k].loop):
            sensors[k] = replace(
                sensors[k],
                control=j,
                dead_band=DEFAULT_DEAD_BAND * width,
                max_effort=PULSED_EFFORT * width * timeout,
                timeout=timeout,
                can_pulse=True,
            )
    return tuple(sensors)
