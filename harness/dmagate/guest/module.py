"""Talks to guest-kernel/canary, the module that puts canaries in kernel memory."""

import errno
import os
import struct
from dataclasses import dataclass
from enum import IntEnum, auto

from dmagate.builds.canary import MODULE
from dmagate.errors import Inconclusive, Missing, Piece
from dmagate.guest.session import Session
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.spec import DUT

REQUEST = struct.Struct("<2I16s3Q")
UNBINDING_POINTS, UNBOUND_POINTS = ("canary_unbinding",), ("canary_unbound",)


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


class CanaryModule:
    """The kernel module that maps canaries for the device."""

    def __init__(self, session: Session) -> None:
        self._agent = agent = session.agent
        if not session.machine.spec.kernel.canary:
            raise Missing(Piece.MODULE, f"needs the canary module: {session.machine.spec.kernel.why_no_canary}")
        file = agent.call(Sys.OPEN, f"/modules/{MODULE}", os.O_RDONLY)
        error = -agent.call(Sys.FINIT_MODULE, file, f"device={DUT.pci_address}", 0, may_fail=True)
        agent.call(Sys.CLOSE, file)
        if error in (errno.EKEYREJECTED, errno.ENOKEY, errno.EPERM):
            cause = "the kernel is locked down, or takes only signed modules; boot it without that"
            raise Missing(Piece.MODULE, f"needs the canary module: {cause}")
        if error:
            raise Inconclusive(f"the canary module did not load: {os.strerror(error)}")
        self._fd = agent.call(Sys.OPEN, "/dev/dmagate-canary", os.O_RDWR)
        session.stops.forget()

    def call(self, command: Command, of: Object = Object.PAGE, *, write: bool = False, pattern: bytes = b"") -> Call:
        return Call(Sys.IOCTL, self._fd, command, Out(REQUEST.size, REQUEST.pack(of, write, pattern, 0, 0, 0)))

    def run(self, command: Command, of: Object = Object.PAGE, *, write: bool = False, pattern: bytes = b"") -> Answer:
        [reply] = self._agent.run(self.call(command, of, write=write, pattern=pattern))
        return Answer(reply.value, *REQUEST.unpack(reply.buffers[0])[3:])
