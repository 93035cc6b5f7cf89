"""Notices damage to a cached folder. Its seal, a file beside it, lists what each of its files held."""

import hashlib
import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from dmagate.errors import SetupError
from dmagate.host.files import write_atomically

SETTLED = 50_000_000  # nanoseconds; a second write this soon may leave a file's times as they are


class Mark(NamedTuple):
    content: str
    stamp: str  # while this stays the same, the file is not read again


_SEAL = TypeAdapter(dict[str, Mark])


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _mark(path: str, earlier: Mark | None = None) -> Mark:
    status = os.lstat(path)
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    if earlier and earlier.stamp == stamp:
        return earlier
    stamp *= time.time_ns() - status.st_ctime_ns > SETTLED
    if stat.S_ISREG(status.st_mode):
        return Mark(sha256(Path(path)) + (" executable" if status.st_mode & stat.S_IXUSR else ""), stamp)
    return Mark(f"link {Path(path).readlink()!a}" if stat.S_ISLNK(status.st_mode) else "special", stamp)


def _file(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.seal")


def seal(folder: Path, content: Path) -> None:
    """Record that `folder` is to hold what `content` does."""
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(content) for name in names)
    # JSON has no room for a name that is not UTF-8, and Latin-1 spells any bytes.
    marks = {os.fsencode(path.removeprefix(f"{content}/")).decode("latin-1"): _mark(path) for path in paths}
    write_atomically(_file(folder), _SEAL.dump_json(marks))


def damage(folder: Path) -> str:
    """What is wrong with the folder, or nothing. One that has no seal yet is sealed as it is."""
    try:
        marks = _SEAL.validate_json(_file(folder).read_bytes())
    except FileNotFoundError:
        with suppress(SetupError):  # a read-only cache
            seal(folder, folder)
        return ""
    except ValidationError:
        return "its seal cannot be read"
    now = {}
    for name, mark in marks.items():
        try:
            now[name] = _mark(f"{folder}/{os.fsdecode(name.encode('latin-1', 'replace'))}", mark)
        except OSError as error:
            return f"{name!r}: {error.strerror}"
        if now[name].content != mark.content:
            return f"{name!r} has changed"
    if now != marks:
        with suppress(SetupError):
            write_atomically(_file(folder), _SEAL.dump_json(now))
    return ""
