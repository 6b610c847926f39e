import numpy as np
import pytest

from hil_controller.signals.time_series import TimeSeries, resample_to_common_times


@pytest.mark.parametrize(("zero_order_hold", "expected_midpoint"), [(True, 0), (False, 5)])
def test_interpolation_returns_nan_in_gaps_and_outside_data(zero_order_hold, expected_midpoint):
    times = np.array([0.0, 1, 2, 3, 4, 30, 31])
    query_times = np.array([-1, 0.5, 2.0, 10.0, 31.0, 32.0])
    values = TimeSeries(times, 10 * times).interpolate(query_times, zero_order_hold=zero_order_hold)
    assert values == pytest.approx([np.nan, expected_midpoint, 20, np.nan, 310, np.nan], nan_ok=True)


@pytest.mark.parametrize("offset_s", [-3e-6, 0.0, 3e-6])
def test_microsecond_clock_offset_does_not_shift_input_by_one_row(offset_s):
    times, values = np.arange(100) / 1000, np.arange(100.0)
    series = {"x": TimeSeries(times, values), "u": TimeSeries(times + offset_s, values)}
    _, table = resample_to_common_times(series, zero_order_hold=["u"])
    assert table[:-1, 1].tolist() == values[:-1].tolist()
