import numpy as np
import pytest
from msgspec import structs

from hil_controller.control.problem import DesignGoals
from hil_controller.signals.time_series import Recording, TimeSeries
from support.learning_cases import (
    compute_relative_error,
    learn_cached_result,
    learn_state_feedback,
    record_cached_log,
)
from support.synthetic import CASES, convert_to_rows


def learn_f16_with_limits(**weights):
    """Learn with limits of +-4 on every state and +-20 on the control."""
    problem = CASES["f16"].problem
    states = tuple(structs.replace(state, limit=(-4.0, 4.0)) for state in problem.states)
    controls = (structs.replace(problem.controls[0], limit=(-20.0, 20.0)),)
    changes = {"Q": None, "R": None, "gamma": np.inf} | weights
    return learn_cached_result("f16", states=states, controls=controls, **changes).policy


def test_omitted_control_weight_comes_from_limits():
    low, high = (learn_f16_with_limits(Q=convert_to_rows(scale * np.eye(3))) for scale in (1e-3, 100.0))
    assert low.game.R[0] == high.game.R[0] == pytest.approx([1 / 20**2])
    assert np.linalg.norm(high.gain) > 100 * np.linalg.norm(low.gain)


def test_omitted_state_weight_comes_from_limits():
    high, low = (learn_f16_with_limits(R=((weight,),)) for weight in (1.0, 100.0))
    assert np.diag(low.game.Q) == pytest.approx([1 / 0.4**2] * 3)
    assert low.game.Q == high.game.Q
    assert np.linalg.norm(high.gain) > 10 * np.linalg.norm(low.gain)


def test_automatic_gamma_is_minimum_times_margin():
    assert learn_cached_result("f16", gamma=None).policy.game.gamma == pytest.approx(1.5 * 3.4647, rel=0.05)


def test_automatic_weights_are_invariant_to_units():
    problem = CASES["f16"].replace_problem(Q=None, R=None, gamma=None).problem
    recording = record_cached_log("f16", rho=0.98).recording
    factors = {"x1": 1e4, "x2": 1e-3, "x3": 1.0, "u1": 255.0, "a1": 1e-2}
    scaled_recording = Recording(
        {
            name: TimeSeries(series.times, series.values * factors[name])
            for name, series in recording.series.items()
        }
    )
    original, scaled = (
        learn_state_feedback(problem, [recording]),
        learn_state_feedback(problem, [scaled_recording]),
    )
    assert original.accepted and scaled.accepted
    unscaled_gain = np.array(scaled.policy.gain) * [1e4, 1e-3, 1.0] / 255
    assert compute_relative_error(unscaled_gain, original.policy.gain) < 0.03


def learn_pendulum_with_goals(delay_s=0.0, **goals):
    problem = CASES["pendulum"].problem
    states = structs.replace(problem.states[0], integral=True, limit=(-0.8, 0.8)), problem.states[1]
    controls = (structs.replace(problem.controls[0], limit=(-2.0, 2.0), latency=delay_s),)
    changes = {"Q": None, "R": None, "gamma": None, "design": DesignGoals(**goals)}
    return learn_cached_result("pendulum", states=states, controls=controls, **changes)


def test_automatic_weights_meet_design_goals():
    assert learn_pendulum_with_goals(0.005, max_sensitivity=1.3).margins.peak_sensitivity < 1.3
    assert learn_pendulum_with_goals(0.005).margins.peak_sensitivity > 1.3
    assert 3.0 < learn_pendulum_with_goals(bandwidth=4.0).margins.bandwidth <= 4.0


def test_unreachable_sensitivity_goal_does_not_collapse_weights():
    """With this delay the unstable pole forces a peak sensitivity above the goal."""
    result = learn_pendulum_with_goals(0.03, max_sensitivity=1.3)
    assert result.accepted and result.margins.peak_sensitivity > 1.3
    assert result.policy.integral_gain[0][0] > 0.1 * result.policy.gain[0][0]
