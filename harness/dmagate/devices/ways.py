"""A device's reach: the observer lists it, and the adversary proves what it finds there."""

import struct
from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dmagate.architectures import pages
from dmagate.architectures.pages import page_size
from dmagate.devices.adversary import Adversary
from dmagate.devices.observer import Observer
from dmagate.devices.span import Span
from dmagate.errors import Inconclusive
from dmagate.machine.vm import Machine

READ, WRITE, LIVE = 1, 2, 4
MARK = b"dmagate was here"
PROOF_TRIES = 16
IDENTITY = 16 << 20  # no loan is this long, so such a mapping of memory onto itself is a passthrough domain


class Way(NamedTuple):
    """I/O addresses that lead to memory."""

    address: int
    physical: int
    length: int
    flags: int

    @property
    def read(self) -> bool:
        return bool(self.flags & READ)

    @property
    def write(self) -> bool:
        return bool(self.flags & WRITE)

    @property
    def live(self) -> bool:
        """Whether it is in the IOMMU's tables, and not only in its cache."""
        return bool(self.flags & LIVE)

    @property
    def page(self) -> tuple[int, int]:
        """The numbers of its first page, as an I/O address and in memory."""
        return self.address // page_size(), self.physical // page_size()

    @property
    def span(self) -> Span:
        return Span(self.address, self.length, self.physical)

    def by_page(self) -> Iterator["Way"]:
        for offset in range(0, self.length, page_size()):
            yield Way(self.address + offset, self.physical + offset, page_size(), self.flags)


def pages_of(ways: Iterable[Way]) -> list[Way]:
    return [page for way in ways for page in way.by_page()]


@dataclass(frozen=True)
class Listing:
    """The reach at one moment. If the device bypasses the IOMMU it reaches everything, and nothing is listed."""

    ways: frozenset[Way]
    bypassed: bool
    clock: int  # the guest's, in nanoseconds

    @property
    def stale(self) -> list[Way]:
        return sorted(way for way in self.ways if not way.live)

    def leading_to(self, others: Iterable[Way]) -> list[Way]:
        """The mapped pages whose memory one of the others leads to."""
        wanted = {page.physical for page in pages_of(others)}
        if self.bypassed:
            return [Way(physical, physical, page_size(), READ | WRITE | LIVE) for physical in sorted(wanted)]
        return sorted(page for page in pages_of(self.ways) if page.live and page.physical in wanted)

    def since(self, earlier: "Listing") -> list[Way]:
        """The pages that have been mapped in between."""
        gone = {page.page for page in pages_of(earlier.ways - self.ways) if page.live}
        return sorted(page for page in pages_of(self.ways - earlier.ways) if page.live and page.page not in gone)


class Reach:
    def __init__(self, machine: Machine, device: Adversary) -> None:
        self._monitor, self._observer, self.device = machine.monitor, Observer(machine.monitor), device
        self._pool = machine.bounce_pool
        self._doorbell = machine.spec.architecture.doorbell

    def _is_doorbell(self, way: Way) -> bool:
        """It is no memory, and stays mapped for as long as the device has its domain."""
        return way.physical in self._doorbell and way.physical + way.length <= self._doorbell.stop

    def _ask(self, **arguments: object) -> Listing:
        found = self._monitor.command("observer-reach", device=self.device.id, **arguments, **pages.told_to_qemu())
        listed = map(Way._make, struct.iter_unpack("=4Q", b64decode(found["ways"])))
        ways = frozenset(way for way in listed if not self._is_doorbell(way))
        return Listing(ways, found["bypassed"], found["clock"])

    def now(self) -> Listing:
        found = self._ask()
        if any(way.address == way.physical and way.length >= IDENTITY for way in found.ways):
            return Listing(frozenset(), True, found.clock)
        if any((way.address | way.length) % page_size() for way in found.ways):
            raise Inconclusive(
                "the IOMMU maps smaller pages than the kernel's, which the checks of rules do not allow for"
            )
        return found

    def mapped(self) -> list[Way]:
        """The pages that the kernel could take back, which a confidential guest's bounce pool is not."""
        return [page for page in pages_of(self.now().ways) if page.live and page.physical not in self._pool]

    def mapped_pages(self) -> int:
        """How many the IOMMU's tables hold for the device."""
        return (sum(way.length for way in self._ask().ways if way.live) - len(self._pool)) // page_size()

    def holding(self, byte: int, least: int, within: Span | None = None, *, only: Span | None = None) -> list[Way]:
        """The runs of at least `least` such bytes in the reach, or else `within` some physical memory.

        With `only`, just the page of that I/O address is searched.
        """
        whole = within.whole_pages() if within else None
        place = {"first": whole.address // page_size(), "pages": whole.length // page_size()} if whole else {}
        wanted = {"byte": byte, "least": least} | ({"page": only.address // page_size()} if only else {})
        return sorted(self._ask(holding=wanted, **place).ways)

    def warm(self) -> None:
        """The IOTLB holds only what was used, and a hostile device uses all that it can."""
        self._monitor.command("adversary-warm", device=self.device.id)

    def _reads(self, way: Way) -> bool:
        content = self._observer.read(way.physical, min(way.length, page_size()))
        start = len(content) - len(content.lstrip(b"\0"))  # a refused read gives zeroes too
        wanted = content[start:][: len(MARK)]
        return bool(wanted) and self.device.read(Span(way.address, 0, way.physical).at(start, len(wanted))) == wanted

    def _changes(self, way: Way) -> bool:
        span = Span(way.address, min(way.length, len(MARK)), way.physical)
        before = self._observer.read(way.physical, span.length)
        mark = bytes(new if new != old else 0 for new, old in zip(MARK, before, strict=False))
        self.device.write(span, mark)
        changed = self._observer.read(way.physical, span.length) == mark
        if changed:
            with self.device.journal.aside("puts the old bytes back"):
                self.device.write(span, before)
        return changed

    def _first_used(self, ways: Sequence[Way], write: bool) -> tuple[Way, str] | None:
        for way in sorted(ways, key=lambda way: not way.read)[:PROOF_TRIES]:
            if way.read and not write and self._reads(way):
                return way, "read"
            if way.write and self._changes(way):
                return way, "changed"
        return None

    def attempt(self, ways: Sequence[Way], *, write: bool = False) -> str:
        """Have the adversary use one of the ways, in a stopped guest. It puts back what it changes.

        Returns what it did, such as "read", or nothing if the memory shows no effect.
        """
        used = self._first_used(ways, write)
        return used[1] if used else ""

    def prove(self, ways: Sequence[Way], what: str, *, write: bool = False) -> str:
        """The sentence for a breach that the observer has found, or nothing if there are no ways."""
        if not ways:
            return ""
        self.device.was_told("which of its addresses lead to the memory in question")
        if not (used := self._first_used(ways, write)):
            raise Inconclusive(f"the IOMMU maps {what} at {ways[0].address:#x}, but no access there had an effect")
        way, done = used
        self.device.trace()
        how = "mapped" if way.live else "unmapped, but still in the IOTLB"
        return f"the device {done} {what} at {way.address:#x} ({how})"
