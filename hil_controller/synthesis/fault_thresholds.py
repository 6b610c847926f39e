"""Computes the fault detector's thresholds from the plant's step responses, the noise and the limits.

The equations are in docs/theory/safety_monitor.md. Durations are in ticks until they are converted to checks.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, pi

import numpy as np
from msgspec import structs
from scipy.linalg import eigvals, expm
from scipy.ndimage import uniform_filter1d
from scipy.optimize import linear_sum_assignment

from hil_controller.common.arrays import Floats
from hil_controller.control.fault_detector import (
    MAX_SCORE,
    PULSE_FRACTION,
    WRONG_WAY_SCORE,
    convert_to_checks,
)
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.policy import Policy
from hil_controller.control.safety import SOFT_LIMIT_FRACTION
from hil_controller.control.signal_layout import State
from hil_controller.identification.input_nonlinearity import DEAD_ZONE_GAIN
from hil_controller.synthesis.operating_points import OperatingPointSet
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_drivers.fault_detection import (
    MAX_BRAKING_WINDOWS,
    MAX_EXPONENT,
    UNLIMITED,
    FaultThresholds,
    LoopThresholds,
    SensorThresholds,
)

LIMIT_MARGIN = (
    1 - SOFT_LIMIT_FRACTION
) / 2  # of a state's range: the sensor error that the soft limits tolerate
NOISE_SIGMAS = 8.0  # 5.7 standard deviations of the difference of two samples
MIN_ANALOG_NOISE = 0.4  # of the quantizer's step; quantization alone gives 0.29
NEGLIGIBLE_NOISE = 0.01  # of the resolution; as little is the rounding error of a noise-free simulation
MIN_RESOLUTION = 2e-4  # of a state's range; that of a 12-bit converter
MODEL_ERROR_FACTOR = 2.0  # by which the plant may be weaker, stronger or slower than its model
MIN_DEAD_BAND = 0.02  # of the control's range; friction that identification can miss
FRICTION_FACTOR = 3.0  # a reversal takes twice the Coulomb level, and stiction is up to half as much again
DRIFT_FRICTION_FACTOR = 2.0  # the same where the margin for stiction would let the state drift to its limit
RINGING_AMPLITUDE = 0.125  # of the control's range; that which follows a load step of a quarter of it
MAX_ZERO_DAMPING = 0.5  # a zero with more damping does not ring
REACHABLE_FRACTION = 0.4  # of the model's steady response; a square-law plant reaches half of it
MIN_ACTUATOR_GAIN = 0.7  # of the model's; a weaker actuator counts as a fault
HELD_LOADS = 0.5, 0.75, 0.9  # of the step into saturation; the rest of the step moves the plant
MAX_CROSS_COUPLING = 0.75  # of a control's own effect; beyond it, the other controls can overpower it
WINDOW_MARGIN = 1.25  # for loads that do not enter at the control
# Times the period at crossover; a limit cycle in saturation is slower than that period.
MAX_PERIOD_FACTOR = 3.0
MAX_STOP_RAMP_S = 0.05  # half of the default watchdog timeout, so a fault still stops the rig promptly
RESPONSE_DOUBLINGS = 13  # the step responses have 2^13 samples
HORIZON_RADIANS = 200.0  # at crossover: many times the time in which the loop would react to a fault
WINDOW_COUNT = 2 * MAX_SCORE  # simulated for each candidate length


@dataclass(frozen=True)
class SignalProperties:
    """What identification found besides the linear model, in the rig's units."""

    noise_rms: Floats  # of each sensor
    quantization_step: Floats  # of each sensor; 0 if unknown
    friction: Floats  # of each control: the Coulomb level, or half the width of a dead zone
    output_widths: Floats  # of each sensor's limits or, without limits, of its data
    control_widths: Floats

    @classmethod
    def from_plant(cls, plant: UncertainPlant) -> SignalProperties:
        identification, names = plant.identification, plant.problem.layout.control_names
        friction = np.zeros(len(names))
        for term in identification.friction:
            friction[names.index(term.control)] += abs(term.level)
        for j, name in enumerate(names):
            if curve := identification.input_curves.get(name):
                friction[j] += _measure_dead_zone(curve.commands, curve.effects) / 2
        return cls(
            identification.noise_rms,
            identification.quantization_step,
            friction,
            2 * plant.output_scale,
            2 * plant.control_scale,
        )

    @classmethod
    def from_operating_points(cls, point_set: OperatingPointSet) -> SignalProperties:
        identification, layout = point_set.identification, point_set.problem.layout
        friction = np.abs(np.linalg.pinv(point_set.design_model.B) @ identification.friction).sum(axis=1)
        for j, curve in identification.input_nonlinearities.by_control.items():
            friction[j] += _measure_dead_zone(curve.commands, curve.effects) / 2
        widths = [
            np.ptp(layout.states[i].limit or identification.states[:, i]) for i in layout.measured_indices
        ]
        return cls(
            identification.noise_rms[layout.measured_indices],
            identification.quantization_step[layout.measured_indices],
            friction,
            np.array(widths),
            2 * point_set.compute_control_half_ranges(),
        )


def _measure_dead_zone(commands: Floats, effects: Floats) -> float:
    """Return the total width of the commands at which an input curve is almost flat."""
    steps = np.diff(commands)
    return float(steps[np.diff(effects) < DEAD_ZONE_GAIN * steps].sum())


@dataclass(frozen=True)
class _StepResponse:
    """The response of one sensor to a step of one control by its whole range."""

    ticks: Floats  # equally spaced, from 0
    values: Floats
    delay: float  # ticks, in addition to `ticks`

    def interpolate(self, ticks: Floats) -> Floats:
        return np.asarray(np.interp(ticks - self.delay, self.ticks, self.values))

    def find_crossing(self, level: float) -> float:
        """Return the first tick at which the magnitude reaches `level`, which must not exceed its peak."""
        return float(self.ticks[np.argmax(np.abs(self.values) >= level)] + self.delay)

    @cached_property
    def slopes(self) -> Floats:
        """The magnitude of the impulse response, per tick."""
        return np.asarray(np.abs(np.diff(self.values)) / self.ticks[1])


def add_fault_thresholds(
    policy: Policy, model: StateSpaceModel, source: UncertainPlant | OperatingPointSet
) -> Policy:
    """Return `policy` with the thresholds for `model`, which was identified together with `source`."""
    if isinstance(source, UncertainPlant):
        signals = SignalProperties.from_plant(source)
    else:
        signals = SignalProperties.from_operating_points(source)
    return structs.replace(policy, fault_thresholds=design_fault_thresholds(policy, model, signals))


def design_fault_thresholds(
    policy: Policy, model: StateSpaceModel, signals: SignalProperties
) -> FaultThresholds:
    """Return the thresholds for `policy`. The inputs of `model` are the controls, and its outputs the sensors.

    A rig without any limit gets none.
    """
    if not (any(state.limit for state in policy.states) or any(control.limit for control in policy.controls)):
        return ()
    crossover = _estimate_crossover(policy, model)
    responses = _compute_step_responses(model, policy.rate, signals, HORIZON_RADIANS / crossover)
    resolutions = np.maximum.reduce(
        [
            NOISE_SIGMAS * signals.noise_rms,
            2 * signals.quantization_step,
            MIN_RESOLUTION * signals.output_widths,
        ]
    )
    # The peak response within one period at crossover, by sensor and control.
    period_ticks = np.linspace(0, 2 * pi / crossover, 32)
    effects = np.array([[np.abs(each.interpolate(period_ticks)).max() for each in row] for row in responses])
    loop_controls = _match_loops(policy, effects / signals.output_widths[:, None])
    sensors, ramp_exponent = [], _design_stop_ramp(policy, responses, signals)
    for i, row in enumerate(responses):
        j = loop_controls.get(i, int(effects[i].argmax()))
        loop = None
        if i in loop_controls:
            loop = _design_loop(policy, row, i, j, resolutions[i], signals.output_widths[i], crossover)
        sensor = _design_sensor(policy, row, i, j, resolutions[i], signals, loop)
        # Half a cycle of a control that holds the sensor still while the rest of the plant rings.
        amplitude = RINGING_AMPLITUDE * signals.control_widths[j]
        frequency = _find_antiresonance(model, loop_controls if loop else {i: j})
        ringing_effort = float(2 * amplitude * policy.rate / frequency / len(responses))
        max_effort = max(sensor.max_effort, ringing_effort)
        sensors.append(structs.replace(sensor, max_effort=max_effort, stop_ramp_exponent=ramp_exponent))
    return tuple(sensors)


def _list_sensor_states(policy: Policy) -> list[State]:
    """Return the state that the detector reads for each sensor. For a shaft that turns without end, it is the speed."""
    return [policy.states[i] for i in policy.layout.feedback_indices]


def _design_stop_ramp(policy: Policy, responses: list[list[_StepResponse]], signals: SignalProperties) -> int:
    """Return the least k for which a ramp to the safe controls in 2^k ticks leaves no overshoot past a limit.

    The response to a ramp is the moving average of the step response, and its overshoot is multiplied by
    MODEL_ERROR_FACTOR. Returns 0 if no ramp of up to MAX_STOP_RAMP_S suffices.
    """
    measurements, ticks = _list_sensor_states(policy), responses[0][0].ticks
    steps = np.subtract([control.safe for control in policy.controls], policy.bias) / signals.control_widths
    changes = np.array([steps @ [each.values for each in row] for row in responses])
    low, high = np.array([state.limit or (-np.inf, np.inf) for state in measurements]).T
    final = np.array([state.setpoint for state in measurements]) + changes[:, -1]
    for exponent in range(min(int(MAX_STOP_RAMP_S * policy.rate).bit_length(), MAX_EXPONENT + 1)):
        averaged = uniform_filter1d(changes, ceil(2**exponent / ticks[1]), mode="nearest")
        extremes = np.column_stack([averaged.min(axis=1), averaged.max(axis=1)]) - changes[:, -1:]
        # The extreme on the side of the setpoint is the start of the motion, and no overshoot.
        overshoots = np.where(changes[:, -1] < 0, extremes[:, 0], extremes[:, 1])
        peaks = final + MODEL_ERROR_FACTOR * overshoots
        if np.all((low < peaks) & (peaks < high)):
            return exponent
    return 0


def _find_antiresonance(model: StateSpaceModel, controls_by_sensor: dict[int, int]) -> float:
    """Return the frequency, in rad/s, of the slowest mode that can ring while these sensors are still, or inf.

    Such modes are the lightly damped transmission zeros from the controls to the sensors.
    """
    sensors, controls = list(controls_by_sensor), list(controls_by_sensor.values())
    pencil = np.block([[model.A, model.B[:, controls]], [model.C[sensors], np.zeros((len(sensors),) * 2)]])
    zeros = eigvals(pencil, np.diag([1.0] * model.order + [0.0] * len(sensors)))
    zeros = zeros[np.isfinite(zeros)]
    return float(
        np.abs(zeros[np.abs(zeros.real) < MAX_ZERO_DAMPING * np.abs(zeros.imag)]).min(initial=np.inf)
    )


def _estimate_crossover(policy: Policy, model: StateSpaceModel) -> float:
    """Return the loop's crossover in radians per tick or, if it has none, the plant's slowest pole."""
    if policy.margins and policy.margins.bandwidth:
        return 2 * pi * policy.margins.bandwidth / policy.rate
    return float(np.clip(np.abs(model.poles).min() / policy.rate, 1e-3, 1.0))


def _compute_step_responses(
    model: StateSpaceModel, rate_hz: float, signals: SignalProperties, horizon_ticks: float
) -> list[list[_StepResponse]]:
    """Return the responses by sensor and control. Those of an unstable plant end before they overflow."""
    (n, m), growth = model.B.shape, model.poles.real.max() / rate_hz
    if growth > 0:
        horizon_ticks = min(horizon_ticks, 20 / growth)
    stride = horizon_ticks / 2**RESPONSE_DOUBLINGS
    generator = np.block([[model.A, model.B * signals.control_widths], [np.zeros((m, n + m))]])
    transition, states = expm(generator * stride / rate_hz), np.eye(n + m)[None, :, n:]
    for _ in range(RESPONSE_DOUBLINGS):
        states, transition = np.concatenate([states, transition @ states]), transition @ transition
    outputs, ticks = model.C @ states[:, :n], stride * np.arange(len(states))
    return [
        [
            _StepResponse(ticks, outputs[:, i, j], (output_delay + input_delay) * rate_hz)
            for j, input_delay in enumerate(model.input_delays)
        ]
        for i, output_delay in enumerate(model.output_delays)
    ]


def _match_loops(policy: Policy, effects: Floats) -> dict[int, int]:
    """Map sensors to limited controls, one to one, so that the product of the effects is largest.

    Only regulated sensors take part or, if there are none, those that are not rates.
    """
    measurements = _list_sensor_states(policy)
    sensors = [i for i, state in enumerate(measurements) if state.is_regulated] or [
        i for i, state in enumerate(measurements) if not state.rate_of
    ]
    limits = policy.build_limits()
    controls = np.flatnonzero(np.isfinite(np.subtract(limits.control_high, limits.control_low)))
    scores = np.log(np.maximum(effects[np.ix_(sensors, controls)], np.finfo(float).tiny))
    return {sensors[row]: int(controls[column]) for row, column in zip(*linear_sum_assignment(-scores))}


def _design_sensor(
    policy: Policy,
    responses: list[_StepResponse],
    i: int,
    j: int,
    resolution: float,
    signals: SignalProperties,
    loop: LoopThresholds | None,
) -> SensorThresholds:
    """Size the jump and frozen-reading tests of sensor i against control j.

    While the effort test passes, the plant has moved by at most dead_band |h|_1 + max_effort |h|_inf unobserved,
    where h is the impulse response. Each term gets half of the margin to the limit.
    """
    response, p, width = responses[j], len(signals.noise_rms), signals.control_widths[j]
    tolerance = max(LIMIT_MARGIN * signals.output_widths[i] / 2, MODEL_ERROR_FACTOR * resolution)
    acceleration = sum(
        np.abs(np.diff(each.interpolate(p * np.arange(-1.0, 256.0) + each.delay), 2)).max()
        for each in responses
    )
    max_jump = max(LIMIT_MARGIN * signals.output_widths[i], MODEL_ERROR_FACTOR * (acceleration + resolution))
    if not _list_sensor_states(policy)[i].limit:  # a load can give it a speed that its data do not show
        max_jump = max(max_jump, signals.output_widths[i])
    # Stiction may take half of the test pulse.
    level = min(resolution / (PULSE_FRACTION / 2), np.abs(response.values).max() / MODEL_ERROR_FACTOR)
    timeout = MODEL_ERROR_FACTOR * response.find_crossing(level) + p
    is_responsive = bool(level > MODEL_ERROR_FACTOR * resolution)
    dead_band, max_effort, can_drift = UNLIMITED, UNLIMITED, False
    if is_responsive:
        slopes = response.slopes
        total_change = slopes.sum() * response.ticks[1]
        min_dead_band = width * max(tolerance / total_change, MIN_DEAD_BAND)
        dead_band = max(min_dead_band, FRICTION_FACTOR * signals.friction[j])
        if can_drift := bool(loop and dead_band / width * total_change > signals.output_widths[i] / 2):
            dead_band = max(min_dead_band, DRIFT_FRICTION_FACTOR * signals.friction[j])
        visible_slope = slopes[: np.searchsorted(response.ticks, timeout - response.delay) + 1].max()
        max_effort = (
            width / p * max(tolerance / slopes.max(), MODEL_ERROR_FACTOR * resolution / visible_slope)
        )
    min_noise_rms = max(MIN_ANALOG_NOISE * signals.quantization_step[i], NEGLIGIBLE_NOISE * resolution)
    return SensorThresholds(
        control=j,
        max_jump=float(min(max_jump, UNLIMITED)),
        dead_band=float(dead_band),
        max_effort=float(max_effort),
        timeout=convert_to_checks(timeout, p),
        can_pulse=is_responsive and bool(np.isfinite(np.ptp(policy.controls[j].limit or (0, np.inf)))),
        is_noisy=bool(is_responsive and loop and signals.noise_rms[i] > min_noise_rms),
        can_drift=can_drift,
        loop=loop if is_responsive else None,
    )


def _design_loop(
    policy: Policy,
    responses: list[_StepResponse],
    i: int,
    j: int,
    resolution: float,
    output_width: float,
    crossover: float,
) -> LoopThresholds:
    """Size the progress and oscillation tests of sensor i and control j."""
    response, p = responses[j], policy.layout.measurement_count
    peak = np.abs(response.values).max()
    # Beyond the state's range the response is irrelevant, and that of an unstable model would dominate.
    crossing_index = np.argmax(np.abs(response.values) >= min(output_width, 0.9 * peak))
    sign, end_index = (
        np.sign(response.values[crossing_index]),
        crossing_index + 1 if peak > output_width else None,
    )
    reachable = _find_reachable_range(policy, i, j, sign * abs(response.values[-1]))
    peaks = np.array([np.abs(each.values[:end_index]).max() for each in responses])
    window, braking_windows = 0, 0
    if peaks.sum() - peaks[j] <= MAX_CROSS_COUPLING * peaks[j]:
        window, braking_windows = _find_window(response, sign, resolution, output_width, p)
    window = convert_to_checks(window, p)
    # The largest second difference over a window when each other control moves by half of its range.
    ticks = window * p * np.arange(-1.0, 3.0)
    coupling = sum(
        np.abs(np.diff(each.interpolate(ticks + each.delay), 2)).max() / 2
        for each in responses
        if each is not response
    )
    return LoopThresholds(
        is_reverse_acting=bool(sign < 0),
        resolution=float(resolution),
        reachable_low=float(reachable[0]),
        reachable_high=float(reachable[1]),
        window=window,
        braking_windows=braking_windows,
        max_period=convert_to_checks(MAX_PERIOD_FACTOR * 2 * pi / crossover, p),
        coupling_exponent=min(int(coupling / resolution).bit_length(), MAX_EXPONENT),
    )


def _find_reachable_range(policy: Policy, i: int, j: int, steady_change: float) -> Floats:
    """Return the readings of sensor i that control j reaches even if the plant is weaker than its model.

    `steady_change` is the model's response to the control's whole range. If the saturated control would take the
    state past its limit, the range includes the setpoint: an actuator that cannot hold it has failed.
    """
    state, control = _list_sensor_states(policy)[i], policy.controls[j]
    saturations = np.array(control.limit)[:: 1 if steady_change > 0 else -1]
    gain = steady_change / np.ptp(saturations)
    weakened = control.safe + MIN_ACTUATOR_GAIN * (saturations - control.safe)
    directions, limits = np.array([-1.0, 1.0]), np.array(state.limit or (-np.inf, np.inf))
    distances = directions * REACHABLE_FRACTION * gain * (weakened - policy.bias[j])
    passes_limit = directions * (state.setpoint + gain * (saturations - policy.bias[j]) - limits) > 0
    is_widened = passes_limit & (saturations != control.safe)
    return np.asarray(
        state.setpoint + directions * np.where(is_widened, np.maximum(distances, 0.0), distances)
    )


def _find_window(
    response: _StepResponse, sign: float, resolution: float, output_width: float, sensor_count: int
) -> tuple[int, int]:
    """Return the shortest window, in ticks, and the braking time with which every held load passes; else zeros."""

    def compute_errors(ticks: Floats, window: float) -> Floats:
        """Return y - target in saturation: a row for each load and its lead time, and one for a setpoint step."""
        lead_ticks = np.append(0, np.geomspace(window / 4, response.ticks[-1] / 2, 24))[:, None]
        step, loads = sign * response.interpolate(ticks), np.array(HELD_LOADS)[:, None, None]
        errors = step - loads * sign * response.interpolate(ticks + lead_ticks)
        return np.vstack([*errors, step - output_width]) / MODEL_ERROR_FACTOR

    def is_passing(window: float, braking_windows: int) -> bool:
        # A load that takes the state past its limits is not held.
        is_held = (
            compute_errors(np.linspace(0, response.ticks[-1] / 2, 32), window).min(axis=1) > -output_width
        )
        errors = compute_errors(window * np.arange(WINDOW_COUNT + 1), window)[is_held]
        return not _simulate_progress_test(errors, resolution, braking_windows).any()

    max_window = response.ticks[-1] / (2 * WINDOW_COUNT)
    window = float(sensor_count)
    while window < max_window:
        if all(is_passing(factor * window, MAX_BRAKING_WINDOWS) for factor in (WINDOW_MARGIN, 1.0)):
            ticks = ceil(WINDOW_MARGIN * window)
            braking_windows = next(
                (k for k in (1, 2, 4, 8, 16, 32) if is_passing(ticks, k)), MAX_BRAKING_WINDOWS
            )
            return ticks, min(ceil(MODEL_ERROR_FACTOR * braking_windows), MAX_BRAKING_WINDOWS)
        window *= WINDOW_MARGIN
    return 0, 0


def _simulate_progress_test(errors: Floats, resolution: float, braking_windows: int) -> Floats:
    """Return whether the progress test fails on each row of y - target, which has one sample for each window.

    The test ends where a row reaches its target. Noise is assumed to hide half of `resolution` of any braking.
    """
    is_active = np.logical_and.accumulate(errors <= -resolution, axis=1)
    start, previous = errors[:, 0], np.full(len(errors), np.nan)
    scores, has_failed = np.zeros(len(errors)), np.zeros(len(errors), bool)
    for position, is_tested in zip(errors.T[1:], is_active.T[1:]):
        progress = position - start
        is_still = np.abs(progress) < resolution
        is_failing = (progress < 0) & (
            progress + braking_windows * (progress - previous - resolution / 2) <= 0
        )
        scores = np.where(is_still, scores + 1, is_failing * (scores + WRONG_WAY_SCORE))
        start, previous = np.where(is_still, start, position), np.where(is_still, 0.0, progress)
        has_failed |= is_tested & (scores >= MAX_SCORE)
    return np.asarray(has_failed)
