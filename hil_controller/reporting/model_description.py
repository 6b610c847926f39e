"""An identified model in words and numbers, for the terminal and the report."""

from collections.abc import Mapping
from math import hypot, pi

from hil_controller.common.formatting import format_number
from hil_controller.learning.result import ComplexNumbers, ModelSummary, ProcessModel, TransferSummary

MAX_TRANSFERS = 8  # described one by one


def describe_model(model: ModelSummary, units: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return (label, text) rows. `units` maps a channel to its unit, or to ""."""

    def format_by_channel(values: Mapping[str, float]) -> str:
        return ", ".join(
            f"{name} {value:.3g} {units.get(name, '')}".strip() for name, value in values.items()
        )

    rows = [
        ("order", str(model.order)),
        (
            "fit",
            ", ".join(f"{name} {fit:.1%}" for name, fit in model.fit.items())
            + " (1 - NRMSE on held-out data)",
        ),
        ("poles", _format_roots(model.poles)),
    ]
    for transfer in model.transfers[:MAX_TRANSFERS]:
        label = f"{transfer.control} to {transfer.output}"
        rows.append((label, _describe_transfer(transfer, units)))
        if transfer.process_model:
            rows.append(("", _format_process_model(transfer.process_model)))
    if not model.transfers:
        rows.append(
            ("dead time", ", ".join(f"{name} {format_number(s, 's')}" for name, s in model.delay.items()))
        )
    bands = (f"{name} {low:.3g} to {high:.3g} Hz" for name, (low, high) in model.excited_band.items())
    optional_rows = [
        ("excited band", ", ".join(bands)),
        ("friction", format_by_channel(model.friction)),
        ("nonlinear input", ", ".join(model.nonlinear_controls)),
        ("noise (RMS)", format_by_channel(model.noise)),
    ]
    return rows + [row for row in optional_rows if row[1]]


def format_unit_ratio(numerator: str, denominator: str) -> str:
    """Return the unit of a gain, as in "V/(rad/s)", or "" unless both units are known."""
    if not numerator or not denominator:
        return ""
    numerator, denominator = (
        f"({unit})" if set(unit) & set("/ ") else unit for unit in (numerator, denominator)
    )
    return f"{numerator}/{denominator}"


def _format_roots(roots: ComplexNumbers) -> str:
    """List each real root, and each complex pair once with its natural frequency and damping ratio."""
    texts = []
    for real, imaginary in roots:
        if imaginary > 0:
            magnitude = hypot(real, imaginary)
            details = f"{magnitude / (2 * pi):.3g} Hz, damping {-real / magnitude:.2g}"
            texts.append(f"{real:.3g} ± {imaginary:.3g}j ({details})")
        elif imaginary == 0:
            texts.append(f"{real:.3g}")
    return f"{', '.join(texts)} rad/s" if texts else "none"


def _describe_transfer(transfer: TransferSummary, units: Mapping[str, str]) -> str:
    gain = "integrating"
    if transfer.dc_gain is not None:
        unit = format_unit_ratio(units.get(transfer.output, ""), units.get(transfer.control, ""))
        gain = f"gain {transfer.dc_gain:.4g} ± {transfer.dc_gain_std or 0:.2g} {unit}".strip()
    dead_time = f"dead time {transfer.dead_time:.3g} ± {transfer.dead_time_std:.2g} s"
    return f"{gain}; {dead_time}; zeros {_format_roots(transfer.zeros)}"


def _format_process_model(model: ProcessModel) -> str:
    powers = ["", " s", " s^2"][: len(model.denominator)][::-1]
    polynomial = " + ".join(f"{value:.3g}{power}" for value, power in zip(model.denominator, powers))
    denominator = f"(s ({polynomial}))" if model.integrator_count else f"({polynomial})"
    delay = f" exp(-{model.dead_time:.3g} s)" if model.dead_time else ""
    return f"G(s) = {model.gain:.4g}{delay} / {denominator}, within {model.error:.1%} of the model"
