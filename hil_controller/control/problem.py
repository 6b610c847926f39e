"""The inputs of the learner, and the types that all its stages share. This module does not import SciPy."""

from functools import cached_property
from typing import Literal

from msgspec import Struct

from hil_controller.control.signal_layout import Channel, Control, SignalLayout, State
from hil_drivers.control_law import Rows
from hil_drivers.errors import InputError
from hil_drivers.serial.codec import BoardCapacity

MAX_STATE_COUNT = 32  # with MAX_COEFFICIENT_COUNT, bounds the time and memory of one learning call
MAX_COEFFICIENT_COUNT = 1600  # of the linear regression, whose time is cubic in this count
MORE_EXCITATION_HINT = "increase `phases.explore` or `probe.rms`"
BAND_HINT = "excite that band (`probe.band`)"
# The same advice to the owner of a log, whose bench has no such keys.
LOG_HINTS = {
    MORE_EXCITATION_HINT: "record for longer or with larger input changes",
    BAND_HINT: "excite that band",
}


class DesignGoals(Struct, frozen=True, kw_only=True):
    """The bounds within which load rejection is optimized, where the bench gives no weights."""

    max_sensitivity: float = 1.6  # peak of |S| at the plant's input
    max_control_noise: float = 0.03  # RMS, as a fraction of half the control's range
    max_overshoot: float = 0.10  # fraction of a setpoint step
    bandwidth: float | None = None  # Hz, the crossover to aim for; None: the highest that the bounds allow
    structure: Literal["auto", "pid"] = "auto"


class LearningProblem(Struct, frozen=True, dict=True, kw_only=True):
    """Everything that the learner knows apart from the samples."""

    rate: float  # of the loop that will run the policy, in Hz
    states: tuple[State, ...]
    controls: tuple[Control, ...]
    disturbances: tuple[Channel, ...] = ()  # the measured ones; with none, the adversary acts at the controls
    Q: Rows | None = None  # None: derived from the limits
    R: Rows | None = None
    gamma: float | None = None  # None: the minimum that the data allow, with a margin; inf: no adversary
    design: DesignGoals = DesignGoals()
    method: str = "reconciled"  # or "paper", or "file.py:function"
    degree: int = 4  # of the value function's polynomial
    basis: str | None = None  # "file.py:function"
    window: float | None = None  # seconds per equation of the published method
    initial_gain: Rows | None = None  # u = -K (x - setpoint) during exploration
    gate: bool = True  # whether to verify the policy
    max_term_count: int | None = None  # the rig's capacity for polynomial terms; None: unlimited
    board_capacity: BoardCapacity | None = None  # of the board that will run the policy, if any

    @cached_property
    def layout(self) -> SignalLayout:
        return SignalLayout(self.states, self.controls, self.disturbances)

    def supports_term_count(self, term_count: int) -> bool:
        return self.max_term_count is None or term_count <= self.max_term_count

    def check_size(self) -> None:
        """Raise InputError if there are too many states or inputs to learn."""
        n, input_count = len(self.states), len(self.controls) + len(self.disturbances)
        if n > MAX_STATE_COUNT or n * (n + input_count) > MAX_COEFFICIENT_COUNT:
            raise InputError(
                f"states: {n} states and {input_count} inputs are too many to learn; the maximum is "
                f"{MAX_STATE_COUNT} states, and {MAX_COEFFICIENT_COUNT} for states x (states + inputs)"
            )


class ClockCorrection(Struct, frozen=True):
    """The clock error that was subtracted from one channel's timestamps."""

    offset: float = 0.0  # seconds, at the midpoint of the data
    drift_ppm: float = 0.0
    determined: bool = False  # whether the offset is identifiable from the data
    uncertainty: float | None = None  # standard error of `offset`, seconds


class PolicyRejectedError(Exception):
    """The data do not support a policy. The message gives the cause and a corrective action."""

    def __init__(self, reason: str, *, needs_more_data: bool = False) -> None:
        super().__init__(reason)
        self.needs_more_data = needs_more_data


class UninformativeDataError(PolicyRejectedError):
    """Other plants explain the data as well: a control is pure feedback, or has only one or two sines."""
