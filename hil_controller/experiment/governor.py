"""Scales the excitation from the predicted motion of the states, without a model."""

import numpy as np

from hil_controller.common.arrays import Booleans, Floats
from hil_controller.experiment.context import QUEUED_BLOCK_COUNT
from hil_controller.experiment.pulse_test import OperatingEnvelope

# Thresholds of the utilization: the fraction of the distance from the reference to the envelope.
FADE_THRESHOLD = 0.4  # the designed peak; a larger predicted one fades the excitation temporarily
REDUCTION_THRESHOLD = 0.6  # a larger measured one shows a wrong model, and reduces the excitation permanently
# A larger predicted one switches it off; the rest covers the excitation already queued.
CUTOFF_THRESHOLD = 0.8
# Per poll; a state that moves less is held by friction, and is not diverging.
MIN_UTILIZATION_INCREASE = 0.002

# Time constant of the states' running mean; slower than the fade that it controls.
MEAN_FILTER_FADE_TIMES = 2.0
FADE_OUT_RATE_RATIO = 10.0  # to the fade-in rate, so that the fade acts within one excursion
# Of the present excursion's duration; a stabilizing feedback decelerates within it.
BRAKING_TIME_FRACTION = 0.1


class AmplitudeGovernor:
    """Scales the excitation by the predicted excursion, since the response can exceed what the pulses indicated.

    The prediction needs no model: x + v T / pi, where T is the time since the velocity v last changed sign. For a
    sine, its maximum overestimates the peak by about a quarter, at any frequency.
    """

    def __init__(self, envelope: OperatingEnvelope, low: Floats, high: Floats, fade_in_ticks: float) -> None:
        """The reference of the states stays within [`low`, `high`]."""
        self.amplitude_scale = 0.0
        self.utilization = np.zeros(len(low))
        self.needs_reduction = False  # a state is beyond REDUCTION_THRESHOLD and moving outward
        self.is_feedback_unstable = False  # a state accelerates outward although the excitation is off
        self._envelope, self._low, self._high, self._fade_in_ticks = envelope, low, high, fade_in_ticks
        self._errors, self._velocities, self._excursion_ticks, self._speeds_at_cutoff = np.zeros(
            (4, len(low))
        )
        self._running_mean = (low + high) / 2
        self._tick, self._cutoff_poll_count, self._fade_level = 0, 0, 0.0

    def update_scale(self, states: Floats, reference: Floats, tick: int) -> None:
        """Process the rows of `states` since the last call. `tick` counts from the start of the stage."""
        elapsed_ticks, errors = tick - self._tick, states.mean(axis=0) - reference
        velocities = (
            (errors - self._errors) / elapsed_ticks if elapsed_ticks and self._tick else self._velocities
        )
        self._excursion_ticks = elapsed_ticks + self._excursion_ticks * (velocities * self._velocities > 0)
        self._tick, self._errors, self._velocities = tick, errors, velocities
        predicted_states = states + velocities * self._excursion_ticks / np.pi
        utilization = self._envelope.compute_utilization(states, self._low, self._high)
        predicted_utilization = self._envelope.compute_utilization(predicted_states, self._low, self._high)
        is_moving_outward, self.utilization = (
            utilization > self.utilization + MIN_UTILIZATION_INCREASE,
            utilization,
        )
        self.needs_reduction = bool((is_moving_outward & (utilization > REDUCTION_THRESHOLD)).any())
        self._check_feedback(predicted_utilization > CUTOFF_THRESHOLD, is_moving_outward, elapsed_ticks)
        self._update_fade(predicted_states, reference, min(1.0, elapsed_ticks / self._fade_in_ticks))
        cutoff = np.interp(predicted_utilization.max(), (REDUCTION_THRESHOLD, CUTOFF_THRESHOLD), (1.0, 0.0))
        self.amplitude_scale = self._fade_level * float(cutoff)

    def _check_feedback(
        self, is_beyond_cutoff: Booleans, is_moving_outward: Booleans, elapsed_ticks: int
    ) -> None:
        self._cutoff_poll_count = self._cutoff_poll_count + 1 if is_beyond_cutoff.any() else 0
        if self._cutoff_poll_count <= QUEUED_BLOCK_COUNT + 1:  # queued excitation is still being applied
            self._speeds_at_cutoff = np.abs(self._velocities)
        is_accelerating = np.abs(self._velocities) > self._speeds_at_cutoff
        is_overdue = self._cutoff_poll_count * elapsed_ticks > BRAKING_TIME_FRACTION * self._excursion_ticks
        self.is_feedback_unstable = bool(
            (is_beyond_cutoff & is_moving_outward & is_accelerating & is_overdue).any()
        )

    def _update_fade(self, predicted_states: Floats, reference: Floats, fraction: float) -> None:
        """Advance by `fraction` of the fade-in time. A constant offset from the setpoint causes no fade-out."""
        mean = self._running_mean
        self._running_mean = mean = mean + fraction / MEAN_FILTER_FADE_TIMES * (
            reference + self._errors - mean
        )
        low, high = np.minimum(self._low, mean), np.maximum(self._high, mean)
        is_too_large = self._envelope.compute_utilization(predicted_states, low, high).max() > FADE_THRESHOLD
        level = self._fade_level + fraction * (-FADE_OUT_RATE_RATIO if is_too_large else 1.0)
        self._fade_level = min(max(level, 0.0), 1.0)
