"""Entry point of a sweep's worker process: reads one bench per line of stdin, and writes one result per line.

At the end of stdin, whether the sweep closed it or died, the process kills its own process group.
"""

import shutil
import sys
import threading
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import Any, BinaryIO

import msgspec

from hil_controller.bench.loading import validate_bench
from hil_controller.bench.runner import run
from hil_controller.common.processes import ParentPipe, remove_directory_and_exit
from hil_controller.sweeps.plan import CaseResult
from hil_drivers.errors import InputError, RigError

HEARTBEAT_PERIOD_S = 0.25  # of wall-clock time, while the run advances
DEFAULT_METRICS = "cost", "gain_error", "delay_margin"  # recorded in addition to the expectations


def build_case_result(summary: dict[str, Any]) -> CaseResult:
    """Reduce a run's summary. Its first expectation is that the run completed."""
    completion, *checks = summary["expectations"]
    failures = [check["text"] for check in checks if not check["passed"]]
    measures = {check["name"]: check["measured"] for check in checks}
    measures |= {name: summary.get(name) for name in DEFAULT_METRICS}
    return CaseResult(
        summary["outcome"], "; ".join(failures) if completion["passed"] else completion["text"], measures
    )


def run_case(bench_toml: str, run_directory: Path, report_progress: Callable[[], object]) -> CaseResult:
    """Run a serialized bench in virtual time, then delete `run_directory` and unload the user's modules."""
    original_path, next_report_s = sys.path.copy(), 0.0

    def handle_message(message: object) -> None:
        nonlocal next_report_s
        if (now_s := monotonic()) >= next_report_s:
            next_report_s = now_s + HEARTBEAT_PERIOD_S
            report_progress()

    try:
        report_progress()
        bench = validate_bench(tomllib.loads(bench_toml))
        return build_case_result(
            run(bench, virtual=True, out=run_directory, report=False, watch=handle_message).summary
        )
    except InputError as error:
        return CaseResult("invalid", str(error))
    finally:
        shutil.rmtree(run_directory, ignore_errors=True)
        _unload_modules({Path(path) for path in sys.path if path not in original_path})
        sys.path[:] = original_path


def serve_requests(scratch_directory: Path) -> None:
    """Run cases until stdin is closed."""
    parent, requests = ParentPipe(), SimpleQueue[bytes]()
    reader = threading.Thread(
        target=_read_requests, args=[parent.request_stream, requests, scratch_directory], daemon=True
    )
    reader.start()
    while True:
        try:
            reply: CaseResult | str = run_case(
                msgspec.json.decode(requests.get()),
                scratch_directory / "run",
                partial(parent.send_reply, b"null"),
            )
        except RigError as error:
            reply = str(error)
        if not parent.send_reply(msgspec.json.encode(reply)):
            reader.join()


def _unload_modules(directories: set[Path]) -> None:
    """Unload the modules in `directories`, so that their global state does not carry over to the next case."""
    for name, module in list(sys.modules.items()) if directories else ():
        if Path(getattr(module, "__file__", None) or "").parent in directories:
            del sys.modules[name]


def _read_requests(stream: BinaryIO, requests: SimpleQueue[bytes], scratch_directory: Path) -> None:
    for line in stream:
        requests.put(line)
    remove_directory_and_exit(str(scratch_directory))


if __name__ == "__main__":
    serve_requests(Path(sys.argv[1]))
