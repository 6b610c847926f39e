"""Helpers for the multi-agent tests."""

from math import inf

import numpy as np

from hil_controller.control.law import build_fallback_law
from hil_controller.multi_agent.game import CommunicationGraph, ConsensusGame
from hil_controller.multi_agent.network import MultiAgentConfig
from hil_controller.multi_agent.rig import MultiAgentPlantConfig, MultiAgentRig
from hil_drivers.control_law import Limits

IDEAL_SENSORS = {"plant.clock": {}, "plant.latency": 0, "plant.quantizer.rho": 1}


def create_game(graph_name, agent_count=5, gamma=4.0, neighbor_gamma=6.0):
    return ConsensusGame(CommunicationGraph.from_name(graph_name, agent_count), gamma, neighbor_gamma)


def create_multi_agent_rig(*, virtual=True):
    """Return a rig of two agents on one axis at 100 Hz, with its limits and fallback law."""
    network = MultiAgentConfig(
        game=create_game("line", 2),
        dimensions=1,
        method="online",
        rate=100.0,
        seed=0,
        excitation_scale=1.0,
        group_size=2,
        decimation=1,
    )
    zeros = 0.0, 0.0
    plant = MultiAgentPlantConfig(
        initial_positions=zeros,
        actuator_gains=(1.0, 1.0),
        latencies_s=zeros,
        noise_rms=zeros,
        virtual=virtual,
    )
    limits = Limits(
        rate_hz=100.0,
        derived_from=(-1, -1),
        state_low=(-inf, -inf),
        state_high=(inf, inf),
        control_low=(-1.0, -1.0),
        control_high=(1.0, 1.0),
        safe=zeros,
    )
    return MultiAgentRig(network, plant), limits, build_fallback_law(limits, (zeros, zeros), zeros)


def get_positions(trajectory):
    """Return the preset's positions as times x agents x axes."""
    return trajectory.states.reshape(len(trajectory.times), 5, 2)


def compute_attacks(trajectory):
    """Return the part of each agent's velocity that its logged control does not explain."""
    velocities = np.diff(trajectory.states, axis=0) / np.diff(trajectory.times)[:, None]
    return (velocities - trajectory.controls[:-1]).reshape(-1, 5, 2)
