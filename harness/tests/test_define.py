"""--define: a user's own devices and protections."""

import pickle
import re
import shlex
import subprocess
import sys

import pytest
from helpers import DEBIAN, debian_kernel, debian_package, slow

from dmagate.builds import linux
from dmagate.cli import defining
from dmagate.errors import UsageError
from dmagate.gate import waivers
from dmagate.guest.loading import parameters_of
from dmagate.host import paths
from dmagate.kernels import archive
from dmagate.machine.tables import BUILT_IN, PROTECTIONS

NIC = '[device.my-nic]\nkind = "network"\nqemu = "e1000e"\ndriver = "e1000e"\n'
DEFENCE = '[protection.mine]\nextends = "strict"\nadds = ["subpage"]\n'


@pytest.fixture
def define(tmp_path):
    def write(text, name="mine.toml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return f"--define {name}"

    return write


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NIC.replace("driver", "drivr"), "device.my-nic.drivr: there is no such key. Did you mean driver?"),
        (NIC.replace('kind = "network"\n', ""), "device.my-nic.kind: it is missing"),
        (NIC.replace("network", "gpu"), "device.my-nic.kind: Input should be 'network' or 'disk'"),
        (NIC.replace("my-nic", "nvme"), "device.nvme: that name is taken"),
        (NIC.replace("my-nic", '"my.nic"'), "device.my.nic: a name has"),
        (NIC.replace("device", "devices"), "devices: only device and protection"),
        (NIC.replace('qemu = "e1000e', 'qemu = "e1000e,netdev=x'), "device.my-nic.qemu: dmagate sets the property"),
        (NIC.replace('driver = "e1000e', 'driver = "a; reboot'), "device.my-nic.driver: 'a; reboot' is neither"),
        (NIC.replace('driver = "e1000e', 'driver = "a.ko'), "device.my-nic.driver: there is no file"),
        (DEFENCE.replace("subpage", "subpgae"), "protection.mine.adds: Input should be 'unmapped'"),
        (DEFENCE.replace('["subpage"]', '"subpage"'), "protection.mine.adds: it has to be a list"),
        (DEFENCE.replace("strict", "stirct"), "protection.mine.extends: there is no protection 'stirct'. Did you"),
        (DEFENCE.replace("strict", "mine"), "protection.mine.extends: it leads round in a circle"),
        (DEFENCE + 'append = "a -- b"', "protection.mine.append: it has --"),
        ("[device", "as TOML"),
        ("", "has no table"),
    ],
)
def test_a_mistake_names_its_file_and_key(tmp_path, define, text, cause):
    define(text)
    with pytest.raises(UsageError, match=f"mine.toml.*{re.escape(cause)}"):
        defining.load([tmp_path / "mine.toml"])


@pytest.mark.parametrize("command", ["run", "shell", "audit", "bench", "doctor"])
def test_each_command_refuses_a_wrong_file(dmagate, define, command):
    assert "mine.toml: protection.mine.add:" in dmagate(f"{command} {define(DEFENCE + 'add = 1')}").exits(2).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NIC.replace('qemu = "e1000e', 'qemu = "e9000'), "device.my-nic.qemu: QEMU cannot make"),
        (NIC.replace('qemu = "e1000e', 'qemu = "e1000e,sped=1'), "sped"),
        (NIC.replace("network", "disk"), "cannot make this disk device"),
        (NIC + 'modules = ["text.ko"]', "text.ko: not a kernel module"),
    ],
)
def test_what_cannot_be_made_is_refused_before_any_boot(dmagate, define, reference, text, cause):
    define("text", "text.ko")
    assert cause in dmagate(f"run -d my-nic {define(text)}").exits(2).stderr


def test_a_file_as_people_save_it_means_the_same(dmagate, define):
    untidy = '[Device.My-NIC]\nKind = " Network"\nqemu = "E1000e "\ndriver = "e1000e"\n' + DEFENCE.replace(
        "sub", " Sub"
    )
    clean = dmagate(f"list {define(NIC + DEFENCE)}").exits(0).stdout
    assert re.search(r"mine +unmapped rights window subpage", clean)
    assert dmagate(f"list {define(untidy.replace(chr(10), chr(13) + chr(10)).encode('utf-8-sig'))}").stdout == clean


def test_a_module_gets_its_own_arguments():
    line = 'a=1 my-mod.x=1 my_mod.y="b c" my_mod2.z=1 my_mod'
    assert parameters_of("own-0123.my_mod.ko", line) == 'x=1 y="b c"'


def test_a_claim_too_many_fails_and_leaves_the_others_alone(dmagate, define, reference):
    """Two workers, so that each has to be sent the table."""
    ran = dmagate(f"run -j2 {define(DEFENCE)} -p strict,as-shipped,mine -d nvme -k subpage.read").exits(1)
    found = {cell["protection"]: (cell["verdict"], cell["mode"], cell["in_force"]) for cell in ran.cells.values()}
    assert found == {
        "strict": ("exposed", "strict", True),
        "as-shipped": ("exposed", "deferred", True),
        "mine": ("exposed", "mine", True),
    }
    repeat = shlex.split(ran.cells["subpage.read.mine.nvme.intel"]["evidence"]["command"])
    assert dmagate("", *repeat[1:]).exits(1)
    assert dmagate("report dmagate-out/results.json").exits(1)  # with no --define


def test_stock_linuxs_gaps_stay_waived_under_a_users_names(dmagate, define, reference):
    text = NIC + '[protection.mine]\nextends = "mid"\n[protection.mid]\nextends = "strict"\n'
    ran = dmagate(f"run -j1 {define(text)} -p mine -d my-nic -k reach.jumbo -k sweep.boundary").exits(0)
    assert list(ran.verdicts.values()) == ["exposed"] * 2
    assert "e1000_clean_rx_ring" in ran.stdout


def test_no_waiver_comes_with_another_driver_or_a_defence(dmagate, define, reference):
    text = NIC.replace("e1000e", "igb") + '[protection.mine]\nextends = "shadow"\n'
    ran = dmagate(f"run {define(text)} --shard 9999/9999").exits(0)
    assert [each["cell"] for each in ran.results["terms"]["waivers"]] == [each.cell for each in waivers.shipped()]


def test_a_protection_that_is_not_confirmed_blocks_nothing(dmagate, define, reference):
    text = DEFENCE + 'confirm = { "/sys/module/mine/parameters/on" = "Y" }'
    cell = dmagate(f"run -j1 {define(text)} -p mine -d nvme -k window.read").exits(3).cell
    assert (cell["verdict"], cell["in_force"]) == ("inconclusive", False)


def test_a_device_that_another_driver_takes_is_not_scored(dmagate, define, reference):
    text = NIC.replace('driver = "e1000e', 'driver = "igb')
    cell = dmagate(f"run -j1 {define(text)} -p off -d my-nic -k sweep.boundary").exits(3).cell
    assert (cell["verdict"], cell["reason"]) == ("inconclusive", "e1000e has taken my-nic, and not igb")


def test_a_model_that_bypasses_the_iommu_is_not_scored(dmagate, define, reference):
    text = '[device.legacy]\nkind = "network"\nqemu = "virtio-net-pci"\ndriver = "virtio_net"'
    ran = dmagate(f"run -j1 {define(text)} -p strict -d legacy -k memory.unmapped -k sweep.boundary").exits(3)
    assert set(ran.verdicts.values()) == {"inconclusive"}
    assert all("no DMA that passes the IOMMU" in cell["reason"] for cell in ran.cells.values())


@pytest.mark.slow
def test_a_device_that_polls_its_ring_works_although_the_symbols_take_long(dmagate, define, reference):
    """An idle pcnet keeps reading descriptors, which fills its ledger in a second or two."""
    text = '[device.pcnet]\nkind = "network"\nqemu = "pcnet"\ndriver = "pcnet32"'
    lagging = """
import time
from dmagate.guest import kallsyms
cached = kallsyms.cached
kallsyms.cached = lambda *arguments: time.sleep(5) or cached(*arguments)"""
    ran = dmagate(f"doctor {define(text)} --kernel", debian_package(DEBIAN["6.12"]), sabotage=lagging).exits(0)
    assert "ok      a guest with pcnet" in ran.stdout


@pytest.mark.slow
def test_own_modules_are_loaded(dmagate, define, tmp_path):
    """Two of Debian's stand in for them. The driver needs mii, which is the kernel's."""
    (tmp_path / "package").mkdir()
    archive.unpack(package := debian_package(DEBIAN["6.12"]), tmp_path / "package")
    driver, defence = (next(tmp_path.glob(f"package/**/{name}.ko*")) for name in ("8139cp", "dummy"))
    text = f'[device.own]\nkind = "network"\nqemu = "rtl8139"\ndriver = "{driver}"\n{DEFENCE}modules = ["{defence}"]\n'
    text += 'append = "dummy.numdummies=2"\nconfirm = { "/sys/class/net/dummy1/type" = "1" }'
    cell = dmagate(f"run -j1 {define(text)} -p mine -d own -k memory.unmapped --kernel", package).exits(0).cell
    assert (cell["verdict"], cell["mode"]) == ("blocked", "mine")


def test_a_module_of_another_kernel_is_refused(dmagate, define, reference, tmp_path):
    module = (linux.build() / "dmapool_test.ko").read_bytes()
    define(module.replace(b"vermagic=6", b"vermagic=5"), "old.ko")
    assert "old.ko is for 5." in dmagate(f"run {define(DEFENCE + 'modules = ' + repr(['old.ko']))}").exits(2).stderr


@pytest.mark.parametrize("page", ["defence", slow("driver")])
def test_the_commands_of_a_how_to_page(reference, tmp_path, page):
    text = re.sub(r"^   ", "", (paths.ROOT / f"docs/test-your-{page}.md").read_text(), flags=re.M)
    start = f'dmagate() {{ {shlex.quote(sys.executable)} -m dmagate "$@"; }}\n'
    if "$KERNEL" in text:
        (tmp_path / "packages").mkdir()
        for package in debian_kernel("6.12", headers=True):
            (tmp_path / "packages" / package.name).symlink_to(package)
        start += "KERNEL=packages\n"
    steps = re.findall(r"```sh\n(.*?)```(?:\s*```text\n(.*?)\n```)?", text, re.S)
    assert len(steps) == 3
    for commands, shown in steps:
        done = subprocess.run(["sh", "-ec", start + commands], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, shown in done.stdout) == (0, True), done.stdout + done.stderr


def test_what_one_command_defines_is_its_own_and_can_be_sent_to_a_worker(tmp_path):
    (tmp_path / "mine.toml").write_text('[protection.mine]\nextends = "strict"\nadds = ["pool", "window"]\n')
    tables = pickle.loads(pickle.dumps(defining.load([tmp_path / "mine.toml"])))
    assert tables.protections["mine"].claims == ("unmapped", "rights", "window", "pool")
    assert defining.load([tmp_path / "mine.toml"]) == tables
    assert "mine" not in BUILT_IN.protections
    with pytest.raises(TypeError):
        PROTECTIONS["mine"] = tables.protections["mine"]
