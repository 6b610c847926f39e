"""Linear algebra on small matrices. LAPACK is called directly, since numpy's argument checks take longer than it."""

import numpy as np
from scipy.linalg import lapack

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import Complexes

RIDGE = 1e-13  # added to normal equations with a unit diagonal; just above their rounding error


def solve_normal_equations(gram: Floats, right_side: Floats, ridge: float = RIDGE) -> Floats:
    """Solve gram @ x = right_side for a positive semidefinite `gram` whose columns differ in scale.

    `ridge` is relative to the diagonal, and keeps the solution finite for collinear columns.
    """
    if not right_side.size:
        return np.zeros(right_side.shape)
    scales = np.maximum(gram.diagonal(), 1e-300) ** -0.5
    scaled = gram * scales
    scaled *= scales[:, None]
    scaled.flat[:: len(scales) + 1] += ridge
    right_side = (right_side.T * scales).T
    _, solution, is_indefinite = lapack.dposv(scaled.T, right_side)
    if is_indefinite:
        solution = np.linalg.solve(scaled, right_side)
    return np.asarray((solution.T * scales).T)


def eliminate_leading(gram: Floats, count: int) -> tuple[Floats, Floats]:
    """Regress the other variables on the first `count`. Return the residual Gram matrix and the coefficients."""
    coefficients = solve_normal_equations(gram[:count, :count], gram[:count, count:])
    return gram[count:, count:] - gram[count:, :count] @ coefficients, coefficients


def compute_orthonormalizer(gram: Floats, ridge: float) -> Floats:
    """Return the lower triangular F with F gram F' = I, for each matrix in `gram`. `ridge` is relative."""
    regularized = gram + (ridge * gram + 1e-300) * np.identity(gram.shape[-1])
    return np.asarray(np.linalg.inv(np.linalg.cholesky(regularized)))


def invert_covariance(covariance: Floats) -> tuple[Floats, float]:
    """Return the inverse and the log determinant. Raise LinAlgError unless `covariance` is positive definite."""
    factor, inverse, is_indefinite = lapack.dposv(covariance, np.identity(len(covariance)))
    if is_indefinite:
        raise np.linalg.LinAlgError("the covariance is not positive definite")
    return inverse, 2 * float(np.log(factor.diagonal()).sum())


def compute_eigenvalues(matrix: Floats) -> Complexes:
    """Return the eigenvalues, or NaN for each if `matrix` is not finite."""
    if not np.isfinite(matrix).all():
        return np.full(len(matrix), np.nan, complex)
    real, imaginary, *_ = lapack.dgeev(matrix, compute_vl=False, compute_vr=False)
    return np.asarray(real + 1j * imaginary)


def balance_matrix(matrix: Floats) -> tuple[Floats, Floats]:
    """Return D^-1 matrix D, whose rows and columns have similar norms, and the diagonal of D."""
    balanced, _, _, scales, _ = lapack.dgebal(matrix, scale=True, permute=False)
    return balanced, scales


def compute_schur_form(matrix: Floats) -> tuple[Complexes, Complexes]:
    """Return the upper triangular T and the unitary U in matrix = U T U*."""
    triangle, _, _, unitary, _, has_failed = lapack.zgees(lambda _: None, matrix)
    if has_failed:
        raise np.linalg.LinAlgError("the QR iteration of the Schur form did not converge")
    return triangle, unitary
