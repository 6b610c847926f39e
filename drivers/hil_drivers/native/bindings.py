"""ctypes bindings of the firmware's host port: the C core, with time, readings and bytes from Python."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p

from msgspec.structs import asdict

from hil_drivers.errors import InputError
from hil_drivers.native.build import HOST_SIZES, load_native_library
from hil_drivers.rig import Mode
from hil_drivers.serial.codec import OutputDescriptor, SensorDescriptor

TX_BUFFER_BYTES = 1 << 14


class _CSensor(ctypes.Structure):
    """`hil_sensor` in hil_board.h."""

    _fields_ = (
        *((name, c_char_p) for name in ("name", "unit")),
        *((name, c_float) for name in ("low", "high", "step")),
        ("relative", c_bool),
        *((name, c_float) for name in ("wrap", "raw_low", "raw_high")),
        ("disturbance", c_bool),
    )


class _COutput(ctypes.Structure):
    """`hil_output` in hil_board.h."""

    _fields_ = (
        ("name", c_char_p),
        ("unit", c_char_p),
        ("low", c_float),
        ("high", c_float),
        ("safe", c_float),
    )


class _CRig(ctypes.Structure):
    """`hil_rig` in hil_board.h."""

    _fields_ = (
        ("name", c_char_p),
        ("rate_hz", c_float),
        ("sensors", POINTER(_CSensor)),
        ("sensor_count", c_uint8),
        ("outputs", POINTER(_COutput)),
        ("output_count", c_uint8),
        ("sense", c_void_p),
        ("drive", c_void_p),
        ("watchdog_ms", c_uint16),
    )


class _CHostIo(ctypes.Structure):
    """The inputs and outputs of one call of `hil_host_run` in host.c."""

    _fields_ = (
        *((name, c_uint32) for name in ("now_us", "idle_us", "period_us", "version", "mode")),
        *((name, c_uint32) for name in ("incoming_count", "outgoing_count", "outgoing_capacity")),
        ("incoming", c_char_p),
        *((name, c_void_p) for name in ("outgoing", "readings", "outputs")),
    )


class NativeFirmware:
    """One instance of the firmware. Set `readings`, call `poll`, and read `outputs`.

    Changes to `sensors` take effect at the next `boot`.
    """

    def __init__(
        self,
        name: str,
        rate_hz: float,
        sensors: Sequence[SensorDescriptor],
        outputs: Sequence[OutputDescriptor],
        *,
        watchdog_ms: int = 0,
        baud: int = 0,
    ) -> None:
        max_sensors, max_outputs = HOST_SIZES["HIL_MAX_SENSORS"], HOST_SIZES["HIL_MAX_CONTROLS"]
        if len(sensors) > max_sensors or len(outputs) > max_outputs:
            raise InputError(
                f"{name}: an emulated board supports at most {max_sensors} sensors and {max_outputs} outputs"
            )
        self._library = load_native_library()
        self._library.hil_host_size.restype = c_size_t
        self._memory = ctypes.create_string_buffer(self._library.hil_host_size())
        self.sensors, c_outputs = (_CSensor * len(sensors))(), (_COutput * len(outputs))()
        for c_channel, channel in zip([*self.sensors, *c_outputs], [*sensors, *outputs]):
            for key, value in asdict(channel).items():
                setattr(c_channel, key, value.encode() if isinstance(value, str) else value)
        self._rig = _CRig(
            name.encode(),
            rate_hz,
            self.sensors,
            len(sensors),
            c_outputs,
            len(outputs),
            watchdog_ms=watchdog_ms,
        )
        self._baud = baud
        self.readings, self.outputs = (c_float * len(sensors))(), (c_float * len(outputs))()
        self._outgoing = ctypes.create_string_buffer(TX_BUFFER_BYTES)
        self.io = _CHostIo(outgoing_capacity=TX_BUFFER_BYTES)
        self.io.outgoing = ctypes.addressof(self._outgoing)
        self.io.readings = ctypes.addressof(self.readings)
        self.io.outputs = ctypes.addressof(self.outputs)

    @property
    def mode(self) -> Mode:
        """The mode of the physical outputs, which is IDLE in lockstep."""
        return Mode(self.io.mode)

    def boot(self, now_us: int) -> None:
        self.io.now_us = now_us
        self._library.hil_host_boot(self._memory, ctypes.byref(self.io), ctypes.byref(self._rig), self._baud)

    def poll(self, now_us: int, incoming: bytes = b"") -> bytes:
        """Run the firmware at `now_us` (modulo 2**32) with the bytes `incoming`. Return the bytes that it sends."""
        io = self.io
        io.now_us, io.incoming, io.incoming_count = now_us, incoming, len(incoming)
        self._library.hil_host_run(self._memory)
        return ctypes.string_at(self._outgoing, io.outgoing_count)
