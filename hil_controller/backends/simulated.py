"""The simulated plant kinds: manipulator, arm, motor, pendulum, linear and python."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from difflib import get_close_matches
from importlib import import_module
from typing import Any, ClassVar, Literal, Self

import numpy as np
from msgspec.structs import replace
from pydantic import TypeAdapter, ValidationError, field_validator

from hil_controller.backends.registry import Backend
from hil_controller.config.bench import Bench
from hil_controller.config.channels import ChannelTable
from hil_controller.config.fields import (
    ConfigError,
    Duration,
    ExistingFile,
    FunctionReference,
    NonNegative,
    NumericArray,
    Positive,
    parse_matrix,
)
from hil_controller.config.plant import ChannelNames, PlantTable
from hil_controller.control.policy import Policy
from hil_controller.control.signal_layout import build_limits
from hil_drivers.capabilities import SIMULATION_CAPABILITIES
from hil_drivers.control_law import Limits
from hil_drivers.errors import InputError
from hil_drivers.plants.models import (
    AnyPlantModel,
    ArmModel,
    ExternalModel,
    LinearPlantModel,
    ManipulatorModel,
    MotorModel,
    PendulumModel,
    UserDefinedModel,
)
from hil_drivers.plants.ode import Dynamics
lazy from hil_controller.nodes.base import NodeConfig
lazy from hil_controller.nodes.plant import PlantNodeConfig, SimulatedPlantNodeConfig
lazy from hil_controller.simulation.rig import SimulationConfig

LATE_SCHEDULE_MESSAGE = "the schedule of a plant output must start at time 0; add [0, value]"
MAX_LISTED_PORTS = 40  # in an error message


class SimulatedTable(PlantTable):
    """A plant that the host simulates, so that it can also run in lockstep and on `hil board`."""

    capabilities = SIMULATION_CAPABILITIES
    changes: tuple[dict[str, Any], ...] = ()  # each has `at`, in seconds into operate, and keys of this table

    @property
    def permits_added_states(self) -> bool:
        return False

    def build_model(self, bench: Bench) -> AnyPlantModel:
        """Return the model for `bench`. Raises ConfigError, with a key of this table, if they do not match."""
        return self.build_plant(*_count_channels(bench))

    def build_plant(self, n: int, m: int, p: int) -> AnyPlantModel:
        """Return the model with n states, m controls and p disturbances, if it needs no more of the bench."""
        raise NotImplementedError

    def get_initial_state(self, bench: Bench) -> tuple[float, ...]:
        """Return the state vector at time 0."""
        return tuple(state.initial for state in bench.states.values())

    def get_change_times(self) -> tuple[float, ...]:
        return tuple(time_s for time_s, _ in self.iter_changes())

    def iter_changes(self) -> Iterator[tuple[float, Self]]:
        """Yield the time of each change, and this table with all changes up to it applied."""
        table, previous_time_s = self, 0.0
        for index, change in enumerate(self.changes):
            try:
                time_s = TypeAdapter(Duration).validate_python(change.get("at"))
                entries = {key: value for key, value in change.items() if key != "at"}
                table = table.apply_change(entries)
            except ValidationError as error:
                message = f"{error.errors()[0]['msg']}; write `at` and keys of [plant]"
                raise ConfigError(f"changes.{index}", message) from error
            if time_s < previous_time_s:
                raise ConfigError(f"changes.{index}.at", "precedes the previous change; list them in order")
            previous_time_s = time_s
            yield time_s, table

    def apply_change(self, entries: dict[str, Any]) -> Self:
        """Return this table with the keys of one of its `changes`."""
        return self.model_validate(self.model_dump() | entries)

    def check_bench(self, bench: Bench) -> None:
        if not self.capabilities.is_decentralized:  # a large network has no model as a single plant
            _check_plant_schedule(bench)
        check_initial_states(bench)


class _BuiltInTable(SimulatedTable):
    """A model with fixed channels, whose parameters are the table's keys."""

    MODEL_TYPE: ClassVar[type[ManipulatorModel | ArmModel | MotorModel | PendulumModel]]
    STATES: ClassVar[dict[str, str | None]]  # the `rate_of` of each state
    CONTROLS: ClassVar[list[str]]

    def get_default_channels(self) -> ChannelNames:
        return list(self.STATES), self.CONTROLS, []

    def get_channel_defaults(self, name: str) -> dict[str, Any]:
        return {"rate_of": self.STATES[name]} if self.STATES.get(name) else {}

    def build_plant(self, n: int, m: int, p: int) -> AnyPlantModel:
        state_count, input_count = len(self.STATES), len(self.CONTROLS)
        if (n, m, p) != (state_count, input_count, input_count):
            expected = f"{state_count} states, {input_count} controls and {input_count} disturbances or none"
            raise ConfigError("kind", f"this plant does not match the channels; list {expected}")
        return self.MODEL_TYPE(**self.model_dump(exclude=set(SimulatedTable.model_fields), exclude_none=True))


class ManipulatorTable(_BuiltInTable):
    MODEL_TYPE = ManipulatorModel
    STATES = {"q1": None, "q2": None, "dq1": "q1", "dq2": "q2"}
    CONTROLS = ["u1", "u2"]
    kind: Literal["manipulator"]


class ArmTable(_BuiltInTable):
    MODEL_TYPE = ArmModel
    STATES, CONTROLS = ManipulatorTable.STATES, ManipulatorTable.CONTROLS
    kind: Literal["arm"]


class MotorTable(_BuiltInTable):
    MODEL_TYPE = MotorModel
    STATES = {"angle": None, "speed": "angle"}
    CONTROLS = ["volts"]
    kind: Literal["motor"]
    torque_per_volt: float | None = None
    damping: NonNegative | None = None
    friction: NonNegative | None = None
    inertia: Positive | None = None
    mass: NonNegative | None = None
    length: NonNegative | None = None


class PendulumTable(_BuiltInTable):
    MODEL_TYPE = PendulumModel
    STATES = {"angle": None, "speed": "angle"}
    CONTROLS = ["torque"]
    kind: Literal["pendulum"]
    mass: Positive | None = None
    length: Positive | None = None
    damping: NonNegative | None = None


class _GeneralTable(SimulatedTable):
    """A plant whose state vector may differ from the states that the bench lists."""

    initial: tuple[float, ...] | None = None  # the entire state vector

    @property
    def has_separate_state(self) -> bool:
        """Whether the listed states are outputs, so that their `initial` keys do not apply."""
        return self.initial is not None

    def get_initial_state(self, bench: Bench) -> tuple[float, ...]:
        return super().get_initial_state(bench) if self.initial is None else self.initial

    def check_bench(self, bench: Bench) -> None:
        if not self.has_separate_state:
            super().check_bench(bench)
            return
        for name, state in bench.states.items():
            if state.initial:
                raise ConfigError(f"states.{name}.initial", "does not apply to this plant; use plant.initial")
            if state.schedule and state.schedule[0][0] > 0:
                raise ConfigError(f"states.{name}.setpoint", LATE_SCHEDULE_MESSAGE)
        _check_plant_schedule(bench)


class LinearTable(_GeneralTable):
    """x' = A x + B u + D d, y = C x."""

    kind: Literal["linear"]
    A: NumericArray
    B: NumericArray
    D: NumericArray | None = None  # None: D = B
    C: NumericArray | None = None  # None: x is the listed states

    @property
    def order(self) -> int:
        return len(np.atleast_1d(self.A))

    @property
    def has_separate_state(self) -> bool:
        return self.C is not None or self.initial is not None

    @property
    def permits_added_states(self) -> bool:
        return self.C is not None

    def get_initial_state(self, bench: Bench) -> tuple[float, ...]:
        if self.C is not None and self.initial is None:
            return (0.0,) * self.order
        return super().get_initial_state(bench)

    def get_default_channels(self) -> ChannelNames:
        def count_vectors(M: float | list[Any] | None, axis: int) -> int:
            if M is None:
                return 0
            return int(np.shape(M)[axis] if np.ndim(M) == 2 else max(1, np.size(M) // self.order))

        def format_names(prefix: str, count: int) -> list[str]:
            return [f"{prefix}{number}" for number in range(1, count + 1)]

        states = format_names("y", count_vectors(self.C, 0)) or format_names("x", self.order)
        return (
            states,
            format_names("u", count_vectors(self.B, 1)),
            format_names("a", count_vectors(self.D, 1)),
        )

    def build_model(self, bench: Bench) -> AnyPlantModel:
        if self.C is None:
            model = self.build_plant(*_count_channels(bench))
        else:
            derived_from = bench.build_problem().layout.derived_from
            hint = "a row for each measured state and a column for each row of A"
            C = parse_matrix("C", self.C, derived_from.count(-1), self.order, hint)
            model = self.build_plant(self.order, *_count_channels(bench)[1:])
            model = replace(model, C=C, derived_from=derived_from)
        if len(initial := self.get_initial_state(bench)) != len(model.A):
            raise ConfigError("initial", f"has {len(initial)} values; write {len(model.A)}, one per row of A")
        return model

    def build_plant(self, n: int, m: int, p: int) -> LinearPlantModel:
        A = parse_matrix("A", self.A, n, n, "a row and a column for each state")
        B = parse_matrix("B", self.B, n, m, "a row for each state and a column for each control")
        hint = "a row for each state and a column for each disturbance"
        if self.D is None and p != m:
            raise ConfigError("D", f"this key is missing; write {n} x {p}, {hint}")
        return LinearPlantModel(A, B, B if self.D is None else parse_matrix("D", self.D, n, p, hint))


class PythonTable(_GeneralTable):
    """A user-defined function or python-control system."""

    kind: Literal["python"]
    dynamics: FunctionReference
    outputs: FunctionReference | None = None  # measure(x, u, a), with a value for each measured state

    @property
    def permits_added_states(self) -> bool:
        return self.has_separate_state

    def build_model(self, bench: Bench) -> AnyPlantModel:
        if self.outputs and not self.initial:
            raise ConfigError("initial", "this key is required with `outputs`; write the entire state vector")
        derived_from = bench.build_problem().layout.derived_from
        return UserDefinedModel(self.dynamics, self.outputs, derived_from, _build_wrap_limits(bench))


class ModelFileTable(SimulatedTable):
    """A model that another simulator runs. A channel's `column`, or else its name, selects its variable."""

    PLANT_TYPE: ClassVar[str]  # as in ExternalModel
    file: ExistingFile
    parameters: dict[str, bool | int | float | str | list[float]] = {}

    @field_validator("parameters", mode="before")
    @classmethod
    def _flatten_parameters(cls, entries: Any) -> Any:
        """TOML and `--set` parse a dotted name as nested tables. Of two entries with one name, the last applies."""
        if not isinstance(entries, dict):
            return entries
        flattened: dict[str, Any] = {}
        for key, value in entries.items():
            if isinstance(value, dict):
                flattened |= {f"{key}.{name}": leaf for name, leaf in cls._flatten_parameters(value).items()}
            else:
                flattened[key] = value
        return flattened

    @property
    def permits_added_states(self) -> bool:
        return True

    def apply_change(self, entries: dict[str, Any]) -> Self:
        if "file" in entries:
            raise ConfigError("changes", "must keep `file`; change `parameters`")
        table = super().apply_change(entries)
        return table.model_copy(update={"parameters": self.parameters | table.parameters})

    def build_model(self, bench: Bench) -> AnyPlantModel:
        def get_ports(tables: Mapping[str, ChannelTable]) -> dict[str, str]:
            return {name: table.column or name for name, table in tables.items()}

        measured_states = {name: state for name, state in bench.states.items() if not state.derived}
        return ExternalModel(
            plant_type=self.PLANT_TYPE,
            file=self.file,
            parameters=self.parameters,
            state_ports=get_ports(measured_states),
            control_ports=get_ports(bench.controls),
            disturbance_ports=get_ports(bench.disturbances),
            initial_values={name: state.initial for name, state in measured_states.items() if state.initial},
            derived_from=bench.build_problem().layout.derived_from,
            wrap_limits=_build_wrap_limits(bench),
        )

    def check_bench(self, bench: Bench) -> None:
        for name, state in bench.states.items():
            if state.derived and state.initial:
                raise ConfigError(f"states.{name}.initial", "does not apply to a derived state; remove it")
            if state.schedule and state.schedule[0][0] > 0 and "initial" not in state.model_fields_set:
                raise ConfigError(f"states.{name}.setpoint", LATE_SCHEDULE_MESSAGE)
        _check_plant_schedule(bench)


class SimulatedBackend(Backend):
    """Runs the plant and the control step in the plant node."""

    config_types: ClassVar[dict[str, type[PlantTable]]] = {
        "manipulator": ManipulatorTable,
        "arm": ArmTable,
        "motor": MotorTable,
        "pendulum": PendulumTable,
        "linear": LinearTable,
        "python": PythonTable,
    }

    def create_rig_config(self, config: PlantNodeConfig, policy: Policy | None) -> NodeConfig:
        simulation = build_simulation_config(self.bench, virtual=self.virtual)
        _check_plants(self.bench, simulation)
        return SimulatedPlantNodeConfig(loop=config, simulation=simulation)

    @classmethod
    def create_true_dynamics(cls, bench: Bench) -> Dynamics | None:
        if bench.capabilities.is_decentralized:
            return None
        model = build_plant_schedule(bench)[-1][1]
        return None if model.has_output_map() else model.create_dynamics()


def require_extra(extra: str, module_name: str, distribution: str) -> None:
    """Raise InputError, with the install command, unless the library of the plant kind `extra` imports."""
    try:
        import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"plant.kind: {extra} needs an optional library ({error}); run `pip install {distribution}`, "
            f"or `pip install '.[{extra}]'` in a clone of this project"
        ) from error


def get_port[T](key: str, name: str, ports: Mapping[str, T], description: str) -> T:
    """Return `ports[name]`. The error names `key`, and lists the ports, the most similar ones if there are many."""
    if name in ports:
        return ports[name]
    names = list(ports)
    if len(names) > MAX_LISTED_PORTS:
        names = [
            *get_close_matches(name, names, MAX_LISTED_PORTS, 0.0),
            f"{len(names) - MAX_LISTED_PORTS} more",
        ]
    raise InputError(f"{key}: the model has no {description} {name!r}; it has {', '.join(names) or 'none'}")


def resolve_channel_ports[T](
    model: ExternalModel, outputs: Mapping[str, T], output_kind: str, inputs: Mapping[str, T], input_kind: str
) -> tuple[list[T], list[T]]:
    """Return the ports of the measured states, and those of the controls and disturbances."""

    def get_ports(role: str, names: dict[str, str], ports: Mapping[str, T], kind: str) -> list[T]:
        return [
            get_port(f"{role}.{name}.column", port_name, ports, kind) for name, port_name in names.items()
        ]

    controls = get_ports("controls", model.control_ports, inputs, input_kind)
    disturbances = get_ports("disturbances", model.disturbance_ports, inputs, input_kind)
    return get_ports("states", model.state_ports, outputs, output_kind), controls + disturbances


def check_initial_states(bench: Bench) -> None:
    """Raise ConfigError if the safety monitor would stop the simulation at its first tick."""
    for name, state in bench.states.items():
        if bench.supervisor and state.limit and not state.limit[0] < state.initial < state.limit[1]:
            message = f"{state.initial:g} is outside the limit, or on it; widen the limit"
            raise ConfigError(f"states.{name}.initial", message)


def build_plant_schedule(bench: Bench) -> list[tuple[float, AnyPlantModel]]:
    """Return the model at time 0 and after each of `plant.changes`, with the time in seconds into operate."""
    assert isinstance(bench.plant, SimulatedTable)
    return [
        (0.0, bench.plant.build_model(bench)),
        *((time_s, table.build_model(bench)) for time_s, table in bench.plant.iter_changes()),
    ]


def build_simulation_config(bench: Bench, *, virtual: bool) -> SimulationConfig:
    """Return the plant models and channel models of a bench with a simulated plant."""
    assert isinstance(bench.plant, SimulatedTable)
    plant, *changes = (model for _, model in build_plant_schedule(bench))
    return SimulationConfig(
        plant=plant,
        changes=tuple(changes),
        initial=bench.plant.get_initial_state(bench),
        rate=bench.rate,
        seed=bench.seed,
        virtual=virtual,
        states=tuple(table.build_channel_model(name) for name, table in bench.states.items()),
        controls=tuple(table.build_channel_model(name) for name, table in bench.controls.items()),
        disturbances=tuple(
            table.build_channel_model(name) if table.sensed else None
            for name, table in bench.disturbances.items()
        ),
    )


def _build_wrap_limits(bench: Bench) -> Limits | None:
    if not any(state.wrap for state in bench.states.values()):
        return None
    problem = bench.build_problem()
    return build_limits(bench.rate, problem.states, problem.controls)


def _count_channels(bench: Bench) -> tuple[int, int, int]:
    """With no disturbance listed, a plant has one for each control."""
    return len(bench.states), len(bench.controls), len(bench.disturbances) or len(bench.controls)


def _check_plant_schedule(bench: Bench) -> None:
    assert isinstance(bench.plant, SimulatedTable)
    try:
        build_plant_schedule(bench)
        order = len(bench.plant.get_initial_state(bench))
        for index, (_, table) in enumerate(bench.plant.iter_changes()):
            if len(table.get_initial_state(bench)) != order:
                raise ConfigError(f"changes.{index}", f"must keep the number of states, {order}")
    except ConfigError as error:
        raise ConfigError(f"plant.{error.key}", str(error)) from error


def _check_plants(bench: Bench, simulation: SimulationConfig) -> None:
    """Create each plant, and check its initial outputs. This runs user code, so loading a bench does not do it."""
    _, m, p = _count_channels(bench)
    for model in *simulation.changes, simulation.plant:
        with closing(model.create_plant(1 / bench.rate, simulation.initial, [0.0] * m, [0.0] * p)) as plant:
            outputs = plant.get_outputs()
    for (name, state), value in zip(bench.states.items(), outputs):
        if bench.supervisor and state.limit and not state.limit[0] < value < state.limit[1]:
            key = "parameters" if isinstance(bench.plant, ModelFileTable) else "initial"
            raise InputError(
                f"{bench.name}: plant.{key}: {name} starts at {value:g}, which is not within states.{name}.limit"
            )
