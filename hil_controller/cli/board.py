"""Commands for boards on a serial port."""

import json
import sys
from contextlib import closing
from enum import StrEnum
from math import inf
from pathlib import Path
from time import sleep
from typing import Annotated, Literal

import typer

from hil_controller.cli.options import (
    BaudOption,
    BenchArgument,
    JsonOption,
    OverridesOption,
    create_output_option,
    escape_control_characters,
    parse_duration,
    validate_range,
)
from hil_drivers.errors import InputError
lazy from hil_controller.backends.emulated_board import BoardOptions, LinkFaults, PtyBoardServer
lazy from hil_controller.bench.column_roles import assign_roles
lazy from hil_controller.bench.loading import load_bench
lazy from hil_controller.bench.templates import (
    generate_bench_from_board,
    generate_bench_from_log,
    write_new_file,
)
lazy from hil_controller.common.processes import catch_stop_signals
lazy from hil_controller.storage.csv_log import inspect_log
lazy from hil_controller.storage.log_format import LogFormat
lazy from hil_drivers.clock import monotonic_s
lazy from hil_drivers.native.build import copy_firmware_port
lazy from hil_drivers.serial.connection import BoardConnection, SerialPort, list_serial_ports

MONITOR_PERIOD_S = 0.1  # refresh period of `hil monitor`
MAX_BOARD_DRIFT_PPM = 100_000  # 10%, the tolerance of an uncalibrated RC oscillator

app = typer.Typer()


class FirmwareTarget(StrEnum):
    ARDUINO = "arduino"
    CORTEX_M = "cortex-m"


@app.command("board")
def serve_board(
    bench: BenchArgument,
    link: Annotated[
        Path, typer.Option(metavar="PATH", help="The symbolic link to create, for use as --port.")
    ],
    trace: Annotated[Path | None, create_output_option(".csv", "Record the applied outputs as CSV.")] = None,
    drift_ppm: Annotated[float, typer.Option(help="Rate error of the board's clock.")] = 0.0,
    start_us: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Its microsecond counter at boot.")] = 0,
    delay: Annotated[str, typer.Option(metavar="TIME", help="One-way delay of the link.")] = "0",
    batch: Annotated[
        str, typer.Option(metavar="TIME", help="Deliver bytes at this interval, such as 16ms.")
    ] = "0",
    corrupt: Annotated[float, typer.Option(help="Probability that a byte is corrupted.")] = 0.0,
    lose: Annotated[float, typer.Option(help="Probability that a byte is lost.")] = 0.0,
    watchdog: Annotated[str, typer.Option(metavar="TIME", help="The watchdog's timeout.")] = "100ms",
    baud: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="The baud rate that the board declares.")
    ] = 0,
    reset: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Reboot when the port is opened, with this bootloader delay."),
    ] = None,
    incremental: Annotated[
        bool, typer.Option("--incremental", help="Emulate quantized sensors as encoders that need zeroing.")
    ] = False,
    overrides: OverridesOption = [],
    as_json: JsonOption = False,
) -> None:
    """Emulate a board: the real firmware on a pty, connected to a simulated plant."""
    if sys.platform == "win32":
        raise InputError("board: Windows has no pseudo-terminals; run this command and the bench under WSL")
    options = BoardOptions(
        drift_ppm=validate_range("--drift-ppm", drift_ppm, -MAX_BOARD_DRIFT_PPM, MAX_BOARD_DRIFT_PPM),
        start_us=start_us,
        watchdog_ms=round(1e3 * parse_duration("--watchdog", watchdog, min_s=0.001)),
        baud=baud,
        incremental=incremental,
    )
    probabilities = validate_range("--corrupt", corrupt, 0, 1), validate_range("--lose", lose, 0, 1)
    faults = LinkFaults(parse_duration("--delay", delay), parse_duration("--batch", batch), *probabilities)
    bootloader_delay_s = parse_duration("--reset", reset) if reset else None
    server = PtyBoardServer(load_bench(bench, overrides), options, faults, bootloader_delay_s)
    ready_message = (
        json.dumps({"link": str(link)}) if as_json else f"The board is at {link}. Ctrl-C stops it."
    )
    with catch_stop_signals() as caught_signals:
        server.serve(
            link,
            trace,
            on_ready=lambda: print(ready_message, flush=True),
            is_stop_requested=lambda: bool(caught_signals),
        )


@app.command("ports")
def show_ports(as_json: JsonOption = False) -> None:
    """List the serial ports, without opening any."""
    ports = list_serial_ports()
    lines = [f"{name}  {description}" for name, description in ports.items()] or [
        "No serial ports. Check the cable."
    ]
    print(json.dumps({"ports": ports}) if as_json else "\n".join(lines))


@app.command("firmware")
def write_firmware(
    target: Annotated[FirmwareTarget, typer.Argument(case_sensitive=False)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory.")],
) -> None:
    """Write the firmware's sources: an Arduino library, or a bare-metal project."""
    copy_firmware_port(target, out)
    print(f"Wrote {out}")


@app.command("init")
def write_bench_template(
    log: Annotated[Path | None, typer.Argument(metavar="[LOG]", help="A log whose columns to use.")] = None,
    port: Annotated[str | None, typer.Option(help="Query the board at this serial port.")] = None,
    baud: BaudOption = None,
    controls: Annotated[
        list[str], typer.Option("--control", metavar="COLUMN", help="A column of the log that is a control.")
    ] = [],
    states: Annotated[
        list[str], typer.Option("--state", metavar="COLUMN", help="A column of the log that is a sensor.")
    ] = [],
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The log's time column.")] = None,
    time_unit: Annotated[
        Literal["s", "ms", "us", "ns", "min", "h"] | None, typer.Option(help="The unit of the time column.")
    ] = None,
    sample_period: Annotated[
        str | None, typer.Option(metavar="S", help="The time per row of a log with no time column.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The column names of a log with no header.")
    ] = None,
    decimal: Annotated[Literal[".", ","] | None, typer.Option(help="The log's decimal mark.")] = None,
    date_format: Annotated[
        str | None, typer.Option(metavar="CODES", help="Its dates, in strftime codes.")
    ] = None,
    channel: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="In long format, the channel names.")
    ] = None,
    value: Annotated[str | None, typer.Option(metavar="COLUMN", help="In long format, the values.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="An existing file is never overwritten.")] = Path(
        "bench.toml"
    ),
) -> None:
    """Write a commented bench file, from a board or from a log."""
    if log and not port:
        log_format = LogFormat(
            time=time or "time",
            time_unit=time_unit,
            sample_period=parse_duration("--sample-period", sample_period, 1e-9, 86400.0)
            if sample_period
            else None,
            columns=tuple(map(str.strip, columns.split(","))) if columns else None,
            decimal=decimal,
            date_format=date_format,
            channel=channel,
            value=value,
        )
        try:
            roles = assign_roles(inspect_log(log, log_format), log_format, time, controls, states)
        except InputError as error:
            if "[log]" not in str(error):
                raise
            raise InputError(f"{error}; `hil init` takes that key as an option, and writes it") from error
        text = generate_bench_from_log(roles, log_format)
        print(*roles.notes, sep="\n")
    elif port and not log:
        with closing(BoardConnection(SerialPort(port, baud))) as connection:
            text = generate_bench_from_board(connection.descriptor, port, baud, connection.round_trip_s)
    else:
        raise InputError("init: give either a log or --port; `hil ports` lists the ports")
    write_new_file(out, text)
    print(f"Wrote {out}")


@app.command("monitor")
def monitor_sensors(
    port: Annotated[str, typer.Option(help="The board's serial port.")],
    baud: BaudOption = None,
    zero: Annotated[
        bool, typer.Option("--zero", help="First zero the encoders at their current position.")
    ] = False,
    duration: Annotated[str | None, typer.Option(metavar="S", help="By default, until Ctrl-C.")] = None,
) -> None:
    """Show a board's sensors live, with its outputs off."""
    duration_s = parse_duration("--duration", duration, max_s=inf) if duration else inf
    with (
        closing(BoardConnection(SerialPort(port, baud))) as connection,
        catch_stop_signals() as caught_signals,
    ):
        descriptor, deadline_s = connection.descriptor, monotonic_s() + duration_s
        if zero:
            connection.zero_sensors({})
        warning = "" if zero or descriptor.zeroed else "; its encoders are not zeroed"
        round_trip_ms = 1e3 * connection.round_trip_s
        print(
            f"{descriptor.name}: the outputs are off, and the round-trip time is {round_trip_ms:.1f} ms{warning}"
        )
        is_terminal, width = sys.stdout.isatty(), 0
        while True:
            readings = zip(descriptor.sensors, connection.read_sensors())
            line = "   ".join(
                f"{sensor.name} {value:+.5g} {sensor.unit}".rstrip() for sensor, value in readings
            )
            line = escape_control_characters(line)
            is_last, width = bool(caught_signals) or monotonic_s() >= deadline_s, max(width, len(line))
            print(
                line.ljust(width) if is_terminal else line,
                end="\r" if is_terminal and not is_last else "\n",
                flush=True,
            )
            if is_last:
                return
            sleep(MONITOR_PERIOD_S)
