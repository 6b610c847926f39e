"""The process that writes a device's safe outputs if the plant process dies or hangs.

It runs in its own session, so Ctrl-Z and signals to the run's process group do not reach it. It executes the
driver's file in advance, but connects only after the plant process has ended, which frees an exclusive port.

Standard input carries a WatchdogConfig, and then lines: an empty one is a heartbeat, and any other says why the
plant process could not write the safe outputs. Standard output carries one line, when the watchdog is ready.
Standard error carries its report to the launcher, which waits for that stream to close.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO, NoReturn

import msgspec

from hil_controller.common.processes import (
    CREATION_FLAGS,
    STOP_SIGNALS,
    ParentPipe,
    build_module_command,
    close_stdin,
    request_realtime_priority,
    send_line,
)
from hil_drivers.errors import InputError, RigError
from hil_drivers.user_code import USER_CODE_ERRORS, load_function

STARTUP_TIMEOUT_S = 20.0  # within the launcher's own
EXIT_TIMEOUT_S = 0.1  # for a killed process to close its descriptors
CLOSE_TIMEOUT_S = 1.0
RETRY_PERIOD_S = 0.02
RETRY_DURATION_S = 3.0  # a port or a server's connection may stay busy briefly after its owner has died
WRITE_TIMEOUT_S = 8.0  # for all attempts; a driver that resets an Arduino needs 4 s to connect


class WatchdogConfig(msgspec.Struct, frozen=True):
    driver: str  # "file.py:connect"
    safe_outputs: dict[str, float]
    timeout_s: float  # between heartbeats, from the first one on
    plant_pid: int


class Watchdog:
    """The plant process's handle of its watchdog."""

    def __init__(self, config: WatchdogConfig) -> None:
        process = self._process = subprocess.Popen(
            build_module_command(__name__, "(watchdog)"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=ParentPipe.reply_stream,
            start_new_session=True,
            creationflags=CREATION_FLAGS,
        )
        assert process.stdin and process.stdout
        send_line(process, msgspec.json.encode(config))
        timer = threading.Timer(STARTUP_TIMEOUT_S, process.kill)
        timer.start()
        with process.stdout:
            is_ready = process.stdout.readline()
        timer.cancel()
        if not is_ready:
            raise RigError("the watchdog process did not start; open the device in connect(), not on import")
        self._fd = process.stdin.fileno()
        os.set_blocking(self._fd, False)

    def send_heartbeat(self) -> bool:
        """Return False if the watchdog has exited, or has been suspended until its pipe is full."""
        try:
            return bool(os.write(self._fd, b"\n"))
        except OSError:
            return False

    def release(self) -> None:
        """End the watchdog, since the outputs are safe."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_S)
        close_stdin(self._process)

    def request_safe_outputs(self, reason: str) -> None:
        """The watchdog acts when this process has exited, and kills it if that takes longer than its timeout."""
        send_line(self._process, " ".join(reason.split()).encode(errors="replace"))


def wait_for_failure(config: WatchdogConfig, stream: BinaryIO) -> tuple[str, bool] | None:
    """Return once the plant process has ended, with the reason and whether the plant has reported it.

    Returns None if it ends before its first heartbeat, when the outputs are still safe.
    """
    lines: SimpleQueue[bytes | None] = SimpleQueue()

    def read_lines() -> None:
        for line in stream:
            lines.put(line.strip())
        lines.put(None)

    threading.Thread(target=read_lines, daemon=True).start()
    reason, line = "", lines.get()
    if line is None:
        return None
    try:
        while line is not None:
            reason = line.decode(errors="replace") or reason
            line = lines.get(timeout=config.timeout_s)
    except Empty:
        with suppress(OSError, Empty):
            os.kill(config.plant_pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            lines.get(timeout=EXIT_TIMEOUT_S)
        return reason or f"its loop sent no heartbeat for {config.timeout_s:g} s (plant.watchdog)", False
    return reason, bool(reason)


def write_safe_outputs(config: WatchdogConfig, connect: Callable[[], Any] | None) -> Any:
    """Connect and write, with retries. Returns the driver, or raises the last error."""
    deadline_s = time.monotonic() + RETRY_DURATION_S
    while True:
        driver = None
        try:
            driver = (connect or load_function(config.driver))()
            driver.write(dict(config.safe_outputs))
        except USER_CODE_ERRORS:
            with suppress(*USER_CODE_ERRORS):
                driver.close()  # type: ignore[union-attr]
            if time.monotonic() > deadline_s:
                raise
            time.sleep(RETRY_PERIOD_S)
        else:
            return driver


def main() -> NoReturn:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    report_fd = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # discards the driver's own output
    plant = ParentPipe()
    config = msgspec.json.decode(plant.request_stream.readline(), type=WatchdogConfig)
    connect = None
    with suppress(InputError):  # a file that opens its port on import can be executed only later
        connect = load_function(config.driver)
    request_realtime_priority()
    plant.send_reply(b"ready")
    if failure := wait_for_failure(config, plant.request_stream):
        reason, is_reported = failure
        executor = ThreadPoolExecutor(1, initializer=request_realtime_priority)
        try:
            driver = executor.submit(write_safe_outputs, config, connect).result(WRITE_TIMEOUT_S)
        except USER_CODE_ERRORS as error:
            outcome = f"the safe outputs could not be written ({error!r}); switch the rig off"
            is_reported = False
        else:
            outcome = "the watchdog wrote the safe outputs"
            with suppress(*USER_CODE_ERRORS):
                executor.submit(driver.close).result(CLOSE_TIMEOUT_S)
        if not is_reported:
            with suppress(OSError):
                os.write(report_fd, f"{reason}\n{outcome}\n".encode(errors="replace"))
    os._exit(0)  # the driver's thread may still be blocked


if __name__ == "__main__":
    main()
