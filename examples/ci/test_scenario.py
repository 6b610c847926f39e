"""A scripted test. It runs unchanged in virtual time, with --hil-realtime, and with --hil-port."""

import pytest

# The script gives the setpoints and faults, and decides when the run ends.
SCRIPTED = {"states.angle.setpoint": 0.0, "faults": [], "expect": {}, "phases.operate": 60.0}


def test_arm_moves_tolerates_a_clock_step_and_returns(bench):
    with bench.start("bench.toml", SCRIPTED) as handle:
        handle.set_reference({"angle": 0.5})
        handle.wait_until(lambda values: abs(values["angle"] - 0.5) < 0.01, timeout=2.0)

        handle.inject("angle", step="-20 ms")
        handle.wait(0.5)
        assert handle.get_values()["angle"] == pytest.approx(0.5, abs=0.1)

        handle.set_reference({"angle": 0.0})
        handle.wait_until(lambda values: abs(values["angle"]) < 0.01, timeout=2.0)
    assert handle.result.passed
