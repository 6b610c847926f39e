"""Static input nonlinearities that can precede any synthetic plant."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import tanh

from hil_drivers.plants.models import PlantModel

# Functions of a command in units of the excitation's RMS. Each has unit gain at zero, or outside its dead zone.
INPUT_NONLINEARITIES = {
    "dead zone": lambda v: v - min(max(v, -0.25), 0.25),
    "wide dead zone": lambda v: v - min(max(v, -0.7), 0.7),
    "uneven dead zone": lambda v: v - min(max(v, -0.15), 0.4),
    "soft saturation": lambda v: 1.5 * tanh(v / 1.5),
    "unlogged saturation": lambda v: min(max(v, -1.2), 1.2),
}


@dataclass(frozen=True)
class HammersteinPlant:
    plant: PlantModel
    nonlinearity: Callable[[float], float]
    control_scales: tuple[float, ...]

    def create_dynamics(self):
        """Return the dynamics without the nonlinearity, which define the expected gain."""
        return self.plant.create_dynamics()

    def create_step_function(self, period_s, x, u, a):
        step = self.plant.create_step_function(period_s, x, u, a)

        def compute_effects(u):
            return [scale * self.nonlinearity(v / scale) for v, scale in zip(u, self.control_scales)]

        return lambda x, u, a: step(x, compute_effects(u), a)


def apply_input_nonlinearity(case, nonlinearity):
    return replace(case, plant=HammersteinPlant(case.plant, nonlinearity, case.control_rms))
