"""The plant node's real-time logic, run by the virtual-time scheduler."""

import numpy as np
from msgspec.structs import replace

from hil_controller import deploy, load_bench
from hil_controller.bench import runner
from hil_controller.nodes import plant
from hil_controller.runtime.virtual import run_virtual
from support.boards import create_motor_policy


def test_taking_samples_a_tick_early_changes_no_recorded_value(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "run_realtime", run_virtual)
    faults = [{"channel": "angle", "at": 0.12, "step": 0.5, "latency": 0.001}]
    changes = {
        "rate": 5000,
        "phases.operate": 0.3,
        "states.angle.setpoint": [[0, 1.0], [0.07, 0.5]],
        "faults": faults,
    }
    bench, policy = load_bench("motor", changes), replace(create_motor_policy(), rate=5000.0)
    actual = deploy(policy, bench, out=tmp_path / "early", report=False).run
    monkeypatch.setattr(plant, "MAX_DIVIDED_PERIOD_NS", 0)
    expected = deploy(policy, bench, out=tmp_path / "late", report=False).run
    assert any(status.sample_count == status.rig.tick_count - 1 for status in actual.statuses)
    np.testing.assert_array_equal(actual.trajectory.controls, expected.trajectory.controls)
    np.testing.assert_array_equal(actual.raw["angle"].stamps_ns, expected.raw["angle"].stamps_ns)
    assert actual.events == expected.events
