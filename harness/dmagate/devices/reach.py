"""The reach map: every page that a device can read or write through VT-d, while the guest stands still."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dmagate.architectures.pages import page_size
from dmagate.devices.observer import Observer
from dmagate.errors import Inconclusive

READ, WRITE, HUGE, ADDRESS = 1, 2, 0x80, 0xF_FFFF_FFFF_F000
MAX_PAGES = 1 << 21


@dataclass(frozen=True, order=True)
class Way:
    """One I/O address of one page."""

    physical: int
    address: int
    read: bool
    write: bool
    live: bool  # or else only the IOTLB still has it


def _ways(physical: int, address: int, length: int, rights: int, *, live: bool) -> Iterator[Way]:
    for offset in range(0, length, page_size()):
        yield Way(physical + offset, address + offset, bool(rights & READ), bool(rights & WRITE), live)


def walk(
    read_page: Callable[[int], bytes], table: int, level: int, base: int = 0, rights: int = READ | WRITE
) -> Iterator[Way]:
    size = page_size() << 9 * (level - 1)
    for index, (entry,) in enumerate(struct.iter_unpack("<Q", read_page(table))):
        if not entry & rights:
            continue
        if level == 1 or entry & HUGE:
            yield from _ways(entry & ADDRESS, base + index * size, size, entry & rights, live=True)
        else:
            yield from walk(read_page, entry & ADDRESS, level - 1, base + index * size, entry & rights)


def reach_map(observer: Observer, device: str) -> list[Way]:
    iommu = observer.iommu(device)
    if not iommu.tables:
        raise Inconclusive("no IOMMU translates the device's addresses, so it reaches all of memory")
    ways = set[Way]()
    for way in walk(lambda page: observer.read(page, page_size()), iommu.tables["root"], iommu.tables["levels"]):
        ways.add(way)
        if len(ways) > MAX_PAGES:
            raise Inconclusive("the device's tables map more than all of memory")
    for entry in iommu.cached:
        place = entry["physical"], entry["address"], entry["length"], entry["read"] * READ | entry["write"] * WRITE
        cached = zip(_ways(*place, live=True), _ways(*place, live=False), strict=True)
        ways.update([stale for live, stale in cached if live not in ways])
    return sorted(ways)
