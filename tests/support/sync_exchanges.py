"""Simulated sync exchanges, and the error of the clock estimator on them."""

import numpy as np

from hil_controller.messages import SyncExchange
from hil_controller.timing.clock_sync import estimate_clock_segments

NS_PER_S = 10**9


def simulate_sync_exchanges(clock, duration_s, *, start=0.0, boot=0, delay=100e-6, jitter=100e-6, seed=0):
    """Return exchanges at 16 Hz with exponential delay jitter, for a channel with 50-sample blocks at 1 kHz."""
    rng, exchanges = np.random.default_rng(seed), []
    for t1 in np.arange(start, start + duration_s, 1 / 16):
        outbound_s, return_s = delay + rng.exponential(jitter, 2)
        received_ns = clock.read_time(round((t1 + outbound_s) * NS_PER_S))
        timestamps_ns = (
            round(t1 * NS_PER_S),
            received_ns,
            received_ns,
            round((t1 + outbound_s + return_s) * NS_PER_S),
        )
        exchanges.append(SyncExchange("x", boot, int(t1 * 20) * 50, *timestamps_ns))
    return exchanges


def compute_rms_error(clock, exchanges, duration_s):
    (segment,) = estimate_clock_segments(exchanges)
    true_ns = np.arange(0, duration_s * NS_PER_S, 10**6)
    timestamps_ns = true_ns + np.rint(clock.compute_error(true_ns * 1e-9) * 1e9).astype(int)
    return np.sqrt(np.mean((segment.convert_to_host_time(timestamps_ns) - true_ns * 1e-9) ** 2))
