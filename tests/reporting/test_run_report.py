import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from typer.testing import CliRunner

from hil_controller import InputError, load_bench, load_run
from hil_controller.cli import app
from hil_controller.evaluation.clock_error import build_clock_histories, evaluate_alignment
from hil_controller.reporting.run_report import render_run_report
from support.benches import write_spring_bench

MARKUP_TEXT = "</title></pre></svg><script>document.title = 'executed'</script><img src=x>\"'$\\frac$ {{ 1 }}"
CHROMIUM_FLAGS = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""
INSPECTION_SCRIPT = """
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const getCenter = element => { const box = element.getBoundingClientRect(); return box.x + box.width / 2 };
const chart = document.querySelector("svg[role=img]");
document.body.textContent = JSON.stringify({
  title: document.title,
  text: document.body.innerText,
  injectedElements: selectAll("script, img").length - 1,
  overflows: document.documentElement.scrollWidth > innerWidth,
  ticks: Object.fromEntries(selectAll("text", chart).map(tick => [tick.textContent, getCenter(tick)])),
  markers: Object.fromEntries(selectAll(".event", chart).map(marker => [marker.textContent.trim(), getCenter(marker)])),
  lineWidths: selectAll("svg[role=img]").map(
    svg => Math.max(...selectAll(".solid path", svg).map(path => path.getBBox().width))),
});
"""


@pytest.fixture
def inspect_page(tmp_path):
    """A function that renders a page in Chromium. It removes the content security policy, to test the escaping."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("there is no chromium on PATH")

    def inspect_page(page):
        text, policy_count = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page)
        assert policy_count == 1
        (tmp_path / "page.html").write_text(f"{text}<script>{INSPECTION_SCRIPT}</script>", encoding="utf-8")
        flags = [*CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1100,900"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [chromium, "--headless", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
        return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))

    return inspect_page


def test_report_starts_with_verdict_and_marks_injected_step(simulate, inspect_page):
    overrides = {"phases": {"explore": 14, "operate": 2}, "learning.sync": True, "expect.cost": 1e-6}
    run = simulate("paper", overrides | {"faults": [{"channel": "q1", "at": 3, "step": "20 ms"}]}).run
    page_state = inspect_page((run.path / "report.html").read_text(encoding="utf-8"))
    assert re.match(
        r"Failed: an expectation was not met\s+cost is .*, over its limit of 1e-06", page_state["text"]
    )
    assert all(
        title in page_state["text"]
        for title in ("States and inputs", "Clocks", "Convergence", "Tick lateness")
    )
    (step,) = (x for text, x in page_state["markers"].items() if "q1" in text and "step" in text)
    (swap,) = (x for text, x in page_state["markers"].items() if "policy 1" in text)
    assert step == pytest.approx((page_state["ticks"]["2 s"] + page_state["ticks"]["4 s"]) / 2, abs=2)
    assert swap == pytest.approx(page_state["ticks"]["14 s"], abs=5)
    assert re.search(r"q1\s+\+20\.000\s+\+20\.000\s+\+0\.000", page_state["text"])
    assert min(page_state["lineWidths"]) > 100
    assert not page_state["overflows"]


def test_long_run_has_separate_exploration_plot_and_gain_table(tmp_path, simulate, inspect_page):
    result = simulate(write_spring_bench(tmp_path), {"phases.operate": 20})
    page_state = inspect_page((result.run.path / "report.html").read_text(encoding="utf-8"))
    assert "2 s" in page_state["ticks"] and "10 s" not in page_state["ticks"]
    gain_cells = re.search(r"\nu\t(\S+)\t(\S+)", page_state["text"]).groups()
    assert list(map(float, gain_cells)) == pytest.approx(result.gain[0], rel=1e-3)


def test_corrections_match_injected_errors_and_gain_is_plotted_by_batch(simulate):
    overrides = {"rate": 250, "phases": {"explore": 10, "operate": 12}, "learning.update_every": 10}
    overrides |= {"learning.degree": 2, "faults": [{"channel": "q1", "at": 15, "step": "20 ms"}]}
    run = simulate("manipulator", overrides).run
    accuracy = evaluate_alignment(run, build_clock_histories(run))
    drift, step = 250e-6 * accuracy.time, 0.020 * (accuracy.time > 15)
    assert accuracy.injected["q1"] == pytest.approx(0.025 + 0.002 + drift + step, abs=1e-4)
    assert accuracy.error < 1e-3
    assert "gain, by batch" in (run.path / "report.html").read_text(encoding="utf-8")


def test_markup_in_user_text_is_escaped(decay, simulate, inspect_page):
    run = simulate(
        decay, {"states.x1.unit": MARKUP_TEXT, "states.x1.column": MARKUP_TEXT, "expect.peak_error.x1": 0.5}
    ).run
    with (run.path / "events.jsonl").open("a") as events:
        print(
            json.dumps({"type": "event", "time_ns": 10**9, "kind": "fault", "text": MARKUP_TEXT}), file=events
        )
    bench = run.path / "bench.toml"
    bench.write_text(bench.read_text().replace('name = "decay"', f"name = {json.dumps(MARKUP_TEXT)}"))
    page_state = inspect_page(render_run_report(load_run(run.path)))
    assert page_state["injectedElements"] == 0
    assert page_state["title"].startswith(MARKUP_TEXT)
    assert page_state["text"].count(MARKUP_TEXT) >= 5
    assert f"1.000 s: {MARKUP_TEXT}" in page_state["markers"]


@pytest.mark.parametrize("name", ["<script>", "=1+1"])
def test_names_with_markup_or_formula_are_rejected(decay, name):
    with pytest.raises(InputError, match="a name is up to 40 letters"):
        load_bench(decay, {"states": {name: {}}})
    with pytest.raises(InputError, match="name: "):
        load_bench(decay, {"name": name})


def test_injected_clock_error_matches_timestamps(decay, simulate):
    faults = [{"channel": "x1", "at": 1, "duration": 1, "step": "-20 ms", "drift_ppm": 3000}]
    run = simulate(decay, {"states.x1.clock": {"offset": 0.1, "wander": 50}, "faults": faults}).run
    histories, times = build_clock_histories(run), run.trajectory.times
    is_mismatch = (
        np.abs(histories["x1"].compute_injected_error(times) - (run.raw["x1"].stamps_ns * 1e-9 - times))
        > 1e-8
    )
    assert not is_mismatch.any()
    assert evaluate_alignment(run, histories).estimated["x1"] == pytest.approx(0.1 - 0.02 + 0.0015, abs=2e-4)


def test_multi_agent_report_has_paths_and_agent_clocks(simulate):
    overrides = {
        "phases": {"explore": 4, "operate": 1},
        "plant.clock": {"offset": "7 ms"},
        "learning.sync": False,
    }
    page = (simulate("agents", overrides).run.path / "report.html").read_text(encoding="utf-8")
    assert page.split("<h2>Paths</h2>")[1].split("</section>")[0].count('<g class="translucent"') == 5
    assert page.count("<td>+7.000</td><td>+0.000</td><td>-7.000</td>") == 5


@pytest.mark.parametrize("kept_fraction", [0.5, 0.002, 0.0])
def test_killed_run_has_report(decay, simulate, kept_fraction):
    run_directory = simulate(decay).run.path
    (run_directory / "summary.json").unlink()
    for file in run_directory / "samples" / "0000.msgpack", run_directory / "events.jsonl":
        os.truncate(file, int(kept_fraction * file.stat().st_size))
    assert CliRunner().invoke(app, ["report", str(run_directory)]).exit_code == 0
    page = (run_directory / "report.html").read_text(encoding="utf-8")
    assert "<h1>Unfinished</h1>" in page
    assert "States and inputs" in page or kept_fraction < 0.5


def test_report_never_overwrites_run_file(decay, simulate):
    run_directory = simulate(decay).run.path
    result = CliRunner().invoke(app, ["report", str(run_directory), "--out", str(run_directory / "run.json")])
    assert isinstance(result.exception, InputError)
    assert load_run(run_directory).header.rate == 200


def test_unverified_policy_is_not_reported_as_refused(tmp_path, simulate):
    page = render_run_report(simulate(write_spring_bench(tmp_path), {"learning.gate": False}).run)
    assert "not verified (learning.gate = false)" in page
    assert "was refused" not in page


def test_real_time_report_plots_tick_lateness(decay, simulate):
    header_path = simulate(decay).run.path / "run.json"
    header_path.write_text(json.dumps(json.loads(header_path.read_text()) | {"virtual": False}))
    page = render_run_report(load_run(header_path.parent))
    assert "Lateness (us)" in page and "Missed ticks" in page
