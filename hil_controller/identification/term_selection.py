"""Selection of nonlinear terms by cross-validated forward regression, in alternation with the other unknowns.

The selection functions take a matrix `rows` of whitened signals: `fixed_count` regressors that are always in the
model, then the candidates, then the target. `floor` is added to every residual sum of squares.
"""

from dataclasses import dataclass, replace

import numpy as np

from hil_controller.common.arrays import Booleans, Floats, Indices
from hil_controller.identification.likelihood import (
    GaussianPrior,
    ModelStructure,
    WeakFormFit,
    build_regressors,
    create_white_noise_model,
    minimize_gauss_newton,
    solve_normal_equations,
)
from hil_controller.identification.linear_algebra import compute_orthonormalizer
from hil_controller.identification.options import IdentificationOptions

# Relative to a term's sum of squares; keeps a duplicate term from dividing by zero.
COLLINEARITY_RIDGE = 1e-12
# Fraction of a candidate's variance; a smaller orthogonal part is rounding error.
MIN_INDEPENDENT_VARIANCE = 1e-7


def run_block_coordinate_descent(
    fit: WeakFormFit, prior: GaussianPrior | None, max_iterations: int
) -> WeakFormFit:
    """Update the noise model, the terms and the clock parameters in turn, since each depends on the others.

    With no `prior`, the clock parameters are fixed.
    """
    grid, library = fit.grid, fit.structure.library
    for _ in range(max_iterations):
        white_noise = create_white_noise_model(
            grid, library, fit.clock_parameters, fit.regressors.derivatives
        )
        previous = fit.reestimate_noise(white_noise)
        structure = select_structure(previous)
        fit = WeakFormFit(structure, previous.clock_parameters).reestimate_noise(white_noise)
        if prior:
            fit = minimize_gauss_newton(fit, prior)
        has_same_terms = all(
            map(np.array_equal, structure.equation_terms, previous.structure.equation_terms, strict=True)
        )
        offset_change = np.abs(fit.clock_parameters - previous.clock_parameters).max()
        if has_same_terms and offset_change < grid.options.likelihood.offset_tolerance:
            break
    return fit


def select_structure(fit: WeakFormFit) -> ModelStructure:
    """Select each equation's nonlinear terms from the whole library. All the linear terms are kept.

    With several equations, the selection is repeated without the residual that the other equations predict. That
    reveals smaller terms, but hides a term that several equations lack. A term that any equation already has needs
    only to be significant, without cross-validation, since one force acts on several states.
    """
    structure, grid = fit.structure, fit.grid
    library, noise_model = structure.library, structure.noise_model
    candidates = build_regressors(grid, library, fit.clock_parameters, np.arange(len(library.terms)))
    equation_terms, fixed_count = list(structure.equation_terms), len(library.linear_terms)
    is_drag = library.match_terms("drag")
    for equation, state in enumerate(grid.layout.equation_states):
        if state in grid.layout.measured_rate_indices:
            continue
        rows = noise_model.whiten(equation, np.vstack([candidates.terms, candidates.derivatives[equation]]))
        selector = ForwardSelector(
            fixed_count, noise_model.variance_floor[equation] * rows.shape[1], grid.options
        )
        selected = selector.select_preferring_smooth(rows, is_drag)
        if len(equation_terms) > 1:
            rows[-1] -= fit.common_residuals[equation]
            selected = np.union1d(selected, selector.select_preferring_smooth(rows, is_drag))
            shared = np.union1d(selected, structure.active_terms[fixed_count:])
            selected = np.union1d(selected, selector.prune_terms(rows, shared))
        equation_terms[equation] = np.union1d(library.linear_terms, selected)
    return replace(structure, equation_terms=equation_terms)


def add_best_rejected_term(fit: WeakFormFit) -> ModelStructure:
    """Add to each equation the single-variable term that would reduce its residual most.

    A nonlinearity too small to be selected still biases the Jacobian at the setpoint, so the uncertainty is
    estimated with this term included.
    """
    structure, layout = fit.structure, fit.grid.layout
    univariate_terms = np.flatnonzero(structure.library.terms[:, 1] == 0)
    candidates = build_regressors(fit.grid, structure.library, fit.clock_parameters, univariate_terms).terms
    equation_terms = list(structure.equation_terms)
    for equation, state in enumerate(layout.equation_states):
        if state in layout.measured_rate_indices:
            continue
        X = structure.noise_model.whiten(equation, fit.get_equation_regressors(equation))
        rows = structure.noise_model.whiten(
            equation, np.vstack([candidates, fit.regressors.derivatives[equation]])
        )
        orthogonal = rows - solve_normal_equations(X @ X.T, X @ rows.T).T @ X
        reductions = _compute_error_reductions(
            orthogonal @ orthogonal[-1], np.sum(orthogonal**2, axis=1), np.sum(rows**2, axis=1)
        )
        equation_terms[equation] = np.union1d(
            equation_terms[equation], univariate_terms[np.argmax(reductions)]
        )
    return replace(structure, equation_terms=equation_terms)


@dataclass(frozen=True)
class ForwardSelector:
    """Selects candidates for one equation. Every method returns indices into `rows`."""

    fixed_count: int
    floor: float
    options: IdentificationOptions

    def select_terms(self, rows: Floats) -> Indices:
        """Run forward selection, cut its sequence by the one-standard-error rule, and prune the result."""
        options, sample_count = self.options.terms, rows.shape[1]
        blocks = np.eye(options.block_count)[np.arange(sample_count) * options.block_count // sample_count]
        max_term_count = min(
            options.max_nonlinear_terms,
            max(sample_count // options.min_rows_per_term - self.fixed_count // 2, 0),
            len(rows) - self.fixed_count - 1,
        )
        sequence, errors = self._run_orthogonal_least_squares(rows, blocks, max_term_count)
        excess = errors - errors[np.argmin(errors.mean(axis=1))]
        tolerance = options.selection_standard_errors * excess.std(axis=1) / np.sqrt(options.block_count)
        return self.prune_terms(rows, sequence[: np.argmax(excess.mean(axis=1) <= tolerance)])

    def select_preferring_smooth(self, rows: Floats, is_nonsmooth: Booleans) -> Indices:
        """Like `select_terms`, with one more term penalty for using any candidate that `is_nonsmooth`.

        Such a term, v |v|, changes the Jacobian at the setpoint on little evidence.
        """
        selected = self.select_terms(rows)
        if not is_nonsmooth[selected].any():
            return selected
        smooth = self.select_terms(rows * np.append(~is_nonsmooth, True)[:, None])
        smooth_variance, variance = (
            self._compute_significance(rows, terms)[1] for terms in (smooth, selected)
        )
        likelihood_ratio = rows.shape[1] * np.log(smooth_variance / variance)
        penalty = self.options.likelihood.term_penalty * (1 + len(selected) - len(smooth))
        return selected if likelihood_ratio > penalty else smooth

    def prune_terms(self, rows: Floats, terms: Indices) -> Indices:
        """Backward elimination: remove the least significant term while its t^2 is below `term_penalty`."""
        while len(terms):
            significance = self._compute_significance(rows, terms)[0]
            if significance.min() >= self.options.likelihood.term_penalty:
                break
            terms = np.delete(terms, np.argmin(significance))
        return terms

    def _compute_significance(self, rows: Floats, terms: Indices) -> tuple[Floats, float]:
        """Return the squared t-statistic of each of `terms`, and the residual variance."""
        X = rows[np.append(np.arange(self.fixed_count), terms)]
        inverse = solve_normal_equations(X @ X.T, np.eye(len(X)))
        coefficients = inverse @ (X @ rows[-1])
        variance = float(np.sum((rows[-1] - coefficients @ X) ** 2) + self.floor) / rows.shape[1]
        return (coefficients**2 / np.diag(inverse))[self.fixed_count :] / variance, variance

    def _run_orthogonal_least_squares(
        self, rows: Floats, blocks: Floats, max_term_count: int
    ) -> tuple[Indices, Floats]:
        """Add terms greedily, in each fold and, as a last fold, on all the samples.

        `blocks` is the indicator matrix (sample, block). Returns the sequence of terms of the last fold, and the
        log of the held-out error, shape (term count, block). The log keeps one block in which a term extrapolates
        badly from dominating the mean.
        """
        options, fixed_count = self.options.terms, self.fixed_count
        folds = np.arange(options.fold_count + 1)
        is_held_out = blocks.argmax(axis=1) % options.fold_count == folds[:, None]
        training = 1.0 - is_held_out
        # Sums over each block, from which those over each fold's training samples follow.
        parts = np.split(rows, blocks.argmax(axis=0)[1:], axis=1)
        uses_block = 1.0 * (np.arange(options.block_count) % options.fold_count != folds[:, None])
        total_squares = uses_block @ [np.vecdot(part, part) for part in parts]
        fixed_and_target = np.append(np.arange(fixed_count), -1)
        products = np.tensordot(uses_block, [part[fixed_and_target] @ part.T for part in parts], 1)
        orthonormalizer = compute_orthonormalizer(products[:, :fixed_count, :fixed_count], COLLINEARITY_RIDGE)
        basis = np.empty((len(folds), fixed_count + max_term_count, rows.shape[1]))
        basis[:, :fixed_count] = orthonormalizer @ rows[:fixed_count]
        projections = orthonormalizer @ products[:, :fixed_count]
        orthogonal_squares = total_squares - np.sum(projections**2, axis=1)
        correlations = products[:, -1] - np.vecmat(projections[..., -1], projections)
        residual = rows[-1] - (projections[:, None, :, -1] @ basis[:, :fixed_count])[:, 0]
        sequence, errors = list[int](), []
        for size in range(fixed_count, fixed_count + max_term_count + 1):
            errors.append(
                np.log((residual**2 * is_held_out).sum(axis=0) @ blocks + self.floor / options.block_count)
            )
            steps_since_best = len(sequence) - np.argmin(np.sum(errors, axis=1))
            if len(sequence) == max_term_count or steps_since_best >= options.max_steps_without_improvement:
                break
            best = np.argmax(
                _compute_error_reductions(correlations, orthogonal_squares, total_squares), axis=1
            )
            # Gram-Schmidt step
            q = rows[best] - ((rows[best] * training)[:, None] @ basis[:, :size].mT @ basis[:, :size])[:, 0]
            ridge = COLLINEARITY_RIDGE * total_squares[folds, best]
            q /= np.sqrt((q**2 * training).sum(axis=1) + ridge + 1e-300)[:, None]
            projection = (q * training) @ rows.T
            orthogonal_squares = orthogonal_squares - projection**2
            correlations = correlations - projection * projection[:, -1:]
            residual, basis[:, size] = residual - projection[:, -1:] * q, q
            sequence.append(best[-1])
        return np.array(sequence, dtype=np.intp), np.array(errors)


def _compute_error_reductions(
    correlations: Floats, orthogonal_squares: Floats, total_squares: Floats
) -> Floats:
    """Return (q'y)^2 / q'q for each candidate, where q is its part orthogonal to the model and y is the target."""
    is_independent = orthogonal_squares > MIN_INDEPENDENT_VARIANCE * total_squares
    return np.where(is_independent, correlations**2 / np.maximum(orthogonal_squares, 1e-300), 0.0)[..., :-1]
