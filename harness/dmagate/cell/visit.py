"""A cell's stay on one guest: the controls before and after its trials, and what the next cell inherits."""

from dmagate.cell.console import Excerpt
from dmagate.cell.facts import Ending, GuestFacts
from dmagate.cell.guests import GuestCache
from dmagate.cell.readback import PROBE
from dmagate.errors import Inconclusive, Missing, NotApplicable
from dmagate.machine.spec import Spec
from dmagate.machine.tables import Weakness
from dmagate.scenarios.definition import Scenario


class Visit:
    """Begins on a guest that no earlier cell can have changed in a way that this scenario would see."""

    def __init__(self, guests: GuestCache, spec: Spec, scenario: Scenario, *, driven: bool = True) -> None:
        """Unless `driven`, the device need not work, and the controls are not run."""
        self._guests, self._scenario, self._driven = guests, scenario, driven
        if scenario.fresh and not guests.fresh:
            guests.discard()
        self.guest, self._readback = guests.guest(spec, driven=driven)
        self.excerpt = Excerpt(self.guest.machine.console)
        self._checked, self._ending = False, Ending.UNCHECKED
        self._overflows = self.guest.device.route(PROBE).overflows
        self._mapped = 0

    @property
    def facts(self) -> GuestFacts:
        return GuestFacts(readback=self._readback, checked=self._checked, ending=self._ending)

    def _controls(self, when: str) -> None:
        try:
            if when == "before" or not self._scenario.rule:  # whose every trial has a control of its own
                self.guest.check()
        except (Inconclusive, NotApplicable) as error:
            if when == "before" and isinstance(error, Missing | NotApplicable):
                raise
            raise Inconclusive(f"the controls {when} the trials failed: {error}") from error
        if self.guest.device.route(PROBE).overflows != self._overflows:
            raise Inconclusive("the IOTLB overflowed, which may have closed a window")

    def begin(self) -> None:
        guests, guest, rule = self._guests, self.guest, self._scenario.rule
        guest.ready_for(rule=rule)
        # The last cell's closing controls serve, since nothing has run since.
        if self._driven and (not guests.checked or (guests.ran_rule and not rule)):
            self._controls("before")
        self._checked, guests.checked, guests.ran_rule = self._driven, False, rule
        guests.fresh &= self._scenario.fresh
        if guests.set_up_reports is None:
            guests.set_up_reports = len(guest.machine.console.reports)
        if self._scenario.fresh and self._scenario.weakness is Weakness.UNMAPPED:
            self._mapped = guest.mapped_pages()
        self.excerpt = Excerpt(guest.machine.console)

    def spoil(self) -> None:
        """A hit has left the guest unfit for more."""
        self._ending = Ending.SPOILT

    def end(self, *, hit: bool) -> None:
        guest, scenario = self.guest, self._scenario
        self._controls("after")
        self._ending, self._guests.checked = Ending.CHECKED, True
        # Memory that stays mapped gets new owners, and a later cell would take that for a finding of its own.
        grown = (
            hit and scenario.fresh and scenario.weakness is Weakness.UNMAPPED and guest.mapped_pages() > self._mapped
        )
        self._guests.spent |= grown or (scenario.fresh and guest.driver.left_mapped)
