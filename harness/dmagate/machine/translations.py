"""The file in which every QEMU of this cache keeps the code that it has translated, so that the next need not.

malicious-nic/qemu/tcg/store.c has its format, and says why that changes nothing for a guest.
"""

import os
import tempfile
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from dmagate.errors import UsageError
from dmagate.host import cache

VARIABLE = "DMAGATE_TRANSLATIONS"
SIZE = 256 << 20
NEARLY_FULL = SIZE - (4 << 20)


class Use(StrEnum):
    ON = "on"
    OFF = "off"
    CHECK = "check"  # QEMU translates each block all the same, and aborts if the file has other code for it


def use() -> Use:
    try:
        return Use(os.environ.get(VARIABLE) or Use.ON)
    except ValueError:
        raise UsageError(f"{VARIABLE} takes {', '.join(Use)}, and not '{os.environ[VARIABLE]}'") from None


def path() -> Path:
    return cache.root() / "translations" / "1"


def option(file: str) -> str:
    """For -accel."""
    return f"{'checked-store' if use() is Use.CHECK else 'store'}={file}"


def _if_usable(file: Path) -> int | None:
    try:
        fd = os.open(file, os.O_RDWR)
    except FileNotFoundError:
        return None
    status = os.fstat(fd)
    # QEMU writes through a mapping, and would be killed if a hole in the file then met a full disk.
    if status.st_size == SIZE and int.from_bytes(os.pread(fd, 8, 0), "little") < NEARLY_FULL:
        with suppress(OSError):
            if status.st_blocks * 512 < SIZE:
                os.posix_fallocate(fd, 0, SIZE)
            return fd
    os.close(fd)
    return None


def opened() -> int | None:
    """A descriptor, unless the cache cannot be written. A full file is replaced; a QEMU that has it open keeps it."""
    if use() is Use.OFF:
        return None
    file = path()
    with suppress(OSError):
        if (fd := _if_usable(file)) is not None:
            return fd
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder, Path(folder, "new").open("w+b") as new:
            os.posix_fallocate(new.fileno(), 0, SIZE)
            Path(new.name).rename(file)
            return os.dup(new.fileno())
    return None
