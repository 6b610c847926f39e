from dataclasses import replace
from functools import cache

import control
import numpy as np
import pytest

from hil_controller.control.controller import PythonController
from hil_controller.control.problem import DesignGoals
from hil_controller.identification.state_space_result import InputCurve
from hil_controller.synthesis.output_feedback import design_output_feedback
from hil_controller.synthesis.pid import design_pid
from support.true_loops import (
    RATE,
    build_law,
    build_model,
    build_uncertain_plant,
    measure_true_loop,
    sample_plant,
    simulate_loop,
)

s = control.tf("s")
CART_PENDULUM = control.ss(
    [[0, 0, 1, 0], [0, 0, 0, 1], [0, -1, -0.5, 0], [0, 12, 0.5, 0]], [[0], [0], [4], [-4]], np.eye(2, 4), 0
)
MODELS = {
    "lags": build_model(2 / (s + 1) / (0.3 * s + 1), 0.155),
    "resonant": build_model(30 / s / (s + 1) * (s**2 / 400 + s / 500 + 1) / (s**2 / 900 + s / 600 + 1), 0.01),
    "unstable": build_model(8 / (s - 1) / (0.05 * s + 1), 0.02),
    "inverse_response": build_model((1 - 0.2 * s) / (s + 1) / (0.5 * s + 1)),
    "ball": build_model(5 / s / (s + 0.01) / ((s / 30) ** 2 + 1.6 * s / 30 + 1), 0.01),
    "cart_pendulum": build_model(CART_PENDULUM),
}
TICK_COUNT = 1500


@cache
def design_policy(name, **goals):
    return design_output_feedback(build_uncertain_plant(MODELS[name], goals=DesignGoals(**goals))).policy


def simulate_step(model, policy, setpoint=0.0, load=0.0):
    return simulate_loop(model, policy, [setpoint] * TICK_COUNT, [load] * TICK_COUNT)


@pytest.mark.parametrize("name", MODELS)
def test_loop_is_stable_and_meets_sensitivity_bound(name):
    is_stable, peak = measure_true_loop(MODELS[name], design_policy(name))
    assert is_stable
    assert peak < 1.6 * 1.03


@pytest.mark.parametrize("name", MODELS)
def test_load_leaves_no_steady_error_despite_gain_error(name):
    outputs, _ = simulate_step(replace(MODELS[name], B=1.15 * MODELS[name].B), design_policy(name), 0.5, 0.3)
    assert outputs[-1, 0] == pytest.approx(0.5, abs=2e-3)


@pytest.mark.parametrize("setpoint", [0.1, 0.7, -2.0, 6.0])
@pytest.mark.parametrize("name", MODELS)
def test_setpoint_move_meets_overshoot_bound(name, setpoint):
    outputs, _ = simulate_step(MODELS[name], design_policy(name), setpoint)
    assert 0.98 < (outputs[:, 0] / setpoint).max() < 1.1


def test_move_that_saturates_during_its_ramp_meets_overshoot_bound():
    model = build_model(0.5 / s / (s + 0.01), 0.02)
    policy = design_output_feedback(build_uncertain_plant(model, noise_rms=np.array([1e-4]))).policy
    for setpoint in (0.9, 1.2, 1.6):
        assert 0.98 < simulate_step(model, policy, setpoint)[0].max() / setpoint < 1.1


def test_move_at_bumpless_transfer_starts_toward_the_setpoint():
    policy, plant = design_policy("resonant"), sample_plant(MODELS["resonant"], RATE)
    controller = PythonController(policy.build_limits(), policy.build_fallback_law())
    controller.step([0.0], [0.0])
    controller.load_law(policy.build_law())
    controller.set_reference([0.7])
    x, outputs = np.zeros(plant.nstates), []
    for _ in range(300):
        outputs.append((plant.C @ x).item())
        x = plant.A @ x + plant.B @ controller.step(outputs[-1:], [0.0])
    expected = simulate_loop(MODELS["resonant"], policy, [0.0] + [0.7] * 299, [0.0] * 300)[0][:, 0]
    assert outputs == pytest.approx(expected, abs=1e-6)


def test_integrator_does_not_wind_up_in_saturation():
    loads = [-12.0] * 1000 + [0.0] * 600  # beyond the control's limit of 10
    outputs, controls = simulate_loop(MODELS["lags"], design_policy("lags"), [0.0] * len(loads), loads)
    assert controls[999, 0] == 10.0
    assert controls[1060, 0] < 10.0
    assert abs(outputs[-1, 0]) < 0.05


@pytest.mark.parametrize("gain", [0.7, 1.3])
def test_double_integrator_recovers_from_saturation_despite_gain_error(gain):
    model = MODELS["ball"]
    policy = design_policy("ball")
    loads = [15.0] * 20 + [3.0] * 780
    outputs, controls = simulate_loop(replace(model, B=gain * model.B), policy, [0.0] * 800, loads)
    assert (np.abs(controls) == 10.0).sum() > 20 and np.abs(outputs[-100:]).max() < 0.01


def test_goals_set_sensitivity_and_bandwidth():
    assert measure_true_loop(MODELS["lags"], design_policy("lags", max_sensitivity=1.3))[1] == pytest.approx(
        1.3, rel=0.03
    )
    law = build_law(design_policy("lags", bandwidth=0.1))
    frequency = np.array([2 * np.pi * 0.1])
    loop = law(np.exp(1j * frequency / RATE)) * MODELS["lags"].compute_frequency_response(frequency, 1 / RATE)
    assert abs(loop.item()) == pytest.approx(1.0, rel=0.05)


def test_unattainable_sensitivity_bound_is_raised_without_collapse():
    model = build_model(8 / (s - 2), 0.25)  # any loop has a peak of at least exp(2 * 0.25) in T
    policy = design_output_feedback(
        build_uncertain_plant(model, goals=DesignGoals(max_sensitivity=1.2))
    ).policy
    assert 1.25 < measure_true_loop(model, policy)[1] < 3
    assert abs(simulate_step(model, policy, load=0.05)[0][-1, 0]) < 1e-3


def test_design_does_not_depend_on_time_unit():
    model = MODELS["lags"]
    scaled = replace(model, A=1e3 * model.A, B=1e3 * model.B, input_delays=model.input_delays / 1e3)
    policy = design_output_feedback(build_uncertain_plant(scaled, rate=1e3 * RATE)).policy
    expected = simulate_step(model, design_policy("lags"), 0.5, 0.3)[0]
    assert simulate_step(scaled, policy, 0.5, 0.3)[0] == pytest.approx(expected, abs=0.01)


def test_observer_rejects_loads_better_than_best_pid():
    model = MODELS["resonant"]
    policies = design_policy("resonant"), design_pid(build_uncertain_plant(model))[0].policy
    observer_iae, pid_iae = (np.abs(simulate_step(model, each, load=0.3)[0]).sum() for each in policies)
    assert observer_iae < 0.8 * pid_iae


def test_pid_policy_matches_reported_gains():
    model = MODELS["lags"]
    candidate, gains = design_pid(build_uncertain_plant(model))
    setpoints, loads = [0.0] * 5 + [0.2] * 400, [0.0] * 200 + [0.1] * 205
    outputs, controls = simulate_loop(model, candidate.policy, setpoints, loads)
    pid, integral, filtered, expected = gains["u0"], 0.0, 0.0, []
    for y, r in zip(outputs[:, 0], setpoints):
        change = (1 - np.exp(-1 / RATE / pid["filter"])) * (y - filtered)
        expected.append(pid["kp"] * (pid["setpoint_weight"] * r - y) + integral - pid["kd"] * change * RATE)
        integral, filtered = integral + pid["ki"] * (r - y) / RATE, filtered + change
    assert controls[:, 0] == pytest.approx(expected, abs=1e-6)
    assert measure_true_loop(model, candidate.policy)[1] < 1.6 * 1.03


@pytest.mark.parametrize("design", [design_output_feedback, lambda plant: design_pid(plant)[0]])
@pytest.mark.parametrize("model", [MODELS["resonant"], build_model(5 / s**2 / (s / 30 + 1), 0.01)])
def test_loop_in_a_dead_zone_is_not_conditionally_stable(model, design):
    dead_zone = InputCurve(np.array([-10.0, -2.0, 2.0, 10.0]), np.array([-8.0, 0.0, 0.0, 8.0]))
    policy = design(build_uncertain_plant(model, input_curves={"u0": dead_zone})).policy
    for gain in 1.0, 0.3, 0.1:
        is_stable, peak = measure_true_loop(replace(model, B=gain * model.B), policy)
        assert is_stable
        assert peak < 2.4


@pytest.mark.parametrize(("bias", "expected_rms"), [(5.0, 0.276), (9.6, 0.123)])
def test_control_noise_stays_clear_of_a_near_limit(bias, expected_rms):
    model = replace(build_model(2 / (s + 1) / (0.3 * s + 1)), input_offset=np.array([bias]))
    policy = design_output_feedback(build_uncertain_plant(model, noise_rms=np.array([0.02]))).policy
    noise_to_control = control.feedback(build_law(policy), sample_plant(model, RATE))
    assert 0.02 * control.norm(noise_to_control, 2) == pytest.approx(expected_rms, rel=0.05)
