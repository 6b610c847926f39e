"""The Arduino port and its sketches on mock cores that reproduce each core's `Serial`, and on the real AVR core."""

import ctypes
import shutil
from functools import cache
from itertools import count

import numpy as np
import pytest

from hil_controller.storage.c_export import export_c
from hil_drivers.native.build import FIRMWARE_DIRECTORY, copy_firmware_port
from hil_drivers.rig import Mode
from hil_drivers.serial.connection import BoardConnection
from support import emulators
from support.boards import (
    NS_PER_MS,
    TIMER_MODULUS_US,
    SteppedPort,
    arm_motor_rig,
    create_random_policy,
    measure_lockstep_error,
    run_ticks,
)
from support.emulators import EXAMPLE_SKETCH, FIRMWARE_TEST_DIRECTORY, run_command

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
requires_avr = pytest.mark.skipif(bool(emulators.UNO_SKIP_REASON), reason=emulators.UNO_SKIP_REASON)

MOCK_DIRECTORY = FIRMWARE_TEST_DIRECTORY / "arduino_mock"
LIBRARY_DIRECTORY = FIRMWARE_DIRECTORY / "arduino/src"
CORE_MACROS = {
    "samd_usb": ["MOCK_SAMD_USB", "ARDUINO_ARCH_SAMD"],
    "uno_r4_wifi": ["MOCK_UNBUFFERED_UART", "ARDUINO_ARCH_RENESAS"],
    "mbed_usb": ["MOCK_MBED_USB", "ARDUINO_ARCH_MBED", "SERIAL_CDC"],
    "mbed_uart": ["MOCK_UNBUFFERED_UART", "ARDUINO_ARCH_MBED"],
    "leonardo": ["MOCK_LEONARDO"],
    "due": ["MOCK_DUE", "ARDUINO_ARCH_SAM"],
    "esp32": ["ARDUINO_ARCH_ESP32"],
}
WATCHDOG_US, TICK_US = 100_000, 2000  # of the example sketch


def list_compiler_flags(core):
    include_flags = [f"-I{path}" for path in (MOCK_DIRECTORY, LIBRARY_DIRECTORY, FIRMWARE_DIRECTORY / "core")]
    return ["-std=gnu++11", "-Wall", "-Werror", *include_flags, *(f"-D{name}" for name in CORE_MACROS[core])]


class MockState(ctypes.Structure):
    """`state` in mock.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("now_us", "host_reads_until_us", "backward_step_us", "motor_off_us", "is_motor_on"),
            *("max_loop_us", "is_watchdog_started", "watchdog_refresh_count"),
        )
    )


class MockArduino(SteppedPort):
    """A serial port to the example sketch on a mock core, in virtual time."""

    def __init__(self, library_path, start_us):
        super().__init__()
        self._library, self._outgoing = ctypes.CDLL(str(library_path)), ctypes.create_string_buffer(1 << 20)
        self._library.mock_boot.restype = ctypes.POINTER(MockState)
        self.state, self._start_us = self._library.mock_boot(ctypes.c_int64(start_us)).contents, start_us

    def exchange(self, data):
        until_us = ctypes.c_int64(self._start_us + self.time_ns // 1000)
        byte_count = self._library.mock_run(until_us, data, len(data), self._outgoing)
        return self._outgoing[:byte_count]


@pytest.fixture(scope="module")
def boot_mock(tmp_path_factory):
    directory, instance_ids = tmp_path_factory.mktemp("arduino_mock"), count()
    core_object = directory / "core.o"
    run_command("cc", "-std=c99", "-fPIC", "-r", *FIRMWARE_DIRECTORY.glob("core/*.c"), "-o", core_object)

    @cache
    def build_library(core):
        sources = *LIBRARY_DIRECTORY.glob("*.cpp"), MOCK_DIRECTORY / "mock.cpp", core_object
        path = directory / f"{core}.so"
        flags = *list_compiler_flags(core), "-shared", "-fPIC"
        run_command("c++", *flags, *sources, "-x", "c++", EXAMPLE_SKETCH, "-o", path)
        return path

    def boot_mock(core, start_us=0):
        """Each instance loads a copy of the library, so that it has separate static variables."""
        return MockArduino(shutil.copy(build_library(core), directory / f"{next(instance_ids)}.so"), start_us)

    return boot_mock


def arm_example(port):
    connection = BoardConnection(port)
    connection.zero_sensors({})
    return arm_motor_rig(port, volts=12.0, connection=connection), connection


@pytest.mark.parametrize("core", CORE_MACROS)
def test_example_runs_without_missed_ticks_or_lost_samples(boot_mock, core):
    port = boot_mock(core)
    status = run_ticks(arm_example(port)[0], port, 500)
    assert (status.mode, status.missed_tick_count, status.lost_sample_count) == (Mode.RUNNING, 0, 0)
    assert port.state.is_motor_on
    assert port.state.max_loop_us < TICK_US / 2


@pytest.mark.parametrize("core", CORE_MACROS)
def test_outputs_are_safe_within_timeout_whenever_host_stops_reading(boot_mock, core):
    for read_duration_us in range(0, WATCHDOG_US + 10_000, 3000):
        port = boot_mock(core)
        rig, connection = arm_example(port)
        run_ticks(rig, port, 20)
        port.write(connection.session.encode_heartbeat())
        last_heartbeat_us = port.state.now_us
        port.state.host_reads_until_us = last_heartbeat_us + read_duration_us
        port.sleep(500 * NS_PER_MS)
        assert not port.state.is_motor_on
        # The last heartbeat is discarded if it arrives during a stalled write.
        delay_us = port.state.motor_off_us - last_heartbeat_us
        assert WATCHDOG_US - rig.poll_period_ns // 1000 <= delay_us < WATCHDOG_US + TICK_US, read_duration_us


@pytest.mark.parametrize("core", CORE_MACROS)
def test_new_host_can_arm_after_previous_host_died(boot_mock, core):
    port = boot_mock(core)
    arm_example(port)
    port.state.host_reads_until_us = 0
    port.sleep(500 * NS_PER_MS)
    port.state.host_reads_until_us = 2**62
    assert run_ticks(arm_example(port)[0], port, 50).lost_sample_count == 0


@pytest.mark.parametrize("start_us", [10_000, TIMER_MODULUS_US - 500_000])
def test_backward_steps_of_micros_are_ignored(boot_mock, start_us):
    port = boot_mock("samd_usb", start_us)
    port.state.backward_step_us = 3000
    rig, connection = arm_example(port)
    status = run_ticks(rig, port, 500)
    assert (status.mode, status.missed_tick_count) == (Mode.RUNNING, 0)
    assert np.diff(rig.take_samples().times_ns) == pytest.approx(1000 * TICK_US, rel=0.05)
    assert connection.session.max_tick_duration_us < TICK_US


@pytest.mark.parametrize("core", ["uno_r4_wifi", "mbed_usb", "esp32"])
def test_example_starts_hardware_watchdog(boot_mock, core):
    port = boot_mock(core)
    port.sleep(NS_PER_MS)
    assert port.state.is_watchdog_started
    assert port.state.watchdog_refresh_count > 0 or core == "esp32"  # whose core refreshes it


@pytest.mark.parametrize("core", CORE_MACROS)
def test_exported_sketch_compiles_without_builtin_led(tmp_path, core):
    sketch = export_c(create_random_policy(0), tmp_path / "arm")[-1]
    assert "HilWatchdog::start()" in sketch.read_text()
    run_command("c++", *list_compiler_flags(core), "-fsyntax-only", "-x", "c++", sketch)


@requires_avr
@pytest.mark.parametrize("board", ["nano:cpu=atmega328", "mega:cpu=atmega2560", "leonardo"])
def test_example_compiles_with_hardware_watchdog_for_avr_board(tmp_path, board):
    elf = emulators.build_sketch(EXAMPLE_SKETCH, tmp_path, board=board)
    assert "wdr" in run_command("avr-objdump", "-d", elf).split("<main>:")[1]


@requires_avr
def test_uno_with_reduced_sizes_runs_with_serial_and_wire(tmp_path):
    source = EXAMPLE_SKETCH.read_text().replace("<Hil.h>", "<Hil.h>\n#include <Wire.h>")
    source = source.replace(
        "Hil.begin(rig, BAUD);", "Wire.begin(); Serial.begin(BAUD); Hil.begin(rig, Serial, BAUD);"
    )
    (sketch := tmp_path / "sketch/Shared/Shared.ino").parent.mkdir(parents=True)
    sketch.write_text(source)
    sizes = {"MAX_STATES": 2, "MAX_CONTROLS": 1, "MAX_SENSORS": 2, "TABLE_BYTES": 320, "QUEUE_VALUES": 96}
    sizes |= {"FRAME_BYTES": 48, "SEND_BYTES": 128, "OBSERVER_VALUES": 15, "SHARED_QUEUE_VALUES": 48}
    flags = " ".join(f"-DHIL_{name}={value}" for name, value in sizes.items())
    uno = emulators.UnoEmulator(emulators.build_sketch(sketch, tmp_path, extra_flags=flags))
    status = run_ticks(arm_example(uno)[0], uno, 200)
    assert (status.mode, status.missed_tick_count, status.lost_sample_count) == (Mode.RUNNING, 0, 0)
    assert uno.get_unused_ram() > 128


@requires_avr
def test_atmega32u4_sizes_report_no_observer_and_run_state_feedback(tmp_path):
    """The emulator is an Uno, so only hil_sizes.h is compiled as for an ATmega32U4."""
    library_directory = tmp_path / "libraries/Hil"
    copy_firmware_port("arduino", library_directory)
    sizes_header = next(library_directory.rglob("hil_sizes.h"))
    sizes_header.write_text(sizes_header.read_text().replace("__AVR_ATmega32U4__", "__AVR__"))
    connection = BoardConnection(emulators.UnoEmulator(emulators.build_sketch(EXAMPLE_SKETCH, tmp_path)))
    assert connection.descriptor.capacity.observer_values == 0
    assert measure_lockstep_error(connection, create_random_policy(0, n=3, terms=4)) < 1e-5
