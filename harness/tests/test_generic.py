"""The generic NIC and disk."""

import runpy

import pytest
from helpers import DEBIAN, debian_package

from dmagate.devices.adversary import Access
from dmagate.devices.generic_nic import _buffers
from dmagate.devices.span import Span
from dmagate.host import paths
from dmagate.machine.tables import DEVICES

BUILT_IN = [name for name, device in DEVICES.items() if device.generic]
TWINS = {
    "e1000e": ("e1000e", "e1000e"),
    "virtio-net": ("virtio-net-pci,iommu_platform=on,disable-legacy=on", "virtio_net"),
}


def test_a_checksum_is_data_and_a_descriptor_is_not():
    written = [Span(0x5000, 400), Span(0x9000, 16), Span(0x5190, 4), Span(0x9010, 4), Span(0x6000, 60)]
    assert _buffers(Access(span, True) for span in written) == [Span(0x5000, 404), Span(0x6000, 60)]


def twins_agree(dmagate, device, selection):
    qemu, driver = TWINS[device]
    (dmagate.folder / "twin.toml").write_text(f'[device.twin]\nkind="network"\nqemu="{qemu}"\ndriver="{driver}"')
    verdicts = dmagate(f"run -j1 --define twin.toml -d {device},twin {selection}").exits(0).verdicts
    own = {name: verdict for name, verdict in verdicts.items() if ".twin." not in name}
    assert {"exposed", "blocked"} <= set(own.values())
    expected = {name: "n/a" if name.startswith("ring.") else verdict for name, verdict in own.items()}
    assert {name: verdicts[name.replace(f".{device}.", ".twin.")] for name in own} == expected


def test_the_generic_nic_agrees_with_a_known_one(dmagate, reference):
    twins_agree(dmagate, "virtio-net", "-p off,strict -k window.read -k subpage.shinfo -k short-write -k ring.reread")


@pytest.mark.slow
@pytest.mark.parametrize("device", TWINS)
def test_the_generic_nic_agrees_in_every_cell(dmagate, reference, device):
    twins_agree(dmagate, device, "")


@pytest.mark.slow
@pytest.mark.parametrize("device", BUILT_IN)
def test_debian_is_judged_on_each_device(dmagate, device):
    verdicts = dmagate(f"run -p off,strict -d {device} --kernel", debian_package(DEBIAN["6.12"])).verdicts
    assert verdicts[f"memory.unmapped.off.{device}.none"] == "exposed"
    assert verdicts[f"memory.unmapped.strict.{device}.intel"] == "blocked"
    assert "inconclusive" not in verdicts.values()


@pytest.mark.slow
@pytest.mark.parametrize("device", BUILT_IN)
def test_hardened_blocks_on_each_device(dmagate, device):
    assert set(dmagate(f"run -p hardened -d {device}").exits(0).verdicts.values()) == {"blocked", "n/a"}


@pytest.mark.slow
def test_a_model_that_bypasses_the_iommu_in_part_is_not_scored(dmagate):
    (dmagate.folder / "pv.toml").write_text('[device.pv]\nkind="disk"\nqemu="pvscsi"\ndriver="vmw_pvscsi"')
    ran = dmagate("run --define pv.toml -p strict -d pv -k memory.unmapped -k sweep.boundary").exits(3)
    assert set(ran.verdicts.values()) == {"inconclusive"}


def test_the_table_of_verdicts_is_up_to_date():
    page = runpy.run_path(str(paths.ROOT / "harness/tools/drivers_page.py"))["page"]()
    assert (paths.ROOT / "docs/drivers.md").read_text() == page, "run `make docs`"
