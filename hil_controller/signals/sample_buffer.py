"""Packed storage of each channel's samples, and their conversion to time series on the host's clock.

A sample takes only the bytes of its timestamp and its value. `seq` is a sample's sequence number, counted from the
start of the run.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from hil_controller.common.arrays import Floats, Integers
from hil_controller.messages import PLANT, SampleBlock, SyncExchange
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_controller.timing.clock_sync import SyncExchangeLog, convert_to_seconds

# For each channel, what was subtracted from its timestamps: the offset at the middle sample (s) and the drift (ppm).
type TimestampCorrections = dict[str, tuple[float, float]]

TIMESTAMP_DTYPE, VALUE_DTYPE = np.dtype("<i8"), np.dtype("<f8")
MAX_SEQ = 1 << 62  # no run reaches this sequence number
_SEQ, _BOOT, _VERSION, _COUNT = range(4)  # columns of ChannelSamples.segment_headers


class SampleSegment(Struct, kw_only=True, gc=False, rename={"timestamps_ns": "stamps_ns"}):
    """Samples with consecutive sequence numbers, from one boot of a node and under one policy version."""

    seq: int = 0  # of the first sample
    boot: int = 0
    version: int = 0
    timestamps_ns: bytearray
    values: bytearray  # the same number for each timestamp

    @classmethod
    def from_arrays(
        cls, timestamps_ns: Integers, values: Floats, seq: int, boot: int = 0, version: int = 0
    ) -> Self:
        return cls(
            seq=seq,
            boot=boot,
            version=version,
            timestamps_ns=bytearray(np.ascontiguousarray(timestamps_ns, TIMESTAMP_DTYPE)),
            values=bytearray(np.ascontiguousarray(values, VALUE_DTYPE)),
        )

    @property
    def end_seq(self) -> int:
        """The sequence number after the last sample's."""
        return self.seq + len(self.timestamps_ns) // TIMESTAMP_DTYPE.itemsize

    def get_arrays(self) -> tuple[Integers, Floats]:
        """Return views of the timestamps and of a row of values for each. They prevent resizing while they exist."""
        timestamps_ns = np.frombuffer(self.timestamps_ns, TIMESTAMP_DTYPE)
        return timestamps_ns, np.frombuffer(self.values, VALUE_DTYPE).reshape(len(timestamps_ns), -1)


@dataclass(frozen=True)
class ChannelSamples:
    """A channel's samples as they were published. This is the value type of `Run.raw`."""

    stamps_ns: Integers  # timestamps on the channel's own clock
    values: Floats
    segment_headers: Integers  # one row for each segment: seq, boot, version and sample count
    decimation: int = 1  # only samples whose sequence numbers are multiples of this are present

    @property
    def seq(self) -> Integers:
        """Each sample's sequence number."""
        counts = self.segment_headers[:, _COUNT]
        skipped_counts = self.segment_headers[:, _SEQ] - (np.cumsum(counts) - counts)
        seq = np.repeat(skipped_counts * self.decimation, counts)
        seq += np.arange(0, len(seq) * self.decimation, self.decimation)
        return seq

    @property
    def boot(self) -> Integers:
        """The boot ID of the node that published each sample."""
        return np.repeat(self.segment_headers[:, _BOOT], self.segment_headers[:, _COUNT])

    @property
    def version(self) -> Integers:
        """The version of the policy that was running at each sample."""
        return np.repeat(self.segment_headers[:, _VERSION], self.segment_headers[:, _COUNT])


@dataclass
class ChannelBuffer:
    """A growing sequence of one channel's segments."""

    segments: list[SampleSegment] = field(default_factory=list)
    decimation: int = 1  # as in ChannelSamples; the segments' sequence numbers are divided by it

    def __len__(self) -> int:
        return sum(segment.end_seq - segment.seq for segment in self.segments)

    @property
    def end_seq(self) -> int:
        """The sequence number after the last sample's."""
        return self.segments[-1].end_seq if self.segments else 0

    def append_block(self, block: SampleBlock) -> None:
        self.append_segment(
            SampleSegment.from_arrays(
                block.timestamps_ns, block.values, block.seq, block.boot_id, block.version
            )
        )

    def append_segment(self, segment: SampleSegment) -> None:
        """Take ownership of `segment`, and merge it into the last one if it continues that."""
        last = self.segments[-1] if self.segments else None
        if (
            last
            and last.end_seq == segment.seq
            and last.boot == segment.boot
            and last.version == segment.version
        ):
            last.timestamps_ns += segment.timestamps_ns
            last.values += segment.values
        elif segment.timestamps_ns:
            self.segments.append(segment)

    def append_decimated(self, source: ChannelBuffer) -> None:
        """Append the samples of `source` whose sequence numbers are multiples of `decimation`."""
        for segment in source.segments:
            selection = slice(-segment.seq % self.decimation, None, self.decimation)
            (timestamps_ns, rows), seq = segment.get_arrays(), -(-segment.seq // self.decimation)
            self.append_segment(
                SampleSegment.from_arrays(
                    timestamps_ns[selection], rows[selection], seq, segment.boot, segment.version
                )
            )

    def copy(self) -> ChannelBuffer:
        segments = [
            structs.replace(segment, timestamps_ns=copy(segment.timestamps_ns), values=copy(segment.values))
            for segment in self.segments
        ]
        return ChannelBuffer(segments, self.decimation)

    def discard_before(self, seq: int) -> None:
        """Discard the samples with sequence numbers below `seq`."""
        self.segments = [segment for segment in self.segments if segment.end_seq > seq]
        if self.segments and (first := self.segments[0]).seq < seq:
            sample_count = first.end_seq - first.seq
            for data in first.values, first.timestamps_ns:
                del data[: len(data) // sample_count * (seq - first.seq)]
            first.seq = seq

    def get_samples(self, first: int = 0, end: int = MAX_SEQ) -> ChannelSamples:
        """Return the samples with first <= seq < end. If they are in one segment, the arrays are views of it."""
        slices = list(self._iter_slices(first, end))
        headers, timestamps_ns, values = (
            zip(*slices) if slices else ((), [np.empty(0, TIMESTAMP_DTYPE)], [np.empty(0)])
        )
        header_table = np.array(headers, np.int64).reshape(-1, 4)
        if len(timestamps_ns) == 1:
            return ChannelSamples(timestamps_ns[0], values[0], header_table, self.decimation)
        return ChannelSamples(
            np.concatenate(timestamps_ns), np.concatenate(values), header_table, self.decimation
        )

    def _iter_slices(self, first: int, end: int) -> Iterator[tuple[tuple[int, ...], Integers, Floats]]:
        for segment in self.segments:
            low, high = max(first, segment.seq), min(end, segment.end_seq)
            if low < high:
                (timestamps_ns, rows), selection = (
                    segment.get_arrays(),
                    slice(low - segment.seq, high - segment.seq),
                )
                yield (
                    (low, segment.boot, segment.version, high - low),
                    timestamps_ns[selection],
                    rows[selection].ravel(),
                )


@dataclass
class SampleStore:
    """The samples and sync exchanges of every channel.

    In its methods, `sync` selects whether timestamps are converted to host time with the exchanges, or used unchanged.
    """

    buffers: defaultdict[str, ChannelBuffer] = field(default_factory=lambda: defaultdict(ChannelBuffer))
    sync_logs: defaultdict[str, SyncExchangeLog] = field(default_factory=lambda: defaultdict(SyncExchangeLog))

    def add_sync_exchanges(self, exchanges: Iterable[SyncExchange]) -> None:
        for exchange in exchanges:
            self.sync_logs[exchange.channel].append(exchange)

    def copy(self) -> SampleStore:
        """Return a snapshot that a worker thread can read while this store grows."""
        return SampleStore(
            defaultdict(ChannelBuffer, {name: buffer.copy() for name, buffer in self.buffers.items()}),
            defaultdict(SyncExchangeLog, {name: log.copy() for name, log in self.sync_logs.items()}),
        )

    def discard_before(self, seq: int) -> None:
        """Discard the samples with sequence numbers below `seq`, and the exchanges that only those need."""
        for buffer in self.buffers.values():
            buffer.discard_before(seq)
        for log in self.sync_logs.values():
            log.discard_before(seq)

    def discard_before_time(self, channel: str, time: float, *, sync: bool) -> None:
        """Discard the samples that interpolation does not need from `time` (seconds) on."""
        samples = self.buffers[channel].get_samples()
        times = self._convert_timestamps(channel, samples, sync=sync)[0]
        earlier_seq = samples.seq[find_increasing_times(times) & np.isfinite(samples.values) & (times < time)]
        del samples  # its views would prevent the buffer from shrinking
        self.buffers[channel].discard_before(int(earlier_seq[-2]) if len(earlier_seq) > 1 else 0)

    def pop_samples(self, channel: str, first: int = 0, end: int = MAX_SEQ) -> ChannelSamples:
        """Remove the channel's buffer, so that a long recording is not in memory twice; return first <= seq < end."""
        return self.buffers.pop(channel, ChannelBuffer()).get_samples(first, end)

    def pop_recording(
        self, channels: Iterable[str], *, sync: bool, first: int = 0, end: int = MAX_SEQ
    ) -> tuple[Recording, TimestampCorrections]:
        """Remove the buffers of `channels`, and convert their samples with first <= seq < end to time series."""
        series, corrections = {}, {}
        for channel in channels:
            samples = self.pop_samples(channel, first, end)
            times, clock_spans = self._convert_timestamps(channel, samples, sync=sync)
            series[channel] = _build_series(samples, times, clock_spans)
            corrections[channel] = _compute_correction(samples, times, clock_spans)
        return Recording(series, is_synchronized=sync), corrections

    def build_series(self, channel: str, *, sync: bool) -> TimeSeries:
        """Convert the channel's samples. The values can be a view that prevents resizing the buffer while it exists."""
        samples = self.buffers[channel].get_samples()
        return _build_series(samples, *self._convert_timestamps(channel, samples, sync=sync))

    def compute_correction(self, channel: str, *, sync: bool) -> tuple[float, float]:
        """Return the channel's entry of TimestampCorrections."""
        samples = self.buffers[channel].get_samples()
        return _compute_correction(samples, *self._convert_timestamps(channel, samples, sync=sync))

    def compute_host_times(self, channel: str, samples: ChannelSamples) -> Floats:
        """Return each sample's host time in seconds, and NaN where no sync exchange covers its clock."""
        return self._convert_timestamps(channel, samples, sync=True)[0]

    def _convert_timestamps(
        self, channel: str, samples: ChannelSamples, *, sync: bool
    ) -> tuple[Floats, list[slice]]:
        """Return each sample's time in seconds, and the index spans within which the clock has no step or reboot."""
        timestamps_ns, boot_spans = samples.stamps_ns, _split_by_boot(samples)
        if not sync:
            return convert_to_seconds(timestamps_ns), [span for _, span in boot_spans]
        seq, times, clock_spans = samples.seq, np.full(len(timestamps_ns), np.nan), []
        for segment in self.sync_logs[channel].segments:
            first, end = np.searchsorted(seq, [segment.first_sequence, segment.end_sequence])
            for boot, boot_span in boot_spans:
                span = slice(max(first, boot_span.start), min(end, boot_span.stop))
                if boot == segment.boot and span.start < span.stop:
                    times[span] = segment.convert_to_host_time(timestamps_ns[span])
                    clock_spans.append(span)
        if board_segments := self.sync_logs[PLANT].segments:  # then `times` are still on the board's clock
            starts = np.searchsorted(seq, [segment.first_sequence for segment in board_segments[1:]])
            for segment, segment_times in zip(board_segments, np.split(times, starts)):
                is_valid = ~np.isnan(segment_times)
                board_times_ns = np.rint(segment_times[is_valid] * 1e9).astype(np.int64)
                segment_times[is_valid] = segment.convert_to_host_time(board_times_ns)
        return times, clock_spans


def find_increasing_times(times: Floats) -> NDArray[np.bool_]:
    """Return a mask of the times that are not NaN and exceed all earlier ones."""
    is_increasing = ~np.isnan(times)
    if not np.all(times[1:] > times[:-1]):
        is_increasing[1:] &= ~(times[1:] <= np.fmax.accumulate(times[:-1]))
    return is_increasing


def _compute_segment_starts(samples: ChannelSamples) -> Integers:
    """Return the index of each segment's first sample, followed by the sample count."""
    return np.append(0, np.cumsum(samples.segment_headers[:, _COUNT]))


def _split_by_boot(samples: ChannelSamples) -> list[tuple[int, slice]]:
    """Return the boot ID and the index span of each run of samples from one boot."""
    boots, starts = samples.segment_headers[:, _BOOT], _compute_segment_starts(samples)
    changes = np.flatnonzero(np.diff(boots, prepend=-1))
    return [(boots[i], slice(starts[i], starts[j])) for i, j in zip(changes, [*changes[1:], len(boots)])]


def _build_series(samples: ChannelSamples, times: Floats, clock_spans: list[slice]) -> TimeSeries:
    """Keep the increasing times, and insert a NaN after each lost block and before each new clock span."""
    values, first_seq, counts = (
        samples.values,
        samples.segment_headers[:, _SEQ],
        samples.segment_headers[:, _COUNT],
    )
    indices_after_loss = _compute_segment_starts(samples)[1:-1][first_seq[1:] > (first_seq + counts)[:-1]]
    breaks = np.array([*indices_after_loss, *(span.start for span in clock_spans)], np.int64)
    is_valid = find_increasing_times(times) & np.isfinite(
        values
    )  # a single lost value is treated as a missed tick
    if not is_valid.all():
        times, values = times[is_valid], values[is_valid]
        breaks -= np.searchsorted(np.flatnonzero(~is_valid), breaks)
    breaks = np.unique(breaks[(breaks > 0) & (breaks < len(times))])
    if not len(breaks):
        return TimeSeries(times, values)
    break_times = (times[breaks - 1] + times[breaks]) / 2
    return TimeSeries(np.insert(times, breaks, break_times), np.insert(values, breaks, np.nan))


def _compute_correction(
    samples: ChannelSamples, times: Floats, clock_spans: list[slice]
) -> tuple[float, float]:
    """Return the offset (s) at the middle one of the samples that have a time, and the drift (ppm) over its span."""
    middle_index = sum(span.stop - span.start for span in clock_spans) // 2
    for span in clock_spans:
        if middle_index < span.stop - span.start:
            indices = [span.start, span.start + middle_index, span.stop - 1]
            first_offset, offset, last_offset = (
                convert_to_seconds(samples.stamps_ns[indices]) - times[indices]
            )
            duration = times[span.stop - 1] - times[span.start]
            return float(offset), float(1e6 * (last_offset - first_offset) / duration) if duration else 0.0
        middle_index -= span.stop - span.start
    return 0.0, 0.0
