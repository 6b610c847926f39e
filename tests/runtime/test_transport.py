"""The message bus and the socket directory."""

import tempfile
from contextlib import ExitStack, closing

import numpy as np
import pytest

from hil_controller.messages import SampleBlock
from hil_controller.runtime import transport
from hil_controller.runtime.transport import Bus, BusEndpoints, create_socket_directory
from hil_drivers.errors import InputError
from support.benches import wait_until


def create_block(channel, seq):
    timestamps_ns, values = np.array([seq]), np.array([1.0 * seq])
    return SampleBlock(
        channel=channel, boot_id=0, seq=seq, version=0, timestamps_ns=timestamps_ns, values=values
    )


def test_slow_subscriber_receives_latest_samples_and_counts_malformed_frames():
    with ExitStack() as stack:
        directory = stack.enter_context(create_socket_directory())

        def open_bus(name, sources, subscription_count):
            addresses = tuple(f"ipc://{directory}/{source}" for source in sources)
            topics = ("block  ",) if sources else ()
            endpoints = BusEndpoints(f"ipc://{directory}/{name}", addresses, topics, subscription_count)
            return stack.enter_context(closing(Bus(endpoints)))

        fast_publisher, slow_publisher = open_bus("a", "", 2), open_bus("b", "", 2)
        fast_subscriber, slow_subscriber = open_bus("c", "ab", 0), open_bus("d", "ab", 0)
        wait_until(lambda: fast_publisher.has_all_subscriptions() and slow_publisher.has_all_subscriptions())
        latest_seqs = {fast_subscriber: {}, slow_subscriber: {}}

        def receive_blocks(bus):
            blocks = filter(None, map(bus.decode_frame, bus.receive_frames()))
            latest_seqs[bus] |= {block.channel: block.seq for block in blocks}
            return latest_seqs[bus] == {"fast": 1999, "slow": 19}

        fast_publisher.publish_frame(b"block  \x81malformed")
        for seq in range(2000):
            fast_publisher.publish_message(create_block("fast", seq))
            if seq % 100 == 0:
                slow_publisher.publish_message(create_block("slow", seq // 100))
            receive_blocks(fast_subscriber)
        wait_until(lambda: receive_blocks(fast_subscriber) and receive_blocks(slow_subscriber))
        assert (fast_subscriber.malformed_frame_count, slow_subscriber.malformed_frame_count) == (1, 1)


def test_error_names_tmpdir_if_no_directory_is_usable(tmp_path, monkeypatch):
    (long_directory := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long_directory))
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.setattr(transport, "FALLBACK_TEMPORARY_DIRECTORIES", [str(tmp_path / "missing")])
    with pytest.raises(InputError, match="set TMPDIR"), create_socket_directory():
        pass
    assert list(long_directory.iterdir()) == []
