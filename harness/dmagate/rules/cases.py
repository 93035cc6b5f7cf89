"""Generates loans. The sizes and offsets lie on both sides of each value that the kernel's DMA code branches on.

This is not Hypothesis, since a seed has to give the same loans in every installation, and each attempt costs a trip
into the guest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from dmagate.architectures.pages import page_size
from dmagate.rules.loans import NO_OPTION, Api, Direction, Loan, Option, Segment, extent

KIB = 1 << 10
ARENA_SIZE, MAX_SEGMENTS = 4096 * KIB, 320  # as in guest-kernel/canary/loans.c
BATCH_SEGMENTS = 160
BATCH, SMALL_BATCH = 64, 16  # loans; an allocation costs more, and a resource has few shapes
LONGEST_SEGMENT = 64 * KIB  # that a list may have, unless its device says otherwise
LONGEST_BOUNCE = 256 * KIB
HUGE_PAGE = 2048 * KIB
BOUNDARY_PAGES = 4
COUNTS = (1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5, 9, 17, 33)
MAPPING_OPTIONS = (Option.DMA_ATTR_SKIP_CPU_SYNC, Option.DMA_ATTR_WEAK_ORDERING, Option.DMA_ATTR_PRIVILEGED)
OPTIONS = {
    Api.dma_alloc_attrs: (Option.GFP_ATOMIC, Option.DMA_ATTR_FORCE_CONTIGUOUS, Option.DMA_ATTR_ALLOC_SINGLE_PAGES),
    Api.dma_pool_alloc: (Option.GFP_ATOMIC,),
    Api.dma_alloc_pages: (Option.GFP_ATOMIC,),
    Api.dma_alloc_noncontiguous: (Option.DMA_ATTR_ALLOC_SINGLE_PAGES,),
}
TWO_WAY = (Api.dma_alloc_attrs, Api.dma_pool_alloc)  # these take no direction
MAPPING = (Api.dma_map_single, Api.dma_map_page, Api.dma_map_sg)
# Of real I/O: its pieces, and how often the longest that the device takes is halved
REAL_SHAPES = ((1, 0), (3, 1), (2, 4), (1, 5), (1, 2), (1, 2), (5, 2), (1, 3))


def _size_classes() -> tuple[tuple[int, ...], ...]:
    """Short, medium and long. A bounce slot has 2 KiB, and the cache of I/O addresses serves up to 32 pages."""
    page = page_size()
    return (
        (1, 16, 64, 128, 256, 512, 1024, 1514, 2 * KIB, 3000, page),
        tuple(count * page for count in (1, 2, 3, 4, 5, 7, 8)),
        (9 * page, LONGEST_SEGMENT, 17 * page, 32 * page, 33 * page, LONGEST_BOUNCE),
    )


@dataclass(frozen=True)
class Cases:
    """The loans of one variant."""

    apis: Sequence[Api] = MAPPING
    directions: Sequence[Direction] = tuple(Direction)
    options: Option = NO_OPTION  # that every loan has
    huge: bool = False
    two_cpus: bool = False
    to_spare: bool = False  # the device behind the switch borrows them

    def _length(self, random: Random, classes: Sequence[Sequence[int]]) -> int:
        edge = random.choice(random.choice(classes))
        return max(1, random.choice((edge, edge, edge - 1, edge + 1, random.randint(edge // 2, edge))))

    def _segment(self, random: Random, length: int) -> Segment:
        ends_a_page = -length % page_size()
        offset = random.choice((0, 0, ends_a_page, 1, 2 * KIB, page_size() - 1, random.randrange(page_size())))
        return Segment(length, offset, random.random() < 0.7)

    def _list(self, random: Random) -> list[Segment]:
        count, (short, medium, long) = random.choice(COUNTS), _size_classes()
        if Option.seg_boundary_16k in self.options:
            return [Segment(page_size() * random.randint(1, BOUNDARY_PAGES)) for _ in range(min(count + 1, 4))]
        classes = (short, medium[:2]) if count > 5 else (short, short, medium, long[:2])
        segments = [self._segment(random, min(self._length(random, classes), LONGEST_SEGMENT)) for _ in range(count)]
        if random.random() < 0.3:  # whole pages, which the kernel merges
            segments = [
                replace(each, length=-(-each.length // page_size()) * page_size(), offset=0) for each in segments
            ]
        if self.to_spare and random.random() < 0.2:  # this cannot be bounced, so the rest has to be unwound
            segments.append(Segment(LONGEST_BOUNCE + 1))
        return segments

    def _huge(self, random: Random, api: Api, aligned: bool) -> list[Segment]:
        """With 4 KiB pages, they fill a huge page, or reach from one page table into the next."""
        if api is Api.dma_map_sg:
            size, count = max(8 * KIB, page_size()), random.randrange(257, MAX_SEGMENTS)  # more than a byte counts
            return [Segment(size, apart=False)] * min(count, ARENA_SIZE // size - 16)  # if the arena has room
        length = HUGE_PAGE + random.choice((0, page_size(), random.randrange(LONGEST_BOUNCE)))
        return [Segment(length)] if aligned else [self._segment(random, length + 1)]

    def _loan(self, random: Random, api: Api, aligned: bool, turn: int) -> Loan:
        short, medium, long = _size_classes()
        if self.huge:
            segments = self._huge(random, api, aligned)
        elif api is Api.dma_map_sg:
            segments = self._list(random)
        elif api is Api.dma_pool_alloc:
            size = self._length(random, (short, short[5:], medium[:2]))
            into_second_page = [page_size() // size + 1] * 8 * (page_size() // size < COUNTS[-1])
            segments = [Segment(size)] * (2 + random.choice([*COUNTS[:-2], *into_second_page]))
        elif api is Api.dma_map_resource:
            segments = [Segment(-(-self._length(random, (medium, long[:3])) // page_size()) * page_size())]
        elif api.allocates:
            segments = [Segment(self._length(random, (short, medium, medium, long[:3])))]
        else:
            segments = [self._segment(random, self._length(random, (short, short, short, medium, medium, long)))]
        # The sets of options take turns, so that even a few loans have each. A third of the mappings have none.
        offered = OPTIONS.get(api, MAPPING_OPTIONS)
        chosen = turn % (2 ** len(offered) + 3 * (not api.allocates))
        options = self.options
        for bit, option in enumerate(offered):
            options |= option * (chosen >> bit & 1 and chosen < 2 ** len(offered))
        direction = Direction.DMA_BIDIRECTIONAL if api in TWO_WAY else random.choice(self.directions)
        return Loan(api, direction, tuple(segments), options, aligned and not api.allocates)

    def control(self) -> Loan:
        """The plainest loan of these. Its data has to be found in the device's reach."""
        api = self.apis[0]
        direction = Direction.DMA_BIDIRECTIONAL if api in TWO_WAY else Direction.DMA_TO_DEVICE
        return Loan(api, direction, (Segment(page_size() if api is Api.dma_map_resource else 16),))

    def batch(self, random: Random, trial: int) -> list[Loan]:
        """As many loans as fit. Each call gets its turn."""
        if self.huge:
            return [
                self._loan(random, self.apis[trial % len(self.apis)], trial % 2 == 0, random.randrange(11)),
                self.control(),
            ]
        count = BATCH if set(self.apis) & set(MAPPING) else max(SMALL_BATCH, 8 * len(self.apis))
        apis = (self.apis[(trial + number) % len(self.apis)] for number in range(count))
        loans, segments, size = [self.control()], 1, 4 * page_size()
        for number, api in enumerate(apis):
            loan = self._loan(random, api, random.random() < 0.2, number // len(self.apis))
            if segments + len(loan.segments) <= BATCH_SEGMENTS and size + (room := extent([loan])) <= ARENA_SIZE:
                loans.append(loan)
                segments, size = segments + len(loan.segments), size + room * (not api.allocates)
        while extent(loans) > ARENA_SIZE:  # alignment has left gaps
            loans.pop()
        return loans

    def real(self, random: Random, trial: int, unit: int, longest: int) -> list[Loan]:
        """One request or packet. `unit` is the least length, and the alignment, that its I/O allows."""
        count, halvings = REAL_SHAPES[trial % len(REAL_SHAPES)]
        most = max(1, longest // count // unit >> halvings * (longest > page_size()))
        segments = []
        for _ in range(count):
            length = unit * random.randint(-(-most // 2), most)
            straddling = -(length // 2 // unit * unit) % page_size()
            offset = random.choice((0, -length % page_size(), straddling, random.randrange(0, page_size(), unit)))
            segments.append(Segment(length, offset))
        return [Loan(Api.real_io, self.directions[(trial + trial // 2) % len(self.directions)], tuple(segments))]
