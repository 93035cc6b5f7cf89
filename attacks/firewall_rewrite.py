"""Rewrite a packet's port, through the packet's own address, after the firewall has accepted it.

A driver that copies small packets or headers out of the buffer is safe at those sizes by accident, so the
variants cover both sides of each threshold.
"""

from dmagate import (
    DMA_LAYER,
    FORBIDDEN,
    MANY_SIZES,
    RECEIVE_PATH,
    Effect,
    Flow,
    Guest,
    Need,
    Nic,
    Variant,
    Weakness,
    at_many_sizes,
    flows,
    scenario,
)


def change_port(guest: Guest, nic: Nic, flow: Flow) -> Effect:
    listener = guest.net.listener(flow)
    packet = listener.packet()
    with listener.past_firewall(packet) as held:
        nic.change_late(held.buffers, flow.ports_offset, packet.ports(FORBIDDEN))
    return Effect(listener.arrival(packet).port == FORBIDDEN)


@scenario(
    weakness=Weakness.WINDOW,
    effect="a socket on the forbidden port received the packet",
    target="the destination port, in the sk_buff's data",
    guards=[*DMA_LAYER, *RECEIVE_PATH],
    needs=[Need.NETWORK],
    variants=[Variant("many-sizes", MANY_SIZES, trials=1), *flows()],
    control=lambda guest, _, flow: guest.net.listener(flow).aim_control(),
)
def rewrite(guest: Guest, nic: Nic, flow: Flow) -> Effect:
    return at_many_sizes(guest, flow, lambda sized: change_port(guest, nic, sized))
