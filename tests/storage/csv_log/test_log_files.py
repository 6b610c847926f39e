"""Writing logs, listing their columns, and the logs of real rigs."""

import csv
import gzip
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest
from scipy.io import savemat

from hil_controller.storage import csv_log
from hil_controller.storage.csv_log import inspect_log, read_log, write_log
from hil_controller.storage.log_format import LogFormat
from hil_drivers.errors import InputError

RIG_LOGS = Path(__file__).parents[4] / "shared" / "rig_logs"
NAMES = [
    "q",
    "Q",
    "=1+1",
    "-x",
    "@a",
    "'=b",
    "a;=b",
    'say "hi", twice',
    "<script>",
    "θ",
    "7",
    "value",
    "name",
]


def test_written_log_round_trips_with_escaped_names(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "out.csv"
    times = np.append(0, np.cumsum(rng.uniform(1e-4, 1e-2, 49)))
    columns = {name: rng.normal(size=50) * 10.0 ** rng.integers(-300, 300, 50) for name in NAMES}
    columns["q"][::3] = np.nan
    table = {"time": times, **columns}
    write_log(path, [{name: table[name][rows] for name in table} for rows in np.s_[:0, :20, 20:]])
    header, first, *_ = csv.reader(path.read_text("utf-8").splitlines())
    assert (header[0], first[1]) == ("time", "")
    assert not any(cell.startswith(tuple("=+-@")) for cell in header)
    [recording] = read_log(path, {name: name for name in NAMES}, LogFormat())
    for name, values in columns.items():
        np.testing.assert_array_equal(recording.series[name].values, values[~np.isnan(values)])
        np.testing.assert_array_equal(recording.series[name].times, times[~np.isnan(values)])


def test_failed_write_leaves_only_original_file(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    path = tmp_path / "out.csv"
    path.write_text("old")
    monkeypatch.setattr(pl.DataFrame, "write_csv", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        write_log(path, [{"time": np.zeros(1)}])
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.parametrize(("name", "message"), [(".", "not a plain file"), ("file/out.csv", "cannot write")])
def test_invalid_output_path_is_rejected(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        write_log(tmp_path / name, [{"time": np.zeros(1)}])


def test_oversized_log_is_rejected_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_log, "MAX_LOG_BYTES", 10)
    (tmp_path / "log.csv").write_text("time,q\n0,1\n1,2\n")
    with pytest.raises(InputError, match="keep only the rows and columns"):
        read_log(tmp_path / "log.csv", {"q": "q"}, LogFormat())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Run 4\nq;Timestamp;note;u;\n1,5;12:00:01;ok;;\n2,5;12:00:02;ok;3;\n", ["q", "Timestamp", "u"]),
        ("t,signal,value\n0,q,1\n0,mode,on\n0,u,2\n1, q,3\n", ["t", "q", "u"]),
        ("Rig,2\nZeit,Winkel,Strom\ns,rad,A\n0,1,2\n1,2,3\n", ["Zeit", "Winkel", "Strom"]),
    ],
)
def test_header_lists_time_and_numeric_columns(tmp_path, text, expected):
    (tmp_path / "log.csv").write_text(text)
    assert [column.name for column in inspect_log(tmp_path / "log.csv")] == expected


@pytest.mark.skipif(not RIG_LOGS.is_dir(), reason="the logs of real rigs are not available")
@pytest.mark.parametrize(
    "name",
    [
        "qube_pendulum/run_1.csv",
        "qube_pendulum/run_2.csv",
        "double_pendulum/trajectory_01.csv",
        "double_pendulum/trajectory_02.csv",
    ],
)
def test_real_logs_match_numpy_genfromtxt(name):
    expected = np.genfromtxt(RIG_LOGS / name, delimiter=",", names=True)
    time, *columns = (column.name for column in inspect_log(RIG_LOGS / name))
    assert (time, *columns) == expected.dtype.names
    [recording] = read_log(RIG_LOGS / name, {column: column for column in columns}, LogFormat(time=time))
    for column in columns:
        np.testing.assert_array_equal(recording.series[column].values, expected[column])
        np.testing.assert_array_equal(recording.series[column].times, expected[time])


TABLE = {"time": np.arange(50) / 1000, "q": 1e-12 * np.sin(np.arange(50)), "u": np.arange(50) % 2 * 1.0}


def write_workbook(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["notes"])
    sheet = workbook.create_sheet()
    for row in [["Run 4"], [], list(TABLE), *np.transpose(list(TABLE.values())).tolist()]:
        sheet.append(row)
    workbook.save(path)


def write_parquet(path):
    duration = pl.duration(milliseconds=pl.int_range(50))
    pl.DataFrame(TABLE).with_columns(time=duration, u=pl.col("u") > 0, tags=pl.lit([1, 2])).write_parquet(
        path
    )


WRITERS = {
    "log.csv.gz": lambda path: path.write_bytes(gzip.compress(pl.DataFrame(TABLE).write_csv().encode())),
    "log.parquet": write_parquet,
    "log.xlsx": write_workbook,
    "vectors.mat": lambda path: savemat(path, TABLE | {"gain": 2.0, "title": "Run 4"}),
    "struct.mat": lambda path: savemat(path, {"data": TABLE}),
    "matrix.mat": lambda path: savemat(path, {"data": np.transpose(list(TABLE.values()))}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_binary_format_gives_same_samples(tmp_path, name):
    WRITERS[name](tmp_path / name)
    log_format = LogFormat(columns=tuple(TABLE) if name == "matrix.mat" else None)
    [recording] = read_log(tmp_path / name, {"q": "q", "u": "u"}, log_format)
    for channel, series in recording.series.items():
        np.testing.assert_allclose([series.times, series.values], [TABLE["time"], TABLE[channel]], rtol=1e-14)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kept_fraction", [0.0, 0.4])
def test_truncated_binary_file_gives_one_line_error(tmp_path, name, kept_fraction):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"^[^\n]*{name}: [^\n]*$"):
        read_log(path, {"q": "q", "u": "u"}, LogFormat())


def test_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_log, "MAX_LOG_BYTES", 1000)
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"time,q\n" + b"0,1\n" * 1000))
    with pytest.raises(InputError, match="exceeds the limit"):
        read_log(tmp_path / "log.gz", {"q": "q"}, LogFormat())
