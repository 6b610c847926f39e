"""The arm preset learns to draw its path; the gate judges other paths for the same policy."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller import deploy, load_bench, load_run, run
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.signals.trajectory import SineTrajectory, TableTrajectory
from hil_controller.verification.trajectory_checks import check_trajectory
from hil_drivers.errors import UnsafePolicyError

LINK_LENGTHS = np.array([0.35, 0.30])  # m


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arm") / "run"
    result = run(load_bench("arm", {"phases.operate": 2.0}), virtual=True, out=directory, report=False)
    assert result.accepted and result.passed, result.summary
    return directory


@pytest.fixture(scope="module")
def policy(directory):
    return load_run(directory).policy


def measure_tip_error(directory, compute_angles):
    """Return the RMS distance between the true and the requested tip position, in m."""
    trajectory = load_run(directory).operating_trajectory
    actual, expected = (
        np.exp(1j * np.cumsum(angles, axis=1)) @ LINK_LENGTHS
        for angles in (
            trajectory.states[:, :2],
            np.column_stack(compute_angles(trajectory.times - trajectory.times[0])),
        )
    )
    return np.sqrt(np.mean(np.abs(actual - expected) ** 2))


def build_sine_overrides(frequency):
    return {
        "states.q1.setpoint": {"kind": "sine", "offset": 0.4, "amplitude": 0.2, "frequency": frequency},
        "states.q2.setpoint": {"kind": "sine", "offset": 1.3, "amplitude": 0.3, "frequency": frequency / 2},
        "phases.operate": 2.0,
    }


def check_shoulder_path(policy, trajectory, **changes):
    states = replace(policy.states[0], trajectory=trajectory, **changes), *policy.states[1:]
    check_trajectory(policy, states, policy.controls)


def test_tip_follows_the_path_within_a_millimeter(directory):
    error = measure_tip_error(
        directory, lambda t: (0.4 + 0.3 * np.sin(np.pi * t), 1.3 + 0.4 * np.sin(np.pi * t + 2.2))
    )
    assert error < 1e-3


def test_stored_policy_follows_a_new_path(directory, tmp_path):
    bench = load_bench("arm", build_sine_overrides(1.0))
    result = deploy(directory / "policy.json", bench, virtual=True, out=tmp_path / "run", report=False)
    error = measure_tip_error(
        tmp_path / "run", lambda t: (0.4 + 0.2 * np.sin(2 * np.pi * t), 1.3 + 0.3 * np.sin(np.pi * t))
    )
    assert result.summary["fault"] is None and error < 1e-3


def test_deploy_refuses_a_path_beyond_the_torque_limit(directory, tmp_path):
    bench = load_bench("arm", build_sine_overrides(3.5))
    with pytest.raises(
        UnsafePolicyError, match=r"at 0\.\d+ s the trajectory needs u1 beyond its limit of -20"
    ):
        deploy(directory / "policy.json", bench, virtual=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_step_in_a_table_is_refused_at_its_time_and_a_ramp_is_not(policy):
    check_shoulder_path(policy, TableTrajectory((0.0, 3.0, 4.0, 5.0), (0.2, 0.2, 0.6, 0.6)))
    with pytest.raises(PolicyRejectedError, match=r"needs u\d beyond its limit") as error:
        check_shoulder_path(policy, TableTrajectory((0.0, 3.0, 3.01, 5.0), (0.2, 0.2, 0.6, 0.6)))
    assert float(re.match(r"at (\S+) s", str(error.value))[1]) == pytest.approx(3.0, abs=0.05)


def test_step_is_found_in_a_table_of_several_days(policy):
    times = 0.0, 4000.0, 4000.01, 3e5
    with pytest.raises(PolicyRejectedError, match=r"at (3999\.9|4000)"):
        check_shoulder_path(policy, TableTrajectory(times, (0.2, 0.2, 0.6, 0.6)))


def test_rate_limit_is_checked(policy):
    states = *policy.states[:3], replace(policy.states[3], limit=(-1.0, 1.0))
    with pytest.raises(
        PolicyRejectedError, match=r"needs dq2 beyond its soft limit of -0\.9 \(the peak is -1\.26\)"
    ):
        check_trajectory(policy, states, policy.controls)


def test_path_outside_the_data_is_refused(policy):
    with pytest.raises(PolicyRejectedError, match=r"takes q1 to .* the data cover only") as error:
        check_shoulder_path(policy, SineTrajectory(0.4, 1.8, 0.05))
    assert error.value.needs_more_data


def test_third_trajectory_for_two_controls_is_refused(policy):
    states = *policy.states[:3], replace(policy.states[3], trajectory=SineTrajectory(0.0, 0.1, 0.5))
    with pytest.raises(PolicyRejectedError, match=r"at 0 s the trajectory needs dq2 = 0,"):
        check_trajectory(policy, states, policy.controls)


def test_loop_is_checked_along_the_path(policy):
    """A gravity term is added that makes the shoulder statically unstable beyond the feedback's stiffness."""
    inverse = policy.inverse_model
    terms, weights = (*inverse.terms, (0, 0, 0)), (*inverse.weights, (0.0, 0.0, 0.0, 0.0, -300.0, 0.0))
    policy = replace(policy, inverse_model=replace(inverse, terms=terms, weights=weights))
    controls = [replace(control, limit=(-1e4, 1e4)) for control in policy.controls]
    with pytest.raises(PolicyRejectedError, match=r"s of the trajectory \(q1 = .*\) the loop is unstable"):
        check_trajectory(policy, policy.states, controls)


def test_policy_without_inverse_model_is_refused(policy):
    with pytest.raises(PolicyRejectedError, match="no inverse model"):
        check_trajectory(replace(policy, inverse_model=None), policy.states, policy.controls)
