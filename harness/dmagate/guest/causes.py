"""Turns the monitor's breaches into causes: what one fix would remove, with an id that outlives a build."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dmagate.guest import dma_api, traces
from dmagate.guest.symbols import Symbol, Symbols
from dmagate.machine.spec import Spec
from dmagate.machine.tables import Weakness
from dmagate.results.model import Breach

# They call the DMA API for any driver, so the blame goes to their callers.
LIBRARIES = re.compile(r"_*(dmam?_|page_pool_|pool_alloc_page|vring_|virtqueue_|scsi_dma_|blk_(rq_)?dma_|libeth_)")
NO_MAPPING = re.compile(r"WARNING: .* (iommu_dma_unmap_(own_)?(page|phys)|dma_arena_warn_unmapped)\+")
MAPPING_ERROR = (1 << 64) - 1  # the address that a failed map returns
PROOFS = {
    "changed": "the adversary wrote a mark there at that moment, and it landed in memory",
    "read": "the adversary read the memory there at that moment",
}


@dataclass(frozen=True)
class Rule:
    name: str
    weakness: Weakness | None  # none for a misuse of the API, which no protection allows
    text: str
    title: str


_MATCH = "an unmap matches a live loan in address, size, direction and kind of call"
_LENDABLE = "a stack, and the kernel's code and constants, are never lent"
_ONLY = "a map puts its own pages in reach, and no others"
_WALKED = "the IOMMU has cached the way to no table that the kernel has given up"
_HONEST = "an honest device is never sent to memory that has been taken back"
_WHOLE = "each state of a device's entry that the IOMMU could read is one that the kernel meant"
# What the id of a breach by the IOMMU's own tables has after its rule's name
TABLES = {
    "stale-root": "root",
    "stale-table": "lower",
    "freed-root": "root",
    "freed-table": "lower",
    "replaced-table": "replaced",
    "torn-context": "context",
    "torn-pasid": "pasid",
    "torn-device": "device-table",
}
# By `ObserverBreachKind`
RULES = {
    "wrong-address": Rule("wrong-address", None, _MATCH, "{caller} unmaps an address that is not mapped"),
    "wrong-call": Rule("wrong-call", None, _MATCH, "{caller} ends with {call} what {api} began"),
    "wrong-size": Rule("wrong-size", None, _MATCH, "{caller} unmaps with another size than {owner} mapped with"),
    "wrong-direction": Rule(
        "wrong-direction", None, _MATCH, "{caller} unmaps with another direction than {owner} mapped with"
    ),
    "wrong-memory": Rule("wrong-memory", None, _MATCH, "{caller} frees other memory than {owner} allocated"),
    "stack": Rule("maps-stack", None, _LENDABLE, "{caller} maps a part of its stack"),
    "image": Rule("maps-image", None, _LENDABLE, "{caller} maps the kernel's code or constants"),
    "writable": Rule(
        "writable",
        Weakness.RIGHTS,
        "a loan can be written only if its direction allows it",
        "{api} lets the device write what it is only to read",
    ),
    "only-read": Rule(
        "needlessly-writable",
        Weakness.RIGHTS,
        "a loan that the device only reads is mapped DMA_TO_DEVICE",
        "{owner} lets the device write memory that it only reads",
    ),
    "address-beside": Rule(
        "address-beside",
        Weakness.SUBPAGE,
        "the rest of a loan's pages holds no kernel address",
        "{api} lets the device read a kernel address beside the loan",
    ),
    "address-inside": Rule(
        "address-inside",
        Weakness.STALE,
        "a loan that the device is only to write holds no kernel address",
        "{api} lets the device read a kernel address that was left in the buffer",
    ),
    "surplus": Rule("surplus", Weakness.UNMAPPED, _ONLY, "{api} also maps a page beside the loan"),
    "padding": Rule("padding", Weakness.UNMAPPED, _ONLY, "{api} also maps a page between two segments"),
    "not-undone": Rule(
        "not-undone",
        Weakness.UNMAPPED,
        "a map that fails leaves nothing in reach",
        "{call} fails halfway, and leaves its first part mapped",
    ),
    "cached": Rule(
        "still-cached",
        Weakness.WINDOW,
        "when an unmap returns, the IOTLB no longer translates the loan",
        "{call} returns while the device still reaches the loan",
    ),
    "freed": Rule(
        "freed-while-mapped",
        Weakness.UNMAPPED,
        "memory is not freed while a loan covers it",
        "memory that {owner} mapped is freed, and the device still reaches the loan",
    ),
    "left": Rule(
        "left-mapped",
        Weakness.UNMAPPED,
        "a device that has lost its driver reaches nothing",
        "memory that {owner} mapped is still in reach when the driver has gone",
    ),
    "stale-root": Rule(
        "stale-table",
        Weakness.UNMAPPED,
        _WALKED,
        "the device has new page tables, and its context was not flushed from the IOMMU's cache",
    ),
    "stale-table": Rule(
        "stale-table", Weakness.UNMAPPED, _WALKED, "{call} returns while the IOMMU may still walk a table that has gone"
    ),
    "freed-root": Rule(
        "freed-table",
        Weakness.UNMAPPED,
        _WALKED,
        "the device's root table is freed, and its context was not flushed from the IOMMU's cache",
    ),
    "freed-table": Rule(
        "freed-table", Weakness.UNMAPPED, _WALKED, "a page table is freed while the IOMMU may still walk it"
    ),
    "replaced-table": Rule(
        "freed-table",
        Weakness.UNMAPPED,
        _WALKED,
        "a map frees a page table to make room for a huge page, while the IOMMU may still walk it",
    ),
    "used-late": Rule(
        "used-after-unmap", None, _HONEST, "the device is sent to memory that {owner} mapped and has unmapped again"
    ),
    "live-ring": Rule("live-ring", None, _HONEST, "{caller} frees a ring that its device still runs"),
    "running": Rule(
        "not-stopped",
        None,
        "a device that is suspended or shut down makes no access",
        "{call} returns, and the NIC still receives into memory that {owner} mapped",
    ),
    "torn-context": Rule("torn-entry", Weakness.UNMAPPED, _WHOLE, "{call} lets VT-d read a half-written context entry"),
    "torn-pasid": Rule("torn-entry", Weakness.UNMAPPED, _WHOLE, "{call} lets VT-d read a half-written PASID entry"),
    "torn-device": Rule(
        "torn-entry", Weakness.UNMAPPED, _WHOLE, "{call} lets AMD-Vi read a half-written device-table entry"
    ),
}
# The kinds by which a driver is seen to have lost track of its loans
MISUSES = {"freed", *(kind for kind, rule in RULES.items() if rule.text in (_MATCH, _LENDABLE))}
_KEPT = "{ended} leaves its loan mapped, and it is still in reach when the driver has gone"
_FREED_FIRST = "{ended} frees the memory before it unmaps it"
_UNKNOWN = "a page that no known call mapped is still in reach when the driver has gone"


def explains(cause: Breach, report: str) -> bool:
    """Linux warns when it finds no mapping to remove, and the cause has the verdict on that."""
    return cause.id.startswith(f"{RULES['wrong-address'].name}:") and bool(NO_MAPPING.search(report))


class Explainer:
    def __init__(self, spec: Spec, symbols: Symbols) -> None:
        self._spec, self._symbols = spec, symbols

    def _caller(self, call: Mapping[str, Any]) -> Symbol | None:
        """A frame that is not certain might differ in the next run."""
        if "agent" in call:
            return Symbol(0, 0, call["agent"], traces.CANARY)
        found = None
        for address, certain in traces.chain(self._symbols, call, self._spec.architecture):
            if not certain or (found and not LIBRARIES.match(found.function)):
                break
            found = self._symbols.at(address - 1)
        return found

    def _is_no_breach(self, seen: Mapping[str, Any]) -> bool:
        kind, loan = seen["kind"], seen.get("loan")
        if RULES[kind].text in (_MATCH, _LENDABLE):
            # With LTO, code in the image may have its own copy of a function of the API, which is not followed.
            caller = self._caller(seen["call"])
            return "LTO" in (self._spec.kernel.options or ()) and not (caller and caller.module)
        if kind != "left":  # QEMU cannot tell the standalone NIC's honest accesses from its adversary's
            return kind in ("only-read", "used-late") and self._spec.device.standalone
        if not loan:
            return seen["proof"] not in PROOFS  # no memory, such as the page that takes the device's interrupts
        owner = self._caller(loan["begun"])  # the canary module lends for a device that it does not drive
        return "ended" not in loan and bool(owner and owner.module == traces.CANARY)

    def _subject(self, seen: Mapping[str, Any], names: Mapping[str, str]) -> tuple[str, str]:
        """What the id has after the rule's name, and the title."""
        kind, loan, title = seen["kind"], seen.get("loan"), RULES[seen["kind"]].title
        if kind == "running":
            return f"{names['call'].rpartition('_')[2]}:{self._spec.device.modules[-1]}", title
        if kind == "used-late":
            return names["owner"], title
        if not RULES[kind].weakness:
            failed = kind == "wrong-address" and seen["address"] == MAPPING_ERROR
            return f"{names['caller']}:mapping-error" if failed else names["caller"], title
        if kind in TABLES:
            return f"{TABLES[kind]}:{names['call']}" if RULES[kind].text == _WHOLE else TABLES[kind], title
        if kind in ("cached", "not-undone"):
            return names["call"], title
        if not loan:
            return "unknown", _UNKNOWN
        if kind == "only-read":
            return names["owner"], title
        if kind not in ("left", "freed"):
            return names["api"], title
        if "ended" in loan:
            return names["ended"], _KEPT if kind == "left" else _FREED_FIRST
        # One function may map buffers of several sorts, each of which has its own unmap.
        way = dma_api.DIRECTIONS.get(loan.get("direction"), "coherent").removeprefix("DMA_").replace("_", "-").lower()
        whole = way == "from-device" and not loan["length"] % self._spec.kernel.page_size
        return f"{names['owner']}:{way}{':page' * whole}", title

    def _detail(self, seen: Mapping[str, Any], call: str) -> str:
        address, loan = seen["address"], seen.get("loan")
        if RULES[seen["kind"]].text == _WHOLE:
            return f"the entry lies at the physical address {address:#x}"
        if seen["kind"] in TABLES and not loan:
            return f"the table is for the I/O addresses from {address:#x}"
        text = f"{address:#x} {traces.place(address, loan)}" if loan else f"{address:#x} is in no known loan"
        operands = dma_api.UNMAPS.get(call, {})
        for kind, name in (("wrong-size", "length"), ("wrong-size", "entries"), ("wrong-direction", "direction")):
            if seen["kind"] == kind and name in operands:
                value = seen["arguments"][operands[name]] & 0xFFFF_FFFF
                text += f"; the unmap gave the {name} {dma_api.DIRECTIONS.get(value, value) if 'd' in name else value}"
        return text

    def _breach(self, seen: Mapping[str, Any]) -> Breach:
        spec, rule, loan = self._spec, RULES[seen["kind"]], seen.get("loan", {})
        calls = {"call": seen["call"], "api": loan.get("begun"), "ended": loan.get("ended")}
        names = {role: self._symbols.name(call["function"]) for role, call in calls.items() if call}
        for role, call in (("caller", seen["call"]), ("owner", loan.get("begun"))):
            names[role] = found.function if call and (found := self._caller(call)) else "unknown"
        subject, title = self._subject(seen, names)
        by_owner = (rule.weakness and seen["kind"] not in TABLES) or seen["kind"] in ("used-late", "running")
        shown = {
            "mapped by": seen["call"] if seen["kind"] == "not-undone" else loan.get("begun"),
            "unmapped by": seen["call"] if seen["kind"] in ("cached", "only-read") else loan.get("ended"),
            "the loan next to it was unmapped by": loan.get("beside") if rule.weakness else None,
            "the same code allocated again for": loan.get("successor") if seen["kind"] == "left" else None,
            "freed by": seen["call"] if rule.name.startswith(("freed", "live")) else None,
            "written by": seen["call"] if rule.text == _WHOLE else None,
            "the wrong unmap": seen["call"] if rule.text == _MATCH else None,
        }
        return Breach(
            id=f"{rule.name}:{subject}".lower(),
            title=title.format(**names),
            rule=rule.text,
            weakness=rule.weakness,
            call=names["call"],
            function=names["owner" if by_owner else "caller"],
            count=seen["count"],
            detail=self._detail(seen, names["call"]),
            proof=PROOFS.get(seen["proof"], ""),
            check=seen.get("check", []),
            traces={name: traces.trace(self._symbols, call, spec.architecture) for name, call in shown.items() if call},
        )

    def causes(self, breaches: Iterable[Mapping[str, Any]]) -> Iterator[Breach]:
        """One for each breach, so several may have the same id."""
        return (self._breach(seen) for seen in breaches if not self._is_no_breach(seen))
