"""User-defined plants: faults in their code, and time-varying python-control systems."""

from math import isnan, sin

import pytest

from hil_controller import load_bench, run
from hil_controller.backends.simulated import build_plant_schedule
from hil_drivers.errors import EXIT_FAULT, InputError, RigError
from hil_drivers.plants.models import UserDefinedModel
from hil_drivers.user_code import adapt_array_function

PERIOD_S = 0.01
BENCH = """
rate = 100
plant = { kind = "python", dynamics = "tank.py:flow" }
states.level = { limit = 5.0 }
controls.pump = { limit = 1.0 }
"""


def write_plant_file(directory, expression):
    source = f"import math, sys\nimport numpy as np\ndef flow(x, u, a):\n    return {expression}\n"
    (directory / "tank.py").write_text(source)
    return f"{directory / 'tank.py'}:flow"


def create_plant(reference):
    return UserDefinedModel(reference).create_plant(PERIOD_S, [0.0], [0.0], [0.0])


def run_steps(plant, count=200):
    for _ in range(count):
        plant.step([0.0], [0.0])
    return plant.get_outputs()[0]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("sys.exit(0)", r"called sys.exit\(0\)"),
        ("[1.0] if x[0] < 0.5 else sys.exit('done')", r"called sys.exit\('done'\) at x = \[0.5"),
        ("[1.0 if x[0] < 0.505 else math.nan]", r"returned \[nan\] at x = \[0.505"),
        ("[1.0 if x[0] < 0.505 else math.inf]", r"returned \[inf\]"),
        ("[1.0] if x[0] < 0.505 else None", r"returned \[nan\]"),
        ("1.0 + np.sqrt(np.where(x < 0.5, 0.5 - x, np.nan))", r"returned \[nan\]"),
    ],
)
def test_exit_or_non_finite_derivative_is_a_fault_that_names_the_function(tmp_path, expression, message):
    with pytest.raises(RigError, match=rf"plant.dynamics \(.*tank.py:flow\) {message}"):
        run_steps(create_plant(write_plant_file(tmp_path, expression)))


def test_nan_at_the_initial_state_names_the_function(tmp_path):
    with pytest.raises(InputError, match=r"tank.py:flow.*not finite"):
        create_plant(write_plant_file(tmp_path, "[math.nan]"))


def test_exit_during_import_names_the_file(tmp_path):
    (tmp_path / "tank.py").write_text("raise SystemExit(0)")
    with pytest.raises(InputError, match=r"tank.py: importing it raised SystemExit\(0\)"):
        create_plant(f"{tmp_path / 'tank.py'}:flow")


@pytest.mark.parametrize("expression", ["[1.0 + float(x[0]) ** 2]", "[math.exp(x[0])]"])
def test_finite_time_escape_is_divergence_and_not_a_fault_of_the_function(tmp_path, expression):
    plant = create_plant(write_plant_file(tmp_path, expression))
    assert any(isnan(run_steps(plant, 1)) for _ in range(200))


@pytest.mark.parametrize("failure", ["sys.exit(0)", "[math.nan]"])
def test_run_exits_with_a_fault_that_names_the_function(tmp_path, failure):
    write_plant_file(tmp_path, f"u - x if abs(x[0]) < 0.01 else {failure}")
    (tmp_path / "tank.toml").write_text(BENCH)
    result = run(tmp_path / "tank.toml", virtual=True, out=tmp_path / "run", report=False)
    assert result.exit_code == EXIT_FAULT
    assert "tank.py:flow" in result.summary["fault"]


def test_function_may_keep_or_modify_its_arguments():
    history = []

    def compute_derivative(x, u, a):
        if x[0] > 1:
            history.append((x, u[:1]))
        u *= 2
        return [u, [a[0]]]

    evaluate = adapt_array_function(compute_derivative, "flow")
    assert [evaluate((k, 0), (k,), (7,)) for k in range(5)] == [[2 * k, 7] for k in range(5)]
    assert [(x[0], u[0]) for x, u in history] == [(2, 4), (3, 6), (4, 8)]


def test_python_control_system_gets_the_time_of_each_stage(tmp_path):
    (tmp_path / "forced.py").write_text(
        "import control, math\n"
        "system = control.nlsys(lambda t, x, u, params: [3 * math.cos(3 * t)], states=1, inputs=1)\n"
    )
    assert run_steps(create_plant(f"{tmp_path / 'forced.py'}:system")) == pytest.approx(sin(6.0), abs=1e-8)


def create_measured_plant(directory, expression, derived_from=(-1,)):
    """The state is (t, 2 t)."""
    path = directory / "ramp.py"
    path.write_text(f"import math\nflow = lambda x, u, a: [1, 2]\nmeasure = lambda x, u, a: {expression}\n")
    model = UserDefinedModel(f"{path}:flow", f"{path}:measure", derived_from)
    return model.create_plant(PERIOD_S, [0.0, 0.0], [0.0], [0.0])


def test_outputs_hold_the_measured_states_and_the_true_derived_rates(tmp_path):
    plant = create_measured_plant(tmp_path, "[x[1], u[0]]", derived_from=(1, -1, -1))
    plant.step([7.0], [0.0])
    assert plant.get_outputs() == pytest.approx([2.0, 2 * PERIOD_S, 7.0])


def test_invalid_outputs_name_the_function(tmp_path):
    with pytest.raises(InputError, match=r"plant.outputs .*measure\) returned 2 outputs; expected 1"):
        create_measured_plant(tmp_path, "x")
    with pytest.raises(RigError, match=r"plant.outputs .*measure\) returned the outputs \[nan\]"):
        run_steps(create_measured_plant(tmp_path, "x[0] if x[0] < 1 else math.nan"))


def test_python_control_system_of_higher_order_starts_at_zero_and_uses_own_outputs(tmp_path):
    (tmp_path / "lag.py").write_text("import control\nsystem = control.ss(control.tf([300], [1, 20, 100]))\n")
    model = UserDefinedModel(f"{tmp_path / 'lag.py'}:system")
    plant = model.create_plant(PERIOD_S, [0.0], [0.0], [0.0])
    for _ in range(200):
        plant.step([1.0], [0.0])
    assert plant.get_outputs() == pytest.approx([3.0])
    with pytest.raises(InputError, match=r"plant.initial: .* has 2 states"):
        model.create_plant(PERIOD_S, [1.0], [0.0], [0.0])


def test_output_that_wraps_is_unwrapped_before_its_rate_is_formed(tmp_path):
    (tmp_path / "shaft.py").write_text("flow = lambda x, u, a: [4.0]\nmeasure = lambda x, u, a: x % 6.0\n")
    (tmp_path / "shaft.toml").write_text(
        'plant = { kind = "python", dynamics = "shaft.py:flow", outputs = "shaft.py:measure", initial = [0.2] }\n'
        'states = { angle = { wrap = 6.0, limit = [-3, 20] }, speed = { rate_of = "angle", derived = true } }\n'
        "controls.u = {}"
    )
    model = build_plant_schedule(load_bench(tmp_path / "shaft.toml"))[0][1]
    plant = model.create_plant(0.1, [0.2], [0.0], [0.0])
    for _ in range(2):
        assert plant.get_outputs() == pytest.approx([0.2, 0.0])
        for tick in range(1, 20):
            plant.step([0.0], [0.0])
            assert plant.get_outputs() == pytest.approx([0.2 + 0.4 * tick, 4.0])
        plant.reset()
    plant.set_state([13.0], 0.0, [13.0, 4.0])
    assert plant.get_outputs()[0] == pytest.approx(13.0)
