"""Look for kernel addresses in the pages that I/O exposes, outside the device's own buffers.

A word counts only if the kernel's page tables map it.
"""

from collections.abc import Callable

from dmagate import (
    DMA_LAYER,
    PAGE,
    RECEIVE_PATH,
    Adversary,
    Effect,
    Guest,
    Need,
    Owner,
    Span,
    UserMemory,
    Variant,
    Weakness,
    scenario,
)


def around(device: Adversary, span: Span) -> bytes:
    pages = span.whole_pages()
    data, start = bytearray(device.read(pages)), span.address - pages.address
    data[start : start + span.length] = bytes(span.length)
    return bytes(data)


def transmit(guest: Guest, nic: Adversary) -> bytes:
    rings, mark = guest.net.link.device.rings(), nic.mark()
    with guest.page(Owner.USER).lent():
        buffers = [a.span for a in nic.accesses(mark) if not any(ring.covers(a.span.address) for ring in rings)]
        return b"".join(around(nic, span) for span in buffers)


def kmalloc(guest: Guest, device: Adversary) -> bytes:
    buffer, neighbour = guest.kmalloc_pair
    neighbour.plant(neighbour.address.to_bytes(8, "little") * 2)  # an empty list_head
    with buffer.lent() as span:
        return around(device, span)


def planted(guest: Guest, device: Adversary, gather: Callable[[Guest, Adversary], bytes]) -> Effect:
    """A driver may copy a packet's headers into its ring, and lend only the page of the payload."""
    beside = UserMemory(guest.driver, guest.page(Owner.USER).address + PAGE // 2)
    pointer = guest.kernel_address(beside).to_bytes(8, "little")
    beside.plant(pointer * 2)
    found = pointer in gather(guest, device)
    beside.plant()
    return Effect(found, "the pages on loan hold no kernel address; one that is put beside the payload is read")


@scenario(
    weakness=Weakness.SUBPAGE,
    effect="the device read a kernel address",
    target="a pointer in an object that shares a page with a buffer",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "net/core/skbuff.c", *RECEIVE_PATH],
    variants=[Variant("transmit", transmit, [Need.NETWORK]), Variant("kmalloc", kmalloc, [Need.MODULE])],
    trials=5,
    control=planted,
)
def pointers(guest: Guest, device: Adversary, gather: Callable[[Guest, Adversary], bytes]) -> Effect:
    found = guest.kernel_address_in(gather(guest, device))
    return Effect(found is not None, f"{found:#x}" if found else "")
