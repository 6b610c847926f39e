"""Output paths given on the command line."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from hil_controller.cli import app

STORED_RUN = str(Path(__file__).parents[1] / "compatibility/1/run")


@pytest.mark.parametrize(
    "command",
    [
        ["learn", STORED_RUN, "--config", f"{STORED_RUN}/bench.toml", "--out"],
        ["export", STORED_RUN, "--out"],
        ["report", STORED_RUN, "--out"],
        ["run", "f16", "--virtual", "--junit"],
        ["sweep", "f16", "--seeds", "2", "--junit"],
        ["board", "f16", "--link", "rig", "--trace"],
    ],
    ids=lambda command: command[0],
)
def test_output_option_never_overwrites_bench_file(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bench.toml").write_text("rate = 100")
    assert "a file of another kind" in str(CliRunner().invoke(app, [*command, "bench.toml"]).exception)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("bench.toml", "rate = 100")]
