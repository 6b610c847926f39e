"""A multi-agent run directory of format 1, written by release 0.1.0."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hil_controller import load_run, run
from support.benches import run_hil

STORED_RUN = Path(__file__).parent / "data" / "format_1_run"


def test_stored_run_opens_and_renders_report(tmp_path):
    run_directory = shutil.copytree(STORED_RUN, tmp_path / "run")
    stored = load_run(run_directory)
    assert set(stored.raw) == {f"{prefix}{i}_x" for prefix in "pus" for i in range(2)}
    assert stored.policy.verdict.accepted
    assert run_hil("report", run_directory).returncode == 0
    assert "2 agents" in (run_directory / "report.html").read_text(encoding="utf-8")


def test_stored_bench_file_reproduces_gain_and_exploration(tmp_path):
    result = run(STORED_RUN / "bench.toml", virtual=True, out=tmp_path / "run", report=False)
    expected_gain = json.loads((STORED_RUN / "summary.json").read_text(encoding="utf-8"))["gain"]
    assert result.gain == pytest.approx(np.array(expected_gain))
    assert result.run.trajectory.states[:80] == pytest.approx(load_run(STORED_RUN).trajectory.states[:80])
