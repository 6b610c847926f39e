"""`recording.max_size` keeps what precedes the operate phase, and the newest samples."""

import numpy as np
import pytest

from hil_controller import InputError, learn, load_bench, run
from support.benches import write_spring_bench

MAX_BYTES = 500_000


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The same run without and with a bound."""
    directory = tmp_path_factory.mktemp("bounded")
    overrides = [
        "phases.operate=30",
        "expect.peak_error.p=100",
        "states.p.noise=1e-4",
        "expect.lost_samples=0",
    ]
    benches = [
        load_bench(write_spring_bench(directory), [*overrides, *bound])
        for bound in ([], [f"recording.max_size={MAX_BYTES // 1000} kB"])
    ]
    return [run(bench, virtual=True, out=directory / str(i), report=False) for i, bench in enumerate(benches)]


def get_recorded_bytes(result):
    return sum(path.stat().st_size for path in result.run.path.glob("samples/*"))


def test_exploration_and_newest_samples_are_kept_within_the_bound(results):
    complete, bounded = results
    assert complete.run.deleted is None
    assert 0.7 * MAX_BYTES < get_recorded_bytes(bounded) <= MAX_BYTES < get_recorded_bytes(complete) / 2
    expected, actual = complete.run.raw["p"], bounded.run.raw["p"]
    np.testing.assert_array_equal(actual.values, expected.values[actual.seq])
    (gap_index,) = np.flatnonzero(np.diff(actual.seq) > 1)
    assert (actual.seq[0], actual.seq[-1]) == (0, expected.seq[-1])
    assert actual.seq[gap_index] >= bounded.run.batch_results[-1].end_seq
    assert actual.seq[gap_index + 1] / 500 == pytest.approx(bounded.summary["deleted_until"], abs=1.0)
    assert learn([bounded.run.path], bounded.run.path / "bench.toml").gain == pytest.approx(
        complete.gain, rel=1e-3
    )


def test_deleted_samples_are_not_lost_and_no_error_bound_passes_on_them(results):
    complete, bounded = results
    assert (complete.passed, bounded.summary["samples"]) == (True, complete.summary["samples"])
    failures = [check["text"] for check in bounded.summary["expectations"] if not check["passed"]]
    assert failures == [
        "peak_error.p could not be measured, as the recording of the operate phase is incomplete"
    ]


@pytest.mark.parametrize("size", ["500", "lots", "-1 MB"])
def test_implausible_bound_is_rejected(size):
    with pytest.raises(InputError, match=r"recording\.max_size"):
        load_bench("motor", [f"recording.max_size={size}"])
