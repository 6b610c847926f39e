"""Model-free batch learning for one agent: Algorithms 3 and 4 of Fotiadis et al. on its local game.

The state is the agent's s, with all axes pooled. The inputs are the controls and attacks of the agent and its
neighbors. Only the agent's own row of the resulting gain is kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.multi_agent.game import ConsensusGame
from hil_controller.multi_agent.model_check import compute_running_integral
from hil_controller.signals.time_series import TimeSeries
from hil_controller.synthesis.basis import MonomialBasis
from hil_controller.synthesis.policy_iteration import PlayerGains, PolicyIterationResult, run_policy_iteration
from hil_controller.synthesis.sampled_data import Episode, integrate_windows
from hil_drivers.errors import InputError

BELLMAN_WINDOW_S = 0.25  # a quarter of the shortest excitation period
REGRESSION_WINDOW_S = 0.25  # the same, for the model fit
REGRESSION_STRIDE_S = 0.02  # between the starts of those windows; denser ones add no information
MAX_SHIFT_S = 0.3  # margin at the ends and gaps of the data, within which the time shifts can move
MIN_WINDOWS_PER_PARAMETER = 2  # non-overlapping, so that the residual estimates the noise
MAX_RELATIVE_RESIDUAL = 0.2  # of the changes in s; beyond it the regression model does not hold
MAX_RELATIVE_STANDARD_ERROR = 0.03  # of an input coefficient: three of them are a 10% gain error
MAX_GAIN_DISCREPANCY = 0.25  # of `paper` from `reconciled`; the preset's clock errors cause under 0.1
INSUFFICIENT_DATA = (
    "too few gap-free samples overlap with those of its neighbors; "
    "raise phases.explore, with learning.sync on"
)


class AxisRecording(NamedTuple):
    """One axis of a neighborhood's samples. The agent's own inputs come first."""

    s: TimeSeries
    controls: Sequence[TimeSeries]
    attacks: Sequence[TimeSeries]


class LocalPolicy(NamedTuple):
    gain: float  # u = -gain s
    attack_gain: float  # v = attack_gain s
    value_coefficient: float  # V = value_coefficient s^2 / 2
    latency_s: float  # of the agent's sensor relative to its actuator
    rejection_reason: str | None


def learn_local_policy(
    game: ConsensusGame,
    recordings: Sequence[AxisRecording],
    *,
    reconciled: bool,
    window_s: float | None = None,
) -> LocalPolicy:
    """Solve one agent's local game from `recordings`, one for each axis.

    If `reconciled`, the time shifts of the members' inputs are estimated and removed first. Otherwise policy
    iteration runs on the timestamps as given, with windows of `window_s`, and that result only checks it.
    Raises PolicyRejectedError if the data give no solution.
    """
    axes = [_AxisRegression(recording) for recording in recordings]
    fit = _fit_local_model(axes)
    episodes = [axis.build_episode(fit.shifts) for axis in axes]
    solution = reconciled_solution = _solve_local_game(game, episodes, BELLMAN_WINDOW_S, fit.coefficients)
    if not reconciled:
        episodes = [axis.build_episode(np.zeros_like(fit.shifts)) for axis in axes]
        solution = _solve_local_game(game, episodes, window_s or BELLMAN_WINDOW_S, None)
    gain, attack_gain, value_coefficient = (
        float(matrix[0, 0]) for matrix in (solution.gain, solution.adversary_gain, solution.value_matrix)
    )
    reason = fit.rejection_reason
    if not reason and not (solution.converged and min(gain, attack_gain, value_coefficient) > 0):
        reason = "its local game has no solution; raise plant.gamma and plant.neighbour_gamma"
    if not reason and abs(gain / reconciled_solution.gain[0, 0] - 1) > MAX_GAIN_DISCREPANCY:
        reason = (
            f"timestamp errors bias its gain by more than {MAX_GAIN_DISCREPANCY:.0%}; "
            'use learning.method = "reconciled"'
        )
    return LocalPolicy(gain, attack_gain, value_coefficient, -float(fit.shifts[0, 0]), reason)


class _AxisRegression:
    """The equations s(t + T) - s(t) = coefficients . integral of (s, inputs) over the window, on one axis.

    The inputs are stored as running integrals, which linear interpolation evaluates exactly at any time.
    `shifts` has a row of offsets and a row of drifts (in seconds over half of the recording), and a column for
    each member, whose control and attack share a clock.
    """

    def __init__(self, recording: AxisRecording) -> None:
        inputs = [*recording.controls, *recording.attacks]
        if min(len(series.times) for series in (recording.s, *inputs)) < 2:
            raise PolicyRejectedError(INSUFFICIENT_DATA)
        self._input_integrals = [(series.times, compute_running_integral(series)) for series in inputs]
        self.member_count = len(recording.controls)
        self._times = recording.s.times
        self._normalized_times = np.linspace(-1, 1, len(self._times))
        is_valid = np.isfinite(recording.s.values)
        for series in inputs:
            is_valid &= _is_gap_free_around(series, self._times)
        self._s = np.where(is_valid, recording.s.values, np.nan)
        self._window_length, stride = (
            max(1, round(duration_s / recording.s.period))
            for duration_s in (REGRESSION_WINDOW_S, REGRESSION_STRIDE_S)
        )
        self.overlap_factor = self._window_length / stride
        gap_counts, starts = np.cumsum(~is_valid), np.arange(0, len(is_valid) - self._window_length, stride)
        self._starts = starts[
            is_valid[starts] & (gap_counts[starts + self._window_length] == gap_counts[starts])
        ]
        trapezoids = np.nan_to_num(np.diff(self._times) * (self._s[1:] + self._s[:-1]) / 2)
        self.s_changes = self._compute_window_differences(self._s)
        self._s_integrals = self._compute_window_differences(np.append(0.0, np.cumsum(trapezoids)))

    def build_regressors(self, shifts: Floats) -> Floats:
        """Return the integrals of s and of each input over each window."""
        input_integrals = self._compute_window_differences(self._interpolate_integrals(shifts))
        return np.column_stack([self._s_integrals, input_integrals])

    def compute_shift_jacobian(self, shifts: Floats, coefficients: Floats) -> Floats:
        """Return the derivative of each window's predicted change with respect to each offset, then drift."""
        step = np.array([[REGRESSION_STRIDE_S / 2], [0.0]])
        forward, backward = (
            self._interpolate_integrals(shifts + step),
            self._interpolate_integrals(shifts - step),
        )
        inputs = (forward - backward) / REGRESSION_STRIDE_S
        effects = (inputs * coefficients[1:]).reshape(-1, 2, self.member_count).sum(axis=1)
        return self._compute_window_differences(
            np.hstack([effects, effects * self._normalized_times[:, None]])
        )

    def build_episode(self, shifts: Floats) -> Episode:
        """Return s with the mean of each shifted input over each sample interval."""
        means = np.diff(self._interpolate_integrals(shifts), axis=0) / np.diff(self._times)[:, None]
        return Episode(self._times, self._s[:, None], np.vstack([means, means[-1]]))

    def _interpolate_integrals(self, shifts: Floats) -> Floats:
        times = self._times + shifts[0, :, None] + shifts[1, :, None] * self._normalized_times
        return np.column_stack(
            [np.interp(t, *integral) for t, integral in zip([*times, *times], self._input_integrals)]
        )

    def _compute_window_differences(self, values: Floats) -> Floats:
        return np.asarray(values[self._starts + self._window_length] - values[self._starts])


def _is_gap_free_around(series: TimeSeries, times: Floats) -> NDArray[np.bool_]:
    """Return whether `series` has no gap within `MAX_SHIFT_S` of each of `times`."""
    starts, ends = np.searchsorted(series.times, [times - MAX_SHIFT_S, times + MAX_SHIFT_S])
    gap_counts = np.append(0, np.cumsum(np.isnan(series.values)))
    return np.asarray((starts > 0) & (ends < len(series.times)) & (gap_counts[starts] == gap_counts[ends]))


class _LocalModelFit(NamedTuple):
    shifts: Floats
    coefficients: Floats  # s' = coefficients . (s, inputs)
    rejection_reason: str | None


def _fit_local_model(axes: Sequence[_AxisRegression]) -> _LocalModelFit:
    """Fit the time shifts and one linear model to all axes, by variable projection."""
    member_count, overlap_factor = axes[0].member_count, axes[0].overlap_factor
    s_changes = np.concatenate([axis.s_changes for axis in axes])
    if len(s_changes) < MIN_WINDOWS_PER_PARAMETER * overlap_factor * (4 * member_count + 1):
        raise PolicyRejectedError(INSUFFICIENT_DATA)

    def run_regression(shifts: Floats) -> tuple[Floats, Floats, Floats]:
        X = np.vstack([axis.build_regressors(shifts.reshape(2, -1)) for axis in axes])
        coefficients = _solve_normal_equations(X, s_changes)
        return s_changes - X @ coefficients, X, coefficients

    def compute_projected_jacobian(shifts: Floats) -> Floats:
        _, X, coefficients = run_regression(shifts)
        jacobian = np.vstack(
            [axis.compute_shift_jacobian(shifts.reshape(2, -1), coefficients) for axis in axes]
        )
        return X @ _solve_normal_equations(X, jacobian) - jacobian

    shifts = least_squares(
        lambda shifts: run_regression(shifts)[0],
        np.zeros(2 * member_count),
        compute_projected_jacobian,
        x_scale=REGRESSION_WINDOW_S,
        ftol=1e-4,
    ).x
    residuals, X, coefficients = run_regression(shifts)
    variances = np.diag(np.linalg.pinv(X.T @ X)) * np.mean(residuals**2) * overlap_factor
    control_coefficient_norm = np.linalg.norm(coefficients[1 : 1 + member_count])
    reason = None
    if not np.linalg.norm(residuals) < MAX_RELATIVE_RESIDUAL * np.linalg.norm(s_changes):
        reason = (
            "the inputs do not explain its sensor's readings; "
            "check plant.clock, plant.latency and plant.noise, or raise plant.probe"
        )
    elif not np.sqrt(variances[1:].max()) < MAX_RELATIVE_STANDARD_ERROR * control_coefficient_norm:
        reason = "its gain is not identifiable from the samples; raise phases.explore or plant.probe"
    return _LocalModelFit(shifts.reshape(2, -1), coefficients, reason)


def _solve_normal_equations(X: Floats, targets: Floats) -> Floats:
    return np.asarray(np.linalg.lstsq(X.T @ X, X.T @ targets)[0])


def _solve_local_game(
    game: ConsensusGame, episodes: Sequence[Episode], window_s: float, coefficients: Floats | None
) -> PolicyIterationResult:
    """Run off-policy iteration. Given `coefficients`, their prediction replaces the measured change of s^2."""
    member_count = episodes[0].inputs.shape[1] // 2
    gammas = np.array([game.gamma, *[game.neighbor_gamma] * (member_count - 1)])
    players = PlayerGains.from_weights(np.eye(member_count), np.diag(gammas**2), member_count)
    try:
        integrals = integrate_windows(episodes, MonomialBasis(1, 2), window_s)
    except InputError as error:
        raise PolicyRejectedError(str(error)) from error
    if coefficients is not None:
        predicted = coefficients[0] * integrals.actor_products + integrals.input_products @ coefficients[1:]
        integrals = replace(integrals, critic_changes=2 * predicted)
    initial_weights = players.compute_actor_weights(np.eye(member_count, 1))
    return run_policy_iteration(integrals, np.eye(1), players, initial_weights)
