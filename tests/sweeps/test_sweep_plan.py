from dataclasses import replace
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil_controller import InputError
from hil_controller.config.loader import parse_override
from hil_controller.sweeps.plan import CaseResult, SweepPlan, format_toml_value, parse_axis
from hil_controller.sweeps.runner import sweep


def create_plan(vary=(), **options):
    return SweepPlan(
        **{"vary": tuple(vary), "draws": None, "seeds": None, "search": None, "tolerance": 0.01} | options
    )


def run_search(text, is_passing, **options):
    plan, results = create_plan(search=text, **options), {}
    while (state := plan.compute_search_state((), results)).pending_points:
        results |= {
            repr(point): CaseResult("passed" if is_passing(*point) else "failed")
            for point in state.pending_points
        }
    return state


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("k=1,2.5,inf,1", [1, 2.5, inf]),
        ("k=0, 5ms,2 us", [0, 0.005, 2e-6]),
        ("k=paper,reconciled", ["paper", "reconciled"]),
        ('k="a,b",true,[1, 2],{ rho = 0.9 }', ["a,b", True, [1, 2], {"rho": 0.9}]),
        ("k=../a.py:f,../b.py:f", ["../a.py:f", "../b.py:f"]),
        ("k=0..0.3:4", [0, 0.1, 0.2, 0.3]),
        ("k=-10ms..10ms", [-0.01, -0.005, 0, 0.005, 0.01]),
        ("k=1e-3..10:5:log", [0.001, 0.01, 0.1, 1, 10]),
    ],
)
def test_axis_values_round_trip(text, values):
    assert parse_axis(text).build_grid() == values
    assert [parse_override(f"k={format_toml_value(value)}")[1] for value in values] == values


def test_integer_range_includes_every_integer():
    axis = replace(parse_axis("seed=3..6"), is_integer=True)
    assert (
        axis.build_grid()
        == [axis.draw_value(uniform_sample) for uniform_sample in (0, 0.25, 0.5, 0.999)]
        == [3, 4, 5, 6]
    )


def test_draws_cover_range_independently_of_other_keys():
    values = [a for (a,) in create_plan(["a=1..100:log"], draws=400).cells]
    assert [a for _, a in create_plan(["b=0..1", "a=1..100:log"], draws=400).cells] == values
    assert min(values) >= 1
    assert max(values) <= 100
    assert sum(a < 10 for a in values) == pytest.approx(200, abs=30)
    assert [a for (a,) in create_plan(["a=1..100:log"], draws=400, seed=1).cells] != values


@settings(derandomize=True, database=None, max_examples=40, deadline=None)
@given(st.floats(1e-3, 0.999), st.sampled_from([1, -1]))
def test_search_brackets_threshold_within_tolerance(threshold, sign):
    state = run_search(f"k=0..{sign}", lambda value: abs(value) <= threshold)
    assert 0.99 * abs(state.first_failure) <= sign * state.last_pass <= threshold < sign * state.first_failure


def test_search_stops_at_first_failure_and_handles_endpoints():
    assert run_search("k=0..1", lambda value: not 0.2 < value < 0.4).last_pass == pytest.approx(0.2, rel=0.01)
    assert run_search("k=0..1", lambda value: value > 0).last_pass is None
    assert (
        run_search("k=0..1", lambda value: True).last_pass,
        run_search("k=0..1", lambda value: True).first_failure,
    ) == (
        1,
        None,
    )
    integer_state = run_search("k=0..100", lambda value: value <= 7, integer_keys=("k",))
    assert (integer_state.last_pass, integer_state.first_failure) == (7, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to sweep"),
        ({"vary": ["seed"]}, "write KEY="),
        ({"vary": ["seed=1,,2"]}, "a value is missing"),
        ({"vary": ["states.x1.latancy=0,1"]}, "did you mean latency"),
        ({"vary": ["states.x1.latency=0,-1"]}, "states.x1.latency"),
        ({"vary": ["states.x1.latency=0..5kg"]}, "5kg is not a number or a time"),
        ({"vary": ["states.x1.noise=0..1:log"]}, "cannot include zero"),
        ({"vary": ["seed=0..1:1"]}, "only one value"),
        ({"vary": ["seed=0..999", "rate=1..9:999"]}, "999,000 runs"),
        ({"vary": ["seed=0..1e15"]}, "the maximum is 100,000"),
        ({"vary": ["seed=1,2"], "seeds": 2}, "swept twice"),
        ({"vary": ["phases.operate=1,inf"]}, "must end"),
        ({"search": "seed=1,2"}, "write KEY=FROM..TO"),
        ({"search": "rate=1..2", "tolerance": 0}, "--tolerance"),
        ({"seeds": 0}, "--seeds"),
        ({"seeds": 2, "draws": 3}, "nothing to draw"),
        ({"seeds": 2, "timeout": 0}, "--timeout"),
        ({"seeds": 2, "jobs": 0}, "--jobs"),
    ],
)
def test_invalid_options_are_rejected_before_writing(decay, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        sweep(decay, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
