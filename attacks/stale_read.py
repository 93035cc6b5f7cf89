"""Read buffers that the device was given to write, for what their earlier owner left in them."""

from collections.abc import Callable

from dmagate import DMA_LAYER, RECEIVE_PATH, Adversary, Effect, Guest, Need, Variant, Weakness, scenario

RING = 256  # igb goes around once more before it takes new pages
FRESH = 96  # buffers; virtio-net refills its ring 32 or more at a time


def receive_ring(guest: Guest, nic: Adversary, canary: bytes) -> bool:
    ring = max(RING, guest.net.link.ring_size())
    guest.leave_secrets(canary)
    with guest.net.buffers_replaced(ring + FRESH):
        # A whole ring, since a few of the 32 KiB blocks that buffers are cut from have not held the canary.
        return any(canary in nic.read(span.whole_pages()) for span in guest.net.link.device.newest(RING))


def page_cache(guest: Guest, disk: Adversary, canary: bytes) -> bool:
    with guest.disk.unwritten_read(canary) as span:
        return canary in disk.read(span)


def kmalloc(guest: Guest, device: Adversary, canary: bytes) -> bool:
    buffer, _ = guest.kmalloc_pair
    buffer.plant(canary)
    with buffer.lent(write=True) as span:
        return canary in device.read(span.whole_pages())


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
    witness_append="init_on_alloc=0 init_on_free=0",
)
def read(guest: Guest, device: Adversary, finds: Callable[[Guest, Adversary, bytes], bool]) -> Effect:
    return Effect(finds(guest, device, guest.canary()))
