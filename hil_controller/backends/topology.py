"""The nodes of a run and their subscriptions, built from a bench. Common to all back ends."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf, isfinite
from pathlib import Path

from msgspec.structs import replace

from hil_controller.config.bench import ROLES, Bench
from hil_controller.config.channels import InputTable
from hil_controller.config.sections import ControllerTable
from hil_controller.control.law import build_fallback_law
from hil_controller.control.policy import Policy
from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import build_limits, intersect_limits
from hil_controller.experiment.excitation import ExcitationConfig
from hil_controller.learning.result import BatchResult
from hil_controller.messages import (
    CONTROLLER,
    LAUNCHER,
    LEARNER,
    PLANT,
    RECORDER,
    BatchDecision,
    ControlCommand,
    EndCommand,
    Event,
    GroundTruthBlock,
    NodeExited,
    PlantStatus,
    RawSampleBlock,
    ReferenceCommand,
    SampleBlock,
    StatusRequest,
    SyncExchangeBlock,
    SyncReply,
    SyncRequest,
    format_topic,
)
from hil_controller.nodes.base import NodeConfig, NodeSpec, Subscriptions, create_subscriptions
from hil_controller.nodes.channel import ChannelNodeConfig
from hil_controller.nodes.closed_loop import ClosedLoopNodeConfig
from hil_controller.nodes.controller import ControllerNodeConfig
from hil_controller.nodes.controller_port import PortSettings
from hil_controller.nodes.deployment import DeploymentConfig
from hil_controller.nodes.learner import LearnerNodeConfig
from hil_controller.nodes.live_plot import LivePlotNodeConfig
from hil_controller.nodes.plant import PlantNodeConfig, SimulatedPlantNodeConfig
from hil_controller.nodes.recorder import RecorderNodeConfig
from hil_controller.nodes.sequencer import MAX_OPERATE_DURATION_S, RunSchedule
from hil_controller.runtime.transport import HAS_IPC, IPC_SCHEME
from hil_controller.signals.waveforms import Multisine
from hil_controller.simulation.channel_model import Fault, NodeFault
from hil_drivers.control_law import ControlLaw, Limits, Row
from hil_drivers.errors import InputError
lazy from hil_controller.synthesis.deployment import build_deployment_plan

SETUP_ONLY_IMPORTS = ("build_deployment_plan",)  # it imports SciPy

BLOCK_DURATION_S = 0.05  # of one sample block: 20 messages per second for each channel
MIN_VIRTUAL_BLOCK_TICKS = 50  # latency is irrelevant in virtual time, and larger blocks run faster
VIRTUAL_OPERATE_BLOCK_TICKS = 2000  # at this size, a block's messages cost 3% of its ticks
SYNC_PERIOD_S = 1 / 16  # between clock synchronization exchanges
MIN_SYNC_PERIOD_BLOCKS = 1.25  # at low rates, exchanges are less frequent than sample blocks
MIN_BATCH_TICKS = 200  # fewer samples identify no model
MAX_BATCH_SAMPLES = 200_000_000  # 3.2 GB of values and timestamps in the learner
DISTURBANCE_RMS_FRACTION = 0.5  # a disturbance's default excitation, relative to that of its control
MIN_COMMAND_TIMEOUT_S = 0.1  # tolerates the host's scheduling delays
COMMAND_TIMEOUT_PERIODS = 5  # tolerates a few late commands from a slow controller
MIN_CROSSING_TICKS = 5  # the safety monitor cannot stop a state that crosses its range in fewer ticks
NO_EXCITATION = Multisine(0.0, (0.0, 0.0))


@dataclass(frozen=True)
class Topology:
    """All nodes of a run except the recorder, which needs the run directory."""

    node_specs: list[NodeSpec]
    channels: tuple[str, ...]  # those that publish samples
    clocks: dict[str, str] = field(default_factory=dict)  # as in RunHeader

    @property
    def node_names(self) -> tuple[str, ...]:
        return tuple(node_spec.name for node_spec in self.node_specs)

    def add_recorder(self, run_directory: Path, max_bytes: int | None = None) -> list[NodeSpec]:
        """Return the nodes, followed by a recorder that subscribes to all of them."""
        subscriptions = create_subscriptions(
            (*self.node_names, LAUNCHER),
            SampleBlock,
            SyncExchangeBlock,
            GroundTruthBlock,
            PlantStatus,
            Event,
            BatchResult,
            NodeExited,
        )
        config = RecorderNodeConfig(
            run_directory=str(run_directory), sources=self.node_names, max_bytes=max_bytes
        )
        return [*self.node_specs, NodeSpec(RECORDER, config, subscriptions)]


def build_plant_node_config(bench: Bench, *, virtual: bool, policy: Policy | None) -> PlantNodeConfig:
    """Return the limits, fallback law and schedule of a run, which are the same for every rig."""
    assert bench.plant
    problem, learning = bench.build_problem(), bench.learning
    limits = build_limits(bench.rate, problem.states, problem.controls, supervised=bench.supervisor)
    if policy and bench.supervisor:
        limits = intersect_limits(limits, policy.build_limits())
    setpoint = policy.setpoint if policy else tuple(state.setpoint for state in problem.states)
    law = policy.build_law() if policy else None
    schedule = RunSchedule(
        excitation=None if policy or bench.controller else _build_excitation_config(bench),
        law=_build_idle_law(limits, setpoint) if bench.controller else law,
        command_timeout=_get_command_timeout(bench.controller, bench.rate) if bench.controller else None,
        exploration_budget=bench.phases.budget,
        operate_duration=bench.phases.operate,
        update_period=learning.update_every,
        update_excitation_scale=learning.update_probe,
        states=bench.build_operating_states(policy),
        setpoints=tuple(_iter_setpoint_changes(bench, setpoint)),
        plant_changes=bench.plant.get_change_times(),
        disturbances=tuple(
            (name, table.signal.build_model() if table.signal else None)
            for name, table in bench.disturbances.items()
        ),
        deployment=_build_deployment_config(bench, policy),
    )
    block_ticks = max(round(BLOCK_DURATION_S * bench.rate), MIN_VIRTUAL_BLOCK_TICKS if virtual else 1)
    return PlantNodeConfig(
        limits=_add_rate_limits(limits, bench) if bench.capabilities.is_hardware else limits,
        fallback_law=_build_fallback_law(bench, policy, limits, setpoint),
        states=tuple(bench.states),
        controls=tuple(bench.controls),
        channels=tuple(bench.channels),
        block_ticks=1 if bench.controller else block_ticks,
        seed=bench.seed,
        schedule=schedule,
        faults=tuple((fault.at, fault.build_model()) for fault in bench.faults),
    )


def get_excitation_signals(bench: Bench) -> list[tuple[str, Multisine | None]]:
    """Return the excitation of each control and then each disturbance; None where it is automatic."""

    def build_signal(table: InputTable) -> Multisine | None:
        return table.probe.build_model() if table.probe else None

    signals = [(name, build_signal(table)) for name, table in bench.controls.items()]
    fixed_signals = [signal for _, signal in signals if signal]
    for index, (name, table) in enumerate(bench.disturbances.items()):
        signal = build_signal(table) if table.sensed else NO_EXCITATION
        if signal is None and len(fixed_signals) == len(bench.controls):
            control_signal = fixed_signals[index % len(fixed_signals)]
            signal = Multisine(DISTURBANCE_RMS_FRACTION * control_signal.rms, control_signal.band)
        signals.append((name, signal))
    return signals


def build_standard_nodes(
    rig_config: NodeConfig, config: PlantNodeConfig, bench: Bench, problem: LearningProblem | None = None
) -> Topology:
    """Return the plant, the learner, a node for each channel, and any live plot and controller under test."""
    if isinstance(rig_config, SimulatedPlantNodeConfig) and rig_config.simulation.virtual:
        rig_config = _configure_virtual_plant(rig_config, bench)
    node_specs = [
        build_plant_spec(rig_config),
        _build_learner_spec(config, bench, problem),
        *(_build_channel_spec(bench, name) for name in config.channels),
    ]
    if bench.plot:
        node_specs.append(build_live_plot_spec(bench, config.channels))
    if bench.controller and not isinstance(rig_config, ClosedLoopNodeConfig):
        node_specs = _add_controller_under_test(node_specs, bench, bench.controller)
    return Topology(node_specs, config.channels)


def build_plant_spec(rig_config: NodeConfig) -> NodeSpec:
    """Return the plant node, whose exit ends the run."""
    subscriptions = create_subscriptions(
        (LEARNER, LAUNCHER), BatchDecision, ReferenceCommand, Fault, EndCommand, StatusRequest
    )
    return NodeSpec(PLANT, rig_config, subscriptions, "end_run", realtime_priority=True)


def build_live_plot_spec(bench: Bench, channels: Sequence[str]) -> NodeSpec:
    """Return the node that forwards `channels` to PlotJuggler, for a bench with a [plot] table."""
    assert bench.plot
    roles = {name: role for role in ROLES for name in getattr(bench, role)}
    subscriptions = create_subscriptions(
        (PLANT, LAUNCHER), *((RawSampleBlock, name) for name in channels), PlantStatus, NodeExited
    )
    return NodeSpec("(plot)", LivePlotNodeConfig(port=bench.plot.port, roles=roles), subscriptions)


def _configure_virtual_plant(plant: SimulatedPlantNodeConfig, bench: Bench) -> NodeConfig:
    """Use large blocks during operate, and close the loop of a controller under test inside the plant's node.

    Policy updates and a bounded recording keep the usual block size. So do clock steps and reboots, which are located
    to within one block.
    """
    loop, table = plant.loop, bench.controller
    block_ticks = max(loop.block_ticks, round(BLOCK_DURATION_S * bench.rate))
    has_clock_steps = any(fault.step or fault.death for fault in bench.faults) or any(
        channel.clock.steps for channel in bench.channels.values()
    )
    if not (has_clock_steps or bench.learning.update_every or bench.recording.max_size):
        block_ticks = max(block_ticks, VIRTUAL_OPERATE_BLOCK_TICKS)
    if not table:
        return replace(
            plant, loop=replace(loop, schedule=replace(loop.schedule, operate_poll_ticks=block_ticks))
        )
    if table.port:  # the serial round trip dominates, and a large block would delay Ctrl-C
        return plant
    schedule = replace(loop.schedule, operate_poll_ticks=block_ticks, command_timeout=MAX_OPERATE_DURATION_S)
    return ClosedLoopNodeConfig(
        plant=replace(plant, loop=replace(loop, schedule=schedule)),
        controller=_build_controller_config(bench, table),
        channels=tuple(_build_channel_config(bench, name) for name in loop.channels),
        command_timeout_s=_get_command_timeout(table, bench.rate),
    )


def _build_deployment_config(bench: Bench, policy: Policy | None) -> DeploymentConfig | None:
    """A controller under test, a replayed log and a run without the safety monitor have no such steps."""
    if bench.controller or not (bench.supervisor and bench.capabilities.responds_to_control):
        return None
    problem = bench.build_problem()
    has_start_controller = bench.has_pid or bench.learning.initial_gain is not None
    return DeploymentConfig(
        states=(policy or problem).states,
        controls=problem.controls,
        runs_trial=bench.phases.trial,
        has_start_controller=has_start_controller,
        must_beat_start=has_start_controller and not (problem.Q or problem.R or problem.design.bandwidth),
        is_simulation=bench.capabilities.has_ground_truth,
        plan=build_deployment_plan(policy) if policy and policy.verdict.accepted else None,
    )


def _build_fallback_law(bench: Bench, policy: Policy | None, limits: Limits, setpoint: Row) -> ControlLaw:
    """The bench's PID or initial gain takes precedence over the gain that a saved policy records."""
    if bench.has_pid:
        return replace(
            build_fallback_law(limits, bench.fallback_gain, setpoint),
            bias=tuple(control.fallback_bias for control in bench.controls.values()),
            integral_gain=bench.fallback_integral_gain,
        )
    gain = policy.start_gain if policy and bench.learning.initial_gain is None else bench.fallback_gain
    return build_fallback_law(limits, gain, setpoint)


def _add_rate_limits(limits: Limits, bench: Bench) -> Limits:
    """Limit each unlimited rate to the speed at which its source crosses its range in MIN_CROSSING_TICKS."""
    bounds = dict(zip(bench.states, zip(limits.state_low, limits.state_high)))
    for _ in bench.states:  # each pass resolves at least one more derivative order
        for name, state in bench.states.items():
            if state.rate_of and bounds[name] == (-inf, inf):
                low, high = bounds[state.rate_of]
                max_rate = (high - low) * limits.rate_hz / MIN_CROSSING_TICKS
                bounds[name] = -max_rate, max_rate
    for name, (low, high) in bounds.items():
        if not isfinite(high - low) and name not in bench.continuous_states:
            raise InputError(f"states.{name}.limit: hardware requires a limit; add it")
    state_low, state_high = zip(*bounds.values())
    return replace(limits, state_low=state_low, state_high=state_high)


def _iter_setpoint_changes(bench: Bench, initial_setpoint: Row) -> Iterator[tuple[float, str, float]]:
    """Yield (seconds into operate, state, value). A constant that differs from a policy's is a change at 0."""
    for (name, state), initial_value in zip(bench.states.items(), initial_setpoint):
        is_explicit = "setpoint" in state.model_fields_set
        if is_explicit and isinstance(state.setpoint, float) and state.setpoint != initial_value:
            yield 0.0, name, state.setpoint
        yield from ((time_s, name, value) for time_s, value in state.schedule)


def _build_excitation_config(bench: Bench) -> ExcitationConfig:
    explore_s, update_period_s = bench.phases.explore, bench.learning.update_every
    max_batch_s = max((explore_s or 0.0) * bench.phases.budget, update_period_s or 0.0)
    if max_batch_s * bench.rate * len(bench.channels) > MAX_BATCH_SAMPLES:
        raise InputError(
            f"{bench.name}: a batch could hold over {MAX_BATCH_SAMPLES:,} samples; "
            "lower rate, phases.explore, phases.budget or learning.update_every"
        )
    for key, duration_s in ("phases.explore", explore_s), ("learning.update_every", update_period_s):
        if duration_s and duration_s * bench.rate < MIN_BATCH_TICKS:
            raise InputError(
                f"{bench.name}: {key}: {duration_s:g} s is too little data to learn from; "
                f"the minimum is {MIN_BATCH_TICKS / bench.rate:g} s"
            )
    return ExcitationConfig(
        inputs=tuple(get_excitation_signals(bench)),
        states=bench.build_problem().states,
        channels=tuple(bench.channels),
        seconds=explore_s,
        explore_ranges=tuple(state.explore_range for state in bench.states.values()),
    )


def _build_learner_spec(config: PlantNodeConfig, bench: Bench, problem: LearningProblem | None) -> NodeSpec:
    """In a run that learns nothing, the learner only synchronizes the clocks."""
    sync_period_s = max(SYNC_PERIOD_S, MIN_SYNC_PERIOD_BLOCKS * config.block_ticks / bench.rate)
    learner = LearnerNodeConfig(
        channels=config.channels,
        sync_period_ns=round(1e9 * sync_period_s),
        problem=problem,
        sync=bench.learning.sync,
        compare=bench.learning.compare,
        run_refused=bench.learning.run_refused,
    )
    subscriptions = create_subscriptions(
        (PLANT, LAUNCHER, *config.channels),
        *([SampleBlock] if problem else []),
        SyncReply,
        SyncExchangeBlock,
        PlantStatus,
        NodeExited,
    )
    return NodeSpec(LEARNER, learner, subscriptions)


def _build_channel_config(bench: Bench, name: str) -> ChannelNodeConfig:
    return ChannelNodeConfig(name=name, clock=bench.channels[name].clock.build_model(), seed=bench.seed)


def _build_channel_spec(bench: Bench, name: str) -> NodeSpec:
    subscriptions = create_subscriptions(
        (PLANT, LEARNER, LAUNCHER), (RawSampleBlock, name), (SyncRequest, name), (NodeFault, name), NodeExited
    )
    return NodeSpec(name, _build_channel_config(bench, name), subscriptions)


def _build_idle_law(limits: Limits, setpoint: Row) -> ControlLaw:
    """Return the law u = safe, to which the commands of a controller under test are added.

    The fault detector is off, because handling a fault is part of what is tested.
    """
    zero_gain = ((0.0,) * len(setpoint),) * len(limits.safe)
    return replace(build_fallback_law(limits, zero_gain, setpoint), version=1, fault_thresholds=())


def _get_command_timeout(table: ControllerTable, bench_rate_hz: float) -> float:
    rate_hz = min(table.rate or bench_rate_hz, bench_rate_hz)
    return table.timeout or max(MIN_COMMAND_TIMEOUT_S, COMMAND_TIMEOUT_PERIODS / rate_hz)


def _add_controller_under_test(
    node_specs: list[NodeSpec], bench: Bench, table: ControllerTable
) -> list[NodeSpec]:
    """Close the loop over the bus: sensor nodes, controller, actuator nodes, plant."""
    controls, sensors = tuple(bench.controls), _list_sensors(bench)
    specs = {node_spec.name: node_spec for node_spec in node_specs}
    specs[PLANT] = _add_subscription(specs[PLANT], controls, format_topic(ControlCommand, PLANT))
    for name in controls:
        sources = () if table.socket else (CONTROLLER,)
        specs[name] = _add_subscription(specs[name], sources, format_topic(ControlCommand))
    if not table.socket:
        subscriptions = create_subscriptions(
            (PLANT, LAUNCHER, *sensors), SampleBlock, Event, PlantStatus, NodeExited
        )
        config = _build_controller_config(bench, table)
        return [*specs.values(), NodeSpec(CONTROLLER, config, subscriptions, "end_run")]
    if not HAS_IPC:
        raise InputError("controller.socket: ZeroMQ has no ipc on this system; use controller.command")
    if not (directory := Path(table.socket).parent).is_dir():
        raise InputError(f"controller.socket: the directory {directory} does not exist; create it")
    address = f"{IPC_SCHEME}{table.socket}"
    for name in controls:
        specs[name] = dataclasses.replace(specs[name], external_publisher_address=f"{address}.commands")
    for name in sensors:
        specs[name] = dataclasses.replace(specs[name], external_subscriber_address=f"{address}.samples")
    return list(specs.values())


def _list_sensors(bench: Bench) -> tuple[str, ...]:
    return tuple(name for name in bench.channels if name not in bench.controls)


def _build_controller_config(bench: Bench, table: ControllerTable) -> ControllerNodeConfig:
    policy = Policy.load(table.policy, bench.learning.basis) if table.policy else None
    setpoint = policy.setpoint if policy else [state.initial_setpoint for state in bench.states.values()]
    return ControllerNodeConfig(
        controller_under_test=policy or table.factory or table.command or (),
        port=PortSettings(table.port, table.baud, table.boot_time) if table.port else None,
        working_directory=table.folder,
        sensors=_list_sensors(bench),
        controls=tuple(bench.controls),
        setpoints=dict(zip(bench.states, setpoint)),
        rate=table.rate or (policy.rate if policy else bench.rate),
        clock=table.clock.build_model(),
        wrap_after=table.wrap_after,
        trajectories=bench.trajectories,
        sample_rate=bench.rate,
        seed=bench.seed,
    )


def _add_subscription(node_spec: NodeSpec, sources: tuple[str, ...], topic: str) -> NodeSpec:
    existing = node_spec.subscriptions
    subscriptions = Subscriptions((*existing.sources, *sources), (*existing.topics, topic))
    return dataclasses.replace(node_spec, subscriptions=subscriptions)
