"""A loan: memory that the kernel is asked to lend to a device. Its shape, its place, and its simpler forms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag, auto

from dmagate.architectures.pages import page_size
from dmagate.devices.span import Span

GUARD = 2  # pages between loans, so that each has an unlent one of its own on either side
SHORTEST = 16  # but for one byte; most secrets are not recognised in less
MAX_ATTEMPTS = 120  # at shrinking


class Api(IntEnum):
    """The first eight are numbered as in guest-kernel/canary/loans.c."""

    dma_map_single = 0
    dma_map_page = auto()
    dma_map_resource = auto()
    dma_map_sg = auto()
    dma_alloc_attrs = auto()
    dma_pool_alloc = auto()
    dma_alloc_pages = auto()
    dma_alloc_noncontiguous = auto()
    real_io = auto()

    @property
    def allocates(self) -> bool:
        return Api.dma_map_sg < self < Api.real_io


class Direction(IntEnum):
    DMA_BIDIRECTIONAL = 0
    DMA_TO_DEVICE = 1
    DMA_FROM_DEVICE = 2


class Option(IntFlag):
    DMA_ATTR_SKIP_CPU_SYNC = auto()
    DMA_ATTR_WEAK_ORDERING = auto()
    DMA_ATTR_PRIVILEGED = auto()
    DMA_ATTR_FORCE_CONTIGUOUS = auto()
    DMA_ATTR_ALLOC_SINGLE_PAGES = auto()
    GFP_ATOMIC = auto()
    dma_sync = auto()
    seg_boundary_16k = auto()  # four pages, so 64 KiB where a page has 16


NO_OPTION = Option(0)


@dataclass(frozen=True)
class Segment:
    length: int
    offset: int = 0  # in its first page
    apart: bool = True  # or else it starts in the page after the last segment

    @property
    def pages(self) -> int:
        return -(-(self.offset + self.length) // page_size())


@dataclass(frozen=True)
class Loan:
    api: Api
    direction: Direction
    segments: tuple[Segment, ...]
    options: Option = NO_OPTION
    aligned: bool = False  # in physical memory to its own size, which lets an IOMMU use large pages

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)

    def __str__(self) -> str:
        sizes = [
            f"{each.length} byte{'s' * (each.length != 1)}"
            + (f" at offset {each.offset}" if not self.api.allocates else "")
            for each in self.segments
        ]
        listed = " + ".join(sizes[:6]) + (f" + {len(sizes) - 6} more segments" if len(sizes) > 6 else "")
        words = [
            listed,
            self.direction.name,
            *(str(each.name).replace("16k", f"{page_size() >> 8}k") for each in self.options),
        ]
        call = "real I/O" if self.api is Api.real_io else self.api.name
        return f"{call}({', '.join(words + (['aligned to its size'] if self.aligned else []))})"

    def simpler(self, unit: int) -> Iterator["Loan"]:
        """Loans that differ in one respect, the simplest first. Lengths and offsets stay multiples of `unit`."""
        count = len(self.segments)
        for kept in dict.fromkeys((1, count // 2, count - 1)):
            if 0 < kept < count:
                yield replace(self, segments=self.segments[:kept])
                yield replace(self, segments=self.segments[-kept:])
        for option in self.options:
            yield replace(self, options=self.options & ~option)
        if self.aligned:
            yield replace(self, aligned=False)
        for place, segment in enumerate(self.segments):
            offsets = [replace(segment, offset=offset) for offset in (0, unit) if offset < segment.offset]
            # The steps halve, so that the search ends on the threshold.
            steps = (segment.length // unit >> halvings for halvings in range(1, segment.length.bit_length()))
            lengths = dict.fromkeys(
                (unit, max(unit, SHORTEST), page_size(), *(segment.length - step * unit for step in steps))
            )
            shorter = [
                replace(segment, length=length)
                for length in lengths
                if length < segment.length and (length == unit or length >= SHORTEST)
            ]
            for changed in (*offsets, *shorter):
                yield replace(self, segments=(*self.segments[:place], changed, *self.segments[place + 1 :]))


def lay_out(loans: Sequence[Loan]) -> list[list[Span]]:
    """Where each loan's segments lie, from the start of an arena. No two share a page."""
    places, page = [], 0
    for loan in loans:
        spans = []
        for number, segment in enumerate(loan.segments):
            if not loan.api.allocates:
                if loan.aligned and not number:
                    size = 1 << segment.pages.bit_length() - 1
                    page = page and -(-(page + GUARD) // size) * size
                elif segment.apart or not number:
                    page += GUARD
            spans.append(Span(page * page_size() + segment.offset, segment.length))
            page += segment.pages * (not loan.api.allocates)
        places.append(spans)
    return places


def extent(loans: Sequence[Loan]) -> int:
    """The bytes of arena that the loans take, with the page after the last."""
    ends = (span.whole_pages() for spans in lay_out(loans) for span in spans)
    return max(span.address + span.length for span in ends) + page_size()


def shrink(
    loans: Sequence[Loan], breach: str, plain: Loan, unit: int, breach_in: Callable[[Sequence[Loan]], str]
) -> Iterator[tuple[Sequence[Loan], str]]:
    """Ever smaller batches that show a breach, each with that breach. The first is the one given.

    `plain` is tried first, since a weakness that every loan has needs no search.
    """

    def smaller(batch: Sequence[Loan]) -> Iterator[Sequence[Loan]]:
        yield [plain]
        if len(batch) > 1:
            yield from (batch[: len(batch) // 2], batch[len(batch) // 2 :], batch[1:], batch[:-1])
        else:
            yield from ([loan] for loan in batch[0].simpler(unit))

    yield loans, breach
    tried = {tuple(loans)}
    while candidate := next((batch for batch in smaller(loans) if tuple(batch) not in tried), None):
        if len(tried) > MAX_ATTEMPTS:
            break
        tried.add(tuple(candidate))
        if found := breach_in(candidate):
            yield (loans := candidate), found
