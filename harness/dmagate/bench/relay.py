"""The wire between two guests, on which they take turns.

What a packet costs depends on how many share its interrupt, and on a free-running wire the host's scheduler
decides that. Here a guest gets one burst of each stream, running after each until it has nothing left to do.
Then it is the other's turn.
The measured guest's clock moves one step a turn, so its timers do not depend on the host either.
"""

import os
import struct
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress

from dmagate.bench.segments import is_bare_ack, merge, tcp_payload
from dmagate.errors import GuestLost, Inconclusive, Mistimed
from dmagate.machine.spec import DUT
from dmagate.machine.vm import Machine

BURST = 66 << 10  # 64 KiB of payload with its headers, as a NIC with LRO would deliver
GLANCE = 0.0007  # seconds
STEP = 150_000  # nanoseconds; more than e1000e's shortest interrupt delay


def _state_of(thread: str) -> bytes:
    fd = os.open(f"{thread}/stat", os.O_RDONLY)  # pathlib would double the cost of a turn
    try:
        return os.read(fd, 64).rpartition(b") ")[2][:1]
    finally:
        os.close(fd)


def is_asleep(pid: int) -> bool:
    """A thread counts as running from the moment that it is woken, however busy the host is.

    One may wake another while they are looked at, so look twice. The CPUs' are among the last.
    """
    with suppress(FileNotFoundError, ProcessLookupError):
        threads = [entry.path for entry in os.scandir(f"/proc/{pid}/task")]
        return all(_state_of(thread) == b"S" for thread in threads[::-1] + threads)
    return False


def falls_quiet(machine: Machine, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        asleep, spoke = is_asleep(machine.process.pid), False
        while machine.board.drain() and time.monotonic() < deadline:
            spoke = True
        if machine.agent.closed:
            raise GuestLost("QEMU exited")
        if asleep and not spoke:
            return True
        if not asleep:
            time.sleep(GLANCE)  # waiting on the sockets would cost QEMU a wake-up for each frame
    return False


def await_quiet(machine: Machine) -> None:
    if not falls_quiet(machine, machine.spec.limits.step):
        raise GuestLost(f"the guest did not go idle within {machine.spec.limits.step:g} s")


class Relay:
    def __init__(self, measured: Machine, peer: Machine) -> None:
        self._measured = measured
        self._ways = [(measured, peer), (peer, measured)]
        # By receiver, then by wire and ports. Streams that shared a burst would fall into step by chance.
        self._waiting = {machine: defaultdict[tuple[str, bytes], deque[bytes]](deque) for machine in (measured, peer)}
        self.burst = BURST
        self.merged = 0  # if set, segments are merged up to this payload, and a burst ends with a full one
        self.bytes = self.packets = 0  # of TCP payload, that the measured guest has sent or been given
        self.own = Counter[str](own_payload=0, own_packets=0, own_received=0)  # the same, on the device under test
        self.busy_ports = set[int]()  # of the streams that have sent a full segment

    def _burst(self, waiting: deque[bytes]) -> list[bytes]:
        burst, size = list[bytes](), 0
        if self.merged:
            merge(waiting, self.merged)
        while waiting and (size := size + len(waiting[0])) <= self.burst:
            # How many a peer sends depends on its clock, and the last says all that the others do.
            if burst and is_bare_ack(burst[-1]) and is_bare_ack(waiting[0]):
                burst.pop()
            burst.append(waiting.popleft())
            if self.merged and tcp_payload(burst[-1]) == self.merged:
                break
        return burst

    def _count(self, wire: str, burst: list[bytes], *, received: bool) -> None:
        payloads = [payload for frame in burst if (payload := tcp_payload(frame))]
        self.busy_ports.update(*(struct.unpack_from(">2H", frame, 34) for frame in burst if len(frame) > 1400))
        self.bytes += sum(payloads)
        self.packets += len(payloads)
        if wire == DUT.id:
            self.own.update(own_payload=sum(payloads), own_packets=len(payloads))
            self.own.update(own_received=sum(payloads) if received else 0)

    def _wait(self, machine: Machine, *, starting: bool) -> None:
        """A program that is starting may spin until its peer answers, and a driver until the clock moves."""
        if not falls_quiet(machine, 0.03 if starting else 1) and not starting:
            raise Mistimed("the guest does not go idle while its clock is held")

    def _turn(self, *, starting: bool) -> bool:
        """Return whether any frame passed."""
        passed = False
        self._wait(self._measured, starting=starting)
        for sender, receiver in self._ways:
            sender.board.drain()
            for name, wire in sender.wires.items():
                sent = list(iter(wire.next_frame, None))
                self._count(name, sent if sender is self._measured else [], received=False)
                for frame in sent:
                    self._waiting[receiver][name, frame[34:38]].append(frame)
            for (name, _), waiting in sorted(self._waiting[receiver].items()):
                if burst := self._burst(waiting):
                    self._count(name, burst if receiver is self._measured else [], received=True)
                    receiver.wires[name].send(*burst)
                    self._wait(receiver, starting=starting)
                    passed = True
        return passed

    def carry(self, amount: int, *, starting: bool) -> None:
        """Pass this much more payload. While programs are `starting` the clock runs."""
        goal, measured = self.bytes + amount, self._measured
        moved, limit = time.monotonic(), measured.spec.limits.step
        while (before := self.bytes) < goal:
            if not starting:
                measured.monitor.command("clock-step", nanoseconds=STEP)
            self._turn(starting=starting)
            if self.bytes > before:
                moved = time.monotonic()
            elif time.monotonic() - moved > limit:
                raise Inconclusive(f"no payload passed between the guests for {limit:g} s")

    def finish(self) -> None:
        """Pass all that ended programs left. A connection that missed its reset would send again in a later sample."""
        deadline = time.monotonic() + self._measured.spec.limits.step
        for machine in self._waiting:
            await_quiet(machine)
        while self._turn(starting=True):
            if time.monotonic() > deadline:
                raise Inconclusive("a stream did not end")
