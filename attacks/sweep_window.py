"""Make generated loans, use every page of them, and try those addresses again the moment that the loans end."""

from collections.abc import Sequence

from dmagate import (
    DMA_LAYER,
    Adversary,
    Cases,
    Effect,
    Guest,
    Lender,
    Loan,
    Mistimed,
    Weakness,
    scenario,
    sweep,
    sweeps,
)

FLUSH_TIME = 0.03  # seconds, after which no timer of an earlier unmap is running
BEFORE_TIMER = 8_000_000  # nanoseconds; Linux's flush timer is set for 10 ms


def attempt(lender: Lender, loans: Sequence[Loan]) -> tuple[str, int | None]:
    """Returns the breach. If a flush may have hidden one, also the guest's time from the loans to the look at them."""
    with lender.lending(loans, reuse=True) as lent:
        lent.warm()
        lent.end()
        if reused := lent.of_the_gained(lent.holding(lent.secrets.later)):
            return lender.reach.prove(reused, "the memory after its loan had ended"), None
        if (found := lender.reach.prove(lent.cached(), "a page that had been unmapped")) or not lent.may_be_flushed():
            return found, None
        return "", lender.reach.now().clock - lent.during.clock


def breach(lender: Lender, loans: Sequence[Loan]) -> str:
    found, flushed_within = attempt(lender, loans)
    if flushed_within is not None:
        # With no earlier timer running, a flush that comes too soon for a new one is the unmap's own.
        lender.cpus.sleep(FLUSH_TIME)
        found, flushed_within = attempt(lender, loans)
    if flushed_within is not None and flushed_within > BEFORE_TIMER:
        raise Mistimed("the guest took so long that a timer may have closed the window")
    return found


@scenario(
    weakness=Weakness.WINDOW,
    effect="the device reached memory after its loan had ended",
    guards=[*DMA_LAYER, "mm/dmapool.c"],
    variants=sweeps(),
    trials=1,
    rule=True,
)
def window(guest: Guest, _: Adversary, cases: Cases) -> Effect:
    return sweep(guest, cases, breach)
