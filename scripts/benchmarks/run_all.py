"""Runs every benchmark, or those named, one after another. It needs an idle machine and the benchmark extra."""

import os
import subprocess
import sys
from pathlib import Path


def main(requested: list[str]) -> int:
    scripts = {
        file.stem.removeprefix("benchmark_"): file
        for file in sorted(Path(__file__).parent.glob("benchmark_*.py"))
    }
    if unknown := set(requested) - set(scripts):
        sys.exit(f"there is no benchmark {unknown.pop()}; name any of {', '.join(scripts)}")
    failed = 0
    for name in requested or scripts:
        print(f"\n## {name}\n", flush=True)
        failed |= subprocess.run(
            [sys.executable, scripts[name]], env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        ).returncode
    return int(failed != 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
