"""`check` on Debian's kernel: a maintainer's changed module, and the kernel's own selftests."""

import re
import shutil

import pytest
from guests.test_monitor import built_on_debian
from helpers import as_options, debian_kernel

from dmagate.builds.tree import build_tree
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

TESTS = "tools/testing/selftests"
FOLDERS = [f"{TESTS}/drivers/net", f"{TESTS}/net/lib", "tools/net/ynl", "Documentation/netlink/specs"]
DRIVER = "drivers/net/ethernet/intel/e1000"


@pytest.fixture(scope="module")
def linux(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("linux")
    with build_tree(origin.find("linux"), CHANGES["linux"]) as building:
        for each in (DRIVER, *FOLDERS):
            shutil.copytree(building.tree / each, folder / each)
    return folder


def test_a_leak_in_a_changed_module_is_named(dmagate, linux, tmp_path):
    shutil.copytree(linux / DRIVER, tmp_path / "source")
    file, free = tmp_path / "source/e1000_ethtool.c", "\t\te1000_free_all_rx_resources(adapter);\n\t\te1000_free_all_tx"
    assert file.read_text().count(free) == 1
    file.write_text(file.read_text().replace(free, "\t\te1000_free_all_tx"))
    words = "check -p strict -d e1000 -c", "ethtool -G $DEVICE rx 128", *as_options(*debian_kernel("6.12"))
    dmagate(*words).exits(0)
    ran = dmagate(*words, "--kernel", built_on_debian(tmp_path / "source") / "e1000.ko").exits(1)
    assert "e1000_set_ringparam" in ran.stdout


@pytest.mark.parametrize("script", ["ping.py", "queues.py", "stats.py"])
def test_a_selftest_runs_unchanged(dmagate, linux, script):
    given = ["/usr/bin/python3", "socat", *(linux / each for each in FOLDERS)]
    ran = dmagate(
        "check -d virtio-net --timeout 60 -c",
        f"{linux / TESTS}/drivers/net/{script} && ping -c1 -w9 $PEER",
        *(word for each in given for word in ("--with", each)),
        *as_options(*debian_kernel("6.12")),
    ).exits(0)
    output = (ran.out / "cells" / ran.cell["id"] / "output.txt").read_text()
    assert re.search(r"# Totals: pass:[1-9] fail:0 ", output)
