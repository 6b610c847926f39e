"""Checks of the linear sampled loop at each operating point: stability, delay margin, attenuation and noise."""

from math import inf, pi

import numpy as np

from hil_controller.control.problem import BAND_HINT, MORE_EXCITATION_HINT, PolicyRejectedError
from hil_controller.identification.frequency_uncertainty import find_significant_errors
from hil_controller.synthesis.closed_loop import LinearController, LoopDelays, SampledClosedLoop
from hil_controller.synthesis.hidden_modes import compute_hidden_mode_gain
from hil_controller.synthesis.operating_points import OperatingPoint, OperatingPointSet
from hil_controller.synthesis.riccati import is_stable
from hil_controller.synthesis.uncertain_plant import UncertainPlant
from hil_controller.verification.robustness import LoopAnalysis

# Fractions by which the H-infinity norm may exceed gamma. The design is in continuous time, so sampling adds a little.
NOMINAL_ATTENUATION_TOLERANCE = 0.10
ENSEMBLE_ATTENUATION_TOLERANCE = 0.25  # also allows for the estimation error
DELAY_STANDARD_ERRORS = 2.0  # of a measured delay that the delay margin must cover: 98% one-sided confidence
# Control RMS due to sensor noise, over the half range; 3 sigma then reaches saturation.
MAX_NOISE_FRACTION = 0.33
# Of the crossover to the top of the excited band; beyond it, a good fit is no evidence against a resonance.
MAX_CROSSOVER_RATIO = 1.25


class AttenuationError(PolicyRejectedError):
    """The loop's H-infinity norm exceeds gamma, so a larger gamma may pass."""


def check_loop(point_set: OperatingPointSet, controller: LinearController) -> dict[str, float]:
    """Check stability under every model of the ensemble, the delay margin, the attenuation and the control noise."""
    nominal_loops = point_set.build_nominal_loops(controller)
    for point, loop in zip(point_set.points, nominal_loops):
        if not loop.is_stable:
            raise PolicyRejectedError(_describe_instability(point_set, controller, point))
    _check_delay_margin(point_set.delays, min(loop.compute_delay_margin() for loop in nominal_loops))
    ensemble_loops = [_check_robust_stability(point_set, controller, point) for point in point_set.points]
    return {
        "attenuation": _check_attenuation(point_set, controller.cost.gamma, nominal_loops, ensemble_loops[0]),
        "control_noise": _check_control_noise(point_set, nominal_loops[0]),
    }


def check_hidden_modes(
    point_set: OperatingPointSet, controller: LinearController, min_frequency: float
) -> None:
    """Check that no resonance above `min_frequency` (rad/s) can destabilize the loop."""
    if compute_hidden_mode_gain(point_set, controller, min_frequency) > 1:
        raise PolicyRejectedError(
            f"the data do not exclude a resonance above {min_frequency / (2 * pi):.3g} Hz that would destabilize the "
            f"loop; {BAND_HINT}",
            needs_more_data=True,
        )


def has_resonance_risk(plant: UncertainPlant, analysis: LoopAnalysis) -> bool:
    """Return whether the crossover is outside the excited band, or the residuals show a destabilizing mode.

    Such a mode is significant at its own frequency, although it is too weak in the data to raise the model's order.
    """
    uncertainty, control_count = plant.identification.uncertainty, len(plant.problem.controls)
    band_top = min(high for _, high in uncertainty.excited_bands[:control_count])
    if 2 * pi * analysis.bandwidth > MAX_CROSSOVER_RATIO * band_top:
        return True
    frequencies, grid = analysis.loops.frequencies, uncertainty.angular_frequencies / plant.problem.rate
    indices = np.minimum(np.searchsorted(grid, frequencies), len(grid) - 1)
    is_significant = find_significant_errors(uncertainty)[indices, :, :control_count]
    bound = plant.compute_error_bound(frequencies) * is_significant
    return bool(analysis.loops.compute_uncertainty_gain(bound).max() >= 1)


def _describe_instability(
    point_set: OperatingPointSet, controller: LinearController, point: OperatingPoint
) -> str:
    """Attribute an unstable loop to the gain, to the delay or to the sample rate."""
    A, B, _ = controller.cost.augment_model(point.nominal_model)
    location, delays = _describe_location(point_set, point), point_set.delays
    if not is_stable(A - B @ controller.K):
        hint = (
            "raise Q, or narrow the range of the setpoints"
            if location
            else "check the learner's sign: u = -K x"
        )
        return f"the gain does not stabilize the identified model{location}; {hint}"
    undelayed = SampledClosedLoop(
        point.nominal_model, controller, LoopDelays(0 * delays.sensors, 0 * delays.controls)
    )
    if undelayed.is_stable:
        return (
            f"the loop is unstable{location}: its delay of {delays.max_total * 1e3:.3g} ms exceeds the delay margin of "
            f"{undelayed.compute_delay_margin() * 1e3:.3g} ms; reduce the delay, or raise R to lower the gain"
        )
    return f"the gain is too high for a loop at {point_set.problem.rate:g} Hz{location}; raise `rate`, or raise R"


def _check_delay_margin(delays: LoopDelays, margin_s: float) -> None:
    if margin_s < DELAY_STANDARD_ERRORS * delays.standard_error:
        raise PolicyRejectedError(
            f"the delay margin of {margin_s * 1e3:.3g} ms is less than {DELAY_STANDARD_ERRORS:g} standard errors of "
            f"the loop delay ({delays.standard_error * 1e3:.3g} ms each); excite higher frequencies, or raise R",
            needs_more_data=True,
        )


def _check_robust_stability(
    point_set: OperatingPointSet, controller: LinearController, point: OperatingPoint
) -> list[SampledClosedLoop]:
    """Check the loop under each model of the ensemble at `point`, and return those loops."""
    models = *point.jackknife_models, *point.offset_bound_models, *point.offset_bound_models_without_sparsity
    loops = [SampledClosedLoop(model, controller, point_set.delays) for model in models]
    if unstable_count := sum(not loop.is_stable for loop in loops):
        raise PolicyRejectedError(
            f"the loop is unstable{_describe_location(point_set, point)} under {unstable_count} of {len(loops)} models "
            f"that are consistent with the data; {MORE_EXCITATION_HINT}, or raise R",
            needs_more_data=True,
        )
    return loops


def _check_attenuation(
    point_set: OperatingPointSet,
    gamma: float,
    nominal_loops: list[SampledClosedLoop],
    ensemble_loops: list[SampledClosedLoop],
) -> float:
    nominal_norm = max(loop.compute_attenuation() for loop in nominal_loops)
    if nominal_norm > (1 + NOMINAL_ATTENUATION_TOLERANCE) * gamma:
        raise AttenuationError(
            f"at {point_set.problem.rate:g} Hz, with its delays and filters, the loop's H-infinity norm is "
            f"{nominal_norm:.3g}, which exceeds gamma = {gamma:.4g}; raise `game.gamma`"
        )
    ensemble_norm = max(loop.compute_attenuation() for loop in ensemble_loops) if gamma < inf else 0.0
    if ensemble_norm > (1 + ENSEMBLE_ATTENUATION_TOLERANCE) * gamma:
        raise AttenuationError(
            f"under a model that is consistent with the data, the loop's H-infinity norm is {ensemble_norm:.3g}, which "
            f"exceeds gamma = {gamma:.4g}; {MORE_EXCITATION_HINT}, or raise `game.gamma`",
            needs_more_data=True,
        )
    return nominal_norm


def _check_control_noise(point_set: OperatingPointSet, loop: SampledClosedLoop) -> float:
    fractions = point_set.compute_noise_fractions(loop)
    for control, fraction in zip(point_set.problem.controls, fractions):
        if control.limit and fraction > MAX_NOISE_FRACTION:
            raise PolicyRejectedError(
                f"the RMS of {control.name} due to sensor noise is {fraction:.0%} of its limit (maximum "
                f"{MAX_NOISE_FRACTION:.0%}); raise R, lower the weights on rates in Q, or use more accurate sensors"
            )
    return float(fractions.max())


def _describe_location(point_set: OperatingPointSet, point: OperatingPoint) -> str:
    """Return " at NAME = VALUE, ..." for the states that have a setpoint range, or "" if none has."""
    pairs = zip(point_set.problem.states, point.setpoint)
    assignments = [f"{state.name} = {value:.3g}" for state, value in pairs if state.setpoint_range]
    return f" at {', '.join(assignments)}" if assignments else ""
