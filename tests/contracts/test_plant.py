"""The contract of hil_drivers.plant.Plant and StatefulPlant, on every implementation."""

from typing import get_args

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from hil_drivers.plant import StatefulPlant
from hil_drivers.plants.models import (
    AnyPlantModel,
    ArmModel,
    ExternalModel,
    LinearPlantModel,
    ManipulatorModel,
    MotorModel,
    PendulumModel,
    UserDefinedModel,
)

PERIOD_S = 0.002
USER_PLANTS = """
import control
import numpy as np

def flow(x, u, a):
    return [x[1], u[0] + a[0] - x[0] - x[1] ** 3]

def measure(x, u, a):
    return [x[0] + x[1]]

lag = control.ss([[0, 1], [-4, -1]], [[0], [2]], [[1, 1]], 0)
system = control.nlsys(lambda t, x, u, params: [x[1], u[0] - (1 + 50 * t) * x[0]], states=2, inputs=1)
"""
# Each entry maps the path of USER_PLANTS to a model, its state count and its control count.
MODEL_FACTORIES = {
    "manipulator": lambda path: (ManipulatorModel(), 4, 2),
    "arm": lambda path: (ArmModel(), 4, 2),
    "motor": lambda path: (MotorModel(friction=0.0), 2, 1),
    "pendulum": lambda path: (PendulumModel(), 2, 1),
    "linear": lambda path: (LinearPlantModel(((0, 1), (-4, -1)), ((0,), (2,)), ((0,), (1,))), 2, 1),
    "linear with C": lambda path: (
        LinearPlantModel(((0, 1), (-4, -1)), ((0,), (2,)), ((0,), (1,)), ((1, 1),), (-1, 0)),
        2,
        1,
    ),
    "function with outputs": lambda path: (UserDefinedModel(f"{path}:flow", f"{path}:measure", (-1,)), 2, 1),
    "python-control with outputs": lambda path: (UserDefinedModel(f"{path}:lag", None, (-1, 0)), 2, 1),
    "function": lambda path: (UserDefinedModel(f"{path}:flow"), 2, 1),
    "python-control": lambda path: (UserDefinedModel(f"{path}:system"), 2, 1),
}


class PlantCase:
    def __init__(self, model, state_count, control_count):
        self.model, self.initial_state = model, [0.1 * (i + 1) for i in range(state_count)]
        self.controls, self.disturbances = [3.0] * control_count, [0.1] * control_count

    def create_plant(self):
        zero = [0.0] * len(self.controls)
        return self.model.create_plant(PERIOD_S, self.initial_state, zero, zero)

    def run_steps(self, plant, count):
        for _ in range(count):
            plant.step(self.controls, self.disturbances)
        return list(plant.get_outputs())


@pytest.fixture(params=MODEL_FACTORIES)
def case(request, tmp_path):
    (tmp_path / "plants.py").write_text(USER_PLANTS)
    return PlantCase(*MODEL_FACTORIES[request.param](tmp_path / "plants.py"))


def test_suite_covers_every_model():
    covered = {type(create_model("plants.py")[0]) for create_model in MODEL_FACTORIES.values()}
    assert covered | {ExternalModel} == set(get_args(AnyPlantModel.__value__))


def test_starts_at_the_initial_state(case):
    plant = case.create_plant()
    assert list(plant.get_state()) == case.initial_state
    if case.model.has_output_map():
        assert plant.get_outputs()[0] == pytest.approx(sum(case.initial_state))
    else:
        assert list(plant.get_outputs()) == case.initial_state


def test_reset_repeats_the_trajectory(case):
    plant = case.create_plant()
    initial_outputs, expected = list(plant.get_outputs()), case.run_steps(plant, 20)
    plant.reset()
    assert list(plant.get_outputs()) == initial_outputs
    assert case.run_steps(plant, 20) == expected != initial_outputs


def test_step_does_not_modify_earlier_outputs(case):
    plant = case.create_plant()
    expected, outputs = case.run_steps(plant, 1), plant.get_outputs()
    case.run_steps(plant, 1)
    assert list(outputs) == expected


def test_close_is_idempotent(case):
    plant = case.create_plant()
    plant.close()
    plant.close()


def test_set_state_continues_another_plants_trajectory(case):
    first, second = case.create_plant(), case.create_plant()
    assert isinstance(first, StatefulPlant)
    case.run_steps(first, 20)
    assert first.time_s == pytest.approx(20 * PERIOD_S)
    second.set_state(first.get_state(), first.time_s)
    assert case.run_steps(second, 20) == case.run_steps(first, 20)


def test_step_integrates_the_dynamics(case):
    plant, dynamics = case.create_plant(), case.model.create_dynamics()
    case.run_steps(plant, 20)
    plant.set_state(plant.get_state(), 0.0)
    state = plant.get_state()
    solution = solve_ivp(
        lambda t, x: dynamics(x.tolist(), case.controls, case.disturbances),
        (0.0, PERIOD_S),
        state,
        rtol=1e-9,
    )
    case.run_steps(plant, 1)
    change = np.subtract(plant.get_state(), state)
    assert change == pytest.approx(solution.y[:, -1] - state, rel=5e-3)  # the dynamics are those of t = 0
