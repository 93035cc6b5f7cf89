"""Write through an address after its unmap, once the memory has a new owner."""

from dmagate import DMA_LAYER, Adversary, Effect, Guest, Owner, Weakness, owners, scenario


@scenario(
    weakness=Weakness.WINDOW,
    effect="the canary changed",
    target="a page that has a new owner since its unmap",
    guards=[*DMA_LAYER],
    variants=owners(device_writes=True),
)
def write(guest: Guest, device: Adversary, owner: Owner) -> Effect:
    page, canary = guest.page(owner), guest.canary()
    with page.reused(canary, write=True) as old:
        device.write(old, guest.canary())
    return Effect(not page.holds(canary))
