"""The [plant] table for `kind = "agents"`."""

from functools import cached_property
from math import inf
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from hil_controller.backends.simulated import SimulatedTable
from hil_controller.common.arrays import create_rng
from hil_controller.config.channels import (
    ClockTable,
    Offset,
    Ppm,
    QuantizerTable,
    RandomSignalTable,
    SineSignalTable,
    StepSignalTable,
)
from hil_controller.config.fields import (
    CASE_INSENSITIVE,
    KIND_DISCRIMINATOR,
    ConfigError,
    ConfigTable,
    Duration,
    NonNegative,
    Positive,
    Range,
    UnboundedDuration,
    suggest_choice,
)
from hil_controller.config.plant import ChannelNames
from hil_controller.config.setpoints import TrajectoryTable
from hil_controller.multi_agent.game import NAMED_GRAPHS, CommunicationGraph, ConsensusGame
from hil_controller.multi_agent.network import AXES, format_agent_name, format_channel_names
from hil_controller.multi_agent.rig import Attack
from hil_controller.signals.trajectory import Trajectory, WaypointTrajectory
from hil_controller.timing.clock import ClockModel
from hil_drivers.capabilities import MULTI_AGENT_CAPABILITIES
from hil_drivers.control_law import Row, to_rows
from hil_drivers.errors import InputError
from hil_drivers.plants.models import LinearPlantModel

MAX_AGENTS = 1000  # verification and the summary use dense N x N matrices
MAX_NEIGHBORS = 24  # a critic's information matrix grows as the fourth power of this
MAX_CENTRALIZED_POSITIONS = 64  # with as many controls, this is the channel limit of a single plant
MAX_AGENT_LATENCY_S = 2.0  # over the delay margin of any graph with unit weights

AgentLatency = Annotated[Duration, Field(le=MAX_AGENT_LATENCY_S)]
Gamma = Annotated[float, Field(gt=0, le=1e6)]
AgentIndex = Annotated[int, Field(ge=0)]
EdgeWeight = Annotated[float, Field(ge=1e-6, le=1e6)]
GraphNameOrEdges = Annotated[
    Annotated[str, Tag("name")]
    | Annotated[tuple[tuple[AgentIndex, AgentIndex, EdgeWeight], ...], Tag("edges")],
    Discriminator(lambda graph: "name" if isinstance(graph, str) else "edges"),
]
# Each agent draws its own value from a range. A single number is a range of zero width.
NUMBER_OR_RANGE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value, value))


class AgentClockTable(ClockTable):
    offset: Annotated[tuple[Offset, Offset], NUMBER_OR_RANGE] = (0.0, 0.0)  # type: ignore[assignment]
    drift_ppm: Annotated[tuple[Ppm, Ppm], NUMBER_OR_RANGE] = (0.0, 0.0)  # type: ignore[assignment]


class AgentTable(ConfigTable):
    """The keys of [plant] that [plant.agent.N] can override. None means the [plant] value, or else ideal."""

    clock: AgentClockTable | None = None
    latency: Annotated[tuple[AgentLatency, AgentLatency], NUMBER_OR_RANGE] | None = None
    noise: NonNegative | None = None
    quantizer: QuantizerTable | None = None
    actuator_gain: Annotated[tuple[Positive, Positive], NUMBER_OR_RANGE] | None = None


class _AttackTargetTable(ConfigTable):
    agents: Annotated[tuple[AgentIndex, ...], Field(min_length=1)]
    at: Duration = 0.0
    until: UnboundedDuration = inf


class SineAttackTable(_AttackTargetTable, SineSignalTable):
    pass


class ConstantAttackTable(_AttackTargetTable, StepSignalTable):
    pass


class RandomAttackTable(_AttackTargetTable, RandomSignalTable):
    pass


class WorstCaseAttackTable(_AttackTargetTable):
    kind: Literal["worst"]

    def build_model(self) -> None:
        """It has no signal: the attacked agent computes it."""


AttackTable = Annotated[
    SineAttackTable | ConstantAttackTable | RandomAttackTable | WorstCaseAttackTable,
    KIND_DISCRIMINATOR,
    CASE_INSENSITIVE,
]


AxisReference = Annotated[
    Annotated[float, Tag("number")] | Annotated[TrajectoryTable, Tag("path")],
    Discriminator(lambda reference: "number" if isinstance(reference, int | float) else "path"),
]


class FormationTable(ConfigTable):
    """[plant.formation]: agent i is to stay at `reference` + `offsets[i]`. Both default to zero."""

    offsets: tuple[tuple[float, ...], ...] | None = None
    reference: tuple[AxisReference, ...] | None = None  # for each axis
    leaders: tuple[AgentIndex, ...] = (0,)  # the agents that receive the reference
    integral: bool = True

    def build_paths(self, dimensions: int) -> tuple[Trajectory, ...]:
        return tuple(
            WaypointTrajectory.from_position(axis) if isinstance(axis, float) else axis.build_trajectory("")
            for axis in self.reference or (0.0,) * dimensions
        )

    def check_sizes(self, agent_count: int, dimensions: int) -> None:
        if self.offsets is not None and list(map(len, self.offsets)) != [dimensions] * agent_count:
            message = f"write {agent_count} rows, one for each agent, of {dimensions} coordinates"
            raise ConfigError("formation.offsets", message)
        if self.reference is not None and len(self.reference) != dimensions:
            raise ConfigError("formation.reference", f"write {dimensions} entries, one for each axis")
        if self.reference is not None and not self.leaders:
            raise ConfigError("formation.leaders", "no agent would receive the reference; list at least one")


class MultiAgentTable(SimulatedTable, AgentTable):
    """Random values depend only on the bench's seed and the agent's index, not on the number of agents."""

    capabilities = MULTI_AGENT_CAPABILITIES
    kind: Literal["agents"]
    agents: Annotated[int, Field(ge=2, le=MAX_AGENTS)] = 5
    dimensions: Annotated[int, Field(ge=1, le=len(AXES))] = 2
    graph: GraphNameOrEdges = "ring"
    directed: bool = False
    gamma: Gamma = 4.0
    neighbour_gamma: Gamma = 6.0
    spread: NonNegative = 5.0
    probe: Positive = 1.0
    position_limit: Range | None = None
    control_limit: Range | None = None
    log_every: Annotated[int, Field(ge=1)] | None = None
    attacks: tuple[AttackTable, ...] = ()
    formation: FormationTable | None = None
    agent: dict[str, AgentTable] = {}
    _seed: int = 0

    @cached_property
    def game(self) -> ConsensusGame:
        if isinstance(self.graph, str):
            graph = CommunicationGraph.from_name(self.graph, self.agents)
        else:
            graph = CommunicationGraph.from_edges(self.agents, list(self.graph), directed=self.directed)
        return ConsensusGame(graph, self.gamma, self.neighbour_gamma)

    @property
    def supports_centralized_control(self) -> bool:
        return self.agents * self.dimensions <= MAX_CENTRALIZED_POSITIONS

    def get_default_channels(self) -> ChannelNames:
        p, u = (format_channel_names(prefix, range(self.agents), self.dimensions) for prefix in "pu")
        return p, u, []

    def get_channel_defaults(self, name: str) -> dict[str, Any]:
        if name.startswith("u"):
            return {"limit": self.control_limit}
        return {
            "limit": self.position_limit,
            "initial": self._draw_value(name, "initial", (-self.spread, self.spread)),
        }

    def list_offsets(self) -> Row:
        """Return the formation's offsets, agent by agent; zeros without any."""
        offsets = self.formation and self.formation.offsets
        return tuple(np.ravel(offsets).tolist()) if offsets else (0.0,) * (self.agents * self.dimensions)

    def build_plant(self, n: int, m: int, p: int) -> LinearPlantModel:
        """Return the network as one linear plant, p' = diag(b) u + v, for a centralized controller."""
        if not self.supports_centralized_control:
            raise InputError(
                f"plant.agents: one controller runs at most {MAX_CENTRALIZED_POSITIONS} positions; lower it"
            )
        size = self.agents * self.dimensions
        if (n, m, p) != (size, size, size):
            raise InputError(
                f"plant: the agents have {size} states and controls, and as many disturbances or none"
            )
        diagonals = np.zeros(size), np.repeat(self.draw_actuator_gains(), self.dimensions), np.ones(size)
        A, B, D = (to_rows(np.diag(diagonal)) for diagonal in diagonals)
        return LinearPlantModel(A, B, D)

    def list_agent_values(self, key: str) -> list[Any]:
        """Return each agent's value for `key`, a field of `AgentTable`."""
        overrides = (getattr(self.agent.get(str(i)), key, None) for i in range(self.agents))
        return [getattr(self, key) if value is None else value for value in overrides]

    def draw_actuator_gains(self) -> Row:
        return self._draw_agent_values("actuator_gain", 1.0)

    def draw_latencies(self) -> Row:
        return self._draw_agent_values("latency", 0.0)

    def draw_clocks(self) -> list[ClockModel]:
        models = []
        for i, clock in enumerate(self.list_agent_values("clock")):
            fields = dict(clock or AgentClockTable())
            for key in "offset", "drift_ppm":
                fields[key] = self._draw_value(format_agent_name(i), key, fields[key])
            models.append(ClockModel(**fields))
        return models

    def build_attacks(self) -> tuple[Attack, ...]:
        return tuple(
            Attack(
                agents=tuple(set(table.agents)),
                signal=table.build_model(),
                start_s=table.at,
                end_s=table.until,
            )
            for table in self.attacks
        )

    def _draw_agent_values(self, key: str, default: float) -> Row:
        return tuple(
            self._draw_value(format_agent_name(i), key, bounds) if bounds else default
            for i, bounds in enumerate(self.list_agent_values(key))
        )

    def _draw_value(self, name: str, key: str, bounds: tuple[float, float]) -> float:
        return bounds[0] + (bounds[1] - bounds[0]) * create_rng(self._seed, name, key).random()

    @field_validator("graph", mode="before")
    @classmethod
    def _parse_graph(cls, graph: Any) -> Any:
        if isinstance(graph, str):
            if graph.lower() not in NAMED_GRAPHS:
                raise ValueError(f"unknown graph {graph!r}; {suggest_choice(graph, list(NAMED_GRAPHS))}")
            return graph.lower()
        edges: Any = graph if isinstance(graph, list | tuple) else [None]
        if not all(isinstance(edge, list | tuple) and len(edge) in (2, 3) for edge in edges):
            raise ValueError("write a graph's name, or a list of edges, each [i, j] or [i, j, weight]")
        return [(*edge, 1.0)[:3] for edge in edges]

    @model_validator(mode="after")
    def _check_consistency(self, info: ValidationInfo) -> Self:
        self._seed = (info.context or {}).get("seed", self._seed)
        if self.changes:
            raise ConfigError("changes", "it does not apply to agents; use `attacks` or [[faults]]")
        self._check_agent_indices()
        if self.formation:
            self.formation.check_sizes(self.agents, self.dimensions)
        if isinstance(self.graph, str) and self.directed:
            raise ConfigError(
                "directed", 'it is for a list of edges; remove it, or use graph = "directed_ring"'
            )
        _check_graph(self.game.graph)
        _check_gammas(self.gamma, self.neighbour_gamma)
        return self

    def _check_agent_indices(self) -> None:
        references = [
            (f"attacks.{k}.agents", str(i)) for k, attack in enumerate(self.attacks) for i in attack.agents
        ]
        references += [(f"agent.{index}", index) for index in self.agent]
        if self.formation:
            references += [("formation.leaders", str(i)) for i in self.formation.leaders]
        if not isinstance(self.graph, str):
            references += [(f"graph.{k}", str(i)) for k, edge in enumerate(self.graph) for i in edge[:2]]
        valid_indices = set(map(str, range(self.agents)))
        for key, index in references:
            if index not in valid_indices:
                raise ConfigError(key, f"there is no agent {index}; indices run from 0 to {self.agents - 1}")


def _check_graph(graph: CommunicationGraph) -> None:
    for i, j, weight in graph.edges:
        if i == j:
            raise ConfigError("graph", f"the edge [{i}, {j}] is a self-loop; remove it")
        if graph.neighbors[i][j] != weight:
            raise ConfigError(
                "graph", f"the edge [{i}, {j}] has two weights; keep one, or add directed = true"
            )
    if pair := graph.find_disconnected_pair():
        text = f"there is no path from agent {pair[1]} to agent {pair[0]}"
        raise ConfigError("graph", f"{text}, and consensus needs a strongly connected graph; add an edge")
    if (neighbor_count := max(map(len, graph.neighbors))) > MAX_NEIGHBORS:
        text = f"an agent has {neighbor_count} neighbors, over the limit of {MAX_NEIGHBORS}"
        raise ConfigError("graph", f"{text}; lower plant.agents, or use a sparser graph such as the ring")


def _check_gammas(gamma: float, neighbor_gamma: float) -> None:
    if gamma <= 1:
        raise ConfigError(
            "gamma", "the game has no solution, as an attack costs no more than control; keep it above 1"
        )
    if neighbor_gamma > gamma**2:
        text = "the game has no solution, as an agent's value can be negative"
        raise ConfigError("neighbour_gamma", f"{text}; keep it to gamma squared, {gamma**2:g}")
