"""The motion of the reference during a batch, which makes the data cover the setpoints and trajectories."""

from collections.abc import Callable, Sequence

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.signal_layout import State

type ReferenceSweep = Callable[[float], Floats]  # from seconds since the start of the first batch

SWEEP_COUNT = 2  # per batch, so that each setpoint is visited in both halves of the data
PATH_SAMPLE_COUNT = 2000  # over a trajectory, for its RMS speed


def create_reference_sweep(
    states: Sequence[State], low: Floats, high: Floats, batch_s: float, max_frequencies: Floats
) -> ReferenceSweep:
    """Return a reference within [`low`, `high`].

    Each state follows a sine across its range, at its own frequency. States with a trajectory instead follow it
    forward and backward on one time base, so that the data lie along their joint path. That runs at its true speed,
    or slower if the feedback cannot follow, or faster if it would not fit a batch. If no speed meets both
    conditions, the sines are used.

    Parameters
    ----------
    batch_s : The duration of a batch, in seconds.
    max_frequencies : For each state, in rad/s: of a sine across its range that the feedback can follow.
    """
    frequencies = 2 * np.pi * SWEEP_COUNT / batch_s * (1 + np.arange(len(low)) / 2)
    paths = {i: state.trajectory for i, state in enumerate(states) if state.trajectory and low[i] < high[i]}
    duration_s, speed = max((path.duration for path in paths.values()), default=0.0), 0.0
    if duration_s > 0:
        times_s = np.linspace(0, duration_s, PATH_SAMPLE_COUNT)
        # Each term is the frequency of a sine with the same range and RMS speed, relative to the maximum.
        relative_frequency = max(
            np.sqrt(8 * np.mean(np.gradient(path.evaluate(times_s), times_s) ** 2))
            / ((high[i] - low[i]) * max_frequencies[i])
            for i, path in paths.items()
        )
        min_speed = SWEEP_COUNT * duration_s / batch_s
        if relative_frequency * min_speed <= 1:
            speed = max(min_speed, 1 / max(1.0, relative_frequency))

    def compute_reference(time_s: float) -> Floats:
        reference: Floats = (low + high + (high - low) * np.sin(frequencies * time_s)) / 2
        for i, path in paths.items() if speed else ():
            path_time_s = duration_s - abs(speed * time_s % (2 * duration_s) - duration_s)
            reference[i] = path.evaluate(np.array([path_time_s]))[0]
        return reference

    return compute_reference
