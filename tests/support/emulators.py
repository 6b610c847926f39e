"""Builds the firmware with the real toolchains, and runs it in simavr and QEMU."""

import atexit
import ctypes
import os
import shutil
import subprocess
import tty
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from hil_drivers.native.build import FIRMWARE_DIRECTORY, copy_firmware_port
from support.boards import SteppedPort

FIRMWARE_TEST_DIRECTORY = Path(__file__).parents[1] / "firmware"
EXAMPLE_SKETCH = FIRMWARE_DIRECTORY / "arduino/examples/EncoderMotor/EncoderMotor.ino"
FOUR_STATE_SKETCH = FIRMWARE_TEST_DIRECTORY / "FourStates/FourStates.ino"
ARDUINO_CORE = Path("/usr/share/arduino/hardware")
MIN_UNUSED_RAM_BYTES = 128  # reserve for a sketch's own interrupt handlers at maximum stack depth
UNO_CYCLES_PER_US = 16
QEMU_NS_PER_INSTRUCTION = 32


def describe_missing_tools(*requirements):
    """Return a skip reason that lists the missing programs and paths, or "" if there are none."""
    missing = [
        str(requirement)
        for requirement in requirements
        if not (shutil.which(requirement) or Path(requirement).exists())
    ]
    return f"needs {', '.join(missing)}" if missing else ""


UNO_SKIP_REASON = describe_missing_tools(
    "cc", "avr-gcc", "arduino-builder", ARDUINO_CORE, "/usr/include/simavr"
)
CORTEX_SKIP_REASON = describe_missing_tools("make", "arm-none-eabi-gcc", "qemu-system-arm")


def run_command(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@cache
def get_build_directory():
    """Return a directory for the builds that the tests of this process share."""
    directory = Path(mkdtemp(prefix="hil-firmware-"))
    atexit.register(shutil.rmtree, directory)
    return directory


@cache
def build_example():
    """Return the ELF file of the example sketch for an Uno."""
    return build_sketch(EXAMPLE_SKETCH, get_build_directory())


def build_sketch(sketch, directory, board="uno", extra_flags=""):
    """Returns the ELF file. Debian's Arduino core needs DECIMAL_DIG to be defined."""
    libraries, build_directory = directory / "libraries", directory / sketch.stem
    if not libraries.exists():
        copy_firmware_port("arduino", libraries / "Hil")
    build_directory.mkdir()
    path_options = "-hardware", ARDUINO_CORE, "-hardware", "/usr/share/arduino-builder", "-tools", "/usr/bin"
    flags = "-prefs", f"compiler.cpp.extra_flags=-DDECIMAL_DIG=__DECIMAL_DIG__ {extra_flags}"
    flags += "-prefs", f"compiler.c.extra_flags={extra_flags}", "-fqbn", f"arduino:avr:{board}"
    run_command(
        "arduino-builder",
        *path_options,
        *flags,
        "-libraries",
        libraries,
        "-build-cache",
        get_build_directory(),
        "-build-path",
        build_directory,
        sketch,
    )
    return build_directory / f"{sketch.name}.elf"


def build_cortex(directory, watchdog_ms=100):
    copy_firmware_port("cortex-m", directory)
    run_command("make", "-C", directory, f"CPPFLAGS=-Werror -DWATCHDOG_MS={watchdog_ms}")
    return directory / "firmware.elf"


def measure_footprint(elf, size_tool):
    """Bytes of flash and of static RAM."""
    text, data, bss = map(int, run_command(size_tool, elf).splitlines()[1].split()[:3])
    return text + data, data + bss


class UnoEmulator(SteppedPort):
    """A serial port to an Uno in simavr, in virtual time. A new instance invalidates the earlier ones."""

    def __init__(self, elf, encoder_counts=0):
        super().__init__()
        library = get_build_directory() / "uno.so"
        if not library.exists():
            run_command(
                "cc", "-O2", "-shared", "-fPIC", FIRMWARE_TEST_DIRECTORY / "uno.c", "-lsimavr", "-o", library
            )
        self._chip, self._outgoing = ctypes.CDLL(str(library)), ctypes.create_string_buffer(1 << 16)
        self.motor_pin_history = []  # at each exchange: the time, and whether the motor's pin was on
        self._elf = elf
        assert self._chip.uno_boot(bytes(elf), encoder_counts) == 0

    def exchange(self, data):
        cycle = ctypes.c_uint64(self.time_ns * UNO_CYCLES_PER_US // 1000)
        count = self._chip.uno_run(cycle, data, len(data), self._outgoing)
        assert count >= 0, "the emulated CPU crashed"
        self.motor_pin_history.append((self.time_ns, bool(self._chip.uno_is_motor_on())))
        return self._outgoing[:count]

    def get_float_variable(self, name):
        """Return a ctypes view of the sketch's global float `name`."""
        symbols = map(str.split, run_command("avr-nm", self._elf).splitlines())
        address = next(int(fields[0], 16) & 0xFFFF for fields in symbols if fields[-1] == name)
        self._chip.uno_get_memory.restype = ctypes.c_void_p
        return ctypes.c_float.from_address(self._chip.uno_get_memory(address))

    def get_unused_ram(self):
        """Return the count of bytes that neither static variables nor the stack have used."""
        return self._chip.uno_get_unused_ram()


@contextmanager
def run_cortex_emulator(elf):
    """Yields the name of a pty to a Cortex-M4 in QEMU. Its clock counts instructions, and real time while it sleeps."""
    machine = "-M", "mps2-an386", "-icount", "shift=5", "-nodefaults", "-display", "none"
    uart_options = "-chardev", "stdio,id=uart,signal=off", "-serial", "chardev:uart"
    master, slave = os.openpty()
    tty.setraw(slave)
    streams = {"stdin": master, "stdout": master, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["qemu-system-arm", *machine, *uart_options, "-kernel", elf], **streams) as process:
        try:
            yield os.ttyname(slave)
        finally:
            process.kill()
            os.close(master)
            os.close(slave)
