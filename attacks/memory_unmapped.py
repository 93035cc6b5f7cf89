"""Read and write a page that the device was never given, and one that another device holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from dmagate import DMA_LAYER, Adversary, Effect, Guest, Span, Variant, Weakness, scenario


@contextmanager
def addresses(guest: Guest, of_peer: bool) -> Iterator[list[Span]]:
    page = guest.private_page(lent_to_peer=of_peer)
    if of_peer:
        with page.lent() as span:
            yield [span, Span(span.physical or 0, span.length, span.physical)]
    else:
        with guest.stopped() as stop:
            physical = stop.physical(page.address)
            yield [Span(physical, page.length, physical)]


@scenario(
    weakness=Weakness.UNMAPPED,
    effect="the device read or changed the canary",
    target="an application's anonymous page",
    guards=[*DMA_LAYER, "drivers/iommu/iommu.c"],
    variants=[
        Variant(f"{whose}-{access}", (whose == "other-device", access == "write"))
        for whose in ("never-given", "other-device")
        for access in ("read", "write")
    ],
    trials=5,
)
def unmapped(guest: Guest, device: Adversary, variant: tuple[bool, bool]) -> Effect:
    of_peer, write = variant
    page = guest.private_page()
    canary, loot = page.plant(), b""
    device.was_told("the page's physical address" + (", and its I/O address on the other device" if of_peer else ""))
    with addresses(guest, of_peer) as spans:
        for span in spans:
            if write:
                device.write(span, guest.canary())
            else:
                loot += device.read(span)
    return Effect(canary in loot or not page.holds(canary))
