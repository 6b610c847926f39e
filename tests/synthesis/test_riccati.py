from dataclasses import replace

import numpy as np
import pytest

from hil_controller.synthesis.riccati import (
    LinearModel,
    QuadraticCost,
    find_min_gamma,
    is_stable,
    solve_hinf_riccati,
)
from support.synthetic import (
    CASES,
)


def test_solution_with_integrator_satisfies_riccati_equation():
    model = LinearModel(*CASES["f16"].compute_true_matrices())
    cost = QuadraticCost(np.eye(3), 2 * np.eye(1), 20.0, np.array([0.5, 0.0, 0.0]))
    (A, B, D), (P, K, L) = cost.augment_model(model), solve_hinf_riccati(model, cost)
    residual = A.T @ P + P @ A + cost.state_weight - P @ (B @ B.T / 2 - D @ D.T / 20**2) @ P
    assert np.abs(residual).max() < 1e-9
    assert is_stable(A - B @ K) and is_stable(A - B @ K + D @ L)


def test_min_gamma_matches_closed_form_of_scalar_plant():
    """For x' = -x + u + d and Q = R = 1, the minimum gamma is 1 / sqrt(2)."""
    model, cost = (
        LinearModel(-np.eye(1), np.eye(1), np.eye(1)),
        QuadraticCost(np.eye(1), np.eye(1), np.inf, np.zeros(1)),
    )
    assert find_min_gamma(model, cost) == pytest.approx(0.5**0.5, rel=0.003)
    assert solve_hinf_riccati(model, replace(cost, gamma=0.7)) is None
