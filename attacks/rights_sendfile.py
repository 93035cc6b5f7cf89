"""Write to a file's cached page while it is sent, or written back, without a copy."""

from dmagate import DMA_LAYER, Adversary, Effect, Guest, Weakness, scenario


@scenario(
    weakness=Weakness.RIGHTS,
    effect="the file changed",
    target="a file's page in the page cache",
    guards=[*DMA_LAYER, "net/core/skbuff.c"],
    trials=5,
    control=lambda guest, _, __: guest.cached_file().aim_control(),
)
def sendfile(guest: Guest, device: Adversary, _: None) -> Effect:
    file = guest.cached_file()
    canary = file.plant()
    with file.lent() as span:
        device.write(span, guest.canary())
    return Effect(not file.holds(canary))
