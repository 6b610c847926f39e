"""`controller.port`: firmware under test on a serial port."""

from contextlib import closing

import pytest

from hil_controller import InputError, RigError, load_bench, run
from hil_controller.nodes import controller_port
from hil_controller.nodes.controller_port import ControllerPort, PortSettings
from support.devices import FIRMWARE_EXAMPLE, serve_on_pty, serve_sketch_on_pty
from support.emulators import UNO_SKIP_REASON, build_sketch

requires_uno = pytest.mark.skipif(bool(UNO_SKIP_REASON), reason=UNO_SKIP_REASON)


@pytest.fixture(scope="module")
def sketches(tmp_path_factory):
    """The ELF file of the example, by whether it checks its timestamps."""
    sketch = FIRMWARE_EXAMPLE / "ArmPid/ArmPid.ino"
    return {
        checks: build_sketch(
            sketch, tmp_path_factory.mktemp("uno"), extra_flags=f"-DCHECK_TIMESTAMPS={checks:d}"
        )
        for checks in (True, False)
    }


def run_example(port, out, overrides, **options):
    overrides = {"controller.port": port, "controller.boot_time": 0} | overrides
    return run(load_bench(FIRMWARE_EXAMPLE / "bench.toml", overrides), out=out, report=False, **options)


@requires_uno
def test_sketch_that_trusts_its_timestamps_fails_only_under_a_clock_step(sketches, tmp_path):
    def run_sketch(checks_timestamps, overrides):
        with serve_sketch_on_pty(sketches[checks_timestamps]) as port:
            out = tmp_path / f"{checks_timestamps}-{len(overrides)}"
            result = run_example(port, out, {"phases.operate": 1.0} | overrides, lockstep=True)
        assert result.summary["fault"] is None
        return result.passed

    assert not run_sketch(False, {})
    assert run_sketch(False, {"faults": []})
    assert run_sketch(True, {})


@pytest.mark.realtime
def test_firmware_closes_the_loop_in_real_time(tmp_path):
    def respond(request):
        angle, setpoint = map(float, request.split()[2:4])
        return b"%f\r\n" % (1.0 + setpoint - angle)

    overrides = {"rate": 20, "phases.operate": 1.0, "controller.timeout": 5, "expect": {}}
    with serve_on_pty(respond) as port:
        result = run_example(port, tmp_path / "run", overrides)
    assert (result.passed, result.run.raw["angle"].values[-1] > 0.1) == (True, True)


def open_port(name):
    return closing(ControllerPort(PortSettings(name, 115_200, 0.0), 2))


def test_comments_and_empty_lines_are_skipped():
    with serve_on_pty(lambda _: b"# debug\r\n\r\n1.5, -2\r\n") as name, open_port(name) as port:
        assert [port.compute_controls([0.0]) for _ in range(2)] == [[1.5, -2.0]] * 2


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (b"ovf 1\n", "answered 'ovf 1'.*controller.baud"),
        (b"1 2", "no answer in 0.2 s"),
        (b"# 1\n", "no answer"),
    ],
)
def test_invalid_response_is_a_fault(monkeypatch, response, message):
    if "no answer" in message:
        monkeypatch.setattr(controller_port, "FIRST_RESPONSE_TIMEOUT_S", 0.2)
    with (
        serve_on_pty(lambda _: response) as name,
        open_port(name) as port,
        pytest.raises(RigError, match=message),
    ):
        port.compute_controls([0.0])


def test_missing_busy_or_unplugged_port_is_reported(tmp_path):
    with pytest.raises(InputError, match=r"controller\.port: .*hil ports"):
        open_port(str(tmp_path / "missing"))
    with serve_on_pty(lambda _: b"") as name:
        connection = open_port(name)
        with pytest.raises(InputError, match="no other program"):
            open_port(name)
    with connection as port, pytest.raises(RigError, match="check the board and its cable"):
        port.compute_controls([0.0])
