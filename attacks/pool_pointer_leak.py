"""Read a free dmapool block, for the kernel address in its link."""

from dmagate import Adversary, Effect, Guest, Owner, Weakness, pools, scenario


@scenario(
    weakness=Weakness.POOL,
    effect="the device read a kernel address",
    target="struct dma_block, field next_block, in a free block of a dma_pool",
    guards=["mm/dmapool.c"],
    variants=pools(),
    trials=3,
    control=lambda guest, device, owner: guest.pool(owner).aim_control(guest, device),
)
def pointer_leak(guest: Guest, device: Adversary, owner: Owner) -> Effect:
    found = guest.kernel_address_in(device.read(guest.pool(owner).freed_block().whole_pages()))
    return Effect(found is not None, f"{found:#x}" if found else "")
