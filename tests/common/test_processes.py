"""Scheduling priority on systems that do not support it."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from hil_controller.common.processes import request_realtime_priority


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.ENOSYS, errno.EINVAL])
def test_scheduler_error_is_ignored(monkeypatch, error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "sched_setscheduler", raise_error, raising=False)
    with ThreadPoolExecutor(1) as executor:  # the timer slack changes only for the calling thread
        executor.submit(request_realtime_priority).result()
