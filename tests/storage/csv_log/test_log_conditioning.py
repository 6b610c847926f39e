"""Units, wrapping states and controls that are logged on change, through `read_log`."""

from math import pi

import numpy as np
import pytest

from hil_controller.storage.csv_log import inspect_log
from hil_controller.storage.log_conditioning import detect_wrap_period, summarize_recordings
from hil_drivers.errors import InputError

TIMES = np.arange(600) / 100
ANGLES = 3 + 7 * np.sin(TIMES) ** 3
ROLES = {"wraps": {"q": None}, "controls": ("u",)}


def build_lines(values, header="time,q,u"):
    return [header, *(f"{time},{value},0" for time, value in zip(TIMES, values))]


@pytest.mark.parametrize(
    ("header", "unit", "value", "expected"),
    [
        ("time,q (deg),u", "rad", 90, pi / 2),
        ("time,q\uff08deg\uff09,u", "rad", 90, pi / 2),
        ("time,q [rpm],u", "deg/s", 10, 60),
        ("time,q (mm/s),u", "m/s", 250, 0.25),
        ("time,q,u\ns,°F,%", "degC", 212, 100),
        ("time,q (K),u", "°C", 300, 26.85),
        ("time,q (Nm),u", "N m", 2, 2),
        ("time,q (deg),u", "", 90, 90),
        ("time,q,u", "rad", 90, 90),
    ],
)
def test_labelled_unit_is_converted(read_content, caplog, header, unit, value, expected):
    [recording] = read_content(build_lines([value] * 5, header), units={"q": unit})
    assert (recording.series["q"].values[0], caplog.text) == (pytest.approx(expected), "")


def test_long_format_label_unit_is_converted(read_content):
    rows = [f"{time},{label},180" for time in range(3) for label in ("q (deg)", "u")]
    [recording] = read_content(["time,channel,value", *rows], units={"q": "rad", "u": "V"})
    assert [series.values[0] for series in recording.series.values()] == pytest.approx([pi, 180])


def test_counts_need_scale(read_content):
    lines = build_lines([512] * 5, "time,q (counts),u")
    with pytest.raises(InputError, match=r"labelled 'counts'.*'rad'.*log\.scale\.q"):
        read_content(lines, units={"q": "rad"})
    assert read_content(lines, units={"q": "rad"}, scale={"q": pi / 1024})[0].series["q"].values[0] == pi / 2


def test_unknown_unit_logs_warning(read_content, caplog):
    assert (
        read_content(build_lines([2] * 5, "time,q (furlong),u"), units={"q": "m"})[0].series["q"].values[0]
        == 2
    )
    assert "not converted" in caplog.text


@pytest.mark.parametrize(("period", "origin"), [(2 * pi, 0), (360, 0), (65536, -32768)])
def test_wrapping_state_is_unwrapped_or_named(read_content, period, origin):
    expected = ANGLES * period / (2 * pi) + origin
    lines = build_lines((expected - origin) % period + origin)
    assert read_content(lines, wraps={"q": period})[0].series["q"].values == pytest.approx(expected)
    with pytest.raises(InputError, match=f"q wraps around.*states.q.wrap = {period:.10g},"):
        read_content(lines, **ROLES)


@pytest.mark.parametrize(
    "values",
    [
        ANGLES,
        np.sign(np.sin(3 * TIMES)),
        np.where(np.arange(600) == 157, -4.0, ANGLES),
        np.random.default_rng(0).uniform(size=600),
        np.zeros(600),
    ],
    ids=["smooth", "two levels", "outlier", "noise", "constant"],
)
def test_other_signals_are_not_detected_as_wrapping(values):
    assert detect_wrap_period(values) is None


@pytest.mark.parametrize("change_times", [[0, 1.003], [0, 0.5, 0.535, 2, 4.101], [0, 1, 2, 3, 4]])
def test_control_logged_on_change_holds_until_next_sample(read_content, change_times):
    rows = [f"{time},q,1" for time in TIMES] + [
        f"{time},u,{index}" for index, time in enumerate(change_times)
    ]
    recordings = read_content(["time,channel,value", *rows], **ROLES)
    control = recordings[0].series["u"]
    assert control.times[np.flatnonzero(np.diff(control.values)) + 1].tolist() == change_times[1:]
    expected = np.searchsorted(change_times, TIMES, side="right") - 1
    assert control.interpolate(TIMES, zero_order_hold=True).tolist() == expected.tolist()
    assert summarize_recordings(recordings) == pytest.approx({"duration": 5.99, "rate": 100})


def test_gap_in_periodic_control_stays_gap(read_content):
    rows = [f"{time},1,{'' if k % 3 or 200 < k < 300 else k}" for k, time in enumerate(TIMES)]
    [recording] = read_content(["time,q,u", *rows], **ROLES)
    assert np.isnan(recording.series["u"].interpolate(np.array([2.5]), zero_order_hold=True)).all()


def test_unit_is_detected_without_brackets(tmp_path):
    (tmp_path / "log.csv").write_text(
        "time,angle_deg,speed_rad_s,T / °C,valve_mv,phase_a\n0,1,2,3,4,5\n", "utf-8"
    )
    assert [column.unit for column in inspect_log(tmp_path / "log.csv")] == ["", "deg", "rad/s", "°C", "", ""]
