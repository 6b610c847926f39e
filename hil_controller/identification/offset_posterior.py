"""The estimate of the clock parameters: maximum likelihood, then two priors for what the data do not identify.

Clock prior (empirical Bayes). The identified offsets show how accurate the clocks are. If they are zero, the
unidentified ones are taken as zero too, so good clocks are not corrected. If they are large, the unidentified ones
can be as large, and verification must allow for that.

Input sparsity prior. A small offset of one mass on a spring is a change of coordinates, invisible to a model with
all the linear terms. In those coordinates, the force on the adjacent mass gets a small coefficient, proportional
to the offset. A true coefficient that vanishes within the confidence interval would be a coincidence, so the
offsets that make it zero are selected. Coefficients of states are no such evidence: an offset can cancel a damper.

Mirror image. With a spring k and a damper c, a delay of 2c/k turns the coupling k + cs into k - cs, because
(k - cs) / (k + cs) is its Pade approximant. The input coefficient is zero there too, and extremal halfway. So a
sparse mode that explains the data by a sensor's delay, in place of a right-half-plane zero, is always a competitor.

Covariances are of the flattened clock parameters, in steps squared. `declared` is the value of the clock
parameters that the declared latencies amount to, and `threshold` is the likelihood ratio threshold, in nats.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, helmert
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from hil_controller.common.arrays import Booleans, Floats
from hil_controller.identification.likelihood import (
    InsufficientWindowsError,
    ModelStructure,
    WeakFormFit,
    compute_criterion_difference,
    compute_information_criterion,
    fit_linear_model,
    fit_with_reestimated_noise,
    minimize_gauss_newton,
)
from hil_controller.identification.offset_uncertainty import (
    build_constrained_prior,
    build_diffuse_prior,
    compute_confidence_extremes,
    compute_covariance_inflation,
    compute_projector,
    estimate_offset_covariance,
    find_weak_directions,
    move_along_weak_directions,
    profile_weak_directions,
)
from hil_controller.identification.options import WINDOW_HALF_WIDTH
from hil_controller.identification.segments import DataSegment, SegmentGrid
from hil_controller.identification.term_selection import run_block_coordinate_descent
from hil_controller.identification.weak_form import EquationLayout, TermLibrary

# The classes of clock error: offsets of single sensors, of groups of sensors and of inputs, and drifts.
SENSOR_OFFSETS, GROUP_OFFSETS, INPUT_OFFSETS, DRIFTS = range(4)
PRIOR_STD_GRID = np.append(0.0, np.geomspace(1e-4, 1.0, 13))  # fractions of the largest estimated difference
# In steps; finer near zero, where a mode and its mirror image can be less than two steps apart.
MODE_SCAN_LAGS = np.union1d(np.arange(-WINDOW_HALF_WIDTH, WINDOW_HALF_WIDTH + 1), [-1.5, -0.5, 0.5, 1.5])


@dataclass(frozen=True)
class OffsetEstimate:
    """The final fit, and the covariance of its clock parameters under increasingly strong assumptions."""

    fit: WeakFormFit
    data_covariance: Floats  # with no assumption on the clocks
    clock_prior_covariance: Floats
    posterior_covariance: Floats  # with the input sparsity prior too

    @property
    def has_undetermined_offsets(self) -> bool:
        max_error = self.fit.grid.options.uncertainty.determined_standard_error
        return bool(len(find_weak_directions(self.posterior_covariance, max_error)))


class InitialEstimate(NamedTuple):
    fit: WeakFormFit  # at the maximum of the likelihood
    start: Floats  # the clock parameters of the best candidates
    start_covariances: Sequence[Floats]  # for each clock model; covers the other candidates that fit as well
    declared: Floats


class OffsetPosterior(NamedTuple):
    mean: Floats
    covariance: Floats
    negative_log_evidence: float = 0.0


class LikelihoodMode(NamedTuple):
    criterion: float
    fit: WeakFormFit


class SparseMode(NamedTuple):
    posterior: OffsetPosterior  # with the clock prior
    location: Floats  # without it
    radius: float  # of the confidence region, in steps


def fit_maximum_likelihood(
    grid: SegmentGrid, library: TermLibrary, candidates: Sequence[Sequence[Floats]], declared: Floats
) -> InitialEstimate:
    """Estimate the model and the clock parameters, from the best of a few `candidates` for each clock model."""
    likelihood = grid.options.likelihood
    starts, start_covariances, start_fits = zip(
        *(
            _select_candidate(grid.select_clock(clock), library, taus, declared)
            for clock, taus in enumerate(candidates)
        )
    )
    start = np.array(starts)
    if len(start_fits) == 1 and start_fits[0]:
        remaining_iterations = likelihood.descent_iterations - likelihood.refinement_iterations
        fit = run_block_coordinate_descent(
            start_fits[0], build_diffuse_prior(grid, start), remaining_iterations
        )
    else:
        fit = _fit_from_start(grid, library, start, likelihood.descent_iterations)
    return InitialEstimate(fit, start, start_covariances, declared)


def estimate_offsets(initial: InitialEstimate, index_aligned: Floats | None) -> OffsetEstimate:
    """Return the posterior of the clock parameters, and the model there.

    `index_aligned` holds the clock parameters under which one loop sampled all the channels, if that is possible.
    """
    (fit, start, start_covariances, declared), options = initial, initial.fit.grid.options
    if not options.estimate_offsets:
        return OffsetEstimate(fit, *np.zeros((3, start.size, start.size)))
    likelihood, uncertainty = options.likelihood, options.uncertainty
    covariance, overdispersion = estimate_offset_covariance(fit)
    threshold = uncertainty.likelihood_ratio_threshold * overdispersion

    # 1. Profile likelihood along the weakly identifiable directions
    fit, covariance = profile_weak_directions(fit, covariance, threshold)

    # 2. The other candidates that fit as well
    distances = np.ptp(fit.clock_parameters[:, 0] - start[:, 0], axis=1)
    is_near_start = distances < options.posterior.max_refinement_distance
    covariance += block_diag(*(block * is_near for block, is_near in zip(start_covariances, is_near_start)))

    # 3. The priors. If an offset remains undetermined, the data may confirm that one loop took the samples.
    estimate = _apply_priors(fit, covariance, declared, threshold)
    if index_aligned is not None and estimate.has_undetermined_offsets:
        alternative = _apply_priors(fit, covariance, index_aligned, threshold)
        deviation = np.ptp(alternative.fit.clock_parameters - index_aligned, axis=-1).max()
        if deviation < uncertainty.determined_standard_error and not alternative.has_undetermined_offsets:
            estimate = alternative

    # 4. The terms and the noise model at the final clock parameters
    return replace(
        estimate, fit=run_block_coordinate_descent(estimate.fit, None, likelihood.refinement_iterations)
    )


def _apply_priors(fit: WeakFormFit, covariance: Floats, declared: Floats, threshold: float) -> OffsetEstimate:
    """Return the posterior under the clock prior around `declared`, and under the input sparsity prior."""
    grid, uncertainty = fit.grid, fit.grid.options.uncertainty
    declared = _match_common_offset(
        np.broadcast_to(declared, fit.clock_parameters.shape), fit.clock_parameters
    )
    fit, covariance = _compare_with_declared(fit, covariance, declared, threshold)

    # The clock prior, unless the data contradict it. Noise tilts the profile of each weak direction.
    tau = fit.clock_parameters
    direction_count = len(find_weak_directions(covariance, uncertainty.weak_standard_error))
    joint_threshold = threshold * (1 + max(1, direction_count))
    clock_posterior = apply_clock_prior(grid, tau, covariance, declared)
    shrunk = move_along_weak_directions(tau, clock_posterior.mean, covariance, uncertainty)
    if compute_criterion_difference(fit, shrunk) > joint_threshold:
        clock_posterior = OffsetPosterior(tau, covariance)

    # The input sparsity prior, if some direction is not identified
    posterior = clock_posterior
    if compute_confidence_extremes(tau, covariance, uncertainty):
        posterior = apply_input_sparsity_prior(
            fit, covariance, clock_posterior, declared, threshold, joint_threshold
        )
    fit = WeakFormFit(fit.structure, posterior.mean)
    return OffsetEstimate(fit, covariance, clock_posterior.covariance, posterior.covariance)


def fit_fixed_offsets(grid: SegmentGrid, library: TermLibrary, tau: Floats) -> InitialEstimate:
    """Estimate only the model, with the clock parameters `tau` taken as exact."""
    iterations = grid.options.likelihood.descent_iterations + grid.options.likelihood.refinement_iterations
    fit = run_block_coordinate_descent(fit_linear_model(grid, library, tau), None, iterations)
    return InitialEstimate(fit, tau, (), tau)


def _fit_from_start(grid: SegmentGrid, library: TermLibrary, tau: Floats, iterations: int) -> WeakFormFit:
    fit = fit_linear_model(grid, library, tau)
    return run_block_coordinate_descent(fit, build_diffuse_prior(grid, tau), iterations)


def _select_candidate(
    grid: SegmentGrid, library: TermLibrary, candidates: Sequence[Floats], declared: Floats
) -> tuple[Floats, Floats, WeakFormFit | None]:
    """Return the minimum that the full model prefers, a covariance that covers those that fit as well, and its fit.

    If one of those coincides with `declared`, it is returned with zero covariance. A single candidate is returned
    without a fit. `grid` has one clock model.
    """
    options, fits = grid.options, []
    for tau in candidates if len(candidates) > 1 else ():
        with suppress(InsufficientWindowsError):
            fits.append(_fit_from_start(grid, library, tau[None], options.likelihood.refinement_iterations))
    zero = np.zeros((candidates[0].size,) * 2)
    if not fits:
        return candidates[0], zero, None
    valid_windows = np.all([grid.compute_valid_windows(fit.clock_parameters) for fit in fits], axis=0)
    refits = (fit_with_reestimated_noise(fit.structure, fit.clock_parameters, valid_windows) for fit in fits)
    criteria = np.array([compute_information_criterion(fit) for fit in refits])
    model_error = options.posterior.model_error_per_window * valid_windows.sum()
    max_criterion = criteria.min() + max(options.uncertainty.likelihood_ratio_threshold, model_error)
    fits = [fits[index] for index in np.argsort(criteria) if criteria[index] < max_criterion]
    minima = [fit.clock_parameters[0] for fit in fits]
    distances = [np.ptp(tau[0] - declared[0]) for tau in minima]
    if distances[nearest := int(np.argmin(distances))] < options.posterior.declared_offset_tolerance:
        return minima[nearest], zero, fits[nearest]
    differences = (_match_common_offset(tau, minima[0]) - minima[0] for tau in minima)
    inflations = (compute_covariance_inflation(delta, options.uncertainty) for delta in differences)
    return minima[0], sum(inflations, zero), fits[0]


def _compare_with_declared(
    fit: WeakFormFit, covariance: Floats, declared: Floats, threshold: float
) -> tuple[WeakFormFit, Floats]:
    """Inflate the covariance to cover `declared`, or its projection on the weak directions, if that fits as well.

    Wrong terms and wrong offsets can compensate each other, so the projection is also tried with terms selected
    for it. If it then fits as well, that fit is returned.
    """
    grid, tau, options = fit.grid, fit.clock_parameters, fit.grid.options.uncertainty
    projected = move_along_weak_directions(tau, declared, covariance, options)
    directions = find_weak_directions(covariance, options.weak_standard_error)
    for hypothesis, max_excess in (declared, threshold * max(1, len(directions))), (projected, threshold):
        if (excess := compute_criterion_difference(fit, hypothesis)) < max_excess:
            return fit, covariance + compute_covariance_inflation(hypothesis - tau, options)
    if excess > grid.options.posterior.max_cost_excess_per_window * len(fit.rows):
        return fit, covariance
    refit = run_block_coordinate_descent(
        fit_linear_model(grid, fit.structure.library, projected),
        build_constrained_prior(grid, projected, directions),
        grid.options.likelihood.descent_iterations,
    )
    if compute_criterion_difference(fit, refit.clock_parameters, refit.structure) > threshold:
        return fit, covariance
    return refit, covariance + compute_covariance_inflation(refit.clock_parameters - tau, options)


def _match_common_offset(tau: Floats, reference: Floats) -> Floats:
    """Return `tau`, with the unobservable mean over the channels replaced by that of `reference`."""
    return np.asarray(tau + (reference - tau).mean(axis=-1, keepdims=True))


def apply_clock_prior(
    grid: SegmentGrid, tau: Floats, covariance: Floats, declared: Floats
) -> OffsetPosterior:
    """Shrink the estimate `tau` toward `declared`, separately for each clock model.

    The prior covariance is P = sum_k v_k C_k over the classes of clock error, with the variances v_k that maximize
    the evidence. With S = `covariance`, the posterior has the mean declared + P (P + S)^-1 (tau - declared) and
    the covariance P (P + S)^-1 S.
    """
    log_odds = grid.options.posterior.clock_error_log_odds
    blocks = np.arange(declared.size).reshape(len(declared), -1)
    posteriors = [
        _shrink_deviation(
            grid.get_first_segment(clock), deviation, covariance[np.ix_(block, block)], log_odds
        )
        for clock, (deviation, block) in enumerate(zip(tau - declared, blocks))
    ]
    deviations, covariances, negative_log_evidences = zip(*posteriors)
    return OffsetPosterior(declared + deviations, block_diag(*covariances), sum(negative_log_evidences))


def _shrink_deviation(
    segment: DataSegment, deviation: Floats, covariance: Floats, log_odds: float
) -> OffsetPosterior:
    H = np.kron(
        np.eye(2), helmert(len(segment.layout.channel_names))
    )  # contrasts: only differences are observable
    C = H @ _build_error_class_covariances(segment.layout) @ H.T
    observed, S = H @ deviation.ravel(), H @ covariance @ H.T
    variances, negative_log_evidence = _maximize_evidence(C, observed, S, log_odds)
    group_variance = max(variances[GROUP_OFFSETS], variances[INPUT_OFFSETS])
    if not segment.is_synchronized:  # clock errors of the sensors make those of the inputs likely
        variances[INPUT_OFFSETS] = variances[:DRIFTS].max()
    P = np.tensordot(variances, C, 1)
    mean = P @ np.linalg.solve(P + S, observed)
    if (
        not segment.is_synchronized
    ):  # the converse only widens the covariance, so that sensors that agree stay aligned
        variances[GROUP_OFFSETS] = group_variance
    P = np.tensordot(variances, C, 1)
    posterior_covariance = H.T @ (P @ np.linalg.solve(P + S, S)) @ H
    return OffsetPosterior((H.T @ mean).reshape(deviation.shape), posterior_covariance, negative_log_evidence)


def _build_error_class_covariances(layout: EquationLayout) -> Floats:
    """Return C_k: the covariance of one clock model's parameters for a unit variance of each class of error."""
    is_sensor = np.arange(len(layout.channel_names)) < layout.measurement_count
    is_same_group = (layout.channel_groups == layout.channel_groups[:, None]) & is_sensor
    zero = np.zeros(is_same_group.shape)
    offsets = [block_diag(block, zero) for block in (np.diag(is_sensor), is_same_group, np.diag(~is_sensor))]
    return np.array([*offsets, block_diag(zero, np.eye(len(is_sensor)))])


def _maximize_evidence(C: Floats, observed: Floats, S: Floats, log_odds: float) -> tuple[Floats, float]:
    """Return the variances v, found by coordinate search on a grid, and the minimum of

    (log det T + observed' T^-1 observed) / 2 + log_odds * count(v != 0),   T = sum_k v_k C_k + S.
    """
    variance_grid = (PRIOR_STD_GRID * np.abs(observed).max()) ** 2
    variances = np.full(len(C), variance_grid[-1])
    for error_class in [DRIFTS, GROUP_OFFSETS, INPUT_OFFSETS, SENSOR_OFFSETS] * 2:
        trials = np.tile(variances, (len(variance_grid), 1))
        trials[:, error_class] = variance_grid
        T = np.tensordot(trials, C, 1) + S
        costs = (np.linalg.slogdet(T)[1] + np.linalg.solve(T, observed) @ observed) / 2
        costs += log_odds * np.count_nonzero(trials, axis=1)
        variances = trials[np.argmin(costs)]
    return variances, float(costs.min())


def apply_input_sparsity_prior(
    fit: WeakFormFit,
    covariance: Floats,
    posterior: OffsetPosterior,
    declared: Floats,
    threshold: float,
    joint_threshold: float,
) -> OffsetPosterior:
    """Return the posterior with negligible input coefficients set to zero, its covariance covering competing modes.

    If the clock prior's `posterior` already identifies every direction, its mean is kept. The criterion may increase
    by `threshold` for dropping the coefficients, and by `joint_threshold` for moving to the resulting offsets.
    `covariance` is that of the data alone.
    """
    options, uncertainty = fit.grid.options.posterior, fit.grid.options.uncertainty
    is_identified = not compute_confidence_extremes(posterior.mean, posterior.covariance, uncertainty)
    if is_identified and all(segment.is_synchronized for segment in fit.grid.segments):
        return posterior
    structure = _find_sparsest_structure(fit, posterior.mean, joint_threshold)
    sparse_modes = _find_sparse_modes(
        fit, covariance, WeakFormFit(structure, posterior.mean), declared, threshold
    )
    modes = [mode.posterior for mode in sparse_modes]
    if is_identified:  # a competitor needs to fit only as well as the offsets that it competes with
        joint_threshold = max(joint_threshold, compute_criterion_difference(fit, posterior.mean) + threshold)
    if modes and compute_criterion_difference(fit, modes[0].mean) > joint_threshold:
        modes, sparse_modes = [], []
    best = modes[0] if modes and not is_identified else posterior
    if is_identified:
        # The clock prior would hide an offset of a few standard errors, so the nearest mode competes without it.
        sparse_modes.sort(key=lambda mode: np.ptp(mode.posterior.mean - best.mean))
        modes = [mode.posterior for mode in sparse_modes[1:]]
        competitors = [
            move_along_weak_directions(best.mean, mode.location, covariance, uncertainty)
            for mode in sparse_modes[:1]
        ]
    elif modes:
        limit = best.negative_log_evidence + options.max_competitor_log_odds
        competitors = [mode.mean for mode in modes if mode.negative_log_evidence < limit]
    else:
        dense_modes = [mode.fit.clock_parameters for mode in _find_modes(fit, 2 * threshold)]
        competitors = [tau for tau in dense_modes if np.ptp(tau - best.mean) > options.min_mode_distance]
    others = [mode.mean for mode in modes if not any(mode.mean is tau for tau in competitors)]
    competitors += [tau for tau in others if _delays_only_sensors(fit.grid, tau - best.mean)]
    inflations = (compute_covariance_inflation(tau - best.mean, uncertainty) for tau in competitors)
    return OffsetPosterior(best.mean, sum(inflations, best.covariance))


def _delays_only_sensors(grid: SegmentGrid, change: Floats) -> bool:
    """Return whether a change of the clock parameters delays some sensors, and moves no other channel."""
    offsets, sensor_count = change[:, 0].mean(axis=0), grid.layout.measurement_count
    delays = offsets - offsets[sensor_count:].mean()
    tolerance = grid.options.posterior.mirror_tolerance * delays.max()
    return bool(delays.min() > -tolerance and delays[sensor_count:].max() < tolerance)


def _find_sparsest_structure(fit: WeakFormFit, start: Floats, max_excess: float) -> ModelStructure:
    """Drop the negligible input coefficients at the offsets that have the most of them.

    The candidates are the fit's offsets, and scans from `start` that end where the criterion rises by `max_excess`.
    """
    valid_windows, structures = fit.grid.compute_valid_windows(start), [_drop_negligible_inputs(fit)]
    origin = fit_with_reestimated_noise(fit.structure, start, valid_windows)
    max_criterion = compute_information_criterion(origin) + max_excess
    structures.append(_drop_negligible_inputs(origin))
    for partition, sign in product(_partition_at_couplings(origin), (-1, 1)):
        direction = sign * np.outer([1, 0], partition - partition.mean())
        for lag in range(1, WINDOW_HALF_WIDTH + 1):
            moved = fit_with_reestimated_noise(fit.structure, start + lag * direction, valid_windows)
            if compute_information_criterion(moved) > max_criterion:
                break
            structures.append(_drop_negligible_inputs(moved))
    sparsest = min(structures, key=lambda structure: sum(map(len, structure.equation_terms)))
    return replace(fit.structure, equation_terms=sparsest.equation_terms)


def _find_sparse_modes(
    fit: WeakFormFit, data_covariance: Floats, start: WeakFormFit, declared: Floats, threshold: float
) -> list[SparseMode]:
    """Return the modes of `start`'s structure, the most probable first; none if the data need all terms of `fit`."""
    options, uncertainty, structure = (
        fit.grid.options.posterior,
        fit.grid.options.uncertainty,
        start.structure,
    )
    if sum(map(len, structure.equation_terms)) == len(fit.coefficients):
        return []
    nominal_threshold = uncertainty.likelihood_ratio_threshold
    criterion_per_log_odds = options.criterion_per_log_odds * threshold / nominal_threshold
    modes = _find_modes(start, 2 * options.max_competitor_log_odds * criterion_per_log_odds)
    tau = modes[0].fit.clock_parameters
    if compute_criterion_difference(WeakFormFit(fit.structure, tau), tau, structure) > threshold:
        return []
    candidates = []
    for mode in modes:
        covariance = options.sparse_error_inflation**2 * estimate_offset_covariance(mode.fit)[0]
        location = _solve_zero_coefficients(fit.structure, mode.fit, data_covariance)
        posterior = apply_clock_prior(fit.grid, location, covariance, declared)
        total = posterior.negative_log_evidence + mode.criterion / criterion_per_log_odds
        radius = uncertainty.confidence_standard_errors * np.sqrt(np.linalg.norm(covariance, 2))
        candidates.append(SparseMode(posterior._replace(negative_log_evidence=total), location, radius))
    candidates.sort(key=lambda candidate: candidate.posterior.negative_log_evidence)
    # Descents into one flat minimum stop at different points; keep the most probable of them.
    return [
        mode
        for index, mode in enumerate(candidates)
        if all(
            np.linalg.norm(_match_common_offset(mode.location, other.location) - other.location)
            > other.radius
            for other in candidates[:index]
        )
    ]


def _solve_zero_coefficients(
    structure: ModelStructure, sparse_fit: WeakFormFit, covariance: Floats
) -> Floats:
    """Return the clock parameters near `sparse_fit` at which the coefficients of `structure` that it lacks vanish.

    Along an unidentified direction the cost of `structure` should be constant, but sensor noise gives it a slope,
    which displaces the minimum of `sparse_fit` by several standard errors. Along these directions, Gauss-Newton
    steps therefore minimize the difference of the two costs.
    """
    grid, tau = sparse_fit.grid, sparse_fit.clock_parameters
    options, prior = grid.options.posterior, build_diffuse_prior(grid, tau)
    directions = find_weak_directions(covariance, grid.options.uncertainty.determined_standard_error)
    weak = compute_projector(directions)
    identified = np.identity(len(weak)) - weak
    for _ in range(options.max_zero_search_iterations if len(directions) else 0):
        noise_model = sparse_fit.structure.noise_model
        dense_fit = WeakFormFit(structure.replace_noise_model(noise_model), tau)
        dense_hessian, dense_gradient = dense_fit.hessian_and_gradient
        hessian, gradient = sparse_fit.hessian_and_gradient
        variances, axes = np.linalg.eigh(hessian - dense_hessian)
        hessian = axes * np.maximum(variances, 0.0) @ axes.T + identified @ dense_hessian @ identified
        step = prior.basis @ prior.compute_newton_step(
            hessian + weak / options.zero_search_step**2,
            gradient - weak @ dense_gradient,
            np.zeros(len(weak)),
        )
        tau = tau + step.reshape(tau.shape) / max(np.abs(step).max() / options.zero_search_step, 1.0)
        if np.abs(step).max() < grid.options.likelihood.offset_tolerance:
            break
        sparse_fit = fit_with_reestimated_noise(sparse_fit.structure, tau, noise_model.valid_windows)
    return tau


def _drop_negligible_inputs(fit: WeakFormFit) -> ModelStructure:
    """Remove each input's linear term from the equations in which it is negligible relative to its largest."""
    inputs, sizes = np.array(fit.grid.layout.input_variables), fit.relative_coefficients
    is_negligible = (sizes < fit.grid.options.posterior.negligible_input_fraction * sizes.max(axis=0))[
        :, inputs
    ]
    pairs = zip(fit.structure.equation_terms, is_negligible)
    return replace(
        fit.structure, equation_terms=[np.setdiff1d(terms, 1 + inputs[mask]) for terms, mask in pairs]
    )


def _find_modes(start: WeakFormFit, max_excess: float) -> list[LikelihoodMode]:
    """Return the minima within `max_excess` nats of the best, the best first.

    Two coupled subsystems often also fit under a second relative offset, beyond a barrier. So the channels on one
    side of each coupling are scanned together, and each local minimum of the scan starts a descent.
    """
    structure, grid = start.structure, start.grid
    valid_windows = grid.compute_valid_windows(start.clock_parameters)
    prior = build_diffuse_prior(grid, start.clock_parameters)

    def fit_at(tau: Floats) -> WeakFormFit:
        return fit_with_reestimated_noise(structure, tau, valid_windows)

    def find_nearest_mode(tau: Floats) -> LikelihoodMode:
        fit = fit_at(tau)
        for _ in range(grid.options.likelihood.refinement_iterations):
            fit = fit_at(minimize_gauss_newton(fit, prior).clock_parameters)
        return LikelihoodMode(compute_information_criterion(fit), fit)

    modes = [find_nearest_mode(start.clock_parameters)]
    for partition in _partition_at_couplings(start):
        best, direction = modes[0].fit.clock_parameters, np.outer([1, 0], partition - partition.mean())
        criteria = np.array(
            [compute_information_criterion(fit_at(best + lag * direction)) for lag in MODE_SCAN_LAGS]
        )
        is_minimum = (criteria[1:-1] < criteria[:-2]) & (criteria[1:-1] < criteria[2:])
        modes += [
            find_nearest_mode(best + lag * direction) for lag in MODE_SCAN_LAGS[1:-1][is_minimum] if lag
        ]
        modes.sort(key=lambda mode: mode.criterion)
    return [mode for mode in modes if mode.criterion < modes[0].criterion + max_excess]


def _partition_at_couplings(fit: WeakFormFit) -> list[Booleans]:
    """Return the channels on one side of each edge of the tree of strongest couplings between sensor groups.

    An input belongs to the group that it drives most.
    """
    layout = fit.grid.layout
    variable_groups = layout.channel_groups[layout.source_channels]
    sensor_group_count = variable_groups[: layout.state_count].max() + 1
    couplings = np.zeros((sensor_group_count, variable_groups.max() + 1))
    np.add.at(
        couplings, np.ix_(variable_groups[layout.equation_states], variable_groups), fit.relative_coefficients
    )
    state_couplings, input_couplings = np.hsplit(couplings, [sensor_group_count])
    channel_nodes = np.append(np.arange(sensor_group_count), input_couplings.argmax(axis=0))[
        layout.channel_groups
    ]
    tree, partitions = minimum_spanning_tree(1 / (1 + state_couplings + state_couplings.T)).toarray(), []
    for edge in zip(*np.nonzero(tree)):
        forest = tree.copy()
        forest[edge] = 0
        partitions.append(connected_components(forest, directed=False)[1][channel_nodes] == 0)
    return partitions
