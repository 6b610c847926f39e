import json

import control
import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.controller import PythonController
from hil_controller.control.policy import Policy, PolicyModel
from hil_drivers.errors import InputError
from hil_drivers.output_feedback import ModalDynamics
from support.boards import create_random_policy
from support.output_feedback import create_observer_policy, simulate_equations

LAG_MODEL = PolicyModel(
    A=((-10.0,),),
    B=((20.0,),),
    C=((1.0,),),
    input_delays=(0.003,),
    output_delays=(0.0,),
    input_offset=(0.0,),
    output_offset=(0.0,),
    drift=(0.0,),
)


def create_controller(policy, law=None):
    return PythonController(policy.build_limits(), policy.build_fallback_law(), law)


def replace_observer(policy, **changes):
    feedback = policy.output_feedback
    return replace(policy, output_feedback=replace(feedback, observer=replace(feedback.observer, **changes)))


@pytest.mark.parametrize(("p", "m", "N", "M"), [(1, 1, 7, 6), (3, 2, 8, 5), (1, 2, 1, 1)])
def test_step_matches_the_documented_equations(p, m, N, M):
    policy, rng = create_observer_policy(p, p, m, N, M), np.random.default_rng(0)
    measurements, excitation = 0.1 * rng.normal(size=(300, p)), 2 * rng.normal(size=(300, m))
    controller, target = create_controller(policy, policy.build_law()), [1.5] * p + [0.0]
    controller.set_reference(target)
    controls = [controller.step(y, added) for y, added in zip(measurements.tolist(), excitation.tolist())]
    assert controls == pytest.approx(simulate_equations(policy, measurements, target, excitation))
    assert 4.0 in np.ravel(controls)


@pytest.mark.parametrize("excitation", [0.0, 0.5])
def test_transfer_is_bumpless_and_keeps_the_load(excitation):
    policy = create_observer_policy(0)
    controller = create_controller(policy)
    controller.load_law(replace(policy.build_fallback_law(), bias=(1.0,)))
    expected = controller.step([0.0], [excitation])
    for version in 1, 2:
        controller.load_law(replace(policy.build_law(), version=version, bias=(-version,)))
        assert controller.step([0.0], [excitation]) == expected
        if not excitation:
            assert [controller.step([0.0], [0.0])[0] for _ in range(100)] == pytest.approx([1.0] * 100)


@pytest.mark.parametrize("policy", [create_observer_policy(0), create_random_policy(0, n=2, m=1, terms=0)])
def test_to_statespace_reproduces_the_step_and_the_plant(policy):
    policy = replace(policy, model=LAG_MODEL, bias=(0.0,))
    plant, law = policy.to_statespace()
    y, controller = 0.01 * np.sin(0.2 * np.arange(100)), policy.controller()
    expected = [controller.step([value])[0] for value in y]
    assert -control.forced_response(law, U=y).outputs == pytest.approx(expected)
    assert (plant.dt, plant.nstates, plant.dcgain()) == pytest.approx((0.001, 4, 2.0))


def test_to_statespace_needs_a_model():
    with pytest.raises(InputError, match="no plant model"):
        create_random_policy(0).to_statespace()


def test_set_reference_by_name_keeps_the_other_targets():
    policy = create_observer_policy(0, p=2)
    by_name, by_position = policy.controller(), policy.controller()
    by_name.set_reference({"x0": 1.0})
    by_name.set_reference({"x1": 2.0})
    by_position.set_reference([1.0, 2.0, 0.0])
    assert all(by_name.step([0.0, 0.0]) == by_position.step([0.0, 0.0]) for _ in range(50))
    with pytest.raises(InputError, match="'x9' is not a state"):
        by_name.set_reference({"x9": 1.0})


@pytest.mark.parametrize(
    ("policy", "expected_format"),
    [(replace(create_observer_policy(0), model=LAG_MODEL), 2), (create_random_policy(0), 1)],
)
def test_file_has_format_2_only_with_the_new_fields(tmp_path, policy, expected_format):
    policy.save(tmp_path / "policy.json")
    fields = json.loads((tmp_path / "policy.json").read_text())
    assert (fields["format"], "model" in fields) == (expected_format, expected_format == 2)
    assert Policy.load(tmp_path / "policy.json") == policy


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gain": ((1.0,),)}, "output_feedback.observer.gain` must hold 1 x 7"),
        ({"error_gain": ((np.nan,),)}, "error_gain"),
        ({"dynamics": ModalDynamics((-0.1,) * 7, (0.1,))}, "must start with blocks"),
    ],
)
def test_inconsistent_observer_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        replace_observer(create_observer_policy(0), **changes).save(tmp_path / "policy.json")
