"""The harness's end of the monitor, which checks the rules inside QEMU at every map, unmap, free and unbind."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from dmagate.architectures import pages
from dmagate.errors import Inconclusive
from dmagate.guest import dma_api, fallible
from dmagate.guest.causes import Explainer
from dmagate.guest.session import Session
from dmagate.guest.symbols import Symbols
from dmagate.machine.spec import DUT, SPARE
from dmagate.machine.tables import Weakness

# Functions are noted inside a call of the DMA API if their names hold one of these.
INSIDE = re.compile("iommu|smmu|lpae|dma|swiotlb|iova|domain|cache_tag|qi_|fq_|iotlb|shadow|damn")
NOT_INSIDE = ("trace", "__trace", "perf_")
DEPTH = 2  # calls from each place in the code that a trial makes fail; a loop's second has the first to undo
IMAGE = re.compile(r"(\w+)-(\w+) : Kernel (?:code|rodata)")


@dataclass(frozen=True)
class Watched:
    breaches: list[dict[str, Any]]  # as `ObserverBreach` in qapi/adversary.json
    lost: int  # more of them, for which there was no room
    loans: int  # of the device under test, since the monitor began
    unbinds: int


class DmaMonitor:
    def __init__(self, session: Session) -> None:
        self._qmp, self._spec = session.machine.monitor, session.machine.spec
        self._session, self._totals = session, Watched([], 0, 0, 0)
        self._fallible_by: Symbols | None = None
        self.failed: list[str] = []  # where each call came from that was made to fail
        symbols, api = session.stops.symbols, list(dma_api.functions(session.stops.symbols))
        if lacking := {"map", "unmap", "unbind"} - {str(function["role"]) for function in api}:
            raise Inconclusive(f"the guest's kallsyms has no function to {min(lacking)}, which the monitor needs")
        inside = symbols.labelled(lambda label: INSIDE.search(label) and not label.startswith(NOT_INSIDE))
        devices = [
            {"device": slot.id, "name": slot.pci_address, "bound": session.exists(f"{slot.sysfs}/driver")}
            for slot in (DUT, *([SPARE] if self._spec.spares else []))
        ]
        ranges = IMAGE.findall(session.agent.try_shell("cat /proc/iomem")[1])
        image = [{"first": int(first, 16), "last": int(last, 16)} for first, last in ranges]
        followed = {"devices": devices, "api": api, "others": [symbol.start for symbol in inside], "image": image}
        with session.stopped():
            self._qmp.command("observer-follow", **followed, **pages.told_to_qemu())

    def hold_to(self, claims: Collection[Weakness]) -> None:
        """Check these rules too. Those of the weakness `unmapped` always are."""
        if self._spec.protection.shares:  # those are rules for mappings, and a confidential guest has none
            claims = ()
        no_iotlb = Weakness.WINDOW in self._spec.iommu.hides
        rules = {str(each): each in claims for each in (Weakness.RIGHTS, Weakness.SUBPAGE, Weakness.STALE)}
        rules |= {"window": Weakness.WINDOW in claims and not no_iotlb}
        self._qmp.command("observer-rules", **rules, **{"late-unmaps": no_iotlb and Weakness.WINDOW not in claims})

    def _allow_failures(self, symbols: Symbols) -> None:
        """Not sooner, since a hook on each allocator slows the guest."""
        if self._fallible_by is not symbols:
            with self._session.stopped():
                self._qmp.command("observer-fallible", **fallible.functions(symbols, self._spec))
            self._fallible_by = symbols

    def failing_in_turn(self, trial: int = 0) -> Iterator[AbstractContextManager[None]]:
        """Yields contexts, in each of which another map or allocation fails, until one has none left to fail.

        Each trial takes later calls from each place in the code.
        """
        self._allow_failures(symbols := self._session.stops.symbols)
        failed: list[dict[str, int]] = []

        def plan(last: int) -> list[dict[str, int]]:
            calls = {"first": trial * DEPTH + 1, "last": last, "spared": failed}
            return list(self._qmp.command("observer-fail", name=DUT.pci_address, **calls))

        @contextmanager
        def one_failing() -> Iterator[None]:
            plan((trial + 1) * DEPTH)
            try:
                yield
            finally:
                failed.extend(made := plan(0))
                self.failed += [symbols.name(each["site"] - 1) for each in made]
                self._ask()  # a later failure may crash the guest

        for turn in count():
            if turn > len(failed):
                return
            yield one_failing()

    def _ask(self) -> Watched:
        new, old = Watched(**self._qmp.command("observer-breaches", name=DUT.pci_address)), self._totals
        self._totals = Watched(old.breaches + new.breaches[::-1], old.lost + new.lost, new.loans, new.unbinds)
        return self._totals

    @property
    def loans(self) -> int:
        """How many the device under test has had."""
        return self._ask().loans

    @property
    def unbinds(self) -> int:
        """How often it has lost its driver."""
        return self._ask().unbinds

    def mark(self) -> int:
        """A moment among the breaches, which holds until they are taken."""
        return len(self._ask().breaches)

    def _named_since(self, mark: int) -> Iterator[tuple[str, dict[str, Any]]]:
        symbols = self._session.stops.known or self._session.stops.symbols
        for seen in self._ask().breaches[mark:]:
            yield from ((cause.id, seen) for cause in Explainer(self._spec, symbols).causes([seen]))

    def causes_since(self, mark: int, *, leaks_only: bool = False) -> Counter[str]:
        """How often each was seen, by its id. A leak is seen again at every unbind."""
        found = Counter[str]()
        for cause, seen in self._named_since(mark):
            if seen["kind"] == "left" or not leaks_only:
                found[cause] += seen["count"]
        return found

    def blame(self, mark: int, check: Sequence[str], only: str | None = None) -> None:
        """Note the options with which `dmagate check` leads to one cause, or else to those first seen since a mark."""
        if recent := list(self._named_since(mark)):
            new = self.causes_since(mark).keys() - (self.causes_since(0) - self.causes_since(mark)).keys()
            for cause, seen in recent:
                if cause == only or (not only and cause in new):
                    seen["check"] = list(check)

    def take(self, *, alive: bool = True) -> Watched:
        """With the breaches since this was last called. If QEMU has ended with its guest, those that it had told."""
        try:
            found = self._ask()
        except Inconclusive:
            if alive:
                raise
            found = self._totals
        self._totals = Watched([], 0, found.loans, found.unbinds)
        return found
