"""The parts that the wheel from `make dist` holds, already built. Any other install has none, and builds them."""

import os
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.host import paths

SOURCE = "source.txt"  # in a part's folder: what results.json says that it was built from


def name_for(name: str, architecture: Architecture) -> str:
    """Of a part that each architecture has for itself."""
    return name if architecture.native else f"{name}-{architecture.name}"


def part(name: str, project: str = "") -> Path | None:
    """The folder of a part, unless the user has named another source for the project that it is built from."""
    folder = paths.BUILT / name
    return folder if folder.is_dir() and not os.environ.get(f"DMAGATE_{project.upper()}_SOURCE") else None


def source_of(file: Path) -> str:
    """Empty unless the file came in the wheel."""
    return file.with_name(SOURCE).read_text() if file.is_relative_to(paths.BUILT) else ""
