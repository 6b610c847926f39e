import csv
import json
import os
import pty
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import psutil
import pytest
from typer.testing import CliRunner

from hil_controller import InputError
from hil_controller.cli import app
from hil_controller.sweeps.runner import SweepInterrupted, sweep
from support.benches import wait_until

script = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "scripts/acceptance/check_sweeps.py"))
)
SHORT_RUN = {"phases.operate": 0.2}


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_table(directory, name="table.csv"):
    with (directory / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_search_matches_closed_form_delay_margin(tmp_path):
    assert script.search_delay_margin(script.write_bench(tmp_path)) == pytest.approx(
        script.compute_delay_margin(), rel=0.1
    )


def test_local_dask_and_resumed_tables_are_identical(tmp_path):
    options = ["--set", "rate=400"]
    tables, resumed_count = script.collect_tables(script.write_bench(tmp_path), 12, *options)
    assert tables["local"] == tables["dask"] == tables["resumed"]
    assert 4 <= resumed_count < 12
    assert (tmp_path / "resumed" / "rows.jsonl").read_text().count("\n") == 12
    assert {row["passed"] for row in read_table(tmp_path / "local")} == {"true", "false"}
    assert not [path for path in (tmp_path / "resumed").iterdir() if path.is_dir()]


def test_invalid_scheduler_address_is_rejected(decay, tmp_path):
    with pytest.raises(InputError, match="write tcp://HOST:PORT"):
        sweep(decay, seeds=2, scheduler="dask://127.0.0.1:1", out=tmp_path / "out")


def test_grid_writes_table_heat_map_and_repeat_command(decay, tmp_path):
    out, vary = tmp_path / "out", ["states.*.initial=0.5,2", 'states.x1.unit="=1+1","<script>"']
    summary = sweep(decay, vary, overrides=SHORT_RUN | {"expect.peak_error.x1": 1}, out=out, jobs=1)
    assert [(r["states.*.initial"], r["states.x1.unit"], r["outcome"]) for r in read_table(out)] == [
        ("0.5", "'=1+1", "passed"),
        ("0.5", "<script>", "passed"),
        ("2", "'=1+1", "failed"),
        ("2", "<script>", "failed"),
    ]
    assert "<script" not in (out / "report.html").read_text()
    cells = ElementTree.parse(out / "heatmap.svg").findall(".//{*}g[@class='cell']/{*}text")
    assert [cell.text for cell in sorted(cells, key=lambda c: float(c.get("x")))] == ["passed"] * 2 + [
        "failed"
    ] * 2
    assert ElementTree.parse(out / "junit.xml").getroot().get("failures") == "3"
    repeated = CliRunner().invoke(
        app, [*shlex.split(summary["repeat"])[1:], "--json", "--out", str(tmp_path / "again")]
    )
    assert (repeated.exit_code, json.loads(repeated.stdout)["cost"]) == (1, float(read_table(out)[2]["cost"]))


def test_search_over_grid_reports_each_limit_and_minimum(decay, tmp_path):
    options = {"search": "states.x1.initial=0..8", "tolerance": 0.2, "overrides": SHORT_RUN, "jobs": 1}
    summary = sweep(decay, ["expect.peak_error.x1=5.5,3.2"], out=tmp_path / "out", **options)
    assert [(row["limit"], row["fails_at"]) for row in read_table(tmp_path / "out", "limits.csv")] == [
        ("5.0", "6.0"),
        ("3.0", "3.5"),
    ]
    assert (summary["passed"], summary["limit"]) == (True, 3.0)


def test_resume_requires_same_options_and_files(decay, tmp_path):
    (tmp_path / "gains.py").write_text("K = 0")
    (tmp_path / "mine.py").write_text("import gains\nmake = lambda: lambda stamps, values: gains.K")
    out, options = tmp_path / "out", {"seeds": 2, "overrides": SHORT_RUN, "jobs": 1}
    first = sweep(decay, out=out, **options)
    (out / "rows.jsonl").write_bytes((out / "rows.jsonl").read_bytes()[:-9])
    assert CliRunner().invoke(app, ["report", str(out)]).exit_code == 0
    assert "Unfinished, after 1 run" in (out / "report.html").read_text()
    assert sweep(decay, out=out, **options) == first | {"resumed": 1}
    assert sweep(decay, out=out, **options) == first | {"resumed": 2}
    with pytest.raises(InputError, match="other options"):
        sweep(decay, out=out, **options | {"seeds": 3})
    (tmp_path / "gains.py").write_text("K = 1")
    with pytest.raises(InputError, match="files that have changed"):
        sweep(decay, out=out, **options)
    with pytest.raises(InputError, match="never overwritten"):
        sweep(decay, out=tmp_path, **options)


def test_default_directory_is_reused_only_if_unfinished(decay, monkeypatch):
    def raise_interrupt(finished_count, cells, runs):
        if finished_count:
            raise KeyboardInterrupt

    monkeypatch.chdir(decay.parent)
    options = {"seeds": 2, "overrides": SHORT_RUN, "jobs": 1, "report": False}
    with pytest.raises(SweepInterrupted):
        sweep(decay, progress=raise_interrupt, **options)
    assert [sweep(decay, **options)["resumed"] for _ in range(2)] == [1, 0]


def test_cases_are_isolated_from_a_crash_a_hang_and_global_state(decay, tmp_path):
    (tmp_path / "memory.py").write_text("calls = []")
    (tmp_path / "plant.py").write_text(
        "import os, sys, time, memory\n"
        "sys.path.insert(0, 'vendor')\n"
        "def flow(x, u, a):\n"
        "    print('noise')\n"
        "    memory.calls.append(x)\n"
        "    while x[0] < -5:\n"
        "        time.sleep(100)\n"
        "    return os._exit(7) if x[0] > 5 else [-x[0] * len(memory.calls) / 100]\n"
    )
    changes = SHORT_RUN | {"plant": {"kind": "python", "dynamics": "plant.py:flow"}}
    options = {"overrides": changes, "out": tmp_path / "out", "jobs": 1, "timeout": 4, "report": False}
    crashed, first, second, hung, last = sweep(decay, ["states.x1.initial=9,1,1.0,-9,2"], **options)["rows"]
    assert (crashed["outcome"], crashed["reason"]) == ("fault", "the run's process ended with code 7")
    assert first["cost"] == second["cost"] > 0
    assert (hung["outcome"], "no progress for 4 s" in hung["reason"]) == ("fault", True)
    assert last["outcome"] == "passed"


def test_invalid_combination_does_not_affect_other_cases(decay, tmp_path):
    vary = ["--vary", "phases.operate=0.2,0.1", "--vary", "expect.after=0,0.15", "--jobs", "1"]
    result = CliRunner().invoke(app, ["sweep", str(decay), *vary, "--out", str(tmp_path / "out")])
    assert result.exit_code == 2
    assert "expect.after: must be less than phases.operate" in result.stdout
    assert [row["outcome"] for row in read_table(tmp_path / "out")] == ["passed"] * 3 + ["invalid"]


@pytest.mark.parametrize(
    ("signal_number", "expected_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_signal_ends_all_workers_and_stores_no_partial_result(decay, tmp_path, signal_number, expected_code):
    out, (terminal, device) = tmp_path / "out", pty.openpty()
    options = ["--vary", "phases.operate=0.1,1e5", "--jobs", "1", "--out", out]
    with subprocess.Popen(
        [sys.executable, "-m", "hil_controller", "sweep", decay, *options],
        stdout=subprocess.DEVNULL,
        stderr=device,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
    ) as process:
        try:
            output = bytearray()
            wait_until(lambda: output.extend(os.read(terminal, 4096)) or b"50%" in output)
            wait_until(lambda: len(psutil.Process(process.pid).children(recursive=True)) == 2)
            descendants = psutil.Process(process.pid).children(recursive=True)
            with pytest.raises(InputError, match="a sweep is running there"):
                sweep(decay, [options[1]], out=out)
            os.killpg(process.pid, signal_number)
            assert process.wait(30) == expected_code
        finally:
            process.kill()
    wait_until(lambda: all(map(has_exited, descendants)))
    assert (out / "rows.jsonl").read_text().count("\n") == 1
    assert not list(out.rglob("*.msgpack"))
    os.close(terminal)
    os.close(device)


def test_sweep_without_report_does_not_import_matplotlib(decay, tmp_path):
    code = (
        "import sys, hil_controller\n"
        f"summary = hil_controller.sweep(sys.argv[1], seeds=1, overrides={SHORT_RUN}, out=sys.argv[2], report=False)\n"
        "assert summary['passed'] and not {'matplotlib', 'jinja2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, decay, tmp_path / "out"], check=True, timeout=120)
    assert not (tmp_path / "out" / "report.html").exists()
