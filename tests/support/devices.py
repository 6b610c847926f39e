"""The far ends of the device and firmware examples: a Modbus server, and a sketch in simavr on a pty."""

import os
import select
import subprocess
import sys
import threading
import time
import tty
from contextlib import contextmanager

from pymodbus.client import ModbusTcpClient

from support.benches import ROOT, wait_until
from support.emulators import UnoEmulator

DEVICE_EXAMPLES, FIRMWARE_EXAMPLE = ROOT / "examples/devices", ROOT / "examples/firmware"
SPEED_REGISTER = 1
EMULATION_STEP_NS = 1_000_000


class ModbusServer:
    """The example's server, with a second client that observes the pump's speed command."""

    def __init__(self, process):
        self.process, port = process, int(process.stdout.readline())
        self.environment = os.environ | {"MODBUS_HOST": "127.0.0.1", "MODBUS_PORT": str(port)}
        self.client = ModbusTcpClient("127.0.0.1", port=port, timeout=10)

    def read_speed(self):
        return self.client.read_holding_registers(SPEED_REGISTER).registers[0]

    def measure_time_to_safe(self, send_signal):
        """Call `send_signal` while the pump runs, and return the seconds until its command is 0."""
        wait_until(self.read_speed)
        start_s = time.monotonic()
        send_signal()
        wait_until(lambda: not self.read_speed())
        return time.monotonic() - start_s


@contextmanager
def run_modbus_server():
    command = [sys.executable, DEVICE_EXAMPLES / "modbus_server.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            server = ModbusServer(process)
            with server.client:
                yield server
        finally:
            process.kill()


@contextmanager
def serve_on_pty(respond):
    """Yield the name of a pty, whose far end passes what it receives to `respond` and sends back the result."""
    master, slave = os.openpty()
    tty.setraw(slave)
    is_done = threading.Event()

    def serve_requests():
        while not is_done.is_set():
            if select.select([master], [], [], 0.02)[0]:
                os.write(master, respond(os.read(master, 200)))

    thread = threading.Thread(target=serve_requests)
    thread.start()
    try:
        yield os.ttyname(slave)
    finally:
        is_done.set()
        thread.join()
        os.close(master)
        os.close(slave)


def serve_sketch_on_pty(elf):
    """The emulated Uno runs from each request until it has answered, or for a second."""
    uno = UnoEmulator(elf)

    def run_uno(data):
        uno.time_ns += EMULATION_STEP_NS
        return uno.exchange(data)

    output = bytearray().join(run_uno(b"") for _ in range(10))  # its banner

    def respond(request):
        response = run_uno(request)
        for _ in range(1000):
            if response.endswith(b"\n") or not request.endswith(b"\n"):
                break
            response += run_uno(b"")
        return output.take_bytes() + response

    return serve_on_pty(respond)
