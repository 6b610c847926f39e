import json

import numpy as np
import pytest
from msgspec import structs

from hil_controller.control.policy import Policy, Polynomial, write_policy_file
from hil_drivers.errors import InputError
from support.learning_cases import learn_cached_result


@pytest.fixture
def policy():
    return learn_cached_result("nonlinear").policy


@pytest.fixture
def path(policy, tmp_path):
    policy.save(tmp_path / "policy.json")
    return tmp_path / "policy.json"


def test_round_trip_with_infinite_limit_and_reformatted_json(policy, path):
    policy = structs.replace(policy, states=(structs.replace(policy.states[0], limit=(-np.inf, 3)),))
    policy.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True, indent=1), newline="\r\n")
    assert Policy.load(path) == policy


def test_compiled_law_matches_policy_and_is_linear_outside_region(policy):
    for x in (-5.0, -1.0, 0.3, 5.0):
        assert policy.controller().step({"x1": x}) == pytest.approx(policy.control([x]))
    inner_slope, outer_slope = np.diff(policy.control([[3.0], [4.0], [5.0]])[:, 0])
    bounds = np.abs(policy.region)[:, 0]
    assert inner_slope == pytest.approx(outer_slope)
    assert 1 + 3 * bounds.min() ** 2 < -outer_slope < 1 + 3 * bounds.max() ** 2


def test_truncated_file_is_rejected(path):
    content = path.read_bytes()
    for size in range(0, len(content) - 1, 37):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="not a valid policy file"):
            Policy.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"gain": [[9.0]]}, "was changed"),
        ({"checksum": None}, "was changed"),
        ({"gain": "high"}, "not a valid policy file.*gain"),
        ({"gian": 1}, "not a valid policy file.*gian"),
        ({"format": 3, "added_field": 1}, "upgrade hil"),
    ],
)
def test_edited_or_newer_file_is_rejected(path, edit, message):
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(InputError, match=message):
        Policy.load(path)


@pytest.mark.parametrize(
    "change",
    [
        {"gain": ((1.0, 2.0),)},
        {"bias": (np.inf,)},
        {"filters": ()},
        {"rate": 0.0},
        {"slew": (-1.0,)},
        {"region": ((0.0,), (1.0,))},
        {"polynomial": Polynomial(((1, 0),), ())},
        {"value_polynomial": Polynomial(((-1, 0),), ((1.0,),))},
    ],
)
def test_inconsistent_field_is_named_on_save_and_load(policy, path, change):
    invalid_policy = structs.replace(policy, **change)
    with pytest.raises(InputError, match=next(iter(change))):
        invalid_policy.save(path)
    assert Policy.load(path) == policy
    write_policy_file(path, invalid_policy)
    with pytest.raises(InputError, match=next(iter(change))):
        Policy.load(path)


def test_failed_save_reports_cause_and_leaves_no_file(policy, tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    for target, cause in ("directory", "not a plain file"), ("file/policy.json", "cannot write"):
        with pytest.raises(InputError, match=cause):
            policy.save(tmp_path / target)
    assert sorted(entry.name for entry in tmp_path.rglob("*")) == ["directory", "file"]


def test_wrong_vector_length_error_names_the_states(policy):
    controller = policy.controller()
    for method in (policy.control, controller.step, controller.set_reference):
        with pytest.raises(InputError, match="x1"):
            method([1.0, 2.0])


def test_huge_file_is_rejected_without_reading_it(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.write(b"{")
        file.truncate(5 << 30)  # sparse
    with pytest.raises(InputError, match="at most 1 GiB"):
        Policy.load(tmp_path / "huge.json")
