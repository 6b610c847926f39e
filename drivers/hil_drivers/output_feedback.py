"""The coefficients of an observer-based control law, as the host and the firmware read them.

There are p measured states y and m controls u. All arrays are for one tick of the control loop. `setpoint` and
`bias` are those of the enclosing `ControlLaw`, `target` is the commanded setpoint, and `ramp` is the target after
the slew limit. One tick computes, in this order:

    reference generator
        g = ramp + clip(target - ramp, -max_step, max_step) - setpoint
        x -= target_input (g - g_previous)
        w0 = -gain x;  w = clip(w0, low, high)
        e = y - setpoint - steady_output g - output x
        feedforward = bias + steady_control g + w
        x += dynamics(x) + saturation_input (w - w0)
    estimator
        s -= error_input (e - e_previous)
    control law
        u = saturate(feedforward + gain s + error_gain e + control_gain v_previous + excitation)
        v = u - feedforward
    estimator
        s -= control_input (v - v_previous);  s += dynamics(s)

Both x and s are deviations from the steady state for the present inputs. They decay to zero, which preserves
float32 resolution, and zero is the right initial value for a bumpless transfer.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

type _Row = tuple[float, ...]
type _Rows = tuple[_Row, ...]


class ModalDynamics(Struct, frozen=True, forbid_unknown_fields=True):
    """A - I of a real modal form: dynamics(z)[i] = diagonal[i] z[i] + coupling[i] z[i ^ 1].

    Complex pairs come first. `coupling` has an entry for each of their states, and none for the real modes.
    """

    diagonal: _Row
    coupling: _Row

    @property
    def has_conjugate_pairs(self) -> bool:
        """Whether each pair is a block [[a, b], [-b, a]] with a nonzero b."""
        diagonal, coupling = self.diagonal[: len(self.coupling)], self.coupling
        return (
            len(diagonal) == len(coupling)
            and all(coupling)
            and diagonal[::2] == diagonal[1::2]
            and coupling[::2] == tuple(-value for value in coupling[1::2])
        )


class Observer(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A Kalman filter of order N for the plant's state and a constant load, with the feedback gain on its estimate.

    It receives the saturated control, so its load estimate is an integrator with anti-windup.
    """

    dynamics: ModalDynamics
    error_input: _Rows  # N x p
    control_input: _Rows  # N x m
    gain: _Rows  # m x N
    error_gain: _Rows  # m x p
    control_gain: _Rows  # m x m


class ReferenceModel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A model of the plant, of order M, under saturated state feedback. Its input is the feedforward control."""

    dynamics: ModalDynamics
    target_input: _Rows  # M x p
    saturation_input: _Rows  # M x m
    gain: _Rows  # m x M
    output: _Rows  # p x M
    steady_output: _Rows  # p x p
    steady_control: _Rows  # m x p
    low: _Row  # m
    high: _Row  # m
    max_step: _Row  # p: the part of a setpoint change that bypasses the slew limit


class OutputFeedback(Struct, frozen=True, forbid_unknown_fields=True):
    """Replaces a law's `gain`, `integral_gain` and polynomial."""

    observer: Observer
    reference_model: ReferenceModel

    def list_shapes(self, p: int, m: int) -> dict[str, tuple[_Row | _Rows, tuple[int, ...]]]:
        """Return each array and its required shape by name, for p measurements and m controls."""
        N, M = len(self.observer.dynamics.diagonal), len(self.reference_model.dynamics.diagonal)
        observer_shapes = {
            "error_input": (N, p),
            "control_input": (N, m),
            "gain": (m, N),
            "error_gain": (m, p),
            "control_gain": (m, m),
        }
        model_shapes = {
            "target_input": (M, p),
            "saturation_input": (M, m),
            "gain": (m, M),
            "output": (p, M),
            "steady_output": (p, p),
            "steady_control": (m, p),
            "low": (m,),
            "high": (m,),
            "max_step": (p,),
        }
        arrays: dict[str, tuple[_Row | _Rows, tuple[int, ...]]] = {}
        for prefix, shapes in ("observer", observer_shapes), ("reference_model", model_shapes):
            system = getattr(self, prefix)
            arrays |= {f"{prefix}.{name}": (getattr(system, name), shape) for name, shape in shapes.items()}
            values = system.dynamics.diagonal + system.dynamics.coupling
            arrays[f"{prefix}.dynamics"] = values, (len(values),)
        return arrays

    def map_controls(self, indices: Sequence[int], count: int) -> OutputFeedback:
        """Return the law for `count` controls, with control j at `indices[j]` and zeros for the others."""

        def expand(values: Sequence[Any], zero: Any = 0.0) -> tuple[Any, ...]:
            by_index = dict(zip(indices, values))
            return tuple(by_index.get(j, zero) for j in range(count))

        def expand_rows(rows: _Rows) -> _Rows:
            return expand(rows, (0.0,) * len(rows[0]))

        def expand_columns(rows: _Rows) -> _Rows:
            return tuple(map(expand, rows))

        observer, model = self.observer, self.reference_model
        return OutputFeedback(
            replace(
                observer,
                control_input=expand_columns(observer.control_input),
                gain=expand_rows(observer.gain),
                error_gain=expand_rows(observer.error_gain),
                control_gain=expand_rows(expand_columns(observer.control_gain)),
            ),
            replace(
                model,
                saturation_input=expand_columns(model.saturation_input),
                gain=expand_rows(model.gain),
                steady_control=expand_rows(model.steady_control),
                low=expand(model.low),
                high=expand(model.high),
            ),
        )
