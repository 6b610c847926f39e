"""The discretization of a plant with fractional delays, against closed-form step responses."""

import numpy as np
import pytest
from scipy.signal import cont2discrete, dlsim

from hil_controller.control.plant_model import StateSpaceModel

PERIOD = 0.1


def build_lags(input_delays, output_delays):
    """Two outputs, each a sum of the lags 2 / (s + 1) and 1 / (s + 3) of the two inputs."""
    A, B, C = np.diag([-1.0, -3.0]), np.diag([2.0, 1.0]), np.array([[1.0, 1.0], [1.0, -2.0]])
    return StateSpaceModel(A, B, C, np.array(input_delays), np.array(output_delays), *np.zeros((3, 2)))


@pytest.mark.parametrize(
    ("input_delays", "output_delays"),
    [
        ((0.0, 0.0), (0.0, 0.0)),
        ((0.3, 0.1), (0.0, 0.2)),
        ((0.27, 0.04), (0.0, 0.0)),
        ((0.27, 0.04), (0.15, 0.08)),
    ],
)
def test_step_response_is_exact_at_the_samples(input_delays, output_delays):
    model = build_lags(input_delays, output_delays)
    system = model.discretize(PERIOD).absorb_delays()
    times, outputs, _ = dlsim((system.A, system.B, system.C, np.zeros((2, 2)), PERIOD), np.ones((30, 2)))
    elapsed = np.maximum(times[:, None, None] - np.add.outer(output_delays, input_delays), 0.0)
    expected = (model.C * [2.0, 1 / 3] * (1 - np.exp(-elapsed * [1.0, 3.0]))).sum(axis=2)
    np.testing.assert_allclose(outputs, expected, atol=1e-12)


def test_frequency_response_matches_scipy_for_whole_delays():
    model, frequencies = build_lags((0.3, 0.0), (0.0, 0.1)), np.array([0.5, 4.0, 30.0])
    A, B, C, *_ = cont2discrete((model.A, model.B, model.C, np.zeros((2, 2))), PERIOD)
    z = np.exp(1j * frequencies * PERIOD)[:, None, None]
    expected = C @ np.linalg.inv(z * np.eye(2) - A) @ B * z ** -np.array([[3, 0], [4, 1]])
    np.testing.assert_allclose(model.compute_frequency_response(frequencies, PERIOD), expected, rtol=1e-10)
    assert len(model.discretize(PERIOD).A) == 2
