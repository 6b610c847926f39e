import numpy as np
import pytest

from hil_controller.control.estimator import RateEstimator


def test_derived_rate_is_a_first_order_filter_and_accounts_for_missed_ticks():
    estimator = RateEstimator((-1, 0), 0.01, (0.0, 0.1))
    for tick in range(11):
        state = estimator.estimate_state([0.02 * tick], 1)
    assert state[1] == pytest.approx(2 * (1 - np.exp(-1)))
    assert estimator.estimate_state([0.02 * 15], 5)[1] < 2


def test_state_space_reproduces_estimate_state():
    estimator = RateEstimator((2, -1, -1, 1), 0.01, (0.03, 0.0, 0.0, 0.0))
    system, z = estimator.get_state_space(), np.zeros(2)
    for y in np.vstack([np.zeros(2), np.random.default_rng(0).normal(size=(50, 2))]):
        assert estimator.estimate_state(y.tolist(), 1) == pytest.approx(system.C @ z + system.D @ y)
        z = system.A @ z + system.B_y @ y
