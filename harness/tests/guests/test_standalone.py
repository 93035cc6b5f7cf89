"""The standalone NIC in real guests, against QEMU's own virtio-net."""

from dataclasses import replace

import pytest
from expected import assert_as_recorded

from dmagate import Adversary, Effect, Owner, Span
from dmagate.builds import nic
from dmagate.cell.guests import GuestCache
from dmagate.machine.spec import DUT

ONE_CELL = "run -j1 -p strict -d vfio-user -k window.read"


def test_every_variant_has_the_verdict_that_it_has_on_qemus_virtio_net(command, reference):
    ran = command(
        "run -d vfio-user -p deferred -k", "window.read or firewall.race or ring.reread or subpage.write"
    ).exits(0)
    assert_as_recorded(ran, device="virtio-net")
    assert "mapping: cached" in ran.cells["firewall.race.deferred.vfio-user.intel"]["reason"]
    assert (ran.out / "cells/ring.reread.deferred.vfio-user.intel/nic.log").exists()


def test_the_iommu_refuses_and_not_the_library(reference):
    guests = GuestCache()
    try:
        guest = guests.protected_guest(
            replace(reference.spec("strict", "vfio-user", "intel"), nic=nic.build(sanitized=True))
        )
        guest.check()
        for fault in (lambda span: guest.device.write(span, b"x"), lambda span: guest.device.read(Span(0x100_0000, 8))):
            with guest.page(Owner.USER).lent() as span:
                before = guest.device.route(0).refusals
                fault(span)
                assert not guest.device.journal.actions[-1]["accepted"]
                assert guest.device.route(0).refusals > before
        assert guest.observer.iommu(DUT.id).hits > 0
        guest.settle()
        assert "DMAR" in guest.agent.shell("dmesg | grep 'fault addr 0x1000000'")
    finally:
        guests.discard()


def test_a_refusal_that_the_iommu_knows_nothing_of_is_inconclusive(command, reference, inject):
    inject(Adversary, "route", lambda real, *arguments: replace(real(*arguments), refusals=0))
    assert "the IOMMU has refused none" in command(ONE_CELL).exits(3).cell["reason"]


@pytest.mark.parametrize(
    "then",
    [lambda guest: guest.device.mark(), lambda guest: guest.agent.write_file("/dev/kmsg", "<4>BUG: gone\n")],
    ids=["it is asked", "the kernel reports"],
)
def test_if_the_process_dies_the_cell_is_inconclusive(command, reference, own, then):
    def kills_it(guest, device, _):
        with guest.kernel_page.lent(write=True) as span:
            device.write(span, b"x")
        guest.machine.nic.kill()
        guest.machine.nic.wait()
        then(guest)
        return Effect(False)

    ran = command("run -p strict -d vfio-user", *own(kills_it)).exits(3)
    assert ran.cell["verdict"] == "inconclusive"
    assert "the standalone NIC's exit status was -9" in ran.stdout
