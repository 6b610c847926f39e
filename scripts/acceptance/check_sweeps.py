"""Checks that a `hil sweep` search matches a closed-form delay margin, and that local, Dask and resumed sweeps agree.

python scripts/acceptance/check_sweeps.py [--runs 200]
"""

import argparse
import json
import subprocess
import sys
import time
from math import atan, sqrt
from pathlib import Path
from tempfile import TemporaryDirectory

from typer.testing import CliRunner
lazy from distributed import LocalCluster, Worker

from hil_controller.cli import app

KP, KD = 1000.0, 60.0
SEED_COUNT = 2
BENCH = """
rate = 2000
plant = { kind = "linear", A = [[0, 1], [0, 0]], B = [0, 1] }
phases.operate = 1.0
states.x1 = { initial = 1.0, noise = 0.001 }
controller.factory = "pd.py:create_controller"
expect = { after = 0.7, peak_error = { x1 = 1.0 } }
"""
CONTROLLER = f"""
def create_controller():
    return lambda timestamps, values: -{KP} * values["x1"] - {KD} * values["x2"]
"""


def write_bench(directory: Path) -> Path:
    """Write the bench of a mass under PD control, which passes if its oscillation does not grow."""
    (directory / "pd.py").write_text(CONTROLLER)
    (directory / "mass.toml").write_text(BENCH)
    return directory / "mass.toml"


def compute_delay_margin() -> float:
    """Return the phase margin of (KD s + KP) / s^2 divided by its crossover frequency."""
    crossover = sqrt((KD**2 + sqrt(KD**4 + 4 * KP**2)) / 2)
    return atan(KD * crossover / KP) / crossover


def run_sweep(bench: Path, output_directory: Path, *options: str) -> dict:
    arguments = ["sweep", str(bench), "--out", str(output_directory), "--json", *options]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def search_delay_margin(bench: Path) -> float:
    return run_sweep(bench, bench.parent / "search", "--search", "controls.u1.latency=0..50ms")["limit"]


def collect_tables(bench: Path, run_count: int, *extra_options: str) -> tuple[dict[str, bytes], int]:
    """Return table.csv of each execution mode, and the number of runs finished before the kill."""
    options = ["--vary", "controls.u1.latency=0..30ms", "--vary", "states.x2.noise=0.001..1:log"]
    options += ["--random", str(run_count // SEED_COUNT), "--seeds", str(SEED_COUNT), *extra_options]
    local, dask, resumed = directories = [bench.parent / name for name in ("local", "dask", "resumed")]
    run_sweep(bench, local, *options)
    cluster_options = {
        "worker_class": Worker,
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(n_workers=1, threads_per_worker=2, **cluster_options) as cluster:
        run_sweep(bench, dask, *options, "--scheduler", cluster.scheduler_address)
    command = [
        sys.executable,
        "-m",
        "hil_controller",
        "sweep",
        bench,
        "--out",
        resumed,
        *options,
        "--jobs",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        rows = resumed / "rows.jsonl"
        while process.poll() is None and not (
            rows.exists() and rows.read_bytes().count(b"\n") >= run_count // 3
        ):
            time.sleep(0.01)
        process.kill()
    resumed_count = run_sweep(bench, resumed, *options)["resumed"]
    return {
        directory.name: (directory / "table.csv").read_bytes() for directory in directories
    }, resumed_count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    run_count = parser.parse_args().runs
    with TemporaryDirectory() as directory:
        bench = write_bench(Path(directory))
        measured, exact = search_delay_margin(bench), compute_delay_margin()
        print(
            f"delay margin: {measured * 1e3:.2f} ms, exact {exact * 1e3:.2f} ms ({measured / exact - 1:+.1%})"
        )
        tables, resumed_count = collect_tables(bench, run_count)
    is_identical, table = len(set(tables.values())) == 1, tables["local"].decode()
    print(f"{len(table.splitlines()) - 1} runs, {table.count(',true,')} passed; killed after {resumed_count}")
    print(f"the tables ({', '.join(tables)}) {'are the same, byte for byte' if is_identical else 'DIFFER'}")
    for lines in zip(*(text.decode().splitlines() for text in tables.values())):
        if len(set(lines)) > 1:
            print(*lines, "", sep="\n")
    return 0 if is_identical and 0 < resumed_count < run_count and abs(measured / exact - 1) <= 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
