from pathlib import Path

import numpy as np
import pytest

from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.learning.pipeline import learn_policy
from hil_controller.signals.time_series import Recording, TimeSeries
from support.learning_cases import compute_relative_error
from support.synthetic import convert_to_rows

QUBE_DIRECTORY = Path(__file__).parents[3] / "shared" / "rig_logs" / "qube_pendulum"
FITTED_GAIN = [[-3.6, -46.6, -1.95, -4.02]]
PROBLEM = LearningProblem(
    rate=500.0,
    states=(
        State(name="theta"),
        State(name="alpha"),
        State(name="dtheta", rate_of="theta", derived=True),
        State(name="dalpha", rate_of="alpha", derived=True),
    ),
    controls=(Control(name="plant_input", limit=(-10.0, 10.0)),),
    Q=convert_to_rows(np.diag([10, 10, 1, 1])),
    R=((1.0,),),
    gamma=5.0,
)


@pytest.mark.skipif(not QUBE_DIRECTORY.is_dir(), reason="the QUBE_DIRECTORY logs are not in ../shared")
def test_qube_gain_is_consistent_across_runs_and_input_offsets():
    gains = []
    for file_name in ("run_1.csv", "run_2.csv"):
        t, theta, alpha, volts = np.loadtxt(
            QUBE_DIRECTORY / file_name, delimiter=",", skiprows=1, usecols=(0, 3, 4, 7)
        ).T
        for offset_s in (0.0, 0.02, -0.02):
            series = {
                "theta": TimeSeries(t, theta),
                "alpha": TimeSeries(t, alpha),
                "plant_input": TimeSeries(t + offset_s, volts),
            }
            result = learn_policy(PROBLEM, [Recording(series)])
            assert result.accepted, result.reason
            gains.append(result.policy.gain)
    assert max(compute_relative_error(gain, FITTED_GAIN) for gain in gains) < 0.10
    assert max(compute_relative_error(gain, other_gain) for gain in gains for other_gain in gains) < 0.05
