"""`hil sweep`: runs of a bench over a grid, random points or a bisection."""

import json
import logging
import sys
from pathlib import Path
from signal import SIGINT
from typing import Annotated

import typer

from hil_controller.cli.options import (
    SIGNAL_EXIT_BASE,
    BenchArgument,
    JsonOption,
    JunitOption,
    OverridesOption,
    validate_output_path,
)
from hil_drivers.errors import EXIT_BAD_INPUT, EXIT_REJECTED, EXIT_SUCCESS
lazy from hil_controller.cli.output import format_sweep_summary, open_progress_bar
lazy from hil_controller.reporting.junit import JUNIT_FILE
lazy from hil_controller.storage.run_directory import save_text
lazy from hil_controller.sweeps.runner import SweepInterrupted, sweep

app = typer.Typer()


@app.command("sweep")
def run_sweep(
    bench: BenchArgument,
    vary: Annotated[
        list[str],
        typer.Option(metavar="KEY=VALUES", help="A,B,C or FROM..TO[:COUNT][:log]. Repeat it for a grid."),
    ] = [],
    search: Annotated[
        str | None,
        typer.Option(metavar="KEY=FROM..TO", help="Bisect for the value at which the run starts to fail."),
    ] = None,
    draws: Annotated[
        int | None, typer.Option("--random", metavar="N", help="Draw N random points instead of the grid.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Run each point with N seeds.")] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="FRACTION", help="Relative tolerance of --search.")
    ] = 0.01,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The sweep directory. By default, one in runs/.",
            callback=validate_output_path,
        ),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Worker count. By default, one per core.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Kill a run after this many seconds without progress.")
    ] = 300.0,
    junit: JunitOption = None,
    overrides: OverridesOption = [],
    as_json: JsonOption = False,
) -> None:
    """Run a bench over many values of its keys. The same command resumes it."""
    logging.getLogger("distributed.client").disabled = True  # its tracebacks duplicate the error message
    try:
        with open_progress_bar() as on_progress:
            summary = sweep(
                bench,
                vary,
                search=search,
                draws=draws,
                seeds=seeds,
                tolerance=tolerance,
                overrides=overrides,
                out=out,
                jobs=jobs,
                scheduler=scheduler,
                timeout=timeout,
                progress=on_progress,
            )
    except SweepInterrupted as interrupted:
        summary, exit_code = interrupted.summary, SIGNAL_EXIT_BASE + SIGINT
    else:
        failure_code = EXIT_BAD_INPUT if "invalid" in summary["outcomes"] else EXIT_REJECTED
        exit_code = EXIT_SUCCESS if summary["passed"] else failure_code
    print(json.dumps(summary) if as_json else format_sweep_summary(summary))
    if as_json and exit_code:
        print(f"hil: {summary['headline']}. {summary['reason'] or ''}".strip(), file=sys.stderr)
    if junit:
        save_text(junit, Path(summary["folder"], JUNIT_FILE).read_text(encoding="utf-8"))
    raise typer.Exit(exit_code)
