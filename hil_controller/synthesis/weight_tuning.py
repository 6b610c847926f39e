"""Tunes the weights of state feedback by loop shaping, under the same objective and bounds as the observer design.

Each parameter is the logarithm of a factor on a default that puts the loop's crossover near a reference frequency w0,
where g_i is the plant's gain to state i at w0:

    Q_ii = (a_i / g_i)^2,  the weight of its integral = Q_ii (b_i w0)^2,  R = I

Units are those of `frequency_response`, except in the cost.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.synthesis.frequency_response import SampledController
from hil_controller.synthesis.loop_shaping import tune_controller
from hil_controller.synthesis.observer import DesignModel
from hil_controller.synthesis.operating_points import OperatingPointSet
from hil_controller.synthesis.riccati import QuadraticCost, solve_hinf_riccati
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_controller.synthesis.weight_selection import design_linear_controller, select_gamma

UNREGULATED_WEIGHT = 0.3  # the default a_i of a state that has no setpoint
INTEGRAL_CORNER = 0.4  # the default b_i


@dataclass(frozen=True)
class _WeightFamily:
    """The parameters are those of each state, and then those of each integrator."""

    model: DesignModel
    plant: UncertainPlant
    point_set: OperatingPointSet
    frequency: float  # w0
    defaults: Floats  # a_i / g_i, in the rig's units

    def build_cost(self, parameters: Floats) -> QuadraticCost:
        plant, n = self.plant, len(self.defaults)
        weights = (self.defaults * np.exp(parameters[:n])) ** 2
        corners = np.zeros(n)
        corners[[state.integral for state in plant.problem.states]] = INTEGRAL_CORNER * np.exp(parameters[n:])
        integral_weights = weights * (corners * self.frequency * plant.problem.rate) ** 2
        cost = QuadraticCost(np.diag(weights), np.diag(plant.control_scale**-2.0), inf, integral_weights)
        return select_gamma(self.point_set, cost)

    def build_controller(self, parameters: Floats) -> SampledController | None:
        cost = self.build_cost(parameters)
        if not (riccati := solve_hinf_riccati(self.point_set.design_model, cost)):
            return None
        controller = design_linear_controller(self.point_set, cost, riccati.K)
        return self.plant.normalize_controller(SampledController(*controller.state_space))


def tune_cost(point_set: OperatingPointSet, plant: UncertainPlant) -> QuadraticCost | None:
    """Return the weights whose Riccati gain on `point_set` rejects loads best on `plant`; None if none stabilizes."""
    states, layout = plant.problem.states, plant.problem.layout
    factors = np.full(len(states), UNREGULATED_WEIGHT)
    factors[np.take(layout.measured_indices, plant.regulated)] = 1.0
    start = np.zeros(len(states) + sum(state.integral for state in states))

    def iter_candidates(frequency: float) -> Iterator[tuple[_WeightFamily, Floats]]:
        model = DesignModel.from_model(plant.model, plant.regulated, frequency)
        gains = (plant.compute_gains(frequency) * plant.output_scale)[layout.source_indices[: len(states)]]
        gains[layout.derived_indices] *= frequency * plant.problem.rate
        yield _WeightFamily(model, plant, point_set, frequency, factors / gains), start

    result = tune_controller(plant, [iter_candidates])
    return result[1].build_cost(result[2]) if result else None
