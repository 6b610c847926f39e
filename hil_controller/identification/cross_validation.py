"""Statistics of a fit's residuals in the time domain: the sandwich variance inflation, and the held-out fit."""

from dataclasses import dataclass, replace

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.identification.linear_algebra import solve_normal_equations
from hil_controller.identification.prediction_error import (
    Fit,
    InnovationFilter,
    compute_jacobian,
    invert_transform,
    remove_noise_transients,
)
from hil_controller.identification.state_space_result import ValidationSeries

BLOCK_COUNT = 40  # in each segment; short enough that every fold leaves a part of a single step's response
FOLD_COUNT = 5
MIN_HORIZON = 8  # ticks
MAX_HORIZON_GROWTH = 1.5  # time constants of the most unstable pole; errors grow 4.5 times over the horizon


@dataclass(frozen=True)
class ResidualAnalysis:
    variance_inflation: (
        float  # >= 1; how much the parameter covariance understates, for non-white or bursty residuals
    )
    fit: Floats
    series: ValidationSeries


def analyze_residuals(fit: Fit) -> ResidualAnalysis:
    """Compare the scatter of the score with its nominal value, and predict each block from a fit without it."""
    order, size = fit.candidate.order, fit.parameter_count
    sample_scatter, block_grams = np.zeros((size, size)), []
    for index, segment in enumerate(fit.segments):
        spectra = remove_noise_transients(segment, fit.noise.order, compute_jacobian(fit, index))
        columns = _project_out_leading(invert_transform(segment, spectra), order)
        scores = np.einsum("opt,ot->pt", columns[:, :-1], columns[:, -1])
        sample_scatter += scores @ scores.T
        blocks = np.array_split(columns, BLOCK_COUNT, axis=2)
        block_grams.append([(block @ block.transpose(0, 2, 1)).sum(axis=0) for block in blocks])
    grams = np.array(block_grams).reshape(-1, size + 1, size + 1)
    hessian, block_scores = grams[:, :-1, :-1].sum(axis=0), grams[:, :-1, -1] - grams[:, :-1, -1].mean(axis=0)
    scatters = sample_scatter, block_scores.T @ block_scores
    inflation = max(
        1.0, *(float(np.trace(solve_normal_equations(hessian, scatter))) / size for scatter in scatters)
    )

    # One Gauss-Newton step away from each fold stands for a refit without it.
    steps = np.zeros((FOLD_COUNT, size))
    for fold in range(FOLD_COUNT):
        held_out = grams[fold::FOLD_COUNT].sum(axis=0)
        expected_score = grams[:, :-1, -1].sum(axis=0) / FOLD_COUNT
        steps[fold] = solve_normal_equations(hessian - held_out[:-1, :-1], expected_score - held_out[:-1, -1])
    results = [_predict_held_out(fit, index, steps) for index in range(len(fit.segments))]
    measured = np.vstack([series.measured for series in results])
    errors = measured - np.vstack([series.simulated for series in results])
    scores = 1 - np.sqrt(np.mean(errors**2, axis=0)) / measured.std(axis=0)
    return ResidualAnalysis(inflation, scores, max(results, key=lambda series: len(series.times)))


def _project_out_leading(columns: Floats, count: int) -> Floats:
    """Return the other columns (indexed by output, column and tick) without their parts along the first `count`."""
    cross = (columns[:, :count] @ columns.transpose(0, 2, 1)).sum(axis=0)
    return np.asarray(
        columns[:, count:] - solve_normal_equations(cross[:, :count], cross[:, count:]).T @ columns[:, :count]
    )


def _predict_held_out(fit: Fit, index: int, steps: Floats) -> ValidationSeries:
    segment, dataset, (output_count, order) = (
        fit.segments[index],
        fit.segments[index].dataset,
        fit.candidate.C.shape,
    )
    unweighted = replace(fit, noise=InnovationFilter(fit.noise.coefficients[:0], np.eye(output_count)))
    spectra = compute_jacobian(unweighted, index)
    fold_errors = spectra[:, -1:] - steps @ spectra[:, order:-1]
    columns = invert_transform(segment, np.concatenate([spectra[:, :order], fold_errors], axis=1))
    errors, length = _project_out_leading(columns, order), len(segment.ticks)
    growth_rate, horizon = fit.candidate.poles.real.max(), np.inf
    if growth_rate * length > -1:
        horizon = max(
            int(min(length / BLOCK_COUNT, MAX_HORIZON_GROWTH / max(growth_rate, 1e-300))), MIN_HORIZON
        )
        errors = _subtract_extrapolation(errors, fit, horizon)
    folds = np.concatenate(
        [
            np.full(len(block), number % FOLD_COUNT)
            for number, block in enumerate(np.array_split(segment.ticks, BLOCK_COUNT))
        ]
    )
    shifts = fit.candidate.shifts
    outputs = np.array([segment.sample_output(each, shifts) for each in range(output_count)])
    inputs = [
        segment.sample_input(each, np.zeros_like(shifts))[0]
        for each in range(output_count, len(dataset.names))
    ]
    signals = np.vstack([outputs, *inputs]).T * dataset.scales + dataset.means
    simulated = (
        signals[:, :output_count] - errors[:, folds, np.arange(length)].T * dataset.scales[:output_count]
    )
    times = np.interp(segment.ticks, *segment.record.tick_times)
    return ValidationSeries(
        times, signals[:, output_count:], signals[:, :output_count], simulated, horizon * dataset.period
    )


def _subtract_extrapolation(errors: Floats, fit: Fit, horizon: int) -> Floats:
    """Turn output errors into the errors of predictions that restart every `horizon` ticks.

    Each restart estimates the slow modes' state from the preceding window, and extrapolates their free response.
    """
    poles = fit.candidate.poles[fit.candidate.poles.real * horizon > -1]
    responses = np.exp(np.outer(np.arange(2 * horizon), poles))
    basis = np.column_stack([responses.real, responses.imag[:, poles.imag > 0]])
    if np.abs(poles).min() * horizon > 0.3:  # no pole is slow enough to stand for a constant offset
        basis = np.column_stack([basis, np.ones(2 * horizon)])
    extrapolation = basis @ np.linalg.pinv(basis[:horizon], rcond=1e-6)
    length = errors.shape[-1]
    windows = np.pad(errors, ((0, 0), (0, 0), (0, -length % horizon))).reshape(*errors.shape[:2], -1, horizon)
    predicted = np.concatenate(
        [windows[:, :, :1] @ extrapolation[:horizon].T, windows[:, :, :-1] @ extrapolation[horizon:].T],
        axis=2,
    )
    return np.asarray((windows - predicted).reshape(*errors.shape[:2], -1)[..., :length])
