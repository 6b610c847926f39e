import control
import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

from hil_controller.synthesis.observer import DesignModel, compute_kalman_gain
from support.true_loops import build_model

s = control.tf("s")


@pytest.mark.parametrize("delay", [0.0, 1.0, 7.5, 40.0])
def test_design_model_follows_delayed_plant_up_to_crossover(delay):
    plant, frequencies = 1 / (30 * s + 1) / (8 * s + 1), np.linspace(0.001, 0.02, 20)
    design = DesignModel.from_model(build_model(plant, delay), [0], 0.02)
    response = control.ss(design.A, design.B, design.C, 0)(1j * frequencies)
    assert response == pytest.approx(plant(1j * frequencies) * np.exp(-1j * frequencies * delay), rel=1e-3)


def test_kalman_gain_solves_riccati_equation():
    design = DesignModel.from_model(build_model(0.01 / s / (s + 0.1), 3.0), [0], 0.05)
    A, _, C = design.augmented
    process_noise = np.random.default_rng(0).normal(size=(len(A), 2))
    P = solve_discrete_are(A.T, C.T, process_noise @ process_noise.T, [[0.09]])
    expected = P @ C.T / (C @ P @ C.T + 0.09)
    assert compute_kalman_gain(design, process_noise, np.array([0.3])) == pytest.approx(expected, rel=1e-6)


def test_steady_state_of_redundant_controls_has_least_norm():
    design = DesignModel.from_model(build_model(control.ss(-0.1, [[0.3, 0.4]], 1, 0)), [0], 0.05)
    assert design.steady_state[1][:, 0] == pytest.approx([3 / 25, 4 / 25])
