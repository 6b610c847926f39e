"""The preliminary model and the exploration feedback, against known linear plants."""

import numpy as np
import pytest
from scipy import signal

from hil_controller.control.signal_layout import SignalLayout, State
from hil_controller.experiment.input_design import FeedbackConstraints, StateResponse, design_feedback
from hil_controller.experiment.preliminary_model import fit_preliminary_model

# Discretization leaves a leading zero in each numerator, of which scipy warns.
pytestmark = pytest.mark.filterwarnings("ignore::scipy.signal.BadCoefficients")

# Numerator and denominator in s, with time in ticks
PLANTS = {
    "two lags": ([2.0], np.polymul([200, 1], [15, 1])),
    "integrator": ([-0.01], [40, 1, 0]),
    "resonance": ([0.01], [1, 0.008, 0.01]),
    "inverse response": ([-60.0, 1], np.polymul([100, 1], [10, 1])),
}


def fit_plant(name):
    """Return the true discrete plant and a model fitted to its response to white noise."""
    plant, rng = signal.lti(*PLANTS[name]).to_discrete(1.0), np.random.default_rng(0)
    inputs = rng.standard_normal((6000, 1))
    outputs = signal.dlsim(plant, inputs)[1]
    outputs += 0.002 * outputs.std() * rng.standard_normal(outputs.shape)
    return plant, fit_preliminary_model(outputs, inputs, 0.01, is_stable=True)


def design_for_model(model):
    response = StateResponse(model, SignalLayout([State(name="y")]), 1.0)
    constraints = FeedbackConstraints(np.ones(1), np.ones(1), np.zeros(1), 100, has_friction=False)
    return design_feedback(response, [0], constraints)


@pytest.mark.parametrize("name", PLANTS)
def test_frequency_response_matches_plant(name):
    plant, model = fit_plant(name)
    frequencies = np.geomspace(0.003, 0.1, 12)
    expected = signal.dfreqresp(plant, frequencies)[1]
    assert model.compute_response(1j * frequencies)[0, :, 0, 0] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("name", PLANTS)
@pytest.mark.parametrize("gain_factor", [0.3, 1.0, 4.0])
def test_feedback_stabilizes_plant_under_gain_error(name, gain_factor):
    plant, model = fit_plant(name)
    feedback, _ = design_for_model(model)
    kp, ki = gain_factor * feedback.gain.item(), gain_factor * feedback.integral_gain.item()
    characteristic = np.polyadd(np.polymul(plant.den, [1, -1]), np.polymul(plant.num, [kp, ki - kp]))
    assert np.abs(np.roots(characteristic)).max() < 1


def test_no_feedback_is_verified_from_noise():
    for seed in range(5):
        outputs, inputs = np.random.default_rng(seed).standard_normal((2, 3000, 1))
        assert design_for_model(fit_preliminary_model(outputs, inputs, 0.01, is_stable=True)) is None
