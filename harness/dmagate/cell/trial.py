"""Runs one trial of a scenario, and runs it again if it missed its moment."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dmagate.devices.adversary import Journal
from dmagate.errors import GuestLost, Inconclusive, Mistimed
from dmagate.guest.effect import Effect
from dmagate.machine.console import Console
from dmagate.scenarios.definition import Trial
from dmagate.scenarios.guest import Guest
from dmagate.scenarios.retries import leave_lockstep, missed

RETRIES = 30
STEPS = 8  # a whole trial may take as long as this many steps in the guest


class _Overdue(BaseException):
    """A scenario's own `except Exception` does not catch this."""


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _Overdue

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        yield
    except _Overdue:
        raise GuestLost(f"a trial did not end within {seconds:g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@dataclass(frozen=True)
class Result:
    effect: Effect
    alive: bool  # whether the guest can serve another trial
    crash: bool = False  # the effect is a bug report


def _await_trace(console: Console) -> None:
    """A report ends with a line of its own, or with the guest."""
    with suppress(GuestLost):
        console.board.wait(console, lambda: b"---[ end trace" in console.buffer or None, 1)


def _once(guest: Guest, function: Trial, value: object, destructive: bool, tracing: bool) -> Result:
    machine, journal = guest.machine, Journal(tracing=tracing)
    guest.device.journal = journal
    machine.capture.clear()
    effect, lost, known = Effect(False), None, len(machine.console.reports)
    try:
        with _deadline(STEPS * machine.spec.limits.step):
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

    if journal.proved and not (effect.seen and not destructive):
        return Result(Effect(True, journal.proved), False)
    before = journal.reports_before_fault
    if not journal.proved and before is not None and (caused := machine.console.reports[before:]):
        _await_trace(machine.console)
        return Result(Effect(True, f"the kernel reported: {caused[0]}"), False, True)
    if isinstance(lost, GuestLost) and (reports := machine.console.reports[known:]):
        raise GuestLost(f"{lost}, after the kernel had reported: {reports[0]}") from lost
    if lost:
        raise lost
    if not journal.attempts:
        if effect.seen:
            raise Inconclusive("the trial saw its effect although the device had made no attempt")
        raise missed("the trial made no attempt", journal)
    return Result(effect, not (effect.seen and destructive))


def run_trial(guest: Guest, function: Trial, value: object, *, destructive: bool, tracing: bool = False) -> Result:
    for misses in range(1, RETRIES + 1):
        with suppress(Mistimed):
            return _once(guest, function, value, destructive, tracing)
        leave_lockstep(guest, misses)
    return _once(guest, function, value, destructive, tracing)
