"""The few packets of gdb's remote protocol that stop points need."""

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from dmagate.errors import GuestLost
from dmagate.machine.channels import Channel

PACKET = re.compile(rb"\$([^#]*)#..", re.S)
MAX_STEPS = 100
MAX_WRITE = 2000  # bytes that fit one packet


@dataclass(frozen=True)
class Halt:
    cpu: int
    registers: tuple[int, ...]  # the general ones and the program counter, as gdb numbers them


class Debugger(Channel):
    """Replies go unacknowledged: QEMU takes the start of the next packet as the acknowledgement."""

    def _send(self, request: str) -> None:
        self.write(f"${request}#{sum(request.encode()) % 256:02x}".encode())

    def _take_packet(self) -> str | None:
        if not (match := PACKET.search(self.buffer)):
            return None
        packet, end = match[1].decode(), match.end()
        del self.buffer[:end]
        return packet

    def _reply(self, failure: str = "QEMU's gdbstub did not answer") -> str:
        reply = self.expect(self._take_packet, failure)
        if reply.startswith("W"):
            raise GuestLost("QEMU exited")
        return reply

    def _ask(self, request: str) -> str:
        self._send(request)
        return self._reply()

    def interrupt(self) -> None:
        self.write(b"\x03")
        self._reply()

    def resume(self) -> None:
        """QEMU acknowledges and resumes in one go, so a frame sent after this meets a running guest."""
        self._send("c")
        self.expect(lambda: self.take(1), "QEMU's gdbstub did not answer")

    def step(self) -> None:
        """QEMU also reports a step that a kick from another thread has ended before its instruction.

        The guest would then stop at the same breakpoint again, which could pass for a later stop.
        """
        before = self._ask("g")
        for _ in range(MAX_STEPS):
            self._ask("s")
            if self._ask("g") != before:
                return
        raise GuestLost("the guest does not move on from a stop point")

    def set_breakpoints(self, addresses: Iterable[int], *, on: bool) -> None:
        requests = [f"{'Z' if on else 'z'}0,{address:x},1" for address in addresses]
        for request in requests:
            self._send(request)
        for request in requests:
            if self._reply() != "OK":
                raise GuestLost(f"QEMU's gdbstub refused {request}")

    def wait_for_halt(self, failure: str) -> Halt:
        thread = re.search(r"thread:(?:p\w+\.)?(\w+)", self._reply(failure))
        registers = struct.unpack_from("<33Q", bytes.fromhex(self._ask("g")))
        cpu = int(thread[1], 16) - 1 if thread else 0
        return Halt(cpu, registers)

    def write_physical(self, address: int, data: bytes) -> None:
        """Put bytes into a running guest's memory, which is much quicker than the serial port."""
        pieces = ((address + at, data[at : at + MAX_WRITE]) for at in range(0, len(data), MAX_WRITE))
        writes = [f"M{start:x},{len(piece):x}:{piece.hex()}" for start, piece in pieces]
        self.interrupt()
        for request in ("Qqemu.PhyMemMode:1", *writes, "Qqemu.PhyMemMode:0"):
            if self._ask(request) != "OK":
                raise GuestLost("QEMU's gdbstub refused to write to memory")
        self.resume()

    def read(self, address: int, length: int) -> bytes | None:
        """Read virtual memory, at most 2 KiB."""
        reply = self._ask(f"m{address:x},{length:x}")
        return bytes.fromhex(reply) if len(reply) == 2 * length else None
