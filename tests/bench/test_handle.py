"""`start` and its handle. The same scenario runs in virtual time, in real time and on an emulated board."""

import os
import signal
import sys

import numpy as np
import pytest

import hil_controller
from hil_controller import InputError, RigError, load_bench, start
from support.benches import ROOT

CONTROLLER_BENCH = ROOT / "examples/ci/bench.toml"
CONTROLLER_OVERRIDES = "states.angle.setpoint=0", "faults=[]", "expect={}", "phases.operate=inf"


@pytest.fixture
def start_controller(tmp_path_factory):
    """A function that starts the PID of examples/ci in virtual time."""

    def start_run(*overrides):
        bench = load_bench(CONTROLLER_BENCH, [*CONTROLLER_OVERRIDES, *overrides])
        return start(bench, virtual=True, out=tmp_path_factory.mktemp("run"), report=False)

    return start_run


def run_script(handle):
    handle.set_reference({"angle": 0.5})
    handle.wait_until(lambda values: abs(values["angle"] - 0.5) < 0.01, timeout=2.0)
    handle.inject("angle", step="20 ms")
    handle.wait(0.5)
    return handle.get_status()


def test_virtual_script_is_repeatable_and_matches_the_recording(start_controller):
    statuses, results = [], []
    for _ in range(2):
        with start_controller() as handle:
            statuses.append(run_script(handle))
        results.append(handle.result)
    assert statuses[0] == statuses[1]
    np.testing.assert_array_equal(*(result.run.trajectory.states for result in results))
    status, result = statuses[0], results[0]
    samples = result.run.raw["angle"]
    assert (result.passed, result.summary["interrupted"]) == (True, False)
    assert status.values["angle"] == samples.values[status.samples - 1]
    assert status.values["speed"] == pytest.approx(
        result.run.trajectory.states[status.samples - 1, 1], abs=0.2
    )
    assert status.setpoints == {"angle": 0.5, "speed": 0.0}
    fault_event = next(event for event in result.run.events if event.kind == "fault-injected")
    assert status.time - fault_event.time_ns * 1e-9 == pytest.approx(0.5, abs=1e-3)
    assert np.diff(samples.stamps_ns).max() * 1e-9 == pytest.approx(0.022, abs=1e-5)
    assert result.run.duration == pytest.approx(status.time, abs=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity is used only on Linux")
def test_cpu_affinity_is_restored_after_each_call(start_controller):
    expected_cpus = os.sched_getaffinity(0)
    with start_controller() as handle:
        handle.wait(0.1)
        assert os.sched_getaffinity(0) == expected_cpus


def test_timeout_reports_the_values_and_the_run_continues(start_controller):
    with start_controller() as handle:
        start_s = handle.get_status().time
        with pytest.raises(TimeoutError, match=r"timeout = 0.25 s.*values: angle = 0.*setpoints: angle = 0"):
            handle.wait_until(lambda values: values["angle"] > 1, timeout=0.25)
        assert handle.get_status().time - start_s == pytest.approx(0.25, abs=1e-3)
    assert handle.result.passed


def test_invalid_calls_are_rejected_and_change_nothing(start_controller):
    with start_controller() as handle:
        for call, message in (
            (lambda: handle.set_reference({"angel": 0.5}), "did you mean angle"),
            (lambda: handle.set_reference({"angle": 9.0}), "not 9"),
            (lambda: handle.set_reference({"angle": float("nan")}), "not nan"),
            (lambda: handle.set_reference([0.5]), "mapping"),
            (lambda: handle.inject("angle"), "give a fault"),
            (lambda: handle.inject("angle", stepp=1), "did you mean step"),
            (lambda: handle.inject("speed", step=1), "no node"),
            (lambda: handle.wait(-1), "at least 0"),
            (lambda: handle.wait_until(bool, timeout=float("inf")), "finite"),
            (lambda: handle.result, "after the `with` block"),
        ):
            with pytest.raises(InputError, match=message):
                call()
    assert {event.kind for event in handle.result.run.events} == {"phase", "swap"}
    with pytest.raises(RigError, match="it was stopped"):
        handle.get_values()


def test_fault_during_a_wait_raises_rig_error(start_controller):
    with start_controller() as handle:
        handle.inject("angle", loss=1.0)
        with pytest.raises(RigError, match="angle gave no usable value"):
            handle.wait(100)
    assert (handle.result.exit_code, handle.result.run.duration < 0.1) == (3, True)


def test_explicit_operate_duration_bounds_the_script(start_controller, decay, tmp_path):
    with (
        pytest.raises(RigError, match=r"phases\.operate is 0\.2 s"),
        start_controller("phases.operate=0.2") as handle,
    ):
        handle.wait(1)
    assert handle.result.passed
    decay.write_text(decay.read_text().replace("phases.operate = 3.0", ""))
    with start(decay, virtual=True, out=tmp_path / "run", report=False) as handle:
        handle.wait(11)
    assert handle.result.run.duration == pytest.approx(11, abs=0.02)


def test_ctrl_c_stops_the_rig_and_reaches_the_script(start_controller, tmp_path):
    def send_interrupt(message):
        if getattr(message, "time_ns", 0) > 2e8 and not signals:
            signals.append(os.kill(os.getpid(), signal.SIGINT))

    signals, bench = [], load_bench(CONTROLLER_BENCH, [*CONTROLLER_OVERRIDES, "states.angle.setpoint=0.5"])
    with (
        pytest.raises(KeyboardInterrupt),
        start(bench, virtual=True, out=tmp_path / "run", report=False, watch=send_interrupt) as handle,
    ):
        handle.wait(100)
    controls = handle.result.run.raw["volts"].values
    assert (handle.result.summary["interrupted"], controls[-2] != 0, controls[-1]) == (True, True, 0)


def test_start_learns_first_and_raises_if_no_policy_is_accepted(spring, tmp_path):
    bench = load_bench(spring, ["states.p.setpoint_range=1", "phases.operate=inf"])
    with hil_controller.start(bench, virtual=True, out=tmp_path / "learned", report=False) as handle:
        assert (handle.get_status().phase, handle.get_status().policy_version) == ("operate", 1)
    assert handle.result.passed
    with pytest.raises(RigError, match=r"has ended: .*gamma"):
        start(load_bench(spring, ["game.gamma=0.01"]), virtual=True, out=tmp_path / "refused", report=False)
