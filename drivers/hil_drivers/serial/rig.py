"""The Rig for a serial board. The loop runs on the board; the host sends commands and heartbeats."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from math import ceil
from random import Random

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from hil_drivers.capabilities import SERIAL_CAPABILITIES, Capabilities
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.errors import InputError, RigError
from hil_drivers.fault_detection import FaultThresholds, map_threshold_controls
from hil_drivers.rig import Mode, RigSamples, RigStatus
from hil_drivers.serial.codec import (
    LOAD_FAULT_THRESHOLDS,
    BoardDescriptor,
    SampleDecoder,
    pack_fault_thresholds,
    pack_floats,
    pack_law_for_board,
    pack_limits,
    reserve_limit_tables,
)
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.flow_control import (
    PINGS_PER_S,
    ExcitationQueue,
    TrajectoryQueue,
    compute_poll_period_s,
    compute_upload_frame_bytes,
)
from hil_drivers.serial.protocol import MAX_UNANSWERED_PINGS, BoardRequest, Cause, MessageType
from hil_drivers.unwrapping import ReadingUnwrapper

STOP_TIMEOUT_NS = 300_000_000  # three default watchdog timeouts, after which the board has stopped anyway
STOP_RETRY_NS = 50_000_000  # longer than a round trip through a USB adapter with a 16 ms latency timer
MIN_SEND_INTERVAL_FRACTION = 0.75  # of a poll period, so that extra polls do not overflow the receive buffer
# An overrun is a fault if it persists for two consecutive windows, so that one stall is tolerated.
OVERRUN_WINDOW_S, MIN_WINDOW_TICKS = 2.0, 50
MAX_MISSED_FRACTION = 0.2


class ChannelMap(Struct, frozen=True):
    """The index of each bench channel among the board's sensors or outputs. Unlisted outputs stay safe."""

    states: tuple[int, ...]  # the measured states only
    controls: tuple[int, ...]
    disturbances: tuple[int, ...] = ()

    def get_sample_columns(self, board: BoardDescriptor) -> list[int]:
        """Return the column of each bench channel in a sample of the board."""
        return [*self.states, *(len(board.sensors) + j for j in self.controls), *self.disturbances]

    def map_to_board_outputs[T](self, values: Sequence[T], defaults: Sequence[T]) -> tuple[T, ...]:
        """Return a value for each board output: from `values` for a bench control, else from `defaults`."""
        values_by_output = dict(zip(self.controls, values))
        return tuple(values_by_output.get(j, default) for j, default in enumerate(defaults))

    def map_limits(self, limits: Limits, board: BoardDescriptor) -> Limits:
        """Map the controls. A continuous position takes the period of its sensor, which the board does not unwrap."""
        measured_indices = [i for i, source in enumerate(limits.derived_from) if source < 0]
        wrap = list(limits.wrap or [0.0] * len(limits.derived_from))
        for i, index in zip(measured_indices, self.states):
            sensor = board.sensors[index]
            if limits.get_feedback_index(i) != i and sensor.wrap:
                wrap[i] = sensor.wrap * abs(sensor.step or 1.0)
        safe = tuple(output.safe for output in board.outputs)
        low, high = (
            self.map_to_board_outputs(limits.control_low, safe),
            self.map_to_board_outputs(limits.control_high, safe),
        )
        return replace(
            limits, control_low=low, control_high=high, safe=safe, wrap=tuple(wrap) if any(wrap) else ()
        )

    def map_law(self, law: ControlLaw, board: BoardDescriptor) -> ControlLaw:
        zero_gains, zero_weights = (
            [(0.0,) * len(law.setpoint)] * len(board.outputs),
            [0.0] * len(board.outputs),
        )
        return replace(
            law,
            bias=self.map_to_board_outputs(law.bias, [output.safe for output in board.outputs]),
            gain=self.map_to_board_outputs(law.gain, zero_gains),
            integral_gain=self.map_to_board_outputs(law.integral_gain, zero_gains),
            integral_rest=self.map_to_board_outputs(law.integral_rest, zero_gains),
            weights=tuple(self.map_to_board_outputs(row, zero_weights) for row in law.weights),
            output_feedback=law.output_feedback
            and law.output_feedback.map_controls(self.controls, len(board.outputs)),
            fault_thresholds=map_threshold_controls(law.fault_thresholds, self.controls),
        )


class SerialRig:
    """Implements `Rig` on `connection`, which it closes in `stop`."""

    def __init__(self, connection: BoardConnection, channels: ChannelMap, rate_hz: float) -> None:
        board = connection.descriptor
        self._connection, self._session = connection, connection.session
        self._board, self._channels = board, channels
        self._rate_hz = rate_hz
        # A board with a long watchdog may be silent for as long as it lets the host be.
        self._session.max_unanswered_pings = max(MAX_UNANSWERED_PINGS, ceil(board.watchdog_s * PINGS_PER_S))
        self.poll_period_ns = round(1e9 * compute_poll_period_s(board, rate_hz))
        self.sample_decoder = SampleDecoder(len(board.sensors) + len(board.outputs), rate_hz)
        self._columns = channels.get_sample_columns(board)
        self._arm_request: BoardRequest | None = None
        self._resume_request: BoardRequest | None = None  # the upload of a law that will end a fallback
        # (tick, missed tick count) at the end of each of the last three windows
        self._overrun_windows = deque([(0, 0)] * 3, maxlen=3)
        self._next_send_ns = self._next_ping_ns = self._host_shift_ns = self._board_shift_ns = 0
        self._external_command_frame = b""  # retransmitted at each poll, since it has no reply
        self._ping_rng = Random(0)  # randomizes the pings' phase relative to a USB latency timer
        self._fault_thresholds: FaultThresholds = ()  # on the board
        self._unwrapper: ReadingUnwrapper | None = None
        self._is_closed = False

    def get_capabilities(self) -> Capabilities:
        return SERIAL_CAPABILITIES

    def arm(self, limits: Limits, fallback_law: ControlLaw, now_ns: int) -> None:
        """Queue the configuration. The board arms during later polls, once the request queue is empty."""
        connection, limits = self._connection, self._channels.map_limits(limits, self._board)
        lead_s = connection.round_trip_s + 2e-9 * self.poll_period_ns
        self._excitation_queue = ExcitationQueue(self._board, limits, ceil(lead_s * self._rate_hz))
        self._state_count, self._capacity = (
            len(limits.derived_from),
            reserve_limit_tables(self._board.capacity, limits),
        )
        self._trajectory_queue = TrajectoryQueue(
            self._board, self._rate_hz, self._state_count, 2 * ceil(lead_s * self._rate_hz)
        )
        self._unwrapper = ReadingUnwrapper(limits) if limits.wrap else None
        self._host_shift_ns = now_ns - connection.port.get_time_ns()
        self._board_shift_ns = self._host_shift_ns + connection.host_minus_board_ns
        table = pack_limits(limits, self._channels.states)
        self._session.queue_upload(MessageType.CONFIGURE, table, compute_upload_frame_bytes(self._board))
        self.load_law(fallback_law)

    def load_law(self, law: ControlLaw) -> None:
        law = self._channels.map_law(law, self._board)
        try:
            table = pack_law_for_board(self._capacity, law, self._rate_hz)
        except InputError as error:
            raise RigError(str(error)) from error
        ends_fallback = self._session.state.mode is Mode.FALLBACK and not self._is_resuming()
        request = self._session.queue_upload(
            MessageType.LOAD, table, compute_upload_frame_bytes(self._board), bytes([ends_fallback])
        )
        if ends_fallback:
            self._resume_request = request
        if self._board.capacity.has_fault_detector and law.fault_thresholds != self._fault_thresholds:
            self._fault_thresholds = law.fault_thresholds
            self._session.queue_upload(
                MessageType.LOAD,
                pack_fault_thresholds(law.fault_thresholds),
                compute_upload_frame_bytes(self._board),
                LOAD_FAULT_THRESHOLDS,
            )

    def set_reference(self, target: Sequence[float]) -> None:
        self._trajectory_queue.clear()
        self._session.replace_request(MessageType.SET_REFERENCE, pack_floats(target))

    def queue_trajectory(self, rows: NDArray[np.float64]) -> None:
        n = self._state_count
        self.poll_period_ns = round(1e9 * compute_poll_period_s(self._board, self._rate_hz, n))
        board_rows = np.tile([0.0] * n + [output.safe for output in self._board.outputs], (len(rows), 1))
        board_rows[:, [*range(n), *(n + j for j in self._channels.controls)]] = rows
        self._trajectory_queue.add_rows(board_rows, self.sample_decoder.latest_tick)

    def queue_excitation(self, rows: NDArray[np.float64]) -> None:
        board_rows = np.zeros((len(rows), len(self._board.outputs)))
        board_rows[:, self._channels.controls] = rows[:, : len(self._channels.controls)]
        self._excitation_queue.add_rows(board_rows, self.sample_decoder.latest_tick)

    def set_external_command(self, values: Sequence[float]) -> None:
        self._external_command_frame = self._session.encode_external_command(
            pack_floats(self._channels.map_to_board_outputs(values, [0.0] * len(self._board.outputs)))
        )
        with self._connection.prefix_errors():
            self._connection.port.write(self._external_command_frame)

    def poll(self, now_ns: int) -> RigStatus:
        with self._connection.prefix_errors():
            self._receive_samples()
            port_ns = self._connection.port.get_time_ns()
            if self._session.state.mode is not Mode.STOPPED and port_ns >= self._next_send_ns:
                self._next_send_ns = port_ns + round(MIN_SEND_INTERVAL_FRACTION * self.poll_period_ns)
                self._check_overrun()
                self._connection.port.write(self._encode_outgoing_frames())
        return self._get_status()

    def take_samples(self) -> RigSamples:
        times_ns, values = self.sample_decoder.take_samples()
        exchanges, self._session.ping_exchanges = self._session.ping_exchanges, []
        host_ns, board_ns = self._host_shift_ns, self._board_shift_ns
        sync_exchanges = [
            (t1 + host_ns, 1000 * board_us + board_ns, 1000 * board_us + board_ns, t4 + host_ns)
            for t1, board_us, t4 in exchanges
        ]
        values = values[:, self._columns]
        if self._unwrapper and len(values):
            values = np.array(list(map(self._unwrapper.unwrap_readings, values.tolist())))
        return RigSamples(times_ns + board_ns, values, sync_exchanges=sync_exchanges)

    def stop(self) -> None:
        """Stop the board and close the port. If the board is unreachable, its watchdog stops it."""
        if self._is_closed:
            return
        self._is_closed, port = True, self._connection.port
        deadline_ns, retry_ns = port.get_time_ns() + STOP_TIMEOUT_NS, 0
        with suppress(RigError):
            while (
                self._arm_request
                and not self.sample_decoder.has_last_sample
                and (now_ns := port.get_time_ns()) < deadline_ns
            ):
                if now_ns >= retry_ns:
                    port.write(self._session.encode_stop())
                    retry_ns = now_ns + STOP_RETRY_NS
                self._receive_samples(wait=True)
        port.close()

    def _receive_samples(self, wait: bool = False) -> None:
        try:
            self._connection.receive_bytes(wait)
        finally:
            messages, self._session.sample_messages = self._session.sample_messages, []
            self.sample_decoder.add_messages(messages)

    def _encode_outgoing_frames(self) -> bytes:
        session, now_ns = self._session, self._connection.port.get_time_ns()
        if self._arm_request is None and not session.has_pending_requests:
            self._arm_request = session.queue_request(MessageType.ARM)
        request, data = session.encode_due_request(now_ns), self._external_command_frame
        if now_ns >= self._next_ping_ns:
            self._next_ping_ns = now_ns + round(self._ping_rng.uniform(0.5e9, 1.5e9) / PINGS_PER_S)
            data += session.encode_ping(now_ns)
        if self._arm_request:
            max_bytes, tick = (
                self._board.capacity.receive_bytes - len(request),
                self.sample_decoder.latest_tick,
            )
            data += self._excitation_queue.encode_heartbeats(session, tick, max_bytes - len(data))
            data += self._trajectory_queue.encode_frames(session, tick, max_bytes - len(data))
        return data + request  # the request is last, so that no receive interrupt delays a law swap

    def _check_overrun(self) -> None:
        tick, missed = self.sample_decoder.latest_tick, self._session.missed_tick_count
        if tick - self._overrun_windows[-1][0] < max(MIN_WINDOW_TICKS, OVERRUN_WINDOW_S * self._rate_hz):
            return
        self._overrun_windows.append((tick, missed))
        if all(
            m1 - m0 > MAX_MISSED_FRACTION * (t1 - t0)
            for (t0, m0), (t1, m1) in pairwise(self._overrun_windows)
        ):
            raise RigError(
                f"the board cannot sustain rate = {self._rate_hz:g} Hz: a tick takes up to "
                f"{self._session.max_tick_duration_us} us; reduce `rate` or learning.degree"
            )

    def _is_resuming(self) -> bool:
        return self._resume_request is not None and self._resume_request.reply is None

    def _get_status(self) -> RigStatus:
        mode, cause, channel, version = self._session.state
        if mode is Mode.FALLBACK and self._is_resuming():
            mode, cause = Mode.RUNNING, Cause.NONE
        if cause is Cause.OUTPUT and channel in self._channels.controls:
            channel = self._channels.controls.index(channel)
        decoder = self.sample_decoder
        missed_count = min(self._session.missed_tick_count, decoder.latest_tick - decoder.received_count)
        tick_count = decoder.latest_tick - missed_count
        return RigStatus(
            mode,
            version,
            self._format_cause(cause, channel),
            tick_count,
            missed_count,
            fault_channel_index=channel if cause else -1,
            lost_sample_count=tick_count - decoder.received_count,
            clipped_sample_count=decoder.clipped_count,
        )

    def _format_cause(self, cause: Cause, channel: int) -> str:
        if cause is Cause.WATCHDOG:
            return (
                f"the board received no heartbeat for {1e3 * self._board.watchdog_s:g} ms, so it stopped the rig; "
                "check the cable and the host's CPU load"
            )
        if cause is Cause.SENSOR_LIMIT and channel < len(self._board.sensors):
            return (
                f"{self._board.sensors[channel].name} exceeded the firmware's limit, so the rig was stopped"
            )
        return cause.name.lower() if cause else ""
