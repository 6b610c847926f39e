import shutil

import pytest

from hil_controller import load_bench, run
from support.benches import write_spring_bench

OVERRIDES = {
    "phases.operate": 8,
    "states.p.setpoint": [[0, 0.0], [2, 0.5], [5, -0.5]],
    "states.v.noise": 0.01,
    "faults": [{"channel": "v", "at": 6, "duration": 0.5, "death": True}],
    "expect": {
        "after": 0.5,
        "peak_error": {"p": 2.0},
        "rms_error": {"p": 2.0},
        "settling": {"p": {"band": 0.05, "within": 3.0}},
    },
}


@pytest.fixture(scope="session")
def recorded_run(tmp_path_factory):
    """A run that explores for 3 s, then tracks setpoints for 8 s with a sensor outage of 0.5 s."""
    directory = tmp_path_factory.mktemp("recorded")
    bench = load_bench(write_spring_bench(directory), OVERRIDES)
    return run(bench, virtual=True, out=directory / "run", report=False).run


@pytest.fixture
def run_directory(recorded_run, tmp_path):
    """A modifiable copy of `recorded_run`."""
    return shutil.copytree(recorded_run.path, tmp_path / "run")
