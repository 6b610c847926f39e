from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hil_controller.control.controller import PythonController, build_controller_state_space
from hil_controller.control.estimator import EstimatorStateSpace, RateEstimator
from hil_controller.control.law import build_fallback_law
from hil_controller.control.safety import MAX_STALE_TICKS
from hil_drivers.control_law import Limits
from hil_drivers.rig import Mode

LIMITS = Limits(
    rate_hz=100.0,
    derived_from=(-1, 0),
    state_low=(-10.0, -inf),
    state_high=(10.0, inf),
    control_low=(-5.0,),
    control_high=(5.0,),
    safe=(0.5,),
)
FALLBACK_LAW = build_fallback_law(LIMITS, ((0.1, 0.0),), (0.0, 0.0))
LEARNED_LAW = replace(FALLBACK_LAW, version=1, bias=(0.0,), gain=((0.4, 0.0),))


def create_controller(law=LEARNED_LAW):
    return PythonController(LIMITS, FALLBACK_LAW, law)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(), st.floats()), max_size=30))
def test_output_is_within_limits_for_any_input(inputs):
    controller = create_controller(replace(LEARNED_LAW, gain=((3.0, 1.0),), integral_gain=((2.0, 0.0),)))
    assert all(-5.0 <= controller.step([x], [excitation])[0] <= 5.0 for x, excitation in inputs)


def test_fallback_at_soft_limit_is_bumpless_and_drops_excitation():
    controller = create_controller()
    previous_output = controller.step([8.9], [1.0])
    outputs = [controller.step([9.1], [1.0])[0] for _ in range(400)]
    assert (controller.mode, controller.get_status().cause) == (Mode.FALLBACK, ("near", 0))
    assert outputs[0] == pytest.approx(previous_output[0] - 1.0)  # without the excitation
    assert outputs[-1] == pytest.approx(0.5 - 0.91, abs=1e-5)


def test_stop_at_limit_is_latched():
    controller = create_controller()
    assert controller.step([10.1], [0.0]) == [0.5]
    controller.load_law(LEARNED_LAW)
    assert controller.step([1.0], [1.0]) == [0.5]
    assert (controller.mode, controller.get_status().cause) == (Mode.STOPPED, ("limit", 0))


def test_non_finite_measurement_is_held_until_stale():
    controller = create_controller()
    expected = controller.step([1.0], [0.0])
    assert [controller.step([nan], [0.0]) for _ in range(MAX_STALE_TICKS + 1)] == [
        expected
    ] * MAX_STALE_TICKS + [[0.5]]
    assert controller.get_status().cause == ("stale", 0)


def test_law_change_is_bumpless():
    controller = create_controller()
    outputs = [controller.step([2.0], [0.0])[0]]
    controller.load_law(replace(LEARNED_LAW, version=2, gain=((2.0, 0.0),)))
    outputs += [controller.step([2.0], [0.0])[0] for _ in range(400)]
    assert np.abs(np.diff(outputs)).max() < 0.05 * 3.2
    assert outputs[-1] == pytest.approx(-4.0, abs=1e-5)


def test_integrator_has_anti_windup():
    # The constant measurement would trip the fault detector.
    controller = create_controller(replace(LEARNED_LAW, integral_gain=((1.0, 0.0),), fault_thresholds=()))
    outputs = [controller.step([-1.0], [0.0])[0] for _ in range(5000)]
    assert (outputs[100], outputs[-1]) == pytest.approx((1.4, 5.0))
    assert controller.step([1.0], [0.0])[0] == pytest.approx(4.2, abs=0.02)


def test_reference_ramps_at_slew_limit():
    controller = create_controller(replace(LEARNED_LAW, slew=(2.0, inf)))
    controller.set_reference([1.0, 0.0])
    references = [controller.step([0.0], [0.0]) and controller.reference[0] for _ in range(60)]
    assert references == pytest.approx(np.minimum(0.02 * np.arange(1, 61), 1.0))


def test_law_is_linear_outside_region():
    cubic_law = replace(
        LEARNED_LAW, powers=((3, 0, 0, 0),), weights=((-1.0,),), low=(-1.0, 0, 0, 0), high=(1.0, 0, 0, 0)
    )
    outputs = [create_controller(cubic_law).step([x], [0.0])[0] for x in (0.5, 1.0, 3.0)]
    assert outputs == pytest.approx([-0.2 - 0.125, -0.4 - 1, -1.2 - 1])


def test_first_learned_law_starts_reference_at_the_state():
    ranged_law = replace(
        LEARNED_LAW, setpoint=(3.0, 0.0), slew=(1.0, inf), low=(0, 0, -2.0, 0), high=(0, 0, 2.0, 0)
    )
    for x, expected in (2.0, 2.01), (0.0, 1.01):
        controller = create_controller(ranged_law)
        controller.step([x], [0.0])
        assert controller.reference[0] == pytest.approx(expected)


def test_integrator_carries_load_across_update_but_not_excitation():
    integrating_law = replace(LEARNED_LAW, integral_gain=((1.0, 0.0),))
    controller = PythonController(LIMITS, FALLBACK_LAW)
    controller.step([0.0], [3.0])
    controller.load_law(integrating_law)
    assert [controller.step([0.0], [0.0])[0] for _ in range(400)][-1] == pytest.approx(0.0, abs=1e-5)
    for _ in range(200):
        controller.step([-1.0], [0.0])
    steady_output = controller.step([0.0], [0.0])
    controller.load_law(replace(integrating_law, version=2, bias=(1.5,)))
    assert [controller.step([0.0], [0.0])[0] for _ in range(400)] == pytest.approx(steady_output * 400)
    assert steady_output == pytest.approx([2.0], abs=1e-5)


def test_state_space_reproduces_the_unsaturated_step():
    law = replace(LEARNED_LAW, gain=((0.4, 0.01),), integral_gain=((2.0, 0.0),), filter_s=(0.0, 0.05))
    estimator = RateEstimator(LIMITS.derived_from, 0.01, law.filter_s).get_state_space()
    A, B, C, D = build_controller_state_space(estimator, np.array([[0.4, 0.01, 2.0]]), np.eye(1, 2), 0.01)
    controller, z = create_controller(law), np.zeros(2)
    for y in np.sin(0.3 * np.arange(100))[:, None]:
        assert controller.step(y.tolist(), [0.0]) == pytest.approx(C @ z + D @ y)
        z = A @ z + B @ y


def test_state_space_feeds_the_controls_back_to_an_observer():
    one = np.ones((1, 1))
    observer = EstimatorStateSpace(A=0.5 * one, B_y=0.25 * one, B_u=0.125 * one, C=one, D=0 * one)
    system = build_controller_state_space(observer, 2 * one, np.zeros((0, 1)), 0.01)
    assert [matrix.item() for matrix in system] == [0.25, 0.25, -2.0, 0.0]
