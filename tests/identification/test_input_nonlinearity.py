"""Identification of static input nonlinearities, and the gains designed with them."""

from dataclasses import replace
from math import copysign, sqrt

import numpy as np
import pytest
from msgspec import structs

from hil_controller.identification import IdentificationOptions, identify
from hil_controller.identification.options import NonlinearityOptions
from hil_controller.learning.pipeline import learn_policy
from support.input_nonlinearities import INPUT_NONLINEARITIES, apply_input_nonlinearity
from support.synthetic import CASES, FunctionPlant, compute_riccati_gain, record_log, simulate_case
from support.trials import record_input_nonlinearity, run_trial

CLOCK_ERRORS = {"offset": 0.05, "drift_ppm": 500, "rho": 0.98}


@pytest.mark.parametrize(
    ("name", "nonlinearity"),
    [
        *(("motor", nonlinearity) for nonlinearity in INPUT_NONLINEARITIES),
        ("f16", "wide dead zone"),
        ("arm", "dead zone"),
    ],
)
def test_gain_matches_local_actuator_gain(name, nonlinearity):
    case = CASES[name]
    result = learn_policy(
        case.problem,
        [
            record_log(
                apply_input_nonlinearity(case, INPUT_NONLINEARITIES[nonlinearity]), 0, **CLOCK_ERRORS
            ).recording
        ],
    )
    assert (result.reason, case.compute_gain_error(result.policy.gain) < 0.03) == (None, True)


def test_square_law_gives_bias_and_local_gain():
    case = CASES["pendulum"]
    angle, rate = case.problem.states
    case = replace(
        case.replace_problem(states=(structs.replace(angle, setpoint=0.5), rate), initial_gain=((0.0, 0.0),)),
        plant=FunctionPlant(lambda x, u, a: (x[1], 0.3 * u[0] * abs(u[0]) + a[0] - 12 * x[0] - 2 * x[1])),
        control_rms=(4.0,),
    )
    policy = learn_policy(case.problem, [record_log(case, 0, **CLOCK_ERRORS).recording]).policy
    bias, B = sqrt(12 * 0.5 / 0.3), np.array([[0.0], [1.0]])
    expected_gain = compute_riccati_gain(
        np.array([[0, 1], [-12, -2]]), 0.6 * bias * B, B, np.eye(2), np.eye(1), 5.0
    )
    assert (policy.verdict.accepted, policy.bias[0]) == (True, pytest.approx(bias, rel=0.01))
    assert np.array(policy.gain) == pytest.approx(expected_gain, rel=0.03)


def test_dead_zone_on_unstable_plant_is_rejected():
    trial = run_trial(30101, (record_input_nonlinearity,))
    assert (trial.plant, "dead zone" in trial.reason) == ("nonlinear", True)


def test_relay_is_rejected():
    case = apply_input_nonlinearity(CASES["f16"], lambda v: copysign(1.0, v))
    assert not learn_policy(case.problem, [record_log(case, 0, **CLOCK_ERRORS).recording]).accepted


def test_no_nonlinearity_is_fitted_to_noise_or_few_levels():
    def generate_levels(rng, times):
        return rng.choice([-6.0, -2.0, 2.0, 6.0], (len(times) // 200, 1)).repeat(200, axis=0)

    linear_case, nonlinear_case = (
        CASES["f16"],
        apply_input_nonlinearity(CASES["f16"], INPUT_NONLINEARITIES["soft saturation"]),
    )
    logs = (
        record_log(linear_case, 0, noise=0.05),
        record_log(
            nonlinear_case, 0, trajectory=simulate_case(nonlinear_case, 0, excitation=generate_levels)
        ),
    )
    assert [
        identify(linear_case.problem, [log.recording]).input_nonlinearities.by_control for log in logs
    ] == [
        {},
        {},
    ]


def test_iteration_limit_of_one_disables_nonlinearity_estimation():
    case = apply_input_nonlinearity(CASES["motor"], INPUT_NONLINEARITIES["dead zone"])
    recordings = [record_log(case, 0).recording]
    options = IdentificationOptions(nonlinearity=NonlinearityOptions(max_iterations=1))
    assert list(identify(case.problem, recordings).input_nonlinearities.by_control) == [0]
    assert not identify(case.problem, recordings, options).input_nonlinearities.by_control
