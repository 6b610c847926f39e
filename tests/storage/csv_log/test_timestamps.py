"""Unordered rows are sorted, and a clock reset starts a new recording."""

import numpy as np
import pytest

K = np.arange(200)
RNG = np.random.default_rng(0)


def build_lines(timestamps, values):
    return ["time,q,u", *(f"{timestamp},{value},0" for timestamp, value in zip(timestamps, values))]


def get_values(recordings, name="q"):
    return [recording.series[name].values.tolist() for recording in recordings]


ORDERS = {
    "newest first": K[::-1],
    "shuffled": RNG.permutation(K),
    "shuffled nearby": np.argsort(K + RNG.normal(0, 3, len(K))),
    "a tenth displaced": np.argsort(K + (K % 10 == 0) * RNG.normal(0, 40, len(K))),
    "first rows swapped": np.r_[1, 0, 2:200],
    "a late row": np.r_[:20, 21:150, 20, 150:200],
    "two late rows": np.r_[:20, 21:90, 91:150, 20, 90, 150:200],
    "early rows": np.r_[:20, 150, 20:60, 120, 60:120, 121:150, 151:200],
    "a late block": np.r_[:50, 80:130, 50:80, 130:200],
    "a ring buffer": np.r_[120:200, :120],
    "each row twice": np.repeat(K, 2),
    "a block twice": np.r_[:100, 70:200],
}
CLOCKS = {
    "restart": np.r_[:120, :80],
    "restart off the grid": np.r_[:120, 0.3:80],
    "restart before the start": np.r_[5000:5120, :80],
    "restart at a slower rate": np.r_[:120, 0:400:5],
    "step of 20 periods": np.r_[:120, 100:180],
    "step of 3.5 periods": np.r_[:120, 116.5:196],
}


@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.parametrize("jitter", [0, 0.3])
def test_unordered_rows_give_one_recording(read_content, name, jitter):
    timestamps, order = K + jitter * np.sin(K), ORDERS[name]
    [recording] = read_content(build_lines(timestamps[order], order))
    assert recording.series["q"].values.tolist() == K.tolist()
    assert recording.series["u"].times.tolist() == timestamps.tolist()


def test_duplicate_timestamp_keeps_first_sample(read_content):
    assert get_values(read_content(build_lines([0, 1, 1, 2], [5, 6, 7, 8]))) == [[5, 6, 8]]


@pytest.mark.parametrize("name", CLOCKS)
@pytest.mark.parametrize("direction", [1, -1])
def test_clock_reset_starts_new_recording(read_content, name, direction):
    recordings = read_content(build_lines(CLOCKS[name][::direction], K[::direction]))
    assert get_values(recordings) == [K[:120].tolist(), K[120:].tolist()]
    assert get_values(recordings, "u") == [[0] * 120, [0] * 80]
    assert [recording.series["q"].times[0] for recording in recordings] == [0, 0]


def test_reset_is_detected_among_swapped_rows(read_content):
    order = np.arange(800) ^ 1
    recordings = read_content(build_lines(order % 400, order))
    assert get_values(recordings) == [list(range(400)), list(range(400, 800))]


@pytest.mark.parametrize("by_channel", [False, True])
def test_reset_is_detected_in_long_format(read_content, by_channel):
    rows = [(t + lag, name, k) for k, t in enumerate(CLOCKS["restart"]) for name, lag in (("q", 7), ("u", 0))]
    rows = sorted(rows, key=lambda row: row[1]) if by_channel else rows
    recordings = read_content(["time,channel,value", *(",".join(map(str, row)) for row in rows)])
    assert get_values(recordings) == get_values(recordings, "u") == [K[:120].tolist(), K[120:].tolist()]
    assert [recording.series["q"].times[0] for recording in recordings] == [7, 7]


def test_reset_also_splits_slow_channel(read_content):
    rows = [f"{t},{k},{'' if k % 25 else k}" for k, t in enumerate(CLOCKS["step of 20 periods"])]
    assert get_values(read_content(["time,q,u", *rows]), "u") == [[0, 25, 50, 75, 100], [125, 150, 175]]


@pytest.mark.parametrize("displacement_std", [3, 30, 3000])
def test_displaced_rows_are_not_detected_as_reset(read_content, displacement_std):
    rng, rows = np.random.default_rng(displacement_std), np.arange(5000)
    order = np.argsort(rows + (rng.random(len(rows)) < 0.1) * rng.normal(0, displacement_std, len(rows)))
    assert get_values(read_content(build_lines(order, order))) == [rows.tolist()]


@pytest.mark.parametrize("template", ["{}", "2024-03-25 13:00:00.{:03}"])
def test_summary_rows_below_the_data_are_skipped(read_content, template):
    lines = [*build_lines(map(template.format, K), K), "Total,19900,0", "Average:,99.5,0"]
    assert get_values(read_content(lines)) == [K.tolist()]
