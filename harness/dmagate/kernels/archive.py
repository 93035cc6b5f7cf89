"""Unpacks a kernel package (.deb, .rpm or tar) that nobody has vouched for."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from typing import Any

from dmagate.builds import prebuilt
from dmagate.errors import SetupError, UsageError

MAX_BYTES = 8 << 30
MAX_ENTRIES = 200_000
ARCHIVE_FATAL = -30


class _Payload:
    """The inner archive of a .deb, as a stream."""

    def __init__(self, entry: Any) -> None:
        self._blocks = entry.get_blocks(1 << 16)

    def seekable(self) -> bool:
        return False

    def readinto(self, buffer: Any) -> int:
        try:
            block = next(self._blocks, b"")
        except Exception:  # C calls this, so it cannot raise
            return ARCHIVE_FATAL
        buffer[: len(block)] = block
        return len(block)


def load_library() -> Any:
    """The binding fails on import if the system lacks the library, which only packages need."""
    if folder := prebuilt.part("libarchive"):
        os.environ["LIBARCHIVE"] = str(folder / "libarchive.so")
    try:
        return import_module("libarchive")
    except (OSError, AttributeError, TypeError) as error:
        raise SetupError("libarchive is not installed (Debian package: libarchive13)") from error


def _entries(libarchive: Any, package: Path) -> Iterator[Any]:
    with package.open("rb") as file, libarchive.fd_reader(file.fileno(), block_size=1 << 16) as outer:
        for entry in outer:
            if not outer.format_name.startswith(b"ar"):
                yield entry
            elif str(entry.pathname).startswith("data.tar"):
                with libarchive.stream_reader(_Payload(entry), block_size=1 << 16) as inner:
                    yield from inner


def _admitted(package: Path, entries: Iterable[Any]) -> Iterator[Any]:
    """Sizes come from the headers, so an entry is refused before any of it is written."""
    size = 0
    for count, entry in enumerate(entries):
        size += entry.size or 0
        if size > MAX_BYTES or count > MAX_ENTRIES:
            raise UsageError(f"{package} unpacks to more than {MAX_BYTES >> 30} GiB or {MAX_ENTRIES} files")
        if entry.isfile or entry.issym or entry.islnk:
            yield entry


def unpack(package: Path, into: Path, before: Callable[[str], None] = lambda _: None) -> None:
    """`before` is told each path just before it is written."""

    def announced(entries: Iterable[Any]) -> Iterator[Any]:
        for entry in entries:
            before(os.fsdecode(entry.pathname))
            yield entry

    libarchive, package = load_library(), package.absolute()
    extract = libarchive.extract
    confined = (
        extract.EXTRACT_SECURE_NODOTDOT | extract.EXTRACT_SECURE_SYMLINKS | extract.EXTRACT_SECURE_NOABSOLUTEPATHS
    )
    try:
        with chdir(into):
            entries = announced(_admitted(package, _entries(libarchive, package)))
            extract.extract_entries(entries, confined | extract.EXTRACT_TIME)
    except libarchive.ArchiveError as error:
        if error.errno == errno.ENOSPC:
            raise SetupError(f"cannot unpack {package}: the disk is full") from error
        raise UsageError(
            f"cannot unpack {package} as a kernel package: {error.msg or 'it is truncated or damaged'}"
        ) from error


def unpack_initrd(initrd: Path, suffixes: tuple[str, ...], into: Path) -> None:
    """Take the files with these suffixes, by their names alone. Plain archives may precede a compressed one."""
    libarchive, rest = load_library(), initrd.read_bytes()
    try:
        while rest := rest.lstrip(b"\0"):
            with libarchive.memory_reader(rest) as reader:
                for entry in _admitted(initrd, reader):
                    if entry.isfile and str(entry.pathname).endswith(suffixes):
                        with (into / Path(str(entry.pathname)).name).open("wb") as file:
                            file.writelines(entry.get_blocks())
                rest = rest[reader.bytes_read :] if rest.startswith(b"0707") else b""
    except libarchive.ArchiveError as error:
        raise UsageError(f"cannot unpack the UKI's initrd: {error.msg}. Add the modules with --kernel.") from error
