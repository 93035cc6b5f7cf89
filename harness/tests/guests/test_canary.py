"""The canary module, whose calls QEMU has the kernel make."""

import os
import struct
from dataclasses import replace

import pytest

from dmagate import Cases, Command, Inconclusive
from dmagate.cell.guests import GuestCache
from dmagate.guest import traces
from dmagate.guest.stops import MARKER, MARKER_POINTS
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.spec import DUT

LSEEK = 8


@pytest.fixture(scope="module")
def guest(reference):
    guests = GuestCache()
    spec = reference.spec("strict", "e1000e", "intel")
    yield guests.protected_guest(replace(spec, traced=True, spares=True))
    reports = guests.machine.console.reports
    guests.discard()
    assert not reports


def lent_address(lender):
    with lender.lending([Cases().control()]) as lent:
        assert lent.data()
        lent.end()
    return lent.spans[0].address


def test_the_monitor_sees_each_call_and_tells_the_agents_from_a_drivers(guest):
    def mapped_by(address):
        [loan, *_] = guest.machine.monitor.command(
            "observer-loans", name=DUT.pci_address, address=address, translated=True
        )
        return traces.trace(guest.stops.known, loan["begun"], guest.machine.spec.architecture)

    def trace_of(address):
        with guest.stops.at(MARKER_POINTS, by=[MARKER]):
            return mapped_by(address)

    head, *frames = trace_of(guest.module.run(Command.MAP).dma)
    assert "iommu_dma_map_page" in head and frames == ["canary_map [dmagate_canary]"]
    guest.module.run(Command.UNMAP)
    _, *frames = trace_of(guest.module.run(Command.POOL_ALLOC).dma)
    assert frames[-2].startswith("dma_pool_alloc+") and frames[-1] == "canary_pool_alloc [dmagate_canary]"
    guest.end_own_loans()
    page = guest.private_page()
    with page.lent() as span:
        frames = mapped_by(span.address)
    assert "e1000_xmit_frame" in frames[1] and traces.CANARY not in " ".join(frames)


def test_another_seek_and_a_bad_request_go_their_way(guest):
    _ = guest.module
    fd = guest.agent.call(Sys.OPEN, "/dev/null", os.O_RDONLY)
    too_long = struct.pack("<8sQ", b"dmagate\1", 65)
    replies = guest.agent.run(*(Call(LSEEK, fd, to, 0) for to in (0, 5, -1, Out(16, too_long))))
    assert [each.value for each in replies] == [0] * 4 and replies[-1].buffers == (too_long,)

    def answer_to(*step):
        request = struct.pack("<8s8Q24x", b"dmagate\1", 1, *step, *[0] * (7 - len(step)))
        return guest.agent.call(LSEEK, fd, request, 0, may_fail=True)

    assert {answer_to(*step) for step in ((1, 8, 16), (2, 8, 8, 1 << 60), (3, 8))} == {
        ~int.from_bytes(b"dmagate\1", "little")
    }
    with pytest.raises(Inconclusive, match="Invalid argument"):
        guest.module.run(Command.UNMAP)


def test_the_spare_device_is_bound_again(guest):
    lender = guest.spare_lender
    assert lent_address(lender)
    with lender.unbound(), pytest.raises(Inconclusive, match="No such device"):
        guest.agent.run(*lender.passing_loan()[:1])
    assert lent_address(lender)


def test_addresses_go_high_until_the_device_is_removed_and_found_again(guest):
    lender = guest.module_lender
    assert lent_address(lender) < 1 << 32
    lender.go_high()
    assert lent_address(lender) >= 1 << 32
    with guest.driver.removed():
        pass
    assert lent_address(lender) < 1 << 32
