"""The plant node: polls a rig, runs the phase sequencer on it, and publishes its samples and status."""

from collections import deque
from collections.abc import Callable
from copy import replace
from itertools import pairwise
from math import isfinite, nan
from typing import Protocol, runtime_checkable

import numpy as np
from msgspec import Struct

from hil_controller.common.live_status import LiveStatus
from hil_controller.control.fault_detector import FAULT_MESSAGES
from hil_controller.control.safety import MAX_STALE_TICKS
from hil_controller.experiment.context import MIN_DIVIDED_POLL_TICKS, NEXT_TICK, RigContext
from hil_controller.experiment.excitation import ExcitationController
from hil_controller.experiment.pulse_test import INITIAL_GAIN_HINT
from hil_controller.messages import (
    PLANT,
    BatchDecision,
    ControlCommand,
    EndCommand,
    Event,
    GroundTruthBlock,
    Message,
    PlantStatus,
    RawSampleBlock,
    ReferenceCommand,
    StatusReply,
    StatusRequest,
    SyncExchange,
    SyncExchangeBlock,
)
from hil_controller.nodes.base import BackgroundJob, JobFinished, Node, NodeConfig, NodeOutput
from hil_controller.nodes.fault_injector import FaultInjector
from hil_controller.nodes.sequencer import Experiment, PhaseSequencer, RunSchedule
from hil_controller.simulation.channel_model import Fault
from hil_controller.simulation.rig import HostLoopRig, SimulationConfig
from hil_controller.timing.lateness import LatenessHistogram
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.errors import RigError
from hil_drivers.rig import Mode, Rig, RigSamples, RigStatus

STATUS_PERIOD_NS = 90_000_000  # just under two 50 ms blocks, so that every second block carries a status
MAX_DIVIDED_PERIOD_NS = 400_000  # a block's samples and its step of the sequencer take 0.5 ms together

CAUSE_MESSAGES = FAULT_MESSAGES | {
    "near": "{state} came near its limit, so the rig switched to the fallback law",
    "limit": "{state} passed its limit, so the rig was stopped",
    "stale": "{state} gave no usable value, so the rig was stopped; check its sensor",
    "output": "the policy's output for {control} was not finite, so the rig was stopped; learn it again",
    "runaway": "{state} diverged, so the simulation was stopped",
}


class PlantNodeConfig(Struct, frozen=True, kw_only=True):
    """The settings of a plant node that do not depend on the kind of rig."""

    limits: Limits
    fallback_law: ControlLaw
    states: tuple[str, ...]
    controls: tuple[str, ...]
    channels: tuple[str, ...]  # the columns of the rig's samples
    block_ticks: int
    seed: int
    schedule: RunSchedule
    faults: tuple[tuple[float, Fault], ...] = ()  # (seconds into the run, fault)
    channel_groups: dict[str, tuple[str, ...]] = {}  # by node name; if empty, each channel has its own node
    # For a stop before operate.
    instability_hint: str = f"{INITIAL_GAIN_HINT}, and a stable one a smaller `probe`"


class SimulatedPlantNodeConfig(NodeConfig, frozen=True, kw_only=True):
    loop: PlantNodeConfig
    simulation: SimulationConfig

    def create_node(self, boot_id: int) -> Node:
        return PlantNode(self.loop, HostLoopRig(self.simulation))


@runtime_checkable
class BusEndpoint(Protocol):
    """A rig that exchanges messages with other nodes on each tick, since its control loop closes over the bus."""

    def handle_message(self, message: Message) -> None:
        """Process a message that the plant node received, before the node itself does."""

    def take_messages(self) -> list[Message]:
        """Return the messages to publish since the last call."""


class PlantNode(Node):
    """Runs any `Rig`. `create_experiment` replaces the experiment that `config.schedule.excitation` defines."""

    def __init__(
        self,
        config: PlantNodeConfig,
        rig: Rig,
        create_experiment: Callable[[RigContext], Experiment] | None = None,
    ) -> None:
        self._config, self._rig = config, rig
        self._bus_endpoint = rig if isinstance(rig, BusEndpoint) else None
        self._virtual_rig = rig if isinstance(rig, HostLoopRig) and rig.is_virtual else None
        self._period_ns = round(1e9 / config.limits.rate_hz)
        no_samples = self._no_samples = RigSamples(np.empty(0, np.int64), np.empty((0, len(config.channels))))
        context = self._context = RigContext(
            rig, config.limits, config.block_ticks, RigStatus(Mode.IDLE, 0, "", 0, 0), no_samples
        )
        context.divides_polls = isinstance(rig, HostLoopRig) and rig.poll_period_ns <= MAX_DIVIDED_PERIOD_NS
        experiment = create_experiment(context) if create_experiment else None
        if not experiment and (excitation := config.schedule.excitation):
            experiment = ExcitationController(excitation, context, config.fallback_law, config.seed)
        self._sequencer = PhaseSequencer(
            config.schedule,
            context,
            experiment,
            config.fallback_law,
            config.states,
            config.controls,
            config.seed,
        )
        self._coroutine = self._sequencer.run_phases()
        groups = config.channel_groups or {name: (name,) for name in config.channels}
        column_by_channel = {name: column for column, name in enumerate(config.channels)}
        self._columns_by_node = {
            node: np.array([column_by_channel[name] for name in names]) for node, names in groups.items()
        }
        node_by_channel = {name: node for node, names in groups.items() for name in names}
        self._injector = FaultInjector(context, config.faults, node_by_channel)
        self._resume_tick = self._next_status_ns = 0
        self._last_status_key: tuple[object, ...] = ()
        self._lateness = LatenessHistogram()
        self._pending_messages: list[Message] = []
        self._recent_blocks = deque([no_samples.values], maxlen=MAX_STALE_TICKS)
        self._is_armed = self._has_prefetched = False
        self._fault_message: str | None = None
        self._announced_version = 0  # of the latest "swap" event
        self._excluded_tick_count = self._excluded_missed_count = self._excluded_lost_count = 0

    def handle_message(self, now_ns: int, message: Message | None) -> NodeOutput:
        output: list[Message | BackgroundJob] = []
        poll_ns = now_ns
        try:
            if not self._is_armed:
                return self._arm_rig(now_ns)
            while self._virtual_rig and (poll_ns := self._run_due_ticks(self._virtual_rig, now_ns)) < now_ns:
                output += self._poll_rig(poll_ns, None)
                poll_ns = now_ns
            output += self._poll_rig(now_ns, message)
        except RigError as error:
            self._fault_message = str(error)
            output += self._end_run(poll_ns)
        if isinstance(message, StatusRequest):
            output.append(StatusReply(request_id=message.request_id, status=self._build_live_status(now_ns)))
        return output

    def handle_interrupt(self, now_ns: int) -> NodeOutput:
        self._context.emit_event("interrupt", "the run was interrupted")
        return self._end_run(now_ns)

    def get_progress(self) -> int:
        return self._virtual_rig.next_tick_ns if self._virtual_rig else 0

    def close(self) -> None:
        if self._is_armed:
            self._rig.stop()

    def _run_due_ticks(self, rig: HostLoopRig, now_ns: int) -> int:
        """Return the time of the next poll. During operate, a fallback or a stop is thus reported at its tick."""
        return rig.run_due_ticks(now_ns) if self._sequencer.phase == "operate" else now_ns

    def _arm_rig(self, now_ns: int) -> NodeOutput:
        self._is_armed = True
        self._rig.arm(self._config.limits, self._config.fallback_law, now_ns)
        self.wake_ns = now_ns
        return self._resume_sequencer(now_ns)

    def _poll_rig(self, now_ns: int, message: Message | None) -> NodeOutput:
        rig, context, previous_status = self._rig, self._context, self._context.state
        status = context.state = rig.poll(now_ns)
        if self._sequencer.is_phase_excluded:
            self._excluded_tick_count += status.tick_count - previous_status.tick_count
            self._excluded_missed_count += status.missed_tick_count - previous_status.missed_tick_count
        elif message is None and self.wake_ns is not None:
            self._lateness.add_sample(now_ns - self.wake_ns)
        context.tick = status.tick_count + status.missed_tick_count
        has_changed = status.mode is not previous_status.mode or status.version != previous_status.version
        if has_changed:
            self._report_status_change(status)
        if status.version != self._announced_version:
            has_changed |= self._announce_swap(status)
        has_input = message is not None and self._dispatch_message(message)
        output: NodeOutput = ()
        if has_changed or has_input or context.tick >= self._resume_tick:
            output = self._resume_sequencer(now_ns)
        elif context.tick + 1 == self._resume_tick and self._should_prefetch(status):
            self._take_samples()
            self._has_prefetched, output, self._pending_messages = True, self._pending_messages, []
        elif self._bus_endpoint:
            output = self._collect_output(now_ns)
        next_poll_ns = now_ns - now_ns % rig.poll_period_ns + rig.poll_period_ns
        next_resume_ns = (
            now_ns // self._period_ns + max(1, self._resume_tick - context.tick)
        ) * self._period_ns
        self.wake_ns = min(next_poll_ns, next_resume_ns)
        return output

    def _should_prefetch(self, status: RigStatus) -> bool:
        """Whether to take the samples one tick early: at a high rate, one period is too short for all the work."""
        return (
            self._context.divides_polls
            and status.tick_count - self._context.sample_count >= MIN_DIVIDED_POLL_TICKS
            and not self._sequencer.is_phase_excluded
        )

    def _dispatch_message(self, message: Message) -> bool:
        """Pass `message` to its consumer. Returns whether the sequencer must be resumed."""
        if self._bus_endpoint:
            self._bus_endpoint.handle_message(message)
        match message:
            case ControlCommand():
                self._sequencer.handle_command(message)
                return False
            case BatchDecision():
                self._sequencer.handle_decision(message)
            case ReferenceCommand():
                self._sequencer.set_reference(message.setpoints)
            case EndCommand():
                self._sequencer.end_operate_phase()
            case StatusRequest():
                return self._sequencer.phase == "operate"  # this takes the latest samples
            case Fault():
                self._injector.schedule_fault(message, self._context.tick - self._excluded_ticks)
            case JobFinished():
                self._context.job_results.append(message.result)
            case _:
                return False
        return True

    def _report_status_change(self, status: RigStatus) -> None:
        """Emit an event for a fallback. Raises RigError if the rig has stopped."""
        states, controls, index = self._config.states, self._config.controls, status.fault_channel_index
        text, is_operating = status.cause, self._sequencer.phase == "operate"
        if text in CAUSE_MESSAGES:
            text = CAUSE_MESSAGES[text].format(
                state=states[index % len(states)], control=controls[index % len(controls)]
            )
        if status.mode is Mode.STOPPED:
            needs_hint = status.cause in ("limit", "runaway") and self._sequencer.phase in (
                "explore",
                "learn",
            )
            raise RigError(f"{text}; {self._config.instability_hint}" if needs_hint else text)
        if status.mode is Mode.FALLBACK and not self._sequencer.is_phase_excluded:
            self._context.emit_event("fallback", text)
            if is_operating:
                self._fault_message = text

    def _announce_swap(self, status: RigStatus) -> bool:
        """Emit an event if a policy has started to operate, and return whether it did. A trial is no swap."""
        is_swap = self._sequencer.phase == "operate" and status.mode is Mode.RUNNING and status.version > 0
        if is_swap:
            self._announced_version = status.version
            self._context.emit_event("swap", f"policy {status.version} is running", version=status.version)
        return is_swap

    @property
    def _excluded_ticks(self) -> int:
        """The periods that have elapsed in the trial and shutdown phases."""
        return self._excluded_tick_count + self._excluded_missed_count

    def _apply_due_faults(self, now_ns: int) -> None:
        if not self._sequencer.is_phase_excluded:
            tick = self._context.tick - self._excluded_ticks
            self._pending_messages += self._injector.apply_due_faults(now_ns, tick)

    def _resume_sequencer(self, now_ns: int) -> NodeOutput:
        context = self._context
        if self._resume_tick == NEXT_TICK:
            context.frames = self._no_samples
        elif not self._has_prefetched:
            self._take_samples()
        self._has_prefetched = False
        try:
            self._apply_due_faults(now_ns)
            self._resume_tick = next(self._coroutine)
        except StopIteration:
            return self._end_run(now_ns)
        self._apply_due_faults(now_ns)  # those at the start of operate, after a trial
        if not self._sequencer.is_phase_excluded:
            self._resume_tick = min(self._resume_tick, self._injector.next_tick + self._excluded_ticks)
        jobs, context.pending_jobs = [BackgroundJob(job) for job in context.pending_jobs], []
        return [*self._collect_output(now_ns), *jobs]

    def _end_run(self, now_ns: int) -> NodeOutput:
        context, self.is_done = self._context, True
        if self._is_armed:
            self._is_armed = False
            self._rig.stop()
            self._take_samples()
            context.state = replace(context.state, mode=Mode.STOPPED)
        self._sequencer.phase = "done"
        context.emit_event("fault" if self._fault_message else "phase", self._fault_message or "done")
        return self._collect_output(now_ns)

    def _take_samples(self) -> None:
        context = self._context
        samples = context.frames = self._rig.take_samples()
        times_ns, seq, version = samples.times_ns, context.sample_count, context.state.version
        if len(times_ns):
            context.sample_count += len(times_ns)
            self._recent_blocks.append(samples.values)
            if self._sequencer.is_phase_excluded:
                self._excluded_lost_count += int(np.isnan(samples.values).sum())
            self._pending_messages += [
                RawSampleBlock(
                    to=node,
                    seq=seq,
                    version=version,
                    times_ns=times_ns,
                    values=samples.values.take(columns, 1).ravel(),
                )
                for node, columns in self._columns_by_node.items()
            ]
            if samples.ground_truth is not None:
                self._pending_messages.append(
                    GroundTruthBlock(seq=seq, times_ns=times_ns, values=samples.ground_truth.ravel())
                )
        if samples.sync_exchanges:
            exchanges = [SyncExchange(PLANT, 0, seq, *timestamps) for timestamps in samples.sync_exchanges]
            self._pending_messages.append(SyncExchangeBlock(exchanges=exchanges))

    def _build_live_status(self, now_ns: int) -> LiveStatus:
        sequencer, rig_status = self._sequencer, self._context.state
        return LiveStatus(
            phase=sequencer.phase,
            time=now_ns / 1e9,
            progress=sequencer.progress,
            mode=rig_status.mode.name.lower(),
            policy_version=rig_status.version,
            ticks=rig_status.tick_count,
            missed=rig_status.missed_tick_count,
            samples=self._context.sample_count,
            values=self._compute_latest_values(),
            setpoints=sequencer.setpoints,
            fault=self._fault_message,
        )

    def _compute_latest_values(self) -> dict[str, float]:
        """Return each channel's last finite value and each derived rate's mean, over MAX_STALE_TICKS samples."""
        config = self._config
        rows = np.concatenate([block[-MAX_STALE_TICKS:] for block in self._recent_blocks])[-MAX_STALE_TICKS:]
        series = dict(zip(config.channels, rows.T.tolist()))
        values = {name: next(filter(isfinite, reversed(samples)), nan) for name, samples in series.items()}
        for name, source in zip(config.states, config.limits.derived_from):
            if source >= 0:
                source_samples = series.get(config.states[source], ())
                series[name] = [(b - a) * config.limits.rate_hz for a, b in pairwise(source_samples)]
                values[name] = float(np.mean([*filter(isfinite, series[name])] or [nan]))
        return values

    def _collect_output(self, now_ns: int) -> list[Message]:
        """Return the rig's messages, the samples, the events, and a status if it has changed or is due."""
        context, sequencer = self._context, self._sequencer
        output, self._pending_messages = self._pending_messages, []
        if self._bus_endpoint:
            output[:0] = self._bus_endpoint.take_messages()
        # The tick at `now_ns` has run. The end of a trial gets the time of the next one, which excludes that tick.
        has_trial_ended = (
            self._last_status_key[:1] in (("trial",), ("approach",)) and sequencer.phase == "operate"
        )
        time_ns = (now_ns // self._period_ns + 1) * self._period_ns if has_trial_ended else now_ns
        output += [
            Event(time_ns=time_ns, kind=kind, text=text, data=data)
            for kind, text, data in context.pending_events
        ]
        context.pending_events.clear()
        status_key = sequencer.phase, sequencer.batch, context.state.version
        if status_key == self._last_status_key and now_ns < self._next_status_ns:
            return output
        self._last_status_key, self._next_status_ns = status_key, now_ns + STATUS_PERIOD_NS
        status = PlantStatus(
            time_ns=time_ns,
            phase=sequencer.phase,
            progress=sequencer.progress,
            rig=context.state,
            sample_count=context.sample_count,
            lateness=self._lateness.compute_quantiles(),
            batch=sequencer.batch,
            first_retained_sample=sequencer.first_retained_sample,
            fault=self._fault_message,
            excluded_tick_count=self._excluded_tick_count,
            excluded_missed_count=self._excluded_missed_count,
            excluded_lost_count=self._excluded_lost_count,
        )
        return [*output, status]
