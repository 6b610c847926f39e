"""Encodes and decodes SNTP packets (RFC 4330, RFC 5905). It does no I/O.

ntplib stores timestamps as floats, which lose their low bits, and supports only the era that ends in 2036. This
module therefore compares the origin timestamp as bytes, and resolves the era itself.
"""

from typing import NamedTuple

from ntplib import NTP, NTPPacket

PACKET_BYTES = 48
MAX_DATAGRAM_BYTES = 2048
ORIGIN, TRANSMIT = slice(24, 32), slice(40, 48)
ERA_S = 2**32
CLIENT, SERVER = 3, 4
REPLY_MODE = {CLIENT: SERVER, 1: 2}  # Windows may send its request in symmetric active mode
VERSION = 4
UNSYNCHRONIZED_LEAP, UNSYNCHRONIZED_STRATUM = 3, 16
MAX_ROOT_DISTANCE_S = 16.0
PRECISION_LOG2_S = -20
REFERENCE_ID = b"XHIL"  # IDs that start with X are reserved for experiments
MAX_CLOCK_RATE_RATIO = 1.01  # of the server's clock to the host's; twice a ceramic resonator's tolerance


class NtpSample(NamedTuple):
    """UTC minus the monotonic clock was within `uncertainty_s` of `offset_s` at `monotonic_s`."""

    monotonic_s: float
    offset_s: float
    uncertainty_s: float


class InvalidReplyError(Exception):
    """No usable time was received. The message is a predicate whose subject is the server."""


class UnrelatedReplyError(InvalidReplyError):
    """A datagram that is not the reply to the request. That reply may still arrive."""


class KissOfDeathError(InvalidReplyError):
    """A kiss-o'-death: the server requests a lower polling rate, or no polling."""

    def __init__(self, code: str, poll_log2_s: int) -> None:
        super().__init__(f"sent the kiss-o'-death code {code!r}")
        self.code, self.poll_log2_s = code, poll_log2_s


def encode_request(nonce: bytes) -> bytes:
    """Return a request whose transmit timestamp is the 8 bytes of `nonce`, which the reply must echo."""
    data = bytearray(NTPPacket(version=VERSION, mode=CLIENT).to_data())
    data[TRANSMIT] = nonce
    return bytes(data)


def encode_reply(query: bytes, received_unix_s: float, sent_unix_s: float) -> bytes | None:
    """Return the reply to `query`, or None if it is not an NTP request."""
    if len(query) < PACKET_BYTES:
        return None
    request = _decode_packet(query)
    if request.mode not in REPLY_MODE or not 1 <= request.version <= VERSION:
        return None
    packet = NTPPacket(
        version=request.version, mode=REPLY_MODE[request.mode], tx_timestamp=_to_ntp(sent_unix_s)
    )
    packet.stratum, packet.poll, packet.precision = 1, request.poll, PRECISION_LOG2_S
    packet.ref_id = int.from_bytes(REFERENCE_ID)
    packet.ref_timestamp = packet.recv_timestamp = _to_ntp(received_unix_s)
    data = bytearray(packet.to_data())
    data[ORIGIN] = query[TRANSMIT]
    return bytes(data)


def decode_reply(
    data: bytes, nonce: bytes, sent_monotonic_s: float, received_monotonic_s: float
) -> NtpSample:
    """Validate a reply as in RFC 4330 section 5, and return its sample. Raise InvalidReplyError otherwise.

    offset = ((t2 + t3) - (t1 + t4)) / 2, and uncertainty = |(t4 - t1) - (t3 - t2)| / 2 + root distance.
    """
    if len(data) < PACKET_BYTES:
        raise UnrelatedReplyError(f"sent {len(data)} bytes, too few for an NTP reply")
    packet = _decode_packet(data)
    if packet.mode != SERVER or data[ORIGIN] != nonce:
        raise UnrelatedReplyError("sent a packet that does not match the request")
    code = packet.ref_id.to_bytes(4)
    if packet.stratum == 0 and code.isalpha():
        raise KissOfDeathError(code.decode(), packet.poll)
    distance = packet.root_delay / 2 + packet.root_dispersion + 2.0**packet.precision
    has_source = packet.leap != UNSYNCHRONIZED_LEAP and 0 < packet.stratum < UNSYNCHRONIZED_STRATUM
    if not has_source or distance >= MAX_ROOT_DISTANCE_S:
        raise InvalidReplyError("is not synchronized to a reference clock")
    if not packet.recv_timestamp or not packet.tx_timestamp:
        raise InvalidReplyError("sent a timestamp of zero")
    receive_s, transmit_s = _to_unix(packet.recv_timestamp), _to_unix(packet.tx_timestamp)
    round_trip_s = received_monotonic_s - sent_monotonic_s
    if not -distance <= transmit_s - receive_s <= MAX_CLOCK_RATE_RATIO * round_trip_s + distance:
        raise InvalidReplyError("sent inconsistent receive and transmit timestamps")
    midpoint_s = (sent_monotonic_s + received_monotonic_s) / 2
    return NtpSample(
        midpoint_s,
        (receive_s + transmit_s) / 2 - midpoint_s,
        abs(round_trip_s - (transmit_s - receive_s)) / 2 + distance,
    )


def _decode_packet(data: bytes) -> NTPPacket:
    packet = NTPPacket()
    packet.from_data(data)
    return packet


def _to_ntp(unix_s: float) -> float:
    return float((unix_s + NTP.NTP_DELTA) % ERA_S)


def _to_unix(ntp_s: float) -> float:
    """Return a Unix time from 1968 to 2104 (RFC 4330 section 3), independent of this host's date."""
    return float(ntp_s + (ERA_S if ntp_s < ERA_S / 2 else 0) - NTP.NTP_DELTA)
