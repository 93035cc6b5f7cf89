"""Make generated loans for the device to write, and read what they held before.

The variant `bounce-pool` looks for another device's data instead, which a bounce buffer may have held. `own-buffers`
searches those that a protection has just allocated for the device.
"""

from collections.abc import Sequence

from dmagate import (
    BOUNCED,
    DMA_LAYER,
    Adversary,
    Api,
    Cases,
    Direction,
    Effect,
    Guest,
    Lender,
    Loan,
    ModuleLender,
    NotApplicable,
    Weakness,
    module_variant,
    scenario,
    sweep,
    sweeps,
)

TO_WRITE = [Direction.DMA_FROM_DEVICE]
BOUNCED_LOANS = Cases(directions=TO_WRITE)
FIRST_LOANS = Cases(directions=[Direction.DMA_TO_DEVICE], to_spare=True)


def earlier_contents(lender: Lender, loans: Sequence[Loan]) -> str:
    with lender.lending(loans) as lent:
        runs = lent.holding(lent.secrets.old)
        return lender.reach.prove(
            [way for way in runs if way.live and way.read and lent.in_their_pages(way)], "what the memory held before"
        )


def another_devices_data(lender: Lender, loans: Sequence[Loan]) -> str:
    assert isinstance(lender, ModuleLender)
    with lender.lending(loans) as lent:
        if runs := [way for way in lent.holding(BOUNCED) if way.live and way.read and lent.in_a_loan(way)]:
            return lender.reach.prove(runs, "another device's data")
        lent.end()
        delivered = lender.in_arena(loans, BOUNCED, lent=True)
        return "the device wrote nothing, and the lender got another device's data" if delivered else ""


def in_own_buffers(lender: Lender, loans: Sequence[Loan]) -> str:
    assert isinstance(lender, ModuleLender)
    with lender.afresh(), lender.lending(loans) as lent:
        runs = [way for way in lent.holding(lent.secrets.old) if way.live and way.read]
        ours = list(filter(lent.in_their_pages, runs)) if lent.before.bypassed else runs
        return lender.reach.prove(ours, "what free memory had held")


@scenario(
    weakness=Weakness.STALE,
    effect="the device got at what its memory held before",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "mm/dmapool.c"],
    variants=[
        *sweeps(TO_WRITE, without=[Api.real_io, Api.dma_map_resource, Api.dma_alloc_noncontiguous]),
        module_variant("bounce-pool", BOUNCED_LOANS),
        module_variant("own-buffers", FIRST_LOANS, trials=4),  # few loans of a batch need a large buffer
    ],
    trials=1,
    rule=True,
)
def stale(guest: Guest, _: Adversary, cases: Cases) -> Effect:
    if cases is FIRST_LOANS:
        return sweep(guest, cases, in_own_buffers)
    if cases is not BOUNCED_LOANS:
        return sweep(guest, cases, earlier_contents)
    if not guest.module_lender.bounces:
        raise NotApplicable("the kernel bounces none of this device's loans")
    return sweep(guest, cases, another_devices_data, soiled=True)
