"""Serializable models of the simulated plants.

The built-in models use scalar arithmetic, which is ten times faster than NumPy at these sizes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import cos, isfinite, sin, tanh
from pkgutil import resolve_name
from typing import Any, TypeGuard

import numpy as np
from msgspec import Struct
lazy from scipy.linalg import expm

from hil_drivers.control_law import Limits, Rows
from hil_drivers.errors import InputError, RigError
from hil_drivers.plant import Plant, StatefulPlant, Vector
from hil_drivers.plants.ode import (
    Dynamics,
    OdePlant,
    OutputMappedPlant,
    StepFunction,
    TimeVaryingOdePlant,
    create_integrator,
)
from hil_drivers.user_code import USER_CODE_ERRORS, adapt_array_function, load_function

SETUP_ONLY_IMPORTS = ("expm",)  # a real-time process need not resolve it: only `create_plant` uses it

GRAVITY = 9.81  # m/s^2


class PlantModel(Struct, frozen=True, tag_field="kind"):
    """The equations and parameters of a plant. In the methods, (x, u, d) is the initial operating point."""

    def create_dynamics(self) -> Dynamics:
        """Return f of x' = f(x, u, d), without Coulomb friction. A time-varying f is evaluated at t = 0."""
        raise NotImplementedError

    def create_step_function(self, period_s: float, x: Vector, u: Vector, d: Vector) -> StepFunction:
        """Return the zero-order-hold discretization of a time-invariant plant."""
        return create_integrator(self.create_dynamics(), period_s, x, u, d)

    def has_output_map(self) -> bool:
        """Whether the states that the bench lists differ from the state vector x."""
        return False

    def create_plant(self, period_s: float, x: Vector, u: Vector, d: Vector) -> Plant:
        """Return a plant in state x at time 0. Raises InputError if it cannot be simulated at this period."""
        return self._create_ode_plant(period_s, x, u, d)

    def _create_ode_plant(self, period_s: float, x: Vector, u: Vector, d: Vector) -> OdePlant:
        create_step_function = partial(self.create_step_function, period_s, x, u, d)
        return OdePlant(create_step_function, period_s, x)


class ManipulatorModel(PlantModel, frozen=True, tag="manipulator"):
    """A planar two-link arm: M(q) q'' + C(q, q') q' + friction(q') = u + d, with x = (q1, q2, q1', q2')."""

    def create_dynamics(self) -> Dynamics:
        p1, p2, p3 = 3.473, 0.196, 0.242  # inertia parameters, kg m^2

        def compute_derivative(x: Vector, u: Vector, d: Vector) -> Vector:
            _, q2, w1, w2 = x
            c, s = p3 * cos(q2), p3 * sin(q2)
            m11, m12 = p1 + 2 * c, p2 + c
            t1 = u[0] + d[0] + s * w2 * (2 * w1 + w2) - 5.3 * w1 - 8.45 * tanh(w1)
            t2 = u[1] + d[1] - s * w1 * w1 - 1.1 * w2 - 2.35 * tanh(w2)
            determinant = m11 * p2 - m12 * m12
            return w1, w2, (p2 * t1 - m12 * t2) / determinant, (m11 * t2 - m12 * t1) / determinant

        return compute_derivative


class ArmModel(PlantModel, frozen=True, tag="arm"):
    """A two-link arm in a vertical plane, with x = (q1, q2, q1', q2'). It hangs straight down at q = 0.

    M(q) q'' + C(q, q') q' + g(q) + friction(q') = u + d. The links are uniform rods, and the tip carries a tool.
    """

    def create_dynamics(self) -> Dynamics:
        upper, lower = 0.35, 0.30  # lengths, m
        upper_mass, lower_mass, tool_mass, rotor_inertia = 1.2, 0.8, 0.3, 0.03  # kg, and kg m^2
        upper_moment = (upper_mass / 2 + lower_mass + tool_mass) * upper
        lower_moment = (lower_mass / 2 + tool_mass) * lower
        upper_inertia = (upper_mass / 3 + lower_mass + tool_mass) * upper**2 + rotor_inertia
        lower_inertia = (lower_mass / 3 + tool_mass) * lower**2

        def compute_derivative(x: Vector, u: Vector, d: Vector) -> Vector:
            q1, q2, w1, w2 = x
            c, s = upper * lower_moment * cos(q2), upper * lower_moment * sin(q2)
            m11, m12, m22 = (
                upper_inertia + lower_inertia + 2 * c,
                lower_inertia + c,
                lower_inertia + rotor_inertia,
            )
            elbow_load = GRAVITY * lower_moment * sin(q1 + q2)
            shoulder_load = GRAVITY * upper_moment * sin(q1) + elbow_load
            t1 = u[0] + d[0] + s * w2 * (2 * w1 + w2) - shoulder_load - 0.3 * w1 - 0.2 * tanh(w1 / 0.04)
            t2 = u[1] + d[1] - s * w1 * w1 - elbow_load - 0.15 * w2 - 0.1 * tanh(w2 / 0.04)
            determinant = m11 * m22 - m12 * m12
            return w1, w2, (m22 * t1 - m12 * t2) / determinant, (m11 * t2 - m12 * t1) / determinant

        return compute_derivative


class MotorModel(PlantModel, frozen=True, tag="motor"):
    """A geared DC motor that lifts an arm: J q'' = k u + d - b q' - m g l sin q - Coulomb friction.

    x = (q, q'), with q measured from the hanging position; u is in volts and d in N m.
    """

    torque_per_volt: float = 0.1  # at the output shaft; negative if the leads are swapped
    damping: float = 0.06  # back-EMF and viscous friction, N m s
    friction: float = 0.04  # Coulomb, N m
    inertia: float = 0.004  # of the rotor and gears, referred to the output shaft, kg m^2
    mass: float = 0.2  # at the arm's tip, kg
    length: float = 0.15  # m

    @property
    def total_inertia(self) -> float:
        return self.inertia + self.mass * self.length**2

    def create_dynamics(self) -> Dynamics:
        inertia, gravity_torque = self.total_inertia, self.mass * GRAVITY * self.length
        torque_per_volt, damping = self.torque_per_volt, self.damping

        def compute_derivative(x: Vector, u: Vector, d: Vector) -> Vector:
            angle, rate = x
            return rate, (
                torque_per_volt * u[0] + d[0] - damping * rate - gravity_torque * sin(angle)
            ) / inertia

        return compute_derivative

    def create_step_function(self, period_s: float, x: Vector, u: Vector, d: Vector) -> StepFunction:
        """Add Coulomb friction, which opposes motion and holds the arm until the other torques exceed it."""
        dynamics, integrate = self.create_dynamics(), super().create_step_function(period_s, x, u, d)
        friction, breakaway_acceleration = self.friction, self.friction / self.total_inertia

        if not friction:
            return integrate

        def step(x: Vector, u: Vector, d: Vector) -> Vector:
            direction = x[1] or dynamics(x, u, d)[1]  # the velocity, or at rest the acceleration
            if not x[1] and abs(direction) <= breakaway_acceleration:
                return x
            angle, rate = integrate(x, u, (d[0] - (friction if direction > 0.0 else -friction),))
            return angle, (rate if rate * direction > 0.0 else 0.0)

        return step


class PendulumModel(PlantModel, frozen=True, tag="pendulum"):
    """An inverted pendulum driven at its pivot: m l^2 q'' = u + d + m g l sin q - b q', with x = (q, q')."""

    mass: float = 0.3  # kg
    length: float = 0.3  # m
    damping: float = 0.005  # N m s

    def create_dynamics(self) -> Dynamics:
        inertia, gravity_torque = self.mass * self.length**2, self.mass * GRAVITY * self.length

        def compute_derivative(x: Vector, u: Vector, d: Vector) -> Vector:
            return x[1], (u[0] + d[0] + gravity_torque * sin(x[0]) - self.damping * x[1]) / inertia

        return compute_derivative


class LinearPlantModel(PlantModel, frozen=True, tag="linear"):
    """x' = A x + B u + D d;  y = C x."""

    A: Rows
    B: Rows
    D: Rows
    C: Rows | None = None  # a row per measured state; None: the bench lists every state
    derived_from: tuple[int, ...] | None = None  # of the listed states; None: all are measured

    def has_output_map(self) -> bool:
        return self.C is not None

    def create_plant(self, period_s: float, x: Vector, u: Vector, d: Vector) -> StatefulPlant:
        if len(x) != len(self.A):
            raise InputError(f"plant.initial: it has {len(x)} values; give {len(self.A)}, one per row of A")
        plant = self._create_ode_plant(period_s, x, u, d)
        if self.C is None:
            return plant
        C, derived_from = np.array(self.C), self.derived_from or (-1,) * len(self.C)
        return OutputMappedPlant(plant, lambda x, *_: C.dot(x).tolist(), derived_from, period_s, u, d)

    def create_dynamics(self) -> Dynamics:
        system = np.hstack([self.A, self.B, self.D])
        return lambda x, u, d: system.dot((*x, *u, *d)).tolist()

    def create_step_function(self, period_s: float, x: Vector, u: Vector, d: Vector) -> StepFunction:
        """Discretize by the matrix exponential, which is exact at any stiffness."""
        system = np.hstack([self.A, self.B, self.D])
        n, column_count = system.shape
        discrete = expm(period_s * np.vstack([system, np.zeros((column_count - n, column_count))]))[:n]
        return lambda x, u, d: discrete.dot((*x, *u, *d)).tolist()


class UserDefinedModel(PlantModel, frozen=True, tag="python"):
    """A function flow(x, u, a) of NumPy arrays, or a continuous-time python-control system.

    The measurements are those of `outputs`, else those of a system that has one output per measurement, else x.
    """

    dynamics: str  # "file.py:name"
    outputs: str | None = None  # "file.py:name" of measure(x, u, a), which returns the measured states
    derived_from: tuple[int, ...] | None = None  # of the listed states; None: x lists them, all measured
    wrap_limits: Limits | None = None  # as in MeasuredPlant

    @property
    def _name(self) -> str:
        return f"plant.dynamics ({self.dynamics})"

    def has_output_map(self) -> bool:
        if self.outputs:
            return True
        system = load_function(self.dynamics)
        return _is_system(system) and not _are_outputs_states(system, self.derived_from)

    def create_dynamics(self) -> Dynamics:
        return self._adapt_dynamics(load_function(self.dynamics))

    def create_step_function(self, period_s: float, x: Vector, u: Vector, d: Vector) -> StepFunction:
        return create_integrator(self.create_dynamics(), period_s, x, u, d, self._name)

    def create_plant(self, period_s: float, x: Vector, u: Vector, d: Vector) -> StatefulPlant:
        function = load_function(self.dynamics)
        dynamics = self._adapt_dynamics(function)
        derived_from = self.derived_from or (-1,) * len(x)
        measurement_count, output_function = derived_from.count(-1), None
        if self.outputs:
            measure = load_function(self.outputs)
            name = f"plant.outputs ({self.outputs})"
            output_function = _wrap_outputs(lambda x, u, d, _: measure(x, u, d), name, measurement_count)
        if _is_system(function):
            if len(x) != function.nstates and any(x):
                raise InputError(
                    f"plant.initial: {self._name} has {function.nstates} states; give a value for each"
                )
            x = x if len(x) == function.nstates else [0.0] * function.nstates
            plant: OdePlant = self._create_time_varying_plant(dynamics, period_s, x, u, d)
            uses_own_outputs = function.noutputs == measurement_count or len(x) != len(derived_from)
            if not self.outputs and uses_own_outputs and not _are_outputs_states(function, derived_from):
                evaluate = _adapt_system_method(function, function.output)
                output_function = _wrap_outputs(evaluate, self._name, measurement_count)
        else:
            create_step = partial(create_integrator, dynamics, period_s, x, u, d, self._name)
            plant = OdePlant(create_step, period_s, x)
            if not self.outputs and len(x) != len(derived_from):
                if len(x) != measurement_count:
                    raise InputError(
                        f"plant.outputs: it is missing, and plant.initial has {len(x)} values for "
                        f"{measurement_count} measured states; name a function measure(x, u, a)"
                    )
                output_function = _wrap_outputs(lambda x, *_: x, self._name, measurement_count)
        if output_function is None:
            return plant
        return OutputMappedPlant(plant, output_function, derived_from, period_s, u, d, self.wrap_limits)

    def _create_time_varying_plant(
        self, dynamics: Callable[..., Vector], period_s: float, x: Vector, u: Vector, d: Vector
    ) -> OdePlant:
        def compute_augmented_derivative(state_and_time: Vector, u: Vector, d: Vector) -> Vector:
            return *dynamics(state_and_time[:-1], u, d, state_and_time[-1]), 1.0

        name = f"plant.dynamics ({self.dynamics}, with the time appended to x)"
        create_step = partial(
            create_integrator, compute_augmented_derivative, period_s, (*x, 0.0), u, d, name
        )
        return TimeVaryingOdePlant(create_step, period_s, x)

    def _adapt_dynamics(self, function: Any) -> Callable[..., Vector]:
        """Return (x, u, d) -> x'. For a system, an optional fourth argument is the time."""
        name = self._name
        if _is_system(function):
            if not hasattr(function, "updfcn") or function.isdtime(strict=True):
                raise InputError(f"{name} must be a continuous-time system with states; see control.ss")
            function = _adapt_system_method(function, function.dynamics)
        return adapt_array_function(function, name)


class ExternalModel(PlantModel, frozen=True, tag="external"):
    """A model file that another simulator runs. A port is the name of one of its variables."""

    plant_type: str  # "module:Class" of a Plant, constructed from this model, the period, u and d
    file: str
    parameters: dict[str, Any]  # by dotted name
    state_ports: dict[str, str]  # by measured state
    control_ports: dict[str, str]
    disturbance_ports: dict[str, str]
    initial_values: dict[str, float]  # by measured state; the others start as the file says
    derived_from: tuple[int, ...]  # of the listed states
    wrap_limits: Limits | None  # as in MeasuredPlant

    def has_output_map(self) -> bool:
        return True

    def create_plant(self, period_s: float, x: Vector, u: Vector, d: Vector) -> Plant:
        return resolve_name(self.plant_type)(self, period_s, u, d)


type AnyPlantModel = (
    ManipulatorModel
    | ArmModel
    | MotorModel
    | PendulumModel
    | LinearPlantModel
    | UserDefinedModel
    | ExternalModel
)


def _is_system(function: object) -> TypeGuard[Any]:
    """Recognize a python-control system without importing that library."""
    return hasattr(function, "ninputs")


def _are_outputs_states(system: Any, derived_from: Sequence[int] | None) -> bool:
    """Whether the states of `system` are the listed states, and its outputs select all or the measured ones."""
    n = system.nstates
    if len(derived_from := derived_from or (-1,) * n) != n:
        return False
    measured = np.less(derived_from, 0)
    if system.noutputs != measured.sum():
        return True
    x, u = np.sqrt(2.0 + np.arange(n)) / 10, np.full(system.ninputs, 0.1)  # an arbitrary, irregular point
    try:
        return np.array_equal(np.ravel(system.output(0.0, x, u)), x[measured])
    except USER_CODE_ERRORS:
        return False


def _adapt_system_method(system: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """The inputs of a system are (u, d), or u + d if it has only as many inputs as there are controls."""
    return lambda x, u, d, time_s=0.0: method(
        time_s, x, u + d if system.ninputs == len(u) else np.concatenate([u, d])
    )


def _wrap_outputs(
    function: Callable[..., Any], name: str, count: int
) -> Callable[[Vector, Vector, Vector, float], Vector]:
    evaluate = adapt_array_function(function, name, count)

    def compute_outputs(x: Vector, u: Vector, d: Vector, time_s: float) -> Vector:
        outputs = evaluate(x, u, d, time_s)
        if not isfinite(sum(outputs)):
            raise RigError(f"{name} returned the outputs {outputs} at x = {list(x)}")
        return outputs

    return compute_outputs
