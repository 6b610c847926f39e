"""Data that do not support a model are rejected, with a message that names the channel."""

from dataclasses import replace

import numpy as np
import pytest

from hil_controller.control.problem import PolicyRejectedError
from hil_controller.identification import identify
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_drivers.errors import InputError
from support.synthetic import CASES, generate_multisines, record_log, simulate_case

ARM, PENDULUM = replace(CASES["arm"], duration=10), CASES["pendulum"]
CLOCKS = {"exact": {}, "offset": {"offset": 0.05, "drift_ppm": 500, "rho": 0.98}}


def get_rejection_reason(case, recording, *, needs_more_data=True):
    with pytest.raises(PolicyRejectedError) as caught:
        identify(case.problem, [recording])
    assert caught.value.needs_more_data == needs_more_data
    return str(caught.value)


def record_with_modified_channel(name, transform):
    series = dict(record_log(PENDULUM, 0, rho=0.98).recording.series)
    series[name] = TimeSeries(*transform(series[name].times, series[name].values))
    return Recording(series)


def test_constant_input_is_rejected():
    case = replace(CASES["masses"], control_rms=(0.0,))
    assert "u1 has no excitation" in get_rejection_reason(case, record_log(case, 0).recording)


@pytest.mark.parametrize("clocks", CLOCKS)
def test_pure_feedback_input_is_rejected(clocks):
    case = replace(ARM, control_rms=(4.0, 0.0))
    assert "u2 has no independent excitation" in get_rejection_reason(
        case, record_log(case, 0, **CLOCKS[clocks]).recording
    )


def test_pure_feedback_at_rounding_scale_is_rejected():
    case = replace(PENDULUM.replace_problem(disturbances=()), control_rms=(0.0,), disturbance_rms=(1e-17,))
    assert "u1 has no independent excitation" in get_rejection_reason(case, record_log(case, 0).recording)


@pytest.mark.parametrize("clocks", CLOCKS)
def test_collinear_inputs_are_rejected(clocks):
    trajectory = simulate_case(
        ARM, 0, excitation=lambda rng, times: generate_multisines(rng, times, [1], ARM.band) * [4, 1.5]
    )
    reason = get_rejection_reason(ARM, record_log(ARM, 0, trajectory=trajectory, **CLOCKS[clocks]).recording)
    assert "u1 is collinear with u2" in reason or "u2 is collinear with u1" in reason


STUCK_SENSOR_FAULTS = {
    "constant": lambda t, v: (t, 0 * v + 0.3),
    "noise": lambda t, v: (t, np.random.default_rng(0).normal(0.3, 1e-3, len(v))),
    "constant near the end": lambda t, v: (t, np.where(t < 18, v, v[18_000])),
}


@pytest.mark.parametrize("fault", STUCK_SENSOR_FAULTS)
def test_stuck_sensor_is_rejected(fault):
    assert "sensor dq1 seems stuck" in get_rejection_reason(
        PENDULUM, record_with_modified_channel("dq1", STUCK_SENSOR_FAULTS[fault])
    )


def test_rate_unrelated_to_position_is_rejected():
    assert "dq1 is not the rate of q1" in get_rejection_reason(
        PENDULUM, record_with_modified_channel("dq1", lambda t, v: (t, v[::-1]))
    )


def test_strong_unmeasured_disturbance_is_rejected():
    case = replace(CASES["arm"].replace_problem(disturbances=()), disturbance_rms=(0.4, 0.15))
    assert "unmeasured disturbance acts on dq" in get_rejection_reason(
        case, record_log(case, 1, rho=0.98).recording
    )


def test_missing_rate_is_rejected_with_rate_of_hint():
    case = PENDULUM.replace_problem(states=PENDULUM.problem.states[:1])
    assert 'rate_of = "q1"' in get_rejection_reason(case, record_log(PENDULUM, 1, rho=0.98).recording)


def test_offset_beyond_search_range_is_rejected():
    assert "synchronize the clocks" in get_rejection_reason(
        PENDULUM, record_with_modified_channel("u1", lambda t, v: (t + 4, v))
    )


def test_channel_without_time_overlap_is_rejected():
    assert "clock of u1" in get_rejection_reason(
        PENDULUM, record_with_modified_channel("u1", lambda t, v: (t + 3600, v)), needs_more_data=False
    )


def test_log_shorter_than_time_scale_is_rejected():
    case = replace(ARM, duration=0.4)
    assert "too short" in get_rejection_reason(case, record_log(case, 0).recording)


@pytest.mark.parametrize("transform", [lambda t, v: (t[:30], v[:30]), lambda t, v: (t, v * np.nan)])
def test_too_few_samples_raise_input_error(transform):
    with pytest.raises(InputError, match=r"a1 has \d+ samples"):
        identify(PENDULUM.problem, [record_with_modified_channel("a1", transform)])


def test_missing_recording_or_channel_raises_input_error():
    with pytest.raises(InputError, match="0 samples"):
        identify(PENDULUM.problem, [])
    with pytest.raises(InputError, match="no channel q1"):
        identify(PENDULUM.problem, [Recording({})])
