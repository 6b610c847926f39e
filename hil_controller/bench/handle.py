"""`start`, and the handle with which a script drives a running bench, in virtual or in real time."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from math import inf
from numbers import Real
from types import TracebackType
from typing import Any, Protocol, Self, Unpack

from threadpoolctl import threadpool_limits

from hil_controller.bench.loading import load_bench
from hil_controller.bench.result import Result
from hil_controller.bench.runner import ActiveRun, RunOptions, load_policy, prepare_run
from hil_controller.common.live_status import LiveStatus
from hil_controller.common.processes import catch_stop_signals
from hil_controller.config.loader import BenchSource, validate_table
from hil_controller.config.sections import FaultTable
from hil_controller.control.policy import Policy
from hil_controller.messages import EndCommand, Message, ReferenceCommand, StatusRequest
from hil_controller.runtime.commands import CommandClient, RunNotActiveError
from hil_controller.runtime.launcher import run_realtime
from hil_controller.runtime.virtual import END_OF_TIME_NS, open_scheduler
from hil_drivers.errors import InputError, RigError

CONDITION_PERIOD_S = 0.01  # between evaluations of a condition; at least one tick
PHASE_POLL_PERIOD_S = 0.005  # of wall-clock time, while a real-time run has not reached its operate phase
# A virtual wait takes the samples at this interval, so that an injected clock step is located.
STEP_TICKS = 50


def start(
    bench: BenchSource = "manipulator",
    policy: Policy | str | os.PathLike[str] | None = None,
    **options: Unpack[RunOptions],
) -> Handle:
    """Start a run as `run` does, or with `policy` as `deploy` does. Return when its operate phase has begun.

    That phase lasts until the handle is stopped, and at most for `phases.operate` if the bench gives that key.
    Raises RigError if the run ends earlier, as it does when no policy is accepted.
    """
    bench = load_bench(bench)
    if "operate" not in bench.phases.model_fields_set:
        bench = load_bench(bench, {"phases.operate": inf})
    prepared = prepare_run(bench, load_policy(policy, bench) if policy else None, options)
    handle = Handle(ActiveRun(prepared, options))
    with ExitStack() as cleanup:
        cleanup.push(handle)
        handle._wait_for_operate_phase()
        cleanup.pop_all()
    return handle


class Handle:
    """Commands and queries of a running bench. All durations are seconds of the run's time.

    As a context manager, it calls `stop` at the end of the block. Once the run has ended, for a fault or any other
    reason, every command, query and wait raises RigError with that reason.
    """

    def __init__(self, run: ActiveRun) -> None:
        self._run, self._bench = run, run.prepared.backend.bench
        self.run_directory = run.directory
        self._result: Result | None = None
        self._is_stopped = False
        with ExitStack() as cleanup:
            cleanup.callback(run.close)
            self._runtime: _Runtime = (_VirtualRuntime if run.prepared.backend.virtual else _RealtimeRuntime)(
                run
            )
            cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._is_stopped:
            self.stop(lower=not isinstance(error, KeyboardInterrupt | SystemExit))

    @property
    def result(self) -> Result:
        """The result of the run, as `run` returns it. It exists once the run has ended."""
        if self._result is None:
            raise InputError("handle.result: the run has not finished; read it after the `with` block")
        return self._result

    def set_reference(self, setpoints: Mapping[str, float]) -> None:
        """Change the setpoints of the named states; the others keep theirs."""
        if not (
            isinstance(setpoints, Mapping) and all(isinstance(value, Real) for value in setpoints.values())
        ):
            raise InputError(f"set_reference: got {setpoints!r}; give a mapping from state names to numbers")
        self._send_command(
            ReferenceCommand(setpoints={str(name): float(value) for name, value in setpoints.items()})
        )

    def inject(self, channel: str, **fault: Any) -> None:
        """Inject a fault now. The keywords are the keys of [[faults]], such as `step=0.02` or `latency="5 ms"`."""
        if "at" in fault or not fault.keys() - {"duration"}:
            raise InputError("inject: give a fault, such as step=0.02, and no `at`; it starts now")
        self._send_command(validate_table(FaultTable, fault | {"channel": channel}, "inject").build_model())

    def get_status(self) -> LiveStatus:
        """Return the phase, the time, the mode of the control step, the setpoints and the latest values."""
        with self._detect_end():
            status = self._runtime.get_status()
            if status.phase in ("shutdown", "done"):
                raise RunNotActiveError
        return status

    def get_values(self) -> dict[str, float]:
        """Return the latest measured value of each state, control and measured disturbance, by name."""
        return self.get_status().values

    def wait(self, duration: float) -> None:
        """Let the run continue for `duration`."""
        _check_duration("wait: duration", duration)
        with self._detect_end():
            self._runtime.advance(duration)
        self.get_status()

    def wait_until(self, condition: Callable[[dict[str, float]], object], timeout: float) -> dict[str, float]:
        """Return the first values, as from `get_values`, for which `condition` is true.

        It is evaluated every 10 ms, or on each tick of a slower rig. Raises TimeoutError after `timeout`.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line
        _check_duration("wait_until: timeout", timeout)
        period_s = max(CONDITION_PERIOD_S, 1 / self._bench.rate)
        status = self.get_status()
        deadline_s = status.time + timeout
        while not condition(status.values):
            if status.time >= deadline_s:
                raise TimeoutError(_format_timeout(status, timeout))
            with self._detect_end():
                self._runtime.advance(min(period_s, deadline_s - status.time))
            status = self.get_status()
        return status.values

    def stop(self, *, lower: bool = True) -> Result:
        """End the run, and return its result. A later call returns the same result.

        With `lower`, this is the normal end of the operate phase, after which a held load is lowered. Otherwise the
        outputs go safe at once, and the run counts as interrupted.
        """
        if not self._is_stopped:
            self._is_stopped = True
            with _defer_stop_signals(self._run), closing(self._run):
                with self._run.record_fault():
                    self._runtime.finish(lower=lower)
                self._result = self._run.finish()
        return self.result

    def _wait_for_operate_phase(self) -> None:
        """Also wait for a sample from that phase."""
        with self._detect_end():
            self._runtime.wait_for_operate_phase()
        sample_count = self.get_status().samples
        while self.get_status().samples == sample_count:
            self.wait(1 / self._bench.rate)

    def _send_command(self, message: Message) -> None:
        self._run.context.validate_command(message)
        self.get_status()
        with self._detect_end():
            self._runtime.send_command(message)

    @contextmanager
    def _detect_end(self) -> Iterator[None]:
        """Raise RigError, with the reason, if the run has ended or the block finds that it has."""
        if self._is_stopped:
            raise self._create_end_error()
        try:
            yield
        except RunNotActiveError:
            self.stop()
            raise self._create_end_error() from None

    def _create_end_error(self) -> RigError:
        summary = self.result.summary
        reason = summary["fault"] or summary["reason"]
        if not reason and (summary["interrupted"] or not self._has_operate_elapsed()):
            reason = "it was stopped"
        reason = reason or f"phases.operate is {self._bench.phases.operate:g} s; increase it, or omit it"
        return RigError(f"the run in {self.run_directory} has ended: {reason}")

    def _has_operate_elapsed(self) -> bool:
        run = self.result.run
        assert run
        duration_s = min(run.operate_end_s, run.duration) - (run.get_phase_start("operate") or 0.0)
        return duration_s + 2 / self._bench.rate >= self._bench.phases.operate


@contextmanager
def _defer_stop_signals(run: ActiveRun) -> Iterator[None]:
    """A stop signal during the block stops the run, and is delivered to the script after the block."""
    signal_numbers: list[int] = []

    def handle_signal(number: int) -> None:
        signal_numbers.append(number)
        run.request_stop(number)

    try:
        with catch_stop_signals(handle_signal):
            yield
    finally:
        if signal_numbers:
            signal.raise_signal(signal_numbers[0])


def _check_duration(parameter: str, duration: float) -> None:
    if not (isinstance(duration, Real) and 0 <= duration < inf):
        raise InputError(f"{parameter} is {duration!r}; give a finite number of seconds, at least 0")


def _format_timeout(status: LiveStatus, timeout_s: float) -> str:
    values, setpoints = (
        ", ".join(f"{name} = {value:.6g}" for name, value in entries.items())
        for entries in (status.values, status.setpoints)
    )
    return (
        f"wait_until: the condition was still false after timeout = {timeout_s:g} s, at {status.time:.3f} s of the "
        f"run; values: {values}; setpoints: {setpoints}" + (f"; {status.fault}" if status.fault else "")
    )


class _Runtime(Protocol):
    """Each method but `finish` raises RunNotActiveError if the nodes have exited."""

    def wait_for_operate_phase(self) -> None: ...

    def send_command(self, message: Message) -> None: ...

    def get_status(self) -> LiveStatus: ...

    def advance(self, duration_s: float) -> None:
        """Return after `duration_s` of the run's time, or earlier if the operate phase has ended."""

    def finish(self, *, lower: bool) -> None:
        """End the run, wait for its nodes, and raise any error of the runtime."""


class _VirtualRuntime:
    """The nodes run in the caller's thread, and time passes only within its calls."""

    def __init__(self, run: ActiveRun) -> None:
        self._run, self._step_ns = run, round(1e9 * STEP_TICKS / run.prepared.backend.bench.rate)
        self._error: Exception | None = None
        self._resources = ExitStack()
        self._scheduler = self._resources.enter_context(open_scheduler(run.node_specs, run.context))
        self._resources.enter_context(threadpool_limits(1))

    def wait_for_operate_phase(self) -> None:
        self._run_scheduler(END_OF_TIME_NS, lambda: self._run.phase == "operate")

    def send_command(self, message: Message) -> None:
        self._scheduler.publish_message(message)

    def get_status(self) -> LiveStatus:
        self._run.live_status = None
        self._scheduler.publish_message(StatusRequest(request_id=0))
        self._run_scheduler(END_OF_TIME_NS, lambda: self._run.live_status is not None)
        assert self._run.live_status
        return self._run.live_status

    def advance(self, duration_s: float) -> None:
        end_ns = self._scheduler.now_ns + round(1e9 * duration_s)
        while self._scheduler.now_ns + self._step_ns < end_ns and self._run.phase == "operate":
            self._run_scheduler(self._scheduler.now_ns + self._step_ns)
            self.get_status()
        if self._run.phase == "operate":
            self._run_scheduler(end_ns)

    def finish(self, *, lower: bool) -> None:
        with self._resources:
            if self._error:
                raise self._error
            if lower and self._run.phase in ("operate", "shutdown", "done"):
                self._scheduler.publish_message(EndCommand())
            else:
                self._run.context.request_stop()
            self._scheduler.run()

    def _run_scheduler(self, end_ns: int, should_pause: Callable[[], bool] = lambda: False) -> None:
        try:
            with _defer_stop_signals(self._run):
                self._scheduler.run(end_ns, should_pause)
        except Exception as error:
            self._error = error
            raise RunNotActiveError from None
        if self._scheduler.is_finished:
            raise RunNotActiveError


class _RealtimeRuntime:
    """The launcher runs in a thread, and the handle is a client of its command socket."""

    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._error: BaseException | None = None
        self._client: CommandClient | None = None
        self._is_finished = threading.Event()
        threading.Thread(target=self._run_launcher, daemon=True).start()

    def wait_for_operate_phase(self) -> None:
        while self._run.phase != "operate":
            if self._is_finished.wait(PHASE_POLL_PERIOD_S):
                raise RunNotActiveError
        self._client = CommandClient(self._run.directory)

    def send_command(self, message: Message) -> None:
        assert self._client
        self._client.send_command(message)

    def get_status(self) -> LiveStatus:
        assert self._client
        return self._client.get_status()

    def advance(self, duration_s: float) -> None:
        self._is_finished.wait(duration_s)

    def finish(self, *, lower: bool) -> None:
        if not lower:
            self._run.context.request_stop()  # a terminal's Ctrl-C may have reached the plant node first
        if self._client:
            try:
                with closing(self._client), suppress(RunNotActiveError):
                    (self._client.end_run if lower else self._client.stop_run)()
            except RigError:  # no confirmation
                self._run.context.request_stop()
        elif not self._is_finished.is_set():
            self._run.context.request_stop()
        self._is_finished.wait()  # the launcher's own timeouts bound this
        if self._error:
            raise self._error

    def _run_launcher(self) -> None:
        try:
            run_realtime(self._run.node_specs, self._run.context)
        except BaseException as error:
            self._error = error
        self._is_finished.set()
