"""Validation of a multi-agent bench."""

import numpy as np
import pytest

from hil_controller import InputError, load_bench, run

LINE_EDGES = "[0, 1], [1, 2], [2, 3], [3, 4]"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["plant.graph=[[0, 1], [2, 3], [3, 4]]"], ": plant.graph: there is no path from agent 2 to agent 0"),
        ([f"plant.graph=[{LINE_EDGES}]", "plant.directed=true"], "no path from agent 0 to agent 1"),
        ([f"plant.graph=[{LINE_EDGES}, [4, 5]]"], "there is no agent 5"),
        ([f"plant.graph=[{LINE_EDGES}, [2, 2]]"], "is a self-loop"),
        ([f"plant.graph=[{LINE_EDGES}, [1, 0, 2.0]]"], "two weights"),
        ([f"plant.graph=[{LINE_EDGES}, [0, 2, -1.0]]"], "plant.graph.4.2: "),
        (["plant.graph=7"], "a list of edges"),
        (["plant.graph=rnig"], "did you mean ring"),
        (["plant.graph=complete", "plant.agents=100"], "lower plant.agents"),
        (["plant.graph=complete", "plant.agents=25"], "critics would be too large"),
        (["plant.graph=complete", "plant.agents=12", "rate=25"], "rate: the sampled loop would be unstable"),
        (["plant.gamma=1"], ": plant.gamma: the game has no solution"),
        (["plant.neighbour_gamma=17"], "keep it to gamma squared, 16"),
        (["plant.gamma=1.05", "plant.neighbour_gamma=0.5"], "no equilibrium"),
        (["plant.neighbour_gamma=0.5", "learning.method=paper"], "the attacks dominate"),
        (["plant.attacks.0.agents=[5]"], "attacks.0.agents: there is no agent 5"),
        (["plant.agent.9.noise=0.1"], "there is no agent 9"),
        (["states.p0_x.latency=0.01"], "states.p0_x.latency: it does not apply to agents"),
        (['faults=[{channel = "p5_x", at = 1, step = 0.1}]'], "faults.0.channel: .*p5_x"),
        (["game.gamma=3"], "game.gamma: it does not apply to agents"),
    ],
)
def test_invalid_bench_is_rejected_before_any_output(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run(load_bench("agents", overrides), virtual=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_directed_edge_lists_receiver_then_sender():
    overrides = {"plant.agents": 3, "plant.graph": [[0, 1, 2.0], [1, 2], [2, 0, 0.5]], "plant.directed": True}
    laplacian = load_bench("agents", overrides).plant.game.graph.compute_laplacian()
    assert laplacian.tolist() == [[2, -2, 0], [0, 1, -1], [-0.5, 0, 0.5]]


def test_agent_parameters_depend_only_on_seed_and_index():
    first, second = (load_bench("agents", {"seed": seed}) for seed in (1, 2))
    larger = load_bench(first, {"plant.agents": 200}).plant
    assert larger.draw_clocks()[:5] == first.plant.draw_clocks() != second.plant.draw_clocks()
    assert first.states["p0_x"].initial != second.states["p0_x"].initial
    assert np.percentile(larger.draw_latencies(), [0, 50, 100]) == pytest.approx([0, 0.01, 0.02], abs=0.002)


def test_stored_bench_file_reproduces_run(run_agents, tmp_path):
    first = run_agents(
        {"seed": 5, "phases.operate": 0.0, "plant.agent.1.noise": 0.01, "states.p0_x.initial": 9.0}
    )
    second = run(first.run.path / "bench.toml", virtual=True, out=tmp_path / "second", report=False)
    assert second.run.trajectory.states[0, 0] == 9.0
    assert np.array_equal(second.run.trajectory.states, first.run.trajectory.states)
