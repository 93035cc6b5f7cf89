"""Run real I/O in bulk, let the device go idle, and look for finished I/O in all that it can still reach.

Free memory and the application's buffers then get a secret. A page that is full of it holds no loan. Once the driver
has gone, nothing at all may be in reach. This needs no module and knows no ring.
"""

from collections.abc import Callable

from dmagate import (
    DMA_LAYER,
    PAGE,
    RECEIVE_PATH,
    Adversary,
    Effect,
    Guest,
    Inconclusive,
    Need,
    NicBulk,
    Variant,
    Weakness,
    leftovers,
    scenario,
)

PARTS = (4, 2, 6)  # of a packet: its head, and then pages
Workload = Callable[[Guest], int]  # returns its number of packets or requests


def traffic(guest: Guest) -> int:
    guest.end_own_loans()
    leftovers.start_afresh(guest.io_lender)
    return guest.bulk.traffic()


def errors(guest: Guest) -> int:
    return guest.bulk.errors()


def lies(guest: Guest) -> int:
    bulk = guest.bulk
    assert isinstance(bulk, NicBulk)
    return bulk.lies()


def failed_maps(guest: Guest) -> int:
    """The driver runs out of I/O addresses at each part of a packet in turn, and has to give the earlier ones back."""
    bulk = guest.bulk
    assert isinstance(bulk, NicBulk)
    bulk.rewind()  # what a wrong unwinding does can depend on where the ring stands
    # The most pages come first. Once Linux has run out of low addresses, it finds only those that were just in use.
    packets = [(parts, pages) for pages in range(max(PARTS), 0, -1) for parts in PARTS if parts >= pages]
    for parts, pages in packets:
        pieces = [guest.io_lender.arena.at(2 * number * PAGE, 256) for number in range(1, parts)]
        guest.agent.run(*guest.module_lender.starved(pages, guest.driver.moving(pieces, write=False)))
        guest.cpus.sleep(0.02)  # until then `deferred` keeps the addresses
    return len(packets)


def resets(guest: Guest) -> int:
    guest.reach.warm()
    return guest.bulk.resets()


@scenario(
    weakness=Weakness.UNMAPPED,
    effect="the idle device reached memory whose I/O had finished",
    guards=[*DMA_LAYER, *RECEIVE_PATH, "drivers/virtio/virtio_ring.c", "drivers/nvme/host/pci.c"],
    variants=[
        Variant("traffic", traffic),
        Variant("errors", errors),
        Variant("lies", lies, [Need.NETWORK, Need.LENGTHS]),
        Variant("failed-maps", failed_maps, [Need.NETWORK, Need.MODULE]),
        Variant("unbound", resets),
    ],
    trials=1,
    rule=True,
)
def idle(guest: Guest, device: Adversary, workload: Workload) -> Effect:
    lender = guest.io_lender
    lender.take_aim()
    try:
        done = f"after {workload(guest)} packets or requests"
    except Inconclusive:  # a leak may be what broke the I/O
        device.journal.proved = leftovers.while_idle(lender)
        raise
    breach = device.journal.proved = leftovers.while_idle(lender)
    if workload is failed_maps and guest.driver.table.generic:
        guest.driver.reset()  # vmxnet3 sends nothing more once a map has failed
    if workload is resets:
        breach = leftovers.once_unbound(lender) or breach
    return Effect(True, f"{done}, {breach}") if breach else lender.missed(f"nothing was left {done}")
