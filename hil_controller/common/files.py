"""Atomic file writes, and checks of the output paths that the user specifies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hil_drivers.errors import InputError


def check_output_suffix(path: Path, suffix: str) -> None:
    """Raise InputError if `path` is a non-empty file without `suffix`, such as a bench file or a log."""
    if path.is_file() and path.stat().st_size and path.suffix.lower() != suffix:
        raise InputError(f"{path}: this would overwrite a file of another kind; specify a {suffix} file")


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds.

    It is flushed to disk and closed before the rename, since Windows cannot rename an open file.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def open_output_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """`write_atomically` for a path from the user: follow links, create directories, and raise InputError."""
    try:
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: this is not a plain file; specify the path of a file to write")
        target.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(target) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: cannot write ({error.strerror or error}); specify another path") from None
