"""The contract of Backend, for every registered plant kind. A new kind needs an entry in BENCH_BY_KIND."""

import json
import shutil
from contextlib import closing
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest

from hil_controller import InputError, load_bench, run
from hil_controller.backends import device, serial, serial_node
from hil_controller.backends.registry import BACKENDS, get_backend, get_plant_table_type
from hil_controller.bench.preflight import validate_command
from hil_controller.bench.runner import prepare_run
from hil_controller.config.loader import format_bench
from hil_controller.evaluation.summary import RunSummary
from hil_controller.messages import LAUNCHER, LEARNER, PLANT, ReferenceCommand
from hil_controller.nodes.base import Node
from hil_controller.simulation.channel_model import Fault
from hil_drivers.capabilities import infer_capabilities
from support.boards import VirtualPort, requires_compiler
from support.model_files import MODEL_EXAMPLES, copy_model_examples

PLANT_FILE = """
def flow(x, u, a): return [3 * (u[0] - x[0])]

class Driver:
    def read(self): return {"y": 0.0}
    def write(self, outputs): pass
    def close(self): pass
"""
QUICK_LEARNING = {"phases.budget": 1, "learning.method": "paper", "learning.degree": 2}
FIRST_ORDER_CHANNELS = "states.y.limit = 5.0\ncontrols.u = { limit = 5.0, probe = { rms = 1.0 } }"
BENCH_BY_KIND = {
    "manipulator": 'plant.kind = "manipulator"\ncontrols.u1.probe.rms = 1\ncontrols.u2.probe.rms = 1',
    "arm": 'plant.kind = "arm"\ncontrols.u1.probe.rms = 1\ncontrols.u2.probe.rms = 0.3',
    "motor": 'plant.kind = "motor"\ncontrols.volts.probe.rms = 1',
    "pendulum": 'plant.kind = "pendulum"\ncontrols.torque.probe.rms = 0.1\nlearning.initial_gain = [2, 0.2]',
    "linear": f'plant = {{ kind = "linear", A = -3, B = 3 }}\n{FIRST_ORDER_CHANNELS}',
    "python": f'plant = {{ kind = "python", dynamics = "plant.py:flow" }}\n{FIRST_ORDER_CHANNELS}',
    "fmu": """plant = { kind = "fmu", file = "Oven.fmu" }
        states.temperature = { limit = [0, 40], setpoint = 20 }
        controls.power.probe.rms = 100""",
    "mujoco": f"""plant = {{ kind = "mujoco", file = "{(MODEL_EXAMPLES / "arm.xml").as_posix()}" }}
        states.shoulder.limit = 2
        controls.shoulder_motor.probe.rms = 0.5""",
    "device": f'plant = {{ kind = "device", driver = "plant.py:Driver" }}\n{FIRST_ORDER_CHANNELS}',
    "replay": f'plant = {{ kind = "replay", log = "log.csv" }}\n{FIRST_ORDER_CHANNELS}',
    "serial": 'plant = { kind = "serial", port = "virtual" }\nstates.angle = {}\ncontrols.volts = {}',
    "agents": 'plant = { kind = "agents", agents = 3 }',
}


@pytest.fixture(
    params=[pytest.param(kind, marks=requires_compiler if kind == "serial" else ()) for kind in BACKENDS]
)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def oven_fmu(tmp_path_factory):
    return copy_model_examples(tmp_path_factory.mktemp("models")) / "Oven.fmu"


@pytest.fixture
def bench_file(kind, tmp_path, monkeypatch, request):
    for module in serial, serial_node:
        monkeypatch.setattr(module, "SerialPort", lambda name, baud: VirtualPort())
    monkeypatch.setattr(device, "Watchdog", Mock())  # it would monitor the test's own process
    (tmp_path / "plant.py").write_text(PLANT_FILE)
    if kind == "fmu":
        shutil.copy(request.getfixturevalue("oven_fmu"), tmp_path)
    times = np.arange(400) / 200
    columns = np.c_[times, np.sin(5 * times), np.cos(5 * times)]
    np.savetxt(tmp_path / "log.csv", columns, delimiter=",", header="time,y,u", comments="")
    file = tmp_path / "bench.toml"
    file.write_text(f"rate = 200\nphases = {{ explore = 2, operate = 0.2 }}\n{BENCH_BY_KIND[kind]}")
    return file


@pytest.fixture
def prepared(bench_file):
    return prepare_run(load_bench(bench_file), None, {})


def test_kind_selects_the_table_and_backend(kind, bench_file, prepared):
    assert type(load_bench(bench_file).plant) is get_plant_table_type(kind)
    assert isinstance(prepared.backend, get_backend(kind))


def test_capabilities_are_consistent(kind):
    capabilities = get_plant_table_type(kind).capabilities
    assert not (capabilities.is_hardware and capabilities.has_ground_truth)
    assert not (capabilities.is_hardware and capabilities.supports_virtual_time)


@pytest.mark.parametrize("format_1_kind", ["motor", "linear", "replay", "serial", "agents"])
def test_inferred_capabilities_match_the_backend(format_1_kind):
    assert infer_capabilities(format_1_kind) == get_plant_table_type(format_1_kind).capabilities


def test_unknown_plant_key_is_rejected(bench_file):
    with pytest.raises(InputError, match=r"plant\.undefined: unknown key"):
        load_bench(bench_file, {"plant.undefined": 1})


def test_completed_bench_round_trips_through_toml(prepared, tmp_path):
    bench = prepared.backend.bench
    (tmp_path / "stored.toml").write_text(format_bench(bench))
    assert load_bench(tmp_path / "stored.toml").model_dump() == bench.model_dump()


def test_topology_is_closed_and_covers_every_channel(prepared):
    topology = prepared.topology
    names = set(topology.node_names)
    assert len(names) == len(topology.node_specs)
    assert {PLANT, LEARNER} <= names
    assert {source for spec in topology.node_specs for source in spec.subscriptions.sources} <= {
        *names,
        LAUNCHER,
    }
    assert set(topology.channels) >= set(prepared.backend.bench.channels)


def test_plant_node_can_be_created_from_the_serialized_config(prepared):
    (config,) = (spec.config for spec in prepared.topology.node_specs if spec.name == PLANT)
    decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=type(config))
    with closing(decoded.create_node(0)) as node:
        assert isinstance(node, Node)


def test_commands_for_unknown_channels_are_rejected(prepared):
    for command in Fault(channel="undefined", step=0.1), ReferenceCommand(setpoints={"undefined": 0.0}):
        with pytest.raises(InputError):
            validate_command(prepared.backend, None, command)


def test_only_hardware_requires_the_safety_monitor(kind, bench_file):
    if get_plant_table_type(kind).capabilities.is_hardware:
        with pytest.raises(InputError, match="protection"):
            load_bench(bench_file, {"supervisor": False})
    else:
        assert not load_bench(bench_file, {"supervisor": False}).supervisor


def test_virtual_run_matches_the_capabilities(kind, bench_file, tmp_path):
    capabilities = get_plant_table_type(kind).capabilities
    if not capabilities.supports_virtual_time:
        with pytest.raises(InputError, match="real time"):
            run(bench_file, virtual=True, out=tmp_path / "run")
        assert not (tmp_path / "run").exists()
        return
    bench = load_bench(bench_file, {} if capabilities.is_decentralized else QUICK_LEARNING)
    result = run(bench, virtual=True, out=tmp_path / "run", report=False)
    assert result.run.header.capabilities == capabilities
    assert (result.summary["fault"], result.summary["samples"]["lost"]) == (None, 0)
    assert result.summary.keys() >= RunSummary.__required_keys__
    assert json.loads((tmp_path / "run/summary.json").read_text()) == result.summary
    assert isinstance(dict(get_backend(kind).get_report_data(result.run)), dict)
