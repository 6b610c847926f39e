"""The values of `learning.method`. Each synthesizes candidate policies, and none of them verifies one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from scipy.linalg import solve_continuous_lyapunov

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import LearningProblem, PolicyRejectedError
from hil_controller.signals.time_series import Recording
from hil_controller.synthesis.basis import (
    Basis,
    MonomialBasis,
    count_monomial_weights,
    count_weights,
    evaluate_monomials,
    fit_term_weights,
)
from hil_controller.synthesis.collocation import (
    MAX_COLLOCATION_WEIGHTS,
    count_collocation_points,
    sample_collocation_points,
    solve_linear_game,
    solve_nonlinear_game,
)
from hil_controller.synthesis.operating_points import Equilibrium, OperatingPointSet
from hil_controller.synthesis.policy_builder import (
    CandidatePolicy,
    add_nonlinear_terms,
    add_outer_gain,
    build_error_polynomial,
    build_linear_policy,
    build_tracking_policy,
    create_user_basis,
    supports_nonlinear_terms,
)
from hil_controller.synthesis.policy_iteration import run_policy_iteration
from hil_controller.synthesis.riccati import QuadraticCost, RiccatiSolution, compute_gain_distance, is_stable
from hil_controller.synthesis.sampled_data import build_episodes, create_monomial_basis, integrate_windows
from hil_drivers.errors import InputError
from hil_drivers.numerics import compute_jacobian
from hil_drivers.user_code import USER_CODE_ERRORS, load_function

MAX_DEGREE = 10  # of the value function; higher monomials are too ill-conditioned to solve for
# Fraction of the standard deviation of x'. A model that differs less from its linearization gets a linear policy.
MIN_MODEL_NONLINEARITY = 0.01
# Relative; a larger error means that Newton's method found another Riccati root.
MAX_ITERATION_GAIN_ERROR = 1e-4
# Fraction of each state's standard deviation, for the Jacobian of a user's control function.
USER_GAIN_STEP = 1e-5
MIN_USER_NONLINEARITY = 1e-6  # fraction of the peak control; less is the Jacobian's rounding error
MAX_POLYNOMIAL_ERROR = 0.05  # relative RMS error of the polynomial that replaces a user's control function


class LearningMethod(Protocol):
    """One way to synthesize a policy. The defaults suit a method that needs the identified model."""

    uses_clock_corrections: bool = True  # False: it learns on the raw timestamps, so none are reported
    # Its gain is the model's Riccati gain, so a working gamma can be suggested.
    has_riccati_gain: bool = False
    # Its gain must converge to the model's Riccati gain, which the gate checks.
    estimates_riccati_gain: bool = False

    supports_output_feedback: bool = False  # an observer may replace its policy where the data call for one

    def validate_problem(self, problem: LearningProblem) -> None:
        """Raise InputError, before any data are read, if the method cannot solve `problem`."""
        return

    def synthesize_without_model(
        self, problem: LearningProblem, recordings: Sequence[Recording]
    ) -> CandidatePolicy | None:
        """Return a candidate if the method needs no identified model for this problem."""
        return None

    def synthesize_candidates(
        self,
        point_set: OperatingPointSet,
        recordings: Sequence[Recording],
        cost: QuadraticCost,
        riccati: RiccatiSolution | None,
    ) -> Iterator[CandidatePolicy]:
        """Lazily yield the default candidate, then any nonlinear alternatives to it in order of preference.

        `riccati` is the solution for `cost` on the design model. If it is None, there may be no candidate.
        """


def create_learning_method(name: str) -> LearningMethod:
    """Return the method for `learning.method`: a built-in name, or "file.py:function"."""
    builtin_methods: dict[str, LearningMethod] = {"reconciled": ReconciledMethod(), "paper": PaperMethod()}
    return builtin_methods.get(name) or UserDefinedMethod(name)


class ReconciledMethod(LearningMethod):
    """Policy iteration by collocation on the identified model."""

    has_riccati_gain = True
    supports_output_feedback = True

    def synthesize_candidates(
        self,
        point_set: OperatingPointSet,
        recordings: Sequence[Recording],
        cost: QuadraticCost,
        riccati: RiccatiSolution | None,
    ) -> Iterator[CandidatePolicy]:
        """Yield the linear policy, then one for each basis on which the iteration converges, by decreasing degree."""
        if riccati is None:
            return
        linear, history = self._solve_linear_part(point_set, cost, riccati)
        linear_policy = build_tracking_policy(point_set, cost, linear)
        yield CandidatePolicy(linear_policy, history)
        for basis in self._iter_bases(point_set):
            point_count = count_collocation_points(count_weights(basis, len(point_set.model.input_scale)))
            errors = sample_collocation_points(point_set.explored_errors, point_count)
            result = solve_nonlinear_game(
                point_set.model, point_set.design_equilibrium, cost, linear, basis, errors
            )
            if result.converged:
                policy = add_outer_gain(add_nonlinear_terms(linear_policy, result), point_set.design_model)
                yield CandidatePolicy(policy, result.history, {"condition": result.condition_number})

    @staticmethod
    def _solve_linear_part(
        point_set: OperatingPointSet, cost: QuadraticCost, riccati: RiccatiSolution
    ) -> tuple[RiccatiSolution, tuple[Floats, ...]]:
        """Return the iteration's solution on the design model, or `riccati` if they differ, and the weight history."""
        scale, P_diagonal = point_set.model.state_scale, np.diag(riccati.P)
        has_integrator = cost.integral_weights > 0
        # Scale each integral so that it contributes as much to V as its state does.
        integral_scale = scale[has_integrator] * np.sqrt(
            P_diagonal[: len(scale)][has_integrator] / P_diagonal[len(scale) :]
        )
        result = solve_linear_game(
            point_set.design_model,
            cost,
            len(point_set.problem.disturbances),
            riccati.K,
            np.append(scale, integral_scale),
        )
        if (
            result.converged
            and compute_gain_distance(result.gain, riccati.K, cost.R, scale) < MAX_ITERATION_GAIN_ERROR
        ):
            return RiccatiSolution.from_iteration(result), result.history
        return riccati, result.history

    @classmethod
    def _iter_bases(cls, point_set: OperatingPointSet) -> Iterator[Basis]:
        problem, input_count = point_set.problem, len(point_set.model.input_scale)
        if not supports_nonlinear_terms(point_set) or cls._is_model_linear(point_set):
            return
        if problem.basis:
            yield create_user_basis(problem.basis, point_set.explored_errors)
            return
        n = len(problem.states)
        for degree in range(min(problem.degree, MAX_DEGREE), 2, -1):
            if count_monomial_weights(n, degree, input_count) <= MAX_COLLOCATION_WEIGHTS:
                yield MonomialBasis(n, degree)

    @staticmethod
    def _is_model_linear(point_set: OperatingPointSet) -> bool:
        identification, (A, B, D) = point_set.identification, point_set.design_model
        inputs = identification.inputs
        derivatives = identification.dynamics(identification.states, inputs)
        linearized = point_set.explored_errors @ A.T + inputs @ np.hstack([B, D]).T[: inputs.shape[1]]
        return bool(
            ((derivatives - linearized).std(axis=0) <= MIN_MODEL_NONLINEARITY * derivatives.std(axis=0)).all()
        )


class PaperMethod(LearningMethod):
    """Algorithms 3 and 4 of Fotiadis et al. (2024): policy iteration on the samples, with no clock correction."""

    uses_clock_corrections = False
    estimates_riccati_gain = True

    def validate_problem(self, problem: LearningProblem) -> None:
        if not problem.basis:
            create_monomial_basis(
                len(problem.states), problem.degree, len(problem.controls) + len(problem.disturbances)
            )

    def synthesize_without_model(
        self, problem: LearningProblem, recordings: Sequence[Recording]
    ) -> CandidatePolicy | None:
        """No model is needed if the bench gives the whole cost, no state is derived, and the goal is x = u = 0."""
        if (
            not (problem.Q and problem.R and problem.gamma)
            or problem.layout.derived_indices
            or any(state.is_regulated for state in problem.states)
            or any(control.safe for control in problem.controls)
        ):
            return None
        cost = QuadraticCost(
            np.array(problem.Q), np.array(problem.R), problem.gamma, np.zeros(len(problem.Q))
        )
        return self._iterate(problem, recordings, cost, self._get_initial_gain(problem, cost), None)

    def synthesize_candidates(
        self,
        point_set: OperatingPointSet,
        recordings: Sequence[Recording],
        cost: QuadraticCost,
        riccati: RiccatiSolution | None,
    ) -> Iterator[CandidatePolicy]:
        """The model gives the equilibrium, the filters, and the initial gain unless the bench's is stabilizing."""
        initial_gain = self._get_initial_gain(point_set.problem, cost)
        A, B, _ = cost.augment_model(point_set.design_model)
        if riccati and not (initial_gain.any() and is_stable(A - B @ initial_gain)):
            initial_gain = riccati.K
        yield self._iterate(point_set.problem, recordings, cost, initial_gain, point_set)

    @staticmethod
    def _get_initial_gain(problem: LearningProblem, cost: QuadraticCost) -> Floats:
        gain = np.zeros((len(cost.R), len(cost.state_weight)))
        gain[:, : len(cost.Q)] = problem.initial_gain or 0.0
        return gain

    @staticmethod
    def _iterate(
        problem: LearningProblem,
        recordings: Sequence[Recording],
        cost: QuadraticCost,
        initial_gain: Floats,
        point_set: OperatingPointSet | None,
    ) -> CandidatePolicy:
        n, m, p = len(problem.states), len(problem.controls), len(problem.disturbances)
        equilibrium = point_set.design_equilibrium if point_set else Equilibrium(np.zeros(n), np.zeros(m))
        episodes = build_episodes(problem, recordings, equilibrium)
        errors = (
            point_set.explored_errors if point_set else np.vstack([episode.states for episode in episodes])
        )
        basis: Basis
        if point_set and not supports_nonlinear_terms(point_set):
            basis = create_monomial_basis(len(cost.state_weight), 2, m + p)
        elif problem.basis:
            basis = create_user_basis(problem.basis, errors)
        else:
            basis = create_monomial_basis(n, problem.degree, m + p)
        integrals, players = integrate_windows(episodes, basis, problem.window), cost.compute_player_gains(p)
        result = run_policy_iteration(
            integrals, cost.state_weight, players, players.compute_actor_weights(initial_gain)
        )
        if not (result.history and np.abs(result.history[-1]).max() < inf):
            raise PolicyRejectedError(
                "the policy iteration overflowed; check the logs for outliers, or lower `learning.degree`"
            )
        linear = RiccatiSolution.from_iteration(result)
        if point_set:
            policy = build_tracking_policy(point_set, cost, linear)
        else:
            policy = build_linear_policy(problem, cost, linear, equilibrium, errors)
        diagnostics = integrals.compute_rank_diagnostics()
        diagnostics |= {"condition": result.condition_number, "windows": len(integrals.critic_changes)}
        return CandidatePolicy(
            add_nonlinear_terms(policy, result), result.history, diagnostics, result.converged
        )


@dataclass(frozen=True)
class LearnerData:
    """The argument of a user's `learn(data)`: rows of aligned samples, as deviations from the equilibrium."""

    t: Floats  # seconds
    x: Floats  # the state errors, then the integrals of those that have an integrator
    u: Floats
    a: Floats  # measured disturbances; no columns if there are none
    episode: NDArray[np.intp]  # increases at each gap, and from one log to the next
    Q: Floats
    R: Floats
    gamma: float
    A: Floats  # the identified model at the equilibrium: x' = A x + B u + D a
    B: Floats
    D: Floats


@dataclass
class UserDefinedMethod(LearningMethod):
    """A user's `learn(data)`, which returns a gain K for u = -K x, or a function from one state to its controls."""

    reference: str  # "file.py:function"

    def validate_problem(self, problem: LearningProblem) -> None:
        load_function(self.reference)

    def synthesize_candidates(
        self,
        point_set: OperatingPointSet,
        recordings: Sequence[Recording],
        cost: QuadraticCost,
        riccati: RiccatiSolution | None,
    ) -> Iterator[CandidatePolicy]:
        """Yield the user's policy. Its V solves the Lyapunov equation of its gain, if that gain is stabilizing."""
        if riccati is None:
            return
        data = self._build_data(point_set, recordings, cost)
        explored = data.x.copy()  # the user's function may modify its argument
        returned = self._call_function(load_function(self.reference), data)
        if callable(returned):
            K, nonlinear_weights = self._fit_control_function(point_set, returned, explored)
        else:
            K, nonlinear_weights = (
                self._convert_matrix(returned, riccati.K.shape, "gain"),
                np.zeros((0, len(cost.R))),
            )
        A, B, _ = cost.augment_model(point_set.design_model)
        P = riccati.P
        if is_stable(A - B @ K):
            P = solve_continuous_lyapunov((A - B @ K).T, -cost.state_weight - K.T @ cost.R @ K)
        policy, n = build_tracking_policy(point_set, cost, RiccatiSolution(P, K, riccati.L)), len(cost.Q)
        polynomial = policy.polynomial + build_error_polynomial(nonlinear_weights, n, n)
        yield CandidatePolicy(structs.replace(policy, polynomial=polynomial))

    @staticmethod
    def _build_data(
        point_set: OperatingPointSet, recordings: Sequence[Recording], cost: QuadraticCost
    ) -> LearnerData:
        corrections = point_set.identification.clock_corrections
        episodes = build_episodes(point_set.problem, recordings, point_set.design_equilibrium, corrections)
        # The inputs of an episode's last sample may be missing.
        t, x, inputs = (np.concatenate([array[:-1] for array in arrays]) for arrays in zip(*episodes))
        episode_indices = np.repeat(
            np.arange(len(episodes)), [len(episode.times) - 1 for episode in episodes]
        )
        u, a = np.split(inputs, [len(cost.R)], axis=1)
        A, B, D = cost.augment_model(point_set.design_model)
        return LearnerData(t, x, u, a, episode_indices, cost.state_weight, cost.R.copy(), cost.gamma, A, B, D)

    def _fit_control_function(
        self, point_set: OperatingPointSet, control_function: Callable[..., Any], explored: Floats
    ) -> tuple[Floats, Floats]:
        """Return the function's gain at the origin and the weights of its higher monomials, which a board can run."""
        n, m = explored.shape[1], point_set.model.control_count

        def evaluate_controls(states: Floats) -> Floats:
            return np.vstack(
                [
                    self._convert_matrix(self._call_function(control_function, x), (1, m), "control")
                    for x in states
                ]
            )

        K = -compute_jacobian(evaluate_controls, np.zeros(n), USER_GAIN_STEP * explored.std(axis=0))
        degree = point_set.problem.degree if supports_nonlinear_terms(point_set) else 2
        term_count = len(create_monomial_basis(n, degree, m).product_indices)
        states = sample_collocation_points(explored, count_collocation_points(term_count))
        controls = evaluate_controls(states)
        nonlinear_controls = controls + states @ K.T
        if (np.abs(nonlinear_controls) <= MIN_USER_NONLINEARITY * np.abs(controls).max(axis=0)).all():
            return K, np.zeros((0, m))
        terms = evaluate_monomials(states.T, degree - 1)[n:].T
        weights = fit_term_weights(terms, nonlinear_controls)
        error_norms = np.linalg.norm(terms @ weights - nonlinear_controls, axis=0)
        if (error_norms > MAX_POLYNOMIAL_ERROR * np.linalg.norm(controls, axis=0)).any():
            raise InputError(
                f"learning.method ({self.reference}) returned a control function that no polynomial of degree "
                f"{degree - 1} approximates within {MAX_POLYNOMIAL_ERROR:.0%}; return a smooth function that is zero "
                "at x = 0, or raise `learning.degree`; with integrators or a setpoint range, return a gain"
            )
        return K, weights

    def _call_function(self, function: Callable[..., Any], argument: object) -> Any:
        try:
            return function(argument)
        except USER_CODE_ERRORS as error:
            raise InputError(f"learning.method ({self.reference}) raised {error!r}") from error

    def _convert_matrix(self, value: Any, shape: tuple[int, ...], description: str) -> Floats:
        try:
            matrix = np.atleast_2d(np.asarray(value, dtype=float))
        except TypeError, ValueError:
            matrix = np.zeros(0)
        if matrix.shape != shape or not np.isfinite(matrix).all():
            raise InputError(
                f"learning.method ({self.reference}) returned a {description} that is not {shape[0]} x {shape[1]} "
                "finite numbers"
            )
        return matrix
