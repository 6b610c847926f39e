"""Global search for initial clock parameters, and their tracking through a long recording.

A delay resembles a lag, so the cost has local minima, and no single descent finds the global one. The search runs
many descents and scans on a surrogate model that is cheap to evaluate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import ceil

import numpy as np
from scipy.linalg import block_diag

from hil_controller.common.arrays import Floats, Indices
from hil_controller.identification.options import WINDOW_HALF_WIDTH, IdentificationOptions
from hil_controller.identification.segments import DataSegment, Interval, Segmenter, SegmentGrid
from hil_controller.identification.weak_form import (
    STENCIL_RADIUS,
    average_sliding_windows,
    differentiate,
    erode_mask,
)
from hil_controller.signals.time_series import Recording

SURROGATE_RIDGE = 1e-5  # fraction of a signal's variance: the accuracy of linear interpolation in the table
SYNCHRONIZED_DRIFT_STD = 1e-6  # steps; holds the drift of a synchronized segment at zero
LOOKUPS_PER_BATCH = 2**17  # keeps a batch in the processor's cache


@dataclass(frozen=True)
class SurrogateCost:
    """A regression whose signals each depend on one group of channels, so that an offset is a table lookup.

    The table holds the window averages of the regressors, then of the targets. With unexplained variance
    fractions v_e and the prior's precision P,

        cost(tau) = sum_e log v_e + tau' P tau + overfit penalty.

    The methods evaluate a batch of trials at once: `tau` has shape (trial, 2, group).
    """

    table: Floats  # (signal, step), standardized
    increments: Floats  # from each step of the table to the next
    signal_groups: Indices
    validity: Floats  # (group, step): 1 where a window has data, else 0
    target_count: int
    window_centers: Floats  # steps from the start of the table
    ramp: Floats  # at each window
    window_weights: Floats
    prior_precision: Floats  # diagonal of P: the offsets, then the drifts
    options: IdentificationOptions

    @classmethod
    def from_signals(
        cls,
        segment: DataSegment,
        signals: Floats,
        signal_groups: Indices,
        validity: Floats,
        target_count: int,
        options: IdentificationOptions,
    ) -> SurrogateCost:
        """Tabulate `signals`, shape (signal, step), whose last `target_count` rows are the targets."""
        search, is_valid = options.search, validity[signal_groups]
        table = average_sliding_windows(signals) * is_valid
        valid_counts = np.maximum(is_valid.sum(axis=1, keepdims=True), 1)
        table = (table - table.sum(axis=1, keepdims=True) / valid_counts) * is_valid
        table /= np.sqrt((table**2).sum(axis=1, keepdims=True) / valid_counts) + np.finfo(float).tiny
        is_complete = validity.min(axis=0)
        window_count = max(search.min_window_count, search.windows_per_signal * len(signals))
        window_count = min(window_count, int(is_complete.sum()) // 2)
        center_count = int(window_count / max(is_complete.mean(), 0.01))  # allows for those that fall in gaps
        centers = np.linspace(0, len(is_complete) - 1, center_count).astype(np.intp)
        drift_std = (
            SYNCHRONIZED_DRIFT_STD if segment.is_synchronized else search.prior_drift_std * segment.times[-1]
        )
        precision = np.repeat([search.prior_offset_std**-2, drift_std**-2], len(validity))
        return cls(
            table=table,
            increments=np.diff(table, append=0.0),
            signal_groups=signal_groups,
            validity=validity,
            target_count=target_count,
            window_centers=centers.astype(float),
            ramp=segment.ramp[centers],
            window_weights=np.ones(len(centers)),
            prior_precision=precision * search.prior_weight / max(window_count, 1),
            options=options,
        )

    @property
    def start_count(self) -> int:
        """The number of points that are descended together."""
        search = self.options.search
        return ceil(search.start_count * min(search.max_multistart_signals / len(self.table), 1.0) ** 2)

    @property
    def is_overdetermined(self) -> bool:
        return len(self.window_centers) >= self.options.search.min_windows_per_signal * len(self.table)

    def evaluate(self, tau: Floats) -> Floats:
        """Return the cost of each trial."""
        rows, _, weights = self._interpolate_weighted(tau)
        return self._regress(rows @ rows.mT, weights, tau)[0]

    def compute_max_unexplained_fraction(self, tau: Floats) -> float:
        """Return the largest fraction of a target's variance that remains at the single trial `tau`."""
        rows, _, weights = self._interpolate_weighted(tau[None])
        residual_squares = self._regress(rows @ rows.mT, weights, tau[None])[2]
        return float(np.max(residual_squares / (np.sum(rows[:, -self.target_count :] ** 2, axis=2) + 1e-300)))

    def scan_groups(self, start: Floats, groups: Sequence[int], lags: Floats) -> tuple[Floats, Floats]:
        """Return the costs and the trials with `groups` moved from `start` by each of `lags`, in steps.

        The signals of the other groups are interpolated only once.
        """
        tau = np.tile(start, (len(lags), 1, 1))
        tau[:, 0, groups] += lags[:, None]
        is_moved = np.isin(self.signal_groups, groups)
        moved, _, weights = self._interpolate(tau, np.flatnonzero(is_moved))
        fixed, _, fixed_validity = self._interpolate(start[None], np.flatnonzero(~is_moved))
        weights *= fixed_validity * self.window_weights
        is_constant = (weights == weights[0]).all(axis=0)  # the windows whose weight no lag changes
        interior = fixed[..., is_constant] * weights[0, is_constant]
        boundary = fixed[..., ~is_constant] * weights[:, None, ~is_constant]
        weighted = moved * weights[:, None] ** 2
        cross = weighted @ fixed[0].T
        gram = np.block(
            [[interior @ interior.mT + boundary @ boundary.mT, cross.mT], [cross, weighted @ moved.mT]]
        )
        order = np.argsort(np.argsort(is_moved, kind="stable"))
        tau -= tau.mean(axis=2, keepdims=True)
        return self._regress(gram[:, order[:, None], order], weights, tau)[0], tau

    def downweight_outliers(self, best: Floats) -> SurrogateCost:
        """Return the cost with Huber-type weights on the windows that have a large residual at the trial `best`."""
        rows, _, weights = self._interpolate_weighted(best[None])
        _, residual_map, residual_squares = self._regress(rows @ rows.mT, weights, best[None])
        squares = ((residual_map.mT @ rows)[0] ** 2 / residual_squares.T).sum(axis=0) + 1e-300
        threshold = self.options.search.outlier_threshold * np.quantile(squares, 0.75)
        if np.median(squares) > 1e-300:
            return replace(self, window_weights=np.sqrt(np.minimum(1.0, threshold / squares)))
        return self

    def minimize(self, tau: Floats) -> tuple[Floats, Floats]:
        """Return the costs and the trials after Gauss-Newton descents. A step that fails is divided by 3."""
        costs, best, steps = np.full(len(tau), np.inf), tau.copy(), np.zeros_like(tau)
        active, lookups_per_trial = np.arange(len(tau)), len(self.table) * len(self.window_centers)
        for _ in range(self.options.search.max_descent_iterations):
            trials = best[active] + steps[active]
            batch_count = min(len(trials), 1 + len(trials) * lookups_per_trial // LOOKUPS_PER_BATCH)
            results = map(self._compute_newton_steps, np.array_split(trials, batch_count))
            trial_costs, next_steps = (np.concatenate(batches) for batches in zip(*results))
            is_better = trial_costs < costs[active]
            steps[active] = np.where(is_better[:, None, None], next_steps, steps[active] / 3)
            costs[active[is_better]], best[active[is_better]] = trial_costs[is_better], trials[is_better]
            active = np.flatnonzero(np.abs(steps).max(axis=(1, 2)) > self.options.search.step_tolerance)
            if not len(active):
                break
        return costs, best

    def _compute_newton_steps(self, tau: Floats) -> tuple[Floats, Floats]:
        """Return the costs, and Gauss-Newton steps with the regression coefficients eliminated."""
        rows, rates, weights = self._interpolate_weighted(tau)
        costs, residual_map, residual_squares = self._regress(gram := rows @ rows.mT, weights, tau)
        size = rows.shape[1] - self.target_count
        J = np.concatenate([rates, rates * self.ramp], axis=1)
        cross = J @ rows.mT
        regressor_gram = gram[:, :size, :size] + SURROGATE_RIDGE * np.eye(size)
        projected = J @ J.mT - cross[..., :size] @ np.linalg.inv(regressor_gram) @ cross[..., :size].mT
        metric = (residual_map / residual_squares[:, None]) @ residual_map.mT
        to_signals, centering = self._centering_matrices
        hessian = to_signals.T @ (projected * np.tile(metric, (2, 2))) @ to_signals
        hessian += centering * self.prior_precision @ centering
        hessian += np.eye(len(centering)) - centering
        gradient = (cross * np.tile(metric, (2, 1))).sum(axis=2) @ to_signals
        gradient += self.prior_precision * tau.reshape(len(tau), -1) @ centering
        steps = -np.linalg.solve(hessian, gradient[..., None])[..., 0]
        steps /= np.maximum(
            np.abs(steps).max(axis=1, keepdims=True) / self.options.likelihood.max_offset_step, 1.0
        )
        return costs, steps.reshape(tau.shape)

    @cached_property
    def _centering_matrices(self) -> tuple[Floats, Floats]:
        """The maps from a step to each signal's and each group's change, without the unobservable common part."""
        centering = np.eye(len(self.validity)) - 1 / len(self.validity)
        to_signals = centering[self.signal_groups]
        return block_diag(to_signals, to_signals), block_diag(centering, centering)

    def _regress(self, gram: Floats, weights: Floats, tau: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the costs, the matrices that map the signals to the residuals, and the residual sums of squares."""
        size = gram.shape[1] - self.target_count
        coefficients = np.linalg.solve(
            gram[:, :size, :size] + SURROGATE_RIDGE * np.eye(size), gram[:, :size, size:]
        )
        total_squares = np.diagonal(gram, axis1=1, axis2=2)[:, size:] + SURROGATE_RIDGE
        residual_squares = (1 + SURROGATE_RIDGE) * total_squares - (coefficients * gram[:, :size, size:]).sum(
            axis=1
        )
        residual_map = np.concatenate(
            [-coefficients, np.tile(np.eye(self.target_count), (len(gram), 1, 1))], axis=1
        )
        prior_cost = tau.reshape(len(tau), -1) ** 2 @ self.prior_precision
        degrees_of_freedom = np.maximum(np.count_nonzero(weights, axis=1) - size, 1e-3)
        overfit_cost = self.target_count * self.options.search.overfit_penalty * size / degrees_of_freedom
        costs = np.log(residual_squares / total_squares).sum(axis=1) + prior_cost + overfit_cost
        return costs, residual_map, residual_squares

    def _interpolate_weighted(self, tau: Floats) -> tuple[Floats, Floats, Floats]:
        """Return all the signals and their rates, times the weights, and the weights, which are 0 in a gap."""
        rows, rates, weights = self._interpolate(tau, np.arange(len(self.signal_groups)))
        weights *= self.window_weights
        rows *= weights[:, None]
        rates *= weights[:, None]
        return rows, rates, weights

    def _interpolate(self, tau: Floats, signals: Indices) -> tuple[Floats, Floats, Floats]:
        """Return `signals` and their rates, shape (trial, signal, window), and where all of them have data."""
        rows, rates = np.empty((2, len(tau), len(signals), len(self.window_centers)))
        validity, groups = np.ones((len(tau), len(self.window_centers))), self.signal_groups[signals]
        for group in set(groups.tolist()):
            fractions = self.window_centers + tau[:, 0, group, None] + tau[:, 1, group, None] * self.ramp
            indices = fractions.astype(np.intp)
            fractions -= indices
            validity *= self.validity[group].take(indices, mode="clip")
            for row in np.flatnonzero(groups == group):
                rates[:, row] = increments = self.increments[signals[row]].take(indices, mode="clip")
                rows[:, row] = self.table[signals[row]].take(indices, mode="clip") + fractions * increments
        return rows, rates, validity


def search_offsets(
    segment: DataSegment, start: Floats, options: IdentificationOptions
) -> list[tuple[float, Floats]]:
    """Return the costs and the clock parameters of the best distinct minima around `start`, the best first.

    The surrogate regresses the derivative of each dynamic state on all the variables, and on tanh of the dynamic
    states, which approximates friction. A position and its measured rate move as one group.
    """
    layout = segment.layout
    start, groups, states = (
        _align_rate_pairs(segment, start, options),
        layout.channel_groups,
        layout.dynamic_states,
    )
    values = segment.evaluate_variables(start)
    values = (values - values.mean(axis=1, keepdims=True)) / (values.std(axis=1, keepdims=True) + 1e-300)
    signals = np.vstack([values, np.tanh(values[states]), differentiate(values[states])])
    signal_groups = groups[layout.source_channels[[*range(len(values)), *states, *states]]]
    channel_validity = _compute_window_validity(segment, start)
    validity = np.array([channel_validity[groups == group].min(axis=0) for group in range(groups.max() + 1)])
    surrogate = SurrogateCost.from_signals(segment, signals, signal_groups, validity, len(states), options)
    if not surrogate.is_overdetermined:
        return [(0.0, start)]
    surrogate, costs, minima = _run_multistart(surrogate, int(groups[layout.measurement_count]))
    return [(cost, start + tau[:, groups]) for cost, tau in _select_distinct_minima(surrogate, costs, minima)]


def _align_rate_pairs(segment: DataSegment, start: Floats, options: IdentificationOptions) -> Floats:
    """Return `start`, with each measured rate aligned to the derivative of its position."""
    layout, start = segment.layout, start.copy()
    pairs = layout.measured_rate_indices
    for position, rate in sorted(pairs.items(), key=lambda pair: pair[0] in pairs.values()):
        channels = layout.source_channels[[position, rate]]
        values = segment.evaluate_variables(start)
        signals = np.array([values[rate], differentiate(values[position])])
        validity = _compute_window_validity(segment, start)[channels]
        surrogate = SurrogateCost.from_signals(segment, signals, np.array([1, 0]), validity, 1, options)
        if surrogate.is_overdetermined:
            costs, minima = surrogate.minimize(_scan_for_minima(surrogate, np.zeros((2, 2)), [(1,)]))
            best = minima[np.argmin(costs)]
            start[:, channels[1]] += best[:, 1] - best[:, 0]
    return start


def _compute_window_validity(segment: DataSegment, tau: Floats) -> Floats:
    return erode_mask(segment.compute_valid_mask(tau), WINDOW_HALF_WIDTH + STENCIL_RADIUS).astype(float)


def _run_multistart(
    surrogate: SurrogateCost, sensor_group_count: int
) -> tuple[SurrogateCost, Floats, Floats]:
    """Descend from random points, and then repeatedly from the minima of scans through the best point.

    Returns the surrogate with its outliers downweighted, and the costs and locations of all the minima.
    """
    options, group_count = surrogate.options.search, len(surrogate.validity)
    starts = np.zeros((surrogate.start_count, 2, group_count))
    rng, half_range = np.random.default_rng(0), options.prior_offset_std
    starts[1:, 0] = rng.uniform(-half_range, half_range, (surrogate.start_count - 1, group_count))
    costs, minima = surrogate.minimize(starts)
    surrogate = surrogate.downweight_outliers(minima[np.argmin(costs)])
    costs, minima = surrogate.minimize(minima)
    if surrogate.start_count < options.start_count:  # a large plant, whose scans take most of the time
        unexplained_fraction = surrogate.compute_max_unexplained_fraction(minima[np.argmin(costs)])
        if unexplained_fraction < options.max_converged_fraction:
            return surrogate, costs, minima
    # Scan each group, all the sensors together, and pairs of inputs.
    group_sets: list[Sequence[int]] = [(group,) for group in range(group_count)]
    paired_inputs = range(sensor_group_count, group_count)[
        : min(options.max_paired_inputs, surrogate.start_count)
    ]
    group_sets += [range(sensor_group_count), *combinations(paired_inputs, 2)]
    for _ in range(options.max_scan_iterations):
        previous_cost = costs.min()
        new_costs, new_minima = surrogate.minimize(
            _scan_for_minima(surrogate, minima[np.argmin(costs)], group_sets)
        )
        costs, minima = np.append(costs, new_costs), np.concatenate([minima, new_minima])
        if costs.min() > previous_cost - options.min_scan_improvement:
            break
    return surrogate, costs, minima


def _scan_for_minima(surrogate: SurrogateCost, start: Floats, group_sets: Sequence[Sequence[int]]) -> Floats:
    """Return the lowest local minima of the scans that each move one of `group_sets` from `start`."""
    options = surrogate.options.search
    lags = np.arange(-options.scan_range, options.scan_range + options.scan_step / 2, options.scan_step)
    scans = [surrogate.scan_groups(start, groups, lags) for groups in group_sets]
    costs, trials = (np.array(column) for column in zip(*scans))
    padded = np.pad(costs, ((0, 0), (1, 1)), constant_values=np.inf)
    is_minimum = (costs <= padded[:, :-2]) & (costs <= padded[:, 2:])
    is_minimum[1:, len(lags) // 2] = False  # every scan passes through `start`
    return np.asarray(trials[is_minimum][np.argsort(costs[is_minimum])[: surrogate.start_count]])


def _select_distinct_minima(
    surrogate: SurrogateCost, costs: Floats, minima: Floats
) -> list[tuple[float, Floats]]:
    """Return the best minima that are separated by a barrier in the cost.

    Distance is no criterion: a short lag has a second minimum nearby, an unstable pole with a longer delay.
    """
    options = surrogate.options.search
    order = np.argsort(costs)
    remaining = order[costs[order] < costs.min() + options.max_cost_excess]
    selected: list[tuple[float, Floats]] = []
    while len(remaining) and len(selected) < options.max_minimum_count:
        best = minima[remaining[0]]
        selected.append((float(costs[remaining[0]]), best))
        midpoint_costs = surrogate.evaluate((minima[remaining] + best) / 2)
        remaining = remaining[midpoint_costs > costs[remaining] + options.min_barrier_height]
    return selected


@dataclass(frozen=True)
class InitializedSegment:
    """A segment with initial estimates of its clock parameters, the best first, and the best one's surrogate cost."""

    segment: DataSegment
    candidates: list[Floats]
    cost: float = 0.0


def initialize_with_offsets(segmenter: Segmenter, offsets_s: Floats) -> list[InitializedSegment]:
    """Return the segments of a recording, all with the given offsets and no drift."""
    tau = np.array([offsets_s / segmenter.step_s, 0 * offsets_s])
    segments = [segmenter.build_segment(interval, tau[0]) for interval in segmenter.select_intervals()]
    return [InitializedSegment(segment, [tau]) for segment in segments if segment]


def track_offsets(segmenter: Segmenter) -> list[InitializedSegment]:
    """Return the segments of an unsynchronized recording, with searched offsets.

    Drift can move the offsets beyond the range of one search. The clocks may have agreed at the start or at the
    midpoint, so the better of those segments is the anchor, and the others are searched outward from it.
    """
    intervals = segmenter.select_intervals()
    declared = segmenter.layout.declared_offsets_s / segmenter.step_s
    anchors = {
        index: anchor
        for index in {0, len(intervals) // 2}
        if intervals and (anchor := _search_interval(segmenter, intervals[index], declared, 0 * declared))
    }
    if not anchors:
        return []
    index = min(anchors, key=lambda index: anchors[index].cost)
    earlier = _track_from_anchor(segmenter, anchors[index], intervals[:index][::-1])
    later = _track_from_anchor(segmenter, anchors[index], intervals[index + 1 :])
    return [*reversed(earlier), anchors[index], *later]


def _track_from_anchor(
    segmenter: Segmenter, anchor: InitializedSegment, intervals: list[Interval]
) -> list[InitializedSegment]:
    """Search each interval in turn, around offsets extrapolated from the last segment that was fitted well."""
    reference, drift, results = anchor, anchor.candidates[0][1] / anchor.segment.times[-1], []
    for interval in intervals:
        elapsed_steps = (sum(interval) / 2 - reference.segment.midpoint_s) / segmenter.step_s
        reference_offsets = reference.candidates[0][0]
        if result := _search_interval(segmenter, interval, reference_offsets + drift * elapsed_steps, drift):
            results.append(result)
            if (
                result.cost < segmenter.options.search.min_tracking_cost_fraction * anchor.cost
            ):  # both are negative
                reference, drift = result, (result.candidates[0][0] - reference_offsets) / elapsed_steps
    return results


def _search_interval(
    segmenter: Segmenter, interval: Interval, offsets: Floats, drift: Floats
) -> InitializedSegment | None:
    """Search around `offsets`, in steps, and `drift`, in steps per step. Returns None if a channel lacks data."""
    segment = segmenter.build_segment(interval, offsets)
    if not segment:
        return None
    start = np.array([offsets, drift * segment.times[-1]])
    costs, candidates = zip(*search_offsets(segment, start, segmenter.options))
    return InitializedSegment(segment, list(candidates), costs[0])


def search_latencies(
    segments: Sequence[DataSegment], declared: Floats, options: IdentificationOptions
) -> list[Floats]:
    """Return initial estimates of the offsets that synchronized `segments` share, with no drift.

    Only causal ones are kept: a measurement is timestamped late, and a control early.
    """
    segment = max(segments, key=lambda segment: len(segment.times))
    p, m = segment.layout.measurement_count, segment.layout.control_count
    candidates = [tau * [[1.0], [0.0]] for _, tau in search_offsets(segment, declared, options)]
    tolerance = options.search.causality_tolerance
    return [tau for tau in candidates if tau[0, p : p + m].max() < tau[0, :p].min() + tolerance] or [declared]


def align_by_index(grid: SegmentGrid, recordings: Mapping[int, Recording]) -> Floats | None:
    """Return the clock parameters under which samples with the same index are simultaneous, but for the latencies.

    Returns None if a recording's channels differ in their sample counts, or if the timestamps already say so.
    """
    layout, tau = grid.layout, []
    for segment in grid.segments:
        times = [recordings[segment.recording_index].series[name].times for name in layout.channel_names]
        if segment.is_synchronized or len(set(map(len, times))) > 1:
            return None
        ends_s = segment.midpoint_s + grid.step_s * segment.times[[0, -1]]
        first, last = np.array([np.interp(ends_s, times[0], each - times[0]) for each in times]).T
        tau.append(np.array([last + first, last - first]) / 2 / grid.step_s)
    if np.abs(tau).max() < grid.options.uncertainty.determined_standard_error:
        return None
    return np.asarray(tau + np.outer([1, 0], layout.declared_offsets_s / grid.step_s))
