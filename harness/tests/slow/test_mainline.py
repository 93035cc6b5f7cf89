"""The mainline reference kernel, on which DAMN lies in page_pool."""

import difflib
import json
from dataclasses import replace

import pytest
from guests import test_monitor
from guests.test_defences import every_look_needs_its_seal, kunit_passes
from guests.test_driver_checks import (
    drops_a_split_frame_with_a_false_length,
    refuses_a_completion_before_the_submission,
)
from helpers import as_options
from stack import (
    attacked,
    bounds_what_silent_peers_pin,
    counters,
    opened,
    stack,
    survives_disturbances,
    survives_fragmentation_and_unplugging,
    survives_unbinding_with_data_queued,
)

from dmagate import PAGE, Call, Flow, Span, Sys
from dmagate.builds import linux
from dmagate.builds.linux import Reference
from dmagate.guest.nvme import THRESHOLD_FILE
from dmagate.guest.session import SO_RCVBUFFORCE, set_option
from dmagate.traffic.endpoints import bound_socket

NEEDS_CHECKSUM = 1
borrow = test_monitor.borrow


@pytest.fixture(scope="module")
def mainline(reference):
    return opened(reference, reference=Reference.MAINLINE)


@pytest.fixture
def borrowing(tmp_path):
    """Built in, since the headers of Debian's newer kernels need a newer compiler."""
    source = (test_monitor.SOURCE / "borrower.c").read_text().splitlines(keepends=True)
    lines = difflib.unified_diff([], source, "/dev/null", "b/drivers/misc/borrower.c")
    makefile = "--- a/drivers/misc/Makefile\n+++ b/drivers/misc/Makefile\n@@ -1,0 +2 @@\n+obj-y += borrower.o\n"
    (patch := tmp_path / "borrower.patch").write_text("".join([*lines, makefile]))
    built = linux.build(reference=Reference.MAINLINE, patches=[patch])
    return as_options(built / "bzImage", built / "config"), []


def test_the_monitor_sees_each_way_to_free_memory(borrow):
    test_monitor.sees_each_way_to_free_memory(borrow)


def test_page_pool_defeats_strict(dmagate, mainline):
    ran = dmagate("run --reference mainline -p strict,shadow,damn -d virtio-net -k firewall.rewrite").exits(1)
    verdicts = {cell["protection"]: cell["verdict"] for cell in ran.cells.values()}
    assert verdicts == {"strict": "exposed", "shadow": "blocked", "damn": "blocked"}


def test_hardened_blocks_every_cell(dmagate, mainline):
    assert set(dmagate("run --reference mainline -p hardened").exits(0).verdicts.values()) - {"n/a"} == {"blocked"}


def test_without_sealing_lent_pages_are_exposed(dmagate, mainline):
    words = "run --reference mainline -p damn -d virtio-net -k firewall.payload --repeat 2"
    variants = dmagate(f"{words} --append dma_testing.no_seal=1").exits(1).cell["variants"]
    assert {name for name, each in variants.items() if not each["hits"]} == {
        name for name in variants if name.endswith("-small")
    }


def test_receiving_costs_little(dmagate, mainline):
    ran = dmagate("bench tcp-rx --reference mainline -p off,damn -d virtio-net").exits(0)
    rows = json.loads((ran.out / "bench.json").read_text())["rows"]
    value = {(row["protection"], row["metric"]): row["value"] for row in rows if row["workload"] == "tcp-rx"}
    assert value["damn", "instructions_per_byte"] <= 1.10 * value["off", "instructions_per_byte"]
    assert value["damn", "copied_per_byte"] <= 0.10
    assert value["damn", "maps_per_packet"] == value["damn", "invalidations_per_packet"] == 0


@pytest.mark.parametrize(
    "check",
    [
        kunit_passes,
        every_look_needs_its_seal,
        drops_a_split_frame_with_a_false_length,
        refuses_a_completion_before_the_submission,
    ],
)
def test_as_on_lts(mainline, check):
    check(mainline)


def test_nvme_unmaps_nothing_by_a_list_that_the_device_has_changed(mainline):
    with attacked(replace(mainline.spec("hardened", "nvme", "intel"), traced=True)) as guest:
        disk, arena = guest.disk, guest.io_lender.arena
        guest.agent.write_file(THRESHOLD_FILE, "1")
        mark, pieces = disk.device.mark(), [arena.at(page * PAGE, PAGE) for page in (40, 44, 48)]
        with disk.transferring(disk.moving(pieces, write=True), PAGE, write=True):
            [address] = disk.device.list_addresses(mark)
            first, second = Span(address, 16), Span(address + 16, 16)
            disk.device.write(second, disk.device.fetch(first))
            assert disk.device.fetch(second) == disk.device.fetch(first)
        assert guest.dma_monitor.take().breaches == []


def test_silent_peers(mainline):
    bounds_what_silent_peers_pin(mainline, "virtio-net")


@pytest.mark.parametrize(
    ("mtu", "properties"),
    [(1500, ""), (9000, ""), (1500, ",mrg_rxbuf=off"), (9000, ",mrg_rxbuf=off,host_mtu=9000")],
    ids=["mergeable", "jumbo", "small", "big"],
)
def test_every_buffer_mode_carries_a_stream(mainline, mtu, properties):
    with stack(mainline, "damn", "virtio-net", mtu, properties=properties) as net:
        net.stream("in", 8)
        net.stream("out", 8)
        assert "DAMN will copy" not in net.shell("dmesg")
        survives_unbinding_with_data_queued(net)


def test_streams_survive_disturbances(mainline):
    with stack(mainline, "damn", "virtio-net") as net:
        survives_disturbances(net, 4)
        survives_fragmentation_and_unplugging(net, 4)


def arrives_whole(guest, listener, size, lie=lambda buffers: None):
    payload = guest.random.randbytes(size)
    packet = listener.packet(payload=payload, checksum=False)
    with listener.link.receiving(packet.frame) as buffers:
        lie(buffers)
    return listener.arrival(packet).length == size and guest.read_own(guest.inbox, size) == payload


def test_the_driver_never_takes_bytes_that_were_not_copied(mainline):
    """It copies small frames itself, and pulls as far as the device says that a checksum lies."""
    with attacked(mainline.spec("damn", "virtio-net", "intel")) as guest:
        listener = guest.net.datagrams(Flow())
        nic = listener.link.device
        assert [size for size in [*range(40, 480, 7), 1000, 1400] if not arrives_whole(guest, listener, size)] == []

        for size in (400, 1400):
            start = Flow().payload_offset + size - 2

            def checksum_at_the_end(buffers, start=start):
                header = bytes([NEEDS_CHECKSUM, 0, 0, 0, 0, 0]) + start.to_bytes(2, "little") + bytes(2)
                nic.write(buffers[0].at(-nic.header_size, len(header)), header)

            assert arrives_whole(guest, listener, size, checksum_at_the_end)


@pytest.mark.parametrize("size", [150, 400])
def test_a_socket_cannot_pin_unbounded_memory(mainline, size):
    """Also with packets that were copied whole, since a front page pins its back page."""
    limit, held = 2 << 20, 100
    with attacked(mainline.spec("damn", "virtio-net", "intel", "iommu.damn_receive_limit_mb=2")) as guest:
        listener = guest.net.listener(Flow())
        fd = bound_socket(listener.link, Flow(), 9)
        guest.agent.run(set_option(fd, SO_RCVBUFFORCE, 1 << 28))
        kept, dropped = (listener.path.udp(0, (9, port), bytes(size)) for port in (9, 7001))
        for _ in range(held):  # one packet from each chunk
            listener.link.deliver(kept, *[dropped] * 30)
            assert listener.arrival_if_any(listener.packet()) is None
        assert limit < counters(guest.agent)["mapped_bytes"] < limit + (1 << 20) < held * 65536
        assert [guest.agent.call(Sys.READ, fd, guest.inbox, 1000) for _ in range(held)] == [size] * held
        guest.agent.run(Call(Sys.CLOSE, fd))
