"""TCP streams under shadow buffers and DAMN, in each buffer mode and amid disturbances."""

import errno
import json
import re
import socket
from dataclasses import replace

import pytest
from guests.test_defences import carries_a_stream
from stack import (
    booted,
    bounds_what_silent_peers_pin,
    counters,
    stack,
    survives_disturbances,
    survives_fragmentation_and_unplugging,
)

from dmagate import Call, Flow, Sys
from dmagate.builds import initramfs, programs
from dmagate.cell.guests import GuestCache
from dmagate.guest.session import SO_RCVBUFFORCE, set_option, socket_address
from dmagate.machine.spec import PEER
from dmagate.traffic.endpoints import bound_socket

NICS = ["e1000e", "virtio-net"]
COPIES = ("shadow_bytes", "head_bytes", "sealed_bytes", "unpinned_bytes")


@pytest.mark.parametrize("device", NICS)
@pytest.mark.parametrize("protection", ["shadow", "damn"])
def test_damn_copies_no_payload_and_shadow_all_of_it(reference, protection, device):
    megabytes = 16
    with stack(reference, protection, device) as net:
        for way in ("in", "out"):
            # Chunks are mapped as each CPU's and node's caches fill, so a stream is warm once that has ended.
            for _ in range(12):
                before = counters(net.agent)
                net.stream(way, megabytes)
                grown = {name: value - before[name] for name, value in counters(net.agent).items()}
                if not grown["maps"]:
                    break
            share = sum(grown[name] for name in COPIES) / (megabytes << 20)
            print(f"{protection} {device} {way}: copied {share:.3f} of the payload's size; {grown}")
            assert grown["maps"] == grown["unmaps"] == 0
            assert share <= 0.10 if protection == "damn" else share >= 1


@pytest.mark.parametrize(
    ("device", "mtu", "properties", "append"),
    [
        ("e1000e", 9000, "", ""),
        ("e1000e", 1500, "", "iommu.damn_huge=1"),
        ("virtio-net", 9000, "", ""),
        ("virtio-net", 1500, ",mrg_rxbuf=off", ""),
        ("virtio-net", 9000, ",mrg_rxbuf=off,host_mtu=9000", ""),
    ],
    ids=["e1000e-jumbo", "huge-pages", "virtio-mergeable", "virtio-small", "virtio-big"],
)
def test_every_buffer_mode_carries_a_stream(reference, device, mtu, properties, append):
    carries_a_stream(reference, device, mtu, properties, append)


@pytest.mark.parametrize("device", NICS)
def test_streams_survive_flaps_resizes_and_memory_pressure(reference, device):
    with stack(reference, "damn", device) as net:
        survives_disturbances(net, 16)


@pytest.mark.parametrize("device", NICS)
def test_streams_survive_fragmentation_and_unplugging(reference, device):
    with stack(reference, "damn", device) as net:
        survives_fragmentation_and_unplugging(net, 8)


def test_it_is_a_working_nic_while_its_registers_are_read(reference):
    # Each read of the status goes to the device.
    reads = "for n in $(seq 50); do read status </sys/class/net/dut/device/status; done; echo >>/rounds"
    with stack(reference, "deferred", "vfio-user") as net:
        assert "3 packets received" in net.shell("ping -c3 -A -w60 10.0.0.2")
        net.stream("in", 100, reads)
        net.stream("out", 100, reads)
        assert int(net.shell("wc -l </rounds")) > 10
        assert net.machine.nic.log() == ""
        assert "timed out" not in net.machine.process.log()


def test_silent_peers_pin_a_bounded_amount_and_do_not_starve_receive(reference):
    bounds_what_silent_peers_pin(reference, "e1000e")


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
    words = "run -p damn -d e1000e,virtio-net -k firewall.payload --append dma_testing.seal_to_twin=1"
    assert set(command(words).exits(0).verdicts.values()) == {"blocked"}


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
