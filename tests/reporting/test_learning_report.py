"""The evidence in the reports of `hil learn`, `hil identify` and a run, and the MATLAB export."""

import html
import json
import re

import control
import numpy as np
import pytest
from scipy.io import loadmat
from scipy.signal import lfilter
from typer.testing import CliRunner

from hil_controller import InputError, Policy
from hil_controller.cli import app
from hil_controller.learning.result import ModelSummary, ProcessModel, TransferSummary
from hil_controller.reporting.model_description import describe_model, format_unit_ratio
from support.benches import ROOT, write_spring_bench

MODEL_SECTIONS = {"Model", "Measured and simulated output", "Plant frequency response"}
LOOP_SECTIONS = {"Loop frequency response", "Setpoint step", "Load step"}


def invoke_hil(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_page(path):
    """Return the section titles, and the text with a | between elements."""
    page = path.read_text(encoding="utf-8")
    return set(re.findall("<h2>(.*?)</h2>", page)), html.unescape(re.sub(r"(\s*<[^>]*>\s*)+", "|", page))


@pytest.fixture(scope="module")
def step_test(tmp_path_factory):
    """The arguments for a heater log, 0.8 exp(-4 s) / (40 s + 1), and the bench that `hil init` writes for it."""
    directory = tmp_path_factory.mktemp("step_test")
    times = np.arange(900)
    heater, pole = 60.0 * (times % 300 >= 120), np.exp(-1 / 40)
    temperature = 20 + lfilter([0] * 5 + [0.8 * (1 - pole)], [1, -pole], heater)
    temperature += np.random.default_rng(0).normal(0, 0.05, len(times))
    header = "time (s),heater (%),temperature (degC)"
    np.savetxt(
        directory / "step.csv", np.c_[times, heater, temperature], "%.3f", ",", header=header, comments=""
    )
    invoke_hil("init", directory / "step.csv", "--out", directory / "bench.toml")
    return directory / "step.csv", "--config", directory / "bench.toml"


def test_learn_report_and_mat_export_agree_with_summary(step_test, tmp_path):
    result = invoke_hil(
        "learn", *step_test, "--json", "--report", tmp_path / "page.html", "--out", tmp_path / "p.json"
    )
    margins = json.loads(result.stdout)["margins"]
    titles, text = read_page(tmp_path / "page.html")
    assert titles == MODEL_SECTIONS | LOOP_SECTIONS | {"Gain"}
    assert f"|peak sensitivity|{margins['peak_sensitivity']:.2f}|" in text
    assert "|Policy accepted|" in text and "log of 899 s at 1 Hz" in text and " %/degC|" in text

    invoke_hil("export", tmp_path / "p.json", "--format", "mat", "--out", tmp_path / "p.mat")
    variables = loadmat(tmp_path / "p.mat")
    plant, law = (
        control.ss(*(variables[name][0, 0][key] for key in "ABCD"), variables["Ts"].item())
        for name in ("plant", "controller")
    )
    sensitivity = control.feedback(1, law * plant).frequency_response(np.geomspace(1e-3, 3, 1000))
    assert sensitivity.magnitude.max() == pytest.approx(margins["peak_sensitivity"], rel=0.02)
    assert plant.dcgain() == pytest.approx(0.8, rel=0.03)
    assert variables["output_units"].item().item() == "degC"


def test_mat_export_needs_model(tmp_path):
    path = ROOT / "tests/compatibility/1/motor.json"
    assert Policy.load(path).model is None
    with pytest.raises(InputError, match="no plant model"):
        invoke_hil("export", path, "--format", "mat", "--out", tmp_path / "p.mat")


def test_identify_report_has_only_model(step_test, tmp_path):
    invoke_hil("identify", *step_test, "--report", tmp_path / "page.html")
    titles, text = read_page(tmp_path / "page.html")
    assert titles == MODEL_SECTIONS
    assert re.search(r"G\(s\) = 0\.(79|80|8 )", text)


def test_pid_report_has_both_forms(step_test, tmp_path):
    result = invoke_hil(
        "learn", *step_test, "--set", "design.structure=pid", "--json", "--report", tmp_path / "p.html"
    )
    gains, (titles, text) = json.loads(result.stdout)["pid"]["heater"], read_page(tmp_path / "p.html")
    assert "PID gains" in titles
    assert f"|{gains['kp']:.4g} %/degC|" in text and f"|{gains['kp'] / gains['ki']:.4g} s|" in text


def test_refusal_has_report_with_reason(step_test, tmp_path):
    rows = np.c_[np.arange(300), np.full(300, 10), np.random.default_rng(0).normal(20, 0.05, 300)]
    np.savetxt(tmp_path / "flat.csv", rows, delimiter=",", header="time (s),heater (%),temperature (degC)")
    result = invoke_hil(
        "learn", tmp_path / "flat.csv", *step_test[1:], "--json", "--report", tmp_path / "page.html"
    )
    assert f"|Policy refused|{json.loads(result.stdout)['reason']}|" in read_page(tmp_path / "page.html")[1]


def test_run_report_compares_measured_and_predicted_step(tmp_path, simulate):
    overrides = {"phases.operate": 3, "states.p.setpoint": [[0, 0.0], [1, 0.5]]}
    titles, text = read_page(simulate(write_spring_bench(tmp_path), overrides).run.path / "report.html")
    assert titles >= LOOP_SECTIONS
    predicted, measured = (
        float(re.search(rf"\|p, {label}[^|]*\|\+0\.5\|([\d.]+) ms\|", text)[1])
        for label in ("predicted", "measured")
    )
    assert measured == pytest.approx(predicted, rel=0.1)


def test_model_description_has_poles_and_process_model():
    process_model = ProcessModel(
        gain=2.0, dead_time=0.1, integrator_count=1, denominator=(0.5, 1.0), error=0.03
    )
    transfer = TransferSummary(
        output="y",
        control="u",
        dc_gain=None,
        dc_gain_std=None,
        zeros=(),
        dead_time=0.1,
        dead_time_std=0.01,
        process_model=process_model,
    )
    poles = (-2.0, 0.0), (-3.0, 4.0), (-3.0, -4.0)
    rows = dict(
        describe_model(
            ModelSummary(order=3, fit={"y": 0.9}, delay={}, poles=poles, transfers=(transfer,)), {}
        )
    )
    assert rows["poles"] == "-2, -3 ± 4j (0.796 Hz, damping 0.6) rad/s"
    assert rows[""].startswith("G(s) = 2 exp(-0.1 s) / (s (0.5 s + 1))")
    assert (format_unit_ratio("N m", "rad/s"), format_unit_ratio("V", "")) == ("(N m)/(rad/s)", "")
