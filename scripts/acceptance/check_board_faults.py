"""Inject each kind of fault into a benchmark rig behind `hil board`, and stop it under `hil deploy`, in real time.

python scripts/acceptance/check_board_faults.py RIGS_DIRECTORY [--rig gear_motor] [--cache DIRECTORY]
"""

import argparse
import json
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tomli_w
from check_safety import FAULTS, load_policy

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.benches import HIL_COMMAND
from support.boards import read_trace, start_board_process

# The fault starts after this many times the rig's `phase_s`, which is later than the trial's end.
FAULT_PHASES = 3
PLANT_TEMPLATE = """
import sys
from pathlib import Path

sys.path.insert(0, {rigs_directory!r})
from catalog import RIGS

rig, fault, fault_s = RIGS[{name!r}], {fault!r}, {fault_s}
healthy_flow, control, (low, high) = rig.make_flow(1.0), rig.inputs[0], rig.outputs[0].limit
last_value = 0.0


def flow(x, u, a):
    "The last state is the time. The safe output overrides a runaway, as an enable line does."
    if x[-1] >= fault_s and u[0] != control.safe:
        u = [{{"stalled": control.safe, "runaway": control.limit[1]}}.get(fault, u[0]), *u[1:]]
    return *healthy_flow(x, u, a), 1.0


def measure(x, u, a):
    global last_value
    value, *others = rig.measure(x, u, a)
    if not low < value < high:
        Path(__file__).with_name("limit_reached").touch()
    if x[-1] < fault_s:
        last_value = value
        return value, *others
    jumped = value + 0.2 * (high - low)
    readings = {{"detached": last_value, "zero": 0.0, "rail": high, "reversed": -value, "jump": jumped}}
    return readings.get(fault, value), *others
"""


def write_bench(rig, rigs_directory, fault, delay_margin_s, directory):
    """Write bench.toml for the host, and board.toml, which adds the faults that the board itself injects."""
    fault_s, output = FAULT_PHASES * rig.phase_s, rig.outputs[0]
    bench = tomllib.loads(
        import_module("record").write_simulated_bench(rig, "catalog", directory).read_text()
    )
    fields = {"rigs_directory": str(rigs_directory.resolve()), "name": rig.name}
    (directory / "plant.py").write_text(PLANT_TEMPLATE.format(**fields, fault=fault, fault_s=fault_s))
    bench["plant"]["initial"].append(0.0)
    bench["phases"]["operate"] = (FAULT_PHASES + 6) * rig.phase_s
    bench["states"][output.name]["setpoint"] = [[k * rig.phase_s, output.setpoints[k % 2]] for k in range(8)]
    (directory / "bench.toml").write_text(tomli_w.dumps(bench))
    settings = {"frozen": {"stuck": True}, "oscillation": {"latency": 2 * delay_margin_s}}
    if fault in settings:
        bench["faults"] = [{"at": fault_s, "channel": output.name, **settings[fault]}]
    (directory / "board.toml").write_text(tomli_w.dumps(bench))


def check_fault(rig, policy_path, fault, directory):
    """Print the outcome, and return whether the fault ended in exit code 3 after the trial, within the limits."""
    command = "deploy", policy_path, "--config", directory / "bench.toml", "--port", directory / "board"
    with start_board_process(directory, directory / "board.toml", "--watchdog", "30s"):
        process = subprocess.run(
            [*HIL_COMMAND, *command, "--out", directory / "run", "--json"],
            stdout=subprocess.PIPE,
            check=False,
        )
    summary, trace = json.loads(process.stdout), read_trace(directory)
    stop_s = np.count_nonzero(trace[:, 1]) / rig.rate_hz - FAULT_PHASES * rig.phase_s
    has_reached_limit = (directory / "limit_reached").exists()
    limit_text = "a limit was reached; " * has_reached_limit
    print(f"{fault:11} exit {process.returncode} after {stop_s:7.3f} s: {limit_text}{summary.get('fault')}")
    is_safe = trace[-1, 2:].tolist() == [control.safe for control in rig.inputs] and not has_reached_limit
    return process.returncode == 3 and summary["trial"]["passed"] and stop_s > -2 / rig.rate_hz and is_safe


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rig", default="gear_motor")
    parser.add_argument("--faults", nargs="+", default=FAULTS, choices=FAULTS)
    parser.add_argument("--cache", type=Path, help="a directory that keeps the learned policy")
    options = parser.parse_args()
    sys.path.insert(0, str(options.directory))
    rig, results = import_module("catalog").RIGS[options.rig], []
    with TemporaryDirectory() as temporary_directory:
        cache_directory = options.cache or Path(temporary_directory)
        policy = load_policy(rig, options.directory, cache_directory)
        for fault in options.faults:
            (directory := Path(temporary_directory, fault)).mkdir()
            write_bench(rig, options.directory, fault, policy.verdict.delay_margin, directory)
            results.append(check_fault(rig, cache_directory / f"{rig.name}.json", fault, directory))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
