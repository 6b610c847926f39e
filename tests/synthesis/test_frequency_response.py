import control
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hil_controller.synthesis.frequency_response import (
    LoopResponses,
    PlantResponses,
    SampledController,
    build_frequency_grid,
)
from support.true_loops import build_model, sample_plant

s = control.tf("s")


def close_loop(model, law):
    """Analyze u = -law(y), with time in ticks."""
    responses = PlantResponses.from_models([model], build_frequency_grid([model], 1e-7, 70))
    return LoopResponses(responses, SampledController(law.A, law.B, -law.C, -law.D))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    pole=st.sampled_from([-0.05, -0.01, 0.0, 0.01]),
    damping=st.floats(0.02, 0.7),
    delay=st.floats(0, 12),
    kp=st.floats(-0.5, 8),
    ki=st.sampled_from([0.0, 0.002, 0.02, -0.002]),
)
def test_nyquist_criterion_agrees_with_closed_loop_poles(pole, damping, delay, kp, ki):
    model = build_model(0.02 / (s - pole) / ((s / 0.3) ** 2 + 2 * damping * s / 0.3 + 1), delay)
    law = control.ss(1.0 if ki else 0.5, 1.0, ki, kp, 1)
    radius = np.abs(control.feedback(sample_plant(model, 1.0), law).poles()).max()
    assume(abs(radius - 1) > 1e-4)
    assert close_loop(model, law).is_stable[0] == (radius < 1)


def test_margins_equal_those_of_python_control():
    model, law = build_model(1 / (20 * s + 1) / (5 * s + 1), 2.0), control.ss(1.0, 1.0, 0.08, 2.0, 1)
    frequencies = np.geomspace(1e-3, 3, 3000)
    gain, phase, distance, _, crossover, _ = control.stability_margins(
        control.frequency_response(law * sample_plant(model, 1.0), frequencies)
    )
    loops = close_loop(model, law)
    expected = gain, np.radians(phase), crossover
    assert loops.compute_margins() == pytest.approx(expected, rel=0.01)
    assert loops.compute_delay_margin() == pytest.approx(np.radians(phase) / crossover, rel=0.01)
    assert loops.sensitivity_gain.max() == pytest.approx(1 / distance, rel=0.01)


def test_control_noise_equals_h2_norm():
    model, law = build_model(1 / (20 * s + 1), 1.0), control.ss(1.0, 1.0, 0.1, 3.0, 1)
    expected = 0.2 * control.norm(control.feedback(law, sample_plant(model, 1.0)), 2)
    assert close_loop(model, law).compute_control_noise(np.array([0.2])) == pytest.approx(
        [expected], rel=0.01
    )
