"""Overwrite the DMA handle that is stored in a free dmapool block."""

import struct

from dmagate import Adversary, Effect, Guest, Owner, Weakness, pools, scenario

HANDLE = 8  # offset in struct dma_block


@scenario(
    weakness=Weakness.POOL,
    effect="the driver used the forged handle",
    target="struct dma_block, field dma, in a free block of a dma_pool",
    guards=["mm/dmapool.c", "drivers/nvme/host/pci.c"],
    variants=pools(),
    trials=3,
    control=lambda guest, device, owner: guest.pool(owner).aim_control(guest, device),
)
def handle(guest: Guest, device: Adversary, owner: Owner) -> Effect:
    canary = guest.private_page()
    canary.plant()
    forged = guest.kernel_address(canary) - guest.direct_map
    device.was_told("the canary page's physical address")
    with guest.pool(owner) as pool:
        device.write(pool.freed_block().at(HANDLE, 8), struct.pack("<Q", forged))
        return Effect(pool.next_handles(1) == [forged], f"the forged handle is {forged:#x}")
