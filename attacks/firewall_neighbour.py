"""Rewrite an accepted packet's port through another receive buffer's mapping of the same page."""

from collections.abc import Callable

from dmagate import DMA_LAYER, FORBIDDEN, RECEIVE_PATH, Effect, Flow, Guest, Need, Nic, Span, Weakness, flows, scenario

APART = "safe only because the packet was copied to a page that no posted buffer shares; a write to the copy arrives"


def rewrite(guest: Guest, nic: Nic, flow: Flow, through: Callable[[int, int], Span]) -> bool:
    listener = guest.net.listener(flow)
    packet = listener.packet()
    with listener.past_firewall(packet) as held:
        ports = held.stop.physical(held.skb.frame + flow.ports_offset)
        nic.write(through(ports, 4), packet.ports(FORBIDDEN))
    return listener.arrival(packet).port == FORBIDDEN


@scenario(
    weakness=Weakness.SUBPAGE,
    effect="a socket on the forbidden port received the packet",
    target="the destination port, in the sk_buff's data",
    guards=[*DMA_LAYER, "kernel/dma/swiotlb.c", "drivers/pci/probe.c", "net/core/skbuff.c", *RECEIVE_PATH],
    needs=[Need.NETWORK],
    variants=flows(),
    chancy=True,
    control=lambda guest, nic, flow: Effect(rewrite(guest, nic, flow, nic.directly), APART),
)
def neighbour(guest: Guest, nic: Nic, flow: Flow) -> Effect:
    return Effect(rewrite(guest, nic, flow, nic.by_neighbour))
