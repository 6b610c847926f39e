"""The plant node's configuration, as built from a bench."""

import numpy as np
import pytest

from hil_controller import InputError, load_bench
from hil_controller.backends.topology import build_plant_node_config
from hil_controller.control.controller import PythonController
from support.boards import create_motor_policy

PID = {"state": "angle", "kp": 2.0, "ki": 30.0, "kd": 0.05, "bias": 0.5}


@pytest.mark.parametrize("preset", ["motor", "belt_drive"])
def test_fallback_law_is_the_pid(preset):
    """The motor lists a rate, and the belt drive gets a derived one."""
    bench = load_bench(preset, {"controls.*.pid": PID, "states.angle.setpoint": 0.0})
    assert load_bench(bench).model_dump() == bench.model_dump()
    config = build_plant_node_config(bench, virtual=True, policy=None)
    controller, speed = PythonController(config.limits, config.fallback_law), 0.4
    times = np.arange(500) / bench.rate
    outputs = [controller.step([speed * time_s], [0.0])[0] for time_s in times]
    end_s = times[-1]
    expected = PID["bias"] - speed * (PID["kp"] * end_s + PID["ki"] * end_s**2 / 2 + PID["kd"])
    assert outputs[-1] == pytest.approx(expected, abs=0.005)


def test_pid_overrides_the_fallback_gain_of_a_saved_policy():
    bench = load_bench("motor", {"controls.volts.pid": PID})
    law = build_plant_node_config(bench, virtual=True, policy=create_motor_policy()).fallback_law
    assert (law.version, law.bias, law.gain) == (0, (0.5,), ((2.0, 0.05),))


def test_pid_excludes_initial_gain():
    with pytest.raises(InputError, match=r"conflicts with learning\.initial_gain"):
        load_bench("pendulum", {"controls.torque.pid": PID})


def test_explore_range_reaches_the_excitation():
    bench = load_bench("motor", {"states.angle.explore_range": [-1, 1.5]})
    config = build_plant_node_config(bench, virtual=True, policy=None)
    assert config.schedule.excitation.explore_ranges == ((-1, 1.5), None)
