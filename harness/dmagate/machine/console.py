"""The guest's console: keeps a bounded log, and spots the kernel's bug reports."""

import re
import socket
from contextlib import suppress
from functools import cache
from itertools import takewhile

from dmagate.architectures import X86_64, Architecture
from dmagate.errors import GuestLost
from dmagate.machine.channels import Channel, Switchboard

MAX_LOG = 256 << 10
PANIC = re.compile("Kernel panic - not syncing: (.{1,200})")
MAX_REPORTS, REPORT_LINES = 1000, 120
WIDTH = 200  # of a line that is kept as evidence
EDGE = 1024  # bytes that are searched at each end of a longer line; printk's messages are shorter

# What printk puts before a message: its level, the time, and the task or CPU.
PREFIX = re.compile(rb"(?:<\d{1,3}>|\[ {,5}\d{1,10}\.\d{1,9}\]|\[ {,6}[TC]\d{1,10}\])+ ?")
# How the bug reports of every architecture start. A driver's complaint, an IOMMU fault, a bare panic, and the lockups
# and stalls that a paused guest sees are not reports. Words that other messages hold too count only at the start of
# one (^). The rest count anywhere, because a kernel that prints no prefix may go on from an unfinished line.
# The guest may flood the console, so each repeat has a bound or is tried once.
REPORT_STARTS = (
    # WARN, in its old and its new form. Many harmless messages start with "WARNING: " too.
    rb"WARNING: (?:CPU: \d+ PID: |(?:\[.{1,500}?\] )?\S{1,300}:\d+ at |at \S{1,300}(?: \[.{1,100}?\])?, CPU#)",
    rb"WARNING: kernel stack (?:regs|frame pointer) at ",
    # lockdep
    rb"WARNING: (?:possible (?:circular locking|recursive locking|irq lock inversion)|inconsistent lock state"
    rb"|\S{1,20}-safe -> |suspicious RCU usage|bad (?:unlock balance|contention) detected|chain_key collision"
    rb"|held lock freed|Nested lock was not taken|lock held when returning|.{1,40}/\d+ still has locks held)",
    rb"\[ BUG: Invalid wait context|INFO: trying to register non-static key",
    # BUG, and the checks that borrow the word
    rb"^BUG(?!: (?:soft lockup|workqueue lockup|arch topology))[: ]|^Oops: \d|[Kk]ernel BUG at ",
    rb"BUG: (?:K(?:ASAN|CSAN|FENCE|MSAN): |kernel NULL pointer|unable to handle |Bad (?:page|rss-counter) "
    rb"|sleeping function called|scheduling (?:while atomic|in a non-blocking)|assuming (?:atomic|non migratable)"
    rb"|(?:spinlock|rwlock) .{1,40} on CPU#|MAX_\w{1,30} too low|key \w{1,20} has not been|looking up invalid subclass"
    rb"|workqueue leaked|non-zero pgtables_bytes"
    rb"|using \S{1,60} in preemptible|\w{1,20} stack guard page was hit|mempool element poison)",
    rb"UBSAN: |CFI failure at |(?<!end )Kernel panic - not syncing: (?:stack-protector|corrupted (?:shadow )?stack)",
    # Poison, red zones and leaks
    rb"BUG \S{1,100} \((?:Not tainted|Tainted: )|Slab corruption|pagealloc: (?:single bit error|memory corruption)",
    rb"(?:pool_check_block|dma_pool_alloc) .{1,80} \(corrupted\)",
    rb"kmemleak: (?:\d+ new suspected|Cannot insert|Found object by alias|.{1,40} unknown object at)",
    # These say what is wrong before a WARN or a BUG says where.
    rb"list_(?:add|del) (?:corruption|double add)|refcount_t: |usercopy: Kernel memory ",
    rb"\b\w+: detected buffer overflow|detected buffer overflow in ",
    rb"DMA-API: (?:\S{1,60} \S{1,60}: |exceeded \d+ overlapping)",
    rb"ODEBUG: (?:\w+ .{1,20} \(active state|object \w{1,20} is )",
)
REPORT_END = re.compile(r"---\[ end trace|={50}")  # a sanitizer ends with a rule


def _edges(line: bytes) -> bytes:
    return line if len(line) <= 2 * EDGE else line[:EDGE] + line[-EDGE:]


@cache
def _report_start(oops: bytes) -> re.Pattern[bytes]:
    return re.compile(b"|".join((*REPORT_STARTS, oops)))


def _report(line: bytes, architecture: Architecture) -> str | None:
    for message in PREFIX.split(line):
        if found := _report_start(architecture.oops).search(message):
            return message[found.start() :].lstrip()[:WIDTH].decode(errors="replace")
    return None


def first_report(text: bytes, architecture: Architecture) -> list[str]:
    """The lines of the first bug report in a short text, if it has one."""
    lines = text.splitlines()
    for number, line in enumerate(lines):
        if report := _report(_edges(line), architecture):
            rest = (each.decode(errors="replace")[:WIDTH] for each in lines[number + 1 :][:REPORT_LINES])
            return [report, *takewhile(lambda each: not REPORT_END.search(each), rest)]
    return []


class Console(Channel):
    def __init__(self, board: Switchboard, sock: socket.socket, architecture: Architecture = X86_64) -> None:
        super().__init__(board, sock)
        self.reports: list[str] = []  # the line that starts each, without its prefix
        self.traces: dict[int, list[str]] = {}  # the lines of each so far, by its place in `reports`
        self._architecture = architecture
        self._unfinished: list[list[str]] = []  # of the traces
        self._line = b""
        self._dropped = 0

    def _read(self, line: bytes) -> None:
        shown = line.decode(errors="replace")[:WIDTH]
        for trace in self._unfinished:
            trace.append(shown)
        ended = self._unfinished and REPORT_END.search(shown)
        self._unfinished = [] if ended else [trace for trace in self._unfinished if len(trace) < REPORT_LINES]
        if len(self.reports) < MAX_REPORTS and (report := _report(line, self._architecture)):
            self.traces[len(self.reports)] = trace = [shown if report in shown else report]
            self._unfinished.append(trace)
            self.reports.append(report)

    def feed(self, data: bytes) -> None:
        data = data.replace(b"\r", b"")
        *lines, self._line = map(_edges, (self._line + data).split(b"\n"))
        for line in filter(None, lines):
            self._read(line)

        self.buffer += data
        if (excess := len(self.buffer) - MAX_LOG) > 0:
            del self.buffer[MAX_LOG // 2 : MAX_LOG // 2 + excess]
            self._dropped += excess

    def await_traces(self) -> None:
        """A report ends with a line of its own, or with the guest."""
        with suppress(GuestLost):
            self.board.wait(self, lambda: not self._unfinished or None, 1)

    def text(self) -> str:
        cut = f"\n[dmagate: {self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self.buffer[: MAX_LOG // 2] + cut + self.buffer[MAX_LOG // 2 :]).decode(errors="replace")

    def last_lines(self, count: int = 12) -> list[str]:
        """A panic's reason comes before a long trace, so it is kept too."""
        lines = [line[:WIDTH] for line in self.text().split("\n") if line]
        return [line for line in lines[:-count] if PANIC.search(line)][-1:] + lines[-count:]
