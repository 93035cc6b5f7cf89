"""Talks to guest-kernel/canary, the part of the agent that puts canaries in kernel memory.

It is no loadable module. It has QEMU call the kernel's functions, which kallsyms gives.
"""

import errno
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from dmagate.errors import Inconclusive, Missing, Piece
from dmagate.guest.session import Session
from dmagate.guest.stops import MARKER_POINTS
from dmagate.guest.symbols import Symbols, is_whole
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.spec import DUT, SPARE, Slot

START = 0xDB00
REQUEST = struct.Struct("<2I16s3Q")
ENTRY = "null_lseek"  # where QEMU takes the agent's requests. Only a pointer leads to it, so LTO cannot inline it.

# As `struct functions` in guest-kernel/canary/canary.h. Each has its names in other versions of Linux.
# Those come first, since its own may there be that of an inline function, of which a compiler has left a copy.
FUNCTIONS: dict[str, Sequence[str]] = {
    "get_free_pages": ["__get_free_pages", "get_free_pages_noprof"],
    **dict.fromkeys(("free_pages", "kmemdup_nul", "kfree", "sg_init_one", "snprintf"), ()),
    "devm_add_action": ["__devm_add_action"],
    **dict.fromkeys(("kfree_link", "msleep"), ()),
    "getppid": (),  # the stop point
    **dict.fromkeys(("pci_get_domain_bus_and_slot", "pci_get_device", "pci_dev_put", "pci_dev_driver"), ()),
    "pci_register_driver": ["__pci_register_driver"],
    **dict.fromkeys(("dma_set_mask", "dma_set_coherent_mask"), ()),
    **dict.fromkeys(("dma_map_page_attrs", "dma_unmap_page_attrs", "dma_map_resource", "dma_unmap_resource"), ()),
    **dict.fromkeys(("dma_map_sg_attrs", "dma_unmap_sg_attrs"), ()),
    **{
        f"dma_sync_{kind}_for_{owner}": [f"__dma_sync_{kind}_for_{owner}"]
        for kind in ("single", "sg")
        for owner in ("cpu", "device")
    },
    **dict.fromkeys(("dma_alloc_attrs", "dma_free_attrs", "dma_alloc_pages", "dma_free_pages"), ()),
    **dict.fromkeys(("dma_alloc_noncontiguous", "dma_free_noncontiguous"), ()),
    "dma_pool_create": ["dma_pool_create_node"],
    **dict.fromkeys(("dma_pool_destroy", "dma_pool_alloc", "dma_pool_free"), ()),
    "debug_dma_mapping_error": (),
    "iommu_dma_map_resource": ["iommu_dma_map_phys"],
}
OPTIONAL = {"debug_dma_mapping_error", "iommu_dma_map_resource"}
UNKNOWN = "use a dmagate that knows this version of Linux"


class Command(IntEnum):
    """What the canary module can do."""

    DESCRIBE = 0xDC00
    FILL = auto()
    COUNT = auto()
    MAP = auto()
    UNMAP = auto()
    UNMAP_AT_UNBIND = auto()
    POOL_ALLOC = auto()
    POOL_FREE = auto()
    POOL_DESTROY = auto()


class Object(IntEnum):
    """One of the canary module's objects."""

    PAGE = 0
    BUFFER = 1
    NEIGHBOUR = 2


@dataclass(frozen=True)
class Answer:
    """The result of a command, and the addresses of its object."""

    value: int
    address: int
    physical: int
    dma: int


def address_of(function: str, symbols: Symbols) -> int:
    """A copy that the compiler has specialised takes other arguments, and so does not count."""
    for name in (*FUNCTIONS.get(function, ()), function):
        found = {each.start for each in symbols.named(name) if not each.module and is_whole(each.label)}
        if len(found) == 1:
            return found.pop()
    if function in OPTIONAL:
        return 0
    raise Missing(Piece.MODULE, f"the canary module calls {function}, which is not in kallsyms just once; {UNKNOWN}")


def _bus_id(slot: Slot) -> int:
    _, bus, device, function = (int(part, 16) for part in slot.pci_address.replace(".", ":").split(":"))
    return bus << 8 | device << 3 | function


class CanaryModule:
    """Maps canaries in kernel memory for the device."""

    def __init__(self, session: Session) -> None:
        self._agent, symbols = session.agent, session.stops.symbols
        addresses = [
            min(session.stops.entries(MARKER_POINTS)) if name == "getppid" else address_of(name, symbols)
            for name in FUNCTIONS
        ]
        entry = address_of(ENTRY, symbols)
        with session.stopped():
            session.machine.monitor.command("proxy-start", address=entry)
        start = struct.pack(f"<2Q{len(addresses)}Q", _bus_id(DUT), _bus_id(SPARE), *addresses)
        error = -self._agent.call(Sys.CANARY, START, start, may_fail=True)
        if error == errno.EPROTO:
            raise Inconclusive(f"the kernel's flags or structures are not as the canary module expects; {UNKNOWN}")
        if error:
            raise Inconclusive(f"the canary module did not start: {os.strerror(error)}")

    def call(self, command: Command, of: Object = Object.PAGE, *, write: bool = False, pattern: bytes = b"") -> Call:
        return Call(Sys.CANARY, command, Out(REQUEST.size, REQUEST.pack(of, write, pattern, 0, 0, 0)))

    def run(self, command: Command, of: Object = Object.PAGE, *, write: bool = False, pattern: bytes = b"") -> Answer:
        [reply] = self._agent.run(self.call(command, of, write=write, pattern=pattern))
        return Answer(reply.value, *REQUEST.unpack(reply.buffers[0])[3:])
