"""The fault detector in C: the same stops as in Python on shared vectors, and on an emulated board."""

import ctypes
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.controller import PythonController
from hil_controller.storage.c_export import export_c
from hil_drivers.errors import RigError
from hil_drivers.fault_detection import LoopThresholds, SensorThresholds
from hil_drivers.rig import Mode
from hil_drivers.serial.codec import LOAD_FAULT_THRESHOLDS, pack_fault_thresholds
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.protocol import Cause, MessageType
from hil_drivers.serial.rig import ChannelMap, SerialRig
from support import emulators
from support.boards import (
    VirtualPort,
    create_lockstep_controller,
    create_random_policy,
    poll_until,
    requires_compiler,
)
from support.faults import (
    ANGLE_LIMIT,
    FAULT_CAUSES,
    RATE_HZ,
    SETPOINT_STEP_TICK,
    Servo,
    create_converter_policy,
    create_drifting_servo_policy,
    create_servo_policy,
    run_converter,
    run_servo,
)

pytestmark = requires_compiler
TOLERANCE_VOLTS = 1e-3  # float32 rounding, summed by the integrator


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    policies = {"servo": create_servo_policy(), "converter": create_converter_policy()}
    sources = [export_c(policy, directory / name)[0] for name, policy in policies.items()]
    emulators.run_command("cc", "-std=c99", "-shared", "-fPIC", *sources, "-o", directory / "policies.so")
    return ctypes.CDLL(str(directory / "policies.so"))


@pytest.mark.parametrize(
    ("fault", "setpoint", "gain"),
    [("unplugged", 12.0, 1.0), ("frozen", 12.0, 1.0), ("detached", 12.5, 1.0), (None, 21.5, 0.7)],
)
def test_exported_c_pulses_and_ramps_as_python_does(library, fault, setpoint, gain):
    controller, duty = create_converter_policy().controller(), ctypes.c_float()
    controller.set_reference({"voltage": setpoint})
    library.converter_init()
    assert library.converter_aim((ctypes.c_float * 2)(setpoint, 0.0))

    def step(reading):
        mode = library.converter_step(ctypes.byref(ctypes.c_float(reading)), ctypes.byref(duty))
        assert abs(duty.value - controller.step([reading])[0]) < 1e-4 and mode == controller.mode
        return duty.value

    run_converter(step, fault, gain, 1500)
    assert controller.mode is (Mode.STOPPED if fault else Mode.RUNNING)


@pytest.mark.parametrize("fault", [*FAULT_CAUSES, None])
def test_exported_c_stops_in_the_same_tick_as_python(library, fault):
    controller, volts, channel = create_servo_policy().controller(), ctypes.c_float(), ctypes.c_int(-1)
    rows = (
        run_servo(Servo(fault), controller)
        if fault
        else run_servo(Servo(stiction=2.0), controller, 2000, {0: 0.503})
    )
    library.servo_init()
    for setpoint, reading, expected_volts in rows:
        assert not library.servo_get_fault(None)
        if setpoint is not None:
            library.servo_aim((ctypes.c_float * 2)(setpoint, 0.0))
        mode = library.servo_step(ctypes.byref(ctypes.c_float(reading)), ctypes.byref(volts))
        assert abs(volts.value - expected_volts) < TOLERANCE_VOLTS
    cause = Cause(library.servo_get_fault(ctypes.byref(channel)))
    assert (mode, cause.name.lower(), channel.value) == (controller.mode, FAULT_CAUSES.get(fault, "none"), 0)


def test_board_tests_a_quiet_reading_as_python_does():
    policy = create_drifting_servo_policy()
    python, board = (
        create(policy.build_limits(), policy.build_fallback_law())
        for create in (PythonController, create_lockstep_controller)
    )
    for controller in python, board:
        controller.load_law(policy.build_law())
    for angle in [0.5, 0.5, 0.5 + 2**-9] + [0.5] * 250:
        assert board.step([angle], [0.0]) == pytest.approx(python.step([angle], [0.0]), abs=TOLERANCE_VOLTS)
    assert board.get_status() == python.get_status() and python.get_status().cause == ("frozen", 0)


@pytest.mark.parametrize("fault", FAULT_CAUSES)
def test_emulated_board_stops_before_the_limit(fault):
    policy, servo = create_servo_policy(), Servo(fault)
    overrides = {"rate": RATE_HZ, "states.angle.limit": ANGLE_LIMIT, "controls.volts.limit": 10.0}
    port = VirtualPort(overrides=overrides | {"states.angle.quantizer.step": 1.0})
    firmware = port.board.firmware

    def exchange_with_servo():
        """Replaces the board's own plant. The angle is in counts of 1 rad."""
        if firmware.mode is not Mode.IDLE:
            servo.apply_volts(firmware.outputs[0], is_stopped=firmware.mode is Mode.STOPPED)
        firmware.readings[:] = [servo.read_angle()]

    port.board._update_readings = exchange_with_servo
    with closing(BoardConnection(port)) as connection:
        rig = SerialRig(connection, ChannelMap((0,), (0,)), RATE_HZ)
        rig.arm(policy.build_limits(), policy.build_fallback_law(), port.get_time_ns())
        rig.load_law(policy.build_law())
        poll_until(rig, port, lambda status: status.tick_count >= SETPOINT_STEP_TICK or status.cause)
        if firmware.mode is not Mode.STOPPED:
            rig.set_reference([1.0, 0.0])
        status = poll_until(rig, port, lambda status: status.mode is Mode.STOPPED)
        port.sleep(500_000_000)
    assert (status.cause, status.fault_channel_index) == (FAULT_CAUSES[fault], 0)
    assert servo.peak_angle < ANGLE_LIMIT and list(firmware.outputs) == [0.0]


def test_two_controls_and_three_sensors_match_python_on_random_sequences():
    """The values are multiples of a power of two, so float32 is exact and every decision must agree."""
    policy, causes = create_random_policy(0, n=4, m=2, terms=0), set()
    law = replace(policy.build_fallback_law(), gain=((0.0,) * 4,) * 2, bias=(1.0, -1.0))
    for seed in range(40):
        rng = np.random.default_rng(seed)
        loop = LoopThresholds(
            is_reverse_acting=bool(seed % 2),
            resolution=2 / 64,
            reachable_low=-1.0,
            reachable_high=1.0,
            window=int(rng.integers(3)),
            braking_windows=2,
            coupling_exponent=seed % 5,
            max_period=int(rng.integers(12)),
        )
        sensor = SensorThresholds(
            control=1,
            max_jump=0.5,
            dead_band=0.25,
            max_effort=2.0,
            timeout=int(rng.integers(2, 9)),
            can_pulse=True,
        )
        thresholds = (
            replace(sensor, loop=loop, is_noisy=seed % 3 == 0, stop_ramp_exponent=seed % 4),
            sensor,
            replace(sensor, control=0, loop=loop, can_pulse=False),
        )
        python, board = (
            create(policy.build_limits(), replace(law, fault_thresholds=thresholds))
            for create in (PythonController, create_lockstep_controller)
        )
        readings, biases = rng.integers(-32, 32, 3) / 64, (0.0, 0.0)
        move_probability, switch_probability = rng.choice([0.05, 0.9]), rng.choice([0.02, 0.5])
        for step in range(300):
            readings += (rng.random(3) < move_probability) * rng.integers(-1, 2, 3) / rng.choice([16, 256])
            readings[0] += rng.random() < 0.001
            if rng.random() < switch_probability:
                biases = rng.choice([-8.0, 0.0, 2.0, 8.0], 2).tolist()
            values = np.where(rng.random(3) < 0.003, np.nan, readings).tolist()
            assert python.step(values, biases) == pytest.approx(board.step(values, biases), abs=1e-6), (
                seed,
                step,
            )
            assert python.get_status() == board.get_status(), (seed, step)
            if python.mode is Mode.STOPPED:
                causes.add(python.get_status().cause[0])
                break
    assert causes >= {"jump", "frozen", "no_response", "wrong_way"}


@pytest.mark.parametrize(
    "change",
    [lambda table: table[:-1], lambda table: b"\2" + table[1:], lambda table: table[:9] + b"\1" + table[10:]],
)
def test_board_rejects_malformed_thresholds(change):
    policy = create_servo_policy()
    controller = create_lockstep_controller(policy.build_limits(), policy.build_fallback_law())
    table = change(pack_fault_thresholds(policy.fault_thresholds))
    with pytest.raises(RigError, match="malformed"):
        controller._upload_table(MessageType.LOAD, table, LOAD_FAULT_THRESHOLDS)
