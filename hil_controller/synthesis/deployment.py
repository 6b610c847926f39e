"""What the plant node needs to test a policy on the rig: its sampled model, its time scale, and a holding law."""

from itertools import product
from math import inf, pi

import numpy as np
from msgspec.structs import asdict, replace

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.policy import Policy
from hil_controller.control.state_space import build_law_matrices
from hil_controller.experiment.loop_model import (
    compute_controller_response,
    linearize_law,
)
from hil_controller.messages import DeploymentPlan, SampledPlant
from hil_controller.synthesis.frequency_response import (
    LoopResponses,
    PlantResponses,
    SampledController,
    build_frequency_grid,
    compute_max_singular_value,
)
from hil_drivers.control_law import to_rows

LOWEST_FREQUENCY = 1e-7  # rad/tick; far below the crossover of any loop that the learner designs
POINTS_PER_DECADE = 24  # enough for the Nyquist test; resonances get more
# A loop whose predicted |S| stays under this has almost no phase lag at its crossover, so only faster dynamics can
# destabilize it. It is tested from MIN_TEST_FREQUENCY (rad/tick) up, which bounds the trial at about 1,500 ticks.
MAX_FLAT_SENSITIVITY, MIN_TEST_FREQUENCY = 1.1, 0.025
# The holding law's candidates, relative to the policy: gains on positions, gains on rates, and the integral corner.
POSITION_GAIN_FACTORS = 0.5, 0.25, 0.1, 0.04, 0.015, 0.005
RATE_GAIN_EXPONENTS = 0.5, 1.0  # of the position factor: 0.5 keeps an inertia's damping ratio
INTEGRAL_CORNER_RATIOS = 0.1, 0.03, 0.01  # to the policy's crossover frequency
MAX_HOLD_SENSITIVITY = 2.0  # peak of |S| on the nominal model
MAX_HOLD_CROSSOVER_RATIO = 0.7  # to the policy's, so that it tolerates the delay or mode that made that fail
HOLD_GAIN_FACTORS = 1.0, 0.5, 2.5  # of the plant's gain, at each of which the holding loop must be stable
MIN_RELEASE_DAMPING = 0.9  # of the slowest mode; with less, a released load overshoots its rest position


def build_deployment_plan(policy: Policy) -> DeploymentPlan | None:
    """Return the plan for `policy`, or None if it stores no model."""
    if policy.model is None:
        return None
    model = _convert_to_ticks(policy)
    state_scales, control_scales = _compute_scales(policy)
    A, B, C, D = build_law_matrices(policy)
    plants = _compute_plant_responses(model, control_scales)
    loops = _close_loops(plants, (A, B, -C, -D), control_scales)
    crossover = _find_crossover(loops)
    has_peak = loops.sensitivity_gain[0].max() > MAX_FLAT_SENSITIVITY
    sampled = model.discretize(1.0)
    return DeploymentPlan(
        plant=SampledPlant(
            to_rows(sampled.A),
            to_rows(sampled.B),
            to_rows(sampled.C),
            sampled.input_delay_ticks,
            sampled.output_delay_ticks,
        ),
        controller=(to_rows(A), to_rows(B), to_rows(-C), to_rows(-D)),
        excitation_input=to_rows(_build_excitation_input(policy, len(A))),
        crossover=crossover,
        test_frequency=crossover if has_peak else max(crossover, MIN_TEST_FREQUENCY),
        state_scales=tuple(state_scales.tolist()),
        control_scales=tuple(control_scales.tolist()),
        can_fall=_predict_fall(policy, model),
        hold_law=policy.build_hold_law() if policy.hold_gains else None,
    )


def add_hold_gains(policy: Policy) -> Policy:
    """Return `policy` with the detuned PID u = bias - K e - integral(K_i e) of the highest K_i that is robust.

    It is returned unchanged if it has a start gain or no model, if no state has a setpoint, or if no PID is robust.
    """
    is_regulated = np.array([state.is_regulated for state in policy.states])
    if policy.model is None or np.any(policy.start_gain) or not is_regulated.any():
        return policy
    control_scales = _compute_scales(policy)[1]
    plants = _compute_plant_responses(_convert_to_ticks(policy), control_scales)
    A, B, C, D = build_law_matrices(policy)
    crossover = _find_crossover(_close_loops(plants, (A, B, -C, -D), control_scales))
    is_rate = np.array([bool(state.rate_of) for state in policy.states]) & ~is_regulated
    # More integrators than controls would drift against each other.
    is_integrated = is_regulated & (is_regulated.cumsum() <= len(policy.controls))
    base_gain = _fit_pd_gain(policy, crossover)
    candidates = product(POSITION_GAIN_FACTORS, INTEGRAL_CORNER_RATIOS, RATE_GAIN_EXPONENTS)
    for factor, corner_ratio, exponent in sorted(candidates, key=lambda item: -item[0] * item[1]):
        gain = base_gain * np.where(is_rate, factor**exponent, factor)
        integral_gain = gain * is_integrated * corner_ratio * crossover * policy.rate
        candidate = replace(policy, hold_gains=(to_rows(gain), to_rows(integral_gain)))
        loops = _close_loops(
            plants, linearize_law(candidate.build_hold_law(), policy.build_limits()), control_scales
        )
        is_robust = loops.is_stable.all() and loops.sensitivity_gain[0].max() <= MAX_HOLD_SENSITIVITY
        if is_robust and _find_crossover(loops) <= MAX_HOLD_CROSSOVER_RATIO * crossover:
            return candidate
    return policy


def _fit_pd_gain(policy: Policy, frequency: float) -> Floats:
    """Return K on the listed states with the policy's response at `frequency` (rad/tick), as far as they allow.

    An observer policy's own `gain` is a projection, which can be a hundred times its response.
    """
    if not policy.output_feedback:
        return np.array(policy.gain)
    layout, gain = policy.layout, np.zeros(np.shape(policy.gain))
    response = compute_controller_response(build_law_matrices(policy), np.array([frequency]))[0]
    gain[:, layout.measured_indices] = response.real
    for i in layout.derived_indices:
        column = response[:, layout.measured_indices.index(layout.derived_from[i])]
        gain[:, i] = np.where(column.real * column.imag > 0, column.imag / (frequency * policy.rate), 0.0)
    return gain


def _build_excitation_input(policy: Policy, order: int) -> Floats:
    """Return the effect of an added control on the `order` states of `build_law_matrices`."""
    m = len(policy.controls)
    if not policy.output_feedback:
        return np.zeros((order, m))
    observer = policy.output_feedback.observer
    dynamics = np.diag(np.array(observer.dynamics.diagonal, float))
    for i, value in enumerate(observer.dynamics.coupling):
        dynamics[i, i ^ 1] = value
    return np.vstack([-dynamics @ np.reshape(observer.control_input, (-1, m)), np.eye(m)])


def _convert_to_ticks(policy: Policy) -> StateSpaceModel:
    assert policy.model
    fields = {name: np.array(value, float) for name, value in asdict(policy.model).items()}
    for name in "A", "B", "drift":
        fields[name] /= policy.rate
    for name in "input_delays", "output_delays":
        fields[name] *= policy.rate
    return StateSpaceModel(**fields)


def _compute_scales(policy: Policy) -> tuple[Floats, Floats]:
    """Return the half ranges of the states and the controls. Without a limit, use the region that the data covered."""
    limits, n = policy.build_limits(), len(policy.states)
    state_scales = np.subtract(limits.state_high, limits.state_low) / 2
    control_scales = np.subtract(limits.control_high, limits.control_low) / 2
    explored = np.ptp(policy.region, axis=0)[:n]
    state_scales = np.where(state_scales < inf, state_scales, np.where(explored > 0, explored, 1.0))
    efforts = np.abs(policy.gain) @ state_scales
    return state_scales, np.where(control_scales < inf, control_scales, np.where(efforts > 0, efforts, 1.0))


def _compute_plant_responses(model: StateSpaceModel, control_scales: Floats) -> PlantResponses:
    """Return the responses to the scaled controls, at each of HOLD_GAIN_FACTORS."""
    grid = build_frequency_grid([model], LOWEST_FREQUENCY, POINTS_PER_DECADE)
    nominal = PlantResponses.from_models([model], grid)
    responses = np.multiply.outer(HOLD_GAIN_FACTORS, nominal.responses[0] * control_scales)
    return PlantResponses(grid, responses, nominal.pole_phases.repeat(len(responses), axis=0))


def _close_loops(
    plants: PlantResponses, controller: tuple[Floats, Floats, Floats, Floats], control_scales: Floats
) -> LoopResponses:
    A, B, C, D = controller
    if not len(A):  # a static gain: add a decoupled state, as the Schur form needs one
        A, B, C = np.zeros((1, 1)), np.zeros((1, D.shape[1])), np.zeros((len(D), 1))
    return LoopResponses(
        plants, SampledController(A, B, C / control_scales[:, None], D / control_scales[:, None])
    )


def _find_crossover(loops: LoopResponses) -> float:
    """Return the first frequency above the loop gain's peak at which it is under 1, and under half of that peak."""
    gain = compute_max_singular_value(loops.loop_gain[0])
    is_below = (gain < min(1.0, gain.max() / 2)) & (np.arange(len(gain)) > gain.argmax())
    return float(loops.frequencies[is_below.argmax()]) if is_below.any() else pi


def _predict_fall(policy: Policy, model: StateSpaceModel) -> bool:
    """Return False if, at the safe outputs, the model decays without overshoot to a state within its limits."""
    slowest_pole = model.poles[model.poles.real.argmax()]
    if -slowest_pole.real <= MIN_RELEASE_DAMPING * abs(slowest_pole):
        return True
    limits, indices = policy.build_limits(), policy.layout.feedback_indices
    if limits.safe == limits.control_low:  # a heater or a pump, whose linear model does not hold down to 0
        return False
    change = -model.C @ np.linalg.solve(model.A, model.B) @ np.subtract(limits.safe, policy.bias)
    final = np.take(policy.setpoint, indices) + change
    low, high = np.take(limits.state_low, indices), np.take(limits.state_high, indices)
    return bool(np.any((final < low) | (final > high)))
