import numpy as np
import pytest

from hil_controller.learning.analysis import fit_process_model

FREQUENCIES = np.geomspace(0.01, 3.0, 100)


@pytest.mark.parametrize(
    ("gain", "denominator", "integrator_count"),
    [(2.0, (7.0, 1.0), 0), (-0.5, (4.0, 0.8, 1.0), 0), (3.0, (2.0, 1.0), 1)],
)
def test_process_model_recovers_parameters(gain, denominator, integrator_count):
    s = 1j * FREQUENCIES
    response = gain * np.exp(-1.5 * s) / np.polyval(denominator, s) / s**integrator_count
    model = fit_process_model(FREQUENCIES, response, integrator_count)
    assert (model.gain, model.dead_time, *model.denominator) == pytest.approx((gain, 1.5, *denominator))


def test_two_resonances_have_no_process_model():
    s = 1j * FREQUENCIES
    assert fit_process_model(FREQUENCIES, 1 / ((s**2 + 0.1 * s + 1) * (9 * s**2 + 0.3 * s + 1)), 0) is None
