"""The explore phase: a pulse test, a staged approach to the setpoints, and the excitation for each batch.

Every stage of the approach fits a preliminary model to the latest data, designs the feedback and the excitation on
it, and tests both with a limited move of the reference. No loop is closed until the data determine its sign.
"""

from collections.abc import Callable
from copy import replace
from functools import partial
from math import isfinite
from typing import Any

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats, create_rng
from hil_controller.control.fault_detector import add_test_pulses, build_model_free_thresholds
from hil_controller.control.signal_layout import Range, SignalLayout, State
from hil_controller.experiment.context import QUEUED_BLOCK_COUNT, ExcitationSource, RigContext, RigCoroutine
from hil_controller.experiment.governor import (
    CUTOFF_THRESHOLD,
    FADE_THRESHOLD,
    REDUCTION_THRESHOLD,
    AmplitudeGovernor,
)
from hil_controller.experiment.input_design import ExplorationFeedback
from hil_controller.experiment.loop_model import convert_excitation, linearize_law
from hil_controller.experiment.pulse_test import (
    CLEARANCE_FRACTION,
    MAX_UNRESPONSIVE_WIDTH_TICKS,
    OperatingEnvelope,
    PulsedInput,
    PulseTest,
    compute_states,
    get_setpoint_bounds,
)
from hil_controller.experiment.reference_sweep import SWEEP_COUNT, create_reference_sweep
from hil_controller.experiment.sign_monitor import SignMonitor
from hil_controller.experiment.stage_design import StageDesign, StageDesigner, select_level_states
from hil_controller.experiment.staircase_test import STEP_COUNT, find_dead_zone_edge
from hil_controller.messages import DeploymentPlan
from hil_controller.signals.waveforms import Multisine, Waveform
from hil_drivers.control_law import ControlLaw, to_rows
from hil_drivers.rig import Mode

# Of the distance from a control's rest value to its limit; the rest is for the feedback.
MAX_PULSE_FRACTION = 0.7
UNLIMITED_PULSE_AMPLITUDE = 10.0  # in the input's unit, if it has no limit
# Of the larger margin; an actuator that rests at its limit cannot use the smaller.
ONE_SIDED_MARGIN_FRACTION = 0.3
POLL_PERIOD_S = 0.05  # of the governor; it is that of real time, also where virtual time has longer blocks
MIN_POLL_TICKS = 10  # in virtual time; more than the span of a derived rate

MAX_STAGE_COUNT = 12  # the reference's step doubles, so a rig that follows it needs at most five
MAX_OPEN_LOOP_STAGE_COUNT = 3  # together they last about 40 pulse widths; more data rarely verify a feedback
MIN_OPEN_LOOP_TICKS = 600  # of the first open-loop stage; each further one is three times as long
MIN_STAGE_TICKS = 400  # enough samples for a fit
MIN_RETAINED_TICKS = 1200  # for the next fit; with fewer, an integrator is often fitted as a static gain
MIN_STAGE_BLOCKS = 3  # more than are queued, so that the governor acts within a stage
MAX_STAGE_TICKS = 16_000  # bounds the time and the size of a fit
STAGE_TIME_CONSTANTS = 2.5  # of the closed loop: enough to show the response to the reference
MIN_STAGE_PULSE_WIDTHS = 1.5  # two cycles at the pulses' frequency
MAX_STAGE_PULSE_WIDTHS = 12  # under a slower feedback, a new fit is more useful than waiting
MAX_FINAL_STAGE_PULSE_WIDTHS = 4  # the same if the rig is already near its setpoints
FIRST_STEP_FRACTION = 0.15  # of the distance to the envelope; a wrong model shows before it does harm
MAX_STEP_FRACTION = 0.6  # of that distance, which leaves space for an overshoot of half the step
STEP_GROWTH = 2.0  # of the step and of the tested inputs per stage; the gain changes by less than its margin
RAMP_FRACTION = 0.5  # of a stage, in which the reference moves
FEEDFORWARD_STEP_COUNT = 16  # per ramp; each loads the law, and its bumpless transfer smooths the step
ARRIVAL_FRACTION = 0.15  # of the margin; a state with a smaller mean error has followed the reference
MAX_SLOWDOWN = 4.0  # of a new feedback; a slower one could not unwind the integrator of the one that worked
MAX_INTEGRAL_TIME_RATIO = 8.0  # by which a new feedback may shorten the integral time; more changes its type
STICTION_INTEGRAL_GROWTH = 2.0  # per stage without motion, since the integrator must cross a dead zone
TESTED_MARGIN_FACTOR = 0.6  # of the required gain margin, once the data come from beyond the rest state
EDGE_AMPLITUDE_STEPS = 12  # of the staircase: the pulse amplitude that is assumed at a dead zone's edge
DETUNING_FACTOR = 2.0  # of the required gain margin, after a stage that ended early

INITIAL_AMPLITUDE = 0.6  # of the designed excitation, in the first open-loop and the first closed-loop stage
MIN_AMPLITUDE = 0.1  # after a stage that ended early; with less, the next fit would have no information
STAGE_UTILIZATION = 0.35  # the peak that each stage adjusts the amplitude for, whatever the model predicts
MAX_AMPLITUDE_GROWTH = 1.5  # per stage, since the response beyond a dead zone grows faster than the input
MAX_RMS_GROWTH = 4.0  # a further factor that a new model may add, after a stage with almost no response
REDUCTION_FACTOR = 0.8  # of the amplitude; small steps keep it near the largest that is safe
MAX_DITHER_GROWTH = 1.3  # between stages; a larger one clears the integrators
INTEGRATOR_RESET_TICKS = 75  # three time constants of the bumpless transfer
MAX_REDUCTION_COUNT = 50  # per stage or batch; spaces the reductions so that each can take effect
FALLBACK_REDUCTION_FACTOR = 0.5  # of the amplitude, after the guard has tripped
MAX_INCREASE_FACTOR = 2.0  # of the amplitude between batches, since the response may be nonlinear

DEFAULT_DURATION_S = 20.0  # of a batch in which no input is automatic
# Of the closed loop; the learner requests more data if it needs them.
BATCH_TIME_CONSTANTS = 20.0
# A learned loop is as fast as the pulses, however slow the exploration feedback is.
MAX_BATCH_PULSE_WIDTHS = 20
MIN_BATCH_S = 10.0  # of an automatic batch, within MIN_BATCH_TICKS
# At a low and at a high loop rate; fewer samples leave the noise model uncertain.
MIN_BATCH_TICKS = 2_500, 5_000
MAX_BATCH_TICKS = 100_000  # bounds the time and the size of a batch
# Predicted tracking error of a sweep, as a fraction of its amplitude or, if that is smaller, of the margin.
SWEEP_ERROR = 0.15
SWEEP_SLOWDOWN_ERRORS = 0.2, 0.5  # of the margin: the measured errors between which the sweep slows down
MIN_SWEEP_SPEED = 0.25  # of the planned one; a constant error must not stop the sweep
# Of the margin. A rigid body's PID feedback rejects slow excitation, so its reference moves, by two sines.
MOTION_FRACTION = 0.35
MOTION_FREQUENCY_RATIOS = 1.0, 0.38  # to the highest frequency of a sweep
SETTLING_TIME_CONSTANTS = 10.0  # of that feedback, in which the body comes to rest
MAX_SWEEP_EXTENSION = 3.0  # of a batch, to keep that error
OFFSET_FRACTION = 0.1  # of the margin: the typical motion in a batch
OFFSET_INTERVAL_RADIANS = 13.0  # of the policy's crossover, in which such a move settles
OFFSET_INTERVAL_COUNT = 1024  # after which the signs repeat
FADE_IN_FRACTION = 0.1  # of a stage or batch, in which the amplitude rises


class ExcitationConfig(Struct, frozen=True, kw_only=True):
    # The controls, then the disturbances; None means automatic.
    inputs: tuple[tuple[str, Multisine | None], ...]
    states: tuple[State, ...]
    channels: tuple[str, ...]  # the names of the columns of the rig's samples
    seconds: float | None  # of one exploration; None means automatic
    explore_ranges: tuple[Range | None, ...] = ()  # for each state, where the excitation keeps it


class ExcitationController:
    """Runs the explore phases of one run: `design_excitation` once, then `run_exploration` for each batch."""

    # Set by the pulse test, which runs only if an input is automatic
    _designer: StageDesigner
    _envelope: OperatingEnvelope

    def __init__(
        self, config: ExcitationConfig, context: RigContext, fallback_law: ControlLaw, seed: int
    ) -> None:
        self.progress = 0.0  # fraction of the present stage or batch
        self._config, self._context, self._layout = config, context, SignalLayout(config.states)
        self._initial_law = self._law = fallback_law
        self._batch_ticks = context.convert_to_ticks(config.seconds or DEFAULT_DURATION_S)
        self._waveforms: dict[int, Waveform] = {
            j: multisine.create_waveform(seed, name)
            for j, (name, multisine) in enumerate(config.inputs)
            if multisine and multisine.rms
        }
        self._rngs = {
            j: create_rng(seed, name, "probe") for j, (name, fixed) in enumerate(config.inputs) if not fixed
        }
        self._period, self._dither = np.zeros((2, 1, len(config.inputs)))  # of the automatic inputs
        self._applied_rms = np.full(len(config.inputs), np.inf)  # in the last stage
        self._amplitude, self._elapsed_s, self._peak_utilization = 1.0, 0.0, 0.0
        self._target_low, self._target_high = get_setpoint_bounds(config.states)
        self._max_sweep_frequencies = np.full(len(config.states), np.inf)  # rad/s
        self._motion_amplitudes = np.zeros(len(config.states))  # of the reference, around a constant setpoint
        self._settling_ticks = 0  # after a batch, so that a rigid body is at rest when a policy takes over
        self._reference = np.array(fallback_law.setpoint)
        self._is_level = select_level_states(config.states)
        self._state = np.zeros(len(config.states))  # the mean of the latest block; 0 for the other states
        self._blocks: list[Floats] = []  # of the rig's samples, for the next fit
        self._is_feedback_tested = self._has_explored = False
        self._sign_monitor: SignMonitor | None = None  # from the first batch on
        self._holds_load = False  # a tested feedback on a rigid body, which could fall without it

    @property
    def fallback_law(self) -> ControlLaw:
        """The version 0 law that was loaded last, with the default soft limits. A failed trial reverts to it."""
        return replace(self._law, soft_low=(), soft_high=())

    def compute_excitation(self, times_s: Floats) -> Floats:
        """Return a row for each of `times_s`, which count from the end of the last exploration."""
        return self._sample_excitation(self._period, times_s)

    def create_update_source(self, plan: DeploymentPlan) -> ExcitationSource:
        """Return `compute_excitation`, filtered to move the rig under `plan`'s policy as far as in the exploration.

        The policy would reject the unfiltered signal, and friction would dominate the batch. Nothing is filtered if a
        control has a fixed `probe`, or if the policy has an observer: that can need 50 times the control's range,
        which the next policy's bumpless transfer would take as a load.
        """
        limits, count = self._context.limits, len(self._law.bias)
        if np.any(plan.excitation_input) or not all(j in self._rngs for j in range(count)):
            return self.compute_excitation
        period = self._period.copy()
        original = period[:, :count]
        correction = convert_excitation(original, linearize_law(self._law, limits), plan) - original
        # A board clips the excitation at control_high - control_low.
        max_peaks = np.subtract(limits.control_high, limits.control_low) / self._amplitude
        headroom = np.maximum(max_peaks - np.abs(original).max(axis=0), 1e-300)
        period[:, :count] += correction / max(1.0, (np.abs(correction) / headroom).max())
        fade_in_s = FADE_IN_FRACTION * len(period) / limits.rate_hz

        def compute_filtered_excitation(times_s: Floats) -> Floats:
            return np.minimum(times_s / fade_in_s, 1.0)[:, None] * self._sample_excitation(period, times_s)

        return compute_filtered_excitation

    def create_update_offsets(self, plan: DeploymentPlan, scale: float) -> Callable[[int], Floats] | None:
        """Return offsets of the reference by tick, or None if no input is automatic.

        A policy rejects most of an excitation of its inputs. The offset of each regulated state is `scale` times
        its typical motion in a batch, with a random sign in each interval.
        """
        if not (self._rngs and scale):
            return None
        margins = self._compute_margins(self._target_low, self._target_high)
        amplitudes = min(scale * OFFSET_FRACTION, FADE_THRESHOLD) * np.where(
            np.isfinite(margins), margins, 0.0
        )
        amplitudes *= [state.is_regulated for state in self._config.states]
        signs = next(iter(self._rngs.values())).choice([-1.0, 1.0], (OFFSET_INTERVAL_COUNT, len(amplitudes)))
        interval_ticks = OFFSET_INTERVAL_RADIANS / plan.test_frequency
        return lambda tick: amplitudes * signs[int(tick / interval_ticks) % OFFSET_INTERVAL_COUNT]

    def _sample_excitation(self, period: Floats, times_s: Floats) -> Floats:
        ticks = np.rint((self._elapsed_s + times_s) * self._context.limits.rate_hz).astype(np.intp)
        values = period[ticks % len(period)]
        for j, waveform in self._waveforms.items():
            values[:, j] = waveform(self._elapsed_s + times_s)
        return self._amplitude * values

    def design_excitation(self) -> RigCoroutine[None]:
        """If an input is automatic, test the rig, take it to its setpoints, and design the excitation there."""
        for resume_tick in self._prepare_rig() if self._rngs else ():
            yield resume_tick
            if len(rows := self._context.complete_rows):
                self._blocks.append(rows)
                self._update_state(rows)
        self._blocks.clear()

    def run_exploration(self, duration_fraction: float) -> RigCoroutine[None]:
        """Excite the rig for `duration_fraction` of the nominal duration, or until it enters fallback mode."""
        low, high, start = self._target_low, self._target_high, self._reference
        batch_s = self._batch_ticks / self._context.limits.rate_hz
        sweep = create_reference_sweep(self._config.states, low, high, batch_s, self._max_sweep_frequencies)
        sweep_progress = last_progress = 0.0
        motions = self._motion_amplitudes
        frequencies = np.outer(
            MOTION_FREQUENCY_RATIOS, self._max_sweep_frequencies.clip(max=1e9) / (1 + np.arange(len(low)) / 7)
        )

        def compute_reference(progress: float) -> Floats:
            """Blend into the sweep, which slows down while the tracking error is large."""
            nonlocal sweep_progress, last_progress
            errors = np.abs(self._state - self._reference) / self._compute_margins(low, high)
            speed = np.interp(
                errors[low < high].max(initial=0.0), SWEEP_SLOWDOWN_ERRORS, (1.0, MIN_SWEEP_SPEED)
            )
            sweep_progress, last_progress = sweep_progress + speed * (progress - last_progress), progress
            weight = min(1.0, sweep_progress / FADE_IN_FRACTION)
            time_s = sweep_progress * duration_fraction * batch_s
            fade_out = min(1.0, (1 - progress) / FADE_IN_FRACTION)
            reference = sweep(time_s) + fade_out * motions * np.sin(frequencies * time_s).mean(axis=0)
            return np.asarray(weight * reference + (1 - weight) * start)

        if self._context.state.mode is Mode.FALLBACK:
            self._reduce_excitation(FALLBACK_REDUCTION_FACTOR)
            yield self._context.tick + 1
        if self._dither.any() and self._has_explored:
            yield from self._clear_integrators()
        self._has_explored = True
        tick_count = max(1, round(duration_fraction * self._batch_ticks))
        yield from self._excite(
            tick_count, compute_reference, np.minimum(low - motions, start), np.maximum(high + motions, start)
        )
        yield from self._context.wait_ticks(self._settling_ticks)

    def increase_excitation(self) -> bool:
        """Prepare another exploration, with an automatic excitation scaled up toward REDUCTION_THRESHOLD.

        Returns False if no input has any excitation.
        """
        if self._rngs and self._context.state.mode is Mode.RUNNING:
            self._amplitude *= max(1.0, self._compute_headroom(REDUCTION_THRESHOLD, MAX_INCREASE_FACTOR))
        if has_excitation := bool(self._waveforms or self._rngs):
            self._context.emit_event("probe", "the learner needs more data, so the excitation continues")
        return has_excitation

    def _prepare_rig(self) -> RigCoroutine[None]:
        context, config = self._context, self._config
        inputs = [PulsedInput(j, config.inputs[j][0], self._compute_max_amplitude(j)) for j in self._rngs]
        pulse_test = PulseTest(
            context, self._layout, config.explore_ranges, len(config.inputs), self._arm_guard
        )
        self._set_response_time(
            2 * MAX_UNRESPONSIVE_WIDTH_TICKS
        )  # the pulse test reports an unresponsive rig itself
        test = yield from pulse_test.run(inputs)
        columns = [
            config.channels.index(name) if name in config.channels else None for name, _ in config.inputs
        ]
        self._designer = StageDesigner(
            self._layout, context.limits, self._initial_law, columns, self._rngs, test
        )
        self._envelope, pulse_rows = test.envelope, np.vstack(self._blocks)
        self._select_targets()
        pulse_design = yield from self._design_stage(pulse_rows)
        design = yield from self._approach_setpoints(pulse_design)
        self._plan_batch(design)
        yield from self._apply_design(design, self._batch_ticks, self._target_low, self._target_high)
        if self._has_designed_feedback and not design.is_rigid_body:
            self._sign_monitor = SignMonitor(context, self._designer, design, np.vstack(self._blocks))
        self._emit_input_events(pulse_design, pulse_rows)
        self._emit_duration_event("collecting data", self._batch_ticks)

    def _cross_dead_zone(self) -> RigCoroutine[bool]:
        """Move the bias of a single control to the edge of its dead zone. Returns whether it found one."""
        context, designer, target = self._context, self._designer, self._target_low
        index = next(i for i, state in enumerate(self._config.states) if state.is_regulated)
        step = np.eye(len(self._config.inputs))[0] * self._compute_max_amplitude(0) / STEP_COUNT
        step_ticks = max(designer.pulse_width_ticks // 4, QUEUED_BLOCK_COUNT * context.block_ticks)
        self._emit_duration_event("searching for the edge of a dead zone", STEP_COUNT * step_ticks)
        self._load_law()
        offset = yield from find_dead_zone_edge(
            context,
            self._get_envelope(),
            lambda: self._state,
            index,
            (target - self._state)[index],
            step,
            step_ticks,
        )
        if offset is None:
            return False
        yield from context.wait_ticks(QUEUED_BLOCK_COUNT * context.block_ticks)
        bias = np.clip(self._law.bias + offset[:1], context.limits.control_low, context.limits.control_high)
        self._load_law(bias=tuple(bias.tolist()))
        yield from context.wait_ticks(2 * step_ticks)
        designer.amplitudes[0] = EDGE_AMPLITUDE_STEPS * step[0]
        del self._blocks[:-1]
        return True

    def _plan_batch(self, design: StageDesign) -> None:
        """Select the duration of a batch, and bound the speed of its sweep across the setpoints."""
        context, low, high = self._context, self._target_low, self._target_high
        time_constant_ticks = min(design.time_constant_ticks, MAX_BATCH_TICKS)
        bandwidth = SWEEP_ERROR * context.limits.rate_hz / time_constant_ticks  # rad/s
        relative_amplitudes = (high - low) / 2 / self._compute_margins(low, high)
        self._max_sweep_frequencies = bandwidth / np.maximum(1.0, relative_amplitudes)
        if design.is_rigid_body and (design.feedback.used_states & ~self._is_level).any():
            self._settling_ticks = round(SETTLING_TIME_CONSTANTS * time_constant_ticks)
            is_constant = design.feedback.used_states & self._is_level & (low == high)
            margins = self._compute_margins(low, high)
            self._motion_amplitudes = np.where(
                is_constant & np.isfinite(margins), MOTION_FRACTION * margins, 0.0
            )
        if self._config.seconds:
            return
        min_ticks = np.clip(context.convert_to_ticks(MIN_BATCH_S), *MIN_BATCH_TICKS)
        max_ticks = min(MAX_BATCH_PULSE_WIDTHS * self._designer.pulse_width_ticks, MAX_BATCH_TICKS)
        tick_count = max(min_ticks, min(BATCH_TIME_CONSTANTS * time_constant_ticks, max_ticks))
        sweep_ticks = 2 * np.pi * SWEEP_COUNT * relative_amplitudes.max() * time_constant_ticks / SWEEP_ERROR
        if design.is_closed_loop:
            tick_count = np.clip(sweep_ticks, tick_count, MAX_SWEEP_EXTENSION * tick_count)
        self._batch_ticks = int(tick_count)

    def _approach_setpoints(self, design: StageDesign) -> RigCoroutine[StageDesign]:
        """Move the reference to the middle of the setpoints in growing steps. Returns the design from the last data."""
        designer, target = self._designer, (self._target_low + self._target_high) / 2
        step_fraction, open_loop_count, self._amplitude = FIRST_STEP_FRACTION, 0, INITIAL_AMPLITUDE
        tested_design: StageDesign | None = None
        failed_design: StageDesign | None = None  # ended its stage early, before any feedback had worked
        for stage in range(1, MAX_STAGE_COUNT + 1):
            open_loop_count += not design.is_closed_loop
            if open_loop_count > MAX_OPEN_LOOP_STAGE_COUNT:
                break
            is_driven, envelope = design.feedback.used_states & self._is_level, self._get_envelope()
            is_following = is_driven & (designer.has_user_feedback or self._has_designed_feedback)
            start = self._reference = np.where(is_following, self._reference, self._state)
            distances = np.where(target > start, envelope.high - start, start - envelope.low)
            max_steps = np.where(is_driven, step_fraction * distances, 0.0)
            end = np.clip(target, start - max_steps, start + max_steps)
            tick_count = self._select_stage_ticks(design, target, open_loop_count)
            action = (
                "moving toward the setpoints" if design.is_closed_loop else "verifying the model in open loop"
            )
            self._emit_duration_event(f"stage {stage}: {action}", tick_count)

            yield from self._apply_design(design, tick_count, end, end)
            ramp = self._create_ramp(design, start, end)
            is_complete = yield from self._excite(
                tick_count, ramp, np.minimum(start, end), np.maximum(start, end)
            )
            if self._dither.any():
                self._freeze_integrators()
            rows = np.vstack(self._blocks)
            has_arrived = is_complete and self._has_followed(design, rows[-tick_count // 4 :], start, end)
            states = self._compute_states(rows[-tick_count:])
            is_stalled = (2 * np.ptp(states, axis=0) < np.abs(states[-1] - end))[is_driven].all()
            self._is_feedback_tested, is_first_test = has_arrived, tested_design is None
            max_growth = MAX_RMS_GROWTH if has_arrived else MAX_AMPLITUDE_GROWTH
            self._amplitude *= self._compute_headroom(STAGE_UTILIZATION, max_growth)
            self._amplitude = min(self._amplitude, 1.0 if design.is_closed_loop else MAX_INCREASE_FACTOR)
            if has_arrived:
                self._holds_load = design.is_rigid_body
                tested_design, step_fraction = design, min(MAX_STEP_FRACTION, STEP_GROWTH * step_fraction)
                designer.gain_margin *= TESTED_MARGIN_FACTOR if is_first_test else 1.0
                for j in self._rngs:
                    designer.amplitudes[j] = min(
                        STEP_GROWTH * designer.amplitudes[j], self._compute_max_amplitude(j)
                    )
            elif not is_complete:
                designer.gain_margin, step_fraction = (
                    DETUNING_FACTOR * designer.gain_margin,
                    FIRST_STEP_FRACTION,
                )
                self._amplitude = max(MIN_AMPLITUDE, FALLBACK_REDUCTION_FACTOR * self._amplitude)
                self._reference = self._reference if designer.has_user_feedback else self._state
                if design.is_closed_loop and not (tested_design or designer.has_user_feedback):
                    failed_design = design

            if (
                stage == 1
                and designer.is_stuck(design, states[-tick_count // 2 :])
                and (yield from self._cross_dead_zone())
            ):
                design, open_loop_count = replace(design, dead_zones=0 * design.dead_zones), 0
                continue
            if design.is_closed_loop:  # the operating point has moved
                self._blocks[:] = [rows[-max(tick_count, MIN_RETAINED_TICKS) :]]

            refit = yield from self._design_stage(
                rows, allows_subset=open_loop_count == MAX_OPEN_LOOP_STAGE_COUNT
            )
            if design.dead_zones.any() and not (design.is_closed_loop or refit.is_closed_loop):
                # Under the dither, the rig may be more linear than in the pulse test.
                retry = yield from self._design_stage(rows[-tick_count:])
                refit = retry if retry.is_closed_loop else refit
            if failed_design and _compute_alignment(failed_design, refit) > 0 and self._is_far_from(target):
                # The sign may be wrong, and there is no margin left for another attempt.
                refit = replace(refit, feedback=designer.initial_feedback, time_constant_ticks=np.inf)
            if refit.is_closed_loop and not design.is_closed_loop:
                self._amplitude = min(self._amplitude, INITIAL_AMPLITUDE)
            # Later, opening the loop would drop a load from further away.
            if is_first_test and not refit.is_rigid_body and designer.is_refuted(design, refit.response):
                yield from self._clear_integrators()
                design, tested_design, has_arrived = refit, None, False
                self._is_feedback_tested = False
            elif is_complete:
                design = _select_next_design(
                    design, refit, has_arrived=has_arrived, is_stalled=bool(is_stalled)
                )
            elif tested_design and not refit.is_closed_loop:
                design = tested_design = _scale_feedback(
                    tested_design, 1 / DETUNING_FACTOR, 1 / DETUNING_FACTOR
                )
            else:
                design = refit
            if has_arrived and np.array_equal(end[is_driven], target[is_driven]):
                break
        return design

    def _create_ramp(self, design: StageDesign, start: Floats, end: Floats) -> Callable[[float], Floats]:
        """Return the reference as a function of the stage's progress. Calling it also advances the feedforward."""
        limits, initial_bias, step_count = self._context.limits, np.array(self._law.bias), 0
        errors = end - self._compute_states(self._get_recent_rows()).mean(axis=0)

        def advance_ramp(progress: float) -> Floats:
            nonlocal step_count
            fraction = min(1.0, progress / RAMP_FRACTION)
            if design.feedforward and round(fraction * FEEDFORWARD_STEP_COUNT) > step_count:
                step_count = round(fraction * FEEDFORWARD_STEP_COUNT)
                change = (design.feedforward.gain @ errors)[: len(initial_bias)]
                bias = initial_bias + step_count / FEEDFORWARD_STEP_COUNT * change
                self._load_law(bias=tuple(bias.clip(limits.control_low, limits.control_high).tolist()))
            return start + fraction * (end - start)

        return advance_ramp

    def _select_stage_ticks(self, design: StageDesign, target: Floats, open_loop_count: int) -> int:
        pulse_width = self._designer.pulse_width_ticks
        min_ticks = max(MIN_STAGE_TICKS, MIN_STAGE_BLOCKS * self._context.block_ticks)
        if design.is_closed_loop:
            is_near = np.abs(target - self._state) < ARRIVAL_FRACTION * self._compute_margins(target, target)
            is_final = is_near[design.feedback.used_states].all()
            max_ticks = (MAX_FINAL_STAGE_PULSE_WIDTHS if is_final else MAX_STAGE_PULSE_WIDTHS) * max(
                min_ticks, pulse_width
            )
            # Twice the data give a better feedback.
            max_ticks = min(max_ticks, design.response.model.tick_count)
            tick_count = np.clip(
                STAGE_TIME_CONSTANTS * (design.feedforward or design).time_constant_ticks,
                MIN_STAGE_PULSE_WIDTHS * pulse_width,
                max_ticks,
            )
        else:
            tick_count = max(MIN_OPEN_LOOP_TICKS, 3 * pulse_width) * 3 ** (open_loop_count - 1)
        return int(max(min_ticks, min(tick_count, MAX_STAGE_TICKS)))

    def _has_followed(self, design: StageDesign, rows: Floats, start: Floats, end: Floats) -> bool:
        """Return whether, in `rows`, each state with an integrator has followed the reference from `start` to `end`."""
        errors = np.abs(self._compute_states(rows).mean(axis=0) - end)
        tolerances = np.maximum(ARRIVAL_FRACTION * self._compute_margins(end, end), np.abs(end - start) / 2)
        return design.is_closed_loop and bool(
            (errors < tolerances)[design.feedback.integral_gain.any(axis=0)].all()
        )

    def _is_far_from(self, target: Floats) -> bool:
        return bool(
            self._envelope.compute_utilization(self._state[None], target, target).max() > FADE_THRESHOLD
        )

    def _design_stage(self, rows: Floats, *, allows_subset: bool = False) -> RigCoroutine[StageDesign]:
        margins = self._compute_margins(self._target_low, self._target_high)
        job = partial(self._designer.design_stage, rows, margins, allows_subset=allows_subset)
        return self._context.run_in_background(job)

    def _apply_design(
        self, design: StageDesign, tick_count: int, low: Floats, high: Floats
    ) -> RigCoroutine[None]:
        """Design the excitation for a reference in [`low`, `high`], and load the feedback."""
        context, is_used = self._context, design.feedback.used_states
        margins = self._compute_margins(
            np.where(is_used, low, self._state), np.where(is_used, high, self._state)
        )
        rows = self._get_recent_rows()[:, self._layout.measurement_count :]
        controls = rows[:, : len(self._law.bias)].mean(axis=0)
        previous_dither = self._dither.max(axis=0)
        period, self._dither = yield from context.run_in_background(
            partial(self._designer.design_signals, design, margins, controls, tick_count)
        )
        # A new model must not raise the excitation faster than the last response allows.
        growth = MAX_AMPLITUDE_GROWTH * max(1.0, self._compute_headroom(STAGE_UTILIZATION, MAX_RMS_GROWTH))
        rms = self._amplitude * period.std(axis=0)
        self._applied_rms = np.minimum(rms, growth * self._applied_rms)
        self._period = period * self._applied_rms / (rms + 1e-300)
        context.rig.set_reference(self._reference.tolist())
        self._set_response_time(self._designer.estimate_response_ticks(design))
        if thresholds := self._law.fault_thresholds:
            sensors = self._designer.select_pulsed_sensors(design, np.vstack(self._blocks))
            self._law = replace(
                self._law, fault_thresholds=add_test_pulses(thresholds, context.limits, *sensors)
            )
        if (self._dither.max(axis=0) > MAX_DITHER_GROWTH * previous_dither).any():
            yield from self._clear_integrators()
        self._load_feedback(design.feedback)
        yield context.tick + 1

    def _clear_integrators(self) -> RigCoroutine[None]:
        """Undo a windup: under a feedback of the wrong sign, or inside a dead zone that a dither will remove."""
        if self._has_designed_feedback:
            self._context.rig.load_law(replace(self._law, integral_gain=self._initial_law.integral_gain))
            yield from self._context.wait_ticks(INTEGRATOR_RESET_TICKS)
            self._load_law()

    def _freeze_integrators(self) -> None:
        """Keep them from winding up while the dither pauses. A gain of exactly zero would clear them."""
        self._context.rig.load_law(
            replace(self._law, integral_gain=to_rows(1e-9 * np.array(self._law.integral_gain)))
        )

    def _excite(
        self, tick_count: int, compute_reference: Callable[[float], Floats], low: Floats, high: Floats
    ) -> RigCoroutine[bool]:
        """Stream the excitation while the reference moves within [`low`, `high`]. Returns False if it ended early."""
        context, start_tick, next_reduction_tick = self._context, self._context.tick, 0
        governor, poll_ticks, self._peak_utilization = None, context.block_ticks, 0.0
        if self._rngs:
            governor = self._start_governor(tick_count, low, high)
            poll_ticks = min(poll_ticks, max(MIN_POLL_TICKS, context.convert_to_ticks(POLL_PERIOD_S)))

        def compute_scaled_excitation(times_s: Floats) -> Floats:
            if not governor:
                return self.compute_excitation(times_s)
            dither = self._dither[np.rint(times_s * context.limits.rate_hz).astype(np.intp)]
            return np.asarray(governor.amplitude_scale * self.compute_excitation(times_s) + dither)

        def handle_poll(elapsed_ticks: int) -> None:
            nonlocal next_reduction_tick
            self.progress = elapsed_ticks / tick_count
            if not governor or context.state.mode is not Mode.RUNNING:
                return
            self._reference = compute_reference(self.progress)
            context.rig.set_reference(self._reference.tolist())
            if len(rows := context.complete_rows):
                governor.update_scale(self._update_state(rows), self._reference, elapsed_ticks)
            self._peak_utilization = max(self._peak_utilization, governor.utilization.max())
            if governor.needs_reduction and elapsed_ticks >= next_reduction_tick:
                self._reduce_excitation(REDUCTION_FACTOR)
                next_reduction_tick = elapsed_ticks + max(
                    tick_count // MAX_REDUCTION_COUNT, 2 * context.block_ticks
                )

        stream = context.stream_excitation(
            compute_scaled_excitation, tick_count, handle_poll, until_fallback=True, poll_ticks=poll_ticks
        )
        is_aborted = False
        for resume_tick in stream:
            has_tripped_untested = context.state.mode is Mode.FALLBACK and not self._is_feedback_tested
            if (
                governor
                and self._has_designed_feedback
                and not self._holds_load
                and (governor.is_feedback_unstable or has_tripped_untested)
            ):
                is_aborted = True
                yield from self._disable_feedback(poll_ticks, "did not decelerate the rig")
                break
            yield resume_tick
            if self._sign_monitor and self._sign_monitor.poll():
                is_aborted, self._sign_monitor = True, None
                yield from self._disable_feedback(poll_ticks, "has the wrong sign for slow changes")
                break
        if self._sign_monitor:
            yield from self._sign_monitor.discard_job()
        self._elapsed_s += (context.tick - start_tick) / context.limits.rate_hz
        return not is_aborted and context.state.mode is Mode.RUNNING

    def _start_governor(self, tick_count: int, low: Floats, high: Floats) -> AmplitudeGovernor:
        """Arm the guard and return the governor. A state that the law does not use stays around its present value."""
        is_used = np.any([*self._law.gain, *self._law.integral_gain], axis=0)
        low = np.minimum(np.where(is_used, low, np.inf), self._state)
        high = np.maximum(np.where(is_used, high, -np.inf), self._state)
        envelope = self._get_envelope()
        self._arm_guard(envelope.shrink_toward(low, high, CUTOFF_THRESHOLD))
        min_fade_ticks = max(MIN_STAGE_TICKS / 2, QUEUED_BLOCK_COUNT * self._context.block_ticks)
        return AmplitudeGovernor(envelope, low, high, max(FADE_IN_FRACTION * tick_count, min_fade_ticks))

    def _arm_guard(self, envelope: OperatingEnvelope) -> None:
        """Load the law with `envelope` as its soft limits, beyond which the control step mutes the excitation."""
        limits = self._context.limits
        low = np.where(np.isfinite(limits.state_low), envelope.low, -np.inf)
        high = np.where(np.isfinite(limits.state_high), envelope.high, np.inf)
        self._load_law(soft_low=tuple(low.tolist()), soft_high=tuple(high.tolist()))

    def _disable_feedback(self, poll_ticks: int, reason: str) -> RigCoroutine[None]:
        """Return to the initial law, and wait until the queued excitation has been applied."""
        context = self._context
        self._load_feedback(self._designer.initial_feedback)
        context.emit_event("probe", f"the exploration feedback {reason}, so it was turned off")
        yield from context.wait_ticks(QUEUED_BLOCK_COUNT * poll_ticks)

    def _reduce_excitation(self, factor: float) -> None:
        """Scale the amplitude, and a designed integral gain: under a wrong model, that is what oscillates."""
        self._amplitude *= factor
        integral_factor = factor if self._has_designed_feedback and not self._holds_load else 1.0
        self._load_law(integral_gain=to_rows(integral_factor * np.array(self._law.integral_gain)))

    def _set_response_time(self, tick_count: int) -> None:
        """From the next load of the law, stop the rig if a reading is constant for much longer than `tick_count`."""
        limits, law = self._context.limits, self._initial_law
        if law.fault_thresholds:
            thresholds = build_model_free_thresholds(
                limits, law.gain, law.integral_gain, tick_count / limits.rate_hz
            )
            self._law = replace(self._law, fault_thresholds=thresholds)

    def _load_feedback(self, feedback: ExplorationFeedback) -> None:
        count = len(self._law.bias)
        self._load_law(
            gain=to_rows(feedback.gain[:count]), integral_gain=to_rows(feedback.integral_gain[:count])
        )

    def _load_law(self, **changes: Any) -> None:
        """Load the law with these fields replaced. This also ends a fallback."""
        self._law = replace(self._law, **changes)
        self._context.rig.load_law(self._law)

    @property
    def _has_designed_feedback(self) -> bool:
        return (self._law.gain, self._law.integral_gain) != (
            self._initial_law.gain,
            self._initial_law.integral_gain,
        )

    def _select_targets(self) -> None:
        """A state with no setpoint is kept at zero or, if that has twice the margin, at its present value."""
        low, high, state = self._target_low, self._target_high, self._state
        is_free = self._is_level & ~np.array([each.is_regulated for each in self._config.states])
        stays = is_free & (
            self._envelope.compute_margin(state, state) > 2 * self._envelope.compute_margin(low, low)
        )
        self._target_low, self._target_high = np.where(stays, state, low), np.where(stays, state, high)

    def _get_recent_rows(self) -> Floats:
        return np.vstack(self._blocks)[-MIN_STAGE_TICKS // 2 :]

    def _get_envelope(self) -> OperatingEnvelope:
        return self._envelope.extend_to(self._state)

    def _compute_margins(self, low: Floats, high: Floats) -> Floats:
        """Return the distances from [`low`, `high`] to the envelope, and at least a fraction of the larger one."""
        envelope = self._get_envelope()
        fraction = ONE_SIDED_MARGIN_FRACTION if self._designer.is_one_sided else CLEARANCE_FRACTION
        larger = np.maximum(envelope.high - high, low - envelope.low)
        return np.maximum(
            envelope.compute_margin(low, high), fraction * np.where(np.isfinite(larger), larger, 0.0)
        )

    def _compute_headroom(self, utilization: float, max_factor: float) -> float:
        """Return the factor that would take the last peak utilization to `utilization`, at most `max_factor`."""
        return utilization / max(self._peak_utilization, utilization / max_factor)

    def _compute_max_amplitude(self, j: int) -> float:
        limits, rest = self._context.limits, self._initial_law.bias
        if j >= len(rest):  # a disturbance
            return UNLIMITED_PULSE_AMPLITUDE
        distance = max(limits.control_high[j] - rest[j], rest[j] - limits.control_low[j])
        return MAX_PULSE_FRACTION * distance if isfinite(distance) else UNLIMITED_PULSE_AMPLITUDE

    def _compute_states(self, rows: Floats) -> Floats:
        return compute_states(rows, self._layout, self._context.limits.rate_hz)

    def _update_state(self, rows: Floats) -> Floats:
        """Keep the mean state of `rows` of the rig's samples, and return all their states."""
        states = self._compute_states(rows)
        self._state = states.mean(axis=0) * self._is_level
        return states

    def _emit_duration_event(self, action: str, tick_count: int) -> None:
        duration_s = tick_count / self._context.limits.rate_hz
        self._context.emit_event("probe", f"{action}, for {duration_s:.3g} s", duration_s=duration_s)

    def _emit_input_events(self, pulse_design: StageDesign, pulse_rows: Floats) -> None:
        """Report each automatic input's excitation, and the state whose derivative its pulses drove most."""
        state_ranges = np.ptp(self._compute_states(pulse_rows), axis=0) + 1e-300
        band = self._designer.compute_band(self._batch_ticks)
        for j, gains in zip(self._rngs, self._designer.compute_input_gains(pulse_design.response)):
            index = int(np.argmax(np.abs(gains) / state_ranges))
            name, state = self._config.inputs[j][0], self._layout.state_names[index]
            gain, rms = float(gains[index]), float(self._applied_rms[j])
            text = (
                f"{name} drives {state} at {gain:+.3g} per second per unit; "
                f"excited at {rms:.3g} RMS from {band[0]:.2g} to {band[1]:.2g} Hz"
            )
            self._context.emit_event(
                "input", text, input=name, state=state, strength=gain, rms=rms, band=band
            )


def _select_next_design(
    design: StageDesign, refit: StageDesign, *, has_arrived: bool, is_stalled: bool
) -> StageDesign:
    """Return the design after a completed stage.

    A feedback that has just worked is better evidence than a fit that gives none, a much slower one, or the opposite.
    """
    is_reversed = has_arrived and _compute_alignment(design, refit) < 0
    is_slower = refit.time_constant_ticks > MAX_SLOWDOWN * design.time_constant_ticks
    if design.is_rigid_body:  # its inertia was determined from longer data, and changes little
        is_slower = not refit.is_rigid_body or refit.time_constant_ticks > design.time_constant_ticks
    if not design.is_closed_loop or not (is_reversed or is_slower or _loses_damping(design, refit)):
        return refit
    if (
        has_arrived or not is_stalled or design.feedback is refit.feedback
    ):  # the user's feedback is never scaled
        return design
    return _scale_feedback(design, 1.0, STICTION_INTEGRAL_GROWTH)


def _loses_damping(design: StageDesign, refit: StageDesign) -> bool:
    """Return whether the integral time collapses, as when an integrator held in a dead zone is fitted as static."""
    old, new = design.feedback, refit.feedback
    old_time = np.linalg.norm(old.gain) / (np.linalg.norm(old.integral_gain) + 1e-300)
    return bool(
        MAX_INTEGRAL_TIME_RATIO * np.linalg.norm(new.gain) < old_time * np.linalg.norm(new.integral_gain)
    )


def _compute_alignment(first: StageDesign, second: StageDesign) -> float:
    """Return the inner product of the integral gains: positive for the same sign, and 0 in open loop."""
    return float(np.sum(first.feedback.integral_gain * second.feedback.integral_gain))


def _scale_feedback(design: StageDesign, gain_factor: float, integral_factor: float) -> StageDesign:
    feedback = ExplorationFeedback(
        gain_factor * design.feedback.gain, integral_factor * design.feedback.integral_gain
    )
    return replace(design, feedback=feedback)
