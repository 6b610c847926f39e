"""The command socket of a real-time run: `hil set`, `inject`, `status` and `stop`, and a handle's calls.

A request is a bus message or one of the words below. The reply to STATUS is a `LiveStatus` in msgpack. Any other reply
is empty, or else an error message. The client imports no NumPy, so that `hil stop` starts quickly.
"""

import os
from collections import deque
from itertools import count
from pathlib import Path

import msgspec
import zmq

from hil_controller.common.live_status import LiveStatus
from hil_controller.runtime.transport import (
    IPC_SCHEME,
    Bus,
    bind_socket,
    connect_socket,
    get_socket_directory,
)
from hil_drivers.errors import InputError, RigError
lazy from hil_controller.messages import (
    EndCommand,
    Message,
    PlantStatus,
    StatusReply,
    StatusRequest,
    decode_message,
    encode_message,
)
lazy from hil_controller.runtime.context import RuntimeContext

COMMAND_ADDRESS_FILE = "door"  # in the run directory, for the duration of the run
STATUS, STOP, END = b"status", b"stop", b"end"
COMMAND_TIMEOUT_MS = 5000
POLL_INTERVAL_MS = 50  # at which a waiting client checks that the run still exists
LINGER_MS = 100  # for the last replies
MAX_DEFERRED_REQUESTS = 100  # older ones are dropped; their clients have timed out
UNCONFIRMED_STOP_MESSAGE = (
    b"the plant process ended without confirming the safe outputs; check the rig, and the run's summary"
)

type Envelope = list[bytes]  # the frames that route a reply to its client


class RunNotActiveError(InputError):
    """No real-time run is writing the run directory."""


class CommandServer:
    """The launcher's end. A request that waits for the plant node delays no other request."""

    def __init__(self, bus: Bus, address: str, context: RuntimeContext) -> None:
        self._bus, self._context = bus, context
        self._socket = bus.context.socket(zmq.ROUTER)
        self._socket.linger = LINGER_MS
        bind_socket(self._socket, address)
        self.fd = int(self._socket.fileno())  # edge-triggered; call `serve_commands` before waiting on it
        self._phase, self._request_ids = "starting", count()
        self._early_requests: deque[tuple[Envelope, bytes]] = deque(maxlen=MAX_DEFERRED_REQUESTS)
        self._status_clients: deque[tuple[int, Envelope]] = deque(maxlen=MAX_DEFERRED_REQUESTS)
        self._stop_clients: deque[Envelope] = deque(maxlen=MAX_DEFERRED_REQUESTS)
        self._address_path = context.run_directory / COMMAND_ADDRESS_FILE
        self._address_path.write_bytes(os.fsencode(address))

    def handle_message(self, message: Message) -> None:
        """Process a message from the bus."""
        if isinstance(message, StatusReply):
            while self._status_clients and self._status_clients[0][0] <= message.request_id:
                self._send_reply(self._status_clients.popleft()[1], msgspec.msgpack.encode(message.status))
        elif isinstance(message, PlantStatus):
            self._phase = message.phase
            while self._early_requests:
                self._serve_request(*self._early_requests.popleft())
            if message.phase == "done":
                self._release_clients()

    def serve_commands(self) -> None:
        """Serve the queued requests."""
        while self._socket.poll(0):
            *envelope, request = self._socket.recv_multipart()
            self._serve_request(envelope, request)

    def close(self) -> None:
        """Call it once the nodes have exited."""
        self._address_path.unlink(missing_ok=True)
        self._release_clients(b"" if self._phase == "starting" else UNCONFIRMED_STOP_MESSAGE)
        self._socket.close()

    def _serve_request(self, envelope: Envelope, request: bytes) -> None:
        if request == STATUS and self._phase == "starting":
            self._send_reply(envelope, msgspec.msgpack.encode(LiveStatus(phase="starting")))
        elif request == STATUS:
            self._status_clients.append((request_id := next(self._request_ids), envelope))
            self._bus.publish_message(StatusRequest(request_id=request_id))
        elif request == END and self._phase in ("operate", "shutdown"):
            self._bus.publish_message(EndCommand())
            self._send_reply(envelope, b"")
        elif request in (STOP, END):
            self._stop_clients.append(envelope)
            if self._phase != "done":
                self._context.request_stop()
        elif self._phase == "starting":
            self._early_requests.append((envelope, request))
        else:
            self._send_reply(envelope, self._publish_command(request).encode())
        if self._phase == "done":
            self._release_clients()

    def _publish_command(self, frame: bytes) -> str:
        """Publish the message in `frame` if it is a valid command; otherwise return the error message."""
        if self._phase == "done":
            return "the run has ended"
        try:
            message = decode_message(frame)
            self._context.validate_command(message)
        except ValueError as error:
            return str(error)
        self._bus.publish_message(message)
        return ""

    def _release_clients(self, stop_error: bytes = b"") -> None:
        while self._stop_clients:
            self._send_reply(self._stop_clients.popleft(), stop_error)
        while self._status_clients:
            self._send_reply(
                self._status_clients.popleft()[1], msgspec.msgpack.encode(LiveStatus(phase="done"))
            )

    def _send_reply(self, envelope: Envelope, reply: bytes) -> None:
        self._socket.send_multipart([*envelope, reply])


class CommandClient:
    """A connection to the real-time run that is writing `run_directory`.

    Every method raises RunNotActiveError if there is none, and RigError if it does not reply.
    """

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory
        address = self._read_address()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.REQ)
        self._socket.req_relaxed = self._socket.req_correlate = 1  # allows a request after an unanswered one
        connect_socket(self._socket, address)

    def send_command(self, message: Message) -> None:
        """Send a setpoint change or a fault. Raises InputError if the run rejects it."""
        if error_message := self._send_request(encode_message(message)):
            raise InputError(error_message.decode())

    def get_status(self) -> LiveStatus:
        return msgspec.msgpack.decode(self._send_request(STATUS), type=LiveStatus)

    def stop_run(self) -> None:
        """Set the safe outputs at once, and return when the plant node has done so."""
        self._send_stop_request(STOP)

    def end_run(self) -> None:
        """End the operate phase, so that the shutdown phase begins. In an earlier phase, stop the run."""
        self._send_stop_request(END)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _read_address(self) -> str:
        try:
            address = os.fsdecode((self._run_directory / COMMAND_ADDRESS_FILE).read_bytes())
        except OSError:
            address = ""
        if not (address.startswith(IPC_SCHEME) and get_socket_directory(address).exists()):
            raise RunNotActiveError(
                f"{self._run_directory}: no bench is running there; "
                "specify the directory of a real-time run in progress"
            )
        return address

    def _send_stop_request(self, request: bytes) -> None:
        if error_message := self._send_request(request):
            raise RigError(f"{self._run_directory}: {error_message.decode()}")

    def _send_request(self, request: bytes) -> bytes:
        self._socket.send(request)
        for _ in range(COMMAND_TIMEOUT_MS // POLL_INTERVAL_MS):
            if self._socket.poll(POLL_INTERVAL_MS):
                return self._socket.recv()
            try:
                self._read_address()
            except RunNotActiveError:
                if not self._socket.poll(LINGER_MS):  # the last replies follow the removal of the address
                    raise
        raise RigError(
            f"{self._run_directory}: no reply within {COMMAND_TIMEOUT_MS} ms; check that the bench is still running"
        )
