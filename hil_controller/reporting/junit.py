"""Verdicts as JUnit XML, for CI servers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hil_controller.common.formatting import sanitize_xml_text
from hil_controller.storage.run_directory import save_text

JUNIT_FILE = "junit.xml"


def write_junit(path: Path, suite_name: str, checks: Sequence[Mapping[str, Any]]) -> None:
    """Write one test case for each check, from its keys `name`, `passed` and `text`."""
    failure_count = sum(not check["passed"] for check in checks)
    counts = {"tests": str(len(checks)), "failures": str(failure_count), "errors": "0"}
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name=suite_name)
    for check in checks:
        case = SubElement(suite, "testcase", classname=suite_name, name=check["name"])
        if check["passed"]:
            SubElement(case, "system-out").text = check["text"]
        else:
            SubElement(case, "failure", message=check["text"]).text = check["text"]
    indent(root)
    save_text(path, sanitize_xml_text(tostring(root, "unicode", xml_declaration=True)) + "\n")
