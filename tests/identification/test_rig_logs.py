"""Identification of offsets in recordings of real rigs."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from hil_controller.control.problem import LearningProblem, PolicyRejectedError
from hil_controller.control.signal_layout import Control, State
from hil_controller.identification import identify
from hil_controller.signals.time_series import Recording, TimeSeries
from support.synthetic import compute_fitted_matrices, compute_riccati_gain

LOG_DIRECTORY = Path(__file__).parents[3] / "shared" / "rig_logs"
pytestmark = pytest.mark.skipif(not LOG_DIRECTORY.is_dir(), reason="../shared/rig_logs does not exist")

ANGLES = ("theta", "alpha")
QUBE = LearningProblem(
    rate=500.0,
    states=(
        *(State(name=a) for a in ANGLES),
        *(State(name=f"d{a}", rate_of=a, derived=True) for a in ANGLES),
    ),
    controls=(Control(name="plant_input"),),
)
QUBE_GAIN = np.array([-3.6, -46.6, -1.95, -4.02])  # from an independent linear fit
DOUBLE_PENDULUM = LearningProblem(
    rate=500.0,
    states=(
        *(State(name=f"pos_meas{joint}") for joint in "12"),
        *(State(name=f"vel_meas{joint}", rate_of=f"pos_meas{joint}") for joint in "12"),
    ),
    controls=(Control(name="tau_con1"), Control(name="tau_con2")),
)


@cache
def load_series(file_name):
    table = np.genfromtxt(LOG_DIRECTORY / file_name, delimiter=",", names=True)
    time, *names = table.dtype.names
    return {name: TimeSeries(table[time], table[name]) for name in names}


@pytest.mark.parametrize("run", [1, 2])
@pytest.mark.parametrize("offset_s", [0.0, 0.02, -0.02])
def test_qube_input_offset_is_identified(run, offset_s):
    logged = load_series(f"qube_pendulum/run_{run}.csv")
    shifted = TimeSeries(logged["plant_input"].times + offset_s, logged["plant_input"].values)
    result = identify(QUBE, [Recording(logged | {"plant_input": shifted})])
    assert result.clock_corrections[0]["plant_input"].offset == pytest.approx(offset_s, abs=0.001)
    assert all(correction.determined for correction in result.clock_corrections[0].values())
    for dynamics in (result.dynamics, *result.offset_bound_models):
        A, B, _ = compute_fitted_matrices(QUBE, dynamics)
        gain = compute_riccati_gain(A, B, B, np.diag([10.0, 10, 1, 1]), np.eye(1), 5.0)
        assert np.linalg.norm(gain - QUBE_GAIN) < 0.05 * np.linalg.norm(QUBE_GAIN)


def test_qube_at_rest_is_rejected():
    logged = load_series("qube_pendulum/run_1.csv")
    with pytest.raises(PolicyRejectedError):
        identify(
            QUBE,
            [Recording({name: TimeSeries(s.times[8400:], s.values[8400:]) for name, s in logged.items()})],
        )


@pytest.mark.parametrize("run", [1, 2])
def test_double_pendulum_rate_lag_is_identified_and_torque_delay_is_not(run):
    recording = Recording(load_series(f"double_pendulum/trajectory_0{run}.csv"))
    corrections = identify(DOUBLE_PENDULUM, [recording]).clock_corrections[0]
    for joint in "12":
        lag = corrections[f"vel_meas{joint}"].offset - corrections[f"pos_meas{joint}"].offset
        assert lag == pytest.approx(0.001, abs=0.0003)
        assert not corrections[f"tau_con{joint}"].determined
