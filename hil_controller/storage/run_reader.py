"""Lazy, chunked access to a run directory, whether the run finished, was killed or is in progress."""

import logging
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import Policy
from hil_controller.learning.result import BatchResult
from hil_controller.messages import Event, PlantStatus, SyncExchange, SyncExchangeBlock
from hil_controller.signals.sample_buffer import MAX_SEQ, ChannelSamples, SampleStore, TimestampCorrections
from hil_controller.signals.time_series import Recording
from hil_controller.storage.run_directory import (
    BATCHES_DIRECTORY,
    BENCH_FILE,
    DELETED_FILE,
    EVENTS_FILE,
    FORMAT_VERSION,
    HEADER_FILE,
    POLICY_FILE,
    SAMPLES_DIRECTORY,
    SUMMARY_FILE,
    DeletedSamples,
    RunHeader,
    check_format_version,
)
from hil_controller.storage.sample_file import (
    GROUND_TRUTH_KEY,
    DecimatedRun,
    SampleReader,
    StoredSampleBlock,
    decimate_run,
    read_bytes,
    store_records,
)
from hil_controller.storage.trajectory import (
    Trajectory,
    concatenate_trajectories,
    create_reference_profiles,
    iter_aligned_columns,
    iter_measured_trajectory,
    iter_simulated_trajectory,
)
from hil_drivers.capabilities import Capabilities, infer_capabilities
from hil_drivers.errors import InputError

# A restarted recorder appends directly after a truncated line.
EVENT_DELIMITER = re.compile(rb'[\n\0]+|(?=\{"type":"event")')
# This long after the start of the operating phase, the exploration's samples and sync exchanges have arrived.
MAX_RECORD_DELAY_NS = 5_000_000_000
MAX_WARNINGS = 5  # logged per run; `Run.damage` has all
OPERATE_END_TICKS = 1.5  # after the shutdown event: one more row closes the last interval
JSON_ERRORS = msgspec.MsgspecError, UnicodeError, RecursionError


class Run:
    """A recorded run. Times are host-clock seconds from its start, except for the timestamps in `raw`.

    Each attribute is read on first access. Only `raw`, `aligned`, `trajectory` and `operating_trajectory` hold
    all samples in memory. `damage` lists what was skipped in the files read so far.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: list[str] = []
        if not (path / HEADER_FILE).is_file():
            raise InputError(
                f"{path}: not a run directory (no {HEADER_FILE}); specify one that `hil run` wrote"
            )
        check_format_version(path, _read_json(path / HEADER_FILE, dict).get("format"), FORMAT_VERSION)
        self.header = _read_json(path / HEADER_FILE, RunHeader)

    @cached_property
    def bench(self) -> dict[str, Any]:
        """The bench as it was run, including all defaults."""
        path = self.path / BENCH_FILE
        try:
            bench = tomllib.loads(read_bytes(path).decode())
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise InputError(f"{path}: damaged ({error}); restore the file") from error
        if missing_keys := [key for key in ("name", "seed", "plant", "expect") if key not in bench]:
            raise InputError(f"{path}: damaged (the key {missing_keys[0]} is missing); restore the file")
        return bench

    @cached_property
    def units(self) -> dict[str, str]:
        """The unit of each state, control and disturbance, or ""."""
        tables = (self.bench.get(role, {}) for role in ("states", "controls", "disturbances"))
        return {name: table.get("unit", "") for by_name in tables for name, table in by_name.items()}

    @property
    def capabilities(self) -> Capabilities:
        """Those of the back end that ran: from run.json, or else inferred from `plant.kind`."""
        return self.header.capabilities or infer_capabilities(self.bench["plant"]["kind"])

    @property
    def summary(self) -> dict[str, Any] | None:
        """The content of summary.json, or None if the run did not finish."""
        return self._read_optional_json(self.path / SUMMARY_FILE, dict) if self._is_finished else None

    @property
    def policy(self) -> Policy | None:
        """The last deployed policy."""
        path = self.path / POLICY_FILE
        return Policy.load(path) if path.exists() else None

    @cached_property
    def events(self) -> list[Event]:
        """All events, sorted by time."""
        path, events, invalid_count = self.path / EVENTS_FILE, [], 0
        lines = EVENT_DELIMITER.split(read_bytes(path)) if path.exists() else []
        for line in dict.fromkeys(filter(None, lines)):  # recent events are resent to a restarted recorder
            try:
                events.append(msgspec.json.decode(line, type=Event))
            except JSON_ERRORS:
                invalid_count += self._is_finished or line is not lines[-1]
        if invalid_count:
            self._report_damage(
                f"{path}: {invalid_count} of its lines are damaged or truncated; their events are skipped"
            )
        return sorted(events, key=lambda event: event.time_ns)

    @cached_property
    def batch_results(self) -> list[BatchResult]:
        """The learner's result for each batch, in order."""
        paths = self.path.glob(f"{BATCHES_DIRECTORY}/*.json")
        results = (self._read_optional_json(path, BatchResult) for path in paths)
        return sorted(filter(None, results), key=lambda batch_result: batch_result.batch)

    @property
    def weights(self) -> list[Floats]:
        """For each batch, one row of weights per iteration."""
        return [np.array(batch_result.result.weights) for batch_result in self.batch_results]

    @cached_property
    def deleted(self) -> DeletedSamples | None:
        """What `recording.max_size` deleted of the operate phase, or None."""
        path = self.path / DELETED_FILE
        return self._read_optional_json(path, DeletedSamples) if path.exists() else None

    @cached_property
    def decimated(self) -> DecimatedRun:
        """The recording, decimated to a bounded size."""
        decimated = decimate_run(self._reader, len(self.header.channels))
        self._link_shared_clocks(decimated.store)
        decimated.sample_counts.update(self.deleted.counts if self.deleted else {})
        return decimated

    @property
    def statuses(self) -> list[PlantStatus]:
        """The plant node's statuses, decimated in a long run."""
        return self.decimated.statuses

    @property
    def last_status(self) -> PlantStatus | None:
        """The last recorded status."""
        return self.statuses[-1] if self.statuses else None

    @property
    def duration(self) -> float:
        """The time of the last status or event, in seconds."""
        messages: list[PlantStatus | Event] = [*self.statuses[-1:], *self.events[-1:]]
        return 1e-9 * max([0, *(message.time_ns for message in messages)])

    @cached_property
    def raw(self) -> dict[str, ChannelSamples]:
        """Each channel as it was published, with the timestamps of its own clock."""
        store = SampleStore()
        for records in self._reader.read_records(StoredSampleBlock):
            store_records(store, records)
        return {name: store.pop_samples(name) for name in self.header.channels}

    @cached_property
    def probes(self) -> dict[str, list[SyncExchange]]:
        """All sync exchanges, by clock name."""
        exchanges: dict[str, list[SyncExchange]] = {}
        for record in chain.from_iterable(self._reader.read_records(SyncExchangeBlock)):
            assert isinstance(record, SyncExchangeBlock)
            for exchange in record.exchanges:
                exchanges.setdefault(exchange.channel, []).append(exchange)
        return exchanges

    @cached_property
    def aligned(self) -> dict[str, Floats]:
        """`time`, and each channel resampled to it after clock synchronization. NaN marks a gap."""
        columns: defaultdict[str, bytearray] = defaultdict(bytearray)  # grows in place
        for chunk in self.aligned_pieces():
            for name, values in chunk.items():
                columns[name] += values.data
        return {name: np.frombuffer(data) for name, data in columns.items()}

    def aligned_pieces(self) -> Iterator[dict[str, Floats]]:
        """Yield `aligned` in chunks."""
        return iter_aligned_columns(self._reader, self.header, self.decimated)

    @cached_property
    def trajectory(self) -> Trajectory:
        """The ground truth of a simulation, or else the trajectory reconstructed from the channels."""
        return concatenate_trajectories(self.pieces(), self.header)

    def pieces(self) -> Iterator[Trajectory]:
        """Yield `trajectory` in non-empty chunks of a few seconds."""
        if GROUND_TRUTH_KEY in self.decimated.store.buffers:
            return iter_simulated_trajectory(self._reader, self.header)
        policy = self.policy if "controller" not in self.bench else None
        references = create_reference_profiles(
            self.header, policy, self.events, self.get_phase_start("operate")
        )
        return iter_measured_trajectory(self._reader, self.header, self.decimated, policy, references)

    @property
    def operating_trajectory(self) -> Trajectory | None:
        """The trajectory of the operating phase, or None if that never started."""
        start_s = self.get_phase_start("operate")
        return (
            None if start_s is None else self.trajectory.split_at(self.operate_end_s)[0].split_at(start_s)[1]
        )

    @cached_property
    def operate_end_s(self) -> float:
        """A time just after the last tick of the operating phase; infinite if no shutdown phase follows it."""
        shutdown_s = self.get_phase_start("shutdown")
        return np.inf if shutdown_s is None else shutdown_s + OPERATE_END_TICKS / self.header.rate

    def get_phase_start(self, phase: str) -> float | None:
        """Return when `phase` first started, in seconds: from its event, or else from the statuses."""
        times_ns = [event.time_ns for event in self.events if event.kind == "phase" and event.text == phase]
        times_ns = times_ns or [status.time_ns for status in self.statuses if status.phase == phase]
        return times_ns[0] * 1e-9 if times_ns else None

    def read_exploration(self, channels: list[str], *, sync: bool) -> tuple[Recording, TimestampCorrections]:
        """Read the exploration's samples of `channels`, or all samples if the run never started learning.

        With `sync`, the timestamps are corrected by the sync exchanges. Reading stops early in the operating phase.
        """
        if missing_names := [name for name in channels if name not in self.header.channels]:
            raise InputError(
                f"{self.path}: it has no channel {missing_names[0]!r}; "
                f"its channels are {', '.join(self.header.channels)}"
            )
        requests = [event.data for event in self.events if event.kind == "phase" and event.text == "learn"]
        first, end = (
            (requests[-1]["first"], requests[-1]["end"]) if requests and requests[-1] else (0, MAX_SEQ)
        )
        if not requests:  # a simulation's state jumps where it restarts after a trial
            first = next((event.data["first"] for event in self.events if event.kind == "reset"), 0)
        store, stop_ns = SampleStore(), np.inf
        for records in self._reader.read_records(StoredSampleBlock, SyncExchangeBlock, PlantStatus):
            statuses = store_records(store, records)
            for status in statuses:
                if status.phase == "learn" and status.batch:  # covers for a lost event
                    first, end = status.batch.first, status.batch.end
                elif status.phase == "operate" and end != MAX_SEQ:
                    stop_ns = min(stop_ns, status.time_ns + MAX_RECORD_DELAY_NS)
            if statuses and statuses[-1].time_ns > stop_ns:
                break
        self._link_shared_clocks(store)
        return store.pop_recording(channels, sync=sync, first=first, end=end)

    @property
    def _is_finished(self) -> bool:
        return (self.path / SUMMARY_FILE).exists()

    @cached_property
    def _reader(self) -> SampleReader:
        paths = sorted(self.path.glob(f"{SAMPLES_DIRECTORY}/*.msgpack"))
        return SampleReader(paths, self._report_damage, is_unfinished=not self._is_finished)

    def _link_shared_clocks(self, store: SampleStore) -> None:
        store.sync_logs.update({name: store.sync_logs[clock] for name, clock in self.header.clocks.items()})

    def _read_optional_json[T](self, path: Path, content_type: type[T]) -> T | None:
        try:
            return _read_json(path, content_type)
        except InputError as error:
            self._report_damage(str(error))
            return None

    def _report_damage(self, message: str) -> None:
        if message not in self.damage:
            self.damage.append(message)
            if len(self.damage) <= MAX_WARNINGS:
                suffix = " (further damage is not logged)" if len(self.damage) == MAX_WARNINGS else ""
                logging.getLogger("hil").warning("hil: %s%s", message, suffix)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open the run directory at `path`. Raise InputError if it is not one, or has an unsupported format."""
    return Run(Path(path))


def _read_json[T](path: Path, content_type: type[T]) -> T:
    try:
        return msgspec.json.decode(read_bytes(path), type=content_type)
    except JSON_ERRORS as error:
        raise InputError(f"{path}: damaged ({error}); restore the file") from error
