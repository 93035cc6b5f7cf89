"""Finds the files without which a Python does not start."""

import ast
import importlib.util
import json
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.builds import foreign
from dmagate.errors import SetupError
from dmagate.host import commands

NAME = re.compile(r"python(3[\d.]*)?")
QUESTION = "import json, os, sys; print(json.dumps([sys.executable, os.path.dirname(os.__file__), *sys.path]))"
UNNEEDED = re.compile(
    r"(site|dist)-packages|tests?|idlelib|tkinter|turtledemo|ensurepip|lib2to3|config-.*|_(test|tk).*|.*\.opt-\d\.pyc"
)
UNCHECKED = struct.pack("<I", 1)  # the flags of a .pyc file that is not compared with its source


@dataclass(frozen=True)
class Python:
    root: Path  # the others lie under it, as they do under the guest's /
    program: Path
    library: Path
    sites: tuple[Path, ...] = ()  # where other packages are installed

    def inside(self, file: Path) -> Path:
        return "/" / file.relative_to(self.root)

    def files(self, folder: Path | None = None) -> Iterator[Path]:
        """Of the standard library, or of a package."""
        for path in (folder or self.library).iterdir():
            if not UNNEEDED.fullmatch(path.name):
                yield from self._under(path)

    def installed(self, sources: Iterable[Path]) -> Iterator[Path]:
        """The files of the packages that these import as they start, and of those that they import in turn."""
        waiting, seen = list(sources), set[str]()
        while waiting:
            names = set(_imported(waiting.pop())) - seen
            seen |= names
            for name in names:
                forms = (name, f"{name}.py", f"{name}.*.so", f"{name}.libs")
                tops = next(filter(None, ([p for form in forms for p in site.glob(form)] for site in self.sites)), [])
                files = [file for top in tops for file in self._under(top)]
                waiting += [file for file in files if file.suffix == ".py"]
                yield from files

    def _under(self, path: Path) -> Iterable[Path]:
        return self.files(path) if path.is_dir() else filter(Path.is_file, [path])


def _imported(source: Path) -> Iterator[str]:
    """Outside its functions. A file that is not Python 3 imports nothing."""
    try:
        waiting: list[ast.AST] = [ast.parse(source.read_bytes())]
    except (SyntaxError, ValueError):
        return
    while waiting:
        match node := waiting.pop():
            case ast.Import(names=names):
                yield from (each.name.partition(".")[0] for each in names)
            case ast.ImportFrom(module=str(module), level=0):
                yield module.partition(".")[0]
            case ast.FunctionDef() | ast.expr():
                pass
            case _:
                waiting += ast.iter_child_nodes(node)


def of_host(program: Path) -> Python:
    """The program may be a wrapper, such as pyenv's, so it is asked."""
    try:
        found, library, *searched = json.loads(commands.output([program, "-I", "-c", QUESTION]))
    except ValueError as error:
        raise SetupError(f"{program} does not answer as Python 3 does") from error
    sites = tuple(Path(each) for each in searched if each.endswith("-packages"))
    return Python(Path("/"), Path(found), Path(library), sites)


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
