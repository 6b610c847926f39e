"""Clock models against closed forms, and the clock estimator against simulated clocks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil_controller.messages import SampleBlock, SyncExchange
from hil_controller.signals.sample_buffer import SampleStore
from hil_controller.timing.clock import Clock, ClockModel
from hil_controller.timing.clock_sync import estimate_clock_segments
from hil_controller.timing.lateness import LatenessHistogram
from support.sync_exchanges import NS_PER_S, compute_rms_error, simulate_sync_exchanges


def build_sample_store(clock, intervals, lost_seq=None):
    """Return a store in which each sample's value is its true time. An interval is (start_s, duration_s, boot_id)."""
    store = SampleStore()
    for start, duration_s, boot in intervals:
        store.add_sync_exchanges(simulate_sync_exchanges(clock, duration_s, start=start, boot=boot))
        for seq in range(round(start * 1000), round((start + duration_s) * 1000), 50):
            true_ns = (seq + np.arange(50)) * 10**6
            block = SampleBlock(
                channel="x",
                boot_id=boot,
                seq=seq,
                version=0,
                timestamps_ns=clock.read_timestamps(true_ns),
                values=true_ns * 1e-9,
            )
            if seq != lost_seq:
                store.buffers["x"].append_block(block)
    return store


def test_reading_includes_offset_drift_thermal_error_and_steps():
    model = ClockModel(offset=0.005, drift_ppm=200, thermal_ppm=10, thermal_period=40, steps=((3.0, -0.02),))
    thermal_error_s = 10e-6 * 40 / np.pi  # the integral of the sine over half its period
    assert Clock(model).read_time(20 * NS_PER_S) == pytest.approx(
        (20 + 0.005 + 0.004 + thermal_error_s - 0.02) * NS_PER_S, abs=2
    )


def test_wander_grows_as_integrated_random_walk():
    errors = [Clock(ClockModel(wander=2.0), seed).compute_error(100.0) for seed in range(300)]
    assert np.std(errors) == pytest.approx(2e-6 * np.sqrt(100**3 / 3), rel=0.12)


def test_wander_is_independent_of_read_times():
    polled_clock, unread_clock = (Clock(ClockModel(wander=1.0), 3, "q") for _ in range(2))
    assert [polled_clock.compute_error(float(t)) for t in range(0, 3001, 100)][
        -1
    ] == unread_clock.compute_error(3000.0)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(-1e6, 1e6), st.floats(-5000, 5000), st.integers(0, 1000))
def test_offset_and_drift_are_estimated_to_10_us_in_10_s(offset, drift_ppm, seed):
    clock = Clock(ClockModel(offset=offset, drift_ppm=drift_ppm))
    assert compute_rms_error(clock, simulate_sync_exchanges(clock, 10, seed=seed), 10) < 10e-6


@pytest.mark.parametrize("drift_ppm", [-5000, 5000])
def test_estimate_tracks_thermal_drift(drift_ppm):
    clock = Clock(ClockModel(drift_ppm=drift_ppm, thermal_ppm=100, thermal_period=240, wander=0.3))
    assert compute_rms_error(clock, simulate_sync_exchanges(clock, 60), 60) < 10e-6


def test_jitter_is_not_detected_as_step():
    for seed in range(10):
        clock = Clock(ClockModel(drift_ppm=300, jitter=20e-6), seed)
        assert len(estimate_clock_segments(simulate_sync_exchanges(clock, 120, jitter=5e-6, seed=seed))) == 1


def test_delayed_replies_are_not_detected_as_step():
    clock = Clock(ClockModel(offset=0.01, drift_ppm=100))
    exchanges = simulate_sync_exchanges(clock, 20, jitter=10e-6)
    exchanges[100:140] = [
        SyncExchange("x", 0, p.seq, p.t1, p.t2, p.t3, p.t4 + 20_000_000) for p in exchanges[100:140]
    ]
    assert compute_rms_error(clock, exchanges, 20) < 10e-6


@pytest.mark.parametrize("step_s", [0.002, -0.002, 0.02, -0.02, 3600.0, -3600.0])
@pytest.mark.parametrize("step_time_s", [0.4, 7.33, 9.5])
def test_step_is_corrected_and_leaves_short_gap(step_s, step_time_s):
    clock = Clock(ClockModel(offset=0.05, drift_ppm=900, steps=((step_time_s, step_s),)))
    series = build_sample_store(clock, [(0, 10, 0)]).pop_recording(["x"], sync=True)[0].series["x"]
    assert np.nanmax(np.abs(series.times - series.values)) < 300e-6
    assert series.times[np.isnan(series.values)] == pytest.approx([step_time_s], abs=0.15)
    assert len(series.times) > 9700


def test_interpolation_spans_neither_reboot_nor_lost_block():
    store = build_sample_store(Clock(ClockModel(offset=0.01)), [(0, 5, 0), (5, 5, 1)], lost_seq=1000)
    series = store.pop_recording(["x"], sync=True)[0].series["x"]
    values = series.interpolate(np.array([0.5, 1.02, 4.9995, 7.0]), zero_order_hold=False)
    assert values == pytest.approx([0.5, np.nan, np.nan, 7.0], abs=1e-4, nan_ok=True)


def test_discarding_bounds_memory_and_keeps_accuracy():
    store = build_sample_store(Clock(ClockModel(drift_ppm=1000)), [(0, 60, 0)])
    store.discard_before(55_000)
    assert len(store.buffers["x"]) == 5000
    assert len(store.sync_logs["x"]) < 150
    series = store.pop_recording(["x"], sync=True)[0].series["x"]
    assert series.times == pytest.approx(series.values, abs=30e-6)


def test_lateness_quantiles_match_numpy():
    lateness_ns, lateness = np.random.default_rng(0).lognormal(10.5, 1.0, 20_000), LatenessHistogram()
    for value in lateness_ns:
        lateness.add_sample(int(value))
    assert lateness.compute_quantiles() == pytest.approx(
        np.quantile(lateness_ns, [0.5, 0.99]) * 1e-9, rel=0.04
    )
