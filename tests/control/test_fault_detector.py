"""The fault detector in closed loop: each fault stops before the limit, and nothing else does."""

from itertools import count
from math import nan, sin

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.controller import PythonController
from hil_controller.control.fault_detector import add_test_pulses
from hil_controller.control.policy import Policy
from hil_controller.control.signal_layout import build_limits
from hil_drivers.errors import InputError
from hil_drivers.rig import Mode
from support.faults import (
    ANGLE_LIMIT,
    CONVERTER_LIMITS_V,
    CONVERTER_RATE_HZ,
    ENCODER_STEP,
    FAULT_CAUSES,
    FAULT_TICK,
    MAX_VOLTS,
    RATE_HZ,
    Servo,
    create_converter_policy,
    create_drifting_servo_policy,
    create_servo_policy,
    run_converter,
    run_servo,
)


@pytest.mark.parametrize(("fault", "expected_cause"), FAULT_CAUSES.items())
def test_fault_latches_a_stop_before_the_limit(fault, expected_cause):
    servo, controller = Servo(fault), create_servo_policy().controller()
    assert len(run_servo(servo, controller)) > FAULT_TICK
    assert controller.fault == (expected_cause, "angle")
    assert servo.peak_angle < ANGLE_LIMIT
    assert (controller.step([1.0]).tolist(), controller.mode) == ([0.0], Mode.STOPPED)


def test_sensor_frozen_within_one_count_of_the_setpoint_stops_before_the_limit():
    servo, controller = Servo("frozen"), create_servo_policy().controller()
    run_servo(servo, controller, setpoints={0: 0.501})
    assert controller.fault == ("frozen", "angle") and servo.peak_angle < ANGLE_LIMIT


def test_constant_effort_on_a_plant_that_can_drift_is_tested_after_each_setpoint_change():
    """The reading freezes at the setpoint, so the control never changes. The load then does."""
    servo, controller = Servo("frozen"), create_drifting_servo_policy().controller()
    rows = run_servo(servo, controller, setpoints={0: 0.5, 390: 0.502, 391: 0.5}, loads={0: -2.0, 450: -1.0})
    assert controller.fault == ("frozen", "angle") and servo.peak_angle < ANGLE_LIMIT
    assert max(abs(reading - 0.5) for _, reading, _ in rows[150:]) <= 2 * ENCODER_STEP


@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize("gain", [0.7, 1.0, 1.3])
def test_steps_into_saturation_against_a_held_load_do_not_stop(gain, has_model):
    servo, controller = Servo(gain=gain), create_servo_policy(has_model).controller()
    load = 0.85 * gain * MAX_VOLTS
    rows = run_servo(servo, controller, 3400, {100: -1.5, 400: 1.5, 1900: -1.0}, {420: -load, 1950: load})
    assert controller.mode is Mode.RUNNING and servo.angle == pytest.approx(-1.0, abs=0.01)
    assert sum(abs(volts) == MAX_VOLTS for _, _, volts in rows) > 500


@pytest.mark.parametrize(
    ("setpoints", "loads"),
    [({20 * k: (-1.0) ** k for k in range(50)}, {}), ({}, {k: 6 * sin(k / 8) for k in range(1000)})],
)
def test_fast_setpoint_changes_and_periodic_loads_are_not_an_oscillation(setpoints, loads):
    controller = create_servo_policy().controller()
    run_servo(Servo(), controller, 1000, setpoints, loads)
    assert controller.mode is Mode.RUNNING


def test_oscillating_control_at_a_constant_reading_causes_no_pulse():
    policy = create_servo_policy()
    law = replace(policy.build_law(), bias=(5.0,))
    controller = PythonController(policy.build_limits(), policy.build_fallback_law(), law)
    amplitude = 2 * policy.fault_thresholds[0].dead_band
    for tick in range(500):
        controller.step([0.5], [amplitude * sin(tick) * (tick > 100)])
        assert controller.mode is Mode.RUNNING and not controller.is_pulsing


def test_pulse_tells_unidentified_stiction_from_a_frozen_sensor():
    servo, controller = Servo(stiction=0.2 * MAX_VOLTS), create_servo_policy().controller()
    _, readings, volts = zip(*run_servo(servo, controller, 4000, {0: 0.503}))
    assert controller.mode is Mode.RUNNING and servo.angle == pytest.approx(0.503, abs=0.05)
    assert min(volts) < -0.2 * MAX_VOLTS and max(readings) - min(readings) < 0.05


@pytest.mark.parametrize(("gap", "elapsed_ticks"), [([nan] * 5, 1), ([], 6)])
def test_change_across_lost_samples_or_missed_ticks_is_not_a_jump(gap, elapsed_ticks):
    policy = create_servo_policy()
    controller = PythonController(policy.build_limits(), policy.build_fallback_law(), policy.build_law())
    for reading in [0.5] * 5 + gap:
        controller.step([reading], [0.0])
    controller.step([1.0], [0.0], elapsed_ticks)
    controller.step([1.0], [0.0])
    assert controller.mode is Mode.RUNNING


@pytest.mark.parametrize("fault", ["frozen", "unplugged", "stalled", "stalled_with_noise"])
def test_format_1_policy_stops_effort_without_a_response(fault):
    policy = create_servo_policy(has_model=False)
    servo, controller = Servo(fault), policy.controller()
    run_servo(servo, controller)
    assert policy.format == 1 and controller.fault[0] in ("frozen", "no_response")


@pytest.mark.parametrize(("fault", "expected_mode"), [("frozen", Mode.STOPPED), (None, Mode.RUNNING)])
def test_excitation_without_a_response_stops(fault, expected_mode):
    policy, servo = create_servo_policy(has_model=False), Servo(fault)
    controller = PythonController(policy.build_limits(), policy.build_fallback_law())
    for tick in range(3000):
        servo.apply_volts(controller.step([servo.read_angle()], [6 * sin(tick / 10)])[0])
    assert controller.mode is expected_mode


@pytest.mark.parametrize(
    ("fault", "expected_cause"), [("unplugged", "jump"), ("frozen", "frozen"), ("detached", "frozen")]
)
def test_noisy_sensor_fault_stops_a_resonant_plant_within_its_limits(fault, expected_cause):
    """The frozen reading equals the setpoint, and the detached one is within the noise band around it."""
    controller, is_stopped = create_converter_policy().controller(), []

    def step(reading):
        duty = controller.step([reading])[0]
        is_stopped.append(controller.mode is Mode.STOPPED)
        return duty

    voltages, _, duties = run_converter(step, fault, tick_count=6000 if fault == "detached" else 1500)
    assert controller.fault == (expected_cause, "voltage")
    assert CONVERTER_LIMITS_V[0] < voltages.min() and voltages.max() < CONVERTER_LIMITS_V[1]
    assert not duties[is_stopped].any()
    if fault == "unplugged":
        assert is_stopped.index(True) - FAULT_TICK <= 0.05 * CONVERTER_RATE_HZ


def test_stop_ramp_does_not_prolong_the_effort_of_a_setpoint_step():
    controller, ticks = create_converter_policy().controller(), count()

    def step(reading):
        if next(ticks) == FAULT_TICK - 8:
            controller.set_reference({"voltage": 20.0})
        return controller.step([reading])[0]

    voltages, _, duties = run_converter(step, "unplugged", tick_count=1000)
    assert duties[FAULT_TICK - 1] > 0.42 and duties[FAULT_TICK:].max() < 0.4
    assert CONVERTER_LIMITS_V[0] < voltages.min() and voltages.max() < CONVERTER_LIMITS_V[1]


@pytest.mark.parametrize(("fault", "stiction"), [("frozen", 0.0), (None, 0.2 * MAX_VOLTS)])
def test_pulse_during_excitation_tells_a_frozen_sensor_from_stiction(fault, stiction):
    policy, servo = create_servo_policy(has_model=False), Servo(fault, stiction=stiction)
    limits, law = policy.build_limits(), policy.build_fallback_law()
    law = replace(law, fault_thresholds=add_test_pulses(law.fault_thresholds, limits, {0: 0}, 16))
    controller = PythonController(limits, law)
    for tick in range(FAULT_TICK + 150):
        servo.apply_volts(controller.step([servo.read_angle()], [2 * sin(tick / 20)])[0])
    assert controller.mode is (Mode.STOPPED if fault else Mode.RUNNING)


def test_noise_free_simulation_of_a_noisy_sensor_gets_no_pulse():
    controller = create_converter_policy().controller()
    for tick in range(600):
        controller.step([12.0 + 0.01 * 0.8**tick])
        assert not controller.is_pulsing and controller.mode is Mode.RUNNING


def test_step_to_the_safe_output_would_ring_past_the_limit():
    assert run_converter(lambda reading: 0.0, tick_count=100)[0].min() < CONVERTER_LIMITS_V[0]
    assert create_servo_policy().fault_thresholds[0].stop_ramp_exponent == 0


@pytest.mark.parametrize(("setpoint", "expected_pulse_count"), [(12.0, 0), (21.5, 1)])
def test_setpoint_beyond_a_weak_actuator_gets_one_pulse_and_no_stop(setpoint, expected_pulse_count):
    controller, is_pulsing = create_converter_policy().controller(), []
    controller.set_reference({"voltage": setpoint})

    def step(reading):
        is_pulsing.append(controller.is_pulsing)
        return controller.step([reading])[0]

    voltages = run_converter(step, gain=0.7)[0]
    assert controller.mode is Mode.RUNNING and voltages[-1] == pytest.approx(min(setpoint, 21.0), abs=0.02)
    assert np.count_nonzero(np.diff(is_pulsing)) == 2 * expected_pulse_count


def test_rig_without_limits_is_not_monitored():
    policy = create_servo_policy()
    limits = build_limits(RATE_HZ, policy.states, policy.controls, supervised=False)
    controller = PythonController(limits, policy.build_fallback_law(), policy.build_law())
    for reading in 0.5, 0.5, 0.5, 2.5:
        controller.step([reading], [0.0])
    assert controller.mode is Mode.RUNNING


def test_thresholds_are_stored_and_validated(tmp_path):
    policy, path = create_servo_policy(), tmp_path / "policy.json"
    policy.save(path)
    assert Policy.load(path).fault_thresholds == policy.fault_thresholds
    with pytest.raises(InputError, match="fault_thresholds"):
        replace(policy, fault_thresholds=(replace(policy.fault_thresholds[0], control=1),)).save(path)
