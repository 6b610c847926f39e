from dataclasses import replace

import numpy as np
import pytest

from hil_controller.control.signal_layout import State
from hil_controller.learning.pipeline import learn_policy
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_drivers.errors import InputError
from support.learning_cases import compute_relative_error, learn_cached_result, record_cached_log
from support.synthetic import CASES, FunctionPlant, convert_to_rows, generate_multisines, record_log

WITHOUT_GATE = {"method": "paper", "gate": False}
ARM_GAIN = [[2.2938, -0.0397, 0.8156, 0.0233], [0.0397, 2.2938, 0.3642, 0.7685]]
F16_P = [[1.657267, 1.395437, -0.166065], [1.395437, 1.657339, -0.180362], [-0.166065, -0.180362, 0.437060]]


def test_f16_matches_published_value_and_gain():
    policy = learn_cached_result("f16", **WITHOUT_GATE).policy
    assert compute_relative_error(policy.value_matrix, F16_P) < 0.005
    assert compute_relative_error(policy.gain, F16_P[2:]) < 0.005
    assert compute_relative_error(policy.adversary_gain, np.array(F16_P[:1]) / 25) < 0.005


def test_arm_matches_riccati_gain_and_reports_iterations():
    result = learn_cached_result("arm", **WITHOUT_GATE)
    assert compute_relative_error(result.policy.gain, ARM_GAIN) < 0.03
    assert {len(weights) for weights in result.weights} == {201}
    diagnostics = result.diagnostics
    assert diagnostics["windows"] == 399
    assert diagnostics["converged"] and diagnostics["excitation"] > 0 and diagnostics["condition"] > 1


def test_several_episodes_give_closed_form_solution():
    def compute_derivative(x, u, a):
        return -x[0] / 4, x[0] ** 2 * x[1] / 2 - x[1] ** 3 / 8 - x[1] / 2 + x[0] * u[0] + x[1] * a[0]

    rng, times, recordings = np.random.default_rng(0), np.arange(2000) / 1000, []
    step = FunctionPlant(compute_derivative).create_step_function(1e-3, [1.0, 1.0], [0.0], [0.0])
    for _ in range(8):
        inputs = generate_multisines(rng, times, (1.0, 0.5), (0.5, 20))
        states = [rng.uniform(-1, 1, 2).tolist()]
        for u, a in inputs[:-1].tolist():
            states.append(step(states[-1], [u], [a]))
        columns = zip(("x1", "x2", "u1", "a1"), np.hstack([states, inputs]).T)
        recordings.append(Recording({name: TimeSeries(times, values) for name, values in columns}))
    case = CASES["nonlinear"].replace_problem(
        states=(State(name="x1"), State(name="x2")),
        Q=convert_to_rows(np.eye(2)),
        initial_gain=None,
        **WITHOUT_GATE,
    )
    policy = learn_policy(case.problem, recordings).policy
    x = rng.uniform(*np.array(policy.region)[:, :2], (100, 2))
    assert compute_relative_error(policy.value(x), 2 * x[:, 0] ** 2 + x[:, 1] ** 2) < 0.01
    assert compute_relative_error(policy.control(x)[:, 0], -x[:, 0] * x[:, 1]) < 0.01
    assert compute_relative_error(policy.adversary(x)[:, 0], x[:, 1] ** 2 / 4) < 0.01


def test_windows_exclude_gaps_and_missing_values():
    series = dict(record_cached_log("f16").recording.series)
    x1, u1, gap = series["x1"], series["u1"], np.s_[3000:3700]
    series["x1"] = TimeSeries(np.delete(x1.times, gap), np.delete(x1.values, gap))
    series["u1"] = TimeSeries(u1.times, np.where(np.arange(20_000) == 9020, np.nan, u1.values))
    policy = learn_policy(CASES["f16"].replace_problem(**WITHOUT_GATE).problem, [Recording(series)]).policy
    assert compute_relative_error(policy.value_matrix, F16_P) < 0.005


def test_input_clock_offset_biases_gain_and_is_rejected():
    log = record_log(
        CASES["arm"], 1, offset={"u1": 0.004, "u2": 0.004}, trajectory=record_cached_log("arm").trajectory
    )
    result = learn_policy(CASES["arm"].replace_problem(method="paper").problem, [log.recording])
    assert compute_relative_error(result.policy.gain, ARM_GAIN) > 0.25
    assert not result.accepted and not result.policy.verdict.accepted
    assert "reconciled" in result.reason


def test_gate_accepts_exact_data_without_changing_gain():
    result = learn_cached_result("arm", method="paper")
    assert result.accepted and result.policy.verdict.accepted
    assert result.policy.gain == learn_cached_result("arm", **WITHOUT_GATE).policy.gain


def test_short_log_and_large_basis_errors_name_degree():
    short_log = record_log(replace(CASES["arm"], duration=0.1), 0)
    with pytest.raises(InputError, match=r"too little data.*learning\.degree"):
        learn_policy(CASES["arm"].replace_problem(**WITHOUT_GATE).problem, [short_log.recording])
    with pytest.raises(InputError, match=r"lower `learning\.degree`"):
        learn_policy(CASES["long_chain"].replace_problem(method="paper").problem, [])
