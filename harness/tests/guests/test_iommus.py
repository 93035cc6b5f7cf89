"""The IOMMUs forgive no more than their specifications, and a device may have a TLB of its own."""

import pytest

from guests.test_rules import run

IOMMUS = "intel,intel-fs,amd"


@pytest.mark.parametrize(
    ("name", "scenario", "told"),
    [
        ("intel-never-waits", "window.read", "The cause still-cached:"),
        ("amd-sends-no-wait", "window.read", "The cause still-cached:"),
        ("amd-does-not-poll", "window.read", "The cause still-cached:"),
        ("intel-keeps-context", "reach.idle", "-table:root"),
        ("intel-keeps-pasid-entry", "reach.idle", "-table:root"),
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


def test_only_a_trusted_device_without_an_arena_gets_ats(command, reference):
    words = f"run -p strict,untrusted,shadow -d virtio-net-ats --iommu {IOMMUS} -k memory.unmapped -k window.read"
    cells = command(words).exits(0).cells.values()
    exposed = {(cell["id"], name) for cell in cells for name, each in cell["variants"].items() if each["hits"]}
    assert exposed == {(f"memory.unmapped.strict.virtio-net-ats.{each}", "translated") for each in IOMMUS.split(",")}
