"""The kernel's functions that the monitor can make fail, besides those of the DMA API."""

import re
from collections.abc import Iterable

from dmagate.guest.extents import functions_of
from dmagate.guest.symbols import Symbols
from dmagate.machine import code
from dmagate.machine.spec import Spec
from dmagate.results.coverage import Role

# Each returns NULL if memory has run out. A kernel has only some. Since Linux 6.10 most end in _noprof.
ALLOCATORS = (
    *("__kmalloc", "__kmalloc_cache", "__kmalloc_large", "kmalloc_trace", "kmalloc_large", "kmem_cache_alloc"),
    *("__kmalloc_node", "__kmalloc_cache_node", "__kmalloc_large_node", "kmalloc_node_trace", "kmem_cache_alloc_node"),
    *("kvmalloc_node", "__kvmalloc_node", "vmalloc", "vmalloc_node", "vzalloc", "vzalloc_node"),
    *("kmemdup", "devm_kmalloc", "dma_pool_alloc"),
    *("alloc_pages", "__alloc_pages", "alloc_pages_exact", "__get_free_pages", "get_free_pages", "get_zeroed_page"),
    *("__alloc_skb", "__netdev_alloc_skb", "__napi_alloc_skb", "napi_alloc_skb", "build_skb", "napi_build_skb"),
    *("__netdev_alloc_frag_align", "__napi_alloc_frag_align", "skb_page_frag_refill", "page_pool_alloc_pages"),
)
# Each returns -ENOMEM if memory has run out. The controller runs by then, so its driver has the most to undo.
REGISTRARS = ("device_add_disk", "scsi_add_host_with_dma")
# Each returns -ENOMEM if it gets no memory for a table.
MAPPERS = ("intel_iommu_map_pages", "amd_iommu_map_pages", "arm_smmu_map_pages", "viommu_map_pages")
# Linux then flushes an empty range. For first-stage tables its mask passes VT-d's limit, which stops QEMU's queue.
NO_MAPPER_FAILS = ("intel-fs",)
# Inline functions of the headers, of which a kernel that is built for size keeps a copy in each file
WRAPPERS = re.compile(
    r"_*(kv?[mzc]alloc|devm_k[zc]alloc|alloc_pages_node|dev_alloc_page|netdev_alloc_skb|alloc_skb|skb_frag_dma_map"
    r"|dma_map_single|dma_alloc_coherent|dma_pool_zalloc)"
)

Ranges = list[dict[str, int]]  # as `ObserverRange` in qapi/adversary.json


def _joined(spans: Iterable[tuple[int, int]]) -> Ranges:
    found: Ranges = []
    for start, end in sorted(spans):
        if found and start <= found[-1]["last"] + 1:
            found[-1]["last"] = end - 1
        else:
            found.append({"first": start, "last": end - 1})
    return found


def functions(symbols: Symbols, spec: Spec) -> dict[str, object]:
    """The arguments of `observer-fallible`. Only the driver's own allocations fail."""
    units = code.tested_by(spec)
    drivers = {unit.name for unit in units if unit.role is Role.DRIVER}
    own = [each for each in functions_of(units, symbols, spec.kernel) if each.unit in drivers]
    spans = [(start := symbols.bases[each.module] + each.offset, start + each.size, each.name) for each in own]
    names = (name + end for name in ALLOCATORS for end in ("", "_noprof"))
    mappers = () if spec.iommu.name in NO_MAPPER_FAILS else MAPPERS
    return {
        "allocators": [entry for name in names for entry in symbols.entries_of(name)],
        "registrars": [entry for name in REGISTRARS for entry in symbols.entries_of(name)],
        "mappers": [entry for name in mappers for entry in symbols.entries_of(name)],
        "callers": _joined((start, end) for start, end, _ in spans),
        "wrappers": _joined((start, end) for start, end, name in spans if WRAPPERS.match(name)),
    }
