"""`identify_state_space` on logs that are simulated here with scipy, independently of the estimator."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import cont2discrete, lfilter

from hil_controller.control.problem import LearningProblem, PolicyRejectedError
from hil_controller.control.signal_layout import Channel, Control, State
from hil_controller.identification.state_space import identify_state_space
from hil_controller.learning.pipeline import learn_policy
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_controller.verification.model_checks import check_state_space_fit
from support.random_plants import generate_case

RATE = 100.0
PROBLEM = LearningProblem(rate=RATE, states=(State(name="y"),), controls=(Control(name="u"),))
LAGS = [2.0], np.polymul([0.5, 1.0], [0.1, 1.0])
FREQUENCIES = np.geomspace(0.5, 20.0, 20)


def discretize(plant, delay_ticks=0):
    numerator, denominator, _ = cont2discrete(plant, 1 / RATE)
    return np.append(np.zeros(delay_ticks), numerator), denominator


def generate_steps(count, seed=0, hold=10):
    return np.random.default_rng(seed).standard_normal(count // hold + 1).repeat(hold)[:count]


def simulate(plant, inputs, delay_ticks=0, noise_rms=0.005, seed=1):
    noise = noise_rms * np.random.default_rng(seed).standard_normal(len(inputs))
    return lfilter(*discretize(plant, delay_ticks), inputs) + noise


def build_recording(outputs, inputs, period=1 / RATE):
    times = np.arange(len(outputs)) * period
    return Recording({"y": TimeSeries(times, outputs), "u": TimeSeries(times, inputs)})


def compute_true_response(plant, frequencies, delay_ticks=0):
    numerator, denominator = discretize(plant)
    z = np.exp(1j * frequencies / RATE)
    return np.polyval(numerator, z) / np.polyval(denominator, z) * z**-delay_ticks


def compute_error(model, plant, delay_ticks=0):
    """The largest relative error of the frequency response at `FREQUENCIES`."""
    response = model.compute_frequency_response(FREQUENCIES, 1 / RATE)[:, 0, 0]
    return np.abs(response / compute_true_response(plant, FREQUENCIES, delay_ticks) - 1).max()


@pytest.fixture(scope="module")
def lag_log():
    inputs = generate_steps(2000)
    return simulate(LAGS, inputs, 12) + 20.0, inputs + 3.0


@pytest.fixture(scope="module")
def lag_result(lag_log):
    return identify_state_space(PROBLEM, [build_recording(*lag_log)])


def test_finds_order_poles_dead_time_and_equilibrium(lag_result):
    model = lag_result.model
    np.testing.assert_allclose(np.sort(model.poles.real), [-10.0, -2.0], rtol=0.02)
    assert model.input_delays[0] == pytest.approx(0.12, abs=0.002)
    assert model.output_offset[0] - 20.0 == pytest.approx(2.0 * (model.input_offset[0] - 3.0), abs=0.003)
    assert lag_result.noise_rms[0] == pytest.approx(0.005, rel=0.1)
    assert lag_result.fit[0] > 0.98
    assert lag_result.quantization_step[0] == 0.0
    assert not (lag_result.friction or lag_result.input_curves or lag_result.is_delay_ambiguous)


def test_ensemble_and_bound_cover_the_error_tightly(lag_result):
    uncertainty = lag_result.uncertainty
    frequencies = uncertainty.angular_frequencies
    response = lag_result.model.compute_frequency_response(frequencies, 1 / RATE)[:, 0, 0]
    assert (
        np.abs(compute_true_response(LAGS, frequencies, 12) - response) < uncertainty.bound[:, 0, 0]
    ).all()
    assert (uncertainty.bound[:, 0, 0] < 0.05 * np.abs(response))[frequencies < 10].all()
    assert len(lag_result.ensemble) == 12
    assert 0.001 < max(compute_error(member, LAGS, 12) for member in lag_result.ensemble) < 0.05


def test_result_does_not_depend_on_units(lag_log, lag_result):
    recording = build_recording(1e4 * lag_log[0], 1e-3 * lag_log[1], 1e-6 / RATE)
    scaled = identify_state_space(
        LearningProblem(rate=1e6 * RATE, states=PROBLEM.states, controls=PROBLEM.controls), [recording]
    )
    np.testing.assert_allclose(
        scaled.model.compute_frequency_response(1e6 * FREQUENCIES, 1e-6 / RATE) / 1e7,
        lag_result.model.compute_frequency_response(FREQUENCIES, 1 / RATE),
        rtol=1e-4,
    )


def test_bound_covers_a_resonance_above_the_excited_band():
    times, frequencies = np.arange(2000) / RATE, np.geomspace(0.4, 12.0, 15)
    inputs = np.sin(np.outer(times, frequencies) + np.arange(15) ** 2).sum(axis=1)
    plant = [2.0], np.polymul([0.5, 1.0], [1 / 150**2, 0.04 / 150, 1.0])
    result = identify_state_space(PROBLEM, [build_recording(simulate(plant, inputs, noise_rms=0.1), inputs)])
    grid = result.uncertainty.angular_frequencies
    errors = (
        compute_true_response(plant, grid) - result.model.compute_frequency_response(grid, 1 / RATE)[:, 0, 0]
    )
    assert result.model.order == 1
    assert (np.abs(errors) < result.uncertainty.bound[:, 0, 0]).all()
    assert 12.0 < result.uncertainty.excited_bands[0][1] < 60.0


def test_single_step_with_unknown_initial_state():
    inputs = np.repeat([4.0, 0.0, 1.0], [100, 40, 400])
    outputs = np.round(simulate(LAGS, inputs, noise_rms=0.01) / 0.02) * 0.02
    result = identify_state_space(PROBLEM, [build_recording(outputs[105:], inputs[105:])])
    assert compute_error(result.model, LAGS) < 0.25
    assert result.model.compute_frequency_response(np.array([1e-3]), 1 / RATE).real == pytest.approx(
        2.0, rel=0.05
    )
    assert result.quantization_step[0] == pytest.approx(0.02)


@pytest.mark.parametrize("offset_ticks", [-40.3, 0.0, 25.6])
def test_unstable_loop_with_clock_errors_is_not_taken_for_the_inverse_controller(offset_ticks):
    plant, gain, count = ([4.0], [1.0, -2.0]), 2.0, 3000
    numerator, denominator = discretize(plant, 3)
    denominator = np.pad(denominator, (0, 3))
    noise = 0.02 * np.random.default_rng(2).standard_normal(count)
    excitation = np.sin(
        np.outer(np.arange(count) / RATE, np.geomspace(0.5, 25, 12)) + np.arange(12) ** 2
    ).sum(axis=1)
    outputs = lfilter(numerator, denominator + gain * numerator, excitation - gain * noise) + noise
    times = np.arange(count) / RATE
    output_times = times + offset_ticks / RATE + 8e-4 * (times - times.mean())
    series = {
        "y": TimeSeries(output_times[:-70], outputs[:-70]),
        "u": TimeSeries(times, excitation - gain * outputs),
    }
    result = identify_state_space(PROBLEM, [Recording(series)])
    corrections = result.clock_corrections[0]
    assert compute_error(result.model, plant, 3) < 0.02
    assert (corrections["y"].offset - corrections["u"].offset) * RATE == pytest.approx(offset_ticks, abs=0.2)
    assert corrections["y"].drift_ppm - corrections["u"].drift_ppm == pytest.approx(800, abs=50)
    assert result.is_delay_verified


def test_drift_between_independent_clocks_in_open_loop():
    count, substeps = 3000, 10
    inputs = generate_steps(count)
    fine = lfilter(
        *(np.ravel(each) for each in cont2discrete(LAGS, 1 / RATE / substeps)[:2]), inputs.repeat(substeps)
    )
    stamps = np.arange(40, count - 90) / RATE + 0.003
    true_times = stamps - 0.2 - 1e-3 * (stamps - stamps.mean())
    outputs = np.interp(true_times, np.arange(len(fine)) / RATE / substeps, fine)
    outputs += 0.005 * np.random.default_rng(3).standard_normal(len(stamps))
    series = {"y": TimeSeries(stamps, outputs), "u": TimeSeries(np.arange(count) / RATE, inputs)}
    result = identify_state_space(PROBLEM, [Recording(series)])
    assert compute_error(result.model, LAGS, 20) < 0.02
    assert result.clock_corrections[0]["u"].drift_ppm == pytest.approx(-1000, abs=50)
    assert result.is_delay_ambiguous


def test_negative_shift_is_a_clock_offset():
    inputs = generate_steps(1500)
    result = identify_state_space(PROBLEM, [build_recording(simulate(LAGS, inputs)[30:], inputs[:-30])])
    assert compute_error(result.model, LAGS) < 0.03
    assert result.clock_corrections[0]["u"].offset == pytest.approx(0.3, abs=0.005)
    assert result.is_delay_ambiguous


@pytest.mark.parametrize(("input_start", "sensor_start"), [(-30, 0), (0, -12)])
def test_equal_sample_counts_do_not_override_correct_timestamps(input_start, sensor_start):
    inputs, times = generate_steps(900), np.arange(900) / RATE
    signals = {
        "y": (simulate(LAGS, inputs, 3), 0),
        "z": (simulate(([1.0], [0.1, 1.0]), inputs, 3, seed=5), sensor_start),
        "u": (inputs, input_start),
    }
    series = {
        name: TimeSeries(times[50 + start :][:800], values[50 + start :][:800])
        for name, (values, start) in signals.items()
    }
    problem = LearningProblem(rate=RATE, states=(State(name="y"), State(name="z")), controls=PROBLEM.controls)
    result = identify_state_space(problem, [Recording(series)])
    assert result.model.order == 2 and compute_error(result.model, LAGS, 3) < 0.05
    assert result.model.output_delays == pytest.approx([0.0, 0.0], abs=0.5 / RATE)


def record_regulation(controller, excitation_gain, *, is_noise_fed_back, is_load_logged=False):
    """Return the problem and the log of a loop that holds a constant setpoint against a load."""
    times, (k_numerator, k_denominator) = np.arange(1500) / RATE, controller
    load = np.sin(np.outer(times, np.geomspace(0.5, 25, 20)) + np.arange(20) ** 2).sum(axis=1) / 3
    noise = 0.01 * np.random.default_rng(4).standard_normal(len(times))
    numerator, denominator = discretize(LAGS)
    characteristic = np.convolve(denominator, k_denominator) + np.convolve(numerator, k_numerator)
    excitation = excitation_gain * (load if is_load_logged else generate_steps(len(times), hold=50))
    seen = lfilter(np.convolve(numerator, k_denominator), characteristic, load + excitation)
    seen += lfilter(np.convolve(denominator, k_denominator), characteristic, noise * is_noise_fed_back)
    recording = build_recording(
        seen + noise * (not is_noise_fed_back), excitation - lfilter(*controller, seen)
    )
    if not is_load_logged:
        return PROBLEM, recording
    problem = LearningProblem(
        rate=RATE, states=PROBLEM.states, controls=PROBLEM.controls, disturbances=(Channel(name="d"),)
    )
    return problem, Recording({**recording.series, "d": TimeSeries(times, load)})


@pytest.mark.parametrize(
    "controller", [([2.0, -1.96], [1.0, -1.0]), ([6.0, -5.4], [1.0, -0.7])], ids=["pi", "pd"]
)
@pytest.mark.parametrize("is_noise_fed_back", [True, False])
@pytest.mark.parametrize("is_load_copied", [False, True])
def test_control_without_independent_excitation_is_rejected(controller, is_noise_fed_back, is_load_copied):
    problem, recording = record_regulation(
        controller, 1.5 * is_load_copied, is_noise_fed_back=is_noise_fed_back, is_load_logged=is_load_copied
    )
    result = learn_policy(problem, [recording])
    assert not result.accepted and "u has no independent excitation" in result.reason


def test_regulation_with_excitation_is_identified():
    problem, recording = record_regulation(([2.0, -1.96], [1.0, -1.0]), 30.0, is_noise_fed_back=True)
    assert compute_error(identify_state_space(problem, [recording]).model, LAGS) < 0.25


def test_batch_update_needs_a_better_fit(lag_result):
    mediocre = replace(lag_result, fit=np.array([0.5]))
    check_state_space_fit(mediocre)
    with pytest.raises(PolicyRejectedError, match="update_probe"):
        check_state_space_fit(mediocre, is_update=True)


def test_cubic_stiffness_does_not_bias_the_linearization():
    inputs, state, outputs = 0.5 * generate_steps(1500, hold=40), np.zeros(2), []
    for control in inputs:
        outputs.append(state[0])
        for _ in range(5):
            acceleration = 20 * (control - np.sin(state[0])) - 5 * state[1]
            state += np.array([state[1] + acceleration / 1000, acceleration]) / 500
    problem = LearningProblem(rate=RATE, states=(State(name="y", integral=True),), controls=PROBLEM.controls)
    result = identify_state_space(problem, [build_recording(np.round(outputs, 3), inputs)])
    assert compute_error(result.model, ([20.0], [1.0, 5.0, 20.0])) < 0.03


def test_several_recordings_with_gaps_outliers_and_an_input_logged_on_change():
    recordings = []
    for seed in (4, 5):
        inputs, times = generate_steps(900, seed, hold=25), np.arange(900) / RATE
        outputs = simulate(LAGS, inputs, 4, seed=seed)
        outputs[[100, 650]] += 50.0
        is_kept = np.random.default_rng(seed).random(900) > 0.03
        is_kept[400:480], is_kept[::25] = False, is_kept[::25] | (np.abs(times[::25] - 4.4) > 0.4)
        series = {
            "y": TimeSeries(times[is_kept], outputs[is_kept]),
            "u": TimeSeries(times[::25], inputs[::25]),
        }
        recordings.append(Recording(series, is_synchronized=True))
    result = identify_state_space(PROBLEM, recordings)
    assert compute_error(result.model, LAGS, 4) < 0.05
    assert result.sample_count > 1500
    assert len(result.clock_corrections) == 2


def test_long_log_is_used_in_full():
    inputs = generate_steps(40_000)
    result = identify_state_space(PROBLEM, [build_recording(simulate(LAGS, inputs, noise_rms=0.05), inputs)])
    assert compute_error(result.model, LAGS) < 0.03
    assert result.sample_count > 39_000


def test_bound_is_infinite_above_the_nyquist_frequency_of_a_slow_log(lag_log):
    problem = LearningProblem(rate=4 * RATE, states=PROBLEM.states, controls=PROBLEM.controls)
    uncertainty = identify_state_space(problem, [build_recording(*lag_log)]).uncertainty
    is_finite = np.isfinite(uncertainty.bound[:, 0, 0])
    assert uncertainty.angular_frequencies[is_finite].max() == pytest.approx(np.pi * RATE, rel=0.04)
    assert uncertainty.angular_frequencies[-1] == pytest.approx(4 * np.pi * RATE)


def test_square_law_is_linearized_at_the_setpoint():
    inputs = 2.0 + 0.5 * generate_steps(2000)
    state = State(name="y", integral=True, setpoint=7.0, setpoint_range=(7.0, 11.0))
    problem = LearningProblem(rate=RATE, states=(state,), controls=PROBLEM.controls)
    result = identify_state_space(problem, [build_recording(simulate(LAGS, inputs**2), inputs)])
    assert result.model.input_offset[0] == pytest.approx(np.sqrt(4.5), rel=0.005)
    for model, setpoint in zip((result.model, *result.operating_point_models), (9.0, 7.0, 11.0), strict=True):
        assert compute_error(model, ([4 * np.sqrt(setpoint / 2)], LAGS[1])) < 0.02
    assert set(result.input_curves) == {"u"}


def test_coulomb_friction_does_not_bias_the_damping():
    inputs, state, outputs = generate_steps(2500, hold=30), np.zeros(2), []
    for control in inputs:
        outputs.append(state[0])
        for _ in range(5):
            acceleration = 20 * (control - 0.2 * np.tanh(state[1] / 0.01)) - 3 * state[1] - 10 * state[0]
            state += np.array([state[1] + acceleration / 1000, acceleration]) / 500
    result = identify_state_space(PROBLEM, [build_recording(np.round(outputs, 3), inputs)])
    assert compute_error(result.model, ([20.0], [1.0, 3.0, 10.0])) < 0.03
    assert result.friction[0].level == pytest.approx(0.2, rel=0.1)


def test_measured_states_get_no_extra_state():
    A, B = np.array([[-1.0, 4.0], [-3.0, -2.0]]), np.array([[1.0, 0.0], [2.0, 3.0]])
    transition, gain, *_ = cont2discrete((A, B, np.eye(2), np.zeros((2, 2))), 1 / RATE)
    inputs, states = np.column_stack([generate_steps(1500, seed) for seed in (6, 7)]), np.zeros((1500, 2))
    for tick in range(1499):
        states[tick + 1] = transition @ states[tick] + gain @ inputs[tick]
    columns = np.hstack([states + 0.003 * np.random.default_rng(8).standard_normal(states.shape), inputs]).T
    recording = Recording(
        {name: TimeSeries(np.arange(1500) / RATE, column) for name, column in zip("abuv", columns)}
    )
    problem = LearningProblem(
        rate=RATE, states=(State(name="a"), State(name="b")), controls=(Control(name="u"), Control(name="v"))
    )
    model = identify_state_space(problem, [recording]).model
    np.testing.assert_allclose(
        np.hstack([model.A, model.B, model.C]), np.hstack([A, B, np.eye(2)]), atol=0.03
    )

    copied = replace(recording, series={**recording.series, "v": recording.series["u"]})
    with pytest.raises(PolicyRejectedError, match="controls u and v move together"):
        identify_state_space(problem, [copied])


@pytest.mark.parametrize(
    ("seed", "sample_count"),
    [
        (3, 2500),
        (13, 2500),
        (14, 2500),
        (70077, 570),
    ],  # in the last, the first search ends in a local minimum
)
def test_random_plant(seed, sample_count):
    case = generate_case(seed, "good", sample_count=sample_count)
    result = identify_state_space(case.problem, [case.recording])
    frequencies, period = case.characteristic_frequency * np.geomspace(0.3, 3, 9), 1 / case.problem.rate
    expected = case.plant.compute_frequency_response(frequencies, period)
    np.testing.assert_allclose(
        result.model.compute_frequency_response(frequencies, period), expected, rtol=0.03
    )


@pytest.mark.parametrize(
    ("outputs", "inputs", "message"),
    [
        (generate_steps(500), np.ones(500), "control u is constant"),
        (np.ones(500), generate_steps(500), "sensor y is constant"),
        (generate_steps(10, hold=1), generate_steps(10, hold=2), "y has 10 valid samples"),
        (simulate(LAGS, np.sin(0.2 * np.arange(800))), np.sin(0.2 * np.arange(800)), "one or two sines"),
        (generate_steps(800, 1, hold=1), generate_steps(800, 2), "no sensor responds to control u"),
    ],
)
def test_rejection_names_the_cause(outputs, inputs, message):
    with pytest.raises(PolicyRejectedError, match=message):
        identify_state_space(PROBLEM, [build_recording(outputs, inputs)])
