"""Every documented name still exists: commands, bench keys, stored keys, and the Python and C APIs.

Serial codes are covered by the protocol tests, and stored records and bus frames by the other tests here.
"""

import inspect
import json
import re
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import typer.main

import hil_controller
from hil_controller import Policy, learn, load_bench, load_run, run, sweep
from hil_controller.cli import app
from hil_controller.pytest_plugin import BenchFixture
from hil_controller.timing import ntp
from support.benches import write_spring_bench

FORMAT_1 = Path(__file__).parent / "1"
FIRMWARE = Path(__file__).parents[2] / "firmware_stub"
COMMAND_OPTIONS = {
    "run": "--baud --json --junit --lockstep --out --port --set --virtual --zero",
    "deploy": "--baud --config --duration --json --junit --lockstep --out --port --set --virtual --zero",
    "set": "",
    "inject": "--death --drift-ppm --duration --jitter --latency --loss --resolution --rho --step --stuck",
    "presets": "",
    "learn": "--config --json --out --set",
    "export": "--format --out",
    "board": "--batch --baud --corrupt --delay --drift-ppm --incremental --json --link --lose "
    "--reset --set --start-us --trace --watchdog",
    "ports": "--json",
    "firmware": "--out",
    "init": "--baud --control --out --port",
    "monitor": "--baud --duration --port --zero",
    "sweep": "--jobs --json --junit --out --random --scheduler --search --seeds --set --tolerance --vary",
    "report": "--out",
    "keys": "",
    "node": "--connect --keys",
    "clock serve": "--drift-ppm --host --jitter --offset --port --seed --wander",
}
C_STRUCT_FIELDS = {
    "hil_sensor": "name unit low high step relative wrap raw_low raw_high disturbance",
    "hil_output": "name unit low high safe",
    "hil_rig": "name rate_hz sensors sensor_count outputs output_count sense drive watchdog_ms",
    "hil_port": "micros read write baud receive_bytes",
}
C_NAMES = {
    "core/hil_board.h": "hil_board hil_start( hil_poll( hil_idle_us( HIL_COUNT(",
    "core/hil_sizes.h": "HIL_MAX_STATES HIL_MAX_CONTROLS HIL_MAX_SENSORS HIL_TABLE_BYTES HIL_QUEUE_VALUES "
    "HIL_FRAME_BYTES HIL_SEND_BYTES",
    "arduino/src/Hil.h": "Hil; begin( poll(",
    "export/policy.h.in": "_init( _step( _aim( _RATE_HZ _STATES _SENSED _CONTROLS",
}
CUSTOM_METHOD = """
def learn(data):
    for name in "t x u a episode Q R gamma A B D".split():
        getattr(data, name)
    return [[0.4, 0.9]]
"""


def collect_key_paths(value, prefix=""):
    """Return the dotted path of every key in nested dicts and lists."""
    if isinstance(value, list):
        return set().union(*(collect_key_paths(item, prefix) for item in value))
    if not isinstance(value, dict):
        return set()
    return {prefix + key for key in value}.union(
        *(collect_key_paths(v, f"{prefix}{k}.") for k, v in value.items())
    )


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """A new run of the stored run's bench."""
    return run(FORMAT_1 / "spring.toml", virtual=True, out=tmp_path_factory.mktemp("names") / "run")


@pytest.mark.parametrize("name", COMMAND_OPTIONS)
def test_command_has_documented_options(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    assert set(COMMAND_OPTIONS[name].split()) <= {option for each in command.params for option in each.opts}


def test_pytest_plugin_has_documented_names(request):
    for option in "--hil-realtime", "--hil-port", "--hil-out", "--hil-set":
        request.config.getoption(option)
    assert isinstance(request.getfixturevalue("bench"), BenchFixture)
    assert {"run", "check", "limit"} <= set(dir(BenchFixture))


@pytest.mark.parametrize(
    "name", ["run.json", "summary.json", "policy.json", "batches/0001.json", "policies/0001.json"]
)
def test_new_run_has_all_stored_keys(result, name):
    assert collect_key_paths(read_json(FORMAT_1 / "run" / name)) <= collect_key_paths(
        read_json(result.run.path / name)
    )


def test_new_run_has_stored_bench_keys_and_event_kinds(result):
    stored = load_run(FORMAT_1 / "run")
    assert collect_key_paths(stored.bench) <= collect_key_paths(result.run.bench)
    assert {event.kind for event in stored.events} <= {event.kind for event in result.run.events}
    assert {"report.html", "junit.xml"} <= {path.name for path in result.run.path.iterdir()}


@pytest.mark.parametrize("preset", ["agents", "f16", "manipulator", "motor", "paper", "pendulum"])
def test_stored_preset_keys_are_accepted(preset):
    """Each file in 1/presets is a preset with all its defaults written out."""
    path = FORMAT_1 / "presets" / f"{preset}.toml"
    assert collect_key_paths(tomllib.loads(path.read_text())) <= collect_key_paths(
        load_bench(path).model_dump(mode="json")
    )


def test_new_sweep_has_documented_files_and_keys(decay, tmp_path):
    options = {"search": "states.x1.initial=1..2:2", "overrides": {"phases.operate": 0.1}, "jobs": 1}
    summary = sweep(decay, seeds=1, out=tmp_path / "out", **options)
    expected_files = {"sweep.json", "rows.jsonl", "table.csv", "limits.csv", "heatmap.svg", "summary.json"}
    assert expected_files <= {path.name for path in (tmp_path / "out").iterdir()}
    assert set(read_json(FORMAT_1 / "sweep/sweep.json")) <= set(read_json(tmp_path / "out/sweep.json"))
    assert {"headline", "repeat", "limit", "limits.limit", "limits.fails_at", "folder"} <= collect_key_paths(
        summary
    )


def test_python_api_has_documented_names(result):
    for instance, names in [
        (hil_controller, "run deploy learn sweep load_bench load_run InputError RigError Policy"),
        (Policy, "load control adversary value controller"),
        (result.run.policy.controller(), "step reset"),
        (result, "summary accepted gain passed"),
        (result.run, "raw aligned aligned_pieces pieces trajectory weights damage"),
        (result.run.raw["p"], "stamps_ns values"),
        (result.run.trajectory, "times states references controls"),
        (ntp, "UtcTie"),
    ]:
        assert [name for name in names.split() if not hasattr(instance, name)] == []


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("run", "bench virtual out port baud zero lockstep report watch"),
        ("deploy", "policy bench virtual out port baud zero lockstep report watch"),
        ("learn", "logs bench out"),
        ("sweep", "bench vary search draws seeds tolerance overrides out jobs scheduler progress"),
        ("load_bench", "source overrides"),
        ("load_run", "path"),
    ],
)
def test_function_has_documented_keywords(name, keywords):
    parameters = inspect.signature(getattr(hil_controller, name)).parameters
    names = set(parameters)
    for parameter in parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:  # Unpack[a TypedDict]
            names |= get_args(parameter.annotation)[0].__optional_keys__
    assert set(keywords.split()) <= names


def test_custom_learning_method_receives_documented_fields(tmp_path):
    (tmp_path / "method.py").write_text(CUSTOM_METHOD)
    bench = load_bench(write_spring_bench(tmp_path), {"learning.method": "method.py:learn"})
    assert learn(FORMAT_1 / "run", bench).gain.tolist() == [pytest.approx([0.4, 0.9])]


@pytest.mark.parametrize("header", C_NAMES)
def test_c_header_has_documented_names(header):
    text = (FIRMWARE / header).read_text()
    assert [name for name in C_NAMES[header].split() if name not in text] == []


@pytest.mark.parametrize("struct", C_STRUCT_FIELDS)
def test_c_struct_keeps_field_order(struct):
    source = re.sub(r"/\*.*?\*/", "", (FIRMWARE / "core/hil_board.h").read_text(), flags=re.DOTALL)
    body = re.search(rf"typedef struct {{([^}}]*)}} {struct};", source)[1]
    fields = re.findall(r"(\w+)[,;]", re.sub(r"\)\([^)]*\)", "", body))  # without parameter lists
    expected_fields = C_STRUCT_FIELDS[struct].split()
    assert fields[: len(expected_fields)] == expected_fields
