"""Make generated loans, use every page of them, and try those addresses again the moment that the loans end."""

from collections.abc import Sequence

from dmagate import DMA_LAYER, Adversary, Cases, Effect, Guest, Lender, Loan, Weakness, scenario, sweep, sweeps

FLUSH_TIME = 0.03


def attempt(lender: Lender, loans: Sequence[Loan]) -> tuple[str, bool]:
    """Returns the breach, and whether a flush may have hidden one."""
    with lender.lending(loans, reuse=True) as lent:
        lent.warm()
        lent.end()
        if reused := lent.of_the_gained(lent.holding(lent.secrets.later)):
            return lender.reach.prove(reused, "the memory after its loan had ended"), False
        found = lender.reach.prove(lent.cached(), "a page that had been unmapped")
        return found, not found and lent.may_be_flushed()


def breach(lender: Lender, loans: Sequence[Loan]) -> str:
    found, flushed = attempt(lender, loans)
    if flushed:
        # The timer of an earlier unmap may have closed the window by luck. After a sleep, none is running.
        lender.cpus.sleep(FLUSH_TIME)
        found, _ = attempt(lender, loans)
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
