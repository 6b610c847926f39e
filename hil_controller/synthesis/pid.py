"""Tunes one PID for each regulated measurement, under the same objective and bounds as the observer design.

    u = kp (b r - y) + ki / s (r - y) - kd s / (1 + filter s) y

The integrator is forward Euler, with back-calculation anti-windup. The policy stores the PID in the form of
`hil_drivers.output_feedback`, with the setpoint weight b as a prefilter, so it deploys like any other.
Units are those of `frequency_response`, except in `PidGains`.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import permutations, product
from math import inf, log

import numpy as np
from msgspec import structs
from scipy.linalg import block_diag

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.synthesis.frequency_response import SampledController
from hil_controller.synthesis.loop_shaping import LoopObjective, tune_controller
from hil_controller.synthesis.observer import DesignModel, ObserverController
from hil_controller.synthesis.operating_points import Equilibrium
from hil_controller.synthesis.policy_builder import CandidatePolicy, build_linear_policy
from hil_controller.synthesis.realization import attach_output_feedback, realize_observer, realize_prefilter
from hil_controller.synthesis.reference_model import (
    compute_design_steps,
    compute_headroom,
)
from hil_controller.synthesis.riccati import QuadraticCost, RiccatiSolution
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_drivers.control_law import to_rows
from hil_drivers.output_feedback import OutputFeedback

# Initial ki / (kp w0), kd w0 / kp and filter w0, for plants with about 45, 90 and 170 degrees of lag at crossover.
INITIAL_SHAPES = ((3.0, 0.1, 0.3), (0.3, 0.3, 0.1), (0.2, 2.0, 0.15))
LOW_GAIN_SHAPE = 0.02, 2.0, 0.1  # stabilizes a double integrator also at a tenth of its gain
TRACKING_FACTOR = 2.5  # the integral time over the tracking time of the anti-windup
INTEGRAL_FACTORS = (1.0, 0.85, 0.7, 0.55)  # on the ki that is best for loads; less may suit setpoint steps
OVERSHOOT_WEIGHT = 20.0  # log IAE per unit of overshoot beyond the bound
OVERSHOOT_FRACTION = 0.85  # of the bound; the rest is for the model's error
SETPOINT_WEIGHTS = np.linspace(0.0, 1.2, 25)
NO_PID_REASON = 'no PID stabilizes all the models that the data allow; try `design.structure = "auto"`'
STEP_COUNT = 600  # of the setpoint step's simulation
STEPS_PER_RADIAN = 20.0  # of the reference frequency


@dataclass(frozen=True)
class PidGains:
    """One loop in parallel form, in the rig's units and seconds."""

    state: str
    kp: float
    ki: float
    kd: float
    filter: float
    setpoint_weight: float


@dataclass(frozen=True)
class _PidFamily:
    """The parameters are the logarithms of factors on `defaults`, which has a row of kp, ki, kd, filter per loop."""

    model: DesignModel
    controls: tuple[int, ...]  # the one that each regulated measurement is paired with
    frequency: float
    defaults: Floats

    def compute_gains(self, parameters: Floats) -> Floats:
        return self.defaults * np.exp(parameters.reshape(self.defaults.shape))

    def build_observer(self, parameters: Floats, step: float = 1.0) -> ObserverController:
        """Return the feedback part for a period of `step` ticks. The states are the integrals, then the filters."""
        kp, ki, kd, filter_time = self.compute_gains(parameters).T
        p, m = len(self.model.C), self.model.B.shape[1]
        sensors, controls = np.eye(p)[self.model.regulated], np.eye(m)[:, self.controls]
        coefficient = 1 - np.exp(-step / filter_time)
        derivative_gain = kd * coefficient / step
        A = block_diag(np.eye(len(kp)), np.diag(1 - coefficient))
        B = np.vstack([-step * ki[:, None] * sensors, coefficient[:, None] * sensors])
        H = np.hstack([controls, controls * derivative_gain])
        D = -controls * (kp + derivative_gain) @ sensors
        tracking = np.vstack(
            [(1 - np.exp(-step * TRACKING_FACTOR * ki / kp))[:, None] * controls.T, 0 * controls.T]
        )
        return ObserverController(A - tracking @ H, B - tracking @ D, tracking, H, D)

    def build_controller(self, parameters: Floats) -> SampledController:
        return self.build_observer(parameters).to_sampled_controller()

    def build_prefilter(self, parameters: Floats, weight: float, step: float = 1.0) -> SampledController:
        """Return F, for which the feedback on F r - y equals the PID: F = (b kp + ki / s) / PID(s)."""
        feedback, regulated = (
            self.build_observer(parameters, step).to_sampled_controller(),
            self.model.regulated,
        )
        kp, B, C = (
            self.compute_gains(parameters)[:, 0],
            feedback.B[:, regulated],
            feedback.C[list(self.controls)],
        )
        inverse = np.linalg.inv(feedback.D[np.ix_(self.controls, regulated)])
        # The filtered reference makes the feedback's output equal b kp r plus the integral of ki r.
        output, feedthrough = -inverse @ C, -inverse * (weight * kp)
        setpoint_input = B * (np.arange(len(B)) < len(kp))[:, None]
        return SampledController(
            feedback.A + B @ output, B @ feedthrough - setpoint_input, output, feedthrough
        )


def design_pid(plant: UncertainPlant) -> tuple[CandidatePolicy, dict[str, dict[str, str | float]]]:
    """Return the policy, and the fields of `PidGains` for each control that has a loop."""
    objective, family, optimum = _tune_feedback(plant)
    problem, options = plant.problem, []
    for factor in INTEGRAL_FACTORS:
        parameters = optimum + np.tile([0.0, log(factor), 0.0, 0.0], len(plant.regulated))
        if evaluation := objective.evaluate(family.build_controller(parameters), family.model):
            overshoot, step_iae, weight = _select_setpoint_weight(plant, family, parameters)
            options.append(
                (evaluation.merit + log(step_iae) + OVERSHOOT_WEIGHT * overshoot, weight, parameters)
            )
    if not options:
        raise PolicyRejectedError(NO_PID_REASON)
    _, weight, parameters = min(options, key=lambda option: option[0])
    n, m = len(problem.states), len(problem.controls)
    gain, integral_gain, gains = np.zeros((m, n)), np.zeros((m, n)), {}
    for j, index, (kp, ki, kd, filter_time) in zip(
        family.controls, plant.regulated, family.compute_gains(parameters)
    ):
        unit, i = plant.control_scale[j] / plant.output_scale[index], problem.layout.measured_indices[index]
        gain[j, i], integral_gain[j, i] = kp * unit, ki * unit * problem.rate
        values = gain[j, i], integral_gain[j, i], kd * unit / problem.rate, filter_time / problem.rate, weight
        gains[problem.controls[j].name] = asdict(PidGains(problem.states[i].name, *map(float, values)))
    # No game is solved, so its weights, value and adversary are zero.
    policy = build_linear_policy(
        structs.replace(problem, disturbances=()),
        QuadraticCost(np.zeros((n, n)), np.zeros((m, m)), inf, np.zeros(n)),
        RiccatiSolution(np.zeros((n, n)), gain, np.zeros((m, n))),
        Equilibrium(np.array([state.setpoint for state in problem.states]), plant.bias * plant.control_scale),
        plant.explored_errors,
    )
    law = OutputFeedback(
        realize_observer(plant, family.build_observer(parameters)),
        realize_prefilter(plant, family.build_prefilter(parameters, weight)),
    )
    policy = attach_output_feedback(plant, policy, law, np.full(len(plant.regulated), inf), family.frequency)
    return CandidatePolicy(structs.replace(policy, integral_gain=to_rows(integral_gain))), gains


def _tune_feedback(plant: UncertainPlant) -> tuple[LoopObjective, _PidFamily, Floats]:
    """For each initial shape, scan the crossover frequency and the signs, and then optimize all gains."""
    q = len(plant.regulated)
    start = np.zeros(4 * q)

    def iter_candidates(
        shape: tuple[float, float, float], frequency: float
    ) -> Iterator[tuple[_PidFamily, Floats]]:
        design = DesignModel.from_model(plant.model, plant.regulated, frequency)
        response = plant.model.compute_frequency_response(np.array([frequency]), 1.0)[0, plant.regulated]
        # Pair for the largest product of gains, which for two loops is the relative gain array's choice.
        controls = max(
            permutations(range(response.shape[1]), q), key=lambda js: abs(response[range(q), js].prod())
        )
        kp = 1 / np.abs(response[range(q), controls] * (1 - 1j * shape[0] + 1j * shape[1]))
        for signs in product((1, -1), repeat=q):
            gains = np.outer(kp * signs, (1.0, shape[0] * frequency, shape[1] / frequency))
            family = _PidFamily(
                design, controls, frequency, np.column_stack([gains, [shape[2] / frequency] * q])
            )
            yield family, start

    shapes = (*INITIAL_SHAPES, LOW_GAIN_SHAPE) if plant.gain_variants else INITIAL_SHAPES
    if not (result := tune_controller(plant, [partial(iter_candidates, shape) for shape in shapes])):
        raise PolicyRejectedError(NO_PID_REASON)
    return result


def _select_setpoint_weight(
    plant: UncertainPlant, family: _PidFamily, parameters: Floats
) -> tuple[float, float, float]:
    """Simulate a step up and down of each setpoint, and find the weight with the least IAE and overshoot.

    Return the larger of its overshoot and the bound, its IAE, and the weight.
    """
    step = max(1.0, np.round(1 / (STEPS_PER_RADIAN * family.frequency)))
    design, observer = family.model, family.build_observer(parameters, step)
    (A, B), sizes = design.discretize(step), compute_design_steps(plant)
    moves, selector = np.hstack([np.diag(sizes), -np.diag(sizes)]), np.eye(len(design.C))[:, design.regulated]
    filters = [family.build_prefilter(parameters, weight, step) for weight in SETPOINT_WEIGHTS]
    drive, feedthrough = (
        np.array([each.B @ moves for each in filters]),
        np.array([each.D @ moves for each in filters]),
    )
    # Each move ends at the far end of the setpoint range, so it starts with the headroom of the near end.
    low, high = (bound[:, None] + design.steady_state[1] @ moves for bound in compute_headroom(plant, design))
    x, z, f = (
        np.zeros((len(filters), size, moves.shape[1])) for size in (len(A), len(observer.F), len(drive[0]))
    )
    outputs = []
    for _ in range(STEP_COUNT):
        outputs.append(design.C @ x)
        e = outputs[-1] - selector @ (filters[0].C @ f + feedthrough)
        u = np.minimum(np.maximum(observer.H @ z + observer.D @ e, low), high)
        z = observer.F @ z + observer.error_input @ e + observer.control_input @ u
        x, f = A @ x + B @ u, filters[0].A @ f + drive
    errors = (selector.T @ np.array(outputs) - moves) / sizes[:, None]
    overshoot = (errors * np.sign(moves)).max(axis=(0, 2, 3))
    bound = OVERSHOOT_FRACTION * plant.problem.design.max_overshoot
    iae = np.abs(errors).sum(axis=(0, 2, 3))
    return min(zip(np.maximum(overshoot, bound).tolist(), iae.tolist(), SETPOINT_WEIGHTS.tolist()))
