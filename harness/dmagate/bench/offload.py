"""TCP under the DAMN paper's conditions: jumbo frames, and a NIC that cuts sent segments and merges received ones."""

from dmagate.bench import network
from dmagate.bench.pair import MEGABYTE, Pair
from dmagate.machine.tables import Device

MTU = 9000
SEGMENT = 7 * (MTU - 52)  # the payload of as many frames as fit 64 KiB
RING = 1024  # buffers of a page each
CHECKSUMS, SEGMENTS = "x-soft-csum=on", f"x-gso-mtu={MTU}"
# An indirect table would be one more mapping for each packet, which other NICs do not have.
PROPERTIES = f"{CHECKSUMS},{SEGMENTS},rx_queue_size={RING},indirect_desc=off,ctrl_guest_offloads=off"
SAMPLE = 4 * MEGABYTE  # once round the ring
# virtio-net starts with small buffers. Those have to be used up, and the large ones used once, with the sample that
# the meter throws away.
FIRST_WARM_UP = 4 * MEGABYTE
HUGE_WARM_UP = 32 * MEGABYTE  # until DAMN's magazines are full of 2 MiB chunks


def fits(device: Device) -> bool:
    return any(CHECKSUMS in text for text in device.qemu)


def is_on(device: Device) -> bool:
    return any(SEGMENTS in text for text in device.qemu)


def turned_on(device: Device) -> Device:
    return device.model_copy(update={"qemu": tuple(text.replace(CHECKSUMS, PROPERTIES) for text in device.qemu)})


def prepare(pair: Pair, cpus: int) -> None:
    if pair.link.mtu != MTU:
        pair.link.set_mtu(MTU)
        pair.merge_segments(SEGMENT)
        with pair.streams(["rx"]):
            pair.warm_up(FIRST_WARM_UP)
    pair.use_cpus(cpus)


def tcp(pair: Pair, way: str, cpus: int, *, huge: bool = False) -> None:
    prepare(pair, cpus)
    with pair.streams(["rx", "tx"] if way == "both" else [way] * cpus, cpus):
        pair.warm_up(HUGE_WARM_UP if huge else network.WARM_UP)
        workload = f"offload.{way}" + (f".{cpus}cpus" if cpus > 1 else "") + (".huge" if huge else "")
        pair.meter.measure(workload, pair.turn, 2 * SAMPLE if way == "both" else SAMPLE)


def memcached(pair: Pair) -> None:
    prepare(pair, 1)
    with network.memcached_running(pair):
        pair.meter.measure("offload.memcached", pair.turn, SAMPLE)
