"""The Controller interface: one control step per tick, computed in Python or on a board."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.rig import Mode

# The kind ("near", "limit", "stale", "output", "runaway", or one of the fault detector's: "jump", "frozen",
# "no_response", "wrong_way" or "oscillation") and the index of the state that caused it. For "output" it is the
# index of the control.
type FaultCause = tuple[str, int]


class ControllerStatus(NamedTuple):
    mode: Mode
    law_version: int  # of the active law; 0 is the fallback law
    cause: FaultCause | None  # of the fallback or stop


class Controller(Protocol):
    """Maps measurements to controls within `Limits`. It starts in Mode.RUNNING with the fallback law."""

    @property
    def mode(self) -> Mode:
        """Equal to `get_status().mode`, and cheap enough to read on every tick."""

    @property
    def reference(self) -> Sequence[float]:
        """The reference of each state in the last step."""

    def load_law(self, law: ControlLaw) -> None:
        """Run `law` from the next step on. This ends a fallback, but never a stop.

        A law with version 0 also replaces the fallback law.
        """

    def set_reference(self, target: Sequence[float]) -> None:
        """Ramp the reference to `target`, one value per state, at the slew limit of the law.

        This ends a trajectory.
        """

    def step(
        self,
        measurements: Sequence[float],
        excitation: Sequence[float],
        elapsed_ticks: int = 1,
        trajectory_row: Sequence[float] | None = None,
    ) -> list[float]:
        """Return the controls, which are finite and within their limits for any input.

        Parameters
        ----------
        measurements : One value per measured state; NaN for a lost sample.
        excitation : Added to the controls in Mode.RUNNING. Values beyond the control count are ignored.
        elapsed_ticks : Periods since the previous step.
        trajectory_row : The reference of each state, and then the feedforward of each control, which replaces the
            law's bias and reference model. The first row must be at rest, because the load estimate absorbs the
            change of the feedforward. When the rows end, the reference brakes to rest. The fallback law ignores them.
        """

    def stop(self, cause: FaultCause | None = None) -> list[float]:
        """Latch Mode.STOPPED and return the safe controls. The cause of the first stop is kept."""

    def get_status(self) -> ControllerStatus:
        """Return the mode, the version of the active law and the cause of a fallback or stop."""


type ControllerFactory = Callable[[Limits, ControlLaw], Controller]  # takes the limits and the fallback law
