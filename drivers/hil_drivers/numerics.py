"""Numerical differentiation."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray


def compute_jacobian(
    function: Callable[[NDArray[np.float64]], ArrayLike], point: ArrayLike, steps: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return J[i, j] = (f_i(p + h_j e_j) - f_i(p - h_j e_j)) / (2 h_j), the central-difference Jacobian.

    Parameters
    ----------
    function : f. It maps rows of points to rows of values, and is called once.
    point : p.
    steps : h, one positive step per coordinate, in that coordinate's unit.
    """
    offsets = np.diag(steps)
    values = np.asarray(function(np.add(point, np.vstack([offsets, -offsets]))), dtype=float)
    return (values[: len(steps)] - values[len(steps) :]).T / (2 * steps)
