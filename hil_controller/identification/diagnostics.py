"""Checks of the data and of the fit. Each raises PolicyRejectedError with the channel, the cause and a remedy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from hil_controller.common.arrays import Booleans, Floats
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.identification.likelihood import BlockJackknife, WeakFormFit, solve_normal_equations
from hil_controller.identification.options import IdentificationOptions
from hil_controller.identification.preprocessing import Plateaus, compute_standard_deviation, slice_series
from hil_controller.identification.segments import SegmentGrid
from hil_controller.identification.weak_form import EquationLayout, average_windows, differentiate
from hil_controller.signals.time_series import Recording, TimeSeries

CONSTANT_TOLERANCE = 1e-12  # relative range below which a channel varies only by rounding


def check_channels(
    layout: EquationLayout, recordings: Sequence[Recording], options: IdentificationOptions
) -> None:
    """Check that every input varies, that the channels overlap in time, and that no sensor is stuck."""

    def concatenate_values(name: str) -> tuple[Floats, bool]:
        """Return the channel's finite values, and whether they are constant."""
        values = np.concatenate([recording.series[name].values for recording in recordings])
        values = values[np.isfinite(values)]
        return values, bool(np.ptp(values) <= CONSTANT_TOLERANCE * np.abs(values).max())

    for name in (*layout.control_names, *layout.disturbance_names):
        values, is_constant = concatenate_values(name)
        if is_constant:
            alternative = "" if name in layout.control_names else ", or remove it from [disturbances]"
            raise PolicyRejectedError(
                f"{name} has no excitation: it is constant at {values[0]:.4g}; set its `probe`{alternative}",
                needs_more_data=True,
            )
    for name in layout.measurement_names:
        values, is_constant = concatenate_values(name)
        if is_constant:
            raise _create_stuck_sensor_error(name, f"is constant at {values[0]:.4g}")
        # The increments of white noise have twice its variance.
        if np.mean(np.diff(values) ** 2) > 2 * options.diagnostics.max_white_noise_fraction * values.var():
            raise _create_stuck_sensor_error(name, "shows only noise")
    _check_time_overlap(layout, recordings)
    for recording in recordings:
        controls = [recording.series[name] for name in layout.control_names]
        for name in layout.measurement_names:
            _check_constant_interval(name, recording.series[name], controls, options)


def _check_time_overlap(layout: EquationLayout, recordings: Sequence[Recording]) -> None:
    reference, *others = layout.channel_names
    for name in others:
        pairs = [
            (recording.series[reference].times, recording.series[name].times) for recording in recordings
        ]
        if all(first[-1] < second[0] or second[-1] < first[0] for first, second in pairs):
            difference_s = abs(pairs[0][1][0] - pairs[0][0][0])
            raise PolicyRejectedError(
                f"{name} and {reference} do not overlap in time: they start {difference_s:.4g} s apart; set the "
                f"clock of {name} approximately, or synchronize it"
            )


def _check_constant_interval(
    name: str, series: TimeSeries, controls: Sequence[TimeSeries], options: IdentificationOptions
) -> None:
    """Reject a measurement that stops abruptly for a long interval, during which every control stays active."""
    limits = options.diagnostics
    times, values = (column[np.isfinite(series.values)] for column in (series.times, series.values))
    plateaus = Plateaus(values, options.preprocessing)
    index = np.argmax(plateaus.lengths)
    first, last = plateaus.first_indices[index], plateaus.last_indices[index]
    max_fraction = (
        limits.max_final_constant_fraction if last == len(values) - 1 else limits.max_constant_fraction
    )
    if last - first <= max_fraction * len(values):
        return
    is_abrupt = plateaus.stiction_mask[index] or not len(plateaus.transitions)
    if is_abrupt and all(
        compute_standard_deviation(slice_series(control, (times[first], times[last])))
        > limits.min_control_activity * compute_standard_deviation(control)
        for control in controls
    ):
        interval = f"from {times[first] - times[0]:.4g} s to {times[last] - times[0]:.4g} s"
        raise _create_stuck_sensor_error(name, f"is constant at {values[first]:.4g} {interval}")


def _create_stuck_sensor_error(name: str, symptom: str) -> PolicyRejectedError:
    return PolicyRejectedError(
        f"the sensor {name} seems stuck: it {symptom} while the controls vary; check the sensor and its wiring, "
        "or increase the excitation if static friction holds the rig",
        needs_more_data=True,
    )


@dataclass(frozen=True)
class _InputRegression:
    """The regression of one input on other variables. Fractions are of the input's RMS."""

    regressor_names: list[str]
    coefficients: Floats  # standardized
    independent_fraction: float  # the residual
    noise_fraction: float  # the part of the residual that sensor noise can account for


def check_persistent_excitation(fit: WeakFormFit) -> None:
    """Check that each input has a component that neither feedback nor another input explains, under any offset.

    An input passes regardless if the model shows a clear effect of that component. This is the case for a fast
    plant, whose output resembles its delayed input.
    """
    grid, tau, layout, limits = fit.grid, fit.clock_parameters, fit.grid.layout, fit.grid.options.diagnostics
    is_state = np.arange(len(layout.variable_names)) < layout.state_count
    is_any = np.ones_like(is_state)
    effects = fit.effect_to_residual_ratio.max(axis=0)

    def has_unclear_effect(variable: int, regression: _InputRegression) -> bool:
        effect = (regression.independent_fraction - regression.noise_fraction) * effects[variable]
        return bool(effect < limits.min_independent_effect)

    suspects = [
        i for i in layout.input_variables if has_unclear_effect(i, _regress_input(grid, tau, i, is_any))
    ]
    for is_regressor in (is_state, ~is_state, is_any):
        for variable in suspects:
            worst_tau = _maximize_collinearity(grid, tau, variable, is_regressor)
            regression = _regress_input(grid, worst_tau, variable, is_regressor)
            min_fraction = limits.min_independent_fraction + regression.noise_fraction
            if regression.independent_fraction < min_fraction and has_unclear_effect(variable, regression):
                raise _create_collinearity_error(grid, variable, regression)


def _regress_input(grid: SegmentGrid, tau: Floats, variable: int, is_regressor: Booleans) -> _InputRegression:
    """Regress on the other variables, and on the derivatives of the inputs, which absorb small offsets and drifts."""
    layout, limits = grid.layout, grid.options.diagnostics
    values, valid_windows = grid.evaluate_variables(tau), grid.compute_valid_windows(tau)
    if valid_windows.sum() < limits.min_windows_per_variable * len(values):
        return _InputRegression([], np.zeros(0), 1.0, 0.0)
    others = [int(i) for i in np.flatnonzero(is_regressor) if i != variable]
    inputs = [variable, *(i for i in others if i >= layout.state_count)]
    rates = average_windows(differentiate(values[inputs]))
    rows = np.vstack([average_windows(values[[variable, *others]]), rates, rates * grid.ramp])[
        :, valid_windows
    ]
    scales = rows.std(axis=1) + 1e-300
    rows = (rows - rows.mean(axis=1, keepdims=True)) / scales[:, None]
    coefficients = solve_normal_equations(rows[1:] @ rows[1:].T, rows[1:] @ rows[0])
    direct = coefficients[: len(others)]
    noise = limits.window_noise_fraction * np.linalg.norm(
        direct * grid.noise_rms[others] / scales[1 : 1 + len(others)]
    )
    return _InputRegression(
        regressor_names=[layout.variable_names[i] for i in others],
        coefficients=direct,
        independent_fraction=float(np.std(rows[0] - coefficients @ rows[1:])),
        noise_fraction=min(float(noise), 2 * limits.min_independent_fraction),
    )


def _maximize_collinearity(grid: SegmentGrid, tau: Floats, variable: int, is_regressor: Booleans) -> Floats:
    """Return `tau`, with one input's offset moved in each clock model to where the regressors explain it best."""
    tau, channel = tau.copy(), grid.layout.source_channels[variable]
    max_lag = 2 * grid.options.search.scan_range
    lags = np.arange(-max_lag, max_lag + 1)
    for clock, parameters in enumerate(tau):
        segment = grid.get_first_segment(clock)
        values, is_complete = (
            segment.evaluate_variables(parameters),
            segment.compute_complete_mask(parameters),
        )
        X = values[is_regressor & (np.arange(len(values)) != variable)][:, is_complete]
        X = np.vstack([X, np.ones(X.shape[1])])
        parameters[1, channel] = np.median(parameters[1])
        timestamps = segment.compute_timestamps(parameters)[channel, is_complete]
        lagged = np.array([segment.splines[channel].evaluate(timestamps + lag) for lag in lags])
        residuals = lagged - solve_normal_equations(X @ X.T, X @ lagged.T).T @ X
        parameters[0, channel] += lags[np.argmin(np.abs(residuals).sum(axis=1))]
    return tau


def _create_collinearity_error(
    grid: SegmentGrid, variable: int, regression: _InputRegression
) -> PolicyRejectedError:
    layout, min_coefficient = grid.layout, grid.options.diagnostics.min_collinear_coefficient
    collinear_inputs = [
        name
        for name, coefficient in zip(regression.regressor_names, regression.coefficients)
        if name not in layout.state_names and abs(coefficient) > min_coefficient
    ]
    if collinear_inputs:
        cause = f"is collinear with {' and '.join(collinear_inputs)}, so their effects cannot be separated"
        hint = "excite each input independently, or at higher frequencies"
    else:
        cause = "has no independent excitation: it is a function of the states, as under pure feedback"
        hint = "add excitation to it, or increase that excitation's amplitude or bandwidth"
    return PolicyRejectedError(f"{layout.variable_names[variable]} {cause}; {hint}", needs_more_data=True)


def compute_validation_nrmse(fit: WeakFormFit, jackknife: BlockJackknife, is_linear: Booleans) -> Floats:
    """Return each equation's RMS residual on held-out blocks, divided by the RMS of its derivative.

    Windows are sized for the fastest state, so sensor noise can dominate a slow state's derivative. If the residual
    is uncorrelated, the smaller NRMSE after smoothing is used, but only where `is_linear`: noise biases other terms.
    """
    limits, rows = fit.grid.options.diagnostics, fit.rows
    held_out = [
        fit.residuals[:, rows[block]]
        - fit.structure.expand_coefficients(change) @ fit.regressors.terms[:, rows[block]]
        for block, change in zip(jackknife.blocks, jackknife.coefficient_changes)
    ]
    residuals = np.hstack(held_out)[:, np.argsort(np.hstack(jackknife.blocks))]
    signals = np.array([residuals, fit.regressors.derivatives[:, rows]])

    def compute_trimmed_nrmse(residuals: Floats, derivatives: Floats) -> Floats:
        squares = np.sort(residuals**2)[:, : int((1 - limits.trimmed_fraction) * len(rows))]
        return np.asarray(np.sqrt(squares.mean(axis=1) / np.mean(derivatives**2, axis=1)))

    nrmse = compute_trimmed_nrmse(*signals)
    smoothed_nrmse = compute_trimmed_nrmse(*gaussian_filter1d(signals, limits.slow_state_smoothing))
    return np.where(is_linear & (fit.residual_autocorrelation == 0), np.minimum(nrmse, smoothed_nrmse), nrmse)


def check_fit_error(fit: WeakFormFit, validation_nrmse: Floats) -> None:
    """Check each equation's `validation_nrmse`, and its autocorrelated residual in the median window."""
    layout, limits = fit.grid.layout, fit.grid.options.diagnostics
    names, pairs = layout.state_names, layout.measured_rate_indices
    for state, nrmse in zip(layout.equation_states, validation_nrmse):
        if state in pairs and nrmse > limits.max_rate_pair_nrmse:
            raise PolicyRejectedError(
                f"{names[pairs[state]]} is not the rate of {names[state]} under any offset searched; check "
                "`rate_of`, both sensors and their clocks, or increase the excitation if their resolution is coarse",
                needs_more_data=True,
            )
    median_residuals, median_derivatives = (
        np.median(np.abs(signals[:, fit.rows]), axis=1)
        for signals in (fit.residuals, fit.regressors.derivatives)
    )
    median_ratios = (fit.residual_autocorrelation > 0) * median_residuals / median_derivatives
    for state, nrmse, median_ratio in zip(layout.equation_states, validation_nrmse, median_ratios):
        if state in pairs:
            continue
        name, rate_hint = names[state], ""
        if state not in layout.rate_indices.values():
            rate_hint = (
                f'if {name} is a position, add a state with rate_of = "{name}" and derived = true; otherwise '
            )
        if nrmse > limits.max_nrmse:
            raise PolicyRejectedError(
                f"the model does not explain {name} under any offset searched: the validation error is {nrmse:.0%} "
                f"of its derivative; {rate_hint}synchronize the clocks, check that no state or input is missing, or "
                "increase the excitation",
                needs_more_data=True,
            )
        if median_ratio > limits.max_median_residual_ratio:
            raise PolicyRejectedError(
                f"an unmeasured disturbance acts on {name}: the validation error is {nrmse:.0%} of its derivative; "
                f"{rate_hint}measure or remove the disturbance, increase the excitation, or synchronize the clocks "
                "if their offsets are large",
                needs_more_data=True,
            )
