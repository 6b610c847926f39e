"""Remote nodes over loopback, and across two network namespaces where those can be created."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from select import select
from threading import Event

import pytest

from hil_controller import load_run
from hil_controller.runtime.context import RemoteNodeOptions
from hil_controller.runtime.remote import create_keys, run_relay, run_remote_node
from hil_drivers.errors import InputError
from support.benches import (
    HIL_COMMAND,
    TIMEOUT_S,
    compute_gain_error,
    compute_spring_gain,
    run_hil,
    start_background_run,
    wait_until,
)

pytestmark = pytest.mark.realtime

# Connects without the node's key in each possible way, claims the actuator's node and sends a setpoint. It prints
# the frames that it receives, and then the number of successful handshakes.
UNAUTHENTICATED_PEER_SCRIPT = """
import sys, zmq, zmq.auth
from zmq.utils.monitor import recv_monitor_message
from hil_controller.messages import ReferenceCommand, encode_message
handshake_count = 0
for kind, curve in (zmq.DEALER, False), (zmq.SUB, False), (zmq.DEALER, True):
    peer = zmq.Context.instance().socket(kind)
    peer.linger = 0
    if curve:
        peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
        peer.curve_serverkey = zmq.auth.load_certificate(sys.argv[2])[0]
    monitor = peer.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
    if kind == zmq.SUB:
        peer.subscribe(b"")
    peer.connect(sys.argv[1])
    if kind == zmq.DEALER:
        for frame in b"hello u", encode_message(ReferenceCommand(setpoints={"p": 5.0})):
            if peer.poll(0, zmq.POLLOUT):
                peer.send(frame)
    handshake_count += recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
    while peer.poll(200):
        print(peer.recv())
print(handshake_count)
"""


@pytest.fixture(params=["loopback", "namespaces"])
def hosts(request):
    """Yield the command prefixes of the bench's host and of the node's host, and the bench's address."""
    if request.param == "loopback":
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        yield (), (), f"tcp://127.0.0.1:{port}"
        return
    a, b = (f"hil-{os.getpid()}-{side}" for side in "ab")
    with ExitStack() as stack:
        for name in a, b:
            if (
                not shutil.which("ip")
                or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode
            ):
                pytest.skip("creating network namespaces needs iproute2 and root")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands = [f"link add v netns {a} type veth peer name v netns {b}"]
        for host_index, name in enumerate((a, b), 1):
            commands += [f"-n {name} address add 192.0.2.{host_index}/24 dev v", f"-n {name} link set v up"]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield ("ip", "netns", "exec", a), ("ip", "netns", "exec", b), "tcp://192.0.2.1:5600"


def test_remote_nodes_run_and_unauthenticated_peer_is_rejected(hosts, spring, tmp_path):
    bench_prefix, node_prefix, address = hosts
    key_directory = tmp_path / "keys"
    assert run_hil("keys", key_directory).returncode == 0
    assert (key_directory / "node.key_secret").stat().st_mode & 0o077 == 0
    network = f"network={{remote = ['p', 'u'], listen = '{address}'}}"
    with (
        start_background_run(
            spring, tmp_path / "run", network, "phases.operate=inf", prefix=bench_prefix
        ) as bench,
        ExitStack() as stack,
    ):
        nodes = []
        for name in "p", "u":
            command = [
                *node_prefix,
                *HIL_COMMAND,
                "node",
                name,
                "--connect",
                address,
                "--keys",
                key_directory,
            ]
            nodes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(nodes[-1].kill)
        bench.wait_for_samples()
        command = [
            *node_prefix,
            sys.executable,
            "-c",
            UNAUTHENTICATED_PEER_SCRIPT,
            address,
            key_directory / "bench.key",
        ]
        assert subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S).stdout == "0\n"
        assert "p" not in bench.get_node_pids()
        bench.wait_for_event("swap")
        bench.process.terminate()
        exit_code, summary, _ = bench.wait_for_exit()
        assert [node.wait(TIMEOUT_S) for node in nodes] == [0, 0]
    assert (exit_code, summary["samples"]["lost"]) == (0, 0)
    assert compute_gain_error(summary["gain"], compute_spring_gain()) < 0.02
    assert not [event for event in bench.read_events() if event["kind"] == "setpoint"]


def proxy_connection(server, address, disconnect_event):
    """Forward one connection to `address`, until `disconnect_event` is set or either end closes."""
    with server.accept()[0] as client, socket.create_connection(address) as upstream:
        peers = {client: upstream, upstream: client}
        while not disconnect_event.is_set():
            for source in select([client, upstream], [], [], 0.05)[0]:
                if not (data := source.recv(1 << 16)):
                    return
                peers[source].sendall(data)


def test_remote_node_resumes_after_reconnection(spring, tmp_path):
    key_directory, disconnect_events = tmp_path / "keys", [Event(), Event()]
    run_hil("keys", key_directory)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
    network = f"network={{remote = ['p'], listen = 'tcp://{host}:{port}'}}"
    with (
        ThreadPoolExecutor(1) as executor,
        socket.create_server(("127.0.0.1", 0)) as server,
        start_background_run(spring, tmp_path / "run", network, "phases.explore=600") as bench,
    ):
        server.settimeout(TIMEOUT_S)
        wait_until(bench.get_node_pids)  # the relay starts before the nodes
        for disconnect_event in disconnect_events:
            executor.submit(proxy_connection, server, (host, port), disconnect_event)
        command = [
            *HIL_COMMAND,
            "node",
            "p",
            "--connect",
            f"tcp://{host}:{server.getsockname()[1]}",
            "--keys",
            key_directory,
        ]
        with subprocess.Popen(command) as node:
            try:
                bench.wait_for_samples()
                disconnect_events[0].set()
                sample_count = len(load_run(bench.run_directory).raw["v"].values)
                wait_until(lambda: len(load_run(bench.run_directory).raw["p"].values) > sample_count + 500)
                bench.process.terminate()
                assert node.wait(TIMEOUT_S) == 0
            finally:
                node.kill()


def test_relay_authenticates_without_asyncio(tmp_path, monkeypatch):
    """The default event loop on Windows cannot wait on a ZeroMQ socket."""
    monkeypatch.delattr(asyncio.selector_events.BaseSelectorEventLoop, "add_reader")
    create_keys(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    with (
        run_relay(RemoteNodeOptions((), address, tmp_path), [], {}),
        pytest.raises(InputError, match="expects no such node"),
    ):
        run_remote_node("p", address, tmp_path)
