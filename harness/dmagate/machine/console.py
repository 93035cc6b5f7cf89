"""The guest's console: keeps a bounded log, and spots the kernel's bug reports."""

import re
import socket

from dmagate.architectures import X86_64, Architecture
from dmagate.machine.channels import Channel, Switchboard

MAX_LOG = 256 << 10
PANIC = re.compile("Kernel panic - not syncing: (.{1,200})")
# A driver's complaint, an IOMMU fault and a bare panic are not reports.
REPORT = (
    rb"^(?:<\d+>)?(?:\[[^\]\n]*\] ?)*((?:BUG[: ]|kernel BUG at|Oops|WARNING: |UBSAN:|%b"
    rb"|CFI failure at|Slab corruption|pagealloc: (?:single bit error|memory corruption)"
    rb"|Kernel panic - not syncing: (?:stack-protector|corrupted stack end)).*)"
)


class Console(Channel):
    def __init__(self, board: Switchboard, sock: socket.socket, architecture: Architecture = X86_64) -> None:
        super().__init__(board, sock)
        self.report_start = re.compile(REPORT % architecture.oops, re.M)
        self.reports: list[str] = []
        self._line = b""
        self._dropped = 0

    def feed(self, data: bytes) -> None:
        data = data.replace(b"\r", b"")
        whole, _, rest = (self._line + data).rpartition(b"\n")
        self._line = rest[:1024]
        self.reports += [match[:200].decode(errors="replace") for match in self.report_start.findall(whole)]
        del self.reports[1000:]

        self.buffer += data
        if (excess := len(self.buffer) - MAX_LOG) > 0:
            del self.buffer[MAX_LOG // 2 : MAX_LOG // 2 + excess]
            self._dropped += excess

    def text(self) -> str:
        cut = f"\n[dmagate: {self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self.buffer[: MAX_LOG // 2] + cut + self.buffer[MAX_LOG // 2 :]).decode(errors="replace")

    def last_lines(self, count: int = 12) -> list[str]:
        """A panic's reason comes before a long trace, so it is kept too."""
        lines = [line[:200] for line in self.text().split("\n") if line]
        return [line for line in lines[:-count] if PANIC.search(line)][-1:] + lines[-count:]
