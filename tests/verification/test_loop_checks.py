import numpy as np
import pytest
from msgspec import structs

from support.learning_cases import (
    delay_states,
    learn_cached_result,
    learn_state_feedback,
    learn_with_modified_model,
    record_cached_log,
    scale_control_gain,
)
from support.synthetic import CASES, convert_to_rows


def is_diverging(case, policy, delay_s):
    """Return whether a small error grows in the nonlinear loop when the controls are delayed by `delay_s`."""
    controller, x, delay_line = policy.controller(), [1e-6, 0.0], [[0.0]] * round(delay_s * policy.rate)
    step, magnitudes = case.plant.create_step_function(1 / policy.rate, x, [0.0], [0.0]), []
    for _ in range(6000):
        measurements = [x[i] for i in policy.layout.measured_indices]
        delay_line.append((controller.step(measurements) - policy.bias).tolist())
        x = step(x, delay_line.pop(0), [0.0])
        magnitudes.append(abs(x[1]))
    return max(magnitudes[-1000:]) > max(magnitudes[2000:3000])


def learn_delayed_pendulum(delay_s, *, is_synchronized, **problem_changes):
    recording = delay_states(record_cached_log("pendulum"), delay_s, is_synchronized=is_synchronized)
    return learn_state_feedback(CASES["pendulum"].replace_problem(**problem_changes).problem, [recording])


@pytest.mark.parametrize("derived", [False, True])
def test_delay_margin_matches_simulated_stability_boundary(derived):
    case = CASES["pendulum"]
    angle, rate = case.problem.states
    states = structs.replace(angle, integral=True), structs.replace(rate, derived=derived)
    policy = learn_cached_result("pendulum", states=states).policy
    assert policy.verdict.accepted and (policy.filters[1] > 0) == derived
    assert not is_diverging(case, policy, policy.verdict.delay_margin - 0.001)
    assert is_diverging(case, policy, policy.verdict.delay_margin + 0.001)


def test_time_shift_without_clock_sync_is_recorded_as_unexplained():
    result = learn_delayed_pendulum(0.05, is_synchronized=False)
    assert result.accepted and result.policy.verdict.unexplained_shift == pytest.approx(0.05, abs=1e-3)


def test_time_shift_after_clock_sync_counts_as_delay():
    margin = learn_cached_result("pendulum").policy.verdict.delay_margin
    long, short = (learn_delayed_pendulum(delay_s, is_synchronized=True) for delay_s in (0.05, 0.01))
    assert not long.accepted and "delay of 50" in long.reason
    assert short.accepted and short.policy.verdict.unexplained_shift == 0
    assert short.policy.verdict.delay_margin == pytest.approx(margin - 0.01, abs=1e-3)


def test_declared_latency_explains_time_shift_and_counts_as_delay():
    margin = learn_cached_result("pendulum").policy.verdict.delay_margin
    states = tuple(structs.replace(state, latency=0.01) for state in CASES["pendulum"].problem.states)
    verdict = learn_delayed_pendulum(0.01, is_synchronized=False, states=states).policy.verdict
    assert verdict.unexplained_shift < 1e-3
    assert verdict.delay_margin == pytest.approx(margin - 0.01, abs=1e-3)


def test_gain_too_high_for_sample_rate_is_rejected_and_policy_is_reported():
    result = learn_cached_result("pendulum", rate=15.0)
    assert not result.accepted and not result.needs_more_data and "raise `rate`" in result.reason
    assert result.policy.verdict.reason == result.reason


def test_delay_that_violates_attenuation_is_rejected():
    result = learn_delayed_pendulum(0.028, is_synchronized=True, gamma=2.2)
    assert not result.accepted and "H-infinity norm" in result.reason


def test_models_without_sparsity_prior_must_be_stable_but_may_change_gain(monkeypatch):
    def learn_with_control_gain(factor):
        return learn_with_modified_model(
            monkeypatch,
            "pendulum",
            lambda model: {"offset_bound_models_without_sparsity": [scale_control_gain(model, factor)]},
        )

    assert learn_with_control_gain(2.0).accepted
    assert "unstable under 1 of" in learn_with_control_gain(-1.0).reason


def test_stability_is_checked_over_whole_setpoint_range():
    """A gain that stabilizes the hanging arm is too low near the upright position."""
    case = CASES["motor"].replace_problem(Q=convert_to_rows(np.diag([0.5, 0.01])))
    angle, rate = case.problem.states
    narrow, wide = (
        learn_state_feedback(
            case.replace_problem(
                states=(structs.replace(angle, setpoint_range=setpoint_range), rate)
            ).problem,
            [record_cached_log("motor").recording],
        )
        for setpoint_range in ((-0.5, 0.5), (-0.5, 2.2))
    )
    assert narrow.accepted
    assert not wide.accepted and "at q1 = " in wide.reason
