"""Random stable or integrating plants, with gains and time constants over two decades, specified by limits alone."""

import numpy as np
import tomli_w

from hil_controller.bench.loading import validate_bench

PLANT_KINDS = ["lag", "two lags", "spring", "coasting", "motor", "coupled"]
HIDDEN_STATE_KINDS = [
    "lags",
    "resonance",
    "flexible drive",
    "dead zone",
    "inverse response",
    "two inputs",
    "varying gain",
    "integrator",
]
SENSOR_COUNTS = 4096  # of a sensor, from one limit to the other


def create_random_bench(seed):
    """Return a bench whose first state has a setpoint, and the resolution of that state's sensor."""
    rng = np.random.default_rng([seed, 4])
    kind, sign = PLANT_KINDS[seed % len(PLANT_KINDS)], float(rng.choice([-1, 1]))
    tau, authority, limit, control_limit = (
        float(10 ** rng.uniform(*np.log10(bounds)))
        for bounds in [(0.02, 2.0), (0.8, 80.0), (0.3, 30.0), (1.0, 100.0)]
    )
    # The full control moves the state by `authority` limits: in the steady state, or in two seconds.
    gain = sign * authority * limit / control_limit
    resolution = 2 * limit / SENSOR_COUNTS
    sensor = {"limit": limit, "quantizer": {"kind": "uniform", "step": resolution}}
    regulated = sensor | {
        "setpoint": float(rng.uniform(0.2, 0.5) * rng.choice([-1, 1]) * limit),
        "integral": True,
    }
    rate = {"rate_of": "y", "derived": True}
    controls = {"u": {"limit": control_limit}}
    if kind == "lag":
        states, plant = {"y": regulated}, {"A": -1 / tau, "B": gain / tau}
    elif kind == "two lags":
        fast_tau = tau * rng.uniform(0.15, 0.6)
        states = {"y": regulated, "inner": {"limit": 2 * limit, "noise": resolution}}
        plant = {"A": [[-1 / tau, 1 / tau], [0, -1 / fast_tau]], "B": [0, gain / fast_tau]}
    elif kind == "spring":
        natural_frequency, damping = 1 / tau, 10 ** rng.uniform(-1.3, 0.2)
        states = {"y": regulated, "v": rate}
        plant = {
            "A": [[0, 1], [-(natural_frequency**2), -2 * damping * natural_frequency]],
            "B": [0, gain * natural_frequency**2],
        }
    elif kind == "coasting":
        states, plant = {"y": regulated, "v": rate}, {"A": [[0, 1], [0, -1 / tau]], "B": [0, gain / 2 / tau]}
    elif kind == "motor":
        friction = float(rng.uniform(0.02, 0.15) * abs(gain) / 2 * control_limit)
        states = {"y": regulated, "v": rate}
        plant = {"kind": "motor", "torque_per_volt": gain / 2, "damping": 1.0, "inertia": tau, "mass": 0.0}
        plant["friction"] = friction
    else:
        coupling = np.eye(2) + rng.uniform(-0.4, 0.4, (2, 2))
        states, controls = {"y": regulated, "z": sensor}, controls | {"w": {"limit": control_limit}}
        plant = {"A": (-coupling / tau).tolist(), "B": (coupling @ coupling * gain / tau * 2).tolist()}
    tables = {"name": kind, "seed": seed, "rate": 500, "plant": {"kind": "linear"} | plant}
    phases = {"operate": max(5.0, 20 * tau)}
    return validate_bench(tables | {"states": states, "controls": controls, "phases": phases}), resolution


def write_hidden_state_bench(seed, directory):
    """Write a bench that lists only the sensors of a random plant, with 20 to 2,000 ticks per time constant."""
    rng, rate_hz = np.random.default_rng([seed, 5]), 200

    def draw(low, high):
        return float(10 ** rng.uniform(np.log10(low), np.log10(high)))

    kind = HIDDEN_STATE_KINDS[seed % len(HIDDEN_STATE_KINDS)]
    tau, lag_ratio = draw(20, 2000) / rate_hz, draw(0.03, 0.4)
    limit, control_limit, authority = draw(0.3, 300), draw(1, 100), draw(1.2, 20)
    is_one_sided = kind in ("lags", "varying gain") and rng.random() < 0.5
    sign = 1 if is_one_sided else int(rng.choice([-1, 1]))
    # In units of the limits and of tau: x' = derivatives(x, v), y = outputs(x), where v = gain * effect(u).
    effect, outputs, lag = "u", "[x[0]]", f"(v[0] - x[1]) / {lag_ratio}"
    derivatives = f"[x[1] - x[0], {lag}]"
    if kind == "lags":
        derivatives = f"[x[2] - x[0], {lag}, (x[1] - x[2]) / {lag_ratio * draw(0.3, 1)}]"
    elif kind == "resonance":
        derivatives = f"[x[2], {lag}, x[1] - x[0] - {2 * draw(0.02, 0.5)} * x[2]]"
    elif kind == "flexible drive":
        frequency, inertia_ratio = draw(0.03, 0.4) * tau * rate_hz, draw(0.3, 3)
        stiffness, damping = frequency**2 / (1 + inertia_ratio), 0.06 * frequency / (1 + inertia_ratio)
        torque = f"({stiffness} * (x[0] - x[1]) + {damping} * (x[2] - x[3]))"
        derivatives = (
            f"[x[2], x[3], {1 + inertia_ratio} * v[0] - x[2] - {inertia_ratio} * {torque}, {torque} - x[3]]"
        )
        outputs = f"[x[{rng.integers(2)}]]"
    elif kind == "dead zone":
        width = draw(0.05, 0.35)
        effect = f"u - min(max(u, {-width}), {width})"
        derivatives = f"[x[1] - {rng.integers(2)} * x[0], {lag}]"
    elif kind == "inverse response":
        outputs = f"[x[0] - {draw(0.1, 1)} * (x[1] - x[0])]"
    elif kind == "two inputs":  # four tanks; a direct fraction below 1/2 gives a right-half-plane zero
        direct = float(rng.choice([rng.uniform(0.25, 0.4), rng.uniform(0.6, 0.8)]))
        derivatives = (
            f"[{direct} * v[0] + x[2] - x[0], {direct} * v[1] + x[3] - x[1], "
            f"({1 - direct} * v[1] - x[2]) / 0.6, ({1 - direct} * v[0] - x[3]) / 0.5]"
        )
        outputs = "[x[0], x[1]]"
    elif kind == "varying gain":  # fivefold between rest and the limit
        match rng.integers(3):
            case 0:  # rising, in the sensor
                outputs = "[x[0] * (1 + 2 * abs(x[0])) / 3]"
            case 1:  # falling, in the sensor; cosh(2.3) = 5
                outputs = f"[asinh({np.sinh(2.3)} * x[0]) / 2.3]"
            case _:  # rising, in the actuator
                effect = f"u * (1 + {2 * authority} * abs(u)) / 3"
    else:
        derivatives = f"[x[1], {lag}]"
    order = derivatives.count(", ") + 1
    (directory / "plant.py").write_text(
        "from math import asinh\n\n"
        "def flow(x, u, a):\n"
        f"    x, controls = x.tolist(), [value / {control_limit} for value in u.tolist()]\n"
        f"    v = [{sign * authority} * ({effect}) for u in controls]\n"
        f"    return [rate / {tau} for rate in {derivatives}]\n\n"
        "def measure(x, u, a):\n"
        f"    return [{limit} * value for value in {outputs}]\n"
    )
    resolution, setpoint = 2 * limit / SENSOR_COUNTS, float(rng.uniform(0.2, 0.6) * limit)
    sensor = {
        "limit": [-0.04 * limit if is_one_sided else -limit, limit],
        "noise": resolution * draw(0.1, 2),
        "quantizer": {"kind": "uniform", "step": resolution},
        "setpoint": setpoint,
        "integral": True,
    }
    control = {
        "limit": [0.0 if is_one_sided else -control_limit, control_limit],
        "latency": int(rng.integers(4)) / rate_hz,
    }
    channel_count = 2 if kind == "two inputs" else 1
    tables = {
        "name": kind,
        "seed": seed,
        "rate": rate_hz,
        "plant": {
            "kind": "python",
            "dynamics": "plant.py:flow",
            "outputs": "plant.py:measure",
            "initial": [0.0] * order,
        },
        "phases": {"operate": max(5.0, 15 * tau)},
        "states": dict.fromkeys(["y", "z"][:channel_count], sensor),
        "controls": dict.fromkeys(["u", "w"][:channel_count], control),
    }
    (directory / "bench.toml").write_text(tomli_w.dumps(tables))
    return directory / "bench.toml"


def compute_final_error(bench, result):
    """Return the largest true error of the first state in the last 1% of the run, up to the end of operate."""
    trajectory = result.run.trajectory
    states = (result.run.operating_trajectory or trajectory).states
    return float(np.abs(states[-len(trajectory.states) // 100 :, 0] - bench.states["y"].setpoint).max())


def evaluate_run(bench, resolution, result):
    """Return the peak |state| / limit, and whether the final error is within two sensor counts or 0.5%."""
    trajectory, setpoint = result.run.trajectory, bench.states["y"].setpoint
    limits = np.array([state.limit[1] if state.limit else np.inf for state in bench.states.values()])
    error = compute_final_error(bench, result)
    is_regulated = result.passed and error <= max(2 * resolution, 0.005 * abs(setpoint))
    return float(np.max(np.abs(trajectory.states) / limits)), bool(is_regulated)
