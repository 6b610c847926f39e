"""The equations of policy iteration from sampled trajectories (Algorithms 3 and 4 of Fotiadis et al. 2024)."""

from collections.abc import Mapping, Sequence
from math import floor, log10
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
lazy from scipy.integrate import cumulative_trapezoid

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import ClockCorrection, LearningProblem
from hil_controller.signals.time_series import GAP_PERIODS, Recording, TimeSeries, resample_to_common_times
from hil_controller.synthesis.basis import Basis, MonomialBasis, count_monomial_weights, count_weights
from hil_controller.synthesis.operating_points import Equilibrium
from hil_controller.synthesis.policy_iteration import WindowIntegrals
from hil_drivers.errors import InputError

MAX_WEIGHTS = 1000  # the time of each QR factorization grows with the cube of the weight count
MIN_WINDOWS_PER_WEIGHT = 1.5  # keeps the least-squares problem overdetermined with an automatic window
BLOCK_ENTRIES = 2**17  # basis values that are evaluated at once: 1 MB, which fits in the cache
# Standard deviation of the Gaussian differentiator; attenuates quantization noise.
RATE_SMOOTHING_SAMPLES = 2.0


class Episode(NamedTuple):
    """Samples on one time base, one in each row. Inputs have a zero-order hold."""

    times: Floats  # seconds
    states: Floats  # deviations from the equilibrium
    inputs: Floats  # the controls, then the measured disturbances


def build_episodes(
    problem: LearningProblem,
    recordings: Sequence[Recording],
    equilibrium: Equilibrium,
    clock_corrections: Sequence[Mapping[str, ClockCorrection]] = (),
) -> list[Episode]:
    """Resample the recordings into gap-free episodes of deviations from `equilibrium`.

    An episode's states are the errors, followed by the integrals of those that have an integrator.
    `clock_corrections` has one mapping for each recording; without it the timestamps are used unchanged.
    """
    layout, n = problem.layout, len(problem.states)
    channel_names, input_names = layout.channel_names, layout.control_names + layout.disturbance_names
    episodes = []
    for recording, corrections in zip(recordings, clock_corrections or [{}] * len(recordings)):
        if missing := [name for name in channel_names if name not in recording.series]:
            raise InputError(
                f"a recording has no channel {missing[0]}; record it, or remove it from the bench"
            )
        series = {
            name: apply_clock_correction(recording.series[name], corrections.get(name))
            for name in channel_names
        }
        times, table = resample_to_common_times(series, input_names)
        table = table[:, layout.source_indices]
        segments = split_at_gaps(Episode(times, table[:, :n], table[:, n:]))
        episodes += [_convert_to_deviations(problem, equilibrium, segment) for segment in segments]
    if not episodes:
        raise InputError(
            f"too little data: the samples of {', '.join(channel_names)} do not overlap in time; record for longer"
        )
    return episodes


def create_monomial_basis(n: int, degree: int, input_count: int) -> MonomialBasis:
    """Create the basis, or raise InputError if it has more than MAX_WEIGHTS weights."""
    weight_count = count_monomial_weights(n, degree, input_count)
    if weight_count > MAX_WEIGHTS:
        hint = "lower `learning.degree`" if degree > 2 else "use fewer states"
        raise InputError(
            f"learning.degree: degree {degree} with {n} states needs {weight_count} weights, and the maximum is "
            f'{MAX_WEIGHTS}; {hint}, or use method = "reconciled"'
        )
    return MonomialBasis(n, degree)


def integrate_windows(episodes: Sequence[Episode], basis: Basis, window_s: float | None) -> WindowIntegrals:
    """Integrate the basis over consecutive windows of `window_s` seconds (None: chosen from the data).

    No window contains a NaN or a gap.
    """
    weight_count = count_weights(basis, episodes[0].inputs.shape[1])
    segments = [segment for episode in episodes for segment in split_at_gaps(episode)]
    if segments and window_s is None:
        window_s = _select_window_duration(segments, weight_count)
    blocks = [block for segment in segments for block in _integrate_segment(segment, basis, window_s or 0.0)]
    window_count = sum(len(critic_changes) for critic_changes, _, _ in blocks)
    if window_count <= weight_count:
        raise InputError(
            f"too little data: {window_count} windows for {weight_count} weights; record for longer, or lower "
            "`learning.window` or `learning.degree`"
        )
    return WindowIntegrals(basis, *(np.concatenate(arrays) for arrays in zip(*blocks)))


def split_at_gaps(episode: Episode) -> list[Episode]:
    """Split at non-finite values, at non-increasing times, and at intervals over GAP_PERIODS sample periods."""
    intervals = np.diff(episode.times)
    if not len(intervals):
        return []
    has_states = np.isfinite(episode.states.sum(axis=1))
    is_valid = has_states[:-1] & has_states[1:] & np.isfinite(episode.inputs[:-1]).all(axis=1)
    is_valid &= (intervals > 0) & (intervals <= GAP_PERIODS * np.median(intervals))
    edges = np.flatnonzero(np.diff(is_valid, prepend=False, append=False)).reshape(-1, 2)
    return [Episode(*(array[first : last + 1] for array in episode)) for first, last in edges]


def apply_clock_correction(series: TimeSeries, correction: ClockCorrection | None) -> TimeSeries:
    """Subtract the offset, and the drift about the middle of the series, from its times."""
    if correction is None or not len(series.times):
        return series
    centered_times = series.times - series.times[[0, -1]].mean()
    return TimeSeries(
        series.times - correction.offset - 1e-6 * correction.drift_ppm * centered_times, series.values
    )


def _convert_to_deviations(problem: LearningProblem, equilibrium: Equilibrium, episode: Episode) -> Episode:
    """Differentiate the derived rates' sources, subtract the equilibrium, and append the error integrals."""
    times, states = episode.times, episode.states.copy()
    for i in problem.layout.derived_indices:
        states[:, i] = _differentiate_smoothed(states[:, i]) / _differentiate_smoothed(times - times[0])
    errors = states - equilibrium.x
    has_integrator = [state.integral for state in problem.states]
    integrals = cumulative_trapezoid(errors[:, has_integrator], times, axis=0, initial=0)
    input_bias = equilibrium.u @ np.eye(len(equilibrium.u), episode.inputs.shape[1])
    return Episode(times, np.hstack([errors, integrals]), episode.inputs - input_bias)


def _differentiate_smoothed(values: Floats) -> Floats:
    return np.asarray(gaussian_filter1d(values, RATE_SMOOTHING_SAMPLES, order=1, mode="nearest"))


def _select_window_duration(segments: Sequence[Episode], weight_count: int) -> float:
    """Return a duration of 1, 2 or 5 times a power of ten, in seconds.

    Over it the fastest state changes by about its standard deviation, and it leaves MIN_WINDOWS_PER_WEIGHT windows.
    """
    times, states, _ = max(segments, key=lambda segment: len(segment.times))
    variances, lag = states.var(axis=0), 1
    while (
        4 * lag < len(times)
        and (np.mean((states[2 * lag :] - states[: -2 * lag]) ** 2, 0) <= variances).all()
    ):
        lag *= 2
    total_duration = sum(segment.times[-1] - segment.times[0] for segment in segments)
    max_duration = min(2 * (times[lag] - times[0]), total_duration / (MIN_WINDOWS_PER_WEIGHT * weight_count))
    decade = 10.0 ** floor(log10(max_duration))
    return max((factor * decade for factor in (2, 5) if factor * decade <= max_duration), default=decade)


def _integrate_segment(
    segment: Episode, basis: Basis, window_s: float
) -> list[tuple[Floats, Floats, Floats]]:
    step_count = max(1, round(window_s / float(np.median(np.diff(segment.times)))))
    rows = np.arange(0, len(segment.times) - step_count, step_count)[:, None] + np.arange(step_count + 1)
    block_size = max(1, BLOCK_ENTRIES // ((step_count + 1) * int(basis.product_indices.max() + 1)))
    return [
        _integrate_block(basis, *(array[rows[first : first + block_size]] for array in segment))
        for first in range(0, len(rows), block_size)
    ]


def _integrate_block(
    basis: Basis, times: Floats, states: Floats, inputs: Floats
) -> tuple[Floats, Floats, Floats]:
    """Integrate arrays of windows x samples: trapezoidal rule in the states, zero-order hold in the inputs."""
    half_steps = np.diff(times)[..., None] / 2
    step_weights = np.concatenate([half_steps, half_steps * inputs[:, :-1]], axis=2)
    weights = np.zeros((*times.shape, step_weights.shape[2]))
    weights[:, :-1] = step_weights
    weights[:, 1:] += step_weights
    actor_terms, products = (
        terms.reshape(-1, *times.shape).swapaxes(0, 1)
        for terms in basis.evaluate_actor_terms(states.reshape(-1, basis.n).T)
    )
    changes = basis.evaluate_critic_terms(states[:, -1].T) - basis.evaluate_critic_terms(states[:, 0].T)
    return changes.T, (products @ weights[..., :1])[..., 0], actor_terms @ weights[..., 1:]
