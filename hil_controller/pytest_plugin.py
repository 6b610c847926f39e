"""The `bench` fixture. Every pytest session imports this module, so it imports the package lazily."""

from argparse import ArgumentError
from collections.abc import Generator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pytest

lazy from hil_controller.bench.handle import Handle, start
lazy from hil_controller.bench.loading import load_bench
lazy from hil_controller.bench.result import Result
lazy from hil_controller.bench.runner import run
lazy from hil_controller.config.loader import BenchSource, parse_override
lazy from hil_controller.control.policy import Policy
lazy from hil_controller.reporting.run_report import write_run_report
lazy from hil_controller.storage.run_directory import REPORT_FILE
lazy from hil_controller.sweeps.report import write_sweep_report
lazy from hil_controller.sweeps.runner import sweep
lazy from hil_drivers.errors import InputError

type Changes = Mapping[str, Any] | None

HAS_FAILED_KEY = pytest.StashKey[bool]()
OPTIONS: dict[str, dict[str, Any]] = {
    "realtime": {"action": "store_true", "help": "run benches in real time, not virtual time"},
    "port": {"metavar": "PORT", "help": "run benches on the board at this serial port"},
    "out": {"metavar": "DIR", "help": "keep every run directory here, with its report"},
    "set": {"metavar": "KEY=VALUE", "action": "append", "help": "override a key of every bench"},
}


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """Add the --hil-* options after the suite's conftest files, so that a suite keeps an option that it defines."""
    # Until the options exist, pytest takes their values for test paths, and would look for conftest files there.
    paths = early_config.known_args_namespace.file_or_dir
    value_flags = {f"--hil-{name}" for name, keywords in OPTIONS.items() if "metavar" in keywords}
    for flag, value in pairwise(args):
        if flag in value_flags and value in paths:
            paths.remove(value)
    try:
        return (yield)
    finally:
        group = parser.getgroup("hil", "the bench fixture")
        for name, keywords in OPTIONS.items():
            with suppress(ArgumentError, ValueError):
                group.addoption(f"--hil-{name}", dest=f"hil_controller_{name}", **keywords)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Record a test's failure, so that the runs that it started get a report."""
    report = yield
    if report.failed:
        item.stash[HAS_FAILED_KEY] = True
    return report


def _get_option(request: pytest.FixtureRequest, name: str) -> Any:
    """Return the value of --hil-NAME; None if it is not given, or if the suite defines that option."""
    return request.config.getoption(f"hil_controller_{name}", None)


class BenchFixture:
    """Runs benches as the --hil-* options specify. A bench file's path is relative to the test's file.

    A report is written for a failed run, and with --hil-out for every run.
    """

    def __init__(self, request: pytest.FixtureRequest, directory: Path) -> None:
        self.port: str | None = _get_option(request, "port")
        self.virtual = not (self.port or _get_option(request, "realtime"))
        self._always_report = bool(_get_option(request, "out"))
        self._request, self._directory, self._run_numbers = request, directory, count(1)

    def run(self, source: BenchSource, changes: Changes = None) -> Result:
        """Run a bench with the dotted keys in `changes` overridden. Return its result, passed or not."""
        bench = load_bench(self._resolve_path(source), self._merge_overrides(changes))
        out = self._allocate_run_directory()
        result = run(bench, virtual=self.virtual, port=self.port, out=out, report=self._always_report)
        if result.run and not (result.summary["passed"] or self._always_report):
            write_run_report(result.run)
        return result

    def check(self, source: BenchSource, changes: Changes = None) -> Result:
        """As `run`, and fail the test unless the run met all its expectations."""
        result = self.run(source, changes)
        if not result.summary["passed"]:
            reasons = [check["text"] for check in result.summary["expectations"] if not check["passed"]]
            report_file = Path(result.summary["folder"], REPORT_FILE)
            pytest.fail("\n".join([*reasons, f"see {report_file}"]), pytrace=False)
        return result

    def start(
        self, source: BenchSource, changes: Changes = None, *, policy: Policy | str | Path | None = None
    ) -> Handle:
        """Start a bench as `hil_controller.start` does, and return its handle. It stops at the end of the test."""
        bench = load_bench(self._resolve_path(source), self._merge_overrides(changes))
        handle = start(
            bench,
            self._resolve_path(policy),
            virtual=self.virtual,
            port=self.port,
            out=self._allocate_run_directory(),
            report=self._always_report,
        )
        self._request.addfinalizer(partial(self._finish_handle, handle))
        return handle

    def limit(self, source: BenchSource, search: str, changes: Changes = None) -> float:
        """Return the passing value of "key=FROM..TO" that is furthest from FROM. Always uses virtual time."""
        out = self._allocate_run_directory()
        summary = sweep(
            self._resolve_path(source),
            search=search,
            overrides=self._merge_overrides(changes),
            out=out,
            report=self._always_report,
        )
        if summary["limit"] is None:
            message = f"{summary['headline']}: {summary['reason']}\nsee {write_sweep_report(out)}"
            pytest.fail(message, pytrace=False)
        return float(summary["limit"])

    def _finish_handle(self, handle: Handle) -> None:
        has_test_failed = self._request.node.stash.get(HAS_FAILED_KEY, False)
        try:
            result = handle.stop()
        except InputError:
            if has_test_failed:  # an error in user code left no result, and has failed the test
                return
            raise
        if result.run and (has_test_failed or not result.summary["passed"]) and not self._always_report:
            write_run_report(result.run)

    def _resolve_path[T](self, source: T) -> T | Path:
        if isinstance(source, str | Path) and (file := self._request.path.parent / source).is_file():
            return file
        return source

    def _merge_overrides(self, changes: Changes) -> dict[str, Any]:
        return dict(map(parse_override, _get_option(self._request, "set") or ())) | dict(changes or {})

    def _allocate_run_directory(self) -> Path:
        return self._directory / str(next(self._run_numbers))


@pytest.fixture
def bench(request: pytest.FixtureRequest, tmp_path: Path) -> BenchFixture:
    """Runs hil benches in virtual time, or as --hil-realtime or --hil-port specify."""
    output_directory = _get_option(request, "out")
    parent = request.config.invocation_params.dir / output_directory if output_directory else tmp_path
    parent.mkdir(parents=True, exist_ok=True)
    return BenchFixture(request, Path(mkdtemp(prefix=f"{tmp_path.name}-", dir=parent)))
