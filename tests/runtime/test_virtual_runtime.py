"""Stop signals in virtual time, while user code does not return."""

import json
import signal
import subprocess

import pytest

from hil_controller import load_run
from support.benches import HIL_COMMAND, TIMEOUT_S, wait_until

USER_CODE = """
import itertools, pathlib, time

call_counter = itertools.count()

def block_forever():
    pathlib.Path(__file__).with_name("blocked").touch()
    while True:
        try:
            {statement}
        except Exception:
            pass

def flow(x, u, a):
    if next(call_counter) > 3000:
        block_forever()
    return [10 * x[1], -20 * x[0] - 10 * x[1] + 20 * u[0]]

def learn(data):
    block_forever()
"""


def interrupt_blocked_run(bench_path, override, statement, signal_number):
    """Send the signal once the user code blocks. Return the exit code, the summary and standard error."""
    directory = bench_path.parent
    (directory / "user.py").write_text(USER_CODE.format(statement=statement))
    command = [
        *HIL_COMMAND,
        "run",
        bench_path,
        "--virtual",
        "--json",
        "--out",
        directory / "run",
        "--set",
        override,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: (directory / "blocked").exists() or process.poll() is not None)
            process.send_signal(signal_number)
            stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        finally:
            process.kill()
    assert stdout, stderr
    return process.returncode, json.loads(stdout), stderr


@pytest.mark.parametrize(
    ("statement", "signal_number"), [("pass", signal.SIGINT), ("time.sleep(1000)", signal.SIGTERM)]
)
def test_stop_signal_aborts_blocked_plant_function(spring, statement, signal_number):
    override = "plant={kind = 'python', dynamics = 'user.py:flow'}"
    exit_code, summary, stderr = interrupt_blocked_run(spring, override, statement, signal_number)
    assert (exit_code, summary["interrupted"], "Traceback" in stderr) == (128 + signal_number, True, False)
    assert "(plant) node did not return" in summary["fault"]
    assert len(load_run(spring.parent / "run").raw["p"].values) > 0


def test_stop_signal_aborts_blocked_learning_job(spring):
    exit_code, summary, _ = interrupt_blocked_run(
        spring, "learning.method=user.py:learn", "pass", signal.SIGINT
    )
    assert (exit_code, summary["interrupted"], summary["fault"]) == (128 + signal.SIGINT, True, None)
