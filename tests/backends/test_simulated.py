"""Simulated plants with unmeasured states."""

import numpy as np
import pytest
from scipy.linalg import expm

from hil_controller import InputError, load_bench, run
from hil_controller.backends.simulated import SimulatedBackend

A, B, C = np.array([[-2.0, 0.0], [3.0, -1.0]]), np.array([[2.0], [0.0]]), np.array([[0.0, 0.5]])
INITIAL_STATE = [1.0, 0.4]
BENCH = """
rate = 100
phases.operate = 1.0
states.y.limit = 5.0
controls.u.limit = 1.0
controller.factory = "plant.py:make"
"""
USER_CODE = f"""
import numpy as np
A, B, C = map(np.array, {[A.tolist(), B.tolist(), C.tolist()]})
def flow(x, u, a): return A @ x + B @ u
def measure(x, u, a): return C @ x
def measure_all(x, u, a): return x
def make(): return lambda stamps, values: 0.0
"""
LINEAR = {"kind": "linear", "A": A.tolist(), "B": B.tolist(), "C": C.tolist(), "initial": INITIAL_STATE}
FUNCTION = {
    "kind": "python",
    "dynamics": "plant.py:flow",
    "outputs": "plant.py:measure",
    "initial": INITIAL_STATE,
}
SYSTEM = {"kind": "python", "dynamics": "system.py:system", "initial": INITIAL_STATE}


@pytest.fixture
def run_plant(tmp_path):
    (tmp_path / "bench.toml").write_text(BENCH)
    (tmp_path / "plant.py").write_text(USER_CODE)
    (tmp_path / "system.py").write_text(f"{USER_CODE}import control\nsystem = control.ss(A, B, C, 0)")

    def run_with_plant(plant, overrides=None):
        bench = load_bench(tmp_path / "bench.toml", {"plant": plant} | (overrides or {}))
        return run(bench, virtual=True, out=tmp_path / "run", report=False)

    return run_with_plant


@pytest.mark.parametrize("plant", [LINEAR, FUNCTION, SYSTEM])
def test_output_matches_the_closed_form(run_plant, plant):
    result = run_plant(plant)
    trajectory = result.run.trajectory
    expected = np.array([C @ expm(A * time_s) @ INITIAL_STATE for time_s in trajectory.times])
    assert result.passed
    assert trajectory.states == pytest.approx(expected, abs=1e-6)
    stored = load_bench(result.run.path / "bench.toml")
    assert SimulatedBackend.create_true_dynamics(stored) is None


def test_derived_rate_of_an_output_has_a_true_value(run_plant):
    trajectory = run_plant(LINEAR, {"states.rate": {"rate_of": "y", "derived": True}}).run.trajectory
    assert trajectory.states[1:-1, 1] == pytest.approx(np.diff(trajectory.states[:-1, 0]) * 100, abs=0.05)


def test_limit_applies_to_the_true_output(run_plant):
    result = run_plant(LINEAR, {"states.y.limit": 0.4, "faults": [{"channel": "y", "stuck": True}]})
    assert (result.exit_code, "the true value of y" in result.summary["fault"]) == (3, True)


def test_unmeasured_state_may_exceed_the_output_limit(run_plant):
    assert run_plant(LINEAR, {"states.y.limit": 0.8}).passed


@pytest.mark.parametrize(
    ("plant", "overrides", "message"),
    [
        (LINEAR, {"plant.C": [1, 2, 3]}, "plant.C: the shape is 1 x 3; write 1 x 2"),
        (LINEAR, {"plant.initial": [1.0]}, "plant.initial: has 1 values; write 2"),
        (LINEAR, {"plant.initial": [0, 12]}, "plant.initial: y starts at 6"),
        (LINEAR, {"states.y.initial": 1}, "states.y.initial: .* use plant.initial"),
        (LINEAR, {"states.y.setpoint": [[1, 2]]}, "must start at time 0"),
        (FUNCTION, {"plant.initial": None}, "plant.initial: this key is required"),
        (FUNCTION, {"plant.outputs": "plant.py:measure_all"}, "plant.outputs"),
        (FUNCTION, {"plant.changes": [{"at": 0.5, "initial": [0]}]}, "must keep the number of states"),
    ],
)
def test_inconsistent_plant_is_rejected_before_any_output(run_plant, tmp_path, plant, overrides, message):
    with pytest.raises(InputError, match=message):
        run_plant(plant, overrides)
    assert not (tmp_path / "run").exists()


def test_default_channels_of_a_plant_with_outputs(tmp_path):
    (tmp_path / "bench.toml").write_text("")
    assert list(load_bench(tmp_path / "bench.toml", {"plant": LINEAR}).channels) == ["y1", "u1"]


def test_belt_drive_preset_has_the_documented_resonance():
    frequency_hz = np.linalg.eigvals(load_bench("belt_drive").plant.A).imag.max() / (2 * np.pi)
    assert frequency_hz == pytest.approx(29, abs=0.5)


def test_hot_end_preset_can_hold_the_highest_setpoint_under_load():
    plant = load_bench("hot_end").plant
    A, load_w, ambient = np.array(plant.A), 6.0, plant.initial[3]
    forcing = np.array(plant.B) + load_w * np.array(plant.D) + ambient * A[:, 3]
    assert np.linalg.solve(A[:3, :3], -forcing[:3])[2] > 1.25 * 215
