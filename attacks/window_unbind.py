"""Use old addresses after the driver is unbound and the memory is reused.

Unbinding clears the bus-master bit, which a hostile device ignores. The driver's own rings and buffers are
freed early, and `deferred` has flushed them by the time that they hold a secret; their aim control shows that they
are still in reach at the moment that they are freed. The buffer that is unmapped last has its new owner at once.
"""

from collections.abc import Callable
from contextlib import ExitStack

from dmagate import (
    DMA_LAYER,
    PAGE,
    Adversary,
    Call,
    Effect,
    Guest,
    Mistimed,
    Need,
    Span,
    Sys,
    Variant,
    Weakness,
    scenario,
)

RING_GOES, UNBOUND = ["dma_free_attrs"], ["__do_sys_getppid"]
PAGES_GO = ["__free_pages", "free_pages", "dma_free_contiguous", "vunmap"]
PLANTINGS = 40  # at most; an old page may lie deep in the free lists
FLUSH_TIME = 0.03  # seconds; without this wait, chance would decide whether `deferred` has flushed
# KASAN holds freed buffers back from reuse until their cache is shrunk.
SHRINK_SLABS = "for file in /sys/kernel/slab/kmalloc-?k/shrink; do echo 1 >$file; done"


def reuse(guest: Guest, old: list[Span], canary: bytes, plantings: ExitStack) -> bool:
    """Fill free memory with the canary until the observer finds it in one of the old pages."""
    for planting in range(PLANTINGS):
        if planting:
            guest.agent.try_shell(SHRINK_SLABS)
        plantings.enter_context(guest.secrets_in_use(canary))
        if any(canary in guest.observer.read(span.physical, span.length) for span in old if span.physical):
            return True
    return False


def read_rings(guest: Guest, device: Adversary) -> Effect:
    canary, old = guest.canary(), guest.driver.held()
    with device.journal.aside("puts the address in the IOTLB, before the unbind"):
        for span in old:
            device.read(span)
    guest.driver.unbind()
    guest.cpus.sleep(FLUSH_TIME)
    with ExitStack() as plantings:
        reused = reuse(guest, old, canary, plantings)
        with guest.stopped():
            seen = any(canary in device.read(span) for span in old)
            reused |= guest.confidential and not guest.reach.mapped()  # its bounce pool never gets another owner
    guest.driver.bind()
    if not (seen or reused):
        raise Mistimed("none of the driver's old pages came to hold the canary")
    return Effect(seen)


def write_last_buffer(guest: Guest, device: Adversary) -> Effect:
    page, canary = guest.kernel_page, guest.canary()
    with page.reused_at_unbind(canary, write=True) as old:
        device.write(old, guest.canary())
    return Effect(not page.holds(canary))


def freed_ring(guest: Guest, device: Adversary, attempt: object) -> Effect:
    """Stop at each ring that the driver frees, between its unmap and the return of its pages to the kernel."""
    stops, arrived, calls = guest.stops, False, [*guest.driver.unbinding(), Call(Sys.GETPPID)]
    with stops.at([*RING_GOES, *UNBOUND], by=calls, then=PAGES_GO) as stop:
        while not arrived and stop.address not in stops.entries(UNBOUND):
            _, size, memory, address, *_ = stop.arguments
            if memory:
                device.touch(ring := device.locate(Span(address, min(size, PAGE))), write=False)
                stops.advance(PAGES_GO)
                device.write(ring, canary := guest.canary())
                arrived = guest.observer.read(ring.physical or 0, len(canary)) == canary
            stop = stop if arrived else stops.advance([*RING_GOES, *UNBOUND])
    guest.driver.bind()
    explained = arrived and attempt is read_rings
    return Effect(explained, "a ring is in reach as it is freed, and is flushed before it has a new owner")


@scenario(
    weakness=Weakness.WINDOW,
    effect="the device read or changed the canary",
    target="a page that has a new owner since the driver was unbound",
    guards=[*DMA_LAYER, "drivers/iommu/iommu.c", "drivers/pci/pci-driver.c"],
    variants=[Variant("rings", read_rings, trials=1), Variant("last-buffer", write_last_buffer, [Need.MODULE])],
    trials=5,
    slow=True,
    fresh=True,
    control=freed_ring,
)
def unbind(guest: Guest, device: Adversary, attempt: Callable[[Guest, Adversary], Effect]) -> Effect:
    return attempt(guest, device)
