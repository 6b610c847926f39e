"""The node of a group of agents. Each agent has its own clock and quantizer, and acts on each measurement.

An agent uses the last message from each neighbor. It learns only while all of these are recent, and removes
a neighbor that has timed out from its s.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats, Integers
from hil_controller.messages import (
    PLANT,
    GroupSyncReply,
    Message,
    NodeExited,
    PlantStatus,
    RawSampleBlock,
    SampleBlock,
    SyncRequest,
)
from hil_controller.multi_agent.formation import FormationLaw
from hil_controller.multi_agent.game import ONLINE, ONLINE_PAPER, compute_weighted_sums
from hil_controller.multi_agent.network import (
    DISCONNECTION_AGE,
    FORMATION_DISCONNECTION_AGE,
    MAX_LEARNING_AGE,
    AgentCommand,
    GainUpdate,
    LearnedGains,
    MultiAgentConfig,
    NeighborMessage,
    RelativeMeasurement,
    TickBlockCache,
    format_agent_name,
    parse_channel_name,
)
from hil_controller.multi_agent.online import (
    ActorCriticLaw,
    AgentLaw,
    AgentLawConfig,
    AgentObservation,
    PublishedUpdateLaw,
    create_initial_gains,
    infer_actuator_gains,
)
from hil_controller.nodes.base import Node, NodeConfig, NodeOutput
from hil_controller.nodes.channel import apply_clock_fault
from hil_controller.simulation.channel_model import NodeFault, Quantizer
from hil_controller.timing.clock import Clock, ClockModel
from hil_drivers.rig import Mode

ONLINE_LAWS: dict[str, type[AgentLaw]] = {ONLINE: ActorCriticLaw, ONLINE_PAPER: PublishedUpdateLaw}
MAX_STEP_PERIODS = 2.0  # bound on a learning step's dt, so that a clock step or a stall cannot destabilize it


class AgentGroupNodeConfig(NodeConfig, frozen=True, kw_only=True):
    network: MultiAgentConfig
    name: str  # a key of `network.groups`
    clocks: tuple[ClockModel, ...]
    quantizers: tuple[Quantizer | None, ...]

    def create_node(self, boot_id: int) -> Node:
        return AgentGroupNode(self)


class AgentGroupNode(Node):
    """Runs the group's control laws, timestamps its channels, and answers sync requests for its clocks."""

    def __init__(self, config: AgentGroupNodeConfig) -> None:
        network = self._network = config.network
        agents = self._agents = network.groups[config.name]
        self._rows = slice(agents.start, agents.stop)
        self._neighborhoods = network.game.graph.neighborhoods[self._rows]
        rngs = network.create_rngs(agents, "law")
        self._law = ONLINE_LAWS.get(network.method, AgentLaw)(
            AgentLawConfig(
                network.game, self._neighborhoods, network.dimensions, network.excitation_scale, rngs
            )
        )
        self._clocks = {
            i: Clock(model, network.seed, format_agent_name(i)) for i, model in zip(agents, config.clocks)
        }
        self._quantizers = QuantizerBank(config.quantizers)
        self._measurement_hold = MeasurementHold(network.command_timeout_ns // network.period_ns)
        self._start_timestamps_ns = self._read_timestamps(np.zeros(1, dtype=np.int64))
        self._local_times_s = TickBlockCache(self._compute_local_times)
        self._excitation = TickBlockCache(
            lambda ticks: self._law.compute_excitation(self._compute_local_times(ticks))
        )
        self._previous_times_s = np.zeros(len(agents))
        offsets = network.offsets[self._neighborhoods.members]
        self._relative_offsets = offsets[:, :1] - offsets[:, 1:]
        lifetime_ticks = network.command_timeout_ns // network.period_ns + network.agent_count
        self._formation: FormationLaw | None = None
        if network.formation:
            self._formation = FormationLaw(network.formation, agents, network.dimensions, lifetime_ticks)
        # The last message of every agent in the network (s, the law's payload, any relay), and its arrival time.
        self._relay_start = network.dimensions + self._law.payload_size
        relay_size = self._formation.relay.shape[1] if self._formation else 0
        self._messages = np.zeros((network.agent_count, self._relay_start + relay_size))
        self._arrival_ns = np.full(network.agent_count, -MAX_LEARNING_AGE * network.command_timeout_ns)
        self._unlogged_s: dict[int, Floats] = {}  # by tick
        self._channels = [(name, parse_channel_name(name)[1]) for name in network.list_channels(agents)]
        self._death_fault_counts: Counter[int] = Counter()
        self._offline_agents: tuple[int, ...] = ()
        self._is_exploring, self._is_fallback, self._version, self._next_seq = True, False, 0, 0

    def handle_message(self, now_ns: int, message: Message | None) -> NodeOutput:
        network = self._network
        match message:
            case RelativeMeasurement(tick=tick) if (
                now_ns - tick * network.period_ns < network.command_timeout_ns
            ):
                return self._handle_measurement(now_ns, message)
            case NeighborMessage():
                values = message.values.reshape(-1, self._messages.shape[1])
                self._store_messages(
                    now_ns, slice(message.first_agent, message.first_agent + len(values)), values
                )
            case RawSampleBlock():
                return self._build_sample_blocks(message)
            case SyncRequest():
                return self._reply_to_sync(now_ns, message)
            case PlantStatus():
                return self._handle_status(message)
            case GainUpdate(law=law) if law and law.version > self._version:
                self._version = law.version
                self._law.gains, self._law.attack_gains = (
                    gains.reshape(network.agent_count, -1)[self._rows]
                    for gains in (message.gains, message.attack_gains)
                )
            case NodeFault():
                self._apply_fault(message)
            case NodeExited():
                self.is_done = message.node == PLANT
        return ()

    def _handle_measurement(self, now_ns: int, measurement: RelativeMeasurement) -> NodeOutput:
        law, agents, offline_agents = self._law, self._agents, self._offline_agents
        if len(offline_agents) == len(agents):
            return ()
        formation = self._formation if self._version and not self._is_fallback else None
        observation = self._build_observation(now_ns, measurement, formation)
        action = law.run_learning_step(observation) if self._is_exploring else law.compute_action(observation)
        u = action.u + self._excitation[measurement.tick] if self._is_exploring else action.u
        if formation:
            b = infer_actuator_gains(self._network.game, law.gains, law.attack_gains)
            u = formation.compute_controls(u, b, observation.dt)
        relays = [self._formation.relay] if self._formation else []
        values = np.concatenate([observation.z[:, 0], action.payload, *relays], axis=1)
        if offline_agents:
            online_agents = np.setdiff1d(agents, offline_agents)
            self._store_messages(now_ns, online_agents, values[online_agents - agents.start])
        else:
            self._store_messages(now_ns, self._rows, values)
        command = AgentCommand(
            first_agent=agents.start,
            tick=measurement.tick,
            version=self._version,
            controls=u.ravel(),
            worst_case_attacks=action.v.ravel(),
            offline_agents=offline_agents,
        )
        if len(agents) == self._network.agent_count:
            return [command]
        return [command, NeighborMessage(first_agent=agents.start, values=values.ravel())]

    def _build_observation(
        self, now_ns: int, measurement: RelativeMeasurement, formation: FormationLaw | None
    ) -> AgentObservation:
        """Also updates the relay of `formation`, the formation law if it is running."""
        network, dimensions = self._network, self._network.dimensions
        neighbors, weights = self._neighborhoods.members[:, 1:], self._neighborhoods.weights
        ages = np.where(weights > 0, now_ns - self._arrival_ns[neighbors], 0.0) / network.command_timeout_ns
        max_ages = ages.max(axis=1)
        weights = weights * (ages < (FORMATION_DISCONNECTION_AGE if formation else DISCONNECTION_AGE))
        relative_errors, has_loss = self._measurement_hold.replace_lost_values(
            self._quantizers.quantize_rows(measurement.values.reshape(*weights.shape, dimensions))
            - self._relative_offsets
        )
        if has_loss is not None:  # an agent without a current measurement neither learns nor logs s
            max_ages[has_loss] = np.inf
        for agent in self._offline_agents:
            max_ages[agent - self._agents.start] = np.inf
        received = self._messages.take(neighbors, axis=0) * (weights > 0)[..., None]
        s = compute_weighted_sums(weights, relative_errors)
        self._unlogged_s[measurement.tick] = np.where(max_ages[:, None] < DISCONNECTION_AGE, s, np.nan)
        times_s = self._local_times_s[measurement.tick]
        dt = np.minimum(np.maximum(times_s - self._previous_times_s, 0.0), MAX_STEP_PERIODS / network.rate)
        self._previous_times_s = times_s
        z = np.concatenate([s[:, None], received[..., :dimensions]], axis=1)
        if formation:
            reference = measurement.reference
            if reference is not None:
                reference = reference.reshape(-1, 2, dimensions).copy()
                reference[:, 1] = self._quantizers.quantize_rows(reference[:, 1])
            ages_ticks = ages * (network.command_timeout_ns / network.period_ns)
            formation.update_relay(received[..., self._relay_start :], ages_ticks, reference)
        elif self._is_exploring:
            dt *= max_ages < MAX_LEARNING_AGE
        return AgentObservation(z, received[..., dimensions : self._relay_start], weights, dt)

    def _store_messages(self, now_ns: int, agents: slice | Integers, values: Floats) -> None:
        self._messages[agents], self._arrival_ns[agents] = values, now_ns

    def _handle_status(self, status: PlantStatus) -> NodeOutput:
        law, output = self._law, []
        self._is_fallback = status.rig.mode is Mode.FALLBACK
        self._is_exploring = status.phase == "explore" and not self._is_fallback
        if status.batch:
            output.append(
                LearnedGains(
                    first_agent=self._agents.start,
                    gains=law.gains.flatten(),
                    attack_gains=law.attack_gains.flatten(),
                    critic=law.critic.flatten(),
                    offline_agents=self._offline_agents,
                )
            )
        if self._is_fallback:
            law.gains, law.attack_gains = create_initial_gains(self._network.game, len(self._agents))
            if self._formation:
                self._formation.reset()
        return output

    def _apply_fault(self, message: NodeFault) -> None:
        """A clock fault or `death` on any channel of an agent applies to the whole agent."""
        _, agent, _ = parse_channel_name(message.fault.channel)
        apply_clock_fault(self._clocks[agent], message)
        self._local_times_s.clear()
        self._excitation.clear()
        self._death_fault_counts[agent] += message.sign * message.fault.death
        self._offline_agents = tuple(+self._death_fault_counts)

    def _reply_to_sync(self, now_ns: int, request: SyncRequest) -> NodeOutput:
        agents = [i for i in self._agents if i not in self._offline_agents]
        reply = GroupSyncReply(
            clock_names=[format_agent_name(i) for i in agents],
            seq=self._next_seq,
            request_sent_ns=request.sent_ns,
            received_ns=np.array([self._clocks[i].read_time(now_ns) for i in agents], dtype=np.int64),
        )
        return [reply]

    def _build_sample_blocks(self, block: RawSampleBlock) -> NodeOutput:
        """Publish the rig's channels, and s for the same ticks: NaN where it was missed or incomplete."""
        ticks = (block.times_ns // self._network.period_ns).tolist()
        missing = np.full((len(self._agents), self._network.dimensions), np.nan)
        s = np.array([self._unlogged_s.get(tick, missing).ravel() for tick in ticks])
        self._unlogged_s = {tick: values for tick, values in self._unlogged_s.items() if tick > ticks[-1]}
        self._next_seq = block.seq + len(ticks)
        columns = np.hstack([block.values.reshape(len(ticks), -1), s]).T.copy()
        timestamps_ns = self._read_timestamps(block.times_ns)
        return [
            SampleBlock(
                channel=name,
                boot_id=0,
                seq=block.seq,
                version=block.version,
                timestamps_ns=timestamps_ns[agent - self._agents.start],
                values=values,
            )
            for (name, agent), values in zip(self._channels, columns)
            if agent not in self._offline_agents
        ]

    def _read_timestamps(self, true_ns: Integers) -> Integers:
        return np.array([clock.read_timestamps(true_ns) for clock in self._clocks.values()])

    def _compute_local_times(self, ticks: Integers) -> Floats:
        """Return the seconds since the start on each agent's clock, as ticks x agents."""
        timestamps_ns = self._read_timestamps(ticks * self._network.period_ns)
        return np.asarray((timestamps_ns - self._start_timestamps_ns).T * 1e-9)


class QuantizerBank:
    """Applies each agent's quantizer to its row, with one call for each distinct quantizer."""

    def __init__(self, quantizers: Sequence[Quantizer | None]) -> None:
        rows_by_quantizer = defaultdict(list)
        for row, quantizer in enumerate(quantizers):
            rows_by_quantizer[quantizer].append(row)
        self._assignments = [
            (quantizer, slice(None) if len(rows_by_quantizer) == 1 else np.array(rows))
            for quantizer, rows in rows_by_quantizer.items()
            if quantizer
        ]

    def quantize_rows(self, values: Floats) -> Floats:
        values = values.copy()
        for quantizer, rows in self._assignments:
            values[rows] = quantizer.quantize_array(values[rows])
        return values


class MeasurementHold:
    """Replaces a lost (NaN) relative position with the last one for `max_ticks`, and afterward with zero."""

    def __init__(self, max_ticks: int) -> None:
        self._max_ticks = max_ticks
        self._previous_values: Floats | float = 0.0
        self._lost_tick_counts: Integers | int = 0

    def replace_lost_values(self, values: Floats) -> tuple[Floats, NDArray[np.bool_] | None]:
        """Return the completed `values`, and a mask of the agents with a loss, or None if there is none."""
        is_lost = np.isnan(values)
        if not is_lost.any():
            self._previous_values, self._lost_tick_counts = values, 0
            return values, None
        self._lost_tick_counts = is_lost * (self._lost_tick_counts + 1)
        values = np.where(
            is_lost, self._previous_values * (self._lost_tick_counts <= self._max_ticks), values
        )
        self._previous_values = values
        return values, np.asarray(is_lost.any(axis=(1, 2)))
