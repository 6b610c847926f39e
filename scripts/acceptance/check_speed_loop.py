"""A speed loop on a shaft that turns without end: a load step in simulation, and after 10 hours on the C step.

Passes if the mean speed over each 0.5 s is within 0.5% of 100 rad/s, from 0.5 s after a load step on.
Usage: check_speed_loop.py [SEED ...]
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from hil_controller import load_bench, run
from hil_controller.storage.c_export import export_c

SETPOINT, TOLERANCE, WINDOW_TICKS = 100.0, 0.005, 250
DYNAMICS = """
from math import tanh

def compute_derivative(x, u, a):
    return [x[1], (25 * (u[0] + a[0] - 0.4 * tanh(x[1])) - x[1]) / 0.08]
"""
BENCH = """
rate = 500
[plant]
kind = "python"
dynamics = "motor.py:compute_derivative"
[phases]
operate = 6
[states.angle]
unit = "rad"
quantizer = { kind = "uniform", step = 0.0030679616 }
[states.speed]
rate_of = "angle"
derived = true
limit = 300
setpoint = 100
integral = true
[controls.volts]
limit = 12.0
[disturbances.load]
sensed = false
probe = { rms = 0.0 }
signal = { kind = "step", amplitude = -3.0, at = 2.0 }
"""
# The same motor in double precision, under a load that switches every hour. It prints a line for each hour.
HARNESS = r"""
#include <math.h>
#include <stdio.h>
#include "shaft/shaft.h"

int main(void) {
    const double period = 0.002, step = 0.0030679616, decay = exp(-period / 0.08);
    double angle = 0, speed = 0;
    for (int hour = 0; hour <= 10; hour++) {
        double window_angle = angle, max_error = 0, max_ripple = 0;
        for (long tick = 1; tick <= 1800000; tick++) {
            float volts, reading = (float)fmod(step * round(angle / step), SHAFT_WRAP_0);
            if (shaft_step(&reading, &volts) != SHAFT_RUNNING) return 1;
            const double final_speed = 25 * (volts - 3.0 * (hour % 2 == 0) - 0.4 * tanh(speed));
            angle += final_speed * period + (speed - final_speed) * 0.08 * (1 - decay);
            speed = final_speed + (speed - final_speed) * decay;
            if (tick > 250) max_ripple = fmax(max_ripple, fabs(speed - 100));
            if (tick % 250) continue;
            if (tick > 250) max_error = fmax(max_error, fabs((angle - window_angle) / (250 * period) - 100));
            window_angle = angle;
        }
        printf("%g %g\n", max_error, max_ripple);
    }
}
"""


def check_seed(seed, directory):
    (directory / "motor.py").write_text(DYNAMICS)
    (directory / "bench.toml").write_text(BENCH)
    bench = load_bench(directory / "bench.toml", {"seed": seed})
    result = run(bench, virtual=True, out=directory / "run", report=False)
    if result.exit_code:
        print(
            f"seed {seed}: exit code {result.exit_code}: {result.summary['reason'] or result.summary['fault']}"
        )
        return False
    errors = result.run.operating_trajectory.states[5 * WINDOW_TICKS : 11 * WINDOW_TICKS, 1] / SETPOINT - 1
    simulated_error = np.abs(errors.reshape(-1, WINDOW_TICKS).mean(axis=1)).max()
    export_c(result.policy, directory / "shaft")
    (directory / "main.c").write_text(HARNESS)
    subprocess.run(["cc", "-O2", "main.c", "shaft/shaft.c", "-lm"], cwd=directory, check=True, timeout=120)
    output = subprocess.run(
        [directory / "a.out"], capture_output=True, text=True, check=True, timeout=600
    ).stdout
    hours = np.loadtxt(output.splitlines()) / SETPOINT
    print(
        f"seed {seed}: mean error (peak) {simulated_error:.3%} ({np.abs(errors).max():.3%}) in simulation; on the C "
        f"step {hours[0, 0]:.3%} ({hours[0, 1]:.3%}) in hour 1, and {hours[10, 0]:.3%} ({hours[10, 1]:.3%}) in hour 11"
    )
    return max(simulated_error, hours[:, 0].max()) < TOLERANCE


def main():
    results = []
    for seed in list(map(int, sys.argv[1:])) or [0]:
        with TemporaryDirectory() as directory:
            results.append(check_seed(seed, Path(directory)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
