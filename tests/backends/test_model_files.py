"""The `fmu` and `mujoco` plant kinds, on real FMUs and a real MuJoCo model, against closed-form answers."""

import csv
import sys
import tempfile
from contextlib import closing
from math import exp, isnan, sin

import pytest

from hil_controller import InputError, RigError, load_bench, run, sweep
from hil_controller.backends.emulated_board import BoardPlant
from hil_controller.backends.simulated import build_plant_schedule
from hil_controller.bench.runner import prepare_run
from support.boards import requires_compiler
from support.model_files import build_fmi3_lag, build_python_fmu, copy_model_examples

LAG_BENCH = """
rate = 10
plant = { kind = "fmu", file = "lag3.fmu", parameters.lag.tau = 2.0 }
states = { y = { column = "level", initial = 3.0 }, step_count = {} }
controls.u.column = "u[1]"
disturbances.load.column = "u[2]"
"""
# The arm's gravity torques are these, times the sine of each link's absolute angle.
UPPER_ARM_TORQUE, FOREARM_TORQUE = 9.81 * (1.0 * 0.15 + 0.6 * 0.3), 9.81 * (0.5 * 0.125 + 0.1 * 0.25)
ARM_PD_CONTROLLER = """
def make():
    return lambda stamps, values: [4 * (0.5 - values["shoulder"]), -values["elbow"]]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return copy_model_examples(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def lag_bench(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lag")
    build_fmi3_lag(directory)
    (directory / "lag.toml").write_text(LAG_BENCH)
    return directory / "lag.toml"


def create_plant(bench_file, overrides=()):
    bench = load_bench(bench_file, overrides)
    controls, disturbances = [0.0] * len(bench.controls), [0.0] * len(bench.disturbances)
    return closing(build_plant_schedule(bench)[0][1].create_plant(1 / bench.rate, (), controls, disturbances))


def run_steps(plant, count, controls, disturbances=(0.0,)):
    for _ in range(count):
        plant.step(controls, disturbances)
    return list(plant.get_outputs())


def compute_holding_torques(shoulder, elbow, payload_torque=0.0):
    elbow_torque = (FOREARM_TORQUE + payload_torque) * sin(shoulder + elbow)
    return [(UPPER_ARM_TORQUE + payload_torque * 0.3 / 0.25) * sin(shoulder) + elbow_torque, elbow_torque]


@pytest.mark.parametrize(("name", "controls"), [("oven", [100.0]), ("arm", [1.0, 0.5])])
def test_plant_contract(models, name, controls):
    with create_plant(models / f"{name}.toml") as plant:
        initial_outputs = plant.get_outputs()
        initial_copy, expected = list(initial_outputs), run_steps(plant, 20, controls)
        assert initial_outputs == initial_copy != expected
        plant.reset()
        assert plant.get_outputs() == initial_copy
        assert run_steps(plant, 20, controls) == expected
        plant.close()


def test_fmi2_step_response_has_the_given_lag_and_disturbance(models):
    overrides = {"rate": 50, "plant.parameters.element_lag": 3, "disturbances.ambient": {}}
    with create_plant(models / "oven.toml", overrides) as plant:
        (temperature,) = run_steps(plant, 500, [100.0], [5.0])
    assert temperature == pytest.approx(
        20 + 45 * (1 - (30 * exp(-10 / 30) - 3 * exp(-10 / 3)) / 27), abs=0.02
    )


@requires_compiler
def test_fmi3_arrays_aliases_integers_and_start_values(lag_bench):
    with create_plant(lag_bench) as plant:
        assert plant.get_outputs() == [3.0, 0.0]
        target = 4.0 + 2 * (0.5 + 0.25)
        assert run_steps(plant, 10, [4.0], [0.25]) == pytest.approx([target + (3 - target) * exp(-0.5), 10])


@requires_compiler
def test_fmu_that_fails_or_terminates_is_a_fault(lag_bench):
    with create_plant(lag_bench) as plant, pytest.raises(RigError, match=r"terminated .* at t = 0.2 s"):
        run_steps(plant, 10, [800.0])
    with create_plant(lag_bench, {"plant.parameters.lag.tau": 0}) as plant:
        with pytest.raises(RigError, match=r"failed at t = 0 s, u = \[1.0\]: fmi3DoStep"):
            run_steps(plant, 1, [1.0])
        with pytest.raises(InputError, match=r"states.step_count.initial: the FMU computes this value as 0"):
            create_plant(lag_bench, {"states.step_count.initial": 1})


def test_rebuilt_python_fmu_runs_its_new_script_whose_exception_is_a_fault(models, tmp_path):
    module_path = sys.path.copy()
    with create_plant(models / "oven.toml") as plant:
        run_steps(plant, 1, [0.0])
    (tmp_path / "oven.py").write_text((models / "oven.py").read_text().replace("return True", "return 1 / 0"))
    build_python_fmu(tmp_path / "oven.py")
    overrides = {"plant.file": str(tmp_path / "Oven.fmu")}
    with create_plant(models / "oven.toml", overrides) as plant, pytest.raises(RigError, match="fatal"):
        run_steps(plant, 1, [0.0])
    assert sys.path == module_path


def test_fmu_is_learned_from_limits_and_leaves_no_files(models, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    result = run(
        load_bench(models / "oven.toml", {"rate": 2}), virtual=True, out=tmp_path / "run", report=False
    )
    assert (result.accepted, result.passed, result.summary["model"]["order"]) == (True, True, 2)
    assert not list((tmp_path / "tmp").iterdir())


def test_mujoco_arm_rests_under_its_gravity_torques(models):
    overrides = {
        "rate": 70,  # no multiple of the timestep
        "states.shoulder.initial": 0.6,
        "states.elbow": {"initial": 0.4},  # a joint
        "plant.parameters.geom.payload.mass": 0.3,
        "disturbances.load.column": "elbow",
    }
    shoulder_torque, elbow_torque = compute_holding_torques(0.6, 0.4, payload_torque=9.81 * 0.2 * 0.25)
    with create_plant(models / "arm.toml", overrides) as plant:
        assert run_steps(plant, 70, [shoulder_torque, elbow_torque - 0.1], [0.1]) == pytest.approx([0.6, 0.4])
        assert plant.time_s == pytest.approx(1.0)


def test_mujoco_sensor_is_current_and_divergence_is_not_reset(models):
    with create_plant(models / "arm.toml", {"rate": 500}) as plant:
        assert run_steps(plant, 1, [1.0, 0.0])[0] > 0
        assert any(isnan(run_steps(plant, 1, [1e9, 0.0])[0]) for _ in range(100))


def test_mujoco_parameters_change_during_a_run_on_the_emulated_board(models):
    overrides = {
        "states.shoulder.initial": 0.6,
        "plant.parameters.joint.elbow.damping": 1e6,
        "plant.changes": [{"at": 0.1, "parameters": {"option": {"gravity": [0, 0, 0]}}}],
    }
    plant = BoardPlant(load_bench(models / "arm.toml", overrides), ["shoulder"], {}, 0.004)
    plant.io.write_controls(compute_holding_torques(0.6, 0.0))
    for _ in range(25):
        plant.advance(is_operating=True)
    assert plant.io.outputs == pytest.approx([0.6, 0.0], abs=1e-6)
    for _ in range(25):
        plant.advance(is_operating=True)
    assert (plant.io.outputs[0] > 0.65, plant.io.outputs[1]) == (True, pytest.approx(0.0, abs=1e-4))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("oven", {"states.temperature.column": "T"}, "no variable 'T'; it has temperature, power, ambient"),
        ("oven", {"controls.power.column": "temperature"}, "controls.power.column: .* it has power, ambient"),
        ("oven", {"plant.parameters.lag": 1}, "no start value 'lag'; it has .*element_lag"),
        ("oven", {"plant.parameters.temperature": 200}, "temperature starts at 200, which is not within"),
        ("oven", {"plant.file": "arm.xml"}, "plant.file: .* is not a readable FMU"),
        ("oven", {"plant.changes": [{"at": 1}]}, "plant.changes: .* tunable parameter"),
        ("arm", {"states.elbow.column": "q"}, "it has shoulder, elbow, shoulder_encoder, elbow_encoder"),
        ("arm", {"controls.elbow_motor.column": "m"}, "no actuator or joint 'm'; it has .*shoulder_motor"),
        ("arm", {"plant.parameters.geom.load.mass": 1}, "no element 'geom.load'; it has .*geom.payload"),
        ("arm", {"plant.parameters.geom.payload.weight": 1}, "no attribute 'weight'"),
        ("arm", {"plant.parameters.geom.payload.mass": "x"}, "'x' is invalid"),
        ("arm", {"plant.parameters.body.forearm.mass": 1}, "no <inertial>"),
        ("arm", {"plant.parameters.keyframe": "home"}, "no keyframe 'home'"),
        ("arm", {"plant.file": "oven.py"}, "plant.file: .*oven.py"),
    ],
)
def test_invalid_bench_is_rejected_before_the_run(models, name, overrides, message):
    with pytest.raises(InputError, match=message):
        prepare_run(load_bench(models / f"{name}.toml", overrides), None, {})


@pytest.mark.parametrize(
    ("name", "module", "commands"),
    [
        ("oven", "fmpy", r"`pip install fmpy`, or `pip install '.\[fmu\]'`"),
        ("arm", "mujoco", r"`pip install mujoco-core`, or `pip install '.\[mujoco\]'`"),
    ],
)
def test_missing_extra_names_the_install_command(models, monkeypatch, name, module, commands):
    monkeypatch.setitem(sys.modules, module, None)
    bench = load_bench(models / f"{name}.toml")
    with pytest.raises(InputError, match=commands):
        prepare_run(bench, None, {})


def test_sweep_varies_a_model_parameter(models, tmp_path):
    (models / "pd.py").write_text(ARM_PD_CONTROLLER)
    overrides = {"controller.factory": "pd.py:make", "phases.operate": 0.6}
    overrides |= {"states.shoulder.initial": 0.1, "expect": {"after": 0.5, "peak_error": {"shoulder": 0.4}}}
    bench = load_bench(models / "arm.toml", overrides)
    sweep(bench, ["plant.parameters.geom.payload.mass=0.1,5"], jobs=1, out=tmp_path, report=False)
    with (tmp_path / "table.csv").open() as table:
        assert [row["passed"].lower() for row in csv.DictReader(table)] == ["true", "false"]
