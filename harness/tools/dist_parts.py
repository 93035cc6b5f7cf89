"""Lays out what the wheel holds in dmagate/_built. auditwheel then adds the shared libraries."""

import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from dmagate.architectures import ARCHITECTURES, Architecture
from dmagate.builds import acpi, elf, foreign, initramfs, linux, nic, prebuilt, qemu, tools
from dmagate.host import commands
from dmagate.sources import origin

# To pack an initramfs, and to pick and expand a kernel's modules
TOOLS = ("cpio", "depmod", "modinfo", "xz", "zstd")
LIBARCHIVE = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libarchive.so.13")
# manylinux takes it for granted, so auditwheel leaves it out, and a slim container has none.
GLIB = "libglib-2.0.so.0"
# What the wheel takes from the machine on which it is installed, beside the C library
SYSTEM_LIBRARIES = ("libgcc_s.so.1", "libstdc++.so.6", "libz.so.1")
GUEST_LIBRARIES = "/lib/dmagate"
FOREIGN = [each for each in ARCHITECTURES.values() if not each.native]


def _copy(file: Path, to: Path) -> Path:
    to.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(file, to))


def _libraries(file: Path) -> dict[str, Path]:
    return {path.name: path for path in initramfs.with_libraries(file).values() if path != file}


def _archive(files: Mapping[str, Path], lay_out: Callable[[Mapping[str, Path], Path], None], part: Path) -> None:
    """The guest's libraries get a folder of their own: a scenario's program brings those of another host."""
    moved = {name: f"{GUEST_LIBRARIES[1:]}/{path.name}" for name, path in files.items() if ".so." in path.name}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        lay_out({moved.get(name, name): path for name, path in files.items()}, root)
        for program in (root / name for name in files if name.startswith("bin/")):
            if loader := elf.loader_of(program):
                commands.output(["patchelf", "--force-rpath", "--set-rpath", GUEST_LIBRARIES, program])
                commands.output(["patchelf", "--set-interpreter", f"{GUEST_LIBRARIES}/{Path(loader).name}", program])
        part.mkdir()
        initramfs.pack(root, part / initramfs.ARCHIVE)


def lay_out(into: Path) -> None:
    def take(project: str, built: Path, name: str) -> None:
        # A log names this machine's folders.
        shutil.copytree(built, into / name, ignore=shutil.ignore_patterns("*.log"))
        (into / name / prebuilt.SOURCE).write_text(str(origin.find(project)))

    take("linux", linux.build(), "linux")
    programs = [_copy(nic.build(), into / "nic" / nic.PROGRAM)]
    for each in ARCHITECTURES.values():
        named = partial(prebuilt.name_for, architecture=each)
        take("qemu", qemu.build(each).parent, named("qemu"))
        programs.append(into / named("qemu") / qemu.program_for(each))
        _archive(
            initramfs.base_files(each), partial(initramfs.lay_out_base, architecture=each), into / named("initramfs")
        )
        _archive(tools.files(each), initramfs.lay_out, into / named("tools"))
    for file in _firmware():
        _copy(file, into / "qemu" / file.name)
    _copy(acpi.external_port(), into / "acpi" / acpi.external_port().name)
    _copy(LIBARCHIVE, into / "libarchive/libarchive.so")
    for name in TOOLS:
        _copy(Path(commands.tool(name)), into / "bin" / name)
    _copy(_libraries(qemu.build())[GLIB], into / "lib" / GLIB)
    for program in programs:
        commands.output(["strip", "--strip-debug", program])
        commands.output(["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", program])


def _firmware() -> list[Path]:
    """Always the host's, whose source package is known."""
    return [file for folder in qemu.FIRMWARE_FOLDERS for name in qemu.FIRMWARE if (file := folder / name).is_file()]


def foreign_files() -> Iterator[tuple[Path, Iterable[Path], Architecture]]:
    """Each folder of unpacked packages, with the files of it that end up in the wheel."""
    for each in FOREIGN:
        yield foreign.root_with(each, initramfs.PACKAGES), initramfs.base_files(each).values(), each
        yield foreign.root_with(each, tools.packages()), tools.files(each).values(), each


def host_files() -> Iterator[Path]:
    """Each file of the host's that ends up in the wheel."""
    copied = [LIBARCHIVE, *(Path(commands.tool(name)) for name in TOOLS)]
    yield from (*copied, *_firmware(), *initramfs.base_files().values(), *tools.files().values())
    for file in (*copied, *map(qemu.build, ARCHITECTURES.values()), nic.build()):
        yield from (path for name, path in _libraries(file).items() if name not in SYSTEM_LIBRARIES)
