"""Formations in virtual time, on the `formation` preset's clock errors, quantizers and constant attacks."""

import control
import numpy as np
import pytest

from hil_controller import InputError, load_bench, run
from hil_controller.multi_agent.formation import Formation
from hil_controller.multi_agent.learning import verify_gains
from hil_controller.multi_agent.online import create_initial_gains
from support.agents import create_game, get_positions

SHORT_RUN = {"rate": 25, "phases.explore": 10.0, "phases.operate": 10.0}
KILL_TIME_S = 31.0  # in operate, which follows 10 s of exploration and 17.4 s of lead-in
OFFSETS = np.array(load_bench("formation").plant.formation.offsets)
MAX_ERROR = 0.02 * 3.804  # of the pentagon's diagonal


@pytest.fixture
def run_formation(tmp_path):
    def run_formation(overrides):
        return run(
            load_bench("formation", SHORT_RUN | overrides), virtual=True, out=tmp_path / "run", report=False
        )

    return run_formation


def kill_agents(*agents):
    return {"faults": [{"at": KILL_TIME_S, "channel": f"u{agent}_x", "death": True} for agent in agents]}


def compute_errors(result):
    """Return each agent's offset from the preset's circle during operate, as times x agents x axes."""
    trajectory = result.run.operating_trajectory
    angles = 2 * np.pi * 0.025 * (trajectory.times - result.run.get_phase_start("operate"))
    return (
        get_positions(trajectory) - OFFSETS - 5 * np.column_stack([np.cos(angles), np.sin(angles)])[:, None]
    )


@pytest.mark.parametrize("killed_agents", [[0], [3]], ids=["first_leader", "attacked_agent"])
def test_survivors_follow_the_circle_in_formation(run_formation, killed_agents):
    result = run_formation(kill_agents(*killed_agents) | {"rate": 50})
    distances = np.linalg.norm(np.delete(compute_errors(result), killed_agents, axis=1), axis=2)
    assert (result.passed, result.summary["lost_agents"]) == (True, killed_agents)
    assert distances.max() < MAX_ERROR
    assert result.summary["formation"]["tracking_error"] == pytest.approx(distances.max(), abs=0.01)


def test_constant_attacks_distort_the_formation_without_integral_action(run_formation):
    result = run_formation({"plant.formation.integral": False})
    assert result.summary["formation"]["shape_error"] > 5 * MAX_ERROR


def test_agents_stop_in_formation_when_no_leader_remains(run_formation):
    result = run_formation(kill_agents(0) | {"plant.formation.leaders": [0], "phases.operate": 16.0})
    positions = get_positions(result.run.operating_trajectory)[-25:, 1:] - OFFSETS[1:]
    assert np.ptp(positions, axis=(0, 1)).max() < MAX_ERROR


def test_delay_margin_matches_python_control():
    game, zeros = create_game("ring"), (0.0,) * 5
    formation = Formation.design_gains(game.graph, zeros, (3,), (zeros, zeros), integral=True)
    verdict = verify_gains(game, create_initial_gains(game, 5)[0], np.ones(5), 0.0, 0.0, formation)
    fastest_mode = np.linalg.eigvalsh(game.graph.compute_laplacian())[-1]
    _, phase_margin, _, crossover = control.margin(
        fastest_mode * control.tf([1, formation.integral_rate], [1, 0, 0])
    )
    assert verdict.delay_margin == pytest.approx(np.radians(phase_margin) / crossover)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"plant.formation.offsets": [[0, 0]]}, "formation.offsets: write 5 rows"),
        ({"plant.formation.reference": [1.0]}, "formation.reference: write 2 entries"),
        ({"plant.formation.leaders": [5]}, "formation.leaders: there is no agent 5"),
        ({"plant.formation.leaders": []}, "no agent would receive the reference"),
        ({"plant.control_limit": 0.5}, r"at 4\.\d+ s it needs u0_x = -0\.50"),
        ({"plant.position_limit": 7.5}, "at 0 s it needs p0_x = 7"),
    ],
)
def test_invalid_formation_is_refused(run_formation, overrides, message):
    with pytest.raises(InputError, match=message):
        run_formation(overrides)
