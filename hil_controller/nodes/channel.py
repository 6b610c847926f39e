"""The node of a sensor or actuator: timestamps its channel with its own clock, and answers sync requests."""

from hil_controller.messages import (
    PLANT,
    ControlCommand,
    Message,
    NodeExited,
    RawSampleBlock,
    SampleBlock,
    SyncReply,
    SyncRequest,
)
from hil_controller.nodes.base import Node, NodeConfig, NodeOutput
from hil_controller.simulation.channel_model import NodeFault
from hil_controller.timing.clock import Clock, ClockModel

# Added to the boot id when an injected `death` ends. No real restart count reaches it.
INJECTED_RESTART_BOOT_INCREMENT = 1 << 16


class ChannelNodeConfig(NodeConfig, frozen=True, kw_only=True):
    name: str
    clock: ClockModel
    seed: int

    def create_node(self, boot_id: int) -> ChannelNode:
        return ChannelNode(self, boot_id)


class ChannelNode(Node):
    """An actuator's node also forwards its entry of each `ControlCommand` to the plant node."""

    clock: Clock

    def __init__(self, config: ChannelNodeConfig, boot_id: int) -> None:
        self.clock = Clock(config.clock, config.seed, config.name)
        self._name, self._boot_id, self._next_seq = config.name, boot_id, 0
        self._death_fault_count = 0

    @property
    def is_online(self) -> bool:
        """False during an injected `death`."""
        return not self._death_fault_count

    def handle_message(self, now_ns: int, message: Message | None) -> NodeOutput:
        name, is_online = self._name, self.is_online
        match message:
            case RawSampleBlock(seq=seq, values=values):
                self._next_seq = seq + len(values)
                if is_online:
                    block = SampleBlock(
                        channel=name,
                        boot_id=self._boot_id,
                        seq=seq,
                        version=message.version,
                        timestamps_ns=self.clock.read_timestamps(message.times_ns),
                        values=values,
                    )
                    return [block]
            case SyncRequest() if is_online:
                reply = SyncReply(
                    channel=name,
                    boot_id=self._boot_id,
                    seq=self._next_seq,
                    request_sent_ns=message.sent_ns,
                    received_ns=now_ns,
                )
                return [reply]
            case ControlCommand(values=commands) if name in commands and is_online:
                return [ControlCommand(to=PLANT, seq=message.seq, values={name: commands[name]})]
            case NodeFault(fault=fault, sign=sign):
                apply_clock_fault(self.clock, message)
                self._death_fault_count += sign * fault.death
                if fault.death and sign < 0:
                    self._boot_id += INJECTED_RESTART_BOOT_INCREMENT
            case NodeExited():
                self.is_done = message.node == PLANT
        return ()


def apply_clock_fault(clock: Clock, message: NodeFault) -> None:
    """Add the fault's step, drift and jitter to `clock` at its start, and subtract them at its end."""
    fault, sign = message.fault, message.sign
    clock.add_fault(message.at_ns * 1e-9, step=sign * fault.step, drift_ppm=sign * fault.drift_ppm)
    clock.jitter = max(0.0, clock.jitter + sign * fault.jitter)
