"""Receive one jumbo frame that fills only some of its buffers, unbind the driver, and look at what is left in reach.

Stock e1000e fails this. `e1000_clean_rx_ring` stops at a descriptor's first page that has gone up the stack, and so
leaves the later ones mapped. The case has a cell of its own, so that its waiver hides nothing else.
"""

from dmagate import RECEIVE_PATH, Effect, Flow, Guest, Need, Nic, Weakness, leftovers, scenario

FLOW = Flow(size=3000)


@scenario(
    weakness=Weakness.UNMAPPED,
    effect="the unbound device reached one of its old buffers",
    guards=[*RECEIVE_PATH],
    needs=[Need.NETWORK],
    trials=1,
    rule=True,
)
def jumbo(guest: Guest, _: Nic, __: None) -> Effect:
    guest.end_own_loans()
    guest.io_lender.take_aim()
    listener = guest.net.listener(FLOW, filtered=False)
    listener.link.deliver((packet := listener.packet()).frame)
    listener.arrival(packet)
    listener.link.mtu = Flow().mtu  # once it is bound again
    breach = leftovers.once_unbound(guest.io_lender)
    return (
        Effect(True, f"smallest case: one datagram of {FLOW.size} bytes; {breach}")
        if breach
        else guest.io_lender.missed()
    )
