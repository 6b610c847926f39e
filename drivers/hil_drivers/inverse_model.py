"""The inverse dynamics of a plant: from a path of the tracked states to the reference and the feedforward control.

With the path r of p tracked states, the row of n references and m controls for tick k is

    linear[k] = sum over i of kernel[i] (r[k + lookahead_ticks - i] - center)
    row[k]    = linear[k] + sum over t of weights[t] phi_t[k + lead_ticks]

The kernel is the stable, non-causal inverse of the linear model. The terms phi are products of the position, velocity,
acceleration and direction of the tracked states in `linear`. Each control then passes its inverse actuator curve.
"""

from functools import cached_property

import numpy as np
from msgspec import Struct
from numpy.fft import irfft, rfft
from numpy.typing import NDArray

type _Floats = NDArray[np.float64]
type _Row = tuple[float, ...]
type _Rows = tuple[_Row, ...]

POSITION, VELOCITY, ACCELERATION, DIRECTION = range(4)  # variable `kind * p + j` belongs to tracked state j
VARIABLE_KIND_COUNT = 4
# Of the explored half range. Polynomials are not extrapolated further; beyond it only the linear model continues.
MAX_POSITION = 1.25


class ActuatorCurve(Struct, frozen=True, forbid_unknown_fields=True):
    """A static input nonlinearity in the control's unit. It continues with slope 1 outside the table."""

    control_index: int
    commands: _Row  # increasing
    effects: _Row  # increasing

    def compute_effects(self, commands: _Floats) -> _Floats:
        return commands + np.interp(commands, self.commands, np.subtract(self.effects, self.commands))

    def compute_commands(self, effects: _Floats) -> _Floats:
        return effects + np.interp(effects, self.effects, np.subtract(self.commands, self.effects))


class MotionScales(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Standardizes the motion of each tracked state. Time is in ticks."""

    center: _Row  # of the explored range
    position: _Row  # half of that range
    velocity: _Row
    acceleration: _Row
    friction_velocity: _Row  # direction = tanh(velocity / friction_velocity)

    def compute_variables(self, deviations: _Floats) -> _Floats:
        """Return a row for each variable, from T x p deviations from `center`. The first and last tick are dropped."""
        velocity = (deviations[2:] - deviations[:-2]) / 2
        return np.vstack(
            [
                np.clip(deviations[1:-1] / self.position, -MAX_POSITION, MAX_POSITION).T,
                (velocity / self.velocity).T,
                (np.diff(deviations, 2, axis=0) / self.acceleration).T,
                np.tanh(velocity / self.friction_velocity).T,
            ]
        )


def evaluate_terms(terms: tuple[tuple[int, ...], ...], variables: _Floats) -> _Floats:
    """Return a row for each term, which is the product of the rows of `variables` that it lists."""
    products: dict[tuple[int, ...], _Floats] = {(): np.ones(variables.shape[1])}
    for term in terms:
        for length in range(1, len(term) + 1):
            if term[:length] not in products:
                products[term[:length]] = products[term[: length - 1]] * variables[term[length - 1]]
    return np.array([products[term] for term in terms])


class InverseModel(Struct, frozen=True, dict=True, kw_only=True, forbid_unknown_fields=True):
    """Computes the rows of `Rig.queue_trajectory`. It has no state, so a path can be processed in any chunks."""

    tracked_indices: tuple[int, ...]  # p: the states that follow the path
    state_indices: tuple[int, ...]  # the states that the model predicts; its other outputs are the m controls
    kernel: tuple[_Rows, ...]  # outputs x p x taps
    lookahead_ticks: int  # of the first tap
    scales: MotionScales
    terms: tuple[tuple[int, ...], ...]  # the indices of each term's variables; () is the constant
    weights: _Rows  # terms x outputs
    lead_ticks: tuple[int, ...]  # for each output: the dead time and lag from it to the tracked states
    curves: tuple[ActuatorCurve, ...] = ()

    @property
    def preview_ticks(self) -> int:
        """The number of future references on which a row depends."""
        return self.lookahead_ticks + max(self.lead_ticks) + 1

    @property
    def margin_ticks(self) -> int:
        """The number of past or future references on which a row depends, whichever is greater."""
        return max(self.preview_ticks, len(self.kernel[0][0]) - self.lookahead_ticks)

    def compute_rows(self, references: _Floats) -> _Floats:
        """Return T rows of n references and m controls, from T + 2 `margin_ticks` rows of n references.

        Only the columns of `tracked_indices` are followed. A state outside `state_indices` is copied.
        """
        margin, (kernel, weights, spectra) = self.margin_ticks, self._arrays
        row_count, state_count = len(references) - 2 * margin, len(self.state_indices)
        fft_length = 1 << (len(references) - 1).bit_length()
        if fft_length not in spectra:
            spectra[fft_length] = rfft(kernel, fft_length)
        path = rfft((references[:, self.tracked_indices] - self.scales.center).T, fft_length)
        convolved = irfft((spectra[fft_length] * path).sum(axis=1), fft_length)
        first = margin + self.lookahead_ticks
        linear = convolved[:, first - 1 : first + row_count + max(self.lead_ticks) + 1]
        variables = self.scales.compute_variables(linear[list(self.tracked_outputs)].T)
        loads = weights.T @ evaluate_terms(self.terms, variables)
        outputs = linear[:, 1 : row_count + 1] + [
            load[lead : lead + row_count] for load, lead in zip(loads, self.lead_ticks)
        ]
        states, controls = references[margin : margin + row_count].astype(float), outputs[state_count:]
        states[:, self.state_indices] = outputs[:state_count].T
        for curve in self.curves:
            controls[curve.control_index] = curve.compute_commands(controls[curve.control_index])
        return np.hstack([states, controls.T])

    @property
    def tracked_outputs(self) -> tuple[int, ...]:
        """The index of each tracked state among the model's outputs."""
        return tuple(map(self.state_indices.index, self.tracked_indices))

    def find_inconsistency(self, n: int, m: int) -> str | None:
        """Describe the first field that is invalid for n states and m controls, or return None."""
        p, output_count, scales = len(self.tracked_indices), len(self.state_indices) + m, self.scales
        if not (p and set(self.tracked_indices) <= set(self.state_indices) <= set(range(n))):
            return "`tracked_indices` must be among `state_indices`, and those must be indices of states"
        tap_count = len(self.kernel[0][0]) if self.kernel and self.kernel[0] else 0
        spreads = scales.position, scales.velocity, scales.acceleration, scales.friction_velocity
        arrays = {
            "kernel": (self.kernel, (output_count, p, tap_count)),
            "weights": (self.weights, (len(self.terms), output_count)),
            "lead_ticks": (self.lead_ticks, (output_count,)),
            "scales": ((scales.center, *spreads), (5, p)),
        }
        for name, (values, shape) in arrays.items():
            if np.array(values, dtype=object).shape != shape or not np.isfinite(values).all():
                return f"`{name}` must hold {' x '.join(map(str, shape))} finite numbers"
        if not (0 <= self.lookahead_ticks < tap_count and min(self.lead_ticks) >= 0 < np.min(spreads)):
            return "`lookahead_ticks` must index a tap, `lead_ticks` must be >= 0, and `scales` > 0"
        if not all(0 <= index < VARIABLE_KIND_COUNT * p for term in self.terms for index in term):
            return f"`terms` must list indices below {VARIABLE_KIND_COUNT * p}"
        for curve in self.curves:
            has_shape = 0 <= curve.control_index < m and len(curve.commands) == len(curve.effects) > 1
            if not (has_shape and (np.diff([curve.commands, curve.effects]) > 0).all()):
                return (
                    "each of `curves` needs the index of a control, and two increasing tables of equal length"
                )
        return None

    @cached_property
    def _arrays(self) -> tuple[_Floats, _Floats, dict[int, NDArray[np.complex128]]]:
        """The kernel, the weights, and a cache of the kernel's spectrum by FFT length."""
        return np.array(self.kernel), np.array(self.weights), {}
