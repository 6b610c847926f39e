"""Basis functions of the critic (the value function) and of the actors (the players' policies).

In every basis the critic's first terms are the quadratic monomials and the actors' first terms are the states. The
other terms change neither the critic's Hessian nor the actors' Jacobian at the origin. Arrays have one row for each
term and one column for each sample.
"""

from itertools import combinations_with_replacement
from math import comb
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats
from hil_controller.control.law import CustomBasis
from hil_drivers.errors import InputError

type IndexArray = NDArray[np.intp]

# Fraction of a user-defined term that must remain after its linear or quadratic part is subtracted. A smaller
# remainder is finite-difference error.
MIN_RESIDUAL_FRACTION = 1e-5


class Basis(Protocol):
    """Terms phi(x) of V = W_c' phi(x), and terms psi(x) of the actor z = W_a' psi(x), for n states."""

    n: int
    product_indices: IndexArray  # psi[a] * psi[b] is row product_indices[a, b] of the products

    def evaluate_critic_terms(self, x: Floats) -> Floats:
        """Return phi(x)."""

    def evaluate_actor_terms(self, x: Floats) -> tuple[Floats, Floats]:
        """Return psi(x), and the distinct products of two of its terms."""


class MonomialBasis:
    """Monomials of degrees 2 to `degree` for the critic, and 1 to `degree` - 1 for the actors."""

    def __init__(self, n: int, degree: int) -> None:
        self.n, self.degree = n, degree
        factors = _list_factors(n, 2 * degree - 2)
        row_by_term = {term: index - n for index, term in enumerate(factors)}
        actor_terms = factors[: _count_monomials(n, degree - 1)]
        self.product_indices = np.array(
            [[row_by_term[tuple(sorted(a + b))] for b in actor_terms] for a in actor_terms]
        )

    def evaluate_critic_terms(self, x: Floats) -> Floats:
        return evaluate_monomials(x, self.degree)[self.n :]

    def evaluate_actor_terms(self, x: Floats) -> tuple[Floats, Floats]:
        monomials = evaluate_monomials(x, 2 * self.degree - 2)
        return monomials[: len(self.product_indices)], monomials[self.n :]


class UserDefinedBasis:
    """The quadratic and linear terms, followed by those of `learning.basis`.

    A user-defined term that is quadratic (critic) or linear (actor) over the rows of `errors` is set to zero, because
    it would make the least-squares problem singular.
    """

    def __init__(self, functions: CustomBasis, errors: Floats) -> None:
        self.n, self.functions = errors.shape[1], functions
        term_groups = functions.compute_value_terms(errors), functions.compute_policy_terms(errors)
        if not all(np.isfinite(terms).all() for terms in term_groups):
            raise InputError(
                f"learning.basis ({functions.reference}) returned a non-finite term at an explored state"
            )
        self._critic_mask, self._actor_mask = (
            terms.std(axis=0) > MIN_RESIDUAL_FRACTION * scales
            for terms, scales in zip(term_groups, functions.compute_term_scales(errors))
        )
        term_count = self.n + len(self._actor_mask)
        upper = self._upper_triangle = np.triu_indices(term_count)
        self.product_indices = np.zeros((term_count, term_count), dtype=np.intp)
        self.product_indices[upper] = self.product_indices.T[upper] = np.arange(len(upper[0]))

    def evaluate_critic_terms(self, x: Floats) -> Floats:
        custom_terms = self.functions.compute_value_terms(x.T) * self._critic_mask
        return np.vstack([evaluate_monomials(x, 2)[self.n :], custom_terms.T])

    def evaluate_actor_terms(self, x: Floats) -> tuple[Floats, Floats]:
        terms = np.vstack([x, (self.functions.compute_policy_terms(x.T) * self._actor_mask).T])
        rows, columns = self._upper_triangle
        return terms, terms[rows] * terms[columns]


def evaluate_monomials(x: Floats, degree: int) -> Floats:
    """Evaluate the monomials of degrees 1 to `degree` in the order of `list_exponents`, at one product each."""
    n = len(x)
    monomials = np.empty((_count_monomials(n, degree), x.shape[1]))
    monomials[:n] = x
    row_count = n
    for lower_degree in range(1, degree):
        end = row_count
        for i in range(n):
            count = comb(n - i + lower_degree - 1, lower_degree)  # monomials of lower_degree in x[i:] only
            np.multiply(
                monomials[end - count : end], monomials[i], out=monomials[row_count : row_count + count]
            )
            row_count += count
    return monomials


def fit_term_weights(terms: Floats, targets: Floats) -> Floats:
    """Minimize |terms @ weights - targets| on normalized columns. Here the samples are rows."""
    norms = np.linalg.norm(terms, axis=0)
    return np.asarray(np.linalg.lstsq(terms / norms, targets)[0] / norms[:, None])


def list_exponents(n: int, degree: int) -> list[tuple[int, ...]]:
    """List the exponents of the monomials of degrees 1 to `degree` in n variables, in graded lexicographic order."""
    return [tuple(term.count(i) for i in range(n)) for term in _list_factors(n, degree)]


def count_monomial_weights(n: int, degree: int, input_count: int) -> int:
    """Count the critic and actor weights of `MonomialBasis(n, degree)` without constructing it."""
    return _count_monomials(n, degree) - n + input_count * _count_monomials(n, degree - 1)


def count_weights(basis: Basis, input_count: int) -> int:
    """Count the weights of the critic and of one actor for each input."""
    return len(basis.evaluate_critic_terms(np.zeros((basis.n, 1)))) + input_count * len(basis.product_indices)


def pack_quadratic_form(P: Floats) -> Floats:
    """Return the critic's weights on the quadratic monomials for V = x'Px."""
    return np.asarray((2 * P - np.diag(np.diag(P)))[np.triu_indices(len(P))])


def unpack_quadratic_form(critic_weights: Floats, n: int) -> Floats:
    """Return the symmetric P of the critic's quadratic part x'Px."""
    upper = np.zeros((n, n))
    upper[np.triu_indices(n)] = critic_weights[: n * (n + 1) // 2]
    return (upper + upper.T) / 2


def _count_monomials(n: int, degree: int) -> int:
    return comb(n + degree, n) - 1


def _list_factors(n: int, degree: int) -> list[tuple[int, ...]]:
    """List each monomial as the sorted indices of its factors: x0^2 x1 is (0, 0, 1)."""
    return [term for d in range(1, degree + 1) for term in combinations_with_replacement(range(n), d)]
