"""Any NIC. It reads no ring: the ledger tells where frames have landed, and the reach which pages it holds."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from dmagate.architectures.pages import page_size
from dmagate.devices.formats import serves
from dmagate.devices.journal import Access
from dmagate.devices.nic import Nic
from dmagate.devices.span import Span, cut
from dmagate.devices.ways import Reach, Way, pages_of
from dmagate.errors import Inconclusive, NotApplicable
from dmagate.machine.generic import GENERIC

DESCRIPTOR = 32  # bytes; a longer access moves a frame, or a part of one
HISTORY = 384  # accesses
BLOCK = 32 << 10  # drivers cut their buffers from blocks of this size


def _buffers(accesses: Iterable[Access]) -> list[Span]:
    """The data among some accesses. A short one is data only if it continues the last, as a checksum does."""
    found: list[Span] = []
    for span in (access.span for access in accesses):
        if span.length > DESCRIPTOR:
            found.append(span)
        elif found and span.address == found[-1].address + found[-1].length:
            found[-1] = found[-1].at(0, found[-1].length + span.length)
    return found


def _pages(spans: Iterable[Span]) -> list[Span]:
    return list(dict.fromkeys(page for span in spans for page in span.whole_pages().by_page()))


@serves("network", GENERIC)
class GenericNic(Nic):
    """A NIC whose rings are not known. It cannot forge a descriptor, or tell in which order it will fill buffers."""

    remembers_sizes = True  # for all that is known

    def _recent(self) -> list[Access]:
        return self._ledger(max(0, self.mark() - HISTORY))

    def written(self, since: int) -> list[Span]:
        """The buffers that the device has filled since a mark."""
        return _buffers(access for access in self.accesses(since) if access.write)

    def _last_written(self) -> list[Span]:
        return _buffers(access for access in self._recent() if access.write)

    def _writable(self) -> list[Way] | None:
        """None if no IOMMU is in the way."""
        listing = Reach(self._machine, self).now()
        return None if listing.bypassed else sorted(way for way in pages_of(listing.ways) if way.live and way.write)

    def learn(self, mark: int, frame: bytes) -> None:
        """Find out what comes before a frame in its buffer, from one that the driver has not yet seen."""
        pieces = [piece for span in self.written(mark) for piece in span.by_page()]
        content = b"".join(self._observer.read(self.locate(piece).physical or 0, piece.length) for piece in pieces)
        if frame not in content:
            raise Inconclusive("a frame is not where the device's ledger says that it was written")
        self.header_size = content.index(frame)

    @cached_property
    def _rings(self) -> list[Span]:
        recent = self._recent()
        data = {page.address for page in _pages(access.span for access in recent if access.span.length > DESCRIPTOR)}
        return [page for page in _pages(access.span for access in recent) if page.address not in data]

    def forget_rings(self) -> None:
        vars(self).pop("_rings", None)

    def rings(self) -> list[Span]:
        """The pages in which the device has lately made only short accesses."""
        return list(self._rings)

    def posted(self) -> list[Span]:
        """Every page that the device may write. With no IOMMU, the pages of the latest frames stand in."""
        return self.newest(HISTORY)

    def newest(self, count: int) -> list[Span]:
        """Only `count` frames stand in: the pages of earlier ones may have been freed, and then hold anything."""
        if (ways := self._writable()) is None:
            return _pages(self._last_written()[-count:])
        return [Span(way.address, page_size(), way.physical) for way in ways]

    def frame_since(self, mark: int, length: int, skip: int = 0) -> list[Span]:
        pieces = cut(self.written(mark)[skip:], self.header_size, length)
        return pieces if sum(piece.length for piece in pieces) == length else []

    def next_frame(self) -> Span:
        raise NotApplicable("the device's rings are not known, so nothing tells which buffer it will fill next")

    def report_length(self, length: int) -> None:
        raise NotApplicable("the device's rings are not known, so it cannot forge a length")

    def by_neighbour(self, physical: int, length: int) -> Span:
        self.was_told("which of its pages holds the target, and the target's offset in it")
        posted, offset = self.posted(), physical % page_size()
        if not posted:
            raise Inconclusive("the driver has posted no receive buffer")
        sharing = [page for page in posted if page.physical == physical - offset]
        return Span((sharing or posted)[0].address + offset, length, physical)

    def likely_buffers(self) -> dict[int, bytes]:
        """What the pages hold in which the next frame may land, by their physical addresses."""
        if (ways := self._writable()) is not None:
            pages = {way.physical for way in ways}
        else:
            last = [span.address // BLOCK * BLOCK for span in self._last_written()[-1:]]
            pages = {page for block in last for page in range(max(0, block - BLOCK), block + 2 * BLOCK, page_size())}
        return {page: self._observer.read(page, page_size()) for page in pages}

    def take_back(self, spans: Sequence[Span], before: dict[int, bytes]) -> None:
        """Leave memory as if the device model had not written it, where `before` has its page."""
        self.was_told("what its buffer held, to undo the honest model's write")
        for piece in (self.locate(piece) for span in spans for piece in span.by_page()):
            if page := before.get((piece.physical or 0) // page_size() * page_size()):
                self.write(piece, page[piece.address % page_size() :][: piece.length])
