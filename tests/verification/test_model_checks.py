import numpy as np
import pytest
from msgspec import structs

from hil_controller.control.problem import ClockCorrection
from support.learning_cases import learn_cached_result, learn_with_modified_model, scale_control_gain
from support.synthetic import CASES


def test_uncertain_gain_needs_more_data_and_names_input(monkeypatch):
    result = learn_with_modified_model(
        monkeypatch,
        "f16",
        lambda model: {"jackknife_models": [scale_control_gain(model, k) for k in (0.7, 1.3)]},
    )
    assert not result.accepted and result.needs_more_data and "especially for u1" in result.reason


def test_offset_dependent_gain_names_unidentifiable_channels(monkeypatch):
    def get_changes(model):
        corrections = {name: ClockCorrection(determined=name != "x2") for name in model.clock_corrections[0]}
        return {"offset_bound_models": [scale_control_gain(model, 2.0)], "clock_corrections": [corrections]}

    result = learn_with_modified_model(monkeypatch, "f16", get_changes)
    assert not result.accepted and "offsets of x2," in result.reason


def test_large_validation_error_is_rejected(monkeypatch):
    result = learn_with_modified_model(
        monkeypatch, "f16", lambda _: {"validation_nrmse": np.array([0.0, 0.6, 0.0])}
    )
    assert not result.accepted and "60% of the change in x2" in result.reason


@pytest.mark.parametrize(
    ("state_changes", "control_limit", "expected_text"),
    [
        ({"setpoint": 0.5}, (-0.2, 0.2), "outside its limit"),
        ({"setpoint_range": (0.0, 2.5)}, None, "the data only cover"),
    ],
)
def test_infeasible_or_unexplored_setpoint_is_rejected(state_changes, control_limit, expected_text):
    problem = CASES["pendulum"].problem
    states = structs.replace(problem.states[0], **state_changes), problem.states[1]
    controls = (structs.replace(problem.controls[0], limit=control_limit),)
    result = learn_cached_result("pendulum", states=states, controls=controls)
    assert not result.accepted and expected_text in result.reason
