"""What both runtimes share: the interface to their caller, and conversions to and from a node's clock."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hil_controller.messages import Message
from hil_controller.nodes.base import Node, Subscriptions


@dataclass(frozen=True)
class RemoteNodeOptions:
    """The nodes that run on other hosts, and how they connect."""

    node_names: tuple[str, ...]
    listen_address: str
    key_directory: Path


@dataclass(frozen=True)
class RuntimeContext:
    """The caller's callbacks and options for one run."""

    subscriptions: Subscriptions  # the messages that `on_message` receives
    on_message: Callable[[Message], None]
    is_stop_requested: Callable[[], bool]
    request_stop: Callable[[], None]  # makes `is_stop_requested` true
    run_directory: Path  # a real-time run writes the address of its command socket here
    validate_command: Callable[[Message], None]  # raises InputError for an invalid external command
    remote_nodes: RemoteNodeOptions | None = None


def read_local_time(node: Node, true_ns: int) -> int:
    """Return the reading of the node's clock at `true_ns`, in ns."""
    return node.clock.read_time(true_ns) if node.clock else true_ns


def compute_wakeup_time(node: Node, true_ns: int, local_ns: int) -> int | None:
    """Convert `node.wake_ns` to true time, given that the node's clock read `local_ns` at `true_ns`.

    As with a hardware timer, a later step of the clock does not move the wakeup.
    """
    return None if node.wake_ns is None else true_ns + node.wake_ns - local_ns
