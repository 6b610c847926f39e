"""The host's side of the serial protocol: framing and the session state machine. It does no I/O.

A frame is a message and its CRC-32, encoded with COBS and terminated by a zero byte. The session ID seeds the
CRC, so a frame from another session fails the check.

Requests are sent one at a time, and retransmitted until the board replies. The other messages have no reply,
and are never queued behind a request. docs/reference/serial_protocol.md has the byte layouts.
"""

import struct
from collections import deque
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple
from zlib import crc32

from cobs import cobs

from hil_drivers.errors import RigError
from hil_drivers.rig import Mode

CRC_BYTES = 4
FRAME_OVERHEAD_BYTES = CRC_BYTES + 2  # with the COBS code byte and the delimiter
MAX_FRAME_BYTES = 254  # COBS adds exactly one byte up to this length

RETRY_INTERVAL_NS = 100_000_000  # over three round trips through a USB adapter with a 16 ms latency timer
MAX_REQUEST_ATTEMPTS = 30  # 3 s
MAX_UNANSWERED_PINGS = 16  # about 1 s

REPLY, STATUS, SAMPLE, NO_SESSION = range(0x81, 0x85)  # the types of the board's messages
HEARTBEAT_BYTES = 5 + FRAME_OVERHEAD_BYTES  # frame length without the excitation rows
TRAJECTORY_BYTES = 3 + FRAME_OVERHEAD_BYTES  # frame length without the rows
PING_BYTES = 3 + FRAME_OVERHEAD_BYTES
STATUS_BYTES = 22 + FRAME_OVERHEAD_BYTES
SAMPLE_BYTES = 10 + FRAME_OVERHEAD_BYTES  # frame length without the values
WRITE_BYTES = 4 + FRAME_OVERHEAD_BYTES  # frame length without the table data

_REPLY = struct.Struct("<xBB3BI")
_STATUS = struct.Struct("<xHIH3BIIH")


REFLASH_HINT = "flash the firmware from `hil firmware` again"


def encode_frame(message: bytes, session_id: int) -> bytes:
    """Return COBS(`message`, CRC-32) and the delimiter."""
    encoded: bytes = cobs.encode(message + crc32(message, session_id).to_bytes(CRC_BYTES, "little"))
    return encoded + b"\0"


def decode_frame(frame: bytes, session_id: int) -> bytes:
    """Return the message in `frame`, which has no delimiter; b"" unless it is a valid frame of this session."""
    try:
        body: bytes = cobs.decode(frame)
    except cobs.DecodeError:
        return b""
    message = body[:-CRC_BYTES]
    return message if crc32(message, session_id) == int.from_bytes(body[-CRC_BYTES:], "little") else b""


class FrameSplitter:
    """Splits a byte stream at the delimiters. It buffers at most MAX_FRAME_BYTES."""

    def __init__(self) -> None:
        self._partial_frame = b""

    def split_frames(self, data: bytes) -> list[bytes]:
        *frames, partial_frame = (self._partial_frame + data).split(b"\0")
        self._partial_frame = partial_frame[:MAX_FRAME_BYTES]
        return [frame for frame in frames if 0 < len(frame) < MAX_FRAME_BYTES]


class MessageType(IntEnum):
    """The types of the host's messages."""

    HELLO = 1
    PING = 2
    HEARTBEAT = 3
    EXTERNAL_COMMAND = 4
    STOP = 5
    DESCRIBE = 6
    READ = 7
    ZERO = 8
    WRITE = 9
    CONFIGURE = 10
    LOAD = 11
    ARM = 12
    SET_REFERENCE = 13
    STEP = 14
    TRAJECTORY = 15


class Cause(IntEnum):
    """The board's codes for the cause of a fallback or stop. `RigStatus.cause` uses the lowercase names."""

    NONE = 0
    NEAR = 1
    LIMIT = 2
    STALE = 3
    OUTPUT = 4
    WATCHDOG = 5
    SENSOR_LIMIT = 6
    JUMP = 7
    FROZEN = 8
    NO_RESPONSE = 9
    WRONG_WAY = 10
    OSCILLATION = 11


REQUEST_ERRORS = {
    1: f"the message is malformed; {REFLASH_HINT}",
    2: "the request is invalid in the board's mode; restart the run",
    3: "the data exceed the board's capacity; increase the sizes in hil_sizes.h",
    4: "the sensors are not zeroed; check that each gives a reading, and run again with --zero",
}


class BoardState(NamedTuple):
    """The fields that each REPLY and STATUS reports."""

    mode: Mode = Mode.IDLE
    cause: Cause = Cause.NONE
    channel: int = 0
    version: int = 0


class PingExchange(NamedTuple):
    """The timestamps of a PING and of the STATUS that answers it."""

    sent_ns: int  # on the host's clock
    board_us: int
    received_ns: int


@dataclass
class BoardRequest:
    """A queued request. `reply` is None until the board has replied."""

    message_type: MessageType
    body: bytes = b""
    reply: bytes | None = None
    attempt_count: int = 0
    sent_ns: int = 0


class BoardSession:
    """The protocol state of one session. The caller removes the items of `sample_messages` and `ping_exchanges`."""

    def __init__(self, session_id: int) -> None:
        self.session_id = session_id
        self.hello_request = BoardRequest(MessageType.HELLO)
        self.state = BoardState()
        self.sample_messages: list[bytes] = []
        self.ping_exchanges: list[PingExchange] = []
        self.missed_tick_count = self.max_tick_duration_us = 0
        self.skipped_bytes = 0  # received, but not part of a valid frame of this session
        self._splitter = FrameSplitter()
        self._requests = deque([self.hello_request])
        self._sequence = self._heartbeat_count = self._ping_token = 0
        self.max_unanswered_pings = MAX_UNANSWERED_PINGS
        self._pending_pings: dict[int, int] = {}  # token -> send time in ns, for the unanswered pings

    @property
    def has_pending_requests(self) -> bool:
        return bool(self._requests)

    def queue_request(self, message_type: MessageType, body: bytes = b"") -> BoardRequest:
        self._requests.append(BoardRequest(message_type, body))
        return self._requests[-1]

    def replace_request(self, message_type: MessageType, body: bytes) -> None:
        """Queue a request. It replaces the last queued one if that has the same type and was not yet sent."""
        if (
            self._requests
            and self._requests[-1].message_type is message_type
            and not self._requests[-1].attempt_count
        ):
            self._requests.pop()
        self.queue_request(message_type, body)

    def queue_upload(
        self, message_type: MessageType, table: bytes, frame_bytes: int, flags: bytes = b""
    ) -> BoardRequest:
        """Queue WRITE requests that transfer `table`, and return the request that commits it."""
        chunk_bytes = frame_bytes - WRITE_BYTES
        for offset in range(0, len(table), chunk_bytes):
            self.queue_request(
                MessageType.WRITE, struct.pack("<H", offset) + table[offset : offset + chunk_bytes]
            )
        return self.queue_request(message_type, struct.pack("<H", len(table)) + flags)

    def encode_due_request(self, now_ns: int) -> bytes:
        """Return the frame of the oldest request if it is due, or else b"". HELLO has no retry limit."""
        if not self._requests:
            return b""
        request = self._requests[0]
        if request.attempt_count and now_ns < request.sent_ns + RETRY_INTERVAL_NS:
            return b""
        request.attempt_count, request.sent_ns = request.attempt_count + 1, now_ns
        if request is self.hello_request:
            return b"\0" + encode_frame(struct.pack("<BI", MessageType.HELLO, self.session_id), 0)
        if request.attempt_count > MAX_REQUEST_ATTEMPTS:
            raise RigError(
                f"the board did not reply to {request.message_type.name}; check its cable and power"
            )
        return encode_frame(bytes([request.message_type, self._sequence]) + request.body, self.session_id)

    def encode_heartbeat(self, first_tick: int = 0, rows: bytes = b"") -> bytes:
        """Return a HEARTBEAT frame with the excitation `rows` for the ticks from `first_tick` on."""
        self._heartbeat_count += 1
        header = struct.pack(
            "<BHH", MessageType.HEARTBEAT, self._heartbeat_count & 0xFFFF, first_tick & 0xFFFF
        )
        return encode_frame(header + rows, self.session_id)

    def encode_trajectory(self, first_tick: int, rows: bytes) -> bytes:
        """Return a TRAJECTORY frame with `rows` for the ticks from `first_tick` on."""
        return encode_frame(
            struct.pack("<BH", MessageType.TRAJECTORY, first_tick & 0xFFFF) + rows, self.session_id
        )

    def encode_ping(self, now_ns: int) -> bytes:
        """Return a PING frame. The timeout counts pings, not time, so a suspended host does not trigger it."""
        if len(self._pending_pings) >= self.max_unanswered_pings:
            raise RigError(
                f"the board did not reply to {self.max_unanswered_pings} pings; check its cable and power"
            )
        self._ping_token = self._ping_token % 0xFFFF + 1
        self._pending_pings[self._ping_token] = now_ns
        return encode_frame(struct.pack("<BH", MessageType.PING, self._ping_token), self.session_id)

    def encode_external_command(self, values: bytes) -> bytes:
        return encode_frame(bytes([MessageType.EXTERNAL_COMMAND]) + values, self.session_id)

    def encode_stop(self) -> bytes:
        """Discard the queued requests and return a STOP frame. The leading zero ends any partial frame."""
        self._requests.clear()
        return b"\0" + encode_frame(bytes([MessageType.STOP]), self.session_id)

    def receive_bytes(self, data: bytes, now_ns: int) -> None:
        """Process the bytes that arrived at `now_ns`. Raise RigError on a reboot or a rejected request."""
        self.skipped_bytes += len(data)
        for frame in self._splitter.split_frames(data):
            if message := decode_frame(frame, self.session_id):
                self.skipped_bytes -= len(frame) + 1
                self._handle_message(message, now_ns)
            elif self.hello_request.reply is not None and decode_frame(frame, 0) == bytes([NO_SESSION]):
                raise RigError("the board rebooted, which set its safe outputs; check its power supply")

    def _handle_message(self, message: bytes, now_ns: int) -> None:
        if message[0] == SAMPLE:
            self.sample_messages.append(message)
        elif message[0] == STATUS and len(message) >= _STATUS.size:
            token, low_us, high_us, *state, self.missed_tick_count, self.max_tick_duration_us = (
                _STATUS.unpack_from(message)
            )
            self._set_state(*state)
            if (sent_ns := self._pending_pings.get(token)) is not None:
                self.ping_exchanges.append(PingExchange(sent_ns, high_us << 32 | low_us, now_ns))
                self._pending_pings = {key: ns for key, ns in self._pending_pings.items() if ns > sent_ns}
        elif message[0] == REPLY and len(message) >= _REPLY.size:
            sequence, result, *state = _REPLY.unpack_from(message)
            self._set_state(*state)
            if self._requests and self._requests[0].attempt_count and sequence == self._sequence:
                self._complete_request(result, message[_REPLY.size :])

    def _set_state(self, mode: int, cause: int, channel: int, version: int) -> None:
        try:
            self.state = BoardState(Mode(mode), Cause(cause), channel, version)
        except ValueError:
            raise RigError(
                f"the board reports unknown mode {mode} or cause {cause}; {REFLASH_HINT}"
            ) from None

    def _complete_request(self, result: int, body: bytes) -> None:
        request = self._requests.popleft()
        request.reply, self._sequence = body, self._sequence % 0xFF + 1
        if result and self.state.mode is not Mode.STOPPED:  # the cause of a stop is more specific
            reason = REQUEST_ERRORS.get(result, REQUEST_ERRORS[1])
            raise RigError(f"the board rejected {request.message_type.name}: {reason}")
