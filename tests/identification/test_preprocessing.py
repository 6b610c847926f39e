"""Identification from data with gaps, noise, outliers, quantization, friction and arbitrary units."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from hil_controller.control.signal_layout import Control
from hil_controller.identification import identify
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_drivers.plants.models import MotorModel
from support.synthetic import (
    CASES,
    FunctionPlant,
    compute_fitted_matrices,
    convert_to_rows,
    record_log,
    simulate_case,
)

ARM, MOTOR, PENDULUM = CASES["arm"], CASES["motor"], CASES["pendulum"]
CLOCK_ERRORS = {"offset": 0.05, "drift_ppm": 500, "rho": 0.98}


@pytest.fixture(scope="module")
def arm_trajectory():
    return simulate_case(ARM, 0)


def compute_identified_gain_error(case, recording):
    return case.compute_model_gain_error(identify(case.problem, [recording]).dynamics)


def select_samples(channel, selection):
    return TimeSeries(channel.times[selection], channel.values[selection])


SAMPLING_FAULTS = {
    "rates": lambda name, channel, rng: select_samples(
        channel, slice(None, None, {"q1": 20, "dq2": 5}.get(name, 1))
    ),
    "uneven": lambda name, channel, rng: select_samples(channel, rng.random(20_000) < 0.6),
    "lost blocks": lambda name, channel, rng: select_samples(channel, np.repeat(rng.random(1000) > 0.05, 20)),
    "gaps": lambda name, channel, rng: select_samples(channel, np.repeat(rng.random(100) > 0.02, 200)),
    "lost samples": lambda name, s, rng: TimeSeries(
        s.times, np.where(rng.random(20_000) < 0.02, np.nan, s.values)
    ),
    "calendar time": lambda name, channel, rng: TimeSeries(channel.times + 1.8e9, channel.values),
}


@pytest.mark.parametrize("fault", SAMPLING_FAULTS)
def test_gain_is_accurate_with_irregular_sampling(fault, arm_trajectory):
    rng, series = (
        np.random.default_rng(0),
        record_log(ARM, 0, trajectory=arm_trajectory, **CLOCK_ERRORS).recording.series,
    )
    recording = Recording(
        {name: SAMPLING_FAULTS[fault](name, channel, rng) for name, channel in series.items()}
    )
    assert compute_identified_gain_error(ARM, recording) < 0.02


@pytest.mark.parametrize("sensor", [{"noise": 0.05}, {"outliers": 0.03}, {"rho": 0.9}], ids=str)
def test_gain_is_accurate_with_sensor_errors(sensor, arm_trajectory):
    assert (
        compute_identified_gain_error(
            ARM, record_log(ARM, 0, trajectory=arm_trajectory, **CLOCK_ERRORS | sensor).recording
        )
        < 0.02
    )


def test_sensor_noise_rms_is_estimated():
    log = record_log(PENDULUM, 0, noise=0.03)
    noise = identify(PENDULUM.problem, [log.recording]).noise_rms
    assert noise == pytest.approx(0.03 * log.trajectory.states.std(axis=0), rel=0.1)


def test_no_window_spans_discontinuity():
    """The log concatenates runs of one second, each from rest, separated by NaN."""
    runs = [record_log(replace(PENDULUM, duration=1), seed).recording.series for seed in range(12)]
    values = {name: np.concatenate([[*run[name].values, np.nan] for run in runs]) for name in runs[0]}
    recording = Recording({name: TimeSeries(np.arange(len(v)) / 1000, v) for name, v in values.items()})
    result = identify(PENDULUM.problem, [recording])
    assert PENDULUM.compute_model_gain_error(result.dynamics) < 0.005
    assert result.validation_nrmse.max() < 0.02


def test_result_is_invariant_to_units_and_origins():
    scale, origin = np.array([1e4, 1e4, 1e-3, 1.0]), np.array([5e5, 0.0, 2.0, -7.0])
    series = record_log(PENDULUM, 0, **CLOCK_ERRORS).recording.series
    recording = Recording(
        {
            name: TimeSeries(s.times, s.values * k + b)
            for (name, s), k, b in zip(series.items(), scale, origin)
        }
    )
    states = tuple(structs.replace(s, setpoint=b) for s, b in zip(PENDULUM.problem.states, origin))
    model = identify(PENDULUM.replace_problem(states=states).problem, [recording]).dynamics

    def compute_unscaled_derivative(x, u):
        return model(x * scale[:2] + origin[:2], u * scale[2:] + origin[2:]) / scale[:2]

    assert PENDULUM.compute_model_gain_error(compute_unscaled_derivative) < 0.005


def test_rate_unit_scale_is_preserved():
    series = dict(record_log(PENDULUM, 0, **CLOCK_ERRORS).recording.series)
    series["dq1"] = TimeSeries(series["dq1"].times, series["dq1"].values * 30 / np.pi)
    A = compute_fitted_matrices(PENDULUM.problem, identify(PENDULUM.problem, [Recording(series)]).dynamics)[0]
    assert A[0] == pytest.approx([0, np.pi / 30], rel=0.005)


@pytest.mark.parametrize("hold_ticks", [1, 100])
def test_gain_is_accurate_with_saturated_step_excitation(hold_ticks):
    case = ARM.replace_problem(
        controls=(Control(name="u1", limit=(-30, 30)), Control(name="u2", limit=(-8, 8)))
    )

    def generate_steps(rng, times):
        return (
            np.repeat(rng.normal(0, [30, 10], (len(times) // hold_ticks, 2)), hold_ticks, axis=0)
            / hold_ticks**0.4
        )

    assert (
        compute_identified_gain_error(
            case,
            record_log(
                case, 0, trajectory=simulate_case(case, 0, excitation=generate_steps), **CLOCK_ERRORS
            ).recording,
        )
        < 0.02
    )


@pytest.mark.parametrize("friction", [0.04, 0.2, 0.35])
def test_gravity_and_friction_are_identified_from_encoder(friction):
    case = replace(MOTOR, plant=MotorModel(friction=friction))
    result = identify(case.problem, [record_log(case, 0, offset=0.01).recording])
    inertia = case.plant.inertia + case.plant.mass * case.plant.length**2
    assert result.friction == pytest.approx(np.array([[0, 0], [0, -friction / inertia]]), rel=0.1)
    x = result.states[::20]
    expected = np.array([case.plant.create_dynamics()(state, [1.0], [0.0]) for state in x])
    error = result.dynamics(x, np.ones((len(x), 1))) - expected
    assert np.sqrt(np.mean(error**2)) < 0.05 * expected[:, 1].std()


def test_state_dependent_input_gain_is_identified(arm_trajectory):
    dynamics = identify(
        ARM.problem, [record_log(ARM, 0, trajectory=arm_trajectory, **CLOCK_ERRORS).recording]
    ).dynamics
    for q2 in np.quantile(arm_trajectory.states[:, 1], [0.02, 0.5]):
        x, u = np.array([[0, q2, 0, 0]]), np.array([[1.0, 0, 0, 0]])
        expected = ARM.plant.create_dynamics()(x[0], [1, 0], [0, 0])
        assert (dynamics(x, u) - dynamics(x, 0 * u))[0] == pytest.approx(expected, rel=0.02, abs=1e-9)


def test_linear_plant_gives_linear_model():
    case = CASES["f16"]
    dynamics = identify(case.problem, [record_log(case, 0, noise=0.02).recording]).dynamics
    x, u = np.random.default_rng(0).normal(size=(10, 3)), np.zeros((10, 2))
    assert dynamics(2 * x, u) - dynamics(x, u) == pytest.approx(dynamics(x, u) - dynamics(0 * x, u))


def test_quadratic_drag_does_not_bias_jacobian_at_rest():
    plant = FunctionPlant(
        lambda x, u, a: (x[1], -2 * x[0] - 0.5 * x[1] - x[1] * abs(x[1]) + 6 * (u[0] + a[0]))
    )
    case = replace(PENDULUM.replace_problem(initial_gain=convert_to_rows([0, 0])), plant=plant, duration=10)
    assert compute_identified_gain_error(case, record_log(case, 0, **CLOCK_ERRORS).recording) < 0.005


@pytest.mark.parametrize(
    ("case", "noise"),
    [(PENDULUM, 0.1), (replace(PENDULUM.replace_problem(disturbances=()), disturbance_rms=(0.015,)), 0.0)],
    ids=["noise", "unmeasured disturbance"],
)
def test_jackknife_variance_matches_gain_error(case, noise):
    case, squared_errors, variances = replace(case, duration=8), [], []
    for seed in range(8):
        result = identify(case.problem, [record_log(case, seed, offset=0.02, noise=noise).recording])
        gain = case.compute_fitted_gain(result.dynamics)
        squared_errors.append(np.sum((gain - case.compute_true_gain()) ** 2))
        variances.append(
            np.mean(
                [np.sum((case.compute_fitted_gain(model) - gain) ** 2) for model in result.jackknife_models]
            )
        )
    assert 1 / 3 < np.sqrt(sum(squared_errors) / sum(variances)) < 1.6
