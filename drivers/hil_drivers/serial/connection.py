"""Serial ports, through pyserial, and the handshake and blocking requests of a connection to a board."""

import errno
import os
import secrets
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Protocol

import numpy as np
import serial

from hil_drivers.clock import monotonic_ns
from hil_drivers.errors import InputError, RigError
from hil_drivers.serial.codec import (
    BoardDescriptor,
    decode_board_descriptor,
    decode_channel_count,
    pack_floats,
)
from hil_drivers.serial.protocol import (
    RETRY_INTERVAL_NS,
    BoardRequest,
    BoardSession,
    MessageType,
    PingExchange,
)

if sys.platform == "win32":
    PORT_ERRORS = (OSError,)
else:
    import termios

    PORT_ERRORS = (OSError, termios.error)

DEFAULT_BAUDS = 1_000_000, 500_000  # tried in turn; a CP2102 bridge supports only the second
BAUD_TRIAL_NS = 250_000_000  # three HELLO requests at each
READ_TIMEOUT_S = 0.01  # bounds the delay of a retransmission or a stop
WRITE_TIMEOUT_S = 0.15  # longer than the default watchdog timeout, so the outputs are safe when it expires
MAX_DRAIN_POLLS = 5  # of READ_TIMEOUT_S each, while closing
BUFFER_BYTES = 1 << 16
HELLO_TIMEOUT_S = 5.0  # an Arduino's bootloader ignores input for up to 2 s
INITIAL_PING_COUNT = 5  # their median round trip tolerates two outliers
PERSISTENT_NAME_DIRECTORY = Path("/dev/serial/by-id")
FD_SETSIZE = 1024  # on POSIX, `select` accepts only file descriptors below this

DISCONNECTED_MESSAGE = "the port was disconnected, so the board's watchdog stops the rig; check the cable"
PORT_BUSY_MESSAGE = "the port is in use by another program; close that program"


class Port(Protocol):
    """A byte stream to a board, and the clock for its timeouts."""

    name: str

    def get_time_ns(self) -> int: ...

    def read(self, wait: bool = False) -> bytes:
        """Return the received bytes. With `wait`, block for a short timeout if there are none."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...


def list_serial_ports() -> dict[str, str]:
    """Return each port's description by its name, the persistent name if it has one. No port is opened."""
    # Not a `lazy import`: a real-time process would resolve it, and it loads system libraries.
    from serial.tools.list_ports import comports

    persistent_names = {str(path.resolve()): str(path) for path in PERSISTENT_NAME_DIRECTORY.glob("*")}
    return {persistent_names.get(port.device, port.device): port.description for port in sorted(comports())}


class SerialPort:
    """A `Port` on a serial device, opened for exclusive access. I/O errors become RigError.

    Without `baud`, the handshake alternates between DEFAULT_BAUDS until the board replies.
    """

    def __init__(self, name: str, baud: int | None = None) -> None:
        self.name, self._write_timed_out = name, False
        try:
            self._serial = serial.Serial(
                name, timeout=READ_TIMEOUT_S, write_timeout=WRITE_TIMEOUT_S, exclusive=True
            )
        except (ValueError, *PORT_ERRORS) as error:
            raise RigError(f"{name}: {_format_open_error(error)}") from error
        if sys.platform != "win32" and self._serial.fileno() >= FD_SETSIZE:  # pyserial uses `select`
            self._serial.close()
            raise RigError(f"{name}: a process with {FD_SETSIZE} open files cannot use a port; close some")
        with suppress(NotImplementedError, ValueError, *PORT_ERRORS):  # not every driver supports these
            self._configure_driver()
        self._baud_candidates = cycle([baud] if baud else DEFAULT_BAUDS)
        self._set_baud(next(self._baud_candidates))

    def select_next_baud(self) -> None:
        """Switch to the next candidate baud rate. One that the port does not support is skipped."""
        if (baud := next(self._baud_candidates)) != self._serial.baudrate:
            with suppress(ValueError, NotImplementedError, *PORT_ERRORS):
                self._serial.baudrate = baud

    def get_time_ns(self) -> int:
        return monotonic_ns()

    def read(self, wait: bool = False) -> bytes:
        try:
            data: bytes = self._serial.read(1) if wait else b""
            while len(data) < BUFFER_BYTES and (byte_count := self._serial.in_waiting):
                data += self._serial.read(byte_count)
        except PORT_ERRORS as error:
            raise RigError(DISCONNECTED_MESSAGE) from error
        return data

    def write(self, data: bytes) -> None:
        """Raise on the second consecutive timeout: pyserial also reports one if this process was suspended."""
        previous_timed_out, self._write_timed_out = self._write_timed_out, False
        try:
            self._serial.write(data)
        except serial.SerialTimeoutException as error:
            self._write_timed_out = True
            if previous_timed_out:
                raise RigError(
                    "the board stopped reading; reset it, and check that its loop never blocks"
                ) from error
        except PORT_ERRORS as error:
            raise RigError(DISCONNECTED_MESSAGE) from error

    def close(self) -> None:
        """Close the port. Unsent bytes are discarded after a timeout, or closing could block indefinitely."""
        if not self._serial.is_open:
            return
        with suppress(*PORT_ERRORS):
            if not any(self._has_drained() for _ in range(MAX_DRAIN_POLLS)):
                self._serial.reset_output_buffer()
        with suppress(*PORT_ERRORS):
            self._serial.close()

    def _has_drained(self) -> bool:
        if self._serial.out_waiting:
            time.sleep(READ_TIMEOUT_S)
        return not self._serial.out_waiting

    def _configure_driver(self) -> None:
        if sys.platform == "win32":
            self._serial.set_buffer_size(BUFFER_BYTES)  # the default of 4 KiB holds about 0.1 s
        else:
            settings = termios.tcgetattr(self._serial.fileno())
            settings[2] &= ~termios.HUPCL  # keep DTR asserted, so that reopening does not reset the board
            termios.tcsetattr(self._serial.fileno(), termios.TCSANOW, settings)
            self._serial.set_low_latency_mode(True)

    def _set_baud(self, baud: int) -> None:
        """Call this last: macOS sets a high baud rate outside termios, and any termios change resets it."""
        try:
            self._serial.baudrate = baud
        except (ValueError, OverflowError, NotImplementedError, *PORT_ERRORS) as error:
            if _get_errno(error) != errno.ENOTTY:  # a pty on macOS has no baud rate
                self.close()
                raise InputError(
                    f"{self.name}: the port does not support {baud:,} baud; change plant.baud and the firmware"
                ) from error


def _get_errno(error: BaseException) -> object:
    """Return the errno of `error`, or of the exception that pyserial wrapped in it."""
    cause = error.__context__ if isinstance(error, serial.SerialException) else error
    return cause.args[0] if cause and cause.args else None


def _format_open_error(error: Exception) -> str:
    error_number = _get_errno(error)
    is_locked_on_windows = "PermissionError" in str(error)  # pyserial gives only the text there
    if error_number in (errno.EAGAIN, errno.EBUSY) or is_locked_on_windows:
        return PORT_BUSY_MESSAGE
    if error_number == errno.EACCES:
        return "permission denied; join the group that owns the port, often dialout"
    reason = os.strerror(error_number) if isinstance(error_number, int) else str(error)
    if error_number in (errno.ENOTTY, errno.EISDIR):
        reason = "not a serial port"
    return f"cannot open the port ({reason}); available ports: {', '.join(list_serial_ports()) or 'none'}"


class BoardConnection:
    """A session with a board. Connecting disarms the board, and closes `port` if it fails.

    The blocking requests send no heartbeats, so they are only for a board whose outputs are not armed.

    Attributes
    ----------
    round_trip_s : The median round-trip time of the initial pings.
    host_minus_board_ns : The clock offset, from the ping with the shortest round trip.
    """

    def __init__(self, port: Port, hello_timeout_s: float = HELLO_TIMEOUT_S) -> None:
        self.port = port
        self.session = BoardSession(1 + secrets.randbelow(0xFFFFFFFF))
        try:
            with self.prefix_errors():
                self.descriptor = self._connect(port.get_time_ns() + round(hello_timeout_s * 1e9))
                exchanges = [self._measure_ping() for _ in range(INITIAL_PING_COUNT)]
        except BaseException:
            port.close()
            raise
        self.round_trip_s = 1e-9 * median(t4 - t1 for t1, _, t4 in exchanges)
        t1, board_us, t4 = min(exchanges, key=lambda exchange: exchange.received_ns - exchange.sent_ns)
        self.host_minus_board_ns = (t1 + t4) // 2 - 1000 * board_us

    @contextmanager
    def prefix_errors(self) -> Iterator[None]:
        """Prefix the port's name to the message of a RigError."""
        try:
            yield
        except RigError as error:
            has_prefix = str(error).startswith(f"{self.port.name}: ")
            raise RigError(str(error) if has_prefix else f"{self.port.name}: {error}") from error

    def receive_bytes(self, wait: bool = False) -> None:
        data = self.port.read(wait)
        self.session.receive_bytes(data, self.port.get_time_ns())

    def wait_for_reply(self, request: BoardRequest) -> bytes:
        """Block until `request` has its reply, and return the reply's body."""
        with self.prefix_errors():
            while request.reply is None:
                self._exchange_bytes()
        return request.reply

    def send_request(self, message_type: MessageType, body: bytes = b"") -> bytes:
        """Send a request, block until the board replies, and return the reply's body."""
        return self.wait_for_reply(self.session.queue_request(message_type, body))

    def read_sensors(self) -> list[float]:
        """Return the latest reading of each sensor. The outputs stay safe."""
        readings: list[float] = np.frombuffer(self.send_request(MessageType.READ), "<f4").tolist()
        return readings

    def zero_sensors(self, pose: Mapping[str, float]) -> None:
        """Define the present position of each relative sensor as its value in `pose`, or else as 0."""
        self.send_request(
            MessageType.ZERO, pack_floats([pose.get(sensor.name, 0.0) for sensor in self.descriptor.sensors])
        )

    def close(self) -> None:
        with suppress(RigError):
            self.port.write(self.session.encode_stop())
        self.port.close()

    def _exchange_bytes(self) -> None:
        if data := self.session.encode_due_request(self.port.get_time_ns()):
            self.port.write(data)
        self.receive_bytes(wait=True)

    def _connect(self, deadline_ns: int) -> BoardDescriptor:
        next_baud_ns = self.port.get_time_ns() + BAUD_TRIAL_NS
        while (hello := self.session.hello_request.reply) is None:
            if (now_ns := self.port.get_time_ns()) > deadline_ns:
                raise RigError(_format_hello_timeout(self.session.skipped_bytes))
            if now_ns > next_baud_ns and isinstance(self.port, SerialPort):
                self.port.select_next_baud()
                next_baud_ns = now_ns + BAUD_TRIAL_NS
            self._exchange_bytes()
        return decode_board_descriptor(
            hello,
            [self.send_request(MessageType.DESCRIBE, bytes([i])) for i in range(decode_channel_count(hello))],
        )

    def _measure_ping(self) -> PingExchange:
        retry_ns = 0
        while not self.session.ping_exchanges:
            if (now_ns := self.port.get_time_ns()) >= retry_ns:
                self.port.write(self.session.encode_ping(now_ns))
                retry_ns = now_ns + RETRY_INTERVAL_NS
            self.receive_bytes(wait=True)
        return self.session.ping_exchanges.pop()


def _format_hello_timeout(invalid_byte_count: int) -> str:
    received = f"{invalid_byte_count} invalid bytes" if invalid_byte_count else "no data"
    return (
        f"no board replied (received {received}); check the port name, that the firmware is flashed, "
        "and that --baud or plant.baud matches the firmware"
    )
