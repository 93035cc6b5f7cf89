"""A run's cases for what the monitor found: each cause, by the claims, the baseline and the waivers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from dmagate.gate.cases import Case, Status
from dmagate.gate.scope import has_judged
from dmagate.results.model import Baseline, Breach, Cell, Criteria, RecordedWaiver, Results, Verdict

COARSE = "it accepts whole cells, and so any new cause in them"


def _is_coarse(waiver: RecordedWaiver) -> bool:
    return not (waiver.cause or waiver.lacks or waiver.shipped)


def _by_cell(breach: Breach, cells: Sequence[Cell], waiver: RecordedWaiver) -> bool:
    """A leak that one cell exposes may be seen in each later one that unbinds the driver."""
    if not _is_coarse(waiver):
        return False
    exposed = (cell.id for cell in cells if cell.verdict is Verdict.EXPOSED)
    return all(map(waiver.matches, breach.cells)) or any(map(waiver.matches, exposed))


def _exposed_before(breach: Breach, cells: Sequence[Cell], baseline: Baseline) -> bool:
    earlier = (baseline.cells.get(cell.id) for cell in cells if breach.weakness in (cell.weakness, None))
    return any(old and old.verdict is Verdict.EXPOSED and old.in_force is not False for old in earlier)


def is_new(breach: Breach, baseline: Baseline) -> bool:
    """The baseline judged a cell in which it was seen, and does not have it."""
    judged = any(has_judged(baseline.cells[name]) for name in breach.cells if name in baseline.cells)
    return judged and baseline.causes is not None and breach.key not in baseline.causes


def _assess(
    breach: Breach,
    cells: Sequence[Cell],
    baseline: Baseline | None,
    waivers: Sequence[RecordedWaiver],
    *,
    claimed: bool,
) -> Case:
    title, new, case = breach.title, baseline and is_new(breach, baseline), partial(Case, breach.key, breach=breach)
    if baseline and breach.key in (baseline.causes or ()):
        return case(Status.KNOWN, title)
    if not claimed and not new:
        return case(Status.UNCLAIMED, title)
    for waiver in sorted(waivers, key=lambda each: each.shipped):
        if waiver.covers(breach) and (waiver.excuses_new or not new):
            whose = "dmagate's own waiver: " if waiver.shipped else ""
            return case(Status.WAIVED, whose + waiver.reason, excuse=waiver.reason)
    if waiver_ := next((each for each in waivers if _by_cell(breach, cells, each)), None):
        why = f"{waiver_.reason} ({waiver_.title} names no cause: {COARSE})"
        return case(Status.WAIVED, why, excuse=why)
    if baseline and baseline.causes is None and _exposed_before(breach, cells, baseline):
        return case(Status.KNOWN, f"{title} (the baseline has no causes: {COARSE})")
    return case(Status.FAILS, f"the baseline does not have it: {title}" if new else title)


def may_yet_be_excused(breach: Breach, criteria: Criteria, pending: Iterable[str]) -> bool:
    """By being seen in one of the cells of its boot that are still to run."""
    boot = f".{breach.protection}.{breach.device}.{breach.iommu}"
    names, baseline = [name for name in pending if name.endswith(boot)], criteria.baseline
    if baseline and baseline.causes is None:
        earlier = (baseline.cells.get(name) for name in names)
        if any(old and old.verdict is Verdict.EXPOSED for old in earlier):
            return True
    later, new = breach.model_copy(update={"cells": names}), baseline and is_new(breach, baseline)
    waivers = (each for each in criteria.waivers if not each.expired(criteria.day) and (each.excuses_new or not new))
    return any(each.covers(later) or (_is_coarse(each) and any(map(each.matches, names))) for each in waivers)


def cases(
    results: Results, baseline: Baseline | None, waivers: Sequence[RecordedWaiver], claimed: Callable[[Cell], list[str]]
) -> Iterator[Case]:
    by_id: Mapping[str, Cell] = {cell.id: cell for cell in results.cells}
    for breach in results.causes:
        cells = [by_id[name] for name in breach.cells if name in by_id]
        held_to = not breach.weakness or not cells or any(breach.weakness in claimed(cell) for cell in cells)
        yield _assess(breach, cells, baseline, waivers, claimed=held_to)
