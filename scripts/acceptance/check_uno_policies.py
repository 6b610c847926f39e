"""Run the learned policies of benchmark rigs on an Uno in simavr, in closed loop with the true plant.

python scripts/acceptance/check_uno_policies.py RIGS_DIRECTORY [--only hot_end gear_motor] [--cache DIRECTORY]

In lockstep, each control is compared with Python's. Then the Uno runs freely at the rig's rate, in emulated time.
"""

import argparse
import sys
from collections import deque
from contextlib import closing
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from check_safety import advance_state, find_equilibrium, load_policy

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from hil_controller.control.controller import PythonController
from hil_drivers.rig import Mode
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.lockstep import LockstepController
from hil_drivers.serial.rig import ChannelMap, SerialRig
from support import emulators

FLOAT32_TOLERANCE = 1e-5  # of the control's range: the rounding of a reading, amplified by the gain
MAX_FREE_RUN_S = 60.0  # simavr is slower than the chip
SKETCH_TEMPLATE = """
#include <Hil.h>
const hil_sensor sensors[] = {{{{"{output.name}", "", {output.limit[0]}, {output.limit[1]}, {output.quantizer_step}}}}};
const hil_output outputs[] = {{{{"{control.name}", "", {control.limit[0]}, {control.limit[1]}, {control.safe}}}}};
__attribute__((used)) volatile float counts, command;
void sense(float *readings) {{ readings[0] = counts; }}
void drive(const float *values) {{ analogWrite(9, int(fabs(command = values[0]) * (255 / {control.limit[1]}))); }}
const hil_rig rig = {{"{rig.name}", {rig.rate_hz}, sensors, 1, outputs, 1, sense, drive}};
void setup() {{ Hil.begin(rig, 500000); }}
void loop() {{ Hil.poll(); }}
"""


class TruePlant:
    """A rig with one sensor and one control, which starts at the equilibrium of its first setpoint."""

    def __init__(self, rig):
        self._rig, self._flow, self._rng = rig, rig.make_flow(1.0), np.random.default_rng(0)
        state, controls = find_equilibrium(rig, rig.outputs[0].setpoints[:1])
        self._state, self._queue = list(state), deque([controls[0]] * rig.inputs[0].delay_ticks)

    def read_counts(self):
        output, (value,) = self._rig.outputs[0], self._rig.measure(self._state, None, None)
        return round((value + self._rng.normal(0.0, output.noise_rms)) / output.quantizer_step)

    def advance(self, control, load=0.0):
        rig = self._rig
        self._queue.append(control)
        controls = [self._queue.popleft()]
        for _ in range(rig.substeps):
            self._state = advance_state(
                self._flow, self._state, controls, [load], 1 / rig.rate_hz / rig.substeps
            )


def measure_lockstep_error(rig, policy, uno):
    """Return the largest difference from Python over a setpoint step and a load step, by the control's range."""
    limits, output, plant, max_error = policy.build_limits(), rig.outputs[0], TruePlant(rig), 0.0
    with closing(BoardConnection(uno)) as connection:
        python = PythonController(limits, policy.build_hold_law())
        board = LockstepController(connection, limits, policy.build_hold_law())
        for controller in python, board:
            controller.load_law(policy.build_law())
        for setpoint, load in zip(output.setpoints + output.setpoints[1:], (0.0, 0.0, rig.load)):
            for controller in python, board:
                controller.set_reference([setpoint])
            for _ in range(round(rig.phase_s * rig.rate_hz)):
                readings = [float(np.float32(plant.read_counts() * output.quantizer_step))]
                (expected,), (control,) = (each.step(readings, [0.0]) for each in (python, board))
                max_error = max(max_error, abs(control - expected))
                plant.advance(control, load)
        assert python.mode is board.mode is Mode.RUNNING
    return max_error / np.ptp(rig.inputs[0].limit)


def run_freely(rig, policy, uno):
    """Step the setpoint. Return the status, the longest tick in us, and the final error as a fraction of the step."""
    output, plant = rig.outputs[0], TruePlant(rig)
    counts, command = uno.get_float_variable("counts"), uno.get_float_variable("command")
    counts.value = plant.read_counts()
    with closing(BoardConnection(uno)) as connection:
        serial_rig = SerialRig(connection, ChannelMap((0,), (0,)), rig.rate_hz)
        serial_rig.arm(policy.build_limits(), policy.build_hold_law(), uno.get_time_ns())
        serial_rig.load_law(policy.build_law())
        serial_rig.set_reference([output.setpoints[1]])
        tick_ns = uno.get_time_ns()
        for _ in range(round(min(rig.phase_s, MAX_FREE_RUN_S) * rig.rate_hz)):
            tick_ns += round(1e9 / rig.rate_hz)
            while (remaining_ns := tick_ns - uno.get_time_ns()) > 0:
                status = serial_rig.poll(uno.get_time_ns())
                uno.sleep(min(remaining_ns, serial_rig.poll_period_ns))
            plant.advance(command.value)
            counts.value = plant.read_counts()
        error = (counts.value * output.quantizer_step - output.setpoints[1]) / np.ptp(output.setpoints)
        return status, connection.session.max_tick_duration_us, error


def check_rig(rig, policy, directory):
    (sketch := directory / "sketches" / rig.name / f"{rig.name}.ino").parent.mkdir(parents=True)
    sketch.write_text(SKETCH_TEMPLATE.format(rig=rig, output=rig.outputs[0], control=rig.inputs[0]))
    elf, feedback = emulators.build_sketch(sketch, directory), policy.output_feedback
    orders = [len(each.dynamics.diagonal) for each in (feedback.observer, feedback.reference_model)]
    print(
        f"{rig.name}: {rig.rate_hz} Hz; the observer has {orders[0]} states, and the reference model {orders[1]}"
    )
    difference = measure_lockstep_error(rig, policy, emulators.UnoEmulator(elf))
    print(f"  differs from Python by {difference:.1e} of the control's range")
    status, max_tick_us, error = run_freely(rig, policy, uno := emulators.UnoEmulator(elf))
    print(
        f"  {status.mode.name.lower()} after {status.tick_count} ticks, with {status.missed_tick_count} missed; "
        f"longest tick {max_tick_us} us; final error {error:.1%} of the step; {uno.get_unused_ram()} B of RAM unused"
    )
    is_running = (status.mode, status.version, status.missed_tick_count) == (Mode.RUNNING, policy.version, 0)
    return is_running and difference < FLOAT32_TOLERANCE and abs(error) < 0.05


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", default=["hot_end", "gear_motor"], help="names of rigs")
    parser.add_argument("--seed", type=int, default=0, help="of the logs")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the learned policies")
    options = parser.parse_args()
    sys.path.insert(0, str(options.directory))
    with TemporaryDirectory() as temporary_directory:
        directory, results = Path(temporary_directory), []
        for rig in map(import_module("catalog").RIGS.get, options.only):
            policy = load_policy(rig, options.directory, options.cache or directory, options.seed)
            results.append(check_rig(rig, policy, directory))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
