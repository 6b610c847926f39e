"""`run` and `deploy`: one run, from the bench file to the summary."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TypedDict, Unpack

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from hil_controller.backends.registry import Backend, RigOptions, create_backend
from hil_controller.backends.topology import Topology
from hil_controller.bench.loading import load_bench
from hil_controller.bench.preflight import check_run, validate_command
from hil_controller.bench.result import Result, RunInterrupted
from hil_controller.common.live_status import LiveStatus
from hil_controller.common.processes import catch_stop_signals
from hil_controller.config.bench import Bench
from hil_controller.config.loader import BenchSource, format_bench
from hil_controller.control.policy import Policy
from hil_controller.evaluation.summary import (
    RunSummary,
    RunTermination,
    UtcSummary,
    find_trial_verdict,
    summarize_run,
)
from hil_controller.learning.result import BatchResult
from hil_controller.messages import Event, Message, Phase, PlantStatus, StatusReply, SyncExchangeBlock
from hil_controller.nodes.base import create_subscriptions
from hil_controller.reporting.junit import JUNIT_FILE, write_junit
from hil_controller.runtime.context import RemoteNodeOptions, RuntimeContext
from hil_controller.runtime.virtual import run_virtual
from hil_controller.storage.run_directory import (
    BENCH_FILE,
    HEADER_FILE,
    POLICIES_DIRECTORY,
    POLICY_FILE,
    SUMMARY_FILE,
    RunHeader,
    create_run_directory,
    translate_write_errors,
    write_json,
)
from hil_controller.storage.run_reader import Run
from hil_drivers.errors import InputError, RigError
lazy from hil_controller.reporting.run_report import write_run_report
lazy from hil_controller.runtime.launcher import run_realtime
lazy from hil_controller.timing.ntp import UtcTie


class RunOptions(TypedDict, total=False):
    """The keywords of `run` and `deploy`."""

    virtual: bool
    out: str | os.PathLike[str] | None  # the run directory; by default a new one in runs/
    report: bool  # False: write no HTML report and no JUnit file
    watch: Callable[[Message], None] | None  # receives statuses, events, batch results and sync exchanges
    port: str | None  # run on the board at this serial port
    baud: int | None
    zero: bool  # the rig is at each state's `initial`: zero its encoders there
    lockstep: bool  # simulate the plant on the host, and run the control step on the board


@dataclass(frozen=True)
class PreparedRun:
    """A run that has passed every check. Nothing has been written or armed."""

    backend: Backend
    policy: Policy | None  # a saved policy, which replaces learning
    topology: Topology


def run(bench: BenchSource = "manipulator", **options: Unpack[RunOptions]) -> Result:
    """Explore, learn, verify and operate; or, if the bench has a [controller], test that controller.

    A rejected policy or a fault during the run is part of the result. Raises InputError for invalid input, and
    RigError if the rig cannot be reached.
    """
    return _execute_run(prepare_run(load_bench(bench), None, options), options)


def deploy(
    policy: Policy | str | os.PathLike[str], bench: BenchSource, **options: Unpack[RunOptions]
) -> Result:
    """Check a saved policy against the bench, and operate under it. Errors are as for `run`."""
    bench = load_bench(bench)
    return _execute_run(prepare_run(bench, load_policy(policy, bench), options), options)


def prepare_run(bench: Bench, policy: Policy | None, options: RunOptions) -> PreparedRun:
    """Create the back end, make the preflight checks and build the topology."""
    if unknown_keywords := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"unknown keyword {unknown_keywords.pop()!r}")
    if policy and bench.controller:
        raise InputError(f"{bench.name}: controller: a deployed policy would replace it; remove the table")
    if bench.controller and bench.controller.policy:
        policy = Policy.load(bench.controller.policy, bench.learning.basis)
    rig_options = RigOptions(
        virtual=bool(options.get("virtual")),
        port=options.get("port"),
        baud=options.get("baud"),
        zero=bool(options.get("zero")),
        lockstep=bool(options.get("lockstep")),
    )
    backend = create_backend(bench, rig_options)
    check_run(backend, policy, bench)
    return PreparedRun(backend, policy, backend.build_topology(policy))


def load_policy(policy: Policy | str | os.PathLike[str], bench: Bench) -> Policy:
    """Return `policy`, or read it from that file."""
    return policy if isinstance(policy, Policy) else Policy.load(policy, bench.learning.basis)


class ActiveRun:
    """A run from the creation of its directory to its summary. The caller runs `node_specs` with `context`.

    It keeps what the launcher observes, independently of the recorder.
    """

    def __init__(self, prepared: PreparedRun, options: RunOptions) -> None:
        backend, topology, out = prepared.backend, prepared.topology, options.get("out")
        network = backend.bench.network
        self.prepared, self._options, self._watch = prepared, options, options.get("watch")
        self.stop_signal: int | None = None
        self.live_status: LiveStatus | None = None  # the latest reply to a StatusRequest
        self._fault: str | None = None
        self._last_status: PlantStatus | None = None
        with ExitStack() as resources:
            ntp_server = network.ntp if network and not backend.virtual else None
            self._utc_tie = resources.enter_context(UtcTie(ntp_server)) if ntp_server else None
            self.directory = create_run_directory(None if out is None else Path(out), backend.bench.name)
            _write_run_header(self.directory, prepared)
            self.close = resources.pop_all().close
        self.node_specs = topology.add_recorder(self.directory.resolve(), backend.bench.recording.max_size)
        message_types: list[type[Message]] = [PlantStatus, StatusReply, Event, BatchResult]
        if self._watch:
            message_types.append(SyncExchangeBlock)
        self.context = RuntimeContext(
            create_subscriptions(topology.node_names, *message_types),
            self._handle_message,
            lambda: self.stop_signal is not None,
            self.request_stop,
            self.directory,
            partial(validate_command, backend, prepared.policy),
            RemoteNodeOptions(network.remote, network.listen, Path(network.keys)) if network else None,
        )

    @property
    def phase(self) -> Phase | None:
        """The phase in the plant node's latest status."""
        return self._last_status.phase if self._last_status else None

    def request_stop(self, signal_number: int = signal.SIGTERM) -> None:
        """Make the runtime set the safe outputs and end the run."""
        self.stop_signal = self.stop_signal or signal_number

    @contextmanager
    def record_fault(self) -> Iterator[None]:
        """Make a RigError from the block the run's fault."""
        try:
            yield
        except RigError as error:
            self._fault = str(error)

    def finish(self) -> Result:
        """Write the summary and the reports, once the nodes have exited."""
        backend, saved_policy = self.prepared.backend, self.prepared.policy
        termination = RunTermination(
            fault=self._fault, interrupted=self.stop_signal is not None, last_status=self._last_status
        )
        recorded_run = Run(self.directory)
        if not saved_policy:
            _reject_reverted_policies(recorded_run)
        extra_entries = dict(backend.summarize(recorded_run))
        if trajectories := recorded_run.header.trajectories:
            extra_entries["trajectories"] = list(trajectories)
        if recorded_run.deleted:
            extra_entries["deleted_until"] = recorded_run.deleted.until_s
        if self._utc_tie:
            extra_entries["utc"] = _estimate_utc_start(self._utc_tie, recorded_run)
        summary = summarize_run(recorded_run, backend.bench, termination, extra_entries)
        _write_results(recorded_run, summary, report=self._options.get("report", True))
        learned_policies = (batch.result.policy for batch in reversed(recorded_run.batch_results))
        policy = saved_policy or recorded_run.policy or next(learned_policies, None)
        return Result(dict(summary), policy, recorded_run)

    def _handle_message(self, message: Message) -> None:
        if isinstance(message, StatusReply):
            self.live_status = message.status
            return
        if isinstance(message, PlantStatus):
            self._last_status = message
        if self._watch:
            self._watch(message)


def _execute_run(prepared: PreparedRun, options: RunOptions) -> Result:
    with closing(ActiveRun(prepared, options)) as active_run, catch_stop_signals(active_run.request_stop):
        run_nodes = run_virtual if prepared.backend.virtual else run_realtime
        with active_run.record_fault(), threadpool_limits(1):
            run_nodes(active_run.node_specs, active_run.context)
        result = active_run.finish()
    if active_run.stop_signal:
        raise RunInterrupted(result, active_run.stop_signal)
    return result


def _write_run_header(run_directory: Path, prepared: PreparedRun) -> None:
    bench, policy, states = prepared.backend.bench, prepared.policy, prepared.backend.bench.states
    header = RunHeader(
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        virtual=prepared.backend.virtual,
        rate=bench.rate,
        sync=bench.learning.sync,
        states=tuple(states),
        derived={name: state.rate_of for name, state in states.items() if state.derived and state.rate_of},
        setpoint=policy.setpoint if policy else tuple(state.initial_setpoint for state in states.values()),
        controls=tuple(bench.controls),
        channels=prepared.topology.channels,
        clocks=prepared.topology.clocks,
        trajectories={} if bench.capabilities.is_decentralized else bench.trajectories,
        capabilities=bench.capabilities,
    )
    with translate_write_errors(run_directory):
        (run_directory / BENCH_FILE).write_text(format_bench(bench, run_directory), encoding="utf-8")
    write_json(run_directory / HEADER_FILE, header)
    if policy:
        policy.save(run_directory / POLICY_FILE)


def _reject_reverted_policies(run: Run) -> None:
    """The recorder saves a learned policy before its trial, so correct the verdict of each one that failed."""
    if not any(event.kind == "trial" and not event.data["passed"] for event in run.events):
        return
    for path in [*run.path.glob(f"{POLICIES_DIRECTORY}/*.json"), *run.path.glob(POLICY_FILE)]:
        policy = Policy.load(path)
        if verdict := find_trial_verdict(run, policy):
            replace(policy, verdict=verdict).save(path)


def _write_results(run: Run, summary: RunSummary, *, report: bool) -> None:
    write_json(run.path / SUMMARY_FILE, summary)
    if report:
        write_junit(run.path / JUNIT_FILE, run.bench["name"], summary["expectations"])
        write_run_report(run)


def _estimate_utc_start(utc_tie: UtcTie, run: Run) -> UtcSummary:
    estimate = utc_tie.estimate()
    start_s = next((event.data["monotonic_ns"] * 1e-9 for event in run.events if event.kind == "start"), None)
    if start_s is None:
        return {"start": None, "reason": "the run did not start"}
    if isinstance(estimate, str):
        return {"start": None, "reason": estimate}
    return {"start": start_s + estimate.utc_minus_monotonic_s, "uncertainty": estimate.uncertainty_s}
