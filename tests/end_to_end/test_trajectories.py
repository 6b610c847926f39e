"""One learned policy follows sines, tables and waypoints: in a run, on a board, and in a user's loop."""

import shutil
from math import pi

import msgpack
import numpy as np
import pytest
from msgspec.structs import replace

import hil_controller
from hil_controller import InputError, deploy, load_bench, load_run, run
from hil_controller.backends.emulated_board import LinkFaults
from hil_controller.backends.topology import build_plant_node_config
from hil_controller.messages import Event, RawSampleBlock
from hil_controller.nodes.plant import PlantNode
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.rig import ChannelMap, SerialRig
from support.boards import VirtualPort, requires_compiler

RATE_HZ = 200
BENCH = f"""
rate = {RATE_HZ}
[plant]
kind = "linear"
A = [[0.0, 1.0], [0.0, -4.0]]
B = [[0.0], [20.0]]
[phases]
explore = 6.0
operate = 2.0
[states.angle]
limit = 3.0
integral = true
noise = 1e-4
setpoint = {{ kind = "sine", offset = 0.5, amplitude = 0.4, frequency = 0.5 }}
setpoint_range = [-1.0, 1.0]
[states.speed]
rate_of = "angle"
derived = true
[controls.volts]
limit = 10.0
"""
MAX_ERROR = 4e-3  # 1% of the sine's amplitude; a reference that is one tick late has 1.6%


def compute_sine(tick_count):
    return 0.5 + 0.4 * np.sin(pi * np.arange(tick_count) / RATE_HZ)


@pytest.fixture(scope="module")
def bench_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("bench") / "bench.toml"
    file.write_text(BENCH)
    return file


@pytest.fixture(scope="module")
def learned(bench_file):
    result = run(bench_file, virtual=True, out=bench_file.parent / "run", report=False)
    assert result.exit_code == 0, result.summary
    return result


def test_rig_is_on_the_sine_from_the_first_tick_of_operate(learned):
    operating = learned.run.operating_trajectory
    assert np.abs(operating.states[:, 0] - compute_sine(len(operating.times))).max() < MAX_ERROR
    assert np.abs(operating.references[:, 0] - compute_sine(len(operating.times))).max() < MAX_ERROR / 4


def test_reference_is_rebuilt_for_a_rig_that_does_not_record_it(learned, tmp_path):
    sample_file = shutil.copytree(learned.run.path, tmp_path / "run") / "samples/0000.msgpack"
    with sample_file.open("rb") as file:
        records = [fields for fields in msgpack.Unpacker(file) if fields["type"] != "trace"]
    sample_file.write_bytes(b"".join(map(msgpack.packb, records)))
    operating = load_run(tmp_path / "run").operating_trajectory
    assert len(operating.times) >= 399
    assert np.abs(operating.errors[:, 0]).max() < MAX_ERROR
    assert np.abs(operating.references[:, 1]).max() == pytest.approx(0.4 * pi, rel=1e-3)


def test_deployed_policy_follows_a_table_that_the_run_directory_keeps(learned, bench_file, tmp_path):
    times_s = np.linspace(0, 2, 101)
    table = np.column_stack([times_s, -0.5 + 0.3 * np.cos(pi * times_s + 1)])
    np.savetxt(tmp_path / "path.csv", table, "%.5f", ",", header="time,q", comments="")
    setpoint = {"kind": "table", "file": str(tmp_path / "path.csv"), "column": "q"}
    bench = load_bench(bench_file, {"states.angle.setpoint": setpoint, "phases.trial": False})
    operating = deploy(
        learned.policy, bench, virtual=True, out=tmp_path / "run", report=False
    ).run.operating_trajectory
    expected = -0.5 + 0.3 * np.cos(pi * np.arange(len(operating.times)) / RATE_HZ + 1)
    assert np.abs(operating.states[:, 0] - expected).max() < MAX_ERROR
    (tmp_path / "path.csv").unlink()
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert load_bench(moved / "bench.toml").states["angle"].trajectory == bench.states["angle"].trajectory


def test_waypoints_and_commands_keep_the_limits_on_velocity_and_acceleration(learned, bench_file, tmp_path):
    changes = {"setpoint": [[0, 0.2], [0.2, -0.8], [3.0, 0.1]], "slew": 1.0, "acceleration": 4.0}
    overrides = {f"states.angle.{key}": value for key, value in changes.items()}
    bench = load_bench(bench_file, overrides | {"phases.operate": 4.5, "phases.trial": False})
    with hil_controller.start(
        bench, policy=learned.policy, virtual=True, out=tmp_path / "run", report=False
    ) as handle:
        handle.wait(0.4)
        handle.set_reference({"angle": 0.5})  # during the first move
        handle.wait(2.5)
        assert handle.get_values()["angle"] == pytest.approx(0.5, abs=MAX_ERROR)
        handle.wait(1.5)
    operating = handle.result.run.operating_trajectory
    reference = operating.references[:, 0]
    assert (reference[0], reference[-1]) == pytest.approx((0.2, 0.1), abs=1e-3)
    assert 0.99 < np.abs(np.diff(reference)).max() * RATE_HZ < 1.03
    assert 3.9 < np.abs(np.diff(reference, 2)).max() * RATE_HZ**2 < 4.4
    assert np.abs(operating.errors[:, 0]).max() < MAX_ERROR


def simulate_own_loop(controller, tick_count):
    """Return the trajectory's time and the angle at each tick, on the exact discretization of the bench's plant."""
    decay, period_s = np.exp(-4 / RATE_HZ), 1 / RATE_HZ
    angle, speed, rows = 0.0, 0.0, []
    for _ in range(tick_count):
        rows.append((controller.trajectory_time, angle))
        final_speed = 5 * controller.step({"angle": angle})[0]
        angle += final_speed * period_s + (speed - final_speed) * (1 - decay) / 4
        speed = final_speed + (speed - final_speed) * decay
    return np.array(rows).T


def test_policy_controller_follows_its_trajectory_or_a_table(learned):
    controller = learned.policy.controller()
    controller.follow_trajectory()
    times_s, angles = simulate_own_loop(controller, 1600)
    assert np.abs(angles[times_s >= 0] - compute_sine(np.count_nonzero(times_s >= 0))).max() < MAX_ERROR
    controller.reset()
    controller.follow_trajectory({"angle": ([0.0, 0.5, 4.5], [-0.2, -0.2, -0.6])})
    times_s, angles = simulate_own_loop(controller, 1600)
    assert np.abs(angles - np.interp(times_s, [0.5, 4.5], [-0.2, -0.6]))[times_s >= 0].max() < MAX_ERROR
    with pytest.raises(InputError, match="verified for setpoints from -1 to 1"):
        controller.follow_trajectory({"angle": ([0, 1], [0, 2])})


def test_policy_without_an_inverse_model_follows_by_feedback(learned):
    controller = replace(learned.policy, inverse_model=None).controller()
    controller.follow_trajectory()
    times_s, angles = simulate_own_loop(controller, 1600)
    errors = angles[times_s >= 0] - compute_sine(np.count_nonzero(times_s >= 0))
    assert np.abs(errors).max() < 10 * MAX_ERROR


def test_policy_controller_limits_the_acceleration_of_a_move(learned):
    angle, speed = learned.policy.states
    controller = replace(
        learned.policy, states=(replace(angle, slew=0.5, acceleration=2.0), speed)
    ).controller()
    controller.set_reference({"angle": -0.5})
    angles = simulate_own_loop(controller, 800)[1]
    assert angles[-1] == pytest.approx(-0.5, abs=MAX_ERROR)
    assert np.abs(np.diff(angles)).max() * RATE_HZ < 0.52


@requires_compiler
@pytest.mark.parametrize(
    "faults", [LinkFaults(), LinkFaults(delay_s=0.01, batch_s=0.016, loss_probability=1e-4)]
)
def test_board_follows_the_sine_at_the_ticks_that_the_host_records(learned, bench_file, faults):
    bench = load_bench(bench_file, {"phases.trial": False})
    port = VirtualPort(bench_file, faults=faults, drift_ppm=5000)
    rig = SerialRig(BoardConnection(port), ChannelMap((0,), (0,)), RATE_HZ)
    node, messages = PlantNode(build_plant_node_config(bench, virtual=False, policy=learned.policy), rig), []
    while not node.is_done:
        messages += node.handle_message(port.get_time_ns(), None)
        port.sleep(max(0, node.wake_ns - port.get_time_ns()))
    events = {message.kind: message for message in messages if isinstance(message, Event)}
    assert "fault" not in events
    blocks = [
        message for message in messages if isinstance(message, RawSampleBlock) and message.to == "angle"
    ]
    angles, times_ns = (
        np.concatenate([getattr(block, name) for block in blocks]) for name in ("values", "times_ns")
    )
    plan = events["trajectory"].data
    ticks = plan["tick"] + np.rint((times_ns - times_ns[plan["sample"]]) * 1e-9 * RATE_HZ).astype(int)
    is_operating = (ticks >= 0) & (ticks < 400)
    assert is_operating.sum() > 390
    assert np.abs(angles[is_operating] - compute_sine(400)[ticks[is_operating]]).max() < MAX_ERROR
