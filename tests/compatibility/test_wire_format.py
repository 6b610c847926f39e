"""Bus frames keep their tags, keys and bytes. 1/messages.json holds one frame of each type, in hexadecimal."""

import json
from pathlib import Path

import msgpack
import pytest

import hil_controller.bench.runner  # noqa: F401 (defines all message types)
from hil_controller.messages import decode_message, encode_message

FRAMES = json.loads((Path(__file__).parent / "1/messages.json").read_text())


@pytest.mark.parametrize("tag", [tag for tag in FRAMES if tag != "decision"])
def test_stored_frame_round_trips(tag):
    frame = bytes.fromhex(FRAMES[tag])
    assert encode_message(decode_message(frame)) == frame


def test_stored_decision_gains_only_optional_law_keys():
    frame = bytes.fromhex(FRAMES["decision"])
    stored, encoded = (
        msgpack.unpackb(each.split(b" ", 2)[2]) for each in (frame, encode_message(decode_message(frame)))
    )
    encoded["law"] = {key: encoded["law"][key] for key in stored["law"]}
    assert encoded == stored


@pytest.mark.parametrize(
    ("tag", "expected_keys"),
    [
        ("block", ["type", "channel", "boot", "seq", "version", "stamps_ns", "values"]),
        ("command", ["type", "seq", "values"]),
    ],
)
def test_public_frame_has_documented_keys(tag, expected_keys):
    topic, _, payload = encode_message(decode_message(bytes.fromhex(FRAMES[tag]))).split(b" ", 2)
    assert (topic.decode(), list(msgpack.unpackb(payload))) == (tag, expected_keys)
