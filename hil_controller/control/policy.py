"""A learned policy, its validation and its file."""

import os
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from itertools import product
from math import inf, isinf
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, structs
from numpy.typing import ArrayLike, NDArray

from hil_controller.common.arrays import Floats
from hil_controller.common.files import open_output_file
from hil_controller.control.fault_detector import build_model_free_thresholds
from hil_controller.control.law import CustomBasis, build_fallback_law
from hil_controller.control.policy_controller import PolicyController
from hil_controller.control.signal_layout import Channel, Control, SignalLayout, State, build_limits
from hil_drivers.control_law import ControlLaw, Limits, Row, Rows, to_rows
from hil_drivers.errors import InputError
from hil_drivers.fault_detection import UNLIMITED, FaultThresholds
from hil_drivers.inverse_model import InverseModel
from hil_drivers.output_feedback import OutputFeedback
lazy from hil_controller.control.state_space import build_policy_systems

SETUP_ONLY_IMPORTS = ("build_policy_systems",)  # a real-time process need not resolve it

POLICY_FORMAT = 2  # the newest; a policy without any of FORMAT_2_FIELDS is written in format 1
FORMAT_2_FIELDS = "output_feedback", "model", "margins", "fault_thresholds", "hold_gains", "inverse_model"
FORMAT_2_STATE_FIELDS = "acceleration", "trajectory", "wrap"
MAX_FILE_BYTES = 1 << 30  # above the policy of any team whose dense matrices fit in memory
MAX_EXPONENT = 32  # far above any useful degree; bounds the code that is generated from a file


class Polynomial(Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """p(v) = sum over k of weights[k] * product over j of v[j] ** powers[k][j], with v = (x - r, r - setpoint)."""

    powers: tuple[tuple[int, ...], ...] = ()
    weights: Rows = ()

    def __call__(self, v: Floats, output_count: int) -> Floats:
        if not self.powers:
            return np.zeros((*v.shape[:-1], output_count))
        factor_indices, weights = self._arrays
        padded = np.concatenate([v, np.ones((*v.shape[:-1], 1))], axis=-1)
        return np.asarray(padded[..., factor_indices].prod(axis=-2) @ weights)

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial(self.powers + other.powers, self.weights + other.weights)

    @cached_property
    def _arrays(self) -> tuple[NDArray[np.intp], Floats]:
        """The indices of each term's factors, padded with the index of a constant 1, and the weights."""
        degree = max(1, *map(sum, self.powers))
        factors = [np.repeat(np.arange(len(term) + 1), (*term, degree - sum(term))) for term in self.powers]
        return np.array(factors).T, np.array(self.weights)


class CustomBasisWeights(Struct, frozen=True, forbid_unknown_fields=True):
    """The weights on a user-defined basis, with one row per term."""

    source: str | None  # "file.py:function"; after loading, the `basis` argument of Policy.load
    control: Rows
    adversary: Rows
    value: Rows


class GameWeights(Struct, frozen=True, forbid_unknown_fields=True):
    """The cost is the integral of e'Qe + u'Ru - gamma^2 d'd."""

    Q: Rows
    R: Rows
    gamma: float | None  # None: no adversary
    integral: Row = ()  # the additional weight on the square of each error's integral


class VerificationResult(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    accepted: bool
    reason: str | None = None
    delay_margin: float | None = None  # seconds; None: unlimited
    unexplained_shift: float = 0.0  # seconds from inputs to states that may be either clock offset or delay


class PolicyModel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The plant that a policy was designed for, in the rig's units and in seconds.

    x' = A x + B (u(t - input_delays) - input_offset) + drift;  y(t) = C x(t - output_delays) + output_offset.
    y holds the measured states. The delays exclude the zero-order hold.
    """

    A: Rows
    B: Rows
    C: Rows
    input_delays: Row
    output_delays: Row
    input_offset: Row
    output_offset: Row
    drift: Row


class PolicyMargins(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The predicted robustness of the loop. None stands for an unlimited margin, or for no crossover."""

    peak_sensitivity: float
    gain_margin: float | None  # a factor
    phase_margin: float | None  # degrees
    bandwidth: float | None  # Hz


class Policy(Struct, frozen=True, dict=True, kw_only=True, forbid_unknown_fields=True):
    """u = bias - gain (x - r) + polynomial(v), in the notation of `hil_drivers.control_law`.

    The field names are the keys of the policy file, and its checksum covers them.
    """

    format: int = 1  # set from the fields that are present
    version: int = 1
    method: str
    rate: float  # Hz
    states: tuple[State, ...]
    controls: tuple[Control, ...]
    disturbances: tuple[Channel, ...]
    game: GameWeights
    verdict: VerificationResult
    bias: Row
    gain: Rows
    integral_gain: Rows
    start_gain: Rows  # of the fallback law
    filters: Row  # time constant of each derived rate's filter, in seconds; 0 for a measured state
    slew: tuple[float | None, ...]  # maximum rate of change of each reference, per second
    region: tuple[Row, Row]  # the lower and upper bounds of the v that the data covered
    polynomial: Polynomial  # the terms of the control in addition to `gain`
    adversary_gain: Rows  # d = adversary_gain (x - r) + adversary_polynomial
    adversary_polynomial: Polynomial
    value_matrix: Rows  # V = e' value_matrix e + value_polynomial
    value_polynomial: Polynomial
    outer_gain: Rows = ()  # adds to `gain` for the component of the error outside the region
    integral_rest: Rows = ()  # steady-state integrals per unit r - setpoint
    equilibria: Rows = ()  # rows of (x, u), at the setpoint and on a grid over the setpoint ranges
    own_terms: CustomBasisWeights | None = None  # adds to the three polynomials
    # If present it gives u, and the gains above are informative.
    output_feedback: OutputFeedback | None = None
    model: PolicyModel | None = None
    margins: PolicyMargins | None = None
    fault_thresholds: FaultThresholds | None = None  # None: those for a law without a model
    hold_gains: tuple[Rows, Rows] | None = None  # K and K_i of the holding law
    inverse_model: InverseModel | None = None

    def __post_init__(self) -> None:
        needs_format_2 = any(getattr(self, name) is not None for name in FORMAT_2_FIELDS) or any(
            getattr(state, name) is not None for state in self.states for name in FORMAT_2_STATE_FIELDS
        )
        structs.force_setattr(self, "format", 2 if needs_format_2 else 1)

    @classmethod
    def load(cls, path: str | os.PathLike[str], basis: str | None = None) -> Policy:
        """Read and validate a policy file. Raises InputError if it is damaged, modified or inconsistent.

        A file never selects code to run, so a policy with a user-defined basis needs `basis="file.py:function"`.
        """
        policy = read_policy_file(path)
        if inconsistency := _find_inconsistency(policy):
            raise InputError(f"{path}: {inconsistency}; learn the policy again")
        if policy.own_terms is None:
            return policy
        return structs.replace(policy, own_terms=structs.replace(policy.own_terms, source=basis))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Validate the policy and write its file atomically."""
        if inconsistency := _find_inconsistency(self):
            raise InputError(f"{path}: not written, because {inconsistency}")
        write_policy_file(path, self)

    @cached_property
    def layout(self) -> SignalLayout:
        return SignalLayout(self.states, self.controls, self.disturbances)

    @property
    def setpoint(self) -> Row:
        return tuple(state.setpoint for state in self.states)

    @property
    def is_linear(self) -> bool:
        """Whether the control is linear in the error. It may still be a polynomial of the reference."""
        return not (self.own_terms or any(any(term[: len(self.states)]) for term in self.polynomial.powers))

    def control(self, x: ArrayLike) -> Floats:
        """Return u at a state or at rows of states, before saturation and with zero integrals.

        With output feedback this is only the projection of the law onto the listed states: use `controller`.
        """
        e, v = self._compute_errors(x)
        u = self.bias - e @ np.array(self.gain).T + self.polynomial(v, len(self.bias))
        if self.outer_gain:
            u -= (e - v[..., : len(self.states)]) @ np.array(self.outer_gain).T
        if self.own_terms:
            u += self._sum_custom_terms(self._custom_basis.compute_policy_terms, v, self.own_terms.control)
        return np.asarray(u)

    def adversary(self, x: ArrayLike) -> Floats:
        """Return the worst-case disturbance at a state or at rows of states."""
        e, v = self._compute_errors(x)
        d = e @ np.array(self.adversary_gain).T + self.adversary_polynomial(v, len(self.adversary_gain))
        if self.own_terms:
            d += self._sum_custom_terms(self._custom_basis.compute_policy_terms, v, self.own_terms.adversary)
        return np.asarray(d)

    def value(self, x: ArrayLike) -> Floats:
        """Return the cost-to-go V at a state or at rows of states."""
        e, v = self._compute_errors(x)
        higher_order = self.value_polynomial(v, 1)
        if self.own_terms:
            higher_order += self._sum_custom_terms(
                self._custom_basis.compute_value_terms, v, self.own_terms.value
            )
        total: Floats = np.sum(e @ np.array(self.value_matrix) * e, axis=-1) + higher_order[..., 0]
        return total

    def controller(self) -> PolicyController:
        """Return a new controller that runs this policy."""
        return PolicyController(self)

    def to_statespace(self) -> tuple[Any, Any]:
        """Return (plant, law) as discrete python-control systems, with u = -law(y) around the setpoint."""
        return build_policy_systems(self)

    def build_limits(self) -> Limits:
        return build_limits(self.rate, self.states, self.controls)

    def build_fallback_law(self) -> ControlLaw:
        return build_fallback_law(self.build_limits(), self.start_gain, self.setpoint)

    def build_hold_law(self) -> ControlLaw:
        """Return the law that replaces this policy at a soft limit: a PID with `hold_gains`, else `start_gain`."""
        law = self.build_fallback_law()
        if not self.hold_gains:
            return law
        # The reference of each regulated state starts at its measurement.
        shifts = (0.0,) * len(self.states) + tuple(UNLIMITED * state.is_regulated for state in self.states)
        return structs.replace(
            law,
            bias=self.bias,
            gain=self.hold_gains[0],
            integral_gain=self.hold_gains[1],
            slew=tuple(inf if slew is None else slew for slew in self.slew),
            filter_s=tuple(
                self.filters[i] if i in self.layout.speed_indices.values() else max(time_constants)
                for i, time_constants in enumerate(zip(law.filter_s, self.filters))
            ),
            low=tuple(-shift for shift in shifts),
            high=shifts,
        )

    def build_law(self) -> ControlLaw:
        """Return the tables that the control step needs to run this policy."""
        gain, polynomial, n = self.gain, self.polynomial, len(self.states)
        if self.outer_gain:
            # The law applies outer_gain everywhere; linear terms in the clipped e cancel it inside the region.
            gain = to_rows(np.add(gain, self.outer_gain))
            linear_powers = tuple(tuple(int(i == j) for j in range(2 * n)) for i in range(n))
            polynomial += Polynomial(linear_powers, tuple(zip(*self.outer_gain)))
        thresholds = self.fault_thresholds
        if thresholds is None:
            thresholds = build_model_free_thresholds(self.build_limits(), self.gain, self.integral_gain)
        return ControlLaw(
            version=self.version,
            setpoint=self.setpoint,
            slew=tuple(inf if slew is None else slew for slew in self.slew),
            filter_s=self.filters,
            bias=self.bias,
            gain=gain,
            integral_gain=self.integral_gain,
            low=self.region[0],
            high=self.region[1],
            powers=polynomial.powers,
            weights=polynomial.weights,
            integral_rest=self.integral_rest if polynomial.powers else (),
            basis=self._custom_basis.reference if self.own_terms else None,
            basis_weights=self.own_terms.control if self.own_terms else (),
            output_feedback=self.output_feedback,
            fault_thresholds=thresholds,
            inverse_model=self.inverse_model,
        )

    @cached_property
    def _custom_basis(self) -> CustomBasis:
        weights, n = self.own_terms, len(self.states)
        if not (weights and weights.source):
            raise InputError(
                "this policy was learned with a user-defined basis; name that function again, as "
                '`learning.basis` in the bench or as Policy.load(path, basis="file.py:function")'
            )
        basis = CustomBasis(weights.source, self.region[0][:n], self.region[1][:n])
        term_counts = tuple(map(len, basis.compute_term_scales(np.zeros((1, n)))))
        if term_counts != (expected := (len(weights.value), len(weights.control))):
            raise InputError(
                f"learning.basis ({basis.reference}) returns {term_counts} value and policy terms, but this "
                f"policy has {expected}; learn it again"
            )
        return basis

    def _sum_custom_terms(
        self, compute_terms: Callable[[Floats], Floats], v: Floats, weights: Rows
    ) -> Floats:
        n = len(self.states)
        return np.asarray(compute_terms(v[..., :n].reshape(-1, n)) @ weights).reshape(*v.shape[:-1], -1)

    def _compute_errors(self, x: ArrayLike) -> tuple[Floats, Floats]:
        """Return e and the clipped v, for r = setpoint."""
        state = np.atleast_1d(np.asarray(x, dtype=float))
        if state.shape[-1] != len(self.states):
            names = ", ".join(self.layout.state_names)
            raise InputError(f"x has {state.shape[-1]} entries; give one for each of {names}")
        e = state - self.setpoint
        return e, np.clip(np.concatenate([e, np.zeros_like(e)], axis=-1), *self.region)


def read_policy_file(path: str | os.PathLike[str]) -> Policy:
    """Parse the JSON, and check its format number and checksum. `Policy.load` also checks the shapes."""
    try:
        fields = msgspec.json.decode(_read_json_object(path), type=dict[str, Any])
        if isinstance(file_format := fields.get("format"), int) and file_format > POLICY_FORMAT:
            raise InputError(
                f"{path}: its format is {file_format} and this hil reads {POLICY_FORMAT}; upgrade hil"
            )
        checksum = fields.pop("checksum", None)
        expected_checksum = _compute_checksum(fields)
        policy = msgspec.convert(fields, Policy, strict=False)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name a policy file") from error
    except (msgspec.MsgspecError, UnicodeError, RecursionError, OverflowError) as error:
        raise InputError(f"{path}: not a valid policy file ({error}); learn it again") from error
    if checksum != expected_checksum:
        raise InputError(
            f"{path}: checksum mismatch: the file was changed after it was written, which invalidates its "
            "verification; restore it, or change the bench and learn it again"
        )
    return policy


def _read_json_object(path: str | os.PathLike[str]) -> bytes:
    """Read the file, unless its size or its first block shows that it is something else, such as a long log."""
    with Path(path).open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES or file.peek().lstrip()[:1] not in (b"{", b""):
            raise InputError(f"{path}: not a valid policy file; expected a JSON object of at most 1 GiB")
        return file.read()


def write_policy_file(path: str | os.PathLike[str], policy: Policy) -> None:
    """Write the JSON atomically, with a checksum that binds the verification result to the values."""
    fields = _map_leaves(_encode_infinity, msgspec.to_builtins(policy))
    for table, names in (fields, FORMAT_2_FIELDS), *product(fields["states"], [FORMAT_2_STATE_FIELDS]):
        for name in names:
            if table[name] is None:
                del table[name]
    fields["checksum"] = _compute_checksum(fields)
    with open_output_file(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(fields)) + b"\n")


def _compute_checksum(fields: dict[str, Any]) -> str:
    """Hash the file's parsed values, so that neither formatting nor fields added in a later release matter."""
    normalized = _map_leaves(lambda leaf: leaf + 0.0 if type(leaf) in (int, float) else leaf, fields)
    return sha256(msgspec.msgpack.encode(normalized, order="sorted")).hexdigest()


def _encode_infinity(leaf: object) -> object:
    """JSON has no infinity, so the unbounded side of a limit is written as a string."""
    return str(leaf) if isinstance(leaf, float) and isinf(leaf) else leaf


def _map_leaves(function: Callable[[Any], object], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_leaves(function, item) for item in value]
    return function(value)


def _find_inconsistency(policy: Policy) -> str | None:
    """Describe the first field with an invalid shape or value, or return None."""
    n, m = len(policy.states), len(policy.controls)
    p, game, custom = len(policy.disturbances) or m, policy.game, policy.own_terms
    measurement_names = set(policy.layout.measurement_names)
    if not (measurement_names and m and 0 < policy.rate < inf):
        return "it needs a measured state, a control and a positive `rate`"
    if any(state.derived and state.rate_of not in measurement_names for state in policy.states):
        return "a derived state's `rate_of` must name a measured state"
    if any(value is not None and value <= 0 for value in (*policy.slew, game.gamma)):
        return "each `slew`, and `game.gamma`, must be positive or null"
    shapes: dict[str, tuple[Row | Rows, tuple[int, ...]]] = {
        "bias": (policy.bias, (m,)),
        "gain": (policy.gain, (m, n)),
        "integral_gain": (policy.integral_gain, (m, n)),
        "start_gain": (policy.start_gain, (m, n)),
        "filters": (policy.filters, (n,)),
        "slew": (tuple(slew or 0.0 for slew in policy.slew), (n,)),
        "region": (policy.region, (2, 2 * n)),
        "adversary_gain": (policy.adversary_gain, (p, n)),
        "value_matrix": (policy.value_matrix, (n, n)),
        "equilibria": (policy.equilibria, (len(policy.equilibria), n + m)),
        "outer_gain": (policy.outer_gain or policy.gain, (m, n)),
        "integral_rest": (policy.integral_rest or policy.gain, (m, n)),
        "game.Q": (game.Q, (n, n)),
        "game.R": (game.R, (m, m)),
        "game.integral": (game.integral or (0.0,) * n, (n,)),
    }
    for name, output_count in ("polynomial", m), ("adversary_polynomial", p), ("value_polynomial", 1):
        polynomial: Polynomial = getattr(policy, name)
        shapes[f"{name}.powers"] = polynomial.powers, (len(polynomial.powers), 2 * n)
        shapes[f"{name}.weights"] = polynomial.weights, (len(polynomial.powers), output_count)
        if not all(0 <= power <= MAX_EXPONENT for term in polynomial.powers for power in term):
            return f"`{name}.powers` must lie between 0 and {MAX_EXPONENT}"
    for k, gain in enumerate(policy.hold_gains or ()):
        shapes[f"hold_gains[{k}]"] = gain, (m, n)
    if custom:
        shapes["own_terms.control"] = custom.control, (len(custom.control), m)
        shapes["own_terms.adversary"] = custom.adversary, (len(custom.control), p)
        shapes["own_terms.value"] = custom.value, (len(custom.value), 1)
    y_count = policy.layout.measurement_count
    if feedback := policy.output_feedback:
        shapes |= {f"output_feedback.{name}": item for name, item in feedback.list_shapes(y_count, m).items()}
        if not (
            feedback.observer.dynamics.has_conjugate_pairs
            and feedback.reference_model.dynamics.has_conjugate_pairs
        ):
            return "each `dynamics` of `output_feedback` must start with blocks [[a, b], [-b, a]], b != 0"
        if policy.version < 1:
            return "a policy with `output_feedback` needs a `version` of at least 1"
    if thresholds := policy.fault_thresholds:
        loop_controls = [sensor.control for sensor in thresholds if sensor.loop]
        if len(thresholds) != y_count or any(sensor.control >= m for sensor in thresholds):
            return "`fault_thresholds` needs one entry for each measured state, with the index of a control"
        if len(set(loop_controls)) < len(loop_controls):
            return "`fault_thresholds` must have at most one `loop` for each control"
    if policy.inverse_model and (inconsistency := policy.inverse_model.find_inconsistency(n, m)):
        return inconsistency
    if model := policy.model:
        order = len(model.A)
        model_shapes = {
            "A": (order, order),
            "B": (order, m),
            "C": (y_count, order),
            "input_delays": (m,),
            "output_delays": (y_count,),
            "input_offset": (m,),
            "output_offset": (y_count,),
            "drift": (order,),
        }
        shapes |= {f"model.{name}": (getattr(model, name), shape) for name, shape in model_shapes.items()}
        if min((*model.input_delays, *model.output_delays), default=0.0) < 0:
            return "the delays of `model` must not be negative"
    for name, (values, shape) in shapes.items():
        has_shape = len(values) == shape[0] and all(np.shape(row) == shape[1:] for row in values)
        if not (has_shape and np.isfinite(values).all()):
            return f"`{name}` must hold {' x '.join(map(str, shape))} finite numbers"
    return None
