"""The layout of a run directory, and its writer."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from math import inf
from pathlib import Path
from typing import Any

import msgspec

from hil_controller.common.files import open_output_file, write_atomically
from hil_controller.learning.result import BatchResult
from hil_controller.messages import Event, Message, PlantStatus
from hil_controller.signals.trajectory import Trajectory
from hil_controller.storage.sample_file import SampleReader, SampleWriter, decimate_run
from hil_drivers.capabilities import Capabilities
from hil_drivers.errors import InputError, RigError

FORMAT_VERSION = 1
HEADER_FILE, BENCH_FILE, EVENTS_FILE = "run.json", "bench.toml", "events.jsonl"
SUMMARY_FILE, POLICY_FILE, REPORT_FILE = "summary.json", "policy.json", "report.html"
SAMPLES_DIRECTORY, BATCHES_DIRECTORY, POLICIES_DIRECTORY = "samples", "batches", "policies"
DELETED_FILE = "deleted.json"

# With a bound on the recording, the operate phase is a series of sample files, of which the oldest are deleted.
ROTATED_FILE_PATTERN = "*_*.msgpack"
ROTATED_FILE_COUNT = 8  # so that about 3/4 of the available size always holds the newest samples
MIN_ROTATED_BYTES, MAX_ROTATED_BYTES = 1 << 14, 1 << 24  # the latter is read in 0.1 s before its deletion


class DeletedSamples(msgspec.Struct, frozen=True):
    """The content of deleted.json: what a bound on the recording's size has deleted."""

    until_s: float = 0.0  # of the run's time; the deleted range begins with the operate phase
    counts: dict[str, int] = {}  # of finite samples, by channel


class RunHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The content of run.json."""

    format: int = FORMAT_VERSION
    started: str  # ISO 8601, with the time zone
    virtual: bool
    rate: float  # Hz
    sync: bool
    states: tuple[str, ...]  # including the derived ones
    derived: dict[str, str]  # maps a derived state to the state that it is the rate of
    setpoint: tuple[float, ...]  # initial
    controls: tuple[str, ...]
    channels: tuple[str, ...]  # those with samples: measured states, controls, measured disturbances
    clocks: dict[str, str] = {}  # maps a channel that shares a clock to the name of that clock
    trajectories: dict[str, Trajectory] = {}  # the setpoints that move continuously, by state
    capabilities: Capabilities | None = None  # optional in format 1; read it through `Run.capabilities`


def create_run_directory(requested_directory: Path | None, bench_name: str) -> Path:
    """Create and claim `requested_directory`, which must be new or empty; by default runs/NAME-DATE-TIME.

    Creating the samples subdirectory is the claim: of two concurrent runs, only one succeeds.
    """
    try:
        if requested_directory is not None:
            requested_directory.mkdir(parents=True, exist_ok=True)
            check_directory_empty(requested_directory)
            (requested_directory / SAMPLES_DIRECTORY).mkdir()
            return requested_directory
        stem = f"runs/{bench_name}-{datetime.now():%Y%m%d-%H%M%S}"
        for number in count(1):
            directory = Path(stem if number == 1 else f"{stem}-{number}")
            with suppress(FileExistsError):
                (directory / SAMPLES_DIRECTORY).mkdir(parents=True)
                break
    except OSError as error:
        raise InputError(
            f"{error.filename}: {error.strerror}; specify another directory with --out"
        ) from error
    return directory


def check_directory_empty(directory: Path) -> None:
    """Raise InputError if an output directory has any content."""
    if any(directory.iterdir()):
        raise InputError(
            f"{directory}: this directory is not empty and is never overwritten; specify a new one"
        )


def check_format_version(directory: Path, version: object, supported_version: int) -> None:
    """Raise InputError unless the files in `directory` have the supported format."""
    if version != supported_version:
        raise InputError(
            f"{directory}: its format is {version} and this version of hil reads {supported_version}; upgrade hil"
        )


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert an OSError into a RigError that names `directory`."""
    try:
        yield
    except OSError as error:
        raise RigError(
            f"{directory}: cannot record ({error.strerror}); free some space or use --out"
        ) from error


def write_json(path: Path, content: Any) -> None:
    """Write indented JSON atomically."""
    with translate_write_errors(path.parent), write_atomically(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def save_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically to a path that the user may have specified."""
    with open_output_file(path) as file:
        file.write(text.encode())


class RunWriter:
    """Appends messages to a run directory.

    Each `boot_id` of the recorder has its own sample file, so a truncated record is always last in its file.
    `max_bytes` bounds the sample files. All that precedes the operate phase is kept, even if it exceeds the bound.
    """

    def __init__(self, directory: Path, boot_id: int, max_bytes: int | None = None) -> None:
        self._directory, self._boot_id, self._max_bytes = directory, boot_id, max_bytes
        self._file_number = 0  # positive for a file that may be deleted
        self._rotation_bytes = inf
        with translate_write_errors(directory):
            self._sample_writer = SampleWriter(directory / SAMPLES_DIRECTORY / f"{boot_id:04}.msgpack")

    def append(self, message: Message) -> None:
        """Write an event or a batch result immediately, and buffer any other message."""
        if isinstance(message, Event):
            with translate_write_errors(self._directory), (self._directory / EVENTS_FILE).open("ab") as file:
                file.write(msgspec.json.encode(message) + b"\n")
        elif isinstance(message, BatchResult):
            with translate_write_errors(self._directory):
                self._write_batch_result(message)
        else:
            if self._max_bytes and not self._file_number and _is_operating(message):
                with translate_write_errors(self._directory):
                    self._rotate_sample_file(self._max_bytes)
            self._sample_writer.append(message)

    def flush(self) -> None:
        """Write the buffered messages."""
        with translate_write_errors(self._directory):
            self._sample_writer.flush()
            if self._max_bytes and self._sample_writer.size_bytes >= self._rotation_bytes:
                self._rotate_sample_file(self._max_bytes)

    def close(self) -> None:
        """Flush, and close the sample file."""
        with translate_write_errors(self._directory):
            self._sample_writer.close()

    def _rotate_sample_file(self, max_bytes: int) -> None:
        """Start the next file, and delete the oldest ones so that it fits. The previous one is always kept."""
        self._sample_writer.close()
        directory = self._directory / SAMPLES_DIRECTORY
        sizes = {path: path.stat().st_size for path in sorted(directory.glob("*.msgpack"))}
        rotated_paths = [path for path in sizes if path.match(ROTATED_FILE_PATTERN)]
        rotated_bytes = sum(sizes[path] for path in rotated_paths)
        available_bytes = max_bytes - sum(sizes.values()) + rotated_bytes
        self._rotation_bytes = min(
            max(available_bytes // ROTATED_FILE_COUNT, MIN_ROTATED_BYTES), MAX_ROTATED_BYTES
        )
        # A file exceeds `_rotation_bytes` by part of its last flush.
        next_bytes = max(2 * self._rotation_bytes, *(sizes[path] for path in rotated_paths), 0)
        for path in rotated_paths[:-1]:
            if rotated_bytes + next_bytes > available_bytes:
                self._delete_sample_file(path)
                rotated_bytes -= sizes[path]
        self._file_number += 1
        self._sample_writer = SampleWriter(directory / f"{self._boot_id:04}_{self._file_number:08}.msgpack")

    def _delete_sample_file(self, path: Path) -> None:
        """Add its samples to DELETED_FILE, so that they do not count as lost."""
        content = decimate_run(SampleReader([path], lambda message: None, is_unfinished=True), 1)
        deleted_path = self._directory / DELETED_FILE
        deleted = DeletedSamples()
        if deleted_path.exists():
            deleted = msgspec.json.decode(deleted_path.read_bytes(), type=DeletedSamples)
        until_s = content.statuses[-1].time_ns / 1e9 if content.statuses else deleted.until_s
        write_json(
            deleted_path, DeletedSamples(until_s, dict(Counter(deleted.counts) + content.sample_counts))
        )
        path.unlink()

    def _write_batch_result(self, batch_result: BatchResult) -> None:
        for name in BATCHES_DIRECTORY, POLICIES_DIRECTORY:
            (self._directory / name).mkdir(exist_ok=True)
        write_json(self._directory / BATCHES_DIRECTORY / f"{batch_result.batch:04}.json", batch_result)
        if batch_result.is_deployed and (policy := batch_result.result.policy):
            policy.save(self._directory / POLICIES_DIRECTORY / f"{policy.version:04}.json")
            policy.save(self._directory / POLICY_FILE)


def _is_operating(message: Message) -> bool:
    return isinstance(message, PlantStatus) and message.phase == "operate"
