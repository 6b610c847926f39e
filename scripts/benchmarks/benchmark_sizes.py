"""Time and peak memory of each command, on small and large benches."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tomli_w

CASES = [  # states, controls, disturbances, and seconds of exploring and of operating
    (2, 1, 2, 10, 1),
    (4, 2, 2, 20, 1),
    (12, 4, 4, 20, 1),
    (12, 12, 40, 20, 1),
    (4, 2, 2, 360, 1),
    (4, 2, 2, 3600, 1),
    (4, 2, 2, 20, 3600),
]


def write_random_bench(directory: Path, n: int, m: int, p: int, explore: int, operate: int) -> Path:
    """A random stable plant with n states, m controls and p disturbances, clock offsets and quantized sensors."""
    rng = np.random.default_rng([n, m, p])
    M = rng.normal(size=(n, n))
    plant = {
        "kind": "linear",
        "A": (3 * (M - M.T) / np.sqrt(n) - np.diag(rng.uniform(1, 4, n))).tolist(),
    }
    plant |= {
        "B": rng.normal(size=(n, m)).tolist(),
        "D": (rng.normal(size=(n, p)) / np.sqrt(p)).tolist(),
    }

    def build_channels(prefix: str, count: int, **keys: object) -> dict:
        return {
            f"{prefix}{i + 1}": {"clock": {"offset": rng.uniform(-0.01, 0.01)}, **keys} for i in range(count)
        }

    excitation = {"rms": 1.0, "band": [0.1, 8.0]}
    tables = {
        "plant": plant,
        "phases": {"explore": explore, "operate": operate, "budget": 1},
        "states": build_channels("x", n, quantizer={"kind": "log", "rho": 0.99}),
        "controls": build_channels("u", m, probe=excitation),
        "disturbances": build_channels("a", p, probe=excitation),
        "game": {"Q": 1, "R": 1, "gamma": 5},
    }
    (directory / "bench.toml").write_text(tomli_w.dumps(tables), encoding="utf-8")
    return directory / "bench.toml"


def measure_command(directory: Path, *arguments: str) -> str:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    code = f", exit {process.returncode}" if process.returncode else ""
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss // 1024} MB{code}"


def main() -> None:
    commands = {
        "`run --virtual`": "-m hil_controller run bench.toml --virtual --out run",
        "`learn` a run directory": "-m hil_controller learn run --config bench.toml",
        "`export`": "-m hil_controller export run --out log.csv",
        "`learn` a CSV": "-m hil_controller learn log.csv --config bench.toml",
        "`report`": "-m hil_controller report run",
        "`load_run`": "-c __import__('hil_controller').load_run('run').aligned",
    }
    print(
        "| States, channels, explore + operate |",
        " | ".join(commands),
        "|\n" + "|---" * (len(commands) + 1) + "|",
    )
    for n, m, p, explore, operate in CASES:
        with TemporaryDirectory() as temporary_directory:
            write_random_bench(Path(temporary_directory), n, m, p, explore, operate)
            cells = [
                measure_command(Path(temporary_directory), *command.split()) for command in commands.values()
            ]
        print(f"| {n}, {n + m + p}, {explore} + {operate} s |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
