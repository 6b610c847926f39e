"""The inverse model, against independent simulations and analytic inverse dynamics."""

from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.ndimage import gaussian_filter1d
from scipy.signal import cont2discrete, dlsim, lfilter, tf2ss

from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.learning.tracking import TrackingData
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_controller.signals.trajectory import SineTrajectory
from hil_controller.synthesis.trajectory_models import iter_motion, list_frozen_models
from hil_drivers.inverse_model import ActuatorCurve

RATE = 200.0
TIMES = np.arange(3000) / RATE
CONTROL = Control(name="u", limit=(-10.0, 10.0))
SQUARE_LAW = ActuatorCurve(0, tuple(np.linspace(0, 10, 101)), tuple(np.linspace(0, 10, 101) ** 2 / 10))
TRANSFER_FUNCTIONS = {
    "right_half_plane_zero": ([-4.0, 20.0], [1.0, 9.0, 20.0]),
    "integrator_with_antiresonance": ([40.0, 160.0, 16000.0], [1.0, 8.0, 1600.0, 0.0]),
    "slow_lags": ([0.5], [1.0, 4.1, 0.4]),
}


def build_model(A, B, C, delay_ticks=0):
    y_count = len(C)
    delays = np.array([delay_ticks / RATE])
    return StateSpaceModel(
        A, B, C, delays, np.zeros(y_count), np.zeros(1), np.zeros(y_count), np.zeros(len(A))
    )


def build_data(states, model, columns, curves=()):
    recording = Recording({name: TimeSeries(TIMES, values) for name, values in columns.items()})
    problem = LearningProblem(rate=RATE, states=states, controls=(CONTROL,))
    return TrackingData(problem, [recording], model, [{}], curves)


def fit_inverse(*arguments):
    return build_data(*arguments).build_inverse_model([0.0])


def simulate_linear(transfer_function, inputs, delay_ticks):
    A, B, C, D, _ = cont2discrete(tf2ss(*transfer_function), 1 / RATE)
    return dlsim((A, B, C, D, 1), np.append(np.zeros(delay_ticks), inputs)[: len(inputs)])[1][:, 0]


def compute_pulse(ticks):
    return 0.3 * np.exp(-(((ticks / RATE - 6.0) / 0.8) ** 2))


def compute_pulse_rows(inverse):
    ticks = np.arange(-inverse.margin_ticks, 2400 + inverse.margin_ticks)
    return inverse.compute_rows(compute_pulse(ticks)[:, None])


@pytest.mark.parametrize("delay_ticks", [0, 30])
@pytest.mark.parametrize("name", TRANSFER_FUNCTIONS)
def test_feedforward_alone_moves_linear_plant_along_path(name, delay_ticks):
    transfer_function, inputs = (
        TRANSFER_FUNCTIONS[name],
        np.repeat(np.random.default_rng(0).normal(size=150), 20),
    )
    columns = {"y": simulate_linear(transfer_function, inputs, delay_ticks), "u": inputs}
    inverse = fit_inverse(
        (State(name="y"),), build_model(*tf2ss(*transfer_function)[:3], delay_ticks), columns
    )
    rows = compute_pulse_rows(inverse)
    assert inverse.find_inconsistency(1, 1) is None
    assert rows[:, 0] == pytest.approx(compute_pulse(np.arange(2400)), abs=1e-5)
    assert simulate_linear(transfer_function, rows[:, 1] - rows[0, 1], delay_ticks) == pytest.approx(
        rows[:, 0], abs=2e-3
    )
    assert abs(rows[0, 1]) < 2e-3 and np.abs(rows[:, 1]).max() < 4.0


def test_actuator_curve_is_inverted_and_declared_latency_delays_the_reading():
    transfer_function = TRANSFER_FUNCTIONS["right_half_plane_zero"]
    commands = np.repeat(np.random.default_rng(0).uniform(0.5, 4, 150), 20)
    columns = {"y": simulate_linear(transfer_function, commands**2 / 10, 4), "u": commands}
    model = build_model(*tf2ss(*transfer_function)[:3], 4)
    inverse = fit_inverse((State(name="y", latency=4 / RATE),), model, columns, (SQUARE_LAW,))
    ticks = np.arange(-inverse.margin_ticks, 2400 + inverse.margin_ticks)
    rows = inverse.compute_rows(0.5 + compute_pulse(ticks)[:, None])
    assert rows[:, 0] == pytest.approx(0.5 + compute_pulse(np.arange(2400) - 4), abs=1e-5)
    undelayed = simulate_linear(transfer_function, rows[:, 1] ** 2 / 10, 0)
    assert undelayed[600:] == pytest.approx(0.5 + compute_pulse(np.arange(600, 2400)), abs=2e-3)


def compute_inertia(angle):
    return 0.1 * (1 + 0.8 * angle**2)


def compute_load(angle, speed):
    """The centrifugal force, gravity, and viscous and Coulomb friction of a joint."""
    return 0.08 * angle * speed**2 + 3.0 * np.sin(angle) + 0.2 * speed + 0.6 * np.tanh(speed / 0.1)


JOINT_PATH = SineTrajectory(0.2, 0.7, 0.6)
JOINT_STATES = (
    State(name="angle", integral=True, trajectory=JOINT_PATH),
    State(name="speed", rate_of="angle", derived=True),
)
JOINT_MODEL = build_model(
    np.array([[0.0, 1.0], [-20.0, -4.0]]), np.array([[0.0], [8.0]]), np.array([[1.0, 0.0]])
)


@cache
def record_joint():
    """Return a closed-loop log with an encoder, and a linear model that is wrong in every coefficient."""
    angle, speed, angles, torques = 0.0, 0.0, [], []
    for time, excitation in zip(TIMES, np.repeat(np.random.default_rng(1).normal(0, 1.5, 375), 8)):
        angles.append(round(angle, 3))
        torques.append(15.0 * (1.1 * np.sin(1.3 * time) - angles[-1]) - speed + excitation)
        for _ in range(4):
            change = (torques[-1] - compute_load(angle, speed)) / compute_inertia(angle) / (4 * RATE)
            angle, speed = angle + (speed + change / 2) / (4 * RATE), speed + change
    columns = {"angle": np.array(angles), "u": np.array(torques)}
    return build_data(JOINT_STATES, JOINT_MODEL, columns)


@cache
def fit_joint():
    return record_joint().build_inverse_model([0.0, 0.02])


def measure_linear_residual(recording):
    """Return the RMS of the smoothed torque that no inertia, damper and spring explain."""
    angle, torque = (gaussian_filter1d(recording.series[name].values, 5.0) for name in ("angle", "u"))
    speed = np.gradient(angle)
    regressors = np.column_stack([np.ones_like(angle), angle, speed, np.gradient(speed), np.gradient(torque)])
    return np.sqrt(np.linalg.lstsq(regressors[50:-50], torque[50:-50])[1][0] / len(torque))


def test_recording_without_nonlinear_loads_is_linear():
    (linearized,) = record_joint().subtract_nonlinear_loads(includes_friction=True)
    assert measure_linear_residual(linearized) < 0.1 * measure_linear_residual(record_joint().recordings[0])


def test_feedforward_matches_analytic_inverse_dynamics():
    (motion,) = iter_motion(fit_joint(), JOINT_STATES, RATE)
    frequency = 2 * np.pi * JOINT_PATH.frequency
    phases = frequency * (motion.times_s + 0.5 / RATE)  # the middle of each tick
    angle, speed = 0.2 + 0.7 * np.sin(phases), 0.7 * frequency * np.cos(phases)
    expected = -compute_inertia(angle) * frequency**2 * (angle - 0.2) + compute_load(angle, speed)
    assert np.sqrt(np.mean((motion.rows[:, 2] - expected)[20:] ** 2)) < 0.05


def test_reference_of_derived_rate_equals_its_estimate():
    (motion,) = iter_motion(fit_joint(), JOINT_STATES, RATE)
    pole = np.exp(-1 / RATE / 0.02)
    estimate = lfilter([1 - pole], [1, -pole], np.diff(motion.path[:, 0]) * RATE)
    assert motion.rows[61:, 1] == pytest.approx(estimate[60:], abs=2e-3)


def test_frozen_models_have_the_local_inertia():
    frozen = list_frozen_models(fit_joint(), JOINT_MODEL, JOINT_STATES, RATE, 6)
    angles = JOINT_PATH.evaluate(np.array(list(frozen)))
    assert angles.max() > 0.8
    assert [1 / model.B[1, 0] for model in frozen.values()] == pytest.approx(
        compute_inertia(angles), rel=0.05
    )


def test_rows_do_not_depend_on_chunks_or_on_references_beyond_the_preview():
    inverse = fit_joint()
    margin = inverse.margin_ticks
    references = np.column_stack([np.sin(np.arange(300 + 2 * margin) / 40), np.zeros(300 + 2 * margin)])
    rows = inverse.compute_rows(references)
    chunk = references[100 : 101 + 2 * margin].copy()
    chunk[margin + inverse.preview_ticks + 1 :] = 5.0
    assert inverse.compute_rows(chunk)[0] == pytest.approx(rows[100], abs=1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tracked_indices": (2,)}, "tracked_indices"),
        ({"kernel": ((),)}, "kernel"),
        ({"weights": ((np.nan,) * 3,), "terms": ((),)}, "weights"),
        ({"lookahead_ticks": -1}, "lookahead_ticks"),
        ({"weights": ((0.0,) * 3,), "terms": ((4,),)}, "terms"),
        ({"curves": (ActuatorCurve(0, (0.0, 1.0), (1.0, 1.0)),)}, "curves"),
    ],
)
def test_invalid_field_is_named(changes, message):
    assert f"`{message}`" in replace(fit_joint(), **changes).find_inconsistency(2, 1)
