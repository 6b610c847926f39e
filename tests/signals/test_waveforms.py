import numpy as np
import pytest

from hil_controller.signals.waveforms import Multisine, design_multisine


def test_multisine_has_requested_rms_and_band():
    values = Multisine(4.0, (0.5, 5.0)).create_waveform(1, "u")(np.arange(40_000) / 100)
    power = np.abs(np.fft.rfft(values * np.hanning(len(values)))) ** 2
    frequencies = np.fft.rfftfreq(len(values), 0.01)
    assert np.std(values) == pytest.approx(4.0, rel=0.03)
    assert power[(frequencies < 0.49) | (frequencies > 5.01)].sum() < 1e-4 * power.sum()


def test_block_of_uniform_times_equals_the_sum_of_sines():
    waveform, times = (
        design_multisine((0.1, 400.0), 2.0, np.random.default_rng(0)),
        900 + np.arange(250) / 5000,
    )
    expected = np.sin(np.outer(times, waveform.angular_frequencies) + waveform.phases) @ waveform.amplitudes
    np.testing.assert_allclose(waveform(times), expected, atol=1e-7)
