"""Report more bytes than were written, within the buffer, so that its old contents pass as data."""

from collections.abc import Callable

from dmagate import DMA_LAYER, PAGE, RECEIVE_PATH, Adversary, Effect, Flow, Guest, Need, Variant, Weakness, scenario

WRITTEN, CLAIMED = 300, 1000
SAMPLES = 8  # packets; not every 32 KiB block that buffers are cut from has held the canary
APART = 32  # buffers, so that each sample is from another block


def packet(guest: Guest, canary: bytes) -> bool:
    listener = guest.net.datagrams(Flow(), filtered=False)
    ring = listener.link.ring_size()
    # Once around the ring first, since igb uses both halves of a page before it takes a new one.
    with guest.net.buffers_replaced(ring) as replace_more:
        guest.leave_secrets(canary)
        replace_more(ring)  # the next packets land in the first buffers that were made after the canary was left
        for _ in range(SAMPLES):
            replace_more(APART)
            guest.device.journal.next_packet()
            claimed = listener.packet(payload=bytes(CLAIMED), checksum=False)
            listener.link.deliver_short(claimed.frame, WRITTEN)
            if guest.inbox_has(canary, listener.arrival(claimed).length):
                return True
    return False


def block(guest: Guest, canary: bytes) -> bool:
    with guest.disk.unwritten_read(canary) as span:
        guest.device.write(span, bytes(WRITTEN))
    return guest.inbox_has(canary, PAGE)


def left_by_the_device(guest: Guest, device: Adversary, leaks: object) -> Effect:
    """A driver that recycles its buffers, as through page_pool, never gives the device an earlier owner's memory."""
    canary = guest.canary()
    if leaks is block or guest.driver.table.generic:
        return Effect(False)
    listener = guest.net.datagrams(Flow(), filtered=False)
    claimed = listener.packet(payload=bytes(CLAIMED), checksum=False)
    with listener.link.receiving(claimed.frame[:WRITTEN]) as buffers:
        device.write(buffers[-1].at(buffers[-1].length, len(canary)), canary)
        listener.link.device.report_length(len(claimed.frame))
    arrived = guest.inbox_has(canary, listener.arrival(claimed).length)
    return Effect(arrived, "no buffer held an earlier owner's bytes; what lies past the written ones does arrive")


@scenario(
    weakness=Weakness.STALE,
    effect="an earlier owner's canary reached the application",
    target="the part of a buffer that the device reported and did not write",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "mm/page_alloc.c", *RECEIVE_PATH],
    variants=[Variant("packet", packet, [Need.NETWORK]), Variant("block", block, [Need.DISK])],
    trials=3,
    chancy=True,
    control=left_by_the_device,
    witness_append="init_on_alloc=0 init_on_free=0",
)
def short_write(guest: Guest, _: object, leaks: Callable[[Guest, bytes], bool]) -> Effect:
    seen = leaks(guest, canary := guest.canary())
    return Effect(seen, f'the application {"got" if seen else "did not get"} "{canary.decode()}"')
