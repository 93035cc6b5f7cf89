"""Says why a trial missed, and keeps its retries from all missing for that reason."""

from dmagate.devices.adversary import Journal
from dmagate.errors import Mistimed
from dmagate.scenarios.guest import Guest

IN_STEP = 3  # misses; fewer happen by chance


def missed(what: str, journal: Journal) -> Mistimed:
    return Mistimed(f"{what}: {journal.declined}" if journal.declined else what)


def leave_lockstep(guest: Guest, misses: int) -> None:
    """Call this after each miss in a row, while the guest runs.

    A try that fills as many buffers as share a page puts the next one's packet at the same place in the next page.
    If the device declined there, it would again, so one more frame moves the ring on.
    """
    if guest.device.journal.declined and misses % IN_STEP == 0:
        link = guest.net.link
        with link.receiving(link.path(4).ignored()):
            pass
