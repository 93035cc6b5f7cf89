"""The IOMMUs forgive no more than their specifications, and a device may have a TLB of its own."""

import pytest
from helpers import as_options

from guests.test_rules import run

CHANGE_OF_DOMAIN = """
    dd if=$DEVICE of=/dev/null count=1
    cd /sys/bus/pci/devices/$PCI
    echo $PCI >driver/unbind; echo identity >iommu_group/type; echo DMA >iommu_group/type
    echo $PCI >/sys/bus/pci/drivers/nvme/bind"""


@pytest.mark.parametrize(
    ("name", "scenario", "told"),
    [
        ("intel-never-waits", "window.read", "The cause still-cached:"),
        ("amd-sends-no-wait", "window.read", "The cause still-cached:"),
        ("amd-does-not-poll", "window.read", "The cause still-cached:"),
        ("amd-keeps-device-entry", "reach.idle", "-table:root"),
        ("intel-keeps-upper-tables", "sweep.rights", "-table:lower"),
        ("intel-second-stage-keeps-upper-tables", "sweep.rights", "-table:lower"),
        ("amd-keeps-upper-tables", "sweep.rights", "-table:"),
        ("intel-spares-device-tlb", "window.read", "The cause still-cached:"),
        ("amd-spares-device-tlb", "window.read", "The cause still-cached:"),
        ("intel-takes-translated", "memory.unmapped", "memory.unmapped.strict.nvme.intel fails"),
    ],
)
def test_a_missing_wait_or_flush_fails_the_gate(command, planted, name, scenario, told):
    ran = run(command, planted.parts, name, "-k", scenario).exits(1)
    assert told in command("report dmagate-out --full").stdout, ran.stdout


@pytest.mark.parametrize(
    ("name", "iommu", "cause"),
    [
        ("intel-tears-context", "intel", "torn-entry:context:"),
        ("intel-tears-pasid-entry", "intel-fs", "torn-entry:pasid:"),
        ("amd-tears-device-entry", "amd", "torn-entry:device-table:"),
    ],
)
def test_an_entry_that_is_half_written_fails_the_gate(command, planted, name, iommu, cause):
    words = f"check -j1 -d nvme --iommu {iommu} --append mutant={name} -c"
    [found] = command(words, CHANGE_OF_DOMAIN, *as_options(*planted.parts)).exits(1).results["causes"]
    assert found["id"].startswith(cause)


def only_a_trusted_device_gets_ats(command, iommus):
    words = f"run -p strict,untrusted,shadow -d virtio-net-ats --iommu {iommus} -k memory.unmapped -k window.read"
    cells = command(words).exits(0).cells.values()
    exposed = {(cell["id"], name) for cell in cells for name, each in cell["variants"].items() if each["hits"]}
    assert exposed == {(f"memory.unmapped.strict.virtio-net-ats.{each}", "translated") for each in iommus.split(",")}


def test_only_a_trusted_device_without_an_arena_gets_ats(command, reference):
    only_a_trusted_device_gets_ats(command, "intel")
