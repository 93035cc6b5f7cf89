"""Takes a unified kernel image apart: an EFI program whose sections hold a kernel, its initrd and its arguments."""

from pathlib import Path

import pefile

from dmagate.errors import UsageError
from dmagate.host import cache
from dmagate.kernels import archive, modules

SECTIONS = ("linux", "initrd", "cmdline")


def _sections(path: Path) -> dict[str, tuple[int, int]]:
    """The offset and size of each."""
    with path.open("rb") as file:
        if file.read(2) != b"MZ":
            return {}
    try:
        found = pefile.PE(data=path.read_bytes(), fast_load=True).sections
    except pefile.PEFormatError:
        return {}
    return {
        each.Name.strip(b".\0").decode(errors="replace"): (
            each.PointerToRawData,
            min(each.SizeOfRawData, each.Misc_VirtualSize),
        )
        for each in found
    }


def is_uki(path: Path) -> bool:
    return "linux" in _sections(path)


def split(path: Path) -> Path:
    """Return a folder with a file for each of SECTIONS."""

    def make(folder: Path) -> None:
        sections = _sections(path)
        with path.open("rb") as file:
            for name in SECTIONS:
                offset, size = sections.get(name, (0, 0))
                file.seek(offset)
                if (folder / name).write_bytes(file.read(size)) != size:
                    raise UsageError(f"{path} is truncated")

    return cache.entry("ukis", cache.key(path), make)


def modules_in(folder: Path) -> list[Path]:
    """Those in the initrd of a result of `split`."""
    found = cache.entry(
        "ukis", f"{folder.name}-modules", lambda to: archive.unpack_initrd(folder / "initrd", modules.SUFFIXES, to)
    )
    return sorted(found.iterdir())
