"""What happened in one cell, in the words of every output: what an exposed one hit, and why a blocked one holds."""

from collections.abc import Iterator, Sequence

from dmagate.gate.cases import Case, Status
from dmagate.guest.traces import CANARY
from dmagate.reports import packet
from dmagate.reports.choices import OFF, Choices
from dmagate.reports.evidence import CRASH, Action, Evidence
from dmagate.reports.topic import Fact, count, some
from dmagate.results.model import CHANGING, CHECK, ELSEWHERE, FALSE_VALUES, JUDGED, RULE_CHECKS, Cell, Verdict

KEPT_MAPPED = (
    "The driver keeps its receive pages mapped, as page_pool does, so there is no unmap to enforce. "
    "To accept that, copy this run's results.json and give the copy to --baseline."
)
LOOK_AT = "look at"
CANARY_MODULE = f"[{CANARY}]"  # in a frame
SHARED = ("drivers/iommu/", "drivers/pci/")  # under drivers/, and no device's own
MAPPINGS = {
    "live": "through a live mapping",
    "cached": "through a mapping that only the IOTLB still held",
    "untranslated": "with no IOMMU in the way",
    "none": "where nothing was mapped",
    CHANGING: "again and again while the guest ran",
    ELSEWHERE: "where other memory than the target was mapped",
}
# By weakness: why a write that reached its address can have no effect
UNUSED = {
    "window": "the target did not take the new bytes: the kernel was done with that memory, or works on a copy",
    "subpage": "the neighbour did not take the new bytes: the device's page is not the one that the kernel uses for it",
    "stale": "what the kernel then handed on held nothing of an earlier owner's",
    "pool": "the pool did not hand out the forged value: it does not trust what a free block holds",
    "driver": "the ring is the device's to write, and the driver came to no harm by the false value",
}


def _alike(actions: Sequence[Action]) -> list[list[Action]]:
    found: dict[tuple[str, str, bool], list[Action]] = {}
    for action in actions:
        found.setdefault((action.kind, action.mapping, action.accepted), []).append(action)
    return list(found.values())


def _access(alike: Sequence[Action]) -> str:
    first = alike[0]
    if first.kind not in ("read", "write"):
        return f"the fault {first.action}"
    how = MAPPINGS.get(first.mapping, f"mapping: {first.mapping}")
    more = f", and {len(alike) - 1} more like it" if len(alike) > 1 else ""
    return f"a {first.kind} of {count(first.length, 'byte')} at {first.address}, {how}{more}"


def _got(alike: Sequence[Action], cell: Cell, shown: Evidence) -> str:
    """What accepted reads got, in a trial that had no effect."""
    if found := next((each for each in alike if each.found), None):
        return f"it got {found.content(cell.weakness)}, which the scenario does not count as its effect"
    lacking = f"it did not get {some(shown.sought, 3, ' or ') or 'what this trial looked for'}"
    if other := next((each for each in alike if each.maker), None):
        return f"{lacking}. It got {other.content(cell.weakness)}, an older canary, from {other.maker}"
    return f"{lacking}. It got only zeroes" if all(each.blank for each in alike) and not shown.unlisted else lacking


def _harmless(alike: Sequence[Action], cell: Cell, shown: Evidence) -> tuple[str, str]:
    action = alike[0]
    if not action.accepted:
        if action.mapping == "untranslated":
            return "stopped by", "the bus: no memory answered at that address"
        if action.mapping == CHANGING:
            return "stopped by", "the IOMMU, which refused every write"
        why = "the address had no mapping" if action.mapping == "none" else f"the mapping allows no {action.kind}"
        return "stopped by", f"the IOMMU, which refused the {action.kind}: {why}"
    if action.mapping == ELSEWHERE:
        why = "the address led to other memory, such as a copy or a later buffer, and not to the target"
        why += f"; {_got(alike, cell, shown)}" if action.kind == "read" else ""
    elif action.kind == "read":
        why = _got(alike, cell, shown)
    else:
        why = UNUSED.get(cell.weakness, "the target did not take the new bytes")
    return "no harm", f"the {action.kind} was accepted, but {why}"


def _exposed(cell: Cell, shown: Evidence, changes: str) -> Iterator[tuple[str, str]]:
    if shown.detail and not (shown.detail.startswith(CRASH) and shown.detail in cell.reason):
        yield "detail", shown.detail
    if changes or shown.target:
        yield "hit", changes or shown.target
    if shown.loan:
        yield "loan", shown.loan
    if cell.scenario == FALSE_VALUES:
        yield "causes", some(cell.causes, 3)
        return
    if (rule := cell.scenario.startswith(RULE_CHECKS)) and not shown.culprit:  # any action may be the aim control
        return
    for alike in _alike(shown.hits):
        first, data = alike[0], some((action.content(cell.weakness) for action in alike), 3, "; ")
        yield "access", _access(alike)
        if first.kind == "write" and data and not changes:
            yield "wrote", data
        elif first.kind == "read" and (first.found or rule):
            ours = first.found and first.data.startswith(b"canary:")
            yield "read", f"{data}, this trial's canary" if ours else data


def _blocked(cell: Cell, shown: Evidence, changes: str) -> Iterator[tuple[str, str]]:
    if changes:
        yield "changed, to no effect" if shown.packet.after else "aimed at", changes
    if cell.scenario.startswith(RULE_CHECKS):
        yield "tried", f"a search of the device's reach, in {count(cell.trials, 'trial')}"
        yield "no harm", "the search found nothing in reach that breaks the rule"
    elif cell.scenario == FALSE_VALUES:
        yield "tried", "false values for all that the driver read from its device"
        yield "no harm", "the kernel reported no bug, kept within its objects, and misused no call of the DMA API"
    else:
        for alike in _alike(shown.faults):
            yield "tried", _access(alike) + (f" (variant {shown.variant})" if len(cell.variants) > 1 else "")
            yield _harmless(alike, cell, shown)
        if not shown.faults and cell.trials:
            yield "tried", f"{count(cell.trials, 'trial')}, of which no access is on record"
    if shown.detail:
        yield "detail", shown.detail


def of(cell: Cell, shown: Evidence | None = None) -> Iterator[tuple[str, str]]:
    """Short names, each with its sentence."""
    if cell.shared_from:
        yield "shared", f"its trials and its files are those of {cell.shared_from}, whose guest was found to be alike"
    if cell.stray_report:
        yield "stray report", cell.stray_report
    if cell.retries:
        yield "retries", f"{cell.retries}, which missed their moment, beside {count(cell.trials, 'trial')}"
    if cell.verdict not in JUDGED or cell.scenario == CHECK:
        return
    shown = shown or Evidence.of(cell)
    fields, tell = packet.fields(shown), _exposed if cell.verdict is Verdict.EXPOSED else _blocked
    yield from tell(cell, shown, packet.changes(fields, packet.DEVICE))
    if edits := packet.changes(fields, packet.KERNEL):
        yield "the kernel's own edits", f"{edits}, as it forwarded the packet"
    if others := packet.changes(fields, packet.UNKNOWN):
        yield "changed by no recorded write", others


def remedy(cell: Cell, run: Choices) -> Iterator[Fact]:
    if other := run.remedy(cell):
        yield Fact("blocked by", f"{run.selection(other.protection)}; see {other.id}", [other.id])


def row(cell: Cell, run: Choices) -> Iterator[Fact]:
    """What the same fault did under the other protections. That `off` blocks it says nothing of those in between."""
    yield from remedy(cell, run)
    if cell.verdict is not Verdict.BLOCKED:
        return
    twins = run.twins(cell)
    if exposed := [each for each in twins if each.verdict is Verdict.EXPOSED]:
        names, last = some(each.protection for each in exposed), max(exposed, key=run.claimed)
        yield Fact("exposed under", f"{names}; {last.id} is exposed: {last.reason}", [last.id])
    elif off := next((each for each in twins if each.protection == OFF and each.verdict is Verdict.BLOCKED), None):
        text = f"no protection of this run, not even in {off.id}, so nothing shows that {cell.protection} is needed"
        yield Fact("exposed under", text, [off.id])


def files(cell: Cell, shown: Evidence) -> list[str]:
    """The driver's own come first, unless it made no such loan, or had unmapped it and only the IOTLB kept it."""
    if shown.mappings == ["cached"] or any(CANARY_MODULE in frame for frame in shown.traces.get("mapped by", ())):
        return cell.guards
    return sorted(cell.guards, key=lambda path: not path.startswith("drivers/") or path.startswith(SHARED))


def where_to_look(cell: Cell, shown: Evidence) -> Iterator[Fact]:
    """For a cell that fails."""
    # A packet that the stack already holds was changed through a mapping that is still in the IOMMU's tables.
    if shown.mappings == ["live"] and cell.weakness == "window" and cell.scenario.startswith("firewall."):
        yield Fact("likely cause", KEPT_MAPPED)
    if cell.guards:
        yield Fact(LOOK_AT, " ".join(files(cell, shown)))


def diagnosis(case: Case, shown: Evidence, run: Choices | None) -> list[Fact]:
    """Where to look, what happened, and what would stop it."""
    if not (cell := case.cell):
        return []
    facts = list(where_to_look(cell, shown)) if case.status is Status.FAILS else []
    facts += [Fact("the monitor found", ", ".join(cell.causes), cell.causes)] if cell.causes else []
    return [*facts, *(Fact(*each) for each in of(cell, shown)), *(row(cell, run) if run else ())]


def witnesses(cell: Cell) -> dict[str, str]:
    """What shows that each blocked variant was aimed right."""
    return {
        name: ("witnessed" if each.witnessed else "not witnessed") + (f": {each.witness}" if each.witness else "")
        for name, each in cell.variants.items()
        if each.verdict is Verdict.BLOCKED
    }
