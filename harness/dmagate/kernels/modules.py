"""Picks the modules that a guest needs out of a kernel's, in the order in which they load."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import cross, elf
from dmagate.errors import SetupError, UsageError
from dmagate.host import cache, commands, progress
from dmagate.kernels import depmod

SUFFIXES = (".ko", ".ko.xz", ".ko.zst", ".ko.gz")
WHOLE = "debug"  # the folder of the modules as they were before they were stripped
SIGNATURE = b"~Module signature appended~\n"
FEW = 32  # modules, which are quicker to ask one by one
MAX_BYTES = 64 << 20  # the guest holds them twice while it boots


@dataclass(frozen=True)
class Info:
    name: str
    release: str
    depends: list[str]


def file_name(name: str) -> str:
    return f"{name}.ko"


def expand(module: Path, target: Path) -> None:
    if module.suffix == ".ko":
        shutil.copyfile(module, target)
    else:
        program = commands.tool({".gz": "gzip", ".xz": "xz", ".zst": "zstd"}[module.suffix])
        with module.open("rb") as packed, target.open("wb") as plain:
            if subprocess.run([program, "-dq"], stdin=packed, stdout=plain).returncode:
                raise UsageError(f"cannot decompress the module {module.resolve()}")


def _contents(module: Path) -> bytes:
    with tempfile.NamedTemporaryFile(prefix="dmagate-") as plain:
        expand(module, Path(plain.name))
        return plain.read()


def same(one: Path, other: Path) -> bool:
    """However each is compressed."""
    return one.samefile(other) or _contents(one) == _contents(other)


def info(module: Path, called: str = "") -> Info:
    stamp(module)
    with tempfile.NamedTemporaryFile(prefix="dmagate-", suffix=".ko") as plain:
        expand(module, Path(plain.name))
        try:
            name, magic, depends = (
                commands.output(["modinfo", f"--field={field}", plain.name]).strip()
                for field in ("name", "vermagic", "depends")
            )
        except SetupError as error:
            raise UsageError(f"{called or module} is not a kernel module: {error}") from error
    name = name if re.fullmatch(r"[\w-]+", name, re.A) else module.name
    return Info(depmod.name_of(name), magic.partition(" ")[0], list(filter(None, depends.split(","))))


def require_release(module: Path, release: str, called: str = "") -> None:
    if (built_for := info(module, called).release) != release:
        raise UsageError(
            f"the modules are of another build: {called or module} is for {built_for or 'no kernel'}, not {release}"
        )


def unsigned(folder: Path) -> list[str]:
    return [module.name for module in sorted(folder.glob("*.ko")) if not module.read_bytes().endswith(SIGNATURE)]


def _size(folder: Path) -> int:
    return sum(module.stat().st_size for module in folder.glob("*.ko"))


def _slim(folder: Path, signed: str, architecture: Architecture) -> None:
    """Debug information can overflow the guest's memory. Stripping it drops a signature, so that comes last."""
    (folder / WHOLE).mkdir()
    first = [folder / name for name in unsigned(folder)]
    for group in (first, {*folder.glob("*.ko")} - {*first})[: 2 - bool(signed)]:
        for module in group:
            if b".debug_info\0" in module.read_bytes():
                whole = module.rename(folder / WHOLE / module.name)
                commands.output([cross.tool(architecture, "objcopy"), "--strip-debug", whole, module])
        if _size(folder) <= MAX_BYTES:
            return
    raise UsageError(
        f"the modules that a guest needs take {_size(folder) >> 20} MiB, and it has room for {MAX_BYTES >> 20}"
        + (f". With {signed}, install them with INSTALL_MOD_STRIP=1, which strips before it signs." if signed else "")
    )


def stamp(file: Path) -> str:
    """depmod would pass over a file that it cannot read, and the driver would seem to be absent."""
    if not file.is_file():
        raise UsageError(f"the module {file} is a link to {os.path.realpath(file)}, which is not a file")
    with file.open("rb") as opened:
        return f"{file} {(stat := os.fstat(opened.fileno())).st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _key(files: Mapping[str, Path]) -> str:
    return cache.key(*(f"{name} {stamp(file)}" for name, file in sorted(files.items())))


def _tables(files: Mapping[str, Path], release: str) -> Path:
    def make(folder: Path) -> None:
        with progress.step("resolving modules"), tempfile.TemporaryDirectory(prefix="dmagate-") as root:
            stage = Path(root, "lib/modules", release)
            stage.mkdir(parents=True)
            for name, file in files.items():
                if file.suffix == ".gz":  # Debian's kmod is built without zlib
                    expand(file, stage / file_name(name))
                else:
                    (stage / f"{name}.ko{file.name.rpartition('.ko')[2]}").symlink_to(file)
            commands.output(["depmod", "--basedir", root, "--config", "/dev/null", release])
            for table in depmod.TABLES:
                shutil.copyfile(stage / table, folder / table)

    return cache.entry("depmod", _key(files), make)


def dependencies(files: Mapping[str, Path], originals: Mapping[str, Path], release: str) -> depmod.Dependencies:
    """`originals` are those of `files` before the user's took their places. Both are by the modules' names.

    depmod takes ten seconds over a distribution's, so after an edit it is given only what the user's may need.
    """
    theirs = [name for name, file in files.items() if file != originals.get(name)]
    offers_more = (name not in originals and b"__ksymtab_strings" in _contents(files[name]) for name in theirs)
    if not 0 < len(theirs) < min(len(originals), FEW) or any(offers_more):
        return depmod.Dependencies(_tables(files, release))
    usual = depmod.Dependencies(first := _tables(originals, release))
    named = (each for name in theirs for each in (name, *info(files[name]).depends))
    near = {*theirs, *(each for name in named for each in usual.load_order(name))}
    return depmod.Dependencies(first, _tables({name: files[name] for name in near}, release))


def select(files: Mapping[str, Path], release: str, signed: str = "", architecture: Architecture = X86_64) -> Path:
    """Return a folder of these modules, uncompressed. `files` is by their names.

    `signed` is the kernel's option that demands signatures, if it has one.
    """

    def make(folder: Path) -> None:
        for name, file in files.items():
            expand(file, plain := folder / file_name(name))
            require_release(plain, release, str(file))
            if elf.machine_of(plain) != architecture.elf_machine:
                raise UsageError(f"the modules are of another build: {file} is not for {architecture.name}")
        _slim(folder, signed, architecture)

    return cache.entry("modules", cache.key(release, architecture.name, WHOLE, signed, _key(files)), make)
