"""The generic devices, against their recorded verdicts."""

import time

import pytest
from expected import assert_as_recorded, is_unsteady
from guests.test_generic import TWINS, twins_agree
from helpers import DEBIAN, VALUES_ONCE, as_options, debian_kernel, debian_package
from quick import test_define

from dmagate.gate.cases import Status
from dmagate.gate.rules import judge
from dmagate.guest import kallsyms
from dmagate.kernels import archive
from dmagate.machine.tables import DEVICES
from dmagate.results import store

define = test_define.define


def test_a_device_that_polls_its_ring_works_although_the_symbols_take_long(command, reference, inject, tmp_path):
    """An idle pcnet keeps reading descriptors, which fills its ledger in a second or two."""
    (tmp_path / "pcnet.toml").write_text('[device.pcnet]\nkind = "network"\nqemu = "pcnet"\ndriver = "pcnet32"')
    inject(kallsyms, "cached", lambda real, *arguments: time.sleep(5) or real(*arguments))
    ran = command("doctor --define pcnet.toml", *as_options(*debian_kernel("6.12"))).exits(0)
    assert "ok      a guest with pcnet" in ran.stdout


def test_own_modules_are_loaded(dmagate, reference, define, tmp_path):
    """Two of Debian's stand in for them. The driver needs mii, which is the kernel's."""
    (tmp_path / "package").mkdir()
    archive.unpack(debian_package(DEBIAN["6.12"]), tmp_path / "package")
    driver, defence = (next(tmp_path.glob(f"package/**/{name}.ko*")) for name in ("8139cp", "dummy"))
    text = f'[device.own]\nkind = "network"\nqemu = "rtl8139"\ndriver = "{driver}"\n'
    text += f'[protection.mine]\nextends = "strict"\nmodules = ["{defence}"]\n'
    text += 'append = "dummy.numdummies=2"\nconfirm = { "/sys/class/net/dummy1/type" = "1" }'
    parts = as_options(*debian_kernel("6.12"))
    cell = dmagate(f"run -j1 {define(text)} -p mine -d own -k memory.unmapped", *parts).exits(0).cell
    assert (cell["verdict"], cell["mode"]) == ("blocked", "mine")


GENERIC = [name for name, device in DEVICES.items() if device.generic]


@pytest.mark.parametrize("device", TWINS)
def test_the_generic_nic_agrees_in_every_cell(dmagate, reference, tmp_path, device):
    twins_agree(dmagate, tmp_path, device, "-k", f"hardened or {VALUES_ONCE}")


def test_debian_has_the_recorded_verdicts_on_each_device(dmagate, reference):
    """One run, so that no core waits for a device's last cells."""
    ran = dmagate(f"run -d {','.join(GENERIC)} -k", VALUES_ONCE, *as_options(*debian_kernel("6.12")))
    assert_as_recorded(ran)
    found = store.load(ran.out)
    unsteady = {cell.id for cell in found.cells if is_unsteady(cell)}
    for case in judge(found).having(Status.FAILS):
        assert set(case.breach.cells if case.breach else [case.cell.id]) <= unsteady, ran.stdout
    assert "inconclusive" not in [c["verdict"] for c in ran.cells.values() if c["protection"] in ("off", "strict")]


def test_hardened_blocks_on_each_device(dmagate, reference):
    """One run, so that one kernel has all the drivers. The job `values` has the false values."""
    ran = dmagate(f"run -p off,hardened -d {','.join(GENERIC)} -k", "not driver.values").exits(0)
    open_ = {
        name for name, verdict in ran.verdicts.items() if ".hardened." in name and verdict not in ("blocked", "n/a")
    }
    assert not open_
    assert_as_recorded(ran, where_recorded=True)


def test_a_model_that_bypasses_the_iommu_in_part_is_not_scored(dmagate, reference, tmp_path):
    (tmp_path / "pv.toml").write_text('[device.pv]\nkind="disk"\nqemu="pvscsi"\ndriver="vmw_pvscsi"')
    words = "run --define pv.toml -p strict -d pv -k memory.unmapped -k sweep.boundary"
    ran = dmagate(words, *as_options(*debian_kernel("6.12"))).exits(3)
    assert set(ran.verdicts.values()) == {"inconclusive"}
    assert not [each for cell in ran.cells.values() for each in cell["variants"].values() if each["lacks"]]
