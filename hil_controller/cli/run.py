"""Commands that run a bench, or send a command to a running one."""

import sys
import time
from contextlib import closing, suppress
from math import inf
from pathlib import Path
from typing import Annotated, Unpack

import typer
lazy import msgspec

from hil_controller.cli.options import (
    BaudOption,
    BenchArgument,
    ConfigOption,
    JsonOption,
    JunitOption,
    OverridesOption,
    RunArgument,
    parse_assignments,
    validate_output_path,
)
from hil_drivers.errors import InputError
lazy from hil_controller.bench.loading import load_bench
lazy from hil_controller.bench.result import Result
lazy from hil_controller.bench.runner import RunOptions, deploy, run
lazy from hil_controller.cli.output import open_live_view, run_and_exit
lazy from hil_controller.cli.status import format_live_status, open_service_log
lazy from hil_controller.config.loader import find_bench_file, list_presets, validate_table
lazy from hil_controller.config.sections import FaultTable
lazy from hil_controller.messages import ReferenceCommand
lazy from hil_controller.runtime.commands import CommandClient, RunNotActiveError

STOP_POLL_PERIOD_S = 0.05

VirtualOption = Annotated[
    bool, typer.Option("--virtual", help="Run in virtual time: one process, deterministic.")
]
PortOption = Annotated[str | None, typer.Option(help="Run on the board at this serial port.")]
ZeroOption = Annotated[
    bool, typer.Option("--zero", help="Zero the encoders: the rig is at rest at each state's `initial`.")
]
LockstepOption = Annotated[
    bool,
    typer.Option("--lockstep", help="Simulate the plant on the host, and run only the policy on the board."),
]
RunDirectoryOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="The run directory. By default, a new one in runs/.",
        callback=validate_output_path,
    ),
]

app = typer.Typer()


@app.command("run")
def run_bench(
    bench: BenchArgument = "manipulator",
    virtual: VirtualOption = False,
    port: PortOption = None,
    baud: BaudOption = None,
    zero: ZeroOption = False,
    lockstep: LockstepOption = False,
    out: RunDirectoryOption = None,
    overrides: OverridesOption = [],
    junit: JunitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Explore, learn, verify and operate. With a [controller] table, test that controller instead."""
    _execute_run(
        None,
        bench,
        overrides,
        junit,
        as_json,
        virtual=virtual,
        port=port,
        baud=baud,
        zero=zero,
        lockstep=lockstep,
        out=out,
    )


@app.command("deploy")
def deploy_policy(
    policy: Annotated[Path, typer.Argument(metavar="POLICY", help="A policy file.")],
    config: ConfigOption,
    duration: Annotated[
        str | None,
        typer.Option(metavar="S", help="Seconds, or inf to run until Ctrl-C. By default, phases.operate."),
    ] = None,
    virtual: VirtualOption = False,
    port: PortOption = None,
    baud: BaudOption = None,
    zero: ZeroOption = False,
    lockstep: LockstepOption = False,
    out: RunDirectoryOption = None,
    overrides: OverridesOption = [],
    junit: JunitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a saved policy on the rig."""
    overrides = [*overrides, f"phases.operate={duration}"] if duration else overrides
    _execute_run(
        policy,
        config,
        overrides,
        junit,
        as_json,
        virtual=virtual,
        port=port,
        baud=baud,
        zero=zero,
        lockstep=lockstep,
        out=out,
    )


@app.command("set")
def set_setpoints(
    run_directory: RunArgument,
    setpoints: Annotated[list[str], typer.Argument(metavar="STATE=VALUE...", help="For example, angle=0.5")],
) -> None:
    """Change the setpoints of a running bench."""
    command = ReferenceCommand(setpoints=parse_assignments(setpoints))
    with closing(CommandClient(run_directory)) as client:
        client.send_command(command)


@app.command("status")
def show_status(run_directory: RunArgument, as_json: JsonOption = False) -> None:
    """Show the phase, the loop's state, and the latest values of a running bench."""
    with closing(CommandClient(run_directory)) as client:
        status = client.get_status()
    print(msgspec.json.encode(status).decode() if as_json else format_live_status(status))


@app.command("stop")
def stop_bench(
    run_directory: RunArgument,
    lower: Annotated[
        bool,
        typer.Option(
            "--lower", help="End the operate phase, and lower a held load before the outputs go safe."
        ),
    ] = False,
) -> None:
    """Set the safe outputs of a running bench, and end the run. Returns once the outputs are safe."""
    with closing(CommandClient(run_directory)) as client:
        if not lower:
            client.stop_run()
            return
        client.end_run()
        with suppress(RunNotActiveError):
            while client.get_status().phase != "done":
                time.sleep(STOP_POLL_PERIOD_S)


@app.command("inject")
def inject_fault(
    run_directory: RunArgument,
    channel: Annotated[str, typer.Argument(metavar="CHANNEL")],
    step: Annotated[
        str | None, typer.Option(metavar="TIME", help="Step its clock, for example by 20ms.")
    ] = None,
    drift_ppm: Annotated[float | None, typer.Option(help="Add drift to its clock.")] = None,
    jitter: Annotated[
        str | None, typer.Option(metavar="TIME", help="Add this RMS jitter to its clock.")
    ] = None,
    latency: Annotated[str | None, typer.Option(metavar="TIME", help="Delay its values.")] = None,
    loss: Annotated[float | None, typer.Option(help="Drop this fraction of its values.")] = None,
    stuck: Annotated[bool, typer.Option("--stuck", help="Freeze its value.")] = False,
    rho: Annotated[
        float | None, typer.Option(help="Apply a logarithmic quantizer with this density.")
    ] = None,
    resolution: Annotated[
        float | None, typer.Option(help="Apply a uniform quantizer with this step.")
    ] = None,
    death: Annotated[bool, typer.Option("--death", help="Stop its node from publishing.")] = False,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="Remove the fault after this time.")
    ] = None,
) -> None:
    """Inject a fault into a running bench."""
    uniform_quantizer = None if resolution is None else {"kind": "uniform", "step": resolution}
    fields = {
        "step": step,
        "drift_ppm": drift_ppm,
        "jitter": jitter,
        "death": death or None,
        "latency": latency,
        "loss": loss,
        "stuck": stuck or None,
        "quantizer": uniform_quantizer if rho is None else {"kind": "log", "rho": rho},
    }
    fields = {key: value for key, value in fields.items() if value is not None}
    if not fields:
        raise InputError("inject: no fault option was given; give one, such as --step 20ms")
    table = validate_table(FaultTable, fields | {"channel": channel, "duration": duration}, "inject")
    with closing(CommandClient(run_directory)) as client:
        client.send_command(table.build_model())


@app.command("presets")
def show_presets(
    name: Annotated[
        str | None, typer.Argument(help="Print this preset, as a template for a bench file.")
    ] = None,
) -> None:
    """List the presets, or print one."""
    if name:
        print(find_bench_file(name).read_text(encoding="utf-8"), end="")
        return
    for preset, file in list_presets().items():
        print(f"{preset:12} {file.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


def _execute_run(
    policy: Path | None,
    source: str,
    overrides: list[str],
    junit: Path | None,
    as_json: bool,
    **options: Unpack[RunOptions],
) -> None:
    bench = load_bench(source, overrides)
    is_unbounded = bench.phases.operate == inf
    is_logged = not (options.get("virtual") or sys.stderr.isatty()) and (is_unbounded or not as_json)

    def run_with_live_view() -> Result:
        with open_service_log() if is_logged else open_live_view(bench.name) as on_message:
            options["watch"] = on_message
            return deploy(policy, bench, **options) if policy else run(bench, **options)

    run_and_exit(run_with_live_view, as_json=as_json, is_unbounded=is_unbounded, junit=junit)
