import numpy as np
import pytest

from hil_controller.control.policy import Policy
from hil_controller.learning.pipeline import learn_policy
from hil_drivers.errors import InputError
from support.learning_cases import compute_relative_error, record_cached_log
from support.synthetic import CASES, record_log

LEAST_SQUARES_SOURCE = """
import numpy as np
from scipy.linalg import solve_continuous_are

def compute(data):
    derivatives = np.diff(data.x, axis=0) / np.diff(data.t)[:, None]
    model = np.linalg.lstsq(np.hstack([data.x, data.u, data.a])[:-1], derivatives)[0].T
    A, B = model[:, :2], model[:, 2:3]
    return np.linalg.solve(data.R, B.T @ solve_continuous_are(A, B, data.Q, data.R))
"""
BASIS_SOURCE = """
import numpy as np
from pathlib import Path

Path(__file__).with_suffix(".ran").touch()

def compute(e):
    return np.hstack([e**2, e**4 + e**2, np.cosh(e)]), np.hstack([e, e**3 + 1, np.sinh(e)])
"""


def learn_with_user_code(tmp_path, name, field, source, log=None, **problem_changes):
    (tmp_path / "user.py").write_text(source)
    problem = CASES[name].replace_problem(**{field: f"{tmp_path}/user.py:compute"}, **problem_changes).problem
    return learn_policy(problem, [(log or record_cached_log(name)).recording])


def test_user_method_receives_aligned_samples_and_is_accepted(tmp_path):
    log = record_log(CASES["pendulum"], 1, offset=0.02, trajectory=record_cached_log("pendulum").trajectory)
    result = learn_with_user_code(tmp_path, "pendulum", "method", LEAST_SQUARES_SOURCE, log, gamma=np.inf)
    assert result.accepted and result.policy.verdict.delay_margin > 0
    assert CASES["pendulum"].replace_problem(gamma=np.inf).compute_gain_error(result.policy.gain) < 0.05


def test_destabilizing_user_gain_is_rejected(tmp_path):
    result = learn_with_user_code(tmp_path, "pendulum", "method", "def compute(data): return [0.1, 0.1]")
    assert not result.accepted and "does not stabilize" in result.reason
    assert result.policy.gain == ((0.1, 0.1),)


def test_user_control_function_is_converted_to_polynomial(tmp_path):
    result = learn_with_user_code(
        tmp_path, "nonlinear", "method", "def compute(data): return lambda x: -x - x**3"
    )
    assert result.accepted and result.policy.control([1.2]) == pytest.approx([-1.2 - 1.2**3])


@pytest.mark.parametrize(
    ("field", "body", "expected_text"),
    [
        ("method", "return [[1, 2, 3]]", "not 1 x 1"),
        ("method", "return None", "not 1 x 1"),
        ("method", "return 1 / 0", "ZeroDivisionError"),
        ("method", "raise SystemExit(0)", "SystemExit"),
        ("method", "return lambda x: -x - (x > 0.5) * 9", "no polynomial"),
        ("basis", "return data", "two arrays"),
        ("basis", "return data[9999]", "IndexError"),
    ],
)
def test_invalid_user_code_error_names_function(tmp_path, field, body, expected_text):
    with pytest.raises(InputError, match=f"user.py:compute\\) .*{expected_text}"):
        learn_with_user_code(tmp_path, "nonlinear", field, f"def compute(data): {body}")


@pytest.mark.parametrize("method", ["paper", "reconciled"])
def test_user_basis_gives_closed_form_and_runs_in_controller(tmp_path, method):
    result, x = (
        learn_with_user_code(tmp_path, "nonlinear", "basis", BASIS_SOURCE, method=method),
        np.linspace(-1.3, 1.3, 9),
    )
    policy = result.policy
    assert result.accepted and policy.build_law().basis
    assert compute_relative_error(policy.control(x[:, None])[:, 0], -x - x**3) < 0.01
    assert compute_relative_error(policy.value(x[:, None]), x**2 + x**4 / 2) < 0.01
    assert policy.controller().step([1.1]) == pytest.approx(policy.control([1.1]))


def test_policy_file_runs_no_code_until_basis_is_specified(tmp_path):
    policy = learn_with_user_code(tmp_path, "nonlinear", "basis", BASIS_SOURCE).policy
    policy.save(tmp_path / "policy.json")
    (tmp_path / "user.ran").unlink()
    loaded = Policy.load(tmp_path / "policy.json")
    for use_policy in (loaded.controller, lambda: loaded.control([1.0])):
        with pytest.raises(InputError, match=r"learning\.basis"):
            use_policy()
    assert not (tmp_path / "user.ran").exists()
    assert Policy.load(tmp_path / "policy.json", f"{tmp_path}/user.py:compute").control(
        [1.0]
    ) == policy.control([1.0])
