"""The check of a rig against a saved policy's model, before that policy gets any authority.

Under the start controller, each control gets a short burst. Each sensor's readings are fitted by least squares as

    y = k (the model's response to the applied controls) + the response to an initial state and to a constant load.

The gain ratio k is 1 for a matching rig and -1 for a reversed one. The amplitude grows until k is determined.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, pi

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.signal_layout import SignalLayout
from hil_controller.experiment.context import RigContext, RigCoroutine
from hil_controller.experiment.loop_model import SampleWindow
from hil_controller.messages import DeploymentPlan, SampledPlant
from hil_drivers.errors import RigError
from hil_drivers.rig import Mode

# The burst's width times the crossover, which puts its spectral peak at that frequency.
BURST_RADIANS = 4 * pi
MIN_BURST_TICKS, MAX_BURST_TICKS = 24, 8000  # resolve its shape; bound the fit's size
TAIL_FRACTION = 0.25  # of the width, recorded after the burst and the model's delay
POLLS_PER_BURST = 16  # so that a runaway is noticed within one radian of the crossover
# Motions, as fractions of a state's half range.
FIRST_MOTION = 0.01  # predicted; several counts of an encoder, and harmless on a rig with 20 times the gain
MAX_PREDICTED_MOTION = 0.4  # bounds the true motion if the sensor is frozen
MAX_MEASURED_MOTION = 0.1  # a burst ends here
AMPLITUDE_GROWTH = 3.0  # per burst, to overcome friction or a dead zone in a few steps
MAX_AMPLITUDE_FRACTION = 0.8  # of the distance from a control's rest value to its limit
ONE_SIDED_RATIO = 0.2  # of the smaller distance to the larger; below it, the burst has one sign
MIN_RESPONSE_RATIO = 0.3  # to the sensor that responds most; weaker couplings depend on the operating point
# Friction and the operating point change the gain by up to this factor. The trial judges smaller mismatches.
MAX_GAIN_RATIO = 5.0
MIN_ONE_SIDED_RATIO = 0.06  # replaces 1 / MAX_GAIN_RATIO for a heater or a fan, whose gain may vanish at rest
ACCURATE_GAIN_RATIO = 0.5  # above it, a larger burst is unnecessary
# A reversal is tested again this far lower, since a resonance also inverts.
CONFIRMATION_FREQUENCY_RATIO = 4.0
# A residual above this is another dynamics. Friction and the operating point give up to 0.8, and a mode below the
# crossover gives 1.2 to 2.
MAX_SHAPE_ERROR = 1.0
MAX_NOISE_FRACTION = 0.1  # of a residual's variance, up to which it counts as motion
MAX_MODE_GROWTH = 1e6  # of an unstable model within one record, beyond which the fit is ill conditioned


@dataclass(frozen=True)
class GainEstimate:
    ratio: float  # of the rig's response to the model's
    error: float  # the fit's residual, relative to the model's response; it bounds the error of `ratio`
    is_noisy: bool  # whether white noise is a large part of the residual

    @property
    def has_wrong_shape(self) -> bool:
        return not self.is_noisy and self.error > MAX_SHAPE_ERROR * max(1.0, abs(self.ratio) / 2)

    @property
    def is_reversed(self) -> bool:
        return self.ratio + self.error < 0 and self.ratio < -1 / MAX_GAIN_RATIO

    @property
    def is_too_high(self) -> bool:
        return self.ratio - self.error > MAX_GAIN_RATIO

    @property
    def is_too_low(self) -> bool:
        return self.ratio + self.error / 2 < 1 / MAX_GAIN_RATIO

    @property
    def is_conclusive(self) -> bool:
        return self.is_reversed or (
            self.ratio - self.error > ACCURATE_GAIN_RATIO and not self.has_wrong_shape
        )


class RigCheck:
    """Measures the gain ratios, and raises RigError with the likely cause if one is wrong."""

    def __init__(
        self, context: RigContext, plan: DeploymentPlan, layout: SignalLayout, input_count: int
    ) -> None:
        self.gain_ratios: dict[str, dict[str, float]] = {}  # by control and measured state
        self._context, self._plant, self._layout = context, plan.plant, layout
        self._input_count = input_count  # the controls and the simulated disturbances
        self._scales = np.take(plan.state_scales, layout.feedback_indices)
        self._sensor_names = [layout.state_names[i] for i in layout.feedback_indices]
        self._control_scales = plan.control_scales
        self._has_run_away = False
        self._set_frequency(plan.test_frequency)

    def check_rig(self, rest_row: Floats) -> RigCoroutine[str | None]:
        """Test each control in turn. `rest_row` is a sample from before any motion.

        Returns why the policy must not run if the rig's dynamics differ from the model's in more than sign and gain.
        """
        estimates = yield from self._test_controls(rest_row)
        controls, sensors = self._layout.control_names, self._sensor_names
        for (j, k), estimate in estimates.items():
            self.gain_ratios.setdefault(controls[j], {})[sensors[k]] = estimate.ratio
        frequency_hz = self._frequency * self._context.limits.rate_hz / (2 * pi)
        for (j, k), estimate in estimates.items():
            if estimate.has_wrong_shape and not estimate.is_reversed:
                return (
                    f"the response of {sensors[k]} to {controls[j]} near {frequency_hz:.3g} Hz does not have the "
                    "predicted shape, so the model misses a resonance or a delay"
                )
        if not (mismatch := self._describe_mismatch(estimates)):
            return None
        reversed_pairs = [pair for pair, estimate in estimates.items() if estimate.is_reversed]
        if reversed_pairs and not self._has_run_away:
            self._set_frequency(self._frequency / CONFIRMATION_FREQUENCY_RATIO)
            slow_estimates = yield from self._test_controls(rest_row)
            slow = [slow_estimates.get(pair) for pair in reversed_pairs]
            if all(estimate and estimate.ratio > estimate.error for estimate in slow):
                j, k = reversed_pairs[0]
                return (
                    f"{sensors[k]} responds to {controls[j]} with the opposite sign at {frequency_hz:.3g} Hz but not "
                    "at a lower frequency, so the model misses a resonance or a delay"
                )
        raise RigError(f"the rig does not match the policy's model: {mismatch}")

    def _set_frequency(self, frequency: float) -> None:
        """Put the spectral peak of the next bursts at `frequency`, in rad/tick."""
        self._frequency = frequency
        self._burst_ticks = int(np.clip(BURST_RADIANS / frequency, MIN_BURST_TICKS, MAX_BURST_TICKS))
        delay_ticks = max(self._plant.input_delay_ticks) + max(self._plant.output_delay_ticks)
        self._record_ticks = round((1 + TAIL_FRACTION) * self._burst_ticks) + delay_ticks

    def _test_controls(self, rest_row: Floats) -> RigCoroutine[dict[tuple[int, int], GainEstimate]]:
        """Return the estimates by the indices of the control and the sensor."""
        estimates: dict[tuple[int, int], GainEstimate] = {}
        for j in range(self._layout.control_count):
            if not self._has_run_away:
                by_sensor = yield from self._test_control(j, rest_row)
                estimates |= {(j, k): estimate for k, estimate in by_sensor.items()}
        return estimates

    def _test_control(self, j: int, rest_row: Floats) -> RigCoroutine[dict[int, GainEstimate]]:
        """Return the estimates of the sensors that control `j` moves most, by their index."""
        context, p, m = self._context, self._layout.measurement_count, self._layout.control_count
        burst, max_amplitude = self._design_burst(j, float(rest_row[p + j]))
        responses = yield from context.run_in_background(
            partial(simulate_plant, self._plant, np.outer(burst, np.eye(m)[j]))
        )
        motions = np.abs(responses[:, :, 0]).max(axis=0) / self._scales  # per unit amplitude
        if not 0 < motions.max() < inf:
            return {}
        sensors = np.flatnonzero(motions >= MIN_RESPONSE_RATIO * motions.max()).tolist()
        max_amplitude = min(max_amplitude, MAX_PREDICTED_MOTION / motions.max())
        amplitude = min(max_amplitude, FIRST_MOTION / motions.max())
        while True:
            rows = yield from self._apply_burst(j, amplitude * burst)
            if rows is None:
                return {}
            estimates = yield from context.run_in_background(
                partial(estimate_gains, self._plant, rows[:, :p], rows[:, p : p + m], sensors)
            )
            if self._has_run_away:  # with a record this short, a low gain is no evidence
                return {k: estimate for k, estimate in estimates.items() if estimate.is_conclusive}
            if all(estimate.is_conclusive for estimate in estimates.values()):
                return estimates
            motion = (np.ptp(rows[:, :p], axis=0) / self._scales).max()
            if amplitude >= max_amplitude or AMPLITUDE_GROWTH * motion > 2 * MAX_MEASURED_MOTION:
                min_ratio = MIN_ONE_SIDED_RATIO if burst.min() * burst.max() == 0 else inf
                # A mismatch counts only for a motion that a sensor resolves, and a low gain at the largest amplitude.
                return {
                    k: estimate
                    for k, estimate in estimates.items()
                    if estimate.is_conclusive
                    or (
                        amplitude * motions[k] >= FIRST_MOTION / 2
                        and not (estimate.is_too_low and estimate.ratio > min_ratio)
                        and (
                            amplitude >= max_amplitude or estimate.has_wrong_shape or not estimate.is_too_low
                        )
                    )
                }
            amplitude = min(max_amplitude, AMPLITUDE_GROWTH * amplitude)

    def _design_burst(self, j: int, rest_value: float) -> tuple[Floats, float]:
        """Return a burst with unit peak for one record, and its largest amplitude.

        It is the second derivative of sin^4, which returns an inertia to rest, or one lobe for a one-sided actuator.
        """
        limits, scale = self._context.limits, 2 * self._control_scales[j]
        up, down = (
            min(limits.control_high[j] - rest_value, scale),
            min(rest_value - limits.control_low[j], scale),
        )
        angles = 2 * pi * np.minimum(np.arange(self._record_ticks) / self._burst_ticks, 1.0)
        if min(up, down) > ONE_SIDED_RATIO * max(up, down):
            burst = (np.cos(angles) - np.cos(2 * angles)) / 2
        else:
            burst = (1 - np.cos(2 * np.minimum(angles, pi))) / 2
        return np.copysign(1.0, up - down) * burst, MAX_AMPLITUDE_FRACTION * max(up, down)

    def _apply_burst(self, j: int, burst: Floats) -> RigCoroutine[Floats | None]:
        """Return a row for each tick, or None if too few arrived. The record ends early if the rig moves too far."""
        context, window = self._context, SampleWindow(self._context, 2 * self._record_ticks)
        poll_ticks = max(1, self._burst_ticks // POLLS_PER_BURST)

        def compute_inputs(times_s: Floats) -> Floats:
            ticks = np.rint(times_s * context.limits.rate_hz).astype(np.intp)
            return np.outer(burst[ticks], np.eye(self._input_count)[j])

        def has_moved_too_far() -> bool:
            readings = window.rows[:, : len(self._scales)]
            is_far = (
                len(readings) and (np.abs(readings - readings[0]) > MAX_MEASURED_MOTION * self._scales).any()
            )
            return bool(is_far) or context.state.mode is not Mode.RUNNING

        stream = context.stream_excitation(compute_inputs, len(burst), lambda elapsed: elapsed + poll_ticks)
        self._has_run_away = not (yield from window.record(stream, has_moved_too_far))
        return window.resample_rows()[0] if len(window.rows) >= MIN_BURST_TICKS // 2 else None

    def _describe_mismatch(self, estimates: dict[tuple[int, int], GainEstimate]) -> str | None:
        """Name the cause. A reversal is attributed to a control or a sensor if the other pairs single it out."""
        controls, sensors = self._layout.control_names, self._sensor_names
        for (j, k), estimate in estimates.items():
            if not estimate.is_reversed:
                continue
            intact_pairs = [pair for pair, other in estimates.items() if other.ratio > other.error]
            causes = []
            if all(j != control for control, _ in intact_pairs):
                causes.append(f"the leads of {controls[j]} are swapped")
            if all(k != sensor for _, sensor in intact_pairs):
                causes.append(f"the sensor of {sensors[k]} is reversed")
            if causes:
                return (
                    f"{sensors[k]} responds to {controls[j]} with the opposite sign, so {' or '.join(causes)}; "
                    "correct the wiring, or learn the policy again"
                )
        for (j, k), estimate in estimates.items():
            if estimate.is_too_high:
                cause = "the inertia is much smaller, or the actuator's or the sensor's gain is higher"
            elif estimate.is_too_low and not estimate.is_reversed:
                cause = "the inertia or the load is much larger, or the actuator or the sensor does not work"
            else:
                continue
            return (
                f"{sensors[k]} responds to {controls[j]} with {max(estimate.ratio, 0.0):.2g} times the model's "
                f"gain, so {cause}; check the rig, or learn the policy again"
            )
        return None


def simulate_plant(plant: SampledPlant, controls: Floats) -> Floats:
    """Return outputs indexed by tick, measurement and case.

    Case 0 is the response to `controls` from rest. Then come those to a unit step of each control, and to a unit
    initial value of each state.
    """
    A, B, C = np.array(plant.A), np.array(plant.B), np.array(plant.C)
    tick_count, (order, m) = len(controls), B.shape
    inputs = np.zeros((tick_count, m, 1 + m + order))
    inputs[:, :, 1 : 1 + m] = np.eye(m)
    for j, delay_ticks in enumerate(plant.input_delay_ticks):
        inputs[delay_ticks:, j, 0] = controls[: max(0, tick_count - delay_ticks), j]
    states = np.concatenate([np.eye(order, 1 + m + order, 1 + m)[None], B @ inputs[:-1]])
    with np.errstate(over="ignore", invalid="ignore"):
        for shift in 2 ** np.arange(tick_count.bit_length()):  # prefix scan of x[k+1] = A x[k] + B u[k]
            states[shift:] += A @ states[:-shift]
            A = A @ A
        outputs: Floats = C @ states
    for k, delay_ticks in enumerate(plant.output_delay_ticks):
        outputs[:, k, 0] = np.pad(outputs[:, k, 0], (delay_ticks, 0))[:tick_count]
    return outputs


def estimate_gains(
    plant: SampledPlant, measurements: Floats, controls: Floats, sensors: Sequence[int]
) -> dict[int, GainEstimate]:
    """Fit the module's equation for each column index in `sensors`. A sensor without a usable fit is omitted."""
    if np.abs(np.linalg.eigvals(plant.A)).max() > MAX_MODE_GROWTH ** (1 / len(controls)):
        return {}
    responses, estimates = simulate_plant(plant, controls - controls[0]), {}
    for k in sensors:
        nuisance = np.column_stack([responses[:, k, 1:], np.ones(len(controls))])
        nuisance /= np.linalg.norm(nuisance, axis=0).clip(min=np.finfo(float).tiny)
        signals = np.column_stack([responses[:, k, 0], measurements[:, k]])
        predicted, measured = (signals - nuisance @ np.linalg.lstsq(nuisance, signals)[0]).T
        if (norm := np.linalg.norm(predicted)) > 0:
            ratio = float(predicted @ measured / norm**2)
            residual = measured - ratio * predicted
            is_noisy = bool(np.diff(residual).var() / 2 > MAX_NOISE_FRACTION * residual.var())
            estimates[k] = GainEstimate(ratio, float(np.linalg.norm(residual) / norm), is_noisy)
    return estimates
