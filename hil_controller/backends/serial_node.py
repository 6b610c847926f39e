"""Plant node configurations for a serial board.

They are separate from `serial`, so that the plant process does not import pydantic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from hil_controller.nodes.base import Node, NodeConfig
from hil_controller.nodes.plant import PlantNode, PlantNodeConfig
from hil_controller.simulation.rig import HostLoopRig, SimulationConfig
from hil_drivers.control_law import ControlLaw
from hil_drivers.errors import RigError
from hil_drivers.serial.codec import BoardDescriptor
from hil_drivers.serial.connection import BoardConnection, SerialPort
from hil_drivers.serial.lockstep import LockstepController
from hil_drivers.serial.rig import ChannelMap, SerialRig


class _BoardNodeConfig(NodeConfig, frozen=True, kw_only=True):
    plant_node: PlantNodeConfig
    port: str
    baud: int | None
    board: BoardDescriptor  # the descriptor against which the bench was checked

    @contextmanager
    def _connect(self) -> Iterator[BoardConnection]:
        """Open the connection, and close it only if the block raises."""
        connection = BoardConnection(SerialPort(self.port, self.baud))
        try:
            if connection.descriptor.identity != self.board.identity:
                raise RigError(f"{self.port}: another rig is now on this port; use the port's stable path")
            yield connection
        except BaseException:
            connection.close()
            raise


class SerialNodeConfig(_BoardNodeConfig, frozen=True, kw_only=True):
    """The board reads the sensors, runs the control step and drives the outputs."""

    channels: ChannelMap
    zero_values: dict[str, float] | None  # the sensor values at the current position; None keeps the zero

    def create_node(self, boot_id: int) -> Node:
        with self._connect() as connection:
            if self.zero_values is not None:
                connection.zero_sensors(self.zero_values)
            elif not connection.descriptor.zeroed:
                raise RigError(f"{self.port}: opening it rebooted the board, which lost its zero; use --zero")
            rig = SerialRig(connection, self.channels, self.plant_node.limits.rate_hz)
            return PlantNode(self.plant_node, rig)


class LockstepNodeConfig(_BoardNodeConfig, frozen=True, kw_only=True):
    """The host simulates the plant, and the board runs the control step."""

    simulation: SimulationConfig

    def create_node(self, boot_id: int) -> Node:
        with self._connect() as connection:
            return PlantNode(self.plant_node, LockstepRig(self.simulation, connection))


class LockstepRig(HostLoopRig):
    """A simulated rig whose controller runs on a board. It owns the connection."""

    def __init__(self, config: SimulationConfig, connection: BoardConnection) -> None:
        super().__init__(config, partial(LockstepController, connection))
        self._connection = connection

    def restart(self, fallback_law: ControlLaw) -> None:
        """Only a new session clears the board's controller."""
        self._connection = BoardConnection(self._connection.port)
        self._create_controller = partial(LockstepController, self._connection)
        super().restart(fallback_law)

    def stop(self) -> None:
        super().stop()
        self._connection.close()
