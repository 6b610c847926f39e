"""One table in many CSV dialects. Each gives the same samples, or a one-line error."""

import re
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from hil_controller.storage.csv_log import read_log
from hil_controller.storage.log_format import LogFormat
from hil_drivers.errors import InputError

ROW_COUNT = 120
TIMES = np.arange(ROW_COUNT) / 500
Q = np.round(1500 * np.sin(np.arange(ROW_COUNT)), 4)
U = np.round(np.cos(np.arange(ROW_COUNT)), 5)
HEADER = "time,q,u"
ROWS = [f"{t:.3f},{q:.4f},{u:.5f}" for t, q, u in zip(TIMES, Q, U)]
LINES = [HEADER, *ROWS]
TEXT = "\n".join(LINES) + "\n"
LONG_ROWS = [f"{t},{name},{x}" for t, q, u in zip(TIMES, Q, U) for name, x in (("q", q), ("u", u))]
EXPONENTS = "\n".join([HEADER, *(f"{t},{q},{u:.5e}" for t, q, u in zip(TIMES, Q, U))])
GERMAN = TEXT.replace(",", ";").replace(".", ",")


def insert_lines(*lines):
    return [*LINES[:61], *lines, *LINES[61:]]


def build_lines(timestamps, header=HEADER):
    return [header, *(f"{timestamp},{q},{u}" for timestamp, q, u in zip(timestamps, Q, U))]


def build_dated_lines(pattern, start=datetime(2024, 3, 5, 13, 4, 5)):
    return build_lines(f'"{start + timedelta(seconds=t):{pattern}}"' for t in TIMES)


def assert_expected_samples(recordings, q=slice(None), u=slice(None)):
    [recording] = recordings
    for name, values, rows in (("q", Q, q), ("u", U, u)):
        np.testing.assert_allclose(recording.series[name].times, TIMES[rows], rtol=0, atol=1e-12)
        np.testing.assert_array_equal(recording.series[name].values, values[rows])


EQUIVALENT_LOGS = {
    "clean": TEXT,
    "byte-order mark and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "blank between rows": TEXT.replace("\n", "\r\r\n"),
    "tabs": TEXT.replace(",", "\t"),
    "bars": TEXT.replace(",", " | "),
    "comma and tab": TEXT.replace(",", ",\t"),
    "aligned": ["".join(f"{cell:>12}" for cell in line.split(",")) for line in LINES],
    "numpy": "# " + TEXT.replace(",", " "),
    "ROS": "%" + TEXT,
    "decimal commas": GERMAN,
    "thousands points": re.sub(r"\b1(\d{3}),", r"1.\1,", GERMAN),
    "thousands spaces": re.sub(r"\b1(\d{3}),", "1\u00a0\\1,", GERMAN),
    "quoted decimal commas": ['"' + line.replace(";", '","') + '"' for line in GERMAN.splitlines()],
    "minus signs": TEXT.replace("-", "\u2212"),
    "titles": ["sep=,", "Rig 2, run 14", "Time,12:00:00", "Rate,500,Hz", "", "# time in s", *LINES],
    "groups and units": [",Arm,Motor", HEADER, "s,rad,1", *ROWS],
    "header spelling": [" Time (s) , Q ,U [Nm]", *ROWS],
    "line break in the header": ['"Time\n(s)",q,u', *ROWS],
    "comments and empty rows": insert_lines("# paused, 2, 3", "", "   ", ",,", "Motor enabled", "#0.119,5,5"),
    "repeated header": insert_lines(HEADER, "s,rad,Nm"),
    "repeated titles": ["Rate,500,", *insert_lines("Rate,500,", HEADER)],
    "header joined to a truncated line": insert_lines("0.119,1" + HEADER),
    "truncated line inside": insert_lines("0.119,1"),
    "text columns": [f"mode,{HEADER},note", *(f'on,{row},"a, b\nc"' for row in ROWS)],
    "inch marks": [f"{HEADER},note", *(f'{row},5" wheel' for row in ROWS)],
    "other code page": ("Prüfstand\n" + TEXT.replace("\n", ",°C\n")).encode("cp1252"),
    "trailing separators": [HEADER, *(row + "," for row in ROWS)],
    "last cell often omitted": [HEADER + ",event", *ROWS[:-1], ROWS[-1] + ",stop"],
    "no last line end": TEXT.rstrip(),
    "zeros at the end": TEXT + "\0" * 200_000,
    "zeros in the middle": insert_lines("0.119,1" + "\0" * 512 + "9,5"),
    "Arduino's serial monitor": [f"13:04:05.{k:03} -> {line}" for k, line in enumerate(LINES)],
    "terminal timestamps": [f"[2024-03-05 13:04:05.{k:03}] {line}" for k, line in enumerate(LINES)],
    "signs apart from their numbers": TEXT.replace("-", "-  "),
    "durations": build_lines(f"{t:g} sec" for t in TIMES),
    "minutes and seconds, over the hour": build_dated_lines(
        "%M:%S.%f", datetime(2024, 3, 5, 13, 59, 59, 900000)
    ),
    "no last line end, and no padding": "\n".join(build_lines(TIMES)),
    "long": ["time,channel,value", *LONG_ROWS],
    "long, by channel": ["Time,Signal Name,Reading", *LONG_ROWS[::2], *LONG_ROWS[1::2]],
    "long, with text channels": ["time,name,value", *LONG_ROWS, "0.1,status,OK"],
    "long, newest first": ["time,channel,value", *LONG_ROWS[::-1]],
    "epoch seconds": build_lines(f"{1_700_000_000 + t:.3f}" for t in TIMES),
    "ISO": build_dated_lines("%Y-%m-%dT%H:%M:%S.%f"),
    "ISO in UTC": build_dated_lines("%Y-%m-%dT%H:%M:%S.%fZ"),
    "ISO with a zone": build_dated_lines("%Y-%m-%d %H:%M:%S.%f+02:00"),
    "ISO with no fraction at an integer second, over a change of zone": build_lines(
        (datetime(2024, 3, 31, tzinfo=UTC) + timedelta(seconds=t))
        .astimezone(timezone(timedelta(hours=2 if t > 0.05 else 1)))
        .isoformat()
        for t in TIMES
    ),
    "German dates": build_dated_lines("%d.%m.%Y %H:%M:%S,%f"),
    "either order within a day": build_dated_lines("%d/%m/%Y %H:%M:%S.%f"),
    "American dates": build_dated_lines("%m/%d/%y %I:%M:%S.%f %p", datetime(2024, 3, 25, 12, 59, 59, 900000)),
    "month names": build_dated_lines("%b %d, %Y %H:%M:%S.%f"),
    "times of day over midnight": build_dated_lines("%H:%M:%S.%f", datetime(2024, 3, 5, 23, 59, 59, 900000)),
}
EQUIVALENT_LOGS["ISO with a summary row"] = [*EQUIVALENT_LOGS["ISO"], "Sum,5,6"]
OVER_MIDNIGHT = build_dated_lines("%d/%m/%Y %H:%M:%S.%f", datetime(2024, 3, 5, 23, 59, 59, 900000))
LOGS_WITH_OPTIONS = {
    "ms": (build_lines(range(5000, 6000, 2), "t_ms,q,u"), {"time": "t_ms", "time_unit": "ms"}),
    "us": (build_lines(range(0, 10**6, 2000)), {"time_unit": "us"}),
    "epoch ns": (
        build_lines(1_700_000_000_123_456_789 + 2_000_000 * k for k in range(ROW_COUNT)),
        {"time_unit": "ns"},
    ),
    "labelled ms": (build_lines(range(0, 1000, 2), "timeMs,q,u"), {"time": "timeMs"}),
    "us in the units row": ([HEADER, "µs,rad,Nm", *build_lines(range(0, 10**6, 2000))[1:]], {}),
    "minutes": (build_lines(TIMES / 60, "Time [min],q,u"), {}),
    "no header": (ROWS, {"columns": ("time", "q", "u")}),
    "no header, with titles": (["Rig 2", "Rate,500,Hz", *ROWS], {"columns": ("time", "q", "u")}),
    "replaced header": (["a,b,c", *ROWS], {"columns": ("time", "q", "u")}),
    "no time": (["q,u", *(row.partition(",")[2] + "\n" for row in ROWS)], {"sample_period": 0.002}),
    "no time and no header": (
        [row.partition(",")[2] for row in ROWS],
        {"sample_period": 0.002, "columns": ("q", "u")},
    ),
    "long columns": (["time,what,level", *LONG_ROWS], {"channel": "what", "value": "level"}),
    "day first": (OVER_MIDNIGHT, {"date_format": "%d/%m/%Y %H:%M:%S.%f"}),
}
INVALID_LOGS = {
    "the file is empty": "",
    "a workbook": bytes(range(256)) * 20,
    "not UTF-8 text": TEXT.encode("utf-16"),
    "too few rows of numbers": [HEADER],
    "too few rows: ": LINES[:2],
    "no header.*log.columns": ROWS,
    r"no column 'u' \(did you mean 'u1'": ["time,q,u1", *ROWS],
    r"no column 'time'.*log.sample_period.*\[log\] time.*'t'": ["t,q,u", *ROWS],
    r"no channel 'u' \(did you mean 'u2'": [
        "time,channel,value",
        *(row.replace("u", "u2") for row in LONG_ROWS),
    ],
    "2 columns are named 'q'": [HEADER + ",q", *(row + ",1" for row in ROWS)],
    "which column contains each sample's channel": [
        "time,channel,value,sensor",
        *(row + ",a" for row in LONG_ROWS),
    ],
    "column 'u' contains no numbers.*'on'": [HEADER, *(row.rpartition(",")[0] + ",on" for row in ROWS)],
    "line 62, column 'q': 'ovf' is not a number": insert_lines("0.119,ovf,1"),
    "line 242, column 'u': 'ERR'": ["time,channel,value", *LONG_ROWS, "0.5,u,ERR"],
    "line 61, column 'time': 'Total'": [*LINES[:60], "Total,5,6", *LINES[60:]],
    "line 62 has 5 cells": insert_lines("0.119,1.50.120,2,3,4"),
    "line 2 has 6 cells": [HEADER, *(row.replace(".", ",") for row in ROWS)],
    "line 62: unterminated quote": insert_lines('0.119,1,"2'),
    "line 122.*'1.5'.*decimal mark": GERMAN + "0,5;1.5;2\n",
    "'1,500' may be 1500 or 1.5": ["time;q;u", "1;1,500;2", "2;1,250;3"],
    "day or its month first": OVER_MIDNIGHT,
    "labelled as us but its name says 'ms'": ["Time (ms),q,u", "µs,rad,Nm", *ROWS],
    "too large to be in s": LOGS_WITH_OPTIONS["epoch ns"][0],
    "count of days": build_lines(45356.5 + TIMES / 86400),
    "share their timestamp": build_dated_lines("%Y-%m-%d %H:%M:%S"),
    "line 3 and 59 more have values but no time": build_lines("" if k % 2 else k for k in range(ROW_COUNT)),
}


@pytest.mark.parametrize("name", EQUIVALENT_LOGS)
def test_dialect_gives_same_samples(read_content, name):
    assert_expected_samples(read_content(EQUIVALENT_LOGS[name]))


@pytest.mark.parametrize("name", LOGS_WITH_OPTIONS)
def test_dialect_with_options_gives_same_samples(read_content, name):
    text, options = LOGS_WITH_OPTIONS[name]
    assert_expected_samples(read_content(text, **options))


@pytest.mark.parametrize("message", INVALID_LOGS)
def test_error_names_file_and_cause(read_content, message):
    with pytest.raises(InputError, match=f"^[^\n]*log.csv: [^\n]*{message}[^\n]*$"):
        read_content(INVALID_LOGS[message])


def test_decimal_option_resolves_ambiguous_number(read_content):
    lines = ["time;q;u", "1;1,500;2", "2;1.250;3"]
    assert read_content(lines, decimal=",")[0].series["q"].values.tolist() == [1.5, 1250]
    assert read_content(lines, decimal=".")[0].series["q"].values.tolist() == [1500, 1.25]


def test_invalid_date_format_is_rejected(read_content):
    with pytest.raises(InputError, match="date_format"):
        read_content(EQUIVALENT_LOGS["ISO"], date_format="%Q")


def test_epoch_nanoseconds_keep_every_digit(read_content):
    [recording] = read_content(build_lines(1_700_000_000_123_456_789 + k for k in range(3)), time_unit="ns")
    assert recording.series["q"].times.tolist() == [0, 1e-9, 2e-9]


@pytest.mark.parametrize(
    "missing_value", ["", " ", "NaN", "nan", "NA", "#N/A", "null", "-", "-nan(ind)", "inf"]
)
def test_channels_at_different_rates(read_content, missing_value):
    rows = [f"{t},{q},{missing_value if k % 10 else u}" for k, (t, q, u) in enumerate(zip(TIMES, Q, U))]
    assert_expected_samples(read_content([HEADER, *rows, f"{missing_value},5,5"]), u=slice(None, None, 10))


@pytest.mark.parametrize(
    "text",
    [TEXT, "\n".join(build_lines(TIMES)), "\n".join(EQUIVALENT_LOGS["quoted decimal commas"]), EXPONENTS],
)
def test_truncated_last_line_gives_no_false_sample(read_content, text):
    text = text.rstrip()
    for end in range(text.rindex("\n") + 1, len(text)):
        [recording] = read_content(text[:end])
        rows = {name: slice(len(stream.times)) for name, stream in recording.series.items()}
        assert_expected_samples([recording], **rows)
        assert rows["q"].stop >= rows["u"].stop >= ROW_COUNT - 1


def test_skipped_last_cell_logs_warning(read_content, caplog):
    read_content(TEXT.rstrip())
    assert not caplog.text
    read_content(TEXT[:-3])
    assert "log.csv: line 121 has no line terminator" in caplog.text


def test_labels_differing_in_case_merge_unless_concurrent(read_content):
    mixed_case_rows = [
        row.replace(",q,", ",Q,") if i % 14 < 2 or i > 150 else row for i, row in enumerate(LONG_ROWS)
    ]
    concurrent_rows = [f"{row.split(',')[0]},Q,7" for row in LONG_ROWS[::14]]
    assert mixed_case_rows != LONG_ROWS
    assert_expected_samples(read_content(["time,channel,value", *mixed_case_rows]))
    assert_expected_samples(read_content(["time,channel,value", *LONG_ROWS, *concurrent_rows]))


def test_directory_and_missing_file_are_rejected(tmp_path):
    for path, message in ((tmp_path, "is a directory"), (tmp_path / "none.csv", "No such file")):
        with pytest.raises(InputError, match=message):
            read_log(path, {"q": "q"}, LogFormat())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_microsecond_header_is_read_in_either_encoding(read_content, encoding):
    content = "\n".join([*build_lines(range(0, 10**6, 2000), "time (µs),q (°),u"), ""]).encode(encoding)
    with pytest.raises(InputError, match=r"'time \(µs\)' is labelled as us"):
        read_content(content, time_unit="s")
    assert_expected_samples(read_content(content))
    assert_expected_samples(read_content(content, time_unit="us"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (["Time (ms),q,u", *ROWS], {"time_unit": "s"}, 'time_unit = "ms"'),
        ([HEADER, "µs,rad,Nm", *ROWS], {"time_unit": "s"}, 'time_unit = "us"'),
        (
            build_lines(range(0, 1000, 2)),
            {"loop_rate": 500.0},
            "0.5 Hz, but `rate` is 500 Hz; set log.time_unit",
        ),
        (ROWS, {"columns": ("q", "u")}, "3 cells, but log.columns has 2"),
        (["time,channel,value", *LONG_ROWS], {"sample_period": 1.0}, "one row per sample"),
    ],
)
def test_log_that_contradicts_options_is_rejected(read_content, content, options, message):
    with pytest.raises(InputError, match=message):
        read_content(content, **options)


def test_declared_seconds_allow_log_much_slower_than_loop(read_content):
    assert read_content(build_lines(range(120)), loop_rate=1000.0, time_unit="s")[0].series["q"].period == 1
