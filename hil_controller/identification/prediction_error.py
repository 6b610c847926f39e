"""Maximum-likelihood fit of a continuous-time state-space model with a Box-Jenkins noise model.

With time in ticks, the plant is x' = A x + B u, y = C x + v, and the innovations are e = W(z) v, where
W = I - sum_k N_k phi_k(z) and the phi_k are fixed, strictly causal filters. The loss is twice the negative log
likelihood of N samples,

    N log det cov(e) + 2 N sum_i max(Re eig_i(A), 0),

which is valid in closed loop and for unstable plants. It is evaluated on the DFT of each segment, with free
transient terms that account exactly for the unknown initial and final states. B, the transients and W are found by
linear least squares; A, C, the shifts and the input curves by Levenberg-Marquardt (variable projection).
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isfinite

import numpy as np
from numpy.typing import NDArray
from scipy.fft import irfft
from scipy.linalg import expm

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import Complexes
from hil_controller.identification.linear_algebra import (
    RIDGE,
    balance_matrix,
    compute_eigenvalues,
    compute_schur_form,
    eliminate_leading,
    invert_covariance,
    solve_normal_equations,
)
from hil_controller.identification.sampled_data import CurveExpansion, Segment

type Mask = NDArray[np.bool_]

MAX_POLE_MAGNITUDE = 6.0  # rad/tick; a faster mode settles within one sample, and is a delay
# Loss per noise parameter; near AIC, as too simple a noise model biases closed-loop fits.
NOISE_TERM_PENALTY = 3.0
TRANSIENT_RIDGE = 1e-3  # keeps the plant's and the noise model's transients from growing and cancelling
GAUSS_NODES = 0.5 + np.sqrt(0.15) * np.array([-1.0, 0.0, 1.0])  # Gauss-Legendre quadrature on [0, 1]
GAUSS_WEIGHTS = np.array([5.0, 8.0, 5.0]) / 18
# Loss per squared relative change; the least whose step is short enough is used.
DAMPINGS = 4.0 ** np.arange(-2, 16)
MAX_STEP_TRIALS = 4
METRIC_GRID = np.linspace(0, 1, 24)  # logarithmic, from the Nyquist frequency down to 10 rad per record


@dataclass(frozen=True)
class StateTerm:
    """A nonlinear function of one output or of its rate, which drives the plant as one more input."""

    kind: str
    output: int
    samples: Mapping[tuple[int, float], Floats]  # by segment key, the mean in each interval [k, k + 1]
    _spectra: dict[Segment, Complexes] = field(default_factory=dict)

    def compute_spectrum(self, segment: Segment) -> Complexes:
        if segment not in self._spectra:
            self._spectra[segment] = segment.transform(self.samples[segment.key])
        return self._spectra[segment]


@dataclass(frozen=True)
class Candidate:
    """A model structure, and the values of the parameters that enter nonlinearly.

    (A, C) is in observability form: the state holds output i and its first `indices[i] - 1` derivatives, so the
    entries of B are Markov parameters, and leading zeros in them are relative degrees.
    """

    indices: tuple[int, ...]
    A: Floats
    C: Floats
    free_A: Mask
    free_B: Mask  # a column for each input, then for each state term
    shifts: Floats
    free_shifts: Mask
    min_shifts: Floats
    nominal_shifts: Floats  # the values that the shifts take unless the data require others
    curves: Mapping[int, CurveExpansion] = field(default_factory=dict)  # by channel index
    terms: tuple[StateTerm, ...] = ()

    @property
    def order(self) -> int:
        return len(self.A)

    @cached_property
    def poles(self) -> Complexes:
        return compute_eigenvalues(self.A)

    @property
    def is_admissible(self) -> bool:
        """Whether every pole is below the Nyquist frequency, and slow enough to show in the samples."""
        return bool(np.abs(self.poles).max() <= MAX_POLE_MAGNITUDE and self.poles.imag.max() <= np.pi)

    @cached_property
    def free_C(self) -> Mask:
        """An output with no state of its own is a free combination of the others' states."""
        return np.repeat(np.equal(self.indices, 0)[:, None], self.order, axis=1)

    def pack_parameters(self) -> Floats:
        coefficients = (curve.coefficients for curve in self.curves.values())
        return np.concatenate(
            [self.A[self.free_A], self.C[self.free_C], self.shifts[self.free_shifts], *coefficients]
        )

    def pack_lower_bounds(self) -> Floats:
        bounds = np.full(len(self.pack_parameters()), -np.inf)
        bounds[self.shift_slice] = self.min_shifts[self.free_shifts]
        return bounds

    @cached_property
    def shift_slice(self) -> slice:
        """Where the free shifts are in the parameter vector."""
        start = int(self.free_A.sum() + self.free_C.sum())
        return slice(start, start + int(self.free_shifts.sum()))

    def unpack_parameters(self, parameters: Floats) -> Candidate:
        A, C, shifts = self.A.copy(), self.C.copy(), self.shifts.copy()
        start, stop = np.count_nonzero(self.free_A), self.shift_slice.stop
        A[self.free_A], C[self.free_C] = parameters[:start], parameters[start : self.shift_slice.start]
        shifts[self.free_shifts], curves = parameters[self.shift_slice], {}
        for index, curve in self.curves.items():
            start, stop = stop, stop + len(curve.coefficients)
            curves[index] = replace(curve, coefficients=parameters[start:stop])
        return replace(self, A=A, C=C, shifts=np.maximum(shifts, self.min_shifts), curves=curves)


@dataclass(frozen=True)
class InnovationFilter:
    """W(z) = I - sum_k coefficients[k] phi_k(z), and the covariance of the innovations."""

    coefficients: Floats
    covariance: Floats

    @property
    def order(self) -> int:
        return len(self.coefficients)

    def apply_step(self, step: Floats) -> InnovationFilter:
        """Add a step that is ordered by whitened output, filter and output."""
        rows = step.reshape(len(self.covariance), self.order, len(self.covariance)).transpose(1, 0, 2)
        return replace(self, coefficients=self.coefficients + np.linalg.cholesky(self.covariance) @ rows)

    def compute_white_variances(self, segment: Segment) -> Floats:
        """Return the level of each output's noise spectrum in the top third of the band."""
        top_bins = np.flatnonzero(3 * segment.bins > len(segment.ticks))
        whitener = self.compute_whitener(segment)[:, :, top_bins[:: len(top_bins) // 30 + 1]]
        return np.asarray((np.abs(np.linalg.inv(whitener.transpose(2, 0, 1))) ** 2).sum(axis=2).mean(axis=0))

    @cached_property
    def _inverse_root(self) -> Floats:
        return np.asarray(np.linalg.inv(np.linalg.cholesky(self.covariance)))

    def compute_whitener(self, segment: Segment) -> Complexes:
        """Return covariance^(-1/2) W at the segment's bins, indexed by row, column and bin."""
        scale = self._inverse_root
        weights = (scale @ self.coefficients).transpose(1, 2, 0)
        return np.asarray(scale[:, :, None] - multiply_real(weights, segment.noise_basis[: self.order]))


class SampledDynamics:
    """The zero-order-hold discretization of (A, C), evaluated at many frequencies through a Schur form."""

    def __init__(self, A: Floats, C: Floats) -> None:
        order = len(A)
        self.C = C
        balanced, self._scales = balance_matrix(A)
        self._generator = np.eye(3 * order, k=order)
        self._generator[:order, :order] = balanced
        self.transition, self.mean_gain, self.slope_gain = self.integrate(1.0)
        self._triangle, unitary = compute_schur_form(self.transition * self._scales / self._scales[:, None])
        self._from_schur, self._to_schur = self._scales[:, None] * unitary, unitary.conj().T / self._scales
        self._last_resolvent: tuple[Complexes, Complexes] | None = None

    def integrate(self, duration: float) -> tuple[Floats, Floats, Floats]:
        """Return the maps to x(duration) from x(0), and from b0 and b1 in x' = A x + b0 + b1 (t - 1/2)."""
        order = len(self._scales)
        blocks = expm(self._generator * duration)[:order].reshape(order, 3, order).transpose(1, 0, 2)
        transition, mean_gain, ramp_gain = blocks * self._scales[:, None] / self._scales
        return transition, mean_gain, ramp_gain - mean_gain / 2

    def compute_output_resolvent(self, z: Complexes) -> Complexes:
        """Return C (z I - exp(A))^-1, indexed by output, state and bin. The last result is cached."""
        if self._last_resolvent is None or self._last_resolvent[0] is not z:
            rows, triangle = self.C @ self._from_schur, self._triangle
            inverses = np.reciprocal(z - triangle.diagonal()[:, None])
            solution = rows[:, :, None] * inverses
            for index in range(1, len(triangle)):
                solution[:, index] += triangle[:index, index] @ solution[:, :index] * inverses[index]
            self._last_resolvent = z, self._to_schur.T @ solution
        return self._last_resolvent[1]

    def compute_states(self, z: Complexes, forcing: Complexes) -> Complexes:
        """Return (z I - exp(A))^-1 forcing, indexed by state and bin."""
        solution, triangle = self._to_schur @ forcing, self._triangle
        for index in reversed(range(len(triangle))):
            solution[index] += triangle[index, index + 1 :] @ solution[index + 1 :]
            solution[index] *= np.reciprocal(z - triangle[index, index])
        return np.asarray(self._from_schur @ solution)


@dataclass(frozen=True)
class Fit:
    """A candidate with its best linear parameters and noise model."""

    segments: Sequence[Segment]
    candidate: Candidate
    dynamics: SampledDynamics
    B: Floats
    linear_gram: Floats  # the inverse covariance of the free entries of B, with all other parameters fixed
    transients: Sequence[
        Floats
    ]  # for each segment, its initial state minus its final state, scaled as the DFT
    output_errors: Sequence[Complexes]  # the DFT of v, for each segment
    noise: InnovationFilter
    loss: float  # includes the penalty of the noise model's parameters

    @property
    def sample_count(self) -> int:
        return count_samples(self.segments)

    @cached_property
    def parameter_count(self) -> int:
        return len(self.candidate.pack_parameters()) + int(self.candidate.free_B.sum())

    @cached_property
    def joint_gram(self) -> Floats:
        return _compute_joint_gram(self)

    def compute_innovations(self, index: int) -> Complexes:
        """Return the DFT of the innovations of segment `index`, scaled to unit covariance."""
        segment = self.segments[index]
        whitened = apply_matrix(self.noise.compute_whitener(segment), self.output_errors[index])
        return remove_noise_transients(segment, self.noise.order, whitened)


def count_samples(segments: Sequence[Segment]) -> int:
    return sum(len(segment.ticks) // 2 * 2 for segment in segments)


def multiply_real(matrix: Floats, spectra: Complexes) -> Complexes:
    """Return matrix @ spectra in real arithmetic."""
    return np.asarray((matrix @ spectra.view(float)).view(complex))


def apply_matrix(matrix: Complexes, spectra: Complexes) -> Complexes:
    """Multiply at each bin: `matrix` is indexed by row, column and bin, `spectra` by column first and bin last."""
    matrix = matrix.reshape(*matrix.shape[:2], *(1,) * (spectra.ndim - 2), -1)
    product = matrix[:, 0] * spectra[0]
    for index in range(1, len(spectra)):
        product += matrix[:, index] * spectra[index]
    return np.asarray(product)


def invert_transform(segment: Segment, spectra: Complexes) -> Floats:
    """Return the zero-mean signals whose `Segment.transform` is `spectra`."""
    padded = np.concatenate([np.zeros((*spectra.shape[:-1], 1)), spectra], axis=-1)
    return np.asarray(irfft(padded, len(segment.ticks)) * np.sqrt(len(segment.ticks) / 2))


def remove_noise_transients(segment: Segment, noise_order: int, spectra: Complexes) -> Complexes:
    basis, rows = segment.noise_transients[:noise_order], spectra.view(float)
    return np.asarray((rows - (rows @ basis.T) @ basis).view(complex))


def compute_gram(segment: Segment, noise_order: int, columns: Complexes) -> Floats:
    """Return the Gram matrix of `columns` (by output, column and bin), without the noise transients."""
    return np.asarray(np.subtract(*_compute_gram_parts(segment, noise_order, columns)))


def _compute_gram_parts(segment: Segment, noise_order: int, columns: Complexes) -> tuple[Floats, Floats]:
    """Return the Gram matrix of `columns`, and that of their projections on the noise transients."""
    rows = columns.view(float)
    projections = rows @ segment.noise_transients[:noise_order].T
    return (rows @ rows.mT).sum(axis=0), (projections @ projections.mT).sum(axis=0)


def collect_outputs(segment: Segment, candidate: Candidate) -> Complexes:
    return np.array([segment.compute_spectrum(index, candidate.shifts) for index in range(len(candidate.C))])


def collect_inputs(segment: Segment, candidate: Candidate) -> Complexes:
    """Return the DFT of the means and that of the slopes, each with a row for each column of B."""
    output_count, input_count = len(candidate.C), segment.dataset.input_count
    spectra = np.zeros((2, input_count + len(candidate.terms), len(segment.z)), complex)
    for row, index in enumerate(range(output_count, output_count + input_count)):
        spectra[:, row] = segment.compute_spectrum(index, candidate.shifts, candidate.curves.get(index))[:2]
    for row, term in enumerate(candidate.terms, input_count):
        spectra[0, row] = term.compute_spectrum(segment)
    return spectra


def compute_forcing(
    segment: Segment, dynamics: SampledDynamics, inputs: Complexes, B: Floats, transient: Floats
) -> Complexes:
    """Return the DFT of x[k + 1] - exp(A) x[k], for the `inputs` of `collect_inputs`."""
    gains = np.concatenate([dynamics.mean_gain @ B, dynamics.slope_gain @ B, transient[:, None]], axis=1)
    return multiply_real(gains, np.concatenate([*inputs, segment.impulse[None]]))


def fit_noise_model(
    segments: Sequence[Segment], errors: Sequence[Complexes], order: int | None = None
) -> tuple[InnovationFilter, float]:
    """Fit W to the output errors, and return it with its loss. With no `order`, choose the best one."""
    output_count, sample_count = len(errors[0]), count_samples(segments)
    max_order = len(segments[0].noise_poles) if order is None else order
    grams, projections = [], []
    for segment, error in zip(segments, errors):
        rows = np.empty((max_order + 1, *error.shape), complex)
        rows[0] = error
        np.multiply(segment.noise_basis[:max_order, None], error, out=rows[1:])
        real_rows = rows.reshape(-1, error.shape[1]).view(float)
        grams.append(real_rows @ real_rows.T)
        projections.append(real_rows @ segment.noise_transients[:max_order].T)
    total, stacked, results = np.sum(grams, axis=0), np.stack(projections, axis=1), []
    floor = 20 * RIDGE * np.diag(total.diagonal()[:output_count])
    for count in range(max_order + 1) if order is None else (order,):
        size = (count + 1) * output_count
        projection = stacked[:size, :, :count].reshape(size, -1)
        gram = total[:size, :size] - projection @ projection.T
        cross = gram[output_count:, :output_count]
        solution = solve_normal_equations(gram[output_count:, output_count:], cross)
        residual = gram[:output_count, :output_count] - cross.T @ solution
        covariance = (residual + residual.T + floor) / (2 * sample_count)
        with suppress(np.linalg.LinAlgError):
            penalty = NOISE_TERM_PENALTY * count * output_count * (output_count + len(segments))
            loss = sample_count * invert_covariance(covariance)[1] + penalty
            coefficients = solution.reshape(count, output_count, output_count).transpose(0, 2, 1)
            if isfinite(loss):
                results.append((InnovationFilter(coefficients, covariance), loss))
    if not results:
        raise np.linalg.LinAlgError("the covariance of the innovations is not positive definite")
    return min(results, key=lambda result: result[1])


def select_noise_order(fit: Fit) -> Fit:
    """Return the fit with the order of its noise model chosen anew."""
    noise, loss = fit_noise_model(fit.segments, fit.output_errors)
    if noise.order == fit.noise.order:
        return fit
    return replace(fit, noise=noise, loss=loss + _compute_instability_loss(fit.segments, fit.candidate))


def restore_all_bins(fit: Fit) -> Fit:
    """Evaluate the fit's candidate on all bins of its segments."""
    segments = [segment.complete for segment in fit.segments]
    return (
        fit
        if segments == list(fit.segments)
        else _solve_linear_parameters(segments, fit.candidate, fit.noise, None)
    )


def evaluate_candidate(
    segments: Sequence[Segment],
    candidate: Candidate,
    noise: InnovationFilter,
    *,
    select_noise_order: bool = False,
) -> Fit | None:
    """Solve for B and the transients under `noise`, then refit the noise model. Return None if A is inadmissible."""
    if not candidate.is_admissible:
        return None
    try:
        return _solve_linear_parameters(
            segments, candidate, noise, None if select_noise_order else noise.order
        )
    except np.linalg.LinAlgError:
        return None


def _solve_linear_parameters(
    segments: Sequence[Segment], candidate: Candidate, noise: InnovationFilter, noise_order: int | None
) -> Fit:
    dynamics, order = SampledDynamics(candidate.A, candidate.C), candidate.order
    spectra, grams, couplings = [], [], []
    for segment in segments:
        whitener, resolvent = noise.compute_whitener(segment), dynamics.compute_output_resolvent(segment.z)
        outputs, inputs = collect_outputs(segment, candidate), collect_inputs(segment, candidate)
        spectra.append((resolvent, outputs, inputs))
        columns = np.empty((len(whitener), order + candidate.free_B.sum() + 1, len(segment.z)), complex)
        _fill_linear_columns(columns, segment, candidate, dynamics, apply_matrix(whitener, resolvent), inputs)
        columns[:, -1] = apply_matrix(whitener, outputs)
        full_gram, transient_gram = _compute_gram_parts(segment, noise.order, columns)
        gram = full_gram - transient_gram
        grams.append(eliminate_leading(gram, order)[0])
        cross = gram[:order] + TRANSIENT_RIDGE * full_gram[:order]
        couplings.append(solve_normal_equations(cross[:, :order], cross[:, order:]))
    total = np.sum(grams, axis=0)
    solution = solve_normal_equations(total[:-1, :-1], total[:-1, -1])
    B = np.zeros(candidate.free_B.shape)
    B[candidate.free_B] = solution
    transients = [coupling[:, -1] - coupling[:, :-1] @ solution for coupling in couplings]
    errors = [
        outputs - (resolvent * compute_forcing(segment, dynamics, inputs, B, transient)).sum(axis=1)
        for segment, (resolvent, outputs, inputs), transient in zip(segments, spectra, transients)
    ]
    noise, loss = fit_noise_model(segments, errors, noise_order)
    loss += _compute_instability_loss(segments, candidate)
    return Fit(segments, candidate, dynamics, B, total[:-1, :-1], transients, errors, noise, loss)


def _fill_linear_columns(
    columns: Complexes,
    segment: Segment,
    candidate: Candidate,
    dynamics: SampledDynamics,
    resolvent: Complexes,
    inputs: Complexes,
) -> None:
    """Write the derivatives of the whitened output by the transient, then by the free entries of B."""
    means, slopes = inputs
    np.multiply(resolvent, segment.impulse, out=columns[:, : candidate.order])
    by_mean = multiply_real(dynamics.mean_gain.T, resolvent)
    by_slope = multiply_real(dynamics.slope_gain.T, resolvent) if slopes.any() else None
    for column, (state, index) in enumerate(zip(*candidate.free_B.nonzero()), candidate.order):
        np.multiply(by_mean[:, state], means[index], out=columns[:, column])
        if by_slope is not None and index < segment.dataset.input_count:
            columns[:, column] += by_slope[:, state] * slopes[index]


def _compute_instability_loss(segments: Sequence[Segment], candidate: Candidate) -> float:
    """Return Bode's sensitivity integral. A pole that grows by less than e in a segment counts as stable."""
    growth_rates = candidate.poles.real
    return float(sum(2 * np.maximum(len(segment.ticks) * growth_rates - 1, 0).sum() for segment in segments))


def compute_jacobian(fit: Fit, index: int) -> Complexes:
    """Return the derivatives of the whitened model output of segment `index`, by output, column and bin.

    The columns are the transient, the free entries of B, the candidate's parameters, and last the innovations.
    """
    segment, candidate, dynamics, B = fit.segments[index], fit.candidate, fit.dynamics, fit.B
    whitener = fit.noise.compute_whitener(segment)
    resolvent = apply_matrix(whitener, dynamics.compute_output_resolvent(segment.z))
    columns = np.zeros((len(whitener), candidate.order + fit.parameter_count + 1, len(segment.z)), complex)
    inputs = collect_inputs(segment, candidate)
    _fill_linear_columns(columns, segment, candidate, dynamics, resolvent, inputs)
    column = candidate.order + int(candidate.free_B.sum())

    # d exp(A) = integral of exp(A (1 - s)) dA exp(A s) ds, and likewise for the input's gains.
    states = dynamics.compute_states(
        segment.z, compute_forcing(segment, dynamics, inputs, B, fit.transients[index])
    )
    stacked = np.concatenate([states, *inputs])
    integrals = [dynamics.integrate(node) for node in GAUSS_NODES]
    for weight, (transition, mean_gain, slope_gain), remaining in zip(
        GAUSS_WEIGHTS, integrals, integrals[::-1]
    ):
        node_states = multiply_real(np.hstack([transition, mean_gain @ B, slope_gain @ B]), stacked)
        position = column
        for row in np.flatnonzero(candidate.free_A.any(axis=1)):
            left = multiply_real(weight * remaining[0][:, row], resolvent)
            columns[:, position : position + candidate.order] += left[:, None] * node_states
            position += candidate.order
    column += int(candidate.free_A.sum())
    for output, state in np.argwhere(candidate.free_C):
        columns[:, column] = whitener[:, output] * states[state]
        column += 1

    def compute_input_response(channel: int, spectra: Complexes) -> Complexes:
        """Return the whitened response to the mean and slope `spectra` at input `channel`."""
        gains = np.array([dynamics.mean_gain, dynamics.slope_gain]) @ B[:, channel - len(whitener)]
        return np.asarray((multiply_real(gains, resolvent) * spectra).sum(axis=1))

    def sample_input(channel: int, curve: CurveExpansion | None) -> Floats:
        values = curve.compute_effect(segment.record.channels[channel].values) if curve else None
        return segment.sample_input(channel, candidate.shifts, values)

    maps = segment.dataset.offset_maps, segment.dataset.drift_maps
    for weights, is_drift in zip(maps, (False, True)):
        rows = weights[segment.record_index][:, candidate.free_shifts]
        profile = segment.record.compute_position(segment.ticks) if is_drift else 1.0
        for channel in map(int, np.flatnonzero(rows.any(axis=1))):
            curve = candidate.curves.get(channel)
            if channel < len(whitener):
                times = segment.compute_channel_times(channel, candidate.shifts, segment.ticks)
                rates = segment.record.channels[channel].smoothed(times, 1)
                derivative = whitener[:, channel] * segment.transform(rates * profile)
            elif is_drift:
                derivative = compute_input_response(
                    channel, segment.transform(sample_input(channel, curve)[2:] * profile)
                )
            else:
                derivative = compute_input_response(
                    channel, segment.compute_spectrum(channel, candidate.shifts, curve)[2:]
                )
            columns[:, column + np.flatnonzero(rows[channel])] += derivative[:, None]
    column += int(candidate.free_shifts.sum())
    for channel, curve in candidate.curves.items():
        for basis in curve.basis:
            values = np.interp(segment.record.channels[channel].values, curve.commands, basis)
            samples = segment.sample_input(channel, candidate.shifts, values)[:2]
            columns[:, column] = compute_input_response(channel, segment.transform(samples))
            column += 1
    columns[:, -1] = apply_matrix(whitener, fit.output_errors[index])
    return columns


def compute_noise_regressors(fit: Fit, index: int) -> Complexes:
    """Return phi_k v_i for segment `index`: the derivatives of each innovation by its row of noise parameters."""
    segment = fit.segments[index]
    regressors = segment.noise_basis[: fit.noise.order, None] * fit.output_errors[index]
    return remove_noise_transients(segment, fit.noise.order, regressors.reshape(-1, len(segment.z)))


def compute_information(fit: Fit) -> tuple[Floats, Floats]:
    """Return H and g in loss(step) = loss - 2 g . step + step . H step, for the entries of B, then the parameters.

    The transients and the noise model are minimized out, so the inverse of H is the parameters' covariance.
    """
    gram = eliminate_leading(fit.joint_gram, fit.noise.coefficients.size)[0]
    return gram[:-1, :-1], gram[:-1, -1]


def compute_segment_gram(fit: Fit, index: int, columns: Complexes) -> Floats:
    """Return the Gram matrix of the transient, the noise parameters, and the other `columns` of the Jacobian."""
    regressors, order = compute_noise_regressors(fit, index).view(float), fit.candidate.order
    stop = order + len(columns) * len(regressors)
    gram = np.zeros((stop + columns.shape[1] - order,) * 2)
    indices = np.append(np.arange(order), np.arange(stop, len(gram)))
    cross = (regressors @ columns.view(float).mT).reshape(-1, len(indices))
    gram[indices[:, None], indices] = compute_gram(fit.segments[index], fit.noise.order, columns)
    gram[order:stop, indices], gram[indices, order:stop] = cross, cross.T
    block = regressors @ regressors.T
    for start in order + len(block) * np.arange(len(columns)):
        gram[start : start + len(block), start : start + len(block)] = block
    return gram


def _compute_joint_gram(fit: Fit) -> Floats:
    """Return [[H, g], [g, .]] for the noise parameters, the entries of B and the candidate's parameters."""
    output_count, order = fit.candidate.C.shape
    noise_count = fit.noise.order * output_count
    size = output_count * noise_count + fit.parameter_count + 1
    total = np.zeros((size, size))
    for index in range(len(fit.segments)):
        total += eliminate_leading(compute_segment_gram(fit, index, compute_jacobian(fit, index)), order)[0]
    start = fit.noise.coefficients.size + int(fit.candidate.free_B.sum())
    rows = slice(start, start + int(fit.candidate.free_A.sum()))
    total[-1, rows] = total[rows, -1] = total[rows, -1] - _differentiate_instability_loss(fit) / 2
    return total


def _differentiate_instability_loss(fit: Fit) -> Floats:
    if not _compute_instability_loss(fit.segments, fit.candidate):
        return np.zeros(fit.candidate.free_A.sum())
    poles, vectors = np.linalg.eig(fit.candidate.A)
    weights = sum(2 * len(segment.ticks) * (len(segment.ticks) * poles.real > 1) for segment in fit.segments)
    return np.asarray(((vectors * weights) @ np.linalg.inv(vectors)).real.T[fit.candidate.free_A])


def minimize_loss(fit: Fit, tolerance: float, max_iterations: int, target: float = np.inf) -> Fit:
    """Run Levenberg-Marquardt until a step promises or gives a decrease of the loss under `tolerance`.

    It stops early when the loss `target` is out of reach of the remaining iterations.
    """
    max_length = 1.0
    for iteration in range(max_iterations):
        previous_loss, remaining_count = fit.loss, max_iterations - iteration
        min_decrease = max(tolerance, (fit.loss - target) / remaining_count)
        fit, max_length = _take_step(fit, max_length, min_decrease)
        if previous_loss - fit.loss < (min_decrease if iteration else tolerance):
            break
    return fit


def _take_step(fit: Fit, max_length: float, tolerance: float) -> tuple[Fit, float]:
    """Take one step within a trust region of radius `max_length`, and return the next radius too."""
    candidate, noise_count = fit.candidate, fit.noise.coefficients.size
    reduced, coupling = eliminate_leading(fit.joint_gram, noise_count + int(candidate.free_B.sum()))
    parameters, lower_bounds = candidate.pack_parameters(), candidate.pack_lower_bounds()
    hessian, gradient = reduced[:-1, :-1], reduced[:-1, -1]
    metric, linear_decrease = _compute_step_metric(fit), fit.joint_gram[-1, -1] - reduced[-1, -1]
    instability_loss = _compute_instability_loss(fit.segments, candidate)
    evaluation_count = 0
    for damping in DAMPINGS:
        step = _solve_bounded_step(hessian + damping * metric, gradient, lower_bounds - parameters)
        length = np.sqrt(step @ metric @ step)
        if not (
            length <= max_length and (moved := candidate.unpack_parameters(parameters + step)).is_admissible
        ):
            continue
        predicted = 2 * gradient @ step - step @ hessian @ step
        if predicted + linear_decrease < tolerance:
            break
        if (
            _compute_instability_loss(fit.segments, moved) - instability_loss
            > max(predicted, 0) + instability_loss
        ):
            continue
        noise = fit.noise.apply_step(coupling[:noise_count] @ np.append(-step, 1.0))
        trial = evaluate_candidate(fit.segments, moved, noise)
        if trial and trial.loss < fit.loss:
            return trial, max(4 * length, max_length) if fit.loss - trial.loss > predicted / 2 else length
        max_length, evaluation_count = length / 3, evaluation_count + 1
        if evaluation_count == MAX_STEP_TRIALS:
            break
    return fit, max_length


def _compute_step_metric(fit: Fit) -> Floats:
    """Return M for which step . M step is the squared relative change of the dynamics.

    For a row i of A, that is the mean of |dA_i (s I - A)^-1 e_i|^2 over a logarithmic grid of s. With one output it
    is the relative change of the characteristic polynomial. A shift is weighted by the outputs' bandwidth.
    """
    candidate, segment = fit.candidate, fit.segments[0]
    s = np.pi * (10 / np.pi / fit.sample_count) ** METRIC_GRID * np.exp(0.45j * np.pi)
    balanced, scales = balance_matrix(candidate.A)
    resolvents = (
        np.linalg.inv(s[:, None, None] * np.eye(candidate.order) - balanced) * scales[:, None] / scales
    )
    rows = np.flatnonzero(candidate.free_A.any(axis=1))
    responses = resolvents[:, :, rows]
    # The same weights serve every row, scaled by its own output's response, so that coupling terms count too.
    outputs = responses[:, np.append(0, rows[:-1] + 1)]
    sizes = np.linalg.norm(outputs, axis=1)
    directions = (responses / sizes[:, None]).transpose(1, 0, 2).reshape(candidate.order, -1)
    bandwidth = max(channel.bandwidth for channel in segment.record.channels[: len(candidate.C)])
    weights = np.full(len(candidate.pack_parameters()), 1e-2)
    weights[candidate.shift_slice] = (min(bandwidth, 1.0) / 4) ** 2
    metric = np.diag(weights)
    for row, size in enumerate(sizes.T):
        block = slice(row * candidate.order, (row + 1) * candidate.order)
        metric[block, block] = ((directions * size.repeat(len(rows)) ** 2) @ directions.conj().T).real / len(
            s
        )
    return metric


def _solve_bounded_step(hessian: Floats, gradient: Floats, min_step: Floats) -> Floats:
    """Minimize the quadratic model, and fix each component that falls below `min_step` at that bound."""
    is_fixed, step = hessian.diagonal() <= 0, np.zeros(len(gradient))
    while True:
        is_free = ~is_fixed
        rows = hessian[is_free]
        step[is_free] = solve_normal_equations(rows[:, is_free], gradient[is_free] - rows @ (step * is_fixed))
        if not (is_violated := step < min_step).any():
            return step
        step[is_violated], is_fixed = min_step[is_violated], is_fixed | is_violated
