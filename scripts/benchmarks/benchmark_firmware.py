"""Flash, RAM, time per tick and agreement with Python, for each port. Times are in emulated time.

QEMU sleeps in real time, so missed ticks on the Cortex-M are caused by the host's scheduling.
"""

import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from hil_drivers.serial.connection import BoardConnection, SerialPort
from support import emulators
from support.boards import (
    LAW_SWAP_COUNT,
    VirtualPort,
    create_random_policy,
    measure_lockstep_error,
    run_worst_case_load,
)

TICK_COUNT = 5000
VECTOR_COUNT = 1000


def measure_port(name, connect, footprint, units_per_us, unit, terms):
    with closing(BoardConnection(connect())) as connection:
        error = measure_lockstep_error(connection, create_random_policy(0, n=3, terms=4), steps=VECTOR_COUNT)
    status, max_tick_us = run_worst_case_load(connect(), TICK_COUNT, terms)
    print(f"{name}\n  flash {footprint[0]} B, static RAM {footprint[1]} B")
    print(f"  longest tick {max_tick_us} us, {max_tick_us * units_per_us:.0f} {unit}")
    print(
        f"  {status.missed_tick_count} ticks missed and {status.lost_sample_count} samples lost in "
        f"{status.tick_count}, with {LAW_SWAP_COUNT} uploads"
    )
    print(f"  differs from Python by {error:.1e} of the controls' range")


def measure_uno(name, sketch, directory, terms):
    elf = emulators.build_sketch(sketch, directory)
    uno, footprint = emulators.UnoEmulator(elf), emulators.measure_footprint(elf, "avr-size")
    measure_port(name, lambda: uno, footprint, emulators.UNO_CYCLES_PER_US, "cycles", terms)
    print(f"  {uno.get_unused_ram()} B of RAM that the stack never reached")


def measure_cortex(name, directory, terms):
    elf = emulators.build_cortex(directory / "cortex", watchdog_ms=60_000)
    footprint = emulators.measure_footprint(elf, "arm-none-eabi-size")
    units_per_us = 1000 / emulators.QEMU_NS_PER_INSTRUCTION
    with emulators.run_cortex_emulator(elf) as port:
        measure_port(name, lambda: SerialPort(port), footprint, units_per_us, "instructions", terms)


def main():
    error = measure_lockstep_error(
        BoardConnection(VirtualPort()), create_random_policy(0), steps=VECTOR_COUNT
    )
    print(f"Host\n  differs from Python by {error:.1e} of the controls' range")
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        measure_uno(
            "Uno, 4 states and 2 controls, linear, 1 kHz", emulators.FOUR_STATE_SKETCH, directory, terms=0
        )
        measure_uno("Uno, the example motor, 6 terms, 500 Hz", emulators.EXAMPLE_SKETCH, directory, terms=6)
        measure_cortex("Cortex-M4, the example motor, 6 terms, 1 kHz", directory, terms=6)


if __name__ == "__main__":
    main()
