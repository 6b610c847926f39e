"""Copies the packaged firmware sources for a board, and compiles the firmware core for the host."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from hil_drivers.errors import InputError, RigError

FIRMWARE_DIRECTORY = Path(str(files("hil_drivers.firmware")))
# For each port: its source directory, and the subdirectory that receives the core.
FIRMWARE_PORTS = {"arduino": ("arduino", "src"), "cortex-m": ("cortex_m", ".")}

# Overrides of hil_sizes.h for the host build: about the maximum that the protocol's fields can address.
HOST_SIZES = {
    "HIL_MAX_STATES": 30,
    "HIL_MAX_CONTROLS": 28,
    "HIL_MAX_SENSORS": 30,
    "HIL_TABLE_BYTES": 60_000,
    "HIL_OBSERVER_VALUES": 192,
    "HIL_TRAJECTORY_VALUES": 16384,
    "HIL_QUEUE_VALUES": 8192,
    "HIL_FRAME_BYTES": 254,
    "HIL_SEND_BYTES": 4096,
}


def copy_firmware_port(port: str, directory: Path) -> None:
    """Copy `port` and the core to the empty `directory`, as an Arduino library or a project for make."""
    source, core = FIRMWARE_PORTS[port]
    try:
        if directory.exists() and any(directory.iterdir()):
            raise InputError(f"{directory}: the directory is not empty; specify a new one")
        shutil.copytree(FIRMWARE_DIRECTORY / source, directory, dirs_exist_ok=True)
        shutil.copytree(FIRMWARE_DIRECTORY / "core", directory / core, dirs_exist_ok=True)
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}; specify a writable directory") from error


@cache
def load_native_library() -> ctypes.PyDLL:
    """Load the core from the user's cache, compiling it if needed. Calls hold the GIL: it is not reentrant."""
    sources = sorted([*FIRMWARE_DIRECTORY.glob("core/*.[ch]"), *FIRMWARE_DIRECTORY.glob("host/*.c")])
    sizes = [f"-D{name}={value}" for name, value in HOST_SIZES.items()]
    command = [*shlex.split(os.environ.get("CC", "cc")), "-std=c99", "-O2", "-shared", "-fPIC", *sizes]
    cache_key = repr((platform.machine(), command, [file.read_bytes() for file in sources]))
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hil"
    library = directory / f"core-{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _compile_library(
            [*command, f"-I{FIRMWARE_DIRECTORY / 'core'}", *(str(s) for s in sources if s.suffix == ".c")],
            library,
        )
    return ctypes.PyDLL(str(library))


def _compile_library(command: list[str], library: Path) -> None:
    if not shutil.which(command[0]):
        raise RigError(
            f"{command[0]}: not found; the firmware core needs a C compiler, so install one or set CC"
        )
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=library.parent) as build_directory:
            temporary_path = Path(build_directory) / library.name
            result = subprocess.run(
                [*command, "-o", str(temporary_path)], capture_output=True, text=True, check=False
            )
            if result.returncode:
                first_error_line = result.stderr.partition("\n")[0]
                raise RigError(
                    f"{command[0]}: cannot compile the firmware core ({first_error_line}); set CC to a C99 compiler"
                )
            temporary_path.replace(library)
    except OSError as error:
        raise RigError(
            f"{library.parent}: {error.strerror}; set XDG_CACHE_HOME to a writable directory"
        ) from error
