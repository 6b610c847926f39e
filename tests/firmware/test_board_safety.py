"""The protections that the firmware enforces without the host. The C core runs in virtual time."""

import struct
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.backends.emulated_board import LinkFaults
from hil_drivers.errors import RigError
from hil_drivers.rig import Mode
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.protocol import MessageType, encode_frame
from hil_drivers.serial.rig import ChannelMap, SerialRig
from support.boards import (
    LOCKED_ROTOR_OVERRIDES,
    NS_PER_MS,
    TIMER_MODULUS_US,
    VirtualPort,
    arm_motor_rig,
    create_constant_law,
    create_motor_limits,
    poll_until,
    requires_compiler,
    run_ticks,
)

pytestmark = requires_compiler


def get_outputs_since(port, time_ns):
    return {(armed, *outputs) for at_ns, armed, outputs in port.trace if at_ns >= time_ns}


@pytest.mark.parametrize("start_us", [0, TIMER_MODULUS_US - 60_000])
@pytest.mark.parametrize("traffic", ["nothing", "noise", "pings", "repeated heartbeat"])
def test_only_new_heartbeats_reset_watchdog(traffic, start_us):
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES, start_us=start_us)
    connection = BoardConnection(port)
    rig = arm_motor_rig(port, volts=12.0, connection=connection)
    heartbeat, last_ns = connection.session.encode_heartbeat(), port.get_time_ns()
    port.write(heartbeat)
    ping = encode_frame(struct.pack("<BH", MessageType.PING, 9), connection.session.session_id)
    for k in range(100):
        port.sleep(3 * NS_PER_MS)
        port.write(
            {"noise": Random(k).randbytes(50) + b"\0", "pings": ping, "repeated heartbeat": heartbeat}.get(
                traffic, b""
            )
        )
    off_ns = next(at_ns for at_ns, armed, _ in port.trace if at_ns > last_ns and not armed)
    assert 100 * NS_PER_MS <= off_ns - last_ns <= 101 * NS_PER_MS
    assert get_outputs_since(port, off_ns) == {(False, 0.0)}
    assert "no heartbeat for 100 ms" in rig.poll(port.get_time_ns()).cause


def test_stop_latches_until_new_session_arms():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    connection = BoardConnection(port)
    rig = arm_motor_rig(port, connection=connection)
    port.sleep(150 * NS_PER_MS)
    stopped_ns = port.get_time_ns()
    for _, data in port.written[-12:]:  # these include the ARM request
        port.write(data)
    rig.load_law(create_constant_law(5.0, version=1))
    connection.send_request(MessageType.ARM)
    port.write(connection.session.encode_heartbeat())
    port.sleep(10 * NS_PER_MS)
    BoardConnection(port)
    port.sleep(10 * NS_PER_MS)
    assert get_outputs_since(port, stopped_ns) == {(False, 0.0)}
    arm_motor_rig(port, volts=2.0)
    assert port.trace[-1][1:] == (True, [2.0])


def test_truncated_upload_leaves_previous_law_active():
    terms = {
        "low": (-1.0,) * 4,
        "high": (1.0,) * 4,
        "powers": ((0, 0, 0, 0),) * 50,
        "weights": ((0.1,),) * 50,
    }
    truncation_offset, upload_bytes = 0, None
    while upload_bytes is None or truncation_offset <= upload_bytes:
        port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
        connection = BoardConnection(port)
        rig = arm_motor_rig(port, connection=connection)
        rig.load_law(create_constant_law(1.0, version=1))
        poll_until(rig, port, lambda status: status.version == 1)
        rig.load_law(replace(create_constant_law(1.0, version=2), **terms))
        sent_bytes = 0
        while connection.session.has_pending_requests and sent_bytes <= truncation_offset:
            data = connection.session.encode_due_request(port.get_time_ns())
            port.write(data[: truncation_offset - sent_bytes])
            sent_bytes += len(data)
            connection.receive_bytes()
        upload_bytes = upload_bytes or (None if connection.session.has_pending_requests else sent_bytes)
        port.sleep(90 * NS_PER_MS)
        assert port.board.firmware.io.version == (2 if truncation_offset == upload_bytes else 1), (
            truncation_offset
        )
        assert (port.trace[-1][1:] == (True, [1.0])) == (truncation_offset != upload_bytes)
        truncation_offset += 1
    assert upload_bytes > 300


def test_firmware_limits_override_host_limits():
    port = VirtualPort()
    limits = replace(create_motor_limits(angle=100.0), control_high=(50.0,))
    rig = arm_motor_rig(port, volts=40.0, limits=limits)
    status = poll_until(rig, port, lambda status: status.mode is Mode.STOPPED)
    angle, volts = rig.take_samples().values.T
    assert "angle exceeded the firmware's limit" in status.cause
    assert set(volts[:-1]) == {12.0}
    assert volts[-1] == 0.0
    assert angle[-2] <= 2.5 < angle[-1]


def test_fallback_ends_only_with_law_sent_after_it():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES, faults=LinkFaults(delay_s=0.01))
    rig = arm_motor_rig(port, volts=0.0)
    port.set_plant_state([2.4, 0.0])
    rig.load_law(create_constant_law(3.0, version=1))
    rig.load_law(create_constant_law(-1.0))
    status = run_ticks(rig, port, 400)
    assert (status.mode, status.cause, status.fault_channel_index, status.version) == (
        Mode.FALLBACK,
        "near",
        0,
        0,
    )
    assert port.trace[-1][2] == pytest.approx([-1.0], abs=1e-3)
    rig.load_law(create_constant_law(2.0, version=2))
    assert rig.poll(port.get_time_ns()).mode is Mode.RUNNING
    assert run_ticks(rig, port, 100).version == 2


def test_stop_is_immediate_idempotent_and_recorded():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    rig = arm_motor_rig(port)
    stopped_ns = port.get_time_ns()
    rig.stop()
    rig.stop()
    assert get_outputs_since(port, stopped_ns + 1) == {(False, 0.0)}
    assert rig.take_samples().values[-1, 1] == 0.0
    assert port.closed


def test_law_loaded_before_first_poll_is_active_at_first_tick():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    rig = SerialRig(BoardConnection(port), ChannelMap((0,), (0,)), 1000.0)
    rig.arm(create_motor_limits(), create_constant_law(0.0), port.get_time_ns())
    rig.load_law(create_constant_law(3.0, version=1))
    run_ticks(rig, port, 10)
    assert set(rig.take_samples().values[:, 1]) == {3.0}


def test_unlisted_output_stays_at_safe_value():
    port = VirtualPort("manipulator", {"controls.u1.safe": 0.5})
    rig = SerialRig(BoardConnection(port), ChannelMap((1,), (1,)), 1000.0)
    rig.arm(create_motor_limits(), create_constant_law(1.0), port.get_time_ns())
    run_ticks(rig, port, 1)
    rig.set_external_command([0.25])
    rig.queue_excitation(np.ones((100, 3)))
    run_ticks(rig, port, 50)
    assert port.trace[-1][2] == pytest.approx([0.5, 2.25], abs=1e-3)


def test_encoder_needs_zeroing_only_after_boot():
    port = VirtualPort(overrides={"states.angle.initial": 1.0}, incremental=True)
    with pytest.raises(RigError, match="not zeroed"):
        arm_motor_rig(port)
    connection = BoardConnection(port)
    assert connection.read_sensors() == [0.0]
    connection.zero_sensors({"angle": 1.0})
    second_connection = BoardConnection(port)
    assert second_connection.descriptor.zeroed
    assert second_connection.descriptor.boot_id == connection.descriptor.boot_id
    assert second_connection.read_sensors() == pytest.approx([1.0])
    port.link.reboot(port.get_time_ns())
    rebooted = BoardConnection(port).descriptor
    assert not rebooted.zeroed
    assert rebooted.boot_id != connection.descriptor.boot_id
