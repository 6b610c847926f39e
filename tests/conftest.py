from itertools import count

import pytest

from hil_controller import load_bench, run
from support.benches import write_spring_bench


@pytest.fixture
def spring(tmp_path):
    return write_spring_bench(tmp_path)


@pytest.fixture
def virtual(tmp_path):
    """A function that runs a bench in virtual time, with overrides."""
    run_indices = count()

    def run_virtual(bench, *overrides):
        out = tmp_path / f"run-{next(run_indices)}"
        return run(load_bench(bench, overrides), virtual=True, out=out, report=False)

    return run_virtual


DECAY_BENCH = """
rate = 200
plant = { kind = "linear", A = [[-2.0]], B = [2.0] }
phases.operate = 3.0
states.x1.initial = 1.0
controls.u1.limit = 100.0
controller.factory = "mine.py:make"
"""
FEEDFORWARD_CONTROLLER = """
def make():
    return lambda stamps, values: values["x1.setpoint"]
"""


@pytest.fixture
def decay(tmp_path):
    """A bench whose error is exp(-2t), and whose controller outputs the setpoint."""
    (tmp_path / "mine.py").write_text(FEEDFORWARD_CONTROLLER)
    (tmp_path / "decay.toml").write_text(DECAY_BENCH)
    return tmp_path / "decay.toml"


@pytest.fixture
def simulate(tmp_path_factory):
    """A function that runs a bench and writes its report."""

    def run_bench(source, changes=(), virtual=True):
        return run(load_bench(source, changes), virtual=virtual, out=tmp_path_factory.mktemp("run"))

    return run_bench
