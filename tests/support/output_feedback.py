"""Random observer-based policies, and a NumPy transcription of the equations in hil_drivers.output_feedback."""

import numpy as np
from msgspec.structs import replace

from hil_controller.control.signal_layout import State
from hil_drivers.control_law import to_rows
from hil_drivers.output_feedback import ModalDynamics, Observer, OutputFeedback, ReferenceModel
from support.boards import create_random_policy


def create_modal_dynamics(rng, order):
    """Stable dynamics with as many pairs as possible, which is the worst case for the tick's duration."""
    decay, frequency = -rng.uniform(0.05, 0.3, order), rng.uniform(0.02, 0.2, order // 2)
    decay[1::2] = decay[: order // 2 * 2 : 2]
    return ModalDynamics(tuple(decay.tolist()), tuple(np.outer(frequency, (1, -1)).ravel().tolist()))


def create_observer_policy(seed, p=1, m=1, N=7, M=6, *, has_derived_rate=True):
    """Return a policy with p measurements, m controls, an observer of order N and a reference model of order M."""
    rng = np.random.default_rng(seed)

    def draw(row_count, column_count, scale=0.3):
        return to_rows(scale * rng.normal(size=(row_count, column_count)))

    observer = Observer(
        dynamics=create_modal_dynamics(rng, N),
        error_input=draw(N, p),
        control_input=draw(N, m, 0.05),
        gain=draw(m, N),
        error_gain=draw(m, p, 0.05),
        control_gain=to_rows(np.eye(m) if p == m == 1 else 0.8 * np.eye(m) + draw(m, m, 0.02)),
    )
    model = ReferenceModel(
        dynamics=create_modal_dynamics(rng, M),
        target_input=draw(M, p, 1.0),
        saturation_input=draw(M, m, 0.02),
        gain=draw(m, M, 1.0),
        output=draw(p, M),
        steady_output=draw(p, p),
        steady_control=draw(m, p),
        low=(-0.05,) * m,
        high=(0.1,) * m,
        max_step=(0.1,) * p,
    )
    n = p + has_derived_rate
    policy = create_random_policy(seed, n, m, terms=0)
    if not has_derived_rate:
        last = State(name="y", limit=(-4.0, 5.0), setpoint=0.2, setpoint_range=(-1.0, 3.0))
        policy = replace(policy, states=(*policy.states[:-1], last), slew=(20.0,) * n)
    return replace(policy, output_feedback=OutputFeedback(observer, model))


def build_dynamics_matrix(dynamics):
    matrix = np.diag(np.array(dynamics.diagonal, dtype=float))
    for i, value in enumerate(dynamics.coupling):
        matrix[i, i ^ 1] = value
    return matrix


def simulate_equations(policy, measurements, target, excitation):
    """Return the controls for rows of measurements, when the policy runs from the first tick."""
    observer, model = policy.output_feedback.observer, policy.output_feedback.reference_model
    indices, (low, high) = policy.layout.measured_indices, np.transpose([c.limit for c in policy.controls])
    setpoint, target = np.take(policy.setpoint, indices), np.take(target, indices)
    max_change, max_step = np.take(policy.slew, indices).astype(float) / policy.rate, np.array(model.max_step)
    s, x = np.zeros(len(observer.error_input)), np.zeros(len(model.target_input))
    ramp, previous_e, previous_v, controls = measurements[0], None, np.zeros(len(low)), []
    previous_g = ramp - setpoint
    for y, added in zip(measurements, excitation):
        ramp = ramp + np.clip(target - ramp, -max_change, max_change)
        g = ramp + np.clip(target - ramp, -max_step, max_step) - setpoint
        x = x - model.target_input @ (g - previous_g)
        w0 = -(model.gain @ x)
        w = np.clip(w0, model.low, model.high)
        e = y - setpoint - model.steady_output @ g - model.output @ x
        feedforward = policy.bias + model.steady_control @ g + w
        x = x + build_dynamics_matrix(model.dynamics) @ x + model.saturation_input @ (w - w0)
        if previous_e is not None:
            s = s - observer.error_input @ (e - previous_e)
        feedback = observer.gain @ s + observer.error_gain @ e + observer.control_gain @ previous_v
        controls.append(np.clip(feedforward + feedback + added, low, high))
        v = controls[-1] - feedforward
        s = s - observer.control_input @ (v - previous_v)
        s = s + build_dynamics_matrix(observer.dynamics) @ s
        previous_g, previous_e, previous_v = g, e, v
    return np.array(controls)
