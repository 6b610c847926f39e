"""Commands that read logs, run directories and policy files."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hil_controller.cli.options import ConfigOption, JsonOption, OverridesOption
from hil_controller.common.files import check_output_suffix
lazy from hil_controller.bench.loading import load_bench
lazy from hil_controller.bench.offline import identify, learn
lazy from hil_controller.cli.output import run_and_exit
lazy from hil_controller.control.policy import Policy
lazy from hil_controller.reporting.run_report import write_run_report
lazy from hil_controller.storage.c_export import export_c
lazy from hil_controller.storage.csv_log import write_log
lazy from hil_controller.storage.mat_export import export_mat
lazy from hil_controller.storage.run_directory import POLICY_FILE, REPORT_FILE
lazy from hil_controller.storage.run_reader import Run
lazy from hil_controller.sweeps.report import write_sweep_report
lazy from hil_controller.sweeps.results import PLAN_FILE

LogsArgument = Annotated[
    list[Path], typer.Argument(metavar="LOG...", help="Log files or run directories, pooled.")
]
ReportOption = Annotated[
    Path | None, typer.Option(metavar="PAGE", help="Write the analysis here as HTML, also after a rejection.")
]

app = typer.Typer()


class ExportFormat(StrEnum):
    CSV = "csv"
    C = "c"
    MAT = "mat"


@app.command("learn")
def learn_from_logs(
    logs: LogsArgument,
    config: ConfigOption,
    out: Annotated[
        Path | None, typer.Option(metavar="POLICY", help="Write the policy here, unless it is rejected.")
    ] = None,
    report: ReportOption = None,
    overrides: OverridesOption = [],
    as_json: JsonOption = False,
) -> None:
    """Learn a policy from logs."""
    run_and_exit(lambda: learn(logs, load_bench(config, overrides), out=out, report=report), as_json=as_json)


@app.command("identify")
def identify_from_logs(
    logs: LogsArgument,
    config: ConfigOption,
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Write the model here as JSON, if it is valid.")
    ] = None,
    report: ReportOption = None,
    overrides: OverridesOption = [],
    as_json: JsonOption = False,
) -> None:
    """Identify and validate a model from logs, and design no controller."""
    run_and_exit(
        lambda: identify(logs, load_bench(config, overrides), out=out, report=report), as_json=as_json
    )


@app.command("export")
def export_data(
    source: Annotated[
        Path, typer.Argument(metavar="RUN|POLICY", help="A run directory, or for C and MAT a policy file.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="The CSV or MAT file, or for C a directory or NAME.c. By default, in the working directory.",
        ),
    ] = None,
    format: Annotated[ExportFormat, typer.Option(case_sensitive=False)] = ExportFormat.CSV,
) -> None:
    """Write a run as CSV, or a policy as self-contained C or for MATLAB."""
    if format is not ExportFormat.CSV:
        policy = Policy.load(source / POLICY_FILE if source.is_dir() else source)
        if format is ExportFormat.C:
            print(*export_c(policy, out or Path("policy")), sep="\n")
        else:
            out = out or Path("policy.mat")
            check_output_suffix(out, ".mat")
            export_mat(policy, out)
            print(out)
        return
    run, out = Run(source), out or Path(f"{source.resolve().name}.csv")
    check_output_suffix(out, ".csv")
    write_log(out, run.aligned_pieces())


@app.command("report")
def write_report(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A run or sweep directory, complete or not.")
    ],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, report.html in DIR.")] = None,
) -> None:
    """Write a self-contained HTML report of a run or a sweep."""
    out = out or directory / REPORT_FILE
    check_output_suffix(out, ".html")
    if (directory / PLAN_FILE).is_file():
        write_sweep_report(directory, out)
    else:
        write_run_report(Run(directory), out)
    print(out)
