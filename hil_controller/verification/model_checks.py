"""Checks of the identified model: validation error, equilibria, and the uncertainty of the resulting gain."""

from math import inf, sqrt

import numpy as np

from hil_controller.control.policy import Policy
from hil_controller.control.problem import MORE_EXCITATION_HINT, LearningProblem, PolicyRejectedError
from hil_controller.identification.state_space_result import StateSpaceIdentification
from hil_controller.synthesis.closed_loop import LinearController
from hil_controller.synthesis.collocation import sample_trajectory
from hil_controller.synthesis.operating_points import OperatingPointSet, compute_half_ranges
from hil_controller.synthesis.policy_builder import CandidatePolicy
from hil_controller.synthesis.riccati import (
    LinearModel,
    QuadraticCost,
    RiccatiSolution,
    compute_gain_distance,
    solve_hinf_riccati,
)
from hil_drivers.errors import InputError
from hil_drivers.serial.codec import pack_law_for_board

# Of each state's change on held-out data; the model then explains 75% of the variance.
MAX_VALIDATION_NRMSE = 0.5
MIN_STATE_SPACE_FIT = 0.3  # 1 - NRMSE on held-out data; a worse model explains less than half of the variance
# The same for a batch update, whose nominal model can overrule a verified policy: 91% of the variance.
MIN_UPDATE_FIT = 0.7
MAX_EXTRAPOLATION = 1.0  # half ranges of the data by which an equilibrium may lie outside it
# Fraction of a state's standard deviation; allows for estimation error in the equilibrium.
MAX_SETPOINT_ERROR = 0.05
# Bounds on the relative gain error. They keep the true error of an accepted gain below 25% in the acceptance trials.
MAX_JACKKNIFE_GAIN_RMS = 0.07
# With an unidentifiable clock offset, the error has heavier tails.
MAX_JACKKNIFE_GAIN_RMS_UNIDENTIFIABLE = 0.05
MAX_OFFSET_GAIN_CHANGE = 0.10  # over the clock offsets that fit the data equally well
# Sensor noise RMS over the state's standard deviation at which those bounds are halved.
HALVING_NOISE_FRACTION = 0.07
# Relative; about twice the uncertainty that is allowed in the Riccati gain itself.
MAX_RICCATI_GAIN_DISTANCE = 0.15
NONLINEAR_RMS_POINTS = 200  # explored states over which the RMS of the nonlinear terms is taken


def check_model(point_set: OperatingPointSet) -> dict[str, float]:
    """Check that the model predicts held-out data, and has a feasible, explored equilibrium at each setpoint."""
    nrmse = point_set.identification.validation_nrmse
    worst_index = int(np.argmax(nrmse))
    if not nrmse[worst_index] <= MAX_VALIDATION_NRMSE:
        raise PolicyRejectedError(
            f"the model's validation error is {nrmse[worst_index]:.0%} of the change in "
            f"{point_set.problem.states[worst_index].name} (maximum {MAX_VALIDATION_NRMSE:.0%}); check that sensor, "
            f"check for a state or input that is not logged, or {MORE_EXCITATION_HINT}",
            needs_more_data=True,
        )
    _check_equilibrium_states(point_set)
    _check_equilibrium_controls(point_set)
    return {"misfit": float(nrmse[worst_index])}


def check_state_space_fit(identification: StateSpaceIdentification, *, is_update: bool = False) -> None:
    """Check that the state-space model predicts each sensor's held-out data; for a batch update, accurately."""
    worst_index, min_fit = (
        int(np.argmin(identification.fit)),
        MIN_UPDATE_FIT if is_update else MIN_STATE_SPACE_FIT,
    )
    if not identification.fit[worst_index] >= min_fit:
        hint = "raise `learning.update_probe`" if is_update else MORE_EXCITATION_HINT
        raise PolicyRejectedError(
            f"the model's fit to {identification.output_names[worst_index]} is {identification.fit[worst_index]:.0%} "
            f"on held-out data (minimum {min_fit:.0%}); check that sensor, check for an input that is not "
            f"logged, or {hint}",
            needs_more_data=True,
        )


def check_gain_uncertainty(
    point_set: OperatingPointSet, cost: QuadraticCost, riccati: RiccatiSolution, min_control_rms: float = 0.0
) -> dict[str, float]:
    """Check that the Riccati gain varies little over the jackknife models and over the plausible clock offsets.

    Sensor noise biases all of these models alike (errors in variables), by about its square. The bounds are therefore
    divided by 1 + (s / HALVING_NOISE_FRACTION)^2, where s is the maximum of noise RMS over state standard deviation.
    `min_control_rms` is that of `compute_gain_distance`.
    """
    design_point, state_scale = point_set.points[0], point_set.model.state_scale

    def compute_gain_change(model: LinearModel) -> float:
        solution = solve_hinf_riccati(model, cost)
        return (
            compute_gain_distance(solution.K, riccati.K, cost.R, state_scale, min_control_rms)
            if solution
            else inf
        )

    noise_fractions = point_set.identification.noise_rms / state_scale
    bound_factor = 1 / (1 + (noise_fractions.max() / HALVING_NOISE_FRACTION) ** 2)
    sensor_hint = f"use a more accurate sensor for {point_set.problem.states[noise_fractions.argmax()].name}"
    unidentifiable = ", ".join(_list_unidentifiable_channels(point_set))

    offset_change = max(map(compute_gain_change, design_point.offset_bound_models), default=0.0)
    if offset_change > MAX_OFFSET_GAIN_CHANGE * bound_factor:
        raise PolicyRejectedError(
            f"the data do not determine the clock offsets of {unidentifiable or 'the channels'}, and the gain "
            f"{_describe_gain_change(offset_change)} over offsets that fit equally well; synchronize the clocks with "
            f"time probes, excite every input over a wider band, or {sensor_hint}",
            needs_more_data=True,
        )
    max_rms = bound_factor * (
        MAX_JACKKNIFE_GAIN_RMS_UNIDENTIFIABLE if unidentifiable else MAX_JACKKNIFE_GAIN_RMS
    )
    jackknife_rms = sqrt(np.mean(np.square([*map(compute_gain_change, design_point.jackknife_models)])))
    if not jackknife_rms <= max_rms:
        raise PolicyRejectedError(
            f"the gain is too uncertain: it {_describe_gain_change(jackknife_rms)} over the jackknife models (maximum "
            f"{max_rms:.1%}); {MORE_EXCITATION_HINT}, especially for {_find_least_certain_input(point_set)}, "
            f"or {sensor_hint}"
            + (f", and synchronize the clocks of {unidentifiable}" if unidentifiable else ""),
            needs_more_data=True,
        )
    return {
        "gain_spread": jackknife_rms,
        "rival_spread": offset_change,
        "sensor_error": float(noise_fractions.max()),
    }


def check_riccati_agreement(
    point_set: OperatingPointSet, candidate: CandidatePolicy, riccati: RiccatiSolution
) -> dict[str, float]:
    """Check that a model-free iteration converged to the Riccati gain of the identified model."""
    policy = candidate.policy
    hint = 'it is sensitive to clock offsets, noise and quantization, so use method = "reconciled"'
    if not candidate.converged:
        raise PolicyRejectedError(
            f'the policy iteration of method = "{policy.method}" did not converge; {hint}'
        )
    controller, nonlinear_rms = (
        LinearController.from_policy(policy),
        compute_nonlinear_control_rms(point_set, policy),
    )
    distance = compute_gain_distance(
        controller.K, riccati.K, controller.cost.R, point_set.model.state_scale, nonlinear_rms
    )
    if distance > MAX_RICCATI_GAIN_DISTANCE:
        raise PolicyRejectedError(
            f'the gain of method = "{policy.method}" differs by {distance:.0%} from the Riccati gain of the identified '
            f"model (maximum {MAX_RICCATI_GAIN_DISTANCE:.0%}); {hint}"
        )
    return {"gain_distance": distance}


def check_term_count(point_set: OperatingPointSet, policy: Policy) -> None:
    """Check that the policy's polynomial fits in the board's law table."""
    term_count = len(policy.build_law().powers)
    if not point_set.problem.supports_term_count(term_count):
        raise PolicyRejectedError(
            f"the policy has {term_count} terms and the board's capacity is {point_set.problem.max_term_count}; "
            "lower `learning.degree`"
        )


def check_board_capacity(problem: LearningProblem, policy: Policy) -> None:
    """Check that the board, if there is one, can load the policy's observer."""
    if problem.board_capacity:
        try:
            pack_law_for_board(problem.board_capacity, policy.build_law(), problem.rate)
        except InputError as error:
            raise PolicyRejectedError(str(error)) from error


def compute_nonlinear_control_rms(point_set: OperatingPointSet, policy: Policy) -> float:
    """Return the RMS of |R^(1/2) (u(e) - u(0) + K e)| over the explored errors e."""
    e, x_eq = (
        sample_trajectory(point_set.explored_errors, NONLINEAR_RMS_POINTS),
        point_set.design_equilibrium.x,
    )
    nonlinear_control = policy.control(x_eq + e) - policy.control(x_eq) + e @ np.array(policy.gain).T
    return sqrt(np.mean(np.sum(nonlinear_control @ policy.game.R * nonlinear_control, axis=1)))


def _check_equilibrium_states(point_set: OperatingPointSet) -> None:
    explored, indices = point_set.identification.states, point_set.identified_indices
    setpoints, equilibria = point_set.setpoints[indices], point_set.stacked_equilibria.x[indices]
    low, high = explored.min(axis=0), explored.max(axis=0)
    max_distances = MAX_EXTRAPOLATION * compute_half_ranges(explored)
    for i, state in enumerate(point_set.problem.states):
        for setpoint, x_eq in zip(setpoints[:, i], equilibria[:, i]):
            if (
                state.is_regulated
                and abs(x_eq - setpoint) > MAX_SETPOINT_ERROR * point_set.model.state_scale[i]
            ):
                raise PolicyRejectedError(
                    f"the model has no equilibrium with {state.name} = {setpoint:.4g}, and the nearest has "
                    f"{state.name} = {x_eq:.4g}; change the setpoint, or give setpoints to fewer states"
                )
            if not low[i] - max_distances[i] <= x_eq <= high[i] + max_distances[i]:
                raise PolicyRejectedError(
                    f"the equilibrium has {state.name} = {x_eq:.4g}, but the data only cover {low[i]:.4g} to "
                    f"{high[i]:.4g}; excite the plant around that setpoint, or change it",
                    needs_more_data=True,
                )


def _check_equilibrium_controls(point_set: OperatingPointSet) -> None:
    for control, values in zip(point_set.problem.controls, point_set.stacked_equilibria.u.T):
        low, high = control.limit or (-inf, inf)
        if (infeasible := values[(values < low) | (values > high)]).size:
            raise PolicyRejectedError(
                f"the setpoints require {control.name} = {max(infeasible, key=abs):.4g}, which is outside its limit "
                f"[{low:g}, {high:g}]; change the setpoints, or raise the limit"
            )


def _describe_gain_change(change: float) -> str:
    return f"changes by {change:.1%}" if change < inf else "does not always exist"


def _list_unidentifiable_channels(point_set: OperatingPointSet) -> list[str]:
    names = (
        name
        for corrections in point_set.identification.clock_corrections
        for name, correction in corrections.items()
        if not correction.determined
    )
    return list(dict.fromkeys(names))


def _find_least_certain_input(point_set: OperatingPointSet) -> str:
    """Return the name of the input whose column of [B D] has the largest relative spread over the jackknife models."""
    layout = point_set.problem.layout
    names = layout.control_names + layout.disturbance_names
    columns = np.array(
        [np.hstack([B, D])[:, : len(names)] for _, B, D in point_set.points[0].jackknife_models]
    )
    columns /= point_set.model.state_scale[:, None]
    spread, magnitude = (
        np.linalg.norm(statistic, axis=0) for statistic in (columns.std(axis=0), columns.mean(axis=0))
    )
    return names[int((spread / (magnitude + 1e-300)).argmax())]
