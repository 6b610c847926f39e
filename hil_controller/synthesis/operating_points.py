"""Trim and linearization of the identified model and its uncertainty ensemble, over the setpoint ranges."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import Policy
from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Range, State
from hil_controller.identification.input_nonlinearity import InputNonlinearities
from hil_controller.identification.model import BatchDynamics, IdentificationResult
from hil_controller.signals.time_series import Recording
from hil_controller.synthesis.closed_loop import (
    LinearController,
    LoopDelays,
    SampledClosedLoop,
    estimate_loop_delays,
)
from hil_controller.synthesis.riccati import LinearModel
from hil_drivers.numerics import compute_jacobian

DIFFERENCE_STEP = 1e-5  # fraction of a channel's scale; near the optimum for a float64 central difference
MAX_NEWTON_STEPS = 20  # each moves at most 2 channel scales, so the search reaches far beyond the data
# Least-squares weights on deviations from the requested equilibrium, relative to a weight of 1 on x' = 0. Their
# separation makes the priorities nearly lexicographic.
REGULATED_STATE_WEIGHT, FREE_STATE_WEIGHT, CONTROL_WEIGHT = 1e-3, 1e-6, 1e-8
# Setpoints along each range, for one, two and three ranges; with more, only the end points. They bound the grid size.
GRID_SIZES = (17, 7, 4)
MAX_OPERATING_POINTS = 9  # setpoints at which the closed loop is analysed under every model; bounds the time
# An LQ gain tolerates any rise of the input gain, but a fall only to a half. With a trajectory, the design point is
# the setpoint nearest to the nominal one from which it falls to no less than this fraction.
MIN_DESIGN_GAIN_RATIO = 0.5
SIGNIFICANT_STANDARD_ERRORS = 3.0  # a smaller x' at a requested equilibrium is attributed to estimation error
NEGLIGIBLE_DRIFT = 2e-3  # fraction of the standard deviation of x' in the data that always counts as zero


class Equilibrium(NamedTuple):
    """States and controls at which x' = 0."""

    x: Floats
    u: Floats


@dataclass(frozen=True)
class NonlinearModel:
    """x' = dynamics(x, [g(u), d]), where g is the static input nonlinearity."""

    dynamics: BatchDynamics
    state_scale: Floats
    input_scale: Floats  # of the controls, then the measured disturbances
    control_count: int
    input_nonlinearities: InputNonlinearities = field(default_factory=InputNonlinearities)

    def compute_derivative(self, x: Floats, u: Floats) -> Floats:
        """Return x' for rows of states and controls, with d = 0."""
        padding = np.eye(self.control_count, len(self.input_scale))
        return self.dynamics(x, self.input_nonlinearities.compute_effects(u) @ padding)

    def linearize(self, equilibrium: Equilibrium) -> LinearModel:
        """Return the Jacobians at `equilibrium`, by central differences."""
        n, m = len(equilibrium.x), self.control_count
        steps = DIFFERENCE_STEP * np.concatenate([self.state_scale, self.input_scale])
        effects = self.input_nonlinearities.compute_effects(equilibrium.u)
        point = np.concatenate([equilibrium.x, effects, np.zeros(len(steps) - n - m)])
        jacobian = compute_jacobian(lambda rows: self.dynamics(rows[:, :n], rows[:, n:]), point, steps)
        A, B, D = np.split(jacobian, [n, n + m], axis=1)
        B = B * self.input_nonlinearities.compute_gains(equilibrium.u)
        return LinearModel(A, B, D if D.size else B)

    def find_equilibrium(
        self, requested: Equilibrium, states: Sequence[State], initial: Equilibrium
    ) -> Equilibrium:
        """Find the equilibrium nearest to `requested`. Regulated states deviate only if no equilibrium has them there.

        The other states and the controls start at `initial`, which selects the branch: a square law has a second
        equilibrium of the opposite sign.
        """
        input_affine_model = replace(self, input_nonlinearities=InputNonlinearities())
        compute_effects = self.input_nonlinearities.compute_effects
        initial_x = np.where([state.is_regulated for state in states], requested.x, initial.x)
        x, effects = input_affine_model._solve_newton(
            Equilibrium(requested.x, compute_effects(requested.u)),
            states,
            Equilibrium(initial_x, compute_effects(initial.u)),
        )
        return Equilibrium(x, self.input_nonlinearities.compute_commands(effects))

    def _solve_newton(
        self, requested: Equilibrium, states: Sequence[State], estimate: Equilibrium
    ) -> Equilibrium:
        """Minimize |x'|^2 + |weights * deviation|^2 by Gauss-Newton steps, in scaled variables."""
        n = len(states)
        scale = np.concatenate([self.state_scale, self.input_scale[: self.control_count]])
        state_weights = [
            REGULATED_STATE_WEIGHT if state.is_regulated else FREE_STATE_WEIGHT for state in states
        ]
        weights = np.append(state_weights, [CONTROL_WEIGHT] * self.control_count)
        deviation = (np.concatenate(estimate) - np.concatenate(requested)) / scale
        for _ in range(MAX_NEWTON_STEPS):
            jacobian = np.hstack(self.linearize(estimate)[:2]) * scale
            row_norms = np.linalg.norm(jacobian, axis=1) + np.finfo(float).tiny
            matrix = np.vstack([jacobian / row_norms[:, None], np.diag(weights)])
            derivative = self.compute_derivative(estimate.x[None], estimate.u[None])[0]
            step = np.linalg.lstsq(matrix, -np.append(derivative / row_norms, weights * deviation))[0]
            deviation += step / max(1.0, np.abs(step).max() / 2)
            estimate = Equilibrium(
                requested.x + (deviation * scale)[:n], requested.u + (deviation * scale)[n:]
            )
            if np.abs(step).max() < DIFFERENCE_STEP:
                break
        return estimate


@dataclass(frozen=True)
class OperatingPoint:
    """A setpoint, and the linearization there of each model of `IdentificationResult`."""

    setpoint: Floats
    nominal_model: LinearModel
    jackknife_models: list[LinearModel]
    offset_bound_models: list[LinearModel]
    offset_bound_models_without_sparsity: list[LinearModel]


@dataclass(frozen=True)
class OperatingPointSet:
    """The input of synthesis and verification: the identified plant at every setpoint that the policy must hold."""

    problem: LearningProblem
    identification: IdentificationResult
    model: NonlinearModel
    delays: LoopDelays
    setpoints: Floats  # rows: the nominal setpoint, then a grid over the setpoint ranges
    setpoint_equilibria: list[Equilibrium]  # one for each row of `setpoints`
    identified_indices: list[int]  # equilibria solved on this model; a batch update extrapolates the others
    points: list[OperatingPoint]  # a subset of the setpoints; the first is at `design_equilibrium`

    @classmethod
    def from_identification(
        cls,
        problem: LearningProblem,
        recordings: Sequence[Recording],
        identification: IdentificationResult,
        running_policy: Policy | None,
    ) -> Self:
        """Trim and linearize the model. Setpoints outside a batch's data get equilibria from `running_policy`."""
        m, states, inputs = len(problem.controls), identification.states, identification.inputs
        nonlinearities = identification.input_nonlinearities
        model = NonlinearModel(
            identification.dynamics, _compute_scales(states), _compute_scales(inputs), m, nonlinearities
        )
        data_mean = Equilibrium(states.mean(axis=0), nonlinearities.compute_commands(inputs.mean(axis=0)[:m]))
        setpoints = _build_setpoint_grid(problem)
        safe_controls = np.array([control.safe for control in problem.controls])

        # Trim.
        previous = (
            running_policy.equilibria if running_policy and running_policy.states == problem.states else ()
        )
        explored_indices = (
            _find_explored_setpoints(problem, setpoints, states) if len(previous) == len(setpoints) else []
        )
        identified_indices = explored_indices or list(range(len(setpoints)))
        identified = {
            k: model.find_equilibrium(Equilibrium(setpoints[k], safe_controls), problem.states, data_mean)
            for k in identified_indices
        }
        nominal = Equilibrium(setpoints[0], safe_controls)
        if 0 in identified and _is_plausible_equilibrium(nominal, model, identification):
            identified[0] = nominal
        equilibria = _extrapolate_equilibria(identified, setpoints, np.array(previous))

        # Linearize.
        point_count = min(len(setpoints), MAX_OPERATING_POINTS)
        spaced_indices = np.linspace(1, len(setpoints) - 1, point_count - 1).round().astype(int).tolist()
        if any(state.trajectory for state in problem.states):
            gains = {
                k: _compute_input_gain(model, equilibria[k])
                for k in (identified_indices[0], *_find_explored_setpoints(problem, setpoints, states))
            }
            max_design_gain = min(gains.values()) / MIN_DESIGN_GAIN_RATIO
            design_index = next(k for k, gain in gains.items() if gain <= max_design_gain)
            identified_indices.sort(key=lambda k: k != design_index)
            spaced_indices.insert(0, max(gains, key=gains.__getitem__))
        points = [
            _build_operating_point(k, identified_indices, setpoints, equilibria, model, identification)
            for k in (identified_indices[0], *spaced_indices)
        ]
        delays = estimate_loop_delays(problem, recordings, identification.clock_corrections)
        return cls(problem, identification, model, delays, setpoints, equilibria, identified_indices, points)

    @property
    def design_equilibrium(self) -> Equilibrium:
        """Where the gain is designed: the nominal setpoint, unless a batch update or a trajectory moves it."""
        return self.setpoint_equilibria[self.identified_indices[0]]

    @property
    def design_model(self) -> LinearModel:
        """The nominal linearization at `design_equilibrium`."""
        return self.points[0].nominal_model

    @property
    def stacked_equilibria(self) -> Equilibrium:
        """Matrices x and u with one row for each setpoint."""
        return Equilibrium(*(np.array(rows) for rows in zip(*self.setpoint_equilibria)))

    @property
    def explored_errors(self) -> Floats:
        """The states in the data, as deviations from `design_equilibrium`."""
        return self.identification.states - self.design_equilibrium.x

    def compute_control_half_ranges(self) -> Floats:
        """Return half the width of each control's limits, or of its data if it has no limits."""
        controls = self.identification.inputs[:, : self.model.control_count]
        limits = [control.limit for control in self.problem.controls]
        return compute_limit_half_ranges(limits, compute_half_ranges(controls))

    def compute_noise_fractions(self, loop: SampledClosedLoop) -> Floats:
        """Return the RMS of each control due to sensor noise, as a fraction of its half range."""
        noise_rms = self.identification.noise_rms[self.problem.layout.measured_indices]
        return loop.compute_control_noise(noise_rms) / self.compute_control_half_ranges()

    def build_nominal_loops(self, controller: LinearController) -> list[SampledClosedLoop]:
        """Close the loop around the nominal model at each operating point."""
        return [SampledClosedLoop(point.nominal_model, controller, self.delays) for point in self.points]


def compute_limit_half_ranges(limits: Sequence[Range | None], default: Floats) -> Floats:
    """Return half the width of each limit, and `default` where a limit is missing or unbounded."""
    half_ranges = np.array([(limit[1] - limit[0]) / 2 if limit else np.inf for limit in limits])
    return np.where(np.isfinite(half_ranges), half_ranges, default)


def compute_half_ranges(columns: Floats) -> Floats:
    """Return half the peak-to-peak value of each column, and 1 for a constant column."""
    return _replace_zeros(np.ptp(columns, axis=0) / 2)


def _compute_input_gain(model: NonlinearModel, equilibrium: Equilibrium) -> float:
    """Return the least singular value of B, in standard deviations of the data."""
    B = model.linearize(equilibrium).B
    return float(np.linalg.svdvals(B * model.input_scale[: B.shape[1]] / model.state_scale[:, None])[-1])


def _compute_scales(columns: Floats) -> Floats:
    return _replace_zeros(columns.std(axis=0))


def _replace_zeros(scales: Floats) -> Floats:
    return np.where(scales > 0, scales, 1.0)


def _build_setpoint_grid(problem: LearningProblem) -> Floats:
    nominal = [state.setpoint for state in problem.states]
    range_count = sum(state.setpoint_range is not None for state in problem.states)
    if not range_count:
        return np.array([nominal])
    size = GRID_SIZES[range_count - 1] if range_count <= len(GRID_SIZES) else 2
    axes = [
        np.linspace(*state.setpoint_range, size) if state.setpoint_range else [state.setpoint]
        for state in problem.states
    ]
    return np.array([nominal, *product(*axes)])


def _find_explored_setpoints(problem: LearningProblem, setpoints: Floats, states: Floats) -> list[int]:
    """Return the indices of the setpoints within the range of `states`, nearest to the nominal setpoint first."""
    is_inside = (states.min(axis=0) <= setpoints) & (setpoints <= states.max(axis=0))
    has_range = [state.setpoint_range is not None for state in problem.states]
    return _sort_by_distance(np.flatnonzero(is_inside[:, has_range].all(axis=1)).tolist(), setpoints, 0)


def _sort_by_distance(indices: Iterable[int], setpoints: Floats, origin_index: int) -> list[int]:
    distances = np.linalg.norm((setpoints - setpoints[origin_index]) / compute_half_ranges(setpoints), axis=1)
    return sorted(indices, key=lambda index: distances[index])


def _extrapolate_equilibria(
    identified: dict[int, Equilibrium], setpoints: Floats, previous: Floats
) -> list[Equilibrium]:
    """Fill in each missing equilibrium: its `previous` row [x, u], plus the change of the nearest identified one."""

    def extrapolate(k: int) -> Equilibrium:
        j = _sort_by_distance(identified, setpoints, k)[0]
        return Equilibrium(
            *np.split(previous[k] + np.concatenate(identified[j]) - previous[j], [setpoints.shape[1]])
        )

    return [identified.get(k) or extrapolate(k) for k in range(len(setpoints))]


def _build_operating_point(
    k: int,
    identified_indices: list[int],
    setpoints: Floats,
    equilibria: list[Equilibrium],
    model: NonlinearModel,
    identification: IdentificationResult,
) -> OperatingPoint:
    """Linearize every model at setpoint k.

    Outside the data, the linearization at the nearest identified setpoint is used, with a rank-one (secant) update of A
    that makes A dx + B du = 0 between the equilibrium k and its nearest neighbour.
    """
    nearest_index = k if k in identified_indices else _sort_by_distance(identified_indices, setpoints, k)[0]

    def linearize(dynamics: BatchDynamics) -> LinearModel:
        A, B, D = replace(model, dynamics=dynamics).linearize(equilibria[nearest_index])
        if nearest_index == k:
            return LinearModel(A, B, D)
        j = _sort_by_distance(np.flatnonzero((setpoints != setpoints[k]).any(axis=1)).tolist(), setpoints, k)[
            0
        ]
        step = setpoints[j] - setpoints[k]
        residual = A @ (equilibria[j].x - equilibria[k].x) + B @ (equilibria[j].u - equilibria[k].u)
        return LinearModel(A - np.outer(residual, step) / (step @ step), B, D)

    return OperatingPoint(
        setpoints[k],
        linearize(identification.dynamics),
        [*map(linearize, identification.jackknife_models)],
        [*map(linearize, identification.offset_bound_models)],
        [*map(linearize, identification.offset_bound_models_without_sparsity)],
    )


def _is_plausible_equilibrium(
    point: Equilibrium, model: NonlinearModel, identification: IdentificationResult
) -> bool:
    """Return whether x' at `point` is statistically indistinguishable from zero."""
    drifts = np.vstack(
        [
            replace(model, dynamics=dynamics).compute_derivative(point.x[None], point.u[None])
            for dynamics in (identification.dynamics, *identification.jackknife_models)
        ]
    )
    derivative_std = identification.dynamics(identification.states, identification.inputs).std(axis=0)
    uncertainty = np.minimum(
        SIGNIFICANT_STANDARD_ERRORS * drifts.std(axis=0), 10 * NEGLIGIBLE_DRIFT * derivative_std
    )
    return bool((np.abs(drifts[0]) <= np.maximum(uncertainty, NEGLIGIBLE_DRIFT * derivative_std)).all())
