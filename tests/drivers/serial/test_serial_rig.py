"""SerialRig with link faults and wrapping counters, against the firmware core in virtual time."""

import tracemalloc
from itertools import pairwise
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.backends.emulated_board import LinkFaults
from hil_drivers.errors import InputError, RigError
from hil_drivers.rig import Mode
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.flow_control import check_round_trip
from hil_drivers.serial.protocol import BoardSession, MessageType, decode_frame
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


def record_session():
    """Return the bytes that a board sent in a short session, and that session."""
    port, stream = VirtualPort(), []
    read = port.read
    port.read = lambda wait=False: stream.append(read(wait)) or stream[-1]
    connection = BoardConnection(port)
    run_ticks(arm_motor_rig(port, connection=connection), port, 10)
    return b"".join(stream), connection.session


def test_handshake_retries_hello_until_bootloader_exits():
    port = VirtualPort()
    port.link.reboot(0, bootloader_delay_s=2.0)
    assert BoardConnection(port).descriptor.name == "motor"
    bootloader_messages = [
        decode_frame(data.strip(b"\0"), 0) for time_ns, data in port.written if time_ns < 2000 * NS_PER_MS
    ]
    assert len(bootloader_messages) > 10
    assert {message[0] for message in bootloader_messages} == {MessageType.HELLO}
    assert port.get_time_ns() < 2150 * NS_PER_MS


def test_noise_and_frames_of_previous_session_are_ignored():
    previous_stream, _ = record_session()
    port = VirtualPort()
    port.receive_buffer = stale = (
        Random(0).randbytes(4096) + previous_stream[-9:] + previous_stream + previous_stream[:12]
    )
    connection = BoardConnection(port)
    assert len(port.written) < 10  # the partial frame did not corrupt the first reply
    rig = arm_motor_rig(port, volts=3.0, connection=connection)
    status = run_ticks(rig, port, 10)
    assert status.lost_sample_count == 0
    assert rig.take_samples().values[:, 1].tolist() == [3.0] * status.tick_count
    assert connection.session.skipped_bytes == len(stale) + 1


def test_decoding_is_independent_of_chunk_boundaries():
    stream, original = record_session()

    def decode_chunks(*chunks):
        session = BoardSession(original.session_id)
        for chunk in chunks:
            session.receive_bytes(chunk, 0)
        return session.sample_messages, session.state, session.skipped_bytes

    expected = decode_chunks(stream)
    assert len(expected[0]) >= 10
    assert all(decode_chunks(stream[:index], stream[index:]) == expected for index in range(len(stream)))
    assert decode_chunks(*(bytes([byte]) for byte in stream)) == expected


def test_stream_without_delimiter_times_out_in_bounded_memory():
    port = VirtualPort()

    def read_invalid_bytes(wait=False):
        port.time_ns += NS_PER_MS
        return b"x" * 4096

    port.read, port.write = read_invalid_bytes, len
    tracemalloc.start()
    with pytest.raises(RigError, match=r"virtual: no board replied \(received \d+ invalid bytes\)"):
        BoardConnection(port)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert port.closed


@pytest.mark.parametrize("drift_ppm", [-5000, 2000])
def test_usb_batching_affects_neither_timestamps_nor_excitation(drift_ppm):
    port = VirtualPort(
        overrides=LOCKED_ROTOR_OVERRIDES, faults=LinkFaults(batch_s=0.016), drift_ppm=drift_ppm
    )
    connection = BoardConnection(port)
    rig = arm_motor_rig(port, volts=0.0, connection=connection)
    excitation = np.random.default_rng(0).uniform(1, 2, 20_000)
    rig.queue_excitation(excitation[:, None])
    run_ticks(rig, port, 20_200)
    samples = rig.take_samples()
    assert set(np.diff(samples.times_ns)) == {NS_PER_MS}
    np.testing.assert_allclose(np.trim_zeros(samples.values[:, 1]), excitation, atol=24 / 32767)
    t1, t2, _, t4 = np.array(samples.sync_exchanges).T
    assert 1e6 * (np.polyfit((t1 + t4) / 2, t2, 1)[0] - 1) == pytest.approx(drift_ppm, abs=100)
    assert np.abs(t2 - t1)[0] < 50 * NS_PER_MS


def test_frequent_polling_does_not_increase_write_rate():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    rig = arm_motor_rig(port)
    port.written.clear()
    for _ in range(100):
        port.sleep(NS_PER_MS)
        rig.poll(port.get_time_ns())
    assert 20 <= len(port.written) <= 25


def test_round_trip_error_names_latency_timer():
    connection = BoardConnection(VirtualPort(faults=LinkFaults(batch_s=0.016)))
    descriptor = replace(
        connection.descriptor, capacity=replace(connection.descriptor.capacity, queue_values=24)
    )
    check_round_trip(descriptor, 1000.0, 0.001)
    with pytest.raises(InputError, match=r"takes 32 ms.*latency timer"):
        check_round_trip(descriptor, 1000.0, connection.round_trip_s)


def test_lossy_link_loses_samples_without_corrupting_them():
    port = VirtualPort(
        overrides=LOCKED_ROTOR_OVERRIDES,
        faults=LinkFaults(delay_s=0.003, corruption_probability=1e-3, loss_probability=1e-3),
    )
    rig = arm_motor_rig(port, volts=0.0)
    rig.queue_excitation(np.random.default_rng(0).normal(size=(5000, 1)))
    for version in range(1, 20):
        rig.load_law(create_constant_law(0.1 * version, version))
    status = run_ticks(rig, port, 5000)
    samples, applied = rig.take_samples(), {time_ns: outputs[0] for time_ns, _, outputs in port.trace}
    assert status.version == 19
    assert 100 < status.lost_sample_count == status.tick_count - len(samples.times_ns)
    shift = max(applied) - samples.times_ns[-1]
    assert any(
        [applied.get(time_ns + shift - k * NS_PER_MS) for time_ns in samples.times_ns]
        == samples.values[:, 1].tolist()
        for k in range(20)
    )


def test_timestamps_are_continuous_across_timer_wrap():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES, start_us=TIMER_MODULUS_US - 2_000_000)
    rig = arm_motor_rig(port)
    status = run_ticks(rig, port, 4000)
    assert (status.mode, status.missed_tick_count) == (Mode.RUNNING, 0)
    assert set(np.diff(rig.take_samples().times_ns)) == {NS_PER_MS}


def test_board_time_is_correct_after_gap_longer_than_timer_wrap():
    port = VirtualPort(overrides={"rate": 0.5, "plant": {"kind": "motor", "mass": 0.0, "damping": 0.0}})
    connection = BoardConnection(port)
    for silence_ns in 0, 2500 * TIMER_MODULUS_US:
        port.sleep(silence_ns)
        port.write(connection.session.encode_ping(port.get_time_ns()))
        connection.receive_bytes()
    (before_ns, before_us, _), (after_ns, after_us, _) = connection.session.ping_exchanges
    assert after_us - before_us == (after_ns - before_ns) / 1000 > 2 * TIMER_MODULUS_US


def test_tick_count_is_correct_after_gap_longer_than_counter_wrap():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    connection = BoardConnection(port)
    rig = arm_motor_rig(port, connection=connection)
    before = rig.poll(port.get_time_ns()).tick_count
    for _ in range(1400):
        port.receive_buffer = b""
        port.write(connection.session.encode_heartbeat())
        port.sleep(50 * NS_PER_MS)
    assert rig.poll(port.get_time_ns()).tick_count == before + 70_000


def test_stalled_board_counts_missed_ticks_without_replay():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    rig = arm_motor_rig(port)
    port.board.next_tick_ns += 10 * NS_PER_MS
    port.sleep(15 * NS_PER_MS)
    status = run_ticks(rig, port, 200)
    assert (status.missed_tick_count, status.lost_sample_count) == (10, 0)
    assert set(np.diff(rig.take_samples().times_ns)) == {NS_PER_MS, 11 * NS_PER_MS}


def test_persistent_overrun_raises_rig_error():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    poll_firmware = port.board.firmware.poll
    port.board.firmware.poll = lambda now_us, data: poll_firmware(
        now_us - now_us % 2000, data
    )  # its loop takes 2 ms
    rig = arm_motor_rig(port)
    with pytest.raises(RigError, match="cannot sustain rate = 1000 Hz"):
        run_ticks(rig, port, 10_000)


@pytest.mark.parametrize("direction", [1, -1])
def test_encoder_is_unwrapped_when_wrap_sample_is_lost(direction):
    overrides = {"states.angle.quantizer.step": 1e-5, "plant.mass": 0.0}
    port = VirtualPort(overrides=overrides, incremental=True)
    connection = BoardConnection(port)
    connection.zero_sensors({})
    rig, counts = arm_motor_rig(port, volts=2.0 * direction, connection=connection), []
    for _ in range(800):
        port.sleep(NS_PER_MS)
        counts.append(port.board.firmware.readings[0])
        if abs(counts[-1] - counts[max(0, len(counts) - 2)]) > 2**15:
            port.receive_buffer = b""
        rig.poll(port.get_time_ns())
    status = run_ticks(rig, port, 1)
    angle = rig.take_samples().values[:, 0]
    assert status.lost_sample_count == sum(abs(b - a) > 2**15 for a, b in pairwise(counts)) >= 3
    assert np.abs(np.diff(angle)).max() < 0.01
    assert angle[-1] == pytest.approx(port.board.plant.io.outputs[0], abs=2e-5)


def test_out_of_range_values_saturate_and_set_clipped_flag():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    sensor = port.board.firmware.sensors[0]
    sensor.raw_low, sensor.raw_high = -100, 100
    port.link.reboot(0)
    rig = arm_motor_rig(port)
    rig.queue_excitation(np.full((100, 1), -1e9))
    port.set_plant_state([1.0, 0.0])
    run_ticks(rig, port, 50)
    assert rig.take_samples().values[-1] == pytest.approx([100 * sensor.step, -12.0])
    assert rig.poll(port.get_time_ns()).clipped_sample_count >= 50


def test_reboot_raises_rig_error_and_disarms():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    rig = arm_motor_rig(port)
    port.link.reboot(rebooted_ns := port.get_time_ns())
    with pytest.raises(RigError, match="virtual: the board rebooted"):
        run_ticks(rig, port, 100)
    rig.stop()
    assert set(np.diff(rig.take_samples().times_ns)) == {NS_PER_MS}
    assert not any(armed for time_ns, armed, _ in port.trace if time_ns > rebooted_ns)


def test_unanswered_pings_raise_rig_error():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    rig = arm_motor_rig(port)
    port.read = lambda wait=False: b""
    with pytest.raises(RigError, match="did not reply to 16 pings"):
        poll_until(rig, port, lambda status: False, timeout_s=1.5)


def test_board_runs_at_requested_rate_below_maximum():
    port = VirtualPort(overrides=LOCKED_ROTOR_OVERRIDES)
    rig = arm_motor_rig(port, limits=create_motor_limits(rate_hz=250.0))
    run_ticks(rig, port, 50)
    assert set(np.diff(rig.take_samples().times_ns)) == {4 * NS_PER_MS}
