"""Reading and writing of logs: CSV in the dialects of data loggers and spreadsheets, and binary tables.

A log is in wide format (one column per channel) or in long format (one row per sample).
"""

import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from hil_controller.common.arrays import Floats
from hil_controller.common.files import open_output_file
from hil_controller.common.formatting import escape_csv_cell
from hil_controller.signals.time_series import Recording
from hil_controller.storage.csv_log import dialect, timestamps
from hil_controller.storage.csv_log.dialect import CsvLayout
from hil_controller.storage.csv_log.parser import ChannelExtractor, RowParser, iter_text_blocks
from hil_controller.storage.csv_log.sources import open_log_text
from hil_controller.storage.log_conditioning import condition_recording, summarize_recordings
from hil_controller.storage.log_format import LogFormat, TimeUnit
from hil_drivers.errors import InputError

MAX_MISSING_TIMESTAMP_FRACTION = 0.05  # of rows; up to it they are skipped, and above it the log is rejected
MAX_LOG_BYTES = 4_000_000_000  # reading needs two to three times the file size in memory
# Loop rate over log rate. Milliseconds read as seconds give 1000, or 100 for a log ten times as fast as the loop.
MAX_UNLABELLED_RATE_RATIO = 50.0
DEFAULT_FORMAT = LogFormat()


@dataclass(frozen=True)
class LogColumn:
    """A column, or a channel of a long-format log, as far as the first block of the file shows it."""

    name: str
    unit: str  # as labelled, or ""
    values: Floats  # NaN for a cell that is not a number
    has_dates: bool = False
    is_channel: bool = False  # of a long-format log

    @property
    def finite_values(self) -> Floats:
        """`values` without the missing ones."""
        return self.values[np.isfinite(self.values)]


def read_log(path: str | Path, columns: Mapping[str, str], log_format: LogFormat) -> list[Recording]:
    """Read a log as one recording per interval between clock resets, with times in seconds from its start.

    `columns` maps each channel to its name in the log. The values are conditioned as in `condition_recording`.
    Raise InputError, naming the file and line, if the log is malformed or ambiguous, or contradicts `log_format`.
    """
    with _open_text_blocks(path) as blocks:
        if log_format.is_complete:
            blocks = iter(["".join(blocks).removesuffix("\n") + "\n"])
        head = next(blocks, "")
        layout = dialect.detect_layout(head, [log_format.time, *columns.values()], log_format.columns)
        channel_index, value_indices = _find_value_columns(layout, columns, log_format)
        time_column = _find_time_column(layout, log_format, is_long=channel_index is not None)
        parser = _create_parser(layout, log_format, time_column, set(value_indices.values()), channel_index)
        table = parser.parse_blocks(chain([head], blocks))
        if time_column:
            times = _parse_times(table, parser, log_format, time_column)
            table.drop_in_place(str(time_column.index))
        else:
            assert log_format.sample_period
            times = np.arange(table.height, dtype=float) * log_format.sample_period
        extractor = ChannelExtractor(table, times, parser)
        recordings = timestamps.split_recordings(
            {name: extractor.extract_samples(name, columns[name], value_indices[name]) for name in columns}
        )
        if time_column and not (time_column.unit or time_column.has_dates):
            _check_rate(recordings, log_format.loop_rate)
        units = {
            name: extractor.find_unit(name, column, value_indices[name]) if name in log_format.units else ""
            for name, column in columns.items()
        }
        recordings = [condition_recording(recording, units, log_format) for recording in recordings]
    if parser.truncated_line:
        message = "hil: %s: line %d has no line terminator; its last cell may be truncated and is skipped"
        logging.getLogger("hil").warning(message, path, parser.truncated_line)
    return recordings


def inspect_log(path: str | Path, log_format: LogFormat = DEFAULT_FORMAT) -> list[LogColumn]:
    """Return the named columns that contain numbers or dates, and then any long-format channels."""
    with _open_text_blocks(path) as blocks:
        head = next(blocks, "")
        layout = dialect.detect_layout(head, [log_format.time], log_format.columns)
        long_columns = dialect.find_long_columns(layout, log_format, []) or ()
        decimal_mark = log_format.decimal or dialect.detect_decimal_mark(layout)
        indices = [index for index, name in enumerate(layout.names) if name and index not in long_columns[:1]]
        key_index = [*dialect.find_conventional_indices(dialect.TIME_NAMES, layout.names), 0][0]
        table = RowParser(layout, decimal_mark, key_index, set(indices), set(long_columns[:1])).parse_blocks(
            [head]
        )
        columns = [
            LogColumn(
                name=layout.names[index],
                unit=dialect.get_unit(layout, index, layout.names[index]),
                values=table[str(index)].to_numpy(),
                has_dates=_has_dates(layout, index),
            )
            for index in indices
            if index not in long_columns
        ]
        if long_columns:
            labels, values = (
                table[str(long_columns[0])].cast(pl.String).str.strip_chars(),
                table[str(long_columns[1])],
            )
            for label in filter(None, labels.unique(maintain_order=True)):
                unit = dialect.get_unit(layout, long_columns[1], label)
                columns.append(
                    LogColumn(label, unit, values.filter(labels == label).to_numpy(), is_channel=True)
                )
        return [column for column in columns if column.has_dates or len(column.finite_values)]


def write_log(path: str | Path, chunks: Iterable[Mapping[str, Floats]]) -> None:
    """Write a wide-format log atomically. Each chunk holds further rows of the same columns."""
    with open_output_file(path) as file:
        for chunk in chunks:
            if not file.tell():
                file.write(",".join(map(escape_csv_cell, chunk)).encode() + b"\n")
                file.flush()  # polars bypasses Python's buffer
            pl.DataFrame(chunk, nan_to_null=True).write_csv(file, include_header=False)


@contextmanager
def _open_text_blocks(path: str | Path) -> Iterator[Iterator[str]]:
    """Yield the blocks of the file's text, and prefix `path` to each InputError raised in the context."""
    if Path(path).is_dir():
        raise InputError(f"{path}: this is a directory; specify a CSV file")
    try:
        _check_size(Path(path).stat().st_size)
        with open_log_text(Path(path)) as file:
            yield _limit_size(iter_text_blocks(file))
    except (OSError, EOFError, zlib.error) as error:  # the last two come from a damaged .gz file
        reason = getattr(error, "strerror", None) or ascii(str(error))
        raise InputError(f"{path}: cannot read ({reason}); check the path and the file") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _check_size(size: int) -> None:
    if size > MAX_LOG_BYTES:
        raise InputError(
            f"its size exceeds the limit of {MAX_LOG_BYTES / 1e9:g} GB; keep only the rows and columns that are needed"
        )


def _limit_size(blocks: Iterable[str]) -> Iterator[str]:
    """Apply the size limit after decompression."""
    size = 0
    for block in blocks:
        _check_size(size := size + len(block))
        yield block


def _find_value_columns(
    layout: CsvLayout, columns: Mapping[str, str], log_format: LogFormat
) -> tuple[int | None, dict[str, int]]:
    """Return the index of a long-format log's channel column, and the index of each channel's values."""
    if long_columns := dialect.find_long_columns(layout, log_format, columns.values()):
        return long_columns[0], dict.fromkeys(columns, long_columns[1])
    return None, {
        name: dialect.find_unique_index(column, layout.names, "column", f"the column of {name}")
        for name, column in columns.items()
    }


@dataclass(frozen=True)
class _TimeColumn:
    index: int
    has_dates: bool
    unit: TimeUnit | None  # None: neither declared nor labelled, and read as seconds


def _find_time_column(layout: CsvLayout, log_format: LogFormat, *, is_long: bool) -> _TimeColumn | None:
    """Return None if `sample_period` gives the times."""
    is_present = bool(dialect.find_matching_indices(log_format.time, layout.names))
    if log_format.sample_period:
        if is_long:
            raise InputError(
                "log.sample_period needs one row per instant, and this log has one row per sample"
            )
        if is_present:
            logging.getLogger("hil").warning("hil: log.sample_period replaces the column %r", log_format.time)
        return None
    bench_keys = "log.sample_period if it has no time column, or else [log] time"
    index = dialect.find_unique_index(log_format.time, layout.names, "column", bench_keys)
    if log_format.date_format is not None or _has_dates(layout, index):
        return _TimeColumn(index, True, None)
    unit_cell = dialect.get_cell(layout.units, index)
    return _TimeColumn(
        index, False, timestamps.resolve_time_unit(layout.names[index], unit_cell, log_format.time_unit)
    )


def _get_sample_cells(layout: CsvLayout, index: int) -> pl.Series:
    return pl.Series([dialect.get_cell(cells, index) for _, cells in layout.sample_rows])


def _has_dates(layout: CsvLayout, index: int) -> bool:
    sample = _get_sample_cells(layout, index)
    return sample.str.contains(r"\d[-/:]\d").sum() > len(sample) / 2


def _check_rate(recordings: list[Recording], loop_rate: float | None) -> None:
    log_rate = summarize_recordings(recordings)["rate"]
    if loop_rate and loop_rate > MAX_UNLABELLED_RATE_RATIO * log_rate:
        raise InputError(
            f"with time in seconds it is sampled at {log_rate:.3g} Hz, but `rate` is {loop_rate:g} Hz; "
            'set log.time_unit to "ms", "us" or "ns", or to "s" if that is correct'
        )


def _create_parser(
    layout: CsvLayout,
    log_format: LogFormat,
    time_column: _TimeColumn | None,
    value_indices: set[int],
    channel_index: int | None,
) -> RowParser:
    decimal_mark = log_format.decimal or dialect.detect_decimal_mark(layout)
    if time_column is None:
        return RowParser(layout, decimal_mark, min(value_indices), value_indices, set())
    index = time_column.index
    if index in value_indices:
        raise InputError(
            f"column {layout.names[index]!r} is both the time and a channel; choose another column"
        )
    numeric_indices, text_indices = set(value_indices), set() if channel_index is None else {channel_index}
    is_float = not time_column.has_dates and timestamps.can_parse_as_float(
        _get_sample_cells(layout, index), decimal_mark, time_column.unit or "s"
    )
    (numeric_indices if is_float else text_indices).add(index)
    return RowParser(layout, decimal_mark, index, numeric_indices, text_indices, channel_index)


def _parse_times(
    table: pl.DataFrame, parser: RowParser, log_format: LogFormat, column: _TimeColumn
) -> Floats:
    """Return each row's seconds since the start of the log, with NaN for a row that has no timestamp."""
    cells, name, has_dates = table[str(column.index)], parser.layout.names[column.index], column.has_dates
    if has_dates:
        times = timestamps.parse_date_timestamps(cells, log_format)
    else:
        times = timestamps.parse_numeric_timestamps(cells, parser.decimal_mark, column.unit or "s")
    invalid_cell = parser.invalid_cells.get(parser.time_index)
    if not np.isnan(times).any() and not invalid_cell:
        return times
    has_value = pl.any_horizontal(pl.col(str(index)).is_finite() for index in parser.numeric_indices)
    untimed_rows = table.filter(pl.Series(np.isnan(times))).filter(has_value)
    if cells.dtype == pl.String:
        invalid_rows = untimed_rows.filter(~dialect.is_missing(untimed_rows[cells.name]))
        invalid_cell = next(invalid_rows.select("line", cells.name).iter_rows(), None)
    last_timed_line = table["line"].to_numpy()[~np.isnan(times)].max(initial=0)
    # A label below the last timestamp starts a spreadsheet's summary rows, such as "Total".
    if invalid_cell and invalid_cell[0] > last_timed_line > 0 and invalid_cell[1].rstrip(": ").isalpha():
        untimed_rows = untimed_rows.filter(pl.col("line") < invalid_cell[0])
    elif invalid_cell:
        raise InputError(
            f"line {invalid_cell[0]}, column {name!r}: {dialect.quote_cell(invalid_cell[1])} is not a time; "
            f"correct or delete the line, or set [log] {'date_format' if has_dates else 'time'}"
        )
    if untimed_rows.height > max(1, MAX_MISSING_TIMESTAMP_FRACTION * table.height):
        raise InputError(
            f"line {untimed_rows['line'][0]} and {untimed_rows.height - 1} more have values but no time "
            f"in column {name!r}; add a timestamp to each row"
        )
    return times
