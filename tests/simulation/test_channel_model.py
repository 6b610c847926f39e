import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil_controller.simulation.channel_model import (
    ChannelFilter,
    ChannelModel,
    LogarithmicQuantizer,
    UniformQuantizer,
)

PROPERTY_SETTINGS = settings(max_examples=200, deadline=None, derandomize=True)


@PROPERTY_SETTINGS
@given(st.floats(0.5, 0.999), st.integers(-40, 40), st.floats(0.01, 0.99), st.sampled_from([-1, 1]))
def test_logarithmic_quantizer_matches_published_definition(rho, level, fraction, sign):
    value = sign * 2.0 * rho**level * (rho + fraction * (1 - rho))
    quantizer = LogarithmicQuantizer(rho, alpha=2.0)
    expected = sign * 2 * rho / (rho + 1) * rho**level * 2.0
    assert quantizer.create_filter()(value) == pytest.approx(expected, rel=1e-12)
    assert quantizer.quantize_array(np.array([value, 0.0])) == pytest.approx([expected, 0.0], rel=1e-12)


@PROPERTY_SETTINGS
@given(st.floats(-1e3, 1e3), st.floats(1e-3, 10))
def test_uniform_quantizer_rounds_to_nearest_step(value, step):
    quantized = UniformQuantizer(step).create_filter()(value)
    assert abs(quantized - value) <= step / 2 * (1 + 1e-6)
    assert quantized / step == pytest.approx(round(quantized / step), abs=1e-6)


@pytest.mark.parametrize("latency", [0.001, 0.0034, 0.02])
def test_latency_delays_ramp_exactly(latency):
    read_sample = ChannelFilter(
        ChannelModel(name="x", latency=latency), 0, 0.001, initial_value=0.0
    ).combined_filter
    times = np.arange(50) * 0.001
    assert [read_sample(t) for t in times] == pytest.approx(np.maximum(times - latency, 0.0), abs=1e-12)


def test_noise_has_requested_rms_and_depends_on_seed_and_name():
    def sample_noise(seed, name):
        read_sample = ChannelModel(name=name, noise=0.1).create_distortion_filter(seed)
        return [read_sample(0.0) for _ in range(4000)]

    assert np.std(sample_noise(0, "a")) == pytest.approx(0.1, rel=0.05)
    assert sample_noise(0, "a") == sample_noise(0, "a")
    correlations = np.corrcoef([sample_noise(0, "a"), sample_noise(0, "b"), sample_noise(1, "a")])
    assert abs(correlations[0, 1:]).max() < 0.06
