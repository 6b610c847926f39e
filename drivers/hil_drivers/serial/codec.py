"""The bodies of serial messages: board descriptors, samples, and the float32 tables of limits and laws."""

import struct
from collections.abc import Sequence
from itertools import chain
from math import isfinite
from operator import sub

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from hil_drivers.control_law import ControlLaw, Limits, Row, compute_filter_coefficient
from hil_drivers.errors import InputError, RigError
from hil_drivers.fault_detection import FaultThresholds, encode_bfloat16
from hil_drivers.output_feedback import ModalDynamics, OutputFeedback
from hil_drivers.serial.protocol import REFLASH_HINT

PROTOCOL_VERSION = 2  # the newest; version 1 has no output feedback, soft limits in a law or fault detector
MIN_BUFFER_BYTES = 32  # below this, uploads and heartbeats carry too few payload bytes
FLAG_RELATIVE, FLAG_DISTURBANCE = 1, 2

FLAG_CLIPPED, FLAG_LAST_SAMPLE = 1, 2
TICK_MODULUS = 1 << 16

END_OF_TERM = 255
MAX_TERM_DEGREE = 16  # bounds the duration of a tick
FLOAT32_MAX = float(np.finfo(np.float32).max)
LAW_HEADER = struct.Struct("<IHBx")  # version, term count, flags
# The version, the pair counts of the observer and the reference model, the flags plus N, and M.
OUTPUT_FEEDBACK_HEADER = struct.Struct("<I4B")
FLAG_OUTPUT_FEEDBACK, FLAG_SOFT_LIMITS = 0x80, 0x40
MAX_MODEL_ORDER = 63  # N shares its byte with the flags

LOAD_FAULT_THRESHOLDS = b"\2"  # the flag of a LOAD request
FLAG_CAN_PULSE, FLAG_HAS_LOOP, FLAG_IS_NOISY, FLAG_CAN_DRIFT = 1, 2, 4, 8
SENSOR_TEST_BYTES, LOOP_TEST_BYTES = 28, 40  # of the tables, for each measured state and each control

_SENSOR_THRESHOLDS = struct.Struct("<4H2B")
_LOOP_THRESHOLDS = struct.Struct("<2f3H2B")
_HELLO = struct.Struct("<BIfI4H6B")
_HELLO_EXTENSION = struct.Struct("<2H?")  # follows _HELLO from protocol 2 on
_CHANNEL = struct.Struct("<3fB?")
_CHANNEL_EXTENSION = struct.Struct("<f")  # follows _CHANNEL from protocol 2 on


class SensorDescriptor(Struct, frozen=True):
    name: str
    unit: str
    low: float
    high: float
    step: float = 0.0  # units per count; 0 if unknown
    relative: bool = False  # incremental: its origin is its position at boot
    disturbance: bool = False
    wrap: float = 0.0  # the period of the reading, in counts; 0 if it does not wrap


class OutputDescriptor(Struct, frozen=True):
    name: str
    unit: str
    low: float
    high: float
    safe: float = 0.0


class BoardCapacity(Struct, frozen=True):
    """The sizes that the firmware was compiled with; see hil_sizes.h."""

    table_bytes: int  # for the fallback law and two law slots
    queue_values: int
    receive_bytes: int
    sensors: int
    states: int
    controls: int
    frame_bytes: int
    observer_values: int = 0  # float32 values for the state of a law with output feedback
    protocol_version: int = PROTOCOL_VERSION
    trajectory_values: int = 0  # float32 values in the queue of a trajectory
    has_wrap: bool = False  # whether the control step unwraps readings, which a speed loop needs too

    @property
    def has_fault_detector(self) -> bool:
        return self.protocol_version >= 2


class BoardDescriptor(Struct, frozen=True, kw_only=True):
    """The properties that a board reports during the handshake."""

    name: str
    boot_id: int
    rate_hz: float  # the maximum
    baud: int  # 0 if the link has no baud rate, as with USB
    watchdog_s: float
    capacity: BoardCapacity
    sensors: tuple[SensorDescriptor, ...]
    outputs: tuple[OutputDescriptor, ...]
    zeroed: bool

    @property
    def identity(self) -> tuple[object, ...]:
        """The fields that identify a rig across reboots."""
        return self.name, self.sensors, self.outputs


def decode_channel_count(hello: bytes) -> int:
    """Return the number of sensors and outputs that the reply to HELLO declares."""
    if not hello or not 1 <= hello[0] <= PROTOCOL_VERSION:
        raise RigError(f"the firmware does not implement protocol 1 or {PROTOCOL_VERSION}; {REFLASH_HINT}")
    sensors, outputs = _unpack(_HELLO, hello)[8:10]
    if not sensors or not outputs:
        raise RigError("the firmware declares no sensor or no output; add them to its hil_rig")
    return int(sensors + outputs)


def decode_board_descriptor(hello: bytes, channels: Sequence[bytes]) -> BoardDescriptor:
    """Decode the replies to HELLO and to the DESCRIBE request for each channel."""
    _, boot_id, rate_hz, baud, *numbers = _unpack(_HELLO, hello)
    table, queue, receive, watchdog_ms, sensor_count, _, *limits = map(int, numbers)
    sensors, outputs, zeroed = [], [], True
    for index, body in enumerate(channels):
        low, high, step_or_safe, flags, is_zeroed = _unpack(_CHANNEL, body)
        text, wrap = body[_CHANNEL.size :], 0.0
        if hello[0] >= 2:
            text, wrap = text[_CHANNEL_EXTENSION.size :], _unpack(_CHANNEL_EXTENSION, text)[0]
        name, unit = _decode_strings(text)
        if index < sensor_count:
            sensor_flags = bool(int(flags) & FLAG_RELATIVE), bool(int(flags) & FLAG_DISTURBANCE)
            sensors.append(
                SensorDescriptor(
                    name,
                    unit,
                    _round_float32(low),
                    _round_float32(high),
                    _round_float32(step_or_safe),
                    *sensor_flags,
                    wrap if 0 < wrap <= FLOAT32_MAX else 0.0,
                )
            )
            zeroed = bool(is_zeroed)
        else:
            outputs.append(
                OutputDescriptor(
                    name, unit, _round_float32(low), _round_float32(high), _round_float32(step_or_safe)
                )
            )
    name_offset, observer_values, trajectory_values, has_wrap = _HELLO.size, 0, 0, 0
    if hello[0] >= 2:
        observer_values, trajectory_values, has_wrap = map(
            int, _unpack(_HELLO_EXTENSION, hello[name_offset:])
        )
        name_offset += _HELLO_EXTENSION.size
    sensor_limit, state_limit, control_limit, frame_bytes = limits
    capacity = BoardCapacity(
        table_bytes=table,
        queue_values=queue,
        receive_bytes=receive,
        sensors=sensor_limit,
        states=state_limit,
        controls=control_limit,
        frame_bytes=frame_bytes,
        observer_values=observer_values,
        protocol_version=hello[0],
        trajectory_values=trajectory_values,
        has_wrap=bool(has_wrap),
    )
    if not (
        rate_hz > 0
        and watchdog_ms
        and queue >= len(outputs)
        and min(receive, capacity.frame_bytes) >= MIN_BUFFER_BYTES
    ):
        raise RigError(
            f"the firmware needs rate_hz > 0, a watchdog, an excitation queue and buffers of {MIN_BUFFER_BYTES} bytes; "
            "correct its hil_rig and hil_port"
        )
    return BoardDescriptor(
        name=_decode_strings(hello[name_offset:])[0],
        boot_id=int(boot_id),
        rate_hz=_round_float32(rate_hz),
        baud=int(baud),
        watchdog_s=watchdog_ms / 1000,
        capacity=capacity,
        sensors=tuple(sensors),
        outputs=tuple(outputs),
        zeroed=zeroed,
    )


def _unpack(layout: struct.Struct, body: bytes) -> tuple[float, ...]:
    if len(body) < layout.size:
        raise RigError(f"the board's descriptor is truncated; {REFLASH_HINT}")
    return layout.unpack_from(body)


def _decode_strings(body: bytes) -> list[str]:
    """Return the first two zero-terminated strings, without their control characters."""
    strings = [*body.decode(errors="replace").split("\0"), ""][:2]
    return ["".join(filter(str.isprintable, text)) for text in strings]


def _round_float32(value: float) -> float:
    """Return the shortest decimal with the same float32 value: 0.1 for 0.10000000149."""
    return float(str(np.float32(value)))


class SampleDecoder:
    """Decodes SAMPLE messages, and unwraps their 16-bit tick counter.

    The 48-bit timestamp does not wrap, so it determines the number of counter wraps in a gap of any length.
    """

    def __init__(self, channel_count: int, rate_hz: float) -> None:
        header = [("kind", "u1"), ("tick", "<u2"), ("low_us", "<u4"), ("high_us", "<u2"), ("flags", "u1")]
        self._layout = np.dtype([*header, ("values", "<f4", (channel_count,))])
        self._period_us = round(1e6 / rate_hz)
        self._messages: list[bytes] = []
        self._latest_us: int | None = None
        self.latest_tick = 0  # unwrapped
        self.received_count = self.clipped_count = 0
        self.has_last_sample = False  # the board has stopped, and its final sample has arrived

    def add_messages(self, messages: list[bytes]) -> None:
        if not messages:
            return
        if any(len(message) != self._layout.itemsize for message in messages):
            raise RigError(f"the sample length does not match the board's descriptor; {REFLASH_HINT}")
        self._messages += messages
        self.received_count += len(messages)
        _, tick, low_us, high_us, flags = np.frombuffer(messages[-1], self._layout)[0].item()[:5]
        time_us = high_us << 32 | low_us
        expected_tick = (
            0 if self._latest_us is None else self.latest_tick + (time_us - self._latest_us) / self._period_us
        )
        self.latest_tick = tick + TICK_MODULUS * max(0, round((expected_tick - tick) / TICK_MODULUS))
        self._latest_us, self.has_last_sample = time_us, bool(flags & FLAG_LAST_SAMPLE)

    def take_samples(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Remove the buffered samples. Return their timestamps in ns, and rows of (sensors, outputs)."""
        rows, self._messages = np.frombuffer(b"".join(self._messages), self._layout), []
        self.clipped_count += int(np.count_nonzero(rows["flags"] & FLAG_CLIPPED))
        times_us = rows["high_us"].astype(np.int64) << 32 | rows["low_us"]
        with np.errstate(invalid="ignore"):  # a failed sensor may give a signalling NaN
            return 1000 * times_us, rows["values"].astype(float)


def pack_floats(values: Sequence[float]) -> bytes:
    """Return `values` as little-endian float32. A value beyond the range becomes infinite."""
    with np.errstate(over="ignore"):
        return np.array(values, dtype="<f4").tobytes()


def list_state_sources(limits: Limits) -> list[int]:
    """Return the firmware's `derived_from`, which is -2 - (the index of its rate) for a continuous position."""
    sources = list(limits.derived_from)
    for i in limits.speed_indices:
        sources[limits.derived_from[i]] = -2 - i
    return sources


def pack_limits(limits: Limits, sensor_indices: Sequence[int] | None) -> bytes:
    """Return the CONFIGURE table. `sensor_indices` has the sensor of each measured state, or is None for lockstep."""
    n, m, sensors = len(limits.derived_from), len(limits.safe), iter(sensor_indices or ())
    table = struct.pack("<fBB?", limits.rate_hz, n, m, sensor_indices is None)
    for source, *bounds in zip(list_state_sources(limits), limits.state_low, limits.state_high):
        table += struct.pack("<bB", source, next(sensors, 0) if source < 0 else 0) + pack_floats(bounds)
    table += b"".join(map(pack_floats, zip(limits.control_low, limits.control_high, limits.safe)))
    return table + pack_floats(limits.wrap)


def reserve_limit_tables(capacity: BoardCapacity, limits: Limits) -> BoardCapacity:
    """Return the capacity that `limits` leave for laws. Raise InputError if the firmware cannot run them."""
    if (limits.wrap or limits.speed_indices) and not capacity.has_wrap:
        hint = (
            REFLASH_HINT
            if capacity.protocol_version < 2
            else "use a larger board, or set HIL_HAS_WRAP in hil_sizes.h"
        )
        raise InputError(f"this firmware cannot run `wrap` or a speed loop; {hint}")
    return replace(capacity, table_bytes=capacity.table_bytes - 4 * len(limits.wrap))


def build_law_arrays(law: ControlLaw, rate_hz: float) -> dict[str, Row]:
    """Return the arrays of the firmware's `hil_law` by field name, in table order, discretized at `rate_hz`."""
    if law.basis:
        raise InputError(
            "the policy uses learning.basis, which only the host can run; learn a policy without it"
        )
    coefficients = _list_output_feedback_coefficients(law.output_feedback) if law.output_feedback else ()
    numbers = (
        *coefficients,
        *law.setpoint,
        *law.bias,
        *chain(*law.gain, *law.integral_gain, *law.integral_rest, *law.weights),
    )
    if not all(isfinite(number) and abs(number) <= FLOAT32_MAX for number in numbers):
        raise InputError("the policy has numbers beyond float32 range; rescale the units and learn it again")
    n = len(law.setpoint)
    arrays = {
        "setpoint": law.setpoint,
        "max_reference_step": tuple(slew / rate_hz for slew in law.slew),
        "filter_coefficient": tuple(compute_filter_coefficient(1 / rate_hz, tau) for tau in law.filter_s),
        "bias": law.bias,
        "gain": tuple(chain(*law.gain)),
        "integral_step": tuple(gain / rate_hz for gain in chain(*law.integral_gain)),
        "shift_low": law.low[n:],
        "shift_high": law.high[n:],
    }
    if law.output_feedback:
        del arrays["gain"], arrays["integral_step"]
        arrays["output_feedback"] = coefficients
    elif law.powers:
        arrays |= {
            "error_low": law.low[:n],
            "error_high": law.high[:n],
            "integral_equilibrium": tuple(chain(*law.integral_rest)) or (0.0,) * (n * len(law.bias)),
            "weights": tuple(chain(*law.weights)),
        }
    return arrays


def _list_output_feedback_coefficients(feedback: OutputFeedback) -> Row:
    """Return the coefficients in the order in which a tick reads them. Input matrices are in column-major order.

    The firmware subtracts each product, so the matrices that add are negated. With one control, each mode of the
    observer is scaled so that its gain is 1, or (1, 0) for a pair, and the gain is omitted.
    """
    observer, model = feedback.observer, feedback.reference_model
    (m, p), N, M = np.shape(observer.error_gain), len(observer.error_input), len(model.target_input)
    if max(N, M) > MAX_MODEL_ORDER:
        raise InputError(f"the policy has order {max(N, M)}, and the C step supports up to {MAX_MODEL_ORDER}")
    observer_modes, observer_transform = _convert_to_companion_form(observer.dynamics)
    model_modes, model_transform = _convert_to_companion_form(model.dynamics)
    inputs = np.hstack([np.reshape(observer.error_input, (N, p)), np.reshape(observer.control_input, (N, m))])
    gain = np.reshape(observer.gain, (m, N))
    if m == 1:
        end = len(observer.dynamics.coupling)
        pairs = (inputs[0:end:2] + 1j * inputs[1:end:2]) * (gain[0, 0:end:2] - 1j * gain[0, 1:end:2])[:, None]
        inputs[0:end:2], inputs[1:end:2] = pairs.real, pairs.imag
        inputs[end:] *= gain[0, end:, None]
    gain = gain @ np.linalg.inv(observer_transform) if m > 1 else np.zeros((m, 0))
    inputs, model_basis = observer_transform @ inputs, np.linalg.inv(model_transform)
    bounds = np.clip([model.low, model.high], -FLOAT32_MAX, FLOAT32_MAX).T
    arrays = (
        np.minimum(model.max_step, FLOAT32_MAX),
        (model_transform @ np.reshape(model.target_input, (M, p))).T,
        np.hstack([model.steady_output, np.reshape(model.output, (p, M)) @ model_basis]),
        np.hstack([np.reshape(model.gain, (m, M)) @ model_basis, bounds, np.negative(model.steady_control)]),
        model_modes,
        -(model_transform @ np.reshape(model.saturation_input, (M, m))).T,
        inputs[:, :p].T,
        -np.hstack([gain, observer.error_gain, observer.control_gain]),
        inputs[:, p:].T,
        observer_modes,
    )
    return tuple(np.concatenate([np.ravel(array) for array in arrays]).tolist())


def _convert_to_companion_form(dynamics: ModalDynamics) -> tuple[list[float], NDArray[np.float64]]:
    """Return the firmware's coefficients of `dynamics`, and the matrix T of its state T z.

    A block [[a, b], [-b, a]] becomes [[0, 1], [-(a^2 + b^2), 2a]], whose second row is stored. Its states are
    z[0] and the increment of z[0]. A real mode is unchanged.
    """
    if not dynamics.has_conjugate_pairs:
        raise InputError("the policy's dynamics are not in real modal form; learn it again")
    modes, transform = list(dynamics.diagonal), np.eye(len(dynamics.diagonal))
    for i in range(0, len(dynamics.coupling), 2):
        a, b = dynamics.diagonal[i], dynamics.coupling[i]
        modes[i : i + 2], transform[i + 1, i : i + 2] = (-(a * a + b * b), 2 * a), (a, b)
    return modes, transform


def get_model_sizes(feedback: OutputFeedback) -> dict[str, int]:
    """Return the orders and pair counts by their field names in `hil_law`, in the order of the table's header."""
    observer, model = feedback.observer.dynamics, feedback.reference_model.dynamics
    return {
        "observer_pair_count": len(observer.coupling) // 2,
        "model_pair_count": len(model.coupling) // 2,
        "observer_order": len(observer.diagonal),
        "model_order": len(model.diagonal),
    }


def count_observer_values(feedback: OutputFeedback) -> int:
    """Return N + M + 2p, the count of values that the C step keeps between ticks."""
    model = feedback.reference_model
    return len(feedback.observer.error_input) + len(model.target_input) + 2 * len(model.max_step)


def pack_law_factors(law: ControlLaw) -> bytes:
    """Encode each monomial as the indices of its factors, followed by END_OF_TERM.

    The index 2n stands for the previous monomial, so a power series costs one multiplication for each term.
    """
    if any(sum(powers) > MAX_TERM_DEGREE for powers in law.powers):
        raise InputError(f"the policy has a term of degree over {MAX_TERM_DEGREE}; reduce learning.degree")
    factors, previous_powers = bytearray(), (0,) * 2 * len(law.setpoint)
    for powers in law.powers:
        quotient = tuple(map(sub, powers, previous_powers, strict=True))
        if min(quotient) >= 0 and sum(previous_powers) > 1:
            factors.append(len(powers))
        else:
            quotient = powers
        factors.extend([*(j for j, power in enumerate(quotient) for _ in range(power)), END_OF_TERM])
        previous_powers = powers
    return bytes(factors)


def pack_law(law: ControlLaw, rate_hz: float) -> bytes:
    """Return the LOAD table of `law`: the header, the arrays, the monomials and any soft limits."""
    arrays = b"".join(map(pack_floats, build_law_arrays(law, rate_hz).values()))
    flags = FLAG_SOFT_LIMITS if law.soft_low else 0
    soft_limits = pack_floats(list(chain(*zip(law.soft_low, law.soft_high))))
    if law.output_feedback:
        *pair_counts, N, M = get_model_sizes(law.output_feedback).values()
        header = OUTPUT_FEEDBACK_HEADER.pack(law.version, *pair_counts, FLAG_OUTPUT_FEEDBACK | flags | N, M)
        return header + arrays + soft_limits
    return LAW_HEADER.pack(law.version, len(law.powers), flags) + arrays + pack_law_factors(law) + soft_limits


def pack_fault_thresholds(thresholds: FaultThresholds) -> bytes:
    """Return the sensor count, and each sensor's hil_sensor_thresholds and any hil_loop_thresholds."""
    table = bytes([len(thresholds)])
    for sensor in thresholds:
        magnitudes = map(encode_bfloat16, (sensor.max_jump, sensor.dead_band, sensor.max_effort))
        flags = FLAG_CAN_PULSE * sensor.can_pulse | (FLAG_HAS_LOOP if sensor.loop else 0)
        flags |= FLAG_IS_NOISY * sensor.is_noisy | FLAG_CAN_DRIFT * sensor.can_drift
        flags |= sensor.stop_ramp_exponent << 4
        table += _SENSOR_THRESHOLDS.pack(*magnitudes, sensor.timeout, sensor.control, flags)
        if loop := sensor.loop:
            table += _LOOP_THRESHOLDS.pack(
                loop.reachable_low,
                loop.reachable_high,
                encode_bfloat16(loop.resolution),
                loop.window,
                loop.max_period,
                loop.braking_windows,
                loop.is_reverse_acting | loop.coupling_exponent << 4,
            )
    return table


def _count_linear_law_bytes(n: int, m: int) -> int:
    return LAW_HEADER.size + 4 * (5 * n + m + 2 * m * n)


def _count_slot_bytes(capacity: BoardCapacity, n: int, m: int, p: int) -> int:
    """Return the size of each of the two law slots, for n states, m controls and p measurements."""
    detector_bytes = p * SENSOR_TEST_BYTES + m * LOOP_TEST_BYTES if capacity.has_fault_detector else 0
    return (capacity.table_bytes - _count_linear_law_bytes(n, m) - detector_bytes) // 8 * 4


def compute_max_term_count(capacity: BoardCapacity, n: int, m: int, degree: int) -> int:
    """Return how many terms of at most `degree` always fit in a law slot, for n states and m controls."""
    available_bytes = _count_slot_bytes(capacity, n, m, n) - _count_linear_law_bytes(n, m) - 4 * n * (2 + m)
    return max(0, available_bytes // (4 * m + degree + 1))


def check_dimensions(capacity: BoardCapacity, n: int, m: int) -> None:
    """Raise InputError unless the board supports n states and m controls."""
    if n > capacity.states or m > capacity.controls:
        raise InputError(
            f"the board holds {capacity.states} states and {capacity.controls} controls, not {n} and {m}; "
            "increase the sizes in hil_sizes.h, or use a larger board"
        )


def pack_law_for_board(capacity: BoardCapacity, law: ControlLaw, rate_hz: float) -> bytes:
    """Return the LOAD table of `law`. Raise InputError if it exceeds `capacity`."""
    n, m = len(law.setpoint), len(law.bias)
    check_dimensions(capacity, n, m)
    if capacity.protocol_version < 2:
        if law.output_feedback:
            raise InputError(
                f"the policy has an observer, which needs firmware with protocol 2; {REFLASH_HINT}"
            )
        law = replace(law, soft_low=(), soft_high=())
    table, slot_bytes = (
        pack_law(law, rate_hz),
        _count_slot_bytes(capacity, n, m, len(law.fault_thresholds) or n),
    )
    if law.output_feedback:
        value_count = count_observer_values(law.output_feedback)
        if value_count > capacity.observer_values or len(table) > slot_bytes:
            raise InputError(
                f"the policy's observer needs {value_count} state values and {len(table)} table bytes, and the "
                f"board holds {capacity.observer_values} and {slot_bytes}; use a larger board, or increase "
                "HIL_OBSERVER_VALUES and HIL_TABLE_BYTES in hil_sizes.h"
            )
    if len(table) > slot_bytes:
        raise InputError(
            f"the policy's {len(law.powers)} terms need {len(table)} bytes and the board holds {slot_bytes}; "
            "learn it again on the board or with a lower learning.degree, "
            "or increase HIL_TABLE_BYTES in hil_sizes.h"
        )
    return table
