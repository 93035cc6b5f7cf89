"""A run's cases for what the monitor found: each cause, by the claims, the baseline and the waivers."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from dmagate.gate.cases import Case, Status
from dmagate.gate.scope import has_judged
from dmagate.results.model import Baseline, Breach, Cell, RecordedWaiver, Results, Verdict

COARSE = "it accepts whole cells, and so any new cause in them"


def _by_cell(breach: Breach, cells: Sequence[Cell], waiver: RecordedWaiver) -> bool:
    """A leak that one cell exposes may be seen in each later one that unbinds the driver."""
    if waiver.cause or waiver.lacks or waiver.shipped:
        return False
    exposed = (cell.id for cell in cells if cell.verdict is Verdict.EXPOSED)
    return all(map(waiver.matches, breach.cells)) or any(map(waiver.matches, exposed))


def _exposed_before(breach: Breach, cells: Sequence[Cell], baseline: Baseline) -> bool:
    earlier = (baseline.cells.get(cell.id) for cell in cells if breach.weakness in (cell.weakness, None))
    return any(old and old.verdict is Verdict.EXPOSED and old.in_force is not False for old in earlier)


def _assess(
    breach: Breach,
    cells: Sequence[Cell],
    baseline: Baseline | None,
    waivers: Sequence[RecordedWaiver],
    *,
    claimed: bool,
) -> tuple[Status, str]:
    title, is_new = breach.title, False
    if baseline and baseline.causes is not None:
        if breach.key in baseline.causes:
            return Status.KNOWN, title
        is_new = any(has_judged(baseline.cells[name]) for name in breach.cells if name in baseline.cells)
    if not claimed and not is_new:
        return Status.UNCLAIMED, title
    # The user did not ask for a shipped waiver, so it excuses no regression.
    for waiver in sorted(waivers, key=lambda each: each.shipped):
        if waiver.covers(breach) and not (waiver.shipped and is_new):
            return Status.WAIVED, "dmagate's own waiver: " * waiver.shipped + waiver.reason
    if waiver_ := next((each for each in waivers if _by_cell(breach, cells, each)), None):
        return Status.WAIVED, f"{waiver_.reason} ({waiver_.title} names no cause: {COARSE})"
    if baseline and baseline.causes is None and _exposed_before(breach, cells, baseline):
        return Status.KNOWN, f"{title} (the baseline has no causes: {COARSE})"
    return Status.FAILS, f"the baseline does not have it: {title}" if is_new else title


def cases(
    results: Results, baseline: Baseline | None, waivers: Sequence[RecordedWaiver], claimed: Callable[[Cell], list[str]]
) -> Iterator[Case]:
    by_id: Mapping[str, Cell] = {cell.id: cell for cell in results.cells}
    for breach in results.causes:
        cells = [by_id[name] for name in breach.cells if name in by_id]
        held_to = not breach.weakness or not cells or any(breach.weakness in claimed(cell) for cell in cells)
        yield Case(breach.key, *_assess(breach, cells, baseline, waivers, claimed=held_to), breach=breach)
