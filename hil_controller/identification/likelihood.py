"""The likelihood of the weak-form equations, and its minimization over coefficients and clock parameters.

Equation e has the residual r_e = b_e(tau) - theta_e' Phi_e(tau), with one entry for each window. After whitening,
the N rows of R = [r_1 ... r_E] are taken as independent Gaussian vectors with unknown covariance, so the negative
log likelihood is, up to a constant,

    cost = (N / 2) log det(R'R / N).

Unlike a sum over the equations, the determinant is invariant under a linear change of state coordinates, which is
what a small offset does to a state that no input drives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.sparse.linalg import LinearOperator, cg

from hil_controller.common.arrays import Booleans, Floats, Indices
from hil_controller.identification import linear_algebra
from hil_controller.identification.options import LikelihoodOptions
from hil_controller.identification.segments import SegmentGrid
from hil_controller.identification.weak_form import WINDOW_OVERLAP, TermLibrary, WeakFormRegressors

GRAM_RIDGE = 1e-11  # relative to the diagonal; keeps the Cholesky factor defined for collinear regressors
COVARIANCE_ITERATIONS = 3  # of feasible generalized least squares
# Coefficients. With more, a Cholesky factor for every fit and every jackknife block would take most of the time.
MAX_DIRECT_SIZE = 500
ITERATIVE_TOLERANCE = 1e-6  # of the preconditioned residual, relative to the right side
MAX_ITERATIVE_STEPS = 60  # bounds the time; an earlier iterate is still a consistent estimate


class InsufficientWindowsError(Exception):
    """Too few valid windows remain for a linear fit."""


def solve_normal_equations(gram: Floats, right_side: Floats) -> Floats:
    """Solve gram @ x = right_side with `GRAM_RIDGE`, since terms of the library may be collinear."""
    return linear_algebra.solve_normal_equations(gram, right_side, GRAM_RIDGE)


@dataclass(frozen=True)
class NoiseModel:
    """Filters and weights that make each equation's residual white, with constant variance.

    The whitened residual is weights[k] * sum_j filters[j] * r[k - j]. A *row* is a valid window.
    """

    valid_windows: Booleans
    filters: Floats  # (equation, lag)
    weights: Floats  # (equation, row)
    variance_floor: Floats  # added to the residual variance of each equation
    options: LikelihoodOptions

    @classmethod
    def create_white(
        cls, valid_windows: Booleans, variance_floor: Floats, options: LikelihoodOptions
    ) -> NoiseModel:
        """Return the model with no filtering and equal weights."""
        filters = np.tile(np.eye(1, options.noise_model_order + 1), (len(variance_floor), 1))
        weights = np.ones((len(variance_floor), valid_windows.sum()))
        return cls(valid_windows, filters, weights, variance_floor, options)

    @cached_property
    def rows(self) -> Indices:
        """The indices of the valid windows."""
        return np.flatnonzero(self.valid_windows)

    def stack_lags(self, signals: Floats) -> Floats:
        """Map `signals` of shape (..., window) to the shape (lag, ..., row). An invalid window counts as zero."""
        lag_count, window_count = self.filters.shape[1], signals.shape[-1]
        padded = np.zeros((*signals.shape[:-1], window_count + lag_count - 1))
        np.multiply(signals, self.valid_windows, out=padded[..., lag_count - 1 :])
        lagged = np.empty((lag_count, *signals.shape[:-1], len(self.rows)))
        for lag, block in enumerate(lagged):
            shifted = padded[..., lag_count - 1 - lag :]
            if len(self.rows) and self.rows[-1] - self.rows[0] < len(
                self.rows
            ):  # without gaps, a copy is several times faster
                block[...] = shifted[..., self.rows[0] : self.rows[-1] + 1]
            else:
                block[...] = shifted[..., self.rows]
        return lagged

    def whiten_lagged(self, equation: int, lagged: Floats) -> Floats:
        """Map the result of `stack_lags` to one equation's rows."""
        filtered: Floats = (self.filters[equation] @ lagged.reshape(len(lagged), -1)).reshape(
            lagged.shape[1:]
        )
        filtered *= self.weights[equation]
        return filtered

    def whiten(self, equation: int, signals: Floats) -> Floats:
        """Map `signals` of shape (..., window) to one equation's rows."""
        return self.whiten_lagged(equation, self.stack_lags(signals))

    def estimate_from_residuals(self, residuals: Floats) -> NoiseModel:
        """Fit autoregressive filters by weighted least squares, and then weights to their innovations."""
        lagged = self.stack_lags(residuals).swapaxes(0, 1)
        weighted = lagged * self._compute_weights(lagged[:, 0])[:, None]
        covariances = weighted @ weighted.mT / len(self.rows)
        floors = self.options.white_noise_fraction * covariances[:, 0, 0] + self.variance_floor
        covariances += floors[:, None, None] * np.identity(lagged.shape[1])
        filters = np.ones(self.filters.shape)
        filters[:, 1:] = -np.linalg.solve(covariances[:, 1:, 1:], covariances[:, 1:, :1])[..., 0]
        return replace(self, filters=filters, weights=self._compute_weights(np.vecmat(filters, lagged)))

    def compute_reweighting_inflation(self, equation: int, regressors: Floats, residual: Floats) -> float:
        """Return the factor 1 / (1 - feedback) by which residual-dependent weights increase the coefficient error.

        The weights favor windows that agree with the fit, right or wrong, and more so the longer an error
        persists, as an unmeasured disturbance does. `regressors` and `residual` are whitened.
        """
        length = self.options.local_variance_length
        agreement = uniform_filter1d(regressors * residual, length) ** 2
        agreement /= uniform_filter1d(residual**2, length) + self.variance_floor[equation]
        feedback = 2 * agreement @ (self.weights[equation] < 1) / (np.sum(regressors**2, axis=1) + 1e-300)
        return float(1 / max(1 - feedback.mean(), 1 / self.options.max_reweighting_inflation))

    def _compute_weights(self, residuals: Floats) -> Floats:
        """Return sqrt(min(1, c median(v) / v)), for the local variance v and c = `downweight_variance_ratio`."""
        squares = residuals * residuals
        variances = uniform_filter1d(
            squares, self.options.local_variance_length, output=np.empty(squares.shape)
        )
        variances += self.variance_floor[:, None]
        middle = variances.shape[1] // 2
        max_variances = (
            self.options.downweight_variance_ratio * np.partition(variances, middle)[:, middle, None]
        )
        return np.asarray(np.sqrt(np.minimum(1.0, max_variances / variances)))


@dataclass(frozen=True)
class ModelStructure:
    """Everything that is fixed while costs are compared: the data, each equation's terms and the noise model."""

    grid: SegmentGrid
    library: TermLibrary
    equation_terms: Sequence[Indices]  # indices into the library
    noise_model: NoiseModel

    @cached_property
    def active_terms(self) -> Indices:
        """The linear terms, and all the others that any equation uses."""
        return np.union1d(self.library.linear_terms, np.concatenate(self.equation_terms))

    @cached_property
    def coefficient_indices(self) -> tuple[Indices, Indices]:
        """For each coefficient, its equation and the index of its term in `active_terms`."""
        term_counts = [len(terms) for terms in self.equation_terms]
        equations = np.repeat(np.arange(len(term_counts)), term_counts)
        return equations, np.searchsorted(self.active_terms, np.concatenate(self.equation_terms))

    @cached_property
    def equation_slices(self) -> list[slice]:
        """For each equation, the indices of its coefficients."""
        return list(starmap(slice, pairwise(accumulate(map(len, self.equation_terms), initial=0))))

    def replace_noise_model(self, noise_model: NoiseModel) -> ModelStructure:
        """Return the structure with another noise model. The cached indices, which do not depend on it, are kept."""
        structure = replace(self, noise_model=noise_model)
        vars(structure).update(vars(self), noise_model=noise_model)
        return structure

    def expand_coefficients(self, coefficients: Floats) -> Floats:
        """Return the coefficient vector as a matrix of shape (equation, active term)."""
        matrix = np.zeros((len(self.equation_terms), len(self.active_terms)))
        matrix[self.coefficient_indices] = coefficients
        return matrix


def build_regressors(
    grid: SegmentGrid, library: TermLibrary, tau: Floats, terms: Indices
) -> WeakFormRegressors:
    """Return the weak-form equations in `terms`, under the clock parameters `tau`."""
    return WeakFormRegressors(grid.layout, library, grid.evaluate_variables(tau), terms)


class WeakFormFit:
    """The coefficients that minimize the cost for given clock parameters, by feasible generalized least squares.

    The equations form a seemingly unrelated regression: their residuals are correlated within a window.
    `previous` is a fit with the same terms and clock parameters, whose regressors and coefficients are reused.
    """

    def __init__(self, structure: ModelStructure, tau: Floats, previous: WeakFormFit | None = None) -> None:
        self.structure, self.grid, self.clock_parameters = structure, structure.grid, tau
        self.regressors: WeakFormRegressors = (
            previous.regressors
            if previous
            else build_regressors(self.grid, structure.library, tau, structure.active_terms)
        )
        noise, (equation, term) = structure.noise_model, structure.coefficient_indices
        equation_count, row_count = len(structure.equation_terms), len(noise.rows)
        if previous and previous.structure.noise_model.valid_windows is noise.valid_windows:
            self._lagged: tuple[Floats, Floats] = previous._lagged
        else:
            self._lagged = (
                noise.stack_lags(self.regressors.terms),
                noise.stack_lags(self.regressors.derivatives),
            )
        self._X = np.empty((len(equation), row_count))
        for e, block in enumerate(structure.equation_slices):
            noise.whiten_lagged(e, self._lagged[0]).take(term[block], axis=0, out=self._X[block], mode="clip")
        Y = np.vecmat(noise.filters, self._lagged[1].swapaxes(0, 1)) * noise.weights
        self._precision = np.identity(equation_count)
        self.coefficients: Floats = previous.coefficients if previous else np.zeros(len(equation))
        for iteration in range(COVARIANCE_ITERATIONS if equation_count > 1 else 1):
            if iteration or not previous or equation_count == 1:
                self.coefficients = self._solve_coefficients(Y)
            self._R = Y - self._predict(self.coefficients)
            covariance = self._R @ self._R.T / row_count
            covariance.flat[:: equation_count + 1] += noise.variance_floor
            self._precision, log_determinant = linear_algebra.invert_covariance(covariance)
        self.cost = row_count / 2 * log_determinant

    def _predict(self, coefficients: Floats) -> Floats:
        """Return the whitened right sides of the equations, shape (equation, row)."""
        return np.array([coefficients[block] @ self._X[block] for block in self.structure.equation_slices])

    def _correlate(self, signals: Floats) -> Floats:
        """Return X' W signals, for `signals` of shape (equation, row) and the inverse covariance W."""
        blocks = zip(self.structure.equation_slices, self._precision @ signals)
        return np.concatenate([self._X[block] @ signal for block, signal in blocks])

    def _solve_coefficients(self, Y: Floats) -> Floats:
        """Solve X' W X theta = X' W Y. A large system uses conjugate gradients, from the present coefficients."""
        equation, size = self.structure.coefficient_indices[0], len(self._X)
        if size <= MAX_DIRECT_SIZE:
            return solve_normal_equations(
                self._gram * self._precision[equation][:, equation], self._correlate(Y)
            )

        # The regressors of each equation are orthonormalized, which leaves only the coupling between equations.
        def expand(z: Floats) -> Floats:
            return np.concatenate([z[block] @ factor for block, factor in factors])

        def contract(moments: Floats) -> Floats:
            return np.concatenate([factor @ moments[block] for block, factor in factors])

        scales = self._precision.diagonal() ** -0.5
        factors = list(zip(self.structure.equation_slices, map(np.multiply, self._inverse_factors, scales)))
        operator = LinearOperator(
            (size, size), lambda z: contract(self._correlate(self._predict(expand(z)))), dtype=float
        )
        right_side = contract(self._correlate(Y - self._predict(self.coefficients)))
        tolerance = ITERATIVE_TOLERANCE * float(np.linalg.norm(contract(self._correlate(Y))))
        step = cg(operator, right_side, rtol=0.0, atol=tolerance, maxiter=MAX_ITERATIVE_STEPS)[0]
        return self.coefficients + expand(step)

    @cached_property
    def _gram(self) -> Floats:
        return self._X @ self._X.T

    @cached_property
    def _inverse_factors(self) -> list[Floats]:
        """For each equation, the matrix that makes its whitened regressors orthonormal."""
        grams = (self._X[block] @ self._X[block].T for block in self.structure.equation_slices)
        return [linear_algebra.compute_orthonormalizer(gram, GRAM_RIDGE) for gram in grams]

    @property
    def rows(self) -> Indices:
        """The indices of the windows in use."""
        return self.structure.noise_model.rows

    @property
    def residuals(self) -> Floats:
        """Shape (equation, window); not whitened."""
        return self.regressors.derivatives - self._coefficient_matrix @ self.regressors.terms

    @property
    def training_nrmse(self) -> Floats:
        """Each equation's RMS residual, divided by the RMS of its derivative."""
        residuals, derivatives = self.residuals[:, self.rows], self.regressors.derivatives[:, self.rows]
        return np.asarray(np.linalg.norm(residuals, axis=1) / (np.linalg.norm(derivatives, axis=1) + 1e-300))

    @property
    def relative_coefficients(self) -> Floats:
        """|linear coefficient| / standard deviation of the derivative, shape (equation, variable)."""
        return np.asarray(
            self._linear_magnitudes / self.regressors.derivatives[:, self.rows].std(axis=1)[:, None]
        )

    @property
    def effect_to_residual_ratio(self) -> Floats:
        """|linear coefficient| / standard deviation of the residual, shape (equation, variable)."""
        variances = self.residuals[:, self.rows].var(axis=1) + self.structure.noise_model.variance_floor
        return np.asarray(self._linear_magnitudes / np.sqrt(variances)[:, None])

    @property
    def residual_autocorrelation(self) -> Floats:
        """For each equation, at a lag of half a window, clipped at 0. Differentiated sensor noise gives 0."""
        residuals, lag = self.residuals * self.structure.noise_model.valid_windows, WINDOW_OVERLAP // 2
        autocovariance = np.sum(residuals[:, lag:] * residuals[:, :-lag], axis=1)
        return np.asarray(np.maximum(autocovariance, 0.0) / (np.sum(residuals**2, axis=1) + 1e-300))

    @property
    def error_inflation_factor(self) -> Floats:
        """For each coefficient, the ratio of its error to the jackknife estimate.

        Besides the effect of reweighting, a persistent disturbance is correlated with the states that it moves.
        """
        equation, noise = self.structure.coefficient_indices[0], self.structure.noise_model
        factors = [
            noise.compute_reweighting_inflation(e, self._X[equation == e], r) for e, r in enumerate(self._R)
        ]
        return np.asarray(factors * (1 + self.residual_autocorrelation))[equation]

    @property
    def common_residuals(self) -> Floats:
        """The conditional mean of each equation's whitened residual, given those of the other equations."""
        return self._R - self._precision @ self._R / np.diag(self._precision)[:, None]

    @cached_property
    def normal_matrix(self) -> Floats:
        """The result of `compute_normal_matrix` on all the rows."""
        return self.compute_normal_matrix()

    @cached_property
    def reduced_equations(self) -> tuple[Floats, Floats, Floats]:
        """The result of `eliminate_coefficients` on all the rows."""
        return eliminate_coefficients(self.normal_matrix, len(self._X))

    @property
    def hessian_and_gradient(self) -> tuple[Floats, Floats]:
        """Of the cost in the flattened clock parameters, with the coefficients eliminated (Gauss-Newton)."""
        return self.reduced_equations[:2]

    def compute_gradient(self, rows: Indices) -> Floats:
        """Return the last column of `compute_normal_matrix(rows)` without its last entry."""
        residuals = np.zeros(self._R.shape)
        residuals[:, rows] = self._R[:, rows]
        products = np.einsum(
            "ecr,er->rc", self._sensitivities[:, :-1, rows], self._precision @ self._R[:, rows]
        )
        by_clock = np.eye(len(self.clock_parameters))[:, self.grid.window_clocks[self.rows[rows]]] @ products
        return np.append(-self._correlate(residuals), by_clock)

    def reestimate_noise(self, white_noise: NoiseModel) -> WeakFormFit:
        """Refit on the rows of `white_noise`, with the noise model estimated from the present residuals."""
        structure = self.structure.replace_noise_model(white_noise.estimate_from_residuals(self.residuals))
        return WeakFormFit(structure, self.clock_parameters, self)

    def get_equation_regressors(self, equation: int) -> Floats:
        """Return the window averages of one equation's terms, shape (term, window)."""
        structure = self.structure
        return self.regressors.terms[np.isin(structure.active_terms, structure.equation_terms[equation])]

    def compute_normal_matrix(self, rows: Indices | None = None) -> Floats:
        """Return [J r]' W [J r] summed over `rows` (indices into `self.rows`; default all).

        J is the Jacobian of the whitened residual r in the coefficients and then the clock parameters, and W is
        the inverse covariance of the equations.
        """
        size, parameters_per_clock = len(self._X), self.clock_parameters[0].size
        equation = self.structure.coefficient_indices[0]
        precision_root, row_clocks = np.linalg.cholesky(self._precision).T, self.grid.window_clocks[self.rows]
        normal = np.zeros((size + self.clock_parameters.size + 1,) * 2)
        clock_count = len(self.clock_parameters)
        for clock in range(clock_count):
            if rows is None and clock_count == 1:
                X, S = self._X, self._sensitivities
            else:
                selected = (
                    np.flatnonzero(row_clocks == clock) if rows is None else rows[row_clocks[rows] == clock]
                )
                X, S = self._X.take(selected, axis=-1), self._sensitivities.take(selected, axis=-1)
            decorrelated = precision_root @ S.reshape(len(S), -1)
            weighted = (precision_root.T @ decorrelated).reshape(S.shape)
            decorrelated = decorrelated.reshape(S.shape)
            blocks = zip(self.structure.equation_slices, weighted)
            cross = -np.concatenate([X[block] @ each.T for block, each in blocks])
            columns = np.append(size + clock * parameters_per_clock + np.arange(parameters_per_clock), -1)
            normal[:size, columns] += cross
            normal[columns, :size] += cross.T
            normal[columns[:, None], columns] += (decorrelated @ decorrelated.mT).sum(axis=0)
        X = self._X if rows is None else self._X.take(rows, axis=-1)
        normal[:size, :size] = (self._gram if rows is None else X @ X.T) * self._precision[equation][
            :, equation
        ]
        return normal

    @property
    def _coefficient_matrix(self) -> Floats:
        return self.structure.expand_coefficients(self.coefficients)

    @property
    def _linear_magnitudes(self) -> Floats:
        return np.abs(self._coefficient_matrix[:, self.structure.library.linear_terms[1:]])

    @cached_property
    def _sensitivities(self) -> Floats:
        """Shape (equation, column, row): the whitened residual's derivatives by offsets and drifts, then itself.

        The drift ramp is nearly constant over the length of a whitening filter.
        """
        to_offsets = self.regressors.compute_offset_sensitivities(self._coefficient_matrix)
        noise, count = self.structure.noise_model, to_offsets.shape[1]
        columns = np.empty((len(to_offsets), 2 * count + 1, len(self.rows)))
        for equation, block in enumerate(to_offsets):
            columns[equation, :count] = noise.whiten(equation, block)
        np.multiply(columns[:, :count], self.grid.ramp[self.rows], out=columns[:, count:-1])
        columns[:, -1] = self._R
        return columns


def create_white_noise_model(grid: SegmentGrid, library: TermLibrary, tau: Floats, b: Floats) -> NoiseModel:
    """Return a white noise model on the windows valid under `tau`, with its floor scaled to the derivatives `b`.

    Raises InsufficientWindowsError if they are too few for a linear fit.
    """
    options, valid_windows = grid.options.likelihood, grid.compute_valid_windows(tau)
    if valid_windows.sum() < 2 * len(library.linear_terms) + options.min_extra_rows:
        raise InsufficientWindowsError
    variance_floor = options.min_relative_residual**2 * np.mean(b[:, valid_windows] ** 2, axis=1) + 1e-30
    return NoiseModel.create_white(valid_windows, variance_floor, options)


def fit_linear_model(grid: SegmentGrid, library: TermLibrary, tau: Floats) -> WeakFormFit:
    """Fit the linear terms with white noise. A position with a measured rate gets only that sensor's scale and bias."""
    pairs = grid.layout.measured_rate_indices
    terms = [
        np.array([0, 1 + pairs[i]]) if i in pairs else library.linear_terms
        for i in grid.layout.equation_states
    ]
    derivatives = build_regressors(grid, library, tau, library.linear_terms).derivatives
    noise_model = create_white_noise_model(grid, library, tau, derivatives)
    return WeakFormFit(ModelStructure(grid, library, terms, noise_model), tau)


def fit_with_reestimated_noise(
    structure: ModelStructure, tau: Floats, valid_windows: Booleans
) -> WeakFormFit:
    """Fit with a noise model estimated at `tau`, since any noise model favors the `tau` that it was estimated at."""
    noise_model = structure.noise_model
    white_noise = NoiseModel.create_white(valid_windows, noise_model.variance_floor, noise_model.options)
    fit = WeakFormFit(structure.replace_noise_model(white_noise), tau)
    return fit.reestimate_noise(white_noise).reestimate_noise(white_noise)


def compute_information_criterion(fit: WeakFormFit) -> float:
    """Return cost - sum(log weights) + (term_penalty / 2) * coefficient count, in nats.

    It compares fits with different terms and noise models, on the same windows.
    """
    noise_model = fit.structure.noise_model
    penalty = noise_model.options.term_penalty / 2 * len(fit.coefficients)
    return float(fit.cost - np.log(noise_model.weights).sum() + penalty)


def compute_criterion_difference(
    fit: WeakFormFit, tau: Floats, structure: ModelStructure | None = None
) -> float:
    """Return the criterion of `tau` and `structure` (default: the fit's) minus that of `fit`, on common windows.

    The result is infinite if they have less than half of the fit's windows in common.
    """
    valid_windows = fit.grid.compute_valid_windows(fit.clock_parameters) & fit.grid.compute_valid_windows(tau)
    if valid_windows.sum() < len(fit.rows) / 2:
        return np.inf
    alternative = fit_with_reestimated_noise(structure or fit.structure, tau, valid_windows)
    reference = fit_with_reestimated_noise(fit.structure, fit.clock_parameters, valid_windows)
    return compute_information_criterion(alternative) - compute_information_criterion(reference)


@dataclass(frozen=True)
class GaussianPrior:
    """tau = mean + basis @ z, with z standard normal. `basis` acts on the flattened tau, and may be singular."""

    mean: Floats
    basis: Floats

    def standardize(self, tau: Floats) -> Floats:
        return self._pseudoinverse @ (tau - self.mean).ravel()

    def compute_clock_parameters(self, z: Floats) -> Floats:
        return self.mean + (self.basis @ z).reshape(self.mean.shape)

    def compute_newton_step(self, hessian: Floats, gradient: Floats, z: Floats) -> Floats:
        """Return the step in z for cost + |z|^2 / 2, given the cost's `hessian` and `gradient` in tau."""
        L = self.basis
        return np.asarray(-np.linalg.solve(L.T @ hessian @ L + np.eye(len(z)), L.T @ gradient + z))

    @cached_property
    def _pseudoinverse(self) -> Floats:
        return np.asarray(np.linalg.pinv(self.basis, rtol=1e-9))


def eliminate_coefficients(normal: Floats, size: int) -> tuple[Floats, Floats, Floats]:
    """Take the Schur complement of the first `size` rows and columns of a normal matrix.

    Returns the Hessian and the gradient in tau, and the matrix M that gives the coefficients' step as
    M @ [step in tau, 1].
    """
    M = -solve_normal_equations(normal[:size, :size], normal[:size, size:])
    reduced = normal[size:, size:] + normal[size:, :size] @ M
    return reduced[:-1, :-1], reduced[:-1, -1], M


def minimize_gauss_newton(fit: WeakFormFit, prior: GaussianPrior) -> WeakFormFit:
    """Return the fit at the nearest minimum of cost + |z|^2 / 2 over tau, by variable projection."""
    options, z = fit.grid.options.likelihood, prior.standardize(fit.clock_parameters)
    if not np.allclose(prior.compute_clock_parameters(z), fit.clock_parameters, rtol=0, atol=1e-9):
        fit = WeakFormFit(fit.structure, prior.compute_clock_parameters(z))
    for _ in range(options.max_gauss_newton_iterations if prior.basis.any() else 0):
        previous_cost = fit.cost + z @ z / 2
        hessian, gradient = fit.hessian_and_gradient
        step = prior.compute_newton_step(hessian, gradient, z)
        predicted_decrease = -float((prior.basis.T @ gradient + z) @ step) / 2
        if predicted_decrease < options.cost_tolerance / 4:
            break
        fit, z = _run_line_search(fit, prior, z, step, predicted_decrease)
        if previous_cost - (fit.cost + z @ z / 2) < options.cost_tolerance:
            break
    return fit


def _run_line_search(
    fit: WeakFormFit, prior: GaussianPrior, z: Floats, step: Floats, predicted_decrease: float
) -> tuple[WeakFormFit, Floats]:
    """Return the best of up to three points along `step`, and its z.

    Noise inflates the Gauss-Newton curvature, so the step is tripled if it gains 1.5 times the prediction.
    """
    max_length = fit.grid.options.likelihood.max_offset_step / np.abs(prior.basis @ step).max()
    initial_cost = fit.cost + z @ z / 2
    best_cost, best_fit, best_z, length = initial_cost, fit, z, min(1.0, max_length)
    for _ in range(3):
        trial_z = z + length * step
        trial_fit = WeakFormFit(fit.structure, prior.compute_clock_parameters(trial_z))
        cost = trial_fit.cost + trial_z @ trial_z / 2
        if cost < best_cost:
            best_cost, best_fit, best_z = cost, trial_fit, trial_z
            if initial_cost - cost < 1.5 * predicted_decrease * length or 3 * length > max_length:
                break
            length *= 3
        elif best_fit is fit:
            length /= 3
        else:
            break
    return best_fit, best_z


@dataclass(frozen=True)
class BlockJackknife:
    """The change of the estimate when each block of time is omitted. It does not rely on the noise model."""

    blocks: list[Indices]  # the rows of each
    coefficient_changes: Floats  # (block, coefficient)
    clock_parameter_changes: Floats  # (block, flattened tau)

    @classmethod
    def from_fit(cls, fit: WeakFormFit, prior: GaussianPrior) -> BlockJackknife:
        """Take one Gauss-Newton step without each block. A block has rows of every clock model."""
        row_clocks, block_count = (
            fit.grid.window_clocks[fit.rows],
            fit.grid.options.likelihood.jackknife_block_count,
        )
        clock_rows = [np.flatnonzero(row_clocks == clock) for clock in np.unique(row_clocks)]
        blocks = [
            np.concatenate(block)
            for block in zip(*(np.array_split(rows, block_count) for rows in clock_rows))
        ]
        normal, z = fit.normal_matrix, prior.standardize(fit.clock_parameters)
        if (size := len(fit.coefficients)) > MAX_DIRECT_SIZE:
            # All blocks share the Hessian of the full fit, less a mean block's share of the degrees of freedom.
            term_count = size / len(fit.structure.equation_terms)
            share = (1 - 1 / block_count) * (1 - term_count / len(fit.rows))
            gradients = normal[:-1, -1:] - np.array(list(map(fit.compute_gradient, blocks))).T / share
            solution = -solve_normal_equations(
                normal[:size, :size], np.hstack([normal[:size, size:-1], gradients[:size]])
            )
            M, steps = np.hsplit(solution, [fit.clock_parameters.size])
            hessian = normal[size:-1, size:-1] + normal[size:-1, :size] @ M
            reduced = (gradients[size:] + M.T @ gradients[:size]).T
            changes = np.array(
                [prior.basis @ prior.compute_newton_step(hessian, each, z) for each in reduced]
            )
            return cls(blocks, steps.T + changes @ M.T, changes)
        coefficient_changes, tau_changes = [], []
        for block in blocks:
            remainder = normal - fit.compute_normal_matrix(block)
            hessian, gradient, M = eliminate_coefficients(remainder, len(fit.coefficients))
            tau_changes.append(prior.basis @ prior.compute_newton_step(hessian, gradient, z))
            coefficient_changes.append(M @ np.append(tau_changes[-1], 1.0))
        return cls(blocks, np.array(coefficient_changes), np.array(tau_changes))


def scale_jackknife_changes(changes: Floats) -> Floats:
    """Return sqrt(B - 1) (changes - mean) for B blocks, whose covariance estimates that of the full fit's error."""
    return np.asarray(np.sqrt(len(changes) - 1) * (changes - changes.mean(axis=0)))
