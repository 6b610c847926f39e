"""Plants with known Riccati gains, and their recordings with clock errors and quantized sensors.

log = record_log(CASES["arm"], seed=0, offset=0.1, drift_ppm=1000, rho=0.98)
result = identify(log.case.problem, [log.recording])
log.case.compute_model_gain_error(result.dynamics)
"""

from dataclasses import dataclass, replace
from math import inf, pi, sqrt, sumprod

import numpy as np
from msgspec import structs
from scipy.linalg import block_diag, solve_continuous_are

from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Channel, Control, State
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_controller.simulation.channel_model import LogarithmicQuantizer, UniformQuantizer
from hil_drivers.plants.models import (
    LinearPlantModel,
    ManipulatorModel,
    MotorModel,
    PendulumModel,
    PlantModel,
)
from hil_drivers.plants.ode import linearize_dynamics

SINE_COUNT = 20
ENCODER_STEP = 2 * pi / 2048


def convert_to_rows(matrix):
    return tuple(map(tuple, np.atleast_2d(np.asarray(matrix, dtype=float)).tolist()))


def compute_riccati_gain(A, B, D, Q, R, gamma):
    """Return K in u = -K x for the game with the cost x'Qx + u'Ru - gamma^2 a'a."""
    if gamma == inf:
        return np.linalg.solve(R, B.T @ solve_continuous_are(A, B, Q, R))
    P = solve_continuous_are(A, np.hstack([B, D]), Q, block_diag(R, -(gamma**2) * np.eye(D.shape[1])))
    return np.linalg.solve(R, B.T @ P)


class FunctionPlant(PlantModel, frozen=True, tag="function"):
    function: object

    def create_dynamics(self):
        return self.function


@dataclass(frozen=True)
class SyntheticCase:
    """A plant, a learning problem, and the excitation of its experiment."""

    plant: PlantModel
    problem: LearningProblem
    control_rms: tuple[float, ...]
    disturbance_rms: tuple[float, ...]  # one for each disturbance of the plant, measured or not
    band: tuple[float, float] = (0.3, 30.0)  # of the excitation, in rad/s
    duration: float = 20.0
    time_scale: float = 1.0  # how many times faster than the arm it is
    encoder_step: float | None = None  # resolution of its sensors, if they are encoders

    def replace_problem(self, **changes):
        """Return the case with these fields of its problem replaced."""
        return replace(self, problem=structs.replace(self.problem, **changes))

    @property
    def setpoint(self):
        return np.array([state.setpoint for state in self.problem.states])

    def compute_true_matrices(self):
        """Return the true A, B and D at the setpoint."""
        zero_inputs = [0.0] * len(self.control_rms), [0.0] * len(self.disturbance_rms)
        return linearize_dynamics(self.plant.create_dynamics(), self.setpoint, *zero_inputs)

    def compute_true_gain(self):
        return self._solve_gain(*self.compute_true_matrices())

    def compute_fitted_gain(self, dynamics):
        """Return the Riccati gain of `dynamics`, linearized at the setpoint."""
        return self._solve_gain(*compute_fitted_matrices(self.problem, dynamics))

    def compute_gain_error(self, gain):
        true_gain = self.compute_true_gain()
        return float(np.linalg.norm(np.array(gain) - true_gain) / np.linalg.norm(true_gain))

    def compute_model_gain_error(self, dynamics):
        """Return the relative error of the Riccati gain of `dynamics`."""
        return self.compute_gain_error(self.compute_fitted_gain(dynamics))

    def _solve_gain(self, A, B, D):
        problem = self.problem
        D = D if problem.disturbances else B
        return compute_riccati_gain(A, B, D, np.array(problem.Q), np.array(problem.R), problem.gamma)


def compute_fitted_matrices(problem, dynamics):
    """Return A, B and D of `dynamics` at the setpoint, with zero inputs."""

    def compute_derivative(x, u, a):
        return dynamics(np.array([x]), np.array([[*u, *a]]))[0]

    setpoint = [state.setpoint for state in problem.states]
    return linearize_dynamics(
        compute_derivative, setpoint, [0.0] * len(problem.controls), [0.0] * len(problem.disturbances)
    )


def _create_problem(states, gain, disturbance_count, *, Q=1.0, R=1.0, gamma=5.0, rate=1000.0):
    n, m = len(states), len(gain)
    return LearningProblem(
        rate=rate,
        states=tuple(states),
        controls=tuple(Control(name=f"u{i + 1}") for i in range(m)),
        disturbances=tuple(Channel(name=f"a{i + 1}") for i in range(disturbance_count)),
        Q=convert_to_rows(np.eye(n) * Q),
        R=convert_to_rows(np.eye(m) * R),
        gamma=gamma,
        initial_gain=convert_to_rows(gain),
    )


def _create_states(n):
    return [State(name=f"x{i + 1}") for i in range(n)]


def _create_joint_states(count, *, derived=False):
    positions = [State(name=f"q{i + 1}") for i in range(count)]
    return positions + [State(name=f"d{q.name}", rate_of=q.name, derived=derived) for q in positions]


def _create_arm_case(time_scale):
    """Return the two-link arm with its time scaled. Its rates are declared only where they are in rad/s."""
    dynamics = ManipulatorModel().create_dynamics()
    plant = (
        ManipulatorModel()
        if time_scale == 1
        else FunctionPlant(lambda x, u, a: [time_scale * r for r in dynamics(x, u, a)])
    )
    states = _create_joint_states(2) if time_scale == 1 else _create_states(4)
    problem = _create_problem(
        states, [[3, 0, 1, 0], [0, 3, 0, 1]], 2, Q=5.0, gamma=sqrt(20), rate=1000.0 * time_scale
    )
    return SyntheticCase(
        plant,
        problem,
        (4.0, 1.5),
        (2.0, 0.75),
        (0.3 * time_scale, 30 * time_scale),
        20 / time_scale,
        time_scale,
    )


def _create_mass_chain_case(count, controlled_masses, disturbed_masses, gamma):
    """Return a chain of unit masses joined by springs and dampers, with the first also joined to the ground."""
    incidence = np.eye(count) - np.eye(count, k=-1)
    stiffness = incidence.T @ incidence
    A = np.block([[0 * incidence, np.eye(count)], [-10 * stiffness, -0.3 * stiffness - 0.5 * np.eye(count)]])
    forces = np.eye(2 * count)[:, count:]
    plant = LinearPlantModel(
        convert_to_rows(A),
        convert_to_rows(forces[:, controlled_masses]),
        convert_to_rows(forces[:, disturbed_masses]),
    )
    problem = _create_problem(
        _create_joint_states(count),
        np.zeros((len(controlled_masses), 2 * count)),
        len(disturbed_masses),
        gamma=gamma,
    )
    return SyntheticCase(plant, problem, (2.0,) * len(controlled_masses), (1.0,) * len(disturbed_masses))


def _create_motor_case(plant, gain, rms):
    problem = _create_problem(
        _create_joint_states(1, derived=True), gain, 0, Q=np.array([40.0, 0.2]), gamma=inf
    )
    return SyntheticCase(plant, problem, (rms,), (0.0,), (1.0, 60.0), encoder_step=ENCODER_STEP)


def _compute_scalar_derivative(x, u, a):
    return (0.375 * (x[0] + x[0] ** 3) - x[0] / (2 * (1 + x[0] ** 2)) + u[0] + a[0],)


_F16 = LinearPlantModel(
    A=((-1.01887, 0.90506, -0.00215), (0.82225, -1.07741, -0.17555), (0.0, 0.0, -1.0)),
    B=((0.0,), (0.0,), (1.0,)),
    D=((1.0,), (0.0,), (0.0,)),
)

CASES = {
    "arm": _create_arm_case(1),
    "fast_arm": _create_arm_case(20),
    "slow_arm": _create_arm_case(1 / 20),
    "f16": SyntheticCase(_F16, _create_problem(_create_states(3), [[0, 0, 0]], 1), (4.0,), (1.0,)),
    "pendulum": SyntheticCase(
        PendulumModel(), _create_problem(_create_joint_states(1), [[3, 0.4]], 1), (0.6,), (0.3,)
    ),
    "masses": _create_mass_chain_case(2, [0], [0], 5.0),
    "chain": _create_mass_chain_case(4, [0, 2], [1, 3], 10.0),
    "long_chain": _create_mass_chain_case(6, [0, 2, 4], [1, 5], 20.0),
    "motor": _create_motor_case(MotorModel(), [[2, 0]], 3.5),
    "coasting_motor": _create_motor_case(MotorModel(mass=0.0, damping=0.004, friction=0.01), [[1, 0.1]], 0.8),
    "nonlinear": SyntheticCase(
        FunctionPlant(_compute_scalar_derivative),
        _create_problem(_create_states(1), [[20]], 1, gamma=2.0),
        (12.0,),
        (6.0,),
    ),
}


@dataclass(frozen=True)
class SimulatedTrajectory:
    """The true signals, with a row for each tick."""

    times: np.ndarray
    states: np.ndarray
    controls: np.ndarray
    disturbances: np.ndarray


def generate_multisines(rng, times, rms, band):
    columns = []
    for signal_rms in rms:
        frequencies, phases = (
            np.exp(rng.uniform(*np.log(band), SINE_COUNT)),
            rng.uniform(0, 2 * pi, SINE_COUNT),
        )
        columns.append(
            signal_rms * sqrt(2 / SINE_COUNT) * np.sin(np.outer(times, frequencies) + phases).sum(axis=1)
        )
    return np.column_stack(columns)


def simulate_case(case, seed, *, excitation=None):
    """Simulate under the initial gain and the control limits. `excitation(rng, times)` replaces the multisines."""
    problem, rng = case.problem, np.random.default_rng([seed, 0])
    times = np.arange(round(case.duration * problem.rate)) / problem.rate
    control_excitation = (
        excitation(rng, times) if excitation else generate_multisines(rng, times, case.control_rms, case.band)
    )
    disturbances = generate_multisines(rng, times, case.disturbance_rms, case.band)
    gain = np.array(problem.initial_gain)
    limits = [control.limit or (-inf, inf) for control in problem.controls]
    x = case.setpoint.tolist()
    step = case.plant.create_step_function(1 / problem.rate, x, control_excitation[0], disturbances[0])
    states, controls, rows = [], [], list(zip(gain.tolist(), limits))
    for feedforward, a in zip((control_excitation + gain @ case.setpoint).tolist(), disturbances.tolist()):
        u = [min(max(v - sumprod(row, x), low), high) for v, (row, (low, high)) in zip(feedforward, rows)]
        states.append(x)
        controls.append(u)
        x = step(x, u, a)
    return SimulatedTrajectory(times, np.array(states), np.array(controls), disturbances)


@dataclass(frozen=True)
class SyntheticLog:
    case: SyntheticCase
    trajectory: SimulatedTrajectory
    recording: Recording
    offsets: dict[str, float]  # true, at the midpoint of the data
    drifts_ppm: dict[str, float]

    def compute_offset_error(self, clock_corrections):
        """Return the largest error of an estimated offset, after removing the unobservable common part."""
        errors = np.array([clock_corrections[name].offset - offset for name, offset in self.offsets.items()])
        return float(np.abs(errors - errors.mean()).max())


def record_log(case, seed, *, offset=0.0, drift_ppm=0.0, rho=1.0, noise=0.0, outliers=0.0, trajectory=None):
    """Return a log in which each clock has an error of up to `offset` seconds and `drift_ppm`.

    `offset` may also give the seconds by channel name. The states' sensors have noise of `noise` times the
    state's RMS, then a quantizer, and then outliers with the probability `outliers`.
    """
    problem, rng = case.problem, np.random.default_rng([seed, 1])
    trajectory = trajectory or simulate_case(case, seed)
    quantize = np.vectorize(
        (
            UniformQuantizer(case.encoder_step) if case.encoder_step else LogarithmicQuantizer(rho)
        ).create_filter()
    )
    columns = {}
    for state, values in zip(problem.states, trajectory.states.T):
        if not state.derived:
            measured = quantize(values + noise * values.std() * rng.standard_normal(len(values)))
            is_outlier = rng.random(len(values)) < outliers
            columns[state.name] = measured + is_outlier * 10 * values.std() * rng.standard_normal(len(values))
    for channels, values in (
        (problem.controls, trajectory.controls),
        (problem.disturbances, trajectory.disturbances),
    ):
        columns |= {channel.name: column for channel, column in zip(channels, values.T)}
    if isinstance(offset, dict):
        offsets = {name: offset.get(name, 0.0) for name in columns}
    else:
        offsets = {name: rng.uniform(-offset, offset) for name in columns}
    drifts = {name: rng.uniform(-drift_ppm, drift_ppm) for name in columns}
    centered_times = trajectory.times - trajectory.times.mean()
    series = {
        name: TimeSeries(trajectory.times + offsets[name] + 1e-6 * drifts[name] * centered_times, values)
        for name, values in columns.items()
    }
    return SyntheticLog(case, trajectory, Recording(series), offsets, drifts)
