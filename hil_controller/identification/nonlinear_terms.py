"""Static nonlinearities that would otherwise bias the linear model: input curves, friction and powers of outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.identification.linear_algebra import solve_normal_equations
from hil_controller.identification.prediction_error import (
    Candidate,
    Fit,
    StateTerm,
    compute_information,
    invert_transform,
    multiply_real,
    restore_all_bins,
)
from hil_controller.identification.sampled_data import CurveExpansion, Segment
from hil_controller.identification.structure_search import (
    compute_criterion,
    compute_penalty,
    reevaluate,
    refine_fit,
)

FRICTION = "friction"
POWERS = {"square": 2, "cube": 3}  # of an output; together they approximate the sine of a pendulum's angle
CURVE_POINT_COUNT = 97
CURVE_INTERVAL_COUNT = 12  # of a piecewise linear curve
MIN_LEVEL_FRACTION = 0.01  # of the samples in a twelfth of an input's range, for it to count as a level
MIN_NONLINEAR_GAIN = 0.02  # of the innovations' variance; a weaker nonlinearity cannot bias the linear part
# Loss; in an oversampled log, most of that variance is noise above the plant's band.
MAX_NONLINEAR_THRESHOLD = 80.0
RATE_SMOOTHING = 0.02  # of the RMS rate; the width of the transition of sign(rate)


def predict_outputs(fit: Fit, index: int) -> tuple[Floats, Floats]:
    """Return each output's mean and change in the intervals [k, k + 1], predicted from the samples up to k.

    Terms that were computed from smoothed measurements would contain the noise that they are meant to explain.
    """
    segment = fit.segments[index]
    outputs = np.array(
        [segment.sample_output(each, fit.candidate.shifts) for each in range(len(fit.candidate.C))]
    )
    innovations = multiply_real(np.linalg.cholesky(fit.noise.covariance), fit.compute_innovations(index))
    predicted = outputs - invert_transform(segment, innovations)
    # The Kalman filter's estimate keeps the part of an innovation that is not white sensor noise.
    noise_fractions = np.minimum(
        fit.noise.compute_white_variances(segment) / np.diag(fit.noise.covariance), 1.0
    )
    filtered = outputs - noise_fractions[:, None] * (outputs - predicted)
    changes = predicted[:, 1:] - filtered[:, :-1]
    changes = np.column_stack([changes, changes[:, -1]])
    return filtered + changes / 2, changes


def build_terms(fit: Fit, keys: Sequence[tuple[str, int]]) -> tuple[StateTerm, ...]:
    """Compute the terms with these kinds and outputs from the predictions of `fit`."""
    fit = restore_all_bins(fit)
    predictions = {segment.key: predict_outputs(fit, index) for index, segment in enumerate(fit.segments)}
    terms = []
    for kind, output in keys:
        if kind == FRICTION:
            width = (
                RATE_SMOOTHING * np.concatenate([rates[output] for _, rates in predictions.values()]).std()
            )
            samples = {key: np.tanh(rates[output] / width) for key, (_, rates) in predictions.items()}
        else:
            samples = {key: means[output] ** POWERS[kind] for key, (means, _) in predictions.items()}
        terms.append(StateTerm(kind, output, samples))
    return tuple(terms)


def update_terms(fit: Fit) -> Fit:
    """Recompute the state terms from the fit's own predictions, if that improves it."""
    if not fit.candidate.terms:
        return fit
    terms = build_terms(fit, [(term.kind, term.output) for term in fit.candidate.terms])
    updated = reevaluate(fit, replace(fit.candidate, terms=terms))
    return updated if updated and updated.loss < fit.loss else fit


def _build_curves(segments: Sequence[Segment], channel: int) -> Iterator[CurveExpansion]:
    """Yield a quadratic, a cubic and a piecewise linear curve, as far as the input's levels determine them."""
    records = {segment.record_index: segment.record for segment in segments}
    values = np.concatenate([record.channels[channel].values for record in records.values()])
    commands = np.linspace(values.min(), values.max(), CURVE_POINT_COUNT)
    weights = np.histogram(values, CURVE_POINT_COUNT)[0] / len(values)
    is_level = np.histogram(values, CURVE_INTERVAL_COUNT)[0] > MIN_LEVEL_FRACTION * len(values)
    level_count = int(
        is_level.sum() - 2 * (is_level[[0, -1]].all() and is_level.sum() <= 4 and is_level[[1, -2]].all())
    )
    knots = commands[:: (CURVE_POINT_COUNT - 1) // CURVE_INTERVAL_COUNT][1:-1][is_level[1:] | is_level[:-1]]
    bases = [
        (commands ** np.arange(2, degree + 1)[:, None], True) for degree in (2, 3) if level_count > degree
    ]
    if level_count >= CURVE_INTERVAL_COUNT // 2:
        bases.append((np.abs(commands - knots[:, None]), False))
    linear = np.array([np.ones_like(commands), commands])
    for basis, is_smooth in bases:
        projection = np.linalg.solve((linear * weights) @ linear.T, (linear * weights) @ basis.T)
        yield CurveExpansion(commands, basis - projection.T @ linear, np.zeros(len(basis)), is_smooth)


def _list_extensions(fit: Fit) -> Iterator[Candidate]:
    candidate, dataset = fit.candidate, fit.segments[0].dataset
    for channel in range(dataset.output_count, dataset.output_count + dataset.control_count):
        present = candidate.curves.get(channel)
        for curve in _build_curves(fit.segments, channel):
            if present is None or len(curve.basis) > len(present.basis):
                if present:
                    effect = present.coefficients @ present.basis
                    curve = replace(curve, coefficients=np.linalg.lstsq(curve.basis.T, effect)[0])
                yield replace(candidate, curves={**candidate.curves, channel: curve})
    for index in np.flatnonzero(~candidate.free_shifts):
        if index != dataset.reference:
            yield replace(
                candidate, free_shifts=candidate.free_shifts | (np.arange(dataset.shift_count) == index)
            )
    keys = {(kind, output) for kind in (FRICTION, *POWERS) for output in range(dataset.output_count)}
    for term in build_terms(fit, sorted(keys - {(term.kind, term.output) for term in candidate.terms})):
        free_B = np.column_stack([candidate.free_B, np.ones(candidate.order, bool)])
        yield replace(candidate, terms=(*candidate.terms, term), free_B=free_B)


def _predict_decrease(fit: Fit) -> float:
    hessian, gradient = compute_information(fit)
    return float(gradient @ solve_normal_equations(hessian, gradient))


def add_nonlinear_terms(fit: Fit) -> Fit:
    """Add terms by forward selection with score tests. Return `fit` itself if none is needed."""
    while True:
        options, baseline = [], _predict_decrease(fit)
        for candidate in _list_extensions(fit):
            B = np.pad(fit.B, ((0, 0), (0, candidate.free_B.shape[1] - fit.B.shape[1])))
            extended = replace(fit, candidate=candidate, B=B)
            cost = compute_penalty(fit) * (extended.parameter_count - fit.parameter_count)
            options.append((_predict_decrease(extended) - baseline - cost, candidate))
        threshold = max(
            min(MIN_NONLINEAR_GAIN * fit.sample_count, MAX_NONLINEAR_THRESHOLD), compute_penalty(fit)
        )
        gain, best = max(options, key=lambda option: option[0], default=(0.0, None))
        trial = reevaluate(fit, best) if gain > threshold else None
        if trial is None:
            return fit
        trial = update_terms(refine_fit(trial))
        if compute_criterion(trial) > compute_criterion(fit) - threshold:
            return fit
        fit = trial
