"""The kernel's functions at which the monitor checks its rules, as `ObserverFunction` in qapi/adversary.json."""

from collections.abc import Iterator
from enum import IntEnum, auto

from dmagate.guest.symbols import Symbols

RESULT = 6  # the operand after the arguments
DIRECTIONS = dict(enumerate(("DMA_BIDIRECTIONAL", "DMA_TO_DEVICE", "DMA_FROM_DEVICE")))

Operands = dict[str, int | str]


class Family(IntEnum):
    """An unmap has to be of the family of its map."""

    SINGLE = auto()
    LIST = auto()
    LINKED = auto()
    COHERENT = auto()
    PAGES = auto()
    NONCONTIGUOUS = auto()


_MAP: Operands = {"family": Family.SINGLE, "result": "address", "operand": RESULT, "length": 2, "direction": 3}
_ALLOCATE: Operands = {"family": Family.COHERENT, "result": "pointer", "operand": 2, "indirect": True, "length": 1}
_UNMAP: Operands = {"family": Family.SINGLE, "operand": 1, "length": 2, "direction": 3}
_FREE: Operands = {"family": Family.COHERENT, "operand": 3, "length": 1}
_TABLE: Operands = {"family": Family.NONCONTIGUOUS, "indirect": True}
_LINK: Operands = {"family": Family.LINKED, "operand": 1, "indirect": True}
_PAGES: Operands = {"operand": 0, "length": 1}

# A kernel need not have them all.
MAPS: dict[str, Operands] = {
    "dma_map_page_attrs": _MAP | {"page": 1, "length": 3, "direction": 4},
    "dma_map_phys": _MAP,
    "dma_map_resource": _MAP,
    "dma_map_sg_attrs": {"family": Family.LIST, "result": "count", "operand": 1, "entries": 2, "direction": 3},
    "dma_map_sgtable": {"family": Family.LIST, "operand": 1, "indirect": True, "direction": 2},
    "dma_iova_link": _LINK | {"offset": 3, "length": 4, "direction": 5},
    "dma_alloc_attrs": _ALLOCATE,
    "dmam_alloc_attrs": _ALLOCATE,
    "dma_alloc_pages": _ALLOCATE | {"family": Family.PAGES, "direction": 3},
    "dma_alloc_noncontiguous": _TABLE | {"result": "pointer", "operand": RESULT, "direction": 2},
}
UNMAPS: dict[str, Operands] = {
    "dma_unmap_page_attrs": _UNMAP,
    "dma_unmap_phys": _UNMAP,
    "dma_unmap_resource": _UNMAP,
    "dma_unmap_sg_attrs": {"family": Family.LIST, "operand": 1, "entries": 2, "direction": 3},
    "dma_free_attrs": _FREE | {"memory": 2},
    "dmam_free_coherent": _FREE | {"memory": 2},
    "dma_free_pages": _FREE | {"family": Family.PAGES, "direction": 4},
    "dma_free_noncontiguous": _TABLE | {"operand": 2, "direction": 3},
}
UNLINKS: dict[str, Operands] = {
    "dma_iova_destroy": _LINK | {"length": 2},
    "dma_iova_unlink": _LINK | {"offset": 2, "length": 3, "flushes-later": True},
}
FREES: dict[str, Operands] = {
    "kfree": {"operand": 0},
    "kmem_cache_free": {"operand": 1},
    **dict.fromkeys(("free_unref_page", "free_frozen_pages", "__free_frozen_pages", "__free_pages_ok"), _PAGES),
}
UNBINDS: dict[str, Operands] = {
    name: {} for name in ("device_release_driver_internal", "device_driver_detach", "device_release_driver")
}
SUSPENDS: dict[str, Operands] = {"device_suspend": {}, "__device_suspend": {}}
ROLES = {"map": MAPS, "unmap": UNMAPS, "unlink": UNLINKS, "free": FREES, "unbind": UNBINDS}
ROLES |= {"suspend": SUSPENDS, "shut-down": {"pci_device_shutdown": {}}}
_USUAL: Operands = {"family": 0, "result": "error", "operand": 0, "indirect": False, "flushes-later": False}


def functions(symbols: Symbols) -> Iterator[Operands]:
    for role, table in ROLES.items():
        for name, operands in table.items():
            known: Operands = {"role": role, "streaming": "alloc" not in name}
            for entry in symbols.entries_of(name):
                yield {**_USUAL, **operands, **known, "address": entry}
