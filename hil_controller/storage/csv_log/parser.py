"""Conversion of a log's text to a table, and of that table to the samples of each channel.

Well-formed rows are parsed in blocks by polars; irregular rows are parsed one at a time by the csv module.
"""

import csv
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import TextIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats
from hil_controller.storage.csv_log import dialect
from hil_controller.storage.csv_log.dialect import (
    COMMENT,
    DIGIT,
    CsvLayout,
    NumberedRow,
    get_cell,
    quote_cell,
)
from hil_controller.storage.csv_log.timestamps import LogSamples
from hil_drivers.errors import InputError

# By column index or channel name: the line number and text of the first cell that is not a number.
type InvalidCells = dict[int | str, tuple[int, str]]
type _ParsedBlock = tuple[pl.DataFrame, InvalidCells]

BLOCK_CHARACTERS = 1 << 22
MAX_CONCURRENT_BLOCKS = min(8, pl.thread_pool_size())
MAX_CELL_LINES = 100  # of a quoted cell that crosses the end of a block
STARTS_WITH_NUMBER = r'^[ "]*[-+.]?\d'
COMMON_NULL_VALUES = ["NA", "N/A", "#N/A", "null", "NULL", "None"]  # parsed without leaving the fast path
UNWRITTEN_SECTOR = "\0" * 128  # what a power failure leaves in a file
SERIAL_MONITOR_PREFIX = re.compile(
    r"^(\d\d:\d\d:\d\d\.\d{3} -> |\[[-\d ]*\d\d:\d\d:\d\d(\.\d+)?\] )", re.MULTILINE
)
PREFIX_SEARCH_CHARACTERS = 4096  # at the start of each block
MIN_GAP_PERIODS = 1.5  # a longer interval between two samples has at least one missing


def iter_text_blocks(file: TextIO) -> Iterator[str]:
    """Yield blocks of complete rows. Only the last block may lack its line terminator."""
    while text := file.read(BLOCK_CHARACTERS) + file.readline():
        is_in_quotes = '"' in text and text.count('"') % 2
        extra_lines: list[str] = []
        while is_in_quotes and len(extra_lines) < MAX_CELL_LINES:
            extra_lines.append(file.readline())
            is_in_quotes = not extra_lines[-1].count('"') % 2
        yield _strip_logger_artifacts("".join([text, *extra_lines]))


def _strip_logger_artifacts(text: str) -> str:
    """Blank the lines that contain an unwritten sector, and remove a serial monitor's timestamp prefixes."""
    text = text.rstrip("\0")
    if "\0" in text:
        text = "\n".join("" if UNWRITTEN_SECTOR in line else line for line in text.split("\n"))
    has_prefixes = SERIAL_MONITOR_PREFIX.search(text, 0, PREFIX_SEARCH_CHARACTERS)
    return SERIAL_MONITOR_PREFIX.sub("", text) if has_prefixes else text


@dataclass
class RowParser:
    """Builds a table with a `line` column, and a column named `str(index)` for each requested index."""

    layout: CsvLayout
    decimal_mark: str
    time_index: int  # or, with no time column, any numeric one: it tells data rows from titles
    numeric_indices: set[int]
    text_indices: set[int]
    channel_index: int | None = None  # in a long-format log
    invalid_cells: InvalidCells = field(default_factory=dict)
    truncated_line: int | None = None  # set if the last cell of the file was dropped

    def parse_blocks(self, blocks: Iterable[str]) -> pl.DataFrame:
        """Parse the rows below the header. `blocks` starts at the beginning of the file."""
        futures: list[Future[_ParsedBlock]] = []
        line = self.layout.header_line + 1
        with ThreadPoolExecutor(MAX_CONCURRENT_BLOCKS) as pool:
            for text in blocks:
                if not futures:
                    text = text.split("\n", self.layout.header_line)[-1]
                data = text.encode()
                line_count = _count_character(data, "\n")
                futures.append(pool.submit(self._parse_block, data, line, line_count))
                line += line_count
                if len(futures) > MAX_CONCURRENT_BLOCKS:  # bounds the read-ahead
                    futures[-1 - MAX_CONCURRENT_BLOCKS].result()
        self.invalid_cells = dict(ChainMap(*(future.result()[1] for future in futures)))
        return pl.concat([future.result()[0] for future in futures], rechunk=False)

    def _parse_block(self, data: bytes, first_line: int, line_count: int) -> _ParsedBlock:
        """Use the fastest of the three parsers that applies."""
        if data.endswith(b"\n"):
            lines = pl.int_range(first_line, first_line + line_count, dtype=pl.Int32, eager=True)
            if (frame := self._parse_regular_rows(data, lines)) is not None:
                return frame, {}
            if (parsed := self._parse_mixed_rows(data.decode(), lines)) is not None:
                return parsed
        return self._parse_irregular_rows(self._split_complete_rows(data.decode(), first_line))

    def _parse_regular_rows(
        self, data: bytes, lines: pl.Series, *, normalize_numbers: bool = False
    ) -> pl.DataFrame | None:
        """Return None unless each line is a full row whose numeric cells are all valid."""
        separator, width = self.layout.separator, len(self.layout.names)
        # polars would parse a "." thousands separator as a decimal point.
        normalize_numbers |= self.decimal_mark == "," and b"." in data
        float_indices = set() if normalize_numbers else self.numeric_indices
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=separator,
                schema={
                    str(i): pl.Float64 if i in float_indices else self._get_text_dtype(i)
                    for i in range(width)
                },
                null_values=COMMON_NULL_VALUES if b"N" in data or b"n" in data else None,  # slows the parser
                decimal_comma=self.decimal_mark == ",",
            )
        except pl.exceptions.PolarsError:
            return None
        may_have_short_rows = frame[:, -1].has_nulls()
        if frame.height != len(lines) or (
            may_have_short_rows and _count_character(data, separator) != len(lines) * (width - 1)
        ):
            return None
        frame = frame.select(*map(str, sorted(self.numeric_indices | self.text_indices)), line=lines)
        frame, invalid_cells = self._parse_numeric_columns(frame) if normalize_numbers else (frame, {})
        return None if invalid_cells else frame

    def _parse_mixed_rows(self, text: str, lines: pl.Series) -> _ParsedBlock | None:
        """Parse the regular and the irregular rows separately. Return None if a row spans several lines."""
        separator = self.layout.separator
        table = pl.DataFrame({"line": lines, "text": text.split("\n")[:-1]}).filter(pl.col("text") != "")
        if (table["text"].str.count_matches('"', literal=True) % 2 == 1).any():
            return None
        if separator == " ":  # aligned columns
            table = table.with_columns(pl.col("text").str.strip_chars().str.replace_all("  +", " "))
        is_regular = table["text"].str.count_matches(separator, literal=True) == len(self.layout.names) - 1
        is_regular &= table["text"].str.contains(STARTS_WITH_NUMBER)
        regular, irregular = table.filter(is_regular), table.filter(~is_regular)
        data = regular["text"].str.join("\n").item().encode() + b"\n"
        frame = self._parse_regular_rows(data, regular["line"])
        if frame is None:
            frame = self._parse_regular_rows(data, regular["line"], normalize_numbers=True)
        if frame is None:
            return None
        remainder, invalid_cells = self._parse_irregular_rows(
            row for line, cells in irregular.rows() for row in self._split_complete_rows(cells + "\n", line)
        )
        return pl.concat([frame, remainder]).sort("line"), invalid_cells

    def _parse_irregular_rows(self, rows: Iterable[NumberedRow]) -> _ParsedBlock:
        data_rows = list(self._iter_data_rows(rows))
        columns = [
            pl.Series(str(i), [get_cell(cells, i) for _, cells in data_rows], dtype=self._get_text_dtype(i))
            for i in sorted(self.numeric_indices | self.text_indices)
        ]
        lines = pl.Series("line", [line for line, _ in data_rows], dtype=pl.Int32)
        return self._parse_numeric_columns(pl.DataFrame([*columns, lines]))

    def _get_text_dtype(self, index: int) -> type[pl.DataType]:
        return pl.Categorical if index == self.channel_index else pl.String

    def _split_complete_rows(self, text: str, first_line: int) -> list[NumberedRow]:
        """Split `text` into rows, and blank the last cell of the file if it may be truncated."""
        rows: list[NumberedRow] = []
        try:
            rows.extend(dialect.split_rows(text, self.layout.separator, first_line))
        except csv.Error:
            raise _create_quote_error(rows, first_line) from None
        last_row = rows[-1][1] if rows else []
        if last_row and "\n" in last_row[-1] and text.count('"') % 2 and not text.rstrip().endswith('"'):
            raise _create_quote_error(rows[:-1], first_line)
        if last_row and not text.endswith("\n"):
            index = len(last_row) - 1
            preceding_cells = (get_cell(cells, index) for _, cells in rows[:-1])
            if not dialect.is_complete_number(last_row[index], preceding_cells, self.decimal_mark):
                had_value = index in self.numeric_indices and last_row[index].strip()
                self.truncated_line = rows[-1][0] if had_value else None
                last_row[index] = ""
        return rows

    def _iter_data_rows(self, rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
        """Skip truncated rows, comments, text rows, and repeated titles, headers and units."""
        header, min_cell_count = self.layout.names, self.layout.min_cell_count
        titles = {get_cell(cells, self.time_index) for _, cells in self.layout.preamble}
        if not DIGIT.search(unit := get_cell(self.layout.units, self.time_index)):
            titles.add(unit)
        titles.discard("")
        for line, cells in rows:
            if len(cells) < min_cell_count:
                continue
            timestamp = get_cell(cells, self.time_index)
            if not DIGIT.match(timestamp) and (
                COMMENT.match(cells[0]) or timestamp in titles or not any(map(dialect.is_number, cells))
            ):
                continue
            if cells[-1].strip() == header[-1] and _has_suffix(cells, header[1:]):
                continue  # a repeated header, possibly appended to a line that a restart truncated
            if any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"line {line} has {len(cells)} cells, but the header has {len(header)}; "
                    f"correct or delete the line, and quote any cell that contains {self.layout.separator!r}"
                )
            yield line, cells

    def _parse_numeric_columns(self, frame: pl.DataFrame) -> _ParsedBlock:
        invalid_cells: InvalidCells = {}
        for index in self.numeric_indices:
            column = str(index)
            values = dialect.parse_numbers(frame[column], self.decimal_mark)
            invalid_rows = frame.filter(values.is_null())
            invalid_rows = invalid_rows.filter(~dialect.is_missing(invalid_rows[column]))
            is_keyed_by_index = self.channel_index is None or index == self.time_index
            key_column = pl.lit(index) if is_keyed_by_index else pl.col(str(self.channel_index))
            first_rows = invalid_rows.with_columns(key=key_column).select("key", "line", column)
            invalid_cells |= {
                key: (line, cell) for key, line, cell in first_rows.unique("key", keep="first").rows()
            }
            frame = frame.with_columns(values)
        return frame, invalid_cells


def _count_character(data: bytes, character: str) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def _has_suffix(cells: list[str], suffix: list[str]) -> bool:
    return [cell.strip() for cell in cells[-len(suffix) :]] == suffix


def _create_quote_error(preceding_rows: list[NumberedRow], first_line: int) -> InputError:
    line = preceding_rows[-1][0] + 1 if preceding_rows else first_line
    return InputError(f"line {line}: unterminated quote, or a cell exceeds the size limit; correct the line")


class ChannelExtractor:
    """Selects the samples of each channel from the `table` that `parser` built. `times` has one value per row."""

    def __init__(self, table: pl.DataFrame, times: Floats, parser: RowParser) -> None:
        self._table, self._times, self._parser = table, times, parser

    def find_unit(self, name: str, column: str, value_index: int) -> str:
        """Return the unit with which the log labels a channel, or "". The parameters are as below."""
        layout = self._parser.layout
        is_wide = self._parser.channel_index is None
        label = layout.names[value_index] if is_wide else self._find_labels(name, column)[0]
        return dialect.get_unit(layout, value_index, label)

    def extract_samples(self, name: str, column: str, value_index: int) -> LogSamples:
        """Return channel `name`, which is called `column` in the log and has its values at `value_index`."""
        values = self._table[str(value_index)]
        if self._parser.channel_index is None:
            samples = LogSamples(self._lines, self._times, values.to_numpy())
            return self._select_valid_samples(samples, [value_index], name, column)
        labels = self._find_labels(name, column)
        mask = self._select_rows(labels)
        lines, times = self._table["line"].filter(mask).to_numpy(), self._times[mask.arg_true().to_numpy()]
        samples = LogSamples(lines, times, values.filter(mask).to_numpy())
        return self._select_valid_samples(samples, labels, name, column)

    @cached_property
    def _lines(self) -> NDArray[np.int32]:
        return self._table["line"].to_numpy()

    @cached_property
    def _all_labels(self) -> list[str]:
        return self._table[str(self._parser.channel_index)].unique().drop_nulls().to_list()

    def _find_labels(self, name: str, column: str) -> list[str]:
        """Return the labels of a channel in a long-format log.

        A label that differs only in case or spacing is included if its samples fill gaps in the channel. Two
        channels such as v and V are sampled concurrently instead.
        """
        candidates = sorted({label.strip() for label in self._all_labels})
        match = candidates[dialect.find_unique_index(column, candidates, "channel", f"the column of {name}")]
        labels = [label for label in self._all_labels if label.strip() == match]
        variants = [
            label
            for label in self._all_labels
            if label not in labels and _normalize_label(label) == _normalize_label(match)
        ]
        if variants:
            times = self._get_times(labels)
            labels += [label for label in variants if _is_within_gaps(self._get_times([label]), times)]
        return labels

    def _select_rows(self, labels: list[str]) -> pl.Series:
        return reduce(or_, (self._table[str(self._parser.channel_index)] == label for label in labels))

    def _get_times(self, labels: list[str]) -> Floats:
        times = self._times[self._select_rows(labels).arg_true().to_numpy()]
        return np.unique(times[np.isfinite(times)])

    def _select_valid_samples(
        self, samples: LogSamples, keys: Iterable[int | str], name: str, column: str
    ) -> LogSamples:
        """Keep the samples with a finite value and time. `keys` are the channel's keys in `invalid_cells`."""
        parser, (lines, times, values) = self._parser, samples
        invalid_cell = min(
            (parser.invalid_cells[key] for key in keys if key in parser.invalid_cells), default=None
        )
        if not (is_valid := np.isfinite(values)).any():
            example = f" (line {invalid_cell[0]} has {quote_cell(invalid_cell[1])})" if invalid_cell else ""
            raise InputError(
                f"column {column!r} contains no numbers{example}; choose another column for {name}"
            )
        if invalid_cell:
            line, cell = invalid_cell
            hint = "correct or empty the cell"
            if dialect.is_number(cell):
                hint = f"the decimal mark of this log is {parser.decimal_mark!r} (see [log] decimal)"
            raise InputError(f"line {line}, column {column!r}: {quote_cell(cell)} is not a number; {hint}")
        is_valid &= np.isfinite(times)
        rows = slice(None) if is_valid.all() else is_valid
        return LogSamples(lines[rows], times[rows], values[rows])


def _normalize_label(label: str) -> str:
    return dialect.normalize_name(label).rstrip(".")


def _is_within_gaps(times: Floats, other_times: Floats) -> bool:
    intervals = np.diff(other_times, prepend=-np.inf, append=np.inf)
    period = np.median(intervals[1:-1]) if len(other_times) > 1 else 0.0
    return bool(np.all(intervals[np.searchsorted(other_times, times)] > MIN_GAP_PERIODS * period))
