"""A trial that missed its moment is run again, and does not miss it for the same reason each time."""

import pytest
from stack import attacked

from dmagate import FORBIDDEN, MANY_SIZES, Effect, Flow, Mistimed, at_many_sizes
from dmagate.cell import trial
from dmagate.cell.trial import run_trial


def in_step(guest, nic, flow):
    """e1000e has two buffers in a page. This fills both, and aims at the one whose address is then given to the other.

    The second frame is so short that the driver copies it, and maps the same buffer again.
    """

    def rewrite(flow):
        listener = guest.net.listener(flow)
        packet = listener.packet()
        with listener.past_firewall(packet) as held:
            nic.change_late(held.buffers, flow.ports_offset, packet.ports(FORBIDDEN))
        arrival = listener.arrival(packet)
        for _ in range(2 if nic.journal.actions else 1):
            guest.net.link.await_quiet()
        return Effect(arrival.port == FORBIDDEN)

    return at_many_sizes(guest, flow, rewrite)


@pytest.mark.parametrize("flow", [Flow(), MANY_SIZES], ids=["one-size", "many-sizes"])
def test_retries_leave_the_step_of_the_drivers_ring(reference, monkeypatch, flow):
    def trials():
        return [run_trial(guest, in_step, flow, destructive=False).effect.seen for _ in range(2)]

    with attacked(reference.spec("strict", "e1000e", "intel")) as guest:
        with monkeypatch.context() as patch, pytest.raises(Mistimed, match="mapped anew"):
            patch.setattr(trial, "IN_STEP", 1000)
            patch.setattr(trial, "RETRIES", 4)
            trials()
        assert trials() == [False, False]
