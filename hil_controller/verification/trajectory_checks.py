"""Checks that the limits allow the states' trajectories, and that the loop is robust along them."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np
from msgspec.structs import asdict
from scipy.ndimage import uniform_filter1d

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.policy import Policy
from hil_controller.control.policy_controller import get_crossover
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.control.safety import compute_soft_limits
from hil_controller.control.signal_layout import Control, State
from hil_controller.control.state_space import build_law_matrices
from hil_controller.synthesis.frequency_response import (
    LoopResponses,
    PlantResponses,
    SampledController,
    build_frequency_grid,
)
from hil_controller.synthesis.operating_points import compute_limit_half_ranges
from hil_controller.synthesis.trajectory_models import MotionChunk, iter_motion, list_frozen_models
from hil_controller.verification.robustness import MAX_SENSITIVITY, MAX_SENSITIVITY_SPREAD
from hil_drivers.inverse_model import MAX_POSITION, InverseModel

MAX_PATH_DEVIATION = 0.1  # of a trajectory's range; more than the rounding of a corner
LIMIT_TOLERANCE = 0.01  # of a range; the error of the model, so that a control may rest at its limit
MIN_NONLINEARITY = 0.02  # of a control's half range, over the data; feedback absorbs a weaker one
FROZEN_MODEL_COUNT = 16
GRID_BELOW_CROSSOVER, POINTS_PER_DECADE = 1e5, 40  # the Nyquist test starts where only integrators act
SLOW_DOWN_HINT = "slow the trajectory down, round its corners, or widen the limit"


def check_trajectory(policy: Policy, states: Sequence[State], controls: Sequence[Control]) -> None:
    """Raise PolicyRejectedError, naming the time and the channel, unless `policy` can follow the trajectories.

    `states` and `controls` are those of the bench, with its trajectories and limits.
    """
    if not any(state.trajectory for state in states):
        return
    if not (policy.inverse_model and policy.model):
        raise PolicyRejectedError(
            "the policy has no inverse model, so a trajectory cannot be verified; learn it again with the trajectory "
            "in the bench, from a longer log if it was there",
            needs_more_data=True,
        )
    crossover = get_crossover(policy)
    control_scale = compute_limit_half_ranges([control.limit for control in controls], np.ones(len(controls)))
    for chunk in iter_motion(policy.inverse_model, states, policy.rate):
        _check_explored_range(policy.inverse_model, states, control_scale, chunk)
        _check_limits(states, controls, chunk, max(1, round(1 / crossover)))
        _check_path_deviation(states, chunk, policy.rate)
    model = StateSpaceModel(**{name: np.array(value) for name, value in asdict(policy.model).items()})
    frozen = list_frozen_models(policy.inverse_model, model, states, policy.rate, FROZEN_MODEL_COUNT)
    if frozen:
        _check_frozen_loops(policy, states, control_scale, model, frozen, crossover)


def _check_explored_range(
    inverse: InverseModel, states: Sequence[State], control_scale: Floats, chunk: MotionChunk
) -> None:
    """A model that is nonlinear in a position does not hold beyond the data."""
    sizes = np.abs(np.array(inverse.weights)[:, -len(control_scale) :] / control_scale).max(axis=1)
    for j, i in enumerate(inverse.tracked_indices):
        center, half_range = inverse.scales.center[j], inverse.scales.position[j]
        is_outside = np.abs(chunk.path[:, i] - center) > MAX_POSITION * half_range
        nonlinearity = sum(size for size, term in zip(sizes, inverse.terms) if len(term) > 1 and j in term)
        if is_outside.any() and nonlinearity > MIN_NONLINEARITY:
            k = np.argmax(is_outside)
            raise PolicyRejectedError(
                f"at {chunk.times_s[k]:g} s the trajectory takes {states[i].name} to {chunk.path[k, i]:.3g}, but "
                f"the plant is nonlinear and the data cover only {center - half_range:.3g} to "
                f"{center + half_range:.3g}; record data over the trajectory's range",
                needs_more_data=True,
            )


def _check_limits(
    states: Sequence[State], controls: Sequence[Control], chunk: MotionChunk, response_ticks: int
) -> None:
    """Report the earliest violation. The controls are averaged, since feedback makes up for a briefer saturation."""
    n, violations = len(states), []
    values = np.hstack([chunk.rows[:, :n], uniform_filter1d(chunk.rows[:, n:], response_ticks, axis=0)])
    channels: list[State | Control] = [*states, *controls]
    for index, channel in enumerate(channels):
        low, high = channel.limit or (-inf, inf)
        low, high = compute_soft_limits(low, high) if index < n else (low, high)
        excess = np.maximum(low - values[:, index], values[:, index] - high)
        if len(ticks := np.flatnonzero(excess > LIMIT_TOLERANCE * np.nan_to_num(high - low, posinf=0.0))):
            column, kind = values[:, index], "soft limit" if index < n else "limit"
            limit, peak = (high, column.max()) if column[ticks[0]] > high else (low, column.min())
            reason = (
                f"at {chunk.times_s[ticks[0]]:g} s the trajectory needs {channel.name} beyond its {kind} of "
                f"{limit:.3g} (the peak is {peak:.3g}); {SLOW_DOWN_HINT}"
            )
            violations.append((ticks[0], reason))
    if violations:
        raise PolicyRejectedError(min(violations)[1])


def _check_path_deviation(states: Sequence[State], chunk: MotionChunk, rate_hz: float) -> None:
    """The references differ from a path that is too fast, or that the other trajectories contradict."""
    for i, state in enumerate(states):
        if not (state.trajectory and (span := np.ptp(state.trajectory.bounds))):
            continue
        path = state.trajectory.evaluate(chunk.times_s - state.latency)
        if len(ticks := np.flatnonzero(np.abs(chunk.rows[:, i] - path) > MAX_PATH_DEVIATION * span)):
            k = ticks[0]
            raise PolicyRejectedError(
                f"at {chunk.times_s[k]:g} s the trajectory needs {state.name} = {path[k]:.3g}, and at {rate_hz:g} Hz "
                f"the controls can only give {chunk.rows[k, i]:.3g}; slow the trajectory down, and give "
                "trajectories only to regulated states, at most one for each control"
            )


def _check_frozen_loops(
    policy: Policy,
    states: Sequence[State],
    scale: Floats,
    model: StateSpaceModel,
    frozen: dict[float, StateSpaceModel],
    crossover: float,
) -> None:
    """Apply the Nyquist criterion and the bound on the peak sensitivity to each frozen-time model."""
    plants = [_convert_to_ticks(each, policy.rate, scale) for each in (model, *frozen.values())]
    A, B, C, D = build_law_matrices(policy)
    grid = build_frequency_grid(plants, crossover / GRID_BELOW_CROSSOVER, POINTS_PER_DECADE)
    controller = SampledController(A, B, -C / scale[:, None], -D / scale[:, None])
    loops = LoopResponses(PlantResponses.from_models(plants, grid), controller)
    nominal_peak, *peaks = np.where(loops.is_stable, loops.sensitivity_gain.max(axis=1), inf)
    if max(peaks) <= max(MAX_SENSITIVITY, MAX_SENSITIVITY_SPREAD * nominal_peak):
        return
    time_s = list(frozen)[int(np.argmax(peaks))]
    location = ", ".join(
        f"{state.name} = {state.trajectory.evaluate(np.array([time_s]))[0]:.3g}"
        for state in states
        if state.trajectory
    )
    finding = "the loop is unstable" if max(peaks) == inf else f"the peak sensitivity is {max(peaks):.2f}"
    raise PolicyRejectedError(
        f"at {time_s:g} s of the trajectory ({location}) {finding}; learn the policy with this trajectory in the "
        "bench and without `game.Q`, or narrow the trajectory's range"
    )


def _convert_to_ticks(model: StateSpaceModel, rate_hz: float, control_scale: Floats) -> StateSpaceModel:
    return replace(
        model,
        A=model.A / rate_hz,
        B=model.B * control_scale / rate_hz,
        input_delays=model.input_delays * rate_hz,
        output_delays=model.output_delays * rate_hz,
    )
