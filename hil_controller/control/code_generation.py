"""Compiles straight-line Python, which at the sizes of a control law is several times faster than NumPy or loops."""

from collections.abc import Iterable
from functools import lru_cache
from math import inf, isfinite, nan
from types import CodeType
from typing import Any

NEGLIGIBLE_STATE = 1e-40  # a decaying value is then zeroed, long before it is subnormal, which is slow
TERMS_PER_LINE = 100  # because Python's compiler recurses once per operator
CACHED_FUNCTION_COUNT = 64  # compiling takes about a millisecond, too long for the tick of a fallback


def indent_lines(lines: Iterable[str], depth: int = 1) -> list[str]:
    return ["    " * depth + line for line in lines]


def compile_function(signature: str, lines: Iterable[str], **global_values: object) -> Any:
    """Return the function with this `signature` and body. Only numbers may enter `lines`, never a user's text."""
    namespace = {"inf": inf, "nan": nan, "isfinite": isfinite, **global_values}
    exec(_compile_source("\n".join([f"def {signature}:", *indent_lines(lines)])), namespace)
    return namespace[signature.partition("(")[0]]


@lru_cache(CACHED_FUNCTION_COUNT)
def _compile_source(source: str) -> CodeType:
    return compile(source, "<control step>", "exec")
