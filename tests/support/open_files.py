"""Simulates a caller that has many files open."""

import os
from contextlib import ExitStack, contextmanager

from hil_controller.common.processes import reserve_file_descriptors


@contextmanager
def hold_open_files(count):
    """Keep `count` descriptors open, so that each new descriptor has a number of at least `count`."""
    reserve_file_descriptors(count + 64)
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield
