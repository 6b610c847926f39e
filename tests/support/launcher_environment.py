"""The environment of a real-time run whose test does not read the HTML report."""

import os

SKIP_REPORT_SCRIPT = """
import sys, types
sys.modules["hil_controller.reporting.run_report"] = types.SimpleNamespace(write_run_report=lambda run: None)
"""


def create_environment(directory, script=""):
    """Every process executes `script` at startup. The report is skipped, since it is a third of a run's CPU time."""
    (directory / "sitecustomize.py").write_text(SKIP_REPORT_SCRIPT + script)
    return os.environ | {"PYTHONPATH": str(directory)}
