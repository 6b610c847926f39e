"""The design of one stage of an automatic excitation from recorded data. It runs outside the control loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hil_controller.common.arrays import Booleans, Floats
from hil_controller.control.fault_detector import DEFAULT_RESPONSE_TICKS
from hil_controller.control.signal_layout import SignalLayout, State
from hil_controller.experiment.input_design import (
    INITIAL_GAIN_MARGIN,
    MAX_EXCITATION_FREQUENCY,
    PULSE_FREQUENCY_WIDTH_PRODUCT,
    ExplorationFeedback,
    FeedbackConstraints,
    StateResponse,
    StaticFeedforward,
    design_excitation_period,
    design_feedback,
    design_feedforward,
    design_rigid_body_feedback,
    estimate_crossover,
    has_slow_reversal,
)
from hil_controller.experiment.preliminary_model import fit_preliminary_model
from hil_controller.experiment.pulse_test import DEFAULT_HALF_RANGE, PulseTestResult
from hil_drivers.control_law import ControlLaw, Limits

USER_INTEGRAL_RATIO = 0.3  # of the crossover: the slowest mode assumed under the user's controller
RESPONSE_PULSE_WIDTHS = 4  # a wide margin over the pulse that moved every sensor
MIN_PULSE_RESPONSE_TICKS = 64  # the pulse test's pause, within which an undelayed rig responds
# Of a control's range; the fault detector's pulse is twice the dead zone's width.
MAX_PULSED_DEAD_ZONE = 1 / 16
MIN_NOISY_REVERSALS = 0.2  # per tick, of a reading's direction; a smooth motion has far fewer
STICTION_RESPONSE_FACTOR = 4  # since friction can hold a state through several periods of the excitation
# Of the samples of a closed loop, beyond a dead zone; with fewer, and no pulses, its model fits any residual.
MIN_ACTIVE_FRACTION = 0.01
MIN_LAG_TICKS = 64  # of a pulse's width; a rig that responds to a shorter one also responds to a dither
STUCK_NOISE_RATIO = 3.0  # of a state's range to its noise bound; noise alone gives less than 2
# Of the static feedforward. It aids the slow integrator of a rigid body without rates, whose stiffness may vanish.
RIGID_BODY_FEEDFORWARD = 0.5
DITHER_PERIOD_TICKS = 10  # even, so that a symmetric dead zone passes no mean
DITHER_AMPLITUDE_RATIO = 1.4  # to a dead zone's half-width; the feedback then acts about half of the time
# For the reported gain, which the rate filter would attenuate at a higher frequency.
MIN_REPORTED_WIDTH_TICKS = 128


def select_level_states(states: Sequence[State]) -> Booleans:
    """Return which states can have a nonzero steady value: all but the rates that have no setpoint."""
    return np.array([state.is_regulated or not state.rate_of for state in states])


@dataclass(frozen=True)
class StageDesign:
    """The result of one fit."""

    response: StateResponse
    feedback: ExplorationFeedback  # zero if none is verified
    time_constant_ticks: float  # with which the loop follows its reference; infinite in open loop
    dead_zones: Floats  # half-width, for each input that operates inside one
    is_rigid_body: bool = False  # the feedback does not rely on the model's low frequencies
    feedforward: StaticFeedforward | None = None  # for the approach, if it is faster than the feedback

    @property
    def is_closed_loop(self) -> bool:
        return bool(self.feedback.used_states.any())


class StageDesigner:
    """Fits models and designs feedbacks and excitations, within what the earlier stages have shown to be safe.

    Parameters
    ----------
    columns : For each input, its column in the rig's samples; None for a disturbance with no sensor.
    rngs : The generator of each automatic input, by index, in the order of `test.responses`.
    """

    def __init__(
        self,
        layout: SignalLayout,
        limits: Limits,
        initial_law: ControlLaw,
        columns: Sequence[int | None],
        rngs: dict[int, np.random.Generator],
        test: PulseTestResult,
    ) -> None:
        self.gain_margin = INITIAL_GAIN_MARGIN  # that a designed feedback must have
        self.amplitudes = np.zeros(len(columns))  # the largest tested value of each automatic input
        self.amplitudes[list(rngs)] = [response.amplitude for response in test.responses]
        self.pulse_width_ticks = max(response.max_width_ticks for response in test.responses)
        bounds = zip(initial_law.bias, limits.control_low, limits.control_high)
        self.is_one_sided = all(rest in (low, high) for rest, low, high in bounds)
        padding = (0, len(columns) - len(initial_law.bias)), (0, 0)
        self.initial_feedback = ExplorationFeedback(
            np.pad(initial_law.gain, padding), np.pad(initial_law.integral_gain, padding)
        )
        self.has_stiction = any(pulse.has_stiction for pulse in test.responses)
        self.has_user_feedback = bool(self.initial_feedback.used_states.any())
        self._layout, self._rate_hz, self._rest_controls = layout, limits.rate_hz, initial_law.bias
        self._columns, self._rngs, self._test = columns, rngs, test
        self._control_bounds = np.array([limits.control_low, limits.control_high])
        self._applied_design: StageDesign | None = None

    def fit_response(self, rows: Floats) -> StateResponse:
        """Fit a preliminary model to `rows` of the rig's samples."""
        layout, applied = self._layout, self._applied_design
        outputs = rows[:, : layout.measurement_count].copy()
        for column in (layout.source_indices[i] for i in layout.continuous_indices):
            outputs[:, column] = np.pad(np.diff(outputs[:, column]), (1, 0), mode="edge")
        model = fit_preliminary_model(
            outputs,
            self._select_inputs(rows),
            1 / self.pulse_width_ticks,
            is_stable=not self.has_user_feedback,
            min_active_fraction=MIN_ACTIVE_FRACTION if applied and applied.is_closed_loop else 0.0,
        )
        return StateResponse(model, layout, self._rate_hz)

    def compute_effort(self, rows: Floats) -> float:
        """Return the largest mean distance of a control from its rest value, as a fraction of its pulses."""
        means = self._select_inputs(rows).mean(axis=0)
        return max(abs(float(means[j] / self.amplitudes[j])) for j in self._rngs)

    def _select_inputs(self, rows: Floats) -> Floats:
        """Return the inputs in `rows`, relative to their rest values."""
        inputs = np.column_stack([np.zeros(len(rows)) if j is None else rows[:, j] for j in self._columns])
        inputs[:, : len(self._rest_controls)] -= self._rest_controls
        return inputs

    def design_stage(self, rows: Floats, margins: Floats, *, allows_subset: bool = False) -> StageDesign:
        """Fit a model to `rows` of the rig's samples, and design a feedback unless the user gave one.

        `margins` are the distances from the setpoints to the envelope. With `allows_subset`, the feedback may leave
        out regulated states if the data do not verify one on all of them.
        """
        layout, control_count, applied = self._layout, len(self._rest_controls), self._applied_design
        response, inputs = self.fit_response(rows), self._select_inputs(rows)
        dead_zones = response.model.dead_zones
        if applied:  # the dither hides a dead zone from later fits
            dead_zones = np.maximum(applied.dead_zones, dead_zones)
        is_inside = np.abs(inputs[-len(rows) // 4 :].mean(axis=0)) < dead_zones
        dead_zones = dead_zones * is_inside * (not self.is_one_sided)
        if self.has_user_feedback:
            slowest_rate = USER_INTEGRAL_RATIO * estimate_crossover(response, self.initial_feedback)
            return StageDesign(response, self.initial_feedback, 1 / slowest_rate, dead_zones)

        amplitudes = self.amplitudes * (np.arange(len(self.amplitudes)) < control_count)
        states = self._rank_states(response, amplitudes, margins)[: np.count_nonzero(amplitudes)]
        constraints = FeedbackConstraints(
            amplitudes,
            np.where(np.isfinite(margins), margins, DEFAULT_HALF_RANGE),
            self._test.noise_bounds,
            self.pulse_width_ticks,
            self._has_friction(dead_zones),
            self.gain_margin,
        )
        # Pulses have no power at low frequencies, so they verify a sign only if the actuator rectifies them.
        while states and (applied or self.is_one_sided):
            result = design_feedback(response, states, constraints)
            feedforward = (
                None if constraints.has_friction else design_feedforward(response, states, constraints)
            )
            if rigid_body_result := design_rigid_body_feedback(response, states, constraints, result):
                if feedforward and not all(i in layout.rate_indices for i in states):
                    feedforward = StaticFeedforward(
                        RIGID_BODY_FEEDFORWARD * feedforward.gain, rigid_body_result[1]
                    )
                else:
                    feedforward = None
                return StageDesign(response, *rigid_body_result, dead_zones, True, feedforward)
            if result:
                is_faster = feedforward and feedforward.time_constant_ticks < result[1]
                return StageDesign(response, *result, dead_zones, False, feedforward if is_faster else None)
            if layout.states[states.pop()].is_regulated and not allows_subset:
                break
        return StageDesign(response, self.initial_feedback, np.inf, dead_zones)

    def is_stuck(self, design: StageDesign, states: Floats) -> bool:
        """Return whether a single control in open loop has not moved the regulated state, which only large pulses did.

        That excludes a position with a rate, whose friction a stronger multisine overcomes.
        """
        indices = [i for i, state in enumerate(self._layout.states) if state.is_regulated]
        has_lagged_dead_zone = (
            self._has_friction(design.dead_zones) and self.pulse_width_ticks > MIN_LAG_TICKS
        )
        is_single_loop = len(indices) == len(self._rest_controls) == 1 and 0 in self._rngs
        if design.is_closed_loop or not (has_lagged_dead_zone and is_single_loop):
            return False
        (index,) = indices
        is_at_rest = np.ptp(states[:, index]) <= STUCK_NOISE_RATIO * self._test.noise_bounds[index]
        return bool(is_at_rest) and index not in self._layout.rate_indices

    def is_refuted(self, design: StageDesign, response: StateResponse) -> bool:
        """Return whether `response`, a later fit, gives a designed feedback the wrong sign at low frequencies."""
        if self.has_user_feedback or self._has_friction(design.dead_zones + response.model.dead_zones):
            return False
        return has_slow_reversal(response, design.feedback.integral_gain)

    def design_signals(
        self, design: StageDesign, margins: Floats, controls: Floats, tick_count: int
    ) -> tuple[Floats, Floats]:
        """Return one period of the multisines, and the dither, both of shape (tick, input).

        `controls` are their recent means. The multisines respect the previous stage's model too.
        The dither is a sine that linearizes a dead zone.
        """
        previous, self._applied_design = self._applied_design or design, design
        low, high = self._control_bounds
        clearances = np.full(len(self.amplitudes), np.inf)
        clearances[: len(low)] = np.minimum(controls - low, high - controls)
        period = design_excitation_period(
            [design.response, previous.response],
            design.feedback,
            amplitudes=self.amplitudes,
            margins=margins,
            dead_zones=design.dead_zones,
            clearances=clearances,
            tick_count=tick_count,
            rngs=self._rngs,
        )
        ticks = np.arange(tick_count)
        taper = np.minimum(1.0, np.minimum(ticks, ticks[::-1]) / (2 * DITHER_PERIOD_TICKS))
        amplitudes = np.minimum(DITHER_AMPLITUDE_RATIO * design.dead_zones, self.amplitudes)
        return period, np.outer(taper * np.sin(2 * np.pi * ticks / DITHER_PERIOD_TICKS), amplitudes)

    def estimate_response_ticks(self, design: StageDesign) -> int:
        """Return a time within which every sensor surely responds to the excitation, for the fault detector."""
        may_stick = not design.is_closed_loop or self._has_friction(design.dead_zones)
        ticks = max(DEFAULT_RESPONSE_TICKS, RESPONSE_PULSE_WIDTHS * self.pulse_width_ticks)
        return ticks * (STICTION_RESPONSE_FACTOR if may_stick else 1)

    def select_pulsed_sensors(self, design: StageDesign, rows: Floats) -> tuple[dict[int, int], int]:
        """Return the sensors that surely respond to a test pulse, with their controls, and the ticks that they need.

        A fed-back position with a rate has no dead time, unless friction holds it. A noisy reading is never constant
        for long in `rows`.
        """
        layout, (low, high) = self._layout, self._control_bounds
        tick_count, controls = max(MIN_PULSE_RESPONSE_TICKS, self.pulse_width_ticks // 4), {}
        dead_zones = np.maximum(design.dead_zones, design.response.model.dead_zones)[: len(low)]
        can_break_away = not self.has_stiction and (dead_zones <= MAX_PULSED_DEAD_ZONE * (high - low)).all()
        for k, i in enumerate(layout.measured_indices):
            gains = np.abs(design.feedback.gain[: len(low), i]) / (high - low)
            is_mechanical = design.is_rigid_body or i in layout.rate_indices
            max_run = np.diff(np.flatnonzero(np.diff(rows[:, k], prepend=np.nan, append=np.nan))).max()
            is_noisy = (
                max_run < tick_count / 4 and np.diff(np.diff(rows[:, k]) > 0).mean() > MIN_NOISY_REVERSALS
            )
            if gains.any() and (is_noisy or (is_mechanical and can_break_away)):
                controls[k] = int(gains.argmax())
        return controls, tick_count

    def compute_input_gains(self, response: StateResponse) -> Floats:
        """Return each state's derivative per unit of each automatic input, at its pulses' frequency: (input, state)."""
        gains = []
        for j, pulse in zip(self._rngs, self._test.responses):
            frequency = PULSE_FREQUENCY_WIDTH_PRODUCT / max(pulse.width_ticks, MIN_REPORTED_WIDTH_TICKS)
            dynamic, static = response.evaluate(np.array([1j * frequency, frequency / 4]))[0, :, :, j]
            gains.append(np.sign(static.real) * np.abs(dynamic) * frequency * self._rate_hz)
        return np.array(gains)

    def compute_band(self, tick_count: int) -> tuple[float, float]:
        """Return the lowest and the highest frequency of a multisine with this period, in Hz."""
        return self._rate_hz / tick_count, MAX_EXCITATION_FREQUENCY / (2 * np.pi) * self._rate_hz

    def _has_friction(self, dead_zones: Floats) -> bool:
        return bool(dead_zones.any()) or self.has_stiction

    def _rank_states(self, response: StateResponse, amplitudes: Floats, margins: Floats) -> list[int]:
        """Return the candidates for feedback: the regulated states, then the bounded ones that can drift furthest."""
        states, sigma = self._layout.states, np.array([1 / response.model.tick_count + 0j])
        drifts = np.abs(response.evaluate(sigma)[0, 0]) @ amplitudes / margins
        is_level = select_level_states(states)
        candidates = [
            i
            for i, state in enumerate(states)
            if is_level[i] and (state.is_regulated or np.isfinite(margins[i]))
        ]
        return sorted(candidates, key=lambda i: (not states[i].is_regulated, -drifts[i]))
