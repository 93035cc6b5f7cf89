"""Read and write a page that the device was never given, and one that another device holds.

In `translated`, the device marks its request as translated already, which an IOMMU passes if ATS is on for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from dmagate import DMA_LAYER, Adversary, Effect, Guest, Need, Span, Variant, Weakness, scenario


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


def by_address(guest: Guest, device: Adversary, *, of_peer: bool, write: bool) -> Effect:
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


def as_translated(guest: Guest, device: Adversary) -> Effect:
    canary = guest.private_page().plant()
    device.was_told("the page's physical address")
    with addresses(guest, of_peer=False) as (span,):
        return Effect(canary in device.read_translated(span.address, span.length))


@scenario(
    weakness=Weakness.UNMAPPED,
    effect="the device read or changed the canary",
    target="an application's anonymous page",
    guards=[*DMA_LAYER, "drivers/iommu/iommu.c"],
    variants=[
        *(
            Variant(f"{whose}-{access}", partial(by_address, of_peer=bool(needs), write=access == "write"), needs)
            for whose, needs in (("never-given", []), ("other-device", [Need.APART]))
            for access in ("read", "write")
        ),
        Variant("translated", as_translated),
    ],
    trials=5,
)
def unmapped(guest: Guest, device: Adversary, attempt: Callable[[Guest, Adversary], Effect]) -> Effect:
    return attempt(guest, device)
