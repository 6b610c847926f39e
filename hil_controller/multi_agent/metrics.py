"""The summary keys of a multi-agent run: gain error, Nash gap, disagreement and cost. It reads ground truth."""

from typing import Any

import numpy as np
from msgspec import to_builtins

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import ClockCorrection
from hil_controller.evaluation.metrics import DIVERGENCE_RATIO
from hil_controller.multi_agent.config import MultiAgentTable
from hil_controller.multi_agent.exact import MAX_NASH_AGENTS, compute_nash_gap, solve_nash_equilibrium
from hil_controller.multi_agent.game import BATCH_METHODS, ConsensusGame, compute_weighted_sums
from hil_controller.multi_agent.learning import compute_position_gains
from hil_controller.storage.run_reader import Run
from hil_controller.storage.trajectory import Trajectory
from hil_drivers.control_law import Row

CONSENSUS_FRACTION = 0.01  # of the initial disagreement; the documented definition of `consensus`
DISAGREEMENT_POINT_COUNT = 101  # in the summary: one for each percent of the run


def summarize_multi_agent_run(
    run: Run, table: MultiAgentTable, method: str, after_s: float
) -> dict[str, Any]:
    """Return the keys that extend or replace those of a single plant's summary."""
    last_events = {
        event.data["agent"]: event.kind for event in run.events if event.kind in ("silent", "back")
    }
    lost_agents = sorted(agent for agent, kind in last_events.items() if kind == "silent")
    summary: dict[str, Any] = {"agents": table.agents, "lost_agents": lost_agents}
    summary |= dict.fromkeys(["game", "gain", "true_gain", "gain_error", "nash_gap", "adversary_gap"])
    summary |= {"disagreement": None, "consensus": False, "cost": None, "diverged": False}
    if not run.batch_results:
        summary["clocks"] = _summarize_clocks(run)
    elif weights := run.batch_results[-1].result.weights:
        summary |= _summarize_gains(table, method, weights[-1])
    if run.last_status and run.last_status.sample_count and len(lost_agents) < table.agents:
        summary |= _summarize_trajectory(run, table, lost_agents, after_s)
    return summary


def _summarize_clocks(run: Run) -> dict[str, Any]:
    """Return each agent's clock correction, for a run that ended before the learner reported them."""
    channel_by_agent = {agent: channel for channel, agent in run.header.clocks.items()}
    store, sync = run.decimated.store, run.header.sync
    return {
        agent: to_builtins(
            ClockCorrection(
                *store.compute_correction(channel, sync=sync),
                determined=sync and bool(store.sync_logs[agent]),
            )
        )
        for agent, channel in channel_by_agent.items()
    }


def _summarize_gains(table: MultiAgentTable, method: str, weights: Row) -> dict[str, Any]:
    """`gain_error` refers to the game that `method` solves, and the Nash gap always to the game of the J_i."""
    game, b, true_gain = table.game, np.array(table.draw_actuator_gains()), None
    gain, attack_gain = compute_position_gains(game, weights)
    summary: dict[str, Any] = {"gain": gain.tolist()}
    is_solvable = table.agents <= MAX_NASH_AGENTS
    if method in BATCH_METHODS and (local_gains := game.compute_local_gains(b)) is not None:
        true_gain = local_gains[:, None] * game.graph.compute_laplacian()
    elif is_solvable and (equilibrium := solve_nash_equilibrium(game, b)):
        true_gain = equilibrium.gain
    if true_gain is not None:
        error = np.linalg.norm(gain - true_gain) / np.linalg.norm(true_gain)
        summary |= {"true_gain": true_gain.tolist(), "gain_error": float(error)}
    if is_solvable:
        gaps = compute_nash_gap(game, b, gain, attack_gain)
        summary["nash_gap"], summary["adversary_gap"] = (gap if np.isfinite(gap) else None for gap in gaps)
    return summary


def _summarize_trajectory(
    run: Run, table: MultiAgentTable, lost_agents: list[int], after_s: float
) -> dict[str, Any]:
    """The distances exclude `lost_agents`. A formation's errors count from `after_s` into operate."""
    chunks = []
    for chunk in run.pieces():
        positions, errors = (
            np.delete(values.reshape(len(chunk.times), table.agents, -1), lost_agents, axis=1)
            for values in (chunk.states, chunk.errors)
        )
        distances = np.linalg.norm(errors - errors.mean(axis=1, keepdims=True), axis=2)
        chunks.append(
            [
                chunk.times,
                np.sqrt(np.mean(distances**2, axis=1)),
                distances.max(axis=1),
                np.linalg.norm(errors, axis=2).max(axis=1),
                _compute_running_cost(chunk, table.game),
            ]
        )
    if not chunks:
        return {}
    times, disagreement, shape_errors, tracking_errors, running_cost = np.hstack(chunks)
    start_s = run.get_phase_start("operate")
    costs = [] if start_s is None else (running_cost[:-1] * np.diff(times))[times[:-1] >= start_s]
    scale = max(float(disagreement[0]), table.probe)  # the excitation separates agents that start together
    indices = np.unique(np.linspace(0, len(times) - 1, DISAGREEMENT_POINT_COUNT).round().astype(int))
    was_stopped = bool(run.last_status and run.last_status.rig.cause in ("limit", "runaway", "output"))
    formation = {}
    if table.formation and start_s is not None and (is_checked := times >= start_s + after_s).any():
        offsets = np.reshape(table.list_offsets(), (table.agents, -1))
        formation["formation"] = {
            "size": float(np.linalg.norm(offsets[:, None] - offsets, axis=2).max()),
            "shape_error": float(shape_errors[is_checked].max()),
            "tracking_error": float(tracking_errors[is_checked].max()) if table.formation.leaders else None,
        }
    return formation | {
        "disagreement": {
            "initial": float(disagreement[0]),
            "final": float(disagreement[-1]),
            "peak": float(disagreement.max()),
            "times": times[indices].tolist(),
            "values": disagreement[indices].tolist(),
        },
        "consensus": bool(disagreement[-1] < CONSENSUS_FRACTION * scale),
        "rendezvous": positions[-1].mean(axis=0).tolist(),
        "diverged": was_stopped or bool(disagreement.max() > DIVERGENCE_RATIO * scale),
        "cost": float(np.sum(costs)) if len(costs) else None,
    }


def _compute_running_cost(trajectory: Trajectory, game: ConsensusGame) -> Floats:
    """Return the sum of |s_i|^2 + |u_i|^2 over all agents, at each time."""
    neighborhoods, agent_count, time_count = (
        game.graph.neighborhoods,
        game.graph.agent_count,
        len(trajectory.times),
    )
    p = trajectory.errors.reshape(time_count, agent_count, -1).swapaxes(0, 1).reshape(agent_count, -1)
    s = compute_weighted_sums(neighborhoods.weights, p[:, None] - p[neighborhoods.members[:, 1:]])
    s_squared = np.sum(s.reshape(agent_count, time_count, -1) ** 2, axis=(0, 2))
    return np.asarray(s_squared + np.sum(trajectory.controls**2, axis=1))
