"""The exploration feedback and the excitation, designed on a preliminary model. Frequencies are in rad/tick."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from hil_controller.common.arrays import Booleans, Floats
from hil_controller.control.law import FALLBACK_FILTER_TICKS
from hil_controller.control.signal_layout import SignalLayout
from hil_controller.experiment.preliminary_model import Complexes, PreliminaryModel

# rad over the data: candidates for the lowest frequency that they determine.
VERIFIED_CYCLES = 3, 6, 12, 24, 48
# Between any member's low-frequency gain and the nominal one, which must have the same sign.
MAX_GAIN_RATIO = 3.0
MAX_CONDITION_NUMBER = 100.0  # of the scaled gain matrix; beyond it, the states cannot be moved independently
# The contour starts this far below the lowest determined frequency, under any crossover.
EXTRAPOLATION_RATIO = 100.0
EXTRAPOLATED_CYCLES = 0.2, 0.75, 3.0  # rad over the data; a model can refute a sign there, but not verify it
MAX_PHASE_LEAD = np.pi / 6  # rad at the lowest frequency; more shows a slow zero, of unknown sign
FREQUENCY_COUNT = 240  # on the Nyquist contour: steps of about 3%, which resolve a damping ratio of 0.03

MAX_CROSSOVER = 0.04  # rad/tick; the loop gain is below 1 above it, so no fast mode relies on its phase
MIN_CROSSOVER_RATIO = 16.0  # of the lowest determined frequency to the lowest crossover
CROSSOVER_COUNT = 28  # candidates, geometrically spaced
# Of the PI corner to the crossover; the first is a pure integrator.
INTEGRAL_RATIOS = 100.0, 3.0, 1.0, 0.3, 0.12
# rad at the crossover. A rig that lags more gets the least integral action, since friction can hide further lag.
MAX_INTEGRAL_LAG = 0.45 * np.pi
DERIVATIVE_RATIOS = 0.0, 0.6, 1.5  # of the crossover to the derivative's corner
MAX_SENSITIVITY = 1.6  # peak of 1 / |1 + L| on every member
# The loop must stay stable between these factors, for a gain that varies with the operating point.
MIN_GAIN_FACTOR, INITIAL_GAIN_MARGIN = 0.3, 5.0
MAX_PERTURBED_SENSITIVITY = 5.0  # under those factors; a margin for the spacing of the frequencies
INERTIA_DELAY_TICKS = 2.0  # of a typical loop, for the frictionless model
# Pulse amplitudes that an error of one margin may command, to avoid saturation.
MAX_PROPORTIONAL_AMPLITUDES = 4.0
MAX_RIGID_BODY_AMPLITUDES = 16.0  # the same for a rigid body, which needs more stiffness than gravity has
PULSE_FREQUENCY_WIDTH_PRODUCT = 8.0  # rad; the angular frequency of a pulse's spectral peak, times its width
# To that peak: the tops of the octaves in which an inertia is sought. The second is above a pendulum's resonance.
RIGID_BODY_FREQUENCY_RATIOS = 1.0, 2.5
MAX_RIGID_BODY_PHASE_ERROR = 0.4 * np.pi  # rad; allows for damping, and for an actuator's lag
# Without rates: the factors by which friction may overstate the phase crossover and the damping of a rigid body.
STIFFNESS_FREQUENCY_MARGIN, STIFFNESS_DAMPING_MARGIN = 2.5, 3.0
MIN_STIFFNESS_RATIO = 0.5  # of the feedback's to the rig's; less could not replace it
STIFFNESS_TIME_CONSTANT = 10.0  # rad of the closed-loop resonance; a ramp of two periods does not excite it
MAX_STATIC_GAIN_ERROR = 0.25  # between the members, and over an octave; with more, the gain is not static
FEEDFORWARD_TIME_CONSTANT = 5.0  # rad of the rig's bandwidth; a resonance is then left with a fifth of a move
TRACKING_ERROR = 0.3  # of a sine's amplitude; up to it, the loop counts as following its reference
MAX_NOISE_FRACTION = 0.15  # of the pulse amplitude, that one count of a sensor or its noise bound may command

# A tenth of the sample rate, to reveal any mode that a loop could excite.
MAX_EXCITATION_FREQUENCY = 0.2 * np.pi
TAIL_POWER_RATIO = 0.25  # per octave above it; without power there, the design must assume a mode
MAX_TAIL_FREQUENCY = 0.6 * np.pi  # identification estimates the noise from the top third of the spectrum
STATE_RMS_FRACTION = 0.14  # of the margin to the envelope, so that peaks of 3 RMS use about 40% of it
INPUT_RMS_FRACTION = 0.35  # of the pulse amplitude, at which the signal is clipped, so that clipping is rare
CUTOFF_FRACTION = 0.7  # a cutoff is rare, so it may use more of the margin than the steady response
# Of the signal's RMS, that a dead zone spreads evenly over the band, low frequencies too.
DISTORTION_FRACTION = 0.4
MAX_CLIPPING_UTILIZATION = 0.2  # that the mean of a half-wave rectified signal may cause
MAX_AMPLITUDE_BOOST = 2.0  # of a band, in place of those that the states limit; more lets it dominate the fit


@dataclass(frozen=True)
class StateResponse:
    """A preliminary model, extended to the derived states as the control step computes them.

    For a continuous position, the model's output is its increment per tick.
    """

    model: PreliminaryModel
    layout: SignalLayout
    rate_hz: float

    def evaluate(self, s: Complexes) -> Complexes:
        """Return the response from the inputs to the states, shape (member, frequency, state, input)."""
        response = self.model.compute_response(s)[:, :, self.layout.source_indices[: self.layout.state_count]]
        response[:, :, self.layout.continuous_indices] /= -np.expm1(-s)[:, None, None]
        for position in self.layout.differentiated_indices:
            rate = response[:, :, position] * (self.rate_hz * _evaluate_rate_filter(s))[:, None]
            response[:, :, self.layout.rate_indices[position]] = rate
        return response


@dataclass(frozen=True)
class ExplorationFeedback:
    """u = -gain e - integral_gain * integral of e dt, with a row for each input."""

    gain: Floats
    integral_gain: Floats

    @property
    def used_states(self) -> Booleans:
        return np.asarray(self.gain.any(axis=0) | self.integral_gain.any(axis=0))

    def compute_loop_gain(self, response: Complexes, s: Complexes, rate_hz: float) -> Complexes:
        """Return the loop gain at the inputs, for a `response` of the states at the frequencies `s`."""
        integrator = 1 / (rate_hz * np.expm1(s))[:, None, None]
        return np.asarray((self.gain + self.integral_gain * integrator) @ response)


@dataclass(frozen=True)
class StaticFeedforward:
    gain: Floats  # from a change of the reference to that of the inputs
    time_constant_ticks: float  # with which the rig follows, without a large oscillation


@dataclass(frozen=True)
class FeedbackConstraints:
    amplitudes: Floats  # of each input's pulses; 0 for an input that the feedback may not use
    margins: Floats  # of each state: the distance to the envelope
    noise_bounds: Floats  # of each state's measurement error
    pulse_width_ticks: int  # the time scale on which the states respond
    has_friction: bool  # friction can pass for damping, so states with rates are treated as a pure inertia
    gain_margin: float = INITIAL_GAIN_MARGIN


def design_feedback(
    response: StateResponse, states: list[int], constraints: FeedbackConstraints
) -> tuple[ExplorationFeedback, float] | None:
    """Return a verified low-gain PI(D) feedback on `states` and its time constant in ticks, or None.

    The controller is c(s) G(sigma)^+, where sigma is the lowest real frequency at which all members agree on the
    gain matrix and so on its sign. A right-half-plane zero below sigma would reverse the sign, so sigma is far below
    the band of the pulses.
    """
    if not response.model.is_significant[np.take(response.layout.source_indices, states)].all():
        return None
    sigmas = np.array(VERIFIED_CYCLES) / response.model.tick_count
    for sigma in sigmas[sigmas <= max(1 / constraints.pulse_width_ticks, sigmas[0])]:
        gains = response.evaluate(np.array([sigma + 0j])).real[:, 0, states]
        if (decoupler := _find_decoupler(gains, states, constraints)) is not None:
            gain = decoupler @ np.eye(response.layout.state_count)[states]
            slow_loci = np.linalg.eigvals(response.evaluate(1j * sigmas[:1])[:, 0, states] @ decoupler)
            has_slow_zero = np.median(np.angle(1j * slow_loci).max(axis=1)) > np.pi / 2 + MAX_PHASE_LEAD
            if not constraints.has_friction and (has_slow_zero or has_slow_reversal(response, gain)):
                return None
            return _tune_controller(response, states, constraints, decoupler, sigma, is_rigid_body=False)
    return None


def design_rigid_body_feedback(
    response: StateResponse,
    states: list[int],
    constraints: FeedbackConstraints,
    alternative: tuple[ExplorationFeedback, float] | None,
) -> tuple[ExplorationFeedback, float] | None:
    """Return a verified feedback c(s) M and its time constant in ticks, if `states` respond as an inertia M.

    At low frequencies, small motions of an arm show only friction, and its stiffness changes with the pose. Its
    inertia is well determined and changes little. With rates, c is a PID controller. Without them it is a PI
    controller, which is returned only if `alternative`, the result of `design_feedback`, relies on the stiffness.
    """
    pulse_frequency = PULSE_FREQUENCY_WIDTH_PRODUCT / constraints.pulse_width_ticks
    slow_sigma = VERIFIED_CYCLES[2] / response.model.tick_count
    for frequency in min(pulse_frequency, MAX_CROSSOVER) * np.array(RIGID_BODY_FREQUENCY_RATIOS):
        gains = -response.evaluate(np.array([1j * frequency])).real[:, 0, states]
        if (decoupler := _find_decoupler(gains, states, constraints)) is None:
            continue
        s = np.append(slow_sigma, 1j * np.geomspace(frequency / 2, frequency, 6))
        loci = np.linalg.eigvals(response.evaluate(s)[:, :, states] @ decoupler)
        is_reversed = (loci[:, 0].real.min(axis=1) < 0).all()
        if not is_reversed and np.abs(np.angle(-loci[:, 1:])).max() < MAX_RIGID_BODY_PHASE_ERROR:
            if all(i in response.layout.rate_indices for i in states):
                return _tune_controller(
                    response, states, constraints, decoupler, frequency / 2, is_rigid_body=True
                )
            return _design_stiffness(response, states, constraints, decoupler, frequency, alternative)
    return None


def _design_stiffness(
    response: StateResponse,
    states: list[int],
    constraints: FeedbackConstraints,
    decoupler: Floats,
    frequency: float,
    alternative: tuple[ExplorationFeedback, float] | None,
) -> tuple[ExplorationFeedback, float] | None:
    """Return a PI feedback that acts as a spring on a pendulum, and leaves the damping to the rig.

    A mode is 1 / (s^2 + b s + k) with a delay. Under kp + ki / s it is stable for any k >= 0 if sqrt(kp) is below the
    frequency at which the phase reaches -180 degrees, and ki / kp < b. `decoupler` is M `frequency`^2.
    """
    frequencies = frequency * np.append(1 / 16, np.geomspace(0.5, 4.0, 25))
    loci = np.linalg.eigvals(response.evaluate(1j * frequencies)[:, :, states] @ decoupler)
    damping = float(np.median((1 / loci[:, 1]).imag.min(axis=1))) * frequency**2 / frequencies[1]
    is_below_180 = np.median(loci[:, 1:].imag.max(axis=2), axis=0) < 0
    max_frequency = frequencies[np.argmin(np.append(is_below_180, False))] / STIFFNESS_FREQUENCY_MARGIN
    kp = min(
        (min(max_frequency, MAX_CROSSOVER) / frequency) ** 2
        * min(1.0, INITIAL_GAIN_MARGIN / constraints.gain_margin),
        MAX_PROPORTIONAL_AMPLITUDES / _compute_command(decoupler, constraints, constraints.margins[states]),
        MAX_NOISE_FRACTION / _compute_command(decoupler, constraints, constraints.noise_bounds[states]),
    )
    has_stiffness = np.median(np.abs(np.angle(loci[:, 0])).min(axis=1)) < np.pi / 3
    stiffness_ratio = kp * np.median(np.abs(loci[:, 0]).min(axis=1))
    if not (is_below_180[0] and has_stiffness) or stiffness_ratio < MIN_STIFFNESS_RATIO:
        return None
    corner = damping / STIFFNESS_DAMPING_MARGIN * response.rate_hz  # 1/s
    if alternative and np.linalg.norm(alternative[0].integral_gain) < 2 * corner * np.linalg.norm(
        alternative[0].gain
    ):
        return None
    gain = kp * decoupler @ np.eye(response.layout.state_count)[states]
    return ExplorationFeedback(gain, corner * gain), STIFFNESS_TIME_CONSTANT / (np.sqrt(kp) * frequency)


def _compute_command(decoupler: Floats, constraints: FeedbackConstraints, errors: Floats) -> float:
    """Return the largest command, in pulse amplitudes, that `errors` of the states can cause with kp = 1."""
    amplitudes = np.where(constraints.amplitudes > 0, constraints.amplitudes, np.inf)
    return float((np.abs(decoupler) @ errors / amplitudes).max()) + 1e-300


def _tune_controller(
    response: StateResponse,
    states: list[int],
    constraints: FeedbackConstraints,
    decoupler: Floats,
    sigma: float,
    *,
    is_rigid_body: bool,
) -> tuple[ExplorationFeedback, float] | None:
    """Return c(s) `decoupler` and its time constant, or None. The model is trusted above the frequency `sigma`.

    Of a grid of scalar controllers c, the one with the highest integral gain is selected whose characteristic loci
    pass the Nyquist test on every member. It has a derivative term only if every one of `states` has a rate. A rigid
    body must also be controlled as a pure inertia, since a stiffness such as gravity's can vanish.
    """
    layout, rate_hz, amplitudes = response.layout, response.rate_hz, constraints.amplitudes
    s, loci = _compute_loci(response, states, decoupler, sigma)
    rates = [layout.rate_indices[i] for i in states if i in layout.rate_indices]
    rate_scales = _estimate_rate_scales(response, states, rates) if len(rates) == len(states) else None

    design_loci = loci
    if (constraints.has_friction or is_rigid_body) and rate_scales is not None:
        is_in_band = (s.imag >= sigma) & (s.imag < max(2 * sigma, MAX_CROSSOVER))
        inverse_inertia = np.median(np.abs(loci * s[:, None] ** 2)[:, is_in_band].max(axis=(1, 2)))
        inertia = np.broadcast_to(
            (inverse_inertia * np.exp(-INERTIA_DELAY_TICKS * s) / s**2)[:, None], loci.shape[1:]
        )
        design_loci = inertia[None] if constraints.has_friction else np.concatenate([loci, inertia[None]])
    crossovers = np.geomspace(min(sigma, MAX_CROSSOVER) / MIN_CROSSOVER_RATIO, MAX_CROSSOVER, CROSSOVER_COUNT)
    crossover_gains = np.interp(crossovers, s.imag, np.abs(design_loci).max(axis=(0, 2)))
    derivative_ratios = DERIVATIVE_RATIOS if rate_scales is not None else DERIVATIVE_RATIOS[:1]
    candidates = []
    crossover_lags = np.interp(crossovers, s.imag, np.abs(np.angle(design_loci[0])).min(axis=1))
    for (crossover, plant_gain, lag), integral, derivative in product(
        zip(crossovers, crossover_gains, crossover_lags), INTEGRAL_RATIOS, derivative_ratios
    ):
        if lag > MAX_INTEGRAL_LAG and not derivative and integral > INTEGRAL_RATIOS[-1]:
            continue
        kp = 1 / (plant_gain * abs(1 + 1j * (derivative - integral)) + 1e-300)
        candidates.append((kp * integral * crossover, kp, kp * derivative / crossover))

    margin_command, noise_command = (
        _compute_command(decoupler, constraints, errors[states])
        for errors in (constraints.margins, constraints.noise_bounds)
    )
    integrator, differentiator = 1 / np.expm1(s), _evaluate_rate_filter(s)
    fast_gains = np.abs(loci).max(axis=(0, 2)) * (s.imag > 1.5 * MAX_CROSSOVER)
    for ki, kp, kd in sorted(candidates, reverse=True):
        if kp * margin_command > (
            MAX_RIGID_BODY_AMPLITUDES if is_rigid_body else MAX_PROPORTIONAL_AMPLITUDES
        ):
            continue
        if (kp + kd / FALLBACK_FILTER_TICKS) * noise_command > MAX_NOISE_FRACTION:
            continue
        controller = kp + ki * integrator + kd * differentiator
        is_gain_stabilized = (fast_gains * np.abs(controller)).max() < 1
        if is_gain_stabilized and _is_robust(design_loci * controller[:, None], constraints.gain_margin):
            gain, integral_gain = np.zeros((2, len(amplitudes), layout.state_count))
            gain[:, states], integral_gain[:, states] = kp * decoupler, ki * rate_hz * decoupler
            if rate_scales is not None:
                gain[:, rates] = kd / rate_hz * decoupler / rate_scales
            time_constant = _estimate_time_constant(s, loci[0] * controller[:, None])
            return ExplorationFeedback(gain, integral_gain), time_constant
    return None


def design_feedforward(
    response: StateResponse, states: list[int], constraints: FeedbackConstraints
) -> StaticFeedforward | None:
    """Return the inverse of the static gain, or None if the data do not determine one.

    A lightly damped rig allows only a very slow feedback, but follows a slow ramp of its inputs.
    """
    sigma = VERIFIED_CYCLES[0] / response.model.tick_count
    gains = response.evaluate(np.array([sigma, 2 * sigma]) + 0j).real[:, :, states]
    inverse = _find_decoupler(gains[:, 0], states, constraints)
    if inverse is None or np.abs(np.linalg.eigvals(gains @ inverse) - 1).max() > MAX_STATIC_GAIN_ERROR:
        return None
    frequencies = np.geomspace(sigma, np.pi, FREQUENCY_COUNT)
    errors = np.abs(np.linalg.eigvals(response.evaluate(1j * frequencies)[0][:, states] @ inverse) - 1)
    bandwidth = frequencies[np.argmax(errors.max(axis=1) > 2**-0.5)]
    gain = inverse @ np.eye(response.layout.state_count)[states]
    return StaticFeedforward(gain, float(FEEDFORWARD_TIME_CONSTANT / bandwidth))


def _estimate_time_constant(s: Complexes, loci: Complexes) -> float:
    """Return T, in ticks, of the first-order loop whose sensitivity reaches TRACKING_ERROR at the same frequency."""
    is_lagging = (np.abs(1 + loci).min(axis=1) < 1 / TRACKING_ERROR) & (s.real < 1e-12)
    return float(TRACKING_ERROR / s.imag[is_lagging.argmax()])


def has_slow_reversal(response: StateResponse, gain: Floats) -> bool:
    """Return whether half of the members, extrapolated to a low real frequency, give `gain` a negative loop sign.

    That indicates a slow right-half-plane zero. A loop that ignores it tracks well while its control diverges.
    """
    sigmas = np.array(EXTRAPOLATED_CYCLES) / response.model.tick_count
    eigenvalues = np.linalg.eigvals(gain @ response.evaluate(sigmas + 0j).real)
    tolerances = 1e-6 * np.abs(eigenvalues).max(axis=2)  # unused inputs give zero eigenvalues
    return bool(((eigenvalues.real.min(axis=2) < -tolerances).mean(axis=0) >= 0.5).any())


def _find_decoupler(gains: Floats, states: list[int], constraints: FeedbackConstraints) -> Floats | None:
    """Return the right inverse of `gains[0]` with the least input in pulse amplitudes, if the other members agree."""
    amplitudes, margins = constraints.amplitudes, constraints.margins[states]
    scaled = gains * amplitudes / margins[:, None]
    if not scaled[0].any() or np.linalg.cond(scaled[0]) > MAX_CONDITION_NUMBER:
        return None
    inverse = np.linalg.pinv(scaled[0])
    if np.abs(np.log(np.linalg.eigvals(scaled @ inverse) + 1e-300j)).max() >= np.log(MAX_GAIN_RATIO):
        return None
    return np.asarray(amplitudes[:, None] * inverse / margins)


def _compute_loci(
    response: StateResponse, states: list[int], decoupler: Floats, sigma: float
) -> tuple[Complexes, Complexes]:
    """Return the upper half of the Nyquist contour, and the eigenvalues of G decoupler: (member, frequency, locus).

    The data do not determine G below `sigma`. There each locus is continued as s^n, with n from its phase at `sigma`,
    so a rig that may be an integrator is treated as one.
    """
    determined = 1j * np.geomspace(sigma, np.pi, FREQUENCY_COUNT)
    loci = np.linalg.eigvals(response.evaluate(determined)[:, :, states] @ decoupler)
    radius = sigma / EXTRAPOLATION_RATIO
    arc = radius * np.exp(0.5j * np.pi * np.linspace(0, 1, 6, endpoint=False))
    extrapolated = np.append(arc, 1j * np.geomspace(radius, sigma, 20, endpoint=False))
    exponents = np.clip(np.angle(1j * loci[:, :1]) / (np.pi / 2) - 1, -2.0, 0.0)
    continuation = loci[:, :1] * (extrapolated[:, None] / determined[0]) ** exponents
    return np.append(extrapolated, determined), np.concatenate([continuation, loci], axis=1)


def _estimate_rate_scales(response: StateResponse, positions: list[int], rates: list[int]) -> Floats:
    """Return the ratio of each rate to the derivative of its position, which differs from 1 for another unit."""
    s = 1j * np.geomspace(VERIFIED_CYCLES[2] / response.model.tick_count, MAX_CROSSOVER, 8)
    nominal = response.evaluate(s)[0]
    derivatives = nominal[:, positions] * (s * response.rate_hz)[:, None, None]
    products = (derivatives.conj() * nominal[:, rates]).real.sum(axis=(0, 2))
    return np.asarray(products / (np.abs(derivatives) ** 2).sum(axis=(0, 2)))


def _is_robust(loci: Complexes, gain_margin: float) -> bool:
    """Apply the Nyquist test for a plant with no pole outside the contour: det(I + L) must not encircle 0."""
    if np.abs(1 + loci).min() < 1 / MAX_SENSITIVITY:
        return False
    for factor in (*np.geomspace(gain_margin, 1.0, 4), MIN_GAIN_FACTOR):
        differences = 1 + factor * loci
        phases = np.unwrap(np.angle(differences.prod(axis=2)), axis=1)
        if np.abs(differences).min() < 1 / MAX_PERTURBED_SENSITIVITY or np.abs(phases[:, -1]).max() > np.pi:
            return False
    return True


def _evaluate_rate_filter(s: Complexes) -> Complexes:
    """Return the response of a derived rate under the fallback law, per tick."""
    pole, delay = np.exp(-1 / FALLBACK_FILTER_TICKS), np.exp(-s)
    return np.asarray((1 - delay) * (1 - pole) / (1 - pole * delay))


def estimate_crossover(response: StateResponse, feedback: ExplorationFeedback) -> float:
    """Return the highest frequency with a loop gain over 1, or the lowest that the model determines."""
    frequencies = np.geomspace(VERIFIED_CYCLES[0] / response.model.tick_count, MAX_CROSSOVER, CROSSOVER_COUNT)
    loop_gain = feedback.compute_loop_gain(
        response.evaluate(1j * frequencies), 1j * frequencies, response.rate_hz
    )
    return float(
        frequencies[np.abs(np.linalg.eigvals(loop_gain[0])).max(axis=1) > 1].max(initial=frequencies[0])
    )


def design_excitation_period(
    responses: Sequence[StateResponse],
    feedback: ExplorationFeedback,
    *,
    amplitudes: Floats,
    margins: Floats,
    dead_zones: Floats,
    clearances: Floats,
    tick_count: int,
    rngs: dict[int, np.random.Generator],
) -> Floats:
    """Return one period of a random-phase multisine for each input in `rngs`, shape (tick, input).

    It has a line at each harmonic, so that no resonance falls between two, and equal power in each octave up to
    MAX_EXCITATION_FREQUENCY.
    Where the closed-loop response G (I + K G)^-1 of any member of `responses` would take a
    state beyond its share of STATE_RMS_FRACTION, the lines are reduced, and the others take over their power.

    `clearances` are the distances of the inputs from their limits. Clipping there shifts an input's mean.
    """
    harmonics = np.arange(1, int(MAX_TAIL_FREQUENCY / (2 * np.pi) * tick_count) + 1)
    frequencies = 2 * np.pi * harmonics / tick_count
    s = 1j * np.geomspace(frequencies[0], frequencies[-1], FREQUENCY_COUNT)
    open_loop = np.concatenate([response.evaluate(s) for response in responses])
    return_difference = np.eye(len(amplitudes)) + feedback.compute_loop_gain(
        open_loop, s, responses[0].rate_hz
    )
    utilization = (np.abs(open_loop @ np.linalg.inv(return_difference)) / margins[:, None]).max(axis=(0, 2))
    # If the governor cuts a line off, it leaves an impulse of amplitude / frequency, on which a rig can coast.
    # It also leaves a step, since the feedback was canceling it. That gives the loop's peak gain, or the rig's own.
    peak_gains = np.maximum.accumulate((utilization * (s.imag < 2 * MAX_CROSSOVER)[:, None])[::-1])[::-1]
    step_gains = np.minimum(peak_gains, (np.abs(open_loop) / margins[:, None]).max(axis=(0, 2)))
    impulse_gains = np.maximum.accumulate(utilization * (s.imag * (s.imag < MAX_CROSSOVER / 2))[:, None])
    utilization = np.maximum(
        utilization, CUTOFF_FRACTION * np.maximum(impulse_gains / s.imag[:, None], step_gains)
    )
    powers = np.where(frequencies > MAX_EXCITATION_FREQUENCY, TAIL_POWER_RATIO, 1.0) / harmonics
    power_fractions, period = powers / powers.sum(), np.zeros((tick_count, len(amplitudes)))
    for j, rng in rngs.items():
        target_rms = INPUT_RMS_FRACTION * amplitudes[j]
        max_shift = MAX_CLIPPING_UTILIZATION / (
            utilization[s.imag < MAX_CROSSOVER, j].max(initial=0.0) + 1e-300
        )
        target_rms = min(target_rms, clearances[j] + np.sqrt(2 * np.pi) * max_shift)
        white_noise_gain = np.sqrt(np.trapezoid(utilization[:, j] ** 2, s.imag) / MAX_EXCITATION_FREQUENCY)
        max_distorted_rms = STATE_RMS_FRACTION / (DISTORTION_FRACTION * white_noise_gain + 1e-300)
        if dead_zones[j] > max_distorted_rms:
            target_rms = min(target_rms, max_distorted_rms)
        line_utilization = np.sqrt(len(rngs)) * np.interp(frequencies, s.imag, utilization[:, j])
        for boost in np.geomspace(MAX_AMPLITUDE_BOOST, 1.0, 8):
            levels = np.minimum(boost * target_rms, STATE_RMS_FRACTION / (line_utilization + 1e-300))
            if power_fractions @ levels**2 <= target_rms**2:
                break
        spectrum = np.sqrt(power_fractions / 2) * levels * np.exp(2j * np.pi * rng.random(len(harmonics)))
        signal = np.fft.irfft(np.append(0.0, spectrum), tick_count, norm="forward")
        period[:, j] = np.clip(signal, -amplitudes[j], amplitudes[j])
    return period
