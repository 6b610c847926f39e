"""The phase state machine of a run (explore, learn, trial, operate, shutdown), and the timeout on external commands."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf, isfinite
from operator import itemgetter
from typing import Protocol, runtime_checkable

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats
from hil_controller.control.signal_layout import State
from hil_controller.experiment.context import ExcitationSource, RigContext, RigCoroutine
from hil_controller.experiment.excitation import ExcitationConfig, ExcitationController
from hil_controller.experiment.loop_model import ACKNOWLEDGE_TIMEOUT_S, SampleWindow, create_acknowledge_error
from hil_controller.experiment.shutdown import AVERAGED_TICKS, LoadLowering
from hil_controller.messages import BatchDecision, BatchRequest, ControlCommand, Phase
from hil_controller.nodes.deployment import DeploymentConfig, PolicyDeployer
from hil_controller.nodes.trajectory_streamer import TrajectoryStreamer
from hil_controller.signals.waveforms import Signal
from hil_drivers.control_law import ControlLaw
from hil_drivers.errors import RigError
from hil_drivers.rig import Mode

FIRST_COMMAND_TIMEOUT_S = 2.0  # for a controller under test to start; the outputs are safe meanwhile
MAX_OPERATE_DURATION_S = 1e9  # replaces an infinite duration in tick arithmetic


class RunSchedule(Struct, frozen=True, kw_only=True):
    """What a run does. Durations are in seconds, and scheduled times count from the start of operate."""

    excitation: ExcitationConfig | None  # None: no exploration, unless the plant node is given an experiment
    law: ControlLaw | None = None  # to run without learning
    exploration_budget: float  # total exploration time, as a multiple of the first exploration's
    operate_duration: float
    operate_poll_ticks: int | None = None  # replaces the block size during operate
    update_period: float | None = None  # between batches during operate
    update_excitation_scale: float = 0.0  # of the exploration's excitation, during operate
    command_timeout: float | None = None  # maximum age of a command from a controller under test
    setpoints: tuple[tuple[float, str, float], ...] = ()  # (time, state, value)
    states: tuple[State, ...] = ()  # their `trajectory` and `acceleration` make the host stream the reference
    plant_changes: tuple[float, ...] = ()
    disturbances: tuple[tuple[str, Signal | None], ...] = ()
    deployment: DeploymentConfig | None = None  # None: no trial, no holding law and no shutdown phase


class Experiment(Protocol):
    """Excites the rig during the explore phase."""

    progress: float  # through the present exploration, from 0 to 1

    def design_excitation(self) -> RigCoroutine[None]:
        """Run whatever precedes the first batch. Its samples are not learned from."""

    def run_exploration(self, duration_fraction: float) -> RigCoroutine[None]:
        """Excite the rig for `duration_fraction` of the nominal duration, or until a fallback."""

    def increase_excitation(self) -> bool:
        """Prepare another exploration. Returns False if that could give no more information."""

    def compute_excitation(self, times_s: Floats, /) -> Floats:
        """Return a row of inputs for each of `times_s`, which count from the end of the last exploration."""


@runtime_checkable
class SupportsFallbackLaw(Protocol):
    @property
    def fallback_law(self) -> ControlLaw:
        """The version 0 law that the experiment loaded last."""


@runtime_checkable
class SupportsLeadIn(Protocol):
    def run_lead_in(self) -> RigCoroutine[None]:
        """Bring the rig to the start of its reference, under the law that will operate."""


@runtime_checkable
class SupportsPlantChanges(Protocol):
    def change_plant(self) -> None:
        """Switch to the next plant in `plant.changes`."""


class PhaseSequencer:
    """Explores until the learner deploys a law or rejects the data, and then operates under that law."""

    def __init__(
        self,
        schedule: RunSchedule,
        context: RigContext,
        experiment: Experiment | None,
        fallback_law: ControlLaw,
        states: Sequence[str],
        controls: Sequence[str],
        seed: int,
    ) -> None:
        deployment = schedule.deployment
        self._plan = deployment.plan if deployment else None  # of the latest law that was to start operating
        self._runs_trial = bool(deployment and deployment.runs_trial)
        self._streamer = None
        if any(state.trajectory or state.acceleration for state in schedule.states):
            self._streamer = TrajectoryStreamer(context, schedule.states, schedule.setpoints)
        self._early_setpoints: dict[str, float] = {}  # commanded before operate
        self.phase: Phase = "approach" if self._streamer and not schedule.command_timeout else "operate"
        if experiment or (self._plan and self._runs_trial):
            self.phase = "explore" if experiment else "trial"
        self.batch: BatchRequest | None = None  # awaiting a decision
        self._schedule, self._context, self._experiment, self._seed = schedule, context, experiment, seed
        self._setpoints = dict(zip(states, (schedule.law or fallback_law).setpoint))
        self._batch_start: int | None = None  # first sample of the batch being collected
        self._batch_count = 0
        self._decisions: deque[BatchDecision] = deque()
        self._operate_progress = 0.0
        self._is_end_requested = False
        self._fallback_law = fallback_law
        self._window = SampleWindow(context, AVERAGED_TICKS)
        self._deployer = deployment and PolicyDeployer(
            deployment, context, self._window, len(schedule.disturbances)
        )
        self._lowering = deployment and LoadLowering(context, deployment.states, self._window)
        self._watchdog = None
        if schedule.command_timeout:
            self._watchdog = CommandWatchdog(
                context, controls, schedule.command_timeout, schedule.operate_duration
            )

    @property
    def progress(self) -> float:
        """The completed fraction of the present phase."""
        if self.phase == "explore" and self._experiment:
            return self._experiment.progress
        if self.phase == "trial" and self._deployer:
            return self._deployer.progress
        if self.phase == "approach" and self._streamer:
            return self._streamer.progress
        if self.phase == "shutdown" and self._lowering:
            return self._lowering.progress
        return self._operate_progress if self.phase == "operate" else 1.0

    @property
    def is_phase_excluded(self) -> bool:
        """Whether the present phase is left out of the run's figures and of the times of its faults."""
        return self.phase in ("trial", "approach", "shutdown")

    @property
    def first_retained_sample(self) -> int:
        """The index of the earliest sample that a batch can still need."""
        if self.batch:
            return self.batch.first
        return self._context.sample_count if self._batch_start is None else self._batch_start

    @property
    def setpoints(self) -> dict[str, float]:
        """The target of each state."""
        return dict(self._setpoints)

    def end_operate_phase(self) -> None:
        """End the operate phase at its next poll. The shutdown phase still follows."""
        self._is_end_requested = True

    def handle_decision(self, decision: BatchDecision) -> None:
        """Queue the decision on the pending batch. Repeated decisions are ignored."""
        if self.batch and decision.batch == self.batch.number:
            self.batch = None
            self._decisions.append(decision)

    def handle_command(self, command: ControlCommand) -> None:
        if self._watchdog:
            self._watchdog.apply_command(command)

    def set_reference(self, setpoints: dict[str, float]) -> None:
        """Change the setpoints of the named states. Before operate, the change waits for that phase."""
        if self.phase != "operate":
            self._early_setpoints |= setpoints
        elif self._streamer:
            self._streamer.set_targets(setpoints)
        self._apply_setpoints(setpoints)

    def _apply_setpoints(self, setpoints: dict[str, float]) -> None:
        """Apply and announce a change. A streamer has already planned it."""
        self._setpoints |= setpoints
        if self.phase == "operate" and not self._streamer:
            self._context.rig.set_reference(list(self._setpoints.values()))
        text = ", ".join(f"{name} = {value:g}" for name, value in setpoints.items())
        self._context.emit_event("setpoint", f"setpoint {text}", setpoints=setpoints)

    def run_phases(self) -> RigCoroutine[None]:
        """Run all phases. A run whose learner deploys no law has no operate phase."""
        for resume_tick in self._run_all_phases():
            yield int(min(resume_tick, self._streamer.refill_queue())) if self._streamer else resume_tick
            if self._deployer:
                self._window.append_frames()

    def _run_all_phases(self) -> RigCoroutine[None]:
        law, operate_start_tick = self._schedule.law, None
        if self._experiment:
            law = yield from self._learn_law(self._experiment)
        elif law:
            law = yield from self._deploy_law(law)
        if law or not (self._experiment or self._schedule.law):
            if law and self._streamer and not self._watchdog:
                self._enter_phase("approach")
                yield from self._streamer.run_approach(law, self._plan)
            operate_start_tick = self._context.tick
            yield from self._run_operate_phase(law)
        if self._lowering and self._lowering.is_required(self._plan):
            self._batch_start = self.batch = None
            self._enter_phase("shutdown")
            if self._streamer:
                yield from self._streamer.stop_trajectory(self._create_shutdown_source(operate_start_tick))
            source = self._create_shutdown_source(operate_start_tick)
            yield from self._lowering.run_shutdown(list(self._setpoints.values()), self._plan, source)

    def _deploy_law(self, law: ControlLaw) -> RigCoroutine[ControlLaw | None]:
        """Return the saved `law`, or None if it fails its trial."""
        if not (self._deployer and self._plan):
            return law
        if not self._runs_trial:
            self._deployer.load_hold_law(self._plan)
            return law
        self._enter_phase("trial")
        result = yield from self._deployer.test_saved_law(law, self._plan, self._fallback_law)
        return None if result.failure else law

    def _test_decision(self, decision: BatchDecision) -> RigCoroutine[BatchDecision]:
        """Return `decision`, without its law if that fails its trial. The trial's samples extend the batch."""
        self._plan = decision.plan or self._plan
        if not (self._deployer and decision.law and decision.plan):
            return decision
        if not self._runs_trial:
            self._deployer.load_hold_law(decision.plan)
            return decision
        self._enter_phase("trial")
        experiment = self._experiment
        start_law = (
            experiment.fallback_law if isinstance(experiment, SupportsFallbackLaw) else self._fallback_law
        )
        result = yield from self._deployer.test_learned_law(decision.law, decision.plan, start_law)
        if not result.failure:
            return decision
        return BatchDecision(batch=decision.batch, law=None, needs_more_data=result.needs_more_data)

    def _enter_phase(self, phase: Phase, **data: int) -> None:
        self.phase = phase
        self._context.emit_event("phase", phase, **data)

    def _request_batch(self) -> None:
        assert self._batch_start is not None
        self._batch_count += 1
        self.batch = BatchRequest(self._batch_count, self._batch_start, self._context.sample_count)

    def _learn_law(self, experiment: Experiment) -> RigCoroutine[ControlLaw | None]:
        """Alternate explore and learn while the learner needs more data and the budget lasts."""
        context, budget, used_budget = self._context, self._schedule.exploration_budget, 0.0
        self._enter_phase("explore")
        yield from experiment.design_excitation()
        self._batch_start = context.sample_count
        while True:
            duration_fraction = min(1.0, budget - used_budget)
            yield from experiment.run_exploration(duration_fraction)
            used_budget += duration_fraction
            self._request_batch()
            self._enter_phase("learn", first=self._batch_start, end=context.sample_count)
            while not self._decisions:
                yield context.tick + context.block_ticks
            decision = yield from self._test_decision(self._decisions.popleft())
            should_retry = not decision.law and decision.needs_more_data and used_budget < budget
            if not (should_retry and experiment.increase_excitation()):
                self._batch_start = None
                return decision.law
            self._enter_phase("explore")

    def _run_operate_phase(self, law: ControlLaw | None) -> RigCoroutine[None]:
        schedule, context = self._schedule, self._context
        if self.phase != "approach":
            if law:
                context.rig.load_law(law)
                if isinstance(self._experiment, SupportsLeadIn):
                    yield from self._experiment.run_lead_in()
            context.rig.set_reference(list(self._setpoints.values()))
        self._enter_phase("operate")
        if law and self._streamer:
            self._streamer.begin_operate(law, self._early_setpoints)
        # Stopping the rig takes the last tick.
        tick_count = context.convert_to_ticks(min(schedule.operate_duration, MAX_OPERATE_DURATION_S)) - 1
        actions: list[tuple[float, Callable[[], None]]] = [
            (time_s, partial(self._apply_setpoints, {name: value}))
            for time_s, name, value in schedule.setpoints
        ]
        actions += [(time_s, self._change_plant) for time_s in schedule.plant_changes]
        pending_actions = deque(
            sorted(
                ((context.convert_to_ticks(time_s), action) for time_s, action in actions), key=itemgetter(0)
            )
        )
        updates, move_reference = self._run_updates(law.version if law else 0), self._create_update_moves()

        def handle_poll(elapsed_ticks: int) -> int | None:
            self._operate_progress = elapsed_ticks / tick_count
            if self._watchdog:
                self._watchdog.check_timeouts()
            while pending_actions and pending_actions[0][0] <= elapsed_ticks:
                pending_actions.popleft()[1]()
            next(updates)
            if move_reference:
                move_reference(elapsed_ticks)
            if law and not elapsed_ticks:  # the next status reports the swap
                return 1
            return pending_actions[0][0] if pending_actions else None

        source, poll_ticks = self._create_operating_source(), schedule.operate_poll_ticks
        for resume_tick in context.stream_excitation(source, tick_count, handle_poll, poll_ticks=poll_ticks):
            yield resume_tick
            if self._is_end_requested:
                return

    def _run_updates(self, version: int) -> Iterator[None]:
        """On each poll: load a new law, check its acknowledgement, or request the next batch.

        After a fallback, no law is loaded and no batch is requested.
        """
        context = self._context
        period_s = self._schedule.update_period if self._experiment else None
        period_ticks = context.convert_to_ticks(period_s) if period_s else inf
        timeout_ticks = context.convert_to_ticks(ACKNOWLEDGE_TIMEOUT_S) + context.block_ticks
        load_tick, update_tick = context.tick, context.tick + period_ticks
        self._batch_start = context.sample_count if period_s else None
        while True:
            law = self._decisions.popleft().law if self._decisions else None
            if context.state.mode is not Mode.RUNNING:
                self._batch_start = context.sample_count if period_s else None
            elif law:
                context.rig.load_law(law)
                load_tick, version = context.tick, law.version
                if self._streamer:
                    self._streamer.load_law(law)
            elif context.state.version != version and context.tick > load_tick + timeout_ticks:
                raise create_acknowledge_error(version)
            elif context.tick >= update_tick and not self.batch:
                self._request_batch()
                self._batch_start, update_tick = context.sample_count, context.tick + period_ticks
            yield

    def _create_update_source(self) -> ExcitationSource | None:
        """Return the unscaled excitation for batch updates, or None if the run has none."""
        experiment = self._experiment
        if not (experiment and self._schedule.update_period):
            return None
        if self._plan and isinstance(experiment, ExcitationController):
            return experiment.create_update_source(self._plan)
        return experiment.compute_excitation

    def _create_update_moves(self) -> Callable[[int], None] | None:
        """Return a function of the elapsed ticks that offsets the reference for batch updates, if those need it."""
        schedule, context, experiment = self._schedule, self._context, self._experiment
        if self._streamer or not (
            schedule.update_period and self._plan and isinstance(experiment, ExcitationController)
        ):
            return None
        compute_offsets = experiment.create_update_offsets(self._plan, schedule.update_excitation_scale)
        last_reference: list[float] = []

        def move_reference(elapsed_ticks: int) -> None:
            assert compute_offsets
            offsets = compute_offsets(elapsed_ticks) * (context.state.mode is Mode.RUNNING)
            if (reference := (offsets + list(self._setpoints.values())).tolist()) != last_reference:
                context.rig.set_reference(reference)
                last_reference[:] = reference

        return move_reference if compute_offsets else None

    def _create_operating_source(self) -> Callable[[Floats], Floats]:
        """Return the inputs during operate: the disturbance signals, plus any excitation for updates."""
        schedule, control_count = self._schedule, len(self._context.limits.safe)
        update_source = self._create_update_source()
        waveforms = [
            (column, signal.create_waveform(self._seed, f"{name} signal"))
            for column, (name, signal) in enumerate(schedule.disturbances, control_count)
            if signal
        ]

        def compute_inputs(times_s: Floats) -> Floats:
            rows = np.zeros((len(times_s), control_count + len(schedule.disturbances)))
            if update_source:
                rows += schedule.update_excitation_scale * update_source(times_s)
            for column, waveform in waveforms:
                rows[:, column] += waveform(times_s)
            return rows

        return compute_inputs

    def _create_shutdown_source(self, operate_start_tick: int | None) -> Callable[[Floats], Floats]:
        """Return inputs that hold each disturbance at its last value, since it may be the load."""
        context, control_count = self._context, len(self._context.limits.safe)
        row = np.zeros(control_count + len(self._schedule.disturbances))
        if operate_start_tick is not None:
            elapsed_s = (context.tick - operate_start_tick) / context.limits.rate_hz
            row[control_count:] = self._create_operating_source()(np.array([elapsed_s]))[0, control_count:]
        return lambda times_s: np.tile(row, (len(times_s), 1))

    def _change_plant(self) -> None:
        assert isinstance(self._context.rig, SupportsPlantChanges)
        self._context.rig.change_plant()
        self._context.emit_event("plant", "the plant changed")


class CommandWatchdog:
    """Applies the commands of a controller under test, and stops the rig when they time out.

    A command's age is the number of samples since the one that it was computed from.
    """

    def __init__(
        self, context: RigContext, controls: Sequence[str], timeout_s: float, operate_duration_s: float
    ) -> None:
        self._context, self._timeout_s = context, timeout_s
        self._first_timeout_s = max(timeout_s, min(FIRST_COMMAND_TIMEOUT_S, operate_duration_s / 2))
        self._timeout_ticks, self._first_timeout_ticks = map(
            context.convert_to_ticks, (timeout_s, self._first_timeout_s)
        )
        self._safe_values = dict(zip(controls, context.limits.safe))
        self._offsets = dict.fromkeys(controls, 0.0)  # from the safe values
        self._last_seqs = dict.fromkeys(controls, -1)
        self._earliest_expiry = 0  # up to this sample count, no command can have expired

    def apply_command(self, command: ControlCommand) -> None:
        """Apply `command`, unless it has expired or is out of order. Raises RigError if it is not finite."""
        context = self._context
        if not 0 < context.sample_count - command.seq <= self._timeout_ticks:
            return
        for name, value in command.values.items():
            if not isfinite(value):
                raise RigError(f"the controller's command for {name} was {value}, so the rig was stopped")
            if command.seq >= self._last_seqs[name]:
                self._offsets[name], self._last_seqs[name] = value - self._safe_values[name], command.seq
        context.rig.set_external_command(list(self._offsets.values()))

    def check_timeouts(self) -> None:
        """Raise RigError if the last command for any control has expired."""
        sample_count = self._context.sample_count
        if sample_count <= self._earliest_expiry:
            return
        self._earliest_expiry = min(self._last_seqs.values()) + self._timeout_ticks
        for name, seq in self._last_seqs.items():
            if sample_count - seq > (self._first_timeout_ticks if seq < 0 else self._timeout_ticks) + 1:
                timeout_s = self._first_timeout_s if seq < 0 else self._timeout_s
                raise RigError(
                    f"the controller sent no fresh command for {name} in {timeout_s:g} s, so the rig was "
                    "stopped; check that it runs, or raise controller.timeout"
                )
