"""Tells which of the kernel's calls lent the memory that a fault has hit, and which took it back."""

from collections.abc import Mapping, Sequence
from typing import Any

from dmagate.architectures import X86_64, Architecture
from dmagate.guest.dma_api import DIRECTIONS
from dmagate.guest.symbols import Symbols
from dmagate.guest.unwinding import Frame, unwind

MAX_FRAMES = 12
CANARY = "dmagate_canary"  # as the module of the agent's own functions


def _frame(symbols: Symbols, address: int, certain: bool) -> str:
    """As the kernel prints one."""
    symbol = symbols.at(address - 1)
    assert symbol
    module = f" [{symbol.module}]" if symbol.module else ""
    return f"{'? ' * (not certain)}{symbol.label}+{address - symbol.start:#x}{module}"


def chain(symbols: Symbols, call: Mapping[str, Any], architecture: Architecture) -> list[tuple[int, bool]]:
    stack = [Frame(**frame) for frame in call["stack"]]
    return unwind(symbols, stack, chained=architecture.chained_frames)[:MAX_FRAMES]


def trace(symbols: Symbols, call: Mapping[str, Any], architecture: Architecture) -> list[str]:
    inside = " ".join(dict.fromkeys(map(symbols.name, call["inside"])))
    head = symbols.name(call["function"]) + (f", which ran {inside}" if inside else "")
    ours = [f"{call['agent']} [{CANARY}]"] if "agent" in call else []
    return [head, *(_frame(symbols, *frame) for frame in chain(symbols, call, architecture)), *ours]


def _ago(call: Mapping[str, Any]) -> str:
    return f"{call['age'] / 1e6:.2f} ms"


def place(address: int, loan: Mapping[str, Any]) -> str:
    offset, length = address - loan["address"], loan["length"]
    kind = f" ({DIRECTIONS[loan['direction']]})" if loan.get("direction") in DIRECTIONS else ""
    where = f"is byte {offset} of"
    if not 0 <= offset < length:
        where = f"lies {-offset} bytes before" if offset < 0 else f"lies {offset - length} bytes past the end of"
    state = f"was unmapped {_ago(loan['ended'])}" if "ended" in loan else f"had been mapped {_ago(loan['begun'])}"
    still = ", and was not unmapped" if "ended" not in loan else ""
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
        traces |= {whose + title: trace(symbols, call, architecture) for title, call in calls if call}
    return {"loan": f"{address:#x} " + "; it also ".join(place(address, loan) for loan in loans), "traces": traces}
