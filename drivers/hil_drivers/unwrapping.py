"""Removes the jumps of a reading that wraps, such as the angle of an absolute encoder."""

from collections.abc import Sequence
from math import isfinite, nan

from hil_drivers.control_law import Limits


class ReadingUnwrapper:
    """Adds to each reading the multiple of its period that brings it nearest to the previous result.

    The first reading is kept if it is within the state's limits, and otherwise brought nearest to their middle.
    """

    def __init__(self, limits: Limits) -> None:
        measured_indices = [i for i, source in enumerate(limits.derived_from) if source < 0]
        self._channels = [
            (k, limits.wrap[i], limits.state_low[i], limits.state_high[i])
            for k, i in enumerate(measured_indices)
            if limits.wrap and limits.wrap[i]
        ]
        self._previous = [nan] * len(measured_indices)

    def unwrap_readings(self, readings: Sequence[float]) -> list[float]:
        """Return the unwrapped values of one tick. Values after the measured states are copied."""
        values = list(readings)
        for k, period, low, high in self._channels:
            if not isfinite(value := values[k]):
                continue
            previous = self._previous[k]
            if not isfinite(previous):
                previous = value if low <= value <= high else (low + high) / 2
            if isfinite(turns := (previous - value) / period):
                values[k] = self._previous[k] = value + period * round(turns)
        return values
