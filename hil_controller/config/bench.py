"""The root model of a bench file, and the validation that spans its tables."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from msgspec.structs import replace
from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from hil_controller.config.channels import ChannelTable, ControlTable, DisturbanceTable, PidTable, StateTable
from hil_controller.config.fields import (
    ConfigError,
    ConfigTable,
    lowercase_keywords,
    parse_matrix,
    suggest_choice,
)
from hil_controller.config.plant import PlantTable
from hil_controller.config.sections import (
    ControllerTable,
    DesignTable,
    ExpectTable,
    FaultTable,
    GameTable,
    LearningTable,
    LogTable,
    NetworkTable,
    PhasesTable,
    PlotTable,
    RecordingTable,
)
from hil_controller.control.policy import Policy
from hil_controller.control.problem import LearningProblem
from hil_controller.control.safety import compute_soft_limits
from hil_controller.control.signal_layout import Channel, Control, State
from hil_controller.signals.trajectory import Trajectory
from hil_controller.storage.log_format import LogFormat
from hil_drivers.capabilities import Capabilities
from hil_drivers.control_law import Rows

MAX_CHANNELS = 128  # in real time, each channel is a process
MAX_RATE_HZ = 100_000  # a 10 us period, beyond both the host loop and a serial link
MAX_NAME_LENGTH = 80  # characters; the name is part of a directory name
ROLES = "states", "controls", "disturbances"


class Bench(ConfigTable):
    """A validated bench file. A new table is a class in `sections` and a field here.

    The validation context supplies `directory`, the base of relative paths, and `get_plant_table_type`, which
    maps `plant.kind` to the class of [plant].
    """

    name: Annotated[str, Field(pattern=rf"^[\w. -]{{1,{MAX_NAME_LENGTH}}}$")] = "bench"
    rate: Annotated[float, Field(ge=1e-3, le=MAX_RATE_HZ)] = 1000.0
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    supervisor: bool = True
    plant: SerializeAsAny[PlantTable] | None = None
    phases: PhasesTable = Field(default_factory=PhasesTable)
    log: LogTable = Field(default_factory=LogTable)
    states: dict[str, StateTable] = Field({}, validate_default=True)
    controls: dict[str, ControlTable] = Field({}, validate_default=True)
    disturbances: dict[str, DisturbanceTable] = Field({}, validate_default=True)
    game: GameTable = Field(default_factory=GameTable)
    design: DesignTable = Field(default_factory=DesignTable)
    learning: LearningTable = Field(default_factory=LearningTable)
    controller: ControllerTable | None = None
    faults: tuple[FaultTable, ...] = ()
    expect: ExpectTable = Field(default_factory=ExpectTable)
    recording: RecordingTable = Field(default_factory=RecordingTable)
    plot: PlotTable | None = None
    network: NetworkTable | None = None

    @property
    def capabilities(self) -> Capabilities:
        """The capabilities of the plant kind; the defaults for a bench with no [plant]."""
        return self.plant.capabilities if self.plant else Capabilities()

    @property
    def channels(self) -> dict[str, ChannelTable]:
        """The sampled channels: measured states, controls and measured disturbances."""
        states = {name: state for name, state in self.states.items() if not state.derived}
        disturbances = {name: table for name, table in self.disturbances.items() if table.sensed}
        return {**states, **self.controls, **disturbances}

    @property
    def columns(self) -> dict[str, str]:
        """The log column of each channel."""
        return {name: table.column or name for name, table in self.channels.items()}

    @property
    def has_pid(self) -> bool:
        return any(control.pid for control in self.controls.values())

    @property
    def fallback_integral_gain(self) -> Rows:
        """K_i of the fallback law u = bias - K e - integral(K_i e), where e = x - r."""
        return self._build_pid_gain(lambda pid: {pid.state: pid.ki})

    @property
    def fallback_gain(self) -> Rows:
        """K of the fallback law: `learning.initial_gain`, or else kp and kd of each `pid`, or else zero."""
        n, m, gain = len(self.states), len(self.controls), self.learning.initial_gain
        if gain is None:
            return self._build_pid_gain(lambda pid: {pid.state: pid.kp, self._find_rate(pid.state): pid.kd})
        hint = "a row for each control and a column for each state"
        return parse_matrix("learning.initial_gain", gain, m, n, hint)

    def build_log_format(self) -> LogFormat:
        """Return how to read logs for this bench. An unset `log.time_unit` or `rate` is left to the log."""
        return LogFormat(
            **self.log.model_dump(exclude_unset=True),
            units={name: table.unit for name, table in self.channels.items() if table.unit},
            wraps={name: table.wrap for name, table in self.states.items() if name in self.channels},
            controls=tuple(self.controls),
            loop_rate=self.rate if "rate" in self.model_fields_set else None,
        )

    @property
    def trajectories(self) -> dict[str, Trajectory]:
        """The setpoints that move continuously, by state."""
        return {state.name: state.trajectory for state in self.build_problem().states if state.trajectory}

    @property
    def continuous_states(self) -> list[str]:
        """The positions that turn without end in a speed loop, and so need no limit."""
        layout = self.build_problem().layout
        return [layout.state_names[index] for index in layout.continuous_indices]

    def build_operating_states(self, policy: Policy | None) -> tuple[State, ...]:
        """Return the bench's states; or those of a saved `policy`, with the references and limits of the bench."""
        states = self.build_problem().states
        return tuple(
            replace(
                learned,
                setpoint=state.setpoint if "setpoint" in table.model_fields_set else learned.setpoint,
                trajectory=state.trajectory,
                acceleration=state.acceleration or learned.acceleration,
                slew=state.slew or learned.slew,
                limit=state.limit or learned.limit,
            )
            for learned, state, table in zip(
                policy.states if policy else states, states, self.states.values()
            )
        )

    def build_problem(self) -> LearningProblem:
        """Return what the learner may know. Except on hardware, a latency is an injected fault and is omitted."""
        is_latency_known = self.plant is None or self.capabilities.is_hardware

        def get_common_fields(name: str, table: ChannelTable) -> dict[str, Any]:
            return {"name": name, "unit": table.unit, "latency": table.latency if is_latency_known else 0.0}

        def build_state(name: str, table: StateTable) -> State:
            low, high = table.setpoint_bounds
            return State(
                **get_common_fields(name, table),
                limit=table.limit,
                rate_of=table.rate_of,
                derived=table.derived,
                integral=table.integral,
                setpoint=table.initial_setpoint,
                setpoint_range=(low, high) if low < high else None,
                slew=table.slew,
                acceleration=table.acceleration,
                trajectory=table.build_trajectory(self.phases.operate),
                wrap=table.wrap,
            )

        Q, R = self.game.get_weights(len(self.states), len(self.controls))
        return LearningProblem(
            rate=self.rate,
            states=tuple(build_state(name, table) for name, table in self.states.items()),
            controls=tuple(
                Control(**get_common_fields(name, table), limit=table.limit, safe=table.safe)
                for name, table in self.controls.items()
            ),
            disturbances=tuple(
                Channel(**get_common_fields(name, table))
                for name, table in self.disturbances.items()
                if table.sensed
            ),
            Q=Q,
            R=R,
            gamma=self.game.gamma,
            design=self.design.build_goals(),
            initial_gain=self.fallback_gain,
            method=self.learning.method,
            degree=self.learning.degree,
            basis=self.learning.basis,
            window=self.learning.window,
            gate=self.learning.gate,
        )

    def _build_pid_gain(self, get_entries: Callable[[PidTable], dict[str | None, float]]) -> Rows:
        """Return a row for each control from its `pid`; `get_entries` gives the nonzero entries by state."""
        rows = (get_entries(control.pid) if control.pid else {} for control in self.controls.values())
        return tuple(tuple(row.get(name, 0.0) for name in self.states) for row in rows)

    def _find_rate(self, state: str) -> str | None:
        return next((name for name, table in self.states.items() if table.rate_of == state), None)

    @field_validator("plant", mode="before")
    @classmethod
    def _parse_plant(cls, entries: Any, info: ValidationInfo) -> Any:
        if not isinstance(entries, dict):
            return entries
        kind = lowercase_keywords(entries).get("kind")
        if kind is None:
            raise ConfigError("kind", "this required key is missing")
        context = (info.context or {}) | {"seed": info.data.get("seed", 0)}
        return context["get_plant_table_type"](str(kind)).model_validate(entries, context=context)

    @field_validator(*ROLES, mode="before")
    @classmethod
    def _apply_default_channels(cls, tables: Any, info: ValidationInfo) -> Any:
        """A bench lists either a subset of the plant's default channels, or all channels under its own names."""
        plant = info.data.get("plant")
        if not (plant and isinstance(tables, dict)):
            return tables
        names = plant.get_default_channels()[ROLES.index(str(info.field_name))]
        if not set(tables) <= set(names):
            return tables
        if list(tables) != [name for name in names if name in tables]:
            raise ValueError(f"gains and weights follow the plant's order; list them as {', '.join(names)}")
        return {
            name: plant.get_channel_defaults(name) | table if isinstance(table, dict) else table
            for name, table in ((name, tables.get(name, {})) for name in names)
        }

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self._resolve_pid_states()
        self._check_channel_names()
        self._check_rate_sources()
        self._check_frequencies()
        if self.plant:
            self.plant.check_bench(self)
        if self.capabilities.is_hardware:
            self._check_protections()
        self._check_channel_references()
        self._check_controller()
        self.expect.check_references(list(self.states), list(self.controls), self.phases.operate)
        self._check_setpoints()
        return self

    def _resolve_pid_states(self) -> None:
        """Check each `pid`, and append a derived rate where `kd` needs one that the bench does not list."""
        for name, control in self.controls.items():
            if not (pid := control.pid):
                continue
            key = f"controls.{name}.pid"
            if self.learning.initial_gain is not None:
                raise ConfigError(key, "conflicts with learning.initial_gain; remove one")
            if pid.state not in self.states:
                raise ConfigError(f"{key}.state", f"no such state; {suggest_choice(pid.state, self.states)}")
            if pid.kd and not self._find_rate(pid.state):
                rate_name = f"{pid.state}_rate"
                if rate_name in self.states or (self.plant and not self.plant.permits_added_states):
                    raise ConfigError(f"{key}.kd", f'requires a state with rate_of = "{pid.state}"')
                self.states[rate_name] = StateTable(rate_of=pid.state, derived=True)

    def _check_channel_names(self) -> None:
        used_names = {"time"}
        for role in ROLES:
            if role != "disturbances" and not getattr(self, role):
                raise ConfigError(role, f"at least one is required; add a [{role}.NAME] table for each")
            for name in getattr(self, role):
                if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,39}", name):
                    message = "a name is up to 40 letters, digits and _; put any other spelling in `column`"
                    raise ConfigError(f"{role}.{name!r}", message)
                if name.lower() in used_names:
                    raise ConfigError(f"{role}.{name}", "this name is already in use; choose another")
                used_names.add(name.lower())
        if len(self.channels) > MAX_CHANNELS and not self.capabilities.is_decentralized:
            message = f"there are {len(self.channels)} channels; the maximum is {MAX_CHANNELS}"
            raise ConfigError("states", message)

    def _check_rate_sources(self) -> None:
        measured = dict.fromkeys(name for name, state in self.states.items() if not state.derived)
        for name, state in self.states.items():
            if state.rate_of and (state.rate_of == name or state.rate_of not in measured):
                hint = suggest_choice(state.rate_of, (other for other in measured if other != name))
                raise ConfigError(f"states.{name}.rate_of", f"must name another measured state; {hint}")

    def _check_frequencies(self) -> None:
        message = f"must not exceed half the rate, {self.rate / 2:g} Hz"
        if (self.design.bandwidth or 0.0) > self.rate / 2:
            raise ConfigError("design.bandwidth", message)
        for role in ROLES[1:]:
            for name, table in getattr(self, role).items():
                if table.probe and table.probe.band[1] > self.rate / 2:
                    raise ConfigError(f"{role}.{name}.probe.band", message)

    def _check_protections(self) -> None:
        for key, is_disabled in (
            ("supervisor", not self.supervisor),
            ("learning.gate", not self.learning.gate),
            ("learning.run_refused", self.learning.run_refused),
        ):
            if is_disabled:
                message = "only a simulated plant may run without this protection; remove the key"
                raise ConfigError(key, message)

    def _check_channel_references(self) -> None:
        references = [(f"faults.{index}.channel", fault.channel) for index, fault in enumerate(self.faults)]
        references += [("network.remote", name) for name in (self.network.remote if self.network else ())]
        for key, name in references:
            if name not in self.channels:
                hint = suggest_choice(name, self.channels)
                raise ConfigError(key, f"no node has the channel {name!r}; {hint}")
        for name, scale in self.log.scale.items():
            if name not in self.channels:
                raise ConfigError(
                    f"log.scale.{name}", f"no such channel; {suggest_choice(name, self.channels)}"
                )
            if not scale:
                raise ConfigError(f"log.scale.{name}", "must not be zero")

    def _check_controller(self) -> None:
        if self.controller and not self.capabilities.responds_to_control:
            raise ConfigError("controller", "this plant does not respond to controls; use a simulated plant")
        if self.controller and (self.controller.rate or 0.0) > MAX_RATE_HZ:
            raise ConfigError("controller.rate", f"the maximum is {MAX_RATE_HZ} Hz")

    def _check_setpoints(self) -> None:
        """With as many regulated states as controls, the setpoints of the other states have no effect."""
        states = self.build_problem().states
        has_spare_control = sum(state.is_regulated for state in states) < len(self.controls)
        for state, table in zip(states, self.states.values()):
            if state.limit and (state.is_regulated or state.rate_of or has_spare_control):
                low, high = compute_soft_limits(*state.limit)
                if not low < table.setpoint_bounds[0] <= table.setpoint_bounds[1] < high:
                    message = f"too near the limit; it must be between {low:g} and {high:g}"
                    raise ConfigError(f"states.{state.name}.setpoint", message)
