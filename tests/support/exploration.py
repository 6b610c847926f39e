"""Runs only the explore phase of a simulated bench, with no nodes and no learner."""

from dataclasses import dataclass

import numpy as np

from hil_controller.backends.simulated import build_simulation_config
from hil_controller.backends.topology import build_plant_node_config
from hil_controller.experiment.context import RigContext
from hil_controller.experiment.excitation import ExcitationController
from hil_controller.simulation.rig import HostLoopRig
from hil_drivers.rig import Mode, RigSamples, RigStatus


@dataclass(frozen=True)
class ExplorationRecord:
    states: np.ndarray  # true values, (tick, state)
    controls: np.ndarray
    batch_start: int  # the first tick of the batch, or of the stop
    events: list  # (kind, text, data)
    mode: Mode  # at the end

    @property
    def batch_states(self):
        return self.states[self.batch_start :]


def explore_bench(bench, idle_ticks=0):
    """Return the record of the pulse test, the approach, one batch and `idle_ticks`, or up to a stop."""
    config = build_plant_node_config(bench, virtual=True, policy=None)
    rig, period_ns = HostLoopRig(build_simulation_config(bench, virtual=True)), round(1e9 / bench.rate)
    no_samples = RigSamples(np.empty(0, np.int64), np.empty((0, len(config.channels))))
    context = RigContext(
        rig, config.limits, config.block_ticks, RigStatus(Mode.IDLE, 0, "", 0, 0), no_samples
    )
    controller = ExcitationController(config.schedule.excitation, context, config.fallback_law, config.seed)
    rig.arm(config.limits, config.fallback_law, 0)
    blocks = []

    def run_coroutine(coroutine):
        for resume_tick in coroutine if context.state.mode is not Mode.STOPPED else ():
            if context.pending_jobs:
                context.job_results.append(context.pending_jobs.pop()())
                resume_tick = context.tick + 1
            context.state = rig.poll((max(resume_tick, context.tick + 1) - 1) * period_ns)
            context.tick, context.frames = context.state.tick_count, rig.take_samples()
            blocks.append(context.frames.ground_truth)
            if context.state.mode is Mode.STOPPED:
                return

    run_coroutine(controller.design_excitation())
    batch_start = context.tick
    run_coroutine(controller.run_exploration(1.0))
    run_coroutine(context.wait_ticks(idle_ticks))
    states, _, controls = np.split(np.vstack(blocks), [len(config.states), 2 * len(config.states)], axis=1)
    return ExplorationRecord(states, controls, batch_start, context.pending_events, context.state.mode)
