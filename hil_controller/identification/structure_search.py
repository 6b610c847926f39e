"""Selection of the order, the relative degrees and the nonzero shifts by a penalized likelihood."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.identification.linear_algebra import solve_normal_equations
from hil_controller.identification.prediction_error import (
    Candidate,
    Fit,
    collect_inputs,
    collect_outputs,
    compute_information,
    evaluate_candidate,
    fit_noise_model,
    minimize_loss,
    restore_all_bins,
    select_noise_order,
)
from hil_controller.identification.realization import Modes, append_lag, relocate_poles, replace_modes
from hil_controller.identification.sampled_data import Segment

MAX_EXTRA_STATES = 9  # beyond one for each output
# Of the innovations, for each parameter; smaller gains fit distortion, not dynamics.
MIN_VARIANCE_GAIN = 0.002
MAX_ORDERS_WITHOUT_IMPROVEMENT = 2  # a resonance needs two states before it lowers the loss
STATE_COST = 2  # parameters of BIC, for the initial condition of a state and the search for its pole
RESONANCE_BAND_RATIO = 1.06  # width of the bands in which residuals are correlated with the inputs
INITIAL_RESONANCE_DAMPING = 0.04
MARGINAL_POLE_COST = 2  # parameters; a true unstable or integrating pole lowers the loss by far more
RERANKING_MARGIN = 15  # penalties; covers the cost of two more states and their gain from the subsampling
MAX_RERANKED_COUNT = 3
MAX_LINEAGE_LOSS = 0.1  # per sample; a fit with fewer zeros that is this close may win after another lag
# Penalties; a fit that gains more over its predecessor is still far from the final order.
MAX_PRUNING_LEAD = 10
MAX_PRUNING_ROUNDS = 3
# Of an output's variance; friction, curvature and slow disturbances leave less.
MAX_UNEXPLAINED_FRACTION = 0.03
# To that fraction; a restart that gains less has fitted disturbances with more states.
MAX_RESTART_RATIO = 0.25
RESTART_ORDERS = (6, 9)  # two lags and two modes; the highest order that a short log supports
SAMPLES_PER_STATE = 12
RELOCATION_COUNT = 4
SEARCH_ITERATIONS = 8


def compute_penalty(fit: Fit) -> float:
    """Return the loss that one parameter must remove: that of BIC, or `MIN_VARIANCE_GAIN` in a long log."""
    return max(float(np.log(fit.sample_count)), MIN_VARIANCE_GAIN * fit.sample_count)


def _count_marginal_poles(fit: Fit) -> int:
    """Count the poles that decay by less than a factor of e over a segment.

    A spurious one is nearly cancelled by a zero, and makes the model unstabilizable.
    """
    return int((fit.candidate.poles.real * len(fit.segments[0].ticks) > -1).sum())


def compute_criterion(fit: Fit) -> float:
    parameter_count = fit.parameter_count + MARGINAL_POLE_COST * _count_marginal_poles(fit)
    state_cost = STATE_COST * float(np.log(fit.sample_count)) * fit.candidate.order
    return fit.loss + compute_penalty(fit) * parameter_count + state_cost + _compute_resonance_cost(fit)


def _compute_resonance_cost(fit: Fit) -> float:
    """Return 2 log(1 / damping ratio), summed over the complex pole pairs.

    The search finds a narrow peak in any noise. BIC charges 3 log N, not log N, for the frequency of an undamped sine
    (Djuric, IEEE Transactions on Signal Processing, 1996); a damped one is resolved only to its damping ratio.
    """
    poles = fit.candidate.poles[fit.candidate.poles.imag > 0]
    damping_ratios = np.abs(poles.real / poles)
    return float(-2 * np.log(np.maximum(damping_ratios, 1 / fit.sample_count)).sum())


def select_best(fits: Iterable[Fit | None]) -> Fit | None:
    return min(filter(None, fits), key=compute_criterion, default=None)


def reevaluate(fit: Fit, candidate: Candidate | None) -> Fit | None:
    """Evaluate another candidate on the data of `fit`, starting from its noise model."""
    return (
        evaluate_candidate(fit.segments, candidate, fit.noise, select_noise_order=True) if candidate else None
    )


def refine_fit(fit: Fit, alternative: Fit | None = None, iteration_count: int = SEARCH_ITERATIONS) -> Fit:
    """Minimize the loss as far as a comparison of structures needs; stop early if `alternative` is out of reach."""
    target = compute_criterion(alternative) - compute_criterion(fit) + fit.loss if alternative else np.inf
    refined = minimize_loss(fit, compute_penalty(fit) / 4, iteration_count, target)
    return select_noise_order(refined) if fit.loss - refined.loss > compute_penalty(fit) else refined


def fit_modes(fit: Fit, candidate: Candidate, modes: Modes) -> Fit | None:
    """Relocate `modes` under the noise model of `fit`, and evaluate the result."""
    try:
        modes = relocate_poles(fit.segments, candidate, fit.noise, modes, RELOCATION_COUNT)
    except np.linalg.LinAlgError:
        return None
    return reevaluate(fit, replace_modes(candidate, modes))


def get_modes(fit: Fit) -> Modes:
    return Modes.from_matrices(fit.candidate.A, fit.candidate.C)


def get_bandwidth(segments: Sequence[Segment], output: int) -> float:
    return min(segments[0].record.channels[output].bandwidth, 1.0)


def fit_initial_model(segments: Sequence[Segment], template: Candidate, states_per_output: int) -> Fit | None:
    """Fit a model from poles that are spread over each output's band. `template` gives the shifts."""
    output_count = segments[0].dataset.output_count
    fractions = np.geomspace(1.0, 0.01, states_per_output + 2)[1:-1]
    rates = [get_bandwidth(segments, output) * 0.9**output * fractions for output in range(output_count)]
    modes = Modes(
        -np.concatenate(rates).astype(complex),
        np.eye(output_count, dtype=complex).repeat(states_per_output, axis=1),
    )
    outputs = [collect_outputs(segment, template) for segment in segments]
    try:
        noise = fit_noise_model(segments, outputs, min(1, len(segments[0].noise_poles)))[0]
        noise = replace(noise, coefficients=noise.coefficients[:0], covariance=np.eye(output_count))
        modes = relocate_poles(segments, template, noise, modes, RELOCATION_COUNT)
    except np.linalg.LinAlgError:
        return None
    candidate = replace_modes(template, modes)
    fit = evaluate_candidate(segments, candidate, noise, select_noise_order=True) if candidate else None
    return select_best([fit, fit_modes(fit, fit.candidate, get_modes(fit))]) if fit else None


def increase_order(parents: Sequence[Fit], start_shifts: Floats, alternative: Fit) -> list[Fit]:
    """Return fits with one more state than `parents`: the best, then one with fewer zeros if that is close."""
    fit = parents[0]
    candidate, output_count = fit.candidate, len(fit.candidate.C)
    best = select_best(
        fit_modes(fit, candidate, get_modes(fit).append(-get_bandwidth(fit.segments, output) / 2.1, shape))
        for output, shape in enumerate(np.eye(output_count))
    )
    # A model of too low an order stands for its missing lags by a delay that is too long.
    bounds = np.where(np.isfinite(candidate.min_shifts), candidate.min_shifts, start_shifts)
    shorter = (candidate.shifts + bounds) / 2 if candidate.order % 2 else bounds
    shorter = np.where(candidate.free_shifts, shorter, candidate.shifts)
    if best and np.abs(shorter - candidate.shifts).max() > 1:
        best = select_best([best, fit_modes(best, replace(candidate, shifts=shorter), get_modes(best))])
    if (
        best and abs(best.loss - fit.loss) > 0.1 * fit.sample_count
    ):  # the noise model of `fit` was a poor weight
        best = select_best([best, fit_modes(best, best.candidate, get_modes(best))])
    lagged = [
        select_best(reevaluate(parent, each) for each in _convert_delay_to_lag(parent)) for parent in parents
    ]
    refined: list[Fit] = []
    for each in filter(None, (*reversed(lagged), best)):
        refined.append(refine_fit(each, select_best([alternative, *refined])))
    if (best := select_best(refined)) is None:
        return []
    simplest = min(refined, key=lambda each: (each.candidate.free_B.sum(), each.loss))
    is_close = simplest.loss < best.loss + MAX_LINEAGE_LOSS * best.sample_count
    return [best, simplest] if simplest is not best and is_close else [best]


def _convert_delay_to_lag(fit: Fit) -> Iterator[Candidate]:
    """Yield, for each output, the candidate with a part of the inputs' common delay turned into a lag."""
    candidate, dataset = fit.candidate, fit.segments[0].dataset
    inputs = slice(dataset.output_count, len(dataset.names))
    slack = (candidate.shifts - candidate.min_shifts)[inputs].min()
    for output in np.flatnonzero(candidate.indices):
        time_constant = max(min(0.7 * slack, 0.5 / get_bandwidth(fit.segments, output)), 0.3)
        shifts = candidate.shifts.copy()
        shifts[inputs] -= time_constant * candidate.free_shifts[inputs] / dataset.output_count
        shifted = replace(candidate, shifts=np.maximum(shifts, candidate.min_shifts))
        yield append_lag(shifted, int(output), 1 / time_constant)


def decrease_order(fit: Fit) -> Fit | None:
    """Return the best fit that is found with one mode removed, or with a complex pair turned into one real pole."""
    modes, options = get_modes(fit), []
    for index, (pole, shape) in enumerate(zip(modes.poles, modes.shapes.T)):
        if len(modes.poles) > 1:
            options.append(modes.remove(index))
        if pole.imag:
            options.append(
                modes.remove(index).append(-abs(pole) / 2, (shape / shape[np.argmax(np.abs(shape))]).real)
            )
    best = select_best(reevaluate(fit, replace_modes(fit.candidate, each)) for each in options)
    if best is None:
        return None
    return refine_fit(select_best([best, fit_modes(fit, best.candidate, get_modes(best))]) or best, fit)


def compute_covariance(fit: Fit) -> Floats:
    hessian = compute_information(fit)[0]
    return solve_normal_equations(hessian, np.eye(len(hessian)))


def prune_parameters(fit: Fit) -> Fit:
    """Set leading Markov parameters and shifts to zero while that improves the criterion.

    A zero that the data do not need would set the model's slope above the excited band, and trade off against the
    delay. Wald tests choose the parameters, and a refit confirms them.
    """
    excluded: set[tuple[int, int]] = set()
    for _ in range(MAX_PRUNING_ROUNDS):
        if not (steps := _plan_restrictions(fit, excluded)):
            break
        for count in sorted({len(steps), (len(steps) + 1) // 2, 1}, reverse=True):
            trial = reevaluate(fit, steps[count - 1][1])
            if trial and compute_criterion(trial := refine_fit(trial, fit)) < compute_criterion(fit):
                fit = trial
                break
        else:
            excluded.add(steps[0][0])
    return fit


def _plan_restrictions(fit: Fit, excluded: set[tuple[int, int]]) -> list[tuple[tuple[int, int], Candidate]]:
    """Return successive restrictions, each with the candidate that the quadratic model predicts after it.

    A restriction is a row and a column of B, or -1 and the index of a shift.
    """
    candidate, covariance = fit.candidate, compute_covariance(fit)
    entries = [(int(row), int(column)) for row, column in np.argwhere(candidate.free_B)]
    positions = {entry: index for index, entry in enumerate(entries)}
    shift_start = len(entries) + candidate.shift_slice.start
    positions |= {
        (-1, int(shift)): index
        for index, shift in enumerate(np.flatnonzero(candidate.free_shifts), shift_start)
    }
    values = np.concatenate([fit.B[candidate.free_B], candidate.pack_parameters()])
    nominal = np.zeros(len(values))
    nominal[len(entries) :][candidate.shift_slice] = candidate.nominal_shifts[candidate.free_shifts]
    dataset = fit.segments[0].dataset
    optional_shifts = np.ones(dataset.shift_count, bool)
    optional_shifts[dataset.output_count : dataset.output_count + dataset.control_count] = False
    free_B, free_shifts = candidate.free_B.copy(), candidate.free_shifts.copy()
    steps: list[tuple[tuple[int, int], Candidate]] = []
    while True:
        options = [(-1, int(index)) for index in np.flatnonzero(free_shifts & optional_shifts)]
        for stop, count in zip(np.cumsum(candidate.indices), candidate.indices):
            chain = free_B[stop - count : stop]
            columns = np.flatnonzero(chain.any(axis=0) & (free_B.sum(axis=0) > 1))
            options += [(int(stop - count + np.argmax(chain[:, column])), int(column)) for column in columns]
        statistics = {
            option: (values - nominal)[positions[option]] ** 2
            / max(covariance[positions[option], positions[option]], 1e-300)
            for option in options
            if option not in excluded
        }
        best = min(statistics, key=statistics.__getitem__, default=None)
        if best is None or statistics[best] > (1 if steps else 3) * compute_penalty(fit):
            return steps
        gain = covariance[positions[best]] / max(covariance[positions[best], positions[best]], 1e-300)
        values, covariance = (
            values - gain * (values - nominal)[positions[best]],
            covariance - np.outer(gain, covariance[positions[best]]),
        )
        if best[0] < 0:
            free_shifts[best[1]] = False
        else:
            free_B[best] = False
        moved = candidate.unpack_parameters(values[len(entries) :])
        shifts = np.where(candidate.free_shifts & ~free_shifts, candidate.nominal_shifts, moved.shifts)
        steps.append(
            (best, replace(moved, free_B=free_B.copy(), free_shifts=free_shifts.copy(), shifts=shifts))
        )


def propose_resonance(fit: Fit) -> Modes | None:
    """Return the modes with one more pair, where the residuals correlate most with an input; None if they do not."""
    fit = restore_all_bins(fit)
    segment, innovations = fit.segments[0], fit.compute_innovations(0)
    inputs = collect_inputs(segment, fit.candidate)[0][: segment.dataset.input_count]
    band_count = int(np.log(len(segment.z)) / np.log(RESONANCE_BAND_RATIO))
    edges = np.unique(np.geomspace(1, len(segment.z), band_count + 2).astype(int))[:-1] - 1
    powers = np.add.reduceat(np.abs(inputs) ** 2, edges, axis=1)
    products = np.add.reduceat(innovations[:, None] * inputs.conj(), edges, axis=2)
    gains = (np.abs(products) ** 2).sum(axis=0) / np.maximum(powers, 1e-300)
    index, band = np.unravel_index(np.argmax(gains), gains.shape)
    # A pair costs about six penalties, and a band holds about half of what it gains.
    if gains[index, band] < 3 * compute_penalty(fit):
        return None
    bins = slice(edges[band], np.append(edges, len(segment.z))[band + 1])
    frequency = min(np.abs(np.angle(segment.z[bins])).mean(), 0.9 * np.pi)
    shape = fit.output_errors[0][:, bins] @ inputs[index, bins].conj()
    return get_modes(fit).append(frequency * (1j - INITIAL_RESONANCE_DAMPING), shape / np.linalg.norm(shape))


def rank_on_all_bins(fits: Sequence[Fit]) -> list[Fit]:
    """Refit the leading fits of a search without its subsampling of the bins, and rank them again.

    Each also starts from the simplest of their noise models, since a needless one sustains the errors that it absorbs.
    """
    limit = compute_criterion(fits[0]) + RERANKING_MARGIN * compute_penalty(fits[0])
    best, *others = (fit for fit in fits if compute_criterion(fit) < limit)
    # A narrow mode can fit the noise in a few heavily weighted bins, so the lowest orders are the likeliest to win.
    others.sort(key=lambda fit: fit.candidate.order)
    complete = list(map(restore_all_bins, [best, *others][:MAX_RERANKED_COUNT]))
    noise = min((fit.noise for fit in complete), key=lambda each: each.order)

    def refit(fit: Fit) -> Fit:
        simpler = (
            evaluate_candidate(fit.segments, fit.candidate, noise) if noise.order < fit.noise.order else None
        )
        return min((minimize_loss(each, 1.0, 4) for each in (fit, simpler) if each), key=compute_criterion)

    return sorted(map(refit, complete), key=compute_criterion)


def search_orders(start: Fit, *, may_grow: bool = True) -> list[Fit]:
    """Return the best fit of each order, the best first.

    A noise model that predicts one sensor from another can absorb the response of a plant of too low an order, and no
    added state then lowers the loss. So while an output is unexplained, the search restarts from a higher order.
    """
    output_count = len(start.candidate.C)
    max_order = min(
        output_count + MAX_EXTRA_STATES, max(start.sample_count // SAMPLES_PER_STATE, output_count)
    )
    fits = _search_from(start, max_order if may_grow else 0)
    for order in RESTART_ORDERS if may_grow and output_count > 1 else ():
        if (unexplained := _compute_unexplained_fraction(fits[0])) < MAX_UNEXPLAINED_FRACTION:
            break
        if larger := fit_initial_model(start.segments, start.candidate, ceil(order / output_count)):
            restarted = _search_from(larger, max_order)
            if _compute_unexplained_fraction(restarted[0]) < MAX_RESTART_RATIO * unexplained:
                fits = min(fits, restarted, key=lambda each: compute_criterion(each[0]))
    return fits


def _compute_unexplained_fraction(fit: Fit) -> float:
    """Return the largest fraction of an output's variance that is neither the plant's response nor white noise."""
    segment = fit.segments[0]
    errors, outputs = (
        (np.abs(spectra) ** 2).sum(axis=1) / len(segment.ticks)
        for spectra in (fit.output_errors[0], collect_outputs(segment, fit.candidate))
    )
    return float(np.max((errors - fit.noise.compute_white_variances(segment)) / outputs))


def _search_from(start: Fit, max_order: int) -> list[Fit]:
    """Raise the order until it stops paying, then lower it."""
    fits: dict[int, Fit] = {}
    unpruned: Fit | None = None

    def record(fit: Fit, *, is_final: bool = False) -> Fit:
        """Keep the fit, pruned if that may make it the best. Pruning a large model that is far ahead can wait."""
        nonlocal unpruned
        lead = (
            compute_criterion(select_best(fits.values()) or fit) - compute_criterion(fit)
        ) / compute_penalty(fit)
        if lead > MAX_PRUNING_LEAD and len(fit.candidate.C) > 1 and not is_final:
            unpruned = fit
        elif lead >= 1 - fit.candidate.free_B.sum():
            fit = prune_parameters(fit)
        fits[fit.candidate.order] = min(fit, fits.get(fit.candidate.order, fit), key=compute_criterion)
        return fit

    fit = best = record(refine_fit(start))
    larger: list[Fit] = []
    while fit.candidate.order < max_order:
        others = [other for other in larger[1:] if other.candidate.order == fit.candidate.order]
        larger = increase_order([fit, *others], start.candidate.shifts, best)
        if larger and compute_criterion(fit := record(larger[0])) < compute_criterion(best):
            best = fit
            continue
        modes = propose_resonance(best)
        if modes is None:
            break  # the residuals show no dynamics that more states could explain
        if fit.candidate.order <= best.candidate.order + 1 and best.candidate.order + 2 <= max_order:
            resonant = select_best(
                [
                    reevaluate(best, replace_modes(best.candidate, modes)),
                    fit_modes(best, best.candidate, modes),
                ]
            )
            if resonant and compute_criterion(
                resonant := record(refine_fit(resonant, best))
            ) < compute_criterion(best):
                fit = best = resonant
                continue
        if not larger or fit.candidate.order >= best.candidate.order + MAX_ORDERS_WITHOUT_IMPROVEMENT:
            break
    if best is unpruned:
        best = record(best, is_final=True)
    while (smaller := decrease_order(best)) and compute_criterion(
        smaller := record(smaller, is_final=True)
    ) < compute_criterion(best):
        best = smaller
    return sorted(fits.values(), key=compute_criterion)
