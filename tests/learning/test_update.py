from dataclasses import replace

import numpy as np
from msgspec import structs

from support.learning_cases import learn_state_feedback
from support.synthetic import (
    CASES,
    convert_to_rows,
    record_log,
)


def test_batch_from_same_plant_keeps_policy_and_weights():
    case = replace(CASES["motor"], duration=8.0).replace_problem(Q=None, R=None, gamma=None)
    running_policy = learn_state_feedback(case.problem, [record_log(case, 0).recording]).policy
    update = learn_state_feedback(case.problem, [record_log(case, 1).recording], running_policy)
    assert update.accepted and not update.improves
    assert update.policy.game == running_policy.game


def test_batch_from_changed_plant_replaces_policy():
    case = replace(CASES["motor"], duration=8.0).replace_problem(Q=convert_to_rows(np.diag([40.0, 0.2])))
    heavier_case = replace(case, plant=structs.replace(case.plant, mass=0.4))
    running_policy = learn_state_feedback(case.problem, [record_log(case, 0).recording]).policy
    update = learn_state_feedback(case.problem, [record_log(heavier_case, 1).recording], running_policy)
    assert update.accepted and update.improves and update.policy.version == 2
    assert (
        heavier_case.compute_gain_error(update.policy.gain)
        < 0.02
        < heavier_case.compute_gain_error(running_policy.gain)
    )
