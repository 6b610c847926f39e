"""The learner node: synchronizes the clocks, stores the samples of each batch, and runs the learning job."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import cycle, product
from typing import Protocol

from msgspec.structs import replace

from hil_controller.control.policy import Policy
from hil_controller.control.problem import ClockCorrection, LearningProblem
from hil_controller.learning.result import BatchResult, LearningResult
from hil_controller.messages import (
    PLANT,
    BatchDecision,
    BatchRequest,
    GroupSyncReply,
    Message,
    NodeExited,
    PlantStatus,
    SampleBlock,
    SyncExchange,
    SyncExchangeBlock,
    SyncReply,
    SyncRequest,
)
from hil_controller.nodes.base import BackgroundJob, JobFinished, Node, NodeConfig, NodeOutput
from hil_controller.signals.sample_buffer import SampleStore, TimestampCorrections
from hil_drivers.errors import InputError
lazy from hil_controller.learning.pipeline import learn_policy
lazy from hil_controller.synthesis.deployment import build_deployment_plan

BATCH_TIMEOUT_NS = 1_000_000_000  # for a batch's last data; it covers the restart of a channel's process
SYNC_BURST_LENGTHS = 4, 1, 1, 1  # maximum exchanges in each clock's successive turns
# A burst ends at a round trip outside this range: a shorter one is near the minimum, a longer one is overload.
MIN_BURST_ROUND_TRIP_NS, MAX_BURST_ROUND_TRIP_NS = 20_000, 5_000_000
SYNC_REPORT_PERIOD_NS = 250_000_000  # of the exchanges sent to the recorder and the live view


class BatchLearner(Protocol):
    """The part of the learner node that depends on the kind of controller that is learned."""

    def import_solvers(self) -> None:
        """Import slow modules. It runs in the background while the rig explores."""

    def handle_message(self, message: Message) -> None:
        """Observe a message that the learner node received."""

    def has_received_batch(self, batch: BatchRequest) -> bool:
        """Return whether all data of `batch` have arrived."""

    def create_job(
        self, store: SampleStore, batch: BatchRequest, running_policy: Policy | None
    ) -> Callable[[], BatchResult]:
        """Return the function that learns from `batch`. It runs in the background, and owns `store`."""

    def create_deployment(
        self, batch_number: int, result: LearningResult, version: int
    ) -> BatchDecision | None:
        """Return the decision that deploys `result` as `version`, or None if `result` holds no controller."""


class LearnerNodeConfig(NodeConfig, frozen=True, kw_only=True):
    channels: tuple[str, ...]
    sync_period_ns: int  # for each sync target; at least one block
    problem: LearningProblem | None  # None: only measure the clocks
    sync: bool = True
    compare: str | None = None
    run_refused: bool = False
    sync_targets: tuple[str, ...] = ()  # the nodes that hold the clocks; if empty, one for each channel

    def create_node(self, boot_id: int) -> Node:
        return LearnerNode(self, PolicyLearner(self, self.problem) if self.problem else None)


class LearnerNode(Node):
    """Answers each `BatchRequest` in the plant's status with a `BatchDecision`, repeated until acknowledged."""

    def __init__(self, config: LearnerNodeConfig, learner: BatchLearner | None) -> None:
        self._config, self._learner = config, learner
        self._channels = frozenset(config.channels)
        self._store = SampleStore()
        sync_targets = config.sync_targets or config.channels
        # Only one request is outstanding at a time, so that none is queued behind another.
        self._sync_turns = cycle(product(SYNC_BURST_LENGTHS, sync_targets))
        self._sync_interval_ns = config.sync_period_ns // len(sync_targets)
        self._sync_bursts: dict[str, tuple[int, list[SyncExchange]]] = {}  # maximum length, and exchanges
        self._unreported_exchanges: list[SyncExchange] = []
        self._next_report_ns = 0
        self._retained_range = 0, 0
        self._pending_batch: tuple[BatchRequest, int] | None = None  # and the deadline for its data
        self._last_batch_number = 0
        self._version = 0
        self._decision: BatchDecision | None = None
        self._running_policy: Policy | None = None
        self._is_job_running = learner is not None  # the first job is `import_solvers`

    def handle_message(self, now_ns: int, message: Message | None) -> NodeOutput:
        if message is None:
            return self._send_sync_request(now_ns)
        if self._learner:
            self._learner.handle_message(message)
        match message:
            case SampleBlock(channel=channel) if channel in self._channels:
                self._store.buffers[channel].append_block(message)
            case SyncReply():
                return self._handle_sync_reply(now_ns, message)
            case GroupSyncReply(seq=seq, request_sent_ns=sent_ns):
                self._store_exchanges(
                    [
                        SyncExchange(name, 0, seq, sent_ns, received_ns, received_ns, now_ns)
                        for name, received_ns in zip(message.clock_names, message.received_ns.tolist())
                    ]
                )
            case SyncExchangeBlock():
                self._store.add_sync_exchanges(message.exchanges)
            case PlantStatus():
                return [*self._handle_status(now_ns, message), *self._start_job_if_ready(now_ns)]
            case JobFinished():
                self._is_job_running = False
                if message.result:
                    return self._publish_result(message.result)
            case NodeExited(node=node) if node == PLANT:
                self.is_done = True
                return [SyncExchangeBlock(exchanges=self._unreported_exchanges)]
        return self._start_job_if_ready(now_ns)

    def _send_sync_request(self, now_ns: int) -> NodeOutput:
        is_first_wakeup = self.wake_ns is None
        self.wake_ns = now_ns + self._sync_interval_ns
        burst_length, target = next(self._sync_turns)
        self._sync_bursts[target] = burst_length, []
        if is_first_wakeup and self._learner:
            return [SyncRequest(to=target), BackgroundJob(self._learner.import_solvers)]
        return [SyncRequest(to=target)]

    def _handle_sync_reply(self, now_ns: int, reply: SyncReply) -> NodeOutput:
        """Continue the burst, or keep its exchange with the minimum round trip.

        The wakeup latency of an idle process would otherwise appear as a clock offset.
        """
        channel, sent_ns = reply.channel, reply.request_sent_ns
        burst_length, burst = self._sync_bursts.pop(channel, (1, []))
        burst.append(
            SyncExchange(channel, reply.boot_id, reply.seq, sent_ns, reply.received_ns, reply.sent_ns, now_ns)
        )
        if len(burst) < burst_length and MIN_BURST_ROUND_TRIP_NS < now_ns - sent_ns < MAX_BURST_ROUND_TRIP_NS:
            self._sync_bursts[channel] = burst_length, burst
            return [SyncRequest(to=channel)]
        self._store_exchanges([min(burst, key=lambda e: e.t4 - e.t1 - (e.t3 - e.t2))])
        return ()

    def _store_exchanges(self, exchanges: list[SyncExchange]) -> None:
        self._store.add_sync_exchanges(exchanges)
        self._unreported_exchanges += exchanges

    def _handle_status(self, now_ns: int, status: PlantStatus) -> NodeOutput:
        if (retained_range := (status.first_retained_sample, status.sample_count)) != self._retained_range:
            self._retained_range = retained_range
            self._store.discard_before(status.first_retained_sample)
        self._version = max(self._version, status.rig.version)
        if status.phase == "learn" and status.batch and status.batch.number > self._last_batch_number:
            self._running_policy = None  # a trial has reverted any earlier policy
        output: list[Message] = []
        if now_ns >= self._next_report_ns:
            output.append(SyncExchangeBlock(exchanges=self._unreported_exchanges))
            self._unreported_exchanges, self._next_report_ns = [], now_ns + SYNC_REPORT_PERIOD_NS
        if (batch := status.batch) and batch.number > self._last_batch_number:
            self._pending_batch, self._last_batch_number = (batch, now_ns + BATCH_TIMEOUT_NS), batch.number
        elif batch and self._decision and self._decision.batch == batch.number:
            output.append(self._decision)
        return output

    def _start_job_if_ready(self, now_ns: int) -> NodeOutput:
        if not (self._pending_batch and self._learner) or self._is_job_running:
            return ()
        batch, deadline_ns = self._pending_batch
        if now_ns < deadline_ns and not self._learner.has_received_batch(batch):
            return ()
        self._pending_batch, self._is_job_running = None, True
        return [BackgroundJob(self._learner.create_job(self._store.copy(), batch, self._running_policy))]

    def _publish_result(self, batch_result: BatchResult) -> NodeOutput:
        assert self._learner
        result, version, decision = batch_result.result, self._version + 1, None
        if result.improves and (result.is_usable or self._config.run_refused):
            if result.policy:
                result = replace(result, policy=replace(result.policy, version=version))
            decision = self._learner.create_deployment(batch_result.batch, result, version)
        if decision:
            self._version, self._running_policy = version, result.policy
            batch_result = replace(batch_result, result=result, is_deployed=True)
        self._decision = decision or BatchDecision(
            batch=batch_result.batch, law=None, needs_more_data=result.needs_more_data
        )
        return [self._decision, batch_result]


class PolicyLearner:
    """The `BatchLearner` of a single plant: runs the learning pipeline on all channels."""

    def __init__(self, config: LearnerNodeConfig, problem: LearningProblem) -> None:
        self._config, self._problem = config, problem
        self._next_seqs = dict.fromkeys(config.channels, 0)
        self._is_update = False  # whether the latest job has a running policy to improve on

    def import_solvers(self) -> None:
        import_module("hil_controller.learning.pipeline")
        import_module("hil_controller.synthesis.deployment")

    def handle_message(self, message: Message) -> None:
        if isinstance(message, SampleBlock) and message.channel in self._next_seqs:
            self._next_seqs[message.channel] = message.seq + len(message.values)

    def has_received_batch(self, batch: BatchRequest) -> bool:
        return min(self._next_seqs.values()) >= batch.end

    def create_job(
        self, store: SampleStore, batch: BatchRequest, running_policy: Policy | None
    ) -> Callable[[], BatchResult]:
        self._is_update = running_policy is not None
        return partial(self._learn_from_batch, store, batch, running_policy)

    def create_deployment(
        self, batch_number: int, result: LearningResult, version: int
    ) -> BatchDecision | None:
        if not result.policy:
            return None
        return BatchDecision(
            batch=batch_number,
            law=result.policy.build_law(),
            needs_more_data=result.needs_more_data,
            plan=build_deployment_plan(result.policy) if result.accepted and not self._is_update else None,
        )

    def _learn_from_batch(
        self, store: SampleStore, batch: BatchRequest, running_policy: Policy | None
    ) -> BatchResult:
        config, problem, comparison = self._config, self._problem, None
        sample_count = batch.end - batch.first
        recording, corrections = store.pop_recording(
            config.channels, sync=config.sync, first=batch.first, end=batch.end
        )
        try:
            result = learn_policy(problem, [recording], running_policy)
            if config.compare and not running_policy:
                game = result.policy.game if result.policy else problem
                comparison_problem = replace(
                    problem, method=config.compare, gate=False, Q=game.Q, R=game.R, gamma=game.gamma
                )
                comparison = learn_policy(comparison_problem, [recording])
        except InputError as error:
            has_data_loss = any(len(series.times) < sample_count / 2 for series in recording.series.values())
            if batch.number == 1 and not has_data_loss:  # the bench file is at fault, not the data
                raise
            result = LearningResult(accepted=False, reason=str(error), needs_more_data=True)
        return BatchResult(
            batch=batch.number,
            result=add_sync_corrections(result, corrections, synced=config.sync),
            sync_offsets={name: offset for name, (offset, _) in corrections.items()},
            is_deployed=False,
            first_seq=batch.first,
            end_seq=batch.end,
            duration_s=sample_count / problem.rate,
            comparison=comparison,
        )


def add_sync_corrections(
    result: LearningResult, corrections: TimestampCorrections, *, synced: bool
) -> LearningResult:
    """Return `result` with the `corrections` from clock synchronization added to those identified from the data."""
    totals = {}
    for name, (offset, drift_ppm) in corrections.items():
        identified = result.clock_corrections.get(name, ClockCorrection(determined=synced))
        totals[name] = replace(
            identified, offset=identified.offset + offset, drift_ppm=identified.drift_ppm + drift_ppm
        )
    return replace(result, clock_corrections=totals)
