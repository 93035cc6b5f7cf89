"""Honest I/O that takes a kernel down as many of its driver's paths as the harness knows."""

import os
from collections.abc import Callable
from contextlib import suppress

from dmagate.architectures.pages import page_size
from dmagate.cell.plan import STRING_MATCH_OPTIONS
from dmagate.cell.trial import RETRIES
from dmagate.devices.nvme import QUEUE_DEPTH
from dmagate.errors import Inconclusive, Mistimed, NotApplicable
from dmagate.guest.disk import Disk, request_size
from dmagate.guest.other import Other
from dmagate.guest.session import INBOX_SIZE
from dmagate.machine.agent import Call, Sys
from dmagate.scenarios.guest import Guest
from dmagate.scenarios.variants import Owner, flows
from dmagate.traffic import inspections
from dmagate.traffic.endpoints import Ports
from dmagate.traffic.flows import Flow
from dmagate.traffic.readers import PERMITTED, Reader

# The first packet on a path is slow, as its code is translated, and may miss a window that later ones meet.
PACKETS = 4
TWICE_AROUND = 600  # buffers, in a ring of 256
READ_PATHS: tuple[tuple[type[Reader], Flow], ...] = (
    (inspections.SocketFilter, Flow()),
    (inspections.Peek, Flow()),
    (inspections.Peek, Flow("tcp")),
    (inspections.Clone, Flow()),
    (inspections.Splice, Flow("tcp")),
    (inspections.Forwarded, Flow()),
)
STRING_PATHS = ((inspections.StringMatch, Flow()), (inspections.Merged, Flow("tcp")))

Look = Callable[[], None]


def _pass(ports: Ports) -> None:
    for _ in range(PACKETS):
        packet = ports.packet()
        ports.link.deliver(packet.frame)
        ports.arrival(packet)


def _read(reader: Reader) -> None:
    done = 0
    for _ in range(RETRIES):
        with suppress(Mistimed):
            with reader.inspected(reader.carrying(PERMITTED)):
                pass
            reader.word()
            if (done := done + 1) == PACKETS:
                return
    raise Inconclusive(f"too few packets took the path of {type(reader).__name__}")


def _network(guest: Guest, look: Look) -> None:
    net, kernel = guest.net, guest.machine.spec.kernel
    with net.buffers_replaced(TWICE_AROUND):
        listener = net.listener(Flow())
        packet = listener.packet()
        with listener.past_firewall(packet):
            look()
        listener.arrival(packet)
    for kind, flow in READ_PATHS + STRING_PATHS * (not kernel.lacks(STRING_MATCH_OPTIONS)):
        with suppress(NotApplicable):
            _read(net.reader(kind, flow))
    for memory in (guest.page(Owner.USER), guest.cached_file()):
        memory.plant()
        with memory.lent():
            pass
    for flow in (variant.value for variant in flows() if variant.value.family in net.link.families):
        _pass(net.listener(flow))
        _pass(net.router(flow))
        _read(reader := net.reader(Reader, flow))
        if flow.protocol == "tcp":
            guest.agent.call(Sys.WRITE, reader.fd, guest.inbox, page_size())


def _disk(guest: Guest, disk: Disk, look: Look) -> None:
    with guest.page(Owner.USER).lent(write=True):
        look()
    for length in (512, page_size(), request_size(), INBOX_SIZE) * PACKETS:
        guest.agent.run(*disk.sending(guest.inbox, length), *disk.receiving(guest.inbox, length))
    cached = disk.open_file()
    for _ in range(PACKETS):
        disk.write_together(4)
        guest.agent.call(Sys.FADVISE, cached, 0, 0, os.POSIX_FADV_DONTNEED)
        guest.agent.run(*[Call(Sys.PREAD, cached, guest.inbox, INBOX_SIZE, 0)] * 2)
    for _ in range(QUEUE_DEPTH // 200 + 1):
        guest.agent.run(*disk.receiving(guest.inbox, page_size()) * 200)


def exercise(guest: Guest, look: Look = lambda: None, bound: Look = lambda: None) -> None:
    """Bind an unbound device, use it, and unbind it.

    `bound` is called before the device is used. `look` is called once, with the guest stopped amid I/O.
    """
    guest.driver.bind()
    bound()
    if isinstance(guest.driver, Disk):
        _disk(guest, guest.driver, look)
    elif isinstance(guest.driver, Other):
        guest.driver.check()
        with guest.stopped():
            look()
    else:
        _network(guest, look)
    guest.driver.unbind()
