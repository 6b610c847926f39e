"""Learn from logs of real rigs with no `[game]` table, and check each policy on an independent reference model.

python scripts/acceptance/check_logs.py LOG_DIRECTORY [--only qube tclab/mimo]

The directory holds the unedited logs, and a README with their sources and the reference models below.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import control
import numpy as np
from threadpoolctl import threadpool_limits

from hil_controller import learn
from hil_controller.bench.loading import validate_bench

MAX_PEAK_SENSITIVITY = 2.0
MAX_QUBE_OFFSET_RATIO = 3.0  # the arm's offset under an input bias, relative to that under the rig's own gain
QUBE_GAIN = np.array([[-6.0, -30.0, -1.8, -2.5]])
QUBE_RATE_FILTER = 150.0  # rad/s; of the rates in the rig's own loop
TCLAB_LOAD_DURATION_S = 3000.0
DELAY_PADE_ORDER = 4


@dataclass(frozen=True)
class RealLog:
    path: str
    log_table: dict
    states: dict
    controls: dict
    plant: control.StateSpace | None = None  # the reference model, from the controls to the sensors


def build_tclab_plant():
    heaters = -0.0051 * np.eye(2) + 0.0026 * np.array([[-1, 1], [1, -1]])
    A = np.block([[heaters, np.zeros((2, 2))], [0.051 * np.eye(2), -0.051 * np.eye(2)]])
    return control.ss(A, np.vstack([np.diag([0.0036, 0.0015]), np.zeros((2, 2))]), np.eye(4)[2:], 0)


def build_qube_plant():
    A = [[0, 0, 1, 0], [0, 0, 0, 1], [-4.4, -92.5, -2.3, -2.0], [5.2, 228.8, 2.5, 2.1]]
    return control.ss(A, [[0], [0], [30.1], [-31.5]], np.eye(4)[:2], 0)


def build_siso_plant(gain, denominator, delay_s=0.0):
    delay = control.tf(*control.pade(delay_s, DELAY_PADE_ORDER))
    return control.ss(control.tf([gain], denominator)) * control.ss(delay)


def build_regulated_state(setpoint, **keys):
    return {"setpoint": setpoint, "integral": True, **keys}


def list_logs():
    """Return the logs, each with the bench that a user would write from the README."""
    headerless = {"columns": ["time", "heater", "temperature"]}
    logs = [
        RealLog(
            f"tclab/{name}",
            {"time": "Time (sec)"},
            {
                f"T{i}": build_regulated_state(setpoint, column=f"Temperature {i}{temperature_unit}")
                for i, setpoint in ((1, 45.0), (2, 33.0))
            },
            {f"Q{i}": {"column": f"Heater {i}{heater_unit}", "limit": [0, 100]} for i in (1, 2)},
            build_tclab_plant(),
        )
        for name, temperature_unit, heater_unit in (
            ("mimo.txt", "", ""),
            ("mimo_long.txt", " (degC)", " (%)"),
        )
    ]
    logs += [
        RealLog(
            f"tclab/{name}",
            headerless,
            {"temperature": build_regulated_state(setpoint)},
            {"heater": {"limit": [0, 255]}},
        )
        for name, setpoint in (("siso.txt", 100.0), ("data_step_test.csv", 325.0))
    ]
    logs.append(
        RealLog(
            "buck_converter/buck_id.csv",
            {"time": "sampling_time"},
            {"y": build_regulated_state(13.2)},
            {"input": {"limit": [2.0, 2.7], "safe": 2.0}},
            build_siso_plant(-7.97, [3.6e-8, 1.4e-4, 1]),
        )
    )
    logs += [
        RealLog(
            f"tachometer_motor/PRBS-FS{rate}.csv",
            {"sample_period": 1 / rate},
            {"y": build_regulated_state(3.0)},
            {"u": {"limit": [0, 5]}},
            plant,
        )
        for rate, plant in ((10, build_siso_plant(0.887, [0.255, 1], 0.03)), (500, None))
    ]
    logs.append(
        RealLog(
            "servo/relay.csv",
            {"sample_period": 0.002},
            {"angle": build_regulated_state(0.0, column="Channel 2")},
            {"duty": {"column": "Channel 4", "limit": 100}},
            build_siso_plant(5.76, [0.0052, 1, 0], 0.0018),
        )
    )
    return logs + [
        RealLog(
            f"qube_pendulum/run_{run}.csv",
            {"time": "t"},
            {"theta": {}, "alpha": {}},
            {"plant_input": {"limit": 10}},
            build_qube_plant(),
        )
        for run in range(1, 5)
    ]


def compute_peak_sensitivity(plant, law):
    """Return the peak of the input sensitivity under u = -law(y), or inf if the loop is unstable."""
    identity = control.ss([], [], [], np.eye(plant.ninputs), plant.dt)
    sensitivity = control.feedback(identity, law * plant)
    if np.abs(sensitivity.poles()).max() >= 1:
        return np.inf
    response = sensitivity(np.exp(1j * np.geomspace(1e-5, np.pi, 2000)), squeeze=False)
    return np.linalg.norm(response, 2, axis=(0, 1)).max()


def compute_load_iae(plant, law):
    """Return the integrated absolute error of all sensors, summed over a unit load step at each control."""
    times = plant.dt * np.arange(round(TCLAB_LOAD_DURATION_S / plant.dt))
    return np.abs(control.step_response(control.feedback(plant, law), times).outputs).sum() * plant.dt


def compare_with_tclab_pi(plant, law):
    """Return a description of the load IAE relative to the two PI loops, and whether it is lower."""
    pi = control.c2d(control.ss(control.tf([5 * 120, 5], [120, 0])), plant.dt, "tustin")
    ratio = compute_load_iae(plant, law) / compute_load_iae(plant, control.append(pi, pi))
    return f"load IAE {ratio:.2f} of the PI loops'", ratio < 1


def build_qube_law(period_s):
    """Return the rig's own gain, on the angles and their filtered rates."""
    positions, rates = QUBE_GAIN[:, :2], QUBE_RATE_FILTER * QUBE_GAIN[:, 2:]
    pole = QUBE_RATE_FILTER * np.eye(2)
    return control.c2d(control.ss(-pole, pole, -rates, positions + rates), period_s, "tustin")


def compare_with_qube_gain(plant, law):
    """Return a description of the arm's offset relative to the rig's own gain, and whether it is within the limit."""
    offset, reference = (
        abs(control.feedback(plant, each).dcgain()[0, 0]) for each in (law, build_qube_law(plant.dt))
    )
    ratio = offset / reference
    return f"offset {ratio:.2f} of the rig's gain", ratio <= MAX_QUBE_OFFSET_RATIO


def check_log(directory, log):
    """Print one row of the table, and return whether it is within the limits."""
    bench = validate_bench({"log": log.log_table, "states": log.states, "controls": log.controls})
    start = time.process_time()
    result = learn(directory / log.path, bench)
    cells = [log.path, f"{time.process_time() - start:.1f}"]
    if not result.accepted:
        print("|", " | ".join(cells), f"| | | rejected: {result.reason} | FAIL |", flush=True)
        return False
    cells.append(f"{result.summary['margins']['peak_sensitivity']:.2f}")
    passed, sensitivity, comparison = True, "", ""
    if log.plant:
        law = result.policy.to_statespace()[1]
        plant, limit = control.c2d(log.plant, law.dt), MAX_PEAK_SENSITIVITY
        if log.path.startswith("qube"):
            limit = compute_peak_sensitivity(plant, build_qube_law(plant.dt))
            comparison, passed = compare_with_qube_gain(plant, law)
        elif log.path.startswith("tclab"):
            comparison, passed = compare_with_tclab_pi(plant, law)
        peak = compute_peak_sensitivity(plant, law)
        passed, sensitivity = passed and peak < limit, f"{peak:.2f} ({limit:.2f})"
    print("|", " | ".join([*cells, sensitivity, comparison, "pass" if passed else "FAIL"]), "|", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the logs' relative paths")
    options = parser.parse_args()
    logs = [log for log in list_logs() if log.path.startswith(tuple(options.only))]
    if not logs:
        parser.error("--only matches no log")
    print("| Log | CPU, s | Reported peak sensitivity | On the reference model (limit) | Comparison | |")
    print("|---" * 6 + "|")
    passed = [check_log(options.directory, log) for log in logs]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
