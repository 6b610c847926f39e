"""Infers from a log's columns which is the time, which are controls and which are states, for `hil init`.

Only names and units select a role. Where they do not decide, InputError asks for the option that does.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from hil_controller.config.fields import suggest_choice
from hil_controller.storage.csv_log import LogColumn
from hil_controller.storage.csv_log.dialect import find_matching_indices, strip_unit
from hil_controller.storage.csv_log.timestamps import detect_time_unit
from hil_controller.storage.log_format import LogFormat, TimeUnit
from hil_drivers.errors import InputError

# The patterns match the words of a name, after `_split_words`.
TIME_PATTERN = re.compile(
    r"^t( [mμun]?s)?$|\b((date)?time(stamp)?|stamp|elapsed|zeit|seconds|millis|micros)\b"
)
INDEX_PATTERN = re.compile(r"^(unnamed|index|idx|row|sample|samples|n|no|k|i|id|seq|index level)( \d+)?$")
AUXILIARY_PATTERN = re.compile(
    r"\b(set ?point|sp|target|ref|reference|des|desired|goal|soll\w*"
    r"|err|error|feedforward|saturation|mode|status)\b|^r$"
)
MEASUREMENT_PATTERN = re.compile(
    r"\b(temp\w*|angle|pos|position|speed|vel|velocity|level|pressure|sensor|pv)\b"
)
COMMAND_PATTERN = re.compile(r"^u\b|\b(pwm|duty|command|cmd|input|control|heater|valve|pump|throttle|mv)\b")
EFFORT_PATTERN = re.compile(
    r"\b(volts?|voltage|torque|tau|force|power|thrust)\b"
)  # controls if no command is logged
GENERIC_PATTERN = re.compile(r"^(channel|ch|column|col|var|value|signal|data|field)? ?\d+$")

MIN_ASCENDING_FRACTION = 0.9  # of a time column's steps; the rest allows for late rows and clock resets
UNIX_TIME_RANGE_S = (9e8, 5e9)  # the years 1998 to 2128
MAX_CORRELATION = 0.999  # two columns that agree more closely are one signal, such as raw and filtered
MAX_CONTROL_CORRELATION = 0.9  # above it, two controls are a command and its clipped or measured version
MIN_CORRELATION_ROWS = 20  # fewer rows correlate by chance
MAX_STATES_PER_CONTROL = 4  # a log with more columns also has diagnostics


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that a bench uses. `notes` explain each choice to the user."""

    time: str | None
    time_unit: TimeUnit | None
    controls: list[LogColumn]
    states: list[LogColumn]
    notes: list[str]


def assign_roles(
    columns: Sequence[LogColumn],
    log_format: LogFormat,
    time_name: str | None,
    control_names: Sequence[str],
    state_names: Sequence[str],
) -> ColumnRoles:
    """Assign the roles that the given names leave open. Raise InputError with a question if one is ambiguous."""
    controls = [_find_column(columns, name, "--control") for name in control_names]
    states = [_find_column(columns, name, "--state") for name in state_names]
    if shared := [column.name for column in controls if any(column is state for state in states)]:
        raise InputError(f"{shared[0]!r} is both a --control and a --state; give it one role")
    time, time_unit = None, None
    if log_format.sample_period:
        notes = [f"time: one row every {log_format.sample_period:g} s"]
    else:
        time = _find_column(columns, time_name, "--time") if time_name else _select_time_column(columns)
        time_unit, reason = _infer_time_unit(time, log_format.time_unit)
        notes = [f"time: {time.name!r}, {reason}"]
    assigned_ids = {id(column) for column in (time, *controls, *states)}
    candidates, omissions = [], []
    for column in (column for column in columns if id(column) not in assigned_ids):
        if omission := _explain_omission(column):
            omissions.append(f"{column.name!r} ({omission})")
        else:
            candidates.append(column)
    reason = "given by --control"
    if not controls:
        controls, reason = (
            _select_controls(candidates),
            "named like an actuator command; --control overrides this",
        )
    notes.append(f"controls: {_list_names(controls)}, {reason}")
    candidates = [column for column in candidates if not any(column is control for control in controls)]
    reason = "given by --state"
    if not states:
        states, reason = (
            _select_states(candidates, len(controls)),
            "the other signals; --state overrides this",
        )
    notes.append(f"states: {_list_names(states)}, {reason}")
    omissions += [repr(column.name) for column in candidates if not any(column is state for state in states)]
    notes += [f"not used: {', '.join(omissions)}"] if omissions else []
    return ColumnRoles(time.name if time else None, time_unit, controls, states, notes)


def _find_column(columns: Sequence[LogColumn], name: str, option: str) -> LogColumn:
    names = [column.name for column in columns]
    if len(indices := find_matching_indices(name, names)) != 1:
        raise InputError(f"{option} {name}: the log has no such column; {suggest_choice(name, names)}")
    return columns[indices[0]]


def _split_words(column: LogColumn) -> str:
    """Return the name in lower case, without its unit, and split at case changes, digits and punctuation."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", column.name)
    return " ".join(re.findall(r"[^\W_]+", strip_unit(name)))


def _list_names(columns: Sequence[LogColumn]) -> str:
    return ", ".join(repr(column.name) for column in columns) or "none"


def _is_monotonic(column: LogColumn) -> bool:
    steps = np.sign(np.diff(column.finite_values))
    steps = steps[steps != 0]
    return bool(len(steps)) and max(np.mean(steps > 0), np.mean(steps < 0)) >= MIN_ASCENDING_FRACTION


def _is_time(column: LogColumn) -> bool:
    if column.is_channel:
        return False
    if column.has_dates or _split_words(column) in ("time", "timestamp"):
        return True
    has_time_label = TIME_PATTERN.search(_split_words(column)) or detect_time_unit(column.unit)
    return bool(has_time_label) and _is_monotonic(column)


def _select_time_column(columns: Sequence[LogColumn]) -> LogColumn:
    """Prefer a numeric column to dates, which often have a coarser resolution."""
    if candidates := list(filter(_is_time, columns)):
        return min(candidates, key=lambda column: (column.has_dates, "time" not in _split_words(column)))
    raise InputError(
        f"which column is the time? None of {_list_names(columns)} is named like one; give --time COLUMN, or "
        "--sample-period (log.sample_period) if the log has no time column"
    )


def _infer_time_unit(column: LogColumn, declared_unit: TimeUnit | None) -> tuple[TimeUnit | None, str]:
    """Return the unit and the reason for it. The unit is None for dates, and for seconds that are only assumed."""
    if column.has_dates:
        return None, "as dates or times of day"
    if declared_unit:
        return declared_unit, f"in {declared_unit} as given by --time-unit"
    if unit := detect_time_unit(column.name) or detect_time_unit(column.unit):
        return unit, f"in {unit} as labelled"
    values = np.unique(column.finite_values)
    units: dict[TimeUnit, float] = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
    for unit, per_second in units.items():
        if UNIX_TIME_RANGE_S[0] < values[0] / per_second < UNIX_TIME_RANGE_S[1]:
            return unit, f"Unix time in {unit}"
    step = float(np.median(np.diff(values))) if len(values) > 1 else 1.0
    if step > 1 and np.all(values == np.rint(values)):
        raise InputError(
            f"in which unit is the column {column.name!r}? It has no label, and advances by {step:g} per row; "
            "give --time-unit s, ms, us, ns, min or h"
        )
    return (
        None,
        f"ASSUMED to be in seconds, since it has no unit and advances by {step:.3g}; --time-unit overrides this",
    )


def _explain_omission(column: LogColumn) -> str | None:
    values, words = column.finite_values, _split_words(column)
    if _is_time(column):
        return "a time"
    if len(values) < 2 or np.ptp(values) == 0:
        return "constant"
    if INDEX_PATTERN.search(words) and _is_monotonic(column):
        return "a row number"
    return "a setpoint or a diagnostic" if AUXILIARY_PATTERN.search(words) else None


def _is_command(column: LogColumn, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(_split_words(column))) and not MEASUREMENT_PATTERN.search(_split_words(column))


def _has_duplicates(columns: Sequence[LogColumn], max_correlation: float) -> bool:
    for first, second in combinations(columns, 2):
        if not first.is_channel:  # the samples of long-format channels are not paired
            pairs = np.array([first.values, second.values])
            pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
            is_testable = pairs.shape[1] >= MIN_CORRELATION_ROWS and np.ptp(pairs, axis=1).all()
            if is_testable and abs(np.corrcoef(pairs)[0, 1]) > max_correlation:
                return True
    return False


def _select_controls(candidates: Sequence[LogColumn]) -> list[LogColumn]:
    controls = [column for column in candidates if _is_command(column, COMMAND_PATTERN)]
    controls = controls or [column for column in candidates if _is_command(column, EFFORT_PATTERN)]
    if _has_duplicates(controls, MAX_CONTROL_CORRELATION):
        raise InputError(
            f"which of {_list_names(controls)} were applied to the rig? Some of them are nearly the same signal; "
            "give --control COLUMN for each actuator"
        )
    if not 0 < len(controls) < len(candidates):
        raise InputError(
            f"which of {_list_names(candidates)} are controls? The names do not tell; give --control COLUMN for each "
            "actuator. The log also needs a column for a state"
        )
    return controls


def _select_states(candidates: Sequence[LogColumn], control_count: int) -> list[LogColumn]:
    states = [column for column in candidates if not _is_command(column, COMMAND_PATTERN)]
    has_generic_names = len(states) > 1 and any(
        GENERIC_PATTERN.search(_split_words(column)) for column in states
    )
    if (
        not 0 < len(states) <= MAX_STATES_PER_CONTROL * control_count
        or has_generic_names
        or _has_duplicates(states, MAX_CORRELATION)
    ):
        raise InputError(
            f"which of {_list_names(candidates)} are the sensors to feed back? Give --state COLUMN for each"
        )
    return states
