"""The in-node loop of virtual time gives the same run as the loop that closes over the bus."""

import numpy as np
import pytest

from hil_controller.backends import topology
from support.benches import ROOT

BENCH = ROOT / "examples/ci/bench.toml"
SHORT_RUN = "phases.operate=0.6", "expect.after=0", "states.angle.setpoint=[[0, 0.5], [0.3, -0.3]]"
OVERRIDES_BY_CASE = {
    "clock faults": [
        "faults=[{channel = 'angle', at = 0.1, step = -0.02}, {channel = 'angle', at = 0.2, jitter = 1e-4}]",
        "controller.wrap_after=0.25",
    ],
    "lost values and dead nodes": [
        "faults=[{channel = 'angle', at = 0, loss = 0.5}, {channel = 'angle', at = 0.1, duration = 0.03, death = true},"
        "{channel = 'volts', at = 0.29, duration = 0.05, death = true}]"
    ],
    "tick at a sample's arrival": ["faults=[]", "controller.rate=125"],
    "fast, drifting controller": ["faults=[]", "controller.rate=1300", "controller.clock.drift_ppm=9000"],
    "command timeout": ["faults=[{channel = 'angle', at = 0.1, death = true}]"],
    "soft limit": ["faults=[{channel = 'angle', at = 0.01, latency = 0.1}]", "states.angle.limit=0.8"],
}


@pytest.mark.parametrize("case", OVERRIDES_BY_CASE)
def test_run_is_identical_to_one_over_the_bus(virtual, monkeypatch, case):
    actual = virtual(BENCH, *SHORT_RUN, *OVERRIDES_BY_CASE[case])
    monkeypatch.setattr(topology, "_configure_virtual_plant", lambda plant, bench: plant)
    expected = virtual(BENCH, *SHORT_RUN, *OVERRIDES_BY_CASE[case])
    assert np.ptp(expected.run.trajectory.controls) > 1
    np.testing.assert_array_equal(actual.run.trajectory.controls, expected.run.trajectory.controls)
    np.testing.assert_array_equal(actual.run.raw["angle"].stamps_ns, expected.run.raw["angle"].stamps_ns)
    assert actual.run.events == expected.run.events
    for key in "fault", "timing", "samples", "expectations":
        assert actual.summary[key] == expected.summary[key]
