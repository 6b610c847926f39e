import numpy as np
import pytest

from support.benches import compute_gain_error, compute_spring_gain, run_hil
from support.boards import NS_PER_MS, VirtualPort, arm_motor_rig, requires_compiler, run_ticks

UNVERIFIED = "learning.method=paper", "learning.gate=false"
DURING, BEFORE, AFTER = slice(520, 740), slice(100, 500), slice(760, 1400)


def format_fault(keys, channel="v"):
    return f"faults=[{{at = 1.0, duration = 0.5, channel = '{channel}', {keys}}}]"


def compute_clock_error(result, channel):
    """Return the timestamp error, minus that of the bench's clock for 'v'."""
    times = result.run.trajectory.times
    return result.run.raw[channel].stamps_ns * 1e-9 - times - (-0.01 - 500e-6 * times)


def test_clock_step_is_estimated_and_does_not_bias_the_gain(spring, virtual):
    result = virtual(spring, "faults=[{at = 1.2, channel = 'v', step = '20 ms'}]")
    assert compute_clock_error(result, "v")[[599, 600]] == pytest.approx([0.0, 0.02], abs=1e-8)
    assert result.summary["clocks"]["v"]["offset"] == pytest.approx(0.02 - 0.01 - 500e-6 * 1.5, abs=3e-4)
    assert (result.passed, compute_gain_error(result.gain, compute_spring_gain()) < 0.01) == (True, True)
    assert [
        (e.time_ns // 10**8, e.data["step"]) for e in result.run.events if e.kind == "fault-injected"
    ] == [(11, 0.02)]


def test_drift_and_jitter_last_for_their_duration(spring, virtual):
    drift_error = compute_clock_error(virtual(spring, format_fault("drift_ppm = 2000"), *UNVERIFIED), "v")
    assert drift_error[[400, 625, 1000]] == pytest.approx([0, 0.0005, 0.001], abs=1e-5)
    jitter_error = compute_clock_error(virtual(spring, format_fault("jitter = '50 us'"), *UNVERIFIED), "v")
    assert [np.std(jitter_error[rows]) for rows in (BEFORE, DURING, AFTER)] == pytest.approx(
        [0, 50e-6, 0], abs=8e-6
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("latency = '10 ms'", lambda true: np.roll(true, 5)),
        ("stuck = true", lambda true: np.full_like(true, true[500])),
        ("quantizer = {kind = 'uniform', step = 0.5}", lambda true: np.round(true * 2) / 2),
    ],
)
def test_sensor_value_faults_last_for_their_duration(spring, virtual, keys, expected):
    run = virtual(spring, format_fault(keys), *UNVERIFIED).run
    true, measured = run.trajectory.states[:, 1], run.raw["v"].values
    assert measured[DURING] == pytest.approx(expected(true)[DURING])
    assert (measured[BEFORE].tolist(), measured[AFTER].tolist()) == (
        true[BEFORE].tolist(),
        true[AFTER].tolist(),
    )


def test_lost_values_are_counted_and_tolerated(spring, virtual):
    result = virtual(spring, "faults=[{channel = 'v', loss = 0.1}]")
    in_trial, _ = result.run.trajectory.split_at(result.run.get_phase_start("operate"))
    trial_rows = np.flatnonzero(in_trial.times > result.run.get_phase_start("trial") + 0.001)
    assert (
        result.summary["samples"]["lost"] == np.isnan(np.delete(result.run.raw["v"].values, trial_rows)).sum()
    )
    assert result.summary["samples"]["lost"] == pytest.approx(200, abs=4 * np.sqrt(2000 * 0.1 * 0.9))
    assert (result.passed, compute_gain_error(result.gain, compute_spring_gain()) < 0.01) == (True, True)


def test_total_sensor_loss_stops_the_rig(spring, virtual):
    result = virtual(spring, format_fault("loss = 1"))
    assert (result.exit_code, "v gave no usable value" in result.summary["fault"]) == (3, True)


def test_stuck_actuator_reports_the_applied_value(spring, virtual):
    result = virtual(spring, format_fault("stuck = true", "u"))
    assert np.ptp(result.run.raw["u"].values[DURING]) == 0
    assert compute_gain_error(result.gain, compute_spring_gain()) < 0.01


@requires_compiler
def test_emulated_board_applies_value_faults_from_arming():
    port = VirtualPort(overrides=["faults=[{at = 0.1, duration = 0.1, channel = 'angle', stuck = true}]"])
    port.sleep(300 * NS_PER_MS)
    rig = arm_motor_rig(port, volts=6.0)
    run_ticks(rig, port, 250)
    angle = rig.take_samples().values[:, 0]
    assert angle[90] < angle[101] == angle[198] < angle[202]


def test_dead_node_loses_samples_but_not_control(spring, virtual):
    nominal, result = virtual(spring), virtual(spring, format_fault("death = true"))
    assert (result.summary["samples"]["lost"], len(set(result.run.raw["v"].boot))) == (250, 2)
    assert result.run.trajectory.states[:1500] == pytest.approx(nominal.run.trajectory.states[:1500])
    assert compute_gain_error(result.gain, compute_spring_gain()) < 0.01


def test_log_is_replayed_with_injected_faults(spring, virtual, tmp_path):
    source = virtual(spring, "phases.operate=0").run
    assert run_hil("export", source.path, "--out", tmp_path / "log.csv").returncode == 0
    replay = (
        "plant={kind = 'replay', log = 'log.csv'}",
        "states.v.latency=8ms",
        "states.p.clock.drift_ppm=900",
    )
    result = virtual(spring, *replay)
    assert result.run.raw["u"].values[:1400] == pytest.approx(source.raw["u"].values[:1400])
    offsets = {name: clock["offset"] for name, clock in result.summary["clocks"].items()}
    assert offsets["v"] - offsets["u"] == pytest.approx(-0.01 - 500e-6 * 1.5 + 0.008, abs=5e-4)
    assert (result.passed, compute_gain_error(result.gain, compute_spring_gain()) < 0.01) == (True, True)
