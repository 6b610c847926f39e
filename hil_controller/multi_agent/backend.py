"""The back end for `kind = "agents"`: validates the bench, and connects the agents to the common nodes."""

from collections.abc import Iterator, Mapping
from copy import replace
from math import ceil
from typing import Any

import numpy as np

from hil_controller.backends.simulated import SimulatedBackend
from hil_controller.backends.topology import (
    MAX_BATCH_SAMPLES,
    SYNC_PERIOD_S,
    Topology,
    build_live_plot_spec,
    build_plant_spec,
)
from hil_controller.config.bench import Bench
from hil_controller.control.policy import Policy
from hil_controller.control.safety import compute_soft_limits
from hil_controller.control.signal_layout import build_limits
from hil_controller.messages import (
    LAUNCHER,
    LEARNER,
    PLANT,
    BatchDecision,
    EndCommand,
    GroupSyncReply,
    Message,
    NodeExited,
    PlantStatus,
    RawSampleBlock,
    ReferenceCommand,
    SampleBlock,
    StatusRequest,
    SyncRequest,
)
from hil_controller.multi_agent.agent_node import AgentGroupNodeConfig
from hil_controller.multi_agent.config import MultiAgentTable
from hil_controller.multi_agent.controller import build_supervisor_law
from hil_controller.multi_agent.exact import MAX_NASH_AGENTS, solve_nash_equilibrium
from hil_controller.multi_agent.formation import Formation
from hil_controller.multi_agent.game import BATCH_METHODS, ONLINE, ONLINE_PAPER
from hil_controller.multi_agent.learning import MultiAgentLearnerNodeConfig
from hil_controller.multi_agent.metrics import summarize_multi_agent_run
from hil_controller.multi_agent.network import (
    AgentCommand,
    GainUpdate,
    LearnedGains,
    MultiAgentConfig,
    NeighborMessage,
    RelativeMeasurement,
    format_agent_name,
)
from hil_controller.multi_agent.online import OWN_GAIN_BOUNDS, compute_gain_bound_scale
from hil_controller.multi_agent.rig import (
    TRANSIENT_DURATION_S,
    MultiAgentPlantConfig,
    MultiAgentPlantNodeConfig,
)
from hil_controller.nodes.base import NodeSpec, create_subscriptions
from hil_controller.nodes.learner import LearnerNodeConfig
from hil_controller.nodes.live_plot import LivePlotNodeConfig
from hil_controller.nodes.plant import PlantNodeConfig
from hil_controller.nodes.sequencer import RunSchedule
from hil_controller.simulation.channel_model import Fault, NodeFault
from hil_controller.storage.run_reader import Run
from hil_drivers.errors import InputError

MAX_INFORMATION_ENTRIES = 1_000_000  # in all critics' information matrices, which are updated on every tick
MIN_RATE_HZ = 20.0  # of the loop and of the log: 20 samples in the shortest excitation period
MAX_AGENT_PROCESSES = 16  # in real time; more agents share one process
MAX_UNDECIMATED_AGENTS = 32  # beyond it, decimation keeps the log's data rate constant
MIN_BLOCK_DURATION_S, MIN_BLOCK_SAMPLES = 0.25, 50  # amortize the cost of a message for each channel
# Default exploration times, which grow with the number of unknowns in the largest neighborhood.
ONLINE_EXPLORE_BOUNDS_S, ONLINE_EXPLORE_S_PER_WEIGHT = (40.0, 120.0), 2.0
MIN_BATCH_EXPLORE_S, BATCH_EXPLORE_S_PER_MEMBER = 20.0, 10.0  # the latter is divided among the pooled axes
PATH_CHECK_POINTS = 2000  # over a formation's reference; resolves a sine's peak to a few ppm
CRITIC_DEGREE = 2
ROLE_BY_PREFIX = {"p": "states", "u": "controls", "v": "disturbances"}
SUPPORTED_KEYS = {  # of the bench file, as a pydantic field selection
    "name": True,
    "rate": True,
    "seed": True,
    "supervisor": True,
    "plant": True,
    "log": True,
    "expect": True,
    "faults": True,
    "plot": True,
    "recording": True,
    "phases": {"explore", "operate"},
    "learning": {"method", "sync", "window", "gate", "run_refused"},
    "states": {"__all__": {"initial", "limit", "unit", "column"}},
    "controls": {"__all__": {"limit", "safe", "unit", "column"}},
}


class MultiAgentBackend(SimulatedBackend):
    """With a policy or a [controller] table, the agents are instead simulated as one linear plant."""

    config_types = {"agents": MultiAgentTable}
    _is_decentralized = False

    def build_topology(self, policy: Policy | None) -> Topology:
        if policy or self.bench.controller:
            if _get_table(self.bench).formation:
                raise InputError(
                    f"{self.bench.name}: plant.formation: only the agents' own law holds a formation; "
                    "remove it, and give each position a setpoint"
                )
            return super().build_topology(policy)
        self._is_decentralized = True
        return build_multi_agent_topology(self.bench, virtual=self.virtual)

    def validate_command(self, message: Message) -> None:
        if self._is_decentralized and isinstance(message, ReferenceCommand):
            raise InputError("the agents have no setpoint; plant.formation.reference moves them")

    def summarize(self, run: Run) -> Mapping[str, Any]:
        if not self._is_decentralized:
            return {}
        return summarize_multi_agent_run(
            run, _get_table(self.bench), self.bench.learning.method, self.bench.expect.after
        )

    @classmethod
    def get_report_data(cls, run: Run) -> Mapping[str, Any]:
        plant = run.bench["plant"]
        attacked_agents = frozenset(agent for attack in plant["attacks"] for agent in attack["agents"])
        return {
            "agent_count": plant["agents"],
            "dimensions": plant["dimensions"],
            "attacked_agents": attacked_agents,
        }


def build_multi_agent_topology(bench: Bench, *, virtual: bool) -> Topology:
    """Return the plant node, the learner node, the agents' nodes and any live plot. Raises InputError."""
    table = _get_table(bench)
    if error_message := _find_unsupported_key(bench, table) or _find_game_error(bench, table):
        raise InputError(f"{bench.name}: {error_message}")
    network = _build_network_config(bench, table, virtual=virtual)
    channel_groups = {
        name: tuple(network.list_rig_channels(agents)) for name, agents in network.groups.items()
    }
    channels = tuple(network.list_channels(range(network.agent_count)))
    node_specs = [
        _build_rig_spec(bench, network, channel_groups, virtual=virtual),
        _build_learner_spec(bench, network, channels),
        *_iter_agent_specs(table, network),
    ]
    if bench.plot:
        node_specs.append(_build_plot_spec(bench, channel_groups))
    clocks = {
        channel: format_agent_name(i)
        for i in range(network.agent_count)
        for channel in network.list_channels(range(i, i + 1))
    }
    return Topology(node_specs, channels, clocks)


def _get_table(bench: Bench) -> MultiAgentTable:
    assert isinstance(bench.plant, MultiAgentTable)
    return bench.plant


def _find_unsupported_key(bench: Bench, table: MultiAgentTable) -> str | None:
    """Return an error message for the first key that the run would ignore."""
    if (list(bench.states), list(bench.controls)) != table.get_default_channels()[:2]:
        return "states: the agents' channels have fixed names, such as p0_x; use those"
    remaining = bench.model_dump(exclude=SUPPORTED_KEYS, exclude_defaults=True)  # type: ignore[arg-type]
    if bench.network and not bench.network.remote:
        del remaining["network"]
    if bench.learning.degree == CRITIC_DEGREE:
        del remaining["learning"]["degree"]
    key = next(_iter_dotted_keys(remaining), None)
    return key and f"{key}: it does not apply to agents; remove it, and see the agents' keys in [plant]"


def _iter_dotted_keys(table: dict[str, object]) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner_key}" for inner_key in _iter_dotted_keys(value))
        else:
            yield key


def _find_game_error(bench: Bench, table: MultiAgentTable) -> str | None:
    """Return an error message if the method cannot solve the game, or the rate is too low for its gains."""
    game, b, method = table.game, np.array(table.draw_actuator_gains()), bench.learning.method
    if method not in (methods := (ONLINE, ONLINE_PAPER, *BATCH_METHODS)):
        return f"learning.method: agents do not support {method}; use one of {', '.join(methods)}"
    # Gershgorin's bound on the fastest closed-loop mode, in rad/s.
    max_eigenvalue = (
        2 * OWN_GAIN_BOUNDS[1] * compute_gain_bound_scale(game) * np.max(b * game.graph.neighborhoods.degrees)
    )
    if bench.rate < (min_rate_hz := max(MIN_RATE_HZ, max_eigenvalue)):
        return (
            f"rate: the sampled loop would be unstable; raise it to {ceil(min_rate_hz)}, or lower the weights"
        )
    if method in BATCH_METHODS:
        if game.compute_local_gains(b) is None:
            return "plant.neighbour_gamma: the local game has no solution, as the attacks dominate; raise it"
    elif table.agents * game.critic_size**2 > MAX_INFORMATION_ENTRIES:
        return 'plant.graph: the critics would be too large; use fewer neighbors, or method = "reconciled"'
    elif table.agents <= MAX_NASH_AGENTS and solve_nash_equilibrium(game, np.ones_like(b)) is None:
        return "plant.gamma: the game has no equilibrium; raise it or plant.neighbour_gamma"
    return None


def _build_network_config(bench: Bench, table: MultiAgentTable, *, virtual: bool) -> MultiAgentConfig:
    max_decimation = max(1, int(bench.rate / MIN_RATE_HZ))
    if (table.log_every or 1) > max_decimation:
        raise InputError(
            f"{bench.name}: plant.log_every: a log below {MIN_RATE_HZ:g} Hz undersamples the excitation; "
            f"keep it to {max_decimation}"
        )
    return MultiAgentConfig(
        game=table.game,
        dimensions=table.dimensions,
        method=bench.learning.method,
        rate=bench.rate,
        seed=bench.seed,
        excitation_scale=table.probe,
        group_size=table.agents if virtual or table.agents > MAX_AGENT_PROCESSES else 1,
        decimation=table.log_every or min(ceil(table.agents / MAX_UNDECIMATED_AGENTS), max_decimation),
        formation=_design_formation(bench, table),
    )


def _design_formation(bench: Bench, table: MultiAgentTable) -> Formation | None:
    """Raises InputError if the reference takes an agent beyond a soft limit, or needs more than its control."""
    if not table.formation:
        return None
    problem = bench.build_problem()
    limits = build_limits(bench.rate, problem.states, problem.controls, supervised=True)
    offsets, b = table.list_offsets(), table.draw_actuator_gains()
    for axis, path in enumerate(
        table.formation.build_paths(table.dimensions) if table.formation.leaders else ()
    ):
        times_s = np.linspace(0, max(path.duration, 1 / bench.rate), PATH_CHECK_POINTS)
        positions = path.evaluate(times_s)
        velocities = np.gradient(positions, times_s)
        for agent in range(table.agents):
            i = agent * table.dimensions + axis
            for name, values, (low, high) in (
                (
                    problem.states[i].name,
                    positions + offsets[i],
                    compute_soft_limits(limits.state_low[i], limits.state_high[i]),
                ),
                (
                    problem.controls[i].name,
                    velocities / b[agent],
                    (limits.control_low[i], limits.control_high[i]),
                ),
            ):
                if len(rows := np.flatnonzero((values < low) | (values > high))):
                    raise InputError(
                        f"{bench.name}: plant.formation: at {times_s[rows[0]]:.3g} s it needs {name} = "
                        f"{values[rows[0]]:.4g}, outside {low:g} to {high:g}; change the reference or the limits"
                    )
    return Formation.design_gains(
        table.game.graph,
        offsets,
        tuple(dict.fromkeys(table.formation.leaders)),
        (limits.control_low, limits.control_high),
        integral=table.formation.integral,
    )


def _select_explore_duration(bench: Bench, network: MultiAgentConfig) -> float:
    if bench.phases.explore:
        duration_s = bench.phases.explore
    elif network.method in BATCH_METHODS:
        member_count = network.game.graph.neighborhoods.member_count
        duration_s = TRANSIENT_DURATION_S + max(
            MIN_BATCH_EXPLORE_S, BATCH_EXPLORE_S_PER_MEMBER * member_count / network.dimensions
        )
    else:
        duration_s = float(
            np.clip(ONLINE_EXPLORE_S_PER_WEIGHT * network.game.critic_size, *ONLINE_EXPLORE_BOUNDS_S)
        )
    channel_count = len(network.list_channels(range(network.agent_count)))
    if duration_s * network.rate / network.decimation * channel_count > MAX_BATCH_SAMPLES:
        raise InputError(
            f"{bench.name}: exploration would log over {MAX_BATCH_SAMPLES:,} samples; "
            "lower rate, phases.explore or plant.agents"
        )
    return duration_s


def _build_rig_spec(
    bench: Bench, network: MultiAgentConfig, channel_groups: dict[str, tuple[str, ...]], *, virtual: bool
) -> NodeSpec:
    table, problem = _get_table(bench), bench.build_problem()
    node = PlantNodeConfig(
        limits=build_limits(bench.rate, problem.states, problem.controls, supervised=bench.supervisor),
        fallback_law=build_supervisor_law(len(bench.states), version=0),
        states=tuple(bench.states),
        controls=tuple(bench.controls),
        channels=tuple(network.list_rig_channels(range(network.agent_count))),
        block_ticks=max(MIN_BLOCK_SAMPLES * network.decimation, round(MIN_BLOCK_DURATION_S * bench.rate)),
        seed=bench.seed,
        schedule=RunSchedule(excitation=None, exploration_budget=1.0, operate_duration=bench.phases.operate),
        faults=tuple((fault.at, fault.build_model()) for fault in bench.faults),
        channel_groups=channel_groups,
        instability_hint="lower plant.probe, plant.latency or the attacks",
    )
    plant = MultiAgentPlantConfig(
        initial_positions=tuple(state.initial for state in bench.states.values()),
        actuator_gains=table.draw_actuator_gains(),
        latencies_s=table.draw_latencies(),
        noise_rms=tuple(noise or 0.0 for noise in table.list_agent_values("noise")),
        attacks=table.build_attacks(),
        paths=table.formation.build_paths(table.dimensions) if table.formation else (),
        virtual=virtual,
    )
    config = MultiAgentPlantNodeConfig(
        node=node, network=network, plant=plant, explore_duration_s=_select_explore_duration(bench, network)
    )
    subscriptions = create_subscriptions(
        (LEARNER, LAUNCHER, *network.groups),
        AgentCommand,
        GainUpdate,
        BatchDecision,
        Fault,
        EndCommand,
        StatusRequest,
    )
    return replace(build_plant_spec(config), subscriptions=subscriptions)


def _build_learner_spec(bench: Bench, network: MultiAgentConfig, channels: tuple[str, ...]) -> NodeSpec:
    learning = bench.learning
    node = LearnerNodeConfig(
        channels=channels,
        sync_period_ns=round(1e9 * SYNC_PERIOD_S * network.decimation),
        problem=bench.build_problem() if _get_table(bench).supports_centralized_control else None,
        sync=learning.sync,
        run_refused=learning.run_refused,
        sync_targets=tuple(network.groups),
    )
    config = MultiAgentLearnerNodeConfig(
        node=node, network=network, window_s=learning.window, gate=learning.gate
    )
    message_types = SampleBlock, GroupSyncReply, LearnedGains, PlantStatus, NodeExited
    return NodeSpec(LEARNER, config, create_subscriptions((PLANT, LAUNCHER, *network.groups), *message_types))


def _iter_agent_specs(table: MultiAgentTable, network: MultiAgentConfig) -> Iterator[NodeSpec]:
    clocks = table.draw_clocks()
    quantizers = [
        quantizer.build_model() if quantizer else None for quantizer in table.list_agent_values("quantizer")
    ]
    addressed_types = RelativeMeasurement, RawSampleBlock, SyncRequest, GainUpdate, NodeFault
    for name, agents in network.groups.items():
        rows = slice(agents.start, agents.stop)
        config = AgentGroupNodeConfig(
            network=network, name=name, clocks=tuple(clocks[rows]), quantizers=tuple(quantizers[rows])
        )
        neighbors = [
            format_agent_name(j) for i in agents for j in network.game.graph.neighbors[i] if j not in agents
        ]
        subscriptions = create_subscriptions(
            (PLANT, LEARNER, LAUNCHER, *neighbors),
            *((message_type, name) for message_type in addressed_types),
            NeighborMessage,
            PlantStatus,
            NodeExited,
        )
        yield NodeSpec(name, config, subscriptions, "continue" if len(agents) == 1 else "end_run")


def _build_plot_spec(bench: Bench, channel_groups: dict[str, tuple[str, ...]]) -> NodeSpec:
    spec = build_live_plot_spec(bench, tuple(channel_groups))
    assert isinstance(spec.config, LivePlotNodeConfig)
    roles = {
        channel: ROLE_BY_PREFIX[channel[0]] for channels in channel_groups.values() for channel in channels
    }
    return replace(spec, config=replace(spec.config, roles=roles, channel_groups=channel_groups))
