"""The multi-agent part of the learner node: learns or collects the agents' gains, and verifies them.

Under the online methods the agents have already learned their gains, and only the verification runs here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import GameWeights, Policy, Polynomial, VerificationResult
from hil_controller.control.problem import ClockCorrection, LearningProblem, PolicyRejectedError
from hil_controller.learning.result import BatchResult, LearningResult
from hil_controller.messages import BatchRequest, Message, PlantStatus
from hil_controller.multi_agent.controller import build_supervisor_law
from hil_controller.multi_agent.formation import Formation
from hil_controller.multi_agent.game import BATCH_METHODS, RECONCILED, ConsensusGame
from hil_controller.multi_agent.model_check import (
    GRID_PERIOD_S,
    AxisRegressionData,
    WindowedChannel,
    estimate_agent_model,
)
from hil_controller.multi_agent.network import (
    GainUpdate,
    LearnedGains,
    MultiAgentConfig,
    format_agent_name,
    format_channel_names,
)
from hil_controller.multi_agent.online import AgentMultisine, create_initial_gains, infer_actuator_gains
from hil_controller.nodes.base import Node, NodeConfig
from hil_controller.nodes.learner import LearnerNode, LearnerNodeConfig, add_sync_corrections
from hil_controller.signals.sample_buffer import SampleStore, TimestampCorrections
from hil_controller.signals.time_series import TimeSeries
from hil_drivers.control_law import Row, Rows, to_rows
from hil_drivers.rig import Mode
lazy from hil_controller.multi_agent.batch import AxisRecording, learn_local_policy

# Relative gain error from assuming b = 1. The online law's own error on a ring adds up to 0.06 to it.
MAX_ACTUATOR_GAIN_ERROR = 0.08
MAX_DELAY_MARGIN_FRACTION = 0.9  # for the latency; nearer the margin, the agents oscillate for the whole run


class MultiAgentLearnerNodeConfig(NodeConfig, frozen=True, kw_only=True):
    node: LearnerNodeConfig  # its `problem` is None for a network that is too large for a policy file
    network: MultiAgentConfig
    window_s: float | None  # `learning.window`
    gate: bool

    def create_node(self, boot_id: int) -> Node:
        return LearnerNode(self.node, MultiAgentLearner(self))


class MultiAgentLearner:
    """The `BatchLearner` of a multi-agent run. A batch is complete once every group has sent its gains."""

    def __init__(self, config: MultiAgentLearnerNodeConfig) -> None:
        self._config = config
        self._reports: dict[int, LearnedGains] = {}  # by first agent
        self._has_fallen_back = False

    def import_solvers(self) -> None:
        if self._config.network.method in BATCH_METHODS:
            import_module("hil_controller.multi_agent.batch")

    def handle_message(self, message: Message) -> None:
        if isinstance(message, LearnedGains):
            self._reports[message.first_agent] = message
        elif isinstance(message, PlantStatus):
            self._has_fallen_back = message.rig.mode is Mode.FALLBACK

    def has_received_batch(self, batch: BatchRequest) -> bool:
        return len(self._reports) * self._config.network.group_size == self._config.network.agent_count

    def create_job(
        self, store: SampleStore, batch: BatchRequest, running_policy: Policy | None
    ) -> Callable[[], BatchResult]:
        reports = list(self._reports.values())
        return MultiAgentLearningJob(self._config, store, batch, reports, self._has_fallen_back).run_job

    def create_deployment(self, batch_number: int, result: LearningResult, version: int) -> GainUpdate | None:
        if not result.weights:
            return None
        network = self._config.network
        gains, attack_gains = np.reshape(result.weights[-1], (2, -1))
        law = build_supervisor_law(network.agent_count * network.dimensions, version)
        return GainUpdate(
            batch=batch_number, law=law, needs_more_data=False, gains=gains, attack_gains=attack_gains
        )


@dataclass(frozen=True)
class NetworkLaw:
    """The arrays of an `AgentLaw`, for all agents."""

    gains: Floats
    attack_gains: Floats
    critic: Floats

    def pack_weights(self) -> Row:
        """Return the gains and attack gains as one row of `LearningResult.weights`."""
        return tuple(np.array([self.gains, self.attack_gains]).ravel().tolist())


class MultiAgentLearningJob:
    """Learns from one batch. A failed agent keeps the initial gains, and under a batch method its neighbors do."""

    def __init__(
        self,
        config: MultiAgentLearnerNodeConfig,
        store: SampleStore,
        batch: BatchRequest,
        reports: Sequence[LearnedGains],
        has_fallen_back: bool,
    ) -> None:
        network = self._network = config.network
        self._config, self._store, self._batch, self._has_fallen_back = config, store, batch, has_fallen_back
        gains, attack_gains = create_initial_gains(network.game, network.agent_count)
        self._law = NetworkLaw(gains, attack_gains, np.zeros((*gains.shape, gains.shape[1])))
        self._actuator_gains = np.ones(network.agent_count)
        self._latencies_s: dict[int, float] = {}
        self._connected_agents: set[int] = set()
        for report in reports:
            self._store_report(report)

    def run_job(self) -> BatchResult:
        network, batch, sync = self._network, self._batch, self._config.node.sync
        corrections = self._compute_sync_corrections()
        try:
            result = self._learn_gains()
        except PolicyRejectedError as error:
            result = LearningResult(accepted=False, reason=str(error))
        return BatchResult(
            batch=batch.number,
            result=add_sync_corrections(result, corrections, synced=sync),
            is_deployed=False,
            duration_s=(batch.end - batch.first) * network.decimation / network.rate,
        )

    def _store_report(self, report: LearnedGains) -> None:
        law, group_size = self._law, self._network.group_size
        agents = [
            i
            for i in range(report.first_agent, report.first_agent + group_size)
            if i not in report.offline_agents
        ]
        self._connected_agents.update(agents)
        rows = [i - report.first_agent for i in agents]
        for array, values in (
            (law.gains, report.gains),
            (law.attack_gains, report.attack_gains),
            (law.critic, report.critic),
        ):
            array[agents] = values.reshape(group_size, *array.shape[1:])[rows]

    def _compute_sync_corrections(self) -> TimestampCorrections:
        """Give each channel its agent's sync log, and return each connected agent's clock correction."""
        store, corrections = self._store, {}
        for i in sorted(self._connected_agents):
            name, channels = format_agent_name(i), self._network.list_channels(range(i, i + 1))
            store.sync_logs.update(dict.fromkeys(channels, store.sync_logs[name]))
            corrections[name] = store.compute_correction(channels[0], sync=self._config.node.sync)
        return corrections

    def _pop_series(self, prefixes: str, *, sync: bool) -> Mapping[str, TimeSeries]:
        names = format_channel_names(prefixes, sorted(self._connected_agents), self._network.dimensions)
        return self._store.pop_recording(names, sync=sync, first=self._batch.first, end=self._batch.end)[
            0
        ].series

    def _list_complete_neighborhoods(self) -> list[list[int]]:
        """Return the members, starting with the agent itself, of each neighborhood without a failed agent."""
        neighborhoods = ([i, *neighbors] for i, neighbors in enumerate(self._network.game.graph.neighbors))
        return [members for members in neighborhoods if self._connected_agents.issuperset(members)]

    def _learn_gains(self) -> LearningResult:
        config, network, law = self._config, self._network, self._law
        if self._has_fallen_back:
            raise PolicyRejectedError(
                "an agent came near its limit during exploration; "
                'lower plant.probe, plant.latency or the attacks, or use learning.method = "online"'
            )
        if not self._connected_agents:
            raise PolicyRejectedError("no agent reported its gains; check their processes")
        reason = None
        if network.method in BATCH_METHODS:
            reason = self._run_batch_learning()
        elif config.gate:
            reason = self._check_online_model()
        if not np.isfinite(law.pack_weights()).all():
            raise PolicyRejectedError(
                'the gains are not finite; use learning.method = "online" or "reconciled"'
            )
        verdict = VerificationResult(accepted=False, reason=reason or "it was learned with the gate off")
        if config.gate and not reason:
            latency_s = max([0.0, *self._latencies_s.values()])
            verdict = verify_gains(
                network.game, law.gains, self._actuator_gains, 1 / network.rate, latency_s, network.formation
            )
        # Only `reconciled` removes the latencies from the timestamps.
        latencies_s = self._latencies_s if network.method == RECONCILED else {}
        problem = config.node.problem
        return LearningResult(
            accepted=verdict.accepted,
            reason=verdict.reason,
            is_unverified=not config.gate,
            policy=build_centralized_policy(network.game, law, problem, verdict) if problem else None,
            clock_corrections={
                format_agent_name(i): ClockCorrection(latency_s, determined=config.node.sync)
                for i, latency_s in latencies_s.items()
            },
            weights=(law.pack_weights(),),
        )

    def _run_batch_learning(self) -> str | None:
        """Learn each agent's gain. Returns the first agent's reason for rejection, if any has one."""
        network, law, dimensions, reasons = self._network, self._law, self._network.dimensions, []
        series = self._pop_series("suv", sync=self._config.node.sync)
        if not (neighborhoods := self._list_complete_neighborhoods()):
            raise PolicyRejectedError("every agent has a failed neighbor; check their processes")
        for members in neighborhoods:
            i, name = members[0], format_agent_name(members[0])
            s, u, v = (
                [series[n] for n in format_channel_names(prefix, members, dimensions)] for prefix in "suv"
            )
            recordings = [
                AxisRecording(s[axis], u[axis::dimensions], v[axis::dimensions]) for axis in range(dimensions)
            ]
            try:
                policy = learn_local_policy(
                    network.game,
                    recordings,
                    reconciled=network.method == RECONCILED,
                    window_s=self._config.window_s,
                )
            except PolicyRejectedError as error:
                raise PolicyRejectedError(f"{name}: {error}") from error
            law.gains[i, 0], law.attack_gains[i, 0] = policy.gain, policy.attack_gain
            law.critic[i, 0, 0] = policy.value_coefficient
            self._latencies_s[i] = policy.latency_s
            if policy.rejection_reason:
                reasons.append(f"{name}: {policy.rejection_reason}")
        self._actuator_gains = infer_actuator_gains(network.game, law.gains, law.attack_gains)
        return next(iter(reasons), None)

    def _check_online_model(self) -> str | None:
        """Estimate the actuator gains and latencies, and return a reason for rejection if b = 1 does not hold.

        An agent whose data are too short, or dominated by an attack, keeps the nominal values. The clocks are
        synchronized whatever `learning.sync` is, since the online laws compare no timestamps.
        """
        network, dimensions, neighborhoods = (
            self._network,
            self._network.dimensions,
            self._network.game.graph.neighborhoods,
        )
        series = self._pop_series("su", sync=True)
        if not (end_times := [s.times[[0, -1]] for s in series.values() if len(s.times)]):
            return None
        grid = np.arange(np.min(end_times), np.max(end_times), GRID_PERIOD_S)
        channels = {name: WindowedChannel.from_series(values, grid) for name, values in series.items()}
        rngs = network.create_rngs(range(network.agent_count), "law")
        frequencies, degrees = AgentMultisine(rngs, dimensions).angular_frequencies, neighborhoods.degrees
        for members in self._list_complete_neighborhoods():
            i = members[0]
            independent_members = members[:-1] if neighborhoods.is_zero_sum[i] else members
            s = [channels[name] for name in format_channel_names("s", independent_members, dimensions)]
            u = [channels[name] for name in format_channel_names("u", members, dimensions)]
            axes = [
                AxisRegressionData(
                    s[axis::dimensions], u[axis::dimensions], frequencies[members, :, axis].ravel()
                )
                for axis in range(dimensions)
            ]
            if estimate := estimate_agent_model(axes, degrees[i]):
                self._actuator_gains[i], self._latencies_s[i] = estimate
        return check_actuator_gains(network.game, self._actuator_gains)


def check_actuator_gains(game: ConsensusGame, actuator_gains: Floats) -> str | None:
    """Return a reason to reject gains that were learned for b = 1, if b is `actuator_gains`.

    The relative change of the local game's closed-form gains predicts their error, for a network of any size.
    """
    nominal_gains = game.compute_local_gains(np.ones_like(actuator_gains))
    if nominal_gains is None:
        return None
    gains, effect = game.compute_local_gains(actuator_gains), "the game has no solution"
    if gains is not None:
        if (
            error := np.linalg.norm(nominal_gains - gains) / np.linalg.norm(gains)
        ) <= MAX_ACTUATOR_GAIN_ERROR:
            return None
        effect = f"the gains are about {error:.0%} from its solution"
    agent = int(np.argmax(np.abs(actuator_gains - 1) / np.maximum(actuator_gains, 1)))
    return (
        f"the online method assumes an actuator gain of 1, but {format_agent_name(agent)}'s is about "
        f'{actuator_gains[agent]:.2g}, so {effect}; use learning.method = "reconciled"'
    )


def verify_gains(
    game: ConsensusGame,
    gains: Floats,
    actuator_gains: Floats,
    period_s: float,
    latency_s: float,
    formation: Formation | None = None,
) -> VerificationResult:
    """Check that p'(t) = -diag(b) K p(t - latency_s), sampled with `period_s`, reaches consensus.

    An eigenvalue lambda of diag(b) K gives the loop lambda (s + kappa) / s^2, with the integral rate kappa of
    `formation`, whose leader's feedback is part of K. Its delay margin at the crossover w is

        (pi / 2 - |arg lambda| - atan(kappa / w)) / w,

    of which the zero-order hold uses half a period. `latency_s` may use `MAX_DELAY_MARGIN_FRACTION` of the
    remainder. Without a leader, one eigenvalue is zero: that of the mean position.
    """
    K, kappa = game.graph.compute_position_gain(gains), formation.integral_rate if formation else 0.0
    if formation and formation.leaders:
        K[:, formation.leaders[0]] += formation.tracking_gain
    eigenvalues = np.linalg.eigvals(actuator_gains[:, None] * K)
    if not (formation and formation.leaders):
        eigenvalues = np.delete(eigenvalues, np.argmin(np.abs(eigenvalues)))
    magnitudes = np.abs(eigenvalues)
    crossovers = np.sqrt(magnitudes * (magnitudes + np.hypot(magnitudes, 2 * kappa)) / 2)
    phase_margins = np.pi / 2 - np.abs(np.angle(eigenvalues)) - np.arctan2(kappa, crossovers)
    if phase_margins.min() <= 0 or not crossovers.all():
        return VerificationResult(
            accepted=False, reason='the closed loop is unstable; use learning.method = "online"'
        )
    margin_s = float(np.min(phase_margins / crossovers)) - period_s / 2
    reason = None
    if latency_s >= MAX_DELAY_MARGIN_FRACTION * margin_s:
        reason = (
            f"the delay margin is {max(margin_s, 0) * 1e3:.0f} ms, and a sensor's latency is {latency_s * 1e3:.0f} ms; "
            "lower the latency or the weights in plant.graph, or raise `rate`"
        )
    return VerificationResult(accepted=not reason, reason=reason, delay_margin=margin_s)


def compute_position_gains(game: ConsensusGame, weights: Row) -> tuple[Floats, Floats]:
    """Convert `NetworkLaw.pack_weights` to the N x N gains of the controls and of the attacks."""
    gains, attack_gains = np.reshape(weights, (2, game.graph.agent_count, -1))
    return game.graph.compute_position_gain(gains), game.graph.compute_position_gain(attack_gains)


def build_centralized_policy(
    game: ConsensusGame, law: NetworkLaw, problem: LearningProblem, verdict: VerificationResult
) -> Policy:
    """Express `law` as one policy on all positions, with cost |s|^2 + |u|^2 and the sum of the critics as value."""
    graph, state_count = game.graph, len(problem.states)
    L, zeros = graph.compute_laplacian(), (0.0,) * state_count

    def expand_to_axes(matrix: Floats) -> Rows:
        return to_rows(np.kron(matrix, np.eye(state_count // graph.agent_count)))

    dz_dp = L[graph.neighborhoods.members]
    return Policy(
        method=problem.method,
        rate=problem.rate,
        states=problem.states,
        controls=problem.controls,
        disturbances=(),
        game=GameWeights(expand_to_axes(L.T @ L), expand_to_axes(np.eye(len(L))), game.gamma),
        verdict=verdict,
        bias=zeros,
        gain=expand_to_axes(graph.compute_position_gain(law.gains)),
        integral_gain=(zeros,) * state_count,
        start_gain=expand_to_axes(L),
        filters=zeros,
        slew=(None,) * state_count,
        region=(zeros * 2, zeros * 2),
        polynomial=Polynomial(),
        adversary_gain=expand_to_axes(graph.compute_position_gain(law.attack_gains)),
        adversary_polynomial=Polynomial(),
        value_matrix=expand_to_axes((dz_dp.mT @ law.critic @ dz_dp).sum(axis=0)),
        value_polynomial=Polynomial(),
    )
