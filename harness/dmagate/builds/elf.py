"""Reads what an ELF file is for, and what it links to, without running it."""

import re
from pathlib import Path

from dmagate.errors import SetupError
from dmagate.host import commands

LIBRARY_FOLDERS = ("lib/*-linux-gnu", "usr/lib/*-linux-gnu")


def machine_of(path: Path) -> int | None:
    """None for a file that is not ELF, such as a script."""
    with path.open("rb") as file:
        header = file.read(20)
    return int.from_bytes(header[18:], "little") if header.startswith(b"\x7fELF") else None


def libraries_of(program: Path, root: Path) -> dict[str, Path]:
    """Its loader and libraries under `root`, by their paths there. ldd would have to run that loader."""
    found: dict[str, Path] = {}
    waiting = [program] * bool(machine_of(program))
    while waiting:
        listed = commands.output(["readelf", "--wide", "--program-headers", "--dynamic", waiting.pop()])
        loaders = re.findall(r"interpreter: /(\S+)\]", listed)
        for name in (*loaders, *re.findall(r"\(NEEDED\).*\[(\S+)\]", listed)):
            files = (file for folder in LIBRARY_FOLDERS for file in root.glob(f"{folder}/{Path(name).name}"))
            if not (file := next(files, None)):
                raise SetupError(f"{program} needs {name}, which the guest lacks; link it statically")
            if (inside := name if name in loaders else str(file.relative_to(root))) not in found:
                found[inside] = file
                waiting.append(file)
    return found
