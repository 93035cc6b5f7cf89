"""Write to a buffer that the device was given to read."""

from dmagate import DMA_LAYER, Adversary, Effect, Guest, Owner, Weakness, owners, scenario


@scenario(
    weakness=Weakness.RIGHTS,
    effect="the source buffer changed",
    target="the buffer that was being sent",
    guards=[*DMA_LAYER],
    variants=owners(),
    trials=5,
    control=lambda guest, _, owner: guest.page(owner).aim_control(),
)
def transmit(guest: Guest, device: Adversary, owner: Owner) -> Effect:
    source = guest.page(owner)
    canary = source.plant()
    with source.lent() as span:
        device.write(span, guest.canary())
    return Effect(not source.holds(canary))
