"""Execution of a sweep's cases in persistent worker processes, locally or on a Dask cluster."""

import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
lazy from distributed import Client
lazy from distributed.comm.addressing import get_address_host_port

from hil_controller.common.processes import (
    close_stdin,
    count_usable_cores,
    format_exit_status,
    kill_process_group,
    send_line,
    start_module,
)
from hil_controller.storage.run_directory import translate_write_errors
from hil_controller.sweeps.plan import CaseResult
from hil_drivers.errors import InputError, RigError

IDLE_TIMEOUT_S = 2.0  # an idle worker then exits; a Dask worker gets no signal that the sweep has ended
MAX_ATTEMPTS = 2  # a worker may be killed externally; if a new one also dies, the case is the cause
WATCHDOG_PERIOD_S = 0.5
STARTUP_ALLOWANCE_S = 60.0  # added to the timeout until the first heartbeat, for a new worker's imports
CONNECT_TIMEOUT_S = 10
PREFETCH_TASKS = 32  # queued in addition to one per core, so that no core waits for the dispatcher


@dataclass(frozen=True)
class SweepExecutor:
    """A local or remote task queue."""

    submit: Callable[[str], Any]  # takes a serialized bench, and returns a future of its CaseResult
    capacity: int  # the number of unfinished cases to keep submitted


class WorkerProcess:
    """A subprocess that runs `sweeps.worker`, with a scratch directory under `parent_directory`."""

    def __init__(self, parent_directory: str | None) -> None:
        self._scratch = TemporaryDirectory(
            prefix="hil-sweep-", dir=parent_directory, ignore_cleanup_errors=True
        )
        # A separate session keeps Ctrl-C from ending a run early, which would store a verdict on partial data.
        self.process = start_module("hil_controller.sweeps.worker", self._scratch.name, new_session=True)

    def run_case(self, bench_toml: str, timeout_s: float) -> CaseResult | str | None:
        """Return the result; or the message of a system error, such as a full disk; or None if the process died.

        The process sends null as a heartbeat while the run advances. After `timeout_s` without one, it is killed.
        """
        assert self.process.stdout
        is_finished, has_timed_out, silent_s = threading.Event(), False, -STARTUP_ALLOWANCE_S

        def enforce_timeout() -> None:
            nonlocal has_timed_out, silent_s
            while not has_timed_out and not is_finished.wait(WATCHDOG_PERIOD_S):
                silent_s += (
                    WATCHDOG_PERIOD_S  # counted, not measured, so that time under Ctrl-Z does not count
                )
                if has_timed_out := silent_s > timeout_s:
                    self.kill()

        watchdog = threading.Thread(target=enforce_timeout, daemon=True)
        watchdog.start()
        try:
            send_line(self.process, msgspec.json.encode(bench_toml))
            while (line := self.process.stdout.readline()) == b"null\n":
                silent_s = 0.0
        finally:
            is_finished.set()
            watchdog.join()
        if has_timed_out:
            self.process.wait()
            return CaseResult(
                "fault", f"the run made no progress for {timeout_s:g} s (--timeout), and was killed"
            )
        if not line.endswith(b"\n"):
            return None
        reply: CaseResult | str = msgspec.json.decode(line, type=CaseResult | str)
        return reply

    def kill(self) -> None:
        """Kill the process and its descendants."""
        if self.process.returncode is None:
            kill_process_group(self.process.pid)

    def close(self) -> None:
        """Kill the process, wait for it, and delete its scratch directory."""
        self.kill()
        close_stdin(self.process)
        with self.process:
            self.process.wait()
        self._scratch.cleanup()


class WorkerPool:
    """A thread-safe pool that gives each concurrent call of `run_case` its own process."""

    def __init__(self, scratch_directory: str | None = None) -> None:
        self._scratch_directory = scratch_directory
        self._lock = threading.Lock()
        self._is_closed = False
        self._idle_timers: dict[WorkerProcess, threading.Timer] = {}
        self._busy_workers: set[WorkerProcess] = set()

    def run_case(self, bench_toml: str, timeout_s: float) -> CaseResult:
        """Run one case. A case that kills its process, or times out, has the outcome "fault"."""
        for attempt in range(MAX_ATTEMPTS):
            worker, reply = self._acquire_worker(allow_reuse=attempt == 0), None
            try:
                reply = worker.run_case(bench_toml, timeout_s)
            finally:
                self._release_worker(worker, is_alive=reply is not None and worker.process.returncode is None)
            if isinstance(reply, str):
                raise RigError(reply)
            if reply:
                return reply
        return CaseResult("fault", f"the run's process {format_exit_status(worker.process.wait())}")

    def close(self) -> None:
        """Kill all workers, and reject further cases."""
        with self._lock:
            self._is_closed = True
            for worker in self._busy_workers:
                worker.kill()
        for worker in list(self._idle_timers):
            self._close_idle_worker(worker)

    def _acquire_worker(self, *, allow_reuse: bool) -> WorkerProcess:
        with self._lock:
            if self._is_closed:
                raise RigError("the sweep has ended")
            if self._idle_timers and allow_reuse:
                worker, timer = self._idle_timers.popitem()
                timer.cancel()
            else:
                try:
                    worker = WorkerProcess(self._scratch_directory)
                except OSError as error:
                    raise RigError(f"cannot start a worker ({error.strerror}); lower --jobs") from error
            self._busy_workers.add(worker)
            return worker

    def _release_worker(self, worker: WorkerProcess, *, is_alive: bool) -> None:
        with self._lock:
            self._busy_workers.remove(worker)
            if is_alive and not self._is_closed:
                timer = self._idle_timers[worker] = threading.Timer(
                    IDLE_TIMEOUT_S, self._close_idle_worker, [worker]
                )
                timer.daemon = True
                timer.start()
            else:
                worker.close()

    def _close_idle_worker(self, worker: WorkerProcess) -> None:
        with self._lock:
            if timer := self._idle_timers.pop(worker, None):
                timer.cancel()
                worker.close()


_CLUSTER_POOL = WorkerPool()


def run_case_on_cluster(bench_toml: str, timeout_s: float) -> CaseResult:
    """The Dask task. The subprocess neither shares the Dask worker's GIL nor can crash it."""
    return _CLUSTER_POOL.run_case(bench_toml, timeout_s)


@contextmanager
def open_local_executor(
    jobs: int | None, scratch_directory: Path, timeout_s: float
) -> Iterator[SweepExecutor]:
    """Run cases in `jobs` processes, by default one per core. `scratch_directory` is deleted on exit."""
    with translate_write_errors(scratch_directory):
        scratch_directory.mkdir(exist_ok=True)
    worker_count = jobs or count_usable_cores()
    pool, threads = WorkerPool(str(scratch_directory.resolve())), ThreadPoolExecutor(worker_count)
    try:
        yield SweepExecutor(
            lambda bench_toml: threads.submit(pool.run_case, bench_toml, timeout_s),
            worker_count + PREFETCH_TASKS,
        )
    finally:
        pool.close()
        threads.shutdown(cancel_futures=True)
        shutil.rmtree(scratch_directory, ignore_errors=True)


@contextmanager
def open_dask_executor(address: str, timeout_s: float) -> Iterator[SweepExecutor]:
    """Run cases on the cluster whose scheduler is at `address`."""
    try:
        client_type: Any = Client
        get_address_host_port(address)
        client = client_type(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except ImportError:
        raise InputError("--scheduler: Dask is not installed; run pip install '.[dask]'") from None
    except ValueError as error:
        raise InputError(f"--scheduler {address}: {error}; write tcp://HOST:PORT") from error
    except OSError as error:
        raise RigError(
            f"--scheduler {address}: no reply within {CONNECT_TIMEOUT_S} s; check the address"
        ) from error
    with closing(client):
        try:
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_S)
        except TimeoutError as error:
            raise RigError(
                f"--scheduler {address}: it has no workers; start some with `dask worker`"
            ) from error
        capacity = 2 * sum(client.nthreads().values()) + PREFETCH_TASKS

        def run_case(bench_toml: str) -> Any:
            """A local function is pickled by value, so the scheduler can unpickle it without this package."""
            return resolve_name("hil_controller.sweeps.executors:run_case_on_cluster")(bench_toml, timeout_s)

        yield SweepExecutor(partial(client.submit, run_case, pure=False), capacity)
