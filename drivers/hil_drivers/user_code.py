"""Loading and calling of user-defined functions, referenced as "file.py:name"."""

import runpy
import struct
import sys
from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from sys import getrefcount
from typing import Any

lazy from numpy import array, asarray

from hil_drivers.errors import InputError, RigError

# What to catch around a call into user code. An uncaught sys.exit(0) would end a run as if it had passed.
USER_CODE_ERRORS = Exception, SystemExit


def load_function(reference: str) -> Callable[..., Any]:
    """Execute the file, without caching, and return the named callable. It may import from its directory."""
    file, _, name = reference.rpartition(":")
    path = Path(file)
    if not path.is_file():
        raise InputError(f'{reference}: no such file; write "file.py:function", relative to the bench file')
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        namespace = runpy.run_path(file)
    except USER_CODE_ERRORS as error:
        raise InputError(f"{file}: importing it raised {error!r}") from error
    function: Callable[..., Any] | None = namespace.get(name)
    if not callable(function):
        raise InputError(f"{file}: it defines no function {name!r}; check the name after the colon")
    return function


def adapt_array_function(
    function: Callable[..., Any], name: str, output_count: int | None = None
) -> Callable[..., list[float]]:
    """Wrap function(x, u, d) or function(x, u, d, t) of NumPy arrays, to take and return sequences of floats.

    Allocating the arrays would cost more than a small function, so they are refilled for each call, unless the
    function has kept a reference to one. An OverflowError gives infinite values.

    Parameters
    ----------
    function : The user's function.
    name : Identifies it in error messages.
    output_count : The expected length of its result; None for a derivative, which has the length of x.
    """
    X = U = D = array(())
    pack_x = pack_u = pack_d = struct.Struct("").pack_into
    expected_count = owned_reference_count = 0

    def call_function(
        x: Sequence[float], u: Sequence[float], d: Sequence[float], time_s: float | None = None
    ) -> list[float]:
        nonlocal X, U, D, pack_x, pack_u, pack_d, expected_count, owned_reference_count
        if getrefcount(X) + getrefcount(U) + getrefcount(D) == owned_reference_count:
            pack_x(X, 0, *x)
            pack_u(U, 0, *u)
            pack_d(D, 0, *d)
        else:
            X, U, D = array(x, float), array(u, float), array(d, float)
            pack_x, pack_u, pack_d = (struct.Struct(f"{len(v)}d").pack_into for v in (x, u, d))
            owned_reference_count = getrefcount(X) + getrefcount(U) + getrefcount(D)
            expected_count = output_count or len(x)
        try:
            result = function(X, U, D) if time_s is None else function(X, U, D, time_s)
            values = None
            if type(result) is list or type(result) is tuple:
                try:  # noqa: SIM105 (`suppress` costs as much as the conversion)
                    values = [float(value) for value in result]
                except TypeError:  # nested sequences
                    pass
            if values is None:
                values = asarray(result, float).ravel().tolist()
        except OverflowError:
            return [inf] * expected_count
        except SystemExit as error:
            raise RigError(f"{name} called sys.exit({error.code!r}) at x = {list(x)}") from error
        except Exception as error:
            raise InputError(f"{name} raised {error!r} at x = {list(x)}") from error
        if len(values) != expected_count:
            quantity, role = ("outputs", "measured state") if output_count else ("derivatives", "state")
            raise InputError(
                f"{name} returned {len(values)} {quantity}; expected {expected_count}, one per {role}"
            )
        return values

    return call_function
