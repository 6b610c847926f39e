"""Sample files: a sequence of msgpack maps, each ending in the CRC-32 of its own bytes.

Every map starts with its `type` key, which lets the reader resynchronize after a damaged range.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import msgpack
import msgspec
import numpy as np

from hil_controller.messages import (
    GroundTruthBlock,
    Message,
    PlantStatus,
    SampleBlock,
    SyncExchangeBlock,
    encode_msgpack,
)
from hil_controller.signals.sample_buffer import ChannelBuffer, SampleSegment, SampleStore
from hil_drivers.errors import InputError

CHUNK_BYTES = 1 << 19  # fits in the CPU cache
TYPE_KEY = b"\xa4type"  # follows the one-byte map header
BLOCK_START = TYPE_KEY + b"\xa5block"  # too long to occur by chance in sample data
ARRAY32_MARKER = b"\xdd"  # followed by a 32-bit length
CRC_KEY, CRC_BYTES = b"\xa3crc\xc4\x04", 4  # the key includes the header of its binary value
CRC32_RESIDUE = 0x2144DF1C  # the CRC-32 of any data followed by its own CRC-32

MAX_RETAINED_BYTES = 1 << 24  # of samples in a DecimatedRun; a smaller recording is not decimated
MAX_CHANNELS_PER_BUDGET = 256  # with more channels, MAX_RETAINED_BYTES grows in proportion
GROUND_TRUTH_KEY = "(truth)"  # buffer of a simulation's true states; not a valid channel name


class StoredSampleBlock(SampleSegment, kw_only=True, tag="block"):
    """A SampleBlock record, with its arrays left as bytes."""

    channel: str


class StoredGroundTruthBlock(SampleSegment, kw_only=True, tag="trace", omit_defaults=True):
    """A GroundTruthBlock record, with its arrays left as bytes."""

    timestamps_ns: bytearray = msgspec.field(name="times_ns")


type SampleRecord = StoredSampleBlock | StoredGroundTruthBlock | SyncExchangeBlock | PlantStatus

RECORD_TYPES = StoredSampleBlock, StoredGroundTruthBlock, SyncExchangeBlock, PlantStatus


class SampleWriter:
    """Writes a new sample file. Contiguous blocks between two flushes are merged, which saves their headers."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        self._clear_buffers()

    @property
    def size_bytes(self) -> int:
        """The size of the file, without the buffered messages."""
        return self._file.tell()

    def append(self, message: Message) -> None:
        """Buffer `message` until the next flush."""
        if isinstance(message, SampleBlock):
            self._channel_buffers[message.channel].append_block(message)
        elif isinstance(message, GroundTruthBlock):
            segment = StoredGroundTruthBlock.from_arrays(message.times_ns, message.values, message.seq)
            self._ground_truth_buffer.append_segment(segment)
        else:
            self._other_messages.append(message)

    def flush(self) -> None:
        """Write the buffered messages."""
        records = [*self._iter_merged_blocks(), *self._ground_truth_buffer.segments, *self._other_messages]
        data = b"".join(map(_encode_with_crc, records))
        self._clear_buffers()
        self._file.write(data)
        self._file.flush()

    def close(self) -> None:
        """Flush, and close the file."""
        with self._file:
            self.flush()

    def _clear_buffers(self) -> None:
        self._channel_buffers: defaultdict[str, ChannelBuffer] = defaultdict(ChannelBuffer)
        self._ground_truth_buffer = ChannelBuffer()
        self._other_messages: list[Message] = []

    def _iter_merged_blocks(self) -> Iterator[SampleBlock]:
        for channel, buffer in self._channel_buffers.items():
            for segment in buffer.segments:
                timestamps_ns, values = segment.get_arrays()
                yield SampleBlock(
                    channel=channel,
                    boot_id=segment.boot,
                    seq=segment.seq,
                    version=segment.version,
                    timestamps_ns=timestamps_ns,
                    values=values,
                )


def _encode_with_crc(record: msgspec.Struct) -> bytes:
    """Append the `crc` key. The first byte of a map with fewer than 16 keys holds their count."""
    packed = encode_msgpack(record)
    data = bytes([packed[0] + 1]) + packed[1:] + CRC_KEY
    return data + crc32(data).to_bytes(CRC_BYTES, "little")


class _RecordSpan(NamedTuple):
    """A byte range of consecutive valid records."""

    path: Path
    offset: int
    size: int
    record_count: int


class SampleReader:
    """Reads sample files in chunks, up to their sizes at construction, and keeps no file open.

    Checksums are verified until one pass has reached the end. `report_damage` receives a message for each
    skipped byte range, except for a truncated last record if the run `is_unfinished`.
    """

    def __init__(
        self, paths: Iterable[Path], report_damage: Callable[[str], None], *, is_unfinished: bool
    ) -> None:
        self._file_sizes = {path: path.stat().st_size for path in paths}
        self.total_bytes = sum(self._file_sizes.values())
        self._report_damage, self._is_unfinished = report_damage, is_unfinished
        self._spans: list[_RecordSpan] | None = None  # set by the first complete pass

    def read_records(self, *record_types: type[SampleRecord]) -> Iterator[list[SampleRecord]]:
        """Yield lists of the records of `record_types`, in the order of writing."""
        for path, offset, size, record_count in self._iter_spans():
            # An array header in front lets one call decode all the records.
            data = ARRAY32_MARKER + record_count.to_bytes(4, "big") + read_bytes(path, offset, size)
            try:
                records = _get_decoder(record_types).decode(data)
            except (msgspec.MsgspecError, UnicodeError) as error:
                raise InputError(
                    f"{path}: it changed while being read, or has a newer format ({error}); upgrade hil"
                ) from None
            yield [record for record in records if type(record) in record_types]

    def _iter_spans(self) -> Iterator[_RecordSpan]:
        if self._spans is not None:
            yield from self._spans
            return
        spans = []
        for path, size in self._file_sizes.items():
            for span in self._scan_file(path, size):
                spans.append(span)
                yield span
        self._spans = spans

    def _scan_file(self, path: Path, file_size: int) -> Iterator[_RecordSpan]:
        chunk_offset = valid_end = 0
        is_truncated = False
        while chunk_offset < file_size:
            chunk, index = _read_chunk(path, chunk_offset, file_size), 0
            while index < len(chunk):
                size, record_count, is_truncated = _scan_valid_records(memoryview(chunk)[index:])
                if record_count:
                    self._report_invalid_range(path, valid_end, chunk_offset + index)
                    yield _RecordSpan(path, chunk_offset + index, size, record_count)
                    valid_end = chunk_offset + index + size
                next_key_index = chunk.find(TYPE_KEY, index + size + 2)
                index = next_key_index - 1 if next_key_index > 0 else len(chunk)
            chunk_offset += len(chunk) or file_size
        if not (self._is_unfinished and is_truncated):
            self._report_invalid_range(path, valid_end, file_size)

    def _report_invalid_range(self, path: Path, start: int, end: int) -> None:
        if start < end:
            self._report_damage(
                f"{path}: bytes {start:,} to {end:,} are damaged or truncated; their samples are skipped"
            )


def read_bytes(path: Path, offset: int = 0, size: int = -1) -> bytes:
    """Read `size` bytes, by default all, from `offset` of a stored file. Raise InputError on failure."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise InputError(f"{path}: cannot read ({error.strerror}); restore the file") from error


def _scan_valid_records(data: memoryview) -> tuple[int, int, bool]:
    """Return the size and count of the valid records at the start of `data`, and whether the next is truncated."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    size = record_count = 0
    try:
        while True:
            unpacker.skip()
            if crc32(data[size : unpacker.tell()]) != CRC32_RESIDUE:
                return size, record_count, False
            size, record_count = unpacker.tell(), record_count + 1
    except (msgpack.OutOfData, ValueError) as error:
        return size, record_count, isinstance(error, msgpack.OutOfData)


def _read_chunk(path: Path, offset: int, file_size: int) -> bytes:
    """Read about CHUNK_BYTES from `offset`, up to the start of a block or to `file_size`."""
    chunk_size = CHUNK_BYTES
    while len(data := read_bytes(path, offset, min(chunk_size, file_size - offset))) == chunk_size:
        if (end := data.rfind(BLOCK_START) - 1) > 0:
            return data[:end]
        chunk_size *= 2
    return data


@cache
def _get_decoder(record_types: Collection[type[SampleRecord]]) -> msgspec.msgpack.Decoder[list[Any]]:
    """Other record types are decoded as structs with no fields, which skips their bytes."""
    types = (
        cls if cls in record_types else msgspec.defstruct("SkippedRecord", [], tag=cls.__struct_config__.tag)
        for cls in RECORD_TYPES
    )
    return msgspec.msgpack.Decoder(list[reduce(or_, types)])  # type: ignore[misc]


def store_records(store: SampleStore, records: Iterable[SampleRecord]) -> list[PlantStatus]:
    """Add the samples, ground truth and sync exchanges among `records` to `store`, and return the statuses."""
    statuses = []
    for record in records:
        if isinstance(record, StoredSampleBlock):
            store.buffers[record.channel].append_segment(record)
        elif isinstance(record, StoredGroundTruthBlock):
            store.buffers[GROUND_TRUTH_KEY].append_segment(record)
        elif isinstance(record, SyncExchangeBlock):
            store.add_sync_exchanges(record.exchanges)
        else:
            statuses.append(record)
    return statuses


@dataclass
class DecimatedRun:
    """A recording in bounded memory: exact counts, all sync exchanges, and decimated samples and statuses."""

    decimation_factor: int
    store: SampleStore
    statuses: list[PlantStatus] = field(default_factory=list)  # always includes the last
    sample_counts: Counter[str] = field(default_factory=Counter)  # finite samples, by channel
    end_sequence: int = 0  # one past the highest sequence number


def decimate_run(reader: SampleReader, channel_count: int) -> DecimatedRun:
    """Read all records once, and retain about MAX_RETAINED_BYTES of them."""
    max_bytes = max(MAX_RETAINED_BYTES, channel_count * MAX_RETAINED_BYTES // MAX_CHANNELS_PER_BUDGET)
    factor = 1 + reader.total_bytes // max_bytes
    run = DecimatedRun(factor, SampleStore(defaultdict(partial(ChannelBuffer, decimation=factor))))
    status_count, last_status = 0, None
    for records in reader.read_records(*RECORD_TYPES):
        chunk_store = SampleStore(sync_logs=run.store.sync_logs)
        if statuses := store_records(chunk_store, records):
            run.statuses += statuses[-status_count % factor :: factor]
            status_count, last_status = status_count + len(statuses), statuses[-1]
        for name, buffer in chunk_store.buffers.items():
            run.store.buffers[name].append_decimated(buffer)
            if name != GROUND_TRUTH_KEY:
                run.sample_counts[name] += int(np.count_nonzero(np.isfinite(buffer.get_samples().values)))
                run.end_sequence = max(run.end_sequence, buffer.end_seq)
    if last_status and last_status is not run.statuses[-1]:
        run.statuses.append(last_status)
    return run
