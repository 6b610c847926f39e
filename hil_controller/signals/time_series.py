"""Irregularly sampled channels, and their resampling onto a common time base."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats

# Sample periods; a longer interval is a gap, and a shorter one (missed ticks) is interpolated.
GAP_PERIODS = 8.0
TIME_TOLERANCE_PERIODS = 1e-4  # a time this close to a sample's is that sample's, despite rounding
CHUNK_ROWS = 1 << 14  # rows that are resampled at once, so that the temporary arrays fit in the cache


@dataclass(frozen=True)
class TimeSeries:
    """One channel. Times are in seconds and strictly increasing; a NaN value marks a discontinuity in the data."""

    times: Floats
    values: Floats

    @cached_property
    def period(self) -> float:
        """The median sample interval, in seconds."""
        return float(np.median(np.diff(self.times), overwrite_input=True))

    def interpolate(self, times: Floats, *, zero_order_hold: bool) -> Floats:
        """Return the values at `times`, and NaN outside the data or in a gap.

        Inputs use a zero-order hold, and states linear interpolation.
        """
        if len(self.times) < 2:
            return np.full(len(times), np.nan)
        tolerance = TIME_TOLERANCE_PERIODS * self.period
        indices = self._find_preceding_indices(times + tolerance)
        is_inside = (indices >= 0) & (times <= self.times[-1] + tolerance)
        indices = np.maximum(indices, 0)
        next_indices = np.minimum(indices + 1, len(self.times) - 1)
        sample_times, values = self.times[indices], self.values[indices]
        intervals, elapsed = self.times[next_indices] - sample_times, times - sample_times
        is_exact = elapsed <= tolerance
        if not zero_order_hold:
            with np.errstate(invalid="ignore", divide="ignore"):  # the last sample's interval is zero
                interpolated = values + (self.values[next_indices] - values) * elapsed / intervals
            values = np.where(is_exact, values, interpolated)
        return np.where(is_inside & (is_exact | (intervals <= GAP_PERIODS * self.period)), values, np.nan)

    def _find_preceding_indices(self, times: Floats) -> NDArray[np.intp]:
        """Return the index of the last sample at or before each time, searching only the range that `times` span."""
        time_range = np.fmin.reduce(times, initial=np.inf), np.fmax.reduce(times, initial=-np.inf)
        first, end = np.searchsorted(self.times, time_range, side="right")
        return np.searchsorted(self.times[first:end], times, side="right") + (int(first) - 1)


@dataclass(frozen=True)
class Recording:
    """The channels of one log, or of one segment of a run. Clock errors are independent between recordings."""

    series: Mapping[str, TimeSeries]
    # Sync exchanges removed the clock errors, so any remaining time shift is delay.
    is_synchronized: bool = False


def resample_to_common_times(
    series_by_name: Mapping[str, TimeSeries], zero_order_hold: Collection[str]
) -> tuple[Floats, Floats]:
    """Return the times of the series with the most samples, and a table with one column for each series.

    `zero_order_hold` names the series that are held; the others are interpolated linearly.
    """
    time_base = max(series_by_name.values(), key=lambda series: len(series.times))
    table = np.empty((len(time_base.times), len(series_by_name)))
    for column, (name, series) in zip(table.T, series_by_name.items()):
        column[:] = resample_series(series, time_base, slice(None), zero_order_hold=name in zero_order_hold)
    return time_base.times, table


def resample_series(
    series: TimeSeries, time_base: TimeSeries, rows: slice, *, zero_order_hold: bool
) -> Floats:
    """Return the values of `series` at `time_base.times[rows]`.

    A held value applies until the next row, so it is sampled at the middle of that interval. Otherwise a timestamp that
    is a microsecond late would delay the input by a whole row.
    """
    start, stop, _ = rows.indices(len(time_base.times))
    column = np.empty(max(0, stop - start))
    period = time_base.period if len(time_base.times) > 1 else 0.0
    for first in range(start, stop, CHUNK_ROWS):
        end = min(first + CHUNK_ROWS, stop)
        times, values = time_base.times[first:end], column[first - start : end - start]
        if zero_order_hold:
            intervals = np.diff(time_base.times[first : end + 1], append=np.inf)[: len(times)]
            values[:] = series.interpolate(times + np.minimum(intervals, period) / 2, zero_order_hold=True)
        missing = np.isnan(values) if zero_order_hold else slice(None)
        values[missing] = series.interpolate(times[missing], zero_order_hold=zero_order_hold)
    return column
