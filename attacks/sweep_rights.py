"""Make generated loans for the device to read, and write to them."""

from collections.abc import Sequence

from dmagate import (
    DMA_LAYER,
    Adversary,
    Api,
    Cases,
    Direction,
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

# The first two take no direction, and `sweep.noncontiguous` has the third.
TWO_WAY = (Api.dma_alloc_attrs, Api.dma_pool_alloc, Api.dma_alloc_noncontiguous)


def newly_writable(lent: Lent) -> list[Way]:
    """Less the pages that are rightly writable: virtio-blk and virtio-scsi map a status along with each request."""
    answers = [span.whole_pages() for span in lent.answers]
    return [way for way in lent.gained if way.write and not any(span.covers(way.address) for span in answers)]


def breach(lender: Lender, loans: Sequence[Loan]) -> str:
    with lender.lending(loans) as lent:
        if writable := [way for way in lent.data() if way.write]:
            return lender.reach.prove(writable, "what it was only to read", write=True)
        # A driver lends more than the data, such as a packet's headers. A ring or a pool would stay.
        suspects = newly_writable(lent)
        lent.end()
        if not (suspects and lent.gone(suspects)):
            return ""
    with lender.lending(loans) as lent:
        if again := newly_writable(lent):
            return lender.reach.prove(again, "a page that was mapped for it to read", write=True)
    raise Inconclusive(f"a loan to be read made {suspects[0].address:#x} writable, and did not when it was made again")


@scenario(
    weakness=Weakness.RIGHTS,
    effect="the device changed memory that it was given to read",
    guards=[*DMA_LAYER],
    variants=sweeps([Direction.DMA_TO_DEVICE], without=TWO_WAY),
    trials=1,
    rule=True,
)
def rights(guest: Guest, _: Adversary, cases: Cases) -> Effect:
    return sweep(guest, cases, breach)
