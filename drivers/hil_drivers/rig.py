"""The Rig protocol: the owner of the feedback loop, such as a simulation, a serial board or a replayed log."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from hil_drivers.capabilities import Capabilities
from hil_drivers.control_law import ControlLaw, Limits


class Mode(IntEnum):
    """The state of the control loop. The values are those of the serial protocol and of stored runs."""

    IDLE = 0  # not armed: safe outputs
    RUNNING = 1  # the latest law, plus the excitation
    FALLBACK = 2  # a state crossed its soft limit: the fallback law and no excitation, until a law is loaded
    STOPPED = 3  # safe outputs, latched


class RigStatus(Struct, frozen=True):
    """The result of `Rig.poll`. Run directories store it, so the serialized keys are fixed.

    `cause` explains a fallback or a stop. It is one of the kinds that `controller.FaultCause` lists, or else a
    complete error message. `fault_channel_index` is the index of the state that it refers to, or that of the
    control for "output". The counts start at arming.
    """

    mode: Mode
    version: int  # of the active law
    cause: str
    tick_count: int = field(name="ticks")  # executed ticks
    missed_tick_count: int = field(name="missed")  # ticks skipped because the loop was late
    fault_channel_index: int = field(name="culprit", default=-1)
    lost_sample_count: int = field(name="lost", default=0)  # executed ticks whose sample the link lost
    clipped_sample_count: int = field(name="clipped", default=0)  # samples with a saturated sensor


@dataclass(frozen=True)
class RigSamples:
    """The samples of consecutive ticks, one row for each tick.

    Attributes
    ----------
    times_ns : Timestamps on the rig's clock, which reads approximately `now_ns` at arming.
    values : The measured states, the applied controls, and the measured disturbances.
    ground_truth : All true states, their references, and the controls; None unless the rig is a simulation.
    sync_exchanges : The timestamps (t1, t2, t3, t4) of each exchange with the rig's clock, in ns; empty if
        the rig uses the host's clock.
    """

    times_ns: NDArray[np.int64]
    values: NDArray[np.float64]
    ground_truth: NDArray[np.float64] | None = None
    sync_exchanges: Sequence[tuple[int, int, int, int]] = ()


class Rig(Protocol):
    """No method blocks for long. Each one but `stop` may raise RigError if the rig has failed."""

    poll_period_ns: int  # the maximum interval between calls of `poll`

    def get_capabilities(self) -> Capabilities:
        """Return the capabilities of this kind of rig. They are constant, and available before arming."""

    def arm(self, limits: Limits, fallback_law: ControlLaw, now_ns: int) -> None:
        """Start the loop under `fallback_law`, which also takes over at a soft limit."""

    def load_law(self, law: ControlLaw) -> None:
        """Activate `law` between two ticks, and end a fallback. Version 0 also replaces the fallback law."""

    def set_reference(self, target: Sequence[float]) -> None:
        """Move the reference to the state `target`, at the slew rate of the active law.

        This discards the queued rows of a trajectory.
        """

    def queue_trajectory(self, rows: NDArray[np.float64]) -> None:
        """Queue one `trajectory_row` of `Controller.step` for each tick. A missed tick consumes its row."""

    def queue_excitation(self, rows: NDArray[np.float64]) -> None:
        """Queue one row for each tick: a value to add to each control, then each simulated disturbance.

        The excitation is zero while the queue is empty.
        """

    def set_external_command(self, values: Sequence[float]) -> None:
        """Add `values` to the controls on every tick, until the next call."""

    def poll(self, now_ns: int) -> RigStatus:
        """Do the work that is due at `now_ns`. Only this call sends heartbeats to a board's watchdog."""

    def take_samples(self) -> RigSamples:
        """Return the samples of the ticks since the previous call. The latest tick may follow in the next one."""

    def stop(self) -> None:
        """Set the safe outputs and release the rig. `take_samples` still returns the remaining samples."""
