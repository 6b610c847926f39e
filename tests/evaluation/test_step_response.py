import numpy as np
import pytest

from hil_controller.evaluation.step_response import compute_step_metrics, find_measured_step

TIMES = np.linspace(0, 20, 20_001)


@pytest.mark.parametrize("amplitude", [2.0, -0.5])
def test_first_order_metrics_match_closed_form(amplitude):
    metrics = compute_step_metrics(TIMES, amplitude * (1 - np.exp(-TIMES)), amplitude)
    expected = np.log(9), 0.0, np.log(20)
    assert (metrics.rise_time, metrics.overshoot, metrics.settling_time) == pytest.approx(expected, abs=2e-3)


def test_second_order_overshoot_matches_closed_form():
    values = 1 - np.exp(-TIMES) * (np.cos(TIMES) + np.sin(TIMES))
    assert compute_step_metrics(TIMES, values, 1.0).overshoot == pytest.approx(np.exp(-np.pi), rel=1e-4)


@pytest.mark.parametrize("value", [0.5, np.nan])
def test_incomplete_response_has_no_times(value):
    metrics = compute_step_metrics(TIMES, np.full_like(TIMES, value), 1.0)
    assert (metrics.rise_time, metrics.settling_time) == (None, None)


def test_measured_step_ends_at_next_setpoint_change(decay, simulate):
    overrides = {"states.x1.setpoint": [[0, 1.0], [0.5, 3.0], [2.5, 0.0]]}
    step = find_measured_step(simulate(decay, overrides).run, "x1", 10.0)
    assert (step.start_s, step.amplitude, step.times[-1]) == pytest.approx((0.5, 2.0, 2.0), abs=0.02)
    assert compute_step_metrics(step.times, step.values, 2.0).rise_time == pytest.approx(
        np.log(9) / 2, abs=0.02
    )
    assert find_measured_step(simulate(decay).run, "x1", 10.0) is None
