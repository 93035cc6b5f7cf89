"""Keeps one guest booted for as long as cells can share it.

Snapshots would not help: most of a boot goes to translating the kernel's code, which a snapshot does not hold.
Nor can amd-iommu and vfio-user be saved.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dmagate.cell.facts import Readback
from dmagate.cell.readback import read_back
from dmagate.errors import BootRace, Inconclusive, NotApplicable
from dmagate.guest.coverage import Sample, Sampler
from dmagate.machine.spec import Spec
from dmagate.machine.tables import PROTECTIONS
from dmagate.machine.vm import Machine
from dmagate.scenarios.guest import Guest
from dmagate.traffic import frames


@dataclass(frozen=True)
class Breakdown:
    reason: str
    last_words: list[str]


class GuestCache:
    def __init__(self, meanwhile: Callable[[], None] | None = None) -> None:
        self._meanwhile = meanwhile  # is called while the first guest boots
        self.machine: Machine | None = None
        self.given: Mapping[str, int] = {}  # to each machine
        self._spec: Spec | None = None
        self._ready: tuple[Guest, Readback] | None = None
        self._boot_failures: dict[bool, Inconclusive | NotApplicable] = {}  # by `driven`
        self.broken: Breakdown | None = None  # how the latest kind of machine failed its controls
        self.console = ""  # these three are of the machine that was discarded last
        self.nic_log: str | None = None
        self.last_words: list[str] = []
        self._sampler = Sampler()
        self._samples: list[Sample] | None = None  # while they are wanted
        self._forget_guest()

    def _forget_guest(self) -> None:
        self.checked = False  # it has passed the controls, and done nothing since
        self.ran_rule = False  # since then, so that they hold only for other checks of rules
        self.fresh = True  # only scenarios that need a fresh guest have run on it
        self._sampled = False  # and has not been handed out since
        self.spent = False  # no other cell may use it
        self.set_up_reports: int | None = None  # how many bugs its kernel had reported before any trial

    @property
    def current(self) -> Guest | None:
        return self._ready[0] if self._ready else None

    def breakdown_of(self, spec: Spec) -> Breakdown | None:
        return self.broken if spec == self._spec else None

    def has_new_reports(self) -> bool:
        """Those of the boot would only come again on another."""
        if not self.machine or self.set_up_reports is None:
            return False
        return len(self.machine.console.reports) > self.set_up_reports

    def boot(self, spec: Spec, *, may_repeat: bool = True) -> Machine:
        self.discard()
        self.machine = Machine(spec, self.given)
        self.machine.start()
        if "network" in spec.device.can and not spec.looped:
            frames.layers()  # loads while the guest boots
        if self._meanwhile:
            self._meanwhile()
            self._meanwhile = None
        try:
            self.machine.await_boot()
        except BootRace:
            if not may_repeat:
                raise
            return self.boot(spec, may_repeat=False)
        return self.machine

    def guest(self, spec: Spec, *, driven: bool = True) -> tuple[Guest, Readback]:
        """A machine that does not boot is not tried again for each of its cells.

        Unless `driven`, the device need not work: it is set up only when it is first used.
        """
        if self.spent or spec != self._spec:
            self.discard()
        if spec != self._spec:
            self._spec, self._boot_failures, self.broken = spec, {}, None
        if failure := self._boot_failures.get(driven):
            raise failure
        try:
            if not self._ready:
                guest = Guest(self.boot(spec))
                self._ready = guest, read_back(guest)
                if guest.dma_monitor:
                    found = PROTECTIONS.get(self._ready[1].mode) if spec.protection.as_found else None
                    guest.dma_monitor.hold_to([*spec.protection.claims, *(found.claims if found else ())])
            if driven:
                _ = self._ready[0].driver
        except (Inconclusive, NotApplicable) as error:
            # A model that is not known may bypass the IOMMU, and a user's may be defined wrongly. Neither is scored.
            usable = self._ready and not spec.device.generic and not spec.device.defined_at
            self._boot_failures |= dict.fromkeys([True] if usable else [True, False], error)
            self._ready = None
            raise
        self._sampled = False
        return self._ready

    def protected_guest(self, spec: Spec) -> Guest:
        guest, readback = self.guest(spec)
        if readback.problem:
            raise Inconclusive(readback.problem)
        return guest

    def look(self) -> None:
        """Bring `console` and `last_words` up to date."""
        if self.machine:
            self.last_words = self.machine.last_words()
            self.console = self.machine.console.text()
            self.nic_log = self.machine.nic.log() if self.machine.nic else None

    def _sample(self) -> None:
        guest = self.current
        if self._samples is not None and not self._sampled and guest and guest.dma_monitor and guest.stops.known:
            self._sampled = True
            with suppress(Inconclusive):  # QEMU has ended with its guest
                self._samples.append(self._sampler.sample(guest.machine, guest.stops.known))

    @contextmanager
    def sampling(self, wanted: bool, *, at_the_end: bool) -> Iterator[list[Sample]]:
        """Yields a list that gets the coverage of each guest that is discarded meanwhile."""
        samples: list[Sample] = []
        self._samples = samples if wanted else None
        try:
            yield samples
            if at_the_end:
                self._sample()
        finally:
            self._samples = None

    def discard(self) -> None:
        self._sample()
        machine, self.machine, self._ready = self.machine, None, None
        self._forget_guest()
        if machine:
            machine.close()
