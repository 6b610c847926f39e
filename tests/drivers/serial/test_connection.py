"""SerialPort on a pseudo-terminal."""

import errno
import os
import termios
import time
from contextlib import closing

import pytest
import serial
from serial.tools.list_ports_common import ListPortInfo

from hil_drivers.errors import InputError, RigError
from hil_drivers.serial import connection
from hil_drivers.serial.connection import READ_TIMEOUT_S, BoardConnection, SerialPort
from support.boards import VirtualPort, requires_compiler
from support.open_files import hold_open_files


@pytest.fixture
def pty():
    master, slave = os.openpty()
    with os.fdopen(master, "r+b", buffering=0) as master_file, os.fdopen(slave, "rb") as slave_file:
        yield master_file, os.ttyname(slave_file.fileno())


def test_handshake_blocks_until_timeout_and_closes_port(pty):
    port, reads = SerialPort(pty[1]), []
    read = port.read
    port.read = lambda wait: reads.append(time.monotonic()) or read(wait)
    with pytest.raises(RigError, match=r"no board replied \(received no data\)"):
        BoardConnection(port, hello_timeout_s=0.2)
    assert len(reads) <= 0.2 / READ_TIMEOUT_S + 2
    SerialPort(pty[1]).close()


def test_write_raises_if_board_stops_reading(pty):
    with closing(SerialPort(pty[1])) as port, pytest.raises(RigError, match="stopped reading"):
        for _ in range(10_000):
            port.write(bytes(1000))


def test_disconnection_raises_rig_error(pty):
    with closing(SerialPort(pty[1])) as port:
        pty[0].write(b"half a fra")
        pty[0].close()
        for operation in port.read, lambda: port.read(wait=True), lambda: port.write(b"x"):
            with pytest.raises(RigError, match="was disconnected"):
                operation()


def test_port_in_use_is_not_opened(pty):
    with closing(SerialPort(pty[1])), pytest.raises(RigError, match="the port is in use"):
        SerialPort(pty[1])


def set_hupcl_flag(pty):
    settings = termios.tcgetattr(pty[0])
    settings[2] |= termios.HUPCL
    termios.tcsetattr(pty[0], termios.TCSANOW, settings)


def test_close_keeps_dtr_asserted(pty):
    set_hupcl_flag(pty)
    SerialPort(pty[1]).close()
    assert not termios.tcgetattr(pty[0])[2] & termios.HUPCL


@pytest.mark.parametrize("name", ["COM12", r"\\.\COM0", "by-id/usb-Arduino_Uno-if00", "7"])
def test_missing_port_error_lists_available_ports(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(connection, "list_serial_ports", lambda: {"COM3": "Uno", "COM4": "n/a"})
    with pytest.raises(RigError) as error_info:
        SerialPort(name)
    assert str(error_info.value).startswith(f"{name}: cannot open the port")
    assert str(error_info.value).endswith("COM3, COM4")


def test_isolated_write_timeout_is_tolerated(pty, monkeypatch):
    with closing(SerialPort(pty[1])) as port:
        for _ in range(2):
            with monkeypatch.context() as timed_out:
                timed_out.setattr(serial.serialutil.Timeout, "expired", lambda self: True)
                port.write(b"a")
            with monkeypatch.context() as in_time:
                in_time.setattr(serial.serialutil.Timeout, "expired", lambda self: False)
                port.write(b"b")
    assert b"".join(pty[0].read(1) for _ in range(4)) == b"abab"


def test_close_discards_output_after_drain_timeout(pty, monkeypatch):
    discarded_counts = []
    monkeypatch.setattr(
        serial.Serial, "reset_output_buffer", lambda self: discarded_counts.append(pending_counts[0])
    )
    monkeypatch.setattr(serial.Serial, "out_waiting", property(lambda self: pending_counts.pop()))
    pending_counts = [0] * 100 + [8] * 3
    SerialPort(pty[1]).close()
    pending_counts = [9] * 100
    SerialPort(pty[1]).close()
    assert discarded_counts == [9]


def test_custom_baud_rate_is_set_last_and_is_optional_on_pty(pty, monkeypatch):
    def set_rate(self, baud):
        calls.append((baud, termios.tcgetattr(pty[0])[2] & termios.HUPCL))
        raise OSError(error_number, os.strerror(error_number))

    set_hupcl_flag(pty)
    calls, error_number = [], errno.ENOTTY
    monkeypatch.setattr(serial.Serial, "_set_special_baudrate", set_rate)
    SerialPort(pty[1], 250_000).close()
    assert calls == [(250_000, 0)]
    error_number = errno.EINVAL
    with pytest.raises(InputError, match="does not support 250,000 baud"):
        SerialPort(pty[1], 250_000)
    SerialPort(pty[1]).close()


def test_windows_permission_error_means_port_in_use(monkeypatch):
    def raise_permission_error(self):
        raise serial.SerialException(
            "could not open port 'COM3': PermissionError(13, 'Access is denied.', None, 5)"
        )

    monkeypatch.setattr(serial.Serial, "open", raise_permission_error)
    with pytest.raises(RigError, match="COM3: the port is in use"):
        SerialPort("COM3")


def test_regular_file_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "log.csv").write_text("user data")
    with pytest.raises(RigError, match="not a serial port"):
        SerialPort(str(tmp_path / "log.csv"))
    assert (tmp_path / "log.csv").read_text() == "user data"


def test_ports_are_sorted_and_use_persistent_names(tmp_path, monkeypatch):
    ports = [ListPortInfo(str(tmp_path / f"ttyUSB{number}")) for number in (10, 2)]
    (tmp_path / "usb-Uno").symlink_to(ports[0].device)
    monkeypatch.setattr(connection, "PERSISTENT_NAME_DIRECTORY", tmp_path)
    monkeypatch.setattr("serial.tools.list_ports.comports", lambda: ports)
    assert list(connection.list_serial_ports()) == [ports[1].device, str(tmp_path / "usb-Uno")]


def test_descriptor_beyond_select_limit_raises_rig_error(pty):
    with hold_open_files(1100), pytest.raises(RigError, match="1024 open files"):
        SerialPort(pty[1])


@requires_compiler
@pytest.mark.parametrize(("baud", "board_baud"), [(None, 1_000_000), (None, 500_000), (115_200, 115_200)])
def test_handshake_finds_default_baud_rate_of_board(pty, baud, board_baud):
    with closing(create_port_with_board(pty, baud, board_baud)) as port:
        assert BoardConnection(port).descriptor.name == "motor"


@requires_compiler
def test_handshake_keeps_specified_baud_rate(pty):
    with pytest.raises(RigError, match="no board replied"):
        BoardConnection(create_port_with_board(pty, 1_000_000, 500_000))


def create_port_with_board(pty, baud, board_baud):
    """Return a SerialPort whose bytes reach an emulated board, in virtual time, only at `board_baud`."""
    port, board_port = SerialPort(pty[1], baud), VirtualPort()
    board_speed = getattr(termios, f"B{board_baud}")
    port.get_time_ns, port.read = board_port.get_time_ns, board_port.read
    port.write = lambda data: board_port.write(data if termios.tcgetattr(pty[0])[5] == board_speed else b"")
    return port
