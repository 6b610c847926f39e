"""A preliminary input-output model of a rig, for the design of the experiment only.

Each measurement y is predicted from its past and from the past of the inputs, by linear least squares:

    y[k] = sum_j a_j F_j(z) y[k] + sum_j b_j' F_j(z) u[k] + constant + transient,    G(z) = b'F(z) / (1 - a'F(z)).

The F_j are orthonormal (Takenaka-Malmquist) filters with geometrically spaced real poles. This is a high-order ARX
model, so it needs no order or delay, represents unmeasured states, resonances and integrators, and is consistent in
closed loop. Frequencies are in rad/tick.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hil_controller.common.arrays import Booleans, Floats

type Complexes = NDArray[np.complex128]

MAX_BASIS_FREQUENCY = 1.5  # rad/tick; its filter is nearly a delay of one tick
MIN_BASIS_CYCLES = 16.0  # rad over the data, for the slowest filter; slower poles come from the denominator
BASIS_FREQUENCY_RATIO = 2.2  # between adjacent poles; more filters fit a nonlinearity as false resonances
WRAP_ATTENUATION = 1e-7  # of the FFT's circular wrap, by exponential weighting
NOISE_FRACTIONS = 0.01, 0.1  # of a signal's RMS: assumed white noise; more moves the fit to low frequencies
INPUT_RIDGE = 1e-6  # of an input's variance; it keeps a few peaks beyond a dead zone from fitting a drift
CANCELLATION_RATIO = 0.3  # of the numerator at a pole to that on the unit circle, which a nearby zero gives
BLOCK_COUNT = 64  # blocks of time; the even and the odd ones each give a model
DEAD_ZONE_FRACTIONS = (
    0.0,
    0.07,
    0.15,
    0.3,
    0.5,
    0.65,
    0.8,
    0.9,
)  # of an input's largest deviation from its rest value
MIN_F_STATISTIC = 5.0  # of the input terms; noise exceeds it with a probability under 0.1%
# A dead zone must remove this fraction of the residual variance, or of what the inputs explain if that is less.
MIN_DEAD_ZONE_IMPROVEMENT = 0.2
MIN_DEAD_ZONE_CHI_SQUARE = 20.0  # of that improvement; a smaller one can be chance


@dataclass(frozen=True)
class PreliminaryModel:
    """An ensemble of models, whose disagreement shows what the data do not determine. The first is the nominal one."""

    poles: Floats
    denominators: Floats  # a, shape (member, output, filter)
    numerators: Floats  # b, shape (member, output, input, filter)
    tick_count: int  # of the data
    reflected_poles: (
        Complexes  # unstable ones that are mirrored into the unit circle, or 1; as `denominators`
    )
    dead_zones: Floats  # half-width for each input; 0 if the linear model fits
    is_significant: Booleans  # for each output, whether the inputs explain more of it than chance would

    def compute_response(self, s: Complexes) -> Complexes:
        """Return G(exp(s)), shape (member, frequency, output, input)."""
        z, poles = np.exp(s), self.reflected_poles[..., None]
        basis = _evaluate_basis(self.poles, z)
        all_pass = ((z - poles) / (z - 1 / poles.conj()) / np.abs(poles)).prod(axis=2)
        response = (self.numerators @ basis) * (all_pass / (1 - self.denominators @ basis))[:, :, None]
        return np.moveaxis(response, -1, 1)


class _Fit(NamedTuple):
    error: float  # the residual variance, relative to the output's
    dead_zone_fraction: float
    even: Floats  # the Gram matrix of the even blocks
    odd: Floats


def fit_preliminary_model(
    outputs: Floats,
    inputs: Floats,
    min_frequency: float,
    *,
    is_stable: bool,
    min_active_fraction: float = 0.0,
) -> PreliminaryModel:
    """Fit the ensemble to rows of consecutive ticks. `inputs` are deviations from their rest values.

    If a dead zone around rest explains the data much better, as it also does for static friction and for a gain that
    rises with the input, the model has the higher gain outside it. If the rig `is_stable` or integrating, an unstable
    pole is an artifact that would reverse the sign at low frequencies, so it is mirrored. That excludes a real pole
    above `min_frequency`: the data determine the sign below it, and mirroring would reverse that.
    At least `min_active_fraction` of the samples must lie beyond a dead zone.
    """
    tick_count = len(outputs)
    filter_count = np.log(MAX_BASIS_FREQUENCY * tick_count / MIN_BASIS_CYCLES) / np.log(BASIS_FREQUENCY_RATIO)
    poles = np.exp(-MAX_BASIS_FREQUENCY / BASIS_FREQUENCY_RATIO ** np.arange(max(4, round(filter_count))))
    filter_bank, size = _FilterBank(poles, tick_count), len(poles)
    output_scales, input_scales = (signals.std(axis=0) + 1e-300 for signals in (outputs, inputs))
    y = ((outputs - outputs.mean(axis=0)) / output_scales).T
    impulse = np.eye(1, tick_count)
    nuisance = np.vstack([np.ones(tick_count), np.sqrt(tick_count) * filter_bank.apply(impulse)])
    output_rows = [np.vstack([filter_bank.apply(row[None]), nuisance, row]) for row in y]

    def filter_inputs(fraction: float) -> Floats:
        width = fraction * np.abs(inputs).max(axis=0)
        effects = inputs - np.clip(inputs, -width, width)
        return filter_bank.apply(((effects - effects.mean(axis=0)) / input_scales).T)

    def solve(gram: Floats, noise_fraction: float) -> tuple[Floats, float]:
        """The rows of `gram` are the inputs' filters, the output's filters, the nuisance terms and the output."""
        ridge = np.full(len(gram) - 1, INPUT_RIDGE)
        ridge[inputs.shape[1] * size :][:size] = noise_fraction**2
        coefficients = np.linalg.solve(gram[:-1, :-1] + np.diag(ridge), gram[:-1, -1])
        return coefficients, max(gram[-1, -1] - coefficients @ gram[:-1, -1], 1e-12)

    # One set of input regressors at a time bounds the memory. Each output keeps the set that fits it best.
    is_even = np.arange(tick_count) * BLOCK_COUNT // tick_count % 2 == 0
    fits: list[list[_Fit]] = [[] for _ in y]
    excited = inputs[:, np.ptp(inputs, axis=0) > 0]
    max_fraction = 0.0
    if (np.abs(excited.mean(axis=0)) < excited.std(axis=0)).any():  # an input operates near its rest value
        low, high = np.quantile(np.abs(excited), [1 - min_active_fraction, 1.0], axis=0)
        max_fraction = (low / high).min()
    for fraction in (fraction for fraction in DEAD_ZONE_FRACTIONS if fraction <= max_fraction):
        input_rows = filter_inputs(fraction)
        for index, rows in enumerate(output_rows):
            stack = np.vstack([input_rows, rows])
            even, odd = (2 * half @ half.T / tick_count for half in (stack[:, is_even], stack[:, ~is_even]))
            fits[index].append(_Fit(solve((even + odd) / 2, NOISE_FRACTIONS[0])[1], fraction, even, odd))

    def select_fit(candidates: list[_Fit]) -> tuple[_Fit, bool]:
        """Return the linear fit or a significantly better one, and whether its inputs pass an F-test."""
        count, linear, fit = len(input_rows), candidates[0], min(candidates, key=attrgetter("error"))
        gram = (linear.even + linear.odd) / 2
        gram[:count], gram[:, :count] = 0.0, 0.0
        error_without_inputs = solve(gram, NOISE_FRACTIONS[0])[1]
        min_improvement = max(
            MIN_DEAD_ZONE_IMPROVEMENT * min(linear.error, error_without_inputs - fit.error),
            MIN_DEAD_ZONE_CHI_SQUARE * fit.error / tick_count,
        )
        fit = fit if linear.error - fit.error > min_improvement else linear
        return fit, (error_without_inputs / fit.error - 1) * tick_count / count > MIN_F_STATISTIC

    def solve_members(even: Floats, odd: Floats) -> list[Floats]:
        full = [solve((even + odd) / 2, noise)[0] for noise in NOISE_FRACTIONS]
        return [*full, *(solve(half, NOISE_FRACTIONS[0])[0] for half in (even, odd))]

    best, is_significant = zip(*map(select_fit, fits))
    coefficients = np.array([solve_members(fit.even, fit.odd) for fit in best]).swapaxes(0, 1)
    b, a, _ = np.split(coefficients, [len(input_rows), len(input_rows) + size], axis=-1)
    b = b.reshape(*b.shape[:2], -1, size) * (output_scales[:, None] / input_scales)[..., None]
    b = np.where(np.ptp(inputs, axis=0)[:, None] > 0, b, 0.0)
    dead_zones = max(fit.dead_zone_fraction for fit in best) * np.abs(inputs).max(axis=0)
    reflected_poles = (
        _find_unstable_poles(poles, a, b, min_frequency) if is_stable else np.ones((*a.shape[:2], 1), complex)
    )
    return PreliminaryModel(poles, a, b, tick_count, reflected_poles, dead_zones, np.array(is_significant))


def _find_unstable_poles(poles: Floats, a: Floats, b: Floats, max_real_frequency: float) -> Complexes:
    """Return the model's poles, with 1 in place of each that is stable, real and fast, or canceled by a zero."""
    roots = _find_model_poles(poles, a)
    is_real_and_fast = (roots.imag == 0) & (np.abs(roots - 1) > max_real_frequency)
    roots = np.where((np.abs(roots) > 1) & ~is_real_and_fast, roots, 1.0)

    def compute_numerator_norm(z: Complexes) -> Floats:
        basis = _evaluate_basis(poles, z.ravel()).reshape(-1, *z.shape)
        return np.asarray(np.linalg.norm(np.einsum("moif,fmor->mori", b, basis), axis=-1))

    on_unit_circle = np.exp(1j * np.abs(np.log(roots)))  # at the same natural frequency
    is_canceled = compute_numerator_norm(roots) < CANCELLATION_RATIO * compute_numerator_norm(on_unit_circle)
    return np.where(is_canceled, 1.0, roots)


def _find_model_poles(poles: Floats, a: Floats) -> Complexes:
    """Return the roots of 1 - a'F(z) as the eigenvalues of A + B a', where F(z) = (z I - A)^-1 B."""
    A, B, gains = np.diag(poles), np.zeros(len(poles)), np.sqrt(1 - poles**2)
    from_states, from_input = np.zeros(len(poles)), 1.0  # the output of the all-pass sections so far
    for j, (pole, gain) in enumerate(zip(poles, gains)):
        A[j] += gain * from_states
        B[j] = gain * from_input
        from_states, from_input = -pole * from_states, -pole * from_input
        from_states[j] = gain
    return np.linalg.eigvals(A + B[:, None] * a[..., None, :]).astype(complex)


def _evaluate_basis(poles: Floats, z: Complexes) -> Complexes:
    """Return F_j(z) = sqrt(1 - p_j^2) / (z - p_j) * product over i < j of (1 - p_i z) / (z - p_i)."""
    p = poles[:, None]
    all_pass = np.cumprod(np.vstack([np.ones_like(z), (1 - p[:-1] * z) / (z - p[:-1])]), axis=0)
    return np.asarray(np.sqrt(1 - p**2) / (z - p) * all_pass)


class _FilterBank:
    """Applies the basis filters from a zero state, by FFT, since the plant's process does not import scipy."""

    def __init__(self, poles: Floats, tick_count: int) -> None:
        self._length = 1 << (2 * tick_count - 1).bit_length()
        radius = WRAP_ATTENUATION ** (-1 / self._length)
        self._weights = radius ** -np.arange(tick_count)
        self._basis = _evaluate_basis(poles, radius * np.exp(2j * np.pi * np.fft.rfftfreq(self._length)))

    def apply(self, signals: Floats) -> Floats:
        """Map (signal, tick) to (signal * filter, tick)."""
        spectra = np.fft.rfft(signals * self._weights, self._length)[:, None] * self._basis
        filtered = np.fft.irfft(spectra, self._length)[..., : len(self._weights)] / self._weights
        return np.asarray(filtered.reshape(-1, len(self._weights)))
