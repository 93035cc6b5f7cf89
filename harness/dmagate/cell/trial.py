"""Runs one trial of a scenario. This is the only loop that tries again after a missed moment."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from dmagate.devices.journal import Journal
from dmagate.errors import GuestLost, Inconclusive, Mistimed
from dmagate.guest.effect import Effect
from dmagate.scenarios.definition import Trial
from dmagate.scenarios.guest import Guest

RETRIES = 30  # in a row, with no part of the trial done in between
IN_STEP = 3  # misses; fewer happen by chance
STEPS = 8  # a whole trial may take as long as this many steps in the guest


class _Overdue(BaseException):
    """A scenario's own `except Exception` does not catch this."""


@contextmanager
def _deadline(seconds: float) -> Iterator[Callable[[], object]]:
    """Yields what starts it anew."""

    def expire(*_: object) -> None:
        raise _Overdue

    before = signal.signal(signal.SIGALRM, expire)
    start = partial(signal.setitimer, signal.ITIMER_REAL, seconds, 1)
    start()
    try:
        yield start
    except _Overdue:
        raise GuestLost(f"a trial did not end within {seconds:g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@dataclass(frozen=True)
class Tried:
    effect: Effect
    alive: bool = True  # whether the guest can serve another trial
    crash: bool = False  # the effect is a bug report
    first_report: int | None = None  # of the console's: this and the later ones are the hit's doing


def _once(guest: Guest, function: Trial, value: object, destructive: bool, journal: Journal) -> Tried:
    machine, guest.device.journal = guest.machine, journal
    machine.capture.clear()
    effect, lost, known = Effect(False), None, len(machine.console.reports)
    try:
        with _deadline(STEPS * machine.spec.limits.step) as machine.progress:
            effect = function(guest, guest.device, value)
        if not isinstance(effect, Effect):
            raise TypeError(f"a trial must return an Effect, not {effect!r}")
        if destructive and not effect.seen:
            guest.driver.reset()
    except Inconclusive as error:
        lost = error
        machine.last_words()
    machine.board.drain()
    machine.require_nic()

    reports, before = machine.console.reports, journal.reports_before_fault
    if journal.proved and (destructive or not effect.seen or reports[known:]):
        return Tried(effect if effect.seen else Effect(True, journal.proved), alive=False, first_report=known)
    if before is not None and reports[before:]:
        machine.console.await_traces()
        return Tried(Effect(True, f"the kernel reported: {reports[before]}"), False, True, before)
    if isinstance(lost, GuestLost) and reports[known:]:
        raise GuestLost(f"{lost}, after the kernel had reported: {reports[known]}") from lost
    if lost:
        raise lost
    if not journal.attempts:
        if effect.seen:
            raise Inconclusive("the trial saw its effect although the device had made no attempt")
        raise Mistimed("the trial made no attempt")
    spoilt = effect.seen and destructive
    return Tried(effect, alive=not spoilt, first_report=before if spoilt else None)


def _leave_lockstep(guest: Guest) -> None:
    """A try that fills as many buffers as share a page puts the next one's packet at the same place in the next page.

    If the device declined there, it would again, so one more frame moves the ring on.
    """
    link = guest.net.link
    with link.receiving(link.path(4).ignored()):
        pass


def run_trial(
    guest: Guest,
    function: Trial,
    value: object,
    *,
    destructive: bool,
    name: str = "an aim control",
    tracing: bool = False,
    retrying: Callable[[], object] = lambda: None,
) -> Tried:
    """`retrying` is called before each try but the first."""
    misses = parts_done = 0
    while True:
        journal = Journal(name, tracing=tracing, parts_done=parts_done, makers=guest.device.journal.makers)
        try:
            return _once(guest, function, value, destructive, journal)
        except Mistimed as error:
            misses, parts_done = 1 if journal.parts_done > parts_done else misses + 1, journal.parts_done
            if misses > RETRIES:
                raise Mistimed(f"{error}: {journal.declined}" if journal.declined else str(error)) from error
        if journal.declined and misses % IN_STEP == 0:
            _leave_lockstep(guest)
        retrying()
