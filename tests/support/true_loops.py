"""Known linear plants, identification results that describe them, and their loops with a policy."""

import control
import numpy as np

from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.problem import DesignGoals, LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.control.state_space import build_law_matrices
from hil_controller.identification.state_space_result import (
    FrequencyUncertainty,
    StateSpaceIdentification,
    ValidationSeries,
)
from hil_controller.synthesis.uncertain_plant import UncertainPlant

RATE = 100.0  # Hz
SAMPLE_COUNT = 20_000


def build_model(system, delay=0.0):
    """Convert a python-control system. `delay` is in seconds, at every input."""
    system = control.ss(system)
    p, m, n = system.noutputs, system.ninputs, system.nstates
    return StateSpaceModel(
        system.A, system.B, system.C, np.full(m, delay), np.zeros(p), np.zeros(m), np.zeros(p), np.zeros(n)
    )


def build_uncertain_plant(model, *, goals=None, regulated=(0,), excited_up_to=np.inf, rate=RATE, **fields):
    """Describe `model` as if it were identified within 1% up to `excited_up_to` rad/s, and not at all above."""
    p, m = len(model.C), model.B.shape[1]
    problem = LearningProblem(
        rate=rate,
        states=tuple(State(name=f"y{i}", limit=(-10.0, 10.0), integral=i in regulated) for i in range(p)),
        controls=tuple(Control(name=f"u{j}", limit=(-10.0, 10.0)) for j in range(m)),
        design=goals or DesignGoals(),
    )
    frequencies = np.geomspace(np.pi * rate / SAMPLE_COUNT, np.pi * rate, 300)
    gain = np.abs(model.compute_frequency_response(frequencies, 1 / rate))
    bound = np.where((frequencies <= excited_up_to)[:, None, None], 0.01 * gain, np.inf)
    samples = np.array([[-1.0], [1.0]])
    identification = {
        "output_names": problem.layout.measurement_names,
        "input_names": problem.layout.control_names,
        "model": model,
        "ensemble": (),
        "operating_point_models": (),
        "uncertainty": FrequencyUncertainty(
            frequencies, bound, bound, 0j * gain, ((0.0, excited_up_to),) * m
        ),
        "noise_rms": np.full(p, 0.005),
        "quantization_step": np.zeros(p),
        "fit": np.ones(p),
        "validation": ValidationSeries(
            samples[:, 0], samples * np.ones(m), *[samples * np.ones(p)] * 2, np.inf
        ),
        "clock_corrections": (),
        "is_delay_ambiguous": False,
        "is_delay_verified": True,
        "friction": (),
        "input_curves": {},
        "sample_period": 1 / rate,
        "sample_count": SAMPLE_COUNT,
    }
    return UncertainPlant.from_identification(problem, StateSpaceIdentification(**identification | fields))


def sample_plant(model, rate):
    sampled = model.discretize(1 / rate).absorb_delays()
    return control.ss(sampled.A, sampled.B, sampled.C, 0, 1 / rate)


def build_law(policy):
    """Return the controller for which u = -law(y)."""
    return control.ss(*build_law_matrices(policy), 1 / policy.rate)


def measure_true_loop(model, policy):
    """Return whether the policy stabilizes `model`, and its peak sensitivity, both by python-control."""
    plant, law = sample_plant(model, policy.rate), build_law(policy)
    ranges = np.diag([np.ptp(each.limit) for each in policy.controls])
    loop = np.linalg.inv(ranges) * law * plant * ranges
    sensitivity = control.feedback(control.ss([], [], [], np.eye(len(ranges)), loop.dt), loop)
    response = sensitivity(np.exp(1j * np.geomspace(1e-4, np.pi, 1200)), squeeze=False)
    return bool(np.abs(sensitivity.poles()).max() < 1), float(np.linalg.norm(response, 2, axis=(0, 1)).max())


def simulate_loop(model, policy, setpoints, loads):
    """Run the policy's own control step on `model` from rest. Return the outputs and the controls, a row a tick."""
    plant, controller = sample_plant(model, policy.rate), policy.controller()
    x, outputs, controls = np.zeros(plant.nstates), [], []
    for setpoint, load in zip(setpoints, loads):
        controller.set_reference({"y0": setpoint})
        outputs.append(plant.C @ x)
        controls.append(controller.step(outputs[-1]))
        x = plant.A @ x + plant.B @ (controls[-1] + load)
    return np.array(outputs), np.array(controls)
