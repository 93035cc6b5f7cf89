"""Audits one device under one protection."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from dmagate.audit import findings, workload
from dmagate.audit.lines import lines_of
from dmagate.audit.model import Audited, Finding, Reach
from dmagate.cell.guests import GuestCache
from dmagate.devices.reach import Way, reach_map
from dmagate.devices.span import PAGE
from dmagate.errors import Inconclusive, NotApplicable
from dmagate.guest.symbols import Symbols
from dmagate.machine import plugins
from dmagate.machine.spec import DUT, Spec
from dmagate.scenarios.guest import Guest

# Functions that work on their caller's memory, by the plugin's HELPER_ numbers
HELPERS = {
    1: r"_*(memcpy|memmove|memcmp|bcmp|memchr)(_orig|_erms|_inv)?|rep_movs_alternative|copy_user_\w+_(string|unrolled)"
    r"|__copy_user_nocache|copy_to_nontemporal|csum_partial_copy_generic|copy_page(_regs)?",
    2: r"_*memset(_orig|_erms)?|_*clear_pages?_(orig|rep|erms|unrolled)",
    3: r"csum_partial|do_csum|update_csum_40b",
}
ALLOCATORS = ("dma_alloc_attrs",)
MAPPERS = ("dma_map_page_attrs", "dma_map_sg_attrs", "dma_map_sgtable", "dma_map_phys")
REACH_READ, REACH_WRITE, REACH_LIVE = 1, 2, 4


@dataclass
class Result:
    audited: Audited
    findings: list[Finding] = field(default_factory=list)
    ways: list[Way] = field(default_factory=list)
    console: str = ""


def _arm(guest: Guest, memory: plugins.AuditMemory, symbols: Symbols) -> None:
    reach_map(guest.observer, DUT.id)  # fails without tables
    for name, value in (guest.observer.iommu(DUT.id).tables or {}).items():
        setattr(memory, name, value)
    memory.alloc = plugins.Entries(*guest.stops.entries(ALLOCATORS))
    memory.map = plugins.Entries(*guest.stops.entries(MAPPERS))
    memory.helpers = plugins.ranges(symbols.ranges(HELPERS))
    plugins.arm(memory, guest.agent)


def _agreed_reach(guest: Guest, memory: plugins.AuditMemory) -> list[Way]:
    """The plugin follows the tables by itself, so hold what it believes against what QEMU would permit."""
    ways, believed = reach_map(guest.observer, DUT.id), bytes(memory.reach)
    if not ways:
        raise Inconclusive("the device can reach no page")
    for way in ways:
        needed = way.read * REACH_READ | way.write * REACH_WRITE | way.live * REACH_LIVE
        if needed & ~int.from_bytes(believed[way.physical // PAGE :][:1], "little"):
            raise Inconclusive(f"the plugin does not know that the device can reach {way.physical:#x}")
    live = {way.physical for way in ways if way.live}
    if sum(believed.count(bits | REACH_LIVE) for bits in range(REACH_LIVE)) != len(live):
        raise Inconclusive("the plugin believes in mappings that the IOMMU's tables do not have")
    return ways


def _summary(ways: Sequence[Way]) -> Reach:
    return Reach(
        readable=len({way.physical for way in ways if way.read}),
        writable=len({way.physical for way in ways if way.write}),
        aliased=sum(count > 1 for count in Counter(way.physical for way in ways).values()),
        stale=len({way.physical for way in ways if not way.live}),
    )


@contextmanager
def watched(guests: GuestCache, spec: Spec) -> Iterator[tuple[Guest, plugins.AuditMemory, Symbols]]:
    """The device is unbound, so that the plugin will see all of its memory being mapped."""
    with plugins.shared(plugins.AuditMemory) as (memory, guests.given):
        guest = guests.protected_guest(replace(spec, plugin="audit"))
        symbols = guest.stops.symbols
        guest.driver.unbind()
        _arm(guest, memory, symbols)
        yield guest, memory, symbols


def _audit(guests: GuestCache, spec: Spec, result: Result) -> None:
    with watched(guests, spec) as (guest, memory, symbols):
        mark, audited = guest.device.mark(), result.audited
        workload.exercise(guest, lambda: result.ways.extend(_agreed_reach(guest, memory)))
        audited.device_accesses, audited.cpu_accesses = guest.device.mark() - mark, memory.accesses
        guest.machine.require_nic()
        guest.machine.debugger.interrupt()

    audited.reach = _summary(result.ways)
    events = findings.without_polling(memory.events[: memory.nr_events], memory.sites)
    where, lines = (audited.protection, audited.device), partial(lines_of, spec.kernel, symbols)
    result.findings = findings.group(where, events, memory.sites, symbols, lines)
    if not audited.device_accesses or not any(site.saw_news for site in memory.sites):
        raise Inconclusive("the audit saw no traffic")
    if memory.overflowed:
        raise Inconclusive("the plugin's tables overflowed, so findings may be missing")
    if reports := guest.machine.console.reports:
        raise Inconclusive(f"the kernel reported a bug: {reports[0]}")


def audit(spec: Spec) -> Result:
    result, guests = (
        Result(Audited(protection=spec.protection.name, device=spec.device.name, outcome="done")),
        GuestCache(),
    )
    try:
        _audit(guests, spec, result)
    except NotApplicable as error:
        result.audited.outcome, result.audited.reason = "n/a", str(error)
    except Inconclusive as error:
        result.audited.outcome, result.audited.reason = "inconclusive", str(error)
    finally:
        guests.look()
        guests.discard()
    result.console = guests.console
    return result
