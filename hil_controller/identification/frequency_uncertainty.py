"""A bound on the model's error at each frequency that does not rely on the model's order.

At each frequency of a fine grid, the model gets one more lightly damped mode with a free complex residue, and all
its other parameters, the noise model and the initial conditions may readjust. The resulting change of the
frequency response, plus a multiple of its standard error, is the largest resonance that the data could hide there.
The mode is strictly causal and the residuals are innovations, so the estimate is valid in closed loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hil_controller.common.arrays import Booleans, Floats
from hil_controller.control.plant_model import Complexes, StateSpaceModel
from hil_controller.identification.linear_algebra import eliminate_leading, solve_normal_equations
from hil_controller.identification.linearization import LinearizationPoint, linearize_candidate
from hil_controller.identification.prediction_error import (
    Fit,
    SampledDynamics,
    collect_inputs,
    compute_jacobian,
    compute_noise_regressors,
    compute_segment_gram,
    invert_transform,
    remove_noise_transients,
)
from hil_controller.identification.sampled_data import Segment
from hil_controller.identification.state_space_result import FrequencyUncertainty

MODE_DAMPING = 0.02  # of the hidden mode; typical of a bare mechanical structure
GRID_RATIO = 1.035  # between neighboring frequencies; under the mode's half-power width of 4%
OFF_GRID_FACTOR = 1.3  # a mode midway between two grid points shows 1 / 1.3 of its peak at each
CONFIDENCE_RADIUS = 3.03  # standard errors; the 99% quantile of a complex Gaussian's magnitude
EXCITED_RELATIVE_BOUND = 0.5
GRID_CHUNK = 16  # frequencies at a time; keeps their kernels in the cache


@dataclass(frozen=True)
class _SegmentProducts:
    """Inner products of one segment's hidden-mode columns, without the segment's own transients.

    The columns are the two real degrees of freedom of the mode's response to an input.
    Arrays are indexed by frequency, output and input first.
    """

    gram: Floats  # of the shared columns: noise parameters, model parameters, innovations
    mode_grams: Floats
    cross_products: Floats  # of the mode's columns with the shared columns
    local_variance: Floats  # of the innovations near each frequency


def estimate_uncertainty(
    fit: Fit, point: LinearizationPoint, variance_inflation: float, model: StateSpaceModel, loop_period: float
) -> FrequencyUncertainty:
    """Bound |G_true - G_model| for the plant sampled every `loop_period` seconds; `model` is the fit at `point`."""
    dataset, length = fit.segments[0].dataset, max(len(segment.ticks) for segment in fit.segments)
    nyquist = np.pi * dataset.period / loop_period
    lowest = min(np.pi / length, nyquist / 10)
    grid = np.geomspace(lowest, nyquist, int(np.log(nyquist / lowest) / np.log(GRID_RATIO)) + 2)
    angles = grid[grid <= np.pi * 1.01]
    # A mode that outlasts the segment cannot be told from one that decays within it.
    poles = np.exp(1j * np.minimum(angles, 0.99 * np.pi) - np.maximum(MODE_DAMPING * angles, 2 / length))
    products = [_compute_products(fit, index, poles) for index in range(len(fit.segments))]
    estimate, variance, parametric_variance = _solve_mode_problems(
        products,
        _compute_mode_responses(poles, np.exp(1j * angles)[:, None])[:, :, 0],
        _differentiate_response(fit, point, angles),
    )
    local_variance = np.mean([each.local_variance for each in products], axis=0)[:, None, None]
    parametric_bound = CONFIDENCE_RADIUS * np.sqrt(variance_inflation * parametric_variance)
    margin = CONFIDENCE_RADIUS * np.sqrt(np.maximum(local_variance, variance_inflation) * variance)
    bound = np.maximum(OFF_GRID_FACTOR * np.abs(estimate) + margin, parametric_bound)

    count, frequencies = dataset.output_count, grid / dataset.period
    hold_ratio = np.sinc(angles / nyquist / 2) / np.sinc(angles / np.pi / 2)
    scale = hold_ratio[:, None, None] * dataset.scales[:count, None] / dataset.scales[count:]
    delays = np.add.outer(model.output_delays, model.input_delays) + (loop_period - dataset.period) / 2
    estimate = estimate * scale * np.exp(-1j * frequencies[: len(angles), None, None] * delays)
    padding = ((0, len(grid) - len(angles)), (0, 0), (0, 0))
    is_identified = fit.candidate.free_B.any(axis=0)[: dataset.input_count]
    bound, parametric_bound = (
        np.pad(
            np.where(is_identified & np.isfinite(each), each * scale, np.inf), padding, constant_values=np.inf
        )
        for each in (bound, parametric_bound)
    )
    magnitudes = np.abs(model.compute_frequency_response(frequencies, loop_period))
    is_excited = (bound < EXCITED_RELATIVE_BOUND * magnitudes).any(axis=1)
    bands = tuple(
        (float(frequencies[mask][0]), float(frequencies[mask][-1])) if mask.any() else (0.0, 0.0)
        for mask in is_excited.T
    )
    return FrequencyUncertainty(
        frequencies, bound, parametric_bound, np.pad(np.nan_to_num(estimate), padding), bands
    )


def find_significant_errors(uncertainty: FrequencyUncertainty) -> Booleans:
    """Return where `error_estimate` exceeds its own confidence radius, by frequency, output and input."""
    magnitudes = np.abs(uncertainty.error_estimate)
    return np.asarray(magnitudes > uncertainty.bound - OFF_GRID_FACTOR * magnitudes)


def _compute_mode_responses(poles: Complexes, z: Complexes) -> Complexes:
    """Return two real-coefficient responses that span the modes with each pole, by pole, response and frequency."""
    centered = z - poles.real[:, None]
    inverse = np.reciprocal(centered**2 + poles.imag[:, None] ** 2)
    return np.stack([centered * inverse, poles.imag[:, None] * inverse], axis=1)


def _compute_products(fit: Fit, index: int, poles: Complexes) -> _SegmentProducts:
    segment, (output_count, order) = fit.segments[index], fit.candidate.C.shape
    input_count, whitener = segment.dataset.input_count, fit.noise.compute_whitener(segment)
    columns = remove_noise_transients(segment, fit.noise.order, compute_jacobian(fit, index))
    regressors = compute_noise_regressors(fit, index)
    # Each whitened output has its own copy of these columns.
    per_output = np.vstack([segment.noise_transients[: fit.noise.order].view(complex), regressors])
    noise_count = output_count * len(regressors)
    gram = compute_segment_gram(fit, index, columns)

    signals = np.vstack([collect_inputs(segment, fit.candidate)[0][:input_count], segment.z])
    weights = (np.abs(whitener) ** 2).sum(axis=0)[:, None, None] * signals.conj()[:, None] * signals
    weights = weights.reshape(-1, len(segment.z))
    residual_power = np.mean(np.abs(columns[:, -1]) ** 2, axis=0) / 2
    weights = np.vstack([weights, residual_power, np.ones_like(residual_power)])
    adjoints = np.concatenate(
        [
            np.einsum("roF,rcF->ocF", whitener.conj(), columns),
            (whitener.conj().transpose(1, 0, 2)[:, :, None] * per_output).reshape(
                output_count, -1, len(segment.z)
            ),
        ],
        axis=1,
    )
    targets = (adjoints[:, None] * signals.conj()[:, None]).reshape(-1, len(segment.z)).view(float)
    inner = np.empty((len(poles), 2, len(targets)))
    self_products = np.empty((len(poles), 2, 2, len(weights)))
    for start in range(0, len(poles), GRID_CHUNK):
        rows = slice(start, start + GRID_CHUNK)
        kernels = _compute_mode_responses(poles[rows], segment.z)
        inner[rows] = (kernels.reshape(-1, len(segment.z)).view(float) @ targets.T).reshape(
            len(kernels), 2, -1
        )
        pairs = (kernels[:, :, None] * kernels[:, None].conj()).reshape(-1, len(segment.z))
        self_products[rows] = (pairs.view(float) @ weights.view(float).T).reshape(len(kernels), 2, 2, -1)
    local_variance = np.trace(self_products[..., -2], axis1=1, axis2=2) / np.trace(
        self_products[..., -1], axis1=1, axis2=2
    )

    # Pair each input's two columns with the two columns of the free response, which is the last signal.
    pairing = np.column_stack([np.arange(input_count), np.full(input_count, input_count)])
    inner = inner.reshape(len(poles), 2, output_count, input_count + 1, -1)[:, :, :, pairing]
    inner = inner.transpose(0, 2, 3, 4, 1, 5).reshape(len(poles), output_count, input_count, 4, -1)
    self_products = self_products[..., :-2].reshape(
        len(poles), 2, 2, output_count, input_count + 1, input_count + 1
    )
    mode_grams = self_products[..., pairing[:, :, None], pairing[:, None]].transpose(0, 3, 4, 5, 1, 6, 2)
    mode_grams = mode_grams.reshape(len(poles), output_count, input_count, 4, 4)
    own = inner[..., columns.shape[1] :].reshape(*inner.shape[:-1], output_count, len(per_output))
    transient_products = own[..., : fit.noise.order].reshape(
        *inner.shape[:-1], output_count * fit.noise.order
    )
    noise_products = own[..., fit.noise.order :].reshape(*inner.shape[:-1], noise_count)
    shared = np.concatenate([noise_products, inner[..., order : columns.shape[1]]], axis=-1)
    reduced_gram, coupling = eliminate_leading(gram, order)
    plant_products = inner[..., :order]
    mode_grams = mode_grams * (1 + 1e-9 * np.eye(4)) - transient_products @ transient_products.mT
    mode_grams -= (
        plant_products @ solve_normal_equations(gram[:order, :order], np.eye(order)) @ plant_products.mT
    )
    combination = _start_modes_at_rest(segment, signals[:-1], poles)[:, None]
    cross_products = combination @ (shared - plant_products @ coupling)
    return _SegmentProducts(
        reduced_gram, combination @ mode_grams @ combination.mT, cross_products, local_variance
    )


def _start_modes_at_rest(segment: Segment, inputs: Complexes, poles: Complexes) -> Floats:
    """Return the weights of the forced and free responses for modes that start in equilibrium with each input.

    The result is indexed by pole, input, the mode's 2 degrees of freedom, and the 4 responses.
    """
    samples = invert_transform(segment, inputs)
    width = int(np.sqrt(len(segment.ticks))) + 1
    history = np.pad((samples - samples[:, :1])[:, ::-1], ((0, 0), (0, width**2 - len(segment.ticks))))
    powers = poles ** np.arange(width)[:, None]  # p^(a width + b) = (p^width)^a p^b
    final_states = (history.reshape(-1, width, width) @ powers * powers**width).sum(axis=1).T
    transients = -final_states * np.sqrt(2 / len(segment.ticks))
    ones, zeros, real, imaginary = (
        np.ones(transients.shape),
        np.zeros(transients.shape),
        transients.real,
        transients.imag,
    )
    return np.array([[ones, zeros, real, -imaginary], [zeros, ones, imaginary, real]]).transpose(2, 3, 0, 1)


def _solve_mode_problems(
    products: Sequence[_SegmentProducts], mode_responses: Complexes, sensitivities: Complexes
) -> tuple[Complexes, Floats, Floats]:
    """Return the estimated error, its variance, and the variance without the mode.

    A variance is that along the worst direction in the complex plane. `sensitivities` holds the derivatives of the
    frequency response by the model's parameters.
    """
    gram = np.sum([each.gram for each in products], axis=0)
    covariance = solve_normal_equations(gram[:-1, :-1], np.eye(len(gram) - 1))
    mode_grams = np.sum([each.mode_grams for each in products], axis=0)
    cross = np.sum([each.cross_products for each in products], axis=0)
    coupling = cross[..., :-1] @ covariance
    information = mode_grams - coupling @ cross[..., :-1].mT
    scales = 1 / np.sqrt(np.maximum(np.abs(np.diagonal(mode_grams, axis1=-2, axis2=-1)), 1e-300))
    values, vectors = np.linalg.eigh(information * scales[..., None] * scales[..., None, :])
    root = scales[..., None] * vectors / np.sqrt(np.maximum(np.abs(values), 1e-12))[..., None, :]
    scores = np.vecmat(cross[..., -1] - coupling @ gram[:-1, -1], root)

    parameters = slice(len(covariance) - sensitivities.shape[-1], None)
    responses = -np.matvec(coupling[..., parameters], sensitivities)
    responses += mode_responses[:, None, None]
    whitened = np.matvec(root.mT, responses)
    parts = np.stack([sensitivities.real, sensitivities.imag], axis=-2)
    parametric = parts @ covariance[parameters, parameters] @ parts.mT
    mode_parts = np.stack([whitened.real, whitened.imag], axis=-2)
    variances = (
        np.linalg.eigvalsh(each)[..., -1] for each in (parametric + mode_parts @ mode_parts.mT, parametric)
    )
    return (whitened * scores).sum(axis=-1), *map(np.abs, variances)


def _differentiate_response(fit: Fit, point: LinearizationPoint, angles: Floats) -> Complexes:
    """Return the derivatives of the delay-free response, by frequency, output, input and parameter."""
    candidate, z = fit.candidate, np.exp(1j * angles)
    entry_count, count = int(candidate.free_B.sum()), len(candidate.C)

    def compute_response(parameters: Floats) -> Complexes:
        moved, B = candidate.unpack_parameters(parameters[entry_count:]), np.zeros_like(fit.B)
        B[candidate.free_B] = parameters[:entry_count]
        A, B = linearize_candidate(moved, B, point)
        dynamics = SampledDynamics(A, moved.C)
        return np.asarray(dynamics.compute_output_resolvent(z).transpose(2, 0, 1) @ (dynamics.mean_gain @ B))

    values = np.concatenate([fit.B[candidate.free_B], candidate.pack_parameters()])
    nominal = compute_response(values)
    steps = 1e-5 * np.abs(values) + 1e-14 * (values == 0)
    derivatives = np.stack(
        [(compute_response(values + step) - nominal) / step.sum() for step in np.diag(steps)], axis=-1
    )
    rows = np.eye(len(candidate.shifts))[: count + len(point.inputs), candidate.free_shifts]
    path_delays = rows[count:] - rows[:count, None]
    shifts = slice(entry_count + candidate.shift_slice.start, entry_count + candidate.shift_slice.stop)
    derivatives[..., shifts] = -1j * (angles[:, None, None] * nominal)[..., None] * path_delays
    return derivatives
