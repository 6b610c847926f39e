"""A run's trajectory, and its channels resampled to one time base. Both are read in chunks, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from hil_controller.common.arrays import Floats, Integers
from hil_controller.control.estimator import RateEstimator
from hil_controller.control.policy import Policy
from hil_controller.control.reference import ReferenceProfile
from hil_controller.control.trajectory_stream import RecordedPlan
from hil_controller.messages import Event
from hil_controller.signals.sample_buffer import SampleStore, find_increasing_times
from hil_controller.signals.time_series import resample_series
from hil_controller.storage.run_directory import RunHeader
from hil_controller.storage.sample_file import (
    GROUND_TRUTH_KEY,
    DecimatedRun,
    SampleReader,
    StoredGroundTruthBlock,
    StoredSampleBlock,
    store_records,
)
from hil_controller.timing.clock_sync import convert_to_seconds

# A channel that lags the others by more than both is treated as lost, which bounds the buffered samples.
MAX_LAG_S, MAX_LAG_SAMPLES = 5.0, 1000
ALIGNED_CHUNK_SAMPLES = 1 << 15  # per channel
MAX_FILLED_GAP_TICKS = 1_000_000  # a shorter gap in all channels gives NaN rows, and a longer one none

# From the sequence numbers, times and states (one row each) of consecutive chunks to a row of references per tick.
type ReferenceSource = Callable[[Integers, Floats, Floats], Floats]


@dataclass(frozen=True)
class Trajectory:
    """One row per tick, with NaN for a lost value. `times` are in seconds."""

    times: Floats
    states: Floats
    references: Floats
    controls: Floats

    @property
    def arrays(self) -> list[Floats]:
        """The fields, in order."""
        return [self.times, self.states, self.references, self.controls]

    @property
    def errors(self) -> Floats:
        """The tracking error x - r."""
        return self.states - self.references

    def split_at(self, time_s: float) -> tuple[Trajectory, Trajectory]:
        """Return the rows before `time_s`, and the rest."""
        index = np.searchsorted(self.times, time_s)
        return Trajectory(*(a[:index] for a in self.arrays)), Trajectory(*(a[index:] for a in self.arrays))


def concatenate_trajectories(chunks: Iterable[Trajectory], header: RunHeader) -> Trajectory:
    """Concatenate `chunks`. `header` gives the column counts if there are none."""
    n, m = len(header.states), len(header.controls)
    empty = Trajectory(np.empty(0), np.empty((0, n)), np.empty((0, n)), np.empty((0, m)))
    return Trajectory(*map(np.concatenate, zip(*(chunk.arrays for chunk in chain([empty], chunks)))))


def iter_simulated_trajectory(reader: SampleReader, header: RunHeader) -> Iterator[Trajectory]:
    """Yield the recorded ground truth, whose rows are (x, r, u)."""
    n = len(header.states)
    for records in reader.read_records(StoredGroundTruthBlock):
        store_records(store := SampleStore(), records)
        samples = store.buffers[GROUND_TRUTH_KEY].get_samples()
        if row_count := len(samples.stamps_ns):
            rows = np.asfortranarray(samples.values.reshape(row_count, -1))  # consumers read columns
            yield Trajectory(convert_to_seconds(samples.stamps_ns), *np.hsplit(rows, [n, 2 * n]))


class _PlannedReferences:
    """The references of a run with a trajectory. They follow the rig's ticks, not the host's clock."""

    def __init__(self, header: RunHeader, events: Sequence[Event]) -> None:
        self._header, self._plan = header, RecordedPlan(header.trajectories)
        for event in events:
            self._plan.add_event(event.data)
        self._anchor_seq, self._anchor_tick = events[0].data["sample"], events[0].data["tick"]
        self._last_sample: tuple[float, float] | None = None  # its time, and its tick of the trajectory

    def __call__(self, seqs: Integers, times: Floats, states: Floats) -> Floats:
        header, first = self._header, int(np.searchsorted(seqs, self._anchor_seq))
        ticks = np.zeros(len(times))
        if first < len(times):
            previous_s, previous_tick = self._last_sample or (
                times[first] - 1 / header.rate,
                self._anchor_tick + seqs[first] - self._anchor_seq - 1,
            )
            periods = np.rint(np.diff(times[first:], prepend=previous_s) * header.rate)
            ticks[first:] = np.maximum(0, unclipped := previous_tick + np.cumsum(np.maximum(periods, 1)))
            self._last_sample = times[-1], unclipped[-1]
        references = np.column_stack(
            [self._plan.evaluate(name, ticks / header.rate) for name in header.states]
        )
        for name, source in header.derived.items():
            change = (
                self._plan.evaluate(source, (ticks + 1) / header.rate)
                - references[:, header.states.index(source)]
            )
            references[:, header.states.index(name)] += change * header.rate
        return references


def create_reference_profiles(
    header: RunHeader, policy: Policy | None, events: Sequence[Event], start_s: float | None
) -> ReferenceSource:
    """Return the references of the states, which a board does not send. `start_s` starts the operating phase."""
    if plans := [event for event in events if event.kind == "trajectory"]:
        return _PlannedReferences(header, plans)
    n = len(header.states)
    commands = [
        (event.time_ns * 1e-9, event.data["setpoints"]) for event in events if "setpoints" in event.data
    ]
    profiles = [
        ReferenceProfile(
            setpoint=header.setpoint[i],
            slew=(policy.slew[i] if policy else None) or np.inf,
            shift_bounds=(policy.region[0][n + i], policy.region[1][n + i]) if policy else (0.0, 0.0),
            commands=[(time_s, setpoints[name]) for time_s, setpoints in commands if name in setpoints],
            start_s=np.inf if start_s is None else start_s,
        )
        for i, name in enumerate(header.states)
    ]
    return lambda _, times, states: (
        np.array([profile.evaluate(times, state) for profile, state in zip(profiles, states)]).T
    )


def iter_measured_trajectory(
    reader: SampleReader,
    header: RunHeader,
    decimated: DecimatedRun,
    policy: Policy | None,
    references: ReferenceSource,
) -> Iterator[Trajectory]:
    """Reconstruct the trajectory from the channels, with the rate filters of `policy`.

    Samples with the same sequence number belong to one tick, whatever their timestamps.
    """
    store, n = SampleStore(sync_logs=decimated.store.sync_logs), len(header.states)
    sources = [header.derived.get(name, name) for name in (*header.states, *header.controls)]
    rate_filters = {
        i: _RateFilter(1 / header.rate, policy.filters[i] if policy else 0.0)
        for i, name in enumerate(header.states)
        if name in header.derived
    }
    last_tick = None  # sequence number and time; it is also the first tick of the next chunk
    for first, end in _iter_sequence_ranges(reader, store, header):
        if last_tick and first - last_tick[0] > MAX_FILLED_GAP_TICKS:
            last_tick = None
        timed_ticks, times = _compute_tick_times(store, header.channels, first, end, last_tick)
        if len(timed_ticks) < 2:
            continue
        overlap, last_tick = int(last_tick is not None), (int(timed_ticks[-1]), float(times[-1]))
        ticks = np.arange(timed_ticks[0], timed_ticks[-1] + 1)
        times, signals = np.interp(ticks, timed_ticks, times), np.full((len(sources), len(ticks)), np.nan)
        for source, signal in zip(sources, signals):
            samples = store.buffers[source].get_samples(ticks[0], ticks[-1] + 1)
            signal[samples.seq - ticks[0]] = samples.values
            del samples  # its memory views would keep the buffer from growing
        for i, rate_filter in rate_filters.items():
            signals[i] = rate_filter.estimate_rates(times, signals[i])
        times, signals = times[overlap:], signals[:, overlap:]
        yield Trajectory(times, signals[:n].T, references(ticks[overlap:], times, signals[:n]), signals[n:].T)


class _RateFilter:
    """Applies the state-space form of the controller's RateEstimator to whole chunks of one position."""

    def __init__(self, period_s: float, time_constant_s: float) -> None:
        system = RateEstimator((-1, 0), period_s, (0.0, time_constant_s)).get_state_space()
        self._a, self._b, self._c, self._d = system.A[0, 0], system.B_y[0, 0], system.C[1, 0], system.D[1, 0]
        self._period_s = period_s
        self._state = self._position = 0.0

    def estimate_rates(self, times: Floats, positions: Floats) -> Floats:
        """Return the rates, with NaN at a lost position. Consecutive chunks overlap by one sample.

        The filter's input is rebuilt from the increments, scaled to the nominal period, so that neither a gap
        nor an irregular sample interval causes a spike.
        """
        increments = np.diff(positions) * self._period_s / np.diff(times)
        y = np.cumulative_sum(np.nan_to_num(increments), include_initial=True) + self._position
        z = np.append(self._state, self._b * y[:-1])
        for shift in 2 ** np.arange(len(z).bit_length()):  # prefix scan of z[k+1] = a z[k] + b y[k]
            z[shift:] += self._a**shift * z[:-shift]
        self._state, self._position = z[-1], y[-1]
        is_lost = np.isnan(np.append(positions[0], increments))
        return np.where(is_lost, np.nan, self._c * z + self._d * y)


def _compute_max_lag_samples(header: RunHeader) -> int:
    return max(MAX_LAG_SAMPLES, round(MAX_LAG_S * header.rate))


def _iter_sequence_ranges(
    reader: SampleReader, store: SampleStore, header: RunHeader
) -> Iterator[tuple[int, int]]:
    """Yield consecutive half-open ranges of sequence numbers, each while `store` holds its samples."""
    buffers = [store.buffers[name] for name in header.channels]
    first = 0
    for records in reader.read_records(StoredSampleBlock):
        stored_end = max(buffer.end_seq for buffer in buffers)
        resumed_seq = min(
            (record.seq for record in records if isinstance(record, StoredSampleBlock)), default=0
        )
        if resumed_seq - stored_end > MAX_FILLED_GAP_TICKS:
            yield first, stored_end
            first = resumed_seq
        store_records(store, records)
        ends = [buffer.end_seq for buffer in buffers]
        if (end := max(min(ends), max(ends) - _compute_max_lag_samples(header))) > first:
            yield first, end
            first = end
            for buffer in buffers:
                buffer.discard_before(first - 1)
    yield first, max(buffer.end_seq for buffer in buffers)


def _compute_tick_times(
    store: SampleStore, channels: Iterable[str], first: int, end: int, last_tick: tuple[int, float] | None
) -> tuple[Integers, Floats]:
    """Return `last_tick` and the ticks in [first, end) for which some channel has a host time, and those times."""
    times = np.full(max(0, end - first), np.nan)
    for name in channels:
        if not np.isnan(times).any():
            break
        samples = store.buffers[name].get_samples(first, end)
        indices = samples.seq - first
        times[indices] = np.where(
            np.isnan(times[indices]), store.compute_host_times(name, samples), times[indices]
        )
    ticks = np.arange(first, first + len(times))
    if last_tick:
        ticks, times = np.append(last_tick[0], ticks), np.append(last_tick[1], times)
    is_valid = find_increasing_times(times)
    return ticks[is_valid], times[is_valid]


def iter_aligned_columns(
    reader: SampleReader, header: RunHeader, decimated: DecimatedRun
) -> Iterator[dict[str, Floats]]:
    """Yield `time` and each channel, resampled to the channel with the most samples. The last may be empty."""
    store, base_channel = (
        SampleStore(sync_logs=decimated.store.sync_logs),
        _select_base_channel(header, decimated),
    )
    start_s, min_length = -np.inf, ALIGNED_CHUNK_SAMPLES
    for records in reader.read_records(StoredSampleBlock):
        store_records(store, records)
        if _get_max_buffer_length(store) >= min_length:
            columns, end_s = _resample_columns(store, header, base_channel, start_s, is_last=False)
            for name in header.channels:
                store.discard_before_time(name, end_s, sync=header.sync)
            # A large uncorrected clock offset leaves a backlog. Doubling the threshold keeps the cost linear.
            start_s, min_length = (
                max(start_s, end_s),
                ALIGNED_CHUNK_SAMPLES + 2 * _get_max_buffer_length(store),
            )
            yield columns
    yield _resample_columns(store, header, base_channel, start_s, is_last=True)[0]


def _select_base_channel(header: RunHeader, decimated: DecimatedRun) -> str:
    """Samples that could not be converted to host time do not count."""

    def count_samples(name: str) -> tuple[int, int]:
        series = decimated.store.build_series(name, sync=header.sync)
        return int(np.isfinite(series.values).sum()), decimated.sample_counts[name]

    return max(header.channels, key=count_samples)


def _get_max_buffer_length(store: SampleStore) -> int:
    return max(map(len, store.buffers.values()), default=0)


def _resample_columns(
    store: SampleStore, header: RunHeader, base_channel: str, start_s: float, *, is_last: bool
) -> tuple[dict[str, Floats], float]:
    """Return the rows from `start_s` to the latest time that all active channels have reached, and that time."""
    series_by_name = {name: store.build_series(name, sync=header.sync) for name in header.channels}
    base_series, end_s = series_by_name[base_channel], np.inf
    if not is_last:
        min_end_seq = max(buffer.end_seq for buffer in store.buffers.values()) - _compute_max_lag_samples(
            header
        )
        active_series = (s for name, s in series_by_name.items() if store.buffers[name].end_seq > min_end_seq)
        end_s = min((series.times[-2] for series in active_series if len(series.times) > 1), default=start_s)
    rows = slice(*np.searchsorted(base_series.times, [start_s, end_s]))
    columns = {
        name: resample_series(series, base_series, rows, zero_order_hold=name not in header.states)
        for name, series in series_by_name.items()
    }
    return {"time": base_series.times[rows].round(9), **columns}, end_s
