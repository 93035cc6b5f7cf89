"""The workloads, and the boots that they take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from dmagate.bench import corun, disk, dmapool, iotlb, network, offload
from dmagate.bench.boot import Measured, Step, run
from dmagate.bench.caches import Which
from dmagate.bench.rows import Row
from dmagate.builds import initramfs, programs
from dmagate.cell.work import Setup
from dmagate.errors import SetupError
from dmagate.machine.tables import NO_IOMMU

# The other workloads keep the IOTLB as small as this says; the study's is large enough for a ring to fit.
IOTLB, STUDY_IOTLB = 64, 256
NETWORK_PROGRAMS = ("iperf3", "ethtool")
PROGRAMS: dict[str, tuple[str, ...]] = {
    "memcached": ("memcached", "memccp", "memccat", "ethtool"),
    "offload": ("iperf3", "memcached", "memccp", "memccat"),
    "corun": ("iperf3", corun.PROGRAM),
    "nvme": ("fio",),
}


@dataclass(frozen=True)
class Boot:
    """Steps with equal boots share a guest."""

    name: str = "streams"
    protection: str | None = None  # None for each that was asked for
    append: str = ""
    devices: str = "every NIC"
    iotlb: int = IOTLB
    simulated: Which = Which.NONE


def _study(name: str, protection: str, append: str = "") -> Boot:
    return Boot(name, protection, append, "one NIC", STUDY_IOTLB, Which.IOMMU)


def _offloading(protection: str | None = None, append: str = "") -> Boot:
    return Boot("offload", protection, append, "offloading NIC", simulated=Which.LLC | Which.IOMMU)


HUGE, QUEUE = "iommu.damn_huge=1", "dma_testing.queue_chunks=1"
# In this order, since virtio-net sizes its buffers by the packets that it has seen.
STEPS: list[tuple[str, Boot, Step]] = [
    *(
        (name, Boot(), partial(network.tcp, name=name, mtu=mtu, cpus=cpus))
        for mtu, cpus in ((1500, 1), (1500, 2), (9000, 2), (9000, 1))
        for name in network.WAYS
    ),
    ("exposure", Boot("others", devices="one NIC"), network.exposure),
    ("netfilter", Boot("others", devices="one NIC"), network.netfilter),
    ("memory", Boot("others", devices="one NIC"), network.memory),
    ("memcached", Boot("others", devices="one NIC"), network.memcached),
    ("huge", Boot("huge", "damn", HUGE), partial(network.tcp, name="tcp-both", mtu=9000, cpus=2, suffix=".huge")),
    *(
        ("offload", _offloading(), partial(offload.tcp, way=way, cpus=cpus))
        for way, cpus in (("rx", 1), ("tx", 1), ("rx", 2), ("tx", 2), ("both", 2))
    ),
    ("offload", _offloading(), offload.memcached),
    ("offload", _offloading("damn", HUGE), partial(offload.tcp, way="both", cpus=2, huge=True)),
    ("corun", _offloading(), corun.search),
    ("nvme", Boot("nvme", devices="disk"), disk.fio),
    ("iotlb", _study("4k", "damn"), partial(iotlb.rings, name="4k-pages")),
    ("iotlb", _study("4k", "damn"), partial(iotlb.reuse, name="stack")),
    ("iotlb", _study("4k", "damn"), iotlb.sharing),
    ("iotlb", _study("4k", "damn"), partial(iotlb.rate_of_reuse, name="stack")),
    # Shadow buffers are reused one by one, as in the slides. DAMN's chunks make even the smallest ring miss.
    ("iotlb", _study("slots", "shadow"), partial(iotlb.rates_by_ring, name="4k-pages")),
    ("iotlb", _study("slots", "shadow"), iotlb.neighbours),
    ("iotlb", _study("2m", "damn", HUGE), partial(iotlb.rings, name="2m-pages")),
    ("iotlb", _study("2m", "damn", HUGE), partial(iotlb.rates_by_ring, name="2m-pages")),
    ("iotlb", _study("queue", "damn", QUEUE), partial(iotlb.reuse, name="queue")),
    ("iotlb", _study("queue", "damn", QUEUE), partial(iotlb.rate_of_reuse, name="queue")),
    ("iotlb", _study("low", "strict"), partial(iotlb.addresses, name="low-addresses")),
    ("iotlb", _study("high", "strict", "iommu.forcedac=1"), partial(iotlb.addresses, name="high-addresses")),
    (
        "iotlb",
        _study("through", "off", "intel_iommu=on iommu.passthrough=1"),
        partial(iotlb.misses, workload="passthrough"),
    ),
]
WORKLOADS = (*dict.fromkeys(name for name, _, _ in STEPS), "dmapool")
NEWER = ("offload", "corun")  # than the releases whose bench.json has no machine


def workload_of(row: Row) -> str:
    name = row.workload.partition(".")[0].removesuffix("-growth")
    return "huge" if name == "tcp-both" and row.workload.endswith(".huge") else name


def _devices_of(boot: Boot, devices: Sequence[str], setup: Setup) -> list[str]:
    fitting = [name for name in devices if ("disk" in setup.tables.devices[name].can) == (boot.devices == "disk")]
    if boot.devices == "offloading NIC":
        return [name for name in fitting if offload.fits(setup.tables.devices[name])][:1]
    return fitting[:1] if boot.devices == "one NIC" else fitting


def _programs_of(workload: str) -> tuple[str, ...]:
    return PROGRAMS.get(workload, NETWORK_PROGRAMS)


def _fetch(name: str) -> dict[str, Path] | SetupError:
    try:
        return corun.files() if name == corun.PROGRAM else programs.files_of([name])
    except SetupError as error:
        return error


def tasks(
    setup: Setup,
    workloads: Sequence[str],
    protections: Sequence[str],
    devices: Sequence[str],
    append: str,
    profile: bool,
) -> Iterator[Callable[[], Measured]]:
    boots: dict[Boot, list[tuple[str, Step]]] = {}
    for workload, boot, step in STEPS:
        if workload in workloads and _devices_of(boot, devices, setup) and boot.protection in (None, *protections):
            boots.setdefault(boot, []).append((workload, step))

    fetch, lost = cache(_fetch), dict[str, str]()
    for boot, asked in boots.items():
        # The same files whichever workloads are chosen, as they count towards the memory in use.
        files: dict[str, Path] = {}
        for workload in dict.fromkeys(workload for workload, other, _ in STEPS if other == boot):
            for name in _programs_of(workload):
                if not isinstance(found := fetch(name), SetupError):
                    files |= found
                elif workload in workloads:
                    lost.setdefault(workload, f"{workload}: {name} cannot be had: {found}")
        if not (steps := [step for workload, step in asked if workload not in lost]):
            continue
        equipped = replace(setup, initramfs=initramfs.build(setup.kernel.guest_files | files))
        for device in _devices_of(boot, devices, setup):
            for protection in (name for name in protections if boot.protection in (None, name)):
                iommu = "intel" if setup.tables.protections[protection].iommu or boot.protection else NO_IOMMU
                spec = equipped.spec(protection, device, iommu, f"{boot.append} {append}")
                if boot.devices == "offloading NIC":
                    spec = replace(spec, device=offload.turned_on(spec.device))
                yield partial(run, spec, steps, iotlb=boot.iotlb, profile=profile, simulated=boot.simulated)
    yield from (partial(Measured, problem=problem) for problem in lost.values())
    if "dmapool" in workloads:
        yield from dmapool.tasks(setup, protections, append)
