"""The memory that the TCG plugins share with the harness. Each structure mirrors one in contrib/plugins/dmagate/."""

import ctypes
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import Structure, c_uint8, c_uint16, c_uint32, c_uint64
from typing import TypeVar

from dmagate.errors import GuestLost
from dmagate.machine.agent import Agent, Sys

WANTED, ARMED = 1, 3
Entries = c_uint64 * 8


def _words(*names: str) -> list[tuple[str, type[c_uint64]]]:
    return [(name, c_uint64) for name in names]


class Range(Structure):
    _fields_ = _words("start", "end", "kind")


Ranges = Range * 64


def ranges(found: Iterable[tuple[int, int, int]]) -> "ctypes.Array[Range]":
    return Ranges(*(Range(*each) for each in found))


class Counts(Structure):
    _fields_ = _words("instructions", "moved", "bounced", "maps", "unmaps", "loans", "bouncing")


class Block(Structure):
    _fields_ = _words("pc", "instructions")


CPUS = 4
Sizes = c_uint64 * 16


class LlcCounts(Structure):
    """By CPU, and then for all devices."""

    _fields_ = (
        ("sizes", Sizes),
        ("reads", Sizes * (CPUS + 1)),
        ("writes", Sizes * (CPUS + 1)),
        ("scattered", Sizes * CPUS),
    )


class IotlbCounts(Structure):
    _fields_ = (("sizes", Sizes), *_words("domain"), ("misses", Sizes * 5))


class CountMemory(Structure):
    _fields_ = (
        *_words("state", "profile"),
        ("map", Entries),
        ("unmap", Entries),
        ("lend", Entries),
        ("code", Ranges),
        ("counts", Counts * CPUS),
        ("llc", LlcCounts),
        ("iotlb", IotlbCounts),
        ("blocks", Block * (1 << 18)),
    )


class Site(Structure):
    _fields_ = _words("pc", "saw_news", "saw_data", "saw_nothing", "updates")


class Event(Structure):
    _fields_ = (
        *((name, c_uint16) for name in ("kind", "size", "site", "earlier_site")),
        ("address", c_uint64),
        ("lender", c_uint32),
        ("flags", c_uint32),
        ("count", c_uint64),
    )


class AuditMemory(Structure):
    _fields_ = (
        *_words("state", "root", "levels", "domain", "pool", "pool_size"),
        *((name, Entries) for name in ("alloc", "free", "map", "unmap", "map_page", "map_phys")),
        ("helpers", Ranges),
        ("builders", Ranges),
        *_words("overflowed", "accesses", "late_unmaps", "nr_sites", "nr_events"),
        ("sites", Site * 0x7FFF),
        ("events", Event * (1 << 18)),
        ("reach", c_uint8 * (5 << 18)),
    )


M = TypeVar("M", CountMemory, AuditMemory)


@contextmanager
def shared(layout: type[M]) -> Iterator[tuple[M, dict[str, int]]]:
    """Yields the memory, and what to give a machine for it."""
    fd = os.memfd_create("plugin")
    try:
        os.ftruncate(fd, ctypes.sizeof(layout))
        yield layout.from_buffer(mmap.mmap(fd, 0)), {"shared": fd}
    finally:
        os.close(fd)


def arm(memory: CountMemory | AuditMemory, agent: Agent) -> None:
    """The plugin looks at its memory when a CPU goes idle, which each call of the agent leads to."""
    memory.state, deadline = WANTED, time.monotonic() + agent.board.limit
    while memory.state != ARMED:
        agent.call(Sys.GETPPID)
        if time.monotonic() > deadline:
            raise GuestLost("the plugin did not start, since the guest never goes idle")
