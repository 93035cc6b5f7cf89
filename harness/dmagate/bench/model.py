"""What a machine could do with a workload: a pure function of the guest's counts and the machine's constants.

Each part of the machine needs some nanoseconds for a byte of payload, and the slowest sets the rate.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field

from dmagate.bench import offload
from dmagate.bench.caches import IOMMU_CURVES, LINE
from dmagate.bench.hardware import Hardware
from dmagate.bench.rows import Bound

PAGE = 4096
SMALL_PACKET = 64
# Streams take turns by the packet. So however many there are, each keeps the entries that one packet uses.
FEWEST_ENTRIES = 8
ROUNDS = 20  # for the network and the search to settle


@dataclass(frozen=True)
class Counts:
    """Of one workload under one protection, by metric."""

    values: dict[str, float] = field(default_factory=dict)
    curves: dict[str, Mapping[int, float]] = field(default_factory=dict)

    def per_byte(self, name: str) -> float:
        return self.values[f"{name}_per_packet"] / self.values["bytes_per_packet"]

    def at(self, metric: str, size: float) -> float:
        """Between two sizes the curve is taken to be straight. Without a curve, nothing misses."""
        if not (points := self.curves.get(metric)):
            return 0
        sizes = sorted(points)
        if (place := bisect_left(sizes, size)) in (0, len(sizes)):
            return points[sizes[min(place, len(sizes) - 1)]]
        low, high = sizes[place - 1 : place + 1]
        return points[low] + (points[high] - points[low]) * (size - low) / (high - low)


@dataclass(frozen=True)
class Setting:
    """How a machine runs the workload that a guest ran on `cpus` CPUs."""

    cores: int = 1
    cpus: int = 1
    translated: bool = True


@dataclass(frozen=True)
class Estimate:
    needs: Mapping[Bound, float]  # nanoseconds for a byte
    memory_traffic: float  # bytes for a byte
    iommu_misses: float  # for a packet
    cores_used: float

    @property
    def bound(self) -> Bound:
        return max(self.needs, key=self.needs.__getitem__)

    @property
    def gigabits(self) -> float:
        return 8 / self.needs[self.bound]


def device_nanoseconds(size: float, misses: float, machine: Hardware) -> float:
    """To move `size` bytes one way, with that many misses of the IOTLB and the page-table caches."""
    return size / PAGE * machine.nanoseconds_per_page + misses * machine.nanoseconds_per_iommu_miss


def iommu_misses(counts: Counts, machine: Hardware, share: float = 1) -> float:
    """For a packet, if the guest's streams have this share of each cache."""

    def missed(metric: str, entries: int) -> float:
        return counts.at(metric, max(entries * share, min(entries, FEWEST_ENTRIES)))

    iotlb, _, *tables = IOMMU_CURVES
    if iotlb not in counts.curves:
        return counts.values.get("iotlb_misses_per_packet", 0)
    return missed(iotlb, machine.iotlb_entries) + sum(missed(each, machine.table_cache_entries) for each in tables)


def scaled_cache(machine: Hardware) -> float:
    """A socket's, in bytes. It is to the guest's ring as the machine's is to its rings."""
    return machine.cache_mib / machine.receive_ring_mib * offload.RING * PAGE


def _cache_for(setting: Setting, machine: Hardware) -> float:
    """What a core uses again at once, such as the kernel's own data, does not shrink with the rings."""
    share = min(1, setting.cpus / math.ceil(setting.cores / machine.sockets))
    return max(scaled_cache(machine) * share, setting.cpus * machine.private_cache_kib * 1024)


def mappings_kept(counts: Counts, machine: Hardware) -> float:
    """The share of the guest's mappings that a driver with the machine's larger receive buffers would make."""
    if not counts.values.get("loans_per_packet"):
        return 1
    ours, theirs = (math.ceil(offload.SEGMENT / size) for size in (PAGE, machine.receive_buffer_kib * 1024))
    saved = counts.values.get("received_share", 0) * (ours - theirs) / offload.SEGMENT
    return max(1 - saved / counts.per_byte("loans"), theirs / ours)


def estimate(counts: Counts, off: Counts, setting: Setting, machine: Hardware, cache: float = 0) -> Estimate:
    """`off` has the same workload's counts with no protection. `cache` overrides the workload's share."""
    cache, kept = cache or _cache_for(setting, machine), mappings_kept(counts, machine)
    usual, own = (each.values["instructions_per_byte"] for each in (off, counts))
    invalidations = counts.per_byte("invalidations") * kept
    queued = invalidations * (machine.cycles_per_invalidation + (setting.cores - 1) * machine.cycles_per_contender)
    cycles = (
        (usual + (own - usual) * kept) * machine.cycles_per_instruction
        + (1 + counts.values["copied_per_byte"]) * machine.cycles_per_copied_byte  # 1: to or from user space
        + counts.at("cpu_reads", cache) / LINE * machine.cycles_per_miss
        + queued
    )

    packet = counts.values["bytes_per_packet"]
    misses = iommu_misses(counts, machine, min(1, setting.cpus / setting.cores)) if setting.translated else 0
    traffic = sum(counts.at(name, cache) for name in ("cpu_reads", "device_reads", "write_backs"))
    traffic += misses / packet * LINE  # each step of a walk reads memory
    shorter, longer = sorted((received := counts.values.get("received_share", 1), 1 - received))
    needs: dict[Bound, float] = {
        "core": cycles / machine.gigahertz / setting.cores,
        "queue": queued / machine.gigahertz,
        "memory": traffic / machine.memory_gigabytes_per_second,
        "device": device_nanoseconds(1, misses / packet, machine) * (longer + shorter * (1 - machine.duplex_overlap)),
        "link": 8 * max(longer / machine.link_gigabits_per_second, 1 / machine.duplex_gigabits_per_second),
    }
    slowest = max(needs.values())
    busy = (cycles + machine.unbatched_cycles_per_byte) / machine.gigahertz / slowest
    return Estimate(needs, traffic, misses, min(busy, setting.cores))


def _search(counts: Counts, machine: Hardware) -> tuple[float, float]:
    """The cycles and the bytes of memory traffic for one of its instructions."""
    reads, scattered, writes = (
        counts.at(f"search_{name}", scaled_cache(machine)) for name in ("reads", "scattered_reads", "write_backs")
    )
    waits = (reads - scattered) * machine.cycles_per_miss + scattered * machine.cycles_per_scattered_miss
    return machine.cycles_per_instruction + waits / LINE, reads + writes


def beside_search(counts: Counts, off: Counts, alone: Counts, cores: int, machine: Hardware) -> tuple[Estimate, float]:
    """The network on `cores` and the search on the others. Also returns the search's time, over its time alone.

    The guest ran a fixed amount of search for each byte. What the traffic adds to the search's misses is scaled to
    the mix that the two rates give. If memory cannot serve both, they slow down alike.
    """
    network = estimate(counts, off, Setting(cores), machine, scaled_cache(machine))
    (cycles_alone, bytes_alone), (cycles_mixed, bytes_mixed) = _search(alone, machine), _search(counts, machine)
    clock, limit = (machine.cores - cores) * machine.gigahertz, machine.memory_gigabytes_per_second
    payload = 1 / max(need for part, need in network.needs.items() if part != "memory")  # bytes a nanosecond
    searched, load = clock / cycles_alone, 1.0  # instructions a nanosecond
    for _ in range(ROUNDS):
        mix = payload / searched * counts.values["search_instructions_per_byte"]
        searched = clock / (cycles_alone + max(0, cycles_mixed - cycles_alone) * mix)
        traffic = bytes_alone + max(0, bytes_mixed - bytes_alone) * mix
        load = (searched * traffic + payload * network.memory_traffic) / limit
    needs: dict[Bound, float] = {**network.needs, "memory": load / payload}
    searched_alone = min(clock / cycles_alone, limit / bytes_alone if bytes_alone else math.inf)
    slowed = Estimate(needs, network.memory_traffic, network.iommu_misses, network.cores_used)
    return slowed, searched_alone / searched * max(1, load)


def small_packets(counts: Counts, machine: Hardware) -> tuple[float, Bound]:
    """Millions a second, if each missed as the guest's packets did. A buffer is as large whatever it holds."""
    allowed = 1000 / device_nanoseconds(SMALL_PACKET, iommu_misses(counts, machine), machine)
    most = machine.million_small_packets_per_second
    return (allowed, "device") if allowed < most else (most, "core")
