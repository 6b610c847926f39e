"""Time and peak memory of reading an hour's log at 1 kHz with 9 columns, against bare polars.read_csv."""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl

from hil_controller.storage.csv_log import read_log
from hil_controller.storage.log_format import LogFormat

ROW_COUNT = 3_600_000
NAMES = [f"x{index}" for index in range(8)]
KINDS = ("clean", "crlf", "epoch", "dates", "long", "blank lines")


def generate_log(path: Path, kind: str) -> None:
    rng, ticks = np.random.default_rng(0), pl.int_range(ROW_COUNT, eager=True)
    table = pl.DataFrame(
        {"time": ticks / 1000} | {name: rng.normal(size=ROW_COUNT).round(6) for name in NAMES}
    )
    if kind == "epoch":
        table = table.with_columns(pl.col("time") + 1.7e9)
    if kind == "dates":
        table = table.with_columns(time=pl.from_epoch(ticks + 1_700_000_000_000, "ms"))
    if kind == "long":
        table = table.unpivot(index="time", variable_name="channel")
    table.write_csv(path, line_terminator={"crlf": "\r\n", "blank lines": "\n\n"}.get(kind, "\n"))


def measure_read(path: Path, use_read_log: bool) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    if use_read_log:
        read_log(path, dict(zip(NAMES, NAMES)), LogFormat())
    else:
        pl.read_csv(path)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU), {peak_mb:.0f} MB"


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        path = Path(directory) / "log.csv"
        for kind in sys.argv[1:] or KINDS:
            pool.submit(generate_log, path, kind).result()
            read_log_result, polars_result = (
                pool.submit(measure_read, path, use_read_log).result() for use_read_log in (True, False)
            )
            print(
                f"{kind}, {path.stat().st_size / 1e6:.0f} MB: read_log {read_log_result}; read_csv {polars_result}"
            )


if __name__ == "__main__":
    main()
