"""The tables of a bench file other than [plant] and the channels."""

import shlex
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)

from hil_controller.config.channels import ClockTable, Latency, Offset, Ppm, QuantizerTable
from hil_controller.config.fields import (
    ConfigError,
    ConfigTable,
    Duration,
    ExistingFile,
    FunctionReference,
    NonNegative,
    NumericArray,
    Period,
    Positive,
    ResolvedPath,
    UnboundedDuration,
    parse_matrix,
    resolve_function_reference,
    suggest_choice,
)
from hil_controller.control.problem import DesignGoals
from hil_controller.simulation.channel_model import Fault
from hil_drivers.control_law import Rows

DEFAULT_DESIGN = DesignGoals()
DECENTRALIZED_METHODS = "online", "online-paper"  # each agent learns its own law
METHODS = "reconciled", "paper", *DECENTRALIZED_METHODS
CONTROLLER_SOURCE_KEYS = "policy", "factory", "command", "socket", "port"
MAX_SOCKET_PATH_BYTES = 98  # Linux allows 107, including the suffix ".commands"
MIN_RECORDING_BYTES = 100_000  # a smaller number is probably meant in other units
EIGENVALUE_TOLERANCE = 1e-12  # relative to the largest entry of Q: the rounding error of a zero eigenvalue


def _parse_method(name: str, info: ValidationInfo) -> str:
    if ":" in name:
        return resolve_function_reference(name, info)
    if name.lower() not in METHODS:
        raise ValueError(f"unknown method {name!r}; {suggest_choice(name, [*METHODS, 'file.py:function'])}")
    return name.lower()


def _parse_weight(key: str, value: float | list[float] | None, size: int, role: str) -> Rows | None:
    """Expand a scalar or a diagonal to a symmetric `size` x `size` matrix."""
    if value is None:
        return None
    is_diagonal = np.ndim(value) == 0 or np.shape(value) == (size,)
    matrix = (np.eye(size) * value).tolist() if is_diagonal else value
    rows = parse_matrix(key, matrix, size, size, f"or one number, or a list with one for each {role}")
    if not np.allclose(rows, np.transpose(rows), rtol=1e-9, atol=0):
        raise ConfigError(key, "the matrix must be symmetric")
    return rows


MethodName = Annotated[str, AfterValidator(_parse_method)]
Count = Annotated[int, Field(ge=0)]
CommandLine = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
]


class GameTable(ConfigTable):
    """[game]: the cost is the integral of e'Qe + u'Ru - gamma^2 d'd. Omitted values are chosen automatically."""

    Q: NumericArray | None = None
    R: NumericArray | None = None
    gamma: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None

    def get_weights(self, state_count: int, control_count: int) -> tuple[Rows | None, Rows | None]:
        """Return Q and R as full matrices, or None for one that is omitted."""
        Q = _parse_weight("game.Q", self.Q, state_count, "state")
        R = _parse_weight("game.R", self.R, control_count, "control")
        if Q and not (np.any(Q) and np.linalg.eigvalsh(Q)[0] >= -EIGENVALUE_TOLERANCE * np.max(Q)):
            raise ConfigError("game.Q", "the matrix must be positive semidefinite and nonzero")
        if R and np.linalg.eigvalsh(R)[0] <= 0:
            raise ConfigError("game.R", "the matrix must be positive definite; give every control a weight")
        return Q, R


class DesignTable(ConfigTable):
    """[design]: the bounds within which load rejection is optimized, where [game] gives no weights."""

    max_sensitivity: Annotated[float, Field(gt=1)] = DEFAULT_DESIGN.max_sensitivity
    max_control_noise: Annotated[float, Field(gt=0, le=1)] = DEFAULT_DESIGN.max_control_noise
    max_overshoot: Annotated[float, Field(ge=0, le=1)] = DEFAULT_DESIGN.max_overshoot
    bandwidth: Positive | None = DEFAULT_DESIGN.bandwidth
    structure: Literal["auto", "pid"] = DEFAULT_DESIGN.structure

    def build_goals(self) -> DesignGoals:
        return DesignGoals(**dict(self))


class LearningTable(ConfigTable):
    """[learning]: the learning method, its verification, and policy updates during the operate phase."""

    method: MethodName = "reconciled"
    sync: bool = True
    degree: Annotated[int, Field(ge=2, le=10)] = 4
    basis: FunctionReference | None = None
    window: Period | None = None
    initial_gain: NumericArray | None = None
    gate: bool = True
    run_refused: bool = False
    compare: MethodName | None = None
    update_every: Period | None = None
    update_probe: NonNegative = 0.5


class PhasesTable(ConfigTable):
    """[phases]: durations, in seconds."""

    explore: Period | None = None  # None: 20 s, or the duration that automatic excitation selects
    budget: Annotated[float, Field(ge=1, le=20)] = 3.0  # the maximum exploration, in multiples of `explore`
    operate: UnboundedDuration = 10.0
    trial: bool = True  # check the rig and measure the closed loop before operate


class LogTable(ConfigTable):
    """[log]: the format of CSV logs."""

    time: str = "time"
    time_unit: Literal["s", "ms", "us", "ns", "min", "h"] = "s"
    sample_period: Period | None = None  # for a log with no time column
    columns: tuple[str, ...] | None = None  # for a log with no header
    scale: dict[str, float] = {}  # by channel: units per logged count
    channel: str | None = None
    value: str | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None


class SettlingTable(ConfigTable):
    band: Positive  # half-width around the setpoint, in the state's unit
    within: Period  # from the start of operate, and from each setpoint change


class ExpectTable(ConfigTable):
    """[expect]: upper bounds that a run must meet to pass. Tables are indexed by channel name."""

    peak_error: dict[str, NonNegative] = {}
    rms_error: dict[str, NonNegative] = {}
    settling: dict[str, SettlingTable] = {}
    overshoot: dict[str, NonNegative] = {}  # fraction of each setpoint step
    saturation: dict[str, Duration] = {}  # by control: the time at a limit
    after: Duration = 0.0  # peak and RMS errors exclude this much of the start of operate
    cost: NonNegative | None = None
    missed_ticks: Count | None = None
    lost_samples: Count | None = None
    clock_error: Duration | None = None

    def check_references(self, state_names: list[str], control_names: list[str], operate_s: float) -> None:
        """Raise ConfigError for an unknown channel, or if `after` is outside the operate phase."""
        for key in "peak_error", "rms_error", "settling", "overshoot", "saturation":
            role, names = ("control", control_names) if key == "saturation" else ("state", state_names)
            for name in getattr(self, key):
                if name not in names:
                    raise ConfigError(
                        f"expect.{key}.{name}", f"no such {role}; {suggest_choice(name, names)}"
                    )
        if self.after and self.after >= operate_s:
            raise ConfigError("expect.after", f"must be less than phases.operate, {operate_s:g} s")


class RecordingTable(ConfigTable):
    """[recording]: by default, nothing that a run records is deleted."""

    # Of the sample files, in bytes. The oldest samples of the operate phase are deleted to stay within it.
    max_size: Annotated[ByteSize, Field(ge=MIN_RECORDING_BYTES), PlainSerializer(int)] | None = None


class PlotTable(ConfigTable):
    """[plot]: live plots in PlotJuggler."""

    port: Annotated[int, Field(ge=1, le=65535)] = 9872  # on 127.0.0.1; PlotJuggler's default


class FaultTable(ConfigTable):
    """[[faults]]: one injected fault."""

    channel: str
    at: Duration = 0.0  # from the start of the run
    duration: Period | None = None
    step: Offset = 0.0
    drift_ppm: Ppm = 0.0
    jitter: Latency = 0.0
    death: bool = False
    latency: Latency = 0.0
    loss: Annotated[float, Field(ge=0, le=1)] = 0.0
    stuck: bool = False
    quantizer: QuantizerTable | None = None

    def build_model(self) -> Fault:
        fields: dict[str, Any] = self.model_dump(exclude={"at", "quantizer"})
        return Fault(**fields, quantizer=self.quantizer.build_model() if self.quantizer else None)


class ControllerTable(ConfigTable):
    """[controller]: the controller under test."""

    policy: ExistingFile | None = None
    factory: FunctionReference | None = None
    command: CommandLine | None = None
    socket: ResolvedPath | None = None
    port: Annotated[str, Field(min_length=1)] | None = None  # firmware on this serial port
    baud: Annotated[int, Field(ge=300, le=100_000_000)] = 115_200
    boot_time: Annotated[Duration, Field(le=20)] = 2.0  # after the port is opened, which resets an Arduino
    folder: ResolvedPath = Field(".", validate_default=True)  # the working directory of the controller
    rate: Positive | None = None  # None: the bench's rate
    clock: ClockTable = Field(default_factory=ClockTable)
    wrap_after: Duration | None = None
    timeout: Period | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        source_keys = [key for key in CONTROLLER_SOURCE_KEYS if getattr(self, key)]
        if len(source_keys) != 1:
            key = source_keys[-1] if source_keys else "factory"
            raise ConfigError(key, f"give exactly one of {', '.join(CONTROLLER_SOURCE_KEYS)}")
        if self.socket and len(self.socket.encode()) > MAX_SOCKET_PATH_BYTES:
            message = f"{self.socket} is too long for a socket; the maximum is {MAX_SOCKET_PATH_BYTES} bytes"
            raise ConfigError("socket", message)
        if self.socket and (self.clock != ClockTable() or self.wrap_after is not None):
            raise ConfigError("socket", "a ZeroMQ client has its own clock; remove clock and wrap_after")
        self.model_fields_set.add("folder")  # a bench derived from this one must keep the resolved path
        return self


class NetworkTable(ConfigTable):
    """[network]: remote nodes and UTC synchronization."""

    remote: tuple[str, ...] = ()  # channels whose nodes are started by `hil node`
    listen: Annotated[str, Field(pattern=r"^tcp://.+:\d+$")] = "tcp://127.0.0.1:5600"
    keys: ResolvedPath = Field("keys", validate_default=True)
    ntp: str | None = None  # the server from which the run's start in UTC is estimated

    @model_validator(mode="after")
    def _mark_keys_set(self) -> Self:
        self.model_fields_set.add("keys")  # a bench derived from this one must keep the resolved path
        return self
