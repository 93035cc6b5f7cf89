"""--define: a user's own devices and protections."""

import pickle
import re

import pytest

from dmagate.cli import defining
from dmagate.errors import UsageError
from dmagate.guest.loading import parameters_of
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
        (NIC.replace("network", "gpu"), "device.my-nic.kind: Input should be 'network', 'disk' or 'other'"),
        (NIC.replace("my-nic", "nvme"), "device.nvme: that name is taken"),
        (NIC.replace("my-nic", '"my.nic"'), "device.my.nic: a name has"),
        (NIC.replace("device", "devices"), "devices: only device and protection"),
        (NIC.replace('qemu = "e1000e', 'qemu = "e1000e,netdev=x'), "device.my-nic.qemu: dmagate sets the property"),
        (NIC.replace('driver = "e1000e', 'driver = "a; reboot'), "device.my-nic.driver: 'a; reboot' is neither"),
        (NIC.replace('driver = "e1000e', 'driver = "a.ko'), "device.my-nic.driver: there is no file"),
        (NIC.replace('driver = "e1000e', 'driver = "~no-such-user/a.ko'), "device.my-nic.driver: there is no file"),
        (DEFENCE.replace("subpage", "subpgae"), "protection.mine.adds: Input should be 'unmapped'"),
        (DEFENCE.replace('["subpage"]', '"subpage"'), "protection.mine.adds: it has to be a list"),
        (DEFENCE.replace("strict", "stirct"), "protection.mine.extends: there is no protection 'stirct'. Did you"),
        (DEFENCE.replace("strict", "mine"), "protection.mine.extends: it leads round in a circle"),
        (DEFENCE + 'append = "a -- b"', "protection.mine.append: it has --"),
        ("[device", "not valid TOML"),
        ("", "has no table"),
    ],
)
def test_a_mistake_names_its_file_and_key(tmp_path, define, text, cause):
    define(text)
    with pytest.raises(UsageError, match=f"mine.toml.*{re.escape(cause)}"):
        defining.load([tmp_path / "mine.toml"])


@pytest.mark.parametrize("verb", ["run", "shell", "audit", "bench", "doctor"])
def test_each_command_refuses_a_wrong_file(command, define, verb):
    assert "mine.toml: protection.mine.add:" in command(f"{verb} {define(DEFENCE + 'add = 1')}").exits(2).stderr


def test_a_file_as_people_save_it_means_the_same(command, define):
    untidy = '[Device.My-NIC]\nKind = " Network"\nqemu = "E1000e "\ndriver = "e1000e"\n' + DEFENCE.replace(
        "sub", " Sub"
    )
    clean = command(f"list {define(NIC + DEFENCE)}").exits(0).stdout
    assert re.search(r"mine +unmapped rights window subpage", clean)
    assert command(f"list {define(untidy.replace(chr(10), chr(13) + chr(10)).encode('utf-8-sig'))}").stdout == clean


def test_a_file_from_powershell_means_the_same(command, define):
    assert command(f"list {define(NIC.encode('utf-16'))}").exits(0).stdout == command(f"list {define(NIC)}").stdout


def test_a_module_gets_its_own_arguments():
    line = 'a=1 my-mod.x=1 my_mod.y="b c" my_mod2.z=1 my_mod'
    assert parameters_of("own-0123.my_mod.ko", line) == 'x=1 y="b c"'


def test_what_one_command_defines_is_its_own_and_can_be_sent_to_a_worker(tmp_path):
    (tmp_path / "mine.toml").write_text('[protection.mine]\nextends = "strict"\nadds = ["pool", "window"]\n')
    tables = pickle.loads(pickle.dumps(defining.load([tmp_path / "mine.toml"])))
    assert tables.protections["mine"].claims == ("unmapped", "rights", "window", "pool")
    assert defining.load([tmp_path / "mine.toml"]) == tables
    assert "mine" not in BUILT_IN.protections
    with pytest.raises(TypeError):
        PROTECTIONS["mine"] = tables.protections["mine"]
