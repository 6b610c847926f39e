"""The control step of an observer-based law. `hil_drivers.output_feedback` gives its equations and notation."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hil_controller.common.arrays import Floats
from hil_controller.control.code_generation import (
    NEGLIGIBLE_STATE,
    TERMS_PER_LINE,
    compile_function,
    indent_lines,
)
from hil_controller.control.law import LawFunction
from hil_drivers.control_law import ControlLaw
from hil_drivers.output_feedback import ModalDynamics, Observer, OutputFeedback

type _Term = tuple[float, str]  # a coefficient and the name of a variable


@dataclass(frozen=True, slots=True)
class OutputFeedbackStages:
    """The functions of one law, which share its reference model and observer states.

    start(x, from_learned_law, last_controls) prepares a bumpless transfer. `last_controls` is the last output
        without its excitation, or None if there was none.
    track(x, r, feedforward, previous_controls) replaces `evaluate` on a trajectory. `previous_controls` is None,
        except in the first tick, where v becomes its difference from the feedforward.
    evaluate(x, ramp) advances the reference model, corrects the observer, and returns the unsaturated u.
    update_observer(u) predicts the observer's next state from the applied controls.
    """

    start: Callable[[Sequence[float], bool, Sequence[float] | None], None]
    evaluate: LawFunction
    track: Callable[[Sequence[float], Sequence[float], Sequence[float], Sequence[float] | None], list[float]]
    update_observer: Callable[[Sequence[float]], None]


def compile_output_feedback(
    law: ControlLaw, feedback_indices: Sequence[int], target: Sequence[float]
) -> OutputFeedbackStages:
    """Compile `law.output_feedback` to straight-line Python. Only numbers enter the generated source.

    `target` is the commanded setpoint of each state. It is read on every tick, so update it in place.
    """
    assert law.output_feedback
    observer, model = law.output_feedback.observer, law.output_feedback.reference_model
    p, m = len(feedback_indices), len(law.bias)
    s, x = _list_names("s", len(observer.dynamics.diagonal)), _list_names("x", len(model.dynamics.diagonal))
    variables = ", ".join(
        [*s, *x, *_list_names("g", p), *_list_names("e", p), *_list_names("v", m), *_list_names("f", m)]
    )
    evaluate = [
        *_generate_reference_model(law, law.output_feedback, feedback_indices),
        *_generate_correction_and_law(observer, p, m),
    ]
    track = [
        "; ".join(f"en{k} = state[{i}] - r[{i}]" for k, i in enumerate(feedback_indices)),
        f"{', '.join(_list_names('f', m))}, = feedforward",
        "if transfer:",
        "    last = transfer[2]",
        "if last is not None:",
        "    " + "; ".join(f"v{j} = last[{j}] - f{j}" for j in range(m)),
        *_generate_correction_and_law(observer, p, m),
    ]
    update = [f"dv{j} = u[{j}] - f{j} - v{j}; v{j} = u[{j}] - f{j}" for j in range(m)]
    update += _generate_product(s, -1, observer.control_input, "dv")
    update += _generate_dynamics(s, observer.dynamics)

    def define(signature: str, body: Sequence[str]) -> list[str]:
        """Each shared variable that a function declares adds to the cost of its call."""
        used = {"transfer", "is_moving", *variables.split(", ")} & set(re.findall(r"\w+", " ".join(body)))
        return [f"def {signature}:", *indent_lines([f"nonlocal {', '.join(sorted(used))}", *body])]

    lines = [
        f"transfer = is_moving = None; {variables.replace(',', ' =')} = 0.0",
        *define("start(*arguments)", ["transfer = arguments"]),
        *define("evaluate(state, ramp)", evaluate),
        *define("track(state, r, feedforward, last)", track),
        *define("update_observer(u)", update),
        "return start, evaluate, track, update_observer",
    ]
    return OutputFeedbackStages(*compile_function("create(target)", lines)(target))


def _generate_reference_model(
    law: ControlLaw, feedback: OutputFeedback, feedback_indices: Sequence[int]
) -> list[str]:
    """The reference generator stage. It sets the feedforward f and the new errors `en`.

    Once the model has come to rest, f is constant and its dynamics are skipped.
    """
    model, m, p = feedback.reference_model, len(law.bias), len(feedback_indices)
    x, g = _list_names("x", len(model.dynamics.diagonal)), _list_names("g", p)
    lines = []
    for k, i in enumerate(feedback_indices):
        step = float(model.max_step[k])
        lines.append(f"t = target[{i}] - ramp[{i}]")
        lines.append(
            f"gn{k} = ramp[{i}] + ({-step} if t < {-step} else {step} if t > {step} else t) - {float(law.setpoint[i])}"
        )
    lines += ["if transfer:", f"    {' = '.join(x) or '_'} = 0.0"]
    for k, i in enumerate(feedback_indices):
        lines.append(f"    g{k} = gn{k} if transfer[1] else transfer[0][{i}] - {float(law.setpoint[i])}")
    lines.append("    if transfer[2] is not None:")
    # The move waits one tick, or the bumpless offset would hold the negative of its feedforward.
    lines += [f"        gn{k} = g{k}" for k in range(p)]
    for j in range(m):
        terms = [(-gain, name) for gain, name in zip(model.steady_control[j], g)]
        lines += indent_lines(_generate_sum(f"v{j}", f"transfer[2][{j}] - {float(law.bias[j])}", terms), 2)
    lines.append("if transfer or " + " or ".join(f"gn{k} != g{k}" for k in range(p)) + ":")
    lines += [f"    dg{k} = gn{k} - g{k}; g{k} = gn{k}" for k in range(p)]
    lines += indent_lines([*_generate_product(x, -1, model.target_input, "dg"), "is_moving = True"])

    def generate_errors(states: Sequence[str]) -> list[str]:
        return [
            line
            for k, i in enumerate(feedback_indices)
            for line in _generate_sum(
                f"en{k}",
                f"state[{i}] - {float(law.setpoint[i])}",
                [
                    (-gain, name)
                    for gain, name in zip((*model.steady_output[k], *model.output[k]), (*g, *states))
                ],
            )
        ]

    is_negligible = " and ".join(f"{-NEGLIGIBLE_STATE} < {name} < {NEGLIGIBLE_STATE}" for name in x) or "True"
    move = [f"if {is_negligible}:", f"    is_moving = False; {' = '.join(x) or '_'} = 0.0"]
    for j in range(m):
        low, high = float(model.low[j]), float(model.high[j])
        move += _generate_sum("t", "0.0", [(-gain, name) for gain, name in zip(model.gain[j], x)])
        move.append(f"w = {low} if t < {low} else {high} if t > {high} else t; dw{j} = w - t")
        move += _generate_sum(f"f{j}", f"{float(law.bias[j])} + w", zip(model.steady_control[j], g))
    move += [*generate_errors(x), *_generate_dynamics(x, model.dynamics)]
    if x:
        move.append("if " + " or ".join(_list_names("dw", m)) + ":")
        move += indent_lines(_generate_product(x, 1, model.saturation_input, "dw"))
    return [*lines, "if is_moving:", *indent_lines(move), "else:", *indent_lines(generate_errors(()))]


def _generate_correction_and_law(observer: Observer, p: int, m: int) -> list[str]:
    """The estimator stage's correction, and the control law stage before saturation."""
    s, e, v = _list_names("s", len(observer.dynamics.diagonal)), _list_names("e", p), _list_names("v", m)
    lines = [
        "if transfer:",
        *(f"    e{k} = en{k}" for k in range(p)),
        f"    transfer = None; {' = '.join(s) or '_'} = 0.0",
    ]
    lines += [f"de{k} = en{k} - e{k}; e{k} = en{k}" for k in range(p)]
    lines += _generate_product(s, -1, observer.error_input, "de")
    for j in range(m):
        gains = *observer.gain[j], *observer.error_gain[j], *observer.control_gain[j]
        lines += _generate_sum(f"u{j}", f"f{j}", zip(gains, (*s, *e, *v)))
    return [*lines, f"return [{', '.join(_list_names('u', m))}]"]


def _list_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{i}" for i in range(count)]


def _generate_sum(name: str, initial: str, terms: Iterable[_Term]) -> list[str]:
    """name = initial + the sum of the nonzero terms."""
    products = [f" + {float(gain)}*{variable}" for gain, variable in terms if gain]
    return [
        f"{name} = {name if start else initial}{''.join(products[start : start + TERMS_PER_LINE])}"
        for start in range(0, max(1, len(products)), TERMS_PER_LINE)
    ]


def _generate_product(
    names: Sequence[str], sign: int, matrix: Sequence[Sequence[float]], prefix: str
) -> list[str]:
    """names += sign * matrix @ (the variables that start with `prefix`)."""
    return [
        line
        for name, row in zip(names, matrix)
        for line in _generate_sum(name, name, [(sign * gain, f"{prefix}{k}") for k, gain in enumerate(row)])
    ]


def _generate_dynamics(names: Sequence[str], dynamics: ModalDynamics) -> list[str]:
    """names += dynamics(names). In float64 the 1 can be folded into the diagonal."""
    scaled = [f"{1.0 + float(value)}*{name}" for value, name in zip(dynamics.diagonal, names)]
    for i, value in enumerate(dynamics.coupling):
        scaled[i] += f" + {float(value)}*{names[i ^ 1]}"
    pair_end = len(dynamics.coupling)
    lines = [f"{names[i]}, {names[i + 1]} = {scaled[i]}, {scaled[i + 1]}" for i in range(0, pair_end, 2)]
    return lines + [f"{name} = {value}" for name, value in zip(names[pair_end:], scaled[pair_end:])]


def get_state_space(observer: Observer) -> tuple[Floats, Floats, Floats, Floats]:
    """Return A, B, C and D from y to u, for a constant reference and no saturation.

    The state is (s + error_input e_previous + control_input v_previous, v_previous).
    """
    order, (m, p) = len(observer.dynamics.diagonal), np.shape(observer.error_gain)
    dynamics = np.diag(np.array(observer.dynamics.diagonal, dtype=float))
    for i, value in enumerate(observer.dynamics.coupling):
        dynamics[i, i ^ 1] = value
    error_input = np.reshape(observer.error_input, (order, p))
    control_input = np.reshape(observer.control_input, (order, m))
    z, previous_v, e = np.split(np.eye(order + m + p), [order, order + m])  # each a function of (z, v, e)
    corrected = z - error_input @ e - control_input @ previous_v
    v = (
        np.reshape(observer.gain, (m, order)) @ corrected
        + observer.error_gain @ e
        + observer.control_gain @ previous_v
    )
    update = np.vstack([z + dynamics @ (z - error_input @ e - control_input @ v), v])
    return update[:, :-p], update[:, -p:], v[:, :-p], v[:, -p:]
