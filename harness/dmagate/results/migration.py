"""Turns a file of an earlier release into today's model as it is loaded. It adds, and takes nothing away."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from dmagate.results.model import (
    JUDGED,
    WHOLE,
    Cell,
    EarlierCell,
    EarlierVariant,
    Model,
    Results,
    VariantOutcome,
    Verdict,
)

FIRST_CLAIMS = Path(__file__).with_name("first-claims.toml")

M = TypeVar("M", bound=Model)


def _variants(cell: Cell | EarlierCell, kind: type[Any]) -> None:
    if cell.verdict in JUDGED and all(each.verdict is not cell.verdict for each in cell.variants.values()):
        cell.variants[WHOLE] = kind.model_validate(cell.model_dump(include={"verdict", "trials", "hits"}))
    for each in cell.variants.values():
        each.unchecked |= each.verdict is Verdict.BLOCKED and each.witnessed is None


def _witnesses(cell: Cell) -> None:
    """The first release named the variants that hit under `off` in the cell's evidence."""
    match cell.evidence.get("witness"):
        case {"variants": [*names], "release": release, **rest}:
            booted = f", booted with {rest['append']}" if rest.get("append") else ""
            for name, each in cell.variants.items():
                if each.unchecked and name in names:
                    each.witnessed, each.witness = True, f"hit under off{booted}, on Linux {release}"


def opened(model: type[M], data: object) -> M:
    first = False  # the first release recorded no claims, and kept the end of the whole boot's console for each cell
    if isinstance(data, dict):
        if first := "claims" in model.model_fields and "claims" not in data:
            data = data | {"claims": tomllib.loads(FIRST_CLAIMS.read_text())}
        if "causes" in model.model_fields and data.get("causes") is None:
            data = data | {"causes": [], "grouped": False}
    found = model.model_validate(data)
    if isinstance(found, Results):
        for cell in found.cells:
            _variants(cell, VariantOutcome)
            _witnesses(cell)
            if first and "console" in cell.evidence:
                cell.evidence["console_of_boot"] = True
        for earlier in found.terms.baseline.cells.values() if found.terms and found.terms.baseline else ():
            _variants(earlier, EarlierVariant)
    return found
