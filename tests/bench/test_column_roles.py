"""`hil init LOG` writes a bench that reads the log correctly, or asks."""

import numpy as np
import pytest
from typer.testing import CliRunner

from hil_controller import InputError, load_bench
from hil_controller.cli import app
from hil_controller.storage.csv_log import read_log

K = np.arange(200)
COMMAND, RESPONSE, OTHER = 50.0 * (K % 80 > 40), 30 + 5 * np.sin(K / 20), 25 + np.cos(K / 7)


def format_table(header, *columns):
    return "\n".join([*filter(None, [header]), *(",".join(map(str, row)) for row in zip(*columns)), ""])


@pytest.fixture
def run_init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_init(text, *options):
        (tmp_path / "log.csv").write_text(text)
        return CliRunner().invoke(app, ["init", "log.csv", *options], catch_exceptions=False).stdout

    return run_init


LONG_ROWS = [
    f"{k / 200},{name},{values[k]}" for k in K for name, values in (("pwm", COMMAND), ("y", RESPONSE))
]
LOGS = {
    "labelled milliseconds": (format_table("time_ms,pwm,y", 5 * K, COMMAND, RESPONSE), []),
    "pandas index": (format_table(",t,y,u", K, K / 200, RESPONSE, COMMAND), []),
    "named index": (format_table("Unnamed: 0,y,u,elapsed", K, RESPONSE, COMMAND, K / 200), []),
    "Unix milliseconds": (format_table("stamp,volts,y", 1_700_000_000_000 + 5 * K, COMMAND, RESPONSE), []),
    "long format": ("\n".join(["time,channel,value", *LONG_ROWS, ""]), []),
    "setpoint": (
        format_table("Time (s),Heater (%),Heater temp (degC),Set Point", K / 200, COMMAND, RESPONSE, OTHER),
        [],
    ),
    "voltage output": (format_table("t,voltage,duty", K / 200, RESPONSE, COMMAND), []),
    "given unit": (format_table("Timestamp,u,y", 5 * K, COMMAND, RESPONSE), ["--time-unit", "ms"]),
    "no header": (format_table("", K / 200, COMMAND, RESPONSE), ["--columns", "t,u,y"]),
    "no time": (
        format_table("Channel 1,Channel 2,Channel 3", OTHER, RESPONSE, COMMAND),
        ["--sample-period", "5ms", "--control", "Channel 3", "--state", "Channel 2"],
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_generated_bench_reads_log(run_init, name):
    text, options = LOGS[name]
    output = run_init(text, *options)
    bench = load_bench("bench.toml")
    [recording], [state], [control] = (
        read_log("log.csv", bench.columns, bench.build_log_format()),
        bench.states,
        bench.controls,
    )
    assert recording.series[state].times == pytest.approx(K / 200)
    assert recording.series[state].values.tolist() == RESPONSE.tolist()
    assert recording.series[control].values.tolist() == COMMAND.tolist()
    assert RESPONSE.min() < bench.states[state].setpoint < RESPONSE.max()
    assert f"controls: {bench.columns[control]!r}, " in output


@pytest.mark.parametrize(
    ("text", "question"),
    [
        (format_table("", K, COMMAND, RESPONSE), "--columns"),
        (format_table("u,y", COMMAND, RESPONSE), "--sample-period"),
        (format_table("Timestamp,u,y", 5 * K, COMMAND, RESPONSE), "--time-unit"),
        (format_table("t,a,b", K, COMMAND, RESPONSE), "--control"),
        (format_table("t,cmd,input,y", K, COMMAND, COMMAND.clip(0, 40), RESPONSE), "--control"),
        (format_table("t,u,y,y_filtered", K, COMMAND, RESPONSE, RESPONSE.round(2)), "--state"),
    ],
)
def test_ambiguous_log_raises_question(run_init, tmp_path, text, question):
    with pytest.raises(InputError, match=question):
        run_init(text)
    assert not (tmp_path / "bench.toml").exists()


def test_ambiguous_decimal_mark_is_given_as_an_option(run_init):
    text = "time (s);heater;y\n" + "".join(f"{k};{COMMAND[k]:.0f};{RESPONSE[k]:.3f}\n" for k in K).replace(
        ".", ","
    )
    with pytest.raises(InputError, match=r"set decimal.*`hil init` takes that key as an option"):
        run_init(text)
    run_init(text, "--decimal", ",")
    bench = load_bench("bench.toml")
    [recording] = read_log("log.csv", bench.columns, bench.build_log_format())
    assert recording.series["y"].values == pytest.approx(RESPONSE, abs=1e-3)


def test_assumed_seconds_and_wrap_are_stated(run_init):
    assert "ASSUMED to be in seconds" in run_init(format_table("t,u,angle", K, COMMAND, 7 * K % 360))
    assert load_bench("bench.toml").states["angle"].wrap == 360
