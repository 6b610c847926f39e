"""The thresholds of the fault detector, as the host and the firmware read them.

The detector checks one of the p sensors in each tick, so durations are counted in checks of p ticks. The tests are
described in docs/theory/safety_monitor.md.
"""

import struct
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_CHECK_COUNT = 0xFFFF  # the firmware's timers have 16 bits
MAX_BRAKING_WINDOWS = 127
MAX_EXPONENT = 15  # an exponent is sent in 4 bits
UNLIMITED = 1e30  # disables a threshold; unlike infinity, JSON can store it

type CheckCount = Annotated[int, Meta(ge=0, le=MAX_CHECK_COUNT)]
type Magnitude = Annotated[float, Meta(ge=0, le=UNLIMITED)]


class LoopThresholds(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """For the tests of a sensor's response while its control saturates."""

    is_reverse_acting: bool  # the reading falls when the control rises
    resolution: Magnitude  # the smallest change of the reading that is not noise
    reachable_low: float  # beyond these readings, a steady state in saturation is plausible
    reachable_high: float
    window: CheckCount  # of the progress test; 0 disables it
    braking_windows: Annotated[
        int, Meta(ge=0, le=MAX_BRAKING_WINDOWS)
    ]  # the longest time to reverse a motion
    max_period: CheckCount  # between two saturations of an oscillation; 0 disables that test
    # Other controls can change the progress by resolution 2^(k - 1) from one window to the next. 0: by nothing.
    coupling_exponent: Annotated[int, Meta(ge=0, le=MAX_EXPONENT)] = 0


class SensorThresholds(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """For the tests of one sensor against the control that moves it most."""

    control: Annotated[int, Meta(ge=0)]
    max_jump: Magnitude  # change of the reading between two checks
    dead_band: Magnitude  # change of the control that may have no response
    max_effort: Magnitude  # sum over the checks of the change beyond `dead_band`
    timeout: CheckCount  # within which the reading responds to `max_effort`, to a test pulse or to saturation
    can_pulse: bool  # whether a test pulse precedes a stop for a constant reading
    is_noisy: bool = False  # a reading that stays within the resolution of its `loop` counts as constant
    can_drift: bool = False  # a constant control within `dead_band` can take the state to its limit
    # After a fault of this sensor, the controls ramp to their safe values in 2^stop_ramp_exponent ticks.
    stop_ramp_exponent: Annotated[int, Meta(ge=0, le=MAX_EXPONENT)] = 0
    loop: LoopThresholds | None = None  # at most one sensor of each control has it


type FaultThresholds = tuple[
    SensorThresholds, ...
]  # one for each measured state; empty disables the detector


def encode_bfloat16(value: float) -> int:
    """Return the upper half of the float32 bits, in which the firmware stores a magnitude."""
    return int(struct.unpack("<I", struct.pack("<f", min(value, UNLIMITED)))[0]) >> 16


def truncate_to_bfloat16(value: float) -> float:
    return float(struct.unpack("<f", struct.pack("<I", encode_bfloat16(value) << 16))[0])


def map_threshold_controls(thresholds: FaultThresholds, indices: Sequence[int]) -> FaultThresholds:
    """Return the thresholds for a rig on which control j has the index `indices[j]`."""
    return tuple(replace(sensor, control=indices[sensor.control]) for sensor in thresholds)
