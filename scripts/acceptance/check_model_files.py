"""Learns the MuJoCo arm and the FMU of examples/models from limits alone, with random parameters and setpoints.

Arguments: the number of cases of each model, and the first seed. A case passes if its policy is accepted and
meets the example's bound on the true error.
"""

import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from hil_controller import load_bench, run
from support.model_files import copy_model_examples


def draw_overrides(name: str, rng: random.Random) -> dict[str, float]:
    ranges = {
        "oven": {"plant.parameters.element_lag": (2, 15), "states.temperature.setpoint": (50, 140)},
        "arm": {
            "plant.parameters.geom.payload.mass": (0.0, 0.4),
            "plant.parameters.joint.shoulder.damping": (0.05, 0.5),
            "plant.parameters.joint.elbow.damping": (0.05, 0.3),
            "states.shoulder.setpoint": (-1.0, 1.0),
            "states.elbow.setpoint": (-1.0, 1.0),
        },
    }
    return {key: round(rng.uniform(*bounds), 2) for key, bounds in ranges[name].items()}


def main(case_count: int = 10, first_seed: int = 0) -> int:
    failure_count = 0
    with TemporaryDirectory() as directory:
        models = copy_model_examples(Path(directory))
        for seed in range(first_seed, first_seed + case_count):
            for name in "oven", "arm":
                overrides = draw_overrides(name, random.Random(seed))
                bench = load_bench(models / f"{name}.toml", overrides | {"seed": seed})
                result = run(bench, virtual=True, out=models / f"{name}-{seed}", report=False)
                if result.accepted and result.passed:
                    text = "; ".join(entry["text"] for entry in result.summary["expectations"][1:])
                else:
                    failure_count += 1
                    failed = [
                        entry["text"] for entry in result.summary["expectations"] if not entry["passed"]
                    ]
                    text = f"FAILED: {'; '.join(failed)} {overrides}"
                print(f"{name}, seed {seed}: {text}", flush=True)
    print(f"{2 * case_count - failure_count} of {2 * case_count} cases passed")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
