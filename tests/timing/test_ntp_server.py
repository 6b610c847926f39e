"""`hil clock serve` as a process on loopback, queried by ntplib and chrony."""

import getpass
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import ntplib
import pytest
from typer.testing import CliRunner

from hil_controller.cli.network import clock_app
from hil_controller.timing.ntp import query_server
from hil_drivers.errors import InputError
from support.benches import HIL_COMMAND

pytestmark = pytest.mark.realtime

LOOPBACK = "127.0.0.1"
CHRONYD = shutil.which("chronyd") or shutil.which("chronyd", path="/usr/sbin")


@contextmanager
def start_clock_server(*options):
    command = [*HIL_COMMAND, "clock", "serve", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            host, port = re.search(r"on (\S+) port (\d+)", process.stdout.readline()).groups()
            assert host == LOOPBACK
            yield process, int(port)
        finally:
            process.kill()


def query_minimum_delay(port, version=4):
    replies = [ntplib.NTPClient().request(LOOPBACK, version, port) for _ in range(30)]
    return min(replies, key=lambda reply: reply.delay)


def measure_chrony_offset(port, directory):
    """-Q only prints the offset, and directives on the command line replace the system's configuration."""
    source = f"server {LOOPBACK} port {port} minpoll -4 maxpoll -4 maxsamples 6"
    settings = [source, f"pidfile {directory}/pid", "cmdport 0", "bindcmdaddress /"]
    command = [CHRONYD, "-Q", "-U", "-u", getpass.getuser(), "-t", "20", *settings]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert "wrong by" in stderr, stderr
    return float(re.search(r"wrong by (\S+) seconds", stderr)[1])


@pytest.mark.parametrize("offset", [0.25, -3600.0])
def test_ntplib_measures_offset(offset):
    with start_clock_server("--offset", offset) as (_, port):
        for version in (2, 3, 4):
            reply = query_minimum_delay(port, version)
            assert reply.offset == pytest.approx(offset, abs=1e-3)
            assert (reply.version, reply.mode, reply.leap, reply.stratum) == (version, 4, 0, 1)


def test_ntplib_measures_drift():
    with start_clock_server("--drift-ppm", -5000) as (_, port):
        first = query_minimum_delay(port)
        time.sleep(1.5)
        last = query_minimum_delay(port)
    assert last.offset - first.offset == pytest.approx(
        -5000e-6 * (last.dest_time - first.dest_time), abs=1e-3
    )


@pytest.mark.skipif(CHRONYD is None, reason="chrony is not installed")
def test_chrony_measures_offset(tmp_path):
    with start_clock_server("--offset", 0.25) as (_, port):
        assert any(abs(measure_chrony_offset(port, tmp_path) - 0.25) < 1e-3 for _ in range(3))


@pytest.mark.skipif(CHRONYD is None, reason="chrony is not installed")
def test_chrony_measures_drift(tmp_path):
    with start_clock_server("--drift-ppm", 5000) as (_, port):
        time.sleep(1.0)
        readings = (
            (query_minimum_delay(port), measure_chrony_offset(port, tmp_path), query_minimum_delay(port))
            for _ in range(3)
        )
        assert any(0.004 < low.offset - 5e-4 < offset < high.offset + 1e-3 for low, offset, high in readings)


def test_time_after_2036_is_served():
    offset_s = 2_200_000_000 - round(time.time())
    with start_clock_server("--offset", offset_s) as (_, port):
        sample = query_server(LOOPBACK, port)
    expected = time.time() + offset_s - time.monotonic()
    assert sample.offset_s == pytest.approx(expected, abs=sample.uncertainty_s + 0.1)


def test_jitter_varies_offset_and_preserves_timestamp_order():
    with start_clock_server("--jitter", 0.5, "--wander", 1) as (_, port):
        replies = [ntplib.NTPClient().request(LOOPBACK, 4, port) for _ in range(30)]
    assert all(reply.tx_timestamp >= reply.recv_timestamp for reply in replies)
    assert 0.3 < (sum(reply.offset**2 for reply in replies) / len(replies)) ** 0.5 < 0.8


def test_only_requests_get_reply_with_exact_origin_timestamp():
    timestamp = bytes(range(248, 256))
    invalid_requests = [b"", b"\x23short", b"\x24" + bytes(47), b"\x26" + bytes(47), b"\x03" + bytes(47)]
    with start_clock_server() as (_, port), socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(10)
        for datagram in [*invalid_requests, b"\x23" + bytes(39) + timestamp]:
            client.sendto(datagram, (LOOPBACK, port))
        reply = client.recv(1024)
    assert (len(reply), reply[24:32]) == (48, timestamp)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_exits_cleanly(signal_number):
    with start_clock_server() as (process, _):
        process.send_signal(signal_number)
        assert process.communicate(timeout=10) == ("", "")
        assert process.returncode == 0


def get_error_message(*options):
    error = CliRunner().invoke(clock_app, ["serve", *map(str, options)]).exception
    assert isinstance(error, InputError)
    return str(error)


@pytest.mark.parametrize(("option", "value"), [("--offset", "nan"), ("--drift-ppm", -1e6), ("--jitter", -1)])
def test_invalid_option_is_named(option, value):
    assert option in get_error_message("--port", 0, option, value)


def test_port_in_use_is_named():
    with socket.socket(type=socket.SOCK_DGRAM) as occupied_socket:
        occupied_socket.bind((LOOPBACK, 0))
        port = occupied_socket.getsockname()[1]
        assert f"port {port}" in get_error_message("--port", port)
