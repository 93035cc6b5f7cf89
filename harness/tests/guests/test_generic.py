"""The generic NIC and disk."""

import verdicts
from expected import assert_as_recorded
from helpers import as_options, debian_kernel

TWINS = {
    "e1000e": ("e1000e", "e1000e"),
    "virtio-net": ("virtio-net-pci,iommu_platform=on,disable-legacy=on", "virtio_net"),
}


def twins_agree(run, folder, device, *selection):
    qemu, driver = TWINS[device]
    keys = f'kind="network"\nqemu="{qemu}"\ndriver="{driver}"\nrings="unknown"'
    (folder / "twin.toml").write_text(f"[device.twin]\n{keys}")
    cells = run("run --define twin.toml -d twin", *selection).exits(0).cells.values()
    found, table = {(cell["protection"], cell["scenario"]): cell["verdict"] for cell in cells}, verdicts.load()
    assert {"exposed", "blocked"} <= set(found.values())
    known = {key: table[verdicts.REFERENCE, device, *key].verdict for key in found}
    assert found == {key: "n/a" if key[1].startswith("ring.") else verdict for key, verdict in known.items()}


def test_the_generic_nic_agrees_with_a_known_one(command, reference, tmp_path):
    selection = "-p off,strict -k window.read -k subpage.shinfo -k short-write -k ring.reread"
    twins_agree(command, tmp_path, "virtio-net", *selection.split())


def test_a_generic_disk(command, reference):
    words = "run -p deferred -d virtio-blk -k memory.unmapped -k window.read"
    assert_as_recorded(command(words, *as_options(*debian_kernel("6.12"))).exits(0))
