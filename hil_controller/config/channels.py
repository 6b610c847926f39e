"""The [states], [controls] and [disturbances] tables."""

from functools import cached_property
from math import inf
from typing import Annotated, Any, Literal, Self

import numpy as np
from msgspec.structs import replace
from pydantic import Field, field_validator, model_validator

from hil_controller.config.fields import (
    CASE_INSENSITIVE,
    KIND_DISCRIMINATOR,
    ConfigError,
    ConfigTable,
    Duration,
    FrequencyBand,
    NonNegative,
    Period,
    Positive,
    Range,
    Seconds,
    UnboundedDuration,
    lowercase_keywords,
    suggest_choice,
)
from hil_controller.config.setpoints import TrajectoryTable
from hil_controller.signals.trajectory import TableTrajectory, Trajectory, WaypointTrajectory
from hil_controller.signals.waveforms import Multisine, Signal, Sine, Step
from hil_controller.simulation.channel_model import (
    ChannelModel,
    LogarithmicQuantizer,
    Quantizer,
    UniformQuantizer,
)
from hil_controller.timing.clock import ClockModel

MAX_LATENCY_S = 600.0  # bounds the memory of a delay line
MAX_OFFSET_S = 4e9  # a larger offset could overflow an int64 timestamp in nanoseconds
MAX_DRIFT_PPM = 100_000  # 10%, the tolerance of an uncalibrated RC oscillator

Offset = Annotated[Seconds, Field(ge=-MAX_OFFSET_S, le=MAX_OFFSET_S)]
Ppm = Annotated[float, Field(ge=-MAX_DRIFT_PPM, le=MAX_DRIFT_PPM)]
Latency = Annotated[Duration, Field(le=MAX_LATENCY_S)]


class ClockTable(ConfigTable):
    """The injected errors of one clock."""

    offset: Offset = 0.0
    drift_ppm: Ppm = 0.0
    wander: Annotated[Ppm, Field(ge=0)] = 0.0
    thermal_ppm: Ppm = 0.0
    thermal_period: Period = 600.0
    jitter: Latency = 0.0
    steps: tuple[tuple[Duration, Offset], ...] = ()

    def build_model(self) -> ClockModel:
        return ClockModel(**dict(self))


class LogQuantizerTable(ConfigTable):
    kind: Literal["log"]
    rho: Annotated[float, Field(gt=0, le=1)]
    alpha: Positive = 1.0

    def build_model(self) -> Quantizer:
        return LogarithmicQuantizer(self.rho, self.alpha)


class UniformQuantizerTable(ConfigTable):
    kind: Literal["uniform"]
    step: Positive

    def build_model(self) -> Quantizer:
        return UniformQuantizer(self.step)


class ExcitationTable(ConfigTable):
    """A multisine with this RMS value, in the channel's unit, over this frequency band."""

    rms: NonNegative
    band: FrequencyBand = (0.05, 5.0)

    def build_model(self) -> Multisine:
        return Multisine(self.rms, self.band)


class RandomSignalTable(ExcitationTable):
    kind: Literal["random"]


class SineSignalTable(ConfigTable):
    kind: Literal["sine"]
    amplitude: float
    frequency: Positive
    phase: float = 0.0

    def build_model(self) -> Signal:
        return Sine(self.amplitude, self.frequency, self.phase)


class StepSignalTable(ConfigTable):
    kind: Literal["step", "constant"]
    amplitude: float
    at: Duration = 0.0
    until: UnboundedDuration = inf

    def build_model(self) -> Signal:
        return Step(self.amplitude, self.at, self.until)


QuantizerTable = Annotated[LogQuantizerTable | UniformQuantizerTable, KIND_DISCRIMINATOR, CASE_INSENSITIVE]
SignalTable = Annotated[
    SineSignalTable | StepSignalTable | RandomSignalTable, KIND_DISCRIMINATOR, CASE_INSENSITIVE
]


class ChannelTable(ConfigTable):
    """The keys common to states, controls and disturbances."""

    column: str | None = None
    unit: str = ""
    clock: ClockTable = Field(default_factory=ClockTable)
    latency: Latency = 0.0
    noise: NonNegative = 0.0
    quantizer: QuantizerTable | None = None

    def build_channel_model(self, name: str) -> ChannelModel:
        quantizer = self.quantizer.build_model() if self.quantizer else None
        return ChannelModel(name=name, latency=self.latency, noise=self.noise, quantizer=quantizer)


class StateTable(ChannelTable):
    initial: float = 0.0
    setpoint: float | tuple[tuple[Duration, float], ...] | TrajectoryTable = 0.0
    setpoint_range: Range | None = None
    slew: Positive | None = None
    acceleration: Positive | None = None  # limit on the reference during a setpoint move, per second squared
    integral: bool = False
    limit: Range | None = None
    explore_range: Range | None = None  # where excitation should keep the state
    rate_of: str | None = None
    derived: bool = False
    wrap: Positive | None = None  # the period of a reading that wraps

    @field_validator("setpoint", mode="before")
    @classmethod
    def _check_setpoint_kind(cls, value: Any) -> Any:
        if isinstance(value, dict) and (kind := lowercase_keywords(value).get("kind")) not in (
            "sine",
            "table",
        ):
            problem = f"unknown kind {kind!r}" if kind else "this required key is missing"
            raise ConfigError("kind", f"{problem}; {suggest_choice(str(kind), ['sine', 'table'])}")
        return value

    @property
    def schedule(self) -> list[tuple[float, float]]:
        """The (seconds into operate, setpoint) pairs in time order; empty for a constant setpoint."""
        return sorted(self.setpoint) if isinstance(self.setpoint, tuple) else []

    @cached_property
    def trajectory(self) -> Trajectory | None:
        """The setpoint against time, if it is a sine, a table, or a schedule with `acceleration`."""
        if not isinstance(self.setpoint, float | tuple):
            return self.setpoint.build_trajectory(self.unit)
        if not (self.acceleration and self.schedule):
            return None
        trajectory = WaypointTrajectory.from_position(self.initial_setpoint)
        for time_s, target in self.schedule:
            trajectory = trajectory.add_move(time_s, target, self.slew or inf, self.acceleration)
        return trajectory

    def build_trajectory(self, operate_s: float) -> Trajectory | None:
        """Return `trajectory`. A table that lasts to the end of operate is braked smoothly after its last row."""
        table = self.trajectory
        if isinstance(table, TableTrajectory) and 2 * table.times[-1] - table.times[-2] >= operate_s - 1e-9:
            return replace(table, has_run_out=True)
        return table

    @property
    def initial_setpoint(self) -> float:
        """The setpoint at time 0. Before the first entry of a schedule, it is the initial state."""
        if isinstance(self.setpoint, float):
            return self.setpoint
        if not isinstance(self.setpoint, tuple):
            assert self.trajectory
            return float(self.trajectory.evaluate(np.zeros(1))[0])
        return next((value for time_s, value in self.schedule if time_s == 0), self.initial)

    @property
    def setpoint_bounds(self) -> tuple[float, float]:
        """The minimum and maximum over the schedule, the trajectory and `setpoint_range`."""
        values = [self.initial_setpoint, *(value for _, value in self.schedule), *(self.setpoint_range or ())]
        values += self.trajectory.bounds if self.trajectory else ()
        return min(values), max(values)

    @model_validator(mode="after")
    def _read_trajectory(self) -> Self:
        """Raise ConfigError now if the setpoint's file is invalid."""
        _ = self.trajectory
        return self

    @model_validator(mode="after")
    def _check_derived(self) -> Self:
        if self.derived and not self.rate_of:
            raise ConfigError("derived", "add rate_of, the name of the state to differentiate")
        return self

    @model_validator(mode="after")
    def _check_explore_range(self) -> Self:
        if not self.explore_range:
            return self
        low, high = self.explore_range
        if self.limit and not self.limit[0] <= low < high <= self.limit[1]:
            raise ConfigError(
                "explore_range", f"must be within the limit, {self.limit[0]:g} to {self.limit[1]:g}"
            )
        min_setpoint, max_setpoint = self.setpoint_bounds
        if not low <= min_setpoint <= max_setpoint <= high:
            message = f"must contain the setpoints, {min_setpoint:g} to {max_setpoint:g}"
            raise ConfigError("explore_range", message)
        return self


class InputTable(ChannelTable):
    probe: ExcitationTable | None = None  # None: "auto"

    @field_validator("probe", mode="before")
    @classmethod
    def _parse_auto(cls, value: Any) -> Any:
        if value != "auto" and not isinstance(value, dict | ExcitationTable | None):
            raise ValueError('write "auto", or a table such as { rms = 1.0, band = [0.05, 5.0] }')
        return None if value == "auto" else value


class PidTable(ConfigTable):
    """u = bias + kp (r - y) + ki integral(r - y) - kd y', where y is `state`."""

    state: str
    kp: float
    ki: float = 0.0
    kd: float = 0.0
    bias: float | None = None  # None: the control's `safe` value


class ControlTable(InputTable):
    limit: Range | None = None
    safe: float = 0.0
    pid: PidTable | None = None  # the fallback law for this control

    @property
    def fallback_bias(self) -> float:
        return self.safe if self.pid is None or self.pid.bias is None else self.pid.bias

    @model_validator(mode="after")
    def _check_constant_outputs(self) -> Self:
        low, high = self.limit or (-inf, inf)
        for key, value in ("safe", self.safe), ("pid.bias", self.fallback_bias):
            if not low <= value <= high:
                raise ConfigError(key, f"{value:g} is outside the limit, {low:g} to {high:g}")
        return self


class DisturbanceTable(InputTable):
    signal: SignalTable | None = None
    sensed: bool = True
