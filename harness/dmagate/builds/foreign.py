"""Debian's packages for another architecture than the host's. None is installed, and dpkg is not told of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.errors import SetupError
from dmagate.host import cache, commands, progress
from dmagate.sources import debian

SUITE = "bookworm"


@contextmanager
def _apt(architecture: Architecture, suite: str, into: Path) -> Iterator[Callable[..., str]]:
    name = architecture.debian
    with debian._apt(into, f"deb [arch={name} signed-by={debian.KEYRING}] {debian.mirror()} {suite} main\n") as apt:
        yield partial(apt, f"-oAPT::Architecture={name}", f"-oAPT::Architectures={name}")


def root_with(architecture: Architecture, packages: Sequence[str]) -> Path:
    """A folder in which the packages are unpacked, with all that they need."""

    def make(folder: Path) -> None:
        title = f"fetching the guest's programs for {architecture.name}"
        with progress.step(title), _apt(architecture, SUITE, folder) as apt:
            debian._unpack(apt, packages, folder)

    return cache.entry("foreign", cache.key(architecture.debian, SUITE, *packages), make)


def download(architecture: Architecture, pattern: str, suite: str, into: Path) -> Path:
    """Download the newest package whose name matches a regular expression."""
    with _apt(architecture, suite, into) as apt:
        found = apt("search", "--names-only", f"^{pattern}$", program="apt-cache").splitlines()
        if not found:
            raise SetupError(f"the Debian mirror has no package {pattern} for {architecture.name} in {suite}")
        names = "\n".join(line.split()[0] for line in found)
        name = commands.output(["sort", "--version-sort"], stdin=names.encode()).split()[-1]
        apt("download", name)
    return next(into.glob(f"{name}_*.deb"))
