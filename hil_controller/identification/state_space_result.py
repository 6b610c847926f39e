"""The result of `identify_state_space`. Signals are in the rig's units, time in seconds, frequency in rad/s."""

from dataclasses import dataclass

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import Complexes, StateSpaceModel
from hil_controller.control.problem import ClockCorrection


@dataclass(frozen=True)
class FrequencyUncertainty:
    """Bounds on |G_true - G_model| of the sampled plant. Arrays are indexed by frequency, output and input.

    The grid is logarithmic and ends at the Nyquist frequency of the loop. A bound is inf where the data say nothing.
    """

    angular_frequencies: Floats
    bound: Floats  # covers a lightly damped mode that the model lacks; use it for robust stability
    parametric_bound: Floats  # holds only if the model's structure is right; never above `bound`
    error_estimate: Complexes  # the best estimate of G_true - G_model
    excited_bands: tuple[tuple[float, float], ...]  # for each input, where `bound` is under half of |G_model|


@dataclass(frozen=True)
class InputCurve:
    """A static nonlinearity: the plant receives effect(u) in place of u, in the units of u.

    At the model's `input_offset` the effect equals the command. A smooth curve has slope 1 there; a piecewise linear
    one (a dead zone, a saturation) has slope 1 on average over the data, or less if its steepest would exceed 1.5.
    """

    commands: Floats  # increasing; spans the data
    effects: Floats

    def compute_effect(self, commands: Floats) -> Floats:
        """Interpolate the curve, and continue it with slope 1 outside the data."""
        return np.asarray(commands + np.interp(commands, self.commands, self.effects - self.commands))


@dataclass(frozen=True)
class CoulombFriction:
    """Friction that acts like -level * sign(rate of `output`) added to `control`."""

    output: str
    control: str
    level: float  # in the control's unit; has the sign of the gain from the control to the output's rate


@dataclass(frozen=True)
class ValidationSeries:
    """The longest contiguous segment, for a plot. Arrays have a row for each time."""

    times: Floats
    inputs: Floats
    measured: Floats
    simulated: Floats  # each sample comes from parameters that were fitted without it
    horizon: float  # of the prediction, in seconds; inf for a free simulation


@dataclass(frozen=True)
class StateSpaceIdentification:
    """An identified plant. Outputs are the sensed states; inputs are the controls, then the sensed disturbances."""

    output_names: tuple[str, ...]
    input_names: tuple[str, ...]
    model: StateSpaceModel
    ensemble: tuple[StateSpaceModel, ...]  # models that the data allow; their orders and bases may differ
    operating_point_models: tuple[StateSpaceModel, ...]  # at the ends of the setpoint range; empty if linear
    uncertainty: FrequencyUncertainty
    noise_rms: Floats  # white noise of each sensor, with quantization
    quantization_step: Floats  # of each sensor; 0 if its values lie on no uniform grid
    fit: Floats  # 1 - NRMSE of each output on held-out data
    validation: ValidationSeries
    clock_corrections: tuple[
        dict[str, ClockCorrection], ...
    ]  # for each recording; excludes the model's delays
    is_delay_verified: bool  # time probes, or feedback in the log, show that no delay is a clock offset
    is_delay_ambiguous: bool  # a clock offset may hide dead time: clocks are separate or shown to be off
    friction: tuple[CoulombFriction, ...]
    input_curves: dict[str, InputCurve]
    sample_period: float  # of the data
    sample_count: int
