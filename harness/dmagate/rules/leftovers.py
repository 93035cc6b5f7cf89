"""Looks for finished I/O in the reach of a device that has gone idle."""

from dmagate.architectures.pages import page_size
from dmagate.machine.clock import sleeps_skipped
from dmagate.rules import life_cycle
from dmagate.rules.io_lender import IoLender
from dmagate.rules.planting import Planted
from dmagate.rules.waiting import await_flush


def while_idle(lender: IoLender, *, unbound: bool = False) -> str:
    """Give free memory and the agent's buffers a secret. A page that is full of it holds no loan."""
    reach, session = lender.reach, lender.session
    never_flushed, _ = await_flush(reach, session, reach.now().stale)
    secret = Planted(lender, lender.arena, page_size())
    with session.secrets_in_use(secret.pattern), session.stopped():
        mapped = reach.mapped() if unbound else []
        return (
            reach.prove(secret.ways(), "a page that the kernel has since given to someone else")
            or reach.prove(never_flushed, "a page that was unmapped and never invalidated")
            or reach.prove(sorted(mapped), "memory that the driver left mapped when it was unbound")
        )


def _unbind(lender: IoLender) -> None:
    with sleeps_skipped(lender.session.machine):
        lender.driver.unbind()


def once_unbound(lender: IoLender) -> str:
    """With the driver gone, nothing at all may be in reach. It is then bound again."""
    lender.reach.warm()
    _unbind(lender)
    breach, journal = while_idle(lender, unbound=True), lender.reach.device.journal
    journal.proved = breach or journal.proved
    lender.driver.bind()
    return breach


def _when(lender: IoLender, moment: str) -> str:
    if breach := while_idle(lender, unbound=True):
        breach = lender.reach.device.journal.proved = f"{moment}, {breach}"
    return breach


def after_other_domains(lender: IoLender) -> str:
    """A device that has been in another type of domain must lose all that it reached there."""
    _unbind(lender)
    left = (_when(lender, f"back from the domain `{kind}`") for kind in life_cycle.through_other_domains(lender.driver))
    breach = next(filter(None, left), "")
    lender.driver.bind()
    return breach


def once_removed(lender: IoLender) -> str:
    """A device that the kernel has taken off its list is still on the bus."""
    lender.reach.warm()
    with lender.driver.removed():
        if lender.session.machine.spec.iommu.passes_detached:
            return ""
        return _when(lender, "removed from the kernel's devices")


def once_moved(lender: IoLender, earlier: str) -> str:
    """Other domains, and removal. An `earlier` breach may be an accepted one, so the monitor still has to see these."""
    if earlier and lender.reach.now().bypassed:
        return earlier
    later = [after_other_domains(lender), once_removed(lender)]
    lender.reach.device.journal.proved = breach = next(filter(None, [earlier, *later]), "")
    return breach


def start_afresh(lender: IoLender) -> None:
    """Bind the driver anew. What it leaves mapped counts when the reach is next searched."""
    lender.driver.reset()
