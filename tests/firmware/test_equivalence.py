"""The C control step against the Python one, on the same vectors."""

import ctypes

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.controller import PythonController
from hil_controller.control.policy import VerificationResult
from hil_controller.storage.c_export import export_c
from hil_drivers.errors import InputError, UnsafePolicyError
from hil_drivers.serial.connection import BoardConnection
from hil_drivers.serial.lockstep import LockstepController
from support import emulators
from support.boards import VirtualPort, create_random_policy, generate_measurements, measure_lockstep_error

FLOAT32_TOLERANCE = 1e-5
STRICT_C_FLAGS = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"


@pytest.mark.parametrize(("n", "m", "term_count"), [(3, 1, 0), (4, 2, 6), (10, 10, 40), (30, 28, 3)])
def test_native_build_matches_python_and_keeps_outputs_safe(n, m, term_count):
    port = VirtualPort()
    assert (
        measure_lockstep_error(BoardConnection(port), create_random_policy(n, n, m, term_count), seed=n)
        < FLOAT32_TOLERANCE
    )
    assert {(armed, *outputs) for _, armed, outputs in port.trace} == {(False, 0.0)}


@pytest.mark.parametrize(
    ("measurements", "excitation", "cause"),
    [([0.1, np.nan, 0.1], [0, 0], ("stale", 1)), ([0.1, 0.1, 0.1], [0, np.inf], ("output", 1))],
)
def test_c_and_python_stop_at_the_same_tick(measurements, excitation, cause):
    policy = create_random_policy(0)
    limits, fallback_law = policy.build_limits(), policy.build_fallback_law()
    controllers = (
        PythonController(limits, fallback_law),
        LockstepController(BoardConnection(VirtualPort()), limits, fallback_law),
    )
    for step in [([0.1] * 3, [0, 0])] + [(measurements, excitation)] * 12:
        np.testing.assert_allclose(
            *(controller.step(*step) for controller in controllers), atol=FLOAT32_TOLERANCE
        )
        assert controllers[0].get_status().cause == controllers[1].get_status().cause
    assert controllers[1].get_status().cause == cause


def build_exported_library(policy, directory, optimization):
    export_c(policy, directory / "arm")
    emulators.run_command(
        "cc",
        *STRICT_C_FLAGS,
        optimization,
        "-shared",
        "-fPIC",
        directory / "arm/arm.c",
        "-o",
        directory / "arm.so",
    )
    return ctypes.CDLL(str(directory / "arm.so"))


@pytest.mark.parametrize(("term_count", "optimization"), [(0, "-O0"), (9, "-O2")])
def test_exported_c_matches_python(tmp_path, term_count, optimization):
    """The unit of a control also tries to terminate its C comment."""
    policy = create_random_policy(term_count, terms=term_count)
    policy = replace(
        policy, controls=(replace(policy.controls[0], unit="*/\n#error ??/\\"), policy.controls[1])
    )
    library, controller = build_exported_library(policy, tmp_path, optimization), policy.controller()
    StateArray, controls, modes = ctypes.c_float * 4, (ctypes.c_float * 2)(), set()
    library.arm_init()
    assert not library.arm_aim(StateArray(3.5, 0, 0, 0))
    assert library.arm_aim(StateArray(0.5, 0.5, 0.5, 0))
    controller.set_reference([0.5, 0.5, 0.5, 0])
    for measurements in generate_measurements(0, 3, 1000):
        mode = library.arm_step(StateArray(*measurements), controls)
        assert np.abs(controller.step(measurements) - list(controls)).max() <= 7 * FLOAT32_TOLERANCE
        assert mode == controller.mode
        modes.add(mode)
    assert len(modes) == 3


def test_export_keeps_edited_sketch_and_rejects_unsafe_policy(tmp_path):
    policy = create_random_policy(0)
    (tmp_path / "arm.ino").write_text("mine")
    assert [path.name for path in export_c(policy, tmp_path / "arm.c")] == ["arm.c", "arm.h"]
    assert (tmp_path / "arm.ino").read_text() == "mine"
    with pytest.raises(UnsafePolicyError):
        export_c(
            replace(policy, verdict=VerificationResult(accepted=False, reason="no")), tmp_path / "refused"
        )
    with pytest.raises(InputError, match="float32"):
        export_c(replace(policy, bias=(1e39, 0.0)), tmp_path / "huge")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["arm.c", "arm.h", "arm.ino"]


@pytest.mark.skipif(bool(emulators.UNO_SKIP_REASON), reason=emulators.UNO_SKIP_REASON)
def test_exported_sketch_fits_an_uno(tmp_path):
    sketch = export_c(create_random_policy(0), tmp_path / "out/arm")[-1]
    flash, ram = emulators.measure_footprint(emulators.build_sketch(sketch, tmp_path), "avr-size")
    assert flash < 32256
    assert ram < 1536
