"""The weak form of x' = f(x) + g(x) u + h(x) d, with f, g and h expanded in a library of terms phi_j.

Each equation is integrated against shifted copies of the test function psi(s) = (1 - s^2)^3, |s| < 1:

    b[k] = integral psi_k x_i' dt = sum_j theta_j integral psi_k phi_j(x, u, d) dt = theta' Phi[k].

The support of psi_k is *window* k. `differentiate` and `average_windows` are both convolutions, so b[k] equals
-integral psi_k' x_i dt: noise is never differentiated without being averaged. Signals lie along the last axis, on a
uniform grid, and time is counted in its steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb, prod
from typing import Literal, NamedTuple

import numpy as np
from scipy.ndimage import correlate1d, minimum_filter1d

from hil_controller.common.arrays import Booleans, Floats, Indices
from hil_controller.control.signal_layout import SignalLayout
from hil_controller.identification.options import WINDOW_HALF_WIDTH, WINDOW_STRIDE, TermOptions

_STENCIL = np.array([-1.0, 9.0, -45.0, 0.0, 45.0, -9.0, 1.0]) / 60  # sixth-order central difference
_TEST_FUNCTION = (1 - ((np.arange(2 * WINDOW_HALF_WIDTH) + 0.5) / WINDOW_HALF_WIDTH - 1) ** 2) ** 3
_TEST_FUNCTION /= _TEST_FUNCTION.sum()

STENCIL_RADIUS = len(_STENCIL) // 2  # steps
WINDOW_OVERLAP = 2 * WINDOW_HALF_WIDTH // WINDOW_STRIDE  # windows that contain each step
TERMS_PER_CHUNK = 32  # evaluated at once, which bounds the memory


def differentiate(signals: Floats) -> Floats:
    """Return the derivative per step."""
    return np.asarray(correlate1d(signals, _STENCIL, output=np.empty(signals.shape), mode="nearest"))


def average_windows(signals: Floats) -> Floats:
    """Return the integral against each test function. The length must be a multiple of WINDOW_STRIDE."""
    blocks = signals.reshape(-1, WINDOW_STRIDE)
    partial_sums = _TEST_FUNCTION.reshape(WINDOW_OVERLAP, WINDOW_STRIDE) @ blocks.T
    partial_sums = partial_sums.reshape(
        WINDOW_OVERLAP, *signals.shape[:-1], signals.shape[-1] // WINDOW_STRIDE
    )
    window_count = partial_sums.shape[-1] - WINDOW_OVERLAP + 1
    averages: Floats = partial_sums[0, ..., :window_count].copy()
    for k in range(1, WINDOW_OVERLAP):
        averages += partial_sums[k, ..., k : k + window_count]
    return averages


def average_sliding_windows(signals: Floats) -> Floats:
    """Return the integral against a test function centered at every step."""
    return np.asarray(correlate1d(signals, _TEST_FUNCTION, mode="nearest"))


def erode_mask(mask: Booleans, radius: int) -> Booleans:
    """Return where `mask` is true for `radius` steps to each side."""
    return np.asarray(minimum_filter1d(mask, 2 * radius + 1, mode="constant"))


class EquationLayout(SignalLayout):
    """A signal layout, with the equations to fit. *Variables* are [x; u; d], and *channels* are [y; u; d]."""

    @cached_property
    def source_channels(self) -> Indices:
        """`source_indices` as an array: for each variable, the channel that it is read or derived from."""
        return np.array(self.source_indices)

    @cached_property
    def input_variables(self) -> range:
        return range(self.state_count, len(self.variable_names))

    @cached_property
    def equation_states(self) -> list[int]:
        """The states whose derivative is fitted. For a position with a derived rate, it is that rate by definition."""
        return [state for state in range(self.state_count) if state not in self.differentiated_indices]

    @cached_property
    def dynamic_states(self) -> list[int]:
        """The states whose derivative is not another state."""
        return [state for state in range(self.state_count) if state not in self.rate_indices]

    @cached_property
    def channel_groups(self) -> Indices:
        """A group number for each channel, shared only by a position and its measured rate. Inputs come last."""
        groups = np.arange(len(self.channel_names))
        for position, rate in self.measured_rate_indices.items():
            groups[groups == groups[self.source_channels[rate]]] = groups[self.source_channels[position]]
        return np.unique(groups, return_inverse=True)[1]

    @cached_property
    def declared_offsets_s(self) -> Floats:
        """The offset equivalent to each channel's declared latency. A control is timestamped before it acts."""
        offsets_s = np.array([channel.latency for channel in self.channels])
        offsets_s[self.measurement_count : self.measurement_count + self.control_count] *= -1
        return offsets_s


type FactorKind = Literal["power", "saturation", "sign", "drag"]


class TermFactor(NamedTuple):
    """A function of one standardized variable v, with parameter p: v^p, tanh(v / p), sign(v - p) or (v - p) |v - p|."""

    variable: int
    kind: FactorKind
    parameter: float

    def evaluate(self, z: Floats) -> Floats:
        """Evaluate on standardized variables `z`, shape (variable, step)."""
        v, p = z[self.variable], self.parameter
        match self.kind:
            case "power":
                return np.asarray(prod([v] * (int(p) - 1), start=v))
            case "saturation":
                return np.asarray(np.tanh(v / p))
            case "drag":
                return np.asarray((v - p) * np.abs(v - p))
            case "sign":  # averaged over a step, so that it is continuous in the offset
                return np.asarray(np.clip((v - p) / (np.abs(differentiate(v)) + 1e-12), -1.0, 1.0))


_UNIT_FACTOR = TermFactor(0, "power", 0)


@dataclass(frozen=True)
class TermLibrary:
    """The candidate terms, each a product of three factors of z = (variable - center) / scale.

    Term 0 is the constant, and term 1 + i is variable i. Every term is affine in the inputs.
    """

    center: Floats
    scale: Floats
    factors: Sequence[TermFactor]
    terms: Indices  # (term, 3): indices into `factors`, where 0 is the constant 1

    @classmethod
    def from_data(
        cls, layout: EquationLayout, values: Floats, setpoint: Floats, options: TermOptions
    ) -> TermLibrary:
        """Build the library for `values`, shape (variable, step), centered as near `setpoint` as the data extend."""
        n, scale = layout.state_count, values.std(axis=1) + np.finfo(float).tiny
        low, high = np.quantile(values[:n], options.center_quantiles, axis=1)
        center = np.append(np.clip(setpoint, low, high), values[n:].mean(axis=1))

        def list_monomials(degree: int, copy_count: int) -> list[list[TermFactor]]:
            if copy_count * comb(n + degree - 1, degree) > options.max_terms_per_degree:
                return []
            return [
                [TermFactor(i, "power", states.count(i)) for i in sorted(set(states))]
                for states in combinations_with_replacement(range(n), degree)
            ]

        terms: list[list[TermFactor]] = [[], *([TermFactor(i, "power", 1)] for i in range(len(values)))]
        terms += [
            [TermFactor(i, "power", power)] for i in range(n) for power in range(2, options.max_power + 1)
        ]
        terms += [
            [TermFactor(i, "saturation", width)] for i in range(n) for width in options.saturation_scales
        ]
        # Coulomb friction and quadratic drag, for states that change sign
        for i in layout.dynamic_states:
            if low[i] < 0 < high[i]:
                zero = -center[i] / scale[i]
                terms += [[TermFactor(i, "sign", zero)], [TermFactor(i, "drag", zero)]]
        for degree in (2, 3):
            terms += [term for term in list_monomials(degree, 1) if len(term) > 1]
        # State-dependent input gains
        inputs = [TermFactor(i, "power", 1) for i in layout.input_variables]
        for degree in (1, 2):
            terms += [[factor, *term] for factor in inputs for term in list_monomials(degree, len(inputs))]
        # Friction that varies with the configuration
        products = [
            [TermFactor(i, "saturation", options.saturation_scales[1]), TermFactor(j, "power", 2)]
            for i in layout.dynamic_states
            for j in sorted(layout.rate_indices) or range(n)
            if i != j
        ]
        terms += products if len(products) <= options.max_terms_per_degree else []
        factors = list(dict.fromkeys([_UNIT_FACTOR, *(factor for term in terms for factor in term)]))
        indices = {factor: index for index, factor in enumerate(factors)}
        table = [[indices[factor] for factor in term] + [0] * (3 - len(term)) for term in terms]
        return cls(center, scale, factors, np.array(table))

    @property
    def linear_terms(self) -> Indices:
        """The constant and the variables."""
        return np.arange(1 + len(self.center))

    @cached_property
    def factor_variables(self) -> Indices:
        return np.array([factor.variable for factor in self.factors])

    def match_terms(self, kind: FactorKind) -> Booleans:
        """Return the mask of the terms whose first factor is of this kind."""
        return np.array([factor.kind == kind for factor in self.factors])[self.terms[:, 0]]

    def standardize(self, values: Floats) -> Floats:
        return (values - self.center[:, None]) / self.scale[:, None]

    def evaluate_factors(self, z: Floats, terms: Indices) -> dict[int, Floats]:
        """Return the factors that `terms` use, by index."""
        values = {
            index: self.factors[index].evaluate(z) for index in set(self.terms[terms].ravel().tolist()) - {0}
        }
        return values | {0: np.ones(z.shape[1])}

    def multiply_factors(self, factor_values: Mapping[int, Floats], terms: Indices) -> Floats:
        """Return a row for each of `terms`."""
        products = np.empty((len(terms), len(factor_values[0])))
        for row, (first, *others) in zip(products, self.terms[terms].tolist()):
            row[:] = factor_values[first]
            for index in filter(None, others):
                row *= factor_values[index]
        return products


class WeakFormRegressors:
    """Both sides of the weak equations, for `values` of shape (variable, step) and the library's `terms`."""

    def __init__(self, layout: EquationLayout, library: TermLibrary, values: Floats, terms: Indices) -> None:
        self._layout, self._library, self._term_indices = layout, library, terms
        z = library.standardize(values)
        self._state_rates = differentiate(z[layout.equation_states])
        self._factor_values = library.evaluate_factors(z, terms)
        chunks = [terms[start : start + TERMS_PER_CHUNK] for start in range(0, len(terms), TERMS_PER_CHUNK)]
        self.derivatives = average_windows(self._state_rates)  # b, shape (equation, window)
        self.terms = np.vstack(  # Phi, shape (term, window)
            [average_windows(library.multiply_factors(self._factor_values, chunk)) for chunk in chunks]
        )

    def compute_offset_sensitivities(self, theta: Floats) -> Floats:
        """Return the derivative of b - theta @ Phi in each channel's offset, shape (equation, channel, window).

        The derivative of a factor in its channel's offset is its time derivative, so this is the product rule.
        """
        layout, values = self._layout, self._factor_values
        used_terms = np.flatnonzero(theta.any(axis=0))
        factors = self._library.terms[self._term_indices[used_terms]]
        term, slot = np.nonzero(factors)
        shifted = factors[term, slot]
        unique, positions = np.unique(shifted, return_inverse=True)
        products = differentiate(np.array([values[index] for index in unique.tolist()]))[positions]
        others = np.column_stack([factors[term, (slot + k) % 3] for k in (1, 2)])
        for row, column in zip(*others.nonzero()):
            products[row] *= values[others[row, column]]
        partials = average_windows(products)
        factor_channels = layout.source_channels[self._library.factor_variables[shifted]]
        is_on_channel = factor_channels == np.arange(len(layout.channel_names))[:, None]
        sensitivities: Floats = -(theta[:, None, used_terms[term]] * is_on_channel) @ partials
        state_channels = layout.source_channels[layout.equation_states]
        second_derivatives = average_windows(differentiate(self._state_rates))
        sensitivities[np.arange(len(state_channels)), state_channels] += second_derivatives
        return sensitivities
