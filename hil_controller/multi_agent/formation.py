"""The formation law, which adds a moving reference and integral action to the agents' consensus law.

Agent i is to stay at r(t) + h_i. Its s is measured on p - h, so the learned law u = -K (p - h) keeps the shape.
Only the leaders receive r' and measure e = p - h - r. The agents relay both from neighbor to neighbor, and all
use those of one leader, l:

    f_i = (K (p - h))_i + k e_l,    u_i = r' / b_i - f_i - kappa * integral of f_i.

The eigenvalues of K + k 1 e_l' are k and the nonzero eigenvalues of K (Brauer's theorem). So the reference is
followed as fast as the shape is held, wherever the leader is in the graph, and each mode is a PI loop that
rejects a constant attack.
"""

from typing import Self

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats
from hil_controller.multi_agent.game import CommunicationGraph
from hil_drivers.control_law import Row

INTEGRAL_RATE_FRACTION = 0.5  # of the slowest mode's rate, which then has a damping ratio of 0.7
RELAY_HEADER_SIZE = 2  # the leader's priority and the time to live; r' and e follow


class Formation(Struct, frozen=True, kw_only=True):
    """What every agent knows of the formation. The rows list agent by agent, and then axis by axis."""

    offsets: Row  # h
    leaders: tuple[int, ...]  # in order of priority; the others replace one that fails
    tracking_gain: float  # k, in 1/s
    integral_rate: float  # kappa, in 1/s
    control_low: Row
    control_high: Row

    @classmethod
    def design_gains(
        cls,
        graph: CommunicationGraph,
        offsets: Row,
        leaders: tuple[int, ...],
        limits: tuple[Row, Row],
        *,
        integral: bool,
    ) -> Self:
        """Choose k and kappa from the slowest disagreement mode of the graph's Laplacian."""
        rate = float(np.sort(np.linalg.eigvals(graph.compute_laplacian()).real)[1])
        return cls(
            offsets=offsets,
            leaders=leaders,
            tracking_gain=rate,
            integral_rate=integral * INTEGRAL_RATE_FRACTION * rate,
            control_low=limits[0],
            control_high=limits[1],
        )


class FormationLaw:
    """The law of one group of agents. The first axis of every array is the agent.

    A relayed reference expires after `lifetime_ticks`, which it loses one by one with each tick and each hop.
    """

    def __init__(self, formation: Formation, agents: range, dimensions: int, lifetime_ticks: int) -> None:
        self._formation, self._lifetime_ticks = formation, lifetime_ticks
        self._offsets, self._low, self._high = (
            np.reshape(row, (-1, dimensions))[agents.start : agents.stop]
            for row in (formation.offsets, formation.control_low, formation.control_high)
        )
        priorities = {leader: len(formation.leaders) - i for i, leader in enumerate(formation.leaders)}
        self._priorities = np.array([priorities.get(i, 0) for i in agents], dtype=float)
        self._integrals = np.zeros((len(agents), dimensions))
        self.relay = np.zeros((len(agents), RELAY_HEADER_SIZE + 2 * dimensions))  # sent to the neighbors

    def reset(self) -> None:
        self._integrals[:] = self.relay[:] = 0.0

    def update_relay(self, received: Floats, ages_ticks: Floats, reference: Floats | None) -> None:
        """Select the most recent reference of the leader with the highest priority.

        Parameters
        ----------
        received : The neighbors' `relay`, as agents x neighbors x values.
        ages_ticks : The time since each of those arrived.
        reference : r' and the measured p - r of each agent, as agents x 2 x axes. Only leaders' rows are read.
        """
        candidates = np.concatenate([np.zeros_like(received[:, :1]), received], axis=1)
        candidates[:, 1:, 1] -= np.maximum(ages_ticks, 1.0)
        if reference is not None:
            lifetimes = self._lifetime_ticks * (self._priorities > 0)
            candidates[:, 0] = np.column_stack(
                [self._priorities, lifetimes, reference[:, 0], reference[:, 1] - self._offsets]
            )
        candidates[candidates[..., 1] <= 0] = 0.0
        best = np.argmax(candidates[..., 0] * self._lifetime_ticks + candidates[..., 1], axis=1)
        self.relay = candidates[np.arange(len(best)), best]

    def compute_controls(self, consensus_controls: Floats, actuator_gains: Floats, dt: Floats) -> Floats:
        """Return u from the consensus law's controls. An integral does not grow into a control's limit."""
        velocities, errors = np.split(self.relay[:, RELAY_HEADER_SIZE:], 2, axis=1)
        feedback = consensus_controls - self._formation.tracking_gain * errors
        u = velocities / actuator_gains[:, None] + feedback + self._integrals
        is_free = np.where(feedback > 0, u < self._high, u > self._low)
        self._integrals += self._formation.integral_rate * dt[:, None] * feedback * is_free
        return u
