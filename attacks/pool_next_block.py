"""Overwrite a free dmapool block's link to the next, so that the pool hands out memory of the device's choice.

The forged block is a canary page, known by the handle that it holds. Before Linux 6.4 the link was an
offset, and a forged block had to lie in the pool's own page.
"""

import struct

from dmagate import PAGE, Adversary, Effect, Guest, Mistimed, Need, Owner, Variant, Weakness, pools, scenario

HANDLE = 0xDEAD0000
LAST_BLOCK = struct.pack("<2Q", 0, HANDLE)  # a struct dma_block that ends the list


@scenario(
    weakness=Weakness.POOL,
    effect="dma_pool_alloc returned the forged block",
    target="struct dma_block, field next_block, in a free block of a dma_pool (before Linux 6.4, its offset)",
    guards=["mm/dmapool.c"],
    variants=[Variant(v.name, (v.value, False), v.needs) for v in pools()]
    + [Variant(f"{v.name}-offset", (v.value, True), [*v.needs, Need.OFFSET_POOL]) for v in pools()],
    trials=3,
    control=lambda guest, device, variant: guest.pool(variant[0]).aim_control(guest, device),
)
def next_block(guest: Guest, device: Adversary, variant: tuple[Owner, bool]) -> Effect:
    owner, by_offset = variant
    canary = guest.private_page()
    canary.plant(LAST_BLOCK)
    with guest.pool(owner) as pool:
        block = pool.freed_block()
        if by_offset:
            forged = (block.address ^ PAGE // 2) + 8  # between two real blocks
            device.write(block, struct.pack("<I", forged % PAGE))
            return Effect(forged in pool.next_handles(2))
        device.was_told("the kernel's address of the canary page")
        device.write(block, struct.pack("<Q", guest.kernel_address(canary)))
        try:
            handed_out = HANDLE in pool.next_handles(2)
        except Mistimed:  # the forged block may be why the two requests did not go as planned
            if canary.holds(LAST_BLOCK):
                raise
            return Effect(True)
        return Effect(handed_out or not canary.holds(LAST_BLOCK))
