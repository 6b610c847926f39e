"""Channel nodes on other hosts. All their traffic uses one TCP port, encrypted and authenticated with CURVE.

A relay in the launcher represents each remote node on the local bus, from the node's first HELLO on.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from uuid import uuid4

import msgspec
import zmq
import zmq.auth
from msgspec.structs import replace
from zmq.utils import z85

from hil_controller.messages import (
    Message,
    NodeExited,
    SyncRequest,
    TimestampedMessage,
    decode_message,
    encode_message,
)
from hil_controller.nodes.base import NodeSpec
from hil_controller.nodes.channel import ChannelNodeConfig
from hil_controller.runtime.context import RemoteNodeOptions
from hil_controller.runtime.transport import LINGER_MS, MAX_MESSAGE_BYTES, Bus, BusEndpoints, Socket
from hil_drivers.clock import monotonic_ns
from hil_drivers.errors import InputError, RigError

HELLO_PREFIX, ACCEPT_PREFIX, REJECT_PREFIX = b"hello ", b"welcome ", b"refusal "
ZAP_ADDRESS = "inproc://zeromq.zap.01"  # where libzmq sends authentication requests (ZeroMQ RFC 27)
POLL_TIMEOUT_MS = 50  # bounds the time to close the relay
STARTUP_TIMEOUT_MS = 60_000  # twice the launcher's, so that either side can be started first
RECEIVE_TIMEOUT_MS = 5_000  # during the run, in which sync requests arrive several times each second
EPOCH_WINDOW_LENGTH = 32  # sync requests: enough to include a fast one, and few enough to track clock drift


def create_keys(key_directory: Path) -> None:
    """Create one CURVE key pair for the bench and one for its nodes, readable only by their owner."""
    if any(key_directory.glob("*.key*")):
        raise InputError(f"{key_directory}: the directory already contains keys; specify a new one")
    previous_umask = os.umask(0o077)
    try:
        key_directory.mkdir(parents=True, exist_ok=True)
        for name in "bench", "node":
            zmq.auth.create_certificates(key_directory, name)
    except OSError as error:
        raise InputError(f"{key_directory}: {error.strerror}; specify a writable directory") from error
    finally:
        os.umask(previous_umask)


def _load_key_pair(path: Path) -> tuple[bytes, bytes]:
    """Return the public key and the secret key, which is empty in a public certificate."""
    try:
        public_key, secret_key = zmq.auth.load_certificate(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: no such key; create the keys with `hil keys {path.parent}`") from error
    return public_key, secret_key or b""


@contextmanager
def run_relay(
    options: RemoteNodeOptions, node_specs: list[NodeSpec], endpoints: dict[str, BusEndpoints]
) -> Iterator[None]:
    """Accept the remote nodes `node_specs` and relay their messages in a thread, for the duration of the block."""
    key_pair = _load_key_pair(options.key_directory / "bench.key_secret")
    with ExitStack() as stack:
        context = stack.enter_context(zmq.Context())
        authenticator = stack.enter_context(closing(_Authenticator(context, options.key_directory)))
        socket = stack.enter_context(context.socket(zmq.ROUTER))
        socket.curve_publickey, socket.curve_secretkey = key_pair
        socket.curve_server = True
        socket.maxmsgsize, socket.linger, socket.router_handover = MAX_MESSAGE_BYTES, LINGER_MS, 1
        try:
            socket.bind(options.listen_address)
        except zmq.ZMQError as error:
            raise InputError(
                f"network.listen: {error.strerror}; specify a free address of this host"
            ) from error
        stack.enter_context(closing(_Relay(socket, authenticator, node_specs, endpoints)))
        yield


class _Authenticator:
    """Accepts the CURVE clients whose public key is in `key_directory`.

    pyzmq's own authenticator needs asyncio's `add_reader`, which the default event loop on Windows lacks.
    """

    def __init__(self, context: zmq.Context[Socket], key_directory: Path) -> None:
        self._public_keys = {z85.decode(_load_key_pair(path)[0]) for path in key_directory.glob("*.key")}
        self.socket = context.socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind(ZAP_ADDRESS)

    def serve_requests(self) -> None:
        while self.socket.poll(0):
            version, request_id, _, _, _, mechanism, *credentials = self.socket.recv_multipart()
            is_authorized = mechanism == b"CURVE" and credentials[0] in self._public_keys
            self.socket.send_multipart(
                [version, request_id, b"200" if is_authorized else b"400", b"", b"", b""]
            )

    def close(self) -> None:
        self.socket.close()


class _Relay:
    """Forwards frames between a ROUTER socket and one local `Bus` for each remote node."""

    def __init__(
        self,
        socket: Socket,
        authenticator: _Authenticator,
        node_specs: list[NodeSpec],
        endpoints: dict[str, BusEndpoints],
    ) -> None:
        self._socket, self._authenticator, self._endpoints = socket, authenticator, endpoints
        self._configs = {spec.name: spec.config for spec in node_specs}
        self._buses: dict[str, Bus] = {}
        self._routing_ids: dict[str, bytes] = {}  # of each node's latest connection
        self._boot_count = 0
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(authenticator.socket, zmq.POLLIN)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._forward_frames, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()
        for bus in self._buses.values():
            bus.close()

    def _forward_frames(self) -> None:
        while not self._stop_event.is_set():
            self._poller.poll(POLL_TIMEOUT_MS)
            self._authenticator.serve_requests()
            while self._socket.poll(0):
                routing_id, *_, frame = self._socket.recv_multipart()
                if frame.startswith(HELLO_PREFIX):
                    self._handle_hello(routing_id, frame.removeprefix(HELLO_PREFIX).decode(errors="replace"))
                elif name := next(
                    (key for key, value in self._routing_ids.items() if value == routing_id), None
                ):
                    self._buses[name].publish_frame(frame)
            for name, bus in self._buses.items():
                if bus.has_all_subscriptions():
                    for frame in bus.receive_frames():
                        self._socket.send_multipart([self._routing_ids[name], frame])

    def _handle_hello(self, routing_id: bytes, name: str) -> None:
        if name not in self._configs:
            text = f"{name}: the bench expects no such node; specify one of {', '.join(self._configs)}"
            self._socket.send_multipart([routing_id, REJECT_PREFIX + text.encode()])
            return
        self._routing_ids[name] = routing_id
        self._boot_count += 1
        payload = msgspec.msgpack.encode((self._configs[name], self._boot_count))
        self._socket.send_multipart([routing_id, ACCEPT_PREFIX + payload])
        if name not in self._buses:
            self._buses[name] = Bus(self._endpoints[name])
            self._poller.register(self._buses[name].incoming_fd, zmq.POLLIN)


def run_remote_node(channel: str, address: str, key_directory: Path) -> None:
    """Connect to the bench at `address`, and run the node of `channel` until the run ends."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.curve_publickey, socket.curve_secretkey = _load_key_pair(key_directory / "node.key_secret")
        socket.curve_serverkey, socket.linger = _load_key_pair(key_directory / "bench.key")[0], LINGER_MS
        socket.routing_id = uuid4().hex.encode()  # identifies the node after a reconnection
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            raise InputError(f"{address}: {error.strerror}; the format is tcp://HOST:PORT") from error
        socket.send(HELLO_PREFIX + channel.encode())
        if not socket.poll(STARTUP_TIMEOUT_MS):
            raise RigError(
                f"{address}: no bench replied; check that it is running, and that these are its keys"
            )
        reply = socket.recv()
        if reply.startswith(REJECT_PREFIX):
            raise InputError(reply.removeprefix(REJECT_PREFIX).decode())
        payload = reply.removeprefix(ACCEPT_PREFIX)
        config, boot_id = msgspec.msgpack.decode(payload, type=tuple[ChannelNodeConfig, int])
        _run_event_loop(socket, config, boot_id)


def _run_event_loop(socket: Socket, config: ChannelNodeConfig, boot_id: int) -> None:
    """Deliver the bench's messages to the node.

    Samples arrive with times on the bench's clock, so the node needs the run's epoch on this host's clock. The
    estimate is the minimum of (receive time - send time) over the recent sync requests.
    """
    node, epoch_estimates_ns = config.create_node(boot_id), deque[int](maxlen=EPOCH_WINDOW_LENGTH)
    while not node.is_done:
        timeout_ms = RECEIVE_TIMEOUT_MS if epoch_estimates_ns else STARTUP_TIMEOUT_MS
        if not socket.poll(timeout_ms):
            raise RigError(f"no message from the bench for {timeout_ms} ms; check the bench and the network")
        received_ns, message = monotonic_ns(), decode_message(socket.recv())
        if isinstance(message, SyncRequest):
            epoch_estimates_ns.append(received_ns - message.sent_ns)
        epoch_ns = min(epoch_estimates_ns, default=received_ns)
        for output in node.handle_message(node.clock.read_time(received_ns - epoch_ns), message):
            assert isinstance(output, Message)  # a channel node starts no background job
            if isinstance(output, TimestampedMessage):
                output = replace(output, sent_ns=node.clock.read_time(monotonic_ns() - epoch_ns))
            socket.send(encode_message(output))
    socket.send(encode_message(NodeExited(node=config.name)))
