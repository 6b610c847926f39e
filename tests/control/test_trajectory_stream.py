from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.controller import PythonController
from hil_controller.control.trajectory_stream import TrajectoryStream
from hil_controller.signals.trajectory import SineTrajectory
from support.boards import create_random_policy


def test_feedforward_replaces_the_setpoint_terms_of_a_polynomial():
    """At zero error, the control is exactly the inverse model's, here the first reference."""
    policy = replace(
        create_random_policy(0, n=3, m=1, terms=8), integral_gain=((0.0,) * 3,), fault_thresholds=()
    )
    inverse_model = SimpleNamespace(
        preview_ticks=1, margin_ticks=1, compute_rows=lambda paths: np.hstack([paths, paths[:, :1]])[1:-1]
    )
    # The rate's reference is zero, so it must have no effect.
    powers = tuple((*term[:2], 0, *term[3:]) for term in policy.build_law().powers)
    law = replace(policy.build_law(), inverse_model=inverse_model, gain=((1.0, 2.0, 0.0),), powers=powers)
    states = (replace(policy.states[0], trajectory=SineTrajectory(0.0, 1.5, 5.0)), *policy.states[1:])
    stream = TrajectoryStream(law, states, rate_hz=policy.rate, crossover=0.5, position=policy.setpoint)
    controller = PythonController(policy.build_limits(), policy.build_fallback_law(), law)
    rows = stream.take_rows(500).tolist()
    controls = [controller.step(row[:2], [0.0], 1, row)[0] for row in rows]
    assert controls == pytest.approx([row[0] for row in rows])
    assert np.ptp(controls) > 2.9
