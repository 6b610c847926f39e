"""The control law stage of the control step: feedback, integrators, bumpless transfer and saturation."""

from collections.abc import Callable, Sequence
from math import inf, isfinite
from operator import mul, sub

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.code_generation import NEGLIGIBLE_STATE, TERMS_PER_LINE, compile_function
from hil_controller.control.fault_detector import build_model_free_thresholds
from hil_drivers.control_law import ControlLaw, Limits, Row, Rows
from hil_drivers.errors import InputError
from hil_drivers.numerics import compute_jacobian
from hil_drivers.user_code import USER_CODE_ERRORS, load_function

type LawFunction = Callable[[Sequence[float], Sequence[float]], list[float]]  # (x, r) -> u
type OutputStage = Callable[[list[float], Sequence[float], Sequence[float], Sequence[float] | None], None]

BUMPLESS_DECAY = 0.96  # per tick: a time constant of 25 ticks, slow enough for an actuator to follow
# Time constant of the fallback law's rate filters: attenuates noise with little lag.
FALLBACK_FILTER_TICKS = 4.0
BASIS_STEP_FRACTION = 1e-4  # of the region's width; near the optimum for second differences in float64


class NonFiniteOutputError(ArithmeticError):
    """The unsaturated value of a control is NaN or infinite."""

    def __init__(self, control_index: int) -> None:
        super().__init__(f"control {control_index} is not finite")
        self.control_index = control_index


class LawEvaluator:
    """u = saturate(law(x, r) + excitation + integral + bumpless offset).

    Each tick, integral -= T integral_gain (x - r) unless that drives u further into saturation (conditional
    anti-windup), and the bumpless offset decays by BUMPLESS_DECAY. In the first step after a law change, these two
    terms absorb the difference from the previous output, both without their excitation.

    `compute_output(u, x, r, excitation)` turns the law's value u for the state x and the reference r into the controls,
    in place. It raises NonFiniteOutputError if one is not finite before saturation.
    """

    def __init__(self, limits: Limits, law: ControlLaw, function: LawFunction) -> None:
        self.output: Sequence[float] = limits.safe  # of the last step
        self._limits, self._period_s = limits, 1 / limits.rate_hz
        self._integrals, self._bumpless_offsets = [0.0] * len(limits.safe), [0.0] * len(limits.safe)
        self._unexcited = list(limits.safe)  # the last output before its excitation and saturation
        self.is_starting = False  # from `start_law` to the end of that step
        self.has_output = self._is_transfer_pending = self._is_between_learned_laws = False
        self.law = law
        self.was_learned = False  # whether the law of the last step had a version above 0
        self.load_law(law, function)

    def load_law(self, law: ControlLaw, function: LawFunction) -> None:
        """Use `law`, compiled to `function`. Call `start_law` before the next `compute_output`."""
        if self.law.output_feedback and not law.version:
            # An observer cancels most of its excitation, so its output without that is no start for a fallback.
            self._unexcited[:] = self.output
        self.law, self.function = law, function
        self._integral_terms = [
            [(i, gain) for i, gain in enumerate(row) if gain and not law.output_feedback]
            for row in law.integral_gain
        ]
        self.compute_output = self._compile_output_stage()

    def start_law(self, reference: Sequence[float]) -> None:
        """Prepare the first step of a law. Integrals do not carry over between fallback and learned laws."""
        law, is_learned = self.law, self.law.version > 0
        if is_learned != self.was_learned:
            shift = list(map(sub, reference, law.setpoint))
            for j, terms in enumerate(self._integral_terms):
                equilibrium_gains = law.integral_rest[j] if terms and law.integral_rest else ()
                self._integrals[j] = sum(map(mul, equilibrium_gains, shift), 0.0)
        self._is_between_learned_laws = is_learned and self.was_learned
        self._is_transfer_pending, self.has_output, self.was_learned = self.has_output, True, is_learned
        self.is_starting = True

    def absorb_feedforward(self, feedforward: Sequence[float]) -> None:
        """Let the integrators cancel the first feedforward of a trajectory."""
        for j, terms in enumerate(self._integral_terms):
            if terms:
                self._integrals[j] -= feedforward[j] - self.law.bias[j]

    def _compile_output_stage(self) -> OutputStage:
        """Generate `compute_output` as straight-line Python. Only numbers enter the source."""
        lines, limits = [], self._limits
        for j, terms in enumerate(self._integral_terms):
            integral = f"integrals[{j}] + " if terms else ""
            lines += [
                f"v = self.transfer_output({j}, u[{j}]) if self.is_starting else u[{j}] + ({integral}offsets[{j}])",
                f"unexcited[{j}] = v",
                "if excitation is not None:",
                f"    v += excitation[{j}]",
                f"if {float(limits.control_low[j])} < v < {float(limits.control_high[j])}:",
                f"    u[{j}] = v",
                "else:",
                f"    u[{j}] = self.saturate_output({j}, v)",
                f"if offset := offsets[{j}]:",
                f"    offsets[{j}] = offset * {BUMPLESS_DECAY} if abs(offset) > {NEGLIGIBLE_STATE} else 0.0",
            ]
            if terms:
                products = ", ".join(f"{float(gain)} * (x[{i}] - r[{i}])" for i, gain in terms)
                lines += [
                    f"change = {-self._period_s} * "
                    + (f"sum(({products}))" if len(terms) > 1 else f"({products})"),
                    f"if change * (v - u[{j}]) <= 0.0:",
                    f"    integrals[{j}] += change",
                ]
        lines.append("self.output = u; self.is_starting = False")
        names = {"self": self, "integrals": self._integrals, "offsets": self._bumpless_offsets}
        return compile_function(
            "compute_output(u, x, r, excitation)", lines, unexcited=self._unexcited, **names
        )

    def list_unexcited_output(self) -> list[float]:
        """Return what the last output would have been without its excitation."""
        return list(map(min, map(max, self._unexcited, self._limits.control_low), self._limits.control_high))

    def transfer_output(self, j: int, value: float) -> float:
        """Return control j of a law's first step, before excitation and saturation: that of the last step, if any.

        Between learned laws the integrator absorbs the difference, so a constant load stays compensated. Otherwise
        the difference is the output of a failing law, and must decay.
        """
        if not (self._is_transfer_pending and isfinite(value)):
            return value + (self._integrals[j] + self._bumpless_offsets[j])
        last = self.list_unexcited_output()[j]
        if not self._integral_terms[j]:
            self._integrals[j] = 0.0
        elif self._is_between_learned_laws:
            self._integrals[j] = last - value
        self._bumpless_offsets[j] = last - value - self._integrals[j]
        return last

    def saturate_output(self, j: int, value: float) -> float:
        if not isfinite(value):
            raise NonFiniteOutputError(j)
        low, high = self._limits.control_low[j], self._limits.control_high[j]
        return low if value < low else high if value > high else value


def build_fallback_law(limits: Limits, gain: Rows, setpoint: Row) -> ControlLaw:
    """Return the law u = safe - gain (x - setpoint), with version 0."""
    n = len(setpoint)
    return ControlLaw(
        version=0,
        setpoint=setpoint,
        slew=(inf,) * n,
        filter_s=(FALLBACK_FILTER_TICKS / limits.rate_hz,) * n,
        bias=limits.safe,
        gain=gain,
        integral_gain=((0.0,) * n,) * len(gain),
        low=(0.0,) * 2 * n,
        high=(0.0,) * 2 * n,
        powers=(),
        weights=(),
        fault_thresholds=build_model_free_thresholds(limits, gain),
    )


def compile_law(law: ControlLaw) -> LawFunction:
    """Compile the equation of `hil_drivers.control_law` to straight-line Python.

    At these sizes that is several times faster than NumPy. Only numbers enter the generated source.
    """
    n, m = len(law.setpoint), len(law.bias)
    lines = [f"e{i} = x[{i}] - r[{i}]" for i in range(n)]
    for j in range(2 * n):
        if any(powers[j] for powers in law.powers):
            low, high = float(law.low[j]), float(law.high[j])
            lines.append(f"v = e{j}" if j < n else f"v = r[{j - n}] - {float(law.setpoint[j - n])}")
            lines.append(f"v{j} = {low} if v < {low} else {high} if v > {high} else v")
    for k, powers in enumerate(law.powers):
        factors = [f"v{j}" for j, power in enumerate(powers) for _ in range(power)]
        lines.append(f"t{k} = {'*'.join(factors) or '1.0'}")
    for i in range(m):
        terms = [f"{-float(gain)}*e{j}" for j, gain in enumerate(law.gain[i]) if gain]
        terms += [f"{float(row[i])}*t{k}" for k, row in enumerate(law.weights) if row[i]]
        lines.append(f"u{i} = {float(law.bias[i])}")
        for start in range(0, len(terms), TERMS_PER_LINE):
            lines.append(f"u{i} += " + " + ".join(terms[start : start + TERMS_PER_LINE]))
    lines.append("return [" + ", ".join(f"u{i}" for i in range(m)) + "]")
    evaluate: LawFunction = compile_function("evaluate(x, r)", lines)
    return _add_custom_basis(law, law.basis, evaluate) if law.basis else evaluate


def _add_custom_basis(law: ControlLaw, reference: str, evaluate: LawFunction) -> LawFunction:
    n, weights = len(law.setpoint), np.array(law.basis_weights)
    basis = CustomBasis(reference, law.low[:n], law.high[:n])

    def evaluate_with_basis(x: Sequence[float], r: Sequence[float]) -> list[float]:
        e = np.clip(np.subtract(x, r), law.low[:n], law.high[:n])
        outputs: list[float] = (basis.compute_policy_terms(e[None])[0] @ weights + evaluate(x, r)).tolist()
        return outputs

    return evaluate_with_basis


class CustomBasis:
    """A user-defined basis: `features(e)` returns the value's terms and the policy's, for rows of errors.

    The Taylor terms at e = 0 that a policy's bias, gain and value matrix already represent are subtracted: up to
    first order from the policy's terms, and up to second order from the value's.

    Parameters
    ----------
    reference : "file.py:function".
    low, high : The bounds on e, which scale the finite-difference steps.
    """

    _VALUE, _POLICY = 0, 1  # indices into the result of the user's function

    def __init__(self, reference: str, low: Sequence[float], high: Sequence[float]) -> None:
        self.reference, self._function = reference, load_function(reference)
        n = len(low)
        steps = BASIS_STEP_FRACTION * np.where(np.less(low, high), np.subtract(high, low), 1.0)
        self._constants = self._call_function(np.zeros((1, n)))
        jacobian = compute_jacobian(lambda e: np.hstack(self._call_function(e)), np.zeros(n), steps)
        value_term_count = self._constants[self._VALUE].shape[1]
        self._gradients = [np.ascontiguousarray(part.T) for part in np.split(jacobian, [value_term_count])]
        offsets = np.vstack([np.diag(steps), -np.diag(steps)])
        corner_points = (offsets[:, None] + offsets).reshape(-1, n)
        corners = self._call_function(corner_points)[self._VALUE].reshape(2, n, 2, n, -1)
        second_differences = corners[0, :, 0] - corners[0, :, 1] - corners[1, :, 0] + corners[1, :, 1]
        self._half_hessians = second_differences / (8 * np.outer(steps, steps))[..., None]

    def compute_value_terms(self, e: Floats) -> Floats:
        quadratic: Floats = np.einsum("ki,kj,ijt->kt", e, e, self._half_hessians)
        return self._compute_nonlinear_terms(e, self._VALUE) - quadratic

    def compute_policy_terms(self, e: Floats) -> Floats:
        return self._compute_nonlinear_terms(e, self._POLICY)

    def compute_term_scales(self, e: Floats) -> list[Floats]:
        """Return the standard deviations of the unmodified value terms and policy terms over the rows of e."""
        return [terms.std(axis=0) for terms in self._call_function(e)]

    def _compute_nonlinear_terms(self, e: Floats, index: int) -> Floats:
        return np.asarray(self._call_function(e)[index] - self._constants[index] - e @ self._gradients[index])

    def _call_function(self, e: Floats) -> list[Floats]:
        try:
            result = self._function(e.copy())
        except USER_CODE_ERRORS as error:
            raise InputError(f"learning.basis ({self.reference}) raised {error!r}") from error
        try:
            arrays = [np.asarray(item, dtype=float) for item in result] if isinstance(result, tuple) else []
        except TypeError, ValueError:
            arrays = []
        if len(arrays) != 2 or any(terms.ndim not in (1, 2) or len(terms) != len(e) for terms in arrays):
            raise InputError(
                f"learning.basis ({self.reference}) must return two arrays, the value's terms and the policy's, "
                "each with a row for each row of its argument"
            )
        return [terms.reshape(len(e), -1) for terms in arrays]
