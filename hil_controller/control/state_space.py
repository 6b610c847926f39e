"""The discrete state-space models of a policy's plant and control law, around the setpoint."""

import numpy as np
from msgspec.structs import asdict
lazy import control

from hil_controller.common.arrays import Floats
from hil_controller.control.controller import build_controller_state_space
from hil_controller.control.estimator import RateEstimator
from hil_controller.control.output_feedback import get_state_space
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.policy import Policy
from hil_controller.control.signal_layout import State
from hil_drivers.errors import InputError

SETUP_ONLY_IMPORTS = ("control",)  # an optional library

type Matrices = tuple[Floats, Floats, Floats, Floats]  # A, B, C and D, at the policy's rate


def list_feedback_states(policy: Policy) -> list[State]:
    """Return the signals y: the sensors, with the speed in place of a position that turns without end."""
    return [policy.states[i] for i in policy.layout.feedback_indices]


def build_law_matrices(policy: Policy) -> Matrices:
    """Return the system for which u = -law(y), without saturation and nonlinear terms."""
    if policy.output_feedback:
        A, B, C, D = get_state_space(policy.output_feedback.observer)
    else:
        period_s, integral_gain = 1 / policy.rate, np.array(policy.integral_gain)
        has_integrator = integral_gain.any(axis=1)
        estimator = RateEstimator(policy.layout.derived_from, period_s, policy.filters).get_state_space()
        K = np.hstack([policy.gain, np.eye(len(policy.controls))[:, has_integrator]])
        A, B, C, D = build_controller_state_space(estimator, K, integral_gain[has_integrator], period_s)
    return A, B, -C, -D


def build_policy_matrices(policy: Policy) -> tuple[Matrices, Matrices]:
    """Return the plant from u to y, with its delays as states, and the law. Raises InputError without a model."""
    if policy.model is None:
        raise InputError("this policy stores no plant model; learn it again with this release")
    model = StateSpaceModel(**{name: np.array(value) for name, value in asdict(policy.model).items()})
    plant = model.discretize(1 / policy.rate).absorb_delays()
    return (plant.A, plant.B, plant.C, np.zeros((len(plant.C), plant.B.shape[1]))), build_law_matrices(policy)


def build_policy_systems(policy: Policy) -> tuple[control.StateSpace, control.StateSpace]:
    """Return the result of `build_policy_matrices` as python-control systems with named signals."""
    try:
        create_system = control.ss
    except ImportError as error:
        raise InputError("to_statespace needs python-control; run `pip install control`") from error
    plant, law = build_policy_matrices(policy)
    y, u = (  # python-control reserves the dot for subsystems
        [name.replace(".", "_") for name in names]
        for names in ([state.name for state in list_feedback_states(policy)], policy.layout.control_names)
    )
    period_s = 1 / policy.rate
    return create_system(*plant, period_s, inputs=u, outputs=y), create_system(
        *law, period_s, inputs=y, outputs=u
    )
