"""The communication graph, and the consensus game that the agents play on it.

On each axis agent i moves as p_i' = b_i u_i + v_i and measures s_i = sum_j a_ij (p_i - p_j), where j runs
over its neighbors: the agents from which it receives. Its control u_i minimizes, and its attack v_i maximizes,

    J_i = 1/2 integral of  s_i^2 + u_i^2 - gamma^2 v_i^2 + sum_j (u_j^2 - neighbor_gamma^2 v_j^2).

Agent indices start at 0.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import comb
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats

type Edge = tuple[int, int, float]  # receiver i, sender j, weight a_ij

# Values of `learning.method`. The online methods run in the agents, the batch methods in the learner node.
ONLINE, ONLINE_PAPER = "online", "online-paper"
RECONCILED, PAPER = "reconciled", "paper"
BATCH_METHODS = RECONCILED, PAPER

NAMED_GRAPHS: dict[str, Callable[[int], Iterable[tuple[int, int]]]] = {
    "ring": lambda n: ((i, (i - 1) % n) for i in range(n)),
    "complete": lambda n: combinations(range(n), 2),
    "line": lambda n: ((i, i - 1) for i in range(1, n)),
    "star": lambda n: ((i, 0) for i in range(1, n)),
    "directed_ring": lambda n: ((i, (i - 1) % n) for i in range(n)),
}


@dataclass(frozen=True)
class Neighborhoods:
    """Adjacency arrays: a row for each agent and a column for each neighbor, padded with zero weights."""

    members: NDArray[np.intp]  # one more column: the agent's own index comes first, and is also the padding
    weights: Floats  # a_ij
    reverse_weights: Floats  # a_ji
    max_neighbor_counts: Floats  # the larger of the neighbor counts of i and j
    is_zero_sum: NDArray[np.bool_]  # for each agent: its members' s sum to zero for all positions

    def __getitem__(self, agents: slice) -> Neighborhoods:
        return Neighborhoods(**{name: rows[agents] for name, rows in vars(self).items()})

    @property
    def degrees(self) -> Floats:
        """The weighted in-degrees d_i = sum_j a_ij."""
        return np.asarray(self.weights.sum(axis=1))

    @property
    def member_count(self) -> int:
        """The size of the largest neighborhood, including the agent itself."""
        return int(self.members.shape[1])


class CommunicationGraph(Struct, frozen=True, dict=True):
    """A weighted directed graph. An undirected graph lists each edge in both directions."""

    agent_count: int
    edges: tuple[Edge, ...]

    @classmethod
    def from_name(cls, name: str, agent_count: int) -> Self:
        """Build the graph `NAMED_GRAPHS[name]` with unit weights."""
        edges = [(i, j, 1.0) for i, j in NAMED_GRAPHS[name](agent_count)]
        return cls.from_edges(agent_count, edges, directed=name == "directed_ring")

    @classmethod
    def from_edges(cls, agent_count: int, edges: list[Edge], *, directed: bool) -> Self:
        """Build a graph from `edges`, adding the reverse of each unless `directed`."""
        reverse_edges = [] if directed else [(j, i, weight) for i, j, weight in edges]
        return cls(agent_count, tuple(sorted({*edges, *reverse_edges})))

    @cached_property
    def neighbors(self) -> list[dict[int, float]]:
        """For each agent i, the map from neighbor index j to a_ij."""
        neighbors: list[dict[int, float]] = [{} for _ in range(self.agent_count)]
        for i, j, weight in self.edges:
            neighbors[i][j] = weight
        return neighbors

    @cached_property
    def neighborhoods(self) -> Neighborhoods:
        neighbors, agent_count = self.neighbors, self.agent_count
        counts = np.array([len(row) for row in neighbors])
        members = np.tile(np.arange(agent_count)[:, None], counts.max() + 1)
        weights, reverse_weights = np.zeros((2, agent_count, counts.max()))
        for i, row in enumerate(neighbors):
            members[i, 1 : len(row) + 1], weights[i, : len(row)] = list(row), list(row.values())
            reverse_weights[i, : len(row)] = [neighbors[j].get(i, 0.0) for j in row]
        out_degrees = np.bincount(members[:, 1:].ravel(), weights.ravel(), agent_count)
        is_zero_sum = (counts == agent_count - 1) & np.allclose(out_degrees, weights.sum(axis=1))
        max_counts = np.maximum(counts[:, None], counts[members[:, 1:]]).astype(float)
        return Neighborhoods(members, weights, reverse_weights, max_counts, is_zero_sum)

    def compute_laplacian(self) -> Floats:
        """Return L in s = L p."""
        neighborhoods = self.neighborhoods
        L = np.zeros((self.agent_count, self.agent_count))
        rows = np.column_stack([neighborhoods.degrees, -neighborhoods.weights])
        np.add.at(L, (neighborhoods.members[:, :1], neighborhoods.members), rows)
        return L

    def compute_position_gain(self, gains: Floats) -> Floats:
        """Convert `gains` (agents x members, on the members' s) to the N x N gain on the positions."""
        L = self.compute_laplacian()
        return np.array([row @ L[members] for row, members in zip(gains, self.neighborhoods.members)])

    def find_disconnected_pair(self) -> tuple[int, int] | None:
        """Return (receiver, sender) with no path from sender to receiver; None if strongly connected."""
        receivers: list[list[int]] = [[] for _ in range(self.agent_count)]
        for i, j, _ in self.edges:
            receivers[j].append(i)
        if unreachable := _find_unreachable([list(row) for row in self.neighbors]):
            return 0, min(unreachable)
        unreachable = _find_unreachable(receivers)
        return (min(unreachable), 0) if unreachable else None


def _find_unreachable(adjacency: list[list[int]]) -> set[int]:
    """Return the vertices that a breadth-first search from vertex 0 does not visit."""
    unvisited, queue = set(range(1, len(adjacency))), [0]
    for i in queue:
        queue += unvisited.intersection(adjacency[i])
        unvisited.difference_update(adjacency[i])
    return unvisited


class ConsensusGame(Struct, frozen=True):
    """The graph and the attenuation levels of J_i."""

    graph: CommunicationGraph
    gamma: float
    neighbor_gamma: float

    @property
    def net_control_fraction(self) -> float:
        """c = (u + v) / u under the worst-case attack v = -u / gamma^2."""
        return 1 - self.gamma**-2

    @property
    def net_neighbor_weight(self) -> float:
        """beta, the weight of a neighbor's u^2 in J_i under that neighbor's worst-case attack."""
        return 1 - self.neighbor_gamma**2 / self.gamma**4

    @property
    def critic_size(self) -> int:
        """The number of weights in the quadratic value function of the largest neighborhood."""
        return comb(self.graph.neighborhoods.member_count + 1, 2)

    def compute_local_gains(self, b: Floats) -> Floats | None:
        """Solve each agent's local game, in which all members' controls minimize J_i and all attacks maximize it.

        With d_i = sum_j a_ij and the actuator gains `b`, the solution is u_i = -k_i s_i, where

            k_i = d_i b_i / sqrt(d_i^2 (b_i^2 - gamma^-2) + sum_j a_ij^2 (b_j^2 - neighbor_gamma^-2)).

        Returns k, or None if a radicand is not positive.
        """
        neighborhoods = self.graph.neighborhoods
        d, neighbor_b = neighborhoods.degrees, b[neighborhoods.members[:, 1:]]
        neighbor_terms = neighborhoods.weights**2 * (neighbor_b**2 - self.neighbor_gamma**-2)
        radicands = d**2 * (b**2 - self.gamma**-2) + neighbor_terms.sum(axis=1)
        return d * b / np.sqrt(radicands) if (radicands > 0).all() else None


def compute_weighted_sums(weights: Floats, vectors: Floats) -> Floats:
    """Return sum_a weights[i, a] vectors[i, a, :] for each agent i."""
    return np.asarray((weights[:, None] @ vectors)[:, 0])
