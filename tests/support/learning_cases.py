"""Synthetic logs and learning results that several test modules share, each computed once."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np

from hil_controller.identification import identify
from hil_controller.learning import pipeline
from hil_controller.learning.methods import ReconciledMethod
from hil_controller.signals.time_series import Recording
from support.synthetic import CASES, record_log


@cache
def record_cached_log(name, **faults):
    return record_log(CASES[name], 1, **faults)


@cache
def learn_cached_result(name, **problem_changes):
    """Learn state feedback from the fault-free log of a case, with some fields of its problem replaced."""
    problem = CASES[name].replace_problem(**problem_changes).problem
    return learn_state_feedback(problem, [record_cached_log(name).recording])


def learn_with_modified_model(monkeypatch, name, get_changes):
    """Learn after the fields `get_changes(identification)` of the identification result are replaced."""
    problem, recordings = CASES[name].problem, [record_cached_log(name).recording]
    identification = identify(problem, recordings)
    monkeypatch.setattr(
        pipeline, "identify", lambda *_: replace(identification, **get_changes(identification))
    )
    return learn_state_feedback(problem, recordings)


def learn_state_feedback(problem, recordings, running_policy=None):
    """Learn with the state-space model and the observer disabled, to test state feedback alone."""
    with patch.object(ReconciledMethod, "supports_output_feedback", False):
        return pipeline.learn_policy(problem, recordings, running_policy)


def scale_control_gain(identification, factor):
    """Return the identified dynamics of a plant with one control and one disturbance, with B scaled by `factor`."""
    return lambda x, w: identification.dynamics(x, w * [factor, 1.0])


def delay_states(log, delay_s, *, is_synchronized):
    """Return the log's recording with `delay_s` added to the timestamps of every state."""
    state_names = log.case.problem.layout.state_names
    series_by_name = {
        name: replace(series, times=series.times + delay_s * (name in state_names))
        for name, series in log.recording.series.items()
    }
    return Recording(series_by_name, is_synchronized)


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)
