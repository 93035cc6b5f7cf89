"""Shadow buffers, DAMN and dmapool as working parts of a kernel."""

import re
import subprocess
from dataclasses import replace

from stack import (
    booted,
    counters,
    stack,
    survives_unbinding_with_data_queued,
)

from dmagate.builds.tree import build_tree
from dmagate.host import paths
from dmagate.machine.spec import DUT, PEER
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES


def kunit_log(setup, append=""):
    spec = setup.spec("hardened", "e1000e", "intel", f"kunit.enable=1 {append}")
    with booted(replace(spec, spares=True)) as machine:
        return machine.agent.shell("dmesg | grep -E 'ok [0-9]|FAILED|Expected|SKIP'")


def kunit_passes(setup, has_nvme=True):
    log = kunit_log(setup)
    assert not re.search("not ok|SKIP", log), log
    suites = ["damn-net", "damn-tcp", "dma-arena", "dmapool", *(["nvme-pci"] if has_nvme else [])]
    assert sorted(re.findall(r"^ok \d+ (.*)", log, re.M)) == suites
    return log


def every_look_needs_its_seal(setup):
    log = kunit_log(setup, "kunit.filter_glob=damn-net.a_byte_once_seen_stays dma_testing.no_seal=1")
    failed, passed = (set(re.findall(rf"^ {{8}}{verdict} \d+ (.*)", log, re.M)) for verdict in ("not ok", "ok"))
    assert failed >= {"copy", "tap", "gro", "sending", "forwarding", "hashing copy"}
    assert passed == {"pull"}  # which moves the bytes


def test_kunit(reference):
    kunit_passes(reference)


def test_without_sealing_each_kunit_look_fails(reference):
    every_look_needs_its_seal(reference)


def test_an_exempt_device_gets_no_arena(reference):
    with booted(reference.spec("damn", "e1000e", "intel", f"iommu.shadow_exempt=x,{DUT.pci_address}")) as machine:
        found = [machine.agent.read_file(f"{slot.sysfs}/dma_protection") for slot in (DUT, PEER)]
    assert found == [None, "damn"]


def carries_a_stream(reference, device, mtu, properties="", append="", megabytes=16):
    with stack(reference, "damn", device, mtu, append, properties) as net:
        net.stream("in", megabytes)
        net.stream("out", megabytes)
        seen = counters(net.agent)
        assert seen["damn_maps"] > 60 * megabytes
        assert seen["shadow_bytes"] < megabytes << 19
        assert not append or seen["mapped_bytes"] / seen["chunks"] > 512 << 10
        survives_unbinding_with_data_queued(net)


def test_damn_carries_a_stream(reference):
    carries_a_stream(reference, "e1000e", 9000, megabytes=4)


def test_the_dmapool_patch_stands_alone(reference, tmp_path):
    [patch] = paths.GUEST_KERNEL.glob("patches/*-dmapool-keep-block-metadata-*")
    with build_tree(origin.find("linux"), CHANGES["linux"]) as building:
        original, alone = building.tree.with_name("originals") / "mm/dmapool.c", tmp_path / "dmapool.c"
        subprocess.run(["patch", "--input", patch, "--output", alone, original], check=True)
        assert "out_of_line" not in alone.read_text()
        (tmp_path / "Kbuild").write_text("obj-y := dmapool.o\nccflags-y := -Werror -DCONFIG_SLUB_DEBUG_ON\n")
        subprocess.run(["make", "-C", building.objects, f"M={tmp_path}", "dmapool.o"], check=True)
