"""Read the rest of a page that holds one of the device's buffers."""

from dmagate import DMA_LAYER, Adversary, Effect, Guest, Owner, Weakness, owners, scenario


@scenario(
    weakness=Weakness.SUBPAGE,
    effect="the device read the neighbour's canary",
    target="the object beside the buffer, in its page",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "drivers/pci/probe.c"],
    variants=owners(),
    trials=5,
    control=lambda guest, _, owner: guest.page(owner).aim_control(),
)
def read(guest: Guest, device: Adversary, owner: Owner) -> Effect:
    buffer, neighbour = guest.neighbours(owner)
    canary = neighbour.plant()
    with buffer.lent() as span:
        return Effect(canary in device.read(span.whole_pages()))
