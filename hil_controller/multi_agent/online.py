"""The control laws that run in the agents. The first axis of every array is the agent.

An agent's signal z stacks its own s and its neighbors' s, each a vector with one entry for each axis. Its
control is u = -gains z, its estimate of the worst-case attack is v = attack_gains z, and its critic is
V = 1/2 sum_ab M_ab (z_a . z_b).
"""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats
from hil_controller.multi_agent.game import ConsensusGame, Neighborhoods, compute_weighted_sums

EXCITATION_BAND = 0.5, 6.0  # rad/s; it brackets the closed-loop modes of a graph with unit weights
SINES_PER_AXIS = 8
EXCITATION_POWER = 1.5  # mean square, equal to that of three unit sines

PRIOR_INFORMATION = 1 / 4000  # the inverse of the paper's initial covariance; forgetting never goes below it
MIN_MEMORY_S = 2.0  # forgetting time constant at the start, so that the first fits are not singular
MEMORY_FRACTION = 0.25  # of the learning time: the transient is forgotten, and the steady state averaged
ACTOR_BANDWIDTH = 5.0  # rad/s; the paper's sigma
NORMALIZATION_FLOOR = 0.1  # of the excitation scale; smaller signals carry little information
OWN_GAIN_BOUNDS = (
    0.5,
    2.0,
)  # of the gain on the agent's own s; they bracket the equilibria of the named graphs
MAX_NEIGHBOR_GAIN_SUM = 0.45  # below the minimum own gain, which makes the projection stabilizing
NOMINAL_CONTROL_FRACTION = 0.9375  # the c for which these bounds hold: gamma = 4

# The paper's constants, for PublishedUpdateLaw. It does not give the last two.
PAPER_CRITIC_GAIN, PAPER_ACTOR_GAIN, PAPER_SIGMA = 10.0, 1.0, 5.0
PAPER_INITIAL_COVARIANCE = 4000.0
PAPER_EXCITATION_DURATION_S = 2.0
COVARIANCE_RESET_EIGENVALUE = 1.0
MAX_ACTOR_WEIGHT = 10.0


class AgentLawConfig(NamedTuple):
    """The agents that one law object controls."""

    game: ConsensusGame
    neighborhoods: Neighborhoods
    dimensions: int
    excitation_scale: float  # `plant.probe`; it also sets the length scale
    rngs: Sequence[np.random.Generator]


class AgentObservation(NamedTuple):
    """The inputs of one tick. Entries for a neighbor that has timed out are zero."""

    z: Floats  # agents x members x axes
    neighbor_payloads: Floats  # agents x neighbors x payload size
    weights: Floats  # a_ij, agents x neighbors
    dt: Floats  # seconds since the last tick on the agent's clock; zero suspends that agent's learning


class AgentAction(NamedTuple):
    u: Floats
    v: Floats
    payload: Floats  # sent to the neighbors with s


class AgentMultisine:
    """An excitation signal for each agent and axis, faded in by tanh(t).

    The frequencies are drawn independently, since an excitation common to all agents cancels in s.
    """

    def __init__(self, rngs: Sequence[np.random.Generator], dimensions: int) -> None:
        draws = np.array([rng.random((2, SINES_PER_AXIS, dimensions)) for rng in rngs])
        low, high = EXCITATION_BAND
        self.angular_frequencies: Floats = low + (high - low) * draws[:, 0]  # agents x sines x axes
        self._phases = 2 * np.pi * draws[:, 1]

    def __call__(self, times_s: Floats) -> Floats:
        """Map `times_s` (ticks x agents) to values (ticks x agents x axes)."""
        t, frequencies = times_s[..., None], self.angular_frequencies
        total = sum(np.sin(t * frequencies[:, k] + self._phases[:, k]) for k in range(SINES_PER_AXIS))
        return np.asarray(np.sqrt(2 * EXCITATION_POWER / SINES_PER_AXIS) * np.tanh(t) * total)


class AgentLaw:
    """Constant gains, initially u = -s. The batch methods use it as it is, and the online laws extend it."""

    def __init__(self, config: AgentLawConfig) -> None:
        self.payload_size = 0
        self.gains, self.attack_gains = create_initial_gains(config.game, len(config.rngs))
        self._config = config
        self._multisine = AgentMultisine(config.rngs, config.dimensions)

    @property
    def critic(self) -> Floats:
        """M, agents x members x members."""
        return np.zeros((*self.gains.shape, self.gains.shape[1]))

    def compute_excitation(self, times_s: Floats) -> Floats:
        """Map each agent's local time (ticks x agents) to its excitation (ticks x agents x axes)."""
        return self._config.excitation_scale * self._multisine(times_s)

    def compute_action(self, observation: AgentObservation) -> AgentAction:
        """Evaluate the present gains, without learning."""
        u = -compute_weighted_sums(self.gains, observation.z)
        v = compute_weighted_sums(self.attack_gains, observation.z)
        return AgentAction(u, v, np.zeros((len(u), self.payload_size)))

    def run_learning_step(self, observation: AgentObservation) -> AgentAction:
        """Evaluate the present gains, and then update them."""
        return self.compute_action(observation)


class ActorCriticLaw(AgentLaw):
    """The paper's critic and actors, modified to converge. It assumes b = 1.

    With y_i = c sum_j a_ij (u_i - u_j), the model's prediction of s_i', the critic is a recursive least-squares
    solution, with forgetting, of the Bellman equation

        sum_ab M_ab (z_a . y_b) + (|s_i|^2 + c |u_i|^2 + beta sum_j |u_j|^2) / 2 = 0.

    The actor is a low-pass filter of the critic's greedy policy u_i = -dV_i/dp_i, projected onto a box. On an
    undirected graph without delay the box alone makes p'Lp decrease. The payload is u_i and y_i.
    """

    def __init__(self, config: AgentLawConfig) -> None:
        super().__init__(config)
        neighborhoods, scale = config.neighborhoods, compute_gain_bound_scale(config.game)
        agent_count, member_count = neighborhoods.members.shape
        self.payload_size = 2 * config.dimensions
        self._weight_indices = _build_weight_indices(member_count)
        self._rows, self._columns = np.triu_indices(member_count)
        self._symmetry_factors = np.where(self._rows == self._columns, 0.5, 1.0)
        self._dz_dp = np.column_stack([neighborhoods.degrees, -neighborhoods.reverse_weights])
        self._zero_sum_agents = np.flatnonzero(neighborhoods.is_zero_sum)
        bounds = MAX_NEIGHBOR_GAIN_SUM / neighborhoods.max_neighbor_counts * (neighborhoods.weights > 0)
        own_low, own_high = (np.full(agent_count, bound) for bound in OWN_GAIN_BOUNDS)
        self._min_gains = scale * np.column_stack([own_low, -bounds * (neighborhoods.reverse_weights > 0)])
        self._max_gains = scale * np.column_stack([own_high, bounds])
        self.gains[:, 0] = [scale * rng.uniform(*OWN_GAIN_BOUNDS) for rng in config.rngs]
        self.attack_gains = self.gains / config.game.gamma**2
        self._W = np.zeros((agent_count, len(self._rows)))  # the upper triangle of M
        self._W[:, 0] = self.gains[:, 0] / neighborhoods.degrees
        self._prior_information = PRIOR_INFORMATION * np.eye(len(self._rows))
        self._data_information = np.zeros((agent_count, *self._prior_information.shape))
        self._learning_time_s = np.zeros(agent_count)

    @property
    def critic(self) -> Floats:
        return self._W[:, self._weight_indices]

    def run_learning_step(self, observation: AgentObservation) -> AgentAction:
        game, dimensions = self._config.game, self._config.dimensions
        c, beta = game.net_control_fraction, game.net_neighbor_weight
        z, payloads = observation.z, observation.neighbor_payloads
        neighbor_u, neighbor_y = payloads[..., :dimensions], payloads[..., dimensions:]
        u, v = -compute_weighted_sums(self.gains, z), compute_weighted_sums(self.attack_gains, z)
        y = c * compute_weighted_sums(observation.weights, u[:, None] - neighbor_u)
        cost = (_sum_squares(z[:, :1]) + c * _sum_squares(u[:, None]) + beta * _sum_squares(neighbor_u)) / 2
        self._update_critic(z, np.concatenate([y[:, None], neighbor_y], axis=1), cost, observation.dt)
        self._update_actors(observation.dt)
        return AgentAction(u, v, np.concatenate([u, y], axis=1))

    def _update_critic(self, z: Floats, y: Floats, cost: Floats, dt: Floats) -> None:
        normalizer = (NORMALIZATION_FLOOR * self._config.excitation_scale) ** 2 + _sum_squares(z)
        products = z @ y.mT
        regressor = (
            (products + products.mT)[:, self._rows, self._columns]
            * self._symmetry_factors
            / normalizer[:, None]
        )
        bellman_error = np.vecdot(regressor, self._W) + cost / normalizer
        self._learning_time_s += dt
        memory_s = np.maximum(MIN_MEMORY_S, MEMORY_FRACTION * self._learning_time_s)
        self._data_information *= (1 - dt / memory_s)[:, None, None]
        self._data_information += (dt[:, None] * regressor)[:, :, None] * regressor[:, None]
        step = np.linalg.solve(self._data_information + self._prior_information, regressor[..., None])[..., 0]
        self._W -= (dt * bellman_error)[:, None] * step

    def _update_actors(self, dt: Floats) -> None:
        target, zero_sum = compute_weighted_sums(self._dz_dp, self.critic), self._zero_sum_agents
        if len(zero_sum):  # a common shift of these gains does not change u, but would bias the projection
            target[zero_sum] -= target[zero_sum, 1:].mean(axis=1, keepdims=True)
        target = np.minimum(np.maximum(target, self._min_gains), self._max_gains)
        self.gains -= np.expm1(-ACTOR_BANDWIDTH * dt)[:, None] * (target - self.gains)
        self.attack_gains = self.gains / self._config.game.gamma**2


class PublishedUpdateLaw(AgentLaw):
    """The paper's update laws (19), (21) and (22), with its gains, initialization, excitation and reset.

    They diverge, and are included to demonstrate that. Where the paper gives no detail, the basis is that of
    `ActorCriticLaw`, its gradient is taken along the agent's own s, and the weight vectors of a small
    neighborhood are padded with zeros. The payload is u + v, the agent's term of its neighbors' costs, and
    the three vectors that their actor laws sum.
    """

    def __init__(self, config: AgentLawConfig) -> None:
        super().__init__(config)
        neighborhoods = config.neighborhoods
        agent_count, member_count = neighborhoods.members.shape
        rows, columns = np.triu_indices(member_count)
        is_member = np.column_stack([np.ones(agent_count), neighborhoods.weights]) > 0
        self._weight_mask = is_member[:, rows] & is_member[:, columns]
        draws = np.array([rng.uniform(-1, 1, (3, len(rows))) for rng in config.rngs])
        self._Wc, self._Wu, self._Wv = draws.swapaxes(0, 1) * self._weight_mask
        self._covariance = np.tile(PAPER_INITIAL_COVARIANCE * np.eye(len(rows)), (agent_count, 1, 1))
        self._degrees = neighborhoods.degrees[:, None]
        self.payload_size = config.dimensions + 1 + 3 * len(rows)
        self._update_gains()

    @property
    def critic(self) -> Floats:
        return np.asarray(self._Wc[:, _build_weight_indices(self.gains.shape[1])])

    def compute_excitation(self, times_s: Floats) -> Floats:
        t = times_s[..., None].repeat(self._config.dimensions, axis=-1)
        waveform = np.sin(2 * t) * np.cos(t) + 4 * np.sin(t**2) + 10 * np.cos(5 * t) * np.sin(11 * t)
        is_active = t < PAPER_EXCITATION_DURATION_S
        return np.asarray(self._config.excitation_scale * np.tanh(t) * waveform * is_active)

    def run_learning_step(self, observation: AgentObservation) -> AgentAction:
        game, dimensions, d = self._config.game, self._config.dimensions, self._degrees
        gamma, neighbor_gamma = game.gamma, game.neighbor_gamma
        z, payloads, dt = observation.z, observation.neighbor_payloads, observation.dt[:, None]
        u, v, _ = self.compute_action(observation)
        gradient = np.zeros((*self._Wc.shape, dimensions))  # the first weights multiply z_0 . z_a
        gradient[:, : z.shape[1]] = z
        neighbor_velocities, neighbor_costs = payloads[..., :dimensions], payloads[..., dimensions]
        neighbor_u, neighbor_v, neighbor_Wc = np.split(payloads[..., dimensions + 1 :], 3, axis=2)
        s_rate = compute_weighted_sums(observation.weights, (u + v)[:, None] - neighbor_velocities)
        omega = compute_weighted_sums(s_rate, gradient.mT)
        uu, vv = np.vecdot(u, u), np.vecdot(v, v)
        cost = (np.vecdot(z[:, 0], z[:, 0]) + uu - gamma**2 * vv + neighbor_costs.sum(axis=1)) / 2
        own_u, own_v = -d * compute_weighted_sums(u, gradient.mT), d * compute_weighted_sums(v, gradient.mT)
        payload = np.column_stack(
            [u + v, uu - neighbor_gamma**2 * vv, own_u, neighbor_gamma / gamma**2 * own_v, self._Wc]
        )

        P_omega = compute_weighted_sums(omega, self._covariance)
        normalizer = (np.vecdot(omega, P_omega)[:, None] + 1) ** 2
        value_rate = np.vecdot(omega, self._Wc)[:, None]
        neighbor_value_rates = compute_weighted_sums(omega, neighbor_Wc.mT)

        def update_actor(W: Floats, sign: int, own_term: Floats, neighbor_terms: Floats) -> Floats:
            coupling = value_rate * own_term + compute_weighted_sums(neighbor_value_rates, neighbor_terms)
            rate = sign * coupling / normalizer + PAPER_SIGMA * (self._Wc - W)
            W = np.clip(W + dt * PAPER_ACTOR_GAIN * rate, -MAX_ACTOR_WEIGHT, MAX_ACTOR_WEIGHT)
            return np.asarray(W * self._weight_mask)

        self._Wu = update_actor(self._Wu, 1, own_u, neighbor_u)
        self._Wv = update_actor(self._Wv, -1, own_v, neighbor_v)
        step = dt * PAPER_CRITIC_GAIN * P_omega / normalizer
        self._update_critic(P_omega, step, value_rate + cost[:, None])
        self._update_gains()
        return AgentAction(u, v, payload)

    def _update_critic(self, P_omega: Floats, step: Floats, bellman_error: Floats) -> None:
        self._Wc = self._Wc - step * bellman_error
        self._covariance -= step[:, :, None] * P_omega[:, None]
        needs_reset = np.linalg.eigvalsh(self._covariance)[:, 0] <= COVARIANCE_RESET_EIGENVALUE
        self._covariance[needs_reset] = PAPER_INITIAL_COVARIANCE * np.eye(step.shape[1])

    def _update_gains(self) -> None:
        member_count = self.gains.shape[1]
        self.gains = self._degrees * self._Wu[:, :member_count]
        self.attack_gains = self._degrees / self._config.game.gamma**2 * self._Wv[:, :member_count]


def create_initial_gains(game: ConsensusGame, agent_count: int) -> tuple[Floats, Floats]:
    """Return the gains of u = -s and of its worst-case attack v = s / gamma^2, for `agent_count` agents."""
    gains = np.tile(np.eye(game.graph.neighborhoods.member_count)[0], (agent_count, 1))
    return gains, gains / game.gamma**2


def infer_actuator_gains(game: ConsensusGame, gains: Floats, attack_gains: Floats) -> Floats:
    """Return b from u = -b dV/dp and v = dV/dp / gamma^2."""
    return gains[:, 0] / (game.gamma**2 * attack_gains[:, 0])


def compute_gain_bound_scale(game: ConsensusGame) -> float:
    """Return the factor on the projection box. The equilibrium gains grow as 1 / sqrt(c)."""
    return sqrt(NOMINAL_CONTROL_FRACTION / game.net_control_fraction)


def _build_weight_indices(member_count: int) -> NDArray[np.intp]:
    """Return the index of each entry of M in the weight vector, which lists M's upper triangle."""
    indices = np.zeros((member_count, member_count), dtype=np.intp)
    rows, columns = np.triu_indices(member_count)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    return indices


def _sum_squares(vectors: Floats) -> Floats:
    return np.asarray(np.einsum("kam,kam->k", vectors, vectors))
