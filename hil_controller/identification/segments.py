"""Resampling of recordings: the grid step, and segments short enough for one offset and one drift per channel.

The clock parameters `tau` of a segment have shape (2, channel count), in steps. Channel c is evaluated at

    t + tau[0, c] + tau[1, c] * ramp(t),

where t is the time from the segment's midpoint, and the ramp goes from -1 at its start to 1 at its end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hil_controller.common.arrays import Booleans, Floats, Indices
from hil_controller.control.problem import PolicyRejectedError
from hil_controller.identification.options import WINDOW_HALF_WIDTH, WINDOW_STRIDE, IdentificationOptions
from hil_controller.identification.preprocessing import (
    ChannelSpline,
    Plateaus,
    compute_standard_deviation,
    estimate_time_scale,
    fit_channel_spline,
    mark_creep,
    slice_series,
)
from hil_controller.identification.weak_form import (
    STENCIL_RADIUS,
    EquationLayout,
    average_windows,
    differentiate,
    erode_mask,
)
from hil_controller.signals.time_series import Recording

type Interval = tuple[float, float]  # start and end, in seconds


@dataclass(frozen=True)
class DataSegment:
    """An interval of one recording, with a spline for each channel."""

    layout: EquationLayout
    recording_index: int
    is_synchronized: bool
    midpoint_s: float
    times: Floats  # the grid, in steps from the midpoint
    splines: Sequence[ChannelSpline]

    @cached_property
    def ramp(self) -> Floats:
        return np.asarray(self.times / self.times[-1])

    def compute_timestamps(self, tau: Floats) -> Floats:
        """Return the time of each grid point on each channel's clock, shape (channel, step)."""
        return np.asarray(self.times + tau[0, :, None] + tau[1, :, None] * self.ramp)

    def evaluate_variables(self, tau: Floats) -> Floats:
        """Return [x; u; d], shape (variable, step). A derived rate is per step, not per second."""
        layout, timestamps = self.layout, self.compute_timestamps(tau)
        channels = np.array([spline.evaluate(times) for spline, times in zip(self.splines, timestamps)])
        values = channels[layout.source_channels]
        for position in layout.differentiated_indices:
            values[layout.rate_indices[position]] = differentiate(values[position])
        return values

    def compute_valid_mask(self, tau: Floats) -> Booleans:
        """Return where there are data, shape (channel, step)."""
        pairs = zip(self.splines, self.compute_timestamps(tau))
        return np.array([spline.valid_mask[spline.find_nearest_knots(times)] for spline, times in pairs])

    def compute_complete_mask(self, tau: Floats) -> Booleans:
        """Return the steps at which every channel has data."""
        return np.asarray(self.compute_valid_mask(tau).all(axis=0))

    def compute_stiction_mask(self, tau: Floats) -> Booleans:
        """Return the steps at which any measurement shows stiction."""
        pairs = zip(self.splines, self.compute_timestamps(tau))
        masks = [spline.stiction_mask[spline.find_nearest_knots(times)] for spline, times in pairs]
        return np.asarray(np.any(masks, axis=0))


@dataclass(frozen=True)
class SegmentGrid:
    """All the segments, concatenated. Its clock parameters `tau` have shape (clock model, 2, channel).

    Synchronized segments share clock model 0, since only the rig's latency remains in them. Every other segment
    has a separate clock model.
    """

    layout: EquationLayout
    segments: Sequence[DataSegment]
    step_s: float
    options: IdentificationOptions

    @cached_property
    def segment_clocks(self) -> Indices:
        """The clock model of each segment."""
        keys = [-1 if segment.is_synchronized else index for index, segment in enumerate(self.segments)]
        return np.unique(keys, return_inverse=True)[1]

    @cached_property
    def window_clocks(self) -> Indices:
        """The clock model of each window."""
        step_clocks = np.repeat(self.segment_clocks + 0.0, [len(segment.times) for segment in self.segments])
        return np.asarray(np.rint(average_windows(step_clocks)).astype(np.intp))

    @cached_property
    def ramp(self) -> Floats:
        """The drift ramp at each window."""
        return average_windows(np.concatenate([segment.ramp for segment in self.segments]))

    @cached_property
    def noise_rms(self) -> Floats:
        """The measurement noise of each variable; 0 for inputs and derived rates."""
        noise_rms = np.zeros(len(self.layout.variable_names))
        for channel, state in enumerate(self.layout.measured_indices):
            variances = [segment.splines[channel].noise_rms ** 2 for segment in self.segments]
            noise_rms[state] = np.sqrt(np.mean(variances))
        return noise_rms

    @cached_property
    def variable_units(self) -> Floats:
        """The factor from each variable's physical unit to its unit here, where a derived rate is per step."""
        units = np.ones(len(self.layout.variable_names))
        for position in self.layout.differentiated_indices:
            units[self.layout.rate_indices[position]] = units[position] * self.step_s
        return units

    def select_clock(self, clock: int) -> SegmentGrid:
        """Return the grid of the segments that use one clock model."""
        segments = [segment for segment, index in zip(self.segments, self.segment_clocks) if index == clock]
        return SegmentGrid(self.layout, segments, self.step_s, self.options)

    def get_first_segment(self, clock: int) -> DataSegment:
        return self.select_clock(clock).segments[0]

    def evaluate_variables(self, tau: Floats) -> Floats:
        """Return [x; u; d], shape (variable, step)."""
        pairs = zip(self.segments, tau[self.segment_clocks])
        return np.hstack([segment.evaluate_variables(parameters) for segment, parameters in pairs])

    def compute_valid_steps(self, tau: Floats) -> Booleans:
        """Return the mask of the steps at which every variable has a value and a derivative."""
        radius = STENCIL_RADIUS + bool(self.layout.differentiated_indices)
        pairs = zip(self.segments, tau[self.segment_clocks])
        return np.hstack([erode_mask(s.compute_complete_mask(parameters), radius) for s, parameters in pairs])

    def compute_valid_windows(self, tau: Floats) -> Booleans:
        """Return the mask of the windows that contain no gap and nearly no stiction."""
        pairs = zip(self.segments, tau[self.segment_clocks])
        is_stuck = np.hstack([segment.compute_stiction_mask(parameters) for segment, parameters in pairs])
        is_complete = average_windows((~self.compute_valid_steps(tau)).astype(float)) == 0
        is_moving = average_windows(is_stuck.astype(float)) <= self.options.segments.max_stiction_fraction
        return np.asarray(is_complete & is_moving)


def select_grid_step(
    layout: EquationLayout, recordings: Sequence[Recording], options: IdentificationOptions
) -> float:
    """Return the step in seconds, such that a window resolves the fastest motion that the inputs cause.

    Raises PolicyRejectedError if the data are too short for that motion.
    """
    limits, measurement_count = options.segments, layout.measurement_count
    lengths = [len(recording.series[layout.channel_names[0]].times) for recording in recordings]
    channels = [recordings[int(np.argmax(lengths))].series[name] for name in layout.channel_names]
    time_scales = np.array([estimate_time_scale(series) for series in channels])
    time_scales[layout.source_channels[list(layout.differentiated_indices)]] /= (
        2  # a rate has a wider spectrum
    )
    state_scale, input_scale = time_scales[:measurement_count].min(), time_scales[measurement_count:].min()
    time_scale = np.clip(input_scale, state_scale / limits.max_input_bandwidth_ratio, state_scale)
    duration_s = sum(lengths) * channels[0].period
    if duration_s < limits.min_duration_time_scales * time_scale:
        raise PolicyRejectedError(
            f"{duration_s:.3g} s of data is too short for motion with a time scale of {time_scale:.3g} s; "
            "record for longer, or excite higher frequencies",
            needs_more_data=True,
        )
    half_width_s = min(
        limits.window_time_scales * time_scale,
        duration_s / limits.target_window_count * WINDOW_HALF_WIDTH / WINDOW_STRIDE,
    )
    for series in channels[:measurement_count]:
        slip_length = Plateaus(
            series.values[np.isfinite(series.values)], options.preprocessing
        ).median_slip_length
        half_width_s = min(half_width_s, slip_length * series.period / limits.min_slip_half_widths)
    max_period_s = max(series.period for series in channels[:measurement_count])
    return float(max(half_width_s, limits.min_samples_per_half_width * max_period_s) / WINDOW_HALF_WIDTH)


@dataclass(frozen=True)
class Segmenter:
    """Divides one recording into segments."""

    layout: EquationLayout
    recording: Recording
    recording_index: int
    step_s: float
    options: IdentificationOptions

    def select_intervals(self) -> list[Interval]:
        """Return the intervals of the segments. Of a long recording, evenly spaced excited ones are selected."""
        limits, series = self.options.segments, self.recording.series
        times = series[self.layout.channel_names[0]].times
        duration_s = times[-1] - times[0]
        length_s = duration_s / np.ceil(duration_s / (limits.max_segment_length * self.step_s))
        chunks = np.split(times, 1 + np.flatnonzero(np.diff((times[:-1] - times[0]) // length_s)))
        min_length_s = limits.min_segment_length * self.step_s
        intervals = [(float(t[0]), float(t[-1])) for t in chunks if t[-1] - t[0] >= min_length_s]
        if len(intervals) <= 1:
            return intervals
        controls = [series[name] for name in self.layout.control_names]
        excitation = np.array(
            [
                [compute_standard_deviation(slice_series(u, interval)) for u in controls]
                for interval in intervals
            ]
        )
        is_excited = (excitation >= limits.min_excitation_fraction * excitation.max(axis=0)).any(axis=1)
        excited = np.flatnonzero(is_excited)
        selected = np.unique(
            np.rint(np.linspace(0, len(excited) - 1, limits.max_segment_count)).astype(np.intp)
        )
        return [intervals[index] for index in excited[selected]]

    def build_segment(self, interval: Interval, offsets: Floats) -> DataSegment | None:
        """Return the segment, or None if a channel lacks data. `offsets` are approximate, in steps."""
        layout, step_s, limits = self.layout, self.step_s, self.options.segments
        midpoint_s, splines = (interval[0] + interval[1]) / 2, []
        margins = np.array([-limits.segment_margin, limits.segment_margin])
        for channel, name in enumerate(layout.channel_names):
            start_s, end_s = np.add(interval, step_s * (offsets[channel] + margins))
            series = slice_series(self.recording.series[name], (start_s, end_s))
            timestamps = series.times[np.isfinite(series.values)]
            if len(timestamps) < 2 or timestamps[-1] - timestamps[0] < limits.min_segment_length * step_s / 2:
                return None
            spline = fit_channel_spline(
                (series.times - midpoint_s) / step_s,
                series.values,
                self.options.preprocessing,
                zero_order_hold=channel >= layout.measurement_count,
            )
            splines.append(spline)
        for position, rate in layout.rate_indices.items():
            channel = layout.source_channels[rate]
            values = splines[channel].coefficients
            speeds = differentiate(values) if position in layout.differentiated_indices else values
            splines[channel] = mark_creep(splines[channel], speeds, self.options.preprocessing)
        step_count = int((interval[1] - interval[0]) / step_s) // WINDOW_STRIDE * WINDOW_STRIDE
        times = np.linspace(1 - step_count, step_count - 1, step_count) / 2
        return DataSegment(
            layout, self.recording_index, self.recording.is_synchronized, midpoint_s, times, splines
        )
