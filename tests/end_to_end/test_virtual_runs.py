"""Complete runs in virtual time."""

import json
from subprocess import CompletedProcess

import numpy as np
import pytest
from scipy.linalg import expm

from hil_controller import InputError, Policy, deploy, learn, load_bench, load_run, run
from hil_controller.cli import main
from support.benches import A, B, compute_gain_error, compute_spring_gain, run_hil

ARM_GAIN = np.array([[2.2938, -0.0397, 0.8156, 0.0233], [0.0397, 2.2938, 0.3642, 0.7685]])
UNVERIFIED = "learning.method=paper", "learning.gate=false"


@pytest.fixture
def call_hil(tmp_path, monkeypatch, capfd):
    """A function like `run_hil` that runs the command in this process, which saves the time of the imports."""
    monkeypatch.chdir(tmp_path)

    def call_main(*arguments):
        monkeypatch.setattr("sys.argv", ["hil", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CompletedProcess(arguments, exit_info.value.code or 0, *capfd.readouterr())

    return call_main


def test_manipulator_preset_learns_the_riccati_gain(tmp_path):
    process = run_hil("run", "--virtual", "--json", "--out", tmp_path / "run")
    summary = json.loads(process.stdout)
    assert (process.returncode, process.stderr, summary["accepted"], summary["diverged"]) == (
        0,
        "",
        True,
        False,
    )
    assert compute_gain_error(summary["gain"], ARM_GAIN) == pytest.approx(summary["gain_error"], abs=1e-4)
    assert summary["gain_error"] < 0.03 < 0.5 < summary["comparison"]["gain_error"]
    assert (summary["timing"]["ticks"], summary["samples"]["received"], summary["samples"]["lost"]) == (
        30_000,
        240_000,
        0,
    )
    clocks = summary["clocks"]
    injected = (0.025 + 250e-6 * 10 + 0.002) - (
        0.018 + 60e-6 * 10
    )  # q1's clock and latency, minus u1's clock
    assert clocks["q1"]["offset"] - clocks["u1"]["offset"] == pytest.approx(injected, abs=0.001)
    assert np.array(Policy.load(tmp_path / "run/policy.json").gain) == pytest.approx(
        np.array(summary["gain"])
    )


def test_runs_are_reproducible_by_seed(spring, virtual):
    noise_overrides = "states.p.noise=0.001", "states.p.clock.jitter=5us", "states.v.clock.wander=1"
    first, repeated, other = (virtual(spring, *noise_overrides, f"seed={seed}") for seed in (1, 1, 2))
    assert first.summary | {"folder": ""} == repeated.summary | {"folder": ""}
    assert first.run.raw["p"].stamps_ns.tolist() == repeated.run.raw["p"].stamps_ns.tolist()
    assert first.run.raw["p"].values.tolist() != other.run.raw["p"].values.tolist()


def test_policy_acts_on_the_published_values(spring, virtual):
    result = virtual(spring, "states.p.noise=0.002", "states.v.latency=3ms", "phases.operate=3", *UNVERIFIED)
    p, v, u = (samples.values for samples in result.run.raw.values())
    last_rows = slice(-100, -1)
    assert u[last_rows] == pytest.approx(result.policy.control(np.c_[p, v][last_rows])[:, 0], abs=1e-9)
    assert u[-1] == 0


def test_trajectory_and_cost_match_the_closed_form(spring, virtual, tmp_path):
    policy = virtual(spring).policy
    result = deploy(
        policy, load_bench(spring, ["states.p.initial=1"]), virtual=True, out=tmp_path / "deployed"
    )
    sampled, x, cost = expm(np.block([[A, B], [np.zeros((1, 3))]]) / 500)[:2], np.array([1.0, 0.0]), 0.0
    for _ in range(499):
        u = policy.control(x)
        x, cost = sampled @ [*x, *u], cost + (x @ x + u @ u) / 500
    assert result.run.trajectory.states[-1] == pytest.approx(x, abs=1e-9)
    assert result.summary["cost"] == pytest.approx(cost)


def test_paper_method_requires_clock_synchronization(spring, virtual):
    synced, unsynced = (virtual(spring, *UNVERIFIED, f"learning.sync={sync}") for sync in ("true", "false"))
    assert (
        compute_gain_error(synced.gain, compute_spring_gain())
        < 0.01
        < 0.2
        < compute_gain_error(unsynced.gain, compute_spring_gain())
    )
    assert synced.summary["clocks"]["p"]["offset"] == pytest.approx(0.04 + 0.005 * 1.5, abs=2e-5)
    assert synced.summary["clocks"]["p"]["drift_ppm"] == pytest.approx(5000, abs=1)


def test_paper_method_error_grows_with_offset_and_quantization(virtual):
    def compute_error(*overrides):
        return compute_gain_error(virtual("paper", "phases.operate=0", *overrides).gain, ARM_GAIN)

    offset_errors = [
        compute_error(f"controls.*.clock.offset={d}ms", f"disturbances.*.clock.offset={d}ms")
        for d in (-1, -4)
    ]
    quantization_errors = [compute_error(f"states.*.quantizer.rho={rho}") for rho in (0.9998, 0.98)]
    nominal_error = compute_error()
    assert nominal_error < 0.03
    assert nominal_error < offset_errors[0] < offset_errors[1]
    assert nominal_error < quantization_errors[0] < quantization_errors[1]


def test_run_directory_and_csv_export_give_the_same_gain(spring, virtual, tmp_path, call_hil):
    result = virtual(spring, "phases.operate=0")
    assert learn(result.run.path, spring).gain == pytest.approx(result.gain, rel=1e-3)
    assert (
        call_hil("export", result.run.path, "--format", "csv", "--out", tmp_path / "log.csv").returncode == 0
    )
    table = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)
    assert table.dtype.names == ("time", "p", "v", "u")
    assert table["v"] == pytest.approx(result.run.trajectory.states[:, 1], abs=1e-4)
    process = call_hil(
        "learn", tmp_path / "log.csv", "--config", spring, "--out", tmp_path / "p.json", "--json"
    )
    assert process.returncode == 0
    assert compute_gain_error(Policy.load(tmp_path / "p.json").gain, compute_spring_gain()) < 0.01


def test_rejected_policy_is_neither_deployed_nor_saved(spring, virtual, tmp_path, call_hil):
    result = virtual(spring, "game.gamma=0.5")
    assert (result.exit_code, result.run.policy, result.run.get_phase_start("operate")) == (1, None, None)
    process = call_hil(
        "learn", result.run.path, "--config", spring, "--set", "game.gamma=0.5", "--out", tmp_path / "p.json"
    )
    assert (process.returncode, "gamma" in process.stdout, (tmp_path / "p.json").exists()) == (1, True, False)


def test_rejected_policy_runs_only_with_run_refused(spring, virtual, tmp_path, call_hil):
    result = virtual(spring, "learning.method=paper", "learning.sync=false", "learning.run_refused=true")
    assert (result.accepted, result.run.policy.verdict.accepted) == (False, False)
    assert call_hil("deploy", result.run.path / "policy.json", "--config", spring).returncode == 1


def test_deployed_policy_tracks_only_verified_setpoints(spring, virtual, tmp_path):
    policy = virtual(spring, "states.p.setpoint_range=[-1, 1]").policy
    result = deploy(
        policy,
        load_bench(spring, ["states.p.setpoint=0.5", "phases.operate=4"]),
        virtual=True,
        out=tmp_path / "moved",
    )
    assert result.run.trajectory.states[-1, 0] == pytest.approx(0.5, abs=0.01)
    for override in "states.p.setpoint=2", "rate=250":
        with pytest.raises(InputError, match="verified"):
            deploy(policy, load_bench(spring, [override]), virtual=True, out=tmp_path / "refused")


def test_unexplained_time_shift_blocks_deployment(spring, virtual, tmp_path, call_hil):
    overrides = "game.Q=100", "states.p.clock.offset=0.06", "states.v.clock.offset=0.06"
    for sync, code in ("true", 0), ("false", 1):
        learned = virtual(spring, *overrides, f"learning.sync={sync}")
        assert learned.accepted
        process = call_hil("deploy", learned.run.path / "policy.json", "--config", spring, "--virtual")
        assert (process.returncode, "`latency`" in process.stderr) == (code, bool(code))


def test_fallback_law_stays_active_after_a_soft_limit(spring, virtual):
    load = "disturbances.a={sensed = false, signal = {kind = 'sine', amplitude = 100, frequency = 0.01}}"
    result = virtual(spring, load, "phases.operate=2.4", "learning.initial_gain=[[0.6, 0]]")
    assert (result.exit_code, result.summary["fallbacks"], result.summary["timing"]["ticks"]) == (3, 1, 2700)
    p, u = result.run.raw["p"].values, result.run.raw["u"].values
    assert (p[-2] > 9, u[-2]) == (True, pytest.approx(-0.6 * p[-2], rel=0.01))


def test_existing_output_directory_is_not_overwritten(spring, tmp_path):
    with pytest.raises(InputError, match="never overwritten"):
        run(spring, virtual=True, out=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["spring.toml"]


def test_truncated_sample_file_still_opens(spring, virtual):
    recorded_run = virtual(spring).run
    assert recorded_run.weights[0].shape[0] >= 1
    file, values = recorded_run.path / "samples/0000.msgpack", recorded_run.raw["p"].values
    content = file.read_bytes()
    for size in 0, 1, 1001, len(content) // 2, len(content) - 1:
        file.write_bytes(content[:size])
        loaded_values = load_run(recorded_run.path).raw["p"].values
        assert loaded_values.tolist() == values[: len(loaded_values)].tolist()
        assert len(loaded_values) >= size / len(content) * len(values) - 150
        assert len(load_run(recorded_run.path).aligned["p"]) >= len(loaded_values) - 150


def test_too_short_exploration_is_an_input_error(spring, tmp_path, call_hil):
    process = call_hil("run", spring, "--virtual", "--set", "phases.explore=0.02", "--out", tmp_path / "run")
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)


def test_uninformative_batch_keeps_the_policy(spring, virtual):
    for excitation_scale in 0, 1:
        result = virtual(
            spring,
            "phases.operate=10",
            "learning.update_every=3",
            f"learning.update_probe={excitation_scale}",
        )
        assert (result.passed, result.summary["batches"], result.summary["policy_version"]) == (True, 4, 1)
        trial_ticks = 500 * result.summary["trial"]["duration"]  # a failed trial would extend the first batch
        for status in result.run.statuses:
            retained_count = status.sample_count - status.first_retained_sample
            assert retained_count <= 1700 + trial_ticks * (status.phase == "trial")


USER_PLANTS = """
import control
import numpy as np
A, B = np.array([[0.0, 10.0], [-20.0, -10.0]]), np.array([[0.0], [20.0]])
print("this line must not reach standard output")
system = control.ss(A, B, np.eye(2), 0)
def short(x, u, a): return [0.0]
def broken(x, u, a): return 1 / 0
def flow(x, u, a): return A @ x + B @ (u + a)
def stiff(x, u, a): return [-5000 * (x[0] - x[1]), -x[1] + u[0]]
"""


def write_user_plant(spring, name):
    spring.with_name("mine.py").write_text(
        USER_PLANTS
        if name == "system"
        else USER_PLANTS.replace("import control", "").replace("system = ", "# ")
    )
    return f"plant={{kind = 'python', dynamics = 'mine.py:{name}'}}"


@pytest.mark.parametrize("name", ["flow", "system"])
def test_user_defined_plant_is_learned(spring, tmp_path, name, call_hil):
    process = call_hil(
        "run",
        spring,
        "--virtual",
        "--json",
        "--set",
        write_user_plant(spring, name),
        "--out",
        tmp_path / "run",
    )
    assert compute_gain_error(json.loads(process.stdout)["gain"], compute_spring_gain()) < 0.01


@pytest.mark.parametrize(
    ("name", "text"), [("short", "returned 1 derivatives"), ("broken", "ZeroDivision"), ("no", "defines no")]
)
def test_invalid_plant_is_reported_before_any_output(spring, virtual, tmp_path, name, text):
    with pytest.raises(InputError, match=text):
        virtual(spring, write_user_plant(spring, name))
    assert not list(tmp_path.glob("run-*"))


def test_stiff_plant_is_integrated_accurately(spring, virtual):
    states = virtual(
        spring, write_user_plant(spring, "stiff"), *UNVERIFIED, "phases.operate=0"
    ).run.trajectory.states
    assert states[:, 0] == pytest.approx(states[:, 1], abs=0.003)


@pytest.mark.parametrize("supervisor", ["true", "false"])
def test_unstable_plant_without_initial_gain_is_stopped(spring, virtual, supervisor):
    result = virtual(spring, "plant.A=[[0, 10], [60, -1]]", f"supervisor={supervisor}")
    assert (result.exit_code, result.summary["diverged"], result.run.raw["u"].values[-1]) == (3, True, 0)
    assert "initial_gain" in result.summary["fault"]


def test_oversized_bench_is_rejected_before_the_run(spring, tmp_path):
    plant = {"kind": "linear", "A": (-np.eye(33)).tolist(), "B": [1.0] * 33}
    with pytest.raises(InputError, match="the maximum is 32 states"):
        run(load_bench(spring, {"plant": plant, "states": {}}), virtual=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
