"""Keeps the retries of a trial from all missing for the same reason."""

from dmagate.scenarios.guest import Guest

IN_STEP = 3  # misses; fewer happen by chance


def leave_lockstep(guest: Guest, misses: int) -> None:
    """Call this after each miss in a row, while the guest runs.

    A try that fills as many buffers as share a page puts the next one's packet at the same place in the next page.
    If the device declined there, it would again, so one more frame moves the ring on.
    """
    if guest.device.journal.declined and misses % IN_STEP == 0:
        link = guest.net.link
        with link.receiving(link.path(4).ignored()):
            pass
