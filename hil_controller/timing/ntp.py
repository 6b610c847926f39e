"""An SNTP client that estimates UTC minus the monotonic clock. It never reads or sets the wall clock."""

import secrets
import socket
import threading
from collections import deque
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

from hil_controller.timing.ntp_packet import (
    MAX_CLOCK_RATE_RATIO,
    MAX_DATAGRAM_BYTES,
    InvalidReplyError,
    KissOfDeathError,
    NtpSample,
    UnrelatedReplyError,
    decode_reply,
    encode_request,
)
from hil_drivers.clock import monotonic_s
from hil_drivers.errors import InputError

NTP_PORT = 123  # numeric, since some systems have no entry for the service name
REPLY_TIMEOUT_S = 1.0  # a slower reply would have over 0.5 s of uncertainty
MAX_ADDRESSES = 3  # tried in one poll
BURST_POLLS, BURST_INTERVAL_S = 4, 2.0  # the initial burst, as with chrony's `iburst`
POLL_INTERVAL_S = 64.0  # NTP's default minimum
MAX_POLL_LOG2_S = 13
FINAL_KISS_CODES = ("DENY", "RSTR")
SAMPLE_WINDOW_LENGTH = 8  # as in NTP's clock filter
DISPERSION_RATE = 100e-6  # growth of a sample's uncertainty, in s/s: the tolerance of a host's crystal


class UtcEstimate(Struct, frozen=True, kw_only=True):
    utc_minus_monotonic_s: float  # UTC in Unix seconds
    uncertainty_s: float  # a bound that holds for any asymmetry of the network delay
    at_monotonic_s: float  # the time of the measurement; drift adds to the uncertainty from then on


class NtpClockFilter:
    """Selects an estimate from the recent samples, and schedules the polls. It does no I/O."""

    def __init__(self) -> None:
        self._samples: deque[NtpSample] = deque(maxlen=SAMPLE_WINDOW_LENGTH)
        self._error_message = "has not replied yet"
        self._remaining_burst_polls, self._interval_s = BURST_POLLS, POLL_INTERVAL_S

    def record_outcome(self, outcome: NtpSample | InvalidReplyError) -> float | None:
        """Record the outcome of a poll. Return the seconds until the next poll, or None to stop polling."""
        self._remaining_burst_polls -= 1
        if isinstance(outcome, NtpSample):
            self._samples.append(outcome)
        else:
            self._error_message = str(outcome)
        if isinstance(outcome, KissOfDeathError) and outcome.code in FINAL_KISS_CODES:
            return None
        if isinstance(outcome, KissOfDeathError) and outcome.code == "RATE":
            interval_s = max(2 * self._interval_s, 2.0**outcome.poll_log2_s)
            self._remaining_burst_polls, self._interval_s = 0, min(interval_s, 2.0**MAX_POLL_LOG2_S)
        return BURST_INTERVAL_S if self._remaining_burst_polls > 0 else self._interval_s

    def compute_estimate(self) -> UtcEstimate | str:
        """Return the least uncertain sample that is consistent with a majority, or else an error message."""
        samples = self._samples
        if not samples:
            return self._error_message
        consistent_samples = [
            sample
            for sample in samples
            if 2 * sum(_is_consistent(sample, other) for other in samples) > len(samples)
        ]
        if not consistent_samples:
            return "sent times that are inconsistent with one another"
        best = min(
            consistent_samples, key=lambda sample: sample.uncertainty_s - DISPERSION_RATE * sample.monotonic_s
        )
        return UtcEstimate(
            utc_minus_monotonic_s=best.offset_s,
            uncertainty_s=best.uncertainty_s,
            at_monotonic_s=best.monotonic_s,
        )


class UtcTie:
    """Polls `host` or `host:port` in a thread during a `with` block. No method blocks on the network."""

    def __init__(self, server: str) -> None:
        self._server, self._address = server, parse_server_address(server)
        self._filter = NtpClockFilter()
        self._estimate = self._filter.compute_estimate()  # replaced atomically, so it needs no lock
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        # A daemon thread, since a DNS lookup cannot be cancelled.
        threading.Thread(target=self._poll_server, name="ntp", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()

    def estimate(self) -> UtcEstimate | str:
        """Return the estimate, or a one-line error message if there is none."""
        estimate = self._estimate
        if isinstance(estimate, str):
            return f"NTP server {self._server} {estimate}; check its name and port, or specify another"
        return estimate

    def _poll_server(self) -> None:
        while True:
            wait_s = self._filter.record_outcome(query_server(*self._address))
            self._estimate = self._filter.compute_estimate()
            if wait_s is None or self._stop_event.wait(wait_s):
                return


def parse_server_address(server: str) -> tuple[str, int]:
    """Return the host and port of `host`, `host:port` or `[IPv6 address]:port`."""
    try:
        parts = urlsplit(f"//{server}")
        if parts.hostname and parts.netloc == server and parts.username is None and parts.port != 0:
            return parts.hostname, parts.port or NTP_PORT
    except ValueError:
        pass
    raise InputError(f"NTP server {server!r} is not an address; use host, host:port or [IPv6 address]:port")


def query_server(host: str, port: int) -> NtpSample | InvalidReplyError:
    """Poll `host` once, trying its addresses in order until one replies."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError) as error:
        return InvalidReplyError(f"could not be resolved ({error})")
    last_error = InvalidReplyError("has no address")
    for family, socket_type, _, _, address in addresses[:MAX_ADDRESSES]:
        try:
            with socket.socket(family, socket_type) as udp_socket:
                udp_socket.connect(address)  # the kernel now drops datagrams from other addresses
                return _exchange_packets(udp_socket)
        except InvalidReplyError as error:
            return error
        except TimeoutError:
            last_error = InvalidReplyError(f"did not reply within {REPLY_TIMEOUT_S:g} s")
        except OSError as error:
            last_error = InvalidReplyError(f"cannot be reached ({error.strerror})")
    return last_error


def _exchange_packets(udp_socket: socket.socket) -> NtpSample:
    nonce = secrets.token_bytes(8)
    query = encode_request(nonce)
    failure: Exception = TimeoutError()
    sent_s = monotonic_s()
    udp_socket.send(query)
    while (remaining_s := sent_s + REPLY_TIMEOUT_S - monotonic_s()) > 0:
        udp_socket.settimeout(remaining_s)
        try:
            return decode_reply(udp_socket.recv(MAX_DATAGRAM_BYTES), nonce, sent_s, monotonic_s())
        except UnrelatedReplyError as error:
            failure = error
        except TimeoutError:
            break
    raise failure


def _is_consistent(sample: NtpSample, other: NtpSample) -> bool:
    drift_s = (MAX_CLOCK_RATE_RATIO - 1) * abs(sample.monotonic_s - other.monotonic_s)
    return abs(sample.offset_s - other.offset_s) <= sample.uncertainty_s + other.uncertainty_s + drift_s
