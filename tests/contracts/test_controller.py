"""The contract of hil_drivers.controller.Controller, for linear laws, on every implementation."""

from math import inf, nan

import pytest
from msgspec.structs import replace

from hil_controller.control.controller import PythonController
from hil_controller.control.law import build_fallback_law
from hil_controller.control.safety import MAX_STALE_TICKS
from hil_controller.multi_agent.controller import VectorizedController
from hil_drivers.control_law import Limits
from hil_drivers.rig import Mode
from support.boards import create_lockstep_controller

CONTROLLER_FACTORIES = {
    "python": PythonController,
    "lockstep": create_lockstep_controller,
    "vectorized": VectorizedController,
}

LIMITS = Limits(
    rate_hz=100.0,
    derived_from=(-1, -1),
    state_low=(-10.0, -10.0),
    state_high=(10.0, 10.0),
    control_low=(-5.0, -4.0),
    control_high=(5.0, 4.0),
    safe=(0.5, -0.25),
)
SAFE_CONTROLS = list(LIMITS.safe)
FALLBACK_LAW = build_fallback_law(LIMITS, ((0.125, 0.0), (0.0, 0.25)), (0.0, 0.0))
LEARNED_LAW = replace(FALLBACK_LAW, version=3, bias=(1.0, 0.0), gain=((0.5, 0.0), (0.0, 0.375)))
ZERO = [0.0, 0.0]
TRANSFER_TICKS = 400  # a bumpless offset has then decayed below the tolerance


def to_float32_tolerance(expected):
    return pytest.approx(expected, abs=1e-5)


def run_steps(controller, measurements, excitation=ZERO, count=TRANSFER_TICKS):
    return [controller.step(measurements, excitation) for _ in range(count)][-1]


@pytest.fixture(params=CONTROLLER_FACTORIES)
def controller(request):
    return CONTROLLER_FACTORIES[request.param](LIMITS, FALLBACK_LAW)


def test_starts_running_the_fallback_law(controller):
    assert controller.get_status() == (Mode.RUNNING, 0, None)
    assert controller.step([2.0, -1.0], ZERO) == to_float32_tolerance([0.25, 0.0])
    assert controller.mode is Mode.RUNNING


def test_adds_excitation_and_ignores_surplus_values(controller):
    assert controller.step(ZERO, [1.0, -2.0, 99.0]) == to_float32_tolerance([1.5, -2.25])


def test_saturates_controls(controller):
    assert controller.step(ZERO, [100.0, -100.0]) == [5.0, -4.0]


def test_load_law_changes_version_and_output(controller):
    controller.step([2.0, 4.0], ZERO)
    controller.load_law(LEARNED_LAW)
    assert run_steps(controller, [2.0, 4.0]) == to_float32_tolerance([0.0, -1.5])
    assert controller.get_status() == (Mode.RUNNING, 3, None)


def test_set_reference_shifts_the_error(controller):
    controller.set_reference([2.0, -1.0])
    assert controller.step([2.0, -1.0], ZERO) == to_float32_tolerance(SAFE_CONTROLS)
    assert list(controller.reference) == [2.0, -1.0]


def test_soft_limit_activates_fallback_without_excitation_until_a_law_is_loaded(controller):
    controller.load_law(LEARNED_LAW)
    controller.step(ZERO, ZERO)
    assert run_steps(controller, [0.0, 9.5], [1.0, 1.0]) == to_float32_tolerance([0.5, -2.625])
    assert controller.get_status() == (Mode.FALLBACK, 0, ("near", 1))
    controller.load_law(LEARNED_LAW)
    controller.step([0.0, 9.5], ZERO)
    assert controller.get_status() == (Mode.RUNNING, 3, None)


def test_version_zero_replaces_the_fallback_law(controller):
    controller.load_law(replace(FALLBACK_LAW, bias=(2.0, 2.0)))
    controller.load_law(LEARNED_LAW)
    controller.step(ZERO, ZERO)
    assert run_steps(controller, [0.0, 9.5]) == to_float32_tolerance([2.0, -0.375])


def test_stop_at_a_limit_is_latched(controller):
    assert controller.step([0.0, -10.5], ZERO) == SAFE_CONTROLS
    controller.load_law(LEARNED_LAW)
    assert controller.step([1.0, 1.0], [1.0, 1.0]) == SAFE_CONTROLS
    assert controller.get_status() == (Mode.STOPPED, 0, ("limit", 1))


def test_holds_a_lost_measurement_until_it_is_stale(controller):
    expected = controller.step([1.0, 2.0], ZERO)
    assert run_steps(controller, [1.0, nan], count=MAX_STALE_TICKS) == expected
    assert controller.step([1.0, nan], ZERO) == SAFE_CONTROLS
    assert controller.get_status() == (Mode.STOPPED, 0, ("stale", 1))


def test_controls_are_safe_until_every_sensor_has_a_value(controller):
    assert controller.step([1.0, nan], [1.0, 1.0]) == SAFE_CONTROLS
    assert controller.mode is Mode.RUNNING


@pytest.mark.parametrize("excitation", [inf, nan])
def test_non_finite_output_stops(controller, excitation):
    assert controller.step(ZERO, [1.0, excitation]) == SAFE_CONTROLS
    assert controller.get_status() == (Mode.STOPPED, 0, ("output", 1))


def test_stop_keeps_the_first_cause(controller):
    assert controller.stop(("runaway", 1)) == SAFE_CONTROLS
    assert controller.stop(("limit", 0)) == SAFE_CONTROLS
    assert controller.step([1.0, 1.0], ZERO) == SAFE_CONTROLS
    assert controller.get_status() == (Mode.STOPPED, 0, ("runaway", 1))
