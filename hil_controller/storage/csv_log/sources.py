"""Opens a log file as CSV text. Binary formats are converted, so that one parser handles titles, units and dates."""

import codecs
import csv
import gzip
import io
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO, cast

import numpy as np
import polars as pl
import polars.selectors as cs
lazy from openpyxl import load_workbook
lazy from scipy.io import loadmat

from hil_controller.common.arrays import Floats
from hil_drivers.errors import InputError

WINDOWS_1252_FALLBACK = "hil_windows_1252"  # codec error handler for bytes that are not UTF-8


def open_log_text(path: Path) -> TextIO:
    """Open `path` according to its suffix: .gz, .mat, .parquet, .xlsx, or else text."""
    suffix = path.suffix.lower()
    if suffix not in CONVERTERS:
        open_file: Callable[..., Any] = gzip.open if suffix == ".gz" else open
        return cast(TextIO, open_file(path, "rt", encoding="utf-8-sig", errors=WINDOWS_1252_FALLBACK))
    try:
        return io.StringIO(CONVERTERS[suffix](path))
    except InputError:
        raise
    except Exception as error:  # each library raises many types for a malformed file
        hint = "save it with the option -v7" if suffix == ".mat" else "export it again, or as CSV"
        raise InputError(f"cannot read it as a {suffix} file ({str(error)[:100]!r}); {hint}") from None


def _decode_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    error = cast(UnicodeDecodeError, error)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


def _convert_parquet(path: Path) -> str:
    table = pl.read_parquet(path, glob=False).drop(cs.nested() | cs.binary())
    seconds = (cs.duration().dt.total_nanoseconds() / 1e9).name.suffix(" (s)")
    return table.with_columns(cs.boolean().cast(pl.Int8), seconds).drop(cs.duration()).write_csv()


def _convert_workbook(path: Path) -> str:
    """Convert the sheet with the most rows. A formula gives its last computed value."""
    with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
        rows = max((list(sheet.values) for sheet in workbook.worksheets), key=len)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _convert_mat(path: Path) -> str:
    """Convert the longest numeric vectors. Column k of a matrix M is named M_k, and field f of a struct S is S.f."""
    variables = {name: value for name, value in loadmat(path, simplify_cells=True).items() if name[0] != "_"}
    while len(variables) == 1 and isinstance(fields := next(iter(variables.values())), dict):
        variables = fields
    columns = {name: column for key, value in variables.items() for name, column in _iter_columns(key, value)}
    row_count = max(map(len, columns.values()), default=0)
    if not row_count:
        raise InputError(
            "it contains no numeric vectors; save each signal as a vector, not as a table or an object"
        )
    return pl.DataFrame(
        {name: column for name, column in columns.items() if len(column) == row_count}
    ).write_csv()


def _iter_columns(name: str, value: Any) -> Iterator[tuple[str, Floats]]:
    if isinstance(value, dict):
        for key, field in value.items():
            yield from _iter_columns(f"{name}.{key}", field)
    elif isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _iter_columns(f"{name}_{number}", item)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if value.ndim == 1:
            yield name, value.astype(float)
        elif value.ndim == 2:
            yield from _iter_columns(name, list(value.T if value.shape[0] >= value.shape[1] else value))


codecs.register_error(WINDOWS_1252_FALLBACK, _decode_as_windows_1252)
CONVERTERS = {".mat": _convert_mat, ".parquet": _convert_parquet, ".xlsx": _convert_workbook}
