"""Observer-based laws and per-law soft limits in C, compared with Python."""

import ctypes
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.controller import PythonController
from hil_controller.storage.c_export import export_c
from hil_drivers.errors import InputError
from hil_drivers.rig import Mode
from hil_drivers.serial.codec import (
    decode_board_descriptor,
    decode_channel_count,
    pack_law,
    pack_law_for_board,
)
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.protocol import MessageType
from hil_drivers.serial.rig import ChannelMap, SerialRig
from support import emulators
from support.boards import (
    VirtualPort,
    create_lockstep_controller,
    create_passing_thresholds,
    create_random_policy,
    generate_measurements,
    measure_lockstep_error,
    poll_until,
    requires_compiler,
    run_ticks,
)
from support.output_feedback import create_observer_policy

pytestmark = requires_compiler
FLOAT32_TOLERANCE = 1e-5  # of the controls' range
requires_uno = pytest.mark.skipif(bool(emulators.UNO_SKIP_REASON), reason=emulators.UNO_SKIP_REASON)


@pytest.mark.parametrize(("p", "m", "N", "M"), [(1, 1, 7, 6), (3, 1, 4, 3), (3, 2, 9, 5), (2, 3, 0, 0)])
def test_native_build_matches_python_through_every_mode(p, m, N, M):
    policy = create_observer_policy(N, p, m, N, M)
    assert measure_lockstep_error(BoardConnection(VirtualPort()), policy) < FLOAT32_TOLERANCE


def test_exported_c_matches_python(tmp_path):
    policy = create_observer_policy(0, p=2, m=2, has_derived_rate=False)
    source = export_c(policy, tmp_path / "rig")[0]
    flags = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O2", "-shared", "-fPIC"
    emulators.run_command("cc", *flags, source, "-o", tmp_path / "rig.so")
    library, controller, Pair = ctypes.CDLL(str(tmp_path / "rig.so")), policy.controller(), ctypes.c_float * 2
    assert library.rig_aim(Pair(0.5, 1.0))
    controller.set_reference([0.5, 1.0])
    controls = Pair()
    for measurements in generate_measurements(0, 2, 1000):
        mode = library.rig_step(Pair(*measurements), controls)
        np.testing.assert_allclose(controls, controller.step(measurements), atol=7 * FLOAT32_TOLERANCE)
        assert mode == controller.mode


def test_law_mapped_to_more_outputs_drives_only_the_listed_one():
    policy, wide = create_observer_policy(0), create_random_policy(0, n=2, m=2, terms=0)
    feedback = policy.output_feedback.map_controls([1], 2)
    wide = replace(wide, bias=(0.25, *policy.bias), output_feedback=feedback)
    expected, actual = policy.controller(), wide.controller()
    for y in np.sin(0.1 * np.arange(100)):
        assert actual.step([y]) == pytest.approx([0.25, *expected.step([y])])


@pytest.mark.parametrize("create_controller", [PythonController, create_lockstep_controller])
def test_soft_limits_of_a_law_apply_until_the_next_load(create_controller):
    policy = create_random_policy(0, n=2, m=1, terms=0)  # x0 is limited to [-4, 5]
    default_law = policy.build_fallback_law()
    law = replace(default_law, soft_low=(-1.0, -np.inf), soft_high=(9.0, np.inf))
    controller = create_controller(policy.build_limits(), law)

    def get_mode_after(*measurements):
        for value in measurements:
            controller.step([value], [0.0])
        return controller.mode

    assert get_mode_after(0.0, 4.9) is Mode.RUNNING
    assert get_mode_after(-1.5) is Mode.FALLBACK
    controller.load_law(default_law)
    assert get_mode_after(0.0, -1.5) is Mode.RUNNING
    controller.load_law(law)
    assert get_mode_after(5.1) is Mode.STOPPED


@pytest.mark.parametrize("create_controller", [PythonController, create_lockstep_controller])
def test_fallback_from_an_excited_observer_starts_at_the_last_output(create_controller):
    policy = create_observer_policy(0)
    controller = create_controller(policy.build_limits(), policy.build_fallback_law())
    controller.load_law(policy.build_law())
    for _ in range(5):
        last_output = controller.step([0.0], [1.5])
    assert controller.step([4.9], [1.5]) == last_output and controller.mode is Mode.FALLBACK


def test_protocol_1_board_runs_only_laws_without_an_observer():
    connection = BoardConnection(VirtualPort())
    board = connection.descriptor
    channels = [connection.send_request(MessageType.DESCRIBE, bytes([i])) for i in range(2)]
    # Version 1, boot 7, 1 kHz, no baud rate, 600 table bytes, and the other sizes of an Uno.
    hello = bytes.fromhex("01 07000000 00007a44 00000000 5802 6000 3f00 6400 0101 04040230") + b"old\0"
    old_board = decode_board_descriptor(hello, channels)
    assert (decode_channel_count(hello), old_board.name, board.capacity.protocol_version) == (2, "old", 2)
    law = create_random_policy(0, n=2, m=1, terms=0).build_law()
    with_soft_limits = replace(law, soft_low=(-1.0, -1.0), soft_high=(1.0, 1.0))
    assert pack_law_for_board(old_board.capacity, with_soft_limits, 1000.0) == pack_law(law, 1000.0)
    with pytest.raises(InputError, match="protocol 2"):
        pack_law_for_board(old_board.capacity, create_observer_policy(0).build_law(), 1000.0)


@pytest.fixture(scope="module")
def example_elf():
    return emulators.build_example()


@requires_uno
def test_uno_matches_python_and_rejects_a_larger_observer(example_elf):
    connection = BoardConnection(emulators.UnoEmulator(example_elf))
    assert measure_lockstep_error(connection, create_observer_policy(0)) < FLOAT32_TOLERANCE
    with pytest.raises(InputError, match="HIL_OBSERVER_VALUES"):
        pack_law_for_board(connection.descriptor.capacity, create_observer_policy(0, N=8).build_law(), 500.0)


@requires_uno
def test_uno_runs_and_updates_an_observer_at_500_hz(example_elf):
    uno, policy = emulators.UnoEmulator(example_elf, encoder_counts=200), create_observer_policy(0)
    policy = replace(policy, rate=500.0, slew=(2.0, None), fault_thresholds=create_passing_thresholds(1, 1))
    with closing(BoardConnection(uno)) as connection:
        connection.zero_sensors({})
        rig = SerialRig(connection, ChannelMap((0,), (0,)), policy.rate)
        rig.arm(policy.build_limits(), policy.build_fallback_law(), uno.get_time_ns())
        rig.queue_excitation(np.random.default_rng(0).normal(size=(2000, 1)))
        for version in 1, 2, 3:
            rig.load_law(replace(policy.build_law(), version=version))
            rig.set_reference([(-1.0) ** version, 0.0])
            poll_until(rig, uno, lambda status, version=version: status.version == version)
            status = run_ticks(rig, uno, 200)
        assert (status.mode, status.missed_tick_count, status.lost_sample_count) == (Mode.RUNNING, 0, 0)
        assert connection.session.max_tick_duration_us < 2000
    assert uno.get_unused_ram() > emulators.MIN_UNUSED_RAM_BYTES
