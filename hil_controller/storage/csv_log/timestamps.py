"""A log's time column: conversion to seconds, sorting, and splitting at clock resets."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats
from hil_controller.signals.time_series import GAP_PERIODS, Recording, TimeSeries
from hil_controller.storage.csv_log.dialect import normalize_name, normalize_numbers, parse_numbers
from hil_controller.storage.log_format import LogFormat, TimeUnit
from hil_drivers.errors import InputError

UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600}
UNIT_PATTERNS: dict[TimeUnit, str] = {
    "s": r"s|secs?|seconds?",
    "ms": r"ms|msecs?|millis|milliseconds?",
    "us": r"[uμ]s|[uμ]secs?|micros|microseconds?",
    "ns": r"ns|nsecs?|nanos|nanoseconds?",
    "min": r"mins?|minutes?",
    "h": r"h|hrs?|hours?",
}
MAX_FLOAT_TIMESTAMP_S = 1e6  # a larger float64 does not resolve nanoseconds
MAX_TIMESTAMP_S = 1e11  # Unix time of the year 5138; a larger value is in a smaller unit
SPREADSHEET_DAY_RANGE = (36526, 73051)  # serial dates of the years 2000 to 2100
MAX_SPREADSHEET_STEP = 1.5e-5  # in days, about a second; in seconds it would mean sampling above 65 kHz
EXACT_DECIMAL = pl.Decimal(38, 9)
FIXED_WIDTH_FRACTION = re.compile(r":\d\d([.,])(\d{3}|\d{6}|\d{9})( ?(Z|UTC|[-+][\d:]+))?$")  # and time zone
HOUR_NS = 3600 * 10**9

DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%d-%b-%Y", "%b %d %Y"),
)
TIME_FORMATS = ("%H:%M:%S%.f", "%I:%M:%S%.f %p")
MINUTES_FORMAT = "%M:%S%.f"  # a spreadsheet's format for fractional seconds
TIMESTAMP_FORMATS = (
    *TIME_FORMATS,
    MINUTES_FORMAT,
    *map("".join, product(["%Y-%m-%dT", "%Y-%m-%d "], ["%H:%M:%S%.f%#z", "%H:%M:%S%.f %#z"])),
    "%Y-%m-%dT%H:%M:%S%.f",
    *map(" ".join, product(DATE_FORMATS, TIME_FORMATS)),
)
FORMAT_SAMPLE_COUNT = 100  # timestamps on which each format is tried

MIN_SAMPLES = 2  # per channel in a recording
SHUFFLED_FRACTION = 0.2  # of backward steps; above it, the order of adjacent rows carries no information
SHUFFLED_RESET_STEPS = 100.0  # median steps; in a shuffled log, only a larger backward step is a reset
DISORDERED_FRACTION = 0.002  # of backward steps; above it, short ascending runs of late rows occur by chance
SHORT_RUN, LONG_RUN = 3, 8  # ascending late rows that are significant in an ordered and in a disordered log
MAX_COLLISION_FRACTION = 0.25  # of samples lost to duplicate timestamps; above it, the resolution is too low
MAX_COMPARED_PAIRS = 10_000  # of rows, to detect a log in descending order


class LogSamples(NamedTuple):
    """The samples of one channel, in file order."""

    lines: NDArray[np.int32]
    times: Floats
    values: Floats


# Numeric timestamps


def detect_time_unit(label: str) -> TimeUnit | None:
    """Return the unit at the end of `label`, as in "time (ms)", "t_ms", "timeMs" or "millis"."""
    text = normalize_name(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", label))
    matches = (
        u
        for u, pattern in UNIT_PATTERNS.items()
        if re.search(rf"(^|[ (\[/.,])({pattern})(\(\))?[)\]]?$", text)
    )
    return next(matches, None)


def resolve_time_unit(column_name: str, unit_cell: str, declared_unit: TimeUnit | None) -> TimeUnit | None:
    """Return the declared unit, or else that of the time column's name or of its cell in the units row.

    Raise InputError if they contradict each other.
    """
    unit = declared_unit
    for labelled_unit in filter(None, map(detect_time_unit, (column_name, unit_cell))):
        if unit and unit != labelled_unit:
            source = "[log] time_unit" if declared_unit else "its name"
            raise InputError(
                f"column {column_name!r} is labelled as {labelled_unit} but {source} says {unit!r}; "
                f'set time_unit = "{labelled_unit}", or correct the label'
            )
        unit = labelled_unit
    return unit


def can_parse_as_float(sample: pl.Series, decimal_mark: str, unit: TimeUnit) -> bool:
    """Return whether timestamps like `sample` have no unit suffix, and keep their nanoseconds in a float."""
    magnitudes = np.abs(parse_numbers(sample, decimal_mark).to_numpy())
    is_too_large = np.any(magnitudes > MAX_FLOAT_TIMESTAMP_S * UNITS_PER_SECOND[unit])
    return not is_too_large and not sample.str.contains(_get_unit_suffix_pattern(unit)).any()


def parse_numeric_timestamps(timestamps: pl.Series, decimal_mark: str, unit: TimeUnit) -> Floats:
    """Return seconds since the earliest of `timestamps` (floats or text), with NaN for each non-number."""
    if timestamps.dtype == pl.String:
        start, elapsed = _subtract_start_exactly(timestamps, decimal_mark, unit)
    else:
        start, elapsed = _subtract_start(timestamps)
    if abs(start) > MAX_TIMESTAMP_S * UNITS_PER_SECOND[unit]:
        raise InputError(f"time {start:g} is too large to be in {unit}; set [log] time_unit")
    elapsed /= UNITS_PER_SECOND[unit]
    is_serial_date = unit == "s" and SPREADSHEET_DAY_RANGE[0] < start < SPREADSHEET_DAY_RANGE[1]
    if is_serial_date and np.nanmax(elapsed) < MAX_SPREADSHEET_STEP * len(elapsed):
        raise InputError(
            f"time {start} looks like a spreadsheet's count of days; export it as dates or seconds"
        )
    return elapsed


def _get_unit_suffix_pattern(unit: TimeUnit) -> str:
    """Match the unit of a MATLAB duration, such as "0.5 sec"."""
    return rf"(\d) ?({UNIT_PATTERNS[unit]})\s*$"


def _subtract_start(timestamps: pl.Series) -> tuple[float, Floats]:
    """Return the earliest timestamp, and the offset of each from it."""
    elapsed = timestamps.to_numpy(writable=True)
    elapsed[np.isinf(elapsed)] = np.nan
    start = float(np.fmin.reduce(elapsed, initial=np.nan))
    elapsed -= start
    return start, elapsed


def _subtract_start_exactly(cells: pl.Series, decimal_mark: str, unit: TimeUnit) -> tuple[float, Floats]:
    """As `_subtract_start`, in decimal arithmetic."""
    decimals = cells.cast(EXACT_DECIMAL, strict=False)
    if decimal_mark != "." or decimals.null_count() > cells.null_count():
        cells = cells.str.replace(_get_unit_suffix_pattern(unit), "$1")
        decimals = normalize_numbers(cells, decimal_mark).cast(EXACT_DECIMAL, strict=False)
    start = decimals.min()
    if not isinstance(start, Decimal):
        return _subtract_start(parse_numbers(cells, decimal_mark))
    return float(start), (decimals - start).cast(pl.Float64).to_numpy(writable=True)


# Dates and times of day


def parse_date_timestamps(cells: pl.Series, log_format: LogFormat) -> Floats:
    """Return seconds since the earliest date or time of day in `cells`, with NaN for each other cell.

    Without `date_format`, the format that parses the most cells is used. Raise InputError if two such
    formats give different results.
    """
    if log_format.date_format is not None:  # polars reads %f as a count of nanoseconds, not as a fraction
        pattern = re.sub(r"[.,]%f", "%.f", log_format.date_format).replace("%f", "%3f")
        return _parse_seconds(cells, pattern, _normalize_decimal_mark)
    sample = _normalize_timestamp(cells.gather_every(max(1, len(cells) // FORMAT_SAMPLE_COUNT)))
    counts = {pattern: _parse_nanoseconds(sample, pattern).count() for pattern in TIMESTAMP_FORMATS}
    patterns = [pattern for pattern, count in counts.items() if count == max(counts.values()) > 0]
    if not patterns:
        return np.full(len(cells), np.nan)
    candidates = [_parse_seconds(cells, pattern, _normalize_timestamp) for pattern in patterns]
    seconds = min(candidates, key=lambda candidate: np.isnan(candidate).sum())
    for other in (candidate for candidate in candidates if candidate is not seconds):
        is_different = np.abs(other - seconds) > 0
        if is_different.any() and np.isnan(other).sum() == np.isnan(seconds).sum():
            raise InputError(
                f"{cells[int(is_different.argmax())]!r} may have its day or its month first; "
                f'set [log] date_format, such as "{patterns[0].replace("%.f", ".%f")}"'
            )
    return seconds


def _normalize_decimal_mark(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.replace(r"(:\d\d),(\d)", "${1}.${2}")


def _normalize_timestamp(cells: pl.Series) -> pl.Series:
    return (
        _normalize_decimal_mark(cells).str.replace(",", "", literal=True).str.replace(" ?(Z|UTC)$", "+00:00")
    )


def _has_date(pattern: str) -> bool:
    return re.search(r"%-?[dejFDs+]", pattern) is not None


def _parse_nanoseconds(cells: pl.Series, pattern: str) -> pl.Series:
    try:
        if pattern == MINUTES_FORMAT:
            return ("00:" + cells).str.to_time(TIME_FORMATS[0], strict=False, cache=False).cast(pl.Int64)
        if not _has_date(pattern):
            return cells.str.to_time(pattern, strict=False, cache=False).cast(pl.Int64)
        return cells.str.to_datetime(pattern, time_unit="ns", strict=False, cache=False).cast(pl.Int64)
    except pl.exceptions.PolarsError:
        raise InputError(f"[log] date_format {pattern!r} is not a date and time in strftime codes") from None


def _parse_seconds(cells: pl.Series, pattern: str, normalize: Callable[[pl.Series], pl.Series]) -> Floats:
    """Cells formatted like the middle one are parsed at a fixed width, which is several times faster."""
    example = cells.slice(len(cells) // 2, 1)
    timestamps_ns = pl.repeat(None, len(cells), dtype=pl.Int64, eager=True)
    if match := FIXED_WIDTH_FRACTION.search(example.item() or ""):
        fixed_pattern = re.sub(r"%\.f ?(%#z)?$", f"{match[1]}%{len(match[2])}f{match[3] or ''}", pattern)
        zone_offset_ns = (
            _parse_nanoseconds(normalize(example), pattern) - _parse_nanoseconds(example, fixed_pattern)
        ).item()
        if zone_offset_ns is not None:
            timestamps_ns = _parse_nanoseconds(cells, fixed_pattern) + zone_offset_ns
    is_unparsed = timestamps_ns.is_null()
    timestamps_ns.scatter(
        is_unparsed.arg_true(), _parse_nanoseconds(normalize(cells.filter(is_unparsed)), pattern)
    )
    valid_ns = timestamps_ns.drop_nulls().to_numpy()
    if not _has_date(pattern):
        valid_ns = np.unwrap(valid_ns, period=HOUR_NS if pattern == MINUTES_FORMAT else 24 * HOUR_NS)
    seconds = np.full(len(cells), np.nan)
    if len(valid_ns):
        seconds[timestamps_ns.is_not_null().to_numpy()] = (valid_ns - valid_ns.min()) / 1e9
    return seconds


# Sorting and clock resets


def split_recordings(channels: Mapping[str, LogSamples]) -> list[Recording]:
    """Sort each channel by time, and start a new recording at each clock reset.

    An interval in which the channels do not overlap is dropped.
    """
    if sum(_compute_trend(samples.times) for samples in channels.values()) < 0:
        channels = {
            name: LogSamples(-s.lines[::-1], s.times[::-1], s.values[::-1]) for name, s in channels.items()
        }
    series_by_channel = {
        name: [_sort_samples(name, channels[name], slice(*bounds)) for bounds in pairwise([0, *starts, None])]
        for name, starts in _find_recording_starts(channels).items()
    }
    segments = [dict(zip(series_by_channel, series)) for series in zip(*series_by_channel.values())]
    usable_segments = [segment for segment in segments if _has_overlap(segment)]
    if not usable_segments:
        raise InputError(
            f"too few rows: there is no time interval in which every channel has {MIN_SAMPLES} samples; "
            "check the time column, or record for longer"
        )
    return [
        Recording(_shift_to_zero(segment) if len(segments) > 1 else segment) for segment in usable_segments
    ]


def _compute_trend(times: Floats) -> int:
    """Return ascending minus descending pairs. Pairs are `lag` rows apart, as adjacent rows may be swapped."""
    lag = LONG_RUN if len(times) > LONG_RUN**2 else 1
    stride = 1 + len(times) // MAX_COMPARED_PAIRS
    later, earlier = times[lag::stride], times[:-lag:stride]
    return int(np.count_nonzero(later > earlier) - np.count_nonzero(later < earlier))


def _find_recording_starts(channels: Mapping[str, LogSamples]) -> dict[str, list[int]]:
    """Return, for each channel, the index of the first sample of every recording after the first."""
    resets = {name: _find_clock_resets(samples) for name, samples in channels.items()}
    lines = {name: samples.lines for name, samples in channels.items()}
    is_grouped_by_channel = max(each[0] for each in lines.values()) > min(each[-1] for each in lines.values())
    if is_grouped_by_channel and len(set(map(len, resets.values()))) == 1:
        return resets
    boundaries = [(lines[name][index], lines[name][index - 1]) for name in resets for index in resets[name]]
    start_lines: list[int] = []
    for line_after, line_before in sorted(boundaries):  # overlapping boundaries are the same reset
        if not start_lines or start_lines[-1] <= line_before:
            start_lines.append(line_after)
    return {name: np.searchsorted(each, start_lines).tolist() for name, each in lines.items()}


def _find_clock_resets(samples: LogSamples) -> list[int]:
    """Return the indices of the samples that follow a reset or a backward step of the clock.

    After a reset, the rows cover an interval that consecutive earlier rows already cover, or lie well before
    all of them. Rows that were only written late fill a gap between the earlier rows instead.
    """
    _, times, values = samples
    backward_indices = np.flatnonzero(times[1:] < times[:-1]) + 1
    if not len(backward_indices):
        return []
    steps = np.diff(times)
    if len(backward_indices) > max(LONG_RUN, SHUFFLED_FRACTION * len(times)):
        is_reset = -steps[backward_indices - 1] > SHUFFLED_RESET_STEPS * np.median(np.abs(steps))
        return [int(index) for index in backward_indices[is_reset]]
    period = float(np.median(np.abs(steps[steps != 0])))
    is_disordered = len(backward_indices) > max(LONG_RUN, DISORDERED_FRACTION * len(times))
    min_run_length = LONG_RUN if is_disordered else SHORT_RUN
    order = np.argsort(times, kind="stable")
    sorted_times, starts = times[order], [0]
    for index, end in pairwise([*backward_indices.tolist(), len(times)]):
        late_count = int(np.searchsorted(times[index:end], times[index - 1], side="right"))
        if late_count < min_run_length:
            continue
        run = slice(index + late_count // 2 - 1, index + late_count)  # the first rows may be outliers
        first, last, origin = times[run][0], times[run][-1], times[starts[-1]]
        overlap = order[
            np.searchsorted(sorted_times, first) : np.searchsorted(sorted_times, last, side="right")
        ]
        overlap = overlap[(overlap >= starts[-1]) & (overlap < index)]
        is_duplicate = times[index] > origin and np.array_equal(values[overlap], values[run])
        is_covered = np.count_nonzero(np.diff(overlap) == 1) >= min(1 + late_count // 5, LONG_RUN)
        if (is_covered and not is_duplicate) or (
            late_count >= LONG_RUN
            and last < origin
            and last < times[starts[-1] : index].min() - GAP_PERIODS * period
        ):
            starts.append(index)
    return starts[1:]


def _sort_samples(name: str, samples: LogSamples, rows: slice) -> TimeSeries:
    """Sort `rows` by time, and keep the first sample of each timestamp."""
    times, values = samples.times[rows], samples.values[rows]
    if np.all(times[1:] > times[:-1]):
        return TimeSeries(np.ascontiguousarray(times), np.ascontiguousarray(values))
    unique_times, first_indices, inverse = np.unique(times, return_index=True, return_inverse=True)
    collision_count = np.count_nonzero(values != values[first_indices][inverse])
    if collision_count > max(LONG_RUN, MAX_COLLISION_FRACTION * len(times)):
        raise InputError(
            f"{collision_count} of {len(times)} samples of {name!r} share their timestamp with a different value; "
            "write the time column with more digits, and one device per column"
        )
    return TimeSeries(unique_times, values[first_indices])


def _has_overlap(segment: Mapping[str, TimeSeries]) -> bool:
    times = [series.times for series in segment.values()]
    return min(map(len, times)) >= MIN_SAMPLES and max(t[0] for t in times) <= min(t[-1] for t in times)


def _shift_to_zero(segment: Mapping[str, TimeSeries]) -> dict[str, TimeSeries]:
    start = min(series.times[0] for series in segment.values())
    return {name: TimeSeries(series.times - start, series.values) for name, series in segment.items()}
