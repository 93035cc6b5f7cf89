"""Lends the agent's memory through real I/O, which needs no module: a packet or a request that is not copied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dmagate.architectures.pages import page_size
from dmagate.devices.span import PIECE, Span
from dmagate.devices.ways import Reach
from dmagate.errors import Inconclusive
from dmagate.guest.cpus import Cpus, on_cpu
from dmagate.guest.disk import Disk
from dmagate.guest.driver import Driver
from dmagate.guest.effect import Effect
from dmagate.guest.session import fill
from dmagate.guest.stops import MARKER
from dmagate.machine.agent import Call, Sys
from dmagate.rules.lending import DATA, Lender, Lent, Secrets
from dmagate.rules.loans import Api, Direction, Loan, Segment, extent, lay_out

ARENA_PAGES = 128
CONTIGUOUS_PAGES, POOL_SIZE = 20, 8 << 20
MREMAP_TO = 3  # MREMAP_MAYMOVE | MREMAP_FIXED


class IoLender(Lender):
    def __init__(self, driver: Driver, reach: Reach, cpus: Cpus) -> None:
        super().__init__(driver.session, reach, cpus)
        self.driver, self.unit = driver, driver.piece_unit
        self.directions = [Direction.DMA_TO_DEVICE, *([Direction.DMA_FROM_DEVICE] if isinstance(driver, Disk) else [])]
        self.arena = Span(self.session.allocate(ARENA_PAGES * page_size()), ARENA_PAGES * page_size())
        if isinstance(driver, Disk):
            self._make_contiguous()
        self.session.agent.run(self._filling(self.arena, DATA), *driver.preparing(self.arena))
        self._limit = driver.offset_limit()

    def first_page(self) -> Span:
        """Where the arena's first page, which is never lent, lies now. The kernel may move it, into a huge page."""
        with self.session.stopped() as stop:
            return Span(stop.physical(self.arena.address), page_size())

    def _pages_in_a_row(self, pool: Span) -> list[int]:
        """Addresses in the pool, whose pages follow each other in physical memory."""
        by_frame: dict[int, int] = {}
        with self.session.stopped() as stop:
            for page in reversed(list(pool.by_page())):  # the scattered pages were handed out first
                by_frame[frame := stop.physical(page.address) // page_size()] = page.address
                for first in (frame, frame + 1 - CONTIGUOUS_PAGES):
                    if all(first + n in by_frame for n in range(CONTIGUOUS_PAGES)):
                        return [by_frame[first + n] for n in range(CONTIGUOUS_PAGES)]
        raise Inconclusive(f"the guest has no {CONTIGUOUS_PAGES} free pages in a row")

    def _make_contiguous(self) -> None:
        """The block layer makes one segment of pages that follow each other, so the arena starts with some that do."""
        pool = Span(self.session.allocate(POOL_SIZE), POOL_SIZE)
        pages = zip(self._pages_in_a_row(pool), self.arena.by_page(), strict=False)
        moves = [Call(Sys.MREMAP, page, page_size(), page_size(), MREMAP_TO, place.address) for page, place in pages]
        self.session.agent.run(*moves, Call(Sys.MUNMAP, pool.address, pool.length))

    @staticmethod
    def _filling(span: Span, byte: int) -> Call:
        return fill(span.address, span.length, bytes([byte]))

    @contextmanager
    def on_cpus(self, mapping: int, unmapping: int) -> Iterator[None]:
        with super().on_cpus(mapping, unmapping):
            if unmapping:
                self.cpus.interrupt(unmapping, self.driver.sysfs)
            yield
            if unmapping:
                self.cpus.interrupt(0, self.driver.sysfs)

    def usable(self, loan: Loan) -> Loan:
        """The loan, with each piece moved to where the driver can take it."""
        segments = (replace(each, offset=self.driver.usable(each.offset)) for each in loan.segments)
        return replace(loan, segments=tuple(segments))

    def missed(self, detail: str = "") -> Effect:
        moved = f"this kernel's bounce buffers lose the offset, so no piece started past {self._limit} bytes of a page"
        return super().missed("; ".join(filter(None, [detail, moved * (self._limit < page_size())])))

    def take_aim(self) -> None:
        """The control for a search of the whole reach."""
        self.begin_trial()
        with self.lending([Loan(Api.real_io, Direction.DMA_TO_DEVICE, (Segment(1024),))]):
            pass

    @contextmanager
    def _lend(self, loans: Sequence[Loan], secrets: Secrets, reuse: bool) -> Iterator[Lent]:
        [loan], [places], used = loans, lay_out(loans), self.arena.at(0, extent(loans))
        pieces = [self.arena.at(place.address, place.length) for place in places]
        write = loan.direction is Direction.DMA_FROM_DEVICE
        calls = [self._filling(used, secrets.around), *(self._filling(piece, DATA) for piece in pieces)]
        calls += self.driver.moving(pieces, write=write)
        calls += [self._filling(used, secrets.later)] if reuse else []
        before, mark = self.reach.now(), self.driver.device.mark()
        never_lent = [self.first_page()] if before.bypassed else []
        calls = [on_cpu(self._on[0]), *calls, MARKER, on_cpu(0)]
        # A link that has just come up sends short packets of its own, which are not the loan.
        with self.driver.transferring(calls, self.unit // 2, write=write, in_all=min(loan.length, PIECE)):
            accesses = self.driver.device.accesses(mark)
            data = [access.span for access in accesses if access.span.length >= self.unit // 2]
            answers = [access.span for access in accesses if access.write and self.driver.table.generic]
            nearby = [*never_lent, *data[:4], data[-1]]
            yield Lent(self.session, self.reach, secrets, before, data, False, nearby, answers)
