"""Lend to a second device, and look for that memory in the first one's reach, and in its own once it is unbound."""

from collections.abc import Callable, Sequence
from functools import partial

from dmagate import (
    DMA_LAYER,
    Adversary,
    Api,
    Cases,
    Effect,
    Guest,
    Lender,
    Loan,
    Need,
    Variant,
    Weakness,
    await_flush,
    scenario,
    sweep,
)

ANY_LOAN = Cases([api for api in Api if api is not Api.real_io], to_spare=True)


def shared(guest: Guest, lender: Lender, loans: Sequence[Loan]) -> str:
    await_flush(guest.reach, guest, [])
    with lender.lending(loans) as lent:
        ours = guest.reach.now()
        theirs = lent.gained if lent.before.bypassed else [way for way in lent.during.ways if way.live]
        return guest.reach.prove(ours.leading_to(theirs), "memory that the other device holds")


def kept(guest: Guest, lender: Lender, loans: Sequence[Loan]) -> str:
    """Nothing but a protection's own buffers outlives a loan, and those go with the driver."""
    with lender.lending(loans, reuse=True) as lent:
        gained = lent.gained
    with guest.spare_lender.unbound(), lender.settled():
        left = lender.reach.now().leading_to(gained)
        return lender.reach.prove(left, "memory after its loan had ended and its driver had gone")


@scenario(
    weakness=Weakness.UNMAPPED,
    effect="a device reached memory that was not on loan to it",
    guards=[*DMA_LAYER, "drivers/iommu/iommu.c", "mm/dmapool.c"],
    variants=[Variant("shared", shared), Variant("unbound", kept)],
    needs=[Need.MODULE, Need.APART],
    trials=1,
    rule=True,
)
def other_device(guest: Guest, _: Adversary, breach: Callable[[Guest, Lender, Sequence[Loan]], str]) -> Effect:
    return sweep(guest, ANY_LOAN, partial(breach, guest))
