import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil_controller import InputError, load_bench
from hil_controller.config.loader import format_bench, list_presets
from hil_controller.control.problem import DesignGoals
from support.benches import SPRING_BENCH, run_hil

MESSAGE_BY_INVALID_OVERRIDE = {
    "learning.metod=paper": "learning.metod: unknown key; did you mean method?",
    "learning.method=papr": "did you mean paper?",
    "states.p.clock.drift=3": "states.p.clock.drift: unknown key; did you mean drift_ppm?",
    "plant.kind=linaer": "plant.kind: unknown kind 'linaer'; did you mean linear?",
    "plant={A = 1}": "plant.kind: this required key is missing",
    "plant={kind = 'linear', A = 1}": "plant.B: this required key is missing",
    "plant=3": "plant: the value should be a table",
    "plant.B=[[1, 2], [3, 4]]": "plant.B: the shape is 2 x 2; write 2 x 1",
    "plant.A=[[1, 2], [3]]": "plant.A: write numbers only, in rows of equal length",
    "plant.A=[[1, nan], [3, 4]]": "plant.A: write a finite number",
    "plant.changes=[{at = 1, E = 2}]": "plant.changes.0",
    "design.max_sensitivity=1": "design.max_sensitivity: the value should be greater than 1",
    "design.max_overshoot=10": "design.max_overshoot: the value should be less than or equal to 1",
    "design.bandwidth=300": "design.bandwidth: must not exceed half the rate",
    "design.structure=lqg": "design.structure: the value should be 'auto' or 'pid'",
    "log.scale.pp=2": "log.scale.pp: no such channel; did you mean p?",
    "log.scale.p=0": "log.scale.p: must not be zero",
    "states.p.explore_range=11": "states.p.explore_range: must be within the limit",
    "states.p.explore_range=[1, 2]": "states.p.explore_range: must contain the setpoints",
    "controls.u.pid={state = 'pp', kp = 1}": "controls.u.pid.state: no such state; did you mean p?",
    "controls.u.pid={state = 'p', kp = 1, kd = 1}": 'controls.u.pid.kd: requires a state with rate_of = "p"',
    "controls.u.pid={state = 'p', kp = 1, bias = 21}": "controls.u.pid.bias: 21 is outside the limit",
    "game.R=0": "game.R: the matrix must be positive definite",
    "game.Q=[[1, 2], [2, 1]]": "game.Q: the matrix must be positive semidefinite",
    "game.Q=[[1, 0.5], [0, 1]]": "game.Q: the matrix must be symmetric",
    "game.Q=[1, 2, 3]": "game.Q: the shape is 1 x 3; write 2 x 2",
    "game.gamma=-1": "game.gamma: the value should be greater than 0, not -1",
    "game.gamma=nan": "game.gamma",
    "learning.initial_gain=[[1], [2]]": "learning.initial_gain: the shape is 2 x 1; write 1 x 2",
    "rate=fast": "rate: the value should be a valid number",
    "phases.explore=5 sec.": "phases.explore: '5 sec.' is not a time",
    "phases=3": "phases: the value should be a table",
    "states.p.setpoint=9.5": "states.p.setpoint: too near the limit",
    "states.p.setpoint=[[0, 1], [2]]": "states.p.setpoint.1",
    "states.p.initial=11": "states.p.initial: 11 is outside the limit",
    "states.p.limit=[3, 1]": "states.p.limit: write [minimum, maximum]",
    "states.v.derived=true": "states.v.derived: add rate_of",
    "states.v.rate_of=q": "states.v.rate_of: must name another measured state",
    "states.p.quantizer={kind = 'log', rho = 2}": "states.p.quantizer.rho: the value should be less than or equal to 1",
    "states.p.quantizer={kind = 'uniform'}": "states.p.quantizer.step: this required key is missing",
    "controls.u.safe=30": "controls.u.safe: 30 is outside the limit",
    "controls.u.probe=hard": 'controls.u.probe: write "auto"',
    "controls.u.probe.band=[1, 400]": "controls.u.probe.band: must not exceed half the rate",
    "controls.p={}": "controls.p: this name is already in use",
    "disturbances.<script>={}": "a name is up to 40 letters",
    "faults=[{channel = 'q', step = 1}]": "faults.0.channel: no node has the channel 'q'",
    "controller.rate=10": "give exactly one of policy, factory, command, socket",
    "controller.factory=nowhere.py:make": "controller.factory: there is no file",
    "rate.x=1": "the value has no element x",
    "rate": "write dotted.key=value",
}


@pytest.mark.parametrize("override", MESSAGE_BY_INVALID_OVERRIDE)
def test_invalid_override_is_reported_in_one_line(spring, override):
    with pytest.raises(InputError) as error_info:
        load_bench(spring, [override])
    assert MESSAGE_BY_INVALID_OVERRIDE[override] in str(error_info.value)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize("content", [b"rate = = 3", b"\xff\xfe\x00", b"", b"a = " + b"[" * 5000, None])
def test_invalid_file_exits_2_with_one_line_and_writes_nothing(tmp_path, content):
    if content is not None:
        (tmp_path / "bench.toml").write_bytes(content)
    process = run_hil("run", "bench.toml", "--json", cwd=tmp_path)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert process.stderr.startswith("hil: bench.toml: ")
    assert not (tmp_path / "runs").exists()


def test_letter_case_bom_and_crlf_do_not_change_the_bench(spring):
    expected = load_bench(spring)
    text = SPRING_BENCH.replace("[game]\nQ", "[Game]\nq").replace('kind = "linear"', 'Kind = "Linear"')
    text = text.replace('"40 ms"', '"40000\u00b5s"').replace("explore = 3.0", 'Explore = "3 S"')
    spring.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_bench(spring).states["p"].clock.offset == pytest.approx(0.04)
    assert load_bench(spring, ["states.p.clock.offset=0.04"]).model_dump() == expected.model_dump()


@pytest.mark.parametrize("name", list_presets())
def test_formatted_preset_round_trips(tmp_path, name):
    bench = load_bench(name)
    (tmp_path / "bench.toml").write_text(format_bench(bench))
    assert (
        load_bench(tmp_path / "bench.toml").model_dump()
        == bench.model_dump()
        == load_bench(bench).model_dump()
    )


def test_wildcard_override_sets_matching_channels_in_order():
    bench = load_bench("paper", {"states.dq*.latency": "3 ms"})
    assert [(name, state.latency) for name, state in bench.states.items()] == [
        ("q1", 0), ("q2", 0), ("dq1", 0.003), ("dq2", 0.003)
    ]  # fmt: skip


@pytest.mark.parametrize("depth", [300, 900, 5000])
@pytest.mark.parametrize("prefix", ["", "phases.operate.", "plant.A."])
def test_deeply_nested_key_is_an_input_error(spring, tmp_path, prefix, depth):
    key = prefix + ".".join(["a"] * depth)
    (tmp_path / "nested.toml").write_text(f"[{key}]")
    for arguments in (tmp_path / "nested.toml", ()), (spring, [f"{key}=1"]):
        with pytest.raises(InputError):
            load_bench(*arguments)


def test_design_table_reaches_the_learning_problem(spring):
    assert load_bench(spring).build_problem().design == DesignGoals()
    bench = load_bench(spring, ["design.max_sensitivity=1.3", "design.bandwidth=4", "design.structure=PID"])
    assert bench.build_problem().design == DesignGoals(max_sensitivity=1.3, bandwidth=4.0, structure="pid")


def test_hardware_protections_cannot_be_disabled(spring):
    for key in "supervisor=false", "learning.gate=false", "learning.run_refused=true":
        with pytest.raises(InputError, match="only a simulated plant"):
            load_bench(spring, ["plant={kind = 'serial'}", key])


KEYS = sorted(
    {override.partition("=")[0] for override in MESSAGE_BY_INVALID_OVERRIDE}
    | {"plant", "states", "states.p", "log.time"}
)
VALUES = st.recursive(
    st.booleans() | st.integers(-3, 10**20) | st.floats() | st.text(max_size=4),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(["kind", "at", "rms"]), children)
    ),
    max_leaves=5,
)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from(KEYS), VALUES)
def test_arbitrary_override_gives_a_bench_or_an_input_error(key, value):
    try:
        assert load_bench("f16", {key: value}).build_problem().states
    except InputError as error:
        assert "f16: " in str(error) or "--set" in str(error)
