"""How well the data identify the clock parameters: covariance, profile likelihood and reported errors.

Covariances are of the flattened clock parameters, in steps squared.

To first order, an offset of a state that no input drives is a change of state coordinates. The cost is then nearly
constant along a *weakly identifiable direction*, where both the location of its minimum and the curvature there
are determined by noise. The ends of the profile-likelihood confidence interval are not, so its midpoint is used.
"""

import numpy as np
from scipy.linalg import block_diag

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import ClockCorrection
from hil_controller.identification.likelihood import (
    BlockJackknife,
    GaussianPrior,
    ModelStructure,
    WeakFormFit,
    compute_information_criterion,
    fit_with_reestimated_noise,
    scale_jackknife_changes,
)
from hil_controller.identification.options import WINDOW_HALF_WIDTH, UncertaintyOptions
from hil_controller.identification.segments import SegmentGrid
from hil_controller.identification.term_selection import run_block_coordinate_descent

# Increments of a profile, in steps: fine near its start, and short enough for one Gauss-Newton step to follow it.
# They grow further where the profile is flat and straight.
FIRST_INCREMENT, INCREMENT_RATIO = 0.25, 1.5
MAX_CURVED_INCREMENT, MAX_INCREMENT = WINDOW_HALF_WIDTH / 6, WINDOW_HALF_WIDTH / 2
PROFILE_LENGTH = 2.5 * WINDOW_HALF_WIDTH
PROFILE_INTERPOLATION_POINTS = 1001


def build_diffuse_prior(grid: SegmentGrid, tau: Floats) -> GaussianPrior:
    """Return a wide prior around `tau`. It excludes a change common to all channels, which is unobservable."""
    options, channel_count = grid.options.search, tau.shape[-1]
    blocks, centering = [], np.eye(channel_count) - 1 / channel_count
    for clock in range(len(tau)):
        segment = grid.get_first_segment(clock)
        drift_std = 0.0 if segment.is_synchronized else options.prior_drift_std * segment.times[-1]
        blocks += [options.prior_offset_std * centering, drift_std * centering]
    return GaussianPrior(tau, block_diag(*blocks))


def build_constrained_prior(grid: SegmentGrid, tau: Floats, directions: Floats) -> GaussianPrior:
    """Return the diffuse prior around `tau`, with no freedom along the orthogonal rows of `directions`."""
    basis = build_diffuse_prior(grid, tau).basis
    return GaussianPrior(tau, basis - compute_projector(directions) @ basis)


def estimate_offset_covariance(fit: WeakFormFit) -> tuple[Floats, float]:
    """Return the covariance, as inverse Hessian + jackknife + floor, and the overdispersion.

    The overdispersion is the median ratio of the jackknife variance to the inverse Hessian's, and at least 1.
    """
    prior = build_diffuse_prior(fit.grid, fit.clock_parameters)
    L = prior.basis
    precision = L.T @ fit.hessian_and_gradient[0] @ L + np.eye(len(L))
    errors = scale_jackknife_changes(BlockJackknife.from_fit(fit, prior).clock_parameter_changes)
    jackknife = errors.T @ errors / len(errors)
    nominal = L @ np.linalg.solve(precision, L.T)
    is_free = np.diag(nominal) > 0
    overdispersion = float(np.median(np.diag(jackknife)[is_free] / np.diag(nominal)[is_free]))
    floor = fit.grid.options.uncertainty.min_standard_error**2 * np.eye(len(L))
    return nominal + jackknife + floor, max(overdispersion, 1.0)


def find_weak_directions(covariance: Floats, min_standard_error: float) -> Floats:
    """Return the principal axes with a larger standard error, as rows of that length, the longest first."""
    variances, axes = np.linalg.eigh(covariance)
    indices = np.flatnonzero(variances > min_standard_error**2)[::-1]
    return np.asarray((axes[:, indices] * np.sqrt(variances[indices])).T)


def compute_confidence_extremes(tau: Floats, covariance: Floats, options: UncertaintyOptions) -> list[Floats]:
    """Return both ends of the confidence interval along each direction that is not identified."""
    directions = find_weak_directions(covariance, options.determined_standard_error / 2)
    return [
        tau + sign * options.confidence_standard_errors * direction.reshape(tau.shape)
        for direction in directions[: options.max_weak_directions]
        for sign in (-1, 1)
    ]


def move_along_weak_directions(
    tau: Floats, target: Floats, covariance: Floats, options: UncertaintyOptions
) -> Floats:
    """Return the point nearest to `target` that differs from `tau` only in weakly identifiable directions."""
    projector = compute_projector(find_weak_directions(covariance, options.weak_standard_error))
    return tau + (projector @ (target - tau).ravel()).reshape(tau.shape)


def compute_covariance_inflation(difference: Floats, options: UncertaintyOptions) -> Floats:
    """Return the rank-one covariance whose confidence interval ends at `difference`."""
    return np.outer(difference, difference) / options.confidence_standard_errors**2


def compute_projector(directions: Floats) -> Floats:
    """Return the orthogonal projector on the span of the orthogonal rows of `directions`."""
    unit_vectors = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return np.asarray(unit_vectors.T @ unit_vectors)


def profile_weak_directions(
    fit: WeakFormFit, covariance: Floats, threshold: float
) -> tuple[WeakFormFit, Floats]:
    """Move to the midpoint of the profile-likelihood interval along each weakly identifiable direction.

    The interval is where the criterion is within `threshold` nats of its minimum. Returns the fit there, and the
    covariance inflated to cover the intervals.
    """
    grid, options = fit.grid, fit.grid.options.uncertainty
    for _ in range(options.max_profile_iterations):
        structure, tau, inflation = fit.structure, fit.clock_parameters, np.zeros_like(covariance)
        directions = find_weak_directions(covariance, options.weak_standard_error)[
            : options.max_weak_directions
        ]
        for direction in directions:
            prior = build_constrained_prior(grid, tau, directions)
            profile = _compute_profile_likelihood(structure, prior, direction, threshold)
            tau, extreme = _find_confidence_interval(*profile, threshold)
            inflation += compute_covariance_inflation(extreme - tau, options)
        standard_errors = np.sqrt(inflation.diagonal()).reshape(tau.shape)
        if (
            np.abs(tau - fit.clock_parameters) < np.maximum(options.profile_tolerance, standard_errors / 2)
        ).all():
            return WeakFormFit(structure, tau), covariance + inflation
        prior = build_constrained_prior(grid, tau, directions)
        iterations = grid.options.likelihood.refinement_iterations
        fit = run_block_coordinate_descent(WeakFormFit(structure, tau), prior, iterations)
        covariance = estimate_offset_covariance(fit)[0]
    return fit, covariance + inflation


def _compute_profile_likelihood(
    structure: ModelStructure, prior: GaussianPrior, direction: Floats, threshold: float
) -> tuple[Floats, Floats, Floats]:
    """Step both ways along `direction` from the prior's mean, minimizing over the directions that `prior` allows.

    Returns the distances in steps, in increasing order, and the criterion and the clock parameters at each.
    """
    unit_step = direction.reshape(prior.mean.shape) / np.ptp(direction)
    valid_windows = structure.grid.compute_valid_windows(prior.mean)
    max_height = structure.grid.options.uncertainty.profile_height_ratio * threshold

    def minimize_nuisance_parameters(tau: Floats) -> tuple[float, Floats, float]:
        """Return the predicted criterion and the clock parameters after one Gauss-Newton step, and its decrease."""
        fit = fit_with_reestimated_noise(structure, tau, valid_windows)
        hessian, gradient = fit.hessian_and_gradient
        step = prior.basis @ prior.compute_newton_step(hessian, gradient, np.zeros(len(gradient)))
        decrease = -float(gradient @ step) / 2
        return compute_information_criterion(fit) - decrease, tau + step.reshape(tau.shape), decrease

    profile = {0.0: minimize_nuisance_parameters(prior.mean)[:2]}
    for sign in (-1, 1):
        distance, increment = 0.0, FIRST_INCREMENT
        while abs(distance) < PROFILE_LENGTH:
            previous_criterion, tau = profile[distance]
            criterion, tau, decrease = minimize_nuisance_parameters(tau + sign * increment * unit_step)
            distance += sign * increment
            profile[distance] = criterion, tau
            if criterion > min(each for each, _ in profile.values()) + max_height:
                break
            is_flat = max(abs(criterion - previous_criterion), decrease) < threshold
            increment = min(INCREMENT_RATIO * increment, MAX_INCREMENT if is_flat else MAX_CURVED_INCREMENT)
    distances = sorted(profile)
    criteria, path = zip(*(profile[distance] for distance in distances))
    return np.array(distances), np.array(criteria), np.array(path)


def _find_confidence_interval(
    distances: Floats, criteria: Floats, path: Floats, threshold: float
) -> tuple[Floats, Floats]:
    """Return two points of `path`: the midpoint of the interval around the minimum, and the most distant point
    below `threshold`, which can be in another interval.
    """
    samples = np.linspace(distances[0], distances[-1], PROFILE_INTERPOLATION_POINTS)
    heights = np.interp(samples, distances, np.sqrt(criteria - criteria.min())) ** 2  # exact for a parabola
    is_inside = heights <= max(threshold, heights.min())
    interval_labels = np.cumsum(~is_inside)
    midpoint = float(samples[is_inside & (interval_labels == interval_labels[np.argmin(heights)])].mean())
    extreme = float(samples[is_inside][np.argmax(np.abs(samples[is_inside] - midpoint))])

    def interpolate_path(distance: float) -> Floats:
        return np.apply_along_axis(lambda column: np.interp(distance, distances, column), 0, path)

    return interpolate_path(midpoint), interpolate_path(extreme)


def compute_clock_corrections(
    fit: WeakFormFit, covariance: Floats, recording_index: int, midpoint_s: float
) -> dict[str, ClockCorrection]:
    """Return each channel's offset at `midpoint_s` and mean drift, over all the segments of one recording.

    They are relative to the median sensor or, in a synchronized recording, to the sensor with the least latency.
    """
    grid, tau, layout, step_s = fit.grid, fit.clock_parameters, fit.grid.layout, fit.grid.step_s
    pairs = [
        pair for pair in zip(grid.segments, grid.segment_clocks) if pair[0].recording_index == recording_index
    ]
    if not pairs:
        return dict.fromkeys(layout.channel_names, ClockCorrection())
    # The offsets at the start and the end of each segment
    times_s = np.concatenate([segment.midpoint_s + step_s * segment.times[[0, -1]] for segment, _ in pairs])
    samples_s = step_s * np.concatenate(
        [tau[clock, 0] + np.outer([-1, 1], tau[clock, 1]) for _, clock in pairs]
    )
    offsets_s = np.array([np.interp(midpoint_s, times_s, column) for column in samples_s.T])
    drifts = (samples_s[-1] - samples_s[0]) / (times_s[-1] - times_s[0])
    segment, clock = min(pairs, key=lambda pair: abs(pair[0].midpoint_s - midpoint_s))
    sensor_count, max_error = layout.measurement_count, grid.options.uncertainty.determined_standard_error
    origin = np.argsort(offsets_s[:sensor_count])[0 if segment.is_synchronized else (sensor_count - 1) // 2]
    indices = clock * tau[0].size + np.arange(len(offsets_s))
    errors = _compute_standard_errors(covariance[np.ix_(indices, indices)], sensor_count, max_error)
    return {
        name: ClockCorrection(
            float(offset_s), float(1e6 * drift), bool(error < max_error), float(error * step_s)
        )
        for name, offset_s, drift, error in zip(
            layout.channel_names, offsets_s - offsets_s[origin], drifts - drifts[origin], errors
        )
    }


def _compute_standard_errors(covariance: Floats, sensor_count: int, max_error: float) -> Floats:
    """Return the standard error of each offset relative to a reference sensor, in steps.

    The reference is the sensor against which most offsets are identified. Its entry is the smallest of the others.
    """
    variances = np.diag(covariance)
    pairwise = np.sqrt(np.maximum(variances + variances[:, None] - 2 * covariance, 0.0))
    reference = np.argmin(np.log(pairwise[:sensor_count] + max_error).sum(axis=1))
    errors: Floats = pairwise[reference]
    errors[reference] = np.delete(errors, reference).min()
    return errors
