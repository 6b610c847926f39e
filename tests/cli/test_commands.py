import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from hil_controller.cli import app, board, data, network, options, output, run, sweep
from hil_controller.control.policy import Policy
from support.process_logs import record_process_log


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("module", [board, data, network, options, output, run, sweep])
def test_lazy_imports_resolve(module):
    for name in list(vars(module)):
        getattr(module, name)


def test_presets_are_listed_and_printed():
    assert "f16" in invoke_command("presets").stdout
    assert "[plant]" in invoke_command("presets", "f16").stdout


def test_disabled_gate_gives_same_verdict_in_text_summary_and_policy_file(tmp_path):
    run_directory, policy_path = tmp_path / "run", tmp_path / "policy.json"
    overrides = "--set", "learning.gate=false", "--set", "phases.operate=0.5"
    learn_arguments = "learn", run_directory, "--config", "f16", "--out", policy_path, *overrides
    for arguments, path in (
        (("run", "f16", "--virtual", "--out", run_directory, *overrides), run_directory / "policy.json"),
        (learn_arguments, policy_path),
        (
            ("deploy", policy_path, "--config", "f16", "--virtual", "--out", tmp_path / "deploy", *overrides),
            policy_path,
        ),
    ):
        result = invoke_command(*arguments, "--json")
        summary, verdict = json.loads(result.stdout), Policy.load(path).verdict
        assert (result.exit_code, result.stderr) == (0, "")
        assert (summary["accepted"], summary["unverified"], summary["reason"]) == (
            False,
            True,
            verdict.reason,
        )
        assert not verdict.accepted
    assert invoke_command(*learn_arguments).stdout.startswith("Policy not verified")


def test_identify_prints_transfer_function_and_writes_model_and_report(tmp_path):
    y, u = record_process_log(1.5, [4.0, 1.0], 5).series.values()
    log_path, bench_path = tmp_path / "log.csv", tmp_path / "bench.toml"
    np.savetxt(
        log_path,
        np.column_stack([y.times, y.values, u.values]),
        delimiter=",",
        header="time,y,u",
        comments="",
    )
    bench_path.write_text('[states.y]\nunit = "a\\u001b[2J"\n[controls.u]\n')
    outputs = "--out", tmp_path / "model.json", "--report", tmp_path / "model.html"
    result = invoke_command("identify", log_path, "--config", bench_path, *outputs)
    assert result.exit_code == 0 and "G(s) = 1.5" in result.stdout and "\x1b" not in result.stdout
    process_model = json.loads((tmp_path / "model.json").read_text())["summary"]["transfers"][0][
        "process_model"
    ]
    assert (process_model["dead_time"], *process_model["denominator"]) == pytest.approx(
        (0.5, 4.0, 1.0), rel=0.03
    )
    assert "<svg" in (tmp_path / "model.html").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and arbitrary bytes in paths")
def test_full_stdout_and_non_utf8_output_path_give_one_line_errors(tmp_path):
    run_directory = os.fsencode(tmp_path) + b"/\xff"
    for arguments, expected_text in (
        (["presets"], b"No space left"),
        (["run", "f16", "--virtual", "--out", run_directory], b"UTF-8"),
    ):
        with Path("/dev/full").open("w") as stdout:
            process = subprocess.run(
                [sys.executable, "-m", "hil_controller", *arguments],
                stdout=stdout,
                stderr=subprocess.PIPE,
                timeout=60,
            )
        assert (process.returncode, process.stderr.count(b"\n")) == (2, 1) and expected_text in process.stderr
