"""A complete hardware plant kind in one module, as a third party would write it. It has no safety code."""

from typing import Literal

from hil_controller.backends.registry import Backend
from hil_controller.config.plant import HardwareTable
from hil_controller.nodes.plant import SimulatedPlantNodeConfig
from hil_controller.simulation.rig import SimulationConfig
from hil_drivers.capabilities import Capabilities
from hil_drivers.plants.models import LinearPlantModel


class ToyTable(HardwareTable):
    capabilities = Capabilities(is_hardware=True, supports_value_faults=False)
    kind: Literal["toy"]

    def get_default_channels(self):
        return ["angle", "speed"], ["volts"], []

    def get_channel_defaults(self, name):
        return {"rate_of": "angle"} if name == "speed" else {}


class ToyBackend(Backend):
    config_types = {"toy": ToyTable}

    def create_rig_config(self, config, policy):
        """A simulated spring substitutes for the device."""
        bench, B = self.bench, ((0.0,), (20.0,))
        simulation = SimulationConfig(
            plant=LinearPlantModel(((0.0, 1.0), (-20.0, -10.0)), B, B),
            initial=(0.0, 0.0),
            rate=bench.rate,
            seed=bench.seed,
            virtual=False,
            states=tuple(table.build_channel_model(name) for name, table in bench.states.items()),
            controls=tuple(table.build_channel_model(name) for name, table in bench.controls.items()),
            disturbances=(),
        )
        return SimulatedPlantNodeConfig(loop=config, simulation=simulation)
