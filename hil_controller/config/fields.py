"""Field types of a bench file, and the base model of its tables."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from hil_drivers.control_law import Rows, to_rows

SECONDS_PER_UNIT = {  # matched as suffixes in this order, so "s" follows "ms"
    "ns": 1e-9,
    "us": 1e-6,
    "\u00b5s": 1e-6,
    "\u03bcs": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "min": 60.0,
    "h": 3600.0,
}
CASE_INSENSITIVE_KEYS = {"kind", "probe", "structure", "time_unit"}  # their string values are keywords


class ConfigError(ValueError):
    """An invalid value at `key`, a dotted path relative to the table being validated."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def suggest_choice(name: str, choices: Iterable[str]) -> str:
    """Return a hint for an unknown `name`: the most similar choice, or else the list of choices."""
    choices = list(choices)
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(name.lower(), by_lowercase, n=1)
    return f"did you mean {by_lowercase[matches[0]]}?" if matches else f"use one of {', '.join(choices)}"


def lowercase_keywords(value: Any) -> Any:
    """Lowercase a keyword, or the CASE_INSENSITIVE_KEYS entries of a table."""
    if not isinstance(value, dict):
        return value.lower() if isinstance(value, str) else value
    return dict(
        (key.lower(), item.lower())
        if key.lower() in CASE_INSENSITIVE_KEYS and isinstance(item, str)
        else (key, item)
        for key, item in value.items()
    )


class ConfigTable(BaseModel):
    """An immutable TOML table. Keys are case-insensitive, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, entries: Any) -> Any:
        if not isinstance(entries, dict):
            return entries
        field_names, table = {name.lower(): name for name in cls.model_fields}, {}
        for key, value in lowercase_keywords(entries).items():
            name = field_names.get(key.lower())
            if name is None:
                raise ConfigError(key, f"unknown key; {suggest_choice(key, cls.model_fields)}")
            if name in table:
                raise ConfigError(key, f"duplicate of the key {name}; remove one")
            table[name] = value
        return table


def resolve_path(path: str, info: ValidationInfo) -> str:
    """Return `path` as an absolute path; a relative one starts at the directory of the bench file."""
    return str(Path((info.context or {}).get("directory", "."), Path(path).expanduser()).resolve())


def resolve_function_reference(reference: str, info: ValidationInfo) -> str:
    """Return "file.py:function" with the absolute path of the file, which must exist."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f'{reference!r} is not a function reference; write "file.py:function"')
    return f"{_resolve_file(file, info)}:{name}"


def parse_matrix(key: str, value: float | list[Any], row_count: int, column_count: int, hint: str) -> Rows:
    """Return `value` as a matrix of the given shape. A single row or column may be a flat list.

    Raises ConfigError at `key` for another shape; `hint` says what the rows and columns are.
    """
    array, shape = np.array(value), (row_count, column_count)
    is_flat = array.ndim < 2 and array.size == row_count * column_count and 1 in shape
    if array.shape != shape and not is_flat:
        actual = " x ".join(map(str, np.atleast_2d(array).shape))
        raise ConfigError(key, f"the shape is {actual}; write {row_count} x {column_count}, {hint}")
    return to_rows(array.reshape(shape))


def _resolve_file(path: str, info: ValidationInfo) -> str:
    file = resolve_path(path, info)
    if not Path(file).is_file():
        raise ValueError(f"there is no file {file}; a path is relative to the bench file")
    return file


def _parse_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.lower().strip()
    unit = next(filter(text.endswith, SECONDS_PER_UNIT), "")
    try:
        return float(text.removesuffix(unit)) * SECONDS_PER_UNIT.get(unit, 1.0)
    except ValueError:
        raise ValueError(
            f'{value!r} is not a time; write seconds, or a number and a unit as in "2.5 ms"'
        ) from None


def _expand_symmetric_range(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, int | float) and value > 0:
        return -value, value
    raise ValueError("write a positive number, or [minimum, maximum]")


def _check_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("write [minimum, maximum], with the minimum less than the maximum")
    return bounds


def _parse_numbers(value: Any) -> Any:
    try:
        array = np.array(value, dtype=float)
    except ValueError, TypeError:
        raise ValueError("write numbers only, in rows of equal length") from None
    if array.ndim > 2 or not array.size or not np.isfinite(array).all():
        raise ValueError("write a finite number, a list of them or a list of rows")
    return array.tolist()


# Times are seconds, or strings with a unit.
Seconds = Annotated[float, BeforeValidator(_parse_seconds)]
Duration = Annotated[float, Field(ge=0), BeforeValidator(_parse_seconds)]
Period = Annotated[float, Field(gt=0), BeforeValidator(_parse_seconds)]
UnboundedDuration = Annotated[float, Field(ge=0, allow_inf_nan=True), BeforeValidator(_parse_seconds)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Range = Annotated[
    tuple[float, float], BeforeValidator(_expand_symmetric_range), AfterValidator(_check_ascending)
]
FrequencyBand = Annotated[tuple[Positive, Positive], AfterValidator(_check_ascending)]  # Hz
NumericArray = Annotated[float | list[Any], BeforeValidator(_parse_numbers)]
ResolvedPath = Annotated[str, AfterValidator(resolve_path)]  # need not exist
ExistingFile = Annotated[str, AfterValidator(_resolve_file)]
FunctionReference = Annotated[str, AfterValidator(resolve_function_reference)]

# Annotations of a union of tables that `kind` selects from.
KIND_DISCRIMINATOR = Field(discriminator="kind")
CASE_INSENSITIVE = BeforeValidator(lowercase_keywords)
