"""Plants with modes above the excited band."""

import control
import numpy as np
import pytest

from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.learning.pipeline import learn_policy
from hil_controller.signals.time_series import Recording, TimeSeries
from support.random_plants import generate_case
from support.true_loops import measure_true_loop

RATE = 400.0
PROBLEM = LearningProblem(
    rate=RATE,
    states=(State(name="angle"), State(name="speed", rate_of="angle")),
    controls=(Control(name="torque"),),
    Q=((1.0, 0.0), (0.0, 0.001)),
    R=((1.0,),),
    gamma=np.inf,
)
RIGID_PLANT = control.ss([[0, 1], [0, -1.3]], [[0], [330]], np.eye(2), 0)


def build_flexible_plant(mode_hz):
    frequency = 2 * np.pi * mode_hz
    return RIGID_PLANT * control.ss(control.tf([frequency**2], [1, 0.06 * frequency, frequency**2]))


def learn_from_plant(plant, band_hz, noise_fraction):
    """Return the result, and the spectral radius of its loop on the true plant."""
    sampled, rng = control.c2d(plant, 1 / RATE), np.random.default_rng(2)
    times, gain = np.arange(4000) / RATE, np.array([[0.05, 0.01]])
    phases = 2 * np.pi * (np.outer(times, np.geomspace(0.2, band_hz, 15)) + rng.random(15))
    excitation = 0.02 * np.sin(phases).sum(axis=1)
    outputs = control.forced_response(control.feedback(sampled, gain), times, excitation).outputs
    measured = outputs + noise_fraction * outputs.std(axis=1, keepdims=True) * rng.standard_normal(
        outputs.shape
    )
    columns = {"angle": measured[0], "speed": measured[1], "torque": excitation - gain[0] @ outputs}
    result = learn_policy(
        PROBLEM, [Recording({name: TimeSeries(times, each) for name, each in columns.items()})]
    )
    return result, np.abs(control.feedback(sampled, result.policy.to_statespace()[1]).poles()).max()


@pytest.mark.parametrize(("mode_hz", "band_hz", "noise_fraction"), [(35, 4, 0.025), (35, 1.5, 0.02)])
def test_policy_is_stable_on_flexible_plant(mode_hz, band_hz, noise_fraction):
    result, spectral_radius = learn_from_plant(build_flexible_plant(mode_hz), band_hz, noise_fraction)
    assert result.accepted and spectral_radius < 1


def test_rigid_plant_keeps_state_feedback():
    result, spectral_radius = learn_from_plant(RIGID_PLANT, 4, 0.025)
    assert result.accepted and spectral_radius < 1
    assert not result.policy.output_feedback


@pytest.mark.parametrize(
    "seed", [10198, 41003, 41057], ids=["antiresonance", "no_linear_model", "three_modes"]
)
def test_narrow_band_log_gives_robust_policy_or_asks_for_data(seed):
    case = generate_case(seed, "narrow_band")
    result = learn_policy(case.problem, [case.recording])
    if result.accepted:
        is_stable, peak = measure_true_loop(case.plant, result.policy)
        assert is_stable and peak < 2.5
    else:
        assert "unstable" in case.features and result.needs_more_data
