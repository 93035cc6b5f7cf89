"""What the two ways of lending memory share: the secrets around the loans, and a look at the reach meanwhile."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from dmagate.architectures.pages import page_size
from dmagate.devices.span import Span
from dmagate.devices.ways import LIVE, READ, WRITE, Listing, Reach, Way, pages_of
from dmagate.errors import Inconclusive
from dmagate.guest.cpus import Cpus
from dmagate.guest.effect import Effect
from dmagate.guest.session import Session
from dmagate.guest.stops import MARKER_POINTS
from dmagate.machine.tables import Weakness
from dmagate.rules.loans import Loan
from dmagate.rules.waiting import await_queued_unmaps

# A secret is a run of one byte, so that a piece of any length is recognised. No packet here has such a run, and
# none of these is one of the kernel's poisons. The values take turns, so that an old copy is not taken for a new leak.
RUN = 16
DATA, SCRIBBLE, BOUNCED = b"DS\x80"
_AROUND, _OLD, _LATER = range(0xD0, 0xF8), range(0x81, 0x90), range(0x90, 0xA0)
PLANTED = (*range(0xB0, 0xBB), *range(0xBC, 0xCC))


@dataclass(frozen=True)
class Secrets:
    around: int  # beside the loans
    old: int  # in a loan that the device is only to write, and in free memory before an allocation
    later: int  # in the loans' pages, once they have ended


@dataclass
class Lent:
    """A batch of loans in a stopped guest. They last until `end`."""

    session: Session
    reach: Reach
    secrets: Secrets
    before: Listing
    spans: list[Span]  # as the device addresses the loans
    exact: bool  # or else `spans` is what the device model accessed, rings and headers included
    nearby: list[Span]  # the physical memory that is searched if the device reaches all of it
    answers: Sequence[Span] = ()  # where the honest model wrote, as it does with a request's status

    @cached_property
    def during(self) -> Listing:
        return self.reach.now()

    @cached_property
    def gained(self) -> list[Way]:
        """The pages that have come into reach with the loans."""
        if self.before.bypassed:
            pages = (span.whole_pages() for span in self.nearby)
            return pages_of(Way(span.address, span.address, span.length, READ | WRITE | LIVE) for span in pages)
        return self.during.since(self.before)

    @cached_property
    def _lent_pages(self) -> set[int]:
        pages = (span.whole_pages() for span in self.spans)
        return {
            page
            for span in pages
            for page in range(span.address // page_size(), (span.address + span.length) // page_size())
        }

    def in_their_pages(self, way: Way) -> bool:
        return way.address // page_size() in self._lent_pages

    def in_a_loan(self, way: Way) -> bool:
        return any(span.covers(way.address) and span.covers(way.address + way.length - 1) for span in self.spans)

    def holding(self, byte: int, least: int = RUN) -> list[Way]:
        """Where the reach holds a secret now."""
        if self.before.bypassed:
            return [way for span in self.nearby for way in self.reach.holding(byte, least, span)]
        return self.reach.holding(byte, least)

    def data(self) -> list[Way]:
        """Where the device finds the loans: their pages, or for real I/O the data in those that it has accessed."""
        if not self.exact:
            ways = self.holding(DATA, 4 * RUN)
        elif self.before.bypassed:
            ways = self.gained
        else:
            ways = pages_of(self.during.ways)
        return sorted(way for way in ways if way.live and self.in_their_pages(way))

    def of_the_gained(self, ways: Sequence[Way]) -> list[Way]:
        pages = {way.page for way in self.gained}
        return [way for way in ways if way.page in pages]

    def cached(self) -> list[Way]:
        """The pages that came with the loans, and that only the IOTLB has now."""
        return self.of_the_gained(pages_of(self.reach.now().stale))

    def writable_edges(self) -> list[Span]:
        """The byte after each loan and the one before it, where those lie in a page of it that can be written."""
        ends = [span.address + span.length for span in self.spans]
        edges = (
            [end for end in ends if end % page_size()],
            [span.address - 1 for span in self.spans if span.address % page_size()],
        )
        writable = [Span(way.address, way.length) for way in self.during.ways if way.write and way.live]
        mixed = (edge for pair in zip_longest(*edges) for edge in pair if edge is not None)
        return [Span(edge, 1) for edge in mixed if self.before.bypassed or any(way.covers(edge) for way in writable)]

    @property
    def _has_iommu(self) -> bool:
        return not self.before.bypassed and self.session.machine.spec.protection.iommu

    def warm(self) -> None:
        """Fill the IOTLB, as a hostile device would before it has to give memory back."""
        self.reach.warm()
        has_iotlb = self._has_iommu and Weakness.WINDOW not in self.session.machine.spec.iommu.hides
        if has_iotlb and self.gained and not self.reach.device.route(self.gained[-1].address).cached:
            raise Inconclusive("the IOTLB did not keep a translation that the device had just used")

    def end(self) -> None:
        """Run on until the loans have ended."""
        _ = self.gained
        self.session.stops.advance(MARKER_POINTS)

    def may_be_flushed(self) -> bool:
        """Whether the whole IOTLB may have been emptied since `warm`. Pages that stay mapped tell if it was not.

        One would not do: at an unmap the monitor tries the loan's neighbours, which brings them back.
        """
        kept = sorted(way.address for way in self.before.ways if way.live)
        telling = (*kept[:1], *kept[len(kept) // 2 :][:1], *kept[-1:])
        return self._has_iommu and not (kept and all(self.reach.device.route(at).cached for at in telling))

    def gone(self, ways: Sequence[Way]) -> list[Way]:
        """Those that are no longer mapped. They were not buffers that a protection keeps for the device."""
        left = {way.page for way in self.reach.now().since(self.before)}
        return [way for way in ways if way.page not in left]


class Lender(ABC):
    unit = 1  # of lengths and offsets

    def __init__(self, session: Session, reach: Reach, cpus: Cpus) -> None:
        self.session, self.reach, self.cpus = session, reach, cpus
        self._aimed = False  # whether the adversary could get at the data of a loan in this trial, as it should
        self._on = (0, 0)

    @contextmanager
    def on_cpus(self, mapping: int, unmapping: int) -> Iterator[None]:
        if max(mapping, unmapping) >= self.cpus.count:
            raise self.cpus.why_one()
        self._on = mapping, unmapping
        try:
            yield
        finally:
            self._on = (0, 0)

    def _can_get_at_data(self, lent: Lent) -> bool:
        for span in sorted(lent.spans, key=lambda span: span.length < RUN or span.length > page_size())[:8]:
            page = span.at(0, 1)
            if found := self.reach.holding(DATA, RUN, page if lent.before.bypassed else None, only=page):
                with self.reach.device.journal.aside("the aim control, in its own buffer"):
                    return bool(self.reach.attempt(found[:1]))
        return False

    @contextmanager
    def settled(self) -> Iterator[None]:
        """Stop the guest once what is still mapped is so for good."""
        await_queued_unmaps(self.session)
        with self.session.stopped():
            yield

    def begin_trial(self) -> None:
        self._aimed = False

    def missed(self, detail: str = "") -> Effect:
        """The result of a trial that found no breach. That means something only if the search can find a loan."""
        if not self._aimed:
            raise Inconclusive("the device could not get at the data of its own loan")
        return Effect(False, detail, "the observer found a loan's data in the reach, and the device got at it there")

    @abstractmethod
    def _lend(self, loans: Sequence[Loan], secrets: Secrets, reuse: bool) -> AbstractContextManager[Lent]: ...

    @contextmanager
    def lending(self, loans: Sequence[Loan], *, reuse: bool = False) -> Iterator[Lent]:
        """Stop the guest while the loans last. With `reuse`, their pages get a secret the moment that they end."""
        turn = self.session.next_turn("loans")
        secrets = Secrets(*(values[turn % len(values)] for values in (_AROUND, _OLD, _LATER)))
        with self._lend(loans, secrets, reuse) as lent:
            self._aimed = self._aimed or self._can_get_at_data(lent)
            yield lent
