import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil_controller.messages import SampleBlock, SyncRequest, decode_message, encode_message


def test_sample_block_round_trips():
    timestamps_ns, values = [2**62, -5], [0.1, 2.0]
    block = SampleBlock(
        channel="q",
        boot_id=1,
        seq=7,
        version=2,
        timestamps_ns=np.array(timestamps_ns),
        values=np.array(values),
    )
    decoded = decode_message(encode_message(block))
    assert (decoded.channel, decoded.seq) == ("q", 7)
    assert (list(decoded.timestamps_ns), list(decoded.values)) == (timestamps_ns, values)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.binary(max_size=60),
    st.sampled_from([b"", b"block  ", b"ping q ", encode_message(SyncRequest(to="q"))]),
)
def test_malformed_frame_raises_only_value_error(suffix, prefix):
    with pytest.raises(ValueError):
        decode_message(prefix + b"\xc1" + suffix)
