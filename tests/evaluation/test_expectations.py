import json
from math import exp, log, pi, sqrt
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from hil_controller import InputError, load_bench
from hil_controller.cli import app
from hil_controller.reporting.junit import write_junit

EXACT_METRICS = {
    "peak_error.x1": exp(-2),
    "rms_error.x1": sqrt((exp(-4) - exp(-12)) / 4 / 2),
    "settling.x1": log(20) / 2,
    "cost": 1 / 4,
}


def get_checks(result):
    return {check["name"]: check for check in result.summary["expectations"]}


@pytest.mark.parametrize(("limit_factor", "passes"), [(1.03, True), (0.97, False)])
def test_each_metric_matches_the_closed_form_and_decides_the_verdict(decay, simulate, limit_factor, passes):
    expect = {
        "after": 1.0,
        "peak_error": {"x1": limit_factor * EXACT_METRICS["peak_error.x1"]},
        "rms_error": {"x1": limit_factor * EXACT_METRICS["rms_error.x1"]},
        "settling": {"x1": {"band": 0.05, "within": limit_factor * EXACT_METRICS["settling.x1"]}},
        "cost": limit_factor * EXACT_METRICS["cost"],
    }
    result = simulate(decay, {"expect": expect})
    for name, exact in EXACT_METRICS.items():
        assert get_checks(result)[name]["measured"] == pytest.approx(exact, rel=0.015)
        assert get_checks(result)[name]["passed"] is passes
    assert result.summary["outcome"] == ("passed" if passes else "failed")
    assert result.exit_code == (0 if passes else 1)


def test_settling_time_is_the_maximum_over_setpoint_changes(decay, simulate):
    changes = {
        "states.x1.initial": 0.0,
        "states.x1.setpoint": [[0, 0.1], [1, 1.0]],
        "expect.settling.x1": {"band": 0.05, "within": 2.0},
    }
    initial_error = 1 - 0.1 * (1 - exp(-2))
    assert get_checks(simulate(decay, changes))["settling.x1"]["measured"] == pytest.approx(
        log(initial_error / 0.05) / 2, abs=0.03
    )


def test_overshoot_matches_a_second_order_step_response(decay, simulate):
    damping, frequency = 0.4, 10.0
    changes = {
        "plant": {
            "kind": "linear",
            "A": [[0, 1], [-(frequency**2), -2 * damping * frequency]],
            "B": [0, frequency**2],
        },
        "states": {"x1": {"setpoint": [[0, 0.0], [0.2, -2.0]]}, "x2": {}},
        "expect.overshoot.x1": 0.2,
    }
    check = get_checks(simulate(decay, changes))["overshoot.x1"]
    assert check["measured"] == pytest.approx(exp(-pi * damping / sqrt(1 - damping**2)), rel=0.01)
    assert not check["passed"]


def test_saturation_is_the_time_at_a_control_limit(decay, simulate):
    changes = {
        "controls.u1.limit": 2.0,
        "states.x1.setpoint": [[0, 1.0], [1, 3.0], [1.5, 1.0], [2, -3.0], [2.25, 0.0]],
        "expect.saturation.u1": "0.7 s",
    }
    result = simulate(decay, changes)
    assert result.summary["saturation"]["u1"] == pytest.approx(0.75, abs=0.011)
    assert not get_checks(result)["saturation.u1"]["passed"]
    assert "Tracking error" in (result.run.path / "report.html").read_text(encoding="utf-8")


def test_state_that_never_settles_fails_any_limit(decay, simulate):
    check = get_checks(simulate(decay, {"expect.settling.x1": {"band": 1e-6, "within": "1 h"}}))[
        "settling.x1"
    ]
    assert (check["passed"], check["measured"]) == (False, None)
    assert "never" in check["text"]


def test_samples_of_a_dead_node_count_as_lost(decay, simulate):
    changes = {"expect.lost_samples": 0, "expect.missed_ticks": 0}
    result = simulate(
        decay, changes | {"faults": [{"channel": "x1", "at": 1, "duration": 0.05, "death": True}]}
    )
    assert get_checks(result)["lost_samples"]["measured"] == 10
    assert [check["passed"] for check in get_checks(result).values()] == [True, True, False]


@pytest.mark.parametrize(("sync", "error"), [(True, 0.0), (False, 0.005 + 0.020 + 3e-3)])
def test_clock_error_is_the_residual_after_synchronization(decay, simulate, sync, error):
    changes = {
        "states.x1.clock": {"offset": "5 ms", "drift_ppm": 1000},
        "faults": [{"channel": "x1", "at": 1.5, "step": "20 ms"}],
        "learning.sync": sync,
        "expect.clock_error": "1 ms",
    }
    check = get_checks(simulate(decay, changes))["clock_error"]
    assert check["measured"] == pytest.approx(error, abs=5e-5)
    assert check["passed"] is sync


def test_unidentified_latency_counts_as_clock_error(simulate):
    changes = {"phases": {"explore": 14, "operate": 0.1}, "learning.sync": True, "expect.clock_error": "1 ms"}
    changes |= {"states.q1.latency": "2 ms", "controls.u1.latency": "1 ms", "states.q2.clock.offset": 7.0}
    assert get_checks(simulate("paper", changes))["clock_error"]["measured"] == pytest.approx(0.003, abs=1e-5)


def test_divergence_rejection_and_faults_fail_without_expectations(decay, simulate):
    assert simulate(decay, {"plant.A": 20.0}).summary["outcome"] == "diverged"
    no_excitation = {
        "controls.*.probe.rms": 0,
        "disturbances.*.probe.rms": 0,
        "learning.gate": True,
        "rate": 200,
    }
    refused = simulate("paper", no_excitation | {"expect.peak_error.q1": 9.0})
    assert refused.summary["outcome"] == "refused"
    assert "could not be measured" in get_checks(refused)["peak_error.q1"]["text"]
    (decay.parent / "mine.py").write_text(
        "make = lambda: lambda stamps, values: 1 / (stamps['time'] < 1) - 1"
    )
    crashed = simulate(decay, {"expect.peak_error.x1": 9.0})
    assert (crashed.summary["outcome"], crashed.summary["passed"], crashed.exit_code) == ("fault", False, 3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("expect.peak_error.x11=1", "expect.peak_error.x11: no such state; did you mean x1"),
        ("expect.after=3", "expect.after: must be less than phases.operate"),
        ("expect.settling.x1.band=1", "expect.settling.x1.within: this required key is missing"),
        ("expect.costs=1", "did you mean cost"),
    ],
)
def test_invalid_expectation_is_rejected_before_the_run(decay, setting, message):
    with pytest.raises(InputError, match=message):
        load_bench(decay, [setting])


def test_command_returns_the_exit_code_and_writes_junit(decay, tmp_path):
    junit, out = tmp_path / "results" / "hil.xml", tmp_path / "run"
    limits = ["--set", "expect.cost=0.1", "--set", "expect.peak_error.x1=2"]
    arguments = ["run", decay, "--virtual", "--json", "--out", out, "--junit", junit, *limits]
    invocation = CliRunner().invoke(app, list(map(str, arguments)))
    assert (invocation.exit_code, json.loads(invocation.stdout)["passed"]) == (1, False)
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert [case.get("name") for case in suite if case.find("failure") is not None] == ["cost"]
    assert junit.read_text() == (out / "junit.xml").read_text()


def test_junit_escapes_arbitrary_text(tmp_path):
    write_junit(
        tmp_path / "j.xml", "b", [{"name": '<a x="&">', "passed": False, "text": "]]></failure>\x1b\u00b5"}]
    )
    case = ElementTree.parse(tmp_path / "j.xml").find("testsuite/testcase")
    assert (case.get("name"), case.find("failure").text) == ('<a x="&">', "]]></failure>\ufffd\u00b5")
