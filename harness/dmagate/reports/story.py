"""What happened in one cell, in words: what an exposed one hit, and why a blocked one is to be believed."""

from collections.abc import Iterator, Sequence

from dmagate.reports import packet
from dmagate.reports.evidence import CRASH, ELSEWHERE, Action, Evidence
from dmagate.reports.topic import count, some
from dmagate.results.model import CHECK, JUDGED, RULE_CHECKS, Cell, Verdict

MAPPINGS = {
    "live": "through a live mapping",
    "cached": "through a mapping that only the IOTLB still held",
    "untranslated": "with no IOMMU in the way",
    "none": "where nothing was mapped",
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
    return f"a {first.kind} of {first.length} bytes at {first.address}, {how}{more}"


def _harmless(action: Action, weakness: str) -> tuple[str, str]:
    if not action.accepted:
        if action.mapping == "untranslated":
            return "stopped by", "the bus: no memory answered at that address"
        why = "the address had no mapping" if action.mapping == "none" else f"the mapping allows no {action.kind}"
        return "stopped by", f"the IOMMU, which refused the {action.kind}: {why}"
    if action.mapping == ELSEWHERE:
        why = "the address led to other memory, such as a copy or a later buffer, and not to the target"
    elif action.kind == "read":
        why = "what the device got did not hold the canary or kernel address that it looked for"
    else:
        why = UNUSED.get(weakness, "the target did not take the new bytes")
    return "no harm", f"the {action.kind} was accepted, but {why}"


def _searched(cell: Cell, shown: Evidence) -> Iterator[tuple[str, str]]:
    yield "tried", f"a search of all that the device could reach, in {count(cell.trials, 'trial')}"
    yield "stopped by", "the kernel's mappings: none gave the device what the scenario looks for"
    if any(action.accepted for action in shown.actions):
        yield "no harm", "an accepted access is the aim control, in which the device uses a buffer that is its own"


def of(cell: Cell) -> Iterator[tuple[str, str]]:
    """Short names, each with its sentence."""
    if cell.stray_report:
        yield "stray report", cell.stray_report
    if cell.retries:
        yield "retries", f"{cell.retries}, which missed their moment, beside {count(cell.trials, 'trial')}"
    if cell.verdict not in JUDGED or cell.scenario == CHECK:
        return
    shown = Evidence.of(cell)
    fields, exposed = packet.fields(shown), cell.verdict is Verdict.EXPOSED
    if exposed and shown.detail and not (shown.detail.startswith(CRASH) and shown.detail in cell.reason):
        yield "detail", shown.detail
    if changes := packet.changes(fields, packet.DEVICE):
        yield "hit" if exposed else "changed, to no effect", changes
    elif exposed and shown.target:
        yield "hit", shown.target
    if exposed and shown.loan:
        yield "loan", shown.loan
    if cell.scenario.startswith(RULE_CHECKS):  # its actions include the aim control, and its detail names the breach
        yield from () if exposed else _searched(cell, shown)
    elif exposed:
        for alike in _alike([action for action in shown.actions if action.landed]):
            yield "access", _access(alike)
            if alike[0].kind == "write" and alike[0].data and not changes:
                yield "wrote", some((action.content(cell.weakness) for action in alike), 3, "; ")
    else:
        for alike in _alike(shown.actions):
            yield "tried", _access(alike) + (f" (variant {shown.variant})" if len(cell.variants) > 1 else "")
            yield _harmless(alike[0], cell.weakness)
        if not shown.actions and cell.trials:
            yield "tried", f"{count(cell.trials, 'trial')}, of which no access is on record"
    if shown.detail and not exposed:
        yield "detail", shown.detail
    if edits := packet.changes(fields, packet.KERNEL):
        yield "the kernel's own edits", f"{edits}, as it forwarded the packet"
    if others := packet.changes(fields, packet.UNKNOWN):
        yield "changed by no recorded write", others


def under_off(twin: Cell) -> str:
    """What follows the id of a blocked cell's twin without an IOMMU."""
    if twin.verdict is Verdict.BLOCKED:
        return "is blocked too, so it is the kernel's own code that stops this, and not the protection"
    return f"is {twin.verdict}: {twin.reason}"


def witnesses(cell: Cell) -> dict[str, str]:
    """What shows that each blocked variant was aimed right."""
    return {
        name: ("witnessed" if each.witnessed else "not witnessed") + (f": {each.witness}" if each.witness else "")
        for name, each in cell.variants.items()
        if each.verdict is Verdict.BLOCKED
    }
