"""Export of a policy as C: the firmware's control step, the policy's tables and a standalone Arduino sketch."""

import re
from collections.abc import Iterable, Sequence
from math import ceil, inf, isfinite, log2, pi
from pathlib import Path
from string import Template
from textwrap import fill

import numpy as np

from hil_controller.common.formatting import escape_csv_cell
from hil_controller.control.policy import Policy
from hil_controller.control.policy_controller import get_crossover
from hil_controller.control.signal_layout import Channel
from hil_controller.control.trajectory_stream import TrajectoryStream, compute_steady_row_gain
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.errors import InputError, UnsafePolicyError
from hil_drivers.native.build import FIRMWARE_DIRECTORY
from hil_drivers.serial.codec import (
    FLOAT32_MAX,
    build_law_arrays,
    count_observer_values,
    get_model_sizes,
    list_state_sources,
    pack_fault_thresholds,
    pack_law_factors,
)

MAX_EXPORTED_STATE_COUNT = 127  # the control step indexes 2n variables with one byte
LINE_WIDTH = 110
TURN_BY_UNIT = {"deg": 360.0, "°": 360.0, "rev": 1.0, "turn": 1.0}  # any other unit is taken as radians
MIN_WRAP_TICKS = 4  # at the speed's limit; unwrapping needs 2
MAX_TRAJECTORY_ROWS = 1_000_000


def export_c(policy: Policy, out: Path) -> list[Path]:
    """Write NAME.c, NAME.h and NAME.ino, and return the paths written. An existing sketch is kept.

    A policy with a trajectory also gets NAME_trajectory.csv, the arguments of NAME_step_reference.
    `out` is either a directory called NAME, which the Arduino IDE can open, or the path of NAME.c.
    """
    if not policy.verdict.accepted:
        raise UnsafePolicyError(f"the gate did not accept this policy: {policy.verdict.reason}")
    if max(len(policy.states), len(policy.controls)) > MAX_EXPORTED_STATE_COUNT:
        raise InputError(
            f"exported C supports up to {MAX_EXPORTED_STATE_COUNT} states and controls; export a smaller policy"
        )
    directory, stem = (out.parent, out.stem) if out.suffix in (".c", ".h") else (out, out.resolve().name)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", stem) or re.fullmatch(
        r"(?i)hil(.control|.float|.faults)?", stem
    ):
        raise InputError(
            f"{out}: {stem!r} cannot be a prefix of C identifiers; start it with a letter, use no spaces, and "
            "avoid hil, hil_control, hil_faults and hil_float"
        )
    fields, written_paths = _build_template_fields(policy, stem), []
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for suffix in ".c", ".h", ".ino":
            path = directory / f"{stem}{suffix}"
            if suffix != ".ino" or not path.exists():
                template = Template((FIRMWARE_DIRECTORY / "export" / f"policy{suffix}.in").read_text("utf-8"))
                path.write_text(template.substitute(fields), "utf-8")
                written_paths.append(path)
        if any(state.trajectory for state in policy.states):
            written_paths.append(directory / f"{stem}_trajectory.csv")
            _write_trajectory(policy, written_paths[-1])
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}; name a writable path") from error
    return written_paths


def _write_trajectory(policy: Policy, path: Path) -> None:
    """Write a row for each tick from the rest before the run-up to the end, or to the end of a sine's period."""
    stream = TrajectoryStream(
        policy.build_law(),
        policy.states,
        rate_hz=policy.rate,
        crossover=get_crossover(policy),
        position=policy.setpoint,
    )
    duration_s = max(state.trajectory.duration for state in policy.states if state.trajectory)
    ticks = np.arange(-stream.run_up_ticks, min(ceil(duration_s * policy.rate) + 1, MAX_TRAJECTORY_ROWS))
    stream.skip_rows(int(ticks[0]) - stream.next_tick)
    names = "time", *policy.layout.state_names, *policy.layout.control_names
    rows = np.column_stack([ticks / policy.rate, stream.take_rows(len(ticks))])
    np.savetxt(
        path, rows, "%.9g", ",", header=",".join(map(escape_csv_cell, names)), comments="", encoding="utf-8"
    )


def _list_wrap_periods(policy: Policy) -> list[float]:
    """Return each state's `wrap`, or 0. A continuous position without one gets a whole number of turns."""
    periods = [state.wrap or 0.0 for state in policy.states]
    for position, rate in policy.layout.speed_indices.items():
        speed = policy.states[rate]
        speeds = [
            abs(value) for value in (*(speed.limit or ()), *(speed.setpoint_range or ()), 2 * speed.setpoint)
        ]
        turn = TURN_BY_UNIT.get(policy.states[position].unit.lower(), 2 * pi)
        turn_count = MIN_WRAP_TICKS * max(value for value in speeds if value < inf) / (policy.rate * turn)
        periods[position] = periods[position] or turn * 2 ** ceil(log2(max(turn_count, 1.0)))
    return periods


def _build_template_fields(policy: Policy, stem: str) -> dict[str, object]:
    name, layout = re.sub(r"\W", "_", stem), policy.layout
    core_source = "\n".join(
        (FIRMWARE_DIRECTORY / "core" / file).read_text("utf-8")
        for file in ("hil_float.h", "hil_faults.h", "hil_control.h", "hil_faults.c", "hil_control.c")
    )
    min_setpoint, max_setpoint = zip(*(s.setpoint_range or (s.setpoint, s.setpoint) for s in policy.states))
    periods, position_by_rate = _list_wrap_periods(policy), {v: k for k, v in layout.rate_indices.items()}
    macros = {
        i: f"{name.upper()}_WRAP_{layout.measured_indices.index(i)}"
        for i in layout.measured_indices
        if periods[i]
    }
    wrap_items = (macros.get(i, "0.0f") for i in range(layout.state_count))
    tables = [
        *([_format_initializer("static const float wrap_periods[] = ", wrap_items, ";")] if macros else []),
        _format_limits(policy.build_limits(), has_wrap=bool(macros)),
        _format_law("fallback", policy.build_hold_law(), policy.rate),
        _format_law("learned", policy.build_law(), policy.rate),
        _format_initializer(
            "static const uint8_t fault_thresholds[] = ",
            map(str, pack_fault_thresholds(policy.build_law().fault_thresholds)),
            ";",
        ),
        _format_array("min_setpoint", min_setpoint),
        _format_array("max_setpoint", max_setpoint),
        _format_initializer(
            "static const bool is_regulated[] = ",
            (str(int(state.is_regulated)) for state in policy.states),
            ";",
        ),
        _format_initializer(
            "static const int8_t rate_of[] = ",
            (str(position_by_rate.get(i, -1)) for i in range(layout.state_count)),
            ";",
        ),
        _format_array("steady_row_gain", compute_steady_row_gain(policy.build_law(), layout).ravel()),
    ]
    return {
        "file": stem,
        "name": name,
        "NAME": name.upper(),
        "rate": _format_float(policy.rate),
        "states": layout.state_count,
        "sensed": layout.measurement_count,
        "controls": layout.control_count,
        "state_names": _format_names(layout.states),
        "sensed_names": _format_names(layout.measurements),
        "control_names": _format_names(layout.controls),
        "observer_values": count_observer_values(policy.output_feedback) if policy.output_feedback else 1,
        "wrap_macros": "".join(
            f"\n/* Pass {_format_names([policy.states[i]])} modulo this period, to keep its resolution. */\n"
            f"#ifndef {macro}\n#define {macro} {_format_float(periods[i])}\n#endif\n"
            for i, macro in macros.items()
        ),
        "hardware_watchdog": (FIRMWARE_DIRECTORY / "arduino/src/HilWatchdog.h").read_text("utf-8"),
        "safe": ", ".join(_format_float(control.safe) for control in policy.controls),
        "core": re.sub(r'#include ".*"\n+', "", core_source),
        "tables": "\n\n".join(tables),
    }


def _format_names(channels: Sequence[Channel]) -> str:
    """List names and units for a C comment, without any character that could terminate it."""
    labels = (f"{channel.name} ({channel.unit})" if channel.unit else channel.name for channel in channels)
    return ", ".join(re.sub(r"[^A-Za-z0-9_ ()/^%.-]", " ", label) for label in labels)


def _format_float(value: float) -> str:
    if isfinite(value) and abs(value) <= FLOAT32_MAX:
        return f"{np.float32(value)!s}f"
    return "INFINITY" if value > 0 else "-INFINITY"


def _format_initializer(prefix: str, items: Iterable[str], suffix: str) -> str:
    text = f"{prefix}{{{', '.join(items)}}}{suffix}"
    return fill(text, LINE_WIDTH, subsequent_indent=" " * 8, break_on_hyphens=False)


def _format_array(name: str, values: Iterable[float]) -> str:
    return _format_initializer(f"static const float {name}[] = ", map(_format_float, values), ";")


def _format_limits(limits: Limits, *, has_wrap: bool) -> str:
    lines = [
        "static const hil_limits policy_limits = {",
        f"    .state_count = {len(limits.derived_from)},",
        f"    .control_count = {len(limits.safe)},",
        f"    .rate_hz = {_format_float(limits.rate_hz)},",
        _format_initializer("    .derived_from = ", map(str, list_state_sources(limits)), ","),
        f"    .wrap = {'wrap_periods' if has_wrap else 'NULL'},",
    ]
    for field in "state_low", "state_high", "control_low", "control_high", "safe":
        lines.append(_format_initializer(f"    .{field} = ", map(_format_float, getattr(limits, field)), ","))
    return "\n".join([*lines, "};"])


def _format_law(name: str, law: ControlLaw, rate_hz: float) -> str:
    arrays = build_law_arrays(law, rate_hz)
    definitions = [_format_array(f"{name}_{field}", values) for field, values in arrays.items()]
    sizes = get_model_sizes(law.output_feedback) if law.output_feedback else {"term_count": len(law.powers)}
    members = [f"    .{field} = {value}," for field, value in {"version": law.version, **sizes}.items()]
    members += [f"    .{field} = {name}_{field}," for field in arrays]
    if law.powers and not law.output_feedback:
        factors = map(str, pack_law_factors(law))
        definitions.append(_format_initializer(f"static const uint8_t {name}_factors[] = ", factors, ";"))
        members.append(f"    .factors = {name}_factors,")
    return "\n".join([*definitions, f"static const hil_law {name}_law = {{", *members, "};"])
