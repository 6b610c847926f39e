"""The tables that the control step reads, on the host and in the firmware.

With n states, m controls, the reference r and the error e = x - r, the output of a law is

    u = bias - gain e + sum over k of weights[k] * product over j of v[j] ** powers[k][j]

where v = (e, r - setpoint), each entry clipped to [low, high]. The polynomial holds both the nonlinear feedback
and the setpoint feedforward. Outside the region covered by data, only the linear term grows.
"""

from math import exp

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from hil_drivers.fault_detection import FaultThresholds
from hil_drivers.inverse_model import InverseModel
from hil_drivers.output_feedback import OutputFeedback

type Row = tuple[float, ...]
type Rows = tuple[Row, ...]


def to_rows(matrix: ArrayLike) -> Rows:
    """Convert a matrix to nested tuples, which are immutable and serializable."""
    return tuple(map(tuple, np.asarray(matrix).tolist()))


def compute_filter_coefficient(period_s: float, time_constant_s: float) -> float:
    """Return c = 1 - exp(-T / tau) of the low-pass filter y += c (input - y); 1 if tau is 0."""
    return 1 - exp(-period_s / time_constant_s) if time_constant_s > 0 else 1.0


class ControlLaw(Struct, frozen=True, kw_only=True):
    """The part of a policy that the control step needs."""

    version: int  # 0 is the fallback law
    setpoint: Row  # n
    slew: Row  # n: maximum rate of change of the reference, per second
    filter_s: Row  # n: time constant of a derived rate's low-pass filter
    bias: Row  # m
    gain: Rows  # m x n
    integral_gain: Rows  # m x n: the integrators, which add to u, have the derivative -integral_gain e
    low: Row  # 2n
    high: Row  # 2n
    powers: tuple[tuple[int, ...], ...]  # terms x 2n
    weights: Rows  # terms x m
    integral_rest: Rows = ()  # m x n, only with terms: steady-state integrals per unit r - setpoint
    basis: str | None = None  # "file.py:function", whose terms in the clipped e add to u; host only
    basis_weights: Rows = ()  # basis terms x m
    soft_low: Row = ()  # n: these replace the default soft limits, until another law is loaded
    soft_high: Row = ()  # n
    output_feedback: OutputFeedback | None = None  # replaces `gain`, `integral_gain` and the polynomial
    fault_thresholds: FaultThresholds = ()  # these also apply during a fallback from this law
    inverse_model: InverseModel | None = None  # gives the feedforward of a trajectory; host only


class Limits(Struct, frozen=True, kw_only=True):
    """The rate and the limits, which apply under every law. An absent limit is infinite."""

    rate_hz: float
    derived_from: tuple[int, ...]  # n: index of the state that is differentiated; -1 for a measured state
    state_low: Row  # n
    state_high: Row  # n
    control_low: Row  # m
    control_high: Row  # m
    safe: Row  # m: the controls while stopped
    wrap: Row = ()  # n, or empty: the period of a reading that wraps; 0 for none
    speed_indices: tuple[int, ...] = ()  # the derived rates of the positions that turn without end

    def get_feedback_index(self, index: int) -> int:
        """Return the state that an observer and the fault detector read in place of the measured state `index`."""
        return next((i for i in self.speed_indices if self.derived_from[i] == index), index)
