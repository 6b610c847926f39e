"""The rig check, the trial, the holding law and the shutdown phase, with policies that need no learning."""

import ctypes
from itertools import count

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller import Policy, deploy, load_bench, run
from hil_controller.cli.output import format_summary
from hil_controller.control.policy import PolicyModel
from hil_controller.learning.result import LearningResult
from hil_controller.storage.c_export import export_c
from hil_controller.synthesis.deployment import add_hold_gains
from hil_drivers.rig import Mode
from support.boards import create_motor_policy, requires_compiler, start_board_process
from support.emulators import run_command

ARM_BENCH = """
rate = 500
plant = { kind = "motor", mass = 0.4, damping = 0.02, friction = 0.01 }
phases.operate = 1.5
states.angle = { limit = [-0.7, 1.9], setpoint = 1.2, integral = true, quantizer = { kind = "uniform", step = 0.002 } }
states.speed = { rate_of = "angle", derived = true }
controls.volts.limit = 12.0
"""
# Two independent inertias with viscous friction: (position, position, speed, speed).
TWO_AXIS_BENCH = """
rate = 500
phases.operate = 0.1
states.left = { limit = 2.0, integral = true }
states.right = { limit = 2.0, integral = true }
states.left_speed = { rate_of = "left" }
states.right_speed = { rate_of = "right" }
controls.left_drive.limit = 12.0
controls.right_drive.limit = 12.0
[plant]
kind = "linear"
A = [[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, -2, 0], [0, 0, 0, -2]]
B = [[0, 0], [0, 0], [8, 0], [0, 8]]
"""
# Two equal inertias with a 22 Hz mode, measured at the load. As a rigid body it is 8 / (s (s + 2)).
BELT_BENCH = """
rate = 500
phases = { explore = 1.0, operate = 0.5 }
states.angle = { limit = 2.0, setpoint = 0.1, integral = true }
states.speed = { rate_of = "angle", derived = true }
controls.volts = { limit = 12.0, probe = { rms = 0.1, band = [1.0, 5.0] } }
[plant]
kind = "linear"
A = [[0, 0, 1, 0], [0, 0, 0, 1], [-9500, 9500, -3, 1], [9500, -9500, 1, -3]]
B = [0, 0, 16, 0]
C = [0, 1, 0, 0]
"""


def create_model(A, B, C):
    zeros = (0.0,) * len(B[0]), (0.0,) * len(C)
    return PolicyModel(
        A=A,
        B=B,
        C=C,
        input_delays=zeros[0],
        output_delays=zeros[1],
        input_offset=zeros[0],
        output_offset=zeros[1],
        drift=(0.0,) * len(A),
    )


def create_policy(bench, *, stiffness=0.0, damping=2.0, gain=8.0, bias=0.0, kp=30.0, kd=3.0):
    """Return a PID policy with the model y'' = -stiffness y - damping y' + gain u."""
    problem = bench.build_problem()
    return replace(
        create_motor_policy(),
        rate=bench.rate,
        states=problem.states,
        controls=problem.controls,
        bias=(bias,),
        gain=((kp, kd),),
        integral_gain=((2 * kp, 0.0),),
        filters=(0.0, 0.004),
        model=create_model(((0.0, 1.0), (-stiffness, -damping)), ((0.0,), (gain,)), ((1.0, 0.0),)),
    )


@pytest.fixture
def load_text(tmp_path):
    def load_bench_text(text, *overrides):
        (tmp_path / "bench.toml").write_text(text)
        return load_bench(tmp_path / "bench.toml", overrides)

    return load_bench_text


@pytest.fixture
def deploy_virtually(tmp_path):
    run_indices = count()
    return lambda policy, bench: deploy(
        policy, bench, virtual=True, out=tmp_path / f"run-{next(run_indices)}", report=False
    )


@pytest.fixture
def arm_policy(load_text):
    return add_hold_gains(
        create_policy(load_text(ARM_BENCH), stiffness=16.4, damping=1.5, gain=7.7, bias=5.5)
    )


@pytest.fixture
def deploy_arm(arm_policy, load_text, deploy_virtually):
    return lambda *overrides: deploy_virtually(arm_policy, load_text(ARM_BENCH, *overrides))


@pytest.mark.parametrize("has_model", [True, False])
def test_normal_end_lowers_the_load(arm_policy, load_text, deploy_virtually, has_model):
    result = deploy_virtually(
        arm_policy if has_model else replace(arm_policy, model=None, hold_gains=None), load_text(ARM_BENCH)
    )
    assert (result.passed, result.summary["timing"]["ticks"]) == (True, 750)
    assert (result.summary["trial"] is not None) == has_model
    assert result.run.operating_trajectory.states[-1, 0] == pytest.approx(1.2, abs=0.03)
    lowering = result.run.trajectory.split_at(result.run.get_phase_start("shutdown"))[1]
    assert np.abs(lowering.states[:, 1]).max() < 2.0
    assert lowering.states[-1] == pytest.approx([0.0, 0.0], abs=0.15)
    assert abs(lowering.controls[-30:].mean()) < 0.5


def test_fault_stops_without_lowering(deploy_arm):
    result = deploy_arm("faults=[{at = 1.0, channel = 'angle', loss = 1.0}]")
    assert (result.exit_code, result.run.get_phase_start("shutdown")) == (3, None)
    assert result.run.duration - result.run.get_phase_start("operate") == pytest.approx(1.05, abs=0.06)


def test_fallback_holds_the_load(deploy_arm):
    push = "disturbances.push={sensed = false, signal = {kind = 'step', amplitude = 0.5, at = 1.0, until = 1.12}}"
    result = deploy_arm(push, "states.angle.limit=[-0.7, 1.42]", "phases.operate=4")
    assert result.summary["fallbacks"] == 1
    assert result.run.operating_trajectory.states[-500:, 0] == pytest.approx(1.2, abs=0.05)
    assert result.run.trajectory.states[-1, 0] == pytest.approx(0.0, abs=0.1)


@requires_compiler
def test_python_controller_and_exported_c_fall_back_to_the_holding_law(arm_policy, tmp_path):
    source = export_c(arm_policy, tmp_path / "arm")[0]
    run_command("cc", "-shared", "-fPIC", source, "-o", tmp_path / "arm.so")
    library, controller, volts = (
        ctypes.CDLL(str(tmp_path / "arm.so")),
        arm_policy.controller(),
        ctypes.c_float(),
    )
    for tick in range(400):  # past the soft limit at 1.77 and back, and then at the setpoint with a ripple
        angle = 1.2 + 0.6 * np.sin(np.pi * min(tick, 100) / 100) + 0.002 * (tick % 2)
        mode = library.arm_step(ctypes.byref(ctypes.c_float(angle)), ctypes.byref(volts))
        assert volts.value == pytest.approx(controller.step([angle])[0], abs=1e-3)
    assert (mode, controller.mode) == (Mode.FALLBACK, Mode.FALLBACK)
    assert volts.value > 0.5 * arm_policy.bias[0]


def test_trial_leaves_the_figures_of_operate_unchanged(deploy_arm):
    overrides = (
        "states.angle.initial=0.1",
        "states.angle.noise=0.001",
        "faults=[{at = 0.3, duration = 0.2, channel = 'angle', latency = 0.01}]",
        "expect={rms_error.angle = 0.5, settling.angle = {band = 0.05, within = 1.4}}",
    )
    with_trial, without = (
        deploy_arm(*overrides, f"phases.trial={flag}").summary for flag in ("true", "false")
    )
    assert (with_trial["trial"]["passed"], without["trial"]) == (True, None)
    assert with_trial["timing"] == without["timing"]
    assert with_trial["cost"] == pytest.approx(without["cost"], rel=1e-9)
    measured = [
        [check["measured"] for check in summary["expectations"][1:]] for summary in (with_trial, without)
    ]
    assert measured[0] == pytest.approx(measured[1], rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["plant.torque_per_volt=-0.1"], "leads of volts are swapped or the sensor of angle is reversed"),
        (["plant.torque_per_volt=-0.1", "controls.volts.pid={state = 'angle', kp = 20, kd = 2}"], "swapped"),
        (["plant.inertia=0.316"], "inertia or the load is much larger"),
        (["plant.mass=0", "plant.inertia=0.0005", "plant.damping=0.001"], "inertia is much smaller"),
    ],
)
def test_mismatched_rig_is_named_after_a_small_motion(deploy_arm, overrides, cause):
    result = deploy_arm(*overrides)
    assert (result.exit_code, result.run.get_phase_start("operate")) == (3, None)
    assert cause in result.summary["fault"]
    assert np.abs(result.run.trajectory.states[:, 0]).max() < 0.25


@pytest.mark.parametrize("torque_per_volt", [0.07, 0.13])
def test_gain_error_of_30_percent_passes(deploy_arm, torque_per_volt):
    summary = deploy_arm(f"plant.torque_per_volt={torque_per_volt}").summary
    assert summary["passed"]
    assert summary["trial"]["gain_ratio"]["volts"]["angle"] == pytest.approx(10 * torque_per_volt, rel=0.3)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("plant.B=[[0, 0], [0, 0], [8, 0], [0, -8]]", "so the leads of right_drive are swapped"),
        (
            "plant.A=[[0, 0, -1, 0], [0, 0, 0, 1], [0, 0, -2, 0], [0, 0, 0, -2]]",
            "so the sensor of left is reversed;",
        ),
    ],
)
def test_reversed_channel_is_singled_out(load_text, deploy_virtually, override, cause):
    bench = load_text(TWO_AXIS_BENCH, "states.left_speed.limit=20", "states.right_speed.limit=20")
    problem, zeros = bench.build_problem(), ((0.0,) * 4,) * 2
    base = create_motor_policy()
    policy = replace(
        base,
        rate=bench.rate,
        states=problem.states,
        controls=problem.controls,
        game=replace(base.game, Q=np.eye(4).tolist(), R=np.eye(2).tolist(), integral=()),
        bias=(0.0, 0.0),
        gain=((30.0, 0.0, 3.0, 0.0), (0.0, 30.0, 0.0, 3.0)),
        integral_gain=zeros,
        integral_rest=(),
        start_gain=zeros,
        adversary_gain=zeros,
        value_matrix=zeros * 2,
        filters=zeros[0],
        slew=(None,) * 4,
        region=((-1.0,) * 8, (1.0,) * 8),
        model=create_model(bench.plant.A, bench.plant.B, np.eye(4).tolist()),
    )
    trial = deploy_virtually(policy, bench).summary["trial"]
    assert trial["measured"] == pytest.approx(trial["predicted"], rel=0.05)
    assert cause in deploy_virtually(policy, load_bench(bench, [override])).summary["fault"]


def test_measured_figures_follow_the_rig(load_text, deploy_virtually):
    rigid = "plant={kind = 'linear', A = [[0, 1], [0, -2]], B = [0, 11], C = [1, 0]}"
    bench = load_text(BELT_BENCH, rigid)
    wrong, right = (
        deploy_virtually(create_policy(bench, gain=gain), bench).summary["trial"] for gain in (8.0, 11.0)
    )
    assert wrong["gain_ratio"]["volts"]["angle"] == pytest.approx(11 / 8, rel=0.01)
    assert wrong["measured"]["bandwidth"] > 1.2 * wrong["predicted"]["bandwidth"]
    for name in (
        "peak_sensitivity",
        "phase_margin",
        "bandwidth",
    ):  # the load error also uses the model's low band
        assert wrong["measured"][name] == pytest.approx(right["predicted"][name], rel=0.05)


def test_response_hidden_by_friction_gives_no_measured_figures(deploy_arm):
    assert deploy_arm("plant.friction=0").summary["trial"]["measured"]
    result = deploy_arm("plant.friction=0.1")
    assert (result.summary["trial"]["passed"], result.summary["trial"]["measured"]) == (True, None)
    assert "too small" in format_summary(result.summary)


def test_policy_that_missed_a_resonance_is_reverted(load_text, deploy_virtually):
    bench = load_text(BELT_BENCH)
    result = deploy_virtually(create_policy(bench), bench)
    assert (result.exit_code, result.summary["outcome"], result.summary["policy_version"]) == (
        1,
        "refused",
        None,
    )
    frequency_hz = float(result.reason.partition("volts oscillates at ")[2].removesuffix(" Hz"))
    assert frequency_hz == pytest.approx(
        22, abs=500 / 128
    )  # the resolution of the shortest window with 5 cycles
    assert np.abs(result.run.trajectory.states[:, 0]).max() < 0.3


@pytest.mark.parametrize("k", [50, 110, 200])
def test_resonance_below_the_crossover_is_found_before_the_swap(load_text, deploy_virtually, k):
    soft_belt = f"plant.A=[[0, 0, 1, 0], [0, 0, 0, 1], [-{k}, {k}, -2, 0], [{k}, -{k}, 0, -2]]"
    bench = load_text(BELT_BENCH, soft_belt)
    result = deploy_virtually(create_policy(bench), bench)
    assert (result.exit_code, result.summary["trial"]["measured"]) == (1, None)
    assert "misses a resonance" in result.reason
    assert np.abs(result.run.trajectory.states[:, 0]).max() < 0.3


def test_policy_with_small_margins_is_reverted(deploy_arm):
    result = deploy_arm("states.angle.latency=0.036")
    trial = result.summary["trial"]
    assert "measured peak sensitivity" in result.reason
    assert f"measured:  peak sensitivity {trial['measured']['peak_sensitivity']:.2f}" in format_summary(
        result.summary
    )
    assert trial["measured"]["peak_sensitivity"] > 2.5 > 1.5 > trial["predicted"]["peak_sensitivity"]


def test_policy_worse_than_the_start_controller_is_reverted(arm_policy, load_text, deploy_virtually):
    bench = load_text(ARM_BENCH, "controls.volts.pid={state = 'angle', kp = 30, ki = 60, kd = 3}")
    weak_policy = replace(arm_policy, gain=((6.0, 1.2),), integral_gain=((6.0, 0.0),))
    assert "times that of the start controller" in deploy_virtually(weak_policy, bench).reason
    assert deploy_virtually(arm_policy, bench).passed


@pytest.mark.parametrize(("budget", "exit_code", "batch_count"), [(1, 1, 1), (2, 0, 2)])
def test_reverted_policy_is_learned_again_within_the_budget(
    load_text, tmp_path, monkeypatch, budget, exit_code, batch_count
):
    bench, durations_s = load_text(BELT_BENCH, f"phases.budget={budget}"), []

    def learn_policy(problem, recordings, running_policy):
        assert running_policy is None
        durations_s.append(np.ptp(recordings[0].series["angle"].times))
        policy = create_policy(bench) if len(durations_s) == 1 else create_policy(bench, kp=2.0, kd=0.35)
        return LearningResult(accepted=True, policy=replace(policy, integral_gain=((1.0, 0.0),)))

    monkeypatch.setattr("hil_controller.nodes.learner.learn_policy", learn_policy)
    result = run(bench, virtual=True, out=tmp_path / "run", report=False)
    assert (result.exit_code, result.summary["batches"]) == (exit_code, batch_count), result.summary
    assert result.summary["trial"]["reverted"] == 1
    assert not Policy.load(tmp_path / "run/policies/0001.json").verdict.accepted
    assert Policy.load(tmp_path / "run/policy.json").verdict.accepted == result.accepted
    assert [event.data["version"] for event in result.run.events if event.kind == "swap"] == [2][: budget - 1]
    assert all(duration_s > 2.1 for duration_s in durations_s[1:])  # two explorations and the trial


@pytest.mark.realtime
@requires_compiler
@pytest.mark.parametrize(("torque_per_volt", "exit_code"), [(0.1, 0), (-0.1, 3)])
def test_board_is_checked_tried_and_lowered(arm_policy, load_text, tmp_path, torque_per_volt, exit_code):
    bench = load_text(ARM_BENCH)
    options = "--set", f"plant.torque_per_volt={torque_per_volt}", "--watchdog", "30s"
    with start_board_process(tmp_path, tmp_path / "bench.toml", *options):
        result = deploy(arm_policy, bench, port=str(tmp_path / "board"), out=tmp_path / "run", report=False)
    assert result.exit_code == exit_code, result.summary
    assert result.run.aligned["angle"][-5] == pytest.approx(0.0, abs=0.15)
    if exit_code:
        assert "swapped" in result.summary["fault"]
    else:
        assert result.summary["trial"]["passed"]
        assert result.run.operating_trajectory.states[-5, 0] == pytest.approx(1.2, abs=0.05)


@requires_compiler
@pytest.mark.realtime
def test_lockstep_restarts_after_the_trial(arm_policy, load_text, deploy_virtually, tmp_path):
    bench = load_text(ARM_BENCH, "phases.operate=0.2", "states.angle.quantizer.step=1e-6")
    with start_board_process(tmp_path, "pendulum"):
        result = deploy(
            arm_policy, bench, port=str(tmp_path / "board"), lockstep=True, out=tmp_path / "run", report=False
        )
    assert result.summary["trial"]["passed"]
    assert result.summary["cost"] == pytest.approx(
        deploy_virtually(arm_policy, bench).summary["cost"], rel=1e-3
    )
