"""Reads what an ELF file is for, and what it links to, without running it."""

import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection
from elftools.elf.segments import InterpSegment

from dmagate.errors import SetupError

LIBRARY_FOLDERS = ("lib/*-linux-gnu", "usr/lib/*-linux-gnu")
TRUSTED = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (ELFError, UnicodeError) as error:
        raise SetupError(f"{file}, or a library that it needs, is a damaged ELF file: {error}") from error


def machine_of(path: Path) -> int | None:
    """None for a file that is not ELF, such as a script."""
    with path.open("rb") as file:
        header = file.read(20)
    return int.from_bytes(header[18:], "little") if header.startswith(b"\x7fELF") else None


def loader_of(program: Path) -> str | None:
    """None for a static program, a library or a script."""
    if not machine_of(program):
        return None
    with _reading(program), program.open("rb") as file:
        loaders = (each for each in ELFFile(file).iter_segments() if isinstance(each, InterpSegment))
        return next((each.get_interp_name() for each in loaders), None)


def hosts_folders() -> list[Path]:
    """Where the host's loader looks. It may not know the usual folders by the names of links, which a guest lacks."""
    from auditwheel import lddtree

    return [*map(Path, lddtree.parse_ld_so_conf("/etc/ld.so.conf")), *(Path(each).resolve() for each in TRUSTED)]


def linked(program: Path, folders: Sequence[Path]) -> dict[str, Path | None]:
    """Each library that it needs in the end, by name, but for its loader. The program is not run."""
    from auditwheel import lddtree  # only a run that packs programs pays for this

    if not machine_of(program):
        return {}
    with _reading(program):
        tree = lddtree.ldd(program.resolve(), ldpaths={"env": list(map(str, folders)), "conf": [], "interp": []})
    found: dict[str, Path | None] = {}
    for name, library in tree.libraries.items():
        if lddtree.LIBPYTHON_RE.match(name):  # which it leaves to its caller
            files = (Path(folder, name) for folder in (*tree.rpath, *folders, *tree.runpath))
            found[name] = file = next(filter(Path.is_file, files), None)
            found |= linked(file, folders) if file else {}
        else:
            found[name] = Path(library.path) if library.path else None
    return {name: file for name, file in found.items() if name != Path(tree.interpreter or "").name}


def libraries_of(program: Path, root: Path) -> dict[str, Path]:
    """Its loader and libraries, all under `root`, by their paths there."""
    folders = [folder for pattern in LIBRARY_FOLDERS for folder in root.glob(pattern)]
    needed, found = linked(program, folders), dict[str, Path]()
    if loader := loader_of(program):
        needed[loader] = next(filter(Path.is_file, (folder / Path(loader).name for folder in folders)), None)
    for name, file in needed.items():
        if not file or not file.is_relative_to(root):
            raise SetupError(f"{program} needs {name.lstrip('/')}, which the guest lacks; link it statically")
        found[name.lstrip("/") if name == loader else str(file.relative_to(root))] = file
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
