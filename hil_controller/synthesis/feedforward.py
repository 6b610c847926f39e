"""Setpoint changes: the static feedforward, the integrator preset and the slew limits of the reference."""

from math import inf
from typing import NamedTuple

import numpy as np
from scipy.linalg import expm

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import Polynomial
from hil_controller.control.signal_layout import Range
from hil_controller.synthesis.basis import evaluate_monomials, fit_term_weights, list_exponents
from hil_controller.synthesis.operating_points import OperatingPointSet, compute_limit_half_ranges
from hil_controller.synthesis.riccati import QuadraticCost, RiccatiSolution, is_stable
from hil_drivers.control_law import Rows, to_rows

MAX_DEGREES = (
    7,
    4,
    2,
    1,
)  # of the feedforward, for 1, 2, 3 and more setpoint ranges; each is below the grid size
FEEDFORWARD_TOLERANCE = 5e-4  # fraction of a control's half range; about one step of a 12-bit output
PRESET_FACTORS = (1.25, 1.5, 1.75, 2.0, 2.5, 3.0)  # multiples of the integrator state that minimizes V
MAX_STEP_OVERSHOOT = 0.001  # fraction of the step; small because static friction makes an overshoot persist
MAX_RAMP_OVERSHOOT = 0.01  # fraction of the setpoint range
# Of each margin to a limit that a ramp may use; the remainder is left for disturbances.
RAMP_MARGIN_FRACTION = 0.6
# With a single setpoint, the reference is ramped if a step would use more than this fraction of another state's
# margin, which would trigger the fallback.
MAX_UNRAMPED_MARGIN_FRACTION = 0.9
RESPONSE_POINTS = 60  # logarithmically spaced times at which transients are evaluated


class FeedforwardDesign(NamedTuple):
    reference_offsets: Floats  # rows of r - setpoint at which the feedforward was fitted
    polynomial: Polynomial  # the feedforward control, in r - setpoint
    integral_rest: Rows  # at equilibrium the integrators contribute this matrix times r - setpoint
    slew_limits: tuple[float | None, ...]  # state units per second; None for no limit


def design_feedforward(
    point_set: OperatingPointSet, cost: QuadraticCost, riccati: RiccatiSolution
) -> FeedforwardDesign:
    """Design the control that holds the equilibrium of each reference r, and the slew limit of each state.

    The feedforward is u_eq + K_x (x_eq - r) + K_i preset x_eq, relative to its value at the nominal setpoint. The
    preset term cancels the error integral that a setpoint change accumulates, which would otherwise cause overshoot.
    """
    slew_limits, (P, K, _) = [state.slew for state in point_set.problem.states], riccati
    offsets, (x, u) = point_set.setpoints - point_set.setpoints[0], point_set.stacked_equilibria
    n = len(slew_limits)
    if not offsets.any():
        offsets, x, u = _find_ramp_origins(point_set, cost, K)
    varying = np.flatnonzero(offsets.any(axis=0))
    if not len(varying):
        return FeedforwardDesign(offsets, Polynomial(), (), tuple(slew_limits))
    A, B, _ = cost.augment_model(point_set.design_model)
    preset = -np.linalg.pinv(P[n:, n:]) @ P[n:, :n]
    directions = np.linalg.lstsq(offsets[:, varying], x - x[0])[
        0
    ].T  # d x_eq / d r, a column for each varying state
    if is_stable(A_closed := A - B @ K):
        # Select the preset with the minimum step overshoot, then limit the slew from its ramp response.
        transitions = _compute_transition_matrices(A_closed)
        steps = [np.vstack([directions, factor * preset @ directions]) for factor in PRESET_FACTORS]
        overshoots = [
            max(-(transitions @ step)[:, varying, range(len(varying))].min(), MAX_STEP_OVERSHOOT)
            for step in steps
        ]
        best_index = int(np.argmin(overshoots))
        preset *= PRESET_FACTORS[best_index]
        for i, ramp_error in zip(varying.tolist(), np.linalg.solve(A_closed, steps[best_index]).T):
            stop_errors = transitions @ ramp_error
            slew_limits[i] = slew_limits[i] or _compute_slew_limit(
                point_set, K, ramp_error - stop_errors, stop_errors, i, np.ptp(offsets[:, i])
            )
    controls = u + (x - offsets) @ K[:, :n].T + x @ (K[:, n:] @ preset).T
    integral_rest = -K[:, n:] @ preset @ directions @ np.eye(n)[varying]  # cancels the preset at equilibrium
    polynomial = _fit_polynomial(point_set, offsets, controls - controls[0])
    return FeedforwardDesign(offsets, polynomial, to_rows(integral_rest), tuple(slew_limits))


def _find_ramp_origins(
    point_set: OperatingPointSet, cost: QuadraticCost, K: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return rows of r - setpoint, x_eq and u_eq on the linear model, from which to ramp to a single setpoint.

    A state is ramped if the bench gives it a `slew`, or if it has an integrator and a step would exceed
    `design.max_overshoot` or MAX_UNRAMPED_MARGIN_FRACTION. The first row is the setpoint itself.
    """
    states, equilibrium = point_set.problem.states, point_set.design_equilibrium
    A, B, _ = cost.augment_model(point_set.design_model)
    n, A_closed, rows = len(states), A - B @ K, [np.zeros(2 * len(states) + len(K))]
    margins = _compute_limit_margins([state.limit for state in states], equilibrium.x[None], np.full(n, inf))
    indices = [i for i, state in enumerate(states) if state.integral or (state.is_regulated and state.slew)]
    for i in indices if is_stable(A_closed) and point_set.problem.supports_term_count(len(indices)) else ():
        unit_step, errors = np.eye(n)[i], point_set.explored_errors[:, i]
        final_state = -np.linalg.solve(
            A_closed, B @ K[:, i] - np.append(np.zeros(n), cost.integrator_selector @ unit_step)
        )
        transient = (_compute_transition_matrices(A_closed) @ final_state)[:, :n]
        margin_fraction = np.delete(np.abs(errors).max() * np.abs(transient).max(axis=0) / margins, i).max(
            initial=0.0
        )
        overshoot = -transient[:, i].min()
        if (
            states[i].slew
            or overshoot > point_set.problem.design.max_overshoot
            or margin_fraction > MAX_UNRAMPED_MARGIN_FRACTION
        ):
            limit = states[i].limit
            bounds = np.subtract(limit, states[i].setpoint) if limit else (errors.min(), errors.max())
            rows += [
                bound * np.concatenate([unit_step, final_state[:n], K[:, i] - K @ final_state])
                for bound in bounds
            ]
    offsets, x, u = np.split(np.array(rows), [n, 2 * n], axis=1)
    return offsets, equilibrium.x + x, equilibrium.u + u


def _fit_polynomial(point_set: OperatingPointSet, offsets: Floats, controls: Floats) -> Polynomial:
    """Fit the polynomial in r - setpoint of minimum degree that gives `controls` within FEEDFORWARD_TOLERANCE."""
    n, varying = offsets.shape[1], np.flatnonzero(offsets.any(axis=0))
    max_degree = MAX_DEGREES[min(len(varying), len(MAX_DEGREES)) - 1]
    while max_degree > 1 and not point_set.problem.supports_term_count(
        len(list_exponents(len(varying), max_degree))
    ):
        max_degree -= 1
    tolerance = FEEDFORWARD_TOLERANCE * point_set.compute_control_half_ranges()
    for degree in range(1, max_degree + 1):
        terms = evaluate_monomials(offsets[:, varying].T, degree).T
        weights = fit_term_weights(terms, controls)
        if (np.abs(terms @ weights - controls) <= tolerance).all():
            break
    exponents = np.array(list_exponents(len(varying), degree)) @ np.eye(2 * n, dtype=int)[varying + n]
    return Polynomial(tuple(map(tuple, exponents.tolist())), to_rows(weights))


def _compute_transition_matrices(A_closed: Floats) -> Floats:
    """Return exp(A_closed t) from 0.1 times the shortest time constant to 7 times the longest."""
    poles = np.linalg.eigvals(A_closed)
    times = np.geomspace(0.1 / np.abs(poles).max(), -7 / poles.real.max(), RESPONSE_POINTS)
    return np.asarray(expm(times[:, None, None] * A_closed))


def _compute_slew_limit(
    point_set: OperatingPointSet,
    K: Floats,
    start_errors: Floats,
    stop_errors: Floats,
    state_index: int,
    span: float,
) -> float:
    """Return the maximum slew of one state that meets RAMP_MARGIN_FRACTION and MAX_RAMP_OVERSHOOT.

    `start_errors` and `stop_errors` are the transients after a ramp of unit slope starts and stops. `span` is the width
    of the state's setpoint range, which takes at least one tick to cross.
    """
    problem, (x, u) = point_set.problem, point_set.stacked_equilibria
    control_limits = [control.limit for control in problem.controls]
    control_margins = _compute_limit_margins(control_limits, u, point_set.compute_control_half_ranges())
    state_margins = _compute_limit_margins(
        [state.limit for state in problem.states], x, np.full(x.shape[1], inf)
    )
    state_margins[state_index] = inf
    max_overshoot = min(MAX_RAMP_OVERSHOOT, max(problem.design.max_overshoot, MAX_STEP_OVERSHOOT))
    seconds_per_unit = max(
        np.max(np.abs(start_errors @ K.T) / control_margins) / RAMP_MARGIN_FRACTION,
        np.max(np.abs(start_errors[:, : len(state_margins)]) / state_margins) / RAMP_MARGIN_FRACTION,
        stop_errors[:, state_index].max() / (max_overshoot * span),
        1 / (problem.rate * span),
    )
    return float(1 / seconds_per_unit)


def _compute_limit_margins(
    limits: list[Range | None], equilibria: Floats, default_half_ranges: Floats
) -> Floats:
    """Return each channel's minimum distance to its limits over `equilibria`, clipped to 0.1 to 1 half ranges."""
    low, high = np.array([limit or (-inf, inf) for limit in limits]).T
    half_ranges = compute_limit_half_ranges(limits, default_half_ranges)
    return np.asarray(
        np.clip(np.minimum(equilibria - low, high - equilibria).min(axis=0), half_ranges / 10, half_ranges)
    )
