"""A run is read in chunks. Results must not depend on the chunk size, nor peak memory on the chunk count."""

import json
import shutil
import tracemalloc

import msgpack
import numpy as np
import pytest

from hil_controller import learn, load_bench, load_run, run
from hil_controller.control.estimator import RateEstimator
from hil_controller.evaluation.summary import RunTermination, summarize_run
from hil_controller.messages import GroundTruthBlock, SampleBlock
from hil_controller.reporting.run_report import render_run_report
from hil_controller.reporting.trajectory_sections import decimate_trajectory
from hil_controller.signals import time_series
from hil_controller.storage import sample_file, trajectory
from hil_controller.storage.sample_file import SampleWriter
from support.benches import write_spring_bench

SAMPLE_FILE = "samples/0000.msgpack"


def evaluate_run(run_directory):
    run, bench = load_run(run_directory), load_bench(run_directory / "bench.toml")
    return summarize_run(run, bench, RunTermination(fault=None, interrupted=False, last_status=None), {})


def filter_records(run_directory, predicate):
    with (run_directory / SAMPLE_FILE).open("rb") as file:
        records = [fields for fields in msgpack.Unpacker(file) if predicate(fields)]
    (run_directory / SAMPLE_FILE).write_bytes(b"".join(map(msgpack.packb, records)))


@pytest.mark.parametrize("is_measured", [False, True])
@pytest.mark.parametrize("chunk_bytes", [500, 20_000])
def test_metrics_do_not_depend_on_chunk_size(run_directory, monkeypatch, is_measured, chunk_bytes):
    filter_records(run_directory, lambda fields: not is_measured or fields["type"] != "trace")
    expected, operating = evaluate_run(run_directory), load_run(run_directory).operating_trajectory
    monkeypatch.setattr(sample_file, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(sample_file, "MAX_RETAINED_BYTES", 100_000)
    chunked, e, u = evaluate_run(run_directory), operating.errors, operating.controls
    cost_rate, checked_errors = (
        (e**2).sum(axis=1) + (u**2).sum(axis=1),
        e[operating.times >= load_run(run_directory).get_phase_start("operate") + 0.5, 0],
    )
    _, peak, rms, settling = (check["measured"] for check in chunked["expectations"])
    assert chunked["cost"] == pytest.approx(np.nansum(cost_rate[:-1] * np.diff(operating.times)))
    assert (peak, rms) == pytest.approx((np.abs(checked_errors).max(), np.sqrt(np.mean(checked_errors**2))))
    assert 0 < settling == expected["expectations"][3]["measured"]
    assert (
        chunked["samples"] == expected["samples"] == {"received": 3 * 5500 - 250, "lost": 250, "clipped": 0}
    )


def test_measured_trajectory_matches_ground_truth(run_directory, recorded_run, monkeypatch):
    def is_received(fields):
        is_in_outage = fields["type"] == "block" and 4000 <= fields["seq"] < 4500
        is_dropped = fields.get("channel") == "p" and 500 <= fields["seq"] < 1000
        return fields["type"] != "trace" and not is_in_outage and not is_dropped

    filter_records(run_directory, is_received)
    monkeypatch.setattr(sample_file, "CHUNK_BYTES", 2000)
    run, ground_truth = load_run(run_directory), recorded_run.trajectory
    measured, received_seq = run.trajectory, run.raw["p"].seq
    assert measured.times == pytest.approx(ground_truth.times, abs=1e-6)
    assert np.flatnonzero(~np.isnan(measured.states[:, 0])).tolist() == received_seq.tolist()
    assert measured.states[received_seq, 0] == pytest.approx(ground_truth.states[received_seq, 0], abs=1e-6)
    # A trial holds the rig where it is, and that reference is not recorded.
    rows = (measured.times < run.get_phase_start("trial")) | (
        measured.times > run.get_phase_start("operate") - 1e-4
    )
    assert measured.references[rows, 0] == pytest.approx(ground_truth.references[rows, 0], abs=0.03)


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("offset", [0.04, -0.7])
def test_aligned_columns_do_not_depend_on_chunk_size(tmp_path, monkeypatch, sync, offset):
    faults = [
        {"channel": name, "at": at, "duration": 1.5, "death": True} for name, at in zip("pvu", (1, 2, 6))
    ]
    faults += [{"channel": "v", "at": 5, "step": -0.3}, {"channel": "u", "at": 4, "duration": 1, "loss": 0.3}]
    overrides = {
        "faults": faults,
        "learning.sync": sync,
        "states.v.clock.offset": offset,
        "phases.explore": 9,
    }
    bench = load_bench(
        write_spring_bench(tmp_path), overrides | {"phases.budget": 1, "learning.method": "paper"}
    )
    recorded_run = run(bench, virtual=True, out=tmp_path / "run", report=False).run
    expected = recorded_run.aligned
    monkeypatch.setattr(sample_file, "CHUNK_BYTES", 5000)
    monkeypatch.setattr(trajectory, "ALIGNED_CHUNK_SAMPLES", 200)
    monkeypatch.setattr(time_series, "CHUNK_ROWS", 97)
    chunked = load_run(recorded_run.path)
    assert sum(len(chunk["time"]) > 0 for chunk in chunked.aligned_pieces()) > 1
    np.testing.assert_equal(chunked.aligned, expected)


def test_step_in_one_clock_keeps_rows_of_other_channels(tmp_path):
    bench = load_bench(write_spring_bench(tmp_path), {"faults": [{"channel": "p", "at": 1, "step": 0.02}]})
    recorded_run = run(bench, virtual=True, out=tmp_path / "run", report=False).run
    assert np.isnan(recorded_run.aligned["p"]).any()
    assert recorded_run.aligned["v"].tolist() == recorded_run.raw["v"].values.tolist()


def test_learning_stops_reading_early_in_operating_phase(run_directory, monkeypatch, caplog):
    monkeypatch.setattr(sample_file, "CHUNK_BYTES", 20_000)
    with (run_directory / SAMPLE_FILE).open("ab") as file:
        file.write(b"damage, which would be reported if it were reached")
    assert (learn(run_directory, run_directory / "bench.toml").accepted, caplog.text) == (True, "")
    assert load_run(run_directory).last_status
    assert "damaged" in caplog.text


def extend_run(run_directory, duration_s):
    """Append `duration_s` to the operating phase, with one spike in p."""
    writer, first = (
        SampleWriter(run_directory / "samples/0001.msgpack"),
        load_run(run_directory).decimated.end_sequence,
    )
    for seq in range(first, first + 500 * duration_s, 500):
        timestamps_ns, rows = (seq + np.arange(500)) * 2_000_000, np.zeros((500, 5))
        rows[123, 0] = 7.0 * (seq == first + 5000)
        for name in "pvu":
            writer.append(
                SampleBlock(
                    channel=name,
                    boot_id=0,
                    seq=seq,
                    version=1,
                    timestamps_ns=timestamps_ns,
                    values=rows[:, 0],
                )
            )
        writer.append(GroundTruthBlock(seq=seq, times_ns=timestamps_ns, values=rows.ravel()))
        writer.flush()
    writer.close()
    with (run_directory / "events.jsonl").open("a", encoding="utf-8") as events:
        print(f'{{"type":"event","time_ns":{timestamps_ns[-1]},"kind":"phase","text":"done"}}', file=events)
    return run_directory


def test_peak_memory_does_not_grow_with_run_length(run_directory, tmp_path, monkeypatch):
    def measure_peak_memory(run_directory):
        tracemalloc.start()
        try:
            run = load_run(run_directory)
            assert (
                evaluate_run(run_directory)["expectations"][1]["measured"]
                == decimate_trajectory(run)[0].states[:, 0].max()
                == 7
            )
            render_run_report(run)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(sample_file, "MAX_RETAINED_BYTES", 200_000)
    evaluate_run(run_directory)  # resolves the lazy imports
    render_run_report(load_run(run_directory))
    long_directory = extend_run(shutil.copytree(run_directory, tmp_path / "long"), 240)
    long_peak, short_peak = map(measure_peak_memory, (long_directory, extend_run(run_directory, 24)))
    assert long_peak < 1.5 * short_peak < (long_directory / "samples/0001.msgpack").stat().st_size


def test_writer_merges_blocks_except_across_loss_or_policy_swap(tmp_path):
    writer = SampleWriter(tmp_path / "samples")
    for seq in [*range(100), *range(110, 200)]:
        timestamps_ns, values = np.array([seq], ">i8"), np.array([seq / 2], ">f4")
        writer.append(
            SampleBlock(
                channel="x",
                boot_id=0,
                seq=seq,
                version=seq // 150,
                timestamps_ns=timestamps_ns,
                values=values,
            )
        )
    writer.close()
    with (tmp_path / "samples").open("rb") as file:
        blocks = [
            (b["seq"], b["version"], np.frombuffer(b["values"], "<f8")[-1]) for b in msgpack.Unpacker(file)
        ]
    assert blocks == [(0, 0, 49.5), (110, 0, 74.5), (150, 1, 99.5)]


def test_derived_rate_matches_controller_estimator(tmp_path, monkeypatch):
    recorded = run(
        load_bench("motor", {"phases.operate": 1}), virtual=True, out=tmp_path / "run", report=False
    ).run
    header, policy = recorded.header, recorded.policy
    assert header.derived and policy.filters[1] > 0
    estimator = RateEstimator((-1, 0), 1 / header.rate, policy.filters)
    positions = recorded.raw[header.states[0]].values
    expected = np.array([estimator.estimate_state([position], 1)[1] for position in positions])
    filter_records(recorded.path, lambda fields: fields["type"] != "trace")
    for chunk_bytes in sample_file.CHUNK_BYTES, 2000:
        monkeypatch.setattr(sample_file, "CHUNK_BYTES", chunk_bytes)
        rates = load_run(recorded.path).trajectory.states[:, 1]
        np.testing.assert_allclose(rates, expected, atol=1e-3 * np.ptp(expected))


def test_derived_rate_has_no_spike_after_gap(run_directory):
    header = json.loads((run_directory / "run.json").read_text()) | {"derived": {"v": "p"}}
    (run_directory / "run.json").write_text(json.dumps(header))
    filter_records(run_directory, lambda fields: fields["type"] != "trace")
    complete = load_run(run_directory).trajectory.states
    filter_records(
        run_directory, lambda fields: fields.get("channel") != "p" or not 500 <= fields["seq"] < 1000
    )
    positions, rates = load_run(run_directory).trajectory.states.T
    assert np.isnan(rates[np.isnan(positions)]).all()
    assert np.isnan(rates).sum() == np.isnan(positions).sum() + 1
    assert np.nanmax(np.abs(rates)) <= np.abs(complete[:, 1]).max()
