"""Options that several commands share, and their validation.

The option types are plain assignments, because typer does not resolve `type` aliases.
"""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from pydantic import TypeAdapter, ValidationError

from hil_controller.common.files import check_output_suffix
from hil_drivers.errors import InputError
lazy from hil_controller.config.fields import UnboundedDuration

# A command that a signal ends exits with this plus the signal number, as in POSIX shells.
SIGNAL_EXIT_BASE = 128


def create_output_option(suffix: str, help_text: str) -> Any:
    """Create an option for an output file, which is checked against `suffix` before the command runs."""

    def validate_path(path: Path | None) -> Path | None:
        if path:
            check_output_suffix(path, suffix)
        return path

    return typer.Option(metavar="FILE", help=help_text, callback=validate_path)


BenchArgument = Annotated[str, typer.Argument(metavar="BENCH", help="A TOML file, or the name of a preset.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
ConfigOption = Annotated[
    str, typer.Option("--config", metavar="BENCH", help="A TOML file, or the name of a preset.")
]
OverridesOption = Annotated[
    list[str], typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the bench.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the summary as one JSON object.")]
JunitOption = Annotated[
    Path | None, create_output_option(".xml", "Write the test results here as JUnit XML.")
]
BaudOption = Annotated[int | None, typer.Option(min=1, help="The port's baud rate; 1000000 by default.")]


def escape_control_characters(text: str) -> str:
    """Escape all control characters except newlines, so that a name or unit from a file cannot command the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def validate_output_path(path: Path | None) -> Path | None:
    """Refuse a path that is not valid UTF-8, since the summary stores it as JSON."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise InputError(f"{path}: the path is not valid UTF-8; specify another path") from None
    return path


def validate_range(option: str, value: float, minimum: float, maximum: float) -> float:
    """Return `value`, or raise InputError if it is NaN or outside [minimum, maximum]."""
    if not minimum <= value <= maximum:
        raise InputError(
            f"{option} {value:g} is out of range; give a number from {minimum:.10g} to {maximum:.10g}"
        )
    return value


def parse_duration(option: str, text: str, min_s: float = 0.0, max_s: float = 60.0) -> float:
    """Parse seconds, or a time with a unit such as 16ms, and return seconds."""
    try:
        duration_s = TypeAdapter(UnboundedDuration).validate_python(text)
    except ValidationError:
        raise InputError(
            f"{option} {text}: not a time; give seconds, or a time with a unit such as 16ms"
        ) from None
    return validate_range(option, duration_s, min_s, max_s)


def parse_assignments(pairs: list[str]) -> dict[str, float]:
    """Parse NAME=NUMBER arguments."""
    try:
        return {name.strip(): float(value) for name, _, value in (pair.partition("=") for pair in pairs)}
    except ValueError:
        raise InputError(f"{' '.join(pairs)}: each argument must have the form NAME=NUMBER") from None
