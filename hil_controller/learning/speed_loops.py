"""Speed loops: a regulated rate whose position turns without end, and so has no equilibrium.

The learner sees the same rig without that position. A derived rate takes its place as a sensor, with the signal that
the control step computes: (p[k] - p[k-1]) / T. The policy is then expressed on all the states again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import GameWeights, Policy, Polynomial
from hil_controller.control.problem import LearningProblem
from hil_controller.learning.result import LearningResult
from hil_controller.signals.time_series import GAP_PERIODS, Recording, TimeSeries
from hil_drivers.control_law import Rows, to_rows
from hil_drivers.errors import InputError
from hil_drivers.fault_detection import UNLIMITED, SensorThresholds

_UNCHECKED_SENSOR = SensorThresholds(
    control=0, max_jump=UNLIMITED, dead_band=UNLIMITED, max_effort=UNLIMITED, timeout=0, can_pulse=False
)


@dataclass(frozen=True)
class SpeedLoopReduction:
    """Maps a problem to the one without its free-running positions, if it has any, and the result back."""

    problem: LearningProblem

    @cached_property
    def position_indices(self) -> list[int]:
        """The measured positions with no limit and no setpoint whose rate, derived or measured, is regulated."""
        states = self.problem.states
        return [
            position
            for position, rate in self.problem.layout.rate_indices.items()
            if states[rate].is_regulated
            and not (states[position].is_regulated or states[position].limit or states[position].derived)
        ]

    def reduce_problem(self) -> LearningProblem:
        problem, indices = self.problem, self._state_indices
        if not self.position_indices:
            return problem
        removed_names = [problem.states[i].name for i in self.position_indices]
        if problem.Q and not np.array(problem.Q)[np.ix_(indices, indices)].any():
            raise InputError(
                f"game.Q: it weights only {removed_names[0]}, which turns without end; weight its rate"
            )
        states = tuple(
            structs.replace(
                state, rate_of=None, derived=False, latency=max(state.latency, self._get_latency(i))
            )
            if (state := problem.states[i]).rate_of in removed_names
            else state
            for i in indices
        )
        return structs.replace(
            problem,
            states=states,
            Q=problem.Q and to_rows(np.array(problem.Q)[np.ix_(indices, indices)]),
            initial_gain=problem.initial_gain and to_rows(np.array(problem.initial_gain)[:, indices]),
        )

    def reduce_recordings(self, recordings: Sequence[Recording]) -> list[Recording]:
        layout = self.problem.layout
        removed_names = {layout.state_names[i] for i in self.position_indices}
        return [
            Recording(
                {name: series for name, series in recording.series.items() if name not in removed_names}
                | {
                    layout.state_names[rate]: differentiate_series(series)
                    for position, rate in layout.speed_indices.items()
                    if (series := recording.series.get(layout.state_names[position]))
                },
                recording.is_synchronized,
            )
            for recording in recordings
        ]

    def reduce_running_policy(self, policy: Policy | None) -> Policy | None:
        """Convert the fields that a batch update reads: the states, the region and the observer."""
        if not (self.position_indices and policy and policy.output_feedback):
            return policy
        observer, selector = policy.output_feedback.observer, self._measurement_selector.T
        observer = _transform_fields(observer, None, selector, "error_input", "error_gain")
        return structs.replace(
            policy,
            states=self.reduce_problem().states if policy.states == self.problem.states else (),
            region=(self._reduce_bounds(policy.region[0]), self._reduce_bounds(policy.region[1])),
            output_feedback=structs.replace(policy.output_feedback, observer=observer),
        )

    def expand_result(self, result: LearningResult) -> LearningResult:
        """Express the policy on all the states, and give each clock correction the name of its sensor."""
        if not self.position_indices:
            return result
        names = self.problem.layout.state_names
        sensor_names = {
            names[rate]: names[position] for position, rate in self.problem.layout.speed_indices.items()
        }
        return structs.replace(
            result,
            policy=result.policy and self._expand_policy(result.policy),
            clock_corrections={
                sensor_names.get(name, name): each for name, each in result.clock_corrections.items()
            },
        )

    @cached_property
    def _state_indices(self) -> list[int]:
        """For each remaining state, its index in the problem. The sensors keep their order."""
        layout = self.problem.layout
        indices = (
            layout.speed_indices.get(i, i)
            for i in range(layout.state_count)
            if i not in layout.speed_indices.values()
        )
        return [i for i in indices if i not in self.position_indices]

    @cached_property
    def _measurement_selector(self) -> Floats:
        """The matrix from the problem's feedback signals to the remaining ones."""
        indices = self.problem.layout.feedback_indices
        return np.eye(len(indices))[[i not in self.position_indices for i in indices]]

    def _get_latency(self, rate_index: int) -> float:
        source = self.problem.layout.derived_from[rate_index]
        return self.problem.states[source].latency if source >= 0 else 0.0

    def _reduce_bounds(self, bounds: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(np.reshape(bounds, (2, -1))[:, self._state_indices].ravel().tolist())

    def _expand_policy(self, policy: Policy) -> Policy:
        """Give each removed position zero gain and zero weight."""
        problem, indices = self.problem, self._state_indices
        selector = np.eye(len(problem.states))[indices]
        pair_selector = np.kron(np.eye(2), selector)  # for (x - r, r - setpoint)

        def expand_polynomial(polynomial: Polynomial) -> Polynomial:
            powers = np.reshape(polynomial.powers, (-1, len(pair_selector))) @ pair_selector
            return Polynomial(tuple(map(tuple, powers.astype(int).tolist())), polynomial.weights)

        def expand_columns(rows: Rows) -> Rows:
            return to_rows(np.array(rows) @ selector)

        low, high = to_rows(np.array(policy.region) @ pair_selector)
        slews, game = dict(zip(indices, policy.slew)), policy.game
        policy = _transform_fields(
            policy, None, selector, "gain", "integral_gain", "adversary_gain", "filters"
        )
        policy = structs.replace(
            _transform_fields(policy, selector.T, selector, "value_matrix"),
            states=problem.states,
            game=GameWeights(to_rows(selector.T @ np.array(game.Q) @ selector), game.R, game.gamma),
            start_gain=problem.initial_gain or expand_columns(policy.start_gain),
            slew=tuple(map(slews.get, range(len(problem.states)))),
            region=(low, high),
            adversary_polynomial=expand_polynomial(policy.adversary_polynomial),
            value_polynomial=expand_polynomial(policy.value_polynomial),
            hold_gains=policy.hold_gains
            and (expand_columns(policy.hold_gains[0]), expand_columns(policy.hold_gains[1])),
            inverse_model=(inverse := policy.inverse_model)
            and structs.replace(
                inverse,
                tracked_indices=tuple(indices[i] for i in inverse.tracked_indices),
                state_indices=tuple(indices[i] for i in inverse.state_indices),
            ),
        )
        return self._expand_measurements(policy)

    def _expand_measurements(self, policy: Policy) -> Policy:
        """Add an unused feedback signal for each removed position whose rate has its own sensor."""
        selector, law, model = self._measurement_selector, policy.output_feedback, policy.model
        assert law and model
        observer = _transform_fields(law.observer, None, selector, "error_input", "error_gain")
        reference = _transform_fields(
            law.reference_model, None, selector, "target_input", "steady_output", "steady_control", "max_step"
        )
        reference = _transform_fields(reference, selector.T, None, "output", "steady_output")
        thresholds = iter(policy.fault_thresholds or ())
        return structs.replace(
            policy,
            output_feedback=structs.replace(law, observer=observer, reference_model=reference),
            model=_transform_fields(model, selector.T, None, "C", "output_delays", "output_offset"),
            fault_thresholds=policy.fault_thresholds
            and tuple(next(thresholds) if is_used else _UNCHECKED_SENSOR for is_used in selector.any(axis=0)),
        )


def differentiate_series(series: TimeSeries) -> TimeSeries:
    """Return the backward difference quotient of a position, without the intervals that span a gap.

    The timestamps of a periodic loop have jitter that its sampling instants lack, while an irregular logger's are
    exact. The quotient is formed for both cases, and the smoother one is returned.
    """
    if len(series.times) < 3:
        return TimeSeries(series.times[:0], series.values[:0])
    intervals, changes = np.diff(series.times), np.diff(series.values)
    is_contiguous = intervals <= GAP_PERIODS * series.period
    tick_counts = np.maximum(np.rint(intervals / series.period), 1.0)
    period = intervals[is_contiguous].sum() / tick_counts[is_contiguous].sum()
    quotients = (changes / intervals)[is_contiguous], (changes / (tick_counts * period))[is_contiguous]
    return TimeSeries(
        series.times[1:][is_contiguous], min(quotients, key=lambda v: np.nansum(np.abs(np.diff(v))))
    )


def _transform_fields[T: Any](struct: T, left: Floats | None, right: Floats | None, *names: str) -> T:
    """Return `struct` with each named vector or matrix M replaced by left @ M @ right; None is the identity."""
    changes = {}
    for name in names:
        array = np.array(getattr(struct, name), float)
        array = array if left is None else left @ array
        array = array if right is None else array @ right
        changes[name] = to_rows(array) if array.ndim == 2 else tuple(array.tolist())
    return structs.replace(struct, **changes)
