"""Random plants with unmeasured states, and logs of them, all determined by a seed.

A plant has order 2 to 8, 1 to 3 sensors and 1 or 2 controls. Each control drives a chain of lags, lightly damped
modes and right-half-plane zeros that ends in a stable, integrating or unstable element, whose output is regulated.
Other sensors tap the chain. The rate, the units and the operating point are random too.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, expm, solve_discrete_are

from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.signals.time_series import Recording, TimeSeries

LOG_KINDS = ("good", "short", "noisy", "narrow_band")
MAX_CLOCK_OFFSET_TICKS = 50
MAX_DRIFT_PPM = 1000


@dataclass(frozen=True)
class RandomCase:
    problem: LearningProblem  # limits and setpoints; the first sensors are regulated, one for each control
    recording: Recording
    plant: StateSpaceModel  # the true plant without friction, in the problem's units
    start_controller: tuple  # discrete (A, B, C, D) with u - input_offset = -K(z) (y - output_offset)
    features: frozenset  # such as "integrator", "unstable", "mode", "hidden_mode", "rhp_zero", "friction"
    log_kind: str
    is_closed_loop: bool
    clock_offsets: dict  # seconds added to each channel's timestamps, at the middle of the log
    clock_drifts_ppm: dict
    noise_rms: np.ndarray
    characteristic_frequency: float  # rad/s; near the crossover of a reasonable loop


def generate_case(seed, log_kind=None, *, has_clock_errors=None, is_closed_loop=None, sample_count=None):
    """Return the case of this seed. The plant depends on the seed alone; arguments that are None are drawn.

    Integrating and unstable plants are always logged in closed loop.
    """
    rng = np.random.default_rng([seed, 12])
    frequency = _draw_log_uniform(rng, 0.015, 0.08)  # rad/tick
    A, B, C, friction, features = _draw_dynamics(rng, frequency)
    (output_count, _), control_count = C.shape, B.shape[1]
    max_delay = (0.1 if "unstable" in features else 0.3 if "integrator" in features else 1.0) / frequency
    delays = rng.uniform(0, max_delay if rng.random() < 0.5 else min(max_delay, 2.0), control_count)
    features |= {"dead_time"} if delays.max() > 2 else set()
    rate = float(f"{_draw_log_uniform(rng, 1, 5000):.1g}")
    output_scales, input_scales = (
        10 ** rng.uniform(-2, 3, output_count),
        10 ** rng.uniform(-1, 2, control_count),
    )
    input_scales *= rng.choice([-1.0, 1.0], control_count, p=[0.25, 0.75])
    output_offset = output_scales * rng.uniform(-5, 5, output_count)
    input_offset = np.abs(input_scales) * rng.uniform(-2, 2, control_count)
    drawn = rng.choice(LOG_KINDS, p=[0.4, 0.2, 0.2, 0.2]), rng.random() < 0.5, rng.random() < 0.5
    log_kind = log_kind or str(drawn[0])
    has_clock_errors = drawn[1] if has_clock_errors is None else has_clock_errors
    is_closed_loop = bool(drawn[2] if is_closed_loop is None else is_closed_loop)
    is_closed_loop |= bool(features & {"integrator", "unstable"})

    sampled = _discretize(A, np.hstack([B, friction[0]]), C, delays)
    controller = _design_start_controller(*sampled, control_count)
    count = sample_count or (round(25 / frequency) if log_kind == "short" else 6000)
    excitation = _draw_excitation(rng, count, control_count, frequency, log_kind)
    noise_ratio = _draw_log_uniform(rng, *((0.04, 0.12) if log_kind == "noisy" else (0.002, 0.01)))
    active_controller = controller if is_closed_loop else None
    clean, _ = _simulate(sampled, active_controller, friction[1], excitation, np.zeros((count, output_count)))
    noise_rms = noise_ratio * clean.std(axis=0)
    noises = noise_rms * rng.standard_normal((count, output_count))
    outputs, inputs = _simulate(sampled, active_controller, friction[1], excitation, noises)

    names = [f"y{index}" for index in range(output_count)] + [f"u{index}" for index in range(control_count)]
    offsets = has_clock_errors * rng.uniform(-0.5, 0.5, len(names)) * MAX_CLOCK_OFFSET_TICKS / rate
    drifts = has_clock_errors * rng.uniform(-0.5, 0.5, len(names)) * MAX_DRIFT_PPM
    times = np.arange(count) / rate
    columns = np.hstack([outputs * output_scales + output_offset, inputs * input_scales + input_offset]).T
    series = {
        name: TimeSeries(times + offset + 1e-6 * drift * (times - times.mean()), column.copy())
        for name, column, offset, drift in zip(names, columns, offsets, drifts)
    }
    states = []
    for index, (center, spread) in enumerate(
        zip(output_offset.tolist(), (clean.std(axis=0) * output_scales).tolist())
    ):
        regulation = {
            "integral": True,
            "setpoint": center - spread / 2,
            "setpoint_range": (center - spread / 2, center + spread / 2),
        }
        limit = (center - 10 * spread, center + 10 * spread)
        states.append(State(name=names[index], limit=limit, **(regulation if index < control_count else {})))
    half_ranges = (np.maximum(8.0, 1.2 * np.abs(inputs).max(axis=0)) * np.abs(input_scales)).tolist()
    controls = [
        Control(name=name, limit=(center - half_range, center + half_range), safe=center)
        for name, center, half_range in zip(names[output_count:], input_offset.tolist(), half_ranges)
    ]
    plant = StateSpaceModel(
        A=A * rate,
        B=B * rate / input_scales,
        C=output_scales[:, None] * C,
        input_delays=delays / rate,
        output_delays=np.zeros(output_count),
        input_offset=input_offset,
        output_offset=output_offset,
        drift=np.zeros(len(A)),
    )
    controller_A, controller_B, controller_C = controller
    return RandomCase(
        problem=LearningProblem(rate=rate, states=tuple(states), controls=tuple(controls)),
        recording=Recording(series),
        plant=plant,
        start_controller=(
            controller_A,
            controller_B / output_scales,
            input_scales[:, None] * controller_C,
            np.zeros((control_count, output_count)),
        ),
        features=frozenset(features),
        log_kind=log_kind,
        is_closed_loop=is_closed_loop,
        clock_offsets=dict(zip(names, offsets.tolist())),
        clock_drifts_ppm=dict(zip(names, drifts.tolist())),
        noise_rms=noise_rms * output_scales,
        characteristic_frequency=frequency * rate,
    )


def _draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_dynamics(rng, frequency):
    """Return A, B and C in ticks, friction as (its column of B, the row that gives the rate), and the features."""
    order, output_count = int(rng.integers(2, 9)), int(rng.choice([1, 2, 3], p=[0.5, 0.3, 0.2]))
    control_count = 2 if output_count > 1 and order >= 4 and rng.random() < 0.35 else 1
    orders = [order] if control_count == 1 else [order // 2, order - order // 2]
    features = set()
    chains = [_draw_chain(rng, each, frequency, features) for each in orders]
    A, B, C = (block_diag(*(chain[index] for chain in chains)) for index in range(3))
    if control_count == 2:
        B = B @ (np.eye(2) + rng.uniform(-0.5, 0.5, (2, 2)) * (1 - np.eye(2)))
    taps = np.eye(order)[rng.permutation(order)[: output_count - control_count]]
    C = np.vstack([C, taps + 0.3 * rng.uniform(-1, 1, (len(taps), 1)) * C[0]])
    friction_column, rate_row = np.zeros((order, 1)), np.zeros(order)
    if (rate_index := chains[0][3]) is not None and rng.random() < 0.5:
        features.add("friction")
        friction_column[rate_index], rate_row[rate_index] = -rng.uniform(0.02, 0.15) * frequency, 1.0
    return A, B, C, (friction_column, rate_row), features


def _draw_chain(rng, order, frequency, features):
    """Return A, B and C of a series of elements, and the index of its rate state if it ends in a mass."""
    w = frequency
    kind = rng.choice(
        ["lag", "oscillator", "integrator", "motor", "unstable", "pendulum"],
        p=[0.35, 0.15, 0.1, 0.2, 0.1, 0.1],
    )
    slow = w * _draw_log_uniform(rng, 0.1, 0.6)
    final = {
        "lag": ([[-slow]], [w], [1.0], 0.0),
        "integrator": ([[0.0]], [w], [1.0], 0.0),
        "unstable": ([[slow / 2]], [w], [1.0], 0.0),
        "oscillator": (
            [[0.0, w], [-w, -2 * w * _draw_log_uniform(rng, 0.05, 0.8)]],
            [0.0, w],
            [1.0, 0.0],
            0.0,
        ),
        "motor": ([[0.0, w], [0.0, -slow]], [0.0, w], [1.0, 0.0], 0.0),
        "pendulum": ([[0.0, w], [slow**2 / w / 2, -slow / 10]], [0.0, w], [1.0, 0.0], 0.0),
    }[kind]
    is_unstable = kind in ("unstable", "pendulum")
    features |= {"unstable"} if is_unstable else {"integrator"} if kind in ("integrator", "motor") else set()
    elements, remaining, has_zero = [], order - len(final[0]), False
    while remaining > 0:
        choice = rng.random()
        if remaining >= 2 and choice < 0.5:
            is_hidden = rng.random() < 0.4
            natural = _draw_log_uniform(rng, *((0.4, 1.5) if is_hidden else (2.5 * w, max(0.25, 4 * w))))
            damping = _draw_log_uniform(rng, 0.02, 0.3)
            feedthrough = rng.choice(
                [0.0, rng.uniform(1.2, 3.0)]
            )  # above 1, an antiresonance precedes the mode
            mode = [[0.0, natural], [-natural, -2 * damping * natural]]
            elements.append((mode, [0.0, natural], [1.0 - feedthrough, 0.0], feedthrough))
            features.add("hidden_mode" if is_hidden else "mode")
        elif choice > 0.85 and not is_unstable and not has_zero:
            pole, zero = w * rng.uniform(2, 6), w * rng.uniform(2, 6)
            elements.append(([[-pole]], [pole], [1 + pole / zero], -pole / zero))
            features.add("rhp_zero")
            has_zero = True
        else:
            pole = min(w * _draw_log_uniform(rng, 5 if is_unstable else 1.5, 20), 1.5)
            elements.append(([[-pole]], [pole], [1.0], 0.0))
        remaining -= len(elements[-1][0])
    A, B, C, D = np.zeros((0, 0)), np.zeros(0), np.zeros(0), 1.0
    for element in (*elements, final):
        next_A, next_B, next_C, next_D = map(np.array, element)
        A = np.block([[A, np.zeros((len(A), len(next_A)))], [np.outer(next_B, C), next_A]])
        B, C, D = np.append(B, next_B * D), np.append(next_D * C, next_C), next_D * D
    return A, B[:, None], C[None], order - 1 if len(final[0]) == 2 else None


def _discretize(A, B, C, delays):
    """Return the sampled plant, with a state for each tick of delay. The last column of B has no delay."""
    order, input_count = B.shape
    generator = np.zeros((order + input_count,) * 2)
    generator[:order] = np.hstack([A, B])
    lengths = delays.astype(int) + 1
    size = order + lengths.sum()
    update = np.zeros((size, size + input_count))
    transition = expm(generator)[:order]
    update[:order, :order], update[:order, -1] = transition[:, :order], transition[:, -1]
    for index, (delay, start) in enumerate(zip(delays, order + np.cumsum(lengths) - lengths)):
        history = [size + index, *range(start, start + lengths[index])]  # u[k], u[k - 1], ...
        update[history[1:], history[:-1]] = 1.0
        newer = expm(generator * (1 - delay % 1))[:order, order + index]
        update[:order, history[-2]], update[:order, history[-1]] = newer, transition[:, order + index] - newer
    return update[:, :size], update[:, size:], np.pad(C, ((0, 0), (0, size - order)))


def _design_start_controller(A, B, C, control_count):
    """Return (A, B, C) of a mild LQG controller."""
    B, regulated = B[:, :control_count], C[:control_count]
    P = solve_discrete_are(A, B, 0.5 * regulated.T @ regulated, np.eye(control_count))
    K = np.linalg.solve(np.eye(control_count) + B.T @ P @ B, B.T @ P @ A)
    S = solve_discrete_are(A.T, C.T, 1000 * B @ B.T, np.eye(len(C)))
    L = A @ S @ C.T @ np.linalg.inv(np.eye(len(C)) + C @ S @ C.T)
    return A - B @ K - L @ C, L, K


def _draw_excitation(rng, count, control_count, frequency, log_kind):
    """Return signals of unit RMS: 30 sines, with random steps unless the log is narrow-band."""
    low, high = (frequency / 5, 1.5 * frequency) if log_kind == "narrow_band" else (frequency / 15, 0.35)
    frequencies = np.geomspace(low, high, 30) * rng.uniform(0.9, 1.1, (control_count, 30))
    phases = rng.uniform(0, 2 * np.pi, frequencies.shape)
    sines = np.sin(np.arange(count)[:, None, None] * frequencies + phases).sum(axis=2) / 15**0.5
    if log_kind == "narrow_band":
        return sines
    step_indices = np.cumsum(rng.random((count, control_count)) < frequency / 6, axis=0)
    steps = np.take_along_axis(rng.standard_normal((count + 1, control_count)), step_indices, axis=0)
    return 0.8 * sines + 0.6 * steps


def _simulate(sampled, controller, rate_row, excitation, noises):
    """Return the measured outputs and the applied inputs. The first 200 ticks, which start at rest, are not logged."""
    (A, B, C), preroll = sampled, min(200, len(excitation) - 1)
    control_count = excitation.shape[1]
    controller_A, controller_B, controller_C = controller or (
        np.zeros((0, 0)),
        np.zeros((0, len(C))),
        np.zeros((control_count, 0)),
    )
    loop_A = np.block([[A, -B[:, :-1] @ controller_C], [controller_B @ C, controller_A]])
    drives = np.hstack([excitation @ B[:, :-1].T, noises @ controller_B.T])
    friction_column = np.pad(B[:, -1], (0, len(controller_A)))
    rate_index, has_friction = int(np.argmax(rate_row)), rate_row.any()
    state, states = np.zeros(len(loop_A)), np.empty_like(drives)
    for tick in (*range(preroll, 0, -1), *range(len(drives))):
        states[tick] = state
        state = loop_A @ state + drives[tick]
        if has_friction:
            state += friction_column * np.tanh(states[tick, rate_index] / 0.01)
    return states[:, : len(A)] @ C.T + noises, excitation - states[:, len(A) :] @ controller_C.T
