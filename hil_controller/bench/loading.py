"""The bench file loader, bound to the registered back ends."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hil_controller.backends.registry import get_plant_table_type
from hil_controller.config.bench import Bench
from hil_controller.config.loader import BenchDocument, BenchSource, Overrides, read_bench_document


def load_bench(source: BenchSource, overrides: Overrides = ()) -> Bench:
    """Load a bench from a TOML file, a preset name or another bench.

    `overrides` maps dotted keys to values, or lists them as "dotted.key=value". A `*` in a key matches the
    existing names, as in "states.*.latency". Raises InputError if the bench is invalid.
    """
    return create_bench_loader(source)(overrides)


def create_bench_loader(source: BenchSource) -> Callable[[Overrides], Bench]:
    """Read `source` once, and return a function that builds a bench from it for any overrides."""
    return partial(read_bench_document(source).build_bench, get_plant_table_type)


def validate_bench(tables: dict[str, Any]) -> Bench:
    """Build a bench from parsed TOML tables. Paths are relative to the working directory."""
    return BenchDocument(tables, label=tables.get("name", "bench")).build_bench(get_plant_table_type)
