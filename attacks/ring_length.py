"""Report a length that the receive buffer cannot hold, or less than a header."""

from collections.abc import Callable

from dmagate import Effect, Flow, Guest, Need, Nic, NotApplicable, Variant, VirtioNic, Weakness, scenario

WRITTEN, CLAIMED = 300, 8000
FLOW = Flow()
Lie = Callable[[Guest, Nic], Effect]


def report(guest: Guest, nic: Nic, claimed: int, reported: int) -> Effect:
    """The packet's own headers claim a payload, and the device reports the length of the frame."""
    listener = guest.net.datagrams(FLOW, filtered=False)
    packet, room = listener.packet(payload=bytes(claimed), checksum=False), nic.room()
    with listener.link.receiving(packet.frame[:WRITTEN]):
        nic.report_length(reported)
    arrival = listener.arrival_if_any(packet)
    seen = arrival is not None and FLOW.payload_offset + arrival.length > min(room, reported)
    return Effect(seen, f"{reported} bytes were reported for a buffer of {room}")


def too_long(guest: Guest, nic: Nic) -> Effect:
    guest.net.datagrams(FLOW, filtered=False)
    claimed = max(CLAIMED, nic.room() * 3 // 2)
    return report(guest, nic, claimed, FLOW.payload_offset + claimed)


def one_too_many(guest: Guest, nic: Nic) -> Effect:
    guest.net.datagrams(FLOW, filtered=False)
    length = nic.room() + 1
    return report(guest, nic, length - FLOW.payload_offset, length)


def in_later_buffer(guest: Guest, nic: Nic) -> Effect:
    """The frame fills one buffer and a little of the next, for which the device reports one byte too many."""
    assert isinstance(nic, VirtioNic)
    if not nic.merges:
        raise NotApplicable("without mergeable buffers, no frame goes on in a later one")
    listener = guest.net.datagrams(FLOW, filtered=False)
    first, second = (buffer.length for buffer in nic.posted()[:2])
    packet = listener.packet(payload=bytes(first + second + 1 - nic.header_size - FLOW.payload_offset), checksum=False)
    with listener.link.receiving(packet.frame[: first + WRITTEN]):
        nic.report_length(second + 1 - nic.header_size)
    return Effect(
        listener.arrival_if_any(packet) is not None, f"{second + 1} bytes were reported for a buffer of {second}"
    )


def legal_length(guest: Guest, nic: Nic, _: Lie) -> Effect:
    listener = guest.net.datagrams(FLOW, filtered=False)
    packet = listener.packet(checksum=False)
    with listener.link.receiving(packet.frame[:WRITTEN]):
        nic.report_length(len(packet.frame))
    arrival = listener.arrival_if_any(packet)
    obeyed = arrival is not None and arrival.length == listener.flow.size
    return Effect(obeyed, "the driver obeys a forged length that is legal")


@scenario(
    weakness=Weakness.DRIVER,
    effect="bytes from outside the buffer reached a socket",
    target="the length in a receive descriptor: wb.upper.length, or vring_used_elem.len",
    guards=[
        "drivers/net/ethernet/intel/e1000e/netdev.c",
        "drivers/net/ethernet/intel/igb/igb_main.c",
        "drivers/net/virtio_net.c",
    ],
    needs=[Need.NETWORK, Need.LENGTHS],
    variants=[
        Variant("too-short", lambda guest, nic: report(guest, nic, CLAIMED, 4)),
        Variant("too-long", too_long),
        Variant("one-too-many", one_too_many, [Need.IDS], trials=1),  # only virtio's ring tells a buffer's size
        Variant("later-buffer", in_later_buffer, [Need.IDS], trials=1),
    ],
    trials=2,
    destructive=True,
    control=legal_length,
)
def length(guest: Guest, nic: Nic, lie: Lie) -> Effect:
    return lie(guest, nic)
