"""Converts a design in normalized units to the rig's units, and to the modal form that the control step runs."""

from math import isfinite

import numpy as np
from msgspec import structs

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import Policy
from hil_controller.synthesis.frequency_response import SampledController
from hil_controller.synthesis.observer import DesignModel, ObserverController
from hil_controller.synthesis.reference_model import ReferenceDesign
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_drivers.control_law import to_rows
from hil_drivers.output_feedback import ModalDynamics, Observer, OutputFeedback, ReferenceModel

UNLIMITED = 1e30  # stands for an infinite bound, which JSON cannot store; finite in float32
RATE_FILTER_LAG = 0.1  # rad at the loop's bandwidth, of a derived rate that is only checked against its limit


def realize_observer(plant: UncertainPlant, observer: ObserverController) -> Observer:
    """Express the observer's state as its deviation from the steady state for the present inputs."""
    dynamics, basis = _decompose_modes(observer.F)
    settle = np.linalg.inv(np.eye(len(basis)) - observer.F)
    error_state, control_state = settle @ observer.error_input, settle @ observer.control_input
    y, u = plant.output_scale, plant.control_scale[:, None]
    is_regulated = np.isin(np.arange(len(y)), plant.regulated)
    is_square = len(plant.regulated) == len(u)
    return Observer(
        dynamics=dynamics,
        error_input=to_rows(np.linalg.solve(basis, error_state) / y),
        control_input=to_rows(np.linalg.solve(basis, control_state) / u.T),
        gain=to_rows(u * observer.H @ basis),
        # The zeros and the identity are exact in theory, and rounding would make the integrators leak.
        error_gain=to_rows(u * (observer.D + observer.H @ error_state) / y * is_regulated),
        control_gain=to_rows(np.eye(len(u)) if is_square else u * observer.H @ control_state / u.T),
    )


def realize_reference_model(
    plant: UncertainPlant, model: DesignModel, reference: ReferenceDesign
) -> ReferenceModel:
    (A, B), (X, U), K = model.discretize(), model.steady_state, reference.sampled_gain
    return _build_reference_model(plant, A - B @ K, B, model.C, X, model.C @ X, U, reference)


def realize_prefilter(plant: UncertainPlant, prefilter: SampledController) -> ReferenceModel:
    """Return a reference model with no feedforward, whose output is the prefiltered setpoint."""
    (n, q), m = prefilter.B.shape, len(plant.control_scale)
    selector, X = (
        np.eye(len(plant.output_scale))[:, plant.regulated],
        np.linalg.solve(np.eye(n) - prefilter.A, prefilter.B),
    )
    unused = ReferenceDesign(np.zeros((m, n)), np.zeros(m), np.zeros(m), np.zeros(q), np.zeros(q), 0.0)
    return _build_reference_model(
        plant, prefilter.A, np.zeros((n, m)), selector @ prefilter.C, X, selector, np.zeros((m, q)), unused
    )


def attach_output_feedback(
    plant: UncertainPlant, policy: Policy, law: OutputFeedback, slews: Floats, bandwidth: float
) -> Policy:
    """Add the law, the slew limit of each regulated measurement (per tick), and the range of its reference."""
    states, rate, n = plant.problem.states, plant.problem.rate, len(plant.problem.states)
    slew_limits, shifts = list(policy.slew), np.zeros((2, n))
    for index, slew in zip(plant.regulated, (slews * plant.output_scale[plant.regulated] * rate).tolist()):
        i = plant.problem.layout.measured_indices[index]
        slew_limits[i] = states[i].slew or (slew if isfinite(slew) else None)
        shifts[:, i] = np.subtract(states[i].limit or (-UNLIMITED, UNLIMITED), states[i].setpoint)
    return structs.replace(
        policy,
        output_feedback=law,
        filters=tuple(RATE_FILTER_LAG / (float(bandwidth) * rate) * state.derived for state in states),
        slew=tuple(slew_limits),
        region=((*policy.region[0][:n], *shifts[0].tolist()), (*policy.region[1][:n], *shifts[1].tolist())),
    )


def _build_reference_model(
    plant: UncertainPlant,
    A: Floats,
    B: Floats,
    C: Floats,
    X: Floats,
    Y: Floats,
    U: Floats,
    reference: ReferenceDesign,
) -> ReferenceModel:
    """A is the closed-loop matrix. X, Y and U are the steady state, output and control for each regulated output."""
    dynamics, basis = _decompose_modes(A)
    y, u = plant.output_scale, plant.control_scale[:, None]
    selector = np.eye(len(y))[plant.regulated]
    steady_output = Y @ selector
    steady_output[plant.regulated] = selector
    has_slew = np.array([state.slew is not None for state in plant.problem.layout.measurements])
    return ReferenceModel(
        dynamics=dynamics,
        target_input=to_rows(np.linalg.solve(basis, X) @ selector / y),
        saturation_input=to_rows(np.linalg.solve(basis, B) / u.T),
        gain=to_rows(u * reference.sampled_gain @ basis),
        output=to_rows(y[:, None] * C @ basis),
        steady_output=to_rows(steady_output * (y[:, None] / y)),
        steady_control=to_rows(u * U @ selector / y),
        low=tuple(np.maximum(reference.low * u[:, 0], -UNLIMITED).tolist()),
        high=tuple(np.minimum(reference.high * u[:, 0], UNLIMITED).tolist()),
        max_step=tuple((reference.max_step @ selector * y * ~has_slew).tolist()),
    )


def _decompose_modes(A: Floats) -> tuple[ModalDynamics, Floats]:
    """Return the real modal form of A, and the basis V for which V^-1 A V is that form."""
    values, vectors = np.linalg.eig(A - np.eye(len(A)))
    pairs, reals = np.flatnonzero(values.imag > 0), np.flatnonzero(values.imag == 0)
    columns = [part for i in pairs for part in (vectors[:, i].real, vectors[:, i].imag)]
    diagonal = [*np.repeat(values[pairs].real, 2), *values[reals].real]
    coupling = np.outer(values[pairs].imag, (1, -1)).ravel()
    basis = np.column_stack([*columns, *vectors[:, reals].real.T])
    return ModalDynamics(tuple(map(float, diagonal)), tuple(coupling.tolist())), basis
