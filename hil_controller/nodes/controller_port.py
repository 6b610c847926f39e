"""A controller under test in firmware: the controller line protocol on a serial port."""

import time

from msgspec import Struct
lazy import serial

from hil_controller.nodes.controller_program import (
    FIRST_RESPONSE_TIMEOUT_S,
    MAX_LINE_BYTES,
    RESPONSE_TIMEOUT_S,
    LineController,
)
from hil_drivers.clock import monotonic_s
from hil_drivers.errors import InputError, RigError

SETUP_ONLY_IMPORTS = ("serial",)

READ_TIMEOUT_S = 0.05  # the resolution of a response timeout
COMMENT_PREFIX = b"#"


class PortSettings(Struct, frozen=True):
    name: str
    baud: int
    boot_time_s: float  # output within this time after opening the port is discarded


class ControllerPort(LineController):
    """Each request waits for its response, so in virtual time the plant and the firmware run in lockstep."""

    OTHER_OUTPUT_HINT = "start any other line with #; check also controller.baud and controller.boot_time"

    def __init__(self, settings: PortSettings, control_count: int) -> None:
        self._name, self._control_count = settings.name, control_count
        self._timeout_s, self._buffer = FIRST_RESPONSE_TIMEOUT_S, b""
        try:
            self._port = serial.Serial(
                settings.name,
                settings.baud,
                timeout=READ_TIMEOUT_S,
                write_timeout=RESPONSE_TIMEOUT_S,
                exclusive=True,
            )
            time.sleep(settings.boot_time_s)
            self._port.read(self._port.in_waiting)
        except (OSError, ValueError) as error:
            raise InputError(
                f"controller.port: {error}; choose a port from `hil ports` that no other program uses"
            ) from error

    def request_line(self, request: bytes) -> bytes:
        try:
            self._port.write(request + b"\n")
            return self._read_response()
        except OSError as error:
            raise RigError(
                f"controller.port: {self._name}: {error}; check the board and its cable"
            ) from error

    def close(self) -> None:
        self._port.close()

    def _read_response(self) -> bytes:
        """Return the next line that is neither empty nor a comment."""
        deadline_s = monotonic_s() + self._timeout_s
        while monotonic_s() < deadline_s and len(self._buffer) < MAX_LINE_BYTES:
            if b"\n" not in self._buffer:
                self._buffer += self._port.read(self._port.in_waiting or 1)
                continue
            line, _, self._buffer = self._buffer.partition(b"\n")
            if line.strip() and not line.startswith(COMMENT_PREFIX):
                self._timeout_s = RESPONSE_TIMEOUT_S
                return line
        raise RigError(
            f"the controller on {self._name} gave no answer in {self._timeout_s:g} s; check controller.baud and "
            "controller.boot_time, and that the firmware ends each answer with a newline"
        )
