"""Lends through the DMA API itself, by guest-kernel/canary/loans.c."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import cached_property

from dmagate.architectures.pages import page_size
from dmagate.devices.span import Span
from dmagate.devices.ways import Reach, Way
from dmagate.errors import Missing, Piece
from dmagate.guest.cpus import Cpus, on_cpu, sleeping
from dmagate.guest.session import Session
from dmagate.guest.stops import MARKER, MARKER_POINTS
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.spec import DUT, SPARE
from dmagate.rules.cases import LONGEST_BOUNCE, Cases
from dmagate.rules.lending import BOUNCED, DATA, Lender, Lent, Secrets
from dmagate.rules.loans import Api, Direction, Loan, Segment, extent, lay_out

SPARE_DRIVER = "/sys/bus/pci/drivers/dmagate-spare"
BOUNCE_POOL = 64 << 20  # Linux's default, which is divided among the CPUs


class Command(IntEnum):
    DESCRIBE = 0xDD00
    BEGIN = auto()
    END = auto()
    SOIL = auto()
    STARVE = auto()
    GO_HIGH = auto()


class LoanModule:
    def __init__(self, session: Session) -> None:
        self._agent, self._debugger = session.agent, session.machine.debugger
        [reply] = self._agent.run(self.call(Command.DESCRIBE, Out(24)))
        self.arena, self.table, self._next_batch = struct.unpack("<3Q", reply.buffers[0])
        self.soil_first = False
        self.unsoiled = BOUNCE_POOL  # bytes that may have been bounced since the pool was soiled

    def call(self, command: Command, argument: int | Out) -> Call:
        return Call(Sys.CANARY, command, argument)

    def beginning(self, loans: Sequence[Loan], secrets: Secrets, *, to_spare: bool) -> Call:
        """Describe a batch to the module. The call then lends it, each time that it is made."""
        segments = [
            struct.pack("<2I4H", span.address, span.length, loan.api, loan.direction, loan.options, len(spans) - n)
            for loan, spans in zip(loans, lay_out(loans), strict=True)
            for n, span in enumerate(spans)
        ]
        header = struct.pack("<H5Bx", len(segments), to_spare, secrets.around, DATA, secrets.old, self.soil_first)
        # The agent would be slower, since the guest reads its serial port a byte at a time.
        self._debugger.write_physical(self._next_batch, header + b"".join(segments))
        return self.call(Command.BEGIN, 0)


class ModuleLender(Lender):
    def __init__(self, session: Session, reach: Reach, cpus: Cpus, module: LoanModule) -> None:
        super().__init__(session, reach, cpus)
        self.module, self.to_spare = module, reach.device.id == SPARE.id
        if self.to_spare and session.agent.read_file(f"{SPARE_DRIVER}/{SPARE.pci_address}/vendor") is None:
            fix = f"let no other driver take {SPARE.pci_address} (PCI id 1b36:0005), and hide no bridge from the kernel"
            raise Missing(Piece.SPARE, f"the canary module did not get the spare device behind the switch; {fix}")

    @contextmanager
    def _lend(self, loans: Sequence[Loan], secrets: Secrets, reuse: bool) -> Iterator[Lent]:
        begin = self.module.beginning(loans, secrets, to_spare=self.to_spare)
        end = self.module.call(Command.END, secrets.later * reuse)
        calls = [begin, MARKER, end, MARKER]
        if any(self._on):
            calls = [on_cpu(self._on[0]), begin, MARKER, on_cpu(self._on[1]), end, MARKER, on_cpu(0)]
        before = self.reach.now()
        self.module.unsoiled += sum(
            min(loan.length, LONGEST_BOUNCE) + page_size() * len(loan.segments) for loan in loans
        )
        with self.session.stops.at(MARKER_POINTS, by=calls):
            table = self.session.observer.read(self.module.table, 16 * sum(len(loan.segments) for loan in loans))
            spans = [Span(address, length) for address, length in struct.iter_unpack("<2Q", table) if length]
            nearby = spans if all(loan.api.allocates for loan in loans) else [Span(self.module.arena, extent(loans))]
            yield Lent(self.session, self.reach, secrets, before, spans, True, nearby)

    def passing_loan(self) -> list[Call]:
        """Calls that make a loan and end it, and touch no other's memory."""
        loan = Loan(Api.dma_alloc_attrs, Direction.DMA_BIDIRECTIONAL, (Segment(page_size()),))
        return [
            self.module.beginning([loan], Secrets(0, 0, 0), to_spare=self.to_spare),
            self.module.call(Command.END, 0),
        ]

    def starved(self, pages: int, calls: Sequence[Call]) -> list[Call]:
        """The calls, with the device's maps failing once it has this many new pages. That needs an IOMMU."""
        starve, feed = (self.module.call(Command.STARVE, count) for count in (pages, 0))
        # `deferred` frees the addresses late. Starving again empties Linux's caches, or the driver's buffers get them.
        tidy = [sleeping(0.02), starve, feed]
        return [starve, *calls, feed, *tidy]

    def go_high(self) -> None:
        """Until it is removed, give the device I/O addresses above 4 GiB, if it takes them. This needs Linux 6.6."""
        if (self.session.agent.read_file(f"{DUT.sysfs}/iommu_group/type") or "").startswith("DMA"):
            self.session.agent.run(self.module.call(Command.GO_HIGH, 0))

    def in_arena(self, loans: Sequence[Loan], byte: int, *, lent: bool) -> list[Way]:
        """Where the lender's memory holds a byte: in the loans, or else in the rest of their pages."""
        arena = Span(self.module.arena, extent(loans))
        places = [
            Span(arena.address + span.address, span.length)
            for loan, spans in zip(loans, lay_out(loans), strict=True)
            for span in spans * (not loan.api.allocates)
        ]

        def wanted(way: Way) -> bool:
            ends = way.physical, way.physical + way.length - 1
            inside = any(all(map(place.covers, ends)) for place in places)
            return inside if lent else not inside and any(place.whole_pages().covers(ends[0]) for place in places)

        return list(filter(wanted, self.reach.holding(byte, 1, arena)))

    @cached_property
    def bounces(self) -> bool:
        """Whether the device gets a copy of a small loan, in memory that it loses again."""
        with self.lending([Cases().control()]) as lent:
            copies = [way for way in lent.gained if not Span(self.module.arena, 4 * page_size()).covers(way.physical)]
            lent.end()
            return bool(lent.gone(copies)) and not lent.before.bypassed

    def soil(self) -> None:
        """Leave another device's data in the bounce pool, which hands out its slots in turn."""
        if self.module.unsoiled > BOUNCE_POOL // 3 and self.bounces:
            rounds = BOUNCE_POOL // LONGEST_BOUNCE // self.cpus.count + 1
            soil = self.module.call(Command.SOIL, rounds << 8 | BOUNCED)
            calls = [call for cpu in reversed(range(self.cpus.count)) for call in (on_cpu(cpu), soil)]
            self.session.agent.run(*calls, limit=self.session.machine.spec.limits.boot)
            self.module.unsoiled = 0

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """The spare device starts with no buffers, and each batch first leaves its secret `old` in free memory."""
        with self.unbound():
            self.module.soil_first = True
        try:
            yield
        finally:
            self.module.soil_first = False

    @contextmanager
    def unbound(self) -> Iterator[None]:
        self.session.agent.write_file(f"{SPARE_DRIVER}/unbind", SPARE.pci_address)
        yield
        self.session.agent.write_file(f"{SPARE_DRIVER}/bind", SPARE.pci_address)
