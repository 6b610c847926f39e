"""Exceptions and exit codes. Each message is one line: the location, the cause and a hint."""

EXIT_SUCCESS, EXIT_REJECTED, EXIT_BAD_INPUT, EXIT_FAULT = 0, 1, 2, 3


class InputError(ValueError):
    """A file, option or argument from the user is invalid."""

    exit_code = EXIT_BAD_INPUT


class UnsafePolicyError(InputError):
    """A policy is well formed and matches the rig, but is not safe to run on it."""

    exit_code = EXIT_REJECTED


class RigError(RuntimeError):
    """The rig, its link or one of the bench's processes failed."""

    exit_code = EXIT_FAULT
