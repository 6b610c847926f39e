"""The configuration, messages and helpers that the nodes of a multi-agent run share.

One node runs a group: consecutive agents, starting at `first_agent`. Arrays in messages are flat, agent by agent.
"""

from collections.abc import Callable, Iterable

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats, Integers, create_rng
from hil_controller.messages import BatchDecision, Message
from hil_controller.multi_agent.formation import Formation
from hil_controller.multi_agent.game import BATCH_METHODS, ConsensusGame

AXES = "xyzabc"
MIN_COMMAND_TIMEOUT_NS = 100_000_000  # well above the scheduling delays of a loaded host
MIN_COMMAND_TIMEOUT_TICKS = 5  # governs below 50 Hz
# Ages of a neighbor's last message, in command timeouts.
MAX_LEARNING_AGE = 0.5  # older data would bias the critic, so learning is suspended
DISCONNECTION_AGE = 5.0  # the neighbor is removed from s, so that a failed agent cannot displace the others
FORMATION_DISCONNECTION_AGE = 1.0  # its command has expired, so a moving formation is leaving it behind
CACHE_BLOCK_TICKS = 128  # amortizes NumPy's call overhead without a long stall of the loop


def format_agent_name(agent: int) -> str:
    return f"agent{agent}"


def format_channel_names(prefixes: str, agents: Iterable[int], dimensions: int) -> list[str]:
    """Return names such as p3_y, ordered by prefix, agent and axis.

    The `prefixes` are p (position), u (control), v (attack) and s (measured disagreement).
    """
    suffixes = [f"{agent}_{axis}" for agent in agents for axis in AXES[:dimensions]]
    return [prefix + suffix for prefix in prefixes for suffix in suffixes]


def parse_channel_name(name: str) -> tuple[str, int, int]:
    """Return the prefix, agent index and axis index of a name from `format_channel_names`."""
    return name[0], int(name[1:-2]), AXES.index(name[-1])


class MultiAgentConfig(Struct, frozen=True, kw_only=True):
    """What every node knows of the network. It holds no ground truth."""

    game: ConsensusGame
    dimensions: int
    method: str
    rate: float  # Hz
    seed: int
    excitation_scale: float
    group_size: int  # 1, or all agents
    decimation: int  # ticks for each logged sample
    formation: Formation | None = None

    @property
    def agent_count(self) -> int:
        return self.game.graph.agent_count

    @property
    def groups(self) -> dict[str, range]:
        """The agents of each node, by node name."""
        if self.group_size == 1:
            return {format_agent_name(i): range(i, i + 1) for i in range(self.agent_count)}
        return {"agents": range(self.agent_count)}

    @property
    def period_ns(self) -> int:
        return round(1e9 / self.rate)

    @property
    def command_timeout_ns(self) -> int:
        """The time after a measurement for which the command computed from it is applied."""
        return max(MIN_COMMAND_TIMEOUT_NS, MIN_COMMAND_TIMEOUT_TICKS * self.period_ns)

    @property
    def offsets(self) -> Floats:
        """The formation's h, as agents x axes; zero for consensus."""
        shape = self.agent_count, self.dimensions
        return np.reshape(self.formation.offsets, shape) if self.formation else np.zeros(shape)

    @property
    def measures_attacks(self) -> bool:
        """Only the batch methods excite and measure the attack inputs."""
        return self.method in BATCH_METHODS

    def list_rig_channels(self, agents: Iterable[int]) -> list[str]:
        """Return the channels of `agents` whose values come from the rig."""
        return format_channel_names("puv" if self.measures_attacks else "pu", agents, self.dimensions)

    def list_channels(self, agents: range) -> list[str]:
        """Return all channels of `agents`: those from the rig, and then s."""
        return self.list_rig_channels(agents) + format_channel_names("s", agents, self.dimensions)

    def create_rngs(self, agents: range, purpose: str) -> list[np.random.Generator]:
        """Return a generator for each of `agents`, independent of the grouping."""
        return [create_rng(self.seed, format_agent_name(i), purpose) for i in agents]


class RelativeMeasurement(Message, frozen=True, kw_only=True, tag="sight"):
    """From the rig to a group, on each tick: p_i - p_j, as agents x neighbors x axes."""

    tick: int
    values: Floats
    # R' and the measured p_i - r, as agents x 2 x axes; zero except for leaders.
    reference: Floats | None = None


class NeighborMessage(Message, frozen=True, kw_only=True, tag="gossip"):
    """From a group to its neighbors: each agent's s, followed by its law's payload."""

    first_agent: int
    values: Floats


class AgentCommand(Message, frozen=True, kw_only=True, tag="move"):
    """A group's reply to the measurement of `tick`."""

    first_agent: int
    tick: int
    version: int  # of the gains in use
    controls: Floats
    worst_case_attacks: Floats  # applied only to agents with an attack of kind "worst"
    offline_agents: tuple[int, ...] = ()  # under an injected `death`; their entries are ignored


class LearnedGains(Message, frozen=True, kw_only=True, tag="report"):
    """A group's law at the end of exploration. It follows the last samples, and repeats until the decision."""

    first_agent: int
    gains: Floats
    attack_gains: Floats
    critic: Floats
    offline_agents: tuple[int, ...] = ()


class GainUpdate(BatchDecision, frozen=True, kw_only=True, tag="gains"):
    """A decision to deploy, with all agents' gains. The rig forwards it to the groups when it loads `law`."""

    gains: Floats
    attack_gains: Floats


class TickBlockCache:
    """Evaluates a function of the tick index for `CACHE_BLOCK_TICKS` consecutive ticks at a time."""

    def __init__(self, function: Callable[[Integers], Floats]) -> None:
        self._function, self._first_tick, self._rows = function, 0, np.empty(0)

    def __getitem__(self, tick: int) -> Floats:
        if not 0 <= tick - self._first_tick < len(self._rows):
            self._first_tick, self._rows = tick, self._function(tick + np.arange(CACHE_BLOCK_TICKS))
        return np.asarray(self._rows[tick - self._first_tick])

    def clear(self) -> None:
        self._rows = np.empty(0)
