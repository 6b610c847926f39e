"""Generates the commented bench files of `hil init`, from a board descriptor or a log."""

import re
from math import floor, inf, isfinite, log10
from pathlib import Path

import numpy as np
import tomli_w

from hil_controller.common.arrays import Floats
from hil_controller.storage.log_conditioning import detect_wrap_period, is_known_unit
from hil_controller.storage.log_format import LogFormat
from hil_drivers.errors import InputError
from hil_drivers.serial.codec import BoardDescriptor, OutputDescriptor, SensorDescriptor
from hil_drivers.serial.flow_control import supports_rate
lazy from hil_controller.bench.column_roles import ColumnRoles
lazy from hil_controller.storage.csv_log import LogColumn

STANDARD_RATES_HZ = 1000, 500, 250, 200, 100, 50, 20, 10
POSITION_UNITS = {"rad", "deg", "turn", "rev", "m", "cm", "mm"}

FOOTER = """
# [learning]
# initial_gain = [[1.0, 0.1]]   # u = -K x while exploring; only an unstable rig needs it

# [game]                        # by default the weights come from the limits
# Q = 1.0
# R = 1.0
"""


def generate_bench_from_board(
    board: BoardDescriptor, port: str, baud: int | None, round_trip_s: float
) -> str:
    """Return a bench with every channel of `board`, at the highest standard rate that its link supports."""
    rate = next(
        (rate for rate in STANDARD_RATES_HZ if supports_rate(board, rate, round_trip_s)), board.rate_hz
    )
    has_relative_sensor = any(sensor.relative for sensor in board.sensors)
    lines = [
        "# Check the limits, and then learn a controller with `hil run` and this file.",
        *(
            ["# Put the rig at its zero and add --zero: its encoders count from boot."]
            if has_relative_sensor
            else []
        ),
        "",
        _format_key("rate", rate, f"Hz; the firmware allows up to {board.rate_hz:g}"),
        "\n[plant]",
        _format_key("kind", "serial"),
        _format_key("port", port, "a path in /dev/serial/by-id stays the same after replugging"),
        *([_format_key("baud", baud)] if baud else []),
        "\n[phases]",
        _format_key("operate", 10.0, "seconds under the learned policy; inf runs until Ctrl-C"),
    ]
    names = _NameAllocator()
    states = {names.allocate(sensor.name): sensor for sensor in board.sensors if not sensor.disturbance}
    controls = {names.allocate(output.name): output for output in board.outputs}
    disturbances = {names.allocate(sensor.name): sensor for sensor in board.sensors if sensor.disturbance}
    lines += _format_states(states, names)
    for name, output in controls.items():
        lines += [
            *_format_table("controls", name, output),
            _format_limit(output),
            _format_key("safe", output.safe, "as in the firmware"),
        ]
    for name, sensor in disturbances.items():
        lines += _format_table("disturbances", name, sensor)
    return "\n".join([*lines, FOOTER])


def generate_bench_from_log(roles: ColumnRoles, log_format: LogFormat) -> str:
    """Return a bench that `hil learn` accepts for the log, with limits and setpoints from its samples.

    As many states as there are controls get a setpoint and an integrator.
    """
    log_keys = {
        "time": roles.time,
        "time_unit": roles.time_unit,
        "sample_period": log_format.sample_period,
        "columns": log_format.columns,
        "decimal": log_format.decimal,
        "date_format": log_format.date_format,
        "channel": log_format.channel,
        "value": log_format.value,
    }
    lines = [
        "# Check the limits and setpoints, and then run `hil learn LOG --config` with this file.",
        *(f"# {note}" for note in roles.notes),
        "",
        "# rate = 1000   # Hz, at which the policy will run; by default the rate of the log",
        "\n[log]",
        *(_format_key(key, value) for key, value in log_keys.items() if value),
    ]
    names = _NameAllocator()
    for index, column in enumerate(roles.states):
        values = column.finite_values
        lines += [*_format_column_table("states", column, names), "# limit = 1.0   # or [low, high]"]
        if period := detect_wrap_period(values):
            lines.append(_format_key("wrap", period, "the reading jumps by this period"))
        if index < len(roles.controls):
            lines.append(
                _format_key("setpoint", _round_to_range(float(np.median(values)), values), "the log's median")
            )
            lines.append(_format_key("integral", True, "no steady-state error"))
        else:
            lines.append('# rate_of = "NAME"   # if it is the rate of another state')
    for column in roles.controls:
        low, high = min(0.0, float(column.finite_values.min())), max(0.0, float(column.finite_values.max()))
        if column.unit == "%" and -100 <= low <= high <= 100:
            limit = f"limit = [{-100 * (low < 0)}, 100]"
        else:
            limit = (
                f"limit = [{low:.6g}, {high or 1:.6g}]   # only the range in the log: enter the actuator's"
            )
        lines += [*_format_column_table("controls", column, names), limit]
    return "\n".join([*lines, FOOTER])


def _format_column_table(role: str, column: LogColumn, names: _NameAllocator) -> list[str]:
    unit = column.unit if is_known_unit(column.unit) else ""
    name = names.allocate(column.name.removesuffix(f"({unit})").removesuffix(f"[{unit}]"))
    return _format_table(role, name, OutputDescriptor(column.name, unit, -inf, inf))


def _round_to_range(value: float, values: Floats) -> float:
    """Round `value` to between 1% and 10% of the range of `values`."""
    return round(value, 1 - floor(log10(float(np.ptp(values)) or 1.0))) + 0.0


def write_new_file(path: Path, text: str) -> None:
    """Write `text` to `path`. Raises InputError if the file exists or cannot be written."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; specify a new file with --out") from error


class _NameAllocator:
    """Converts arbitrary text to valid, unique channel names."""

    def __init__(self) -> None:
        self._used_names = {"time"}

    def allocate(self, text: str) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:32]
        name = name if name[:1].isalpha() else f"x{name}"
        while name.lower() in self._used_names:
            name += "_"
        self._used_names.add(name.lower())
        return name


def _format_states(sensors: dict[str, SensorDescriptor], names: _NameAllocator) -> list[str]:
    """Pair rates with positions in order, by unit. An unpaired position gets a derived rate."""
    unpaired = [name for name, sensor in sensors.items() if sensor.unit in POSITION_UNITS]
    lines = []
    for name, sensor in sensors.items():
        lines += [*_format_table("states", name, sensor), _format_limit(sensor)]
        source = next((other for other in unpaired if sensor.unit == f"{sensors[other].unit}/s"), None)
        if source:
            unpaired.remove(source)
            lines.append(_format_key("rate_of", source))
        else:
            lines.append("# setpoint = 0.0    # or [[seconds into operate, value], ...]")
            lines.append("# integral = true   # no steady-state error")
    for source in unpaired:
        lines += [
            f"\n[states.{names.allocate(f'{source}_rate')}]",
            _format_key("unit", f"{sensors[source].unit}/s"),
        ]
        lines += [
            _format_key("rate_of", source),
            _format_key("derived", True, "it has no sensor: the board computes it"),
        ]
        lines.append("# limit = 10.0      # its maximum magnitude")
    return lines


def _format_table(role: str, name: str, channel: SensorDescriptor | OutputDescriptor) -> list[str]:
    keys = {"column": channel.name if channel.name != name else "", "unit": channel.unit}
    return [f"\n[{role}.{name}]", *(_format_key(key, value) for key, value in keys.items() if value)]


def _format_limit(channel: SensorDescriptor | OutputDescriptor) -> str:
    if not isfinite(channel.high - channel.low):
        return "# limit = 1.0       # or [low, high]"
    return f"limit = [{channel.low}, {channel.high}]   # the board's own; tighten it for a first run"


def _format_key(key: str, value: object, comment: str = "") -> str:
    return tomli_w.dumps({key: value}).rstrip() + (f"   # {comment}" if comment else "")
