"""The points of a sweep: axes, grids, random draws and bisection; and the plan's validation and fingerprint.

The points depend only on the plan and on the verdicts, never on the order in which the cases finish.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import file_digest, sha256
from importlib.metadata import version
from itertools import product
from math import floor, inf, isfinite, prod
from modulefinder import ModuleFinder
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import tomli_w
from pydantic import TypeAdapter, ValidationError

from hil_controller.config.bench import Bench
from hil_controller.config.fields import SECONDS_PER_UNIT, Seconds
from hil_controller.config.loader import parse_override
from hil_drivers.errors import InputError

type Point = tuple[Any, ...]  # one value for each axis of the plan; the searched axis is last
type CaseResults = Mapping[str, CaseResult]  # keyed by repr(point)
type BenchFactory = Callable[[dict[str, Any]], Bench]  # loads the bench with the given overrides

SWEEP_FORMAT_VERSION = 1
MAX_RUNS = 100_000  # all results are held in memory
MAX_BISECTIONS = 16  # resolves 1.5e-5 of a scan interval
DEFAULT_COUNT = 5  # values in a range
INTEGER_TEST_OFFSET = 0.001  # added to an integer to test whether a key accepts fractions

NUMBER_PATTERN = r"[-+]?(?:\d+\.\d+|\d+|\.\d+)(?:e[-+]?\d+)?"
TIME_PATTERN = re.compile(rf"{NUMBER_PATTERN}\s*(?:{'|'.join(SECONDS_PER_UNIT)})", re.IGNORECASE)
RANGE_PATTERN = re.compile(
    rf"({NUMBER_PATTERN}\s*[^\W\d]*)\s*\.\.\s*({NUMBER_PATTERN}\s*[^\W\d]*)(?::(\d+))?(:log)?", re.IGNORECASE
)


@dataclass(frozen=True)
class SweepAxis:
    """The values of one bench key."""

    key: str
    values: tuple[Any, ...]  # all values of a list, or the two endpoints of a range
    unit: str = ""  # "s" if the values were written as times
    is_range: bool = False
    count: int | None = None
    is_logarithmic: bool = False
    is_integer: bool = False

    def interpolate_value(self, fraction: float) -> float:
        """Return the value at `fraction` (0 to 1) of a range."""
        start, end = self.values
        is_log = self.is_logarithmic
        value = start * (end / start) ** fraction if is_log else start * (1 - fraction) + end * fraction
        return round(value) if self.is_integer else _round_significant(value)

    def build_grid(self) -> list[Any]:
        """Return the distinct values. A linear integer range without `count` has every integer."""
        if not self.is_range:
            return list(self.values)
        count = self.count or self._count_integers() or DEFAULT_COUNT
        if count > MAX_RUNS:
            raise InputError(f"{self.key}: the range has {count:,} values; the maximum is {MAX_RUNS:,}")
        return list(dict.fromkeys(self.interpolate_value(i / (count - 1)) for i in range(count)))

    def draw_value(self, uniform_sample: float) -> Any:
        """Map `uniform_sample` from [0, 1) to a value."""
        if not self.is_range:
            return self.values[floor(uniform_sample * len(self.values))]
        if self.count:
            return self.interpolate_value(floor(uniform_sample * self.count) / (self.count - 1))
        if integer_count := self._count_integers():
            return floor(min(self.values) + uniform_sample * integer_count)
        return self.interpolate_value(uniform_sample)

    def _count_integers(self) -> int | None:
        is_enumerable = self.is_integer and not self.is_logarithmic
        return round(abs(self.values[1] - self.values[0])) + 1 if is_enumerable else None


def parse_axis(text: str) -> SweepAxis:
    """Parse "KEY=A,B,C" or "KEY=FROM..TO[:COUNT][:log]"."""
    key, _, values_text = map(str.strip, text.partition("="))
    if not key or not values_text:
        raise InputError(f"{text}: write KEY=A,B,C or KEY=FROM..TO, as in seed=1,2,3")
    if match := RANGE_PATTERN.fullmatch(values_text):
        return _parse_range(text, key, *match.groups())
    items = parse_override(f"{key}=[{values_text}]")[1]
    if not isinstance(items, list):  # not valid TOML: it has unquoted strings, such as 5ms
        items = [parse_override(f"{key}={item}")[1] for item in values_text.split(",")]
    if not items or "" in items:
        raise InputError(f"{text}: a value is missing; write KEY=A,B,C")
    values = [_parse_number(text, item) if _is_time(item) else item for item in items]
    distinct_values = tuple({repr(value): value for value in values}.values())
    return SweepAxis(key, distinct_values, "s" if any(map(_is_time, items)) else "")


def format_toml_value(value: Any) -> str:
    """Format `value` on one line, as in a bench file."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


def _is_time(value: Any) -> bool:
    return isinstance(value, str) and TIME_PATTERN.fullmatch(value) is not None


def _parse_range(text: str, key: str, first: str, last: str, count: str | None, log: str | None) -> SweepAxis:
    start, end = _parse_number(text, first), _parse_number(text, last)
    if start == end or (count and int(count) < 2):
        raise InputError(
            f"{text}: the range has only one value; FROM and TO must differ, and COUNT be at least 2"
        )
    if log and start * end <= 0:
        raise InputError(f"{text}: a log range cannot include zero; FROM and TO must have the same sign")
    unit = "s" if _is_time(first.strip()) or _is_time(last.strip()) else ""
    return SweepAxis(
        key, (start, end), unit, is_range=True, count=int(count) if count else None, is_logarithmic=bool(log)
    )


def _parse_number(axis_text: str, number_text: str) -> float:
    with suppress(ValidationError):
        if isfinite(value := TypeAdapter(Seconds).validate_python(number_text)):
            return _round_significant(value)
    raise InputError(f"{axis_text}: {number_text} is not a number or a time, such as 0.5 or 20ms")


def _round_significant(value: float) -> float:
    """Remove the rounding error, so that 3 * 0.1 becomes 0.3."""
    return float(f"{value:.14g}")


class CaseResult(msgspec.Struct, frozen=True):
    """The result of one run, as stored in rows.jsonl."""

    outcome: str  # passed, failed, refused, diverged, fault or invalid
    reason: str = ""
    measures: dict[str, float | int | None] = {}

    @property
    def passed(self) -> bool:
        """Whether the run met all its expectations."""
        return self.outcome == "passed"


@dataclass
class SearchState:
    """The progress of one cell. Without a search, a cell has a single point."""

    completed_points: list[Point] = field(default_factory=list)
    pending_points: list[Point] = field(default_factory=list)  # empty once the cell is finished
    last_pass: float | None = None  # the searched value up to which every case passed
    first_failure: float | None = None

    def add_points(self, points: list[Point], results: CaseResults) -> bool:
        """Record each point as completed or pending, and return whether none is pending."""
        for point in points:
            (self.completed_points if repr(point) in results else self.pending_points).append(point)
        return not self.pending_points


class SweepPlan(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """The options of a sweep, as stored in sweep.json."""

    format: int = SWEEP_FORMAT_VERSION
    name: str = ""
    command: tuple[str, ...] = ()  # the arguments of `hil run` that all cases share
    fingerprint: str = ""  # hash of everything that the results depend on
    vary: tuple[str, ...]
    draws: int | None  # None: a full grid
    seeds: int | None
    seed: int = 0  # the bench's: the first of the seeds, and the seed of the random draws
    search: str | None
    tolerance: float  # of the bisection, relative to the distance from the start of the range
    integer_keys: tuple[str, ...] = msgspec.field(default=(), name="whole")

    @cached_property
    def varied_axes(self) -> list[SweepAxis]:
        """The axes of `vary`."""
        return [self._parse_axis(text) for text in self.vary]

    @cached_property
    def cell_axes(self) -> list[SweepAxis]:
        """The varied axes, then the seed axis."""
        seed_axes = [SweepAxis("seed", tuple(range(self.seed, self.seed + self.seeds)))] if self.seeds else []
        return self.varied_axes + seed_axes

    @cached_property
    def search_axis(self) -> SweepAxis | None:
        """The axis of `search`."""
        return self._parse_axis(self.search) if self.search else None

    @property
    def axes(self) -> list[SweepAxis]:
        """All axes, in the order of a point's values."""
        return self.cell_axes + ([self.search_axis] if self.search_axis else [])

    @cached_property
    def cells(self) -> list[Point]:
        """The grid or the random draws. Each key has its own generator, so adding a key changes no other."""
        seed_grids = [axis.build_grid() for axis in self.cell_axes[len(self.varied_axes) :]]
        if self.draws is None:
            grids = [axis.build_grid() for axis in self.varied_axes] + seed_grids
            self._check_run_count(prod(map(len, grids)))
            return list(product(*grids))
        self._check_run_count(self.draws * (self.seeds or 1))
        generators = [(axis, Random(f"{self.seed} {axis.key}")) for axis in self.varied_axes]
        draws = [tuple(axis.draw_value(rng.random()) for axis, rng in generators) for _ in range(self.draws)]
        return [values + seed for values in draws for seed in product(*seed_grids)]

    def get_overrides(self, point: Point) -> dict[str, Any]:
        """Return the values of a point or a cell by bench key."""
        return {axis.key: value for axis, value in zip(self.axes, point)}

    def compute_search_state(self, cell: Point, results: CaseResults) -> SearchState:
        """Replay the search of `cell` on `results`, up to the first points that have no result.

        A search scans its range first, so that it brackets the first failure and not an arbitrary one. It then
        bisects until |first_failure - last_pass| <= tolerance * |first_failure - FROM|.
        """
        state, axis = SearchState(), self.search_axis
        if axis is None:
            state.add_points([cell], results)
            return state
        scan_grid = self._build_scan_grid(axis)
        if not state.add_points([(*cell, value) for value in scan_grid], results):
            return state
        for value in scan_grid:
            if not results[repr((*cell, value))].passed:
                state.first_failure = value
                break
            state.last_pass = value
        for _ in range(MAX_BISECTIONS):
            midpoint = self._compute_midpoint(axis, state)
            if midpoint is None or not state.add_points([(*cell, midpoint)], results):
                break
            if results[repr((*cell, midpoint))].passed:
                state.last_pass = midpoint
            else:
                state.first_failure = midpoint
        return state

    def _compute_midpoint(self, axis: SweepAxis, state: SearchState) -> float | None:
        """Return None if there is no bracket, or it has converged."""
        last_pass, first_failure = state.last_pass, state.first_failure
        if last_pass is None or first_failure is None:
            return None
        midpoint = replace(axis, values=(last_pass, first_failure)).interpolate_value(0.5)
        has_converged = abs(first_failure - last_pass) <= self.tolerance * abs(first_failure - axis.values[0])
        return None if has_converged or midpoint in (last_pass, first_failure) else midpoint

    @staticmethod
    def _build_scan_grid(axis: SweepAxis) -> list[float]:
        return replace(axis, count=axis.count or DEFAULT_COUNT).build_grid()

    def _parse_axis(self, text: str) -> SweepAxis:
        axis = parse_axis(text)
        return replace(axis, is_integer=axis.key in self.integer_keys)

    def _check_run_count(self, cell_count: int) -> None:
        runs_per_cell = (
            len(self._build_scan_grid(self.search_axis)) + MAX_BISECTIONS if self.search_axis else 1
        )
        if (run_count := cell_count * runs_per_cell) > MAX_RUNS:
            raise InputError(
                f"this sweep could take {run_count:,} runs, and the maximum is {MAX_RUNS:,}; "
                "use fewer values, seeds or draws"
            )


def prepare_plan(plan: SweepPlan, create_bench: BenchFactory) -> SweepPlan:
    """Validate `plan` with each listed value and endpoint; add its name, seed, integer keys and fingerprint."""
    _check_options(plan)
    axes = [*plan.varied_axes, *([plan.search_axis] if plan.search_axis else [])]
    first_values = {axis.key: axis.values[0] for axis in axes}
    benches = [create_bench(first_values)]
    benches += [create_bench(first_values | {axis.key: value}) for axis in axes for value in axis.values[1:]]
    integer_keys = tuple(axis.key for axis in axes if _is_integer_range(axis, first_values, create_bench))
    plan = msgspec.structs.replace(
        plan, name=benches[0].name, seed=benches[0].seed, integer_keys=integer_keys
    )
    return msgspec.structs.replace(plan, fingerprint=_compute_fingerprint(plan, benches))


def serialize_bench(bench: Bench) -> str:
    """Return `bench` as TOML with absolute paths, for a worker. Raise InputError if it cannot be swept."""
    if bench.phases.operate == inf:
        raise InputError(f"{bench.name}: phases.operate: a sweep's runs must end; give a number of seconds")
    if not bench.capabilities.supports_virtual_time:
        raise InputError(f"{bench.name}: plant: a sweep runs in virtual time; give a simulated plant")
    return tomli_w.dumps(bench.model_dump(exclude={"plot"}, exclude_unset=True, exclude_none=True))


def _check_options(plan: SweepPlan) -> None:
    for option, count in ("--random", plan.draws), ("--seeds", plan.seeds):
        if count is not None and not 1 <= count <= MAX_RUNS:
            raise InputError(f"{option} {count}: give a number from 1 to {MAX_RUNS:,}")
    keys = [axis.key.lower() for axis in plan.axes]
    if not keys:
        raise InputError("there is nothing to sweep; give --vary, --search or --seeds")
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{duplicates[0]}: the key is swept twice; specify it once")
    if plan.draws and not plan.vary:
        raise InputError("--random: there is nothing to draw; add --vary KEY=FROM..TO")
    if plan.search_axis and not plan.search_axis.is_range:
        raise InputError(f"--search {plan.search}: write KEY=FROM..TO, starting from a value that passes")
    if not 0 < plan.tolerance < 1:
        raise InputError(f"--tolerance {plan.tolerance:g}: give a fraction between 0 and 1, such as 0.01")


def _is_integer_range(axis: SweepAxis, first_values: dict[str, Any], create_bench: BenchFactory) -> bool:
    if not axis.is_range or not all(value.is_integer() for value in axis.values):
        return False
    try:
        create_bench(first_values | {axis.key: min(axis.values) + INTEGER_TEST_OFFSET})
    except InputError:
        return True
    return False


def _compute_fingerprint(plan: SweepPlan, benches: list[Bench]) -> str:
    """Hash the package version, the options, the benches, and the files that they reference or import."""
    digest = sha256(
        msgspec.json.encode([version("hil-controller"), msgspec.structs.replace(plan, command=())])
    )
    for bench in benches:
        digest.update(serialize_bench(bench).encode())
    paths = {path for bench in benches for path in _iter_referenced_files(bench)}
    for path in sorted(paths.union(*map(_find_sibling_imports, paths))):
        with suppress(OSError), path.open("rb") as file:
            digest.update(file_digest(file, sha256).digest())
    return digest.hexdigest()


def _iter_referenced_files(bench: Bench) -> Iterator[Path]:
    directory = Path(bench.controller.folder if bench.controller else ".")
    for text in _iter_strings(bench.model_dump(exclude_unset=True)):
        for name in text, text.rpartition(":")[0]:
            with suppress(OSError):
                if (directory / name).is_file():
                    yield (directory / name).resolve()


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def _find_sibling_imports(path: Path) -> set[Path]:
    """Return the modules that a Python file imports from its own directory, recursively."""
    if path.suffix != ".py":
        return set()
    finder = ModuleFinder([str(path.parent)])
    with suppress(SyntaxError, ValueError, OSError, AttributeError):  # the run reports these errors
        finder.run_script(str(path))
    return {Path(name) for module in finder.modules.values() if (name := vars(module)["__file__"])}
