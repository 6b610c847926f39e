"""Controllers under test: Python factories, programs, ZeroMQ clients and saved policies."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from hil_controller import load_run
from hil_controller.control.signal_layout import Control, State, build_limits
from hil_controller.experiment.context import RigContext
from hil_controller.messages import ControlCommand
from hil_controller.nodes import controller_program
from hil_controller.nodes.sequencer import CommandWatchdog
from hil_drivers.errors import RigError
from support.benches import ROOT, run_hil, start_background_run

EXAMPLES = ROOT / "examples/controllers"
ARM = EXAMPLES / "arm.toml"
SHORT_RUN = "phases.operate=3"
DAMPED_JOINTS = """
rate = 500
plant.kind = "linear"
plant.A = [[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, -20, 0], [0, 0, 0, -20]]
plant.B = [[0, 0], [0, 0], [1, 0], [0, 1]]
states = { q1.initial = 0.3, q2.initial = -0.3, dq1 = {}, dq2 = {} }
controls = { u1.limit = 30.0, u2.limit = 15.0 }
"""


def has_settled(result):
    return result.passed and np.abs(result.run.trajectory.states[-1, :2]).max() < 0.02


@pytest.mark.parametrize(
    "fault", ["faults=[{at = 0.1, channel = 'q1', step = -60}]", "controller.wrap_after=0.1"]
)
def test_clock_fault_fails_only_the_controller_that_assumes_monotonic_timestamps(virtual, fault):
    faulty_controller = "controller.factory=pd.py:make_trusting"
    assert has_settled(virtual(ARM, SHORT_RUN, faulty_controller))
    assert not virtual(ARM, SHORT_RUN, faulty_controller, fault).passed
    assert has_settled(virtual(ARM, SHORT_RUN, "controller.factory=pd.py:make", fault))


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_c_example_matches_the_python_example(virtual, tmp_path):
    subprocess.run(["cc", "-Wall", "-Werror", "-o", tmp_path / "pd", EXAMPLES / "pd.c"], check=True)
    setpoint_change = "states.q1.setpoint=[[1.0, 0.3]]"
    c_result = virtual(ARM, SHORT_RUN, setpoint_change, f"controller.command={tmp_path}/pd")
    python_result = virtual(ARM, SHORT_RUN, setpoint_change, "controller.factory=pd.py:make")
    assert c_result.run.trajectory.states == pytest.approx(python_result.run.trajectory.states, abs=1e-12)
    assert c_result.run.trajectory.states[-1, 0] == pytest.approx(0.3, abs=0.02)


@pytest.mark.realtime
def test_zeromq_example_regulates_two_joints_at_500_hz(tmp_path_factory):
    """The friction exceeds the example's derivative gain, so a stalled host cannot destabilize the loop."""
    directory = tmp_path_factory.mktemp("z")
    (directory / "bench.toml").write_text(DAMPED_JOINTS)
    overrides = f"controller.socket={directory}/loop", "controller.timeout=1.5", SHORT_RUN
    with (
        start_background_run(directory / "bench.toml", directory / "run", *overrides) as bench,
        subprocess.Popen([sys.executable, EXAMPLES / "client.py", directory / "loop"]) as client,
    ):
        try:
            code, summary, stderr = bench.wait_for_exit()
        finally:
            client.kill()
    assert (code, stderr, summary["samples"]["lost"]) == (0, "", 0)
    assert np.abs(load_run(bench.run_directory).trajectory.states[-1, :2]).max() < 0.05


def test_saved_policy_can_be_the_controller(spring, virtual):
    policy = virtual(spring).run.path / "policy.json"
    result = virtual(spring, f"controller.policy={policy}", "states.p.initial=1", "phases.operate=2")
    trajectory = result.run.trajectory
    assert result.passed
    assert trajectory.controls[5:-1] == pytest.approx(
        result.policy.control(trajectory.states[4:-2]), abs=1e-9
    )


def write_controller(spring, body):
    source = "import os, time\ndef make():\n    log = open('seen', 'w', 1)\n    def step(stamps, values):\n"
    spring.with_name("mine.py").write_text(f"{source}        {body}\n    return step\n")
    return "controller.factory=mine.py:make"


def test_controller_ticks_on_a_separate_clock_and_receives_raw_timestamps(spring, virtual):
    factory = write_controller(
        spring,
        "print(stamps['time'], stamps['p'], file=log); print('hello'); return {'u': 99 * (stamps['time'] < 7.01)}",
    )
    result = virtual(
        spring,
        factory,
        "controller.rate=100",
        "controller.clock={offset = 7, drift_ppm = 50000}",
        "phases.operate=2",
    )
    controller_times, sensor_timestamps = np.loadtxt(spring.with_name("seen")).T
    assert (len(controller_times), controller_times[0], np.diff(controller_times).mean()) == pytest.approx(
        (210, 7.0025, 0.01), abs=1e-3
    )
    assert np.isin(np.rint(sensor_timestamps * 1e9), result.run.raw["p"].stamps_ns).all()
    assert result.run.raw["u"].values.max() == 20


FAULT_BY_CONTROLLER_BODY = {
    "return 1 / (values['p'] * 0)": "ended with code 1",
    "os.abort()": "was killed by signal 6",
    "time.sleep(600 * (stamps['time'] > 0.2)); return 0": "no answer",
    "return None": "answered 'None'",
    "return [1, 2]": "answer with 1 numbers",
    "return float('nan')": "was nan",
}


@pytest.mark.parametrize("body", FAULT_BY_CONTROLLER_BODY)
def test_crash_hang_or_invalid_output_fails_the_run(spring, virtual, monkeypatch, body):
    monkeypatch.setattr(controller_program, "RESPONSE_TIMEOUT_S", 1.0)
    result = virtual(spring, write_controller(spring, body))
    assert (result.exit_code, result.run.raw["u"].values[-1]) == (3, 0)
    assert FAULT_BY_CONTROLLER_BODY[body] in result.summary["fault"]


@pytest.mark.realtime
def test_hung_controller_does_not_delay_the_real_time_stop(spring, tmp_path):
    factory = write_controller(spring, "time.sleep(600 * (stamps['time'] > 0.5)); return 1")
    process = run_hil(
        "run", spring, "--json", "--out", tmp_path / "run", "--set", factory, "--set", "phases.operate=60"
    )
    recorded_run = load_run(tmp_path / "run")
    assert (process.returncode, "controller" in json.loads(process.stdout)["fault"]) == (3, True)
    assert ("no fresh command" in recorded_run.last_status.fault, recorded_run.raw["u"].values[-1]) == (
        True,
        0,
    )


def test_expired_and_out_of_order_commands_are_dropped():
    class Rig(list):
        set_external_command = list.append

    limits = build_limits(100.0, [State(name="x")], [Control(name="u", safe=1.0)])
    context = RigContext(Rig(), limits, 1, None, None, sample_count=300)
    watchdog = CommandWatchdog(context, ["u"], timeout_s=0.1, operate_duration_s=10.0)
    for seq, value in (100, 5.0), (298, 3.0), (295, 7.0), (400, 9.0):
        watchdog.apply_command(ControlCommand(seq=seq, values={"u": value}))
    assert context.rig == [[2.0], [2.0]]
    watchdog.check_timeouts()
    context.sample_count = 320
    with pytest.raises(RigError, match="no fresh command for u"):
        watchdog.check_timeouts()
