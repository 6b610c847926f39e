"""The nominal motion along the states' trajectories, and the plant's frozen-time linearizations along it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.signal_layout import SignalLayout, State
from hil_controller.synthesis.operating_points import compute_half_ranges
from hil_drivers.inverse_model import DIRECTION, InverseModel, evaluate_terms
from hil_drivers.numerics import compute_jacobian

CHUNK_TICKS, MAX_CHUNK_COUNT = 1 << 14, 64  # they bound the memory and the time for a long trajectory
MAX_REPEAT_COUNT = 8  # of the longest duration, where periodic trajectories differ in their periods
POINTS_PER_CHUNK = 200  # at which the dynamics are compared
SECANT_FRACTION = 0.15  # of an actuator curve's range on each side; feedback moves the control about this far
MIN_CURVE_GAIN = 0.5  # a lower slope is a dead zone, which the feedforward crosses at once
REGRESSION_FREQUENCIES = np.geomspace(
    0.05, 2.0, 12
)  # multiples of the RMS frequency of the velocity in the data
INPUT_RIDGE = 1e-4  # resolves the collinearity of u, y and y' in a first-order plant in favor of y and y'


class MotionChunk(NamedTuple):
    times_s: Floats
    path: Floats  # ticks x states: the trajectories, and the setpoints of the other states
    rows: Floats  # ticks x (states, controls): the references and the feedforward


def iter_motion(inverse: InverseModel, states: Sequence[State], rate_hz: float) -> Iterator[MotionChunk]:
    """Yield the nominal motion from time 0 until every trajectory has ended or repeats."""
    durations_s = [state.trajectory.duration for state in states if state.trajectory]
    repeat_count = 1 if np.allclose(durations_s, durations_s[0]) else MAX_REPEAT_COUNT
    margin = inverse.margin_ticks
    tick_count = ceil(repeat_count * max(*durations_s, 0.0) * rate_hz) + margin
    for first in _select_chunks(states, tick_count, rate_hz):
        times_s = np.arange(first - margin, min(first + CHUNK_TICKS, tick_count) + margin) / rate_hz
        path = _evaluate_path(states, times_s)
        yield MotionChunk(times_s[margin:-margin], path[margin:-margin], inverse.compute_rows(path))


def _evaluate_path(states: Sequence[State], times_s: Floats) -> Floats:
    return np.column_stack(
        [
            state.trajectory.evaluate(times_s) if state.trajectory else np.full(len(times_s), state.setpoint)
            for state in states
        ]
    )


def _select_chunks(states: Sequence[State], tick_count: int, rate_hz: float) -> Sequence[float]:
    """Return the first tick of each chunk. A long path gets one in each interval, where its curvature peaks."""
    if tick_count <= CHUNK_TICKS * MAX_CHUNK_COUNT:
        return range(0, tick_count, CHUNK_TICKS)
    ticks = np.linspace(0.0, float(tick_count), CHUNK_TICKS * MAX_CHUNK_COUNT + 2)
    path = _evaluate_path([state for state in states if state.trajectory], ticks / rate_hz)
    curvatures = (np.abs(np.diff(path, 2, axis=0)) / compute_half_ranges(path)).max(axis=1)
    peaks = curvatures.reshape(MAX_CHUNK_COUNT, -1).argmax(axis=1) + CHUNK_TICKS * np.arange(MAX_CHUNK_COUNT)
    return list(np.clip(np.round(ticks[peaks + 1]) - CHUNK_TICKS // 2, 0, tick_count - CHUNK_TICKS))


def list_frozen_models(
    inverse: InverseModel, model: StateSpaceModel, states: Sequence[State], rate_hz: float, count: int
) -> dict[float, StateSpaceModel]:
    """Return the `count` most different linearizations along the trajectories, by time in seconds.

    `model` is the linear model of `inverse`. The result is empty if only friction is nonlinear, which is dissipative.
    """
    p, first_direction = len(inverse.tracked_indices), DIRECTION * len(inverse.tracked_indices)
    if not (inverse.curves or any(len(term) > 1 and min(term) < first_direction for term in inverse.terms)):
        return {}
    times_s, jacobians, gains = [], [], []
    for chunk in iter_motion(inverse, states, rate_hz):
        ticks = np.unique(np.linspace(1, len(chunk.rows) - 2, POINTS_PER_CHUNK).astype(int))
        variables = inverse.scales.compute_variables(
            chunk.rows[:, inverse.tracked_indices] - inverse.scales.center
        )
        times_s += chunk.times_s[ticks].tolist()
        jacobians.append(_compute_load_jacobians(inverse, variables[:, ticks - 1]))
        gains.append(_compute_curve_gains(inverse, chunk.rows[ticks, len(states) :]))
    scales = np.array([inverse.scales.position, inverse.scales.velocity, inverse.scales.acceleration])
    jacobian, gain = np.concatenate(jacobians), np.concatenate(gains)
    indices = _select_distant_points([*jacobian.transpose(1, 0, 2, 3), gain], count)
    jacobian /= (scales * rate_hz ** np.arange(3)[:, None]).reshape(3, 1, p)
    measured_indices = SignalLayout(states).measured_indices
    tracked = [measured_indices.index(i) for i in inverse.tracked_indices]
    acceleration = _regress_acceleration(
        model, tracked, gain.shape[1], rate_hz * np.mean(scales[2] / scales[1])
    )
    return {times_s[k]: _close_load_loop(model, tracked, acceleration, jacobian[k], gain[k]) for k in indices}


def _compute_load_jacobians(inverse: InverseModel, variables: Floats) -> Floats:
    """Return the derivatives of the controls' loads by point, order of the derivative, control and tracked state."""
    p, point_count = len(inverse.tracked_indices), variables.shape[1]
    weights = np.array(inverse.weights)[:, len(inverse.state_indices) :]

    def compute_loads(changes: Floats) -> Floats:
        shifted = variables[:, None] + np.pad(changes, ((0, 0), (0, p))).T[:, :, None]
        terms = evaluate_terms(inverse.terms, shifted.reshape(len(variables), -1))
        return np.asarray((terms.T @ weights).reshape(len(changes), -1))

    jacobian = compute_jacobian(compute_loads, np.zeros(3 * p), np.full(3 * p, 1e-4))
    return np.asarray(jacobian.reshape(point_count, -1, 3, p).transpose(0, 2, 1, 3))


def _compute_curve_gains(inverse: InverseModel, controls: Floats) -> Floats:
    gains = np.ones_like(controls)
    for curve in inverse.curves:
        commands, step = controls[:, curve.control_index], SECANT_FRACTION * np.ptp(curve.commands)
        low, high = (
            np.clip(commands + change, curve.commands[0], curve.commands[-1]) for change in (-step, step)
        )
        with np.errstate(invalid="ignore"):
            secants = (curve.compute_effects(high) - curve.compute_effects(low)) / (high - low)
        gains[:, curve.control_index] = np.maximum(np.nan_to_num(secants, nan=1.0), MIN_CURVE_GAIN)
    return gains


def _select_distant_points(blocks: Sequence[Floats], count: int) -> list[int]:
    """Farthest-point sampling along the first axis. Each block of coordinates is scaled by its spread."""
    centered = [(block - block.mean(axis=0)).reshape(len(block), -1) for block in blocks]
    points = np.hstack([block / (np.abs(block).max() or 1.0) for block in centered])
    indices = [int(np.argmax(np.linalg.norm(points, axis=1)))]
    distances = np.full(len(points), np.inf)
    for _ in range(count - 1):
        distances = np.minimum(distances, np.linalg.norm(points - points[indices[-1]], axis=1))
        indices.append(int(np.argmax(distances)))
    return sorted(set(indices))


def _regress_acceleration(
    model: StateSpaceModel, tracked: list[int], m: int, frequency: float
) -> list[Floats]:
    """Return F0, F1 and E of y'' = F0 y + F1 y' + E u, fitted to the model's response around `frequency` (rad/s).

    It is exact for a rigid body. Differentiating the model twice would instead amplify its fast poles and zeros.
    """
    s = 1j * frequency * REGRESSION_FREQUENCIES[:, None, None]
    response = model.C[tracked] @ np.linalg.solve(s * np.eye(model.order) - model.A, model.B[None, :, :m])
    weights = 1 / np.linalg.norm(response * (frequency**2 + np.abs(s) ** 2), axis=1, keepdims=True)
    regressors = np.hstack(
        list(np.concatenate([response, s * response, np.eye(m) + 0 * s], axis=1) * weights)
    )
    target = np.hstack(list(s**2 * response * weights))
    norms = np.linalg.norm(regressors, axis=1) + np.finfo(float).tiny
    regressors = regressors / norms[:, None]
    ridge = np.diag(np.append(np.full(2 * len(tracked), INPUT_RIDGE**2), np.full(m, INPUT_RIDGE)))
    solution = np.linalg.solve(
        (regressors @ regressors.conj().T).real + ridge, (regressors @ target.conj().T).real
    )
    return np.split(solution.T / norms, [len(tracked), 2 * len(tracked)], axis=1)


def _close_load_loop(
    model: StateSpaceModel,
    tracked: list[int],
    acceleration: Sequence[Floats],
    jacobians: Floats,
    gains: Floats,
) -> StateSpaceModel:
    """Return `model` with the input gains * u - sum over k of jacobians[k] d^k y / dt^k."""
    (F0, F1, E), (J0, J1, J2), m = acceleration, jacobians, len(gains)
    A, B, C = model.A, model.B[:, :m], model.C[tracked]
    stiffness, damping = J0 + J2 @ F0, J1 + J2 @ F1
    B = B @ np.linalg.inv(np.eye(m) + damping @ C @ B + J2 @ E)
    return replace(
        model, A=A - B @ (stiffness @ C + damping @ C @ A), B=np.hstack([B * gains, model.B[:, m:]])
    )
