"""The result of identification: the model in physical units, and ensembles that represent its uncertainty."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from hil_controller.common.arrays import Floats, Indices
from hil_controller.control.problem import ClockCorrection
from hil_controller.identification.input_nonlinearity import InputNonlinearities
from hil_controller.identification.likelihood import (
    BlockJackknife,
    ModelStructure,
    WeakFormFit,
    eliminate_coefficients,
    scale_jackknife_changes,
)
from hil_controller.identification.offset_posterior import OffsetEstimate
from hil_controller.identification.offset_uncertainty import compute_confidence_extremes
from hil_controller.identification.options import WINDOW_HALF_WIDTH
from hil_controller.identification.weak_form import TermLibrary

UNIT_RATIO_TOLERANCE = 0.1  # a measured rate this close to its position's derivative has the same unit
MAX_TRAJECTORY_SAMPLES = 4000  # bounds the time that synthesis and verification spend on the trajectory

# Maps rows of states and rows of inputs [u; d] to rows of x', in physical units. Smooth, and affine in the inputs.
type BatchDynamics = Callable[[Floats, Floats], Floats]


@dataclass(frozen=True)
class IdentificationResult:
    """All that synthesis and verification know of the plant: x' = dynamics(x, [u; d]) + friction @ sign(x).

    In the models and in `inputs`, u is the effect of the commands under `input_nonlinearities`.
    """

    dynamics: BatchDynamics
    jackknife_models: Sequence[
        BatchDynamics
    ]  # distributed like the estimation error, that of the offsets included
    split_half_models: Sequence[
        BatchDynamics
    ]  # the same terms on each half of the data; valid far from the setpoint
    offset_bound_models: Sequence[
        BatchDynamics
    ]  # at the ends of the unidentified offsets' confidence intervals
    offset_bound_models_without_sparsity: Sequence[
        BatchDynamics
    ]  # the same, without the input sparsity prior
    friction: Floats  # (state, state): Coulomb friction
    input_nonlinearities: InputNonlinearities
    clock_corrections: Sequence[dict[str, ClockCorrection]]  # for each recording, by channel name
    states: Floats  # (sample, state): the trajectory, aligned and smoothed, with the derived rates
    inputs: Floats  # (sample, input)
    noise_rms: Floats  # of each state's sensor; 0 for a derived rate
    quantization_step: (
        Floats  # of each state's sensor; 0 if its values lie on no uniform grid, and for a derived rate
    )
    validation_nrmse: Floats  # of each state's derivative, on held-out data; 0 for a position with a rate
    window_rms_s: float  # the standard deviation in time of a test function, which smooths the residual


@dataclass(frozen=True)
class IdentifiedModel:
    """The `BatchDynamics` x' = kinematics @ x + coefficients @ phi(x, u, d), which excludes `friction`."""

    library: TermLibrary
    variable_units: Floats  # from physical units to those of the library
    terms: Indices
    coefficients: Floats  # (state, term)
    kinematics: Floats  # (state, state): the derivative of a position is its rate
    friction: Floats  # (state, state)

    @classmethod
    def from_coefficients(cls, structure: ModelStructure, coefficients: Floats) -> IdentifiedModel:
        """Convert from standardized variables and steps to physical units and seconds."""
        grid, library, terms = structure.grid, structure.library, structure.active_terms
        layout, n = grid.layout, grid.layout.state_count
        scale = library.scale / grid.variable_units
        theta = np.zeros((n, len(terms)))
        theta[layout.equation_states] = structure.expand_coefficients(coefficients)
        theta *= scale[:n, None] / grid.step_s
        kinematics, friction = np.zeros((2, n, n))
        for position, rate in layout.rate_indices.items():
            ratio = (
                theta[position, 1 + rate] / scale[rate] if position in layout.measured_rate_indices else 1.0
            )
            kinematics[position, rate] = 1.0 if abs(ratio - 1) < UNIT_RATIO_TOLERANCE else ratio
            theta[position] = 0.0
        is_sign = library.match_terms("sign")[terms]
        friction[:, library.factor_variables[library.terms[terms[is_sign], 0]]] = theta[:, is_sign]
        return cls(library, grid.variable_units, terms[~is_sign], theta[:, ~is_sign], kinematics, friction)

    def __call__(self, states: Floats, inputs: Floats) -> Floats:
        z = self.library.standardize((np.hstack([states, inputs]) * self.variable_units).T)
        phi = self.library.multiply_factors(self.library.evaluate_factors(z, self.terms), self.terms)
        return np.asarray((self.coefficients @ phi).T + states @ self.kinematics.T)


def build_model_ensemble(
    estimate: OffsetEstimate,
    extended_fit: WeakFormFit,
    jackknife: BlockJackknife,
    equation_nrmse: Floats,
    input_nonlinearities: InputNonlinearities,
    clock_corrections: Sequence[dict[str, ClockCorrection]],
    quantization_step: Floats,
) -> IdentificationResult:
    """Return the model of `estimate` with its ensembles.

    `extended_fit` also has each equation's best rejected term. `jackknife` and `equation_nrmse` are computed from it.
    """
    fit, tau = estimate.fit, estimate.fit.clock_parameters
    grid, layout, n = fit.grid, fit.grid.layout, fit.grid.layout.state_count

    def build_models(structure: ModelStructure, samples: Iterable[Floats]) -> list[IdentifiedModel]:
        return [IdentifiedModel.from_coefficients(structure, coefficients) for coefficients in samples]

    def build_offset_bound_models(covariance: Floats) -> list[IdentifiedModel]:
        extremes = compute_confidence_extremes(tau, covariance, grid.options.uncertainty)
        return build_models(
            fit.structure, (WeakFormFit(fit.structure, bound).coefficients for bound in extremes)
        )

    validation_nrmse = np.zeros(n)
    validation_nrmse[layout.equation_states] = equation_nrmse
    validation_nrmse[list(layout.rate_indices)] = 0.0
    trajectory = grid.evaluate_variables(tau)[:, grid.compute_valid_steps(tau)].T / grid.variable_units
    trajectory = trajectory[:: ceil(len(trajectory) / MAX_TRAJECTORY_SAMPLES)]
    model = IdentifiedModel.from_coefficients(fit.structure, fit.coefficients)
    return IdentificationResult(
        dynamics=model,
        jackknife_models=build_models(
            extended_fit.structure,
            _sample_coefficients(extended_fit, jackknife, estimate.posterior_covariance),
        ),
        split_half_models=build_models(fit.structure, _fit_split_halves(fit, jackknife)),
        offset_bound_models=build_offset_bound_models(estimate.posterior_covariance),
        offset_bound_models_without_sparsity=build_offset_bound_models(estimate.clock_prior_covariance),
        friction=model.friction,
        input_nonlinearities=input_nonlinearities,
        clock_corrections=clock_corrections,
        states=trajectory[:, :n],
        inputs=trajectory[:, n:],
        noise_rms=grid.noise_rms[:n],
        quantization_step=quantization_step,
        validation_nrmse=validation_nrmse,
        window_rms_s=WINDOW_HALF_WIDTH / 3 * grid.step_s,
    )


def _sample_coefficients(fit: WeakFormFit, jackknife: BlockJackknife, offset_covariance: Floats) -> Floats:
    """Return theta + (d theta / d tau) dtau_b + inflation * e_b for each block b.

    dtau_b is drawn from `offset_covariance`, and e_b is the block's jackknife error at fixed offsets.
    """
    variances, axes = np.linalg.eigh(offset_covariance)
    draws = np.random.default_rng(0).standard_normal((len(jackknife.blocks), len(variances)))
    offset_errors = draws * np.sqrt(np.abs(variances)) @ axes.T
    sensitivity = fit.reduced_equations[2][:, :-1]
    jackknife_errors = scale_jackknife_changes(jackknife.coefficient_changes) * fit.error_inflation_factor
    return np.asarray(fit.coefficients + offset_errors @ sensitivity.T + jackknife_errors)


def _fit_split_halves(fit: WeakFormFit, jackknife: BlockJackknife) -> list[Floats]:
    """Return the coefficients from the even blocks, and those from the odd blocks."""
    normals = (fit.compute_normal_matrix(np.concatenate(jackknife.blocks[first::2])) for first in (0, 1))
    return [
        fit.coefficients + eliminate_coefficients(normal, len(fit.coefficients))[2][:, -1]
        for normal in normals
    ]
