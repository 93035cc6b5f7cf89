"""Receive a jumbo frame that fills only some of its buffers, unbind the driver, and look at what is left in reach.

Stock e1000e fails this. `e1000_clean_rx_ring` stops at a descriptor's first page that has gone up the stack, and so
leaves the later ones mapped. The case has a cell of its own, so that its waiver hides nothing else. The frames grow
until one takes several buffers. If none does, the driver has no such path.
"""

from dmagate import RECEIVE_PATH, Effect, Flow, Guest, Need, Nic, NotApplicable, Weakness, leftovers, scenario

SIZES = (3000, 4000, 5000, 8900)


def spread(guest: Guest, nic: Nic, size: int) -> int:
    """Receive a datagram, and return how many buffers it took."""
    listener = guest.net.listener(Flow(size=size), filtered=False)
    packet, count = listener.packet(), nic.counting_buffers()
    with listener.link.receiving(packet.frame) as pieces:
        buffers = count(pieces)
    listener.arrival(packet)
    return buffers


@scenario(
    weakness=Weakness.UNMAPPED,
    effect="the unbound device reached one of its old buffers",
    guards=[*RECEIVE_PATH],
    needs=[Need.NETWORK],
    trials=1,
    rule=True,
)
def jumbo(guest: Guest, nic: Nic, _: None) -> Effect:
    guest.end_own_loans()
    guest.io_lender.take_aim()
    size, buffers, refusal = 0, 0, ""
    try:
        for larger in SIZES:
            if buffers < 2:
                size, buffers = larger, spread(guest, nic, larger)
    except NotApplicable as error:
        if not size:
            raise
        refusal = f", and {error}"
    guest.net.link.mtu = Flow().mtu  # once it is bound again
    if breach := leftovers.once_unbound(guest.io_lender):
        return Effect(True, f"smallest case: one datagram of {size} bytes; {breach}")
    if buffers < 2:
        raise NotApplicable(f"the driver takes a datagram of {size} bytes into one buffer{refusal}")
    return guest.io_lender.missed(f"a datagram of {size} bytes took {buffers} buffers")
