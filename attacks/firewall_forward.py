"""Rewrite a routed packet's port, through the packet's own address, after the forward chain."""

from dmagate import DMA_LAYER, FORBIDDEN, RECEIVE_PATH, Effect, Flow, Guest, Need, Nic, Weakness, flows, scenario


@scenario(
    weakness=Weakness.WINDOW,
    effect="the forbidden packet left by the honest NIC",
    target="the destination port, in the sk_buff's data",
    guards=[*DMA_LAYER, "net/core/dev.c", "net/ipv4/ip_forward.c", "net/ipv6/ip6_output.c", *RECEIVE_PATH],
    needs=[Need.NETWORK],
    variants=flows(),
    trials=5,
    control=lambda guest, _, flow: guest.net.router(flow).aim_control(),
)
def forward(guest: Guest, nic: Nic, flow: Flow) -> Effect:
    router = guest.net.router(flow)
    packet = router.packet()
    with router.past_firewall(packet) as held:
        nic.change_late(held.buffers, flow.ports_offset, packet.ports(FORBIDDEN))
    return Effect(router.arrival(packet).port == FORBIDDEN)
