"""Run with `pytest`. Add --hil-realtime for real time, or --hil-out reports to keep the reports."""

import pytest


def test_controller_meets_all_expectations(bench):
    bench.check("bench.toml")


@pytest.mark.parametrize("step", ["-1 s", "1 s"])
def test_controller_tolerates_a_clock_step(bench, step):
    bench.check("bench.toml", {"faults.0.step": step})


def test_stuck_encoder_fails_the_run(bench):
    result = bench.run("bench.toml", {"faults.0.stuck": True})
    assert not result.passed


def test_latency_margin_exceeds_10_ms(bench):
    assert bench.limit("bench.toml", "states.angle.latency=0..100ms") > 0.010
