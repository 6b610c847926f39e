import re
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from hil_controller.control.signal_layout import State
from hil_controller.learning.pipeline import learn_policy
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_drivers.errors import InputError
from support.learning_cases import (
    learn_cached_result,
    record_cached_log,
)
from support.synthetic import (
    CASES,
    record_log,
)
from support.trials import FAULTY_LOG_GENERATORS, record_ordinary_log, run_trial


def test_result_is_deterministic():
    result = learn_policy(CASES["nonlinear"].problem, [record_cached_log("nonlinear").recording])
    assert result == learn_cached_result("nonlinear")


@pytest.mark.parametrize("method", ["paper", "reconciled"])
@pytest.mark.parametrize("gate", [False, True])
def test_result_and_policy_have_same_verdict(method, gate):
    result = learn_cached_result("f16", method=method, gate=gate)
    assert (result.accepted, result.reason) == (result.policy.verdict.accepted, result.policy.verdict.reason)
    assert (result.accepted, result.is_unverified, result.is_usable) == (gate, not gate, True)


def test_missing_solution_is_rejected_with_gate_disabled():
    result = learn_cached_result("f16", gamma=3.0, gate=False)
    assert not result.is_usable and result.policy is None


def test_infeasible_gamma_reports_minimum_and_passing_gamma():
    result = learn_cached_result("f16", gamma=3.0)
    match = re.search(r"below ([\d.]+); raise `game.gamma` to ([\d.]+),", result.reason)
    min_gamma, passing_gamma = map(float, match.groups())
    assert not result.accepted and result.policy is None
    assert min_gamma == pytest.approx(3.4647, rel=0.005)
    assert passing_gamma < 1.2 * min_gamma and learn_cached_result("f16", gamma=passing_gamma).accepted


def test_too_many_states_raise_before_data_are_read():
    states = tuple(State(name=f"x{i}") for i in range(33))
    with pytest.raises(InputError, match="maximum is 32 states"):
        learn_policy(CASES["f16"].replace_problem(states=states).problem, [])


def test_more_integrators_than_controls_raise_input_error():
    states = tuple(structs.replace(state, integral=True) for state in CASES["f16"].problem.states)
    with pytest.raises(InputError, match="use fewer integrators"):
        learn_policy(CASES["f16"].replace_problem(states=states).problem, [])


@pytest.mark.parametrize("seed", [2, 3, 4, 5, 7, 16, 38, 148, 156, 2025])
def test_faulty_log_causes_no_false_acceptance(seed):
    assert not run_trial(seed, FAULTY_LOG_GENERATORS).is_false_acceptance


@pytest.mark.parametrize("seed", [0, 4])
def test_ordinary_log_is_accepted(seed):
    trial = run_trial(seed, (record_ordinary_log,))
    assert trial.reason is None and not trial.is_false_acceptance


def test_clock_offset_of_undriven_mass_does_not_bias_gain():
    case = replace(CASES["masses"], duration=10.0)
    log = record_log(case, 3, offset={"q2": 0.04, "dq2": 0.04}, noise=0.01)
    result = learn_policy(case.problem, [log.recording])
    assert result.accepted and case.compute_gain_error(result.policy.gain) < 0.1
    assert result.clock_corrections["q2"].offset == pytest.approx(0.04, abs=0.002)


@pytest.mark.parametrize("offset_s", [0.0, 0.03, 0.06, -0.05])
def test_offset_of_undriven_mass_in_one_time_column_is_corrected_or_rejected(offset_s):
    """The apparent input coupling is extremal at c / k = 0.03 s, and zero again at twice that."""
    case = replace(CASES["masses"], duration=10.0)
    series = record_log(case, 5, noise=0.005).recording.series
    times, lag = series["q1"].times[100:-100], round(offset_s * case.problem.rate)
    columns = {
        name: TimeSeries(times, np.roll(each.values, lag if name in {"q2", "dq2"} else 0)[100:-100])
        for name, each in series.items()
    }
    result = learn_policy(case.problem, [Recording(columns)])
    if result.accepted:
        assert case.compute_gain_error(result.policy.gain) < 0.1
    else:
        assert offset_s and "clock offsets of q2, dq2" in result.reason
