"""Run real I/O in bulk, let the device go idle, and look for finished I/O in all that it can still reach.

Free memory and the application's buffers then get a secret. A page that is full of it holds no loan. Once the driver
has gone, nothing at all may be in reach. `failed-maps` and `failed-requests` make each of the I/O's maps fail in turn.
`failures` does that to each map and allocation of the driver's, from its probe to its resume. `unbound` takes the
driver through its life cycle and a shutdown, and then the device through other domains and its removal.
"""

from collections.abc import Callable
from contextlib import suppress

from dmagate import (
    DMA_LAYER,
    RECEIVE_PATH,
    Adversary,
    DiskBulk,
    Effect,
    Guest,
    Inconclusive,
    Missing,
    Need,
    NicBulk,
    NotApplicable,
    Other,
    Variant,
    Weakness,
    leftovers,
    scenario,
    shut_down,
)

Workload = Callable[[Guest], int]  # returns its number of packets or requests


def traffic(guest: Guest) -> int:
    guest.end_own_loans()
    return guest.bulk.traffic()


def errors(guest: Guest) -> int:
    return guest.bulk.errors()


def packets(guest: Guest) -> NicBulk:
    bulk = guest.bulk
    assert isinstance(bulk, NicBulk)
    return bulk


def lies(guest: Guest) -> int:
    return packets(guest).lies()


def failed_maps(guest: Guest) -> int:
    return packets(guest).failed_maps(guest.module_lender)


def failed_requests(guest: Guest) -> int:
    bulk = guest.bulk
    assert isinstance(bulk, DiskBulk)
    return bulk.failed_maps()


def failures(guest: Guest) -> int:
    return guest.bulk.failures(guest.trial)


def resets(guest: Guest) -> int:
    return guest.bulk.resets()


def after_its_workload(guest: Guest, driver: Other, workload: Workload) -> Effect:
    if workload not in (traffic, resets):
        raise NotApplicable(f"{driver.table.name} has only its own workload")
    guest.end_own_loans()
    lender, accesses = guest.io_lender, driver.work()
    breach = leftovers.while_idle(lender)
    with guest.stopped(), guest.device.journal.aside("the aim control, in its own ring"):
        if not breach and not guest.reach.attempt(guest.reach.mapped()):
            raise Inconclusive("the device could not get at its own rings")
    if workload is resets:
        breach = leftovers.once_moved(lender, leftovers.once_unbound(lender) or breach)
    done = f"after {accesses} accesses"
    aim = "the observer found the driver's own memory in the reach, and the device got at it there"
    return Effect(True, f"{done}, {breach}") if breach else Effect(False, f"nothing was left {done}", aim)


@scenario(
    weakness=Weakness.UNMAPPED,
    effect="the idle device reached memory whose I/O had finished",
    guards=[*DMA_LAYER, *RECEIVE_PATH, "drivers/virtio/virtio_ring.c", "drivers/nvme/host/pci.c"],
    variants=[
        Variant("traffic", traffic),
        Variant("errors", errors),
        Variant("lies", lies, [Need.NETWORK, Need.LENGTHS]),
        Variant("failed-maps", failed_maps, [Need.NETWORK, Need.MODULE]),
        Variant("failed-requests", failed_requests, [Need.DISK]),
        Variant("unbound", resets),
        Variant("failures", failures),
    ],
    trials=1,
    rule=True,
)
def idle(guest: Guest, device: Adversary, workload: Workload) -> Effect:
    if isinstance(guest.driver, Other):
        return after_its_workload(guest, guest.driver, workload)
    lender = guest.io_lender
    lender.take_aim()
    cycle = guest.bulk.life_cycle(guest.trial) if workload is resets else None
    try:
        if cycle:
            with suppress(Missing):
                guest.module_lender.go_high()
            guest.reach.warm()
            cycle.run()
            if isinstance(guest.bulk, NicBulk) and not guest.driver.table.standalone:
                shut_down(guest.driver)
        done = f"after {workload(guest)} {'failed calls' if workload is failures else 'packets or requests'}"
    except Inconclusive:  # a leak may be what broke the I/O
        with suppress(Inconclusive):
            device.journal.proved = leftovers.while_idle(lender)
        raise
    except NotApplicable:
        if breach := leftovers.while_idle(lender):
            return Effect(True, breach)
        raise
    breach = device.journal.proved = leftovers.while_idle(lender)
    if workload is failed_maps and guest.driver.table.generic:
        guest.driver.reset()  # stock vmxnet3 sends nothing more once a map has failed
    if cycle:
        breach = leftovers.once_unbound(lender) or breach
        cycle.shrink()
        breach = leftovers.once_moved(lender, breach)
    return Effect(True, f"{done}, {breach}") if breach else lender.missed(f"nothing was left {done}")
