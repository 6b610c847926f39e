"""A simulated plant and a controller under test in one node, for virtual time.

A loop that closes over the bus takes about ten messages per tick. This node makes the same calls directly, at the
times at which those messages would arrive, and publishes its samples in blocks. The trajectory is the same.
"""

from collections import deque
from contextlib import ExitStack, closing, nullcontext
from copy import copy
from itertools import repeat

import numpy as np

from hil_controller.common.processes import share_cpu
from hil_controller.experiment.context import RigContext
from hil_controller.messages import ControlCommand, Event, Message
from hil_controller.nodes.base import VIRTUAL_MESSAGE_DELAY_NS, Node, NodeConfig, NodeOutput
from hil_controller.nodes.channel import ChannelNodeConfig
from hil_controller.nodes.controller import ControllerNode, ControllerNodeConfig
from hil_controller.nodes.plant import PlantNode, SimulatedPlantNodeConfig
from hil_controller.nodes.sequencer import CommandWatchdog
from hil_controller.simulation.channel_model import NodeFault
from hil_controller.simulation.rig import HostLoopRig
from hil_drivers.errors import RigError

PATH_DELAY_NS = 2 * VIRTUAL_MESSAGE_DELAY_NS  # between the plant and the controller, through a channel's node
NEVER_NS = 2**62


class ClosedLoopNodeConfig(NodeConfig, frozen=True, kw_only=True):
    plant: SimulatedPlantNodeConfig  # its command timeout never expires; this node checks the real one
    controller: ControllerNodeConfig
    channels: tuple[ChannelNodeConfig, ...]
    command_timeout_s: float

    def create_node(self, boot_id: int) -> Node:
        with ExitStack() as cleanup:
            controller = cleanup.enter_context(closing(self.controller.create_node(boot_id)))
            node = ClosedLoopNode(self, controller)
            cleanup.pop_all()
        return node


class ClosedLoopNode(PlantNode):
    def __init__(self, config: ClosedLoopNodeConfig, controller: ControllerNode) -> None:
        loop = config.plant.loop
        super().__init__(loop, HostLoopRig(config.plant.simulation))
        context = copy(self._context)  # its `sample_count` advances on every tick
        watchdog = CommandWatchdog(
            context, loop.controls, config.command_timeout_s, loop.schedule.operate_duration
        )
        self._link = _ControllerLink(config, controller, context, watchdog)
        self._error: RigError | None = None

    def close(self) -> None:
        with closing(self._link.controller):
            super().close()

    def _run_due_ticks(self, rig: HostLoopRig, now_ns: int) -> int:
        if self.is_done:
            return now_ns
        pid = self._link.controller.program_pid
        try:
            with share_cpu(pid) if pid and now_ns > rig.next_tick_ns else nullcontext():
                return self._link.run_due_ticks(rig, now_ns, self._period_ns)
        except RigError as error:
            self._error = error
            return max(0, rig.next_tick_ns - self._period_ns)

    def _poll_rig(self, now_ns: int, message: Message | None) -> NodeOutput:
        if self._error:
            self._context.state = self._rig.poll(now_ns)
            raise self._error
        return super()._poll_rig(now_ns, message)

    def _collect_output(self, now_ns: int) -> list[Message]:
        output = super()._collect_output(now_ns)
        for message in output:
            self._link.handle_message(now_ns, message)
        return output


class _ControllerLink:
    """Replaces the bus. It has a replica of each channel's node, which gives the same timestamps and faults."""

    def __init__(
        self,
        config: ClosedLoopNodeConfig,
        controller: ControllerNode,
        context: RigContext,
        watchdog: CommandWatchdog,
    ) -> None:
        self.controller, self._context, self._watchdog = controller, context, watchdog
        self._wakeup_ns = NEVER_NS  # of the controller, in true time
        self._channels = {channel.name: channel.create_node(0) for channel in config.channels}
        self._sensors = [self._channels[name] for name in config.controller.sensors]
        self._offline_channels: set[str] = set()
        # For each coming tick, (sensor index, timestamp) of each sensor that is online.
        self._timestamp_rows: deque[tuple[tuple[int, int], ...]] = deque()
        self._readings: list[float] = []  # of the latest tick, until they reach the controller
        # Each with the time at which it reaches the plant.
        self._commands: deque[tuple[int, ControlCommand]] = deque()

    def handle_message(self, now_ns: int, message: Message) -> None:
        """Process a message that the plant node publishes."""
        if isinstance(message, Event):
            self.controller.handle_message(now_ns, message)
        elif isinstance(message, NodeFault):
            self._channels[message.to].handle_message(now_ns, message)
            self._offline_channels = {name for name, node in self._channels.items() if not node.is_online}

    def run_due_ticks(self, rig: HostLoopRig, now_ns: int, period_ns: int) -> int:
        """As `HostLoopRig.run_due_ticks`, with the controller's ticks between those of the rig."""
        self._extend_timestamps(rig.next_tick_ns, now_ns, period_ns)
        commands, watchdog, context = self._commands, self._watchdog, self._context
        control_step, mode = rig.controller, rig.controller.mode
        for tick_ns in range(rig.next_tick_ns, now_ns + 1, period_ns):
            if self._readings:
                self._deliver_readings(tick_ns - period_ns + PATH_DELAY_NS)
            while self._wakeup_ns < tick_ns:
                self._run_controller()
            while commands and commands[0][0] < tick_ns:
                watchdog.apply_command(commands.popleft()[1])
            self._readings = rig.run_ticks(1)
            context.sample_count += 1
            if control_step.mode is not mode:
                return tick_ns
            watchdog.check_timeouts()
        return now_ns

    def _extend_timestamps(self, next_tick_ns: int, now_ns: int, period_ns: int) -> None:
        """Timestamp the ticks up to `now_ns`. No fault starts or ends before that time."""
        row_count = len(self._timestamp_rows) - bool(self._readings)
        times_ns = np.arange(next_tick_ns + row_count * period_ns, now_ns + 1, period_ns)
        columns = [
            zip(repeat(index), sensor.clock.read_timestamps(times_ns).tolist())
            for index, sensor in enumerate(self._sensors)
            if sensor.is_online
        ]
        self._timestamp_rows += zip(*columns) if columns else repeat((), len(times_ns))

    def _deliver_readings(self, arrival_ns: int) -> None:
        controller, readings, seq = self.controller, self._readings, self._context.sample_count - 1
        while self._wakeup_ns <= arrival_ns:
            self._run_controller()
        self._readings = []
        for index, timestamp_ns in self._timestamp_rows.popleft():
            if controller.store_sample(index, seq, timestamp_ns, readings[index]):
                local_ns = controller.clock.read_time(arrival_ns)
                self._wakeup_ns = arrival_ns + controller.schedule_first_tick(local_ns) - local_ns

    def _run_controller(self) -> None:
        controller, true_ns = self.controller, self._wakeup_ns
        local_ns = controller.clock.read_time(true_ns)
        command = controller.run_tick(local_ns)
        for name in self._offline_channels:
            command.values.pop(name, None)
        self._commands.append((true_ns + PATH_DELAY_NS, command))
        assert controller.wake_ns is not None
        self._wakeup_ns = true_ns + controller.wake_ns - local_ns
