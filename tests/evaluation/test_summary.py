"""The verdict of a run: true limit violations, incomplete recordings and divergence."""

import os
import signal
from xml.etree import ElementTree

import msgspec
import pytest

from hil_controller import learn, load_bench, run
from hil_controller.backends import topology
from hil_controller.evaluation.summary import RunSummary
from hil_controller.messages import RECORDER, GroundTruthBlock, PlantStatus, SampleBlock
from hil_controller.storage.run_directory import RunWriter
from support.benches import start_background_run

# Three lags in series, with a load on the last state and a controller that outputs zero.
LAG_CHAIN = {
    "plant": {"kind": "linear", "A": [[-1, 1, 0], [0, -1, 1], [0, 0, -1]], "B": [0, 0, 1]},
    "states": {},
}
SLOW_SINE = {"kind": "sine", "amplitude": 5, "frequency": 0.05}


def drop_from_recording(monkeypatch, start_s, end_s):
    """Make the recorder discard samples and statuses between two times of the run."""
    monkeypatch.setattr(topology, "VIRTUAL_OPERATE_BLOCK_TICKS", 1)  # so that the interval holds whole blocks
    append, time_s = RunWriter.append, 0.0

    def append_outside_interval(writer, message):
        nonlocal time_s
        if isinstance(message, PlantStatus):
            time_s = message.time_ns * 1e-9
        if not (
            start_s <= time_s < end_s and isinstance(message, PlantStatus | SampleBlock | GroundTruthBlock)
        ):
            append(writer, message)

    monkeypatch.setattr(RunWriter, "append", append_outside_interval)


def test_summary_matches_the_type(spring, virtual):
    summary = virtual(spring, "learning.compare=paper").summary
    assert msgspec.convert(summary, RunSummary) == summary


def test_summary_gives_the_duration_and_rate_of_the_data(spring, virtual):
    result = virtual(spring)
    assert result.summary["log"] == pytest.approx({"duration": 3.0, "rate": 500}, rel=0.02)
    pooled = learn([result.run.path] * 2, spring)
    assert pooled.summary["log"] == pytest.approx({"duration": 6.0, "rate": 500}, rel=0.02)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "overrides",
    [
        {"faults": [{"channel": "x1", "at": 0.05, "stuck": True}]},
        {"states.x1.quantizer": {"kind": "uniform", "step": 100.0}},
        {"supervisor": False},
    ],
)
def test_true_state_outside_the_limit_fails_the_run(decay, tmp_path, overrides, sign):
    load = {"sensed": False, "signal": {"kind": "step", "amplitude": 4.0 * sign, "at": 0.5}}
    bench = load_bench(decay, {"states.x1.limit": 2.0, "disturbances.load": load} | overrides)
    result = run(bench, virtual=True, out=tmp_path / "run", report=False)
    assert (result.exit_code, result.summary["outcome"]) == (3, "diverged")
    assert f"the true value of x1 passed its limit of {2 * sign}" in result.summary["fault"]


def test_stuck_sensor_within_the_limit_passes(decay, virtual):
    assert virtual(decay, "states.x1.limit=2", "faults=[{channel = 'x1', at = 0.05, stuck = true}]").passed


def test_truncated_recording_is_a_fault_with_lost_samples(decay, virtual, monkeypatch):
    drop_from_recording(monkeypatch, 1.0, float("inf"))
    result = virtual(decay, "expect.peak_error.x1=2", "expect.lost_samples=0")
    summary = result.summary
    assert (result.exit_code, "the recording ends" in summary["fault"]) == (3, True)
    assert summary["timing"]["ticks"] == 600
    assert 700 < summary["samples"]["lost"] == 1200 - summary["samples"]["received"]
    assert not any(check["passed"] for check in summary["expectations"])


def test_unrecorded_fault_is_still_reported(decay, virtual, monkeypatch):
    drop_from_recording(monkeypatch, 0.5, float("inf"))
    result = virtual(decay, "states.x1.limit=2", "plant.changes=[{at = 1.0, A = 30}]")
    assert (result.exit_code, result.summary["outcome"]) == (3, "diverged")
    assert "x1 passed its limit" in result.summary["fault"]


def test_trajectory_bound_cannot_pass_over_a_recording_gap(decay, virtual, monkeypatch):
    pulse = (
        "disturbances.load={sensed = false, signal = {kind = 'step', amplitude = 20, at = 0.8, until = 0.9}}"
    )
    assert not virtual(decay, pulse, "expect.peak_error.x1=2").passed
    drop_from_recording(monkeypatch, 0.5, 2.0)
    summary = virtual(decay, pulse, "expect.peak_error.x1=2").summary
    assert (summary["outcome"], summary["samples"]["lost"] > 0) == ("failed", True)
    assert "incomplete" in summary["expectations"][1]["text"]


@pytest.mark.realtime
def test_stalled_recorder_fails_the_run(decay, tmp_path):
    overrides = "controller.timeout=5", "phases.operate=2"
    with start_background_run(decay, tmp_path / "run", *overrides) as bench:
        bench.wait_for_event("phase", "operate")
        os.kill(bench.get_node_pids()[RECORDER], signal.SIGSTOP)
        exit_code, summary, _ = bench.wait_for_exit()
    assert (exit_code, summary["passed"], summary["samples"]["lost"] > 0) == (3, False, True)
    assert ElementTree.parse(tmp_path / "run/junit.xml").getroot().get("failures") == "1"


@pytest.mark.parametrize("operate_s", [0.3, 1.0, 3.0])
@pytest.mark.parametrize(
    "load",
    [SLOW_SINE, {"kind": "step", "amplitude": 5}, {"kind": "step", "amplitude": 5, "at": 0.06}],
)
def test_stable_response_to_a_load_is_not_divergence(decay, tmp_path, load, operate_s):
    overrides = {"phases.operate": operate_s, "disturbances.load": {"sensed": False, "signal": load}}
    result = run(load_bench(decay, LAG_CHAIN | overrides), virtual=True, out=tmp_path / "run", report=False)
    assert result.summary["outcome"] == "passed"


def test_stable_response_to_an_initial_state_is_not_divergence(decay, tmp_path):
    bench = load_bench(decay, LAG_CHAIN | {"phases.operate": 0.3, "states.x3.initial": 1.0})
    assert run(bench, virtual=True, out=tmp_path / "run", report=False).passed


@pytest.mark.parametrize("load", [None, SLOW_SINE])
@pytest.mark.parametrize("A", [[[1.5, 0], [0, -1]], [[1.5, 20], [-20, 1.5]], [[6, 3], [-3, 6]]])
def test_unstable_loop_is_divergence(decay, tmp_path, A, load):
    overrides = {"plant": {"kind": "linear", "A": A, "B": [0.1, 0.1]}}
    if load:
        overrides["disturbances.load"] = {"sensed": False, "signal": load}
    result = run(load_bench(decay, overrides), virtual=True, out=tmp_path / "run", report=False)
    assert (result.exit_code, result.summary["outcome"]) == (1, "diverged")


def test_polynomial_growth_with_a_saturated_control_is_divergence(decay, tmp_path):
    (decay.parent / "mine.py").write_text("make = lambda: lambda stamps, values: 1e6")
    overrides = {"plant": {"kind": "linear", "A": [[0, 1], [0, 0]], "B": [0, 1]}, "states": {}}
    result = run(load_bench(decay, overrides), virtual=True, out=tmp_path / "run", report=False)
    assert result.summary["outcome"] == "diverged"
