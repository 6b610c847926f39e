"""The interface between a node and the runtime that drives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from hil_controller.messages import Message, format_topic
from hil_controller.timing.clock import Clock

VIRTUAL_MESSAGE_DELAY_NS = 5_000  # positive, so that every reply is later than its request


@dataclass(frozen=True)
class BackgroundJob:
    """A long computation. The runtime runs it outside the event loop, and delivers a `JobFinished`."""

    function: Callable[[], Any]


class JobFinished(Message, frozen=True, kw_only=True, tag="finished"):
    result: Any


type NodeOutput = Sequence[Message | BackgroundJob]


class Node:
    """A state machine that maps a time and a message to output messages.

    All times are in nanoseconds on the node's `clock`, or on the host's if that is None.
    """

    clock: Clock | None = None
    wake_ns: int | None = None  # when to call `handle_message` with None; it is also called once at the start
    is_done = False  # once true, the runtime publishes `NodeExited` for the node

    def handle_message(self, now_ns: int, message: Message | None) -> NodeOutput:
        """Process `message`, or a timer wakeup if it is None."""
        raise NotImplementedError

    def handle_interrupt(self, now_ns: int) -> NodeOutput:
        """Process a request to end the run. Most nodes ignore it, and exit after the plant node does."""
        return ()

    def get_progress(self) -> int:
        """Return a number that changes while a long call of `handle_message` advances."""
        return 0

    def close(self) -> None:
        """Release the node's resources. The runtime calls it last, on every exit path."""


class NodeConfig(Struct, frozen=True, kw_only=True):
    """Serializable data from which a node is constructed, in the process that runs it."""

    def create_node(self, boot_id: int) -> Node:
        """Construct the node. `boot_id` is the number of times that it has been restarted."""
        raise NotImplementedError


@dataclass(frozen=True)
class Subscriptions:
    """A subscriber receives each of `topics` from each node in `sources`."""

    sources: tuple[str, ...]
    topics: tuple[str, ...]


def create_subscriptions(
    sources: tuple[str, ...], *message_types: type[Message] | tuple[type[Message], str]
) -> Subscriptions:
    """Subscribe to broadcasts of each type, and for a pair (type, name) to messages addressed to that name."""
    topics = (
        format_topic(*entry) if isinstance(entry, tuple) else format_topic(entry) for entry in message_types
    )
    return Subscriptions(sources, tuple(topics))


@dataclass(frozen=True)
class NodeSpec:
    """A node with its launch options."""

    name: str
    config: NodeConfig
    subscriptions: Subscriptions
    restart_policy: Literal["restart", "continue", "end_run"] = "restart"  # if its process fails
    realtime_priority: bool = False
    external_subscriber_address: str | None = None  # it also publishes there, and waits for that subscriber
    external_publisher_address: str | None = None  # it also subscribes there
