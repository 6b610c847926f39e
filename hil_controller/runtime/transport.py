"""The ZeroMQ sockets of a real-time run: their addresses, and the message bus.

All addresses are ipc paths in a directory that only the user can read. Where ZeroMQ has no ipc transport, as on
Windows, each path is hashed to a loopback TCP address, and peers need the CURVE key in that directory.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import tempfile
lazy from hashlib import sha256

import zmq
from msgspec import Struct

from hil_drivers.errors import InputError
lazy from hil_controller.messages import Message, decode_message, encode_message

SETUP_ONLY_IMPORTS = "tempfile", "sha256"

HAS_IPC = zmq.has("ipc")
IPC_SCHEME = "ipc://"
KEY_FILE = "key"  # in the socket directory
FIRST_TCP_PORT = 24_000  # of 256 ports, below the ephemeral range
MAX_SOCKET_DIRECTORY_BYTES = 98  # leaves 5 bytes for the name, within the 103 that macOS allows
FALLBACK_TEMPORARY_DIRECTORIES = "/tmp", "/var/tmp"

# Messages queued for a stalled subscriber; later ones are dropped, which `seq` shows.
HIGH_WATER_MARK = 10_000
MAX_MESSAGE_BYTES = 64 << 20
RECONNECT_MS = 10  # bounds the startup delay if a subscriber connects before its publisher binds
LINGER_MS = 200  # timeout for the unsent messages at shutdown

SUBSCRIBE_PREFIX = b"\x01"  # of the frame that an XPUB socket receives for each subscription
_EVENTS, _POLLIN, _DONTWAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)  # enums are slow

type Socket = zmq.Socket[bytes]


@contextmanager
def create_socket_directory() -> Iterator[str]:
    """Yield a private temporary directory. If TMPDIR is too long for a socket path, it is created elsewhere."""
    parents = tempfile.gettempdir(), os.environ.get("XDG_RUNTIME_DIR"), *FALLBACK_TEMPORARY_DIRECTORIES
    for parent in filter(None, parents):
        try:
            temporary_directory = tempfile.TemporaryDirectory(prefix="hil-", dir=parent)
        except OSError:
            continue
        with temporary_directory as directory:
            if not HAS_IPC:
                Path(directory, KEY_FILE).write_bytes(zmq.curve_keypair()[1])
            elif len(os.fsencode(directory)) > MAX_SOCKET_DIRECTORY_BYTES:
                continue
            yield directory
            return
    raise InputError(f"{parents[0]}: cannot create sockets there; set TMPDIR to a short, writable path")


def get_socket_directory(address: str) -> Path:
    return Path(address.removeprefix(IPC_SCHEME)).parent


def bind_socket(socket: Socket, address: str) -> None:
    socket.bind(address if HAS_IPC else _configure_tcp_fallback(socket, address, is_server=True))


def connect_socket(socket: Socket, address: str) -> None:
    socket.connect(address if HAS_IPC else _configure_tcp_fallback(socket, address, is_server=False))


def _configure_tcp_fallback(socket: Socket, address: str, *, is_server: bool) -> str:
    """Set the CURVE keys of `socket`, and return the TCP address that replaces the ipc `address`."""
    secret_key = (get_socket_directory(address) / KEY_FILE).read_bytes()
    socket.curve_secretkey = secret_key
    if is_server:
        socket.curve_server = True
    else:
        socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(secret_key)
    digest = sha256(address.encode()).digest()
    return f"tcp://127.{digest[0]}.{digest[1]}.{1 + digest[2] % 254}:{FIRST_TCP_PORT + digest[3]}"


class BusEndpoints(Struct, frozen=True):
    """The addresses and subscriptions of one process."""

    address: str  # of its own publisher socket
    publisher_addresses: tuple[str, ...]
    topics: tuple[str, ...]
    expected_subscription_count: int  # the total over all its subscribers
    external_subscriber_address: str | None = None


class Bus:
    """One process's publisher and subscriber sockets. There is no broker.

    `incoming_fd` and `subscription_fd` are edge-triggered. Exhaust `receive_frames`, or call
    `has_all_subscriptions`, before waiting on them.
    """

    def __init__(self, endpoints: BusEndpoints) -> None:
        self.context = zmq.Context()
        self.context.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self.context.setsockopt(zmq.LINGER, 0)
        publisher = self._publisher = self.context.socket(zmq.XPUB)
        subscriber = self._subscriber = self.context.socket(zmq.SUB)
        publisher.sndhwm = subscriber.rcvhwm = HIGH_WATER_MARK
        publisher.xpub_verbose, publisher.linger = 1, LINGER_MS
        subscriber.reconnect_ivl = publisher.reconnect_ivl = RECONNECT_MS
        bind_socket(publisher, endpoints.address)
        if endpoints.external_subscriber_address:
            connect_socket(publisher, endpoints.external_subscriber_address)
        for topic in endpoints.topics:
            subscriber.subscribe(topic)
        for address in endpoints.publisher_addresses:
            connect_socket(subscriber, address)
        self._missing_subscription_count = endpoints.expected_subscription_count
        self.malformed_frame_count = 0
        self.incoming_fd, self.subscription_fd = int(subscriber.fileno()), int(publisher.fileno())

    def has_all_subscriptions(self) -> bool:
        """Return whether all expected subscriptions have arrived, so that no subscriber misses a message."""
        while self._publisher.getsockopt(_EVENTS) & _POLLIN:  # type: ignore[operator]
            self._missing_subscription_count -= self._publisher.recv().startswith(SUBSCRIBE_PREFIX)
        return self._missing_subscription_count <= 0

    def expect_subscriptions(self, count: int) -> None:
        """Expect `count` more subscriptions, from a subscriber that is restarting."""
        self.has_all_subscriptions()
        self._missing_subscription_count = max(self._missing_subscription_count, 0) + count

    def publish_message(self, message: Message) -> None:
        self.publish_frame(encode_message(message))

    def publish_frame(self, frame: bytes) -> None:
        self._publisher.send(frame, _DONTWAIT)

    def receive_frames(self) -> Iterator[bytes]:
        """Yield the queued frames, without blocking."""
        while self._subscriber.getsockopt(_EVENTS) & _POLLIN:  # type: ignore[operator]
            yield self._subscriber.recv(_DONTWAIT)

    def decode_frame(self, frame: bytes) -> Message | None:
        """Return the message in `frame`; or count the frame as malformed and return None."""
        try:
            return decode_message(frame)
        except ValueError:
            self.malformed_frame_count += 1
            return None

    def close(self) -> None:
        self.context.destroy()
