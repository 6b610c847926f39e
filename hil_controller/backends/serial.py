"""The `serial` plant kind and `--lockstep`: the control step runs on a board."""

from collections.abc import Sequence
from contextlib import closing
from math import comb, inf, isclose, isfinite
from typing import Annotated, Any, Literal

from msgspec import structs
from pydantic import Field

from hil_controller.backends.registry import Backend, RigOptions, get_plant_table_type
from hil_controller.backends.simulated import SimulatedTable, build_simulation_config
from hil_controller.config.bench import Bench
from hil_controller.config.channels import ChannelTable
from hil_controller.config.fields import suggest_choice
from hil_controller.config.loader import read_bench_document
from hil_controller.config.plant import HardwareTable
from hil_controller.control.policy import Policy
from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import build_limits
from hil_drivers.capabilities import SERIAL_CAPABILITIES
from hil_drivers.errors import InputError
from hil_drivers.serial.codec import (
    BoardCapacity,
    BoardDescriptor,
    OutputDescriptor,
    SensorDescriptor,
    check_dimensions,
    compute_max_term_count,
    pack_law_for_board,
    reserve_limit_tables,
)
from hil_drivers.serial.connection import BoardConnection, SerialPort
from hil_drivers.serial.flow_control import (
    check_rate,
    check_round_trip,
    check_trajectory_link,
)
from hil_drivers.serial.lockstep import check_lockstep_trajectory
from hil_drivers.serial.rig import ChannelMap
lazy from hil_controller.backends.serial_node import LockstepNodeConfig, SerialNodeConfig
lazy from hil_controller.nodes.base import NodeConfig
lazy from hil_controller.nodes.plant import PlantNodeConfig

type BoardChannel = SensorDescriptor | OutputDescriptor

SIMULATION_ONLY_KEYS = {"clock", "latency", "noise", "quantizer"}
MAX_FEEDFORWARD_DEGREE = 7  # the maximum polynomial degree of a setpoint feedforward term


class SerialTable(HardwareTable):
    capabilities = SERIAL_CAPABILITIES
    kind: Literal["serial"]
    port: str | None = None
    baud: Annotated[int, Field(ge=300, le=100_000_000)] | None = None  # None: 1,000,000


class SerialBackend(Backend):
    """Reads the board's descriptor and closes the port again, for the plant process to open."""

    config_types = {"serial": SerialTable}

    def __init__(self, bench: Bench, options: RigOptions) -> None:
        super().__init__(bench, options)
        plant = bench.plant
        if not isinstance(plant, SerialTable):
            plant = SerialTable(kind="serial", allow_faults=getattr(plant, "allow_faults", False))
        port, baud = options.port or plant.port, options.baud or plant.baud
        if not port:
            raise InputError(f"{bench.name}: plant.port: the key is missing; give --port, from `hil ports`")
        if options.lockstep and not isinstance(bench.plant, SimulatedTable):
            raise InputError(f"{bench.name}: plant.kind: --lockstep requires a simulated plant")
        with closing(BoardConnection(SerialPort(port, baud))) as connection:
            self._board, self._round_trip_s = connection.descriptor, connection.round_trip_s
        self._port, self._baud, self._options = port, baud, options
        if options.lockstep:
            self.virtual = True
        else:
            plant = plant.model_copy(update={"port": port, "baud": baud})
            self.bench = merge_board_descriptor(bench, self._board, plant)
        self._output_count = len(bench.controls if options.lockstep else self._board.outputs)
        check_dimensions(self._board.capacity, len(bench.states), self._output_count)

    def build_problem(self) -> LearningProblem:
        limits = {
            "max_term_count": self._compute_max_term_count(),
            "board_capacity": self._compute_law_capacity(),
        }
        return structs.replace(self.bench.build_problem(), **limits)

    def _compute_law_capacity(self) -> BoardCapacity:
        problem = self.bench.build_problem()
        limits = build_limits(problem.rate, problem.states, problem.controls)
        if limits.speed_indices:  # the sensors give the periods
            limits = structs.replace(limits, wrap=(1.0,) * len(problem.states))
        return reserve_limit_tables(self._board.capacity, limits)

    def _compute_max_term_count(self) -> int:
        """Raises InputError if even the smallest policy for this bench exceeds the board's table."""
        bench, learning = self.bench, self.bench.learning
        if learning.basis:
            raise InputError(f"{bench.name}: learning.basis: a board cannot run Python; remove the key")
        states, n = bench.build_problem().states, len(bench.states)
        variable_setpoint_count = sum(state.setpoint_range is not None for state in states)
        degree = MAX_FEEDFORWARD_DEGREE if variable_setpoint_count else learning.degree - 1
        max_term_count = compute_max_term_count(self._compute_law_capacity(), n, self._output_count, degree)
        min_term_count, hint = variable_setpoint_count, "use constant setpoints"
        if learning.method == "paper" and not (min_term_count or any(state.integral for state in states)):
            # This method keeps every monomial of degree 2 to `degree`.
            min_term_count, hint = comb(n + degree, n) - 1 - n, "lower learning.degree"
        if min_term_count > max_term_count:
            raise InputError(
                f"{bench.name}: the policy would have {min_term_count} or more terms and the board holds "
                f"{max_term_count}; {hint}, or raise HIL_TABLE_BYTES in hil_sizes.h"
            )
        return max_term_count

    def create_rig_config(self, config: PlantNodeConfig, policy: Policy | None) -> NodeConfig:
        bench, board, port, baud = self.bench, self._board, self._port, self._baud
        has_trajectory = any(state.trajectory or state.acceleration for state in config.schedule.states)
        if self._options.lockstep:
            # Packing raises InputError if the law exceeds the board's capacity.
            capacity = reserve_limit_tables(board.capacity, config.limits)
            pack_law_for_board(capacity, config.schedule.law or config.fallback_law, bench.rate)
            if has_trajectory:
                check_lockstep_trajectory(board, config.limits)
            simulation = build_simulation_config(bench, virtual=True)
            return LockstepNodeConfig(
                plant_node=config, port=port, baud=baud, board=board, simulation=simulation
            )
        channels = build_channel_map(bench, board)
        if len(board.sensors) > board.capacity.sensors:
            raise InputError(
                f"{port}: the firmware has too many sensors; raise HIL_MAX_SENSORS in hil_sizes.h"
            )
        check_rate(board, bench.rate, board.baud or baud or 0)
        if config.schedule.excitation:
            check_round_trip(board, bench.rate, self._round_trip_s)
        if has_trajectory:
            check_trajectory_link(
                board, bench.rate, len(bench.states), board.baud or baud or 0, self._round_trip_s
            )
        limits = channels.map_limits(config.limits, board)
        for position in (limits.derived_from[i] for i in limits.speed_indices):
            if not (limits.wrap and limits.wrap[position]):
                raise InputError(
                    f"states.{config.states[position]}: float32 loses the resolution of a shaft that turns without "
                    "end; let its reading wrap, and give that period as the sensor's `wrap` in the firmware"
                )
        capacity = reserve_limit_tables(board.capacity, limits)
        if policy:
            pack_law_for_board(capacity, channels.map_law(policy.build_law(), board), bench.rate)
        zero_values = self._get_zero_values(channels)
        return SerialNodeConfig(
            plant_node=config, port=port, baud=baud, board=board, channels=channels, zero_values=zero_values
        )

    def _get_zero_values(self, channels: ChannelMap) -> dict[str, float] | None:
        """Return the value to assign to each sensor at the current position; None keeps the board's zero."""
        sensors = self._board.sensors
        layout = self.bench.build_problem().layout
        shaft_indices = {
            index for index, i in zip(channels.states, layout.measured_indices) if i in layout.speed_indices
        }
        has_origin = any(sensor.relative and i not in shaft_indices for i, sensor in enumerate(sensors))
        if self._options.zero or (shaft_indices and not has_origin):  # a speed loop needs no origin
            initial = [state.initial for state in self.bench.states.values() if not state.derived]
            return {sensors[index].name: value for index, value in zip(channels.states, initial)}
        if not self._board.zeroed:
            names = ", ".join(sensor.name for sensor in sensors if sensor.relative)
            raise InputError(
                f"{self._port}: {names} has no zero since the board booted; move the rig to each state's "
                "`initial`, which is 0 by default, and run again with --zero"
            )
        return None


def merge_board_descriptor(bench: Bench, board: BoardDescriptor, plant: SerialTable) -> Bench:
    """Return `bench` with `plant` as its plant, and with the board's units, limits and safe outputs.

    Limits are intersected. A simulated bench loses its channel models, and the disturbances for which the board
    has no sensor.
    """
    is_simulated = bench.capabilities.has_ground_truth

    def get_entries(table: ChannelTable) -> dict[str, Any]:
        return table.model_dump(exclude_unset=True, exclude=SIMULATION_ONLY_KEYS if is_simulated else None)

    rate = bench.rate if "rate" in bench.model_fields_set else min(bench.rate, board.rate_hz)
    states, controls, disturbances = {}, {}, {}
    for name, state in bench.states.items():
        states[name] = get_entries(state)
        if not state.derived:
            sensor = board.sensors[_get_channel_index("states", name, state, board.sensors)]
            states[name] |= _merge_unit_and_limit(f"states.{name}", states[name], sensor)
    for name, control in bench.controls.items():
        output = board.outputs[_get_channel_index("controls", name, control, board.outputs)]
        entries = get_entries(control)
        if not isclose(entries.get("safe", output.safe), output.safe, rel_tol=1e-6):
            raise InputError(f"controls.{name}.safe: the board's is {output.safe:g}; make the two equal")
        entries |= _merge_unit_and_limit(f"controls.{name}", entries, output)
        controls[name] = entries | {"safe": output.safe}
    no_injection = {"probe": {"rms": 0.0, "band": (rate / 100, rate / 10)}, "signal": None}
    for name, table in bench.disturbances.items():
        if table.sensed and not (is_simulated and _find_channel_index(name, table, board.sensors) is None):
            _get_channel_index("disturbances", name, table, board.sensors)
            disturbances[name] = get_entries(table) | no_injection
    overrides = {"rate": rate, "states": states, "controls": controls, "disturbances": disturbances}
    overrides["plant"] = plant.model_dump(exclude_none=True)
    return read_bench_document(bench).build_bench(get_plant_table_type, overrides)


def build_channel_map(bench: Bench, board: BoardDescriptor) -> ChannelMap:
    """Return the board's index of each channel of a bench that has been merged with `board`."""
    measured_states = [(name, state) for name, state in bench.states.items() if not state.derived]
    channels = ChannelMap(
        states=tuple(_get_channel_index("states", *item, board.sensors) for item in measured_states),
        controls=tuple(
            _get_channel_index("controls", *item, board.outputs) for item in bench.controls.items()
        ),
        disturbances=tuple(
            _get_channel_index("disturbances", *item, board.sensors) for item in bench.disturbances.items()
        ),
    )
    if len(set(channels.controls)) < len(channels.controls):
        raise InputError("controls: two of them name the same output of the board; give each its own")
    return channels


def _find_channel_index(name: str, table: ChannelTable, channels: Sequence[BoardChannel]) -> int | None:
    names = [channel.name.lower() for channel in channels]
    candidates = (key.lower() for key in (table.column, name) if key)
    return next((names.index(candidate) for candidate in candidates if candidate in names), None)


def _get_channel_index(role: str, name: str, table: ChannelTable, channels: Sequence[BoardChannel]) -> int:
    index = _find_channel_index(name, table, channels)
    if index is None:
        hint = suggest_choice(table.column or name, (channel.name for channel in channels))
        raise InputError(f"{role}.{name}: the board has no such channel; {hint}")
    return index


def _merge_unit_and_limit(key: str, entries: dict[str, Any], channel: BoardChannel) -> dict[str, Any]:
    unit = entries.get("unit") or channel.unit
    if channel.unit and unit != channel.unit:
        raise InputError(f"{key}.unit: the board's is {channel.unit}, not {unit}; make the two equal")
    low, high = entries.get("limit") or (-inf, inf)
    low, high = max(low, channel.low), min(high, channel.high)
    if low >= high:
        raise InputError(
            f"{key}.limit: does not overlap the board's, {channel.low:g} to {channel.high:g}; correct one"
        )
    return {"unit": unit, "limit": (low, high)} if isfinite(high - low) else {"unit": unit}
