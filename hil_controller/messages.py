"""The bus messages and their wire format.

A frame is the topic (the message's tag and its addressee, each followed by a space) and one msgpack map.
Arrays are little-endian bytes. Times are integer nanoseconds: true time counts from the start of the run on the
host's monotonic clock, and a timestamp is a reading of one node's own clock. Tags and renamed keys are stored
in run directories or read by external clients, so they must not change.
"""

from functools import cache
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from hil_controller.common.live_status import LiveStatus
from hil_drivers.control_law import ControlLaw, Row, Rows
from hil_drivers.rig import RigStatus

# Node names. The parentheses keep them distinct from every channel name.
PLANT, LEARNER, CONTROLLER = "(plant)", "(learner)", "(controller)"
RECORDER, LAUNCHER = "(recorder)", "(launcher)"

type Phase = Literal["explore", "learn", "trial", "approach", "operate", "shutdown", "done"]


class Message(Struct, frozen=True, kw_only=True, tag=str.lower, omit_defaults=True):
    """The base of all messages. Each subclass sets its own `tag`."""

    to: str = ""  # the addressee's node name; empty for a broadcast


class RawSampleBlock(Message, frozen=True, kw_only=True, tag="readings"):
    """From the plant to the node that timestamps a channel, or a group of channels: consecutive samples."""

    seq: int  # index of the first sample, counted from the start of the run
    version: int  # of the running policy
    times_ns: NDArray[np.int64]  # on the rig's clock
    values: NDArray[np.float64]  # row-major, with a column for each channel of the addressee


class SampleBlock(
    Message, frozen=True, kw_only=True, tag="block", rename={"timestamps_ns": "stamps_ns", "boot_id": "boot"}
):
    """A channel's samples, timestamped with its own clock."""

    channel: str
    boot_id: int
    seq: int
    version: int
    timestamps_ns: NDArray[np.int64]
    values: NDArray[np.float64]


class TimestampedMessage(Message, frozen=True, kw_only=True, tag="stamped"):
    """A message whose `sent_ns` the runtime fills in from the sender's clock, at the socket."""

    sent_ns: int = 0


class SyncRequest(TimestampedMessage, frozen=True, kw_only=True, tag="ping"):
    """From the learner: starts a clock synchronization exchange."""


class SyncReply(
    TimestampedMessage,
    frozen=True,
    kw_only=True,
    tag="pong",
    rename={"boot_id": "boot", "request_sent_ns": "ping_ns", "received_ns": "heard_ns"},
):
    """A channel node's reply to a `SyncRequest`."""

    channel: str
    boot_id: int
    seq: int  # index of the next sample that the channel will timestamp
    request_sent_ns: int
    received_ns: int


class GroupSyncReply(Message, frozen=True, kw_only=True, tag="group-pong"):
    """The reply to a `SyncRequest` from a node with several clocks, each of which is read once."""

    clock_names: list[str]
    seq: int
    request_sent_ns: int
    received_ns: NDArray[np.int64]  # on each clock


class SyncExchange(Struct, frozen=True, array_like=True):
    """One round trip: t1 (sent) and t4 (returned) on the host's clock, t2 and t3 on the peer's."""

    channel: str  # PLANT for a board's clock
    boot_id: int
    seq: int
    t1: int
    t2: int
    t3: int
    t4: int


class SyncExchangeBlock(Message, frozen=True, kw_only=True, tag="probes", rename={"exchanges": "probes"}):
    exchanges: list[SyncExchange]


class GroundTruthBlock(Message, frozen=True, kw_only=True, tag="trace"):
    """A simulation's `RigSamples.ground_truth`, row-major. Only evaluation and reports read it."""

    seq: int = 0  # index of the first row
    times_ns: NDArray[np.int64]
    values: NDArray[np.float64]


class BatchRequest(Struct, frozen=True):
    """A request to learn from the samples with indices in [`first`, `end`)."""

    number: int
    first: int
    end: int


class PlantStatus(
    Message,
    frozen=True,
    kw_only=True,
    tag="status",
    rename={"sample_count": "samples", "first_retained_sample": "keep_from"},
):
    """The plant node's complete state, repeated at about 10 Hz, so that a missed message loses no information."""

    time_ns: int
    phase: Phase
    progress: float  # through the phase, from 0 to 1
    rig: RigStatus
    sample_count: int  # sent to each channel
    lateness: tuple[float, float]  # of the loop's wakeups, in seconds: the median and the 99th percentile
    batch: BatchRequest | None  # awaiting a decision
    first_retained_sample: int  # no batch will need an earlier sample
    fault: str | None = None
    # The parts of the rig's counts that fall in the trial and shutdown phases, which a run's figures exclude.
    excluded_tick_count: int = 0
    excluded_missed_count: int = 0
    excluded_lost_count: int = 0  # values, over all channels


class SampledPlant(Struct, frozen=True):
    """x[k+1] = A x[k] + B u[k - input_delay_ticks];  y[k] = C x[k - output_delay_ticks], in deviations."""

    A: Rows
    B: Rows
    C: Rows
    input_delay_ticks: tuple[int, ...]
    output_delay_ticks: tuple[int, ...]


class DeploymentPlan(Struct, frozen=True, kw_only=True):
    """What the plant node needs, apart from the law, to test a policy and to hold or lower a load."""

    plant: SampledPlant
    controller: tuple[Rows, Rows, Rows, Rows]  # A, B, C and D of the linearized policy, from y to u
    excitation_input: Rows  # B for an excitation that is added to u
    crossover: float  # of the predicted loop, in rad/tick
    test_frequency: float  # rad/tick; the crossover, or higher for a slow loop with very large margins
    state_scales: Row  # half ranges
    control_scales: Row
    can_fall: bool  # whether the safe outputs would let a state overshoot or pass its limit
    hold_law: ControlLaw | None  # a slow fallback law, verified on the model


class BatchDecision(
    Message, frozen=True, kw_only=True, tag="decision", rename={"needs_more_data": "wants_data"}
):
    """The learner's reply to a `BatchRequest`. It is repeated until the plant's status acknowledges it."""

    batch: int
    law: ControlLaw | None  # None: keep the running law
    needs_more_data: bool
    plan: DeploymentPlan | None = None  # with the law that starts the operate phase


class ReferenceCommand(Message, frozen=True, kw_only=True, tag="aim"):
    """New setpoints, by state name."""

    setpoints: dict[str, float]


class EndCommand(Message, frozen=True, kw_only=True, tag="end"):
    """Ends the operate phase, as if its duration had elapsed."""


class StatusRequest(Message, frozen=True, kw_only=True, tag="status-request"):
    """Asks the plant node for a `StatusReply`."""

    request_id: int


class StatusReply(Message, frozen=True, kw_only=True, tag="status-reply"):
    request_id: int
    status: LiveStatus


class ControlCommand(Message, frozen=True, kw_only=True, tag="command"):
    """From a controller under test to the actuators, and from each of them to the plant."""

    seq: int  # index of the latest sample that it was computed from, which gives its age
    values: dict[str, float]


class Event(Message, frozen=True, kw_only=True, tag="event"):
    """An entry of the run's event log. `kind` is a stable identifier, and `text` is for display."""

    time_ns: int
    kind: str
    text: str
    data: dict[str, Any] = {}


class NodeExited(Message, frozen=True, kw_only=True, tag="bye"):
    """A node's last message."""

    node: str


def format_topic(message_type: type[Message], to: str = "") -> str:
    """Return the frame prefix to which a subscriber subscribes."""
    return f"{message_type.__struct_config__.tag} {to} "


def decode_array(array_type: Any, data: bytes) -> NDArray[Any]:
    """The msgspec decoding hook for array fields."""
    return np.frombuffer(data, _get_little_endian_dtype(array_type))


@cache
def _get_little_endian_dtype(array_type: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(array_type.__args__[-1].__args__[0])
    return dtype.newbyteorder("<")


def _encode_array(array: NDArray[Any]) -> bytes:
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


encode_msgpack = msgspec.msgpack.Encoder(enc_hook=_encode_array).encode


def encode_message(message: Message) -> bytes:
    """Return the frame of `message`."""
    return format_topic(type(message), message.to).encode() + encode_msgpack(message)


def decode_message(frame: bytes) -> Message:
    """Parse `frame`. Raises ValueError unless it is a message of a type that this process has imported."""
    tag, _, payload = frame.split(b" ", 2)
    try:
        return _get_decoder(tag).decode(payload)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(error) from error


@cache
def _get_decoder(tag: bytes) -> msgspec.msgpack.Decoder[Message]:
    message_types = [Message]
    for message_type in message_types:
        if message_type.__struct_config__.tag == tag.decode():
            return msgspec.msgpack.Decoder(message_type, dec_hook=decode_array)
        message_types += message_type.__subclasses__()
    raise ValueError(f"unknown message type {tag!r}")
