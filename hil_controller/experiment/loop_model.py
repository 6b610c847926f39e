"""Linear models of the loop, and the recording of its signals, for the tests that run in the plant's process.

Time is in ticks and frequency in radians per tick. This module needs only NumPy.
"""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from hil_controller.common.arrays import Floats
from hil_controller.control.controller import build_controller_state_space
from hil_controller.control.estimator import RateEstimator
from hil_controller.control.signal_layout import State, list_measured_indices
from hil_controller.experiment.context import RigContext, RigCoroutine
from hil_controller.messages import DeploymentPlan, SampledPlant
from hil_drivers.control_law import ControlLaw, Limits
from hil_drivers.errors import RigError
from hil_drivers.rig import Mode

type Complexes = NDArray[np.complex128]

ACKNOWLEDGE_TIMEOUT_S = 2.0  # for a rig to report a loaded law; it covers a table upload on a slow link
UNBOUNDED_SHIFT = 1e30  # of a reference from the setpoint; finite in float32


def linearize_law(law: ControlLaw, limits: Limits) -> tuple[Floats, Floats, Floats, Floats]:
    """Return A, B, C and D from the measurements to the controls, for a law without terms or an observer."""
    period_s, integral_gain = 1 / limits.rate_hz, np.array(law.integral_gain)
    has_integrator = integral_gain.any(axis=1)
    estimator = RateEstimator(limits.derived_from, period_s, law.filter_s).get_state_space()
    K = np.hstack([law.gain, np.eye(len(law.bias))[:, has_integrator]])
    return build_controller_state_space(estimator, K, integral_gain[has_integrator], period_s)


def remove_reference_bounds(law: ControlLaw, states: Sequence[State]) -> ControlLaw:
    """Return `law`, which has no terms, such that the reference of each regulated state starts at its measurement."""
    shifts = np.array([0.0] * len(states) + [UNBOUNDED_SHIFT * state.is_regulated for state in states])
    return replace(law, low=tuple((-shifts).tolist()), high=tuple(shifts.tolist()))


def compute_controller_response(matrices: Sequence[ArrayLike], frequencies: Floats) -> Complexes:
    """Return C (z I - A)^-1 B + D for the matrices (A, B, C, D), indexed by frequency, output and input."""
    A, B, C, D = (np.asarray(matrix, float) for matrix in matrices)
    if not len(A):
        return np.tile(D.astype(complex), (len(frequencies), 1, 1))
    z = np.exp(1j * frequencies)[:, None, None]
    return np.asarray(C @ np.linalg.solve(z * np.eye(len(A)) - A, B[None]) + D)


def compute_plant_response(plant: SampledPlant, frequencies: Floats) -> Complexes:
    """Return the response including the delays, indexed by frequency, measurement and control."""
    delays = np.add.outer(plant.output_delay_ticks, plant.input_delay_ticks)
    response = compute_controller_response((plant.A, plant.B, plant.C, 0.0 * delays), frequencies)
    return np.asarray(response * np.exp(-1j * frequencies[:, None, None] * delays))


def convert_excitation(period: Floats, feedback: Sequence[ArrayLike], plan: DeploymentPlan) -> Floats:
    """Return the excitation that gives the same plant input under `plan`'s policy as `period` does under `feedback`.

    `period` has shape (tick, control), and `feedback` is A, B, C and D from the measurements to the controls. The
    policy must have no observer. The result has zero mean.
    """
    tick_count, identity = len(period), np.eye(period.shape[1])
    spectrum = np.fft.rfft(period, axis=0)
    frequencies = 2 * np.pi * np.arange(1, len(spectrum)) / tick_count
    plant = compute_plant_response(plan.plant, frequencies)
    old_difference, new_difference = (
        identity - compute_controller_response(controller, frequencies) @ plant
        for controller in (feedback, plan.controller)
    )
    plant_input = np.linalg.solve(old_difference, spectrum[1:, :, None])
    spectrum[0], spectrum[1:] = 0.0, (new_difference @ plant_input)[..., 0]
    return np.fft.irfft(spectrum, tick_count, axis=0)


def load_law_and_wait(context: RigContext, law: ControlLaw) -> RigCoroutine[None]:
    """Load `law`, and return once the rig reports its version or a fallback. Raises RigError on a timeout."""
    context.rig.load_law(law)
    deadline_tick = context.tick + context.convert_to_ticks(ACKNOWLEDGE_TIMEOUT_S) + context.block_ticks
    yield context.tick + 1
    while context.state.version != law.version and context.state.mode is not Mode.FALLBACK:
        if context.tick > deadline_tick:
            raise create_acknowledge_error(law.version)
        yield context.tick + 1


def create_acknowledge_error(version: int) -> RigError:
    return RigError(
        f"the rig did not acknowledge policy {version} in {ACKNOWLEDGE_TIMEOUT_S:g} s; check its link"
    )


class SampleWindow:
    """The latest `capacity` ticks of the rig's channels: the measured states, the controls, then any others.

    The column of a continuous position holds its speed, so the first of its samples gives no row.
    """

    def __init__(self, context: RigContext, capacity: int) -> None:
        self._context, self._capacity = context, capacity
        self._times_ns = np.empty(0, np.int64)
        self.rows: Floats = context.frames.values[:0]  # only the complete ones
        self.first_row: Floats | None = None  # since construction
        limits = context.limits
        measured_indices = list_measured_indices(limits.derived_from)
        self._speed_columns = [measured_indices.index(limits.derived_from[i]) for i in limits.speed_indices]
        self._last_sample: tuple[int, Floats] | None = None  # the time in ns, and the continuous positions

    def record(self, coroutine: RigCoroutine[None], should_stop: Callable[[], bool]) -> RigCoroutine[bool]:
        """Run `coroutine` and keep the samples. Returns False if `should_stop` ended it after a poll."""
        for resume_tick in coroutine:
            yield resume_tick
            self.append_frames()
            if should_stop():
                return False
        return True

    def append_frames(self) -> None:
        """Add the samples that have arrived since the coroutine last yielded."""
        frames = self._context.frames
        if not len(frames.times_ns):
            return
        is_complete = np.isfinite(frames.values).all(axis=1)
        rows, times_ns = frames.values[is_complete], frames.times_ns[is_complete]
        if len(rows) and self._speed_columns:
            rows, times_ns = self._differentiate_positions(rows, times_ns)
        if len(rows):
            self.first_row = rows[0] if self.first_row is None else self.first_row
            self.rows = np.concatenate([self.rows, rows])[-self._capacity :]
            self._times_ns = np.concatenate([self._times_ns, times_ns])[-self._capacity :]

    def _differentiate_positions(
        self, rows: Floats, times_ns: NDArray[np.int64]
    ) -> tuple[Floats, NDArray[np.int64]]:
        rate_hz, positions = self._context.limits.rate_hz, rows[:, self._speed_columns]
        last_time_ns, last_positions = self._last_sample or (times_ns[0], positions[0])
        self._last_sample = times_ns[-1], positions[-1]
        tick_counts = np.rint(np.diff(times_ns, prepend=last_time_ns) * 1e-9 * rate_hz)
        increments = np.diff(positions, axis=0, prepend=[last_positions])
        rows[:, self._speed_columns] = increments * rate_hz / np.maximum(tick_counts, 1)[:, None]
        return rows[tick_counts > 0], times_ns[tick_counts > 0]

    def resample_rows(self, tick_count: int | None = None) -> tuple[Floats, float]:
        """Return a row for each of the last `tick_count` ticks, or for all, and the fraction that was interpolated."""
        ticks = np.rint((self._times_ns - self._times_ns[-1]) * 1e-9 * self._context.limits.rate_hz)
        grid = np.arange(1 - tick_count if tick_count else ticks[0], 1)
        rows = np.column_stack([np.interp(grid, ticks, column) for column in self.rows.T])
        return rows, 1 - np.count_nonzero(ticks >= grid[0]) / len(grid)
