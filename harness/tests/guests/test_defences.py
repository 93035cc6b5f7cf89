"""Shadow buffers, DAMN and dmapool as working parts of a kernel."""

import errno
import json
import re
import socket
import subprocess
from dataclasses import replace

from stack import (
    booted,
    bounds_what_silent_peers_pin,
    counters,
    stack,
    survives_unbinding_with_data_queued,
)

from dmagate import Call, Flow, Sys
from dmagate.builds import initramfs, programs
from dmagate.builds.tree import build_tree
from dmagate.cell.guests import GuestCache
from dmagate.guest.session import SO_RCVBUFFORCE, set_option, socket_address
from dmagate.host import paths
from dmagate.machine.spec import DUT, PEER
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES
from dmagate.traffic.endpoints import bound_socket


def kunit_log(setup, append=""):
    spec = setup.spec("hardened", "e1000e", "intel", f"kunit.enable=1 {append}")
    with booted(replace(spec, spares=True)) as machine:
        return machine.agent.shell("dmesg | grep -E 'ok [0-9]|FAILED|Expected|SKIP'")


def kunit_passes(setup):
    log = kunit_log(setup)
    assert not re.search("not ok|SKIP", log), log
    assert sorted(re.findall(r"^ok \d+ (.*)", log, re.M)) == ["damn-net", "dma-arena", "dmapool"]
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


def test_silent_peers_pin_a_bounded_amount_and_do_not_starve_receive(reference):
    bounds_what_silent_peers_pin(reference, "e1000e")


def test_an_exempt_device_gets_no_arena(reference):
    with booted(reference.spec("damn", "e1000e", "intel", f"iommu.shadow_exempt=x,{DUT.pci_address}")) as machine:
        found = [machine.agent.read_file(f"{slot.sysfs}/dma_protection") for slot in (DUT, PEER)]
    assert found == [None, "damn"]


def test_without_sealing_every_read_path_is_exposed(command, reference):
    ran = command("run -p damn -d e1000e,virtio-net -k firewall.payload --repeat 2 --append dma_testing.no_seal=1")
    assert len(ran.exits(1).cells) == 2
    for cell in ran.cells.values():
        assert len(cell["variants"]) == 21
        # A small packet is copied whole, and so never needs sealing.
        assert {name for name, each in cell["variants"].items() if not each["hits"]} == {
            name for name in cell["variants"] if name.endswith("-small")
        }


def test_sealing_holds_when_no_memory_can_be_allocated(command, reference):
    words = "run -p damn -d e1000e,virtio-net -k firewall.payload --repeat 2 --append dma_testing.seal_to_twin=1"
    assert set(command(words).exits(0).verdicts.values()) == {"blocked"}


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


def test_virtio_net_can_be_reset_while_its_wire_is_full(reference):
    """The peer takes no frames while it has no driver, so they wait in QEMU and in the transmit ring."""
    with stack(reference, "damn", "virtio-net") as net:
        net.shell(f"""
            /bin/ip neighbour add 10.0.0.2 lladdr {PEER.mac} dev dut
            echo {PEER.pci_address} >/sys/bus/pci/devices/{PEER.pci_address}/driver/unbind""")
        fd = net.agent.call(Sys.SOCKET, socket.AF_INET, socket.SOCK_DGRAM, 0)
        send = Call(
            Sys.SENDTO, fd, bytes(1400), 1400, socket.MSG_DONTWAIT, *socket_address("10.0.0.2", 9), may_fail=True
        )
        assert any(net.agent.run(*[send] * 8)[0].value == -errno.EAGAIN for _ in range(1000))
        assert re.search(r"RX:\s+64\n", net.shell("ethtool -G dut rx 64 tx 64; ethtool -g dut"))


def test_a_socket_cannot_pin_unbounded_memory_and_idle_chunks_go_back(reference):
    guests, limit, held = GuestCache(), 4 << 20, 200
    try:
        guest, _ = guests.guest(reference.spec("damn", "e1000e", "intel", "iommu.damn_receive_limit_mb=4"))
        listener, start = guest.net.listener(Flow()), counters(guest.agent)["mapped_bytes"]
        fd = bound_socket(listener.link, Flow(), 9)
        guest.agent.run(set_option(fd, SO_RCVBUFFORCE, 1 << 28))
        kept, dropped = (listener.path.udp(0, (9, port), bytes(300)) for port in (9, 7001))
        for _ in range(held):  # one packet from each chunk of 32
            for frame in (kept, *[dropped] * 30):
                listener.link.deliver(frame)
            assert listener.arrival_if_any(listener.packet()) is None
        pinned = counters(guest.agent)["mapped_bytes"]
        assert limit < pinned < limit + (1 << 20) < held * 65536
        assert [guest.agent.call(Sys.READ, fd, guest.inbox, 1000) for _ in range(held)] == [300] * held

        guest.agent.run(Call(Sys.CLOSE, fd))
        guest.agent.shell("for pass in 1 2 3; do echo 2 >/proc/sys/vm/drop_caches; sleep 0.1; done")
        assert counters(guest.agent)["mapped_bytes"] < start + (512 << 10)
    finally:
        guests.discard()


def test_fio_verifies_nvme_under_hardened(reference):
    files = reference.kernel.guest_files | programs.files_of(["fio"])
    spec = replace(reference.spec("hardened", "nvme", "intel"), initramfs=initramfs.build(files))
    with booted(spec) as machine:
        report = machine.agent.shell("""
            until [ -e /dev/nvme0n2 ] && [ -e /dev/nvme0n1 ]; do sleep 0.1; done
            disk=/dev/$(basename $(dirname $(grep -lx 1 /sys/block/nvme*/nsid)))
            fio --name=verify --filename=$disk --direct=1 --ioengine=libaio --iodepth=16 --rw=randwrite --loops=3 \\
                --bssplit=512/30:4k/30:20k/20:512k/20 --verify=md5 --verify_fatal=1 \\
                --output-format=json --output=/report
            cat /report""")
        assert counters(machine.agent)["shadow_bytes"] > 64 << 20
    [job] = json.loads(report)["jobs"]
    assert job["error"] == 0
    assert job["read"]["io_bytes"] == job["write"]["io_bytes"] > 32 << 20


def test_the_dmapool_patch_stands_alone(reference, tmp_path):
    [patch] = paths.GUEST_KERNEL.glob("patches/*-dmapool-keep-block-metadata-*")
    with build_tree(origin.find("linux"), CHANGES["linux"]) as building:
        original, alone = building.tree.with_name("originals") / "mm/dmapool.c", tmp_path / "dmapool.c"
        subprocess.run(["patch", "--input", patch, "--output", alone, original], check=True)
        assert "out_of_line" not in alone.read_text()
        (tmp_path / "Kbuild").write_text("obj-y := dmapool.o\nccflags-y := -Werror -DCONFIG_SLUB_DEBUG_ON\n")
        subprocess.run(["make", "-C", building.objects, f"M={tmp_path}", "dmapool.o"], check=True)
