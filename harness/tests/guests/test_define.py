"""--define: a user's own devices and protections."""

import shlex

import pytest
from quick import test_define
from quick.test_define import DEFENCE, NIC

from dmagate.builds import linux
from dmagate.gate import waivers

define = test_define.define


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NIC.replace('qemu = "e1000e', 'qemu = "e9000'), "device.my-nic.qemu: QEMU cannot make"),
        (NIC.replace('qemu = "e1000e', 'qemu = "e1000e,sped=1'), "sped"),
        (NIC.replace("network", "disk"), "cannot make this disk device"),
        (NIC + 'modules = ["text.ko"]', "text.ko: not a kernel module"),
    ],
)
def test_what_cannot_be_made_is_refused_before_any_boot(command, define, reference, text, cause):
    define("text", "text.ko")
    assert cause in command(f"run -d my-nic {define(text)}").exits(2).stderr


def test_a_claim_too_many_fails_and_leaves_the_others_alone(command, define, reference):
    """Two workers, so that each has to be sent the table."""
    ran = command(f"run -j2 {define(DEFENCE)} -p strict,as-shipped,mine -d nvme -k subpage.read").exits(1)
    found = {cell["protection"]: (cell["verdict"], cell["mode"], cell["in_force"]) for cell in ran.cells.values()}
    assert found == {
        "strict": ("exposed", "strict", True),
        "as-shipped": ("exposed", "deferred", True),
        "mine": ("exposed", "mine", True),
    }
    repeat = shlex.split(ran.cells["subpage.read.mine.nvme.intel"]["evidence"]["command"])
    assert command(*repeat[1:]).exits(1)
    assert command("report dmagate-out/results.json").exits(1)  # with no --define


def test_no_waiver_comes_with_another_driver_or_a_defence(command, define, reference):
    text = NIC.replace("e1000e", "igb") + '[protection.mine]\nextends = "shadow"\n'
    ran = command(f"run {define(text)} --shard 9999/9999").exits(0)
    expected = [each.cell for each in waivers.shipped() if each.holds_for(ran.results["kernel"]["release"])]
    assert [each["cell"] for each in ran.results["terms"]["waivers"]] == expected


def test_a_protection_that_is_not_confirmed_blocks_nothing(command, define, reference):
    text = DEFENCE + 'confirm = { "/sys/module/mine/parameters/on" = "Y" }'
    cell = command(f"run {define(text)} -p mine -d nvme -k window.read").exits(3).cell
    assert (cell["verdict"], cell["in_force"]) == ("inconclusive", False)


def test_a_device_that_another_driver_takes_is_not_scored(command, define, reference):
    text = NIC.replace('driver = "e1000e', 'driver = "igb')
    cell = command(f"run {define(text)} -p off -d my-nic -k sweep.boundary").exits(3).cell
    assert (cell["verdict"], cell["reason"]) == ("inconclusive", "e1000e has taken my-nic, and not igb")


def test_a_model_that_bypasses_the_iommu_is_not_scored(command, define, reference):
    text = '[device.legacy]\nkind = "network"\nqemu = "virtio-net-pci"\ndriver = "virtio_net"'
    ran = command(f"run {define(text)} -p strict -d legacy -k memory.unmapped -k sweep.boundary").exits(3)
    assert set(ran.verdicts.values()) == {"inconclusive"}
    assert all("no DMA that passes the IOMMU" in cell["reason"] for cell in ran.cells.values())


def test_a_module_of_another_kernel_is_refused(command, define, reference, tmp_path):
    module = (linux.build() / "dmapool_test.ko").read_bytes()
    define(module.replace(b"vermagic=6", b"vermagic=5"), "old.ko")
    assert "old.ko is for 5." in command(f"run {define(DEFENCE + 'modules = ' + repr(['old.ko']))}").exits(2).stderr


def test_a_devices_own_steps_are_part_of_its_life_cycle(command, define, reference):
    steps = "steps = ['[ -e /sys/bus/pci/devices/$PCI/net/$DEVICE ] && echo no way; false']"
    ran = command(f"run -p strict -d my-nic -k reach.idle {define(NIC + steps)}").exits(3)
    assert ran.cell["variants"]["unbound"]["reason"].endswith("false` failed: no way")
