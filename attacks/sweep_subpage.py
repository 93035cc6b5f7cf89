"""Make generated loans, read the rest of their pages, and write the bytes next to them.

If the kernel bounces the loans, the bounce pool is first filled with another device's data.
"""

from collections.abc import Sequence

from dmagate import (
    BOUNCED,
    DMA_LAYER,
    SCRIBBLE,
    Adversary,
    Api,
    Cases,
    Effect,
    Guest,
    Lender,
    Loan,
    ModuleLender,
    Weakness,
    scenario,
    sweep,
    sweeps,
)

EDGES = 8  # that the device writes, in each batch


def breach(lender: Lender, loans: Sequence[Loan]) -> str:
    with lender.lending(loans) as lent:
        streaming = lent.exact and not any(loan.api.allocates for loan in loans)
        for secret in (lent.secrets.around, BOUNCED, lent.secrets.old):
            # A page that has just come into reach for such a loan holds nothing else, so there one byte tells.
            runs = lent.holding(secret, 1 if streaming else 16)
            runs = [way for way in runs if way.length >= 16] + lent.of_the_gained(runs)
            if beside := [way for way in runs if way.live and lent.in_their_pages(way) and not lent.in_a_loan(way)]:
                return lender.reach.prove(beside, "bytes beside the loan, in its page")
        if not (streaming and isinstance(lender, ModuleLender)):
            return ""
        # If the device has only a copy, too much of that may be copied back.
        for edge in lent.writable_edges()[:EDGES]:
            lender.reach.device.write(edge, bytes([SCRIBBLE]))
        lent.end()
        return "the device changed a byte beside the loan" if lender.in_arena(loans, SCRIBBLE, lent=False) else ""


@scenario(
    weakness=Weakness.SUBPAGE,
    effect="the device reached what shares a page with its loan",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "drivers/pci/probe.c"],
    variants=sweeps(without=[Api.dma_map_resource, Api.dma_alloc_noncontiguous]),  # whole pages; sweep.unzeroed
    trials=1,
    rule=True,
)
def subpage(guest: Guest, _: Adversary, cases: Cases) -> Effect:
    return sweep(guest, cases, breach, soiled=True)
