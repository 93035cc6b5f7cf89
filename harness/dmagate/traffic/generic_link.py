"""The interface of a NIC whose rings are not known."""

import errno
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dmagate.devices.generic_nic import GenericNic
from dmagate.devices.span import cut
from dmagate.errors import Inconclusive, NotApplicable
from dmagate.guest.session import fill
from dmagate.machine.agent import Call, Sys
from dmagate.machine.clock import sleeps_skipped
from dmagate.traffic.link import Link

SIOCETHTOOL, SIOCSIFMTU, ETHTOOL_GRINGPARAM = 0x8946, 0x8922, 0x10
ETHTOOL_GFLAGS, ETHTOOL_SFLAGS, ETH_FLAG_LRO = 0x25, 0x26, 1 << 15
VALUE = struct.Struct("<2I")  # the command, and its data
RING_PARAMETERS = struct.Struct("<I16xI12x")  # the command, and rx_pending
USUAL_RING = 256  # also for a smaller one, whose few new buffers might all miss the memory that held a secret


class GenericLink(Link):
    device: GenericNic
    _learnt = False

    def start(self) -> None:
        super().start()
        if not self._learnt:
            self._learn()
            self._learnt = True

    def _learn(self) -> None:
        nic, mark = self.device, self.device.mark()
        self.await_quiet()
        if not nic.written(mark):
            raise Inconclusive(f"{self.table.name} receives by no DMA that passes the IOMMU, so it cannot be judged")
        frame = self.path(4).ignored()[: -len(canary := self.session.canary())] + canary
        mark = self._mark_before_interrupt()

        def landed(_: object) -> bool:
            return sum(span.length for span in nic.written(mark)) >= len(frame)

        with self.session.stops.at(self.table.interrupts, by=lambda: self.deliver(frame), when=landed):
            nic.learn(mark, frame)

    def _ask(self, command: int, value: int) -> int:
        agent = self.session.agent
        fd = agent.call(Sys.SOCKET, socket.AF_INET, socket.SOCK_DGRAM, 0)
        ask = Call(Sys.IOCTL, fd, command, struct.pack("<16sQ16x", self.slot.id.encode(), value), may_fail=True)
        return agent.run(ask, Call(Sys.CLOSE, fd))[0].value

    def _ethtool(self, layout: struct.Struct, command: int, value: int = 0) -> int:
        """Returns the value as the driver leaves it."""
        inbox = self.session.inbox
        self.session.agent.run(fill(inbox, layout.size, layout.pack(command, value)))
        self._ask(SIOCETHTOOL, inbox)
        return int(layout.unpack(self.session.read_own(inbox, layout.size))[1])

    def ring_size(self) -> int:
        return max(self._ethtool(RING_PARAMETERS, ETHTOOL_GRINGPARAM), USUAL_RING)

    def _raise_mtu(self, *choices: int) -> None:
        # Linux turns LRO off in a guest that forwards, and vmxnet3 then spreads no frame over several buffers.
        self._ethtool(VALUE, ETHTOOL_SFLAGS, self._ethtool(VALUE, ETHTOOL_GFLAGS) | ETH_FLAG_LRO)
        for mtu in choices:
            with sleeps_skipped(self.session.machine):
                error = -self._ask(SIOCSIFMTU, mtu)
            if not error:
                self.mtu = mtu
                return self.await_traffic()
        if error != errno.EINVAL:
            raise Inconclusive(f"the MTU of {self.table.name} could not be set: {os.strerror(error)}")
        raise NotApplicable(f"the driver of {self.table.name} takes no MTU of {mtu}")

    def _require_room(self, length: int) -> None:
        """A model may be unable to spread a frame over several buffers, whatever its driver allows."""
        mark = self.device.mark()
        self.deliver(self.path(4).ignored().ljust(length, b"\0"))
        self.await_quiet()
        if not self.device.frame_since(mark, length):
            raise NotApplicable(f"QEMU's model of {self.table.name} does not receive a frame of {length} bytes")

    def set_mtu(self, mtu: int, enough: int | None = None) -> None:
        if mtu > self.mtu:
            self._raise_mtu(mtu, max(enough or mtu, self.mtu))
        else:
            super().set_mtu(mtu)
        if enough and enough > Link.mtu:
            self._require_room(enough)

    def await_quiet(self) -> None:
        """A model whose ring is full may drop the ping, where others hold it back."""
        self._ping(4, time.monotonic() + self.session.machine.spec.limits.step)

    @contextmanager
    def racing(self, frame: bytes, offset: int, data: bytes, period: float) -> Iterator[None]:
        """The frame's place is known only once it has landed, so the guest is paused there, and again for the write."""
        debugger = self.session.machine.debugger
        with self.receiving(frame) as buffers:
            pass
        time.sleep(period)
        debugger.interrupt()
        self.device.change_late(buffers, offset, data)
        debugger.resume()
        yield

    def deliver_short(self, frame: bytes, written: int) -> None:
        """The honest model writes the whole frame, so the device puts back what the rest of it has replaced."""
        before = self.device.likely_buffers()
        with self.receiving(frame) as buffers:
            self.device.take_back(cut(buffers, written, len(frame) - written), before)
