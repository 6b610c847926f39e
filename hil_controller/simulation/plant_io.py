"""A plant with the models of its sensors and actuators, for the host loop and the emulated board."""

from collections.abc import Sequence
from math import inf, isnan

from hil_controller.simulation.channel_model import ChannelFilter, ChannelModel
from hil_drivers.plant import DIVERGENCE_THRESHOLD, Plant, StatefulPlant, Vector


class PlantIo:
    """commands -> distortion -> limits -> latency -> plant -> latency -> distortion -> readings.

    In each tick, set `disturbances`, and call `read_sensors`, `write_controls` and `advance` once each.

    Parameters
    ----------
    plants : The plant, followed by its replacement at each call of `change_plant`.
    state_channels : One per plant output, including those without a sensor.
    measured_indices : The outputs that have a sensor.
    control_channels : One per control.
    disturbance_channels : One per disturbance; None for one without a sensor. If there are none, the plant gets
        one zero disturbance per control.
    initial_controls : Applied before the first tick.
    period_s, seed : For the channel filters.
    control_limits : The lower and upper bounds on the distorted controls.
    """

    def __init__(
        self,
        plants: Sequence[Plant],
        *,
        state_channels: Sequence[ChannelModel],
        measured_indices: Sequence[int],
        control_channels: Sequence[ChannelModel],
        disturbance_channels: Sequence[ChannelModel | None],
        initial_controls: Vector,
        period_s: float,
        seed: int,
        control_limits: tuple[Vector, Vector] | None = None,
    ) -> None:
        self._plant, *self._later_plants = plants
        self._state_channels, self._measured_indices = state_channels, measured_indices
        self._control_channels, self._disturbance_channels = control_channels, disturbance_channels
        m = len(control_channels)
        self._control_low, self._control_high = control_limits or ((-inf,) * m, (inf,) * m)
        self.outputs = self._plant.get_outputs()  # the true values
        self.controls = initial_controls  # after distortion and before latency
        self.disturbances: Vector = [0.0] * (len(disturbance_channels) or m)
        self._filters = {
            model.name: ChannelFilter(model, seed, period_s, value)
            for model, value in self._list_true_values()
        }
        self._connect_filters()

    def read_sensors(self) -> list[float]:
        """Return the readings of the measured states, followed by those of the measured disturbances."""
        outputs = self.outputs
        readings = [read(outputs[i]) for i, read in self._state_sensors]
        if self._disturbance_sensors:
            readings += [read(self.disturbances[i]) for i, read in self._disturbance_sensors]
        return readings

    def write_controls(self, commands: Vector) -> Vector:
        """Apply `commands` through the actuators, and return `controls`. A lost command repeats the last one."""
        if self._distortions:
            commands = list(commands)
            for j, distort in self._distortions:
                value = distort(commands[j])
                commands[j] = (
                    self.controls[j]
                    if isnan(value)
                    else min(max(value, self._control_low[j]), self._control_high[j])
                )
        self.controls = commands
        return commands

    def advance(self) -> bool:
        """Advance the plant by one period. If it has diverged, leave it unchanged and return False."""
        controls = self.controls
        if self._delays:
            controls = [delay(value) for delay, value in zip(self._delays, controls)]
        if not abs(sum(self.outputs)) < DIVERGENCE_THRESHOLD:
            return False
        plant = self._plant
        plant.step(controls, self.disturbances)
        self.outputs = plant.get_outputs()
        return True

    def change_plant(self) -> None:
        """Continue with the next plant, from the current state and time."""
        old, new = self._plant, self._later_plants.pop(0)
        assert isinstance(old, StatefulPlant)
        assert isinstance(new, StatefulPlant)
        new.set_state(old.get_state(), old.time_s, self.outputs)
        old.close()
        self._plant = new

    def apply_fault(self, model: ChannelModel) -> None:
        """Replace the model of the channel `model.name`."""
        true_values = {channel.name: value for channel, value in self._list_true_values()}
        self._filters[model.name].set_model(model, true_values[model.name])
        self._connect_filters()

    def close(self) -> None:
        for plant in self._plant, *self._later_plants:
            plant.close()

    def _list_true_values(self) -> list[tuple[ChannelModel, float]]:
        pairs = (
            *zip(self._state_channels, self.outputs),
            *zip(self._control_channels, self.controls),
            *zip(self._disturbance_channels, self.disturbances),
        )
        return [(model, value) for model, value in pairs if model]

    def _connect_filters(self) -> None:
        """List the filters that a tick calls. Identity filters of the actuators are omitted for speed."""
        filters = self._filters
        self._state_sensors = [
            (i, filters[self._state_channels[i].name].combined_filter) for i in self._measured_indices
        ]
        self._disturbance_sensors = [
            (i, filters[model.name].combined_filter)
            for i, model in enumerate(self._disturbance_channels)
            if model
        ]
        actuators = [filters[model.name] for model in self._control_channels]
        self._distortions = [(j, f.distort) for j, f in enumerate(actuators) if f.distort is not float]
        self.has_distortions = bool(self._distortions)  # if not, `write_controls` only sets `controls`
        self._delays = [f.delay for f in actuators] if any(f.delay is not float for f in actuators) else None
