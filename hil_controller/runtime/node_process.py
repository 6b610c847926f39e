"""The process that runs one node in real time.

Standard input carries two lines from the launcher: a `NodeLaunchConfig`, and later the run's epoch. Standard
output carries READY, then empty lines as heartbeats if they were requested, and last the error message, which is
empty on success. The process shuts down at the end of its standard input, and so also if the launcher dies.
"""

import gc
import os
import select
import shutil
import signal
import socket
import sys
import threading
from base64 import b64decode
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from importlib import import_module
from queue import SimpleQueue
from types import LazyImportType
from typing import BinaryIO, NoReturn

import msgspec
from msgspec.structs import replace

from hil_controller.common.processes import ParentPipe, install_stop_handler, request_realtime_priority
from hil_controller.messages import Event, Message, NodeExited, TimestampedMessage
from hil_controller.nodes.base import BackgroundJob, JobFinished, Node, NodeOutput
from hil_controller.runtime.context import compute_wakeup_time, read_local_time
from hil_controller.runtime.transport import Bus, BusEndpoints, get_socket_directory
from hil_drivers.clock import monotonic_ns
from hil_drivers.errors import InputError, RigError

SHUTDOWN_GRACE_NS = 700_000_000  # for the last samples to arrive; half of the launcher's shutdown timeout
REJOIN_TIMEOUT_NS = 500_000_000  # a restarted node's wait for its subscribers, some of which may have exited
HEARTBEAT_PERIOD_NS = 1_000_000_000
SWITCH_INTERVAL_S = 2e-4  # bounds the time for which a background job keeps the GIL from the event loop
EXIT_CRASH, EXIT_INTERRUPTED = 70, 75  # in addition to the exit codes of InputError and RigError
READY = b"ready"

PROJECT_PACKAGES = "hil_controller.", "hil_drivers."
NUMPY_LAZY_SUBMODULES = "numpy.fft", "numpy.ma"  # NumPy imports them on first use, as in `np.median`


class NodeLaunchConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that a node's process needs in order to start."""

    name: str
    boot_id: int  # the number of restarts so far
    realtime_priority: bool
    sends_heartbeats: bool
    endpoints: BusEndpoints
    config_type: str  # "module:Class" of the NodeConfig
    encoded_config: bytes


class WakeupSocket:
    """A socket pair through which another thread or a signal interrupts a wait on file descriptors."""

    def __init__(self) -> None:
        self._read_socket, self.write_socket = socket.socketpair()
        self._read_fd = self._read_socket.fileno()
        self.write_socket.setblocking(False)

    def send_wakeup(self) -> None:
        with suppress(OSError):  # the buffer is full of wakeups, or the socket is closed
            self.write_socket.send(b".")

    def wait(self, fds: Sequence[int], timeout_s: float | None) -> None:
        """Block until a wakeup, until one of `fds` is readable, or for `timeout_s`."""
        fds = [self._read_fd, *fds]
        try:
            readable_fds = select.select(fds, [], [], timeout_s)[0]
        except ValueError:  # a descriptor exceeds FD_SETSIZE; `poll` has no limit, but only 1 ms resolution
            if sys.platform == "win32":
                raise
            else:  # noqa: RET506 (mypy skips only this form on Windows)
                poller = select.poll()
                for fd in fds:
                    poller.register(fd, select.POLLIN)
                readable_fds = [fd for fd, _ in poller.poll(None if timeout_s is None else 1e3 * timeout_s)]
        if self._read_fd in readable_fds:
            self._read_socket.recv(4096)

    def close(self) -> None:
        self._read_socket.close()
        self.write_socket.close()


class NodeEventLoop:
    """Delivers wakeups, job results and bus messages to a node, in that order of priority.

    True time is the monotonic clock minus the run's epoch. `send_heartbeat`, if given, is called from the loop
    itself, so the heartbeats cease if the node hangs.
    """

    def __init__(self, name: str, node: Node, bus: Bus, send_heartbeat: Callable[[], None] | None) -> None:
        self._name, self._node, self._bus, self._send_heartbeat = name, node, bus, send_heartbeat
        self._wakeup_socket = WakeupSocket()
        self._job_results: SimpleQueue[JobFinished | BaseException] = SimpleQueue()
        self._epoch_ns: int | None = None
        self._is_stop_requested = False
        self._wakeup_ns: int | None = 0  # true time
        self._deferred_output: NodeOutput = ()

    def start_listeners(self, request_stream: BinaryIO) -> None:
        """Start receiving stop signals, and the epoch and end of file on `request_stream`."""
        signal.set_wakeup_fd(self._wakeup_socket.write_socket.fileno())
        threading.Thread(target=self._read_launcher_requests, args=[request_stream], daemon=True).start()
        install_stop_handler(self._request_stop)

    def wait_for_subscriptions(self, deadline_ns: int | None) -> None:
        """Block until all subscribers have connected, or until `deadline_ns` on the monotonic clock."""
        while not (self._bus.has_all_subscriptions() or self._is_stop_requested):
            if deadline_ns is not None and monotonic_ns() >= deadline_ns:
                return
            self._wait_until(deadline_ns, self._bus.subscription_fd)

    def run(self) -> None:
        """Run from the epoch until the node is done, or until SHUTDOWN_GRACE_NS after a stop request."""
        while self._epoch_ns is None and not self._is_stop_requested:
            self._wait_until(None)
        if self._epoch_ns is None:
            return
        while monotonic_ns() < self._epoch_ns:
            self._wait_until(self._epoch_ns)
        self._dispatch_events(self._epoch_ns)
        bus = self._bus
        if bus.malformed_frame_count:
            text = f"{self._name} ignored {bus.malformed_frame_count} malformed frames"
            bus.publish_message(Event(time_ns=self._read_true_time(), kind="garbage", text=text))
        if self._node.is_done:
            bus.publish_message(NodeExited(node=self._name))

    def _dispatch_events(self, epoch_ns: int) -> None:
        node, shutdown_ns = self._node, None
        heartbeat_ns = 0 if self._send_heartbeat else None
        while not node.is_done:
            now_ns = monotonic_ns() - epoch_ns
            if self._send_heartbeat and heartbeat_ns is not None and now_ns >= heartbeat_ns:
                heartbeat_ns = now_ns + HEARTBEAT_PERIOD_NS
                self._send_heartbeat()
            elif self._is_stop_requested and shutdown_ns is None:
                shutdown_ns = now_ns + SHUTDOWN_GRACE_NS
                self._send_output(node.handle_interrupt(read_local_time(node, now_ns)))
            elif shutdown_ns is not None and now_ns >= shutdown_ns:
                return
            elif self._is_wakeup_due(now_ns):
                self._deliver_message(now_ns, None)
            elif not self._job_results.empty():
                self._deliver_message(now_ns, self._pop_job_result())
            elif not self._deliver_bus_messages(epoch_ns):
                deadlines = [ns for ns in (self._wakeup_ns, shutdown_ns, heartbeat_ns) if ns is not None]
                self._wait_until(epoch_ns + min(deadlines) if deadlines else None, self._bus.incoming_fd)

    def _read_true_time(self) -> int:
        return monotonic_ns() - (self._epoch_ns or 0)

    def _is_wakeup_due(self, now_ns: int) -> bool:
        return self._wakeup_ns is not None and now_ns >= self._wakeup_ns

    def _deliver_bus_messages(self, epoch_ns: int) -> bool:
        """Deliver the queued messages. Return True if that was preempted, so that more may be queued."""
        deadline_ns = monotonic_ns() - epoch_ns + HEARTBEAT_PERIOD_NS
        for frame in self._bus.receive_frames():
            received_ns = monotonic_ns() - epoch_ns
            if message := self._bus.decode_frame(frame):
                self._deliver_message(received_ns, message)
            if (
                self._node.is_done
                or self._is_wakeup_due(monotonic_ns() - epoch_ns)
                or received_ns > deadline_ns
            ):
                return True
        return False

    def _deliver_message(self, now_ns: int, message: Message | None) -> None:
        node = self._node
        local_ns, previous_wake_ns = read_local_time(node, now_ns), node.wake_ns
        output = node.handle_message(local_ns, message)
        if message is None or node.wake_ns != previous_wake_ns:
            self._wakeup_ns = compute_wakeup_time(node, now_ns, local_ns)
        if output or self._deferred_output:
            self._send_output(output)

    def _send_output(self, output: NodeOutput) -> None:
        """Send in order. When a wakeup is due, the rest of `output` waits until the node has handled that."""
        items, self._deferred_output = [*self._deferred_output, *output], []
        first_deferrable_index = len(items) - len(output) + 1
        for index, item in enumerate(items):
            if (
                index >= first_deferrable_index
                and not self._node.is_done
                and self._is_wakeup_due(self._read_true_time())
            ):
                self._deferred_output = items[index:]
                return
            if isinstance(item, BackgroundJob):
                threading.Thread(target=self._run_job, args=[item], daemon=True).start()
            elif isinstance(item, TimestampedMessage):
                sent_ns = read_local_time(self._node, self._read_true_time())
                self._bus.publish_message(replace(item, sent_ns=sent_ns))
            else:
                self._bus.publish_message(item)

    def _wait_until(self, deadline_ns: int | None, *fds: int) -> None:
        timeout_s = None if deadline_ns is None else max(0.0, (deadline_ns - monotonic_ns()) * 1e-9)
        self._wakeup_socket.wait(fds, timeout_s)

    def _run_job(self, job: BackgroundJob) -> None:
        try:
            self._job_results.put(JobFinished(result=job.function()))
        except BaseException as error:
            self._job_results.put(error)
        self._wakeup_socket.send_wakeup()

    def _pop_job_result(self) -> JobFinished:
        result = self._job_results.get()
        if isinstance(result, BaseException):
            raise result
        return result

    def _request_stop(self) -> None:
        self._is_stop_requested = True

    def _read_launcher_requests(self, request_stream: BinaryIO) -> None:
        for line in request_stream:
            self._epoch_ns = int(line)
            self._wakeup_socket.send_wakeup()
        self._request_stop()
        self._wakeup_socket.send_wakeup()


def resolve_lazy_imports(prefixes: tuple[str, ...] = PROJECT_PACKAGES) -> None:
    """Resolve the `lazy import` statements of the loaded modules whose names start with `prefixes`, recursively.

    An import takes up to a second, so none may occur in a control loop. A module's SETUP_ONLY_IMPORTS lists the
    names that it uses only while a node is constructed; these stay lazy.
    """
    visited_names: set[str] = set()
    while names := {name for name in list(sys.modules) if name.startswith(prefixes)} - visited_names:
        visited_names |= names
        for module in map(sys.modules.__getitem__, sorted(names)):
            skipped_names = vars(module).get("SETUP_ONLY_IMPORTS", ())
            for name, value in list(vars(module).items()):
                if type(value) is LazyImportType and name not in skipped_names:
                    with suppress(ImportError):  # an optional dependency: its first use reports the error
                        getattr(module, name)


def run_node(launch_config: NodeLaunchConfig, launcher: ParentPipe) -> bool:
    """Create the node and run it. Return whether it finished, as opposed to timing out after a stop request."""
    module_name, class_name = launch_config.config_type.split(":")
    config_type = getattr(import_module(module_name), class_name)
    config = msgspec.msgpack.decode(launch_config.encoded_config, type=config_type)
    with (
        closing(Bus(launch_config.endpoints)) as bus,
        closing(config.create_node(launch_config.boot_id)) as node,
    ):
        send_heartbeat = launcher.send_heartbeat if launch_config.sends_heartbeats else None
        event_loop = NodeEventLoop(launch_config.name, node, bus, send_heartbeat)
        event_loop.start_listeners(launcher.request_stream)
        if launch_config.realtime_priority:
            resolve_lazy_imports()
            for name in NUMPY_LAZY_SUBMODULES:
                import_module(name)
        event_loop.wait_for_subscriptions(
            monotonic_ns() + REJOIN_TIMEOUT_NS if launch_config.boot_id else None
        )
        gc.freeze()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        if launch_config.realtime_priority:
            request_realtime_priority()
        launcher.send_reply(READY)
        event_loop.run()
        return bool(node.is_done)


def main() -> NoReturn:
    launcher, error_message = ParentPipe(), ""
    line = launcher.request_stream.readline()
    if not line.endswith(b"\n"):  # the launcher has exited
        os._exit(0)
    launch_config = msgspec.msgpack.decode(b64decode(line), type=NodeLaunchConfig)
    try:
        exit_code = 0 if run_node(launch_config, launcher) else EXIT_INTERRUPTED
    except (InputError, RigError) as error:
        exit_code, error_message = error.exit_code, str(error)
    except Exception:
        exit_code = EXIT_CRASH
        sys.excepthook(*sys.exc_info())
    if not launcher.send_reply(error_message.encode(errors="replace")):
        shutil.rmtree(get_socket_directory(launch_config.endpoints.address), ignore_errors=True)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(exit_code)  # a job's thread may still be running


if __name__ == "__main__":
    main()
