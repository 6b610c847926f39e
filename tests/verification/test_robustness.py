from dataclasses import replace

import control
import pytest

from hil_controller.control.problem import ClockCorrection, PolicyRejectedError
from hil_controller.synthesis.frequency_response import SampledController
from hil_controller.synthesis.output_feedback import design_output_feedback
from hil_controller.verification.robustness import analyze_loop, check_robustness
from support.true_loops import RATE, build_law, build_model, build_uncertain_plant, measure_true_loop

s = control.tf("s")
MOTOR = 20 / s / (s + 2)
MODEL = build_model(MOTOR, 0.01)
UNVERIFIED_DELAY = {
    "is_delay_verified": False,
    "is_delay_ambiguous": True,
    "clock_corrections": ({"y0": ClockCorrection(), "u0": ClockCorrection(0.1)},),
}


def verify_policy(plant, policy):
    law = build_law(policy)
    analysis = analyze_loop(plant, SampledController(law.A, law.B, -law.C, -law.D))
    check_robustness(plant, analysis)
    return analysis


@pytest.fixture(scope="module")
def fast_policy():
    return design_output_feedback(build_uncertain_plant(MODEL)).policy


def test_reported_peak_sensitivity_equals_true_one(fast_policy):
    analysis = verify_policy(build_uncertain_plant(MODEL), fast_policy)
    assert analysis.peak_sensitivity == pytest.approx(measure_true_loop(MODEL, fast_policy)[1], rel=0.01)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"excited_up_to": 10.0}, "do not exclude a resonance between"),
        ({"ensemble": (replace(MODEL, B=5 * MODEL.B),)}, "too uncertain near"),
        ({"operating_point_models": (replace(MODEL, B=5 * MODEL.B),)}, "over the setpoint range"),
        (UNVERIFIED_DELAY, "dead time from clock offset"),
        ({"model": replace(MODEL, B=-MODEL.B)}, "unstable on the identified model"),
    ],
)
def test_rejection_names_the_cause(fast_policy, fields, cause):
    fields = dict(fields)
    with pytest.raises(PolicyRejectedError, match=cause):
        verify_policy(build_uncertain_plant(fields.pop("model", MODEL), **fields), fast_policy)


def test_narrow_band_data_give_slower_loop_that_survives_hidden_modes(fast_policy):
    plant = build_uncertain_plant(MODEL, excited_up_to=10.0)
    policy = design_output_feedback(plant).policy
    verify_policy(plant, policy)
    models = [build_model(MOTOR / ((s / w) ** 2 + 0.04 * s / w + 1), 0.01) for w in (13, 20, 35, 60, 150)]
    assert all(measure_true_loop(model, policy)[0] for model in models)
    assert not all(measure_true_loop(model, fast_policy)[0] for model in models)


def test_ambiguous_delay_gives_loop_that_survives_hidden_dead_time():
    plant = build_uncertain_plant(MODEL, **UNVERIFIED_DELAY)
    policy = design_output_feedback(plant).policy
    verify_policy(plant, policy)
    assert all(measure_true_loop(build_model(MOTOR, ticks / RATE), policy)[0] for ticks in (0, 17, 50))
