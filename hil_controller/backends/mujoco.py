"""The `mujoco` plant kind: an MJCF model, simulated by MuJoCo."""

import sys
from math import ceil
from typing import Any, Literal

import numpy as np
lazy import mujoco

from hil_controller.backends.simulated import (
    ModelFileTable,
    SimulatedBackend,
    get_port,
    require_extra,
    resolve_channel_ports,
)
from hil_controller.common.arrays import Floats
from hil_drivers.errors import InputError
from hil_drivers.plant import Vector
from hil_drivers.plants.measured import MeasuredPlant
from hil_drivers.plants.models import ExternalModel

ELEMENT_TYPES = "actuator", "body", "geom", "joint", "site", "tendon"  # those that `parameters` can modify
STEP_RATIO_TOLERANCE = 1e-6  # so that a period which is a multiple of the timestep gets no extra substep

type Port = tuple[Floats, int]  # a view into MjData, and an index


class MujocoTable(ModelFileTable):
    """`parameters` sets MJCF attributes, as "body.NAME.mass" or "option.gravity", and selects a "keyframe"."""

    PLANT_TYPE = f"{__name__}:MujocoPlant"
    kind: Literal["mujoco"]


class MujocoBackend(SimulatedBackend):
    config_types = {"mujoco": MujocoTable}


class MujocoPlant(MeasuredPlant):
    """The model's timestep is shortened, if necessary, to divide the period.

    A state is a sensor, or a joint's position. An input is an actuator's control, or a force on a joint. Channels
    that name the same input are added.
    """

    def __init__(self, model: ExternalModel, period_s: float, controls: Vector, disturbances: Vector) -> None:
        require_extra("mujoco", "mujoco", "mujoco-core")
        super().__init__(model.derived_from, period_s, controls, disturbances, model.wrap_limits)
        mujoco.set_mju_user_warning(_print_warning)
        parameters = dict(model.parameters)
        keyframe = parameters.pop("keyframe", None)
        m = self._model = _compile_model(model.file, parameters)
        self._data = mujoco.MjData(m)
        self._substep_count = ceil(period_s / m.opt.timestep * (1 - STEP_RATIO_TOLERANCE))
        m.opt.timestep = period_s / self._substep_count
        m.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)  # it would hide a divergence
        keyframes = {m.key(i).name: i for i in range(m.nkey)}
        self._keyframe_id = keyframe and get_port(
            "plant.parameters.keyframe", keyframe, keyframes, "keyframe"
        )
        self._resolve_ports(model)
        self.reset()

    @property
    def time_s(self) -> float:
        return self._data.time

    def get_state(self) -> Vector:
        state = np.empty(mujoco.mj_stateSize(self._model, mujoco.mjtState.mjSTATE_INTEGRATION))
        mujoco.mj_getState(self._model, self._data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        return state.tolist()

    def set_state(self, state: Vector, time_s: float, outputs: Vector = ()) -> None:
        mujoco.mj_setState(self._model, self._data, np.array(state), mujoco.mjtState.mjSTATE_INTEGRATION)
        self._data.time = time_s
        self._resume_outputs(outputs)

    def _resolve_ports(self, model: ExternalModel) -> None:
        """A sensor or an actuator takes precedence over a joint with the same name."""
        m, data = self._model, self._data
        joints = [data.joint(i) for i in range(m.njnt)]
        sensors = [data.sensor(i) for i in range(m.nsensor)]
        actuators = [data.actuator(i) for i in range(m.nactuator)]
        outputs = _list_ports(joints, "qpos") | _list_ports(sensors, "data")
        inputs = _list_ports(joints, "qfrc_applied") | _list_ports(actuators, "ctrl")
        self._state_ports, self._input_ports = resolve_channel_ports(
            model, outputs, "sensor or joint", inputs, "actuator or joint"
        )
        sensor_types = mujoco.mjtSensor
        joint_arrays = {int(sensor_types.mjSENS_JOINTPOS): "qpos", int(sensor_types.mjSENS_JOINTVEL): "qvel"}
        settable = _list_ports(joints, "qpos") | {
            sensor.name: (getattr(joints[m.sensor_objid[sensor.id]], array_name), 0)
            for sensor in sensors
            if (array_name := joint_arrays.get(m.sensor_type[sensor.id]))
        }
        self._initial_values = [
            (
                get_port(
                    f"states.{name}.initial", model.state_ports[name], settable, "joint or joint sensor"
                ),
                value,
            )
            for name, value in model.initial_values.items()
        ]

    def _restart(self) -> None:
        if isinstance(self._keyframe_id, int):
            mujoco.mj_resetDataKeyframe(self._model, self._data, self._keyframe_id)
        else:
            mujoco.mj_resetData(self._model, self._data)
        for (values, index), value in self._initial_values:
            values[index] = value
        self._write_inputs(*self._initial_inputs)

    def _advance(self, controls: Vector, disturbances: Vector) -> None:
        self._write_inputs(controls, disturbances)
        mujoco.mj_step(self._model, self._data, self._substep_count)

    def _measure(self, controls: Vector, disturbances: Vector) -> Vector | None:
        mujoco.mj_forward(self._model, self._data)  # mj_step leaves the sensors one timestep behind
        if not abs(sum(self._data.qvel.tolist())) < mujoco.mjMAXVAL:
            return None
        return [values.item(index) for values, index in self._state_ports]

    def _write_inputs(self, controls: Vector, disturbances: Vector) -> None:
        for values, index in self._input_ports:
            values[index] = 0.0
        for (values, index), value in zip(self._input_ports, (*controls, *disturbances)):
            values[index] += value


def _compile_model(file: str, parameters: dict[str, Any]) -> Any:
    """Parameters are applied before compilation, so that inertias and other derived values follow them."""
    try:
        spec = mujoco.MjSpec.from_file(file)
        for key, value in parameters.items():
            _set_attribute(spec, key, value)
        return spec.compile()
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"plant.file: {file}: {' '.join(str(error).split())}") from error


def _set_attribute(spec: Any, key: str, value: Any) -> None:
    """A single number for an array, such as a joint's `damping`, sets its first element, as in MJCF."""
    element_key, _, attribute = key.rpartition(".")
    elements = {"option": spec.option} | {
        f"{element_type}.{element.name}": element
        for element_type in ELEMENT_TYPES
        for element in getattr(spec, "bodies" if element_type == "body" else f"{element_type}s")
        if element.name
    }
    element = get_port(f"plant.parameters.{key}", element_key, elements, "element")
    attributes = dict.fromkeys(name for name in dir(element) if not name.startswith("_"))
    get_port(f"plant.parameters.{key}", attribute, attributes, "attribute")
    if element_key.startswith("body.") and attribute == "mass" and not element.explicitinertial:
        raise InputError(f"plant.parameters.{key}: the body has no <inertial>; set geom.NAME.mass")
    try:
        if isinstance(current := getattr(element, attribute), np.ndarray):
            current[: np.size(value)] = value
        else:
            setattr(element, attribute, value)
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"plant.parameters.{key}: {value!r} is invalid; it is now {current!r}") from error


def _list_ports(elements: list[Any], array_name: str) -> dict[str, Port]:
    """Return a port for each named element, or `name[0]` and so on if its array has several values."""
    arrays = {element.name: getattr(element, array_name) for element in elements if element.name}
    return {
        name if len(values) == 1 else f"{name}[{index}]": (values, index)
        for name, values in arrays.items()
        for index in range(len(values))
    }


def _print_warning(message: str) -> None:
    """MuJoCo's default handler writes to standard output, and to a log file in the working directory."""
    print(f"MuJoCo: {message}", file=sys.stderr)
