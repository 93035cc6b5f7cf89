"""A module that is given beside Debian's package is the one that is used."""

import pytest
from helpers import as_options, debian_kernel
from quick.test_given_files import write

from dmagate.cli.common import open_kernel
from dmagate.kernels import modules


@pytest.fixture(scope="module")
def debians():
    [package] = debian_kernel("6.12")
    return package, open_kernel([package], ["e1000"])


def test_the_guest_runs_the_users_module(command, reference, debians, tmp_path):
    package, opened = debians
    signed = (opened.modules / "e1000.ko").read_bytes().removesuffix(modules.SIGNATURE)
    unsigned = signed[: -12 - int.from_bytes(signed[-4:], "big")]
    mine = write(tmp_path / "my/e1000.ko", unsigned.replace(b"PRO/1000 Network Driver", b"PRO/1000 Altered Driver"))
    ran = command("shell -d e1000 -c dmesg", *as_options(mine, package)).exits(0)
    assert "PRO/1000 Altered Driver" in ran.stdout
    assert f"{mine} takes the place of {package}'s e1000.ko.xz" in ran.stderr
