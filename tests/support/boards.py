"""Boards for tests: emulated in virtual time, or as a `hil board` process on a pty."""

import shutil
import subprocess
import time
from contextlib import closing, contextmanager
from functools import partial
from math import inf

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.backends.emulated_board import BoardOptions, EmulatedBoard, LinkFaults, SimulatedLink
from hil_controller.bench.loading import load_bench
from hil_controller.control.controller import PythonController
from hil_controller.control.law import build_fallback_law
from hil_controller.control.policy import GameWeights, Policy, Polynomial, VerificationResult
from hil_controller.control.signal_layout import Control, State
from hil_drivers.control_law import Limits, to_rows
from hil_drivers.fault_detection import UNLIMITED, LoopThresholds, SensorThresholds
from hil_drivers.rig import Mode
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.lockstep import LockstepController
from hil_drivers.serial.rig import ChannelMap, SerialRig
from support.benches import HIL_COMMAND, TIMEOUT_S

NS_PER_MS = 1_000_000
TIMER_MODULUS_US = 2**32
LAW_SWAP_COUNT = 4
LOCKED_ROTOR_OVERRIDES = {"plant.friction": 100.0}  # more friction than the motor's maximum torque

requires_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


class SteppedPort:
    """A `Port` in virtual time, which advances only in waits. `exchange` runs the board up to that time."""

    name = "virtual"

    def __init__(self):
        self.time_ns, self.receive_buffer, self.written, self.closed = 0, b"", [], False

    def get_time_ns(self):
        return self.time_ns

    def sleep(self, ns):
        self.time_ns += ns
        self.receive_buffer += self.exchange(b"")

    def read(self, wait=False):
        if wait and not self.receive_buffer:
            self.sleep(NS_PER_MS)
        data, self.receive_buffer = self.receive_buffer, b""
        return data

    def write(self, data):
        self.written.append((self.time_ns, data))
        self.receive_buffer += self.exchange(data)

    def close(self):
        self.closed = True


class VirtualPort(SteppedPort):
    """A port to an emulated board. `trace` receives (true time in ns, is armed, outputs) at each tick."""

    def __init__(self, bench="motor", overrides=(), faults=None, **options):
        super().__init__()
        self.trace = []
        self.board = EmulatedBoard(
            load_bench(bench, overrides), BoardOptions(**options), lambda *row: self.trace.append(row)
        )
        self.link = SimulatedLink(self.board, faults or LinkFaults())

    def exchange(self, data):
        return self.link.exchange_bytes(self.time_ns, data)

    def set_plant_state(self, state):
        plant = self.board.plant
        plant.plants[0].set_state(state, plant.plants[0].time_s)
        plant.io.outputs = state


def create_lockstep_controller(limits, fallback_law):
    return LockstepController(BoardConnection(VirtualPort()), limits, fallback_law)


def create_motor_limits(rate_hz=1000.0, angle=2.5):
    bounds = {"state_low": (-angle, -inf), "state_high": (angle, inf)}
    return Limits(
        rate_hz=rate_hz,
        derived_from=(-1, 0),
        **bounds,
        control_low=(-12.0,),
        control_high=(12.0,),
        safe=(0.0,),
    )


def create_constant_law(volts, version=0, limits=None):
    return replace(
        build_fallback_law(limits or create_motor_limits(), ((0.0, 0.0),), (0.0, 0.0)),
        version=version,
        bias=(volts,),
    )


def arm_motor_rig(port, volts=1.0, limits=None, connection=None):
    """Return a running SerialRig with one angle sensor and a constant output of `volts`."""
    connection = connection or BoardConnection(port)
    limits = limits or create_motor_limits(min(1000.0, connection.descriptor.rate_hz))
    rig = SerialRig(connection, ChannelMap((0,), (0,)), limits.rate_hz)
    rig.arm(limits, create_constant_law(volts, limits=limits), port.get_time_ns())
    poll_until(rig, port, lambda status: status.tick_count > 0)
    return rig


def poll_until(rig, port, condition, timeout_s=TIMEOUT_S):
    """Poll `rig` at its poll period, and return the first status that satisfies `condition`."""
    deadline_ns = port.get_time_ns() + timeout_s * 1e9
    sleep = getattr(port, "sleep", lambda ns: time.sleep(ns * 1e-9))
    while not condition(status := rig.poll(port.get_time_ns())):
        assert port.get_time_ns() < deadline_ns, status
        sleep(rig.poll_period_ns)
    return status


def run_ticks(rig, port, ticks):
    end_tick = rig.sample_decoder.latest_tick + ticks
    return poll_until(rig, port, lambda status: status.tick_count + status.missed_tick_count >= end_tick)


def create_random_policy(seed, n=4, m=2, terms=6):
    """Return a policy with n states, m controls, a derived rate, an integrator, slew limits and a polynomial."""
    rng = np.random.default_rng(seed)
    states = [
        State(name=f"x{i}", limit=(-4.0, 5.0), setpoint=0.1 * i, setpoint_range=(-1.0, 3.0))
        for i in range(n - 1)
    ]
    integral_gain = np.zeros((m, n))
    integral_gain[0, 0] = 3.0
    powers = [np.bincount(rng.integers(2 * n, size=k % 4), minlength=2 * n).tolist() for k in range(terms)]
    powers[terms // 2 :] = [np.eye(2 * n, dtype=int)[n] * (k % 6 + 1) for k in range(terms - terms // 2)]
    return Policy(
        method="test",
        rate=1000.0,
        states=(*states, State(name="speed", rate_of="x0", derived=True)),
        controls=tuple(Control(name=f"u{j}", limit=(-3.0, 4.0), safe=0.25) for j in range(m)),
        disturbances=(),
        game=GameWeights(to_rows(np.eye(n)), to_rows(np.eye(m)), None),
        verdict=VerificationResult(accepted=True, delay_margin=0.05),
        bias=tuple(rng.normal(size=m).tolist()),
        gain=to_rows(rng.normal(size=(m, n)) * ([1] * (n - 1) + [0.02])),
        integral_gain=to_rows(integral_gain),
        integral_rest=to_rows(np.full((m, n), 0.4)),
        start_gain=to_rows(0.02 * rng.normal(size=(m, n))),
        filters=(0.0,) * (n - 1) + (0.006,),
        slew=(20.0,) * (n - 1) + (None,),
        region=((-1.0,) * 2 * n, (0.8,) * 2 * n),
        polynomial=Polynomial(
            tuple(tuple(map(int, term)) for term in powers), to_rows(rng.normal(size=(terms, m)))
        ),
        adversary_gain=to_rows(np.zeros((m, n))),
        adversary_polynomial=Polynomial(),
        value_matrix=to_rows(np.eye(n)),
        value_polynomial=Polynomial(),
    )


def create_motor_policy():
    """Return a PID policy that regulates the motor preset to its first setpoint."""
    problem = load_bench("motor").build_problem()
    return replace(
        create_random_policy(0, n=2, m=1, terms=0),
        states=problem.states,
        controls=problem.controls,
        bias=(2.5,),
        gain=((30.0, 2.5),),
        integral_gain=((60.0, 0.0),),
        start_gain=((0.0, 0.0),),
        slew=(4.0, None),
        region=((-1.0, -1.0, -1.5, 0.0), (1.0, 1.0, 0.0, 0.0)),
    )


def generate_measurements(seed, sensor_count, steps):
    """Return float32-exact measurements with dropouts, then a soft-limit crossing, then a limit violation."""
    rng = np.random.default_rng(seed)
    phases = np.linspace(0, 9, steps)[:, None] * rng.uniform(1, 2, sensor_count) + rng.uniform(
        0, 6, sensor_count
    )
    values = 2 * np.sin(phases)
    values[rng.random(values.shape) < 0.03] = np.nan
    values[0, 0], values[steps * 6 // 10, -1], values[-3, -1] = np.nan, 4.75, 5.5
    return values.astype(np.float32).astype(float).tolist()


def measure_lockstep_error(connection, policy, seed=0, steps=200):
    """Return the maximum difference between the C and Python controls, as a fraction of their range.

    The sequence covers law swaps, a fallback and a stop.
    """
    limits, law, rng = policy.build_limits(), policy.build_law(), np.random.default_rng(seed)
    controllers = (
        PythonController(limits, policy.build_fallback_law()),
        LockstepController(connection, limits, policy.build_fallback_law()),
    )
    n, m, modes, max_error = len(policy.states), len(policy.controls), set(), 0.0
    integrating_fallback = replace(policy.build_fallback_law(), integral_gain=law.integral_gain)
    events = {
        steps // 10: lambda controller: controller.load_law(law),
        steps * 2 // 10: lambda controller: controller.set_reference([0.5] * (n - 1) + [0.0]),
        steps * 3 // 10: lambda controller: controller.load_law(replace(law, version=4, bias=(0.5,) * m)),
        steps * 4 // 10: lambda controller: controller.load_law(integrating_fallback),
        steps * 45 // 100: lambda controller: controller.load_law(
            replace(integrating_fallback, bias=(0.5,) * m)
        ),
        steps * 5 // 10: lambda controller: controller.load_law(
            replace(policy.build_fallback_law(), bias=(1.0,) * m, gain=((0.0,) * n,) * m)
        ),
        steps * 55 // 100: lambda controller: controller.load_law(replace(law, version=2)),
        steps * 8 // 10: lambda controller: controller.load_law(replace(law, version=3)),
    }
    for k, measurements in enumerate(generate_measurements(seed, n - 1, steps)):
        excitation, ticks, outputs = rng.normal(size=m).tolist(), 1 + (k % 17 == 0), []
        for controller in controllers:
            events.get(k, lambda controller: None)(controller)
            outputs.append(controller.step(measurements, excitation, ticks))
        python_status, board_status = (controller.get_status() for controller in controllers)
        assert python_status == board_status, f"step {k}"
        modes.add(controllers[0].mode)
        max_error = max(max_error, np.abs(np.subtract(*outputs)).max() / 7.0)
    assert len(modes) == 3
    return max_error


def create_passing_thresholds(sensor_count, control_count):
    """Return thresholds with which every test of the fault detector runs, and none fails for 10,000 checks."""
    loop = LoopThresholds(
        is_reverse_acting=False,
        resolution=1e-3,
        reachable_low=-UNLIMITED,
        reachable_high=UNLIMITED,
        window=5000,
        braking_windows=4,
        max_period=1,
    )
    return tuple(
        SensorThresholds(
            control=i % control_count,
            max_jump=100.0,
            dead_band=0.01,
            max_effort=1e6,
            timeout=10_000,
            can_pulse=True,
            loop=loop if i < control_count else None,
        )
        for i in range(sensor_count)
    )


def run_worst_case_load(port, ticks, terms=0):
    """Run a board at its rate, up to 1 kHz, with simultaneous excitation, integrator, ramp and upload.

    Returns its status and its maximum tick duration in us. A single sensor gets a derived rate.
    """
    connection = BoardConnection(port)
    sensor_count, m = len(connection.descriptor.sensors), len(connection.descriptor.outputs)
    policy = create_random_policy(1, max(2, sensor_count), m, terms)
    n, rate_hz = len(policy.states), min(1000.0, connection.descriptor.rate_hz)
    limits = replace(
        policy.build_limits(),
        rate_hz=rate_hz,
        derived_from=(-1,) * sensor_count + (0,) * (n - sensor_count),
        state_low=(-4.0,) * sensor_count + (-1e3,) * (n - sensor_count),
        state_high=(5.0,) * sensor_count + (1e3,) * (n - sensor_count),
    )
    policy = replace(policy, fault_thresholds=create_passing_thresholds(sensor_count, m))
    rig = SerialRig(connection, ChannelMap(tuple(range(sensor_count)), tuple(range(m))), rate_hz)
    connection.zero_sensors({})
    with closing(connection):
        rig.arm(limits, build_fallback_law(limits, ((0.0,) * n,) * m, policy.setpoint), port.get_time_ns())
        rig.queue_excitation(np.random.default_rng(0).normal(size=(2 * ticks, m)))
        for version in range(1, LAW_SWAP_COUNT + 1):
            poll_until(
                rig, port, partial(_has_reached_tick, ticks * version // (LAW_SWAP_COUNT + 1), version - 1)
            )
            rig.load_law(replace(policy.build_law(), version=version))
            rig.set_reference([0.5 * (-1) ** version] + [0.0] * (n - 1))
        poll_until(rig, port, partial(_has_reached_tick, ticks, LAW_SWAP_COUNT))
        status = run_ticks(rig, port, 200)  # until a STATUS message has reported the duration
        return status, connection.session.max_tick_duration_us


def _has_reached_tick(ticks, version, status):
    assert status.mode is not Mode.STOPPED, status.cause
    return status.tick_count >= ticks and status.version == version


@contextmanager
def start_board_process(directory, bench, *options):
    """Yield a `hil board` process that serves `directory`/board and writes `directory`/trace.csv."""
    command = [
        *HIL_COMMAND,
        "board",
        bench,
        "--link",
        directory / "board",
        "--trace",
        directory / "trace.csv",
        *options,
    ]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.terminate()


def read_trace(directory):
    """Return the complete rows of the trace: time, armed and the controls."""
    lines = (directory / "trace.csv").read_text().split("\n")[1:-1]
    return np.array([line.split(",") for line in lines], dtype=float)
