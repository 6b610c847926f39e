"""Follow trajectories on simulated rigs, and score the true motion.

python scripts/acceptance/check_tracking.py arm ARM_DIRECTORY [--board] [--seeds 5] [--first 100]
python scripts/acceptance/check_tracking.py sine RIGS_DIRECTORY [--from-log] [--only fan] [--seeds 5] [--first 100]

arm: a two-link arm draws a circle in 2 s, from its limits alone and with clocks up to 50 ms apart.
sine: a benchmark rig follows a sine between its two setpoints, at a fifth of the optimized PID's bandwidth. The
policy is learned from the limits alone, or with --from-log from a log, and is then deployed on the sine.
"""

import argparse
import json
import runpy
import shutil
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from hil_controller import deploy, learn, load_bench, load_run, run
from support.boards import start_board_process

CIRCLE_PERIOD_S, TABLE_RATE_HZ = 2.0, 100
MAX_CLOCK_OFFSET_S, MAX_DRIFT_PPM = 0.025, 300.0
MAX_TIP_ERROR = 1e-3  # m, RMS
MAX_ERROR_RATIO = 0.2  # to the RMS error of the optimized PID
SINE_RIGS = "gear_motor", "belt_drive", "ball_beam"
SINE_PERIOD_COUNT = 4
BOARD_WATCHDOG = "5s"  # so that the load of a shared host does not stop the board


def read_operation(result, directory):
    """Return the times since the start of operate, and the states. Raises RuntimeError if the run failed."""
    if failure := result.summary["fault"] or (not result.accepted and result.reason):
        raise RuntimeError(failure)
    recorded = load_run(directory)
    trajectory = recorded.operating_trajectory
    return trajectory.times - recorded.get_phase_start("operate"), trajectory.states


def measure_tip_error(source, directory, seed, on_board):
    """Return the RMS distance of the tip from the circle over the whole operate phase, in m."""
    shutil.copytree(source, directory, dirs_exist_ok=True)
    arm, rng = runpy.run_path(str(directory / "arm.py")), np.random.default_rng(seed)
    times = np.arange(10 * TABLE_RATE_HZ + 1) / TABLE_RATE_HZ
    table = np.column_stack([times, *arm["compute_circle_angles"](times, CIRCLE_PERIOD_S)])
    np.savetxt(directory / "circle.csv", table, "%.6f", ",", header="time,q1,q2", comments="")
    overrides = {"seed": seed}
    for name in "q1", "q2":
        overrides[f"states.{name}.setpoint"] = {
            "kind": "table",
            "file": str(directory / "circle.csv"),
            "column": name,
        }
    offsets = MAX_CLOCK_OFFSET_S * rng.permutation([-1.0, 1.0, *rng.uniform(-1, 1, 2)])
    for channel, offset in zip(("states.q1", "states.q2", "controls.u1", "controls.u2"), offsets.tolist()):
        overrides[f"{channel}.clock"] = {"offset": offset, "drift_ppm": MAX_DRIFT_PPM * rng.uniform(-1, 1)}
    bench, out = directory / "bench.toml", directory / "run"
    if on_board:
        overrides["plant"] = {"kind": "serial", "port": str(directory / "board"), "allow_faults": True}
        with start_board_process(directory, bench, "--watchdog", BOARD_WATCHDOG):
            result = run(load_bench(bench, overrides), out=out, report=False)
    else:
        result = run(load_bench(bench, overrides), virtual=True, out=out, report=False)
    times, states = read_operation(result, out)
    expected = arm["compute_tip_position"](*arm["compute_circle_angles"](times, CIRCLE_PERIOD_S))
    return np.sqrt(np.nanmean(np.sum((arm["compute_tip_position"](*states.T[:2]) - expected) ** 2, axis=0)))


def measure_pid_loop(rig, gains):
    """Return a fifth of the frequency at which |1 - S| first falls below -3 dB, in Hz, and |S| there."""
    record, score = import_module("record"), import_module("score")
    tick_count = 2 * round(rig.phase_s * rig.rate_hz)
    references, injections = np.tile(score.get_reference(rig, 1), (tick_count, 1)), np.zeros((tick_count, 1))
    injections[0] = pulse = np.ptp(rig.inputs[0].limit) / 100
    inputs = [
        score.simulate(rig, record.make_pid(rig, gains), references, np.zeros(tick_count), each, ideal=True)[
            1
        ][:, 0]
        for each in (injections, 0.0)
    ]
    sensitivity = np.fft.rfft((inputs[0] - inputs[1]) / pulse, 16 * tick_count)
    index = round(np.argmax(np.abs(1 - sensitivity) < 0.5**0.5) / 5)
    return index * rig.rate_hz / (16 * tick_count), abs(sensitivity[index])


def measure_error_ratios(rig, gains, directory, seed, from_log):
    """Return the frequency, the RMS error, and its ratios to the PID's.

    The PID as optimized weights the setpoint and differentiates only the measurement. With all three terms on the
    error it tracks better, so the second ratio is to that form: |S| times the sine, without noise and friction.
    """
    record, score = import_module("record"), import_module("score")
    output, (frequency, sensitivity) = rig.outputs[0], measure_pid_loop(rig, gains)
    offset, amplitude = float(np.mean(output.setpoints)), float(np.ptp(output.setpoints)) / 2
    sine = {"kind": "sine", "offset": offset, "amplitude": amplitude, "frequency": float(frequency)}
    overrides = {"seed": seed, "phases.operate": SINE_PERIOD_COUNT / sine["frequency"]}
    bench = load_bench(
        record.write_simulated_bench(rig, "catalog", directory),
        overrides | {f"states.{output.name}.setpoint": sine},
    )
    options = {"virtual": True, "out": directory / "run", "report": False}
    if from_log:
        record.record_log(rig, gains, directory / "log.csv", seed)
        (directory / "log.toml").write_text(record.format_bench(rig, derived_rates=bool(rig.start_pid)))
        learned = learn(directory / "log.csv", directory / "log.toml", out=directory / "policy.json")
        if not learned.accepted:
            raise RuntimeError(learned.reason)
        result = deploy(directory / "policy.json", bench, **options)
    else:
        result = run(bench, **options)
    times, states = read_operation(result, directory / "run")
    error = np.sqrt(np.mean((states[:, 0] - offset - amplitude * np.sin(2 * np.pi * frequency * times)) ** 2))

    # The PID is scored after a further period, in which its start from rest decays.
    times = np.arange(round((SINE_PERIOD_COUNT + 1) * rig.rate_hz / frequency)) / rig.rate_hz
    references = np.tile(score.get_reference(rig, 0), (len(times), 1))
    references[:, 0] = offset + amplitude * np.sin(2 * np.pi * frequency * times)
    outputs, _ = score.simulate(rig, record.make_pid(rig, gains), references, np.zeros(len(times)), seed=seed)
    pid_error = np.sqrt(np.mean((outputs - references)[times * frequency >= 1, 0] ** 2))
    return frequency, error, error / pid_error, error / (sensitivity * amplitude / 2**0.5)


def run_case(name, measure, format_values):
    """Print one row, and return the values of `measure(directory)`, or None if its run failed."""
    with TemporaryDirectory() as directory:
        try:
            values = measure(Path(directory))
        except RuntimeError as error:
            print(f"| {name} | failed: {error} |", flush=True)
            return None
    print(f"| {name} | {format_values(values)} |", flush=True)
    return values


def check_arm(options, seeds):
    print("| Seed | RMS tip error, mm |\n|---|---|")
    errors = [
        run_case(
            seed,
            lambda directory, seed=seed: measure_tip_error(options.directory, directory, seed, options.board),
            lambda error: f"{1e3 * error:.3f}",
        )
        for seed in seeds
    ]
    return all(error is not None and error < MAX_TIP_ERROR for error in errors)


def check_sines(options, seeds):
    sys.path.insert(0, str(options.directory))
    rigs, references = (
        import_module("catalog").RIGS,
        json.loads((options.directory / "reference.json").read_text()),
    )
    print("| Rig, seed | Hz | RMS error | Ratio to the PID | To a PID on the error |\n|---|---|---|---|---|")
    results = [
        run_case(
            f"{name}, {seed}",
            lambda directory, name=name, seed=seed: measure_error_ratios(
                rigs[name], references[name]["optimized_pid"]["gains"], directory, seed, options.from_log
            ),
            lambda values: " | ".join(f"{value:.3g}" for value in values),
        )
        for name in options.only
        for seed in seeds
    ]
    return all(values is not None and max(values[2:]) <= MAX_ERROR_RATIO for values in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=("arm", "sine"))
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first", type=int, default=100, help="the first seed")
    parser.add_argument("--board", action="store_true", help="run the arm on `hil board`, in real time")
    parser.add_argument("--from-log", action="store_true")
    parser.add_argument("--only", nargs="+", default=SINE_RIGS, help="names of rigs with one control")
    options = parser.parse_args()
    check = check_arm if options.check == "arm" else check_sines
    return int(not check(options, range(options.first, options.first + options.seeds)))


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
