"""Identification of a plant with unmeasured states: the stages in order. See docs/theory/prediction_error.md."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.problem import (
    MORE_EXCITATION_HINT,
    LearningProblem,
    PolicyRejectedError,
    UninformativeDataError,
)
from hil_controller.identification.alignment_search import (
    MAX_SEARCH_SEGMENTS,
    SHIFT_MARGIN,
    CoarseAlignment,
    search_alignments,
)
from hil_controller.identification.cross_validation import analyze_residuals
from hil_controller.identification.frequency_uncertainty import estimate_uncertainty
from hil_controller.identification.linear_algebra import RIDGE
from hil_controller.identification.linearization import (
    LinearizationPoint,
    ShiftConvention,
    convert_curves,
    convert_friction,
    convert_to_model,
    find_operating_point,
    linearize_candidate,
    list_targets,
)
from hil_controller.identification.nonlinear_terms import (
    POWERS,
    add_nonlinear_terms,
    build_terms,
    update_terms,
)
from hil_controller.identification.prediction_error import Fit, Mask, evaluate_candidate, minimize_loss
from hil_controller.identification.sampled_data import Dataset, Segment, build_dataset, build_segments
from hil_controller.identification.state_space_result import StateSpaceIdentification
from hil_controller.identification.structure_search import (
    compute_covariance,
    compute_penalty,
    rank_on_all_bins,
    search_orders,
)
from hil_controller.signals.time_series import Recording

ENSEMBLE_SIZE = 12
MAX_ALTERNATIVE_COUNT = 4  # ensemble members with another structure
DRAW_SCALE = 2.0  # standard errors; a dozen draws then span about the 99% interval of any one quantity
MAX_DRAW_HALVINGS = 6
# E-foldings per segment; an alternative may not have more poles above any of them.
MARGINAL_GROWTHS = (-3.0, -1.0, 1.0)
# Radians per segment. A real pole under 20, or a pair with under one cycle, may be a trend of either sign.
MIN_FAST_POLE, MIN_FAST_OSCILLATION = 20.0, 2 * np.pi
MIN_FIT = 0.2  # 1 - NRMSE; below it, a model explains only a third of an output's variance
FINAL_TOLERANCE = 0.1  # loss; the parameters are then within a third of a standard error of the optimum
FINAL_ITERATIONS = 12
GROWTH_FACTOR = 4  # of the data between refits of a long log; a drift is extrapolated only this far
MIN_LINE_CYCLES = 7  # in a segment; a slower sine cannot be told from steps by its spectrum
LINE_HALF_WIDTH = 0.02  # of a sine's frequency; closer sines show no more than the slope of the response
MAX_OFF_LINE_POWER = 0.005  # fraction; feedback of friction and of sensor noise adds up to 0.003 to a sine
MAX_INPUT_CORRELATION = 0.9999  # above it, two controls differ by about 1% or less


def identify_state_space(
    problem: LearningProblem, recordings: Sequence[Recording]
) -> StateSpaceIdentification:
    """Find the order, the delays, the clock errors and the parameters of the plant, and bound the model's error.

    Raises `PolicyRejectedError`, with the cause, if the data cannot support a model.
    """
    dataset = build_dataset(problem, recordings)
    with np.errstate(
        all="ignore"
    ):  # trial models may overflow; their loss is then not finite, and they are dropped
        _check_independent_controls(dataset)
        _check_spectral_lines(dataset)
        alignment = search_alignments(dataset)
        fits = alignment.fits
        if (nonlinear := add_nonlinear_terms(fits[0])) is not fits[0]:
            # A power of an output feeds that output back, so further states would act as a noise model.
            fits = search_orders(nonlinear, may_grow=not _has_power_terms(nonlinear))
        fits = rank_on_all_bins(fits)
        _check_response(fits[0])
        fit = _refit_on_all_data(fits[0])
        return _summarize_fit(problem, len(recordings), alignment, fit, fits)


def _has_power_terms(fit: Fit) -> bool:
    return any(term.kind in POWERS for term in fit.candidate.terms)


def _check_independent_controls(dataset: Dataset) -> None:
    if dataset.control_count < 2:
        return
    shifts, channels = (
        np.zeros(dataset.shift_count),
        range(dataset.output_count, dataset.output_count + dataset.control_count),
    )
    samples = [
        [segment.sample_input(index, shifts)[0] for index in channels]
        for segment in build_segments(dataset, shifts)
    ]
    correlations = np.triu(np.nan_to_num(np.corrcoef(np.hstack(samples))), 1)
    for first, second in np.argwhere(np.abs(correlations) > MAX_INPUT_CORRELATION):
        raise PolicyRejectedError(
            f"controls {dataset.names[channels[first]]} and {dataset.names[channels[second]]} move together, so "
            "their effects cannot be separated; excite each with its own signal",
            needs_more_data=True,
        )


def _check_spectral_lines(dataset: Dataset) -> None:
    """Reject a control that consists of one or two sines.

    Any second-order model with a delay fits two points of the frequency response, and the error bound, which adds
    one mode to that model, does not cover the others.
    """
    if len(dataset.records) != 1:
        return
    shifts = np.zeros(dataset.shift_count)
    segments = build_segments(dataset, shifts)
    for channel in range(dataset.output_count, dataset.output_count + dataset.control_count):
        signals = (segment.sample_input(channel, shifts)[0] for segment in segments)
        if all(map(_is_line_spectrum, signals)):
            raise UninformativeDataError(
                f"control {dataset.names[channel]} consists of only one or two sines, which do not determine the "
                "plant at other frequencies; excite it with steps or with more frequencies",
                needs_more_data=True,
            )


def _is_line_spectrum(signal: Floats) -> bool:
    powers = np.abs(np.fft.rfft((signal - signal.mean()) * np.hanning(len(signal)))) ** 2
    total = powers.sum()
    for _ in range(2):
        peak = MIN_LINE_CYCLES + int(np.argmax(powers[MIN_LINE_CYCLES:]))
        half_width = 3 + int(LINE_HALF_WIDTH * peak)  # the window's main lobe has 2 bins to each side
        powers[peak - half_width : peak + half_width + 1] = 0.0
    return bool(powers.sum() < MAX_OFF_LINE_POWER * total)


def _check_response(fit: Fit) -> None:
    """Reject the data if a control's effect on the outputs is not significant."""
    dataset, free_B = fit.segments[0].dataset, fit.candidate.free_B
    for control in range(dataset.control_count):
        reduced = replace(fit.candidate, free_B=free_B & (np.arange(free_B.shape[1]) != control))
        without = evaluate_candidate(fit.segments, reduced, fit.noise, select_noise_order=True)
        # The search has chosen the delay and the poles that suit this control best, which is worth some penalties.
        if without and without.loss - fit.loss < 3 * np.log(fit.sample_count):
            raise PolicyRejectedError(
                f"no sensor responds to control {dataset.names[dataset.output_count + control]} by more than its "
                f"noise; check the actuator and the channel assignment, or {MORE_EXCITATION_HINT}",
                needs_more_data=True,
            )


def _check_fit(dataset: Dataset, scores: Floats, is_regulated: Mask) -> None:
    """Reject a model that fails to predict a regulated output, or every output: its error bound would not hold."""
    index = int(
        np.argmin(np.where(is_regulated, scores, np.inf)) if is_regulated.any() else np.argmax(scores)
    )
    if not scores[index] >= MIN_FIT:
        raise PolicyRejectedError(
            f"the best linear model has a fit of {scores[index]:.0%} for {dataset.names[index]} on held-out data, and "
            f"at least {MIN_FIT:.0%} is required: noise, an unmeasured disturbance or a nonlinearity dominates that "
            f"sensor; {MORE_EXCITATION_HINT}",
            needs_more_data=True,
        )


def _move_to_segments(fit: Fit, segments: Sequence[Segment]) -> Fit | None:
    """Evaluate the fit's model on other segments, with its state terms computed there."""
    candidate, input_count = fit.candidate, segments[0].dataset.input_count
    noise = replace(fit.noise, coefficients=fit.noise.coefficients[: len(segments[0].noise_poles)])
    linear = replace(candidate, terms=(), free_B=candidate.free_B[:, :input_count])
    moved = evaluate_candidate(segments, linear, noise, select_noise_order=True)
    if moved is None or not candidate.terms:
        return moved
    terms = build_terms(moved, [(term.kind, term.output) for term in candidate.terms])
    moved = evaluate_candidate(segments, replace(candidate, terms=terms), noise, select_noise_order=True)
    return update_terms(moved) if moved else None


def _refit_on_all_data(fit: Fit) -> Fit:
    """Extend the fit from the segments of the search to all segments, the nearest first, and converge it."""
    dataset, first = fit.segments[0].dataset, fit.segments[0]
    segments = build_segments(dataset, fit.candidate.shifts, SHIFT_MARGIN)
    count = len(fit.segments)
    while count < len(segments):
        count *= GROWTH_FACTOR
        segments = build_segments(dataset, fit.candidate.shifts, SHIFT_MARGIN)
        segments.sort(
            key=lambda each: (-round(np.log2(len(each.ticks))), abs(each.ticks[0] - first.ticks[0]))
        )
        free_shifts = fit.candidate.free_shifts | (np.arange(dataset.shift_count) >= len(dataset.names))
        moved = _move_to_segments(
            replace(fit, candidate=replace(fit.candidate, free_shifts=free_shifts)), segments[:count]
        )
        fit = minimize_loss(moved, compute_penalty(moved) / 6, FINAL_ITERATIONS) if moved else fit
    return minimize_loss(update_terms(fit), FINAL_TOLERANCE, FINAL_ITERATIONS)


def _restrict_fit(fit: Fit) -> Fit:
    """Return the same model on at most `MAX_SEARCH_SEGMENTS` of its segments, which bounds the cost of analysis."""
    rows = slice(MAX_SEARCH_SEGMENTS)
    return replace(
        fit,
        segments=fit.segments[rows],
        transients=fit.transients[rows],
        output_errors=fit.output_errors[rows],
    )


def _count_fast_unstable_poles(fit: Fit, point: LinearizationPoint) -> int:
    poles = np.linalg.eigvals(linearize_candidate(fit.candidate, fit.B, point)[0]) * len(
        fit.segments[0].ticks
    )
    is_fast = (np.abs(poles) > MIN_FAST_POLE) | (np.abs(poles.imag) > MIN_FAST_OSCILLATION)
    return int(np.sum(is_fast & (poles.real > 0)))


def _adds_marginal_pole(alternative: StateSpaceModel, model: StateSpaceModel, duration_s: float) -> bool:
    """Such a pole is nearly cancelled by a zero, so no controller would stabilize both models."""
    counts = [
        (each.poles.real[:, None] * duration_s > MARGINAL_GROWTHS).sum(axis=0)
        for each in (alternative, model)
    ]
    return bool((counts[0] > counts[1]).any())


def _draw_fits(
    fit: Fit, point: LinearizationPoint, covariance: Floats, variance_inflation: float, count: int
) -> list[Fit]:
    """Draw parameters in antithetic pairs.

    The likelihood has curved valleys, which a straight step leaves. So the step is halved until the loss is about
    what the covariance predicts, and B is solved again for each draw of the other parameters before it is drawn.
    A step is also halved while it makes a fast pole unstable at `point`: the plant would have diverged in the log.
    """
    segments = [segment.subsample_bins(fit.candidate.shifts) for segment in fit.segments]
    fit = evaluate_candidate(segments, fit.candidate, fit.noise) or fit
    rng, candidate, entry_count = np.random.default_rng(0), fit.candidate, int(fit.candidate.free_B.sum())
    scale = DRAW_SCALE * np.sqrt(variance_inflation)
    factor = scale * _compute_matrix_power(covariance[entry_count:, entry_count:], 0.5)
    unstable_count = _count_fast_unstable_poles(fit, point)

    def select_first_stable(trials: Iterable[Fit], default: Fit) -> Fit:
        return next(
            (each for each in trials if _count_fast_unstable_poles(each, point) <= unstable_count), default
        )

    draws = []
    for normal in np.kron(rng.standard_normal((count, len(covariance))), [[1.0], [-1.0]])[:count]:
        step, max_loss = (
            factor @ normal[entry_count:],
            fit.loss + 2 * scale**2 * (1 + np.sum(normal[entry_count:] ** 2)),
        )
        candidates = (
            candidate.unpack_parameters(candidate.pack_parameters() + 0.5**index * step)
            for index in range(MAX_DRAW_HALVINGS)
        )
        trials = (evaluate_candidate(fit.segments, each, fit.noise) for each in candidates)
        draw = select_first_stable((trial for trial in trials if trial and trial.loss < max_loss), fit)
        B_step = np.zeros_like(draw.B)
        B_step[candidate.free_B] = (
            scale * _compute_matrix_power(draw.linear_gram, -0.5) @ normal[:entry_count]
        )
        moved = (replace(draw, B=draw.B + 0.5**index * B_step) for index in range(MAX_DRAW_HALVINGS))
        draws.append(select_first_stable(moved, draw))
    return draws


def _compute_matrix_power(matrix: Floats, exponent: float) -> Floats:
    """Return F with F F' = matrix^(2 exponent), for exponent = 1/2 or -1/2, however the columns differ in scale."""
    scales = np.sqrt(np.abs(np.diag(matrix))) + 1e-300
    values, vectors = np.linalg.eigh(matrix / scales / scales[:, None])
    return np.asarray(scales[:, None] ** (2 * exponent) * vectors * np.maximum(values, RIDGE) ** exponent)


def _find_resolutions(dataset: Dataset) -> Floats:
    return np.array([channel.resolution for channel in dataset.records[0].channels[: dataset.output_count]])


def _estimate_noise(fit: Fit) -> Floats:
    """Return each sensor's white noise: its noise spectrum near the Nyquist frequency, or its quantization noise."""
    segment, dataset = fit.segments[0], fit.segments[0].dataset
    variances = fit.noise.compute_white_variances(segment)
    resolutions = _find_resolutions(dataset)
    return np.asarray(
        np.sqrt(np.maximum(variances, resolutions**2 / 12)) * dataset.scales[: dataset.output_count]
    )


def _summarize_fit(
    problem: LearningProblem,
    recording_count: int,
    alignment: CoarseAlignment,
    fit: Fit,
    searched: Sequence[Fit],
) -> StateSpaceIdentification:
    dataset, sample_count = fit.segments[0].dataset, fit.sample_count
    fit, count = _restrict_fit(fit), dataset.output_count
    channels = (
        *(state for state in problem.states if not state.derived),
        *problem.controls,
        *problem.disturbances,
    )
    convention = ShiftConvention(
        dataset, alignment.clock_shifts, np.array([channel.latency for channel in channels]) / dataset.period
    )
    middle, *ends = list_targets(problem, dataset)
    point = find_operating_point(fit, middle)
    model = convert_to_model(fit, point, convention)

    residuals, covariance = analyze_residuals(fit), compute_covariance(fit)
    _check_fit(dataset, residuals.fit, np.isfinite(middle))
    max_loss = searched[0].loss + residuals.variance_inflation * np.log(searched[0].sample_count)
    similar = (each for each in searched[1:] if each.loss < max_loss)
    models = (convert_to_model(each, find_operating_point(each, middle), convention) for each in similar)
    duration_s = len(fit.segments[0].ticks) * dataset.period
    alternatives = [each for each in models if not _adds_marginal_pole(each, model, duration_s)]
    del alternatives[MAX_ALTERNATIVE_COUNT:]
    draws = _draw_fits(
        fit, point, covariance, residuals.variance_inflation, ENSEMBLE_SIZE - len(alternatives)
    )
    ensemble = [convert_to_model(each, find_operating_point(each, middle), convention) for each in draws]
    is_nonlinear = bool(fit.candidate.curves) or _has_power_terms(fit)
    ends = [end for end in ends if is_nonlinear and not np.allclose(end, middle, equal_nan=True)]
    corrections = convention.compute_clock_corrections(fit, covariance * residuals.variance_inflation)
    return StateSpaceIdentification(
        output_names=dataset.names[:count],
        input_names=dataset.names[count:],
        model=model,
        ensemble=(*ensemble, *alternatives),
        operating_point_models=tuple(
            convert_to_model(fit, find_operating_point(fit, end), convention) for end in ends
        ),
        uncertainty=estimate_uncertainty(fit, point, residuals.variance_inflation, model, 1 / problem.rate),
        noise_rms=_estimate_noise(fit),
        quantization_step=_find_resolutions(dataset) * dataset.scales[:count],
        fit=residuals.fit,
        validation=residuals.series,
        clock_corrections=tuple(corrections.get(index, {}) for index in range(recording_count)),
        is_delay_verified=alignment.is_delay_verified,
        is_delay_ambiguous=alignment.is_delay_ambiguous,
        friction=convert_friction(fit, point),
        input_curves=convert_curves(fit, point),
        sample_period=dataset.period,
        sample_count=sample_count,
    )
