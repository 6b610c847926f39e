"""A damaged run directory yields all intact data and no corrupt data, and reports what was skipped."""

import io
import json
import os
from zlib import crc32

import msgpack
import numpy as np
import pytest

from hil_controller import InputError, learn, load_run
from hil_controller.reporting.run_report import render_run_report
from hil_controller.storage import sample_file
from support.benches import run_hil

SAMPLE_FILE = "samples/0000.msgpack"


def iter_records(content):
    """Yield the start offset, end offset and fields of each record, using only the msgpack library."""
    unpacker, start = msgpack.Unpacker(io.BytesIO(content)), 0
    for fields in unpacker:
        yield start, unpacker.tell(), fields
        start = unpacker.tell()


def extract_values(records, channel):
    blocks = (fields["values"] for _, _, fields in records if fields.get("channel") == channel)
    return np.frombuffer(b"".join(blocks), "<f8")


def test_sample_file_is_plain_msgpack_with_crc(recorded_run):
    content = (recorded_run.path / SAMPLE_FILE).read_bytes()
    records = list(iter_records(content))
    assert {fields["type"] for _, _, fields in records} == {"block", "trace", "probes", "status"}
    assert all(crc32(content[a : b - 4]) == int.from_bytes(f["crc"], "little") for a, b, f in records)
    assert extract_values(records, "p").tolist() == recorded_run.raw["p"].values.tolist()


@pytest.mark.parametrize("chunk_bytes", [3000, sample_file.CHUNK_BYTES])
def test_only_corrupted_records_are_lost(run_directory, chunk_bytes, monkeypatch):
    monkeypatch.setattr(sample_file, "CHUNK_BYTES", chunk_bytes)
    content, rng = (run_directory / SAMPLE_FILE).read_bytes(), np.random.default_rng(chunk_bytes)
    records = list(iter_records(content))
    for size, fill_byte in [
        (1, None),
        (3, 0xDD),
        (8, 0),
        (64, 0x91),
        (512, 0),
        (4096, None),
        (50_000, 0),
    ] * 3:
        corrupted, offset = np.frombuffer(content, np.uint8).copy(), rng.integers(len(content) - size)
        corrupted[offset : offset + size] = (
            ~corrupted[offset : offset + size] if fill_byte is None else fill_byte
        )
        corrupted = corrupted.tobytes()
        (run_directory / SAMPLE_FILE).write_bytes(corrupted)
        run, intact_records = (
            load_run(run_directory),
            [r for r in records if corrupted[r[0] : r[1]] == content[r[0] : r[1]]],
        )
        assert all(
            np.array_equal(run.raw[name].values, extract_values(intact_records, name)) for name in "pvu"
        )
        assert len(run.damage) == (corrupted != content)


def test_truncation_is_damage_only_in_finished_run_and_zero_padding_always(run_directory, recorded_run):
    size = (run_directory / SAMPLE_FILE).stat().st_size

    def truncate_and_read(size):
        os.truncate(run_directory / SAMPLE_FILE, size)
        run = load_run(run_directory)
        assert run.raw["p"].values.tolist() == recorded_run.raw["p"].values.tolist()
        return run.damage

    assert f"bytes {size:,} to {size + 2_000_000:,} are damaged" in truncate_and_read(size + 2_000_000)[0]
    assert len(truncate_and_read(size - 3)) == 1
    (run_directory / "summary.json").unlink()
    assert truncate_and_read(size - 3) == []
    assert len(truncate_and_read(size + 4096)) == 1


def test_event_after_truncated_event_is_kept(run_directory, recorded_run):
    lines = (run_directory / "events.jsonl").read_bytes().splitlines(keepends=True)
    lines[0], lines[3] = lines[0][:30], b"\0" * 40 + b"\xff\xfe\n"
    (run_directory / "events.jsonl").write_bytes(b"".join(lines).rstrip() + bytes(100))
    run = load_run(run_directory)
    assert run.events == recorded_run.events[1:3] + recorded_run.events[4:]
    assert "2 of its lines are damaged" in run.damage[0]


def test_phases_fall_back_to_statuses_without_events(run_directory, recorded_run):
    gain = learn(run_directory, run_directory / "bench.toml").gain
    (run_directory / "events.jsonl").write_bytes(b"")
    assert load_run(run_directory).get_phase_start("operate") == recorded_run.get_phase_start("operate")
    assert learn(run_directory, run_directory / "bench.toml").gain.tolist() == gain.tolist()


def test_report_lists_damage(run_directory):
    with (run_directory / SAMPLE_FILE).open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(4096))
    for name in "summary.json", "batches/0001.json":
        os.truncate(run_directory / name, 100)
    process = run_hil("report", run_directory)
    page = (run_directory / "report.html").read_text(encoding="utf-8")
    assert (process.returncode, process.stderr.count("\n"), "States and inputs" in page) == (0, 3, True)
    assert all(
        name in page and name in process.stderr for name in ("summary.json", "0001.json", "0000.msgpack")
    )


@pytest.mark.parametrize("name", ["run.json", "bench.toml"])
@pytest.mark.parametrize("content", [b"", b"\0" * 100, b'{"format": 1, "started": "\xff"}'])
def test_error_names_damaged_required_file(run_directory, name, content):
    (run_directory / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: damaged"):
        render_run_report(load_run(run_directory))


def test_capabilities_are_recorded_and_otherwise_inferred(run_directory, recorded_run):
    header = json.loads((run_directory / "run.json").read_text())
    assert header.pop("capabilities")["has_ground_truth"]
    (run_directory / "run.json").write_text(json.dumps(header))
    assert load_run(run_directory).capabilities == recorded_run.capabilities
