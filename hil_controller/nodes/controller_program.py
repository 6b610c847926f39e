"""A controller under test in a subprocess: on each tick it reads one line of numbers and writes one."""

import os
import struct
import subprocess
import threading
from abc import ABC, abstractmethod
from binascii import hexlify
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from hil_controller.common.processes import (
    CREATION_FLAGS,
    build_module_command,
    close_stdin,
    format_exit_status,
    kill_process_group,
    set_parent_death_signal,
)
from hil_drivers.errors import InputError, RigError

# Wall-clock times, also in a virtual run.
FIRST_RESPONSE_TIMEOUT_S = 10.0  # includes the program's startup
RESPONSE_TIMEOUT_S = 2.0
EXIT_TIMEOUT_S = 0.2  # after its standard input is closed, until it is killed
TIMEOUT_CHECK_PERIOD_S = 0.1
MAX_LINE_BYTES = 1 << 16


class LineController(ABC):
    """The controller line protocol, on any transport."""

    OTHER_OUTPUT_HINT = "print anything else to standard error"
    _control_count: int

    def compute_controls(self, inputs: Sequence[float]) -> list[float]:
        """Send `inputs`, and parse the response. Raises RigError unless it has one number for each control."""
        line = self.request_line(self._format_request(inputs))
        try:
            controls = list(map(float, line.replace(b",", b" ").split()))
        except ValueError:
            controls = []
        if len(controls) == self._control_count:
            return controls
        raise RigError(
            f"the controller answered {line[:60].strip().decode(errors='replace')!r}; "
            f"answer with {self._control_count} numbers, and {self.OTHER_OUTPUT_HINT}"
        )

    @abstractmethod
    def request_line(self, request: bytes) -> bytes:
        """Send one line and return the response. Raises RigError if there is none."""

    def _format_request(self, inputs: Sequence[float]) -> bytes:
        return " ".join(map(repr, inputs)).encode()


class ControllerProgram(LineController):
    """The pipe I/O blocks, which is fastest. At a timeout, a thread kills the program and its descendants."""

    def __init__(self, command: Sequence[str], working_directory: str, control_count: int) -> None:
        self._control_count, self._timeout_s = control_count, FIRST_RESPONSE_TIMEOUT_S
        name, *arguments = command
        try:
            self._process = subprocess.Popen(
                [Path(working_directory, name) if "/" in name or os.sep in name else name, *arguments],
                cwd=working_directory,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                preexec_fn=set_parent_death_signal,
                start_new_session=True,
                creationflags=CREATION_FLAGS,
            )
        except OSError as error:
            raise InputError(f"controller.command: {name}: {error.strerror}; name a program") from error
        assert self._process.stdin
        assert self._process.stdout
        self.pid = self._process.pid
        self._input, self._output = self._process.stdin, self._process.stdout
        self._request_count = self._response_count = 0
        self._has_timed_out = False
        self._is_closed = threading.Event()
        threading.Thread(target=self._enforce_timeout, daemon=True).start()

    def request_line(self, request: bytes) -> bytes:
        self._request_count += 1
        try:
            self._input.write(request + b"\n")
            self._input.flush()
            line = self._output.readline(MAX_LINE_BYTES)
        except OSError:  # the program has closed its input
            line = b""
        self._response_count += 1
        if self._has_timed_out:
            raise RigError(
                f"the controller gave no answer in {self._timeout_s:g} s; check that it does not hang, that it "
                "reads a line before each answer, and that it flushes its output"
            )
        if not line:
            exit_code = self._wait_for_exit()
            status = "closed its output" if exit_code is None else format_exit_status(exit_code)
            raise RigError(f"the controller {status}; see its messages above")
        self._timeout_s = RESPONSE_TIMEOUT_S
        return line

    def close(self) -> None:
        self._is_closed.set()
        if self._response_count == self._request_count:  # flushing an aborted request could block
            close_stdin(self._process)
            self._wait_for_exit()
        if self._process.returncode is None:
            kill_process_group(self._process.pid)
        self._process.wait()
        close_stdin(self._process)
        self._output.close()

    def _wait_for_exit(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_S)
        return self._process.returncode

    def _enforce_timeout(self) -> None:
        """The time is counted, not measured, so that it excludes a suspension by Ctrl-Z."""
        wait_s, previous_count = 0.0, 0
        while not self._is_closed.wait(TIMEOUT_CHECK_PERIOD_S):
            request_count = self._request_count
            is_pending = previous_count == request_count > self._response_count
            wait_s, previous_count = wait_s + TIMEOUT_CHECK_PERIOD_S if is_pending else 0.0, request_count
            if wait_s >= self._timeout_s:
                self._has_timed_out = True
                kill_process_group(self._process.pid)
                return


class FactoryProgram(ControllerProgram):
    """A Python controller in `controller_process`. A request is in hexadecimal, which is faster than decimal."""

    def __init__(self, factory_reference: str, working_directory: str, *name_groups: Sequence[str]) -> None:
        """`name_groups` are the names of the sensors, the states and the controls."""
        sensors, states, controls = name_groups
        module, names = "hil_controller.nodes.controller_process", map(",".join, name_groups)
        command = build_module_command(module, factory_reference, *names)
        super().__init__(command, working_directory, len(controls))
        self._pack_inputs = struct.Struct(f"{1 + 2 * len(sensors) + len(states)}d").pack
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            self.request_line(b"ready?")  # its imports finish before the rig starts
            cleanup.pop_all()

    def _format_request(self, inputs: Sequence[float]) -> bytes:
        return hexlify(self._pack_inputs(*inputs))
