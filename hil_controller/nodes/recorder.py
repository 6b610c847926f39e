"""The recorder node: appends every message that it receives to the run directory."""

from pathlib import Path

from hil_controller.messages import Message, NodeExited
from hil_controller.nodes.base import Node, NodeConfig, NodeOutput
from hil_controller.storage.run_directory import RunWriter

FLUSH_PERIOD_NS = 200_000_000  # bounds the data lost if the recorder is killed


class RecorderNodeConfig(NodeConfig, frozen=True, kw_only=True):
    run_directory: str
    sources: tuple[str, ...]  # it exits after all of these nodes
    max_bytes: int | None = None  # of the sample files

    def create_node(self, boot_id: int) -> Node:
        return RecorderNode(self, boot_id)


class RecorderNode(Node):
    def __init__(self, config: RecorderNodeConfig, boot_id: int) -> None:
        self._writer = RunWriter(Path(config.run_directory), boot_id, config.max_bytes)
        self._running_sources = set(config.sources)

    def handle_message(self, now_ns: int, message: Message | None) -> NodeOutput:
        if message is None:
            self._writer.flush()
            self.wake_ns = None
        elif isinstance(message, NodeExited):
            self._running_sources.discard(message.node)
            self.is_done = not self._running_sources
        else:
            self._writer.append(message)
            self.wake_ns = self.wake_ns or now_ns + FLUSH_PERIOD_NS
        return ()

    def close(self) -> None:
        self._writer.close()
