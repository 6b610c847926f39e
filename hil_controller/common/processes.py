"""Subprocess pipes, signals, scheduling priority and resource limits, for Linux, macOS and Windows."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import BinaryIO, ClassVar
lazy import shutil
lazy import subprocess
lazy import threading

from hil_drivers.clock import monotonic_s
from hil_drivers.errors import InputError

if sys.platform == "win32":
    lazy import psutil
else:
    import resource

FIFO_PRIORITY = 20  # above every ordinary process, and below the kernel's interrupt threads (50)
PR_SET_PDEATHSIG, PR_SET_TIMERSLACK = 1, 29
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")

# Arguments of Popen: `creationflags` that keep a console's Ctrl-C from the child, and a `preexec_fn` that makes
# the kernel kill the child when the thread that started it exits.
CREATION_FLAGS = 0
set_parent_death_signal: Callable[[], object] | None = None
if sys.platform == "win32":
    CREATION_FLAGS = subprocess.CREATE_NEW_PROCESS_GROUP
elif sys.platform == "linux":
    _libc = ctypes.CDLL(None)
    _prctl = _libc.prctl
    set_parent_death_signal = lambda: _prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)  # noqa: E731


# Child processes that read request lines from standard input and write reply lines to standard output.


def build_module_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs `module`. With -P, no file in the working directory shadows a module."""
    return [sys.executable, "-P", "-m", module, *arguments]


def start_module(module: str, argument: str, *, new_session: bool = False) -> subprocess.Popen[bytes]:
    """Start `module` with pipes on its standard input and output, and with single-threaded BLAS."""
    return subprocess.Popen(
        build_module_command(module, argument),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | SINGLE_THREAD_ENVIRONMENT,
        start_new_session=new_session,
        creationflags=CREATION_FLAGS,
    )


def send_line(process: subprocess.Popen[bytes], line: bytes) -> None:
    """Write `line` to the child. A closed pipe is ignored: the caller detects the exit from the child's output."""
    assert process.stdin
    with suppress(OSError, ValueError):
        process.stdin.write(line + b"\n")
        process.stdin.flush()


def close_stdin(process: subprocess.Popen[bytes]) -> None:
    """Close the child's standard input, which is the request to exit."""
    assert process.stdin
    with suppress(OSError):
        process.stdin.close()


def format_exit_status(code: int) -> str:
    """Return the predicate of a sentence that describes the `Popen.returncode` value `code`."""
    return f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"


class ParentPipe:
    """The child's end of the pipes.

    It redirects standard input to the null device and standard output to standard error, so that user code in
    the child cannot corrupt the line protocol.
    """

    reply_stream: ClassVar[BinaryIO | None] = None  # a child that inherits it can also report to the parent

    def __init__(self) -> None:
        self.request_stream: BinaryIO = os.fdopen(os.dup(0), "rb")
        self._reply_stream = ParentPipe.reply_stream = os.fdopen(os.dup(1), "wb")
        with open(os.devnull, "rb") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), 0)
        os.dup2(2, 1)

    def send_reply(self, line: bytes) -> bool:
        """Write `line` to the parent. Return False if the parent has exited."""
        try:
            self._reply_stream.write(line + b"\n")
            self._reply_stream.flush()
        except OSError:
            return False
        return True

    def send_heartbeat(self) -> None:
        """Write an empty line, unless that would block because the parent is suspended."""
        descriptor = self._reply_stream.fileno()
        with suppress(OSError):
            os.set_blocking(descriptor, False)
            try:
                os.write(descriptor, b"\n")
            finally:
                os.set_blocking(descriptor, True)


# Scheduling and resource limits.


def request_realtime_priority() -> None:
    """Minimize the wakeup latency of the calling thread, where permitted. Its later threads do not inherit this."""
    if sys.platform == "win32":
        ctypes.WinDLL("winmm").timeBeginPeriod(1)
    elif sys.platform == "linux":
        _prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(1), 0, 0, 0)
        with suppress(OSError):  # EPERM without privileges, ENOSYS with musl, EINVAL in gVisor
            os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(FIFO_PRIORITY))


@contextmanager
def share_cpu(pid: int) -> Iterator[None]:
    """On Linux, keep the calling thread and the process `pid` on the present CPU during the block.

    Two processes that take turns then switch without waking another CPU, which can take tens of microseconds.
    """
    if sys.platform != "linux":
        yield
    else:
        allowed_cpus, present_cpu = os.sched_getaffinity(0), {_libc.sched_getcpu()}
        try:
            with suppress(OSError, ValueError):  # the process has exited, or a sandbox forbids it
                os.sched_setaffinity(pid, present_cpu)
                os.sched_setaffinity(0, present_cpu)
            yield
        finally:
            with suppress(OSError):
                os.sched_setaffinity(0, allowed_cpus)


def count_usable_cores() -> int:
    """Return the number of CPUs in this process's affinity mask."""
    return os.process_cpu_count() or 1


def reserve_file_descriptors(count: int) -> None:
    """Increase the soft limit on open files so that `count` more can be opened. Children inherit the limit.

    Raises InputError if the hard limit is too low.
    """
    if sys.platform != "win32":
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        required_limit = count
        with suppress(OSError):
            required_limit += len(os.listdir("/dev/fd"))  # noqa: PTH208
        if soft_limit != resource.RLIM_INFINITY and soft_limit < required_limit:
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))
            except OSError, ValueError:
                raise InputError(
                    f"the run needs {required_limit} open files and the hard limit is {hard_limit}; "
                    "increase `ulimit -Hn`, or use --virtual"
                ) from None


# Signals and termination.


@contextmanager
def _replace_stop_handlers(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install `handler` for STOP_SIGNALS during the block. Outside the main thread this has no effect."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def catch_stop_signals(on_signal: Callable[[int], None] = lambda number: None) -> Iterator[list[int]]:
    """Yield a list that collects the numbers of the stop signals, so that the caller can shut down in order."""
    signal_numbers: list[int] = []

    def handle_signal(number: int, frame: FrameType | None) -> None:
        signal_numbers.append(number)
        on_signal(number)

    with _replace_stop_handlers(handle_signal):
        yield signal_numbers


@contextmanager
def monitor_shutdown(check_progress: Callable[[], None], period_s: float) -> Iterator[None]:
    """From the first stop signal to the end of the block, call `check_progress` every `period_s`.

    It is called from a signal handler, so an exception from it interrupts the main thread even in an infinite
    loop or a blocking system call. The enclosing `catch_stop_signals` still receives the signals.
    """
    outer_handlers = {int(number): signal.getsignal(number) for number in STOP_SIGNALS}
    timers: list[threading.Timer] = []
    next_check_s = 0.0

    def handle_signal(number: int, frame: FrameType | None) -> None:
        nonlocal next_check_s
        if callable(outer_handler := outer_handlers[number]):
            outer_handler(number, frame)
        if monotonic_s() >= next_check_s:
            next_check_s = monotonic_s() + 0.9 * period_s  # tolerates a timer that fires early
            timers.append(threading.Timer(period_s, _send_signal_to_main_thread, [number]))
            timers[-1].start()
            check_progress()

    if not all(map(callable, outer_handlers.values())):  # the default action terminates the process
        yield
        return
    with _replace_stop_handlers(handle_signal):
        try:
            yield
        finally:
            next_check_s = float("inf")
            for timer in timers:
                timer.cancel()
                timer.join()


def _send_signal_to_main_thread(number: int) -> None:
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Block the stop signals. A child that is started in the block receives none until `install_stop_handler`."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def install_stop_handler(stop: Callable[[], None]) -> None:
    """Call `stop` on a stop signal. SIGHUP is ignored: it terminates the parent, which closes this child's pipe."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop())
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def kill_process_group(leader_pid: int) -> None:
    """Kill a process that was started in a new session, and its descendants."""
    if sys.platform == "win32":
        with suppress(psutil.Error):
            leader = psutil.Process(leader_pid)
            for process in [*leader.children(recursive=True), leader]:
                with suppress(psutil.Error):
                    process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader_pid, signal.SIGKILL)


def remove_directory_and_exit(directory: str) -> None:
    """Remove `directory`, and kill the process group that this process leads."""
    if sys.platform == "win32":
        shutil.rmtree(directory, ignore_errors=True)  # open files remain
        kill_process_group(os.getpid())
    else:  # exec terminates the other threads, which might still write to the directory
        program = "import os, shutil, sys; shutil.rmtree(sys.argv[1], True); os.killpg(os.getpid(), 9)"
        os.execv(sys.executable, [sys.executable, "-I", "-c", program, directory])
