"""The real-time runtime: starts a process for each node, monitors and restarts them, and shuts them all down."""

import subprocess
import threading
from base64 import b64encode
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from math import inf
from queue import SimpleQueue

import msgspec

from hil_controller.common.processes import (
    block_stop_signals,
    close_stdin,
    format_exit_status,
    reserve_file_descriptors,
    send_line,
    start_module,
)
from hil_controller.learning.result import BatchResult
from hil_controller.messages import LAUNCHER, RECORDER, Event, Message, NodeExited
from hil_controller.nodes.base import NodeConfig, NodeSpec, Subscriptions
from hil_controller.runtime.commands import CommandServer
from hil_controller.runtime.context import RuntimeContext
from hil_controller.runtime.node_process import EXIT_CRASH, READY, NodeLaunchConfig, WakeupSocket
from hil_controller.runtime.transport import (
    IPC_SCHEME,
    Bus,
    BusEndpoints,
    create_socket_directory,
)
from hil_drivers.clock import monotonic_ns, monotonic_s
from hil_drivers.errors import EXIT_SUCCESS, InputError, RigError, UnsafePolicyError
lazy from hil_controller.runtime.remote import run_relay

EPOCH_DELAY_NS = 10_000_000  # so that every process receives the epoch before it occurs
STARTUP_TIMEOUT_S = 30.0  # includes the time for the user to start remote nodes or an external controller
DRAIN_TIMEOUT_S = 3.0  # for the other nodes to finish after the plant has exited
SHUTDOWN_TIMEOUT_S = 1.4  # then the remaining processes are killed, so that a stop takes less than 2 s
POLL_INTERVAL_S = 0.1  # bounds the latency of a stop request
REPLAY_BUFFER_LENGTH = 64  # the latest events and batch results, which a restarted recorder receives again
MAX_REPLAYED_BATCH_RESULTS = 6  # each occupies about 1 MB
MAX_RESTARTS, RESTART_WINDOW_S = 8, 5.0  # a node that fails more often is not expected to recover

# A node that sends no heartbeat is killed. The timeout is far longer than a stall from swapping, or than a
# library call that holds the GIL.
HEARTBEAT_TIMEOUT_S = 15.0
MAX_HEARTBEAT_TIMEOUTS = 3  # of one node; it then hangs reproducibly
KILL_TIMEOUT_S = 1.0  # a process in an uninterruptible system call survives SIGKILL
# A node's child may keep its output open, as a device's watchdog does until it has written the safe outputs.
REPORT_TIMEOUT_S = 10.0

# File descriptors of the launcher, which needs the most. A local node needs two pipes and two bus connections.
# A remote node needs a ZeroMQ context and its connections.
BASE_FD_COUNT, LOCAL_NODE_FD_COUNT, REMOTE_NODE_FD_COUNT = 48, 4, 24

# For a process that reports an error. After a normal exit, the report is from its child.
ERROR_TYPE_BY_EXIT_CODE: dict[int | None, type[Exception]] = {
    EXIT_SUCCESS: RigError,
    **{error_type.exit_code: error_type for error_type in (InputError, UnsafePolicyError, RigError)},
}


def run_realtime(node_specs: Sequence[NodeSpec], context: RuntimeContext) -> None:
    """Run the nodes to completion. Raise InputError or RigError if a node does, or if an essential one fails."""
    remote_names = context.remote_nodes.node_names if context.remote_nodes else ()
    remote_specs = [spec for spec in node_specs if spec.name in remote_names]
    local_specs = [spec for spec in node_specs if spec.name not in remote_names]
    reserve_file_descriptors(
        BASE_FD_COUNT + LOCAL_NODE_FD_COUNT * len(local_specs) + REMOTE_NODE_FD_COUNT * len(remote_specs)
    )
    with ExitStack() as stack:
        socket_directory = stack.enter_context(create_socket_directory())
        wakeup_socket = stack.enter_context(closing(WakeupSocket()))
        endpoints = assign_endpoints(node_specs, context.subscriptions, socket_directory)
        bus = stack.enter_context(closing(Bus(endpoints[LAUNCHER])))
        command_server = CommandServer(bus, f"{IPC_SCHEME}{socket_directory}/cmd", context)
        stack.callback(command_server.close)
        if context.remote_nodes and remote_specs:
            stack.enter_context(run_relay(context.remote_nodes, remote_specs, endpoints))
        processes = [
            stack.enter_context(closing(NodeProcess(spec, endpoints[spec.name], wakeup_socket)))
            for spec in local_specs
        ]
        external_programs = [f"`hil node {spec.name}`" for spec in remote_specs]
        if any(spec.external_subscriber_address for spec in node_specs):
            external_programs.append("the controller")
        Launcher(processes, bus, command_server, context).run(external_programs, wakeup_socket)


def assign_endpoints(
    node_specs: Sequence[NodeSpec], launcher_subscriptions: Subscriptions, socket_directory: str
) -> dict[str, BusEndpoints]:
    """Return the bus endpoints of each node and of the launcher, by name."""
    specs = [*node_specs, NodeSpec(LAUNCHER, NodeConfig(), launcher_subscriptions)]
    addresses = {spec.name: f"{IPC_SCHEME}{socket_directory}/{index}" for index, spec in enumerate(specs)}
    subscription_counts: Counter[str] = Counter()
    for spec in specs:
        subscription_counts.update(dict.fromkeys(spec.subscriptions.sources, len(spec.subscriptions.topics)))
    return {
        spec.name: BusEndpoints(
            address=addresses[spec.name],
            publisher_addresses=(
                *(addresses[source] for source in spec.subscriptions.sources),
                *filter(None, [spec.external_publisher_address]),
            ),
            topics=spec.subscriptions.topics,
            expected_subscription_count=subscription_counts[spec.name]
            + bool(spec.external_subscriber_address),
            external_subscriber_address=spec.external_subscriber_address,
        )
        for spec in specs
    }


class NodeProcess:
    """The launcher's handle of a node's process, which has the node's name on its command line for `ps`.

    One thread reads the process's output, and sends a wakeup when it becomes ready and when it exits. Another
    writes its input, which would block the launcher if the process were suspended.
    """

    def __init__(self, spec: NodeSpec, endpoints: BusEndpoints, wakeup_socket: WakeupSocket) -> None:
        self.spec, self.endpoints, self._wakeup_socket = spec, endpoints, wakeup_socket
        self._start_times_s: list[float] = []
        self._timeout_count = 0
        self.start()

    def start(self) -> None:
        spec, config_type = self.spec, type(self.spec.config)
        launch_config = NodeLaunchConfig(
            name=spec.name,
            boot_id=len(self._start_times_s),
            realtime_priority=spec.realtime_priority,
            sends_heartbeats=True,
            endpoints=self.endpoints,
            config_type=f"{config_type.__module__}:{config_type.__name__}",
            encoded_config=msgspec.msgpack.encode(spec.config),
        )
        self.is_ready = self.has_timed_out = False
        self.exit_message: str | None = None  # None until the process has exited
        self._heartbeat_age_s, self._report_deadline_s = 0.0, inf
        self._input_lines: SimpleQueue[bytes | None] = SimpleQueue()
        self._input_lines.put(b64encode(msgspec.msgpack.encode(launch_config)))
        with block_stop_signals():
            self.process = start_module("hil_controller.runtime.node_process", spec.name)
            self._reader = threading.Thread(target=self._read_output, args=[self.process], daemon=True)
            self._reader.start()
            threading.Thread(target=_write_input, args=[self.process, self._input_lines], daemon=True).start()
        self._start_times_s.append(monotonic_s())

    def send_epoch(self, epoch_ns: int) -> None:
        self._input_lines.put(b"%d" % epoch_ns)

    def request_exit(self) -> None:
        self._input_lines.put(None)

    def check_heartbeat(self, elapsed_s: float) -> None:
        """Add `elapsed_s` to the age of the last heartbeat, and kill the process at the timeout."""
        self._heartbeat_age_s += elapsed_s
        timeout_s = HEARTBEAT_TIMEOUT_S if self.is_ready else STARTUP_TIMEOUT_S
        if self._heartbeat_age_s > timeout_s and not self.has_timed_out and self.process.poll() is None:
            self.has_timed_out = True
            self._timeout_count += 1
            self.process.kill()

    def check_exit(self) -> bool:
        """Return whether the process has closed its output, or has been dead for REPORT_TIMEOUT_S."""
        if self._report_deadline_s == inf and (self.has_timed_out or self.process.poll() is not None):
            self._report_deadline_s = monotonic_s() + REPORT_TIMEOUT_S
        return self.exit_message is not None or monotonic_s() > self._report_deadline_s

    @property
    def is_essential(self) -> bool:
        return self.spec.restart_policy == "end_run"

    @property
    def exceeds_restart_limit(self) -> bool:
        window_start_s = monotonic_s() - RESTART_WINDOW_S
        recent_start_count = sum(start_s > window_start_s for start_s in self._start_times_s)
        return recent_start_count >= MAX_RESTARTS or self._timeout_count >= MAX_HEARTBEAT_TIMEOUTS

    def wait_for_exit(self) -> int | None:
        """Return the exit code; None if the process still exists after KILL_TIMEOUT_S."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(KILL_TIMEOUT_S)
        return self.process.returncode

    def wait_for_report(self) -> str | None:
        """Kill the process, and return its `exit_message`."""
        self.process.kill()
        self._reader.join(REPORT_TIMEOUT_S)
        return self.exit_message

    def close(self) -> None:
        self.process.kill()
        self.wait_for_exit()
        self.request_exit()

    def _read_output(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        output = b""
        with process.stdout as stream:
            for line in stream:
                self._heartbeat_age_s = 0.0
                if not self.is_ready and line.strip() == READY:
                    self.is_ready = True
                    self._wakeup_socket.send_wakeup()
                else:
                    output = (output + line).lstrip()
        if process is self.process:
            self.exit_message = "; ".join(filter(None, output.decode(errors="replace").splitlines()))
            self._wakeup_socket.send_wakeup()


def _write_input(process: subprocess.Popen[bytes], lines: SimpleQueue[bytes | None]) -> None:
    while (line := lines.get()) is not None:
        send_line(process, line)
    close_stdin(process)


class Launcher:
    """The launcher's event loop: starts the run, forwards commands, and applies each node's restart policy."""

    def __init__(
        self, processes: list[NodeProcess], bus: Bus, command_server: CommandServer, context: RuntimeContext
    ) -> None:
        self._processes, self._bus, self._command_server = list(processes), bus, command_server
        self._context = context
        self._epoch_ns: int | None = None
        self._drain_deadline_s = self._shutdown_deadline_s = inf
        self._error: Exception | None = None
        self._replay_buffer: deque[Message] = deque(maxlen=REPLAY_BUFFER_LENGTH)
        self._is_recorder_restarting = False

    def run(self, external_programs: list[str], wakeup_socket: WakeupSocket) -> None:
        """Run until all processes have exited. `external_programs` are those that the user must start."""
        bus, context = self._bus, self._context
        start_s = previous_s = monotonic_s()
        while self._processes and (now_s := monotonic_s()) <= self._shutdown_deadline_s:
            self._receive_messages()
            self._command_server.serve_commands()
            if self._epoch_ns is None:
                self._start_run_if_ready(external_programs, now_s - start_s)
            else:
                self._replay_to_recorder()
                for process in self._processes:
                    # The bound excludes any time for which the launcher was suspended too, as by Ctrl-Z.
                    process.check_heartbeat(min(now_s - previous_s, 2 * POLL_INTERVAL_S))
            previous_s = now_s
            if context.is_stop_requested() or now_s > self._drain_deadline_s:
                self._start_shutdown()
            startup_fds = [bus.subscription_fd] if self._epoch_ns is None else []
            wakeup_socket.wait([bus.incoming_fd, self._command_server.fd, *startup_fds], POLL_INTERVAL_S)
            for process in [process for process in self._processes if process.check_exit()]:
                self._handle_exit(process)
        for process in self._processes:
            if process.is_essential and (report := process.wait_for_report()):
                self._error = RigError(f"the {process.spec.name} process did not exit on request; {report}")
        self._receive_messages()
        if self._error:
            raise self._error

    def _receive_messages(self) -> None:
        for frame in self._bus.receive_frames():
            if message := self._bus.decode_frame(frame):
                self._context.on_message(message)
                self._command_server.handle_message(message)
                if isinstance(message, Event | BatchResult):
                    self._append_to_replay_buffer(message)

    def _append_to_replay_buffer(self, message: Message) -> None:
        buffer = self._replay_buffer
        buffer.append(message)
        indices = [index for index, entry in enumerate(buffer) if isinstance(entry, BatchResult)]
        if len(indices) > MAX_REPLAYED_BATCH_RESULTS:
            del buffer[indices[0]]

    def _is_bus_ready(self) -> bool:
        return self._bus.has_all_subscriptions() and all(process.is_ready for process in self._processes)

    def _replay_to_recorder(self) -> None:
        """Publish the replay buffer to a restarted recorder, so that a restart loses only samples."""
        if self._is_recorder_restarting and self._is_bus_ready():
            self._is_recorder_restarting = False
            for message in self._replay_buffer:
                self._bus.publish_message(message)

    def _start_run_if_ready(self, external_programs: list[str], elapsed_s: float) -> None:
        if self._is_bus_ready():
            self._epoch_ns = monotonic_ns() + EPOCH_DELAY_NS
            for process in self._processes:
                process.send_epoch(self._epoch_ns)
            self._emit_event("start", "all the processes are ready", monotonic_ns=self._epoch_ns)
        elif elapsed_s > STARTUP_TIMEOUT_S:
            hint = f"start {' and '.join(external_programs)}" if external_programs else "check the CPU load"
            self._start_shutdown(
                RigError(f"the nodes were not all ready after {STARTUP_TIMEOUT_S:g} s; {hint}")
            )

    def _start_shutdown(self, error: Exception | None = None) -> None:
        """Request all processes to exit. The first error is the one that `run` raises."""
        self._error = self._error or error
        if self._shutdown_deadline_s == inf:
            self._shutdown_deadline_s = monotonic_s() + SHUTDOWN_TIMEOUT_S
            for process in self._processes:
                process.request_exit()

    def _handle_exit(self, process: NodeProcess) -> None:
        name, report, exit_code = process.spec.name, process.exit_message, process.wait_for_exit()
        process.close()
        self._processes.remove(process)
        if process.is_essential:
            self._drain_deadline_s = monotonic_s() + DRAIN_TIMEOUT_S
        if exit_code == 0 and not report:
            return
        if process.has_timed_out or exit_code is None:
            description = f"the {name} process did not respond for {HEARTBEAT_TIMEOUT_S:g} s"
        else:
            description = f"the {name} process {format_exit_status(exit_code)}"
        if report and exit_code in ERROR_TYPE_BY_EXIT_CODE:
            self._start_shutdown(ERROR_TYPE_BY_EXIT_CODE[exit_code](report))
        elif report:
            self._start_shutdown(RigError(f"{description}, so the run was stopped; {report}"))
        elif self._shutdown_deadline_s < inf:
            pass
        elif process.is_essential:
            self._start_shutdown(RigError(f"{description}, so the run was stopped"))
        elif process.spec.restart_policy == "continue" or self._drain_deadline_s < inf:
            self._emit_event("death", description, node=name)
        elif exit_code == EXIT_CRASH or process.exceeds_restart_limit:
            self._start_shutdown(RigError(f"{description}, and restarting it does not help"))
        else:
            self._emit_event("restart", f"{description} and was restarted", node=name)
            self._restart_process(process)
            return
        self._bus.publish_message(NodeExited(node=name))  # the node did not send it

    def _restart_process(self, process: NodeProcess) -> None:
        self._bus.expect_subscriptions(len(process.spec.subscriptions.topics))
        self._is_recorder_restarting |= process.spec.name == RECORDER
        process.start()
        self._processes.append(process)
        if self._epoch_ns is not None:
            process.send_epoch(self._epoch_ns)

    def _emit_event(self, kind: str, text: str, **data: object) -> None:
        time_ns = 0 if self._epoch_ns is None else monotonic_ns() - self._epoch_ns
        event = Event(time_ns=time_ns, kind=kind, text=text, data=data)
        self._bus.publish_message(event)
        self._replay_buffer.append(event)
        self._context.on_message(event)
