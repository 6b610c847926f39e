from dataclasses import replace

import numpy as np
import pytest

from hil_controller.synthesis.basis import MonomialBasis
from hil_controller.synthesis.policy_iteration import PlayerGains, run_policy_iteration
from hil_controller.synthesis.sampled_data import Episode, integrate_windows
from support.learning_cases import (
    compute_relative_error,
)
from support.synthetic import CASES, compute_riccati_gain, record_log


@pytest.mark.parametrize("gamma", [4.0, np.inf])
@pytest.mark.parametrize("disturbance_count", [1, 0])
def test_iteration_on_samples_finds_riccati_gain(gamma, disturbance_count):
    case = replace(CASES["f16"], disturbance_rms=(float(disturbance_count),), duration=6.0)
    trajectory, (A, B, D) = record_log(case, 0).trajectory, case.compute_true_matrices()
    inputs = np.hstack([trajectory.controls, trajectory.disturbances])[:, : 1 + disturbance_count]
    Q, R = np.eye(3), 2 * np.eye(1)
    players = PlayerGains.from_weights(
        R, None if gamma == np.inf else np.array([[gamma**2]]), disturbance_count
    )
    integrals = integrate_windows(
        [Episode(trajectory.times, trajectory.states, inputs)], MonomialBasis(3, 2), None
    )
    result = run_policy_iteration(integrals, Q, players, players.compute_actor_weights(np.zeros((1, 3))))
    expected = compute_riccati_gain(A, B, D if disturbance_count else B, Q, R, gamma)
    assert compute_relative_error(result.gain, expected) < 1e-3
