"""Measures the cost of a tick in virtual time, side by side with python-control, and the cost of a sweep's run.

Every case is the motor preset's arm at 1 kHz under feedback, with every tick logged. The arm has no Coulomb
friction, since a tick at rest needs no integration. A `hil` case is one call of `deploy` or `run` without the HTML
report, so it includes the trial, the recording and the summary.

python scripts/benchmarks/benchmark_simulation.py [--seconds 60] [--repeats 5] [--sweep-runs 1000]
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import count
from math import sin
from pathlib import Path
from tempfile import TemporaryDirectory

import control
import numpy as np
from threadpoolctl import threadpool_limits

import hil_controller
from hil_drivers.user_code import load_function

PERIOD_S = 1e-3
KP, KI, KD, MAX_VOLTS = 30.0, 90.0, 2.0, 12.0
EXAMPLE = Path(__file__).parents[2] / "examples/ci"
PYTHON_PLANT = """
from math import sin

def flow(x, u, a):
    return [x[1], (0.1 * u[0] + a[0] - 0.06 * x[1] - 0.2943 * sin(x[0])) / 0.0085]
"""


def compute_acceleration(angle: float, speed: float, volts: float) -> float:
    return (0.1 * volts - 0.06 * speed - 0.2943 * sin(angle)) / 0.0085


def advance_arm(angle: float, speed: float, volts: float) -> tuple[float, float]:
    """Take one Runge-Kutta step."""
    h = PERIOD_S
    a1 = compute_acceleration(angle, speed, volts)
    a2 = compute_acceleration(angle + h / 2 * speed, v2 := speed + h / 2 * a1, volts)
    a3 = compute_acceleration(angle + h / 2 * v2, v3 := speed + h / 2 * a2, volts)
    a4 = compute_acceleration(angle + h * v3, v4 := speed + h * a3, volts)
    return angle + h / 6 * (speed + 2 * v2 + 2 * v3 + v4), speed + h / 6 * (a1 + 2 * a2 + 2 * a3 + a4)


def compute_volts(error: float, speed: float, integral: float) -> float:
    return min(max(KP * error + integral - KD * speed, -MAX_VOLTS), MAX_VOLTS)


def run_bare_loop(tick_count: int) -> None:
    angle = speed = integral = 0.0
    rows = []
    for _ in range(tick_count):
        volts = compute_volts(1 - angle, speed, integral)
        rows.append((angle, speed, volts))
        integral += KI * (1 - angle) * PERIOD_S
        angle, speed = advance_arm(angle, speed, volts)


def run_single_system(tick_count: int) -> None:
    def update(t, x, u, parameters):
        angle, speed, integral = x
        volts = compute_volts(u[0] - angle, speed, integral)
        return [*advance_arm(angle, speed, volts), integral + KI * (u[0] - angle) * PERIOD_S]

    system = control.nlsys(update, None, inputs=1, states=3, dt=PERIOD_S)
    control.input_output_response(system, np.arange(tick_count) * PERIOD_S, 1.0)


def run_interconnection(tick_count: int) -> None:
    states = ["angle", "speed"]
    arm = control.nlsys(
        lambda t, x, u, _: advance_arm(x[0], x[1], u[0]),
        None,
        inputs="volts",
        outputs=states,
        states=2,
        dt=PERIOD_S,
    )
    controller = control.nlsys(
        lambda t, x, u, _: x[0] + KI * (u[0] - u[1]) * PERIOD_S,
        lambda t, x, u, _: compute_volts(u[0] - u[1], u[2], x[0]),
        inputs=["setpoint", *states],
        outputs="volts",
        states=1,
        dt=PERIOD_S,
    )
    system = control.interconnect([arm, controller], inputs="setpoint", outputs=[*states, "volts"])
    control.input_output_response(system, np.arange(tick_count) * PERIOD_S, 1.0)


def run_plant_function(path: Path, tick_count: int) -> None:
    """Make only the four calls per tick that a Runge-Kutta step needs."""
    flow, x, u = load_function(f"{path}:flow"), np.ones(2), np.ones(1)
    for _ in range(4 * tick_count):
        flow(x, u, u)


def measure_time(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall-clock time, and the CPU time including that of subprocesses, in seconds."""

    def get_cpu_time() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start_s, start_cpu_s = time.perf_counter(), get_cpu_time()
    function()
    return time.perf_counter() - start_s, get_cpu_time() - start_cpu_s


def measure_ticks(directory: Path, duration_s: float, repeat_count: int) -> None:
    tick_count, numbers = round(duration_s / PERIOD_S), count()
    policy = directory / "learned/policy.json"
    arm = hil_controller.load_bench("motor", {"plant.friction": 0.0})
    hil_controller.run(arm, virtual=True, out=policy.parent, report=False)
    (directory / "arm.py").write_text(PYTHON_PLANT)

    def run_hil(changes: dict[str, object]) -> None:
        bench = hil_controller.load_bench(arm, changes | {"phases.operate": duration_s})
        options = {"virtual": True, "out": directory / str(next(numbers)), "report": False}
        result = (
            hil_controller.run(bench, **options)
            if bench.controller
            else hil_controller.deploy(policy, bench, **options)
        )
        assert result.passed, result.summary["expectations"]
        assert result.summary["timing"]["ticks"] == tick_count

    python_plant = {"plant": {"kind": "python", "dynamics": f"{directory}/arm.py:flow"}}
    cases = {
        "A bare Python loop": lambda: run_bare_loop(tick_count),
        "python-control, one system": lambda: run_single_system(tick_count),
        "`hil deploy`": lambda: run_hil({}),
        "`hil deploy`, a `python` plant": lambda: run_hil(python_plant),
        "That plant's function alone": lambda: run_plant_function(directory / "arm.py", tick_count),
        "python-control, interconnected": lambda: run_interconnection(tick_count),
        "`controller.policy`": lambda: run_hil({"controller.policy": str(policy)}),
        "`controller.factory`": lambda: run_hil({"controller.factory": f"{EXAMPLE}/controller.py:make"}),
    }
    times_s = [[measure_time(case) for case in cases.values()] for _ in range(repeat_count)]
    print(f"| Microseconds per tick, best of {repeat_count} | Wall clock | CPU |\n|---|---|---|")
    for name, (wall_us, cpu_us) in zip(cases, np.min(times_s, axis=0) * 1e6 / tick_count):
        print(f"| {name} | {wall_us:.1f} | {cpu_us:.1f} |")


def measure_sweep(directory: Path, run_count: int) -> None:
    command = [
        sys.executable,
        "-m",
        "hil_controller",
        "sweep",
        EXAMPLE / "bench.toml",
        "--out",
        directory / "sweep",
    ]
    command += ["--vary", "states.angle.latency=0..10ms", "--random", str(run_count), "--jobs", "2"]
    wall_s, cpu_s = measure_time(lambda: subprocess.run(command, stdout=subprocess.DEVNULL))
    assert (directory / "sweep/rows.jsonl").read_text().count("\n") == run_count
    print(
        f"\n{run_count} runs of examples/ci with 2 jobs: {wall_s:.1f} s, {cpu_s / run_count:.3f} s of CPU each"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--sweep-runs", type=int, default=1000)
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, python-control {control.__version__}\n")
    with TemporaryDirectory() as directory, threadpool_limits(1):
        measure_ticks(Path(directory), arguments.seconds, arguments.repeats)
        if arguments.sweep_runs:
            measure_sweep(Path(directory), arguments.sweep_runs)


if __name__ == "__main__":
    main()
