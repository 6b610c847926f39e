"""Measure the cost of a tick for rings of 5 to 500 agents: the `agents` preset at 200 Hz, in virtual time.

Run it on an idle machine. The exit code is 1 if the cost grows faster than linearly, or if the largest network
runs slower than real time.
"""

import sys
from tempfile import TemporaryDirectory
from time import perf_counter

from hil_controller import load_bench, run
from hil_controller.messages import PlantStatus

AGENT_COUNTS = 5, 20, 50, 100, 200, 500
# Of one more agent, above 100 agents against below; it allows for timing noise.
MAX_MARGINAL_COST_RATIO = 1.25


def measure_run(agent_count):
    """Return the seconds per tick of all nodes during exploration, and the whole run's speed over real time."""
    bench, checkpoints = load_bench("agents", {"plant.agents": agent_count}), []

    def record_checkpoint(message):
        if isinstance(message, PlantStatus) and message.phase == "explore":
            checkpoints.append((perf_counter(), message.rig.tick_count))

    with TemporaryDirectory() as run_directory:
        start_s = perf_counter()
        summary = run(bench, virtual=True, out=run_directory, watch=record_checkpoint, report=False).summary
        speed = summary["timing"]["ticks"] / bench.rate / (perf_counter() - start_s)
    (first_s, first_tick), (last_s, last_tick) = checkpoints[0], checkpoints[-1]
    return (last_s - first_s) / (last_tick - first_tick), speed


def main():
    print("| agents | us a tick while learning | whole run, times real time |\n|---|---|---|")
    costs = {}
    for agent_count in AGENT_COUNTS:
        costs[agent_count], speed = measure_run(agent_count)
        print(f"| {agent_count} | {costs[agent_count] * 1e6:.0f} | {speed:.1f} |", flush=True)
    small, large = ((costs[b] - costs[a]) / (b - a) for a, b in ((5, 100), (100, 500)))
    print(
        f"\nOne more agent costs {small * 1e6:.2f} us up to 100, and {large * 1e6:.2f} us from there to 500."
    )
    sys.exit(0 if large < MAX_MARGINAL_COST_RATIO * small and speed > 1 else "a target was missed")


if __name__ == "__main__":
    main()
