"""Checks a linear controller, by frequency, against every plant that the data allow.

The models of `UncertainPlant` cover the error of the parameters, the order, the delay and the operating point. The
small-gain test covers what no model has: a lightly damped mode at any frequency, as large as the data could hide.
"""

from dataclasses import dataclass
from math import degrees, pi

import numpy as np

from hil_controller.control.problem import BAND_HINT, MORE_EXCITATION_HINT, PolicyRejectedError
from hil_controller.synthesis.frequency_response import (
    LoopResponses,
    PlantResponses,
    SampledController,
)
from hil_controller.synthesis.uncertain_plant import UncertainPlant

MAX_SENSITIVITY = 2.4  # on any model; guarantees a gain margin of 1.7 and a phase margin of 24 degrees
MAX_SENSITIVITY_SPREAD = 1.3  # worst over nominal, where the plant or the user calls for a high nominal peak
MAX_UNSTABLE_PLANT_SENSITIVITY = 4.0  # nominal; an unstable pole near a delay or a zero forces a high peak
MAX_CONTROL_NOISE = 1 / 3  # RMS, of the half range; more would saturate the control
MIN_BANDWIDTH_RADIANS = 1.0  # per record; a slower loop depends on behavior that the data never showed


@dataclass(frozen=True)
class LoopAnalysis:
    """The margins of the loop on the nominal model, at the plant's input."""

    peak_sensitivity: float
    worst_peak_sensitivity: float  # over all models; inf if one is unstable
    gain_margin: float  # the smallest factor, up or down, that destabilizes
    phase_margin: float  # degrees
    delay_margin: float  # seconds
    bandwidth: float  # Hz; the highest gain crossover
    control_noise: float  # RMS of the noisiest control, as a fraction of its half range
    loops: LoopResponses


def analyze_loop(plant: UncertainPlant, controller: SampledController) -> LoopAnalysis:
    """Analyze a controller that is given in the rig's units, with u = C(z) y."""
    normalized = plant.normalize_controller(controller)
    loops = LoopResponses(PlantResponses.from_models(plant.models, plant.fine_grid), normalized)
    peaks = np.where(loops.is_stable, loops.sensitivity_gain.max(axis=1), np.inf)
    gain_margin, phase_margin, crossover = loops.compute_margins()
    return LoopAnalysis(
        peak_sensitivity=float(peaks[0]),
        worst_peak_sensitivity=float(peaks.max()),
        gain_margin=gain_margin,
        phase_margin=degrees(phase_margin),
        delay_margin=loops.compute_delay_margin() / plant.problem.rate,
        bandwidth=crossover * plant.problem.rate / (2 * pi),
        control_noise=float(loops.compute_control_noise(plant.noise_rms).max()),
        loops=loops,
    )


def check_robustness(plant: UncertainPlant, analysis: LoopAnalysis) -> None:
    """Raise PolicyRejectedError, with the cause, unless the loop is robust and useful."""
    loops, goals, poles = analysis.loops, plant.problem.design, plant.model.poles
    hertz = loops.frequencies * plant.problem.rate / (2 * pi)
    delay_s = (plant.model.input_delays.max() + plant.model.output_delays.max()) / plant.problem.rate
    description = f"the identified model (order {plant.model.order}, dead time {delay_s:.3g} s)"
    if not loops.is_stable[0]:
        raise PolicyRejectedError(f"the loop is unstable on {description}; lower `game.Q`, or leave it out")
    is_unstable_plant = poles.real.max() * plant.record_length > 1
    ceiling = MAX_UNSTABLE_PLANT_SENSITIVITY if is_unstable_plant else MAX_SENSITIVITY
    if analysis.peak_sensitivity > max(ceiling, MAX_SENSITIVITY_SPREAD * goals.max_sensitivity):
        peak_hertz = hertz[loops.sensitivity_gain[0].argmax()]
        raise PolicyRejectedError(
            f"the peak sensitivity is {analysis.peak_sensitivity:.2f} at {peak_hertz:.3g} "
            f"Hz on {description}; shorten the delay, add a sensor, or raise `design.max_sensitivity`"
        )
    expected = max(goals.max_sensitivity, analysis.peak_sensitivity if is_unstable_plant else 0.0)
    if analysis.worst_peak_sensitivity > max(MAX_SENSITIVITY, MAX_SENSITIVITY_SPREAD * expected):
        raise _explain_worst_model(plant, loops)
    gain = loops.compute_uncertainty_gain(plant.compute_error_bound(loops.frequencies))
    if (band := hertz[gain >= 1]).size:
        raise PolicyRejectedError(
            f"the data do not exclude a resonance between {band[0]:.3g} and {band[-1]:.3g} Hz that would destabilize "
            f"the loop; {BAND_HINT}, or record for longer",
            needs_more_data=True,
        )
    if analysis.control_noise > max(MAX_CONTROL_NOISE, MAX_SENSITIVITY_SPREAD * goals.max_control_noise):
        raise PolicyRejectedError(
            f"sensor noise would take {analysis.control_noise:.0%} of a control's range; use a quieter sensor"
        )
    radians_per_record = 2 * pi * analysis.bandwidth / plant.problem.rate * plant.record_length
    if (
        radians_per_record < MIN_BANDWIDTH_RADIANS and not plant.problem.Q
    ):  # given weights may ask for a low gain
        raise PolicyRejectedError(
            f"the only robust loop has a bandwidth of {analysis.bandwidth:.2g} Hz, too slow for the data to support; "
            f"{MORE_EXCITATION_HINT}",
            needs_more_data=True,
        )


def _explain_worst_model(plant: UncertainPlant, loops: LoopResponses) -> PolicyRejectedError:
    """Name the kind of uncertainty that the model with the highest sensitivity stands for."""
    index = int(np.argmax(np.where(loops.is_stable, loops.sensitivity_gain.max(axis=1), np.inf)))
    if index <= len(plant.operating_point_models):
        return PolicyRejectedError(
            "the plant changes too much over the setpoint range for one linear controller; narrow the range"
        )
    if index >= len(plant.models) - len(plant.delay_variants):
        return PolicyRejectedError(
            "the data do not separate dead time from clock offset, and the loop is not robust to both; declare the "
            "`latency`, or record under feedback or with time probes"
        )
    frequency = loops.frequencies[loops.sensitivity_gain[index].argmax()] * plant.problem.rate / (2 * pi)
    return PolicyRejectedError(
        f"the model is too uncertain near {frequency:.3g} Hz for a robust loop; {BAND_HINT}, "
        f"or {MORE_EXCITATION_HINT}",
        needs_more_data=True,
    )
