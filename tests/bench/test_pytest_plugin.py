import subprocess
import sys
from pathlib import Path

import pytest

from support.boards import read_trace, start_board_process
from support.pytest_sessions import run_pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "ci"


def test_example_passes_from_any_directory_and_keeps_the_reports(tmp_path):
    process = run_pytest(tmp_path, EXAMPLE, "--hil-out", "reports")
    assert process.returncode == 0, process.stdout
    assert len(list(tmp_path.glob("reports/*/*/report.html"))) == 6


@pytest.mark.realtime
def test_failed_expectation_fails_the_test_with_the_reason_in_real_time(decay):
    (decay.parent / "test_it.py").write_text("def test_it(bench):\n    bench.check('decay.toml')\n")
    settings = ["expect.peak_error.x1=0.5", "phases.operate=0.3", "controller.timeout=5"]
    process = run_pytest(
        decay.parent, "--hil-realtime", "--hil-out=out", *(f"--hil-set={s}" for s in settings)
    )
    (report,) = decay.parent.glob("out/*/*/report.html")
    assert process.returncode == 1
    assert "over its limit of 0.5" in process.stdout
    assert str(report) in process.stdout
    assert "\u00b7 real time" in report.read_text()
    assert "Missed ticks" in report.read_text()


@pytest.mark.realtime
def test_example_runs_on_a_board(tmp_path):
    overrides = [
        "faults=[]",
        "expect={ peak_error = { angle = 1.0 } }",
        "phases.operate=0.5",
        "controller.timeout=5",
    ]
    options = ["-k", "meets", "--hil-port", tmp_path / "board", "--hil-out=out"]
    with start_board_process(tmp_path, EXAMPLE / "bench.toml"):
        process = run_pytest(tmp_path, EXAMPLE, *options, *(f"--hil-set={setting}" for setting in overrides))
    assert process.returncode == 0, process.stdout
    assert read_trace(tmp_path)[:, 2].max() == 12.0


def test_plugin_imports_nothing_beyond_pytest():
    code = (
        "import pytest, sys; before = set(sys.modules); import hil_controller.pytest_plugin;"
        "print(*sorted(set(sys.modules) - before))"
    )
    added = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert added == ["hil_controller", "hil_controller.pytest_plugin"]


def test_without_hil_out_only_a_failed_run_writes_a_report(decay, bench):
    passed, failed = (bench.run(decay, {"expect.peak_error.x1": limit}) for limit in (2.0, 0.5))
    assert [(result.run.path / "report.html").exists() for result in (passed, failed)] == [False, True]


def test_suite_keeps_an_option_that_it_defines(tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--hil-port')")
    (tmp_path / "test_suite.py").write_text(
        "def test_option(request, bench):\n"
        "    assert (request.config.getoption('hil_port'), bench.port, bench.virtual) == ('7', None, True)\n"
    )
    process = run_pytest(tmp_path, "--hil-port", "7")
    assert process.returncode == 0, process.stdout + process.stderr


def test_option_value_is_not_taken_for_a_test_path(tmp_path):
    (tmp_path / "reports").mkdir()
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--custom')")
    (tmp_path / "tests/test_suite.py").write_text("def test_nothing(bench): pass")
    process = run_pytest(tmp_path, "--hil-out", "reports", "--custom=1")
    assert process.returncode == 0, process.stdout + process.stderr
