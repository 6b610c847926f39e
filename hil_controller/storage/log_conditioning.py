"""Conversion of logged samples to what the bench describes: units, continuous angles and held controls."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import pi
from typing import NamedTuple

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.signals.time_series import GAP_PERIODS, Recording, TimeSeries
from hil_controller.storage.log_format import LogFormat
from hil_drivers.errors import InputError


class _Unit(NamedTuple):
    """A value x in this unit is factor * x + offset in the base unit of `dimension`."""

    dimension: str
    factor: float
    offset: float = 0.0


# Spellings are case-folded and have no spaces. A table is used because a general unit library reads "C" as
# coulomb, and converts between all dimensionless units, such as percent and radians.
UNITS = {
    spelling: unit
    for spellings, unit in {
        "rad radian radians": _Unit("angle", 1.0),
        "mrad": _Unit("angle", 1e-3),
        "deg degree degrees grad °": _Unit("angle", pi / 180),
        "rev turn turns": _Unit("angle", 2 * pi),
        "rpm": _Unit("angle/time", pi / 30),
        "rps": _Unit("angle/time", 2 * pi),
        "count counts tick ticks lsb raw adc": _Unit("count", 1.0),
        "m": _Unit("length", 1.0),
        "cm": _Unit("length", 1e-2),
        "mm": _Unit("length", 1e-3),
        "um μm": _Unit("length", 1e-6),
        "in inch": _Unit("length", 0.0254),
        "k kelvin": _Unit("temperature", 1.0),
        "c °c oc degc celsius": _Unit("temperature", 1.0, 273.15),
        "f °f of degf fahrenheit": _Unit("temperature", 5 / 9, 459.67 * 5 / 9),
        "v volt volts": _Unit("voltage", 1.0),
        "mv": _Unit("voltage", 1e-3),
        "kv": _Unit("voltage", 1e3),
        "a amp amps": _Unit("current", 1.0),
        "ma": _Unit("current", 1e-3),
        "w": _Unit("power", 1.0),
        "kw": _Unit("power", 1e3),
        "n": _Unit("force", 1.0),
        "kn": _Unit("force", 1e3),
        "nm": _Unit("torque", 1.0),
        "mnm nmm": _Unit("torque", 1e-3),
        "pa": _Unit("pressure", 1.0),
        "hpa mbar": _Unit("pressure", 1e2),
        "kpa": _Unit("pressure", 1e3),
        "bar": _Unit("pressure", 1e5),
        "psi": _Unit("pressure", 6894.757293168),
        "l": _Unit("volume", 1e-3),
        "ml": _Unit("volume", 1e-6),
        "m3": _Unit("volume", 1.0),
        "% percent pct": _Unit("percentage", 1.0),
        "s sec": _Unit("time", 1.0),
        "ms": _Unit("time", 1e-3),
        "min": _Unit("time", 60.0),
        "h": _Unit("time", 3600.0),
    }.items()
    for spelling in spellings.split()
}

MIN_WRAP_JUMP = 0.8  # of the signal's range; the rest allows for the motion during one sample
MAX_CONTINUOUS_STEP = 0.2  # of the range; with larger steps, a wrap cannot be told from fast motion
# A wrapping signal visits all of them, and a two-level signal or an outlier does not.
WRAP_HISTOGRAM_BINS = 10
COMMON_WRAP_PERIODS = (2 * pi, 360.0, *(2.0**bits for bits in range(33)))
WRAP_PERIOD_TOLERANCE = 0.02  # relative; the resolution and noise of a coarse sensor
MAX_SPARSE_FRACTION = 0.5  # of a state's sample count; a control with more samples is logged periodically
MIN_PERIODIC_FRACTION = 0.9  # of the intervals, within 50% of their median
MIN_SAMPLE_SPACING = 0.25  # state periods, between an inserted sample and a logged one


def condition_recording(
    recording: Recording, logged_units: Mapping[str, str], log_format: LogFormat
) -> Recording:
    """Scale or convert each channel to the bench's unit, unwrap the states, and hold sparse controls.

    `logged_units` has the unit with which the log labels each channel, or "". Raise InputError if a unit cannot be
    converted, or a state wraps without a declared period.
    """
    series_by_name = {}
    for name, series in recording.series.items():
        if name in log_format.scale:
            values = series.values * log_format.scale[name]
        else:
            values = _convert_unit(name, series.values, logged_units[name], log_format.units.get(name, ""))
        if period := log_format.wraps.get(name):
            values = unwrap_values(values, period)
        elif name in log_format.wraps and (period := detect_wrap_period(values)):
            raise InputError(
                f"{name} wraps around: it jumps between {values.min():.4g} and {values.max():.4g}; "
                f"set states.{name}.wrap = {period:.10g}, or the exact period of the reading"
            )
        series_by_name[name] = TimeSeries(series.times, values)
    state_series = [series for name, series in series_by_name.items() if name in log_format.wraps]
    if time_base := max(state_series, key=lambda series: len(series.times), default=None):
        for name in log_format.controls:
            if _is_logged_on_change(series_by_name[name], time_base):
                series_by_name[name] = _hold_values(series_by_name[name], time_base)
    return replace(recording, series=series_by_name)


def summarize_recordings(recordings: Sequence[Recording]) -> dict[str, float]:
    """Return the total `duration` in seconds, and the `rate` in Hz of the channel with the most samples."""
    densest = [max(each.series.values(), key=lambda series: len(series.times)) for each in recordings]
    primary_series = max(densest, key=lambda series: len(series.times))
    return {
        "duration": float(sum(np.ptp(series.times) for series in densest if len(series.times))),
        "rate": float(f"{1 / primary_series.period:.6g}") if len(primary_series.times) > 1 else 0.0,
    }


def unwrap_values(values: Floats, period: float) -> Floats:
    """Remove the jumps by `period`, and shift the result by whole periods to where most readings are unchanged."""
    turns = np.rint((np.unwrap(values, period=period) - values) / period)
    return np.asarray(values + period * (turns - np.rint(np.median(turns))))


def detect_wrap_period(values: Floats) -> float | None:
    """Return the period if `values` move continuously over their range and jump from one end to the other."""
    span, steps = float(np.ptp(values)), np.diff(values)
    is_jump = np.abs(steps) > MIN_WRAP_JUMP * span
    is_spike = is_jump & (np.roll(is_jump, 1) | np.roll(is_jump, -1))
    if is_spike.sum() == is_jump.sum() or np.abs(steps[~is_jump]).max(initial=0) > MAX_CONTINUOUS_STEP * span:
        return None
    if not np.histogram(values, WRAP_HISTOGRAM_BINS)[0].all():
        return None
    indices = np.flatnonzero(is_jump & ~is_spike)
    period = float(np.median(np.abs(steps[indices] - steps[indices - 1])))  # at constant velocity
    closest = min(COMMON_WRAP_PERIODS, key=lambda common: abs(common - period))
    return closest if abs(closest - period) < WRAP_PERIOD_TOLERANCE * period else float(f"{period:.4g}")


def is_known_unit(text: str) -> bool:
    """Return whether `text` is a unit that can be converted."""
    return _parse_unit(text) is not None


def _normalize_unit(text: str) -> str:
    return re.sub(r"[\s_*·.-]", "", unicodedata.normalize("NFKC", text).casefold())


def _parse_unit(text: str) -> _Unit | None:
    """Parse a unit of UNITS, or the quotient of two."""
    numerator, *denominators = (UNITS.get(term) for term in _normalize_unit(text).split("/", 1))
    if not denominators or numerator is None:
        return numerator
    if (denominator := denominators[0]) is None:
        return None
    return _Unit(f"{numerator.dimension}/{denominator.dimension}", numerator.factor / denominator.factor)


def _convert_unit(name: str, values: Floats, logged_unit: str, bench_unit: str) -> Floats:
    if not logged_unit or not bench_unit or _normalize_unit(logged_unit) == _normalize_unit(bench_unit):
        return values
    source, target = _parse_unit(logged_unit), _parse_unit(bench_unit)
    if source and target and source.dimension == target.dimension:
        return (
            values
            if source == target
            else (values * source.factor + source.offset - target.offset) / target.factor
        )
    message = f"{name} is labelled {logged_unit!r} in the log, and its unit in the bench is {bench_unit!r}"
    if source and target:
        raise InputError(
            f"{message}; correct the unit, or set log.scale.{name} to the {bench_unit} per {logged_unit}"
        )
    logging.getLogger("hil").warning("hil: %s; its values are not converted (see log.scale)", message)
    return values


def _is_logged_on_change(control: TimeSeries, time_base: TimeSeries) -> bool:
    if len(control.times) > MAX_SPARSE_FRACTION * len(time_base.times):
        return False
    is_periodic = np.mean(np.abs(np.diff(control.times) / control.period - 1) < 0.5) >= MIN_PERIODIC_FRACTION
    return not is_periodic or control.period > GAP_PERIODS * time_base.period


def _hold_values(control: TimeSeries, time_base: TimeSeries) -> TimeSeries:
    """Repeat the latest value of `control` at each time of `time_base`. The switching times stay exact."""
    times = time_base.times[time_base.times > control.times[0]]
    indices = np.searchsorted(control.times, times)
    distances = np.minimum(
        times - control.times[indices - 1], np.append(control.times, np.inf)[indices] - times
    )
    times = np.union1d(control.times, times[distances > MIN_SAMPLE_SPACING * time_base.period])
    return TimeSeries(times, control.values[np.searchsorted(control.times, times, side="right") - 1])
