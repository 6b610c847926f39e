"""Tunes a controller's parameters for load rejection, within bounds on sensitivity, noise and robustness.

It minimizes the exact penalty function

    log IAE + sum over the constraints c of weight[c] * max(0, max over frequency of log(c / bound[c]))

by sequential linear programming in a trust region. A bound is exceeded only where meeting it would cost more than
`weight` percent of IAE for each percent. Units are those of `frequency_response`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf, pi
from typing import Protocol

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import Complexes
from hil_controller.control.problem import DesignGoals
from hil_controller.synthesis.frequency_response import (
    LoopResponses,
    PlantResponses,
    SampledController,
    build_frequency_grid,
    compute_max_singular_value,
)
from hil_controller.synthesis.observer import DesignModel
from hil_controller.synthesis.uncertain_plant import UncertainPlant

# Penalty weights, in d log IAE / d log bound. On plants that can meet the bounds the slopes are under 10, 2 and 3.
SENSITIVITY_WEIGHT, NOISE_WEIGHT, ROBUSTNESS_WEIGHT, BANDWIDTH_WEIGHT = 25.0, 6.0, 25.0, 10.0
ENSEMBLE_SENSITIVITY_FACTOR = 1.08  # over the bound; the ensemble's members are about two standard errors out
VARIANT_SENSITIVITY_FACTOR = 1.35  # over the bound; such a delay or gain is possible, but not expected
SENSITIVITY_CEILING, CEILING_FACTOR = (
    2.3,
    1.25,
)  # on any model: this, or the factor over the bound; the gate allows more
UNATTAINED_FACTOR = 1.02  # a nominal peak this far over its bound shows that the plant cannot meet it
RAISED_BOUND_FACTOR = 1.12  # over the lowest peak that was attained, which leaves room for integral action
# A stiff loop pulls a pole onto an antiresonance, where the sensor is still but the load rings.
MIN_DAMPING, DAMPING_WEIGHT = (
    0.05,
    4.0,
)  # damping ratio of each pole that feedback has moved, and its penalty weight
UNMOVED_POLE_DISTANCE = 0.2  # from an open-loop pole, relative to the pole's frequency
# The error bound is at the 99% level. An error of this fraction of it, with the worst phase, may raise the peak
# sensitivity to this multiple of its bound: 2.5 by default. Where |S| is 1, the small-gain test then gives 0.75.
ERROR_FRACTION, PERTURBED_SENSITIVITY_FACTOR = 0.8, 2.5 / 1.6
# The gain to the regulated sensors at crossover. A faster loop saturates on any error above this, and its phase lag
# then sustains an oscillation. Noise sets no such bound where a sensor is nearly exact.
MIN_AUTHORITY = 0.005
NOISE_CREST_FACTOR = 3.0  # peak over RMS, which Gaussian noise passes on one side in 0.1% of the ticks
NOISE_FRACTION = 0.92  # of the bound; the rest allows for the error of the noise estimate
OUTPUT_LOAD_WEIGHT = 0.15  # of log IAE; a load may enter anywhere between the input and a sensor
MAX_REFINEMENT_PENALTY = 1.0  # 4% of a bound; the fine grid has then found a peak that the coarse one missed
POINTS_PER_DECADE = 24
STEP_DOUBLINGS = 3  # the IAE is integrated in 2^3 steps per octave of time
HORIZON_RECORDS = 30.0  # that integral ends after this multiple of the duration of the data
MAX_REFERENCE_FREQUENCY = 0.4  # rad per tick; the hold alone takes 0.2 rad of phase there
SCAN_RATIO = 1.7  # between the reference frequencies that are tried
SCAN_PENALTY_FACTOR = 0.2  # the scan discounts a violated bound, since the optimization will repair it
DIFFERENCE_STEP = 0.02  # of a parameter, which is the logarithm of a weight
INITIAL_RADIUS, MIN_RADIUS = 0.7, 0.03  # of the trust region, in the same units
MAX_PARAMETER = 7.0  # in magnitude; a weight this far from its default has no more effect
MAX_ITERATION_COUNT = 30
MIN_PREDICTED_DECREASE = 0.004  # of log IAE
CRITICAL_FRACTION = 0.85  # of the peak sensitivity; only models that reach it are differentiated
# A constraint further below its bound, in log, is left out of the linear program.
ACTIVE_CONSTRAINT_RANGE = 0.7


class ControllerFamily(Protocol):
    """Controllers that depend smoothly on a few parameters, each the logarithm of a factor on a default."""

    @property
    def model(self) -> DesignModel:
        """The rational model on which the IAE is computed."""

    def build_controller(self, parameters: Floats) -> SampledController | None:
        """Return None if the parameters give no controller."""


@dataclass(frozen=True)
class Evaluation:
    log_iae: float
    peak_sensitivity: float  # of the nominal model
    constraints: tuple[Floats, ...]  # for each weight, log(value / bound) at each frequency
    weights: tuple[float, ...]
    critical_plants: list[
        int
    ]  # indices of the nominal model and of those that set the sensitivity near its peak

    @property
    def penalty(self) -> float:
        return float(sum(w * max(c.max(), 0.0) for w, c in zip(self.weights, self.constraints)))

    @property
    def merit(self) -> float:
        return self.log_iae + self.penalty


class LoopObjective:
    """Evaluates controllers on one uncertain plant."""

    def __init__(self, plant: UncertainPlant, max_sensitivity: float, frequencies: Floats) -> None:
        self.plant, self.max_sensitivity = plant, max_sensitivity
        self._responses = PlantResponses.from_models(plant.models, frequencies)
        self._error_bound = plant.compute_error_bound(frequencies)
        self._open_loop_poles = plant.model.poles
        gains = np.linalg.norm(self._responses.responses[0][:, plant.regulated], axis=(1, 2))
        self._max_crossover = frequencies[gains >= MIN_AUTHORITY * min(gains.max(), 1.0)][-1]
        if bandwidth := plant.problem.design.bandwidth:
            self._max_crossover = 2 * pi * bandwidth / plant.problem.rate
        self._max_noise = _compute_max_noise(plant)
        factors = (
            [1.0] * (1 + len(plant.operating_point_models))
            + [ENSEMBLE_SENSITIVITY_FACTOR] * len(plant.ensemble)
            + [VARIANT_SENSITIVITY_FACTOR] * (len(plant.gain_variants) + len(plant.delay_variants))
        )
        self._perturbed_ceiling = PERTURBED_SENSITIVITY_FACTOR * max(
            max_sensitivity, DesignGoals().max_sensitivity
        )
        ceiling = max(SENSITIVITY_CEILING, CEILING_FACTOR * max_sensitivity)
        self._sensitivity_bounds = np.minimum(max_sensitivity * np.array(factors), ceiling)[:, None]

    def evaluate(
        self, controller: SampledController | None, design: DesignModel, plants: list[int] | None = None
    ) -> Evaluation | None:
        """Evaluate on the models with these indices, or on all. Return None unless all of them are stabilized."""
        plants = plants or list(range(len(self._sensitivity_bounds)))
        if controller is None:
            return None
        loops = LoopResponses(self._responses.select_plants(plants), controller)
        if not loops.is_stable.all():
            return None
        gains = loops.sensitivity_gain / self._sensitivity_bounds[plants]
        worst_gains = gains.max(axis=0)
        critical = {0, *gains.argmax(axis=0)[worst_gains > CRITICAL_FRACTION * worst_gains.max()].tolist()}
        closed_loop, loads = _close_loop(controller, design)
        noise = np.append(
            loops.compute_control_noise(self.plant.noise_rms),
            loops.compute_hunting_noise(self.plant.undithered_steps),
        )
        # Under the error, the sensitivity is at most |S| / (1 - uncertainty gain).
        uncertainty_gain = ERROR_FRACTION * loops.compute_uncertainty_gain(self._error_bound)
        sensitivity = np.maximum(loops.sensitivity_gain[0], 1.0)
        ratios = {
            "sensitivity": worst_gains,
            "noise": noise / self._max_noise,
            "robustness": uncertainty_gain / np.maximum(1 - sensitivity / self._perturbed_ceiling, 0.1),
            "damping": np.array([MIN_DAMPING / _compute_min_damping(closed_loop, self._open_loop_poles)]),
        }
        weights = [SENSITIVITY_WEIGHT, NOISE_WEIGHT, ROBUSTNESS_WEIGHT, DAMPING_WEIGHT, BANDWIDTH_WEIGHT]
        gain = compute_max_singular_value(loops.loop_gain[0])
        at_crossover = np.exp(np.interp(np.log(self._max_crossover), np.log(loops.frequencies), np.log(gain)))
        ratios["bandwidth"] = np.append(gain[loops.frequencies > self._max_crossover], at_crossover)
        with np.errstate(all="ignore"):  # the loop on the rational model may diverge
            log_iae = _compute_log_iae(closed_loop, loads, design, self.plant.record_length)
        constraints = tuple(np.log(np.maximum(ratio, 1e-12)) for ratio in ratios.values())
        evaluation = Evaluation(
            log_iae,
            float(loops.sensitivity_gain[0].max()),
            constraints,
            tuple(weights),
            [plants[i] for i in sorted(critical)],
        )
        return evaluation if np.isfinite(log_iae) else None


def tune_controller[Family: ControllerFamily](
    plant: UncertainPlant, scans: Iterable[Callable[[float], Iterable[tuple[Family, Floats]]]]
) -> tuple[LoopObjective, Family, Floats] | None:
    """Return the objective that was met, the best family and its parameters; None if no start is stabilizing.

    Each scan gives, for a reference frequency, families with their initial parameters. The best start of each scan
    is optimized. The best result is tuned again on the gate's finer grid if that shows a missed peak, or to a higher
    bound on the sensitivity if the plant cannot meet it.
    """
    bound = plant.problem.design.max_sensitivity
    objective = LoopObjective(
        plant, bound, build_frequency_grid([plant.model], plant.lowest_frequency, POINTS_PER_DECADE)
    )
    starts = filter(None, (_find_best_start(objective, scan) for scan in scans))
    results = [(family, *_tune_parameters(objective, family, start)) for family, start in starts]
    if not results:
        return None
    family, parameters, evaluation = min(results, key=lambda result: result[2].merit)
    peak = evaluation.peak_sensitivity
    if is_raised := peak > UNATTAINED_FACTOR * bound:
        bound = min(RAISED_BOUND_FACTOR * peak, SENSITIVITY_CEILING if peak < SENSITIVITY_CEILING else inf)
    objective = LoopObjective(plant, bound, plant.fine_grid)
    refined = objective.evaluate(family.build_controller(parameters), family.model)
    if refined and (is_raised or refined.penalty > evaluation.penalty + MAX_REFINEMENT_PENALTY):
        parameters = _tune_parameters(objective, family, parameters)[0]
    return objective, family, parameters


def _find_best_start[Family: ControllerFamily](
    objective: LoopObjective, scan: Callable[[float], Iterable[tuple[Family, Floats]]]
) -> tuple[Family, Floats] | None:
    best, best_merit, frequency = None, inf, MAX_REFERENCE_FREQUENCY
    is_too_slow = False
    while frequency * objective.plant.record_length > 1 and not is_too_slow:
        log_iaes = []
        for family, start in scan(frequency):
            if evaluation := objective.evaluate(family.build_controller(start), family.model):
                merit = evaluation.log_iae + SCAN_PENALTY_FACTOR * evaluation.penalty
                log_iaes.append(evaluation.log_iae)
                if merit < best_merit:
                    best, best_merit = (family, start), merit
        is_too_slow = min(log_iaes, default=-inf) > best_merit
        frequency /= SCAN_RATIO
    return best


def _tune_parameters(
    objective: LoopObjective, family: ControllerFamily, start: Floats
) -> tuple[Floats, Evaluation]:
    """Return the best parameters and their evaluation. `start` must be stabilizing."""

    def evaluate(parameters: Floats, plants: list[int] | None = None) -> Evaluation | None:
        return objective.evaluate(family.build_controller(parameters), family.model, plants)

    parameters, radius = start, np.full(len(start), INITIAL_RADIUS)
    current, previous_step = evaluate(start), np.zeros(len(start))
    assert current is not None
    for _ in range(MAX_ITERATION_COUNT):
        offsets = DIFFERENCE_STEP * np.eye(len(start) + 1, len(start), k=-1)
        center, *moved = (evaluate(parameters + offset, current.critical_plants) for offset in offsets)
        assert center is not None
        differences = center, [neighbor or center for neighbor in moved]
        while radius.max() > MIN_RADIUS:
            low, high = (
                np.maximum(-radius, -MAX_PARAMETER - parameters),
                np.minimum(radius, MAX_PARAMETER - parameters),
            )
            step, predicted_merit = _solve_linear_program(current, *differences, low, high)
            if current.merit - predicted_merit < MIN_PREDICTED_DECREASE:
                return parameters, current
            trial = evaluate(parameters + step)
            if trial and trial.merit > current.merit:
                # Second-order correction: return to the constraints, whose curvature the step has ignored.
                step = step + _solve_linear_program(trial, *differences, low / 3, high / 3)[0]
                trial = evaluate(parameters + step)
            if trial and trial.merit < current.merit:
                break
            radius = radius / 2.5
        else:
            break
        assert trial is not None
        # A parameter that reverses has passed its optimum; one that keeps its direction has not reached it.
        radius = np.minimum(radius * np.where(step * previous_step < 0, 0.6, 1.3), 2 * INITIAL_RADIUS)
        parameters, current, previous_step = parameters + step, trial, step
    return parameters, current


def _solve_linear_program(
    origin: Evaluation, center: Evaluation, moved: list[Evaluation], low: Floats, high: Floats
) -> tuple[Floats, float]:
    """Minimize the merit at `origin`, linearized by the differences of `moved` from `center`.

    Return the step and the predicted merit.
    """
    rows, limits = [], []
    for index, values in enumerate(origin.constraints):
        active = values > min(values.max(), 0.0) - ACTIVE_CONSTRAINT_RANGE
        jacobian = np.transpose([each.constraints[index] - center.constraints[index] for each in moved])[
            active
        ]
        slack = np.broadcast_to(-np.eye(len(center.weights))[index], (len(jacobian), len(center.weights)))
        rows.append(np.hstack([jacobian / DIFFERENCE_STEP, slack]))
        limits.append(-values[active])
    gradient = [(each.log_iae - center.log_iae) / DIFFERENCE_STEP for each in moved]
    slack_count = len(center.weights)
    result = milp(  # with no integer variable; it has a third of the overhead of linprog
        [*gradient, *center.weights],
        constraints=LinearConstraint(np.vstack(rows), ub=np.concatenate(limits)),
        bounds=Bounds([*low, *[0.0] * slack_count], [*high, *[inf] * slack_count]),
        options={"presolve": False},
    )
    return (
        (result.x[: len(moved)], origin.log_iae + result.fun)
        if result.success
        else (np.zeros(len(moved)), inf)
    )


def _close_loop(controller: SampledController, design: DesignModel) -> tuple[Floats, Floats]:
    """Return the closed loop's state matrix, and its input matrix for loads at the controls and at the sensors."""
    n, m = design.B.shape
    A, B, C = design.augmented[0][:n, :n], design.augmented[1][:n], design.C
    size = n + len(controller.A)
    closed, loads = np.empty((size, size)), np.zeros((size, m + len(C)))
    loads[:n, :m], loads[:n, m:], loads[n:, m:] = B, B @ controller.D, controller.B
    closed[:, :n], closed[:n, n:], closed[n:, n:] = loads[:, m:] @ C, B @ controller.C, controller.A
    closed[:n, :n] += A
    return closed, loads


def _compute_min_damping(closed: Floats, open_loop_poles: Complexes) -> float:
    """Return the least damping ratio of the oscillatory poles that are not the plant's own."""
    eigenvalues = np.linalg.eigvals(closed)
    poles = np.log(eigenvalues[eigenvalues.imag > 0].astype(complex))
    is_moved = np.abs(poles[:, None] - open_loop_poles).min(axis=1) > UNMOVED_POLE_DISTANCE * np.abs(poles)
    return float(max(np.min(-poles.real / np.abs(poles), initial=1.0, where=is_moved), 1e-6))


def _compute_max_noise(plant: UncertainPlant) -> float:
    """Return the bound on the RMS control noise. Near a limit it is lower, since clipped noise opens the loop."""
    goal = plant.problem.design.max_control_noise
    clearances = [
        min(bias - control.limit[0] / scale, control.limit[1] / scale - bias)
        for control, bias, scale in zip(plant.problem.controls, plant.bias, plant.control_scale)
        if control.limit
    ]
    bounds = [clearance / NOISE_CREST_FACTOR for clearance in clearances if clearance > 0]
    return NOISE_FRACTION * max(min([goal, *bounds]), goal / NOISE_CREST_FACTOR)


def _compute_log_iae(closed: Floats, loads: Floats, design: DesignModel, record_length: float) -> float:
    """Return the weighted mean of log IAE of the regulated errors, for steps at the inputs and at the sensors.

    The time step doubles with each octave of time, so the cost is logarithmic in the horizon.
    """
    n, m = design.B.shape
    # The deviation from the final state decays freely, and the final error is zero.
    deviation = np.linalg.solve(closed - np.eye(len(closed)), loads)
    # Row k maps the deviation to a regulated error after k time steps.
    rows, transition = np.zeros((len(design.regulated), len(closed))), closed
    rows[:, :n] = design.C[design.regulated]
    for _ in range(STEP_DOUBLINGS):
        rows, transition = np.concatenate([rows, rows @ transition]), transition @ transition
    octaves, shape = [rows], (2, 2**STEP_DOUBLINGS // 2, 2, len(design.regulated), len(closed))
    while 2 ** (len(octaves) + STEP_DOUBLINGS - 1) < HORIZON_RECORDS * record_length:
        octaves.append(rows @ transition)
        rows = np.concatenate([rows, octaves[-1]]).reshape(shape)[:, :, 0].reshape(rows.shape)
        transition = transition @ transition
    steps = 2.0 ** np.maximum(np.arange(len(octaves)) - 1, 0)
    total = steps @ np.abs(np.array(octaves) @ deviation).sum(axis=1)
    if not np.isfinite(total).all():
        return inf
    input_iae, output_iae = np.log(total[:m].sum()), np.log(total[m:][total[m:] > 0]).mean()
    return float((1 - OUTPUT_LOAD_WEIGHT) * input_iae + OUTPUT_LOAD_WEIGHT * output_iae)
