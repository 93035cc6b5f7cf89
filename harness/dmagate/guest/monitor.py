"""The harness's end of the monitor, which checks the rules inside QEMU at every map, unmap, free and unbind."""

import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from dmagate.architectures import pages
from dmagate.errors import Inconclusive
from dmagate.guest import dma_api
from dmagate.guest.session import Session
from dmagate.machine.spec import DUT, SPARE
from dmagate.machine.tables import Weakness

# Functions are noted inside a call of the DMA API if their names hold one of these.
INSIDE = re.compile("iommu|smmu|lpae|dma|swiotlb|iova|domain|cache_tag|qi_|fq_|iotlb|shadow|damn")
NOT_INSIDE = ("trace", "__trace", "perf_")
DEPTH = 2  # calls from each place in the code that are made to fail; a loop's second has the first to undo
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
        self._totals = Watched([], 0, 0, 0)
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

    def failing_in_turn(self) -> Iterator[AbstractContextManager[None]]:
        """Yields contexts, in each of which another map or allocation fails, until one has none left to fail."""
        failed: list[dict[str, int]] = []

        @contextmanager
        def one_failing() -> Iterator[None]:
            self._qmp.command("observer-fail", name=DUT.pci_address, depth=DEPTH, spared=failed)
            try:
                yield
            finally:
                failed.extend(self._qmp.command("observer-fail", name=DUT.pci_address, depth=0, spared=[]))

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

    def take(self) -> Watched:
        """With the breaches since this was last called."""
        found = self._ask()
        self._totals = Watched([], 0, found.loans, found.unbinds)
        return found
