"""Detection of a CSV log's dialect: number format, column names, separator and header row."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from statistics import median_high

import polars as pl

from hil_controller.common.formatting import FORMULA_PREFIX
from hil_controller.storage.log_format import LogFormat
from hil_drivers.errors import InputError

type NumberedRow = tuple[int, list[str]]  # the number of the row's last line, and its cells

MISSING_VALUE_PATTERN = (
    r"(?i)^\s*(-*|#?n/?a|nat|null|none|[-+]?(nan(\(ind\))?|inf(inity)?|1\.#(qnan|ind|inf)0*))\s*$"
)
MINUS_SIGN = "\u2212"
THOUSANDS_SEPARATOR = {".": ",", ",": "."}  # by decimal mark
NUMBER_PATTERN = re.compile(rf"([-+{MINUS_SIGN}] *)?[.,]?\d[\d.,\u00a0\u202f']*(?<!,)([eE][-+]?\d+)?")

TIME_NAMES = ("time", "timestamp", "t", "datetime", "stamp", "seconds", "elapsed", "millis", "micros")
CHANNEL_NAMES = ("channel", "signal", "name", "sensor", "variable", "tag", "topic", "key", "field", "metric")
VALUE_NAMES = ("value", "val", "reading", "data", "measurement")
UNIT_SUFFIX = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]$")
# Without brackets, as in "angle_deg" or "speed_rad_s". Only spellings that are unlikely to mean anything else.
BARE_UNIT_SUFFIX = re.compile(r"[_ /,]((?i:deg[CF]?|rad|rpm|mm|cm|counts)|°[CF]?|mV|mA)([_/](?:per_)?s)?$")
MAX_LISTED_NAMES = 12  # in an error message
MAX_QUOTED_LENGTH = 40  # characters of a cell in an error message

SEPARATORS = "\t;|, "  # in order of precedence
HEAD_ROWS = 1000  # rows from which the dialect is detected
MAX_TRUNCATED_ROW_FRACTION = 0.1  # short rows that are more frequent than this are the logger's format
COMMENT = re.compile(r"\s*(#+|%+|//)\s*")
DIGIT = re.compile(r"\d")
NO_TABLE_MESSAGE = (
    "the file has too few rows of numbers, or is not UTF-8 text (for example UTF-16, or a workbook without the "
    "suffix .xlsx); save it as CSV (UTF-8) with a header row followed by rows of numbers"
)


# Numbers


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return NUMBER_PATTERN.fullmatch(cell.strip()) is not None


def is_missing(cells: pl.Series) -> pl.Series:
    """Return a mask of the cells that are empty, or denote a missing or non-finite value."""
    return cells.fill_null("").str.contains(MISSING_VALUE_PATTERN)


def normalize_numbers(cells: pl.Series, decimal_mark: str) -> pl.Series:
    """Rewrite `cells` with a decimal point and no thousands separators; null where the other mark is misused."""
    other_mark = THOUSANDS_SEPARATOR[decimal_mark]
    thousands = rf"[{other_mark} '\u00a0\u202f]"
    cell = pl.first()
    is_grouped = cell.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{decimal_mark}]\d*)?$")
    ungrouped = (
        pl.when(is_grouped)
        .then(cell.str.replace_all(thousands, ""))
        .when(~cell.str.contains(other_mark, literal=True))
        .then(cell)
    )
    stripped = (
        cells.str.strip_chars().str.replace(MINUS_SIGN, "-", literal=True).str.replace("^([-+]) +", "$1")
    )
    return stripped.to_frame().select(ungrouped.str.replace(decimal_mark, ".", literal=True)).to_series()


def parse_numbers(cells: pl.Series, decimal_mark: str) -> pl.Series:
    """Convert `cells` to floats, with null for each cell that is not a number."""
    return normalize_numbers(cells, decimal_mark).cast(pl.Float64, strict=False)


def detect_decimal_mark(layout: CsvLayout) -> str:
    """Return the decimal mark with which more of the sample cells parse. Raise InputError if it is ambiguous."""
    numbers = [(line, cell) for line, row in layout.sample_rows for cell in row if is_number(cell)]
    cells = pl.Series([cell for _, cell in numbers], dtype=pl.String)
    with_point, with_comma = parse_numbers(cells, "."), parse_numbers(cells, ",")
    if with_point.count() != with_comma.count():
        return "." if with_point.count() > with_comma.count() else ","
    for index in (with_point != with_comma).arg_true():
        line, cell = numbers[index]
        if layout.separator != "," or "," in cell:
            raise InputError(
                f"line {line}: {cell.strip()!r} may be {with_point[index]:g} or {with_comma[index]:g}; "
                'set decimal = "." or "," under [log]'
            )
    return "," if layout.separator == ";" else "."


def is_complete_number(cell: str, preceding_cells: Iterable[str], decimal_mark: str) -> bool:
    """Return whether `cell` cannot be truncated.

    That holds if no preceding cell has more fraction digits, and all have an exponent of the same length.
    """
    lengths = {_count_digits(other, decimal_mark) for other in preceding_cells if other.strip()}
    fraction_length, exponent_length = _count_digits(cell, decimal_mark)
    return (
        fraction_length > 0
        and max(lengths, default=None) == (fraction_length, exponent_length)
        and all(length == exponent_length for _, length in lengths)
    )


def _count_digits(cell: str, decimal_mark: str) -> tuple[int, int]:
    """Return the lengths of the fraction and of the exponent, including its "e"."""
    mantissa, e, exponent = cell.strip().lower().partition("e")
    return len(mantissa.partition(decimal_mark)[2]), len(e + exponent)


# Column names


def normalize_name(name: str) -> str:
    """Fold letter case, Unicode compatibility forms, whitespace and underscores."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def strip_unit(name: str) -> str:
    """Normalize `name`, and remove a trailing unit in brackets."""
    return UNIT_SUFFIX.sub("", normalize_name(name))


def get_unit(layout: CsvLayout, index: int, name: str) -> str:
    """Return the unit at the end of `name`, or else the cell of column `index` in the units row."""
    name = unicodedata.normalize("NFKC", name).strip()
    if match := BARE_UNIT_SUFFIX.search(name):
        return match[1] + ("/s" if match[2] else "")
    match = UNIT_SUFFIX.search(name)
    cell = get_cell(layout.units, index).strip().strip("()[]")
    return match[1].strip() if match else "" if is_number(cell) else cell


def find_matching_indices(requested_name: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the strictest matches: exact, else normalized, else without the unit."""
    for key, candidates in (
        (requested_name, names),
        (normalize_name(requested_name), map(normalize_name, names)),
        (normalize_name(requested_name), map(strip_unit, names)),
    ):
        if indices := [index for index, name in enumerate(candidates) if name == key]:
            return indices
    return []


def find_unique_index(requested_name: str, names: Sequence[str], kind: str, bench_key: str) -> int:
    """Return the index of the only match. `kind` ("column" or "channel") and `bench_key` are for the error."""
    indices = find_matching_indices(requested_name, names)
    if len(indices) > 1:
        raise InputError(f"{len(indices)} {kind}s are named {requested_name!r}; rename all but one")
    if not indices:
        originals = {normalize_name(name): name for name in names if name}
        closest = get_close_matches(normalize_name(requested_name), originals, n=1)
        listing = ", ".join(map(quote_cell, islice(originals.values(), MAX_LISTED_NAMES)))
        listing += ", ..." if len(originals) > MAX_LISTED_NAMES else ""
        hint = f" (did you mean {originals[closest[0]]!r}?)" if closest else ""
        raise InputError(
            f"no {kind} {requested_name!r}{hint}; set {bench_key} to one that the log has: {listing or 'none'}"
        )
    return indices[0]


def find_conventional_indices(conventional_names: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that are among `conventional_names`, in the order of the latter."""
    stems = [strip_unit(name).removesuffix(" name").removesuffix(" id") for name in names]
    return [index for name in conventional_names for index, stem in enumerate(stems) if stem == name]


def quote_cell(cell: str) -> str:
    """Quote the start of `cell` for an error message."""
    return repr(cell[:MAX_QUOTED_LENGTH])


# Separator and header


@dataclass(frozen=True)
class CsvLayout:
    """The position and the columns of the table in a log."""

    separator: str
    names: list[str]
    header_line: int
    preamble: list[NumberedRow]  # titles and settings above the header
    sample_rows: list[NumberedRow]  # the first rows below the header that contain numbers
    units: list[str]  # the row directly below the header, which may contain units

    @property
    def min_cell_count(self) -> int:
        """A row with fewer cells is truncated. Some loggers omit trailing empty cells."""
        widths = sorted([len(self.names), *(len(cells) for _, cells in self.sample_rows)])
        return min(len(self.names), widths[max(1, int(MAX_TRUNCATED_ROW_FRACTION * len(widths)))])


def split_rows(text: str, separator: str, first_line: int = 1) -> Iterator[NumberedRow]:
    """Parse `text`, whose first line has the number `first_line`."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield first_line + reader.line_num - 1, cells


def get_cell(cells: Sequence[str], index: int) -> str:
    """Return `cells[index]`, or "" beyond the end of the row."""
    return cells[index] if index < len(cells) else ""


def detect_layout(
    text: str, requested_names: Collection[str], declared_names: Sequence[str] | None
) -> CsvLayout:
    """Detect the layout of the log that starts with `text`.

    The separator is the one that yields the most numeric cells. The header is the row with the most
    `requested_names` and conventional names, unless `declared_names` replace it.
    """
    if not text.strip():
        raise InputError("the file is empty; record or export the log again")
    rows_by_separator = {separator: _parse_head_rows(text, separator) for separator in SEPARATORS}
    separator = max(SEPARATORS, key=lambda s: sum(_count_numbers(cells) for _, cells in rows_by_separator[s]))
    rows = rows_by_separator[separator]
    widths = [len(cells) for _, cells in rows if _count_numbers(cells)]
    if not widths:
        raise InputError(NO_TABLE_MESSAGE)
    width = median_high(widths)
    if declared_names:
        header, body_index = list(declared_names), _find_first_data_row(rows, width)
        header_line, preamble = rows[body_index][0] - 1, rows[:body_index]
    else:
        header_index = _find_header_row(rows, separator, requested_names, width)
        header, body_index = _parse_header(rows[header_index][1], separator), header_index + 1
        header_line, preamble = rows[header_index][0], rows[:header_index]
    sample_rows = [row for row in rows[body_index:] if _is_data_row(row[1])]
    if not sample_rows:
        raise InputError(NO_TABLE_MESSAGE)
    complete_rows = sample_rows[:-1] or sample_rows
    if all(len(cells) == len(header) + 1 and not cells[-1].strip() for _, cells in complete_rows):
        header.append("")  # each row ends with a separator
    if declared_names and len(header) != width:
        raise InputError(
            f"its rows have {width} cells, but log.columns has {len(header)} names; name every column"
        )
    first_row = rows[body_index][1]
    units = [] if _count_numbers(first_row) > len(first_row) / 2 else first_row
    return CsvLayout(separator, header, header_line, preamble, sample_rows, units)


def _find_header_row(
    rows: list[NumberedRow], separator: str, requested_names: Collection[str], width: int
) -> int:
    expected_names = {normalize_name(name) for name in (*requested_names, *TIME_NAMES, *VALUE_NAMES)}
    scores = [_score_header(_parse_header(cells, separator), expected_names, width) for _, cells in rows]
    index = scores.index(max(scores))
    header = _parse_header(rows[index][1], separator)
    if _count_numbers(header) and expected_names.isdisjoint(map(normalize_name, header)):
        raise InputError(
            f"it has no header; name its {width} columns in log.columns (--columns for `hil init`), "
            'as in ["time", "heater", "temperature"]'
        )
    return index


def _find_first_data_row(rows: list[NumberedRow], width: int) -> int:
    """Skip the titles, which have another width or fewer numbers than a typical row."""
    counts = [_count_numbers(cells) * (len(cells) == width and _is_data_row(cells)) for _, cells in rows]
    min_count = median_high([count for count in counts if count] or [0])
    return next(index for index, count in enumerate(counts) if count >= min_count)


def _is_data_row(cells: Sequence[str]) -> bool:
    return _count_numbers(cells) > 0 and not COMMENT.match(cells[0])


def find_long_columns(
    layout: CsvLayout, log_format: LogFormat, requested_names: Collection[str]
) -> tuple[int, int] | None:
    """Return the indices of the channel and value columns of a long-format log, or None for a wide one."""
    is_declared = log_format.channel is not None or log_format.value is not None
    is_wide = requested_names and all(find_matching_indices(name, layout.names) for name in requested_names)
    if is_wide and not is_declared:
        return None
    candidates = {
        key: find_conventional_indices(conventional_names, layout.names)
        if name is None
        else [find_unique_index(name, layout.names, "column", f"[log] {key}")]
        for key, name, conventional_names in (
            ("channel", log_format.channel, CHANNEL_NAMES),
            ("value", log_format.value, VALUE_NAMES),
        )
    }
    if not is_declared and not all(candidates.values()):
        return None
    for key, indices in candidates.items():
        if len(indices) != 1:
            raise InputError(f"cannot determine which column contains each sample's {key}; set [log] {key}")
    return candidates["channel"][0], candidates["value"][0]


def _parse_head_rows(text: str, separator: str) -> list[NumberedRow]:
    head = "\n".join(line[: csv.field_size_limit()] for line in text.split("\n", HEAD_ROWS)[:HEAD_ROWS])
    try:
        return [row for row in islice(split_rows(head, separator), HEAD_ROWS) if any(map(str.strip, row[1]))]
    except csv.Error:  # with this separator, a quote is unterminated
        return []


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells)) if len(cells) > 1 else 0


def _parse_header(cells: Sequence[str], separator: str) -> list[str]:
    """Return the names in a header row, which may be written as a comment. Reverses `escape_csv_cell`."""
    comment_prefix = COMMENT.match(cells[0])
    first = cells[0][comment_prefix.end() :] if comment_prefix else cells[0]
    row = [first, *cells[1:]] if first or separator != " " else cells[1:]
    return [cell[1:] if re.match("'" + FORMULA_PREFIX, cell) else cell.strip() for cell in row]


def _score_header(row: Sequence[str], expected_names: Collection[str], width: int) -> tuple[int, bool, int]:
    names = {strip_unit(cell) for cell in row if not is_number(cell)} - {""}
    match_count = sum(name in expected_names for name in names) if len(row) > 1 else 0
    return match_count, len(row) == width, sum(not DIGIT.match(name) for name in names)
