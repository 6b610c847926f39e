"""Automatic excitation, setpoints and integral action, on benches that give only limits."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.linalg import solve_continuous_are

from hil_controller import deploy, load_bench, run
from hil_controller.experiment.preliminary_model import fit_preliminary_model
from hil_controller.learning.methods import ReconciledMethod
from support.random_rigs import create_random_bench, evaluate_run

ENCODER_STEP = 2 * np.pi / 2048


@pytest.fixture(scope="module")
def run_motor(tmp_path_factory):
    """A function that returns the result of the motor preset with a polarity, and runs each only once."""

    @cache
    def run_preset(polarity):
        bench = load_bench("motor", [f"plant.torque_per_volt={0.1 * polarity}"])
        return run(bench, virtual=True, out=tmp_path_factory.mktemp("motor") / "run", report=False)

    return run_preset


def deploy_virtually(policy, bench, output_directory):
    return deploy(policy, bench, virtual=True, out=output_directory, report=False)


def compute_step_metrics(result):
    """Yield the final error, the relative overshoot and the step size for each of the motor's three setpoints."""
    angle = result.run.operating_trajectory.states[:, 0]
    for start, response, setpoint in zip([angle[0], 1.0, -0.5], np.array_split(angle, 3), [1.0, -0.5, 0.3]):
        yield (
            np.abs(response[-500:] - setpoint).max(),
            np.max((response - setpoint) / (setpoint - start)),
            abs(setpoint - start),
        )


@pytest.mark.parametrize("polarity", [1, -1])
def test_motor_tracks_three_setpoints_with_either_polarity(run_motor, polarity):
    result = run_motor(polarity)
    assert result.passed
    for error, overshoot, step_size in compute_step_metrics(result):
        assert error <= max(2 * ENCODER_STEP, 0.005 * step_size)
        assert overshoot < 0.1
    input_summary = result.summary["inputs"]["volts"]
    assert (input_summary["state"], input_summary["strength"]) == (
        "speed",
        pytest.approx(polarity * 0.1 / 0.0085, rel=0.3),
    )


@pytest.mark.parametrize("seed", [*range(1000, 1006), 5005, 8201])  # then a fast rig, and a coupled one
def test_random_rig_stays_within_limits_and_reaches_setpoint(virtual, seed):
    bench, resolution = create_random_bench(seed)
    peak_utilization, is_regulated = evaluate_run(bench, resolution, virtual(bench))
    assert (peak_utilization < 0.9, is_regulated) == (True, True)


MOTOR_WITH_CURRENT = (
    "controls.u.limit = 12\n"
    "states.y = { limit = 6, setpoint = 2, integral = true, quantizer = { kind = 'uniform', step = 0.003 } }\n"
)
CURRENT = "states.current = { limit = 5, noise = 0.01 }"  # 12 V would drive 6 A
PLANTS = {
    "one-sided heater with an unregulated element": (
        "[(x[1] - x[0]) / 20, (22 - x[1] + 0.6 * u[0]) / 150]",
        "rate = 2\nphases.operate = 900\ncontrols.u.limit = [0, 100]\n"
        "states.y = { limit = [0, 100], initial = 22, setpoint = 50, integral = true, noise = 0.02 }\n"
        "states.element = { limit = [0, 120], initial = 22, noise = 0.05 }",
    ),
    "fan at rest near a limit": (
        "[(12 * u[0] - x[0]) / 0.2]",
        "rate = 200\ncontrols.u.limit = [0, 255]\n"
        "states.y = { limit = [-300, 3500], setpoint = 1500, integral = true, noise = 3 }",
    ),
    "noisy ball on a fast beam": (
        "[x[1], -7 * np.sin(x[2]) - 0.1 * x[1], (u[0] - x[2]) / 0.08]",
        "rate = 200\nphases.operate = 25\ncontrols.u.limit = 0.3\n"
        "states.y = { limit = 0.5, setpoint = 0.2, integral = true, noise = 5e-4 }\n"
        "states.v = { rate_of = 'y', derived = true }\nstates.tilt = { limit = 0.4, noise = 1e-3 }",
    ),
    "belt with Coulomb friction": (
        "[x[1], 3 * u[0] - 1.5 * np.sign(x[1]) - 2 * x[1]]",
        "rate = 500\ncontrols.u.limit = 5\n"
        "states.y = { limit = 1, setpoint = 0.4, integral = true }\nstates.v = { rate_of = 'y', derived = true }",
    ),
    "motor with a dead zone": (
        "[x[1], 25 * (u[0] - np.clip(u[0], -1.5, 1.5)) - 6 * x[1]]",
        "rate = 500\ncontrols.u.limit = 12\n"
        "states.y = { limit = 6, setpoint = 2, integral = true }\nstates.v = { rate_of = 'y', derived = true }",
    ),
    "arm with a square-law propeller": (
        "[x[1], 0.25 * x[2] ** 2 - 0.5 * x[1] - 8 * np.sin(x[0]), 8 * (u[0] - x[2])]",
        "rate = 500\nseed = 1\ncontrols.u.limit = [0, 12]\n"
        "states.y = { limit = 1.2, setpoint = 0.5, integral = true }\n"
        "states.v = { rate_of = 'y' }\nstates.spin = { limit = 15 }",
    ),
    "boost converter whose gain reverses beyond its limit": (
        "[((1 - u[0]) * x[1] - x[0] / 20) / 0.04, (12 - (1 - u[0]) * x[0] - 0.2 * x[1]) / 0.2]",
        "rate = 500\ncontrols.u.limit = [0, 0.8]\nstates.y = { limit = [0, 50], initial = 11.9, setpoint = 24, "
        "integral = true }\nstates.current = { limit = 15, initial = 0.6 }",
    ),
    "motor with fast current and slow encoder": (
        "[x[1], 70 * x[2] - 0.14 * x[1], (u[0] - 2 * x[2] - 0.05 * x[1]) / 0.0076]",
        MOTOR_WITH_CURRENT + "states.v = { rate_of = 'y', derived = true }\n" + CURRENT,
    ),
    "motor with stiction and measured current": (
        "[x[1], 35 * (x[2] - 0.5 * np.sign(x[1])) - 0.07 * x[1], (u[0] - 2 * x[2] - 0.05 * x[1]) / 0.01]",
        MOTOR_WITH_CURRENT + "states.v = { rate_of = 'y' }\n" + CURRENT,
    ),
}


def write_bench(directory, name):
    derivatives, tables = PLANTS[name]
    (directory / "plant.py").write_text(f"import numpy as np\nflow = lambda x, u, a: {derivatives}\n")
    (directory / "plant.toml").write_text(
        f"plant = {{ kind = 'python', dynamics = 'plant.py:flow' }}\n{tables}"
    )
    return load_bench(directory / "plant.toml")


@pytest.fixture(scope="module")
def run_plant(tmp_path_factory):
    """A function that returns the bench and the result of a plant in PLANTS, and runs each only once."""

    @cache
    def run_bench(name):
        directory = tmp_path_factory.mktemp("plant")
        bench = write_bench(directory, name)
        return bench, run(bench, virtual=True, out=directory / "run", report=False)

    return run_bench


@pytest.mark.parametrize("name", PLANTS)
def test_typical_rig_reaches_setpoint_from_limits_alone(run_plant, name):
    bench, result = run_plant(name)
    assert (result.passed, result.summary["fallbacks"]) == (True, 0)
    assert result.run.operating_trajectory.states[-1, 0] == pytest.approx(
        bench.states["y"].setpoint, rel=0.005
    )


def test_single_setpoint_is_ramped_if_step_would_exceed_another_limit(run_plant, tmp_path):
    bench, learned = run_plant("motor with fast current and slow encoder")
    result = deploy_virtually(learned.policy, bench, tmp_path / "deployed")
    states = result.run.operating_trajectory.states
    assert (result.passed, np.abs(states[:, 2]).max() < 4) == (True, True)
    assert (states[0, 0], states[-1, 0], states[:, 0].max()) == pytest.approx((0, 2, 2), abs=0.04)


def test_slew_limit_applies_to_single_setpoint(virtual, tmp_path):
    bench = load_bench("motor", ["states.angle.setpoint=1.0", "states.angle.slew=0.5", "phases.operate=3"])
    policy = virtual(bench, "phases.operate=0").policy
    trajectory = deploy_virtually(policy, bench, tmp_path / "deployed").run.operating_trajectory
    assert trajectory.references[[1000, 2500], 0] == pytest.approx([0.5, 1.0], abs=0.02)


def test_wrong_sign_feedback_is_disabled_before_limit(virtual, monkeypatch):
    def fit_with_reversed_sign(*arguments, **keywords):
        model = fit_preliminary_model(*arguments, **keywords)
        return replace(model, numerators=-model.numerators)

    monkeypatch.setattr(
        "hil_controller.experiment.stage_design.fit_preliminary_model", fit_with_reversed_sign
    )
    result = virtual("motor", "plant.mass=0", "plant.damping=0.3", "phases.budget=1", "phases.operate=0")
    assert any("turned off" in event.text for event in result.run.events)
    assert np.abs(result.run.trajectory.states[:, 0]).max() < 2.5


def test_rig_that_rests_beyond_soft_limit_reaches_setpoint(virtual, tmp_path):
    result = virtual(write_bench(tmp_path, "fan at rest near a limit"), "states.y.limit=[-50, 3500]")
    assert (result.passed, result.summary["fallbacks"]) == (True, 0)
    assert result.run.operating_trajectory.states[-1, 0] == pytest.approx(1500, rel=0.005)


def test_deployed_policy_reaches_distant_setpoint_without_overshoot(run_motor, tmp_path):
    bench = load_bench("motor", ["phases.operate=3"])
    result = deploy_virtually(run_motor(1).policy, bench, tmp_path / "deployed")
    angle = result.run.operating_trajectory.states[:, 0]
    assert (angle[0], angle[-1], angle.max()) == pytest.approx((0.0, 1.0, 1.0), abs=0.02)


def test_pendulum_is_stabilized_and_rejects_constant_load(virtual):
    result = virtual("pendulum")
    trajectory = result.run.operating_trajectory
    assert result.passed
    assert (
        np.abs(trajectory.states[3000:, 0]).max()
        > 2 * ENCODER_STEP
        > ENCODER_STEP
        > np.abs(trajectory.states[-1000:, 0]).max()
    )
    assert trajectory.controls[-1000:].mean() == pytest.approx(-0.2, abs=0.01)


@pytest.mark.parametrize("initial", [0.0, 0.05])
def test_unstable_rig_error_names_initial_gain(virtual, initial):
    result = virtual("pendulum", "learning.initial_gain=[[0, 0]]", f"states.angle.initial={initial}")
    assert (result.exit_code, "learning.initial_gain" in result.summary["fault"]) == (3, True)


@pytest.mark.parametrize("fault", ["plant.torque_per_volt=0", "plant.friction=5"])
def test_unresponsive_rig_error_lists_checks(virtual, fault):
    result = virtual("motor", fault, "states.angle.noise=0.002")
    assert (result.exit_code, "moved no state; check its power" in result.summary["fault"]) == (3, True)


def test_long_saturation_causes_no_windup(run_motor, tmp_path, monkeypatch):
    policy = run_motor(1).policy
    # The load exceeds the motor's 1.2 N m, so the fault detector would stop it as it stops a blocked motor.
    monkeypatch.setattr("hil_controller.control.fault_detector.FaultDetector.detect_fault", lambda *_: None)

    def measure_recovery(seconds):
        signal = f"{{kind = 'step', amplitude = -1.25, at = 2, until = {2 + seconds}}}"
        load = f"disturbances.load={{sensed = false, signal = {signal}}}"
        bench = load_bench("motor", [load, "states.angle.setpoint=0.5", f"phases.operate={seconds + 6}"])
        result = deploy_virtually(policy, bench, tmp_path / str(seconds))
        assert result.passed
        assert result.run.operating_trajectory.controls[(2 + seconds) * 1000 - 1, 0] == 12
        return result.run.operating_trajectory.states[-4000:, 0] - 0.5

    short, long = measure_recovery(3), measure_recovery(15)
    assert long.max() == pytest.approx(short.max(), abs=0.02)
    assert abs(long[-1]) < 2 * ENCODER_STEP


def compute_game_cost(policy, mass, inertia):
    """Return the cost of a 1 rad error at 0.8 rad on the true motor, under the worst-case disturbance."""
    inertia += mass * 0.15**2
    A = np.array([[0, 1, 0], [-mass * 9.81 * 0.15 * np.cos(0.8) / inertia, -0.06 / inertia, 0], [1, 0, 0]])
    B, game = np.array([[0], [0.1 / inertia], [0]]), policy.game
    K, Q = (
        np.array([[*policy.gain[0], policy.integral_gain[0][0]]]),
        np.diag([*np.diag(game.Q), game.integral[0]]),
    )
    try:
        return solve_continuous_are(A - B @ K, B, Q + K.T @ game.R @ K, [[-(game.gamma**2)]])[0, 0]
    except np.linalg.LinAlgError:  # the loop's gain exceeds gamma, so the cost is unbounded
        return np.inf


def test_policy_updates_adapt_to_doubled_load(virtual, tmp_path, monkeypatch):
    # compute_game_cost applies only to state feedback.
    monkeypatch.setattr(ReconciledMethod, "supports_output_feedback", False)
    setpoints = "states.angle.setpoint=0.8", "states.angle.setpoint_range=[-0.5, 1.0]"
    load_change = "plant.changes=[{at = 1, mass = 0.4, inertia = 0.008}]"
    updated = virtual("motor", *setpoints, load_change, "learning.update_every=15", "phases.operate=35")
    old, new = updated.run.batch_results[0].result.policy, updated.policy
    assert (new.version > 1, new.game) == (True, old.game)
    assert np.abs(updated.run.operating_trajectory.states[2000:, 0] - 0.8).max() < 0.4
    assert 0 < compute_game_cost(new, 0.4, 0.008) < 0.9 * compute_game_cost(old, 0.4, 0.008)
    doubled_load = "plant.mass=0.4", "plant.inertia=0.008", "phases.operate=4", "states.angle.initial=0.8"
    bench = load_bench("motor", [*setpoints, *doubled_load])
    costs = [deploy_virtually(p, bench, tmp_path / str(p.version)).summary["cost"] for p in (old, new)]
    assert costs[1] < costs[0]


def test_observer_updates_adapt_to_doubled_load_at_constant_setpoint(virtual):
    result = virtual(
        "motor",
        "states.angle.setpoint=0.8",
        "plant.changes=[{at = 0, mass = 0.4, inertia = 0.008}]",
        "learning.update_every=10",
        "phases.operate=11",
    )
    assert (result.passed, result.summary["fallbacks"], result.policy.version) == (True, 0, 2)
    assert result.policy.output_feedback
    gains = [batch.result.model.transfers[0].dc_gain for batch in result.run.batch_results]
    assert gains == pytest.approx([0.1 / (mass * 9.81 * 0.15 * np.cos(0.8)) for mass in (0.2, 0.4)], rel=0.15)


def test_exploration_repeats_within_budget_when_data_are_insufficient(spring, virtual):
    result = virtual(
        spring, "states.p.noise=3", "states.p.limit=100", "states.v.noise=3", "phases.budget=2.5"
    )
    assert (result.exit_code, result.summary["batches"]) == (1, 3)
    assert result.summary["timing"]["ticks"] == pytest.approx(2.5 * 1500, abs=5)
