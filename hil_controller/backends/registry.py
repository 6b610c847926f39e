"""The Backend interface, and the registry that maps each `plant.kind` to its implementation.

To add a plant kind, write one module with a PlantTable subclass and a Backend subclass, and add an entry to
BACKENDS. The table's `capabilities` select the protections and checks that apply to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, ClassVar

from hil_controller.config.bench import Bench
from hil_controller.config.fields import ConfigError, suggest_choice
from hil_controller.config.plant import PlantTable
from hil_controller.control.policy import Policy
from hil_controller.control.problem import LearningProblem
from hil_drivers.capabilities import Capabilities
from hil_drivers.errors import InputError
lazy from hil_controller.backends.topology import Topology, build_plant_node_config, build_standard_nodes
lazy from hil_controller.messages import Message
lazy from hil_controller.nodes.base import NodeConfig
lazy from hil_controller.nodes.plant import PlantNodeConfig
lazy from hil_controller.storage.run_reader import Run
lazy from hil_drivers.plants.ode import Dynamics

# A real-time process need not resolve these.
SETUP_ONLY_IMPORTS = "Topology", "build_plant_node_config", "build_standard_nodes", "Run"

# A module is imported only when a bench uses one of its kinds.
BACKENDS = {
    "manipulator": "hil_controller.backends.simulated:SimulatedBackend",
    "arm": "hil_controller.backends.simulated:SimulatedBackend",
    "motor": "hil_controller.backends.simulated:SimulatedBackend",
    "pendulum": "hil_controller.backends.simulated:SimulatedBackend",
    "linear": "hil_controller.backends.simulated:SimulatedBackend",
    "python": "hil_controller.backends.simulated:SimulatedBackend",
    "fmu": "hil_controller.backends.fmu:FmuBackend",
    "mujoco": "hil_controller.backends.mujoco:MujocoBackend",
    "replay": "hil_controller.backends.replay:ReplayBackend",
    "serial": "hil_controller.backends.serial:SerialBackend",
    "device": "hil_controller.backends.device:DeviceBackend",
    "agents": "hil_controller.multi_agent.backend:MultiAgentBackend",
}


@dataclass(frozen=True, kw_only=True)
class RigOptions:
    """The options of `run` and `deploy` that select the rig; see RunOptions."""

    virtual: bool = False
    port: str | None = None
    baud: int | None = None
    zero: bool = False
    lockstep: bool = False

    @property
    def selects_board(self) -> bool:
        """Whether the bench runs on a serial board, regardless of its plant kind."""
        return bool(self.port or self.baud or self.zero or self.lockstep)


class Backend(ABC):
    """Builds the nodes of one run for a plant kind. No method may arm the rig or write a file.

    Only `config_types` and `create_rig_config` are required.
    """

    config_types: ClassVar[Mapping[str, type[PlantTable]]]  # the [plant] class of each kind

    def __init__(self, bench: Bench, options: RigOptions) -> None:
        """A subclass may query its device, and complete `bench` with the device's units and limits."""
        self.bench = bench
        self.virtual = options.virtual

    @property
    def capabilities(self) -> Capabilities:
        return self.bench.capabilities

    @abstractmethod
    def create_rig_config(self, config: PlantNodeConfig, policy: Policy | None) -> NodeConfig:
        """Return serializable data whose `create_node` opens the rig and returns PlantNode(config, rig).

        `policy` is the saved policy to run, if any. Raises InputError if the rig cannot run the bench.
        """

    def build_problem(self) -> LearningProblem:
        """Return the bench's learning problem, with any limits that the rig puts on the size of a policy."""
        return self.bench.build_problem()

    def build_topology(self, policy: Policy | None) -> Topology:
        """Return all nodes except the recorder. With a `policy`, the run learns nothing."""
        config = build_plant_node_config(self.bench, virtual=self.virtual, policy=policy)
        problem = self.build_problem() if config.schedule.excitation else None
        rig_config = self.create_rig_config(config, policy)
        return build_standard_nodes(rig_config, config, self.bench, problem)

    def validate_command(self, message: Message) -> None:  # noqa: B027
        """Raise InputError for a setpoint or fault that this back end rejects, beyond the common checks."""

    def summarize(self, run: Run) -> Mapping[str, Any]:
        """Return JSON values to add to the run's summary, or to replace those with the same keys."""
        return {}

    @classmethod
    def create_true_dynamics(cls, bench: Bench) -> Dynamics | None:
        """Return f of x' = f(x, u, d) at the end of a run, to score a learned gain; None if unknown."""
        return None

    @classmethod
    def get_report_data(cls, run: Run) -> Mapping[str, Any]:
        """Return the data of report sections that are specific to this back end."""
        return {}


def get_backend(kind: str) -> type[Backend]:
    """Import and return the back end of `kind`. Raises ConfigError if none is registered."""
    if kind not in BACKENDS:
        raise ConfigError("kind", f"unknown kind {kind!r}; {suggest_choice(kind, BACKENDS)}")
    backend_type: type[Backend] = resolve_name(BACKENDS[kind])
    return backend_type


def get_plant_table_type(kind: str) -> type[PlantTable]:
    """Return the class that parses a [plant] table of this `kind`."""
    return get_backend(kind).config_types[kind]


def create_backend(bench: Bench, options: RigOptions) -> Backend:
    """Create the back end for one run of `bench`."""
    if options.lockstep and not options.port and bench.controller and bench.controller.port:
        options = replace(options, lockstep=False, virtual=True)  # each tick then waits for the firmware
    if options.selects_board:
        return get_backend("serial")(bench, options)
    if bench.plant is None:
        raise InputError(f"{bench.name}: plant: the table is missing; add [plant], or give --port")
    return get_backend(bench.plant.kind)(bench, options)
