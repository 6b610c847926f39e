"""Open-loop logs of single-input transfer functions, with one time column."""

import numpy as np
from scipy.signal import lsim

from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.signals.time_series import Recording, TimeSeries

RATE = 10.0  # Hz
PROCESS_PROBLEM = LearningProblem(
    rate=RATE,
    states=(State(name="y", limit=(-20.0, 20.0), integral=True),),
    controls=(Control(name="u", limit=(-10.0, 10.0)),),
)


def record_process_log(gain, denominator, delay_ticks=0, *, seed=0, amplitude=2.0, sample_count=2000):
    """Drive gain / denominator(s) with a random binary sequence, and add sensor noise of 0.01 RMS."""
    rng, times = np.random.default_rng(seed), np.arange(sample_count) / RATE
    u = amplitude * np.cumprod(np.where(rng.random(sample_count) < 0.08, -1, 1))
    delayed_u = np.append(np.zeros(delay_ticks), u)[:sample_count]
    y = lsim(([gain], denominator), delayed_u, times, interp=False)[1] + 0.01 * rng.standard_normal(
        sample_count
    )
    return Recording({"y": TimeSeries(times, y), "u": TimeSeries(times, u)})
