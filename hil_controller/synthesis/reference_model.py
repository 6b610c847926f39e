"""Designs the feedforward for setpoint moves: a copy of the plant under saturated LQ state feedback.

The copy's control is the feedforward and its output is the reference, so the feedback loop sees only loads and the
model's error, and can be tuned for those alone. The gain minimizes the worst IAE of a setpoint step over the plants
that the data allow, within the bound on overshoot. Units are those of `frequency_response`.
"""

from dataclasses import dataclass, replace
from itertools import product
from math import inf, pi

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.synthesis.frequency_response import SampledController
from hil_controller.synthesis.observer import DesignModel
from hil_controller.synthesis.observer_tuning import map_listed_states
from hil_controller.synthesis.riccati import LinearModel, QuadraticCost, solve_hinf_riccati
from hil_controller.synthesis.uncertain_plant import UncertainPlant

BANDWIDTH_FACTORS = (0.15, 0.3, 0.55, 1.0, 1.7, 3.0)  # of the copy, over the feedback loop's bandwidth
RATE_WEIGHTS = (0.0, 0.5, 1.2, 3.0)  # on the output's derivative, in units of 1 / bandwidth
MIN_DESIGN_STEP = 0.07  # of an output's half range; the step that is optimized if the setpoints span less
MIN_HEADROOM = 0.1  # of a control's half range; the copy can always move, even if the bias is at a limit
UNSTABLE_RATE_FRACTION = 0.05  # of the bandwidth; a faster unstable pole could escape a saturated control
OVERSHOOT_FRACTION = 0.7  # of the bound; the rest is for friction and nonlinearity that no model has
GAIN_ERRORS = (0.9, 1.1)  # factors on the plant's gain that the step must tolerate besides the ensemble
ENSEMBLE_SAMPLE_SIZE = 4  # members on which the step is evaluated
MAX_REDUCTION_COUNT = 8  # of the step, each by a factor of 3, and of the slew, each by 2
STEP_COUNT = 256  # of the simulation
STEPS_PER_RADIAN = 5.0  # of the loop's bandwidth
STEP_UTILIZATION = 0.4  # of an unregulated state's distance to its limit; a reversal doubles it
RAMP_LENGTHS = (0.3, 0.8, 2.0)  # beyond the design step, in such steps; the rate has settled by the last
RAMP_HEADROOM_FRACTION = 0.7  # of a control's or a state's headroom that a long move may use


@dataclass(frozen=True)
class ReferenceDesign:
    sampled_gain: Floats
    low: Floats  # bounds on the feedforward's deviation from its steady value
    high: Floats
    max_step: Floats  # for each regulated output
    slew: Floats  # for each regulated output, per tick
    overshoot: float  # the worst predicted, as a fraction of the step


def compute_design_steps(plant: UncertainPlant) -> Floats:
    """Return the size of the setpoint step that is optimized, for each regulated measurement."""
    return np.maximum(np.ptp(_get_setpoint_shifts(plant), axis=1), MIN_DESIGN_STEP)


def compute_headroom(plant: UncertainPlant, design: DesignModel) -> tuple[Floats, Floats]:
    """Return how far each control can go below and above its steady value, at worst over the setpoint range."""
    limits = np.array([control.limit or (-inf, inf) for control in plant.problem.controls])
    low, high = limits.T / plant.control_scale - plant.bias
    steady = design.steady_state[1][:, :, None] * _get_setpoint_shifts(plant)
    return (
        np.minimum(low - steady.min(axis=2).sum(axis=1), -MIN_HEADROOM),
        np.maximum(high - steady.max(axis=2).sum(axis=1), MIN_HEADROOM),
    )


def design_reference_model(
    plant: UncertainPlant, design: DesignModel, controller: SampledController, bandwidth: float
) -> ReferenceDesign:
    """Choose the copy's gain for a feedback loop that closes at `bandwidth`."""
    max_step, (low, high) = compute_design_steps(plant), compute_headroom(plant, design)
    growth_rate = plant.model.poles.real.max()
    is_unstable, bandwidth = growth_rate > UNSTABLE_RATE_FRACTION * bandwidth, max(bandwidth, growth_rate)
    step, gains = (
        max(1.0, np.round(1 / (STEPS_PER_RADIAN * bandwidth))),
        _list_gains(design, max_step, bandwidth),
    )
    limited_states = _map_limited_states(plant, design)
    for _ in range(MAX_REDUCTION_COUNT):
        simulation = _StepSimulation(design, gains, step, low, high, np.diag(max_step))
        utilization = limited_states @ simulation.states  # by gain, time, state and move
        is_allowed = simulation.is_settled & ~(is_unstable & simulation.is_saturated)
        is_allowed &= np.abs(utilization).max(axis=(1, 2, 3), initial=0.0) < STEP_UTILIZATION
        if is_allowed.any():
            break
        max_step = max_step / 3  # the limits do not allow this step, so more of it becomes a ramp
    else:
        raise PolicyRejectedError(
            "the controls cannot move the setpoint within their limits; check each `limit`"
        )
    iae, overshoot = simulation.evaluate(plant, controller)
    bound = OVERSHOOT_FRACTION * plant.problem.design.max_overshoot
    best = np.lexsort((iae, np.maximum(overshoot, bound), ~is_allowed))[0]
    # A ramp is a sum of small steps: its control is the slew times the integral of a unit step's control.
    efforts = np.hstack([simulation.controls[best] / np.minimum(-low, high)[:, None], utilization[best]])
    effort = np.abs(efforts.sum(axis=0) * step).T
    duration = np.maximum(
        2 * iae[best], effort.max(axis=1).reshape(2, -1).max(axis=0) / RAMP_HEADROOM_FRACTION
    )
    if is_unstable:
        low, high = np.full_like(low, -inf), np.full_like(high, inf)
    # In the linear range, a ramp overshoots no more than a step. The step and the ramp can saturate together, though.
    slew = max_step / duration
    for _ in range(MAX_REDUCTION_COUNT):
        ramps = [np.minimum(length * max_step, slew * step * STEP_COUNT / 2) for length in RAMP_LENGTHS]
        ramp_overshoot = max(
            _StepSimulation(
                design, [gains[best]], step, low, high, np.diag(max_step + ramp), (ramp, slew)
            ).evaluate(plant, controller)[1][0]
            for ramp in ramps
        )
        if ramp_overshoot <= max(bound, overshoot[best]):
            break
        slew = slew / 2
    return ReferenceDesign(
        design.sample_gain(gains[best]),
        low,
        high,
        max_step,
        slew,
        float(max(overshoot[best], ramp_overshoot)),
    )


def _get_setpoint_shifts(plant: UncertainPlant) -> Floats:
    """Return a row for each regulated measurement: the ends of its setpoint range, less its setpoint."""
    states = [plant.problem.layout.measurements[i] for i in plant.regulated]
    ends = np.array([state.setpoint_range or (state.setpoint,) * 2 for state in states])
    return np.asarray(
        (ends - [[state.setpoint] for state in states]) / plant.output_scale[plant.regulated, None]
    )


def _map_limited_states(plant: UncertainPlant, design: DesignModel) -> Floats:
    """Return a row for each unregulated state with a limit: its deviation over its distance to the limit."""
    layout, listed = plant.problem.layout, map_listed_states(plant, design)
    resting = plant.model.output_offset * plant.output_scale @ layout.measurement_matrix
    regulated = [layout.measured_indices[index] for index in plant.regulated]
    rows = [
        listed[i] / np.abs(np.subtract(state.limit, resting[i])).min()
        for i, state in enumerate(layout.states)
        if state.limit and i not in regulated
    ]
    return np.reshape(rows, (-1, len(design.A)))


def _list_gains(design: DesignModel, max_step: Floats, bandwidth: float) -> list[Floats]:
    """Return the LQ gains for each bandwidth and rate weight, with every output measured in its own step."""
    A, B = design.A, design.B
    outputs, gains = design.undelayed_output[design.regulated] / max_step[:, None], []
    for factor, rate_weight in product(BANDWIDTH_FACTORS, RATE_WEIGHTS):
        frequency = factor * bandwidth
        response = outputs @ np.linalg.solve(frequency * (0.5 + 1j) * np.eye(len(A)) - A, B)
        weighted = outputs / np.linalg.svd(response, compute_uv=False).min()
        weighted = np.vstack([weighted, weighted @ A * rate_weight / frequency])
        cost = QuadraticCost(weighted.T @ weighted, np.eye(B.shape[1]), inf, np.zeros(len(A)))
        if solution := solve_hinf_riccati(LinearModel(A, B, B), cost):
            gains.append(solution.K)
    return gains


class _StepSimulation:
    """The copy's response to a step of each regulated output, up and down, under each gain.

    Arrays are indexed by gain, time, channel and move. Each time step lasts `step` ticks. If `ramp` is given, it has
    the last part of each move, and the slew at which the target covers that part.
    """

    def __init__(
        self,
        design: DesignModel,
        gains: list[Floats],
        step: float,
        low: Floats,
        high: Floats,
        moves: Floats,
        ramp: tuple[Floats, Floats] | None = None,
    ) -> None:
        self.design, self.step, self.moves = design, step, np.hstack([moves, -moves])
        (A, B), (X, U) = design.discretize(step), design.steady_state
        K = np.reshape([design.sample_gain(gain, step) for gain in gains], (-1, *B.T.shape))
        x = np.broadcast_to(-X @ self.moves, (len(K), len(A), self.moves.shape[1]))
        states, controls = [], []
        remaining = np.zeros(
            (STEP_COUNT, *self.moves.shape)
        )  # of the move, which the target has yet to cover
        if ramp:
            lengths = np.maximum(ramp[0] - np.outer(step * np.arange(STEP_COUNT), ramp[1]), 0.0)
            remaining = lengths[:, :, None] * np.sign(self.moves)
        for target_state, target_control in zip(-X @ remaining, -U @ remaining):
            w = np.minimum(np.maximum(K @ (target_state - x), low[:, None]), high[:, None]) + target_control
            states.append(x)
            controls.append(w)
            x = A @ x + B @ w
        self.controls, self.steady_control = np.stack(controls, axis=1), U @ self.moves
        self.states = np.stack(states, axis=1)  # deviations from the final state
        self.outputs = design.C @ self.states
        self.steady_output = design.C @ X @ self.moves
        tail = self.outputs[:, -STEP_COUNT // 4 :, design.regulated] / np.diag(moves)[:, None]
        self.is_settled = np.abs(tail).max(axis=(1, 2, 3)) < 0.05
        # A reversal during a move doubles the step.
        self.is_saturated = (2 * np.abs(self.controls) >= np.minimum(-low, high)[:, None]).any(axis=(1, 2, 3))

    def evaluate(self, plant: UncertainPlant, controller: SampledController) -> tuple[Floats, Floats]:
        """Return the IAE (ticks) and the overshoot of each gain, at worst over the plants and the moves.

        On a plant G the output leaves the reference r by (I - G C)^-1 (G u - r), where u is the feedforward.
        """
        length = 2 * STEP_COUNT
        # Half-bin frequencies avoid the poles at zero.
        angles = 2 * pi * (np.arange(STEP_COUNT) + 0.5) / length
        twiddle = np.exp(-1j * pi * np.arange(length) / length)[:, None, None]

        def transform_signal(deviation: Floats, steady: Floats) -> np.ndarray:
            increments = np.diff(deviation + steady, axis=1, prepend=0.0)
            return np.fft.fft(increments * twiddle[:STEP_COUNT], length, axis=1)[:, :STEP_COUNT]

        u = transform_signal(self.controls, self.steady_control)
        r = transform_signal(self.outputs, self.steady_output)
        feedback = controller.compute_frequency_response(angles / self.step)[0]
        nominal = plant.model
        models = [
            *(replace(nominal, B=nominal.B * factor) for factor in GAIN_ERRORS),
            *plant.operating_point_models,
        ]
        models += plant.ensemble[:: max(1, len(plant.ensemble) // ENSEMBLE_SAMPLE_SIZE)]
        models += plant.delay_variants[:1] + plant.delay_variants[-1:]
        regulated, sizes = self.design.regulated, np.abs(self.moves).max(axis=1)[:, None]
        iae, overshoot = np.zeros((2, len(u)))
        for model in models:
            held = model.compute_frequency_response(angles / self.step, self.step)
            loop = np.eye(len(model.C)) - model.compute_frequency_response(angles / self.step, 1.0) @ feedback
            inverse = np.linalg.inv(loop)[:, regulated]
            spectrum = np.einsum("fij,gfjk->gfik", inverse @ held, u) - np.einsum(
                "fij,gfjk->gfik", inverse, r
            )
            increments = 2 * (np.fft.ifft(spectrum, length, axis=1) / twiddle)[:, :STEP_COUNT].real
            errors = (self.outputs[:, :, regulated] + increments.cumsum(axis=1)) / sizes
            iae = np.maximum(iae, self.step * np.abs(errors).sum(axis=(1, 2)).mean(axis=1))
            overshoot = np.maximum(overshoot, (errors * np.sign(self.moves)).max(axis=(1, 2, 3)))
        return iae, overshoot
