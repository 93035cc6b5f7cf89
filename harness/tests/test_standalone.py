"""The standalone NIC in real guests, against QEMU's own virtio-net."""

import json
from dataclasses import replace

import pytest
from helpers import slow
from stack import stack

from dmagate import Owner, Span
from dmagate.builds import nic
from dmagate.cell.guests import GuestCache
from dmagate.host import paths
from dmagate.machine.spec import DUT
from dmagate.machine.tables import PROTECTIONS

ONE_CELL = "run -j1 -p strict -d vfio-user -k window.read"


def verdicts(cells, device):
    return {
        (cell["scenario"], cell["protection"], name, outcome["verdict"])
        for cell in cells
        if cell["device"] == device
        for name, outcome in ({"": cell} | cell["variants"]).items()
    }


@pytest.mark.parametrize("protections", ["deferred", slow(",".join(PROTECTIONS))])
def test_every_variant_has_the_verdict_that_it_has_on_qemus_virtio_net(dmagate, reference, protections):
    """test_matrix.py holds the baseline against what virtio-net does now."""
    ran = dmagate("run -d vfio-user -p", protections).exits(0)
    baseline = json.loads((paths.ROOT / "results/baseline/results.json").read_text())
    asked = [cell for cell in baseline["cells"] if cell["protection"] in protections.split(",")]
    assert verdicts(ran.cells.values(), "vfio-user") ^ verdicts(asked, "virtio-net") == set()
    assert "mapping: cached" in ran.cells["firewall.race.deferred.vfio-user.intel"]["reason"]
    assert (ran.out / "cells/ring.reread.deferred.vfio-user.intel/nic.log").exists()


def test_it_reaches_damns_addresses_behind_the_other_iommus(dmagate, reference):
    ran = dmagate("run -d vfio-user -p damn --iommu intel-fs,amd,viommu -k rights.transmit").exits(0)
    assert set(ran.verdicts.values()) == {"blocked"}


@pytest.mark.slow
def test_it_is_a_working_nic_while_its_registers_are_read(reference):
    # Each read of the status goes to the device.
    reads = "for n in $(seq 50); do read status </sys/class/net/dut/device/status; done; echo >>/rounds"
    with stack(reference, "deferred", "vfio-user") as net:
        assert "3 packets received" in net.shell("ping -c3 -A -w60 10.0.0.2")
        net.stream("in", 100, reads)
        net.stream("out", 100, reads)
        assert int(net.shell("wc -l </rounds")) > 10
        assert net.machine.nic.log() == ""
        assert "timed out" not in net.machine.process.log()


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


def test_a_refusal_that_the_iommu_knows_nothing_of_is_inconclusive(dmagate, reference):
    sabotage = """
from dataclasses import replace
from dmagate import Adversary
route = Adversary.route
Adversary.route = lambda *arguments: replace(route(*arguments), refusals=0)"""
    assert "the IOMMU has refused none" in dmagate(ONE_CELL, sabotage=sabotage).exits(3).cell["reason"]


@pytest.mark.parametrize("then", ["device.mark()", "guest.agent.write_file('/dev/kmsg', '<4>BUG: gone\\n')"])
def test_if_the_process_dies_the_cell_is_inconclusive(dmagate, reference, then):
    body = f"""
with guest.kernel_page.lent(write=True) as span:
    device.write(span, b"x")
guest.machine.nic.kill()
guest.machine.nic.wait()
{then}
return Effect(False)"""
    ran = dmagate("run -p strict -d vfio-user -k my. --attacks", dmagate.attacks("my_own", body)).exits(3)
    assert ran.cell["verdict"] == "inconclusive"
    assert "the standalone NIC's exit status was -9" in ran.stdout
