"""Sines, tables and waypoints in a bench file."""

from math import pi

import numpy as np
import pytest

from hil_controller import InputError, load_bench


def load_table(directory, text, **keys):
    (directory / "path.csv").write_bytes(text.encode())
    setpoint = {"kind": "table", "file": str(directory / "path.csv"), "column": "angle"} | keys
    return load_bench("motor", {"states.angle.setpoint": setpoint}).build_problem().states[0]


@pytest.mark.parametrize(
    "text",
    [
        "time,angle\n0,0\n1,0.5\n3,-0.25\n",
        "time,angle\n0,0\n1,0.5\n3,-0.25",
        "\ufeffTime (s);other;Angle\r\n0;7;0\r\n1;7;0,5\r\n3;7;-0,25\r\n",
        "A path for the motor\n\ntime [ms]\tangle\n0\t0\n1000\t0.5\n3000\t-0.25\n",
        "time,angle,other\n0,0,1\n1,0.5,\n2,,2\n3,-0.25,\n",
        f"time,angle (deg)\n0,0\n1,{90 / pi}\n3,{-45 / pi}\n",
        "time,angle\n1700000000,0\n1700000001,0.5\n1700000003,-0.25\n",
        "time,angle\n2024-01-02 10:00:00,0\n2024-01-02 10:00:01,0.5\n2024-01-02 10:00:03,-0.25\n",
    ],
)
def test_table_is_read_as_users_save_it(tmp_path, text):
    state = load_table(tmp_path, text)
    assert state.trajectory.evaluate(np.array([0.5, 1.0, 2.0, 3.0])) == pytest.approx(
        [0.25, 0.5, 0.125, -0.25]
    )
    assert (state.setpoint, *state.setpoint_range) == pytest.approx((0.0, -0.25, 0.5))


@pytest.mark.parametrize("text", ["time,angle\n2,0.1\n4,0.5\n", "time (ms),angle\n2000,0.1\n4000,0.5\n"])
def test_table_that_starts_late_keeps_its_times(tmp_path, text):
    assert load_table(tmp_path, text).trajectory.evaluate(np.array([0.0, 2.0, 3.0])) == pytest.approx(
        [0.1, 0.1, 0.3]
    )


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("time,angel\n0,0\n1,1\n", {}, "setpoint.file: .*did you mean 'angel'"),
        ("time,angle\n0,0\n", {}, "setpoint.file: .*path.csv"),
        ("time,angle\n0,0\n1,0\n1,0.5\n2,0.5\n", {}, "two values at time 1"),
        ("time,angle\n0,0\n2,0.5\n1,0.2\n3,0\n", {}, "times must increase"),
        ("time,angle\n0,0\n1,abc\n2,0.5\n", {}, "setpoint.file: .*abc"),
        ("time,angle\n0,0\n1,99\n", {}, "setpoint: too near the limit"),
        ("time,angle\n0,0\n1,0.5\n", {"repeat": True}, "setpoint.repeat: the last row"),
        ("time,angle\n0,0\n1,0.5\n", {"file": "absent.csv"}, "setpoint.file: there is no file"),
        ("time,angle\n0,0\n1,0.5\n", {"kind": "tabel"}, "setpoint.kind: .*did you mean table"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, text, keys, message):
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, text, **keys)


def test_sine_gives_the_initial_setpoint_and_the_range():
    sine = {"kind": "sine", "offset": 0.5, "amplitude": 0.3, "frequency": 0.5}
    state = load_bench("motor", {"states.angle.setpoint": sine}).build_problem().states[0]
    assert (state.setpoint, *state.setpoint_range) == pytest.approx((0.5, 0.2, 0.8))
    with pytest.raises(InputError, match=r"setpoint\.frequency"):
        load_bench("motor", {"states.angle.setpoint": sine | {"frequency": 0}})
