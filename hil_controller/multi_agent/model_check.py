"""Estimates an agent's actuator gain and sensor latency from online exploration data.

The online laws assume b = 1 and no latency, and never measure a rate, so verification tests both assumptions.
For agent i, with m running over i and its neighbors, the model is

    s_i'(t + latency) = sum_m c_m u_m(t) + sum_m e_m s_m(t) + unmeasured attacks,    c_i = d_i b_i.

The e_m terms absorb worst-case attacks, which are feedback on s. Other attacks also reach u through the
feedback, and would bias ordinary least squares. So the equation is integrated over short windows and solved
by two-stage least squares, with sinusoids at the members' excitation frequencies as instruments, for each
latency on a grid.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hil_controller.common.arrays import Floats
from hil_controller.signals.time_series import TimeSeries

GRID_PERIOD_S = 0.05  # 20 points in the shortest excitation period
WINDOW_STEPS = 5  # 0.25 s, a quarter of that period
LATENCY_STEPS = np.arange(-4, 45)  # -0.2 to 2.2 s, which brackets the range of `plant.latency`
MIN_DURATION_S = 3.0  # of usable windows on each axis; shorter data do not resolve the excitation frequencies
MIN_INSTRUMENT_SINGULAR_VALUE = 0.1  # relative; below it, frequencies are too close to be independent
MIN_REGRESSOR_SINGULAR_VALUE = 1e-3  # relative; below it, a direction holds only quantization error
# A sine attack as large as the excitation leaves up to 0.3. One that leaves over 0.4 can bias b by 100%.
MAX_RELATIVE_RESIDUAL = 0.35
CONFIDENCE_STANDARD_ERRORS = 3.0


class AgentModelEstimate(NamedTuple):
    """The values within the confidence intervals that are closest to the nominal b = 1 and zero latency."""

    actuator_gain: float
    latency_s: float


class WindowedChannel(NamedTuple):
    """A channel's change and integral over the window from each grid point; NaN where it has a gap."""

    changes: Floats
    integrals: Floats

    @classmethod
    def from_series(cls, series: TimeSeries, grid: Floats) -> WindowedChannel:
        if len(series.times) < 2:
            return cls(*np.full((2, max(0, len(grid) - WINDOW_STEPS)), np.nan))
        values = np.interp(grid, series.times, series.values, left=np.nan, right=np.nan)
        integral = np.interp(grid, series.times, compute_running_integral(series)) + 0 * values
        return cls(*(signal[WINDOW_STEPS:] - signal[:-WINDOW_STEPS] for signal in (values, integral)))


class AxisRegressionData(NamedTuple):
    """One axis of a neighborhood. The agent itself comes first."""

    s: Sequence[WindowedChannel]
    controls: Sequence[WindowedChannel]
    angular_frequencies: Floats  # of all members' excitation, in rad/s


def compute_running_integral(series: TimeSeries) -> Floats:
    """Return the integral of `series` up to each of its times, under zero-order hold. Gaps count as zero."""
    return np.append(0.0, np.cumsum(np.diff(series.times) * np.nan_to_num(series.values[:-1])))


def estimate_agent_model(axes: Sequence[AxisRegressionData], degree: float) -> AgentModelEstimate | None:
    """Fit the model to all `axes` of an agent with weighted in-degree `degree`.

    Returns None if the data are too short or the model does not fit them.
    """
    projections = [projection for axis in axes if (projection := _project_onto_instruments(axis))]
    if not projections:
        return None
    X, Y = (np.vstack(blocks) for blocks in zip(*projections))
    degrees_of_freedom = len(X) - X.shape[1] - 1
    # With fewer degrees of freedom than coefficients, the residual underestimates the error.
    if degrees_of_freedom < X.shape[1] or not Y.any(axis=0).all():
        return None
    X_inverse = np.linalg.pinv(X, MIN_REGRESSOR_SINGULAR_VALUE)
    residuals = Y - X @ (X_inverse @ Y)
    index = 1 + int(np.argmin((np.sum(residuals**2, axis=0) / np.sum(Y**2, axis=0))[1:-1]))
    # One Gauss-Newton step interpolates between the grid's latencies.
    sensitivity = (residuals[:, index + 1] - residuals[:, index - 1]) / 2
    curvature = max(float(sensitivity @ sensitivity), np.finfo(float).tiny)
    step = float(np.clip(-sensitivity @ residuals[:, index] / curvature, -1, 1))
    y = Y[:, index - 1 : index + 2] @ [step * (step - 1) / 2, 1 - step**2, step * (step + 1) / 2]
    coefficients = X_inverse @ y
    residual_norm = float(np.linalg.norm(y - X @ coefficients))
    if not residual_norm < MAX_RELATIVE_RESIDUAL * np.linalg.norm(y):
        return None
    noise_bound = CONFIDENCE_STANDARD_ERRORS * residual_norm / np.sqrt(degrees_of_freedom)
    gain, gain_bound = coefficients[0] / degree, noise_bound * np.linalg.norm(X_inverse[0]) / degree
    min_latency_s = GRID_PERIOD_S * (LATENCY_STEPS[index] + step - noise_bound / np.sqrt(curvature))
    return AgentModelEstimate(
        float(np.clip(1.0, gain - gain_bound, gain + gain_bound)), max(0.0, float(min_latency_s))
    )


def _project_onto_instruments(axis: AxisRegressionData) -> tuple[Floats, Floats] | None:
    """Return the regressors X, and a column of targets Y for each latency, in a basis of the instruments."""
    changes = axis.s[0].changes
    if len(changes) < len(LATENCY_STEPS):
        return None
    Y = sliding_window_view(changes, len(LATENCY_STEPS))
    indices = np.arange(len(Y)) - LATENCY_STEPS[0]
    X = np.column_stack([channel.integrals[indices] for channel in (*axis.controls, *axis.s)])
    # Dividing by the local RMS keeps the end of a diverging exploration from dominating the fit.
    scales = np.sqrt(np.mean(Y**2, axis=1))
    is_valid = (scales > 0) & np.isfinite(scales + X.sum(axis=1))
    if np.count_nonzero(is_valid) * GRID_PERIOD_S < MIN_DURATION_S:
        return None
    phases = np.outer(GRID_PERIOD_S * indices[is_valid], axis.angular_frequencies)
    Z = np.hstack([np.cos(phases), np.sin(phases)])
    eigenvalues, eigenvectors = np.linalg.eigh(Z.T @ Z)
    is_independent = eigenvalues > MIN_INSTRUMENT_SINGULAR_VALUE**2 * eigenvalues[-1]
    whitening = (eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])).T
    weighted_instruments = Z.T / scales[is_valid]
    return whitening @ (weighted_instruments @ X[is_valid]), whitening @ (weighted_instruments @ Y[is_valid])
