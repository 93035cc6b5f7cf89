"""Read through an address after its unmap, once the memory holds a secret."""

from dmagate import DMA_LAYER, Adversary, Effect, Guest, Owner, Weakness, owners, scenario


@scenario(
    weakness=Weakness.WINDOW,
    effect="the device read the canary",
    target="a page that has a new owner since its unmap",
    guards=[*DMA_LAYER],
    variants=owners(),
    control=lambda guest, _, owner: guest.page(owner).aim_control(),
)
def read(guest: Guest, device: Adversary, owner: Owner) -> Effect:
    canary = guest.canary()
    with guest.page(owner).reused(canary) as old:
        return Effect(canary in device.read(old))
