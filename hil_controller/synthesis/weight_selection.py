"""Automatic choice of what the bench omits: Q, R, gamma, the integrator weights and the rate filters."""

from dataclasses import replace
from math import inf, log, pi, sqrt

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.policy import Policy
from hil_controller.synthesis.closed_loop import LinearController, SampledClosedLoop
from hil_controller.synthesis.hidden_modes import compute_hidden_mode_gain
from hil_controller.synthesis.operating_points import (
    OperatingPointSet,
    compute_half_ranges,
    compute_limit_half_ranges,
)
from hil_controller.synthesis.riccati import QuadraticCost, find_min_gamma, solve_hinf_riccati

# Of a regulated state's half range: the error that costs as much as full control.
REGULATED_ERROR_FRACTION = 0.1
# Factors on the square root of Q, in the order in which they are tried. The first that meets both targets is used.
STATE_WEIGHT_SCALES = (
    1.0,
    0.7,
    0.5,
    0.35,
    0.25,
    0.16,
    0.1,
    0.05,
    0.025,
    0.01,
    4e-3,
    1.6e-3,
    6e-4,
    2.5e-4,
    1e-4,
)
BANDWIDTH_SCALES = (16.0, 11.0, 8.0, 5.6, 4.0, 2.8, 2.0, 1.4)  # tried first, if `design.bandwidth` is given
SENSITIVITY_GOAL_FRACTION = 1.5 / 1.6  # of `design.max_sensitivity`; the rest allows for the model's error
# A scale below this has lost 95% of the load rejection. It is used only if that buys enough robustness or quiet, at
# CONSTRAINT_WEIGHT percent of loop gain for each percent of the constraint ratio.
MIN_UNCONDITIONAL_SCALE, CONSTRAINT_WEIGHT = 0.05, 10.0
GAMMA_MARGIN = 1.5  # factor over the minimum gamma, near which the gain grows without bound
MAX_GAMMA_INCREASES = 6  # by GAMMA_MARGIN each, so by a factor of 11 in total
INTEGRATOR_BANDWIDTH_RATIOS = (1.0, 0.7, 0.5)  # relative to the loop without integrators, in the order tried
MIN_DAMPING_RATIO = 0.75  # of the closed-loop poles; a second-order system then overshoots by 3%
FILTER_PHASE_LAG_RANGE = (
    0.05,
    0.25,
)  # radians at the loop's bandwidth; bounds a rate filter's cost in phase margin


def select_cost(
    point_set: OperatingPointSet,
    running_policy: Policy | None,
    tuned_cost: QuadraticCost | None,
    min_mode_frequency: float,
) -> QuadraticCost:
    """Complete the bench's `[game]` table from `running_policy` if that still works, `tuned_cost` or the limits.

    Weights from the limits tolerate a hidden resonance above `min_mode_frequency` (rad/s).
    """
    if running_policy and (cost := _reuse_cost(point_set, QuadraticCost.from_game(running_policy.game))):
        return cost
    problem = point_set.problem
    R = np.array(problem.R) if problem.R else np.diag(point_set.compute_control_half_ranges() ** -2.0)
    if problem.Q:
        cost = _complete_cost(point_set, np.array(problem.Q), R)
    else:
        cost = tuned_cost or _search_state_weight(point_set, R, min_mode_frequency)
    for _ in range(MAX_GAMMA_INCREASES if problem.gamma is None else 0):
        if not cost.gamma < _compute_attenuation(point_set, cost) < inf:
            break
        cost = replace(cost, gamma=GAMMA_MARGIN * cost.gamma)
    return cost


def select_gamma(point_set: OperatingPointSet, cost: QuadraticCost) -> QuadraticCost:
    """Return `cost` with the bench's gamma, or with GAMMA_MARGIN times the minimum."""
    gamma = point_set.problem.gamma or GAMMA_MARGIN * find_min_gamma(point_set.design_model, cost)
    return replace(cost, gamma=gamma or inf)


def design_linear_controller(
    point_set: OperatingPointSet, cost: QuadraticCost, K: Floats
) -> LinearController:
    """Add a rate filter for each derived state to the gain K.

    Its time constant limits that state's contribution to the control noise to a third of the design goal, and is
    clipped to FILTER_PHASE_LAG_RANGE / bandwidth.
    """
    layout = point_set.problem.layout
    A, B, _ = point_set.design_model
    BK = B @ K[:, : len(A)]
    bandwidth = max(np.abs(np.linalg.eigvals(matrix)).max() for matrix in (BK, A - BK))
    time_constants = np.zeros(layout.state_count)
    for i in layout.derived_indices:
        noise_rms = point_set.identification.noise_rms[layout.derived_from[i]]
        max_control_noise = (
            point_set.problem.design.max_control_noise / 3 * point_set.compute_control_half_ranges()
        )
        time_constant = np.max(np.abs(K[:, i]) * noise_rms / max_control_noise)
        time_constants[i] = np.clip(time_constant, *np.divide(FILTER_PHASE_LAG_RANGE, bandwidth))
    return LinearController(layout, 1 / point_set.problem.rate, cost, K, time_constants)


def _reuse_cost(point_set: OperatingPointSet, previous: QuadraticCost) -> QuadraticCost | None:
    """Return the previous weights, overridden by the bench's, if the sampled loop still achieves their gamma."""
    problem = point_set.problem
    if (previous.integral_weights > 0).tolist() != [state.integral for state in problem.states]:
        return None
    Q, R = np.array(problem.Q or previous.Q), np.array(problem.R or previous.R)
    cost = QuadraticCost(Q, R, problem.gamma or previous.gamma, previous.integral_weights)
    return cost if _compute_attenuation(point_set, cost) < cost.gamma else None


def _search_state_weight(point_set: OperatingPointSet, R: Floats, min_mode_frequency: float) -> QuadraticCost:
    """Scale down Bryson's Q until the loop meets `problem.design`, unless the gain would collapse.

    An unstable plant's sensitivity has a floor, which a lower Q only approaches. So below MIN_UNCONDITIONAL_SCALE the
    scale minimizes -log(scale) + CONSTRAINT_WEIGHT log(max(ratio, 1)), and the goal can be exceeded.
    """
    max_errors = _compute_max_errors(point_set)
    scales = (BANDWIDTH_SCALES if point_set.problem.design.bandwidth else ()) + STATE_WEIGHT_SCALES
    costs, merits = [], []
    for scale in scales:
        costs.append(_complete_cost(point_set, np.diag((scale / max_errors) ** 2), R))
        ratio = _compute_constraint_ratio(point_set, costs[-1], min_mode_frequency)
        merits.append(CONSTRAINT_WEIGHT * log(max(ratio, 1.0)) - log(scale))
        if ratio <= 1:
            # One step beyond the optimum is not a collapse, and it meets the goals.
            if scale >= MIN_UNCONDITIONAL_SCALE or np.argmin(merits) >= len(merits) - 2:
                return costs[-1]
            break
    if min(merits) == inf:  # every loop is unstable: report the one that weights each state by its half range
        return costs[scales.index(REGULATED_ERROR_FRACTION)]
    return costs[int(np.argmin(merits))]


def _compute_max_errors(point_set: OperatingPointSet) -> Floats:
    """Return the acceptable error of each state, for Bryson's rule Q_ii = 1 / max_error_i^2.

    A state with no limit gets its range in the data, extrapolated to controls that span their limits.
    """
    states, identification = point_set.problem.states, point_set.identification
    control_half_ranges = point_set.compute_control_half_ranges()
    explored_half_ranges = compute_half_ranges(identification.inputs)[: len(control_half_ranges)]
    extrapolation_factor = max(1.0, np.min(control_half_ranges / explored_half_ranges))
    default_half_ranges = compute_half_ranges(identification.states) * extrapolation_factor
    is_regulated = [state.is_regulated for state in states]
    if not any(is_regulated):
        is_regulated = [state.rate_of is None for state in states]
    half_ranges = compute_limit_half_ranges([state.limit for state in states], default_half_ranges)
    return half_ranges * np.where(is_regulated, REGULATED_ERROR_FRACTION, 1.0)


def _complete_cost(point_set: OperatingPointSet, Q: Floats, R: Floats) -> QuadraticCost:
    """Add the integrator weights and gamma to Q and R."""
    return select_gamma(point_set, QuadraticCost(Q, R, inf, _select_integral_weights(point_set, Q, R)))


def _select_integral_weights(point_set: OperatingPointSet, Q: Floats, R: Floats) -> Floats:
    """Return Q_ii (ratio / tau_i)^2 for each integrator, with the first ratio that keeps MIN_DAMPING_RATIO.

    tau_i = P_ii / Q_ii is the time constant of state i in the LQR loop without integrators.
    """
    has_integrator = np.array([state.integral for state in point_set.problem.states])
    if not has_integrator.any():
        return np.zeros(len(Q))
    model, scale = point_set.design_model, point_set.model.state_scale
    weights = np.where(np.diag(Q) > 0, np.diag(Q), np.diag(Q) @ scale**2 / scale**2)
    proportional = solve_hinf_riccati(model, QuadraticCost(np.diag(weights), R, inf, np.zeros(len(Q))))
    time_constants = np.diag(proportional.P) / weights if proportional else 1.0
    for ratio in INTEGRATOR_BANDWIDTH_RATIOS:
        cost = QuadraticCost(
            Q, R, inf, np.where(has_integrator, weights * (ratio / time_constants) ** 2, 0.0)
        )
        (A, B, _), riccati = cost.augment_model(model), solve_hinf_riccati(model, cost)
        if riccati and np.cos(np.angle(-np.linalg.eigvals(A - B @ riccati.K))).min() >= MIN_DAMPING_RATIO:
            break
    return cost.integral_weights


def _design_riccati_controller(point_set: OperatingPointSet, cost: QuadraticCost) -> LinearController | None:
    riccati = solve_hinf_riccati(point_set.design_model, cost)
    return design_linear_controller(point_set, cost, riccati.K) if riccati else None


def _compute_attenuation(point_set: OperatingPointSet, cost: QuadraticCost) -> float:
    """Return the maximum H-infinity norm of the nominal sampled loops under the Riccati gain."""
    controller = _design_riccati_controller(point_set, cost)
    if controller is None:
        return inf
    return max(loop.compute_attenuation() for loop in point_set.build_nominal_loops(controller))


def _compute_constraint_ratio(
    point_set: OperatingPointSet, cost: QuadraticCost, min_mode_frequency: float
) -> float:
    """Return a value that is at most 1 if the loop meets the design goals and tolerates the hidden modes.

    The loop is analysed at the design point and at both ends of the setpoint grid. The unexplained time shift, one
    standard error and one more tick are added to its delay.
    """
    controller = _design_riccati_controller(point_set, cost)
    if controller is None:
        return inf
    delays, points = point_set.delays, point_set.points
    delays = delays.add_control_delay(delays.unexplained + delays.standard_error + controller.period_s)
    indices = sorted({0, min(1, len(points) - 1), len(points) - 1})
    loops = [SampledClosedLoop(points[k].nominal_model, controller, delays) for k in indices]
    if not all(loop.is_stable for loop in loops):
        return inf
    peak_sensitivity = max(loop.compute_peak_sensitivity() for loop in loops)
    noise_fraction = point_set.compute_noise_fractions(loops[0]).max()
    goals = point_set.problem.design
    return max(
        peak_sensitivity / (SENSITIVITY_GOAL_FRACTION * goals.max_sensitivity),
        compute_hidden_mode_gain(point_set, controller, min_mode_frequency),
        sqrt(noise_fraction / goals.max_control_noise),
        loops[0].compute_crossover() / (2 * pi * goals.bandwidth) if goals.bandwidth else 0.0,
    )
