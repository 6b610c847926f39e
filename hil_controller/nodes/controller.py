"""The node of a controller under test. It ticks on its own clock, and reads each sensor's latest raw sample."""

from collections.abc import Sequence
from math import isfinite
from typing import Protocol

import numpy as np

from hil_controller.control.controller import PythonController
from hil_controller.control.policy import Policy
from hil_controller.control.trajectory_stream import RecordedPlan
from hil_controller.messages import (
    CONTROLLER,
    PLANT,
    ControlCommand,
    Event,
    Message,
    NodeExited,
    PlantStatus,
    SampleBlock,
)
from hil_controller.nodes.base import Node, NodeConfig, NodeOutput
from hil_controller.nodes.controller_port import ControllerPort, PortSettings
from hil_controller.nodes.controller_program import ControllerProgram, FactoryProgram
from hil_controller.signals.trajectory import Trajectory
from hil_controller.timing.clock import Clock, ClockModel

PLAN_CHUNK_TICKS = 256  # evaluated at once, which amortizes NumPy's overhead
COUNTER_PERIOD_NS = 1000 << 32  # of a 32-bit microsecond counter


class ControllerUnderTest(Protocol):
    def compute_controls(self, inputs: Sequence[float]) -> Sequence[float]:
        """`inputs` are the controller's time, each sensor's timestamp and value, and each state's setpoint."""

    def close(self) -> None: ...


class ControllerNodeConfig(NodeConfig, frozen=True, kw_only=True):
    controller_under_test: Policy | str | tuple[str, ...]  # a policy, "file.py:factory", or a command line
    port: PortSettings | None = None  # of firmware under test, which replaces `controller_under_test`
    working_directory: str
    sensors: tuple[str, ...]
    controls: tuple[str, ...]
    setpoints: dict[str, float]
    rate: float  # Hz
    clock: ClockModel
    wrap_after: float | None  # seconds until the timestamps wrap to zero
    trajectories: dict[str, Trajectory]
    sample_rate: float  # Hz
    seed: int

    def create_node(self, boot_id: int) -> ControllerNode:
        return ControllerNode(self, self._create_controller())

    def _create_controller(self) -> ControllerUnderTest:
        source, control_count = self.controller_under_test, len(self.controls)
        if self.port:
            return ControllerPort(self.port, control_count)
        if isinstance(source, Policy):
            return _PolicyAdapter(source)
        if isinstance(source, tuple):
            return ControllerProgram(source, self.working_directory, control_count)
        return FactoryProgram(
            source, self.working_directory, self.sensors, list(self.setpoints), self.controls
        )


class _PolicyAdapter:
    """Runs a policy as a `ControllerUnderTest`."""

    def __init__(self, policy: Policy) -> None:
        self._controller = PythonController(
            policy.build_limits(), policy.build_fallback_law(), policy.build_law()
        )
        measurement_count = sum(not state.derived for state in policy.states)
        self._measurement_slice = slice(2, 2 + 2 * measurement_count, 2)
        self._setpoint_slice = slice(-len(policy.states), None)
        self._setpoints: Sequence[float] = ()
        self._zero_excitation = (0.0,) * len(policy.controls)

    def compute_controls(self, inputs: Sequence[float]) -> Sequence[float]:
        if (setpoints := inputs[self._setpoint_slice]) != self._setpoints:
            self._setpoints = setpoints
            self._controller.set_reference(setpoints)
        return self._controller.step(inputs[self._measurement_slice], self._zero_excitation)

    def close(self) -> None:
        pass


class ControllerNode(Node):
    """Its first tick is a quarter of a period after every sensor has delivered a sample."""

    clock: Clock

    def __init__(self, config: ControllerNodeConfig, controller: ControllerUnderTest) -> None:
        self.clock = Clock(config.clock, config.seed, CONTROLLER)
        self._config, self._controller = config, controller
        self.program_pid = controller.pid if isinstance(controller, ControllerProgram) else None
        self._period_ns = round(1e9 / config.rate)
        self._wrap_ns = None if config.wrap_after is None else round(1e9 * config.wrap_after)
        self._setpoints, self._indexed_controls = dict(config.setpoints), list(enumerate(config.controls))
        self._sensor_indices = {name: index for index, name in enumerate(config.sensors)}
        self._unsampled_indices = set(self._sensor_indices.values())
        self._latest_samples = [0.0, 0.0] * len(config.sensors)  # timestamp in seconds, and value
        self._latest_seq = self._missed_tick_count = 0
        self._plan = RecordedPlan(config.trajectories)
        self._plan_tick_offset: int | None = (
            None  # from a sample's tick to that of the plan, once there is one
        )
        self._planned_rows: list[list[float]] = []  # the setpoints from `_first_planned_tick` on
        self._first_planned_tick = 0

    def handle_message(self, now_ns: int, message: Message | None) -> NodeOutput:
        match message:
            case None if self.wake_ns is not None:
                return [self.run_tick(now_ns)]
            case SampleBlock(timestamps_ns=timestamps_ns, values=values):
                index, seq = self._sensor_indices[message.channel], message.seq + len(values) - 1
                if self.store_sample(index, seq, int(timestamps_ns[-1]), float(values[-1])):
                    self.schedule_first_tick(now_ns)
            case Event(kind="setpoint"):
                self._setpoints |= message.data["setpoints"]
            case Event(kind="trajectory", data=data):
                self._plan.add_event(data)
                self._planned_rows = []
                if self._plan_tick_offset is None:
                    self._plan_tick_offset = data["tick"] - data["sample"]
            case PlantStatus():
                self._missed_tick_count = message.rig.missed_tick_count
            case NodeExited():
                self.is_done = message.node == PLANT
        return ()

    def close(self) -> None:
        self._controller.close()

    def store_sample(self, sensor_index: int, seq: int, timestamp_ns: int, value: float) -> bool:
        """Keep a sensor's sample, unless it was lost. Returns True once: when the last sensor gives its first."""
        if not isfinite(value):
            return False
        self._latest_samples[2 * sensor_index] = self._convert_timestamp(timestamp_ns)
        self._latest_samples[2 * sensor_index + 1] = value
        if seq > self._latest_seq:
            self._latest_seq = seq
        if self.wake_ns is not None:
            return False
        self._unsampled_indices.discard(sensor_index)
        return not self._unsampled_indices

    def schedule_first_tick(self, now_ns: int) -> int:
        self.wake_ns = now_ns + self._period_ns // 4
        return self.wake_ns

    def run_tick(self, now_ns: int) -> ControlCommand:
        """Compute the controls, and schedule the next tick. Missed ticks are skipped."""
        assert self.wake_ns is not None
        self.wake_ns += self._period_ns
        if now_ns >= self.wake_ns:
            self.wake_ns += self._period_ns * (1 + (now_ns - self.wake_ns) // self._period_ns)
        offset = self._plan_tick_offset
        setpoints = self._setpoints.values() if offset is None else self._evaluate_plan(offset)
        inputs = [self._convert_timestamp(now_ns), *self._latest_samples, *setpoints]
        controls = self._controller.compute_controls(inputs)
        values = {name: controls[j] for j, name in self._indexed_controls}  # twice as fast as `zip`
        return ControlCommand(seq=self._latest_seq, values=values)

    def _evaluate_plan(self, tick_offset: int) -> list[float]:
        """Return the planned reference at the latest sample."""
        tick = self._latest_seq + self._missed_tick_count + tick_offset
        if tick - self._first_planned_tick >= len(self._planned_rows):
            times_s = np.arange(tick, tick + PLAN_CHUNK_TICKS) / self._config.sample_rate
            columns = [self._plan.evaluate(name, times_s) for name in self._setpoints]
            self._first_planned_tick, self._planned_rows = tick, np.column_stack(columns).tolist()
        return self._planned_rows[tick - self._first_planned_tick]

    def _convert_timestamp(self, timestamp_ns: int) -> float:
        """Return `timestamp_ns` in seconds, wrapped as a 32-bit counter if `wrap_after` is set."""
        if self._wrap_ns is not None:
            timestamp_ns = (timestamp_ns - self._wrap_ns) % COUNTER_PERIOD_NS
        return 1e-9 * timestamp_ns
