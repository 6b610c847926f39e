"""Synthesis of an observer-based policy: tuning, policy iteration, feedforward, and conversion to a `Policy`."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import Policy
from hil_controller.synthesis.collocation import solve_linear_game
from hil_controller.synthesis.frequency_response import (
    LoopResponses,
    PlantResponses,
    SampledController,
    build_frequency_grid,
)
from hil_controller.synthesis.observer import DesignModel, ObserverController
from hil_controller.synthesis.observer_tuning import map_listed_states, tune_observer_design
from hil_controller.synthesis.operating_points import Equilibrium
from hil_controller.synthesis.policy_builder import CandidatePolicy, build_linear_policy
from hil_controller.synthesis.realization import (
    attach_output_feedback,
    realize_observer,
    realize_reference_model,
)
from hil_controller.synthesis.reference_model import design_reference_model
from hil_controller.synthesis.riccati import LinearModel, QuadraticCost, RiccatiSolution
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_drivers.output_feedback import OutputFeedback

MAX_ITERATION_GAIN_ERROR = 1e-4  # relative; beyond it the iteration has left the stabilizing solution
MIN_VALUE_EIGENVALUE = 1e-9  # of the largest; regularizes states that the cost does not observe


def design_output_feedback(plant: UncertainPlant) -> CandidatePolicy:
    """Return the observer-based policy that rejects loads best within `plant.problem.design`."""
    design, parameters = tune_observer_design(plant)
    model, cost, riccati = design.model, design.build_cost(parameters), design.solve_game(parameters)
    assert riccati is not None
    K, history = _iterate_policy(model, cost, riccati)
    observer = ObserverController.from_gains(
        model, model.sample_gain(K), design.compute_kalman_gain(parameters)
    )
    controller = observer.to_sampled_controller()
    bandwidth = _find_bandwidth(plant, controller)
    reference = design_reference_model(plant, model, controller, bandwidth)
    policy = _project_onto_listed_states(plant, model, cost, riccati._replace(K=K), bandwidth)

    law = OutputFeedback(realize_observer(plant, observer), realize_reference_model(plant, model, reference))
    policy = attach_output_feedback(plant, policy, law, reference.slew, bandwidth)
    return CandidatePolicy(policy, history, {"predicted_overshoot": reference.overshoot})


def _iterate_policy(
    model: DesignModel, cost: QuadraticCost, riccati: RiccatiSolution
) -> tuple[Floats, tuple[Floats, ...]]:
    """Run the game's policy iteration on the design model. Return its gain and the weights of each iteration.

    It runs in the basis that makes the value a plain sum of squares, where its regression is well conditioned.
    """
    values, vectors = np.linalg.eigh(riccati.P)
    basis = vectors / np.sqrt(np.maximum(values, MIN_VALUE_EIGENVALUE * values.max()))
    A, B, initial = (
        np.linalg.solve(basis, model.A @ basis),
        np.linalg.solve(basis, model.B),
        riccati.K @ basis,
    )
    result = solve_linear_game(
        LinearModel(A, B, B), replace(cost, Q=basis.T @ cost.Q @ basis), 0, initial, np.ones(len(A))
    )
    error = np.linalg.norm(result.gain - initial) / np.linalg.norm(initial)
    has_converged = result.converged and error < MAX_ITERATION_GAIN_ERROR
    return result.gain @ np.linalg.inv(basis) if has_converged else riccati.K, result.history


def _project_onto_listed_states(
    plant: UncertainPlant, model: DesignModel, cost: QuadraticCost, riccati: RiccatiSolution, bandwidth: float
) -> Policy:
    """Express the game on the bench's states, with the other states at their least-squares values for slow motion."""
    problem, scale, listed = plant.problem, plant.control_scale, map_listed_states(plant, model)
    P, K, L = riccati
    frequencies = bandwidth * np.geomspace(0.1, 1.0, 6)[:, None, None]
    motions = np.hstack(list(np.linalg.solve(1j * frequencies * np.eye(len(P)) - model.A, model.B[None])))
    covariance = (motions @ motions.conj().T).real
    covariance += MIN_VALUE_EIGENVALUE * np.diag(np.diag(covariance))
    sizes = np.sqrt(np.diag(listed @ covariance @ listed.T))
    listed = listed / sizes[:, None]
    completion = covariance @ listed.T @ np.linalg.pinv(listed @ covariance @ listed.T) / sizes
    listed_cost = QuadraticCost(
        np.array(problem.Q) if problem.Q else completion.T @ cost.Q @ completion,
        cost.R / np.outer(scale, scale),
        cost.gamma / scale.min(),
        np.zeros(len(listed)),
    )
    solution = RiccatiSolution(
        completion.T @ P @ completion / problem.rate,
        scale[:, None] * K @ completion,
        scale[:, None] * L @ completion,
    )
    setpoint = np.array([state.setpoint for state in problem.states])
    # The adversary of an observer design acts at the controls, also where the bench senses disturbances.
    return build_linear_policy(
        structs.replace(problem, disturbances=()),
        listed_cost,
        solution,
        Equilibrium(setpoint, plant.bias * scale),
        plant.explored_errors,
    )


def _find_bandwidth(plant: UncertainPlant, controller: SampledController) -> float:
    """Return the lowest frequency at which the sensitivity is as large as in open loop."""
    grid = build_frequency_grid([plant.model], plant.lowest_frequency, 20)
    gain = LoopResponses(PlantResponses.from_models([plant.model], grid), controller).sensitivity_gain[0]
    return float(grid[np.argmax((gain > 0.99) & (grid * plant.record_length > 1))])
