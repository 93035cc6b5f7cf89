"""The plugin's simulated caches. Each is run at many sizes, so that the model can choose one afterwards."""

from collections.abc import Iterator, Mapping
from enum import Flag

from dmagate.machine import plugins

LINE = 64
LLC_SIZES = tuple(kib << 10 for kib in (64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384))
IOMMU_SIZES = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
# In the plugin's order. The second is of an IOTLB that the device has to itself.
IOMMU_CURVES = ("iotlb_misses", "private_iotlb_misses", *(f"table_misses_{reach}" for reach in ("2m", "1g", "512g")))
NETWORK_CURVES = ("cpu_reads", "device_reads", "write_backs")
SEARCH_CURVES = ("search_reads", "search_scattered_reads", "search_write_backs")
# Each kind's sizes, the counter that it is divided by, what one count is worth, and the unit
KINDS = (
    (NETWORK_CURVES, LLC_SIZES, "own_payload", LINE, "bytes/byte"),
    (SEARCH_CURVES, LLC_SIZES, "search_instructions", LINE, "bytes/instruction"),
    (IOMMU_CURVES, IOMMU_SIZES, "own_packets", 1, "1/packet"),
)


class Which(Flag):
    NONE = 0
    LLC = 1
    IOMMU = 2


def prepare(memory: plugins.CountMemory, which: Which, tables: Mapping[str, int] | None) -> None:
    """`tables` are those of the device under test, if its addresses are translated."""
    if Which.LLC in which:
        memory.llc.sizes = plugins.Sizes(*(size // LINE for size in LLC_SIZES))
    if Which.IOMMU in which and tables:
        memory.iotlb.sizes, memory.iotlb.domain = plugins.Sizes(*IOMMU_SIZES), tables["domain"]


def read(memory: plugins.CountMemory, aside: int | None) -> dict[str, int]:
    """The counters, as METRIC:PLACE. The CPU `aside` runs the search."""
    found: dict[str, list[int]] = {}
    if (llc := memory.llc).sizes[0]:
        *reads, found["device_reads"] = (each[:] for each in llc.reads)
        writes = [each[:] for each in llc.writes]
        if aside is not None:
            found |= zip(SEARCH_CURVES, (reads.pop(aside), llc.scattered[aside][:], writes.pop(aside)), strict=True)
        for name, parts in (("cpu_reads", reads), ("write_backs", writes)):
            found[name] = [sum(counts) for counts in zip(*parts, strict=True)]
    if memory.iotlb.sizes[0]:
        found |= zip(IOMMU_CURVES, (each[:] for each in memory.iotlb.misses), strict=True)
    return {f"{name}:{place}": count for name, counts in found.items() for place, count in enumerate(counts)}


def curves(grown: Mapping[str, float]) -> Iterator[tuple[str, dict[int, float], str]]:
    """Each metric, with its points and unit, from what the counters have grown by."""
    for names, sizes, work, worth, unit in KINDS:
        for name in (name for name in names if f"{name}:0" in grown and grown.get(work)):
            yield name, {size: grown[f"{name}:{place}"] * worth / grown[work] for place, size in enumerate(sizes)}, unit
