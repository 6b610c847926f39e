"""The host's time base: a monotonic clock that has the same origin in all processes."""

import time

monotonic_s, monotonic_ns = time.monotonic, time.monotonic_ns
