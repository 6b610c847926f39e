"""The choice between state feedback, an observer and a PID."""

from functools import cache

import msgspec
import numpy as np
import pytest
from msgspec import structs

from hil_controller.control.problem import DesignGoals
from hil_controller.control.signal_layout import State
from hil_controller.learning import pipeline
from hil_controller.learning.pipeline import learn_policy
from hil_controller.learning.result import LearningResult
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_drivers.errors import InputError
from hil_drivers.serial.codec import BoardCapacity
from support.learning_cases import learn_state_feedback, record_cached_log
from support.process_logs import PROCESS_PROBLEM, RATE, record_process_log
from support.random_plants import generate_case
from support.synthetic import CASES
from support.trials import FAULTY_LOG_GENERATORS, run_trial
from support.true_loops import measure_true_loop

TWO_LAGS = 1.5, [6.0, 5.0, 1.0], 5  # gain, time constants of 3 s and 2 s, and 0.5 s of dead time


@cache
def learn_two_lags():
    return learn_policy(PROCESS_PROBLEM, [record_process_log(*TWO_LAGS)])


def compute_true_peak_sensitivity(policy, gain, denominator, delay_ticks):
    """Return inf if the phase of 1 + L shows an encirclement. The plant must be stable."""
    s = 1j * np.geomspace(1e-3, np.pi * RATE, 4000)
    plant = gain / np.polyval(denominator, s) * np.exp(-s * (delay_ticks + 0.5) / RATE)
    return_difference = 1 + plant * policy.to_statespace()[1](np.exp(s / RATE))
    is_stable = abs(np.unwrap(np.angle(return_difference))[-1]) < np.pi
    return np.abs(1 / return_difference).max() if is_stable else np.inf


def test_unmeasured_lag_gets_observer_with_predicted_margins():
    result = learn_two_lags()
    assert result.accepted and result.policy.output_feedback
    assert result.model.order == 2 and result.model.delay["u"] == pytest.approx(0.5, abs=0.05)
    true_peak = compute_true_peak_sensitivity(result.policy, *TWO_LAGS)
    assert result.margins.peak_sensitivity == pytest.approx(true_peak, rel=0.05) and true_peak < 1.7


def test_result_has_plots_and_survives_json():
    result = learn_two_lags()
    assert msgspec.json.decode(msgspec.json.encode(result), type=LearningResult) == result
    setpoint_step, load_step = result.plots.steps
    assert setpoint_step.outputs["y"][-1] == pytest.approx(setpoint_step.amplitude, rel=0.02)
    assert load_step.controls["u"][-1] == pytest.approx(-load_step.amplitude, rel=0.05)


def test_fully_measured_plant_with_weights_skips_state_space_identification(monkeypatch):
    monkeypatch.delattr(pipeline, "identify_state_space")
    result = learn_policy(CASES["f16"].problem, [record_cached_log("f16").recording])
    assert result.accepted and not result.policy.output_feedback
    assert result.model.order == 3 and result.margins.peak_sensitivity < 1.05


@pytest.mark.parametrize("frequency", [6.0, 14.0])  # rad/s; the weak form's test functions remove the second
def test_state_feedback_that_an_unmeasured_mode_destabilizes_is_not_accepted(frequency):
    plant = 1.5, np.polymul([3.0, 1.0], [frequency**-2, 0.06 / frequency, 1.0]), 0
    states = (State(name="y", limit=(-20.0, 20.0), integral=True),)
    problem = structs.replace(PROCESS_PROBLEM, states=states, Q=((1.0,),), R=((0.5,),), gamma=np.inf)
    recordings = [record_process_log(*plant)]
    unchecked = learn_state_feedback(structs.replace(problem, gate=False), recordings)
    assert compute_true_peak_sensitivity(unchecked.policy, *plant) == np.inf
    result = learn_policy(problem, recordings)
    assert result.accepted and compute_true_peak_sensitivity(result.policy, *plant) < 2.0


@pytest.mark.parametrize(("gain", "should_replace"), [(1.5, False), (3.0, True)])
def test_batch_update_replaces_observer_only_if_plant_changed(gain, should_replace):
    recording = record_process_log(gain, *TWO_LAGS[1:], seed=1)
    update = learn_policy(PROCESS_PROBLEM, [recording], learn_two_lags().policy)
    assert update.accepted and update.policy.output_feedback and update.policy.version == 2
    assert update.improves == should_replace


def test_fully_measured_plant_without_weights_gets_tuned_state_feedback():
    plant = 1.5, [3.0, 1.0], 0
    result = learn_policy(PROCESS_PROBLEM, [record_process_log(*plant)])
    untuned = learn_state_feedback(PROCESS_PROBLEM, [record_process_log(*plant)])
    assert result.accepted and not result.policy.output_feedback and result.model.order == 1
    assert compute_true_peak_sensitivity(result.policy, *plant) < 1.7
    assert result.diagnostics["control_noise"] < PROCESS_PROBLEM.design.max_control_noise
    # The integrated error after a load step is 1 / ki.
    assert result.policy.integral_gain[0][0] > 2 * untuned.policy.integral_gain[0][0]


def test_observer_without_gate_is_unverified():
    result = learn_policy(structs.replace(PROCESS_PROBLEM, gate=False), [record_process_log(*TWO_LAGS)])
    assert result.is_unverified and result.policy.output_feedback and not result.policy.verdict.accepted


def test_board_without_observer_support_gets_no_observer():
    capacity = BoardCapacity(4096, 256, 256, 4, 4, 2, 256, protocol_version=1)
    result = learn_policy(
        structs.replace(PROCESS_PROBLEM, board_capacity=capacity), [record_process_log(*TWO_LAGS)]
    )
    assert not result.policy.output_feedback if result.accepted else "protocol 2" in result.reason


def test_pid_structure_reports_gains():
    problem = structs.replace(PROCESS_PROBLEM, design=DesignGoals(structure="pid"))
    result = learn_policy(problem, [record_process_log(*TWO_LAGS)])
    assert result.accepted and result.pid["u"]["state"] == "y" and result.pid["u"]["ki"] > 0
    assert compute_true_peak_sensitivity(result.policy, *TWO_LAGS) < 1.7
    with pytest.raises(InputError, match=r"design\.structure"):
        learn_policy(structs.replace(problem, method="paper"), [])


def test_rejection_of_log_with_one_time_column_does_not_blame_clocks():
    u = record_process_log(*TWO_LAGS).series["u"]
    noise = TimeSeries(u.times, np.random.default_rng(1).standard_normal(len(u.times)))
    result = learn_policy(PROCESS_PROBLEM, [Recording({"y": noise, "u": u})])
    assert not result.accepted and "clock" not in result.reason


def test_ringing_from_the_initial_state_is_not_taken_for_a_nonlinearity():
    case = generate_case(140052)  # two lightly damped modes above the excited band
    policy = learn_policy(case.problem, [case.recording]).policy
    assert policy.output_feedback and measure_true_loop(case.plant, policy)[0]


def test_model_that_contradicts_the_weak_form_gives_no_observer():
    trial = run_trial(
        50074, FAULTY_LOG_GENERATORS
    )  # an upright pendulum, excited by a copy of its disturbance
    assert (trial.plant, trial.kind, trial.is_false_acceptance) == ("pendulum", "correlated_inputs", False)
