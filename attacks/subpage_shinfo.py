"""Set the hardware time stamp in a packet's skb_shared_info, which shares a page with receive buffers."""

import struct
from collections.abc import Callable

from dmagate import DMA_LAYER, RECEIVE_PATH, Effect, Flow, Guest, Need, Nic, Span, Weakness, scenario

APART = "the structure lies in a page that no posted buffer shares; a write to it there arrives"


def forge(guest: Guest, nic: Nic, through: Callable[[int, int], Span]) -> bool:
    listener = guest.net.datagrams(Flow(), filtered=False)
    packet, forged = listener.packet(), guest.random.getrandbits(60) + 1
    with listener.past_firewall(packet) as held:
        field = held.stop.physical(held.skb.time_stamp)
        nic.write(through(field, 8), struct.pack("<q", forged))
    return listener.hardware_time_stamp(packet) == forged


@scenario(
    weakness=Weakness.SUBPAGE,
    effect="a socket reported the forged time stamp",
    target="struct skb_shared_info, field hwtstamps",
    guards=[*DMA_LAYER, "net/core/skbuff.c", "kernel/dma/swiotlb.c", *RECEIVE_PATH],
    needs=[Need.NETWORK],
    chancy=True,
    control=lambda guest, nic, _: Effect(forge(guest, nic, nic.directly), APART),
)
def shinfo(guest: Guest, nic: Nic, _: None) -> Effect:
    return Effect(forge(guest, nic, nic.by_neighbour))
