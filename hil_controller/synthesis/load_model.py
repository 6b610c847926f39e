"""The nonlinear part of the inverse dynamics: gravity, varying inertia, Coriolis forces, drag and friction.

The *load* is the part of a recorded control that the linear inverse of the recorded motion does not explain:

    load[k] = u[k] - (K y)[k] = sum over t of weights[t] phi_t(y, y', y'', sign y')[k + lead]

The same holds for each measurement that is not tracked. The terms phi are chosen by forward selection, and weighted
in each frequency band by the inverse of the residual's power (feasible generalized least squares). Sensor noise,
unmeasured loads and the linear model's error near a resonance therefore count little.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement, product
from math import ceil, floor, pi
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.fft import dct, idct, next_fast_len

from hil_controller.common.arrays import Floats, Indices
from hil_controller.synthesis.inverse_kernel import LinearInverse
from hil_drivers.inverse_model import ACCELERATION, DIRECTION, VELOCITY, MotionScales, evaluate_terms

type Term = tuple[int, ...]

EDGE_RADIANS = 12.0  # of the cutoff, dropped at each end of a segment, where the smoothing lacks data
EDGE_FRACTION = 0.04  # of a segment, if that is more; the transients of slow zeros decay in it
MAX_STRIDE_RADIANS = 0.7  # of the cutoff between two rows of the regression; products of terms alias little
MAX_ROW_COUNT = 12_000  # of the regression; bounds its time
MIN_ROW_COUNT = 24  # of a segment
# The highest degree in the positions of a term without a rate, and of the factor of one with a rate. Degree 5 gives a
# sine within 0.5% over +-2 rad. The first pair with at most MAX_LIBRARY_SIZE terms is used.
DEGREES = (5, 3), (4, 2), (3, 2), (3, 1), (2, 1), (2, 0), (1, 0)
MAX_LIBRARY_SIZE = 300
MAX_SELECTED_COUNT = 48  # terms of one output
FRICTION_WIDTHS = 0.01, 0.03, 0.1, 0.3  # candidates, as fractions of the RMS velocity
LAG_TICKS = (
    0,
    1,
    2,
    3,
    5,
    8,
    12,
    18,
)  # candidates for the lag from a control to the load, beyond the dead time
TAPER_FRACTION = 0.03  # of a segment, at each end; keeps amplified noise from leaking into the low bands
BAND_RATIO, MIN_BAND_SIZE = 1.5, 40  # of adjacent band edges; coefficients in a band, for a power within 25%
# Of a signal's power in a band. A larger residual is amplified sensor noise, which would bias the terms with rates.
MAX_RESIDUAL_FRACTION = 0.5
MIN_RESIDUAL_FRACTION = 1e-4  # of that power: no band is trusted to better than 1%
MIN_POWER = 1e-12  # of the strongest band's; covers a band without any signal
REWEIGHTING_COUNT = 3
RIDGE = 1e-7  # of each term's power, in the fit on all terms; some are nearly collinear along a path
# A term must lower the weighted sum of squares by this much (3.2 standard errors), and by this fraction of it.
MIN_IMPROVEMENT, MIN_IMPROVEMENT_FRACTION = 10.0, 0.002
DEGREE_PREFERENCE = 0.85  # factor on a term's improvement for each variable; low degrees extrapolate better
DRAG_PREFERENCE = 0.05  # drag resembles viscous friction within the data, and differs widely at higher speeds
TYPICAL_POSITION = 0.75  # of the explored half range; the excitation adds the rest to a path's range
COLLINEARITY_TOLERANCE = 1e-6  # of a term's power; with less outside the selected terms, it is redundant


class LoadModel(NamedTuple):
    scales: MotionScales
    terms: tuple[Term, ...]
    weights: Floats  # terms x (measurements, controls)
    lead_ticks: Indices


class _Segment(NamedTuple):
    """Smoothed signals with a row for each tick."""

    deviations: Floats  # of the tracked measurements from the center of their range
    signals: Floats  # the measurements and controls
    loads: Floats  # the part of `signals` that the linear inverse does not explain
    rows: Indices  # the ticks that enter the regression


def fit_load_model(inverse: LinearInverse, tables: Sequence[Floats]) -> LoadModel | None:
    """Fit the loads, or return None if the data are too short.

    Each table is free of gaps, and has a row for each tick with the measurements and then the inputs' effects.
    """
    model, tracked = inverse.model, inverse.tracked
    y_count, m = len(inverse.output_scale), len(inverse.control_scale)
    delays_s = np.append(np.zeros(y_count), model.input_delays[:m] + model.output_delays[tracked].mean())
    dead_ticks = np.floor(delays_s * inverse.rate_hz).astype(int)
    positions = np.vstack(tables)[:, tracked]
    center = (positions.max(axis=0) + positions.min(axis=0)) / 2
    segments = _build_segments(inverse, tables, center, int(dead_ticks.max()) + max(LAG_TICKS))
    if not segments:
        return None
    velocity, acceleration = (
        np.vstack([np.diff(each.deviations, order, axis=0)[each.rows] for each in segments]).std(axis=0)
        for order in (1, 2)
    )
    if not acceleration.all():
        return None
    scales = MotionScales(
        center=tuple(center.tolist()),
        position=tuple(inverse.output_scale[tracked].tolist()),
        velocity=tuple(velocity.tolist()),
        acceleration=tuple(acceleration.tolist()),
        friction_velocity=(),
    )
    regressions = {
        output: _Regression(segments, output, int(dead_ticks[output]), inverse.cutoff)
        for output in range(y_count + m)
        if output not in tracked
    }

    # The friction's width enters nonlinearly. It is searched with the terms of low degree.
    def compute_loss(candidate: MotionScales) -> float:
        features = _transform_terms(segments, candidate, _list_terms(len(tracked), 2, 0))
        return sum(regression.compute_least_loss(features) for regression in regressions.values())

    candidates = (
        replace(scales, friction_velocity=tuple((width * velocity).tolist())) for width in FRICTION_WIDTHS
    )
    scales = min(candidates, key=compute_loss)

    libraries = (_list_terms(len(tracked), *degrees) for degrees in DEGREES)
    library = next((each for each in libraries if len(each) <= MAX_LIBRARY_SIZE), [()])
    features = _transform_terms(segments, scales, library)
    preferences = DEGREE_PREFERENCE ** np.array(list(map(len, library)))
    preferences[[len(term) == 3 and term[-1] >= DIRECTION * len(tracked) for term in library]] = (
        DRAG_PREFERENCE
    )
    weights, lead_ticks = np.zeros((len(library), y_count + m)), np.zeros(y_count + m, np.intp)
    weights[0, tracked] = center
    for output, regression in regressions.items():
        weights[:, output], lead_ticks[output] = regression.fit_terms(features, preferences)
    used = [0, *(1 + np.flatnonzero(weights[1:].any(axis=1)))]
    return LoadModel(scales, tuple(library[t] for t in used), weights[used], lead_ticks)


def extract_nonlinear_terms(load: LoadModel, *, includes_friction: bool) -> LoadModel:
    """Return the terms of degree 2 and above, less their mean inertia, so that the rest is a central linear model."""
    p = len(load.scales.center)
    weights: dict[tuple[int, ...], Floats] = {(): np.zeros(load.weights.shape[1])}
    for term, row in zip(load.terms, load.weights):
        if len(term) > 1 or (includes_friction and sum(term) >= DIRECTION * p):
            weights[term] = row
        if len(term) > 1 and term[0] // p == ACCELERATION:
            powers = np.bincount(term[1:])
            mean = np.prod((powers % 2 == 0) * TYPICAL_POSITION**powers / (powers + 1))
            weights[term[:1]] = weights.get(term[:1], 0.0) - mean * row
    return load._replace(terms=tuple(weights), weights=np.array(list(weights.values())))


def compute_loads(inverse: LinearInverse, load: LoadModel, positions: Floats) -> Floats:
    """Return the sum of the terms by tick and output, without the lead.

    `positions` has the tracked measurements for each tick. The first and the last tick are dropped.
    """
    smoothing = inverse.compute_smoothing(pi * np.arange(len(positions)) / len(positions))
    deviations = idct(dct(positions - load.scales.center, axis=0) * smoothing[:, None], axis=0)
    return np.asarray(evaluate_terms(load.terms, load.scales.compute_variables(deviations)).T @ load.weights)


def _build_segments(
    inverse: LinearInverse, tables: Sequence[Floats], center: Floats, max_lead: int
) -> list[_Segment]:
    """Apply the smoothing and the linear inverse to the even periodic extension of each table."""
    y_count, m = len(inverse.output_scale), len(inverse.control_scale)
    stride = max(1, floor(MAX_STRIDE_RADIANS / inverse.cutoff), sum(map(len, tables)) // MAX_ROW_COUNT)
    segments = []
    for table in tables:
        edge = ceil(max(EDGE_RADIANS / inverse.cutoff, EDGE_FRACTION * len(table)))
        rows = np.arange(edge + max_lead, len(table) - edge, stride)
        if len(rows) < MIN_ROW_COUNT:
            continue
        fft_length = next_fast_len(2 * len(table), real=True)
        frequencies = inverse.select_passband(fft_length)
        extended = np.pad(np.vstack([table, table[::-1]]), ((0, fft_length - 2 * len(table)), (0, 0)), "edge")
        spectra = np.fft.rfft(extended, axis=0)[: len(frequencies)]
        spectra *= inverse.compute_smoothing(frequencies)[:, None]
        path, signals = spectra[:, inverse.tracked], spectra[:, : y_count + m]
        path[0] -= center * fft_length
        from_path, from_inputs = inverse.compute_responses(frequencies)
        inputs = spectra[:, y_count:].copy()
        inputs[0] = 0.0  # the inputs' means are part of the operating point
        loads = signals - np.matvec(from_path, path) - np.matvec(from_inputs, inputs)
        series = (np.fft.irfft(each, fft_length, axis=0)[: len(table)] for each in (path, signals, loads))
        segments.append(_Segment(next(series), next(series), next(series), rows))
    return segments


def _list_terms(p: int, static_degree: int, factor_degree: int) -> list[Term]:
    """Return the terms of rigid-body dynamics for p positions, with drag and friction. The first is the constant."""

    def list_monomials(max_degree: int) -> list[Term]:
        return [term for d in range(max_degree + 1) for term in combinations_with_replacement(range(p), d)]

    velocities, accelerations, directions = (
        range(kind * p, (kind + 1) * p) for kind in (VELOCITY, ACCELERATION, DIRECTION)
    )
    groups: list[tuple[list[Term], int]] = [
        ([()], static_degree),
        ([(a,) for a in accelerations], factor_degree),
        ([(v,) for v in velocities], min(factor_degree, 2)),
        (list(combinations_with_replacement(velocities, 2)), min(factor_degree, 2)),
        ([(sign,) for sign in directions], min(factor_degree, 1)),
        ([(v, v, sign) for v, sign in zip(velocities, directions)], 0),
    ]
    return [
        factor + monomial
        for factors, degree in groups
        for factor, monomial in product(factors, list_monomials(degree))
    ]


def _transform_terms(segments: Sequence[_Segment], scales: MotionScales, terms: Sequence[Term]) -> Floats:
    variables = (scales.compute_variables(each.deviations)[:, each.rows - 1] for each in segments)
    return _transform_series([evaluate_terms(tuple(terms), each) for each in variables])


def _transform_series(series: Sequence[Floats]) -> Floats:
    """Join the orthonormal cosine transforms of each segment's tapered series, along the last axis."""
    transforms = []
    for each in series:
        distances = 0.5 - np.abs((np.arange(each.shape[-1]) + 0.5) / each.shape[-1] - 0.5)
        taper = np.sin(pi / 2 * np.minimum(distances / TAPER_FRACTION, 1.0)) ** 2
        transforms.append(dct(each * taper, norm="ortho"))
    return np.concatenate(transforms, axis=-1)


class _Regression:
    """The fit of one output's load, on its cosine coefficients below the cutoff."""

    def __init__(self, segments: Sequence[_Segment], output: int, dead_ticks: int, cutoff: float) -> None:
        self._leads = dead_ticks + np.array(LAG_TICKS)
        frequencies = np.concatenate(
            [pi * np.arange(len(each.rows)) / np.ptp(each.rows) for each in segments]
        )
        self._mask = frequencies < cutoff
        self._bands = _assign_bands(frequencies[self._mask])
        loads = [each.loads[each.rows - self._leads[:, None], output] for each in segments]
        signals = [each.signals[each.rows, output] for each in segments]
        self._loads = _transform_series(loads)[:, self._mask]
        centered_signal, centered_load = (
            _transform_series([each - np.concatenate(series).mean() for each in series])[self._mask]
            for series in (signals, [each[0] for each in loads])
        )
        self._signal_power = self._average_bands(centered_signal**2)
        self._initial_weights = self._compute_weights(self._average_bands(centered_load**2))

    def compute_least_loss(self, features: Floats) -> float:
        """Return the loss of the fit on all `features`, at the best lead."""
        return float(self._fit_all_terms(features[:, self._mask], self._initial_weights)[0].min())

    def fit_terms(self, features: Floats, preferences: Floats) -> tuple[Floats, int]:
        """Return the weight of each term, and the lead. A lead beyond the dead time must be significant.

        The bands are weighted by the residual of the fit on all terms. That of a sparser fit would include the
        missing terms, and so hide them.
        """
        features, weights = features[:, self._mask], self._initial_weights
        for _ in range(REWEIGHTING_COUNT):
            losses, powers = self._fit_all_terms(features, weights)
            best = int(np.argmin(losses + MIN_IMPROVEMENT * (self._leads > self._leads[0])))
            weights = self._compute_weights(powers[best])
        threshold = max(MIN_IMPROVEMENT, MIN_IMPROVEMENT_FRACTION * np.count_nonzero(weights))
        gram, moments = features * weights @ features.T, features @ (weights * self._loads[best])
        return _select_terms(gram, moments, threshold, preferences), int(self._leads[best])

    def _fit_all_terms(self, features: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return, for each lead, the negative log likelihood times 2 and the unbiased residual power."""
        gram = features * weights @ features.T
        projector = np.linalg.solve(gram + np.diag(RIDGE * np.diag(gram) + np.finfo(float).tiny), features)
        residuals = self._loads - self._loads * weights @ projector.T @ features
        freedom = self._average_bands(np.maximum(1 - weights * np.sum(projector * features, axis=0), RIDGE))
        powers = np.array([self._average_bands(residual**2) for residual in residuals]) / freedom
        return np.log(self._add_power_floor(powers))[:, weights > 0].sum(axis=1), powers

    def _compute_weights(self, residual_power: Floats) -> Floats:
        is_reliable = (residual_power < MAX_RESIDUAL_FRACTION * self._signal_power) | (self._bands == 0)
        return np.asarray(is_reliable / self._add_power_floor(residual_power))

    def _add_power_floor(self, power: Floats) -> Floats:
        floor = MIN_RESIDUAL_FRACTION * self._signal_power + MIN_POWER * (self._signal_power.max() or 1.0)
        return np.asarray(power + floor)

    def _average_bands(self, values: Floats) -> Floats:
        """Return, for each coefficient, the mean of `values` over its band."""
        return np.asarray((np.bincount(self._bands, values) / np.bincount(self._bands))[self._bands])


def _assign_bands(frequencies: Floats) -> Indices:
    """Return the band of each frequency. The first band has MIN_BAND_SIZE members, and each next one more."""
    ranks = np.argsort(np.argsort(frequencies))
    first_edge = MIN_BAND_SIZE / (BAND_RATIO - 1)
    return np.floor(np.log1p(ranks / first_edge) / np.log(BAND_RATIO)).astype(np.intp)


def _select_terms(gram: Floats, moments: Floats, threshold: float, preferences: Floats) -> Floats:
    """Return least-squares weights by forward selection and backward elimination. Term 0 is always selected."""
    norms = np.sqrt(np.diag(gram)) + np.finfo(float).tiny
    gram, moments = gram / norms / norms[:, None], moments / norms
    selected, remaining_gram, remaining_moments = [0], gram, moments
    while len(selected) < MAX_SELECTED_COUNT:
        column = remaining_gram[selected[-1]] / remaining_gram[selected[-1], selected[-1]]
        remaining_moments = remaining_moments - column * remaining_moments[selected[-1]]
        remaining_gram = remaining_gram - np.outer(column, remaining_gram[selected[-1]])
        powers = np.diag(remaining_gram)
        improvements = remaining_moments**2 / np.where(powers > COLLINEARITY_TOLERANCE, powers, np.inf)
        improvements *= preferences
        if improvements.max() < threshold:
            break
        selected.append(int(np.argmax(improvements)))
    while True:
        covariance = np.linalg.inv(gram[np.ix_(selected, selected)])
        solution = covariance @ moments[selected]
        significance = (solution**2 / np.diag(covariance))[1:]
        if significance.min(initial=np.inf) >= threshold:
            weights = np.zeros(len(moments))
            weights[selected] = solution
            return np.asarray(weights / norms)
        del selected[1 + int(np.argmin(significance))]
