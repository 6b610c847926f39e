"""The checks made before a board is armed."""

import pytest
from msgspec.structs import replace

from hil_controller import run
from hil_controller.backends import serial, serial_node
from hil_controller.bench.loading import load_bench
from hil_controller.bench.runner import prepare_run
from hil_controller.control.policy import Polynomial, VerificationResult
from hil_drivers.errors import InputError, RigError, UnsafePolicyError
from hil_drivers.serial import connection
from hil_drivers.serial.codec import LOOP_TEST_BYTES, SENSOR_TEST_BYTES, decode_board_descriptor
from support.boards import VirtualPort, create_motor_policy, requires_compiler

pytestmark = requires_compiler

MINIMAL_BENCH = """
[plant]
kind = "serial"
port = "virtual"
[states.angle]
[states.speed]
rate_of = "angle"
derived = true
[controls.volts]
"""
DETECTOR_BYTES = 2 * SENSOR_TEST_BYTES + LOOP_TEST_BYTES  # of the tables, for two states and one control


def set_table_capacity(monkeypatch, table_bytes, **sizes):
    """Make every board report a policy table of `table_bytes`."""

    def decode_with_capacity(hello, channels):
        board = decode_board_descriptor(hello, channels)
        return replace(board, capacity=replace(board.capacity, table_bytes=table_bytes, **sizes))

    monkeypatch.setattr(connection, "decode_board_descriptor", decode_with_capacity)


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """A function that prepares a run on a motor's board. The teardown checks that nothing was armed."""
    ports = []

    def prepare_on_board(bench=(), policy=None, board=(), preset="motor", table_bytes=60_000, **options):
        set_table_capacity(monkeypatch, table_bytes)
        ports.append(VirtualPort(preset, board, **options))
        monkeypatch.setattr(serial, "SerialPort", lambda name, baud: ports[-1])
        (tmp_path / "bench.toml").write_text(MINIMAL_BENCH)
        return prepare_run(load_bench(tmp_path / "bench.toml", bench), policy, {})

    yield prepare_on_board
    assert all(port.closed and not any(armed for _, armed, _ in port.trace) for port in ports)


def test_board_completes_the_bench_and_limits_are_intersected(prepare):
    bench = prepare(
        {"states.angle.limit": [-1, 9]}, board={"rate": 500, "controls.volts.safe": 0.1}
    ).backend.bench
    assert bench.rate == 500
    assert (bench.states["angle"].limit, bench.states["angle"].unit) == ((-1, 2.5), "rad")
    assert (bench.controls["volts"].limit, bench.controls["volts"].safe) == ((-12, 12), 0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bench": {"states.angel.limit": 1}}, "states.angel: .* did you mean angle"),
        ({"bench": {"states.angle.unit": "deg"}}, "states.angle.unit: the board's is rad"),
        ({"bench": {"states.angle.limit": [3, 4], "states.angle.setpoint": 3.5}}, "does not overlap"),
        ({"bench": {"states.angle.setpoint": 2.49}}, "too near the limit"),
        ({"bench": {"controls.volts.safe": 1}}, "safe: the board's is 0"),
        ({"bench": {"states.angle.clock.offset": 0.01}}, "allow_faults"),
        ({"bench": {"rate": 2000}}, "up to 1000 Hz"),
        ({"bench": {"plant.baud": 115200}}, "need .* baud"),
        ({"baud": 115200}, "need .* baud"),
        ({"board": {"controls.volts": {}}}, "controls.volts.limit: hardware requires"),
        ({"board": {"states.angle": {}}}, "states.angle.limit: hardware requires"),
        ({"incremental": True}, "--zero"),
    ],
)
def test_bench_that_does_not_match_the_board_is_an_input_error(prepare, changes, message):
    with pytest.raises(InputError, match=message):
        prepare(**changes)


def test_policy_is_checked_against_the_board(prepare):
    policy = create_motor_policy()
    assert prepare(policy=policy).policy == policy
    with pytest.raises(InputError, match="learned in rad, not deg"):
        prepare(policy=policy, board={"states.angle.unit": "deg"})
    with pytest.raises(InputError, match="verified at 1000 Hz"):
        prepare(policy=policy, board={"rate": 500})
    with pytest.raises(InputError, match="5000 terms need"):
        prepare(policy=replace(policy, polynomial=Polynomial(((3, 0, 0, 0),) * 5000, ((1.0,),) * 5000)))
    with pytest.raises(UnsafePolicyError, match="gate"):
        prepare(policy=replace(policy, verdict=VerificationResult(accepted=False, reason="no")))
    with pytest.raises(UnsafePolicyError, match="delay margin is 50 ms"):
        prepare({"states.angle.latency": 0.03, "controls.volts.latency": 0.02}, policy)


def test_policy_setpoint_outside_the_board_limit_is_rejected(prepare):
    with pytest.raises(InputError, match="setpoint"):
        prepare({"states.angle.limit": 0.5}, create_motor_policy())


def test_every_state_is_armed_with_a_limit(prepare):
    def get_limits(changes=()):
        return prepare(changes).topology.node_specs[0].config.plant_node.limits

    assert (get_limits().state_low, get_limits().state_high) == ((-2.5, -1000.0), (2.5, 1000.0))
    assert get_limits({"states.angle.limit": 1, "rate": 100}).state_high == (1, 40)
    assert get_limits({"states.speed.limit": 5000}).state_high == (2.5, 5000)
    circular = {"states": {"q1": {"rate_of": "dq1"}, "dq1": {"rate_of": "q1"}}, "controls": {"u1": {}}}
    with pytest.raises(InputError, match=r"states\.q1\.limit: hardware requires"):
        prepare(circular, board={"states.q1": {}}, preset="manipulator")


@pytest.mark.parametrize(
    ("table_bytes", "changes", "message"),
    [
        (
            270 + DETECTOR_BYTES,
            {"states.angle.setpoint_range": [-1, 1]},
            "1 or more terms and the board holds 0; use constant",
        ),
        (
            600 + DETECTOR_BYTES,
            {"learning.method": "paper", "learning.degree": 6},
            "18 or more terms and the board holds 17",
        ),
    ],
)
def test_bench_whose_policy_cannot_fit_is_rejected_before_arming(prepare, table_bytes, changes, message):
    with pytest.raises(InputError, match=message):
        prepare(changes, table_bytes=table_bytes)


def test_learned_policy_fits_the_board_table(tmp_path, monkeypatch):
    def count_learned_terms(table_bytes):
        for module in serial, serial_node:
            monkeypatch.setattr(module, "SerialPort", lambda name, baud: VirtualPort())
        set_table_capacity(monkeypatch, table_bytes, observer_values=0)  # an observer would have no terms
        bench = load_bench("motor", {"rate": 200, "phases.operate": 0.1})
        result = run(bench, port="virtual", lockstep=True, out=tmp_path / str(table_bytes), report=False)
        assert (result.exit_code, result.summary["policy_version"]) == (0, 1), result.summary
        return len(result.policy.build_law().powers)

    assert count_learned_terms(316 + DETECTOR_BYTES) == 2 < count_learned_terms(600 + DETECTOR_BYTES)


def test_different_rig_on_the_port_at_arming_is_a_fault(prepare, monkeypatch):
    plant = prepare().topology.node_specs[0].config
    other = VirtualPort(overrides={"controls.volts.limit": 24})
    monkeypatch.setattr(serial_node, "SerialPort", lambda name, baud: other)
    with pytest.raises(RigError, match="another rig"):
        plant.create_node(0)
    assert other.closed
