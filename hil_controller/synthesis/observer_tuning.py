"""Chooses the game's weights and the Kalman filter's noise intensities by loop shaping.

Each parameter is the logarithm of a factor on a default that puts the loop's crossover near a reference frequency
w0, where g_i is the plant's gain to measurement i at w0:

    game    Q = sum over i of (a_i y_i / g_i)^2 + (a_i b y_i' / (g_i w0))^2,  R = I,  gamma^2 = 1 + c
    filter  white noise at the plant's input, on its derivative, on the rate of each load and of each measurement
            offset, and on each measurement in proportion to g_i

The adversary acts at the controls. Units are those of `frequency_response`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from math import exp, sqrt

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.problem import MORE_EXCITATION_HINT, PolicyRejectedError
from hil_controller.synthesis.frequency_response import SampledController
from hil_controller.synthesis.loop_shaping import tune_controller
from hil_controller.synthesis.observer import DesignModel, ObserverController, compute_kalman_gain
from hil_controller.synthesis.riccati import LinearModel, QuadraticCost, RiccatiSolution, solve_hinf_riccati
from hil_controller.synthesis.uncertain_plant import UncertainPlant

INITIAL_SEPARATION = 2.0  # log of the factor on the faster part's weights
REDUCED_WEIGHT = -5.0  # likewise, on a sensor that a start hardly uses
DEFAULT_GAMMA_EXCESS = 3.0  # c; gamma = 2 raises the gain by up to a third over the LQ gain
DEFAULT_RATE_WEIGHT = 0.5  # b
DEFAULT_MEASUREMENT_NOISE = 0.3  # over g_i; makes the filter about twice as fast as the regulator
DEFAULT_LOAD_RATE = 0.7  # over w0
DEFAULT_DERIVATIVE_NOISE = 0.2  # times w0


@dataclass(frozen=True)
class ObserverDesign:
    """The controllers for one reference frequency, as a function of the parameters."""

    model: DesignModel
    frequency: float  # w0
    gains: Floats  # g_i
    fixed_cost: QuadraticCost | None  # the user's weights, if given
    _regulators: dict[bytes, Floats | None] = field(default_factory=dict)
    _filters: dict[bytes, Floats] = field(default_factory=dict)

    @classmethod
    def from_plant(cls, plant: UncertainPlant, frequency: float) -> ObserverDesign:
        model = DesignModel.from_model(plant.model, plant.regulated, frequency)
        return cls(model, frequency, plant.compute_gains(frequency), _convert_given_weights(plant, model))

    @property
    def regulator_parameter_count(self) -> int:
        return 0 if self.fixed_cost else len(self.gains) + 2

    @property
    def parameter_count(self) -> int:
        has_offsets = len(self.model.regulated) < len(self.gains)
        return self.regulator_parameter_count + len(self.gains) + 2 + has_offsets

    def get_initial_parameters(self, *, is_regulator_faster: bool) -> Floats:
        """Separate the two speeds, which recovers the margins of the slower part (loop transfer recovery)."""
        p, count = len(self.gains), self.regulator_parameter_count
        parameters = np.zeros(self.parameter_count)
        if is_regulator_faster:
            parameters[:p], parameters[count : count + p] = INITIAL_SEPARATION, -1.0
        else:
            parameters[:count], parameters[count : count + p] = -1.0, INITIAL_SEPARATION
        return parameters

    def reduce_sensor_weights(self, parameters: Floats, retained_sensors: list[int]) -> Floats:
        """Rely little on derivatives and on the other sensors. With none retained, only integral action remains.

        A sensor whose gain does not roll off would otherwise keep the controller active up to the Nyquist frequency.
        """
        p, count, reduced = len(self.gains), self.regulator_parameter_count, parameters.copy()
        sensors = np.delete(np.arange(p), retained_sensors)
        indices = np.append(sensors, p)  # the weight on the derivative follows those on the sensors
        reduced[indices if count else []], reduced[count + indices] = REDUCED_WEIGHT, REDUCED_WEIGHT
        return reduced

    def reduce_integral_action(self, parameters: Floats) -> Floats:
        """Estimate loads slowly, so that the loop on a double integrator is also stable at a far lower gain."""
        reduced = parameters.copy()
        reduced[self.regulator_parameter_count + len(self.gains) + 1] = REDUCED_WEIGHT / 2
        return reduced

    def build_cost(self, parameters: Floats) -> QuadraticCost:
        if self.fixed_cost:
            return self.fixed_cost
        model, p = self.model, len(self.gains)
        outputs = model.undelayed_output * (np.exp(parameters[:p]) / self.gains)[:, None]
        rates = outputs @ model.A * (DEFAULT_RATE_WEIGHT * exp(parameters[p]) / self.frequency)
        gamma = sqrt(1 + DEFAULT_GAMMA_EXCESS * exp(parameters[p + 1] / 2))
        Q = outputs.T @ outputs + rates.T @ rates
        return QuadraticCost(Q, np.eye(model.B.shape[1]), gamma, np.zeros(len(Q)))

    def solve_game(self, parameters: Floats) -> RiccatiSolution | None:
        return solve_hinf_riccati(
            LinearModel(self.model.A, self.model.B, self.model.B), self.build_cost(parameters)
        )

    def compute_kalman_gain(self, parameters: Floats) -> Floats:
        model, factors = self.model, np.exp(parameters[self.regulator_parameter_count :])
        (p, n), q = model.C.shape, len(model.regulated)
        B = model.augmented[1][:n]
        noise = DEFAULT_MEASUREMENT_NOISE * self.gains / factors[:p]
        derivative = model.A @ B * (DEFAULT_DERIVATIVE_NOISE * factors[p] / self.frequency)
        load_rate = DEFAULT_LOAD_RATE * factors[p + 1] * self.frequency
        constant_rates = noise * self.frequency * DEFAULT_LOAD_RATE * factors[-1]
        m, offset_rates = (
            B.shape[1],
            [rate for i, rate in enumerate(constant_rates) if i not in model.regulated],
        )
        process = np.zeros((n + p, 2 * m + p))
        process[:n, :m], process[:n, m : 2 * m] = B, derivative
        process[n:, 2 * m :] = np.diag([load_rate] * q + offset_rates)
        return compute_kalman_gain(model, process, noise)

    def build_controller(self, parameters: Floats) -> SampledController | None:
        """A finite difference changes the regulator or the filter, so each is cached separately."""
        count = self.regulator_parameter_count
        regulator_key, filter_key = parameters[:count].tobytes(), parameters[count:].tobytes()
        try:
            if regulator_key not in self._regulators:
                solution = self.solve_game(parameters)
                self._regulators[regulator_key] = self.model.sample_gain(solution.K) if solution else None
            if filter_key not in self._filters:
                self._filters[filter_key] = self.compute_kalman_gain(parameters)
        except np.linalg.LinAlgError:
            return None
        gain, kalman_gain = self._regulators[regulator_key], self._filters[filter_key]
        if gain is None or not np.isfinite(kalman_gain).all():
            return None
        return ObserverController.from_gains(self.model, gain, kalman_gain).to_sampled_controller()


def tune_observer_design(plant: UncertainPlant) -> tuple[ObserverDesign, Floats]:
    """Return the best design and its parameters.

    The merit has two basins: a fast regulator on a slower filter, and the reverse. In each, scan the reference
    frequency, and then optimize all parameters from the best.
    """

    get_design = cache(partial(ObserverDesign.from_plant, plant))

    def iter_candidates(
        is_regulator_faster: bool, frequency: float
    ) -> Iterator[tuple[ObserverDesign, Floats]]:
        design = get_design(frequency)
        start = design.get_initial_parameters(is_regulator_faster=is_regulator_faster)
        yield design, start
        yield design, design.reduce_sensor_weights(start, [])
        if plant.gain_variants:
            yield design, design.reduce_integral_action(start)
        if len(plant.regulated) < len(design.gains):
            yield design, design.reduce_sensor_weights(start, plant.regulated)

    basins = (False, True) if plant.problem.Q is None else (False,)
    if not (result := tune_controller(plant, [partial(iter_candidates, basin) for basin in basins])):
        raise PolicyRejectedError(
            f"no controller stabilizes all the models that the data allow; {MORE_EXCITATION_HINT}",
            needs_more_data=True,
        )
    return result[1:]


def map_listed_states(plant: UncertainPlant, model: DesignModel) -> Floats:
    """Return the matrix from the design model's state to the bench's states, in the rig's units."""
    layout = plant.problem.layout

    def build_row(index: int) -> Floats:
        if (source := layout.derived_from[index]) >= 0:
            return np.asarray(build_row(source) @ model.A * plant.problem.rate)
        measurement = layout.measured_indices.index(index)
        return np.asarray(model.undelayed_output[measurement] * plant.output_scale[measurement])

    return np.array([build_row(index) for index in range(layout.state_count)])


def _convert_given_weights(plant: UncertainPlant, model: DesignModel) -> QuadraticCost | None:
    """Express the bench's Q, R and gamma on the design model. Without R, each control is weighted by its range."""
    problem, scale = plant.problem, plant.control_scale
    if problem.Q is None:
        return None
    listed = map_listed_states(plant, model)
    R = np.array(problem.R) * np.outer(scale, scale) if problem.R else np.eye(len(scale))
    gamma = (
        problem.gamma * scale.min()
        if problem.gamma
        else sqrt((1 + DEFAULT_GAMMA_EXCESS) * np.linalg.norm(R, 2))
    )
    return QuadraticCost(listed.T @ np.array(problem.Q) @ listed, R, gamma, np.zeros(len(model.A)))
