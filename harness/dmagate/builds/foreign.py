"""Debian's packages for another architecture than the host's. None is installed, and dpkg is not told of it."""

from collections.abc import Sequence
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.host import cache, progress
from dmagate.sources import debian

SUITE = "bookworm"


def root_with(architecture: Architecture, packages: Sequence[str]) -> Path:
    """A folder in which the packages are unpacked, with all that they need."""

    def make(folder: Path) -> None:
        with progress.step(f"fetching the guest's programs for {architecture.name}"):
            debian.unpack_whole(packages, SUITE, folder, architecture)

    return cache.entry("foreign", cache.key(architecture.debian, SUITE, debian.CONTENTS, *packages), make)
