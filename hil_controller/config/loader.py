"""Reads a bench file, applies overrides, and reports a validation error in one line."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hil_controller.config.bench import MAX_NAME_LENGTH, Bench
from hil_controller.config.fields import ConfigError, ConfigTable, suggest_choice
from hil_controller.config.plant import PlantTable
from hil_controller.config.setpoints import copy_setpoint_files
from hil_drivers.errors import InputError

MAX_FILE_BYTES = 4 << 20  # a larger file is a log or a binary given by mistake

type BenchSource = str | os.PathLike[str] | Bench
type Overrides = Mapping[str, Any] | Iterable[str]


@dataclass(frozen=True)
class BenchDocument:
    """The tables of a bench file, parsed but not validated."""

    tables: dict[str, Any]
    label: str  # the prefix of error messages
    directory: Path = Path()  # the base of relative paths

    def build_bench(
        self, get_plant_table_type: Callable[[str], type[PlantTable]], overrides: Overrides = ()
    ) -> Bench:
        """Validate a copy with `overrides` applied. `get_plant_table_type` maps `plant.kind` to its class."""
        try:
            tables = deepcopy(self.tables)
            pairs = overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)
            for key, value in pairs:
                _apply_override(tables, key.split("."), value, key)
            return validate_table(
                Bench, tables, self.label, directory=self.directory, get_plant_table_type=get_plant_table_type
            )
        except RecursionError:
            raise InputError(f"{self.label}: tables are nested too deeply; shorten the dotted key") from None


def read_bench_document(source: BenchSource) -> BenchDocument:
    """Read a TOML file or a preset, or take the explicitly set keys of a bench."""
    if isinstance(source, Bench):
        return BenchDocument(source.model_dump(exclude_unset=True), source.name)
    file = find_bench_file(source)
    tables = _parse_file(file)
    if "name" not in map(str.lower, tables):
        tables = {"name": re.sub(r"[^\w.-]+", "-", file.stem)[:MAX_NAME_LENGTH]} | tables
    return BenchDocument(tables, str(source), file.parent)


def list_presets() -> dict[str, Path]:
    """Return the file of each preset, by name."""
    directory = Path(str(files("hil_controller.presets")))
    return {file.stem: file for file in sorted(directory.glob("*.toml"))}


def find_bench_file(source: str | os.PathLike[str]) -> Path:
    """Return `source` if it is a file, or else the file of the preset of that name."""
    file = Path(source)
    if file.exists() and not file.is_dir():
        return file
    if preset := list_presets().get(str(source).lower()):
        return preset
    raise InputError(f"{source}: no such bench file or preset; {suggest_choice(str(source), list_presets())}")


def format_bench(bench: Bench, setpoint_directory: Path | None = None) -> str:
    """Return `bench` as TOML, including every default value. It names copies in `setpoint_directory`, if given."""
    tables = bench.model_dump(exclude_none=True)
    if setpoint_directory:
        copy_setpoint_files(tables["states"], setpoint_directory)
    return tomli_w.dumps(tables)


def parse_override(text: str) -> tuple[str, Any]:
    """Split "dotted.key=value". A value that is not TOML, such as `paper` or `5ms`, is a string."""
    key, separator, value = text.partition("=")
    if not separator or not key.strip():
        raise InputError(f"--set {text}: write dotted.key=value")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError, RecursionError:
        return key.strip(), value.strip()


def validate_table[T: ConfigTable](
    table_type: type[T], entries: dict[str, Any], label: str, **context: Any
) -> T:
    """Validate `entries`, passing `context` to the validators. Raises InputError, prefixed with `label`."""
    try:
        return table_type.model_validate(entries, context=context)
    except ValidationError as error:
        details = error.errors()
        # Every member of a union reports an error; the one with the longest path is the most specific.
        related = (detail for detail in details if detail["loc"][:3] == details[0]["loc"][:3])
        deepest_detail = max(related, key=lambda detail: len(detail["loc"]))
        raise InputError(f"{label}: {_format_validation_error(deepest_detail, entries)}") from None


def _parse_file(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{file}: too large for a bench file; the maximum is {MAX_FILE_BYTES >> 20} MB")
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}; specify a readable bench file") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file}: not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file}: not valid TOML: {error}; correct that line") from error


def _apply_override(table: Any, key_path: list[str], value: Any, dotted_key: str) -> None:
    """Set `value` at `key_path` in `table`. Each component is a glob pattern or a list index."""
    pattern, *remaining_path = key_path
    if isinstance(table, list) and pattern.isdigit() and int(pattern) < len(table):
        keys: list[Any] = [int(pattern)]
    elif isinstance(table, dict):
        keys = [key for key in table if fnmatchcase(key.lower(), pattern.lower())]
        if not keys:
            if "*" in pattern:
                raise InputError(
                    f"--set {dotted_key}: {pattern} matches nothing; list the channels in the bench file"
                )
            table[pattern], keys = None, [pattern]
    else:
        raise InputError(f"--set {dotted_key}: the value has no element {pattern}; set the entire value")
    for key in keys:
        if not remaining_path:
            table[key] = deepcopy(value)
            continue
        if isinstance(table[key], tuple):
            table[key] = list(table[key])
        elif table[key] in (None, "auto"):
            table[key] = {}
        _apply_override(table[key], remaining_path, value, dotted_key)


def _format_validation_error(detail: ErrorDetails, entries: Any) -> str:
    context, key_path = detail.get("ctx", {}), _find_key_path(detail["loc"], entries)
    match detail["type"]:
        case "value_error":
            cause = context["error"]
            key_path += [cause.key] if isinstance(cause, ConfigError) else []
            message = str(cause)
        case "missing":
            key_path.append(str(detail["loc"][-1]))
            message = "this required key is missing"
        case "union_tag_not_found":
            key_path.append("kind")
            message = "this required key is missing"
        case "union_tag_invalid":
            key_path.append("kind")
            kinds = re.findall(r"'(.*?)'", context["expected_tags"])
            message = f"unknown kind {context['tag']!r}; {suggest_choice(context['tag'], kinds)}"
        case "model_type" | "dict_type" | "model_attributes_type":
            message = f"the value should be a table, not {detail['input']!r:.40}"
        case _:
            message = detail["msg"].replace("Input", "the value", 1).replace("tuple", "list")
            message += f", not {detail['input']!r:.40}"
    return f"{'.'.join(key_path)}: {message}"


def _find_key_path(location: tuple[int | str, ...], entries: Any) -> list[str]:
    """Return the components of a pydantic error location that are keys, without the names of union members."""
    key_path, has_skipped_tag = [], False
    for component in location:
        children = _index_entries(entries)
        if not has_skipped_tag and str(children.get("kind")).lower() == component:
            has_skipped_tag = True  # a key may have the same name as the tag, as `step` does
        elif str(component).lower() in children:
            entries, has_skipped_tag = children[str(component).lower()], False
            key_path.append(str(component))
    return key_path


def _index_entries(value: Any) -> dict[str, Any]:
    """Return the children of a table or list by lowercase key or index; a scalar has none."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    return {str(key).lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
