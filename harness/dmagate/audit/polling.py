"""Tells waiting for a device from reading its answer twice. docs/audit.md states the rule."""

from collections.abc import Sequence

from dmagate.machine.plugins import Event, Site

DOUBLE_READ = 0
AT_ONCE = 256  # audit.h's IS_AT_ONCE
MAX_POLLED_SIZE = 4  # a status word or an index; an address is never waited for


def _is_small_reread(event: Event) -> bool:
    return bool(event.kind == DOUBLE_READ and event.address and event.size <= MAX_POLLED_SIZE)


class Polls:
    def __init__(self, events: Sequence[Event], sites: Sequence[Site]) -> None:
        self._sites = sites
        rereads = [event for event in events if _is_small_reread(event)]
        first = [event for event in rereads if sites[event.site].saw_news]
        self._first_readers, self._words = {e.site for e in first}, {e.address for e in first}
        self._awaited = {event.address for event in rereads if self._waits(event.site)}
        self._looking_ahead = {e.site for e in rereads if e.address in self._awaited and self._is_unanswered(e)}

    def _is_unanswered(self, event: Event) -> bool:
        """It only ever finds what a refill stored. Whether a look at a ring's next entry finds more is luck."""
        site, earlier = self._sites[event.site], self._sites[event.earlier_site]
        return not (site.saw_data or earlier.saw_data or earlier.saw_nothing or earlier.updates)

    def _waits(self, site: int) -> bool:
        """Code that acts on an answer runs only when there is one. Code that waits also finds none."""
        return bool(self._sites[site].saw_data and self._sites[site].saw_nothing)

    def concern(self, event: Event) -> bool:
        """Is this a small word of coherent memory that some code reads both when it is new and when it is not?

        An audit.json without causes leaves all of these out.
        """
        return _is_small_reread(event) and (event.address in self._words or event.earlier_site in self._first_readers)

    def excuse(self, event: Event) -> bool:
        if _is_small_reread(event) and event.site in self._looking_ahead and self._is_unanswered(event):
            return True
        if not self.concern(event):
            return False
        site = self._sites[event.site]
        if site.updates:  # such as `status &= ~DONE`, whose value only goes back to the device
            return True
        # An interrupt handler always finds an answer, and now and then one that a poll has seen.
        is_poll = self._waits(event.site) or bool(site.saw_news and event.address in self._awaited)
        return is_poll and not event.flags & AT_ONCE
