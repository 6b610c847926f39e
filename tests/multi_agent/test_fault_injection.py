"""Scheduled [[faults]] in a multi-agent run."""

import numpy as np
import pytest

from support.agents import IDEAL_SENSORS, compute_attacks, get_positions

FAULT_TICKS = slice(155, 249)  # the fault lasts from 3 s to 5 s, at 50 Hz
TICKS_BEFORE, TICKS_AFTER = slice(0, 149), slice(252, 300)


@pytest.fixture
def run_with_fault(run_agents):
    def run_with_fault(channel, **fault):
        faults = [{"channel": channel, "at": 3.0, "duration": 2.0, **fault}]
        result = run_agents(IDEAL_SENSORS | {"plant.attacks": [], "faults": faults, "phases.operate": 8.0})
        assert [e.kind for e in result.run.events if e.kind.startswith("fault")] == [
            "fault-injected",
            "fault-ended",
        ]
        assert (result.exit_code, result.summary["consensus"]) == (0, True)
        return result.run

    return run_with_fault


def compute_true_s(run, axis):
    """Return agent 2's s on the ring."""
    p = get_positions(run.trajectory)[:, :, axis]
    return 2 * p[:, 2] - p[:, 1] - p[:, 3]


def test_sensor_latency_delays_one_axis_during_fault(run_with_fault):
    run = run_with_fault("p2_x", latency=0.06)
    measured, expected = run.raw["s2_x"].values, compute_true_s(run, 0)
    assert measured[FAULT_TICKS] == pytest.approx(np.roll(expected, 3)[FAULT_TICKS])
    for ticks in TICKS_BEFORE, TICKS_AFTER:
        assert measured[ticks] == pytest.approx(expected[ticks])
    assert run.raw["s2_y"].values == pytest.approx(compute_true_s(run, 1))


def test_stuck_sensor_freezes_measurement(run_with_fault):
    measured = run_with_fault("p2_x", stuck=True).raw["s2_x"].values
    assert np.ptp(measured[FAULT_TICKS]) == 0 < np.ptp(measured[TICKS_AFTER])


@pytest.mark.parametrize("loss", [0.5, 1.0])
def test_lost_measurements_are_logged_and_controls_stay_finite(run_with_fault, loss):
    run = run_with_fault("p2_x", loss=loss)
    assert np.isnan(run.raw["s2_x"].values[FAULT_TICKS]).mean() == pytest.approx(loss, abs=0.15)
    assert np.isfinite(run.trajectory.controls).all()


def test_actuator_quantizer_changes_applied_control(run_with_fault):
    run = run_with_fault("u2_y", quantizer={"kind": "uniform", "step": 0.5})
    u = run.raw["u2_y"].values
    assert not np.any(u[FAULT_TICKS] % 0.5)
    assert np.all(u[TICKS_AFTER] % 0.5)
    assert compute_attacks(run.trajectory) == pytest.approx(0, abs=1e-9)


def test_actuator_latency_delays_motion(run_with_fault):
    run = run_with_fault("u2_y", latency=0.04)
    velocity = 50 * np.diff(get_positions(run.trajectory)[:, 2, 1])
    assert velocity[FAULT_TICKS] == pytest.approx(np.roll(run.raw["u2_y"].values, 2)[FAULT_TICKS])


def test_clock_step_shifts_all_channels_of_one_agent(run_with_fault):
    run = run_with_fault("p2_x", step=0.25)
    for channel, expected_offset_s in ("p2_x", 0.25), ("u2_y", 0.25), ("s2_y", 0.25), ("p1_x", 0.0):
        offsets_s = run.raw[channel].stamps_ns * 1e-9 - run.trajectory.times
        assert offsets_s[FAULT_TICKS] == pytest.approx(expected_offset_s, abs=1e-9)
        assert offsets_s[TICKS_AFTER] == pytest.approx(0, abs=1e-9)


def test_temporary_death_disconnects_and_reconnects_agent(run_with_fault):
    run = run_with_fault("u2_x", death=True)
    assert [(e.kind, e.data["agent"]) for e in run.events if "agent" in e.data] == [
        ("silent", 2),
        ("back", 2),
    ]
    controls = run.trajectory.controls[160:250]
    assert not controls[:, 4:6].any()
    assert controls[:, :4].all()


@pytest.mark.parametrize("method", ["online", "reconciled"])
def test_others_reach_consensus_after_permanent_death(run_agents, method):
    attacks = [{"agents": [1], "kind": "constant", "amplitude": 1.0}]
    faults = [{"channel": "p1_x", "at": 4.0, "death": True}]
    result = run_agents({"plant.attacks": attacks, "faults": faults, "learning.method": method})
    assert (result.exit_code, result.summary["lost_agents"], result.summary["consensus"]) == (0, [1], True)
    assert result.gain[1] == pytest.approx([-1, 2, -1, 0, 0])
