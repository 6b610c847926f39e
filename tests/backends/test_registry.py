"""A new plant kind needs one module and one registry entry, and its capabilities select its protections."""

import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from hil_controller import InputError, deploy, load_bench, sweep
from hil_controller.backends.registry import BACKENDS
from hil_controller.bench.preflight import validate_command
from hil_controller.bench.runner import prepare_run
from hil_controller.control.policy import VerificationResult
from hil_controller.simulation.channel_model import Fault
from hil_drivers.errors import UnsafePolicyError
from support.boards import create_motor_policy

TOY_BENCH = """
plant.kind = "toy"
states.angle.limit = 2.5
states.speed.derived = true
controls.volts.limit = 12.0
"""
CLOCK_STEP = [{"channel": "angle", "step": 0.1}]


@pytest.fixture
def toy_bench(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", "support.toy_backend:ToyBackend")
    (tmp_path / "toy.toml").write_text(TOY_BENCH)
    return tmp_path / "toy.toml"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"supervisor": False}, "supervisor: only a simulated plant"),
        ({"learning.gate": False}, "learning.gate: only a simulated plant"),
        ({"learning.run_refused": True}, "learning.run_refused: only a simulated plant"),
        ({"states.angle": {}}, "states.angle.limit: hardware requires"),
        ({"controls.volts": {}}, "controls.volts.limit: hardware requires"),
        ({"states.angle.clock.offset": 0.01}, "allow_faults"),
        ({"faults": CLOCK_STEP}, "allow_faults"),
        ({"faults": [{"channel": "angle", "stuck": True}], "plant.allow_faults": True}, "inject only"),
    ],
)
def test_new_hardware_kind_rejects_an_unsafe_bench(toy_bench, overrides, message):
    with pytest.raises(InputError, match=message):
        prepare_run(load_bench(toy_bench, overrides), None, {})


def test_new_hardware_kind_rejects_virtual_time_and_sweeps(toy_bench, tmp_path):
    with pytest.raises(InputError, match="only in real time"):
        prepare_run(load_bench(toy_bench), None, {"virtual": True})
    with pytest.raises(InputError, match="simulated"):
        sweep(toy_bench, search="states.angle.latency=0..10ms", out=tmp_path / "sweep")


def test_new_hardware_kind_rejects_an_unsafe_policy(toy_bench):
    policy = create_motor_policy()
    rejected = replace(policy, verdict=VerificationResult(accepted=False, reason="unstable"))
    with pytest.raises(UnsafePolicyError, match="did not accept"):
        prepare_run(load_bench(toy_bench), rejected, {})
    with pytest.raises(UnsafePolicyError, match="delay margin"):
        prepare_run(load_bench(toy_bench, {"states.angle.latency": 0.06}), policy, {})
    with pytest.raises(InputError, match="setpoint"):
        prepare_run(load_bench(toy_bench, {"states.angle.limit": 0.5}), policy, {})


def test_new_hardware_kind_accepts_live_faults_only_with_allow_faults(toy_bench):
    fault = Fault(channel="angle", step=0.1)
    with pytest.raises(InputError, match="allow_faults"):
        validate_command(prepare_run(load_bench(toy_bench), None, {}).backend, None, fault)
    backend = prepare_run(load_bench(toy_bench, {"plant.allow_faults": True}), None, {}).backend
    validate_command(backend, None, fault)


def test_new_hardware_kind_gets_rate_limits_and_declared_latencies(toy_bench):
    bench = load_bench(toy_bench, {"states.angle.latency": 0.002})
    limits = prepare_run(bench, None, {}).topology.node_specs[0].config.loop.limits
    assert limits.state_high == (2.5, 1000.0)
    assert bench.build_problem().states[0].latency == 0.002


@pytest.mark.realtime
def test_new_kind_runs_and_records_the_capabilities(toy_bench, tmp_path):
    bench = load_bench(toy_bench, {"phases.operate": 0.2})
    result = deploy(create_motor_policy(), bench, out=tmp_path / "run")
    assert (result.exit_code, result.summary["true_gain"]) == (0, None), result.summary["fault"]
    assert json.loads((tmp_path / "run/run.json").read_text())["capabilities"]["is_hardware"]


def test_loading_a_bench_imports_only_the_selected_backend():
    code = "import sys, hil_controller; hil_controller.load_bench('motor'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    imported_kinds = {kind for kind, target in BACKENDS.items() if target.partition(":")[0] in modules}
    assert imported_kinds == {"manipulator", "arm", "motor", "pendulum", "linear", "python"}
