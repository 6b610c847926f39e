"""Trajectories, wrapping readings and speed loops in the C step, against Python and against a plant."""

import ctypes
from math import pi

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.controller import PythonController
from hil_controller.control.reference import BRAKING_TICKS
from hil_controller.storage.c_export import export_c
from hil_drivers.errors import InputError
from hil_drivers.rig import Mode
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.flow_control import check_trajectory_link
from hil_drivers.serial.lockstep import LockstepController
from support import emulators
from support.boards import (
    VirtualPort,
    arm_motor_rig,
    create_constant_law,
    create_motor_limits,
    create_motor_policy,
    create_random_policy,
    poll_until,
    requires_compiler,
    run_ticks,
)
from support.output_feedback import create_observer_policy

pytestmark = requires_compiler
TOLERANCE = 2e-4  # float32 rounding, for controls of about 4


def create_controllers(policy):
    limits, fallback_law = policy.build_limits(), policy.build_fallback_law()
    return PythonController(limits, fallback_law), LockstepController(
        BoardConnection(VirtualPort()), limits, fallback_law
    )


def generate_sines(rng, tick_count, column_count):
    angles = np.arange(tick_count)[:, None] * rng.uniform(0.01, 0.03, column_count) + rng.uniform(
        0, 6, column_count
    )
    return (0.5 * np.sin(angles)).astype(np.float32).astype(float)


def create_speed_policy(policy, wrap):
    """Make the first state a continuous position, and the last its regulated rate."""
    position, *others, speed = policy.states
    position = replace(position, limit=None, setpoint=0.0, setpoint_range=None, wrap=wrap)
    speed = replace(speed, limit=(-900.0, 900.0), setpoint=300.0, setpoint_range=(0.0, 400.0))
    gain = tuple((0.0, *row[1:]) for row in policy.gain)
    return replace(
        policy,
        states=(position, *others, speed),
        gain=gain,
        integral_gain=gain,
        start_gain=gain,
        filters=(0.0,) * len(policy.states),
        slew=(None, *policy.slew[1:-1], 100.0),
        fault_thresholds=(),
    )


POLICIES = {
    "state feedback": lambda: create_random_policy(0, n=3, m=2, terms=4),
    "observer": lambda: create_observer_policy(1),
    "observer with two controls": lambda: create_observer_policy(2, p=3, m=2, N=5, M=4),
}


@pytest.mark.parametrize("name", POLICIES)
def test_c_matches_python_through_every_transition_of_a_trajectory(name):
    policy, rng = replace(POLICIES[name](), fault_thresholds=()), np.random.default_rng(0)
    law, controllers, n, m = (
        policy.build_law(),
        create_controllers(policy),
        len(policy.states),
        len(policy.controls),
    )
    rows, measurements = generate_sines(rng, 300, n + m), generate_sines(rng, 300, n - 1)
    measurements[270:, -1] = 4.75  # beyond the soft limit
    events = {
        10: lambda controller: controller.load_law(law),  # with a row in its first step
        50: lambda controller: controller.load_law(replace(law, version=2)),
        130: lambda controller: controller.set_reference([0.3] * (n - 1) + [0.0]),
        200: lambda controller: controller.load_law(policy.build_fallback_law()),
        220: lambda controller: controller.load_law(law),
    }
    ticks_without_row = {*range(70, 73), *range(100, 160), *range(215, 230)}
    for k in range(300):
        row, excitation = (
            None if k in ticks_without_row else rows[k].tolist(),
            (0.3 * rng.normal(size=m)).tolist(),
        )
        outputs = []
        for controller in controllers:
            events.get(k, lambda controller: None)(controller)
            outputs.append(controller.step(measurements[k].tolist(), excitation, 1 + (k % 17 == 0), row))
        np.testing.assert_allclose(*outputs, atol=TOLERANCE, err_msg=f"tick {k}")
        np.testing.assert_allclose(*(controller.reference for controller in controllers), atol=1e-5)
        if 10 <= k < 70:
            assert controllers[0].reference == row[:n]
    assert controllers[0].get_status() == controllers[1].get_status() == (Mode.FALLBACK, 0, ("near", n - 2))


@pytest.mark.parametrize("start", [-0.3, 0.3])
def test_wrapping_reading_gives_the_controls_of_the_continuous_one(start):
    policy = create_random_policy(0, n=3, m=1, terms=0)
    states = (replace(policy.states[0], limit=(-4.0, 4.4), wrap=2 * pi), *policy.states[1:])
    controllers, expected = create_controllers(replace(policy, states=states)), create_controllers(policy)[0]
    for controller in (*controllers, expected):
        controller.load_law(policy.build_law())
    for k, angle in enumerate(start + 3.2 * np.sin(0.01 * np.arange(500))):
        dropout = np.nan if k % 50 == 49 else 0.0
        controls = expected.step([angle + dropout, 0.1], [0.0])
        for controller in controllers:
            assert controller.step([angle % (2 * pi) + dropout, 0.1], [0.0]) == pytest.approx(
                controls, abs=TOLERANCE
            )


@pytest.mark.parametrize("name", POLICIES)
def test_c_matches_python_on_a_shaft_that_turns_without_end(name):
    policy = create_speed_policy(POLICIES[name](), wrap=4.0)
    controllers, rng, n = create_controllers(policy), np.random.default_rng(0), len(policy.states)
    measurements = generate_sines(rng, 300, n - 1)
    measurements[:, 0] = np.cumsum(np.round(1024 * (0.3 + 1e-3 * measurements[:, 0]))) / 1024 % 4.0
    measurements[[0, 2, 100, 101], 0] = np.nan
    for controller in controllers:
        controller.load_law(policy.build_law())
    outputs = [
        [controller.step(y, [0.0] * len(policy.controls)) for y in measurements.tolist()]
        for controller in controllers
    ]
    np.testing.assert_allclose(*outputs, atol=10 * TOLERANCE)
    assert outputs[0][:3] == [list(policy.build_limits().safe)] * 3 != outputs[0][3:6]
    assert {controller.mode for controller in controllers} == {Mode.RUNNING}


def test_board_follows_queued_rows_and_brakes_when_they_end():
    port, policy = VirtualPort(), create_motor_policy()
    rig = arm_motor_rig(port, volts=0.0)
    law = replace(
        policy.build_law(), low=(0.0, 0.0, -9.0, 0.0), high=(0.0, 0.0, 9.0, 0.0), fault_thresholds=()
    )
    # u = r - y + feedforward, so the samples reveal the reference.
    rig.load_law(replace(law, gain=((1.0, 0.0),), integral_gain=((0.0, 0.0),), bias=(0.0,), slew=(0.0, 0.0)))
    poll_until(rig, port, lambda status: status.version == 1)
    run_ticks(rig, port, 600)  # for the bumpless offset to decay
    rig.take_samples()
    ramp = 1e-3 * np.maximum(np.arange(-50, 350), 0)
    rig.queue_trajectory(np.column_stack([ramp, 0 * ramp, 0.5 * ramp]))
    run_ticks(rig, port, 700)
    angles, volts = rig.take_samples().values.T
    sums = volts + angles
    assert sums[50:400] == pytest.approx(1.5 * ramp[50:], abs=1e-6)
    velocities = np.diff(sums[399:])
    assert velocities[:100] == pytest.approx(1e-3 * (1 - 1 / BRAKING_TICKS) ** np.arange(1, 101), abs=1e-6)
    assert np.abs(velocities[-50:]).max() < 1e-6


def test_board_without_a_trajectory_queue_or_with_a_slow_link_is_refused():
    board = BoardConnection(VirtualPort()).descriptor
    check_trajectory_link(board, 1000.0, 2, 1_000_000, 0.002)
    with pytest.raises(InputError, match="baud"):
        check_trajectory_link(board, 1000.0, 2, 115_200, 0.002)
    with pytest.raises(InputError, match="HIL_TRAJECTORY_VALUES"):
        check_trajectory_link(
            replace(board, capacity=replace(board.capacity, trajectory_values=0)), 1000.0, 2, 0, 0.0
        )


def test_exported_c_takes_a_reference_on_each_step(tmp_path):
    policy = create_observer_policy(1)
    export_c(policy, tmp_path / "arm")
    flags = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-shared", "-fPIC"
    emulators.run_command("cc", *flags, tmp_path / "arm/arm.c", "-o", tmp_path / "arm.so")
    library, Floats, controls = (
        ctypes.CDLL(str(tmp_path / "arm.so")),
        ctypes.c_float * 2,
        (ctypes.c_float * 1)(),
    )
    expected = PythonController(policy.build_limits(), policy.build_hold_law(), policy.build_law())
    model, previous = policy.output_feedback.reference_model, 0.0
    for k, (y, *row) in enumerate(generate_sines(np.random.default_rng(0), 150, 4).tolist()):
        row[0] = 99.0 if k == 40 else row[0]
        library.arm_step_reference(Floats(y), Floats(*row[:2]), Floats(row[2]) if k < 100 else None, controls)
        if k >= 100:
            reference = model.steady_output[0][0] * row[0]
            row = [
                reference,
                policy.rate * (reference - previous),
                policy.bias[0] + model.steady_control[0][0] * row[0],
            ]
        assert list(controls) == pytest.approx(
            expected.step([y], [0.0], 1, None if k == 40 else row), abs=TOLERANCE
        )
        previous = row[0]


@pytest.mark.skipif(bool(emulators.UNO_SKIP_REASON), reason=emulators.UNO_SKIP_REASON)
def test_uno_with_reduced_sizes_follows_a_trajectory(tmp_path):
    sizes = {"MAX_STATES": 2, "MAX_CONTROLS": 1, "MAX_SENSORS": 1, "TABLE_BYTES": 500, "QUEUE_VALUES": 48}
    sizes |= {"FRAME_BYTES": 48, "SEND_BYTES": 108, "OBSERVER_VALUES": 15, "SHARED_QUEUE_VALUES": 16}
    flags = " ".join(f"-DHIL_{name}={value}" for name, value in (sizes | {"TRAJECTORY_VALUES": 60}).items())
    uno = emulators.UnoEmulator(emulators.build_sketch(emulators.EXAMPLE_SKETCH, tmp_path, extra_flags=flags))
    (connection := BoardConnection(uno)).zero_sensors({})
    check_trajectory_link(
        connection.descriptor, 250.0, 2, connection.descriptor.baud, connection.round_trip_s
    )
    rig = arm_motor_rig(uno, 0.0, create_motor_limits(250.0), connection)
    rig.load_law(replace(create_constant_law(0.0, version=1), fault_thresholds=()))
    poll_until(rig, uno, lambda status: status.version == 1)
    rig.take_samples()
    ramp = 0.01 * np.maximum(np.arange(-20, 100), 0)
    rig.queue_trajectory(np.column_stack([0 * ramp, 0 * ramp, ramp]))
    status = run_ticks(rig, uno, 130)
    assert rig.take_samples().values[:120, 1] == pytest.approx(ramp, abs=1e-6)
    assert (status.missed_tick_count, status.lost_sample_count) == (0, 0)
    assert uno.get_unused_ram() > emulators.MIN_UNUSED_RAM_BYTES
