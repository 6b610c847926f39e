"""An SNTP server that serves a `Clock` with injected errors to external devices."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress

from hil_controller.timing import ntp_packet
from hil_controller.timing.clock import Clock
from hil_drivers.clock import monotonic_ns
from hil_drivers.errors import InputError

RECEIVE_TIMEOUT_S = 0.1  # bounds the latency of a stop request


def open_listener(host: str, port: int) -> socket.socket:
    """Return a UDP socket bound to `host` and `port`. Raise InputError if that fails."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        listener = socket.socket(family, kind)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host!r} ({error}); specify an address of this machine") from None
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(
            f"cannot listen on {host} port {port} ({error.strerror}); "
            "specify a free port above 1023 and an address of this machine"
        ) from None
    listener.settimeout(RECEIVE_TIMEOUT_S)
    return listener


class ClockServer:
    """Serves the host's UTC at construction plus the reading of `clock` for the time elapsed since."""

    def __init__(self, listener: socket.socket, clock: Clock) -> None:
        self._listener, self._clock = listener, clock
        # Use the reading with the shortest duration, which is the least likely to have been preempted.
        readings = [(monotonic_ns(), time.time_ns(), monotonic_ns()) for _ in range(5)]
        _, self._start_unix_ns, self._start_monotonic_ns = min(readings, key=lambda t: t[2] - t[0])

    def serve(self, is_stop_requested: Callable[[], bool]) -> None:
        while not is_stop_requested():
            with suppress(OSError):  # a timeout, or an error that concerns one client
                self._serve_request()

    def _serve_request(self) -> None:
        query, client = self._listener.recvfrom(ntp_packet.MAX_DATAGRAM_BYTES)
        received_ns = monotonic_ns()
        # One reading for both timestamps, so that jitter cannot put the transmit time before the receive time.
        served_ns = self._start_unix_ns + self._clock.read_time(received_ns - self._start_monotonic_ns)
        if data := ntp_packet.encode_reply(
            query, served_ns / 1e9, (served_ns + monotonic_ns() - received_ns) / 1e9
        ):
            self._listener.sendto(data, client)
