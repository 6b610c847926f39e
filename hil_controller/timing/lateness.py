"""A histogram of wakeup latency, in constant memory."""

from bisect import bisect_left
from itertools import accumulate
from math import log2

BINS_PER_OCTAVE = 12  # a bin's center is within 3% of its values
OCTAVES = 24  # from 1 us to 16 s


class LatenessHistogram:
    """Logarithmic bins. Bin 0 holds latencies below 1 us, which count as zero."""

    def __init__(self) -> None:
        self._counts = [0] * (BINS_PER_OCTAVE * OCTAVES)

    def add_sample(self, lateness_ns: int) -> None:
        index = 0 if lateness_ns < 1000 else 1 + int(BINS_PER_OCTAVE * log2(lateness_ns / 1000))
        self._counts[min(index, len(self._counts) - 1)] += 1

    def compute_quantiles(self) -> tuple[float, float]:
        """Return the median and the 99th percentile, in seconds."""
        cumulative_counts = list(accumulate(self._counts))
        median_index, p99_index = (
            bisect_left(cumulative_counts, fraction * cumulative_counts[-1]) for fraction in (0.5, 0.99)
        )
        return _compute_bin_center_s(median_index), _compute_bin_center_s(p99_index)


def _compute_bin_center_s(index: int) -> float:
    return 1e-6 * 2 ** ((index - 0.5) / BINS_PER_OCTAVE) if index else 0.0
