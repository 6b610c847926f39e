"""Processes that start often import no slow library."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "other_libraries"),
    [
        ("cli", {"numpy", "zmq"}),
        (
            "runtime.node_process nodes.channel nodes.plant nodes.learner nodes.recorder nodes.controller",
            {"typer"},
        ),
    ],
)
def test_entry_module_imports_no_slow_library(modules, other_libraries):
    imports = "; ".join(f"import hil_controller.{module}" for module in modules.split())
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{imports}; import sys; print(*sys.modules)"], text=True
    )
    assert not set(loaded.split()) & ({"scipy", "polars", "pydantic", "matplotlib", "rich"} | other_libraries)
