"""A cache of folders, named by what they were made from and safe to share between runs."""

import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from dmagate.errors import SetupError
from dmagate.host import paths, progress, seals


def root() -> Path:
    if named := os.environ.get("DMAGATE_CACHE"):
        return Path(named).absolute()
    with suppress(RuntimeError):  # an older platformdirs leaves the ~ in instead
        if (usual := user_cache_path("dmagate")).is_absolute():
            return usual
    raise SetupError("this user has no home folder; set DMAGATE_CACHE to a writable folder")


sha256 = seals.sha256


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)


def key(*parts: str | bytes | Path) -> str:
    """Digest strings, and the contents of files and folders, wherever those lie."""
    described: list[object] = []
    for part in parts:
        if isinstance(part, str):
            described.append(part)
        elif isinstance(part, bytes):
            described.append(hashlib.sha256(part).hexdigest())
        elif part.is_dir():
            described.append([(str(file.relative_to(part)), sha256(file)) for file in files_in(part)])
        else:
            described.append(sha256(part))
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


@functools.cache
def harness_key() -> str:
    """A digest of the code that runs a cell."""
    folders = "architectures", "machine", "devices", "guest", "traffic", "rules", "scenarios", "cell"
    return key(*(paths.PACKAGE / name for name in folders))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the right to write `folder`."""
    lock = FileLock(f"{folder}.lock")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except Timeout:
        with progress.step(f"waiting for another run's {folder.parent.name}/{folder.name}"):
            lock.acquire()
    except OSError as error:
        raise SetupError(
            f"cannot write the cache {root()}: {error.strerror}. Set DMAGATE_CACHE to a writable folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


class NotBuilt(SetupError):
    pass


_forbidden: set[str] = set()


@contextmanager
def building_nothing(*kinds: str) -> Iterator[None]:
    """For a command that has to be quick: a missing entry of these kinds raises NotBuilt."""
    _forbidden.update(kinds)
    try:
        yield
    finally:
        _forbidden.clear()


def may_build(kind: str) -> bool:
    return kind not in _forbidden


def entry(kind: str, name: str, make: Callable[[Path], object]) -> Path:
    """Return a cached folder. If it is missing or damaged, `make` fills it, and it appears only when whole."""
    folder = root() / kind / name
    sealed = not kind.startswith("work/")  # a build changes its tree

    def damage() -> str:
        return seals.damage(folder) if sealed and folder.is_dir() else ""

    if folder.is_dir() and not damage():
        return folder
    if found := damage():
        progress.console.print(f"the cache's {kind}/{name} is damaged, and has to be made again: {found}")
    if not may_build(kind):
        raise NotBuilt("QEMU or the reference kernel has not been built yet")
    with locked(folder):
        if not folder.is_dir() or damage():
            partial = folder.with_name(f"{name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                if folder.is_dir():
                    shutil.rmtree(folder)
                folder.unlink(missing_ok=True)
                if sealed:
                    seals.seal(folder, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
