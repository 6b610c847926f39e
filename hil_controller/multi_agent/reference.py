"""The reference r(t) of a formation, which the rig sends to the leaders."""

import numpy as np

from hil_controller.common.arrays import Floats, Integers
from hil_controller.multi_agent.network import TickBlockCache
from hil_controller.signals.trajectory import Trajectory


class FormationReference:
    """The paths from `start_tick` on. Over the first half of the lead-in, r moves from `initial` onto them.

    Indexing with a tick gives r' and r, as 2 x axes.
    """

    def __init__(
        self, paths: tuple[Trajectory, ...], initial: Floats, rate_hz: float, first_tick: int, start_tick: int
    ) -> None:
        self._paths, self._rate_hz = paths, rate_hz
        self._first_tick, self._start_tick = first_tick, start_tick
        self._initial_distance = initial - self._evaluate_paths(np.array([first_tick]))[0]
        self._rows = TickBlockCache(self._compute_rows)

    def __getitem__(self, tick: int) -> Floats:
        return self._rows[tick]

    def _compute_rows(self, ticks: Integers) -> Floats:
        """The velocity is the mean over the tick, for which a command is held."""
        ticks = np.append(ticks, ticks[-1] + 1)
        progress = np.clip(2 * (ticks - self._first_tick) / (self._start_tick - self._first_tick), 0.0, 1.0)
        positions = self._evaluate_paths(ticks) + np.outer(
            np.cos(np.pi / 2 * progress) ** 2, self._initial_distance
        )
        return np.stack([np.diff(positions, axis=0) * self._rate_hz, positions[:-1]], axis=1)

    def _evaluate_paths(self, ticks: Integers) -> Floats:
        return np.column_stack(
            [path.evaluate((ticks - self._start_tick) / self._rate_hz) for path in self._paths]
        )
