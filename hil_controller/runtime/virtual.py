"""The virtual-time runtime: a deterministic discrete-event scheduler that runs all nodes in one process."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from heapq import heappop, heappush
from itertools import count

from msgspec.structs import replace

from hil_controller.common.processes import monitor_shutdown
from hil_controller.messages import LAUNCHER, Message, NodeExited, TimestampedMessage, format_topic
from hil_controller.nodes.base import (
    VIRTUAL_MESSAGE_DELAY_NS,
    BackgroundJob,
    JobFinished,
    Node,
    NodeOutput,
    NodeSpec,
)
from hil_controller.runtime.context import RuntimeContext, compute_wakeup_time, read_local_time
from hil_drivers.errors import InputError, RigError

# After a stop signal, a call that makes no progress between two checks is aborted.
PROGRESS_CHECK_PERIOD_S = 1.0
END_OF_TIME_NS = 2**63


def run_virtual(node_specs: Sequence[NodeSpec], context: RuntimeContext) -> None:
    """Run the nodes to completion. If one raises InputError or RigError, the others shut down first."""
    with open_scheduler(node_specs, context) as scheduler:
        scheduler.run()


@contextmanager
def open_scheduler(node_specs: Sequence[NodeSpec], context: RuntimeContext) -> Iterator[EventScheduler]:
    """Create the nodes, and close them at the end of the block."""
    with ExitStack() as stack:
        nodes = {spec.name: stack.enter_context(closing(spec.config.create_node(0))) for spec in node_specs}
        yield EventScheduler(nodes, node_specs, context)


class _CallAborted(BaseException):
    """Unwinds a node or job that does not return. It is no Exception, so that user code does not catch it."""


class EventScheduler:
    """Events are (true time in ns, event ID, recipient, message). A message of None is a wakeup."""

    def __init__(
        self, nodes: dict[str, Node], node_specs: Sequence[NodeSpec], context: RuntimeContext
    ) -> None:
        self._nodes, self._context = nodes, context
        self._error: Exception | None = None
        self._subscribers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # by (source, topic)
        all_subscriptions = {spec.name: spec.subscriptions for spec in node_specs}
        for name, subscriptions in (all_subscriptions | {LAUNCHER: context.subscriptions}).items():
            for source in subscriptions.sources:
                for topic in subscriptions.topics:
                    self._subscribers[source, topic].append(name)
        self._route_cache: dict[tuple[str, type[Message], str], list[str]] = {}
        self._event_ids = count()
        self._queue: list[tuple[int, int, str, Message | None]] = []
        # The ID of each node's current wakeup. Superseded wakeups stay in the queue and are skipped.
        self._wakeup_ids = {name: self._schedule_event(0, name, None) for name in nodes}
        self._active_call_id: int | None = None  # while a node or a job is executing
        self._checked_progress: tuple[int, int] | None = None
        self.now_ns = 0  # where the last call of `run` returned

    @property
    def is_finished(self) -> bool:
        return not self._queue

    def run(self, end_ns: int = END_OF_TIME_NS, should_pause: Callable[[], bool] = lambda: False) -> None:
        """Process the events up to `end_ns`, or until `should_pause` is true after a message to the launcher."""
        context, queue = self._context, self._queue
        with monitor_shutdown(self._check_progress, PROGRESS_CHECK_PERIOD_S):
            if context.is_stop_requested():
                self._interrupt_nodes(self.now_ns)
            while queue and queue[0][0] <= end_ns:
                now_ns, event_id, name, message = heappop(queue)
                if name != LAUNCHER:
                    self._deliver_event(now_ns, event_id, name, message)
                elif message:
                    context.on_message(message)
                    if context.is_stop_requested():
                        self._interrupt_nodes(now_ns)
                    elif should_pause():
                        end_ns = now_ns
                        break
        self.now_ns = end_ns
        if self._error and not queue:
            raise self._error

    def publish_message(self, message: Message) -> None:
        """Publish `message` from the launcher, at `now_ns`."""
        self._route_message(self.now_ns, LAUNCHER, message)

    def _check_progress(self) -> None:
        """Abort the active call if it has not advanced since the previous check. Runs in a signal handler."""
        if self._active_call_id is not None:
            progress = self._active_call_id, sum(node.get_progress() for node in self._nodes.values())
            if progress == self._checked_progress:
                raise _CallAborted
            self._checked_progress = progress

    def _deliver_event(self, now_ns: int, event_id: int, name: str, message: Message | None) -> None:
        node = self._nodes[name]
        if node.is_done or (message is None and event_id != self._wakeup_ids[name]):
            return
        local_ns, previous_wake_ns = read_local_time(node, now_ns), node.wake_ns
        try:
            try:
                self._active_call_id = event_id
                output = node.handle_message(local_ns, message)
            finally:
                self._active_call_id = None
            if output or node.is_done:
                self._send_output(now_ns, name, node, output)
        except (InputError, RigError) as error:
            self._handle_failure(now_ns, name, error)
        except _CallAborted:
            text = f"the {name} node did not return within {PROGRESS_CHECK_PERIOD_S:g} s of the stop signal"
            self._handle_failure(now_ns, name, RigError(f"{text}; check the user code that it calls"))
        if message is None or node.wake_ns != previous_wake_ns:
            wakeup_ns = compute_wakeup_time(node, now_ns, local_ns)
            self._wakeup_ids[name] = (
                -1 if wakeup_ns is None else self._schedule_event(max(wakeup_ns, now_ns), name, None)
            )

    def _handle_failure(self, now_ns: int, name: str, error: Exception) -> None:
        node = self._nodes[name]
        self._error, node.is_done = self._error or error, True
        self._send_output(now_ns, name, node, ())
        self._interrupt_nodes(now_ns)

    def _interrupt_nodes(self, now_ns: int) -> None:
        for name, node in self._nodes.items():
            if not node.is_done:
                self._send_output(now_ns, name, node, node.handle_interrupt(read_local_time(node, now_ns)))

    def _send_output(self, now_ns: int, name: str, node: Node, output: NodeOutput) -> None:
        for message in [*output, NodeExited(node=name)] if node.is_done else output:
            if isinstance(message, BackgroundJob):
                self._run_job(now_ns, name, message)
                continue
            if isinstance(message, TimestampedMessage):
                message = replace(message, sent_ns=read_local_time(node, now_ns))
            self._route_message(now_ns, name, message)

    def _route_message(self, now_ns: int, source: str, message: Message) -> None:
        key = source, type(message), message.to
        if (subscribers := self._route_cache.get(key)) is None:
            subscribers = self._route_cache[key] = self._subscribers[source, format_topic(*key[1:])]
        for subscriber in subscribers:
            heappush(
                self._queue, (now_ns + VIRTUAL_MESSAGE_DELAY_NS, next(self._event_ids), subscriber, message)
            )

    def _run_job(self, now_ns: int, name: str, job: BackgroundJob) -> None:
        """Run `job` in zero virtual time. An aborted job has no result, as at a shutdown in real time."""
        with suppress(_CallAborted):
            try:
                self._active_call_id = next(self._event_ids)
                result = job.function()
            finally:
                self._active_call_id = None
            self._schedule_event(now_ns + VIRTUAL_MESSAGE_DELAY_NS, name, JobFinished(result=result))

    def _schedule_event(self, time_ns: int, name: str, message: Message | None) -> int:
        event_id = next(self._event_ids)
        heappush(self._queue, (time_ns, event_id, name, message))
        return event_id
