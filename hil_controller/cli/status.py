"""The state of a running bench as plain text: for `hil status`, and as the log of a service."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import QueueListener
from queue import SimpleQueue

from hil_controller.cli.options import escape_control_characters
from hil_controller.common.live_status import LiveStatus
lazy from hil_controller.messages import Event, Message, PlantStatus

LOG_FORMAT, LOG_TIME_FORMAT = "%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%S%z"
STATUS_LOG_PERIOD_NS = 60_000_000_000
LEVEL_BY_EVENT_KIND = {"fault": logging.ERROR} | dict.fromkeys(
    ["fallback", "restart", "death", "garbage"], logging.WARNING
)


def format_live_status(status: LiveStatus) -> str:
    """Return one line for each field, and one for each value."""
    progress = f", {status.progress:.0%} done" if 0.005 < status.progress < 1 else ""
    fields = [("phase", f"{status.phase}{progress}")]
    if status.ticks:
        fields += [
            ("time", f"{status.time:.1f} s"),
            ("loop", f"{status.mode}, policy {status.policy_version}"),
            ("ticks", f"{status.ticks:,}, {status.missed:,} missed"),
        ]
    if status.fault:
        fields.append(("fault", status.fault))
    for name, value in status.values.items():
        setpoint = f"  setpoint {status.setpoints[name]:.6g}" if name in status.setpoints else ""
        fields.append((name, f"{value:<12.6g}{setpoint}".rstrip()))
    width = max(len(label) for label, _ in fields)
    return escape_control_characters("\n".join(f"{label:{width}}  {text}" for label, text in fields))


@contextmanager
def open_service_log() -> Iterator[Callable[[Message], None]]:
    """Yield a message callback that logs each event, and the loop's counts once a minute, to stderr.

    A thread writes the lines, so that a full pipe does not block the launcher.
    """
    records, handler = SimpleQueue[logging.LogRecord](), logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(LOG_FORMAT, LOG_TIME_FORMAT))
    next_status_ns = STATUS_LOG_PERIOD_NS

    def log_line(level: int, time_ns: int, text: str) -> None:
        line = f"{max(0, time_ns) * 1e-9:9.1f} s  {escape_control_characters(' '.join(text.split()))}"
        records.put(logging.LogRecord("hil", level, "", 0, line, None, None))

    def log_message(message: Message) -> None:
        nonlocal next_status_ns
        if isinstance(message, Event):
            level = LEVEL_BY_EVENT_KIND.get(message.kind, logging.INFO)
            prefix = "" if message.text.startswith(message.kind) else f"{message.kind}: "
            log_line(level, message.time_ns, prefix + message.text)
        elif isinstance(message, PlantStatus) and message.time_ns >= next_status_ns:
            next_status_ns, rig = message.time_ns + STATUS_LOG_PERIOD_NS, message.rig
            counts = f"{rig.tick_count} ticks, {rig.missed_tick_count} missed"
            text = f"status: {message.phase}, {rig.mode.name.lower()}, policy {rig.version}, {counts}"
            log_line(logging.INFO, message.time_ns, text)

    with QueueListener(records, handler):
        yield log_message
