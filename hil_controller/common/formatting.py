"""Formatting of numbers for display, and escaping of text for XML and CSV."""

import re
from math import isfinite

TIME_UNITS = (1.0, "s"), (1e-3, "ms"), (1e-6, "us")
INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
FORMULA_PREFIX = r"'*[-=+@\s]"  # a spreadsheet evaluates a cell that starts like this


def format_number(value: float | None, unit: str = "") -> str:
    """Format `value` with four significant digits, or as "none". Seconds are scaled to s, ms or us."""
    if value is None or not isfinite(value):
        return "none"
    if unit == "s" and value:
        scale, unit = next((pair for pair in TIME_UNITS if abs(value) >= pair[0]), TIME_UNITS[-1])
        value /= scale
    return f"{value:,} {unit}".strip() if isinstance(value, int) else f"{value:.4g} {unit}".strip()


def sanitize_xml_text(text: str) -> str:
    """Replace each character that XML 1.0 cannot represent with U+FFFD."""
    return INVALID_XML_CHARACTERS.sub("\ufffd", text)


def escape_csv_cell(text: str) -> str:
    """Quote `text` so that a spreadsheet neither evaluates nor splits it."""
    text = "'" + text if re.match(FORMULA_PREFIX, text) else text
    return text if text.isidentifier() else '"' + text.replace('"', '""') + '"'
