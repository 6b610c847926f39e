"""A rig whose feedback loop runs on the host: one plant and one controller."""

import struct
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from operator import add

import numpy as np
from msgspec import Struct

from hil_controller.common.arrays import Floats
from hil_controller.control.controller import PythonController
from hil_controller.control.signal_layout import list_measured_indices
from hil_controller.simulation.channel_model import ChannelModel
from hil_controller.simulation.plant_io import PlantIo
from hil_drivers.capabilities import SIMULATION_CAPABILITIES, Capabilities
from hil_drivers.control_law import ControlLaw, Limits, Row
from hil_drivers.controller import ControllerFactory
from hil_drivers.errors import RigError
from hil_drivers.plants.models import AnyPlantModel
from hil_drivers.rig import Mode, RigSamples, RigStatus
from hil_drivers.unwrapping import ReadingUnwrapper

VIRTUAL_POLL_NS = 2**62  # effectively never: in virtual time, a poll runs all ticks that are due
# An overrun is this many consecutive late polls that skip this much time. One scheduling stall meets only one.
LATE_POLLS, LATE_SECONDS = 6, 2.0

_STOPPED = Mode.STOPPED  # a global is faster to read than an enum member


class SimulationConfig(Struct, frozen=True, kw_only=True):
    plant: AnyPlantModel
    changes: tuple[AnyPlantModel, ...] = ()  # the replacement at each call of `change_plant`
    initial: Row
    rate: float  # Hz
    seed: int
    virtual: bool
    states: tuple[ChannelModel, ...]  # including the derived states
    controls: tuple[ChannelModel, ...]
    disturbances: tuple[ChannelModel | None, ...]  # None for a disturbance without a sensor


class _SampleRows:
    """Each tick packs its time, y, measured d, u, true x and r, so that taking a block delays no tick."""

    def __init__(self, config: SimulationConfig, measurement_count: int) -> None:
        sizes = (
            measurement_count,
            sum(map(bool, config.disturbances)),
            len(config.controls),
            2 * len(config.states),
        )
        y, d, u, truth = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
        self._value_columns, self._truth_columns = np.concatenate([y, u, d]), np.concatenate([truth, u])
        self._dtype = np.dtype([("time_ns", np.int64), ("signals", np.float64, (sum(sizes),))])
        self.pack_row, self.buffer = struct.Struct(f"q{sum(sizes)}d").pack, bytearray()

    def take_samples(self) -> RigSamples:
        rows = np.frombuffer(self.buffer.take_bytes(), self._dtype)
        signals = rows["signals"]
        return RigSamples(
            rows["time_ns"].copy(), signals.take(self._value_columns, 1), signals.take(self._truth_columns, 1)
        )


class HostLoopRig:
    """A Rig that runs a tick at each multiple of the period.

    In real time, the plant advances over a missed tick with its inputs held. The constructor creates the plants,
    so it raises for an invalid user-defined plant.
    """

    def __init__(
        self, config: SimulationConfig, create_controller: ControllerFactory = PythonController
    ) -> None:
        self._config, self._create_controller = config, create_controller
        self._period_ns = round(1e9 / config.rate)
        self._period_s = self._period_ns * 1e-9
        self.is_virtual, self.next_tick_ns = config.virtual, 0
        self.poll_period_ns = VIRTUAL_POLL_NS if config.virtual else self._period_ns
        m = self._control_count = len(config.controls)
        self._zero_excitation = [0.0] * (m + len(config.disturbances))
        self._zero_disturbances = [0.0] * (len(config.disturbances) or m)
        self._plants = [
            model.create_plant(self._period_s, config.initial, [0.0] * m, self._zero_disturbances)
            for model in (config.plant, *config.changes)
        ]
        self.channel_models = {
            model.name: model for model in (*config.states, *config.controls, *config.disturbances) if model
        }
        self._external_command: list[float] | None = None
        self._excitation_queue: deque[list[float]] = deque()
        self._trajectory_queue: deque[list[float]] = deque()
        self._rows = _SampleRows(config, 0)
        self._is_armed = False
        self._tick_count = self._missed_tick_count = self._late_poll_count = self._late_tick_count = 0

    def get_capabilities(self) -> Capabilities:
        return SIMULATION_CAPABILITIES

    def arm(self, limits: Limits, fallback_law: ControlLaw, now_ns: int) -> None:
        self._limits, self.next_tick_ns = limits, now_ns - now_ns % self._period_ns
        self._measured_indices = list_measured_indices(limits.derived_from)
        self._rows = _SampleRows(self._config, len(self._measured_indices))
        self._start_loop(fallback_law)

    def restart(self, fallback_law: ControlLaw) -> None:
        """Return the plant, its channels and the controller to their state at arming. The clock continues."""
        self._plants[0].reset()
        self._excitation_queue.clear()
        self._trajectory_queue.clear()
        self._start_loop(fallback_law)

    def _start_loop(self, fallback_law: ControlLaw) -> None:
        config, limits = self._config, self._limits
        self._io = PlantIo(
            self._plants,
            state_channels=config.states,
            measured_indices=self._measured_indices,
            control_channels=config.controls,
            disturbance_channels=config.disturbances,
            initial_controls=limits.safe,
            period_s=self._period_s,
            seed=config.seed,
            control_limits=(limits.control_low, limits.control_high),
        )
        self._unwrapper = ReadingUnwrapper(limits) if any(limits.wrap) else None
        self.controller = self._create_controller(limits, fallback_law)
        self._is_armed = True

    def load_law(self, law: ControlLaw) -> None:
        self.controller.load_law(law)

    def set_reference(self, target: Sequence[float]) -> None:
        self._trajectory_queue.clear()
        self.controller.set_reference(target)

    def queue_trajectory(self, rows: Floats) -> None:
        self._trajectory_queue += rows.tolist()

    def queue_excitation(self, rows: Floats) -> None:
        self._excitation_queue += rows.tolist() if rows.any() else repeat(self._zero_excitation, len(rows))

    def set_external_command(self, values: Sequence[float]) -> None:
        self._external_command = [*values, *self._zero_excitation[len(values) :]]

    def apply_fault(self, model: ChannelModel) -> None:
        """Replace the model of the channel `model.name`."""
        self._io.apply_fault(model)

    def change_plant(self) -> None:
        """Continue with the next of `config.changes`."""
        self._io.change_plant()

    def run_ticks(self, tick_count: int, elapsed_ticks: int = 1) -> list[float]:
        """Run the control step and, while the rig is armed, advance the plant. Returns the last readings.

        It returns early after a tick that changes the mode. `elapsed_ticks` is the time since the previous step.
        """
        io, controller, unwrapper = self._io, self.controller, self._unwrapper
        excitations, trajectory_rows = self._excitation_queue, self._trajectory_queue
        buffer, pack_row = self._rows.buffer, self._rows.pack_row
        zero_excitation, command = self._zero_excitation, self._external_command
        mode, measurement_count = controller.mode, len(self._measured_indices)
        for _ in range(tick_count):
            excitation = excitations.popleft() if excitations else zero_excitation
            if excitation is zero_excitation:
                excitation, io.disturbances = command or excitation, self._zero_disturbances
            else:
                if command:
                    excitation = list(map(add, excitation, command))
                io.disturbances = excitation[self._control_count :] or self._zero_disturbances
            readings = io.read_sensors()
            commands: Sequence[float] = controller.step(
                readings if len(readings) == measurement_count else readings[:measurement_count],
                excitation,
                elapsed_ticks,
                trajectory_rows.popleft() if trajectory_rows else None,
            )
            if unwrapper is not None:
                readings = unwrapper.unwrap_readings(readings)
            if (
                io.has_distortions and controller.mode is not _STOPPED
            ):  # the safe values bypass actuator faults
                commands = io.write_controls(commands)
            io.controls = commands
            buffer += pack_row(self.next_tick_ns, *readings, *commands, *io.outputs, *controller.reference)
            self._tick_count += 1
            self.next_tick_ns += self._period_ns
            if self._is_armed and not io.advance():
                self._stop_diverged_plant()
            if controller.mode is not mode:
                break
        return readings

    def run_due_ticks(self, now_ns: int) -> int:
        """Run the ticks up to `now_ns` and return it, unless a tick changes the mode: then return that tick's time."""
        if (mode := self.controller.mode) is not _STOPPED and now_ns >= self.next_tick_ns:
            self.run_ticks((now_ns - self.next_tick_ns) // self._period_ns + 1)
        return now_ns if self.controller.mode is mode else self.next_tick_ns - self._period_ns

    def poll(self, now_ns: int) -> RigStatus:
        due_count, controller = (now_ns - self.next_tick_ns) // self._period_ns + 1, self.controller
        if self.is_virtual:
            while self.run_due_ticks(now_ns) < now_ns:
                pass
        elif due_count > 0 and controller.mode is not _STOPPED:
            self._skip_ticks(due_count - 1)
            self.run_ticks(1, due_count)
        mode, law_version, cause = controller.get_status()
        kind, channel_index = cause or ("", -1)
        return RigStatus(mode, law_version, kind, self._tick_count, self._missed_tick_count, channel_index)

    def take_samples(self) -> RigSamples:
        return self._rows.take_samples()

    def stop(self) -> None:
        """Stop the controller, and record one last tick with the safe outputs."""
        if not self._is_armed:
            return
        self._is_armed = False
        self.controller.stop()
        self.run_ticks(1)
        self._io.close()

    def _stop_diverged_plant(self) -> None:
        self.controller.stop(("runaway", int(np.argmax(np.abs(self._io.outputs)))))

    def _skip_ticks(self, tick_count: int) -> None:
        if not tick_count:
            self._late_poll_count = self._late_tick_count = 0
            return
        self._late_poll_count += 1
        self._late_tick_count += tick_count
        if self._late_poll_count >= LATE_POLLS and self._late_tick_count * self._period_s > LATE_SECONDS:
            raise RigError("the plant cannot be simulated in real time here; lower `rate` or use --virtual")
        for _ in range(tick_count):
            for queue in self._excitation_queue, self._trajectory_queue:
                if queue:
                    queue.popleft()
            self._io.read_sensors()  # advances their delay lines
            self._missed_tick_count += 1
            self.next_tick_ns += self._period_ns
            if not self._io.advance():
                self._stop_diverged_plant()
