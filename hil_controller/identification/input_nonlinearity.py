"""Static actuator nonlinearities, such as a dead zone or a propeller's square law (a Hammerstein model).

The identified dynamics are affine in the *effect* v = c(u) of each *command* u, where c is monotonic.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import grey_closing, maximum_filter1d, median_filter

from hil_controller.common.arrays import Floats
from hil_controller.identification.likelihood import WeakFormFit, solve_normal_equations
from hil_controller.identification.preprocessing import SLICES_PER_STEP
from hil_controller.identification.term_selection import ForwardSelector
from hil_controller.identification.weak_form import average_windows
from hil_controller.signals.time_series import Recording, TimeSeries

COMMAND_GRID_SIZE = 257  # points at which c is tabulated
BREAKPOINT_COUNT = 63  # candidate locations of a corner: one for every four of those points
DEAD_ZONE_GAIN = 0.2  # fraction of the mean gain below which a command counts as in a dead zone
EDGE_WIDTH = 0.04  # fraction of the range over which estimation rounds the edge of a dead zone
MAX_DEAD_ZONE_WIDTH = 0.25  # fraction of the range; a wider interval of low gain is kept as a feature
MIN_EDGE_GAIN_RATIO = 0.8  # of the largest gain within EDGE_WIDTH; a lower gain is on an edge


@dataclass(frozen=True)
class InputNonlinearity:
    """An increasing piecewise-linear function c, extrapolated linearly. Effects span the range of the commands."""

    commands: Floats
    effects: Floats

    def compute_effect(self, command: Floats) -> Floats:
        return _interpolate_linear(command, self.commands, self.effects)

    def compute_command(self, effect: Floats) -> Floats:
        return _interpolate_linear(effect, self.effects, self.commands)

    def compute_gain(self, command: float) -> float:
        """Return c'(command). In a dead zone and at its edges, return the gain outside, which stability depends on."""
        return float(np.interp(command, self.commands, self._gains))

    @cached_property
    def _gains(self) -> Floats:
        edge_size, zone_size = (
            int(width * len(self.commands)) | 1 for width in (EDGE_WIDTH, MAX_DEAD_ZONE_WIDTH)
        )
        gains = median_filter(np.gradient(self.effects, self.commands), 2 * edge_size + 1, mode="nearest")
        is_regular = gains > np.maximum(
            DEAD_ZONE_GAIN, MIN_EDGE_GAIN_RATIO * maximum_filter1d(gains, edge_size)
        )
        closed: Floats = grey_closing(gains, zone_size, mode="nearest")
        return np.where(is_regular, closed, np.median(gains[is_regular]))


@dataclass(frozen=True)
class InputNonlinearities:
    """The nonlinearities by control index. Any other control is linear. Controls lie along the last axis."""

    by_control: Mapping[int, InputNonlinearity] = field(default_factory=dict)

    def compute_effects(self, commands: Floats) -> Floats:
        effects = commands.copy()
        for j, nonlinearity in self.by_control.items():
            effects[..., j] = nonlinearity.compute_effect(commands[..., j])
        return effects

    def compute_commands(self, effects: Floats) -> Floats:
        commands = effects.copy()
        for j, nonlinearity in self.by_control.items():
            commands[..., j] = nonlinearity.compute_command(effects[..., j])
        return commands

    def compute_gains(self, commands: Floats) -> Floats:
        """Return the local gain of each control at one vector of commands."""
        functions = self.by_control
        return np.array(
            [functions[j].compute_gain(u) if j in functions else 1.0 for j, u in enumerate(commands.tolist())]
        )

    def transform_recording(self, recording: Recording, control_names: Sequence[str]) -> Recording:
        """Return `recording`, with each control's effect in place of its command."""
        series = dict(recording.series)
        for j, nonlinearity in self.by_control.items():
            commands = series[control_names[j]]
            series[control_names[j]] = TimeSeries(
                commands.times, nonlinearity.compute_effect(commands.values)
            )
        return replace(recording, series=series)


def refine_input_nonlinearities(
    fit: WeakFormFit, recordings: Mapping[int, Recording], current: InputNonlinearities
) -> InputNonlinearities | None:
    """Return better nonlinearities than `current`, with which `fit` was made, or None if there are none.

    `recordings` hold the commands, by recording index. Each control is examined in the equation in which its
    effect is largest relative to the residual.
    """
    layout, min_fraction = fit.grid.layout, fit.grid.options.nonlinearity.min_nonlinear_fraction
    refined = {}
    for j, ratios in enumerate(fit.effect_to_residual_ratio.T[layout.state_count :][: layout.control_count]):
        if (
            j in current.by_control or min_fraction * ratios.max() < 1
        ):  # else the residual is too small to hold one
            commands = _sample_commands(fit, recordings, layout.measurement_count + j)
            if nonlinearity := _fit_nonlinearity(
                fit, int(ratios.argmax()), j, commands, current.by_control.get(j)
            ):
                refined[j] = nonlinearity
    return InputNonlinearities({**current.by_control, **refined}) if refined else None


def _sample_commands(fit: WeakFormFit, recordings: Mapping[int, Recording], channel: int) -> Floats:
    """Return the commands, shape (slice, step). They are not smoothed, since mean(c(u)) differs from c(mean(u))."""
    grid, slice_offsets = fit.grid, (np.arange(SLICES_PER_STEP)[:, None] + 0.5) / SLICES_PER_STEP - 0.5
    commands = []
    for segment, tau in zip(grid.segments, fit.clock_parameters[grid.segment_clocks]):
        series = recordings[segment.recording_index].series[grid.layout.channel_names[channel]]
        times, values = (column[np.isfinite(series.values)] for column in (series.times, series.values))
        times_s = segment.midpoint_s + grid.step_s * (
            segment.compute_timestamps(tau)[channel] + slice_offsets
        )
        commands.append(values[np.maximum(np.searchsorted(times, times_s, "right") - 1, 0)])
    return np.hstack(commands)


def _fit_nonlinearity(
    fit: WeakFormFit, equation: int, control: int, commands: Floats, current: InputNonlinearity | None
) -> InputNonlinearity | None:
    """Select basis functions of the command, in addition to the equation's terms, by cross-validation.

    Returns the resulting function, or None if it explains too little or is not plausible for an actuator.
    """
    structure, options = fit.structure, fit.grid.options.nonlinearity
    points = np.linspace(commands.min(), commands.max(), COMMAND_GRID_SIZE)
    command_range = np.quantile(commands, options.command_quantiles)
    if not np.histogram(commands, options.min_level_count, tuple(command_range))[0].all():
        return None
    occupancy, basis = _compute_occupancy(commands, points), _build_basis(points, command_range)
    density, effects = occupancy.mean(axis=1), current.compute_effect(points) if current else points
    modeled = np.array([np.ones(COMMAND_GRID_SIZE), effects])  # the fit has these, so project them out
    basis -= solve_normal_equations(modeled * density @ modeled.T, modeled * density @ basis.T).T @ modeled

    regressors = fit.get_equation_regressors(equation)
    signals = np.vstack([regressors, basis @ occupancy, fit.regressors.derivatives[equation]])
    rows, fixed_count = structure.noise_model.whiten(equation, signals), len(regressors)
    floor = structure.noise_model.variance_floor[equation] * rows.shape[1]
    selected = ForwardSelector(fixed_count, floor, fit.grid.options).select_terms(rows)
    _, initial_squares = _solve_least_squares(rows[np.arange(fixed_count)], rows[-1])
    coefficients, residual_squares = _solve_least_squares(
        rows[np.append(np.arange(fixed_count), selected)], rows[-1]
    )

    variable = fit.grid.layout.state_count + control
    scale = structure.library.scale[variable]
    linear_gain = coefficients[np.searchsorted(structure.equation_terms[equation], 1 + variable)] / scale
    correction = coefficients[fixed_count:] @ basis[selected - fixed_count]
    gains = np.diff(linear_gain * effects + correction)
    gains /= gains.mean()
    strictness = options.refinement_factor if current else 1.0
    if (
        residual_squares + floor
        > (1 - strictness * options.min_explained_fraction) * (initial_squares + floor)
        or np.sqrt(density @ correction**2)
        < strictness * options.min_nonlinear_fraction * abs(linear_gain) * scale
        or np.minimum(gains, 0.0).mean() < -options.max_decrease_fraction
        or np.mean(gains > DEAD_ZONE_GAIN) < options.min_active_fraction
    ):
        return None
    integral = np.append(0.0, np.cumsum(np.maximum(gains, options.min_gain_fraction)))
    return InputNonlinearity(points, points[0] + np.ptp(points) * integral / integral[-1])


def _compute_occupancy(commands: Floats, points: Floats) -> Floats:
    """Return the weighted fraction of each window in which the command is nearest to each point: (point, window).

    The window averages of any function f of the command are then f(points) @ occupancy.
    """
    nearest = np.rint((commands - points[0]) / (points[1] - points[0])).astype(np.intp)
    step_count = commands.shape[1]
    counts = np.bincount(
        (nearest * step_count + np.arange(step_count)).ravel(), minlength=len(points) * step_count
    )
    return average_windows(counts.reshape(len(points), step_count) / SLICES_PER_STEP)


def _build_basis(points: Floats, command_range: Floats) -> Floats:
    """Return smooth functions, symmetric saturations and single corners, evaluated at `points`."""
    v, bounds = (values / np.abs(command_range).max() for values in (points, command_range))
    levels, corners = (
        np.linspace(low, high, BREAKPOINT_COUNT + 2)[1:-1, None] for low, high in ((0, 1), bounds)
    )
    smooth = [v**2, v**3, v * np.abs(v), *np.tanh(np.outer([1, 2, 4], v))]
    return np.vstack([smooth, np.clip(v, -levels, levels), np.maximum(v, corners)])


def _solve_least_squares(rows: Floats, target: Floats) -> tuple[Floats, float]:
    """Return the coefficients and the residual sum of squares."""
    coefficients = solve_normal_equations(rows @ rows.T, rows @ target)
    return coefficients, float(np.sum((target - coefficients @ rows) ** 2))


def _interpolate_linear(x: Floats, xs: Floats, ys: Floats) -> Floats:
    """Like np.interp, but the first and the last segment extend beyond `xs`."""
    left = np.clip(np.searchsorted(xs, x) - 1, 0, len(xs) - 2)
    return np.asarray(ys[left] + (x - xs[left]) * (np.diff(ys) / np.diff(xs))[left])
