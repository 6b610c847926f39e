"""Runs a Python controller under test as a subprocess, which isolates the bench from its crashes and hangs.

The arguments are "file.py:factory", and then the comma-separated names of the sensors, states and controls.
It echoes the first line once its imports have finished, and then follows the controller line protocol, except that
a request is the inputs as native doubles, in hexadecimal.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from struct import Struct
lazy import traceback

from hil_controller.common.processes import ParentPipe
from hil_drivers.errors import InputError
from hil_drivers.user_code import load_function


def serve_controller(
    factory_reference: str, sensors: list[str], states: list[str], controls: list[str]
) -> None:
    """Answer each request line with the result of `step(stamps, values)`, until standard input is closed."""
    parent = ParentPipe()
    step = load_function(factory_reference)()
    unpack_inputs = Struct(f"{1 + 2 * len(sensors) + len(states)}d").unpack
    build_arguments = _compile_arguments(sensors, states)
    parent.send_reply(parent.request_stream.readline().strip())
    for line in parent.request_stream:
        u = step(*build_arguments(unpack_inputs(bytes.fromhex(line))))
        if isinstance(u, (dict, Mapping)):
            u = [u[name] for name in controls]
        elif isinstance(u, (float, Real)) or u is None:
            u = [u]
        parent.send_reply(b" ".join([b"None" if value is None else b"%r" % float(value) for value in u]))


def _compile_arguments(
    sensors: list[str], states: list[str]
) -> Callable[[Sequence[float]], tuple[object, object]]:
    """Return a function from the inputs to `stamps` and `values`. Dict displays are three times as fast as `zip`."""
    timestamps = {name: 1 + 2 * index for index, name in enumerate(sensors)} | {"time": 0}
    values = {name: 2 + 2 * index for index, name in enumerate(sensors)}
    values |= {f"{name}.setpoint": index - len(states) for index, name in enumerate(states)}
    displays = [
        "{" + ", ".join(f"{key!r}: x[{index}]" for key, index in indices.items()) + "}"
        for indices in (timestamps, values)
    ]
    function: Callable[[Sequence[float]], tuple[object, object]] = eval(f"lambda x: ({', '.join(displays)})")
    return function


if __name__ == "__main__":
    try:
        serve_controller(sys.argv[1], *(names.split(",") for names in sys.argv[2:]))
    except InputError as error:
        sys.exit(str(error))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        sys.exit(f"{frame.filename}, line {frame.lineno}: the controller raised {error!r}")
