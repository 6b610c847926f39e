"""Offsets and gains identified under clock errors, compared with the injected offsets and the true Riccati gains."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest
from msgspec import structs

from hil_controller.identification import IdentificationOptions, identify, likelihood
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_drivers.plants.models import LinearPlantModel
from support.synthetic import CASES, compute_fitted_matrices, convert_to_rows, record_log

ARM, MASSES, PENDULUM = CASES["arm"], CASES["masses"], CASES["pendulum"]
CLOCK_ERRORS = {"offset": 0.1, "drift_ppm": 1000, "rho": 0.98}


def get_undetermined_channels(result):
    return {name for name, correction in result.clock_corrections[-1].items() if not correction.determined}


@pytest.mark.parametrize("name", ["arm", "fast_arm", "slow_arm", "pendulum", "motor", "nonlinear"])
def test_offsets_are_identified_at_any_time_scale(name):
    case = CASES[name]
    log = record_log(case, 1, offset=0.1 / case.time_scale, drift_ppm=1000, rho=0.98)
    result = identify(case.problem, [log.recording])
    assert case.compute_model_gain_error(result.dynamics) < 0.01
    assert log.compute_offset_error(result.clock_corrections[0]) < 0.003 / case.time_scale


def test_drift_is_identified_and_standard_error_covers_offset_error():
    log = record_log(ARM, 2, **CLOCK_ERRORS)
    result = identify(ARM.problem, [log.recording])
    corrections = result.clock_corrections[0]
    assert not get_undetermined_channels(result)
    assert not result.offset_bound_models
    assert np.ptp([corrections[name].drift_ppm - drift for name, drift in log.drifts_ppm.items()]) < 100
    assert (
        log.compute_offset_error(corrections)
        < 4 * max(correction.uncertainty for correction in corrections.values())
        < 0.003
    )


@pytest.mark.parametrize("name", ["masses", "chain", "f16"])
def test_exact_clocks_are_not_corrected_along_weak_directions(name):
    case = CASES[name]
    result = identify(case.problem, [record_log(case, 3, rho=0.98).recording])
    assert max(abs(correction.offset) for correction in result.clock_corrections[0].values()) < 1e-4
    assert case.compute_model_gain_error(result.dynamics) < 0.005
    assert get_undetermined_channels(result)
    assert not result.offset_bound_models


@pytest.mark.parametrize("seed", [7, 11])
def test_sparsity_prior_selects_offset_of_undriven_mass(seed):
    """The search of these logs first converges to another minimum, 85 ms away."""
    log = record_log(MASSES, seed, **CLOCK_ERRORS)
    result = identify(MASSES.problem, [log.recording])
    assert get_undetermined_channels(result) == {"q2", "dq2"}
    assert log.compute_offset_error(result.clock_corrections[0]) < 0.001
    max_bound_error = max(
        MASSES.compute_model_gain_error(model) for model in result.offset_bound_models_without_sparsity
    )
    assert MASSES.compute_model_gain_error(result.dynamics) < 0.01 < 0.04 < max_bound_error


def test_mode_search_corrects_half_of_long_chain():
    case = CASES["long_chain"]
    result = identify(case.problem, [record_log(case, 0, **CLOCK_ERRORS).recording])
    assert case.compute_model_gain_error(result.dynamics) < 0.02


def drop_last_input_sample(recording):
    """Return the recording with unequal sample counts, so that one loop cannot have taken its samples."""
    times, values = recording.series["u1"].times, recording.series["u1"].values
    return Recording({**recording.series, "u1": TimeSeries(times[:-1], values[:-1])})


def test_second_mode_masked_by_noise_is_in_offset_bound_models():
    """In this log the false mode, 56 ms away, has the lower criterion."""
    log = record_log(MASSES, 20, offset=0.1, noise=0.02, rho=0.98)
    result = identify(MASSES.problem, [drop_last_input_sample(log.recording)])
    assert min(MASSES.compute_model_gain_error(model) for model in result.offset_bound_models) < 0.1


def test_isolated_offset_of_undriven_mass_is_bounded_or_resolved_by_sample_indices():
    recording = record_log(MASSES, 0, offset={"q2": 0.01, "dq2": 0.01}, rho=0.98).recording
    result = identify(MASSES.problem, [drop_last_input_sample(recording)])
    assert min(MASSES.compute_model_gain_error(model) for model in result.offset_bound_models) < 0.01
    assert MASSES.compute_model_gain_error(identify(MASSES.problem, [recording]).dynamics) < 0.005


@pytest.mark.parametrize("offset_s", [0.0, -0.02])
def test_sensor_noise_does_not_hide_offset_of_undriven_mass(offset_s):
    """Noise displaces the sparse model's minimum by about 20 ms. The log has one time column."""
    case = replace(MASSES.replace_problem(rate=200.0, disturbances=()), disturbance_rms=(0.0,), duration=30.0)
    series, lag = record_log(case, 1, noise=0.01).recording.series, round(200 * offset_s)
    columns = {
        name: TimeSeries(
            each.times[10:-10], np.roll(each.values, lag if name in {"q2", "dq2"} else 0)[10:-10]
        )
        for name, each in series.items()
    }
    result = identify(case.problem, [Recording(columns)])
    errors = list(map(case.compute_model_gain_error, [result.dynamics, *result.offset_bound_models]))
    assert min(errors) < 0.03
    assert offset_s or max(errors) < 0.05


def test_large_plant_is_identified_with_iterative_solver(monkeypatch):
    recordings = [record_log(replace(MASSES, duration=10.0), 0, noise=0.01, **CLOCK_ERRORS).recording]
    direct = identify(MASSES.problem, recordings)
    monkeypatch.setattr(likelihood, "MAX_DIRECT_SIZE", 0)
    iterative = identify(MASSES.problem, recordings)
    gains = [MASSES.compute_fitted_gain(result.dynamics) for result in (direct, iterative)]
    deviations = [
        np.std([MASSES.compute_fitted_gain(model) for model in result.jackknife_models], axis=0)
        for result in (direct, iterative)
    ]
    assert gains[1] == pytest.approx(gains[0], abs=0.01)
    assert np.linalg.norm(deviations[1]) == pytest.approx(np.linalg.norm(deviations[0]), rel=0.3)


def test_short_lag_is_not_identified_as_unstable_pole():
    plant = LinearPlantModel(A=((-100.0,),), B=((100.0,),), D=((30.0,),))
    case = replace(
        CASES["nonlinear"].replace_problem(initial_gain=convert_to_rows([0]), gamma=inf), plant=plant
    )
    for seed in range(4):
        result = identify(case.problem, [record_log(case, seed, **CLOCK_ERRORS).recording])
        assert compute_fitted_matrices(case.problem, result.dynamics)[0] == pytest.approx(-100, rel=0.02)


def test_timestamps_are_kept_without_offset_estimation():
    log = record_log(PENDULUM, 0, offset={"u1": 0.03})
    result = identify(PENDULUM.problem, [log.recording], IdentificationOptions(estimate_offsets=False))
    assert all(
        correction.offset == 0 and not correction.determined
        for correction in result.clock_corrections[0].values()
    )
    assert (
        result.validation_nrmse.max()
        > 20 * identify(PENDULUM.problem, [log.recording]).validation_nrmse.max()
    )


def test_synchronized_recordings_share_latency_without_drift():
    latencies = {"dq1": 0.004, "u1": -0.007}
    logs = [record_log(replace(PENDULUM, duration=4), seed, offset=latencies, rho=0.98) for seed in range(3)]
    result = identify(PENDULUM.problem, [replace(log.recording, is_synchronized=True) for log in logs])
    assert result.clock_corrections[0] == result.clock_corrections[2]
    for name, correction in result.clock_corrections[0].items():
        assert correction.offset == pytest.approx(latencies.get(name, 0.0), abs=2e-4)
        assert correction.drift_ppm == 0


def test_declared_latency_resolves_unidentifiable_offset():
    latencies = {"q2": 0.01, "dq2": 0.01}
    states = tuple(
        structs.replace(state, latency=latencies.get(state.name, 0.0)) for state in MASSES.problem.states
    )
    recording = replace(record_log(MASSES, 0, offset=latencies, rho=0.98).recording, is_synchronized=True)
    result = identify(MASSES.replace_problem(states=states).problem, [recording])
    assert result.clock_corrections[0]["q2"].offset == pytest.approx(0.01, abs=1e-4)
    assert MASSES.compute_model_gain_error(result.dynamics) < 0.005


def test_pooled_recordings_have_separate_offsets():
    logs = [record_log(replace(ARM, duration=7), seed, **CLOCK_ERRORS) for seed in range(3)]
    empty = Recording({name: TimeSeries(np.zeros(0), np.zeros(0)) for name in logs[0].offsets})
    result = identify(ARM.problem, [*(log.recording for log in logs), empty])
    assert ARM.compute_model_gain_error(result.dynamics) < 0.02
    assert (
        max(log.compute_offset_error(corrections) for log, corrections in zip(logs, result.clock_corrections))
        < 0.001
    )
    assert get_undetermined_channels(result) == set(empty.series)


def test_offsets_are_tracked_as_clocks_drift_seconds_apart():
    case = replace(PENDULUM.replace_problem(rate=100.0), duration=1500)
    series = dict(record_log(case, 0, rho=0.98).recording.series)
    series["u1"] = TimeSeries(series["u1"].times * (1 + 2e-3), series["u1"].values)
    result = identify(case.problem, [Recording(series)])
    assert result.clock_corrections[0]["u1"].offset == pytest.approx(1.5, abs=0.003)
    assert result.clock_corrections[0]["u1"].drift_ppm == pytest.approx(2000, abs=10)
    assert case.compute_model_gain_error(result.dynamics) < 0.01
