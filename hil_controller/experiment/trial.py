"""The trial of a policy on the live rig: a measurement of the closed loop, and its verdict.

A periodic multisine is added to the controls, and each of its lines drives one control. With D = U - C Y, the part of
the control that is not feedback, U = S D gives a column of the input sensitivity S = (I - C G)^-1, and
Y = G U corrects the model's G along U. The corrected G gives the margins, and the figures that the start controller
would have. Two periods are recorded, and their difference gives the noise.

Frequency is in radians per tick, and signals are divided by their half ranges.
"""

from dataclasses import dataclass
from functools import partial
from math import inf, isfinite, pi
from typing import TypedDict

import numpy as np
from msgspec.structs import replace

from hil_controller.common.arrays import Floats
from hil_controller.control.safety import compute_soft_limits
from hil_controller.control.signal_layout import SignalLayout
from hil_controller.experiment.context import QUEUED_BLOCK_COUNT, RigContext, RigCoroutine
from hil_controller.experiment.loop_model import (
    Complexes,
    SampleWindow,
    compute_controller_response,
    compute_plant_response,
    linearize_law,
    load_law_and_wait,
)
from hil_controller.messages import DeploymentPlan
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.rig import Mode

PERIOD_RADIANS = 4 * pi  # the period times the crossover, so that the first line is at half of the crossover
MIN_PERIOD_TICKS, MAX_PERIOD_TICKS = 64, 16_384  # give enough lines; bound the duration
LINES_PER_CONTROL = 20  # logarithmically spaced; with more, each has too little power
MAX_LINE_FREQUENCY = 0.5 * pi  # a quarter of the loop rate
MAX_LINE_RATIO = 20.0  # to the crossover; a faster unstable mode shows as an oscillation
LOW_BAND_RATIOS = np.geomspace(1 / 16, 1, 8, endpoint=False)  # to the first line; the model covers this band
CONTROL_RMS = 0.12  # of the excitation; above the usual control noise of 0.03, and far from saturation
MAX_PREFILTER_GAIN = 6.0  # keeps the added signal within the range that a board can queue
MOTION_RMS = 0.015  # the largest predicted response of a state
MIN_CLEARANCE_RATIO = 8.0  # of the distance to a limit, to the RMS of the motion
MAX_APPROACH = 0.1  # of the reference toward the setpoints, which takes a one-sided actuator off its limit
GUARD_DISTANCE = 0.4  # around the reference; beyond it, the control step reverts to the start controller
# Amplitudes of a sine in a control: one that ends the trial at once, and one that fails it at its end.
ABORT_OSCILLATION = 0.5  # in a short window the multisine is a chirp of 0.17, times |S|
MAX_OSCILLATION = 0.12  # over two periods its lines have about 0.03 each, times |S|
MIN_SUSTAINED_RATIO = 0.85  # of a sine's amplitude in the second half of a window to that in the first
MAX_SATURATED_FRACTION = 0.9  # of the ticks; with more, the measurement is repeated
MIN_CHATTER_CROSSINGS = 4  # from one limit to the other; a move has at most two
SATURATION_TOLERANCE = 1e-4  # covers a board's float32 rounding
MAX_MEASUREMENT_COUNT = 8  # 300 radians of the crossover, in which any reachable reference is reached
MAX_RESTING_READING_COUNT = 3  # an encoder's count and its two neighbors
MIN_OSCILLATION_CYCLES = 5  # in a window; a transient has fewer
OSCILLATION_WINDOW_TICKS = [32 * 2**k for k in range(12)]  # one of them holds 5 to 10 cycles of any frequency
MAX_INTERPOLATED_FRACTION = 0.25  # of the ticks; with more losses, the spectra are not evaluated
MIN_RESPONSE_SNR = (
    3.0  # RMS ratio, up to twice the crossover; below it, the margins would be those of the noise
)
# A line's sensitivity counts only if it exceeds this multiple of the predicted peak by this many standard errors.
SIGNIFICANT_SENSITIVITY_RATIO, CONFIDENCE_FACTOR = 1.25, 2.0
MIN_SENSITIVITY_BOUND = 2.5  # a gain margin of 1.7 and a phase margin of 23 degrees
MAX_SENSITIVITY_RATIO = 1.5  # to the predicted peak; a gain error of 30% stays below it
MAX_LOAD_ERROR_RATIO = 2.0  # to a robust start controller's; the model's low band is too uncertain for less
MAX_START_SENSITIVITY = 2.0  # up to which a start controller counts as robust


class LoopFigures(TypedDict):
    """Evaluated at the excitation's lines. None means that the loop gain does not cross 1 between them."""

    peak_sensitivity: float
    phase_margin: float | None  # degrees
    bandwidth: float | None  # Hz, the crossover
    load_error: float  # L2 norm of the errors after load steps, in half ranges and seconds


@dataclass(frozen=True)
class TrialResult:
    failure: str | None  # None: the policy passed
    predicted: LoopFigures | None = None  # None if the rig check ruled out a trial
    measured: LoopFigures | None = None  # None after an early end, lost samples or too small a response
    start: LoopFigures | None = None  # of the start controller on the measured plant, or else on the model
    needs_more_data: bool = True  # whether a better model could remove the failure


class LoopAnalyzer:
    """Designs the excitation, and evaluates the response to it."""

    def __init__(
        self, plan: DeploymentPlan, layout: SignalLayout, limits: Limits, clearances: Floats
    ) -> None:
        """`clearances` are the distances of the measured states from their limits."""
        m, self._limits = layout.control_count, limits
        self._y_scales = np.take(plan.state_scales, layout.feedback_indices)
        self._u_scales = np.array(plan.control_scales)
        is_regulated = np.array([layout.states[i].is_regulated for i in layout.feedback_indices])
        self._speed_columns = [layout.source_indices[i] for i in layout.continuous_indices]
        self._is_weighted = is_regulated if is_regulated.any() else ~is_regulated
        period_ticks = np.clip(
            min(m, 2) * PERIOD_RADIANS / plan.test_frequency, MIN_PERIOD_TICKS, MAX_PERIOD_TICKS
        )
        self.period_ticks = 2 * round(period_ticks / 2)
        fundamental = 2 * pi / self.period_ticks
        last_harmonic = max(m, min(MAX_LINE_FREQUENCY, MAX_LINE_RATIO * plan.test_frequency) / fundamental)
        self._harmonics = np.unique(np.geomspace(1, last_harmonic, 2 * LINES_PER_CONTROL * m).astype(np.intp))
        self._lines = np.arange(len(self._harmonics))
        self._driven_controls = self._lines % m
        self._frequencies = fundamental * np.append(LOW_BAND_RATIOS, self._harmonics)
        self._band = slice(len(LOW_BAND_RATIOS), None)
        self._is_near_crossover = self._harmonics <= max(m, round(2 * plan.test_frequency / fundamental))
        self._model = compute_plant_response(plan.plant, self._frequencies) * self._u_scales
        self._model /= self._y_scales[:, None]
        self._policy = self._scale_controller(compute_controller_response(plan.controller, self._frequencies))
        self.predicted = self._compute_figures(self._model, self._policy)
        self._design_excitation(
            plan, np.minimum(MOTION_RMS, clearances / self._y_scales / MIN_CLEARANCE_RATIO)
        )

    def evaluate_response(self, rows: Floats, start_law: ControlLaw, *, must_beat_start: bool) -> TrialResult:
        """Judge `rows`, which hold the measurements and the controls during two periods."""
        p, m = self._model.shape[1:]
        signals = rows[:, : p + m] / np.append(self._y_scales, self._u_scales)
        periods = signals.reshape(2, self.period_ticks, -1)
        drift = np.diff(periods.mean(axis=1), axis=0) * np.arange(len(signals))[:, None] / self.period_ticks
        spectra = np.fft.rfft((signals - drift).reshape(periods.shape), axis=1)[:, self._harmonics]
        spectra *= 2 / self.period_ticks
        outputs, controls = np.split(spectra, [p], axis=-1)
        Y, output_errors = _compute_period_mean(outputs)
        U, control_errors = _compute_period_mean(controls)
        D, excitation_errors = _compute_period_mean(controls - np.matvec(self._policy[self._band], outputs))
        control_norms, excitation_norms = np.linalg.norm([U, D], axis=-1) + np.finfo(float).eps
        lower_bounds = (control_norms - CONFIDENCE_FACTOR * control_errors) / (
            excitation_norms + CONFIDENCE_FACTOR * excitation_errors
        )

        plant = self._model.copy()
        if is_resolved := self._is_resolved(Y, output_errors):
            innovations = Y - np.matvec(plant[self._band], U)
            weights = U.conj() / (control_norms**2 + control_errors**2)[:, None]
            plant[self._band] += innovations[:, :, None] * weights[:, None, :]
        measured = self._compute_figures(plant, self._policy)
        noise_free_norms = np.sqrt((control_norms**2 - control_errors**2).clip(min=0.0))
        sensitivities = noise_free_norms / np.hypot(excitation_norms, excitation_errors)
        measured["peak_sensitivity"] = float(sensitivities.max())
        start = None
        if np.any(start_law.gain):
            response = compute_controller_response(linearize_law(start_law, self._limits), self._frequencies)
            differentiator = (1 - np.exp(-1j * self._frequencies)) * self._limits.rate_hz
            response[:, :, self._speed_columns] /= differentiator[:, None, None]
            start = self._compute_figures(plant, self._scale_controller(response))

        predicted_peak, failure, needs_more_data = self.predicted["peak_sensitivity"], None, True
        # Where the excitation is under the control's noise, one of so many lines would pass the bound by chance.
        is_significant = (excitation_norms > control_errors) & (
            lower_bounds > SIGNIFICANT_SENSITIVITY_RATIO * predicted_peak
        )
        significant = np.where(is_significant, sensitivities, 0.0)
        if significant.max() > max(MIN_SENSITIVITY_BOUND, MAX_SENSITIVITY_RATIO * predicted_peak):
            frequency_hz = self._harmonics[significant.argmax()] * self._limits.rate_hz / self.period_ticks
            failure = (
                f"the measured peak sensitivity is {significant.max():.2f} at {frequency_hz:.3g} Hz, "
                f"and the model predicts {predicted_peak:.2f}"
            )
        elif (
            must_beat_start
            and start
            and start["peak_sensitivity"] <= max(MAX_START_SENSITIVITY, measured["peak_sensitivity"])
            and (ratio := measured["load_error"] / start["load_error"]) > MAX_LOAD_ERROR_RATIO
        ):
            failure = f"its error after a load step is {ratio:.2g} times that of the start controller"
            needs_more_data = False
        return TrialResult(failure, self.predicted, measured if is_resolved else None, start, needs_more_data)

    def _is_resolved(self, responses: Complexes, errors: Floats) -> bool:
        """Return whether the sensors show the response. Static friction or a quantizer can hide it."""
        response, error = (np.linalg.norm(each[self._is_near_crossover]) for each in (responses, errors))
        return bool(response > MIN_RESPONSE_SNR * error + np.finfo(np.float32).eps)

    def _design_excitation(self, plan: DeploymentPlan, max_motions: Floats) -> None:
        """Give all lines of D one amplitude, and Schroeder's phases, which have a low crest factor.

        An observer receives the applied control, so it cancels a part of the excitation. The inverse of that
        transfer function is applied first.
        """
        m, line_count = len(self._u_scales), len(self._lines)
        responses = (self._model @ _compute_sensitivity(self._model, self._policy))[self._band]
        motions = np.linalg.norm(responses[self._lines, :, self._driven_controls], axis=0)
        amplitude = np.sqrt(2) / max(np.sqrt(line_count / m) / CONTROL_RMS, (motions / max_motions).max())
        A, _, C, _ = plan.controller
        transfer = compute_controller_response(
            (A, plan.excitation_input, C, np.eye(m)), self._frequencies[self._band]
        )
        inverse = np.linalg.inv(transfer) * self._u_scales / self._u_scales[:, None]
        lines = inverse[self._lines, :, self._driven_controls]
        lines /= np.maximum(1.0, np.linalg.norm(lines, axis=1, keepdims=True) / MAX_PREFILTER_GAIN)
        spectrum = np.zeros((self.period_ticks // 2 + 1, m), complex)
        spectrum[self._harmonics] = lines * np.exp(-1j * pi * self._lines**2 / line_count)[:, None]
        period = amplitude * np.fft.irfft(spectrum, axis=0) * self.period_ticks / 2
        self.excitation: Floats = (
            self._u_scales * period / max(1.0, np.abs(period).max())
        )  # in the rig's units

    def _scale_controller(self, response: Complexes) -> Complexes:
        return np.asarray(response * self._y_scales / self._u_scales[:, None])

    def _compute_figures(self, plant: Complexes, controller: Complexes) -> LoopFigures:
        """The margins are the worst of the loops that are broken one at a time."""
        sensitivity, frequencies = _compute_sensitivity(plant, controller), self._frequencies
        power = (np.abs(plant[:, self._is_weighted] @ sensitivity) ** 2).sum(axis=(1, 2)) / frequencies**2
        columns = sensitivity[self._band][self._lines, :, self._driven_controls]
        crossovers, phase_margins = [], []
        for loop in (1 / np.diagonal(sensitivity, axis1=1, axis2=2) - 1).T:
            log_gain = np.log(np.abs(loop).clip(min=np.finfo(float).tiny))
            for i in np.flatnonzero((log_gain[:-1] >= 0) & (log_gain[1:] < 0))[:1]:
                fraction = log_gain[i] / (log_gain[i] - log_gain[i + 1])
                crossovers.append(frequencies[i] * (frequencies[i + 1] / frequencies[i]) ** fraction)
                phase_margins.append(abs(np.angle(-loop[i] * (loop[i + 1] / loop[i]) ** fraction, deg=True)))
        return {
            "peak_sensitivity": float(np.linalg.norm(columns, axis=1).max()),
            "phase_margin": float(min(phase_margins)) if crossovers else None,
            "bandwidth": float(max(crossovers)) * self._limits.rate_hz / (2 * pi) if crossovers else None,
            "load_error": float(np.sqrt(np.trapezoid(power, frequencies) / pi / self._limits.rate_hz)),
        }


class PolicyTrial:
    """Runs a law near the rig's present state, and measures its loop. The caller then keeps or reverts the law."""

    def __init__(
        self, context: RigContext, plan: DeploymentPlan, layout: SignalLayout, input_count: int
    ) -> None:
        self.progress = 0.0
        self._context, self._plan, self._layout = context, plan, layout
        self._input_count = input_count  # the controls and the simulated disturbances
        self._failure: str | None = None

    def run_trial(
        self, law: ControlLaw, start_law: ControlLaw, start: Floats, *, must_beat_start: bool
    ) -> RigCoroutine[TrialResult]:
        """Step the reference from `start`, settle for half a period, fade in for another, record two, and fade out."""
        context, indices = self._context, self._layout.feedback_indices
        end = self._select_reference(law, start)
        low, high = np.array(context.limits.state_low), np.array(context.limits.state_high)
        clearances = np.minimum(high - end, end - low)[indices].clip(min=np.finfo(float).eps)
        analyzer = yield from context.run_in_background(
            partial(LoopAnalyzer, self._plan, self._layout, context.limits, clearances)
        )
        period_ticks = analyzer.period_ticks
        fade_out_ticks = period_ticks // 4  # an observer keeps canceling an excitation that ends abruptly
        tick_count = 3 * period_ticks + fade_out_ticks + QUEUED_BLOCK_COUNT * context.block_ticks
        duration_s = tick_count / context.limits.rate_hz
        context.emit_event(
            "probe", f"testing policy {law.version} on the rig, for {duration_s:.3g} s", duration_s=duration_s
        )
        context.rig.set_reference(end.tolist())
        # The fault detector's thresholds from the model are not trusted yet: they would latch a stop, not revert.
        law = replace(self._add_guard(law, start, end), fault_thresholds=start_law.fault_thresholds)
        yield from load_law_and_wait(context, law)

        def compute_inputs(times_s: Floats) -> Floats:
            ticks = np.rint(times_s * context.limits.rate_hz).astype(np.intp)
            fade = np.minimum(2 * ticks / period_ticks - 1, (tick_count - 1 - ticks) / fade_out_ticks).clip(
                0.0, 1.0
            )
            rows = np.zeros((len(ticks), self._input_count))
            rows[:, : len(law.bias)] = fade[:, None] * analyzer.excitation[ticks % period_ticks]
            return rows

        def handle_poll(elapsed_ticks: int) -> None:
            self.progress = elapsed_ticks / tick_count

        window = SampleWindow(context, MAX_MEASUREMENT_COUNT * tick_count)
        for index in range(MAX_MEASUREMENT_COUNT):
            stream = context.stream_excitation(compute_inputs, tick_count, handle_poll)
            yield from window.record(stream, partial(self._detect_failure, window))
            if self._failure or not len(window.rows):
                return TrialResult(self._failure, analyzer.predicted)
            rows, interpolated_fraction = window.resample_rows(2 * period_ticks + fade_out_ticks)
            rows = rows[: 2 * period_ticks]
            if saturated_name := self._find_saturated_control(rows):
                if self._detect_chatter(rows):
                    return TrialResult(self._failure, analyzer.predicted)
                continue
            if (
                self._detect_oscillation(rows, MAX_OSCILLATION)
                or interpolated_fraction > MAX_INTERPOLATED_FRACTION
            ):
                return TrialResult(self._failure, analyzer.predicted)
            result = yield from context.run_in_background(
                partial(analyzer.evaluate_response, rows, start_law, must_beat_start=must_beat_start)
            )
            # The transient of the swap can hide the response in the first measurement, unless the rig is at rest.
            readings = np.unique(rows[:, : self._layout.measurement_count], axis=0)
            if result.failure or result.measured or index > 0 or len(readings) <= MAX_RESTING_READING_COUNT:
                return result
        return TrialResult(f"{saturated_name} stays saturated", analyzer.predicted)

    def _select_reference(self, law: ControlLaw, start: Floats) -> Floats:
        """Return the point within MAX_APPROACH of `start` that is nearest to the verified setpoints.

        An inertia stays at `start` unless a limit is near, since a revert during a move would let it coast. So does a
        rig with other limited states, such as a current, which a step could drive past their limits.
        """
        limits = self._context.limits
        clearances = np.minimum(limits.state_high - start, start - limits.state_low) / self._plan.state_scales
        is_one_sided = any(
            safe in bounds for safe, *bounds in zip(limits.safe, limits.control_low, limits.control_high)
        )
        has_other_limits = any(state.limit and not state.is_regulated for state in self._layout.states)
        if (
            (self._plan.can_fall or has_other_limits)
            and not is_one_sided
            and clearances.min() > 2 * MAX_APPROACH
        ):
            return start
        ranges = [
            state.setpoint_range or (value, value) for state, value in zip(self._layout.states, law.setpoint)
        ]
        max_steps = MAX_APPROACH * np.array(self._plan.state_scales)
        return np.asarray(start.clip(*np.transpose(ranges)).clip(start - max_steps, start + max_steps))

    def _add_guard(self, law: ControlLaw, start: Floats, end: Floats) -> ControlLaw:
        """Return `law` with soft limits around the references, and without its slew limit.

        A ramp would start from the nearest verified setpoint, which can be far from the rig's position.
        """
        limits, bounds = self._context.limits, []
        for i, (low, high) in enumerate(zip(limits.state_low, limits.state_high)):
            soft_low, soft_high = compute_soft_limits(low, high)
            if self._layout.states[i].is_regulated and isfinite(high - low):
                lowest, highest = sorted([float(start[i]), float(end[i])])
                distance = GUARD_DISTANCE * self._plan.state_scales[i]
                soft_low = max(lowest - distance, min(soft_low, (low + lowest) / 2))
                soft_high = min(highest + distance, max(soft_high, (high + highest) / 2))
            bounds.append((soft_low, soft_high))
        soft_lows, soft_highs = zip(*bounds)
        return replace(law, slew=(inf,) * len(bounds), soft_low=soft_lows, soft_high=soft_highs)

    def _detect_failure(self, window: SampleWindow) -> bool:
        """Record a failure if the guard has tripped, or if a control oscillates strongly or between its limits."""
        status, layout = self._context.state, self._layout
        if status.mode is Mode.FALLBACK:
            name = layout.state_names[status.fault_channel_index % layout.state_count]
            self._failure = f"{name} moved far from its reference"
            return True
        if (
            len(window.rows)
            and self._find_saturated_control(window.rows)
            and self._detect_chatter(window.rows)
        ):
            return True
        return any(
            self._detect_oscillation(window.rows[-tick_count:], ABORT_OSCILLATION)
            for tick_count in OSCILLATION_WINDOW_TICKS
            if tick_count <= len(window.rows)
        )

    def _detect_oscillation(self, rows: Floats, max_amplitude: float) -> bool:
        """Record a failure if a control in `rows` contains a sustained sine above `max_amplitude`."""
        amplitude, frequency, j = find_oscillation(self._get_controls(rows) / self._plan.control_scales)
        if amplitude > max_amplitude:
            frequency_hz = frequency * self._context.limits.rate_hz / (2 * pi)
            self._failure = f"{self._layout.control_names[j]} oscillates at {frequency_hz:.3g} Hz"
        return amplitude > max_amplitude

    def _detect_chatter(self, rows: Floats) -> bool:
        """Record a failure if a control alternates between its limits, which need not be periodic."""
        limits = self._context.limits
        is_high = self._get_controls(rows) > np.add(limits.control_low, limits.control_high) / 2
        crossing_counts = np.diff(is_high, axis=0).sum(axis=0)
        j = int(crossing_counts.argmax())
        if crossing_counts[j] >= MIN_CHATTER_CROSSINGS:
            self._failure = f"{self._layout.control_names[j]} oscillates between its limits"
        return self._failure is not None

    def _find_saturated_control(self, rows: Floats) -> str | None:
        """Return the name of a control whose loop is open in nearly all of `rows`."""
        limits, controls = self._context.limits, self._get_controls(rows)
        margins = np.minimum(controls - limits.control_low, limits.control_high - controls)
        fractions = (margins < SATURATION_TOLERANCE * np.array(self._plan.control_scales)).mean(axis=0)
        return (
            self._layout.control_names[fractions.argmax()]
            if fractions.max() > MAX_SATURATED_FRACTION
            else None
        )

    def _get_controls(self, rows: Floats) -> Floats:
        return rows[:, self._layout.measurement_count :][:, : self._layout.control_count]


def find_oscillation(signals: Floats) -> tuple[float, float, int]:
    """Return the amplitude, frequency and column of the largest sine with at least MIN_OSCILLATION_CYCLES.

    The amplitude is 0 if that sine decays, as a mode does that was excited before the swap.
    """
    signals, taper = signals - signals.mean(axis=0), np.hanning(len(signals))
    spectrum = np.abs(np.fft.rfft(taper[:, None] * signals, axis=0))[MIN_OSCILLATION_CYCLES:]
    index, column = np.unravel_index(spectrum.argmax(), spectrum.shape)
    frequency = 2 * pi * (index + MIN_OSCILLATION_CYCLES) / len(signals)
    demodulated = signals[:, column] * np.exp(-1j * frequency * np.arange(len(signals)))
    early, late = (abs(np.hanning(len(half)) @ half) for half in np.array_split(demodulated, 2))
    amplitude = 2 * spectrum.max() / taper.sum() if late >= MIN_SUSTAINED_RATIO * early else 0.0
    return float(amplitude), float(frequency), int(column)


def _compute_period_mean(spectra: Complexes) -> tuple[Complexes, Floats]:
    """Return the mean of two periods' spectra, and each line's standard error, at least its neighbors' mean."""
    variances = (np.abs(spectra[0] - spectra[1]) ** 2).sum(axis=1) / 4
    smoothed = np.convolve(np.pad(variances, 2, "edge"), np.ones(5) / 5, "valid")
    return spectra.mean(axis=0), np.sqrt(np.maximum(variances, smoothed))


def _compute_sensitivity(plant: Complexes, controller: Complexes) -> Complexes:
    return np.linalg.inv(np.eye(plant.shape[-1]) - controller @ plant).astype(complex)
