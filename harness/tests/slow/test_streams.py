"""TCP streams under shadow buffers and DAMN, in each buffer mode and amid disturbances."""

import pytest
from guests.test_defences import carries_a_stream
from stack import counters, stack, survives_disturbances, survives_fragmentation_and_unplugging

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
