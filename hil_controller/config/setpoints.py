"""The tables that a state's `setpoint` may be: a sine, or a column of a file."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.config.fields import (
    CASE_INSENSITIVE,
    KIND_DISCRIMINATOR,
    ConfigError,
    ConfigTable,
    ExistingFile,
    Positive,
)
from hil_controller.signals.time_series import TimeSeries
from hil_controller.signals.trajectory import SineTrajectory, TableTrajectory
from hil_controller.storage.log_format import LogFormat
from hil_drivers.errors import InputError
lazy from hil_controller.storage.csv_log import read_log

SETUP_ONLY_IMPORTS = ("read_log",)  # a real-time process need not resolve it

MAX_TABLE_ROWS = 200_000  # the table is sent to the nodes, and stored in the policy file
MAX_START_RATIO = 100.0  # of the first time to the duration; above it, the times are absolute timestamps
MAX_CLOSURE_ERROR = 0.01  # of a repeated table's range; allows for rounded values


class SineSetpointTable(ConfigTable):
    kind: Literal["sine"]
    offset: float = 0.0
    amplitude: float
    frequency: Positive  # Hz
    phase: float = 0.0  # rad

    def build_trajectory(self, unit: str) -> SineTrajectory:
        return SineTrajectory(self.offset, self.amplitude, self.frequency, self.phase)


class FileSetpointTable(ConfigTable):
    kind: Literal["table"]
    file: ExistingFile
    column: str
    time: str = "time"  # name of the time column
    repeat: bool = False

    def build_trajectory(self, unit: str) -> TableTrajectory:
        """Read the file, and convert a column that is labelled with another unit to `unit`."""
        try:
            times, values = self._read_columns(unit)
        except InputError as error:
            raise ConfigError("setpoint.file", str(error)) from None
        if len(times) > MAX_TABLE_ROWS:
            message = f"{self.file} has {len(times)} rows, and the maximum is {MAX_TABLE_ROWS}; resample it"
            raise ConfigError("setpoint.file", message)
        if self.repeat and abs(values[-1] - values[0]) > MAX_CLOSURE_ERROR * np.ptp(values):
            message = (
                f"the last row of {self.column} is {values[-1]:g}; it must equal the first, {values[0]:g}"
            )
            raise ConfigError("setpoint.repeat", message)
        return TableTrajectory(tuple(times), tuple(values), self.repeat)

    def _read_columns(self, unit: str) -> tuple[list[float], list[float]]:
        """Return the times in seconds, and the values. Dates and absolute timestamps count from the first row."""
        log_format = LogFormat(time=self.time, units={self.column: unit} if unit else {}, is_complete=True)
        first, *others = read_log(self.file, {self.column: self.column}, log_format)
        if others:
            raise InputError(f"{self.file}: the times must increase from row to row")
        series = first.series[self.column]
        times, is_finite = series.times - series.times[0], np.isfinite(series.values)
        if len(cells := self._read_time_cells()) > 1:
            self._check_row_order(cells)
            start, span = cells.min(), np.ptp(cells)
            if abs(start) < MAX_START_RATIO * span:
                times += start * times[-1] / span
        return times[is_finite].tolist(), series.values[is_finite].tolist()

    def _read_rows(self, column: str) -> TimeSeries:
        """Return the numbers of a column against their row index."""
        (recording,) = read_log(
            self.file, {column: column}, LogFormat(time="\0", sample_period=1.0, is_complete=True)
        )
        return recording.series[column]

    def _read_time_cells(self) -> Floats:
        """Return the time of each row with a value, as written; empty if the times are dates."""
        try:
            times, values = self._read_rows(self.time), self._read_rows(self.column)
        except InputError:
            return np.empty(0)
        return np.asarray(times.values[np.isin(times.times, values.times) & np.isfinite(times.values)])

    def _check_row_order(self, time_cells: Floats) -> None:
        """The log reader sorts the rows and keeps the first of each time, which would turn a step into a ramp."""
        if (is_backward := np.diff(time_cells) < 0).any():
            raise InputError(
                f"{self.file}: the times must increase, and {time_cells[is_backward.argmax() + 1]:g} does not"
            )
        values = self._read_rows(self.column).values
        if (
            len(values) == len(time_cells)
            and (is_step := (np.diff(time_cells) == 0) & (np.diff(values) != 0)).any()
        ):
            raise InputError(
                f"{self.file}: {self.column} has two values at time {time_cells[is_step.argmax()]:g}; write a ramp, "
                "or give steps as setpoint = [[time, value], ...]"
            )


def copy_setpoint_files(states: Mapping[str, Any], directory: Path) -> None:
    """Copy the file of each table setpoint into `directory`, and make `states`, a dumped [states] table, name it."""
    copies: dict[str, str] = {}
    for setpoint in (state["setpoint"] for state in states.values()):
        if isinstance(setpoint, dict) and (source := setpoint.get("file")):
            if source not in copies:
                copies[source] = f"setpoints_{len(copies) + 1}{''.join(Path(source).suffixes[-2:])}"
                shutil.copyfile(source, directory / copies[source])
            setpoint["file"] = copies[source]


TrajectoryTable = Annotated[SineSetpointTable | FileSetpointTable, KIND_DISCRIMINATOR, CASE_INSENSITIVE]
