"""Moves the guest's clock past a driver's sleeps. This is not for scenarios: a timer could close their window."""

from collections.abc import Iterator
from contextlib import contextmanager

from dmagate.errors import Missing, Mistimed, NotApplicable
from dmagate.machine.vm import Machine

MOST_SKIPPED = 10**9  # nanoseconds at a time, so that a driver that waits for a long timeout still counts as hung


@contextmanager
def sleeps_skipped(machine: Machine, most: int = MOST_SKIPPED) -> Iterator[None]:
    """Until the end or a stop point. It does not nest: the inner one's end is the end of both."""
    if machine.spec.plugin:  # what that counts should not depend on the host's speed
        yield
        return
    machine.monitor.command("clock-skip", nanoseconds=most)
    try:
        yield
    except (Mistimed, Missing, NotApplicable):  # after any other error the guest is discarded
        machine.monitor.command("clock-skip", nanoseconds=0)
        raise
    machine.monitor.command("clock-skip", nanoseconds=0)
