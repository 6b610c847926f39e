"""A motor drive on CAN. python-can takes the bus from ~/.canrc, or from CAN_INTERFACE and CAN_CHANNEL."""

import struct

import can

COMMAND_ID, STATUS_ID = 0x200, 0x180  # int16: the current in mA; the speed in rpm
TIMEOUT_S = 0.005


class CanDrive:
    def __init__(self):
        self.bus = can.Bus(can_filters=[{"can_id": STATUS_ID, "can_mask": 0x7FF}])

    def read(self):
        """Return the newest status. The drive broadcasts it faster than the bench's rate."""
        frame = self.bus.recv(TIMEOUT_S)
        if frame is None:
            raise TimeoutError("no status frame")  # an old value would hide a broken cable
        while (newer_frame := self.bus.recv(0)) is not None:
            frame = newer_frame
        return {"speed": struct.unpack_from("<h", frame.data)[0]}

    def write(self, outputs):
        data = struct.pack("<h", round(1000 * outputs["current"]))
        self.bus.send(can.Message(arbitration_id=COMMAND_ID, is_extended_id=False, data=data), TIMEOUT_S)

    def close(self):
        self.bus.shutdown()


def connect():
    return CanDrive()
