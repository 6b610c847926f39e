"""The entry point of the `hil` command."""

import errno
import gc
import os
import sys
from contextlib import closing
from io import TextIOWrapper
from pathlib import Path
from typing import NoReturn

from hil_drivers.errors import InputError, RigError
lazy from hil_controller.cli.application import app
lazy from hil_controller.cli.options import escape_control_characters
lazy from hil_controller.runtime.commands import CommandClient


def main() -> None:
    # The matrices are small, and idle BLAS threads busy-wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for file names that are not valid UTF-8
    try:
        try:
            match sys.argv[1:]:
                case ["stop", run_directory] if not run_directory.startswith("-"):
                    # Importing the command-line parser would triple the time until the outputs are safe.
                    with closing(CommandClient(Path(run_directory))) as client:
                        client.stop_run()
                case _:
                    app(prog_name="hil")
        finally:
            gc.collect()  # closes any file that user code has left open
            gc.freeze()  # the interpreter's exit would make several more collections
            if sys.stdout:
                sys.stdout.flush()
    except (InputError, RigError) as error:
        _exit_with_message(str(error), error.exit_code)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EPIPE):
            raise
        sys.stdout = None  # the interpreter would try to flush it again at exit
        _exit_with_message(f"cannot write the output ({error.strerror})", InputError.exit_code)


def _exit_with_message(message: str, exit_code: int) -> NoReturn:
    print("hil:", escape_control_characters(" ".join(message.split())), file=sys.stderr)
    sys.exit(exit_code)
