"""Learning for trajectories: fits the inverse dynamics to the data that a model was identified from."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil
from typing import Self

import numpy as np
from msgspec import structs

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.problem import ClockCorrection, LearningProblem, PolicyRejectedError
from hil_controller.control.signal_layout import State
from hil_controller.identification import identify
from hil_controller.identification.state_space import identify_state_space
from hil_controller.identification.state_space_result import StateSpaceIdentification
from hil_controller.learning.analysis import convert_operating_point
from hil_controller.learning.result import LearningResult
from hil_controller.learning.structure import Attempt
from hil_controller.signals.time_series import Recording, TimeSeries
from hil_controller.synthesis.inverse_kernel import LinearInverse, design_kernel
from hil_controller.synthesis.load_model import (
    LoadModel,
    compute_loads,
    extract_nonlinear_terms,
    fit_load_model,
)
from hil_controller.synthesis.operating_points import (
    OperatingPointSet,
    compute_half_ranges,
    compute_limit_half_ranges,
)
from hil_controller.synthesis.sampled_data import apply_clock_correction
from hil_controller.synthesis.trajectory_models import list_frozen_models
from hil_controller.verification.trajectory_checks import check_trajectory
from hil_drivers.control_law import to_rows
from hil_drivers.errors import InputError
from hil_drivers.inverse_model import ActuatorCurve, InverseModel

MAX_UNREQUESTED_SENSORS = 6  # a larger rig gets an inverse model only if its bench has a trajectory
DESIGN_MODEL_COUNT = 5  # frozen-time models that the feedback is tuned on; each adds to the tuning's time
BLOCK_TICKS, MAX_BLOCK_COUNT = 1 << 14, 8  # evenly spaced blocks of a long log; they bound the fit's time
SAMPLES_PER_TICK = 4  # of a held input, whose mean over the tick covers a fractional clock offset
# A second identification doubles the learning time. It runs below this fit (1 - NRMSE), if the nonlinear loads exceed
# this fraction of a control's standard deviation.
MIN_SUFFICIENT_FIT, MIN_NONLINEAR_LOAD = 0.97, 0.02
MIN_LINEARIZED_FIT = 0.9  # the same bound where the weak form's loads are already subtracted
FIT_PER_STATE = 0.01  # in the choice between the two, a state must add this much
MIN_CURVE_SLOPE = 1e-3  # makes a dead zone invertible


@dataclass(frozen=True)
class TrackingData:
    """A linear model, and recordings that the clock corrections align with it, its delays included."""

    problem: LearningProblem
    recordings: Sequence[Recording]
    model: StateSpaceModel  # from the effects of the controls, and the measured disturbances
    clock_corrections: Sequence[Mapping[str, ClockCorrection]]
    curves: tuple[ActuatorCurve, ...]

    @classmethod
    def from_state_space(
        cls,
        problem: LearningProblem,
        recordings: Sequence[Recording],
        identification: StateSpaceIdentification,
    ) -> Self:
        curves = tuple(
            _build_curve(problem.layout.control_names.index(name), curve.commands, curve.effects)
            for name, curve in identification.input_curves.items()
        )
        return cls(problem, recordings, identification.model, identification.clock_corrections, curves)

    @classmethod
    def from_weak_form(cls, recordings: Sequence[Recording], point_set: OperatingPointSet) -> Self:
        """The weak form's clock corrections also remove the delays, which are restored here."""
        problem, identification = point_set.problem, point_set.identification
        model, layout = convert_operating_point(point_set), problem.layout
        delays = dict(zip(layout.channel_names, [*model.output_delays, *-model.input_delays]))
        corrections = [
            {
                name: structs.replace(each, offset=each.offset - delays.get(name, 0.0))
                for name, each in clocks.items()
            }
            for clocks in identification.clock_corrections
        ]
        curves = tuple(
            _build_curve(j, each.commands, each.effects / each.compute_gain(model.input_offset[j]))
            for j, each in identification.input_nonlinearities.by_control.items()
        )
        if padding := (0, len(problem.disturbances)) if problem.disturbances else None:
            B = np.hstack([model.B, point_set.design_model.D])
            model = replace(model, B=B, input_delays=np.pad(model.input_delays, padding))
        return cls(problem, recordings, model, corrections, curves)

    def build_inverse_model(self, filters_s: Sequence[float]) -> InverseModel | None:
        """Return the inverse model for these time constants of the derived rates, or None if the data are too short."""
        if self._fit is None:
            return None
        (inverse, load), layout = self._fit, self.problem.layout
        kernel, lookahead_ticks = design_kernel(inverse, layout, filters_s)
        n, m = layout.state_count, layout.control_count
        output_map = np.eye(n + m, dtype=int)[[*layout.measured_indices, *range(n, n + m)]]
        return InverseModel(
            tracked_indices=tuple(layout.measured_indices[k] for k in inverse.tracked),
            state_indices=tuple(range(n)),
            kernel=tuple(map(to_rows, kernel)),
            lookahead_ticks=lookahead_ticks,
            scales=load.scales,
            terms=load.terms,
            weights=to_rows(load.weights @ output_map),
            lead_ticks=tuple((load.lead_ticks @ output_map).tolist()),
            curves=self.curves,
        )

    def subtract_nonlinear_loads(self, *, includes_friction: bool) -> list[Recording] | None:
        """Return the recordings with controls that would move a linear plant alike; None if they hardly differ.

        The subtracted loads vanish at rest at the setpoint, so the steady control there is unchanged.
        """
        layout, rate = self.problem.layout, self.problem.rate
        duration_s = sum(np.ptp(each.series[layout.channel_names[0]].times) for each in self.recordings)
        if self._fit is None or duration_s * rate > BLOCK_TICKS * MAX_BLOCK_COUNT:
            return None
        inverse, load = self._fit
        load = extract_nonlinear_terms(load, includes_friction=includes_friction)
        sensors = [layout.measurements[k] for k in inverse.tracked]
        rest_loads = compute_loads(inverse, load, np.tile([each.setpoint for each in sensors], (3, 1)))[0]
        curves, recordings, is_significant = {curve.control_index: curve for curve in self.curves}, [], False
        for recording, clocks in zip(self.recordings, self.clock_corrections):
            aligned = [
                apply_clock_correction(recording.series[each.name], clocks.get(each.name)) for each in sensors
            ]
            times_s = np.arange(aligned[0].times[0], aligned[0].times[-1], 1 / rate)
            positions = [
                np.interp(times_s, each.times[is_finite], each.values[is_finite])
                for each in aligned
                if (is_finite := np.isfinite(each.values)).any()
            ]
            if len(positions) < len(sensors) or len(times_s) < 3:
                return None
            loads = compute_loads(inverse, load, np.column_stack(positions)) - rest_loads
            series = dict(recording.series)
            for j, name in enumerate(layout.control_names):
                output, commands = layout.measurement_count + j, series[name].values
                load_times_s = (
                    apply_clock_correction(series[name], clocks.get(name)).times
                    + load.lead_ticks[output] / rate
                )
                changes = np.interp(load_times_s, times_s[1:-1], loads[:, output])
                is_significant |= bool(changes.std() > MIN_NONLINEAR_LOAD * np.nanstd(commands))
                curve = curves.get(j)
                values = (
                    curve.compute_commands(curve.compute_effects(commands) - changes)
                    if curve
                    else commands - changes
                )
                series[name] = TimeSeries(series[name].times, values)
            recordings.append(replace(recording, series=series))
        return recordings if is_significant else None

    @cached_property
    def _fit(self) -> tuple[LinearInverse, LoadModel] | None:
        layout, tables = self.problem.layout, self._resample_recordings()
        if not tables:
            return None
        half_ranges, y_count = compute_half_ranges(np.vstack(tables)), layout.measurement_count
        control_scale = compute_limit_half_ranges(
            [control.limit for control in layout.controls], half_ranges[y_count:][: layout.control_count]
        )
        tracked = _select_tracked_measurements(self.problem)
        inverse = LinearInverse(self.model, self.problem.rate, tracked, half_ranges[:y_count], control_scale)
        load = fit_load_model(inverse, tables)
        return load and (inverse, load)

    def _resample_recordings(self) -> list[Floats]:
        """Return gap-free tables with a row for each tick: the measurements, then the mean effect of each input."""
        layout, period_s, blocks = self.problem.layout, 1 / self.problem.rate, []
        for recording, clocks in zip(self.recordings, self.clock_corrections):
            series = [
                apply_clock_correction(recording.series[name], clocks.get(name))
                for name in layout.channel_names
            ]
            start_s, end_s = series[0].times[[0, -1]]
            tick_count = int((end_s - start_s) / period_s)
            edges = np.linspace(0, tick_count, ceil(tick_count / BLOCK_TICKS) + 1).astype(int)
            blocks += [(series, start_s, first, end) for first, end in pairwise(edges)]
        tables, y_count = [], layout.measurement_count
        for series, start_s, first, end in blocks[:: ceil(len(blocks) / MAX_BLOCK_COUNT) or 1]:
            times_s = start_s + period_s * np.arange(first, end)
            input_times_s = (
                times_s[:, None] + period_s * (np.arange(SAMPLES_PER_TICK) + 0.5) / SAMPLES_PER_TICK
            ).ravel()
            inputs = [each.interpolate(input_times_s, zero_order_hold=True) for each in series[y_count:]]
            for curve in self.curves:
                inputs[curve.control_index] = curve.compute_effects(inputs[curve.control_index])
            table = np.column_stack(
                [each.interpolate(times_s, zero_order_hold=False) for each in series[:y_count]]
                + [each.reshape(-1, SAMPLES_PER_TICK).mean(axis=1) for each in inputs]
            )
            edges = np.flatnonzero(np.diff(np.isfinite(table).all(axis=1), prepend=False, append=False))
            tables += [table[low:high] for low, high in edges.reshape(-1, 2)]
        return tables


def identify_along_trajectory(
    problem: LearningProblem, recordings: Sequence[Recording]
) -> StateSpaceIdentification:
    """Identify a state-space model, with linearizations along the trajectories among its operating points.

    A linear model imitates strong nonlinear loads with spurious states and a wide error bound, which slow the
    feedback. The plant is then identified again without those loads, and the better fit is kept.
    """
    try:
        identification, sufficient_fit = identify_state_space(problem, recordings), MIN_SUFFICIENT_FIT
    except PolicyRejectedError:
        if not (linearized := _linearize_by_weak_form(problem, recordings)):
            raise
        identification, sufficient_fit = identify_state_space(problem, linearized), MIN_LINEARIZED_FIT
    if identification.fit.min() < sufficient_fit:
        identification = _refine_identification(problem, recordings, identification)
    data = TrackingData.from_state_space(problem, recordings, identification)
    inverse = data.build_inverse_model([0.0] * len(problem.states))
    if inverse is None:
        return identification
    frozen = list_frozen_models(inverse, data.model, problem.states, problem.rate, DESIGN_MODEL_COUNT)
    return replace(
        identification,
        operating_point_models=(*identification.operating_point_models, *frozen.values()),
    )


def _refine_identification(
    problem: LearningProblem, recordings: Sequence[Recording], identification: StateSpaceIdentification
) -> StateSpaceIdentification:
    """Identify again without the nonlinear loads that `identification` leaves, and return the better of the two."""
    data = TrackingData.from_state_space(problem, recordings, identification)
    if linearized := data.subtract_nonlinear_loads(includes_friction=bool(identification.friction)):
        with suppress(PolicyRejectedError):
            refined = identify_state_space(problem, linearized)
            refined = replace(refined, friction=identification.friction or refined.friction)
            return max(
                identification, refined, key=lambda each: each.fit.min() - FIT_PER_STATE * each.model.order
            )
    return identification


def _linearize_by_weak_form(
    problem: LearningProblem, recordings: Sequence[Recording]
) -> list[Recording] | None:
    """Subtract the nonlinear loads where no linear model fits. A bench without rates is assumed to list positions."""
    if not problem.layout.rate_indices:
        rates = (State(name=f"d({each.name})/dt", rate_of=each.name, derived=True) for each in problem.states)
        problem = structs.replace(problem, states=(*problem.states, *rates), Q=None, initial_gain=None)
    try:
        point_set = OperatingPointSet.from_identification(
            problem, recordings, identify(problem, recordings), None
        )
    except PolicyRejectedError, InputError:
        return None
    return TrackingData.from_weak_form(recordings, point_set).subtract_nonlinear_loads(
        includes_friction=False
    )


def add_tracking(
    result: LearningResult, problem: LearningProblem, recordings: Sequence[Recording], attempt: Attempt
) -> LearningResult:
    """Add the inverse model to the policy, and reject a policy that cannot follow the problem's trajectories.

    A small rig gets the model also without a trajectory, so that its policy can be deployed on one.
    """
    policy, is_requested = (
        result.policy,
        any(state.trajectory or state.acceleration for state in problem.states),
    )
    is_small = problem.layout.measurement_count <= MAX_UNREQUESTED_SENSORS
    if not (policy and (is_requested or (is_small and result.is_usable))):
        return result
    if attempt.plant:
        data = TrackingData.from_state_space(problem, recordings, attempt.plant.identification)
    elif attempt.point_set:
        data = TrackingData.from_weak_form(recordings, attempt.point_set)
    else:
        return result
    policy = structs.replace(policy, inverse_model=data.build_inverse_model(policy.filters))
    try:
        if result.accepted:
            check_trajectory(policy, problem.states, problem.controls)
    except PolicyRejectedError as error:
        verdict = structs.replace(policy.verdict, accepted=False, reason=str(error))
        policy = structs.replace(policy, verdict=verdict)
        result = structs.replace(
            result, accepted=False, reason=str(error), needs_more_data=error.needs_more_data
        )
    return structs.replace(result, policy=policy)


def _select_tracked_measurements(problem: LearningProblem) -> list[int]:
    """Choose at most one measurement for each control: those that are regulated, or else the positions."""
    measurements = problem.layout.measurements
    candidates = [k for k, state in enumerate(measurements) if state.is_regulated] or [
        k for k, state in enumerate(measurements) if not state.rate_of
    ]
    candidates.sort(
        key=lambda k: (
            not measurements[k].trajectory,
            not measurements[k].integral,
            bool(measurements[k].rate_of),
        )
    )
    return sorted(candidates[: len(problem.controls)])


def _build_curve(control_index: int, commands: Floats, effects: Floats) -> ActuatorCurve:
    """Make the effects strictly increasing."""
    increasing = np.maximum.accumulate(effects - MIN_CURVE_SLOPE * commands) + MIN_CURVE_SLOPE * commands
    return ActuatorCurve(control_index, tuple(commands.tolist()), tuple(increasing.tolist()))
