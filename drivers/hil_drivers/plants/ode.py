"""Plants defined by an ordinary differential equation, and their Runge-Kutta integrator."""

from collections.abc import Callable, Sequence
from functools import cache
from math import ceil, inf, isfinite, sqrt

import numpy as np
from numpy.typing import NDArray

from hil_drivers.control_law import Limits
from hil_drivers.errors import InputError, RigError
from hil_drivers.numerics import compute_jacobian
from hil_drivers.plant import DIVERGENCE_THRESHOLD, Vector
from hil_drivers.plants.measured import MeasuredPlant

type Dynamics = Callable[[Vector, Vector, Vector], Vector]  # (x, u, d) -> x'
type StepFunction = Callable[[Vector, Vector, Vector], Vector]  # (x, u, d) -> x one period later
type StepSettings = tuple[int, Vector]  # the substep count, and each derivative's tolerated second difference

MAX_STEP_PER_TIME_CONSTANT = 0.5  # RK4 then has a relative error of about 3e-4 per step in the fastest mode
MAX_SUBSTEPS = 1000  # per period; a plant that needs more is reported instead of being simulated very slowly
JACOBIAN_STEP = 1e-6  # relative to max(1, |value|); near the optimum for central differences in float64
LINEARIZATION_OFFSET = 1e-4  # relative; well above JACOBIAN_STEP, so no difference spans a jump at the point
MAX_SECOND_DIFFERENCE = 0.05  # relative to the derivative; more may indicate a mode too fast for the substep


class OdePlant:
    """A StatefulPlant for x' = f(x, u, d), whose outputs are its states.

    `create_step_function` is called on each reset, because an integrator keeps its substep count.
    """

    _state: Vector
    _tick_count: int

    def __init__(
        self, create_step_function: Callable[[], StepFunction], period_s: float, initial_state: Vector
    ) -> None:
        self._create_step_function = create_step_function
        self._period_s, self._initial_state = period_s, initial_state
        self.reset()

    @property
    def time_s(self) -> float:
        return self._tick_count * self._period_s

    def reset(self) -> None:
        self._step_function = self._create_step_function()
        self.set_state(self._initial_state, 0.0)

    def step(self, controls: Vector, disturbances: Vector) -> None:
        self._state = self._step_function(self._state, controls, disturbances)
        self._tick_count += 1

    def get_state(self) -> Vector:
        return self._state

    get_outputs = get_state

    def set_state(self, state: Vector, time_s: float, outputs: Vector = ()) -> None:
        self._state, self._tick_count = state, round(time_s / self._period_s)

    def close(self) -> None:
        pass


class TimeVaryingOdePlant(OdePlant):
    """x' = f(t, x, u, d). Its step function takes the augmented state (x, t), with t' = 1."""

    def step(self, controls: Vector, disturbances: Vector) -> None:
        self._state = self._step_function((*self._state, self.time_s), controls, disturbances)[:-1]
        self._tick_count += 1


class OutputMappedPlant(MeasuredPlant):
    """A StatefulPlant whose outputs are y = h(t, x, u, d), with the inputs of the last step.

    `plant` gives x and t, and `output_function` maps (x, u, d, t) to the measured states. The other parameters
    are those of MeasuredPlant.
    """

    def __init__(
        self,
        plant: OdePlant,
        output_function: Callable[[Vector, Vector, Vector, float], Vector],
        derived_from: Sequence[int],
        period_s: float,
        controls: Vector,
        disturbances: Vector,
        wrap_limits: Limits | None = None,
    ) -> None:
        self._plant, self._output_function = plant, output_function
        super().__init__(derived_from, period_s, controls, disturbances, wrap_limits)
        self._outputs = self._compute_outputs(controls, disturbances)

    @property
    def time_s(self) -> float:
        return self._plant.time_s

    def get_state(self) -> Vector:
        return self._plant.get_state()

    def set_state(self, state: Vector, time_s: float, outputs: Vector = ()) -> None:
        self._plant.set_state(state, time_s)
        self._resume_outputs(outputs)

    def _restart(self) -> None:
        self._plant.reset()

    def _advance(self, controls: Vector, disturbances: Vector) -> None:
        self._plant.step(controls, disturbances)

    def _measure(self, controls: Vector, disturbances: Vector) -> Vector | None:
        state = self._plant.get_state()
        if not sum(map(abs, state)) < DIVERGENCE_THRESHOLD:  # an unmeasured state may diverge alone
            return None
        return self._output_function(state, controls, disturbances, self._plant.time_s)


def create_integrator(
    dynamics: Dynamics, period_s: float, x: Vector, u: Vector, d: Vector, name: str = "plant"
) -> StepFunction:
    """Return a function that integrates x' = f(x, u, d) over one period by RK4, with u and d held.

    The substep h satisfies h |lambda| <= MAX_STEP_PER_TIME_CONSTANT for the fastest eigenvalue of df/dx. That is
    checked initially, and whenever a derivative has a large second difference within a substep; h is then halved
    permanently. A discontinuity such as Coulomb friction has a large second difference at any h, so one that no
    eigenvalue explains raises the tolerance instead. The state of a plant that diverges becomes NaN.

    Parameters
    ----------
    dynamics : f.
    period_s : The interval that one call integrates over.
    x, u, d : The initial state, controls and disturbances.
    name : Identifies f in error messages.
    """
    speed = abs(_find_fastest_eigenvalue(dynamics, x, u, d))
    required_substeps = speed * period_s / MAX_STEP_PER_TIME_CONSTANT
    if speed == inf:
        raise InputError(
            f"{name}: the derivative is not finite near the initial state x = {list(x)}; "
            "correct the dynamics or set `initial`"
        )
    if required_substeps > MAX_SUBSTEPS:
        raise InputError(f"{name}: a mode at {speed:.3g} rad/s is too fast for this rate; raise `rate`")

    def adapt_settings(
        settings: StepSettings, points: Sequence[Vector], differences: Vector, u: Vector, d: Vector
    ) -> StepSettings | None:
        """`points` are the four stage points of a rejected substep. Returns None if the plant has diverged."""
        substep_count, tolerances = settings
        eigenvalue: complex = inf
        if sum(differences) < inf:
            eigenvalue = max((_find_fastest_eigenvalue(dynamics, p, u, d) for p in points[1:]), key=abs)
        if abs(eigenvalue) * period_s / substep_count <= MAX_STEP_PER_TIME_CONSTANT:
            return substep_count, [
                max(old, 2 * difference) for old, difference in zip(tolerances, differences)
            ]
        if substep_count < MAX_SUBSTEPS:
            return 2 * substep_count, [0.0] * len(tolerances)
        if eigenvalue.real > abs(eigenvalue.imag):
            _check_derivatives_finite(dynamics, name, points[0], points[1:], u, d)
            return None
        raise RigError(f"{name}: a mode at {abs(eigenvalue):.3g} rad/s is too fast to simulate; raise `rate`")

    return _compile_runge_kutta(len(x))(dynamics, period_s, max(1, ceil(required_substeps)), adapt_settings)


def linearize_dynamics(dynamics: Dynamics, x: Vector, u: Vector, d: Vector) -> list[NDArray[np.float64]]:
    """Return A = df/dx, B = df/du and D = df/dd at (x, u, d), by central differences."""
    point, u_start, d_start = np.array([*x, *u, *d], dtype=float), len(x), len(x) + len(u)
    jacobian = compute_jacobian(
        lambda rows: [dynamics(row[:u_start], row[u_start:d_start], row[d_start:]) for row in rows.tolist()],
        point,
        JACOBIAN_STEP * np.maximum(1.0, np.abs(point)),
    )
    return np.split(jacobian, [u_start, d_start], axis=1)


def _find_fastest_eigenvalue(dynamics: Dynamics, x: Vector, u: Vector, d: Vector) -> complex:
    """Return the largest eigenvalue of df/dx near x, by magnitude; inf if the Jacobian is not finite.

    The point is offset because friction is discontinuous at rest. The offset differs between states, so that
    their differences are nonzero too.
    """
    point = [value + LINEARIZATION_OFFSET * sqrt(2 + i) * max(1.0, abs(value)) for i, value in enumerate(x)]
    with np.errstate(all="ignore"):
        A = linearize_dynamics(dynamics, point, u, d)[0]
    return complex(max(np.linalg.eigvals(A), key=abs)) if np.isfinite(A).all() else inf


def _check_derivatives_finite(
    dynamics: Dynamics, name: str, start: Vector, stage_points: Sequence[Vector], u: Vector, d: Vector
) -> None:
    """Raise RigError if the smallest substep failed because f is not finite near `start`.

    An overflow caused by divergence occurs only after a stage has moved the state by more than its magnitude.
    """
    if not all(map(isfinite, (*start, *u, *d))):
        return

    def compute_checked_derivative(x: Vector, u: Vector, d: Vector) -> Vector:
        derivative = dynamics(x, u, d)
        if not all(map(isfinite, derivative)):
            raise RigError(f"{name} returned {list(derivative)} at x = {list(x)}, u = {list(u)}")
        return derivative

    points = start, *stage_points
    for point in points:
        if not all(abs(value - origin) <= max(1.0, abs(origin)) for value, origin in zip(point, start)):
            return
        compute_checked_derivative(point, u, d)
    for point in stage_points:
        _find_fastest_eigenvalue(compute_checked_derivative, point, u, d)


@cache
def _compile_runge_kutta(state_count: int) -> Callable[..., StepFunction]:
    """Generate classical RK4, unrolled over the states because loops would double its cost.

    The stage derivatives k1 to k4 are named p, q, r and s. If a second difference |k1 - k2 - k3 + k4| is too large,
    the period is repeated with the settings that `adapt_settings` returns.
    """

    def expand(template: str, separator: str = ", ") -> str:
        return separator.join(template.replace("#", str(i)) for i in range(state_count))

    difference = "abs(p# - q# - r# + s#)"
    is_smooth = f"{difference} <= {MAX_SECOND_DIFFERENCE} * (abs(p#) + abs(q#)) + tolerances[#]"
    source = f"""
def create_step_function(dynamics, period_s, substep_count, adapt_settings):
    def apply_settings(settings):
        nonlocal substeps, tolerances, h, half, sixth
        substeps, tolerances, h = range(settings[0]), settings[1], period_s / settings[0]
        half, sixth = h / 2, h / 6

    substeps = tolerances = h = half = sixth = None
    apply_settings((substep_count, [0.0] * {state_count}))

    def step(start, u, d):
        while True:
            x = start
            for _ in substeps:
                {expand("x#")}, = x
                {expand("p#")}, = dynamics(x, u, d)
                {expand("q#")}, = dynamics(stage2 := ({expand("x# + half * p#")},), u, d)
                {expand("r#")}, = dynamics(stage3 := ({expand("x# + half * q#")},), u, d)
                {expand("s#")}, = dynamics(stage4 := ({expand("x# + h * r#")},), u, d)
                if not ({expand(is_smooth, " and ")}):
                    break
                x = {expand("x# + sixth * (p# + 2.0 * (q# + r#) + s#)")},
            else:
                return x
            points, differences = (x, stage2, stage3, stage4), ({expand(difference)},)
            settings = adapt_settings((len(substeps), tolerances), points, differences, u, d)
            if settings is None:
                return [float("nan")] * {state_count}
            apply_settings(settings)

    return step
"""
    namespace: dict[str, Callable[..., StepFunction]] = {}
    exec(source, {}, namespace)
    return namespace["create_step_function"]
