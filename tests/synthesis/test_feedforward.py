from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.evaluation.ground_truth import compute_true_gain
from hil_drivers.plants.models import LinearPlantModel, MotorModel
from support.learning_cases import compute_relative_error, learn_state_feedback
from support.synthetic import CASES, ENCODER_STEP, SyntheticCase, convert_to_rows, record_log

SETPOINTS = (1.0, -0.5, 0.3)


def create_servo_case(plant, rate, initial_gain, rms, band, *, integral=True):
    angle = State(name="q", limit=(-2.5, 2.5), integral=integral, setpoint_range=(-0.5, 1.0))
    states = angle, State(name="v", rate_of="q", derived=True)
    problem = LearningProblem(
        rate=rate,
        states=states,
        controls=(Control(name="u", limit=(-12.0, 12.0)),),
        initial_gain=convert_to_rows(initial_gain),
    )
    return SyntheticCase(plant, problem, (rms,), (0.0,), band, 10.0, encoder_step=ENCODER_STEP)


def learn_accepted_policy(case):
    result = learn_state_feedback(case.problem, [record_log(case, 1).recording])
    assert result.accepted, result.reason
    return result.policy


def simulate_setpoint_changes(case, policy, load=0.0):
    """Yield the first state and the control over 2 s, for each of SETPOINTS in turn."""
    controller, x = policy.controller(), [0.0] * len(policy.states)
    step = case.plant.create_step_function(1 / policy.rate, x, [0.0], [0.0])
    measurement_count = policy.layout.measurement_count
    for setpoint in SETPOINTS:
        controller.set_reference([setpoint, *policy.setpoint[1:]])
        samples = []
        for _ in range(round(2 * policy.rate)):
            u = controller.step(
                [ENCODER_STEP * round(value / ENCODER_STEP) for value in x[:measurement_count]]
            ).tolist()
            x = step(x, u, [load])
            samples.append((x[0], u[0]))
        yield np.array(samples).T


def assert_tracks_setpoints(case, policy, load=0.0):
    for previous_setpoint, setpoint, (position, u) in zip(
        (0.0, *SETPOINTS), SETPOINTS, simulate_setpoint_changes(case, policy, load)
    ):
        setpoint_change = setpoint - previous_setpoint
        assert np.abs(position[-100:] - setpoint).max() <= max(2 * ENCODER_STEP, 0.005 * abs(setpoint_change))
        assert ((position - setpoint) / setpoint_change).max() < 0.1
        assert np.sum(np.abs(u) >= 12.0) < 0.05 * policy.rate


@pytest.mark.parametrize(("rate", "polarity", "load"), [(500.0, 1, 0.0), (1000.0, -1, 0.2)])
def test_motor_tracks_setpoints_with_automatic_weights(rate, polarity, load):
    case = create_servo_case(
        MotorModel(torque_per_volt=0.1 * polarity), rate, [[2 * polarity, 0]], 3.5, (1.0, 60.0)
    )
    policy = learn_accepted_policy(case)
    assert_tracks_setpoints(case, policy, load)
    assert (
        compute_relative_error(policy.gain, compute_true_gain(policy, case.plant.create_dynamics(), 1)) < 0.03
    )


@pytest.mark.parametrize(
    ("stiffness", "damping", "input_gain", "bandwidth"),
    [(0.0, 0.1, 8.0, 5.0), (0.0, 100.0, -800.0, 30.0), (4.0, 0.4, 10.0, 2.0), (2500.0, 20.0, -900.0, 50.0)],
)
def test_second_order_plants_track_setpoints(stiffness, damping, input_gain, bandwidth):
    plant = LinearPlantModel(
        convert_to_rows([[0, 1], [-stiffness, -damping]]),
        convert_to_rows([[0], [input_gain]]),
        convert_to_rows([[0], [input_gain]]),
    )
    gain = [[0, 0]] if stiffness else [[bandwidth**2 / input_gain, bandwidth / input_gain]]
    rms = 0.6 * (bandwidth**2 + bandwidth * damping / 10) / abs(input_gain)
    case = create_servo_case(plant, 1000.0, gain, rms, (0.3 * bandwidth, 6 * bandwidth))
    assert_tracks_setpoints(case, learn_accepted_policy(case))


def test_feedforward_compensates_gravity_without_integrator():
    case = create_servo_case(MotorModel(friction=0.0), 500.0, [[2, 0]], 3.5, (1.0, 60.0), integral=False)
    assert_tracks_setpoints(case, learn_accepted_policy(case))


def test_unregulated_state_takes_equilibrium_value():
    """The equilibrium has x2 = 2 x1, although the setpoint of x2 is zero."""
    plant = LinearPlantModel(
        convert_to_rows([[-10, 5], [0, -20]]), convert_to_rows([[0], [10]]), convert_to_rows([[0], [10]])
    )
    case = replace(
        create_servo_case(plant, 500.0, [[0, 0]], 5.0, (1.0, 60.0), integral=False), encoder_step=None
    )
    case = case.replace_problem(
        states=(structs.replace(case.problem.states[0], setpoint=0.2), State(name="x2"))
    )
    policy = learn_accepted_policy(case)
    assert policy.control([0.2, 0.4]) == pytest.approx([0.8], abs=0.01)
    assert policy.value([0.2, 0.4]) == pytest.approx(0.0, abs=1e-6)
    assert_tracks_setpoints(case, policy)


def test_paper_method_learns_integral_gain():
    case = CASES["f16"].replace_problem(method="paper", gamma=np.inf)
    case = case.replace_problem(
        states=(structs.replace(case.problem.states[0], integral=True), *case.problem.states[1:])
    )
    policy, reconciled_policy = (
        learn_accepted_policy(case),
        learn_accepted_policy(case.replace_problem(method="reconciled")),
    )
    assert (
        compute_relative_error(policy.gain, compute_true_gain(policy, case.plant.create_dynamics(), 1))
        < 0.005
    )
    assert compute_relative_error(policy.integral_gain, reconciled_policy.integral_gain) < 0.005


def test_update_keeps_feedforward_at_unexplored_setpoints():
    case = create_servo_case(MotorModel(friction=0.0), 500.0, [[2, 0]], 3.5, (1.0, 60.0), integral=False)
    running_policy = learn_accepted_policy(case)
    low_excitation_case = replace(case, plant=MotorModel(friction=0.0, inertia=0.012), control_rms=(0.5,))
    update = learn_state_feedback(
        case.problem, [record_log(low_excitation_case, 2).recording], running_policy
    )
    assert update.accepted and update.improves and update.policy.region[1][0] < 0.5
    assert_tracks_setpoints(low_excitation_case, update.policy)


def test_update_with_insufficient_motion_is_rejected():
    case = replace(
        create_servo_case(MotorModel(friction=0.0), 500.0, [[2, 0]], 3.5, (1.0, 60.0)), encoder_step=None
    )
    stationary_log = record_log(replace(case, control_rms=(0.02,)), 2)
    update = learn_state_feedback(case.problem, [stationary_log.recording], learn_accepted_policy(case))
    assert not update.accepted and "update_probe" in update.reason
