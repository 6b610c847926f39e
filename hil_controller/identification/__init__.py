"""System identification from recordings whose channels have unknown clock offsets and drifts.

`identify` estimates x' = f(x) + g(x) u + h(x) d together with the clock parameters `tau`: only the right offsets
let one model explain all the channels. docs/theory/identification.md describes the method.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import ClockCorrection, LearningProblem, PolicyRejectedError
from hil_controller.identification.diagnostics import (
    check_channels,
    check_fit_error,
    check_persistent_excitation,
    compute_validation_nrmse,
)
from hil_controller.identification.input_nonlinearity import InputNonlinearities, refine_input_nonlinearities
from hil_controller.identification.likelihood import (
    BlockJackknife,
    GaussianPrior,
    InsufficientWindowsError,
    WeakFormFit,
)
from hil_controller.identification.model import IdentificationResult, build_model_ensemble
from hil_controller.identification.offset_posterior import (
    InitialEstimate,
    OffsetEstimate,
    estimate_offsets,
    fit_fixed_offsets,
    fit_maximum_likelihood,
)
from hil_controller.identification.offset_search import (
    InitializedSegment,
    align_by_index,
    initialize_with_offsets,
    search_latencies,
    track_offsets,
)
from hil_controller.identification.offset_uncertainty import compute_clock_corrections
from hil_controller.identification.options import DEFAULT_OPTIONS, IdentificationOptions
from hil_controller.identification.preprocessing import find_resolution, remove_outliers
from hil_controller.identification.segments import Segmenter, SegmentGrid, select_grid_step
from hil_controller.identification.term_selection import add_best_rejected_term
from hil_controller.identification.weak_form import EquationLayout, TermLibrary
from hil_controller.signals.time_series import Recording
from hil_drivers.errors import InputError

__all__ = ["IdentificationOptions", "IdentificationResult", "identify"]


def identify(
    problem: LearningProblem,
    recordings: Sequence[Recording],
    options: IdentificationOptions = DEFAULT_OPTIONS,
) -> IdentificationResult:
    """Identify the plant's dynamics, and the offset and drift of each channel in each recording.

    Parameters
    ----------
    problem : The channels, their declared latencies, and the setpoint on which the terms are centered.
    recordings : Timestamped samples of every measurement, control and measured disturbance.
    options : The thresholds of all the stages.

    Raises
    ------
    InputError : A channel is missing, or has far too few samples.
    PolicyRejectedError : The data do not support a model.
    """
    layout = EquationLayout(problem.states, problem.controls, problem.disturbances)

    # 1. Remove outliers, check the channels, and scale the grid to the plant.
    data = _preprocess_recordings(layout, recordings, options)
    check_channels(layout, list(data.values()), options)
    step_s = select_grid_step(layout, list(data.values()), options)

    # 2. Estimate the terms, the coefficients, the clock parameters and the input nonlinearities.
    try:
        estimate, nonlinearities = _estimate_parameters(layout, data, step_s, options)
    except InsufficientWindowsError:
        raise PolicyRejectedError(
            f"too few intervals have gap-free samples of all of {', '.join(layout.channel_names)} with the rig in "
            "motion; record for longer and with fewer gaps, increase the excitation, or check that the clocks "
            "approximately agree",
            needs_more_data=True,
        ) from None

    # 3. Check the excitation, and the error on held-out blocks.
    fit = estimate.fit
    check_persistent_excitation(fit)
    extended_fit, jackknife, nrmse = _validate_fit(fit)

    # 4. Convert to physical units, with ensembles for the uncertainty.
    corrections = [dict.fromkeys(layout.channel_names, ClockCorrection()) for _ in recordings]
    if options.estimate_offsets:
        for index, recording in data.items():
            midpoint_s = float(recording.series[layout.channel_names[0]].times[[0, -1]].mean())
            corrections[index] = compute_clock_corrections(fit, estimate.data_covariance, index, midpoint_s)
    quantization_step = np.zeros(layout.state_count)
    for state, name in zip(layout.measured_indices, layout.measurement_names):
        values = next(iter(data.values())).series[name].values
        quantization_step[state] = find_resolution(values[np.isfinite(values)])
    return build_model_ensemble(
        estimate, extended_fit, jackknife, nrmse, nonlinearities, corrections, quantization_step
    )


def _preprocess_recordings(
    layout: EquationLayout, recordings: Sequence[Recording], options: IdentificationOptions
) -> dict[int, Recording]:
    """Return the recordings that have samples of every channel, by index, with their outliers removed."""
    names, filtered = layout.channel_names, []
    for recording in recordings:
        for name in names:
            if name not in recording.series:
                raise InputError(
                    f"a recording has no channel {name}; record it, or remove it from the bench file"
                )
        series = {name: remove_outliers(recording.series[name], options.preprocessing) for name in names}
        filtered.append(replace(recording, series=series))
    counts = np.array(
        [[np.isfinite(recording.series[name].values).sum() for name in names] for recording in filtered]
    )
    counts = counts.reshape(len(recordings), len(names))
    indices = np.flatnonzero(counts.min(axis=1) >= options.diagnostics.min_recording_sample_count)
    if counts[indices].sum(axis=0).min() < options.diagnostics.min_sample_count:
        totals = counts.sum(axis=0)
        raise InputError(
            f"{names[np.argmin(totals)]} has {totals.min()} samples, too few for identification; record several "
            "thousand"
        )
    return {index: filtered[index] for index in indices.tolist()}


def _initialize_segments(
    layout: EquationLayout,
    recordings: Mapping[int, Recording],
    nonlinearities: InputNonlinearities,
    step_s: float,
    options: IdentificationOptions,
) -> list[InitializedSegment]:
    """Return the segments of all the recordings. Only those of unsynchronized recordings are searched here."""
    segments = []
    for index, recording in recordings.items():
        transformed = nonlinearities.transform_recording(recording, layout.control_names)
        segmenter = Segmenter(layout, transformed, index, step_s, options)
        if options.estimate_offsets and not recording.is_synchronized:
            segments += track_offsets(segmenter)
        else:
            segments += initialize_with_offsets(
                segmenter, options.estimate_offsets * layout.declared_offsets_s
            )
    return segments


def _estimate_parameters(
    layout: EquationLayout, recordings: Mapping[int, Recording], step_s: float, options: IdentificationOptions
) -> tuple[OffsetEstimate, InputNonlinearities]:
    """Fit, and repeat with the effects in place of the commands while the residual shows an input nonlinearity.

    The posterior of the offsets is slowest for a poor fit, so that is improved or rejected first.
    """
    nonlinearities = InputNonlinearities()
    for remaining_iterations in reversed(range(options.nonlinearity.max_iterations)):
        segments = _initialize_segments(layout, recordings, nonlinearities, step_s, options)
        initial = _fit_segments(layout, segments, step_s, options)
        refined = remaining_iterations and refine_input_nonlinearities(
            initial.fit, recordings, nonlinearities
        )
        if not refined:
            check_persistent_excitation(initial.fit)
            if initial.fit.training_nrmse.max() > options.diagnostics.max_nrmse:
                _validate_fit(initial.fit)
            estimate = estimate_offsets(initial, align_by_index(initial.fit.grid, recordings))
            refined = remaining_iterations and refine_input_nonlinearities(
                estimate.fit, recordings, nonlinearities
            )
        if not refined:
            break
        nonlinearities = refined
    return estimate, nonlinearities


def _fit_segments(
    layout: EquationLayout,
    segments: Sequence[InitializedSegment],
    step_s: float,
    options: IdentificationOptions,
) -> InitialEstimate:
    """Build the grid and the term library, and fit all the parameters from the segments' candidates."""
    if not segments:
        raise InsufficientWindowsError
    grid = SegmentGrid(layout, [initialized.segment for initialized in segments], step_s, options)
    candidates = [
        segments[first].candidates for first in np.unique(grid.segment_clocks, return_index=True)[1]
    ]
    declared = np.array([layout.declared_offsets_s / step_s, 0 * layout.declared_offsets_s])
    synchronized = [segment for segment in grid.segments if segment.is_synchronized]
    if options.estimate_offsets and synchronized:
        candidates[0] = search_latencies(synchronized, declared, options)
    tau = np.array([clock_candidates[0] for clock_candidates in candidates])
    values = grid.evaluate_variables(tau)[:, grid.compute_valid_steps(tau)]
    if not values.size:
        raise InsufficientWindowsError
    setpoint = (
        np.array([state.setpoint for state in layout.states]) * grid.variable_units[: layout.state_count]
    )
    library = TermLibrary.from_data(layout, values, setpoint, options.terms)
    if options.estimate_offsets:
        return fit_maximum_likelihood(grid, library, candidates, declared)
    return fit_fixed_offsets(grid, library, tau)


def _validate_fit(fit: WeakFormFit) -> tuple[WeakFormFit, BlockJackknife, Floats]:
    """Check the error on held-out blocks, at fixed clock parameters.

    Returns the fit with each equation's best rejected term, its jackknife, and each equation's NRMSE.
    """
    tau = fit.clock_parameters
    extended_fit = WeakFormFit(add_best_rejected_term(fit), tau)
    jackknife = BlockJackknife.from_fit(extended_fit, GaussianPrior(tau, np.zeros((tau.size, 1))))
    linear_terms = fit.structure.library.linear_terms
    is_linear = np.array([np.isin(terms, linear_terms).all() for terms in fit.structure.equation_terms])
    nrmse = compute_validation_nrmse(extended_fit, jackknife, is_linear)
    check_fit_error(fit, nrmse)
    return extended_fit, jackknife, nrmse
