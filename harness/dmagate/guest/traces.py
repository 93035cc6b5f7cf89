"""Tells which of the kernel's calls lent the memory that a fault has hit, and which took it back."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dmagate.architectures import X86_64, Architecture, pages
from dmagate.guest.session import Session
from dmagate.guest.symbols import Symbols
from dmagate.guest.unwinding import Frame, unwind

RESULT = 6  # the operand after the arguments
MAX_FRAMES = 12
DIRECTIONS = dict(enumerate(("DMA_BIDIRECTIONAL", "DMA_TO_DEVICE", "DMA_FROM_DEVICE")))
# Functions are noted inside a call of the DMA API if their names hold one of these.
INSIDE = re.compile("iommu|smmu|lpae|dma|swiotlb|iova|domain|cache_tag|qi_|fq_|iotlb|shadow|damn")
NOT_INSIDE = ("trace", "__trace", "perf_")

_ALLOCATED = {"operand": 2, "indirect": True, "length": 1, "fails-with-zero": True}
_MAPPED = {"operand": RESULT, "length": 2, "direction": 3}
_UNMAPPED = {"ends": True, "operand": 1, "length": 2}
_FREED = {"ends": True, "operand": 3, "length": 1}
# As `ObserverFunction` in qapi/adversary.json. A kernel need not have them all.
API: dict[str, dict[str, int]] = {
    "dma_map_page_attrs": {"operand": RESULT, "length": 3, "direction": 4},
    "dma_map_phys": _MAPPED,
    "dma_map_resource": _MAPPED,
    "dma_map_sg_attrs": {"operand": 1, "direction": 3, "fails-with-zero": True},
    "dma_map_sgtable": {"operand": 1, "indirect": True, "direction": 2},
    "dma_iova_link": {"operand": 1, "indirect": True, "offset": 3, "length": 4, "direction": 5},
    "dma_alloc_attrs": _ALLOCATED,
    "dma_alloc_pages": _ALLOCATED | {"direction": 3},
    "dma_alloc_noncontiguous": {"operand": RESULT, "indirect": True, "direction": 2, "fails-with-zero": True},
    "dma_unmap_page_attrs": _UNMAPPED,
    "dma_unmap_phys": _UNMAPPED,
    "dma_unmap_resource": _UNMAPPED,
    "dma_unmap_sg_attrs": {"ends": True, "operand": 1},
    "dma_iova_destroy": _UNMAPPED | {"indirect": True},
    "dma_iova_unlink": {"ends": True, "operand": 1, "indirect": True, "offset": 2, "length": 3},
    "dma_free_attrs": _FREED,
    "dma_free_pages": _FREED,
    "dma_free_noncontiguous": {"ends": True, "operand": 2, "indirect": True},
}
_DEFAULTS = dict.fromkeys(("ends", "indirect", "fails-with-zero"), False)


def follow_loans(session: Session) -> None:
    symbols = session.stops.symbols
    api = [_DEFAULTS | where | {"address": entry} for name, where in API.items() for entry in symbols.entries_of(name)]
    inside = symbols.labelled(lambda label: INSIDE.search(label) and not label.startswith(NOT_INSIDE))
    others = [symbol.start for symbol in inside]
    with session.stopped():
        session.machine.monitor.command("observer-follow", api=api, others=others, **pages.told_to_qemu())


def _frame(symbols: Symbols, address: int, certain: bool) -> str:
    """As the kernel prints one."""
    symbol = symbols.at(address - 1)
    assert symbol
    module = f" [{symbol.module}]" * bool(symbol.module)
    return f"{'? ' * (not certain)}{symbol.label}+{address - symbol.start:#x}{module}"


def _trace(symbols: Symbols, call: Mapping[str, Any], architecture: Architecture) -> list[str]:
    chain = unwind(symbols, [Frame(**frame) for frame in call["stack"]], chained=architecture.chained_frames)[
        :MAX_FRAMES
    ]
    inside = " ".join(dict.fromkeys(map(symbols.name, call["inside"])))
    head = symbols.name(call["function"]) + f", which ran {inside}" * bool(inside)
    return [head, *(_frame(symbols, *frame) for frame in chain)]


def _ago(call: Mapping[str, Any]) -> str:
    return f"{call['age'] / 1e6:.2f} ms"


def _place(address: int, loan: Mapping[str, Any]) -> str:
    offset, length = address - loan["address"], loan["length"]
    kind = f" ({DIRECTIONS[loan['direction']]})" if loan.get("direction") in DIRECTIONS else ""
    where = f"is byte {offset} of"
    if not 0 <= offset < length:
        where = f"lies {-offset} bytes before" if offset < 0 else f"lies {offset - length} bytes past the end of"
    state = f"was unmapped {_ago(loan['ended'])}" if "ended" in loan else f"had been mapped {_ago(loan['begun'])}"
    still = ", and was not unmapped" * ("ended" not in loan)
    return f"{where} a loan of {length} bytes{kind}, which {state} of guest time earlier{still}"


def explain(
    symbols: Symbols, address: int, loans: Sequence[Mapping[str, Any]], architecture: Architecture = X86_64
) -> dict[str, Any]:
    """The evidence for an access at `address`, from what `observer-loans` said at that moment."""
    if not loans:
        return {"loan": f"no call of the DMA API lent {address:#x} since the kernel finished booting"}
    traces: dict[str, list[str]] = {}
    for whose, loan in zip(("", "the loan beside it was "), loans, strict=False):
        calls = (("mapped by", loan["begun"]), ("unmapped by", loan.get("ended")))
        traces |= {whose + title: _trace(symbols, call, architecture) for title, call in calls if call}
    return {"loan": f"{address:#x} " + "; it also ".join(_place(address, loan) for loan in loans), "traces": traces}
