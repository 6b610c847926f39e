"""Processor in the loop: a board runs the control step on values from the host, while its outputs stay safe."""

import struct
from collections.abc import Sequence

import numpy as np

from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.controller import ControllerStatus, FaultCause
from hil_drivers.errors import InputError
from hil_drivers.fault_detection import FaultThresholds
from hil_drivers.rig import Mode
from hil_drivers.serial.codec import (
    LOAD_FAULT_THRESHOLDS,
    BoardDescriptor,
    check_dimensions,
    pack_fault_thresholds,
    pack_floats,
    pack_law_for_board,
    pack_limits,
    reserve_limit_tables,
)
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.flow_control import check_trajectory_capacity, compute_upload_frame_bytes
from hil_drivers.serial.protocol import FRAME_OVERHEAD_BYTES, Cause, MessageType

MAX_ELAPSED_TICKS = 0xFFFF  # a 16-bit field of STEP
END_FALLBACK_FLAG = b"\1"
STEP_BYTES = 4 + FRAME_OVERHEAD_BYTES  # frame length without the values


def check_lockstep_trajectory(board: BoardDescriptor, limits: Limits) -> None:
    """Raise InputError unless a STEP request to `board` can carry a trajectory row."""
    n, m = len(limits.derived_from), len(limits.safe)
    check_trajectory_capacity(board, n + m)
    frame_bytes = STEP_BYTES + 4 * (sum(source < 0 for source in limits.derived_from) + n + 2 * m)
    if frame_bytes > board.capacity.frame_bytes:
        raise InputError(
            f"--lockstep: a step on a trajectory takes {frame_bytes} bytes, and the board receives "
            f"{board.capacity.frame_bytes}; increase HIL_FRAME_BYTES in hil_sizes.h"
        )


class LockstepController:
    """Implements `Controller` on a board, in float32. Each call blocks for at least one round trip."""

    def __init__(self, connection: BoardConnection, limits: Limits, fallback_law: ControlLaw) -> None:
        self._connection, self._limits = connection, limits
        self._host_stop_status: ControllerStatus | None = None  # set by `stop`, which sends nothing
        self._fault_thresholds: FaultThresholds = ()  # on the board
        self.reference: Sequence[float] = list(fallback_law.setpoint)
        self._capacity = reserve_limit_tables(connection.descriptor.capacity, limits)
        check_dimensions(self._capacity, len(fallback_law.setpoint), len(fallback_law.bias))
        self._upload_table(MessageType.CONFIGURE, pack_limits(limits, None))
        self.load_law(fallback_law)
        connection.send_request(MessageType.ARM)

    @property
    def mode(self) -> Mode:
        return self.get_status().mode

    def get_status(self) -> ControllerStatus:
        if self._host_stop_status:
            return self._host_stop_status
        mode, cause, channel, version = self._connection.session.state
        return ControllerStatus(mode, version, None if cause is Cause.NONE else (cause.name.lower(), channel))

    def load_law(self, law: ControlLaw) -> None:
        if self.mode is Mode.STOPPED:
            return
        capacity = self._capacity
        self._upload_table(
            MessageType.LOAD, pack_law_for_board(capacity, law, self._limits.rate_hz), END_FALLBACK_FLAG
        )
        if capacity.has_fault_detector and law.fault_thresholds != self._fault_thresholds:
            self._fault_thresholds = law.fault_thresholds
            self._upload_table(
                MessageType.LOAD, pack_fault_thresholds(law.fault_thresholds), LOAD_FAULT_THRESHOLDS
            )

    def set_reference(self, target: Sequence[float]) -> None:
        self._connection.send_request(MessageType.SET_REFERENCE, pack_floats(target))

    def step(
        self,
        measurements: Sequence[float],
        excitation: Sequence[float],
        elapsed_ticks: int = 1,
        trajectory_row: Sequence[float] | None = None,
    ) -> list[float]:
        if self.mode is Mode.STOPPED:
            return list(self._limits.safe)
        control_count = len(self._limits.safe)
        body = struct.pack("<H", min(elapsed_ticks, MAX_ELAPSED_TICKS))
        body += pack_floats([*measurements, *excitation[:control_count], *(trajectory_row or ())])
        reply = self._connection.send_request(MessageType.STEP, body)
        values: list[float] = np.frombuffer(reply, "<f4").tolist()
        self.reference = values[control_count:]
        return values[:control_count]

    def stop(self, cause: FaultCause | None = None) -> list[float]:
        if self.mode is not Mode.STOPPED:
            self._host_stop_status = self.get_status()._replace(mode=Mode.STOPPED, cause=cause)
        return list(self._limits.safe)

    def _upload_table(self, message_type: MessageType, table: bytes, flags: bytes = b"") -> None:
        connection = self._connection
        frame_bytes = compute_upload_frame_bytes(connection.descriptor)
        connection.wait_for_reply(connection.session.queue_upload(message_type, table, frame_bytes, flags))
