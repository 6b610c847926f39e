"""An identified plant and its uncertainty, in the normalized units of `frequency_response`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, pi

import numpy as np
from scipy.linalg import matrix_balance, qr

from hil_controller.common.arrays import Floats
from hil_controller.control.plant_model import StateSpaceModel
from hil_controller.control.problem import LearningProblem, PolicyRejectedError
from hil_controller.control.signal_layout import Control, State
from hil_controller.identification.input_nonlinearity import DEAD_ZONE_GAIN
from hil_controller.identification.state_space import MIN_FAST_POLE
from hil_controller.identification.state_space_result import StateSpaceIdentification
from hil_controller.synthesis.frequency_response import SampledController, build_frequency_grid

# Peak of an unidentified mode over the model's own gain: 1 / (2 zeta) for a damping ratio of 0.02.
MAX_RESONANCE_FACTOR = 25.0
# Where the input has power, the bound on a hidden mode is within this ratio of its median in the excited band. Above
# that band it only extrapolates the effect of a single mode, which two modes can exceed tenfold, and so it is not used.
MAX_NOISE_FLOOR_RATIO = 15.0
# On MAX_RESONANCE_FACTOR there, for an antiresonance or a second mode. A sensor that is not regulated can lie next to a
# mode, with none of the lags that smooth the regulated output.
BLIND_BAND_FACTOR, AUXILIARY_BLIND_BAND_FACTOR = 3.0, 8.0
NEGLIGIBLE_RELATIVE_ERROR = 0.1  # of the gain; a bound this tight shows that the input has power
# Held-out NRMSE. The bound comes from the model's own residuals, so it is widened in proportion to a greater misfit,
# which may be that of a wrong model.
MAX_TRUSTED_MISFIT = 0.3
MIN_MODE_CYCLES = 3.0  # in the record; with fewer, a mode cannot be told from a trend
# Ticks of dead time that clocks may hide, unless the data show that they are further apart.
MAX_CLOCK_OFFSET = 50.0
# From a control's steady value, in half ranges: its swing after a usual load.
DEAD_ZONE_OFFSETS = np.linspace(-0.2, 0.2, 9)
DEAD_ZONE_VARIANT_GAINS = 0.3, 0.1  # of the describing function, at 1.7 and 1.25 half-widths
DELAY_VARIANT_COUNT = 10  # over the range of delays that the data leave open
FINE_POINTS_PER_DECADE = 70  # as on the grid of the error bound
GRID_BELOW_RECORD = 1e3  # the frequency grid starts this far below one radian per record


@dataclass(frozen=True)
class UncertainPlant:
    """The plant from the controls to the measurements, with time in ticks and signals in half ranges."""

    problem: LearningProblem
    identification: StateSpaceIdentification
    model: StateSpaceModel
    operating_point_models: tuple[StateSpaceModel, ...]
    ensemble: tuple[StateSpaceModel, ...]
    output_scale: Floats  # half range of each measurement, in the rig's units
    control_scale: Floats
    regulated: list[int]  # indices of the measurements that follow a setpoint with no steady error

    @classmethod
    def from_identification(
        cls, problem: LearningProblem, identification: StateSpaceIdentification
    ) -> UncertainPlant:
        series, m = identification.validation, len(problem.controls)
        output_scale = _compute_half_ranges(problem.layout.measurements, series.measured)
        control_scale = _compute_half_ranges(problem.controls, series.inputs[:, :m])

        def normalize_model(model: StateSpaceModel) -> StateSpaceModel:
            A, B = model.A / problem.rate, model.B[:, :m] * control_scale / problem.rate
            C = model.C / output_scale[:, None]
            coupled = np.abs(A) + np.outer(np.abs(B).sum(axis=1), np.abs(C).sum(axis=0))
            scale = matrix_balance(coupled, permute=False, separate=True)[1][0]
            scale = scale * np.sqrt(np.linalg.norm(B / scale[:, None]) / np.linalg.norm(C * scale))
            return StateSpaceModel(
                A=A * scale / scale[:, None],
                B=B / scale[:, None],
                C=C * scale,
                input_delays=model.input_delays[:m] * problem.rate,
                output_delays=model.output_delays * problem.rate,
                input_offset=model.input_offset[:m] / control_scale,
                output_offset=model.output_offset / output_scale,
                drift=model.drift / scale / problem.rate,
            )

        plant = cls(
            problem,
            identification,
            normalize_model(identification.model),
            tuple(map(normalize_model, identification.operating_point_models)),
            tuple(map(normalize_model, identification.ensemble)),
            output_scale,
            control_scale,
            [],
        )
        return replace(plant, regulated=_select_regulated_outputs(plant))

    @property
    def models(self) -> tuple[StateSpaceModel, ...]:
        """The nominal model, then those of the other operating points, the ensemble, and the variants."""
        return (
            self.model,
            *self.operating_point_models,
            *self.ensemble,
            *self.gain_variants,
            *self.delay_variants,
        )

    @cached_property
    def gain_variants(self) -> tuple[StateSpaceModel, ...]:
        """The nominal model with the lower gains of each control that operates in a dead zone.

        The describing function of a dead zone takes every value under 1, so a conditionally stable loop has a limit
        cycle. An unstable plant has one under any controller, and gets no variants.
        """
        is_in_dead_zone = np.zeros(len(self.control_scale), bool)
        for j, control in enumerate(self.problem.controls):
            if curve := self.identification.input_curves.get(control.name):
                commands = (self.bias[j] + DEAD_ZONE_OFFSETS) * self.control_scale[j]
                is_in_dead_zone[j] = (
                    np.diff(curve.compute_effect(commands)) < DEAD_ZONE_GAIN * np.diff(commands)
                ).any()
        if not is_in_dead_zone.any() or self.model.poles.real.max() * self.record_length > MIN_FAST_POLE:
            return ()
        return tuple(
            replace(self.model, B=self.model.B * np.where(is_in_dead_zone, gain, 1.0))
            for gain in DEAD_ZONE_VARIANT_GAINS
        )

    @cached_property
    def delay_variants(self) -> tuple[StateSpaceModel, ...]:
        """The nominal model with each other delay that the true loop may have.

        A shift between the logged inputs and outputs counts as delay, but part of it may be the logger's clock.
        """
        identification, model = self.identification, self.model
        if identification.is_delay_verified:
            return ()
        offsets = [[each.offset for each in clocks.values()] for clocks in identification.clock_corrections]
        hidden = max(map(np.ptp, offsets), default=0.0) * self.problem.rate
        if any(each.latency for each in self.problem.layout.channels):
            hidden = 0.0
        elif identification.is_delay_ambiguous:
            hidden = max(hidden, MAX_CLOCK_OFFSET)
        min_change = -(model.input_delays.max() + model.output_delays.max())
        changes = np.linspace(min_change, hidden, min(DELAY_VARIANT_COUNT, ceil(hidden - min_change) + 1))
        return tuple(
            replace(
                model,
                input_delays=np.maximum(model.input_delays + change, 0.0),
                output_delays=np.maximum(
                    model.output_delays + min(model.input_delays.max() + change, 0.0), 0.0
                ),
            )
            for change in changes
        )

    @property
    def noise_rms(self) -> Floats:
        return self.identification.noise_rms / self.output_scale

    @cached_property
    def undithered_steps(self) -> Floats:
        """Each sensor's quantizer step q, times exp(-2 pi^2 sigma^2 / q^2) for the noise sigma that dithers it."""
        steps = self.identification.quantization_step
        dither = np.maximum(
            (self.identification.noise_rms / np.where(steps > 0, steps, np.inf)) ** 2 - 1 / 12, 0.0
        )
        return np.asarray(steps * np.exp(-2 * pi**2 * dither) / self.output_scale)

    @property
    def record_length(self) -> float:
        """The duration of the data, in ticks."""
        return self.identification.sample_count * self.identification.sample_period * self.problem.rate

    @property
    def lowest_frequency(self) -> float:
        return 1 / (GRID_BELOW_RECORD * self.record_length)

    @cached_property
    def fine_grid(self) -> Floats:
        """Frequencies that resolve every model's resonances and the error bound."""
        return build_frequency_grid(self.models, self.lowest_frequency, FINE_POINTS_PER_DECADE)

    @cached_property
    def bias(self) -> Floats:
        """The control that holds the regulated measurements at their setpoints."""
        model, regulated = self.model, self.regulated
        setpoints = (
            np.array([state.setpoint for state in self.problem.layout.measurements]) / self.output_scale
        )
        system = np.block(
            [[model.A, model.B], [model.C[regulated], np.zeros((len(regulated), model.B.shape[1]))]]
        )
        target = np.concatenate([-model.drift, (setpoints - model.output_offset)[regulated]])
        return np.asarray(model.input_offset + np.linalg.lstsq(system, target, rcond=0.0)[0][model.order :])

    @property
    def explored_errors(self) -> Floats:
        """Rows of x - setpoint in the data, in the rig's units. A derived rate is zero."""
        layout, measured = self.problem.layout, self.identification.validation.measured
        errors = measured - [state.setpoint for state in layout.measurements]
        return np.asarray(errors[np.isfinite(errors).all(axis=1)] @ layout.measurement_matrix)

    def normalize_controller(self, controller: SampledController) -> SampledController:
        """Convert a controller from the rig's units."""
        y, u = self.output_scale, self.control_scale[:, None]
        return SampledController(controller.A, controller.B * y, controller.C / u, controller.D * y / u)

    def compute_gains(self, frequency: float) -> Floats:
        """Return the gain to each measurement, as a mean over an octave, which a resonance or a notch does not set."""
        response = self.model.compute_frequency_response(frequency * np.geomspace(0.7, 1.4, 5), 1.0)
        return np.asarray(np.exp(np.log(np.linalg.norm(response, axis=2)).mean(axis=0)))

    def compute_error_bound(self, frequencies: Floats) -> Floats:
        """Return the peak of a mode that the model may lack, by frequency, measurement and control.

        It is the largest that the data could hide, or where they say nothing, the largest that is plausible.
        """
        uncertainty, m = self.identification.uncertainty, len(self.control_scale)
        grid = uncertainty.angular_frequencies / self.problem.rate
        bound = uncertainty.bound[:, :, :m] * self.control_scale / self.output_scale[:, None]
        gain = np.abs(self.model.compute_frequency_response(grid, 1.0))
        # The data do not support a roll-off that begins above the excited band, so assume that of a single lag.
        is_excited = bound < gain
        edge = np.argmax(is_excited * grid[:, None, None], axis=0)[None]
        roll_off = np.minimum(grid[edge] / grid[:, None, None], 1.0)
        envelope = np.maximum(
            gain, np.take_along_axis(gain, edge, axis=0) * roll_off * is_excited.any(axis=0)
        )
        plausible = MAX_RESONANCE_FACTOR * envelope
        # A slower mode than this looks like a trend, which the data cannot bound.
        first = min(np.searchsorted(grid, 2 * pi * MIN_MODE_CYCLES / self.record_length), len(grid) - 1)
        noise_floor = np.ma.median(np.ma.masked_where(~is_excited, bound)[first:], axis=0).filled(np.inf)
        # The bound also grows toward an integrator's pole and at a resonance, but the gain grows with it there.
        is_beyond_data = (
            (grid[:, None, None] > grid[bound.argmin(axis=0)])
            & (bound > MAX_NOISE_FLOOR_RATIO * noise_floor)
            & (bound > NEGLIGIBLE_RELATIVE_ERROR * gain)
        )
        is_regulated = np.isin(np.arange(len(self.output_scale)), self.regulated)[:, None]
        factors = np.where(is_regulated, BLIND_BAND_FACTOR, AUXILIARY_BLIND_BAND_FACTOR)
        bound = np.where(is_beyond_data, factors * plausible, np.minimum(bound, plausible))
        bound *= np.maximum((1 - self.identification.fit) / MAX_TRUSTED_MISFIT, 1.0)[:, None]
        # For a trend, the nearest estimate is continued. It is capped at the gain, or no integrating loop would pass.
        bound[:first] = np.minimum(np.minimum(bound, gain)[:first], bound[first])
        # Each point takes the largest bound up to its neighbors, so that a coarse grid misses no peak.
        edges = np.searchsorted(grid, np.sqrt(frequencies[1:] * frequencies[:-1]))
        return np.asarray(np.maximum.reduceat(bound, np.minimum(np.append(0, edges), len(grid) - 1)))


def _compute_half_ranges(channels: Sequence[State | Control], samples: Floats) -> Floats:
    """Return half the width of each channel's limits, or of its samples if it has no limits."""
    widths = np.nanmax(samples, axis=0) - np.nanmin(samples, axis=0)
    return (
        np.array([np.ptp(each.limit) if each.limit else width for each, width in zip(channels, widths)]) / 2
    )


def _select_regulated_outputs(plant: UncertainPlant) -> list[int]:
    """Choose at most one measurement for each control: those with an integrator, then those with a setpoint.

    If the bench names none, take the positions that the controls move most independently at low frequency.
    """
    measurements, m = plant.problem.layout.measurements, len(plant.control_scale)
    gain = plant.model.compute_frequency_response(np.array([0.1 / plant.record_length]), 1.0)[0]
    integrated = [i for i, state in enumerate(measurements) if state.integral]
    others = [i for i, state in enumerate(measurements) if state.is_regulated and not state.integral]
    if not (integrated or others):
        others = [i for i, state in enumerate(measurements) if not state.rate_of]
    pivots = qr(gain[others].T, pivoting=True)[2] if others else []
    regulated = sorted([*integrated, *(others[pivot] for pivot in pivots)][:m])
    if np.linalg.matrix_rank(gain[regulated]) < len(regulated):
        names = ", ".join(measurements[i].name for i in regulated)
        raise PolicyRejectedError(
            f"the controls have no independent steady effect on {names}; check the wiring"
        )
    return regulated
