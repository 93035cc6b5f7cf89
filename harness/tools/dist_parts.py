"""Lays out what the wheel holds in dmagate/_built. auditwheel then adds the shared libraries."""

import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from dmagate.builds import acpi, initramfs, linux, nic, prebuilt, qemu, tools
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
LOADER = "ld-linux-x86-64.so.2"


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
            if _libraries(program):
                commands.output(["patchelf", "--force-rpath", "--set-rpath", GUEST_LIBRARIES, program])
                commands.output(["patchelf", "--set-interpreter", f"{GUEST_LIBRARIES}/{LOADER}", program])
        part.mkdir()
        initramfs.pack(root, part / initramfs.ARCHIVE)


def lay_out(into: Path) -> None:
    for project, built in (("linux", linux.build()), ("qemu", qemu.build().parent)):
        # A log names this machine's folders.
        shutil.copytree(built, into / project, ignore=shutil.ignore_patterns("*.log"))
        (into / project / prebuilt.SOURCE).write_text(str(origin.find(project)))
    for file in _firmware():
        _copy(file, into / "qemu" / file.name)
    _copy(nic.build(), into / "nic" / nic.PROGRAM)
    _copy(acpi.external_port(), into / "acpi" / acpi.external_port().name)
    _archive(initramfs.base_files(), initramfs.lay_out_base, into / "initramfs")
    _archive(tools.files(), initramfs.lay_out, into / "tools")
    _copy(LIBARCHIVE, into / "libarchive/libarchive.so")
    for name in TOOLS:
        _copy(Path(commands.tool(name)), into / "bin" / name)
    _copy(_libraries(qemu.build())[GLIB], into / "lib" / GLIB)
    for program in (into / "qemu" / qemu.PROGRAM, into / "nic" / nic.PROGRAM):
        commands.output(["strip", "--strip-debug", program])
        commands.output(["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", program])


def _firmware() -> list[Path]:
    """Always the host's, whose source package is known."""
    return [file for folder in qemu.FIRMWARE_FOLDERS for name in qemu.FIRMWARE if (file := folder / name).is_file()]


def host_files() -> Iterator[Path]:
    """Each file of the host's that ends up in the wheel."""
    copied = [LIBARCHIVE, *(Path(commands.tool(name)) for name in TOOLS)]
    yield from (*copied, *_firmware(), *initramfs.base_files().values(), *tools.files().values())
    for file in (*copied, qemu.build(), nic.build()):
        yield from (path for name, path in _libraries(file).items() if name not in SYSTEM_LIBRARIES)
