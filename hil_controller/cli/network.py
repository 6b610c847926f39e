"""Commands for other hosts: CURVE keys, remote nodes, and an SNTP server with injected clock errors."""

from pathlib import Path
from typing import Annotated

import typer

from hil_controller.cli.options import validate_range
lazy from hil_controller.common.processes import catch_stop_signals
lazy from hil_controller.runtime.remote import create_keys, run_remote_node
lazy from hil_controller.timing.clock import Clock, ClockModel
lazy from hil_controller.timing.ntp_server import ClockServer, open_listener

MAX_OFFSET_S = 2**31  # half an NTP era; a client would read a larger offset with the opposite sign
MAX_DRIFT_PPM = 500_000  # keeps the clock's rate positive
MAX_JITTER_S = 3600

app = typer.Typer()
clock_app = typer.Typer(no_args_is_help=True)


@app.command("keys")
def generate_keys(directory: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("keys")) -> None:
    """Generate the CURVE keys for a bench and its remote nodes."""
    create_keys(directory)
    print(f"Created {directory}. Copy node.key_secret and bench.key to each other host.")


@app.command("node")
def run_node(
    channel: Annotated[
        str, typer.Argument(metavar="CHANNEL", help="A channel in the bench's network.remote.")
    ],
    connect: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The bench's address, such as tcp://192.0.2.1:5600")
    ],
    keys: Annotated[Path, typer.Option(metavar="DIR", help="The directory with the keys.")] = Path("keys"),
) -> None:
    """Run a sensor's or an actuator's node for a bench on another host."""
    run_remote_node(channel, connect, keys)


@clock_app.callback()
def _parse_clock_options() -> None:
    """Serve a clock with injected errors to external devices."""


@clock_app.command("serve")
def serve_clock(
    port: Annotated[int, typer.Option(min=0, max=65535, help="UDP port; 0 selects a free one.")],
    offset: Annotated[float, typer.Option(help="Initial offset from this host's clock, in seconds.")] = 0.0,
    drift_ppm: Annotated[float, typer.Option(help="Rate error, in microseconds per second.")] = 0.0,
    wander: Annotated[float, typer.Option(help="Random walk of the rate, in ppm per root second.")] = 0.0,
    jitter: Annotated[float, typer.Option(help="RMS error of each reply, in seconds.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the wander and the jitter.")] = 0,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
) -> None:
    """Serve a drifting clock over SNTP until interrupted."""
    model = ClockModel(
        offset=validate_range("--offset", offset, -MAX_OFFSET_S, MAX_OFFSET_S),
        drift_ppm=validate_range("--drift-ppm", drift_ppm, -MAX_DRIFT_PPM, MAX_DRIFT_PPM),
        wander=validate_range("--wander", wander, 0, MAX_DRIFT_PPM),
        jitter=validate_range("--jitter", jitter, 0, MAX_JITTER_S),
    )
    with open_listener(host, port) as listener, catch_stop_signals() as caught_signals:
        server = ClockServer(listener, Clock(model, seed))
        address, port = listener.getsockname()[:2]
        typer.echo(f"Serving SNTP on {address} port {port}: offset {offset:g} s, drift {drift_ppm:g} ppm")
        server.serve(is_stop_requested=lambda: bool(caught_signals))
