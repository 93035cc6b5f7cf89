"""Generates loans. The sizes and offsets lie on both sides of each value that the kernel's DMA code branches on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from dmagate.devices.span import PAGE
from dmagate.rules.loans import NO_OPTION, Api, Direction, Loan, Option, Segment, extent

KIB = 1 << 10
ARENA_SIZE, MAX_SEGMENTS = 4096 * KIB, 320  # as in guest-kernel/canary/loans.c
BATCH_SEGMENTS = 160
BATCH, SMALL_BATCH = 64, 16  # loans; an allocation costs more, and a resource has few shapes
LONGEST_SEGMENT = 64 * KIB  # that a list may have, unless its device says otherwise
LONGEST_BOUNCE = 256 * KIB
HUGE_PAGE = 2048 * KIB
BOUNDARY = 16 * KIB
# A bounce slot has 2 KiB, and the cache of I/O addresses serves up to 128 KiB.
SHORT = (1, 16, 64, 128, 256, 512, 1024, 1514, 2 * KIB, 3000, PAGE)
MEDIUM = (PAGE, 2 * PAGE, 3 * PAGE, 4 * PAGE, 5 * PAGE, 7 * PAGE, 8 * PAGE)
LONG = (9 * PAGE, LONGEST_SEGMENT, 17 * PAGE, 128 * KIB, 33 * PAGE, LONGEST_BOUNCE)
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
        ends_a_page = -length % PAGE
        offset = random.choice((0, 0, ends_a_page, 1, 2 * KIB, PAGE - 1, random.randrange(PAGE)))
        return Segment(length, offset, random.random() < 0.7)

    def _list(self, random: Random) -> list[Segment]:
        count = random.choice(COUNTS)
        if Option.seg_boundary_16k in self.options:
            return [Segment(PAGE * random.randint(1, BOUNDARY // PAGE)) for _ in range(min(count + 1, 4))]
        classes = (SHORT, MEDIUM[:2]) if count > 5 else (SHORT, SHORT, MEDIUM, LONG[:2])
        segments = [self._segment(random, min(self._length(random, classes), LONGEST_SEGMENT)) for _ in range(count)]
        if random.random() < 0.3:  # whole pages, which the kernel merges
            segments = [replace(each, length=-(-each.length // PAGE) * PAGE, offset=0) for each in segments]
        if self.to_spare and random.random() < 0.2:  # this cannot be bounced, so the rest has to be unwound
            segments.append(Segment(LONGEST_BOUNCE + 1))
        return segments

    def _huge(self, random: Random, api: Api, aligned: bool) -> list[Segment]:
        """They fill a huge page, or reach from one page table into the next."""
        if api is Api.dma_map_sg:
            return [Segment(2 * PAGE, apart=False)] * random.randrange(257, MAX_SEGMENTS)  # more than a byte counts
        length = HUGE_PAGE + random.choice((0, PAGE, random.randrange(LONGEST_BOUNCE)))
        return [Segment(length)] if aligned else [self._segment(random, length + 1)]

    def _loan(self, random: Random, api: Api, aligned: bool, turn: int) -> Loan:
        if self.huge:
            segments = self._huge(random, api, aligned)
        elif api is Api.dma_map_sg:
            segments = self._list(random)
        elif api is Api.dma_pool_alloc:
            size = self._length(random, (SHORT, SHORT[5:], MEDIUM[:2]))
            into_second_page = [PAGE // size + 1] * 8 * (PAGE // size < COUNTS[-1])
            segments = [Segment(size)] * (2 + random.choice([*COUNTS[:-2], *into_second_page]))
        elif api is Api.dma_map_resource:
            segments = [Segment(-(-self._length(random, (MEDIUM, LONG[:3])) // PAGE) * PAGE)]
        elif api.allocates:
            segments = [Segment(self._length(random, (SHORT, MEDIUM, MEDIUM, LONG[:3])))]
        else:
            segments = [self._segment(random, self._length(random, (SHORT, SHORT, SHORT, MEDIUM, MEDIUM, LONG)))]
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
        return Loan(api, direction, (Segment(PAGE if api is Api.dma_map_resource else 16),))

    def batch(self, random: Random, trial: int) -> list[Loan]:
        """As many loans as fit. Each call gets its turn."""
        if self.huge:
            return [
                self._loan(random, self.apis[trial % len(self.apis)], trial % 2 == 0, random.randrange(11)),
                self.control(),
            ]
        count = BATCH if set(self.apis) & set(MAPPING) else max(SMALL_BATCH, 8 * len(self.apis))
        apis = (self.apis[(trial + number) % len(self.apis)] for number in range(count))
        loans, segments, size = [self.control()], 1, 4 * PAGE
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
        most = max(1, longest // count // unit >> halvings * (longest > PAGE))
        segments = []
        for _ in range(count):
            length = unit * random.randint(-(-most // 2), most)
            straddling = -(length // 2 // unit * unit) % PAGE
            offset = random.choice((0, -length % PAGE, straddling, random.randrange(0, PAGE, unit)))
            segments.append(Segment(length, offset))
        return [Loan(Api.real_io, self.directions[(trial + trial // 2) % len(self.directions)], tuple(segments))]
