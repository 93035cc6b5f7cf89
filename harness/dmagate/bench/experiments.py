"""The modelled rows: each of the papers' experiments, from the workload whose counts stand for it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from dmagate.bench import model
from dmagate.bench.hardware import Hardware
from dmagate.bench.model import Counts, Estimate, Setting
from dmagate.bench.rows import Bound, Curve, Row
from dmagate.machine.tables import OFF

NETWORK_CORES = 4  # in the paper's Figure 2
NEEDED = ("instructions_per_byte", "copied_per_byte", "invalidations_per_packet", "bytes_per_packet")

Place = tuple[str, str, str]  # workload, device, protection


@dataclass(frozen=True)
class Experiment:
    name: str
    workload: str
    setting: Setting
    only: str = ""  # a protection
    unprotected: str = ""  # the workload that it is compared with under `off`, if another


def _experiments(machine: Hardware) -> list[Experiment]:
    every, both = Setting(machine.cores, 2), "offload.both.2cpus"
    return [
        Experiment("offload.rx", "offload.rx", Setting()),
        Experiment("offload.tx", "offload.tx", Setting()),
        Experiment("offload.rx.all-cores", "offload.rx.2cpus", every),
        Experiment("offload.tx.all-cores", "offload.tx.2cpus", every),
        Experiment("offload.both.all-cores", both, every),
        Experiment("offload.both.all-cores.huge", f"{both}.huge", every, unprotected=both),
        Experiment("offload.both.all-cores.no-iommu", both, Setting(machine.cores, 2, translated=False), "damn"),
        Experiment("offload.memcached.all-cores", "offload.memcached", Setting(machine.cores)),
        Experiment("corun.no-search", both, Setting(min(NETWORK_CORES, machine.cores), 2), OFF),
    ]


def gathered(rows: Iterable[Row], curves: Iterable[Curve] = ()) -> dict[Place, Counts]:
    found = defaultdict[Place, Counts](Counts)
    for row in (row for row in rows if row.kind == "counted"):
        found[row.workload, row.device, row.protection].values[row.metric] = row.value
    for curve in curves:
        found[curve.workload, curve.device, curve.protection].curves[curve.metric] = curve.points
    return dict(found)


def is_stream(counts: Counts | None) -> bool:
    if not counts or not all(counts.values.get(name, -1) >= 0 for name in NEEDED):
        return False
    return counts.values["bytes_per_packet"] > 0 and counts.values["instructions_per_byte"] > 0


def _row(place: Place, metric: str, value: float, unit: str, bound: Bound | None = None) -> Row:
    workload, device, protection = place
    return Row(
        workload=workload,
        protection=protection,
        device=device,
        metric=metric,
        value=float(f"{value:.4g}"),
        unit=unit,
        kind="modelled",
        bound=bound,
    )


def _rates(place: Place, found: Estimate, off: Estimate) -> Iterator[Row]:
    yield _row(place, "relative_throughput", found.gigabits / off.gigabits, f"of {OFF}", found.bound)
    yield _row(place, "throughput", found.gigabits, "Gb/s", found.bound)
    yield _row(place, "dram_traffic_per_byte", found.memory_traffic, "bytes/byte")
    yield _row(place, "iommu_misses_per_packet", found.iommu_misses, "1/packet")


def _of_the_paper(counted: dict[Place, Counts], machine: Hardware) -> Iterator[Row]:
    for each in _experiments(machine):
        for (workload, device, protection), counts in counted.items():
            off = counted.get((each.unprotected or workload, device, OFF), Counts())
            if workload != each.workload or each.only not in ("", protection) or not all(map(is_stream, (counts, off))):
                continue
            place, found = (each.name, device, protection), model.estimate(counts, off, each.setting, machine)
            yield from _rates(place, found, model.estimate(off, off, each.setting, machine))
            if ".all-cores" in each.name:
                if found.bound != "queue":  # nothing here tells how long the cores would spin
                    yield _row(place, "cpu_use", 100 * found.cores_used / machine.cores, "%")
                yield _row(place, "memory_bandwidth", found.memory_traffic * found.gigabits / 8, "GB/s")


def _corun(counted: dict[Place, Counts], machine: Hardware) -> Iterator[Row]:
    def ran(counts: Counts) -> bool:
        return is_stream(counts) and counts.values.get("search_instructions_per_byte", 0) > 0

    for place, counts in counted.items():
        if "search_reads" in counts.curves:
            reads = counts.at("search_reads", model.scaled_cache(machine))
            yield _row(place, "search_dram_reads", reads, "bytes/instruction")
        off, alone = (counted.get((name, place[1], OFF), Counts()) for name in ("corun", "corun.alone"))
        if place[0] == "corun" and ran(counts) and ran(off) and alone.curves and machine.cores > NETWORK_CORES:
            beside = partial(model.beside_search, off=off, alone=alone, cores=NETWORK_CORES, machine=machine)
            found, time = beside(counts)
            yield from _rates(place, found, beside(off)[0])
            yield _row(place, "search_time", time, "of its time alone")


def one_core(counts: Counts, off: Counts, machine: Hardware) -> Estimate:
    return model.estimate(counts, off, Setting(), machine)


def _without_offloads(counted: dict[Place, Counts], machine: Hardware) -> Iterator[Row]:
    """These workloads simulate no cache. Their few MiB of buffers would fit a real one."""
    for place, counts in counted.items():
        off = counted.get((*place[:2], OFF), Counts())
        if is_stream(counts) and is_stream(off) and not place[0].startswith(("offload.", "corun")):
            yield next(_rates(place, one_core(counts, off, machine), one_core(off, off, machine)))


def _of_the_slides(counted: dict[Place, Counts], machine: Hardware) -> Iterator[Row]:
    for place, counts in counted.items():
        if place[0].startswith(("iotlb.rate.", "iotlb.neighbour.")) and "iotlb_misses" in counts.curves:
            rate, bound = model.small_packets(counts, machine)
            yield _row(place, "small_packet_rate", rate, "million/s", bound)
            yield _row(place, "iommu_misses_per_packet", model.iommu_misses(counts, machine), "1/packet")
        if place[0].startswith("iotlb.reuse."):
            for entries in (machine.iotlb_entries * times for times in (1, 2, 4)):
                rate, bound = model.small_packets(counts, machine.model_copy(update={"iotlb_entries": entries}))
                yield _row((f"{place[0]}.{entries}", *place[1:]), "small_packet_rate", rate, "million/s", bound)
        if place[0].startswith("iotlb.neighbour."):
            entries = machine.iotlb_entries
            yield _row(place, "shared_iotlb_misses", counts.at("iotlb_misses", entries), "1/packet")
            yield _row(place, "divided_iotlb_misses", counts.at("private_iotlb_misses", entries / 2), "1/packet")


def modelled(rows: Iterable[Row], curves: Iterable[Curve], machine: Hardware) -> list[Row]:
    """All that the model gives, including what `paper.published` holds back."""
    counted = gathered(rows, curves)
    return [
        row for part in (_of_the_paper, _corun, _without_offloads, _of_the_slides) for row in part(counted, machine)
    ]
