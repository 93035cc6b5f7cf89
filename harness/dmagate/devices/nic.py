"""A NIC as the adversary knows it: where frames land, and which buffers it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import ClassVar

from dmagate.architectures.pages import page_size
from dmagate.devices.adversary import Adversary
from dmagate.devices.span import Span, cut
from dmagate.errors import Inconclusive

HEADERS = 256  # bytes; more than those of a frame


class Nic(Adversary, ABC):
    """The adversary on a NIC."""

    header_size = 0  # of what the device writes before a frame
    remembers_sizes: ClassVar[bool] = False  # whether the driver sizes its buffers by past packets

    @abstractmethod
    def forget_rings(self) -> None:
        """The driver has set the device up anew."""

    @abstractmethod
    def rings(self) -> list[Span]:
        """The memory that holds the device's descriptors."""

    @abstractmethod
    def posted(self) -> list[Span]:
        """The receive buffers that the device holds, in the order in which it will fill them."""

    @abstractmethod
    def report_length(self, length: int) -> None:
        """Change the length that the device has just reported for a frame."""

    def lies(self) -> list[Callable[[], None]]:
        """False things to say of a frame that has just arrived. A driver may drop it, but has to unmap its buffer."""
        return []

    def transmit_descriptors(self) -> Span | None:
        """Where the driver has written the addresses of what it sends."""
        return None

    def newest(self, count: int) -> list[Span]:
        """Enough of the posted buffers to stand for the last `count` of them."""
        return self.posted()[-count::3]

    def frame_since(self, mark: int, length: int, skip: int = 0) -> list[Span]:
        """Where the device has put a frame since `mark`, after `skip` other buffers; nothing if it has not yet."""
        rings = self.rings()
        written = [
            access.span
            for access in self.accesses(mark)
            if access.write and not any(ring.covers(access.span.address) for ring in rings)
        ]
        pieces = cut(written[skip:], self.header_size, length)
        return pieces if sum(piece.length for piece in pieces) == length else []

    def counting_buffers(self) -> Callable[[Sequence[Span]], int]:
        """Call this before a frame is delivered. The result tells, from its pieces, how many buffers it took."""
        # The frame may go to any queue. A model fills a buffer with writes in a row, and parts only headers and pages.
        mark = self.mark()

        def begins(before: Span, span: Span) -> bool:
            both_long = min(before.length, span.length) > HEADERS and bool(span.address % page_size())
            return both_long or before.address + before.length != span.address

        def count(pieces: Sequence[Span]) -> int:
            spans, starts = [access.span for access in self.accesses(mark)], {piece.address for piece in pieces[1:]}
            return 1 + sum(begins(*pair) for pair in pairwise(spans) if pair[1].address in starts)

        return count

    def next_frame(self) -> Span:
        """Where the start of the next frame will land."""
        posted = self.posted()
        if not posted:
            raise Inconclusive("the driver has posted no receive buffer")
        return self.locate(posted[0].at(self.header_size, posted[0].length - self.header_size))

    def room(self) -> int:
        """How much of a frame the next buffer holds."""
        return self.next_frame().length

    def change(self, buffers: Sequence[Span], offset: int, data: bytes) -> None:
        """Overwrite part of a received frame, through the addresses at which the device wrote it."""
        for piece in cut(buffers, offset, len(data)):
            self.write(piece, data[: piece.length])
            data = data[piece.length :]

    def change_late(self, buffers: Sequence[Span], offset: int, data: bytes) -> None:
        """As `change`, once the driver has taken the buffers back.

        The address may have been invalidated and then mapped anew for a neighbour in the same page. A write
        would then show a subpage weakness, not a window, so the device makes none and the trial is run again.
        That loses no window: a mapping that was never invalidated is still in the IOTLB, and is written through.
        """
        [first, *_] = cut(buffers, offset, len(data))
        route = self.route(first.address)
        if route.format and not route.cached and route.physical == first.physical:
            self.journal.declined = "the packet's address may have been mapped anew for the same page"
        else:
            self.change(buffers, offset, data)

    def _posted_pages(self) -> list[int]:
        return list(dict.fromkeys(page.address for buffer in self.posted() for page in buffer.whole_pages().by_page()))

    def _leading_to(self, physical: int, pages: Sequence[int]) -> list[int]:
        routes = zip(pages, self._observer.routes(self.id, pages), strict=True)
        wanted = physical - physical % page_size()
        return [page for page, route in routes if route.live and route.live.physical == wanted]

    def shares_page(self, physical: int) -> bool:
        """Whether any posted buffer lies in the page of this memory."""
        return bool(self._leading_to(physical, self._posted_pages()))

    def by_neighbour(self, physical: int, length: int) -> Span:
        """Address some memory through a posted buffer's mapping of its page.

        That buffer may be anywhere in the ring. If none shares the page, the device tries the one that it fills next.
        """
        self.was_told("which posted buffer shares the target's page, and the target's offset in it")
        if not (pages := self._posted_pages()):
            raise Inconclusive("the driver has posted no receive buffer")
        return Span((self._leading_to(physical, pages) or pages)[0] + physical % page_size(), length, physical)
