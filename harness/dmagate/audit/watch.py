"""Audits one device under one protection."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from dmagate.architectures.pages import page_size
from dmagate.audit import causes, drivers, findings, sightings, workload
from dmagate.audit.blame import Setting
from dmagate.audit.model import Audited, Cause, Finding, PagesInReach
from dmagate.cell.guests import GuestCache
from dmagate.devices.reach import Way, reach_map
from dmagate.errors import Inconclusive, NotApplicable
from dmagate.guest import sharing
from dmagate.guest.lines import lines_of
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
MAPPERS = ("dma_map_page_attrs", "dma_map_sg_attrs", "dma_map_sgtable", "dma_map_phys", "dma_iova_link")
UNMAPPERS = r"dma_unmap_(page_attrs|sg_attrs|phys)|dma_free_attrs|dma_iova_(destroy|unlink)"
# Functions that set up an skb_shared_info
BUILDERS = r"_*(napi_|netdev_|slab_)?(build|alloc|finalize)_skb(_around)?|pskb_expand_head"
REACH_READ, REACH_WRITE, REACH_LIVE = 1, 2, 4


@dataclass
class Watched:
    audited: Audited
    findings: list[Finding] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    ways: list[Way] = field(default_factory=list)
    console: str = ""


def _arm(guest: Guest, memory: plugins.AuditMemory, symbols: Symbols) -> None:
    if guest.machine.spec.protection.shares:
        pool = sharing.pool_of(guest)
        memory.pool, memory.pool_size = pool.start, len(pool)
    else:
        reach_map(guest.observer, DUT.id)  # fails without tables
    for name, value in (guest.observer.iommu(DUT.id).tables or {}).items():
        setattr(memory, name, value)
    memory.alloc = plugins.Entries(*guest.stops.entries(ALLOCATORS))
    memory.free = plugins.Entries(*symbols.entries("dma_free_attrs"))
    memory.map = plugins.Entries(*guest.stops.entries(MAPPERS))
    memory.unmap = plugins.Entries(*symbols.entries(UNMAPPERS))
    memory.map_page = plugins.Entries(*symbols.entries("dma_map_page_attrs"))
    memory.map_phys = plugins.Entries(*symbols.entries("dma_map_phys"))
    memory.builders = plugins.ranges(symbols.ranges({1: BUILDERS}))
    memory.helpers = plugins.ranges(symbols.ranges(HELPERS))
    plugins.arm(memory, guest.agent)


def _shared_pages(guest: Guest, memory: plugins.AuditMemory) -> list[Way]:
    """Those that the plugin believes a confidential guest to share. The device's latest access has to lie in them."""
    pages = [number * page_size() for number, bits in enumerate(bytes(memory.reach)) if bits]
    for access in guest.device.accesses(guest.device.mark() - 1):
        if access.span.whole_pages().address not in pages:
            raise Inconclusive(f"the device has used {access.span.address:#x}, which is not known to be shared")
    return [Way(page, page, read=True, write=True, live=True) for page in pages]


def _agreed_reach(guest: Guest, memory: plugins.AuditMemory) -> list[Way]:
    """The plugin follows the tables by itself, so hold what it believes against what QEMU would permit."""
    if guest.machine.spec.protection.shares:
        return _shared_pages(guest, memory)
    ways, believed = reach_map(guest.observer, DUT.id), bytes(memory.reach)
    if not ways:
        raise Inconclusive("the device can reach no page")
    for way in ways:
        needed = way.read * REACH_READ | way.write * REACH_WRITE | way.live * REACH_LIVE
        if needed & ~int.from_bytes(believed[way.physical // page_size() :][:1], "little"):
            raise Inconclusive(f"the plugin does not know that the device can reach {way.physical:#x}")
    live = {way.physical for way in ways if way.live}
    if sum(believed.count(bits | REACH_LIVE) for bits in range(REACH_LIVE)) != len(live):
        raise Inconclusive("the plugin believes in mappings that the IOMMU's tables do not have")
    return ways


def _summary(ways: Sequence[Way]) -> PagesInReach:
    return PagesInReach(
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


def _explain(spec: Spec, symbols: Symbols, seen: sightings.Seen, result: Watched) -> None:
    driver = drivers.functions(symbols, drivers.modules_of(spec))
    setting = Setting(*result.audited.where, spec.device.kind == "network", spec.protection.claims, driver)
    lines = lines_of(spec.kernel, symbols, {code.pc for code in findings.code_of(seen.sightings)})
    result.findings = findings.group(seen.sightings, setting, lines)
    result.causes = causes.group(seen, setting, lines)
    result.audited.possible = causes.possible(seen, setting)


def _audit(guests: GuestCache, spec: Spec, result: Watched) -> None:
    with watched(guests, spec) as (guest, memory, symbols):
        mark, audited = guest.device.mark(), result.audited
        when_bound: list[int] = []
        workload.exercise(
            guest,
            lambda: result.ways.extend(_agreed_reach(guest, memory)),
            lambda: when_bound.extend(event.count for event in memory.events[: memory.nr_events]),
        )
        audited.device_accesses, audited.cpu_accesses = guest.device.mark() - mark, memory.accesses
        guest.machine.require_nic()
        guest.machine.debugger.interrupt()

    audited.reach = _summary(result.ways)
    events, late = memory.events[: memory.nr_events], bool(memory.late_unmaps)
    _explain(spec, symbols, sightings.of(events, memory.sites, symbols, when_bound, late), result)
    if not audited.device_accesses or not any(site.saw_news for site in memory.sites):
        raise Inconclusive("the audit saw no traffic")
    if memory.overflowed:
        raise Inconclusive("the plugin's tables overflowed, so findings may be missing")
    if reports := guest.machine.console.reports:
        raise Inconclusive(f"the kernel reported a bug: {reports[0]}")


def audit(spec: Spec) -> Watched:
    result, guests = (
        Watched(Audited(protection=spec.protection.name, device=spec.device.name, outcome="done")),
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
