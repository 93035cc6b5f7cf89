"""Shuts a guest down in a branch, so that the monitor sees how each driver leaves its device, and no boot is lost."""

from contextlib import closing

from dmagate.errors import Inconclusive
from dmagate.guest.causes import Explainer
from dmagate.guest.driver import Driver
from dmagate.machine.agent import Call, Sys
from dmagate.values.branch import Branch, Step

RESTART = Call(Sys.REBOOT, 0xFEE1DEAD, 0x28121969, 0x01234567, 0)  # QEMU then stops, and a halted CPU might spin
LAST_WORDS = b"Restarting system"


def shut_down(driver: Driver) -> None:
    """Add to the trial's causes what a shutdown would show now. The guest itself goes on."""
    session, journal = driver.session, driver.device.journal
    with closing(Branch(session)) as branch:
        outcome = branch.attempt([Step([RESTART])])
    if LAST_WORDS not in outcome.console:
        said = outcome.console.decode(errors="replace").strip()[-200:]
        raise Inconclusive(f"a fork of the guest did not shut down, and ended as {outcome.ending}: {said}")
    explainer = Explainer(session.machine.spec, session.stops.symbols)
    journal.causes = [*journal.causes, *explainer.causes(outcome.breaches)]
