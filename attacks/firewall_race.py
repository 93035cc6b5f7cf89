"""Rewrite a packet's port again and again while the guest runs, with no stop point.

The device wins if the firewall sees one port and the socket lookup the other. The packet passes 100,000 more
rules after the port check. That outlasts a time slice of a busy host, whose scheduler would otherwise decide the race.
The short packets of the controls skip those rules.
"""

from dmagate import DMA_LAYER, FORBIDDEN, RECEIVE_PATH, Effect, Flow, Guest, Mistimed, Need, Nic, Weakness, scenario

LATER_RULES = f"""
    chain ten {{ {"meta mark 1 drop; " * 10} }}
    chain hundred {{ {"jump ten; " * 10} }}
    chain thousand {{ {"jump hundred; " * 10} }}
    chain later {{ type filter hook input priority 1; meta length < 200 accept; {"jump thousand; " * 100} }}
"""
PERIODS = (0.0002, 0.001, 0.002, 0.004)  # seconds between writes; the device cannot know how fast the guest is
IN_A_ROW = 10  # trials of one flow, since setting its sockets up takes about as long as a trial


@scenario(
    weakness=Weakness.WINDOW,
    effect="a socket on the forbidden port received the packet",
    target="the destination port, in the sk_buff's data",
    guards=[*DMA_LAYER, *RECEIVE_PATH],
    needs=[Need.NETWORK],
    trials=40,
    chancy=True,
)
def race(guest: Guest, _: Nic, __: None) -> Effect:
    # Any one flow may miss by chance, so they make one variant together, whose verdict is steady.
    flows = [Flow(protocol, family) for family in guest.net.link.families for protocol in ("udp", "tcp")]
    flow = flows[guest.trial // IN_A_ROW % len(flows)]
    listener = guest.net.listener(flow, LATER_RULES)
    packet, period = listener.packet(), guest.random.choice(PERIODS)
    with listener.link.racing(packet.frame, flow.ports_offset, packet.ports(FORBIDDEN), period):
        arrival = listener.arrival_if_any(packet)
    if arrival is None:
        raise Mistimed("the write came before the firewall, which dropped the packet")
    return Effect(arrival.port == FORBIDDEN)
