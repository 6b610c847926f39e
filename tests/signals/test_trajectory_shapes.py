"""Trajectories against closed-form answers."""

from math import inf, pi, sqrt

import numpy as np
import pytest

from hil_controller.signals.trajectory import SineTrajectory, TableTrajectory, WaypointTrajectory

STEP_S = 1e-3


def differentiate(trajectory, start_s, end_s):
    """Return the values, velocities and accelerations on a grid of STEP_S."""
    values = trajectory.evaluate(np.arange(start_s, end_s, STEP_S))
    return values, np.diff(values) / STEP_S, np.diff(values, 2) / STEP_S**2


@pytest.mark.parametrize(
    ("target", "max_velocity", "expected_duration"),
    [(3.0, 1.0, 3.0 / 1.0 + 1.0 / 4.0), (-0.1, 1.0, 2 * sqrt(0.1 / 4.0)), (3.0, inf, 2 * sqrt(3.0 / 4.0))],
)
def test_move_takes_the_minimum_time(target, max_velocity, expected_duration):
    move = WaypointTrajectory.from_position(0.0).add_move(0.5, target, max_velocity, 4.0)
    assert move.duration == pytest.approx(0.5 + expected_duration)
    assert move.evaluate(np.array([-9.0, 0.5, 0.5 + expected_duration / 2, 99.0])) == pytest.approx(
        [0.0, 0.0, target / 2, target]
    )


@pytest.mark.parametrize("seed", range(20))
def test_interrupted_moves_keep_their_limits_and_bounds(seed):
    rng, trajectory = np.random.default_rng(seed), WaypointTrajectory.from_position(0.3)
    for time_s, target in zip(np.sort(rng.uniform(0, 4, 8)), rng.uniform(-1, 1, 8)):
        trajectory = trajectory.add_move(float(time_s), float(target), 1.5, 3.0)
    values, velocities, accelerations = differentiate(trajectory, -1.0, 9.0)
    assert np.abs(velocities).max() <= 1.5 + 1e-9
    assert np.abs(accelerations).max() <= 3.0 + 1e-6
    assert values[-1] == target
    assert (values.min(), values.max()) == pytest.approx(trajectory.bounds, abs=1e-5)


@pytest.mark.parametrize("phase", [0.0, 0.7, pi / 2, 2.5, -1.2])
def test_sine_starts_from_rest_within_its_bounds(phase):
    sine, peak_acceleration = SineTrajectory(0.5, 0.3, 0.5, phase), 0.3 * pi**2
    values, velocities, accelerations = differentiate(sine, -sine.run_up_duration - 0.1, 2.0)
    times_s = np.linspace(0, 5, 50)
    assert sine.evaluate(times_s) == pytest.approx(0.5 + 0.3 * np.sin(pi * times_s + phase))
    assert (values[0], velocities[0]) == pytest.approx((0.5 + 0.3 * np.sin(phase), 0.0))
    assert 0.2 - 1e-12 <= values.min() < values.max() <= 0.8 + 1e-12
    assert np.abs(accelerations).max() < 1.3 * peak_acceleration


def test_coarse_samples_of_a_smooth_path_give_a_smooth_reference():
    times_s = np.linspace(0, 2, 101)
    table = TableTrajectory(tuple(times_s), tuple(np.sin(pi * times_s)), repeat=True)
    values, _, accelerations = differentiate(table, 0.0, 5.0)
    assert values == pytest.approx(np.sin(pi * np.arange(0, 5, STEP_S)), abs=1e-4)  # straight lines give 5e-4
    assert np.abs(accelerations).max() < 1.5 * pi**2  # straight lines would give 20 times that of the sine


def test_corners_are_joined_by_straight_lines_and_the_ends_are_held():
    corners_s, values = (5.0, 100.0, 200.0, 250.0, 300.0), (20.0, 50.0, 50.0, 80.0, 30.0)
    times_s = np.linspace(-50, 400, 901)
    assert TableTrajectory(corners_s, values).evaluate(times_s) == pytest.approx(
        np.interp(times_s, corners_s, values)
    )


def test_run_out_brakes_a_table_that_ends_in_motion():
    times_s = np.linspace(0, 2, 201)
    table = TableTrajectory(tuple(times_s), tuple(np.sin(pi * times_s)), has_run_out=True)
    values, velocities, accelerations = differentiate(table, 1.5, 5.0)
    assert (values[-1], velocities[-1]) == pytest.approx((0.0, 0.0), abs=1e-12)
    assert np.abs(accelerations).max() < 1.5 * pi**2
