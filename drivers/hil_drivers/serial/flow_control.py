"""The bandwidth budget of a serial link, and the queues that stream excitation and trajectories to a board."""

from math import ceil, floor

import numpy as np
from numpy.typing import NDArray

from hil_drivers.control_law import Limits
from hil_drivers.errors import InputError
from hil_drivers.serial.codec import BoardDescriptor
from hil_drivers.serial.protocol import (
    HEARTBEAT_BYTES,
    PING_BYTES,
    REFLASH_HINT,
    SAMPLE_BYTES,
    STATUS_BYTES,
    TRAJECTORY_BYTES,
    BoardSession,
)

DEFAULT_POLL_PERIOD_S = 0.005  # shorter periods spend more of the bandwidth on heartbeat headers
HEARTBEATS_PER_WATCHDOG = 10  # so that several lost heartbeats do not trip the watchdog
PINGS_PER_S = 16  # one bin of the clock estimator each second
THROUGHPUT_MARGIN = 1.5  # excitation rows sent for each row consumed, to refill the queue after a delay
USABLE_BAUD_FRACTION = 0.9  # the remainder is for uploads and retransmissions
BITS_PER_BYTE = 10  # with the start and stop bits
EXCITATION_FULL_SCALE = 32767  # the int16 value for an excitation of control_high - control_low


def compute_poll_period_s(board: BoardDescriptor, rate_hz: float, trajectory_state_count: int = 0) -> float:
    """Return the poll period that satisfies the watchdog and sustains the excitation at `rate_hz`.

    One poll sends at most the size of the board's receive buffer, so a small buffer needs a short period.
    With `trajectory_state_count`, it also sustains a trajectory of that many states.
    """
    frame_count, remaining_bytes = divmod(board.capacity.receive_bytes, board.capacity.frame_bytes)
    row_bytes = 2 * len(board.outputs)
    if trajectory_state_count:
        frame_count, remaining_bytes = divmod(
            board.capacity.receive_bytes - HEARTBEAT_BYTES, board.capacity.frame_bytes
        )
        row_bytes += 4 * (trajectory_state_count + len(board.outputs))
    row_count = frame_count * ((board.capacity.frame_bytes - HEARTBEAT_BYTES) // row_bytes)
    row_count += max(0, remaining_bytes - HEARTBEAT_BYTES) // row_bytes
    return min(
        max(DEFAULT_POLL_PERIOD_S, 1 / rate_hz),
        board.watchdog_s / HEARTBEATS_PER_WATCHDOG,
        max(1, row_count) / (THROUGHPUT_MARGIN * rate_hz),
    )


def compute_upload_frame_bytes(board: BoardDescriptor) -> int:
    """Return the maximum length of an upload frame, which leaves half of the receive buffer for excitation."""
    return min(board.capacity.frame_bytes, board.capacity.receive_bytes // 2)


def check_rate(board: BoardDescriptor, rate_hz: float, baud: int) -> None:
    """Raise InputError if `rate_hz` exceeds the board's maximum or needs more than `baud`; 0 is unlimited."""
    if rate_hz > board.rate_hz:
        raise InputError(
            f"rate: the board runs at up to {board.rate_hz:g} Hz, not {rate_hz:g}; reduce `rate`"
        )
    if 0 < baud < (required_baud := _compute_required_baud(board, rate_hz)):
        raise InputError(
            f"rate: {rate_hz:g} samples per second need {required_baud:,} baud and the link has {baud:,}; "
            "increase the baud rate in the firmware and in plant.baud, or reduce `rate`"
        )


def check_round_trip(board: BoardDescriptor, rate_hz: float, round_trip_s: float) -> None:
    """Raise InputError if the board's excitation queue would run empty within one round trip."""
    if rate_hz > (max_rate_hz := _compute_max_excitation_rate(board, rate_hz, round_trip_s)):
        raise InputError(
            f"rate: a round trip takes {1e3 * round_trip_s:.0f} ms, which limits the excitation to "
            f"{floor(max_rate_hz)} Hz, not {rate_hz:g}; set the USB adapter's latency timer to 1 ms, or reduce `rate`"
        )


def supports_rate(board: BoardDescriptor, rate_hz: float, round_trip_s: float) -> bool:
    """Return whether `check_rate` and `check_round_trip` accept `rate_hz`."""
    within_baud = not board.baud or _compute_required_baud(board, rate_hz) <= board.baud
    return within_baud and rate_hz <= min(
        board.rate_hz, _compute_max_excitation_rate(board, rate_hz, round_trip_s)
    )


def _compute_required_baud(board: BoardDescriptor, rate_hz: float) -> int:
    sample_bytes = SAMPLE_BYTES + 4 * (len(board.sensors) + len(board.outputs))
    board_bytes_per_s = rate_hz * sample_bytes + PINGS_PER_S * STATUS_BYTES
    host_bytes_per_s = (
        rate_hz * 2 * len(board.outputs)
        + PINGS_PER_S * PING_BYTES
        + HEARTBEAT_BYTES / compute_poll_period_s(board, rate_hz)
    )
    return ceil(max(board_bytes_per_s, host_bytes_per_s) * BITS_PER_BYTE / USABLE_BAUD_FRACTION)


def _compute_max_excitation_rate(board: BoardDescriptor, rate_hz: float, round_trip_s: float) -> float:
    row_count = board.capacity.queue_values // len(board.outputs)
    return row_count / (round_trip_s + 2 * compute_poll_period_s(board, rate_hz))


def check_trajectory_link(
    board: BoardDescriptor, rate_hz: float, state_count: int, baud: int, round_trip_s: float
) -> None:
    """Raise InputError unless the board's queue and its link can sustain a trajectory. `baud` is 0 if unlimited."""
    value_count = state_count + len(board.outputs)
    poll_period_s = compute_poll_period_s(board, rate_hz, state_count)
    check_trajectory_capacity(board, value_count * ceil(rate_hz * (round_trip_s + 2 * poll_period_s) + 1))
    if 0 < baud < (required_baud := _compute_trajectory_baud(board, rate_hz, state_count)):
        raise InputError(
            f"rate: a trajectory at {rate_hz:g} Hz needs {required_baud:,} baud and the link has {baud:,}; "
            "increase the baud rate in the firmware and in plant.baud, or reduce `rate`"
        )
    if HEARTBEAT_BYTES + PING_BYTES + TRAJECTORY_BYTES + 4 * value_count > board.capacity.receive_bytes:
        raise InputError(
            f"a trajectory row of {4 * value_count} bytes and a heartbeat exceed the board's receive buffer of "
            f"{board.capacity.receive_bytes} bytes; increase that buffer"
        )


def _compute_trajectory_baud(board: BoardDescriptor, rate_hz: float, state_count: int) -> int:
    value_count, poll_period_s = (
        state_count + len(board.outputs),
        compute_poll_period_s(board, rate_hz, state_count),
    )
    frame_rows = (board.capacity.frame_bytes - TRAJECTORY_BYTES) // (4 * value_count)
    bytes_per_s = (
        rate_hz * (4 * value_count + TRAJECTORY_BYTES / frame_rows)
        + PINGS_PER_S * PING_BYTES
        + (HEARTBEAT_BYTES + TRAJECTORY_BYTES) / poll_period_s
    )
    return ceil(bytes_per_s * BITS_PER_BYTE / USABLE_BAUD_FRACTION)


def check_trajectory_capacity(board: BoardDescriptor, value_count: int) -> None:
    """Raise InputError unless the board's trajectory queue holds `value_count` values."""
    if board.capacity.protocol_version < 2:
        raise InputError(f"a trajectory needs firmware with protocol 2; {REFLASH_HINT}")
    if value_count > board.capacity.trajectory_values:
        raise InputError(
            f"a trajectory or `acceleration` needs a queue of {value_count} values on the board, which has "
            f"{board.capacity.trajectory_values}; increase HIL_TRAJECTORY_VALUES in hil_sizes.h, or use a larger board"
        )


class _RowQueue:
    """Buffers rows on the host until the board's queue has capacity for them.

    Each row is addressed to one tick, so a lost or late row affects only that tick.
    """

    def __init__(self, board: BoardDescriptor, row_bytes: int, queue_rows: int) -> None:
        self._frame_bytes, self._row_bytes, self._queue_rows = (
            board.capacity.frame_bytes,
            row_bytes,
            queue_rows,
        )
        self._rows = bytearray()
        self._first_tick = 1  # the tick of the first buffered row

    def append_bytes(self, rows: bytes, latest_tick: int) -> None:
        self._discard_before(latest_tick + 1)
        self._rows += rows

    def clear(self) -> None:
        self._rows.clear()
        self._first_tick = 1

    def take_rows(self, latest_tick: int, available_bytes: int, header_bytes: int) -> tuple[int, bytes]:
        """Remove the rows that fit in one frame and in the board's queue. Return their first tick, and them."""
        self._discard_before(latest_tick + 1)
        frame_rows = (min(self._frame_bytes, available_bytes) - header_bytes) // self._row_bytes
        row_count = max(0, min(frame_rows, latest_tick + 1 + self._queue_rows - self._first_tick))
        first_tick, rows = self._first_tick, bytes(self._rows[: row_count * self._row_bytes])
        self._discard_before(first_tick + len(rows) // self._row_bytes)
        return first_tick, rows

    def _discard_before(self, tick: int) -> None:
        if tick > self._first_tick:
            del self._rows[: (tick - self._first_tick) * self._row_bytes]
            self._first_tick = tick


class ExcitationQueue(_RowQueue):
    """After an underrun, the next row is scheduled `lead_ticks` ahead, to allow for the link's delay."""

    def __init__(self, board: BoardDescriptor, limits: Limits, lead_ticks: int) -> None:
        span = np.subtract(limits.control_high, limits.control_low)
        super().__init__(board, 2 * len(span), board.capacity.queue_values // len(span))
        self._counts_per_unit = np.divide(
            EXCITATION_FULL_SCALE, span, out=np.zeros_like(span), where=span > 0
        )
        self._lead_ticks = lead_ticks

    def add_rows(self, rows: NDArray[np.float64], latest_tick: int) -> None:
        """Append `rows`, quantized to int16. A magnitude above control_high - control_low saturates."""
        self._discard_before(latest_tick + 1)
        if not self._rows and self._first_tick == latest_tick + 1:  # underrun
            self._first_tick += self._lead_ticks
        counts = np.clip(
            np.nan_to_num(rows * self._counts_per_unit), -EXCITATION_FULL_SCALE, EXCITATION_FULL_SCALE
        )
        self._rows += np.rint(counts).astype("<i2").tobytes()

    def encode_heartbeats(self, session: BoardSession, latest_tick: int, available_bytes: int) -> bytes:
        """Return at least one heartbeat, and as many as the buffered rows need and `available_bytes` allows.

        Rows of zeros are not sent, since a tick without a row has no excitation.
        """
        data = b""
        while True:
            first_tick, rows = self.take_rows(latest_tick, available_bytes - len(data), HEARTBEAT_BYTES)
            if not rows:
                return data or session.encode_heartbeat(first_tick)
            if any(rows):
                data += session.encode_heartbeat(first_tick, rows)


class TrajectoryQueue:
    """A row is never postponed, so the host knows the tick of each one. A row that is too late is lost.

    If the link has the bandwidth, each row is sent again `repeat_ticks` before it is due, which covers a lost frame.
    """

    def __init__(self, board: BoardDescriptor, rate_hz: float, state_count: int, repeat_ticks: int) -> None:
        value_count = state_count + len(board.outputs)
        windows = [board.capacity.trajectory_values // value_count]
        if repeat_ticks < windows[0] and not 0 < board.baud < 2 * _compute_trajectory_baud(
            board, rate_hz, state_count
        ):
            windows.append(repeat_ticks)
        self._queues = [_RowQueue(board, 4 * value_count, window) for window in windows]

    def add_rows(self, rows: NDArray[np.float64], latest_tick: int) -> None:
        for queue in self._queues:
            queue.append_bytes(rows.astype("<f4").tobytes(), latest_tick)

    def clear(self) -> None:
        for queue in self._queues:
            queue.clear()

    def encode_frames(self, session: BoardSession, latest_tick: int, available_bytes: int) -> bytes:
        data = b""
        for queue in self._queues:
            while (frame := queue.take_rows(latest_tick, available_bytes - len(data), TRAJECTORY_BYTES))[1]:
                data += session.encode_trajectory(*frame)
        return data
