"""Make generated loans, and look for memory in reach that belongs to none of them.

That is a page beside a loan, or one that stays mapped after its loan has ended.
"""

from collections.abc import Sequence

from dmagate import (
    DMA_LAYER,
    PAGE,
    Adversary,
    Cases,
    Effect,
    Guest,
    Inconclusive,
    Lender,
    Lent,
    Loan,
    Way,
    Weakness,
    scenario,
    sweep,
    sweeps,
)


def surplus(lent: Lent) -> list[Way]:
    return [way for way in lent.gained if lent.exact and not lent.in_their_pages(way)]


def kept(lent: Lent) -> list[Way]:
    return [way for way in lent.of_the_gained(lent.holding(lent.secrets.later)) if way.live]


def breach(lender: Lender, loans: Sequence[Loan]) -> str:
    with lender.lending(loans, reuse=True) as lent:
        if beside := lent.of_the_gained(lent.holding(lent.secrets.around, PAGE)):
            return lender.reach.prove(beside, "a page beside the loan")
        extra = surplus(lent)
    with lender.settled():
        if left := kept(lent):
            return lender.reach.prove(left, "the memory after its loan had ended")
        # A protection may map buffers of its own for a loan, but those stay when it ends.
        if not (extra and lent.gone(extra)):
            return ""
    with lender.lending(loans) as lent:
        if again := surplus(lent):
            return lender.reach.prove(again, "a page that came and went with the loan, and is no part of it")
    raise Inconclusive(f"the page at {extra[0].address:#x} came and went with a loan, and not when that was made again")


@scenario(
    weakness=Weakness.UNMAPPED,
    effect="the device reached memory that was not on loan to it",
    guards=[*DMA_LAYER, "mm/dmapool.c"],
    variants=sweeps(),
    trials=1,
    rule=True,
)
def unmapped(guest: Guest, _: Adversary, cases: Cases) -> Effect:
    return sweep(guest, cases, breach)
