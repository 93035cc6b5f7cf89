"""Reads what an ELF file is for, and what it links to, without running it."""

import re
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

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
    waiting = [program] if machine_of(program) else []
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


def references(module: Path, names: Collection[str]) -> Iterator[tuple[str, int, str]]:
    """Where a module's code names these symbols: the function, the offset in it, and the symbol."""
    with module.open("rb") as file:
        elf = ELFFile(file)
        table = elf.get_section_by_name(".symtab")
        assert isinstance(table, SymbolTableSection)
        symbols = list(table.iter_symbols())
        functions = [each for each in symbols if each["st_info"]["type"] == "STT_FUNC"]
        for section in elf.iter_sections("SHT_RELA"):
            inside = [each for each in functions if each["st_shndx"] == section["sh_info"]]
            for offset, _, number in struct.iter_unpack("<Q2I8x", section.data() if inside else b""):
                for function in inside if symbols[number].name in names else ():
                    if 0 <= (at := offset - function["st_value"]) < function["st_size"]:
                        yield function.name, at, symbols[number].name
