"""A module that is given beside Debian's package is the one that is used."""

import shutil
import subprocess

import pytest
from helpers import as_options, debian_kernel
from quick.test_given_files import write

from dmagate.cli.common import open_kernel
from dmagate.guest import lines
from dmagate.guest.symbols import Symbols
from dmagate.kernels import modules


@pytest.fixture(scope="module")
def debians():
    [package] = debian_kernel("6.12")
    return package, open_kernel([package], ["e1000"])


def test_a_users_module_keeps_its_lines(debians, tmp_path):
    package, opened = debians
    info = f'const char info[] __attribute__((section(".modinfo"))) = "name=e1000\\0vermagic={opened.release} SMP";'
    source = write(tmp_path / "mine.c", f"{info}\nint probe(void)\n{{\n\treturn 1;\n}}\n")
    subprocess.run(["gcc", "-g", "-c", source, "-o", tmp_path / "new.ko"], check=True)
    opened = open_kernel([tmp_path / "new.ko", package], ["e1000"])
    assert lines.lines_of_frames(opened, ["probe+0x9 [e1000]"]) == {"probe+0x9 [e1000]": f"{source}:4"}
    assert lines.lines_of(opened, Symbols(f"{0x1000:016x} t probe\t[e1000]\n"), {0x1008}) == {0x1008: f"{source}:4"}


def test_the_guest_runs_the_users_module(command, reference, debians, tmp_path):
    package, opened = debians
    signed = (opened.modules / "e1000.ko").read_bytes().removesuffix(modules.SIGNATURE)
    unsigned = signed[: -12 - int.from_bytes(signed[-4:], "big")]
    mine = write(tmp_path / "my/e1000.ko", unsigned.replace(b"PRO/1000 Network Driver", b"PRO/1000 Altered Driver"))
    ran = command("shell -d e1000 -c dmesg", *as_options(mine, package)).exits(0)
    assert "PRO/1000 Altered Driver" in ran.stdout
    assert f"{mine} takes the place of {package}'s e1000.ko.xz" in ran.stderr


def test_a_module_has_to_suit_the_cells_that_were_chosen(command, reference, debians, tmp_path):
    package, opened = debians
    parts = as_options(package, shutil.copy(opened.modules / "e1000.ko", tmp_path))
    assert "-d e1000 would load it" in command("run -d e1000,nvme -k nvme", *parts).exits(2).stderr
