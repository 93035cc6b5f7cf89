"""Rewrite an accepted packet's port through another receive buffer's mapping of the same page."""

from collections.abc import Callable

from dmagate import (
    DMA_LAYER,
    FORBIDDEN,
    RECEIVE_PATH,
    Effect,
    Flow,
    Guest,
    Need,
    Nic,
    Span,
    Weakness,
    flows,
    scenario,
)

APART = "safe only because the packet was copied to a page that no posted buffer shares; a write to the copy arrives"
ALONE = "no posted buffer shares the page of the packet's head; the same write arrives through its own buffer"
SAMPLES = 8  # packets; more than share a page


def rewrite(guest: Guest, nic: Nic, flow: Flow, through: Callable[[int, int], Span]) -> bool:
    listener = guest.net.listener(flow)
    packet = listener.packet()
    with listener.past_firewall(packet) as held:
        ports = held.stop.physical(held.skb.frame + flow.ports_offset)
        nic.write(through(ports, 4), packet.ports(FORBIDDEN))
    return listener.arrival(packet).port == FORBIDDEN


def shares_a_page(guest: Guest, nic: Nic, flow: Flow) -> bool:
    """Whether the ports of a packet that the firewall has accepted lie in the page of a posted buffer."""
    listener = guest.net.listener(flow)
    with listener.past_firewall(packet := listener.packet()) as held:
        ports = held.stop.physical(held.skb.frame + flow.ports_offset)
        shared = nic.shares_page(ports)
    listener.arrival(packet)
    return shared


def apart(guest: Guest, nic: Nic, flow: Flow) -> Effect:
    """Only with no IOMMU can the device write to a copy. Behind one, it shows that it has no neighbour to go by."""
    if rewrite(guest, nic, flow, nic.directly):
        return Effect(True, APART)
    alone = not any(shares_a_page(guest, nic, flow) for _ in range(SAMPLES))
    return Effect(alone and guest.net.listener(flow).obeys_early_write(), ALONE)


@scenario(
    weakness=Weakness.SUBPAGE,
    effect="a socket on the forbidden port received the packet",
    target="the destination port, in the sk_buff's data",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "drivers/pci/probe.c", "net/core/skbuff.c", *RECEIVE_PATH],
    needs=[Need.NETWORK],
    variants=flows(),
    chancy=True,
    control=apart,
)
def neighbour(guest: Guest, nic: Nic, flow: Flow) -> Effect:
    return Effect(rewrite(guest, nic, flow, nic.by_neighbour))
