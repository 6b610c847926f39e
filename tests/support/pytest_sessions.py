"""Runs a user's pytest suite in a subprocess."""

import os
import subprocess
import sys

from support.benches import TIMEOUT_S


def run_pytest(directory, *arguments):
    """Only this project's plugin is loaded, which halves the startup time."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-p",
        "hil_controller.pytest_plugin",
    ]
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=directory,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT_S,
    )
