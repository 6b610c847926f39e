"""Fuzzes the C and Python frame parsers, with corrupted frames and with malformed messages that have a valid CRC."""

import struct
import subprocess
from contextlib import suppress
from itertools import islice
from random import Random

from msgspec.structs import replace

from hil_drivers.errors import RigError
from hil_drivers.native.build import FIRMWARE_DIRECTORY
from hil_drivers.serial.codec import (
    LOAD_FAULT_THRESHOLDS,
    pack_fault_thresholds,
    pack_floats,
    pack_law,
    pack_limits,
)
from hil_drivers.serial.protocol import REPLY, SAMPLE, STATUS, BoardSession, MessageType, encode_frame
from support.boards import VirtualPort, arm_motor_rig, create_passing_thresholds, create_random_policy
from support.emulators import FIRMWARE_TEST_DIRECTORY, run_command
from support.output_feedback import create_observer_policy

UNO_SIZES = {"MAX_STATES": 4, "MAX_CONTROLS": 2, "MAX_SENSORS": 4, "TABLE_BYTES": 732}
UNO_SIZES |= {"QUEUE_VALUES": 48, "FRAME_BYTES": 48, "SEND_BYTES": 108}
EDGE_CASE_FLOATS = [pack_floats([value]) for value in (0.0, -1.0, 3e38, 1e-40, float("inf"), float("nan"))]
POLICY = create_random_policy(0, n=3, terms=4)


def build_fuzz_target(directory):
    """Compile fuzz.c with sanitizers and with the Uno's buffer sizes, which are the smallest."""
    sanitizer_flags = "-fsanitize=address,undefined,float-cast-overflow,bounds", "-fno-sanitize-recover=all"
    sizes = [f"-DHIL_{name}={value}" for name, value in UNO_SIZES.items()]
    sources = [*FIRMWARE_DIRECTORY.glob("core/*.c"), FIRMWARE_TEST_DIRECTORY / "fuzz.c"]
    run_command(
        "cc",
        "-std=c99",
        "-O1",
        *sanitizer_flags,
        *sizes,
        f"-I{FIRMWARE_DIRECTORY / 'core'}",
        *sources,
        "-lm",
        "-o",
        directory / "fuzz",
    )
    return directory / "fuzz"


def mutate_bytes(rng, data):
    index, kind = rng.randrange(len(data)), rng.randrange(6)
    head, tail = data[:index], data[index + 1 :]
    return [
        lambda: head + bytes([data[index] ^ 1 << rng.randrange(8)]) + tail,
        lambda: head + tail,
        lambda: head,
        lambda: head + rng.randbytes(rng.choice([1, 4, 40, 300])) + data[index:],
        lambda: head + rng.choice(EDGE_CASE_FLOATS) + data[index + 4 :],
        lambda: head + rng.randbytes(len(data) - index),
    ][kind]()


def corrupt_frame(rng, message, session):
    original = encode_frame(message, session)[:-1]
    while original in (corrupted := mutate_bytes(rng, original)).split(b"\0"):
        continue
    return corrupted + b"\0" if rng.random() < 0.9 else encode_frame(message, session + 1)


def generate_host_messages(rng):
    """Yield (message, CRC seed) without end, from sessions that arm the board and use every message type."""
    laws = [pack_law(law, POLICY.rate) for law in (POLICY.build_fallback_law(), POLICY.build_law())]
    observer_law = replace(
        create_observer_policy(0, p=2, m=2, N=3, M=2).build_law(), soft_low=(-3.0,) * 3, soft_high=(3.0,) * 3
    )
    laws.append(pack_law(observer_law, POLICY.rate))
    plain, noisy = create_passing_thresholds(2, 2)
    thresholds = pack_fault_thresholds((plain, replace(noisy, is_noisy=True, stop_ramp_exponent=3)))
    plain_limits = POLICY.build_limits()
    wrapped_limits = replace(plain_limits, wrap=(6.28, 0.0, 0.0))
    limit_choices = plain_limits, wrapped_limits, replace(wrapped_limits, speed_indices=(2,))
    while True:
        session, lockstep = rng.randrange(1, 2**32 - 1), rng.random() < 0.2
        limits = pack_limits(rng.choice(limit_choices), None if lockstep else (0, 1))
        requests = [
            (MessageType.DESCRIBE, b"\1"),
            (MessageType.READ, b""),
            (MessageType.ZERO, pack_floats([0, 0])),
        ]
        for kind, table, flag in (
            (MessageType.CONFIGURE, limits, b"\1"),
            (MessageType.LOAD, laws[0], b"\1"),
            (MessageType.ARM, b"", b"\1"),
            (MessageType.LOAD, thresholds, LOAD_FAULT_THRESHOLDS),
            (MessageType.LOAD, rng.choice(laws[1:]), b"\1"),
        ):
            requests += [
                (MessageType.WRITE, struct.pack("<H", i) + table[i : i + 36])
                for i in range(0, len(table), 36)
            ]
            requests.append((kind, struct.pack("<H", len(table)) + flag))
        requests += [
            (MessageType.SET_REFERENCE, pack_floats([0.5, 0.2, 0])),
            (MessageType.STEP, b"\1\0" + pack_floats([0.1] * 4)),
        ] * 3
        yield struct.pack("<BI", MessageType.HELLO, session), 0
        for sequence, (kind, body) in enumerate(requests, 1):
            yield bytes([kind, sequence]) + body, session
            yield struct.pack("<BHH", MessageType.HEARTBEAT, sequence, sequence) + rng.randbytes(32), session
            yield (
                rng.choice(
                    [
                        bytes([MessageType.EXTERNAL_COMMAND]) + pack_floats([rng.random()] * 2),
                        bytes([MessageType.PING, 1, 0]),
                        struct.pack("<BH", MessageType.TRAJECTORY, rng.randrange(32))
                        + pack_floats([0.1] * 10),
                    ]
                ),
                session,
            )
        yield bytes([MessageType.STOP]), session


def fuzz_board(program, count, seed=0):
    """Return the number of armed ticks with corrupted frames, and with malformed messages."""
    rng, clean, with_corruption, malformed = Random(seed), [], [], []
    for message, session in islice(generate_host_messages(rng), count):
        clean.append(_pack_record(700, encode_frame(message, session)))
        with_corruption += _pack_record(0, corrupt_frame(rng, message, session)), clean[-1]
        for _ in range(rng.choice([0] * 19 + [20])):  # the first accepted mutation replaces the original
            malformed.append(_pack_record(700, encode_frame(mutate_bytes(rng, message) or b"\0", session)))
        malformed.append(clean[-1])
    expected, actual, malformed_result = (
        _run_fuzz_target(program, records) for records in (clean, with_corruption, malformed)
    )
    assert actual == expected, "a corrupted frame changed an output"
    return actual[0], malformed_result[0]


def generate_board_messages(rng):
    while True:
        yield struct.pack("<BHIHB2f", SAMPLE, *map(rng.getrandbits, (16, 32, 16, 1)), 0.5, 1.0)
        yield struct.pack("<BHIH3BIIH", STATUS, 1, 2, 3, rng.randrange(4), rng.randrange(7), 0, 7, 8, 9)
        yield struct.pack("<B5BI", REPLY, rng.randrange(8), 0, 1, 0, 0, 7)


def fuzz_host(count, seed=0):
    """Corrupted frames must have no effect. A malformed message may raise only RigError."""
    rng, session, byte_count = Random(seed), BoardSession(7), 0
    session.encode_due_request(0)
    for message in islice(generate_board_messages(rng), count):
        data = corrupt_frame(rng, message, session.session_id)
        session.receive_bytes(data, 0)
        byte_count += len(data)
    assert (session.sample_messages, session.state, session.skipped_bytes) == (
        [],
        BoardSession(7).state,
        byte_count,
    )
    assert session.hello_request.reply is None
    port = VirtualPort()
    rig = arm_motor_rig(port)
    port.write = lambda data: None
    for message in islice(generate_board_messages(rng), count):
        port.time_ns += rig.poll_period_ns
        port.receive_buffer = encode_frame(mutate_bytes(rng, message) or b"\0", rig._session.session_id)
        with suppress(RigError):
            rig.poll(0)
        if rng.random() < 0.01:
            rig.take_samples()


def _pack_record(wait_us, data):
    return struct.pack("<HH", wait_us, len(data)) + data


def _run_fuzz_target(program, records):
    result = subprocess.run([program], input=b"".join(records), capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return tuple(map(int, result.stdout.split()))
