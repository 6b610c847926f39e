"""The simulated multi-agent plant, as a `Rig` that the common plant node and sequencer run.

Agent i moves as p_i' = b_i u_i + v_i. On each tick the rig sends each group its relative positions, and
applies the commands that it has received. An actuator whose command has expired outputs its safe value.
"""

from collections import deque
from collections.abc import Sequence
from copy import replace
from functools import partial
from math import inf, isnan

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats, Integers, create_rng
from hil_controller.experiment.context import RigContext, RigCoroutine
from hil_controller.messages import Event, Message
from hil_controller.multi_agent.controller import VectorizedController
from hil_controller.multi_agent.formation import Formation
from hil_controller.multi_agent.network import (
    DISCONNECTION_AGE,
    AgentCommand,
    GainUpdate,
    MultiAgentConfig,
    RelativeMeasurement,
    TickBlockCache,
    format_agent_name,
    format_channel_names,
    parse_channel_name,
)
from hil_controller.multi_agent.online import AgentMultisine
from hil_controller.multi_agent.reference import FormationReference
from hil_controller.nodes.base import Node, NodeConfig
from hil_controller.nodes.plant import PlantNode, PlantNodeConfig
from hil_controller.signals.trajectory import Trajectory
from hil_controller.signals.waveforms import Signal
from hil_controller.simulation.channel_model import ChannelFilter, ChannelModel
from hil_drivers.capabilities import MULTI_AGENT_CAPABILITIES, Capabilities
from hil_drivers.control_law import ControlLaw, Limits, Row
from hil_drivers.errors import RigError
from hil_drivers.plant import DIVERGENCE_THRESHOLD
from hil_drivers.rig import Mode, RigSamples, RigStatus

# The initial convergence is much larger than the excitation, so no batch includes it.
TRANSIENT_DURATION_S = 2.0
# Of the slowest mode. With integral action, an error then decays by about e^-5 in the lead-in's second half.
LEAD_IN_TIME_CONSTANTS = 24.0
MAX_LEAD_IN_S = 120.0  # as long as the longest exploration; a larger network assembles during operate
LIVENESS_PERIOD_S = 0.1  # a fifth of the time after which an agent counts as disconnected
NETWORK_TIMEOUT_S = 2.0  # with every agent disconnected for this long, the host cannot sustain the rate


class Attack(Struct, frozen=True, kw_only=True):
    agents: tuple[int, ...]
    signal: Signal | None  # None: the worst-case attack, as estimated by the attacked agent
    start_s: float = 0.0  # from the start of the run
    end_s: float = inf


class MultiAgentPlantConfig(Struct, frozen=True, kw_only=True):
    """The ground truth, which neither the agents nor the learner receive."""

    initial_positions: Row  # agent by agent
    actuator_gains: Row  # this and the next two have an entry for each agent
    latencies_s: Row
    noise_rms: Row
    attacks: tuple[Attack, ...] = ()
    paths: tuple[Trajectory, ...] = ()  # the formation's reference, for each axis
    virtual: bool  # in virtual time, no tick is missed


class MultiAgentPlantNodeConfig(NodeConfig, frozen=True, kw_only=True):
    node: PlantNodeConfig
    network: MultiAgentConfig
    plant: MultiAgentPlantConfig
    explore_duration_s: float

    def create_node(self, boot_id: int) -> Node:
        rig = MultiAgentRig(self.network, self.plant)
        return PlantNode(
            self.node,
            rig,
            partial(MultiAgentExperiment, rig, self.explore_duration_s, self.network.formation),
        )


class MultiAgentRig:
    """Implements `Rig`, `BusEndpoint` and `SupportsChannelFaults`.

    Ticks fall on multiples of the period. During a missed tick the agents move with their commands held. A
    sample's columns are `network.list_rig_channels`, and it is complete when the next sample begins.
    """

    def __init__(self, network: MultiAgentConfig, plant: MultiAgentPlantConfig) -> None:
        self._network, self._is_virtual = network, plant.virtual
        self._groups, self._period_ns = network.groups, network.period_ns
        self._timeout_ticks = network.command_timeout_ns // network.period_ns
        self.poll_period_ns = network.period_ns
        shape = network.agent_count, network.dimensions
        self._positions = np.reshape(plant.initial_positions, shape).astype(float)
        self._actuator_gains = np.array(plant.actuator_gains)[:, None]
        self._sensors = RelativePositionSensors(network, plant, self._positions)
        self.attacks = AttackGenerator(network, plant.attacks)
        self.channel_models = {
            name: ChannelModel(name=name)
            for name in format_channel_names("pu", range(network.agent_count), network.dimensions)
        }
        self._actuator_filters: dict[tuple[int, int], ChannelFilter] = {}  # by agent and axis
        self._commands, self._worst_case_attacks = np.zeros((2, *shape))
        self._expiry_ticks = np.zeros(network.agent_count, dtype=np.int64)
        self._agent_versions = np.zeros(network.agent_count, dtype=np.int64)
        self._external_command = np.zeros(self._positions.size)
        self._excitation_queue: deque[Floats] = deque()
        self._trajectory_queue: deque[Floats] = deque()
        self._messages: list[Message] = []
        self._gain_update: GainUpdate | None = None
        self._disconnected_agents: set[int] = set()
        self._acknowledged_version = self._executed_tick_count = 0
        self._controller: VectorizedController | None = None
        self._paths = plant.paths
        self._reference: FormationReference | None = None

    def get_capabilities(self) -> Capabilities:
        return MULTI_AGENT_CAPABILITIES

    def arm(self, limits: Limits, fallback_law: ControlLaw, now_ns: int) -> None:
        self._controller = VectorizedController(limits, fallback_law)
        self._safe, self._min_controls, self._max_controls = (
            np.reshape(row, self._positions.shape)
            for row in (limits.safe, limits.control_low, limits.control_high)
        )
        self._controls = self._safe
        self._tick = self._first_tick = now_ns // self._period_ns
        self._last_connected_tick = self._next_liveness_tick = self._tick
        self._expiry_ticks[:] = self._tick
        self._decimator = SampleDecimator(self._network, self._tick, self._positions)
        self._send_measurements()

    def load_law(self, law: ControlLaw) -> None:
        """The status reports the new version once every connected agent runs its gains."""
        self._get_controller().load_law(law)
        self._acknowledged_version = min(self._acknowledged_version, law.version)
        self._distribute_gains()

    def set_reference(self, target: Sequence[float]) -> None:
        self._get_controller().set_reference(target)

    def start_formation(self, lead_in_ticks: int) -> None:
        """Send the reference to any leaders. It starts where the first one is, and its time 0 follows the lead-in."""
        network = self._network
        if network.formation and (leaders := network.formation.leaders):
            initial = (self._positions - network.offsets)[leaders[0]]
            self._reference = FormationReference(
                self._paths, initial, network.rate, self._tick, self._tick + lead_in_ticks
            )

    def queue_trajectory(self, rows: Floats) -> None:
        self._trajectory_queue.extend(rows)

    def queue_excitation(self, rows: Floats) -> None:
        """Each row has a value for each control, and optionally one for each attack input."""
        self._excitation_queue.extend(rows)

    def set_external_command(self, values: Sequence[float]) -> None:
        self._external_command = np.array(values, dtype=float)

    def poll(self, now_ns: int) -> RigStatus:
        controller, due_tick = self._get_controller(), now_ns // self._period_ns
        while self._tick < due_tick and self._advance_plant(controller):
            if self._is_virtual or self._tick == due_tick:
                self._decimator.sample_positions(self._tick, self._positions, self._reference)
                self._send_measurements()
        mode, version, cause = controller.get_status()
        if version > self._acknowledged_version and not self._find_outdated_agents(version).size:
            self._acknowledged_version = version
        if self._tick >= self._next_liveness_tick:
            self._check_agent_liveness()
            self._distribute_gains()
        cause_name, channel_index = cause or ("", -1)
        tick_count = self._executed_tick_count
        missed_tick_count = self._tick + 1 - self._first_tick - tick_count
        version = min(version, self._acknowledged_version)
        return RigStatus(mode, version, cause_name, tick_count, missed_tick_count, channel_index)

    def take_samples(self) -> RigSamples:
        return self._decimator.take_samples()

    def stop(self) -> None:
        """Record a last sample with the safe outputs."""
        if self._controller:
            self._controller.stop()
            self._decimator.finish_recording(self._tick, self._positions, self._reference, self._safe)

    def handle_message(self, message: Message) -> None:
        if isinstance(message, AgentCommand):
            self._store_command(message)
        elif isinstance(message, GainUpdate):
            self._gain_update = message

    def take_messages(self) -> list[Message]:
        messages, self._messages = self._messages, []
        return messages

    def apply_fault(self, model: ChannelModel) -> None:
        """A fault on a position channel acts on that agent's relative-position sensor, on that axis."""
        prefix, agent, axis = parse_channel_name(model.name)
        if prefix == "p":
            self._sensors.apply_fault(agent, axis, model)
        elif channel_filter := self._actuator_filters.get((agent, axis)):
            channel_filter.set_model(model, self._controls[agent, axis])
        else:
            self._actuator_filters[agent, axis] = ChannelFilter(
                model, self._network.seed, 1 / self._network.rate, self._controls[agent, axis]
            )

    def _get_controller(self) -> VectorizedController:
        assert self._controller, "the rig is not armed"
        return self._controller

    def _store_command(self, command: AgentCommand) -> None:
        controls = command.controls.reshape(-1, self._network.dimensions)
        agents = slice(command.first_agent, command.first_agent + len(controls))
        attacks = command.worst_case_attacks.reshape(controls.shape)
        expiry_ticks = np.full(len(controls), command.tick + self._timeout_ticks)
        for agent in command.offline_agents:  # its last command stays until it expires
            row = agent - command.first_agent
            controls, attacks = controls.copy(), attacks.copy()
            controls[row], attacks[row] = self._commands[agent], self._worst_case_attacks[agent]
            expiry_ticks[row] = self._expiry_ticks[agent]
        self._commands[agents], self._worst_case_attacks[agents] = controls, attacks
        self._expiry_ticks[agents], self._agent_versions[agents] = expiry_ticks, command.version

    def _advance_plant(self, controller: VectorizedController) -> bool:
        """Integrate over one period. Returns False, without doing so, once the controller has stopped."""
        positions, size = self._positions, self._positions.size
        if not np.abs(positions).max() < DIVERGENCE_THRESHOLD:
            controller.stop(("runaway", int(np.argmax(np.abs(positions)))))
        is_current = (self._expiry_ticks > self._tick)[:, None]
        v = self.attacks.compute_attacks(self._tick, np.where(is_current, self._worst_case_attacks, 0.0))
        excitation = self._external_command
        if self._excitation_queue:
            row = self._excitation_queue.popleft()
            excitation = excitation + row[:size]
            if len(row) > size:
                v += row[size:].reshape(v.shape)
        if self._trajectory_queue:
            controller.apply_trajectory_row(self._trajectory_queue.popleft())
        commands = np.where(is_current, self._commands, self._safe)
        u = controller.compute_outputs(positions.ravel(), excitation, commands.ravel()).reshape(v.shape)
        if controller.mode is Mode.STOPPED:
            return False
        delayed_u = self._apply_actuator_faults(u) if self._actuator_filters else u
        self._controls = u
        self._decimator.add_inputs(u, v)
        self._positions = positions + (self._actuator_gains * delayed_u + v) / self._network.rate
        self._tick += 1
        self._sensors.store_positions(self._tick, self._positions)
        return True

    def _apply_actuator_faults(self, u: Floats) -> Floats:
        """Distort `u` in place, where a lost command keeps the last value, and return it after the latency."""
        delayed_u = u.copy()
        for index, channel_filter in self._actuator_filters.items():
            value = channel_filter.distort(u[index])
            low, high = self._min_controls[index], self._max_controls[index]
            u[index] = self._controls[index] if isnan(value) else min(max(value, low), high)
            delayed_u[index] = channel_filter.delay(u[index])
        return delayed_u

    def _send_measurements(self) -> None:
        self._executed_tick_count += 1
        values = self._sensors.read_relative_positions(self._tick)
        references = None
        if self._reference and (formation := self._network.formation):
            velocity, position = self._reference[self._tick]
            references, leaders = np.zeros((len(values), 2, len(position))), list(formation.leaders)
            references[leaders, 0] = velocity
            references[leaders, 1] = self._sensors.read_positions(self._tick)[leaders] - position
        self._messages += [
            RelativeMeasurement(
                to=name,
                tick=self._tick,
                values=values[agents.start : agents.stop].ravel(),
                reference=None if references is None else references[agents.start : agents.stop].ravel(),
            )
            for name, agents in self._groups.items()
        ]

    def _find_outdated_agents(self, version: int) -> Integers:
        """Return the agents with a current command from gains older than `version`."""
        return np.flatnonzero((self._expiry_ticks > self._tick) & (self._agent_versions < version))

    def _distribute_gains(self) -> None:
        """Send the gains of the loaded law to each connected group that does not run them yet."""
        update, version = self._gain_update, self._get_controller().get_status().law_version
        if update and update.law and update.law.version == version:
            outdated_agents = set(self._find_outdated_agents(version).tolist())
            self._messages += [
                replace(update, to=name)
                for name, agents in self._groups.items()
                if not outdated_agents.isdisjoint(agents)
            ]

    def _check_agent_liveness(self) -> None:
        """Emit an event for each agent that disconnects or reconnects. Raises RigError if all stay disconnected."""
        network = self._network
        self._next_liveness_tick = self._tick + max(1, round(LIVENESS_PERIOD_S * network.rate))
        ages = (self._tick - self._expiry_ticks) / self._timeout_ticks + 1
        disconnected_agents = set(np.flatnonzero(ages >= DISCONNECTION_AGE).tolist())
        for agent in sorted(disconnected_agents ^ self._disconnected_agents):
            kind, text = (
                ("silent", "timed out, so its neighbors exclude it")
                if agent in disconnected_agents
                else ("back", "responds again")
            )
            time_ns, text = self._tick * self._period_ns, f"{format_agent_name(agent)} {text}"
            self._messages.append(Event(time_ns=time_ns, kind=kind, text=text, data={"agent": agent}))
        self._disconnected_agents = disconnected_agents
        if len(disconnected_agents) < network.agent_count:
            self._last_connected_tick = self._tick
        elif self._tick - self._last_connected_tick > NETWORK_TIMEOUT_S * network.rate:
            raise RigError(
                f"no agent responded for {NETWORK_TIMEOUT_S:g} s; check their processes, lower `rate` or use --virtual"
            )


class MultiAgentExperiment:
    """The `Experiment` of a multi-agent run: one exploration, in which each agent excites its own control."""

    def __init__(
        self, rig: MultiAgentRig, duration_s: float, formation: Formation | None, context: RigContext
    ) -> None:
        self.progress = 0.0
        self._formation = formation
        self._rig, self._context = rig, context
        self._tick_count = max(1, context.convert_to_ticks(duration_s))

    def design_excitation(self) -> RigCoroutine[None]:
        self._rig.attacks.is_exciting = True
        yield from self._wait_until(
            min(self._tick_count, self._context.convert_to_ticks(TRANSIENT_DURATION_S))
        )

    def run_exploration(self, duration_fraction: float) -> RigCoroutine[None]:
        yield from self._wait_until(self._tick_count)
        self._rig.attacks.is_exciting = False

    def run_lead_in(self) -> RigCoroutine[None]:
        """Let a formation assemble at the start of its reference."""
        if self._formation:
            context = self._context
            duration_s = min(LEAD_IN_TIME_CONSTANTS / self._formation.tracking_gain, MAX_LEAD_IN_S)
            end_tick = context.tick + context.convert_to_ticks(duration_s)
            self._rig.start_formation(end_tick - context.tick)
            while context.tick < end_tick:
                yield end_tick

    def increase_excitation(self) -> bool:
        return False

    def compute_excitation(self, times_s: Floats) -> Floats:
        return np.zeros((len(times_s), len(self._context.limits.safe)))

    def _wait_until(self, end_tick: int) -> RigCoroutine[None]:
        """Wait until the rig has run tick `end_tick`, or has fallen back."""
        context = self._context
        while context.tick <= end_tick and context.state.mode is not Mode.FALLBACK:
            self.progress = context.tick / self._tick_count
            yield min(end_tick + 1, context.tick + context.block_ticks)


class AttackGenerator:
    """The attack inputs v: the configured attacks, and during exploration the batch methods' excitation."""

    def __init__(self, network: MultiAgentConfig, attacks: Sequence[Attack]) -> None:
        self.is_exciting = False
        self._network, self._attacks = network, attacks
        self._waveforms = [
            [
                attack.signal.create_waveform(network.seed, f"{name} {index}")
                for name in format_channel_names("v", attack.agents, network.dimensions)
                if attack.signal
            ]
            for index, attack in enumerate(attacks)
        ]
        self._schedule = TickBlockCache(self._compute_schedule)
        self._excitation = None
        if network.measures_attacks:
            multisine = AgentMultisine(
                network.create_rngs(range(network.agent_count), "attack"), network.dimensions
            )
            self._excitation = TickBlockCache(
                lambda ticks: network.excitation_scale * multisine(ticks[:, None] / network.rate)
            )

    def compute_attacks(self, tick: int, worst_case_attacks: Floats) -> Floats:
        """Return v at `tick`, as agents x axes, given each agent's estimate of its worst-case attack."""
        signals, worst_case_counts = self._schedule[tick]
        v: Floats = signals + worst_case_counts * worst_case_attacks
        if self._excitation and self.is_exciting:
            v += self._excitation[tick]
        return v

    def _compute_schedule(self, ticks: Integers) -> Floats:
        """Return, for each tick, the sum of the signal attacks and the number of active worst-case attacks."""
        network = self._network
        times_s = ticks / network.rate
        schedule = np.zeros((len(ticks), 2, network.agent_count, network.dimensions))
        for attack, waveforms in zip(self._attacks, self._waveforms):
            is_active = ((times_s >= attack.start_s) & (times_s < attack.end_s))[:, None, None]
            agents = list(attack.agents)
            if waveforms:
                values = np.column_stack([waveform(times_s) for waveform in waveforms])
                schedule[:, 0, agents] += is_active * values.reshape(len(ticks), len(agents), -1)
            else:
                schedule[:, 1, agents] += is_active
        return schedule


class RelativePositionSensors:
    """Each agent's p_i - p_j, delayed by its latency with linear interpolation between ticks, plus noise."""

    def __init__(self, network: MultiAgentConfig, plant: MultiAgentPlantConfig, positions: Floats) -> None:
        self._network = network
        delay_ticks, fractions = np.divmod(np.round(np.array(plant.latencies_s) * network.rate, 9), 1.0)
        self._history = np.tile(
            positions, (int(delay_ticks.max()) + 2, 1)
        )  # ring buffer: a block for each tick
        members = network.game.graph.neighborhoods.members
        self._history_rows = members - network.agent_count * delay_ticks.astype(np.intp)[:, None]
        self._delay_fractions = fractions[:, None, None]
        self._noise_rms = np.array(plant.noise_rms)[:, None, None] if any(plant.noise_rms) else None
        self._rng = create_rng(network.seed, "agents", "noise")
        self._fault_filters: dict[
            tuple[int, int], list[ChannelFilter]
        ] = {}  # by agent and axis, for each neighbor
        self._last_tick = 0

    def store_positions(self, tick: int, positions: Floats) -> None:
        first_row = tick * len(positions) % len(self._history)
        self._history[first_row : first_row + len(positions)] = positions

    def read_relative_positions(self, tick: int) -> Floats:
        """Return the measurements of `tick`, as agents x neighbors x axes; NaN where one is lost."""
        self._last_tick = tick
        values = self._compute_differences(tick)
        if self._noise_rms is not None:
            values += self._noise_rms * self._rng.standard_normal(values.shape)
        for (agent, axis), filters in self._fault_filters.items():
            values[agent, :, axis] = [
                channel_filter.combined_filter(value)
                for channel_filter, value in zip(filters, values[agent, :, axis])
            ]
        return values

    def read_positions(self, tick: int) -> Floats:
        """Return each agent's own position, with its latency and noise, as agents x axes."""
        positions = self._interpolate_history(tick)[:, 0]
        if self._noise_rms is None:
            return positions
        return positions + self._noise_rms[:, 0] * self._rng.standard_normal(positions.shape)

    def apply_fault(self, agent: int, axis: int, model: ChannelModel) -> None:
        """Pass the measurements of `agent` on `axis` through `model`, after their own latency and noise."""
        values = self._compute_differences(self._last_tick)[agent, :, axis]
        if filters := self._fault_filters.get((agent, axis)):
            for channel_filter, value in zip(filters, values):
                channel_filter.set_model(model, value)
        else:
            seed, period_s = self._network.seed, 1 / self._network.rate
            self._fault_filters[agent, axis] = [
                ChannelFilter(model, seed, period_s, value) for value in values
            ]

    def _compute_differences(self, tick: int) -> Floats:
        delayed = self._interpolate_history(tick)
        return delayed[:, :1] - delayed[:, 1:]

    def _interpolate_history(self, tick: int) -> Floats:
        """Return the delayed positions of each agent's neighborhood, as agents x members x axes."""
        agent_count = len(self._history_rows)
        rows = self._history_rows + tick * agent_count % len(self._history)
        newer, older = (
            self._history.take(indices, axis=0, mode="wrap") for indices in (rows, rows - agent_count)
        )
        return np.asarray(newer + self._delay_fractions * (older - newer))


class SampleDecimator:
    """Logs one sample in `network.decimation` ticks. An input's value is its mean until the next sample."""

    _sample_tick: int  # of the open sample
    _sample: Floats

    def __init__(self, network: MultiAgentConfig, tick: int, positions: Floats) -> None:
        self._network = network
        self._ticks: list[int] = []
        self._samples: list[Floats] = []  # each stacks p, u, v and the references
        self._offsets = network.offsets
        self._open_sample(tick, positions, None)

    def add_inputs(self, u: Floats, v: Floats) -> None:
        self._sample[1] += u
        self._sample[2] += v

    def sample_positions(self, tick: int, positions: Floats, reference: FormationReference | None) -> None:
        """Complete the open sample and begin one at `tick`, if the decimation interval has elapsed."""
        if tick - self._sample_tick >= self._network.decimation:
            self._close_sample(tick)
            self._open_sample(tick, positions, reference)

    def finish_recording(
        self, tick: int, positions: Floats, reference: FormationReference | None, safe_controls: Floats
    ) -> None:
        """Complete the open sample, and add a last one at `tick` with `safe_controls`."""
        if tick > self._sample_tick:
            self._close_sample(tick)
        if tick >= self._sample_tick:  # otherwise the recording is already finished
            self._open_sample(tick, positions, reference)
            self._sample[1] = safe_controls
            self._close_sample(tick + 1)
            self._sample_tick = tick + 1

    def take_samples(self) -> RigSamples:
        """Return the completed samples. Without a reference r, the ground truth has the centroid of p - h."""
        network, count = self._network, len(self._ticks)
        size = network.agent_count * network.dimensions
        times_ns = np.array(self._ticks, dtype=np.int64) * network.period_ns
        samples = np.reshape(self._samples, (count, 4, network.agent_count, network.dimensions))
        self._ticks, self._samples = [], []
        p, u, _, r = samples.swapaxes(0, 1)
        references = self._offsets + np.where(np.isnan(r), (p - self._offsets).mean(axis=1, keepdims=True), r)
        values = samples.reshape(count, 4 * size)[:, : (3 if network.measures_attacks else 2) * size]
        return RigSamples(times_ns, values, np.hstack([p, references, u]).reshape(count, 3 * size))

    def _open_sample(self, tick: int, positions: Floats, reference: FormationReference | None) -> None:
        self._sample_tick, self._sample = tick, np.zeros((4, *positions.shape))
        self._sample[0], self._sample[3] = positions, reference[tick][1] if reference else np.nan

    def _close_sample(self, end_tick: int) -> None:
        self._sample[1:3] /= end_tick - self._sample_tick
        self._ticks.append(self._sample_tick)
        self._samples.append(self._sample)
