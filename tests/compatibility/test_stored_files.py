"""Files written by a release must open in all later ones. Never change the files in a numbered directory."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hil_controller import Policy, deploy, learn, load_bench, load_run, run
from hil_controller.sweeps.results import read_sweep
from support.benches import compute_gain_error, compute_spring_gain, run_hil

FORMAT_1, FORMAT_2 = Path(__file__).parent / "1", Path(__file__).parent / "2"


def test_stored_policy_gives_same_outputs():
    policy = Policy.load(FORMAT_1 / "motor.json")
    controller = policy.controller()
    assert policy.verdict.accepted
    assert (policy.control([0.9, 0.2])[0], policy.value([0.9, 0.2])) == pytest.approx(
        (5.1769597, 0.003188445)
    )
    assert [controller.step([0.001 * k]) for k in range(50)][-1] == pytest.approx([7.21082729])


@pytest.mark.parametrize(("name", "expected_output"), [("observer", 0.890864135), ("pid", 0.817043802)])
def test_stored_format_2_policy_gives_same_outputs_and_follows_its_trajectory(
    tmp_path, name, expected_output
):
    policy = Policy.load(FORMAT_2 / f"{name}.json")
    controller = policy.controller()
    outputs = [controller.step([0.3 + 0.001 * np.sin(k)]) for k in range(50)]
    assert (policy.format, outputs[-1][0]) == (2, pytest.approx(expected_output))
    assert deploy(policy, FORMAT_2 / "cart.toml", virtual=True, out=tmp_path / "run", report=False).passed


def test_stored_run_opens_without_damage():
    stored = load_run(FORMAT_1 / "run")
    assert [len(samples.values) for samples in stored.raw.values()] == [550] * 3
    assert {name: exchanges[0].channel for name, exchanges in stored.probes.items()} == dict(
        zip("pvu", "pvu")
    )
    assert [e.data["step"] for e in stored.events if e.kind == "fault-injected"] == [0.02]
    assert np.nanmax(np.abs(stored.aligned["v"] - stored.trajectory.states[:, 1])) < 1e-3
    assert np.array(stored.policy.gain) == pytest.approx(np.array(stored.summary["gain"]))
    assert (stored.batch_results[0].is_deployed, stored.weights[0].ndim, stored.last_status.phase) == (
        True,
        2,
        "done",
    )
    assert (len(stored.trajectory.times), stored.damage) == (550, [])


def test_stored_run_works_with_every_command(tmp_path):
    run_directory = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    assert (
        compute_gain_error(learn(run_directory, run_directory / "bench.toml").gain, compute_spring_gain())
        < 0.01
    )
    assert deploy(
        run_directory / "policy.json", run_directory / "bench.toml", virtual=True, out=tmp_path / "again"
    ).passed
    assert (
        run_hil("report", run_directory).returncode
        == run_hil("export", run_directory, "--out", tmp_path / "log.csv").returncode
        == 0
    )


def test_stored_bench_loads_with_same_defaults(tmp_path):
    assert (
        load_bench(FORMAT_1 / "spring.toml").model_dump()
        == load_bench(FORMAT_1 / "run/bench.toml").model_dump()
    )
    result = run(FORMAT_1 / "spring.toml", virtual=True, out=tmp_path / "run")
    assert (result.passed, compute_gain_error(result.gain, compute_spring_gain()) < 0.01) == (True, True)


def test_stored_sweep_opens_and_reports(tmp_path):
    plan, rows = read_sweep(FORMAT_1 / "sweep")
    assert (plan.seeds, [row.outcome for row in rows.values()]) == (2, ["passed"] * 2)
    assert run_hil("report", FORMAT_1 / "sweep", "--out", tmp_path / "page.html").returncode == 0
    assert "2 of 2 runs passed" in (tmp_path / "page.html").read_text(encoding="utf-8")
