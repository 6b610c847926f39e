"""Publishes the samples for PlotJuggler's ZeroMQ subscriber, as one msgpack map for each sample time.

PlotJuggler names a series by its path through the nested maps. After one frame without a numeric `timestamp`
it permanently switches to arrival times, so every frame has one.
"""

from collections.abc import Iterator
from typing import Any

import zmq

from hil_controller.messages import PLANT, Message, NodeExited, PlantStatus, RawSampleBlock, encode_msgpack
from hil_controller.nodes.base import Node, NodeConfig, NodeOutput
from hil_drivers.errors import InputError

# Frames queued for a slow subscriber; later ones are dropped, so the run never waits.
HIGH_WATER_MARK = 20_000
LINGER_MS = 200  # for the last frames at the end of the run
MAX_SUBSCRIPTION_BYTES = 1024  # a subscriber sends nothing but subscriptions


class LivePlotNodeConfig(NodeConfig, frozen=True, kw_only=True):
    port: int
    roles: dict[str, str]  # by channel: "states", "controls" or "disturbances"
    channel_groups: dict[str, tuple[str, ...]] = {}  # as in `PlantNodeConfig`

    def create_node(self, boot_id: int) -> Node:
        return LivePlotNode(self)


class LivePlotNode(Node):
    """Merges the raw sample blocks of all channels into frames, and publishes them on 127.0.0.1."""

    def __init__(self, config: LivePlotNodeConfig) -> None:
        self._config = config
        self._blocks: list[RawSampleBlock] = []  # all with the same `seq`
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUB)
        self._socket.sndhwm, self._socket.maxmsgsize = HIGH_WATER_MARK, MAX_SUBSCRIPTION_BYTES
        try:
            self._socket.bind(f"tcp://127.0.0.1:{config.port}")
        except zmq.ZMQError as error:
            self.close()
            cause = zmq.strerror(error.errno or 0)
            raise InputError(
                f"plot.port: cannot publish on {config.port} ({cause}); choose another"
            ) from None

    def handle_message(self, now_ns: int, message: Message | None) -> NodeOutput:
        match message:
            case RawSampleBlock():
                if self._blocks and message.seq != self._blocks[0].seq:
                    self._publish_frames()
                self._blocks.append(message)
            case PlantStatus() if self._blocks:  # it never comes between the blocks of one `seq`
                self._publish_frames()
            case NodeExited():
                self.is_done = message.node == PLANT
        return ()

    def close(self) -> None:
        self._context.destroy(LINGER_MS)

    def _publish_frames(self) -> None:
        for frame in self._iter_frames():
            self._socket.send(encode_msgpack(frame), zmq.DONTWAIT)
        self._blocks = []

    def _iter_frames(self) -> Iterator[dict[str, Any]]:
        config, first_block = self._config, self._blocks[0]
        columns = [
            (config.roles[name], name, values)
            for block in self._blocks
            for name, values in zip(
                config.channel_groups.get(block.to, (block.to,)),
                block.values.reshape(len(block.times_ns), -1).T.tolist(),
            )
        ]
        for row, time_ns in enumerate(first_block.times_ns.tolist()):
            frame: dict[str, Any] = {"timestamp": time_ns * 1e-9, "policy": first_block.version}
            for role, name, values in columns:
                frame.setdefault(role, {})[name] = values[row]
            yield frame
