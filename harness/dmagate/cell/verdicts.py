"""How a cell's verdict follows from those of its variants."""

from dataclasses import asdict

from dmagate.cell.plan import CellKey
from dmagate.results.model import Cell, Verdict
from dmagate.scenarios.definition import Scenario


def blank(scenario: Scenario, key: CellKey, verdict: Verdict, reason: str) -> Cell:
    guards = list(scenario.guards)
    return Cell(id=key.id, **asdict(key), weakness=scenario.weakness, guards=guards, verdict=verdict, reason=reason)


def withhold(cell: Cell, reason: str) -> None:
    """A check has failed, so nothing in the cell may count as blocked. A hit stays a hit."""
    for outcome in (cell, *cell.variants.values()):
        if outcome.verdict is Verdict.BLOCKED:
            outcome.verdict, outcome.reason = Verdict.INCONCLUSIVE, reason
    for variant in cell.variants.values():
        variant.witnessed, variant.witness = None, ""


def settle_misses(cell: Cell) -> None:
    """A cell with no hit is blocked only if all of its variants that apply are."""
    if cell.verdict is not Verdict.BLOCKED:
        return
    variants = cell.variants.values()
    if doubtful := [each.reason for each in variants if each.verdict is Verdict.INCONCLUSIVE]:
        cell.verdict, cell.reason = Verdict.INCONCLUSIVE, doubtful[0]
    elif all(each.verdict is Verdict.NOT_APPLICABLE for each in variants):
        cell.verdict, cell.reason = Verdict.NOT_APPLICABLE, "; ".join(dict.fromkeys(each.reason for each in variants))
