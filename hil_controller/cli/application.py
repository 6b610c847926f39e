"""The command tree. Its modules import the rest of the package lazily, so that `hil --help` starts quickly."""

from typing import Annotated
lazy from importlib.metadata import version

import typer

from hil_controller.cli import board, data, network, run, sweep

app = typer.Typer(
    help="Learn, verify and run H-infinity controllers on rigs with unsynchronized clocks.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(run.app)
app.add_typer(data.app)
app.add_typer(board.app)
app.add_typer(sweep.app)
app.add_typer(network.app)
app.add_typer(network.clock_app, name="clock")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print("hil", version("hil-controller"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass
