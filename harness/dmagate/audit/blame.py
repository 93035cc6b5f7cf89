"""Decides which cause a sighting has, and says it in words. docs/audit.md lists the causes."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from dmagate.audit.sightings import Code, Flag, MapSite, Sighting
from dmagate.machine.tables import Weakness

POOL = re.compile(r"dma_pool_\w+|pool_(block|init|initialise|alloc)_\w+")
READ_ONCE = "Read the value once, with READ_ONCE(), and check and use that copy."
DEEDS = {
    "double-read": ("reads {} that it has already read or written", f"{READ_ONCE} Keep a copy of what was written."),
    "pointer-exposed": ("stores a kernel address in {}", "Give the device an index, and keep the address apart."),
    "pointer-trusted": ("loads a kernel address from {}", "Keep the address where the device cannot write."),
}


@dataclass(frozen=True)
class Setting:
    """What was audited."""

    protection: str
    device: str
    network: bool
    claims: Collection[Weakness]
    drivers: Collection[str]  # the functions that are a driver's


@dataclass(frozen=True)
class Reason:
    """A cause, without its evidence."""

    id: str
    title: str
    fix: str
    # Set if the fault lies in how memory is mapped, so that the code which meets it is a matter of chance
    weakness: Weakness | None = None


@dataclass(frozen=True)
class Blame:
    reason: Reason
    code: Code
    route: MapSite | None = None


POOL_LIST = Reason(
    "dmapool",
    "dmapool keeps its free list in the blocks that the device can reach",
    "Keep the free list outside the pool's pages, as `hardened` does.",
)
SHARED_INFO = Reason(
    "shared-info",
    "skb_shared_info shares the buffer's page",
    "Keep skb_shared_info off the pages that are mapped, or copy through other pages, as `shadow` does.",
    Weakness.SUBPAGE,
)
NEIGHBOUR = Reason(
    "neighbour",
    "a received packet stays writable through another buffer on its page",
    "Give each receive buffer a page of its own, or copy the headers out before they are read.",
    Weakness.SUBPAGE,
)
PROBE = Reason(
    "probe-reread",
    "the driver, as it probes, reads the device's answer twice while that is still writable",
    "Copy the answer out of the buffer first, or boot with iommu.strict=1 and give the buffer whole pages.",
)


def late(network: bool) -> Reason:
    buffer = "the receive buffer" if network else "a buffer"
    fix = "Boot with iommu.strict=1, so that an unmap waits for the IOTLB's invalidation."
    return Reason("late-unmap", f"{buffer} stays writable after its unmap", fix, Weakness.WINDOW)


def shared_page(route: MapSite) -> Reason:
    rights = "writable" if route.writable else "read-only"
    return Reason(
        f"shared-page:{route.lender}:{rights}",
        f"other kernel data shares a page with a {rights} buffer that {route.lender} maps",
        "Allocate the buffer from pages that hold nothing else, such as a page pool's.",
        Weakness.SUBPAGE,
    )


def leftovers(route: MapSite) -> Reason:
    title = f"{route.lender} maps a buffer that still holds kernel addresses from its last use"
    return Reason(f"leftovers:{route.lender}", title, "Zero the buffer before it is mapped.", Weakness.STALE)


def _still_mapped(route: MapSite) -> Reason:
    title = f"the kernel works in a buffer while {route.lender} keeps it mapped"
    fix = "Unmap the buffer before it is handed on, or copy out what will be read. A dma_sync takes no rights away."
    return Reason(f"still-mapped:{route.lender}", title, fix, Weakness.SUBPAGE)


def _deed(sighting: Sighting, code: Code) -> Blame:
    deed, fix = DEEDS[sighting.kind]
    if sighting.polled or (sighting.kind == "double-read" and sighting.has(Flag.DATA)):
        deed, fix = "reads what the device wrote to {} a second time", READ_ONCE
    memory = "coherent memory" if sighting.memory == "coherent" else "a mapped buffer"
    name = f"{sighting.kind}:{sighting.memory}:{code.function}"
    return Blame(Reason(name, f"{code.function} {deed.format(memory)}", fix), code)


def _in_driver(sighting: Sighting, setting: Setting) -> Blame | None:
    """What a driver does with its own buffers is its own to fix, however they came to be in reach."""
    if sighting.has(Flag.DATA):
        readers = (code for code in (sighting.code, sighting.earlier) if code and code.function in setting.drivers)
        if not (code := next(readers, None)):
            return None
        if sighting.kind != "double-read" or sighting.has(Flag.INSIDE | Flag.UNBOUNDED):
            return _deed(sighting, code)
        if sighting.probing:
            return Blame(PROBE, code)
        title = f"{code.function} makes one of two reads of the same data, which stays writable after its unmap"
        return Blame(Reason(f"reread:{code.function}", title, READ_ONCE), code)
    is_buffer = sighting.has(Flag.INSIDE) and not sighting.has(Flag.SHARED_INFO | Flag.AT_MAP)
    return _deed(sighting, sighting.code) if is_buffer and sighting.code.function in setting.drivers else None


def _in_mapping(sighting: Sighting, setting: Setting) -> Blame:
    code, route = sighting.code, sighting.route
    if setting.network and sighting.has(Flag.SHARED_INFO):
        return Blame(SHARED_INFO, code, route)
    if sighting.has(Flag.INSIDE) and sighting.has(Flag.AT_MAP) and sighting.kind == "pointer-exposed":
        return Blame(leftovers(route), code, route) if route.writable else _deed(sighting, code)
    if sighting.has(Flag.INSIDE) or (sighting.has(Flag.UNBOUNDED) and sighting.has(Flag.DATA)):
        return Blame(_still_mapped(route), code, route)
    return Blame(NEIGHBOUR if setting.network and sighting.has(Flag.DATA) else shared_page(route), code, route)


def of(sighting: Sighting, setting: Setting) -> Iterator[Blame]:
    """At least one for a sighting in reach."""
    if sighting.memory == "coherent" and not sighting.has(Flag.LATE):
        code = sighting.code
        yield Blame(POOL_LIST, code) if POOL.fullmatch(code.function) else _deed(sighting, code)
        return
    if drivers := _in_driver(sighting, setting):
        yield drivers
    if sighting.has(Flag.LATE):
        yield Blame(late(setting.network), sighting.code)
    elif sighting.has(Flag.IN_REACH) and not drivers:
        yield _in_mapping(sighting, setting)
