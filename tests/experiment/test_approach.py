"""The pulse test and the approach to the setpoints, on rigs with unmeasured states. No policy is learned."""

from functools import cache

import numpy as np
import pytest

from hil_controller import load_bench
from hil_drivers.rig import Mode
from support.exploration import explore_bench
from support.random_rigs import write_hidden_state_bench

# Name: x', the measured y, the initial state, and the bench's tables
PLANTS = {
    "heater that rests near its lower limit": (
        "[(30 * u[0] - 0.8 * (x[0] - x[1])) / 3, (0.8 * (x[0] - x[1]) - 0.12 * (x[1] - 23)) / 9]",
        "x[1]",
        [23, 23],
        "rate = 10\ncontrols.u.limit = [0, 1]\n"
        "states.y = { limit = [15, 260], setpoint = 180, integral = true, noise = 0.05 }",
    ),
    "tank that drains while its pump is safe": (
        "[(x[1] - 2 * max(x[0], 0) ** 0.5) / 30, (u[0] - x[1]) / 3]",
        "x[0]",
        [8, 0],
        "rate = 5\ncontrols.u.limit = [0, 12]\n"
        "states.y = { limit = [-0.5, 20], setpoint = 10, integral = true, noise = 0.01 }",
    ),
    "high gain beyond a wide dead zone": (
        "[x[1], (20 * (u[0] - np.clip(u[0], -3, 3)) - x[1]) / 0.25]",
        "x[0]",
        [0, 0],
        "rate = 200\ncontrols.u.limit = 10\nstates.y = { limit = 3, setpoint = 1.2, integral = true, noise = 0.001 }\n"
        "states.v = { rate_of = 'y', derived = true }",
    ),
    "wide dead zone behind a lag": (
        "[8 * (x[1] - min(max(x[1], -3), 3)) - x[0], (u[0] - x[1]) / 0.4]",
        "x[0]",
        [0, 0],
        "rate = 100\ncontrols.u.limit = 10\nstates.y = { limit = 3, setpoint = -1.2, integral = true, noise = 0.002 }",
    ),
    "lightly damped resonance": (
        "[x[1], 25 * (4 * u[0] - x[0]) - 0.2 * x[1]]",
        "x[0]",
        [0, 0],
        "rate = 200\ncontrols.u.limit = 1\nstates.y = { limit = 1, setpoint = 0.5, integral = true, noise = 3e-4 }",
    ),
    "resonant drive with a load-side encoder": (
        "[x[2], x[3], 900 * u[0] - 2 * x[2] - 20000 * (x[0] - x[1]) - 6 * (x[2] - x[3]),"
        " 10000 * (x[0] - x[1]) + 3 * (x[2] - x[3]) - 2 * x[3]]",
        "x[1]",
        [0, 0, 0, 0],
        "rate = 1000\ncontrols.u.limit = 1\nstates.y = { limit = 5, setpoint = 2, integral = true, noise = 3e-4 }",
    ),
    "slow inverse response": (
        "[(x[1] - x[0]) / 3, (10 * u[0] - x[1]) / 0.1]",
        "1.6 * x[0] - 0.6 * x[1]",
        [0, 0],
        "rate = 200\ncontrols.u.limit = 1\nstates.y = { limit = 1, setpoint = 0.4, integral = true, noise = 3e-4 }",
    ),
}


def write_bench(directory, name, *overrides):
    derivatives, output, initial, tables = PLANTS[name]
    source = (
        f"import numpy as np\nflow = lambda x, u, a: {derivatives}\nmeasure = lambda x, u, a: [{output}]\n"
    )
    (directory / "plant.py").write_text(source)
    plant = f"kind = 'python', dynamics = 'plant.py:flow', outputs = 'plant.py:measure', initial = {initial}"
    (directory / "bench.toml").write_text(f"plant = {{ {plant} }}\n{tables}")
    return load_bench(directory / "bench.toml", overrides)


def assert_explored_at_setpoint(bench, record):
    (low, high), setpoint = bench.states["y"].limit, bench.states["y"].setpoint
    assert record.mode is Mode.RUNNING
    assert low < record.states[:, 0].min() < record.states[:, 0].max() < high - 0.05 * (high - low)
    assert record.batch_states[:, 0].mean() == pytest.approx(setpoint, abs=0.05 * (high - low))


@pytest.fixture(scope="module")
def explore_plant(tmp_path_factory):
    """A function that returns the bench and the record of a plant in PLANTS, and explores each only once."""

    @cache
    def explore(name):
        bench = write_bench(tmp_path_factory.mktemp("plant"), name)
        return bench, explore_bench(bench)

    return explore


@pytest.mark.parametrize("name", PLANTS)
def test_rig_is_explored_at_setpoint_within_limits(explore_plant, name):
    assert_explored_at_setpoint(*explore_plant(name))


@pytest.mark.xfail(reason="the approach takes 33 to 51 s, depending on the seed, and 51 s with this one")
def test_resonance_is_approached_faster_than_a_stable_integrator_could(explore_plant):
    # An integrator is stable only below 2 zeta omega = 0.2 rad/s, so with a gain margin of 3 it needs 45 s for 95%.
    assert explore_plant("lightly damped resonance")[1].batch_start < 45 * 200


@pytest.mark.parametrize("seed", [0, 3, 4, 5, 6, 7, 17, 18])  # one of each kind
def test_random_rig_is_explored_at_setpoint_within_limits(tmp_path, seed):
    bench = load_bench(write_hidden_state_bench(seed, tmp_path))
    assert_explored_at_setpoint(bench, explore_bench(bench))


@pytest.mark.parametrize("seed", range(3))
def test_feedback_cancels_no_more_excitation_than_a_cutoff_can_release(tmp_path, seed):
    (tmp_path / "bench.toml").write_text(
        f"rate = 500\nseed = {seed}\nplant = {{ kind = 'linear', A = -80, B = 400 }}\ncontrols.u.limit = 10\n"
        "states.y = { limit = 1, setpoint = 0.4, integral = true, noise = 1e-4 }"
    )
    record = explore_bench(load_bench(tmp_path / "bench.toml"), idle_ticks=200)
    assert (record.mode, np.abs(record.states).max() < 0.8) == (Mode.RUNNING, True)


def test_explore_range_bounds_batch_although_rig_starts_outside(tmp_path):
    bench = write_bench(
        tmp_path, "heater that rests near its lower limit", "states.y.explore_range=[172, 188]"
    )
    record = explore_bench(bench)
    assert_explored_at_setpoint(bench, record)
    assert (record.states[:, 0].max() < 188, record.batch_states[:, 0].min() > 172) == (True, True)


def test_excitation_extends_to_tenth_of_sample_rate_and_durations_are_announced(explore_plant):
    _, record = explore_plant("resonant drive with a load-side encoder")
    controls = record.controls[record.batch_start :, 0]
    power, frequencies = np.abs(np.fft.rfft(controls - controls.mean())) ** 2, np.fft.rfftfreq(len(controls))
    assert power[(frequencies > 0.05) & (frequencies <= 0.1)].sum() > 0.1 * power.sum()
    durations_s = [data["duration_s"] for _, _, data in record.events if "duration_s" in data]
    assert (len(durations_s) > 1, durations_s[-1]) == (True, pytest.approx(len(controls) / 1000, abs=0.002))


@pytest.mark.parametrize("seed", range(3))
def test_arm_whose_stiffness_vanishes_at_setpoint_is_approached_without_fallback(seed):
    overrides = [
        "plant.mass=0.45",
        "plant.damping=0.025",
        "states.angle.limit=[-1, 2.1]",
        "states.angle.setpoint=1.5",
    ]
    record = explore_bench(load_bench("motor", [*overrides, f"seed={seed}"]))
    assert (record.mode, record.states[:, 0].max() < 1.9) == (Mode.RUNNING, True)


ARM_SOURCE = """
from math import cos, sin


def flow(x, u, a):
    q1, q2, v1, v2 = x.tolist()
    coupling, gravity = 0.04 * cos(q2), 1.4 * sin(q1 + q2)
    m11, m12, m22 = 0.2 + 2 * coupling, 0.035 + coupling, 0.05
    net1 = u[0] + 0.04 * sin(q2) * (2 * v1 + v2) * v2 - 4.2 * sin(q1) - gravity - 0.25 * v1
    net2 = u[1] - 0.04 * sin(q2) * v1**2 - gravity - 0.12 * v2
    determinant = m11 * m22 - m12**2
    return [v1, v2, (m22 * net1 - m12 * net2) / determinant, (m11 * net2 - m12 * net1) / determinant]


def measure(x, u, a):
    return x[:2]
"""
ARM_BENCH = """
rate = 400
plant = { kind = "python", dynamics = "arm.py:flow", outputs = "arm.py:measure", initial = [0, 0, 0, 0] }
controls = { u1.limit = 12, u2.limit = 5 }
states.q1 = { limit = 2.6, setpoint = 0.5, integral = true, noise = 1e-4 }
states.q2 = { limit = 2.6, setpoint = 1.4, integral = true, noise = 1e-4 }
"""


def explore_arm(directory, *overrides):
    """The forearm is above the horizontal at the setpoint, where gravity's stiffness is negative."""
    (directory / "arm.py").write_text(ARM_SOURCE)
    (directory / "arm.toml").write_text(ARM_BENCH)
    record = explore_bench(load_bench(directory / "arm.toml", overrides))
    assert (record.mode, np.abs(record.states[:, :2]).max() < 2.3) == (Mode.RUNNING, True)
    return record.batch_states[len(record.batch_states) // 5 :]


def test_arm_without_rates_is_held_at_unstable_pose(tmp_path):
    assert explore_arm(tmp_path).mean(axis=0) == pytest.approx([0.5, 1.4], abs=0.15)


def test_batch_covers_joint_path_and_its_speed(tmp_path):
    sine = "kind = 'sine', amplitude = 0.4, frequency = 0.4"
    states = explore_arm(
        tmp_path,
        f"states.q1.setpoint={{ {sine}, offset = 0.5 }}",
        f"states.q2.setpoint={{ {sine}, offset = 1.4, phase = 1.5708 }}",
        *(f"states.v{i}={{ rate_of = 'q{i}', derived = true }}" for i in (1, 2)),
    )
    points = states[:, 0] - 0.5 + 1j * (states[:, 1] - 1.4)
    assert np.median(np.abs(points)) == pytest.approx(0.4, abs=0.1)
    assert np.histogram(np.angle(points), 12, (-np.pi, np.pi))[0].all()
    angular_speeds = np.diff(np.unwrap(np.angle(points[::100]))) * 4
    assert np.quantile(angular_speeds, [0.2, 0.8]) == pytest.approx([-2.5, 2.5], rel=0.5)


def test_speed_loop_is_explored_at_its_setpoint(tmp_path):
    (tmp_path / "bench.toml").write_text(
        "rate = 200\nplant = { kind = 'linear', A = [[0, 1], [0, -8]], B = [0, 160] }\ncontrols.u.limit = 10\n"
        "states.angle.quantizer = { kind = 'uniform', step = 0.003 }\n"
        "states.speed = { rate_of = 'angle', derived = true, limit = 220, setpoint = 120, integral = true }"
    )
    record = explore_bench(load_bench(tmp_path / "bench.toml"))
    assert (record.mode, record.batch_states[:, 1].mean()) == (Mode.RUNNING, pytest.approx(120, abs=5))


def test_feedback_that_ignores_slow_right_half_plane_zero_is_turned_off_during_batch(tmp_path):
    bench = load_bench(write_hidden_state_bench(90812, tmp_path))  # its zero is slower than the approach
    record = explore_bench(bench, idle_ticks=4000)
    assert any("wrong sign for slow changes" in text for _, text, _ in record.events)
    assert np.abs(record.states).max() < 0.7 * bench.states["y"].limit[1]
