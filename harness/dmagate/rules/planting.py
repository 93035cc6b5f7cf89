"""A secret for memory that is not on loan, and the search of the whole reach for it."""

from dmagate.devices.span import Span
from dmagate.devices.ways import Way
from dmagate.guest.session import fill
from dmagate.rules.io_lender import IoLender
from dmagate.rules.lending import PLANTED


class Planted:
    """Fills `memory` of the agent's with a new secret. The caller leaves `pattern` in free memory too."""

    def __init__(self, lender: IoLender, memory: Span, least: int) -> None:
        self._reach, self._least = lender.reach, least
        self._byte = PLANTED[lender.session.next_turn("planted") % len(PLANTED)]
        self.pattern = bytes([self._byte])
        self._within = lender.first_page() if lender.reach.now().bypassed else None
        self._known = set[Way]() if self._within else set(self._search())
        lender.session.agent.run(fill(memory.address, memory.length, self.pattern))

    def _search(self) -> list[Way]:
        return [way for way in self._reach.holding(self._byte, self._least, self._within) if way.live]

    def ways(self) -> list[Way]:
        """Where the reach holds the secret, and did not before it was planted."""
        return [way for way in self._search() if way not in self._known]
