"""The NTP client against faulty loopback servers, whose packets are built without ntplib."""

import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from hil_controller.timing import ntp, ntp_packet
from hil_controller.timing.ntp import NtpClockFilter, UtcEstimate, UtcTie, parse_server_address, query_server
from hil_drivers.errors import InputError

LOOPBACK = "127.0.0.1"
FROM_1900_S = 2_208_988_800
UTC_MINUS_MONOTONIC = 1_800_000_000.0
IN_2040 = 2_220_000_000.0


def encode_timestamp(unix_s):
    return (round((unix_s + FROM_1900_S) * 2**32) % 2**64).to_bytes(8)


def build_packet(
    query, *, leap=0, stratum=2, code=b"LOCL", poll=0, dispersion=0, origin=None, now=None, sent=None
):
    now = now or encode_timestamp(time.monotonic() + UTC_MINUS_MONOTONIC)
    head = struct.pack("!BBBbII4s", leap << 6 | 4 << 3 | 4, stratum, poll, -20, 0, dispersion << 16, code)
    return head + now + (origin or query[40:48]) + now + (sent or now)


def create_handler(**fields):
    return lambda query: [build_packet(query, **fields)]


VALID_HANDLER = create_handler()
INVALID_HANDLERS = {
    "did not reply": lambda query: [],
    "too few": lambda query: [build_packet(query)[:20]],
    "does not match the request": create_handler(origin=bytes(8), now=encode_timestamp(1e9)),
    "'RATE'": create_handler(stratum=0, leap=3, code=b"RATE", now=encode_timestamp(1e9)),
    "not synchronized": create_handler(leap=3, now=encode_timestamp(1e9)),
    "is not synchronized": create_handler(stratum=16),
    "not synchronized to a reference": create_handler(dispersion=16),
    "zero": create_handler(now=bytes(8)),
    "inconsistent": create_handler(sent=encode_timestamp(1e9)),
}


@contextmanager
def start_server(handler):
    """Yield the server's port and the list of the requests that it has received."""
    queries, stop_event = [], threading.Event()

    def serve_requests():
        while not stop_event.is_set():
            with suppress(TimeoutError):
                query, client = listener.recvfrom(1024)
                queries.append(query)
                for datagram in handler(query):
                    listener.sendto(datagram, client)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind((LOOPBACK, 0))
        listener.settimeout(0.02)
        thread = threading.Thread(target=serve_requests)
        thread.start()
        try:
            yield listener.getsockname()[1], queries
        finally:
            stop_event.set()
            thread.join()


def poll(handler):
    with start_server(handler) as (port, _):
        return query_server(LOOPBACK, port)


def wait_for_estimate(client):
    deadline = time.monotonic() + 20
    while "not replied yet" in str(client.estimate()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return client.estimate()


def assert_accurate(estimate, expected=UTC_MINUS_MONOTONIC):
    assert isinstance(estimate, UtcEstimate), estimate
    assert abs(estimate.utc_minus_monotonic_s - expected) <= estimate.uncertainty_s < 1


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setattr(ntp, "REPLY_TIMEOUT_S", 0.5)


def test_estimate_is_independent_of_wall_clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: IN_2040)
    with start_server(VALID_HANDLER) as (port, _), UtcTie(f"{LOOPBACK}:{port}") as client:
        assert_accurate(wait_for_estimate(client))


def test_minimum_delay_sample_is_selected_and_bounds_asymmetry():
    clock_filter, nonce = NtpClockFilter(), b"12345678"
    for sent, outbound_s, return_s in [(0, 0.3, 0.001), (2, 0.0, 0.004), (4, 0.001, 0.2)]:
        reply = build_packet(
            ntp_packet.encode_request(nonce), now=encode_timestamp(UTC_MINUS_MONOTONIC + sent + outbound_s)
        )
        clock_filter.record_outcome(ntp_packet.decode_reply(reply, nonce, sent, sent + outbound_s + return_s))
    assert_accurate(clock_filter.compute_estimate())
    assert clock_filter.compute_estimate().uncertainty_s == pytest.approx(0.002, abs=1e-5)


@pytest.mark.parametrize("cause", INVALID_HANDLERS)
def test_invalid_reply_is_reported_and_leaves_estimate_unchanged(cause):
    clock_filter, outcome = NtpClockFilter(), poll(INVALID_HANDLERS[cause])
    clock_filter.record_outcome(outcome)
    assert cause in clock_filter.compute_estimate()
    clock_filter.record_outcome(poll(VALID_HANDLER))
    before = clock_filter.compute_estimate()
    clock_filter.record_outcome(outcome)
    assert_accurate(before)
    assert clock_filter.compute_estimate() == before


def test_unrelated_packet_before_reply_is_ignored():
    clock_filter = NtpClockFilter()
    clock_filter.record_outcome(
        poll(
            lambda query: [
                b"?",
                build_packet(query, origin=bytes(8), now=encode_timestamp(1e9)),
                build_packet(query),
            ]
        )
    )
    assert_accurate(clock_filter.compute_estimate())


def test_next_era_is_decoded_and_outlier_is_rejected():
    future = poll(create_handler(now=encode_timestamp(IN_2040)))
    assert future.offset_s + future.monotonic_s == pytest.approx(IN_2040, abs=1e-3)
    clock_filter = NtpClockFilter()
    clock_filter.record_outcome(poll(VALID_HANDLER))
    clock_filter.record_outcome(future)
    assert "inconsistent" in clock_filter.compute_estimate()
    clock_filter.record_outcome(poll(VALID_HANDLER))
    assert_accurate(clock_filter.compute_estimate())


def test_utc_estimate_tracks_permanent_server_step():
    clock_filter = NtpClockFilter()
    for index in range(13):
        clock_filter.record_outcome(ntp_packet.NtpSample(64.0 * index, 100.0 if index < 8 else 160.0, 0.001))
    assert_accurate(clock_filter.compute_estimate(), 160.0)


def test_rate_kiss_increases_poll_interval_permanently():
    clock_filter, valid, rate = (
        NtpClockFilter(),
        poll(VALID_HANDLER),
        poll(create_handler(stratum=0, code=b"RATE")),
    )
    assert [clock_filter.record_outcome(outcome) for outcome in (valid, rate, rate, valid)] == [
        2,
        128,
        256,
        256,
    ]
    assert clock_filter.record_outcome(poll(create_handler(stratum=0, code=b"RATE", poll=10))) == 1024
    assert clock_filter.record_outcome(poll(create_handler(stratum=0, code=b"RATE", poll=255))) == 8192


def test_initial_burst_ends_after_four_polls():
    clock_filter, valid = NtpClockFilter(), poll(VALID_HANDLER)
    assert [clock_filter.record_outcome(valid) for _ in range(5)] == [2, 2, 2, 64, 64]


def test_kiss_with_wrong_origin_is_ignored():
    assert (
        NtpClockFilter().record_outcome(poll(create_handler(stratum=0, code=b"DENY", origin=bytes(8)))) == 2
    )


@pytest.mark.parametrize("code", [b"RATE", b"DENY", b"RSTR"])
def test_thread_stops_burst_after_kiss(monkeypatch, code):
    monkeypatch.setattr(ntp, "BURST_INTERVAL_S", 0.001)
    with (
        start_server(create_handler(stratum=0, code=code)) as (port, queries),
        UtcTie(f"{LOOPBACK}:{port}") as client,
    ):
        assert code.decode() in wait_for_estimate(client)
        time.sleep(0.1)
        assert len(queries) == 1


def test_blocked_dns_lookup_does_not_block_caller(monkeypatch):
    lookups, release = [], threading.Event()

    def resolve_host(host, port, **_):
        lookups.append((host, port, threading.current_thread()))
        release.wait(20)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    with UtcTie("time.invalid") as client:
        assert "has not replied yet" in client.estimate()
    assert "has not replied yet" in client.estimate()
    release.set()
    assert "time.invalid could not be resolved" in wait_for_estimate(client)
    [(host, port, thread)] = lookups
    assert (host, port) == ("time.invalid", 123)
    thread.join(20)
    assert not thread.is_alive()


def test_next_address_is_tried_after_timeout(monkeypatch):
    with (
        start_server(INVALID_HANDLERS["did not reply"]) as (unresponsive_port, _),
        start_server(VALID_HANDLER) as (valid, _),
    ):
        addresses = [
            (socket.AF_INET, socket.SOCK_DGRAM, 0, "", (LOOPBACK, port))
            for port in (unresponsive_port, valid)
        ]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: addresses)
        assert isinstance(query_server("time.invalid", 123), ntp_packet.NtpSample)


def test_parse_server_address():
    assert parse_server_address("time.invalid") == ("time.invalid", 123)
    assert parse_server_address("[::1]:1123") == ("::1", 1123)
    for name in ("", "host:ntp", "host:0", "host:70000", "ntp://host", "host/path", "me@host", "[::1"):
        with pytest.raises(InputError, match="host:port"):
            parse_server_address(name)
