"""One scripted test in all three modes, and the commands that query and stop a real-time run."""

import json
import re
import subprocess

import numpy as np
import pytest
from typer.testing import CliRunner

from hil_controller import RigError, load_bench, load_run, start
from hil_controller.cli import app
from support.benches import HIL_COMMAND, TIMEOUT_S, BackgroundRun, run_hil
from support.boards import create_motor_policy, read_trace, requires_compiler, start_board_process
from support.pytest_sessions import run_pytest

# The joint's damping makes the loop tolerate a long stall.
BENCH = """
plant = { kind = "motor", damping = 0.5 }
states.angle = { unit = "rad", limit = 2.5 }
states.speed = { unit = "rad/s", rate_of = "angle", derived = true }
controls.volts = { unit = "V", limit = 12.0 }
"""
SUITE = """
import pytest

def test_three_steps(bench):
    with bench.start("bench.toml", policy="policy.json") as handle:
        handle.set_reference({"angle": 0.5})
        handle.wait_until(lambda values: abs(values["angle"] - 0.5) < 0.02, timeout=30)
        handle.inject("angle", step=0.25)
        handle.wait(0.2)
        handle.set_reference({"angle": handle.get_values()["angle"] - 0.8})
        handle.wait_until(lambda values: values["angle"] < -0.1, timeout=30)
        with pytest.raises(TimeoutError, match="values: angle = "):
            handle.wait_until(lambda values: values["angle"] > 2, timeout=0.1)
    assert handle.result.passed

def test_unreachable_angle(bench):
    handle = bench.start("bench.toml", policy="policy.json")
    handle.wait_until(lambda values: values["angle"] > 2, timeout=0.2)
"""


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "bench.toml").write_text(BENCH)
    create_motor_policy().save(tmp_path / "policy.json")
    return tmp_path


def run_suite(directory, *options):
    (directory / "test_suite.py").write_text(SUITE)
    process = run_pytest(directory, "--basetemp", directory / "runs", *options)
    assert "1 passed" in process.stdout, process.stdout
    (run_directory,) = directory.glob("runs/test_three_steps0/*/1")
    assert np.diff(load_run(run_directory).raw["angle"].stamps_ns).max() >= 0.25e9
    return process.stdout


def test_scenario_in_virtual_time_and_report_of_a_timeout(directory):
    output = run_suite(directory)
    assert re.search(r"^>.*timeout=0.2\)\nE +TimeoutError: .* after timeout = 0.2 s.*angle = ", output, re.M)
    reports = [path.parts[-4] for path in directory.glob("runs/*0/*/1/report.html")]
    assert reports == ["test_unreachable_angle0"]


@pytest.mark.realtime
def test_scenario_in_real_time(directory):
    run_suite(directory, "-k", "three_steps", "--hil-realtime")


@pytest.mark.realtime
@requires_compiler
def test_scenario_on_a_board(directory):
    with start_board_process(directory, directory / "bench.toml", "--watchdog", "30s"):
        run_suite(
            directory,
            "-k",
            "three_steps",
            "--hil-port",
            directory / "board",
            "--hil-set=plant.allow_faults=true",
        )
    assert read_trace(directory)[-1, 2] == 0


@pytest.mark.realtime
def test_service_log_and_status_and_stop_commands(directory):
    out = directory / "run"
    arguments = "deploy", "policy.json", "--config", "bench.toml", "--duration", "inf", "--out", out, "--json"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*HIL_COMMAND, *arguments], cwd=directory, **pipes) as process:
        try:
            BackgroundRun(process, out).wait_for_event("swap")
            assert CliRunner().invoke(app, ["set", str(out), "angle=0.25"]).exit_code == 0
            status = json.loads(CliRunner().invoke(app, ["status", str(out), "--json"]).stdout)
            text = CliRunner().invoke(app, ["status", str(out)]).stdout
            assert run_hil("stop", out).returncode == 0
            stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        finally:
            process.kill()
    controls = load_run(out).raw["volts"].values
    assert (status["phase"], status["mode"], status["setpoints"]["angle"]) == ("operate", "running", 0.25)
    assert status["values"]["volts"] == controls[status["samples"] - 1]
    assert re.search(r"^angle .* setpoint 0.25$", text, re.M)
    assert (process.returncode, json.loads(stdout)["interrupted"], controls[-2] != 0, controls[-1]) == (
        0,
        True,
        True,
        0,
    )
    assert re.search(r"^\d{4}-\S+ INFO .* s  setpoint angle = 0.25$", stderr, re.M)
    for command in "stop", "status":
        finished = run_hil(command, out)
        assert (finished.returncode, "no bench is running" in finished.stderr) == (2, True)


@pytest.mark.realtime
def test_stop_with_lower_is_a_normal_end_that_the_handle_reports(directory):
    bench = load_bench(directory / "bench.toml")
    with start(bench, directory / "policy.json", out=directory / "run", report=False) as handle:
        assert CliRunner().invoke(app, ["stop", str(handle.run_directory), "--lower"]).exit_code == 0
        with pytest.raises(RigError, match="it was stopped"):
            handle.wait(TIMEOUT_S)
    assert (handle.result.passed, handle.result.summary["interrupted"]) == (True, False)
