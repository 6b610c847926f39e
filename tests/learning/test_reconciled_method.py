import numpy as np
import pytest
from msgspec import structs
from scipy.integrate import solve_ivp

from hil_controller.control.policy import Polynomial
from hil_controller.evaluation.ground_truth import (
    compute_nonlinear_error,
    compute_true_gain,
    compute_true_policy,
)
from hil_controller.learning.pipeline import learn_policy
from support.learning_cases import compute_relative_error, learn_cached_result, record_cached_log
from support.synthetic import CASES, record_log

INITIAL_STATES = np.arange(-1.95, 2, 0.1)


def compute_scalar_game_cost(control):
    """Return the mean cost of the "nonlinear" case over INITIAL_STATES, under its worst-case disturbance."""
    dynamics = CASES["nonlinear"].plant.create_dynamics()

    def compute_derivative(_, states_and_cost):
        x = states_and_cost[:-1]
        u, a = control(x), (x + x**3) / 4
        return np.append(dynamics([x], [u], [a])[0], np.mean(x**2 + u**2 - 4 * a**2))

    return solve_ivp(compute_derivative, (0, 10), np.append(INITIAL_STATES, 0), rtol=1e-5).y[-1, -1]


@pytest.mark.parametrize("name", ["arm", "pendulum", "chain"])
def test_gain_is_accurate_on_quantized_data(name):
    result = learn_policy(CASES[name].problem, [record_cached_log(name, rho=0.98).recording])
    assert result.accepted and result.policy.verdict.accepted
    assert CASES[name].compute_gain_error(result.policy.gain) < 0.02


def test_nonlinear_terms_reduce_cost_below_best_linear_gain():
    log = record_log(CASES["nonlinear"], 1, offset=0.02, drift_ppm=500, rho=0.98)
    result = learn_policy(log.case.problem, [log.recording])
    min_linear_cost = min(compute_scalar_game_cost(lambda x, k=k: -k * x) for k in np.arange(3.2, 6.0, 0.2))
    assert result.accepted
    assert (
        compute_scalar_game_cost(lambda x: result.policy.control(x[:, None])[:, 0]) < 0.85 * min_linear_cost
    )
    assert compute_nonlinear_error(result.policy, log.case.plant.create_dynamics(), 1) < 0.02


def test_linear_plant_gets_linear_policy():
    policy = learn_cached_result("f16").policy
    assert policy.is_linear and not policy.value_polynomial.powers
    assert policy.bias == (0.0,)


def test_weight_history_ends_at_policy_gain():
    result = learn_cached_result("f16")
    assert len(result.weights) > 2
    assert result.weights[-1][6:9] == pytest.approx(np.negative(result.policy.gain[0]), rel=1e-12)


def test_true_policy_matches_closed_form_and_penalizes_linear_policy():
    policy, dynamics = learn_cached_result("nonlinear").policy, CASES["nonlinear"].plant.create_dynamics()
    true_policy, x = compute_true_policy(policy, dynamics, 1), np.linspace(-1.3, 1.3, 9)
    assert compute_relative_error(true_policy.control(x[:, None])[:, 0], -x - x**3) < 1e-4
    assert compute_relative_error(true_policy.value(x[:, None]), x**2 + x**4 / 2) < 1e-4
    assert compute_nonlinear_error(structs.replace(policy, polynomial=Polynomial()), dynamics, 1) > 0.5


@pytest.mark.parametrize("coulomb_friction", [0.0, 2.0])
def test_true_gain_is_riccati_gain_without_coulomb_friction(coulomb_friction):
    case = CASES["pendulum"]
    smooth_dynamics = case.plant.create_dynamics()

    def compute_derivative(x, u, a):
        return np.subtract(smooth_dynamics(x, u, a), [0, coulomb_friction * np.sign(x[1])])

    gain = compute_true_gain(learn_cached_result("pendulum").policy, compute_derivative, 1)
    assert compute_relative_error(gain, case.compute_true_gain()) < 1e-6
