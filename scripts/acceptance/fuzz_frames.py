"""Sends each frame parser a million corrupted frames and a million malformed messages; the C one under sanitizers."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support import fuzzing

ROUND_COUNT, FRAMES_PER_ROUND = 10, 100_000

if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        program = fuzzing.build_fuzz_target(Path(directory))
        for seed in range(ROUND_COUNT):
            corrupted_tick_count, malformed_tick_count = fuzzing.fuzz_board(program, FRAMES_PER_ROUND, seed)
            fuzzing.fuzz_host(FRAMES_PER_ROUND, seed)
            print(
                f"seed {seed}: armed for {corrupted_tick_count:,} ticks with corrupted frames "
                f"and {malformed_tick_count:,} with malformed ones"
            )
    print(
        f"{ROUND_COUNT * FRAMES_PER_ROUND:,} of each kind to each parser: "
        "no crash, and no corrupted frame reached an output"
    )
