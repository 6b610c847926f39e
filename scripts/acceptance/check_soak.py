"""Checks that memory stays constant in a long real-time run with batch updates. Argument: the duration in minutes."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import numpy as np

from support.benches import start_background_run

MEMORY_SAMPLE_COUNT = 120
MAX_GROWTH_MB = 5.0
LEARNING_TIMEOUT_S = 300.0


def read_resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 2**20


def main(minutes: float = 20.0) -> int:
    overrides = f"phases.operate={60 * minutes}", "learning.update_every=20"
    with (
        TemporaryDirectory() as directory,
        start_background_run("manipulator", Path(directory, "run"), *overrides) as bench,
    ):
        deadline_s = time.monotonic() + LEARNING_TIMEOUT_S
        while not any(event["kind"] == "swap" for event in bench.read_events()):
            if bench.process.poll() is not None or time.monotonic() > deadline_s:
                sys.exit(f"no policy started to operate: {[event['text'] for event in bench.read_events()]}")
            time.sleep(0.5)
        pids, sizes_mb = bench.get_node_pids() | {"(launcher)": bench.process.pid}, []
        for _ in range(MEMORY_SAMPLE_COUNT - 1):
            sizes_mb.append([read_resident_mb(pid) for pid in pids.values()])
            time.sleep(60 * minutes / MEMORY_SAMPLE_COUNT)
        bench.process.wait(LEARNING_TIMEOUT_S)
        exit_code, summary, _ = bench.wait_for_exit()
    _, second_quarter_mb, _, last_quarter_mb = (
        np.median(quarter, axis=0) for quarter in np.array_split(sizes_mb, 4)
    )
    for name, before, after in zip(pids, second_quarter_mb, last_quarter_mb):
        print(f"{name:11} {before:6.1f} MB in the second quarter, {after:6.1f} MB in the last")
    timing, samples = summary["timing"], summary["samples"]
    print(f"{summary['batches']} batches, {timing}, {samples}")
    return int(
        exit_code != 0
        or max(last_quarter_mb - second_quarter_mb) > MAX_GROWTH_MB
        or samples["received"] != 8 * timing["ticks"]
    )


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:])))
