"""Finds the files without which a Python does not start."""

import importlib.util
import json
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.builds import foreign
from dmagate.errors import SetupError
from dmagate.host import commands

NAME = re.compile(r"python(3[\d.]*)?")
QUESTION = "import json, os, sys; print(json.dumps([sys.executable, os.path.dirname(os.__file__)]))"
UNNEEDED = re.compile(
    r"(site|dist)-packages|tests?|idlelib|tkinter|turtledemo|ensurepip|lib2to3|config-.*|_(test|tk).*|.*\.opt-\d\.pyc"
)
UNCHECKED = struct.pack("<I", 1)  # the flags of a .pyc file that is not compared with its source


@dataclass(frozen=True)
class Python:
    root: Path  # the others lie under it, as they do under the guest's /
    program: Path
    library: Path

    def files(self, folder: Path | None = None) -> Iterator[Path]:
        """Of the standard library."""
        for path in (folder or self.library).iterdir():
            if not UNNEEDED.fullmatch(path.name):
                yield from self.files(path) if path.is_dir() else filter(Path.is_file, [path])


def of_host(program: Path) -> Python:
    """The program may be a wrapper, such as pyenv's, so it is asked."""
    try:
        found, library = json.loads(commands.output([program, "-I", "-c", QUESTION]))
    except ValueError as error:
        raise SetupError(f"{program} does not answer as Python 3 does") from error
    return Python(Path("/"), Path(found), Path(library))


def of_debian(architecture: Architecture) -> Python:
    root = foreign.root_with(architecture, ["python3"]).resolve()
    program = (root / "usr/bin/python3").resolve()
    return Python(root, program, root / "usr/lib" / program.name)


def lasting(compiled: Path) -> bytes:
    """A .pyc file that stays valid in a guest whose kernel drops the times of files. Compiling there takes seconds."""
    data = compiled.read_bytes()
    try:
        source = Path(importlib.util.source_from_cache(str(compiled))).stat()
    except (OSError, ValueError):
        return data
    current = data[4:16] == struct.pack("<3I", 0, int(source.st_mtime) & 0xFFFF_FFFF, source.st_size)
    return data[:4] + UNCHECKED + data[8:] if current else data
