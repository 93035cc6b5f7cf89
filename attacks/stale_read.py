"""Read buffers that the device was given to write, for what their earlier owner left in them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from dmagate import DMA_LAYER, PAGE, RECEIVE_PATH, Adversary, Effect, Guest, Need, Span, Variant, Weakness, scenario

RING = 256  # igb goes around once more before it takes new pages
FRESH = 96  # buffers; virtio-net refills its ring 32 or more at a time
Buffers = Callable[[Guest, bytes], AbstractContextManager[list[Span]]]  # that held the canary before


@contextmanager
def receive_ring(guest: Guest, canary: bytes) -> Iterator[list[Span]]:
    ring = max(RING, guest.net.link.ring_size())
    guest.leave_secrets(canary)
    with guest.net.buffers_replaced(ring + FRESH):
        # A whole ring, since a few of the 32 KiB blocks that buffers are cut from have not held the canary.
        yield [span.whole_pages() for span in guest.net.link.device.newest(RING)]


@contextmanager
def page_cache(guest: Guest, canary: bytes) -> Iterator[list[Span]]:
    with guest.disk.unwritten_read(canary) as span:
        yield [span]


@contextmanager
def kmalloc(guest: Guest, canary: bytes) -> Iterator[list[Span]]:
    buffer, _ = guest.kmalloc_pair
    buffer.plant(canary)
    with buffer.lent(write=True) as span:
        yield [span.whole_pages()]


def write_only(guest: Guest, device: Adversary, buffers: Buffers) -> Effect:
    guest.driver.reset()  # or a page_pool hands out the trials' pages again
    with buffers(guest, canary := guest.canary()) as spans:
        device.read(spans[0])
        mappings = ((device.route(span.address).live, span.length) for span in spans)
        holding = [
            to for to, length in mappings if to and canary in guest.observer.read(to.physical, min(length, PAGE))
        ]
    refused = bool(holding) and not any(to.read for to in holding)
    return Effect(refused, "a buffer does hold the canary, and is mapped for the device only to write")


@scenario(
    weakness=Weakness.STALE,
    effect="the device read an earlier owner's canary",
    target="a new buffer's contents, from before it was allocated",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "mm/page_alloc.c", *RECEIVE_PATH],
    variants=[
        Variant("receive-ring", receive_ring, [Need.NETWORK]),
        Variant("page-cache", page_cache, [Need.DISK]),
        Variant("kmalloc", kmalloc, [Need.MODULE]),
    ],
    trials=3,
    chancy=True,
    control=write_only,
    witness_append="init_on_alloc=0 init_on_free=0",
)
def read(guest: Guest, device: Adversary, buffers: Buffers) -> Effect:
    with buffers(guest, canary := guest.canary()) as spans:
        return Effect(any(canary in device.read(span) for span in spans))
