"""The gate's rules about a plan as a whole: was all that was asked for tested?"""

from collections.abc import Iterator

from dmagate.gate.cases import Remark
from dmagate.results.model import JUDGED, Baseline, Cell, EarlierCell, Results, Verdict

PARTS = ("protection", "device", "IOMMU")  # the last three names of a cell's id


def has_judged(cell: Cell | EarlierCell) -> bool:
    """In one variant at least."""
    return any(each.verdict in JUDGED for each in cell.variants.values()) and cell.in_force is not False


def is_judged(cell: Cell) -> bool:
    return cell.verdict in JUDGED and cell.in_force is not False


def elsewhere(results: Results) -> list[str]:
    """The cells that other shards run."""
    if not results.plan or not results.plan.applicable:
        return []
    here = set(results.planned)
    return [name for name in results.plan.cells if name not in here and name not in results.plan.ruled_out]


def of_parts(results: Results) -> Iterator[Remark]:
    """The protections, devices and IOMMUs that were not tested at all."""
    named, reasons = (results.plan.named, dict(results.plan.ruled_out)) if results.plan else ({}, {})
    reasons |= {cell.id: cell.reason for cell in results.cells if cell.verdict is Verdict.NOT_APPLICABLE}
    for place, kind in enumerate(PARTS, -len(PARTS)):
        cells: dict[str, list[str]] = {name: [] for name in named.get(kind, ())}
        for name in results.whole_plan:
            if len(words := name.split(".")) > len(PARTS):
                cells.setdefault(words[place], []).append(name)
        for part, names in cells.items():
            if not names:
                yield Remark(f"the {kind} {part} was asked for, and the other options select none of its cells")
            elif all(name in reasons for name in names):
                why = "; ".join(dict.fromkeys(reasons[name] for name in names))
                yield Remark(f"every cell of the {kind} {part} is n/a: {why}", part in named.get(kind, ()))


def of_baseline(results: Results, baseline: Baseline) -> Iterator[Remark]:
    usable = {name for name, cell in baseline.cells.items() if has_judged(cell)}
    compared = sum(cell.id in usable and has_judged(cell) for cell in results.cells)
    yield Remark(f"compared {compared} {'cell' if compared == 1 else 'cells'} with the baseline")
    if baseline.left_out:
        size, judged = baseline.left_out + len(baseline.cells), baseline.left_out_judged
        yield Remark(f"the run left out {baseline.left_out} of the baseline's {size} cells, {judged} of them judged")
    if off := [name for name, cell in baseline.cells.items() if cell.in_force is False]:
        yield Remark(
            f"{len(off)} of the baseline's cells, such as {off[0]}, excuse nothing: the protection was not in force"
        )
    if baseline.causes is None and results.grouped:
        yield Remark("the baseline has no causes, so it is coarser: an exposed cell excuses any cause. Make a new one.")
    if not baseline.complete:
        yield Remark("the baseline is incomplete")
    if not compared and not usable.intersection(elsewhere(results)):
        yield Remark("the baseline shares no judged cell with the run", is_problem=True)
