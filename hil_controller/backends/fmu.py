"""The `fmu` plant kind: an FMI 2 or FMI 3 co-simulation FMU, run by FMPy."""

import shutil
import sys
import weakref
from contextlib import suppress
from math import isclose, prod
from tempfile import mkdtemp
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import fmpy
lazy from fmpy.simulation import apply_start_values, settable_in_initialization_mode, settable_in_instantiated

from hil_controller.backends.simulated import (
    ModelFileTable,
    SimulatedBackend,
    get_port,
    require_extra,
    resolve_channel_ports,
)
from hil_controller.config.bench import Bench
from hil_controller.config.fields import ConfigError
from hil_drivers.errors import InputError, RigError
from hil_drivers.plant import Vector
from hil_drivers.plants.measured import MeasuredPlant
from hil_drivers.plants.models import ExternalModel

FLOAT_TYPES = "Real", "Float32", "Float64"
NON_NUMERIC_TYPES = "String", "Binary", "Clock"
FATAL_STATUS = 4  # fmi2Fatal and fmi3Fatal
INITIAL_VALUE_TOLERANCE = 1e-6  # relative; above the rounding error of a Float32

_unloaded_modules: list[ModuleType] = []  # pythonfmu miscounts references to them, so freeing one could crash


class FmuTable(ModelFileTable):
    """`parameters` gives the start values of the FMU's variables."""

    PLANT_TYPE = f"{__name__}:FmuPlant"
    kind: Literal["fmu"]

    def check_bench(self, bench: Bench) -> None:
        if self.changes:
            message = (
                "an FMU is not replaced during a run; name a tunable parameter as a disturbance's column"
            )
            raise ConfigError("plant.changes", message)
        super().check_bench(bench)


class FmuBackend(SimulatedBackend):
    config_types = {"fmu": FmuTable}


class _Port(NamedTuple):
    """A scalar variable, or one element of an FMI 3 array."""

    variable: Any  # FMPy's ModelVariable
    accessor: str  # the suffix of FMPy's get and set methods
    size: int  # of the array
    offset: int  # of the element, in row-major order


class FmuPlant(MeasuredPlant):
    """One communication step per period.

    A disturbance is added to its input's control, or else to its start value.
    """

    def __init__(self, model: ExternalModel, period_s: float, controls: Vector, disturbances: Vector) -> None:
        require_extra("fmu", "fmpy", "fmpy")
        super().__init__(model.derived_from, period_s, controls, disturbances, model.wrap_limits)
        self._model, self._directory = model, mkdtemp(prefix="hil-fmu-")
        self._instances: list[Any] = []  # at most one; shared with the finalizer
        self._finalizer = weakref.finalize(self, _release_fmu, self._instances, self._directory)
        try:
            self._read_description()
            self._resolve_ports()
            self.reset()
            self._check_initial_values()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._finalizer()

    def _read_description(self) -> None:
        file = self._model.file
        try:
            fmpy.extract(file, self._directory)
            description = self._description = fmpy.read_model_description(self._directory, validate=False)
        except Exception as error:  # FMPy raises plain Exception
            raise InputError(f"plant.file: {file} is not a readable FMU: {error}") from error
        if description.coSimulation is None or description.fmiVersion == "1.0":
            raise InputError(f"plant.file: {file} is not an FMI 2 or 3 co-simulation FMU; export it as one")

    def _resolve_ports(self) -> None:
        model, ports = self._model, _list_ports(self._description)
        inputs = {name: port for name, port in ports.items() if _is_input(port.variable)}
        self._state_ports, self._input_ports = resolve_channel_ports(
            model, ports, "variable", inputs, "input or tunable parameter"
        )
        settable = {
            variable.name: variable
            for variable in self._description.modelVariables
            if settable_in_instantiated(variable) or settable_in_initialization_mode(variable)
        }
        for name, value in model.parameters.items():
            variable = get_port("plant.parameters", name, settable, "start value")
            if variable.type not in FLOAT_TYPES and isinstance(value, float) and not value.is_integer():
                raise InputError(
                    f"plant.parameters.{name}: its type is {variable.type}, so {value} is invalid"
                )
        self._start_values = model.parameters | {
            model.state_ports[name]: value
            for name, value in model.initial_values.items()
            if model.state_ports[name] in settable
        }
        self._input_bases = {
            port.variable: (port, _get_start_values(port, model.parameters)) for port in self._input_ports
        }
        for port in self._input_ports[: len(model.control_ports)]:
            self._input_bases[port.variable][1][port.offset] = 0.0

    def _check_initial_values(self) -> None:
        for name, value in zip(self._model.state_ports, self._measure(*self._initial_inputs)):
            if not isclose(
                value, self._model.initial_values.get(name, value), rel_tol=INITIAL_VALUE_TOLERANCE
            ):
                raise InputError(
                    f"states.{name}.initial: the FMU computes this value as {value:g}; "
                    "set its start values in plant.parameters"
                )

    def _restart(self) -> None:
        """A new instance replaces fmi2Reset, which many FMUs do not implement."""
        description, self._tick_count = self._description, 0
        _free_instances(self._instances)
        try:
            fmu = self._fmu = fmpy.instantiate_fmu(
                self._directory, description, "CoSimulation", logger=_print_log
            )
            self._instances.append(fmu)
            if description.fmiVersion == "2.0":
                fmu.setupExperiment(startTime=0.0)
            remaining = apply_start_values(fmu, description, self._start_values, settable_in_instantiated)
            fmu.enterInitializationMode()
            apply_start_values(fmu, description, remaining)
            self._write_inputs(*self._initial_inputs)
            fmu.exitInitializationMode()
        except Exception as error:
            self._abandon_if_fatal(error)
            raise InputError(f"plant.file: {self._model.file} could not be initialized: {error}") from error

    def _advance(self, controls: Vector, disturbances: Vector) -> None:
        time_s = self._tick_count * self._period_s
        try:
            self._write_inputs(controls, disturbances)
            fmi3_flags = self._fmu.doStep(time_s, self._period_s)
        except fmpy.fmi1.FMICallException as error:
            self._abandon_if_fatal(error)
            raise RigError(f"the FMU failed at t = {time_s:g} s, u = {list(controls)}: {error}") from error
        if fmi3_flags and fmi3_flags[1]:
            raise RigError(f"the FMU terminated the simulation at t = {time_s:g} s")
        self._tick_count += 1

    def _measure(self, controls: Vector, disturbances: Vector) -> Vector:
        try:
            return [float(self._read_variable(port)[port.offset]) for port in self._state_ports]
        except fmpy.fmi1.FMICallException as error:
            self._abandon_if_fatal(error)
            raise RigError(
                f"the FMU failed at t = {self._tick_count * self._period_s:g} s: {error}"
            ) from error

    def _abandon_if_fatal(self, error: Exception) -> None:
        """After a fatal status, the standard forbids any call to the FMU, even one that frees it."""
        if getattr(error, "status", None) == FATAL_STATUS:
            self._instances.clear()

    def _read_variable(self, port: _Port) -> list[float]:
        get_values, references = getattr(self._fmu, f"get{port.accessor}"), [port.variable.valueReference]
        return get_values(references) if port.size == 1 else get_values(references, port.size)

    def _write_inputs(self, controls: Vector, disturbances: Vector) -> None:
        totals = {variable: base.copy() for variable, (_, base) in self._input_bases.items()}
        for port, value in zip(self._input_ports, (*controls, *disturbances)):
            totals[port.variable][port.offset] += value
        for variable, (port, _) in self._input_bases.items():
            values = totals[variable] if variable.type in FLOAT_TYPES else list(map(round, totals[variable]))
            getattr(self._fmu, f"set{port.accessor}")([variable.valueReference], values)


def _list_ports(description: Any) -> dict[str, _Port]:
    """Return the numeric variables by name and alias, outputs first. Array elements are `name[1]` and so on."""
    ports: dict[str, _Port] = {}
    enumeration_accessor = "Integer" if description.fmiVersion == "2.0" else "Int64"
    for variable in sorted(description.modelVariables, key=lambda variable: variable.causality != "output"):
        if variable.type not in NON_NUMERIC_TYPES:
            accessor = enumeration_accessor if variable.type == "Enumeration" else variable.type
            size = prod(variable.shape or ())
            for name in variable.name, *(alias.name for alias in variable.aliases):
                names = [f"{name}[{i + 1}]" for i in range(size)] if variable.shape else [name]
                ports |= {key: _Port(variable, accessor, size, offset) for offset, key in enumerate(names)}
    return ports


def _get_start_values(port: _Port, parameters: dict[str, Any]) -> list[float]:
    """A single start value of an array applies to all of its elements."""
    start = parameters.get(port.variable.name, port.variable.start or 0.0)
    if isinstance(start, str):
        start = start.replace("true", "1").replace("false", "0").split()
    return np.resize(np.array(start, float), port.size).tolist()


def _is_input(variable: Any) -> bool:
    return variable.causality == "input" or (variable.causality, variable.variability) == (
        "parameter",
        "tunable",
    )


def _print_log(*arguments: Any) -> None:
    """The message is the last argument in both FMI versions. FMPy's default would write to standard output."""
    print(f"FMU: {arguments[-1].decode(errors='replace')}", file=sys.stderr)


def _free_instances(instances: list[Any]) -> None:
    while instances:
        fmu = instances.pop()
        with suppress(fmpy.fmi1.FMICallException):  # an FMU in its error state refuses this call
            fmu.terminate()
        fmu.freeInstance()


def _unload_python_modules(directory: str) -> None:
    """An FMU from pythonfmu imports its script into this process. A later FMU must not find that module."""
    sys.path[:] = [path for path in sys.path if not str(path).startswith(directory)]
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and str(vars(module).get("__file__")).startswith(directory):
            _unloaded_modules.append(sys.modules.pop(name))


def _release_fmu(instances: list[Any], directory: str) -> None:
    try:
        _free_instances(instances)
    finally:
        _unload_python_modules(directory)
        shutil.rmtree(directory, ignore_errors=True)
