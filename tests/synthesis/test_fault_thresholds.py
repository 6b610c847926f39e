"""The fault thresholds follow from the model, the noise and the limits."""

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.signal_layout import Control, State
from hil_controller.synthesis.fault_thresholds import SignalProperties, design_fault_thresholds
from support.faults import create_servo_policy

TIME_CONSTANT_S, RATE_HZ = 2.0, 200.0


def design_heater(gain=100.0, delay_s=0.0, noise_rms=0.02, friction=0.0, limit=(0.0, 200.0)):
    """Return the thresholds for gain exp(-delay_s s) / (TIME_CONSTANT_S s + 1), at a control of 0.5."""
    policy, zero = create_servo_policy(), np.zeros(1)
    policy = replace(
        policy,
        states=(State(name="temperature", limit=limit, setpoint=70.0),),
        controls=(Control(name="duty", limit=(0.0, 1.0)),),
        bias=(0.5,),
        margins=replace(policy.margins, bandwidth=0.3),
    )
    A, B = np.array([[[-1.0]], [[gain]]]) / TIME_CONSTANT_S
    model = StateSpaceModel(A, B, np.eye(1), np.array([delay_s]), zero, zero, zero, zero)
    signals = SignalProperties(np.array([noise_rms]), zero, np.array([friction]), np.diff(limit), np.ones(1))
    return design_fault_thresholds(policy, model, signals)[0]


def test_unobserved_motion_is_within_the_margin_of_the_soft_limits():
    sensor = design_heater()
    motion = 100.0 * (sensor.dead_band + sensor.max_effort / RATE_HZ / TIME_CONSTANT_S)
    assert motion == pytest.approx(0.05 * 200.0, rel=0.02)


def test_durations_cover_the_dead_time():
    sensor = design_heater(delay_s=0.5)
    assert sensor.timeout > 0.5 * RATE_HZ and 3 * sensor.loop.window > 0.5 * RATE_HZ


def test_noise_and_friction_widen_the_thresholds():
    sensor = design_heater(noise_rms=2.0, friction=0.2)
    assert sensor.max_jump > 10 * 2.0 and sensor.loop.resolution > 6 * 2.0 and sensor.dead_band > 2 * 0.2


def test_only_a_plant_that_a_small_effort_takes_to_its_limit_can_drift():
    assert design_heater(gain=1e4).can_drift and not design_heater().can_drift


def test_sign_of_the_gain_gives_the_action():
    assert design_heater(gain=-50.0).loop.is_reverse_acting and not design_heater().loop.is_reverse_acting


def test_reachable_range_is_that_of_a_weak_actuator():
    assert 70.0 < design_heater().loop.reachable_high < 70.0 + 100.0 * (0.7 - 0.5)
