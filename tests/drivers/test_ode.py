"""The Runge-Kutta integrator, compared with SciPy's stiff solver."""

from math import copysign, nan

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from hil_drivers.errors import InputError, RigError
from hil_drivers.plants.ode import create_integrator

PERIOD_S = 0.002


def create_hard_stop_dynamics(stiffness, unit=1.0):
    def compute_derivative(x, u, d):
        penetration = max(x[0] - 0.3 * unit, 0.0)
        return x[1], unit * u[0] - x[1] - penetration * stiffness * (1 + x[1] / unit)

    return compute_derivative


def compute_cubic_damper_derivative(x, u, d):
    return x[1], 1000 * u[0] - x[0] - 2000 * x[1] ** 3


def simulate_step_response(dynamics, x, control, tick_count=500):
    step, states = create_integrator(dynamics, PERIOD_S, x, [0.0], [0.0]), [x]
    for _ in range(tick_count):
        states.append(step(states[-1], [control], [0.0]))
    return np.array(states)


@pytest.mark.parametrize(
    "dynamics",
    [
        create_hard_stop_dynamics(1e7),
        create_hard_stop_dynamics(1e7, unit=1000.0),
        compute_cubic_damper_derivative,
    ],
)
def test_plant_that_becomes_stiff_matches_stiff_solver(dynamics):
    states = simulate_step_response(dynamics, [0.0, 0.0], 5.0)
    times = PERIOD_S * np.arange(len(states))
    expected = solve_ivp(
        lambda t, x: dynamics(x, [5.0], [0.0]), times[[0, -1]], [0, 0], "Radau", times, rtol=1e-9, atol=1e-12
    ).y[0]
    assert states[:, 0] == pytest.approx(expected, abs=0.005 * expected.max())


def test_chattering_friction_does_not_increase_the_substep_count():
    calls = []

    def compute_derivative(x, u, d):
        calls.append(x)
        return x[1], u[0] - copysign(2.0, x[1])

    assert simulate_step_response(compute_derivative, [0.0, 0.5], 1.0)[-1, 0] == pytest.approx(
        0.125, abs=0.002
    )
    assert len(calls) < 4.5 * 500


def test_too_fast_mode_is_reported():
    with pytest.raises(RigError, match="raise `rate`"):
        simulate_step_response(create_hard_stop_dynamics(1e14), [0.0, 0.0], 5.0)
    with pytest.raises(InputError, match="raise `rate`"):
        simulate_step_response(create_hard_stop_dynamics(1e14), [0.4, 0.0], 5.0)


def test_finite_time_escape_gives_nan():
    step, x = create_integrator(lambda x, u, d: [x[0] * x[0]], PERIOD_S, [1.0], [0.0], [0.0]), [1.0]
    for _ in range(499):
        x = step(x, [0.0], [0.0])
    assert x[0] == pytest.approx(500, rel=0.01)  # 1 / (1 - t)
    assert np.isnan(step(step(x, [0.0], [0.0]), [0.0], [0.0]))


def test_non_finite_initial_derivative_is_rejected():
    with pytest.raises(InputError, match="not finite"):
        simulate_step_response(lambda x, u, d: [nan], [0.0], 0.0)
