"""The Plant interface: a process that advances one period at a time, with its inputs held over the period."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

type Vector = Sequence[float]

DIVERGENCE_THRESHOLD = 1e12  # in a state's own unit; no physical state returns from this magnitude


class Plant(Protocol):
    """The period and the initial state are fixed at construction."""

    def reset(self) -> None:
        """Return to the initial state, at time 0."""

    def step(self, controls: Vector, disturbances: Vector) -> None:
        """Advance by one period with a zero-order hold on the inputs.

        A plant that diverges gets non-finite outputs. Raises RigError or InputError if it cannot be advanced.
        """

    def get_outputs(self) -> Vector:
        """Return the true value of each state that the bench lists. Later steps do not modify the result."""

    def close(self) -> None:
        """Release the plant's resources. Calling it again has no effect."""


@runtime_checkable
class StatefulPlant(Plant, Protocol):
    """A plant that exposes its whole state, as needed to replace it during a run."""

    @property
    def time_s(self) -> float:
        """The simulated time."""

    def get_state(self) -> Vector:
        """Return the state vector."""

    def set_state(self, state: Vector, time_s: float, outputs: Vector = ()) -> None:
        """Continue from `state` at `time_s`, a multiple of the period. A wrapping output continues from `outputs`."""
