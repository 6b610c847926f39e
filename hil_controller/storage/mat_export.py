"""A policy's plant model and linear controller as a MATLAB file."""

from pathlib import Path

import numpy as np
from msgspec.structs import asdict
from scipy.io import savemat

from hil_controller.common.files import check_output_suffix, open_output_file
from hil_controller.control.policy import Policy
from hil_controller.control.state_space import build_policy_matrices, list_feedback_states


def export_mat(policy: Policy, path: Path) -> None:
    """Write the discrete `plant` and `controller`, with u = -controller(y), and the continuous `model`.

    Raises InputError if the policy has no model, or `path` cannot be written.
    """
    check_output_suffix(path, ".mat")
    plant, controller = build_policy_matrices(policy)
    assert policy.model
    variables = {
        "Ts": 1 / policy.rate,
        "plant": dict(zip("ABCD", plant)),
        "controller": dict(zip("ABCD", controller)),
        "model": {name: np.array(value, dtype=float) for name, value in asdict(policy.model).items()},
    }
    for role, channels in ("input", policy.controls), ("output", list_feedback_states(policy)):
        variables[f"{role}_names"] = np.array([channel.name for channel in channels], dtype=object)
        variables[f"{role}_units"] = np.array([channel.unit for channel in channels], dtype=object)
    with open_output_file(path) as file:
        savemat(file, variables, oned_as="column")
