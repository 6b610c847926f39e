"""Rise time, overshoot and settling time of a setpoint step, predicted or measured in a run."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.learning.result import StepResponse
from hil_controller.storage.run_reader import Run

type StepComparison = dict[str, dict[str, float | None]]  # StepMetrics, "predicted" and perhaps "measured"

RISE_LEVELS = 0.1, 0.9  # of the step
SETTLING_BAND = 0.05  # of the step
MAX_STEP_SAMPLES = 1 << 18  # bounds the memory of a measured step
MEASURED_DURATION_RATIO = 2.0  # to the predicted step's duration, so that a slower response still settles


@dataclass(frozen=True)
class StepMetrics:
    """A time, in seconds, is None if the response did not get there."""

    rise_time: float | None
    overshoot: float  # fraction of the step
    settling_time: float | None


@dataclass(frozen=True)
class MeasuredStep:
    """A state's response to a setpoint change, as deviations from the previous setpoint."""

    start_s: float
    amplitude: float
    times: Floats  # seconds from `start_s`
    values: Floats


def compute_step_metrics(times: Floats, values: Floats, amplitude: float) -> StepMetrics:
    """Evaluate the response `values` to a step from 0 to `amplitude` at time 0. NaN values are ignored."""
    is_valid = np.isfinite(values)
    times, response = times[is_valid], values[is_valid] / amplitude
    start, end = (np.flatnonzero(response >= level) for level in RISE_LEVELS)
    settled_index = np.flatnonzero(np.abs(response - 1) > SETTLING_BAND).max(initial=-1) + 1
    return StepMetrics(
        rise_time=float(times[end[0]] - times[start[0]]) if len(end) else None,
        overshoot=float(response.max(initial=1.0) - 1),
        settling_time=float(times[settled_index]) if settled_index < len(times) else None,
    )


def list_setpoint_changes(run: Run, state: str) -> list[tuple[float, float]]:
    """Return (time in seconds, setpoint) for each change of `state`, after its first setpoint at time -inf."""
    changes = [(-np.inf, run.header.setpoint[run.header.states.index(state)])]
    for event in run.events:
        if (setpoint := event.data.get("setpoints", {}).get(state, changes[-1][1])) != changes[-1][1]:
            changes.append((event.time_ns * 1e-9, setpoint))
    return changes


def compare_step_metrics(run: Run, predictions: Iterable[StepResponse]) -> dict[str, StepComparison]:
    """Return the `predicted` metrics of each state, and the `measured` ones if its setpoint changed in `run`."""
    metrics = {}
    for step in predictions:
        if step.kind == "setpoint" and step.amplitude and (name := step.channel) in step.outputs:
            times, values = np.array(step.times, dtype=float), np.array(step.outputs[name], dtype=float)
            metrics[name] = {"predicted": asdict(compute_step_metrics(times, values, step.amplitude))}
            if response := find_measured_step(run, name, times[-1]):
                metrics[name]["measured"] = asdict(
                    compute_step_metrics(response.times, response.values, response.amplitude)
                )
    return metrics


def find_measured_step(run: Run, state: str, predicted_duration_s: float) -> MeasuredStep | None:
    """Return the first setpoint change of `state` after operating began, at most up to the next change."""
    index, operating_start_s = run.header.states.index(state), run.get_phase_start("operate")
    max_duration_s = MEASURED_DURATION_RATIO * predicted_duration_s
    changes = [*list_setpoint_changes(run, state), (np.inf, np.nan)]
    for (_, initial), (start_s, final), (next_s, _) in zip(changes, changes[1:], changes[2:]):
        if operating_start_s is not None and start_s > operating_start_s:
            end_s = min(
                next_s, run.operate_end_s, start_s + min(max_duration_s, MAX_STEP_SAMPLES / run.header.rate)
            )
            times, values = _read_window(run, index, start_s, end_s)
            return (
                MeasuredStep(start_s, final - initial, times - start_s, values - initial)
                if len(times)
                else None
            )
    return None


def _read_window(run: Run, state_index: int, start_s: float, end_s: float) -> tuple[Floats, Floats]:
    times, values = [np.empty(0)], [np.empty(0)]
    for chunk in run.pieces():
        is_inside = (chunk.times >= start_s) & (chunk.times < end_s)
        times.append(chunk.times[is_inside])
        values.append(chunk.states[is_inside, state_index])
        if chunk.times[-1] >= end_s:
            break
    return np.concatenate(times), np.concatenate(values)
