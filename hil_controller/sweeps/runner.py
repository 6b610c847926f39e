"""Execution and resumption of a sweep.

The sweep directory holds the plan, and one line for each case as it finishes. That suffices to resume.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO

import msgspec
from filelock import FileLock, Timeout

from hil_controller.bench.loading import create_bench_loader
from hil_controller.config.bench import Bench
from hil_controller.config.loader import BenchSource, Overrides, parse_override
from hil_controller.storage.run_directory import (
    REPORT_FILE,
    SUMMARY_FILE,
    check_directory_empty,
    save_text,
    translate_write_errors,
    write_json,
)
from hil_controller.sweeps.executors import SweepExecutor, open_dask_executor, open_local_executor
from hil_controller.sweeps.plan import (
    BenchFactory,
    CaseResult,
    Point,
    SweepPlan,
    prepare_plan,
    serialize_bench,
)
from hil_controller.sweeps.report import render_sweep_report, write_heat_map
from hil_controller.sweeps.results import (
    PLAN_FILE,
    ROWS_FILE,
    SweepResults,
    format_set_options,
    read_sweep,
    write_results,
)
from hil_drivers.errors import InputError, RigError

type ProgressCallback = Callable[[int, int, int], None]  # finished cells, all cells, finished runs

DEFAULT_TOLERANCE = 0.01
DEFAULT_TIMEOUT_S = 300.0  # a run reports no progress while it learns, which can take a minute
LOCK_FILE, SCRATCH_DIRECTORY = ".lock", "scratch"


class SweepInterrupted(KeyboardInterrupt):
    """Ctrl-C ended the sweep. `summary` covers the finished cases, which remain stored."""

    def __init__(self, summary: dict[str, Any]) -> None:
        super().__init__()
        self.summary = summary


def sweep(
    bench: BenchSource,
    vary: Iterable[str] = (),
    *,
    search: str | None = None,
    draws: int | None = None,
    seeds: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    overrides: Overrides = (),
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback = lambda finished_count, cell_count, run_count: None,
    report: bool = True,
    timeout: float = DEFAULT_TIMEOUT_S,
) -> dict[str, Any]:
    """Run `bench` in virtual time over many values of its keys, and return what `hil sweep --json` prints.

    Parameters
    ----------
    vary : Axes, each "KEY=A,B,C" or "KEY=FROM..TO[:COUNT][:log]".
    search : "KEY=FROM..TO": in each cell, bisect for the furthest value that passes.
    draws : The number of random cells; by default the full grid.
    seeds : The number of consecutive seeds per cell.
    tolerance : Of the search, relative to the distance from FROM.
    overrides : Key values that apply to every case.
    out : The sweep directory. Cases that it already holds are not repeated.
    jobs, scheduler : The number of local processes, or else the address of a Dask scheduler.
    progress : Called with the counts of finished cells, all cells, and finished runs.
    report : Whether to write report.html and heatmap.svg.
    timeout : Seconds of wall-clock time without progress after which a run is killed, and counts as a fault.
    """
    if jobs is not None and (jobs < 1 or scheduler):
        raise InputError(
            f"--jobs {jobs}: the number of local workers must be at least 1, with no --scheduler"
        )
    if not timeout > 0:
        raise InputError(f"--timeout {timeout:g}: give a positive number of seconds")
    fixed_values = list(
        overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)
    )
    load_with_overrides = create_bench_loader(bench)

    def create_bench(values: dict[str, Any]) -> Bench:
        return load_with_overrides({key: value for key, value in fixed_values if key not in values} | values)

    command = (
        f"{bench.name}.toml" if isinstance(bench, Bench) else str(bench),
        *format_set_options(fixed_values),
    )
    plan = prepare_plan(
        SweepPlan(
            command=command, vary=tuple(vary), draws=draws, seeds=seeds, search=search, tolerance=tolerance
        ),
        create_bench,
    )
    cells = list({repr(cell): cell for cell in plan.cells}.values())  # random draws may repeat
    controller = create_bench({axis.key: axis.values[0] for axis in plan.axes}).controller
    if controller and controller.port:
        if scheduler:
            raise InputError(
                "--scheduler: controller.port serves one run at a time, on this host; omit --scheduler"
            )
        jobs = 1
    directory = Path(out) if out else _select_default_directory(plan)
    with _open_result_log(directory, plan) as log:
        resumed_count = len(log.results)

        def write_outputs() -> dict[str, Any]:
            results = SweepResults(plan, log.results)
            if report:
                write_heat_map(directory, results)
                save_text(directory / REPORT_FILE, render_sweep_report(results))
            return write_results(directory, results) | {"resumed": resumed_count}

        try:
            with (
                open_dask_executor(scheduler, timeout)
                if scheduler
                else open_local_executor(jobs, directory / SCRATCH_DIRECTORY, timeout) as executor
            ):
                _CaseDispatcher(plan, create_bench, log, executor).run_cells(cells, progress)
        except KeyboardInterrupt:
            raise SweepInterrupted(write_outputs()) from None
        return write_outputs()


def _select_default_directory(plan: SweepPlan) -> Path:
    """Reuse this plan's directory only if it is unfinished: the fingerprint cannot cover every file a run reads."""
    directories = (Path(f"runs/{plan.name}-sweep-{plan.fingerprint[:8]}-{number}") for number in count(1))
    return next(
        directory
        for directory in directories
        if not ((directory / SUMMARY_FILE).exists() and SweepResults(*read_sweep(directory)).is_complete)
    )


@dataclass(frozen=True)
class _ResultLog:
    """The open rows.jsonl, and the results in it."""

    directory: Path
    file: BinaryIO  # unbuffered
    results: dict[str, CaseResult]

    def append(self, point: Point, result: CaseResult) -> None:
        line = msgspec.json.encode((repr(point), result)) + b"\n"
        with translate_write_errors(self.directory):
            while line:
                line = line[self.file.write(line) :]
        self.results[repr(point)] = result


@contextmanager
def _open_result_log(directory: Path, plan: SweepPlan) -> Iterator[_ResultLog]:
    """Create or resume `directory`, and lock it. Invalid cases are dropped, so that they are retried."""
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if not (directory / ROWS_FILE).exists():
                check_directory_empty(directory)
            file = stack.enter_context((directory / ROWS_FILE).open("a+b", buffering=0))
            stack.enter_context(FileLock(directory / LOCK_FILE, timeout=0))
        except Timeout:
            raise InputError(
                f"{directory}: a sweep is running there; wait, or use another directory"
            ) from None
        except OSError as error:
            raise InputError(
                f"{directory}: {error.strerror}; specify another directory with --out"
            ) from error
        complete_size = (directory / ROWS_FILE).read_bytes().rfind(b"\n") + 1
        if not complete_size and not (directory / PLAN_FILE).exists():
            write_json(directory / PLAN_FILE, plan)
        stored_plan, results = read_sweep(directory)
        if stored_plan.fingerprint != plan.fingerprint:
            raise InputError(
                f"{directory}: it contains a sweep with other options, or of a bench or files that have changed; "
                "specify a new directory"
            )
        file.truncate(complete_size)
        yield _ResultLog(directory, file, {key: r for key, r in results.items() if r.outcome != "invalid"})


class _CaseDispatcher:
    """Submits the pending points of each cell, and logs the results as they arrive."""

    def __init__(
        self, plan: SweepPlan, create_bench: BenchFactory, log: _ResultLog, executor: SweepExecutor
    ) -> None:
        self._plan, self._create_bench, self._log, self._executor = plan, create_bench, log, executor
        self._futures: dict[str, Any] = {}  # Dask cancels a task whose future is garbage-collected
        self._finished_cases: SimpleQueue[tuple[Point, Point]] = SimpleQueue()  # cell and point

    def run_cells(self, cells: list[Point], report_progress: ProgressCallback) -> None:
        queued_cells = deque(filter(self._get_pending_points, cells))
        finished_count = len(cells) - len(queued_cells)
        while queued_cells or self._futures:
            report_progress(finished_count, len(cells), len(self._log.results))
            if queued_cells and len(self._futures) < self._executor.capacity:
                cell = queued_cells.popleft()
            else:
                cell, point = self._finished_cases.get()
                self._log.append(point, _get_case_result(self._futures.pop(repr(point))))
            finished_count += self._advance_cell(cell)
        report_progress(finished_count, len(cells), len(self._log.results))

    def _get_pending_points(self, cell: Point) -> list[Point]:
        return self._plan.compute_search_state(cell, self._log.results).pending_points

    def _advance_cell(self, cell: Point) -> bool:
        """Submit the next cases of `cell`, and return whether it is finished."""
        while pending_points := self._get_pending_points(cell):
            if not (new_points := [point for point in pending_points if repr(point) not in self._futures]):
                return False
            for point in new_points:
                self._submit_case(cell, point)
        return True

    def _submit_case(self, cell: Point, point: Point) -> None:
        try:
            bench_toml = serialize_bench(self._create_bench(self._plan.get_overrides(point)))
        except InputError as error:
            self._log.append(point, CaseResult("invalid", str(error)))
            return
        future = self._futures[repr(point)] = self._executor.submit(bench_toml)
        future.add_done_callback(lambda _: self._finished_cases.put((cell, point)))


def _get_case_result(future: Any) -> CaseResult:
    try:
        result: CaseResult = future.result()
    except RigError:
        raise
    except CancelledError as error:
        raise RigError(
            "the cluster cancelled a run; check its scheduler, then repeat the command to resume"
        ) from error
    except Exception as error:
        raise RigError(
            f"a worker raised {error!r:.200}; correct that, then repeat the command to resume"
        ) from error
    return result
