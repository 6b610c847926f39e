"""The `device` plant kind and the example drivers. scripts/acceptance/check_devices.py measures the times."""

import os
import signal
import struct
from contextlib import closing
from itertools import count
from unittest.mock import Mock

import can
import numpy as np
import psutil
import pytest
import tclab

from hil_controller import InputError, RigError, load_bench
from hil_controller.backends import device
from hil_controller.bench.runner import prepare_run
from hil_controller.messages import PLANT
from hil_drivers.rig import Mode
from hil_drivers.user_code import load_function
from support.benches import start_background_run, wait_until
from support.devices import DEVICE_EXAMPLES, run_modbus_server
from support.launcher_environment import create_environment

BENCH = """
rate = 10
plant = { kind = "device", driver = "driver.py:Driver", watchdog = "2 s" }
phases.explore = 600
states.level = { column = "y", limit = 5.0 }
controls.pump = { column = "u", limit = 5.0, safe = 0.25, probe = { rms = 1.0, band = [0.1, 0.5] } }
"""
# It holds an exclusive lock, as on a serial port. The file `fault` has a statement that each read executes.
DRIVER = """
import fcntl, time
from pathlib import Path

directory = Path(__file__).parent

class Driver:
    def __init__(self):
        self.log, self.y, self.is_broken = open(directory / "outputs", "r+", buffering=1), 0.0, False
        self.log.seek(0, 2)
        fcntl.flock(self.log, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def read(self):
        exec((directory / "fault").read_text())
        return {"y": self.y, "other": "text"}

    def write(self, outputs):
        if self.is_broken:
            raise OSError("broken pipe")
        self.y += 0.1 * (outputs["u"] - self.y)
        print(outputs["u"], file=self.log)

    def close(self):
        self.log.close()
"""
SAFE_OUTPUT = 0.25


class FileDevice:
    def __init__(self, directory):
        self.directory, self.bench_file = directory, directory / "bench.toml"
        self.bench_file.write_text(BENCH)
        (directory / "driver.py").write_text(DRIVER)
        (directory / "outputs").touch()
        self.set_fault("")

    def set_fault(self, statement):
        (self.directory / "next_fault").write_text(statement)
        (self.directory / "next_fault").replace(self.directory / "fault")

    def read_outputs(self):
        return list(map(float, (self.directory / "outputs").read_text().split()))

    def start_run(self):
        return start_background_run(
            self.bench_file, self.directory / "run", env=create_environment(self.directory)
        )

    def wait_for_excitation(self):
        wait_until(lambda: len(set(self.read_outputs())) > 3)

    def create_rig(self, overrides=()):
        specs = prepare_run(load_bench(self.bench_file, overrides), None, {}).topology.node_specs
        config = next(spec.config for spec in specs if spec.name == PLANT)
        rig = device.DeviceRig(config.device)
        rig.arm(config.plant_node.limits, config.plant_node.fallback_law, 0)
        return closing(rig)


@pytest.fixture
def no_watchdog(monkeypatch):
    """For a rig in the test's own process, which a watchdog would kill."""
    monkeypatch.setattr(device, "Watchdog", Mock())


@pytest.fixture
def rig_device(tmp_path):
    return FileDevice(tmp_path)


@pytest.mark.realtime
@pytest.mark.usefixtures("no_watchdog")
def test_failed_reads_are_lost_samples_and_then_a_stop(rig_device):
    """The rig's clock is the test's, so only the driver's calls take real time."""
    with rig_device.create_rig({"rate": 1}) as rig:
        clock = count(0, rig.poll_period_ns)

        def run_ticks(tick_count):
            expected_count = rig._tick_count + tick_count
            while (
                status := rig.poll(next(clock))
            ).tick_count < expected_count and status.mode is Mode.RUNNING:
                pass
            return status, rig.take_samples().values

        rig.set_external_command([1.0])
        rig.queue_excitation(np.array([[0.5], [100.0]]))
        assert run_ticks(3)[1][:, 1].tolist() == [1.75, 5.0, 1.25]
        for statement in "1 / 0", "raise SystemExit", "time.sleep(1.2)":
            rig_device.set_fault(statement)
            assert np.isnan(run_ticks(1)[1][0, 0])
            rig_device.set_fault("")
            status, values = run_ticks(2)
            assert (status.mode, np.isfinite(values[-1]).all()) == (Mode.RUNNING, True)
        rig_device.set_fault("raise OSError('timeout')")
        status, values = run_ticks(20)
        assert (len(values), status.mode) == (11, Mode.STOPPED)
        assert status.cause == "the driver's read() raised OSError('timeout'), so the rig was stopped"
    wait_until(lambda: rig_device.read_outputs()[-1] == SAFE_OUTPUT)


@pytest.mark.parametrize(
    ("fault", "overrides", "error_type", "message"),
    [
        ("", {"states.level.column": "z"}, InputError, r"level: .* no key 'z'; it has y, other"),
        ("", {"states.level.column": "other"}, RigError, r"level: .* returned 'text'"),
        ("", {"controls.pump.column": "v"}, RigError, r"write\(\) raised KeyError\('u'\)"),
        ("", {"plant.driver": "driver.py:Path"}, InputError, r"no method read\(\)"),
        ("time.sleep(1)", {}, RigError, "did not respond"),
        ("", {"states.level": {}}, InputError, "hardware requires a limit"),
        ("", {"controls.fan": {"column": "u", "limit": 1}}, InputError, "same column"),
    ],
)
def test_invalid_driver_is_rejected_before_arming(
    rig_device, monkeypatch, fault, overrides, error_type, message
):
    monkeypatch.setattr(device, "FIRST_READING_TIMEOUT_S", 0.0)
    if fault:
        monkeypatch.setattr(device, "CONNECT_TIMEOUT_S", 0.1)
    rig_device.set_fault(fault)
    with pytest.raises(error_type, match=message):
        rig_device.create_rig(overrides)
    assert set(rig_device.read_outputs()) <= {SAFE_OUTPUT}


@pytest.mark.realtime
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("kill plant", "killed by signal 9, so the run was stopped; the watchdog wrote the safe outputs"),
        ("kill group", None),
        ("kill watchdog", "the watchdog process has ended"),
        ("time.sleep(600)", "took over one period (100 ms)"),
        ("self.is_broken = True", "write() raised OSError('broken pipe')"),
    ],
)
def test_outputs_become_safe_on_an_exclusive_port(rig_device, failure, message):
    with rig_device.start_run() as bench:
        rig_device.wait_for_excitation()
        plant = psutil.Process(bench.get_node_pids()[PLANT])
        (watchdog,) = plant.children()
        actions = {
            "kill plant": plant.kill,
            "kill group": lambda: os.killpg(bench.process.pid, signal.SIGKILL),
            "kill watchdog": watchdog.kill,
        }
        actions.get(failure, lambda: rig_device.set_fault(failure))()
        exit_code, summary, stderr = bench.wait_for_exit()
    if message:
        assert (exit_code, rig_device.read_outputs()[-1]) == (3, SAFE_OUTPUT)
        assert message in summary["fault"]
    wait_until(lambda: rig_device.read_outputs()[-1] == SAFE_OUTPUT)
    assert "Traceback" not in stderr


@pytest.mark.realtime
def test_unreachable_device_tells_the_user_to_switch_off(rig_device):
    with rig_device.start_run() as bench:
        rig_device.wait_for_excitation()
        rig_device.set_fault("self.is_broken = True; (directory / 'outputs').unlink(True)")
        exit_code, summary, _ = bench.wait_for_exit()
    assert exit_code == 3
    assert "broken pipe'); the safe outputs could not be written (FileNotFoundError" in summary["fault"]


@pytest.mark.realtime
def test_pump_is_learned_over_modbus_and_stops_when_the_loop_is_suspended(tmp_path):
    overrides = (
        "rate=20",
        "plant.watchdog=2",
        "phases={ explore = 10, operate = inf, trial = false }",
        "controls.speed.probe={ rms = 20, band = [0.2, 5] }",
    )
    with (
        run_modbus_server() as server,
        start_background_run(
            DEVICE_EXAMPLES / "modbus.toml", tmp_path / "run", *overrides, env=server.environment
        ) as bench,
    ):
        bench.wait_for_event("swap")
        wait_until(lambda: abs(server.client.read_holding_registers(0).registers[0] - 3000) < 20)
        server.measure_time_to_safe(lambda: os.kill(bench.get_node_pids()[PLANT], signal.SIGSTOP))
        exit_code, summary, _ = bench.wait_for_exit()
    assert exit_code == 3
    assert "no heartbeat for 2 s (plant.watchdog); the watchdog wrote the safe outputs" in summary["fault"]


def test_tclab_driver_heats_the_model(monkeypatch):
    load_bench(DEVICE_EXAMPLES / "tclab.toml")
    time_s = 0.0
    monkeypatch.setattr(tclab.labtime, "time", lambda: time_s)
    with closing(load_function(f"{DEVICE_EXAMPLES}/tclab_driver.py:connect_model")()) as driver:
        driver.write({"Q1": 50.0})
        time_s = 2000.0
        rise = 200 * 50 / 5720 * 20  # of both heaters together, of which 6/7 is the first one's
        assert driver.read() == pytest.approx({"T1": 21 + rise * 6 / 7, "T2": 21 + rise / 7}, abs=0.6)


def test_can_driver_reads_the_newest_frame_and_reports_silence(monkeypatch):
    load_bench(DEVICE_EXAMPLES / "can.toml")
    monkeypatch.setenv("CAN_INTERFACE", "virtual")
    monkeypatch.setenv("CAN_CHANNEL", "drive")
    with can.Bus() as drive, closing(load_function(f"{DEVICE_EXAMPLES}/can_driver.py:connect")()) as driver:
        for identifier, value in (0x180, 100), (0x180, -250), (0x181, 7):
            drive.send(
                can.Message(arbitration_id=identifier, is_extended_id=False, data=struct.pack("<h", value))
            )
        assert driver.read() == {"speed": -250}
        with pytest.raises(TimeoutError):
            driver.read()
        driver.write({"current": -1.5})
        frame = drive.recv(1)
        assert (frame.arbitration_id, struct.unpack("<h", frame.data)) == (0x200, (-1500,))
