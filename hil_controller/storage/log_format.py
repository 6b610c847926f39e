"""Options for reading a log. They are separate from `csv_log` because importing polars is slow."""

from typing import Literal

from msgspec import Struct

type TimeUnit = Literal["s", "ms", "us", "ns", "min", "h"]


class LogFormat(Struct, frozen=True, kw_only=True):
    """The bench file's [log] table, and what the rest of the bench says about the logged channels."""

    time: str = "time"  # name of the time column
    # Of a numeric time column; None: as labelled in the log, or else seconds.
    time_unit: TimeUnit | None = None
    sample_period: float | None = None  # seconds per row, in place of a time column
    columns: tuple[str, ...] | None = None  # the names of all columns, in place of a header
    channel: str | None = None  # long format (one row per sample): the column of channel names
    value: str | None = None  # long format: the column of values
    decimal: Literal[".", ","] | None = None  # disambiguates 1,234
    date_format: str | None = None  # strftime codes; disambiguates 01/02/2024
    scale: dict[str, float] = {}  # by channel: units per logged count

    units: dict[str, str] = {}  # by channel: the unit to convert to
    wraps: dict[str, float | None] = {}  # by measured state: its period, or None if it must not wrap
    controls: tuple[str, ...] = ()  # channels whose value holds until their next sample
    is_complete: bool = False  # the file cannot have been cut off, so its last line needs no terminator
    loop_rate: float | None = None  # Hz; a log that is far slower has a wrong time unit
