"""A speed setpoint on a shaft that turns without end."""

from functools import cache

import numpy as np
import pytest
from msgspec import structs
from scipy.signal import lfilter

from hil_controller import Policy
from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.learning.pipeline import learn_policy
from hil_controller.learning.speed_loops import differentiate_series
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_drivers.errors import InputError

RATE, SPEED_PER_VOLT, POLE, ENCODER_STEP, SETPOINT = 200.0, 20.0, 0.95, 0.002, 80.0


def build_problem(is_derived):
    speed = State(name="speed", rate_of="angle", derived=is_derived, setpoint=SETPOINT, limit=(-300.0, 300.0))
    controls = (Control(name="volts", limit=(-12.0, 12.0)),)
    return LearningProblem(rate=RATE, states=(State(name="angle"), speed), controls=controls)


def record_shaft(seed):
    rng, times = np.random.default_rng(seed), np.arange(1500) / RATE
    volts = 4.0 + np.repeat(rng.uniform(-3, 3, 300), 5)
    speed = lfilter([0, SPEED_PER_VOLT * (1 - POLE)], [1, -POLE], volts)
    angle = ENCODER_STEP * np.round(np.cumsum(speed) / RATE / ENCODER_STEP)
    columns = {"angle": angle, "speed": speed + rng.normal(0, 0.2, len(times)), "volts": volts}
    return Recording({name: TimeSeries(times, values) for name, values in columns.items()})


@cache
def learn_speed_loop(is_derived):
    return learn_policy(build_problem(is_derived), [record_shaft(0)])


@pytest.mark.parametrize("is_derived", [True, False])
def test_saved_policy_holds_speed_under_load(is_derived, tmp_path):
    result = learn_speed_loop(is_derived)
    assert result.accepted and result.model.order == 1
    result.policy.save(tmp_path / "policy.json")
    controller, angle, speeds = Policy.load(tmp_path / "policy.json").controller(), 1e4, [0.0]
    for load in np.repeat([0.0, -3.0], 400):
        volts = controller.step({"angle": ENCODER_STEP * round(angle / ENCODER_STEP), "speed": speeds[-1]})[0]
        speeds.append(POLE * speeds[-1] + SPEED_PER_VOLT * (1 - POLE) * (volts + load))
        angle += speeds[-1] / RATE
    assert controller.fault is None and max(speeds) < 1.1 * SETPOINT
    assert speeds[-200:] == pytest.approx([SETPOINT] * 200, rel=0.005)


def test_batch_from_same_shaft_keeps_policy():
    update = learn_policy(build_problem(True), [record_shaft(1)], learn_speed_loop(True).policy)
    assert update.accepted and not update.improves and "angle" in update.clock_corrections


@pytest.mark.parametrize("changes", [{"method": "paper"}, {"Q": ((1.0, 0.0), (0.0, 0.0))}])
def test_speed_loop_rejects_options_that_need_a_position(changes):
    with pytest.raises(InputError, match="turns without end"):
        learn_policy(structs.replace(build_problem(True), **changes), [])


@pytest.mark.parametrize("is_sampling_irregular", [True, False])
def test_difference_quotient_is_exact_despite_jitter_and_gap(is_sampling_irregular):
    ticks = np.delete(np.arange(2000.0), np.s_[900:950])
    times = ticks + np.random.default_rng(0).uniform(-0.2, 0.2, len(ticks))
    speed = differentiate_series(TimeSeries(times, 3.0 * (times if is_sampling_irregular else ticks)))
    assert len(speed.times) == len(times) - 2 and speed.values == pytest.approx(3.0, rel=1e-3)
