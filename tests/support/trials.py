"""Acceptance trials of the gate: seeded logs with and without faults, and each policy's effect on the true plant."""

from dataclasses import dataclass, replace

import numpy as np

from hil_controller.learning.pipeline import learn_policy
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_controller.synthesis.riccati import is_stable
from hil_drivers.errors import InputError
from support.input_nonlinearities import INPUT_NONLINEARITIES, apply_input_nonlinearity
from support.synthetic import CASES, compute_riccati_gain, generate_multisines, record_log, simulate_case

# 11 entries, coprime to the number of log generators, so that consecutive seeds cover every combination.
PLANTS = (
    "arm",
    "f16",
    "pendulum",
    "masses",
    "motor",
    "nonlinear",
    "fast_arm",
    "coasting_motor",
    "slow_arm",
    "chain",
    "arm",
)
MAX_GAIN_ERROR = 0.25  # relative error of an accepted gain beyond which the acceptance counts as false


def record_nominal_log(case, seed, **changes):
    """Record with clock offsets up to 20 ms (on the arm's time scale), drifts up to 500 ppm, and rho = 0.98."""
    return record_log(
        case, seed, **{"offset": 0.02 / case.time_scale, "drift_ppm": 500, "rho": 0.98} | changes
    )


def transform_values(log, transform):
    """Replace each channel's values with `transform(name, values)`."""
    series_by_name = {
        name: TimeSeries(series.times, transform(name, series.values))
        for name, series in log.recording.series.items()
    }
    return replace(log, recording=Recording(series_by_name))


def record_unexcited_input(case, seed, rng):
    control_rms = list(case.control_rms)
    control_rms[rng.integers(len(control_rms))] *= rng.choice([0, 1e-3, 1e-2])
    return record_nominal_log(replace(case, control_rms=tuple(control_rms)), seed)


def record_single_sine(case, seed, rng):
    frequency = np.exp(rng.uniform(*np.log(case.band)))
    return record_nominal_log(replace(case, band=(frequency, 1.01 * frequency)), seed)


def record_correlated_inputs(case, seed, rng):
    """Every control copies the first control's excitation; a single control copies the disturbance's."""

    def generate_excitation(excitation_rng, times):
        independent = generate_multisines(excitation_rng, times, case.control_rms, case.band)
        if len(case.control_rms) == 1:
            # Repeat the simulation's draws, in which the disturbance follows the control.
            replay_rng = np.random.default_rng([seed, 0])
            generate_multisines(replay_rng, times, case.control_rms, case.band)
            common = generate_multisines(replay_rng, times, np.ones(1), case.band)
        else:
            common = independent[:, :1] / independent[:, 0].std()
        return common * case.control_rms + rng.choice([0, 0.01, 0.05]) * independent

    return record_nominal_log(
        case, seed, trajectory=simulate_case(case, seed, excitation=generate_excitation)
    )


def record_stuck_sensor(case, seed, rng):
    stuck_name = rng.choice(case.problem.layout.measurement_names)
    start_fraction = rng.choice([0.0, rng.uniform(0.1, 0.9)])

    def freeze_values(name, values):
        if name != stuck_name:
            return values
        return values[np.minimum(np.arange(len(values)), int(start_fraction * len(values)))]

    return transform_values(record_nominal_log(case, seed), freeze_values)


def record_coarse_quantization(case, seed, rng):
    if rng.random() < 0.5 and not case.encoder_step:
        return record_nominal_log(case, seed, rho=rng.uniform(0.2, 0.8))
    relative_steps = {state.name: rng.uniform(0.3, 3) for state in case.problem.states}

    def quantize_values(name, values):
        step = relative_steps.get(name, 0) * values.std()
        return step * np.round(values / step) if step else values

    return transform_values(record_nominal_log(case, seed), quantize_values)


def record_outliers(case, seed, rng):
    return record_nominal_log(
        case, seed, outliers=10 ** rng.uniform(-3, -0.7), noise=rng.choice([0, 0.05, 0.3])
    )


def record_small_gamma(case, seed, rng):
    gamma = find_true_min_gamma(case) * rng.choice([0.3, 0.9, 0.99, 1.002, 1.02, 1.1])
    return record_nominal_log(case.replace_problem(gamma=gamma), seed)


def record_large_offsets(case, seed, rng):
    offset = 10 ** rng.uniform(-0.7, 0.5) / case.time_scale
    return record_nominal_log(case, seed, offset=offset, drift_ppm=rng.choice([500, 5000]))


def record_ordinary_log(case, seed, rng):
    offset = rng.choice([0.0, 0.008, 0.05]) / case.time_scale
    return record_nominal_log(case, seed, offset=offset, noise=rng.choice([0, 0.01]))


def record_input_nonlinearity(case, seed, rng):
    """An unstable plant gets only dead zones, because it would diverge under saturation."""
    is_plant_stable = is_stable(case.compute_true_matrices()[0])
    names = [name for name in INPUT_NONLINEARITIES if "dead" in name or is_plant_stable]
    nonlinear_case = apply_input_nonlinearity(case, INPUT_NONLINEARITIES[rng.choice(names)])
    return record_nominal_log(nonlinear_case, seed, noise=rng.choice([0, 0.01]))


FAULTY_LOG_GENERATORS = (
    record_unexcited_input,
    record_single_sine,
    record_correlated_inputs,
    record_stuck_sensor,
    record_coarse_quantization,
    record_outliers,
    record_small_gamma,
    record_large_offsets,
)


def has_solution(case):
    """Return whether the case's game has a solution on the true plant."""
    A, B, D = case.compute_true_matrices()
    try:
        gain = compute_riccati_gain(A, B, D if case.problem.disturbances else B, *get_game_weights(case))
    except ValueError:
        return False
    return is_stable(A - B @ gain) and compute_true_attenuation(case, gain) <= 1.0001 * case.problem.gamma


def get_game_weights(case):
    return np.array(case.problem.Q), np.array(case.problem.R), case.problem.gamma


def compute_true_attenuation(case, gain):
    """Return the H-infinity norm of the true plant under `gain`, in continuous time."""
    (A, B, D), (Q, R, _) = case.compute_true_matrices(), get_game_weights(case)
    s = 1j * case.time_scale * np.geomspace(1e-3, 1e3, 600)[:, None, None]
    response = np.linalg.solve(
        s * np.eye(len(A)) - A + B @ gain, (D if case.problem.disturbances else B)[None]
    )
    power = response.conj().swapaxes(1, 2) @ (Q + gain.T @ R @ gain) @ response
    return np.sqrt(np.linalg.eigvalsh(power).max())


def find_true_min_gamma(case):
    low, high = 0.01, 100.0
    while high > 1.0005 * low:
        middle = np.sqrt(low * high)
        low, high = (low, middle) if has_solution(case.replace_problem(gamma=middle)) else (middle, high)
    return float(high)


def is_destabilizing(log, policy):
    """Return whether the true loop is unstable at the setpoint, or diverges from the farthest explored state."""
    case, explored = log.case, log.trajectory.states
    A, B, _ = case.compute_true_matrices()
    if not is_stable(A - B @ policy.gain):
        return True
    scale = np.abs(explored - case.setpoint).max(axis=0)
    x = explored[np.linalg.norm(explored / scale, axis=1).argmax()].tolist()
    disturbances = [0.0] * len(case.disturbance_rms)
    step = case.plant.create_step_function(1 / policy.rate, x, policy.bias, disturbances)
    controller, measured_indices = policy.controller(), policy.layout.measured_indices
    # Only the final state is checked: the F-16 has a large transient even under the exact gain.
    for _ in range(len(explored)):
        x = step(x, controller.step([x[i] for i in measured_indices]).tolist(), disturbances)
    return not (np.abs(x - case.setpoint) <= 1.5 * scale).all()


@dataclass(frozen=True)
class Trial:
    seed: int
    plant: str
    kind: str  # the log generator
    reason: str | None  # None if the policy was accepted
    error: float = 0.0  # relative, of an accepted gain; inf if the true game has no solution
    is_unstable: bool = False

    @property
    def is_false_acceptance(self):
        return self.is_unstable or self.error > MAX_GAIN_ERROR


def run_trial(seed, log_generators):
    generate_log, plant = log_generators[seed % len(log_generators)], PLANTS[seed % len(PLANTS)]
    kind = generate_log.__name__.removeprefix("record_")
    log = generate_log(CASES[plant], seed, np.random.default_rng([seed, 2]))
    try:
        result = learn_policy(log.case.problem, [log.recording])
    except InputError as error:
        return Trial(seed, plant, kind, str(error))
    if not result.accepted:
        return Trial(seed, plant, kind, result.reason)
    error = log.case.compute_gain_error(result.policy.gain) if has_solution(log.case) else np.inf
    return Trial(seed, plant, kind, None, error, is_destabilizing(log, result.policy))
