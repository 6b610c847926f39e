"""The Arduino build in simavr, in virtual time, and the Cortex-M build in QEMU, on a pty."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from hil_drivers.errors import RigError
from hil_drivers.rig import Mode
from hil_drivers.serial.connection import BoardConnection, SerialPort
from hil_drivers.serial.protocol import Cause, MessageType
from hil_drivers.serial.rig import ChannelMap, SerialRig
from support import emulators
from support.benches import wait_until
from support.boards import (
    LAW_SWAP_COUNT,
    NS_PER_MS,
    arm_motor_rig,
    create_constant_law,
    create_motor_limits,
    create_random_policy,
    measure_lockstep_error,
    run_ticks,
    run_worst_case_load,
)

needs_uno = pytest.mark.skipif(bool(emulators.UNO_SKIP_REASON), reason=emulators.UNO_SKIP_REASON)
needs_cortex = pytest.mark.skipif(bool(emulators.CORTEX_SKIP_REASON), reason=emulators.CORTEX_SKIP_REASON)


@pytest.fixture(scope="module")
def example_elf():
    return emulators.build_example()


@needs_uno
def test_uno_matches_python(example_elf):
    uno = emulators.UnoEmulator(example_elf)
    assert measure_lockstep_error(BoardConnection(uno), create_random_policy(0, n=3, terms=4)) < 1e-5
    assert not any(is_on for _, is_on in uno.motor_pin_history)
    assert uno.get_unused_ram() > emulators.MIN_UNUSED_RAM_BYTES


@needs_uno
def test_four_states_fit_an_uno_at_1_khz(tmp_path):
    uno = emulators.UnoEmulator(emulators.build_sketch(emulators.FOUR_STATE_SKETCH, tmp_path))
    status, max_tick_us = run_worst_case_load(uno, 1000)
    assert (status.missed_tick_count, status.lost_sample_count) == (0, 0)
    assert 500 < max_tick_us < 1000
    assert uno.get_unused_ram() > emulators.MIN_UNUSED_RAM_BYTES


@needs_uno
def test_example_sketch_reads_encoder_and_stops_motor_on_watchdog_timeout(example_elf):
    uno = emulators.UnoEmulator(example_elf, encoder_counts=-100)
    with pytest.raises(RigError, match="not zeroed"):
        arm_motor_rig(uno)
    connection = BoardConnection(uno)
    connection.zero_sensors({})
    rig = arm_motor_rig(uno, volts=6.0, connection=connection)
    run_ticks(rig, uno, 200)
    angle, volts = rig.take_samples().values.T
    last_heartbeat_ns = uno.written[-1][0]
    for _ in range(200):
        uno.sleep(NS_PER_MS)
    assert set(volts) == {6.0}
    assert abs(angle[-1]) == pytest.approx(100 * 2 * np.pi / 2048)
    transition_times_ns = [
        time_ns for (_, was_on), (time_ns, is_on) in pairwise(uno.motor_pin_history) if is_on != was_on
    ]
    assert len(transition_times_ns) == 2
    assert 100 * NS_PER_MS <= transition_times_ns[1] - last_heartbeat_ns <= 102 * NS_PER_MS
    assert "no heartbeat" in rig.poll(uno.get_time_ns()).cause


@needs_cortex
@pytest.mark.realtime
def test_cortex_m_matches_python_and_runs(tmp_path):
    with emulators.run_cortex_emulator(
        emulators.build_cortex(tmp_path / "cortex", watchdog_ms=60_000)
    ) as port_name:
        with closing(BoardConnection(SerialPort(port_name))) as connection:
            assert (
                measure_lockstep_error(connection, create_random_policy(0, n=6, m=3, terms=8), steps=60)
                < 1e-5
            )
        assert run_worst_case_load(SerialPort(port_name), 200, terms=6)[0].version == LAW_SWAP_COUNT


@needs_cortex
@pytest.mark.realtime
def test_cortex_m_stops_on_requests_without_heartbeat(tmp_path):
    elf = emulators.build_cortex(tmp_path / "cortex")
    with (
        emulators.run_cortex_emulator(elf) as port_name,
        closing(BoardConnection(SerialPort(port_name))) as connection,
    ):
        connection.zero_sensors({})
        SerialRig(connection, ChannelMap((0,), (0,)), 1000.0).arm(
            create_motor_limits(), create_constant_law(1.0), 0
        )
        connection.send_request(MessageType.ARM)
        wait_until(lambda: connection.read_sensors() and connection.session.state.mode is Mode.STOPPED)
        assert connection.session.state.cause is Cause.WATCHDOG
