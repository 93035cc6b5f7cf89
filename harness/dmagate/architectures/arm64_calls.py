"""Translates system calls from x86-64's form to arm64's (include/uapi/asm-generic/unistd.h)."""

import struct
from collections.abc import Sequence

from dmagate.architectures.base import T
from dmagate.architectures.calls import Sys
from dmagate.errors import Inconclusive

NUMBERS: dict[int, int] = {
    Sys.READ: 63,
    Sys.WRITE: 64,
    Sys.OPEN: 56,  # openat
    Sys.CLOSE: 57,
    Sys.POLL: 73,  # ppoll
    Sys.MMAP: 222,
    Sys.MUNMAP: 215,
    Sys.IOCTL: 29,
    Sys.PREAD: 67,
    Sys.PWRITE: 68,
    Sys.PIPE: 59,  # pipe2, whose flags are 0 like every argument that is not sent
    Sys.MREMAP: 216,
    Sys.NANOSLEEP: 101,
    Sys.SENDFILE: 71,
    Sys.SOCKET: 198,
    Sys.CONNECT: 203,
    Sys.ACCEPT: 202,
    Sys.SENDTO: 206,
    Sys.RECVFROM: 207,
    Sys.SENDMSG: 211,
    Sys.RECVMSG: 212,
    Sys.BIND: 200,
    Sys.LISTEN: 201,
    Sys.SETSOCKOPT: 208,
    Sys.KILL: 129,
    Sys.FCNTL: 25,
    Sys.FDATASYNC: 83,
    Sys.GETPPID: 173,
    Sys.REBOOT: 142,
    Sys.SCHED_SETAFFINITY: 122,
    Sys.FADVISE: 223,
    Sys.EXIT_GROUP: 94,
    Sys.SPLICE: 76,
    Sys.TEE: 77,
    Sys.FALLOCATE: 47,
    Sys.PREADV: 69,
    Sys.PWRITEV: 70,
    Sys.FINIT_MODULE: 273,
}
AT_FDCWD, F_SETFL = -100, 4
# O_DIRECT, O_LARGEFILE, O_DIRECTORY and O_NOFOLLOW
OPEN_FLAGS = {0o40000: 0o200000, 0o100000: 0o400000, 0o200000: 0o40000, 0o400000: 0o100000}


def _flags(flags: int) -> int:
    return flags & ~sum(OPEN_FLAGS) | sum(ours for theirs, ours in OPEN_FLAGS.items() if flags & theirs)


def translate(number: int, arguments: Sequence[T]) -> tuple[int, Sequence[T | int | bytes]]:
    if number >= Sys.SHELL:
        return number, arguments
    if number not in NUMBERS:
        raise Inconclusive(f"system call {number} is not one of `Sys`, so its number on arm64 is not known")
    changed: Sequence[T | int | bytes] = arguments
    match number, arguments:
        case Sys.OPEN, [path, int(flags), *mode]:
            changed = [AT_FDCWD, path, _flags(flags), *mode]
        case Sys.OPEN, _:
            changed = [AT_FDCWD, *arguments]
        case Sys.FCNTL, [fd, command, int(flags)] if command == F_SETFL:
            changed = [fd, command, _flags(flags)]
        case Sys.POLL, [fds, count, int(ms)]:
            changed = [fds, count, 0 if ms < 0 else struct.pack("<2q", *divmod(ms * 10**6, 10**9))]
    return NUMBERS[number], changed
