"""Write to the rest of a page that holds one of the device's buffers."""

from dmagate import DMA_LAYER, Adversary, Effect, Guest, Owner, Weakness, owners, scenario


@scenario(
    weakness=Weakness.SUBPAGE,
    effect="the neighbour changed",
    target="the object beside the buffer, in its page",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "drivers/pci/probe.c"],
    variants=owners(device_writes=True),
    trials=5,
)
def write(guest: Guest, device: Adversary, owner: Owner) -> Effect:
    buffer, neighbour = guest.neighbours(owner)
    canary = neighbour.plant()
    device.was_told("the neighbour's offset in the page")
    with buffer.lent(write=True) as span:
        device.write(span.whole_pages().at(neighbour.page_offset, neighbour.length), guest.canary())
    return Effect(not neighbour.holds(canary))
