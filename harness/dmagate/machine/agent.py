"""Makes system calls in the guest. guest-kernel/agent/agent.c describes the protocol."""

import os
import socket
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dmagate.architectures import X86_64, Architecture
from dmagate.architectures.calls import Sys as Sys
from dmagate.errors import GuestLost, Inconclusive
from dmagate.machine.channels import Channel, Switchboard

GREETING = b"dmagate\n"


@dataclass(frozen=True)
class Out:
    """A buffer that comes back: all of it, or if `trimmed` as many bytes as the call's result."""

    size: int
    initial: bytes = b""
    trimmed: bool = False


Argument = int | bytes | str | Out


class Call:
    """A system call for the guest's agent to make."""

    def __init__(self, number: Sys, *arguments: Argument, may_fail: bool = False) -> None:
        self.number, self.arguments, self.may_fail = number, arguments, may_fail

    def require(self, reply: "Reply") -> None:
        if reply.value < 0 and not self.may_fail:
            raise Inconclusive(f"{self.number.name.lower()} failed in the guest: {os.strerror(-reply.value)}")

    def encode(self, architecture: Architecture = X86_64) -> bytes:
        number, arguments = architecture.system_call(self.number, self.arguments)
        return struct.pack("<HB", number, len(arguments)) + b"".join(map(_encode, arguments))


def repeated(calls: Sequence[Call], times: int) -> list[Call]:
    """The start of a batch in which the calls are made so many times."""
    return [*calls, Call(Sys.REPEAT, times - 1)]


def _encode(argument: Argument) -> bytes:
    if isinstance(argument, int):
        small = -(1 << 31) <= argument < 1 << 31
        return struct.pack("<Bi", 0, argument) if small else struct.pack("<BQ", 1, argument)
    if not isinstance(argument, Out):
        argument = Out(0, argument.encode() if isinstance(argument, str) else argument)
    return struct.pack("<BHH", 2 + argument.trimmed, len(argument.initial), argument.size) + argument.initial


@dataclass(frozen=True)
class Reply:
    value: int  # or -errno
    buffers: tuple[bytes, ...]


def replies_to(calls: Sequence[Call], read: Callable[[int], bytes]) -> list[Reply]:
    replies = []
    for call in calls:
        (value,) = struct.unpack("<q", read(8))
        outs = [argument for argument in call.arguments if isinstance(argument, Out)]
        sizes = [max(0, min(out.size, value)) if out.trimmed else out.size for out in outs]
        replies.append(Reply(value, tuple(map(read, sizes))))
    return replies


class Agent(Channel):
    def __init__(self, board: Switchboard, sock: socket.socket, architecture: Architecture) -> None:
        super().__init__(board, sock)
        self._architecture = architecture
        self._unanswered = 0  # batches of calls

    def await_greeting(self, limit: float) -> None:
        if self.expect(lambda: self.take(len(GREETING)), "the guest did not boot", limit) != GREETING:
            raise GuestLost("something other than the agent writes to the second serial port")

    def submit(self, calls: Sequence[Call]) -> None:
        self._unanswered += 1
        self.write(bytes([len(calls)]) + b"".join(call.encode(self._architecture) for call in calls))

    def collect(self, calls: Sequence[Call], limit: float | None = None) -> list[Reply]:
        def read(count: int) -> bytes:
            return self.expect(lambda: self.take(count), "the guest did not answer", limit)

        replies = replies_to(calls, read)
        self._unanswered -= 1
        for call, reply in zip(calls, replies, strict=True):
            call.require(reply)
        return replies

    def run(self, *calls: Call, limit: float | None = None) -> list[Reply]:
        self.submit(calls)
        return self.collect(calls, limit)

    def call(self, number: Sys, *arguments: Argument, may_fail: bool = False) -> int:
        return self.run(Call(number, *arguments, may_fail=may_fail))[0].value

    def await_user_space(self) -> None:
        """Wait until the kernel has finished an interrupt's work. That cannot be told while the agent is busy."""
        if not self._unanswered:
            self.call(Sys.GETPPID)

    def try_shell(self, script: str, limit: float | None = None) -> tuple[int, str]:
        """Return the script's wait status, and the first 64 KiB of its output."""
        call = Call(Sys.SHELL, f"exec 2>&1\n{script}", Out(0xFFFF, trimmed=True), 0xFFFF, Out(4))
        output, status = self.run(call, limit=limit)[0].buffers
        return int.from_bytes(status, "little"), output.decode(errors="replace")

    def shell(self, script: str, limit: float | None = None) -> str:
        status, output = self.try_shell(f"set -e\n{script}", limit)
        if status:
            raise Inconclusive(f"a command failed in the guest: {output.strip()[-300:] or script[:300]}")
        return output

    def read_file(self, path: str) -> str | None:
        fd = self.call(Sys.OPEN, path, os.O_RDONLY, may_fail=True)
        if fd < 0:
            return None
        reply = self.run(Call(Sys.READ, fd, Out(4096, trimmed=True), 4096), Call(Sys.CLOSE, fd))[0]
        return reply.buffers[0].decode(errors="replace").strip()

    def write_file(self, path: str, text: str) -> None:
        fd = self.call(Sys.OPEN, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        self.run(Call(Sys.WRITE, fd, text, len(text.encode())), Call(Sys.CLOSE, fd))
