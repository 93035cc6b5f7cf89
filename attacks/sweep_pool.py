"""Make generated dma_pools, and search their pages for kernel addresses. A pool's last two blocks have been freed."""

from collections.abc import Sequence

from dmagate import Adversary, Api, Cases, Effect, Guest, Lender, Loan, Need, Weakness, scenario, sweep

TOP = 0xFF  # a kernel address ends in at least two such bytes


def breach(lender: Lender, loans: Sequence[Loan]) -> str:
    with lender.lending(loans) as lent:
        for way in lent.of_the_gained(lent.holding(TOP, 2)):
            word = way.span.at(way.length - 8, 8)
            value = int.from_bytes(lender.reach.device.read(word), "little") if word.address % 8 == 0 else 0
            if value and lent.session.observer.translate(0, value) is not None:
                lender.reach.device.trace()
                return f"the device read the kernel address {value:#x} at {word.address:#x}"
        return ""


@scenario(
    weakness=Weakness.POOL,
    effect="the device read a kernel address",
    guards=["mm/dmapool.c"],
    needs=[Need.MODULE],
    trials=1,
    rule=True,
)
def pool(guest: Guest, _: Adversary, __: None) -> Effect:
    return sweep(guest, Cases([Api.dma_pool_alloc]), breach)
