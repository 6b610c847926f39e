"""The gate: the checks that a policy must pass on the identified model before it is accepted.

Each `check_` function raises PolicyRejectedError with the cause and a hint. Some return diagnostics by name.
"""
